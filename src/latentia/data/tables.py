"""`Table`, the interface of every data source as named columns, and the conversion of results to dataframes."""

import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from datetime import date
from typing import Any
lazy from importlib.util import find_spec

import numpy as np
lazy import narwhals as nw

from latentia.core.arrays import Array, Floats, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.calendars import to_iana_name
from latentia.data.columns import (
    Column,
    Levels,
    PandasIndex,
    restore_time_dtype,
)
from latentia.data.masking import MissingCodes
from latentia.data.roles import Name, format_name, format_names

SAMPLE_ROWS = 1000
_DATE_TEXT = re.compile(r"\d{4}(-\d\d|[- ]?Q[1-4])|(\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4})([T ].*)?")
_FILE_NAME = re.compile(
    r"[^\n]+\.(csv|tsv|tab|txt|dat|data|gz|parquet|pq|jsonl?|ndjson|xls[xmb]?|ods|np[yz]|fa|fasta|fna|faa)", re.I
)


class Table:
    """Columns of equal length, each converted on demand. A subclass sets `names` and `n_rows`, and has `get_column`.

    Attributes
    ----------
    names : tuple of str or int
        Column names, which are the indices from 0 unless `has_names` is True.
    n_rows : int
        Number of rows.
    lengths, record_names : ndarray or None
        Length of each sequence, if the source marks sequences, and their names in a FASTA file.
    index, frame_backend : pandas.Index, str or None
        The index and the dataframe library of the source.
    unused_columns : tuple of str or int
        Columns, such as row names, that are observed only if requested.
    date_format : str or None
        The `strptime` format of dates that are text.
    notes, dropped : sequence of str
        How an irregular file was interpreted, and which of its rows were omitted.
    """

    names: tuple[Name, ...]
    n_rows: int
    has_names = True
    lengths: Ints | None = None
    index: PandasIndex | None = None
    frame_backend: str | None = None
    unused_columns: tuple[Name, ...] = ()
    date_format: str | None = None
    notes: Sequence[str] = ()
    dropped: Sequence[str] = ()
    record_names: Array | None = None

    def get_column(self, name: Name) -> Column:
        """Convert one column.

        Parameters
        ----------
        name : str or int
            One of `names`.

        Returns
        -------
        Column
        """
        raise NotImplementedError

    def get_keys(self, name: Name) -> Column:
        """Convert a column that identifies sequences.

        Parameters
        ----------
        name : str or int
            One of `names`.

        Returns
        -------
        Column
        """
        return self.get_column(name)

    def get_times(self, name: Name) -> Column:
        """Convert a column that holds times.

        Parameters
        ----------
        name : str or int
            One of `names`.

        Returns
        -------
        Column
        """
        return self.get_column(name)

    def get_kind(self, name: Name) -> str:
        """Return the predominant type of a column.

        Parameters
        ----------
        name : str or int
            One of `names`.

        Returns
        -------
        {"number", "date", "text", "empty"}
        """
        column = self.get_column(name)
        return "text" if column.levels else "date" if column.values.dtype.kind == "M" else "number"

    def get_first_numbers(self, name: Name) -> Floats:
        """Return the first values of a numeric column.

        Parameters
        ----------
        name : str or int
            One of `names`.

        Returns
        -------
        ndarray
            At most `SAMPLE_ROWS` values.
        """
        return self.get_column(name).values[:SAMPLE_ROWS].astype(float)

    def get_first_cells(self, name: Name) -> Sequence[object]:
        """Return the first cells of a column of dates that is slow to convert.

        Parameters
        ----------
        name : str or int
            One of `names`.

        Returns
        -------
        sequence
            Empty for any other column.
        """
        return ()

    def get_matrix(self, names: Sequence[Name]) -> tuple[Array, tuple[Levels | None, ...]]:
        """Convert several columns to one matrix of numbers and codes.

        Parameters
        ----------
        names : sequence of str or int
            The columns, none of which may hold dates.

        Returns
        -------
        values : ndarray of shape (n_rows, len(names))
        levels : tuple
            The levels of each text column, and None for each numeric one.
        """
        columns = [self.get_column(name) for name in names]
        for name, column in zip(names, columns, strict=True):
            if column.values.dtype.kind == "M":
                raise create_date_column_error(name)
        arrays = [column.values for column in columns]
        matrix = arrays[0][:, None] if len(arrays) == 1 else np.array(arrays).T
        return matrix, tuple([column.levels for column in columns])

    def with_missing(self, missing: MissingCodes) -> Table:
        """Apply missing-value codes while parsing, if the source's cells are text.

        Parameters
        ----------
        missing : tuple of str or float
            The codes.

        Returns
        -------
        Table
            This table itself, if the codes cannot affect parsing.
        """
        return self

    def find_date_columns(self, names: Sequence[Name]) -> list[Name]:
        """Select the columns that hold dates.

        Parameters
        ----------
        names : sequence of str or int
            The candidates.

        Returns
        -------
        list of str or int
        """
        return [name for name in names if self.get_kind(name) == "date"]

    def iterate_chunks(self) -> Iterator[Table]:
        """Iterate over all rows in consecutive tables that each fit in memory.

        Returns
        -------
        iterator of Table
        """
        yield self

    def has_column(self, name: Name) -> bool:
        """Test whether the table has a column.

        Parameters
        ----------
        name : str or int
            Its name, ignoring letter case and surrounding spaces.

        Returns
        -------
        bool
        """
        return name in self.names or len(self._match_ignoring_case(name)) == 1

    def find_column(self, name: Hashable) -> Name:
        """Look up a column, and raise a DataError if there is none.

        Parameters
        ----------
        name : hashable
            Its label, ignoring letter case and surrounding spaces, or else its index.

        Returns
        -------
        str or int
            One of `names`.
        """
        if (key := normalize_label(name)) in self.names:
            return self.names[self.names.index(key)]
        if len(matches := self._match_ignoring_case(key)) == 1:
            return matches[0]
        if isinstance(key, int) and -len(self.names) <= key < len(self.names):
            return self.names[key]
        if self.has_names:
            raise DataError(t"The data has no column {key:column}: its columns are {format_names(self.names)}.")
        raise DataError(
            t"The data has no column {key:column}: its {len(self.names)} column(s) have no names, only indices from 0."
        )

    def _match_ignoring_case(self, name: Name) -> list[Name]:
        key = _fold_name(name) if isinstance(name, str) else None
        return [other for other in self.names if isinstance(other, str) and _fold_name(other) == key]


def _fold_name(name: str) -> str:
    return name.strip().removeprefix("#").casefold()  # A header may be a comment, whose mark is dropped.


def to_frame(columns: Mapping[str, object], backend: str | None = None, index: PandasIndex | None = None) -> Any:
    """Create a dataframe.

    Parameters
    ----------
    columns : mapping of str to ndarray or Column
        The columns. A `Column` of times keeps its time zone and dtype.
    backend : str, optional
        Name of the dataframe library. Defaults to pandas if it is installed, and otherwise Polars.
    index : pandas.Index, optional
        The index.

    Returns
    -------
    dataframe
    """
    backend = backend or next((name for name in ("pandas", "polars") if find_spec(name)), None)
    if backend is None:
        raise ImportError("A dataframe needs pandas or Polars. Install one: pip install pandas")
    arrays = {
        name: restore_time_dtype(column, backend) if isinstance(column, Column) else column
        for name, column in columns.items()
    }
    wrapped = nw.from_dict(arrays, backend=backend)  # type: ignore[arg-type]
    for name, column in columns.items():
        if isinstance(column, Column) and column.zone and column.instants is not None:
            zone = column.zone if backend == "pandas" else to_iana_name(column.zone)
            wrapped = wrapped.with_columns(nw.col(name).dt.replace_time_zone("UTC").dt.convert_time_zone(zone))
    frame = wrapped.to_native()
    if index is not None:
        frame.index = index
    return frame


def is_file(source: object) -> bool:
    """Distinguish a path from data, such as a string of symbols.

    Parameters
    ----------
    source : object
        The candidate.

    Returns
    -------
    bool
        True for a path object, and for a string that has a known extension or is an existing path with a dot or slash.
    """
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    if len(source) > 4096:
        return False
    return bool(_FILE_NAME.fullmatch(source)) or (os.path.exists(source) and any(mark in source for mark in "./\\"))


def is_date_like(cell: object) -> bool:
    """Test whether a cell is a date, a period, or text in a common numeric date format.

    Parameters
    ----------
    cell : object
        The cell.

    Returns
    -------
    bool
    """
    if isinstance(cell, str):
        return bool(_DATE_TEXT.fullmatch(cell))
    return isinstance(cell, date) or type(cell).__name__ == "Period"


def create_date_column_error(name: Name) -> DataError:
    """Create the error for dates among the observations or the inputs.

    Parameters
    ----------
    name : str or int
        The column.

    Returns
    -------
    DataError
    """
    option = Option("time", name, code=f"lt.Data(table, time={format_name(name)})")
    return DataError(
        t"Column {name:column} holds dates, which cannot be modeled. Name it as the time with {option}, or choose "
        t"other columns with {Option('columns')}."
    )


def normalize_label(label: Hashable) -> Name:
    """Convert a column label to a type that a saved model can hold.

    Parameters
    ----------
    label : hashable
        The label in the source.

    Returns
    -------
    str or int
        A MultiIndex label or a date becomes text.
    """
    if isinstance(label, str | int | float | np.number):
        return label.item() if isinstance(label, np.number) else label  # type: ignore[return-value]  # Rarely a float.
    return " ".join(map(str, label)) if isinstance(label, tuple) else str(label)
