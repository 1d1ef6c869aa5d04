"""The costly operations: a plain reference and fast versions of each, chosen in `choice.py`."""
