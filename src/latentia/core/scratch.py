"""Aligned allocation, and reusable per-thread scratch arrays."""

import math
import threading

import numpy as np

from latentia.core.arrays import Floats

_CACHE_LINE_BYTES = 64
_FLOAT_BYTES = 8
# Sizes in elements.
_MIN_ALIGNED_SIZE = 4096  # Below this, aligning costs more than it saves.
_LARGE_BUFFER_SIZE = 1 << 15
_HUGE_PAGE_SIZE = 1 << 19  # NumPy requests huge pages from 4 MB, which reduces TLB misses. Untouched pages are free.


class _ScratchMemory(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[str, Floats] = {}
        self.latest_views: dict[str, Floats] = {}


_memory = _ScratchMemory()


def allocate_aligned(*shape: int) -> Floats:
    """Allocate an array that starts on a cache line, where vector loads are fastest.

    Parameters
    ----------
    *shape : int
        Length of each axis.

    Returns
    -------
    ndarray
        Uninitialized, in C order. Small arrays are not aligned.
    """
    size = math.prod(shape)
    if size < _MIN_ALIGNED_SIZE:
        return np.empty(shape)
    buffer = np.empty(size + _CACHE_LINE_BYTES // _FLOAT_BYTES)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // _FLOAT_BYTES
    return buffer[offset : offset + size].reshape(shape)


def get_scratch(name: str, *shape: int) -> Floats:
    """Return a reusable array of the calling thread, which avoids the page faults of a new allocation.

    Parameters
    ----------
    name : str
        Key of the buffer. The next call with this key in this thread returns the same memory.
    *shape : int
        Length of each axis.

    Returns
    -------
    ndarray
        Uninitialized, in C order.
    """
    if (view := _memory.latest_views.get(name)) is not None and view.shape == shape:
        return view
    size = math.prod(shape)
    buffer = _memory.buffers.get(name)
    if buffer is None or len(buffer) < size:
        minimum_size = _MIN_ALIGNED_SIZE if size < _LARGE_BUFFER_SIZE else _HUGE_PAGE_SIZE
        buffer = _memory.buffers[name] = allocate_aligned(max(size, minimum_size))
    view = _memory.latest_views[name] = buffer[:size].reshape(shape)
    return view
