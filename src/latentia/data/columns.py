"""Conversion of one column of any type to numbers, datetimes or integer codes for text."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple
lazy from decimal import Decimal

import numpy as np
lazy import narwhals as nw

from latentia.core.arrays import Array
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.calendars import get_zone_name
from latentia.data.roles import Name

if TYPE_CHECKING:
    import pandas as pd

type PandasIndex = pd.Index
type NarwhalsSeries = nw.Series[Any]
type NarwhalsFrame = nw.DataFrame[Any]
type Levels = tuple[Hashable, ...]  # The distinct values of a text column, in the order of their codes.


@dataclass(frozen=True)
class Column:
    """One converted column.

    Attributes
    ----------
    values : ndarray of shape (rows,)
        Numbers, wall-clock datetimes, durations in seconds, or indices into `levels`. NaN or NaT is missing.
    levels : tuple or None
        The distinct values of a text column.
    instants : ndarray or None
        The same times in UTC, if they have a time zone.
    zone : str or None
        The name of that zone, if it is known.
    dtype : numpy.dtype or None
        The source's dtype, for dates and durations.
    """

    values: Array
    levels: Levels | None = None
    instants: Array | None = None
    zone: str | None = None
    dtype: np.dtype[np.generic] | None = None

    def get_instants(self) -> Array:
        """Return times whose differences are elapsed time.

        Returns
        -------
        ndarray
            `instants` if there is a time zone, and otherwise `values`.
        """
        return self.values if self.instants is None else self.instants


class TimeType(NamedTuple):
    """The `zone` and `dtype` of a time column, which dataframes of results preserve."""

    zone: str | None = None
    dtype: np.dtype[np.generic] | None = None


def as_column(values: object, name: Name) -> Column:
    """Convert one-dimensional data to a column.

    Parameters
    ----------
    values : array_like, series or Column
        One value for each row.
    name : str or int
        The column's name, for error messages.

    Returns
    -------
    Column
    """
    if isinstance(values, Column):
        return values
    if not isinstance(values, np.ndarray | list | tuple) and (wrapped := as_narwhals(values)) is not None:
        return convert_series(
            wrapped if isinstance(wrapped, nw.Series) else wrapped.get_column(wrapped.columns[0]), name
        )
    array = fill_masked(values) if isinstance(values, np.ndarray) else as_array(values)
    if array.ndim != 1:
        raise DataError(t"Column {name:column} must have one value per row, but its shape is {array.shape}.")
    if array.dtype.kind in "biufM":
        return Column(array)
    if array.dtype.kind == "m":
        if np.datetime_data(array.dtype)[0] in "YM":
            raise DataError(t"Column {name:column} holds {array.dtype}, whose length in seconds varies. Use numbers.")
        return Column(array / np.timedelta64(1, "s"), dtype=array.dtype)
    if array.dtype == "<U1":
        return _convert_characters(array)
    if array.dtype.kind in "USTO":
        return _convert_objects(array.astype(str).tolist() if array.dtype.kind == "S" else array.tolist(), name)
    raise DataError(t"Column {name:column} holds {array.dtype}, but observations must be real numbers or text.")


def as_narwhals(source: Any) -> NarwhalsFrame | NarwhalsSeries | None:
    """Wrap a dataframe or series of any library that Narwhals supports.

    Parameters
    ----------
    source : object
        The candidate. A lazy frame is collected.

    Returns
    -------
    narwhals.DataFrame, narwhals.Series or None
        None if `source` is neither.
    """
    try:
        wrapped = nw.from_native(source, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"Two columns share a name, so rename one. {error}") from None
    if isinstance(wrapped, nw.LazyFrame):
        return wrapped.collect()
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def as_array(source: object) -> Array:
    """Convert nested lists to an array.

    Parameters
    ----------
    source : array_like
        Rows of equal length.

    Returns
    -------
    ndarray
        Its dtype is object if any cell is text, since NumPy would convert the numbers to text too.
    """
    try:
        array = np.asarray(source)
    except ValueError:
        raise DataError(
            "The data's rows differ in length. A list of lists is read as rows; for sequences, pass a list of arrays."
        ) from None
    return np.array(source, dtype=object) if array.dtype.kind == "U" else array


def fill_masked(array: Array) -> Array:
    """Convert an array of any subclass to a plain one.

    Parameters
    ----------
    array : ndarray
        Possibly a masked array.

    Returns
    -------
    ndarray
        Masked cells are NaN.
    """
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        return np.ma.filled(array.astype(float if array.dtype.kind in "biuf" else object), np.nan)
    return np.asarray(array)


def convert_index(index: PandasIndex) -> Column | None:
    """Convert a pandas index to a column.

    Parameters
    ----------
    index : pandas.Index
        The index. Periods are converted to their start times.

    Returns
    -------
    Column or None
        None unless the index holds numbers, dates, durations or periods.
    """
    index = index.to_timestamp() if type(index).__name__ == "PeriodIndex" else index
    if index.dtype.kind not in "fiumM":
        return None
    if type(index).__name__ != "DatetimeIndex":
        return as_column(index.to_series(), "index")
    if index.tz is None:
        return Column(index.values, dtype=index.dtype)
    instants = index.tz_convert(None).values
    return Column(index.tz_localize(None).values, None, instants, get_zone_name(index.tz), instants.dtype)


def convert_series(series: NarwhalsSeries, name: Name) -> Column:
    """Convert a Narwhals series to a column.

    Parameters
    ----------
    series : narwhals.Series
        The series.
    name : str or int
        The column's name, for error messages.

    Returns
    -------
    Column
    """
    try:
        return _convert_by_dtype(series, name)
    except DataError:
        raise
    except Exception as error:  # Each dataframe library has its own exception types.
        raise _create_dtype_error(series, name) from error


def convert_datetimes(cells: Sequence[date | None]) -> Column:
    """Convert Python dates or datetimes to a column.

    Parameters
    ----------
    cells : sequence
        Values with or without a time zone. None is missing.

    Returns
    -------
    Column
    """
    if not any(getattr(cell, "tzinfo", None) for cell in cells):
        return Column(np.array(cells, "datetime64[us]"))
    naive = [cell.replace(tzinfo=None) if isinstance(cell, datetime) else cell for cell in cells]
    offsets = [cell.utcoffset() if isinstance(cell, datetime) and cell.tzinfo else 0 for cell in cells]
    zones = {str(getattr(cell, "tzinfo", None)) for cell in cells if cell is not None}
    wall_times = np.array(naive, "datetime64[us]")
    instants = wall_times - np.array(offsets, "timedelta64[us]")
    return Column(wall_times, instants=instants, zone=get_zone_name(zones.pop()) if len(zones) == 1 else None)


def restore_time_dtype(column: Column, backend: str) -> Array:
    """Convert a time column back to the dtype of its source, if that is lossless.

    Parameters
    ----------
    column : Column
        The times.
    backend : str
        Name of the dataframe library that will hold them.

    Returns
    -------
    ndarray
        In UTC if the column has a time zone.
    """
    values, dtype = column.get_instants() if column.zone else column.values, column.dtype
    if dtype is None:
        return values
    if dtype.kind == "m":
        unit, ticks_per_second = ("ns", 1e9) if np.datetime_data(dtype.str)[0] == "ns" else ("us", 1e6)
        seconds = np.floor(values)
        fractions = np.rint((values - seconds) * ticks_per_second).astype(f"timedelta64[{unit}]")
        values = seconds.astype("timedelta64[s]") + fractions
    is_supported = (
        backend == "pandas" or np.datetime_data(dtype.str)[0] in ("ms", "us", "ns") or dtype == "datetime64[D]"
    )
    return values.astype(dtype) if is_supported and (values.astype(dtype) == values).all() else values


def _create_dtype_error(series: NarwhalsSeries, name: Name) -> DataError:
    dtype = getattr(series.to_native(), "dtype", series.dtype)
    return DataError(
        t"Column {name:column} has the unsupported dtype {dtype}. Convert it to real numbers, text, dates or "
        t"durations, or choose other columns with {Option('columns')}."
    )


def _convert_characters(array: Array) -> Column:
    """Encode single characters by counting, since sorting the 10^8 of a genome is slow. Code point 0 is missing."""
    code_points = array.view(np.uint32)
    is_present = np.bincount(code_points) > 0
    ranks = np.cumsum(is_present) - 1 - is_present[0]
    codes = np.where(np.arange(len(is_present)) > 0, ranks, np.nan).astype(np.float32)
    return Column(codes[code_points], tuple(chr(point) for point in np.flatnonzero(is_present) if point))


def _convert_by_dtype(series: NarwhalsSeries, name: Name) -> Column:
    dtype, native = series.dtype, series.to_native()
    native_dtype = getattr(native, "dtype", None)
    if type(native_dtype).__name__ == "PeriodDtype":
        return as_column(native.dt.to_timestamp(), name)
    if type(native_dtype).__name__ == "SparseDtype":
        return as_column(native.sparse.to_dense(), name)
    if dtype.is_nested() or getattr(native_dtype, "kind", None) == "c":
        raise _create_dtype_error(series, name)
    if dtype.is_numeric() or dtype == nw.Boolean:
        is_numpy_compatible = dtype == nw.Float64 or (
            dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128) and not series.null_count()
        )
        return Column((series if is_numpy_compatible else series.cast(nw.Float64)).to_numpy())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        wall_times = series.dt.replace_time_zone(None).to_numpy()
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return Column(wall_times, None, instants, get_zone_name(dtype.time_zone), wall_times.dtype)
    if dtype.is_temporal():
        values = series.to_numpy()
        if values.dtype.kind in "mM":
            return Column(values, dtype=values.dtype) if values.dtype.kind == "M" else as_column(values, name)
    if dtype in (nw.Categorical, nw.Enum) and series.implementation.is_polars():
        series, dtype = series.cast(nw.String), nw.String()
    if dtype == nw.String and (levels := sorted(series.drop_nulls().unique().to_list())):
        codes = series.alias("cells").replace_strict(levels, list(range(len(levels))), return_dtype=nw.Float64)
        return Column(codes.to_numpy(), tuple(levels))
    cells = zip(series.to_list(), series.is_null().to_list(), strict=True)
    return _convert_objects([None if is_null else cell for cell, is_null in cells], name)


def _convert_objects(cells: list[Any], name: Name) -> Column:
    try:
        # A missing value is not equal to itself. Comparing pandas.NA gives NA, which has no truth value.
        distinct = [cell for cell in dict.fromkeys(cells) if cell is not None and str(cell == cell) == "True"]
    except TypeError:
        raise DataError(t"Column {name:column} holds cells that are neither numbers nor text.") from None
    present = set(distinct)
    is_integer = all(issubclass(cell_type, Integral) for cell_type in set(map(type, cells)))
    if is_integer and max(map(abs, present), default=0) < 2**63:
        return Column(np.array(cells, np.int64))  # Floats would round long keys and times.
    if all(isinstance(cell, Real | Decimal | np.bool_) for cell in distinct):
        return Column(np.array([cell if cell in present else np.nan for cell in cells], float))
    if all(isinstance(cell, date) for cell in distinct):
        return convert_datetimes([cell if cell in present else None for cell in cells])
    if all(isinstance(cell, timedelta) for cell in distinct):
        return as_column(np.array([cell if cell in present else None for cell in cells], "timedelta64[us]"), name)
    if any(isinstance(cell, complex) for cell in distinct):
        raise DataError(t"Column {name:column} holds complex numbers, but observations must be real numbers or text.")
    texts = sorted(cell for cell in distinct if isinstance(cell, str))
    levels = (*texts, *(cell for cell in distinct if not isinstance(cell, str)))
    codes = {level: float(code) for code, level in enumerate(levels)}
    return Column(np.array([codes.get(cell, np.nan) for cell in cells]), levels)
