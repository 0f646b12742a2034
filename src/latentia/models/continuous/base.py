"""The operations of every model with a continuous state."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NoReturn, Self, cast, override

import numpy as np

from latentia.core.arrays import DataSource, Floats, Seed
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Roles, validate_roles
from latentia.inference.continuous_results import Filtered, Smoothed
from latentia.inference.innovations import GatingMethod, Innovations, validate_gate
from latentia.inference.protocols import InferenceMethod, Stream
from latentia.inference.results import Prediction, Residuals
from latentia.io.data import resolve_dataset
from latentia.io.future import validate_path_count
from latentia.io.snapshots import require_unchanged, snapshot_for_display, snapshot_for_prediction
from latentia.jit.functions.signatures import Function, list_accepted_arguments
from latentia.models.continuous.datasets import TIME_OPTION, create_forecast_dataset, create_simulation_dataset
from latentia.models.continuous.parameterized import ParameterizedModel
from latentia.models.continuous.params import (
    ConstraintsLike,
    ParamsLike,
)


class ContinuousModel(ParameterizedModel):
    """A model whose operations delegate to an `InferenceMethod`, which each of them accepts as `method`.

    A subclass implements `resolve_method`, `get_functions` and `sample`.

    Parameters
    ----------
    params : mapping, array_like or None
        Values that the model's functions read.
    constraints : mapping, str, pair or None
        Bounds on `params`.
    names : sequence of str or None
        Names of the states.
    roles : Roles or None
        Column roles, which `lt.fit` records.

    Attributes
    ----------
    state_groups : dict of str to list of int, or None
        For each named component of the signal, the states that sum to it. None means one component per state.
    """

    state_groups: dict[str, list[int]] | None = None

    def __init__(
        self, params: ParamsLike, constraints: ConstraintsLike, names: Sequence[str] | None, roles: Roles | None
    ) -> None:
        self.names = _parse_state_names(names)
        super().__init__(params, constraints)
        self.roles = validate_roles(roles)

    @override
    def get_arguments(self) -> dict[str, Any]:
        return super().get_arguments() | {"roles": None if self.roles == Roles() else self.roles}

    @override
    def log_likelihood(self, data: DataSource, *, method: InferenceMethod[Self] | None = None) -> float:
        return self.resolve_method(method).log_likelihood(self, self.prepare_data(data))

    @override
    def score_sequences(self, data: DataSource, *, method: InferenceMethod[Self] | None = None) -> Floats:
        resolved, dataset = self.resolve_method(method), self.prepare_data(data)
        ranges = pairwise(dataset.sequence_offsets.tolist())
        return np.array([resolved.log_likelihood(self, dataset.get_window(start, stop)) for start, stop in ranges])

    def decode(self, *_arguments: object, **_options: object) -> NoReturn:
        """Raise `ModelError`, because only discrete states have a Viterbi path. Use `smooth`."""
        raise ModelError(
            t"Only an HMM can decode, and the states of {type(self).__name__} are continuous. Use "
            t"{Option('model', code='model.smooth(data)')}, which also gives the probabilities of any regimes."
        )

    decode_n_best = decode

    @override
    def filter(
        self, data: DataSource, *, method: InferenceMethod[Self] | None = None, gate: float | None = None
    ) -> Filtered[Self]:
        """Estimate each row's state given the rows up to it.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        method : InferenceMethod, optional
            `lt.EKF()`, `lt.UKF()` or `lt.Particles(n)`. Defaults to the model's method.
        gate : float, optional
            Probability, such as 0.999, that a row which follows the model is accepted. A row whose NIS exceeds that
            chi-square quantile counts as missing.

        Returns
        -------
        Filtered
            `means`, `covariances` and `log_likelihood`.

        Examples
        --------
        >>> lt.LinearGaussian(1, 1, 1, 1).filter([0.0, 3.0]).means.ravel().round(3)
        array([0., 2.])
        """
        resolved, dataset = self.resolve_method(method), snapshot_for_display(self.prepare_data(data))
        if gate is None:
            result = resolved.filter(self, dataset)
            result.attach_diagnostics(partial(self._compute_innovations, resolved, dataset))
            return result
        innovations = _require_gating(resolved).compute_innovations(self, dataset, validate_gate(gate))
        result = replace(resolved.filter(self, innovations.mask_rejected_rows(dataset)), data=dataset)
        result.attach_diagnostics(partial(innovations.to_input_order, dataset))
        return result

    def _compute_innovations(self, method: InferenceMethod[Self], dataset: SequenceDataset) -> Innovations:
        method_with_gate = _require_gating(method)
        return method_with_gate.compute_innovations(self, require_unchanged(dataset), None).to_input_order(dataset)

    @override
    def smooth(
        self, data: DataSource, *, method: InferenceMethod[Self] | None = None, gate: float | None = None
    ) -> Smoothed[Self]:
        """Estimate each row's state given all rows of its sequence.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        method : InferenceMethod, optional
            As for `filter`.
        gate : float, optional
            As for `filter`.

        Returns
        -------
        Smoothed
            `means`, `covariances` and `log_likelihood`.

        Examples
        --------
        >>> lt.LinearGaussian(1, 1, 1, 1).smooth([0.0, 3.0]).means.ravel().round(3)
        array([1., 2.])
        """
        resolved, dataset = self.resolve_method(method), snapshot_for_display(self.prepare_data(data))
        if gate is None:
            return resolved.smooth(self, dataset)
        innovations = _require_gating(resolved).compute_innovations(self, dataset, validate_gate(gate))
        return replace(resolved.smooth(self, innovations.mask_rejected_rows(dataset)), data=dataset)

    @override
    def predictive(self, data: DataSource, *, method: InferenceMethod[Self] | None = None) -> Prediction[Self]:
        return self.resolve_method(method).predictive(self, snapshot_for_prediction(self.prepare_data(data)))

    @override
    def forecast(
        self,
        data: DataSource,
        steps: int | None = None,
        *,
        future: DataSource = None,
        method: InferenceMethod[Self] | None = None,
    ) -> Prediction[Self]:
        past = snapshot_for_display(self.prepare_data(data))
        return self.resolve_method(method).forecast(self, past, steps=steps, future=future)

    @override
    def sample_states(
        self, data: DataSource, n: int = 1, *, seed: Seed = None, method: InferenceMethod[Self] | None = None
    ) -> Floats:
        dataset = self.prepare_data(data)
        return self.resolve_method(method).sample_states(self, dataset, n=validate_path_count(n, dataset), seed=seed)

    @override
    def residuals(self, data: DataSource, *, method: InferenceMethod[Self] | None = None) -> Residuals:
        return self.resolve_method(method).residuals(self, snapshot_for_display(self.prepare_data(data)))

    @override
    def stream(
        self, *, method: InferenceMethod[Self] | None = None, gate: float | None = None, lag: int | None = None
    ) -> Stream[Filtered[Self]]:
        """Create a filter that processes rows incrementally, in constant memory.

        Parameters
        ----------
        method : InferenceMethod, optional
            As for `filter`.
        gate : float, optional
            As for `filter`.
        lag : int, optional
            Number of rows between the latest one and the state that `smoothed` estimates.

        Returns
        -------
        Stream
            An object with `update`, `forecast` and `save`.

        Examples
        --------
        >>> stream = lt.LinearGaussian(1, 1, 1, 1).stream()
        >>> [stream.update(value).means.round(3).item() for value in (0.0, 3.0)]
        [0.0, 2.0]
        """
        if gate is None and lag is None:
            return self.resolve_method(method).stream(self)
        return cast("Stream[Filtered[Self]]", _require_gating(self.resolve_method(method)).stream(self, gate, lag))

    @abstractmethod
    def resolve_method(self, method: object, /) -> InferenceMethod[Self]:
        """Select the inference method, or raise ModelError if it does not apply to this model.

        Parameters
        ----------
        method : InferenceMethod or None
            The user's choice, or None for the model's default.

        Returns
        -------
        InferenceMethod
            The method to run.
        """

    def _validate_method(self, method: object) -> InferenceMethod[Self]:
        if isinstance(method, type) or not isinstance(method, InferenceMethod):
            raise ModelError(
                t"{'method':parameter} must be one such as lt.EKF(), lt.UKF() or lt.Particles(1000); got {method!r}."
            )
        if getattr(method, "requires_regimes", False):  # A user's method need not declare it.
            raise ModelError(t"{'method':parameter} {method!r} needs the regimes of an lt.SwitchingLinear.")
        return method

    @abstractmethod
    def get_functions(self) -> dict[str, Function]:
        """Return the constructor arguments that are functions.

        Returns
        -------
        dict of str to callable
            Functions by argument name.
        """

    def validate_names(self, state_count: int) -> None:
        """Raise ModelError unless `names` is None or has one entry per state.

        Parameters
        ----------
        state_count : int
            Dimension of the state.
        """
        if self.names is not None and len(self.names) != state_count:
            raise ModelError(
                t"{'names':parameter} must be {state_count} distinct strings, one per state; got {list(self.names)}."
            )

    @cached_property
    def row_arguments(self) -> frozenset[str]:
        """Which of "t", "dt" and "u" the model's functions take."""
        functions = self.get_functions().values()
        return frozenset(name for each in functions for name in list_accepted_arguments(each, ("t", "dt", "u")))

    @property
    def _has_control(self) -> bool:
        return False

    @property
    def _has_transition_time_axis(self) -> bool:
        return False

    @cached_property
    @override
    def requirements(self) -> DataRequirements:
        # A model that does not read dt can cross a gap in time only by taking each step in it.
        is_discrete_time = "dt" not in self.row_arguments
        inputs_drive_state = self._has_control or any(
            list_accepted_arguments(function, ("u",))
            for name, function in self.get_functions().items()
            if "observation" not in name
        )
        return DataRequirements(
            self.roles,
            fills_skipped_steps=is_discrete_time,
            # A transition matrix with a time axis already describes each row's own interval.
            infer_step=is_discrete_time and not self._has_transition_time_axis,
            fill_inputs=not inputs_drive_state,
            reads_dt=not is_discrete_time,
        )

    @override
    def prepare_data(self, data: DataSource) -> SequenceDataset:
        dataset = resolve_dataset(data, self.requirements)
        if self.uses_index_times(dataset):
            dataset = resolve_dataset(data, replace(self.requirements, requires_time=True))
        self.validate_data(dataset)
        return dataset

    def uses_index_times(self, dataset: SequenceDataset) -> bool:
        """Test whether the rows' times must be read from the dates in their index.

        Parameters
        ----------
        dataset : SequenceDataset
            Rows read with the model's `requirements`.

        Returns
        -------
        bool
            True if the model reads `dt` and the index holds the only times.
        """
        return "dt" in self.row_arguments and dataset.times is None and dataset.has_date_index

    def validate_data(self, dataset: SequenceDataset) -> None:
        """Raise DataError if the rows are not numeric, or lack the times that the model was fitted with.

        Parameters
        ----------
        dataset : SequenceDataset
            Rows to check.
        """
        dataset.require_numbers()
        requires_times = "dt" in self.row_arguments and self.roles.time is not None and self.roles.step is None
        if requires_times and dataset.times is None:
            raise DataError(
                t"The model was fitted with the times in {self.roles.time:column}, but this data has none. "
                t"Include that column, or pass {TIME_OPTION}."
            )

    def prepare_future(self, past: SequenceDataset | None, steps: int | None, future: DataSource) -> SequenceDataset:
        """Create the rows of a forecast.

        Parameters
        ----------
        past : SequenceDataset or None
            Observed rows.
        steps : int or None
            Number of rows after each sequence.
        future : data or None
            Times and inputs of the rows.

        Returns
        -------
        SequenceDataset
            Rows whose observations are all missing.
        """
        return create_forecast_dataset(past, steps, future, self.requirements, "dt" in self.row_arguments)

    def _prepare_simulation(self, rows: DataSource) -> SequenceDataset:
        reads_inputs = "u" in self.row_arguments or self._has_control
        return create_simulation_dataset(rows, self.requirements, "dt" in self.row_arguments, reads_inputs)


def _require_gating[M](method: InferenceMethod[M]) -> GatingMethod[M]:
    if not isinstance(method, GatingMethod):
        raise ModelError(
            t"A gate, a lag and innovations need a Kalman, extended, unscented or switching filter; got "
            t"{'method':parameter} {type(method).__name__}. Use model.residuals(data) to find outliers."
        )
    return method


def _parse_state_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    items = tuple(names) if np.iterable(names) and not isinstance(names, str) else (names,)
    if not all(isinstance(item, str) for item in items) or len(set(items)) < len(items):
        raise ModelError(t"{'names':parameter} must be distinct strings, one per state; got {names!r}.")
    return tuple(map(str, items))
