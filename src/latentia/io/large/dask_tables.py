"""Dask arrays and dataframes as tables."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import override
from weakref import WeakValueDictionary

import numpy as np
lazy import dask.array as da
lazy import dask.dataframe as dd
lazy import distributed

from latentia.core.arrays import Ints
from latentia.core.errors import DataError
from latentia.core.extras import require_extra
from latentia.data.dataset import SequenceDataset
from latentia.data.memory_tables import as_table, validate_array_shape
from latentia.data.role_arguments import RoleArguments
from latentia.data.roles import DataRequirements, Name
from latentia.io import large
from latentia.io.large.dask_store import DaskStore
from latentia.io.large.partition_loader import Partition, get_given_roles, has_per_row_values
from latentia.io.large.tables import LargeTable

type DaskCollection = da.Array | dd.DataFrame | dd.Series

# Candidate models share one copy of a collection's partitions, for as long as any of them uses it.
_dataset_cache: WeakValueDictionary[Hashable, SequenceDataset] = WeakValueDictionary()


class _DaskTable(LargeTable):
    """A Dask array or dataframe. Without a client, it is read one partition at a time, as a file would be."""

    def __init__(self, collection: DaskCollection, lengths: Ints | None) -> None:
        self.collection, self.lengths, self.is_frame = collection, lengths, not isinstance(collection, da.Array)
        empty = (
            dd.utils.make_meta(collection) if self.is_frame else np.empty((0, *collection.shape[1:]), collection.dtype)
        )
        schema = as_table(empty)
        self.names, self.has_names = schema.names, schema.has_names

    @cached_property
    def _row_counts(self) -> list[int]:
        """The number of rows in each partition. A dataframe must be computed to find them."""
        if self.is_frame:
            return self.collection.map_partitions(len).compute().tolist()
        return list(self.collection.chunks[0])

    @cached_property
    @override
    def n_rows(self) -> int:  # type: ignore[override]
        return sum(self._row_counts)

    @override
    def list_partitions(self, columns: tuple[Name, ...]) -> list[Partition]:
        return [replace(partition, read=partition.read.compute) for partition in self._list_tasks(self._row_counts)]

    @override
    def resolve_dataset(self, arguments: RoleArguments, requirements: DataRequirements) -> SequenceDataset:
        if (client := _get_active_client()) is None or has_per_row_values(arguments):
            return self._create_dataset(arguments, requirements, client)
        key = client.id, str(self.collection.__dask_keys__()[0]), requirements, *get_given_roles(arguments).values()
        dataset = _dataset_cache.get(key)
        if dataset is None or _is_cancelled(dataset):
            dataset = _dataset_cache[key] = self._create_dataset(arguments, requirements, client)
        return dataset

    def _list_tasks(self, row_counts: Sequence[int | None]) -> list[Partition]:
        tasks = self.collection.to_delayed() if self.is_frame else self.collection.to_delayed().ravel()
        pairs = enumerate(zip(tasks, row_counts, strict=True))
        return [Partition(f"partition {i}", task, row_count) for i, (task, row_count) in pairs if row_count != 0]

    def _create_dataset(
        self, arguments: RoleArguments, requirements: DataRequirements, client: distributed.Client | None
    ) -> SequenceDataset:
        if client and self.is_frame and not has_per_row_values(arguments):
            partitions = self._list_tasks([None] * self.collection.npartitions)
        else:
            partitions = self._list_tasks(self._row_counts) if client else self.list_partitions(self.names)
        if not partitions or not self.names:
            raise DataError(f"The data is empty: it has {self.n_rows} rows and {len(self.names)} columns.")
        dataset = self.join_partitions(arguments, requirements, partitions, client)
        store, has_divisions = dataset.store, self.is_frame and self.collection.known_divisions
        if has_divisions and isinstance(store, DaskStore) and len(store.futures) == self.collection.npartitions:
            store.divisions = self.collection.divisions
        return dataset


def require_dask() -> None:
    """Raise an ImportError that names the optional extra, unless Dask and its distributed scheduler are installed."""
    with require_extra("dask", "Running on Dask"):
        for name in ("dask.array", "dask.dataframe", "distributed"):
            import_module(name)


def create_dask_table(source: DaskCollection | Sequence[DaskCollection]) -> LargeTable:
    """Wrap Dask data in a table.

    Parameters
    ----------
    source : Dask array, dataframe or series, or a list of them
        The data. A list has one collection for each sequence.

    Returns
    -------
    LargeTable
    """
    require_dask()
    if not isinstance(source, list | tuple):
        return _wrap_collection(source)
    if not all(isinstance(item, (da.Array, dd.DataFrame, dd.Series)) for item in source):
        raise DataError("If one sequence in a list is a Dask collection, all must be.")
    tables = [_wrap_collection(item) for item in source]
    if any(table.names != tables[0].names or table.lengths is not None for table in tables):
        raise DataError("Each sequence must be (rows,) or (rows, columns), and all must share their columns.")
    concatenate = dd.concat if tables[0].is_frame else da.concatenate
    lengths = np.array([table.n_rows for table in tables])
    return _DaskTable(concatenate([table.collection for table in tables]), lengths)


def _wrap_collection(collection: DaskCollection) -> _DaskTable:
    if not isinstance(collection, da.Array):
        return _DaskTable(collection.to_frame(collection.name or 0) if collection.ndim == 1 else collection, None)
    validate_array_shape(collection.shape)
    array = collection.copy().compute_chunk_sizes() if np.isnan(collection.shape).any() else collection
    array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    if array.ndim == 3:
        return _DaskTable(array.reshape(-1, array.shape[2]), np.full(array.shape[0], array.shape[1]))
    return _DaskTable(array[:, None] if array.ndim == 1 and not array.dtype.names else array, None)


def _get_active_client() -> distributed.Client | None:
    try:
        return large.scheduler.get() or distributed.Client.current()
    except ValueError:
        return None


def _is_cancelled(dataset: SequenceDataset) -> bool:
    """Return whether the partitions are gone, as they are after the cluster restarts."""
    return isinstance(dataset.store, DaskStore) and any(future.cancelled() for future in dataset.store.futures)
