"""Conversion of a dataset to the regression that the ARIMA kernels read."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import qr

from latentia.backends.cpu.arima.likelihood import Regression
from latentia.backends.cpu.arima.moments import apply_autoregression
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import DataError
from latentia.models.continuous.arima import ARIMA, compute_homogeneous_solutions

MAX_DESIGN_CELLS = 400_000_000
_RANK_TOLERANCE = 1e-10
_DENORMAL_GUARD = 1e-120  # Added to an indicator column, whose filtered values would decay into slow subnormal numbers.


class Design(NamedTuple):
    """A regression and its size.

    Attributes
    ----------
    regression : Regression
    scored_row_count : int
        Number of observed values, less those that the differencing consumes.
    is_identified : bool
        Whether the observed values of every sequence determine its diffuse states.
    cost : float
        Approximate nanoseconds per evaluation of the likelihood.
    """

    regression: Regression
    scored_row_count: int
    is_identified: bool
    cost: float


def create_design(model: ARIMA, columns: Floats, sequence_offsets: list[int], has_constant: bool) -> Design | None:
    """Arrange the data for whichever filter is faster.

    Parameters
    ----------
    model : ARIMA
        Its orders determine the differencing and the costs.
    columns : ndarray of shape (regressors + 1, rows)
        The regressors and then the series, in which NaN is missing.
    sequence_offsets : list of int
        First row of each sequence, followed by the row count.
    has_constant : bool
        Whether to add a first regressor whose differences are 1.

    Returns
    -------
    Design or None
        None if no sequence is longer than the differencing.
    """
    differencing, size, lag_count = model.differencing.copy(), model.n_states, len(model.differencing)
    sequences, missing_counts, is_identified = [], [], True
    for start, stop in pairwise(sequence_offsets):
        observed_rows = start + np.flatnonzero(~np.isnan(columns[-1, start:stop]))
        length = observed_rows[-1] + 1 - observed_rows[0] if len(observed_rows) else 0
        is_identified &= not 0 < len(observed_rows) < lag_count
        if length > lag_count:
            sequences.append(columns[:, observed_rows[0] : observed_rows[-1] + 1])
            missing_counts.append(int(length) - len(observed_rows))
    if not sequences:
        return None

    row_count, shared_count = sum(sequence.shape[1] for sequence in sequences), len(columns) + has_constant
    difference_width, level_width = shared_count + max(missing_counts), shared_count + lag_count
    difference_cost = (difference_width + 1) * (8 + size / 2) + difference_width**2 / 4
    level_cost = (level_width + size + 2) * (8 + size / 2) + level_width**2 / 4
    uses_levels = any(missing_counts) and level_cost < difference_cost
    width = level_width if uses_levels else difference_width
    if width * row_count > MAX_DESIGN_CELLS:
        raise DataError(
            t"This ARIMA fit needs {width:,} working columns of {row_count:,} rows, past the limit of "
            t"{MAX_DESIGN_CELLS:,} cells. Fit it to fewer rows."
        )
    arrange = _arrange_levels if uses_levels else _arrange_differences
    unknowns, shared = zip(*(arrange(sequence, differencing, has_constant) for sequence in sequences), strict=True)
    independent = [_select_independent(*pair) for pair in zip(unknowns, shared, strict=True)]
    offsets = np.cumsum([0, *(block.shape[1] for block in shared)])
    counts = np.array([len(block) for block in independent])
    arranged = np.zeros((counts.max() + shared_count, offsets[-1]))
    for (start, stop), unknown_block, shared_block in zip(pairwise(offsets), independent, shared, strict=True):
        arranged[: len(unknown_block), start:stop], arranged[-shared_count:, start:stop] = unknown_block, shared_block

    solutions = compute_homogeneous_solutions(differencing, size) if uses_levels else np.empty((0, 0))
    remaining_differencing = differencing if uses_levels else np.empty(0)
    return Design(
        Regression(arranged, offsets, counts, shared_count - 1, remaining_differencing, solutions.T @ solutions),
        int(np.count_nonzero(~np.isnan(arranged[-1])) - counts.sum()),
        is_identified and counts.sum() == sum(map(len, unknowns)),
        row_count * (level_cost if uses_levels else difference_cost),
    )


def difference_columns(columns: Floats, differencing: Floats) -> Floats:
    """Difference along the last axis.

    Parameters
    ----------
    columns : ndarray of shape (..., rows)
        At least k rows.
    differencing : ndarray of shape (k,)
        The coefficients c of y_t − Σ c_i y_t-i.

    Returns
    -------
    ndarray of shape (..., rows - k)
    """
    lag_count, row_count = len(differencing), columns.shape[-1]
    differences = columns[..., lag_count:].copy()
    for index in np.flatnonzero(differencing):
        differences -= differencing[index] * columns[..., lag_count - 1 - index : row_count - 1 - index]
    return differences


def _arrange_differences(sequence: Floats, differencing: Floats, has_constant: bool) -> tuple[Floats, Floats]:
    """Return the differences of an indicator of each missing row, and of the columns with those rows filled."""
    missing_mask = np.isnan(sequence[-1])
    indicators = np.zeros((np.count_nonzero(missing_mask), len(missing_mask)))
    if len(indicators):
        rows, sequence = np.flatnonzero(missing_mask), sequence.copy()
        indicators[np.arange(len(rows)), rows] = 1
        sequence[:, rows] = sequence[:, _find_previous_observed(missing_mask)[rows]]
    differences = difference_columns(np.concatenate([indicators, sequence]), differencing)
    unknowns, shared = differences[: len(indicators)] + _DENORMAL_GUARD, differences[len(indicators) :]
    return unknowns, np.concatenate([np.ones((int(has_constant), shared.shape[1])), shared])


def _find_previous_observed(missing_mask: Bools) -> Ints:
    return np.maximum.accumulate(np.arange(len(missing_mask)) * ~missing_mask)


def _arrange_levels(sequence: Floats, differencing: Floats, has_constant: bool) -> tuple[Floats, Floats]:
    """Return the series that differencing removes, and the columns."""
    drift = np.ones((int(has_constant), sequence.shape[1]))
    for column in drift:
        apply_autoregression(column, differencing, 0)
    origin = sequence[:, :1] if len(differencing) else 0  # Differencing removes it, and the filter would lose digits.
    return compute_homogeneous_solutions(differencing, sequence.shape[1]), np.concatenate([drift, sequence - origin])


def _select_independent(unknowns: Floats, shared: Floats) -> Floats:
    """Drop unknowns that no observed value determines, such as the effect of a month that is always missing."""
    if not len(unknowns):
        return unknowns
    factor, pivots = qr(unknowns[:, ~np.isnan(shared[-1])].T, mode="r", pivoting=True, check_finite=False)
    rank = np.count_nonzero(abs(factor.diagonal()) > _RANK_TOLERANCE * max(abs(factor[0, 0]), 1))
    return np.asarray(unknowns[np.sort(pivots[:rank])])
