"""The curvature of a log posterior by finite differences, and its split into identified and flat directions.

Strongly correlated parameters give the Hessian eigenvalues below its finite-difference error. The Hessian is therefore
measured again in its own eigenbasis, with a step fitted to each direction, until it is well conditioned.
Differences of the gradient take n to 2 n evaluations for n parameters, and differences of the value take n².
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.threads import limit_blas_threads
from latentia.estimation.gradient_probes import GradientProbes
from latentia.numerics.differences import compute_hessian

type DecreaseFunction = Callable[[Sequence[Floats]], Floats]

_STEP_SIZE = 0.05  # In standard errors.
MAX_ONE_SIDED_SCALE = 2e-4 / _STEP_SIZE  # An initial step up to this long needs the gradient on one side only.
_NONSMOOTH_STEP_SIZE = 2.0
_MAX_STEP_NORM = 1e6  # In the objective's dimensionless coordinates.
_MIN_EIGENVALUE = 0.02  # Of a Hessian with unit diagonal; smaller eigenvalues are measured again.
_MAX_WHITENING_PASSES = 4
_MIN_PROFILE_FRACTION = 0.05  # Of a direction's second difference, after maximizing over the other directions.
_DIFFUSE_STANDARD_ERROR = 100.0  # In the objective's dimensionless coordinates.


@dataclass(frozen=True)
class NormalApproximation:
    """A covariance `steps.T @ root @ root.T @ steps`, and the directions in which it is undefined.

    Attributes
    ----------
    axis_steps : ndarray of shape (axes, coordinates)
        The finite-difference step along each free axis.
    axis_scales : ndarray of shape (axes,)
        The length of each axis step, in conditional standard errors.
    flat_directions : ndarray of shape (axes, flat)
        An orthonormal basis of the unidentified directions, in conditional standard errors along the axes.
    steps : ndarray of shape (directions, coordinates)
        Finite-difference steps that span the identified directions. It is `axis_steps` if no whitening was needed.
    root : ndarray of shape (directions, rank)
        A square root of the covariance, in units of `steps`.
    """

    axis_steps: Floats
    axis_scales: Floats
    flat_directions: Floats
    steps: Floats
    root: Floats


@dataclass(frozen=True)
class LogPosterior:
    """A log posterior near its maximum.

    Attributes
    ----------
    compute_decreases : callable
        Maps displacements from the maximum to the decrease of the log posterior at each; infinite outside its domain.
    compute_prior_decreases : callable
        The same for the log prior alone.
    rounding_error : float
        The absolute error of one evaluation.
    probes : GradientProbes or None
        Differences of the gradient, if the log posterior has one.
    """

    compute_decreases: DecreaseFunction
    compute_prior_decreases: DecreaseFunction
    rounding_error: float
    probes: GradientProbes | None = None

    def find_regular_axes(self, initial_steps: Floats) -> Bools:
        """Return the axes along which the gradient shows a well-defined interior maximum.

        Parameters
        ----------
        initial_steps : ndarray of shape (axes, coordinates)
            As in `compute_normal_approximation`, which reuses the evaluations.

        Returns
        -------
        ndarray of bool, shape (axes,)
        """
        return self._find_regular_steps(_STEP_SIZE * initial_steps)

    def compute_normal_approximation(self, initial_steps: Floats) -> NormalApproximation:
        """Compute the normal approximation in the span of `initial_steps`, which are orthogonal.

        Parameters
        ----------
        initial_steps : ndarray of shape (axes, coordinates)
            An estimate of one standard error along each free axis.

        Returns
        -------
        NormalApproximation
        """
        steps = axis_steps = self._find_steps(_STEP_SIZE * initial_steps)
        scales, eigenvalues, eigenvectors = self._decompose_hessian(steps)
        axis_scales = scales
        flat_steps: list[Floats] = []
        for _ in range(_MAX_WHITENING_PASSES):
            is_resolved = eigenvalues > _MIN_EIGENVALUE
            if is_resolved.all():
                break
            lengths = _STEP_SIZE / np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))
            coefficients = (eigenvectors * lengths / scales[:, None]).T
            directions = coefficients @ steps
            if self.probes:
                self.probes.add_combinations(steps, coefficients[is_resolved], directions[is_resolved])
            resolved_steps = self._find_steps(directions[is_resolved])
            resolved_curvatures = (
                self.probes.compute_second_differences(resolved_steps)
                if self.probes
                else self._compute_second_differences(resolved_steps)
            )
            identified_steps = [*resolved_steps]
            for direction in directions[~is_resolved]:
                step, is_flat = self._classify_direction(direction, resolved_steps, resolved_curvatures)
                (flat_steps if is_flat else identified_steps).append(step)
            steps = np.reshape(identified_steps, (len(identified_steps), steps.shape[1]))
            scales, eigenvalues, eigenvectors = self._decompose_hessian(steps)
        is_resolved = eigenvalues > _MIN_EIGENVALUE
        directions = eigenvectors / scales[:, None]
        flat = np.vstack([*flat_steps, directions[:, ~is_resolved].T @ steps])
        flat_on_axes = (axis_scales / np.vecdot(axis_steps, axis_steps))[:, None] * (axis_steps @ flat.T)
        root = directions[:, is_resolved] / np.sqrt(eigenvalues[is_resolved])
        return NormalApproximation(axis_steps, axis_scales, np.linalg.qr(flat_on_axes).Q, steps, root)

    def _compute_second_differences(self, steps: Floats) -> Floats:
        return self.compute_decreases([*steps, *-steps]).reshape(2, -1).sum(axis=0)

    def _decompose_hessian(self, steps: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each step's length in standard errors, and the eigensystem of the Hessian scaled by them."""
        if self.probes:
            hessian = self.probes.compute_hessian(steps, self._compute_second_differences)
        else:
            hessian = compute_hessian(self._compute_second_differences, steps)
        if not np.isfinite(hessian).all():
            raise ModelError("The likelihood is not finite around this fit, so it has no standard errors.")
        scales = np.sqrt(np.maximum(abs(hessian.diagonal()), self.rounding_error))
        with limit_blas_threads():  # On a busy machine, waiting for them takes longer than all the gradients.
            return scales, *np.linalg.eigh(hessian / np.outer(scales, scales))

    def _scale_step(self, step: Floats, size: float) -> tuple[Floats, Floats]:
        """Rescale `step` to about `size` standard errors. Return it, and the decrease on each side."""
        length, lower, upper = 1.0, 0.0, np.inf
        max_length = _MAX_STEP_NORM / float(np.linalg.norm(step))
        for _ in range(20):
            scaled = length * step
            decreases = self.compute_decreases([scaled, -scaled])
            ratio = float(np.sqrt(abs(decreases.sum()))) / size
            if 0.7 < ratio < 1.4 or (ratio < 1 and length >= max_length):
                break
            lower, upper = (length, upper) if ratio < 1 else (lower, length)
            length = min(length / min(max(ratio, 0.05), 20), max_length)
            if lower > 0 and upper < np.inf:  # Rescaling as for a quadratic would oscillate on a steeper function.
                length = (lower * upper) ** 0.5
        return scaled, decreases

    def _shrink_step(self, step: Floats, curvature: float) -> tuple[Floats | None, float]:
        """Shrink `step`, whose second difference is `curvature`, until the log posterior is quadratic across it.

        Return that step or None, and the curvature across a quarter of the given step relative to that across it all.
        """
        ratios = []
        for _ in range(5):
            inner = float(self._compute_second_differences(step[None] / 4)[0])
            ratios.append(16 * inner / curvature if curvature else 0.0)
            if not inner > 100 * self.rounding_error:
                break
            if abs(ratios[-1] - 1) < 0.01:
                return step, ratios[0]
            step, curvature = step / 4, inner
        return None, ratios[0]

    def _find_steps(self, initial_steps: Floats) -> Floats:
        pairs = zip(initial_steps, self._find_regular_steps(initial_steps), strict=True)
        steps = [step if is_regular else self._find_step(step) for step, is_regular in pairs]
        return np.reshape(steps, initial_steps.shape)

    def _find_regular_steps(self, steps: Floats) -> Bools:
        return self.probes.find_regular_steps(steps) if self.probes else np.zeros(len(steps), bool)

    def _find_step(self, initial_step: Floats) -> Floats:
        step, decreases = self._scale_step(initial_step, _STEP_SIZE)
        quadratic_step, curvature_ratio = self._shrink_step(step, decreases.sum())
        if quadratic_step is not None:
            return quadratic_step
        if not abs(curvature_ratio - 1) < 0.1:
            # A piecewise linear likelihood, such as Laplace's, shows its curvature only across many kinks.
            wide_step, decreases = self._scale_step(step, _NONSMOOTH_STEP_SIZE)
            if 0 < decreases.max() < 3 * decreases.min():
                return wide_step
        return step

    def _classify_direction(self, step: Floats, resolved_steps: Floats, curvatures: Floats) -> tuple[Floats, bool]:
        """Return a step along a direction of low curvature, and whether the profile log posterior is flat along it.

        Profiling is one Newton update along `resolved_steps`, whose Hessian is diagonal with entries `curvatures`.
        It removes the decrease that comes from leaving a curved ridge, or from an error in the direction.
        """

        has_gradient = self.probes is not None and self._find_regular_steps(resolved_steps).all()

        def compute_gradient(point: Floats) -> Floats:
            if self.probes and has_gradient:
                return resolved_steps @ self.probes.compute_gradients([point])[0, 1:]
            decreases = self.compute_decreases([*(point + resolved_steps), *(point - resolved_steps)]).reshape(2, -1)
            above, below = np.where(np.isfinite(decreases).all(axis=0), decreases, 0)
            return (above - below) / 2

        central = compute_gradient(0 * step)
        for _ in range(3):
            step, decreases = self._scale_step(step, _STEP_SIZE)
            curvature = float(decreases.sum())
            if not 0.1 * _STEP_SIZE**2 < curvature < np.inf:
                return step, True
            forward, backward = compute_gradient(step), compute_gradient(-step)
            cross_terms = (forward - backward) / 2
            if (cross_terms**2 / curvatures).sum() < curvature / 2:
                break
            step = step - cross_terms / curvatures @ resolved_steps
        else:
            return step, True
        profile_gain = ((forward**2 + backward**2 - 2 * central**2) / curvatures).sum() / 2
        if curvature - profile_gain < _MIN_PROFILE_FRACTION * curvature:
            return step, True
        # A diffuse default prior keeps an estimate finite, but does not identify it.
        is_diffuse = np.linalg.norm(step) > _DIFFUSE_STANDARD_ERROR * np.sqrt(curvature)
        if is_diffuse and self.compute_prior_decreases([step, -step]).sum() > 0.99 * curvature:
            return step, True
        quadratic_step, curvature_ratio = self._shrink_step(step, curvature)
        if quadratic_step is not None:
            return quadratic_step, False
        return (step, True) if curvature_ratio < 0.25 else (self._find_step(step), False)
