"""The objective of the dynamic factor model: EM where it is fast, and L-BFGS on the exact gradient elsewhere."""

from collections.abc import Iterator, Sequence
from typing import override

import numpy as np

from latentia.core.arrays import DataSource, Floats
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Message, Option
from latentia.data.roles import format_names
from latentia.estimation.factors.coordinates import VARIANCES, FactorCoordinates, rotate_to_principal_axes
from latentia.estimation.factors.em import (
    FactorStatistics,
    Panel,
    apply_em_update,
    compute_derivatives,
    compute_statistics,
    split_lags,
)
from latentia.estimation.factors.initialization import compute_principal_components, generate_starting_values
from latentia.estimation.gaussian.free_parameters import select_parameters
from latentia.estimation.gaussian.initialization import compute_mean_squared_differences
from latentia.estimation.gaussian.quasi_newton import minimize_cost
from latentia.estimation.gaussian.rounding import compute_variance_floors
from latentia.estimation.objective import SearchableObjective
from latentia.models.continuous.factors import DynamicFactor
from latentia.models.continuous.matrix_model import COLUMNS_OPTION
from latentia.models.continuous.stationary import compute_spectral_radius

_MIN_VARIANCE_FRACTION = 1e-8  # Of a column's variance. Below it the gradient would be rounding error.
_MAX_EM_LEVERAGE = 0.5  # EM is slow once a column's own noise determines this much of its fitted signal.
_MAX_EM_FACTOR_VARIANCE = 0.35  # It is also slow if a factor remains this uncertain, against its unit innovations.
_MIN_EM_GAIN = 0.05  # Nats per row. While EM gains more, it is used whatever the leverage.
_MAX_EM_RADIUS = 0.99  # Nearer a unit root the stationary start dominates, and EM's step ignores its curvature.
_MIN_COLUMNS_PER_FACTOR, _MIN_VARIANCE_RATIO = 8, 3  # For fewer starts. The ratio is of successive components.
_BOUNDARY_FACTOR = 100  # A variance below this multiple of its numerical floor is reported as zero.


class FactorObjective(SearchableObjective[DynamicFactor, FactorStatistics]):
    """The exact log-likelihood of a dynamic factor model.

    Parameters
    ----------
    model : DynamicFactor
    data : array_like, dataframe, path or Data
    learn : sequence of str or None
        The arguments of `lt.fit`.
    """

    def __init__(self, model: DynamicFactor, data: DataSource, learn: Sequence[str] | None) -> None:
        self.dataset = dataset = model.prepare_data(data)
        self._model = model = model.replace_unchecked(roles=dataset.roles)
        dataset = dataset.load_rows()
        self._panel = panel = Panel(dataset)
        k, column_count, self.scored_row_count = model.factors, len(panel.counts), int(panel.observed.any(axis=1).sum())
        model.get_column_count(dataset)
        self._validate_sizes()
        differences = compute_mean_squared_differences(dataset)
        self._centers = panel.values.sum(axis=0) / panel.counts * model.constant
        variances = (((panel.values - self._centers) * panel.observed) ** 2).sum(axis=0) / panel.counts
        self._scales, self._numerical_floors = (
            np.sqrt(variances),
            _MIN_VARIANCE_FRACTION * np.fmin(variances, differences),
        )
        rounding_floors = [floor.diagonal() for floor in compute_variance_floors(model, dataset).values()]
        self._floors = np.max([self._numerical_floors, *rounding_floors], axis=0)

        shapes = {"loadings": (column_count, k), "coefficients": (model.order, k, k)}
        keys, fixed = select_parameters(model, learn), model.fixed or {}
        self._free_masks = {
            key: np.full(shapes.get(key, column_count), key in keys) & ~fixed.get(key, np.False_)
            for key in model.params
        }
        self._can_rotate = all(mask.all() for key, mask in self._free_masks.items() if key in shapes)
        self._supports_em = all(mask.all() for mask in self._free_masks.values())
        self._components = compute_principal_components(panel, self._centers, self._scales, k)
        self.has_single_start = not model.list_unset_parameters() or self._has_distinct_factors()
        self.max_auto_starts = 8 if column_count < _MIN_COLUMNS_PER_FACTOR * k else 4
        self.e_step_cost = 2e5 + len(dataset) * (300 + column_count * (k + 4) + model.n_states**3)

    def _validate_sizes(self) -> None:
        model, counts = self._model, self._panel.counts
        if len(counts) <= model.factors:
            raise DataError(
                t"A model with {Option('factors', model.factors)} needs more columns than factors; got {len(counts)}."
            )
        if self.scored_row_count < (min_rows := model.factors * (model.order + 1) + model.order + 2):
            raise DataError(
                t"A model with {Option('factors', model.factors)} and {Option('order', model.order)} needs at least "
                t"{min_rows} observed rows; got {self.scored_row_count}."
            )
        if model.order and len(self._panel.first_rows) == len(self._panel.values):
            raise DataError(t"Every sequence has one row, so there are no dynamics to learn. Use {Option('order', 0)}.")
        if counts.min() < (min_count := model.factors + model.constant + 1):
            raise DataError(
                t"Column {self.dataset.columns[counts.argmin()]:column} has {counts.min():.0f} value(s), but its "
                t"loadings and variance need at least {min_count}. Exclude it with {COLUMNS_OPTION}."
            )

    def _has_distinct_factors(self) -> bool:
        """Test whether the leading components so dominate the others that no other start can compete."""
        k, variances = self._model.factors, self._components.variances
        has_many_columns = len(self._scales) >= _MIN_COLUMNS_PER_FACTOR * k
        return self._supports_em and has_many_columns and bool(variances[k - 1] > _MIN_VARIANCE_RATIO * variances[k])

    def _create_coordinates(self, base: DynamicFactor) -> FactorCoordinates:
        return FactorCoordinates(base, self._free_masks, self._scales, self._floors, self._can_rotate)

    @override
    def to_unconstrained(self, base: DynamicFactor, model: DynamicFactor) -> Floats:
        return self._create_coordinates(base).to_unconstrained(model)

    @override
    def from_unconstrained(self, base: DynamicFactor, vector: Floats) -> DynamicFactor:
        return self.finalize_model(self._create_coordinates(base).from_unconstrained(vector)[0])

    @override
    def finalize_model(self, model: DynamicFactor) -> DynamicFactor:
        return rotate_to_principal_axes(model) if self._can_rotate else model

    @override
    def compute_log_likelihood(self, model: DynamicFactor) -> float:
        return model.log_likelihood(self._panel.dataset)

    @override
    def run_e_step(self, model: DynamicFactor) -> tuple[float, FactorStatistics]:
        statistics = compute_statistics(model, self._panel)
        return statistics.log_likelihood, statistics

    @override
    def compute_gradient(self, base: DynamicFactor, vector: Floats) -> tuple[float, Floats]:
        _, statistics, gradient = self._differentiate_at(self._create_coordinates(base), vector)
        return statistics.log_likelihood, gradient

    def _differentiate_at(
        self, coordinates: FactorCoordinates, vector: Floats
    ) -> tuple[DynamicFactor, FactorStatistics, Floats]:
        model, variance_slopes = coordinates.from_unconstrained(vector)
        statistics = compute_statistics(model, self._panel)
        derivatives = compute_derivatives(model, self._panel, statistics)
        derivatives[VARIANCES] *= variance_slopes
        return model, statistics, coordinates.flatten_changes(derivatives, power=1)

    @override
    def run_m_step(self, model: DynamicFactor, statistics: FactorStatistics) -> DynamicFactor:
        if self._supports_em:
            updated = apply_em_update(model, self._panel, statistics, self._floors)
            ratios = updated.params[VARIANCES] / model.params[VARIANCES]
            gain = self._panel.counts @ (statistics.column_squares / self._panel.counts / model.params[VARIANCES])
            gain = (gain - self._panel.counts @ (1 + np.log(ratios))) / 2
            if (
                not self.accelerate
                or gain > _MIN_EM_GAIN * self.scored_row_count
                or self._is_em_fast(model, statistics)
            ):
                return updated
        return self._optimize_by_gradient(model, statistics.log_likelihood)

    def _is_em_fast(self, model: DynamicFactor, statistics: FactorStatistics) -> bool:
        leverages = statistics.signal_variances / self._panel.counts / model.params[VARIANCES]
        return bool(
            leverages.max() < _MAX_EM_LEVERAGE
            and np.linalg.eigvalsh(statistics.factor_covariance)[-1] < _MAX_EM_FACTOR_VARIANCE
            and compute_spectral_radius(np.asarray(model.dynamics)) < _MAX_EM_RADIUS
        )

    def _optimize_by_gradient(self, model: DynamicFactor, current: float) -> DynamicFactor:
        coordinates, row_count, k = self._create_coordinates(model), self.scored_row_count, model.factors
        rotated = coordinates.from_unconstrained(0 * coordinates.flatten_changes(coordinates.origin))[0]
        # Precondition by approximate standard errors for one row. A column without noise is as uncertain as its signal.
        state_sds = np.sqrt((rotated.get_initial_state().root ** 2).sum(axis=0))
        innovation_variances = (rotated.params["loadings"] ** 2).sum(axis=1)
        sds = np.sqrt((model.params[VARIANCES] + innovation_variances / len(self._scales)) * row_count)
        sds /= np.sqrt(self._panel.counts)
        errors = {"loadings": sds[:, None] / state_sds[:k], VARIANCES: sds, "means": sds}
        scales = coordinates.flatten_changes(errors | {"coefficients": split_lags(np.ones((k, 1)) / state_sds)})

        latest: tuple[DynamicFactor, FactorStatistics] | None = None

        def compute_cost(point: Floats) -> tuple[float, Floats]:
            nonlocal latest
            try:
                trial, statistics, gradient = self._differentiate_at(coordinates, point * scales)
            except ValueError:  # An invalid model gets a loss that makes the line search backtrack.
                return 1.0, np.zeros(len(point))
            latest = trial, statistics
            return (current - statistics.log_likelihood) / row_count, -gradient * scales / row_count

        def can_resume_em() -> bool:
            return self._supports_em and latest is not None and self._is_em_fast(*latest)

        if not len(scales):
            return model
        return coordinates.from_unconstrained(minimize_cost(compute_cost, len(scales), can_resume_em) * scales)[0]

    @override
    def generate_starts(self, rng: np.random.Generator) -> Iterator[DynamicFactor]:
        given = {key: value for key, value in self._model.params.items() if value is not None}
        if VARIANCES in given:  # The gradient vanishes at the floor.
            raised = np.maximum(given[VARIANCES], 2 * self._floors)
            given[VARIANCES] = np.where(self._free_masks[VARIANCES], raised, given[VARIANCES])
        starts = generate_starting_values(self._model, self._panel, self._centers, self._scales, self._components, rng)
        for index, values in enumerate(starts):
            values[VARIANCES] = np.maximum(values[VARIANCES], 2 * self._floors)
            for key, value in given.items():
                values[key] = np.where(self._free_masks[key], values[key], value) if index else value
            model = self._model.with_values(values)
            try:
                model.get_initial_state()
            except ModelError:  # The guess is not stationary once the fixed coefficients are restored.
                model = model.with_values({"coefficients": given["coefficients"]})
            yield model

    @override
    def list_diagnostics(self, model: DynamicFactor, statistics: FactorStatistics) -> list[Diagnostic]:
        variances, diagnostics = model.params[VARIANCES], []
        is_exact = self._free_masks[VARIANCES] & (variances < _BOUNDARY_FACTOR * self._numerical_floors)
        names = format_names(self.dataset.columns[index] for index in np.flatnonzero(is_exact))
        # At a true maximum, the slope in the logarithm of a vanishing variance vanishes too.
        if (is_exact & (statistics.column_squares < 0.9 * variances * self._panel.counts)).any():
            text = (
                t"The model predicts a linear combination of the columns {names} exactly, so the likelihood has no "
                t"maximum. Remove the redundant column with {COLUMNS_OPTION}."
            )
            diagnostics.append(Diagnostic(Message(text), degenerate=True))
        elif is_exact.any():
            text = t"The maximum is on a boundary: {names} has no noise of its own. Standard errors do not apply there."
            diagnostics.append(Diagnostic(Message(text)))
        if (1 - compute_spectral_radius(np.asarray(model.dynamics))) * self.scored_row_count < 1:
            diagnostics.append(Diagnostic(Message("The factors have a unit root. Try the differences of the columns.")))
        return diagnostics
