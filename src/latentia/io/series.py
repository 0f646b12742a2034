"""Splitting a long table into independent tables, one per series."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import override

import numpy as np

from latentia.core.arrays import Array, DataSource, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.cell_formats import infer_decimal_marks, is_number, parse_number
from latentia.data.columns import Column, as_column
from latentia.data.dataset import SequenceDataset
from latentia.data.groups import compute_sequence_offsets, group_rows
from latentia.data.memory_tables import as_table
from latentia.data.role_arguments import is_index_level, is_name
from latentia.data.roles import Name
from latentia.data.tables import Table, is_date_like
from latentia.data.times import parse_times
from latentia.io.data import Data
from latentia.io.large.tables import LargeTable


@dataclass(frozen=True)
class SplitTable:
    """The series of a long table, in order of first appearance.

    Attributes
    ----------
    key_columns : dict of ndarray of shape (series,)
        Each series' value in each `by` column.
    series : dict of Data
        Each series by its key, which is a tuple if there are several `by` columns.
    """

    key_columns: dict[Name, Array]
    series: dict[Hashable, Data]


class _SourceColumn:
    """A column of the long table. A text cell in one series does not make the numbers of another text."""

    def __init__(self, column: Column) -> None:
        self._column, self._numbers = column, None
        cells = [str(level) for level in column.levels or ()]
        if 0 < len(numeric_cells := list(filter(is_number, cells))) < len(cells):
            marks = infer_decimal_marks(numeric_cells) or {"."}
            if len(marks) == 1:
                self._numbers = np.array([parse_number(cell, *marks) for cell in cells], float)

    def take_rows(self, rows: Ints) -> Column:
        column = self._column
        values, levels = column.values[rows], column.levels
        if levels:
            is_known = values == values
            codes, inverse = np.unique(values[is_known].astype(int), return_inverse=True)
            values = values.astype(float)
            if self._numbers is None or np.isnan(self._numbers[codes]).any():
                values[is_known], levels = inverse, tuple(levels[code] for code in codes) or None
            else:
                values[is_known], levels = self._numbers[codes[inverse]], None
        instants = None if column.instants is None else column.instants[rows]
        return replace(column, values=values, levels=levels, instants=instants)


class _SeriesTable(Table):
    """Some rows of a table's converted columns. It is picklable whatever the source was."""

    def __init__(self, source: Table, columns: dict[Name, _SourceColumn], rows: Ints) -> None:
        self._columns = {name: column.take_rows(rows) for name, column in columns.items()}
        self.names, self.n_rows, self.has_names = tuple(columns), len(rows), source.has_names
        self.index = None if source.index is None else source.index[rows]
        self.frame_backend, self.date_format = source.frame_backend, source.date_format
        self.unused_columns = source.unused_columns

    @override
    def get_column(self, name: Name) -> Column:
        return self._columns[name]

    @override
    def get_kind(self, name: Name) -> str:
        levels = self._columns[name].levels
        return "date" if levels and is_date_like(levels[0]) else super().get_kind(name)


def split_table(data: Data) -> SplitTable:
    """Split data at its sequences, without validating their rows, so that a fault in one affects no other.

    Parameters
    ----------
    data : Data
        A table that fits in memory, with `by` or `lengths`.

    Returns
    -------
    SplitTable
    """
    table = data.table.load_table() if isinstance(data.table, LargeTable) else data.table
    table.date_format = data.date_format
    table = table if data.missing is None else table.with_missing(data.missing)
    key_columns, row_groups = _find_row_groups(data, table)
    by_names = data.by if isinstance(data.by, tuple) else ()
    columns = {
        name: _SourceColumn(_read_column(table, name, data.time)) for name in table.names if name not in by_names
    }
    select_time, select_labels = (_create_selector(table, role) for role in (data.time, data.labels))
    inputs = None if data.inputs is None or isinstance(data.inputs, tuple) else as_table(data.inputs)
    if inputs and inputs.n_rows != table.n_rows:
        raise DataError(t"{'inputs':parameter} has {inputs.n_rows} rows, but the data has {table.n_rows}.")
    input_columns = {name: _SourceColumn(inputs.get_column(name)) for name in inputs.names} if inputs else {}

    def create_series(rows: Ints) -> Data:
        return Data(
            _SeriesTable(table, columns, rows),
            columns=data.columns,
            time=select_time(rows),
            step=data.step,
            inputs=_SeriesTable(inputs, input_columns, rows) if inputs else data.inputs,
            labels=select_labels(rows),
            missing=data.missing,
        )

    keys = zip(*(values.tolist() for values in key_columns.values()), strict=True)
    pairs = zip(keys, row_groups, strict=True)
    return SplitTable(key_columns, {key if len(key) > 1 else key[0]: create_series(rows) for key, rows in pairs})


def _find_row_groups(data: Data, table: Table) -> tuple[dict[Name, Array], list[Ints]]:
    rows = np.arange(table.n_rows)
    if data.by is None:
        if data.lengths is None:
            raise DataError(t"The data is one series. Name the column that identifies the series with {Option('by')}.")
        offsets = compute_sequence_offsets(data.lengths, table.n_rows)
        names = np.arange(len(offsets) - 1) if table.record_names is None else table.record_names
        return {"sequence": names}, np.split(rows, offsets[1:-1])
    if isinstance(data.by, tuple):
        keys = {name: _read_keys(table, name) for name in data.by}
    else:
        keys = {"by": _convert_values(table, data.by, "by")}
    grouped = SequenceDataset(rows, (), (), np.array([0, table.n_rows]))
    group_rows(grouped, keys)
    return dict(grouped.keys or {}), [grouped.values[start:stop] for start, stop in pairwise(grouped.sequence_offsets)]


def _read_keys(table: Table, name: Name) -> Column:
    if table.index is not None and is_index_level(table, name):
        return as_column(table.index.get_level_values(name).to_series(), name)
    return table.get_keys(name)


def _read_column(table: Table, name: Name, time: DataSource) -> Column:
    if not (is_name(time) and name == time):
        return table.get_column(name)
    try:  # All series together show the format of the dates best.
        return parse_times(table.get_times(name), name, table.date_format)
    except DataError:
        return table.get_column(name)


def _convert_values(table: Table, values: DataSource, role: str) -> Column:
    column = as_column(values, role)
    if len(column.values) != table.n_rows:
        raise DataError(t"{role:parameter} has {len(column.values)} values, but the data has {table.n_rows} rows.")
    return column


def _create_selector(table: Table, argument: DataSource) -> Callable[[Ints], DataSource]:
    """Return a function that restricts a role, given by name or as values, to some rows."""
    if argument is None or is_name(argument):
        return lambda _: argument
    return _SourceColumn(_convert_values(table, argument, "time or labels")).take_rows
