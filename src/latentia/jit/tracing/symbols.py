"""Symbolic scalars, and the expression graph that records operations on them."""

import math
import numbers
import operator
from collections.abc import Callable, Container, Iterable
from functools import reduce
from typing import ClassVar, NoReturn, cast, final, override

import numpy as np

from latentia.core.arrays import Floats

MAX_OPERATIONS = 60_000
COMPARISONS = ("lt", "le", "eq", "ne")
type Number = Symbol | float
type BinaryOperator = Callable[[Number, Number], Number]


class UntraceableError(Exception):
    """A function cannot be represented as a graph. The message is a clause that follows "because it"."""


class Graph:
    """Operations in creation order, with common subexpressions shared.

    Parameters
    ----------
    is_refined : bool, default False
        Whether `discretize` takes its larger number of substeps.
    """

    def __init__(self, is_refined: bool = False) -> None:
        self.is_refined = is_refined
        self.is_refinable = False  # Whether the function called `discretize` with error control.
        self.symbols: list[Symbol] = []
        self.tables: list[Floats] = []  # Lookup tables that the machine code reads.
        self.draw_counts = (0, 0)  # Uniform and normal draws on the current path.
        self.resolve_condition: Callable[[Symbol], bool] = bool  # Resolves `if` conditions. `trace_branches` sets it.
        self.path_count = 0
        self.has_formatted_symbol = False  # Valid only on a path that raises an exception.
        self.domain_checks: list[Symbol] = []  # Results of `math` functions that raise instead of returning NaN.
        self._symbols_by_key: dict[tuple[str | int, ...], Symbol] = {}

    def intern_symbol(self, op: str, *args: Number) -> Symbol:
        """Return the symbol for an operation, and create it if it is new.

        Parameters
        ----------
        op : str
            Operation name.
        *args : Symbol, float or int
            Operands. A leaf, such as an input or a random draw, has one integer index.

        Returns
        -------
        Symbol
            The unique symbol for this operation and these operands.
        """
        key = (op, *(a.index if type(a) is Symbol else repr(a) for a in args))
        if (symbol := self._symbols_by_key.get(key)) is None:
            if len(self.symbols) > MAX_OPERATIONS:
                raise UntraceableError(f"takes more than {MAX_OPERATIONS:,} operations")
            symbol = self._symbols_by_key[key] = Symbol(self, len(self.symbols), op, args)
            self.symbols.append(symbol)
        return symbol

    def create_leaves(self, op: str, start: int, size: int) -> list[Symbol]:
        """Create symbols for consecutive elements of an input buffer.

        Parameters
        ----------
        op : str
            Buffer name.
        start, size : int
            Offset and number of elements.

        Returns
        -------
        list of Symbol
            One leaf per element.
        """
        return [self.intern_symbol(op, i) for i in range(start, start + size)]


def apply_operation(op: str, *args: Number) -> Symbol:
    """Record an operation, without simplification.

    Parameters
    ----------
    op : str
        Operation name.
    *args : Symbol or float
        Operands, of which at least one is a symbol.

    Returns
    -------
    Symbol
        The result.
    """
    graph = next(a.graph for a in args if type(a) is Symbol)
    return graph.intern_symbol(op, *(a if type(a) is Symbol else float(a) for a in args))


def collect_dependencies(outputs: Iterable[Number], excluded: Container[int] = ()) -> list[Symbol]:
    """Collect the symbols on which some outputs depend.

    Parameters
    ----------
    outputs : iterable of Symbol or float
        The roots of the search.
    excluded : container of int, optional
        Indices of symbols at which the search stops.

    Returns
    -------
    list of Symbol
        The outputs and their dependencies, in topological order.
    """
    stack, visited = list(outputs), {}
    while stack:
        if type(symbol := stack.pop()) is Symbol and symbol.index not in visited and symbol.index not in excluded:
            visited[symbol.index] = symbol
            stack.extend(symbol.args)
    return [visited[index] for index in sorted(visited)]


def evaluate_graph[Value](
    outputs: list[Number], rule: Callable[..., Value], constant: Callable[[float], Value]
) -> list[Value]:
    """Evaluate a graph under a given interpretation of its operations.

    Parameters
    ----------
    outputs : list of Symbol or float
        The expressions to evaluate.
    rule : callable
        Maps a symbol and its operands' values to its value.
    constant : callable
        Maps a constant to its value.

    Returns
    -------
    list
        The value of each output.
    """
    values: dict[int, Value] = {}

    def get_value(a: Number) -> Value:
        return values[a.index] if type(a) is Symbol else constant(a)

    for symbol in collect_dependencies(outputs):
        values[symbol.index] = rule(symbol, *map(get_value, symbol.args))
    return [get_value(output) for output in outputs]


def where(condition: Number, if_true: Number, if_false: Number) -> Number:
    """Select one of two values without branching, as `numpy.where` does.

    Parameters
    ----------
    condition, if_true, if_false : Symbol or float
        The condition and the two alternatives.

    Returns
    -------
    Symbol or float
        The selected value.
    """
    if type(condition) is not Symbol:
        return if_true if condition else if_false
    if if_true is if_false or (type(if_true) is not Symbol and type(if_false) is not Symbol and if_true == if_false):
        return if_true
    return apply_operation("where", to_boolean(condition), if_true, if_false)


def combine_all(*conditions: Number) -> Number:
    """Combine conditions with `&`, which unlike `and` does not branch.

    Parameters
    ----------
    *conditions : Symbol or bool
        Results of comparisons.

    Returns
    -------
    Symbol or bool
        Whether all are true.
    """
    return reduce(operator.and_, conditions)


def combine_any(*conditions: Number) -> Number:
    """Combine conditions with `|`, which unlike `or` does not branch.

    Parameters
    ----------
    *conditions : Symbol or bool
        Results of comparisons.

    Returns
    -------
    Symbol or bool
        Whether any is true.
    """
    return reduce(operator.or_, conditions)


def to_boolean(a: Number) -> Number:
    """Convert a number to a boolean.

    Parameters
    ----------
    a : Symbol or float
        The value to convert.

    Returns
    -------
    Symbol or bool
        Whether `a` is nonzero.
    """
    return a if _is_boolean(a) else a != 0


def to_numeric(a: Number) -> Number:
    """Convert a boolean symbol to the number 0 or 1.

    Parameters
    ----------
    a : Symbol or float
        The value to convert.

    Returns
    -------
    Symbol or float
        A non-boolean value equal to `a`.
    """
    return apply_operation("mul", a, 1.0) if _is_boolean(a) else a


def _is_boolean(a: Number) -> bool:
    return type(a) is Symbol and a.op in COMPARISONS


def _equals_constant(a: Number, value: float) -> bool:
    return type(a) is not Symbol and a == value


def _add_numbers(a: Number, b: Number) -> Number:
    _reject_boolean_pair(a, b)
    if _equals_constant(a, 0):
        return to_numeric(b)
    return to_numeric(a) if _equals_constant(b, 0) else apply_operation("add", a, b)


def _subtract_numbers(a: Number, b: Number) -> Number:
    _reject_boolean_pair(a, b)
    return to_numeric(a) if _equals_constant(b, 0) else apply_operation("sub", a, b)


def _reject_boolean_pair(a: Number, b: Number) -> None:
    if _is_boolean(a) and _is_boolean(b):  # True + True is 2 in Python and True in NumPy, and a symbol may be either.
        raise UntraceableError("adds or subtracts two comparisons. Use |, or multiply one of them by 1.0")


def _multiply_numbers(a: Number, b: Number) -> Number:
    if _equals_constant(a, 0) or _equals_constant(b, 0):
        return 0.0
    if _equals_constant(a, 1):
        product = to_numeric(b)
    elif _equals_constant(b, 1):
        product = to_numeric(a)
    else:
        product = apply_operation("mul", a, b)
    return to_boolean(product) if _is_boolean(a) and _is_boolean(b) else product


def _divide_numbers(a: Number, b: Number) -> Number:
    if type(b) is not Symbol and abs(math.frexp(b)[0]) == 0.5:  # The reciprocal of a power of two is exact.
        return a * (1 / b)
    return apply_operation("div", a, b)


def _raise_to_power(a: Number, b: Number) -> Number:
    if type(b) is Symbol or abs(b) > 16 or 2 * b != int(2 * b):
        return apply_operation("pow", a, b)
    if b < 0:
        return 1 / _raise_to_power(a, -b)
    return math.prod([a] * int(b), start=1.0 if b == int(b) else apply_operation("sqrt", a))


def _compute_remainder(a: Number, b: Number) -> Number:
    remainder = apply_operation("fmod", a, b)
    return where(combine_all(remainder != 0, (remainder < 0) != (b < 0)), remainder + b, remainder)


def _require_boolean(a: Number) -> Number:
    if not (_is_boolean(a) if type(a) is Symbol else a in (0, 1)):
        raise UntraceableError("applies a bitwise operator to a non-boolean value")
    return a


def _create_operator(function: BinaryOperator, is_reflected: bool = False) -> BinaryOperator:
    def apply_operator(self: Number, other: Number) -> Number:
        if type(other) is not Symbol and not isinstance(other, float | int | np.integer | np.floating | np.bool_):
            return NotImplemented
        other = other if type(other) is Symbol else float(other)
        return function(other, self) if is_reflected else function(self, other)

    return apply_operator


def _create_operator_pair(function: BinaryOperator) -> tuple[BinaryOperator, BinaryOperator]:
    return _create_operator(function), _create_operator(function, is_reflected=True)


@final
class Symbol:
    """A symbolic float. A comparison is also a symbol, with the value 0 or 1.

    Parameters
    ----------
    graph : Graph
        The graph that owns the symbol.
    index : int
        Index in `graph.symbols`.
    op : str
        Operation name.
    args : tuple
        Operands.
    """

    __slots__ = ("args", "graph", "index", "op")

    def __init__(self, graph: Graph, index: int, op: str, args: tuple[Number, ...]) -> None:
        self.graph, self.index, self.op, self.args = graph, index, op, args

    @property
    def leaf_index(self) -> int:
        """The offset in its buffer of an input, or the number of a random draw."""
        return cast("int", self.args[0])

    __add__, __radd__ = _create_operator_pair(_add_numbers)
    __sub__, __rsub__ = _create_operator_pair(_subtract_numbers)
    __mul__, __rmul__ = _create_operator_pair(_multiply_numbers)
    __truediv__, __rtruediv__ = _create_operator_pair(_divide_numbers)
    __pow__, __rpow__ = _create_operator_pair(_raise_to_power)
    __mod__, __rmod__ = _create_operator_pair(_compute_remainder)
    __floordiv__, __rfloordiv__ = _create_operator_pair(
        lambda a, b: apply_operation("rint", (a - _compute_remainder(a, b)) / b)
    )
    __lt__, __gt__ = _create_operator_pair(lambda a, b: apply_operation("lt", a, b))
    __le__, __ge__ = _create_operator_pair(lambda a, b: apply_operation("le", a, b))
    __and__, __rand__ = _create_operator_pair(lambda a, b: to_boolean(_require_boolean(a) * _require_boolean(b)))
    __or__, __ror__ = _create_operator_pair(
        lambda a, b: to_boolean(to_numeric(_require_boolean(a)) + _require_boolean(b))
    )
    __eq__ = _create_operator(lambda a, b: apply_operation("eq", a, b))  # type: ignore[assignment]
    __ne__ = _create_operator(lambda a, b: apply_operation("ne", a, b))  # type: ignore[assignment]

    def __neg__(self) -> Number:
        return self * -1.0

    def __pos__(self) -> Number:
        return self

    def __abs__(self) -> Number:
        return apply_operation("fabs", self)

    def __invert__(self) -> Number:
        return _require_boolean(self) == 0

    def __round__(self, digits: int | None = None) -> Number:
        return apply_operation("rint", self * 10.0 ** (digits or 0)) / 10.0 ** (digits or 0)

    def __bool__(self) -> bool:
        return self.graph.resolve_condition(cast("Symbol", to_boolean(self)))

    @override
    def __format__(self, _: str = "") -> str:
        self.graph.has_formatted_symbol = True
        return "…"

    __str__ = __repr__ = __format__

    def conjugate(self) -> Number:
        """Implement the NumPy scalar methods `conjugate`, `item` and `copy`.

        Returns
        -------
        Symbol
            This symbol, which is real and immutable.
        """
        return self

    item = copy = conjugate

    def _reject_conversion(self) -> NoReturn:
        raise UntraceableError("passes a symbolic value to code that requires a concrete number")

    __float__ = __int__ = __index__ = __hash__ = _reject_conversion

    __array_ufunc__: ClassVar[Callable[..., object]]  # Assigned by `arrays`, which depends on this module.


numbers.Real.register(Symbol)
