"""Parsing of `fixed=` and of other options that list names."""

import reprlib
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Bools
from latentia.core.errors import ModelError
from latentia.core.messages import Option, Text

type Fixed = str | Iterable[str] | Mapping[str, ArrayLike] | None


def parse_fixed_masks(
    fixed: Fixed,
    values: Mapping[str, ArrayLike | None],
    owner: str,
    *,
    allow_state_masks: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> dict[str, Bools] | None:
    """Convert a `fixed` argument to one mask per parameter.

    Parameters
    ----------
    fixed : str, iterable of str, mapping or None
        Names of the parameters to fix entirely, or a boolean mask for each name.
    values : mapping of str to array_like or None
        Every parameter that can be fixed, and None for one that is unset.
    owner : str
        Name of the model or component, for error messages.
    allow_state_masks : bool, default False
        Whether a mask may cover only the leading axes of its parameter.
    aliases : mapping of str to str, optional
        Other accepted names for the keys of `values`.

    Returns
    -------
    dict of str to ndarray of bool, or None
        Read-only masks with the parameters' shapes. None if nothing is named.
    """
    if not isinstance(fixed, Mapping):
        fixed = dict.fromkeys(map(str, parse_names("fixed", fixed)), True)
    masks = {}
    for given_name, given_mask in fixed.items():
        name = aliases.get(given_name, given_name) if aliases else given_name
        if name not in values:
            raise ModelError(t'{"fixed":parameter}= names "{name}", but {owner} has only: {", ".join(values)}.')
        if (value := values[name]) is None:
            raise ModelError(t'{"fixed":parameter}= names "{name}", which has no value to hold. Give it a value too.')
        mask, shape = np.array(given_mask), np.shape(value)
        if mask.dtype != bool or mask.shape not in ((), shape[: mask.ndim] if allow_state_masks else shape):
            extent = "each state or each entry" if allow_state_masks else "each entry"
            raise ModelError(
                t"The mask for {name:parameter} must be True or False, or one of those for {extent} of shape {shape}; "
                t"got {mask.dtype} of shape {mask.shape}."
            )
        masks[name] = np.broadcast_to(mask.T, shape[::-1]).T
    return masks or None


def parse_names(option: str, given: object, advice: Text = "") -> tuple[str | int, ...]:
    """Convert an option that takes None, one name or several to a tuple.

    Parameters
    ----------
    option : str
        Name of the option, for the error message.
    given : object
        Its value. A column index may replace a name.
    advice : str or Template, optional
        Text to append to the error message.

    Returns
    -------
    tuple of str or int
        The distinct names.
    """
    if given is None:
        return ()
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    scalars = [item.item() if isinstance(item, np.generic) else item for item in items]
    names = tuple(scalar for scalar in scalars if isinstance(scalar, str | int))
    if len(set(names)) < len(scalars):
        raise ModelError(
            t"{option:parameter} must be a name or a list of distinct names; got {reprlib.repr(given)}.{advice}"
        )
    return names


def parse_input_names(inputs: object) -> tuple[str | int, ...]:
    """Convert a component's `inputs` argument to a tuple.

    Parameters
    ----------
    inputs : object
        None, or the names or indices of one or more input columns.

    Returns
    -------
    tuple of str or int
        The distinct names.
    """
    return parse_names(
        "inputs", inputs, t" Pass their values with {Option('inputs', code='lt.Data(table, inputs=...)')}."
    )
