"""The scalar operations of a graph, with their derivatives and structural analyses."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from latentia.jit.tracing.symbols import (
    COMPARISONS,
    Number,
    Symbol,
    UntraceableError,
    apply_operation,
    collect_dependencies,
    combine_all,
    combine_any,
    evaluate_graph,
    to_boolean,
    where,
)


def _create_primitive(op: str, numeric_function: Callable[..., float]) -> Callable[..., Number]:
    return lambda *args: (
        apply_operation(op, *args) if any(type(a) is Symbol for a in args) else float(numeric_function(*args))
    )


# Keyed by C library function name.
PRIMITIVES = {
    op: _create_primitive(op, getattr(np, op, None) or getattr(math, op))
    for op in (
        *("sqrt", "cbrt", "exp", "expm1", "log", "log1p", "pow", "hypot", "erf", "erfc", "lgamma"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        *("fabs", "floor", "ceil", "trunc", "rint", "fmod", "copysign"),
    )
} | {"tgamma": _create_primitive("tgamma", math.gamma)}
sqrt, exp, log, log1p, sin, cos, floor, rint, lgamma = (
    PRIMITIVES[op] for op in ("sqrt", "exp", "log", "log1p", "sin", "cos", "floor", "rint", "lgamma")
)


def maximum(a: Number, b: Number) -> Number:
    """Compute `numpy.maximum` of two scalars.

    Parameters
    ----------
    a, b : Symbol or float
        The operands.

    Returns
    -------
    Symbol or float
        The larger operand, or NaN if either is NaN.
    """
    return where(a != a, a, where(a > b, a, b))


def minimum(a: Number, b: Number) -> Number:
    """Compute `numpy.minimum` of two scalars.

    Parameters
    ----------
    a, b : Symbol or float
        The operands.

    Returns
    -------
    Symbol or float
        The smaller operand, or NaN if either is NaN.
    """
    return where(a != a, a, where(a < b, a, b))


def xlogy(a: Number, b: Number) -> Number:
    """Compute `scipy.special.xlogy` of two scalars.

    Parameters
    ----------
    a, b : Symbol or float
        The operands.

    Returns
    -------
    Symbol or float
        a log b, or 0 if `a` is 0.
    """
    return where(a == 0, 0.0, a * log(b))


# Keyed by function name in NumPy and scipy.special.
FUNCTIONS: dict[str, Callable[..., Number]] = {
    **PRIMITIVES,
    **{f"arc{op[1:]}": PRIMITIVES[op] for op in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "float_power": operator.pow,
    "negative": operator.neg,
    "positive": operator.pos,
    "conjugate": operator.pos,
    "absolute": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "invert": lambda a: ~a if type(a) is Symbol else not a,
    "logical_and": lambda a, b: combine_all(to_boolean(a), to_boolean(b)),
    "logical_or": lambda a, b: combine_any(to_boolean(a), to_boolean(b)),
    "logical_not": lambda a: a == 0,
    "isnan": lambda a: a != a,
    "isinf": lambda a: abs(a) == math.inf,
    "isfinite": lambda a: abs(a) < math.inf,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: where((a > b) | (b != b), a, b),
    "fmin": lambda a, b: where((a < b) | (b != b), a, b),
    "heaviside": lambda a, at_zero: where(a == 0, at_zero, where(a > 0, 1.0, a - a)),
    "clip": lambda a, low, high: minimum(maximum(a, low), high),
    "sign": lambda a: where(a > 0, 1.0, where(a < 0, -1.0, a - a)),
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1 / a,
    "exp2": lambda a: 2.0**a,
    "log2": lambda a: log(a) / math.log(2),
    "log10": lambda a: log(a) / math.log(10),
    "logaddexp": lambda a, b: where(a == b, a + math.log(2), maximum(a, b) + log1p(exp(-abs(a - b)))),
    **dict.fromkeys(("radians", "deg2rad"), partial(operator.mul, math.pi / 180)),
    **dict.fromkeys(("degrees", "rad2deg"), partial(operator.mul, 180 / math.pi)),
    "gamma": PRIMITIVES["tgamma"],
    "gammaln": lgamma,
    "expit": lambda a: 1 / (1 + exp(-a)),
    "logit": lambda a: log(a / (1 - a)),
    "ndtr": lambda a: PRIMITIVES["erfc"](-a / math.sqrt(2)) / 2,
    "xlogy": xlogy,
}

# Partial derivatives, as functions of the result f and the operands.
_PARTIAL_DERIVATIVES: dict[str, tuple[Callable[..., Number], ...]] = {
    "add": (lambda f, a, b: 1.0, lambda f, a, b: 1.0),
    "sub": (lambda f, a, b: 1.0, lambda f, a, b: -1.0),
    "mul": (lambda f, a, b: b, lambda f, a, b: a),
    "div": (lambda f, a, b: 1 / b, lambda f, a, b: -f / b),
    "pow": (lambda f, a, b: b * a ** (b - 1), lambda f, a, b: xlogy(f, a)),
    "hypot": (lambda f, a, b: a / f, lambda f, a, b: b / f),
    "atan2": (lambda f, a, b: b / (a * a + b * b), lambda f, a, b: -a / (a * a + b * b)),
    "fmod": (lambda f, a, b: 1.0, lambda f, a, b: (f - a) / b),
    "copysign": (
        lambda f, a, b: apply_operation("copysign", 1.0, a) * apply_operation("copysign", 1.0, f),
        lambda f, a, b: 0.0,
    ),
    "sqrt": (lambda f, a: 0.5 / f,),
    "cbrt": (lambda f, a: 1 / (3 * f * f),),
    "exp": (lambda f, a: f,),
    "expm1": (lambda f, a: exp(a),),
    "log": (lambda f, a: 1 / a,),
    "log1p": (lambda f, a: 1 / (1 + a),),
    "erf": (lambda f, a: 2 / math.sqrt(math.pi) * exp(-a * a),),
    "erfc": (lambda f, a: -2 / math.sqrt(math.pi) * exp(-a * a),),
    "sin": (lambda f, a: cos(a),),
    "cos": (lambda f, a: -sin(a),),
    "tan": (lambda f, a: 1 + f * f,),
    "asin": (lambda f, a: 1 / sqrt(1 - a * a),),
    "acos": (lambda f, a: -1 / sqrt(1 - a * a),),
    "atan": (lambda f, a: 1 / (1 + a * a),),
    "sinh": (lambda f, a: apply_operation("cosh", a),),
    "cosh": (lambda f, a: apply_operation("sinh", a),),
    "tanh": (lambda f, a: 1 - f * f,),
    "asinh": (lambda f, a: 1 / sqrt(a * a + 1),),
    "acosh": (lambda f, a: 1 / sqrt(a * a - 1),),
    "atanh": (lambda f, a: 1 / (1 - a * a),),
    "fabs": (lambda f, a: FUNCTIONS["sign"](a),),
}
_PIECEWISE_CONSTANT = (*COMPARISONS, "floor", "ceil", "trunc", "rint", "lookup")


def compute_tangents(outputs: list[Number], directions: dict[int, Number]) -> list[Number]:
    """Compute directional derivatives by forward-mode automatic differentiation.

    Parameters
    ----------
    outputs : list of Symbol or float
        The expressions to differentiate.
    directions : dict
        Maps the index of each input symbol to its tangent.

    Returns
    -------
    list of Symbol or float
        The tangent of each output.
    """

    def compute_tangent(symbol: Symbol, *tangents: Number) -> Number:
        is_nonzero = [type(tangent) is Symbol or tangent != 0 for tangent in tangents]
        if symbol.index in directions or symbol.op in _PIECEWISE_CONSTANT or not any(is_nonzero):
            return directions.get(symbol.index, 0.0)
        if symbol.op == "where":
            return where(symbol.args[0], *tangents[1:])
        if symbol.op not in _PARTIAL_DERIVATIVES:
            raise UntraceableError(f"needs the derivative of {symbol.op}")
        terms = zip(_PARTIAL_DERIVATIVES[symbol.op], tangents, is_nonzero, strict=True)
        return sum(
            partial_derivative(symbol, *symbol.args) * tangent
            for partial_derivative, tangent, has_tangent in terms
            if has_tangent
        )

    return evaluate_graph(outputs, compute_tangent, lambda _: 0.0)


def compute_degrees(outputs: list[Number], leaf_degrees: dict[str, int]) -> list[int]:
    """Classify each output as constant (0), affine (1) or nonlinear (2) in some kinds of leaf.

    Parameters
    ----------
    outputs : list of Symbol or float
        The expressions to classify.
    leaf_degrees : dict
        The degree of each leaf operation. Other leaves are constant.

    Returns
    -------
    list of int
        One degree per output.
    """

    def compute_degree(symbol: Symbol, *degrees: int) -> int:
        if symbol.op in leaf_degrees:
            return leaf_degrees[symbol.op]
        is_nonlinear = {"add": 0, "sub": 0, "mul": min(degrees), "div": degrees[-1], "where": degrees[0]}
        return 2 if is_nonlinear.get(symbol.op, max(degrees)) else max(degrees)

    return evaluate_graph(outputs, compute_degree, lambda _: 0)


def compute_loop_gains(rates: list[Number], state: list[Number]) -> list[Number]:
    """Return Σⱼ |Jᵢⱼ Jⱼᵢ| for each i, where J is the Jacobian of `rates` with respect to `state`.

    It estimates the squared eigenvalue that acts on component i, and does not depend on the components' units.

    Parameters
    ----------
    rates, state : list of Symbol or float
        The value and the argument of an ODE's right-hand side.

    Returns
    -------
    list of Symbol or float
        One value per component. All are 0 unless `state` is being traced for a Jacobian.
    """
    if not any(symbol.op == "point" for symbol in collect_dependencies(state)):
        return [0.0] * len(state)
    columns = [compute_tangents(rates, {x.index: 1.0} if type(x) is Symbol else {}) for x in state]
    return [sum(abs(entry * columns[j][i]) for j, entry in enumerate(column)) for i, column in enumerate(columns)]


_ARITHMETIC: dict[str, Callable[..., Number]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", *COMPARISONS)},
    "div": operator.truediv,
    "where": where,
    **PRIMITIVES,
}


def rebuild_symbol(symbol: Symbol, *args: Number) -> Number:
    """Apply a symbol's operation to other operands, with constant folding.

    Parameters
    ----------
    symbol : Symbol
        Supplies the operation.
    *args : Symbol or float
        The new operands.

    Returns
    -------
    Symbol or float
        The result.
    """
    return _ARITHMETIC[symbol.op](*args) if symbol.op in _ARITHMETIC else symbol.graph.intern_symbol(symbol.op, *args)
