"""Unobserved rows, which a forecast or a simulation fills in."""

from collections.abc import Hashable, Iterable
from copy import copy
from dataclasses import replace

import numpy as np

from latentia.core.arrays import Array, DataSource, Ints
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.core.validation import validate_integer
from latentia.data.assignment import assign_roles
from latentia.data.columns import convert_index
from latentia.data.dataset import SequenceDataset, get_indices_in_sequence
from latentia.data.future_times import continue_times
from latentia.data.roles import DataRequirements, Roles, format_names
from latentia.data.skipped_steps import fill_skipped_steps
from latentia.data.tables import Table
from latentia.data.time_axis import infer_recent_step
from latentia.data.time_columns import split_time_name
from latentia.data.times import are_dates, compute_elapsed, compute_elapsed_between, is_calendar_step
from latentia.io.data import Data
from latentia.io.snapshots import snapshot_for_prediction

MAX_SIMULATED_ROWS = 500_000_000  # Over all paths and sequences of one call.
MAX_FORECAST_STEPS, MAX_FORECAST_ROWS = 1_000_000, 100_000_000  # Per sequence, and over all sequences.
# A simulation takes a table in place of its number of rows, and the command line takes both kinds as --future.
_TABLE_FOR_SIMULATION = Option("future", code="the first argument, in place of the number of rows")


def create_future_rows(
    past: SequenceDataset | None, requirements: DataRequirements, steps: int | None = None, future: DataSource = None
) -> SequenceDataset:
    """Create rows whose observations are all missing.

    Times that `future` does not give continue at the sampling interval of `past`. If there is none, the rows have no
    times, which is an error if the model requires them.

    Parameters
    ----------
    past : SequenceDataset or None
        The data to continue, or None for new sequences.
    requirements : DataRequirements
        What the model requires.
    steps : int, optional
        Number of rows for each sequence. Defaults to 1 after `past`.
    future : table or list of int, optional
        The times and inputs of the rows or, without `past`, the lengths of the sequences.

    Returns
    -------
    SequenceDataset
        Each sequence continues the one that `match_past_sequences` gives, from whose last row its first `dt` is
        measured.
    """
    if steps is not None and future is not None:
        raise ModelError(
            t"Give either {Option('steps')}, a number of rows, or {Option('future')}, a table of times and inputs."
        )
    stored = (requirements.roles or Roles()) if past is None else past.roles
    if past is not None and requirements.infer_step and past.dt is None and (step := infer_recent_step(past)):
        stored = stored.replace_unchecked(step=step)  # A stream does not store an inferred step.
        past = replace(past, roles=stored)
    roles = stored.replace_unchecked(columns=None, inputs=requirements.inputs or stored.inputs)
    allows_row_numbers = requirements.allows_row_numbers and roles.time is None

    needs_table = past is not None or roles.inputs or (requirements.requires_time and not allows_row_numbers)
    if future is None:
        dataset = _create_from_count(past, roles, steps)
    elif not needs_table and are_sequence_lengths(future, allow_array=roles.time is None):
        dataset = _create_from_lengths(future, roles)
    else:
        dataset = _create_from_table(past, roles, future, requirements)
    dataset.fill_inputs = requirements.fill_inputs
    dataset.columns = (requirements.columns or stored.columns or ()) if past is None else past.columns
    dataset.levels = (None,) * len(dataset.columns) if past is None else past.levels
    dataset.values = np.full((len(dataset), len(dataset.columns)), np.nan)

    if past is not None:
        dataset = _continue_past(dataset, past, requirements)
    elif dataset.times is None and allows_row_numbers:
        dataset.times = get_indices_in_sequence(dataset.sequence_offsets)
    if requirements.requires_time and dataset.times is None:
        cause = "" if past is None or past.times is None else ", and the data is not evenly spaced"
        fix = _TABLE_FOR_SIMULATION if past is None else t"{Option('future')}, or give the data a {Option('step')}"
        raise DataError(
            t"This model needs the time of each new row{cause}. Give a table with the time column "
            t"{roles.time or 'time':column} as {fix}."
        )
    return (
        fill_skipped_steps(dataset)
        if requirements.fills_skipped_steps and (past is None or past.times is None)
        else dataset
    )


def validate_path_count(path_count: object, dataset: SequenceDataset) -> int:
    """Validate the argument `n` of an operation that returns paths through a dataset's rows.

    Parameters
    ----------
    path_count : object
        The argument.
    dataset : SequenceDataset
        The rows of each path.

    Returns
    -------
    int
    """
    return validate_integer("n", path_count, 1, MAX_SIMULATED_ROWS // len(dataset) or 1)


def are_sequence_lengths(rows: object, *, allow_array: bool = False) -> bool:
    """Test whether the argument of `sample` lists the lengths of sequences.

    Parameters
    ----------
    rows : object
        The argument.
    allow_array : bool, default False
        Whether a 1-D integer array counts, as well as a list or tuple of integers.

    Returns
    -------
    bool
    """
    if isinstance(rows, np.ndarray):
        return allow_array and rows.ndim == 1 and rows.dtype.kind in "iu" and rows.size > 0
    return isinstance(rows, list | tuple) and bool(rows) and all(isinstance(item, int | np.integer) for item in rows)


def match_past_sequences(past: SequenceDataset, future: SequenceDataset) -> Ints:
    """Find the sequence that each future sequence continues, by key or else by position.

    Parameters
    ----------
    past, future : SequenceDataset
        The data and the rows that follow it.

    Returns
    -------
    ndarray
        For each sequence of `future`, the index of a sequence of `past`.
    """
    past_count, future_count = len(past.sequence_offsets) - 1, len(future.sequence_offsets) - 1
    if past.keys is None or future.keys is None or future.keys is past.keys:
        if future_count != past_count:
            fix = f"the column {format_names(past.roles.by)}" if past.roles.by else "a list of tables, one for each"
            raise DataError(
                t"The data has {past_count} sequence(s), but {'future':parameter} has {future_count}. Identify the "
                t"sequence that each row continues with {fix}."
            )
        return np.arange(past_count)
    indices = {key: index for index, key in enumerate(_list_keys(past))}
    future_keys = _list_keys(future)
    for key, start in zip(future_keys, future.sequence_offsets, strict=False):
        if key not in indices:
            raise DataError(
                t"Column {format_names(future.keys)} of {'future':parameter} has {format_names(key)} at row "
                t"{future.get_row_number(start):row}, but the data has no such sequence to continue."
            )
    return np.array([indices[key] for key in future_keys])


def _list_keys(dataset: SequenceDataset) -> list[tuple[Hashable, ...]]:
    return list(zip(*(values.tolist() for values in (dataset.keys or {}).values()), strict=True))


def _create_from_lengths(lengths: object, roles: Roles) -> SequenceDataset:
    assert isinstance(lengths, Iterable)
    validated = [validate_integer("Each sequence length", length, 1, MAX_SIMULATED_ROWS) for length in lengths]
    offsets = np.cumsum([0, *validated])
    row_count = validate_integer("The total number of rows", offsets[-1], 1, MAX_SIMULATED_ROWS)
    return SequenceDataset(np.empty((row_count, 0)), (), (), offsets, roles)


def _create_from_count(past: SequenceDataset | None, roles: Roles, steps: int | None) -> SequenceDataset:
    sequence_count = 1 if past is None else len(past.sequence_offsets) - 1
    steps = 1 if steps is None and past is not None else steps
    if past is None:
        length = validate_integer("The number of rows", steps, 1, MAX_SIMULATED_ROWS)
    else:
        length = validate_integer("steps", steps, 1, min(MAX_FORECAST_STEPS, MAX_FORECAST_ROWS // sequence_count or 1))
    if roles.inputs:
        raise DataError(
            t"The input {roles.inputs[0]:column} has no value at row {0:row} of the new rows. Give a table of "
            t"{format_names(roles.inputs)} as {_TABLE_FOR_SIMULATION if past is None else Option('future')}."
        )
    offsets, keys = np.arange(sequence_count + 1) * length, None if past is None else past.keys
    return SequenceDataset(np.empty((sequence_count * length, 0)), (), (), offsets, roles, keys=keys)


def _create_from_table(
    past: SequenceDataset | None, roles: Roles, future: DataSource, requirements: DataRequirements
) -> SequenceDataset:
    data = copy(future) if isinstance(future, Data) else Data(future)
    table, input_names = data.table, roles.inputs or ()
    if data.time is None:
        data.time = _find_time(table, roles, past, has_inputs=bool(input_names) or data.inputs is not None)
    if input_names and data.inputs is None:
        unassigned = tuple(name for name in table.names if name != roles.time and name not in (roles.by or ()))
        absent = [name for name in input_names if not table.has_column(name)]
        if not (table.has_names and isinstance(input_names[0], str)) and len(unassigned) == len(input_names):
            data.inputs = table.get_matrix(unassigned)[0]
        elif absent:
            raise DataError(
                t"The input {absent[0]:column} has no value at row {0:row} of the new rows: the model needs "
                t"{format_names(input_names)}, but their table has {format_names(table.names)}."
            )
    infer_step = past is None and requirements.infer_step
    future_requirements = DataRequirements(
        roles,
        inputs=input_names,
        fills_skipped_steps=infer_step,
        infer_step=infer_step,
        fill_inputs=requirements.fill_inputs,
        reads_observations=False,
        input_levels=requirements.input_levels,
    )
    dataset = assign_roles(table, data, future_requirements)
    if dataset.instants is None:
        dataset.time_range = None  # Times without a zone are on the wall clock of `past`.
    dataset.roles = dataset.roles.replace_unchecked(columns=None, time=roles.time or dataset.roles.time)
    return snapshot_for_prediction(dataset)


def _find_time(table: Table, roles: Roles, past: SequenceDataset | None, has_inputs: bool) -> DataSource:
    """Find a table's times: under the stored name, in its index or, if it has no inputs, in its only column."""
    if roles.time is not None and (table.has_column(roles.time) or roles.time == getattr(table.index, "name", None)):
        return table.find_column(roles.time) if table.has_column(roles.time) else roles.time
    if split_time_name(table, roles.time):
        return roles.time
    if are_dates(table.index):
        return convert_index(table.index)
    if len(table.names) == 1 and not has_inputs:
        expects_times = roles.time is not None or (past is not None and past.times is not None)
        if are_dates(table.get_column(table.names[0]).values) or (expects_times and not table.has_names):
            return table.names[0]
    return None


def _continue_past(future: SequenceDataset, past: SequenceDataset, requirements: DataRequirements) -> SequenceDataset:
    """Give `future` the times, the time column's name and the dataframe library that follow from `past`."""
    future.frame_backend, future.label_time_name = future.frame_backend or past.frame_backend, past.label_time_name
    last_rows = past.sequence_offsets[1:][match_past_sequences(past, future)] - 1
    if future.times is None:
        continue_times(past, future, last_rows, requirements)
    elif past.times is not None:
        last_times = past.times[last_rows]
        _set_first_dt(future, past, last_times)
        if requirements.fills_skipped_steps and future.roles.step is not None:
            future = _fill_steps_after(future, last_times)
    if future.roles.time is None and isinstance(name := getattr((past.store or past).index, "name", None), str):
        is_indexed = past.times is None or (past.has_date_index and are_dates(past.times))
        future.roles = future.roles.replace_unchecked(time=name if is_indexed else None)
    return future


def _set_first_dt(future: SequenceDataset, past: SequenceDataset, last_times: Array) -> None:
    """Measure the first row of each sequence from the last time of the sequence that it continues."""
    assert future.times is not None and future.dt is not None and past.times is not None
    starts, name, step = future.sequence_offsets[:-1], future.roles.time or "time", future.roles.step
    if (last_times.dtype.kind == "M") != (future.times.dtype.kind == "M"):
        raise DataError(
            t"The time column {name:column} must hold dates in both the data and future, or numbers in both."
        )
    future.dt[starts] = compute_elapsed_between(last_times, future.times[starts], step)
    if future.time_range is not None and past.time_range is not None and not is_calendar_step(step):
        # The UTC offset may have changed. `time_range` has the UTC times of the last past and first future rows.
        adjacent = starts[(last_times == past.times[-1]) & (future.times[starts] == future.times[0])]
        future.dt[adjacent] = compute_elapsed(np.array([past.time_range[1], future.time_range[0]]), step)
    if (is_early := future.dt[starts] < 0).any():
        row = starts[is_early][0]
        raise DataError(
            t"The time column {name:column} of future goes back to {future.times[row]} at row "
            t"{future.get_row_number(row):row}, but the data ends at {last_times[is_early][0]}."
        )


def _fill_steps_after(future: SequenceDataset, last_times: Array) -> SequenceDataset:
    """Insert missing rows for skipped steps, including those between `last_times` and each sequence's first row."""
    assert future.times is not None and future.dt is not None
    # Prepend a row at each last time, fill the gaps, and remove those rows again.
    starts = future.sequence_offsets[:-1]
    rows = np.insert(np.arange(len(future)), starts, starts)
    extended = replace(
        future,
        values=future.values[rows],
        inputs=None if future.inputs is None else future.inputs[rows],
        times=np.insert(future.times.astype(np.result_type(future.times, last_times)), starts, last_times),
        dt=future.dt[rows],
        sequence_offsets=future.sequence_offsets + np.arange(len(future.sequence_offsets)),
        input_positions=None,
        source_rows=rows if future.source_rows is None else future.source_rows[rows],
    )
    filled = fill_skipped_steps(extended)
    if filled is extended:
        return future
    is_kept = ~filled.get_start_mask()
    positions = filled.to_input_order(np.cumsum(is_kept) - 1)[~extended.get_start_mask()]
    return replace(
        filled.take_rows(np.flatnonzero(is_kept)),
        input_positions=future.to_input_order(positions),
        keys=future.keys,
        index=future.index,
        instants=future.instants,
    )
