"""Estimation and order selection for ARIMA models."""
