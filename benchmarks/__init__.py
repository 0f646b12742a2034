"""Benchmarks against peers (`python -m benchmarks`) and against another checkout (`python -m benchmarks.compare`)."""
