"""Isolation of fits and results from later edits to the caller's arrays, which `SequenceDataset` may alias."""

import zlib
from weakref import WeakKeyDictionary

import numpy as np

from latentia.core.errors import DataError
from latentia.data.dataset import PER_ROW_FIELDS, SequenceDataset
from latentia.io import large
from latentia.io.large.memory_maps import read_rows

_MAX_DISPLAY_CELLS = 1 << 14  # Up to this size a copy costs little beside the fastest inference.
_SAMPLED_ROW_COUNT = 128
_CHUNK_CELLS = 1 << 20

# For each snapshot that still aliases the caller's arrays: whether its checksum is of a sample, and the checksum.
# Pickling copies the arrays, so an unpickled snapshot needs no entry.
_checksums: WeakKeyDictionary[SequenceDataset, tuple[bool, int]] = WeakKeyDictionary()


def snapshot_data(dataset: SequenceDataset) -> SequenceDataset:
    """Copy data for later computation or, if it is too large to load, record a checksum of every row.

    Parameters
    ----------
    dataset : SequenceDataset
        The data.

    Returns
    -------
    SequenceDataset
        Pass it to `require_unchanged` before reading its rows.
    """
    return _take_snapshot(dataset, large.LIMITS.loaded, is_sampled=False)


def snapshot_for_prediction(dataset: SequenceDataset) -> SequenceDataset:
    """Copy data for later computation or, if it is too large to load, record a checksum of a sample of rows.

    Parameters
    ----------
    dataset : SequenceDataset
        The data.

    Returns
    -------
    SequenceDataset
        Pass it to `require_unchanged` before reading its rows.
    """
    return _take_snapshot(dataset, large.LIMITS.loaded, is_sampled=True)


def snapshot_for_display(dataset: SequenceDataset) -> SequenceDataset:
    """Copy short data that is kept only to be shown beside a result, or record a checksum of a sample of rows.

    Copying or reading every row of long data would take a large fraction of the time of inference.

    Parameters
    ----------
    dataset : SequenceDataset
        The data.

    Returns
    -------
    SequenceDataset
        Pass it to `require_unchanged` before reading its rows.
    """
    return _take_snapshot(dataset, _MAX_DISPLAY_CELLS, is_sampled=True)


def is_aliased(snapshot: SequenceDataset) -> bool:
    """Test whether a snapshot was too large to copy.

    Parameters
    ----------
    snapshot : SequenceDataset
        The snapshot.

    Returns
    -------
    bool
    """
    return snapshot in _checksums


def require_unchanged(snapshot: SequenceDataset) -> SequenceDataset:
    """Raise a DataError if the arrays that a snapshot aliases no longer match its checksum.

    Parameters
    ----------
    snapshot : SequenceDataset
        The snapshot.

    Returns
    -------
    SequenceDataset
        `snapshot` itself.
    """
    if entry := _checksums.get(snapshot):
        is_sampled, checksum = entry
        if _compute_checksum(snapshot, is_sampled) != checksum:
            raise DataError(
                f"The data ({len(snapshot):,} rows) was too large to copy and has changed since this result was "
                "computed. Compute the result again, or pass a copy of data that you will modify."
            )
    return snapshot


def _take_snapshot(dataset: SequenceDataset, max_copied_cells: int, is_sampled: bool) -> SequenceDataset:
    if dataset.device:  # The upload made a private copy.
        return dataset
    snapshot = object.__new__(type(dataset))  # Several times faster than copy.copy, which matters on short data.
    fields = snapshot.__dict__ = vars(dataset).copy()
    if dataset.store or dataset.values.size > max_copied_cells:
        _checksums[snapshot] = is_sampled, _compute_checksum(dataset, is_sampled)
        return snapshot
    fields["values"] = np.array(dataset.values)
    if dataset.inputs is not None or dataset.times is not None or dataset.labels is not None or dataset.dt is not None:
        fields.update({name: np.array(fields[name]) for name in PER_ROW_FIELDS[1:] if fields[name] is not None})
    return snapshot


def _compute_checksum(dataset: SequenceDataset, is_sampled: bool) -> int:
    """Files are not read: their readers compare the size and modification time on each access."""
    arrays = dataset.store.borrowed_arrays if dataset.store else [getattr(dataset, name) for name in PER_ROW_FIELDS]
    checksum = 0
    for array in arrays:
        if array is None or not array.size:
            continue
        sample_stride = max(len(array) // _SAMPLED_ROW_COUNT, 1)
        if is_sampled and not dataset.store:
            checksum = zlib.crc32(array[::-sample_stride].tobytes(), checksum)
            continue
        # A memory map is read in chunks, each of which releases its pages.
        chunk_length = 1 if is_sampled else max(_CHUNK_CELLS * len(array) // array.size, 1)
        for start in range(0, len(array), sample_stride if is_sampled else chunk_length):
            checksum = zlib.crc32(read_rows(array, start, start + chunk_length).tobytes(), checksum)
    return checksum
