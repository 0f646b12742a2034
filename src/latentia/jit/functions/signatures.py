"""Inspection of user functions' signatures, and argument binding for both numbers and symbols."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Option

Function = Callable[..., Any]
ArgumentSpan = tuple[str, str, int, int]  # An argument's name, source buffer ("x" or "row"), offset and size.
type Params = Mapping[str, ArrayLike] | ArrayLike | None
type ParamsLayout = tuple[tuple[str | None, tuple[int, ...]], ...] | None  # Each parameter's name and shape.
type FlatParams = tuple[ParamsLayout, Floats]
type ArrayReader = Callable[[str, int, int], Floats]  # Maps a source buffer, an offset and a size to an array.
KEYWORDS = ("t", "dt", "u", "params", "rng")


def list_parameters(function: Function) -> tuple[inspect.Parameter, ...]:
    """Return a function's parameters.

    Parameters
    ----------
    function : callable
        One without a signature, such as a ufunc, is treated as taking `*arguments`.

    Returns
    -------
    tuple of inspect.Parameter
        The parameters, in declaration order.
    """
    if type(function) is FunctionType and not vars(function):
        return _read_cached_parameters(function, len(function.__defaults__ or ()))
    try:
        return _read_parameters(function)
    except TypeError, ValueError:
        return (inspect.Parameter("arguments", inspect.Parameter.VAR_POSITIONAL),)


@lru_cache(256)
def _read_cached_parameters(function: Function, _: int) -> tuple[inspect.Parameter, ...]:
    return _read_parameters(function)


def _read_parameters(function: Function) -> tuple[inspect.Parameter, ...]:
    # An annotation may name a type that is imported only under TYPE_CHECKING.
    return tuple(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())


def list_accepted_arguments(function: Function, names: Iterable[str]) -> list[str]:
    """Select the names that are parameters of a function.

    Parameters
    ----------
    function : callable
        The function to inspect.
    names : iterable of str
        Candidate parameter names.

    Returns
    -------
    list of str
        The candidates that `function` declares.
    """
    declared_names = [parameter.name for parameter in list_parameters(function)]
    return [name for name in names if name in declared_names]


def bind_parameters(
    name: str, function: object, leading_arguments: tuple[str, ...], random: bool = False
) -> list[inspect.Parameter]:
    """Validate a user function's signature, and match its parameters to the available arguments.

    Parameters
    ----------
    name : str
        The function's name in error messages.
    function : object
        The value that the user passed.
    leading_arguments : tuple of str
        Names of the required arguments.
    random : bool, default False
        Whether the function may take `rng`.

    Returns
    -------
    list of inspect.Parameter
        One parameter per leading argument, followed by the keyword parameters that the function declares.
    """
    usage = ", ".join((*leading_arguments, *(["rng"] if random else [])))
    if not callable(function):
        raise ModelError(t"{name:parameter} must be a function of ({usage}); got {type(function).__name__}.")
    declared = [parameter for parameter in list_parameters(function) if parameter.kind != parameter.VAR_KEYWORD]
    if declared and declared[0].kind == declared[0].VAR_POSITIONAL:
        declared[:1] = [
            inspect.Parameter(argument, inspect.Parameter.POSITIONAL_ONLY) for argument in leading_arguments
        ]
    declared = [parameter for parameter in declared if parameter.kind != parameter.VAR_POSITIONAL]
    candidates = [parameter for parameter in declared if parameter.name not in KEYWORDS]
    if len(candidates) < len(leading_arguments):  # The state of an ODE is often named u.
        candidates = [parameter for parameter in declared if parameter.name == "u" or parameter.name not in KEYWORDS]
    leading_parameters = candidates[: len(leading_arguments)]
    # Parameters with the documented names match in any order.
    if {parameter.name for parameter in leading_parameters} == set(leading_arguments):
        leading_parameters.sort(key=lambda parameter: leading_arguments.index(parameter.name))
    keyword_parameters = [parameter for parameter in declared if parameter not in leading_parameters]
    unknown = [
        parameter.name
        for parameter in keyword_parameters
        if parameter.name not in KEYWORDS and parameter.default is parameter.empty
    ]
    if len(leading_parameters) < len(leading_arguments) or unknown:
        raise ModelError(
            t"{name:parameter} takes ({', '.join(parameter.name for parameter in declared)}), "
            t"but it must take ({usage}), followed only by parameters named t, dt, u or params."
        )
    if not random and any(
        parameter.name == "rng" and parameter.default is parameter.empty for parameter in keyword_parameters
    ):
        raise ModelError(
            t"{name:parameter} takes rng, but it must not be random. For non-Gaussian noise, use lt.StateSpace."
        )
    return leading_parameters + [
        parameter
        for parameter in keyword_parameters
        if parameter.name in KEYWORDS and (random or parameter.name != "rng")
    ]


@dataclass(frozen=True)
class CallSignature:
    """The argument layout and output size of a user function.

    Parameters
    ----------
    name : str
        The function's name in error messages.
    leading_arguments : tuple of ArgumentSpan
        Locations of the required arguments.
    output_count : int
        Number of outputs, or 0 if unknown.
    input_count : int, default 0
        Length of `u`.
    has_times : bool, default True
        Whether the data has times.
    random : bool, default False
        Whether the function may take `rng`.
    log_density : bool, default False
        Whether -inf is a valid output.
    """

    name: str
    leading_arguments: tuple[ArgumentSpan, ...]
    output_count: int
    input_count: int = 0
    has_times: bool = True
    random: bool = False
    log_density: bool = False

    def get_buffer_size(self, source: str) -> int:
        """Return the number of elements that the leading arguments require in a buffer.

        Parameters
        ----------
        source : {"x", "row"}
            The buffer.

        Returns
        -------
        int
            The largest end offset, or 0 if no argument uses the buffer.
        """
        return max((start + size for _, buffer, start, size in self.leading_arguments if buffer == source), default=0)

    def bind_parameters(self, function: Function, has_params: bool) -> list[inspect.Parameter]:
        """Match a function's parameters, and omit optional parameters for which the model or the data has no value.

        Parameters
        ----------
        function : callable
            The user function.
        has_params : bool
            Whether the model has `params`.

        Returns
        -------
        list of inspect.Parameter
            The parameters that receive a value.
        """
        bound = bind_parameters(self.name, function, tuple(span[0] for span in self.leading_arguments), self.random)
        is_unavailable = {"u": not self.input_count, "params": not has_params, "dt": not self.has_times}
        explanations = {
            "u": t"the data has no inputs. Pass {Option('inputs', code='lt.Data(..., inputs=...)')}",
            "params": "the model has no params=",
        }
        leading_parameters, keyword_parameters = (
            bound[: len(self.leading_arguments)],
            bound[len(self.leading_arguments) :],
        )
        for parameter in keyword_parameters:
            if (
                parameter.name in explanations
                and is_unavailable[parameter.name]
                and parameter.default is parameter.empty
            ):
                raise ModelError(t"{self.name:parameter} takes {parameter.name}, but {explanations[parameter.name]}.")
        return leading_parameters + [
            parameter
            for parameter in keyword_parameters
            if not is_unavailable.get(parameter.name) or parameter.default is parameter.empty
        ]

    def call_function(
        self, function: Function, arguments: list[inspect.Parameter], read_array: ArrayReader, **keywords: object
    ) -> Any:
        """Call a user function.

        Parameters
        ----------
        function : callable
            The user function, or its tracing proxy.
        arguments : list of inspect.Parameter
            The result of `bind_parameters`.
        read_array : callable
            Maps a source buffer, an offset and a size to an array.
        **keywords
            Values of `t`, `dt`, `params` and `rng`.

        Returns
        -------
        object
            The function's result, not validated.
        """
        values: list[object] = [read_array(*span[1:]) for span in self.leading_arguments]
        values += [
            read_array("row", 2, self.input_count) if parameter.name == "u" else keywords[parameter.name]
            for parameter in arguments[len(values) :]
        ]
        pairs = list(zip(arguments, values, strict=True))
        positional = [value for parameter, value in pairs if parameter.kind == parameter.POSITIONAL_ONLY]
        return function(
            *positional,
            **{parameter.name: value for parameter, value in pairs if parameter.kind != parameter.POSITIONAL_ONLY},
        )


def flatten_params(params: Params) -> FlatParams:
    """Concatenate a model's `params` into one vector.

    Parameters
    ----------
    params : dict, array_like or None
        The values to flatten.

    Returns
    -------
    layout : tuple or None
        Each parameter's name and shape.
    values : ndarray
        The values, followed by one zero so that the buffer is never empty.
    """
    if params is None:
        return None, np.zeros(1)
    named_values: Mapping[Any, ArrayLike] = params if isinstance(params, Mapping) else {None: params}
    arrays = [np.asarray(value, float) for value in named_values.values()]
    layout = tuple(zip(named_values, (a.shape for a in arrays), strict=True))
    return layout, np.concatenate([*(a.ravel() for a in arrays), [0]])


def unflatten_params(layout: ParamsLayout, read_array: ArrayReader) -> Params:
    """Invert `flatten_params`.

    Parameters
    ----------
    layout : tuple or None
        Each parameter's name and shape.
    read_array : callable
        Maps `"params"`, an offset and a size to an array.

    Returns
    -------
    dict or ndarray
        The `params` argument of a user function.
    """
    named_values: dict[Any, ArrayLike] = {}
    start = 0
    for name, shape in layout or ():
        values = read_array("params", start, int(np.prod(shape)))
        named_values[name], start = values.reshape(shape) if shape else values[0], start + values.size
    return named_values.get(None, named_values)
