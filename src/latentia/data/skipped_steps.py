"""Missing rows in place of the time steps that the input skips."""

from dataclasses import replace

import numpy as np

from latentia.core.arrays import Array, Floats
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.times import ROW_STEP_OPTION, add_steps

MAX_SKIPPED_STEPS = 100_000_000


def fill_skipped_steps(dataset: SequenceDataset) -> SequenceDataset:
    """Insert a missing row for each skipped step.

    Parameters
    ----------
    dataset : SequenceDataset
        Rows in memory, with `dt` in units of `roles.step`.

    Returns
    -------
    SequenceDataset
        The argument itself, if it has no step or skips none.
    """
    if dataset.roles.step is None or dataset.dt is None or dataset.times is None:
        return dataset
    starts = dataset.sequence_offsets[:-1]
    if np.count_nonzero(dataset.dt == 1) == len(dataset) - len(starts) and not dataset.dt[starts].any():
        return dataset
    step_counts = _validate_step_counts(dataset, np.where(dataset.get_start_mask(), 1, dataset.dt))
    positions = np.cumsum(step_counts.astype(np.int64)) - 1
    if (size := int(positions[-1]) + 1) == len(dataset):
        return dataset
    previous_rows = np.repeat(np.arange(len(dataset)), np.diff(positions, append=size))

    def scatter_rows(values: Array) -> Floats:
        filled = np.full((size, *values.shape[1:]), np.nan)
        filled[positions] = values
        return filled

    return replace(
        dataset,
        values=scatter_rows(dataset.values),
        inputs=None if dataset.inputs is None else dataset.inputs[previous_rows],
        labels=None if dataset.labels is None else scatter_rows(dataset.labels),
        times=add_steps(dataset.times[previous_rows], np.arange(size) - positions[previous_rows], dataset.roles.step),
        dt=None,
        sequence_offsets=np.append(positions[starts], size),
        input_positions=positions if dataset.input_positions is None else positions[dataset.input_positions],
        source_rows=previous_rows if dataset.source_rows is None else dataset.source_rows[previous_rows],
    )


def _validate_step_counts(dataset: SequenceDataset, dt: Floats) -> Floats:
    """Round `dt` to integers, and raise a DataError unless the skipped steps can become missing rows."""
    step_counts, step = np.rint(dt), dataset.roles.step
    if (is_invalid := (step_counts < 1) | (abs(dt - step_counts) > 0.25)).any():
        row = is_invalid.argmax()
        raise DataError(
            t"Row {dataset.get_row_number(row):row} comes {dt[row]:.3g} steps after the row before, but with "
            t"{Option('step', step)} rows must be a positive integer number of steps apart. Pass another step, or "
            t"{ROW_STEP_OPTION} to count each row as one step."
        )
    skipped_count, gap_row = step_counts.sum() - len(dataset), dataset.get_row_number(step_counts.argmax())
    if skipped_count > MAX_SKIPPED_STEPS:
        raise DataError(
            t"With {Option('step', step)} the data skips {skipped_count:,.0f} steps, past the limit of "
            t"{MAX_SKIPPED_STEPS:,}. The longest gap is before row {gap_row:row}. Check the step and the times."
        )
    if skipped_count and dataset.inputs is not None and not dataset.fill_inputs:
        raise DataError(
            t"Steps are skipped before row {gap_row:row}, where the input {dataset.input_names[0]:column} is unknown. "
            t"Add those rows with their inputs, or pass {ROW_STEP_OPTION} in place of {Option('step', step)} to "
            t"count each row as one step."
        )
    return step_counts
