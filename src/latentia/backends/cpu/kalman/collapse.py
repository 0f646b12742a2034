"""Reduction of many independent observations to one per state (Jungbacker and Koopman 2015)."""

import math

import numpy as np

from latentia.core.arrays import Floats
from latentia.jit.decorators import inline, kernel


@kernel
def collapse_rows(
    values: Floats,
    loadings: Floats,
    offsets: Floats,
    weights: Floats,
    roots: Floats,
    scores: Floats,
    remainders: Floats,
) -> None:
    """Replace each row y = offsets + loadingsᵀ x + noise by scores = root · x + N(0, I), which says as much about x.

    This is a QR decomposition of the weighted loadings of the observed cells, by modified Gram-Schmidt. It is as
    stable for least squares as Householder's, and is reused while the same cells are missing.

    Parameters
    ----------
    values : ndarray of shape (rows, d)
        Observations. NaN is missing.
    loadings : ndarray of shape (m, d)
    offsets, weights : ndarray of shape (d,)
        Each column's mean at x = 0, and the reciprocal of the standard deviation of its noise.
    roots : ndarray of shape (rows, m, m)
        Zeros, which receive the upper triangular factors.
    scores : ndarray of shape (rows, m)
        Output. It is NaN where a row of the root is zero.
    remainders : ndarray of shape (rows,)
        Output: the log density of the row minus that of its scores, which does not depend on x.
    """
    m, d = loadings.shape
    basis, residual, row_weights = np.empty((m, d)), np.empty(d), np.full(d, -1.0)
    log_weights, log_constant = np.log(weights / math.sqrt(2 * math.pi)), 0.0
    for row in range(len(values)):
        changed_count = 0
        for i in range(d):
            weight = 0.0 if math.isnan(values[row, i]) else weights[i]
            changed_count += weight != row_weights[i]
            row_weights[i], residual[i] = weight, (values[row, i] - offsets[i]) * weight if weight else 0.0
        if changed_count:
            log_constant = 0.0
            for i in range(d):
                log_constant += log_weights[i] if row_weights[i] else 0.0
        for j in range(m):
            if changed_count:
                for i in range(d):
                    basis[j, i] = loadings[j, i] * row_weights[i]
                for k in range(j):
                    roots[row, k, j] = _remove_projection(basis[j], basis[k])
                roots[row, j, j] = norm = math.sqrt(_compute_dot(basis[j], basis[j]))
                scale = 1 / norm if norm else 0.0
                for i in range(d):
                    basis[j, i] *= scale
                log_constant += math.log(2 * math.pi) / 2 if norm else 0.0
            else:
                for k in range(j + 1):
                    roots[row, k, j] = roots[row - 1, k, j]
            scores[row, j] = _remove_projection(residual, basis[j]) if roots[row, j, j] else np.nan
        remainders[row] = log_constant - _compute_dot(residual, residual) / 2


@inline
def _compute_dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@inline
def _remove_projection(vector: Floats, direction: Floats) -> float:
    """Subtract from `vector` its component along a unit `direction`, and return that component."""
    component = _compute_dot(vector, direction)
    for i in range(len(vector)):
        vector[i] -= component * direction[i]
    return component
