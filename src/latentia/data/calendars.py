"""Calendar arithmetic for steps of varying length: working days and hours, months, half months and time zones."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from latentia.core.arrays import Array, Floats, Ints

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
SECONDS_PER_DAY = 86400
_DAY, _MONTH, _SECOND = np.timedelta64(1, "D"), np.timedelta64(1, "M"), np.timedelta64(1, "s")
FIRST_MONDAY = np.datetime64("1970-01-05")
_MIN_ANCHOR_FRACTION = 0.8  # Holidays move some dates off their anchor.


@dataclass(frozen=True)
class Schedule:
    """A weekly grid of wall-clock times: `steps_per_day` points, `interval` seconds apart, on each of `weekdays`."""

    interval: float
    weekdays: tuple[int, ...]  # Monday is 0.
    start: float = 0.0  # Seconds from midnight to the first point.
    steps_per_day: int = 1

    def get_positions(self, times: Array) -> Floats:
        """Count the grid points from a fixed origin to each time.

        Parameters
        ----------
        times : ndarray
            Wall-clock datetimes.

        Returns
        -------
        ndarray
        """
        weeks, weekdays, seconds = split_times(times)
        days = weeks * len(self.weekdays) + np.searchsorted(self.weekdays, np.arange(7))[weekdays]
        if self.steps_per_day == 1:
            return days.astype(float)
        return days * self.steps_per_day + (seconds - self.start) / self.interval

    def add_steps(self, times: Array, steps: Array) -> Array:
        """Advance times along the grid.

        Parameters
        ----------
        times : ndarray
            Wall-clock datetimes.
        steps : ndarray
            Number of grid points to advance each time by.

        Returns
        -------
        ndarray
        """
        origins = np.rint(self.get_positions(times)).astype(np.int64)
        days, points = np.divmod(origins + np.rint(steps).astype(np.int64), self.steps_per_day)
        weeks, ranks = np.divmod(days, len(self.weekdays))
        dates = FIRST_MONDAY + (7 * weeks + np.array(self.weekdays)[ranks]) * _DAY
        shifts = np.rint((points - origins % self.steps_per_day) * self.interval * 1e6).astype("timedelta64[us]")
        return dates + (times - times.astype("datetime64[D]")) + shifts


def split_times(times: Array) -> tuple[Ints, Ints, Floats]:
    """Split times into weeks, weekdays and times of day.

    Parameters
    ----------
    times : ndarray
        Wall-clock datetimes.

    Returns
    -------
    weeks, weekdays, seconds : ndarray
        Weeks since the first Monday of 1970, days since Monday, and seconds since midnight.
    """
    dates = times.astype("datetime64[D]")
    weeks, weekdays = np.divmod((dates - FIRST_MONDAY).astype(np.int64), 7)
    return weeks, weekdays, (times - dates) / _SECOND


def get_day_of_month(times: Array) -> Ints:
    """Return the day of the month of each time.

    Parameters
    ----------
    times : ndarray
        Wall-clock datetimes.

    Returns
    -------
    ndarray
        Days counted from 1.
    """
    return (times.astype("datetime64[D]") - times.astype("datetime64[M]")).astype(np.int64) + 1


def is_month_end(times: Array) -> Array:
    """Test whether each time is on the last day of its month.

    Parameters
    ----------
    times : ndarray
        Wall-clock datetimes.

    Returns
    -------
    ndarray
    """
    return get_day_of_month(times + _DAY) == 1


def get_half_months(times: Array) -> Ints:
    """Count the half months from 1970 to the nearest start or middle of a month.

    Parameters
    ----------
    times : ndarray
        Wall-clock datetimes.

    Returns
    -------
    ndarray
    """
    return 2 * times.astype("datetime64[M]").astype(np.int64) + (get_day_of_month(times) + 6) // 15


def add_half_months(times: Array, counts: Ints, history: Array) -> Array:
    """Advance times by half months.

    Parameters
    ----------
    times : ndarray
        Wall-clock datetimes.
    counts : ndarray
        Number of half months to add to each time.
    history : ndarray
        Earlier times, which determine the two days of the month.

    Returns
    -------
    ndarray
    """
    days = get_day_of_month(history)
    middle = 16 if (days == 16).any() else 15
    months, is_middle = np.divmod(get_half_months(times) + counts, 2)
    offsets = np.where(is_middle, middle - 1, -1 if (days > 23).any() else 0)
    return months.astype("datetime64[M]") + offsets * _DAY + (times - times.astype("datetime64[D]"))


def add_months(times: Array, counts: Ints, history: Array | None = None) -> Array:
    """Advance times by calendar months.

    Parameters
    ----------
    times : ndarray
        Wall-clock datetimes.
    counts : ndarray
        Number of months to add to each time.
    history : ndarray, optional
        Earlier times, which determine the day of the month. By default each time keeps its own.

    Returns
    -------
    ndarray
    """
    dates, months = times.astype("datetime64[D]"), times.astype("datetime64[M]")
    targets = months + counts * _MONTH
    last_days = (targets + _MONTH).astype("datetime64[D]") - _DAY
    result = np.where(is_month_end(dates), last_days, np.minimum(targets + (dates - months), last_days))
    if history is not None:
        history = history.astype("datetime64[D]")
        scores = (_list_anchors(history.astype("datetime64[M]"), history) == history).mean(axis=1)
        if scores[best := scores.argmax()] >= _MIN_ANCHOR_FRACTION:
            # Sequences may have anchors of their own, and a holiday may have moved a business day.
            tolerance = (3 if best in (2, 3) else 0) * _DAY
            is_anchored = abs(_list_anchors(months, history)[best] - dates) <= tolerance
            result = np.where(is_anchored, _list_anchors(targets, history)[best], result)
    return result + (times - dates)


def _list_anchors(months: Array, history: Array) -> Array:
    """Return the date in each month under each rule, (rules, months).

    The rules are: last day, fixed day, last and first business day, and n-th and last occurrence of a weekday.
    """
    first, last = months.astype("datetime64[D]"), (months + _MONTH).astype("datetime64[D]") - _DAY
    days, weekday = get_day_of_month(history), WEEKDAYS[split_times(history[-1:])[1][0]]
    return np.array(
        [
            last,
            np.minimum(first + (days.max() - 1) * _DAY, last),
            np.busday_offset(last, 0, roll="backward"),
            np.busday_offset(first, 0, roll="forward"),
            np.minimum(np.busday_offset(first, (days[-1] - 1) // 7, roll="forward", weekmask=weekday), last),
            np.busday_offset(last, 0, roll="backward", weekmask=weekday),
        ]
    )


@lru_cache(maxsize=64)
def load_zone(name: str) -> tzinfo | None:
    """Load a time zone.

    Parameters
    ----------
    name : str
        An IANA name, or a fixed offset such as "UTC+01:00".

    Returns
    -------
    tzinfo or None
        None if the name is unknown.
    """
    if offset := re.fullmatch(r"(?:UTC)?([+-]\d\d:\d\d)", name):
        return datetime.strptime(offset[1], "%z").tzinfo
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        return None


def get_zone_name(zone: object) -> str | None:
    """Return the name of a time zone of any library.

    Parameters
    ----------
    zone : object
        The time zone, or None.

    Returns
    -------
    str or None
        A name that `load_zone` accepts, if there is one.
    """
    name = re.sub(r"^tzfile\('(?:.*zoneinfo/)?(.*)'\)$", r"\1", str(zone)).replace("tzutc()", "UTC")
    return name if zone is not None and load_zone(name) else None


def to_iana_name(zone: str) -> str:
    """Convert a time zone name to one that Polars accepts.

    Parameters
    ----------
    zone : str
        An IANA name or a fixed offset.

    Returns
    -------
    str
        A fixed offset becomes an Etc zone, which has the opposite sign, or "UTC" if there is no such zone.
    """
    if not (offset := re.fullmatch(r"(?:UTC)?([+-]\d\d):(\d\d)", zone)):
        return zone
    return f"Etc/GMT{-int(offset[1]):+d}" if offset[2] == "00" else "UTC"


def to_wall_clock(instants: Array, zone: str) -> Array:
    """Convert UTC times to wall-clock times.

    Parameters
    ----------
    instants : ndarray
        UTC datetimes.
    zone : str
        Name of the time zone.

    Returns
    -------
    ndarray
    """
    seconds, inverse = np.unique(instants.astype("datetime64[s]"), return_inverse=True)
    timezone = load_zone(zone)
    offsets = [time.replace(tzinfo=UTC).astimezone(timezone).utcoffset() for time in seconds.tolist()]
    return instants + np.array(offsets, "timedelta64[s]")[inverse]


def to_instants(times: Array, zone: str, is_sorted: bool = False) -> Array:
    """Convert wall-clock times to UTC.

    Parameters
    ----------
    times : ndarray
        Wall-clock datetimes.
    zone : str
        Name of the time zone.
    is_sorted : bool, default False
        Whether the rows are in time order. A time in a repeated hour is its first occurrence, unless they are and the
        clock has gone back.

    Returns
    -------
    ndarray
    """
    is_repeat = np.zeros(len(times), bool)
    if is_sorted:
        is_repeat[1:] = times[1:] <= np.maximum.accumulate(times)[:-1]
    timezone, pairs = load_zone(zone), zip(times.astype("datetime64[s]").tolist(), is_repeat.tolist(), strict=True)
    offsets = [time.replace(tzinfo=timezone, fold=int(fold)).utcoffset() for time, fold in pairs]
    return times - np.array(offsets, "timedelta64[s]")
