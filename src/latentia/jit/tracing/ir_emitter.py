"""Translation of a graph to LLVM IR, with the calling convention that `functions.machine_code` describes."""

from typing import cast, override

import numpy as np
from llvmlite import ir

from latentia.jit.tracing.approximations import POLYNOMIAL_APPROXIMATIONS
from latentia.jit.tracing.ir_samplers import (
    FunctionAttributes,
    define_sampler,
    emit_uniform_draw,
    start_function,
)
from latentia.jit.tracing.symbols import Graph, Number, Symbol, apply_operation, collect_dependencies
from latentia.jit.vector_ir import (
    BOOLEAN,
    DOUBLE,
    EXPONENT_OFFSET,
    INT32,
    INT64,
    VectorBuilder,
)

_PER_LANE_LEAVES = ("x", "lane", "uniform", "normal")
_MAX_INLINED_SAMPLERS = 4
_INTRINSICS = ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign", "fma")
_COMPARISON_OPERATORS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def emit_module(
    point_outputs: list[Number], shared_outputs: list[Number], width: int, allow_negative_infinity: bool
) -> str:
    """Emit a module that defines the function `run`.

    Parameters
    ----------
    point_outputs : list of Symbol or float
        Outputs written for every point.
    shared_outputs : list of Symbol or float
        Outputs written once, after `point_outputs`.
    width : int
        Number of SIMD lanes.
    allow_negative_infinity : bool
        Whether -inf is a valid output.

    Returns
    -------
    str
        The module's LLVM IR.
    """
    emitter = _FunctionEmitter(width, allow_negative_infinity)
    emitter.emit_function(point_outputs, shared_outputs)
    return str(emitter.module)


class _ExpressionEmitter:
    """Emits values that depend on the point as vectors with `loop`, and all others as scalars with `preheader`."""

    def __init__(self, preheader: VectorBuilder, loop: VectorBuilder) -> None:
        self.module, self._width = loop.builder.module, loop.width
        self._preheader, self._loop = preheader, loop
        self._values: dict[int, ir.Value] = {}  # By symbol index.
        self._broadcasts: dict[int, ir.Value] = {}
        self._uses_subroutines = False

    def emit_approximation(self, op: str, argument: ir.Value) -> ir.Value:
        leaf = Graph().intern_symbol("x", 0)
        self._values[leaf.index], result = argument, apply_operation(op, leaf)
        self._emit_symbols([result])
        return self._get_operand(result, True)

    def _call_approximation(self, op: str, argument: ir.Value) -> ir.Value:
        if (name := f"approximate_{op}") not in self.module.globals:
            vectors = VectorBuilder(start_function(self.module, name, argument.type, argument.type), self._width)
            emitter = _ExpressionEmitter(vectors, vectors)
            vectors.builder.ret(emitter.emit_approximation(op, vectors.builder.function.args[0]))
        return self._loop.builder.call(self.module.globals[name], [argument])

    def _emit_leaf(self, op: str, index: int) -> ir.Value:
        raise NotImplementedError  # The only leaf of a subroutine is its argument, which is already emitted.

    def _get_operand(self, number: Number, is_vector: bool) -> ir.Value:
        if not isinstance(number, Symbol):
            constant = DOUBLE(float(number))
            return self._preheader.broadcast_scalar(constant) if is_vector else constant
        if not is_vector:
            return self._values[number.index]
        if number.index not in self._broadcasts:
            self._broadcasts[number.index] = self._preheader.broadcast_scalar(self._values[number.index])
        return self._broadcasts[number.index]

    def _emit_symbols(self, outputs: list[Number]) -> None:
        for symbol in collect_dependencies(outputs, self._values):
            is_vector = symbol.op in _PER_LANE_LEAVES or any(
                isinstance(self._values[operand.index].type, ir.VectorType)
                for operand in symbol.args
                if isinstance(operand, Symbol)
            )
            if is_vector and symbol.op in POLYNOMIAL_APPROXIMATIONS:
                if self._uses_subroutines and isinstance(argument := symbol.args[0], Symbol):
                    self._values[symbol.index] = self._call_approximation(symbol.op, self._values[argument.index])
                    continue
                approximation = POLYNOMIAL_APPROXIMATIONS[symbol.op](symbol)
                self._emit_symbols([approximation])
                self._values[symbol.index] = self._get_operand(approximation, True)
            elif symbol.index in self._values:  # An approximation has emitted it already.
                continue
            elif type(symbol.args[0]) is int:
                self._values[symbol.index] = self._emit_leaf(symbol.op, symbol.leaf_index)
            else:
                self._values[symbol.index] = self._emit_operation(symbol, is_vector)

    def _emit_operation(self, symbol: Symbol, is_vector: bool) -> ir.Value:
        op, vectors = symbol.op, self._loop if is_vector else self._preheader
        operands = [self._get_operand(operand, is_vector) for operand in symbol.args]
        if op in ("add", "sub", "mul", "div"):
            return vectors.apply_binary(f"f{op}", *operands)
        if op in _COMPARISON_OPERATORS:
            one, zero = self._get_operand(1.0, is_vector), self._get_operand(0.0, is_vector)
            return vectors.builder.select(vectors.compare(_COMPARISON_OPERATORS[op], *operands), one, zero)
        if op == "where":
            condition = cast("Symbol", symbol.args[0])
            compared = [self._get_operand(operand, is_vector) for operand in condition.args]
            mask = vectors.compare(_COMPARISON_OPERATORS[condition.op], *compared)
            return vectors.builder.select(mask, *operands[1:])
        if op == "power_of_two":
            biased_exponent = vectors.builder.fadd(operands[0], self._get_operand(EXPONENT_OFFSET, is_vector))
            return vectors.compute_power_of_two(vectors.convert_type("bitcast", biased_exponent, INT64))
        if op == "exponent":
            return vectors.extract_exponent(operands[0])
        if op in _INTRINSICS:
            return vectors.call_elementwise(op, *operands)
        if op.startswith("random_"):
            return vectors.builder.call(define_sampler(self.module, op, len(operands), self._width), operands)
        if op == "lookup" and op not in self.module.globals:  # Any other function is in the C math library.
            _define_lookup(self.module)
        if not is_vector:
            return vectors.call_symbol(op, DOUBLE, *operands)
        result = vectors.vector_type(ir.Undefined)
        for lane in map(INT32, range(self._width)):
            value = vectors.call_symbol(
                op, DOUBLE, *(vectors.builder.extract_element(vector, lane) for vector in operands)
            )
            result = vectors.builder.insert_element(result, value, lane)
        return result


class _FunctionEmitter(_ExpressionEmitter):
    """Emits the function `run`, which loops over the points."""

    def __init__(self, width: int, allow_negative_infinity: bool) -> None:
        self._allow_negative_infinity = allow_negative_infinity
        function = ir.Function(ir.Module(), ir.FunctionType(INT64, [DOUBLE.as_pointer()] * 4 + [INT64] * 3), "run")
        function.attributes = FunctionAttributes()
        row, params, self._x, self._out, count, self._stride, self._key = function.args
        self._buffers = {"row": row, "params": params, "point": self._x}
        blocks = (function.append_basic_block(name) for name in ("preheader", "loop"))
        super().__init__(*(VectorBuilder(ir.IRBuilder(block), width) for block in blocks))

        self._count = count
        self._column = self._loop.builder.phi(INT64)
        self._lane_columns = self._loop.builder.phi(ir.VectorType(INT64, width))
        self._has_failed = self._loop.builder.phi(BOOLEAN)
        self._active_mask = self._loop.compare("<", self._lane_columns, self._preheader.broadcast_scalar(count))

    def emit_function(self, point_outputs: list[Number], shared_outputs: list[Number]) -> None:
        preheader, loop = self._preheader, self._loop
        # Calls to samplers already spill the registers, so inlining between them would only slow the compilation.
        sampler_count = sum(symbol.op.startswith("random_") for symbol in collect_dependencies(point_outputs))
        self._uses_subroutines = sampler_count > _MAX_INLINED_SAMPLERS
        self._emit_symbols(point_outputs + shared_outputs)
        invalid_mask = loop.broadcast_scalar(BOOLEAN(0))
        for index, output in enumerate(point_outputs):
            value = self._get_operand(output, True)
            loop.store_vector(value, self._out, self._compute_offset(index), self._active_mask)
            invalid_mask = loop.apply_binary("or_", invalid_mask, self._check_invalid(loop, value))
        is_shared_invalid = BOOLEAN(0)
        for index, output in enumerate(shared_outputs):
            value = self._get_operand(output, False)
            offset = preheader.apply_binary(
                "add", preheader.apply_binary("mul", self._stride, len(point_outputs)), index
            )
            preheader.builder.store(value, preheader.offset_pointer(self._out, offset))
            is_shared_invalid = preheader.apply_binary("or_", is_shared_invalid, self._check_invalid(preheader, value))

        is_invalid = loop.reduce_lanes("or", loop.apply_binary("and_", invalid_mask, self._active_mask))
        has_failed = loop.apply_binary("or_", self._has_failed, is_invalid)
        next_column = loop.apply_binary("add", self._column, self._width)
        for phi, initial, updated in (
            (self._column, INT64(0), next_column),
            (self._lane_columns, loop.lane_indices, loop.apply_binary("add", self._lane_columns, self._width)),
            (self._has_failed, is_shared_invalid, has_failed),
        ):
            phi.add_incoming(initial, preheader.builder.block)
            phi.add_incoming(updated, loop.builder.block)
        preheader.builder.branch(loop.builder.block)
        exit_builder = ir.IRBuilder(loop.builder.append_basic_block("exit"))
        loop.builder.cbranch(loop.compare("<", next_column, self._count), loop.builder.block, exit_builder.block)
        exit_builder.ret(exit_builder.zext(has_failed, INT64))

    def _check_invalid(self, vectors: VectorBuilder, value: ir.Value) -> ir.Value:
        if not self._allow_negative_infinity:  # The difference is NaN for both infinities.
            value = vectors.builder.fsub(value, value)
        return vectors.builder.fcmp_unordered(">=", value, self._get_operand(np.inf, vectors is self._loop))

    def _compute_offset(self, row: int) -> ir.Value:
        """Emit the offset of the current vector in one row of `x` or `out`."""
        return self._loop.apply_binary("add", self._preheader.apply_binary("mul", self._stride, row), self._column)

    @override
    def _emit_leaf(self, op: str, index: int) -> ir.Value:
        if op == "x":
            return self._loop.load_vector(self._x, self._compute_offset(index), self._active_mask)
        if op == "lane":
            return self._loop.convert_type("uitofp", self._loop.compare("==", self._lane_columns, index), DOUBLE)
        if op == "uniform":
            return emit_uniform_draw(self._loop, self._key, index, self._lane_columns, self._uses_subroutines)
        return self._preheader.builder.load(self._preheader.offset_pointer(self._buffers[op], index))


def _define_lookup(module: ir.Module) -> None:
    """Define `lookup(index, table_address)`. Both arguments are floats, like every value in a graph."""
    builder = start_function(module, "lookup", DOUBLE, DOUBLE, DOUBLE)
    index, address = builder.function.args
    table = builder.inttoptr(builder.fptoui(address, INT64), DOUBLE.as_pointer())
    builder.ret(builder.load(builder.gep(table, [builder.fptosi(index, INT64)])))
