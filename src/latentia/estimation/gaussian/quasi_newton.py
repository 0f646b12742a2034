"""L-BFGS in coordinates in which a boundary is an ordinary point."""

from collections.abc import Callable
from functools import cache

import numpy as np
lazy from scipy.optimize import minimize
lazy from threadpoolctl import ThreadpoolController

from latentia.core.arrays import Floats
from latentia.parameters.reparameterization import LOGARITHM, ON_BOUNDARY, JointReparameterization


def run_lbfgs(
    evaluate: Callable[[Floats], tuple[float, Floats]],
    reparameterization: JointReparameterization,
    scales: Floats,
    row_count: int,
) -> Floats:
    """Maximize a log-likelihood over signed square roots in place of log variances.

    Each column of a Cholesky factor changes sign with its diagonal entry.

    Parameters
    ----------
    evaluate : callable
        Returns the gain in log-likelihood at a step, and its gradient.
    reparameterization : JointReparameterization
        Coordinates of the steps.
    scales : ndarray of shape (coordinates,)
        Approximate standard errors for a single row, which precondition the problem.
    row_count : int
        Number of scored rows.

    Returns
    -------
    ndarray of shape (coordinates,)
        The step to the maximum.
    """
    kinds, pivot_indices = reparameterization.kinds, reparameterization.pivot_indices
    is_logarithm, is_active = kinds == LOGARITHM, kinds < ON_BOUNDARY

    def convert_to_step(point: Floats) -> tuple[Floats, Floats]:
        """Return the step, and its derivative with respect to `point`."""
        roots = 1 + point * is_logarithm
        signed_scales = scales * np.sign(roots[pivot_indices])
        step = np.where(is_logarithm, np.log(roots**2), point * signed_scales)
        return step, np.where(is_logarithm, 2 / roots, signed_scales) * is_active

    def compute_cost(point: Floats) -> tuple[float, Floats]:
        step, derivative = convert_to_step(point)
        gain, gradient = evaluate(step)
        return -gain / row_count, -np.nan_to_num(gradient * derivative) / row_count

    with np.errstate(all="ignore"):
        return convert_to_step(minimize_cost(compute_cost, len(kinds)))[0]


def minimize_cost(
    compute_cost: Callable[[Floats], tuple[float, Floats]], size: int, should_stop: Callable[[], bool] = bool
) -> Floats:
    """Run L-BFGS from the zero vector.

    Parameters
    ----------
    compute_cost : callable
        Returns the loss in nats per row at a point, and its gradient.
    size : int
        Number of coordinates.
    should_stop : callable, optional
        Called after each iteration, whose point is the last that was evaluated.

    Returns
    -------
    ndarray of shape (size,)
        The minimizer.
    """

    def check_iteration(_point: Floats) -> None:
        if should_stop():
            raise StopIteration

    # The matrices are so small that waking BLAS threads costs more than the arithmetic.
    with _get_blas_controller().limit(limits=1), np.errstate(all="ignore"):
        result = minimize(
            compute_cost,
            np.zeros(size),
            jac=True,
            callback=check_iteration,
            method="L-BFGS-B",
            options={"maxcor": 60, "maxfun": 500, "ftol": 1e-12, "gtol": 1e-7},
        )
        return np.asarray(result.x)


@cache
def _get_blas_controller() -> ThreadpoolController:
    """Return a controller that includes SciPy's own BLAS, which the library's shared one may predate."""
    _ = minimize
    return ThreadpoolController().select(user_api="blas")
