"""Exact messages in every lane of a tile, by the cheapest strategy that the chain's mixing time allows."""

import numpy as np

from latentia.backends.cpu.hmm.forward_backward import (
    link_lanes,
    run_parallel_lanes,
    run_sequential_lanes,
    sum_lane_log_norms,
)
from latentia.backends.cpu.hmm.one_way import link_one_way_lanes
from latentia.backends.cpu.hmm.propagation import FORWARD, RecursionInputs
from latentia.backends.cpu.hmm.transition_operator import TransitionOperator
from latentia.backends.semirings import LOG, MAX_PLUS, SCALED
from latentia.core.arrays import Floats
from latentia.core.scratch import get_scratch
from latentia.jit.decorators import jitable
from latentia.jit.simd import WIDTH

# A chain mixes slowly if its lanes have not converged within either limit.
_MAX_RERUN_STEP_COUNT, _MAX_RERUN_COUNT = 2048, 8
# Within these limits, linking lanes through transfer matrices is faster than running them sequentially.
MAX_LINKED_STATE_COUNT, MIN_LINKED_STEP_COUNT = 12, 128

# The log transfer matrices of a tile's lanes, (lanes, K, K), by semiring. For a one-way chain, the first messages of
# the lanes instead, by direction and incoming message.
type Transfers = dict[int | tuple[bool, bytes | None], Floats]


@jitable
def get_max_rerun_count(step_count: int) -> int:
    """Return the number of reruns after which lanes that have not converged count as mixing slowly.

    Parameters
    ----------
    step_count : int
        Number of rows in a lane.

    Returns
    -------
    int
    """
    count = _MAX_RERUN_STEP_COUNT // step_count
    return 1 if count < 1 else count if count < _MAX_RERUN_COUNT else _MAX_RERUN_COUNT


def can_link_lanes(state_count: int, lane_count: int, size: int) -> bool:
    """Test whether lanes that do not converge are linked through their transfer matrices.

    Parameters
    ----------
    state_count, lane_count, size : int
        Numbers of states, lanes and packed rows.

    Returns
    -------
    bool
    """
    return lane_count > 1 and state_count <= MAX_LINKED_STATE_COUNT and size // lane_count >= MIN_LINKED_STEP_COUNT


def compute_messages(
    operator: TransitionOperator,
    is_backward: bool,
    inputs: tuple[RecursionInputs, RecursionInputs],
    incoming: Floats | None,
    mixes_slowly: bool,
    transfers: Transfers,
    messages: Floats,
    norms: Floats,
) -> bool:
    """Run the recursion in one direction over all lanes.

    Parameters
    ----------
    operator, is_backward, inputs
        Transition matrices, direction, and the inputs of both directions.
    incoming : ndarray of shape (K,) or None
        Log message that enters the tile. None stands for a uniform message.
    mixes_slowly : bool
        Whether the chain is already known to mix too slowly for reruns to converge.
    transfers : dict
        Cache that this function reads and fills, for the opposite direction and for reruns of the tile.
    messages, norms : ndarray of shapes (K, size + lanes) and (size,)
        Outputs. A backward pass leaves `norms` unchanged.

    Returns
    -------
    bool
        Whether the chain mixes slowly.
    """
    semiring, state_count, lane_count = operator.semiring, len(messages), messages.shape[1] - len(norms)
    first_messages = messages[:, : -lane_count - 1 : -1] if is_backward else messages[:, :lane_count]
    first_messages.fill(1 if semiring == SCALED else 0)
    if incoming is not None:
        first_messages[:, 0] = np.exp(incoming) if semiring == SCALED else incoming
    arguments, exact_lane_count = (semiring, is_backward, inputs[is_backward], messages, norms), 0
    if operator.banded and lane_count == 1:
        operator.banded[is_backward].run_recursion(*arguments)
        return True
    if lane_count > 1:
        scratch, step_count = get_scratch("work", 2, state_count, WIDTH), len(norms) // lane_count
        if not mixes_slowly:
            exact_lane_count = run_parallel_lanes(*arguments, scratch, get_max_rerun_count(step_count))
            if exact_lane_count == lane_count:
                return False
        if can_link_lanes(state_count, lane_count, len(norms)):
            # Smoothing repeats the forward pass from the same message, after the backward message has arrived.
            key = is_backward, None if incoming is None else incoming.tobytes()
            if key in transfers:
                first_messages[:] = transfers[key]
            elif semiring not in transfers and link_one_way_lanes(*arguments[:3], incoming, messages):
                transfers[key] = first_messages.copy()
            else:
                if semiring not in transfers:
                    transfers[semiring] = _compute_transfers(semiring, inputs[FORWARD], messages, scratch)
                oriented = transfers[semiring][::-1].mT.copy() if is_backward else transfers[semiring]
                first_messages[:] = _compute_first_messages(semiring, oriented, incoming)
            run_parallel_lanes(*arguments, scratch, 0)
            return True
    run_sequential_lanes(*arguments, get_scratch("single lane", 2, state_count + WIDTH, 1), exact_lane_count)
    return lane_count > 1


@np.errstate(divide="ignore", invalid="ignore")
def _compute_transfers(semiring: int, inputs: RecursionInputs, messages: Floats, scratch: Floats) -> Floats:
    """Return each lane's forward log transfer matrix, (lanes, K, K), by running it once from each state."""
    state_count, start_mask = len(messages), inputs[3]
    norms = get_scratch("transfer norms", messages.shape[1] - WIDTH)
    transfers, log_scales = np.empty((WIDTH, state_count, state_count)), np.empty(WIDTH)
    first_starts = start_mask.reshape(-1, WIDTH).argmax(axis=0) * WIDTH + np.arange(WIDTH)
    for state, unit_message in enumerate(np.eye(state_count)):
        messages[:, :WIDTH] = (unit_message if semiring == SCALED else np.log(unit_message))[:, None]
        run_parallel_lanes(semiring, False, inputs, messages, norms, scratch, 0)
        sum_lane_log_norms(semiring, norms, log_scales)
        if semiring == LOG and start_mask[first_starts].any():
            # At the end of a sequence every state contributes, but the norms hold only the largest.
            log_scales += start_mask[first_starts] * np.logaddexp.reduce(messages[:, first_starts])
        last_messages = messages[:, -WIDTH:]
        transfers[:, state] = ((np.log(last_messages) if semiring == SCALED else last_messages) + log_scales).T
    transfers[np.isnan(transfers)] = -np.inf  # From a state that cannot emit the lane's first row.
    return transfers


def _compute_first_messages(semiring: int, transfers: Floats, incoming: Floats | None) -> Floats:
    """Return every lane's exact first message, (K, lanes)."""
    log_messages = np.zeros(transfers.shape[:2])
    log_messages[0] = 0 if incoming is None else incoming
    link_lanes(semiring == MAX_PLUS, transfers, log_messages)
    return np.exp(log_messages.T) / np.exp(log_messages).sum(axis=1) if semiring == SCALED else log_messages.T
