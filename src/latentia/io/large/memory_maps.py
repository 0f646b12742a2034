"""Arrays in files, which are read and written without their pages staying resident."""

import math
import mmap
import tempfile
import threading
import weakref

import numpy as np
from numpy.typing import DTypeLike

from latentia.core.arrays import Array


def find_memory_map(array: object) -> np.memmap | None:
    """Find the memory map that an array is a view of.

    Parameters
    ----------
    array : object
        The candidate.

    Returns
    -------
    numpy.memmap or None
        The array that spans the full mapping, if there is one.
    """
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def read_rows(array: Array, start: int, stop: int) -> Array:
    """Return ``array[start:stop]``. If it is memory-mapped, copy the rows and release the mapping's pages.

    Parameters
    ----------
    array : ndarray
        The array.
    start, stop : int
        The row range.

    Returns
    -------
    ndarray
    """
    rows, memory_map = array[start:stop], find_memory_map(array)
    if memory_map is None:
        return rows
    rows = np.array(rows)
    # The pages of a copy-on-write map are the only copy of the caller's changes.
    if memory_map.mode != "c" and isinstance(memory_map.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        memory_map.base.madvise(mmap.MADV_DONTNEED)
    return rows


class SpillFile:
    """An array that is written to a temporary file, which is deleted when the array is garbage-collected.

    Parameters
    ----------
    shape : tuple of int
        Shape of the array.
    dtype : dtype_like
        Its element type.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._file = tempfile.TemporaryFile(prefix="latentia-")  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def write_rows(self, start: int, rows: Array) -> None:
        """Write consecutive rows. This is thread-safe.

        Parameters
        ----------
        start : int
            Index of the first row.
        rows : ndarray
            The rows.
        """
        try:
            with self._lock:  # Writing through a memory map would keep pages resident, and crash on a full disk.
                self._file.seek(start * math.prod(self.shape[1:]) * self.dtype.itemsize)
                self._file.write(np.ascontiguousarray(rows, self.dtype).data)
                self._file.flush()
        except OSError as error:
            raise OSError(
                f"Cannot write a result of {math.prod(self.shape) * self.dtype.itemsize / 1e9:.3g} GB in "
                f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a directory with enough free space."
            ) from None

    def map_array(self) -> Array:
        """Map the file into memory, once all rows have been written.

        Returns
        -------
        numpy.memmap
        """
        return np.memmap(self._file, self.dtype, "r+", shape=self.shape)
