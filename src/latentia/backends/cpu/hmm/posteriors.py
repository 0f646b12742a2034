"""State and transition probabilities from forward and backward messages."""

import math

import numpy as np

from latentia.backends.cpu.hmm.propagation import (
    RecursionInputs,
    complete_log_sum,
    compute_exp,
    load_transition,
    multiply_in_semiring,
    propagate_message,
)
from latentia.backends.semirings import SCALED
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel
from latentia.jit.dot_products import compute_dot_products
from latentia.jit.simd import (
    WIDTH,
    broadcast_lanes,
    disable_unrolling,
    load_lanes,
    select_maximum,
    select_where,
    store_lanes,
    sum_lanes,
)


@kernel(refcount=False, is_long=True)
def predict_states(
    semiring: int, inputs: RecursionInputs, initial: Floats, alpha: Floats, scratch: Floats, out: Floats
) -> None:
    """Compute P(s_t = j | rows before t) = Σ_i α_t-1(i) A_ij.

    Parameters
    ----------
    semiring, inputs, alpha
        Arithmetic, inputs and messages of the forward pass.
    initial : ndarray of shape (K,)
        Result where a sequence starts.
    scratch : ndarray of shape (2, K, WIDTH)
        Working memory.
    out : ndarray of shape (K, size)
        Receives the probabilities.
    """
    matrix, band, _, start_mask = inputs
    zero, previous, current = broadcast_lanes(0), scratch[0], scratch[1]
    is_backward = len(out) < 0  # A literal False would compile the inlined functions for a second signature.
    for t in range(0, len(start_mask), WIDTH):
        for k in range(len(out)):
            store_lanes(previous, (k, 0), load_lanes(zero, alpha, (k, t)))
        propagate_message(zero, semiring, is_backward, matrix, band, previous, t, current)
        for k in range(len(out)):
            value = load_lanes(zero, current, (k, 0))
            if semiring != SCALED:
                value = math.exp(complete_log_sum(value, is_backward, matrix, band, previous, k, t))
            store_lanes(out, (k, t), select_where(load_lanes(zero, start_mask, t), initial[k], value))


@kernel(refcount=False, is_long=True)
def combine_messages(
    semiring: int,
    inputs: RecursionInputs,
    alpha: Floats,
    beta: Floats,
    norms: Floats,
    owned_mask: Bools,
    scratch: Floats,
) -> None:
    """Overwrite the likelihoods in `inputs` with P(s_t | all rows).

    Parameters
    ----------
    semiring, inputs, alpha, norms
        Arithmetic, inputs, forward messages and forward norms.
    beta : ndarray of shape (K, size + lanes)
        Backward messages on entry. On return, the factors c_t with P(i → j at t) = α_t-1(i) A_ij c_t(j).
    owned_mask : ndarray of shape (size,)
        Rows to include. All other rows get probability zero.
    scratch : ndarray of shape (2, K, WIDTH)
        Working memory.
    """
    disable_unrolling()
    _, _, likelihoods, start_mask = inputs
    zero, lane_count, products = broadcast_lanes(0), alpha.shape[1] - len(norms), scratch[0]
    for t in range(0, len(norms), WIDTH):
        is_owned, is_start = load_lanes(zero, owned_mask, t), load_lanes(zero, start_mask, t)
        maximum, total, norm = broadcast_lanes(-np.inf), zero, load_lanes(zero, norms, t)
        if semiring == SCALED:
            for k in range(len(alpha)):
                product = load_lanes(zero, alpha, (k, t + lane_count)) * load_lanes(zero, beta, (k, t + lane_count))
                store_lanes(products, (k, 0), product)
                total += product
            scale = select_where(is_owned, 1 / (total * norm), 0)
            inverse, scale = scale * norm, select_where(is_start, 0, scale)
            for k in range(len(alpha)):
                factor = load_lanes(zero, beta, (k, t + lane_count)) * scale * load_lanes(zero, likelihoods, (k, t))
                store_lanes(beta, (k, t + lane_count), factor)
                store_lanes(likelihoods, (k, t), load_lanes(zero, products, (k, 0)) * inverse)
            continue
        for k in range(len(alpha)):
            product = load_lanes(zero, alpha, (k, t + lane_count)) + load_lanes(zero, beta, (k, t + lane_count))
            store_lanes(products, (k, 0), product)
            maximum = select_maximum(product, maximum)
        for k in range(len(alpha)):
            product = compute_exp(load_lanes(zero, products, (k, 0)) - maximum)
            store_lanes(products, (k, 0), product)
            total += product
        inverse, scale = 1 / total, 0 - (maximum + math.log(total) + norm)
        for k in range(len(alpha)):
            factor = load_lanes(zero, likelihoods, (k, t)) + (load_lanes(zero, beta, (k, t + lane_count)) + scale)
            factor = select_where(is_owned, select_where(is_start, -np.inf, factor), -np.inf)
            store_lanes(beta, (k, t + lane_count), factor)
            store_lanes(likelihoods, (k, t), select_where(is_owned, load_lanes(zero, products, (k, 0)) * inverse, 0))


@kernel(refcount=False, is_long=True)
def accumulate_pairs(
    semiring: int, matrix: Floats, band: Ints, alpha: Floats, factors: Floats, lane_count: int, out: Floats
) -> None:
    """Compute P(i → j at t | all rows) for the transitions within the band.

    Parameters
    ----------
    semiring, matrix, band
        Arithmetic, and the matrix and band of the backward direction.
    alpha, factors : ndarray of shape (K, size + lane_count)
        Forward messages, and the factors from `combine_messages`.
    lane_count : int
        Number of lanes.
    out : ndarray of shape (K, K, size) or (K, K)
        Receives each row's probabilities, or has their sum over the rows added to it.
    """
    zero, size, block_size = broadcast_lanes(0), alpha.shape[1] - lane_count, 16 * WIDTH
    for block in range(0, size, block_size):
        for i in range(len(alpha)):
            for j in range(band[i, 0], band[i, 1]):
                total = zero
                for t in range(block, min(block + block_size, size), WIDTH):
                    prior = multiply_in_semiring(
                        semiring, load_lanes(zero, alpha, (i, t)), load_transition(zero, matrix, True, i, j, t)
                    )
                    factor = load_lanes(zero, factors, (j, t + lane_count))
                    probability = prior * factor if semiring == SCALED else compute_exp(prior + factor)
                    total += probability
                    if out.ndim == 3:
                        store_lanes(out, (i, j, t), probability)
                if out.ndim == 2:
                    out[i, j] += sum_lanes(total)


@kernel(refcount=False, is_long=True)
def count_scaled_transitions(matrix: Floats, alpha: Floats, factors: Floats, lane_count: int, out: Floats) -> None:
    """Compute the sums of `accumulate_pairs` for a constant matrix in SCALED, where they are one matrix product.

    Parameters
    ----------
    matrix, alpha, factors, lane_count, out
        As in `accumulate_pairs`.
    """
    disable_unrolling()
    state_count, size, block_size = len(alpha), alpha.shape[1] - lane_count, 32 * WIDTH
    for block in range(0, size, block_size):
        length = block_size if block + block_size < size else size - block
        for i in range(0, state_count, 2):
            for j in range(0, state_count, 2):
                sources, targets = (
                    (i, i + (i + 1 < state_count), block),
                    (j, j + (j + 1 < state_count), block + lane_count),
                )
                products = compute_dot_products(alpha, sources, factors, targets, length)
                for position in range(4):
                    index = i + position // 2, j + position % 2
                    if index[0] < state_count and index[1] < state_count:
                        count = products[position] * load_lanes(0.0, matrix, index)
                        store_lanes(out, index, load_lanes(0.0, out, index) + count)
