"""The particle filter as an inference method, and its stream."""

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Unpack, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.particles.particle_filter import OBSERVATION_LOG_DENSITY, OBSERVE, TRANSITION_LOG_DENSITY
from latentia.backends.cpu.particles.resampling import SCHEMES
from latentia.core.arrays import DataSource, Floats, Ints, Seed
from latentia.core.errors import DataError, ModelError
from latentia.core.validation import create_generator, to_finite_array, validate_integer
from latentia.core.values import ValueObject
from latentia.data.dataset import SequenceDataset
from latentia.inference.continuous_stream import ContinuousStream, StreamProgress
from latentia.inference.particles.degeneracy import warn_if_degenerate
from latentia.inference.particles.filter_pass import (
    ESS,
    LOG_DENSITY,
    MOMENTS,
    ParticleFilterPass,
    WeightedParticles,
    copy_particles,
    draw_indices,
)
from latentia.inference.particles.gaussian import GaussianPipeline
from latentia.inference.particles.pipeline import GeneralPipeline, Proposal
from latentia.inference.particles.prediction import ParticleMixture
from latentia.inference.particles.results import ParticleFiltered, ParticleSmoothed
from latentia.inference.particles.smoothing import compute_path_moments, sample_backward
from latentia.inference.protocols import InferenceMethod
from latentia.inference.results import Prediction, Residuals
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import GeneralSystem, LinearSystem, NonlinearSystem, is_gaussian_system
from latentia.io.future import match_past_sequences
from latentia.jit.functions.signatures import Function, bind_parameters

MAX_PARTICLES = 100_000_000
MAX_HISTORY = 2_000_000_000  # Rows × particles × (states + 2).

type ParticleSystem = LinearSystem | NonlinearSystem | GeneralSystem


class Particles(ValueObject, InferenceMethod[ParticleSystem]):
    """A particle filter and smoother, for any model with a continuous state.

    Its `log_likelihood` is the log of an unbiased estimate of the likelihood.

    Parameters
    ----------
    n : int, default 1000
        Number of particles.
    seed : int or Generator, optional
        The same seed gives the same result. Without one, each call draws new random numbers.
    resampling : {"systematic", "stratified", "residual", "multinomial"}
    threshold : float, default 0.5
        Resample when the effective sample size falls below this fraction of `n`. 0 never resamples.
    proposal : callable, optional
        ``proposal(x, y, rng)`` draws the new state given the row's observation. It replaces the dynamics from row 1
        on, on rows with no missing cell. By default a Gaussian model with an affine observation uses the locally
        optimal proposal, and any other model uses its dynamics.
    proposal_log_density : callable, optional
        ``proposal_log_density(new, x, y)``. It is derived automatically if `proposal` only adds normal noise.
    history : bool, default False
        Whether `filter` keeps every row's `particles` and `weights`. Otherwise memory holds only one row's.

    Examples
    --------
    >>> model = lt.LinearGaussian(1, 1, 1, 1, initial_mean=0, initial_cov=1)
    >>> model.filter([2.0], method=lt.Particles(10_000, seed=0)).means.round(1)
    array([[1.]])
    """

    saved_type = "Particles"

    def __init__(
        self,
        n: int = 1000,
        *,
        seed: Seed = None,
        resampling: str = "systematic",
        threshold: float = 0.5,
        proposal: Function | None = None,
        proposal_log_density: Function | None = None,
        history: bool = False,
    ) -> None:
        if resampling not in SCHEMES:
            raise ModelError(t"{'resampling':parameter} must be one of {', '.join(SCHEMES)}; got {resampling!r}.")
        if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
            raise ModelError(
                t"{'threshold':parameter} must be a fraction of the particles, from 0 to 1; got {threshold!r}."
            )
        if proposal is not None or proposal_log_density is not None:
            bind_parameters("proposal", proposal, ("x", "y"), random=True)
        if proposal_log_density is not None:
            bind_parameters("proposal_log_density", proposal_log_density, ("new", "x", "y"))
        seed = int(seed.integers(2**63)) if isinstance(seed, np.random.Generator) else seed
        self.n: int = validate_integer("The number of particles", n, 1, MAX_PARTICLES)
        self.seed: int | None = None if seed is None else validate_integer("seed", seed, 0)
        self.resampling: str = resampling
        self.threshold: float = float(threshold)
        self.history: bool = bool(history)
        self.proposal: Function | None = proposal
        self.proposal_log_density: Function | None = proposal_log_density

    @override
    def log_likelihood(self, model: ParticleSystem, dataset: SequenceDataset) -> float:
        statistics, _ = self.create_pass(model, dataset).run_filter()
        return float(statistics[:, LOG_DENSITY].sum())

    @override
    def filter(self, model: ParticleSystem, dataset: SequenceDataset) -> ParticleFiltered:
        return self.compute_filtered(self.create_pass(model, dataset))[0]

    @override
    def smooth(self, model: ParticleSystem, dataset: SequenceDataset) -> ParticleSmoothed:
        filter_pass = self.create_pass(model, dataset, TRANSITION_LOG_DENSITY)
        _check_history_size(filter_pass, self.n)
        paths, log_likelihood, ess = sample_backward(filter_pass, self.n, np.random.default_rng(filter_pass.keys))
        angles = filter_pass.pipeline.state_angles
        means, covariances, paths, ess = map(dataset.to_input_order, (*compute_path_moments(paths, angles), paths, ess))
        return ParticleSmoothed(
            model, dataset, means, covariances, log_likelihood, paths.transpose(2, 0, 1), ess, angles
        )

    @override
    def sample_states(self, model: ParticleSystem, dataset: SequenceDataset, n: int = 1, seed: Seed = None) -> Floats:
        rng = create_generator(self.seed if seed is None else seed)
        seeded = self if self.seed is not None else self.replace_unchecked(seed=int(rng.integers(2**63)))
        filter_pass = seeded.create_pass(model, dataset, TRANSITION_LOG_DENSITY)
        _check_history_size(filter_pass, n)
        return dataset.to_input_order(sample_backward(filter_pass, n, rng)[0]).transpose(2, 0, 1)

    @override
    def predictive(self, model: ParticleSystem, dataset: SequenceDataset) -> Prediction:
        return ParticleMixture(self.create_pass(model, dataset, OBSERVE).copy_data()).to_prediction()

    @override
    def forecast(
        self, model: ParticleSystem, past: SequenceDataset, steps: int | None = None, future: DataSource = None
    ) -> Prediction:
        future_rows, filter_pass = model.prepare_future(past, steps, future), self.create_pass(model, past)
        _, particles = filter_pass.run_filter(keep_particles=True)
        return self.compute_forecast(
            model, past, future_rows, filter_pass.keys, particles, np.diff(past.sequence_offsets)
        )

    @override
    def residuals(self, model: ParticleSystem, dataset: SequenceDataset) -> Residuals:
        filter_pass = self.create_pass(model, dataset, OBSERVE)
        filter_pass.pipeline.require_observation()
        return Residuals(ParticleMixture(filter_pass).compute_normal_scores(), model, dataset)

    @override
    def stream(self, model: ParticleSystem) -> ParticleStream:
        return ParticleStream(model, self)

    def get_proposal(self) -> Proposal | None:
        """Return the user's proposal with its density.

        Returns
        -------
        Proposal or None
        """
        return None if self.proposal is None else Proposal(self.proposal, self.proposal_log_density)

    def draw_keys(self, sequence_count: int) -> list[int]:
        """Derive one seed per sequence from `seed`.

        Parameters
        ----------
        sequence_count : int

        Returns
        -------
        list of int
        """
        return cast(list[int], np.random.default_rng(self.seed).integers(2**63, size=sequence_count).tolist())

    def create_pass(
        self,
        model: ParticleSystem,
        dataset: SequenceDataset,
        requested_mask: int = 0,
        keys: list[int] | None = None,
        initial_particles: list[WeightedParticles] | None = None,
        origins: Ints | None = None,
    ) -> ParticleFilterPass:
        """Compile the model and create a run of this filter.

        Parameters
        ----------
        model : LinearSystem, NonlinearSystem or GeneralSystem
        dataset : SequenceDataset
        requested_mask : int, default 0
            Stages to compile besides those that filtering needs.
        keys, initial_particles, origins : optional
            See `ParticleFilterPass`.

        Returns
        -------
        ParticleFilterPass
        """
        arguments = dataset, OBSERVATION_LOG_DENSITY | requested_mask, self.get_proposal()
        pipeline = (
            GaussianPipeline(model, *arguments) if is_gaussian_system(model) else GeneralPipeline(model, *arguments)
        )
        keys = keys or self.draw_keys(len(dataset.sequence_offsets) - 1)
        return ParticleFilterPass(
            pipeline, dataset, self.n, self.resampling, self.threshold, keys, initial_particles, origins
        )

    def compute_filtered(
        self, filter_pass: ParticleFilterPass, keep_particles: bool = False
    ) -> tuple[ParticleFiltered, list[WeightedParticles]]:
        """Run a pass for its filtered moments.

        Parameters
        ----------
        filter_pass : ParticleFilterPass
        keep_particles : bool, default False
            Whether the final particles are needed, for a pass over one sequence.

        Returns
        -------
        result : ParticleFiltered
        final_particles : list of WeightedParticles
        """
        dataset, n, filter_pass = filter_pass.dataset, filter_pass.pipeline.state_count, filter_pass.copy_data()
        particles = weights = None
        if self.history:
            _check_history_size(filter_pass, 0)
            particles, weights = np.empty((len(dataset), self.n, n)), np.empty((len(dataset), self.n))
            statistics = np.empty((len(dataset), MOMENTS + n + n * n))
            for step in filter_pass.iterate_steps(statistics):
                particles[step.dataset_index], weights[step.dataset_index] = step.states.T, step.weights
            particles, weights = dataset.to_input_order(particles), dataset.to_input_order(weights)
            final_particles = [copy_particles(step.particles)]
        else:
            statistics, final_particles = filter_pass.run_filter(with_moments=True, keep_particles=keep_particles)
        columns = LOG_DENSITY, ESS, slice(MOMENTS, MOMENTS + n), slice(MOMENTS + n, None)
        log_densities, ess, means, covariances = (dataset.to_input_order(statistics[:, k].copy()) for k in columns)
        estimates = means, covariances.reshape(-1, n, n), float(statistics[:, LOG_DENSITY].sum()), log_densities, ess
        result = ParticleFiltered(filter_pass.pipeline.model, dataset, *estimates, particles, weights, filter_pass)
        return result, final_particles

    def compute_forecast(
        self,
        model: ParticleSystem,
        past: SequenceDataset,
        future: SequenceDataset,
        keys: list[int],
        final_particles: list[WeightedParticles],
        lengths: Ints,
    ) -> Prediction:
        """Predict future rows from the particles that the past sequences ended with.

        Parameters
        ----------
        model : LinearSystem, NonlinearSystem or GeneralSystem
        past, future : SequenceDataset
        keys, final_particles, lengths
            The seed, last particles and number of time steps of each sequence of `past`.

        Returns
        -------
        Prediction
        """
        sequences = match_past_sequences(past, future)
        particles = [final_particles[s] for s in sequences]
        filter_pass = self.create_pass(
            model, future, OBSERVE, [keys[s] for s in sequences], particles, lengths[sequences]
        )
        return ParticleMixture(filter_pass).to_prediction(past, partial(_draw_forecast_paths, filter_pass, particles))


class ParticleStream(ContinuousStream[ParticleSystem, ParticleFiltered]):
    """The result of ``model.stream(method=lt.Particles(...))``. It holds one row's particles.

    With a seed, its results equal those of `filter` on the same rows, however they are split into chunks.

    Parameters
    ----------
    model : LinearSystem, NonlinearSystem or GeneralSystem
    method : Particles
    key : int, optional
        Seed of the sequence.
    state : sequence of array_like, optional
        The saved particles, log weights, mean and covariance.
    **progress
        See `ContinuousStream`.
    """

    saved_type = "ParticleStream"

    def __init__(
        self,
        model: ParticleSystem,
        method: Particles,
        key: int | None = None,
        state: Sequence[ArrayLike] | None = None,
        **progress: Unpack[StreamProgress],
    ) -> None:
        super().__init__(model, **progress)
        if not isinstance(method, Particles):
            raise ModelError(
                t"A particle stream's {'method':parameter} must be lt.Particles(n); got {type(method).__name__}."
            )
        self.method = method
        self._key = method.draw_keys(1)[0] if key is None else validate_integer("key", key, 0, 2**63 - 1)
        self._particles: list[WeightedParticles] = []  # One entry, once a row has been filtered.
        self._moments: tuple[Floats, Floats] | None = None
        if (state is None) != (self.n_rows == 0):
            raise ModelError(t"A stream that has seen rows must hold its particles in {'state':parameter}.")
        if state is not None:
            self._restore_state(state)

    @property
    def means(self) -> Floats:
        """The state's mean given all rows so far, of shape (states,)."""
        return self._get_moments()[0].copy()

    @property
    def covariances(self) -> Floats:
        """The state's covariance, of shape (states, states)."""
        return self._get_moments()[1].copy()

    @override
    def get_arguments(self) -> dict[str, object]:
        state = [*self._particles[0], *self._get_moments()] if self._particles else None
        return super().get_arguments() | {"method": self.method, "key": self._key, "state": state}

    @override
    def __repr__(self) -> str:
        return f"ParticleStream({self.n_rows:,} rows, {self.method.n:,} particles)"

    @override
    def _filter_rows(self, dataset: SequenceDataset, origins: Ints | None) -> ParticleFiltered:
        filter_pass = self.method.create_pass(self.model, dataset, 0, [self._key], self._particles or None, origins)
        result, self._particles = self.method.compute_filtered(filter_pass, keep_particles=True)
        self._moments = result.means[-1].copy(), result.covariances[-1].copy()
        return result

    @override
    def _forecast_rows(self, past: SequenceDataset, future: SequenceDataset, origins: Ints) -> Prediction:
        log_weights = self._particles[0].log_weights
        weights = np.exp(log_weights - log_weights.max())
        ess = weights.sum() ** 2 / (weights @ weights)
        warn_if_degenerate(np.array([ess]), self.method.n, lambda _: self.n_rows - 1)
        return self.method.compute_forecast(self.model, past, future, [self._key], self._particles, origins)

    def _restore_state(self, state: Sequence[ArrayLike]) -> None:
        states, log_weights, mean, covariance = state
        particles = WeightedParticles(to_finite_array("particles", states), np.array(log_weights, float))
        moments = to_finite_array("means", mean), to_finite_array("covariances", covariance)
        n, count = self.model.n_states if is_gaussian_system(self.model) else len(particles.states), self.method.n
        shapes = [array.shape for array in (*particles, *moments)]
        if shapes != [(n, count), (count,), (n,), (n, n)] or not np.isfinite(particles.log_weights.max()):
            raise ModelError(t"A stream's {'state':parameter} must be {count} weighted particles of {n} states.")
        self._particles, self._moments = [particles], moments

    def _get_moments(self) -> tuple[Floats, Floats]:
        if self._moments is None:
            raise DataError("The stream has seen no row yet, so it has no particles. Call update first.")
        return self._moments


def _check_history_size(filter_pass: ParticleFilterPass, path_count: int) -> None:
    row_count, particle_count = len(filter_pass.dataset), max(filter_pass.particle_count, path_count)
    if (size := row_count * particle_count * (filter_pass.pipeline.state_count + 2)) > MAX_HISTORY:
        raise ModelError(
            t"The history of {particle_count:,} particles over {row_count:,} rows is {size:,} numbers, "
            t"past the limit of {MAX_HISTORY:,}. Use fewer particles or fewer rows."
        )


def _draw_forecast_paths(
    filter_pass: ParticleFilterPass, particles: list[WeightedParticles], path_count: int, rng: np.random.Generator
) -> Floats:
    starts = [
        states[:, draw_indices(np.exp(log_weights - log_weights.max()), path_count, rng)].T
        for states, log_weights in particles
    ]
    window = RowWindow.from_start(filter_pass.dataset, origins=filter_pass.origins)
    _, observations = filter_pass.pipeline.simulate_paths(window, np.stack(starts, axis=1), rng)
    return filter_pass.dataset.reorder_paths(observations)
