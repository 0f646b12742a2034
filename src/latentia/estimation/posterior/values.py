"""Access to any model's parameters by the names that `Model.get_parameters` uses."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from latentia.core.arrays import Floats
from latentia.emissions.wrapper import Wrapper
from latentia.models.base import Model
from latentia.models.continuous.parameterized import ParameterizedModel
from latentia.models.continuous.switching import SwitchingLinear
from latentia.models.hmm import HMM
from latentia.numerics.angles import wrap_angles
from latentia.parameters.constraints import Angle
from latentia.parameters.group import ParameterGroup


def find_owner(model: Model, name: str) -> tuple[ParameterGroup | ParameterizedModel, str]:
    """Find the component that stores a parameter.

    Parameters
    ----------
    model : model
        The model.
    name : str
        A dotted name, such as "emission.means".

    Returns
    -------
    tuple of (ParameterGroup or ParameterizedModel, str)
        The component, and the parameter's name within it.
    """
    if isinstance(model, SwitchingLinear) and not name.startswith(("initial.", "transitions.")):
        if not name.startswith("regimes."):  # A tied parameter.
            return model.regimes[0], name
        _, index, key = name.split(".", 2)
        return model.regimes[int(index)], key
    if isinstance(model, ParameterizedModel) and not isinstance(model, SwitchingLinear):
        return model, name
    first, *prefixes, key = name.split(".")
    group = getattr(model, first)
    for prefix in prefixes:
        group = group.get_wrapped_emissions()[prefix] if isinstance(group, Wrapper) else getattr(group, prefix)
    return group, key


def replace_parameters[M: Model](model: M, values: Mapping[str, Floats]) -> M:
    """Replace the values of parameters, without validation.

    Parameters
    ----------
    model : model
        A model whose parameters all have values.
    values : mapping of str to ndarray
        New values, with the names and shapes of `get_parameters`.

    Returns
    -------
    model
    """
    if isinstance(model, SwitchingLinear):
        return cast(M, _replace_switching_values(model, values))
    if isinstance(model, ParameterizedModel):
        keys = model.get_parameter_keys()
        return model.with_values({keys[name]: value for name, value in values.items()})
    hmm = cast(HMM, model)
    groups = hmm.get_parameter_groups()
    return cast(M, hmm.with_groups(**{key: _replace_values(groups[key], part) for key, part in _split_names(values)}))


def _replace_switching_values(model: SwitchingLinear, values: Mapping[str, Floats]) -> SwitchingLinear:
    parts = dict(_split_names(values))
    own_values = dict(_split_names(parts.get("regimes", {})))
    tied = {name: value for name, value in values.items() if name.removeprefix("params.") in (model.tied or ())}
    regimes = tuple(
        replace_parameters(regime, changes) if (changes := tied | own_values.get(str(index), {})) else regime
        for index, regime in enumerate(model.regimes)
    )
    transitions = _replace_values(model.transitions, parts.get("transitions", {}))
    initial = _replace_values(model.initial, parts.get("initial", {}))
    return model.with_chain(transitions, initial).replace_unchecked(regimes=regimes)


def _split_names(values: Mapping[str, Floats]) -> list[tuple[str, dict[str, Floats]]]:
    """Group the values that have dotted names by their first component."""
    parts: dict[str, dict[str, Floats]] = {}
    for name, value in values.items():
        prefix, _, remainder = name.partition(".")
        if remainder:
            parts.setdefault(prefix, {})[remainder] = value
    return list(parts.items())


def _replace_values[G: ParameterGroup](group: G, values: Mapping[str, Floats]) -> G:
    changes: dict[str, object] = {}
    for name, value in values.items():
        if isinstance(group.cached_constraints.get(name), Angle):
            changes[name] = wrap_angles(value)
        elif "." not in name:  # Diagonal covariances are stored as variances.
            is_diagonal = value.ndim == 3 and np.ndim(vars(group).get(name, value)) == 2
            changes[name] = np.array(value.diagonal(axis1=1, axis2=2) if is_diagonal else value, order="C")
    parts = dict(_split_names(values))
    if isinstance(group, Wrapper):
        inner_values = iter([parts.get(prefix, {}) for prefix in group.get_wrapped_emissions()])
        return group.map_emissions(lambda inner: _replace_values(inner, next(inner_values))).replace_unchecked(
            **changes
        )
    changes |= {prefix: _replace_values(getattr(group, prefix), part) for prefix, part in parts.items()}
    return group.replace_unchecked(**changes)
