"""A normal approximation near the mode of a log density that may be -inf on part of its domain."""

import math
from collections.abc import Callable
from itertools import combinations

import numpy as np

from latentia.core.arrays import Floats
from latentia.estimation.posterior.sampler import Approximation

_MAX_PROBES = 60
_MAX_NEWTON_STEPS = 12
_MIN_GAIN = 0.3  # Nats. The warmup corrects what remains.
# Relative to the curvatures along the axes.
_MIN_CURVATURE, _MAX_RIDGE_CURVATURE, _MIN_UNCERTAIN_CURVATURE = 1e-8, 1e-4, 0.05


def search_axis(
    function: Callable[[Floats], float], point: Floats, axis: Floats, step: float, may_move: bool = True
) -> tuple[Floats, float]:
    """Ascend along an axis, and find the step at which a log density falls by about half a nat.

    Parameters
    ----------
    function : callable
        The log density.
    point, axis : ndarray
        Where to start, and the direction.
    step : float
        First step to try.
    may_move : bool, default True
        Whether to ascend.

    Returns
    -------
    tuple of (ndarray, float)
        The best point, and the conditional standard deviation, which is inf if the function is flat.
    """
    value, shortest_excess = function(point), math.inf
    for _ in range(_MAX_PROBES):
        lower, upper = function(point - step * axis), function(point + step * axis)
        if may_move and max(lower, upper) > value + 0.05:
            point, value = point + (step if upper > lower else -step) * axis, max(lower, upper)
            step, shortest_excess = 1.7 * step, math.inf
            continue
        # Beside a boundary, only the other side is informative.
        decrease = value - ((lower + upper) / 2 if min(lower, upper) > -math.inf else max(lower, upper))
        if decrease > 2:
            step, shortest_excess = step / min(math.sqrt(decrease), 8), step
        elif decrease > 0.1:
            return point, step / math.sqrt(2 * decrease)
        elif 4 * step > shortest_excess:
            return point, step
        else:
            step *= 3
    return point, math.inf


def search_axes(function: Callable[[Floats], float], point: Floats, axes: Floats) -> tuple[Floats, Floats]:
    """Apply `search_axis` to several axes in turn.

    Parameters
    ----------
    function : callable
        The log density.
    point : ndarray of shape (size,)
        Where to start.
    axes : ndarray of shape (axes, size)
        The first step to try along each axis.

    Returns
    -------
    tuple of (ndarray, ndarray)
        The best point, and the axes scaled to one conditional standard deviation, or tenfold if the function is flat.
    """
    scales = np.empty((len(axes), 1))
    for index, axis in enumerate(axes):
        point, scales[index] = search_axis(function, point, axis, 1.0)
    return point, axes * np.where(np.isfinite(scales), scales, 10.0)


def approximate_density(
    function: Callable[[Floats], float], start: Floats, compute_gradient: Callable[[Floats], Floats] | None = None
) -> Approximation:
    """Alternate coordinate ascent with Newton steps, using finite differences of about one standard deviation.

    Parameters
    ----------
    function : callable
        The log density.
    start : ndarray of shape (size,)
        A point where it is finite.
    compute_gradient : callable, optional
        Its gradient, which makes the cost of the curvature linear in the size.

    Returns
    -------
    Approximation
        The mode, and the inverse of the curvature there.
    """
    point, axes = start, 0.1 * np.eye(len(start))
    for _ in range(_MAX_NEWTON_STEPS):
        initial_value = function(point)
        point, axes = search_axes(function, point, axes)
        if compute_gradient:
            gradient, curvature = _difference_gradient(compute_gradient, point, axes / 2)
        else:
            gradient, curvature = _compute_derivatives(function, point, function(point), axes / 2)
        eigenvalues, eigenvectors = np.linalg.eigh(4 * curvature)
        has_ridge = abs(eigenvalues).min() < _MAX_RIDGE_CURVATURE
        eigenvalues = np.where(eigenvalues > _MIN_CURVATURE, eigenvalues, _MIN_UNCERTAIN_CURVATURE - eigenvalues)
        whitened_root = eigenvectors / np.sqrt(eigenvalues)
        root = axes.T @ whitened_root
        step = root @ (whitened_root.T @ (2 * gradient))
        point = max((point + fraction * step for fraction in (0, 1, 0.3, 0.1, 0.01)), key=function)
        if has_ridge:  # Differences along the old axes cannot resolve it.
            axes = root.T
        elif function(point) < initial_value + _MIN_GAIN:
            break
    return Approximation(point, root)


def _difference_gradient(
    compute_gradient: Callable[[Floats], Floats], point: Floats, steps: Floats
) -> tuple[Floats, Floats]:
    """Return the same as `_compute_derivatives`."""
    gradient = compute_gradient(point)
    curvature = np.array([gradient - compute_gradient(point + step / 8) for step in steps]) @ steps.T * 8
    return steps @ gradient, (curvature + curvature.T) / 2


def _compute_derivatives(
    function: Callable[[Floats], float], point: Floats, value: float, steps: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient and the negated Hessian in units of `steps`, which are half a standard deviation."""

    def compute_changes(step: Floats) -> Floats:
        return np.array([function(point + step), function(point - step)]) - value

    with np.errstate(invalid="ignore"):
        changes = np.array([compute_changes(step) for step in steps])
        diagonal, gradient = -changes.sum(axis=1), (changes[:, 0] - changes[:, 1]) / 2
        is_regular = np.isfinite(diagonal) & (diagonal > 0)
        curvature = np.diag(np.where(is_regular, diagonal, 0.25))
        for i, j in combinations(np.flatnonzero(is_regular), 2):
            cross = (-compute_changes(steps[i] + steps[j]).sum() - diagonal[i] - diagonal[j]) / 2
            curvature[i, j] = curvature[j, i] = cross if math.isfinite(cross) else 0
    return np.where(is_regular, gradient, 0), curvature
