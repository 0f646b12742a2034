"""The forward pass of the IMM and Kim filters.

Each row runs one Kalman step per *branch*. The Kim filter has a branch for each pair of the previous and the current
regime, and collapses them afterwards. The IMM collapses first, and so has one branch per current regime.
"""

import math
from typing import NamedTuple

from latentia.backends.cpu.kalman.joint import SystemMatrices, get_stack_index
from latentia.backends.cpu.kalman.kalman_step import filter_row
from latentia.backends.cpu.kalman.layout import IMPOSSIBLE, OVERFLOW, SUCCESS, Outputs, Workspace
from latentia.backends.cpu.kalman.update import count_observed, extract_state_mean, load_state, store_state
from latentia.backends.cpu.switching.mixtures import (
    Mixtures,
    collapse_mixture,
    normalize_weights,
    select_system,
    store_moments,
)
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.row_vectors import copy_entries, get_entry

_LOG_2PI = math.log(2 * math.pi)


class RowOutputs(NamedTuple):
    """What to store for each row. An array with no rows is not requested."""

    log_densities: Floats  # (rows,), always stored.
    rejected: Bools  # (rows,), always stored.
    probs: Floats  # (rows, K), filtered.
    means: Floats  # (rows, n)
    covariances: Floats  # (rows, n, n)
    branch_weights: Floats  # (branches, rows), given the rows before. Branches of one current regime are adjacent.
    branch_means: Floats  # (branches, rows, d + n), as `Outputs.predicted`.
    branch_observation_covariances: Floats  # (branches, rows, d²)
    branch_state_covariances: Floats  # (branches, rows, n²)


class Scratch(NamedTuple):
    """Memory of the forward pass."""

    workspaces: Workspace  # With a leading axis of regimes, so that each keeps its matrices loaded.
    layouts: Ints  # (K, 2): the `layout` argument of `filter_row` for each workspace.
    branches: Mixtures  # (K, ...): by current regime, and then by previous regime.
    mixed: Mixtures  # (1, ...): the IMM's starting states.
    weights: Floats  # (K,)
    factor: Floats  # For `collapse_mixture`.
    tolerances: Floats
    angles: Bools  # All false.
    no_outputs: Outputs


@kernel(refcount=False)
def filter_regimes(
    y: Floats,
    sequence_offsets: Ints,
    is_continuation: bool,
    is_imm: bool,
    systems: SystemMatrices,
    log_matrices: Floats,
    thresholds: Floats,
    states: Mixtures,
    history: Mixtures,
    out: RowOutputs,
    scratch: Scratch,
) -> tuple[int, int]:
    """Filter consecutive sequences.

    Parameters
    ----------
    y : ndarray of shape (rows, d)
        Observations, with NaN for missing cells. Rejected rows are overwritten with NaN.
    sequence_offsets : ndarray of shape (sequences + 1,)
    is_continuation : bool
        Whether `states` precede each first row, instead of being at it.
    is_imm : bool
        Whether to run the IMM instead of the Kim filter.
    systems : SystemMatrices
        Flattened, with a leading axis of regimes.
    log_matrices : ndarray of shape (1 or rows, K, K)
        Log probabilities of the transitions into each row.
    thresholds : ndarray of shape (d + 1,) or (0,)
        For each number of observed cells, the NIS that every branch must exceed for a row to be rejected.
    states : Mixtures
        Each sequence's first state on entry, and its last on exit.
    history : Mixtures
        Receives each row's filtered mixture, if it has rows.
    out : RowOutputs
    scratch : Scratch

    Returns
    -------
    status, row : int
        `SUCCESS`, or a failure and the row where it occurred.
    """
    branches, weights, factor, tolerances = scratch.branches, scratch.weights, scratch.factor, scratch.tolerances
    regime_count, n = states.means.shape[1:]
    for s in range(len(sequence_offsets) - 1):
        log_probs, means, roots = states.log_probs[s], states.means[s], states.roots[s]
        for t in range(sequence_offsets[s], sequence_offsets[s + 1]):
            has_transition = is_continuation or t > sequence_offsets[s]
            log_matrix, out.rejected[t] = log_matrices[get_stack_index(log_matrices, t)], False
            while True:
                status = _run_branches(
                    y, t, has_transition, is_imm, systems, log_matrix, thresholds, log_probs, means, roots, out, scratch
                )
                if status == OVERFLOW:
                    return status, t
                if status == SUCCESS or not count_observed(y, t):
                    break
                out.rejected[t] = True
                for j in range(y.shape[1]):
                    y[t, j] = math.nan
            for j in range(regime_count):
                if is_imm or not has_transition:
                    log_probs[j] = branches.log_probs[j, 0]
                    copy_entries((means, j, 0), (branches.means, j, 0, 0), n)
                    copy_entries((roots, j, 0, 0), (branches.roots, j, 0, 0, 0), n * n)
                else:
                    log_probs[j] = normalize_weights(branches.log_probs[j])
                    collapse_mixture(
                        branches.log_probs[j], branches.means[j], branches.roots[j], means[j], roots[j], factor,
                        tolerances,
                    )  # fmt: skip
                weights[j] = log_probs[j]
            log_density, maximum = normalize_weights(weights), -math.inf
            if log_density == -math.inf:
                return IMPOSSIBLE, t
            out.log_densities[t] = log_density if count_observed(y, t) else 0.0
            for j in range(regime_count):
                maximum = max(maximum, log_probs[j])
            for j in range(regime_count):
                # After an outlier, `log_density` is too large to subtract without losing the normalization.
                log_probs[j] = math.log(weights[j]) if weights[j] > 1e-300 else log_probs[j] - maximum
            if len(out.means):
                copy_entries((out.probs, t, 0), weights, regime_count)
                store_moments(weights, means, roots, out.means[t], out.covariances[t])
            if len(history.means):
                copy_entries((history.log_probs, t, 0), log_probs, regime_count)
                copy_entries((history.means, t, 0, 0), means, means.size)
                copy_entries((history.roots, t, 0, 0, 0), roots, roots.size)
    return SUCCESS, 0


@inline_step
def _run_branches(
    y: Floats,
    t: int,
    has_transition: bool,
    is_imm: bool,
    systems: SystemMatrices,
    log_matrix: Floats,
    thresholds: Floats,
    log_probs: Floats,
    means: Floats,
    roots: Floats,
    out: RowOutputs,
    scratch: Scratch,
) -> int:
    """Fill `scratch.branches` for row t. Return `IMPOSSIBLE` if the row fails a gate in every branch."""
    parts, layouts, branches, mixed, weights, factor, tolerances, angles, empty = scratch
    (regime_count, n), d = means.shape, y.shape[1]
    zero, status = n * 0, IMPOSSIBLE if len(thresholds) else SUCCESS  # A literal 0 would compile each callee twice.
    for j in range(regime_count):
        system, source_means, source_roots, log_prior = select_system(systems, j), means, roots, log_probs[j]
        workspace = Workspace(parts[0][j], parts[1][j], parts[2][j], parts[3][j], parts[4][j], parts[5][j], parts[6][j])
        if has_transition and is_imm:
            for i in range(regime_count):
                weights[i] = log_probs[i] + log_matrix[i, j]
            log_prior, source_means, source_roots = normalize_weights(weights), mixed.means[0], mixed.roots[0]
            collapse_mixture(weights, means, roots, source_means[j], source_roots[j], factor, tolerances)
        is_paired = has_transition and not is_imm
        for i in range(regime_count if is_paired else 1):
            branch, source = j if is_imm else j * regime_count + i, i if is_paired else j
            log_weight = log_probs[i] + log_matrix[i, j] if is_paired else log_prior
            branches.log_probs[j, i] = -math.inf
            if log_weight == -math.inf:
                continue
            if out.branch_weights.shape[1]:
                out.branch_weights[branch, t] = math.exp(log_weight)
            predictions = Outputs(
                empty[0], empty[1], empty[2], out.branch_means[branch], out.branch_observation_covariances[branch],
                out.branch_state_covariances[branch], empty[6], empty[7], empty[8],
            )  # fmt: skip
            load_state(source_means, source_roots, source, workspace.joint, workspace.means, d)
            branch_status, used_count, _, layout, (deviance, determinant) = filter_row(
                y, t, has_transition, n < 0, system, None, angles, workspace, None, zero,
                (layouts[j, 0], layouts[j, 1]), (0.0, 1.0), predictions,
            )  # fmt: skip
            layouts[j, 0], layouts[j, 1] = layout
            if branch_status != SUCCESS:
                continue
            extract_state_mean(workspace.means, angles, d, n)
            store_state(branches.means[j], branches.roots[j], i, workspace.joint, workspace.means, d)
            if not abs(branches.means[j, i, 0]) + branches.roots[j, i, n - 1, n - 1] < math.inf or math.isnan(deviance):
                return OVERFLOW
            log_likelihood = -deviance / 2 - math.log(determinant)
            branches.log_probs[j, i] = log_weight + log_likelihood
            if status != SUCCESS and _compute_nis(log_likelihood, workspace.joint, d) <= thresholds[used_count]:
                status = SUCCESS
    return status


@inline_step
def _compute_nis(log_likelihood: float, joint: Floats, d: int) -> float:
    """Remove the normalizing constant, which the innovations' standard deviations determine, from a log density."""
    for j in range(d):
        pivot = get_entry((joint, j, j))
        if pivot != 0:
            log_likelihood += _LOG_2PI / 2 + math.log(pivot)
    return -2 * log_likelihood
