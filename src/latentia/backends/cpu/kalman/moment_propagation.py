"""How the extended and unscented filters propagate a Gaussian through a function.

Both have the signature that `PropagatorHandle` describes. Their context is 64-bit words: n, d, the two functions'
handles, the unscented filter's two constants, a flag for each state and column that is an angle, and then scratch.
"""

import ctypes
import math
from collections.abc import Sequence

import numpy as np
from numba import carray

from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import inline
from latentia.jit.functions.machine_code import FunctionHandle, call_function

SIGNATURE = "int64(voidptr, int64, voidptr, voidptr, voidptr, voidptr)"
_SIGMA_SCALE, _CURVATURE_WEIGHT, _ANGLE_FLAGS = 8, 9, 10
_UNBOUNDED = 1 << 40  # The length of an array of which only the start matters.
_MAX_SUBSTEPS = 64


def create_context(handles: Sequence[FunctionHandle], n: int, angles: Floats, constants: tuple[float, float]) -> Floats:
    """Allocate one thread's context.

    Parameters
    ----------
    handles : sequence of FunctionHandle
        The dynamics and the observation.
    n : int
        Dimension of the observation (d) or the state (n).
    angles : ndarray of shape (n + d,)
        1 for each state, and then each column, that is an angle.
    constants : tuple of float
        The sigma-point scale and the curvature weight.

    Returns
    -------
    ndarray
    """
    point_count = 2 * n + 1
    memory = np.zeros(_ANGLE_FLAGS + len(angles) + point_count * (n + 3 * len(angles)))
    memory.view(np.int64)[:_SIGMA_SCALE] = n, len(angles) - n, *handles[0], *handles[1]
    memory[_SIGMA_SCALE : _ANGLE_FLAGS + len(angles)] = *constants, *angles
    return memory


@inline
def _read_header(words: Ints, stage: int) -> tuple[int, int, int, FunctionHandle]:
    """Return the sizes of the state and the result, the offset of the scratch, and the stage's function."""
    offset = 2 + 3 * stage
    return (
        words[0],
        words[stage],
        _ANGLE_FLAGS + words[0] + words[1],
        (words[offset], words[offset + 1], words[offset + 2]),
    )


def propagate_linearized(
    memory: ctypes.c_void_p,
    stage: int,
    row: ctypes.c_void_p,
    mean: ctypes.c_void_p,
    root: ctypes.c_void_p,
    out: ctypes.c_void_p,
) -> int:
    """Write f(mean), and then J · root[i] for each i, where J is the Jacobian of f at the mean.

    Parameters
    ----------
    memory, row, mean, root, out : pointer
    stage : int

    Returns
    -------
    int
        0 on success.
    """
    n, m, scratch_offset, function = _read_header(carray(memory, _SIGMA_SCALE, np.int64), stage)
    values, state_root, image = (
        carray(memory, _UNBOUNDED, np.float64)[scratch_offset:],
        carray(root, (n, n), np.float64),
        carray(out, (1 + n, m), np.float64),
    )
    if call_function(function, carray(row, 2, np.float64), carray(mean, n, np.float64), values, n, n, state_root):
        return 1
    for j in range(m):
        image[0, _to_unsigned(j)] = values[_to_unsigned(m * n + j)]
        for i in range(n):
            total = 0.0
            for k in range(i, n):
                total += values[_to_unsigned(j * n + k)] * state_root[_to_unsigned(i), _to_unsigned(k)]
            image[_to_unsigned(1 + i), _to_unsigned(j)] = total
    return 0


def propagate_unscented(
    memory: ctypes.c_void_p,
    stage: int,
    row: ctypes.c_void_p,
    mean: ctypes.c_void_p,
    root: ctypes.c_void_p,
    out: ctypes.c_void_p,
) -> int:
    """Apply the unscented transform.

    The sigma points are mean ± c · root[i], and their images lie d⁺ and d⁻ from f(mean).

    (d⁺ − d⁻) / 2c is the image of root[i]. The curvatures s = (d⁺ + d⁻) / 2c move the mean by Σ s / c, and add
    Σ s sᵀ + (β − α²) / c² · (Σ s)(Σ s)ᵀ to the covariance, of which the rows s + weight · Σ s are a root.

    Parameters
    ----------
    memory, row, mean, root, out : pointer
    stage : int

    Returns
    -------
    int
        0 on success.
    """
    n, m, scratch_offset, function = _read_header(carray(memory, _SIGMA_SCALE, np.int64), stage)
    floats, point_count = carray(memory, _UNBOUNDED, np.float64), 2 * n + 1
    center, state_root, image = (
        carray(mean, n, np.float64),
        carray(root, (n, n), np.float64),
        carray(out, (point_count, m), np.float64),
    )
    scale, angles = floats[_SIGMA_SCALE], floats[_ANGLE_FLAGS + stage * n :]
    x, values, previous, unwrapped = (
        floats[scratch_offset:],
        floats[scratch_offset + point_count * n :],
        floats[scratch_offset + point_count * (n + m) :],
        floats[scratch_offset + point_count * (n + 2 * m) :],
    )

    # An output angle is known only modulo 2π, so distant sigma points are approached in substeps and unwrapped.
    max_angle = 0.0
    for k in range(n):
        for i in range(k + 1 if floats[_ANGLE_FLAGS + k] else 0):
            max_angle = max(max_angle, abs(scale * state_root[i, k]))
    substep_count = int(min(max_angle, _MAX_SUBSTEPS)) + 1 if max_angle < math.inf else 1
    for substep in range(1, substep_count + 1):
        stride = scale * substep / substep_count
        for k in range(n):
            x[_to_unsigned(k * point_count)] = center[_to_unsigned(k)]
            for i in range(n):
                step = stride * state_root[_to_unsigned(i), _to_unsigned(k)]
                x[_to_unsigned(k * point_count + 1 + i)], x[_to_unsigned(k * point_count + 1 + n + i)] = (
                    center[_to_unsigned(k)] + step,
                    center[_to_unsigned(k)] - step,
                )
        if call_function(function, carray(row, 2, np.float64), x, values, point_count, point_count, 0):
            return 1
        for j in range(m):
            for p in range(j * point_count, (j + 1) * point_count if angles[_to_unsigned(j)] else 0):
                difference = values[p] - (previous[p] if substep > 1 else values[j * point_count])
                unwrapped[p], previous[p] = (
                    difference - math.tau * np.rint(difference / math.tau) + (unwrapped[p] if substep > 1 else 0.0),
                    values[p],
                )

    half = 0.5 / scale
    for j in range(m):
        central_value, curvature_sum, first = values[_to_unsigned(j * point_count)], 0.0, j * point_count + 1
        for i in range(n):
            if angles[_to_unsigned(j)]:
                plus, minus = unwrapped[_to_unsigned(first + i)], unwrapped[_to_unsigned(first + n + i)]
            else:
                plus, minus = (
                    values[_to_unsigned(first + i)] - central_value,
                    values[_to_unsigned(first + n + i)] - central_value,
                )
            image[_to_unsigned(1 + i), _to_unsigned(j)], image[_to_unsigned(1 + n + i), _to_unsigned(j)] = (
                (plus - minus) * half,
                (plus + minus) * half,
            )
            curvature_sum += (plus + minus) * half
        image[0, _to_unsigned(j)] = central_value + 2 * half * curvature_sum
        for i in range(n if floats[_CURVATURE_WEIGHT] else 0):
            image[_to_unsigned(1 + n + i), _to_unsigned(j)] += floats[_CURVATURE_WEIGHT] * curvature_sum
    return 0


@inline
def _to_unsigned(index: int) -> np.uint64:
    """Convert an index so that Numba omits its test for negative values."""
    return np.uint64(index)
