"""Evaluation of a user function by the Python interpreter, with validation of its result."""

import inspect
from collections.abc import Callable, Sequence

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.jit.functions.signatures import (
    CallSignature,
    FlatParams,
    Function,
    Params,
    flatten_params,
    unflatten_params,
)

type Evaluator = Callable[[Floats], Floats]


class InvalidResultError(Exception):
    """A function returned an invalid result. The message has a `{row}` placeholder for the caller to fill."""

    def to_model_error(self, row: int) -> ModelError:
        """Convert to the public error type.

        Parameters
        ----------
        row : int
            Row number in the user's data.

        Returns
        -------
        ModelError
            The error, with the row number in its message.
        """
        before, _, after = str(self).partition("{row}")
        return ModelError(t"{before}{row:row}{after}")


def create_evaluator(
    call: CallSignature,
    function: Function,
    arguments: list[inspect.Parameter],
    params: FlatParams,
    row: Floats,
    rng: np.random.Generator | None = None,
) -> Evaluator:
    """Bind every argument of a function except the point.

    Parameters
    ----------
    call : CallSignature
        The function's argument layout and output size.
    function : callable
        The user function.
    arguments : list of inspect.Parameter
        The parameters that receive a value.
    params : FlatParams
        The model's flattened `params`.
    row : ndarray
        The row's `[t, dt, *u]`, followed by any other per-row values.
    rng : numpy.random.Generator, optional
        Passed to a random function.

    Returns
    -------
    callable
        Maps a point to the validated outputs, or raises `InvalidResultError`.
    """
    layout, values = params
    sources = {"row": row, "params": values}

    def read_array(source: str, start: int, size: int) -> Floats:
        return sources[source][start : start + size].copy()

    keywords = {"t": int(row[0]), "dt": float(row[1]), "rng": rng, "params": unflatten_params(layout, read_array)}

    def evaluate_point(point: Floats) -> Floats:
        sources["x"] = point
        outputs = _to_float_array(call.name, call.call_function(function, arguments, read_array, **keywords))
        if len(outputs) != (call.output_count or len(outputs) or 1):
            expected = call.output_count or "at least 1"
            raise InvalidResultError(
                f"{call.name} returned {len(outputs)} values at row {{row}}, but it must return {expected}."
            )
        if np.count_nonzero(is_valid := (outputs if call.log_density else abs(outputs)) < np.inf) < len(outputs):
            location = ", ".join(f"{span[0]} = {read_array(*span[1:])}" for span in call.leading_arguments)
            invalid_value = "NaN" if np.isnan(outputs).any() else outputs[is_valid.argmin()]
            raise InvalidResultError(
                f"{call.name} returned {invalid_value} at row {{row}}{f', for {location}' if location else ''}."
            )
        return outputs

    return evaluate_point


@np.errstate(all="ignore")
def evaluate_once(call: CallSignature, function: Function, params: Params, row: Floats, x: Floats) -> Floats:
    """Evaluate a function once, to determine its output size.

    Parameters
    ----------
    call : CallSignature
        The argument layout, with `output_count` equal to 0.
    function : callable
        The user function.
    params : dict, ndarray or None
        The model's `params`.
    row, x : ndarray
        The row's `[t, dt, *u]`, and the point.

    Returns
    -------
    ndarray
        The function's outputs.
    """
    arguments = call.bind_parameters(function, params is not None)
    try:
        return create_evaluator(call, function, arguments, flatten_params(params), row, np.random.default_rng(0))(x)
    except InvalidResultError as error:
        raise error.to_model_error(0) from None


def _to_float_array(name: str, result: Sequence[float]) -> Floats:
    try:
        values = np.asarray(result)
    except ValueError:  # A ragged sequence, such as a scalar and an array of length 1.
        values = np.concatenate([np.ravel(part) for part in result])
    if values.dtype.kind not in "fiub":
        raise InvalidResultError(f"{name} returned {result!r} at row {{row}}, but it must return real numbers.")
    return values.astype(float).ravel()
