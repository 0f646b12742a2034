"""Predictive distributions: each row's emission distributions, mixed by its state probabilities."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import override

import numpy as np
lazy from scipy import special

from latentia.core.arrays import Array, Floats, Ints, Seed
from latentia.core.threads import parallel_map
from latentia.core.validation import create_generator
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.emissions.predictive import UNIT_ROUNDOFF
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.inference.hmm.tiles import split_into_chunks
from latentia.inference.results import Distribution, Prediction
from latentia.io.snapshots import require_unchanged
from latentia.numerics.histories import sum_histories
from latentia.numerics.quantiles import invert_cdf
lazy from latentia.emissions.categorical import Categorical
lazy from latentia.emissions.gaussian import Autoregressive
lazy from latentia.emissions.generalized_linear import GeneralizedLinear
lazy from latentia.emissions.independent import Independent
lazy from latentia.emissions.mixture import Mixture

_TAIL_SCORE = 5  # Beyond this normal score a CDF is too close to 1 to keep its precision, so the upper tail is used.


@dataclass(frozen=True, eq=False)
class HMMPrediction(Prediction):
    """A `Prediction` whose table gives the probability of each symbol of a text column, which has no mean."""

    @override
    def _summarize_column(self, index: int, /) -> dict[str, Floats]:
        emission, column = self.model.emission, index
        while isinstance(emission, Independent):
            emission, column = emission.get_column_emission(column)
        family = emission.family if isinstance(emission, GeneralizedLinear) else emission
        if not (isinstance(family, Categorical) and any(isinstance(symbol, str) for symbol in family.symbols)):
            return super()._summarize_column(index)
        if family.max_lag or family is not emission:  # Text symbols are encoded as their indices.
            sums = [
                self.distribution.cdf(np.full(self.means.shape, code, float)) for code in range(len(family.symbols))
            ]
            symbol_probs = np.diff(np.array(sums)[:, :, index], axis=0, prepend=0)
        else:
            symbol_probs = (np.asarray(self.probs) @ family.probs).T
        return {f"prob_{symbol}": probs for symbol, probs in zip(family.symbols, symbol_probs, strict=True)}


def report_states(model: DiscreteStateModel, prediction: Prediction) -> Prediction:
    """Convert a prediction of `model.history_model` to one of `model`.

    Parameters
    ----------
    model, prediction
        The model, and the prediction.

    Returns
    -------
    Prediction
        The same distribution, with the probabilities of the states.
    """
    if prediction.model is model:
        return prediction
    return replace(prediction, model=model, probs=sum_histories(np.asarray(prediction.probs), model.n_states))


class StateMixture(Distribution):
    """Each row's mixture of the states' emission distributions, evaluated on demand.

    Parameters
    ----------
    emission : Emission
        Distributions of the states.
    dataset : SequenceDataset
        Rows, which supply inputs and lagged observations.
    probs : ndarray of shape (input rows, K)
        Mixture weights, in input order.
    """

    def __init__(self, emission: Emission, dataset: SequenceDataset, probs: Floats) -> None:
        self.emission, self.dataset, self.probs = emission, dataset, to_dataset_order(dataset, probs)

    @cached_property
    def angle_columns(self) -> Ints:
        """Indices of the columns whose distribution is circular."""
        return np.flatnonzero(~np.isnan(self.emission.compute_resultants(self.probs.shape[1])[0]))

    @cached_property
    @override
    def means(self) -> Floats:
        return self._map_chunks(self._compute_means)

    @cached_property
    @override
    def covariances(self) -> Floats:
        return self._map_chunks(self._compute_covariances, column_axis_count=2)

    @cached_property
    def variances(self) -> Floats:
        """The diagonals of `covariances`, (rows, columns), computed in memory that is linear in the columns."""
        return self._map_chunks(self._compute_variances)

    @override
    def cdf(self, x: Floats) -> Floats:
        return self._map_chunks(self._compute_cdf, x)

    @override
    def quantile(self, q: float) -> Floats:
        return self._map_chunks(partial(self._compute_quantile, q))

    def compute_normal_scores(self, seed: Seed) -> Floats:
        """Transform the observations to standard normal scores through their distribution functions.

        Parameters
        ----------
        seed : int, numpy.random.Generator or None
            Randomizes the score of an atom uniformly over the atom's probability.

        Returns
        -------
        ndarray of shape (input rows, columns)
            The scores.
        """
        # A child generator is independent of data that was simulated from the same seed.
        rng = create_generator(seed).spawn(1)[0]
        uniforms = rng.random((self.dataset.input_row_count, len(self.dataset.columns)))
        return self._map_chunks(self._compute_scores, uniforms)

    def _map_chunks(self, function: Callable[..., Floats], *arrays: Floats, column_axis_count: int = 1) -> Floats:
        """Call `function(batch, probs, *arrays)` on each chunk. It takes and returns packed arrays."""
        dataset, column_count = require_unchanged(self.dataset), len(self.dataset.columns)
        out = np.empty((len(dataset), *(column_count,) * column_axis_count))
        arguments = self.probs, *(to_dataset_order(dataset, array) for array in arrays)

        def process_chunk(chunk: slice) -> None:
            batch = PackedBatch(dataset, chunk.start, chunk.stop, 1, self.emission.max_lag)
            packed_arguments = [np.full((array.shape[1], batch.size), np.nan) for array in arguments]
            for packed, array in zip(packed_arguments, arguments, strict=True):
                packed[:, : batch.n_rows] = np.asarray(array[chunk]).T
            out[chunk] = np.moveaxis(function(batch, *packed_arguments), -1, 0)[: batch.n_rows]

        cells_per_row = self.probs.shape[1] * column_count**column_axis_count
        parallel_map(process_chunk, split_into_chunks(len(dataset), cells_per_row))
        return dataset.to_input_order(out)

    def _compute_resultants(self, batch: PackedBatch, probs: Floats) -> Array:
        """Return E[exp(iy)] of the angle columns."""
        resultants = self.emission.compute_row_resultants(batch, len(probs))[:, self.angle_columns]
        return (probs[:, None] * resultants).sum(axis=0)

    def _compute_means(self, batch: PackedBatch, probs: Floats) -> Floats:
        means = _mix_states(probs, self.emission.compute_marginal_moments(batch)[0])
        means[self.angle_columns] = np.angle(self._compute_resultants(batch, probs))
        return means

    def _compute_variances(self, batch: PackedBatch, probs: Floats) -> Floats:
        means, variances = self.emission.compute_marginal_moments(batch)
        result = _mix_states(probs, variances + (means - _mix_states(probs, means)) ** 2)
        result[self.angle_columns] = compute_circular_variance(self._compute_resultants(batch, probs))
        return result

    def _compute_covariances(self, batch: PackedBatch, probs: Floats) -> Floats:
        emission, angles, resultants = self.emission, self.angle_columns, self._compute_resultants(batch, probs)
        while len(angles) and isinstance(emission, Mixture):  # An angle also covaries through the components.
            probs = (probs[:, None] * emission.weights[:, :, None]).reshape(-1, probs.shape[1])
            emission = emission.emission
        means, covariances = emission.compute_moments(batch)
        deviations = means - _mix_states(probs, means)
        state_resultants = emission.compute_row_resultants(batch, len(probs))[:, angles]
        deviations[:, angles] = compute_sine_deviations(state_resultants, resultants)
        result = _mix_states(probs, covariances + deviations[:, :, None] * deviations[:, None])
        result[angles, angles] = compute_circular_variance(resultants)
        return result

    def _compute_cdf(self, batch: PackedBatch, probs: Floats, x: Floats, upper: bool = False) -> Floats:
        return np.minimum(_mix_states(probs, self.emission.compute_cdf(batch, x, upper)), 1)

    def _compute_quantile(self, level: float, batch: PackedBatch, probs: Floats) -> Floats:
        # The quantiles of the possible states bracket that of the mixture.
        quantiles = np.where(probs[:, None] > 0, self.emission.compute_quantile(batch, level), np.nan)
        compute_cdf = partial(self._compute_cdf, batch, probs)
        return invert_cdf(compute_cdf, level, np.fmin.reduce(quantiles), np.fmax.reduce(quantiles))

    def _compute_scores(self, batch: PackedBatch, probs: Floats, uniforms: Floats) -> Floats:
        values = self.emission.encode_observations(batch)
        if isinstance(self.emission, Autoregressive):
            means, variances = self.emission.compute_marginal_moments(batch)
            return _mix_normal_scores(probs, (values - means) / np.sqrt(variances))
        left_limits = np.nextafter(values, -np.inf)

        def compute_tail_scores(upper: bool) -> Floats:
            start, end = (self._compute_cdf(batch, probs, x, upper) for x in (left_limits, values))
            return special.ndtri(np.maximum(start + uniforms * (end - start), np.finfo(float).tiny))

        scores = compute_tail_scores(False)
        if (tail_mask := scores > _TAIL_SCORE).any():
            scores = np.where(tail_mask, -compute_tail_scores(True), scores)
        if len(angles := self.angle_columns):  # The circle is cut opposite the mean, where an angle is least likely.
            cut_points = np.full(values.shape, np.nan)
            cut_points[angles] = np.angle(-self._compute_resultants(batch, probs))
            levels = special.ndtr(scores) - self._compute_cdf(batch, probs, cut_points) + (values < cut_points)
            scores[angles] = special.ndtri(levels[angles].clip(UNIT_ROUNDOFF, 1 - UNIT_ROUNDOFF))
        return scores


def to_dataset_order(dataset: SequenceDataset, array: Floats) -> Floats:
    """Invert `SequenceDataset.to_input_order`.

    Parameters
    ----------
    dataset : SequenceDataset
        Defines the order.
    array : ndarray of shape (input rows, ...)
        Values in input order.

    Returns
    -------
    ndarray of shape (rows, ...)
        Values in the dataset's order, with NaN for skipped steps.
    """
    if dataset.input_positions is None:
        return array
    result = np.full((len(dataset), *array.shape[1:]), np.nan)
    result[dataset.input_positions] = array
    return result


def compute_sine_deviations(points: Array, resultants: Array) -> Floats:
    """Compute the sine of each deviation from the mean direction.

    Parameters
    ----------
    points, resultants : complex ndarray
        Points exp(iy) or averages of them, and E[exp(iy)].

    Returns
    -------
    ndarray
        The sines, scaled by the lengths of `points`.
    """
    return (points * np.exp(-1j * np.angle(resultants))).imag


def compute_circular_variance(resultants: Array) -> Floats:
    """Compute −2 log |E[exp(iy)]|, which equals the ordinary variance when that is small.

    Parameters
    ----------
    resultants : complex ndarray
        E[exp(iy)].

    Returns
    -------
    ndarray
        The variances.
    """
    return 2 * np.log(1 / abs(resultants).clip(UNIT_ROUNDOFF, 1))


def _mix_states(probs: Floats, values: Floats) -> Floats:
    """Return Σ_k probs[k] · values[k]. A state of probability zero contributes 0 even if its value is infinite."""
    if not probs.all():
        values = np.where(np.expand_dims(probs == 0, tuple(range(1, values.ndim - 1))), 0, values)
    return np.einsum("kt,k...t->...t", probs, values)


def _mix_normal_scores(probs: Floats, state_scores: Floats) -> Floats:
    """Return a Gaussian mixture's scores from its states' scores, (K, columns, size). Tails are summed in logs."""
    scores = np.asarray(special.ndtri(np.minimum(_mix_states(probs, special.ndtr(state_scores)), 1)), float)
    columns, rows = np.nonzero(abs(scores) > _TAIL_SCORE)
    if len(rows):
        signs = -np.sign(scores[columns, rows])
        state_log_tails = special.log_ndtr(signs * state_scores[:, columns, rows])
        scores[columns, rows] = signs * special.ndtri_exp(special.logsumexp(state_log_tails, axis=0, b=probs[:, rows]))
    return scores
