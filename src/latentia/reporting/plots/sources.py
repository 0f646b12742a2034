"""Conversion of results and datasets to the form that plots read: in memory, with the observations in the dataset."""

from dataclasses import fields, replace

import numpy as np

from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements
from latentia.inference import continuous_results
from latentia.inference.hmm import results as hmm_results
from latentia.inference.results import Result
from latentia.io.data import Data
from latentia.io.large.dataset import is_out_of_core
from latentia.models.base import Model
from latentia.models.hmm import HMM

MAX_LOADED_CELLS = 1 << 27  # Of out-of-core data and its results, for one plot.

type _Sample = hmm_results.Sample | continuous_results.Sample


def load_dataset(dataset: SequenceDataset, model: Model) -> SequenceDataset:
    """Load an out-of-core dataset, or as many of its last partitions as `MAX_LOADED_CELLS` allows.

    Parameters
    ----------
    dataset : SequenceDataset
        Data in memory, on disk or on a cluster.
    model : Model
        Model whose per-row results count toward the limit.

    Returns
    -------
    SequenceDataset
        Rows in memory.
    """
    if not (store := dataset.store):
        return dataset
    max_rows = MAX_LOADED_CELLS // (len(dataset.columns) + (model.n_states if isinstance(model, HMM) else 1))
    first_partition = min(
        int(store.partition_offsets.searchsorted(len(dataset) - max_rows)), len(store.partition_offsets) - 2
    )
    start, input_start = int(store.partition_offsets[first_partition]), int(store.input_offsets[first_partition])
    positions = None if dataset.input_positions is None else np.asarray(dataset.input_positions[input_start:]) - start
    window = dataset.get_window(start, len(dataset))
    return replace(window, input_positions=positions, keys=None if start else dataset.keys)


def load_result(result: Result) -> Result:
    """Load the rows of an out-of-core result that `load_dataset` selects.

    Parameters
    ----------
    result : Result
        Result of an operation on a dataset.

    Returns
    -------
    Result
        The result, with its data and arrays in memory.
    """
    if isinstance(result, hmm_results.Filtered | continuous_results.Filtered) and np.ndim(result.log_densities) == 0:
        raise ModelError("One row of a stream cannot be plotted. Plot stream.forecast(steps) or model.filter(data).")
    if not result.data.store:
        return result
    dataset = load_dataset(result.data, result.model)
    attributes = {field.name: getattr(result, field.name) for field in fields(result) if field.name != "pair_probs"}
    arrays = {
        name: np.asarray(value[-dataset.input_row_count :])
        for name, value in attributes.items()
        if is_out_of_core(value)
    }
    return replace(result, data=dataset, **arrays)


def describe_truncation(dataset: SequenceDataset, loaded: SequenceDataset) -> str:
    """State how much of a dataset a plot shows.

    Parameters
    ----------
    dataset, loaded : SequenceDataset
        The full dataset and its loaded rows.

    Returns
    -------
    str
        A note, or an empty string if all rows were loaded.
    """
    return f"The last {len(loaded):,} of {len(dataset):,} rows are shown." if len(loaded) < len(dataset) else ""


def attach_observations[S: _Sample](sample: S) -> S:
    """Copy a simulation's observations into its dataset.

    Parameters
    ----------
    sample : Sample
        Result of `model.sample`, whose dataset has only times and inputs.

    Returns
    -------
    Sample
        The simulation, with a dataset that can be plotted.
    """
    table = Data({str(i): column for i, column in enumerate(sample.observations.T)})
    simulated, dataset = table.resolve_dataset(DataRequirements()), sample.data
    values = np.full((len(dataset), len(simulated.columns)), np.nan)
    values[dataset.to_input_order(np.arange(len(dataset)))] = simulated.values
    names = dataset.columns or tuple(range(len(simulated.columns)))
    return replace(sample, data=replace(dataset, values=values, columns=names, levels=simulated.levels))
