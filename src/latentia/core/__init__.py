"""Errors, messages, validation, immutable values, atomic writes, the thread pool and scratch memory."""
