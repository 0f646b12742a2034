"""Kernels for CUDA devices, in Numba's CUDA dialect. They also run on Numba's simulator."""
