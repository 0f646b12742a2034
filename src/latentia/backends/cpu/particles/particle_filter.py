"""The particle filter's kernels: resample, propagate and weight.

A model is a list of stages, each a compiled function. They run on one block of particles at a time, stored in the
columns of `block`. Its rows are the previous state (n), the new state (n), a mean or an observation, and one log
density. Random draws depend only on the key, the time index and the particle's index, so any run is reproducible.
"""

import math
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.particles.resampling import SYSTEMATIC, resample
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import inline, kernel
from latentia.jit.functions.machine_code import call_function
from latentia.jit.simd import WIDTH, Lanes, broadcast_lanes, load_lanes, select_maximum, store_lanes, sum_lanes

BLOCK_SIZE = 256

# The bits of a stage mask. A stage runs on a row if their masks intersect. The values seed the random draws.
START = 1 << 0  # Draw the state at row 0.
PROPAGATE = 1 << 1  # Draw the new state from the dynamics.
PROPOSE = 1 << 2  # Draw the new state from the user's proposal, and correct its weight.
OBSERVATION_LOG_DENSITY = 1 << 3
OBSERVE = 1 << 4  # Compute the mean of y, or draw y if the noise is not additive.
ADD_OBSERVATION_NOISE = 1 << 5
TRANSITION_LOG_DENSITY = 1 << 6
OPTIMAL_START = 1 << 7  # The locally optimal proposal at row 0...
OPTIMAL_PROPAGATE = 1 << 8  # ...and at later rows.
LOOKAHEAD = 1 << 9  # Weight by an approximate likelihood of the later rows.

# The columns of `stages`, after the three words of a function handle.
_MASK, _INPUT_ROW, _OUTPUT_ROW, _DENSITY_SIGN, _RANDOM_STREAM = range(3, 8)

SUCCESS, ALL_WEIGHTS_ZERO = -1, -2  # Any other status is the index of the stage that failed.

_ROUNDING_CONSTANT = 1.5 * 2.0**52  # Adding and then subtracting it rounds to an integer.
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15 - 2**64


class ParticleSet(NamedTuple):
    """Weighted particles. The particle axis is padded to a multiple of the SIMD width with zero weights."""

    states: Floats  # (2, n, padded): the particles, and a buffer for the next ones.
    log_weights: Floats
    weights: Floats  # exp(log_weights - max(log_weights))
    totals: Floats  # The sum of `weights`, the effective sample size, and logsumexp(log_weights).
    ancestors: Ints  # (particles + 1,): the index of each particle's parent in the previous row.
    uniforms: Floats  # (particles + 1,): scratch.


@inline
def _hash_counter(key: int, counter: int) -> int:
    """Return element `counter` of the SplitMix64 sequence seeded with `key`."""
    z = np.uint64(key + (counter + 1) * _SPLITMIX_INCREMENT)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(z ^ (z >> np.uint64(31)))  # type: ignore[return-value]


@inline
def _copy_range(source: Floats, source_start: int, target: Floats, target_start: int, count: int) -> None:
    # Unsigned indices skip Numba's wraparound test, which prevents vectorization.
    for i in range(np.uint64(count)):
        target[np.uint64(target_start) + i] = source[np.uint64(source_start) + i]


@inline
def _run_stages(
    stages: Ints, stage_mask: int, row: Floats, key: int, block: Floats, count: int, log_densities: Floats, start: int
) -> int:
    """Run the selected stages on `count` particles, add to `log_densities[start:]`, and return a status."""
    for s in range(len(stages)):
        if stages[s, _MASK] & stage_mask:
            handle, sign = (stages[s, 0], stages[s, 1], stages[s, 2]), stages[s, _DENSITY_SIGN]
            source, target = block[stages[s, _INPUT_ROW]], block[stages[s, _OUTPUT_ROW]]
            stage_key = _hash_counter(key, stages[s, _RANDOM_STREAM])
            if call_function(handle, row, source, target, count, BLOCK_SIZE, stage_key):
                return s
            for i in range(np.uint64(count if sign else 0)):
                log_densities[np.uint64(start) + i] += sign * block[len(block) - 1, i]
    return SUCCESS


@kernel
def filter_rows(
    stages: Ints,
    rows: Floats,
    stage_masks: Ints,
    key: int,
    scheme: int,
    min_ess: float,
    periods: Floats,
    particles: ParticleSet,
    block: Floats,
    out: Floats,
) -> tuple[int, int]:
    """Advance a particle set through consecutive rows, in place.

    Parameters
    ----------
    stages : ndarray of shape (stages, 8)
    rows : ndarray of shape (rows, row_size)
        The values that the stages read, starting with the time index.
    stage_masks : ndarray of shape (rows,)
    key : int
        Seed of the sequence.
    scheme : int
        Index in `SCHEMES`.
    min_ess : float
        Effective sample size below which the particles are resampled.
    periods : ndarray of shape (n,)
        2π for an angle, and otherwise 0.
    particles : ParticleSet
    block : ndarray
        Scratch.
    out : ndarray of shape (rows, 2) or (rows, 2 + n + n²)
        Receives the log density, the effective sample size and, if it is wide enough, the mean and covariance.

    Returns
    -------
    status, row : int
    """
    states, log_weights, weights, totals, ancestors, uniforms = particles
    n, particle_count, current = states.shape[1], len(ancestors) - 1, 0
    for t in range(len(rows)):
        row_key, is_start = _hash_counter(key, int(rows[t, 0])), stage_masks[t] & START != 0
        is_resampled = not is_start and totals[1] < min_ess
        if is_resampled:
            for k in range(1 if scheme == SYSTEMATIC else particle_count + 1):
                uniforms[k] = (_hash_counter(~row_key, k) & (2**53 - 1)) * 2.0**-53
            resample(scheme, weights, totals[0], uniforms, ancestors)
        uniform_log_weight, log_total = -math.log(particle_count), totals[2]
        for start in range(0, particle_count, BLOCK_SIZE):
            count, unsigned_start = min(BLOCK_SIZE, particle_count - start), np.uint64(start)
            for j in range(n):
                if is_resampled:
                    for i in range(np.uint64(count)):
                        block[j, i] = states[current, j, np.uint64(ancestors[unsigned_start + i])]
                else:
                    _copy_range(states[current, j], start, block[j], 0, count)
            for i in range(unsigned_start, unsigned_start + np.uint64(count)):
                log_weights[i] = uniform_log_weight if is_start or is_resampled else log_weights[i] - log_total
            block_key = _hash_counter(row_key, start)
            status = _run_stages(stages, stage_masks[t], rows[t], block_key, block, count, log_weights, start)
            if status != SUCCESS:
                return status, t
            for j in range(n):
                _copy_range(block[n + j], 0, states[1 - current, j], start, count)
        current = 1 - current
        if not update_weights(log_weights, weights, totals):
            return ALL_WEIGHTS_ZERO, t
        is_weighted = stage_masks[t] & (OBSERVATION_LOG_DENSITY | LOOKAHEAD)
        out[t, 0], out[t, 1] = totals[2] if is_weighted else 0.0, totals[1]
        if out.shape[1] > 2:
            compute_moments(states[current], weights, totals[0], periods, out[t, 2:])
        if t == len(rows) - 1 and not is_resampled:
            for k in range(particle_count):
                ancestors[k] = k
    for j in range(n if current else 0):
        _copy_range(states[1, j], 0, states[0, j], 0, particle_count)
    return SUCCESS, 0


@kernel
def update_weights(log_weights: Floats, weights: Floats, totals: Floats) -> bool:
    """Compute `weights` and `totals` from `log_weights`.

    Parameters
    ----------
    log_weights, weights, totals : ndarray
        Fields of a `ParticleSet`.

    Returns
    -------
    bool
        Whether any weight is positive.
    """
    maxima, maximum = broadcast_lanes(-math.inf), -math.inf
    for i in range(0, len(weights), WIDTH):
        maxima = select_maximum(load_lanes(maxima, log_weights, i), maxima)
    store_lanes(weights, 0, maxima)
    for i in range(WIDTH):
        maximum = max(maximum, weights[i])
    sums, squares = broadcast_lanes(0.0), broadcast_lanes(0.0)
    for i in range(0, len(weights), WIDTH):
        weight = math.exp(load_lanes(maxima, log_weights, i) - maximum)
        store_lanes(weights, i, weight)
        sums, squares = sums + weight, squares + weight * weight
    total = sum_lanes(sums)
    totals[0], totals[1], totals[2] = total, total * total / sum_lanes(squares), maximum + math.log(total)
    return total >= 1


@kernel
def compute_moments(x: Floats, weights: Floats, total: float, periods: Floats, out: Floats) -> None:
    """Compute a weighted mean and covariance. Those of an angle are taken around its mean direction.

    Parameters
    ----------
    x : ndarray of shape (m, padded)
    weights : ndarray of shape (padded,)
    total : float
        Sum of the weights.
    periods : ndarray of shape (m,)
        2π for an angle, and otherwise 0.
    out : ndarray of shape (m + m²,)
        Receives the mean and then the covariance.
    """
    m, zero = len(x), broadcast_lanes(0.0)
    for j in range(m):
        center = 0.0
        if periods[j]:
            sine, cosine = 0.0, 0.0
            for i in range(len(weights)):
                sine, cosine = sine + weights[i] * math.sin(x[j, i]), cosine + weights[i] * math.cos(x[j, i])
            center = math.atan2(sine, cosine)
        sums = zero
        for i in range(0, len(weights), WIDTH):
            sums += load_lanes(zero, weights, i) * _subtract_periodic(load_lanes(zero, x, (j, i)), center, periods[j])
        mean = center + sum_lanes(sums) / total
        out[j] = mean - periods[j] * np.rint(mean / math.tau)
        for k in range(j + 1):
            sums = zero
            for i in range(0, len(weights), WIDTH):
                deviation = _subtract_periodic(load_lanes(zero, x, (j, i)), out[j], periods[j])
                weighted = load_lanes(zero, weights, i) * deviation
                sums += weighted * _subtract_periodic(load_lanes(zero, x, (k, i)), out[k], periods[k])
            out[m + j * m + k] = out[m + k * m + j] = sum_lanes(sums) / total


@inline
def _subtract_periodic(x: Lanes, center: float, period: float) -> Lanes:
    """Return x − center, wrapped to ±π if `period` is not 0."""
    if not period:
        return x - center
    return x - center - period * ((x - center) * (1 / math.tau) + _ROUNDING_CONSTANT - _ROUNDING_CONSTANT)


@kernel
def simulate_rows(
    stages: Ints, rows: Floats, stage_masks: Ints, key: int, x: Floats, block: Floats, out: Floats
) -> tuple[int, int]:
    """Run unweighted particles through consecutive rows.

    Parameters
    ----------
    stages, rows, stage_masks, key, block
        See `filter_rows`.
    x : ndarray of shape (n or 2n, particles)
        Initial values of the leading rows of `block`.
    out : ndarray of shape (rows, len(block) - n, particles)
        Zeros. Receives the rows of `block` from the new state on, with the summed log densities last.

    Returns
    -------
    status, row : int
    """
    n, particle_count = len(block) - out.shape[1], x.shape[1]
    for start in range(0, particle_count, BLOCK_SIZE):
        count = min(BLOCK_SIZE, particle_count - start)
        for j in range(len(x)):
            _copy_range(x[j], start, block[j], 0, count)
        for t in range(len(rows)):
            block_key, log_densities = _hash_counter(_hash_counter(key, int(rows[t, 0])), start), out[t, -1]
            status = _run_stages(stages, stage_masks[t], rows[t], block_key, block, count, log_densities, start)
            if status != SUCCESS:
                return status, t
            for j in range(out.shape[1] - 1):
                _copy_range(block[n + j], 0, out[t, j], start, count)
            for j in range(n):
                _copy_range(block[n + j], 0, block[j], 0, count)
    return SUCCESS, 0
