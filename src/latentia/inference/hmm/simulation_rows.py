"""Datasets of rows whose observations are yet to be simulated or forecast."""

from copy import copy
from dataclasses import replace
from numbers import Number
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import DataSource, Ints
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.data.tables import is_file
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.io.future import create_future_rows

# For each lagged input of the transitions that is an observed column, its index and the index of that column.
type FeedbackInputs = dict[int, int]

_COMPARED_ROW_COUNT = 4096


def find_feedback_inputs(model: DiscreteStateModel, dataset: SequenceDataset) -> FeedbackInputs:
    """Find the inputs that a simulation must supply from its own observations.

    Parameters
    ----------
    model, dataset
        Model and observed data.

    Returns
    -------
    dict
        Column index by input index.
    """
    feedback_inputs = {}
    for name in _get_lagged_input_names(model):
        if name in dataset.columns and dataset.inputs is not None:
            input_index, column = dataset.input_names.index(name), dataset.columns.index(name)
            # Equal names do not suffice: separate arrays of values and of inputs both have a column 0.
            sample = dataset.subsample(_COMPARED_ROW_COUNT)
            if np.array_equal(np.asarray(sample.inputs)[:, input_index], sample.values[:, column]):
                feedback_inputs[input_index] = column
    return feedback_inputs


def create_unobserved_rows(
    model: DiscreteStateModel,
    past: SequenceDataset | None,
    feedback_inputs: FeedbackInputs,
    steps: int | None,
    future: DataSource,
) -> SequenceDataset:
    """Create future rows with a column for each of the model's inputs.

    Parameters
    ----------
    model : DiscreteStateModel
        Determines the required inputs and times.
    past : SequenceDataset or None
        Sequences that the rows continue.
    feedback_inputs : dict
        Inputs that the user need not supply. They are NaN in the result.
    steps, future
        The user's row count, or table of times and inputs.

    Returns
    -------
    SequenceDataset
        Rows without observations.
    """
    names = model.requirements.inputs
    supplied_indices = [i for i in range(len(names)) if i not in feedback_inputs]
    requirements = replace(
        model.requirements,
        roles=model.roles.replace_unchecked(inputs=None),
        inputs=tuple(names[i] for i in supplied_indices),
    )
    if past is not None and past.roles.inputs:
        past = copy(past)
        past.roles = past.roles.replace_unchecked(inputs=None)
    dataset = create_future_rows(past, requirements, steps, future)
    if feedback_inputs:
        inputs = np.full((len(dataset), len(names)), np.nan)
        if supplied_indices:
            inputs[:, supplied_indices] = dataset.inputs
        dataset.inputs, dataset.input_names = inputs, names
    return dataset


def create_sample_rows(model: DiscreteStateModel, rows: DataSource) -> tuple[SequenceDataset, FeedbackInputs]:
    """Create the rows of new sequences.

    Parameters
    ----------
    model : DiscreteStateModel
        Model to simulate.
    rows : int, list of int or table
        The argument of `sample`.

    Returns
    -------
    dataset : SequenceDataset
        Rows whose observations are NaN.
    feedback_inputs : dict
        Inputs that the simulation must supply.
    """
    emission, lagged_names = model.hmm_parameters.emission, _get_lagged_input_names(model)
    is_row_count = isinstance(rows, Number | str | None) and not is_file(rows)
    columns = emission.column_names or model.roles.columns
    if not columns:
        # Without a table, named lagged inputs can only be the observed columns, so they supply the column names.
        column_count = emission.n_columns or 1
        are_columns = len(lagged_names) == column_count and all(isinstance(name, str) for name in lagged_names)
        columns = lagged_names if is_row_count and are_columns else tuple(range(column_count))
        if not is_row_count:
            lagged_names = ()
    input_names = model.requirements.inputs
    feedback_inputs = {input_names.index(name): columns.index(name) for name in lagged_names if name in columns}
    # `create_future_rows` validates the row count.
    steps, future = (cast(int, rows or 0), None) if is_row_count else (None, rows)
    dataset = create_unobserved_rows(model, None, feedback_inputs, steps, future)
    dataset.values = np.broadcast_to(np.nan, (len(dataset), len(columns)))
    dataset.columns, dataset.levels = columns, (None,) * len(columns)
    return dataset, feedback_inputs


def gather_rows(dataset: SequenceDataset, indices: Ints, sequence_offsets: ArrayLike) -> SequenceDataset:
    """Copy rows into new sequences.

    Parameters
    ----------
    dataset : SequenceDataset
        Source of the values, inputs and times.
    indices : ndarray of int
        Rows to copy, which may repeat.
    sequence_offsets : array_like of int
        Boundaries of the new sequences.

    Returns
    -------
    SequenceDataset
        The new sequences.
    """
    return SequenceDataset(
        dataset.values[indices],
        dataset.columns,
        dataset.levels,
        np.asarray(sequence_offsets),
        dataset.roles,
        None if dataset.inputs is None else dataset.inputs[indices],
        dataset.input_names,
        None if dataset.times is None else dataset.times[indices],
    )


def _get_lagged_input_names(model: DiscreteStateModel) -> tuple[Name, ...]:
    return model.transitions.input_names if model.transitions.max_lag else ()
