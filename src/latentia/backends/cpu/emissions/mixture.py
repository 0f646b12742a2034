"""Log-sum-exp and responsibilities over the C components of each state."""

import math

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import inline, kernel
from latentia.jit.simd import (
    WIDTH,
    Lanes,
    broadcast_lanes,
    load_lanes,
    select_maximum,
    select_where,
    store_lanes,
    sum_lanes,
)


@inline
def _exponentiate_components(log_weights: Floats, components: Floats, k: int, t: int) -> tuple[Lanes, Lanes]:
    """Overwrite state k's log densities with weight · density / exp(maximum). Return the maximum and their sum."""
    count, maximum, total = log_weights.shape[1], broadcast_lanes(-1e308), broadcast_lanes(0)
    for c in range(count):
        maximum = select_maximum(load_lanes(maximum, components, (k * count + c, t)) + log_weights[k, c], maximum)
    for c in range(count):
        term = math.exp(load_lanes(maximum, components, (k * count + c, t)) + log_weights[k, c] - maximum)
        store_lanes(components, (k * count + c, t), term)
        total += term
    return maximum, total


@kernel
def compute_mixture_log_densities(log_weights: Floats, components: Floats, scored_mask: Bools, out: Floats) -> None:
    """Compute out[k] = log Σ_c exp(log_weights[k, c] + components[k·C + c]).

    Parameters
    ----------
    log_weights : ndarray, shape (K, C)
        Log mixture weights.
    components : ndarray, shape (K·C, N)
        Log densities of the components. Overwritten.
    scored_mask : ndarray of bool, shape (N,)
        Rows to score. The others get 0.
    out : ndarray, shape (K, N)
        Receives the log densities.
    """
    for k in range(len(log_weights)):
        for t in range(0, len(scored_mask), WIDTH):
            maximum, total = _exponentiate_components(log_weights, components, k, t)
            log_density = select_where(total == total, maximum + math.log(total), np.nan)
            store_lanes(out, (k, t), select_where(load_lanes(maximum, scored_mask, t), log_density, 0))


@kernel
def compute_responsibilities(
    log_weights: Floats, components: Floats, scored_mask: Bools, state_weights: Floats, counts: Floats
) -> None:
    """Divide each state's weight among its components, in proportion to their posterior probabilities.

    Parameters
    ----------
    log_weights : ndarray, shape (K, C)
        Log mixture weights.
    components : ndarray, shape (K·C, N)
        Log densities of the components on entry, responsibilities on return.
    scored_mask : ndarray of bool, shape (N,)
        Rows to score. The others get 0.
    state_weights : ndarray, shape (K, N)
        Weight of each row in each state.
    counts : ndarray, shape (K, C)
        Receives the sums of the responsibilities.
    """
    zero, count = broadcast_lanes(0), log_weights.shape[1]
    for k in range(len(log_weights)):
        for t in range(0, len(scored_mask), WIDTH):
            total = _exponentiate_components(log_weights, components, k, t)[1]
            is_valid = load_lanes(zero, scored_mask, t) & (total > 0)
            scale = select_where(is_valid, load_lanes(zero, state_weights, (k, t)) / total, 0)
            for c in range(count):
                store_lanes(components, (k * count + c, t), scale * load_lanes(zero, components, (k * count + c, t)))
        for c in range(count):
            total = zero
            for t in range(0, len(scored_mask), WIDTH):
                total += load_lanes(zero, components, (k * count + c, t))
            counts[k, c] = sum_lanes(total)
