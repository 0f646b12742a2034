"""Type aliases for arrays and user input, and the sum of sufficient statistics."""

from typing import Any, Protocol, Self, cast

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Array = NDArray[Any]  # The dtype is known only at run time. Prefer one of the three above.
type DataSource = object  # An array, list, mapping, dataframe, path, lt.Data or SequenceDataset; validated on use.
Seed = int | np.random.Generator | None


class _Addable(Protocol):
    def __add__(self, other: object, /) -> Self: ...


def add_statistics[Statistics](first: Statistics, second: Statistics) -> Statistics:
    """Add two sets of sufficient statistics.

    Parameters
    ----------
    first, second : object
        Values that support `+`, or equally nested tuples of them, which are added element by element.

    Returns
    -------
    object
        The sum, with the same nesting. A named tuple becomes a plain tuple.
    """
    if isinstance(first, tuple):
        return cast("Statistics", tuple(map(add_statistics, first, cast("tuple[object, ...]", second), strict=True)))
    return cast("Statistics", cast("_Addable", first) + second)
