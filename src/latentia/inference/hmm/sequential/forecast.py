"""Forecasts of chains that have no dense matrix, from each sequence's `FilterState`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import override

import numpy as np

from latentia.core.arrays import Array, DataSource, Floats, Seed
from latentia.core.validation import create_generator
from latentia.inference.hmm.feedback_forecast import FeedbackDistribution, MonteCarloForecast
from latentia.inference.hmm.forecast import Forecaster, sample_feedback_paths
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.inference.hmm.sequential.engine import SequentialEngine
from latentia.inference.hmm.sequential.filter_state import FilterState
from latentia.inference.hmm.simulation import SimulatedRow
from latentia.inference.hmm.simulation_rows import gather_rows
from latentia.inference.hmm.tiles import Tiles
from latentia.inference.results import Prediction


def compute_sequential_forecast(
    model: DiscreteStateModel, tiles: Tiles, steps: int | None, future: DataSource, seed: Seed
) -> Prediction:
    """Filter the data and forecast each sequence.

    Parameters
    ----------
    model, tiles, steps, future, seed
        As in `compute_forecast`.

    Returns
    -------
    Prediction
        Distribution of the future rows.
    """
    parameters, engine, offsets = model.hmm_parameters, SequentialEngine(tiles), tiles.dataset.sequence_offsets
    forecaster, states = SequentialForecaster(model, tiles.dataset, {}, steps, future), []
    for origin in forecaster.origins.tolist():
        states.append(state := FilterState(parameters))
        rows = range(offsets[offsets.searchsorted(origin, "right") - 1], origin + 1)
        engine.validate_rows(parameters, rows, engine.advance_state(parameters, state, rows))
    return forecaster.predict_from_states(states, seed)


class SequentialForecaster(Forecaster):
    """A `Forecaster` that starts from hypotheses about the current visits, in place of state probabilities."""

    def predict_from_states(self, states: Sequence[FilterState], seed: Seed) -> Prediction:
        """Compute the forecast.

        Parameters
        ----------
        states : sequence of FilterState
            The filter at each of `origins`.
        seed : int, numpy.random.Generator or None
            Source of randomness, if the emission reads earlier rows.

        Returns
        -------
        Prediction
            Distribution of the future rows.
        """
        future, gap_lengths = self._future, self._gap_lengths.tolist()
        lengths = (np.diff(future.sequence_offsets) + self._gap_lengths).tolist()
        probs = [state.predict_states(length) for state, length in zip(states, lengths, strict=True)]
        future_probs = np.concatenate([block[gap:] for block, gap in zip(probs, gap_lengths, strict=True)])
        future_probs = future.to_input_order(future_probs)
        if not self._model.emission.max_lag:
            return self._assemble_prediction(None, future_probs, partial(self._sample_rows, states))
        joined, base_seed = self._prepend_past()[0], int(create_generator(seed).integers(1 << 62))
        forecasts = [
            _LaggedForecast(
                self._simulator,
                joined.get_window(start, stop),
                gap_lengths[i],
                probs[i][0],
                (base_seed, i),
                self._past.get_row_number(self._stops[i] - 1),
                states[i],
            )
            for i, (start, stop) in enumerate(pairwise(joined.sequence_offsets))
        ]
        distribution = FeedbackDistribution(forecasts, future)
        return self._assemble_prediction(distribution, future_probs, partial(sample_feedback_paths, forecasts))

    def _sample_rows(self, states: Sequence[FilterState], count: int, rng: np.random.Generator) -> Array:
        """Return joint paths of shape (rows, count, columns)."""
        paths = []
        for (start, stop), state in zip(pairwise(self._future.sequence_offsets), states, strict=True):
            length = stop - start
            copies = gather_rows(self._future, np.tile(np.arange(start, stop), count), np.arange(count + 1) * length)
            values = self._model.emission.sample_sequences(state.sample_states(count, length, rng).ravel(), copies, rng)
            paths.append(values.reshape(count, length, -1).swapaxes(0, 1))
        return np.concatenate(paths)


@dataclass(frozen=True)
class _LaggedForecast(MonteCarloForecast):
    """The forecast of an emission that reads earlier rows. `probs` belongs to the first row after the context."""

    state: FilterState

    @override
    def iterate_paths(self, path_count: int, rng: np.random.Generator) -> Iterator[SimulatedRow]:
        context = self.sequence.values[: self.simulator.model.max_lag]
        contexts = np.broadcast_to(context, (path_count, *context.shape))
        paths = self.state.sample_states(path_count, len(self.sequence) - len(context), rng)
        probs = self._first_row.mixture.probs[-1]
        rows = islice(self.simulator.iterate_rows(self.sequence, contexts, probs, rng, paths), self.gap_length, None)
        # The forecast reports exact state probabilities of its own, so these need only the right shape.
        return (row._replace(probs=np.atleast_2d(probs)) if t else row for t, row in enumerate(rows, self.gap_length))

    @override
    def _predict_first_row(self) -> Floats:
        return self.probs
