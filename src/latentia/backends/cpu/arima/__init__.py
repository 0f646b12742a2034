"""Kernels for lag polynomials and the ARIMA likelihood."""
