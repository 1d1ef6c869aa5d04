"""The Callback interface, and the callbacks that every run has."""
