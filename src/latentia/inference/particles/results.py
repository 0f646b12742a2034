"""Results of the particle filter and smoother."""

from dataclasses import dataclass, field
from typing import override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.inference.continuous_results import Filtered, Smoothed
from latentia.inference.particles.filter_pass import ParticleFilterPass
from latentia.inference.particles.prediction import center_angles, compute_weighted_quantiles
from latentia.inference.results import validate_quantile_levels


@dataclass(frozen=True, eq=False)
class ParticleFiltered(Filtered):
    """A `Filtered` result estimated from weighted particles.

    Attributes
    ----------
    ess : ndarray of shape (rows,)
        Effective sample size on each row, before resampling.
    particles : ndarray of shape (rows, particles, states) or None
    weights : ndarray of shape (rows, particles) or None
        None unless the method has ``history=True``.
    """

    ess: Floats
    particles: Floats | None = field(repr=False)
    weights: Floats | None = field(repr=False)
    _filter_pass: ParticleFilterPass = field(repr=False)

    def quantile(self, q: ArrayLike) -> Floats:
        """Compute each state's quantiles, by running the same filter again.

        Parameters
        ----------
        q : float or sequence of float
            Levels, strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (rows, states) or (levels, rows, states)
        """
        levels, filter_pass = validate_quantile_levels(q), self._filter_pass
        quantiles = np.empty((len(filter_pass.dataset), filter_pass.pipeline.state_count, levels.size))
        for step in filter_pass.iterate_steps():
            states, weights = step.states, step.weights
            if angles := filter_pass.pipeline.state_angles:
                states = center_angles(states, step.compute_moments(states, filter_pass.periods)[0], angles)
            quantiles[step.dataset_index] = [compute_weighted_quantiles(x, weights, levels.ravel()) for x in states]
        return np.moveaxis(filter_pass.dataset.to_input_order(quantiles), 2, 0).reshape(levels.shape + self.means.shape)

    @override
    def get_columns(self) -> dict[str, object]:
        return super().get_columns() | {"ess": self.ess}


@dataclass(frozen=True, eq=False)
class ParticleSmoothed(Smoothed):
    """A `Smoothed` result estimated from equally weighted paths.

    Attributes
    ----------
    paths : ndarray of shape (particles, rows, states)
    ess : ndarray of shape (rows,)
        The forward filter's effective sample size on each row.
    """

    paths: Floats = field(repr=False)
    ess: Floats
    _state_angles: tuple[int, ...] = field(repr=False)

    def quantile(self, q: ArrayLike) -> Floats:
        """Compute each state's quantiles.

        Parameters
        ----------
        q : float or sequence of float
            Levels, strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (rows, states) or (levels, rows, states)
        """
        paths = center_angles(self.paths.T, self.means.T[..., None], self._state_angles).T
        return np.quantile(paths, validate_quantile_levels(q), axis=0, method="inverted_cdf")
