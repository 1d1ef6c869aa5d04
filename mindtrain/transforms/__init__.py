"""What is done to a model from outside. No parameter is renamed."""
