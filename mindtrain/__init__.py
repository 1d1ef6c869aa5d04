"""Train GPTs from scratch in as little memory and time as the hardware allows."""

__version__ = "0.1.0"
