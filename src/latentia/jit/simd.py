"""`Lanes`: a vector of `WIDTH` floats that a kernel treats as one number.

Arithmetic and comparisons are elementwise and accept floats as operands. LLVM maps them onto the processor's vector
registers. Most functions here also accept plain floats, so that one kernel serves both one lane and many. They can be
called only from compiled code. In an intrinsic's definition, the arguments are Numba types.
"""

import math
import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, overload, register_model, type_callable

from latentia.jit.decorators import inline
from latentia.jit.numba_internals import CPU_FEATURES, Signature, TargetContext, get_element_pointer, unpack_tuple
from latentia.jit.vector_ir import BOOLEAN, DOUBLE, EXPONENT_BIAS, INT64, VectorBuilder

MAX_WIDTH = 32  # Data is padded and tiled to this, so that machines of either width can share a job.
WIDTH = MAX_WIDTH if "+avx512f" in CPU_FEATURES else 16  # Four vectors must fit in the registers.
type Lanes = float  # In a kernel's annotations: a vector or a float, which have the same operators.

type _Lowering = Callable[[TargetContext, ir.IRBuilder, Signature, list[ir.Value]], ir.Value | None]
type _Definition = tuple[Signature, _Lowering]


class _VectorType(types.Type):
    """The Numba type of a vector of floats, or of booleans."""


_LANES, _MASK = _VectorType("Lanes"), _VectorType("Mask")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, ir.VectorType(DOUBLE if numba_type == _LANES else BOOLEAN, WIDTH))


def _get_common_type(*numba_types: types.Type) -> types.Type:
    return _LANES if _LANES in numba_types or _MASK in numba_types else types.float64


def _create_lowering(emit: Callable[..., ir.Value | None], *target_types: types.Type | None) -> _Lowering:
    """Wrap `emit(vectors, *arguments)`, after converting each scalar argument to its target type, if it has one."""

    def lower_call(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value | None:
        vectors, arguments = VectorBuilder(builder, WIDTH), list(values)
        for index, target_type in enumerate(target_types):
            if target_type is not None and not isinstance(signature.args[index], _VectorType):
                scalar = context.cast(builder, values[index], signature.args[index], types.float64)
                arguments[index] = vectors.broadcast_scalar(scalar) if target_type == _LANES else scalar
        return emit(vectors, *arguments)

    return lower_call


def _register_operator(
    function: object, name: str, operand_type: _VectorType = _LANES, is_comparison: bool = False
) -> None:
    result_type = _MASK if is_comparison else operand_type
    emit = VectorBuilder.compare if is_comparison else VectorBuilder.apply_binary
    lower_call = _create_lowering(lambda vectors, left, right: emit(vectors, name, left, right), _LANES, _LANES)
    type_callable(function)(lambda _: lambda left, right: result_type if operand_type in (left, right) else None)
    for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(function, *operand_types)(lower_call)


def _register_operators() -> None:
    for name in ("add", "sub", "mul"):
        _register_operator(getattr(operator, name), f"f{name}")
        _register_operator(getattr(operator, f"i{name}"), f"f{name}")
    _register_operator(operator.truediv, "fdiv")
    for name in ("or", "and"):
        _register_operator(getattr(operator, f"{name}_"), f"{name}_", _MASK)
        _register_operator(getattr(operator, f"i{name}"), f"{name}_", _MASK)
    for name, symbol in (("lt", "<"), ("le", "<="), ("gt", ">"), ("eq", "==")):
        _register_operator(getattr(operator, name), symbol, is_comparison=True)


_register_operators()


@intrinsic
def disable_unrolling(_context: object) -> _Definition:
    """Stop LLVM from unrolling the calling kernel's loops. Over a few states, that slows both running and compiling.

    Returns
    -------
    None
    """
    return types.void(), _create_lowering(VectorBuilder.disable_unrolling)


@intrinsic
def broadcast_lanes(_context: object, value: types.Type) -> _Definition:
    """Copy a number to every lane.

    Parameters
    ----------
    value : float or Lanes
        The number.

    Returns
    -------
    Lanes
        The vector.
    """
    return _LANES(value), _create_lowering(lambda _, vector: vector, _LANES)


@intrinsic
def broadcast_like(_context: object, like: types.Type, value: types.Type) -> _Definition:
    """Copy a number to as many lanes as another value has.

    Parameters
    ----------
    like : float or Lanes
        Only its type is used.
    value : float
        The number.

    Returns
    -------
    float or Lanes
        A value with the type of `like`.
    """
    result_type = _get_common_type(like)
    return result_type(like, value), _create_lowering(lambda _, __, converted: converted, None, result_type)


@intrinsic
def load_lanes(_context: object, like: types.Type, array: types.Array, index: types.Type) -> _Definition | None:
    """Read one element, or `WIDTH` consecutive elements, without bounds checks.

    Parameters
    ----------
    like : float or Lanes
        Its type selects the number of elements.
    array : ndarray
        Floats or booleans, in C order.
    index : int or tuple of int
        Index of the first element.

    Returns
    -------
    float, bool, Lanes or mask
        The values.
    """
    if array.layout != "C" or array.dtype not in (types.float64, types.boolean):
        return None
    is_vector, is_boolean = like == _LANES, array.dtype == types.boolean

    def lower_call(context: TargetContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> ir.Value:
        pointer = get_element_pointer(context, builder, (values[1], array), unpack_tuple(builder, values[2], index))
        element_type = ir.IntType(8) if is_boolean else DOUBLE
        stored_type = ir.VectorType(element_type, WIDTH) if is_vector else element_type
        value = builder.load(builder.bitcast(pointer, stored_type.as_pointer()), align=1 if is_boolean else 8)
        return VectorBuilder(builder, WIDTH).compare("!=", value, 0) if is_boolean else value

    vector_type = _MASK if is_boolean else _LANES
    return (vector_type if is_vector else array.dtype)(like, array, index), lower_call


@intrinsic
def store_lanes(_context: object, array: types.Array, index: types.Type, value: types.Type) -> _Definition | None:
    """Write one element, or `WIDTH` consecutive elements, without bounds checks.

    Parameters
    ----------
    array : ndarray
        Floats, in C order.
    index : int or tuple of int
        Index of the first element.
    value : float or Lanes
        The values.

    Returns
    -------
    None
    """
    if array.layout != "C" or array.dtype != types.float64 or value not in (_LANES, types.float64):
        return None

    def lower_call(context: TargetContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]) -> None:
        pointer = get_element_pointer(context, builder, (values[0], array), unpack_tuple(builder, values[1], index))
        builder.store(values[2], builder.bitcast(pointer, values[2].type.as_pointer()), align=8)

    return types.void(array, index, value), lower_call


@intrinsic
def select_where(_context: object, condition: types.Type, if_true: types.Type, if_false: types.Type) -> _Definition:
    """Select between two values in each lane, without branching.

    Parameters
    ----------
    condition : bool or mask
        The result of a comparison.
    if_true, if_false : float or Lanes
        The alternatives.

    Returns
    -------
    float or Lanes
        A vector, if any argument is one.
    """
    result_type = _get_common_type(condition, if_true, if_false)
    lower_call = _create_lowering(
        lambda vectors, *values: vectors.builder.select(*values), None, result_type, result_type
    )
    return result_type(condition, if_true, if_false), lower_call


def _define_reduction(operation: str, operand_type: types.Type, result_type: types.Type) -> _Definition:
    is_vector = isinstance(operand_type, _VectorType)
    lower_call = _create_lowering(lambda vectors, value: vectors.reduce_lanes(operation, value) if is_vector else value)
    return result_type(operand_type), lower_call


@intrinsic
def all_lanes(_context: object, condition: types.Type) -> _Definition:
    """Test whether a condition holds in every lane.

    Parameters
    ----------
    condition : bool or mask
        The result of a comparison.

    Returns
    -------
    bool
    """
    return _define_reduction("and", condition, types.boolean)


@intrinsic
def any_lane(_context: object, condition: types.Type) -> _Definition:
    """Test whether a condition holds in at least one lane.

    Parameters
    ----------
    condition : bool or mask
        The result of a comparison.

    Returns
    -------
    bool
    """
    return _define_reduction("or", condition, types.boolean)


@intrinsic
def sum_lanes(_context: object, value: types.Type) -> _Definition:
    """Sum the lanes of a vector.

    Parameters
    ----------
    value : Lanes
        The vector.

    Returns
    -------
    float
    """
    return _define_reduction("fadd", _LANES, types.float64)


@intrinsic
def max_lanes(_context: object, value: types.Type) -> _Definition:
    """Find the largest lane of a vector.

    Parameters
    ----------
    value : Lanes
        The vector, without NaN.

    Returns
    -------
    float
    """
    return _define_reduction("fmax", _LANES, types.float64)


@inline
def select_maximum(first: Lanes, second: Lanes) -> Lanes:
    """Select the larger of two values in each lane.

    Parameters
    ----------
    first, second : float or Lanes
        The values.

    Returns
    -------
    float or Lanes
        The maximum, or `second` where either is NaN.
    """
    return select_where(first > second, first, second)


_ROUNDING_OFFSET = 1.5 * 2.0**52  # Adding this leaves the nearest integer in a float's low bits.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_EXP_COEFFICIENTS = tuple(1 / math.factorial(n) for n in range(12, -1, -1))
_LOG_COEFFICIENTS = tuple(2 / n for n in range(21, 0, -2))


@intrinsic
def _compute_power_of_two(_context: object, offset_exponent: types.Type) -> _Definition:
    """Compute 2ⁿ from n + `_ROUNDING_OFFSET`."""

    def emit_power(vectors: VectorBuilder, value: ir.Value) -> ir.Value:
        bits = vectors.convert_type("bitcast", value, INT64)
        return vectors.compute_power_of_two(vectors.apply_binary("add", bits, EXPONENT_BIAS))

    return _LANES(_LANES), _create_lowering(emit_power)


@intrinsic
def _extract_exponent(_context: object, value: types.Type) -> _Definition:
    return _LANES(_LANES), _create_lowering(VectorBuilder.extract_exponent)


@inline
def _evaluate_polynomial(x: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    total = broadcast_lanes(coefficients[0])
    for i in range(1, len(coefficients)):
        total = total * x + coefficients[i]
    return total


@inline
def _compute_exp(x: Lanes) -> Lanes:
    """Compute exp(x) for x ≤ 709. The result is 0 for x < -700."""
    offset_exponent = x * (1 / math.log(2)) + _ROUNDING_OFFSET
    exponent = offset_exponent - _ROUNDING_OFFSET
    mantissa = _evaluate_polynomial(x - exponent * _LN2_HIGH - exponent * _LN2_LOW, _EXP_COEFFICIENTS)
    return select_where(x < -700, 0.0, mantissa * _compute_power_of_two(offset_exponent))


@inline
def _compute_log(x: Lanes) -> Lanes:
    """Compute log(x) for x = 0 or 1e-307 ≤ x ≤ 1e307, from the series of 2 atanh((m - 1) / (m + 1)) = log(m)."""
    exponent = _extract_exponent(x * math.sqrt(2))
    mantissa = x * _compute_power_of_two(_ROUNDING_OFFSET - exponent)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _evaluate_polynomial(ratio * ratio, _LOG_COEFFICIENTS)
    return select_where(x == 0, -math.inf, exponent * _LN2_HIGH + (ratio * series + exponent * _LN2_LOW))


_INLINE = {"forceinline": True}
overload(math.exp, jit_options=_INLINE)(lambda x: (lambda x: _compute_exp(x)) if x == _LANES else None)
overload(math.log, jit_options=_INLINE)(lambda x: (lambda x: _compute_log(x)) if x == _LANES else None)
