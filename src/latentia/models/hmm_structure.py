"""The components of a hidden Markov model, and what follows from them without inference."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import DataSource, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.core.validation import to_finite_array, validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Name, Roles, validate_roles
from latentia.emissions.base import Emission
from latentia.inference.hmm.parameters import HMMParameters
from latentia.io.data import resolve_dataset
from latentia.models.base import Model
from latentia.parameters.group import ParameterGroup
from latentia.transitions.base import MIN_LINEAR_PROBABILITY, Transitions
from latentia.transitions.edges import EdgeTransitions
from latentia.transitions.initial import Initial, Stationary
from latentia.transitions.markov import Markov
from latentia.transitions.stationary import compute_stationary_distribution, compute_stationary_from_logs
lazy from latentia.emissions.log_likelihoods import LogLikelihoods
lazy from latentia.inference.hmm.expanded import expand_parameters
lazy from latentia.transitions.row_initial import RowInitial, RowStationary

MAX_STATES, MAX_SPARSE_STATES = 1024, 100_000
_FIT_OPTION = Option("model", code="lt.fit(model, data)")


class HMMStructure(Model):
    """The base class of `HMM`, which adds the operations on data.

    Parameters
    ----------
    states, emission, transitions, initial, final, roles
        As in `HMM`.
    """

    def __init__(
        self,
        states: int | Sequence[str],
        emission: Emission,
        transitions: Transitions | ArrayLike | None = None,
        initial: Initial | ArrayLike | None = None,
        *,
        final: ArrayLike | None = None,
        roles: Roles | None = None,
    ) -> None:
        if not isinstance(transitions, Transitions):
            transitions = Markov(transitions)
        is_sparse = isinstance(transitions, Markov) and isinstance(transitions, EdgeTransitions)
        self.states = _validate_states(states, MAX_SPARSE_STATES if is_sparse else MAX_STATES)
        self.n_states = state_count = self.states if isinstance(self.states, int) else len(self.states)
        if not isinstance(emission, Emission):
            raise ModelError(
                t"The {'emission':parameter} must be one such as lt.Gaussian() or lt.Poisson(); got {emission!r}."
            )
        self.emission: Emission = emission.with_state_count(state_count)
        if isinstance(transitions, EdgeTransitions):
            transitions = transitions.with_start(isinstance(initial, str | Stationary))
        self.transitions: Transitions = transitions.with_state_count(state_count)
        if isinstance(initial, str) and initial != "stationary":
            raise ModelError(
                t'{"initial":parameter} must be probabilities, lt.Initial(...) or "stationary"; got "{initial}".'
            )
        if isinstance(initial, str | Stationary):
            initial = _create_stationary(self.transitions, state_count)
        elif not isinstance(initial, Initial):
            initial = Initial(initial)
        self.initial: Initial = initial.with_state_count(state_count)
        self.final = None if final is None else _validate_final(final, state_count)
        if self.is_sequential and self.emission.state_lag:
            raise ModelError(
                t"{Option('form', 'mean')} runs a dense chain of state histories, so it supports neither "
                t"semi-Markov nor sparse transitions, nor final=. Use the default form."
            )
        self.roles = validate_roles(roles)

    @property
    def names(self) -> tuple[Name, ...]:
        """The state names, which default to the state indices."""
        return tuple(range(self.states)) if isinstance(self.states, int) else self.states

    @property
    def is_sequential(self) -> bool:
        """Whether the model needs the `SequentialEngine`."""
        return self.final is not None or isinstance(self.transitions, EdgeTransitions)

    def stationary_distribution(self, table: DataSource = None) -> Floats:
        """Compute the long-run fraction of rows in each state.

        Parameters
        ----------
        table : table, optional
            Inputs or times, required if the transitions vary. Each row's matrix is then treated as constant.

        Returns
        -------
        ndarray of shape (K,) or (rows, K)
            The stationary probabilities.

        Examples
        --------
        >>> lt.HMM(2, lt.Gaussian(), [[0.9, 0.1], [0.3, 0.7]]).stationary_distribution()
        array([0.75, 0.25])
        """
        if isinstance(transitions := self._get_fitted_transitions(), EdgeTransitions):
            return transitions.compute_stationary_probs()
        matrices = self._evaluate_matrices(table)
        if self.transitions.is_time_varying and matrices.min() < MIN_LINEAR_PROBABILITY:
            return compute_stationary_from_logs(self.transitions.evaluate_table(table, in_logs=True))
        stacked = matrices.reshape(-1, self.n_states, self.n_states)
        return np.reshape([compute_stationary_distribution(matrix) for matrix in stacked], matrices.shape[:-1])

    def dwell_times(self, table: DataSource = None) -> Floats:
        """Compute the expected number of consecutive rows in each state.

        Parameters
        ----------
        table : table, optional
            As in `stationary_distribution`.

        Returns
        -------
        ndarray of shape (K,) or (rows, K)
            Expected durations, which are infinite for absorbing states.

        Examples
        --------
        >>> lt.HMM(2, lt.Gaussian(), [[0.9, 0.1], [0.2, 0.8]]).dwell_times()
        array([10.,  5.])
        """
        if isinstance(transitions := self._get_fitted_transitions(), EdgeTransitions):
            return transitions.compute_dwell_times()
        with np.errstate(divide="ignore", over="ignore"):
            return 1 / (self._evaluate_matrices(table) * (1 - np.eye(self.n_states))).sum(axis=-1)

    def reorder(self, order: Sequence[int] | Ints) -> Self:
        """Permute the states.

        Parameters
        ----------
        order : sequence of int
            State `order[k]` becomes state k.

        Returns
        -------
        HMM
            An equivalent model of the same type.

        Examples
        --------
        >>> lt.HMM(["low", "high"], lt.Gaussian([0, 5], [1, 1])).reorder([1, 0]).names
        ('high', 'low')
        """
        indices = np.array(order)
        if indices.dtype.kind not in "iu" or indices.ndim != 1 or sorted(indices) != list(range(self.n_states)):
            raise ModelError(
                t"{'order':parameter} must list each of the states 0 to {self.n_states - 1} once; got {order!r}."
            )
        states = self.states if isinstance(self.states, int) else tuple(self.states[k] for k in indices)
        groups = {name: group.reorder(indices) for name, group in self.get_parameter_groups().items()}
        final = None if self.final is None else self.final[indices]
        return self.with_groups(**groups).replace_unchecked(states=states, final=final)

    @override
    def get_parameters(self) -> dict[str, Floats]:
        return {
            f"{group_name}.{name}": value
            for group_name, group in self.get_parameter_groups().items()
            for name, value in group.get_parameters().items()
        }

    def get_parameter_groups(self) -> dict[str, ParameterGroup]:
        """Return the components.

        Returns
        -------
        dict of str to ParameterGroup
            The components by attribute name.
        """
        return {"initial": self.initial, "transitions": self.transitions, "emission": self.emission}

    def with_groups(self, **groups: ParameterGroup) -> Self:
        """Replace components without validation, and update an initial distribution that is tied to them.

        Parameters
        ----------
        **groups : ParameterGroup
            New components by attribute name.

        Returns
        -------
        HMM
            A copy of the same type.
        """
        if isinstance(self.initial, Stationary):
            groups["initial"] = _create_stationary(groups.get("transitions", self.transitions), self.n_states)
        return self.replace_unchecked(**groups)

    def list_unset_parameters(self) -> list[str]:
        """List the parameters that have no value.

        Returns
        -------
        list of str
            Attribute paths, such as "emission.means".
        """
        groups = self.get_parameter_groups().items()
        return [f"{group_name}.{name}" for group_name, group in groups for name in group.list_unset_parameters()]

    @override
    def get_arguments(self) -> dict[str, Any]:
        arguments = super().get_arguments() | {"roles": None if self.roles == Roles() else self.roles}
        if self.final is None:  # Omitting it preserves the digests of earlier checkpoints.
            arguments.pop("final", None)
        if "initial" in arguments and isinstance(self.initial, Stationary):
            arguments["initial"] = "stationary"
        return arguments

    @cached_property
    def hmm_parameters(self) -> HMMParameters:
        """The components as an `Engine` takes them. Raises ModelError if a parameter is unset."""
        if unset_names := self.list_unset_parameters():
            raise ModelError(
                t"This model has no values for {', '.join(unset_names)}. Set them, or estimate them with {_FIT_OPTION}."
            )
        initial = self.initial
        probs = np.full(self.n_states, 1 / self.n_states) if initial.probs is None else initial.probs
        row_initial = cast("RowInitial", initial) if initial.is_row_dependent else None
        return HMMParameters(probs, self.transitions, self.emission, row_initial=row_initial)

    @property
    def history_model(self) -> Self:
        """The equivalent model with one state per history of states that the emission reads. It is usually `self`."""
        return self._expanded_model if self.emission.state_lag else self

    @cached_property
    def _expanded_model(self) -> Self:
        parameters = expand_parameters(self.hmm_parameters)
        return self.replace_unchecked(
            states=len(parameters.initial),
            n_states=len(parameters.initial),
            initial=self.initial.replace_unchecked(probs=parameters.initial),
            transitions=parameters.transitions,
            emission=parameters.emission,
        )

    @cached_property
    def max_lag(self) -> int:
        """Number of earlier rows that the emission or the transitions read."""
        return max(self.emission.max_lag, self.transitions.max_lag)

    @cached_property
    @override
    def requirements(self) -> DataRequirements:
        emission, transitions = self.emission, self.transitions
        chain_inputs, input_levels = (*transitions.input_names, *self.initial.input_names), emission.get_input_levels()
        if shared_names := [name for name in chain_inputs if input_levels.get(name)]:
            raise ModelError(t"The input {shared_names[0]:column} is categorical, which only an emission supports.")
        return DataRequirements(
            self.roles,
            emission.column_names,
            tuple(dict.fromkeys((*chain_inputs, *emission.input_names))),
            transitions.requires_time,
            emission.reads_characters,
            fills_skipped_steps=True,
            keeps_dates=True,
            reads_log_likelihoods=isinstance(emission, LogLikelihoods),
            allows_row_numbers=transitions.allows_row_numbers,
            input_levels=frozendict({name: each for name, each in input_levels.items() if name not in chain_inputs}),
        )

    @override
    def prepare_data(self, data: DataSource, *, with_labels: bool = False) -> SequenceDataset:
        """Read data and validate it against the model.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        with_labels : bool, default False
            Whether to read the state labels too, for fitting.

        Returns
        -------
        SequenceDataset
            The concatenated sequences, which every operation accepts as `data`.
        """
        dataset = resolve_dataset(
            data, replace(self.requirements, reads_labels=True) if with_labels else self.requirements
        )
        if dataset.columns not in self._validated_columns or any(dataset.levels):
            self.emission.validate_data(dataset)
            self._validated_columns[:] = [dataset.columns]
        return dataset

    @cached_property
    def _validated_columns(self) -> list[tuple[Name, ...]]:
        """The columns that last passed the emission's validation, which takes a tenth of the time on short data."""
        return []

    def _get_fitted_transitions(self) -> Transitions:
        if unset_names := self.transitions.list_unset_parameters():
            raise ModelError(t"The transitions have no {' or '.join(unset_names)}. Set them, or use {_FIT_OPTION}.")
        return self.transitions

    def _evaluate_matrices(self, table: DataSource) -> Floats:
        """Return the constant transition matrix, or one for each row of `table`."""
        transitions = self.transitions
        if not transitions.is_time_varying:
            return transitions.get_matrix()
        if table is None and not transitions.reads_observations:
            raise ModelError(
                t"These transitions vary from row to row, so {'table':parameter} must give their inputs or times."
            )
        return transitions.evaluate_table(table)


def _validate_states(states: object, max_count: int) -> int | tuple[Name, ...]:
    if not isinstance(states, list | tuple | np.ndarray):
        return validate_integer("The number of states", states, 1, max_count)
    names = tuple(name.item() if isinstance(name, np.generic) else name for name in states)
    validate_integer("The number of states", len(names), 1, max_count)
    if not all(isinstance(name, str | int) for name in names) or len(set(names)) < len(names):
        raise ModelError(t"The names in {'states':parameter} must be distinct strings or integers; got {list(names)}.")
    return cast("tuple[Name, ...]", names)


def _validate_final(final: ArrayLike, state_count: int) -> Floats:
    weights = to_finite_array("final", final)
    if weights.shape != (state_count,) or weights.min() < 0 or not weights.any():
        raise ModelError(
            t"{'final':parameter} must be {state_count} non-negative weights, one per state and not all zero; "
            t"got {weights}."
        )
    return weights


def _create_stationary(transitions: ParameterGroup, state_count: int) -> Stationary:
    if isinstance(transitions, EdgeTransitions):
        probs = None if transitions.list_unset_parameters() else transitions.compute_stationary_probs()
        return Stationary().replace_unchecked(probs=probs)
    if not isinstance(transitions, Transitions) or transitions.reads_observations:
        raise ModelError(t"{Option('initial', 'stationary')} needs transitions that do not depend on the observations.")
    if transitions.is_time_varying:
        return RowStationary(transitions, state_count)
    if transitions.list_unset_parameters():
        return Stationary()
    return Stationary().replace_unchecked(probs=compute_stationary_distribution(transitions.get_matrix()))
