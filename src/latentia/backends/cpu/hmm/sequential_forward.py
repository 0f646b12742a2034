"""The forward recursion of a chain that is a list of edges, and whose visits may have explicit durations.

It runs row by row in logarithms. A hypothesis is a state and the age of its current visit, which is 0 in its first row.
"""

import math

import numpy as np

from latentia.backends.semirings import MIN_LINEAR_SUM
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import inline, kernel
from latentia.jit.simd import (
    WIDTH,
    broadcast_lanes,
    load_lanes,
    max_lanes,
    select_maximum,
    select_where,
    store_lanes,
    sum_lanes,
)

# Planes of the record of a pass, of shape (rows, planes, K). All but COUNT are logarithms. DENSITY is the emission
# density over the row's normalizer. PREDICTED and ENTRY are the probabilities, given earlier rows, of the state and of
# a new visit to it. EXIT is the filtered probability that a visit ends. FIRST is the score of the sequence's first
# visit, and COUNT the number of other hypotheses. A chain without durations has only the first three planes.
DENSITY, PREDICTED, EXIT, ENTRY, FIRST, COUNT = range(6)

# Rows of the duration tables, of shape (7, K, ages). FIRST_VISIT + (MASS, SURVIVAL, BOUND) serve the first visit.
MASS, SURVIVAL, BOUND, FIRST_VISIT, HAZARD = 0, 1, 2, 3, 6

# Smaller weights and hazards count as zero, so that no product is subnormal, and a small sum is recomputed in logs.
MIN_HAZARD, _MIN_LOG_WEIGHT, _MIN_HAZARD_SUM = 1e-150, -340.0, 1e-120

# Offsets of each state's incoming edges, their sources, and probabilities and logarithms of shape (rows or 1, edges).
type EdgeArrays = tuple[Ints, Ints, Floats, Floats]


@inline
def _sum_incoming(edges: EdgeArrays, row: int, state: int, log_exits: Floats, is_viterbi: bool) -> float:
    """Return the log sum, or the maximum, over the edges into `state`."""
    offsets, sources, _, log_probs = edges
    maximum, total = -np.inf, 0.0
    for edge in range(offsets[state], offsets[state + 1]):
        maximum = max(maximum, log_exits[sources[edge]] + log_probs[row, edge])
    if is_viterbi or maximum == -np.inf:
        return maximum
    for edge in range(offsets[state], offsets[state + 1]):
        total += math.exp(log_exits[sources[edge]] + log_probs[row, edge] - maximum)
    return maximum + math.log(total)


@inline
def _sum_hypotheses(
    scores: Floats, tables: Floats, k: int, count: int, table: int, shift: float
) -> tuple[float, float]:
    """Return Σ w and Σ w · hazard, with w = exp(score + table − shift)."""
    total = hazard_total = broadcast_lanes(0.0)
    for age in range(0, count, WIDTH):
        exponents = load_lanes(total, scores, (k, age)) + load_lanes(total, tables, (table, k, age)) - shift
        weights = select_where(exponents < _MIN_LOG_WEIGHT, 0.0, math.exp(exponents))
        total += weights
        hazard_total += weights * load_lanes(total, tables, (HAZARD, k, age))
    return sum_lanes(total), sum_lanes(hazard_total)


@inline
def _maximize_hypotheses(scores: Floats, tables: Floats, k: int, count: int) -> tuple[float, float, float]:
    """Return the largest score + table, for MASS, SURVIVAL and BOUND."""
    mass = survival = bound = broadcast_lanes(-np.inf)
    for age in range(0, count, WIDTH):
        values = load_lanes(mass, scores, (k, age))
        mass = select_maximum(values + load_lanes(mass, tables, (MASS, k, age)), mass)
        survival = select_maximum(values + load_lanes(mass, tables, (SURVIVAL, k, age)), survival)
        bound = select_maximum(values + load_lanes(mass, tables, (BOUND, k, age)), bound)
    return max_lanes(mass), max_lanes(survival), max_lanes(bound)


@inline
def _predict_visits(
    scores: Floats, tables: Floats, t: int, k: int, position: int, is_viterbi: bool, margin: float, record: Floats
) -> None:
    """Prune the oldest hypotheses of state k, and then record its PREDICTED and its EXIT without the density."""
    count, first = int(record[t, COUNT, k]), record[t, FIRST, k]
    log_exit, log_predicted, max_bound = _maximize_hypotheses(scores, tables, k, count)
    while count and (
        scores[k, count - 1] + tables[SURVIVAL, k, count - 1] == -np.inf
        or scores[k, count - 1] + tables[BOUND, k, count - 1] < max_bound - margin
    ):
        count -= 1
        scores[k, count] = -np.inf
    first_exit = first_predicted = -np.inf
    if first > -np.inf and not first + tables[FIRST_VISIT + BOUND, k, position] < max_bound - margin:
        first_exit = first + tables[FIRST_VISIT + MASS, k, position]
        first_predicted = first + tables[FIRST_VISIT + SURVIVAL, k, position]
    record[t, COUNT, k], record[t, FIRST, k] = count, first if first_predicted > -np.inf else -np.inf
    log_exit, log_predicted = max(log_exit, first_exit), max(log_predicted, first_predicted)
    if not is_viterbi and log_predicted > -np.inf:
        total, exit_total = _sum_hypotheses(scores, tables, k, count, SURVIVAL, log_predicted)
        if first_predicted > -np.inf:
            total += math.exp(first_predicted - log_predicted)
            exit_total += math.exp(first_exit - log_predicted)
        if exit_total > _MIN_HAZARD_SUM:
            log_exit = log_predicted + math.log(exit_total)
        elif log_exit > -np.inf:
            exit_total = _sum_hypotheses(scores, tables, k, count, MASS, log_exit)[0]
            log_exit += math.log(exit_total + math.exp(first_exit - log_exit))
        log_predicted += math.log(total)
    record[t, PREDICTED, k], record[t, EXIT, k] = log_predicted, log_exit


@inline
def _normalize_row(record: Floats, t: int, is_viterbi: bool) -> float:
    """Subtract the row's log normalizer from its densities and return it. It is NaN if a density is NaN or +inf."""
    state_count, maximum, total, is_valid = record.shape[2], -np.inf, 0.0, True
    for k in range(state_count):
        is_valid &= record[t, DENSITY, k] < np.inf
        maximum = max(maximum, record[t, PREDICTED, k] + record[t, DENSITY, k])
    if not (is_valid and maximum > -np.inf):
        for k in range(state_count):
            record[t, DENSITY, k] = -np.inf
        return -np.inf if is_valid else np.nan
    for k in range(state_count):
        record[t, DENSITY, k] -= maximum
    if is_viterbi:
        return maximum
    for k in range(state_count):
        log_joint = record[t, PREDICTED, k] + record[t, DENSITY, k]
        if log_joint > -50:
            total += math.exp(log_joint)
    log_total = math.log(total)
    for k in range(state_count):
        record[t, DENSITY, k] -= log_total
    return maximum + log_total


@kernel
def run_sequential_forward(
    edges: EdgeArrays,
    tables: Floats,
    log_initial: Floats,
    start_mask: Bools,
    state: tuple[Floats, Floats, Ints],
    is_viterbi: bool,
    margin: float,
    record: Floats,
    log_norms: Floats,
) -> int:
    """Filter consecutive rows. An impossible row, and the rest of its sequence, have a log normalizer of -inf.

    Parameters
    ----------
    edges : tuple of ndarray
        Transitions between visits.
    tables : ndarray of shape (7, K, ages + WIDTH), or (0, 0, 0) if every visit is one row
        Duration tables.
    log_initial : ndarray of shape (K,)
        Log initial probabilities.
    start_mask : ndarray of shape (at least rows,)
        Rows that start a sequence.
    state : tuple of ndarray
        Updated in place: the previous row of the record; the scores by age in the next row, (K, ages + WIDTH + 1),
        padded with -inf; and the next row's index in its sequence, (1,).
    is_viterbi : bool
        Whether to maximize over paths in place of summing.
    margin : float
        A hypothesis is dropped once a younger one of its state is this many nats more probable under any future.
    record : ndarray of shape (rows, planes, K)
        Holds the emission log densities in its DENSITY plane, and receives the results.
    log_norms : ndarray of shape (rows,)
        Receives log p(row | earlier rows).

    Returns
    -------
    int
        Number of rows processed, which is less than `rows` if a hypothesis has outlived the tables.
    """
    offsets, sources, probs, _ = edges
    previous, scores, position = state
    state_count, has_durations, max_age = len(log_initial), len(tables) > 0, tables.shape[2] - WIDTH
    log_exits, exits = previous[EXIT], np.empty(state_count)
    for t in range(len(record)):
        if start_mask[t]:
            position[0] = 0
            for k in range(state_count):
                record[t, PREDICTED, k] = log_initial[k]
                if has_durations:
                    for age in range(int(previous[COUNT, k]) + 1):
                        scores[k, age] = -np.inf
                    record[t, ENTRY, k], record[t, FIRST, k], record[t, COUNT, k] = -np.inf, log_initial[k], 0
        else:
            for k in range(state_count if has_durations else 0):
                if previous[COUNT, k] >= max_age or (previous[FIRST, k] > -np.inf and position[0] >= max_age):
                    return t
            for k in range(0 if is_viterbi else state_count):
                exits[k] = math.exp(log_exits[k]) if log_exits[k] > -600 else 0.0
            row = min(t, len(probs) - 1)
            for k in range(state_count):
                total = 0.0
                for edge in range(offsets[k], offsets[k] if is_viterbi else offsets[k + 1]):
                    total += exits[sources[edge]] * probs[row, edge]
                if total > MIN_LINEAR_SUM:
                    log_entry = math.log(total)
                else:
                    log_entry = _sum_incoming(edges, row, k, log_exits, is_viterbi)
                record[t, PREDICTED, k] = log_entry
                if has_durations:
                    record[t, ENTRY, k] = scores[k, 0] = log_entry
                    record[t, FIRST, k], record[t, COUNT, k] = previous[FIRST, k], previous[COUNT, k] + 1
        for k in range(state_count):
            if has_durations:
                _predict_visits(scores, tables, t, k, position[0], is_viterbi, margin, record)
            else:
                record[t, EXIT, k] = record[t, PREDICTED, k]
        log_norms[t] = _normalize_row(record, t, is_viterbi)
        for k in range(state_count):
            log_density = record[t, DENSITY, k]
            record[t, EXIT, k] += log_density
            if has_durations:
                record[t, FIRST, k] += log_density
                increments = broadcast_lanes(log_density)
                for age in range((int(record[t, COUNT, k]) - 1) // WIDTH * WIDTH, -1, -WIDTH):
                    store_lanes(scores, (k, age + 1), load_lanes(increments, scores, (k, age)) + increments)
        for plane in range(record.shape[1]):
            for k in range(state_count):
                previous[plane, k] = record[t, plane, k]
        position[0] += 1
    return len(record)
