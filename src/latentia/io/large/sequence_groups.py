"""Partitioned data as groups of complete sequences, for algorithms that cannot split one, such as the Kalman filter."""

from collections.abc import Callable
from dataclasses import Field, fields, replace
from functools import partial
from itertools import chain, groupby, pairwise
from operator import getitem, itemgetter
from typing import Any, ClassVar, Protocol

import numpy as np
lazy import dask
lazy import dask.array as da

from latentia.core.arrays import Array, Ints
from latentia.core.threads import parallel_map
from latentia.data.dataset import SequenceDataset
from latentia.io import large
from latentia.io.large.dask_store import DaskStore, RowRanges
from latentia.io.large.memory_maps import SpillFile
from latentia.io.large.scheduling import WorkerPartitions
from latentia.io.large.stores import MemoryStore

type _Operation[T] = Callable[[SequenceDataset], T]


class _PerRowResult(Protocol):
    """A dataclass with per-row arrays and a `data` field."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def log_likelihood(self) -> float: ...


class SequenceGroups:
    """Row ranges of complete sequences. On a cluster, each is stored with the partition that it starts in.

    Parameters
    ----------
    dataset : PartitionedDataset
        The data.
    offsets : ndarray of shape (groups + 1,)
        The first row of each group, which must start a sequence, and the number of rows.
    """

    def __init__(self, dataset: SequenceDataset, offsets: Ints) -> None:
        self._dataset, self._ranges = dataset, list(pairwise(offsets.tolist()))
        self._cache_key = offsets.tobytes()

    def map_groups[T](self, function: _Operation[T]) -> list[T]:
        """Apply a function to each group, in the process that holds it.

        Parameters
        ----------
        function : callable
            A picklable function of a `SequenceDataset`.

        Returns
        -------
        list
            The result for each group.
        """
        if not isinstance(store := self._dataset.store, DaskStore):
            return parallel_map(lambda rows: function(self._dataset.get_window(*rows)), self._ranges)
        blocks, partitions = self._distribute_groups(store)
        calls = {i: partial(_map_ranges, function, ranges) for i, ranges in enumerate(blocks)}
        return list(chain.from_iterable(partitions.map_partitions(calls).values()))

    def run_operation[R: _PerRowResult](self, operation: _Operation[R]) -> R:
        """Run an operation on each group, and concatenate the results out of core.

        Parameters
        ----------
        operation : callable
            A picklable operation, such as filtering, that returns per-row arrays and a `log_likelihood`.

        Returns
        -------
        Result
            The result for the full dataset, with memory maps or Dask arrays.
        """
        dataset = self._dataset
        template = operation(dataset.get_window(0, 1))
        if isinstance(dataset.store, DaskStore):
            log_likelihoods, arrays = self._run_on_workers(dataset.store, operation, _get_arrays(template))
        else:
            log_likelihoods, arrays = self._run_to_disk(operation, _get_arrays(template))
        arrays = {name: dataset.to_input_order(array) for name, array in arrays.items()}
        return replace(template, data=dataset, log_likelihood=sum(log_likelihoods), **arrays)

    def _distribute_groups(self, store: DaskStore) -> tuple[list[RowRanges], WorkerPartitions]:
        """Return the groups that start in each partition, and a `MemoryStore` of their rows on a worker."""
        if self._cache_key not in store.group_cache:
            by_partition = groupby(self._ranges, lambda rows: store.partition_offsets.searchsorted(rows[0], "right"))
            blocks = [list(ranges) for _, ranges in by_partition]
            extents = [(ranges[0][0], ranges[-1][1]) for ranges in blocks]
            futures = [store.submit_window(start, stop, MemoryStore) for start, stop in extents]
            sizes = [stop - start for start, stop in extents]
            store.group_cache[self._cache_key] = blocks, WorkerPartitions(store.client, futures, sizes)
        return store.group_cache[self._cache_key]

    def _run_to_disk(
        self, operation: _Operation[_PerRowResult], templates: dict[str, Array]
    ) -> tuple[list[float], dict[str, Array]]:
        row_count = len(self._dataset)
        files = {name: SpillFile((row_count, *array.shape[1:]), array.dtype) for name, array in templates.items()}

        def run_group(rows: tuple[int, int]) -> float:
            result = operation(self._dataset.get_window(*rows))
            for name, spill_file in files.items():
                spill_file.write_rows(rows[0], getattr(result, name))
            return result.log_likelihood

        return parallel_map(run_group, self._ranges), {
            name: spill_file.map_array() for name, spill_file in files.items()
        }

    def _run_on_workers(
        self, store: DaskStore, operation: _Operation[_PerRowResult], templates: dict[str, Array]
    ) -> tuple[list[float], dict[str, Array]]:
        blocks, partitions = self._distribute_groups(store)
        results = [
            store.submit_task(partial(_run_block, operation, ranges), future)
            for ranges, future in zip(blocks, partitions.futures, strict=True)
        ]
        totals = store.client.gather([store.submit_task(itemgetter("log_likelihoods"), result) for result in results])
        arrays = {}
        for name, template in templates.items():
            chunks = [
                da.from_delayed(dask.delayed(getitem)(result, name), (size, *template.shape[1:]), template.dtype)
                for result, size in zip(results, partitions.sizes, strict=True)
            ]
            arrays[name] = da.concatenate(chunks)
        return list(chain.from_iterable(totals)), arrays


def create_sequence_groups(dataset: SequenceDataset, offsets: Ints) -> SequenceGroups | None:
    """Split partitioned data into groups of complete sequences.

    Parameters
    ----------
    dataset, offsets
        As for `SequenceGroups`.

    Returns
    -------
    SequenceGroups or None
        None if a group is too long to load, or if the dataset no longer matches its store.
    """
    fits_in_memory = np.diff(offsets).max() * len(dataset.columns) <= large.LIMITS.sequence
    return SequenceGroups(dataset, offsets) if fits_in_memory and dataset.matches_store else None


def _map_ranges[T](function: _Operation[T], ranges: RowRanges, store: MemoryStore) -> list[T]:
    return parallel_map(lambda rows: function(store.get_window(*rows).with_rows()), ranges)


def _get_arrays(result: _PerRowResult) -> dict[str, Array]:
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _run_block(operation: _Operation[_PerRowResult], ranges: RowRanges, store: MemoryStore) -> dict[str, object]:
    """Concatenate results into a plain dict, since Dask can measure its size and so can spill it to disk."""
    results = _map_ranges(operation, ranges, store)
    arrays = {name: np.concatenate([getattr(result, name) for result in results]) for name in _get_arrays(results[0])}
    return {**arrays, "log_likelihoods": [result.log_likelihood for result in results]}
