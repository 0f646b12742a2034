"""The thread pool that the whole library shares."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain, islice
from typing import Any

lazy from threadpoolctl import ThreadpoolController

from latentia.core.validation import validate_integer


class _ThreadState(threading.local):
    group: _TaskGroup | None = None  # Set while this thread processes an item.


class _TaskGroup:
    """The threads that one outermost `parallel_map` call shares with the calls nested in it."""

    def __init__(self, thread_count: int) -> None:
        self.idle_count, self.is_interrupted = thread_count - 1, False
        self._lock = threading.Lock()

    def reserve_threads(self, count: int) -> int:
        """Reserve up to `count` idle threads, and return their number."""
        with self._lock:
            count = max(min(count, self.idle_count), 0)
            self.idle_count -= count
        return count

    def add_idle_threads(self, count: int) -> None:
        with self._lock:
            self.idle_count += count


class _Pool:
    """The worker threads, and the number of `parallel_map` calls that are using them."""

    def __init__(self) -> None:
        self.max_thread_count: int | None = None
        self.reset_state()

    def reset_state(self) -> None:
        # Workers take turns, so a spare one would make outermost calls alternate between sets of scratch arrays.
        core_count = os.cpu_count() or 1
        self.executor = ThreadPoolExecutor(max(core_count - 1, 1), thread_name_prefix="latentia")
        self.nested_executor = ThreadPoolExecutor(core_count, thread_name_prefix="latentia-nested")
        self._lock = threading.Lock()
        self._caller_count = self._blas_user_count = 0
        self._blas_limit = ExitStack()

    @contextmanager
    def register_caller(self, is_parallel: bool = True) -> Iterator[int]:
        """Limit BLAS to one thread while there are any callers, and yield the number of parallel ones."""
        with self._lock:
            if not self._blas_user_count:
                self._blas_limit.enter_context(_get_blas_controller().limit(limits=1))
            self._blas_user_count += 1
            self._caller_count += is_parallel
            caller_count = self._caller_count
        try:
            yield caller_count
        finally:
            with self._lock:
                self._blas_user_count -= 1
                self._caller_count -= is_parallel
                if not self._blas_user_count:
                    self._blas_limit.close()


_thread_state, _pool = _ThreadState(), _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset_state)  # A child process inherits no threads.

# A `map` function that runs on a cluster, while one is connected.
executor: ContextVar[Callable[..., Iterable[Any]] | None] = ContextVar("executor", default=None)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread in a block. Blocks may overlap on several threads; the last one restores the setting.

    Yields
    ------
    None
    """
    with _pool.register_caller(is_parallel=False):
        yield


def set_threads(n: int | None) -> None:
    """Limit the number of threads that latentia uses.

    Parameters
    ----------
    n : int or None
        Maximum thread count. None restores the default: OMP_NUM_THREADS if it is set, or else one per core.

    Examples
    --------
    >>> lt.set_threads(1)
    >>> lt.set_threads(None)
    """
    _pool.max_thread_count = None if n is None else validate_integer("The number of threads", n, 1)


def get_thread_count() -> int:
    """Return the number of threads that a call may use.

    Returns
    -------
    int
        The limit from `set_threads`, or else OMP_NUM_THREADS, which joblib and Dask set in their workers.
        It is at most the number of available cores.
    """
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    setting = os.environ.get("OMP_NUM_THREADS", "")
    environment_limit = int(setting) if setting.isdigit() else 0
    return min(core_count, _pool.max_thread_count or environment_limit or core_count)


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply a function to each item on the thread pool. A nested call uses the threads that become idle.

    Parameters
    ----------
    function : callable
        Takes one item. If it raises, the exception of the earliest item propagates.
    items : sequence
        The arguments.

    Returns
    -------
    list
        The results, in the order of `items`.
    """
    group = _thread_state.group
    results: list[Result] = []
    while len(items) - len(results) == 1 or (len(results) < len(items) and group and group.idle_count <= 0):
        results.append(function(items[len(results)]))
    if len(results) == len(items):
        return results
    if group:
        return results + _map_in_group(group, function, items[len(results) :])
    with _pool.register_caller() as caller_count:
        return _map_in_group(_TaskGroup(get_thread_count() // caller_count), function, items)


def _map_in_group[Item, Result](
    group: _TaskGroup, function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}
    pending_indices = iter(range(len(items)))

    def process_items() -> None:
        outer_group, _thread_state.group = _thread_state.group, group
        try:
            while not errors and (index := next(pending_indices, None)) is not None:
                try:
                    results[index] = function(items[index])
                except BaseException as error:
                    errors[index] = error
                    group.is_interrupted |= isinstance(error, KeyboardInterrupt)
        finally:
            _thread_state.group = outer_group
            group.add_idle_threads(1)

    workers = _pool.nested_executor if _thread_state.group else _pool.executor
    futures = [workers.submit(process_items) for _ in range(group.reserve_threads(len(items) - 1))]
    try:
        process_items()
        for future in futures:
            if future.cancel():
                group.add_idle_threads(1)
            else:
                future.result()
    except KeyboardInterrupt:
        group.is_interrupted = True
        raise
    group.add_idle_threads(-1)  # This thread counted as idle while it waited.
    if errors:  # KeyboardInterrupt is not an Exception, so it takes precedence.
        raise errors[min(errors, key=lambda index: (isinstance(errors[index], Exception), index))]
    return [results[index] for index in range(len(items))]


def raise_if_interrupted() -> None:
    """Raise KeyboardInterrupt if Ctrl-C has reached another thread of the enclosing `parallel_map` calls."""
    if (group := _thread_state.group) and group.is_interrupted:
        raise KeyboardInterrupt


def distributed_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: bool = True, *, cluster: bool = True
) -> list[Result]:
    """Apply a long-running function to each item, on the cluster if one is connected.

    Parameters
    ----------
    function : callable
        Takes one item. It must be picklable and have no side effects.
    items : sequence
        The arguments.
    threads : bool, default True
        Whether to use the thread pool when there is no cluster.
    cluster : bool, default True
        Whether to use a connected cluster.

    Returns
    -------
    list
        The results, in the order of `items`.
    """
    if cluster and len(items) > 1 and (remote_map := executor.get()):
        return list(remote_map(function, items))
    return parallel_map(function, items) if threads else [function(item) for item in items]


def pipelined_map[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item], max_count: int, threads: bool = True
) -> list[tuple[Item, Result]]:
    """Run `distributed_map` on the items of an iterator, and on threads overlap their generation with the work.

    Parameters
    ----------
    function, threads
        As in `distributed_map`.
    items, max_count : iterator, int
        The arguments, and how many to take at most. One thread at a time advances the iterator.

    Returns
    -------
    list of tuple
        Each item and its result, in the order of `items`.
    """
    taken: list[Item] = []
    if not threads or executor.get():
        taken += islice(items, max_count)
        return list(zip(taken, distributed_map(function, taken, threads), strict=True))
    lock = threading.Lock()

    def process_item(index: int) -> list[tuple[Item, Result]]:
        with lock:
            taken.extend(islice(items, max(index + 1 - len(taken), 0)))
        return [(item, function(item)) for item in taken[index : index + 1]]

    return list(chain.from_iterable(parallel_map(process_item, range(max_count))))


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
