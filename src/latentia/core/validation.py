"""Validation and conversion of users' arguments.

Each function takes the `name` of the argument. An identifier becomes the `parameter` field of the error. A phrase
("The number of states") is inserted as it is, and a `Message` keeps its own fields.
"""

from collections.abc import Hashable
from numbers import Integral, Real

import numpy as np

from latentia.core.arrays import Array, Bools, Floats, Seed
from latentia.core.errors import ModelError
from latentia.core.messages import Field, Message


def to_float_array(name: str, value: object) -> Floats:
    """Convert an argument to an array of floats.

    Parameters
    ----------
    name : str
        Name of the argument.
    value : object
        Must be a rectangular array of real numbers.

    Returns
    -------
    ndarray
        A float64 copy in C order.
    """
    try:
        if np.iscomplexobj(value):  # type: ignore[arg-type]
            raise TypeError("got complex values")
        if hasattr(value, "toarray"):
            raise TypeError("got a sparse matrix, which .toarray() converts")
        return np.array(value, dtype=float, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(t"{_mark_parameter(name)} must be a rectangular array of real numbers: {error}.") from None


def to_finite_array(name: str, value: object) -> Floats:
    """Convert an argument to a non-empty array of finite floats.

    Parameters
    ----------
    name : str
        Name of the argument.
    value : object
        Must be a non-empty rectangular array of finite real numbers.

    Returns
    -------
    ndarray
        A float64 copy in C order.
    """
    array = to_float_array(name, value)
    if array.size == 0:
        raise ModelError(t"{_mark_parameter(name)} is empty; it must have at least one value.")
    if not np.isfinite(array).all():
        raise ModelError(t"{describe_first_entry(name, array, ~np.isfinite(array))}, but it must be finite.")
    return array


def describe_first_entry(name: str, array: Array, invalid_mask: Bools) -> Message:
    """Describe the first invalid entry of an argument, for use in an error message.

    Parameters
    ----------
    name : str
        Name of the argument.
    array : ndarray
        Its value.
    invalid_mask : ndarray of bool
        Marks at least one entry of `array`.

    Returns
    -------
    Message
        Text such as "rates[1, 0] is -2".
    """
    index = np.argwhere(invalid_mask)[0].tolist()
    return Message(t"{_mark_parameter(name)}{index or ''} is {array[tuple(index)]:g}")


def validate_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Check that an argument is an integer within bounds.

    Parameters
    ----------
    name : str
        Name of the argument.
    value : object
        Must be a Python or NumPy integer, and not a bool.
    minimum, maximum : int
        Inclusive bounds. There is no upper bound by default.

    Returns
    -------
    int
        The value as a Python integer.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ModelError(t"{_mark_parameter(name)} must be an integer of at least {minimum}; got {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise ModelError(t"{_mark_parameter(name)} is {int(value):,}, past the limit of {maximum:,}.")
    return int(value)


def validate_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Check that an argument is one of the permitted values.

    Parameters
    ----------
    name : str
        Name of the argument.
    value : object
        Its value.
    choices : tuple
        The permitted values.
    """
    if not (isinstance(value, Hashable) and value in choices):
        raise ModelError(t"{_mark_parameter(name)} must be one of {', '.join(map(str, choices))}; got {value!r}.")


def validate_level(level: object) -> float:
    """Validate the coverage probability of an interval.

    Parameters
    ----------
    level : object
        The argument `level`.

    Returns
    -------
    float
        A number strictly between 0 and 1.
    """
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ModelError(t"{'level':parameter} must lie between 0 and 1; got {level!r}.")
    return float(level)


def create_generator(seed: Seed) -> np.random.Generator:
    """Create the random number generator for a `seed` argument.

    Parameters
    ----------
    seed : int, Generator or None
        None draws entropy from the operating system.

    Returns
    -------
    Generator
        `seed` itself, if it is a generator.
    """
    try:
        return np.random.default_rng(seed)
    except TypeError, ValueError:
        raise ModelError(
            t"{'seed':parameter} must be a non-negative integer, a NumPy Generator or None; got {seed!r}."
        ) from None


def _mark_parameter(name: str) -> Field | str:
    return Field("parameter", str(name)) if name.isidentifier() else name
