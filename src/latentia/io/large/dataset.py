"""`PartitionedDataset`: validated out-of-core data, with the interface of data in memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, override

import numpy as np
from numpy.typing import DTypeLike

from latentia.core.arrays import Array, Ints
from latentia.data.columns import Column
from latentia.data.dataset import PER_ROW_FIELDS, SequenceDataset
from latentia.data.times import are_dates
from latentia.io.large.stores import Store

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


class LazyArray(np.lib.mixins.NDArrayOperatorsMixin):
    """One per-row field of a store. Indexing reads only the requested rows, and any other operation reads all of them.

    Parameters
    ----------
    store : Store
        The partitions.
    name : str
        A field of `SequenceDataset`.
    shape : tuple of int
        Shape of the full array.
    columns : ndarray, optional
        Indices of the columns to select. Defaults to all.
    """

    def __init__(self, store: Store, name: str, shape: tuple[int, ...], columns: Ints | None = None) -> None:
        self.store, self.name, self.shape, self.ndim, self.columns = store, name, shape, len(shape), columns
        self.size = math.prod(shape)
        self._is_in_input_order = name == "input_positions"

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The dtype of the first row."""
        return self._read_range(0, 1).dtype

    def extract_rows(self, window: SequenceDataset) -> Array:
        """Return this array's part of some loaded rows.

        Parameters
        ----------
        window : SequenceDataset
            Rows of the store.

        Returns
        -------
        ndarray
        """
        array = window.get_source_rows() if self.name == "source_rows" else getattr(window, self.name)
        return array if self.columns is None else array[:, self.columns]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> object:
        rows, *other_axes = key if isinstance(key, tuple) else (key,)
        if isinstance(rows, int | np.integer):
            row = range(len(self))[rows]
            return self._read_range(row, row + 1)[(0, *other_axes)]
        if isinstance(rows, slice) and (span := range(len(self))[rows]).step == 1 and span:
            if len(span) == len(self) and len(other_axes) == 1 and self.ndim == 2 and other_axes[0] is not None:
                columns = (np.arange(self.shape[1]) if self.columns is None else self.columns)[other_axes[0]]
                return LazyArray(self.store, self.name, (len(self), *np.shape(columns)), columns)
            return self._read_range(span.start, span.stop)[(slice(None), *other_axes)]
        is_index_array = isinstance(rows, np.ndarray) and rows.dtype.kind in "iu" and rows.size
        if is_index_array and not other_axes and not self._is_in_input_order:
            distinct, inverse = np.unique(np.where(rows < 0, rows + len(self), rows), return_inverse=True)
            return self.extract_rows(self.store.take_rows(distinct))[inverse]
        return np.asarray(self)[key]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self._read_range(0, len(self)), dtype, copy=copy or None)

    @override
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        arrays = (np.asarray(value) if isinstance(value, LazyArray) else value for value in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __iter__(self) -> Iterator[object]:
        return iter(np.asarray(self))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def _read_range(self, start: int, stop: int) -> Array:
        store = self.store
        if not self._is_in_input_order:
            return self.extract_rows(store.get_window(start, stop))
        low, high = store.input_offsets.searchsorted(start, "right") - 1, store.input_offsets.searchsorted(stop)
        positions = store.map_partitions(
            {i: partial(_get_input_positions, store.partition_offsets[i]) for i in range(low, high)}
        )
        return np.concatenate(positions)[start - store.input_offsets[low] : stop - store.input_offsets[low]]


@dataclass(eq=False, repr=False)
class PartitionedDataset(SequenceDataset):
    """A dataset whose per-row fields are `LazyArray` objects. Its windows and subsamples are in memory.

    Only `sequence_offsets` and `keys` grow with the data, by one entry for each sequence.
    """

    store: Store  # type: ignore[misc]  # Always passed, although it follows fields with defaults.

    @property
    @override
    def matches_store(self) -> bool:
        arrays = [getattr(self, name) for name in PER_ROW_FIELDS]
        return all(array is None or (isinstance(array, LazyArray) and array.columns is None) for array in arrays)

    @property
    @override
    def has_date_index(self) -> bool:
        return are_dates(self.store.index)

    @override
    def get_window(self, start: int, stop: int) -> SequenceDataset:
        return self._apply_changes(self.store.get_window(start, stop), slice(start, stop))

    @override
    def map_windows[T](self, function: Callable[[SequenceDataset], T]) -> list[T]:
        if not (self.store.is_remote and self.matches_store):
            return super().map_windows(function)
        return self.store.map_partitions(dict.fromkeys(range(len(self.store.is_continuation)), function))

    @override
    def take_rows(self, rows: Ints) -> SequenceDataset:
        return self._apply_changes(self.store.take_rows(rows), rows)

    @override
    def subsample(self, row_count: int, segment_count: int = 64) -> SequenceDataset:
        if len(self) <= row_count:
            return self.get_window(0, len(self))
        if not self.matches_store:
            return super().subsample(row_count, segment_count)
        cache, key = self.store.sample_cache, (row_count, segment_count)  # A subsample reads from many partitions.
        if key not in cache:
            cache[key] = super().subsample(*key)
        return self._apply_changes(cache[key], None)

    @override
    def to_input_order(self, array: Array) -> Array:
        if is_out_of_core(array):
            return self.store.to_input_order(array, self.input_positions is not None)
        array = np.asarray(array)
        return array if self.input_positions is None else array[np.asarray(self.input_positions)]

    @override
    def create_frame(self, columns: Mapping[str, Array | Column]) -> object:
        return self.store.create_frame(columns, self.frame_backend)

    def _apply_changes(self, window: SequenceDataset, rows: Ints | slice | None) -> SequenceDataset:
        """Return rows of the store with the fields that have since been replaced in this dataset."""
        changes = {name: getattr(self, name) for name in ("columns", "levels", "roles", "input_names", "label_levels")}
        for name in PER_ROW_FIELDS:
            if isinstance(array := getattr(self, name), LazyArray):
                changes[name] = array.extract_rows(window)
            else:
                changes[name] = None if array is None else array[rows]
        return window.with_rows(**changes)


def is_out_of_core(array: object) -> bool:
    """Test whether an array of results is on disk or on Dask workers.

    Parameters
    ----------
    array : object
        The array.

    Returns
    -------
    bool
    """
    return isinstance(array, np.memmap) or hasattr(array, "__dask_graph__")


def iterate_result_chunks[R: DataclassInstance](result: R) -> Iterator[R]:
    """Split a result into results that each fit in memory.

    Parameters
    ----------
    result : Result
        A dataclass with a `data` field and per-row arrays.

    Returns
    -------
    iterator of Result
        Results of the same type, for consecutive input rows.
    """
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    arrays = {name: value for name, value in values.items() if is_out_of_core(value)}
    if not (arrays and (store := values["data"].store)):
        yield result
        return
    for i in range(len(store.is_continuation)):
        yield replace(result, data=store.map_partitions({i: _get_partition})[0], **store.load_result_rows(arrays, i))


def _get_partition(partition: SequenceDataset) -> SequenceDataset:
    return partition


def _get_input_positions(offset: int, partition: SequenceDataset) -> Ints:
    return offset + (np.arange(len(partition)) if partition.input_positions is None else partition.input_positions)
