"""The switching linear model: a hidden Markov chain selects each row's linear Gaussian model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.switching.mixtures import Mixtures
from latentia.core.arrays import DataSource, Floats, Seed
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.core.validation import create_generator, to_finite_array, validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Roles, format_names
from latentia.inference.protocols import InferenceMethod
from latentia.inference.switching.filter_pass import SwitchingPass
from latentia.inference.switching.method import Kim, SwitchingMethod
from latentia.inference.switching.results import SwitchingSample
from latentia.jit.functions.signatures import Function
from latentia.models.continuous.base import ContinuousModel
from latentia.models.continuous.datasets import create_simulation_dataset
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.matrices import MatrixLike
from latentia.transitions.base import Transitions
from latentia.transitions.edges import EdgeTransitions
from latentia.transitions.initial import Initial, Stationary
from latentia.transitions.markov import Markov
from latentia.transitions.stationary import compute_stationary_distribution

MAX_REGIMES = 64
_KIM = Kim()


class SwitchingLinear(ContinuousModel):
    """A continuous state whose linear Gaussian model switches between regimes, which follow a Markov chain.

    Row t's regime governs the transition into row t and its observation. The exact posterior is a mixture that grows
    exponentially, so `lt.Kim` and `lt.IMM` keep one Gaussian per regime.

    Parameters
    ----------
    regimes : sequence of LinearGaussian
        Models with the same states and observed columns. Each gives the state at row 0 if that row is in its regime.
    transitions : array_like or transition model, optional
        As for `lt.HMM`. `lt.fit` estimates it if it is omitted.
    initial : array_like, Initial or "stationary", optional
        Distribution of the regime at row 0.
    initial_mean, initial_cov : array_like, optional
        Distribution of the state at row 0 in every regime. It is required if a regime's own is diffuse.
    tied : str or sequence of str, optional
        Matrices or `params` that have one value in all regimes, which `lt.fit` estimates once.
    method : IMM or Kim, optional
        Default for every operation and for `lt.fit`. Defaults to `lt.Kim()`.
    regime_names : sequence of str, optional
        Names of the regimes in tables and plots.
    roles : Roles, optional
        Column roles, which `lt.fit` records.

    Examples
    --------
    A level that is nearly constant, but sometimes jumps:

    >>> steady, jump = (lt.LinearGaussian(1, 1, variance, 1, 0, 1) for variance in (0.01, 25))
    >>> model = lt.SwitchingLinear([steady, jump], [[0.9, 0.1], [0.9, 0.1]], "stationary")
    >>> model.smooth([0.0, 0.0, 9.0, 9.0]).probs.argmax(axis=1)
    array([0, 0, 1, 0])
    """

    saved_type = "SwitchingLinear"

    def __init__(
        self,
        regimes: Sequence[LinearGaussian],
        transitions: Transitions | ArrayLike | None = None,
        initial: Initial | ArrayLike | None = None,
        *,
        initial_mean: ArrayLike | None = None,
        initial_cov: ArrayLike | None = None,
        tied: str | Sequence[str] | None = None,
        method: SwitchingMethod | None = None,
        regime_names: Sequence[str] | None = None,
        roles: Roles | None = None,
    ) -> None:
        self.regimes = _validate_regimes(regimes)
        first, regime_count = self.regimes[0], len(self.regimes)
        super().__init__(None, None, first.names, roles or next((r.roles for r in regimes if r.roles != Roles()), None))
        self.n_states, self.method, self.tied = first.n_states, method, _parse_tied(tied, self.regimes)
        self.observed_column_count = max(regime.observed_column_count or 0 for regime in regimes) or None
        self.regime_names = _parse_regime_names(regime_names, regime_count)
        self.transitions: Transitions = _parse_transitions(transitions).with_state_count(regime_count)
        self.initial: Initial = _parse_initial(initial, self.transitions).with_state_count(regime_count)
        self.initial_mean: Floats | None = (
            None if initial_mean is None else to_finite_array("initial_mean", initial_mean)
        )
        self.initial_cov: Floats | None = None if initial_cov is None else to_finite_array("initial_cov", initial_cov)
        self.resolve_method(None)
        _ = self._shared_start  # Validates it.

    @override
    def get_arguments(self) -> dict[str, object]:
        return super().get_arguments() | ({"initial": "stationary"} if isinstance(self.initial, Stationary) else {})

    @override
    def resolve_method(self, method: object, /) -> InferenceMethod[Self]:
        if not isinstance(method := (self.method or _KIM) if method is None else method, SwitchingMethod):
            raise ModelError(t"A switching model's {'method':parameter} must be lt.Kim() or lt.IMM(); got {method!r}.")
        return method

    @override
    def sample(self, rows: DataSource, *, seed: Seed = None) -> SwitchingSample:
        """Simulate regimes, states and observations.

        Parameters
        ----------
        rows : int, list of int or table
            The length of one sequence, the lengths of several, or a table of the rows' times and inputs.
        seed : int or numpy.random.Generator, optional
            Source of randomness.

        Returns
        -------
        SwitchingSample
            `regimes`, `states` and `observations`.
        """
        self._reject_feedback(self.roles.columns or ())
        reads_inputs = "u" in self.row_arguments or any(regime.control is not None for regime in self.regimes)
        reads_inputs |= bool(self.requirements.inputs)
        dataset = create_simulation_dataset(rows, self.requirements, "dt" in self.row_arguments, reads_inputs)
        paths = SwitchingPass(self, dataset, False).simulate_paths(1, create_generator(seed))
        regimes, states, observations = (dataset.to_input_order(array[0]) for array in paths)
        return SwitchingSample(self, dataset, states, observations, regimes)

    @override
    def prepare_future(self, past: SequenceDataset | None, steps: int | None, future: DataSource) -> SequenceDataset:
        self._reject_feedback(past.columns if past else ())
        return super().prepare_future(past, steps, future)

    def _reject_feedback(self, columns: Sequence[object]) -> None:
        if self.transitions.reads_observations or set(self.transitions.input_names) & set(columns):
            raise ModelError(
                t"These {'transitions':parameter} read earlier observations, so a switching model cannot forecast or "
                t"simulate with them. Use model.predictive for one row ahead."
            )

    def with_observation_cov(self, observation_cov: MatrixLike) -> SwitchingLinear:
        """Copy the model with the same new observation noise in every regime.

        Parameters
        ----------
        observation_cov : array_like or callable
            As for `LinearGaussian.with_observation_cov`.

        Returns
        -------
        SwitchingLinear
        """
        regimes = [regime.with_observation_cov(observation_cov) for regime in self.regimes]
        tied = [key for key in self.tied or () if key in regimes[0].get_learnable_parameters()]
        return SwitchingLinear(**self.get_arguments() | {"regimes": regimes, "tied": tied})  # type: ignore[arg-type]

    def with_chain(self, transitions: Transitions, initial: Initial) -> Self:
        """Replace the Markov chain, without validation.

        Parameters
        ----------
        transitions : Transitions
        initial : Initial
            A stationary one is recomputed.

        Returns
        -------
        Self
        """
        return self.replace_unchecked(transitions=transitions, initial=_parse_initial(initial, transitions))

    @override
    def get_functions(self) -> dict[str, Function]:
        return {
            f"regimes.{k}.{name}": function
            for k, regime in enumerate(self.regimes)
            for name, function in regime.get_functions().items()
        }

    @override
    def get_parameters(self) -> dict[str, Floats]:
        values = {f"initial.{name}": value for name, value in self.initial.get_parameters().items()}
        values |= {f"transitions.{name}": value for name, value in self.transitions.get_parameters().items()}
        for k, regime in enumerate(self.regimes):
            keys = regime.get_parameter_keys()
            for name, value in regime.get_parameters().items():
                values[name if keys[name] in (self.tied or ()) else f"regimes.{k}.{name}"] = value
        return values

    @override
    def list_unset_parameters(self) -> list[str]:
        names = [f"initial.{name}" for name in self.initial.list_unset_parameters()]
        names += [f"transitions.{name}" for name in self.transitions.list_unset_parameters()]
        if self._shared_start is None and any(regime.is_fully_diffuse for regime in self.regimes):
            names += ["initial_mean", "initial_cov"]
        return names + [
            f"regimes.{k}.{name}" for k, regime in enumerate(self.regimes) for name in regime.list_unset_parameters()
        ]

    @cached_property
    @override
    def requirements(self) -> DataRequirements:
        parts, transitions = [regime.requirements for regime in self.regimes], self.transitions
        is_discrete_time = all(part.fills_skipped_steps for part in parts)
        return replace(
            parts[0],
            roles=self.roles,
            inputs=tuple(dict.fromkeys([*(name for part in parts for name in part.inputs), *transitions.input_names])),
            requires_time=transitions.requires_time,
            allows_row_numbers=transitions.allows_row_numbers,
            fills_skipped_steps=is_discrete_time,
            infer_step=all(part.infer_step for part in parts),
            fill_inputs=all(part.fill_inputs for part in parts) and not transitions.input_names,
        )

    @property
    def has_time_axis(self) -> bool:
        """Whether some matrix is an array with a time axis."""
        return any(regime.has_time_axis for regime in self.regimes)

    def get_dimensions(self, dataset: SequenceDataset) -> tuple[int, int]:
        """Check that the model can run on a dataset, and return its dimensions.

        Parameters
        ----------
        dataset : SequenceDataset

        Returns
        -------
        state_count, column_count : int
        """
        self._require_values()
        return max(regime.get_dimensions(dataset) for regime in self.regimes)

    def get_initial_mixture(self) -> Mixtures:
        """Return the distribution of the regime and the state at row 0.

        Returns
        -------
        Mixtures
            With a first axis of length 1.
        """
        self._require_values()
        starts = [(self._shared_start or regime).get_initial_state() for regime in self.regimes]
        means, roots, diffuse_masks = (np.array([arrays]) for arrays in zip(*starts, strict=True))
        if diffuse_masks.any():
            raise _create_diffuse_error()
        with np.errstate(divide="ignore"):
            return Mixtures(np.log(self.initial.probs)[None], means, roots)

    @cached_property
    def _shared_start(self) -> LinearGaussian | None:
        """A model that validates and factorizes `initial_mean` and `initial_cov`, if they are given."""
        if self.initial_mean is None and self.initial_cov is None:
            return None
        identity = np.eye(self.n_states)
        return LinearGaussian(identity, identity, initial_mean=self.initial_mean, initial_cov=self.initial_cov)

    def _require_values(self) -> None:
        if self._unset_names:
            option = Option("model", code="lt.fit(model, data)")
            raise ModelError(t"This model has no values for {', '.join(self._unset_names)}. Set them, or use {option}.")

    @cached_property
    def _unset_names(self) -> list[str]:
        return self.list_unset_parameters()


def _create_diffuse_error() -> ModelError:
    return ModelError(
        t"A switching model cannot start diffuse, because states with infinite variance cannot be mixed. Pass "
        t"initial_mean and {'initial_cov':parameter} to lt.SwitchingLinear or to each regime, or let lt.fit set them."
    )


def _validate_regimes(regimes: object) -> tuple[LinearGaussian, ...]:
    if not isinstance(regimes, list | tuple) or not all(isinstance(regime, LinearGaussian) for regime in regimes):
        types = [type(item).__name__ for item in (regimes if isinstance(regimes, list | tuple) else [regimes])]
        raise ModelError(t"{'regimes':parameter} must be a list of lt.LinearGaussian; got {', '.join(types)}.")
    validate_integer("The number of regimes", len(regimes), 1, MAX_REGIMES)
    for label, sizes in (
        ("states", [regime.n_states for regime in regimes]),
        ("observed columns", [size for regime in regimes if (size := regime.observed_column_count)]),
    ):
        if len(set(sizes)) > 1:
            raise ModelError(t"All {'regimes':parameter} must have the same number of {label}; got {sizes}.")
    return tuple(regimes)


def _parse_transitions(transitions: Transitions | ArrayLike | None) -> Transitions:
    model = transitions if isinstance(transitions, Transitions) else Markov(transitions)
    if isinstance(model, EdgeTransitions):
        raise ModelError(
            t"The {'transitions':parameter} of a switching model cannot be semi-Markov or sparse, because its filters "
            t"keep one Gaussian per regime and mix all pairs. Pass a dense matrix, lt.Logistic or lt.Seasonal."
        )
    return model


def _parse_initial(initial: Initial | ArrayLike | None, transitions: Transitions) -> Initial:
    if not isinstance(initial, str | Stationary):
        parsed = initial if isinstance(initial, Initial) else Initial(initial)
        if parsed.is_row_dependent:
            raise ModelError(t"The {'initial':parameter} regime of a switching model cannot depend on inputs.")
        return parsed
    if isinstance(initial, str) and initial != "stationary":
        raise ModelError(
            t'{"initial":parameter} must be probabilities, lt.Initial(...) or "stationary"; got "{initial}".'
        )
    if not isinstance(transitions, Markov):
        raise ModelError(t"{Option('initial', 'stationary')} needs a constant matrix, but these transitions vary.")
    if transitions.matrix is None:
        return Stationary()
    return Stationary().replace_unchecked(probs=compute_stationary_distribution(transitions.matrix))


def _parse_regime_names(names: Sequence[str] | None, regime_count: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    items = tuple(names) if isinstance(names, list | tuple) else ()
    if not all(isinstance(item, str) for item in items) or not len(set(items)) == len(items) == regime_count:
        raise ModelError(t"{'regime_names':parameter} must be {regime_count} distinct strings; got {names!r}.")
    return items


def _parse_tied(tied: str | Sequence[str] | None, regimes: Sequence[LinearGaussian]) -> tuple[str, ...] | None:
    if not isinstance(tied, str | list | tuple | None):
        raise ModelError(t"{'tied':parameter} must name matrices or params; got {tied!r}.")
    keys = tuple(str(name).removeprefix("params.") for name in ([tied] if isinstance(tied, str) else tied or ()))
    values = [regime.get_learnable_parameters() for regime in regimes]
    shared_keys = [key for key in values[0] if all(key in each for each in values)]
    for key in keys:
        if key not in shared_keys:
            raise ModelError(
                t'{"tied":parameter} names "{key}", but the parameters of all regimes are {format_names(shared_keys)}.'
            )
        if not all(np.array_equal(cast("float", each[key]), cast("float", values[0][key])) for each in values):
            raise ModelError(t'{"tied":parameter} names "{key}", so it must have the same value in every regime.')
    return keys or None
