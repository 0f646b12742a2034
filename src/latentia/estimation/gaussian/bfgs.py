"""BFGS on a log-likelihood with an exact gradient.

SciPy's versions cannot replace it. Their line searches require finite values, and their overhead exceeds the cost of
a short series' gradient.
"""

from collections.abc import Callable

import numpy as np

from latentia.backends.cpu.bfgs import convert_to_step, update_inverse_hessian
from latentia.core.arrays import Floats, Ints
from latentia.parameters.reparameterization import LOGARITHM, ON_BOUNDARY, UNBOUNDED

# Maps a step from the current model to the log-likelihood and its gradient, or to None where they are unavailable.
type GradientFunction = Callable[[Floats], tuple[float, Floats] | None]

_MAX_ITERATIONS = 200
_MAX_BACKTRACKS = 6
_MAX_STEP = 1.5  # The longest change of a bounded coordinate in one iteration.
_MIN_GAIN = 1e-11  # Nats.
_ROUNDING_ERROR = 1e-14


def run_bfgs(
    evaluate: GradientFunction, initial: tuple[float, Floats], kinds: Ints, pivot_indices: Ints, scales: Floats
) -> tuple[Floats, float]:
    """Maximize a log-likelihood, in the search coordinates that `convert_to_step` defines.

    Parameters
    ----------
    evaluate : callable
    initial : tuple of (float, ndarray)
        Its result at zero.
    kinds, pivot_indices : ndarray of shape (coordinates,)
        See `JointReparameterization`. Coordinates on a boundary do not move.
    scales : ndarray of shape (coordinates,)
        Approximate standard errors.

    Returns
    -------
    step : ndarray of shape (coordinates,)
    value : float
        The log-likelihood at `step`.
    """
    is_logarithm, is_bounded, is_active = kinds == LOGARITHM, kinds != UNBOUNDED, kinds < ON_BOUNDARY

    def convert_point(point: Floats) -> tuple[Floats, Floats]:
        convert_to_step(point, is_logarithm, is_active, pivot_indices, out := np.empty((2, len(point))))
        return out[0], out[1]

    point = best_step = np.zeros(len(kinds))
    value, gradient = initial[0], initial[1] * convert_point(point)[1]
    inverse_hessian, scratch = np.diag((scales / (1 + is_logarithm)) ** 2), np.empty(len(kinds))
    for _ in range(_MAX_ITERATIONS):
        change = inverse_hessian.dot(gradient)
        if not (slope := float(change.dot(gradient))) > _MIN_GAIN:
            break
        length = 1 / max(1.0, *abs(change * is_bounded / _MAX_STEP).tolist())
        for _ in range(_MAX_BACKTRACKS):
            change, slope = length * change, length * slope
            step, derivative = convert_point(trial := point + change)
            result = evaluate(step)
            if result and result[0] > value + 1e-4 * slope - _ROUNDING_ERROR * abs(value):
                break
            length = max(0.1, slope / (2 * (slope + value - result[0]))) if result else 0.1
        else:
            break
        new_gradient = result[1] * derivative
        decrease = gradient - new_gradient
        point, best_step, value, gradient = trial, step, result[0], new_gradient
        is_concave = change.dot(decrease) > 1e-3 * slope
        if not (is_concave and update_inverse_hessian(inverse_hessian, change, decrease, scratch, True)):
            inverse_hessian *= 4
    return best_step, value
