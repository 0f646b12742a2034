"""The JIT policy: how every compiled function is built and cached."""

from collections.abc import Callable
from functools import cache, partial
from typing import cast, overload

import numba
from numba.extending import register_jitable

from latentia.jit.cache import enable_disk_cache
from latentia.jit.numba_internals import (
    NO_REFERENCE_COUNTING,
    CFunc,
    IROnlyCompiler,
    KernelCompiler,
    LongKernelCompiler,
    create_callback,
)

# Never "nnan" or "ninf": NaN means missing and -inf means impossible.
_OPTIONS: dict[str, object] = {"error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
_INLINE_OPTIONS = _OPTIONS | {
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    **NO_REFERENCE_COUNTING,
}


@overload
def kernel[Function: Callable[..., object]](function: Function, /) -> Function: ...
@overload
def kernel[Function: Callable[..., object]](
    *, refcount: bool = ..., nogil: bool = ..., is_long: bool = ...
) -> Callable[[Function], Function]: ...
def kernel(
    function: Callable[..., object] | None = None,
    /,
    *,
    refcount: bool = True,
    nogil: bool = True,
    is_long: bool = False,
) -> object:
    """Compile a function on first use, and cache its machine code on disk.

    Parameters
    ----------
    function : callable
        Function to compile. Omit it to pass options.
    refcount : bool, default True
        Whether to count references to arrays. A kernel that allocates nothing can disable it.
    nogil : bool, default True
        Whether to release the GIL. Disable it where the kernel is shorter than a thread switch.
    is_long : bool, default False
        Whether a call from Python takes tens of microseconds. It then costs one more, and compiles faster.

    Returns
    -------
    callable
        The compiled function, or a decorator if `function` is omitted.
    """
    if function is None:
        return partial(kernel, refcount=refcount, nogil=nogil, is_long=is_long)
    options = _OPTIONS if refcount else {**_OPTIONS, **NO_REFERENCE_COUNTING}
    compiler = LongKernelCompiler if is_long else KernelCompiler
    compiled = numba.njit(pipeline_class=compiler, nogil=nogil, no_cfunc_wrapper=True, **options)(function)
    enable_disk_cache(compiled, function, compiled.targetoptions)
    return compiled


def inline[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that is inlined into the kernels that call it.

    Parameters
    ----------
    function : callable
        Function to compile. It must not allocate.

    Returns
    -------
    callable
        The compiled function, which cannot be called from Python.
    """
    return cast(Function, numba.njit(pipeline_class=KernelCompiler, **_INLINE_OPTIONS)(function))


def inline_step[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function as `inline` does, but leave optimization and code generation to the calling kernel.

    Numba optimizes each function with all its callees linked in, so code nested k calls deep is otherwise compiled
    k + 1 times. Use this for the steps of a large kernel.

    Parameters
    ----------
    function : callable
        Function to compile. It must not allocate.

    Returns
    -------
    callable
        The compiled function, which cannot be called from Python.
    """
    return cast(Function, numba.njit(pipeline_class=IROnlyCompiler, **_INLINE_OPTIONS)(function))


def subroutine[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function as `inline_step` does, but as one copy that all its call sites in a kernel share.

    Parameters
    ----------
    function : callable
        Function to compile. It must not allocate.

    Returns
    -------
    callable
        The compiled function, which cannot be called from Python.
    """
    options = _INLINE_OPTIONS | {"forceinline": False}
    return cast(Function, numba.njit(pipeline_class=IROnlyCompiler, **options)(function))


def jitable[Function: Callable[..., object]](function: Function) -> Function:
    """Let kernels call a plain Python function, so that both kinds of caller share one definition.

    Parameters
    ----------
    function : callable
        A function of numbers.

    Returns
    -------
    callable
        The same function.
    """
    return cast(Function, register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function))


@cache
def compile_callback(function: Callable[..., int], signature: str) -> CFunc:
    """Compile a function with a C signature, for a kernel to call by address.

    Parameters
    ----------
    function : callable
        Function to compile.
    signature : str
        Its Numba signature.

    Returns
    -------
    CFunc
        The compiled function, with the attribute `address`.
    """
    compiled = create_callback(function, signature, _OPTIONS)
    enable_disk_cache(compiled, function, _OPTIONS)
    compiled.compile()
    return compiled
