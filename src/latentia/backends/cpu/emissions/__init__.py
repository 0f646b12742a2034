"""CPU kernels for emission densities and sufficient statistics."""
