"""Exact first messages of the lanes for a chain with a triangular matrix, which never mixes.

Given the messages of the states before it, one state's message follows a scalar linear recurrence. Such a recurrence
can be solved in parallel lanes with two passes, so the cost is that of two recursions where transfer matrices need K.
"""

import math

import numpy as np

from latentia.backends.cpu.hmm.propagation import MIN_LOG_TERM, RecursionInputs
from latentia.backends.semirings import MAX_PLUS, SCALED
from latentia.core.arrays import Floats, Ints
from latentia.core.scratch import get_scratch
from latentia.jit.decorators import inline, kernel
from latentia.jit.simd import (
    WIDTH,
    Lanes,
    all_lanes,
    broadcast_lanes,
    disable_unrolling,
    load_lanes,
    select_maximum,
    select_where,
    store_lanes,
)

# The messages are not normalized. Beyond this magnitude, their rounding errors could exceed 1e-10.
_MAX_LOG_MAGNITUDE = 5e4


def link_one_way_lanes(
    semiring: int, is_backward: bool, inputs: RecursionInputs, incoming: Floats | None, messages: Floats
) -> bool:
    """Set the first message of every lane, if the matrix is constant and triangular.

    Parameters
    ----------
    semiring, is_backward, inputs
        Arithmetic, direction and the inputs of that direction.
    incoming : ndarray of shape (K,) or None
        Log message that enters the tile. None stands for a uniform message.
    messages : ndarray of shape (K, size + WIDTH)
        Receives the first messages. The others are overwritten.

    Returns
    -------
    bool
        Whether the method applies and the result is accurate.
    """
    matrix, band = inputs[:2]
    if semiring == SCALED or matrix.ndim > 2:
        return False
    order = np.arange(len(band))
    if not (band[:, 1] <= order + 1).all():
        if not (band[:, 0] >= order).all():
            return False
        order = order[::-1].copy()
    first_messages = messages[:, : -WIDTH - 1 : -1] if is_backward else messages[:, :WIDTH]
    first_messages[:, 0] = 0 if incoming is None else incoming
    _scan_states(semiring, is_backward, inputs, order, messages, get_scratch("transfer norms", messages.shape[1]))
    maxima = first_messages.max(axis=0)
    if not abs(maxima).max() < _MAX_LOG_MAGNITUDE:
        return False
    first_messages -= maxima
    return True


@inline
def _add_logarithms(semiring: int, left: Lanes, right: Lanes) -> Lanes:
    """Return log(exp(left) + exp(right)) or, in MAX_PLUS, the maximum."""
    maximum = select_maximum(left, right)
    log_ratio = select_maximum(select_where(left > right, right, left) - maximum, -np.inf)  # NaN if both are -inf.
    if semiring == MAX_PLUS or all_lanes(log_ratio < MIN_LOG_TERM):
        return maximum
    return maximum + math.log(1 + math.exp(log_ratio))


@kernel
def _scan_states(
    semiring: int, is_backward: bool, inputs: RecursionInputs, order: Ints, messages: Floats, gains: Floats
) -> None:
    """Compute each state's log messages as inflow + gain × its first message in the lane, in the given `order`."""
    disable_unrolling()
    matrix, band, likelihoods, start_mask = inputs
    zero, size = broadcast_lanes(0), len(start_mask)
    first_column, last_column = (size, 0) if is_backward else (0, size)
    for k in order:
        inflow, gain = broadcast_lanes(-np.inf), zero
        for step in range(0, size, WIDTH):
            t = size - WIDTH - step if is_backward else step
            source, target = (t + WIDTH, t) if is_backward else (t, t + WIDTH)
            likelihood, is_start = load_lanes(zero, likelihoods, (k, t)), load_lanes(zero, start_mask, t)
            factor = matrix[k, k] + (likelihood if is_backward else zero)
            inflow, gain = inflow + factor, gain + factor
            for i in range(band[k, 0], band[k, 1]):
                if i != k:
                    term = matrix[k, i] + load_lanes(zero, messages, (i, source))
                    term = term + load_lanes(zero, likelihoods, (i, t)) if is_backward else term
                    inflow = _add_logarithms(semiring, inflow, term)
            inflow, gain = select_where(is_start, 0, inflow), select_where(is_start, -np.inf, gain)
            if not is_backward:
                inflow, gain = inflow + likelihood, gain + likelihood
            store_lanes(messages, (k, target), inflow)
            store_lanes(gains, target, gain)

        for position in range(WIDTH - 1):
            lane, next_lane = (WIDTH - 1 - position, WIDTH - 2 - position) if is_backward else (position, position + 1)
            carried = gains[last_column + lane] + messages[k, first_column + lane]
            messages[k, first_column + next_lane] = _add_logarithms(semiring, messages[k, last_column + lane], carried)

        first = load_lanes(zero, messages, (k, first_column))
        for t in range(WIDTH, size if k != order[-1] else 0, WIDTH):
            total = _add_logarithms(semiring, load_lanes(zero, messages, (k, t)), load_lanes(zero, gains, t) + first)
            store_lanes(messages, (k, t), total)
