"""Summaries of structural and dynamic factor models."""

from typing import cast

import numpy as np

from latentia.data.roles import format_names
from latentia.inference.continuous_results import Smoothed
from latentia.models.base import Model
from latentia.models.continuous.factors import DynamicFactor
from latentia.models.continuous.generalized import GeneralizedStructural
from latentia.models.continuous.structural import Structural
from latentia.reporting import registry
from latentia.reporting.layout import Summary
from latentia.reporting.protocols import FitResult, Occupancy
from latentia.reporting.residual_tables import tabulate_residual_tests
from latentia.reporting.tables import tabulate_matrix

_MAX_COVARIANCE_CELLS = 20_000_000  # Of the smoother that a summary runs.
_Z_95 = 1.959964


@registry.describe_structure.register(GeneralizedStructural)
def _describe_generalized(model: GeneralizedStructural) -> str:
    columns = f" of {format_names(model.roles.columns)}" if model.roles.columns else ""
    return f"Structural model{columns}, {model.family.replace('_', ' ')} family"


@registry.describe_structure.register(DynamicFactor)
def _describe_factors(model: DynamicFactor) -> str:
    columns = f" of {model.observed_column_count:,} columns" if model.observed_column_count else ""
    return f"Dynamic factor model{columns}: {model.factors} factor{'s' * (model.factors > 1)} of order {model.order}"


@registry.tabulate_parameters.register(DynamicFactor)
def _tabulate_factors(model: DynamicFactor, occupancy: Occupancy | None) -> Summary:
    factors, params = list(model.state_groups or ()), model.params
    headings = {"loadings": factors, "observation_variances": ["variance"], "means": ["mean"]}
    tables: Summary = []
    if keys := [key for key in headings if params.get(key) is not None]:
        names = [str(name) for name in model.roles.columns or ()]
        header = [heading for key in keys for heading in headings[key]]
        matrix = np.column_stack([params[key] for key in keys])
        tables.append(tabulate_matrix("loadings, noise variances and means", matrix, names, header))
    if params.get("coefficients") is not None:
        header = [f"{name}_lag{lag + 1}" for lag in range(model.order) for name in factors]
        tables.append(tabulate_matrix("coefficients", np.hstack(params["coefficients"]), factors, header))
    return tables


@registry.tabulate_fit.register(DynamicFactor)
@registry.tabulate_fit.register(GeneralizedStructural)
@registry.tabulate_fit.register(Structural)
def _tabulate_fit(model: Model, fit: FitResult) -> Summary:
    return [
        *registry.tabulate_parameters(model, None),
        *_tabulate_regressors(model, fit),
        *tabulate_residual_tests(fit),
    ]


def _tabulate_regressors(model: Model, fit: FitResult) -> Summary:
    """Lay out the regression coefficients. They are constant states, so the last row has their estimates."""
    signal = model.signal if isinstance(model, GeneralizedStructural) else model
    if not (isinstance(signal, Structural) and signal.regressors):
        return []
    dataset, count = fit.data, len(signal.regressors)
    if len(dataset.sequence_offsets) > 2 or len(dataset) * signal.n_states**2 > _MAX_COVARIANCE_CELLS:
        return ["The regressors' coefficients are states of each sequence. They are in fit.model.smooth(data)."]
    smoothed = cast("Smoothed", model.smooth(dataset))
    means, errors = smoothed.means[-1, -count:], np.sqrt(smoothed.covariances[-1].diagonal()[-count:])
    values = np.column_stack([means, errors, means - _Z_95 * errors, means + _Z_95 * errors])
    names = [str(name) for name in signal.regressors]
    return [
        tabulate_matrix("regressors, with 95% intervals", values, names, ["estimate", "standard error", "low", "high"])
    ]
