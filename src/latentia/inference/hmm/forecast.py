"""Forecasts: from the filtered state at the end of each sequence to the distribution of the rows after it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from latentia.backends.cpu.hmm.online_filter import propagate_probabilities
from latentia.core.arrays import Array, Bools, DataSource, Floats, Ints, Seed
from latentia.core.validation import create_generator
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.protocols import EmissionModel
from latentia.inference.hmm.feedback_forecast import (
    FeedbackDistribution,
    MonteCarloForecast,
    SequenceForecast,
    SwitchingForecast,
    create_missing_context_error,
)
from latentia.inference.hmm.forward_backward import TileForwardBackward, run_on_tiles
from latentia.inference.hmm.parameters import stack_matrices
from latentia.inference.hmm.prediction import HMMPrediction, StateMixture
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.inference.hmm.simulation import Simulator
from latentia.inference.hmm.simulation_rows import (
    FeedbackInputs,
    create_unobserved_rows,
    find_feedback_inputs,
    gather_rows,
)
from latentia.inference.hmm.tiles import Tiles, split_into_chunks
from latentia.inference.results import Distribution, PathSampler, Prediction
from latentia.io.future import match_past_sequences
from latentia.io.snapshots import snapshot_for_display
lazy from latentia.emissions.gaussian import Autoregressive

MAX_GAP_LENGTH = 1000  # Number of rows that the forecast of an autoregression searches for a complete context.


def find_gap_length(emission: EmissionModel, values: Array) -> int | None:
    """Count the rows after the latest context that a forecast can start from.

    Parameters
    ----------
    emission : EmissionModel
        Determines the length of a context.
    values : ndarray of shape (rows, columns)
        The last rows of one sequence.

    Returns
    -------
    int or None
        None if there is no context within MAX_GAP_LENGTH rows of the end.
    """
    if not (max_lag := emission.max_lag):
        return 0
    missing_mask = np.isnan(values[-MAX_GAP_LENGTH - max_lag :])
    unusable_mask = missing_mask.any(axis=1) if isinstance(emission, Autoregressive) else missing_mask.all(axis=1)
    unusable_counts = np.append(0, unusable_mask.cumsum())
    gap_lengths = np.flatnonzero((unusable_counts[max_lag:] == unusable_counts[:-max_lag])[::-1])
    return int(gap_lengths[0]) if len(gap_lengths) else None


def compute_forecast(
    model: DiscreteStateModel, tiles: Tiles, steps: int | None, future: DataSource, seed: Seed
) -> Prediction:
    """Filter the data and forecast each sequence.

    Parameters
    ----------
    model, tiles
        Model and observed data.
    steps, future, seed
        As in `HMM.forecast`.

    Returns
    -------
    Prediction
        Distribution of the future rows.
    """
    past, parameters = tiles.dataset, model.hmm_parameters
    forecaster = Forecaster(model, past, find_feedback_inputs(model, past), steps, future)
    origins, inverse = np.unique(forecaster.origins, return_inverse=True)
    probs = np.concatenate(run_on_tiles(parameters, tiles, partial(_get_filtered_rows, origins)).values)
    return forecaster.create_prediction(probs[inverse], seed)


def _get_filtered_rows(rows: Ints, forward_backward: TileForwardBackward) -> Floats:
    """Return the filtered probabilities of those of the sorted `rows` that the tile owns."""
    span, batch = forward_backward.tile.span, forward_backward.tile.batch
    start, stop = rows.searchsorted((span.owned_start, span.owned_stop))
    return forward_backward.recursions.get_filtered_rows(batch.get_packed_index(rows[start:stop] - span.start))


class Forecaster:
    """Future rows, matched with the observed sequences that they continue.

    Parameters
    ----------
    model, past
        Model and observed data.
    feedback_inputs : dict
        Inputs that are observed columns.
    steps, future
        As in `HMM.forecast`.

    Attributes
    ----------
    origins : ndarray of int
        For each future sequence, the row of `past` whose filtered state it starts from.
    """

    def __init__(
        self,
        model: DiscreteStateModel,
        past: SequenceDataset,
        feedback_inputs: FeedbackInputs,
        steps: int | None,
        future: DataSource,
    ) -> None:
        self._model, self._past, self._simulator = model, past, Simulator(model, feedback_inputs)
        self._future = create_unobserved_rows(model, past, feedback_inputs, steps, future)
        self._context_length = max(model.max_lag, 1)
        indices = match_past_sequences(past, self._future)
        self._starts, self._stops = past.sequence_offsets[indices], past.sequence_offsets[indices + 1]
        self._gap_lengths = np.zeros(len(indices), np.int64)
        if max_lag := model.emission.max_lag:
            for i, (start, stop) in enumerate(zip(self._starts, self._stops, strict=True)):
                window = past.get_window(max(start, stop - MAX_GAP_LENGTH - max_lag), stop)
                if (gap_length := find_gap_length(model.emission, window.values)) is None:
                    raise create_missing_context_error(past.get_row_number(stop - 1), max_lag)
                self._gap_lengths[i] = gap_length
        self.origins = self._stops - 1 - self._gap_lengths

    def create_prediction(self, origin_probs: Floats, seed: Seed) -> Prediction:
        """Compute the forecast.

        Parameters
        ----------
        origin_probs : ndarray of shape (future sequences, K)
            Filtered state probabilities at `origins`.
        seed : int, numpy.random.Generator or None
            Source of randomness, where there is no closed form.

        Returns
        -------
        Prediction
            Distribution of the future rows.
        """
        future, emission = self._future, self._model.emission
        joined, past_mask = self._prepend_past()
        distribution: Distribution | None = None
        if self._simulator.is_observation_driven or emission.max_lag:
            forecasts = self._create_sequence_forecasts(joined, origin_probs, seed)
            distribution = feedback_distribution = FeedbackDistribution(forecasts, future)
            probs, sample_rows = feedback_distribution.probs, partial(sample_feedback_paths, forecasts)
        else:
            probs = self._propagate_states(joined, past_mask, origin_probs)
            sample_rows = partial(
                _sample_independent_paths, self._simulator, future, probs[future.sequence_offsets[:-1]]
            )
            probs = future.to_input_order(probs)
        return self._assemble_prediction(distribution if emission.max_lag else None, probs, sample_rows)

    def _assemble_prediction(
        self, distribution: Distribution | None, probs: Floats, sample_rows: PathSampler
    ) -> Prediction:
        """Without lags, `distribution` is None, because the state probabilities determine it."""
        future = self._future
        distribution = distribution or StateMixture(self._model.emission, future, probs)
        past, paths = snapshot_for_display(self._past), partial(_sample_paths, sample_rows, future)
        return HMMPrediction(self._model, future, distribution, probs, past=past, paths=paths)

    def _prepend_past(self) -> tuple[SequenceDataset, Bools]:
        """Return each future sequence preceded by its context and its gap, and the mask of those past rows."""
        counts, future = self._context_length + self._gap_lengths, self._future
        source_rows = np.arange(counts.sum()) + np.repeat(self._stops - counts.cumsum(), counts)
        first_rows = np.repeat(self._starts, counts)
        unique_rows, inverse = np.unique(np.maximum(source_rows, first_rows), return_inverse=True)
        past, positions = self._past.take_rows(unique_rows), np.repeat(future.sequence_offsets[:-1], counts)
        emission, levels = self._model.emission, future.levels
        if emission.max_lag and (emission.discrete or any(past.levels)):  # Simulation reads encoded contexts.
            past = replace(past, values=emission.encode_observations(PackedBatch(past)).T[: len(past)])
            levels = (None,) * len(levels)

        def insert_past(past_values: Array, future_values: Array) -> Array:
            inserted = past_values[inverse]
            if inserted.ndim > 1:  # Rows before the start of a sequence are missing.
                inserted = np.where((source_rows < first_rows)[:, None], np.nan, inserted)
            return np.insert(future_values.astype(np.result_type(inserted, future_values)), positions, inserted, axis=0)

        joined = replace(
            future,
            values=insert_past(past.values, future.values),
            inputs=None if past.inputs is None or future.inputs is None else insert_past(past.inputs, future.inputs),
            times=None if past.times is None or future.times is None else insert_past(past.times, future.times),
            sequence_offsets=future.sequence_offsets + np.append(0, counts.cumsum()),
            levels=levels,
            dt=None,
            input_positions=None,
            source_rows=None,
        )
        return joined, np.insert(np.zeros(len(future), bool), positions, True)

    def _create_sequence_forecasts(
        self, joined: SequenceDataset, origin_probs: Floats, seed: Seed
    ) -> list[SequenceForecast]:
        is_switching = isinstance(self._model.emission, Autoregressive) and not self._simulator.is_observation_driven
        forecast_type = SwitchingForecast if is_switching else MonteCarloForecast
        base_seed = int(create_generator(seed).integers(1 << 62))
        return [
            forecast_type(
                self._simulator,
                joined.get_window(start, stop),
                int(self._gap_lengths[i]),
                origin_probs[i],
                (base_seed, i),
                self._past.get_row_number(self._stops[i] - 1),
            )
            for i, (start, stop) in enumerate(pairwise(joined.sequence_offsets))
        ]

    def _propagate_states(self, joined: SequenceDataset, past_mask: Bools, origin_probs: Floats) -> Floats:
        """Return the state probabilities of each future row."""
        model = self._model
        probs = np.empty((len(joined), model.n_states))
        probs[past_mask] = np.repeat(origin_probs, self._context_length, axis=0)
        cells_per_row = model.n_states**2 if model.transitions.is_time_varying else model.n_states
        for chunk in split_into_chunks(len(joined), cells_per_row):
            batch = PackedBatch(joined, chunk.start, chunk.stop, 1, model.max_lag)
            matrices = stack_matrices(model.transitions.compute_matrices(batch))
            propagate_probabilities(matrices, past_mask, chunk.start, chunk.stop, probs)
        return probs[~past_mask]


def _sample_paths(sample_rows: PathSampler, future: SequenceDataset, count: int, rng: np.random.Generator) -> Array:
    """Return paths of shape (count, rows, columns) in input order, from a sampler of (rows, count, columns)."""
    return future.to_input_order(sample_rows(count, rng)).swapaxes(0, 1)


def _sample_independent_paths(
    simulator: Simulator, future: SequenceDataset, first_probs: Floats, count: int, rng: np.random.Generator
) -> Array:
    """Without feedback, each path is a new sequence that starts from the first future row's state probabilities."""
    paths = []
    for (start, stop), probs in zip(pairwise(future.sequence_offsets), first_probs, strict=True):
        copies = gather_rows(future, np.tile(np.arange(start, stop), count), np.arange(count + 1) * (stop - start))
        _, observations = simulator.sample_sequences(probs, copies, rng)
        paths.append(observations.reshape(count, stop - start, -1).swapaxes(0, 1))
    return np.concatenate(paths)


def sample_feedback_paths(forecasts: Sequence[SequenceForecast], count: int, rng: np.random.Generator) -> Array:
    """Simulate joint paths through the future rows of all sequences.

    Parameters
    ----------
    forecasts, count, rng
        The forecast of each sequence, the number of paths, and the source of randomness.

    Returns
    -------
    ndarray of shape (rows, count, columns)
    """
    values = np.array([row.values for forecast in forecasts for row in forecast.iterate_paths(count, rng)])
    emission = forecasts[0].simulator.model.emission
    return emission.decode_observations(values.reshape(-1, values.shape[2])).reshape(values.shape)
