"""The locally optimal proposal p(x_t | x_t-1, y_t) for Gaussian noise and an affine observation function.

With m = dynamics(x_t-1) and the innovation e = y_t − observation(m), the proposal is N(m + K e, P) and the
incremental weight is N(e; 0, S). The gain K and the covariances P and S are the same for every particle.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Bools, Floats


class ProposalFactors(NamedTuple):
    """Stacks of matrices, with one entry per row. Square roots are upper triangular."""

    whitening: Floats  # (rows, d, d): the inverse square root of S, with zero columns for missing cells.
    log_normalizer: Floats  # (rows,): log N(0; 0, S) over the observed cells, or -inf if S is singular.
    gain: Floats  # (rows, n, d)
    covariance_root: Floats  # (rows, n, n): the square root of P.


def compute_proposal_factors(
    observation_matrix: Floats, state_root: Floats, observation_root: Floats, observed_mask: Bools
) -> ProposalFactors:
    """Condition the state noise on each row's observed cells, by one QR decomposition of their joint factor.

    Parameters
    ----------
    observation_matrix : ndarray of shape (rows or 1, d, n)
        Jacobian of the observation function.
    state_root : ndarray of shape (rows or 1, n, n)
        Square root of the state noise covariance, which may be singular.
    observation_root : ndarray of shape (rows or 1, d, d)
        Square root of the observation noise covariance, which may be singular.
    observed_mask : ndarray of bool, shape (rows or 1, d)
        False for missing cells.

    Returns
    -------
    ProposalFactors
        One entry per row, or a single entry if every argument has one.
    """
    row_count = max(map(len, (observation_matrix, state_root, observation_root, observed_mask)))
    if row_count == 1:
        arrays = observation_matrix, state_root, observation_root, observed_mask
        return _factor_single_row(*((array.tobytes(), array.dtype.str, array.shape) for array in arrays))
    if len(observation_matrix) == len(state_root) == len(observation_root) == 1:
        # Only the pattern of missing cells varies, so each distinct pattern is factored once.
        keys = np.ascontiguousarray(observed_mask).view(f"V{observed_mask.shape[1]}").ravel()
        _, first_rows, pattern_indices = np.unique(keys, return_index=True, return_inverse=True)
        factors = _factor_rows(observation_matrix, state_root, observation_root, observed_mask[first_rows])
        return ProposalFactors(*(stack[pattern_indices] for stack in factors))
    return _factor_rows(observation_matrix, state_root, observation_root, observed_mask)


@lru_cache(16)
def _factor_single_row(*arrays: tuple[bytes, str, tuple[int, ...]]) -> ProposalFactors:
    """Cache by value, because a stream of a time-invariant model needs the same factors on every update."""
    return _factor_rows(*(np.frombuffer(buffer, dtype).reshape(shape) for buffer, dtype, shape in arrays))


def _factor_rows(
    observation_matrix: Floats, state_root: Floats, observation_root: Floats, observed_mask: Bools
) -> ProposalFactors:
    row_count = max(map(len, (observation_matrix, state_root, observation_root, observed_mask)))
    d, n = observation_matrix.shape[1:]
    column_mask = observed_mask[:, None]
    joint = np.zeros((row_count, n + 2 * d, d + n))
    joint[:, :n, :d], joint[:, :n, d:] = np.where(column_mask, state_root @ observation_matrix.mT, 0), state_root
    joint[:, n : n + d, :d] = observation_root * column_mask
    joint[:, n + d :, :d] = np.eye(d) * ~column_mask  # A missing cell is an independent standard normal.
    triangle = np.linalg.qr(joint, mode="r")
    whitening, log_normalizer = invert_roots(triangle[:, :d, :d], observed_mask)
    return ProposalFactors(whitening, log_normalizer, (whitening @ triangle[:, :d, d:]).mT, triangle[:, d:, d:])


def invert_roots(roots: Floats, observed_mask: Bools | None = None) -> tuple[Floats, Floats]:
    """Compute the whitening matrices and log normalizing constants of Gaussian densities.

    Parameters
    ----------
    roots : ndarray of shape (rows, d, d)
        Upper triangular covariance square roots, in which a missing cell is an independent standard normal.
    observed_mask : ndarray of bool, shape (rows or 1, d), optional
        False for missing cells. By default none is missing.

    Returns
    -------
    whitening : ndarray of shape (rows, d, d)
        Inverses, with zero columns for missing cells. All zero where the covariance is singular.
    log_normalizer : ndarray of shape (rows,)
        Log density of the observed cells at the mean, or -inf where the covariance is singular.
    """
    pivots = abs(roots.diagonal(axis1=1, axis2=2))
    is_regular = (pivots > 1e-12 * np.linalg.norm(roots, axis=1)).all(axis=1)
    included = is_regular[:, None] & (True if observed_mask is None else observed_mask)
    inverses = np.linalg.inv(np.where(is_regular[:, None, None], roots, np.eye(roots.shape[1]))) * included[:, None]
    log_scales = np.log(np.sqrt(2 * np.pi) * pivots, out=np.zeros(pivots.shape), where=included)
    return inverses, np.where(is_regular, -log_scales.sum(axis=1), -np.inf)
