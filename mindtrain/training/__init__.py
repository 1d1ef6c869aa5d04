"""The trainer, its callbacks, and the assembly of a run. Start with `trainer.py`."""
