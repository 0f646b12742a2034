"""The forward, backward and max-plus recursions, with one thread for each lane of consecutive rows.

Arrays are (states, packed rows), and row `lane * step_count + step` has packed index `step * lane_count + lane`, so
adjacent threads read adjacent memory. Messages have one more step than the data: step s of the messages belongs to the
row before step s of the data. The state count and the semiring are compile-time constants, which keeps messages in
registers.
"""

import math
from functools import cache

import numpy as np

from latentia.backends.cuda.runtime import DeviceArray, Kernel, cuda
from latentia.backends.semirings import LOG, MAX_PLUS, MESSAGE_TOLERANCE, MIN_SCALED_LOG_DENSITY, SCALED


@cache
def compile_rescaling(state_count: int, semiring: int) -> Kernel:
    """Compile the kernel that converts log densities in place to likelihoods whose maximum in each row is one.

    Parameters
    ----------
    state_count : int
        Number of hidden states.
    semiring : int
        `SCALED` produces probabilities, and the others their logarithms.

    Returns
    -------
    CUDA kernel
        It includes the initial distribution where a sequence starts, and writes each row's maximum to `shifts`:
        -inf for an impossible row, and NaN for an invalid density.
    """

    @cuda.jit
    def rescale_rows(log_initial: DeviceArray, starts: DeviceArray, values: DeviceArray, shifts: DeviceArray) -> None:
        row = cuda.local.array(state_count, np.float64)
        for t in range(cuda.grid(1), starts.shape[0], cuda.gridsize(1)):
            maximum, is_valid = -math.inf, True
            for k in range(state_count):
                row[k] = values[k, t]
                if not row[k] < math.inf:
                    is_valid = False
                elif starts[t]:
                    row[k] += log_initial[k]
                if row[k] > maximum:
                    maximum = row[k]
            shifts[t] = maximum if is_valid else math.nan
            for k in range(state_count):
                value = row[k] - maximum if is_valid and maximum > -math.inf else 0.0
                if semiring == SCALED:
                    value = 0.0 if value < MIN_SCALED_LOG_DENSITY else math.exp(value)
                values[k, t] = value

    return rescale_rows


@cache
def _compile_product(state_count: int, semiring: int) -> Kernel:
    """Compile new[j] = Σ_i old[i] · matrix[i, j]. The max-plus product also writes its arguments to `pointers`."""
    block_size = min(state_count, 8)

    @cuda.jit(device=True)
    def multiply_scaled(matrix: DeviceArray, old: DeviceArray, new: DeviceArray, pointers: DeviceArray, t: int) -> None:
        totals = cuda.local.array(block_size, np.float64)
        for block in range(0, state_count, block_size):
            first = min(block, state_count - block_size)  # The last block may overlap its predecessor.
            for j in range(block_size):
                totals[j] = 0.0
            for i in range(state_count):
                for j in range(block_size):
                    totals[j] += old[i] * matrix[i, first + j]
            for j in range(block_size):
                new[first + j] = totals[j]

    @cuda.jit(device=True)
    def multiply_logs(matrix: DeviceArray, old: DeviceArray, new: DeviceArray, pointers: DeviceArray, t: int) -> None:
        for j in range(state_count):
            maximum, argument = -math.inf, 0
            for i in range(state_count):
                term = old[i] + matrix[i, j]
                if term > maximum:
                    maximum, argument = term, i
            if semiring == MAX_PLUS:
                pointers[j, t] = argument
            elif maximum > -math.inf:
                total = 0.0
                for i in range(state_count):
                    gap = old[i] + matrix[i, j] - maximum
                    if gap > -45.0:  # Smaller terms are below the rounding error of the sum.
                        total += math.exp(gap)
                maximum += math.log(total)
            new[j] = maximum

    return multiply_scaled if semiring == SCALED else multiply_logs


@cache
def _compile_normalization(state_count: int, semiring: int) -> Kernel:
    """Compile the normalization of a message in place. It returns the log norm, and makes a zero message uniform."""

    @cuda.jit(device=True)
    def normalize_scaled(message: DeviceArray) -> float:
        total = 0.0
        for k in range(state_count):
            total += message[k]
        is_positive = total > 1e-300  # The reciprocal is finite.
        inverse = 1.0 / total if is_positive else 0.0
        for k in range(state_count):
            message[k] = message[k] * inverse if is_positive else 1.0 / state_count
        return math.log(total) if is_positive else -math.inf

    @cuda.jit(device=True)
    def normalize_logs(message: DeviceArray) -> float:
        maximum, log_total = -math.inf, 0.0
        for k in range(state_count):
            if message[k] > maximum:
                maximum = message[k]
        for k in range(state_count):
            message[k] = message[k] - maximum if maximum > -math.inf else 0.0
        if semiring == LOG:
            total = 0.0
            for k in range(state_count):
                total += math.exp(message[k])
            log_total = math.log(total)
            for k in range(state_count):
                message[k] -= log_total
        return maximum + log_total

    return normalize_scaled if semiring == SCALED else normalize_logs


@cache
def compile_recursion(state_count: int, semiring: int, is_backward: bool) -> Kernel:
    """Compile the kernel that propagates each pending lane's first message along the lane.

    Parameters
    ----------
    state_count : int
        Number of hidden states.
    semiring : int
        `SCALED`, `LOG` or `MAX_PLUS`.
    is_backward : bool
        Whether to compute β_t-1 ∝ A (b_t ∘ β_t) from the transposed matrix, in place of α_t ∝ b_t ∘ Aᵀ α_t-1.

    Returns
    -------
    CUDA kernel
        With `is_rerun`, a lane stops where it agrees with its stored message, and clears its entry of `pending`.
    """
    multiply = _compile_product(state_count, semiring)
    normalize = _compile_normalization(state_count, semiring)

    @cuda.jit
    def run_lanes(
        matrix: DeviceArray,
        likelihoods: DeviceArray,
        starts: DeviceArray,
        messages: DeviceArray,
        log_norms: DeviceArray,
        pointers: DeviceArray,
        pending: DeviceArray,
        is_rerun: bool,
    ) -> None:
        size, lane_count = starts.shape[0], pending.shape[0]
        old, new = cuda.local.array(state_count, np.float64), cuda.local.array(state_count, np.float64)
        for lane in range(cuda.grid(1), lane_count, cuda.gridsize(1)):
            if not pending[lane]:
                continue
            for k in range(state_count):
                new[k] = messages[k, size + lane if is_backward else lane]
            for step in range(size // lane_count):
                t = lane + (size - (step + 1) * lane_count if is_backward else step * lane_count)
                for k in range(state_count):
                    old[k] = new[k]
                    if is_backward:
                        old[k] = old[k] * likelihoods[k, t] if semiring == SCALED else old[k] + likelihoods[k, t]
                multiply(matrix, old, new, pointers, t)
                if starts[t]:
                    best = 0
                    for k in range(state_count):
                        new[k] = 1.0 if semiring == SCALED else 0.0
                        if semiring == MAX_PLUS and old[k] == 0.0 and old[best] < 0.0:
                            best = k
                    for k in range(state_count if semiring == MAX_PLUS else 0):
                        pointers[k, t] = best
                for k in range(0 if is_backward else state_count):
                    new[k] = new[k] * likelihoods[k, t] if semiring == SCALED else new[k] + likelihoods[k, t]
                log_norms[t] = normalize(new)
                target, agrees = t if is_backward else t + lane_count, is_rerun
                for k in range(state_count):
                    if is_rerun and new[k] != messages[k, target]:
                        scale = new[k] if semiring == SCALED else 1.0 - new[k]
                        if not abs(new[k] - messages[k, target]) < MESSAGE_TOLERANCE * scale:
                            agrees = False
                    messages[k, target] = new[k]
                if agrees:
                    pending[lane] = False
                    break

    return run_lanes
