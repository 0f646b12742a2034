"""Posterior state probabilities of independent rows."""

import math

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import kernel
from latentia.jit.simd import WIDTH, broadcast_lanes, load_lanes, select_maximum, select_where, store_lanes, sum_lanes


@kernel
def normalize_responsibilities(log_weights: Floats, log_densities: Floats, scored_mask: Bools) -> float:
    """Convert log densities to posterior state probabilities, in place.

    Parameters
    ----------
    log_weights : ndarray of shape (K,)
        Log prior probability of each state.
    log_densities : ndarray of shape (K, size)
        Overwritten with P(state | row) for scored rows, and with 0 for the others.
    scored_mask : ndarray of shape (size,)
        The rows to include.

    Returns
    -------
    float
        Σ log Σ_k weight · density over the scored rows. It is not finite if any term is not.
    """
    zeros = total = broadcast_lanes(0)
    for t in range(0, len(scored_mask), WIDTH):
        is_scored = load_lanes(zeros, scored_mask, t)
        maximum, is_valid, normalizer = broadcast_lanes(-np.inf), zeros == zeros, zeros
        for k in range(len(log_densities)):
            term = load_lanes(zeros, log_densities, (k, t)) + log_weights[k]
            maximum, is_valid = select_maximum(term, maximum), is_valid & (term < np.inf)
        for k in range(len(log_densities)):
            weight = math.exp(load_lanes(zeros, log_densities, (k, t)) + log_weights[k] - maximum)
            store_lanes(log_densities, (k, t), weight)
            normalizer += weight
        inverse = 1 / normalizer
        for k in range(len(log_densities)):
            probability = load_lanes(zeros, log_densities, (k, t)) * inverse
            store_lanes(log_densities, (k, t), select_where(is_scored, probability, 0))
        log_likelihood = maximum + select_where(maximum > -np.inf, math.log(normalizer), 0)
        total += select_where(is_scored, select_where(is_valid, log_likelihood, np.nan), 0)
    return sum_lanes(total)
