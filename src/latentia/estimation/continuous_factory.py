"""The objectives of continuous-state models. They are separate so that an HMM's fit does not import those models."""

from collections.abc import Sequence
from functools import singledispatch

from latentia.core.arrays import DataSource
from latentia.core.errors import ModelError
from latentia.estimation.objective import AnyObjective
from latentia.models.base import Model
from latentia.models.continuous.arima import ARIMA
from latentia.models.continuous.factors import DynamicFactor
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.generalized import GeneralizedStructural
from latentia.models.continuous.state_space import StateSpace
from latentia.models.continuous.structural import Structural
from latentia.models.continuous.switching import SwitchingLinear
lazy from latentia.estimation.arima.objective import ARIMAObjective
lazy from latentia.estimation.factors.objective import FactorObjective
lazy from latentia.estimation.gaussian.objective import GaussianObjective
lazy from latentia.estimation.structural.objective import LaplaceObjective, StructuralObjective
lazy from latentia.estimation.switching import SwitchingObjective


@singledispatch
def create_continuous_objective(model: Model, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    """Create the objective of a continuous-state model.

    Parameters
    ----------
    model, data, learn
        As in `create_objective`.

    Returns
    -------
    SearchableObjective
    """
    raise ModelError(f"lt.fit has no objective for a model of type {type(model).__name__}.")


@create_continuous_objective.register
def _create_for_gaussian(model: GaussianModel, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    return GaussianObjective(model, data, learn)


@create_continuous_objective.register
def _create_for_structural(model: Structural, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    return StructuralObjective(model, data, learn)


@create_continuous_objective.register
def _create_for_generalized(
    model: GeneralizedStructural, data: DataSource, learn: Sequence[str] | None
) -> AnyObjective:
    return LaplaceObjective(model, data, learn)


@create_continuous_objective.register
def _create_for_factors(model: DynamicFactor, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    return FactorObjective(model, data, learn)


@create_continuous_objective.register
def _create_for_arima(model: ARIMA, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    return ARIMAObjective(model, data, learn)


@create_continuous_objective.register
def _create_for_switching(model: SwitchingLinear, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    return SwitchingObjective(model, data, learn, create_continuous_objective)


@create_continuous_objective.register
def _create_for_state_space(model: StateSpace, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    raise ModelError(
        "This operation requires an exact likelihood, but that of a StateSpace is a noisy particle estimate. Use "
        "lt.fit on each model, or write the model as an lt.NonlinearGaussian."
    )
