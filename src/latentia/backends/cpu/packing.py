"""Conversion between row order and the lane-interleaved order that vectorized kernels read.

With `step_count` steps in each lane, row ``lane * step_count + step`` has packed index ``step * lane_count + lane``.
"""

import numpy as np

from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.jit.decorators import kernel
from latentia.jit.simd import disable_unrolling, load_lanes, store_lanes

_FLOATS_PER_CACHE_LINE = 8


@kernel(refcount=False)
def pack_rows(source: Floats, offset: int, row_count: int, lane_count: int, out: Floats) -> bool:
    """Copy rows into packed order, with NaN for padding and for rows before the start of `source`.

    Parameters
    ----------
    source : ndarray of shape (rows, columns)
        Values in row order.
    offset : int
        Index in `source` of row 0. May be negative.
    row_count, lane_count : int
        Numbers of rows to copy and of lanes.
    out : ndarray of shape (columns, size)
        Receives the packed values.

    Returns
    -------
    bool
        Whether every copied value is finite.
    """
    column_count, size = out.shape
    step_count, is_finite = size // lane_count, True
    for first_lane in range(0, lane_count, _FLOATS_PER_CACHE_LINE):
        stop_lane = first_lane + _FLOATS_PER_CACHE_LINE
        if lane_count > 1 and offset + first_lane * step_count >= 0 and stop_lane * step_count <= row_count:
            for step in range(step_count):
                for column in range(column_count):
                    for lane in range(first_lane, stop_lane):
                        value = load_lanes(0.0, source, (offset + lane * step_count + step, column))
                        store_lanes(out, (column, step * lane_count + lane), value)
                        is_finite &= abs(value) < np.inf
            continue
        for step in range(step_count):
            for lane in range(first_lane, min(stop_lane, lane_count)):
                row = lane * step_count + step
                is_present = -offset <= row < row_count
                for column in range(column_count):
                    value = load_lanes(0.0, source, (offset + row, column)) if is_present else np.nan
                    store_lanes(out, (column, step * lane_count + lane), value)
                    is_finite &= abs(value) < np.inf or not is_present
    return is_finite


@kernel(refcount=False)
def unpack_rows(packed: Floats, first_row: int, shift: int, lane_count: int, step_count: int, out: Array) -> None:
    """Copy packed values into row order, in blocks that keep both arrays in cache.

    Parameters
    ----------
    packed : ndarray of shape (columns, size)
        Values in packed order.
    first_row : int
        The row that becomes ``out[0]``.
    shift : int
        Offset added to each packed index.
    lane_count, step_count : int
        Numbers of lanes and of steps in each lane.
    out : ndarray of shape (rows, columns)
        Receives the rows.
    """
    disable_unrolling()
    row_count, column_count = out.shape
    block_size = max(64 // column_count, 1)
    for first_lane in range(0, lane_count, _FLOATS_PER_CACHE_LINE):
        for block_start in range(0, step_count, block_size):
            for lane in range(first_lane, min(first_lane + _FLOATS_PER_CACHE_LINE, lane_count)):
                base = lane * step_count - first_row
                for step in range(max(block_start, -base), min(block_start + block_size, step_count, row_count - base)):
                    for column in range(np.uint64(column_count)):
                        value = load_lanes(0.0, packed, (column, step * lane_count + lane + shift))
                        out[np.uint64(base + step), column] = value


@kernel(refcount=False, nogil=False)
def mark_sequence_starts(start_rows: Ints, row_count: int, lane_count: int, out: Bools) -> None:
    """Mark the packed indices of the rows that start a sequence, and of the padding.

    Parameters
    ----------
    start_rows : ndarray of shape (sequences,)
        First row of each sequence. Negative rows are ignored.
    row_count, lane_count : int
        Numbers of rows before the padding and of lanes.
    out : ndarray of shape (size,)
        Mask to set, initially False.
    """
    step_count = len(out) // lane_count
    for row in start_rows:
        if row >= 0:
            out[row % step_count * lane_count + row // step_count] = True
    for row in range(row_count, len(out)):
        out[row % step_count * lane_count + row // step_count] = True
