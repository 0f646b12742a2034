"""Kernels that run a complete HMM operation, or many EM updates, in one call that does not hold the GIL."""
