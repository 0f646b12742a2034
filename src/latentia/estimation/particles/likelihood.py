"""Particle estimates of the likelihood of one dataset at many parameter values, and their noise."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import DataError
from latentia.core.threads import parallel_map, raise_if_interrupted
from latentia.data.dataset import SequenceDataset
from latentia.estimation.progress import ProgressBar
from latentia.inference.particles.filter_pass import LOG_DENSITY, ParticleFilterPass, WeightedParticles
from latentia.inference.particles.lookahead import (
    MAX_LOOKAHEAD_STATES,
    LookaheadPipeline,
    create_lookahead,
    learn_lookahead,
)
from latentia.jit.functions.signatures import Params, flatten_params
from latentia.models.continuous.state_space import StateSpace

_PILOT_RUN_COUNT = 16
_MAX_USABLE_VARIANCE = 2.0  # Below it, the variance is about inversely proportional to the number of particles.
_MAX_PARTICLE_COUNT = 100_000
_MIN_LOOKAHEAD_VARIANCE = 0.5  # With 1,000 particles. A more precise filter gains too little from a lookahead.
_LEARNING_PARTICLE_COUNT, _MAX_LEARNING_CELLS = 20_000, 10_000_000  # Learning stores every row's particles.


class FilterSettings(NamedTuple):
    """What determines the precision of an estimate."""

    particle_count: int
    variance: float = math.inf  # Of the log-likelihood, if it is known.
    lookahead: Floats | None = None  # The table of a `LookaheadPipeline`.

    @property
    def noise(self) -> float:
        """The standard deviation of the log-likelihood, or 3 if that is larger or unknown."""
        return min(math.sqrt(self.variance), 3.0)

    def scale_count(self, factor: float) -> FilterSettings:
        """Multiply the number of particles.

        Parameters
        ----------
        factor : float

        Returns
        -------
        FilterSettings
        """
        return FilterSettings(round(factor * self.particle_count), self.variance / factor, self.lookahead)


_CHECK_SETTINGS = FilterSettings(100)


class _ThreadState(threading.local):
    plain_pass: ParticleFilterPass | None = None
    lookahead_pipeline: LookaheadPipeline | None = None


class ParticleLikelihood:
    """A model's filter, prepared once on each thread. Each run only overwrites the `params` that it reads.

    Parameters
    ----------
    model : StateSpace
        Its `method` supplies the settings other than the seed and the number of particles. An error that its functions
        raise at its own `params` propagates from this constructor.
    dataset : SequenceDataset
        Prepared data.
    progress_bar : ProgressBar, optional
        Counts the filters.

    Attributes
    ----------
    run_count : int
        Number of filters that `estimate_many` has run.
    """

    def __init__(self, model: StateSpace, dataset: SequenceDataset, progress_bar: ProgressBar | None = None) -> None:
        self.progress_bar = progress_bar or ProgressBar(False)
        self.model, self.dataset, self.run_count = model, dataset, 0
        self._method, self._thread_state = model.resolve_method(None), _ThreadState()
        try:
            self.run_filter(model.params, _CHECK_SETTINGS, np.random.default_rng(0))
        except DataError:
            return  # No particle survived, but some may at other values.

    def run_filter(
        self, params: Params, settings: FilterSettings, rng: np.random.Generator, keep_particles: bool = False
    ) -> tuple[float, list[WeightedParticles]]:
        """Run one filter, and propagate its errors.

        Parameters
        ----------
        params : dict or ndarray
            Values with the structure of the model's.
        settings : FilterSettings
        rng : numpy.random.Generator
            Source of the seeds.
        keep_particles : bool, default False
            Whether to return each sequence's last particles.

        Returns
        -------
        log_likelihood : float
        final_particles : list of WeightedParticles
        """
        filter_pass = self._create_pass(params, settings, rng)
        statistics, particles = filter_pass.run_filter(keep_particles=keep_particles, is_checked=False)
        value = float(statistics[:, LOG_DENSITY].sum())
        self.progress_bar.log_likelihood_per_row = value / len(statistics)
        self.progress_bar.count_steps(1)
        return value, particles

    def _create_pass(self, params: Params, settings: FilterSettings, rng: np.random.Generator) -> ParticleFilterPass:
        raise_if_interrupted()
        state = self._thread_state
        state.plain_pass = state.plain_pass or self._method.create_pass(self.model, self.dataset)
        pipeline = state.plain_pass.pipeline
        if settings.lookahead is not None:
            if state.lookahead_pipeline is None:
                state.lookahead_pipeline = LookaheadPipeline(self.model, self.dataset, self._method.get_proposal())
            state.lookahead_pipeline.table, pipeline = settings.lookahead, state.lookahead_pipeline
        values = flatten_params(params)[1]
        for function in pipeline.functions:
            function.set_params(values)
        keys = rng.integers(2**63, size=len(state.plain_pass.keys)).tolist()
        return replace(state.plain_pass, pipeline=pipeline, particle_count=settings.particle_count, keys=keys)

    def estimate_once(self, params: Params, settings: FilterSettings, rng: np.random.Generator) -> float:
        """Estimate the log-likelihood. The exponential of the result is unbiased.

        Parameters
        ----------
        params, settings, rng
            As in `run_filter`.

        Returns
        -------
        float
            The estimate, or -inf if no particle survives or `params` is outside the domain of the model's functions.
        """
        try:
            return self.run_filter(params, settings, rng)[0]
        except ValueError, ArithmeticError:
            return -math.inf

    def is_defined(self, params: Params) -> bool:
        """Return whether the model's functions accept some values, even if no particle then survives.

        Parameters
        ----------
        params : dict or ndarray

        Returns
        -------
        bool
        """
        try:
            self.run_filter(params, _CHECK_SETTINGS, np.random.default_rng(0))
        except (ValueError, ArithmeticError) as error:
            return isinstance(error, DataError)
        return True

    def estimate_many(self, points: Sequence[Params], settings: FilterSettings, rng: np.random.Generator) -> Floats:
        """Run `estimate_once` independently for each of several values, on threads.

        Parameters
        ----------
        points : sequence
            Values of `params`.
        settings, rng
            As in `run_filter`.

        Returns
        -------
        ndarray of shape (points,)
        """
        tasks = list(zip(points, rng.spawn(len(points)), strict=True))
        self.run_count += len(tasks)
        return np.array(parallel_map(lambda task: self.estimate_once(task[0], settings, task[1]), tasks))

    def choose_settings(
        self, params: Params, target_variance: float, count_range: tuple[int, int], rng: np.random.Generator
    ) -> FilterSettings:
        """Choose the number of particles at which the log-likelihood has about a given variance.

        If that takes many particles, a lookahead is learned, and it is kept if it lowers the variance.

        Parameters
        ----------
        params : dict or ndarray
            Values near those of interest.
        target_variance : float
        count_range : tuple of (int, int)
            Limits of the count. The upper one yields, up to 100,000, to keep the variance below 2.
        rng : numpy.random.Generator
            Source of the pilot runs' seeds.

        Returns
        -------
        FilterSettings
        """
        settings = self._measure_variance(params, FilterSettings(1000), rng)
        if settings.variance > _MIN_LOOKAHEAD_VARIANCE:
            candidate = self._learn_lookahead(params, self._learn_lookahead(params, settings, rng), rng)
            measured = [self._measure_variance(params, each.scale_count(4), rng) for each in (settings, candidate)]
            # Pilot runs underestimate the plain filter's variance most, since its tail is longer.
            settings = measured[measured[1].variance < 1.25 * measured[0].variance]
        while settings.variance > _MAX_USABLE_VARIANCE and 4 * settings.particle_count <= _MAX_PARTICLE_COUNT:
            settings = self._measure_variance(params, settings.scale_count(4), rng)
        unit_count = settings.particle_count * settings.variance  # The count that gives a variance of 1.
        limit = min(max(count_range[1], unit_count / _MAX_USABLE_VARIANCE), _MAX_PARTICLE_COUNT)
        count = min(max(unit_count / target_variance, count_range[0]), limit)
        return settings.scale_count(count / settings.particle_count)

    def update_lookahead(self, params: Params, settings: FilterSettings, rng: np.random.Generator) -> FilterSettings:
        """Learn the lookahead again at other values, if the settings have one.

        Parameters
        ----------
        params, settings, rng
            As in `run_filter`.

        Returns
        -------
        FilterSettings
        """
        return settings if settings.lookahead is None else self._learn_lookahead(params, settings, rng)

    def _learn_lookahead(self, params: Params, settings: FilterSettings, rng: np.random.Generator) -> FilterSettings:
        """Return `settings` with a new lookahead, or unchanged if the data is too long or the filter fails."""
        state_count = self._create_pass(params, settings, rng).pipeline.state_count
        count = min(_LEARNING_PARTICLE_COUNT, _MAX_LEARNING_CELLS // (len(self.dataset) * state_count))
        if count < 200 * state_count or state_count > MAX_LOOKAHEAD_STATES:
            return settings
        table = create_lookahead(len(self.dataset), state_count) if settings.lookahead is None else settings.lookahead
        filter_pass = self._create_pass(params, FilterSettings(count, lookahead=table), rng)
        try:
            return settings._replace(lookahead=learn_lookahead(filter_pass))
        except ValueError, ArithmeticError:
            return settings

    def _measure_variance(self, params: Params, settings: FilterSettings, rng: np.random.Generator) -> FilterSettings:
        values = self.estimate_many([params] * _PILOT_RUN_COUNT, settings, rng)
        return settings._replace(variance=float(values.var(ddof=1)) if np.isfinite(values).all() else math.inf)


def average_estimates(values: Floats) -> tuple[float, float]:
    """Combine independent estimates of one log-likelihood.

    Parameters
    ----------
    values : ndarray
        Logarithms of unbiased estimates.

    Returns
    -------
    value : float
        The logarithm of their mean.
    error : float
        Its standard error: the larger of that for log-normal estimates and that from their sample variance. The latter
        alone is too small whenever the sample misses the estimates' long upper tail.
    """
    value = float(np.logaddexp.reduce(values)) - math.log(len(values))
    if not np.isfinite(values).all():
        return value, math.inf
    # The variance is log(1 + (exp(v) - 1) / n), written so that it cannot overflow.
    variance = np.logaddexp(values.var(ddof=1), math.log(len(values) - 1)) - math.log(len(values))
    return value, math.sqrt(max(variance, np.exp(values - value).var(ddof=1) / len(values)))
