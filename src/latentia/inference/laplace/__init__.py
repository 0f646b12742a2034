"""Inference for a linear Gaussian signal whose observations are counts or positive amounts."""
