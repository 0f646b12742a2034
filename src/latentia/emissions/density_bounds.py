"""Bounds that keep density × resolution, the probability of one grid cell, at or below 1."""

from collections.abc import Callable

import numpy as np

from latentia.core.arrays import Floats

_SEARCH_OFFSETS = np.linspace(-1, 1, 33)
_SEARCH_ITERATIONS = 5  # Each narrows the interval by a factor of 16.


def compute_variance_floors(resolutions: Floats) -> Floats:
    """Compute the variance at which the peak of a Gaussian density is 1 / δ.

    Parameters
    ----------
    resolutions : ndarray
        Grid spacings δ.

    Returns
    -------
    ndarray
        δ² / 2π.
    """
    return resolutions**2 / (2 * np.pi)


def compute_max_shape(ratio: Floats) -> Floats:
    """Compute the largest a with a² / (a − 1) ≤ `ratio`.

    By Stirling's inequality, the squared peak of a gamma density of shape a is below a² / (a − 1) / (2π mean²),
    and that of a beta density with a = α + β − 1 is below a² / (a − 1) / (2π mode (1 − mode)).

    Parameters
    ----------
    ratio : ndarray
        Upper bound.

    Returns
    -------
    ndarray
        2 where there is no solution.
    """
    ratio = np.maximum(ratio, 4)
    return ratio * (1 + np.sqrt(1 - 4 / ratio)) / 2


def maximize_on_intervals(objective: Callable[[Floats], Floats], lower: Floats, upper: Floats) -> Floats:
    """Maximize a unimodal function on each of several intervals, by repeated grid refinement.

    Parameters
    ----------
    objective : callable
        Maps candidates of shape (candidates, intervals) to values of that shape.
    lower, upper : ndarray, shape (intervals,)
        Bounds.

    Returns
    -------
    ndarray
        The maximizer in each interval.
    """
    best, radius, indices = (lower + upper) / 2, (upper - lower) / 2, np.arange(len(lower))
    for _ in range(_SEARCH_ITERATIONS):
        candidates = np.clip(best + radius * _SEARCH_OFFSETS[:, None], lower, upper)
        best, radius = candidates[objective(candidates).argmax(axis=0), indices], radius / 16
    return best
