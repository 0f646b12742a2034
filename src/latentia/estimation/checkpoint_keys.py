"""The registry of the parameter keys in checkpoints.

A key is a parameter's public path, such as ``emission.means`` or ``dynamics_cov``, so it depends on no class name and
no private attribute. Each type that contains parameters registers how to reach them with `map_parameters`.
"""

from collections.abc import Callable
from functools import singledispatch
from itertools import count
from typing import Any

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.emissions.wrapper import Wrapper
from latentia.models.continuous.parameterized import ParameterizedModel
from latentia.models.continuous.switching import SwitchingLinear
from latentia.models.hmm import HMM
from latentia.parameters.group import ParameterGroup
from latentia.transitions.gate import Gate

type ParameterFunction = Callable[[str, Floats], Floats]


@singledispatch
def map_parameters(owner: object, prefix: str, function: ParameterFunction) -> Any:
    """Apply a function to every parameter that estimation can change.

    Parameters
    ----------
    owner : model or ParameterGroup
        The object that holds the parameters.
    prefix : str
        Prefix of its keys.
    function : callable
        Takes a parameter's key and stored value, and returns the new value.

    Returns
    -------
    model or ParameterGroup
        A copy of the same type with the new values.
    """
    raise ModelError(t"{'checkpoint':parameter} does not support a model of type {type(owner).__name__}. Omit it.")


@map_parameters.register
def _map_group(owner: ParameterGroup, prefix: str, function: ParameterFunction) -> ParameterGroup:
    # Overrides of `get_parameters` add nested groups and expand compact values, so use the base implementation.
    values = ParameterGroup.get_parameters(owner)
    return owner.replace_unchecked(**{name: function(prefix + name, value) for name, value in values.items()})


@map_parameters.register(Wrapper)
def _map_wrapper(owner: Wrapper[object], prefix: str, function: ParameterFunction) -> ParameterGroup:
    indices = count()
    wrapper = owner.map_emissions(lambda emission: map_parameters(emission, f"{prefix}{next(indices)}.", function))
    return _map_group(wrapper, prefix, function)


@map_parameters.register
def _map_gate(owner: Gate, prefix: str, function: ParameterFunction) -> ParameterGroup:
    context = map_parameters(owner.context, f"{prefix}context.", function)
    return _map_group(owner.replace_unchecked(context=context), prefix, function)


@map_parameters.register
def _map_hmm(owner: HMM, prefix: str, function: ParameterFunction) -> HMM:
    return owner.with_groups(
        initial=map_parameters(owner.initial, f"{prefix}initial.", function),
        transitions=map_parameters(owner.transitions, f"{prefix}transitions.", function),
        emission=map_parameters(owner.emission, f"{prefix}emission.", function),
    )


@map_parameters.register
def _map_switching_model(owner: SwitchingLinear, prefix: str, function: ParameterFunction) -> SwitchingLinear:
    regimes = (map_parameters(regime, f"{prefix}regimes.{k}.", function) for k, regime in enumerate(owner.regimes))
    return owner.replace_unchecked(regimes=tuple(regimes)).with_chain(
        map_parameters(owner.transitions, f"{prefix}transitions.", function),
        map_parameters(owner.initial, f"{prefix}initial.", function),
    )


@map_parameters.register
def _map_continuous_model(owner: ParameterizedModel, prefix: str, function: ParameterFunction) -> ParameterizedModel:
    changes = {}
    for name, value in owner.get_learnable_parameters().items():
        # An unchanged entry of `params` keeps its type, which may be an integer.
        if value is not None and not np.array_equal(new_value := function(prefix + name, np.asarray(value)), value):
            changes[name] = new_value
    return owner.with_values(changes) if changes else owner
