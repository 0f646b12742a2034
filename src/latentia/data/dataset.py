"""`SequenceDataset`: validated data, in the form that models read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, override

import numpy as np

from latentia.backends.protocols import DeviceCopy
from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Message, Option, Text
from latentia.data.calendars import to_instants
from latentia.data.cell_formats import is_number
from latentia.data.columns import Column, Levels, PandasIndex, TimeType
from latentia.data.masking import create_missing_option, is_conventional_code
from latentia.data.roles import NO_LEVELS, InputLevels, Name, Roles
from latentia.data.tables import to_frame
from latentia.data.times import are_dates

PER_ROW_FIELDS = ("values", "inputs", "times", "dt", "labels")
_NO_TIME_TYPE = TimeType()


class PartitionStore(Protocol):
    """The consecutive partitions of a dataset that is not in memory. `latentia.io.large` implements it.

    Attributes
    ----------
    partition_offsets, input_offsets : ndarray of shape (partitions + 1,)
        Offsets of the partitions in the dataset's rows and in the input's rows. Skipped steps make them differ.
    is_continuation : ndarray of shape (partitions,)
        Whether each partition's first row continues the last sequence of the previous one.
    is_remote : bool
        Whether the partitions are on Dask workers, in which case the store is a `DaskStore`.
    index : pandas.Index or None
        An empty index of the same type as that of the partitions.
    borrowed_arrays : tuple of ndarray
        The caller's arrays and memory maps that partitions are read from.
    """

    partition_offsets: Ints
    input_offsets: Ints
    is_continuation: Bools
    is_remote: bool
    index: PandasIndex | None
    borrowed_arrays: tuple[Array, ...]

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


@dataclass(eq=False, repr=False)
class SequenceDataset:
    """All sequences concatenated, each in time order.

    Attributes
    ----------
    values : ndarray of shape (rows, columns)
        Observations of any numeric dtype. NaN is missing. This may be the caller's array, so never modify it.
    columns, input_names : tuple of str or int
        Names of the observed columns and of the inputs.
    levels : tuple
        For each text column, the values that its codes index. None for a numeric column.
    sequence_offsets : ndarray of shape (sequences + 1,)
        Sequence `s` has rows ``sequence_offsets[s]`` to ``sequence_offsets[s + 1]``.
    roles : Roles
        The roles that a model fitted to this data stores.
    inputs : ndarray of shape (rows, inputs), or None
        Finite input values.
    times, dt : ndarray of shape (rows,), or None
        Numbers or wall-clock datetimes, and the steps since the previous row (0 at the start of a sequence).
    labels : ndarray of shape (rows,), or None
        Indices into `label_levels`. NaN is unknown.
    keys : mapping or None
        For each `by` column, its value in each sequence.
    input_positions, source_rows : ndarray or None
        The index here of each input row, and the input row number of each row here. None if no row has moved.
    first_row_number : int
        In a window, the input row number of row 0.
    index, frame_backend : pandas.Index, str or None
        The index and the dataframe library of the input, which results use too.
    time_range : ndarray of shape (2,), or None
        Times of the first and last rows, on the clock that `dt` is measured by. None if times are row numbers.
    store : PartitionStore or None
        The location of the rows, if they are not in memory.
    time_type : TimeType
        Time zone and dtype of the input's times.
    instants : ndarray or None
        For zoned times, the UTC time of each input row, in input order.
    fill_inputs : bool
        Whether inputs affect only observations, so that a missing row needs none.
    record_names : ndarray or None
        The name of each sequence in a FASTA file.
    device : DeviceCopy or None
        A copy of the rows on a GPU. It applies only while `values` is the array that was uploaded.
    label_time_name : str, int or None
        The column of `times`, if it has no role and only labels the results.
    """

    values: Array
    columns: tuple[Name, ...]
    levels: tuple[Levels | None, ...]
    sequence_offsets: Ints
    roles: Roles = field(default_factory=Roles)
    inputs: Floats | None = None
    input_names: tuple[Name, ...] = ()
    times: Array | None = None
    dt: Floats | None = None
    labels: Floats | None = None
    label_levels: Levels = ()
    keys: Mapping[Name, Array] | None = None
    input_positions: Ints | None = None
    source_rows: Ints | None = None
    first_row_number: int = 0
    index: PandasIndex | None = None
    frame_backend: str | None = None
    time_range: Array | None = None
    store: PartitionStore | None = None
    time_type: TimeType = _NO_TIME_TYPE
    instants: Array | None = None
    fill_inputs: bool = False
    record_names: Array | None = None
    device: DeviceCopy | None = None
    input_levels: InputLevels = NO_LEVELS
    label_time_name: Name | None = None

    def __len__(self) -> int:
        return len(self.values)

    @override
    def __sizeof__(self) -> int:
        # Dask schedules a task on the worker that holds its largest input.
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))

    @property
    def has_date_index(self) -> bool:
        """Whether the input's index holds datetimes, which could serve as times."""
        return are_dates(self.index)

    @property
    def input_row_count(self) -> int:
        """Number of rows in the input, which excludes skipped steps."""
        return len(self if self.input_positions is None else self.input_positions)

    @property
    def matches_store(self) -> bool:
        """Whether the rows are in a `store` and no per-row array has been replaced since they were read."""
        return False

    def get_source_rows(self) -> Ints:
        """Return the input row number of every row.

        Returns
        -------
        ndarray of shape (rows,)
        """
        return (
            np.arange(self.first_row_number, self.first_row_number + len(self))
            if self.source_rows is None
            else self.source_rows
        )

    def get_row_number(self, row: int | np.integer) -> int:
        """Return the input row number of one row, for a message.

        Parameters
        ----------
        row : int
            Index of the row in this dataset.

        Returns
        -------
        int
        """
        return int(self.first_row_number + row if self.source_rows is None else self.source_rows[row])

    def reject_cell(self, row: int, column: int, reason: Text) -> NoReturn:
        """Raise a DataError about one cell, with `column` and `row` fields.

        Parameters
        ----------
        row, column : int
            Indices of the cell in `values`.
        reason : str or Template
            Completes the message 'Column "count" has -3 at row 17, but ...'. It keeps its fields and options.
        """
        value, levels = self.values[row, column], self.levels[column]
        cell = f'"{levels[int(value)]}"' if levels else f"{value:.15g}"
        if not levels and is_conventional_code(float(value)):
            reason = Message(reason, t" If it is a missing-value code, pass {create_missing_option([float(value)])}.")
        raise DataError(
            t"Column {self.columns[column]:column} has {cell} at row {self.get_row_number(row):row}, but {reason}"
        )

    def require_numbers(self) -> None:
        """Raise a DataError about the first text cell, if an observed column has one."""
        for column, levels in enumerate(self.levels):
            if not levels:
                continue
            text_codes = [code for code, level in enumerate(levels) if not is_number(str(level))]
            for window in self.iterate_windows():
                if (is_text := np.isin(window.values[:, column], text_codes or range(len(levels)))).any():
                    window.reject_cell(
                        int(is_text.argmax()),
                        column,
                        t"that is text and this model needs numbers. Correct the cell, declare it with "
                        t"{Option('missing')}, choose other columns with "
                        t"{Option('columns', code='lt.Data(table, columns=...)')}, or use "
                        t"{Option('emission', 'Categorical', code='lt.Categorical()')}.",
                    )

    def to_floats(self) -> Floats:
        """Convert `values` to float64, and raise a DataError if one is infinite.

        Returns
        -------
        ndarray of shape (rows, columns)
            A C-contiguous array, which may be `values` itself.
        """
        values = np.ascontiguousarray(self.values, dtype=float)
        if (is_infinite := np.isinf(values)).any():
            row, column = np.argwhere(is_infinite)[0]
            self.reject_cell(row, column, "values must be finite. Mark the cell missing with NaN.")
        return values

    def get_start_mask(self) -> Bools:
        """Return the mask of the rows that start a sequence.

        Returns
        -------
        ndarray of shape (rows,)
        """
        mask = np.zeros(len(self), bool)
        mask[self.sequence_offsets[:-1]] = True
        return mask

    def with_rows(self, **changes: Any) -> SequenceDataset:
        """Copy the dataset with other rows.

        Parameters
        ----------
        **changes
            Fields to replace.

        Returns
        -------
        SequenceDataset
            A copy without the fields that describe the full input, such as `index` and `keys`.
        """
        dataset = object.__new__(type(self))  # Once per tile, `replace` would be a measurable cost.
        vars(dataset).update(vars(self), input_positions=None, keys=None, index=None, instants=None, record_names=None)
        vars(dataset).update(changes)
        return dataset

    def get_window(self, start: int, stop: int) -> SequenceDataset:
        """Return a row range in memory, without copying rows that are there already.

        Parameters
        ----------
        start, stop : int
            The range.

        Returns
        -------
        SequenceDataset
            Its first row starts a sequence.
        """
        if start == 0 and stop == len(self):
            return self
        low, high = self.sequence_offsets.searchsorted((start + 1, stop))
        names = (*PER_ROW_FIELDS, "source_rows")
        arrays = {name: array[start:stop] for name in names if (array := getattr(self, name)) is not None}
        offsets = np.concatenate(((0,), self.sequence_offsets[low:high] - start, (stop - start,)))
        return self.with_rows(**arrays, sequence_offsets=offsets, first_row_number=self.first_row_number + start)

    def iterate_windows(self, row_count: int = 1 << 18) -> Iterator[SequenceDataset]:
        """Iterate over all rows in consecutive windows.

        Parameters
        ----------
        row_count : int, optional
            Maximum number of rows in a window.

        Returns
        -------
        iterator of SequenceDataset
        """
        return (self.get_window(start, min(start + row_count, len(self))) for start in range(0, len(self), row_count))

    def map_windows[T](self, function: Callable[[SequenceDataset], T]) -> list[T]:
        """Apply a function to consecutive windows that cover all rows, in the process that holds each one.

        Parameters
        ----------
        function : callable
            A picklable function of a window.

        Returns
        -------
        list
            The result for each window.
        """
        return [function(window) for window in self.iterate_windows()]

    def take_rows(self, rows: Ints) -> SequenceDataset:
        """Copy some rows into memory.

        Parameters
        ----------
        rows : ndarray
            Increasing row indices.

        Returns
        -------
        SequenceDataset
            A new sequence starts after each gap in `rows`.
        """
        is_start = self.sequence_offsets.take(self.sequence_offsets.searchsorted(rows), mode="clip") == rows
        is_start[0] = True
        is_start[1:] |= np.diff(rows) != 1
        arrays = {name: array[rows] for name in PER_ROW_FIELDS if (array := getattr(self, name)) is not None}
        source_rows = rows + self.first_row_number if self.source_rows is None else self.source_rows[rows]
        offsets = np.append(np.flatnonzero(is_start), len(rows))
        return self.with_rows(**arrays, sequence_offsets=offsets, source_rows=source_rows)

    def load_rows(self) -> SequenceDataset:
        """Return all rows in memory.

        Returns
        -------
        SequenceDataset
            This dataset, unless it has a `store`.
        """
        return self.take_rows(np.arange(len(self))) if self.store else self

    def subsample(self, row_count: int, segment_count: int = 64) -> SequenceDataset:
        """Select evenly spaced segments of consecutive rows.

        Parameters
        ----------
        row_count, segment_count : int
            Approximate numbers of rows and of segments.

        Returns
        -------
        SequenceDataset
            All rows, if there are no more than `row_count`.
        """
        return self if len(self) <= row_count else self.take_rows(self.select_sample_rows(row_count, segment_count))

    def select_sample_rows(self, row_count: int, segment_count: int) -> Ints:
        """Return the rows that `subsample` selects.

        Parameters
        ----------
        row_count, segment_count : int
            Approximate numbers of rows and of segments.

        Returns
        -------
        ndarray
            Increasing row indices.
        """
        length = max(row_count // segment_count, 1)
        starts = np.linspace(0, len(self) - length, row_count // length).astype(np.int64)
        return (starts[:, None] + np.arange(length)).ravel()

    def to_input_order(self, array: Array) -> Array:
        """Reorder a per-row result to match the input.

        Parameters
        ----------
        array : ndarray of shape (rows, ...)
            One entry for each row of this dataset.

        Returns
        -------
        ndarray of shape (input_row_count, ...)
        """
        return array if self.input_positions is None else array[self.input_positions]

    def reorder_paths(self, paths: Floats) -> Floats:
        """Apply `to_input_order` to the second axis of an array in memory.

        Parameters
        ----------
        paths : ndarray of shape (paths, rows, ...)

        Returns
        -------
        ndarray of shape (paths, input_row_count, ...)
        """
        return paths if self.input_positions is None else paths[:, self.input_positions]

    def create_frame(self, columns: Mapping[str, Array | Column]) -> Any:
        """Create a dataframe of per-row results.

        Parameters
        ----------
        columns : mapping of str to ndarray
            Results in input order.

        Returns
        -------
        dataframe
            It has the library and the index of the input.
        """
        if self.times is not None and self.time_type != _NO_TIME_TYPE and (name := self.get_time_name()) in columns:
            times, column = self.get_output_times(), columns[name]
            if not isinstance(column, Column) and np.array_equal(column, times.values):
                columns = {**columns, name: times}
        if self.record_names is not None:
            records = np.repeat(self.record_names, np.diff(self.sequence_offsets))
            columns = {"record": records, "position": get_indices_in_sequence(self.sequence_offsets) + 1, **columns}
        return to_frame(columns, self.frame_backend, self.index)

    def get_time_name(self) -> str:
        """Return the name of the time column in a table of results.

        Returns
        -------
        str
        """
        return str(self.roles.time or self.label_time_name or "time")

    def get_output_times(self, rows: Ints | slice = slice(None)) -> Column:
        """Return times with their zone and dtype, as `to_frame` takes them.

        Parameters
        ----------
        rows : ndarray or slice, optional
            Input rows. Defaults to all.

        Returns
        -------
        Column
        """
        assert self.times is not None
        times, zone = self.to_input_order(self.times)[rows], self.time_type.zone
        if self.instants is None:
            return Column(times, None, None if zone is None else to_instants(times, zone), *self.time_type)
        return Column(times, None, self.instants[rows], *self.time_type)


def get_indices_in_sequence(sequence_offsets: Ints) -> Ints:
    """Return the index of each row within its sequence.

    Parameters
    ----------
    sequence_offsets : ndarray of shape (sequences + 1,)
        The first row of each sequence, and the number of rows.

    Returns
    -------
    ndarray of shape (rows,)
    """
    return np.arange(sequence_offsets[-1]) - np.repeat(sequence_offsets[:-1], np.diff(sequence_offsets))
