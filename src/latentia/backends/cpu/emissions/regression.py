"""The M-step of linear Gaussian emissions. Scatters and covariances have shape (K, D, D), or (K, D, 1) if diagonal."""

import numpy as np

from latentia.backends.cpu.cholesky import factorize_stack
from latentia.core.arrays import Floats
from latentia.jit.decorators import kernel
from latentia.jit.simd import disable_unrolling

_MAX_INFLATION = 1e6  # Above this variance inflation factor, regressors are too collinear for a Cholesky factor.
_MIN_WEIGHT = 1e-12  # A state with less is empty.


@kernel
def solve_regular_regression(weight: Floats, mean: Floats, cross: Floats, change: Floats, scatter: Floats) -> bool:
    """Regress z on (x, 1) by ordinary least squares, if the regressors have full rank in every state.

    Parameters
    ----------
    weight, mean : ndarray of shapes (K,) and (K, p + D)
        Total weight and mean of (x, z).
    cross : ndarray of shape (K, p + D, at least p)
        Its first p columns are the scatter of (x, z) with x.
    change : ndarray of shape (K, D, p + 1)
        Receives the coefficients.
    scatter : ndarray
        Scatter of z on entry, and of the residuals on return.

    Returns
    -------
    bool
        False if a regressor is constant or collinear with others. The outputs are then incomplete.
    """
    disable_unrolling()
    state_count, column_count, p = change.shape[0], change.shape[1], change.shape[2] - 1
    matrices, log_det = np.zeros((4, state_count, p, p)), np.empty(state_count)
    whitened, whitening = np.empty((column_count, p)), matrices[2]
    for k in range(state_count):
        for i in range(p):
            for j in range(p):
                matrices[0, k, i, j] = cross[k, i, j]
    factorize_stack(matrices[0], matrices[1], whitening, matrices[3], log_det)
    for k in range(state_count):
        for i in range(p):
            # A regressor whose variance is below the rounding error of its mean counts as constant.
            is_varying = cross[k, i, i] > 1e-28 * weight[k] * mean[k, i] * mean[k, i]
            if not (is_varying and cross[k, i, i] * matrices[3, k, i, i] < _MAX_INFLATION):
                return False
        for d in range(column_count):
            for i in range(p):
                whitened[d, i] = change[k, d, i] = 0
                for j in range(i + 1):
                    whitened[d, i] += whitening[k, i, j] * cross[k, p + d, j]
                for j in range(i + 1):
                    change[k, d, j] += whitened[d, i] * whitening[k, i, j]
            change[k, d, p] = mean[k, p + d]
            for i in range(p):
                change[k, d, p] -= change[k, d, i] * mean[k, i]
        for d in range(column_count):
            for index in range(scatter.shape[2]):
                e, explained = d if scatter.shape[2] == 1 else index, 0.0
                for i in range(p):
                    explained += whitened[d, i] * whitened[e, i]
                # A margin for rounding error keeps the scatter of a perfect fit non-negative.
                scatter[k, d, index] = scatter[k, d, index] * (1 + 1e-14 * (d == e)) - explained
    return True


@kernel(refcount=False, nogil=False)
def estimate_covariances(
    weight: Floats,
    prior_weight: float,
    prior_scatter: Floats,
    is_tied: bool,
    keeps_empty: bool,
    current: Floats,
    scatter: Floats,
) -> None:
    """Compute the posterior mode (β + scatter) / (α + weight) of each state's covariance.

    Parameters
    ----------
    weight : ndarray of shape (K,)
        Effective row count of each state.
    prior_weight, prior_scatter : float, ndarray
        The inverse Wishart prior's α, and its β with the shape of one state's scatter.
    is_tied, keeps_empty : bool
        Whether the states share one covariance, and whether a state without weight keeps its current one.
    current, scatter : ndarray
        The current covariances, and the residual scatters, which the estimates replace.
    """
    disable_unrolling()
    for k in range(len(weight)):
        total_weight = weight[k]
        for other in range(1, len(weight) if is_tied and not k else 0):
            total_weight += weight[other]
        for d in range(scatter.shape[1]):
            for e in range(scatter.shape[2]):
                total = scatter[k, d, e]
                for other in range(1, len(weight) if is_tied and not k else 0):
                    total += scatter[other, d, e]
                if is_tied and k:
                    scatter[k, d, e] = scatter[0, d, e]
                elif keeps_empty and total_weight < _MIN_WEIGHT:
                    scatter[k, d, e] = current[k, d, e]
                else:
                    scatter[k, d, e] = (prior_scatter[d, e] + total) / (prior_weight + total_weight)
