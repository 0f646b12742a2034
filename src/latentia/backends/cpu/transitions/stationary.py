"""The stationary distribution π of a transition matrix A, in which every state can reach state 0."""

import math

from latentia.backends.cpu.simplex import MIN_PROBABILITY
from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import inline, kernel

_MAX_ITERATIONS = 200
_MIN_SHRINK_FACTOR = 0.01  # Of a probability in one iteration.
_MIN_STEP_LENGTH = 1e-9


@kernel
def run_gth_elimination(factors: Floats, probs: Floats) -> None:
    """Solve π A = π by Grassmann-Taksar-Heyman elimination, which never subtracts and so keeps tiny entries accurate.

    Parameters
    ----------
    factors : ndarray of shape (K, K)
        A. Overwritten with each state's censored transitions to and from the states before it, and on the diagonal
        the sum of the outgoing ones.
    probs : ndarray of shape (K,)
        Receives π.
    """
    for k in range(len(factors) - 1, 0, -1):
        factors[k, k] = 0
        for j in range(k):
            factors[k, k] += factors[k, j]
        for i in range(k):
            for j in range(k):
                factors[i, j] += factors[i, k] * (factors[k, j] / factors[k, k] if factors[k, j] else 0)
    probs[0] = 1
    for k in range(1, len(factors)):
        inflow = 0.0
        for i in range(k):
            inflow += probs[i] * factors[i, k]
        for i in range(k):
            probs[i] *= factors[k, k] / (inflow + factors[k, k])
        probs[k] = inflow / (inflow + factors[k, k])


@inline
def _compute_objective(matrix: Floats, counts: Floats, initial_counts: Floats, factors: Floats, probs: Floats) -> float:
    total = 0.0
    for i in range(len(factors)):
        for j in range(len(factors)):
            factors[i, j] = matrix[i, j]
            total += counts[i, j] * math.log(factors[i, j]) if factors[i, j] > 0 else 0
    run_gth_elimination(factors, probs)
    for i in range(len(factors)):
        total += initial_counts[i] * math.log(probs[i]) if probs[i] > 0 else 0
    return total


@inline
def _solve_poisson_equation(
    factors: Floats, probs: Floats, initial_counts: Floats, sequence_count: float, potential: Floats
) -> None:
    """Solve (I − A) h = initial_counts / π − sequence_count. Σ initial_counts · log π then has gradient π_i h_j."""
    for k in range(len(factors)):
        potential[k] = (initial_counts[k] / probs[k] if probs[k] > 0 else 0) - sequence_count
    for k in range(len(factors) - 1, 0, -1):
        for i in range(k):
            potential[i] += factors[i, k] * potential[k] / factors[k, k]
    potential[0] = 0
    for k in range(1, len(factors)):
        for j in range(k):
            potential[k] += factors[k, j] * potential[j]
        potential[k] /= factors[k, k]


@kernel
def maximize_stationary_likelihood(
    matrix: Floats, free_mask: Bools, counts: Floats, initial_counts: Floats, matrices: Floats, vectors: Floats
) -> None:
    """Maximize Σ counts · log A + Σ initial_counts · log π(A) by multiplicative gradient steps with backtracking.

    Parameters
    ----------
    matrix, free_mask, counts : ndarray of shape (K, K)
        A, which is updated in place; the entries that may change; and the expected transition counts.
    initial_counts : ndarray of shape (K,)
        Expected number of sequences that start in each state.
    matrices, vectors : ndarray of shapes (3, K, K) and (2, K)
        Workspace.
    """
    factors, step, trial, probs, potential = matrices[0], matrices[1], matrices[2], vectors[0], vectors[1]
    state_count, sequence_count = len(matrix), 0.0
    value = _compute_objective(matrix, counts, initial_counts, factors, probs)
    for i in range(state_count):
        sequence_count += initial_counts[i]
    for _ in range(_MAX_ITERATIONS):
        _solve_poisson_equation(factors, probs, initial_counts, sequence_count, potential)
        for i in range(state_count):
            # Scale each entry by the excess of its gradient over the row's mean gradient.
            free_mass = gradient_sum = total = 0.0
            weight = sequence_count * probs[i] + 1e-300
            for j in range(state_count):
                step[i, j] = counts[i, j] + matrix[i, j] * probs[i] * (potential[j] - potential[i])
                if free_mask[i, j]:
                    free_mass += matrix[i, j]
                    gradient_sum += step[i, j]
                    weight += counts[i, j]
            for j in range(state_count):
                proposal = matrix[i, j] + (free_mass * step[i, j] - gradient_sum * matrix[i, j]) / weight
                step[i, j] = max(proposal, _MIN_SHRINK_FACTOR * matrix[i, j], MIN_PROBABILITY) if free_mask[i, j] else 0
                total += step[i, j]
            for j in range(state_count):
                step[i, j] = step[i, j] * free_mass / total - matrix[i, j] if free_mask[i, j] else 0
        length, gain = 1.0, -1.0
        while not gain >= 0:
            if length < _MIN_STEP_LENGTH:
                return
            for i in range(state_count):
                for j in range(state_count):
                    trial[i, j] = matrix[i, j] + length * step[i, j]
            gain = _compute_objective(trial, counts, initial_counts, factors, probs) - value
            length /= 2
        for i in range(state_count):
            for j in range(state_count):
                matrix[i, j] = trial[i, j]
        value += gain
        if gain <= 1e-13 * abs(value):
            return
