"""The steps of a filter's row that write `Outputs`."""

from latentia.backends.cpu.kalman.diffuse_output import (
    add_coefficient_moments,
    record_posterior,
    record_row,
    solve_coefficients,
)
from latentia.backends.cpu.kalman.layout import JOINT_MEAN, STATE_MEAN, DiffuseWorkspace, Outputs
from latentia.backends.cpu.kalman.square_root import write_covariance
from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step
from latentia.jit.row_builder import VECTOR_LENGTH
from latentia.jit.row_vectors import copy_entries


@inline_step
def store_prediction(
    joint: Floats,
    row_count: int,
    means: Floats,
    diffuse: DiffuseWorkspace | None,
    coefficient_count: int,
    is_steady_state: bool,
    d: int,
    out: Outputs,
    t: int,
) -> None:
    """Write row t's predicted moments, from the first `row_count` rows of the joint factor.

    Parameters
    ----------
    joint, means : ndarray
        Fields of `Workspace`.
    row_count : int
    diffuse : DiffuseWorkspace or None
    coefficient_count : int
        Number of diffuse coefficients.
    is_steady_state : bool
        Whether the covariance equals the previous row's.
    d : int
        Dimension of the observation (d) or the state (n).
    out : Outputs
    t : int
        Row index.
    """
    n, zero = out.predicted.shape[1] - d, t * 0
    copy_entries((out.predicted, t, 0), (means, JOINT_MEAN, 0), d + n)
    if diffuse is not None and coefficient_count:
        solve_coefficients(diffuse.loadings, diffuse.information, diffuse.solution, coefficient_count)
    for part in range(2):
        column, size, target = (d, n, out.predicted_states) if part else (zero, d, out.predicted_observations)
        if is_steady_state and not coefficient_count:
            copy_entries((target, t, 0), (target, t - 1, 0), size * size)
        else:
            write_covariance(joint, zero, row_count, column, size, target, t, n < 0)
        if diffuse is not None and coefficient_count:
            add_coefficient_moments(diffuse.solution, coefficient_count, column, size, out.predicted, column, target, t)


@inline_step
def store_filtered_state(
    joint: Floats,
    means: Floats,
    diffuse: DiffuseWorkspace | None,
    coefficient_count: int,
    is_steady_state: bool,
    d: int,
    out: Outputs,
    t: int,
) -> None:
    """Write row t's filtered moments. With diffuse coefficients, `store_diffuse_row` must run first.

    Parameters
    ----------
    joint, means : ndarray
        Fields of `Workspace`.
    diffuse : DiffuseWorkspace or None
    coefficient_count : int
        Number of diffuse coefficients.
    is_steady_state : bool
        Whether the covariance equals the previous row's.
    d : int
        Dimension of the observation (d) or the state (n).
    out : Outputs
    t : int
        Row index.
    """
    n = out.means.shape[1]
    copy_entries((out.means, t, 0), (means, STATE_MEAN, 0), n)
    if is_steady_state and not coefficient_count:
        copy_entries((out.covariances, t, 0), (out.covariances, t - 1, 0), n * n)
    else:
        write_covariance(joint, d, n, d, n, out.covariances, t, n >= VECTOR_LENGTH)
    if diffuse is not None and coefficient_count:
        add_coefficient_moments(diffuse.solution, coefficient_count, d, n, out.means, t * 0, out.covariances, t)


@inline_step
def store_diffuse_row(
    diffuse: DiffuseWorkspace,
    d: int,
    prior_count: int,
    count: int,
    is_last_row: bool,
    out: Outputs,
    t: int,
    offset: int,
) -> tuple[float, int]:
    """Record row t for the smoother, and solve for the `count` remaining coefficients if an output needs them.

    Parameters
    ----------
    diffuse : DiffuseWorkspace
    d : int
        Dimension of the observation (d) or the state (n).
    prior_count : int
        Number of diffuse coefficients before the row.
    count : int
        Number of diffuse coefficients.
    is_last_row : bool
        Whether this is the last row with coefficients.
    out : Outputs
    t : int
        Row index.
    offset : int
        First unused index of the records.

    Returns
    -------
    log_likelihood_term : float
        The coefficients' term, or 0 if they were not solved for.
    offset : int
    """
    log_likelihood_term, is_smoothing = 0.0, len(out.smoother_factors) > 0
    if is_smoothing:
        out.record_index[t, 0], out.record_index[t, 1], out.record_index[t, 2] = offset, prior_count, count
        offset = record_row(diffuse.loadings, d, prior_count, count, out.records, offset)
    if is_last_row or len(out.log_densities) or len(out.means):
        log_likelihood_term = solve_coefficients(diffuse.loadings, diffuse.information, diffuse.solution, count)
    if is_smoothing and is_last_row:
        offset = record_posterior(diffuse.loadings, diffuse.solution, count, out.records, offset)
    return log_likelihood_term, offset


@inline_step
def store_smoother_factors(joint: Floats, means: Floats, d: int, n: int, factors: Floats, t: int) -> None:
    """Write row t of `Outputs.smoother_factors`.

    Parameters
    ----------
    joint, means : ndarray
        Fields of `Workspace`.
    d, n : int
        Dimension of the observation (d) or the state (n).
    factors : ndarray
        `Outputs.smoother_factors` and its diffuse records.
    t : int
        Row index.
    """
    copy_entries((factors, t, 0), (means, JOINT_MEAN, d), n)
    for i in range(n):
        copy_entries((factors, t, (1 + i) * n), (joint, d + i, d), n)
    copy_entries((factors, t, (n + 1) * n), (means, JOINT_MEAN, d + n), n)
    for i in range(2 * n):
        copy_entries((factors, t, (n + 2 + i) * n), (joint, d + i, d + n), n)
