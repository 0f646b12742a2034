"""Summary and plots of ARIMA models."""

import numpy as np

from latentia.core.errors import ModelError
from latentia.data.roles import format_names
from latentia.models.continuous.arima import ARIMA
from latentia.reporting import registry
from latentia.reporting.layout import Summary, SummaryTable
from latentia.reporting.protocols import FitResult
from latentia.reporting.registry import DatasetLoader, Plots
from latentia.reporting.residual_tables import tabulate_residual_tests
from latentia.reporting.tables import format_number
lazy from latentia.reporting.plots import predictions

_MIN_LAG_COUNT = 10


@registry.describe_structure.register(ARIMA)
def _describe_structure(model: ARIMA) -> str:
    columns = f" for {format_names(model.roles.columns)}" if model.roles.columns else ""
    regressors = f", regressed on {format_names(model.regressors)}" if model.regressors else ""
    return model.label + columns + regressors


@registry.tabulate_fit.register(ARIMA)
def _tabulate_fit(model: ARIMA, fit: FitResult) -> Summary:
    try:
        estimates: Summary = [_tabulate_estimates(fit)]
    except ModelError:  # The fit has no standard errors.
        estimates = registry.tabulate_parameters(model, None)
    fixed = model.fixed or {}
    coefficient_count = sum(size - int(np.sum(fixed.get(key, 0))) for key, size in model.polynomial_orders.items())
    return [*estimates, *tabulate_residual_tests(fit, max(2 * model.period, _MIN_LAG_COUNT), coefficient_count)]


def _tabulate_estimates(fit: FitResult) -> SummaryTable:
    columns = fit.compute_parameter_columns()
    values = (np.asarray(columns[key]).tolist() for key in ("parameter", "estimate", "standard_error", "note"))
    rows = [
        [name.removeprefix("params."), format_number(estimate), note or format_number(error)]
        for name, estimate, error, note in zip(*values, strict=True)
    ]
    return SummaryTable("", [["", "estimate", "standard error"], *rows])


@registry.list_fit_plots.register(ARIMA)
def _list_fit_plots(model: ARIMA, load_dataset: DatasetLoader) -> Plots:
    return predictions.list_predictive_plots(model, load_dataset)
