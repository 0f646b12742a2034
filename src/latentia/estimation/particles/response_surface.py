"""Maximization of a noisy log-likelihood within a box, by repeated quadratic regression.

Iterated filtering ends within a random walk's distance of the maximum, in units that ignore the likelihood. Regression
on a design one standard error wide learns each direction's scale. It converges to the mean of a skewed likelihood,
not to its mode, so a narrower design then refines the result. Each pools its rounds to average the noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from latentia.core.arrays import Floats

_MAX_ROUNDS = 20
_MIN_WIDE_ROUNDS = 4
# The following are in standard errors, which are the columns of `Surface.root`.
_MIN_CURVATURE = 0.2
_MAX_STEP = 2.5  # In widths of the design.
_MIN_DAMPING = 0.25
_MAX_WIDENING = 1.35  # Of any direction, in a last round.
_CURVATURE_PRIOR_SCALE = 0.3  # Of each quadratic coefficient, around that of unit curvature.
_MAX_GAIN = 0.15  # Nats that a last step may gain, beyond what the noise explains.


class Surface(NamedTuple):
    """A quadratic approximation at a maximum."""

    center: Floats
    root: Floats  # Its product with its transpose is the inverse of the curvature, or less where that is flat.
    value: float = -math.inf
    noise_variance: float = 0.0  # Of the values, as the regression measured it.
    converged: bool = False


class _Quadratic(NamedTuple):
    """A regression, in the coordinates in which a surface is the standard normal log density."""

    value: float
    slopes: Floats
    curvatures: Floats
    axes: Floats
    noise_variance: float


@dataclass(frozen=True)
class NoisyFunction:
    """The logarithm of an unbiased estimate of a likelihood.

    Attributes
    ----------
    evaluate_points : callable
        Maps points (count, size) to independent values (count,), which may be -inf.
    noise : float
        Approximate standard deviation of a value. It should not exceed about 2.
    bounds : ndarray of shape (2, size)
        The lower and upper limits of the points.
    max_scales : ndarray of shape (size,)
        Largest standard deviation of a design in each coordinate. It limits flat directions.
    rng : numpy.random.Generator
        Source of the designs.
    """

    evaluate_points: Callable[[Floats], Floats]
    noise: float
    bounds: Floats
    max_scales: Floats
    rng: np.random.Generator

    def approach_maximum(self, surface: Surface) -> Surface:
        """Move to within about a standard error of a local maximum, and learn the scale of each direction.

        Parameters
        ----------
        surface : Surface
            The first guess.

        Returns
        -------
        Surface
        """
        size = len(surface.center)
        pair_count = max((size + 1) * (size + 2) // 2, 4 * size + 4)
        return self._iterate_designs(surface, 1.0, pair_count, _MIN_WIDE_ROUNDS)

    def refine_maximum(self, surface: Surface, point_count: int, min_round_count: int = 1) -> Surface:
        """Locate a nearby maximum.

        Parameters
        ----------
        surface : Surface
            The first guess, whose scales are about right.
        point_count : int
            Size of each design.
        min_round_count : int, default 1
            Least number of designs. They repeat until a step is no larger than its noise.

        Returns
        -------
        Surface
        """
        width = float(np.clip(math.sqrt(self.noise / 1.5), 0.3, 1))  # It balances the noise against the skewness.
        return self._iterate_designs(surface, width, point_count // 2, min_round_count)

    def _iterate_designs(self, surface: Surface, width: float, pair_count: int, min_round_count: int) -> Surface:
        size = len(surface.center)
        points, values, previous_step, damping = np.empty((0, size)), np.empty(0), np.zeros(size), 1.0
        for round_count in range(1, _MAX_ROUNDS + 1):
            new_points, new_values = self._evaluate_design(surface, pair_count, width)
            points, values = np.vstack([points, new_points]), np.append(values, new_values)
            if len(new_values) < pair_count:
                center = points[values.argmax()] if len(values) else surface.center
                surface = surface._replace(center=center, root=surface.root / 4)
                if size:
                    continue
                break
            standardized = np.linalg.solve(surface.root, (points - surface.center).T).T
            # Points of earlier rounds count less as the design moves away from them.
            radius = width**2 * (size + 2 * math.sqrt(2 * size) + 1)
            weights = (radius / (standardized**2).sum(axis=1).clip(radius)) ** 2
            quadratic, previous = self._fit_quadratic(standardized, values, weights), surface
            surface, gain = self._take_step(surface, quadratic, _MIN_CURVATURE / width, _MAX_STEP * width)
            if size and len(new_values) < 2 * pair_count:  # The domain ends nearby, where `bounds` does not.
                fraction = self._find_valid_fraction(previous.center, surface.center - previous.center)
                center, gain = previous.center + fraction * (surface.center - previous.center), fraction * gain
                surface = surface._replace(center=center)
            widenings = np.linalg.svdvals(np.linalg.solve(previous.root, surface.root))
            is_scaled = width < 1 or ((widenings > 0.5) & (widenings < _MAX_WIDENING)).all()
            # Residuals beyond twice the expected noise are lack of fit.
            slope_variance = min(surface.noise_variance, 4 * self.noise**2) / (weights @ weights * width**2)
            noise_gain = slope_variance * np.sum(1 / quadratic.curvatures.clip(_MIN_CURVATURE / width))
            if round_count >= min_round_count and is_scaled and gain < _MAX_GAIN + noise_gain:
                return surface._replace(converged=True)
            # Between a plateau and a steep side, full updates would cycle.
            steps = np.linalg.solve(previous.root, np.transpose([previous_step, surface.center - previous.center]))
            damping = max(damping / 2, _MIN_DAMPING) if steps[:, 0] @ steps[:, 1] < 0 else min(1.3 * damping, 1.0)
            previous_step = damping * (surface.center - previous.center)
            roots = np.hstack([math.sqrt(1 - damping) * previous.root, math.sqrt(damping) * surface.root])
            surface = surface._replace(center=previous.center + previous_step, root=np.linalg.qr(roots.T, "r").T)
        return surface._replace(converged=False)

    def _find_valid_fraction(self, start: Floats, step: Floats) -> float:
        fractions = 0.5 ** np.arange(6)
        return float((fractions * np.isfinite(self.evaluate_points(start + np.outer(fractions, step)))).max())

    def _evaluate_design(self, surface: Surface, pair_count: int, width: float) -> tuple[Floats, Floats]:
        """Return antithetic normal points, reflected into the box, and their values. Those of -inf are omitted."""
        offsets = width * self.rng.standard_normal((pair_count, len(surface.center))).clip(-2, 2) @ surface.root.T
        points = surface.center + np.concatenate([offsets, -offsets])
        points = (2 * points.clip(*self.bounds) - points).clip(*self.bounds)
        values = self.evaluate_points(points)
        return points[np.isfinite(values)], values[np.isfinite(values)]

    def _fit_quadratic(self, points: Floats, values: Floats, weights: Floats) -> _Quadratic:
        """Run a ridge regression with Huber's loss, since the noise has long tails."""
        size = points.shape[1]
        rows, columns = np.triu_indices(size)
        design = np.column_stack([np.ones(len(points)), points, points[:, rows] * points[:, columns]])
        targets, robust_weights = values + (points**2).sum(axis=1) / 2, weights
        ridge = np.eye(design.shape[1])[1 + size :] * max(self.noise, 0.01) / _CURVATURE_PRIOR_SCALE
        for _ in range(4):
            matrix = np.vstack([design * robust_weights[:, None], ridge])
            coefficients = np.linalg.lstsq(matrix, np.append(targets * robust_weights, np.zeros(len(ridge))))[0]
            residuals = abs(design @ coefficients - targets)
            scale = max(1.48 * float(np.median(residuals[weights >= np.median(weights)])), self.noise / 2, 1e-3)
            robust_weights = weights * np.sqrt(1.35 * scale / residuals.clip(1.35 * scale))
        upper = np.zeros((size, size))
        upper[rows, columns] = coefficients[1 + size :]
        curvatures, axes = np.linalg.eigh(np.eye(size) - upper - upper.T)
        return _Quadratic(coefficients[0], coefficients[1 : 1 + size] @ axes, curvatures, axes, scale**2)

    def _take_step(
        self, surface: Surface, quadratic: _Quadratic, min_curvature: float, max_step: float
    ) -> tuple[Surface, float]:
        """Return the surface at the quadratic's maximum within the box, and the gain."""
        surface = surface._replace(value=quadratic.value, noise_variance=quadratic.noise_variance)
        if not len(surface.center):
            return surface, 0.0
        curvatures, slopes = quadratic.curvatures.clip(min_curvature), quadratic.slopes
        root, damped = surface.root @ quadratic.axes, np.maximum(curvatures, abs(slopes) / max_step)
        scales = np.linalg.norm(root, axis=1)
        inverse = np.linalg.inv(root / scales[:, None])
        limits = tuple((self.bounds - surface.center) / scales)
        shift = lsq_linear(np.sqrt(damped)[:, None] * inverse, slopes / np.sqrt(damped), limits, "bvls").x
        step = inverse @ shift
        gain = float(slopes @ step - damped @ step**2 / 2)

        # At a bound the slope sets the scale, even if there is no curvature.
        bound_slopes = ((slopes - damped * step) @ inverse)[:, None] * root / scales[:, None]
        precisions, axes = np.linalg.eigh(np.diag(curvatures) + bound_slopes.T @ bound_slopes)
        root = root @ axes / np.sqrt(precisions)
        root *= np.minimum(self.max_scales / np.linalg.norm(root, axis=1), 1)[:, None]
        center = (surface.center + scales * shift).clip(*self.bounds)
        return surface._replace(center=center, root=root, value=surface.value + gain), gain
