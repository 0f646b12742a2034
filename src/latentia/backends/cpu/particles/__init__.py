"""CPU kernels for particle filters."""
