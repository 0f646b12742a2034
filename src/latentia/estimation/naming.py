"""Short descriptions of models and their components."""

from collections.abc import Sequence

from latentia.core.values import ValueObject
from latentia.emissions.wrapper import Wrapper
from latentia.models.base import Model
from latentia.models.continuous.arima import ARIMA
from latentia.models.hmm import HMM
from latentia.transitions.base import Transitions
from latentia.transitions.initial import Stationary
from latentia.transitions.weights import WeightedTransitions
lazy from latentia.emissions.generalized_linear import GeneralizedLinear
lazy from latentia.transitions.semi_markov import SemiMarkov


def describe_type(component: object) -> str:
    """Name a component's class and the classes of the emissions that it wraps.

    Parameters
    ----------
    component : object
        A model, emission or transition model.

    Returns
    -------
    str
        For example "ZeroInflated(Gamma)".
    """
    if isinstance(component, GeneralizedLinear):
        return describe_type(component.family)
    if not isinstance(component, Wrapper):
        return type(component).__name__
    wrapped_names = dict.fromkeys(map(describe_type, component.get_wrapped_emissions().values()))
    return f"{type(component).__name__}({', '.join(wrapped_names)})"


def create_model_labels(models: Sequence[Model]) -> list[str]:
    """Label each model with the settings that distinguish it from the others.

    Parameters
    ----------
    models : sequence of model
        The candidates of a selection.

    Returns
    -------
    list of str
        Distinct labels, such as "2 states, order 1".
    """
    descriptions = [_describe_model(model) for model in models]
    keys = {key for description in descriptions for key in description}
    varying_keys = {key for key in keys if len({each[key] for each in descriptions if key in each}) > 1}
    labels = [
        ", ".join(text for key, text in description.items() if key in varying_keys and text)
        or describe_type(model.emission if isinstance(model, HMM) else model)
        for model, description in zip(models, descriptions, strict=True)
    ]
    return [f"{label} (#{i + 1})" if labels.count(label) > 1 else label for i, label in enumerate(labels)]


def _describe_model(model: Model) -> dict[str, str]:
    """Return a phrase for each of a model's settings. That of a default may be empty."""
    phrases = {"model": type(model).__name__}
    if isinstance(model, ARIMA):
        return {"model": model.label, "regressors": _describe_arguments(model)["regressors"]}
    if not isinstance(model, HMM):
        return phrases | _describe_arguments(model)
    phrases["states"] = "1 state" if model.n_states == 1 else f"{model.n_states} states"
    phrases |= {"emission": describe_type(model.emission), **_describe_arguments(model.emission)}
    if not isinstance(model.transitions, WeightedTransitions):
        phrases |= {"transitions": describe_type(model.transitions), **_describe_arguments(model.transitions)}
        if isinstance(model.transitions, SemiMarkov):
            phrases["durations"] = f"{describe_type(model.transitions.durations)} durations"
        phrases["initial"] = "stationary" if isinstance(model.initial, Stationary) else ""
    return phrases


def _describe_arguments(component: ValueObject) -> dict[str, str]:
    """Return a phrase for each non-array constructor argument, including those of a wrapped emission."""
    phrases = {}
    for name, value in component.get_arguments().items():
        key = f"{name} of transitions" if isinstance(component, Transitions) else name
        if isinstance(value, bool):
            phrases[key] = name if value else ""
        elif isinstance(value, str | int | float | tuple):
            items = [str(item).removesuffix(".0") for item in (value if isinstance(value, tuple) else [value])]
            phrases[key] = f"{name} {' + '.join(items)}" if items else ""
        elif name == "emission" and isinstance(value, ValueObject):
            phrases |= _describe_arguments(value)
    return phrases
