"""Inspection of the values that a function captures: globals, closures, defaults and the objects they reference."""

import contextlib
import dis
import hashlib
import sys
from abc import ABC
from collections.abc import Hashable, Iterable
from functools import lru_cache, partial
from itertools import pairwise
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    LazyImportType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

_IMMUTABLE_TYPES = {type(None), bool, int, float, complex, str, bytes, range, slice}
_STATELESS_MODULES = {"builtins", "math", "operator", "_operator", "functools", "itertools", "numpy", "scipy"}
_LIBRARY_MODULES = (
    sys.stdlib_module_names - {"__main__"} | _STATELESS_MODULES | {"numba", "pandas", "polars", "jax", "torch"}
)
# These never affect a result. The closure of `__annotate_func__` holds the class namespace, where Python keeps caches.
_IGNORED_METHODS = {"__repr__", "__annotate_func__", "__annotate__"}


def get_module_name(value: object) -> str:
    """Return the name of the module that defines a value.

    Parameters
    ----------
    value : object
        A module, a function, a class or an instance.

    Returns
    -------
    str
        The module's own name, or the `__module__` of the value or its class.
    """
    if isinstance(value, ModuleType):
        return value.__name__
    return getattr(value, "__module__", None) or type(value).__module__


def is_user_defined(value: object) -> bool:
    """Test whether a value is defined outside the standard library, known libraries and the tracer.

    Parameters
    ----------
    value : object
        A module, a function, a class or an instance.

    Returns
    -------
    bool
        Whether the tracer inspects the value's code and attributes.
    """
    module = get_module_name(value)
    return isinstance(value, SimpleNamespace) or not (
        module.partition(".")[0] in _LIBRARY_MODULES or module.startswith(__package__ or __name__)
    )


@lru_cache(1024)
def get_referenced_names(code: CodeType) -> tuple[str, ...]:
    """List the global and attribute names that code references.

    Parameters
    ----------
    code : types.CodeType
        The code to inspect, including its nested functions.

    Returns
    -------
    tuple of str
        The distinct names.
    """
    inner = (
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in get_referenced_names(constant)
    )
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def get_referenced_globals(function: FunctionType) -> dict[str, object]:
    """Look up the globals that a function references, and resolve lazy imports.

    Parameters
    ----------
    function : types.FunctionType
        The function to inspect.

    Returns
    -------
    dict
        The value of each referenced global.
    """
    namespace = function.__globals__
    referenced = {name: namespace[name] for name in get_referenced_names(function.__code__) if name in namespace}
    for name, value in referenced.items():
        if type(value) is LazyImportType:
            with contextlib.suppress(ImportError):  # Python raises it again if the function does use the name.
                referenced[name] = value.resolve()
    return referenced


@lru_cache(1024)
def find_untraceable_reason(code: CodeType) -> str | None:
    """Search bytecode for constructs that a trace cannot represent.

    Parameters
    ----------
    code : types.CodeType
        The code to inspect, including its nested functions.

    Returns
    -------
    str or None
        The reason that the code is untraceable, if it is.
    """
    for instruction, next_instruction in pairwise(dis.get_instructions(code)):
        if instruction.opname == "PUSH_EXC_INFO" and next_instruction.opname != "WITH_EXCEPT_START":
            return "catches exceptions"
        if instruction.opname == "STORE_GLOBAL" or (
            instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        ):
            return f"assigns to the global or nonlocal variable {instruction.argval}"
    return next(filter(None, (find_untraceable_reason(c) for c in code.co_consts if isinstance(c, CodeType))), None)


def get_user_members(value_type: type) -> dict[str, object]:
    """Collect the attributes that a class and its user-defined bases declare.

    Parameters
    ----------
    value_type : type
        The class to inspect.

    Returns
    -------
    dict
        Methods and class attributes by name, without the interpreter's metadata.
    """
    classes = [base for base in reversed(value_type.__mro__) if is_user_defined(base)]
    attributes = {name: value for base in classes for name, value in vars(base).items()}
    methods = {
        name for name, value in attributes.items() if isinstance(value, FunctionType) and is_user_defined(value)
    } - _IGNORED_METHODS
    return {name: value for name, value in attributes.items() if name in methods or not name.startswith(("__", "_abc"))}


def get_cell_contents(cell: CellType) -> object:
    """Read a closure cell.

    Parameters
    ----------
    cell : types.CellType
        The cell.

    Returns
    -------
    object
        Its value, or None if it is empty.
    """
    try:
        return cell.cell_contents
    except ValueError:
        return None


class CaptureSnapshot:
    """A cache key for functions and all the values that they capture.

    `key` changes whenever a captured value does, unless `complete` is false because some value cannot be inspected.

    Parameters
    ----------
    *functions : callable
        The functions to inspect.
    """

    def __init__(self, *functions: object) -> None:
        self.is_complete = True
        self._visited: dict[int, tuple[int, object]] = {}
        self.key = self._compute_keys(functions)

    def _compute_keys(self, values: Iterable[object]) -> tuple[Hashable, ...]:
        return tuple([repr(value) if type(value) in _IMMUTABLE_TYPES else self._compute_key(value) for value in values])

    def _compute_key(self, value: Any) -> Hashable:
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value  # The reference prevents reuse of the id.
        value_type, package = type(value), get_module_name(value).partition(".")[0]
        if value_type is FunctionType and package != "latentia" and is_user_defined(value):
            code, scope = value.__code__, get_referenced_globals(value)
            self.is_complete &= not _has_dynamic_access(code)
            captured = [scope.get(name) for name in get_referenced_names(code)] + [
                get_cell_contents(cell) for cell in value.__closure__ or ()
            ]
            return code, self._compute_keys([*captured, value.__defaults__, value.__kwdefaults__, vars(value) or None])
        if value_type is np.ndarray and value.dtype != object:
            return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
        if isinstance(value, np.generic):
            return value.dtype.str, value.tobytes()
        if isinstance(value, ModuleType | FunctionType | np.ufunc) or _is_builtin_function(value):
            self.is_complete &= package in _STATELESS_MODULES or package == "latentia"
            return value
        if isinstance(value, type):
            return value, self._compute_keys(get_user_members(value).values() if package != "latentia" else ())
        if (children := _get_children(value)) is None:
            self.is_complete = False
        return self._compute_key(value_type), self._compute_keys(children or ())


def _get_children(value: object) -> Iterable[object] | None:
    """Return the values that a container or an object references, or None if they cannot be enumerated."""
    instance_attributes = [vars(value)] if is_user_defined(value) and hasattr(value, "__dict__") else []
    if isinstance(value, dict | frozendict):
        return *value, *value.values(), *instance_attributes
    if isinstance(value, list | tuple | set | frozenset):
        return *value, *instance_attributes
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if hasattr(type(value), "__numba__") and hasattr(value, "py_func"):
        return (value.py_func,)
    is_pure_python = all(
        is_user_defined(base) or base in (object, ABC, SimpleNamespace) for base in type(value).__mro__
    )
    return instance_attributes if instance_attributes and is_pure_python else None


def _is_builtin_function(value: object) -> bool:
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType)
    return type(value).__name__ == "_ArrayFunctionDispatcher"


@lru_cache(1024)
def _has_dynamic_access(code: CodeType) -> bool:
    """Return whether code can read values other than the globals that it names."""
    inner = (_has_dynamic_access(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    imports = any(instruction.opname == "IMPORT_NAME" for instruction in dis.get_instructions(code))
    return imports or bool({"globals", "eval", "exec", "open"} & set(code.co_names)) or any(inner)
