"""Starting values for the polynomials of an ARIMA model, as partial autocorrelations.

The likelihood has several maxima where autoregressive and moving-average roots nearly cancel, which fits a narrow peak
or trough of the spectrum, and where a moving average has a unit root. The starts cover both kinds.
"""

from itertools import pairwise

import numpy as np

from latentia.backends.cpu.arima.lag_regression import regress_on_lags
from latentia.core.arrays import Floats, Ints
from latentia.parameters.lag_polynomials import MAX_PARTIAL, compute_coefficients, compute_partials

_STARTS_PER_COEFFICIENT = 3
_MAX_START_PARTIAL = 0.98
_MAX_START_ANGLE = 1.4
_FACTOR_RADII = 0.97, 0.94  # Of the inverse roots of a common factor, in the AR and the MA polynomial.


def count_starts(orders: Ints) -> int:
    """Choose the number of starts.

    Parameters
    ----------
    orders : ndarray of shape (4,)
        Orders of the AR, MA, seasonal AR and seasonal MA polynomials.

    Returns
    -------
    int
        1 for white noise or a single autoregression.
    """
    p, q, seasonal_p, seasonal_q = orders.tolist()
    count = 1 + bool(q or seasonal_q) + 2 * bool(p and seasonal_p)
    for ar_order, ma_order in (p, q), (seasonal_p, seasonal_q):
        count += ma_order + _STARTS_PER_COEFFICIENT * (ar_order + ma_order) * (ma_order > 0 and ar_order + ma_order > 1)
    return count


def estimate_start(series: Floats, orders: Ints, period: int) -> Floats:
    """Estimate the polynomials by the two regressions of Hannan and Rissanen, each pair on its own lags.

    Parameters
    ----------
    series : ndarray of shape (rows,)
        A stationary series of mean zero, without missing values.
    orders : ndarray of shape (4,)
        Orders of the AR, MA, seasonal AR and seasonal MA polynomials.
    period : int
        Seasonal period.

    Returns
    -------
    ndarray of shape (coefficients,)
        Arcsines of partial autocorrelations.
    """
    p, q, seasonal_p, seasonal_q = orders.tolist()
    partials = []
    for ar_order, ma_order, stride in (p, q, 1), (seasonal_p, seasonal_q, period):
        if ar_order + ma_order:
            errors = (
                regress_on_lags(series, series, max(2 * ma_order, ar_order + 1), 0, stride)[1] if ma_order else series
            )
            coefficients, series = regress_on_lags(series, errors, ar_order, ma_order, stride)
            partials += [coefficients[:ar_order], -coefficients[ar_order:]]
    return np.arcsin(np.concatenate([np.empty(0), *(compute_partials(each, _MAX_START_PARTIAL) for each in partials)]))


def draw_starts(estimate: Floats, offsets: Ints, count: int, rng: np.random.Generator) -> Floats:
    """Draw starts. After `estimate` and white noise, every second one has a common factor near the unit circle.

    Parameters
    ----------
    estimate : ndarray of shape (coefficients,)
        The result of `estimate_start`.
    offsets : ndarray of shape (5,)
        Positions of the AR, MA, seasonal AR and seasonal MA polynomials in a start.
    count : int
        Number of starts.
    rng : numpy.random.Generator
        Source of randomness.

    Returns
    -------
    ndarray of shape (count, coefficients)
        Arcsines of partial autocorrelations.
    """
    starts = np.zeros((count, len(estimate)))
    starts[0] = estimate
    if count <= 2:
        return starts
    strata = rng.permuted(np.tile(np.arange(count - 2), (len(estimate), 1)), axis=1).T
    starts[2:] = _MAX_START_ANGLE * (2 * (strata + rng.random(strata.shape)) / (count - 2) - 1)
    for ar_start, ma_start, stop in offsets[:3], offsets[2:]:
        if not (common_order := min(ma_start - ar_start, stop - ma_start)):
            continue
        factored = starts[2::2]
        for index, start in enumerate(factored):
            if index < 2:
                factor = np.array([1.0, 1 - 2 * index])
            elif common_order > 1:
                factor = np.array([1, -2 * np.cos(np.pi * (index - 2 + rng.random()) / (len(factored) - 2)), 1])
            else:
                break
            for block, radius in zip((slice(ar_start, ma_start), slice(ma_start, stop)), _FACTOR_RADII, strict=True):
                remainder = compute_coefficients(np.sin(estimate[block][: 1 - len(factor)]))
                product = np.convolve(np.append(1, -remainder), factor * radius ** np.arange(len(factor)))
                start[block] = np.arcsin(compute_partials(-product[1:]))
    return starts


def shrink_roots(point: Floats, offsets: Ints, radius: float) -> Floats:
    """Multiply the inverse roots of every polynomial by a number.

    Parameters
    ----------
    point : ndarray of shape (coefficients,)
        Arcsines of partial autocorrelations.
    offsets : ndarray of shape (5,)
        Positions of the polynomials.
    radius : float
        The multiplier, below 1.

    Returns
    -------
    ndarray of shape (coefficients,)
    """
    polynomials = (compute_coefficients(MAX_PARTIAL * np.sin(point[start:stop])) for start, stop in pairwise(offsets))
    shrunk = [compute_partials(each * radius ** np.arange(1, len(each) + 1)) for each in polynomials]
    return np.arcsin(np.concatenate(shrunk))
