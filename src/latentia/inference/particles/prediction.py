"""The predictive distribution that weighted particles give for each row."""

from collections.abc import Iterator, Sequence

import numpy as np
lazy from scipy.special import log_ndtr, logsumexp, ndtr, ndtri, ndtri_exp

from latentia.backends.cpu.particles.particle_filter import OBSERVE, PROPAGATE, START
from latentia.core.arrays import Floats
from latentia.data.dataset import SequenceDataset
from latentia.inference.particles.filter_pass import (
    LOG_DENSITY,
    MOMENTS,
    FilterStep,
    ParticleFilterPass,
    create_periods,
)
from latentia.inference.results import PathSampler, Prediction
from latentia.numerics.angles import wrap_angles
from latentia.numerics.quantiles import invert_cdf


def compute_weighted_quantiles(values: Floats, weights: Floats, levels: Floats) -> Floats:
    """Find the least value at which the cumulative weight reaches each level.

    Parameters
    ----------
    values, weights : ndarray of shape (particles,)
    levels : ndarray

    Returns
    -------
    ndarray
        Shaped like `levels`.
    """
    order = values.argsort()
    cumulative = weights[order].cumsum()
    return values[order[cumulative.searchsorted(levels * cumulative[-1])]]


def center_angles(values: Floats, means: Floats, angles: Sequence[int]) -> Floats:
    """Shift each angle by a multiple of 2π to within π of its mean.

    Parameters
    ----------
    values, means : ndarray of shape (m, ...)
    angles : sequence of int
        Indices along the first axis.

    Returns
    -------
    ndarray
        A copy of `values`.
    """
    values = values.copy()
    for k in angles:
        values[k] = means[k] + wrap_angles(values[k] - means[k])
    return values


class ParticleMixture:
    """A `Distribution` with one component per particle: a normal around its mean of y, or a point at its draw of y.

    Only the moments are stored. `cdf`, `quantile` and `compute_normal_scores` run the filter again.

    Parameters
    ----------
    filter_pass : ParticleFilterPass
        Its pipeline must have been built with `OBSERVE`.
    """

    def __init__(self, filter_pass: ParticleFilterPass) -> None:
        self._filter_pass, self._pipeline, self._dataset = filter_pass, filter_pass.pipeline, filter_pass.dataset
        row_count, n, d = len(self._dataset), self._pipeline.state_count, self._pipeline.column_count
        statistics, periods = np.empty((row_count, MOMENTS)), create_periods(d, self._pipeline.observation_angles)
        self._state_means, self._state_covariances = np.empty((row_count, n)), np.empty((row_count, n, n))
        self._means, self._covariances = np.empty((row_count, d)), np.empty((row_count, d, d))
        for step, states, centers in self._iterate_predictions(statistics):
            index = step.dataset_index
            self._state_means[index], self._state_covariances[index] = step.compute_moments(states, filter_pass.periods)
            if self._pipeline.stage_mask & OBSERVE:
                self._means[index], covariance = step.compute_moments(centers, periods)
                self._covariances[index] = covariance + self._pipeline.compute_noise_covariances(step.row)[0]
        self._log_densities = statistics[:, LOG_DENSITY].copy()

    @property
    def means(self) -> Floats:
        """Means, of shape (rows, columns)."""
        self._pipeline.require_observation()
        return self._dataset.to_input_order(self._means)

    @property
    def covariances(self) -> Floats:
        """Covariances, of shape (rows, columns, columns)."""
        self._pipeline.require_observation()
        return self._dataset.to_input_order(self._covariances)

    def cdf(self, x: Floats) -> Floats:
        """Evaluate each column's marginal P(y ≤ x).

        Parameters
        ----------
        x : ndarray of shape (rows, columns)

        Returns
        -------
        ndarray of shape (rows, columns)
        """
        values, positions = np.full(self._means.shape, np.nan), self._dataset.input_positions
        values[slice(None) if positions is None else positions] = x
        for cell, centers, sd, weights in self._iterate_cells():
            if not np.isnan(value := values[cell]):
                values[cell] = min(weights @ (ndtr((value - centers) / sd) if sd else centers <= value), 1)
        return self._dataset.to_input_order(values)

    def quantile(self, q: float) -> Floats:
        """Compute each column's least x with P(y ≤ x) ≥ q.

        Parameters
        ----------
        q : float

        Returns
        -------
        ndarray of shape (rows, columns)
        """
        quantiles = np.empty(self._means.shape)
        for cell, centers, sd, weights in self._iterate_cells():
            if sd:
                quantiles[cell] = _compute_normal_mixture_quantile(centers, sd, weights, q)
            else:
                quantiles[cell] = compute_weighted_quantiles(centers, weights, np.array(q))
        return self._dataset.to_input_order(quantiles)

    def compute_normal_scores(self) -> Floats:
        """Compute the normal score of each observed cell. For point components it uses the observation's mid-rank.

        Returns
        -------
        ndarray of shape (rows, columns)
        """
        y = center_angles(self._dataset.to_floats().T, self._means.T, self._pipeline.observation_angles).T
        scores = np.full(y.shape, np.nan)
        for cell, centers, sd, weights in self._iterate_cells():
            if np.isnan(y[cell]):
                continue
            sign = 1 if y[cell] < self._means[cell] else -1  # The smaller tail probability is the precise one.
            deviations = sign * (y[cell] - centers)
            if sd:
                log_tail = logsumexp(log_ndtr(deviations / sd), b=weights)
            else:
                min_tail = weights @ weights / 2
                log_tail = np.log(np.clip(weights @ (np.sign(deviations) + 1) / 2, min_tail, 1 - min_tail))
            scores[cell] = sign * ndtri_exp(log_tail)
        return self._dataset.to_input_order(scores)

    def to_prediction(self, past: SequenceDataset | None = None, paths: PathSampler | None = None) -> Prediction:
        """Wrap the distribution in a result.

        Parameters
        ----------
        past, paths : optional
            For a forecast, the fields of `Prediction`.

        Returns
        -------
        Prediction
        """
        dataset = self._dataset
        return Prediction(
            self._pipeline.model,
            dataset,
            self,
            state_means=dataset.to_input_order(self._state_means),
            state_covariances=dataset.to_input_order(self._state_covariances),
            log_densities=dataset.to_input_order(self._log_densities) if past is None else None,
            past=past,
            paths=paths,
        )

    def _iterate_predictions(self, statistics: Floats | None = None) -> Iterator[tuple[FilterStep, Floats, Floats]]:
        """Yield each row's particles, propagated by the dynamics alone, and their means or draws of y."""
        n, d = self._pipeline.state_count, self._pipeline.column_count
        for step in self._filter_pass.iterate_steps(statistics, is_before=True):
            masks = np.array([(PROPAGATE if step.row[0, 0] else START) | OBSERVE])
            out = self._pipeline.run_stages(step.row, masks, ~step.key, step.states, step.window, step.window_index)[0]
            yield step, out[:n], out[n : n + d]

    def _iterate_cells(self) -> Iterator[tuple[tuple[int, int], Floats, float, Floats]]:
        """Yield each cell's index, and its components' centers, standard deviation and weights."""
        self._pipeline.require_observation()
        for step, _, centers in self._iterate_predictions():
            sds, weights = np.sqrt(self._pipeline.compute_noise_covariances(step.row)[0].diagonal()), step.weights
            centered = center_angles(centers, self._means[step.dataset_index], self._pipeline.observation_angles)
            for j, column_centers in enumerate(centered):
                yield (step.dataset_index, j), column_centers, sds[j], weights


def _compute_normal_mixture_quantile(centers: Floats, sd: float, weights: Floats, q: float) -> float:
    # The mixture's quantile lies between the extreme quantiles of its components.
    low, high = centers.min(keepdims=True) + ndtri(q) * sd, centers.max(keepdims=True) + ndtri(q) * sd
    return invert_cdf(lambda x: np.minimum(ndtr((x[:, None] - centers) / sd) @ weights, 1), q, low, high).item()
