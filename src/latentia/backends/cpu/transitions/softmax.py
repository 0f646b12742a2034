"""Multinomial logistic regression of the next state on P inputs.

`weights` has shape (K, K, 1 + P): each transition's offset, then its slopes. An offset of -inf forbids the transition,
and the self-transition is the reference, with logit 0. `inputs` has shape (P, size).
"""

import math
import sys

import numpy as np

from latentia.core.arrays import Floats
from latentia.jit.decorators import inline, kernel
from latentia.jit.simd import (
    WIDTH,
    Lanes,
    all_lanes,
    broadcast_lanes,
    load_lanes,
    select_maximum,
    select_where,
    store_lanes,
    sum_lanes,
)

BLOCK_SIZE = 512  # Rows whose probabilities are held at once.
_MAX_UNSHIFTED_LOGIT, _MAX_FLOAT = 600.0, sys.float_info.max


@inline
def _store_logits(weights: Floats, i: int, inputs: Floats, t: int, out: Floats, out_index: int) -> Lanes:
    """Set out[:, out_index] = weights[i] · (1, inputs[:, t]), and return the largest."""
    zeros = maximum = broadcast_lanes(0)
    for j in range(len(out)):
        logit = broadcast_lanes(weights[i, j, 0])
        for p in range(0 if j == i or weights[i, j, 0] == -np.inf else len(inputs)):
            logit += weights[i, j, p + 1] * load_lanes(zeros, inputs, (p, t))
        logit = select_where(logit > _MAX_FLOAT, _MAX_FLOAT, logit)
        store_lanes(out, (j, out_index), logit)
        maximum = select_maximum(logit, maximum)
    return maximum


@inline
def _store_softmax(weights: Floats, i: int, inputs: Floats, t: int, out: Floats, out_index: int) -> None:
    """Set out[:, out_index] = softmax(weights[i] · (1, inputs[:, t]))."""
    zeros = total = broadcast_lanes(0)
    maximum = _store_logits(weights, i, inputs, t, out, out_index)
    # Shifting only near overflow usually saves the exponential of the self-transition.
    shift = select_where(maximum > _MAX_UNSHIFTED_LOGIT, maximum, 0)
    for j in range(len(out)):
        odds = broadcast_lanes(weights[i, j, 0] > -np.inf)
        if weights[i, j, 0] > -np.inf and not (j == i and all_lanes(shift == 0)):
            odds = math.exp(load_lanes(zeros, out, (j, out_index)) - shift)
        store_lanes(out, (j, out_index), odds)
        total += odds
    inverse = 1 / total
    for j in range(len(out)):
        store_lanes(out, (j, out_index), load_lanes(zeros, out, (j, out_index)) * inverse)


@kernel
def compute_probabilities(weights: Floats, inputs: Floats, out: Floats) -> None:
    """Compute each row's transition matrix.

    Parameters
    ----------
    weights, inputs : ndarray
        See the module docstring.
    out : ndarray of shape (K, K, size)
        Receives the probabilities.
    """
    for i in range(len(out)):
        probs = out[i]
        for t in range(0, out.shape[2], WIDTH):
            _store_softmax(weights, i, inputs, t, probs, t)


@kernel
def compute_log_probabilities(weights: Floats, inputs: Floats, out: Floats) -> None:
    """Compute the logarithm of `compute_probabilities`, which stays finite where that underflows.

    Parameters
    ----------
    weights, inputs : ndarray
        See the module docstring.
    out : ndarray of shape (K, K, size)
        Receives the log probabilities.
    """
    zeros = broadcast_lanes(0)
    for i in range(len(out)):
        logits = out[i]
        for t in range(0, out.shape[2], WIDTH):
            maximum, total = _store_logits(weights, i, inputs, t, logits, t), zeros
            for j in range(len(logits)):
                shifted = load_lanes(zeros, logits, (j, t)) - maximum
                store_lanes(logits, (j, t), shifted)
                total += math.exp(shifted)
            log_total = math.log(total)
            for j in range(len(logits)):
                store_lanes(logits, (j, t), load_lanes(zeros, logits, (j, t)) - log_total)


@kernel
def accumulate_derivatives(
    weights: Floats,
    inputs: Floats,
    standardization: Floats,
    pair_probs: Floats,
    scratch: Floats,
    out: tuple[Floats, Floats, Floats],
) -> None:
    """Accumulate the transition counts, and the gradient and negated Hessian of Σ pair_probs · log A.

    The derivatives are with respect to weights on z = (1, standardized inputs). With n = Σ_j pair_probs[i, j]:

        gradient[i, j] = Σ_t (pair_probs[i, j] − n A_ij) z
        curvature[i, j, :, k, :] = Σ_t n A_ij (δ_jk − A_ik) z zᵀ, computed only for k ≤ j

    Parameters
    ----------
    weights, inputs : ndarray
        See the module docstring.
    standardization : ndarray of shape (2, P)
        Center and scale of each input.
    pair_probs : ndarray of shape (K, K, size)
        Posterior probability of each transition.
    scratch : ndarray of shape (K + P + 3, BLOCK_SIZE)
        Workspace.
    out : tuple of ndarray
        The counts, gradient and curvature to add to.
    """
    counts, gradient, curvature = out
    zeros, state_count, size, width = broadcast_lanes(0), len(pair_probs), pair_probs.shape[2], len(inputs) + 1
    probs, z, n, weighted_z = scratch[:state_count], scratch[state_count:-2], scratch[-2], scratch[-1]
    for start in range(0, size, BLOCK_SIZE):
        length = min(BLOCK_SIZE, size - start)
        for t in range(0, length, WIDTH):
            store_lanes(z, (0, t), broadcast_lanes(1))
            for p in range(len(inputs)):
                centered = load_lanes(zeros, inputs, (p, start + t)) - standardization[0, p]
                store_lanes(z, (p + 1, t), centered * (1 / standardization[1, p]))
        for i in range(state_count):
            for t in range(0, length, WIDTH):
                _store_softmax(weights, i, inputs, start + t, probs, t)
                store_lanes(n, t, zeros)
            for j in range(state_count):
                total = zeros
                for t in range(0, length, WIDTH):
                    pair_prob = load_lanes(zeros, pair_probs, (i, j, start + t))
                    store_lanes(n, t, load_lanes(zeros, n, t) + pair_prob)
                    total += pair_prob
                counts[i, j] += sum_lanes(total)
            for j in range(state_count):
                for a in range(0 if j == i else width):
                    total = zeros
                    for t in range(0, length, WIDTH):
                        expected = load_lanes(zeros, n, t) * load_lanes(zeros, probs, (j, t))
                        residual = load_lanes(zeros, pair_probs, (i, j, start + t)) - expected
                        total += residual * load_lanes(zeros, z, (a, t))
                    gradient[i, j, a] += sum_lanes(total)
                for k in range(0 if j == i else j + 1):
                    for a in range(0 if k == i else width):
                        for t in range(0, length, WIDTH):
                            delta = 1.0 if j == k else 0.0
                            slope = load_lanes(zeros, probs, (j, t)) * (delta - load_lanes(zeros, probs, (k, t)))
                            store_lanes(weighted_z, t, load_lanes(zeros, n, t) * slope * load_lanes(zeros, z, (a, t)))
                        for b in range(a + 1):
                            total = zeros
                            for t in range(0, length, WIDTH):
                                total += load_lanes(zeros, weighted_z, t) * load_lanes(zeros, z, (b, t))
                            curvature[i, j, a, k, b] += sum_lanes(total)
                            curvature[i, j, b, k, a] = curvature[i, j, a, k, b]
