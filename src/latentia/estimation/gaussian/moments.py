"""The E-step of a linear model: smoothed moments for the regressions of the transitions, observations and start.

Each regression's response is the current model's residual, so large means cause no cancellation.
"""

from collections.abc import Collection, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints, add_statistics
from latentia.data.dataset import SequenceDataset
from latentia.inference.kalman.method import GaussianMethod
from latentia.inference.kalman.smoother import Records, run_smoother
from latentia.inference.row_window import RowWindow
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.matrices import multiply_rows
from latentia.numerics.regression import Moments, invert_semidefinite

type RegressionMoments = tuple[Moments, Moments, Moments]  # Of the transitions, the observations and the start.


class _SmoothedStates(NamedTuple):
    means: Floats
    covariances: Floats
    lagged_covariances: Floats  # Cov(x_t, x_t-1)


class _StateRegressor(NamedTuple):
    means: Floats
    covariance_sum: Floats
    residual_covariance_sum: Floats  # Of the residuals with the state.


def compute_moments(
    method: GaussianMethod, model: LinearGaussian, keys: Collection[str], dataset: SequenceDataset
) -> tuple[float, RegressionMoments | None]:
    """Run the smoother and accumulate the regression moments.

    Parameters
    ----------
    method : GaussianMethod
        The Kalman filter.
    model : LinearGaussian
        Current model.
    keys : collection of str
        Matrices to estimate. Regressors of the other matrices are omitted.
    dataset : SequenceDataset
        Observed rows.

    Returns
    -------
    log_likelihood : float
    moments : tuple of Moments, or None
        None if the data leaves a diffuse state unidentified.
    """
    if groups := method.create_groups(model, dataset):
        log_likelihoods, group_moments = zip(
            *groups.map_groups(partial(compute_moments, method, model, keys)), strict=True
        )
        return sum(log_likelihoods), _sum_moments(group_moments)
    filter_pass, n = method.create_pass(model, dataset), model.n_states

    def smooth_group(group: RowWindow, factors: Floats, records: Records) -> RegressionMoments | None:
        means, (covariances, lagged) = np.empty((len(group), n)), np.zeros((2, len(group), n * n))
        run_smoother(group, factors, records, means, covariances, lagged)
        if not np.isfinite(covariances).all():
            return None
        states = _SmoothedStates(means, covariances.reshape(-1, n, n), lagged.reshape(-1, n, n))
        window_moments = []
        for offset in range(0, len(group), filter_pass.max_window_rows):
            start = group.start + offset
            window = RowWindow(group.dataset, start, min(start + filter_pass.max_window_rows, group.stop))
            window_moments.append(_compute_window_moments(model, window, np.arange(len(window)) + offset, states, keys))
        return _sum_moments(window_moments)

    log_likelihood, _, results = filter_pass.run_filter(backward_pass=smooth_group)
    return log_likelihood, _sum_moments(results)


def _sum_moments(parts: Sequence[RegressionMoments | None]) -> RegressionMoments | None:
    return None if any(part is None for part in parts) else reduce(add_statistics, parts)


def _compute_window_moments(
    model: LinearGaussian, window: RowWindow, rows: Ints, states: _SmoothedStates, keys: Collection[str]
) -> RegressionMoments:
    """Return the moments of a window whose smoothed states are at `rows` of `states`."""
    dynamics, observation, _, _, dynamics_offsets, observation_offsets = model.evaluate_matrices(window)
    means, covariances, lagged_covariances = states
    has_transition = window.transition_mask

    current_rows, dynamics = rows[has_transition], _select_rows(dynamics, has_transition)
    previous_means = means[current_rows - 1]
    residuals = means[current_rows] - multiply_rows(dynamics, previous_means)
    residuals -= _select_rows(dynamics_offsets, has_transition)
    previous = _sum_if_shared(covariances[current_rows - 1], dynamics)
    lagged = _sum_if_shared(lagged_covariances[current_rows], dynamics)
    cross = lagged - dynamics @ previous
    residual_scatter = covariances[current_rows].sum(axis=0) - (cross @ dynamics.mT + dynamics @ lagged.mT).sum(axis=0)
    inputs = window.rows.inputs[has_transition] if "control" in keys and window.rows.inputs is not None else None
    regressor = _StateRegressor(previous_means, previous.sum(axis=0), cross.sum(axis=0)) if "dynamics" in keys else None
    transition_moments = _assemble_moments(residuals, residual_scatter, regressor, inputs)

    values = window.rows.to_floats()
    is_observed, residuals = ~np.isnan(values), values - multiply_rows(observation, means[rows]) - observation_offsets
    column_count, is_scored = values.shape[1], is_observed.any(axis=1)
    residual_scatter, cross = np.zeros((column_count, column_count)), np.zeros((column_count, model.n_states))
    if any(key.startswith("observation") for key in keys):
        residuals, residual_scatter, cross = _impute_residuals(
            residuals, is_observed, np.asarray(model.observation_cov), observation, covariances[rows]
        )
    regressor = None
    if "observation" in keys:
        regressor = _StateRegressor(means[rows[is_scored]], covariances[rows[is_scored]].sum(axis=0), cross)
    observation_moments = _assemble_moments(np.nan_to_num(residuals)[is_scored], residual_scatter, regressor)

    first_rows = rows[~has_transition]
    residuals = means[first_rows] - model.get_initial_state().mean
    return transition_moments, observation_moments, _assemble_moments(residuals, covariances[first_rows].sum(axis=0))


def _impute_residuals(
    residuals: Floats, is_observed: Bools, noise_covariance: Floats, observation: Floats, covariances: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the observation noise's means, and its summed covariances with itself and with the state.

    The noise of a missing cell is its regression on the noise of the observed cells, plus an independent remainder.
    """
    if is_observed.all():
        cross = observation @ _sum_if_shared(covariances, observation)
        return residuals, (cross @ observation.mT).sum(axis=0), -cross.sum(axis=0)
    packed = np.ascontiguousarray(np.packbits(is_observed, axis=1))
    patterns = packed.view(f"V{packed.shape[1]}")[:, 0] if packed.shape[1] > 1 else packed[:, 0]
    _, first_rows, pattern_indices, counts = np.unique(
        patterns, return_index=True, return_inverse=True, return_counts=True
    )
    masks = is_observed[first_rows][:, :, None]
    regressions = noise_covariance @ invert_semidefinite(noise_covariance * masks * masks.mT)
    regressions = np.where(masks, np.eye(len(noise_covariance)), regressions)
    remainder = np.tensordot(counts * masks.any(axis=(1, 2)), noise_covariance - regressions @ noise_covariance, 1)
    if len(observation) == 1:
        loadings = regressions @ observation
        covariances = np.add.reduceat(covariances[pattern_indices.argsort()], counts.cumsum() - counts)
    else:
        loadings = regressions[pattern_indices] @ observation
    cross = loadings @ covariances
    means = multiply_rows(regressions[pattern_indices], np.where(is_observed, residuals, 0))
    return means, remainder + (cross @ loadings.mT).sum(axis=0), -cross.sum(axis=0)


def _select_rows(stack: Floats, mask: Bools) -> Floats:
    return stack if len(stack) == 1 else stack[mask]


def _sum_if_shared(covariances: Floats, matrices: Floats) -> Floats:
    """Sum the rows' covariances in advance if one matrix will multiply them all."""
    return covariances.sum(axis=0, keepdims=True) if len(matrices) == 1 else covariances


def _assemble_moments(
    residuals: Floats, residual_scatter: Floats, state: _StateRegressor | None = None, inputs: Floats | None = None
) -> Moments:
    """Return the joint moments of (state, inputs, residuals), given their means per row and summed covariances."""
    columns = (state.means if state else None, inputs, residuals)
    values = np.hstack([block for block in columns if block is not None])
    mean, size = values.sum(axis=0) / max(len(values), 1), residuals.shape[1]
    values -= mean
    scatter = values.T @ values
    scatter[-size:, -size:] += (residual_scatter + residual_scatter.T) / 2
    if state:
        n = len(state.covariance_sum)
        scatter[:n, :n] += state.covariance_sum
        scatter[-size:, :n] += state.residual_covariance_sum
        scatter[:n, -size:] += state.residual_covariance_sum.T
    return Moments(np.array([float(len(values))]), mean[None], scatter[None])
