"""Matplotlib figures of results, fits and models."""
