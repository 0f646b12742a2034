"""The forward-backward algorithm on state histories, at a cost per row that is linear in their number.

A history is a state followed by a suffix of M = K^lag earlier states, and has the index state · M + suffix. The next
row's suffix is the history without its oldest state, so messages are stored by suffix.
"""

import math

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import kernel

# With products and nonzero transition probabilities of at least these sizes, nothing underflows or overflows.
_MIN_PRODUCT, _MIN_PROBABILITY = 1e-250, 1e-50


@kernel
def run_history_forward(
    initial: Floats, matrices: Floats, likelihoods: Floats, start_mask: Bools, alpha: Floats, norms: Floats
) -> float:
    """Run the scaled forward recursion.

    Parameters
    ----------
    initial : ndarray of shape (K · M,)
        Initial probabilities of the histories.
    matrices : ndarray of shape (K, K, 1 or size)
        Transition matrices of the states.
    likelihoods : ndarray of shape (K · M, size)
        Rescaled densities, in row order.
    start_mask : ndarray of shape (size,)
        Rows that start a sequence.
    alpha, norms : ndarray of shapes (rows, M) and (rows,)
        Receive the filtered probabilities of the next row's suffixes, and the reciprocal normalizers.

    Returns
    -------
    float
        The sum of the log normalizers, or NaN if a product underflows or a likelihood is invalid.
    """
    state_count, suffix_count = len(matrices), alpha.shape[1]
    block_size, joint, total = suffix_count // state_count, np.empty(len(initial)), 0.0
    for t in range(len(norms)):
        if start_mask[t]:
            for history in range(len(initial)):
                joint[history] = initial[history]
        else:
            for i in range(state_count):
                for j in range(state_count):
                    probability = matrices[i, j, min(t, matrices.shape[2] - 1)]
                    if probability < _MIN_PROBABILITY and (probability > 0 or matrices.shape[2] > 1):
                        return np.nan
                    for suffix in range(i * block_size, (i + 1) * block_size):
                        joint[j * suffix_count + suffix] = alpha[t - 1, suffix] * probability
        norm = 0.0
        for suffix in range(suffix_count):
            subtotal = 0.0
            for history in range(suffix * state_count, (suffix + 1) * state_count):
                product = joint[history] * likelihoods[history, t]
                if joint[history] > 0 and not product > _MIN_PRODUCT:
                    return np.nan
                subtotal += product
            alpha[t, suffix] = subtotal
            norm += subtotal
        norms[t] = 1 / norm
        total += math.log(norm)
        for suffix in range(suffix_count):
            alpha[t, suffix] *= norms[t]
    return total


@kernel
def run_history_backward(
    initial: Floats,
    matrices: Floats,
    likelihoods: Floats,
    start_mask: Bools,
    alpha: Floats,
    norms: Floats,
    pair_probs: Floats,
) -> None:
    """Run the backward recursion, and replace `likelihoods` with the smoothed probabilities of the histories.

    Parameters
    ----------
    initial, matrices, likelihoods, start_mask, alpha, norms
        As after `run_history_forward`.
    pair_probs : ndarray
        Zeros with the shape of `matrices`. Accumulates the smoothed probabilities of the states' transitions.
    """
    state_count, suffix_count = len(matrices), alpha.shape[1]
    block_size, beta, factors = suffix_count // state_count, np.ones(suffix_count), np.empty(len(initial))
    for t in range(len(norms) - 1, -1, -1):
        for suffix in range(suffix_count):
            scale = beta[suffix] * norms[t] if alpha[t, suffix] > 0 else 0.0
            for history in range(suffix * state_count, (suffix + 1) * state_count):
                factors[history] = likelihoods[history, t] * scale
            beta[suffix] = 1.0 if start_mask[t] else 0.0
        if start_mask[t]:
            for history in range(len(initial)):
                likelihoods[history, t] = initial[history] * factors[history]
            continue
        index = min(t, matrices.shape[2] - 1)
        for i in range(state_count):
            for j in range(state_count):
                probability, count = matrices[i, j, index], 0.0
                for suffix in range(i * block_size, (i + 1) * block_size):
                    term = probability * factors[j * suffix_count + suffix]
                    beta[suffix] += term
                    likelihoods[j * suffix_count + suffix, t] = weight = alpha[t - 1, suffix] * term
                    count += weight
                pair_probs[i, j, index] += count
