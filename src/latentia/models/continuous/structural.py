"""The structural model with Gaussian observations, and the blocks that it is assembled from."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.core.validation import to_float_array, validate_integer
from latentia.data.roles import DataRequirements, Name, Roles
from latentia.models.continuous.gaussian import MAX_STATES
from latentia.models.continuous.matrices import Matrix
from latentia.models.continuous.matrix_functions import RegressionObservation
from latentia.models.continuous.params import BoundsLike, ParamValue
from latentia.models.continuous.predefined import PredefinedModel
from latentia.models.continuous.stationary import create_specification
from latentia.parameters.constraints import Constraint
from latentia.parameters.fixed import Fixed, parse_names
lazy from latentia.parameters.lag_polynomials import STATIONARY_AR

MAX_AR_ORDER = 50
MAX_DAMPING = 0.9999  # At 1 there is no stationary distribution to start from.

type SeasonsLike = float | Iterable[float] | Mapping[float, int] | None
type CycleLike = bool | Sequence[float]


class Structural(PredefinedModel):
    """The model that `lt.structural` returns for Gaussian observations.

    Parameters
    ----------
    level, trend, seasons, regressors, params, fixed, damped, cycle, ar
        As for `lt.structural`.
    roles : Roles, optional
        Column roles, which `lt.fit` records.

    Attributes
    ----------
    variance_keys : list
        For each state, the key in `params` of its noise variance, or None if it has no noise.
    """

    saved_type = "Structural"

    def __init__(
        self,
        level: bool = True,
        trend: bool = False,
        seasons: SeasonsLike = (),
        regressors: Sequence[Name] = (),
        params: Mapping[str, ArrayLike | None] | None = None,
        fixed: Fixed = None,
        roles: Roles | None = None,
        *,
        damped: bool = False,
        cycle: CycleLike = False,
        ar: int = 0,
    ) -> None:
        self.level, self.trend, self.seasons = bool(level), bool(trend), _parse_seasons(seasons)
        self.regressors = () if regressors is None else parse_names("regressors", regressors)
        self.damped, self.cycle, self.ar = (
            bool(damped),
            _parse_cycle(cycle),
            validate_integer("ar", ar, 0, MAX_AR_ORDER),
        )
        components = self._list_components()
        regressor_names = [name if isinstance(name, str) else f"input_{name}" for name in self.regressors]
        state_names = [name for component in components for name in component.state_names] + regressor_names
        if not 0 < len(state_names) <= MAX_STATES or len(set(state_names)) < len(state_names):
            raise ModelError(
                t"A structural model needs from 1 to {MAX_STATES:,} states, and regressors whose names differ from "
                t"those of all other states; got {len(state_names):,} states with {len(set(state_names)):,} names."
            )

        dynamics, loadings = np.eye(len(state_names)), np.zeros((1, len(state_names)))
        groups, offset, stationary_mask = {}, 0, np.zeros(len(state_names), bool)
        for component in components:
            block = slice(offset, offset + len(component.state_names))
            dynamics[block, block], stationary_mask[block] = component.dynamics, component.name in ("cycle", "ar")
            groups[component.name] = [offset + index for index in component.observed_indices]
            loadings[0, groups[component.name]] = 1
            if component.name == "level" and trend:
                groups["trend"], stationary_mask[1] = [1], self.damped
            offset = block.stop
        self.state_groups = groups | {name: [offset + index] for index, name in enumerate(regressor_names)}

        sources = [source for component in components for source in component.noise_sources]
        self.variance_keys = [source and f"{source}_variance" for source in sources] + [None] * len(regressor_names)
        variance_names = ["observation_variance", *dict.fromkeys(filter(None, self.variance_keys))]
        bounds = dict.fromkeys(variance_names, "positive") | self._list_dynamics_bounds()
        observation: Matrix = RegressionObservation(loadings[0, :offset]) if regressor_names else loadings
        shapes = {"ar_coefficients": (self.ar,)}
        super().__init__(dynamics, observation, state_names, bounds, params, fixed, roles, shapes)
        self.__setstate__({"observed_column_count": 1})
        if stationary_mask.any():
            self.__setstate__({"initial_cov": create_specification(stationary_mask)})

    def _list_components(self) -> list[_Component]:
        if self.damped and not self.trend:
            raise ModelError(t"{'damped':parameter} applies to the slope of a trend. Pass {Option('trend', True)} too.")
        components = [_create_level(self.level, self.trend)] if self.level or self.trend else []
        if isinstance(self.seasons, Mapping):
            components += [_create_harmonic_season(period, count) for period, count in self.seasons.items()]
        else:
            components += map(_create_dummy_season, self.seasons)
        if self.cycle:
            components.append(_Component("cycle", np.zeros((2, 2)), ["cycle", "cycle_sin"], [0], ["cycle"] * 2))
        if self.ar:
            names = ["ar", *(f"ar_lag{lag}" for lag in range(1, self.ar))]
            components.append(_Component("ar", np.eye(self.ar, k=-1), names, [0], ["ar", *[None] * (self.ar - 1)]))
        return components

    def _list_dynamics_bounds(self) -> dict[str, BoundsLike]:
        bounds: dict[str, BoundsLike] = {"trend_damping": (0, MAX_DAMPING)} if self.damped else {}
        if self.cycle:
            bounds |= {"cycle_period": self.period_bounds, "cycle_damping": (0, MAX_DAMPING)}
        return bounds | ({"ar_coefficients": "real"} if self.ar else {})

    @property
    def period_bounds(self) -> tuple[float, float]:
        """The least and the greatest period of the cycle, in rows."""
        return (2, math.inf) if isinstance(self.cycle, bool) else self.cycle

    @property
    def has_learned_dynamics(self) -> bool:
        """Whether the model has a damped trend, a cycle or an autoregression."""
        return bool(self.damped or self.cycle or self.ar)

    @override
    def get_arguments(self) -> dict[str, Any]:
        # Checkpoints identify a model by its arguments, and those of format version 1 lack these.
        optional_names = "damped", "cycle", "ar"
        return {name: value for name, value in super().get_arguments().items() if name not in optional_names or value}

    @override
    def _create_constraint(self, key: str, value: ParamValue | None) -> Constraint:
        return STATIONARY_AR if key == "ar_coefficients" else super()._create_constraint(key, value)

    @override
    def _build_covariances(self) -> tuple[Matrix, Floats]:
        variances = [self.params[key] if key else 0.0 for key in self.variance_keys]
        return np.diag(variances), np.array([[self.params["observation_variance"]]])

    @override
    def _build_dynamics(self) -> Matrix:
        if not self.has_learned_dynamics:
            return self.dynamics
        self.write_dynamics(self.params, dynamics := np.array(self.dynamics))
        return dynamics

    def write_dynamics(self, params: Mapping[str, ParamValue], dynamics: Floats) -> None:
        """Write the entries of the dynamics that depend on `params`.

        Parameters
        ----------
        params : mapping
            A value for every parameter.
        dynamics : ndarray of shape (n, n)
            Modified in place.
        """
        groups = self.state_groups or {}
        if self.damped:
            dynamics[1, 1] = params["trend_damping"]
        if self.cycle:
            block = slice(groups["cycle"][0], groups["cycle"][0] + 2)
            damping, period = float(params["cycle_damping"]), float(params["cycle_period"])
            dynamics[block, block] = damping * _create_rotation(2 * np.pi / period)
        if self.ar:
            first = groups["ar"][0]
            dynamics[first, first : first + self.ar] = params["ar_coefficients"]

    @cached_property
    @override
    def requirements(self) -> DataRequirements:
        return DataRequirements(
            self.roles, inputs=self.regressors, fills_skipped_steps=True, infer_step=True, fill_inputs=True
        )


def _parse_cycle(cycle: CycleLike) -> bool | tuple[float, float]:
    if cycle is None or isinstance(cycle, bool | np.bool_):
        return bool(cycle)
    bounds = to_float_array("cycle", cycle)
    if bounds.shape != (2,) or not 2 <= bounds[0] < bounds[1]:
        raise ModelError(
            t"{'cycle':parameter} must be True, or the bounds (low, high) of its period with 2 ≤ low < high; got "
            t"{cycle!r}. For a known period, give cycle_period in {Option('params')} and name it in {Option('fixed')}."
        )
    return float(bounds[0]), float(bounds[1])


def _create_rotation(angle: float) -> Floats:
    cosine, sine = math.cos(angle), math.sin(angle)
    return np.array([[cosine, sine], [-sine, cosine]])


@dataclass(frozen=True)
class _Component:
    """One diagonal block of a structural model."""

    name: str
    dynamics: Floats
    state_names: list[str]
    observed_indices: Sequence[int]  # The states that sum to the component.
    noise_sources: Sequence[str | None]  # For each state, the prefix of its variance's name, or None without noise.


def _parse_seasons(seasons: SeasonsLike) -> dict[float, int] | tuple[int, ...]:
    if seasons is None:
        return ()
    periods = list(seasons) if isinstance(seasons, Iterable) else [seasons]
    for period in periods:
        if isinstance(period, bool) or not isinstance(period, (int, float, Real)) or not 2 <= period < math.inf:
            raise ModelError(t"Each period in {'seasons':parameter} must be 2 or more rows; got {period!r}.")
        if not isinstance(seasons, Mapping) and (period % 1 or period > MAX_STATES):
            option = Option("seasons", {period: 3}, code=f"seasons={{{period}: 3}}")
            raise ModelError(t"A period of {period} needs a number of harmonics. Pass {option}.")
    if not isinstance(seasons, Mapping):
        return tuple(dict.fromkeys(map(int, periods)))
    return {
        float(period): validate_integer(f"The harmonics of period {period}", count, 1, min(int(period / 2), MAX_STATES))
        for period, count in seasons.items()
    }


def _create_level(has_level_noise: bool, has_trend: bool) -> _Component:
    size = 1 + has_trend
    noise_sources = ["level" if has_level_noise else None, "trend"]
    return _Component("level", np.tri(size).T, ["level", "trend"][:size], [0], noise_sources[:size])


def _create_dummy_season(period: int) -> _Component:
    """Create a season whose effects over any `period` consecutive rows sum to noise."""
    name, size = f"season_{period:g}", period - 1
    dynamics = np.eye(size, k=-1)
    dynamics[0] = -1
    state_names = [name, *(f"{name}_lag{lag}" for lag in range(1, size))]
    return _Component(name, dynamics, state_names, [0], [name, *[None] * (size - 1)])


def _create_harmonic_season(period: float, harmonic_count: int) -> _Component:
    name, dynamics = f"season_{period:g}", np.zeros((2 * harmonic_count, 2 * harmonic_count))
    for k in range(harmonic_count):
        dynamics[2 * k : 2 * k + 2, 2 * k : 2 * k + 2] = _create_rotation(2 * np.pi * (k + 1) / period)
    state_names = [f"{name}_{wave}{k + 1}" for k in range(harmonic_count) for wave in ("cos", "sin")]
    size = 2 * harmonic_count - (2 * harmonic_count == period)  # The sine at the Nyquist frequency is always zero.
    return _Component(name, dynamics[:size, :size], state_names[:size], range(0, size, 2), [name] * size)
