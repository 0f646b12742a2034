"""The traceback of the Viterbi algorithm. Its forward half is the forward recursion in MAX_PLUS."""

import numpy as np

from latentia.backends.cpu.hmm.propagation import RecursionInputs, load_transition
from latentia.core.arrays import Array, Floats, Ints
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.simd import (
    WIDTH,
    Lanes,
    any_lane,
    broadcast_lanes,
    broadcast_like,
    disable_unrolling,
    load_lanes,
    select_maximum,
    select_where,
    store_lanes,
)

_MAX_VECTORIZED_STATES = 12  # Up to here, tracing all lanes from every state is faster than each from its own state.


@inline_step
def _find_predecessor(zero: Lanes, inputs: RecursionInputs, scores: Floats, state: int, t: int) -> Lanes:
    """Return the state before packed row t on the best path through `state`. Ties go to the lowest index."""
    matrix, band, _, start_mask = inputs
    is_start = load_lanes(zero, start_mask, t)
    best_state, best_score = broadcast_like(zero, 0), broadcast_like(zero, -np.inf)
    is_banded = not any_lane(is_start)
    for i in range(band[state, 0] if is_banded else 0, band[state, 1] if is_banded else len(scores)):
        transition = select_where(is_start, 0, load_transition(zero, matrix, False, state, i, t))
        score = load_lanes(zero, scores, (i, t)) + transition
        best_state, best_score = select_where(score > best_score, i, best_state), select_maximum(score, best_score)
    return best_state


@kernel(refcount=False)
def trace_back(inputs: RecursionInputs, scores: Floats, last_state: int, path: Floats) -> None:
    """Trace the most probable path.

    Every lane is traced from its own best last state. Each is then retraced from the first state of the next lane,
    until it merges with the stored path.

    Parameters
    ----------
    inputs, scores
        Inputs and messages of a forward pass in MAX_PLUS.
    last_state : int
        State of the last row, or -1 for the state with the best score.
    path : ndarray of shape (size + lanes,)
        Receives the state indices, in the layout of the messages.
    """
    disable_unrolling()
    zero, size = broadcast_lanes(0), len(inputs[3])
    lane_count = len(path) - size
    for t in range(size, len(path)):
        path[t] = 0
        for k in range(len(scores)):
            if scores[k, t] > scores[int(path[t]), t]:
                path[t] = k
    if last_state >= 0:
        path[-1] = last_state
    if lane_count == WIDTH and len(scores) <= _MAX_VECTORIZED_STATES:
        for t in range(size - WIDTH, -1, -WIDTH):
            states, predecessors = load_lanes(zero, path, t + WIDTH), zero
            for k in range(len(scores)):
                predecessors = select_where(states == k, _find_predecessor(zero, inputs, scores, k, t), predecessors)
            store_lanes(path, t, predecessors)
    else:
        for t in range(size - 1, -1, -1):
            store_lanes(path, t, _find_predecessor(0.0, inputs, scores, int(load_lanes(0.0, path, t + lane_count)), t))
    for lane in range(lane_count - 2, -1, -1):
        state, t = path[lane + 1], size + lane
        while path[t] != state:
            path[t], t = state, t - lane_count
            if t < 0:
                break
            state = _find_predecessor(0.0, inputs, scores, int(state), t)


@kernel
def link_end_states(predecessors: Array, last_state: int) -> Ints:
    """Find the last state of each lane on the most probable path.

    Parameters
    ----------
    predecessors : ndarray of shape (K, lanes)
        For each possible last state of a lane, the state before that lane.
    last_state : int
        Last state of the last lane.

    Returns
    -------
    ndarray of shape (lanes,)
        State indices.
    """
    end_states = np.empty(predecessors.shape[1], np.int64)
    for lane in range(len(end_states) - 1, -1, -1):
        end_states[lane] = last_state
        last_state = predecessors[last_state, lane]
    return end_states
