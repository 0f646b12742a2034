"""Tests of whether standardized one-step residuals are independent, normal and of constant variance."""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import chdtrc, fdtr

from latentia.core.arrays import Floats, Ints
from latentia.data.dataset import get_indices_in_sequence
from latentia.estimation.diagnostics import compute_autocorrelations

_MIN_ROW_COUNT = 12
_MIN_ROWS_PER_LAG = 5
_MIN_DEGREES_OF_FREEDOM = 3


class ResidualTest(NamedTuple):
    """The name of a test, its statistic, and the p-value under a correct model."""

    name: str
    statistic: float
    p_value: float


def run_residual_tests(
    residuals: Floats, sequence_offsets: Ints, lag_count: int = 10, coefficient_count: int = 0
) -> list[ResidualTest]:
    """Run the Ljung-Box test, the Jarque-Bera test, and an F test of the last third's variance against the first's.

    Parameters
    ----------
    residuals : ndarray of shape (rows,)
        One column's residuals in time order. NaN is skipped.
    sequence_offsets : ndarray of shape (sequences + 1,)
        First row of each sequence, followed by the row count.
    lag_count : int, default 10
        Number of autocorrelations, which is reduced to a fifth of the rows.
    coefficient_count : int, default 0
        Number of estimated coefficients of the dynamics, which the Ljung-Box test's degrees of freedom exclude.

    Returns
    -------
    list of ResidualTest
        Empty if there are too few residuals.
    """
    finite_mask = np.isfinite(residuals)
    values, row_count = residuals[finite_mask], int(np.count_nonzero(finite_mask))
    if row_count < _MIN_ROW_COUNT or not np.ptp(values):
        return []
    lag_count = max(min(lag_count, row_count // _MIN_ROWS_PER_LAG), coefficient_count + _MIN_DEGREES_OF_FREEDOM)
    correlations, pair_counts = compute_autocorrelations(residuals, sequence_offsets, np.arange(1, lag_count + 1))
    ljung_box = float((1 + 2 / row_count) * pair_counts @ correlations**2)

    scores = (values - values.mean()) / values.std()
    jarque_bera = float(row_count * (np.mean(scores**3) ** 2 / 6 + (np.mean(scores**4) - 3) ** 2 / 24))

    squares = values[np.argsort(get_indices_in_sequence(sequence_offsets)[finite_mask], kind="stable")] ** 2
    third = round(row_count / 3)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = float(squares[-third:].sum() / squares[:third].sum())
    lower_tail = float(fdtr(third, third, ratio))
    return [
        ResidualTest(
            f"Ljung-Box, {lag_count} lags", ljung_box, float(chdtrc(lag_count - coefficient_count, ljung_box))
        ),
        ResidualTest("Jarque-Bera", jarque_bera, float(chdtrc(2, jarque_bera))),
        ResidualTest("variance ratio", ratio, 2 * min(lower_tail, 1 - lower_tail)),
    ]
