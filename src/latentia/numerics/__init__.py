"""Numerical routines that are independent of any model."""
