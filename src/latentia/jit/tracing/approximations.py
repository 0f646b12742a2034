"""Polynomial approximations of exp, log, sin, cos and normal draws, which vectorize where C library calls do not."""

import math
from collections.abc import Callable, Sequence

from latentia.jit.tracing.operations import floor, rint, sqrt
from latentia.jit.tracing.symbols import Number, Symbol, apply_operation, where

_LN2_TERMS = (0.6931471803691238, 1.9082149292705877e-10)
_PI_TERMS = (math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33)
_EXP_COEFFICIENTS = [1 / math.factorial(n) for n in range(13, -1, -1)]
_LOG_COEFFICIENTS = [2 / n for n in range(21, 0, -2)]
_SIN_COEFFICIENTS = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10, -1, -1)]


def _evaluate_polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    total: Number = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _approximate_exp(x: Number) -> Number:
    x = where(x < -746, -746.0, where(x > 710, 710.0, x))
    n = rint(x * (1 / math.log(2)))
    half = floor(n / 2)  # 2ⁿ can overflow, so it is applied as two factors.
    return (
        _evaluate_polynomial(x - n * _LN2_TERMS[0] - n * _LN2_TERMS[1], _EXP_COEFFICIENTS)
        * apply_operation("power_of_two", half)
        * apply_operation("power_of_two", n - half)
    )


def _approximate_normal_range_log(x: Number, shift: Number = 0.0) -> Number:
    n: Number = apply_operation("exponent", x * math.sqrt(2))
    mantissa = x * apply_operation("power_of_two", -n)
    s, n = (mantissa - 1) / (mantissa + 1), n + shift
    return n * _LN2_TERMS[0] + (s * _evaluate_polynomial(s * s, _LOG_COEFFICIENTS) + n * _LN2_TERMS[1])


def _approximate_log(x: Number) -> Number:
    shift = where(x < 1e-300, -64.0, where(x > 1e300, 64.0, 0.0))
    value = _approximate_normal_range_log(x * apply_operation("power_of_two", -shift), shift)
    return where(x > 0, where(x < math.inf, value, x), where(x == 0, -math.inf, math.nan))


def _approximate_expm1(x: Number) -> Number:
    return where(abs(x) < 0.3, x * _evaluate_polynomial(x, _EXP_COEFFICIENTS[:-1]), _approximate_exp(x) - 1)


def _approximate_log1p(x: Number) -> Number:
    rounded = 1 + x
    correction = (x - (rounded - 1)) / rounded  # NaN where the logarithm is infinite.
    return _approximate_log(rounded) + where(correction == correction, correction, 0.0)


def _approximate_sin(x: Number, phase: float = 0.0) -> Number:
    """Compute sin(x + π·phase) as ±sin(r), after reducing the argument to |r| ≤ π/2."""
    n = rint(x * (1 / math.pi) + phase)
    for term in _PI_TERMS:
        x = apply_operation("fma", n - phase, -term, x)
    return where(floor(n / 2) == n / 2, x, -x) * _evaluate_polynomial(x * x, _SIN_COEFFICIENTS)


def _draw_normal(symbol: Symbol) -> Number:
    """Apply the Box-Muller transform, which maps each pair of uniform draws to two normal draws."""
    pair, index_in_pair = divmod(symbol.leaf_index, 2)
    u, v = symbol.graph.intern_symbol("uniform", 4 * pair + 1), symbol.graph.intern_symbol("uniform", 4 * pair + 3)
    return sqrt(-2 * _approximate_normal_range_log(u)) * _approximate_sin(math.tau * v, index_in_pair / 2)


POLYNOMIAL_APPROXIMATIONS: dict[str, Callable[[Symbol], Number]] = {
    "exp": lambda symbol: _approximate_exp(*symbol.args),
    "log": lambda symbol: _approximate_log(*symbol.args),
    "expm1": lambda symbol: _approximate_expm1(*symbol.args),
    "log1p": lambda symbol: _approximate_log1p(*symbol.args),
    "sin": lambda symbol: _approximate_sin(symbol.args[0]),
    "cos": lambda symbol: _approximate_sin(symbol.args[0], 0.5),
    "normal": _draw_normal,
}
