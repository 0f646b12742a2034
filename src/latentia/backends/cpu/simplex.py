"""Probabilities that sum to one along the last axis. These are compiled because they dominate fits of short data.

An entry is free if it is above zero and not fixed. A row's pivot is its largest free entry.
"""

import math

import numpy as np

from latentia.core.arrays import Array, Bools, Floats
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.linking import link_kernel
from latentia.jit.simd import disable_unrolling

# The floor of estimated probabilities. It keeps new data possible and lets a later fit increase the entry again.
MIN_PROBABILITY = 1e-20
MAX_LOG_STEP = 200.0  # The largest step in a logarithm, which keeps exp() finite.


def normalize_weights(weights: Floats, current: Floats, fixed_mask: Bools) -> Floats:
    """Maximize Σ weights · log p over the free probabilities p.

    Parameters
    ----------
    weights : ndarray
        Nonnegative weights.
    current : ndarray
        Current probabilities. Entries that are not free, and rows without weight, are kept.
    fixed_mask : ndarray of bool
        Fixed entries.

    Returns
    -------
    ndarray
        Probabilities with the shape of `current`.
    """
    probs = _copy_as_matrix(current)
    _normalize_rows(weights.copy().reshape(probs.shape), _copy_as_matrix(fixed_mask), probs)
    return probs.reshape(current.shape)


def compute_log_odds(base: Floats, value: Floats, fixed_mask: Bools) -> Floats:
    """Compute the change in each free entry's log odds against its pivot, times √base.

    Parameters
    ----------
    base, value : ndarray
        Probabilities before and after the change.
    fixed_mask : ndarray of bool
        Fixed entries.

    Returns
    -------
    ndarray of shape (coordinates,)
        One value per free entry that is not a pivot.
    """
    log_odds = np.empty(base.size)
    count = _store_log_odds(_copy_as_matrix(base), _copy_as_matrix(value), _copy_as_matrix(fixed_mask), log_odds)
    return log_odds[:count]


def apply_log_odds(base: Floats, log_odds: Floats, fixed_mask: Bools) -> Floats:
    """Invert `compute_log_odds`.

    Parameters
    ----------
    base : ndarray
        Probabilities before the change.
    log_odds : ndarray of shape (coordinates,)
        Scaled changes in log odds.
    fixed_mask : ndarray of bool
        Fixed entries.

    Returns
    -------
    ndarray
        Probabilities after the change.
    """
    weights = _copy_as_matrix(base)
    _scale_weights(weights, _copy_as_matrix(fixed_mask), np.array(log_odds, float))
    return normalize_weights(weights, base, fixed_mask)


def _copy_as_matrix(array: Array) -> Array:
    """Return a writable two-dimensional copy, so that one compiled specialization serves every array."""
    return array.copy().reshape(-1, array.shape[-1])


@kernel(refcount=False, nogil=False)
def _normalize_rows(weights: Floats, fixed_mask: Bools, probs: Floats) -> None:
    disable_unrolling()
    for i in range(len(probs)):
        total_weight = free_mass = 0.0
        has_fixed_entry = False
        for j in range(probs.shape[1]):
            if fixed_mask[i, j]:
                has_fixed_entry = True
            elif probs[i, j] > 0:
                total_weight += weights[i, j]
                free_mass += probs[i, j]
        for j in range(probs.shape[1] if total_weight > 0 else 0):
            if probs[i, j] > 0 and not fixed_mask[i, j]:
                probability = weights[i, j] / total_weight * (free_mass if has_fixed_entry else 1.0)
                probs[i, j] = MIN_PROBABILITY if probability < MIN_PROBABILITY else probability


@inline_step
def exponentiate_step(step: float) -> float:
    """Exponentiate a step in a logarithm, after limiting its magnitude to `MAX_LOG_STEP`.

    Parameters
    ----------
    step : float
        The step.

    Returns
    -------
    float
    """
    return math.exp(math.copysign(MAX_LOG_STEP, step) if abs(step) > MAX_LOG_STEP else step)


@inline_step
def _find_pivot(base: Floats, fixed_mask: Bools, row: int) -> int:
    pivot, maximum = 0, 0.0
    for j in range(base.shape[1]):
        if base[row, j] > maximum and not fixed_mask[row, j]:
            pivot, maximum = j, base[row, j]
    return pivot


@kernel(refcount=False, nogil=False)
def _store_log_odds(base: Floats, value: Floats, fixed_mask: Bools, out: Floats) -> int:
    disable_unrolling()
    count = 0
    for i in range(len(base)):
        pivot = _find_pivot(base, fixed_mask, i)
        pivot_log_ratio = math.log(value[i, pivot] / base[i, pivot])
        for j in range(base.shape[1]):
            if j != pivot and base[i, j] > 0 and not fixed_mask[i, j]:
                out[count] = (math.log(value[i, j] / base[i, j]) - pivot_log_ratio) * math.sqrt(base[i, j])
                count += 1
    return count


@kernel(refcount=False, nogil=False)
def _scale_weights(weights: Floats, fixed_mask: Bools, log_odds: Floats) -> None:
    disable_unrolling()
    count = 0
    for i in range(len(weights)):
        pivot = _find_pivot(weights, fixed_mask, i)
        for j in range(weights.shape[1]):
            if j != pivot and weights[i, j] > 0 and not fixed_mask[i, j]:
                step = log_odds[count] / math.sqrt(weights[i, j])
                weights[i, j] *= exponentiate_step(step)
                count += 1


# For other kernels.
normalize_rows, store_log_odds = link_kernel(_normalize_rows), link_kernel(_store_log_odds)
scale_weights = link_kernel(_scale_weights)
