"""A safeguarded Newton step on a log-likelihood, from finite differences.

SciPy's Newton and trust-region methods cannot replace it, because they require a function that is finite around the
iterate. Here a maximum often lies on the boundary of a user function's domain.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.numerics.differences import compute_hessian, compute_second_differences
from latentia.parameters.reparameterization import INACTIVE, ON_BOUNDARY, UNBOUNDED

# Maps a step from the current model to the log-likelihood there, or to -inf where no valid model exists.
type StepFunction = Callable[[Floats], float]

_MAX_LOG_STEP = 3.0  # The longest first trial along a logarithm.
_MAX_CENTRAL_AXES = 8  # With more axes, each mixed derivative takes one evaluation in place of two.
_MIN_GAIN = 1e-4  # Nats. A step that gains less may have been blocked by a boundary or a saddle point.
_DAMPING_FACTORS = (1e-7, *np.logspace(-3, 7, 11))


class _Probe(NamedTuple):
    step: Floats
    forward_gain: float
    backward_gain: float
    valid_side: int  # ±1 if a trial was valid on only that side, and otherwise 0.


def compute_newton_step(
    log_likelihood: StepFunction, current: float, kinds: Ints, row_count: int
) -> tuple[Floats, float]:
    """Find a step that does not decrease the log-likelihood.

    Parameters
    ----------
    log_likelihood : callable
        Log-likelihood at a step, or -inf where the step is invalid.
    current : float
        Its value at zero.
    kinds : ndarray of shape (coordinates,)
        Coordinate kinds. Coordinates on a boundary do not move.
    row_count : int
        Number of scored rows, which scales the rounding error.

    Returns
    -------
    step : ndarray of shape (coordinates,)
    value : float
        The log-likelihood at `step`.
    """
    rounding_error = 1e-14 * (row_count + abs(current))
    active_indices = np.flatnonzero(kinds < ON_BOUNDARY).tolist()
    probes = [_probe_axis(log_likelihood, current, kinds, index, row_count) for index in active_indices]
    # A value at the limit of a function's domain may belong far inside it.
    fallback_steps = [probe.valid_side * probe.step * 4.0**k for probe in probes if probe.valid_side for k in range(24)]
    probes = [
        each for each in probes if 10 * rounding_error < abs(each.forward_gain) + abs(each.backward_gain) < np.inf
    ]
    best_step, best_value = np.zeros(len(kinds)), current
    if not probes:
        return _select_best_step(log_likelihood, fallback_steps, best_step, best_value)

    axes = np.array([probe.step for probe in probes])
    gradient, curvature = _estimate_derivatives(lambda weights: log_likelihood(weights @ axes) - current, probes)
    scales = np.sqrt(np.maximum(abs(curvature.diagonal()), rounding_error))
    eigenvalues, eigenvectors = np.linalg.eigh(curvature / np.outer(scales, scales))
    rotated_gradient = eigenvectors.T @ (gradient / scales)
    limits = np.where(kinds == UNBOUNDED, np.inf, _MAX_LOG_STEP)
    is_blocked = np.zeros(len(kinds), bool)
    # Levenberg-Marquardt damping. The eigenvalues enter by magnitude, so the step leads away from a saddle point.
    for damping in _DAMPING_FACTORS:
        damped_eigenvalues = abs(eigenvalues) + damping
        squared_decrement = rotated_gradient**2 @ (1 / damped_eigenvalues)
        trial = np.clip(eigenvectors @ (rotated_gradient / damped_eigenvalues) / scales @ axes, -limits, limits)
        if (value := log_likelihood(trial)) > current:
            best_step, best_value = trial, value
            break
        if value == -np.inf and not is_blocked.any():
            is_blocked = np.array([step.any() and log_likelihood(step) == -np.inf for step in np.diag(trial)])
        if squared_decrement < 10 * rounding_error:
            break

    # Far from the maximum, the curvature in a logarithm makes the step too short.
    if best_value - current > 0.55 * squared_decrement:
        for _ in range(3):
            trial = np.clip(2 * best_step, -2 * limits, 2 * limits)
            if not (value := log_likelihood(trial)) > best_value:
                break
            best_step, best_value = trial, value
    # A coordinate at the limit of its domain, such as an unconstrained variance at 0, must not block the others.
    if is_blocked.any():
        step, value = compute_newton_step(log_likelihood, current, np.where(is_blocked, INACTIVE, kinds), row_count)
        if value > best_value:
            best_step, best_value = step, value
    if best_value >= current + _MIN_GAIN:
        return best_step, best_value
    if eigenvalues[0] < -0.01:  # At a saddle point, such as a standard deviation of 0, the gradient vanishes.
        fallback_steps += [np.clip(size * eigenvectors[:, 0] / scales @ axes, -limits, limits) for size in (1, 0.1)]
    return _select_best_step(log_likelihood, fallback_steps, best_step, best_value)


def estimate_axis_scale(log_likelihood: StepFunction, current: float, kinds: Ints, index: int, row_count: int) -> float:
    """Estimate the standard error of one coordinate, given the others.

    Parameters
    ----------
    log_likelihood, current, kinds, row_count
        As for `compute_newton_step`.
    index : int
        The coordinate.

    Returns
    -------
    float
        0 if the curvature cannot be measured.
    """
    step, forward_gain, backward_gain, _ = _probe_axis(log_likelihood, current, kinds, index, row_count)
    curvature = abs(forward_gain + backward_gain)
    return float(step[index] / np.sqrt(curvature)) if 1e-13 * (row_count + abs(current)) < curvature < np.inf else 0.0


def _estimate_derivatives(compute_gain: StepFunction, probes: list[_Probe]) -> tuple[Floats, Floats]:
    """Return the gradient and the negative Hessian in the basis of the probes, in which `compute_gain` takes steps."""
    forward_gains, backward_gains = np.array([(probe.forward_gain, probe.backward_gain) for probe in probes]).T
    gradient = (forward_gains - backward_gains) / 2

    def compute_differences(steps: Floats) -> Floats:
        if len(probes) <= _MAX_CENTRAL_AXES:
            return compute_second_differences(compute_gain, steps, 0.0)
        return np.array([2 * (compute_gain(step) - step @ gradient) for step in steps])

    hessian = compute_hessian(compute_differences, np.eye(len(probes)), forward_gains + backward_gains)
    return gradient, np.where(np.isfinite(hessian), -hessian, 0)


def _select_best_step(
    log_likelihood: StepFunction, candidates: Iterable[Floats], step: Floats, value: float
) -> tuple[Floats, float]:
    """Return the best candidate and its value if it clearly exceeds `value`, and otherwise `step` and `value`."""
    results = ((candidate, log_likelihood(candidate)) for candidate in candidates)
    improvements = (result for result in results if result[1] > value + _MIN_GAIN)
    return max(improvements, key=lambda result: result[1], default=(step, value))


def _probe_axis(log_likelihood: StepFunction, current: float, kinds: Ints, index: int, row_count: int) -> _Probe:
    """Find a step along one axis whose second difference is measurable but small."""
    target_difference = min(1e-7 * row_count, 0.01)
    length, max_length = 1e-3, np.inf if kinds[index] == UNBOUNDED else 0.03
    valid_side = trial_count = 0
    while trial_count < (32 if valid_side else 8):
        trial_count += 1
        step = length * (np.arange(len(kinds)) == index)
        forward_gain, backward_gain = log_likelihood(step) - current, log_likelihood(-step) - current
        ratio = max(abs(forward_gain + backward_gain), 1e-5 * abs(forward_gain - backward_gain)) / target_difference
        if 1e-2 < ratio < 1e2 or (ratio < 1 and length >= max_length):
            break
        if np.isfinite(ratio):
            length = min(length / np.clip(np.sqrt(ratio), 1e-3, 1e3), max_length)
        else:
            length = max_length = length / 10
            valid_side = int(forward_gain > -np.inf) - int(backward_gain > -np.inf)
    return _Probe(step, forward_gain, backward_gain, valid_side)
