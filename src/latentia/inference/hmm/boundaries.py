"""Reconciliation of the messages at the boundaries between consecutive segments: tiles, or groups of tiles.

A segment first runs from uniform messages. If the chain mixes within the segment's halo, the messages at its own rows
are exact. That is verified at every boundary, and a segment that fails is rerun from its neighbor's message.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from latentia.backends.cpu.hmm.forward_backward import are_messages_close
from latentia.backends.cpu.hmm.propagation import BACKWARD, FORWARD
from latentia.backends.cpu.hmm.tile_pass import Messages

# Schedules. SPECULATIVE runs all segments at once from uniform messages. SEQUENTIAL is for chains that mix too slowly
# for that. FORWARD_ONLY is sequential too, but only the forward messages are needed: the value will be recomputed.
SPECULATIVE, SEQUENTIAL, FORWARD_ONLY = 0, 1, 2

# Rows of `TileResult.boundary_messages[direction]`: the messages where the owned rows begin and end in that direction,
# and where the halo of the next segment begins.
_UPSTREAM, _DOWNSTREAM, _NEXT_HALO = 0, 1, 2


@dataclass
class TileResult[Value]:
    """The result of a job on one segment.

    Attributes
    ----------
    value : object
        What the job computed.
    boundary_messages : dict
        For each direction that ran, log messages of shape (3, K) at `TileLayout.boundary_indices`.
    mixes_slowly : bool
        Whether the chain mixed slowly even within a tile.
    """

    value: Value
    boundary_messages: Messages
    mixes_slowly: bool


type Requests = dict[int, Messages]  # The indices of segments to run, each with its incoming messages.
type Merge[Value] = Callable[[Value, Value], Value]


def reconcile_boundaries[Value](
    segment_count: int,
    run_segments: Callable[[Requests, int], dict[int, TileResult[Value]]],
    outer_messages: Messages,
    schedule: int,
) -> list[TileResult[Value]]:
    """Run consecutive segments until the messages agree at every boundary.

    Parameters
    ----------
    segment_count : int
        Number of segments.
    run_segments : callable
        Takes requests and a schedule, and returns the results by index.
    outer_messages : dict
        Messages that enter the first and the last segment, where they are known.
    schedule : int
        SPECULATIVE, SEQUENTIAL or FORWARD_ONLY.

    Returns
    -------
    list of TileResult
        The final result of each segment.
    """
    indices = range(segment_count)
    results: dict[int, TileResult[Value]] = {}
    incoming: list[Messages] = [{} for _ in indices]
    for direction, message in outer_messages.items():
        incoming[-1 if direction == BACKWARD else 0][direction] = message

    def update_incoming(index: int, direction: int) -> bool:
        """Record the neighbor's message, and return True, unless the segment has already run from an equal one."""
        neighbor = results.get(index + 1 if direction == BACKWARD else index - 1)
        if not neighbor or direction not in neighbor.boundary_messages:
            return False
        expected = neighbor.boundary_messages[direction]
        if index in results:
            actual = results[index].boundary_messages.get(direction)
            if actual is None or are_messages_close(actual[_UPSTREAM], expected[_DOWNSTREAM]):
                return False
        incoming[index][direction] = expected[_NEXT_HALO]
        return True

    def run_indices(selected: Iterable[int], schedule: int) -> None:
        results.update(run_segments({index: incoming[index] for index in selected}, schedule))

    def probe_mixing(index: int) -> bool:
        """Rerun one segment from its corrected messages, and return whether its outgoing messages are unchanged."""
        previous = results[index].boundary_messages
        run_indices([index], schedule)
        return all(
            direction in previous and are_messages_close(previous[direction][_DOWNSTREAM], messages[_DOWNSTREAM])
            for direction, messages in results[index].boundary_messages.items()
        )

    run_indices(indices if schedule == SPECULATIVE else [0], schedule)
    if schedule == SPECULATIVE:  # A chain that mixes within one segment needs at most one more parallel round.
        stale = [index for index in indices if update_incoming(index, FORWARD) | update_incoming(index, BACKWARD)]
        if not stale:
            return [results[index] for index in indices]
        if all(result.mixes_slowly for result in results.values()):
            schedule = SEQUENTIAL
        if schedule == SPECULATIVE or segment_count <= 2 or probe_mixing(stale.pop(len(stale) // 2)):
            run_indices(stale, schedule)

    # Every other chain needs the segments in order. Values that depend on later rows wait for the backward loop.
    defers_values = schedule == SEQUENTIAL and BACKWARD in results[0].boundary_messages
    for index in indices:
        if update_incoming(index, FORWARD):
            run_indices([index], FORWARD_ONLY if defers_values and index < segment_count - 1 else schedule)
    if defers_values:
        results = {index: result for index, result in results.items() if BACKWARD in result.boundary_messages}
    for index in reversed(indices):
        if update_incoming(index, BACKWARD) or index not in results:
            run_indices([index], schedule)
    return [results[index] for index in indices]


def join_results[Value](results: list[TileResult[list[Value]]], merge: Merge[Value] | None) -> TileResult[list[Value]]:
    """Combine reconciled segments into one.

    Parameters
    ----------
    results : list of TileResult
        Consecutive segments, each with a list of values.
    merge : callable or None
        Reduces the values to one. None keeps them all.

    Returns
    -------
    TileResult
        The values, and the messages at the two outer boundaries.
    """
    values = [value for result in results for value in result.value]
    first, last = results[0].boundary_messages, results[-1].boundary_messages
    boundary_messages = {
        direction: np.concatenate([upstream[direction][:_DOWNSTREAM], downstream[direction][_DOWNSTREAM:]])
        for direction, upstream, downstream in ((FORWARD, first, last), (BACKWARD, last, first))
        if direction in upstream and direction in downstream
    }
    mixes_slowly = all(result.mixes_slowly for result in results)
    return TileResult([reduce(merge, values)] if merge else values, boundary_messages, mixes_slowly)
