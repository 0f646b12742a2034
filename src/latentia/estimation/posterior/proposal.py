"""A mixture of multivariate t distributions, fitted to warmup draws as the proposal for a skewed or bent target."""

import math

import numpy as np

from latentia.core.arrays import Floats
from latentia.estimation.posterior.sampler import Approximation

_DEGREES_OF_FREEDOM = 4.0
_LOCAL_PROBABILITY, _LOCAL_SCALE = 0.3, 2.0
_EM_UPDATE_COUNT, _MAX_FITTED_DRAWS = 15, 4000
# A last component covers the tails, and any region that the warmup barely visited.
_DEFENSIVE_WEIGHT, _DEFENSIVE_SCALE = 0.1, 1.5


class MixtureProposal:
    """A mixture fitted by EM, with each covariance shrunk toward the pooled one.

    Parameters
    ----------
    draws : ndarray of shape (draws, size)
        Draws of the target.
    effective_size : float
        Their effective number.
    approximation : Approximation
        Their moments.
    component_count : int
        Number of fitted components.
    rng : numpy.random.Generator
        Selects the draws at which the components start.
    """

    def __init__(
        self,
        draws: Floats,
        effective_size: float,
        approximation: Approximation,
        component_count: int,
        rng: np.random.Generator,
    ) -> None:
        mean, root = approximation
        points, size = np.linalg.solve(root, (draws[:: len(draws) // _MAX_FITTED_DRAWS + 1] - mean).T).T, len(mean)
        prior_weight = (size + 2) * len(points) / effective_size / 2
        self._means = points[rng.choice(len(points), component_count, replace=False)]
        self._set_components(np.full(component_count, 1 / component_count), np.array([np.eye(size)] * component_count))
        for _ in range(_EM_UPDATE_COUNT):
            log_densities = self._compute_log_densities(points)
            weights = np.exp(log_densities - np.logaddexp.reduce(log_densities, axis=0))
            counts = weights.sum(axis=1) + 1
            self._means = weights @ points / counts[:, None]
            deviations = points - self._means[:, None]
            scatters = (deviations.mT * weights[:, None]) @ deviations
            scatters += prior_weight * scatters.sum(axis=0) / len(points)
            covariances = scatters / (counts + prior_weight)[:, None, None]
            self._set_components(counts / counts.sum(), np.linalg.cholesky(covariances + 1e-6 * np.eye(size)))
        self._means = mean + np.vstack([self._means, np.zeros(size)]) @ root.T
        roots = root @ np.concatenate([self._roots, [_DEFENSIVE_SCALE * np.eye(size)]])
        self._set_components(np.append((1 - _DEFENSIVE_WEIGHT) * counts / counts.sum(), _DEFENSIVE_WEIGHT), roots)

    def _set_components(self, weights: Floats, roots: Floats) -> None:
        self._roots, self._whitening, self._thresholds = roots, np.linalg.inv(roots), weights.cumsum()[:-1]
        self._log_peaks = (np.log(weights) - np.linalg.slogdet(roots).logabsdet)[:, None]

    def _compute_log_densities(self, points: Floats) -> Floats:
        """Return the weighted log density of each component at each point."""
        radii = (((points - self._means[:, None]) @ self._whitening.mT) ** 2).sum(axis=2)
        return self._log_peaks - (_DEGREES_OF_FREEDOM + points.shape[1]) / 2 * np.log(_DEGREES_OF_FREEDOM + radii)

    def propose_point(self, position: Floats, rng: np.random.Generator) -> tuple[Floats, float]:
        """Draw a point from the mixture, or take a random step with the covariance of a nearby component.

        Such steps follow a bent ridge beyond the part that the warmup visited.

        Parameters
        ----------
        position : ndarray of shape (size,)
            The current point.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        tuple of (ndarray, float)
            The new point, and the log ratio of the reverse to the forward proposal density.
        """
        current, noise = self._compute_log_densities(position[None])[:, 0], rng.standard_normal(len(position))
        if is_local := rng.random() < _LOCAL_PROBABILITY:
            index = (current + rng.gumbel(size=len(current))).argmax()
            point = position + self._roots[index] @ noise * (_LOCAL_SCALE / math.sqrt(len(noise)))
        else:
            index, scale = self._thresholds.searchsorted(rng.random()), rng.chisquare(_DEGREES_OF_FREEDOM)
            point = self._means[index] + self._roots[index] @ noise * math.sqrt(_DEGREES_OF_FREEDOM / scale)
        new = self._compute_log_densities(point[None])[:, 0]
        log_ratio = np.logaddexp.reduce(current) - np.logaddexp.reduce(new)
        return point, float(log_ratio + (new[index] - current[index] if is_local else 0))
