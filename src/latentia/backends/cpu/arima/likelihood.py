"""The exact likelihood of a regression with ARIMA errors, as generalized least squares.

A filter whitens the series and its regressors, and a QR decomposition reduces them to a small triangular factor.
Unknown values with a flat prior are further regressors, whose coefficients are integrated out. The filter is one of:

- Chandrasekhar recursions on the differenced series, in time linear in the state's dimension. Each missing value is
  an unknown (Gómez, Maravall and Peña, 1999).
- A covariance filter on the series itself, in quadratic time, which skips missing rows. The diffuse states are the
  unknowns. It is faster if many values are missing.
"""

import math
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.arima.moments import (
    compute_autocovariances,
    compute_impulse_response,
    compute_initial_covariance,
    multiply_polynomials,
)
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.linking import link_kernel

_STEADY_STATE_PARTIAL = 1e-8  # The gain changes by the square of a partial autocorrelation.
_STEADY_STATE_EXCESS = 1e-12  # Of the steady innovation variance over 1, if the moving average is invertible.
_MAX_PRODUCT = 1e100


class Regression(NamedTuple):
    """The data of a regression with ARIMA errors.

    Attributes
    ----------
    columns : ndarray of shape (unknowns + regressors + 1, rows)
        Each sequence's unknowns, then the regressors, then the series.
    sequence_offsets : ndarray of shape (sequences + 1,)
    unknown_counts : ndarray of shape (sequences,)
        Number of leading columns that each sequence uses. They must be linearly independent.
    regressor_count : int
    differencing : ndarray
        Coefficients of the differencing that has not been applied to `columns`.
    diffuse_covariance : ndarray of shape (states, states)
        A covariance of the initial state that spans exactly its diffuse directions. If it is empty, the columns are
        differenced and complete.
    """

    columns: Floats
    sequence_offsets: Ints
    unknown_counts: Ints
    regressor_count: int
    differencing: Floats
    diffuse_covariance: Floats


@inline_step
def _compute_dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@inline_step
def _add_multiple(target: Floats, factor: float, source: Floats) -> None:
    for i in range(len(source)):
        target[i] += factor * source[i]


@inline_step
def _shift_state(state: Floats, reversed_ar: Floats, factor: float, gain: Floats) -> None:
    """Multiply a state by the companion matrix, and add `factor` times `gain`."""
    size = len(reversed_ar)
    last = reversed_ar[0] * state[0]
    for i in range(size - 1):
        last += reversed_ar[i + 1] * state[i + 1]
        state[i] = state[i + 1] + factor * gain[i]
    state[size - 1] = last + factor * gain[size - 1]


@kernel(refcount=False)
def _whiten_differences(
    columns: Floats, indices: Ints, start: int, stop: int, reversed_ar: Floats, moments: Floats, scratch: Floats
) -> tuple[float, int]:
    """Whiten rows of the columns at `indices` in place, until `_whiten_steady_rows` applies.

    Return the log determinant of their covariance, and the first row that remains.
    """
    size, variance = len(reversed_ar), moments[0]
    gain, increment = scratch[-1], scratch[-2]
    for i in range(size):
        gain[i] = increment[i] = moments[i + 1]
    log_determinant, product, steady_row_count = 0.0, 1.0, 0
    precision = 1 / variance
    scale = math.sqrt(precision)
    for row in range(start, stop):
        for index in indices:
            state = scratch[index]
            innovation = columns[index, row] - state[0]
            columns[index, row] = innovation * scale
            _shift_state(state, reversed_ar, innovation * precision, gain)
        product *= variance
        if product > _MAX_PRODUCT:
            log_determinant, product = log_determinant + math.log(product), 1.0
        if steady_row_count <= size:
            partial, last = increment[0] * precision, reversed_ar[0] * increment[0]
            for i in range(size - 1):
                shifted = increment[i + 1]
                last += reversed_ar[i + 1] * shifted
                gain[i], increment[i] = gain[i] - partial * shifted, shifted - partial * gain[i]
            gain[size - 1], increment[size - 1] = gain[size - 1] - partial * last, last - partial * gain[size - 1]
            variance *= 1 - partial * partial
            precision = 1 / variance
            scale = math.sqrt(precision)
            steady_row_count = steady_row_count + 1 if abs(partial) < _STEADY_STATE_PARTIAL else 0
        elif abs(variance - 1) < _STEADY_STATE_EXCESS:
            return log_determinant + math.log(product), row + 1
    return log_determinant + math.log(product), stop


@kernel(refcount=False)
def _whiten_steady_rows(column: Floats, original: Floats, start: int, stop: int, ar: Floats, ma: Floats) -> None:
    """Continue the innovations of one column by the ARMA equation itself, which the steady filter equals."""
    for i in range(len(ar)):
        if ar[i]:
            _add_multiple(column[start:stop], -ar[i], original[start - 1 - i : stop - 1 - i])
    innovation = column[start - 1]
    for row in range(start, stop if len(ma) else start):
        total = column[row]
        for j in range(1, len(ma)):
            total -= ma[j] * column[row - 1 - j]
        column[row] = innovation = total - ma[0] * innovation


@kernel
def _whiten_levels(
    regression: Regression,
    columns: Floats,
    indices: Ints,
    sequence: int,
    ar: Floats,
    ma: Floats,
    reversed_ar: Floats,
    scratch: Floats,
) -> float:
    """Do as `_whiten_differences` for one sequence that is not differenced. Its missing rows become zero."""
    start, stop = regression.sequence_offsets[sequence], regression.sequence_offsets[sequence + 1]
    size, log_determinant = len(reversed_ar), 0.0
    weights = compute_impulse_response(multiply_polynomials(ar, regression.differencing, np.int64(1), -1.0), ma, size)
    covariance = compute_initial_covariance(ar, ma, regression.differencing, size)
    # A finite variance in the diffuse directions leaves the likelihood unchanged, and keeps the filter regular.
    for i in range(size):
        _add_multiple(covariance[i], 1.0, regression.diffuse_covariance[i])
    gain, last_row = scratch[-1], scratch[-2]
    for row in range(start, stop):
        is_observed = not math.isnan(columns[-1, row])
        scale = 1 / math.sqrt(covariance[0, 0]) if is_observed else 0.0
        log_determinant += math.log(covariance[0, 0]) if is_observed else 0.0
        for i in range(size):
            gain[i], last_row[i] = covariance[0, i] * scale, 0.0
        for i in range(size):
            if reversed_ar[i]:
                _add_multiple(last_row, reversed_ar[i], covariance[i])
        _shift_state(gain, reversed_ar, 0.0, weights)
        _shift_state(last_row, reversed_ar, 0.0, weights)
        for index in indices:
            columns[index, row] = (columns[index, row] - scratch[index, 0]) * scale if is_observed else 0.0
            _shift_state(scratch[index], reversed_ar, columns[index, row], gain)
        for i in range(size - 1):
            target, source, weight, loading = covariance[i], covariance[i + 1, 1:], weights[i], gain[i]
            for j in range(size - 1):
                target[j] = source[j] + weight * weights[j] - loading * gain[j]
        for i in range(size):
            value = last_row[i] + weights[i] * weights[-1] - gain[i] * gain[-1]
            covariance[i, -1] = covariance[-1, i] = value
    return log_determinant


@kernel(refcount=False)
def _orthogonalize_columns(columns: Floats, indices: Ints, count: int, start: int, stop: int, factor: Floats) -> float:
    """Run `count` steps of modified Gram-Schmidt, fill `factor` unless it is empty, and return the log determinant."""
    log_determinant = 0.0
    for i in range(count):
        pivot = columns[indices[i], start:stop]
        squared_norm = _compute_dot(pivot, pivot)
        log_determinant += math.log(squared_norm)
        if len(factor):
            factor[i, i] = math.sqrt(squared_norm)
        for j in range(i + 1, len(indices) if squared_norm else 0):
            column = columns[indices[j], start:stop]
            projection = _compute_dot(pivot, column) / squared_norm
            _add_multiple(column, -projection, pivot)
            if len(factor):
                factor[i, j] = projection * factor[i, i]
    return log_determinant


_call_whiten_differences, _call_whiten_steady_rows = link_kernel(_whiten_differences), link_kernel(_whiten_steady_rows)
_call_whiten_levels, orthogonalize_columns = link_kernel(_whiten_levels), link_kernel(_orthogonalize_columns)


def factorize_regression(regression: Regression, ar: Floats, ma: Floats) -> tuple[Floats, float]:
    """Reduce a regression with ARIMA errors of unit innovation variance to its sufficient statistics.

    Parameters
    ----------
    regression : Regression
        The data.
    ar, ma : ndarray
        Coefficients from lag 1, with any seasonal factors multiplied out.

    Returns
    -------
    factor : ndarray of shape (regressors + 1, regressors + 1)
        Upper triangular. The sum of squared innovations at coefficients b is the squared norm of ``factor @ [-b, 1]``.
    log_determinant : float
        The other term of -2 log-likelihood. It is NaN if `ar` is not stationary.
    """
    factor = np.zeros((regression.regressor_count + 1,) * 2)
    return factor, _fill_factor(regression, ar, ma, factor)


@kernel
def _fill_factor(regression: Regression, ar: Floats, ma: Floats, factor: Floats) -> float:
    """Implement `factorize_regression`, given a zeroed `factor`."""
    columns, offsets, differencing = regression.columns.copy(), regression.sequence_offsets, regression.differencing
    full_ar = multiply_polynomials(ar, differencing, np.int64(1), -1.0) if len(differencing) else ar
    size, shared_count = max(len(full_ar), len(ma) + 1), regression.regressor_count + 1
    reversed_ar = np.zeros(size)
    for i in range(len(full_ar)):
        reversed_ar[size - 1 - i] = full_ar[i]
    is_differenced = not len(regression.diffuse_covariance)
    moments = compute_autocovariances(ar, ma, size + 1)

    log_determinant, indices = 0.0, np.empty(len(columns), np.int64)
    for sequence, unknown_count in enumerate(regression.unknown_counts):
        start, stop, used = offsets[sequence], offsets[sequence + 1], indices[: unknown_count + shared_count]
        for i in range(len(used)):
            used[i] = i if i < unknown_count else len(columns) - len(used) + i
        scratch = np.zeros((len(columns) + 2, size))
        if is_differenced:
            term, row = _call_whiten_differences(columns, used, start, stop, reversed_ar, moments, scratch)
            log_determinant += term
            for index in used[: len(used) * (row < stop)]:
                _call_whiten_steady_rows(columns[index], regression.columns[index], row, stop, ar, ma)
        else:
            log_determinant += _call_whiten_levels(regression, columns, used, sequence, ar, ma, reversed_ar, scratch)
        log_determinant += orthogonalize_columns(columns, used, unknown_count, start, stop, factor[:0])
    shared = indices[regression.unknown_counts[-1] :][:shared_count]
    orthogonalize_columns(columns, shared, shared_count, offsets[0], offsets[-1], factor)
    return log_determinant


fill_factor = link_kernel(_fill_factor)  # For other kernels.
