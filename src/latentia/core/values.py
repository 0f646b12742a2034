"""The base class of immutable objects that are defined by their constructor arguments."""

import inspect
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, Self, override

import numpy as np


class ValueObject:
    """An object whose attributes are assigned once, and which exposes each constructor argument as an attribute.

    Equality, `repr`, pickling and saved files are derived from those attributes. Arrays become read-only.
    """

    # The constructor arguments that a class's compiled fast paths implement. It is not inherited.
    compiled_arguments: ClassVar[frozenset[str]]

    @property
    def is_compilable(self) -> bool:
        """Whether this very class declares `compiled_arguments`, and every other argument has its default."""
        if (supported := vars(type(self)).get("compiled_arguments")) is None:
            return False
        defaults = _get_defaults(type(self))  # type: ignore[arg-type]
        # An argument that selects another class has no attribute in this one.
        values = vars(self)
        return all(_is_default(values[name], defaults[name]) for name in (defaults.keys() - supported) & values.keys())

    @override
    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise AttributeError(f"{type(self).__name__} is immutable. Create a new instance to change {name}.")
        self.__setstate__({name: value})

    @override
    def __getstate__(self) -> dict[str, object]:
        state = self.__dict__.copy()
        for name in _list_cached_properties(type(self)):  # type: ignore[arg-type]
            state.pop(name, None)
        return state

    def __setstate__(self, state: Mapping[str, object]) -> None:
        for value in state.values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)
        self.__dict__.update(state)

    def replace_unchecked(self, **changes: object) -> Self:
        """Copy this object with some attributes replaced, bypassing the constructor and its validation.

        Parameters
        ----------
        **changes
            New attribute values. Arrays are made read-only, not copied.

        Returns
        -------
        Self
            The copy, without the values of cached properties.
        """
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__getstate__())
        copy.__setstate__(changes)
        return copy

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that recreate this object.

        Returns
        -------
        dict
            Values by argument name.
        """
        return {name: getattr(self, name) for name in _get_defaults(type(self))}  # type: ignore[arg-type]

    @override
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _are_equal(self.get_arguments(), other.get_arguments())

    @override
    def __hash__(self) -> int:
        return hash(type(self))

    @override
    def __repr__(self) -> str:
        defaults = _get_defaults(type(self))  # type: ignore[arg-type]
        arguments = [
            f"{name}={_format_argument(value)}"
            for name, value in self.get_arguments().items()
            if not _are_equal(value, defaults.get(name))
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"


@cache
def _get_defaults(cls: type) -> dict[str, object]:
    parameters = inspect.signature(cls).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}


@cache
def _list_cached_properties(cls: type) -> list[str]:
    return [name for name, member in inspect.getmembers(cls) if isinstance(member, cached_property)]


def _is_default(value: object, default: object) -> bool:
    """Compare an attribute with its argument's default, for which an empty collection may stand if it is None."""
    return value is default or (isinstance(value, str | tuple | frozendict) and (value or None) == default)


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return list(first) == list(second) and all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second, strict=True))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)  # type: ignore[arg-type]
    if is_dataclass(first) and "saved_type" in vars(type(first)):  # A built-in function, which is hashed by identity.
        return type(first) is type(second) and _are_equal(vars(first), vars(second))
    return bool(first == second)


def _format_argument(value: object) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value)
    return " ".join(np.array2string(value, precision=4, separator=", ", threshold=50).split())
