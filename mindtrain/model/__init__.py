"""ModelSpec, which describes any model to the rest of the package, and our own GPT."""
