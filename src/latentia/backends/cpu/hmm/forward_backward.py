"""The forward and backward recursions, written once for both directions, all semirings, and one lane or many."""

import math

import numpy as np

from latentia.backends.cpu.hmm.propagation import (
    RecursionInputs,
    complete_log_sum,
    compute_exp,
    multiply_in_semiring,
    propagate_message,
)
from latentia.backends.semirings import LOG, MESSAGE_TOLERANCE, MIN_SCALED_LOG_DENSITY, SCALED
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.simd import (
    WIDTH,
    Lanes,
    all_lanes,
    any_lane,
    broadcast_lanes,
    broadcast_like,
    disable_unrolling,
    load_lanes,
    select_maximum,
    select_where,
    store_lanes,
    sum_lanes,
)

_BOUNDARY_TOLERANCE = 1e-11  # Above MESSAGE_TOLERANCE, since errors accumulate over the lanes.


@kernel(refcount=False, is_long=True)
def rescale_densities(semiring: int, log_initial: Floats, start_mask: Bools, values: Floats, shifts: Floats) -> None:
    """Convert log densities to emission likelihoods, relative to each row's largest.

    Parameters
    ----------
    semiring : int
        Representation of the likelihoods.
    log_initial : ndarray of shape (K,)
        Log initial probabilities, which are included where a sequence starts.
    start_mask : ndarray of shape (size,)
        Rows that start a sequence.
    values : ndarray of shape (K, size)
        Log densities on entry, and likelihoods on return.
    shifts : ndarray of shape (size,)
        Receives each row's largest log density: -inf if no state can emit the row, and NaN if any is NaN or +inf.
    """
    disable_unrolling()
    zero = broadcast_lanes(0)
    for t in range(0, len(shifts), WIDTH):
        is_start, maximum, positive_sum = load_lanes(zero, start_mask, t), broadcast_lanes(-np.inf), zero
        for k in range(len(values) if any_lane(is_start) else 0):
            store_lanes(values, (k, t), load_lanes(zero, values, (k, t)) + select_where(is_start, log_initial[k], 0))
        for k in range(len(values)):
            value = load_lanes(zero, values, (k, t))
            maximum, positive_sum = select_maximum(value, maximum), positive_sum + select_maximum(zero, value)
        store_lanes(shifts, t, select_where(positive_sum < np.inf, maximum, np.nan))
        is_valid = (positive_sum < np.inf) & (maximum > -np.inf)
        if not all_lanes(is_valid):
            maximum = select_where(is_valid, maximum, 0)
            for k in range(len(values)):
                store_lanes(values, (k, t), select_where(is_valid, load_lanes(zero, values, (k, t)), 0))
        for k in range(len(values)):
            value = load_lanes(zero, values, (k, t)) - maximum
            value = select_where(value < MIN_SCALED_LOG_DENSITY, 0, math.exp(value)) if semiring == SCALED else value
            store_lanes(values, (k, t), value)


@inline_step
def _run_recursion(
    zero: Lanes,
    semiring: int,
    is_backward: bool,
    inputs: RecursionInputs,
    buffers: tuple[Floats, ...],
    lane: int,
    is_rerun: bool,
) -> bool:
    """Run the recursion along one lane or all. A rerun stops, and returns True, once it matches the stored messages.

    Forward, α_t ∝ b_t ∘ Aᵀ α_t-1. Backward, β_t-1 ∝ A (b_t ∘ β_t). No message crosses the start of a sequence.
    Each is normalized to a sum of one or, in logarithms, a maximum of zero. Only the forward norms are stored.
    """
    disable_unrolling()
    matrix, band, likelihoods, start_mask = inputs
    messages, norms, previous, current = buffers
    state_count, size = likelihoods.shape
    lane_count = messages.shape[1] - size
    one, has_converged, inverse = 1.0 if semiring == SCALED else 0.0, zero < zero, zero + 1
    for k in range(state_count):
        store_lanes(previous, (k, 0), load_lanes(zero, messages, (k, lane + size * is_backward)))
    for step in range(0, size, lane_count):
        t = lane + (size - lane_count - step if is_backward else step)
        target = t if is_backward else t + lane_count
        for k in range(state_count if is_backward else 0):
            value = load_lanes(zero, previous, (k, 0))
            store_lanes(previous, (k, 0), multiply_in_semiring(semiring, value, load_lanes(zero, likelihoods, (k, t))))
        propagate_message(zero, semiring, is_backward, matrix, band, previous, t, current)
        for k in range(state_count if semiring == LOG else 0):
            value = complete_log_sum(load_lanes(zero, current, (k, 0)), is_backward, matrix, band, previous, k, t)
            store_lanes(current, (k, 0), value)
        is_start = load_lanes(zero, start_mask, t)
        if any_lane(is_start):
            inverse = select_where(is_start, 1, inverse)
            for k in range(state_count):
                store_lanes(current, (k, 0), select_where(is_start, one, load_lanes(zero, current, (k, 0))))

        norm = broadcast_like(zero, 0 if semiring == SCALED else -np.inf)
        for k in range(state_count):
            value = load_lanes(zero, current, (k, 0))
            if semiring == SCALED:  # Normalizing one step late overlaps the division with the matrix product.
                value *= inverse
            if not is_backward:
                value = multiply_in_semiring(semiring, value, load_lanes(zero, likelihoods, (k, t)))
            store_lanes(previous, (k, 0), value)
            norm = norm + value if semiring == SCALED else select_maximum(value, norm)

        inverse, is_match = 1 / norm if semiring == SCALED else inverse, zero == zero
        for k in range(state_count):
            value = load_lanes(zero, previous, (k, 0))
            if semiring == SCALED:
                value *= inverse
            else:
                value = select_where(norm > -np.inf, value - norm, 0)
                store_lanes(previous, (k, 0), value)
            if is_rerun:
                stored = load_lanes(zero, messages, (k, target))
                tolerance = MESSAGE_TOLERANCE * (value if semiring == SCALED else 1 - value)
                is_match &= (value == stored) | ((value - stored < tolerance) & (stored - value < tolerance))
                value = select_where(has_converged, stored, value)  # Keeps a lane's bits independent of later lanes.
            store_lanes(messages, (k, target), value)
        if not is_backward:
            store_lanes(norms, t, select_where(has_converged, load_lanes(zero, norms, t), norm) if is_rerun else norm)
        if is_rerun:
            has_converged |= is_match
            if all_lanes(has_converged):
                return True
    return False


@inline_step
def _copy_boundary_message(is_backward: bool, messages: Floats, size: int, lane: int) -> None:
    """Set the first message of `lane` to the last message of the lane upstream of it."""
    for k in range(len(messages)):
        if is_backward:
            messages[k, size + lane] = messages[k, lane + 1]
        else:
            messages[k, lane] = messages[k, size + lane - 1]


@kernel(refcount=False, is_long=True)
def run_parallel_lanes(
    semiring: int,
    is_backward: bool,
    inputs: RecursionInputs,
    messages: Floats,
    norms: Floats,
    scratch: Floats,
    max_rerun_count: int,
) -> int:
    """Run all lanes from their stored first messages, then rerun each from its neighbor's last until they converge.

    Parameters
    ----------
    semiring, is_backward, inputs
        Arithmetic, direction and the inputs of that direction.
    messages, norms : ndarray of shapes (K, size + WIDTH) and (size,)
        Outputs. A backward pass leaves `norms` unchanged.
    scratch : ndarray of shape (2, K, WIDTH)
        Working memory.
    max_rerun_count : int
        Limit on the number of reruns.

    Returns
    -------
    int
        Number of leading lanes, in the direction of the recursion, whose messages are exact.
    """
    disable_unrolling()
    zero, buffers = broadcast_lanes(0), (messages, norms, scratch[0], scratch[1])
    for attempt in range(max_rerun_count + 1):
        if attempt:
            for lane in range(WIDTH - 1):
                _copy_boundary_message(is_backward, messages, len(norms), lane if is_backward else lane + 1)
        # One inlined copy for all semirings would compute each step in both kinds of arithmetic, and then select.
        if semiring == SCALED:
            has_converged = _run_recursion(zero, int(np.int64(SCALED)), is_backward, inputs, buffers, 0, attempt > 0)
        else:
            has_converged = _run_recursion(zero, semiring, is_backward, inputs, buffers, 0, attempt > 0)
        if has_converged:
            return WIDTH
    return max_rerun_count + 1


@kernel(refcount=False, is_long=True)
def run_sequential_lanes(
    semiring: int,
    is_backward: bool,
    inputs: RecursionInputs,
    messages: Floats,
    norms: Floats,
    scratch: Floats,
    exact_lane_count: int,
) -> None:
    """Run the lanes one after another, for short data and for chains that mix slowly.

    Parameters
    ----------
    semiring, is_backward, inputs
        Arithmetic, direction and the inputs of that direction. WIDTH readable numbers must follow a constant matrix.
    messages, norms : ndarray of shapes (K, size + lanes) and (size,)
        Outputs. A backward pass leaves `norms` unchanged.
    scratch : ndarray of shape (2, K + WIDTH, 1)
        Working memory.
    exact_lane_count : int
        Number of leading lanes to skip because their messages are already exact.
    """
    lane_count = messages.shape[1] - len(norms)
    disable_unrolling()
    for k in range(len(messages), scratch.shape[1]):
        scratch[0, k, 0] = 0 if semiring == SCALED else -np.inf
    for position in range(exact_lane_count, lane_count):
        lane = lane_count - 1 - position if is_backward else position
        if position:
            _copy_boundary_message(is_backward, messages, len(norms), lane)
        buffers = messages, norms, scratch[0], scratch[1]
        _run_recursion(0.0, semiring, is_backward, inputs, buffers, lane, exact_lane_count > 0)


@kernel(refcount=False, nogil=False)
def read_log_messages(semiring: int, messages: Floats, indices: Ints, out: Floats) -> None:
    """Copy some messages as logarithms. Scaled messages are normalized to a largest logarithm of zero.

    Parameters
    ----------
    semiring, messages
        Arithmetic and messages of a pass.
    indices : ndarray of shape (n,)
        Columns of `messages` to copy.
    out : ndarray of shape (n, K)
        Output.
    """
    disable_unrolling()
    for position, t in enumerate(indices):
        maximum = 0.0
        for k in range(len(messages)):
            maximum = select_maximum(messages[k, t], maximum)
        for k in range(len(messages)):
            out[position, k] = math.log(messages[k, t] / maximum) if semiring == SCALED else messages[k, t]


@kernel(refcount=False, nogil=False)
def are_messages_close(left: Floats, right: Floats) -> bool:
    """Test whether two log messages at the boundary of two tiles are equal within the tolerance.

    Parameters
    ----------
    left, right : ndarray of shape (K,)
        Results of `read_log_messages`.

    Returns
    -------
    bool
    """
    disable_unrolling()
    for k in range(len(left)):
        x, y = left[k], right[k]
        if not (x == y or abs(x - y) < _BOUNDARY_TOLERANCE * (1 - select_maximum(x, y))):
            return False
    return True


@kernel(refcount=False, nogil=False)
def link_lanes(is_viterbi: bool, transfers: Floats, first_messages: Floats) -> None:
    """Compute first_messages[l + 1] ∝ Σ_i first_messages[l, i] · transfers[l, i] in logarithms, for each lane l.

    Parameters
    ----------
    is_viterbi : bool
        Whether to maximize in place of summing.
    transfers : ndarray of shape (lanes, K, K)
        Log transfer matrix of each lane.
    first_messages : ndarray of shape (lanes, K)
        Row 0 is the input. The other rows are outputs, each with a maximum of zero.
    """
    disable_unrolling()
    for lane in range(len(first_messages) - 1):
        norm = -np.inf
        for j in range(first_messages.shape[1]):
            maximum, total = -np.inf, 0.0
            for i in range(first_messages.shape[1]):
                maximum = select_maximum(first_messages[lane, i] + transfers[lane, i, j], maximum)
            for i in range(first_messages.shape[1]):
                total += math.exp(first_messages[lane, i] + transfers[lane, i, j] - maximum)
            first_messages[lane + 1, j] = maximum if is_viterbi or maximum == -np.inf else maximum + math.log(total)
            norm = select_maximum(first_messages[lane + 1, j], norm)
        for j in range(first_messages.shape[1]):
            first_messages[lane + 1, j] = first_messages[lane + 1, j] - norm if norm > -np.inf else 0


@kernel(refcount=False)
def normalize_log_messages(start_mask: Bools, alpha: Floats, norms: Floats, log_totals: Floats) -> None:
    """Normalize log forward messages to a total probability of one, as scaled messages are.

    Parameters
    ----------
    start_mask : ndarray of shape (size,)
        Rows that start a sequence.
    alpha, norms : ndarray of shapes (K, size + lanes) and (size,)
        Forward messages and their norms, both updated in place.
    log_totals : ndarray of shape (size + lanes,)
        Working memory.
    """
    zero, lane_count, last_block = broadcast_lanes(0), alpha.shape[1] - len(norms), alpha.shape[1] - WIDTH
    for block in range(0, alpha.shape[1], WIDTH):
        t, total = min(block, last_block), zero
        for k in range(len(alpha)):
            total += compute_exp(load_lanes(zero, alpha, (k, t)))
        store_lanes(log_totals, t, math.log(total))
    for k in range(len(alpha)):
        for t in range(len(log_totals)):
            alpha[k, t] -= log_totals[t]
    for t in range(0, len(norms), WIDTH):
        previous = select_where(load_lanes(zero, start_mask, t), 0, load_lanes(zero, log_totals, t))
        store_lanes(norms, t, load_lanes(zero, norms, t) + load_lanes(zero, log_totals, t + lane_count) - previous)


@kernel(refcount=False, is_long=True)
def sum_log_densities(semiring: int, shifts: Floats, norms: Floats, owned_mask: Bools) -> float:
    """Sum log p(y_t | earlier rows), which is a row's shift plus its log norm.

    Parameters
    ----------
    semiring : int
        Representation of `norms`.
    shifts, norms, owned_mask : ndarray of shape (size,)
        Shifts from `rescale_densities`, forward norms, and the rows to include.

    Returns
    -------
    float
        The log-likelihood of those rows.
    """
    zero = total = broadcast_lanes(0)
    for block in range(0, len(norms), 4 * WIDTH):
        product = broadcast_lanes(1)  # A product of four scaled norms cannot underflow.
        for t in range(block, min(block + 4 * WIDTH, len(norms)), WIDTH):
            is_owned, norm = load_lanes(zero, owned_mask, t), load_lanes(zero, norms, t)
            total += select_where(is_owned, load_lanes(zero, shifts, t) + (zero if semiring == SCALED else norm), 0)
            product *= select_where(is_owned, norm, 1)
        if semiring == SCALED:
            total += math.log(product)
    return sum_lanes(total)


@kernel(refcount=False)
def sum_lane_log_norms(semiring: int, norms: Floats, out: Floats) -> None:
    """Sum the log norms along each lane.

    Parameters
    ----------
    semiring, norms
        Arithmetic and forward norms of a pass with WIDTH lanes.
    out : ndarray of shape (WIDTH,)
        Output.
    """
    zero = total = broadcast_lanes(0)
    for t in range(0, len(norms), WIDTH):
        total += math.log(load_lanes(zero, norms, t)) if semiring == SCALED else load_lanes(zero, norms, t)
    store_lanes(out, 0, total)
