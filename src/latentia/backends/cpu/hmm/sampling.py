"""Sampling of state paths: backward from filtered probabilities, and forward with feedback from the observations."""

import math

import numpy as np

from latentia.backends.semirings import MIN_LINEAR_SUM
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel


@kernel
def sample_backward(
    log_filtered: Floats,
    matrices: Floats,
    log_matrices: Floats,
    end_mask: Bools,
    uniforms: Floats,
    states: Ints,
    out: Ints,
) -> None:
    """Sample from P(s_t = i | s_t+1 = j) ∝ α_t(i) A_ij, or from α_t where a sequence ends.

    Parameters
    ----------
    log_filtered : ndarray of shape (rows, K)
        log α.
    matrices, log_matrices : ndarray of shape (K, K, at least rows, or 1)
        Transition probabilities out of each row. The logarithms are read only where a sum is below MIN_LINEAR_SUM.
    end_mask : ndarray of shape (rows,)
        Rows that end a sequence.
    uniforms : ndarray of shape (rows, paths)
        Uniform random numbers.
    states : ndarray of shape (paths,)
        States of the row after the last on entry, and of the first row on return.
    out : ndarray of shape (rows, paths)
        Receives the states.
    """
    state_count = log_filtered.shape[1]
    # cumulative[j] is computed at most once per row, for the paths whose next state is j.
    alpha, cumulative = np.empty(state_count), np.empty((state_count, state_count))
    cached_rows = np.empty(state_count, np.int64)
    for j in range(state_count):
        cached_rows[j] = -1
    for t in range(len(log_filtered) - 1, -1, -1):
        matrix_index = min(t, matrices.shape[2] - 1)
        for i in range(state_count):
            alpha[i] = math.exp(log_filtered[t, i])
        for path in range(len(states)):
            j = 0 if end_mask[t] else states[path]
            if cached_rows[j] != t:
                cached_rows[j], total = t, 0.0
                for i in range(state_count):
                    total += alpha[i] if end_mask[t] else alpha[i] * matrices[i, j, matrix_index]
                    cumulative[j, i] = total
                if total < MIN_LINEAR_SUM:
                    maximum, total = -np.inf, 0.0
                    for i in range(state_count):
                        maximum = max(maximum, log_filtered[t, i] + log_matrices[i, j, matrix_index])
                    for i in range(state_count):
                        total += math.exp(log_filtered[t, i] + log_matrices[i, j, matrix_index] - maximum)
                        cumulative[j, i] = total
            threshold, state = uniforms[t, path] * cumulative[j, state_count - 1], 0
            for i in range(state_count - 1):
                state += cumulative[j, i] <= threshold
            states[path] = out[t, path] = state


@kernel
def sample_with_feedback(
    coefficients: tuple[Floats, Floats, Floats],
    inputs: Floats,
    gumbels: Floats,
    draws: Floats,
    max_lag: int,
    start: int,
    states: Ints,
    values: Floats,
) -> None:
    """Extend one path whose transitions depend on its observations, by the Gumbel-max method.

    With x = (the earlier rows, lag 1 first; the inputs of the row before; 1), the log odds of i → j are
    linear[i, j] · x − |whitening[j] x|² / 2, and state j emits its draw plus autoregression[j] x.

    Parameters
    ----------
    coefficients : tuple of ndarray
        `linear`, `whitening` and `autoregression`.
    inputs : ndarray of shape (rows, inputs)
        Inputs of all rows.
    gumbels, draws : ndarray of shapes (n, K) and (n, K, columns)
        For each new row and state, Gumbel noise and an observation drawn with all earlier rows at zero.
    max_lag, start : int
        Number of earlier rows in x, and index of the first new row. The state of row `max_lag` is given.
    states, values : ndarray of shapes (rows,) and (rows, columns)
        The path, updated in place.
    """
    linear, whitening, autoregression = coefficients
    column_count, x = values.shape[1], np.ones(linear.shape[2])
    lagged_count = max_lag * column_count
    for t in range(start, start + len(draws)):
        for i in range(len(x) - 1):
            if i < lagged_count:
                x[i] = values[t - 1 - i // column_count, i % column_count]
            else:
                x[i] = inputs[t - 1, i - lagged_count]
        max_log_odds = -np.inf
        for j in range(len(linear) if t > max_lag else 0):
            log_odds = gumbels[t - start, j]
            for i in range(len(x)):
                log_odds += linear[states[t - 1], j, i] * x[i]
            for k in range(whitening.shape[1]):
                whitened = 0.0
                for i in range(len(x)):
                    whitened += whitening[j, k, i] * x[i]
                log_odds -= whitened * whitened / 2
            if log_odds > max_log_odds:
                max_log_odds, states[t] = log_odds, j
        for column in range(column_count):
            values[t, column] = draws[t - start, states[t], column]
            for i in range(autoregression.shape[2]):
                values[t, column] += autoregression[states[t], column, i] * x[i]
