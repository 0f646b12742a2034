"""Build results from a `FilterPass`, for both the batch operations and the stream."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np

from latentia.backends.cpu.kalman.layout import GaussianStates
from latentia.core.arrays import Floats, Ints
from latentia.data.dataset import SequenceDataset
from latentia.inference.continuous_results import Filtered, Normal, Smoothed
from latentia.inference.kalman.filter_pass import FilterPass
from latentia.inference.kalman.states import draw_from_states
from latentia.inference.results import PathSampler, Prediction
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import GaussianSystem
from latentia.io.future import match_past_sequences
from latentia.numerics.angles import wrap_angles


@runtime_checkable
class GaussianFilter(Protocol):
    """An inference method that runs as a `FilterPass`."""

    def create_pass(
        self,
        model: GaussianSystem,
        dataset: SequenceDataset,
        initial_states: GaussianStates | None,
        origins: Ints | None,
    ) -> FilterPass:
        """Create a run of this filter.

        Parameters
        ----------
        model, dataset, initial_states, origins
            See `FilterPass`.

        Returns
        -------
        FilterPass
        """


def compute_filtered(filter_pass: FilterPass) -> tuple[Filtered, GaussianStates]:
    """Run a pass for its filtered moments.

    Parameters
    ----------
    filter_pass : FilterPass

    Returns
    -------
    result : Filtered
    final_states : GaussianStates
    """
    dataset, out = filter_pass.dataset, filter_pass.allocate_outputs("means", "covariances", "log_densities")
    log_likelihood, final_states, _ = filter_pass.run_filter(out)
    means, covariances = dataset.to_input_order(out["means"]), to_matrices(dataset, out["covariances"])
    log_densities = dataset.to_input_order(out["log_densities"][:, 0])
    return Filtered(filter_pass.model, dataset, means, covariances, log_likelihood, log_densities), final_states


def compute_smoothed(filter_pass: FilterPass) -> Smoothed:
    """Run a pass and its smoother.

    Parameters
    ----------
    filter_pass : FilterPass

    Returns
    -------
    Smoothed
    """
    model, dataset = filter_pass.model, filter_pass.dataset
    log_likelihood, means, covariances = filter_pass.smooth_states()
    ordered_means = wrap_entries(dataset.to_input_order(means), model.state_angles)
    return Smoothed(model, dataset, ordered_means, to_matrices(dataset, covariances), log_likelihood)


def compute_prediction(
    filter_pass: FilterPass, past: SequenceDataset | None = None, paths: PathSampler | None = None
) -> Prediction:
    """Run a pass for its one-step-ahead moments.

    Parameters
    ----------
    filter_pass : FilterPass
    past, paths : optional
        For a forecast, the fields of `Prediction`.

    Returns
    -------
    Prediction
    """
    model, dataset, d = filter_pass.model, filter_pass.dataset, filter_pass.column_count
    names = "predicted", "predicted_observations", "predicted_states", *(["log_densities"] if past is None else [])
    out = filter_pass.allocate_outputs(*names)
    filter_pass.run_filter(out)
    means = dataset.to_input_order(out["predicted"])
    observation_means = wrap_entries(means[:, :d].copy(), model.observation_angles)
    return Prediction(
        model,
        dataset,
        Normal(observation_means, to_matrices(dataset, out["predicted_observations"])),
        state_means=wrap_entries(means[:, d:].copy(), model.state_angles),
        state_covariances=to_matrices(dataset, out["predicted_states"]),
        log_densities=dataset.to_input_order(out["log_densities"][:, 0]) if past is None else None,
        past=past,
        paths=paths,
    )


def compute_forecast(
    method: GaussianFilter,
    model: GaussianSystem,
    past: SequenceDataset,
    future: SequenceDataset,
    final_states: GaussianStates,
    lengths: Ints,
) -> Prediction:
    """Predict future rows from the states that the past sequences ended in.

    Parameters
    ----------
    method : GaussianFilter
    model : GaussianSystem
    past, future : SequenceDataset
    final_states : GaussianStates
    lengths : ndarray of shape (sequences,)
        The last state and the number of time steps of each sequence of `past`.

    Returns
    -------
    Prediction
    """
    sequences = match_past_sequences(past, future)
    states, origins = final_states.map_arrays(lambda array: array[sequences]), lengths[sequences]
    paths = create_path_sampler(model, future, states, origins)
    return compute_prediction(method.create_pass(model, future, states, origins), past, paths)


def create_path_sampler(
    model: GaussianSystem, future: SequenceDataset, states: GaussianStates, origins: Ints
) -> PathSampler:
    """Create the sampler of a forecast's joint paths.

    Parameters
    ----------
    model : GaussianSystem
    future : SequenceDataset
    states : GaussianStates
    origins : ndarray of shape (sequences,)
        The state before each sequence of `future`, and the time index of its first row.

    Returns
    -------
    callable
    """
    return partial(_draw_forecast_paths, model, RowWindow.from_start(future, origins=origins), states)


def _draw_forecast_paths(
    model: GaussianSystem, window: RowWindow, states: GaussianStates, path_count: int, rng: np.random.Generator
) -> Floats:
    _, observations = model.simulate_paths(window, draw_from_states(states, path_count, rng), rng)
    return window.dataset.reorder_paths(observations)


def to_matrices(dataset: SequenceDataset, flattened: Floats) -> Floats:
    """Convert a kernel's flattened square matrices to the input row order.

    Parameters
    ----------
    dataset : SequenceDataset
    flattened : ndarray of shape (rows, m²)

    Returns
    -------
    ndarray of shape (input rows, m, m)
    """
    size = round(flattened.shape[1] ** 0.5)
    return dataset.to_input_order(flattened).reshape(-1, size, size)


def wrap_entries(values: Floats, angles: Sequence[int] | None) -> Floats:
    """Wrap the angles in an array to ±π, in place.

    Parameters
    ----------
    values : ndarray
    angles : sequence of int or None
        Indices along the last axis.

    Returns
    -------
    ndarray
        `values`.
    """
    for k in angles or ():
        values[..., k] = wrap_angles(values[..., k])
    return values
