"""Branch enumeration: a function is traced along every control-flow path, and the results are merged."""

import dis
import math
from collections.abc import Callable

import numpy as np

from latentia.core.arrays import Floats
from latentia.jit.tracing.arrays import to_traced
from latentia.jit.tracing.symbols import Graph, Number, Symbol, UntraceableError, where

MAX_PATH_COUNT = 1024
MAX_BRANCH_DEPTH = 64


def trace_branches(graph: Graph, call_function: Callable[[], object], size: int) -> list[Number]:
    """Trace every control-flow path of a function.

    A path that raises an exception yields NaN. If the data takes that path, the machine code fails and Python calls the
    function, which raises the original exception.

    Parameters
    ----------
    graph : Graph
        The graph that records the operations.
    call_function : callable
        Calls the function with symbolic arguments.
    size : int
        Expected number of outputs.

    Returns
    -------
    list of Symbol or float
        The outputs, selected between paths by `where`.
    """
    outer_resolver, initial_draw_counts, final_draw_counts = graph.resolve_condition, graph.draw_counts, []

    def trace_subtree(decisions: dict[int, bool]) -> list[Number]:
        new_conditions: list[Symbol] = []

        def resolve_condition(condition: Symbol) -> bool:
            if condition.index not in decisions and all(condition is not other for other in new_conditions):
                new_conditions.append(condition)
            if len(decisions) + len(new_conditions) > MAX_BRANCH_DEPTH or graph.path_count > MAX_PATH_COUNT:
                raise UntraceableError(
                    f"has more than {MAX_PATH_COUNT} control-flow paths or {MAX_BRANCH_DEPTH} nested branches"
                )
            return decisions.get(condition.index, True)

        graph.resolve_condition, graph.draw_counts = resolve_condition, initial_draw_counts
        graph.path_count += bool(decisions)
        result = _trace_path(graph, call_function, size)
        final_draw_counts.append(graph.draw_counts)
        while new_conditions:
            condition = new_conditions.pop()
            other = trace_subtree(
                decisions | {earlier.index: True for earlier in new_conditions} | {condition.index: False}
            )
            result = [where(condition, if_true, if_false) for if_true, if_false in zip(result, other, strict=True)]
        return result

    result = trace_subtree({})
    graph.resolve_condition = outer_resolver
    uniform_counts, normal_counts = zip(*final_draw_counts, strict=True)
    graph.draw_counts = max(uniform_counts), max(normal_counts)
    return result


def call_and_merge_branches(call_function: Callable[[], object], state: Floats) -> Floats:
    """Call a function, and merge its branches on return so that consecutive calls do not multiply the paths.

    Parameters
    ----------
    call_function : callable
        Calls the function.
    state : ndarray
        The function's argument, which has the length of its result and may contain symbols.

    Returns
    -------
    ndarray
        The flattened result.
    """
    graph = next((item.graph for item in state if type(item) is Symbol), None)
    if graph is None:
        return np.asarray(call_function(), dtype=float).ravel()
    return to_traced(np.array(trace_branches(graph, call_function, len(state)), dtype=object))


def _trace_path(graph: Graph, call_function: Callable[[], object], size: int) -> list[Number]:
    outer_checks, graph.domain_checks = graph.domain_checks, []
    try:
        values = np.asarray(call_function(), dtype=object)
    except Exception as error:
        if not _is_raised_by_user(error):
            raise
        graph.has_formatted_symbol = False
        return [math.nan] * size
    finally:
        domain_checks, graph.domain_checks = graph.domain_checks, outer_checks
    if graph.has_formatted_symbol:
        raise UntraceableError("formats a symbolic value as a string")
    numbers = [item.item() if isinstance(item, np.ndarray) and item.size == 1 else item for item in values.flat]
    if len(numbers) != size or not all(
        isinstance(item, Symbol | float | int | np.bool_ | np.integer) for item in numbers
    ):
        raise UntraceableError(f"does not always return {size} real numbers")
    numbers = [item if type(item) is Symbol else float(item) for item in numbers]
    return [where(sum(value != value for value in domain_checks), math.nan, numbers[0]), *numbers[1:]]


def _is_raised_by_user(error: Exception) -> bool:
    """Return whether a `raise` or `assert` statement in user code raised the exception."""
    traceback = error.__traceback__
    assert traceback is not None
    while traceback.tb_next:
        traceback = traceback.tb_next
    frame = traceback.tb_frame
    return "__traced__" in frame.f_globals and dis.opname[frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
