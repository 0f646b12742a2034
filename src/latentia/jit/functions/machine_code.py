"""Compilation of a graph to machine code, and the calling convention that kernels use.

Every function has the C signature `status = f(row, params, x, out, count, stride, key)` and returns 0 on success. It
reads `count` points from the columns of `x` (inputs, stride), and writes the columns of `out` (outputs, stride), one
SIMD vector at a time. Expressions that do not depend on the point are evaluated once. Random draws depend only on `key`
and the column index. Kernels receive the function's address as an integer, so one cached kernel serves every function.

For a Jacobian, `key` is instead 0 or the square root of the point's covariance, which scales finite differences.
"""

import ctypes
from functools import lru_cache

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from latentia.core.arrays import Floats
from latentia.jit.decorators import inline
from latentia.jit.numba_internals import Signature, TargetContext, convert_to_c_arguments, global_compiler_lock
from latentia.jit.tracing.ir_emitter import emit_module
from latentia.jit.tracing.operations import compute_degrees
from latentia.jit.tracing.symbols import Graph, Number, collect_dependencies
from latentia.jit.vector_ir import INT64, VectorBuilder

_MAX_OPTIMIZED_INSTRUCTIONS = 20_000  # Optimizing a longer function takes too long.
FunctionHandle = tuple[int, int, int]  # Addresses of the machine code (or 0), the Python fallback and the params.
NativeFunction = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)


@intrinsic
def _call_address(
    _: object,
    address: types.Type,
    row: types.Type,
    params: types.Type,
    x: types.Type,
    out: types.Type,
    count: types.Type,
    stride: types.Type,
    key: types.Type,
) -> tuple[Signature, object]:
    def emit_call(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        target, *arguments = convert_to_c_arguments(context, builder, list(zip(values, signature.args, strict=True)))
        return VectorBuilder(builder, 1).call_address(target, INT64, *arguments)

    return types.int64(address, row, params, x, out, count, stride, key), emit_call


@inline
def call_function(
    handle: FunctionHandle, row: Floats, x: Floats, out: Floats, count: int, stride: int, key: int | Floats
) -> bool:
    """Call a user function from a kernel, and fall back to Python if the machine code fails.

    Parameters
    ----------
    handle : FunctionHandle
        The function's addresses.
    row, x, out : ndarray
        The per-row values, the input points and the output buffer.
    count, stride : int
        Number of points, and the row stride of `x` and `out`.
    key : int or ndarray
        Random seed or, for a Jacobian, a covariance square root.

    Returns
    -------
    bool
        Whether the call failed.
    """
    compiled_address, fallback_address, params = handle
    if compiled_address != 0 and _call_address(compiled_address, row, params, x, out, count, stride, key) == 0:
        return False
    out[0] = np.nan  # The callback's return value is undefined if it is interrupted on entry.
    return _call_address(fallback_address, row, params, x, out, count, stride, key) != 0 or np.isnan(out[0])


class MachineCode:
    """A JIT-compiled function, whose address is valid for the lifetime of this object.

    Parameters
    ----------
    llvm_ir : str
        A module that defines the function `run`.
    """

    def __init__(self, llvm_ir: str) -> None:
        with global_compiler_lock:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            cpu_name, cpu_features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
            optimization_level = 2 if llvm_ir.count("\n") < _MAX_OPTIMIZED_INSTRUCTIONS else 0
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(cpu_name, cpu_features, opt=optimization_level, jit=True)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(llvm_ir), machine)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("run")
        self.run = NativeFunction(self.address)
        self.tables: list[Floats] = []
        self.is_refinable = False
        self.affine_inputs: frozenset[int] | None = None
        self.row_inputs: frozenset[int] = frozenset()


_load_code = lru_cache(256)(MachineCode)


def compile_graph(
    graph: Graph, point_outputs: list[Number], shared_outputs: list[Number], width: int, allow_negative_infinity: bool
) -> MachineCode:
    """Compile a graph to a function that fails if an output is not finite.

    Parameters
    ----------
    graph : Graph
        The graph that owns the outputs.
    point_outputs : list of Symbol or float
        Outputs written for every point.
    shared_outputs : list of Symbol or float
        Outputs written once, after `point_outputs`.
    width : int
        Number of SIMD lanes.
    allow_negative_infinity : bool
        Whether -inf is valid, as it is for a log density.

    Returns
    -------
    MachineCode
        The compiled function, shared between identical graphs.
    """
    code = _load_code(emit_module(point_outputs, shared_outputs, width, allow_negative_infinity))
    code.tables = code.tables or graph.tables
    code.is_refinable = graph.is_refinable
    symbols = collect_dependencies(point_outputs + shared_outputs)
    code.row_inputs = frozenset(symbol.leaf_index for symbol in symbols if symbol.op == "row")
    if max(compute_degrees(point_outputs, {"x": 1}), default=0) <= 1:
        inputs = (symbol for symbol in collect_dependencies(point_outputs) if symbol.op == "x")
        code.affine_inputs = frozenset(symbol.leaf_index for symbol in inputs)
    return code
