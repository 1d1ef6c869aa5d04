"""Other projects' model files, in and out."""
