"""The forward recursion on unpacked rows, for streams and for forecasts of the state."""

import math

import numpy as np

from latentia.backends.semirings import MIN_LINEAR_SUM
from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import kernel

SUCCESS, NEEDS_LOG_MATRICES = -1, -2


@kernel
def run_online_filter(
    log_probs: Floats, is_first: bool, matrices: Floats, log_matrices: Floats, log_densities: Floats, out: Floats
) -> int:
    """Filter consecutive rows of one sequence.

    Parameters
    ----------
    log_probs : ndarray of shape (K,)
        Log filtered probabilities of the row before or, if `is_first`, the log initial probabilities.
    is_first : bool
        Whether the first row starts the sequence.
    matrices, log_matrices : ndarray of shape (K, K, rows or 1)
        Transition probabilities into each row, and their logarithms. `log_matrices` may be empty.
    log_densities : ndarray of shape (K, at least rows)
        Emission log densities.
    out : ndarray of shape (rows, 3 K + 1)
        Receives the filtered, predicted and log filtered probabilities, then log p(y_t | earlier rows).

    Returns
    -------
    int
        SUCCESS; NEEDS_LOG_MATRICES if a probability underflows and `log_matrices` is empty; or the index of the first
        row whose log density is not finite.
    """
    state_count = len(log_probs)
    predicted_offset, log_offset, density_column = state_count, 2 * state_count, 3 * state_count
    previous = np.empty((2, state_count))  # Probabilities and their logarithms, in one allocation.
    for i in range(state_count):
        previous[0, i], previous[1, i] = math.exp(log_probs[i]), log_probs[i]
    for t in range(len(out)):
        matrix_index, max_log_joint, is_valid = min(t, matrices.shape[2] - 1), -np.inf, True
        for j in range(state_count):
            predicted = 0.0
            for i in range(state_count):
                predicted += previous[0, i] * matrices[i, j, matrix_index]
            log_predicted = math.log(predicted)
            if is_first and t == 0:
                predicted, log_predicted = previous[0, j], previous[1, j]
            elif predicted < MIN_LINEAR_SUM:
                if not len(log_matrices):
                    return NEEDS_LOG_MATRICES
                maximum, total = -np.inf, 0.0
                for i in range(state_count):
                    maximum = max(maximum, previous[1, i] + log_matrices[i, j, matrix_index])
                for i in range(state_count):
                    total += math.exp(previous[1, i] + log_matrices[i, j, matrix_index] - maximum)
                log_predicted = maximum + math.log(total) if maximum > -np.inf else maximum
            out[t, predicted_offset + j], out[t, log_offset + j] = predicted, log_predicted
            max_log_joint = max(max_log_joint, log_predicted + log_densities[j, t])
            is_valid = is_valid and log_densities[j, t] < np.inf
        if not (is_valid and max_log_joint > -np.inf):
            out[t, density_column] = max_log_joint if is_valid else np.nan
            return t

        total = 0.0
        for j in range(state_count):
            out[t, log_offset + j] += log_densities[j, t] - max_log_joint
            total += math.exp(out[t, log_offset + j])
        log_total = math.log(total)
        out[t, density_column] = max_log_joint + log_total
        for j in range(state_count):
            previous[1, j] = out[t, log_offset + j] = out[t, log_offset + j] - log_total
        for j in range(state_count):
            previous[0, j] = out[t, j] = math.exp(out[t, log_offset + j])
    return SUCCESS


@kernel
def propagate_probabilities(matrices: Floats, known_mask: Bools, start: int, stop: int, probs: Floats) -> None:
    """Compute probs[t] = probs[t − 1] A_t for rows without observations.

    Parameters
    ----------
    matrices : ndarray of shape (K, K, at least stop − start, or 1)
        Transition probabilities into each row from `start` on.
    known_mask : ndarray of shape (rows,)
        Rows of `probs` to leave unchanged.
    start, stop : int
        Range of rows to compute.
    probs : ndarray of shape (rows, K)
        State probabilities, updated in place.
    """
    for t in range(start, stop):
        if not known_mask[t]:
            matrix_index = min(t - start, matrices.shape[2] - 1)
            for j in range(len(matrices)):
                total = 0.0
                for i in range(len(matrices)):
                    total += probs[t - 1, i] * matrices[i, j, matrix_index]
                probs[t, j] = total
