"""From flags, YAML files and dictionaries to a Config."""
