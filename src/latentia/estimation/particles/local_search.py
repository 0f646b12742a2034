"""The likelihood of a `StateSpace` as a noisy function of its search coordinates, and its profiles."""

import math
from dataclasses import dataclass, replace

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.core.threads import parallel_map
from latentia.estimation.particles.coordinates import SearchCoordinates
from latentia.estimation.particles.likelihood import FilterSettings, ParticleLikelihood
from latentia.estimation.particles.response_surface import NoisyFunction, Surface

_MAX_PROFILE_STEPS = 10
_MAX_PROFILE_VARIANCE, _MAX_PROFILE_PARTICLES = 0.4, 20_000
_PROFILE_POINTS_PER_PARAMETER = 8
_PROFILE_TOLERANCE = 0.15  # Of the root of the deviance. Extrapolation corrects what remains.


@dataclass(frozen=True)
class LocalSearch:
    """A likelihood near its maximum.

    Attributes
    ----------
    likelihood : ParticleLikelihood
    coordinates : SearchCoordinates
    settings : FilterSettings
        Of each evaluation.
    """

    likelihood: ParticleLikelihood
    coordinates: SearchCoordinates
    settings: FilterSettings

    def create_function(self, center: Floats, is_free: Bools, rng: np.random.Generator) -> NoisyFunction:
        """Create the log-likelihood as a function of the free coordinates.

        Parameters
        ----------
        center : ndarray of shape (entries,)
            Supplies the coordinates that are not free.
        is_free : ndarray of bool, shape (entries,)
        rng : numpy.random.Generator

        Returns
        -------
        NoisyFunction
        """
        coordinates = self.coordinates

        def evaluate_points(points: Floats) -> Floats:
            vectors = np.tile(center, (len(points), 1))
            vectors[:, is_free] = points
            # A lookahead favors the values at which it was learned, so it must follow the design.
            mean_params = coordinates.create_model(vectors.mean(axis=0)).params
            settings = self.likelihood.update_lookahead(mean_params, self.settings, rng)
            params = [coordinates.create_model(vector).params for vector in vectors]
            return self.likelihood.estimate_many(params, settings, rng)

        noise = self.settings.noise
        bounds, max_scales = coordinates.bounds[:, is_free], coordinates.max_scales[is_free]
        return NoisyFunction(evaluate_points, noise, bounds, max_scales, rng)

    def find_profile_bounds(self, maximum: Surface, critical_value: float, rng: np.random.Generator) -> Floats:
        """Find where each parameter's profile log-likelihood has fallen by critical_value² / 2.

        Parameters
        ----------
        maximum : Surface
        critical_value : float
        rng : numpy.random.Generator

        Returns
        -------
        ndarray of shape (2, entries)
            The lower and upper values. Where a profile does not fall so far, it is the limit of the parameter's range.
        """
        size = len(maximum.center)
        tasks = [(sign * critical_value, index) for sign in (-1, 1) for index in range(size)]
        generators = dict(zip(tasks, rng.spawn(len(tasks)), strict=True))
        vectors = parallel_map(lambda task: self._find_profile_bound(maximum, *task, generators[task]), tasks)
        return np.sort([self.coordinates.compute_values(vector) for vector in np.reshape(vectors, (2, size))], axis=0)

    def _find_profile_bound(self, maximum: Surface, target: float, index: int, rng: np.random.Generator) -> float:
        """Return the coordinate at which the signed root of the deviance, which is nearly linear, equals `target`."""
        center, covariance = maximum.center, maximum.root @ maximum.root.T
        is_free, sign = np.arange(len(center)) != index, math.copysign(1, target)
        direction = sign * covariance[index] / covariance[index, index]
        root = np.linalg.cholesky((covariance - sign * np.outer(direction, covariance[index]))[is_free][:, is_free])
        max_distance = abs(self.coordinates.bounds[int(sign > 0), index] - center[index])
        search, scale = self, math.sqrt(covariance[index, index])
        distance, inside, outside = abs(target) * scale, (0.0, 0.0), None  # Pairs of a ratio to target and a distance.
        for _ in range(_MAX_PROFILE_STEPS if max_distance > 1e-3 * scale else 0):
            distance = min(distance, max_distance)
            vector = (center + distance * direction).clip(*self.coordinates.bounds)
            function = search.create_function(vector, is_free, rng)
            profile = function.refine_maximum(
                Surface(vector[is_free], root), _PROFILE_POINTS_PER_PARAMETER * len(center)
            )
            vector[is_free] = profile.center
            direction = (vector - center) / distance
            ratio = min(math.sqrt(2 * max(maximum.value - profile.value, 0)) / abs(target), 5)
            can_grow = 4 * search.settings.particle_count <= _MAX_PROFILE_PARTICLES
            if can_grow and 0.7 < ratio < 2 and profile.noise_variance > _MAX_PROFILE_VARIANCE:
                # Far from the maximum a filter can be noisier, which biases its logarithm downward.
                search = replace(search, settings=search.settings.scale_count(4))
                continue
            if ratio > 1:
                outside = ratio, distance
            elif distance == max_distance:
                break
            else:
                inside = ratio, distance
                # The Illinois rule: without it, a steep outer end makes interpolation creep.
                outside = outside and ((1 + outside[0]) / 2, outside[1])
            previous = distance
            if outside is None:
                distance /= max(ratio, 0.4)
            else:
                distance = float(np.interp(1, (inside[0], outside[0]), (inside[1], outside[1])))
            # Close to a bound, the root can be far from linear over the last step.
            if abs(ratio - 1) < _PROFILE_TOLERANCE and abs(distance - previous) < (max_distance - distance) / 3:
                return float(center[index] + sign * distance)
        return sign * math.inf if outside is None else float(center[index] + sign * distance)
