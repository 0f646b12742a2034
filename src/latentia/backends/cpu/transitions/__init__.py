"""CPU kernels for transition models."""
