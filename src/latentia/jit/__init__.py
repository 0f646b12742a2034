"""Just-in-time compilation: policy, disk cache, vector instructions and user functions."""
