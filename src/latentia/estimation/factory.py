"""Selection of the objective that fits each model type."""

from collections.abc import Sequence
from functools import singledispatch

from latentia.core.arrays import DataSource
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.estimation.hmm.objective import HMMObjective
from latentia.estimation.objective import AnyObjective
from latentia.io.data import Data
from latentia.models.base import Model
from latentia.models.cluster_weighted import ClusterWeighted
from latentia.models.hmm import HMM
from latentia.models.mixture import MixtureModel
lazy from latentia.estimation.continuous_factory import create_continuous_objective
lazy from latentia.estimation.hmm.cluster_weighted import ClusterWeightedObjective
lazy from latentia.estimation.hmm.labels import LabeledObjective
lazy from latentia.estimation.hmm.mixture import MixtureObjective
lazy from latentia.estimation.hmm.sequential import LabeledSequentialObjective, SequentialObjective


@singledispatch
def create_objective(model: Model, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    """Create the objective that `lt.fit` maximizes. A new model type registers its own implementation.

    Parameters
    ----------
    model : Model
        Model to fit. Its given values are the starting point.
    data : data source
        Anything that `lt.fit` accepts.
    learn : sequence of str or None
        Names of the parameters to learn, for a continuous-state model.

    Returns
    -------
    SearchableObjective
        The model and the validated data.
    """
    return create_continuous_objective(model, data, learn)


@create_objective.register
def _create_for_hmm(model: HMM, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    _reject_learn(learn)
    dataset = model.prepare_data(data, with_labels=True)
    if model.is_sequential and dataset.label_levels:
        return LabeledSequentialObjective(model, dataset, _get_label_column(data))
    if model.is_sequential:
        return SequentialObjective(model, dataset)
    return (
        LabeledObjective(model, dataset, _get_label_column(data))
        if dataset.label_levels
        else HMMObjective(model, dataset)
    )


@create_objective.register
def _create_for_mixture(model: MixtureModel, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    _reject_learn(learn)
    dataset = model.prepare_data(data, with_labels=True)
    if dataset.label_levels:
        return LabeledObjective(model, dataset, _get_label_column(data))
    return MixtureObjective(model, dataset)


@create_objective.register
def _create_for_cluster_weighted(model: ClusterWeighted, data: DataSource, learn: Sequence[str] | None) -> AnyObjective:
    _reject_learn(learn)
    dataset = model.prepare_data(data, with_labels=True)
    if dataset.label_levels:
        raise DataError(
            t"ClusterWeighted takes no labels. Omit them, or use an HMM with {Option('lag', 1, 'lt.Logistic(lag=1)')}."
        )
    return ClusterWeightedObjective(model, dataset)


def _reject_learn(learn: Sequence[str] | None) -> None:
    if learn is not None:
        raise ModelError(
            t"An HMM estimates all of its parameters, so it takes no {Option('learn')}; got {learn!r}. "
            t"To keep a value constant, pass fixed= to its component."
        )


def _get_label_column(data: DataSource) -> object:
    return data.labels if isinstance(data, Data) else None
