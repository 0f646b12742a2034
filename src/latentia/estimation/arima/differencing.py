"""Tests for the number of ordinary and seasonal differences that make a series stationary."""

import math
from collections.abc import Sequence

import numpy as np

from latentia.core.arrays import Floats

_KPSS_CRITICAL_VALUE = 0.463  # At the 5% level, for stationarity around a constant.
_MIN_SEASONAL_STRENGTH = 0.64
_MAX_DIFFERENCES = 2
_ROUNDING_ERROR = 1e-13


def choose_differences(sequences: Sequence[Floats], period: int, seasonal_count: int | None) -> tuple[int, int]:
    """Choose the seasonal differencing by the strength of the season, and then the ordinary one by KPSS tests.

    Parameters
    ----------
    sequences : sequence of ndarray of shape (rows,)
        The series, in which NaN is missing. With several, each test uses the median of their statistics.
    period : int
        Seasonal period, or 1 for none.
    seasonal_count : int or None
        Number of seasonal differences, if it is given.

    Returns
    -------
    ordinary_count, seasonal_count : int
        Up to 2 and up to 1.
    """
    if seasonal_count is None:
        strength = np.median([compute_seasonal_strength(y, period) for y in sequences])
        seasonal_count = int(strength > _MIN_SEASONAL_STRENGTH)
    for _ in range(seasonal_count):
        sequences = [y[period:] - y[:-period] for y in sequences]
    for count in range(_MAX_DIFFERENCES):
        if np.median([compute_kpss_statistic(y) for y in sequences]) < _KPSS_CRITICAL_VALUE:
            return count, seasonal_count
        sequences = [np.diff(y) for y in sequences]
    return _MAX_DIFFERENCES, seasonal_count


def compute_kpss_statistic(series: Floats) -> float:
    """Compute the KPSS statistic of level stationarity, with a Bartlett window of 3√n / 13 lags.

    Parameters
    ----------
    series : ndarray of shape (rows,)
        Missing values are skipped.

    Returns
    -------
    float
        Large under a unit root, and 0 for a constant series.
    """
    values = series[~np.isnan(series)]
    if len(values) < 3 or np.ptp(values) <= _ROUNDING_ERROR * abs(values).max():
        return 0.0
    errors, lag_count = (values - values.mean()) / np.ptp(values), int(3 * math.sqrt(len(values)) / 13)
    products = [2 * (1 - lag / (lag_count + 1)) * (errors[lag:] @ errors[:-lag]) for lag in range(1, lag_count + 1)]
    return float((errors.cumsum() ** 2).sum() / (len(values) * (errors @ errors + sum(products))))


def compute_seasonal_strength(series: Floats, period: int) -> float:
    """Compute the fraction of a detrended series' variance that its seasonal means explain.

    Parameters
    ----------
    series : ndarray of shape (rows,)
        NaN is missing.
    period : int
        Seasonal period.

    Returns
    -------
    float
        From 0 to 1. It is 0 if there are too few cycles to measure it.
    """
    rows = np.flatnonzero(~np.isnan(series))
    if period < 2 or len(rows) <= 2 * period or not np.ptp(series[rows]):
        return 0.0
    filled = np.interp(np.arange(len(series)), rows, (series[rows] - series[rows[0]]) / np.ptp(series[rows]))
    window = np.ones(period) if period % 2 else np.convolve(np.ones(period), [0.5, 0.5])
    trend, margin = np.convolve(filled, window / period, "valid"), len(window) // 2
    rows = rows[(rows >= margin) & (rows < len(series) - margin)]
    detrended, phases = filled[rows] - trend[rows - margin], rows % period
    counts = np.bincount(phases)
    if len(rows) <= np.count_nonzero(counts) or detrended.std() <= _ROUNDING_ERROR:
        return 0.0
    remainder = detrended - (np.bincount(phases, detrended) / np.maximum(counts, 1))[phases]
    return float(1 - remainder.var() / detrended.var())
