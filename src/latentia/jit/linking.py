"""Calls from one kernel to the machine code of another, which is compiled or loaded when the call first runs.

Numba compiles a copy of every callee into its caller, including those on branches that never run. A kernel that
combines several large ones would then take several times as long to compile.
"""

import ctypes
import hashlib
import importlib
from annotationlib import Format, get_annotations
from collections.abc import Callable
from functools import cache, partial
from typing import cast

from llvmlite import ir
from llvmlite.binding import add_symbol
from numba import types
from numba.extending import intrinsic

from latentia.jit.numba_internals import (
    Dispatcher,
    Signature,
    TargetContext,
    emit_linked_call,
    load_kernel,
    unpack_tuple,
)

_RESULT_TYPES = {"None": types.none, "bool": types.boolean, "int": types.int64, "float": types.float64}
_LOADER_TYPE = ctypes.CFUNCTYPE(ctypes.c_bool)

type _ArgumentTypes = tuple[types.Type, ...]


class _Link:
    """The address of one signature of a kernel, which is null until `loader` has been called."""

    def __init__(self, compiled: Dispatcher, argument_types: _ArgumentTypes) -> None:
        self._compiled, self._argument_types = compiled, argument_types
        self.address, self.loader = ctypes.c_void_p(), _LOADER_TYPE(self._load_address)

    def _load_address(self) -> bool:
        """Return whether Ctrl-C interrupted it, since an exception cannot propagate through compiled code."""
        try:
            address, result_type = load_kernel(self._compiled, self._argument_types)
        except KeyboardInterrupt:
            return True
        if types.unliteral(result_type) != _get_result_type(self._compiled):
            raise TypeError(f"{self._compiled} returns {result_type}, which differs from its annotation.")
        self.address.value = address
        return False


def link_kernel[Function: Callable[..., object]](compiled: Function) -> Function:
    """Make a kernel callable from other kernels without compiling it into them.

    Parameters
    ----------
    compiled : callable
        A result of `kernel` that is a global of its module, and is annotated to return None, bool, int or float,
        or a tuple of those.

    Returns
    -------
    callable
        A function with the same positional arguments, which cannot be called from Python.
    """
    dispatcher = cast("Dispatcher", compiled)

    def call_kernel(_context: object, *arguments: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
        argument_types, result_type = tuple(map(types.unliteral, arguments)), _get_result_type(dispatcher)

        def lower_call(
            context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
        ) -> ir.Value:
            define_link = partial(
                _define_link, dispatcher.py_func.__module__, dispatcher.py_func.__name__, argument_types
            )
            items = [item for item, _ in unpack_tuple(builder, values[0], signature.args[0])]
            return emit_linked_call(context, builder, define_link, result_type(*argument_types), items)

        return result_type(types.StarArgTuple.from_types(argument_types)), lower_call

    return cast(Function, intrinsic(call_kernel))


def _get_result_type(compiled: Dispatcher) -> types.Type:
    annotation = get_annotations(compiled.py_func, format=Format.STRING)["return"]
    if annotation.startswith("tuple["):
        return types.Tuple([_RESULT_TYPES[name] for name in annotation[6:-1].split(", ")])
    return _RESULT_TYPES[annotation]


def _define_link(module: str, name: str, argument_types: _ArgumentTypes) -> tuple[str, str]:
    """Export a link's address variable and its loader, under symbols that are the same in every process."""
    symbol = f"{module}.{name}.{hashlib.sha256(str(argument_types).encode()).hexdigest()[:16]}"
    link, symbols = _get_link(module, name, argument_types), (f"{symbol}.address", f"{symbol}.loader")
    add_symbol(symbols[0], ctypes.addressof(link.address))
    add_symbol(symbols[1], ctypes.cast(link.loader, ctypes.c_void_p).value)
    return symbols


@cache  # Keeps each link alive. A global dict would become part of the callers' disk cache keys.
def _get_link(module: str, name: str, argument_types: _ArgumentTypes) -> _Link:
    return _Link(getattr(importlib.import_module(module), name), argument_types)
