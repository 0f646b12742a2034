"""Tracing proxies: copies of user functions in which `math`, NumPy and some built-ins accept symbols.

The original functions and their modules are never modified.
"""

import builtins
import copy
import math
import random
from collections.abc import Callable, Iterable
from functools import partial, reduce
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, override

import numpy as np

from latentia.jit.tracing import arrays, captured_values, scipy_proxies
from latentia.jit.tracing.arrays import Operand
from latentia.jit.tracing.operations import FUNCTIONS, lgamma, log, sqrt
from latentia.jit.tracing.symbols import Symbol, UntraceableError, apply_operation, to_numeric, where

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_PROXIED_MEMBER_TYPES = (FunctionType, staticmethod, classmethod, property, np.ndarray)
_RESTRICTED_DOMAIN = {"sqrt", "log", "log1p", "log2", "log10", "pow", "asin", "acos", "acosh", "atanh", "fmod", "gamma"}
_MATH_FUNCTIONS: dict[str, Callable[..., Operand]] = {
    **{name: function for name, function in FUNCTIONS.items() if name != "remainder"},
    "log": lambda a, base=math.e: log(a) / log(base),
    "pow": lambda a, b: a**b,
    "hypot": lambda *coordinates: (
        FUNCTIONS["hypot"](*coordinates) if len(coordinates) == 2 else sqrt(sum(a * a for a in coordinates))
    ),
    "dist": lambda p, q: sqrt(sum((a - b) ** 2 for a, b in zip(p, q, strict=True))),
    "remainder": lambda a, b: a - b * FUNCTIONS["rint"](a / b),
    "factorial": lambda n: FUNCTIONS["gamma"](n + 1),
    "lgamma": lgamma,
    "fsum": sum,
    "prod": math.prod,
}


def _unwrap_scalar(value: Operand) -> Operand:
    return value.item() if isinstance(value, arrays.TracedArray) and value.size == 1 else value


def _call_math(function: Callable[..., Operand], *arguments: Operand) -> Operand:
    if not arrays.contains_symbol(arguments) or function.__name__ not in _MATH_FUNCTIONS:
        return function(*arguments)
    result = _MATH_FUNCTIONS[function.__name__](
        *(arguments if function in (math.fsum, math.prod) else map(_unwrap_scalar, arguments))
    )
    if type(result) is Symbol and function.__name__ in _RESTRICTED_DOMAIN:
        result.graph.domain_checks.append(result)
    return result


def _select_extremum(function: Callable[..., Operand], *arguments: Operand, **options: Operand) -> Operand:
    """Implement the built-in `max` or `min`, which returns the first of two unordered values."""
    values = list(arguments[0] if len(arguments) == 1 else arguments)
    if options or not arrays.contains_symbol(values) or any(np.ndim(value) for value in values):
        return function(values, **options)
    return reduce(lambda a, b: where(b > a if function is max else b < a, b, a), values)


class _NumericTypeProxy(type):
    """Replaces `float` or `int` in calls, as a dtype and in `isinstance`."""

    target: type

    @override
    def __call__(cls, value: Operand = 0) -> Operand:
        if type(_unwrap_scalar(value)) is not Symbol:
            return cls.target(value)
        return (
            apply_operation("trunc", _unwrap_scalar(value)) if cls.target is int else to_numeric(_unwrap_scalar(value))
        )

    @override
    def __instancecheck__(cls, value: object) -> bool:
        if type(value) is Symbol:
            raise UntraceableError("checks the type of a symbolic value")
        return isinstance(value, cls.target)


_NUMERIC_TYPE_PROXIES: dict[type, type] = {
    target: _NumericTypeProxy(target.__name__, (), {"target": target, "dtype": np.dtype(target)})
    for target in (float, int, np.float64)
}


class _SequenceProxy:
    """A list or tuple of numbers that accepts a symbolic index."""

    def __getitem__(self, index: Symbol | int | slice) -> Operand:
        if type(index) is Symbol:
            return arrays.to_traced(np.array(self, dtype=float))[index]
        return super().__getitem__(index)  # type: ignore[misc]


_SEQUENCE_PROXIES: dict[type, type] = {
    value_type: type(value_type.__name__, (_SequenceProxy, value_type), {}) for value_type in (list, tuple)
}


class _LibraryProxy:
    """A module or a library function whose attributes are also proxies."""

    _target: Callable[..., object]
    _create_proxy: Callable[[object], object]

    def __init__(self, target: object, create_proxy: Callable[[object], object]) -> None:
        self.__dict__.update(_target=target, _create_proxy=create_proxy)

    def __getattr__(self, name: str) -> object:
        return self._create_proxy(getattr(self._target, name))

    @override
    def __setattr__(self, name: str, _: object) -> NoReturn:
        raise UntraceableError(f"assigns to the module attribute {name}")

    def __call__(self, *arguments: Operand, **options: Operand) -> Operand:
        return arrays.call_numpy(self._target, *arguments, **options)


class _UntraceableProxy:
    """A value that raises `UntraceableError` when it is used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise UntraceableError(self._reason)

    __getattr__ = __call__


class ProxyFactory:
    """Creates and caches the proxies for one trace."""

    def __init__(self) -> None:
        self._proxies: dict[int, tuple[object, object]] = {}
        self._copies: list[tuple[Iterable[object], list[object]]] = []
        self._builtins = vars(builtins) | {
            "float": _NUMERIC_TYPE_PROXIES[float],
            "int": _NUMERIC_TYPE_PROXIES[int],
            "max": partial(_select_extremum, max),
            "min": partial(_select_extremum, min),
            "print": _UntraceableProxy("calls print"),
            "__import__": lambda *arguments: self(__import__(*arguments)),
        }

    def __call__(self, value: object) -> Any:
        """Return the proxy for a value.

        Parameters
        ----------
        value : object
            A function, or any value that a function captures.

        Returns
        -------
        object
            A replacement that accepts symbols, or `value` if it needs none.
        """
        if value is None or isinstance(value, float | int | str):
            return value
        if id(value) not in self._proxies:
            self._proxies[id(value)] = value, value  # A placeholder that terminates reference cycles.
            self._proxies[id(value)] = value, self._create_proxy(value)
        return self._proxies[id(value)][1]

    def has_modified_copies(self) -> bool:
        """Detect side effects of the traced function.

        Returns
        -------
        bool
            Whether it modified a copy of a user object or container.
        """
        return any(list(map(id, _get_values(container))) != list(map(id, items)) for container, items in self._copies)

    def _create_proxy(self, value: Any) -> object:
        module = captured_values.get_module_name(value)
        is_generator = isinstance(getattr(value, "__self__", value), _GENERATORS) or module.startswith("numpy.random")
        if is_generator or module == "random" or (isinstance(value, MethodType) and value.__name__ == "rvs"):
            return _UntraceableProxy("uses a random generator other than its rng argument")
        if isinstance(value, np.ndarray):
            view = arrays.to_traced(value)
            view.setflags(write=False)
            return view
        if type(value) in (list, tuple, dict, frozendict):
            return self._copy_container(value)
        if isinstance(value, MethodType) and captured_values.is_user_defined(value.__func__):
            return MethodType(self(value.__func__), self(value.__self__))
        if isinstance(value, partial):
            return partial(self(value.func), *map(self, value.args), **{k: self(v) for k, v in value.keywords.items()})
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self(value.__func__))
        if isinstance(value, property):
            return property(self(value.fget), value.fset)
        if module.startswith("scipy.stats") and (distribution := scipy_proxies.create_distribution_proxy(value)):
            return distribution
        if isinstance(value, type):
            return _NUMERIC_TYPE_PROXIES.get(value, value)
        if isinstance(value, ModuleType) or (callable(value) and module.startswith(("numpy", "scipy"))):
            return _LibraryProxy(value, self)
        if module in ("math", "math.integer"):
            return partial(_call_math, value)
        if hasattr(type(value), "__numba__") and hasattr(value, "py_func"):
            return self(value.py_func)
        if not captured_values.is_user_defined(value):
            return value
        return self._copy_function(value) if isinstance(value, FunctionType) else self._copy_instance(value)

    def _copy_function(self, function: FunctionType) -> object:
        code, scope = function.__code__, {"__builtins__": self._builtins, "__traced__": True}
        if reason := captured_values.find_untraceable_reason(code):
            return _UntraceableProxy(reason)
        cells = tuple(CellType() for _ in code.co_freevars)
        proxy = FunctionType(code, scope, function.__name__, None, cells)
        self._proxies[id(function)] = function, proxy
        scope |= {name: function.__globals__.get(name) for name in ("__name__", "__package__")}
        scope |= {name: self(value) for name, value in captured_values.get_referenced_globals(function).items()}
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self(captured_values.get_cell_contents(original))
        proxy.__defaults__, proxy.__kwdefaults__ = self(function.__defaults__), self(function.__kwdefaults__)
        proxy.__dict__.update(self(vars(function)))
        self._track_copy(vars(proxy))
        return proxy

    def _copy_container(self, container: Any) -> object:
        items = [self(item) for item in _get_values(container)]
        if (
            items
            and type(container) in _SEQUENCE_PROXIES
            and all(isinstance(item, float | int | _SequenceProxy) for item in items)
        ):
            return self._track_copy(_SEQUENCE_PROXIES[type(container)](items))
        if all(new is old for new, old in zip(items, _get_values(container), strict=True)):
            return container
        pairs = zip(container, items, strict=True)
        return self._track_copy(type(container)(pairs if isinstance(container, dict | frozendict) else items))

    def _copy_instance(self, instance: object) -> object:
        """Copy an instance of a user class into a subclass whose methods are proxies."""
        if not hasattr(instance, "__dict__") or (proxy := copy.copy(instance)) is instance:
            return instance
        self._proxies[id(instance)] = instance, proxy
        value_type = type(instance)
        if methods := {
            k: self(v)
            for k, v in captured_values.get_user_members(value_type).items()
            if isinstance(v, _PROXIED_MEMBER_TYPES)
        }:
            object.__setattr__(proxy, "__class__", type(value_type.__name__, (value_type,), methods))
        vars(proxy).update(self(vars(instance)))
        self._track_copy(vars(proxy))
        return proxy

    def _track_copy[T: Iterable[object]](self, container: T) -> T:
        self._copies.append((container, list(_get_values(container))))
        return container


def _get_values(container: Iterable[object]) -> Iterable[object]:
    return container.values() if isinstance(container, dict | frozendict) else container
