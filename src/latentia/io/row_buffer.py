"""The fast path by which a single row enters a stream."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from struct import Struct
from typing import Any

import numpy as np

from latentia.data.dataset import SequenceDataset
from latentia.data.masking import get_numeric_codes
from latentia.data.roles import DataRequirements, Name
from latentia.data.time_columns import SEPARATOR
from latentia.data.timestamp_validator import TimestampValidator
from latentia.io.recent_rows import copy_last_rows, copy_rows
from latentia.io.stream_input import get_row_width

_NUMBER_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.uint8, np.bool_})
_TEXT_TYPES = frozenset({str, np.str_})


class RowBuffer:
    """The fast path for a single row: a preallocated row after the stream's latest ones.

    Parameters
    ----------
    recent : SequenceDataset
        The stream's latest rows. Its arrays are replaced by views of the buffer, which committing a row shifts.
    max_lag : int
        Number of earlier rows that the model reads.
    requirements : DataRequirements
        What the model requires.
    capacity : int, default 0
        Number of rows that `recent` grows to before its oldest is dropped.
    reads_dt : bool, default False
        Whether the model reads the time step, which may then have any length.

    Attributes
    ----------
    data : SequenceDataset
        The `max_lag` latest rows, followed by the staged row.
    layout : SequenceDataset
        One missing row with the stream's columns and roles, for results to refer to.
    dt : float
        Time from the latest row to the staged one, if `reads_dt`. It is 1 without times.
    """

    def __init__(
        self,
        recent: SequenceDataset,
        max_lag: int,
        requirements: DataRequirements,
        capacity: int = 0,
        reads_dt: bool = False,
    ) -> None:
        self.max_lag, self._column_count, row_count = max_lag, len(recent.columns), max(len(recent), capacity)
        self._recent, self._unused_count, self.dt = recent, row_count - len(recent), 1.0
        buffer = copy_rows(recent, np.arange(-self._unused_count, len(recent) + 1).clip(0, len(recent) - 1))
        self._validator = None
        if buffer.times is not None:
            self._validator = TimestampValidator(recent, requirements, self._unused_count, reads_dt)
        buffer.times = self._validator.times if self._validator else None
        self.data = window = buffer.get_window(row_count - max_lag, row_count + 1)
        self._numeric_levels = window.levels = (None,) * self._column_count
        self._pack_values = partial(Struct(f"{self._column_count}d").pack_into, window.values[-1].data, 0)
        missing_row = np.full((1, self._column_count), np.nan)
        self.layout = replace(copy_last_rows(window, 1), values=missing_row, inputs=None, times=None)

        is_numeric = recent.levels == self._numeric_levels
        arrays = {name: getattr(buffer, name) for name in (("values", "inputs", "times") if is_numeric else ("times",))}
        self._arrays = {name: array for name, array in arrays.items() if array is not None}
        # Slices of a memoryview are moved faster than those of an array.
        flat_views = [(array.view(np.uint8).reshape(-1).data, array[:1].nbytes) for array in self._arrays.values()]
        self._shifted_views = [(view[:-size], view[size:]) for view, size in flat_views if size]
        self._expose_rows()
        self._row_width = get_row_width(recent.roles, requirements)
        # Text takes the general path if its codes could be read at a lag, or be mistaken for numbers.
        self._is_enabled = not max_lag or is_numeric
        self._accepts_text = self._column_count == 1 and not max_lag and recent.levels[0] is not None
        self._max_text_length = 1 if requirements.reads_characters else np.inf
        codes = window.roles.missing
        self._missing_codes = frozenset((*get_numeric_codes(codes), *codes) if codes else ())
        self._accepts_dict = not window.roles.by and all(isinstance(name, str) for name in window.columns)
        # If every input is a lagged observed column, a row need not name the inputs.
        has_feedback = max_lag and self._accepts_dict and set(window.input_names) <= set(window.roles.columns or ())
        self._feedback_columns = [window.columns.index(name) for name in window.input_names if has_feedback]

    def stage_row(self, row: Any) -> bool:
        """Stage a row, if it is unambiguous and valid.

        Parameters
        ----------
        row : object
            The argument of `update`.

        Returns
        -------
        bool
            Whether the row was staged. If not, it must take the general path.
        """
        window, time = self.data, None
        if not self._is_enabled:
            return False
        is_positional = type(row) is np.ndarray and row.shape == (self._row_width,)
        if is_positional or (type(row) in (list, tuple) and len(row) == self._row_width):
            row, is_positional = dict(enumerate(row.tolist() if is_positional else row)), True
        elif self._accepts_dict and type(row).__name__ == "Series" and window.columns[0] in getattr(row, "index", ()):
            row = dict(zip(row.index.tolist(), row.tolist(), strict=True))  # A row of a pandas dataframe.
        if type(row) is dict:
            time = row.get(window.roles.time)
            if not ((is_positional or self._accepts_dict) and self._stage_inputs(row)):
                return False
            if time is None and (window.roles.time in row or SEPARATOR in str(window.roles.time)):
                return False
            row = row.get(window.columns[0]) if self._column_count == 1 else [row.get(name) for name in window.columns]
        elif window.inputs is not None and not self._feedback_columns:
            return False
        if not self._stage_values(row) or (self._missing_codes and self._has_missing_code()):
            return False
        if self._validator is None:
            return time is None
        is_valid = self._validator.stage_time(time)
        self.dt = self._validator.dt
        return is_valid

    def commit_row(self) -> None:
        """Commit the staged row, which becomes the last row of `recent`."""
        if self._validator:
            self._validator.commit_time()
        for older, newer in self._shifted_views:
            older[:] = newer
        if self._unused_count:
            self._unused_count -= 1
            self._expose_rows()

    def _expose_rows(self) -> None:
        """Point the arrays of `recent` at the committed rows."""
        for name, array in self._arrays.items():
            setattr(self._recent, name, array[self._unused_count : -1])
        self._recent.sequence_offsets = np.array([0, len(self._recent.values)])

    def _has_missing_code(self) -> bool:
        window = self.data
        values = window.levels[0] or window.values[-1].tolist()
        return not self._missing_codes.isdisjoint((*values, *(() if window.inputs is None else window.inputs[-1])))

    def _stage_values(self, row: Any) -> bool:
        window, row_type = self.data, type(row)
        if row_type in _TEXT_TYPES and self._accepts_text and 0 < len(row) <= self._max_text_length:
            window.values[0, 0], window.levels = 0, ((str(row),),)
            return True
        if row_type in _NUMBER_TYPES:
            is_numeric = self._column_count == 1
        elif row_type is np.ndarray:
            is_numeric = row.shape == (self._column_count,) and row.dtype.kind in "biuf"
        elif row_type in (list, tuple):
            is_numeric = len(row) == self._column_count and _NUMBER_TYPES.issuperset(map(type, row))
        else:
            return False
        if not is_numeric:
            return False
        if row_type is list:  # NumPy takes five times as long to convert one.
            self._pack_values(*row)
        else:
            window.values[-1] = row
        window.levels = self._numeric_levels
        if window.inputs is not None:
            for i, column in enumerate(self._feedback_columns):
                window.inputs[-1, i] = window.values[-1, column]
        return not self.max_lag or math.isfinite(sum(window.values[-1].tolist()))

    def _stage_inputs(self, row: Mapping[Name, float]) -> bool:
        if (inputs := self.data.inputs) is not None:
            for i, name in enumerate(self.data.input_names):
                if type(value := row.get(name, math.nan)) not in _NUMBER_TYPES or not abs(value) < math.inf:
                    return False
                inputs[-1, i] = value
        return True
