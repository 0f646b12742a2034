"""Objectives and starting models for discrete hidden states."""
