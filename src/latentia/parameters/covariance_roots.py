"""Validation and square roots of covariance matrices that may be singular."""

from collections.abc import Callable

import numpy as np

from latentia.backends.cpu.cholesky import factorize_semidefinite
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Text

_NOT_SEMIDEFINITE = "is not positive semidefinite"


def compute_covariance_roots(covariances: Floats, describe_matrix: Callable[[int], Text]) -> Floats:
    """Factorize covariance matrices, or raise ModelError if one is not symmetric and positive semidefinite.

    Rank is determined from the correlations, so it does not depend on units. A singular matrix gets exact zeros.

    Parameters
    ----------
    covariances : ndarray of shape (K, D, D)
        Matrices to factorize.
    describe_matrix : callable
        Returns the name of the matrix at an index, for error messages.

    Returns
    -------
    ndarray of shape (K, D, D)
        Upper triangular U such that UᵀU is each covariance.
    """
    if covariances.size == 1 and covariances.item() >= 0:
        return np.sqrt(covariances)
    variances = covariances.diagonal(axis1=1, axis2=2)
    if np.count_nonzero(variances >= 0) < variances.size:
        _reject_matrices(~(variances >= 0), describe_matrix, f"has a negative variance, so it {_NOT_SEMIDEFINITE}")
    if np.count_nonzero(covariances) == np.count_nonzero(variances):
        return np.sqrt(covariances)

    roots = np.zeros(covariances.shape)
    if factorize_semidefinite(np.array(covariances, float, order="C"), roots):
        indices = np.flatnonzero(np.isnan(roots[:, 0, 0]))
        roots[indices] = _compute_validated_roots(covariances[indices], lambda i: describe_matrix(indices[i]))
    return roots


def _compute_validated_roots(covariances: Floats, describe_matrix: Callable[[int], Text]) -> Floats:
    """Factorize matrices that may be invalid, slightly asymmetric or ill-conditioned."""
    size, sd = covariances.shape[1], np.sqrt(covariances.diagonal(axis1=1, axis2=2))[:, None, :]
    scales = sd * sd.mT
    _reject_matrices(~(abs(covariances - covariances.mT) <= 1e-8 * scales), describe_matrix, "is not symmetric")
    _reject_matrices(abs(covariances) > (1 + 1e-8) * scales, describe_matrix, _NOT_SEMIDEFINITE)
    correlations = np.where(np.eye(size), 1, (covariances + covariances.mT) / (2 * scales + (scales == 0)))
    try:
        roots = np.linalg.cholesky(correlations, upper=True)
        is_ill_conditioned = (roots.diagonal(axis1=1, axis2=2) < 1e-5).any(axis=1)
    except np.linalg.LinAlgError:
        roots, is_ill_conditioned = np.empty(covariances.shape), np.ones(len(covariances), bool)
    if is_ill_conditioned.any():
        indices = np.flatnonzero(is_ill_conditioned)
        roots[indices] = _compute_spectral_roots(correlations[indices], lambda i: describe_matrix(indices[i]))
    return roots * sd


def _compute_spectral_roots(correlations: Floats, describe_matrix: Callable[[int], Text]) -> Floats:
    """Return triangular roots from eigendecompositions, with eigenvalues at rounding level set to zero."""
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    _reject_matrices(eigenvalues < -1e-8, describe_matrix, _NOT_SEMIDEFINITE)
    eigenvalues = np.where(eigenvalues > 4e-16 * correlations.shape[1] * eigenvalues[:, -1:], eigenvalues, 0)
    roots = np.linalg.qr((np.sqrt(eigenvalues)[:, None, :] * eigenvectors).mT[:, ::-1]).R
    roots[abs(roots) < 1e-15] = 0
    return roots * np.where(roots.diagonal(axis1=1, axis2=2) < 0, -1, 1)[:, :, None]


def _reject_matrices(is_invalid: Bools, describe_matrix: Callable[[int], Text], violation: str) -> None:
    if is_invalid.any():
        raise ModelError(t"{describe_matrix(int(np.argwhere(is_invalid)[0, 0]))} {violation}, as a covariance must be.")
