"""The inference engine. Read `engine.py` first."""
