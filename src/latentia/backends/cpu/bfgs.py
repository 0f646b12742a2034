"""The arithmetic of one BFGS iteration, which in NumPy would take longer than the gradient of a short series."""

import math

from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel

_LOG_RANGE = 2.0  # A standard deviation is searched as a logarithm down to about exp(-this) of its value.
_LOG_ORIGIN = math.log(math.sinh(_LOG_RANGE))


@kernel(refcount=False, nogil=False)
def convert_to_step(point: Floats, is_logarithm: Bools, is_active: Bools, pivot_indices: Ints, out: Floats) -> None:
    """Convert search coordinates to those of a `JointReparameterization`.

    Each variance is proportional to sinh² of its search coordinate. That is a logarithm for large values, and makes
    a maximum at zero an ordinary one. Each column of a Cholesky factor changes sign with its diagonal entry.

    Parameters
    ----------
    point, is_logarithm, is_active, pivot_indices : ndarray of shape (coordinates,)
    out : ndarray of shape (2, coordinates)
        Receives the step, and its derivative with respect to `point`. Both are zero for an inactive coordinate.
    """
    for i in range(len(point)):
        pivot = pivot_indices[i]
        argument = _LOG_RANGE + point[pivot] * is_logarithm[pivot]
        derivative = math.copysign(1.0, argument)
        step = point[i] * derivative
        if is_logarithm[i]:
            step, derivative = 2 * (math.log(abs(math.sinh(argument))) - _LOG_ORIGIN), 2 / math.tanh(argument)
        out[0, i], out[1, i] = step * is_active[i], derivative * is_active[i]


@kernel(refcount=False, nogil=False)
def update_inverse_hessian(inverse: Floats, step: Floats, change: Floats, product: Floats, is_scaled: bool) -> bool:
    """Apply the BFGS update.

    Parameters
    ----------
    inverse : ndarray of shape (coordinates, coordinates)
        Modified in place.
    step, change : ndarray of shape (coordinates,)
        The last step, and the change in the gradient of the loss.
    product : ndarray of shape (coordinates,)
        Scratch.
    is_scaled : bool
        Whether to first enlarge a matrix whose steps are too short, which BFGS corrects slowly (Al-Baali 1998).

    Returns
    -------
    bool
        False, with `inverse` unchanged, if the loss is not convex along `step`.
    """
    size, curvature, quadratic = len(step), 0.0, 0.0
    for i in range(size):
        total = 0.0
        for j in range(size):
            total += inverse[i, j] * change[j]
        product[i], curvature, quadratic = total, curvature + step[i] * change[i], quadratic + total * change[i]
    if not curvature > 1e-8 * quadratic:
        return False
    scale = curvature / quadratic if is_scaled and curvature > quadratic else 1.0
    for i in range(size):
        for j in range(size):
            outer = (1 + scale * quadratic / curvature) * step[i] * step[j]
            outer -= scale * (product[i] * step[j] + step[i] * product[j])
            inverse[i, j] = scale * inverse[i, j] + outer / curvature
    return True
