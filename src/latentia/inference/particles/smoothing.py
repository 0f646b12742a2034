"""Backward sampling, in time linear in the number of particles.

Each path steps back to its particle's parent, and then takes a few Metropolis steps, with candidates drawn by weight
and accepted by transition density. The steps leave the path's distribution invariant, and separate the paths that
resampling had merged.
"""

import numpy as np

from latentia.backends.cpu.particles.backward_sampling import draw_candidates, run_metropolis_steps
from latentia.backends.cpu.particles.particle_filter import TRANSITION_LOG_DENSITY
from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Message
from latentia.inference.particles.degeneracy import warn_at_caller
from latentia.inference.particles.filter_pass import (
    ESS,
    LOG_DENSITY,
    MOMENTS,
    FilterStep,
    ParticleFilterPass,
    draw_indices,
)
from latentia.numerics.angles import wrap_angles

_METROPOLIS_STEPS = 4
_MIN_DISTINCT_PARTICLES = 20  # Fewer on a row cannot represent its variance.


def sample_backward(
    filter_pass: ParticleFilterPass, path_count: int, rng: np.random.Generator
) -> tuple[Floats, float, Floats]:
    """Run the filter and draw state paths from the smoothing distribution.

    Parameters
    ----------
    filter_pass : ParticleFilterPass
    path_count : int
    rng : Generator

    Returns
    -------
    paths : ndarray of shape (rows, n, path_count)
    log_likelihood : float
    ess : ndarray of shape (rows,)
    """
    dataset, pipeline = filter_pass.dataset, filter_pass.pipeline
    paths, statistics = np.empty((len(dataset), pipeline.state_count, path_count)), np.empty((len(dataset), MOMENTS))
    bottleneck = filter_pass.particle_count, 0  # The fewest distinct particles on a row, and that row.
    for sequence in range(len(dataset.sequence_offsets) - 1):
        history = [
            (step, step.states.copy(), step.weights, step.particles.ancestors[:-1].copy())
            for step in filter_pass.iterate_sequence_steps(sequence, statistics)
        ]
        step, states, weights, ancestors = history.pop()
        indices = draw_indices(weights, path_count, rng)
        paths[step.dataset_index] = states[:, indices]
        while history:
            next_step, indices = step, ancestors[indices]
            step, states, weights, ancestors = history.pop()
            next_states = paths[next_step.dataset_index]
            indices = _apply_metropolis_steps(filter_pass, next_step, next_states, states, weights, indices, rng)
            paths[step.dataset_index] = states[:, indices]
            bottleneck = min(bottleneck, (int(np.count_nonzero(np.bincount(indices))), step.dataset_index))
    filter_pass.check_run(statistics)
    distinct_count, index = bottleneck
    if distinct_count < min(_MIN_DISTINCT_PARTICLES, path_count / 10, filter_pass.particle_count / 10):
        suggestion = (
            "" if pipeline.stage_mask & TRANSITION_LOG_DENSITY else ", or give the model a dynamics_log_density"
        )
        warn_at_caller(
            Message(
                t"The smoothed paths pass through only {distinct_count} distinct particle(s) at row "
                t"{dataset.get_row_number(index):row}, so their variance there is too small. "
                t"Use more particles{suggestion}."
            )
        )
    return paths, float(statistics[:, LOG_DENSITY].sum()), statistics[:, ESS].copy()


def compute_path_moments(paths: Floats, angles: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Compute each row's mean and covariance over paths. Those of an angle are taken around its mean direction.

    Parameters
    ----------
    paths : ndarray of shape (rows, n, path_count)
    angles : tuple of int
        Indices of the states that are angles.

    Returns
    -------
    means, covariances : ndarray
    """
    indices, means = list(angles), paths.mean(axis=2)
    means[:, indices] = np.angle(np.exp(1j * paths[:, indices]).sum(axis=2))
    deviations = paths - means[..., None]
    deviations[:, indices] = wrap_angles(deviations[:, indices])
    corrections = deviations.mean(axis=2)
    means += corrections
    deviations -= corrections[..., None]
    means[:, indices] = wrap_angles(means[:, indices])
    return means, deviations @ deviations.mT / paths.shape[2]


def _apply_metropolis_steps(
    filter_pass: ParticleFilterPass,
    next_step: FilterStep,
    next_states: Floats,
    states: Floats,
    weights: Floats,
    indices: Ints,
    rng: np.random.Generator,
) -> Ints:
    """Return each path's new particle index on one row. Where the transition has no density, it is unchanged."""
    pipeline, n, path_count = filter_pass.pipeline, len(states), len(indices)
    if not pipeline.stage_mask & TRANSITION_LOG_DENSITY:
        return indices
    candidates = np.empty((1 + _METROPOLIS_STEPS, path_count), np.int64)
    candidates[0], pairs = indices, np.empty((2, n, *candidates.shape))
    draw_candidates(weights, rng.random((_METROPOLIS_STEPS, path_count)), candidates[1:])
    states.take(candidates, axis=1, out=pairs[0], mode="clip")
    pairs[1] = next_states[:, None]
    masks, x = np.array([TRANSITION_LOG_DENSITY]), pairs.reshape(2 * n, -1)
    try:
        out = pipeline.run_stages(next_step.row, masks, 0, x, next_step.window, next_step.window_index)
    except ModelError:
        # A density derived from `dynamics` is undefined where its noise has zero variance.
        if any(function.mode == "density" and function.call.name == "dynamics" for function in pipeline.functions):
            return indices
        raise
    run_metropolis_steps(candidates, out[0, -1].reshape(candidates.shape), rng.standard_exponential(candidates.shape))
    return candidates[0]
