"""Loading, training and running tokenizers."""
