"""Storage of the partitions of large data, and retrieval of rows from them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from itertools import pairwise
from operator import attrgetter, methodcaller
from typing import override

import numpy as np

from latentia.core.arrays import Array, Bools, Ints
from latentia.core.threads import get_thread_count, parallel_map
from latentia.data.columns import Column, PandasIndex
from latentia.data.dataset import PER_ROW_FIELDS, SequenceDataset
from latentia.data.tables import to_frame
from latentia.io.large.memory_maps import SpillFile, read_rows

_MAX_READER_THREADS = 8


class Store:
    """The base of `PartitionStore`, which describes its attributes. A subclass implements `map_partitions`.

    Parameters
    ----------
    partition_offsets, input_offsets : ndarray of shape (partitions + 1,)
        Offsets of the partitions in the dataset's rows and in the input's rows.
    is_continuation : ndarray of shape (partitions,)
        Whether each partition's first row continues the last sequence of the previous one.
    """

    is_remote = False
    index: PandasIndex | None = None
    borrowed_arrays: tuple[Array, ...] = ()

    def __init__(self, partition_offsets: Ints, input_offsets: Ints, is_continuation: Bools) -> None:
        self.partition_offsets, self.input_offsets, self.is_continuation = (
            partition_offsets,
            input_offsets,
            is_continuation,
        )
        self.sample_cache: dict[tuple[int, int], SequenceDataset] = {}

    def map_partitions[T](self, calls: Mapping[int, Callable[[SequenceDataset], T]]) -> list[T]:
        """Call functions on partitions, in the process that holds each one.

        Parameters
        ----------
        calls : mapping of int to callable
            A picklable function for each partition index.

        Returns
        -------
        list
            The results, in the order of `calls`.
        """
        raise NotImplementedError

    def create_window_calls(self, start: int, stop: int) -> dict[int, Callable[[SequenceDataset], SequenceDataset]]:
        """Create the calls that extract a row range from the partitions.

        Parameters
        ----------
        start, stop : int
            The range.

        Returns
        -------
        dict
            For each partition that overlaps the range, a function that returns the overlap.
        """
        offsets = self.partition_offsets
        return {
            i: methodcaller("get_window", int(max(start - offsets[i], 0)), int(min(stop, offsets[i + 1]) - offsets[i]))
            for i in range(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop))
        }

    def get_window(self, start: int, stop: int) -> SequenceDataset:
        """Load a row range.

        Parameters
        ----------
        start, stop : int
            The range.

        Returns
        -------
        SequenceDataset
        """
        calls = self.create_window_calls(start, stop)
        return concatenate_windows(self.map_partitions(calls), self.is_continuation[list(calls)])

    def take_rows(self, rows: Ints) -> SequenceDataset:
        """Load some rows.

        Parameters
        ----------
        rows : ndarray
            Increasing row indices.

        Returns
        -------
        SequenceDataset
            A new sequence starts after each gap in `rows`.
        """
        splits = rows.searchsorted(self.partition_offsets)
        indices = np.flatnonzero(np.diff(splits))
        calls = {
            int(i): methodcaller("take_rows", rows[splits[i] : splits[i + 1]] - self.partition_offsets[i])
            for i in indices
        }
        is_adjacent = rows[splits[indices] - 1] + 1 == rows[splits[indices]]
        return concatenate_windows(self.map_partitions(calls), self.is_continuation[indices] & is_adjacent)

    def to_input_order(self, array: Array, is_reordered: bool) -> Array:
        """Reorder an out-of-core result to match the input, without loading it.

        Parameters
        ----------
        array : numpy.memmap or dask.array.Array
            One entry for each row of the dataset.
        is_reordered : bool
            Whether any input row has moved.

        Returns
        -------
        numpy.memmap or dask.array.Array
        """
        if not is_reordered:
            return array
        spill_file = SpillFile((int(self.input_offsets[-1]), *array.shape[1:]), array.dtype)
        for i, (start, stop) in enumerate(pairwise(self.partition_offsets)):
            reorder = methodcaller("to_input_order", read_rows(array, start, stop))
            spill_file.write_rows(self.input_offsets[i], self.map_partitions({i: reorder})[0])
        return spill_file.map_array()

    def create_frame(self, columns: Mapping[str, Array | Column], backend: str | None) -> object:
        """Create a dataframe of per-row results, with the index of the input.

        Parameters
        ----------
        columns : mapping of str to ndarray
            Results in input order.
        backend : str or None
            Name of the dataframe library.

        Returns
        -------
        dataframe
            A Dask dataframe, if the partitions are on Dask workers.
        """
        if self.index is None:
            return to_frame(columns, backend)
        indexes = self.map_partitions(dict.fromkeys(range(len(self.is_continuation)), attrgetter("index")))
        return to_frame(columns, backend, self.index.append(indexes))

    def load_result_rows(self, arrays: Mapping[str, Array], partition_index: int) -> dict[str, Array]:
        """Load the results for one partition.

        Parameters
        ----------
        arrays : mapping of str to array
            Out-of-core results in input order.
        partition_index : int
            The partition.

        Returns
        -------
        dict of str to ndarray
        """
        start, stop = self.input_offsets[partition_index : partition_index + 2]
        return {name: read_rows(array, start, stop) for name, array in arrays.items()}


class MemoryStore(Store):
    """Partitions, or windows of them, that are in memory.

    Parameters
    ----------
    partition_offsets, is_continuation : ndarray
        As for `Store`.
    *partitions : SequenceDataset
        The partitions.
    """

    def __init__(self, partition_offsets: Ints, is_continuation: Bools, *partitions: SequenceDataset) -> None:
        super().__init__(partition_offsets, partition_offsets, is_continuation)
        self._partitions = partitions

    @override
    def __sizeof__(self) -> int:
        return sum(partition.__sizeof__() for partition in self._partitions)

    @override
    def map_partitions[T](self, calls: Mapping[int, Callable[[SequenceDataset], T]]) -> list[T]:
        return [call(self._partitions[i]) for i, call in calls.items()]


class LazyStore(Store):
    """Partitions that are read on demand, with a least-recently-used cache of a few for each thread.

    Parameters
    ----------
    partition_offsets, input_offsets, is_continuation : ndarray
        As for `Store`.
    load : callable
        A picklable function that reads the partition with a given index.
    """

    def __init__(
        self,
        partition_offsets: Ints,
        input_offsets: Ints,
        is_continuation: Bools,
        load: Callable[[int], SequenceDataset],
    ) -> None:
        super().__init__(partition_offsets, input_offsets, is_continuation)
        self._load, self._lock = load, threading.Lock()
        self._cache: OrderedDict[int, Future[SequenceDataset]] = OrderedDict()

    @override
    def __reduce__(self) -> tuple[object, ...]:
        return (
            LazyStore,
            (self.partition_offsets, self.input_offsets, self.is_continuation, self._load),
            {"index": self.index},
        )

    @override
    def map_partitions[T](self, calls: Mapping[int, Callable[[SequenceDataset], T]]) -> list[T]:
        return parallel_map(lambda i: calls[i](self._get_partition(i)), list(calls))

    def _get_partition(self, index: int) -> SequenceDataset:
        requested = self._fetch_partition(index)
        # Threads work on adjacent tiles. While one reads their common partition, the others prefetch the next ones.
        for next_index in range(index + 1, min(index + _get_reader_count(), len(self.is_continuation))):
            if requested.done():
                break
            self._fetch_partition(next_index)
        return requested.result()

    def _fetch_partition(self, index: int) -> Future[SequenceDataset]:
        """Read a partition, unless it is cached or another thread is reading it."""
        with self._lock:
            if index in self._cache:
                self._cache.move_to_end(index)
                return self._cache[index]
            future = self._cache[index] = Future()
            while len(self._cache) > 2 * _get_reader_count() + 1:
                self._cache.popitem(last=False)
        try:
            future.set_result(self._load(index))
        except BaseException as error:
            with self._lock:
                self._cache.pop(index, None)
            future.set_exception(error)
            raise
        return future


def concatenate_windows(windows: Sequence[SequenceDataset], is_continuation: Sequence[bool] | Bools) -> SequenceDataset:
    """Concatenate row ranges of one dataset.

    Parameters
    ----------
    windows : sequence of SequenceDataset
        The ranges, in order.
    is_continuation : sequence of bool
        Whether each window continues the last sequence of the previous one.

    Returns
    -------
    SequenceDataset
    """
    if len(windows) == 1:
        return windows[0]
    offsets = np.cumsum([0, *map(len, windows)])
    fields = {}
    for name in PER_ROW_FIELDS:
        arrays = [getattr(window, name) for window in windows]
        fields[name] = None if any(array is None for array in arrays) else np.concatenate(arrays)
    is_contiguous = all(
        window.source_rows is None and window.first_row_number == windows[0].first_row_number + offsets[i]
        for i, window in enumerate(windows)
    )
    source_rows = None if is_contiguous else np.concatenate([window.get_source_rows() for window in windows])
    starts = [
        window.sequence_offsets[int(i > 0 and is_continuation[i]) : -1] + offsets[i] for i, window in enumerate(windows)
    ]
    sequence_offsets = np.concatenate([*starts, offsets[-1:]])
    return windows[0].with_rows(**fields, sequence_offsets=sequence_offsets, source_rows=source_rows)


def _get_reader_count() -> int:
    return min(get_thread_count(), _MAX_READER_THREADS)
