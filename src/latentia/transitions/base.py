"""The interface of transition models, and the base class that a new one extends.

A new transition model is one subclass of `Transitions`; docs/transitions.md has a complete example. Below, K is the
number of states, and entry ``[i, j]`` of a matrix is the probability of state j at a row given state i at the previous.
"""

from typing import Any, Protocol, Self, override

import numpy as np

from latentia.backends.cpu.transitions.path_sampling import sample_markov_chain
from latentia.core.arrays import DataSource, Floats, Ints
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Name
from latentia.io.data import Data, resolve_dataset
from latentia.parameters.group import ParameterGroup

# Sums of products of smaller probabilities may lose terms to underflow, so they are computed from logarithms.
MIN_LINEAR_PROBABILITY = 1e-150
_MAX_SAMPLING_ENTRIES = 1 << 18  # Matrix entries that `sample_path` holds at once.


class TransitionModel(Protocol):
    """What inference requires of a transition model.

    Attributes
    ----------
    input_names : tuple
        Names of the input columns that it reads with `PackedBatch.get_inputs`.
    max_lag : int
        Largest lag at which it reads inputs or observations.
    requires_time, allows_row_numbers : bool
        Whether it reads the rows' times, and whether row numbers from 0 may replace absent times.
    is_time_varying : bool
        Whether each row has its own matrix.
    reads_observations : bool
        Whether it reads earlier observations other than as inputs.
    """

    input_names: tuple[Name, ...] = ()
    max_lag: int = 0
    requires_time: bool = False
    allows_row_numbers: bool = False
    is_time_varying: bool = True
    reads_observations: bool = False

    def get_matrix(self) -> Floats:
        """Return the transition matrix of a model that is not time-varying.

        Returns
        -------
        ndarray of shape (K, K)
        """
        ...

    def compute_matrices(self, batch: PackedBatch) -> Floats:
        """Compute the matrix of the transition into each row.

        Parameters
        ----------
        batch : PackedBatch
            The rows.

        Returns
        -------
        ndarray of shape (K, K, batch.size), or (K, K) if not time-varying
            C-contiguous and finite, also in the padding and at the first row of a sequence.
        """
        ...

    def compute_log_matrices(self, batch: PackedBatch) -> Floats:
        """Compute the logarithm of `compute_matrices`. Override this if the probabilities can underflow.

        Parameters
        ----------
        batch : PackedBatch
            The rows.

        Returns
        -------
        ndarray
            Shaped like the result of `compute_matrices`.
        """
        ...

    def evaluate_table(self, table: DataSource, in_logs: bool = False) -> Floats:
        """Compute a time-varying model's matrix at each row of a table, ignoring any lag.

        Parameters
        ----------
        table : data source
            The inputs or times.
        in_logs : bool, default False
            Whether to return log probabilities.

        Returns
        -------
        ndarray of shape (rows, K, K)
        """
        ...

    def sample_path(self, initial: Floats, dataset: SequenceDataset, rng: np.random.Generator) -> Ints:
        """Simulate the Markov chain.

        Parameters
        ----------
        initial : ndarray of shape (K,)
            Distribution of the first state of each sequence.
        dataset : SequenceDataset
            The sequences, with their inputs and times.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        ndarray of shape (rows,)
            The state of each row.
        """
        ...


class Transitions[S = Any](ParameterGroup, TransitionModel):
    """Base class of trainable transition models, whose additive statistics have type `S`.

    The constructor stores each argument under its own name, and sets `fixed`. A subclass then implements:

    - `get_matrix` with ``is_time_varying = False``, or else `compute_matrices`;
    - `get_constraints`, which declares the parameters (arrays with the states on the first axis, or None if unset);
    - `initialize_from_matrix`, `compute_statistics`, `get_transition_counts` and `update_parameters`, for `lt.fit`.
    """

    @override
    def get_matrix(self) -> Floats:
        raise NotImplementedError(f"{type(self).__name__} must implement get_matrix or compute_matrices.")

    @override
    def compute_matrices(self, batch: PackedBatch) -> Floats:
        return self.get_matrix()

    @override
    def compute_log_matrices(self, batch: PackedBatch) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.compute_matrices(batch))

    def compute_statistics(self, batch: PackedBatch, pair_probs: Floats) -> S:
        """Compute the statistics that `update_parameters` receives after they are summed over batches.

        Parameters
        ----------
        batch : PackedBatch
            The rows.
        pair_probs : ndarray
            Posterior probability of each transition, shaped like the result of `compute_matrices` and summed over
            the rows if the model is not time-varying. A time-varying model must keep no reference to this buffer.

        Returns
        -------
        S
            An array, or a tuple of arrays.
        """
        raise NotImplementedError

    def get_transition_counts(self, statistics: S) -> Floats:
        """Extract the expected transition counts.

        Parameters
        ----------
        statistics : S
            The summed results of `compute_statistics`.

        Returns
        -------
        ndarray of shape (K, K)
        """
        raise NotImplementedError

    def update_stationary(self, statistics: S, initial_counts: Floats) -> Self:
        """Run the M-step for sequences that start in the stationary distribution. Optional.

        Parameters
        ----------
        statistics : S
            The summed results of `compute_statistics`.
        initial_counts : ndarray of shape (K,)
            Expected number of sequences that start in each state.

        Returns
        -------
        Self
            A copy with updated parameters.
        """
        raise ModelError(
            t"Fitting with {Option('initial', 'stationary')} needs {type(self).__name__}.update_stationary. "
            t"Implement it, or omit that option."
        )

    def compute_stationary_gradient(self, other: Self, statistics: S, initial_counts: Floats) -> Floats:
        """Run `compute_gradient` for sequences that start in the stationary distribution. Optional.

        Parameters
        ----------
        other : Self
            The transitions at which to evaluate the gradient.
        statistics : S
            The summed results of `compute_statistics` at `other`.
        initial_counts : ndarray of shape (K,)
            Expected number of sequences that start in each state.

        Returns
        -------
        ndarray of shape (coordinates,)
        """
        raise NotImplementedError

    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        """Compute whatever depends only on the data, once per fit. Optional.

        Parameters
        ----------
        dataset : SequenceDataset
            The training data.
        state_count : int
            K.

        Returns
        -------
        Self
            A copy with the results, or `self`.
        """
        return self

    def initialize_from_matrix(self, matrix: Floats) -> Self:
        """Set the unset parameters so that the model approximates a constant matrix.

        Parameters
        ----------
        matrix : ndarray of shape (K, K)
            The transition matrix of a start.

        Returns
        -------
        Self
            A fully specified copy that keeps every given value.
        """
        raise NotImplementedError

    @override
    def evaluate_table(self, table: DataSource, in_logs: bool = False) -> Floats:
        if self.reads_observations:
            raise ModelError("This model's state follows its observations. Simulate it with sample() and count.")
        if unset_names := self.list_unset_parameters():
            option = Option("model", code="lt.fit(model, data)")
            raise ModelError(t"These transitions have no {' or '.join(unset_names)}. Set them, or use {option}.")
        dataset = self._read_table(table)
        unlagged, batch = self.remove_lag(), PackedBatch(dataset)
        matrices = unlagged.compute_log_matrices(batch) if in_logs else unlagged.compute_matrices(batch)
        return dataset.to_input_order(np.moveaxis(matrices[:, :, : len(dataset)], 2, 0).copy())

    def remove_lag(self) -> Self:
        """Return a model that reads each row's own inputs. A model with lagged inputs overrides this.

        Returns
        -------
        Self
        """
        return self

    def _read_table(self, table: DataSource) -> SequenceDataset:
        data, inputs = table if isinstance(table, Data) else Data(table), self.input_names
        if inputs and data.inputs is None:
            names = inputs if data.table.has_names or set(inputs) <= set(data.table.names) else data.table.names
            if len(names) != len(inputs):
                raise DataError(f"These transitions have {len(inputs)} input(s), but got {len(names)} column(s).")
            data = Data(data.table, columns=names, time=data.time if self.requires_time else None)
            # The constructor would interpret a list of names that is as long as the table as input values.
            data.inputs = data.columns
        return resolve_dataset(data, DataRequirements(inputs=inputs, requires_time=self.requires_time))

    @override
    def sample_path(self, initial: Floats, dataset: SequenceDataset, rng: np.random.Generator) -> Ints:
        row_count = len(dataset)
        states = np.zeros(row_count, np.int64)
        if not self.is_time_varying:
            matrix = self.get_matrix()
            matrices = np.broadcast_to(matrix[:, :, None], (*matrix.shape, row_count))
            sample_markov_chain(matrices, initial, dataset.get_start_mask(), rng.random(row_count), 0, states)
            return states
        chunk_size = max(_MAX_SAMPLING_ENTRIES // len(initial) ** 2, 32)
        for start in range(0, row_count, chunk_size):
            stop = min(start + chunk_size, row_count)
            batch = PackedBatch(dataset, start, stop, max_lag=self.max_lag)
            matrices, uniforms = self.compute_matrices(batch), rng.random(stop - start)
            sample_markov_chain(matrices, initial, batch.start_mask, uniforms, states[start - 1], states[start:stop])
        return states


def is_exchangeable(values: Floats) -> bool:
    """Test whether an array is invariant under permutations of the states.

    Parameters
    ----------
    values : ndarray of shape (), (K,) or (K, K, ...)
        One value per state or per transition.

    Returns
    -------
    bool
    """
    if values.ndim < 2:
        return not np.ptp(values)
    diagonal_mask = np.eye(len(values), dtype=bool)
    return all((entries == entries[:1]).all() for entries in (values[diagonal_mask], values[~diagonal_mask]))
