"""The objective of an ARIMA model. Each update is a compiled optimizer run on the profile likelihood."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import override

import numpy as np

from latentia.backends.cpu.arima.likelihood import factorize_regression
from latentia.backends.cpu.arima.moments import compute_autocovariances
from latentia.backends.cpu.arima.optimizer import (
    MAX_ESTIMATED_PARTIAL,
    Profile,
    Settings,
    convert_coordinates,
    minimize_losses,
)
from latentia.core.arrays import Bools, DataSource, Floats
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Message, Option
from latentia.core.threads import parallel_map
from latentia.data.roles import format_names
from latentia.emissions.scales import validate_largest_change
from latentia.estimation.arima.design import create_design, difference_columns
from latentia.estimation.arima.starts import count_starts, draw_starts, estimate_start, shrink_roots
from latentia.estimation.gaussian.free_parameters import select_parameters
from latentia.estimation.objective import SearchableObjective
from latentia.models.continuous.arima import ARIMA, POLYNOMIAL_CONSTRAINTS
from latentia.models.continuous.params import ParamValue
from latentia.parameters.constraints import POSITIVE, Constraint
from latentia.parameters.lag_polynomials import compute_partials
from latentia.parameters.reparameterization import JointReparameterization

_SCREENING = Settings(min_gain=1e-3, max_step=0.5, is_central=False)
_RESTART = _SCREENING._replace(max_step=0.05)
_REFINEMENT = Settings(min_gain=1e-9, max_step=0.5, is_central=True)
_TIE_MARGIN = 0.02  # Nats. Runs that end closer than this reached one optimum.
_MAX_START_ROWS = 20_000
_SCREENING_COST_BUDGET, _MIN_START_COUNT = 2e10, 4  # The budget is in the units of `Design.cost`.
_EVALUATIONS_PER_COORDINATE = 30
_MIN_PARALLEL_COST = 2e4
_COLLINEARITY_TOLERANCE, _EXACT_FIT_TOLERANCE = 1e-10, 1e-14
_MAX_ACCURATE_VARIANCE_RATIO = 1e6
_UNIT_ROOT_PARTIAL = 0.999
_RESTART_PARTIAL, _RESTART_RADIUS = 0.99, 0.9


class ARIMAObjective(SearchableObjective[ARIMA, None]):
    """The exact log-likelihood of an ARIMA model.

    Parameters
    ----------
    model : ARIMA
        Model to fit. If all its polynomials have values, they are the only start.
    data : array_like, dataframe, path or Data
        Observed sequences.
    learn : sequence of str or None
        The `learn` argument of `lt.fit`.
    """

    has_single_start = True  # The first start is the best of many, which the compiled optimizer has screened.
    has_complete_updates = True
    # The last model that `_convert_to_model` returned, and its factorization, which the next E-step needs.
    _latest: tuple[ARIMA | None, tuple[Floats, float]] = None, (np.empty((0, 0)), math.nan)

    def __init__(self, model: ARIMA, data: DataSource, learn: Sequence[str] | None) -> None:
        self.dataset = dataset = model.prepare_data(data)
        model.get_column_count(dataset)
        if len(dataset.input_names) != len(model.regressors):
            raise DataError(
                t"The data has the inputs {format_names(dataset.input_names)}, but the model has "
                t"{len(model.regressors)} regressor(s). Name them all in {Option('regressors')}."
            )
        self._model = model.replace_unchecked(roles=dataset.roles)
        learned_keys, fixed = select_parameters(model, learn), model.fixed or {}
        self._fixed_masks: dict[str, Bools] = {
            key: np.full(model.polynomial_orders.get(key, ()), key not in learned_keys) | fixed.get(key, False)
            for key in model.params
        }
        self._linear_keys = [
            key for key in ("constant", *model.coefficient_keys) if key in model.params and not self._fixed_masks[key]
        ]
        self._prepare_regression()
        orders = model.polynomial_orders
        free_masks = [~self._fixed_masks.get(key, np.zeros(0, bool)) for key in orders]
        self._profile = Profile(
            self._design.regression,
            self.scored_row_count,
            model.params["variance"] / self._scales[-1] ** 2 if self._fixed_masks["variance"] else math.nan,
            model.period,
            np.cumsum([0, *orders.values()]),
            np.flatnonzero(np.concatenate(free_masks)),
            np.array([mask.all() for mask in free_masks]),
        )

    def _prepare_regression(self) -> None:
        """Set the design, with scaled columns and the least-squares fit subtracted to avoid cancellation."""
        model, dataset = self._model, self.dataset
        rows = dataset.get_window(0, len(dataset))
        series = rows.to_floats().T
        columns = series if rows.inputs is None else np.concatenate([rows.inputs.T, series])
        design = create_design(model, columns, dataset.sequence_offsets.tolist(), model.constant)
        parameter_count = sum(np.count_nonzero(~mask) for mask in self._fixed_masks.values())
        if not design or design.scored_row_count <= parameter_count:
            raise DataError(
                t"{model.label} needs more than {len(model.differencing) + parameter_count} observed rows, "
                t"{len(model.differencing)} for the differencing and {parameter_count} for the parameters; column "
                t"{dataset.columns[0]:column} has {np.count_nonzero(~np.isnan(series))}. Use lower orders or more rows."
            )
        regression, all_keys = design.regression, ["constant"] * model.constant + [*model.coefficient_keys]
        unknown_count = len(regression.columns) - len(all_keys) - 1
        if fixed_indices := [unknown_count + i for i, key in enumerate(all_keys) if key not in self._linear_keys]:
            values = [model.params[key] for key in all_keys if key not in self._linear_keys]
            regression.columns[-1] -= values @ regression.columns[fixed_indices]
            remaining = np.delete(regression.columns, fixed_indices, axis=0)
            regression = regression._replace(columns=remaining, regressor_count=len(self._linear_keys))
        shared = regression.columns[unknown_count:]
        self._scales = np.fmax(np.fmax.reduce(abs(shared), axis=1), np.finfo(float).tiny)
        shared /= self._scales[:, None]

        # White noise needs polynomials of full length, since the state's dimension follows from them.
        ar, ma = model.expand_polynomials()
        factor = factorize_regression(regression, 0 * ar, 0 * ma)[0]
        self.scored_row_count, self.e_step_cost = design.scored_row_count, design.cost
        self._validate_rank(factor, columns)
        validate_largest_change(dataset.columns[0], self._scales[-1])
        self._least_squares = _solve_coefficients(factor)
        shared[-1] -= self._least_squares @ shared[:-1]
        self._units = abs(factor[-1, -1] / factor.diagonal()) * self._scales[-1] / self._scales
        self._design = design._replace(regression=regression)

    def _validate_rank(self, factor: Floats, columns: Floats) -> None:
        """Raise DataError if a regressor or the series is determined, up to rounding, by the columns before it."""
        model, residuals = self._model, factor.diagonal() * self._scales / math.sqrt(self.scored_row_count)
        magnitudes = dict(zip([*model.coefficient_keys, "variance"], np.fmax.reduce(abs(columns), axis=1), strict=True))
        qualifier = " after differencing" if len(model.differencing) else ""
        names = dict(zip(model.coefficient_keys, model.regressors, strict=True))
        for index, key in enumerate(self._linear_keys):
            if key in names and not residuals[index] > _COLLINEARITY_TOLERANCE * magnitudes[key]:
                cause = "constant"
                if np.linalg.norm(factor[model.constant :, index]) > _COLLINEARITY_TOLERANCE:
                    others = [names.get(other, other) for other in self._linear_keys[:index]]
                    cause = f"collinear with {format_names(others)}" if others else cause
                raise DataError(
                    t"The regressor {names[key]:column} is {cause}{qualifier}, so its coefficient cannot be estimated. "
                    t"Remove it from {Option('regressors')}."
                )
        threshold = _EXACT_FIT_TOLERANCE * magnitudes["variance"]
        differences = difference_columns(columns[-1], model.differencing)
        differences = differences[~np.isnan(differences)]
        is_constant = len(differences) > 1 and np.ptp(differences) <= threshold
        if (is_constant or not residuals[-1] > threshold) and not self._fixed_masks["variance"]:
            cause = "an exact linear function of the regressors" if names and not is_constant else "constant"
            raise DataError(
                t"Column {self.dataset.columns[0]:column} is {cause}{qualifier}, so the variance of its innovations "
                t"would be zero."
            )

    # Evaluation

    @override
    def run_e_step(self, model: ARIMA) -> tuple[float, None]:
        latest_model, result = self._latest
        if model is not latest_model:
            result = factorize_regression(self._design.regression, *model.expand_polynomials())
        factor, log_determinant = result
        scales, variance = self._scales, model.params["variance"]
        coefficients = np.array([model.params[key] for key in self._linear_keys]) * scales[:-1] / scales[-1]
        errors = (factor[:, -1] - factor[:, :-1] @ (coefficients - self._least_squares)) * (scales[-1] / variance**0.5)
        deviance = self.scored_row_count * math.log(2 * math.pi * variance) + log_determinant + float(errors @ errors)
        return -deviance / 2 if math.isfinite(deviance) else -math.inf, None

    @override
    def get_reported_log_likelihood(self, model: ARIMA, log_likelihood: float) -> float:
        # Only the general filter has the constant of undetermined diffuse states. Near a unit root it is also more
        # accurate, since Chandrasekhar recursions never forget the rounding errors of the initial covariance.
        variance_ratio = compute_autocovariances(ar := model.expand_polynomials()[0], np.empty(0), len(ar) + 1)[0]
        is_accurate = self._design.is_identified and variance_ratio < _MAX_ACCURATE_VARIANCE_RATIO
        return log_likelihood if is_accurate else model.log_likelihood(self.dataset)

    @cached_property
    def _constraints(self) -> dict[str, Constraint]:
        units = zip(self._linear_keys, self._units[:-1], strict=True)
        constraints = {**POLYNOMIAL_CONSTRAINTS, **{key: Constraint(unit) for key, unit in units}, "variance": POSITIVE}
        return {key: constraints[key] for key, mask in self._fixed_masks.items() if not mask.all()}

    def _create_coordinates(self, base: ARIMA) -> JointReparameterization:
        return JointReparameterization(
            {
                key: constraint.create_reparameterization(np.asarray(base.params[key]), self._fixed_masks[key])
                for key, constraint in self._constraints.items()
            }
        )

    @override
    def to_unconstrained(self, base: ARIMA, model: ARIMA) -> Floats:
        if model is base:  # Every fit counts its parameters this way.
            return np.zeros(sum(np.count_nonzero(~mask) for mask in self._fixed_masks.values()))
        values = {key: np.asarray(value) for key, value in model.params.items()}
        return self._create_coordinates(base).to_unconstrained(values)

    @override
    def from_unconstrained(self, base: ARIMA, vector: Floats) -> ARIMA:
        return base.with_values(self._create_coordinates(base).from_unconstrained(vector))

    # Optimization

    def _convert_to_point(self, model: ARIMA) -> Floats:
        """Return the optimizer's coordinates, which are zero for an unset polynomial."""
        profile = self._profile
        point = np.zeros(profile.offsets[-1])
        for index, (key, constraint) in enumerate(POLYNOMIAL_CONSTRAINTS.items()):
            if (value := model.params.get(key)) is not None:
                if profile.is_transformed[index]:
                    partials = compute_partials(constraint.sign * value) / MAX_ESTIMATED_PARTIAL
                    value = np.arcsin(np.maximum(np.minimum(partials, 1), -1))
                point[profile.offsets[index] : profile.offsets[index + 1]] = value
        return point

    def _convert_to_model(self, point: Floats) -> ARIMA:
        """Return the model at a point, with the regression coefficients and variance that are best for it."""
        offsets, scales = self._profile.offsets, self._scales
        coefficients = convert_coordinates(point, offsets, self._profile.is_transformed)
        model = self._model.with_values(
            {
                key: coefficients[offsets[index] : offsets[index + 1]]
                for index, key in enumerate(POLYNOMIAL_CONSTRAINTS)
                if key in self._fixed_masks
            }
        )
        factor, _ = result = factorize_regression(self._design.regression, *model.expand_polynomials())
        if not np.isfinite(factor).all():
            raise ModelError(t"The values in {'params':parameter} must have all their roots outside the unit circle.")
        estimates = (self._least_squares + _solve_coefficients(factor)) * scales[-1] / scales[:-1]
        values: dict[str, ParamValue] = dict(zip(self._linear_keys, estimates, strict=True))
        if not self._fixed_masks["variance"]:
            values["variance"] = (factor[-1, -1] * scales[-1]) ** 2 / self.scored_row_count
        self._latest = (model := model.with_values(values)), result
        return model

    @override
    def run_m_step(self, model: ARIMA, statistics: None) -> ARIMA:
        point = self._convert_to_point(model)
        loss = minimize_losses(self._profile, point[None], _REFINEMENT)[0]
        return self._convert_to_model(point) if loss < math.inf else model  # Rounding can cross the domain's bound.

    @override
    def generate_starts(self, rng: np.random.Generator) -> Iterator[ARIMA]:
        model, profile = self._model, self._profile
        if not (unset_keys := {key for key, value in model.params.items() if value is None}):
            yield model
        elif unset_keys.isdisjoint(POLYNOMIAL_CONSTRAINTS):
            yield self._convert_to_model(self._convert_to_point(model))
        start_cost = _EVALUATIONS_PER_COORDINATE * (len(profile.free_indices) + 1) * self.e_step_cost
        count = min(count_starts(np.diff(profile.offsets)), max(_SCREENING_COST_BUDGET / start_cost, _MIN_START_COUNT))
        while True:
            yield self._screen_starts(int(count), rng)

    def _screen_starts(self, count: int, rng: np.random.Generator) -> ARIMA:
        """Optimize several starts to a loose tolerance, and return the best model."""
        profile, regression, orders = self._profile, self._profile.regression, np.diff(self._profile.offsets)
        first_rows = regression.columns[-1, : _MAX_START_ROWS + len(regression.differencing)]
        series = difference_columns(first_rows, regression.differencing)
        estimate = estimate_start(np.where(np.isnan(series), 0, series), orders, profile.period)
        given, is_given = self._convert_to_point(self._model), np.repeat(~profile.is_transformed, orders)
        points = np.where(is_given, given, draw_starts(estimate, profile.offsets, count, rng))
        points[1:2] = given  # White noise, where a polynomial is unset.
        batches = list(points[:, None]) if self.e_step_cost > _MIN_PARALLEL_COST else [points]
        losses = np.concatenate(parallel_map(partial(minimize_losses, profile, settings=_SCREENING), batches))

        # Long steps can pass over a maximum just inside the unit circle, and end at a lower one on it.
        best = points[best_index := losses.argmin()]
        if (abs(np.sin(best)) > _RESTART_PARTIAL).any():
            interior = np.where(is_given, best, shrink_roots(best, profile.offsets, _RESTART_RADIUS))
            if (loss := minimize_losses(profile, interior[None], _RESTART)[0]) < losses[best_index]:
                points[best_index], losses[best_index] = interior, loss
        losses *= self.scored_row_count
        self.screened_start_counts = len(losses), int(np.count_nonzero(losses <= losses.min() + _TIE_MARGIN))
        return self._convert_to_model(points[losses.argmin()])

    @override
    def list_diagnostics(self, model: ARIMA, statistics: None) -> list[Diagnostic]:
        diagnostics = []
        for key, constraint in POLYNOMIAL_CONSTRAINTS.items():
            value = model.params.get(key)
            if value is not None and abs(compute_partials(constraint.sign * value)).max() > _UNIT_ROOT_PARTIAL:
                cause = "need another difference" if constraint.sign > 0 else "be overdifferenced or need lower orders"
                text = t"The polynomial {key:parameter} has a root on or near the unit circle. The series may {cause}."
                diagnostics.append(Diagnostic(Message(text)))
        return diagnostics


def _solve_coefficients(factor: Floats) -> Floats:
    return np.linalg.solve(factor[:-1, :-1], factor[:-1, -1]).astype(float) if len(factor) > 1 else np.empty(0)
