"""The disk cache of compiled kernels.

Numba's own cache is keyed by the kernel's source file alone, so it returns stale machine code after a change to a
callee or a constant in another module, and it raises on a truncated file. Here each compiled signature is one
checksummed file, named by a hash of everything that the kernel reads at compile time.
"""

import contextlib
import hashlib
import inspect
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from enum import EnumType
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numba
import numpy as np

from latentia.core.atomic_write import replace_atomically
from latentia.jit.numba_internals import CFunc, Dispatcher, Intrinsic, attach_code_store, get_intrinsic_definition

_CHECKSUM_SIZE = 4
_CODE_GENERATION_MODULES = ("latentia.jit.numba_internals", "latentia.jit.vector_ir")


def enable_disk_cache(
    compiled: Dispatcher | CFunc, function: Callable[..., object], options: Mapping[str, object]
) -> None:
    """Cache a function's machine code on disk, if a cache directory is writable.

    Parameters
    ----------
    compiled : Dispatcher or CFunc
        The object that compiles `function`.
    function : callable
        The Python function.
    options : mapping
        The compiler options, which are part of the cache key.
    """
    with contextlib.suppress(RuntimeError):
        attach_code_store(compiled, function, _ContentAddressedStore(function, options))


class _ContentAddressedStore:
    def __init__(self, function: Callable[..., object], options: Mapping[str, object]) -> None:
        self._function, self._options = function, options

    def read_code(self, directory: Path, variant: str) -> bytes | None:
        try:
            content = self._get_path(directory, variant).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
        return payload if payload and checksum == _compute_checksum(payload) else None

    def write_code(self, directory: Path, variant: str, payload: bytes) -> None:
        with contextlib.suppress(OSError):  # A full disk costs a recompilation in the next process.
            directory.mkdir(parents=True, exist_ok=True)
            with replace_atomically(self._get_path(directory, variant)) as temporary_path:
                temporary_path.write_bytes(_compute_checksum(payload) + payload)

    @cached_property
    def _fingerprint(self) -> str:
        options = "".join(_describe_value(self._options, "", set()))
        return f"{_hash_function(self._function)} {options} {sys.version} {numba.__version__} {np.__version__}"

    def _get_path(self, directory: Path, variant: str) -> Path:
        key = hashlib.sha256(f"{self._fingerprint} {variant}".encode()).hexdigest()
        return directory / f"{self._function.__name__}-{key[:32]}.nbc"


def _hash_function(function: Callable[..., object]) -> str:
    """Hash the bytecode of `function` and, transitively, every global, closure cell and default that it reads."""
    package = function.__module__.partition(".")[0]
    return hashlib.sha256("\0".join(_describe_value(function, package, set())).encode()).hexdigest()


def _compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_SIZE)


def _describe_value(value: object, package: str, visited: set[object]) -> Iterator[str]:
    """Yield strings that identify `value` across processes. Functions outside `package` are identified by name."""
    children: object = ()
    match value:
        case Dispatcher():
            children = (value.targetoptions, value.py_func)
        case Intrinsic():
            # Its code also depends on the IR builder, and on the types and operators that its module registers.
            definition = get_intrinsic_definition(value)
            yield from map(_hash_module_source, (definition.__module__, *_CODE_GENERATION_MODULES))
            children = (definition,)
        case FunctionType() if value.__module__.partition(".")[0] == package:
            yield f"{value.__module__}.{value.__qualname__}"
            if value not in visited:
                visited.add(value)
                children = _list_dependencies(value, package)
        case CodeType():
            docstring_count = bool(value.co_flags & inspect.CO_HAS_DOCSTRING)
            argument_names = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            children = (value.co_code, value.co_names, argument_names, value.co_consts[docstring_count:])
        case np.ndarray():
            children = (value.dtype.str, value.shape, value.tobytes())
        case EnumType():
            children = [(name, member.value) for name, member in value.__members__.items()]  # type: ignore[var-annotated]
        case type():
            children = (value.__module__, value.__qualname__, getattr(value, "_fields", ()))
        case Mapping():
            children = list(value.items())
        case set() | frozenset():
            children = sorted(map(repr, value))
        case tuple() | list():
            yield f"{type(value).__name__} {len(value)}"
            children = value
        case _ if callable(value) or isinstance(value, ModuleType):
            yield getattr(value, "__name__", None) or repr(value)
        case _:
            yield repr(value)
    for child in children:  # type: ignore[attr-defined]
        yield from _describe_value(child, package, visited)


def _list_dependencies(function: FunctionType, package: str) -> list[object]:
    """List the code of `function` and the values that it reads, including attributes of modules in `package`."""
    names = sorted(set(_iterate_names(function.__code__)))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    modules: list[ModuleType] = []
    for value in values:  # The list grows, to resolve chains such as package.module.name.
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == package and value not in modules:
            modules.append(value)
            values += [getattr(value, name) for name in names if name in vars(value)]
    return [function.__code__, function.__defaults__, *values]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


@cache
def _hash_module_source(module_name: str) -> str:
    return hashlib.sha256(Path(inspect.getfile(sys.modules[module_name])).read_bytes()).hexdigest()
