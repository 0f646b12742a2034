"""Inference in switching linear models."""
