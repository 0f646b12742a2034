"""The times of forecast rows, continued from the times or the index of the data."""

import numpy as np
lazy import pandas as pd

from latentia.core.arrays import Array, Floats, Ints
from latentia.data import calendars
from latentia.data.columns import Column, TimeType, convert_index
from latentia.data.dataset import SequenceDataset, get_indices_in_sequence
from latentia.data.roles import DataRequirements
from latentia.data.step_inference import get_index_step, infer_step
from latentia.data.times import (
    Step,
    add_steps,
    compute_elapsed,
    compute_elapsed_between,
    follows_wall_clock,
    is_calendar_step,
)

HISTORY_ROW_COUNT = 64  # The latest rows, which determine the day of the month and a stream's sampling interval.
_ELAPSED_OFFSETS = frozenset({"Nano", "Micro", "Milli", "Second", "Minute", "Hour"})


def continue_times(
    past: SequenceDataset, future: SequenceDataset, last_rows: Ints, requirements: DataRequirements
) -> None:
    """Set the times and `dt` of forecast rows, if the spacing of the data determines them.

    Parameters
    ----------
    past : SequenceDataset
        The data.
    future : SequenceDataset
        The forecast rows, which are modified in place.
    last_rows : ndarray
        For each sequence of `future`, the row of `past` that it follows.
    requirements : DataRequirements
        What the model requires.
    """
    if (column := _get_past_times(past)) is None:
        return
    lengths, step = np.diff(future.sequence_offsets), past.roles.step
    steps = get_indices_in_sequence(future.sequence_offsets) + 1
    origins = np.repeat(column.values[last_rows], lengths)
    if step is None and requirements.allows_row_numbers and past.dt is None:
        future.times = origins + steps
        return
    origin_instants = None if column.zone is None else np.repeat(_get_instants(past, column, last_rows), lengths)
    instants = None
    if (extended := _extend_index(past, column, len(future))) is not None:
        times, instants = extended.values, extended.instants
    elif (spacing := step or _find_spacing(past, column, allow_gaps=not requirements.requires_time)) is None:
        return
    elif column.zone is None or origin_instants is None or follows_wall_clock(spacing):
        times = add_steps(origins, steps, spacing, column.values[-HISTORY_ROW_COUNT:])
        instants = None if column.zone is None else calendars.to_instants(times, column.zone)
    else:
        instants = add_steps(origin_instants, steps, spacing)
        times = calendars.to_wall_clock(instants, column.zone)

    future.times, future.time_type = times, TimeType(column.zone, column.dtype)
    future.instants = None if instants is None else future.to_input_order(instants)
    if past.times is None:
        return
    if step is not None:
        future.dt = np.ones(len(future))
        return
    starts, stops = (origins, times) if instants is None or origin_instants is None else (origin_instants, instants)
    future.dt = compute_elapsed_between(np.where(steps == 1, starts, np.roll(stops, 1)), stops, None)


def _get_past_times(past: SequenceDataset) -> Column | None:
    """Return the times of `past` in its own row order: those that the model reads, or else those of the index."""
    if past.times is not None:
        instants = (
            past.instants if past.instants is None or past.source_rows is None else past.instants[past.source_rows]
        )
        return Column(past.times, None, instants, *past.time_type)
    # An unnamed numeric index holds row numbers, not times.
    if past.index is None or (
        past.index.dtype.kind in "fiu" and (not past.index.name or past.input_positions is not None)
    ):
        return None
    column = convert_index(past.index if past.source_rows is None else past.index[past.source_rows])
    return None if column is None or (column.values != column.values).any() else column


def _get_instants(past: SequenceDataset, column: Column, rows: Ints) -> Array:
    """Return the UTC times of some rows of zoned data."""
    if column.instants is not None:
        return column.instants[rows]
    assert column.zone is not None
    instants = calendars.to_instants(column.values[rows], column.zone)
    if past.time_range is None or is_calendar_step(past.roles.step):
        return instants
    return np.where(rows == len(past) - 1, past.time_range[1], instants)  # The last row may be in a repeated hour.


def _extend_index(past: SequenceDataset, column: Column, count: int) -> Column | None:
    """Return the next `count` dates of a pandas index with a frequency, which may encode holidays or working hours."""
    index = past.index
    if index is None or len(past.sequence_offsets) > 2 or len(index) != len(past):
        return None
    if type(index).__name__ != "DatetimeIndex" or index.freq is None or type(index.freq).__name__ in _ELAPSED_OFFSETS:
        return None
    frequency = index.freq if index.freq.n > 0 else -index.freq
    if past.roles.step is not None and past.roles.step == get_index_step(index):
        return None
    if past.roles.time not in (None, index.name) or index.max().tz_localize(None) != column.values[-1]:
        return None

    dates = pd.date_range(index.max().tz_localize(None), periods=count + 1, freq=frequency, unit=index.unit).to_numpy()
    if past.roles.step is not None and abs(compute_elapsed(dates, past.roles.step) - 1).max() > 0.25:
        return None
    return Column(dates[1:], instants=None if column.zone is None else calendars.to_instants(dates[1:], column.zone))


def _find_spacing(past: SequenceDataset, column: Column, allow_gaps: bool) -> Step | None:
    """Return the step from each row of `past` to the next or, with `allow_gaps`, that of the grid of its dates."""
    times, instants, is_within = np.asarray(column.values), column.instants, ~past.get_start_mask()[1:]
    if instants is None and column.zone is not None and len(times) <= HISTORY_ROW_COUNT:  # A stream keeps no instants.
        instants = calendars.to_instants(times, column.zone, is_sorted=True)
    if step := infer_step(times, instants, is_within):
        ticks = times if instants is None or follows_wall_clock(step) else instants
        if allow_gaps or abs(compute_elapsed(ticks, step)[is_within] - 1).max() < 1e-6:
            return step
    return _find_even_gap(compute_elapsed(times, None)[is_within] if past.dt is None else past.dt[1:][is_within])


def _find_even_gap(gaps: Floats) -> float | None:
    return float(gaps.mean()) if len(gaps) and np.ptp(gaps) < 1e-6 * gaps.min() else None
