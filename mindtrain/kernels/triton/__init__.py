"""Kernels that torch does not have. Importing one imports Triton."""
