"""Least squares on lags, for the starting values of an ARIMA fit."""

import numpy as np

from latentia.backends.cpu.arima.likelihood import orthogonalize_columns
from latentia.core.arrays import Floats
from latentia.jit.decorators import kernel
from latentia.jit.simd import disable_unrolling

_MIN_RELATIVE_PIVOT = 1e-8  # Of a regressor's residual norm to its norm. Below it, the coefficient is zero.


@kernel
def regress_on_lags(series: Floats, errors: Floats, ar_order: int, ma_order: int, stride: int) -> tuple[Floats, Floats]:
    """Regress a series on its own lags and on lagged errors, which are zero before the first row.

    Parameters
    ----------
    series, errors : ndarray of shape (rows,)
    ar_order, ma_order : int
        Number of lags of each.
    stride : int
        Rows between consecutive lags.

    Returns
    -------
    coefficients : ndarray of shape (ar_order + ma_order,)
    residuals : ndarray of shape (rows,)
    """
    disable_unrolling()
    size, row_count = ar_order + ma_order, len(series)
    lagged, indices = np.zeros((size + 1, row_count)), np.empty(size + 1, np.int64)
    for i in range(size + 1):
        source, lag = (errors, i - ar_order + 1) if ar_order <= i < size else (series, (i + 1) * (i < size))
        indices[i] = i
        for row in range(lag * stride, row_count):
            lagged[i, row] = source[row - lag * stride]
    first_row, factor = min(max(ar_order, ma_order) * stride, row_count // 2), np.zeros((size + 1, size + 1))
    orthogonalize_columns(lagged.copy(), indices, size, first_row, row_count, factor)
    coefficients, residuals = np.zeros(size), lagged[size]
    for i in range(size - 1, -1, -1):
        total, magnitude = factor[i, size], 0.0
        for j in range(size):
            total, magnitude = total - factor[i, j] * coefficients[j], magnitude + abs(factor[j, i])
        coefficients[i] = total / factor[i, i] if factor[i, i] > _MIN_RELATIVE_PIVOT * magnitude else 0.0
        for row in range(row_count):
            residuals[row] -= coefficients[i] * lagged[i, row]
    return coefficients, residuals
