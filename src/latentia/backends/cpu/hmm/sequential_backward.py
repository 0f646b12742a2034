"""Backward passes over the record of `run_sequential_forward`, and forward simulation of the same chains.

The passes distribute posterior probability, or trace one path, so they need no backward messages.
"""

import math

import numpy as np

from latentia.backends.cpu.hmm.sequential_forward import (
    COUNT,
    DENSITY,
    ENTRY,
    EXIT,
    FIRST,
    FIRST_VISIT,
    MASS,
    PREDICTED,
    SURVIVAL,
    EdgeArrays,
)
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import inline, kernel
from latentia.jit.simd import WIDTH, broadcast_lanes, load_lanes, store_lanes

_MIN_LOG_ENTRY = -300.0  # The flows into a less probable entry are computed from logarithms.
_MIN_EXIT_PROBABILITY = 1e-40  # Visits that end with a smaller posterior probability change no sum.


@inline
def _score_visits(record: Floats, tables: Floats, t: int, k: int, position: int, table: int, out: Floats) -> int:
    """Write the log weight of each visit to k that ends at row t, by age and then the first visit. Return the count."""
    count, log_density = int(record[t, COUNT, k]), 0.0
    for age in range(count):
        log_density += record[t - age, DENSITY, k]
        out[age] = record[t - age, ENTRY, k] + log_density + tables[table, k, age]
    first = record[t, FIRST, k]
    out[count] = first + tables[FIRST_VISIT + table, k, position] if first > -np.inf else first
    return count + 1


@kernel
def compute_sequential_posteriors(
    edges: EdgeArrays,
    tables: Floats,
    sequence_offsets: Ints,
    record: Floats,
    weights: Floats,
    flows: Floats,
    duration_counts: Floats,
) -> None:
    """Compute the posterior probabilities of states, transitions and durations. The outputs must start at zero.

    Parameters
    ----------
    edges, tables, record
        As in `run_sequential_forward`, after it has run on possible data.
    sequence_offsets : ndarray of shape (sequences + 1,)
        Boundaries of the sequences.
    weights : ndarray of shape (rows, K)
        Receives P(state | all rows).
    flows : ndarray of shape (rows or 1, edges)
        Receives the probability of each edge into each row, or its sum over the rows.
    duration_counts : ndarray of shape (5, K, ages)
        Receives the expected number of visits by their last age: in row MASS if they end, in row SURVIVAL if the
        sequence does, and FIRST_VISIT rows further for first visits.
    """
    offsets, sources, probs, log_probs = edges
    state_count, has_durations = record.shape[2], len(tables) > 0
    entry_plane = ENTRY if has_durations else PREDICTED
    entries = np.zeros(weights.shape) if has_durations else weights
    exits, filtered_exits, terms = np.empty(state_count), np.empty(state_count), np.zeros(tables.shape[2] + 1)
    for sequence in range(len(sequence_offsets) - 1):
        start, last = sequence_offsets[sequence], sequence_offsets[sequence + 1] - 1
        for t in range(last, start - 1, -1):
            for k in range(state_count):
                exits[k] = math.exp(record[t, PREDICTED, k] + record[t, DENSITY, k]) if t == last else 0.0
                filtered_exits[k] = math.exp(record[t, EXIT, k]) if record[t, EXIT, k] > -700 else 0.0
            row, flow_row = min(t + 1, len(probs) - 1), min(t + 1, len(flows) - 1)
            for k in range(state_count if t < last else 0):
                entry, log_entry = entries[t + 1, k], record[t + 1, entry_plane, k]
                if entry == 0:
                    continue
                factor = entry * math.exp(-max(log_entry, _MIN_LOG_ENTRY))
                for edge in range(offsets[k], offsets[k + 1]):
                    source = sources[edge]
                    if log_entry > _MIN_LOG_ENTRY:
                        flow = factor * filtered_exits[source] * probs[row, edge]
                    else:
                        flow = entry * math.exp(record[t, EXIT, source] + log_probs[row, edge] - log_entry)
                    exits[source] += flow
                    flows[flow_row, edge] += flow

            for k in range(state_count):
                if not has_durations:
                    weights[t, k] = exits[k]
                    continue
                if exits[k] <= (_MIN_EXIT_PROBABILITY if record[t, FIRST, k] == -np.inf else 0):
                    continue
                table = SURVIVAL if t == last else MASS
                log_total = record[t, PREDICTED, k] + record[t, DENSITY, k] if t == last else record[t, EXIT, k]
                count = _score_visits(record, tables, t, k, t - start, table, terms) - 1
                shifts, total = broadcast_lanes(log_total), 0.0
                for age in range(0, count + 1, WIDTH):
                    store_lanes(terms, (age,), math.exp(load_lanes(shifts, terms, (age,)) - shifts))
                for age in range(count + 1):
                    total += terms[age]
                scale, coverage = exits[k] / total, 0.0  # Normalizing keeps rounding errors from compounding.
                if terms[count] > 0:
                    duration_counts[FIRST_VISIT + table, k, t - start] += scale * terms[count]
                    for covered_row in range(start, t + 1):
                        weights[covered_row, k] += scale * terms[count]
                for age in range(count - 1, -1, -1):
                    probability = scale * terms[age]
                    coverage += probability
                    duration_counts[table, k, age] += probability
                    entries[t - age, k] += probability
                    weights[t - age, k] += coverage


@inline
def _choose_term(terms: Floats, count: int, choice: float, is_viterbi: bool) -> tuple[int, float]:
    """Return the term of rank `choice` and its lead over the next, or the one that the uniform `choice` samples."""
    index, value, next_value = 0, 0.0, 0.0
    for rank in range(int(choice) + 2 if is_viterbi else 1):
        best = 0
        for i in range(1, count):
            best = i if terms[i] > terms[best] else best
        next_value = terms[best]
        if is_viterbi and rank <= choice:
            index, value, terms[best] = best, terms[best], -np.inf
    if is_viterbi:
        return index, value - next_value
    total = 0.0
    for i in range(count):
        total += math.exp(terms[i] - next_value)
        terms[i] = total
    while index < count - 1 and terms[index] <= choice * total:
        index += 1
    return index, 0.0


@kernel
def trace_sequential_paths(
    edges: EdgeArrays,
    tables: Floats,
    sequence_offsets: Ints,
    record: Floats,
    is_viterbi: bool,
    choices: Floats,
    paths: Ints,
) -> None:
    """Trace paths backward, with two decisions in the last row of each visit: its state, and its age.

    Parameters
    ----------
    edges, tables, sequence_offsets, record
        As in `compute_sequential_posteriors`.
    is_viterbi : bool
        Whether the forward pass maximized over paths.
    choices : ndarray of shape (paths, rows, 2)
        For each decision, a uniform variate, or if `is_viterbi` the rank of the option to take. Receives the nats
        that the next rank would lose, and inf in the rows without a decision.
    paths : ndarray of shape (paths, rows)
        Receives the states.
    """
    offsets, sources, _, log_probs = edges
    state_count = record.shape[2]
    terms = np.empty(max(state_count, tables.shape[2]) + 1)
    for path in range(len(paths)):
        for sequence in range(len(sequence_offsets) - 1):
            start, last = sequence_offsets[sequence], sequence_offsets[sequence + 1] - 1
            t, k = last, 0
            while t >= start:
                count, row = state_count if t == last else offsets[k + 1] - offsets[k], min(t + 1, len(log_probs) - 1)
                for i in range(count):
                    if t == last:
                        terms[i] = record[t, PREDICTED, i] + record[t, DENSITY, i]
                    else:
                        terms[i] = record[t, EXIT, sources[offsets[k] + i]] + log_probs[row, offsets[k] + i]
                index, state_gap = _choose_term(terms, count, choices[path, t, 0], is_viterbi)
                k, age, age_gap = index if t == last else sources[offsets[k] + index], 0, np.inf
                if len(tables):
                    count = _score_visits(record, tables, t, k, t - start, SURVIVAL if t == last else MASS, terms)
                    index, age_gap = _choose_term(terms, count, choices[path, t, 1], is_viterbi)
                    age = t - start if index == count - 1 else index
                for visit_row in range(t - age, t + 1):
                    paths[path, visit_row] = k
                    choices[path, visit_row, 0] = choices[path, visit_row, 1] = np.inf
                choices[path, t, 0], choices[path, t, 1] = state_gap, age_gap
                t -= age + 1


@kernel
def simulate_visits(
    outgoing: tuple[Ints, Ints, Floats],
    survival: Floats,
    starts: Ints,
    sequence_offsets: Ints,
    uniforms: Floats,
    states: Ints,
) -> None:
    """Simulate the chain.

    Parameters
    ----------
    outgoing : tuple of ndarray
        Offsets of each state's outgoing edges, their destinations and their probabilities.
    survival : ndarray of shape (2, K, ages), or (0, 0, 0) if every visit is one row
        Log probability that an ordinary visit, and a first visit, reaches each age.
    starts : ndarray of shape (sequences, 3)
        In the first row of each sequence: the state, the index into `survival`, and the age.
    sequence_offsets : ndarray of shape (sequences + 1,)
        Boundaries of the sequences.
    uniforms : ndarray of shape (rows, 2)
        Uniform variates.
    states : ndarray of shape (rows,)
        Receives the states.
    """
    offsets, destinations, probs = outgoing
    for sequence in range(len(starts)):
        k, table, age = starts[sequence, 0], starts[sequence, 1], starts[sequence, 2]
        threshold, is_new_visit = 0.0, True
        for t in range(sequence_offsets[sequence], sequence_offsets[sequence + 1]):
            states[t] = k
            if len(survival):
                if is_new_visit:
                    threshold = survival[table, k, age] + math.log1p(-uniforms[t, 1])
                age += 1
                is_new_visit = age == survival.shape[2] or survival[table, k, age] < threshold
            if is_new_visit:
                edge, remainder = offsets[k], uniforms[t, 0]
                while edge < offsets[k + 1] - 1 and remainder >= probs[edge]:
                    remainder -= probs[edge]
                    edge += 1
                k, table, age = destinations[edge], 0, 0
