"""The simulator behind `sample` and the joint paths of forecasts."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.hmm.sampling import sample_with_feedback
from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.memory_tables import as_table
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.inference.hmm.simulation_rows import FeedbackInputs, gather_rows
from latentia.inference.hmm.tiles import split_into_chunks
lazy from latentia.emissions.gaussian import Autoregressive
lazy from latentia.transitions.gate import Gate
lazy from latentia.transitions.logistic import Logistic

type _Coefficients = tuple[Floats, Floats, Floats]  # As `sample_with_feedback` takes them.


class SimulatedRow(NamedTuple):
    """One row of many simulated paths.

    Attributes
    ----------
    probs : ndarray of shape (paths, K) or (K,)
        Distribution of the state given each path so far.
    states, values : ndarray of shapes (paths,) and (paths, columns)
        Sampled states and encoded observations.
    """

    probs: Floats
    states: Ints
    values: Floats


@dataclass(frozen=True, eq=False)
class Simulator:
    """Forward simulation of a model.

    Attributes
    ----------
    model : DiscreteStateModel
        The model, with every parameter set.
    feedback_inputs : dict
        Inputs that are simulated observations.
    """

    model: DiscreteStateModel
    feedback_inputs: FeedbackInputs

    @property
    def is_observation_driven(self) -> bool:
        """Whether the transitions depend on earlier observations."""
        return bool(self.feedback_inputs) or self.model.transitions.reads_observations

    def sample_sequences(
        self, initial: Floats, dataset: SequenceDataset, rng: np.random.Generator
    ) -> tuple[Ints, Array]:
        """Simulate one path through each sequence.

        Parameters
        ----------
        initial : ndarray of shape (K,) or (sequences, K)
            Distribution of the first state of each sequence.
        dataset : SequenceDataset
            Times and inputs of the rows. Its feedback inputs are filled in.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        states, observations : ndarray of shapes (rows,) and (rows, columns)
            The simulated rows.
        """
        emission, max_lag = self.model.emission, self.model.max_lag
        if not self.is_observation_driven:
            windows = (
                [dataset] if initial.ndim == 1 else starmap(dataset.get_window, pairwise(dataset.sequence_offsets))
            )
            pairs = zip(np.atleast_2d(initial), windows, strict=True)
            paths = [self.model.transitions.sample_path(probs, window, rng) for probs, window in pairs]
            states = paths[0] if len(paths) == 1 else np.concatenate(paths)
            return states, emission.sample_sequences(states, dataset, rng)

        states, values = np.empty(len(dataset), np.int64), np.empty(dataset.values.shape)
        coefficients = self._collect_coefficients(dataset)
        for i, (start, stop) in enumerate(pairwise(dataset.sequence_offsets)):
            indices = np.maximum(np.arange(start - max_lag, stop), start)
            sequence = gather_rows(dataset, indices, [0, len(indices)])
            first_state = _sample_states(initial if initial.ndim == 1 else initial[i], 1, rng)
            context = np.full((max_lag, len(dataset.columns)), np.nan)
            if emission.max_lag:  # The context of the first row is simulated in its state.
                context_rows = sequence.get_window(0, max_lag)
                table = as_table(emission.sample_sequences(first_state.repeat(max_lag), context_rows, rng))
                context[:] = table.get_matrix(table.names)[0]
            if coefficients is None:
                steps = self.iterate_rows(sequence, context[None], np.arange(self.model.n_states) == first_state, rng)
                for t, row in enumerate(steps, start):
                    states[t], values[t] = row.states[0], row.values[0]
            else:
                path = self._sample_compiled_path(coefficients, sequence, context, first_state[0], rng)
                states[start:stop], values[start:stop] = path
        self._fill_feedback_inputs(dataset, values)
        return states, emission.decode_observations(values)

    def iterate_rows(
        self,
        sequence: SequenceDataset,
        context: Floats,
        probs: Floats | Bools,
        rng: np.random.Generator,
        paths: Ints | None = None,
    ) -> Iterator[SimulatedRow]:
        """Simulate many paths through one sequence, a row at a time, for any kind of feedback.

        Parameters
        ----------
        sequence : SequenceDataset
            Times and inputs of `max_lag` context rows, and then of the rows to simulate.
        context : ndarray of shape (paths, max_lag, columns)
            Each path's observations in the context rows.
        probs : ndarray of shape (paths, K) or (K,)
            Distribution of the first simulated state.
        rng : numpy.random.Generator
            Source of randomness.
        paths : ndarray of shape (paths, rows), optional
            States to use in place of sampled ones. Every row then reports `probs`.

        Yields
        ------
        SimulatedRow
            Each row in turn.
        """
        path_count, max_lag, column_count = context.shape
        length, row_count = max_lag + 1, path_count * (max_lag + 1)
        # A dataset of each path's latest rows, concatenated. Only the last row of each path is evaluated.
        recent = np.full((path_count, length, column_count), np.nan)  # C order makes the reshaped array a view.
        recent[:, :-1] = context
        levels, offsets = (None,) * column_count, np.array([0, row_count])
        dataset = SequenceDataset(recent.reshape(-1, column_count), sequence.columns, levels, offsets, sequence.roles)
        dataset.input_names, last_rows = sequence.input_names, np.arange(max_lag, row_count, length)
        packed_states, state_probs = np.zeros(PackedBatch(dataset).size, np.int64), np.asarray(probs, float)
        states = None
        for t in range(len(sequence) - max_lag):
            if sequence.inputs is not None:
                dataset.inputs = np.tile(sequence.inputs[t : t + length], (path_count, 1))
                self._fill_feedback_inputs(dataset, dataset.values)
            if sequence.times is not None:
                dataset.times = np.tile(sequence.times[t : t + length], path_count)
            batch = PackedBatch(dataset)
            if states is not None and paths is None:
                matrices = self.model.transitions.compute_matrices(batch)
                state_probs = matrices[states] if matrices.ndim == 2 else matrices[states, :, last_rows]
            states = _sample_states(state_probs, path_count, rng) if paths is None else paths[:, t]
            packed_states[last_rows] = states
            values = self.model.emission.sample_batch(batch, packed_states, rng).T[last_rows]
            if not np.isfinite(values).all():
                raise _create_overflow_error(t)
            yield SimulatedRow(state_probs, states, values)
            recent[:, -1] = values
            recent[:, :-1] = recent[:, 1:]
            recent[:, -1] = np.nan

    def _fill_feedback_inputs(self, dataset: SequenceDataset, values: Array) -> None:
        if dataset.inputs is not None:
            for input_index, column in self.feedback_inputs.items():
                dataset.inputs[:, input_index] = values[:, column]

    def _collect_coefficients(self, dataset: SequenceDataset) -> _Coefficients | None:
        """Express the model for `sample_with_feedback`, or return None if it does not have that form."""
        emission, transitions, state_count = self.model.emission, self.model.transitions, self.model.n_states
        if not emission.max_lag:
            autoregression = np.empty((state_count, len(dataset.columns), 0))
        elif isinstance(emission, Autoregressive):
            autoregression = np.array(emission.coefficients)
        else:  # An autoregression inside a wrapper.
            return None
        lagged_count = self.model.max_lag * len(dataset.columns)
        feature_count = lagged_count + len(dataset.input_names) + 1
        linear = np.zeros((state_count, state_count, feature_count))
        if isinstance(transitions, Gate):
            factors = transitions.context.dense_factors
            linear[:, :, -1] = transitions.log_weights - factors.log_det / 2
            whitening = np.zeros((state_count, lagged_count, feature_count))
            whitening[:, :, :lagged_count] = factors.whitening
            whitening[:, :, -1] = -np.vecdot(factors.whitening, transitions.context.means[:, None])
            return linear, whitening, autoregression
        if isinstance(transitions, Logistic):
            input_indices = map(dataset.input_names.index, transitions.inputs)
            feature_indices = [self.feedback_inputs.get(i, lagged_count + i) for i in input_indices]
            linear[:, :, feature_indices], linear[:, :, -1] = transitions.coefficients, transitions.offsets
            return linear, np.zeros((state_count, 0, feature_count)), autoregression
        return None

    def _sample_compiled_path(
        self,
        coefficients: _Coefficients,
        sequence: SequenceDataset,
        context: Floats,
        first_state: int,
        rng: np.random.Generator,
    ) -> tuple[Ints, Floats]:
        """Simulate one long path, which `iterate_rows` would do slowly.

        Each row is sampled beforehand in every state, with the earlier rows at zero. The sequential part is then the
        same for any emission: choose a state, take its sample, and add the autoregressive term.
        """
        (max_lag, column_count), state_count = context.shape, self.model.n_states
        values, states = np.pad(context, ((0, len(sequence) - max_lag), (0, 0))), np.full(len(sequence), first_state)
        inputs = np.empty((len(sequence), 0)) if sequence.inputs is None else np.nan_to_num(sequence.inputs)
        for chunk in split_into_chunks(len(sequence) - max_lag, state_count * column_count):
            start, row_count = max_lag + chunk.start, chunk.stop - chunk.start
            indices = np.append(np.zeros(max_lag, int), np.arange(start, start + row_count).repeat(state_count))
            zeros, offsets = np.zeros((len(indices), column_count)), np.array([0, len(indices)])
            dataset = SequenceDataset(
                zeros, sequence.columns, sequence.levels, offsets, sequence.roles, inputs[indices], sequence.input_names
            )
            batch = PackedBatch(dataset, max_lag, max_lag=max_lag)
            packed = self.model.emission.sample_batch(batch, np.arange(batch.size) % state_count, rng)
            draws = np.ascontiguousarray(packed.T[: row_count * state_count].reshape(row_count, state_count, -1))
            gumbels = rng.gumbel(size=(row_count, state_count))
            sample_with_feedback(coefficients, inputs, gumbels, draws, max_lag, start, states, values)
        if (overflow_mask := ~np.isfinite(values[max_lag:])).any():
            raise _create_overflow_error(int(overflow_mask.argmax()) // column_count)
        return states[max_lag:], values[max_lag:]


def _sample_states(probs: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Sample `count` states from probabilities of shape (K,), or one from each row of (count, K)."""
    cumulative = probs.cumsum(axis=-1)
    return (cumulative <= rng.random((count, 1)) * cumulative[..., -1:]).sum(axis=1)


def _create_overflow_error(row_count: int) -> ModelError:
    return ModelError(t"The model is unstable: a simulated path overflowed after {row_count} rows.")
