"""Views of data with a subset of the columns or with transformed values, which wrappers pass to inner emissions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from latentia.core.arrays import Array, Floats
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset

type _Transform = Callable[[SequenceDataset], SequenceDataset]


class _MappedDataset:
    """The members of `SequenceDataset` that validation and initialization read, transformed one window at a time."""

    def __init__(self, dataset: SequenceDataset, transform: _Transform, columns: slice = slice(None)) -> None:
        self._dataset, self._transform = dataset, transform
        self.columns, self.levels = dataset.columns[columns], dataset.levels[columns]

    def __len__(self) -> int:
        return len(self._dataset)

    def subsample(self, row_count: int) -> SequenceDataset:
        return self._transform(self._dataset.subsample(row_count))

    def iterate_windows(self) -> Iterator[SequenceDataset]:
        return map(self._transform, self._dataset.iterate_windows())

    def map_windows[Result](self, function: Callable[[SequenceDataset], Result]) -> Iterable[Result]:
        return self._dataset.map_windows(partial(_apply_after_transform, self._transform, function))

    def require_numbers(self) -> None:
        if any(self.levels):
            self.subsample(len(self)).require_numbers()


def select_dataset_columns(dataset: SequenceDataset, columns: slice) -> SequenceDataset:
    """Create a lazy view of some columns.

    Parameters
    ----------
    dataset : SequenceDataset
        Source data.
    columns : slice
        Columns to keep.

    Returns
    -------
    SequenceDataset
        A view for `validate_data` and `initialize_from_data` only.
    """
    return cast(SequenceDataset, _MappedDataset(dataset, partial(_slice_columns, columns), columns))


def map_dataset_values(dataset: SequenceDataset, function: Callable[[Floats], Floats]) -> SequenceDataset:
    """Create a lazy view with transformed values.

    Parameters
    ----------
    dataset : SequenceDataset
        Source data.
    function : callable
        Elementwise transformation.

    Returns
    -------
    SequenceDataset
        A view for `validate_data` and `initialize_from_data` only.
    """
    return cast(SequenceDataset, _MappedDataset(dataset, partial(_transform_values, function)))


def create_sequence(row: SequenceDataset, values: Array) -> SequenceDataset:
    """Create one sequence whose rows all have the inputs of `row`.

    Parameters
    ----------
    row : SequenceDataset
        A single row.
    values : ndarray, shape (rows, D)
        Observations.

    Returns
    -------
    SequenceDataset
    """
    row_count, column_count = values.shape
    inputs = None if row.inputs is None else np.repeat(row.inputs, row_count, axis=0)
    columns, levels, offsets = tuple(range(column_count)), (None,) * column_count, np.array([0, row_count])
    return SequenceDataset(values, columns, levels, offsets, row.roles, inputs, row.input_names)


def select_batch_columns(batch: PackedBatch, start: int, stop: int) -> PackedBatch:
    """Create a view of a range of columns.

    Parameters
    ----------
    batch : PackedBatch
        Source rows.
    start, stop : int
        Column range, excluding `stop`.

    Returns
    -------
    PackedBatch
    """
    view = batch.with_values(batch.values[start:stop])
    view.dataset = _slice_columns(slice(start, stop), batch.dataset)
    return view


def _apply_after_transform[Result](
    transform: _Transform, function: Callable[[SequenceDataset], Result], window: SequenceDataset
) -> Result:
    return function(transform(window))


def _transform_values(function: Callable[[Floats], Floats], window: SequenceDataset) -> SequenceDataset:
    return replace(window, values=function(window.to_floats()))


def _slice_columns(columns: slice, window: SequenceDataset) -> SequenceDataset:
    return replace(
        window, values=window.values[:, columns], columns=window.columns[columns], levels=window.levels[columns]
    )
