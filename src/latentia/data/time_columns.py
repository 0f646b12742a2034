"""Times that no argument names, and times that are spread over several columns, such as a date and an hour."""

import re
from collections.abc import Sequence

import numpy as np

from latentia.core.arrays import Array, Ints
from latentia.core.errors import DataError
from latentia.data.columns import Column
from latentia.data.roles import Name, format_names
from latentia.data.tables import Table
from latentia.data.times import are_dates, parse_times

SEPARATOR = "+"  # Joins the names of several columns into the name of their time, as in "date+hour".

# Each field's usual names, and its least and greatest value. "MM" is the month before a day, and later the minute.
_FIELDS = {
    "year": ("year|yr|yy|yyyy", 1, 9999),
    "month": ("month|mon|mo|mm", 1, 12),
    "day": ("day|dy|dd", 1, 31),
    "hour": ("hour|hr|hh", 0, 24),
    "minute": ("minute|min|mn|mm", 0, 59),
    "second": ("second|sec|ss", 0, 60),
}
_CLOCK_UNITS = {"hour": "h", "minute": "m", "second": "s"}
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?", re.IGNORECASE)
_MIN_YEAR = 1000  # A two-digit year is ambiguous.


def split_time_name(table: Table, name: object) -> tuple[Name, ...]:
    """Look up the columns that a name such as "date+hour" joins.

    Parameters
    ----------
    table : Table
    name : object
        The time argument.

    Returns
    -------
    tuple of str or int
        Empty unless `name` joins several of the table's columns, and is not a column itself.
    """
    if not isinstance(name, str) or SEPARATOR not in name or table.has_column(name):
        return ()
    parts = name.split(SEPARATOR)
    return tuple(map(table.find_column, parts)) if all(map(table.has_column, parts)) else ()


def detect_date_name(table: Table, names: Sequence[Name]) -> Name | None:
    """Find the only column of dates, with any columns directly after it that hold the time of day.

    Parameters
    ----------
    table : Table
    names : sequence of str or int
        The candidates, in the table's order.

    Returns
    -------
    str, int or None
        A column's name, or several joined by `SEPARATOR`. None if there are no dates, or several columns of them.
    """
    if len(date_names := table.find_date_columns(names)) != 1:
        return None
    following = names[names.index(name := date_names[0]) + 1 :]
    parts = _match_fields(following, list(_CLOCK_UNITS))
    if not parts and following and str(following[0]).lower() == "time" and _holds_times_of_day(table, following[0]):
        parts = [following[0]]
    if not parts or not isinstance(name, str) or _has_time_of_day(table, name):
        return name
    return SEPARATOR.join(map(str, [name, *parts]))


def detect_calendar_name(names: Sequence[Name]) -> str | None:
    """Find adjacent columns that are named for a year, a month and optionally a day, hour, minute and second.

    Parameters
    ----------
    names : sequence of str or int
        The candidates, in the table's order.

    Returns
    -------
    str or None
        Their names joined by `SEPARATOR`.
    """
    matches = (_match_fields(names[start : start + len(_FIELDS)], list(_FIELDS)) for start in range(len(names)))
    return next((SEPARATOR.join(map(str, parts)) for parts in matches if len(parts) > 1), None)


def combine_times(table: Table, names: Sequence[Name]) -> Column:
    """Convert several columns to one column of datetimes.

    Parameters
    ----------
    table : Table
    names : sequence of str or int
        A date or else a year, month and day, followed by a time of day or else an hour, minute and second. The later
        columns may be omitted.

    Returns
    -------
    Column
    """
    first = parse_times(table.get_times(names[0]), names[0], table.date_format)
    if are_dates(first.values):
        times, clock_names = first.values.astype("datetime64[D]"), names[1:]
    else:
        times, clock_names = _combine_dates(table, names[:3]), names[3:]
    if len(clock_names) > len(_CLOCK_UNITS):
        raise DataError(t"{'time':parameter} has columns after the second: {format_names(names)}.")
    times = times.astype("datetime64[us]")
    if len(clock_names) == 1 and _holds_times_of_day(table, clock_names[0]):
        column = table.get_column(clock_names[0])
        on_epoch = Column(column.values, tuple(f"1970-01-01 {str(level).strip()}" for level in column.levels or ()))
        return Column(times + (parse_times(on_epoch, clock_names[0]).values - np.datetime64("1970-01-01")))
    for name, (field, unit) in zip(clock_names, _CLOCK_UNITS.items(), strict=False):
        times += _read_field(table, name, field).astype(f"timedelta64[{unit}]")
    return Column(times)


def _combine_dates(table: Table, names: Sequence[Name]) -> Array:
    years = _read_field(table, names[0], "year")
    if years.min() < _MIN_YEAR:
        raise DataError(t"The year in {names[0]:column} is {years.min()} at row {years.argmin():row}. Give 4 digits.")
    months = (12 * (years - 1970) + _read_field(table, names[1], "month") - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]")
    if len(names) > 2:
        days += (_read_field(table, names[2], "day") - 1).astype("timedelta64[D]")
        if (is_invalid := days.astype("datetime64[M]") != months).any():
            row = is_invalid.argmax()
            raise DataError(t"The day in {names[2]:column} at row {row:row} is past the end of {months[row]}.")
    return days


def _read_field(table: Table, name: Name, field: str) -> Ints:
    column, (_, low, high) = table.get_column(name), _FIELDS[field]
    values = np.full(table.n_rows, np.nan) if column.levels or are_dates(column.values) else column.values
    if not (is_valid := (values >= low) & (values <= high) & (values % 1 == 0)).all():
        raise DataError(
            t"Column {name:column} gives the {field} of the time, so it needs integers from {low} to {high}, but row "
            t"{is_valid.argmin():row} has another value."
        )
    return values.astype(np.int64)


def _match_fields(names: Sequence[Name], fields: list[str]) -> list[Name]:
    """Return the leading `names` that are usual for the corresponding `fields`."""
    parts = []
    for name, field in zip(names, fields, strict=False):
        if not re.fullmatch(_FIELDS[field][0], str(name), re.IGNORECASE):
            break
        parts.append(name)
    return parts


def _holds_times_of_day(table: Table, name: Name) -> bool:
    levels = table.get_column(name).levels
    return bool(levels and _TIME_OF_DAY.fullmatch(str(levels[0]).strip()))


def _has_time_of_day(table: Table, name: Name) -> bool:
    times = parse_times(table.get_times(name), name, table.date_format).values
    return bool((times != times.astype("datetime64[D]")).any())
