"""The forward pass of every Gaussian filter: a loop over sequences and rows around `kalman_step.filter_row`."""

import math

from latentia.backends.cpu.kalman.diffuse import load_coefficients, store_coefficients
from latentia.backends.cpu.kalman.diffuse_collapse import (
    collapse_coefficients,
    has_state_loadings,
    separate_unobserved_loadings,
    update_noise_scales,
)
from latentia.backends.cpu.kalman.diffuse_output import get_record_size
from latentia.backends.cpu.kalman.joint import SystemMatrices, get_stack_index, is_time_varying
from latentia.backends.cpu.kalman.kalman_step import UNLOADED, filter_row
from latentia.backends.cpu.kalman.layout import (
    OVERFLOW,
    RECORDS_FULL,
    STATE_MEAN,
    SUCCESS,
    DiffuseWorkspace,
    GaussianStates,
    Outputs,
    PropagatorHandle,
    Workspace,
)
from latentia.backends.cpu.kalman.output import store_diffuse_row, store_filtered_state, store_smoother_factors
from latentia.backends.cpu.kalman.scalar import filter_scalar_rows
from latentia.backends.cpu.kalman.update import (
    check_steady_state,
    count_observed,
    extract_state_mean,
    load_state,
    store_state,
)
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.row_vectors import get_entry, set_entry

_MIN_SCALAR_NOISE = 1e-150  # The scalar recursion squares the observation's standard deviation and divides by it.


@kernel(refcount=False)
def filter_sequences(
    y: Floats,
    sequence_offsets: Ints,
    is_continuation: bool,
    system: SystemMatrices,
    propagator: PropagatorHandle | None,
    angles: Bools,
    initial: GaussianStates,
    final: GaussianStates,
    out: Outputs,
    record_offset: int,
    workspace: Workspace,
    diffuse: DiffuseWorkspace | None,
) -> tuple[float, int, int, int]:
    """Filter consecutive sequences.

    Parameters
    ----------
    y : ndarray of shape (rows, d)
        Observations, with NaN for missing cells.
    sequence_offsets : ndarray of shape (sequences + 1,)
    is_continuation : bool
        Whether `initial` is the state before each first row, instead of at it.
    system : SystemMatrices
        Flattened. Of a nonlinear model, only the noise roots are used.
    propagator : PropagatorHandle or None
        None for a linear model.
    angles : ndarray of bool, shape (d + n,)
        Which columns and states are angles.
    initial : GaussianStates
        One state for all sequences, or one each.
    final : GaussianStates
        Receives each sequence's last state.
    out : Outputs
    record_offset : int
        First unused index of `out.records`.
    workspace : Workspace
    diffuse : DiffuseWorkspace or None
        None for a model that cannot have a diffuse state.

    Returns
    -------
    log_likelihood : float
    status, row : int
        `SUCCESS`, or a failure and the row where it occurred.
    record_offset : int
    """
    joint, means, root = workspace.joint, workspace.means, workspace.root
    d, n = y.shape[1], len(root)
    is_smoothing = len(out.smoother_factors) > 0
    is_time_invariant = propagator is None and not is_time_varying(system)
    is_scalar = is_time_invariant and d + n == 2 and get_entry((system.observation_root, 0, 0)) > _MIN_SCALAR_NOISE
    zero = n * 0  # A literal 0 would compile each callee twice.
    log_likelihood, layout = 0.0, (zero + UNLOADED, zero)

    for s in range(len(sequence_offsets) - 1):
        start, stop, index = sequence_offsets[s], sequence_offsets[s + 1], get_stack_index(initial.means, s)
        load_state(initial.means, initial.roots, index, joint, means, d)
        coefficient_count, diffuse_term = initial.coefficient_counts[index], 0.0
        if diffuse is not None:
            diffuse_term = load_coefficients(
                initial.coefficients, index, coefficient_count, diffuse.loadings, diffuse.information, d
            )
        deviance, determinant = 0.0, 1.0  # The part of the log-likelihood that is not yet in the sum.
        is_steady_state, complete_run_length, complete_row_count = False, zero, zero

        for t in range(start, stop):
            has_transition, prior_count = is_continuation or t > start, coefficient_count
            if propagator is None and is_scalar and has_transition and not (prior_count or len(out.predicted)):
                value, stopped_at = filter_scalar_rows(y, t, stop, system, joint, means, out)
                if stopped_at < stop:
                    return log_likelihood, OVERFLOW, stopped_at, record_offset
                log_likelihood += value
                break
            is_recording = is_smoothing and prior_count > 0
            if is_recording and record_offset + get_record_size(n, prior_count) + n * (n + 2) > out.records.size:
                return log_likelihood, RECORDS_FULL, t, record_offset
            observed_count = count_observed(y, t)
            is_steady_state &= observed_count == d

            status, used_count, coefficient_count, layout, (deviance, determinant) = filter_row(
                y, t, has_transition, is_steady_state, system, propagator, angles, workspace, diffuse, prior_count,
                layout, (deviance, determinant), out,
            )  # fmt: skip
            if status != SUCCESS:
                return log_likelihood, status, t, record_offset

            if diffuse is not None and prior_count:
                complete_row_count += observed_count == d
                is_repeating = is_time_invariant and complete_row_count > 2 * (n - 1)
                coefficient_count, log_precision = _reduce_coefficients(
                    system, t, t - start, has_transition, observed_count < d, is_repeating, is_smoothing,
                    workspace, diffuse, d, coefficient_count,
                )  # fmt: skip
                if coefficient_count < prior_count:
                    is_steady_state, used_count = False, zero
                is_erased = not (is_smoothing or has_state_loadings(diffuse.loadings, d, coefficient_count))
                deviance += 2 * (log_precision + diffuse_term)
                diffuse_term, record_offset = store_diffuse_row(
                    diffuse, d, prior_count, coefficient_count, is_erased or t == stop - 1, out, t, record_offset
                )
                deviance -= 2 * diffuse_term
                if is_erased:
                    coefficient_count = zero

            extract_state_mean(means, angles, d, n)
            if not _is_finite(deviance, joint, means, d + n):
                return log_likelihood, OVERFLOW, t, record_offset
            if len(out.log_densities):
                log_density = -deviance / 2 - math.log(determinant)
                set_entry((out.log_densities, t, 0), log_density if observed_count else 0.0)
                log_likelihood, deviance, determinant = log_likelihood + log_density, 0.0, 1.0
            if len(out.means):
                store_filtered_state(joint, means, diffuse, coefficient_count, is_steady_state, d, out, t)
            if is_smoothing:
                store_smoother_factors(joint, means, d, n, out.smoother_factors, t)
            if propagator is None and is_time_invariant and not is_steady_state:
                complete_run_length = complete_run_length + 1 if used_count == d and has_transition else zero
                is_steady_state = check_steady_state(joint, root, d, complete_run_length)

        log_likelihood -= deviance / 2 + math.log(determinant)
        store_state(final.means, final.roots, s, joint, means, d)
        final.coefficient_counts[s] = coefficient_count
        if diffuse is not None:
            store_coefficients(
                final.coefficients, s, coefficient_count, diffuse.loadings, diffuse.information, d, diffuse_term
            )
    return log_likelihood, SUCCESS, 0, record_offset


@inline_step
def _reduce_coefficients(
    system: SystemMatrices,
    t: int,
    elapsed_count: int,
    has_transition: bool,
    has_missing_cells: bool,
    is_repeating: bool,
    is_smoothing: bool,
    workspace: Workspace,
    diffuse: DiffuseWorkspace,
    d: int,
    count: int,
) -> tuple[int, float]:
    """Collapse the diffuse coefficients that row t has determined. Return the result of `collapse_coefficients`."""
    loadings, information, magnitudes, _ = diffuse
    dynamics, dynamics_root, n = system.dynamics, system.dynamics_root, len(workspace.root)
    # Under constant dynamics, the noise reaches every state that it ever will within n rows.
    if has_transition if len(dynamics) + len(dynamics_root) > 2 else elapsed_count <= n:
        update_noise_scales(dynamics, dynamics_root, t, information, magnitudes)
    count, log_precision = collapse_coefficients(
        loadings, information, workspace.joint, workspace.means, d, d + n + n * is_smoothing, count, is_repeating
    )
    if has_missing_cells:
        separate_unobserved_loadings(loadings, information, magnitudes, d, count)
    return count, log_precision


@inline_step
def _is_finite(deviance: float, joint: Floats, means: Floats, size: int) -> bool:
    """Test for overflow in the deviance, the first state's mean and the last state's standard deviation."""
    mean, sd = get_entry((means, STATE_MEAN, 0)), get_entry((joint, size - 1, size - 1))
    return abs(deviance) + abs(mean) + abs(sd) < math.inf
