"""Draws of probabilities and of positive scalars from their conditional distributions."""

import math
from typing import NamedTuple

import numpy as np

from latentia.backends.semirings import MIN_SCALED_PROBABILITY
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel, subroutine
from latentia.jit.simd import disable_unrolling

# The columns of a table of terms: the fields of `PriorTerms`, and then the bounds of the support.
POWER, COMPLEMENT_POWER, RATE, SCALE, MEAN, PRECISION, LOG_MEAN, LOG_PRECISION, LOW, HIGH = range(10)

_MAX_SLICE_STEPS = 50
_MIN_GAMMA_VARIATE = 1e-300  # A small shape can underflow.


class SimplexRows(NamedTuple):
    """Rows of probabilities with Dirichlet priors. Each array has shape (rows, outcomes)."""

    probs: Floats
    concentrations: Floats
    free_mask: Bools


@subroutine
def draw_dirichlet(rows: SimplexRows, row: int, counts: Floats, rng: np.random.Generator) -> None:
    """Draw the free entries of one row, which keep their total.

    Parameters
    ----------
    rows, row : SimplexRows, int
        The probabilities, and the index of the row to overwrite.
    counts : ndarray of shape (at least outcomes,)
        Occurrences of each outcome.
    rng : numpy.random.Generator
        Source of randomness.
    """
    disable_unrolling()
    probs, free_mass, total = rows.probs[row], 1.0, 0.0
    for j in range(len(probs)):
        if rows.free_mask[row, j]:
            probs[j] = rng.standard_gamma(rows.concentrations[row, j] + counts[j]) + _MIN_GAMMA_VARIATE
            total += probs[j]
        else:
            free_mass -= probs[j]
    for j in range(len(probs)):
        if rows.free_mask[row, j]:
            probs[j] = max(probs[j] / total * free_mass, MIN_SCALED_PROBABILITY)


@subroutine
def evaluate_terms(terms: Floats, x: float) -> float:
    """Compute the log density of a positive scalar, up to a constant.

    Parameters
    ----------
    terms : ndarray of shape (10,)
        A row of a table of terms.
    x : float
        The scalar.

    Returns
    -------
    float
        -inf outside the support.
    """
    if not terms[LOW] < x < terms[HIGH]:
        return -np.inf
    log_x = math.log(x)
    total = terms[POWER] * log_x - terms[RATE] * x - terms[SCALE] / x
    if terms[COMPLEMENT_POWER]:
        total += terms[COMPLEMENT_POWER] * math.log1p(-x)
    if terms[PRECISION]:
        total -= terms[PRECISION] / 2 * (x - terms[MEAN]) * (x - terms[MEAN])
    return total - terms[LOG_PRECISION] / 2 * (log_x - terms[LOG_MEAN]) * (log_x - terms[LOG_MEAN])


@subroutine
def _is_in_slice(terms: Floats, x: float, step: float, level: float) -> bool:
    return evaluate_terms(terms, x * math.exp(step)) + step > level


@kernel(refcount=False)
def draw_scalars(terms: Floats, groups: Ints, values: Floats, rng: np.random.Generator) -> None:
    """Update positive scalars by slice sampling of their logarithms (Neal 2003), which needs no conjugate prior.

    Parameters
    ----------
    terms : ndarray of shape (groups, 10)
        The conditional density of each group of tied entries.
    groups : ndarray of int, shape (entries,)
        Each entry's group, or -1 if it is constant.
    values : ndarray of shape (entries,)
        The scalars, updated in place.
    rng : numpy.random.Generator
        Source of randomness.
    """
    disable_unrolling()
    for group in range(len(terms)):
        row, x = terms[group], 0.0
        for index in range(len(groups)):
            x = values[index] if groups[index] == group else x
        level, width = evaluate_terms(row, x) - rng.standard_exponential(), 4 / math.sqrt(1 + abs(row[POWER]))
        left, left_count = -width * rng.random(), int(_MAX_SLICE_STEPS * rng.random())
        right, step = left + width, 0.0
        for _ in range(left_count):
            if not _is_in_slice(row, x, left, level):
                break
            left -= width
        for _ in range(_MAX_SLICE_STEPS - 1 - left_count):
            if not _is_in_slice(row, x, right, level):
                break
            right += width
        for _ in range(_MAX_SLICE_STEPS):
            trial = left + (right - left) * rng.random()
            if _is_in_slice(row, x, trial, level):
                step = trial
                break
            left, right = (trial, right) if trial < 0 else (left, trial)
        for index in range(len(groups)):
            if groups[index] == group:
                values[index] = x * math.exp(step)
