"""Kernels of switching linear models, with K regimes, n states and d observed columns."""
