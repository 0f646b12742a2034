"""Every use of Numba's private API, so that a Numba upgrade can break only this module."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, override

from llvmlite import binding, ir
from numba import typeof, types
from numba.core import cgutils, codegen, config, serialize, sigutils
from numba.core.base import BaseContext as TargetContext
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys
from numba.core.typed_passes import NopythonRewrites
from numba.core.typing import Signature
from numba.core.typing.templates import AttributeTemplate
from numba.core.untyped_passes import InlineClosureLikes
from numba.extending import _Intrinsic as Intrinsic

__all__ = [
    "AttributeTemplate",
    "CFunc",
    "Dispatcher",
    "Intrinsic",
    "Signature",
    "TargetContext",
    "global_compiler_lock",
]

# The features of the processor that Numba compiles for, as in "+avx2,-avx512f".
CPU_FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
NO_REFERENCE_COUNTING: Mapping[str, object] = {"_nrt": False}  # Options of `numba.njit`.


def create_callback(function: Callable[..., int], signature: str, options: Mapping[str, object]) -> CFunc:
    """Create a C callback without compiling it, so that a cache can be attached first.

    Parameters
    ----------
    function : callable
        Function to compile.
    signature : str
        Its Numba signature.
    options : mapping
        Options of `numba.cfunc`.

    Returns
    -------
    CFunc
        The callback. Its `compile` method makes its `address` valid.
    """
    return CFunc(function, sigutils.normalize_signature(signature), {}, dict(options))


def get_intrinsic_definition(intrinsic: Intrinsic) -> Callable[..., object]:
    """Return the function that `numba.extending.intrinsic` decorated.

    Parameters
    ----------
    intrinsic : Intrinsic
        The result of the decorator.

    Returns
    -------
    callable
        The typing function.
    """
    return intrinsic._defn


def get_element_pointer(
    context: TargetContext,
    builder: ir.IRBuilder,
    array: tuple[ir.Value, types.Array],
    indices: list[tuple[ir.Value, types.Type]],
) -> ir.Value:
    """Emit the address of an array element, without bounds checks or wraparound.

    Parameters
    ----------
    context, builder
        Numba's target context, and the position at which to emit.
    array : tuple
        The array and its Numba type.
    indices : list of tuple
        Each index and its Numba type. An empty list selects the first element.

    Returns
    -------
    ir.Value
        A pointer to the element.
    """
    array_type = array[1]
    data = _get_array_field(context, builder, array, "data")
    if not indices:
        return data
    offsets = [context.cast(builder, index, index_type, types.intp) for index, index_type in indices]
    shape = cgutils.unpack_tuple(builder, _get_array_field(context, builder, array, "shape"))
    is_contiguous = array_type.layout in "CF"
    strides = (
        [] if is_contiguous else cgutils.unpack_tuple(builder, _get_array_field(context, builder, array, "strides"))
    )
    return cgutils.get_item_pointer2(context, builder, data, shape, strides, array_type.layout, offsets)


def _get_array_field(
    context: TargetContext, builder: ir.IRBuilder, array: tuple[ir.Value, types.Array], name: str
) -> ir.Value:
    """Emit a read of one field. Numba's `make_array` copies the array to the stack, which takes long to compile."""
    return builder.extract_value(array[0], context.data_model_manager[array[1]].get_field_position(name))


def get_last_axis_length(
    context: TargetContext, builder: ir.IRBuilder, array: tuple[ir.Value, types.Array]
) -> ir.Value:
    """Emit code that reads an array's `shape[-1]`.

    Parameters
    ----------
    context, builder, array
        As in `get_element_pointer`.

    Returns
    -------
    ir.Value
    """
    return builder.extract_value(_get_array_field(context, builder, array, "shape"), array[1].ndim - 1)


def unpack_tuple(builder: ir.IRBuilder, value: ir.Value, value_type: types.Type) -> list[tuple[ir.Value, types.Type]]:
    """Emit the extraction of a tuple's items.

    Parameters
    ----------
    builder : ir.IRBuilder
        The position at which to emit.
    value, value_type
        The tuple and its Numba type. Any other value counts as a tuple of one item.

    Returns
    -------
    list of tuple
        Each item and its Numba type.
    """
    if not isinstance(value_type, types.BaseTuple):
        return [(value, value_type)]
    return list(zip(cgutils.unpack_tuple(builder, value), value_type, strict=True))


def convert_to_c_arguments(
    context: TargetContext, builder: ir.IRBuilder, arguments: list[tuple[ir.Value, types.Type]]
) -> list[ir.Value]:
    """Emit the conversion of a kernel's values to pointers, floats and 64-bit integers.

    Parameters
    ----------
    context, builder
        Numba's target context, and the position at which to emit.
    arguments : list of tuple
        Each value and its Numba type. An array, or a tuple `(array, *indices)`, becomes a pointer.

    Returns
    -------
    list of ir.Value
        The converted values.
    """
    converted = []
    for value, value_type in arguments:
        if isinstance(value_type, types.Array | types.BaseTuple):
            array, *indices = unpack_tuple(builder, value, value_type)
            value = get_element_pointer(context, builder, array, indices)
        elif not isinstance(value_type, types.Float):
            value = context.cast(builder, value, value_type, types.int64)
        converted.append(value)
    return converted


class CodeStore(Protocol):
    """Storage for the serialized machine code of one function."""

    def read_code(self, directory: Path, variant: str) -> bytes | None:
        """Read what `write_code` stored.

        Parameters
        ----------
        directory : Path
            The cache directory that Numba selected.
        variant : str
            Identifies the argument types and the processor.

        Returns
        -------
        bytes or None
            None if there is no valid entry.
        """

    def write_code(self, directory: Path, variant: str, payload: bytes) -> None:
        """Store machine code.

        Parameters
        ----------
        directory, variant
            As for `read_code`.
        payload : bytes
            The serialized code.
        """


def attach_code_store(compiled: Dispatcher | CFunc, function: Callable[..., object], store: CodeStore) -> None:
    """Replace Numba's disk cache of a function.

    Parameters
    ----------
    compiled : Dispatcher or CFunc
        The object that compiles `function`.
    function : callable
        The Python function.
    store : CodeStore
        Where to keep its machine code.

    Raises
    ------
    RuntimeError
        If no cache directory is writable.
    """
    compiled._cache = _StoreCache(function, store)  # type: ignore[union-attr]


class _StoreCache(FunctionCache):
    def __init__(self, function: Callable[..., object], store: CodeStore) -> None:
        super().__init__(function)
        self._store = store

    @override
    def load_overload(self, sig: Signature, target_context: TargetContext) -> CompileResult | None:
        # Numba refreshes the entire target context here, which takes 0.3 s. Loading needs only the runtime.
        rtsys.initialize(target_context)
        payload = self._store.read_code(Path(self.cache_path), _describe_variant(sig, target_context.codegen()))
        return None if payload is None else self._impl.rebuild(target_context, pickle.loads(payload))

    @override
    def save_overload(self, sig: Signature, data: CompileResult) -> None:
        if self._impl.check_cachable(data):
            payload = serialize.dumps(self._impl.reduce(data))
            self._store.write_code(Path(self.cache_path), _describe_variant(sig, data.codegen), payload)


def _describe_variant(signature: Signature | tuple[types.Type, ...], generator: codegen.Codegen) -> str:
    return f"{tuple(getattr(signature, 'args', signature))} {generator.magic_tuple()}"


class _KernelLibrary(codegen.JITCodeLibrary):
    _wrapper_attributes: tuple[str, ...] = ()

    @override
    def _optimize_functions(self, ll_module: binding.ModuleRef) -> None:
        # The linked module is optimized again. Only code that relies on LLVM to unroll it gains from both rounds.
        functions = [function for function in ll_module.functions if not function.is_declaration]
        is_wrapper = ll_module.name == "wrapper"
        if not (is_wrapper or any(b"optsize" in name for function in functions for name in function.attributes)):
            super()._optimize_functions(ll_module)
            return
        ll_module.data_layout = self._codegen._data_layout
        for function in functions:
            passes = binding.create_new_function_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_instruction_combine_pass()
            passes.run(function, self._codegen._pass_builder())
            for name in self._wrapper_attributes if is_wrapper else ():
                function.add_function_attribute(name)


class _LongKernelLibrary(_KernelLibrary):
    _wrapper_attributes = ("noinline", "optnone")


class _IROnlyLibrary(_KernelLibrary):
    @override
    def _optimize_final_module(self) -> None:
        # Callers link the clone. LLVM emits no machine code for the "available_externally" originals.
        self._shared_module = self._final_module.clone()
        for function in self._shared_module.functions:
            if not function.is_declaration and function.linkage.name == "external":
                function.linkage = "linkonce_odr"
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"


class KernelCompiler(Compiler):
    """A `pipeline_class` that omits the work of Numba's pipeline that does not make a kernel faster."""

    _library_class = _KernelLibrary

    @override
    def define_pipelines(self) -> object:
        self.state.library = self._library_class(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        if not self.state.flags.nrt:  # These passes are for comprehensions and array expressions, which allocate.
            pipeline.passes = [
                each for each in pipeline.passes if each[0] not in (InlineClosureLikes, NopythonRewrites)
            ]
        return [pipeline]


class LongKernelCompiler(KernelCompiler):
    """A `pipeline_class` that does not optimize the code that converts a kernel's arguments from Python."""

    _library_class = _LongKernelLibrary


class IROnlyCompiler(KernelCompiler):
    """A `pipeline_class` that keeps a function's LLVM IR for its callers, and generates no machine code for it."""

    _library_class = _IROnlyLibrary


def emit_linked_call(
    context: TargetContext,
    builder: ir.IRBuilder,
    define_link: Callable[[], tuple[str, str]],
    signature: Signature,
    arguments: list[ir.Value],
) -> ir.Value:
    """Emit a call of a kernel through a variable that holds its address.

    Parameters
    ----------
    context, builder
        Numba's target context, and the position at which to emit.
    define_link : callable
        Picklable. Exports and returns the symbols of the variable, and of a function that sets it and returns whether
        it was interrupted. It is also called before the caller is loaded from the disk cache.
    signature, arguments
        The callee's signature, and values of its argument types.

    Returns
    -------
    ir.Value
        The callee's result.
    """
    (variable_symbol, loader_symbol), convention, module = define_link(), context.call_conv, builder.module
    context.active_code_library._reload_init.add(define_link)
    pointer_type = convention.get_function_type(signature.return_type, signature.args).as_pointer()
    variable = module.globals.get(variable_symbol) or ir.GlobalVariable(module, pointer_type, variable_symbol)
    loader = cgutils.get_or_insert_function(module, ir.FunctionType(ir.IntType(8), []), loader_symbol)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(variable))):
        is_interrupted = cgutils.is_not_null(builder, builder.call(loader, []))
        with builder.if_then(cgutils.is_null(builder, builder.load(variable))):
            with builder.if_then(is_interrupted):
                convention.return_user_exc(builder, KeyboardInterrupt)
            convention.return_user_exc(builder, RuntimeError, ("A linked kernel failed to compile.",))
    callee = builder.load(variable)
    status, result = convention.call_function(builder, callee, signature.return_type, signature.args, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


def load_kernel(compiled: Dispatcher, argument_types: tuple[types.Type, ...]) -> tuple[int, types.Type]:
    """Compile one signature of a kernel, or load it from the disk cache.

    Parameters
    ----------
    compiled, argument_types
        The kernel and the types of its arguments.

    Returns
    -------
    tuple
        The address of its machine code, which has Numba's calling convention, and its result type.
    """
    with global_compiler_lock:
        compiled.compile(argument_types)
        result = compiled.overloads[argument_types]
        return result.library.get_pointer_to_function(result.fndesc.llvm_func_name), result.signature.return_type


def specialize_kernel[R](function: Callable[..., R], arguments: Sequence[object]) -> Callable[..., R]:
    """Return a kernel's machine code for one signature, which skips dispatch and does not check its arguments' types.

    Parameters
    ----------
    function : callable
        A kernel.
    arguments : sequence
        Values with the types of all later arguments.

    Returns
    -------
    callable
    """
    compile_signature: Callable[[object], Callable[..., R]] = function.compile  # type: ignore[attr-defined]
    return compile_signature(tuple(map(typeof, arguments)))
