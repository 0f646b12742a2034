"""The objectives of structural models, which search over starts where the likelihood has several maxima."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import cast, override

import numpy as np

from latentia.core.arrays import Bools, DataSource, Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError
from latentia.core.messages import Message
from latentia.data.dataset import SequenceDataset
from latentia.estimation.gaussian.boundaries import find_boundary_step, generate_boundary_steps
from latentia.estimation.gaussian.free_parameters import select_parameters
from latentia.estimation.gaussian.initialization import compute_mean_squared_differences
from latentia.estimation.gaussian.newton import compute_newton_step
from latentia.estimation.gaussian.objective import GaussianObjective
from latentia.estimation.objective import SearchableObjective
from latentia.estimation.structural.likelihood import ScalarCoordinates, StructuralLikelihood
from latentia.estimation.structural.starts import (
    GRID_START_COUNT,
    Values,
    generate_starting_values,
    validate_identification,
)
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.generalized import GeneralizedStructural
from latentia.models.continuous.params import ParamValue
from latentia.models.continuous.structural import Structural
from latentia.parameters.reparameterization import INACTIVE, ON_BOUNDARY, JointReparameterization
lazy from latentia.inference.laplace.sites import Mode, find_mode

_MAX_BOUNDARY_TRIAL_GAIN = 0.1  # Nats. Boundaries are tried only after a smaller gain.
_COSTLY_START_COUNT = 8  # For long data and for the Laplace approximation.
# The first parameter of each pair has no effect while the second is zero.
_FACTOR_KEYS = (
    ("cycle_period", "cycle_variance"),
    ("cycle_period", "cycle_damping"),
    ("cycle_damping", "cycle_variance"),
    ("trend_damping", "trend_variance"),
    ("ar_coefficients", "ar_variance"),
)


def _merge_values(model: Structural | GeneralizedStructural, values: Values, keeps_given: bool) -> Values:
    """Return a value for each parameter. Fixed ones, or with `keeps_given` all given ones, come from the model."""
    fixed = model.fixed or {}
    return {
        key: given if given is not None and (keeps_given or np.any(fixed.get(key, False))) else values[key]
        for key, given in model.params.items()
    }


def _get_max_length(dataset: SequenceDataset) -> int:
    return int(np.diff(dataset.sequence_offsets).max())


class StructuralObjective(GaussianObjective):
    """The log-likelihood of a structural model with Gaussian observations.

    Parameters
    ----------
    model : Structural
    data : array_like, dataframe, path or Data
    learn : sequence of str or None
        The arguments of `lt.fit`.
    """

    def __init__(self, model: Structural, data: DataSource, learn: Sequence[str] | None) -> None:
        self._given = model
        self._is_searched = model.has_learned_dynamics and bool(model.list_unset_parameters())
        self.has_single_start = not self._is_searched
        super().__init__(model, data, learn)
        self.max_auto_starts = GRID_START_COUNT if self._likelihood else _COSTLY_START_COUNT
        parameter_count = self._parameters.size if model.has_learned_dynamics else min(self._parameters.size, 1)
        validate_identification(cast(Structural, self._start), self.dataset, parameter_count)

    @cached_property
    def _likelihood(self) -> StructuralLikelihood | None:
        arguments = self._given, self.dataset
        return StructuralLikelihood(*arguments) if StructuralLikelihood.is_supported(*arguments) else None

    @cached_property
    def _coordinates(self) -> ScalarCoordinates:
        return ScalarCoordinates(self._parameters)

    @override
    def compute_log_likelihood(self, model: GaussianModel) -> float:
        value = self._likelihood.compute_value(model.params) if self._likelihood else math.nan
        return super().compute_log_likelihood(model) if math.isnan(value) else value

    @override
    def _evaluate_values(self, model: GaussianModel, values: Mapping[str, ParamValue]) -> float:
        value = self._likelihood.compute_value({**model.params, **values}) if self._likelihood else math.nan
        return super()._evaluate_values(model, values) if math.isnan(value) else value

    @override
    def _evaluate_trial(self, model: GaussianModel, step: Floats | None = None) -> float:
        value = math.nan
        if self._likelihood:
            with suppress(ValueError, ArithmeticError), np.errstate(all="ignore"):
                params = model.params if step is None else self._coordinates.move_params(model, step)
                value = self._likelihood.compute_value(params)
        return super()._evaluate_trial(model, step) if math.isnan(value) else value

    @override
    def compute_gradient(self, base: GaussianModel, vector: Floats) -> tuple[float, Floats] | None:
        if not self._likelihood:
            return super().compute_gradient(base, vector)
        params = self._coordinates.move_params(base, vector)
        if (result := self._likelihood.compute_gradient(params)) is None:
            return None
        return result[0], self._coordinates.transform_gradient(base, vector, params, result[1])

    @cached_property
    @override
    def _prefers_bfgs(self) -> bool:
        return bool(self._likelihood and self._parameters.size) or super()._prefers_bfgs

    @override
    def _classify_coordinates(self, model: GaussianModel) -> Ints:
        kinds, params = super()._classify_coordinates(model), model.params
        for key, factor_key in _FACTOR_KEYS:
            if params.get(factor_key) == 0 and key in self._parameters.slices:
                kinds = kinds.copy()
                kinds[self._parameters.slices[key]] = INACTIVE
        return kinds

    @override
    def _find_unscaled_coordinates(self, model: GaussianModel) -> Bools:
        mask = self._classify_coordinates(model) < ON_BOUNDARY
        for key, coordinates in self._parameters.slices.items():
            mask[coordinates] &= not key.endswith("_variance")
        return mask

    def _generate_values(self, rng: np.random.Generator, is_scored: bool) -> Iterator[Values]:
        def score_values(values: Values) -> float:
            return (
                self._evaluate_values(self._given, _merge_values(self._given, values, keeps_given=True))
                if is_scored
                else 0.0
            )

        scale = compute_mean_squared_differences(self.dataset)[0]
        return generate_starting_values(self._given, scale, _get_max_length(self.dataset), score_values, rng)

    @override
    def _fill_unset_parameters(self, model: GaussianModel) -> GaussianModel:
        if not self._is_searched:
            return super()._fill_unset_parameters(model)
        values = next(self._generate_values(np.random.default_rng(0), is_scored=False))
        return model.with_values(_merge_values(self._given, values, keeps_given=True))

    @override
    def generate_starts(self, rng: np.random.Generator) -> Iterator[GaussianModel]:
        if not self._is_searched:
            yield from super().generate_starts(rng)
        floors = self._parameters.floors if self._given.params["observation_variance"] is None else {}
        for values in self._generate_values(rng, is_scored=True):
            merged = _merge_values(self._given, values, keeps_given=True)
            yield self._start.with_values(merged | {key: merged[key] + floor for key, floor in floors.items()})


class LaplaceObjective(SearchableObjective[GeneralizedStructural, "Mode"]):
    """The Laplace approximation of the log-likelihood of a structural model with another family.

    Parameters
    ----------
    model : GeneralizedStructural
    data : array_like, dataframe, path or Data
    learn : sequence of str or None
        The arguments of `lt.fit`.
    """

    def __init__(self, model: GeneralizedStructural, data: DataSource, learn: Sequence[str] | None) -> None:
        self.dataset = model.prepare_data(data)
        self._given, self._rows = model.replace_unchecked(roles=self.dataset.roles), self.dataset.load_rows()
        self._names = [f"params.{key}" for key in select_parameters(model, learn)]
        self.has_single_start = not (model.signal.has_learned_dynamics and model.list_unset_parameters())
        self.max_auto_starts = _COSTLY_START_COUNT
        self.e_step_cost = 4 * len(self._rows) * (50 + (model.signal.n_states + 1) ** 3 / 10)

        start = self._create_start(next(self._generate_values(1.0, np.random.default_rng(0), None)))
        problem = start.create_problem(self._rows)
        self.scored_row_count = int(problem.observed_mask.sum())
        if not self.scored_row_count:
            raise DataError("Every value is missing, so there is nothing to learn from.")
        validate_identification(start.signal, problem.dataset, self._get_coordinates(start).size)
        estimates = problem.family.estimate_signal(problem.y)[:, None]
        self._scale = float(compute_mean_squared_differences(self._rows.with_rows(values=estimates))[0])

    def _create_start(self, values: Values, keeps_given: bool = True) -> GeneralizedStructural:
        merged = _merge_values(self._given, values | {"dispersion": values["observation_variance"]}, keeps_given)
        return self._given.with_values(merged)

    def _generate_values(self, scale: float, rng: np.random.Generator, signal: Floats | None) -> Iterator[Values]:
        def score_values(values: Values) -> float:
            return 0.0 if signal is None else self._evaluate_trial(self._create_start(values), signal)

        return generate_starting_values(self._given.signal, scale, _get_max_length(self._rows), score_values, rng)

    @override
    def generate_starts(self, rng: np.random.Generator) -> Iterator[GeneralizedStructural]:
        signal = self.run_e_step(self._create_start(next(self._generate_values(self._scale, rng, None))))[1].signal
        has_unset = bool(self._given.list_unset_parameters())
        for index, values in enumerate(self._generate_values(self._scale, rng, signal)):
            if not has_unset:
                values |= {
                    key: value for key, value in self._given.params.items() if f"params.{key}" not in self._names
                }
            yield self._create_start(values, keeps_given=has_unset or not index)

    def _get_coordinates(self, model: GeneralizedStructural) -> JointReparameterization:
        parts = model.reparameterization.parts
        return JointReparameterization({name.removeprefix("params."): parts[name] for name in self._names})

    @override
    def to_unconstrained(self, base: GeneralizedStructural, model: GeneralizedStructural) -> Floats:
        return self._get_coordinates(base).to_unconstrained(
            {key: np.asarray(each) for key, each in model.params.items()}
        )

    @override
    def from_unconstrained(self, base: GeneralizedStructural, vector: Floats) -> GeneralizedStructural:
        return base.with_values(self._get_coordinates(base).from_unconstrained(vector))

    @override
    def run_e_step(self, model: GeneralizedStructural) -> tuple[float, Mode]:
        mode = find_mode(model.create_problem(self._rows))
        return mode.log_likelihood, mode

    def _evaluate_trial(self, model: GeneralizedStructural, signal: Floats, step: Floats | None = None) -> float:
        """Return the log-likelihood after a step, searching for the mode from `signal`; or -inf if it is undefined."""
        try:
            with np.errstate(all="ignore"):
                trial = model if step is None else self.from_unconstrained(model, step)
                value = find_mode(trial.create_problem(self._rows), signal).log_likelihood
        except ValueError, ArithmeticError:
            return -np.inf
        return value if np.isfinite(value) else -np.inf

    @override
    def run_m_step(self, model: GeneralizedStructural, statistics: Mode) -> GeneralizedStructural:
        evaluate, kinds = partial(self._evaluate_trial, model, statistics.signal), self._get_coordinates(model).kinds
        step, value = compute_newton_step(evaluate, statistics.log_likelihood, kinds, self.scored_row_count)
        if value - statistics.log_likelihood < _MAX_BOUNDARY_TRIAL_GAIN:
            trials = (step + boundary_step for boundary_step in generate_boundary_steps(kinds, step))
            step = next((trial for trial in trials if evaluate(trial) >= value), step)
        return self.from_unconstrained(model, step)

    @override
    def escape_boundary(self, model: GeneralizedStructural, statistics: Mode) -> GeneralizedStructural | None:
        evaluate = partial(self._evaluate_trial, model, statistics.signal)
        step = find_boundary_step(evaluate, statistics.log_likelihood, self._get_coordinates(model).kinds)
        return None if step is None else self.from_unconstrained(model, step)

    @override
    def list_diagnostics(self, model: GeneralizedStructural, statistics: Mode) -> list[Diagnostic]:
        parts = self._get_coordinates(model).parts
        return [
            Diagnostic(Message(t"The maximum is on a boundary: {clause}. Standard errors do not apply there."))
            for key, part in parts.items()
            for clause in part.describe_boundaries(key)
        ]
