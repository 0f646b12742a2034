"""Kim's smoother, the sampler of the same approximate posterior, and simulation.

Kim (1994) assumes that, given the next regime, later rows say nothing more about the current regime, and the next
state does not depend on it. Each pair of regimes then takes one Rauch-Tung-Striebel step, here in square-root form.
"""

import math

from latentia.backends.cpu.kalman.joint import SystemMatrices, get_stack_index, insert_noise_root
from latentia.backends.cpu.kalman.square_root import triangularize
from latentia.backends.cpu.switching.mixtures import (
    Mixtures,
    collapse_mixture,
    normalize_weights,
    select_system,
    store_moments,
)
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import inline_step, kernel, subroutine
from latentia.jit.row_vectors import add_scaled, clear_vectors, copy_entries, get_entry, set_entry

# A predicted state is determined by those before it if this fraction of its standard deviation remains.
_RANK_TOLERANCE = 1e-10


@kernel(refcount=False)
def smooth_regimes(
    sequence_offsets: Ints,
    systems: SystemMatrices,
    log_matrices: Floats,
    history: Mixtures,
    probs: Floats,
    means: Floats,
    covariances: Floats,
    paths: Floats,
    uniforms: Floats,
    regimes: Ints,
    branches: Mixtures,
    joint: Floats,
    factor: Floats,
    tolerances: Floats,
) -> None:
    """Smooth consecutive sequences, and draw paths of the state.

    Parameters
    ----------
    sequence_offsets, systems, log_matrices
        See `filter_regimes`.
    history : Mixtures
        The filtered mixtures. Their means and roots are replaced by the smoothed ones.
    probs, means, covariances : ndarray of shape (rows, K), (rows, n) and (rows, n, n)
        Outputs.
    paths : ndarray of shape (paths, rows, n)
        Standard normal draws, which are replaced by states. There may be no paths.
    uniforms : ndarray of shape (paths, rows)
    regimes : ndarray of shape (2, paths)
        Scratch.
    branches : Mixtures
        Scratch, by current regime and then by next regime.
    joint : ndarray
        Padded scratch of 4n + 2 rows and 2n columns.
    factor : ndarray
        See `collapse_mixture`.
    tolerances : ndarray of shape (2, 2n)
        Negative on entry.
    """
    (regime_count, n), pair_probs, no_tolerances = history.means.shape[1:], branches.log_probs, tolerances[1:]
    vector = len(joint) - 2  # The row of `joint` that `_condition_on_next` transforms.
    for s in range(len(sequence_offsets) - 1):
        last = sequence_offsets[s + 1] - 1
        for i in range(regime_count):
            probs[last, i] = math.exp(history.log_probs[last, i])
        for p in range(len(paths)):
            i = regimes[last & 1, p] = _draw_index(probs[last], uniforms[p, last])
            _transform_normals(history.means[last, i], history.roots[last, i], n * 0, paths[p, last])
        store_moments(probs[last], history.means[last], history.roots[last], means[last], covariances[last])
        for t in range(last - 1, sequence_offsets[s] - 1, -1):
            log_matrix, weights = log_matrices[get_stack_index(log_matrices, t + 1)], probs[t]
            for j in range(regime_count):
                system = select_system(systems, j)
                for i in range(regime_count):
                    weights[i] = history.log_probs[t, i] + log_matrix[i, j]
                normalize_weights(weights)
                for p in range(len(paths)):
                    if regimes[(t + 1) & 1, p] == j:
                        regimes[t & 1, p] = _draw_index(weights, uniforms[p, t])
                for i in range(regime_count):
                    pair_probs[i, j] = weights[i] * probs[t + 1, j]
                    if not pair_probs[i, j]:
                        continue
                    mean, root = branches.means[i, j], branches.roots[i, j]
                    _factorize_transition(system, t + 1, history.roots[t, i], joint, tolerances)
                    for p in range(len(paths)):
                        if regimes[(t + 1) & 1, p] == j and regimes[t & 1, p] == i:
                            _compute_mean(system, t + 1, history.means[t, i], paths[p, t + 1], joint, mean)
                            _transform_normals(mean, joint, n, paths[p, t])
                    _compute_mean(system, t + 1, history.means[t, i], history.means[t + 1, j], joint, mean)
                    clear_vectors((factor, 0, 0), len(factor) * factor.shape[1])
                    for k in range(n):
                        clear_vectors((joint, vector, 0), joint.shape[1])
                        copy_entries((joint, vector, 0), (history.roots, t + 1, j, k, 0), n)
                        _condition_on_next(joint, n)
                        copy_entries((factor, n + k, 0), (joint, vector, n), n)
                        copy_entries((factor, k, 0), (joint, n + k, n), n)
                    triangularize(factor, n, n, no_tolerances)
                    for k in range(n):
                        copy_entries((root, k, 0), (factor, k, 0), n)
            for i in range(regime_count):
                weights[i] = 0.0
                for j in range(regime_count):
                    weights[i] += pair_probs[i, j]
                for j in range(regime_count if weights[i] else 0):
                    pair_probs[i, j] /= weights[i]
                collapse_mixture(
                    pair_probs[i], branches.means[i], branches.roots[i], history.means[t, i], history.roots[t, i],
                    factor, no_tolerances,
                )  # fmt: skip
            store_moments(weights, history.means[t], history.roots[t], means[t], covariances[t])


@inline_step
def _factorize_transition(system: SystemMatrices, t: int, root: Floats, joint: Floats, tolerances: Floats) -> None:
    """Set `joint` to the triangular root of the covariance of the states at row t and at the row before it."""
    n, dynamics = len(root), system.dynamics[get_stack_index(system.dynamics, t)]
    clear_vectors((joint, 0, 0), len(joint) * joint.shape[1])
    insert_noise_root(system.dynamics_root, t, joint, n * 0, n)
    for k in range(n):
        scale = 0.0
        for i in range(n):
            entry = 0.0
            for m in range(i, n):
                entry += root[i, m] * dynamics[k * n + m]
                scale += abs(root[i, m] * dynamics[k * n + m])
            joint[2 * n + i, k], joint[2 * n + i, n + k] = entry, root[i, k]
            scale += abs(joint[i, k])
        tolerances[0, k] = _RANK_TOLERANCE * scale
    triangularize(joint, 2 * n, n, tolerances)


@inline_step
def _condition_on_next(joint: Floats, n: int) -> None:
    """Add the regression on a deviation of the next state, in the first n entries of a scratch row, to the other n."""
    vector = len(joint) - 2
    for k in range(n):
        pivot = get_entry((joint, k, k))
        if pivot != 0:
            add_scaled((joint, vector, 0), -get_entry((joint, vector, k)) / pivot, (joint, k, 0), joint.shape[1])
    for k in range(n, 2 * n):
        set_entry((joint, vector, k), -get_entry((joint, vector, k)))


@subroutine
def _compute_mean(system: SystemMatrices, t: int, mean: Floats, target: Floats, joint: Floats, out: Floats) -> None:
    """Compute the mean of the state before row t, from its filtered `mean`, given that the next state is `target`."""
    n, vector = len(mean), len(joint) - 2
    dynamics = system.dynamics[get_stack_index(system.dynamics, t)]
    offsets = system.dynamics_offsets[get_stack_index(system.dynamics_offsets, t)]
    clear_vectors((joint, vector, 0), joint.shape[1])
    for k in range(n):
        prediction = offsets[k]
        for m in range(n):
            prediction += dynamics[k * n + m] * mean[m]
        joint[vector, k] = target[k] - prediction
    _condition_on_next(joint, n)
    for k in range(n):
        out[k] = mean[k] + joint[vector, n + k]


@subroutine
def _transform_normals(mean: Floats, factor: Floats, corner: int, draws: Floats) -> None:
    """Replace `draws` by `mean + draws @ root`, for the upper triangular root that starts at factor[corner, corner]."""
    for k in range(len(mean) - 1, -1, -1):
        total = mean[k]
        for i in range(k + 1):
            total += draws[i] * factor[corner + i, corner + k]
        draws[k] = total


@subroutine
def _draw_index(probs: Floats, uniform: float) -> int:
    index = 0
    for i in range(len(probs)):
        if probs[i] > 0 and uniform >= 0:
            index, uniform = i, uniform - probs[i]
    return index


@kernel(refcount=False)
def simulate_regimes(
    sequence_offsets: Ints,
    is_continuation: bool,
    systems: SystemMatrices,
    matrices: Floats,
    start_regimes: Ints,
    starts: Floats,
    uniforms: Floats,
    regimes: Ints,
    states: Floats,
    observations: Floats,
) -> None:
    """Simulate regimes, states and observations.

    Parameters
    ----------
    sequence_offsets, is_continuation, systems
        See `filter_regimes`.
    matrices : ndarray of shape (1 or rows, K, K)
        Transition probabilities.
    start_regimes, starts : ndarray of shape (paths, sequences) and (paths, sequences, n)
        The regime and state at each sequence's first row, or before it if `is_continuation`.
    uniforms : ndarray of shape (paths, rows)
    regimes : ndarray of shape (paths, rows)
        Output.
    states, observations : ndarray of shape (paths, rows, n) and (paths, rows, d)
        Standard normal draws, which are replaced by the results.
    """
    for p in range(len(states)):
        for s in range(len(sequence_offsets) - 1):
            regime, state = start_regimes[p, s], starts[p, s]
            for t in range(sequence_offsets[s], sequence_offsets[s + 1]):
                if is_continuation or t > sequence_offsets[s]:
                    regime = _draw_index(matrices[get_stack_index(matrices, t), regime], uniforms[p, t])
                    system = select_system(systems, regime)
                    _apply_affine(
                        system.dynamics, system.dynamics_offsets, system.dynamics_root, t, state, states[p, t]
                    )
                else:
                    copy_entries((states, p, t, 0), state, len(state))
                regimes[p, t], state, system = regime, states[p, t], select_system(systems, regime)
                _apply_affine(
                    system.observation,
                    system.observation_offsets,
                    system.observation_root,
                    t,
                    state,
                    observations[p, t],
                )


@subroutine
def _apply_affine(matrices: Floats, offsets: Floats, roots: Floats, t: int, state: Floats, draws: Floats) -> None:
    """Replace `draws` by `matrix @ state + offset + draws @ root`, with row t's entries of three flattened stacks."""
    matrix, root = matrices[get_stack_index(matrices, t)], roots[get_stack_index(roots, t)]
    for k in range(len(draws) - 1, -1, -1):
        total = offsets[get_stack_index(offsets, t), k]
        for i in range(len(state)):
            total += matrix[k * len(state) + i] * state[i]
        for i in range(k + 1):
            total += draws[i] * root[i * len(draws) + k]
        draws[k] = total
