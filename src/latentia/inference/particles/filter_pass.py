"""One run of a particle filter over a dataset. It is deterministic, so results repeat it instead of storing it."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from latentia.backends.cpu.particles.particle_filter import (
    LOOKAHEAD,
    OBSERVATION_LOG_DENSITY,
    OPTIMAL_PROPAGATE,
    OPTIMAL_START,
    PROPAGATE,
    PROPOSE,
    START,
    SUCCESS,
    ParticleSet,
    compute_moments,
    filter_rows,
    update_weights,
)
from latentia.backends.cpu.particles.resampling import SCHEMES, SYSTEMATIC, resample
from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.scratch import allocate_aligned
from latentia.core.threads import parallel_map
from latentia.data.dataset import SequenceDataset
from latentia.inference.particles.degeneracy import warn_if_degenerate
from latentia.inference.particles.gaussian import GaussianPipeline
from latentia.inference.particles.pipeline import GeneralPipeline
from latentia.inference.row_window import RowWindow
from latentia.jit.simd import WIDTH

_MAX_STEPS_PER_CALL = 1 << 23  # Particles × rows. Python handles Ctrl-C only between kernel calls.

LOG_DENSITY, ESS, MOMENTS = range(3)  # The columns of a pass's statistics. The mean and covariance start at the last.


class WeightedParticles(NamedTuple):
    """The part of a `ParticleSet` that is needed to continue filtering."""

    states: Floats  # (n, particles)
    log_weights: Floats


class FilterStep(NamedTuple):
    """The filter, paused just before or just after one row."""

    window: RowWindow
    window_index: int
    row: Floats  # (1, row_size): the values that the stages read.
    particles: ParticleSet
    key: int

    @property
    def dataset_index(self) -> int:
        """The row's index in the dataset."""
        return self.window.start + self.window_index

    @property
    def states(self) -> Floats:
        """A view of shape (n, particles), which the next row overwrites."""
        return self.particles.states[0, :, : len(self.particles.ancestors) - 1]

    @property
    def weights(self) -> Floats:
        """Normalized weights."""
        return self.particles.weights[: len(self.particles.ancestors) - 1] / self.particles.totals[0]

    def compute_moments(self, x: Floats, periods: Floats) -> tuple[Floats, Floats]:
        """Compute the mean and covariance of per-particle values under the step's weights.

        Parameters
        ----------
        x : ndarray of shape (m, particles)
        periods : ndarray of shape (m,)
            2π for an angle, and otherwise 0.

        Returns
        -------
        mean, covariance : ndarray
        """
        m, weights = len(x), self.particles.weights
        padded, out = np.zeros((m, len(weights))), np.empty(m + m * m)
        padded[:, : x.shape[1]] = x
        compute_moments(padded, weights, self.particles.totals[0], periods, out)
        return out[:m], out[m:].reshape(m, m)


@dataclass
class ParticleFilterPass:
    """A repeatable run of a particle filter.

    Attributes
    ----------
    pipeline : ParticlePipeline
    dataset : SequenceDataset
    particle_count : int
    resampling, threshold
        See `lt.Particles`.
    keys : list of int
        Seed of each sequence.
    initial_particles : list of WeightedParticles, optional
    origins : ndarray, optional
        If the sequences continue earlier ones, the particles that those ended with, and the next time indices.
    """

    pipeline: GaussianPipeline | GeneralPipeline
    dataset: SequenceDataset
    particle_count: int
    resampling: str
    threshold: float
    keys: list[int]
    initial_particles: list[WeightedParticles] | None = None
    origins: Ints | None = None

    def __post_init__(self) -> None:
        self._checksum: int | None = None
        self.periods = create_periods(self.pipeline.state_count, self.pipeline.state_angles)

    def run_filter(
        self, *, with_moments: bool = False, keep_particles: bool = False, is_checked: bool = True
    ) -> tuple[Floats, list[WeightedParticles]]:
        """Filter all sequences, in parallel.

        Parameters
        ----------
        with_moments : bool, default False
            Whether the statistics include each row's mean and covariance.
        keep_particles : bool, default False
            Whether to return each sequence's last particles.
        is_checked : bool, default True
            Whether to apply `check_run`. An optimizer disables it, since its trial values may be degenerate.

        Returns
        -------
        statistics : ndarray
            One row per data row, with the columns `LOG_DENSITY`, `ESS` and optionally `MOMENTS`.
        final_particles : list of WeightedParticles
            Empty unless `keep_particles`.
        """
        n = self.pipeline.state_count
        statistics = np.empty((len(self.dataset), MOMENTS + (n + n * n if with_moments else 0)))

        def filter_sequence(sequence: int) -> WeightedParticles | None:
            particles = self._create_particles(sequence)
            for window, rows, masks in self._iterate_windows(sequence):
                self._filter_rows(sequence, window, 0, rows, masks, particles, statistics[window.start : window.stop])
            return copy_particles(particles) if keep_particles else None

        final_particles = parallel_map(filter_sequence, range(len(self.keys)))
        if is_checked:
            self.check_run(statistics)
        return statistics, [particles for particles in final_particles if particles is not None]

    def iterate_sequence_steps(
        self, sequence: int, statistics: Floats, is_before: bool = False
    ) -> Iterator[FilterStep]:
        """Filter one sequence, pausing at each row.

        Parameters
        ----------
        sequence : int
        statistics : ndarray
            Output for the full dataset, as in `run_filter`.
        is_before : bool, default False
            Whether to pause before each row is filtered, instead of after.

        Yields
        ------
        FilterStep
        """
        particles = self._create_particles(sequence)
        for window, rows, masks in self._iterate_windows(sequence):
            out = statistics[window.start : window.stop]
            for i in range(len(window)):
                step = FilterStep(window, i, rows[i : i + 1], particles, self.keys[sequence])
                if is_before:
                    yield step
                self._filter_rows(sequence, window, i, step.row, masks[i : i + 1], particles, out[i : i + 1])
                if not is_before:
                    yield step

    def iterate_steps(self, statistics: Floats | None = None, is_before: bool = False) -> Iterator[FilterStep]:
        """Filter every sequence in turn, pausing at each row.

        Parameters
        ----------
        statistics, is_before : optional
            See `iterate_sequence_steps`.

        Yields
        ------
        FilterStep
        """
        statistics = np.empty((len(self.dataset), MOMENTS)) if statistics is None else statistics
        for sequence in range(len(self.keys)):
            yield from self.iterate_sequence_steps(sequence, statistics, is_before)
        self.check_run(statistics)

    def copy_data(self) -> Self:
        """Detach the pass from the user's arrays, so that it repeats exactly after they are modified.

        Returns
        -------
        ParticleFilterPass
            The same pass if its data is read lazily from a source.
        """
        if type(dataset := self.dataset) is not SequenceDataset:
            return self
        inputs = None if dataset.inputs is None else dataset.inputs.copy()
        return replace(self, dataset=replace(dataset, values=dataset.values.copy(), inputs=inputs))

    def check_run(self, statistics: Floats) -> None:
        """Warn of weight degeneracy after the first run, and check that each later run reproduces it.

        Parameters
        ----------
        statistics : ndarray
            Output of a complete run.
        """
        if self._checksum is None:
            warn_if_degenerate(statistics[:, ESS], self.particle_count, self.dataset.get_row_number)
        checksum = zlib.crc32(statistics[:, :MOMENTS].tobytes())
        if self._checksum not in (None, checksum):
            raise ModelError(
                "This result repeats its filter to compute more values, but a function of the model now gives other "
                "values. Run the operation again. A function must draw only from its rng argument."
            )
        self._checksum = checksum

    def _iterate_windows(self, sequence: int) -> Iterator[tuple[RowWindow, Floats, Ints]]:
        """Yield each window of a sequence with its row table and stage masks."""
        pipeline, max_rows = self.pipeline, _MAX_STEPS_PER_CALL // self.particle_count
        start, stop = self.dataset.sequence_offsets[sequence : sequence + 2]
        for window in pipeline.iterate_windows(self.dataset, start, stop, self.origins, max_rows):
            rows, proposal_mask = pipeline.build_rows(window)
            is_observed, has_transition = ~np.isnan(window.rows.values).all(axis=1), window.transition_mask
            masks = np.where(has_transition, np.where(proposal_mask & pipeline.has_proposal, PROPOSE, PROPAGATE), START)
            if pipeline.has_optimal_proposal:
                masks = np.where(is_observed, np.where(has_transition, OPTIMAL_PROPAGATE, START | OPTIMAL_START), masks)
            yield window, rows, masks | OBSERVATION_LOG_DENSITY * is_observed | pipeline.stage_mask & LOOKAHEAD

    def _create_particles(self, sequence: int) -> ParticleSet:
        count = self.particle_count
        padded = -(-count // WIDTH) * WIDTH
        states, log_weights = allocate_aligned(2, self.pipeline.state_count, padded), allocate_aligned(padded)
        initial = (0, 0) if self.initial_particles is None else self.initial_particles[sequence]
        states[0, :, :count], log_weights[:count] = initial
        states[:, :, count:], log_weights[count:] = 0, -np.inf
        weights, totals = allocate_aligned(padded), np.empty(3)
        update_weights(log_weights, weights, totals)
        return ParticleSet(states, log_weights, weights, totals, np.empty(count + 1, np.int64), np.empty(count + 1))

    def _filter_rows(
        self,
        sequence: int,
        window: RowWindow,
        first_index: int,
        rows: Floats,
        stage_masks: Ints,
        particles: ParticleSet,
        out: Floats,
    ) -> None:
        pipeline, key = self.pipeline, self.keys[sequence]
        scheme, min_ess = SCHEMES.index(self.resampling), self.threshold * self.particle_count
        status, row = filter_rows(
            pipeline.stages, rows, stage_masks, key, scheme, min_ess, self.periods, particles, pipeline.get_block(), out
        )
        if status != SUCCESS:
            pipeline.raise_for_status(status, window.get_row_number(first_index + row))


def create_periods(size: int, angles: tuple[int, ...]) -> Floats:
    """Create the `periods` argument of the kernels.

    Parameters
    ----------
    size : int
    angles : tuple of int
        Indices of the variables that are angles.

    Returns
    -------
    ndarray of shape (size,)
    """
    periods = np.zeros(size)
    periods[list(angles)] = 2 * np.pi
    return periods


def copy_particles(particles: ParticleSet) -> WeightedParticles:
    """Copy the states and log weights of a particle set, without padding.

    Parameters
    ----------
    particles : ParticleSet

    Returns
    -------
    WeightedParticles
    """
    count = len(particles.ancestors) - 1
    return WeightedParticles(particles.states[0, :, :count].copy(), particles.log_weights[:count].copy())


def draw_indices(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Draw particle indices by systematic resampling, shuffled so that each is marginally a draw by weight.

    Parameters
    ----------
    weights : ndarray of shape (particles,)
    count : int
    rng : Generator

    Returns
    -------
    ndarray of shape (count,)
    """
    ancestors = np.empty(count + 1, np.int64)
    resample(SYSTEMATIC, weights, weights.sum(), rng.random(1), ancestors)
    return rng.permutation(ancestors[:count])
