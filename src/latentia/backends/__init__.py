"""Compute kernels. They take arrays and return arrays, and import no model or data type."""
