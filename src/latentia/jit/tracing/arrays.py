"""Arrays of symbols, and symbolic implementations of the NumPy functions that do not accept object arrays."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from latentia.core.arrays import Array
from latentia.jit.tracing.operations import FUNCTIONS, exp, log, maximum, sqrt
from latentia.jit.tracing.symbols import (
    Number,
    Symbol,
    UntraceableError,
    apply_operation,
    combine_all,
    to_numeric,
    where,
)

type Operand = Any  # An argument or result at NumPy's dispatch boundary: a scalar, symbol, array or nested sequence.

_MAX_OBJECT_ARRAY_SIZE = 4096  # Larger float arrays are not converted to object dtype.


class TracedArray(np.ndarray):
    """An object array of symbols and floats. NumPy implements its indexing, stacking and matrix products."""

    @override
    def __array_ufunc__(self, *arguments: Operand, **options: Operand) -> Operand:
        return apply_ufunc(*arguments, **options)

    @override
    def __array_function__(
        self,
        function: Callable[..., Operand],
        types: object,
        arguments: Iterable[Operand],
        options: Mapping[str, Operand],
    ) -> Operand:
        return call_numpy(function, *arguments, **options)

    @override
    def __getitem__(self, index: Operand) -> Operand:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if type(first) is Symbol:
            return _index_by_symbol(_unwrap_traced(self), first)[tuple(rest)]
        return super().__getitem__(index)

    @override
    def __setitem__(self, index: Operand, value: Operand) -> None:
        if (
            isinstance(index, TracedArray)
            and index.dtype == object
            and index.shape == self.shape
            and not np.ndim(value)
        ):
            index, value = ..., call_numpy(np.where, index, value, self)
        super().__setitem__(index, value)

    @override
    def astype(self, dtype: DTypeLike, *_: object, **__: object) -> Operand:  # type: ignore[override]
        """Convert the elements as `numpy.ndarray.astype` does.

        Parameters
        ----------
        dtype : data-type
            A float, boolean or integer type. Other arguments are ignored.

        Returns
        -------
        TracedArray
            The converted values.
        """
        if not contains_symbol(self):
            return to_traced(_unwrap_traced(self).astype(dtype))
        kind = np.dtype(dtype).kind
        if kind == "b":
            return self != 0
        return self * 1.0 if kind == "f" else np.trunc(self)

    @override
    def mean(self, *arguments: Operand, **options: Operand) -> Operand:
        """Compute the arithmetic mean.

        Parameters
        ----------
        *arguments, **options
            As for `numpy.ndarray.sum`.

        Returns
        -------
        TracedArray, Symbol or float
            The mean over the given axes.
        """
        total = self.sum(*arguments, **options)
        return total / (self.size // np.size(total))

    @override
    def dot(self, other: ArrayLike) -> Operand:  # type: ignore[override]
        """Compute a dot product.

        Parameters
        ----------
        other : array_like
            The right operand.

        Returns
        -------
        TracedArray, Symbol or float
            The result of `numpy.dot`.
        """
        return call_numpy(np.dot, self, other)


Symbol.__array_ufunc__ = TracedArray.__array_ufunc__


def contains_symbol(value: object) -> bool:
    """Test whether a value is or contains a symbol.

    Parameters
    ----------
    value : object
        A scalar, an array or a nested sequence.

    Returns
    -------
    bool
        Whether any element is a symbol.
    """
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(type(item) is Symbol for item in value.flat)
    return any(map(contains_symbol, value)) if isinstance(value, list | tuple) else type(value) is Symbol


def to_traced(value: Operand) -> Operand:
    """Convert arrays to `TracedArray`, so that they accept symbols.

    Parameters
    ----------
    value : object
        An array, a list or tuple of arrays, or any other value.

    Returns
    -------
    object
        `value`, with its arrays converted.
    """
    if type(value) in (list, tuple):
        return type(value)(map(to_traced, value))
    if not isinstance(value, np.ndarray):
        return value
    if type(value) not in (np.ndarray, np.memmap, TracedArray):
        raise UntraceableError(f"uses a NumPy {type(value).__name__}")
    return (value.astype(object) if value.dtype.kind == "f" and value.size <= _MAX_OBJECT_ARRAY_SIZE else value).view(
        TracedArray
    )


def _unwrap_traced(value: Operand) -> Operand:
    """Convert each `TracedArray` to an object array if it contains a symbol, and otherwise to a float array."""
    if type(value) in (list, tuple):
        return type(value)(map(_unwrap_traced, value))
    if not isinstance(value, TracedArray):
        return value
    array = value.view(np.ndarray)
    return array if array.dtype != object or contains_symbol(array) else array.astype(float)


def _to_object_array(value: object) -> Array:
    # An operation on a NumPy scalar and a symbol would dispatch to `apply_ufunc` recursively.
    return np.asarray(value.item() if isinstance(value, np.generic) else _unwrap_traced(value), dtype=object)


def apply_ufunc(function: np.ufunc, method: str, *inputs: Operand, out: Operand = None, **options: Operand) -> Operand:
    """Apply a NumPy or SciPy ufunc to operands that may contain symbols.

    Parameters
    ----------
    function : numpy.ufunc
        The ufunc.
    method : str
        The ufunc method, such as `"__call__"` or `"reduce"`.
    *inputs : array_like
        The operands.
    out : tuple of ndarray, optional
        The output array.
    **options
        Other arguments of the method.

    Returns
    -------
    TracedArray, Symbol or float
        The result.
    """
    name = function.__name__
    if not contains_symbol(inputs):
        result = getattr(function, method)(*_unwrap_traced(inputs), **options)
    elif name == "matmul":
        result = np.matmul(*map(_to_object_array, inputs))
    elif name in FUNCTIONS and method != "at":
        options.pop("dtype", None)
        if name == "add" and method != "__call__":  # A sum converts booleans to numbers.
            inputs = (np.frompyfunc(to_numeric, 1, 1)(_to_object_array(inputs[0])), *inputs[1:])
        identity = {"identity": None} if method == "reduce" else {}
        elementwise = np.frompyfunc(FUNCTIONS[name], function.nin, 1, **identity)
        result = getattr(elementwise, method)(*map(_to_object_array, inputs), **options)
    else:
        raise UntraceableError(f"calls {name}")
    if out is None:
        return to_traced(result)
    out[0][...] = result
    return out[0]


def call_numpy(function: Callable[..., Operand], *arguments: Operand, **options: Operand) -> Operand:
    """Call a NumPy function with arguments that may contain symbols.

    Parameters
    ----------
    function : callable
        The NumPy or SciPy function.
    *arguments, **options
        Its arguments.

    Returns
    -------
    object
        Its result, with arrays converted to `TracedArray`.
    """
    if isinstance(function, np.ufunc):
        out = options.pop("out", None) if len(arguments) == function.nin else arguments[function.nin]
        return apply_ufunc(
            function, "__call__", *arguments[: function.nin], out=None if out is None else (out,), **options
        )
    name = function.__name__
    if name in ("copyto", "fill_diagonal", "put", "place", "putmask") or "out" in options:
        raise UntraceableError(f"calls {name} to write in place")
    if (
        name in ("asarray", "asanyarray")
        and isinstance(arguments[0], TracedArray)
        and _is_float_dtype(arguments[1:], options)
    ):
        return arguments[0]
    if contains_symbol((*arguments, *options.values())):
        if name in _SYMBOLIC_IMPLEMENTATIONS and (function.__module__.startswith("numpy") or name == "logsumexp"):
            first, *rest = arguments  # A later int argument may be an axis.
            return to_traced(
                _SYMBOLIC_IMPLEMENTATIONS[name](
                    _to_object_array(first), *(a if type(a) is int else _to_object_array(a) for a in rest), **options
                )
            )
        if name in ("array", "asarray", "full") and _is_float_dtype(arguments[1 + (name == "full") :], options):
            arguments, options = arguments[: 1 + (name == "full")], options | {"dtype": object}
        elif name.endswith("_like") and _is_float_dtype((), options):
            options |= {"dtype": object}
    unwrapped, options = _unwrap_traced(arguments), {key: _unwrap_traced(value) for key, value in options.items()}
    result = function(*unwrapped, **options)
    if (
        unwrapped and isinstance(arguments[0], TracedArray) and _is_view(result, unwrapped[0])
    ):  # Writes to a view must modify the original array.
        result = function(arguments[0].view(np.ndarray), *unwrapped[1:], **options)
    return to_traced(result)


def _is_view(result: object, array: Array) -> bool:
    parts = result if isinstance(result, list | tuple) else [result]
    return any(isinstance(part, np.ndarray) and np.may_share_memory(part, array) for part in parts)


def _is_float_dtype(rest: tuple[Operand, ...], options: dict[str, Operand]) -> bool:
    return np.dtype(rest[0] if rest else options.get("dtype")) == np.float64


def _index_by_symbol(array: Array, symbol: Symbol) -> Array:
    """Return `array[index]`, or NaN if `index` is out of bounds or not an integer."""
    n, size = len(array), array[0].size
    index = where(symbol < 0, symbol + n, symbol)
    is_in_bounds = combine_all(index >= 0, index < n, apply_operation("floor", index) == index)
    if n <= 8 or array.dtype == object:
        entries: list[Number] = [math.nan] * size
        for i, values in enumerate(array.reshape(n, size).tolist()):
            entries = [where(index == i, value, entry) for value, entry in zip(values, entries, strict=True)]
    else:
        symbol.graph.tables.append(table := np.array(array, dtype=float, order="C"))
        start = where(is_in_bounds, index, 0.0) * size
        entries = [
            where(is_in_bounds, apply_operation("lookup", start + i, table.ctypes.data), math.nan) for i in range(size)
        ]
    return to_traced(np.array(entries, dtype=object).reshape(array.shape[1:]))


def _solve_linear_system(matrix: Array, right: Array) -> Array:
    """Solve by Gauss-Jordan elimination with branch-free partial pivoting."""
    n = len(matrix)
    rows = list(to_traced(np.column_stack((matrix, right))))
    for i in range(n):
        for j in range(i + 1, n):
            should_swap = abs(rows[j][i]) > abs(rows[i][i])
            rows[i], rows[j] = (
                call_numpy(np.where, should_swap, rows[j], rows[i]),
                call_numpy(np.where, should_swap, rows[i], rows[j]),
            )
        pivot = to_traced(rows[i] / rows[i][i])
        rows = [pivot if j == i else row - row[i] * pivot for j, row in enumerate(rows)]
    return _to_object_array(rows)[:, n:].reshape(right.shape)


def compute_cholesky(matrix: Array) -> Array:
    """Compute a Cholesky decomposition symbolically.

    Parameters
    ----------
    matrix : ndarray of shape (n, n)
        A symmetric positive definite matrix of symbols and floats.

    Returns
    -------
    ndarray of shape (n, n)
        The lower triangular factor.
    """
    root = np.zeros(matrix.shape, dtype=object)
    for i, j in zip(*np.tril_indices(len(matrix)), strict=True):
        residual = matrix[i, j] - sum(root[i, :j] * root[j, :j])
        root[i, j] = sqrt(residual) if i == j else residual / root[j, j]
    return root


def _interpolate_linear(x: Number, points: Array, values: Array) -> Number:
    """Evaluate `numpy.interp` at one point, by binary search."""
    last = len(points) - 1
    low: Number = 0.0
    knots, heights = to_traced(points), to_traced(values)
    for power in reversed(range(last.bit_length())):
        middle = FUNCTIONS["minimum"](low + 2**power, last - 1)
        low = where(knots[middle if type(middle) is Symbol else int(middle)] <= x, middle, low)
    fraction = FUNCTIONS["clip"]((x - knots[low]) / (knots[low + 1] - knots[low]), 0.0, 1.0)
    return heights[low] + fraction * (heights[low + 1] - heights[low])


def _clip_scalar(a: Number, low: Number, high: Number) -> Number:
    return FUNCTIONS["clip"](a, -math.inf if low is None else low, math.inf if high is None else high)


def _log_sum_exp(a: Array) -> Number:
    largest = maximum(to_traced(a).max(), -1e308)
    return largest + log(sum(exp(item - largest) for item in a.flat))


_SYMBOLIC_IMPLEMENTATIONS: dict[str, Callable[..., Operand]] = {
    "where": np.frompyfunc(where, 3, 1),
    "clip": lambda a, a_min, a_max: np.frompyfunc(_clip_scalar, 3, 1)(
        a, _to_object_array(a_min), _to_object_array(a_max)
    ),
    "round": lambda a, decimals=0: np.frompyfunc(round, 2, 1)(a, decimals),
    "norm": lambda a, *, axis=None: np.sqrt(to_traced(a * a).sum(axis=axis)),
    "solve": _solve_linear_system,
    "inv": lambda a: _solve_linear_system(a, np.eye(len(a))),
    "cholesky": compute_cholesky,
    "interp": lambda x, xp, fp: np.frompyfunc(lambda a: _interpolate_linear(a, xp, fp), 1, 1)(x),
    "logsumexp": _log_sum_exp,
    "max": lambda a, axis=None: to_traced(a).max(axis),
    "min": lambda a, axis=None: to_traced(a).min(axis),
    "mean": lambda a, axis=None: to_traced(a).mean(axis),
    "any": lambda a, axis=None: np.logical_or.reduce(to_traced(a), axis),
    "all": lambda a, axis=None: np.logical_and.reduce(to_traced(a), axis),
}
