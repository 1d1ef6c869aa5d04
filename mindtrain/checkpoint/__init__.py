"""The checkpoint format, which belongs to no backend."""
