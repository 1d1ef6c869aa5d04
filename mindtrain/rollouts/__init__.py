"""Sampling from a model while it trains, and rewarding what it wrote."""
