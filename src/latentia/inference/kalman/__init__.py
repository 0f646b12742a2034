"""The Kalman, extended and unscented filters and smoothers."""
