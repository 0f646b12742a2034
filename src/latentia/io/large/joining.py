"""Joining of separately validated partitions, so that they read exactly as the full table would."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentia.core.arrays import Array, Bools, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.columns import Levels, PandasIndex
from latentia.data.dataset import PER_ROW_FIELDS, SequenceDataset
from latentia.data.roles import Name, format_name
from latentia.data.skipped_steps import MAX_SKIPPED_STEPS, fill_skipped_steps
from latentia.data.times import compute_elapsed
from latentia.io.large.dataset import LazyArray, PartitionedDataset
from latentia.io.large.stores import Store, concatenate_windows

MAX_LEVELS = 1_000_000


class InterleavedSequenceError(DataError):
    """The rows of one sequence are in partitions that are not adjacent."""


@dataclass(frozen=True)
class PartitionMetadata:
    """What joining needs to know about one partition.

    Attributes
    ----------
    head, tail : SequenceDataset
        Its first and last rows, which also carry its roles and levels.
    sequence_offsets, keys, input_row_count
        As in `SequenceDataset`.
    is_reordered : bool
        Whether any input row has moved.
    has_numbers : ndarray of shape (columns,)
        Whether each column is numeric and not entirely missing.
    index : pandas.Index or None
        Its index, with no rows.
    """

    head: SequenceDataset
    tail: SequenceDataset
    sequence_offsets: Ints
    keys: Mapping[Name, Array] | None
    input_row_count: int
    is_reordered: bool
    has_numbers: Bools
    index: PandasIndex | None


def summarize_partition(partition: SequenceDataset) -> PartitionMetadata:
    """Extract the metadata of a partition.

    Parameters
    ----------
    partition : SequenceDataset
        The loaded partition.

    Returns
    -------
    PartitionMetadata
        It shares no per-row array with `partition`.
    """
    head, tail = (partition.get_window(row, row + 1).take_rows(np.array([0])) for row in (0, len(partition) - 1))
    has_numbers = [not (levels or np.isnan(partition.values[:, i]).all()) for i, levels in enumerate(partition.levels)]
    return PartitionMetadata(
        head,
        tail,
        partition.sequence_offsets,
        partition.keys,
        partition.input_row_count,
        is_reordered=partition.input_positions is not None,
        has_numbers=np.array(has_numbers),
        index=None if partition.index is None else partition.index[:0].copy(deep=True),
    )


@dataclass(frozen=True)
class PartitionAlignment:
    """The adjustments that make one partition consistent with the full dataset.

    Attributes
    ----------
    name : str
        The partition's name, for error messages.
    input_rows : range
        Its row numbers in the input.
    levels, label_levels : tuple
        The levels of the full dataset.
    boundary : SequenceDataset or None
        The row before the partition, any skipped steps, and its first row, if they have times and share a sequence.
    row_number_offset : int
        If row numbers serve as times, the number of rows of its first sequence that are in earlier partitions.
    """

    name: str
    input_rows: range
    levels: tuple[Levels | None, ...]
    label_levels: Levels
    boundary: SequenceDataset | None
    row_number_offset: int

    def align_partition(self, partition: SequenceDataset | None) -> SequenceDataset:
        """Renumber the rows of a partition, recode its text, and measure its first row from the previous partition.

        Parameters
        ----------
        partition : SequenceDataset or None
            The loaded partition, which is not modified. None if it is now empty.

        Returns
        -------
        SequenceDataset
        """
        if partition is None or partition.input_row_count != len(self.input_rows):
            raise DataError(f"The length of {self.name} changed while it was in use. Read the data again.")
        partition = _renumber_rows(partition, self.input_rows.start)
        if partition.levels != self.levels:
            columns = zip(partition.values.T, partition.levels, self.levels, strict=True)
            partition.values = np.column_stack([_recode_levels(*column) for column in columns])
        if partition.labels is not None:
            partition.labels = _recode_levels(partition.labels, partition.label_levels, self.label_levels)
        if self.row_number_offset and partition.times is not None:
            is_first_sequence = np.arange(len(partition)) < partition.sequence_offsets[1]
            partition.times = partition.times + self.row_number_offset * is_first_sequence
        partition.levels, partition.label_levels = self.levels, self.label_levels
        if (boundary := self.boundary) is None:
            return partition
        if boundary.dt is not None:  # No step is skipped at the boundary.
            partition.dt = None if partition.dt is None else np.append(boundary.dt[1], partition.dt[1:])
            return partition
        skipped = boundary.get_window(1, len(boundary) - 1)
        positions = np.arange(len(partition)) if partition.input_positions is None else partition.input_positions
        extended = concatenate_windows([skipped, partition], [False, True])
        arrays = {name: getattr(extended, name) for name in (*PER_ROW_FIELDS, "sequence_offsets", "source_rows")}
        return replace(partition, **arrays, input_positions=len(skipped) + positions)


class PartitionLayout:
    """How partitions join into one dataset.

    Parameters
    ----------
    names : sequence of str
        The name of each partition.
    metadata : iterable of PartitionMetadata
        The metadata of each partition.
    starts : ndarray or None
        The first input row of each sequence, if their lengths were given.
    fills_steps : bool
        Whether skipped steps become missing rows.

    Attributes
    ----------
    partition_offsets, input_offsets, is_continuation : ndarray
        The arguments of `Store`.
    alignments : list of PartitionAlignment
        The adjustments to each partition.
    """

    def __init__(
        self, names: Sequence[str], metadata: Iterable[PartitionMetadata], starts: Ints | None, fills_steps: bool
    ) -> None:
        self._names = names
        self.metadata, levels, label_levels = self._merge_levels(metadata)
        self.input_offsets = np.cumsum([0, *(summary.input_row_count for summary in self.metadata)])
        self.is_continuation = np.array([i > 0 and self._shares_key_with_previous(i) for i in range(len(names))])
        if starts is not None:
            self.is_continuation &= ~np.isin(self.input_offsets[:-1], starts)
        self._keys = self._merge_keys()

        self.alignments: list[PartitionAlignment] = []
        self._gap_lengths = np.zeros(len(names), np.int64)  # Steps that are skipped just before each partition.
        skipped_count = 0
        for i, summary in enumerate(self.metadata):
            boundary = self._create_boundary(i, fills_steps)
            self._gap_lengths[i] = 0 if boundary is None else len(boundary) - 2
            skipped_count += self._gap_lengths[i] + summary.sequence_offsets[-1] - summary.input_row_count
            if skipped_count > MAX_SKIPPED_STEPS:
                raise DataError(
                    t"With {Option('step', summary.head.roles.step)} the data has skipped {skipped_count:,} steps by "
                    t"the end of {names[i]}, past the limit of {MAX_SKIPPED_STEPS:,}. Check the step and the times."
                )
            input_rows, offset = range(*self.input_offsets[i : i + 2]), self._get_row_number_offset(i)
            self.alignments.append(PartitionAlignment(names[i], input_rows, levels, label_levels, boundary, offset))
        row_counts = self._gap_lengths + [summary.sequence_offsets[-1] for summary in self.metadata]
        self.partition_offsets = np.append(0, np.cumsum(row_counts))

    def create_dataset(self, store: Store) -> PartitionedDataset:
        """Create the joined dataset.

        Parameters
        ----------
        store : Store
            The aligned partitions.

        Returns
        -------
        PartitionedDataset
        """
        head, alignment = self.metadata[0].head, self.alignments[0]
        row_count, input_row_count = int(self.partition_offsets[-1]), int(self.input_offsets[-1])
        starts = [
            summary.sequence_offsets[int(self.is_continuation[i]) : -1]
            + self.partition_offsets[i]
            + self._gap_lengths[i]
            for i, summary in enumerate(self.metadata)
        ]
        fields: dict[str, Any] = vars(head) | {
            "sequence_offsets": np.concatenate([*starts, [row_count]]),
            "keys": self._keys,
            "source_rows": None,
            "time_range": None,
            "levels": alignment.levels,
            "label_levels": alignment.label_levels,
            "store": store,
        }
        for name in PER_ROW_FIELDS:
            if fields[name] is not None:
                fields[name] = LazyArray(store, name, (row_count, *fields[name].shape[1:]))
        if row_count > input_row_count:
            fields["dt"] = None
        if self._gap_lengths.any() or any(summary.is_reordered for summary in self.metadata):
            fields["input_positions"] = LazyArray(store, "input_positions", (input_row_count,))
            fields["source_rows"] = LazyArray(store, "source_rows", (row_count,))
        store.index = self.metadata[0].index
        return PartitionedDataset(**fields)

    def _merge_levels(
        self, metadata: Iterable[PartitionMetadata]
    ) -> tuple[list[PartitionMetadata], tuple[Levels | None, ...], Levels]:
        """Consume `metadata`, and return it with the levels of the columns and of the labels over all partitions."""
        summaries: list[PartitionMetadata] = []
        merged: list[dict[Hashable, None]] = []  # An ordered set for each column, and one for the labels.
        for summary in metadata:
            partition_levels = (*summary.head.levels, summary.head.label_levels)
            merged = merged or [{} for _ in partition_levels]
            for name, known, levels in zip((*summary.head.columns, "labels"), merged, partition_levels, strict=True):
                known.update(dict.fromkeys(levels or ()))
                if len(known) > MAX_LEVELS:
                    raise DataError(
                        t"Column {name:column} is text, with more distinct values than the limit of {MAX_LEVELS:,}. "
                        t"Give it a role, such as {Option('time')} or {Option('by')}, or choose other columns with "
                        t"{Option('columns')}."
                    )
            summaries.append(summary)
        for column, name in enumerate(summaries[0].head.columns):
            if merged[column] and any(has_numbers := [summary.has_numbers[column] for summary in summaries]):
                text_index = next(i for i, summary in enumerate(summaries) if summary.head.levels[column])
                raise DataError(
                    t"Column {name:column} holds text in {self._names[text_index]}, but numbers in "
                    t"{self._names[has_numbers.index(True)]}. Give it one type throughout."
                )
        ordered = [tuple(sorted(known, key=lambda level: (not isinstance(level, str), level))) for known in merged]
        return summaries, tuple(levels or None for levels in ordered[:-1]), ordered[-1]

    def _get_row_number_offset(self, i: int) -> int:
        previous = self.metadata[i - 1]
        if not self.is_continuation[i] or previous.tail.times is None or previous.tail.time_range is not None:
            return 0
        carried = self.alignments[i - 1].row_number_offset if len(previous.sequence_offsets) == 2 else 0
        return int(previous.tail.times[0]) + 1 + carried

    def _shares_key_with_previous(self, i: int) -> bool:
        previous, current = self.metadata[i - 1].keys or {}, self.metadata[i].keys or {}
        return all(previous[name][-1] == current[name][0] for name in current)

    def _merge_keys(self) -> dict[Name, Array] | None:
        """Return the keys of every sequence, and reject one that ends and then resumes in a later partition."""
        if not (names := self.metadata[0].keys):
            return None
        new_keys = [
            {name: values[int(is_continuation) :] for name, values in (summary.keys or {}).items()}
            for summary, is_continuation in zip(self.metadata, self.is_continuation, strict=True)
        ]
        keys = {name: np.concatenate([partition_keys[name] for partition_keys in new_keys]) for name in names}
        # Hashes sort far faster than text, and take less memory than a set.
        hashes = np.fromiter(map(hash, zip(*keys.values(), strict=True)), np.int64)
        sorted_hashes = np.sort(hashes)
        repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
        first_sequences: dict[Hashable, int] = {}
        for sequence in np.flatnonzero(np.isin(hashes, repeated_hashes)).tolist():
            key = tuple(column[sequence] for column in keys.values())
            if first_sequences.setdefault(key, sequence) != sequence:
                stops = np.cumsum([len(next(iter(partition_keys.values()))) for partition_keys in new_keys])
                first, second = (self._names[i] for i in stops.searchsorted([first_sequences[key], sequence], "right"))
                condition = ", ".join(f"{format_name(name)} = {value}" for name, value in zip(keys, key, strict=True))
                raise InterleavedSequenceError(
                    f"The rows with {condition} are in {first} and again in {second}, with others between them. In "
                    "data that is read in partitions, the rows of each sequence must be contiguous. Sort it by the by "
                    "columns, and then by time."
                )
        return keys

    def _create_boundary(self, i: int, fills_steps: bool) -> SequenceDataset | None:
        """Validate and space the two rows around the start of partition `i`, as they would be within a partition."""
        tail, head = self.metadata[i - 1].tail, self.metadata[i].head
        if not self.is_continuation[i] or tail.time_range is None or head.time_range is None:
            return None
        instants = np.concatenate([tail.time_range[1:], head.time_range[:1]])
        if instants[1] < instants[0]:
            raise DataError(
                t"The partitions are out of order: the time {head.roles.time or 'column':column} goes back from "
                t"{instants[0]} at the end of {self._names[i - 1]} to {instants[1]} at the start of {self._names[i]}. "
                t"Sort the rows by time, or separate the sequences with {Option('by')}."
            )
        rows = [_renumber_rows(tail, self.input_offsets[i - 1]), _renumber_rows(head, self.input_offsets[i])]
        pair = concatenate_windows(rows, [False, True])
        pair.dt = np.append(0, compute_elapsed(instants, head.roles.step))
        return fill_skipped_steps(pair) if fills_steps else pair


def _renumber_rows(partition: SequenceDataset, first_row_number: int) -> SequenceDataset:
    source_rows = None if partition.source_rows is None else partition.source_rows + first_row_number
    return replace(partition, first_row_number=int(first_row_number), source_rows=source_rows)


def _recode_levels(codes: Array, old_levels: Levels | None, new_levels: Levels | None) -> Array:
    """Convert indices into `old_levels` to indices into `new_levels`."""
    if not old_levels or not new_levels or old_levels == new_levels:
        return codes
    new_codes = {level: float(i) for i, level in enumerate(new_levels)}
    lookup = np.array([*(new_codes[level] for level in old_levels), np.nan])
    return lookup[np.where(np.isnan(codes), len(old_levels), codes).astype(np.intp)]
