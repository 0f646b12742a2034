"""One matrix-vector product in any semiring: the inlined step that the other kernels share."""

import math

import numpy as np

from latentia.backends.semirings import SCALED
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import inline_step
from latentia.jit.simd import (
    WIDTH,
    Lanes,
    all_lanes,
    broadcast_lanes,
    broadcast_like,
    disable_unrolling,
    load_lanes,
    max_lanes,
    select_maximum,
    select_where,
    store_lanes,
    sum_lanes,
)

FORWARD, BACKWARD = 0, 1
MIN_LOG_TERM = -45  # A term this far below the largest does not change a sum in double precision.
_MIN_VECTORIZED_STATES = 8  # From this many states, a single lane is faster with vectors along the states.

# The inputs of one direction: matrix, band, emission likelihoods (K, size) and sequence start mask (size,).
type RecursionInputs = tuple[Floats, Ints, Floats, Bools]


@inline_step
def multiply_in_semiring(semiring: int, left: Lanes, right: Lanes) -> Lanes:
    """Multiply two probabilities.

    Parameters
    ----------
    semiring : int
        Representation of the probabilities.
    left, right : Lanes
        Factors.

    Returns
    -------
    Lanes
        The product.
    """
    return left * right if semiring == SCALED else left + right


@inline_step
def compute_exp(exponent: Lanes) -> Lanes:
    """Exponentiate, skipping the work where all lanes underflow, as they do for most states of a large chain.

    Parameters
    ----------
    exponent : Lanes
        Logarithms.

    Returns
    -------
    Lanes
        Their exponentials.
    """
    return broadcast_like(exponent, 0) if all_lanes(exponent < -700) else math.exp(exponent)


@inline_step
def load_transition(zero: Lanes, matrix: Floats, is_backward: bool, k: int, i: int, t: int) -> Lanes:
    """Load the entry for the transition i → k or, going backward, k → i.

    Parameters
    ----------
    zero, matrix, is_backward
        Lane type, oriented transition matrix and direction.
    k, i, t : int
        The two states, and the packed index of the row that the transition enters.

    Returns
    -------
    Lanes
        The entry for each lane.
    """
    if matrix.ndim == 2:
        return broadcast_like(zero, load_lanes(0.0, matrix, (k, i)))
    return load_lanes(zero, matrix, (k, i, t) if is_backward else (i, k, t))


@inline_step
def propagate_message(
    zero: Lanes, semiring: int, is_backward: bool, matrix: Floats, band: Ints, message: Floats, t: int, out: Floats
) -> None:
    """Compute out[k] = Σ_i transition(k, i) · message[i].

    In logarithms this is only the largest term, and `complete_log_sum` adds the others.

    Parameters
    ----------
    zero, semiring, is_backward, matrix, band
        Lane type, arithmetic, direction, oriented transition matrix and its band.
    message, out : ndarray of shape (K, lanes)
        Input and output.
    t : int
        Packed index of the row.
    """
    disable_unrolling()
    state_count, empty_sum = len(band), 0 if semiring == SCALED else -np.inf
    if matrix.ndim == 2 and message.shape[1] == 1 and state_count >= _MIN_VECTORIZED_STATES:
        # The last vector extends past the last state, where the message is padded with `empty_sum`.
        for k in range(state_count):
            vector = total = broadcast_lanes(empty_sum)
            for i in range(band[k, 0], band[k, 1], WIDTH):
                transition, value = load_lanes(vector, matrix, (k, i)), load_lanes(vector, message, (i, 0))
                total = total + transition * value if semiring == SCALED else select_maximum(transition + value, total)
            store_lanes(out, (k, 0), sum_lanes(total) if semiring == SCALED else max_lanes(total))
        return
    for j in range(0, state_count, 2):  # Two independent sums hide the latency of the multiply-add.
        k = min(j + 1, state_count - 1)
        first = second = broadcast_like(zero, empty_sum)
        sources = range(min(band[j, 0], band[k, 0]), max(band[j, 1], band[k, 1]))
        if semiring == SCALED:
            for i in sources:
                value = load_lanes(zero, message, (i, 0))
                first += load_transition(zero, matrix, is_backward, j, i, t) * value
                second += load_transition(zero, matrix, is_backward, k, i, t) * value
        else:
            for i in sources:
                value = load_lanes(zero, message, (i, 0))
                first = select_maximum(load_transition(zero, matrix, is_backward, j, i, t) + value, first)
                second = select_maximum(load_transition(zero, matrix, is_backward, k, i, t) + value, second)
        store_lanes(out, (j, 0), first)
        store_lanes(out, (k, 0), second)


@inline_step
def complete_log_sum(
    maximum: Lanes, is_backward: bool, matrix: Floats, band: Ints, message: Floats, k: int, t: int
) -> Lanes:
    """Compute log Σ_i exp(transition(k, i) + message[i]).

    Parameters
    ----------
    maximum : Lanes
        The largest term, from `propagate_message`.
    is_backward, matrix, band, message
        As passed to `propagate_message`.
    k, t : int
        State, and packed index of the row.

    Returns
    -------
    Lanes
        The logarithm of the sum.
    """
    disable_unrolling()
    low, high = band[k, 0], band[k, 1]
    if high - low < 2:
        return maximum
    # exp dominates the cost. The largest term so far is deferred, so the overall largest needs none.
    deferred = load_transition(maximum, matrix, is_backward, k, low, t) + load_lanes(maximum, message, (low, 0))
    total = broadcast_like(maximum, 1)
    for i in range(low + 1, high):
        term = load_transition(maximum, matrix, is_backward, k, i, t) + load_lanes(maximum, message, (i, 0))
        log_ratio, deferred = select_where(term > deferred, deferred, term) - maximum, select_maximum(term, deferred)
        log_ratio = select_maximum(log_ratio, -np.inf)  # It is NaN where every term is impossible.
        if not all_lanes(log_ratio < MIN_LOG_TERM):
            total += math.exp(log_ratio)
    return maximum if all_lanes(total <= 1) else maximum + math.log(total)
