"""Adapters that make user functions callable from compiled kernels."""
