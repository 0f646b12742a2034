"""Forecasts in which each row depends on earlier observations, computed one sequence and one row at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from typing import cast, override

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import DataError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.inference.hmm.parameters import stack_matrices
from latentia.inference.hmm.path_mixture import PathMixture, iterate_quantiles
from latentia.inference.hmm.prediction import (
    StateMixture,
    compute_circular_variance,
    compute_sine_deviations,
    to_dataset_order,
)
from latentia.inference.hmm.simulation import SimulatedRow, Simulator
from latentia.inference.hmm.tiles import split_into_chunks
from latentia.numerics.quantiles import EmpiricalDistribution
lazy from latentia.emissions.gaussian import Autoregressive

MAX_PATH_COUNT = 20_000
_MIN_PATH_COUNT, _MAX_PATH_CELLS = 1000, 1 << 23

type _RowSummary = tuple[Floats, Floats, Floats]  # State probabilities, mean and covariance.
type _RowDistribution = PathMixture | _LastRowMixture | EmpiricalDistribution


@dataclass(frozen=True)
class SequenceForecast(ABC):
    """The forecast of one sequence.

    Attributes
    ----------
    simulator : Simulator
        The model and its feedback inputs.
    sequence : SequenceDataset
        `max_lag` context rows, then `gap_length` observed rows with missing cells, then the future rows.
    gap_length : int
        Number of rows between the context and the future.
    probs : ndarray of shape (K,)
        Filtered state probabilities at the last context row.
    seed : tuple of int
        Seed of the paths behind the marginal distributions.
    last_row_number : int
        The user's number for the last observed row, for error messages.
    """

    simulator: Simulator
    sequence: SequenceDataset
    gap_length: int
    probs: Floats
    seed: tuple[int, int]
    last_row_number: int

    @abstractmethod
    def iterate_summaries(self) -> Iterator[_RowSummary]:
        """Compute the moments of each future row.

        Yields
        ------
        tuple of ndarray
            State probabilities, mean and covariance.
        """

    @abstractmethod
    def iterate_distributions(self) -> Iterator[_RowDistribution]:
        """Compute the distribution of each future row.

        Yields
        ------
        object
            A distribution with `cdf` and `quantile`.
        """

    @abstractmethod
    def iterate_paths(self, path_count: int, rng: np.random.Generator) -> Iterator[SimulatedRow]:
        """Simulate joint paths.

        Parameters
        ----------
        path_count : int
            Number of paths.
        rng : numpy.random.Generator
            Source of randomness.

        Yields
        ------
        SimulatedRow
            Each future row.
        """

    def _iterate_matrices(self, start: int) -> Iterator[Floats]:
        """Yield the transition matrix into each row, beginning `start` rows after the context."""
        model = self.simulator.model
        first_row = model.max_lag + start
        for chunk in split_into_chunks(len(self.sequence) - first_row, model.n_states**2):
            batch = PackedBatch(self.sequence, first_row + chunk.start, first_row + chunk.stop, 1, model.max_lag)
            matrices = stack_matrices(model.transitions.compute_matrices(batch))
            yield from (matrices[:, :, min(t, matrices.shape[2] - 1)] for t in range(batch.n_rows))

    def _simulate_from(
        self, start: int, context: Floats, probs: Floats, rng: np.random.Generator
    ) -> Iterator[SimulatedRow]:
        """Simulate from `start` rows after the context, and yield only the future rows."""
        rows = self.simulator.iterate_rows(self.sequence.get_window(start, len(self.sequence)), context, probs, rng)
        return islice(rows, self.gap_length - start, None)


class SwitchingForecast(SequenceForecast):
    """The forecast of an autoregression whose transitions do not depend on the observations.

    Its moments are exact. So are its distributions, until the state paths are too many and are sampled.
    """

    @override
    def iterate_summaries(self) -> Iterator[_RowSummary]:
        for mixture in self._iterate_mixtures(merges_paths=True):
            probs = np.bincount(mixture.states, mixture.weights, self.simulator.model.n_states).astype(float)
            yield probs, *mixture.compute_moments()

    @override
    def iterate_distributions(self) -> Iterator[_RowDistribution]:
        return self._iterate_mixtures(merges_paths=False)

    @override
    def iterate_paths(self, path_count: int, rng: np.random.Generator) -> Iterator[SimulatedRow]:
        start, mixture = self._last_posterior
        states, contexts = mixture.sample_contexts(path_count, rng)
        return self._simulate_from(start, contexts, next(self._iterate_matrices(start))[states], rng)

    @cached_property
    def _offsets(self) -> Floats:
        """Each state's mean for a context of zeros, of shape (rows after the context, K, columns)."""
        model, zeros = self.simulator.model, np.zeros(self.sequence.values.shape)
        batch = PackedBatch(replace(self.sequence, values=zeros), model.max_lag, max_lag=model.max_lag)
        means = np.moveaxis(model.emission.compute_moments(batch)[0], 2, 0)
        return np.broadcast_to(means, (batch.size, *means.shape[1:]))

    @cached_property
    def _last_posterior(self) -> tuple[int, PathMixture]:
        """The number of gap rows up to the last observed cell, and the posterior there."""
        max_lag, values = self.simulator.model.max_lag, self.sequence.values
        mixture = PathMixture.from_context(self.probs, values[:max_lag])
        gap_values, rng = values[max_lag : max_lag + self.gap_length], np.random.default_rng([*self.seed, 1])
        row_count = int(np.flatnonzero(~np.isnan(gap_values).all(axis=1)).max(initial=-1)) + 1
        for t, matrix in enumerate(islice(self._iterate_matrices(0), row_count)):
            mixture = self._append_row(mixture.transition_and_branch(matrix, rng), t).condition_on_row(gap_values[t])
        return row_count, mixture

    def _append_row(self, mixture: PathMixture, t: int) -> PathMixture:
        emission = cast("Autoregressive", self.simulator.model.emission)
        return mixture.append_row(emission.coefficients, self._offsets[t], emission.covariances)

    def _iterate_mixtures(self, merges_paths: bool) -> Iterator[PathMixture]:
        (start, mixture), rng = self._last_posterior, np.random.default_rng(self.seed)
        for t, matrix in enumerate(self._iterate_matrices(start), start):
            mixture = (
                mixture.transition_and_merge(matrix) if merges_paths else mixture.transition_and_branch(matrix, rng)
            )
            mixture = self._append_row(mixture, t)
            if t >= self.gap_length:
                yield mixture


class MonteCarloForecast(SequenceForecast):
    """The forecast under any other feedback. The first row is exact, and later rows come from seeded paths."""

    @override
    def iterate_summaries(self) -> Iterator[_RowSummary]:
        for t, row in enumerate(self._iterate_seeded_paths(), self.gap_length):
            mixture = self._first_row.mixture
            if t:
                yield row.probs.mean(axis=0), *_compute_sample_moments(row.values, mixture.angle_columns)
            else:
                yield row.probs, mixture.means[-1], mixture.covariances[-1]

    @override
    def iterate_distributions(self) -> Iterator[_RowDistribution]:
        for t, row in enumerate(self._iterate_seeded_paths(), self.gap_length):
            yield EmpiricalDistribution(row.values) if t else self._first_row

    @override
    def iterate_paths(self, path_count: int, rng: np.random.Generator) -> Iterator[SimulatedRow]:
        context = self.sequence.values[: self.simulator.model.max_lag]
        contexts = np.broadcast_to(context, (path_count, *context.shape))
        return self._simulate_from(0, contexts, self._first_row.mixture.probs[-1], rng)

    @cached_property
    def _first_row(self) -> _LastRowMixture:
        """The distribution of the first row after the context."""
        model, max_lag = self.simulator.model, self.simulator.model.max_lag
        probs = np.tile(self._predict_first_row(), (max_lag + 1, 1))
        distribution = _LastRowMixture(StateMixture(model.emission, self.sequence.get_window(0, max_lag + 1), probs))
        gap_values = self.sequence.values[max_lag : max_lag + self.gap_length]
        if not np.isnan(gap_values).all() or np.isnan(distribution.quantile(0.5)).any():
            raise create_missing_context_error(self.last_row_number, max_lag)
        return distribution

    def _predict_first_row(self) -> Floats:
        return self.probs @ next(self._iterate_matrices(0))

    def _iterate_seeded_paths(self) -> Iterator[SimulatedRow]:
        model = self.simulator.model
        cells_per_path = (model.max_lag + 1) * (model.n_states**2 + model.max_lag * len(self.sequence.columns))
        path_count = max(min(MAX_PATH_COUNT, _MAX_PATH_CELLS // cells_per_path), _MIN_PATH_COUNT)
        return self.iterate_paths(path_count, np.random.default_rng(self.seed))


def _compute_sample_moments(values: Floats, angle_columns: Ints) -> tuple[Floats, Floats]:
    """Return the mean and covariance of samples (paths, columns), which are circular in `angle_columns`."""
    points, deviations, mean = np.exp(1j * values[:, angle_columns]), values.copy(), values.mean(axis=0)
    resultants = points.mean(axis=0)
    mean[angle_columns] = np.angle(resultants)
    deviations[:, angle_columns] = compute_sine_deviations(points, resultants)
    covariance = np.atleast_2d(np.cov(deviations.T))
    covariance[angle_columns, angle_columns] = compute_circular_variance(resultants)
    return mean, covariance


@dataclass(frozen=True)
class _LastRowMixture:
    """The distribution of the last row of a `StateMixture`."""

    mixture: StateMixture

    def cdf(self, x: Floats) -> Floats:
        return self.mixture.cdf(np.broadcast_to(x, self.mixture.dataset.values.shape))[-1]

    def quantile(self, level: float) -> Floats:
        return self.mixture.quantile(level)[-1]


class FeedbackDistribution:
    """The `Distribution` of the future rows. To bound memory, each call regenerates its paths from their seeds.

    Parameters
    ----------
    forecasts : sequence of SequenceForecast
        One for each sequence of `dataset`.
    dataset : SequenceDataset
        The future rows.
    """

    def __init__(self, forecasts: Sequence[SequenceForecast], dataset: SequenceDataset) -> None:
        self._forecasts, self._dataset = forecasts, dataset
        summaries = [summary for forecast in forecasts for summary in forecast.iterate_summaries()]
        self.probs, self.means, self.covariances = (
            dataset.to_input_order(np.array(values)) for values in zip(*summaries, strict=True)
        )

    def cdf(self, x: Floats) -> Floats:
        """Evaluate each column's marginal distribution function.

        Parameters
        ----------
        x : ndarray of shape (rows, columns)
            Values in input order.

        Returns
        -------
        ndarray of shape (rows, columns)
            P(y ≤ x).
        """
        pairs = zip(self._iterate_distributions(), to_dataset_order(self._dataset, x), strict=True)
        return self._dataset.to_input_order(np.array([distribution.cdf(row) for distribution, row in pairs]))

    def quantile(self, q: float) -> Floats:
        """Compute each column's marginal quantile.

        Parameters
        ----------
        q : float
            Probability, strictly between 0 and 1.

        Returns
        -------
        ndarray of shape (rows, columns)
            The quantiles.
        """
        quantiles: list[Floats] = []
        for is_mixture, group in groupby(self._iterate_distributions(), lambda each: isinstance(each, PathMixture)):
            if is_mixture:
                quantiles += iterate_quantiles(cast("Iterator[PathMixture]", group), q)
            else:
                quantiles += (each.quantile(q) for each in group if not isinstance(each, PathMixture))
        return self._dataset.to_input_order(np.array(quantiles))

    def _iterate_distributions(self) -> Iterator[_RowDistribution]:
        for forecast in self._forecasts:
            yield from forecast.iterate_distributions()


def create_missing_context_error(last_row_number: int, max_lag: int) -> DataError:
    """Create the error for a sequence that has no complete context to forecast from.

    Parameters
    ----------
    last_row_number, max_lag : int
        The user's number for the sequence's last row, and the length of a context.

    Returns
    -------
    DataError
        The error.
    """
    return DataError(
        t"This forecast starts from {max_lag} complete row(s) in succession, but the sequence that ends at row "
        t"{last_row_number:row} has none near enough to its end. Fill in the missing cells, or forecast from an "
        t"earlier row."
    )
