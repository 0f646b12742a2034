"""Values and gradients of a log posterior around its maximum. Each step gives one row of the Hessian."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Bools, Floats

type GradientFunction = Callable[[Sequence[Floats]], Floats]

_MAX_RELATIVE_ERROR = 2e-3  # Between the curvature from values and that from gradients, for a regular step.
_MAX_STEP_SIZE = 0.5  # In standard errors.
_MAX_ONE_SIDED_NORM = 5e-4  # In dimensionless coordinates. It bounds the relative error of a one-sided difference.
_MAX_RESIDUAL_STEP = 0.05  # The length of a Newton step from the maximum, in standard errors.
_MIN_CURVATURE = 0.01  # In the objective's dimensionless coordinates: a standard error of at most 10.
_MAX_HESSIAN_ERROR = 0.02  # Of an entry of a Hessian with unit diagonal.


class _Probe(NamedTuple):
    """Differences of the negative log posterior f across the steps s and −s."""

    second_difference: float  # f(s) + f(−s) − 2 f(0) ≈ sᵀ H s
    third_difference: float  # (∇f(s) + ∇f(−s) − 2 ∇f(0)) · s
    hessian_product: Floats  # (∇f(s) − ∇f(−s)) / 2 ≈ H s


class GradientProbes:
    """Differences of the gradient, cached by step. Values validate them, so no gradient is trusted untested.

    Parameters
    ----------
    compute_gradients : callable
        Maps displacements from the maximum to one row each: the decrease of the log posterior, followed by the
        gradient of that decrease. The decrease is infinite outside the domain.
    central_gradient : ndarray of shape (coordinates,)
        That gradient at the maximum.
    rounding_error : float
        The absolute error of one value.
    """

    def __init__(self, compute_gradients: GradientFunction, central_gradient: Floats, rounding_error: float) -> None:
        self.compute_gradients, self._central_gradient = compute_gradients, central_gradient
        self._min_difference = 100 * rounding_error
        self._cache: dict[bytes, _Probe] = {}

    def _probe_steps(self, steps: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the fields of each step's probe, stacked."""
        new_steps = [step for step in steps if step.tobytes() not in self._cache]
        remaining = []
        for step, forward in zip(new_steps, self.compute_gradients(new_steps), strict=True):
            if probe := self._create_one_sided_probe(step, forward):
                self._cache[step.tobytes()] = probe
            else:
                remaining.append((step, forward))
        backward_results = self.compute_gradients([-step for step, _ in remaining])
        for (step, forward), backward in zip(remaining, backward_results, strict=True):
            third_difference = (forward[1:] + backward[1:] - 2 * self._central_gradient) @ step
            product = (forward[1:] - backward[1:]) / 2
            self._cache[step.tobytes()] = _Probe(forward[0] + backward[0], third_difference, product)
        probes = [self._cache[step.tobytes()] for step in steps]
        return (
            np.array([probe.second_difference for probe in probes]),
            np.array([probe.third_difference for probe in probes]),
            np.reshape([probe.hessian_product for probe in probes], steps.shape),
        )

    def _create_one_sided_probe(self, step: Floats, forward: Floats) -> _Probe | None:
        """Fit a cubic to the values and slopes at 0 and `step`. Return None unless its cubic term is negligible."""
        if np.linalg.norm(step) > _MAX_ONE_SIDED_NORM or forward[0] == np.inf:
            return None
        product = forward[1:] - self._central_gradient
        excess, slope_change = forward[0] - self._central_gradient @ step, product @ step
        second, third = 6 * excess - 2 * slope_change, 6 * slope_change - 12 * excess
        # A nonzero slope at the maximum means that a bound, such as a variance floor, is active on the other side.
        is_stationary = (self._central_gradient @ step) ** 2 < _MAX_RESIDUAL_STEP**2 * second
        return _Probe(second, third, product) if is_stationary and abs(third) < _MAX_RELATIVE_ERROR * second else None

    def compute_second_differences(self, steps: Floats) -> Floats:
        """Compute the second difference of the negative log posterior along each step.

        Parameters
        ----------
        steps : ndarray of shape (steps, coordinates)
            Displacements from the maximum.

        Returns
        -------
        ndarray of shape (steps,)
        """
        return self._probe_steps(steps)[0]

    def find_regular_steps(self, steps: Floats) -> Bools:
        """Test whether the log posterior is quadratic across each step, and far from a boundary along it.

        Parameters
        ----------
        steps : ndarray of shape (steps, coordinates)
            Displacements from the maximum.

        Returns
        -------
        ndarray of bool, shape (steps,)
        """
        second, third, products = self._probe_steps(steps)
        minimum = np.maximum(self._min_difference, _MIN_CURVATURE * np.vecdot(steps, steps))
        return np.asarray(
            (minimum < second)
            & (second < _MAX_STEP_SIZE**2)
            & (abs(np.vecdot(steps, products) - second) < _MAX_RELATIVE_ERROR * second)
            & (abs(third) < abs(second) ** 1.5)  # The curvature persists over a standard error.
        )

    def add_combinations(self, steps: Floats, coefficients: Floats, combinations: Floats) -> None:
        """Derive the probes of linear combinations of steps without evaluating them, if all the steps are regular.

        Parameters
        ----------
        steps : ndarray of shape (steps, coordinates)
            Displacements that have been probed.
        coefficients : ndarray of shape (combinations, steps)
            The weights of each combination.
        combinations : ndarray of shape (combinations, coordinates)
            ``coefficients @ steps``, exactly as it will be looked up.
        """
        if self.find_regular_steps(steps).all():
            for step, product in zip(combinations, coefficients @ self._probe_steps(steps)[2], strict=True):
                self._cache[step.tobytes()] = _Probe(float(step @ product), 0.0, product)

    def compute_hessian(self, steps: Floats, compute_second_differences: Callable[[Floats], Floats]) -> Floats:
        """Compute the Hessian of the negative log posterior in the basis `steps`.

        Parameters
        ----------
        steps : ndarray of shape (steps, coordinates)
            Displacements from the maximum.
        compute_second_differences : callable
            Maps displacements to second differences of values. These replace the entries in which the gradient
            disagrees with the values or is asymmetric, as it is at a kink.

        Returns
        -------
        ndarray of shape (steps, steps)
        """
        diagonal, _, products = self._probe_steps(steps)
        if not np.isfinite(diagonal).all():
            return np.diag(diagonal)
        hessian, scales = products @ steps.T, np.sqrt(np.maximum(abs(diagonal), self._min_difference))
        tolerances = _MAX_HESSIAN_ERROR * np.outer(scales, scales)
        is_valid = abs(hessian.diagonal() - diagonal) < tolerances.diagonal()
        valid_mask = np.outer(is_valid, is_valid) & (abs(hessian - hessian.T) < tolerances)
        hessian = (hessian + hessian.T) / 2
        np.fill_diagonal(hessian, diagonal)
        for i, row_mask in enumerate(np.tril(~valid_mask, -1)):
            if row_mask.any():
                second_differences = compute_second_differences(steps[i] + steps[row_mask])
                hessian[i, row_mask] = hessian[row_mask, i] = (
                    second_differences - diagonal[i] - diagonal[row_mask]
                ) / 2
        return hessian
