import threading
import time

import pytest

import latentia as lt
from latentia.core import threads
from latentia.core.threads import parallel_map, pipelined_map, raise_if_interrupted

TIMEOUT = 20  # Seconds.
requires_two_threads = pytest.mark.skipif(threads.get_thread_count() < 2, reason="needs two cores")


@pytest.mark.parametrize("item_count", [0, 3, 20])
@pytest.mark.parametrize("use_threads", [False, True])
def test_pipelined_map_takes_only_its_items_in_order(item_count, use_threads):
    items = iter(range(item_count))
    assert pipelined_map(lambda item: -item, items, 8, use_threads) == [(i, -i) for i in range(min(item_count, 8))]
    assert list(items) == list(range(8, item_count))


@requires_two_threads
def test_nested_calls_stay_within_the_thread_limit(monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 2)
    active_items, active_counts = [], []

    def process_item(item):
        active_items.append(item)
        active_counts.append(len(active_items))
        time.sleep(0.001)
        active_items.remove(item)
        return item

    results = parallel_map(lambda count: parallel_map(process_item, range(count)), [1, 30, 5])
    assert results == [list(range(count)) for count in (1, 30, 5)]
    assert max(active_counts) <= 2


@requires_two_threads
def test_nested_call_uses_a_thread_that_has_finished():
    lt.set_threads(2)
    barrier = threading.Barrier(2)

    def process_item(is_long):
        if is_long and threading.current_thread() is threading.main_thread():
            deadline = time.monotonic() + TIMEOUT
            while not threads._thread_state.group.idle_count and time.monotonic() < deadline:
                time.sleep(0.001)
            return sorted(parallel_map(lambda _: barrier.wait(TIMEOUT), range(2)))
        return [0, 1]

    assert parallel_map(process_item, [True, False]) == [[0, 1], [0, 1]]


@requires_two_threads
def test_nested_call_uses_a_thread_that_finishes_during_it():
    lt.set_threads(2)
    has_started, barrier = threading.Event(), threading.Barrier(2)

    def process_item(index):
        if index:
            return barrier.wait(TIMEOUT)
        has_started.set()
        deadline = time.monotonic() + TIMEOUT
        while not threads._thread_state.group.idle_count and time.monotonic() < deadline:
            time.sleep(0.001)
        return -1

    tasks = [lambda: sorted(parallel_map(process_item, range(3))), lambda: has_started.wait(TIMEOUT)]
    assert parallel_map(lambda task: task(), tasks) == [[-1, 0, 1], True]


@requires_two_threads
def test_ctrl_c_reaches_the_other_threads():
    lt.set_threads(2)
    barrier, timed_out_items = threading.Barrier(2), []

    def process_item(item):
        barrier.wait(TIMEOUT)
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            raise_if_interrupted()
            time.sleep(0.001)
        timed_out_items.append(item)

    with pytest.raises(KeyboardInterrupt):
        parallel_map(process_item, range(2))
    assert not timed_out_items


def test_overlapping_blas_limits_restore_the_setting():
    def get_limits():
        return {pool["num_threads"] for pool in threads._get_blas_controller().info()}

    with threads._get_blas_controller().limit(limits=2):
        first, second = threads.limit_blas_threads(), threads.limit_blas_threads()
        expected = get_limits()
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert get_limits() <= {1}
        second.__exit__(None, None, None)
        assert get_limits() == expected
