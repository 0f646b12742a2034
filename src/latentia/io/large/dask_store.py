"""Partitions that are validated once, on Dask workers, and stay there."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, override

import numpy as np
lazy import dask
lazy import dask.array as da
lazy import dask.dataframe as dd
lazy import distributed

from latentia.core.arrays import Array, Bools, DataSource, Ints
from latentia.core.errors import DataError, LatentiaError
from latentia.data.columns import Column
from latentia.data.dataset import SequenceDataset
from latentia.data.tables import to_frame
from latentia.io.large.joining import PartitionAlignment, PartitionLayout, PartitionMetadata, summarize_partition
from latentia.io.large.partition_loader import Partition, PartitionLoader, is_dask_collection
from latentia.io.large.scheduling import WorkerPartitions
from latentia.io.large.stores import Store

if TYPE_CHECKING:
    from distributed import Client, Future

type RowRanges = list[tuple[int, int]]


class DaskStore(Store):
    """Partitions that Dask holds. Dask recomputes any that a worker loses.

    Parameters
    ----------
    layout : PartitionLayout
        How the partitions join.
    client : distributed.Client
        The cluster's client.
    futures : list of distributed.Future
        The `SequenceDataset` of each partition.

    Attributes
    ----------
    group_cache : dict
        The same rows repartitioned at sequence boundaries, keyed by those boundaries. See `SequenceGroups`.
    divisions : tuple or None
        Dask's divisions of the input's index, if they are known.
    """

    is_remote = True

    def __init__(self, layout: PartitionLayout, client: Client, futures: list[Future]) -> None:
        super().__init__(layout.partition_offsets, layout.input_offsets, layout.is_continuation)
        self.client, self.futures = client, futures
        self.group_cache: dict[bytes, tuple[list[RowRanges], WorkerPartitions]] = {}
        self.divisions: tuple[Hashable, ...] | None = None

    def submit_task(self, function: Callable[..., object], *futures: Future) -> Future:
        """Start a task.

        Parameters
        ----------
        function : callable
            The task. Bind all other arguments to it, or Dask would search them for futures.
        *futures : distributed.Future
            Its remaining arguments.

        Returns
        -------
        distributed.Future
        """
        return self.client.submit(function, *futures, pure=False)

    def submit_window(self, start: int, stop: int, factory: Callable[..., object]) -> Future:
        """Start a task that gathers a row range, on the worker that holds most of it.

        Parameters
        ----------
        start, stop : int
            The range.
        factory : callable
            Takes the same arguments as `MemoryStore`.

        Returns
        -------
        distributed.Future
            The result of `factory`.
        """
        calls = self.create_window_calls(start, stop)
        offsets = np.append(self.partition_offsets[list(calls)].clip(start), stop)
        is_continuation: Bools = self.is_continuation[list(calls)]
        windows = [self.submit_task(call, self.futures[i]) for i, call in calls.items()]
        return self.submit_task(partial(factory, offsets, is_continuation), *windows)

    @override
    def map_partitions[T](self, calls: Mapping[int, Callable[[SequenceDataset], T]]) -> list[T]:
        return self.client.gather([self.submit_task(call, self.futures[i]) for i, call in calls.items()])

    @override
    def to_input_order(self, array: Array, is_reordered: bool) -> Array:
        chunks = _align_chunks(array, self.partition_offsets)
        if not is_reordered:
            return chunks
        reorder = dask.delayed(SequenceDataset.to_input_order)
        tasks = zip(self.futures, chunks.to_delayed().ravel(), np.diff(self.input_offsets).tolist(), strict=True)
        return da.concatenate(
            [
                da.from_delayed(reorder(partition, chunk), (row_count, *array.shape[1:]), array.dtype)
                for partition, chunk, row_count in tasks
            ]
        )

    @override
    def create_frame(self, columns: Mapping[str, Array | Column], backend: str | None) -> dd.DataFrame:
        tasks = {name: _align_chunks(column, self.input_offsets).to_delayed() for name, column in columns.items()}
        frames = [
            dask.delayed(_create_partition_frame)(partition, {name: chunks[i] for name, chunks in tasks.items()})
            for i, partition in enumerate(self.futures)
        ]
        divisions = (
            self.divisions
            if self.index is not None
            else (*self.input_offsets[:-1].tolist(), int(self.input_offsets[-1]) - 1)
        )
        return dd.from_delayed(frames, divisions=divisions, verify_meta=False)

    @override
    def load_result_rows(self, arrays: Mapping[str, Array], partition_index: int) -> dict[str, Array]:
        start, stop = self.input_offsets[partition_index : partition_index + 2]
        chunks = self.client.compute([array[start:stop] for array in arrays.values()], sync=True)
        return dict(zip(arrays, chunks, strict=True))


def load_on_workers(
    client: Client, partitions: list[Partition], loaders: list[PartitionLoader], starts: Ints | None, fills_steps: bool
) -> SequenceDataset:
    """Validate each partition on a worker, and join them from their metadata alone.

    Parameters
    ----------
    client : distributed.Client
        The cluster's client.
    partitions, loaders : list
        The partitions, and the `PartitionLoader` of each.
    starts, fills_steps
        As for `PartitionLayout`.

    Returns
    -------
    PartitionedDataset
    """
    tasks = []
    for partition, loader in zip(partitions, loaders, strict=True):
        read = partition.read
        source = read if dask.is_dask_collection(read) else dask.delayed(read, pure=False)()
        # Dask computes only the collections that are among a task's arguments.
        lazy_arguments = {
            role: argument
            for role, argument in loader.arguments.items()
            if is_dask_collection(argument) or isinstance(argument, Mapping)
        }
        load = partial(_load_partition, replace(loader, arguments=loader.arguments | dict.fromkeys(lazy_arguments)))
        tasks.append(dask.delayed(load, name="latentia-prepare", pure=False)(source, lazy_arguments))
    datasets = client.compute(tasks)
    pending = client.map(_summarize_unless_empty, datasets)
    names = {future.key: partition.name for future, partition in zip(pending, partitions, strict=True)}
    for future in distributed.as_completed(pending, loop=client.loop):
        if future.status == "error":
            error = future.exception()
            client.cancel(datasets)
            if isinstance(error, LatentiaError):
                raise error
            raise DataError(f"Dask could not compute {names[future.key]} of the data: {error}") from error

    metadata = client.gather(pending)
    if not (nonempty := [i for i, summary in enumerate(metadata) if summary]):
        raise DataError("The data is empty: it has no rows.")
    layout = PartitionLayout(
        [partitions[i].name for i in nonempty], [metadata[i] for i in nonempty], starts, fills_steps
    )
    # Dask would take a dataclass apart to search it for futures, but not a partial.
    aligners = [partial(PartitionAlignment.align_partition, alignment) for alignment in layout.alignments]
    futures = client.map(_align_partition, aligners, [datasets[i] for i in nonempty], pure=False)
    return layout.create_dataset(DaskStore(layout, client, futures))


def _load_partition(
    loader: PartitionLoader, source: DataSource, arguments: dict[str, object]
) -> SequenceDataset | None:
    return replace(loader, arguments=loader.arguments | arguments)(source)


def _summarize_unless_empty(partition: SequenceDataset | None) -> PartitionMetadata | None:
    return None if partition is None else summarize_partition(partition)


def _align_partition(
    align: Callable[[SequenceDataset], SequenceDataset], partition: SequenceDataset
) -> SequenceDataset:
    return align(partition)


def _align_chunks(array: Array | Column, offsets: Ints) -> da.Array:
    chunked = da.asarray(array)
    return chunked.rechunk((tuple(np.diff(offsets).tolist()), *chunked.shape[1:]), method="tasks")


def _create_partition_frame(partition: SequenceDataset, columns: Mapping[str, Array]) -> object:
    frame = to_frame(columns, "pandas", partition.index)
    if partition.index is None:
        frame.index += partition.first_row_number
    return frame
