"""Estimation of the dynamic factor model."""
