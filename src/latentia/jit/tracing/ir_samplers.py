"""LLVM IR of random draws: uniform draws, inversion of counts, and calls to the samplers of NumPy's C API."""

import ctypes
from functools import cache

import numpy as np
from llvmlite import ir

from latentia.jit.tracing.symbols import UntraceableError
from latentia.jit.vector_ir import DOUBLE, EXPONENT_BIAS, INT32, INT64, MANTISSA_BITS, VectorBuilder

# SplitMix64: the increment, and the shifts and multipliers of its mixing function.
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
_INVERSION_MASS = 1 - 1e-12  # Inversion covers this much probability, so rounding cannot make it miss the total.
_INVERSION_UNROLL_COUNT = 4
_MAX_INVERSION_STEPS = 1000.0


class FunctionAttributes(ir.values.FunctionAttributes):
    """The attributes of every emitted function."""

    # llvmlite accepts only attributes that it lists. Without these two, LLVM splits 512-bit vectors.
    _known = frozenset({"nounwind", '"prefer-vector-width"="512"', '"min-legal-vector-width"="512"'})

    def __init__(self) -> None:
        super().__init__(sorted(self._known))


def start_function(module: ir.Module, name: str, result_type: ir.Type, *argument_types: ir.Type) -> ir.IRBuilder:
    """Add an internal function to a module.

    Parameters
    ----------
    module : ir.Module
    name : str
    result_type, *argument_types : ir.Type

    Returns
    -------
    ir.IRBuilder
        Positioned in the function's empty entry block.
    """
    function = ir.Function(module, ir.FunctionType(result_type, argument_types), name)
    function.linkage, function.attributes = "internal", FunctionAttributes()
    return ir.IRBuilder(function.append_basic_block())


def emit_uniform_draw(
    vectors: VectorBuilder, key: ir.Value, index: int, columns: ir.Value, uses_subroutine: bool
) -> ir.Value:
    """Emit a counter-based draw in (0, 1), which depends only on `key`, `index` and the column.

    Parameters
    ----------
    vectors : VectorBuilder
    key : ir.Value
        Random seed.
    index : int
        Number of the draw.
    columns : ir.Value
        Integer vector of column indices.
    uses_subroutine : bool
        Whether to call a shared function, instead of inlining it.

    Returns
    -------
    ir.Value
        A vector.
    """
    seed = vectors.apply_binary("add", key, _to_signed((index << 32) * _SPLITMIX_INCREMENT))
    offsets, module = vectors.apply_binary("mul", columns, _to_signed(_SPLITMIX_INCREMENT)), vectors.builder.module
    if not uses_subroutine:
        return _emit_hash(vectors, offsets, seed)
    if "hash_counters" not in module.globals:
        builder = start_function(module, "hash_counters", vectors.vector_type, columns.type, INT64)
        builder.ret(_emit_hash(VectorBuilder(builder, vectors.width), *builder.function.args))
    return vectors.builder.call(module.globals["hash_counters"], [offsets, seed])


def _emit_hash(vectors: VectorBuilder, offsets: ir.Value, seed: ir.Value) -> ir.Value:
    bits = _mix_bits(vectors, vectors.apply_binary("add", offsets, seed))
    mantissas = vectors.apply_binary("lshr", bits, 64 - MANTISSA_BITS)
    bits = vectors.apply_binary("or_", mantissas, EXPONENT_BIAS << MANTISSA_BITS)
    floats = vectors.convert_type("bitcast", bits, DOUBLE)  # In [1, 2).
    return vectors.builder.fsub(floats, vectors.broadcast_scalar(DOUBLE(1 - 2**-53)))


def define_sampler(module: ir.Module, op: str, argument_count: int, width: int) -> ir.Function:
    """Define a function of vectors `(uniform, is_selected, *parameters)`, which yields NaN where `is_selected` is 0.

    Parameters
    ----------
    module : ir.Module
        Receives the definition, unless it has it already.
    op : str
        A sampler of NumPy's C API, which `uniform` seeds, or "random_inversion". The parameters of the latter are
        (P(0), a, b) for the counts with P(k + 1) / P(k) = (a - b k) / (k + 1), such as Poisson and binomial ones.
    argument_count, width : int
        Number of arguments, and of lanes.

    Returns
    -------
    ir.Function
    """
    if op not in module.globals:
        vector_type = ir.VectorType(DOUBLE, width)
        vectors = VectorBuilder(start_function(module, op, vector_type, *[vector_type] * argument_count), width)
        builder, missing = vectors.builder, vectors.broadcast_scalar(DOUBLE(np.nan))
        uniform, is_selected, *parameters = builder.function.args
        mask = vectors.compare("!=", is_selected, 0.0)
        if op == "random_inversion":
            draws = _emit_inversion(vectors, builder.select(mask, uniform, missing), *parameters)
        else:
            draws = _emit_lane_calls(vectors, _define_numpy_sampler(module, op, len(parameters)), mask)
        builder.ret(builder.select(mask, draws, missing))
    return module.globals[op]


def _emit_inversion(
    vectors: VectorBuilder, uniform: ir.Value, zero_probability: ir.Value, intercept: ir.Value, slope: ir.Value
) -> ir.Value:
    """Subtract successive probabilities from `uniform`, and count in each lane the differences that stay positive."""
    builder, one = vectors.builder, vectors.broadcast_scalar(DOUBLE(1))
    initial_values = DOUBLE(0), vectors.apply_binary("fmul", uniform, _INVERSION_MASS), zero_probability, vectors.zeros
    entry, body, exit_block = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    k, remainder, probability, count = phi_nodes = [builder.phi(value.type) for value in initial_values]
    for _ in range(_INVERSION_UNROLL_COUNT):
        remainder = builder.fsub(remainder, probability)
        is_active = vectors.compare(">", remainder, 0.0)
        count = builder.fadd(count, builder.select(is_active, one, vectors.zeros))
        numerator = vectors.apply_binary("fsub", intercept, vectors.apply_binary("fmul", slope, k))
        k = builder.fadd(k, DOUBLE(1))
        probability = builder.fmul(probability, vectors.apply_binary("fmul", numerator, builder.fdiv(DOUBLE(1), k)))
    for phi, initial, updated in zip(phi_nodes, initial_values, (k, remainder, probability, count), strict=True):
        phi.add_incoming(initial, entry)
        phi.add_incoming(updated, body)
    is_unfinished = builder.and_(vectors.reduce_lanes("or", is_active), vectors.compare("<", k, _MAX_INVERSION_STEPS))
    builder.cbranch(is_unfinished, body, exit_block)
    builder.position_at_end(exit_block)
    return count


def _emit_lane_calls(vectors: VectorBuilder, sampler: ir.Function, mask: ir.Value) -> ir.Value:
    """Call a scalar sampler on the current function's arguments, in each lane of `mask`."""
    builder = vectors.builder
    with builder.if_then(builder.not_(vectors.reduce_lanes("or", mask))):
        builder.ret(vectors.broadcast_scalar(DOUBLE(np.nan)))
    # Memory can be indexed by a variable. The first buffer is overwritten with the draws.
    with builder.goto_entry_block():
        buffers = [builder.alloca(DOUBLE, INT64(vectors.width)) for _ in builder.function.args]
    for buffer, argument in zip(buffers, builder.function.args, strict=True):
        vectors.store_vector(argument, buffer)

    def emit_call(lane: ir.Value) -> None:
        seed, is_selected, *parameters = (builder.load(vectors.offset_pointer(buffer, lane)) for buffer in buffers)
        with builder.if_then(vectors.compare("!=", is_selected, 0.0)):
            builder.store(builder.call(sampler, [seed, *parameters]), vectors.offset_pointer(buffers[0], lane))

    vectors.emit_loop(INT64(0), INT64(vectors.width), 1, emit_call)
    return vectors.load_vector(buffers[0])


def _to_signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _mix_bits(vectors: VectorBuilder, bits: ir.Value) -> ir.Value:
    for shift, multiplier in _SPLITMIX_ROUNDS:
        bits = vectors.apply_binary("xor", bits, vectors.apply_binary("lshr", bits, shift))
        bits = vectors.apply_binary("mul", bits, _to_signed(multiplier))
    return bits


def _define_bit_generator(module: ir.Module) -> None:
    """Define the callbacks of NumPy's `bitgen_t` with SplitMix64."""
    builder = start_function(module, "next_uint64", INT64, INT64.as_pointer())
    next_uint64 = builder.function
    state = builder.add(builder.load(next_uint64.args[0]), INT64(_to_signed(_SPLITMIX_INCREMENT)))
    builder.store(state, next_uint64.args[0])
    builder.ret(_mix_bits(VectorBuilder(builder, 1), state))

    builder = start_function(module, "next_uint32", INT32, INT64.as_pointer())
    builder.ret(builder.trunc(builder.call(next_uint64, builder.function.args), INT32))

    builder = start_function(module, "next_double", DOUBLE, INT64.as_pointer())
    high_bits = builder.lshr(builder.call(next_uint64, builder.function.args), INT64(11))
    builder.ret(builder.fmul(builder.sitofp(high_bits, DOUBLE), DOUBLE(2.0**-53)))


def _define_numpy_sampler(module: ir.Module, sampler: str, parameter_count: int) -> ir.Function:
    """Define a scalar function `(seed, *parameters)` that calls a sampler of NumPy's C API."""
    address = _get_sampler_address(sampler)
    if "next_uint64" not in module.globals:
        _define_bit_generator(module)
    builder = start_function(module, f"seeded_{sampler}", DOUBLE, *[DOUBLE] * (1 + parameter_count))
    seed, *parameters = builder.function.args

    def store_on_stack(value: ir.Value) -> ir.Value:
        pointer = builder.alloca(value.type)
        builder.store(value, pointer)
        return pointer

    state = store_on_stack(builder.bitcast(seed, INT64))
    callbacks = [module.globals[f"next_{kind}"] for kind in ("uint64", "uint32", "double", "uint64")]
    generator = builder.insert_value(ir.Constant.literal_struct([state.type(None), *callbacks]), state, 0)
    if sampler == "random_binomial":  # It takes an integer count and a zero-initialized state struct.
        probability, count = parameters
        parameters = [probability, builder.fptosi(count, INT64), store_on_stack(ir.ArrayType(INT64, 32)(None))]
    result_type = INT64 if sampler in ("random_poisson", "random_binomial") else DOUBLE
    draw = VectorBuilder(builder, 1).call_address(INT64(address), result_type, store_on_stack(generator), *parameters)
    builder.ret(builder.sitofp(draw, DOUBLE) if result_type == INT64 else draw)
    return builder.function


@cache
def _get_sampler_address(sampler: str) -> int | None:
    try:
        return ctypes.cast(ctypes.CDLL(np.random._generator.__file__)[sampler], ctypes.c_void_p).value
    except OSError, AttributeError:
        raise UntraceableError(f"needs {sampler}, which this build of NumPy does not export") from None
