"""Evaluation of forecasts from rolling origins."""
