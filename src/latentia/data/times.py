"""Parsing of steps and time columns, and arithmetic on times in units of a step."""

import re
from datetime import timedelta
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Array
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data import calendars
from latentia.data.calendars import SECONDS_PER_DAY, WEEKDAYS, Schedule
from latentia.data.columns import Column, PandasIndex, convert_datetimes
from latentia.data.roles import Name
lazy from latentia.data import dates

Step = float | str  # A number in the units of the times (seconds, for datetimes), or text such as "15min".

ROW_STEP = "row"  # The value of `step=` that counts each row as one step, whatever its time.
ROW_STEP_OPTION = Option("step", ROW_STEP)

_SECONDS_PER_UNIT = {
    **{"ns": 1e-9, "us": 1e-6, "ms": 1e-3},
    **dict.fromkeys(["s", "sec", "second"], 1.0),
    **dict.fromkeys(["min", "minute"], 60.0),
    **dict.fromkeys(["h", "hour"], 3600.0),
    **dict.fromkeys(["d", "day"], 86400.0),
    **dict.fromkeys(["w", "week"], 604800.0),
}
_MONTHS_PER_UNIT = {"semimonth": 0.5, "mo": 1, "month": 1, "q": 3, "quarter": 3, "y": 12, "year": 12}
_UNIT_SIZES = _SECONDS_PER_UNIT | _MONTHS_PER_UNIT
_TIME_OF_DAY = r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
_STEP_PATTERN = re.compile(
    rf"(?P<count>\d+\.?\d*)?\s*(?P<unit>[a-z]+)(?:\s+(?P<start>{_TIME_OF_DAY})-(?P<end>{_TIME_OF_DAY}))?"
    rf"(?P<weekdays>(?:\s+(?:{'|'.join(WEEKDAYS).lower()}))*)"
)


class _ParsedStep(NamedTuple):
    size: float  # In calendar months if `is_in_months`, and otherwise in seconds.
    is_in_months: bool = False
    schedule: Schedule | None = None  # The hours and weekdays that the step is restricted to.


def validate_step(step: object) -> Step:
    """Validate the `step=` argument.

    Parameters
    ----------
    step : object
        A positive number, a timedelta, text such as "15min", or "row".

    Returns
    -------
    float or str
        The step in a form that can be saved.
    """
    if isinstance(step, timedelta | np.timedelta64):
        step = f"{float(np.timedelta64(step) / np.timedelta64(1, 's')):.9f}s"
    if isinstance(step, str):
        if step != ROW_STEP:
            _parse_step(step)
        return step
    if not isinstance(step, Real) or not 0 < float(step) < np.inf:
        raise DataError(t'{"step":parameter} must be a number above zero or a duration such as "15min"; got {step!r}.')
    return float(step)


def parse_times(column: Column, name: Name, date_format: str | None = None) -> Column:
    """Convert a column to times, and raise a DataError if any is missing.

    Parameters
    ----------
    column : Column
        Numbers, datetimes, or dates as text.
    name : str or int
        The column's name, for error messages.
    date_format : str, optional
        The `strptime` format of text.

    Returns
    -------
    Column
        Numbers or datetimes.
    """
    if column.levels is not None and not np.isnan(column.values).any():
        column = _parse_text_dates(column, name, date_format)
    if not (is_valid := np.isfinite(column.values)).all():
        raise DataError(
            t"The time column {name:column} has no time at row {is_valid.argmin():row}. Fill it or drop the row."
        )
    return column


def is_calendar_step(step: Step | None) -> bool:
    """Test whether the length of a step varies.

    Parameters
    ----------
    step : float, str or None
        The step.

    Returns
    -------
    bool
        True for months, and for a schedule of hours or weekdays.
    """
    return isinstance(step, str) and ((parsed := _parse_step(step)).is_in_months or parsed.schedule is not None)


def follows_wall_clock(step: Step) -> bool:
    """Test whether a step preserves the time of day across daylight saving changes.

    Parameters
    ----------
    step : float or str
        The step.

    Returns
    -------
    bool
        True for "1d", and False for "24h".
    """
    return isinstance(step, str) and (is_calendar_step(step) or bool(re.search("[dw]$|day|week", step.lower())))


def to_seconds(step: str) -> float:
    """Return the length of a fixed step, for times that are durations.

    Parameters
    ----------
    step : str
        A step such as "15min".

    Returns
    -------
    float
        The length in seconds.
    """
    if is_calendar_step(step):
        raise DataError(
            t'{Option("step", step)} needs dates, but the times are durations. Give a fixed step such as "1d".'
        )
    return _parse_step(step).size


def are_dates(values: object) -> bool:
    """Test whether an array or an index holds datetimes or periods.

    Parameters
    ----------
    values : ndarray, pandas.Index or None
        The values.

    Returns
    -------
    bool
    """
    return getattr(getattr(values, "dtype", None), "kind", "") == "M" or type(values).__name__ == "PeriodIndex"


def get_index_times(index: PandasIndex) -> Array | None:
    """Return the times in a pandas index.

    Parameters
    ----------
    index : pandas.Index
        The index.

    Returns
    -------
    ndarray or None
        Numbers, wall-clock datetimes, or the start times of periods. None for any other index.
    """
    index = index.to_timestamp() if type(index).__name__ == "PeriodIndex" else index
    if are_dates(index):
        return index.tz_localize(None).to_numpy()
    return index.to_numpy() if index.dtype.kind in "fiu" else None


def compute_elapsed(times: Array, step: Step | None) -> Array:
    """Compute the time from each row to the next.

    Parameters
    ----------
    times : ndarray of shape (..., rows)
        Numbers or datetimes.
    step : float, str or None
        The unit of the result. None means seconds for datetimes, and 1 for numbers.

    Returns
    -------
    ndarray of shape (..., rows - 1)
    """
    size, is_in_months, schedule = _parse_step(step) if isinstance(step, str) else (step or 1.0, False, None)
    if times.dtype.kind != "M":
        if isinstance(step, str):
            raise DataError(t"{Option('step', step)} is a duration, but the times are numbers. Give step as a number.")
        return np.diff(times.astype(np.int64) if times.dtype.kind in "biu" else times.astype(float)) / size
    if schedule:
        return np.diff(schedule.get_positions(times))
    if is_in_months and size % 1:
        return np.diff(calendars.get_half_months(times)) / (2 * size)
    if is_in_months:
        return np.diff(times.astype("datetime64[M]").astype(np.int64)) / size
    times = _promote_to_microseconds(times)
    ticks_per_second = np.datetime64(1, "s").astype(times.dtype).astype(np.int64)
    # Arithmetic on integers is faster than on datetimes, which tests for NaT.
    return np.diff(times.view(np.int64)) / ticks_per_second / size


def compute_elapsed_between(starts: Array, stops: Array, step: Step | None) -> Array:
    """Compute the time from each start to the corresponding stop.

    Parameters
    ----------
    starts, stops : ndarray of shape (n,)
        Numbers or datetimes.
    step : float, str or None
        The unit of the result, as in `compute_elapsed`.

    Returns
    -------
    ndarray of shape (n,)
    """
    return compute_elapsed(np.stack([starts, stops], axis=1), step)[:, 0]


def add_steps(times: Array, counts: Array, step: Step, history: Array | None = None) -> Array:
    """Advance times by a number of steps.

    Parameters
    ----------
    times, counts : ndarray of shape (n,)
        The times, and the number of steps to add to each.
    step : float or str
        The step.
    history : ndarray, optional
        Earlier times, which determine the day of the month for a step in months.

    Returns
    -------
    ndarray of shape (n,)
    """
    size, is_in_months, schedule = _parse_step(step) if isinstance(step, str) else (step, False, None)
    if times.dtype.kind != "M":
        is_integer = times.dtype.kind in "iu" and counts.dtype.kind in "iu" and float(size).is_integer()
        return times.astype(np.int64) + counts * int(size) if is_integer else times + counts * size
    times = _promote_to_microseconds(times)
    if schedule:
        return schedule.add_steps(times, counts)
    if is_in_months and size % 1:
        half_months = np.rint(2 * counts * size).astype(int)
        return calendars.add_half_months(times, half_months, times if history is None else history)
    if is_in_months:
        return calendars.add_months(times, np.rint(counts * size).astype(int), history)
    tick = np.ones(1, np.diff(times[:0]).dtype)
    ticks_per_step = size * float((np.timedelta64(1, "s") / tick)[0])
    if counts.dtype.kind in "iu" and abs(ticks_per_step - round(ticks_per_step)) < 1e-6:
        return times + counts * round(ticks_per_step) * tick  # A float cannot count a year's nanoseconds exactly.
    return times + np.rint(counts * ticks_per_step).astype(int) * tick


def _promote_to_microseconds(times: Array) -> Array:
    return times.astype(np.promote_types(times.dtype, "datetime64[us]"), copy=False)


@lru_cache(maxsize=256)
def _parse_step(step: str) -> _ParsedStep:
    match = _STEP_PATTERN.fullmatch(step.strip().lower())
    count, unit = (float(match["count"] or 1), match["unit"]) if match else (0, "")
    unit = unit if unit in _SECONDS_PER_UNIT else unit.removesuffix("s")
    # To pandas, "MS" is the start of a month. Reading it as milliseconds would be a silent error.
    if not match or not count or unit not in _UNIT_SIZES or step.endswith("MS"):
        raise DataError(
            t'{Option("step", step)} is not a duration. Write it like "10s", "15min", "1h", "1d", "1w" or "1month".'
        )
    size, is_in_months = count * _UNIT_SIZES[unit], unit in _MONTHS_PER_UNIT
    if not (match["start"] or match["weekdays"]):
        return _ParsedStep(size, is_in_months)

    is_valid = size < SECONDS_PER_DAY and match["start"] <= match["end"] if match["start"] else size == SECONDS_PER_DAY
    if is_in_months or not is_valid:
        raise DataError(
            t'{Option("step", step)} is not a schedule. Write it like "1d Mon Tue Wed" or "1h 09:00-16:00 Mon Tue Wed".'
        )
    listed = match["weekdays"]
    weekdays = tuple(day for day, name in enumerate(WEEKDAYS) if not listed or name.lower() in listed)
    if not match["start"]:
        return _ParsedStep(size, schedule=Schedule(size, weekdays))
    start, end = _parse_time_of_day(match["start"]), _parse_time_of_day(match["end"])
    return _ParsedStep(size, schedule=Schedule(size, weekdays, start, round((end - start) / size) + 1))


def _parse_time_of_day(text: str) -> float:
    """Convert "HH:MM" or "HH:MM:SS" to seconds since midnight."""
    return sum(float(part) * 60 ** (2 - index) for index, part in enumerate(text.split(":")))


def _parse_text_dates(column: Column, name: Name, date_format: str | None) -> Column:
    texts, codes = [str(level).strip() for level in column.levels or ()], column.values.astype(int)
    try:
        parsed = convert_datetimes(dates.parse_dates(texts, date_format))
    except dates.DateParseError as fault:
        cell = t'The time column {name:column} has "{texts[fault.index]}" at row {(codes == fault.index).argmax():row}'
        if fault.formats:
            first, second = (Option("date_format", candidate) for candidate in fault.formats)
            raise DataError(t"{cell}, which has either its day or its month first. Give {first} or {second}.") from None
        if date_format:
            raise DataError(t"{cell}, which does not match {Option('date_format', date_format)}.") from None
        raise DataError(
            t"{cell}, which is not a date like 2020-03-04 or 2020-03-04T12:00. Correct it, or give its format, such "
            t"as {Option('date_format', '%Y %j')}."
        ) from None
    instants = None if parsed.instants is None else parsed.instants[codes]
    return Column(parsed.values[codes], instants=instants, zone=parsed.zone)
