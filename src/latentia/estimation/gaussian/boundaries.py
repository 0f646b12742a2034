"""Steps onto and away from the boundary of a parameter's domain.

Near a boundary, the gains of Newton's method and of EM are both too small to distinguish from convergence.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.estimation.gaussian.newton import StepFunction
from latentia.parameters.reparameterization import LOG_ODDS, LOGARITHM, ON_BOUNDARY

_NEGLIGIBLE_CHANGE = 0.01  # Nats. A coordinate that reaches its boundary with a smaller change is effectively on it.
_MIN_APPROACH_STEP = 0.4
_BOUNDARY_SIGNS = {LOGARITHM: (-1,), LOG_ODDS: (-1, 1)}


def generate_boundary_steps(kinds: Ints, direction: Floats | None = None) -> Iterator[Floats]:
    """Generate the steps that put one coordinate on a boundary.

    Parameters
    ----------
    kinds : ndarray of shape (coordinates,)
        Coordinate kinds.
    direction : ndarray of shape (coordinates,), optional
        The previous step. If given, only the boundaries that it approaches are used.

    Yields
    ------
    ndarray of shape (coordinates,)
        A step with one infinite entry.
    """
    for index, kind in enumerate(kinds.tolist()):
        for sign in _BOUNDARY_SIGNS.get(kind, ()):
            if direction is None or sign * direction[index] > _MIN_APPROACH_STEP:
                step = np.zeros(len(kinds))
                step[index] = sign * np.inf
                yield step


def find_boundary_step(log_likelihood: StepFunction, current: float, kinds: Ints) -> Floats | None:
    """Find the best step of one coordinate onto a boundary, or away from one that it is on or near.

    Parameters
    ----------
    log_likelihood : callable
        Log-likelihood at a step, or -inf where the step is invalid.
    current : float
        Its value at zero.
    kinds : ndarray of shape (coordinates,)
        Coordinate kinds.

    Returns
    -------
    ndarray of shape (coordinates,) or None
        None if no such step gains.
    """
    trials: list[tuple[float, Floats]] = []

    def compute_gain(step: Floats) -> float:
        trials.append((value := log_likelihood(step), step))
        return value - current

    def scan_axis(axis: Floats, lengths: Iterable[float], should_stop: Callable[[float], bool]) -> None:
        for length in lengths:
            if should_stop(compute_gain(length * axis)):
                return

    for step in generate_boundary_steps(kinds):
        if abs(compute_gain(step)) < _NEGLIGIBLE_CHANGE:
            scan_axis(-np.sign(step), np.arange(2, 300, 2.5), lambda gain: gain < -1)
    for axis in np.eye(len(kinds))[kinds == ON_BOUNDARY]:
        scan_axis(axis, 3.0 ** np.arange(1, 120), lambda gain: gain < -1)
        scan_axis(axis, 3.0 ** -np.arange(120), lambda gain: abs(gain) < 1e-5)
    # A step away from a boundary must gain more than the rounding error.
    margin = 1e-13 * abs(current) + 1e-9
    improvements = [(value, step) for value, step in trials if value > current + margin * np.isfinite(step).all()]
    return max(improvements, key=lambda trial: trial[0])[1] if improvements else None
