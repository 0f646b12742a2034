"""The forward and the backward pass for a constant matrix, each as one kernel that runs all of its steps."""

from typing import NamedTuple

from latentia.backends.cpu.hmm import forward_backward, posteriors
from latentia.backends.cpu.hmm.lanes import get_max_rerun_count
from latentia.backends.cpu.hmm.propagation import BACKWARD, FORWARD, RecursionInputs
from latentia.backends.semirings import LOG, SCALED
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.scratch import get_scratch
from latentia.jit.decorators import kernel, subroutine
from latentia.jit.linking import link_kernel
from latentia.jit.simd import WIDTH, disable_unrolling, load_lanes, store_lanes

_rescale_densities = link_kernel(forward_backward.rescale_densities)
_run_parallel_lanes = link_kernel(forward_backward.run_parallel_lanes)
_run_sequential_lanes = link_kernel(forward_backward.run_sequential_lanes)
_normalize_log_messages = link_kernel(forward_backward.normalize_log_messages)
_sum_log_densities = link_kernel(forward_backward.sum_log_densities)
_read_log_messages = link_kernel(forward_backward.read_log_messages)
_combine_messages = link_kernel(posteriors.combine_messages)
_accumulate_pairs = link_kernel(posteriors.accumulate_pairs)
_count_scaled_transitions = link_kernel(posteriors.count_scaled_transitions)


class Chain(NamedTuple):
    """A Markov chain in one semiring. The matrices and bands are those of `TransitionOperator.oriented`."""

    semiring: int
    log_initial: Floats
    forward_matrix: Floats
    forward_band: Ints
    backward_matrix: Floats
    backward_band: Ints


class PassBuffers(NamedTuple):
    """The layout and the working memory of a pass. The names are those of `TilePass`."""

    start_mask: Bools  # (size,)
    owned_mask: Bools  # (size,)
    likelihoods: Floats  # (K, size)
    alpha: Floats  # (K, size + lanes)
    beta: Floats  # (K, size + lanes)
    shifts: Floats  # (size,)
    norms: Floats  # (size,)
    vector_scratch: Floats  # (2, K, WIDTH)
    scalar_scratch: Floats  # (2, K + WIDTH, 1)


def get_pass_buffers(start_mask: Bools, owned_mask: Bools, likelihoods: Floats, lane_count: int) -> PassBuffers:
    """Collect the calling thread's scratch memory for a pass.

    Parameters
    ----------
    start_mask, owned_mask, likelihoods
        As in `PassBuffers`.
    lane_count : int
        1 or WIDTH.

    Returns
    -------
    PassBuffers
    """
    state_count, size = likelihoods.shape
    return PassBuffers(
        start_mask,
        owned_mask,
        likelihoods,
        get_scratch("alpha", state_count, size + lane_count),
        get_scratch("beta", state_count, size + lane_count),
        get_scratch("shifts", size),
        get_scratch("norms", size),
        get_scratch("work", 2, state_count, WIDTH),
        get_scratch("single lane", 2, state_count + WIDTH, 1),
    )


@subroutine
def _compute_messages(
    semiring: int, is_backward: bool, inputs: RecursionInputs, arrays: tuple[Floats, ...], can_stop: bool
) -> bool:
    """Run from a uniform message, and return whether the lanes converged. If not, run them in order or stop."""
    disable_unrolling()
    messages, norms, vector_scratch, scalar_scratch = arrays
    lane_count, exact_count = messages.shape[1] - len(norms), 0
    for k in range(len(messages)):
        for lane in range(lane_count):
            store_lanes(messages, (k, lane + is_backward * len(norms)), 1.0 if semiring == SCALED else 0.0)
    if lane_count > 1:
        limit = get_max_rerun_count(len(norms) // lane_count)
        exact_count = _run_parallel_lanes(semiring, is_backward, inputs, messages, norms, vector_scratch, limit)
    if exact_count < lane_count and not can_stop:
        _run_sequential_lanes(semiring, is_backward, inputs, messages, norms, scalar_scratch, exact_count)
    return lane_count == 1 or exact_count == lane_count


@kernel(refcount=False, is_long=True)
def run_tile_forward(
    chain: Chain, buffers: PassBuffers, can_stop: bool, boundary_indices: Ints, out: Floats
) -> tuple[bool, float]:
    """Run the forward pass over a tile, from a uniform message.

    Parameters
    ----------
    chain, buffers
        The chain, and buffers whose `likelihoods` are the emission log densities.
    can_stop : bool
        Whether to return, with only the densities rescaled, if the lanes do not converge.
    boundary_indices, out : ndarray of shapes (2, n) and (n, K)
        As in `TileLayout`, and the output for the log messages there. Both may be empty.

    Returns
    -------
    tuple of (bool, float)
        Whether the lanes converged, and the log-likelihood or, in MAX_PLUS, the log probability of the best path.
    """
    semiring, log_initial, matrix, band, _, _ = chain
    start_mask, owned_mask, likelihoods, alpha, beta, shifts, norms, vector_scratch, scalar_scratch = buffers
    inputs, arrays = (matrix, band, likelihoods, start_mask), (alpha, norms, vector_scratch, scalar_scratch)
    _rescale_densities(semiring, log_initial, start_mask, likelihoods, shifts)
    has_converged = _compute_messages(semiring, bool(FORWARD), inputs, arrays, can_stop)
    if can_stop and not has_converged:
        return False, 0.0
    if len(out):
        _read_log_messages(semiring, alpha, boundary_indices[FORWARD], out)
    if semiring == LOG:
        _normalize_log_messages(start_mask, alpha, norms, beta[0])
    return has_converged, _sum_log_densities(semiring, shifts, norms, owned_mask)


@kernel(refcount=False, is_long=True)
def run_tile_backward(
    chain: Chain,
    buffers: PassBuffers,
    can_stop: bool,
    boundary_indices: Ints,
    out: Floats,
    start_indices: Ints,
    counts: Floats,
) -> bool:
    """Run the backward pass over a tile, from a uniform message, and then `combine_messages`.

    Parameters
    ----------
    chain, buffers, can_stop, boundary_indices, out
        As in `run_tile_forward`.
    start_indices : ndarray
        Packed indices of the owned rows that start a sequence.
    counts : ndarray of shape (K + 1, K), or empty
        Receives the expected transition counts, and the initial counts as its last row.

    Returns
    -------
    bool
        Whether the lanes converged.
    """
    disable_unrolling()
    semiring, _, _, _, matrix, band = chain
    start_mask, owned_mask, likelihoods, alpha, beta, _, norms, vector_scratch, scalar_scratch = buffers
    inputs, arrays = (matrix, band, likelihoods, start_mask), (beta, norms, vector_scratch, scalar_scratch)
    has_converged = _compute_messages(semiring, bool(BACKWARD), inputs, arrays, can_stop)
    if can_stop and not has_converged:
        return False
    if len(out):
        _read_log_messages(semiring, beta, boundary_indices[BACKWARD], out)
    _combine_messages(semiring, inputs, alpha, beta, norms, owned_mask, vector_scratch)
    if len(counts):
        for k in range(len(alpha)):
            total = 0.0
            for t in start_indices:
                total += load_lanes(0.0, likelihoods, (k, t))
            for i in range(len(counts)):
                store_lanes(counts, (i, k), total if i == len(alpha) else 0.0)
        if semiring == SCALED:
            _count_scaled_transitions(matrix, alpha, beta, alpha.shape[1] - len(norms), counts)
        else:
            _accumulate_pairs(semiring, matrix, band, alpha, beta, alpha.shape[1] - len(norms), counts)
    return has_converged
