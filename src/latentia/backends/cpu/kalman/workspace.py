"""Arrays laid out as the kernels take them."""

import ctypes
from collections.abc import Callable

import numpy as np

from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.layout import DiffuseWorkspace, GaussianStates, Workspace
from latentia.core.arrays import Array, Floats
from latentia.jit.row_builder import VECTOR_LENGTH, pad_size


def as_readonly(array: Array) -> Array:
    """Return a read-only view in C order, so that one compiled signature serves every array.

    Parameters
    ----------
    array : ndarray

    Returns
    -------
    ndarray
    """
    flags = array.flags
    if flags.writeable or not flags.c_contiguous:
        array = np.ascontiguousarray(array).view()
        array.setflags(write=False)
    return array


EMPTY = np.empty((0, 0))  # An output that is not requested.
NO_RECORD_INDEX = np.empty((0, 3), np.int64)
_NO_DIFFUSE_WORKSPACE = DiffuseWorkspace(EMPTY, EMPTY, EMPTY, EMPTY)


def flatten_system(system: SystemMatrices) -> SystemMatrices:
    """Flatten each matrix to one row, as the kernels take it.

    Parameters
    ----------
    system : SystemMatrices

    Returns
    -------
    SystemMatrices
    """
    return SystemMatrices._make([as_readonly(stack.reshape(len(stack), -1)) for stack in system])


def allocate_padded(rows: int, width: int, allocate: Callable[[int], Floats] = np.zeros) -> Floats:
    """Allocate an array that starts on a cache line and is followed by one SIMD vector of zeros.

    Parameters
    ----------
    rows, width : int
    allocate : callable

    Returns
    -------
    ndarray
    """
    memory = allocate(rows * width + 2 * VECTOR_LENGTH)
    if allocate is not np.zeros:
        memory[rows * width :] = 0
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % 64 // 8  # `memory.ctypes` is slower.
    return memory[offset : offset + rows * width].reshape(rows, width)


def allocate_workspace(n: int, d: int, extra_row_count: int, is_smoothing: bool) -> Workspace:
    """Allocate the forward pass's scratch.

    Parameters
    ----------
    n, d : int
        Dimension of the observation (d) or the state (n).
    extra_row_count : int
        See `PropagatorHandle`.
    is_smoothing : bool

    Returns
    -------
    Workspace
    """
    size = d + n + n * is_smoothing
    noise = size + n + max(n, extra_row_count) + d + 1  # The row at which each part begins.
    maps = noise + size + n + 1
    means = maps + 2 * n
    rows = allocate_padded(means + 5, pad_size(size))
    rows[-1] = -1.0
    moments = np.zeros((1, pad_size((1 + n + extra_row_count) * max(n, d)) + VECTOR_LENGTH))
    parts = rows[:noise], rows[noise:maps], rows[maps:means], rows[means:-1], rows[-1:]
    return Workspace(*parts, np.zeros((n, n)), moments)


def allocate_diffuse_workspace(states: GaussianStates, d: int) -> DiffuseWorkspace:
    """Allocate the forward pass's scratch for the diffuse coefficients of `states`, if there are any.

    Parameters
    ----------
    states : GaussianStates
    d : int
        Dimension of the observation (d) or the state (n).

    Returns
    -------
    DiffuseWorkspace
    """
    if not states.coefficients.size:
        return _NO_DIFFUSE_WORKSPACE
    n = states.means.shape[1]
    rows = np.zeros((4 * n + 7, pad_size(d + 2 * n) + 2 * pad_size(n)))
    information = np.zeros((2 * n + 2, 2 * n + 2))
    return DiffuseWorkspace(rows[: 2 * n + 1], information, rows[2 * n + 1 : 3 * n + 4], rows[3 * n + 4 :])


def allocate_states(like: GaussianStates, count: int) -> GaussianStates:
    """Allocate `count` states, with space for diffuse coefficients if `like` has it.

    Parameters
    ----------
    like : GaussianStates
    count : int

    Returns
    -------
    GaussianStates
    """
    n, coefficients = like.means.shape[1], np.empty((count, *like.coefficients.shape[1:]))
    return GaussianStates(np.empty((count, n)), np.empty((count, n, n)), np.empty(count, np.int64), coefficients)


def allocate_smoother_factors(row_count: int, n: int) -> Floats:
    """Allocate `Outputs.smoother_factors`.

    Parameters
    ----------
    row_count : int
    n : int
        Dimension of the observation (d) or the state (n).

    Returns
    -------
    ndarray
    """
    return allocate_padded(row_count, (3 * n + 2) * n, np.empty) if row_count else EMPTY
