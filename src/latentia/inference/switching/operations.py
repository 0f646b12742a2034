"""Build results from a `SwitchingPass`, for both the batch operations and the stream."""

from functools import partial

import numpy as np

from latentia.backends.cpu.switching.forward import RowOutputs
from latentia.backends.cpu.switching.mixtures import Mixtures
from latentia.core.arrays import Floats, Ints
from latentia.data.dataset import SequenceDataset
from latentia.inference.innovations import Innovations
from latentia.inference.switching.filter_pass import Continuation, SwitchingPass
from latentia.inference.switching.protocols import SwitchingSystem
from latentia.inference.switching.results import (
    NormalMixture,
    SwitchingFiltered,
    SwitchingPrediction,
    SwitchingSmoothed,
)
from latentia.io.future import match_past_sequences


def compute_filtered(filter_pass: SwitchingPass) -> tuple[SwitchingFiltered, Continuation]:
    """Run a pass for its filtered moments.

    Parameters
    ----------
    filter_pass : SwitchingPass

    Returns
    -------
    result : SwitchingFiltered
    final : Continuation
    """
    dataset, (out, final) = filter_pass.dataset, filter_pass.run_filter(has_moments=True)
    log_densities, _, probs, means, covariances = map(dataset.to_input_order, out[:5])
    total = float(log_densities.sum())
    return SwitchingFiltered(filter_pass.model, dataset, means, covariances, total, log_densities, probs), final


def compute_smoothed(filter_pass: SwitchingPass) -> SwitchingSmoothed:
    """Run a pass and Kim's smoother.

    Parameters
    ----------
    filter_pass : SwitchingPass

    Returns
    -------
    SwitchingSmoothed
    """
    dataset = filter_pass.dataset
    out = filter_pass.run_smoother(np.empty((0, len(dataset), filter_pass.state_count)), np.empty((0, len(dataset))))[0]
    log_densities, _, probs, means, covariances = map(dataset.to_input_order, out[:5])
    return SwitchingSmoothed(filter_pass.model, dataset, means, covariances, float(log_densities.sum()), probs)


def compute_innovations(filter_pass: SwitchingPass) -> Innovations:
    """Run a pass for its innovations, which are those of the mixture over all regimes.

    Parameters
    ----------
    filter_pass : SwitchingPass

    Returns
    -------
    Innovations
        In the dataset's row order.
    """
    return create_innovations(filter_pass.dataset.to_floats(), filter_pass.run_filter(has_predictions=True)[0])


def create_innovations(y: Floats, out: RowOutputs) -> Innovations:
    """Compare rows with their predictions.

    Parameters
    ----------
    y : ndarray of shape (rows, d)
    out : RowOutputs
        With the branches' predictions.

    Returns
    -------
    Innovations
    """
    observations = _create_mixtures(out, y.shape[1], slice(None))[0]
    return Innovations(y - observations.means, observations.covariances, out.rejected)


def compute_prediction(filter_pass: SwitchingPass, past: SequenceDataset | None = None) -> SwitchingPrediction:
    """Run a pass for its one-step-ahead distributions.

    Parameters
    ----------
    filter_pass : SwitchingPass
    past : SequenceDataset, optional
        For a forecast, the observed rows.

    Returns
    -------
    SwitchingPrediction
    """
    dataset, out = filter_pass.dataset, filter_pass.run_filter(has_predictions=True)[0]
    rows = slice(None) if dataset.input_positions is None else dataset.input_positions
    observations, states = _create_mixtures(out, filter_pass.column_count, rows)
    probs = states.weights.reshape(filter_pass.regime_count, -1, dataset.input_row_count).sum(axis=1).T
    return SwitchingPrediction(
        filter_pass.model, dataset, observations, probs, states.means, states.covariances,
        log_densities=out.log_densities[rows] if past is None else None, past=past,
        paths=None if past is None else partial(_draw_forecast_paths, filter_pass),
    )  # fmt: skip


def compute_forecast(
    model: SwitchingSystem, past: SequenceDataset, future: SequenceDataset, final: Continuation
) -> SwitchingPrediction:
    """Predict future rows from the mixtures that the past sequences ended in.

    Parameters
    ----------
    model : SwitchingSystem
    past, future : SequenceDataset
    final : Continuation

    Returns
    -------
    SwitchingPrediction
    """
    sequences = match_past_sequences(past, future)
    last_inputs = None if final.last_inputs is None else final.last_inputs[sequences]
    start = Continuation(Mixtures._make(a[sequences] for a in final.states), final.origins[sequences], last_inputs)
    # Both filters give the same moments here, but Kim's has more components for the quantiles.
    return compute_prediction(SwitchingPass(model, future, False, start), past)


def _create_mixtures(out: RowOutputs, d: int, rows: slice | Ints) -> tuple[NormalMixture, NormalMixture]:
    """Return the predicted distributions of the observations and of the states."""
    weights, means, observation_covariances, state_covariances = (array[:, rows] for array in out[5:])
    n = means.shape[2] - d
    return (
        NormalMixture(weights, means[..., :d], observation_covariances.reshape(*weights.shape, d, d)),
        NormalMixture(weights, means[..., d:], state_covariances.reshape(*weights.shape, n, n)),
    )


def _draw_forecast_paths(filter_pass: SwitchingPass, path_count: int, rng: np.random.Generator) -> Floats:
    return filter_pass.dataset.reorder_paths(filter_pass.simulate_paths(path_count, rng)[2])
