"""Tables that are too large to load. Each partition is validated like any other table, and then they are joined."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, override

import numpy as np

from latentia.core.arrays import Array, DataSource, Ints
from latentia.core.errors import DataError
from latentia.core.threads import get_thread_count, parallel_map
from latentia.data.assignment import assign_roles
from latentia.data.columns import Column
from latentia.data.dataset import SequenceDataset
from latentia.data.groups import compute_sequence_offsets
from latentia.data.memory_tables import as_table
from latentia.data.role_arguments import RoleArguments
from latentia.data.roles import DataRequirements, Name, Roles
from latentia.data.step_inference import infer_step
from latentia.data.tables import Table
from latentia.data.time_axis import DescendingPartitionError
from latentia.io import large
from latentia.io.large.joining import (
    InterleavedSequenceError,
    PartitionAlignment,
    PartitionLayout,
    PartitionMetadata,
    summarize_partition,
)
from latentia.io.large.memory_maps import find_memory_map, read_rows
from latentia.io.large.partition_loader import (
    Partition,
    PartitionLoader,
    create_loaders,
    get_given_roles,
    has_per_row_values,
)
from latentia.io.large.stores import LazyStore
lazy from latentia.io.large.dask_store import load_on_workers

if TYPE_CHECKING:
    from distributed import Client

_MIN_INFERENCE_ROWS = 10_000  # A step is inferred from at least this many rows, if there are that many.


class LargeTable(Table):
    """A table that is read one partition at a time.

    Attributes
    ----------
    borrowed_arrays : tuple of ndarray
        The caller's arrays that partitions are read from.
    """

    borrowed_arrays: tuple[Array, ...] = ()

    def list_partitions(self, columns: tuple[Name, ...]) -> list[Partition]:
        """List the partitions in row order.

        Parameters
        ----------
        columns : tuple of str or int
            The columns that each partition must have.

        Returns
        -------
        list of Partition
        """
        raise NotImplementedError

    def load_table(self) -> Table:
        """Return the same rows as a table that is read all at once.

        Returns
        -------
        Table
        """
        raise NotImplementedError

    def resolve_dataset(self, arguments: RoleArguments, requirements: DataRequirements) -> SequenceDataset:
        """Validate and convert the table, as `assign_roles` does for one in memory.

        Parameters
        ----------
        arguments : RoleArguments
            The roles that the caller gave.
        requirements : DataRequirements
            What the model requires.

        Returns
        -------
        SequenceDataset
        """
        raise NotImplementedError

    @override
    def get_column(self, name: Name) -> Column:
        raise DataError("This table is too large to load, so it cannot serve as a column of another.")

    @override
    def iterate_chunks(self) -> Iterator[Table]:
        return (as_table(partition.read()) for partition in self.list_partitions(self.names))

    def load_or_join(
        self,
        arguments: RoleArguments,
        requirements: DataRequirements,
        columns: tuple[Name, ...],
        is_numeric: bool,
        client: Client | None,
    ) -> SequenceDataset:
        """Convert the table in partitions, unless it is small or its rows must be reordered.

        Parameters
        ----------
        arguments, requirements, is_numeric, client
            As for `join_partitions`.
        columns : tuple of str or int
            The columns that have a role.

        Returns
        -------
        SequenceDataset
        """
        if (cell_count := self.n_rows * len(columns)) > large.LIMITS.loaded:
            try:
                return self.join_partitions(arguments, requirements, self.list_partitions(columns), client, is_numeric)
            except InterleavedSequenceError, DescendingPartitionError:
                if cell_count > large.LIMITS.regrouped:
                    raise
        table = self.load_table()
        table.date_format = arguments.date_format
        return assign_roles(table, arguments, requirements)

    def join_partitions(
        self,
        arguments: RoleArguments,
        requirements: DataRequirements,
        partitions: list[Partition],
        client: Client | None = None,
        is_numeric: bool = False,
    ) -> SequenceDataset:
        """Validate every partition and join them.

        Parameters
        ----------
        arguments : RoleArguments
            The roles that the caller gave.
        requirements : DataRequirements
            What the model requires.
        partitions : list of Partition
            All partitions, in row order.
        client : distributed.Client, optional
            The cluster to load them on. By default they are read on demand in this process.
        is_numeric : bool, default False
            Whether the table is known to hold only numbers, so that validation need not read it.

        Returns
        -------
        PartitionedDataset
        """
        row_count = self.n_rows if has_per_row_values(arguments) else None  # Counting computes a Dask dataframe.
        starts = None if arguments.lengths is None else compute_sequence_offsets(arguments.lengths, self.n_rows)[:-1]
        loaders = list(create_loaders(arguments, requirements, partitions, starts, row_count))
        may_infer_step = (
            requirements.infer_step and arguments.step is None and (self.has_names or arguments.time is not None)
        )
        if may_infer_step and (roles := _infer_step_roles(partitions, loaders)):
            loaders = list(create_loaders(arguments, replace(requirements, roles=roles), partitions, starts))
        if client is not None:
            return load_on_workers(client, partitions, loaders, starts, requirements.fills_skipped_steps)

        names = [partition.name for partition in partitions]
        layout = PartitionLayout(
            names, _iterate_metadata(partitions, loaders, is_numeric), starts, requirements.fills_skipped_steps
        )
        if self.has_names:
            loaders = [loader.with_metadata(summary) for loader, summary in zip(loaders, layout.metadata, strict=True)]
        load = partial(_load_partition, partitions, loaders, layout.alignments)
        store = LazyStore(layout.partition_offsets, layout.input_offsets, layout.is_continuation, load)
        role_arrays = [value for value in get_given_roles(arguments).values() if isinstance(value, np.ndarray)]
        store.borrowed_arrays = (*self.borrowed_arrays, *role_arrays)
        return layout.create_dataset(store)


class _MappedTable(LargeTable):
    """A memory map, or one for each sequence."""

    def __init__(self, arrays: list[Array], lengths: Ints | None) -> None:
        head = as_table([array[:1] for array in arrays] if len(arrays) > 1 else np.asarray(arrays[0][:1]))
        self.borrowed_arrays, self.lengths, self.names, self.has_names = (
            tuple(arrays),
            lengths,
            head.names,
            head.has_names,
        )
        self.n_rows = sum(map(len, arrays))

    @override
    def list_partitions(self, columns: tuple[Name, ...]) -> list[Partition]:
        size, partitions, offset = max(large.LIMITS.partition // len(self.names), 1), [], 0
        for array in self.borrowed_arrays:
            for start, stop in pairwise([*range(0, len(array), size), len(array)]):
                name = f"rows {offset + start:,} to {offset + stop - 1:,}"
                partitions.append(Partition(name, partial(read_rows, array, start, stop), stop - start))
            offset += len(array)
        return partitions

    @override
    def resolve_dataset(self, arguments: RoleArguments, requirements: DataRequirements) -> SequenceDataset:
        is_numeric = all(array.dtype.kind in "biuf" for array in self.borrowed_arrays)
        return self.load_or_join(arguments, requirements, self.names, is_numeric, None)

    @override
    def load_table(self) -> Table:
        return as_table(self.borrowed_arrays if len(self.borrowed_arrays) > 1 else self.borrowed_arrays[0])


def as_mapped_table(source: DataSource) -> LargeTable | None:
    """Wrap large memory-mapped data in a table.

    Parameters
    ----------
    source : object
        The candidate: a memory map, or a list with one for each sequence.

    Returns
    -------
    LargeTable or None
        None for any other source, and for one that is small enough to load.
    """
    items = source if isinstance(source, list | tuple) else [source]
    if not items or find_memory_map(items[0]) is None:
        return None
    arrays = [item for item in items if isinstance(item, np.ndarray) and not np.ma.isMaskedArray(item)]
    if len(arrays) < len(items) or sum(array.size for array in arrays) <= large.LIMITS.loaded:
        return None
    first = arrays[0]
    if items is not source and first.ndim == 3 and first.flags.c_contiguous:
        return _MappedTable([first.reshape(-1, first.shape[2])], np.full(len(first), first.shape[1]))
    if any(array.ndim > 2 for array in arrays):
        return None
    return _MappedTable(arrays, np.array([len(array) for array in arrays]) if items is source else None)


def _infer_step_roles(partitions: list[Partition], loaders: list[PartitionLoader]) -> Roles | None:
    """Return the roles with the step that the dates of the first partitions imply, or None if they imply none."""
    # Without a grid, dates become times but their gaps are not filled.
    requirements = replace(loaders[0].requirements, is_partition=False, fills_skipped_steps=False)
    stored = requirements.roles or Roles()
    if stored.step is not None or stored.consecutive:
        return None
    times, offsets, time_name = [], [0], None
    for partition, loader in zip(partitions, loaders, strict=True):
        source = partition.read.compute() if hasattr(partition.read, "compute") else partition.read()
        if (dataset := replace(loader, requirements=requirements)(source)) is None:
            continue
        if dataset.times is None or dataset.times.dtype.kind != "M":
            return None
        instants = dataset.times if dataset.instants is None else dataset.instants[dataset.get_source_rows()]
        times.append(np.stack([dataset.times, instants]))
        offsets += (offsets[-1] + dataset.sequence_offsets[1:]).tolist()
        time_name = dataset.roles.time
        if offsets[-1] >= _MIN_INFERENCE_ROWS:
            break
    if not times:
        return None
    wall_times, instants = np.hstack(times)
    step = infer_step(wall_times, instants, is_within=~np.isin(np.arange(1, offsets[-1]), offsets))
    return None if step is None else stored.replace_unchecked(step=step, time=time_name)


def _load_partition(
    partitions: list[Partition], loaders: list[PartitionLoader], alignments: list[PartitionAlignment], index: int
) -> SequenceDataset:
    return alignments[index].align_partition(loaders[index](partitions[index].read()))


def _iterate_metadata(
    partitions: list[Partition], loaders: list[PartitionLoader], is_numeric: bool
) -> Iterator[PartitionMetadata]:
    """Summarize a few partitions at a time, so that an error is raised without reading the rest."""

    def read_metadata(index: int) -> PartitionMetadata:
        if (dataset := loaders[index](partitions[index].read())) is None:
            raise DataError(f"The length of {partitions[index].name} changed while it was in use. Read the data again.")
        return summarize_partition(dataset)

    yield (first := read_metadata(0))
    head = first.head
    if is_numeric and not first.keys and head.times is None and head.inputs is None and head.labels is None:
        for partition, loader in zip(partitions[1:], loaders[1:], strict=True):
            offsets = np.append(0, np.cumsum(np.asarray(loader.arguments.get("lengths", partition.row_count))))
            yield replace(first, sequence_offsets=offsets, input_row_count=int(offsets[-1]))
        return
    batch_size = 4 * get_thread_count()
    for start in range(1, len(partitions), batch_size):
        yield from parallel_map(read_metadata, range(start, min(start + batch_size, len(partitions))))
