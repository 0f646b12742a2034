"""Estimation of structural models."""
