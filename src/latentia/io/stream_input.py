"""The input of a stream: distinguishing a row from a chunk, and appending either to the stream's latest rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from latentia.core.arrays import Array, DataSource, Floats
from latentia.core.errors import DataError
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Name, Roles, format_names
from latentia.data.skipped_steps import fill_skipped_steps
from latentia.data.time_axis import infer_recent_step, validate_inferred_size
from latentia.data.times import add_steps, are_dates, compute_elapsed, is_calendar_step, to_seconds
from latentia.data.timestamp_validator import GAP_RATIO
from latentia.io.data import Data, resolve_dataset
from latentia.io.recent_rows import get_sequence_key


def parse_stream_rows(
    rows: Any, requirements: DataRequirements, column_count: int | None, recent: SequenceDataset | None
) -> tuple[DataSource, bool]:
    """Interpret the argument of `update` as a single row or as a chunk.

    Parameters
    ----------
    rows : object
        The argument.
    requirements : DataRequirements
        What the model requires.
    column_count : int or None
        Number of columns that the model observes, if it is known.
    recent : SequenceDataset or None
        The stream's latest rows.

    Returns
    -------
    table : object
        A data source with one or more rows.
    is_single_row : bool
    """
    column_count = column_count if recent is None else len(recent.columns)
    roles = (requirements.roles or Roles()) if recent is None else recent.roles
    names = requirements.columns or roles.columns or requirements.inputs
    is_series = getattr(rows, "ndim", 0) == 1 and hasattr(rows, "iloc")
    if is_series and names and isinstance(names[0], str) and set(names) <= set(rows.index[:4096]):
        rows = rows.to_dict()  # A row of a pandas dataframe.
    if isinstance(rows, Mapping):
        is_single_row = all(np.ndim(value) == 0 for value in rows.values())
        return {name: [value] for name, value in rows.items()} if is_single_row else rows, is_single_row
    if rows is None or type(rows).__name__ == "NAType":
        return np.full((1, column_count or 1), np.nan), True
    if isinstance(rows, str) and len(rows) > 1 and requirements.reads_characters:
        return rows, False
    if np.isscalar(rows) or getattr(rows, "ndim", None) == 0:
        return np.array(rows).reshape(1, 1), True
    is_flat = getattr(rows, "ndim", 0) == 1 or (isinstance(rows, list | tuple) and not any(map(np.ndim, rows[:1])))
    if is_flat and not is_series and len(rows) == get_row_width(roles, requirements):
        return Data([list(rows)], inputs=roles.inputs), True
    if is_flat and len(rows) == column_count and (len(rows) > 1 or not is_series):
        return [list(rows)], True
    return rows, False


def read_chunk(table: DataSource, requirements: DataRequirements, recent: SequenceDataset | None) -> SequenceDataset:
    """Validate a chunk, whose columns have the same roles as in earlier chunks.

    Parameters
    ----------
    table : object
        The chunk, as `parse_stream_rows` returns it.
    requirements : DataRequirements
        What the model requires.
    recent : SequenceDataset or None
        The stream's latest rows.

    Returns
    -------
    SequenceDataset
        One sequence, whose skipped steps are not yet filled.
    """
    roles = requirements.roles if recent is None else recent.roles
    chunk = resolve_dataset(table, replace(requirements, fills_skipped_steps=False, keeps_dates=False, roles=roles))
    has_other_key = (
        recent and recent.keys and chunk.keys and get_sequence_key(recent.keys) != get_sequence_key(chunk.keys)
    )
    if len(chunk.sequence_offsets) > 2 or has_other_key:
        raise DataError("A stream follows one sequence, but these rows begin another. Use a stream for each.")
    if recent is not None and len(chunk.columns) != len(recent.columns):
        raise DataError(
            f"The stream reads columns {format_names(recent.columns)}, but got {format_names(chunk.columns)}."
        )
    return chunk


def join_chunk(
    recent: SequenceDataset | None, chunk: SequenceDataset, row_count: int, grid: bool = True, infer_step: bool = False
) -> SequenceDataset:
    """Append a chunk to a stream's latest rows.

    Parameters
    ----------
    recent : SequenceDataset or None
        The latest rows.
    chunk : SequenceDataset
        The new rows.
    row_count : int
        Number of rows that the stream has consumed, which row numbers in messages continue from.
    grid : bool, default True
        Whether each skipped step becomes a missing row.
    infer_step : bool, default False
        Whether to infer a step from dates, if there is none.

    Returns
    -------
    SequenceDataset
        One sequence.
    """
    if recent is None and infer_step and chunk.roles.step is None:
        return _fill_absent_dates(chunk, 0)
    if recent is None:
        return fill_skipped_steps(chunk) if grid else chunk
    recent_count, step, time_name = len(recent), chunk.roles.step, chunk.roles.time or recent.roles.time
    first_row_number = row_count - recent_count
    times, dt, time_range = _join_times(recent, chunk, time_name or "time", row_count)
    joined = replace(
        chunk,
        values=np.concatenate([recent.values, chunk.values]),
        inputs=None if recent.inputs is None or chunk.inputs is None else np.concatenate([recent.inputs, chunk.inputs]),
        times=times,
        dt=dt,
        time_range=time_range,
        sequence_offsets=np.array([0, recent_count + len(chunk)]),
        roles=recent.roles.replace_unchecked(
            time=time_name, step=step, missing=chunk.roles.missing, consecutive=chunk.roles.consecutive
        ),
        time_type=recent.time_type if chunk.dt is None else chunk.time_type,
        instants=None,
        record_names=None,
        columns=recent.columns,
        keys=recent.keys or chunk.keys,
        first_row_number=first_row_number,
        index=None,
    )
    if chunk.input_positions is not None:
        joined.input_positions = np.append(np.arange(recent_count), recent_count + chunk.input_positions)
    if chunk.source_rows is not None:
        joined.source_rows = np.append(np.arange(recent_count), recent_count + chunk.source_rows) + first_row_number
    if infer_step and step is None:
        filled = _fill_absent_dates(joined, recent_count)
    else:
        filled = fill_skipped_steps(joined) if grid else joined
    if filled is joined or joined.source_rows is not None:
        return filled
    return replace(filled, source_rows=filled.get_source_rows() + first_row_number)


def get_row_width(roles: Roles, requirements: DataRequirements) -> int | None:
    """Return the length of a flat row that holds its time or inputs too, if the roles are positions in an array.

    Parameters
    ----------
    roles : Roles
    requirements : DataRequirements

    Returns
    -------
    int or None
    """
    others = [*(roles.inputs or ()), *(() if roles.time is None else (roles.time,))]
    positions = [name for name in (*(roles.columns or ()), *others) if isinstance(name, int) and name >= 0]
    if roles.by or not (others and roles.columns) or len(positions) < len(roles.columns) + len(others):
        return None
    # Where rows may omit their time, a flat array is a chunk of the only observed column.
    is_ambiguous = roles.columns == (0,) and not roles.inputs and requirements.fills_skipped_steps
    return None if is_ambiguous else max(positions) + 1


def _fill_absent_dates(dataset: SequenceDataset, recent_count: int) -> SequenceDataset:
    """Add a missing row for each absent date after the first `recent_count` rows.

    The step is inferred again at every gap and is not stored, since a few rows cannot show a weekend or a holiday.
    """
    times, dt = dataset.times, dataset.dt
    if times is None or dt is None or len(dataset) < 3 or not are_dates(times):
        return dataset
    if dt[max(recent_count, 1) :].max() < GAP_RATIO * compute_elapsed(times, None).min():
        return dataset
    if (step := infer_recent_step(dataset)) is None:
        return dataset
    dt = np.append(0, compute_elapsed(times, step)) if is_calendar_step(step) else dt / to_seconds(step)
    dt[:recent_count] = 1
    with_step = replace(dataset, roles=dataset.roles.replace_unchecked(step=step), dt=dt)
    validate_inferred_size(with_step)
    filled = fill_skipped_steps(with_step)
    return dataset if filled is with_step else replace(filled, roles=dataset.roles)


def _join_times(
    recent: SequenceDataset, chunk: SequenceDataset, name: Name, row_count: int
) -> tuple[Array | None, Floats | None, Array | None]:
    """Return the joined `times`, `dt` and `time_range`. If either part has no times, a step supplies them."""
    recent_count, step = len(recent), chunk.roles.step
    earlier, later, time_range = recent.times, chunk.times, recent.time_range
    if chunk.dt is None:  # The chunk has no times, or they are row numbers from 0.
        if earlier is None or (step is None and later is None):
            return None, None, None
        later = add_steps(earlier[-1:].repeat(len(chunk)), np.arange(1, len(chunk) + 1), step or 1.0)
        time_range = None if time_range is None else add_steps(time_range, np.full(2, len(chunk)), step or 1.0)
        return np.concatenate([earlier, later]), None, time_range

    assert later is not None and chunk.time_range is not None
    if earlier is None:
        if step is None:
            return None, None, None
        earlier = add_steps(later[:1].repeat(recent_count), np.arange(-recent_count, 0), step)
    if (earlier.dtype.kind == "M") != (later.dtype.kind == "M"):
        raise DataError(t"The time column {name:column} must hold dates throughout, or numbers throughout.")
    times, dt = np.concatenate([earlier, later]), np.concatenate([np.ones(recent_count), chunk.dt])
    if time_range is None:
        dt[recent_count] = compute_elapsed(times[recent_count - 1 : recent_count + 1], step)[0]
    else:
        dt[recent_count] = compute_elapsed(np.array([time_range[1], chunk.time_range[0]]), step)[0]
    if dt[recent_count] < 0:
        raise DataError(
            t"The time column {name:column} goes backwards at row {row_count:row}: {later[0]} follows "
            t"{times[recent_count - 1]}."
        )
    return times, dt, chunk.time_range
