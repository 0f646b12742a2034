"""Run the backward kernels on the factors that a forward pass stored."""

import bisect
import operator
from functools import cache

import numpy as np

from latentia.backends.cpu.kalman.diffuse_backward import draw_paths, smooth_diffuse_rows
from latentia.backends.cpu.kalman.kalman_smoother import smooth_rows
from latentia.backends.cpu.kalman.layout import GaussianStates
from latentia.backends.cpu.kalman.workspace import EMPTY, NO_RECORD_INDEX, allocate_padded, as_readonly
from latentia.core.arrays import Floats, Ints
from latentia.core.errors import DataError
from latentia.inference.kalman.chunks import advance_in_chunks, are_states_close, estimate_row_cost
from latentia.inference.row_window import RowWindow
from latentia.jit.row_builder import pad_size


class Records:
    """A growing buffer for `Outputs.records`, since the number of rows with diffuse coefficients is not known ahead.

    Parameters
    ----------
    row_count : int
        Number of rows that the smoother will process.
    """

    def __init__(self, row_count: int) -> None:
        self.index = np.zeros((row_count, 3), np.int64) if row_count else NO_RECORD_INDEX
        self.values, self.length = EMPTY, 0

    def reserve_entries(self, count: int) -> None:
        """Reserve space for `count` entries after the first `length`.

        Parameters
        ----------
        count : int
        """
        values = allocate_padded(1, self.length + count, np.empty)
        if self.length:
            values[0, : self.length] = self.values[0, : self.length]
        self.values = values

    def reserve_rows(self, row_count: int, n: int) -> None:
        """Reserve space for `row_count` rows that each have n coefficients and end a sequence.

        Parameters
        ----------
        row_count, n : int
        """
        self.reserve_entries(row_count * n * (5 * n + 3))


def run_smoother(
    window: RowWindow, factors: Floats, records: Records, means: Floats, covariances: Floats, lagged: Floats = EMPTY
) -> None:
    """Run the backward pass over a group of complete sequences.

    Parameters
    ----------
    window, factors, records
        The arguments of a `backward_pass` of `FilterPass.run_filter`.
    means, covariances : ndarray
        Outputs of shape (rows, n) and (rows, n²) for the window's rows.
    lagged : ndarray of shape (rows, n²), optional
        Output for Cov(x_t, x_t-1).
    """
    (row_count, n), sequence_offsets = means.shape, window.rows.sequence_offsets
    count = len(sequence_offsets) - 1
    # Each sequence's start, its first row without diffuse coefficients, and its stop.
    ranges = np.empty((count, 3), np.int64)
    ranges[:, :2], ranges[:, 2] = sequence_offsets[:-1, None], sequence_offsets[1:]
    if records.length and count == 1:
        ranges[0, 1] = bisect.bisect_left(records.index[:, 1].data, 0, key=operator.neg)
    elif records.length:
        ranges[:, 1] += np.add.reduceat(records.index[:, 1] > 0, sequence_offsets[:-1])
    sources = GaussianStates(np.zeros((count, n)), np.zeros((count, n, n)), NO_RECORD_INDEX, EMPTY)
    sources.roots.reshape(count, -1)[:, :: n + 1] = 1

    def smooth_ranges(ranges: Ints, sources: GaussianStates, store: bool) -> GaussianStates:
        sources = GaussianStates(sources.means.copy(), sources.roots.copy(), *sources[2:])
        out = (means, covariances, lagged) if store else (EMPTY, EMPTY, EMPTY)
        smooth_rows(
            factors, ranges, *sources[:2], *out, allocate_padded(4 * n + 4, pad_size(n)), _get_pivot_tolerances(n)
        )
        return sources

    def advance(sources: GaussianStates, start: int, stop: int, store: bool) -> tuple[float, GaussianStates]:
        return 0.0, smooth_ranges(np.array([[0, row_count - stop, row_count - start]]), sources, store)

    if len(window.dataset.sequence_offsets) == 2:
        sources = advance_in_chunks(
            advance, sources, row_count - int(ranges[0, 1]), estimate_row_cost(n), are_states_close
        )[1]
    else:
        sources = smooth_ranges(ranges, sources, True)
    if records.length:
        width = pad_size(n + pad_size(n))
        scratch = allocate_padded(4 * n + 1, width), np.zeros((5, 3 * n + 2, width)), _get_pivot_tolerances(2 * n)
        stored = factors, records.index, records.values
        smooth_diffuse_rows(*stored, ranges, *sources[:2], means, covariances, lagged, *scratch)


@cache
def _get_pivot_tolerances(size: int) -> Floats:
    """Return tolerances with which `triangularize` skips no variable."""
    return np.full((1, size), -1.0)


def draw_states(factors: Floats, records: Records, sequence_offsets: Ints, paths: Floats, extra_draws: Floats) -> bool:
    """Convert standard normal draws to posterior paths of the state, in place.

    Parameters
    ----------
    factors, records
        What the forward pass stored.
    sequence_offsets, paths, extra_draws : ndarray
        See `draw_paths`.

    Returns
    -------
    bool
        Whether all diffuse coefficients are determined.
    """
    n = paths.shape[2]
    work = np.zeros((3, 3 * n + 2, pad_size(n + pad_size(n))))
    return draw_paths(
        factors, records.index, records.values, as_readonly(sequence_offsets), paths, as_readonly(extra_draws), work
    )


def require_determined(is_determined: bool) -> None:
    """Raise `DataError` unless the state to be sampled has finite variance.

    Parameters
    ----------
    is_determined : bool
    """
    if not is_determined:
        raise DataError(
            t"The data leaves part of the diffuse state unknown, so it cannot be sampled. "
            t"Use more rows, or give initial_mean and {'initial_cov':parameter}."
        )
