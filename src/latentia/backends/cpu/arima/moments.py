"""Polynomials and second moments of an ARIMA process with unit innovation variance.

`ar` and `ma` hold the coefficients of w_t = Σ ar_i w_t-i + ε_t + Σ ma_j ε_t-j from lag 1. `differencing` holds those of
y_t = Σ differencing_i y_t-i + w_t. The state at row t is y_t and its forecasts for the following rows (Akaike, 1974).
"""

import numpy as np

from latentia.backends.cpu.arima.partials import convert_to_partials, raise_order
from latentia.core.arrays import Floats
from latentia.jit.decorators import kernel

_MAX_PARTIAL = 1 - 1e-15
MAX_VARIANCE_RATIO = 1e10  # Of an autoregression to its innovations. Filters lose as many digits as this has.


@kernel
def multiply_polynomials(first: Floats, second: Floats, period: int | np.int64, sign: float) -> Floats:
    """Expand (1 + sign · Σ first_i Bⁱ)(1 + sign · Σ second_j B^(j · period)).

    Parameters
    ----------
    first, second : ndarray
        Coefficients from lag 1.
    period : int
        Lag between the coefficients of `second`.
    sign : float
        -1 for autoregressions and 1 for moving averages.

    Returns
    -------
    ndarray
        Coefficients of the product, in the same convention.
    """
    product = np.zeros(len(first) + period * len(second))
    for i in range(len(first)):
        product[i] = first[i]
    for j in range(len(second)):
        if second[j]:
            index = period * (j + 1) - 1
            product[index] += second[j]
            for i in range(len(first)):
                product[index + 1 + i] += sign * first[i] * second[j]
    return product


@kernel(refcount=False)
def apply_autoregression(values: Floats, ar: Floats, start: int | np.int64) -> None:
    """Add Σ ar_i values_t-i to each entry in turn, with zeros before the first entry.

    Parameters
    ----------
    values : ndarray
        Modified in place.
    ar : ndarray
        Coefficients from lag 1.
    start : int
        First entry to modify.
    """
    for t in range(start, len(values)):
        total = 0.0
        for i in range(min(t, len(ar))):
            total += ar[i] * values[t - 1 - i]
        values[t] += total


@kernel
def compute_impulse_response(ar: Floats, ma: Floats, count: int) -> Floats:
    """Compute the weights ψ of the moving-average representation.

    Parameters
    ----------
    ar, ma : ndarray
        Coefficients from lag 1.
    count : int
        Number of weights, at least ``len(ma) + 1``.

    Returns
    -------
    ndarray of shape (count,)
        Weights from lag 0.
    """
    weights = np.zeros(count)
    weights[0] = 1.0
    for j in range(len(ma)):
        weights[j + 1] = ma[j]
    apply_autoregression(weights, ar, np.int64(1))
    return weights


@kernel
def compute_autocovariances(ar: Floats, ma: Floats, count: int) -> Floats:
    """Compute the autocovariances of a stationary ARMA process, in time quadratic in its order.

    Parameters
    ----------
    ar, ma : ndarray
        Coefficients from lag 1.
    count : int
        Number of lags, at least ``len(ar)``.

    Returns
    -------
    ndarray of shape (count,)
        Autocovariances from lag 0. They are NaN if `ar` is not stationary, or exceeds `MAX_VARIANCE_RATIO`.
    """
    # Those of the autoregression follow from the Yule-Walker equation of each order.
    partials, ar_covariances = ar.copy(), np.zeros(count + len(ma) + 1)
    ar_covariances[0] = 1.0 if convert_to_partials(partials, _MAX_PARTIAL) else np.nan
    for partial in partials:
        ar_covariances[0] /= (1 - partial) * (1 + partial)
    if ar_covariances[0] > MAX_VARIANCE_RATIO:
        ar_covariances[0] = np.nan
    for order in range(len(ar)):
        raise_order(partials, order)
        for i in range(order + 1):
            ar_covariances[order + 1] += partials[i] * ar_covariances[order - i]
    apply_autoregression(ar_covariances, ar, len(ar) + 1)

    covariances = np.zeros(count)
    for lag in range(len(ma) + 1):
        weight = ma[lag - 1] if lag else 1.0
        for j in range(len(ma) - lag):
            weight += ma[j] * ma[j + lag]
        if weight:
            weight = weight if lag else weight / 2
            for k in range(count):
                covariances[k] += weight * (ar_covariances[k + lag] + ar_covariances[abs(k - lag)])
    return covariances


@kernel
def compute_initial_covariance(ar: Floats, ma: Floats, differencing: Floats, state_count: int) -> Floats:
    """Compute the covariance of the initial state, given its first ``len(differencing)`` entries, which are diffuse.

    Parameters
    ----------
    ar, ma, differencing : ndarray
        Coefficients from lag 1.
    state_count : int
        Dimension of the state.

    Returns
    -------
    ndarray of shape (state_count, state_count)
        The rows and columns of the diffuse entries are zero.
    """
    autocovariances = compute_autocovariances(ar, ma, state_count)
    weights, covariance = compute_impulse_response(ar, ma, state_count), np.zeros((state_count, state_count))
    for lag in range(state_count):
        value = autocovariances[lag]
        for i in range(state_count - lag):
            if i >= len(differencing):
                covariance[i, i + lag] = covariance[i + lag, i] = value
            value -= weights[i] * weights[i + lag]
    for _ in range(2):  # Undo the differencing along the rows, and then along the columns.
        for i in range(len(differencing), state_count):
            apply_autoregression(covariance[i], differencing, len(differencing))
        for i in range(state_count):
            for j in range(i):
                covariance[i, j], covariance[j, i] = covariance[j, i], covariance[i, j]
    return covariance
