"""The likelihood, smoothing or decoding of one short sequence in one call, from unpacked rows to unpacked results."""

from collections.abc import Callable

import numpy as np

from latentia.backends.cpu import packing
from latentia.backends.cpu.hmm.passes import Chain, PassBuffers, run_tile_backward, run_tile_forward
from latentia.backends.cpu.hmm.viterbi import trace_back
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel
from latentia.jit.linking import link_kernel
from latentia.jit.simd import MAX_WIDTH, WIDTH, disable_unrolling

pack_rows = link_kernel(packing.pack_rows)
_unpack_rows = link_kernel(packing.unpack_rows)
_trace_back = link_kernel(trace_back)
_run_forward, _run_backward = link_kernel(run_tile_forward), link_kernel(run_tile_backward)

# Takes the emission's arrays, the fields of a `Chain`, the read-only observations (rows, D), the number of lanes, and
# optional outputs for the smoothed probabilities (rows, K) and for the most probable states (rows,). Returns the
# log-likelihood, or the log probability of the path. If that is not finite, the data or the model is irregular and
# the outputs are not written.
type SequenceKernel[Arrays] = Callable[[Arrays, tuple[object, ...], Floats, int, Floats | None, Ints | None], float]


def create_sequence_kernel[Arrays](
    score_rows: Callable[[Arrays, Floats, int, Bools, Floats], bool],
) -> SequenceKernel[Arrays]:
    """Create the kernel for one emission family.

    Parameters
    ----------
    score_rows : callable
        A kernel that takes the emission's arrays, the observations, the number of lanes, the packed mask of the rows
        and the output for the packed log densities. It returns False to decline the data.

    Returns
    -------
    SequenceKernel
    """
    compute_log_densities = link_kernel(score_rows)

    @kernel
    def run_sequence(
        emission: Arrays,
        chain_fields: tuple[int, Floats, Floats, Ints, Floats, Ints],
        values: Floats,
        lane_count: int,
        probs: Floats | None,
        states: Ints | None,
    ) -> float:
        disable_unrolling()
        chain = Chain(*chain_fields)
        state_count, size = len(chain.log_initial), -(-len(values) // MAX_WIDTH) * MAX_WIDTH
        masks, rows = np.empty((2, size), np.bool_), np.empty((2, size))
        step_count, messages = size // lane_count, np.empty((2, state_count, size + lane_count))
        for step in range(step_count):
            for lane in range(lane_count):
                t, is_owned = step * lane_count + lane, lane * step_count + step < len(values)
                masks[0, t], masks[1, t] = t == 0 or not is_owned, is_owned
        likelihoods = np.empty((state_count, size))
        vector_scratch, scalar_scratch = np.empty((2, state_count, WIDTH)), np.empty((2, state_count + WIDTH, 1))
        buffers = PassBuffers(
            masks[0], masks[1], likelihoods, messages[0], messages[1], rows[0], rows[1], vector_scratch, scalar_scratch
        )
        if not compute_log_densities(emission, values, lane_count, masks[1], likelihoods):
            return np.nan
        no_boundaries, no_output = chain.forward_band[:0], rows[:0]
        log_likelihood = _run_forward(chain, buffers, False, no_boundaries, no_output)[1]
        if not abs(log_likelihood) < np.inf:
            return log_likelihood
        if probs is not None:
            _run_backward(chain, buffers, False, no_boundaries, no_output, chain.forward_band[0, :0], no_output)
            _unpack_rows(likelihoods, 0, 0, lane_count, step_count, probs)
        if states is not None:
            inputs = chain.forward_matrix, chain.forward_band, likelihoods, masks[0]
            _trace_back(inputs, messages[0], -1, messages[1, 0])
            _unpack_rows(messages[1], 0, lane_count, lane_count, step_count, states.reshape(len(states), 1))
        return log_likelihood

    return run_sequence  # type: ignore[return-value]  # The fields of a chain are typed loosely for its callers.
