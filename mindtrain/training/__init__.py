"""Run assembly and the training loop."""
