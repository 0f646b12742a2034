"""The n most probable paths, by Lawler's method on one Viterbi pass.

A path is traced backward through decisions. The best path takes the best option at each, and any other differs from a
better path by one rank at one decision, after which it takes the best options again. The loss is known beforehand.
"""

import heapq
import math

import numpy as np

from latentia.core.arrays import Ints
from latentia.inference.hmm.parameters import HMMParameters
from latentia.inference.hmm.sequential.engine import ForwardPass, SequentialEngine
from latentia.inference.hmm.sequential.filter_state import PRUNING_MARGIN

type _Deviations = tuple[int, ...]  # Flat indices into `choices`, in tracing order, each repeated by its rank.


def find_best_paths(engine: SequentialEngine, parameters: HMMParameters, path_count: int) -> list[tuple[float, Ints]]:
    """Find the most probable paths through all sequences.

    Parameters
    ----------
    engine, parameters
        Data and model.
    path_count : int
        Number of paths.

    Returns
    -------
    list of tuple
        Log joint probability and states, best first. Paths of probability zero are omitted.
    """
    margin = PRUNING_MARGIN
    while True:
        forward = engine.run_forward(parameters, range(len(engine.dataset)), True, margin)
        paths = _enumerate_paths(forward, path_count)
        # Every pruned path loses more than `margin`, so the list is exact if its last path loses less.
        max_loss = paths[-1][0] if len(paths) == path_count else math.inf
        if max_loss <= margin or not forward.tables.length:
            log_prob = float(forward.log_norms.sum())
            return [(log_prob - loss, states) for loss, states in paths]
        margin = max_loss + 1


def _enumerate_paths(forward: ForwardPass, path_count: int) -> list[tuple[float, Ints]]:
    """Return each path's loss against the best, and its states."""
    row_count = len(forward.rows)
    tracing_order = np.arange(2 * row_count).reshape(-1, 2)[::-1].ravel()  # It is its own inverse.
    paths: list[tuple[float, Ints]] = []
    candidates: list[tuple[float, _Deviations]] = [(0.0, ())]
    while candidates and len(paths) < path_count:
        loss, deviations = heapq.heappop(candidates)
        gaps = np.bincount(np.array(deviations, np.int64), minlength=2 * row_count).astype(float)
        paths.append((loss, forward.trace_paths(gaps.reshape(1, -1, 2))[0]))
        decisions = tracing_order[tracing_order[deviations[-1]] if deviations else 0 :]
        decisions = decisions[gaps[decisions] < np.inf]
        if len(decisions) > (remaining_count := path_count - len(paths)):
            decisions = decisions[gaps[decisions].argpartition(remaining_count)[:remaining_count]]
        for decision, gap in zip(decisions.tolist(), gaps[decisions].tolist(), strict=True):
            heapq.heappush(candidates, (loss + gap, (*deviations, decision)))
        if len(candidates) > 4 * path_count:
            candidates = heapq.nsmallest(remaining_count, candidates)
    return paths
