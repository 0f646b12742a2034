"""The time axis of a dataset: restoring time order, measuring gaps and inferring the step."""

import numpy as np

from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.calendars import to_instants
from latentia.data.columns import Column, TimeType, convert_index
from latentia.data.dataset import SequenceDataset
from latentia.data.groups import reorder_rows
from latentia.data.roles import DataRequirements, Name
from latentia.data.step_inference import get_index_step, infer_step
from latentia.data.times import (
    ROW_STEP_OPTION,
    are_dates,
    compute_elapsed,
    is_calendar_step,
    to_seconds,
)

# An inferred step may add this many missing rows, or `MAX_INFERRED_ROW_RATIO` for each given row if that is more.
MAX_INFERRED_ROWS = 1_000_000
MAX_INFERRED_ROW_RATIO = 20
_MAX_REPEAT_FRACTION = 0.05  # With more repeated dates than this, the dates are not treated as a grid.


class DescendingPartitionError(DataError):
    """A sequence has its newest row first, in data that is read in partitions."""


def set_times(
    dataset: SequenceDataset,
    column: Column,
    name: Name | None,
    requirements: DataRequirements,
    is_optional: bool = False,
) -> None:
    """Put each sequence in time order, and set the times, `dt` and any inferred step.

    Parameters
    ----------
    dataset : SequenceDataset
        The dataset, which is modified in place.
    column : Column
        The times, in input order.
    name : str, int or None
        The name of the time column.
    requirements : DataRequirements
        What the model requires.
    is_optional : bool, default False
        Whether the dates were given no role. They then order the rows, and become the times if the model infers its
        step and they lie on a grid. Otherwise a column of them may label the results.
    """
    ordered = _select_rows(column.get_instants(), dataset.source_rows)
    is_within = slice(None) if len(dataset.sequence_offsets) == 2 else ~dataset.get_start_mask()[1:]
    is_sorted = not (ordered[1:] < ordered[:-1])[is_within].any()
    if not is_sorted and (order := _find_reversal(dataset, ordered, allow_ties=is_optional)) is not None:
        if requirements.is_partition:
            raise DescendingPartitionError(
                t"The times in {name or 'index':column} descend, but data that is read in partitions must have its "
                t"oldest row first. Sort it by time, or load it into memory."
            )
        reorder_rows(dataset, order)
        ordered = ordered[order]
        is_sorted = not (ordered[1:] < ordered[:-1])[is_within].any()
    may_infer = requirements.infer_step and is_sorted and not (dataset.roles.consecutive or requirements.is_partition)
    if is_optional and not may_infer:
        is_read = requirements.allows_row_numbers or dataset.roles.step is not None
        if is_read or requirements.is_partition or not (requirements.keeps_dates and is_sorted and name is not None):
            return
        dataset.label_time_name = name  # It is not a role, so a fit does not store it.

    times, step = _select_rows(column.values, dataset.source_rows), dataset.roles.step
    is_inferred = may_infer and requirements.fills_skipped_steps and step is None
    if is_inferred:
        zoned = None if column.instants is None else ordered
        step = infer_step(times, zoned, is_within) or _infer_step_despite_repeats(dataset, times, zoned)
    if is_optional and is_inferred and step is None:
        return
    if isinstance(step, str) and column.dtype is not None and column.dtype.kind == "m":
        step = to_seconds(step)
    if dataset.label_time_name is None and (step != dataset.roles.step or name != dataset.roles.time):
        dataset.roles = dataset.roles.replace_unchecked(step=step, time=name)
    dataset.times, dataset.instants, dataset.time_type = times, column.instants, TimeType(column.zone, column.dtype)
    ordered = times if is_calendar_step(step) else ordered
    if not is_sorted or is_calendar_step(step):
        _validate_order(dataset, ordered, name or "time")
    dataset.dt, dataset.time_range = _compute_dt(dataset, ordered), ordered[[0, -1]]
    if is_inferred and step is not None:
        validate_inferred_size(dataset)


def set_regular_times(dataset: SequenceDataset, requirements: DataRequirements) -> bool:
    """Take the times and the step of a single sequence from an index that has a frequency.

    Parameters
    ----------
    dataset : SequenceDataset
        The dataset, which is modified in place.
    requirements : DataRequirements
        What the model requires.

    Returns
    -------
    bool
        Whether the times were set.
    """
    roles = dataset.roles
    if (
        not requirements.infer_step
        or requirements.is_partition
        or roles.consecutive
        or len(dataset.sequence_offsets) > 2
    ):
        return False
    step = get_index_step(dataset.index)
    if step is None or roles.step not in (None, step) or not requirements.fills_skipped_steps:
        return False
    column = convert_index(dataset.index)
    assert column is not None
    dataset.roles = roles if roles.step == step else roles.replace_unchecked(step=step)
    dataset.times, dataset.instants, dataset.time_type = (
        column.values,
        column.instants,
        TimeType(column.zone, column.dtype),
    )
    dataset.dt = np.ones(len(dataset))
    dataset.dt[0] = 0
    dataset.time_range = (column.values if is_calendar_step(step) else column.get_instants())[[0, -1]]
    return True


def infer_recent_step(dataset: SequenceDataset) -> str | None:
    """Infer a step from the dates of a stream's latest rows.

    Parameters
    ----------
    dataset : SequenceDataset
        The rows.

    Returns
    -------
    str or None
        None if the dates lie on no grid, or if `step=` was given.
    """
    if (
        dataset.times is None
        or dataset.roles.step is not None
        or dataset.roles.consecutive
        or not are_dates(dataset.times)
    ):
        return None
    zone = dataset.time_type.zone
    return infer_step(
        dataset.times, None if zone is None else to_instants(dataset.times, zone, is_sorted=True), slice(None)
    )


def validate_inferred_size(dataset: SequenceDataset) -> None:
    """Raise a DataError if an inferred step would add far more missing rows than there are rows.

    Parameters
    ----------
    dataset : SequenceDataset
        The data, with `dt` in units of that step.
    """
    assert dataset.dt is not None
    if (total := dataset.dt.sum()) > max(MAX_INFERRED_ROWS, MAX_INFERRED_ROW_RATIO * len(dataset)):
        raise DataError(
            t"The dates imply {Option('step', dataset.roles.step)}, which makes {total:,.0f} steps of "
            t"{len(dataset):,} rows. The longest gap is before row {dataset.get_row_number(dataset.dt.argmax()):row}. "
            t"Pass that step to confirm it, separate the sequences with {Option('by')}, or pass {ROW_STEP_OPTION} to "
            t"count each row as one step."
        )


def _validate_order(dataset: SequenceDataset, instants: Array, name: Name) -> None:
    if (is_backward := (instants[1:] < instants[:-1]) & ~dataset.get_start_mask()[1:]).any():
        raise DataError(
            t"The time column {name:column} goes backwards at row "
            t"{dataset.get_row_number(is_backward.argmax() + 1):row}. Sort the rows by time, or separate the "
            t"sequences with {Option('by')}."
        )


def _compute_dt(dataset: SequenceDataset, instants: Array) -> Floats:
    """Return the number of steps since the previous row, which is 0 at the start of a sequence."""
    dt = np.empty(len(dataset))
    dt[1:] = compute_elapsed(instants, dataset.roles.step)
    dt[dataset.sequence_offsets[:-1]] = 0
    return dt


def _infer_step_despite_repeats(dataset: SequenceDataset, times: Array, instants: Array | None) -> str | None:
    """Return the step of a grid with absent dates and a few repeated ones, so that the repeat is reported."""
    ticks, is_within = times if instants is None else instants, ~dataset.get_start_mask()[1:]
    is_repeat = (ticks[1:] == ticks[:-1]) & is_within
    if not 0 < is_repeat.sum() <= _MAX_REPEAT_FRACTION * len(dataset):
        return None
    step = infer_step(times, instants, is_within & ~is_repeat)
    steps = compute_elapsed(times if is_calendar_step(step) else ticks, step)
    return step if step and steps[is_within].max() > 1.5 else None


def _select_rows(values: Array, rows: Ints | None) -> Array:
    return values if rows is None else values[rows]


def _find_reversal(dataset: SequenceDataset, instants: Array, allow_ties: bool) -> Ints | None:
    """Return the row order that reverses each sequence whose times descend, or None if there is none."""
    is_descending: Bools = dataset.get_start_mask()
    is_descending[1:] |= instants[1:] <= instants[:-1] if allow_ties else instants[1:] < instants[:-1]
    starts, lengths, rows = dataset.sequence_offsets[:-1], np.diff(dataset.sequence_offsets), np.arange(len(dataset))
    is_reversed = np.logical_and.reduceat(is_descending, starts) & (
        instants[starts] > instants[dataset.sequence_offsets[1:] - 1]
    )
    if not is_reversed.any():
        return None
    mirrored = np.repeat(dataset.sequence_offsets[:-1] + dataset.sequence_offsets[1:] - 1, lengths) - rows
    return np.where(np.repeat(is_reversed, lengths), mirrored, rows)
