"""The names of the states, columns and terms that each entry of a model's parameters refers to."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.emissions.categorical import Categorical
from latentia.emissions.independent import Independent
from latentia.emissions.inputs import list_terms
from latentia.emissions.mixture import Mixture
from latentia.emissions.wrapper import Wrapper
from latentia.inference.results import get_column_names
from latentia.models.base import Model
from latentia.models.cluster_weighted import ClusterWeighted
from latentia.models.continuous.base import ContinuousModel
from latentia.models.continuous.matrices import AXES
from latentia.models.hmm import HMM
from latentia.transitions.logistic import Logistic
lazy from latentia.emissions.generalized_linear import GeneralizedLinear

type _Role = Literal["state", "column", "term"]
type _Axes = list[tuple[_Role, Sequence[object]]]  # The role and the labels of each axis of a parameter.


def list_parameter_names(model: Model) -> list[str]:
    """List each entry of each parameter, such as ``"emission.means[0, 1]"``.

    Parameters
    ----------
    model : model
        A fully specified model.

    Returns
    -------
    list of str
    """
    return [
        f"{name}{list(index) if index else ''}"
        for name, value in model.get_parameters().items()
        for index in np.ndindex(np.shape(value))
    ]


def label_parameters(model: Model, dataset: SequenceDataset) -> dict[str, list[str]]:
    """Translate the indices of each entry of `list_parameter_names` into names.

    Parameters
    ----------
    model, dataset : model, SequenceDataset
        A fitted model and its data.

    Returns
    -------
    dict of str to list of str
        `state`, `column`, and `term`, which names any other axis: a destination state, a lag, an input, a symbol or
        the second variable of a covariance. A label is empty where it does not apply.
    """
    axes_by_name = dict(_iterate_model_axes(model, dataset))
    table: dict[str, list[str]] = {"state": [], "column": [], "term": []}
    for name, value in model.get_parameters().items():
        shape = np.shape(value)
        pairs = enumerate(zip(axes_by_name.get(name, ()), shape, strict=False))
        axes = [(axis, role, labels) for axis, ((role, labels), length) in pairs if len(labels) == length]
        for index in np.ndindex(shape):
            for heading, cells in table.items():
                cells.append(", ".join(str(labels[index[axis]]) for axis, role, labels in axes if role == heading))
    return table


def format_lags(columns: Sequence[str], order: int) -> list[str]:
    """Name the regressors of an autoregression.

    Parameters
    ----------
    columns, order : sequence of str, int
        Names of the observed columns, and number of lags.

    Returns
    -------
    list of str
    """
    return [f"{column} lag {lag}" for lag in range(1, order + 1) for column in columns]


def _iterate_model_axes(model: Model, dataset: SequenceDataset) -> Iterator[tuple[str, _Axes]]:
    columns = get_column_names(dataset)
    if isinstance(model, ContinuousModel):
        labels: dict[str, Sequence[object]] = {"n": model.names or (), "d": columns, "k": dataset.input_names}
        roles: dict[str, _Role] = {"n": "state", "d": "column", "k": "term"}
        for name, axes in AXES.items():
            yield name, [("term" if axis in axes[:i] else roles[axis], labels[axis]) for i, axis in enumerate(axes)]
    elif isinstance(model, HMM):
        states, transitions = model.names, model.transitions
        terms = transitions.get_term_names() if isinstance(transitions, Logistic) else []
        for name in model.initial.get_parameters():
            yield f"initial.{name}", [("state", states), ("term", model.initial.input_names)]
        for name in transitions.get_parameters():
            yield f"transitions.{name}", [("state", states), ("term", [f"to {s}" for s in states]), ("term", terms)]
        if isinstance(model, ClusterWeighted):
            lags = format_lags(columns, model.order)
            yield from _iterate_emission_axes(model.context, "transitions.context.", states, lags)
        yield from _iterate_emission_axes(model.emission, "emission.", states, columns)


def _iterate_emission_axes(
    emission: Emission, prefix: str, states: Sequence[object], columns: Sequence[str]
) -> Iterator[tuple[str, _Axes]]:
    components = [f"#{index}" for index in range(emission.n_components)] if isinstance(emission, Mixture) else []
    for name in emission.get_parameter_names():  # The recursion below replaces the entries of wrapped emissions.
        axes: _Axes = [("state", states), ("column", columns), ("term", columns)]
        if isinstance(emission, Categorical):
            axes[1:] = [("term", emission.symbols if name == "probs" else ())] * (emission.order + 1)
        elif components:
            axes[1:] = [("term", components)]
        elif isinstance(emission, GeneralizedLinear):
            outcomes = emission.family.symbols if isinstance(emission.family, Categorical) else None
            terms = emission.list_input_terms(name) if name.startswith("input_coefficients") else []
            axes[1:] = [("term", outcomes) if outcomes else axes[1], ("term", terms)]
        elif name.endswith("coefficients"):
            is_lagged = name == "coefficients" and emission.max_lag
            levels = frozendict({key: each for key, each in emission.get_input_levels().items() if each})
            terms = format_lags(columns, emission.max_lag) if is_lagged else list_terms(emission.input_names, levels)
            axes[2] = ("term", terms)
        yield prefix + name, axes
    if isinstance(emission, Wrapper):
        inner_states = [f"{state} {component}" for state in states for component in components] or states
        for index, (name, inner) in enumerate(emission.get_wrapped_emissions().items()):
            selection = slice(*emission.column_ranges[index]) if isinstance(emission, Independent) else slice(None)
            yield from _iterate_emission_axes(inner, f"{prefix}{name}.", inner_states, columns[selection])
