"""`as_table`: arrays, lists, strings, mappings and dataframes as tables."""

import sys
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any, cast, override

import numpy as np
lazy import narwhals as nw
lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from latentia.core.arrays import Array, DataSource
from latentia.core.errors import DataError
from latentia.data.columns import (
    Column,
    Levels,
    NarwhalsFrame,
    NarwhalsSeries,
    as_array,
    as_column,
    as_narwhals,
    convert_index,
    convert_series,
    fill_masked,
)
from latentia.data.roles import Name, format_names
from latentia.data.tables import SAMPLE_ROWS, Table, is_date_like, normalize_label, to_frame

_MIN_ARROW_ROWS = 100


class _ArrayTable(Table):
    """A 2-D array, whose columns are named by index."""

    has_names = False

    def __init__(self, array: Array) -> None:
        self.array, self.names, self.n_rows = array, tuple(range(array.shape[1])), len(array)

    @override
    def get_column(self, name: Name) -> Column:
        return as_column(self.array[:, int(name)], name)

    @override
    def find_date_columns(self, names: Sequence[Name]) -> list[Name]:
        return []

    @override
    def get_matrix(self, names: Sequence[Name]) -> tuple[Array, tuple[Levels | None, ...]]:
        if self.array.dtype.kind not in "biuf":
            return super().get_matrix(names)
        values = self.array if tuple(names) == self.names else self.array[:, [int(name) for name in names]]
        return values, (None,) * len(names)


class _MappingTable(Table):
    """A mapping from labels to one-dimensional data or to converted columns."""

    def __init__(self, source: Mapping[Hashable, object]) -> None:
        self._columns = {name: as_column(source[label], name) for name, label in _map_labels(source).items()}
        self.names = tuple(self._columns)
        lengths = {name: len(column.values) for name, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(f"Columns must be equally long, but their lengths are {lengths}.")
        self.n_rows = max(lengths.values(), default=0)

    @override
    def get_column(self, name: Name) -> Column:
        return self._columns[name]

    @override
    def find_date_columns(self, names: Sequence[Name]) -> list[Name]:
        return [name for name in names if self._holds_dates(self._columns[name])]

    @staticmethod
    def _holds_dates(column: Column) -> bool:
        return is_date_like(column.levels[0]) if column.levels else column.values.dtype.kind == "M"


class _FrameTable(Table):
    """A pandas or Narwhals dataframe, or a series as its one column.

    pandas objects are read directly where possible, since wrapping them costs more than filtering a short series.
    """

    def __init__(self, source: Any) -> None:
        if _is_pandas(source):
            self._native, self.frame_backend, self.index = source, "pandas", source.index
        else:
            self._wrapped = source
            self._native, self.frame_backend = source.to_native(), source.implementation.value
            self.index = self._native.index if source.implementation.is_pandas_like() else None
        shape = source.shape
        self.n_rows, self._is_series = shape[0], len(shape) == 1
        labels = [0 if source.name is None else source.name] if self._is_series else source.columns
        self._labels = _map_labels(labels if isinstance(labels, list) else labels.tolist())
        self.names = tuple(self._labels)
        self.has_names = self.names != tuple(range(len(self.names)))
        self._series: dict[Name, object] = {}  # Indexing a dataframe again would be slow.

    @cached_property
    def _wrapped(self) -> Any:
        return as_narwhals(self._native)

    @override
    def get_column(self, name: Name) -> Column:
        if self.frame_backend == "pandas":
            series = self._get_series(name)
            if isinstance(dtype := series.dtype, np.dtype) and dtype.kind == "M":
                return Column(series.values, dtype=dtype)
            if isinstance(dtype, np.dtype) and dtype in (np.float64, np.int64):
                return Column(series.values)
            if getattr(dtype, "tz", None) and type(dtype).__name__ == "DatetimeTZDtype":
                return cast(Column, convert_index(pd.DatetimeIndex(series)))
            value_dtype = dtype.categories.dtype if type(dtype).__name__ == "CategoricalDtype" else dtype
            if type(value_dtype).__name__ == "StringDtype" and (column := _encode_pandas_text(series)).levels:
                return column
            return convert_series(cast(NarwhalsSeries, as_narwhals(series)), name)
        return convert_series(self._get_series(name), name)

    @override
    def get_times(self, name: Name) -> Column:
        is_long = self.n_rows >= _MIN_ARROW_ROWS and not self.date_format
        if is_long and (cells := self.get_first_cells(name)):
            # Arrow parses ISO 8601 about 50 times as fast as `data.dates`, which handles any other text.
            zone = "UTC" if str(cells[0]).endswith("Z") else None
            with suppress(pa.ArrowException):
                text = cast(NarwhalsSeries, as_narwhals(self._get_series(name))).to_arrow()
                if zone is None or pc.all(pc.ends_with(text, "Z")).as_py():
                    times = text.cast(pa.timestamp("us", zone)).to_numpy(zero_copy_only=False)
                    return Column(times, None, times if zone else None, zone)
        return self.get_column(name)

    @override
    def find_date_columns(self, names: Sequence[Name]) -> list[Name]:
        # Only dtypes and first cells are read, since a column without a role may have an unsupported type.
        if self._is_series:
            return []
        if (
            len(names) > 2 and self.frame_backend == "pandas"
        ):  # Building `dtypes` costs as much as fetching two columns.
            kinds = dict(zip(self.names, (dtype.kind for dtype in self._native.dtypes.values), strict=True))
            names = [name for name in names if kinds[name] not in "biuf"]
        return [name for name in names if self._holds_dates(self._get_series(name))]

    @override
    def get_first_cells(self, name: Name) -> Sequence[object]:
        series = self._get_series(name)
        if self.frame_backend != "pandas":
            return series.head(SAMPLE_ROWS).to_list() if series.dtype == nw.String else ()
        is_text = series.dtype.kind != "M" and isinstance(series.array[0], str)
        return series.array[:SAMPLE_ROWS].tolist() if is_text else ()

    def _holds_dates(self, series: Any) -> bool:
        dtype = series.dtype
        if self.frame_backend != "pandas":
            return dtype in (nw.Date, nw.Datetime) or (
                dtype == nw.String and self.n_rows > 0 and is_date_like(series[0])
            )
        return dtype.kind == "M" or (dtype.kind not in "biuf" and self.n_rows > 0 and is_date_like(series.array[0]))

    def _get_series(self, name: Name) -> Any:
        """Return a column as a pandas or Narwhals series."""
        is_pandas = self.frame_backend == "pandas"
        if self._is_series:
            return self._native if is_pandas else self._wrapped
        if name not in self._series:
            label = self._labels[name]
            self._series[name] = self._native[label] if is_pandas else self._wrapped.get_column(label)
        return self._series[name]

    def select_columns(self, names: Sequence[Name]) -> NarwhalsFrame:
        """Return a Narwhals dataframe with the columns in the order of `names`."""
        if self._is_series:
            return self._wrapped.alias(names[0]).to_frame()
        return self._wrapped[:, [self._labels[name] for name in names]] if self.has_names else self._wrapped


def as_table(source: DataSource, reads_characters: bool = False) -> Table:
    """Convert in-memory data to a table.

    Parameters
    ----------
    source : array_like, str, mapping, dataframe or Table
        The data. A list of arrays or dataframes is several sequences.
    reads_characters : bool, default False
        Whether each string in a list is a sequence of one-character symbols.

    Returns
    -------
    Table
    """
    if isinstance(source, np.ndarray):
        return _convert_array(source)
    if isinstance(source, Table):
        return source
    if isinstance(source, str):
        return _convert_array(np.frombuffer(source.encode("utf-32-le"), "<U1"))
    if _is_pandas(source):
        return _FrameTable(source)
    if isinstance(source, Mapping):
        return _MappingTable(source)
    if isinstance(source, list | tuple):
        if source and all(isinstance(item, Mapping) for item in source):
            names = dict.fromkeys(chain.from_iterable(source))
            return _MappingTable({name: [row.get(name) for row in source] for name in names})
        if source and all(getattr(item, "shape", ()) != () for item in source):
            return _concatenate_sequences(source)
        if reads_characters and all(isinstance(item, str) for item in source) and any(len(item) > 1 for item in source):
            return _concatenate_sequences(source)
    elif (wrapped := as_narwhals(source)) is not None:
        return _FrameTable(wrapped)
    return _convert_array(as_array(source))


def append_columns(table: Table, columns: Mapping[str, Array], key_names: Collection[Name] = ()) -> Any:
    """Create a dataframe of a table's columns, followed by new ones.

    Parameters
    ----------
    table : Table
        A dataframe keeps its library, dtypes and index.
    columns : mapping of str to ndarray
        A name that the table already has gets a trailing underscore.
    key_names : collection of str or int
        Columns of a file that hold keys, such as "007", which must not be parsed as numbers.

    Returns
    -------
    dataframe
    """
    added = {}
    for label, values in columns.items():
        while label in table.names:
            label += "_"
        added[label] = values
    if isinstance(table, _FrameTable):
        frame = table.select_columns(table.names)
        series = (nw.new_series(name, values, backend=frame.implementation) for name, values in added.items())
        return frame.with_columns(*series).to_native()
    existing: dict[str, object] = {}
    for name in table.names:
        if name in key_names:
            column = table.get_keys(name)
        else:
            column = table.get_times(name) if table.get_kind(name) == "date" else table.get_column(name)
        if column.levels is None:
            existing[str(name)] = column
        else:  # A missing code selects the last level.
            existing[str(name)] = np.array([*column.levels, None])[np.nan_to_num(column.values, nan=-1).astype(int)]
    return to_frame(existing | added)


def validate_array_shape(shape: tuple[int, ...]) -> None:
    """Raise a DataError unless an array of data has one to three axes.

    Parameters
    ----------
    shape : tuple of int
        The array's shape.
    """
    if not 1 <= len(shape) <= 3:
        raise DataError(
            f"The data has shape {shape}, but it must be (rows,), (rows, columns) or (sequences, rows, columns)."
        )


def _is_pandas(source: object) -> bool:
    return type(source).__name__ in ("DataFrame", "Series") and type(source).__module__.split(".")[0] == "pandas"


def _encode_pandas_text(series: pd.Series[str]) -> Column:
    codes, levels = series.array.factorize()
    order = np.argsort(texts := np.asarray(levels, object))
    ranks = np.append(order.argsort(), np.nan)  # A missing cell has the code -1.
    return Column(ranks[codes], tuple(texts[order].tolist()))


def _map_labels(labels: Collection[Hashable]) -> dict[Name, Hashable]:
    if len(by_name := {normalize_label(label): label for label in labels}) < len(labels):
        raise DataError(f"Two columns share a name as text, so rename one of {format_names(by_name)}.")
    return by_name


def _convert_array(array: Array) -> Table:
    if array.dtype.names:
        return _MappingTable({name: array[name] for name in array.dtype.names})
    array = fill_masked(array)
    validate_array_shape(array.shape)
    if array.ndim < 3:
        return _ArrayTable(array if array.ndim == 2 else array[:, None])
    table = _ArrayTable(array.reshape(array.shape[0] * array.shape[1], array.shape[2]))
    table.lengths = np.full(array.shape[0], array.shape[1])
    return table


def _concatenate_sequences(items: Sequence[Any]) -> Table:
    """Concatenate arrays, strings or dataframes, each of which is one sequence."""
    if all(type(item) is np.ndarray and item.ndim <= 2 and item.dtype.kind in "biuf" for item in items):
        arrays = [item if item.ndim == 2 else item[:, None] for item in items]  # Faster than a table for each.
        _validate_same_columns([array.shape[1] for array in arrays])
        table: Table = _ArrayTable(np.concatenate(arrays))
    elif (frame := _concatenate_alike_frames(items)) is not None:
        table = as_table(frame)
    else:
        tables = [as_table(item) for item in items]
        _validate_same_columns([set(other.names) if other.has_names else len(other.names) for other in tables])
        arrays = [other.array for other in tables if isinstance(other, _ArrayTable)]
        frames = [other for other in tables if isinstance(other, _FrameTable)]
        if len({other.frame_backend for other in tables}) > 1 or len(arrays) + len(frames) < len(tables):
            raise DataError("Sequences in a list must be all plain arrays, or all dataframes of one library.")
        table = _concatenate_frames(frames) if frames else _ArrayTable(np.concatenate(arrays))
    table.lengths = np.array([len(item) for item in items])
    return table


def _concatenate_alike_frames(items: Sequence[Any]) -> object:
    """Concatenate pandas or Polars dataframes with equal columns, which is faster than a table for each, or None."""
    first = items[0]
    if type(first).__name__ != "DataFrame" or any(type(item) is not type(first) for item in items):
        return None
    if _is_pandas(first):
        labels = first.columns.tolist()
        return pd.concat(items) if all(item.columns.tolist() == labels for item in items) else None
    if type(first).__module__.startswith("polars") and all(item.schema == first.schema for item in items):
        return sys.modules["polars"].concat(items)
    return None


def _validate_same_columns(layouts: Sequence[object]) -> None:
    for i, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise DataError(
                f"Sequences must share their columns, but sequence 0 has {layouts[0]} and {i} has {layout}."
            )


def _concatenate_frames(tables: list[_FrameTable]) -> Table:
    frames = [table.select_columns(tables[0].names) for table in tables]
    try:
        if tables[0].frame_backend != "polars":
            return _FrameTable(nw.concat(frames))
        # By default, Polars does not concatenate an integer column with a float column.
        polars = nw.get_native_namespace(frames[0])
        native = polars.concat([frame.to_native() for frame in frames], how="vertical_relaxed")
    except Exception as error:  # Each dataframe library has its own exception types.
        raise DataError(f"A column must have one type in all sequences. {error}") from None
    return _FrameTable(nw.from_native(native))
