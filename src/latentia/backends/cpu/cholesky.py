"""Batched Cholesky factorization of covariance matrices."""

import math
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats
from latentia.jit.decorators import kernel
from latentia.jit.linking import link_kernel

_ROUNDING_ERROR = 4e-16  # Of a correlation, per variable.
_MIN_PIVOT_RATIO = 1e-10  # Of a conditional variance to the marginal one. Below it, the rank is in doubt.


class CholeskyFactors(NamedTuple):
    """The factorizations of K covariance matrices Σ that Gaussian densities need.

    Attributes
    ----------
    root, whitening, precision : ndarray of shape (K, D, D)
        Lower triangular L with L Lᵀ = Σ, its inverse L⁻¹, and Σ⁻¹.
    log_det : ndarray of shape (K,)
        Log determinant of Σ, or NaN if Σ is not positive definite.
    """

    root: Floats
    whitening: Floats
    precision: Floats
    log_det: Floats


def factorize_covariances(covariances: Floats) -> CholeskyFactors:
    """Factorize a stack of covariance matrices.

    Parameters
    ----------
    covariances : ndarray of shape (K, D, D)
        Only the lower triangles are read.

    Returns
    -------
    CholeskyFactors
        The factors. A matrix that is not positive definite gives NaN and no error.
    """
    root, whitening, precision = np.zeros((3, *covariances.shape))
    log_det = np.empty(len(covariances))
    _factorize_stack(covariances.copy(), root, whitening, precision, log_det)
    return CholeskyFactors(root, whitening, precision, log_det)


@kernel(refcount=False, nogil=False)
def _factorize_stack(covariances: Floats, root: Floats, whitening: Floats, precision: Floats, log_det: Floats) -> None:
    size = covariances.shape[1]
    for k in range(len(covariances)):
        lower, inverse, log_det[k] = root[k], whitening[k], 0
        for i in range(size):
            for j in range(i + 1):
                remainder = covariances[k, i, j]
                for m in range(j):
                    remainder -= lower[i, m] * lower[j, m]
                if j < i:
                    lower[i, j] = remainder / lower[j, j]
                else:
                    lower[i, i] = math.sqrt(remainder) if remainder > 1e-15 * covariances[k, i, i] else np.nan
            log_det[k] += 2 * math.log(lower[i, i])
            inverse[i, i] = 1 / lower[i, i]
            for m in range(i):
                for j in range(m + 1 if lower[i, m] else 0):
                    inverse[i, j] -= lower[i, m] * inverse[i, i] * inverse[m, j]
            for m in range(i + 1):
                for j in range(i + 1 if inverse[i, m] else 0):
                    precision[k, m, j] += inverse[i, m] * inverse[i, j]


factorize_stack = link_kernel(_factorize_stack)  # For other kernels. The three matrix outputs must be zero on entry.


@kernel(refcount=False, nogil=False)
def factorize_semidefinite(covariances: Floats, roots: Floats) -> int:
    """Compute upper triangular roots of the matrices that are well conditioned, or singular to rounding error.

    Parameters
    ----------
    covariances : ndarray of shape (K, D, D)
    roots : ndarray of shape (K, D, D)
        Output, whose lower triangles are not written. `roots[k, 0, 0]` is NaN for any other matrix, or an invalid one.

    Returns
    -------
    int
        Number of matrices that were not factorized.
    """
    size, failure_count = covariances.shape[1], 0
    for k in range(len(covariances)):
        is_valid, inverse = True, 0.0
        for i in range(size):
            for j in range(i, size):
                upper, lower = covariances[k, i, j], covariances[k, j, i]
                scale, remainder = math.sqrt(covariances[k, i, i]) * math.sqrt(covariances[k, j, j]), upper
                for m in range(i):
                    remainder -= roots[k, m, i] * roots[k, m, j]
                is_zero = abs(remainder) <= _ROUNDING_ERROR * size * scale
                is_valid &= abs(upper - lower) <= _ROUNDING_ERROR * size * scale
                if j == i:
                    is_valid &= is_zero or remainder > _MIN_PIVOT_RATIO * scale
                    roots[k, i, i] = 0.0 if is_zero else math.sqrt(remainder)
                    inverse = 0.0 if is_zero else 1 / roots[k, i, i]
                else:
                    is_valid &= is_zero or inverse > 0
                    roots[k, i, j] = remainder * inverse
        if not is_valid:
            roots[k, 0, 0], failure_count = np.nan, failure_count + 1
    return failure_count
