"""The CUDA toolchain: the kernel compiler, the array library and kernel launches.

With ``NUMBA_ENABLE_CUDASIM=1``, Numba's simulator runs the same kernels on NumPy arrays.
"""

import importlib
from typing import Any

import numba
import numpy as np

from latentia.core.errors import ModelError
from latentia.core.messages import Option

type DeviceArray = Any  # A CuPy array, or a NumPy array in the simulator.
type Kernel = Any  # A kernel or device function from cuda.jit.

IS_SIMULATED = bool(numba.config.ENABLE_CUDASIM)
BLOCK_SIZE = 2 if IS_SIMULATED else 128  # The simulator starts a Python thread for each CUDA thread.
_MAX_BLOCK_COUNT = 1 if IS_SIMULATED else 1 << 14
_OPTION = Option("device", "cuda")


def _import_toolchain() -> tuple[Any, Any]:
    if IS_SIMULATED:
        return importlib.import_module("numba.cuda"), np
    try:
        compiler, arrays = importlib.import_module("numba_cuda_mlir.cuda"), importlib.import_module("cupy")
    except ModuleNotFoundError as error:
        raise ModelError(
            t'{_OPTION} requires the optional extra "cuda", but the package {error.name} is not installed. '
            t'In a clone of latentia, run: pip install ".[cuda]"'
        ) from None
    if not arrays.cuda.is_available():
        raise ModelError(t"{_OPTION} requires an NVIDIA GPU and its driver, but none was found.")
    return compiler, arrays


cuda, xp = _import_toolchain()


def launch_kernel(kernel: Kernel, thread_count: int, *arguments: object) -> None:
    """Launch a kernel whose grid-stride loop has `thread_count` iterations.

    Parameters
    ----------
    kernel : CUDA kernel
        Function compiled by ``cuda.jit``.
    thread_count : int
        Number of independent work items.
    *arguments
        Device arrays and scalars.
    """
    kernel[min(-(-thread_count // BLOCK_SIZE), _MAX_BLOCK_COUNT), BLOCK_SIZE](*arguments)


def copy_to_device(array: np.ndarray) -> DeviceArray:
    """Copy a host array to device memory.

    Parameters
    ----------
    array : ndarray
        Array to copy.

    Returns
    -------
    device array
        A C-contiguous copy.
    """
    return xp.array(array, order="C")


def copy_to_host(array: DeviceArray) -> np.ndarray:
    """Copy a device array to host memory.

    Parameters
    ----------
    array : device array
        Array to copy.

    Returns
    -------
    ndarray
        A C-contiguous copy.
    """
    return np.array(array, order="C") if IS_SIMULATED else xp.asnumpy(array)


def get_available_memory() -> int:
    """Return the device memory that new arrays can use.

    Returns
    -------
    int
        Free bytes on the device, plus those that the array library has cached for reuse.
    """
    if IS_SIMULATED:
        return 1 << 32
    return xp.cuda.Device().mem_info[0] + xp.get_default_memory_pool().free_bytes()
