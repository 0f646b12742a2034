"""The adapter that makes a Python function callable from a compiled kernel.

The function is traced with symbolic arguments, and the resulting graph is compiled to machine code. If tracing fails,
or the machine code produces a value that is not finite, Python evaluates the function through the same interface.
"""

import contextlib
import ctypes
import inspect
import threading
import warnings
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Literal, NoReturn, override

import numpy as np

from latentia.core.arrays import Floats
from latentia.jit.functions import interpreter, machine_code
from latentia.jit.functions.finite_differences import estimate_derivatives
from latentia.jit.functions.signatures import CallSignature, Function, Params, flatten_params, unflatten_params
from latentia.jit.tracing.arrays import to_traced
from latentia.jit.tracing.branches import trace_branches
from latentia.jit.tracing.captured_values import CaptureSnapshot
from latentia.jit.tracing.operations import compute_tangents
from latentia.jit.tracing.proxies import ProxyFactory
from latentia.jit.tracing.symbolic_random import SymbolicGenerator, derive_gaussian_log_density
from latentia.jit.tracing.symbols import Graph, Number, UntraceableError, collect_dependencies

_MAX_CACHE_SIZE = 256
_REPLAY_COUNT = 2000  # Draws used to reproduce the failure of a random function.
_ADAPTIVE_SOLVER_WARNING = (
    "lt.discretize exceeded its error tolerance in compiled code, so it integrated a row adaptively in Python. "
    "If that is too slow, pass substeps= for a fixed number of compiled substeps without error control."
)
_code_cache: dict[Hashable, tuple[object, machine_code.MachineCode | str]] = {}
_warned_functions: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()


class FunctionAdapter:
    """A user function bound to its params, callable with the convention that `machine_code` describes.

    Parameters
    ----------
    call : CallSignature
        The argument layout and output size.
    function : callable
        The user function.
    params : dict or array_like, optional
        The model's `params`.
    mode : {"values", "jacobian", "density"}, default "values"
        "jacobian" takes one point, and writes the Jacobian followed by the value. "density" writes the log density of
        the draw that follows the point in `x`.
    jacobian : callable, optional
        Replaces automatic differentiation.
    angles : sequence of int, optional
        Indices of the outputs that finite differences treat as angles.
    width : int, default 8
        Number of SIMD lanes.
    """

    def __init__(
        self,
        call: CallSignature,
        function: Function,
        params: Params = None,
        *,
        mode: Literal["values", "jacobian", "density"] = "values",
        jacobian: Function | None = None,
        angles: Sequence[int] = (),
        width: int = 8,
    ) -> None:
        self.call, self.mode, self.angles, self.width = call, mode, list(angles), width
        self.input_count = call.get_buffer_size("x")
        self._params_layout, self._params = flatten_params(params)
        self._calls = [(call, function)]
        if jacobian is not None:
            self._calls += [
                (
                    replace(call, name=f"{call.name}_jacobian", output_count=call.output_count * self.input_count),
                    jacobian,
                )
            ]
        self._bound_parameters = [
            signature.bind_parameters(item, params is not None) for signature, item in self._calls
        ]
        self._errors: dict[int, BaseException] = {}
        self.code = self._compile_cached()
        weak_self = weakref.proxy(self)
        self._callback = machine_code.NativeFunction(lambda *arguments: weak_self._run_fallback(*arguments))
        compiled_address = 0 if isinstance(self.code, str) else self.code.address
        fallback_address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.handle: machine_code.FunctionHandle = compiled_address, fallback_address, self._params.ctypes.data

    @override
    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        """Pickle the constructor arguments, because addresses are not valid in a copy."""
        params = unflatten_params(self._params_layout, lambda _, start, size: self._params[start : start + size])
        jacobian = self._calls[1][1] if len(self._calls) > 1 else None
        constructor = partial(FunctionAdapter, mode=self.mode, jacobian=jacobian, angles=self.angles, width=self.width)
        return constructor, (*self._calls[0], None if self._params_layout is None else params)

    def __call__(self, row: Floats, x: Floats, key: int = 0, *, number: int | None = None) -> Floats:
        """Evaluate the function from Python.

        Parameters
        ----------
        row : ndarray
            The row's `[t, dt, *u]`, followed by any other per-row values.
        x : ndarray of shape (inputs, count)
            The points, or a single 1-D point for a Jacobian.
        key : int, default 0
            Random seed.
        number : int, optional
            Row number for error messages. Defaults to `t`.

        Returns
        -------
        ndarray
            The outputs (outputs, count), or the flattened Jacobian followed by the value.
        """
        row, x, count = np.ascontiguousarray(row, float), np.ascontiguousarray(x, float), x.shape[-1]
        output_count = 1 if self.mode == "density" else self.call.output_count
        out = np.empty((output_count * (count + 1),) if self.mode == "jacobian" else (output_count, count))
        arguments = row.ctypes.data, self.handle[2], x.ctypes.data, out.ctypes.data, count, count, key
        if (isinstance(self.code, str) or self.code.run(*arguments)) and self._run_fallback(*arguments):
            self.raise_stored_error(int(row[0]) if number is None else number)
        return out

    def set_params(self, values: Floats) -> None:
        """Overwrite the params in place. No other thread may be calling the function.

        Parameters
        ----------
        values : ndarray
            New values with the same layout, as `flatten_params` returns them.
        """
        self._params[:] = values

    @property
    def affine_inputs(self) -> frozenset[int] | None:
        """The indices of `x` that the function reads if it is compiled and affine in `x`, and otherwise None."""
        return None if isinstance(self.code, str) else self.code.affine_inputs

    @property
    def has_failed(self) -> bool:
        """Whether a call on this thread has failed."""
        return threading.get_ident() in self._errors

    def raise_stored_error(self, row: int) -> NoReturn:
        """Raise the exception that the last failed call on this thread stored.

        Parameters
        ----------
        row : int
            Row number in the user's data.
        """
        # KeyboardInterrupt can occur on entry to the callback, before its exception handler is active.
        error = self._errors.pop(threading.get_ident(), KeyboardInterrupt())
        if isinstance(error, interpreter.InvalidResultError):
            raise error.to_model_error(row)
        error.add_note(f"This was raised by the {self.call.name} function at row {row}.")
        raise error

    # Compilation.

    @cached_property
    def _refined_code(self) -> machine_code.MachineCode | None:
        """The version in which `discretize` takes more substeps, if there is one."""
        if isinstance(self.code, str) or not self.code.is_refinable:
            return None
        return None if isinstance(code := self._compile_cached(is_refined=True), str) else code

    def _compile_cached(self, is_refined: bool = False) -> machine_code.MachineCode | str:
        """Return machine code, or the reason that there is none. Retrace if a captured value has changed."""
        functions = [function for _, function in self._calls]
        snapshot = CaptureSnapshot(*functions)
        key = self.call, self.mode, self.width, self._params_layout, is_refined, snapshot.key
        cached_fingerprint, code = _code_cache.get(key, (None, None))
        if code is not None and snapshot.is_complete:
            return code
        try:
            graph, values = self._trace_functions(is_refined)
            fingerprint = _compute_fingerprint(graph, values)
            if code is not None and fingerprint == cached_fingerprint:
                return code
            # An opaque object may have mutable state, which a second trace reveals.
            has_changed = CaptureSnapshot(*functions).key != snapshot.key
            if has_changed or fingerprint != _compute_fingerprint(*self._trace_functions(is_refined)):
                raise UntraceableError("modifies external state, or is not deterministic")
            allow_negative_infinity = self.call.log_density or self.mode == "density"
            code = machine_code.compile_graph(
                graph, *self._build_outputs(graph, values), self.width, allow_negative_infinity
            )
            for low, high in () if is_refined else ((0.5, 1), (-1, -0.5), (-20, 20)):
                self._verify_code(code, low, high)
        except Exception as error:  # An error in the function itself is raised again when Python runs it.
            fingerprint, code = None, _describe_failure(error)
        if len(_code_cache) >= _MAX_CACHE_SIZE:
            _code_cache.clear()
        _code_cache[key] = None if snapshot.is_complete else fingerprint, code
        return code

    @np.errstate(all="ignore")
    def _verify_code(self, code: machine_code.MachineCode, low: float, high: float) -> None:
        """Compare the machine code with the function at one point, to detect behavior that depends on types."""
        call, rng = self.call, np.random.default_rng(0)
        row = np.append(1.0, rng.uniform(0.1, 0.2, call.get_buffer_size("row") + call.input_count + 1))
        x = rng.uniform(low, high, self.input_count)
        count = self.input_count if self.mode == "jacobian" else 1
        out = np.empty(call.output_count * (count + (self.mode == "jacobian")))
        addresses = (array.ctypes.data for array in (row, self._params, x, out))
        if call.random or code.run(*addresses, count, count, 0):
            return
        try:
            expected = self._create_evaluator(0, row)(x)
        except Exception:
            return  # The test point may be outside the function's domain.
        if not np.allclose(
            out[-call.output_count :],
            expected,
            rtol=1e-6,
            atol=1e-9 * abs(expected[np.isfinite(expected)]).max(initial=0),
        ):
            raise UntraceableError("returns different results for symbolic and numeric arguments")

    @np.errstate(all="ignore")
    def _trace_functions(self, is_refined: bool) -> tuple[Graph, list[Number]]:
        """Return the graph, and the function's outputs followed by those of the user's Jacobian."""
        graph, create_proxy, is_single_point = Graph(is_refined), ProxyFactory(), self.mode == "jacobian"

        def read_array(source: str, start: int, size: int) -> Floats:
            return to_traced(
                np.array(
                    graph.create_leaves("point" if is_single_point and source == "x" else source, start, size), object
                )
            )

        def trace_function(call: CallSignature, function: Function, arguments: list[inspect.Parameter]) -> list[Number]:
            (t, dt), proxy = graph.create_leaves("row", 0, 2), create_proxy(function)
            keywords = {"t": t, "dt": dt, "rng": SymbolicGenerator(graph)}
            return trace_branches(
                graph,
                lambda: call.call_function(
                    proxy, arguments, read_array, params=unflatten_params(self._params_layout, read_array), **keywords
                ),
                call.output_count,
            )

        results = [
            trace_function(*pair, arguments)
            for pair, arguments in zip(self._calls, self._bound_parameters, strict=True)
        ]
        if create_proxy.has_modified_copies():
            raise UntraceableError("modifies external state")
        return graph, [value for values in results for value in values]

    def _build_outputs(self, graph: Graph, results: list[Number]) -> tuple[list[Number], list[Number]]:
        """Return the outputs that are written for each point, and those that are written once."""
        values, user_jacobian = results[: self.call.output_count], results[self.call.output_count :]
        if self.mode == "density":
            return [derive_gaussian_log_density(values, graph.create_leaves("x", self.input_count, len(values)))], []
        if self.mode == "values":
            return values, []
        if user_jacobian:
            return [], user_jacobian + values
        pairs = zip(
            graph.create_leaves("point", 0, self.input_count),
            graph.create_leaves("lane", 0, self.input_count),
            strict=True,
        )
        return compute_tangents(values, {point.index: lane for point, lane in pairs}), values

    # Interpreted fallback.

    def _run_fallback(self, row: int, params: int, x: int, out: int, count: int, stride: int, key: int) -> int:
        """Handle a kernel's callback. An exception cannot propagate through the kernel, so it is stored."""
        call, n = self.call, self.input_count
        try:
            if (refined := self._refined_code) and not refined.run(row, params, x, out, count, stride, key):
                return 0
            row_values = _view_vector(row, max(call.get_buffer_size("row"), 2 + call.input_count))
            with np.errstate(all="ignore"):
                if self.mode == "jacobian":
                    standard_deviations = (
                        np.linalg.norm(np.triu(_view_vector(key, n * n).reshape(n, n)), axis=0) if key else np.zeros(n)
                    )
                    _view_vector(out, call.output_count * (n + 1))[:] = self._compute_jacobian(
                        row_values, _view_vector(x, n), standard_deviations
                    )
                else:
                    self._evaluate_points(row_values, _view_matrix(x, n, count, stride), out, stride, key)
            if isinstance(self.code, str):
                self._warn_interpreted()
            elif self.code.is_refinable:
                warnings.warn(_ADAPTIVE_SOLVER_WARNING, stacklevel=1)
        except BaseException as error:
            self._errors[threading.get_ident()] = error
            return 1
        return 0

    def _evaluate_points(self, row: Floats, x: Floats, out: int, stride: int, key: int) -> None:
        call, count = self.call, x.shape[1]
        rng = np.random.default_rng(key % 2**64) if call.random else None
        if self.mode == "density":
            raise interpreter.InvalidResultError(
                f"{call.name} has a singular noise covariance at row {{row}}, so it has no density."
            )
        results = _view_matrix(out, call.output_count, count, stride)
        evaluate = self._create_evaluator(0, row, rng)
        if isinstance(self.code, str) or not (call.random or self.code.is_refinable):
            for i in range(count):
                results[:, i] = evaluate(x[:, i])
            return
        results[:] = self._run_compiled(row, x, key)  # The kernel has overwritten the first output.
        for index in np.flatnonzero(~np.isfinite(results).all(axis=0)):
            point = x[:, index]
            copies = np.broadcast_to(point[:, None], (len(point), _REPLAY_COUNT))
            if call.random and np.isfinite(self._run_compiled(row, copies, key)).all(axis=0).any():
                # The failure depends on the draws. Keeping a new draw that succeeds would bias the distribution.
                for _ in range(_REPLAY_COUNT):
                    evaluate(point)
                raise interpreter.InvalidResultError(
                    f"{call.name} raised an exception or returned NaN at row {{row}}, on a rare draw from x = {point}."
                )
            results[:, index] = evaluate(point)

    def _run_compiled(self, row: Floats, x: Floats, key: int) -> Floats:
        """Return the machine code's outputs for the columns of `x`, including those that are not finite."""
        x, count = np.ascontiguousarray(x), x.shape[1]
        out = np.empty((self.call.output_count, count))
        addresses = (array.ctypes.data for array in (row, self._params, x, out))
        assert not isinstance(self.code, str)
        (self._refined_code or self.code).run(*addresses, count, count, key)
        return out

    def _create_evaluator(
        self, function_index: int, row: Floats, rng: np.random.Generator | None = None
    ) -> interpreter.Evaluator:
        """Bind the function (index 0) or the user's Jacobian (index 1) to a row."""
        return interpreter.create_evaluator(
            *self._calls[function_index],
            self._bound_parameters[function_index],
            (self._params_layout, self._params),
            row,
            rng,
        )

    def _compute_jacobian(self, row: Floats, x: Floats, standard_deviations: Floats) -> Floats:
        evaluate = self._create_evaluator(0, row)
        value = evaluate(x)
        if len(self._calls) > 1:
            return np.append(self._create_evaluator(1, row)(x), value)
        columns = [
            estimate_derivatives(evaluate, x, value, j, self.angles, standard_deviation)
            for j, standard_deviation in enumerate(standard_deviations.tolist())
        ]
        return np.append(np.transpose(columns), value)

    def _warn_interpreted(self) -> None:
        function = self._calls[0][1]
        if _warned_functions.get(id(function)) is not function:
            with contextlib.suppress(TypeError):
                _warned_functions[id(function)] = function
            message = f"{self.call.name} runs in Python, which is slow. It cannot be compiled because it {self.code}."
            warnings.warn(message, stacklevel=2)


def _describe_failure(error: BaseException) -> str:
    """Return the reason that a trace failed. NumPy wraps some exceptions, so their causes are searched."""
    while not isinstance(error, UntraceableError) and error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, UntraceableError):
        return str(error)
    return f"raises an exception for symbolic arguments ({type(error).__name__}: {error})"


def _compute_fingerprint(graph: Graph, outputs: list[Number]) -> object:
    """Return a value that is equal for two traces of the same computation."""
    steps = [(s.op, s.args[:1] if s.op == "lookup" else s.args) for s in collect_dependencies(outputs)]
    steps.append(("", tuple(outputs)))
    tables = [table.tobytes() for table in graph.tables]
    return [(op, [getattr(a, "index", repr(a)) for a in args]) for op, args in steps], tables


def _view_vector(address: int, size: int) -> Floats:
    return np.ctypeslib.as_array((ctypes.c_double * size).from_address(address)) if size else np.empty(0)


def _view_matrix(address: int, rows: int, count: int, stride: int) -> Floats:
    memory = _view_vector(address, rows and (rows - 1) * stride + count)
    return np.lib.stride_tricks.as_strided(memory, (rows, count), (8 * stride, 8))
