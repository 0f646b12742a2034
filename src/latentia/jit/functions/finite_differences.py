"""Finite-difference derivatives, for the Jacobian of a function that cannot be traced.

A short step amplifies noise from rounding, single precision or an adaptive solver, and a long step has truncation
error. The step therefore starts short and grows, and each output keeps the estimate whose forward and backward
differences agree best.
"""

from collections.abc import Callable, Sequence

from latentia.core.arrays import Floats
from latentia.numerics.angles import wrap_angles

_STEP_GROWTH, _MAX_STEP_COUNT = 100, 16
_ROUNDING_ERROR = 1e-13  # Relative changes below this are rounding error.
_AGREEMENT_TOLERANCE = 1e-3  # One-sided derivatives agree if their relative difference is below this.


def estimate_derivatives(
    evaluate: Callable[[Floats], Floats],
    x: Floats,
    value: Floats,
    index: int,
    angles: Sequence[int],
    standard_deviation: float,
) -> list[float]:
    """Estimate one column of a Jacobian by central differences.

    Parameters
    ----------
    evaluate : callable
        The function to differentiate.
    x, value : ndarray
        The point, and `evaluate(x)`.
    index : int
        The component of `x` to perturb.
    angles : sequence of int
        Indices of the outputs whose differences are wrapped to [−π, π].
    standard_deviation : float
        Standard deviation of `x[index]`, or 0 if unknown.

    Returns
    -------
    list of float
        The derivative of each output.
    """
    center, values = float(x[index]), value.tolist()
    step = 6e-6 * max(abs(center), standard_deviation) or 1e-20
    if standard_deviation:  # The step must not grow with the state's distance from the origin.
        step = min(step, max(standard_deviation / 100, 1e-10 * abs(center)))

    def compute_differences(step: float) -> tuple[list[float], list[float], float]:
        """Return the outputs' forward and backward differences, and the width of the interval."""
        upper_point, lower_point = x.copy(), x.copy()
        upper_point[index], lower_point[index] = high, low = center + step, center - step
        forward, backward = (evaluate(upper_point) - value).tolist(), (value - evaluate(lower_point)).tolist()
        for k in angles:
            forward[k], backward[k] = wrap_angles(forward[k]), wrap_angles(backward[k])
        return forward, backward, high - low

    try:
        forward, backward, interval = compute_differences(step)
    except Exception:
        if standard_deviation <= abs(center):
            raise
        # A step relative to x[index] may stay in the domain.
        return estimate_derivatives(evaluate, x, value, index, angles, 0.0)
    estimates = [
        _DerivativeEstimate(*differences, interval) for differences in zip(values, forward, backward, strict=True)
    ]
    max_step = 0.01 * max(map(abs, x.tolist() + values))
    for _ in range(_MAX_STEP_COUNT):
        uncertain_indices = [k for k, estimate in enumerate(estimates) if estimate.is_uncertain]
        # A constant output is probably independent of x[index], so its step has a lower limit.
        is_varying = any(estimates[k].derivative or estimates[k].discrepancy for k in uncertain_indices)
        if not uncertain_indices or not (
            step * _STEP_GROWTH <= max_step or (is_varying and step < standard_deviation / 20)
        ):
            break
        step = min(step * _STEP_GROWTH, max(max_step, standard_deviation / 4))
        try:
            forward, backward, interval = compute_differences(step)
        except Exception:
            break  # The longer step left the function's domain, so the current estimates are final.
        for k in uncertain_indices:
            # An odd function has no curvature at 0 for any step, so zero curvature there is not informative.
            is_informative = step < standard_deviation and (center != 0 or estimates[k].derivative == 0)
            estimates[k] = estimates[k].select_better(
                _DerivativeEstimate(values[k], forward[k], backward[k], interval), is_informative
            )
    return [estimate.derivative for estimate in estimates]


class _DerivativeEstimate:
    """A central difference, and the discrepancy between its forward and backward differences."""

    def __init__(self, value: float, forward: float, backward: float, interval: float) -> None:
        self.derivative, self.discrepancy = (forward + backward) / interval, 2 * abs(forward - backward) / interval
        self.rounding_error = 2 * _ROUNDING_ERROR * abs(value) / interval
        # Zero curvature means either a linear function or a step below the function's precision.
        self.is_linear = self.discrepancy <= self.rounding_error
        self.is_uncertain = self.is_linear or self.discrepancy > _AGREEMENT_TOLERANCE * abs(self.derivative)

    def select_better(self, longer: _DerivativeEstimate, is_informative: bool) -> _DerivativeEstimate:
        """Choose between this estimate and one with a longer step.

        If `is_informative`, a change that the longer step's curvature cannot explain is noise in this estimate.
        """
        change = abs(longer.derivative - self.derivative)
        is_confirmed = change < _AGREEMENT_TOLERANCE * abs(longer.derivative)
        if self.is_linear and change <= self.rounding_error:
            longer.is_uncertain &= not is_confirmed or abs(longer.derivative) <= 1e6 * longer.rounding_error
            return longer
        if (is_informative and not is_confirmed and longer.discrepancy < change / 2) or (
            not self.is_linear and longer.discrepancy < self.discrepancy / 2
        ):
            return longer
        self.is_uncertain = self.is_linear and not is_confirmed
        return self
