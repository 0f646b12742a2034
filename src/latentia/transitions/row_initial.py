"""Initial distributions that depend on the first row of each sequence."""

from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Bools, DataSource, Floats, Ints, add_statistics
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.core.validation import to_finite_array
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.numerics.special import safe_log
from latentia.parameters.constraints import REAL, SIMPLEX, Constraint, VectorReader
from latentia.parameters.group import Fixed, Statistics, parse_input_names
from latentia.parameters.priors import Dirichlet, validate_dirichlet_prior
from latentia.transitions.base import Transitions
from latentia.transitions.initial import Initial, InputNames, Stationary
from latentia.transitions.logistic import Logistic
from latentia.transitions.stationary import compute_stationary_from_logs

type _Statistics = tuple[Floats, Statistics]  # Expected initial counts, and statistics for a transition model.


class RowInitial(Initial):
    """An initial distribution that differs between sequences, and therefore has no `probs`."""

    is_row_dependent = True
    state_count: int

    def compute_log_probs(self, batch: PackedBatch) -> tuple[Ints, Floats]:
        """Compute the distribution of the first state of each sequence that starts in a batch.

        Parameters
        ----------
        batch : PackedBatch
            The rows.

        Returns
        -------
        indices : ndarray of shape (n,)
            Packed indices of the first rows, in row order.
        log_probs : ndarray of shape (K, n)
            Log probabilities. With no such row, the shape is (1, 0).
        """
        indices, first_rows = batch.get_cached(_select_first_rows)
        return indices, np.empty((1, 0)) if first_rows is None else self._score_first_rows(first_rows)

    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> _Statistics:
        """Compute the additive statistics of one batch.

        Parameters
        ----------
        batch : PackedBatch
            The rows.
        weights : ndarray of shape (K or histories, batch.size)
            Posterior probabilities.

        Returns
        -------
        tuple
            The expected initial counts, and the statistics of the transition model that has the parameters.
        """
        indices, first_rows = batch.get_cached(_select_first_rows)
        state_count, transitions = self.state_count, self._get_transitions()
        first_weights = weights[:, indices].reshape(state_count, len(weights) // state_count, len(indices)).sum(axis=1)
        pair_probs = np.zeros((state_count, state_count, (first_rows or batch).size))
        if first_rows is not None:
            pair_probs[:, :, : len(indices)] = self._create_pair_probs(first_rows, first_weights)
        return first_weights.sum(axis=1), transitions.compute_statistics(first_rows or batch, pair_probs)

    @override
    def get_counts(self, statistics: object) -> Floats:
        assert isinstance(statistics, tuple)
        return np.asarray(statistics[0])

    @override
    def with_state_count(self, state_count: int) -> Self:
        return self.replace_unchecked(state_count=state_count)

    def _get_transitions(self) -> Transitions:
        raise NotImplementedError

    def _score_first_rows(self, first_rows: PackedBatch) -> Floats:
        raise NotImplementedError

    def _create_pair_probs(self, first_rows: PackedBatch, weights: Floats) -> Floats:
        """Return transition counts (K, K, n) whose log-likelihood has the gradient of Σ weights · log probs."""
        raise NotImplementedError


class RowStationary(RowInitial, Stationary):
    """``initial="stationary"`` with varying transitions: the stationary distribution of the first row's matrix.

    Parameters
    ----------
    transitions : Transitions
        The transition model. With a lag, the matrix is that of the transition out of the first row.
    state_count : int
        Number of states.
    """

    def __init__(self, transitions: Transitions, state_count: int) -> None:
        super().__init__()
        self.transitions, self.state_count = transitions, state_count

    @override
    def update_transitions(
        self, transitions: Transitions, statistics: object, initial_statistics: object
    ) -> Transitions:
        assert isinstance(initial_statistics, tuple)
        return transitions.update_parameters(add_statistics(statistics, initial_statistics[1]))

    @override
    def compute_transitions_gradient(
        self, base: Transitions, other: Transitions, statistics: object, initial_statistics: object
    ) -> Floats:
        assert isinstance(initial_statistics, tuple)
        return base.compute_gradient(other, add_statistics(statistics, initial_statistics[1]))

    @override
    def _get_transitions(self) -> Transitions:
        return self.transitions.remove_lag()

    @override
    def _score_first_rows(self, first_rows: PackedBatch) -> Floats:
        return safe_log(compute_stationary_from_logs(self._compute_log_matrices(first_rows))).T

    @override
    def _create_pair_probs(self, first_rows: PackedBatch, weights: Floats) -> Floats:
        # With dπ = π dA Z for the fundamental matrix Z, the derivative in log A[i, j] is π[i] A[i, j] h[j], where
        # h = Z (weights / π). A constant added to h has no effect, so h is shifted to make the counts non-negative.
        log_matrices, identity = self._compute_log_matrices(first_rows), np.eye(len(weights))
        matrices, probs = np.exp(log_matrices), compute_stationary_from_logs(log_matrices)
        changes = matrices * (1 - identity)
        rates = changes.sum(axis=2, keepdims=True)
        system = identity * rates - changes + rates.max(axis=1, keepdims=True) * probs[:, None]
        h = np.matvec(np.linalg.pinv(system), weights.T / np.maximum(probs, 1e-100))
        h -= h.min(axis=1, keepdims=True)
        return np.asarray(probs[:, :, None] * matrices * h[:, None]).transpose(1, 2, 0)

    def _compute_log_matrices(self, first_rows: PackedBatch) -> Floats:
        for name in self.transitions.input_names if self.transitions.max_lag else ():
            if isinstance(name, str) and name in first_rows.dataset.columns:
                raise ModelError(
                    t"{Option('initial', 'stationary')} needs the inputs of each first row before its state is "
                    t"drawn, but the input {name:column} is observed. Omit it to estimate the initial probabilities."
                )
        log_matrices = self._get_transitions().compute_log_matrices(first_rows)
        return log_matrices[:, :, : first_rows.n_rows].transpose(2, 0, 1)


class LogisticInitial(RowInitial):
    """The result of ``lt.Initial(inputs=...)``, which documents the model.

    Parameters
    ----------
    probs, inputs, offsets, coefficients, prior, fixed
        As for `Initial`.
    """

    saved_type = "Initial"

    offsets: Floats
    coefficients: Floats
    _initialized: Logistic | None = None  # Holds the standardization of the inputs during a fit.

    def __init__(
        self,
        probs: ArrayLike | None = None,
        *,
        inputs: InputNames = None,
        offsets: ArrayLike | None = None,
        coefficients: ArrayLike | None = None,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
    ) -> None:
        self.inputs = self.input_names = names = parse_input_names(inputs)
        if probs is not None and offsets is not None:
            raise ModelError(t"Pass {'probs':parameter} or {Option('offsets')}, not both.")
        if probs is not None:
            offsets = safe_log(SIMPLEX.validate_value("probs", np.atleast_1d(to_finite_array("probs", probs))))
        values = {
            "offsets": _parse_log_odds("offsets", offsets, ()),
            "coefficients": _parse_log_odds("coefficients", coefficients, (len(names),)),
        }
        self.__setstate__({**values, "probs": None, "prior": validate_dirichlet_prior(prior)})
        self.fixed = self._parse_fixed(fixed)

    def at(self, table: DataSource) -> Floats:
        """Compute the initial distribution at each row of a table of inputs.

        Parameters
        ----------
        table : array_like, table or Data
            The inputs.

        Returns
        -------
        ndarray of shape (rows, states)
        """
        if unset_names := self.list_unset_parameters():
            raise ModelError(f"This Initial has no {' or '.join(unset_names)}. Set them, or use lt.fit.")
        return self._get_transitions().at(table)[:, 0]

    @override
    def get_arguments(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("inputs", "offsets", "coefficients", "prior", "fixed")}

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {"offsets": REAL, "coefficients": REAL}

    @override
    def with_state_count(self, state_count: int) -> Self:
        if self.prior:
            self.prior.validate_shape((state_count,))
        for name, value in self.get_parameters().items():
            if len(value) != state_count:
                raise ModelError(t"{name:parameter} has shape {value.shape}, but the model has {state_count} states.")
        return super().with_state_count(state_count)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        zeros = {"offsets": np.zeros(state_count), "coefficients": np.zeros((state_count, len(self.inputs)))}
        logistic = Logistic(self.inputs, prior=self.prior or "auto").with_state_count(state_count)
        initialized = logistic.initialize_from_data(dataset, state_count)
        return self.replace_unchecked(**(zeros | self.get_parameters()), _initialized=initialized)

    @override
    def distinguishes_states(self) -> bool:
        return super().distinguishes_states() or any(value.any() for value in self.get_parameters().values())

    @override
    def reorder(self, order: Ints) -> Self:
        prior = self.prior and self.prior.reorder(order, 1)
        return self.replace_unchecked(
            **{name: value[order] - value[order[0]] for name, value in self.get_parameters().items()},
            fixed=self.fixed and {name: mask[order] for name, mask in self.fixed.items()},
            prior=prior,
            _initialized=self._initialized and self._initialized.replace_unchecked(prior=prior or "auto"),
        )

    @override
    def update_parameters(self, statistics: object) -> Self:
        assert isinstance(statistics, tuple)
        return self._copy_first_row(self._get_transitions().update_parameters(statistics[1]))

    @override
    def compute_gradient(self, other: Self, statistics: _Statistics) -> Floats:
        return self._get_transitions().compute_gradient(other._get_transitions(), statistics[1])

    @override
    def compute_log_prior(self) -> float:
        return self._get_transitions().compute_log_prior()

    @override
    def to_unconstrained(self, other: Self) -> Floats:
        return self._get_transitions().to_unconstrained(other._get_transitions())

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        return self._copy_first_row(self._get_transitions().from_unconstrained(reader))

    @override
    def _get_transitions(self) -> Logistic:
        """Return the model whose transitions out of state 0 are this distribution. Its other rows are fixed at 0."""
        values: dict[str, Floats] = {}
        masks: dict[str, Bools] = {}
        for name, value in self.get_parameters().items():
            values[name], masks[name] = np.zeros((len(value), *value.shape)), np.ones((len(value), *value.shape), bool)
            values[name][0], masks[name][0] = value, self.get_fixed_mask(name)
        return (self._initialized or Logistic(self.inputs)).replace_unchecked(**values, fixed=masks)

    @override
    def _score_first_rows(self, first_rows: PackedBatch) -> Floats:
        return self._get_transitions().compute_log_matrices(first_rows)[0, :, : first_rows.n_rows]

    @override
    def _create_pair_probs(self, first_rows: PackedBatch, weights: Floats) -> Floats:
        return np.pad(weights[None], ((0, len(weights) - 1), (0, 0), (0, 0)))

    def _copy_first_row(self, logistic: Logistic) -> Self:
        return self.replace_unchecked(offsets=logistic.offsets[0], coefficients=logistic.coefficients[0])


def _select_first_rows(batch: PackedBatch) -> tuple[Ints, PackedBatch | None]:
    """Return the packed indices of the rows that start a sequence, and a batch of only those rows."""
    rows = batch.dataset.sequence_offsets[:-1]
    rows = rows[rows >= batch.max_lag]
    first_rows = PackedBatch(batch.dataset.take_rows(rows)) if len(rows) else None
    return batch.get_packed_index(rows - batch.max_lag), first_rows


def _parse_log_odds(name: str, value: ArrayLike | None, state_shape: tuple[int, ...]) -> Floats | None:
    """Validate values with `state_shape` per state, and subtract those of state 0."""
    if value is None:
        return None
    given = to_finite_array(name, value)
    array = given[:, None] if given.ndim == 1 and state_shape == (1,) else given
    if not array.ndim or array.shape[1:] != state_shape:
        expected = ", ".join(["states", *map(str, state_shape)])
        raise ModelError(t"{name:parameter} has shape {given.shape}, but it must be ({expected}).")
    return np.asarray(array - array[0])
