"""Results of several models, combined as an equally weighted mixture."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import override

import numpy as np

from latentia.core.arrays import Array, Floats
from latentia.core.errors import ModelError
from latentia.inference.continuous_results import StateEstimates
from latentia.inference.hmm.prediction import HMMPrediction
from latentia.inference.hmm.results import Smoothed
from latentia.inference.results import Prediction, Result
from latentia.inference.switching.results import SwitchingPrediction, SwitchingSmoothed
from latentia.numerics.quantiles import EmpiricalDistribution, invert_cdf
lazy from latentia.inference.particles.prediction import ParticleMixture
lazy from latentia.inference.particles.results import ParticleSmoothed

_POOLED_PATH_COUNT, _MIN_POOLED_PATH_COUNT, _MAX_POOLED_CELLS = 40_000, 2000, 10_000_000


class _Moments:
    """The running mean and covariance of a mixture, by Welford's update."""

    def __init__(self) -> None:
        self._count = 0
        self.means: Floats = np.zeros(())
        self.covariances: Floats = np.zeros(())

    def add_component(self, means: Floats, covariances: Floats) -> None:
        """Include one component."""
        self._count += 1
        weight, deviations = 1 / self._count, means - self.means
        spread = (1 - weight) * deviations[..., :, None] * deviations[..., None, :]
        self.means = self.means + weight * deviations
        self.covariances = (1 - weight) * self.covariances + weight * (covariances + spread)


def average_smoothed(results: Iterable[Result], count: int) -> Result:
    """Average the distributions of the states. Memory does not grow with the number of results.

    Parameters
    ----------
    results : iterable of Result
        What `smooth` returns for each model.
    count : int
        Number of results.

    Returns
    -------
    Result
        The same type. Its `log_likelihood` is the mean of the models'.
    """
    moments, probs, log_likelihoods = _Moments(), np.zeros(()), []
    paths, sizes = [], []
    for result in results:
        assert isinstance(result, Smoothed | StateEstimates)
        log_likelihoods.append(result.log_likelihood)
        if isinstance(result, Smoothed | SwitchingSmoothed):
            probs = probs + result.probs
        if isinstance(result, StateEstimates):
            moments.add_component(result.means, result.covariances)
            if isinstance(result, ParticleSmoothed):  # Its paths are in random order.
                paths.append(result.paths[: -(-len(result.paths) // count)].copy())
                sizes.append(result.ess)
    log_likelihood = float(np.mean(log_likelihoods))
    if paths and isinstance(result, ParticleSmoothed):
        result = replace(result, paths=np.concatenate(paths), ess=np.mean(sizes, axis=0))
    if isinstance(result, Smoothed | SwitchingSmoothed):
        result = replace(result, probs=probs / len(log_likelihoods), log_likelihood=log_likelihood)
    if isinstance(result, StateEstimates):
        return replace(result, means=moments.means, covariances=moments.covariances, log_likelihood=log_likelihood)
    return result


class _MixtureDistribution:
    """A `Distribution` that selects one of several predictions with equal probability."""

    def __init__(self, components: Sequence[Prediction]) -> None:
        self.components = components

    @cached_property
    def means(self) -> Floats:
        """Means, of shape (rows, columns)."""
        return np.mean([component.means for component in self.components], axis=0)

    @cached_property
    def variances(self) -> Floats:
        """Variances, of shape (rows, columns)."""
        return np.mean([each.variances + (each.means - self.means) ** 2 for each in self.components], axis=0)

    @cached_property
    def covariances(self) -> Floats:
        """Covariances, of shape (rows, columns, columns)."""
        moments = _Moments()
        for component in self.components:
            moments.add_component(component.means, component.covariances)
        return moments.covariances

    def cdf(self, x: Floats) -> Floats:
        """Evaluate each column's marginal P(y ≤ x)."""
        return np.mean([component.distribution.cdf(x) for component in self.components], axis=0)

    def quantile(self, q: float) -> Floats:
        """Compute each column's marginal quantile, which those of the components bracket."""
        quantiles = np.array([component.distribution.quantile(q) for component in self.components])
        return invert_cdf(self.cdf, q, quantiles.min(axis=0), quantiles.max(axis=0))


class _PooledDistribution(_MixtureDistribution):
    """A mixture of particle forecasts. Each would run its filter again for a `cdf`, so their paths are pooled once."""

    @cached_property
    def _samples(self) -> EmpiricalDistribution:
        count = np.clip(_MAX_POOLED_CELLS // self.means.size, _MIN_POOLED_PATH_COUNT, _POOLED_PATH_COUNT)
        return EmpiricalDistribution(_sample_paths(self.components, int(count), np.random.default_rng(0)))

    @override
    def cdf(self, x: Floats) -> Floats:
        return self._samples.cdf(x)

    @override
    def quantile(self, q: float) -> Floats:
        return self._samples.quantile(q)


@dataclass(frozen=True, eq=False)
class AveragedHMMPrediction(HMMPrediction):
    """The mixture of several HMMs' forecasts."""

    @override
    def _summarize_column(self, index: int, /) -> dict[str, Floats]:
        assert isinstance(self.distribution, _MixtureDistribution)
        components = self.distribution.components
        if "mean" in components[0]._summarize_column(index):
            return Prediction._summarize_column(self, index)
        tables = [component._summarize_column(index) for component in components]  # The probability of each symbol.
        return {key: np.mean([table[key] for table in tables], axis=0) for key in tables[0]}


def average_forecasts(forecasts: Sequence[Prediction]) -> Prediction:
    """Mix the forecasts of several models.

    Parameters
    ----------
    forecasts : sequence of Prediction
        Forecasts of the same rows.

    Returns
    -------
    Prediction
        Each of its sampled paths comes from one model.
    """
    first, moments = forecasts[0], _Moments()
    if len(getattr(first.distribution, "angle_columns", ())):
        raise ModelError("Posterior.forecast cannot average angles. Forecast with each of Posterior.select_models().")
    for forecast in forecasts:
        if forecast.state_means is not None and forecast.state_covariances is not None:
            moments.add_component(forecast.state_means, forecast.state_covariances)
    is_particle = not isinstance(first, HMMPrediction) and isinstance(first.distribution, ParticleMixture)
    prediction_type = SwitchingPrediction if isinstance(first, SwitchingPrediction) else Prediction
    return (AveragedHMMPrediction if isinstance(first, HMMPrediction) else prediction_type)(
        first.model,
        first.data,
        (_PooledDistribution if is_particle else _MixtureDistribution)(forecasts),
        probs=None if first.probs is None else np.mean([np.asarray(forecast.probs) for forecast in forecasts], axis=0),
        state_means=moments.means if moments.means.ndim else None,
        state_covariances=moments.covariances if moments.means.ndim else None,
        past=first.past,
        paths=partial(_sample_paths, forecasts),
    )


def _sample_paths(forecasts: Sequence[Prediction], path_count: int, rng: np.random.Generator) -> Array:
    indices, counts = np.unique(rng.integers(len(forecasts), size=path_count), return_counts=True)
    paths = [forecasts[index].sample(int(count), seed=rng) for index, count in zip(indices, counts, strict=True)]
    return rng.permutation(np.concatenate(paths))
