"""Conversion of a continuous-state model's `future` and `sample` arguments to datasets."""

from dataclasses import replace
from numbers import Number

import numpy as np

from latentia.core.arrays import DataSource
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Name, format_names
from latentia.io.data import Data
from latentia.io.future import are_sequence_lengths, create_future_rows

TIME_OPTION = Option("time", code="lt.Data(..., time=...)")
INPUTS_OPTION = Option("inputs", code="lt.Data(..., inputs=...)")


def create_forecast_dataset(
    past: SequenceDataset | None, steps: int | None, future: DataSource, requirements: DataRequirements, reads_dt: bool
) -> SequenceDataset:
    """Create the unobserved rows that follow some data.

    Parameters
    ----------
    past : SequenceDataset or None
        Observed rows, or None for a simulation.
    steps : int or None
        Number of rows after each sequence.
    future : data or None
        Times and inputs of the rows.
    requirements : DataRequirements
        The model's requirements.
    reads_dt : bool
        Whether a function of the model takes `dt`.

    Returns
    -------
    SequenceDataset
        Rows whose observations are all missing.
    """
    needs_times = reads_dt and past is not None and past.times is not None
    dataset = create_future_rows(past, replace(requirements, requires_time=needs_times), steps, future)
    if past is None or future is None or not reads_dt:
        return dataset
    if not needs_times:
        if dataset.times is not None:
            raise DataError(t"future has times, but the data has none for them to follow. Pass {TIME_OPTION}.")
        return dataset
    # Without times, `future` continues at the data's sampling interval. That must not hide a misnamed time column.
    unassigned = [name for name in _list_unassigned_columns(future, dataset) if isinstance(name, str)]
    if unassigned and create_future_rows(None, replace(requirements, roles=past.roles), None, future).times is None:
        option = Option("time", code="lt.Data(future, time=...)")
        raise DataError(t"future has {format_names(unassigned)}, but no known time column. Pass {option}.")
    return dataset


def create_simulation_dataset(
    rows: DataSource, requirements: DataRequirements, reads_dt: bool, reads_inputs: bool
) -> SequenceDataset:
    """Create the rows that `sample` fills.

    Parameters
    ----------
    rows : int, list of int or data
        A length, a list of lengths, or a table of times and inputs.
    requirements : DataRequirements
        The model's requirements.
    reads_dt, reads_inputs : bool
        Whether the model depends on the time step, and on inputs.

    Returns
    -------
    SequenceDataset
        Rows whose observations are all missing.
    """

    def read_rows(future: DataSource) -> SequenceDataset:
        return create_forecast_dataset(None, None, future, requirements, reads_dt)

    if are_sequence_lengths(rows) and not reads_inputs:
        return read_rows(rows)
    if are_sequence_lengths(rows, allow_array=True) and (reads_inputs or reads_dt):
        rows = np.asarray(rows, float)  # These integers are times or inputs.
    if isinstance(rows, Number):
        return create_forecast_dataset(None, rows, None, requirements, reads_dt)  # type: ignore[arg-type]

    # If no fit has recorded the columns' roles, they follow from what the model reads.
    dataset = read_rows(rows)
    unassigned = _list_unassigned_columns(rows, dataset)
    lacks_times, lacks_inputs = reads_dt and dataset.times is None, reads_inputs and dataset.inputs is None
    if not (unassigned and (lacks_times or lacks_inputs)):
        return dataset
    if lacks_times and (lacks_inputs or len(unassigned) > 1):
        option = Option("time", code="lt.Data(table, time=..., inputs=...)")
        raise DataError(t"It is ambiguous which of {format_names(unassigned)} is the time. Pass {option}.")
    return read_rows(Data(rows, time=unassigned[0]) if lacks_times else Data(rows, inputs=unassigned))


def _list_unassigned_columns(table: DataSource, dataset: SequenceDataset) -> list[Name]:
    """List the columns of a table without declared roles that have no role in the dataset read from it."""
    observed = (name for name in dataset.columns if isinstance(name, str))
    assigned = *observed, *dataset.input_names, *(dataset.roles.by or ()), dataset.roles.time
    names = () if isinstance(table, Data) else Data(table).table.names
    # Inputs that were not found by name were matched to the remaining columns by position.
    return [name for name in names if name not in assigned] if set(dataset.input_names) <= set(names) else []
