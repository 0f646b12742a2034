"""Posterior probabilities, expected transition counts and Viterbi paths, from the messages of the recursions."""

import math
from functools import cache

import numpy as np

from latentia.backends.cuda.runtime import DeviceArray, Kernel, cuda
from latentia.backends.semirings import SCALED


@cache
def compile_combination(state_count: int, semiring: int) -> Kernel:
    """Compile the kernel that combines forward and backward messages.

    Parameters
    ----------
    state_count : int
        Number of hidden states.
    semiring : int
        `SCALED` or `LOG`.

    Returns
    -------
    CUDA kernel
        It replaces `likelihoods` by P(s_t | all rows), and β_t by the c_t with P(i → j at t) = α_t-1(i) A_ij c_t(j).
        Padding has weight zero.
    """
    zero = 0.0 if semiring == SCALED else -math.inf

    @cuda.jit
    def combine_messages(
        likelihoods: DeviceArray,
        starts: DeviceArray,
        row_mask: DeviceArray,
        alpha: DeviceArray,
        beta: DeviceArray,
        log_norms: DeviceArray,
    ) -> None:
        lane_count = alpha.shape[1] - starts.shape[0]
        joint = cuda.local.array(state_count, np.float64)
        for t in range(cuda.grid(1), starts.shape[0], cuda.gridsize(1)):
            after, maximum, total = t + lane_count, -math.inf, 0.0
            for k in range(state_count):
                joint[k] = alpha[k, after] * beta[k, after] if semiring == SCALED else alpha[k, after] + beta[k, after]
                if joint[k] > maximum:
                    maximum = joint[k]
            for k in range(state_count):
                if semiring != SCALED:
                    joint[k] = math.exp(joint[k] - maximum)
                total += joint[k]
            inverse = 1.0 / total
            scale = (
                inverse * math.exp(-log_norms[t]) if semiring == SCALED else -maximum - math.log(total) - log_norms[t]
            )
            for k in range(state_count):
                b, likelihood = beta[k, after], likelihoods[k, t]
                factor = likelihood * (b * scale) if semiring == SCALED else likelihood + (b + scale)
                beta[k, after] = zero if starts[t] else factor
                likelihoods[k, t] = joint[k] * inverse if row_mask[t] else 0.0

    return combine_messages


@cache
def compile_transition_counts(state_count: int, semiring: int) -> tuple[Kernel, int]:
    """Compile the kernel that sums α_t-1(i) A_ij c_t(j) over the rows, without A_ij in the scaled semiring.

    Parameters
    ----------
    state_count : int
        Number of hidden states.
    semiring : int
        `SCALED` or `LOG`.

    Returns
    -------
    kernel : CUDA kernel
        It writes (K, K, partial sums). No sum is atomic, so results repeat exactly.
    block_count : int
        Number of blocks of the matrix. Each block and partial sum is one work item.
    """
    block_size = min(state_count, 8 if semiring == SCALED else 4)
    side_count, entry_count = -(-state_count // block_size), block_size * block_size

    @cuda.jit
    def sum_transitions(
        matrix: DeviceArray, alpha: DeviceArray, factors: DeviceArray, lane_count: int, sums: DeviceArray
    ) -> None:
        partial_count = sums.shape[2]
        totals = cuda.local.array(entry_count, np.float64)
        right = cuda.local.array(block_size, np.float64)
        for item in range(cuda.grid(1), side_count * side_count * partial_count, cuda.gridsize(1)):
            block, index = item // partial_count, item % partial_count
            top = min(block // side_count * block_size, state_count - block_size)
            left = min(block % side_count * block_size, state_count - block_size)
            for i in range(entry_count):
                totals[i] = 0.0
            for t in range(index, factors.shape[1] - lane_count, partial_count):
                for j in range(block_size):
                    right[j] = factors[left + j, t + lane_count]
                for i in range(block_size):
                    a = alpha[top + i, t]
                    for j in range(block_size):
                        if semiring == SCALED:
                            totals[i * block_size + j] += a * right[j]
                        elif matrix[top + i, left + j] > -math.inf:
                            totals[i * block_size + j] += math.exp(a + matrix[top + i, left + j] + right[j])
            for i in range(block_size):
                for j in range(block_size):
                    sums[top + i, left + j, index] = totals[
                        i * block_size + j
                    ]  # Overlapping blocks write equal values.

    return sum_transitions, side_count * side_count


@cuda.jit
def map_lane_ends(pointers: DeviceArray, predecessors: DeviceArray) -> None:
    """Trace each lane back from each of its possible last states.

    Parameters
    ----------
    pointers : device array of shape (K, size)
        The best previous state of each state and packed row.
    predecessors : device array of shape (K, lanes)
        Receives the state before the lane.
    """
    state_count, lane_count = predecessors.shape
    for item in range(cuda.grid(1), state_count * lane_count, cuda.gridsize(1)):
        state, lane = item // lane_count, item % lane_count
        for t in range(pointers.shape[1] - lane_count + lane, -1, -lane_count):
            state = np.int64(pointers[state, t])
        predecessors[item // lane_count, lane] = state


@cuda.jit
def trace_lanes(pointers: DeviceArray, end_states: DeviceArray, path: DeviceArray) -> None:
    """Trace each lane back from its last state on the best path.

    Parameters
    ----------
    pointers : device array of shape (K, size)
        The best previous state of each state and packed row.
    end_states : device array of shape (lanes,)
        The last state of each lane.
    path : device array of shape (size,)
        Receives the packed states.
    """
    lane_count = end_states.shape[0]
    for lane in range(cuda.grid(1), lane_count, cuda.gridsize(1)):
        state = end_states[lane]
        for t in range(pointers.shape[1] - lane_count + lane, -1, -lane_count):
            path[t] = state
            state = np.int64(pointers[state, t])
