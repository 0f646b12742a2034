"""Inference algorithms: filtering, smoothing, decoding, forecasting and simulation."""
