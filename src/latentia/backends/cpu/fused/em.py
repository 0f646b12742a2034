"""EM with SQUAREM acceleration for a constant transition matrix, with many updates in one call.

An iterate is one value of the parameters with its statistics. The first axis of each array indexes them. The loop takes
only the regular path of `EMOptimizer`. At anything else, such as a decrease or a singular state, it discards the
current cycle and returns DECLINED, and `EMOptimizer` continues from there.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.fused.simplex import (
    SimplexIterates,
    apply_simplex_coordinates,
    has_growing_entry,
    store_log_probs,
    store_simplex_coordinates,
    update_simplex,
)
from latentia.backends.cpu.hmm.passes import Chain, PassBuffers, run_tile_backward, run_tile_forward
from latentia.backends.em_rules import (
    CONVERGED,
    DECLINED,
    MIN_STEP_LENGTH,
    PAUSED,
    STATIONARY,
    compute_ascent_threshold,
    estimate_remaining_gain,
    needs_stabilization,
    update_max_step_length,
)
from latentia.backends.semirings import SCALED
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import kernel, subroutine
from latentia.jit.linking import link_kernel
from latentia.jit.references import create_reference, dereference
from latentia.jit.simd import disable_unrolling

ITERATE_COUNT = 5  # A cycle's origin, its two EM updates, the extrapolation, and the update that stabilizes it.

_run_forward, _run_backward = link_kernel(run_tile_forward), link_kernel(run_tile_backward)


class ChainWorkspace(NamedTuple):
    """The Markov chain's part of the loop.

    Attributes
    ----------
    iterates : SimplexIterates
        The K rows of the transition matrix, and then the initial probabilities.
    chain, buffers : Chain, PassBuffers
        Arguments of the recursions. The loop overwrites the matrices.
    log_probs : ndarray of shape (K + 1, K)
        Working memory, whose last row is `chain.log_initial`.
    start_indices : ndarray
        Packed indices of the rows that start a sequence.
    scores : ndarray of shape (ITERATE_COUNT, 2)
        Each iterate's log-likelihood and log posterior.
    vectors : ndarray of shape (3, at least the number of parameters)
        Working memory for unconstrained coordinates.
    """

    iterates: SimplexIterates
    chain: Chain
    buffers: PassBuffers
    log_probs: Floats
    start_indices: Ints
    scores: Floats
    vectors: Floats


# The number of updates so far, their limit, whether to accelerate, the number of scored rows, the gain below which
# the run is stationary (-inf for none), the gain of the latest update, and the bound on the next SQUAREM step.
type LoopSettings = tuple[int, int, bool, int, float, float, float]
# The outcome, the iterate of the current model, the numbers of new updates and E-steps, the bound on the next step, and
# whether the emission's next update is known to be regular.
type LoopResult = tuple[int, int, int, int, float, bool]
type EMKernel[Iterates] = Callable[[Iterates, ChainWorkspace, LoopSettings, Floats], LoopResult]


@subroutine
def _run_chain_e_step(workspace: ChainWorkspace, iterate: int, emission_log_prior: float) -> bool:
    """Convert the log densities to weights, and store the counts and the scores. Return whether those are finite."""
    disable_unrolling()
    iterates, log_probs, scores = workspace.iterates, workspace.log_probs, workspace.scores
    chain, buffers = dereference(workspace.chain), dereference(workspace.buffers)
    log_prior, state_count = store_log_probs(iterates, iterate, log_probs), len(chain.log_initial)
    matrix = iterates.probs[iterate] if chain.semiring == SCALED else log_probs
    for i in range(state_count):
        for j in range(state_count):
            chain.forward_matrix[j, i] = chain.backward_matrix[i, j] = matrix[i, j]
    no_boundaries, no_output = chain.forward_band[:0], scores[:0]
    scores[iterate, 0] = _run_forward(chain, buffers, False, no_boundaries, no_output)[1]
    scores[iterate, 1] = scores[iterate, 0] + (log_prior + emission_log_prior)
    _run_backward(chain, buffers, False, no_boundaries, no_output, workspace.start_indices, iterates.counts[iterate])
    return abs(scores[iterate, 1]) < np.inf


@subroutine
def _extrapolate_updates(vectors: Floats, size: int, max_length: float) -> float:
    """Store the SQUAREM step from the coordinates of two updates in the last vector. Return its unbounded length."""
    disable_unrolling()
    r_norm = v_norm = 0.0
    for i in range(size):
        vectors[1, i] -= 2 * vectors[0, i]
        r_norm, v_norm = r_norm + vectors[0, i] * vectors[0, i], v_norm + vectors[1, i] * vectors[1, i]
    unbounded_length = math.sqrt(r_norm / v_norm) if v_norm > 0 else 1.0
    length = unbounded_length if unbounded_length < max_length else max_length
    for i in range(size):
        vectors[2, i] = 2 * length * vectors[0, i] + length * length * vectors[1, i]
    return unbounded_length


def create_em_kernel[Iterates](
    compute_log_densities: Callable[[Iterates, int, Floats], float],
    compute_statistics: Callable[[Iterates, int, Floats], None],
    update_parameters: Callable[[Iterates, int, int], bool],
    store_coordinates: Callable[[Iterates, int, int, Floats], int],
    apply_coordinates: Callable[[Iterates, int, Floats, int], bool],
    is_regular_update: Callable[[Iterates, int, int], bool],
) -> EMKernel[Iterates]:
    """Create the loop for one emission family, from subroutines that take the family's iterates first.

    Parameters
    ----------
    compute_log_densities : callable
        Takes an iterate and the output array of shape (K, size). Returns the log prior density.
    compute_statistics : callable
        Takes an iterate and the weights, and stores the statistics in that iterate.
    update_parameters : callable
        The M-step from a source iterate to a target iterate. Returns False to decline it.
    store_coordinates : callable
        Takes a base iterate, another iterate and the output vector. Returns the number of unconstrained coordinates.
    apply_coordinates : callable
        Its inverse. Takes a base iterate, a vector and a target iterate. Returns False to decline it.
    is_regular_update : callable
        Takes the iterates before and after an M-step. Returns True only if no state has collapsed and no parameter
        is growing from zero, which spares the caller those tests.

    Returns
    -------
    callable
        A kernel that takes the family's iterates, a `ChainWorkspace`, `LoopSettings` and an output array. It starts
        from iterate 0, and stores that model's log posterior in the array and then one for each update. It pauses when
        the array is full. If it returns a negative index, the starting model's log posterior is not finite.
    """

    @subroutine
    def run_e_step(emission: Iterates, workspace: ChainWorkspace, iterate: int) -> bool:
        log_prior = compute_log_densities(emission, iterate, workspace.buffers.likelihoods)
        is_finite = _run_chain_e_step(workspace, iterate, log_prior)
        compute_statistics(emission, iterate, workspace.buffers.likelihoods)
        return is_finite

    @subroutine
    def run_m_step(emission: Iterates, chain: SimplexIterates, source: int, target: int) -> bool:
        update_simplex(chain, source, target)
        return update_parameters(emission, source, target)

    @kernel(refcount=False, is_long=True)
    def run_em(iterates: Iterates, arrays: ChainWorkspace, settings: LoopSettings, history: Floats) -> LoopResult:
        disable_unrolling()
        first_count, max_iter, accelerate, row_count, min_gain, last_gain, max_length = settings
        emission, workspace = create_reference(iterates), create_reference(arrays)
        chain, scores, vectors = workspace.iterates, workspace.scores, workspace.vectors
        origin = count = e_step_count = int(np.int64(0))  # A literal would compile a second signature.
        if not run_e_step(emission, workspace, origin):
            return DECLINED, -1, count, e_step_count, max_length, False
        history[0], outcome = scores[origin, 1], PAUSED
        while first_count + count < max_iter and count + 2 < len(history) and outcome == PAUSED:
            first, second = (origin + 1) % ITERATE_COUNT, (origin + 2) % ITERATE_COUNT
            outcome, current, cycle_e_step_count, next_max_length = DECLINED, first, 1, max_length
            if not (run_m_step(emission, chain, origin, first) and run_e_step(emission, workspace, first)):
                break
            if scores[first, 1] < compute_ascent_threshold(scores[origin, 1], row_count):
                break
            gain = scores[first, 1] - scores[origin, 1]
            remaining_gain = estimate_remaining_gain(gain, last_gain, row_count)

            if accelerate and 2 <= first_count + count + 1 < max_iter and remaining_gain > 0:
                if not run_m_step(emission, chain, first, second):
                    break
                offset = size = int(np.int64(0))
                for i in range(2):
                    offset = store_simplex_coordinates(chain, origin, second if i else first, vectors[i])
                    size = offset + store_coordinates(emission, origin, second if i else first, vectors[i][offset:])
                length = _extrapolate_updates(vectors, size, max_length)
                remaining_gain, length, current = gain * length, length if length < max_length else max_length, second
                if length > MIN_STEP_LENGTH:
                    trial = (origin + 3) % ITERATE_COUNT
                    apply_simplex_coordinates(chain, origin, vectors[2], trial)
                    is_valid = apply_coordinates(emission, origin, vectors[2][offset:], trial)
                    if not (is_valid and run_e_step(emission, workspace, trial)):
                        break
                    cycle_e_step_count += 1
                    if needs_stabilization(length, scores[trial, 1] < scores[first, 1]):
                        source, trial = trial, (origin + 4) % ITERATE_COUNT
                        if not (run_m_step(emission, chain, source, trial) and run_e_step(emission, workspace, trial)):
                            break
                        cycle_e_step_count += 1
                    current = trial if scores[trial, 1] >= scores[first, 1] else second
                    next_max_length = update_max_step_length(max_length, length, current == trial)
                if current == second:
                    cycle_e_step_count += 1
                    threshold = compute_ascent_threshold(scores[first, 1], row_count)
                    if not run_e_step(emission, workspace, second) or scores[second, 1] < threshold:
                        break
                count += 1
                history[count] = scores[first, 1]

            count += 1
            history[count] = scores[current, 1]
            is_stationary = remaining_gain <= min_gain and scores[current, 1] - scores[origin, 1] <= min_gain
            outcome, last_gain = STATIONARY if is_stationary else PAUSED, history[count] - history[count - 1]
            origin, e_step_count, max_length = current, e_step_count + cycle_e_step_count, next_max_length
        first = (origin + 1) % ITERATE_COUNT
        is_regular = run_m_step(emission, chain, origin, first) and is_regular_update(emission, origin, first)
        if outcome == STATIONARY and is_regular and not has_growing_entry(chain.probs, origin, first):
            outcome = CONVERGED
        return outcome, origin, count, e_step_count, max_length, is_regular

    return run_em
