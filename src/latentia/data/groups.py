"""Splitting rows into sequences."""

from collections.abc import Mapping

import numpy as np

from latentia.core.arrays import Array, Ints
from latentia.core.errors import DataError
from latentia.data.columns import Column
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name


def compute_sequence_offsets(lengths: Array | None, row_count: int) -> Ints:
    """Validate sequence lengths and convert them to offsets.

    Parameters
    ----------
    lengths : ndarray or None
        The length of each sequence, or None for a single sequence.
    row_count : int
        Total number of rows.

    Returns
    -------
    ndarray of shape (sequences + 1,)
    """
    if lengths is None:
        return np.array([0, row_count])
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or lengths.sum() != row_count:
        raise DataError(
            t"{'lengths':parameter} must be a list of integers that sum to the data's {row_count} rows; got "
            t"{np.array2string(lengths, threshold=8, separator=', ')}."
        )
    if lengths.min() < 1:
        raise DataError(f"Sequence {lengths.argmin()} is empty. Remove it.")
    return np.concatenate(((0,), np.cumsum(lengths, dtype=np.int64)))


def group_rows(dataset: SequenceDataset, keys: Mapping[Name, Column]) -> None:
    """Make the rows of each sequence contiguous, with the sequences in order of first appearance.

    Parameters
    ----------
    dataset : SequenceDataset
        The rows in input order. It is modified in place.
    keys : mapping of str or int to Column
        The `by` columns.
    """
    is_run_start = np.zeros(len(dataset), bool)
    is_run_start[0] = True
    for name, column in keys.items():
        if (is_null := column.values != column.values).any():
            raise DataError(
                t"The by column {name:column} has no value at row {is_null.argmax():row}. Fill it or drop the row."
            )
        is_run_start[1:] |= column.values[1:] != column.values[:-1]

    run_starts = np.flatnonzero(is_run_start)  # A run is consecutive rows with equal keys.
    sequence_ids = np.zeros(len(run_starts), np.int64)
    for name, column in keys.items():
        if column.values.dtype.kind == "f" and (abs(column.values[run_starts]) >= 2**53).any():
            raise DataError(
                t"The by column {name:column} has numbers with more digits than a float can hold, so two sequences "
                t"might be merged. Give it as text, or as 64-bit integers."
            )
        combined = sequence_ids * len(run_starts) + np.unique(column.values[run_starts], return_inverse=True)[1]
        _, first_runs, sequence_ids = np.unique(combined, return_index=True, return_inverse=True)

    first_rows = run_starts[np.sort(first_runs)]
    dataset.keys = {name: _decode_rows(column, first_rows) for name, column in keys.items()}
    dataset.sequence_offsets = np.append(run_starts, len(dataset))
    if len(first_runs) == len(run_starts):
        return
    sort_keys = np.repeat(run_starts[first_runs][sequence_ids], np.diff(dataset.sequence_offsets))
    order = np.argsort(sort_keys, kind="stable")
    dataset.sequence_offsets = np.append(sort_keys[order].searchsorted(first_rows), len(dataset))
    reorder_rows(dataset, order)


def reorder_rows(dataset: SequenceDataset, order: Ints) -> None:
    """Permute rows, and record the permutation so that results can return to input order.

    Parameters
    ----------
    dataset : SequenceDataset
        The dataset, which is modified in place.
    order : ndarray of shape (rows,)
        The current index of each new row.
    """
    dataset.source_rows = order if dataset.source_rows is None else dataset.source_rows[order]
    dataset.input_positions = np.empty_like(order)
    dataset.input_positions[dataset.source_rows] = np.arange(len(order))
    for name in ("values", "inputs", "times", "labels"):
        if (array := getattr(dataset, name)) is not None:
            setattr(dataset, name, array[order])


def _decode_rows(column: Column, rows: Ints) -> Array:
    values = column.values[rows]
    return values if column.levels is None else np.array(column.levels, object)[values.astype(int)]
