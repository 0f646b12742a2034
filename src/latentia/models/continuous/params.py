"""Parsing of `params`, the values that a user's functions read, and of their `constraints`."""

import math
from collections.abc import Mapping, Sequence
from typing import NoReturn, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array
from latentia.parameters.constraints import Constraint
from latentia.parameters.intervals import Interval

type ParamValue = float | Floats
type Params = dict[str, ParamValue] | ParamValue | None
type ParamsLike = Mapping[str, ArrayLike] | ArrayLike | None
type BoundsLike = str | Sequence[float | None]
type ConstraintsLike = Mapping[str, BoundsLike] | BoundsLike | None

_NAMED_BOUNDS = {"real": (-math.inf, math.inf), "positive": (0.0, math.inf), "non-negative": (0.0, math.inf)}


class FrozenParams(dict[str, ParamValue]):
    """A read-only `params` mapping. Unlike `frozendict` it is a `dict`, as users' code and `json` expect."""

    def _reject_mutation(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise TypeError("A model is immutable. Create a new model to change its params.")

    __setitem__ = __delitem__ = __ior__ = update = pop = popitem = clear = setdefault = _reject_mutation

    @override
    def __reduce__(self) -> tuple[type, tuple[object]]:
        return FrozenParams, (dict(self),)


def parse_params(params: ParamsLike) -> Params:
    """Validate a `params` argument.

    Parameters
    ----------
    params : mapping, array_like or None
        Finite values.

    Returns
    -------
    dict, float, ndarray or None
        The same structure, with floats and read-only arrays.
    """
    if params is None:
        return None
    if not isinstance(params, Mapping):
        return freeze_value(to_finite_array("params", params))
    if not all(isinstance(name, str) for name in params):
        raise ModelError(t"The names in {'params':parameter} must be strings; got {list(params)}.")
    return {name: freeze_value(to_finite_array(f'params["{name}"]', value)) for name, value in params.items()}


def freeze_value(value: ParamValue) -> ParamValue:
    """Convert one entry of `params` to its stored form.

    Parameters
    ----------
    value : float or ndarray
        The entry.

    Returns
    -------
    float or ndarray
        A float for a scalar, and otherwise a read-only copy.
    """
    array = np.array(value)
    if not array.ndim:
        return float(array)
    array.setflags(write=False)
    return array


def convert_params_to_dict(params: Params) -> dict[str, ParamValue]:
    """Copy `params` to a dict.

    Parameters
    ----------
    params : dict, float, ndarray or None
        A model's `params`.

    Returns
    -------
    dict
        The entries by name. A single unnamed value has the key "params".
    """
    if params is None:
        return {}
    return dict(params) if isinstance(params, dict) else {"params": params}


def parse_constraints(constraints: ConstraintsLike, params: Params) -> dict[str, BoundsLike] | None:
    """Validate a `constraints` argument, and check that `params` satisfy it.

    Parameters
    ----------
    constraints : mapping, str, pair or None
        "positive", "real" or (low, high) for each name. A single one applies to every entry of `params`.
    params : dict, float, ndarray or None
        Parsed `params`.

    Returns
    -------
    dict or None
        A string or a pair of floats for each constrained name.
    """
    if constraints is None:
        return None
    values = convert_params_to_dict(params)
    if not isinstance(constraints, Mapping):
        constraints = dict.fromkeys(values or ["params"], constraints)
    for name, bounds in constraints.items():
        if name not in values:
            known_names = ", ".join(values) or "nothing"
            raise ModelError(t'{"constraints":parameter}= names "{name}", but params has only: {known_names}.')
        create_constraint(bounds).validate_value(name, np.asarray(values[name]))
    return {name: bounds if isinstance(bounds, str) else _parse_bounds(bounds) for name, bounds in constraints.items()}


def create_constraint(bounds: BoundsLike, unit: float | Floats = 1.0) -> Constraint:
    """Convert one entry of `constraints` to a constraint object.

    Parameters
    ----------
    bounds : str or pair
        "positive", "real" or (low, high), where None is unbounded.
    unit : float or ndarray, default 1
        Typical change in the parameter.

    Returns
    -------
    Constraint
        An `Interval`, or the real numbers.
    """
    low, high = _parse_bounds(bounds)
    return Constraint(unit) if (low, high) == _NAMED_BOUNDS["real"] else Interval(unit, low, high)


def _parse_bounds(bounds: BoundsLike) -> tuple[float, float]:
    try:
        low, high = _NAMED_BOUNDS[bounds] if isinstance(bounds, str) else bounds
        low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    except KeyError, TypeError, ValueError:
        low = high = math.nan
    if not low < high:
        raise ModelError(
            t'Each of {"constraints":parameter} must be "positive", "real" or a pair (low, high) with low < high; '
            t"got {bounds!r}."
        )
    return low, high
