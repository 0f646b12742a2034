"""The stationary distribution π of a transition matrix A, and the M-step of a chain that starts in it."""

import numpy as np

from latentia.backends.cpu.transitions.stationary import maximize_stationary_likelihood, run_gth_elimination
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError

NOT_UNIQUE_MESSAGE = (
    t"The {'transitions':parameter} have no unique stationary distribution, because no state can be reached from all "
    t"the others. Give initial probabilities, or connect the states."
)


def compute_stationary_distribution(matrix: Floats) -> Floats:
    """Solve π A = π, or raise `ModelError` if the solution is not unique.

    Parameters
    ----------
    matrix : ndarray of shape (K, K)
        A.

    Returns
    -------
    ndarray of shape (K,)
    """
    probs, order = np.empty(len(matrix)), _find_elimination_order(matrix)
    run_gth_elimination(matrix.copy() if order is None else matrix[order][:, order].copy(), probs)
    return probs if order is None else probs[order]


def compute_stationary_from_logs(log_matrices: Floats) -> Floats:
    """Run the same elimination in logarithms, for probabilities that would underflow.

    Parameters
    ----------
    log_matrices : ndarray of shape (rows, K, K)
        Log transition matrices that all forbid the same transitions.

    Returns
    -------
    ndarray of shape (rows, K)
        Their stationary distributions.
    """
    state_count = log_matrices.shape[1]
    order = _find_elimination_order((log_matrices > -np.inf).all(axis=0).astype(float)) or list(range(state_count))
    logs = log_matrices[:, order][:, :, order]
    for k in range(state_count - 1, 0, -1):
        logs[:, :k, k] -= np.logaddexp.reduce(logs[:, k, :k], axis=1, keepdims=True)
        logs[:, :k, :k] = np.logaddexp(logs[:, :k, :k], logs[:, :k, k, None] + logs[:, None, k, :k])
    log_weights = np.zeros(logs.shape[:2])
    for k in range(1, state_count):
        log_weights[:, k] = np.logaddexp.reduce(log_weights[:, :k] + logs[:, :k, k], axis=1)
    weights: Floats = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))[:, order]


def estimate_stationary_matrix(matrix: Floats, free_mask: Bools, counts: Floats, initial_counts: Floats) -> Floats:
    """Maximize Σ counts · log A + Σ initial_counts · log π(A).

    Parameters
    ----------
    matrix, free_mask, counts : ndarray of shape (K, K)
        The starting value of A, the entries that may change, and the expected transition counts.
    initial_counts : ndarray of shape (K,)
        Expected number of sequences that start in each state.

    Returns
    -------
    ndarray of shape (K, K)
    """
    if (order := _find_elimination_order(matrix)) is not None:
        index = np.ix_(order, order)
        return estimate_stationary_matrix(matrix[index], free_mask[index], counts[index], initial_counts[order])[index]
    matrix = matrix.copy()
    workspace = np.empty((3, *matrix.shape)), np.empty((2, len(matrix)))
    maximize_stationary_likelihood(matrix, free_mask, counts, initial_counts, *workspace)
    return matrix


def differentiate_stationary_term(matrix: Floats, initial_counts: Floats) -> Floats:
    """Differentiate Σ initial_counts · log π(A) with respect to A, up to a constant in each row.

    The gradient is π hᵀ, where h solves the Poisson equation (I − A) h = initial_counts / π − Σ initial_counts.

    Parameters
    ----------
    matrix : ndarray of shape (K, K)
        A.
    initial_counts : ndarray of shape (K,)
        Expected number of sequences that start in each state.

    Returns
    -------
    ndarray of shape (K, K)
    """
    probs, laplacian = compute_stationary_distribution(matrix), np.diag(matrix.diagonal()) - matrix
    np.fill_diagonal(laplacian, -laplacian.sum(axis=1))  # 1 − A[i, i] would cancel in a persistent state.
    sources = initial_counts / (probs + (probs == 0)) - initial_counts.sum()
    indices = np.delete(np.arange(len(probs)), probs.argmax())  # h is zero at the most probable state.
    potentials = np.zeros(len(probs))
    potentials[indices] = np.linalg.solve(laplacian[np.ix_(indices, indices)], sources[indices])
    return np.outer(probs, potentials)


def _find_elimination_order(matrix: Floats) -> list[int] | None:
    """Return None if every state can reach state 0, and otherwise a transposition of states that makes it so."""
    if matrix.min() > 0:
        return None
    reachable_mask = (matrix > 0) | np.eye(len(matrix), dtype=bool)
    for _ in range(len(matrix).bit_length()):
        reachable_mask = reachable_mask.astype(np.float32) @ reachable_mask > 0
    recurrent_states = np.flatnonzero(reachable_mask.all(axis=0))
    if not len(recurrent_states):
        raise ModelError(NOT_UNIQUE_MESSAGE)
    root = int(recurrent_states[0])
    return [root, *range(1, root), 0, *range(root + 1, len(matrix))] if root else None
