"""Validation of the time of a stream's next row as a Python number, since NumPy's scalar datetimes are slow."""

import math
from datetime import UTC, date, datetime, timedelta
from functools import cache
from typing import Any

import numpy as np

from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements
from latentia.data.times import add_steps, is_calendar_step, to_seconds

_NUMBER_TYPES = frozenset({float, int, np.float64, np.int64, np.int32})
_ZERO_OFFSET = timedelta(0)
_EPOCH, _UTC_EPOCH = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
GAP_RATIO = 1.4  # Of an interval between dates to the shortest one, from which a stream looks for absent dates.


class TimestampValidator:
    """The fast path for the time of one new row.

    It declines skipped steps, calendar steps and changes of UTC offset, which the general path then handles.

    Parameters
    ----------
    recent : SequenceDataset
        The stream's latest rows. Its `time_range` is replaced by an array that `commit_time` updates.
    requirements : DataRequirements
        What the model requires.
    padding : int
        Number of unused entries at the start of `times`.
    reads_dt : bool
        Whether the model reads the time step, so that each row needs its time and no step counts as skipped.

    Attributes
    ----------
    times : ndarray of shape (padding + len(recent) + 1,)
        The times of `recent`, and that of the new row.
    dt : float
        Time from the latest row to the new one, as `compute_elapsed` gives it.
    """

    def __init__(self, recent: SequenceDataset, requirements: DataRequirements, padding: int, reads_dt: bool) -> None:
        assert recent.times is not None
        step = recent.roles.step
        self._has_step = step is not None and (is_calendar_step(step) or not reads_dt)
        self._uses_row_numbers = recent.time_range is None
        self._is_time_optional = not reads_dt and (
            self._uses_row_numbers or (step is not None and not requirements.requires_time)
        )
        self._has_dates = recent.times.dtype.kind == "M"

        dtype = np.promote_types(recent.times.dtype, "datetime64[us]" if self._has_dates else np.int64)
        self.times = np.concatenate([recent.times[:1].repeat(padding), recent.times, recent.times[-1:]]).astype(dtype)
        time_range = (self.times[-2:] if recent.time_range is None else recent.time_range).astype(dtype)
        recent.time_range = None if self._uses_row_numbers else time_range
        step_size = add_steps(np.zeros(1, dtype), np.ones(1, int), step or 1.0)
        self._ticks, self._range_ticks, step_ticks = (
            array.view(np.int64) if self._has_dates else array for array in (self.times, time_range, step_size)
        )
        self._latest_ticks = self._staged_ticks = self._ticks.item(-2)
        self._step_ticks = math.nan if is_calendar_step(step) else step_ticks.item()
        # The offset of the wall clock from the clock of `time_range`.
        self._offset_ticks = self._ticks.item(-1) - self._range_ticks.item(1)
        self._offset = (self.times[-1] - time_range[1]).astype("timedelta64[us]").item() if self._has_dates else None
        self._ticks_per_unit = (
            np.timedelta64(1, "s").astype(np.diff(time_range).dtype).astype(float).item() if self._has_dates else 1
        )
        self._ticks_per_microsecond = int(self._ticks_per_unit) // 1_000_000
        is_duration = isinstance(step, str) and not is_calendar_step(step)
        self._step_size = (to_seconds(step) if is_duration else 1.0) if isinstance(step, str) else step or 1.0
        self.dt = 1.0
        # Without a step, an interval well above the shortest may hide absent dates.
        self._detects_gaps = requirements.infer_step and step is None and self._has_dates
        self._min_elapsed = min(np.diff(self._ticks[padding:-1]).tolist(), default=math.inf)

    def stage_time(self, time: Any) -> bool:
        """Write the new row's time to `times`.

        Parameters
        ----------
        time : number, datetime or None
            The time. None means one step after the previous row.

        Returns
        -------
        bool
            Whether the fast path applies.
        """
        previous = self._latest_ticks
        if time is None:
            return self._is_time_optional and self._set_ticks(previous + self._step_ticks)
        if self._uses_row_numbers:
            return False
        if not (self._set_date(time) if self._has_dates else type(time) in _NUMBER_TYPES and self._set_ticks(time)):
            return False
        elapsed = self._staged_ticks - previous
        self.dt = elapsed / self._ticks_per_unit / self._step_size
        if self._detects_gaps:
            self._min_elapsed = min(self._min_elapsed, elapsed)
            return 0 < elapsed < GAP_RATIO * self._min_elapsed
        return abs(elapsed - self._step_ticks) < self._step_ticks / 5 if self._has_step else elapsed >= 0

    def commit_time(self) -> None:
        """Record that the stream has consumed the staged row."""
        self._latest_ticks = self._staged_ticks
        self._range_ticks[1] = self._staged_ticks - self._offset_ticks

    def _set_ticks(self, ticks: float) -> bool:
        """Store a number, and return whether the dtype holds it exactly."""
        if not abs(ticks) < 2**63:
            return False
        self._ticks[-1] = ticks
        self._staged_ticks = self._ticks.item(-1)
        return self._staged_ticks == ticks

    def _set_date(self, time: Any) -> bool:
        """Store a date, and return whether it has the stream's UTC offset and the dtype holds it exactly."""
        if type(time) is str:
            try:
                return self._set_date(datetime.fromisoformat(time))
            except ValueError:
                return False
        is_aware = issubclass(type(time), datetime) and time.tzinfo is not None
        offset = time.utcoffset() if is_aware else _ZERO_OFFSET
        if offset != self._offset or not issubclass(type(time), (np.datetime64, date)):
            return False
        if type(time) is datetime:  # Python's arithmetic is several times faster than NumPy's conversion.
            age = time - (_UTC_EPOCH if is_aware else _EPOCH)
            microseconds = (age.days * 86_400 + age.seconds) * 1_000_000 + age.microseconds
            return self._set_ticks(microseconds * self._ticks_per_microsecond + self._offset_ticks)
        if hasattr(time, "to_datetime64"):  # NumPy would drop the nanoseconds of a pandas Timestamp.
            try:
                ticks, remainder = divmod(time.value * self._ticks_per_microsecond, 1000)
            except OverflowError:  # The year is outside the range of nanoseconds.
                return False
            return not remainder and self._set_ticks(ticks + self._offset_ticks)
        if type(time) is not np.datetime64:
            time = np.datetime64(time.replace(tzinfo=None) if is_aware else time)
        self.times[-1] = time
        self._staged_ticks = self._ticks.item(-1)
        return _is_coarser(time.dtype, self.times.dtype) or self.times[-1] == time


@cache
def _is_coarser(source: np.dtype, target: np.dtype) -> bool:
    return np.can_cast(source, target)
