"""Inferring the step of dates that lie on a calendar grid, some of which may be absent."""

import numpy as np

from latentia.core.arrays import Array, Bools, Floats
from latentia.data import calendars
from latentia.data.calendars import SECONDS_PER_DAY, WEEKDAYS
from latentia.data.times import (
    compute_elapsed,
)

_SECOND = np.timedelta64(1, "s")
_DAYS_PER_MONTH = 30.44
_MONTH_TOLERANCE = 9  # Days. An n-th weekday moves by up to 6, and February is 2.4 short.
_JITTER_TOLERANCE = 0.2  # Steps. `fill_skipped_steps` accepts slightly more.
_MIN_JITTERED_GAPS = 8  # Fewer irregular gaps could fit a grid by chance.
_MIN_ADJACENT_FRACTION = 0.1  # Of gaps that are one step, since all times lie on the grid of their resolution.
_ROUND_INTERVALS = np.outer([1, 60, 3600], [1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 30]).ravel()
_OFFSET_STEPS = {
    "Minute": (1, "min"),
    "Hour": (1, "h"),
    "Day": (1, "d"),
    "Week": (7, "d"),
    **{
        period + anchor: (months, "month")
        for period, months in (("Month", 1), ("Quarter", 3), ("Year", 12))
        for anchor in ("Begin", "End")
    },
}


def infer_step(times: Array, instants: Array | None, is_within: Bools | slice) -> str | None:
    """Infer the step of the calendar grid that dates lie on.

    Parameters
    ----------
    times : ndarray of shape (rows,)
        Wall-clock times, ascending within each sequence.
    instants : ndarray or None
        The same times in UTC, if they have a time zone.
    is_within : ndarray of shape (rows - 1,), or slice
        Selects the pairs of consecutive rows that belong to one sequence.

    Returns
    -------
    str or None
        None if `times` are not dates on a grid.
    """
    if times.dtype.kind != "M":
        return None
    wall_gaps = (times[1:] - times[:-1])[is_within]
    gaps = wall_gaps if instants is None else (instants[1:] - instants[:-1])[is_within]
    if np.datetime_data(gaps.dtype)[0] in "YM":
        return infer_step(times.astype("datetime64[D]"), None, is_within)
    if not len(gaps) or (shortest := gaps.min() / _SECOND) <= 0:
        return None
    is_wall_exact = _is_exact(wall_gaps)
    is_exact = is_wall_exact if instants is None else _is_exact(gaps)
    if shortest >= 12 * SECONDS_PER_DAY and (step := _infer_months(times, is_within, is_wall_exact)):
        return step
    interval = wall_gaps.min() / _SECOND if is_wall_exact else shortest
    needs_wall_clock = is_wall_exact and not is_exact and interval < SECONDS_PER_DAY
    is_even = (wall_gaps if is_wall_exact else gaps).max() / _SECOND == interval
    if is_even and not needs_wall_clock:
        return _format_duration(interval, allow_days=is_wall_exact)

    seconds = gaps / _SECOND
    intervals = [interval] if is_exact or is_wall_exact else []
    if len(gaps) >= _MIN_JITTERED_GAPS:
        intervals.append(_round_interval(float(np.median(seconds))))
    if shortest > 0.8 * SECONDS_PER_DAY and not (wall_gaps % np.timedelta64(1, "D")).any():
        intervals.append(SECONDS_PER_DAY)  # Monday, Wednesday and Friday are never one day apart.
    for interval in dict.fromkeys(intervals):
        schedule = _infer_schedule(times, is_within, seconds, interval, needs_wall_clock)
        if schedule is None:
            continue
        step = _format_duration(interval, allow_days=is_wall_exact or not is_exact or bool(schedule)) + schedule
        steps = compute_elapsed(times if schedule or instants is None else instants, step)[is_within]
        counts = np.rint(steps)
        is_on_grid = counts.min() >= 1 and abs(steps - counts).max() <= _JITTER_TOLERANCE
        if is_on_grid and (counts == 1).mean() >= _MIN_ADJACENT_FRACTION:
            return step
    return None


def get_index_step(index: object) -> str | None:
    """Return the step of a pandas index that declares a common frequency, without reading its dates.

    Parameters
    ----------
    index : object
        The index, or None.

    Returns
    -------
    str or None
    """
    is_contiguous = type(index).__name__ == "DatetimeIndex"  # A PeriodIndex keeps its frequency across gaps.
    frequency = getattr(index, "freq", None) if is_contiguous else None
    name, count = type(frequency).__name__, getattr(frequency, "n", 0)
    if name == "BusinessDay" and count == 1:
        return " ".join(("1d", *WEEKDAYS[:5]))
    size, unit = _OFFSET_STEPS.get(name, (0, ""))
    return f"{size * count}{unit}" if size * count > 0 else None


def _is_exact(gaps: Array) -> bool:
    """Return whether every gap is a positive multiple of the shortest."""
    ticks = gaps.view(np.int64)
    return bool((shortest := ticks.min()) > 0 and (ticks.max() == shortest or not (ticks % shortest).any()))


def _infer_months(times: Array, is_within: Bools | slice, is_exact: bool) -> str | None:
    """Return a step in months or half months. `is_exact` says whether a fixed number of days fits too."""
    days, is_end = calendars.get_day_of_month(times), calendars.is_month_end(times)
    months = np.diff(times.astype("datetime64[M]").astype(np.int64))[is_within]
    if months.min() > 0:
        lengths = np.diff(times.astype("datetime64[D]").astype(np.int64))[is_within]
        is_anchored = ((days[1:] == days[:-1]) | (is_end[1:] & is_end[:-1]))[is_within].all()
        is_near_anchor = not is_exact and abs(lengths - _DAYS_PER_MONTH * months).max() <= _MONTH_TOLERANCE
        if (is_anchored or is_near_anchor) and not (months % months.min()).any():
            return f"{months.min()}month"
    patterns = (days == 1) | (days == 15), (days == 1) | (days == 16), (days == 15) | is_end
    is_semimonthly = any(pattern.all() for pattern in patterns)
    return "1semimonth" if is_semimonthly and np.diff(calendars.get_half_months(times))[is_within].min() == 1 else None


def _round_interval(seconds: float) -> float:
    """Return the round interval that jittered gaps with this median approximate."""
    if seconds > 0.8 * SECONDS_PER_DAY:
        return round(seconds / SECONDS_PER_DAY) * SECONDS_PER_DAY
    nearest = _ROUND_INTERVALS[abs(_ROUND_INTERVALS - seconds).argmin()]
    return float(nearest) if abs(nearest - seconds) < 0.05 * seconds else seconds


def _infer_schedule(
    times: Array, is_within: Bools | slice, gaps: Floats, interval: float, needs_wall_clock: bool
) -> str | None:
    """Return the hours and weekdays to append to a step: "" if all are in use, None if they form no schedule.

    Nights and weekends that never have a row are not part of the grid, so they are not absent dates.
    """
    if interval > SECONDS_PER_DAY:
        return ""
    weeks, weekdays, seconds = calendars.split_times(times)
    used_days = np.flatnonzero(np.bincount(weekdays)).tolist()
    day_count, week_count = len(np.unique(7 * weeks + weekdays)), gaps.sum() / (7 * SECONDS_PER_DAY)
    if not (week_count >= 2.5 and day_count >= min(0.7 * len(used_days) * week_count, 60)):
        # There are too few weeks to tell a day off from an absent date, except for the usual weekend.
        skips_weekend = max(used_days) < 5 and np.diff(weeks)[is_within].any()
        used_days = list(range(5 if skips_weekend else 7))
    suffix = "" if len(used_days) == 7 else " " + " ".join(WEEKDAYS[day] for day in used_days)
    if interval == SECONDS_PER_DAY:
        return suffix

    start, end = seconds.min(), seconds.max()
    night_count = np.count_nonzero(np.diff(weekdays)[is_within])
    skips_nights = night_count >= 2 and end - start + 1.5 * interval < SECONDS_PER_DAY
    if not skips_nights:
        start %= interval
        end = start + SECONDS_PER_DAY - interval
    used_point_count = len(np.unique(np.rint((weekdays * SECONDS_PER_DAY + seconds - start) / interval)))
    point_count = len(used_days) * ((end - start) / interval + 1)
    is_periodic = skips_nights or SECONDS_PER_DAY % interval == 0
    if is_periodic and week_count >= 2.5 and len(times) >= 3 * used_point_count < 2.7 * point_count:
        return None  # A break recurs every day or week, as between two trading sessions.
    if not (skips_nights or (is_periodic and (suffix or needs_wall_clock))):
        return ""
    return f" {_format_time(start)}-{_format_time(end)}{suffix}"


def _format_duration(seconds: float, allow_days: bool) -> str:
    """Format a step. Days follow the wall clock across daylight saving, and hours do not."""
    for unit, size in (("d", SECONDS_PER_DAY), ("h", 3600), ("min", 60))[0 if allow_days else 1 :]:
        if seconds % size == 0:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"


def _format_time(seconds: float) -> str:
    minutes, second = divmod(float(seconds), 60)
    return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}" + (
        f":{second:09.6f}".rstrip("0").rstrip(".") if second else ""
    )
