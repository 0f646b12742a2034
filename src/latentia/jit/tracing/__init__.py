"""The tracer, which calls a Python function with symbolic arguments to record its expression graph."""
