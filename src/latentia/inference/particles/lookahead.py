"""A filter whose weights anticipate later observations, for precise estimates of a likelihood.

Each row has a function ψ(x) that approximates the likelihood of the later rows. The weights are multiplied by
ψ(new state) / ψ(previous state), as in an auxiliary particle filter, so that resampling keeps the particles that those
rows will need. ψ is 1 on a sequence's last row, so the factors cancel, and any ψ leaves the likelihood unbiased. The
particles do not represent the filtering distribution.

log ψ is a concave quadratic in standardized coordinates that are clipped. It is therefore bounded, and constant far
from the states on which it was learned. A row of a table holds the coordinates' matrix (n, n), then their offsets,
slopes and curvatures (n each), and last a constant.
"""

import math
from dataclasses import replace
from typing import override

import numpy as np

from latentia.backends.cpu.particles.particle_filter import LOOKAHEAD, OBSERVATION_LOG_DENSITY
from latentia.core.arrays import Bools, Floats
from latentia.data.dataset import SequenceDataset
from latentia.inference.particles.filter_pass import MOMENTS, ParticleFilterPass
from latentia.inference.particles.pipeline import GeneralPipeline, Proposal
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import GeneralSystem

MAX_LOOKAHEAD_STATES = 12
_MAX_COORDINATE = 5.0  # In standard deviations of the particles.
_MIN_ESS_PER_STATE = 15  # Weights are tempered until their moments rest on this many particles per state dimension.
_MAX_CURVATURE = 20.0
_MIN_LOG_FACTOR = -3.0  # ψ has a mean of about 1. The floor limits the harm where it is wrong.


class LookaheadPipeline(GeneralPipeline):
    """The stages of a filter, followed by one that applies the ratio of ψ.

    Parameters
    ----------
    model, dataset, proposal
        As in `GeneralPipeline`.

    Attributes
    ----------
    table : ndarray of shape (rows, n (n + 3) + 1)
        The coefficients of each row's ψ.
    """

    def __init__(self, model: GeneralSystem, dataset: SequenceDataset, proposal: Proposal | None) -> None:
        super().__init__(model, dataset, OBSERVATION_LOG_DENSITY, proposal)
        self.table = create_lookahead(len(dataset), self.state_count)
        size = self.table.shape[1]
        start, self._row_size = self._row_size, self._row_size + 2 * size
        spans = self._x_span, self._new_span, ("previous", "row", start, size), ("current", "row", start + size, size)
        stage = self._compile_log_density("lookahead", _compute_log_ratio, *spans)
        self._add_stage(stage, LOOKAHEAD, self.previous_row, self.density_row, 1)

    @override
    def build_rows(self, window: RowWindow) -> tuple[Floats, Bools]:
        rows, proposal_mask = super().build_rows(window)
        # Before a sequence's first row comes another's last row, which is zero. Index -1 is such a row too.
        indices = np.arange(window.start, window.stop)
        rows[:, -2 * self.table.shape[1] :] = np.hstack([self.table[indices - 1], self.table[indices]])
        return rows, proposal_mask


def create_lookahead(row_count: int, state_count: int) -> Floats:
    """Create the table in which ψ is 1, which gives an ordinary filter.

    Parameters
    ----------
    row_count, state_count : int

    Returns
    -------
    ndarray
    """
    return np.zeros((row_count, state_count * (state_count + 3) + 1))


def learn_lookahead(filter_pass: ParticleFilterPass) -> Floats:
    """Run a filter, and fit each row's ψ to the weights that its particles' offspring received.

    Parameters
    ----------
    filter_pass : ParticleFilterPass
        Its pipeline is a `LookaheadPipeline`, whose own ψ only moves the particles to where the fit matters.

    Returns
    -------
    ndarray
        The `table` of a `LookaheadPipeline`.
    """
    pipeline, row_count, n = filter_pass.pipeline, len(filter_pass.dataset), filter_pass.pipeline.state_count
    assert isinstance(pipeline, LookaheadPipeline)
    filter_pass = replace(filter_pass, threshold=math.inf)  # The parents of each row then have equal weights.
    table, statistics = np.zeros_like(pipeline.table), np.empty((row_count, MOMENTS))
    for sequence in range(len(filter_pass.keys)):
        steps, previous = [], np.empty((n, 0))
        for step in filter_pass.iterate_sequence_steps(sequence, statistics):
            index, states = step.dataset_index, step.states.copy()
            if previous.size:
                parents = previous[:, step.particles.ancestors[:-1]]
                log_ratios = _compute_log_ratio(parents, states, pipeline.table[index - 1], pipeline.table[index])
                steps.append((index, parents, states, step.particles.log_weights[: states.shape[1]] - log_ratios))
            previous = states
        for index, parents, states, log_densities in reversed(steps):
            table[index - 1] = _fit_density_ratio(parents, log_densities + _compute_log_factor(states, table[index]))
    return table


def _compute_log_ratio(x: Floats, new: Floats, previous: Floats, current: Floats) -> Floats:
    return _compute_log_factor(new, current) - _compute_log_factor(x, previous)


def _compute_log_factor(x: Floats, coefficients: Floats) -> Floats:
    """Return log ψ of one symbolic state (n,), or of an array of states (n, particles)."""
    n = len(x)
    coordinates = coefficients[: n * n].reshape(n, n) @ x
    offsets, slopes, curvatures = coefficients[n * n : -1].reshape(3, n)
    total = coefficients[-1]
    for i in range(n):
        z = np.clip(coordinates[i] - offsets[i], -_MAX_COORDINATE, _MAX_COORDINATE)
        total = total + z * (slopes[i] - curvatures[i] / 2 * z)
    return np.maximum(total, _MIN_LOG_FACTOR)


def _fit_density_ratio(states: Floats, log_weights: Floats) -> Floats:
    """Return the coefficients of the ratio of two normal densities: that of weighted states, and of unweighted ones."""
    n, mean = len(states), states.mean(axis=1)
    deviations = states - mean[:, None]
    scales = deviations.std(axis=1)
    scales[scales <= 1e-12 * abs(mean)] = np.inf  # A constant component.
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(deviations / scales[:, None], ddof=0)))
    whitening = axes.T / scales / np.sqrt(np.where(variances > 1e-10, variances, np.inf))[:, None]

    weights = np.exp(log_weights - log_weights.max())
    for _ in range(8):
        if weights.sum() ** 2 >= _MIN_ESS_PER_STATE * (n + 1) * (weights @ weights):
            break
        weights **= 0.7
    points = whitening @ deviations
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(points, aweights=weights, ddof=0)))
    precisions = 1 / variances.clip(1 / (1 + _MAX_CURVATURE), 1)
    matrix, shifts = axes.T @ whitening, axes.T @ points @ weights / weights.sum()
    coefficients = np.concatenate([matrix.ravel(), matrix @ mean, precisions * shifts, precisions - 1, [0]])
    log_factors = _compute_log_factor(states, coefficients)
    coefficients[-1] = -np.log(np.exp(log_factors - log_factors.max()).mean()) - log_factors.max()
    return coefficients
