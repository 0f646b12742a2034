"""The loop over sweeps, with the state path and the Markov chain's parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.gibbs.conditionals import SimplexRows, draw_dirichlet
from latentia.backends.cpu.hmm.passes import Chain, PassBuffers, run_tile_forward
from latentia.backends.cpu.hmm.propagation import multiply_in_semiring
from latentia.backends.cpu.transitions.stationary import run_gth_elimination
from latentia.backends.semirings import SCALED
from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step, kernel, subroutine
from latentia.jit.linking import link_kernel
from latentia.jit.simd import (
    WIDTH,
    Lanes,
    broadcast_lanes,
    disable_unrolling,
    load_lanes,
    select_maximum,
    select_where,
    store_lanes,
    sum_lanes,
)

# How the initial probabilities are determined. In a mixture, they also equal every row of the matrix.
FREE_START, STATIONARY_START, MIXTURE = range(3)

_NO_STATE = -1.0  # In the padding, and after the end of a sequence.

_run_forward, _run_gth_elimination = link_kernel(run_tile_forward), link_kernel(run_gth_elimination)


class PathWorkspace(NamedTuple):
    """The Markov chain's part of a sweep."""

    rows: SimplexRows  # The K rows of the transition matrix, and then the initial probabilities.
    start_kind: int
    chain: Chain  # Each sweep overwrites its matrices and initial probabilities.
    buffers: PassBuffers
    states: Floats  # (size,): the packed path.
    uniforms: Floats  # (size,): working memory.
    counts: Floats  # (K + 1, K): the path's transitions, and then its first states.
    scratch: Floats  # (K + 2, K)


# Takes the emission's arrays, the workspace, the vector of which all parameters are views, the sweeps per draw, the
# generator, and the output of shape (draws, len(vector)). Returns False if the likelihood was not finite.
type SweepKernel[Arrays] = Callable[[Arrays, PathWorkspace, Floats, int, np.random.Generator, Floats], bool]


@subroutine
def _run_filter(workspace: PathWorkspace) -> float:
    disable_unrolling()
    probs, chain = workspace.rows.probs, workspace.chain
    for i in range(len(chain.log_initial)):
        chain.log_initial[i] = math.log(probs[len(probs) - 1, i])
        for j in range(len(chain.log_initial)):
            chain.forward_matrix[j, i] = probs[i, j] if chain.semiring == SCALED else math.log(probs[i, j])
    return _run_forward(chain, workspace.buffers, False, chain.forward_band[:0], workspace.scratch[:0])[1]


@inline_step
def _draw_states(zero: Lanes, workspace: PathWorkspace, t: int, next_states: Lanes, cumulative: Floats) -> Lanes:
    """Invert the CDF of P(s_t = i | s_t+1 = j) ∝ α_t(i) A_ij at the stored uniforms, in one lane or in all."""
    disable_unrolling()
    matrix, alpha, semiring = workspace.chain.forward_matrix, workspace.buffers.alpha, workspace.chain.semiring
    offset, maximum, total, states = alpha.shape[1] - len(workspace.uniforms), zero - np.inf, zero, zero
    for i in range(len(matrix)):
        transition = zero + (1.0 if semiring == SCALED else 0.0)
        for j in range(len(matrix)):
            transition = select_where(next_states == j, matrix[j, i], transition)
        weight = multiply_in_semiring(semiring, load_lanes(zero, alpha, (i, t + offset)), transition)
        store_lanes(cumulative, (i, 0), weight)
        maximum = select_maximum(weight, maximum)
    for i in range(len(matrix)):
        weight = load_lanes(zero, cumulative, (i, 0))
        total += weight if semiring == SCALED else math.exp(weight - maximum)
        store_lanes(cumulative, (i, 0), total)
    threshold = load_lanes(zero, workspace.uniforms, t) * total
    for i in range(len(matrix) - 1):
        states += select_where(load_lanes(zero, cumulative, (i, 0)) <= threshold, 1.0, 0.0)
    return select_where(load_lanes(zero, workspace.buffers.owned_mask, t), states, _NO_STATE)


@subroutine
def _draw_path(workspace: PathWorkspace, rng: np.random.Generator) -> None:
    """Sample backward. All lanes first run at once, as if each ended a sequence.

    Each lane then runs again from its successor's first state, with the same uniforms, until it meets the stored path.
    The result is therefore that of one pass over all rows.
    """
    disable_unrolling()
    buffers, states, size = workspace.buffers, workspace.states, len(workspace.states)
    zero, start_mask, lane_count = broadcast_lanes(0), buffers.start_mask, buffers.alpha.shape[1] - size
    for t in range(size):
        workspace.uniforms[t] = rng.random()
    next_states, next_state = zero + _NO_STATE, _NO_STATE
    for t in range(size - lane_count if lane_count > 1 else -1, -1, -lane_count):
        drawn_states = _draw_states(zero, workspace, t, next_states, buffers.vector_scratch[0])
        store_lanes(states, t, drawn_states)
        next_states = select_where(load_lanes(zero, start_mask, t), _NO_STATE, drawn_states)
    for lane in range(lane_count - 1, -1, -1):
        for t in range(size - lane_count + lane, -1, -lane_count):
            state = _draw_states(0.0, workspace, t, next_state, buffers.scalar_scratch[0])
            if lane_count > 1 and state == states[t]:
                break
            states[t], next_state = state, _NO_STATE if start_mask[t] else state
        next_state = _NO_STATE if start_mask[lane] else states[lane]


@subroutine
def _count_transitions(workspace: PathWorkspace) -> None:
    """Store the path's counts, and replace the likelihoods by its indicators."""
    disable_unrolling()
    buffers, counts, states = workspace.buffers, workspace.counts, workspace.states
    state_count, size = buffers.likelihoods.shape
    zero, lane_count, sources = broadcast_lanes(0), buffers.alpha.shape[1] - size, workspace.uniforms
    for t in range(size):  # The source of a first row is the last row of `counts`.
        previous = t - lane_count if t >= lane_count else size - lane_count + t - 1
        sources[t] = state_count if buffers.start_mask[t] else states[previous]
    for j in range(state_count):
        for t in range(0, size, WIDTH):
            store_lanes(buffers.likelihoods, (j, t), select_where(load_lanes(zero, states, t) == j, 1.0, 0.0))
        for i in range(state_count + 1):
            total = zero
            for t in range(0, size, WIDTH):
                total += select_where(
                    load_lanes(zero, sources, t) == i, load_lanes(zero, buffers.likelihoods, (j, t)), 0.0
                )
            counts[i, j] = sum_lanes(total)


@subroutine
def _test_stationary_row(workspace: PathWorkspace, row: int, rng: np.random.Generator) -> None:
    """Keep a new row with the Metropolis probability of the first states. Else restore the last row of `scratch`."""
    disable_unrolling()
    probs, scratch, state_count = workspace.rows.probs, workspace.scratch, workspace.counts.shape[1]
    for i in range(state_count):
        for j in range(state_count):
            scratch[i, j] = probs[i, j]
    stationary, log_ratio = scratch[state_count], rng.standard_exponential()
    _run_gth_elimination(scratch[:state_count], stationary)
    for j in range(state_count):
        log_ratio += workspace.counts[state_count, j] * math.log(stationary[j] / probs[state_count, j])
    for j in range(state_count):
        if log_ratio > 0:
            probs[state_count, j] = stationary[j]
        else:
            probs[row, j] = scratch[state_count + 1, j]


@kernel(refcount=False)
def _update_chain(workspace: PathWorkspace, rng: np.random.Generator) -> bool:
    """Draw the path from the log densities in the buffers, and then the chain's parameters."""
    disable_unrolling()
    if not abs(_run_filter(workspace)) < np.inf:
        return False
    _draw_path(workspace, rng)
    _count_transitions(workspace)
    rows, counts, state_count = workspace.rows, workspace.counts, workspace.counts.shape[1]
    for i in range(state_count + 1):
        for j in range(state_count):
            workspace.scratch[state_count + 1, j] = rows.probs[i, j]
            if workspace.start_kind == MIXTURE and i < state_count:
                counts[state_count, j] += counts[i, j]
        draw_dirichlet(rows, i, counts[i], rng)
        if workspace.start_kind == STATIONARY_START and i < state_count:
            _test_stationary_row(workspace, i, rng)
    for i in range(state_count if workspace.start_kind == MIXTURE else 0):
        for j in range(state_count):
            rows.probs[i, j] = rows.probs[state_count, j]
    return True


_call_update_chain = link_kernel(_update_chain)


def create_sweep_kernel[Arrays](
    compute_log_densities: Callable[[Arrays, Floats], None],
    draw_parameters: Callable[[Arrays, Floats, np.random.Generator], None],
) -> SweepKernel[Arrays]:
    """Create the loop for one emission family, from functions that take the family's arrays first.

    Parameters
    ----------
    compute_log_densities : callable
        Takes the output array of shape (K, size).
    draw_parameters : callable
        Takes the path's indicators, of shape (K, size), and the generator, and updates the parameters in place.

    Returns
    -------
    SweepKernel
    """

    @kernel(refcount=False, is_long=True)
    def run_sweeps(
        emission: Arrays, workspace: PathWorkspace, vector: Floats, thinning: int, rng: np.random.Generator, out: Floats
    ) -> bool:
        disable_unrolling()
        for draw in range(len(out)):
            for _ in range(thinning):
                compute_log_densities(emission, workspace.buffers.likelihoods)
                if not _call_update_chain(workspace, rng):
                    return False
                draw_parameters(emission, workspace.buffers.likelihoods, rng)
            for i in range(len(vector)):
                out[draw, i] = vector[i]
        return True

    return run_sweeps
