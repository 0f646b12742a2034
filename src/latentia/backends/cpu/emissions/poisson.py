"""Log densities and sufficient statistics of independent Poisson columns."""

import math

import numpy as np

from latentia.backends.cpu.simplex import MIN_PROBABILITY
from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import kernel
from latentia.jit.simd import (
    WIDTH,
    broadcast_lanes,
    disable_unrolling,
    load_lanes,
    select_where,
    store_lanes,
    sum_lanes,
)


@kernel
def add_log_factorials(y: Floats, out: Floats) -> bool:
    """Add Σ_d log y[d]! over the observed values to `out`.

    Parameters
    ----------
    y : ndarray, shape (D, N)
        Counts. NaN is missing.
    out : ndarray, shape (N,)
        Accumulator.

    Returns
    -------
    bool
        False if a value is negative or fractional. `out` is then incomplete.
    """
    table = np.zeros(min(len(out), 1024))  # Filled on demand.
    for d in range(len(y)):
        for t in range(len(out)):
            count = y[d, t]
            if count < 0 or np.floor(count) < count:
                return False
            if count >= len(table):
                out[t] += math.lgamma(count + 1)
            elif count > 1:
                if not table[int(count)]:
                    table[int(count)] = math.lgamma(count + 1)
                out[t] += table[int(count)]
    return True


@kernel(refcount=False)
def compute_poisson_log_densities(
    y: Floats, log_factorials: Floats, rates: Floats, log_rates: Floats, out: Floats
) -> None:
    """Compute out[k] = Σ_d (y log λ − λ − log y!) over the observed values.

    Parameters
    ----------
    y : ndarray, shape (D, N)
        Counts. NaN is missing.
    log_factorials : ndarray, shape (N,)
        Result of `add_log_factorials`.
    rates, log_rates : ndarray, shape (K, D)
        λ and log λ.
    out : ndarray, shape (K, N)
        Receives the log densities.
    """
    zero = broadcast_lanes(0)
    for t in range(0, y.shape[1], WIDTH):
        for k in range(len(rates)):
            total = 0 - load_lanes(zero, log_factorials, t)
            for d in range(len(y)):
                count = load_lanes(zero, y, (d, t))
                rate = select_where(count == count, rates[k, d], 0)
                total += select_where(count > 0, count * log_rates[k, d], 0) - rate
            store_lanes(out, (k, t), total)


@kernel(refcount=False)
def compute_weighted_sums(y: Floats, weights: Floats, out: Floats) -> None:
    """Compute Σ w and Σ w y over the observed values.

    Parameters
    ----------
    y : ndarray, shape (D, N)
        Counts. NaN is missing.
    weights : ndarray, shape (K, N)
        Weight of each row in each state.
    out : ndarray, shape (2, K, D)
        Receives the two sums.
    """
    zero = broadcast_lanes(0)
    for k in range(len(weights)):
        for d in range(len(y)):
            weight_sum = count_sum = zero
            for t in range(0, y.shape[1], WIDTH):
                w, count = load_lanes(zero, weights, (k, t)), load_lanes(zero, y, (d, t))
                weight_sum += select_where(count == count, w, 0)
                count_sum += select_where(count == count, w * count, 0)
            out[0, k, d], out[1, k, d] = sum_lanes(weight_sum), sum_lanes(count_sum)


@kernel(refcount=False, nogil=False)
def estimate_rates(sums: Floats, fixed_mask: Bools, current: Floats, out: Floats) -> None:
    """Run the M-step.

    Parameters
    ----------
    sums : ndarray, shape (2, K, D)
        Result of `compute_weighted_sums`.
    fixed_mask, current : ndarray, shape (K, D)
        Entries to keep, and the current rates. A rate without weight is kept too.
    out : ndarray, shape (K, D)
        Receives the rates.
    """
    disable_unrolling()
    for k in range(len(out)):
        for d in range(out.shape[1]):
            rate = sums[1, k, d] / sums[0, k, d]
            is_kept = fixed_mask[k, d] or sums[0, k, d] == 0
            out[k, d] = current[k, d] if is_kept else MIN_PROBABILITY if rate < MIN_PROBABILITY else rate
