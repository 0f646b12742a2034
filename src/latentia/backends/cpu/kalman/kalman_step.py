"""One row of a Gaussian filter, for one state.

The step builds one joint Gaussian (see `square_root`) of the d observations, the n states and, when smoothing, the n
standard normal sources z of the previous state, x = mean + z · root. A single QR update then predicts, conditions,
and expresses z as a linear function of the next z plus noise, which is what the backward pass needs.

A kernel that tracks several states, as a switching filter does, calls for each state and row::

    load_state(means, roots, s, workspace.joint, workspace.means, d)
    status, _, _, _, (deviance, determinant) = filter_row(..., layout=(UNLOADED, 0), total=(0.0, 1.0), ...)
    extract_state_mean(workspace.means, angles, d, n)
    store_state(means, roots, s, workspace.joint, workspace.means, d)

Numba removes the branches on `propagator is None` and `diffuse is None` at compile time, so each kind of model
compiles only the steps that it uses.
"""

from latentia.backends.cpu.kalman.diffuse import predict_loadings
from latentia.backends.cpu.kalman.joint import (
    SystemMatrices,
    build_joint_factor,
    insert_noise_root,
    is_time_varying,
    load_matrices,
    load_offsets,
    predict_mean,
    propagate_moments,
    set_pivot_tolerances,
)
from latentia.backends.cpu.kalman.layout import (
    FUNCTION_FAILED,
    IMPOSSIBLE,
    SUCCESS,
    DiffuseWorkspace,
    Outputs,
    PropagatorHandle,
    Workspace,
)
from latentia.backends.cpu.kalman.output import store_prediction
from latentia.backends.cpu.kalman.square_root import triangularize
from latentia.backends.cpu.kalman.update import count_observed, update_mean
from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import inline_step

UNLOADED = -1


@inline_step
def filter_row(
    y: Floats,
    t: int,
    has_transition: bool,
    is_steady_state: bool,
    system: SystemMatrices,
    propagator: PropagatorHandle | None,
    angles: Bools,
    workspace: Workspace,
    diffuse: DiffuseWorkspace | None,
    coefficient_count: int,
    layout: tuple[int, int],
    total: tuple[float, float],
    out: Outputs,
) -> tuple[int, int, int, tuple[int, int], tuple[float, float]]:
    """Predict the state in `workspace` into row t, and condition it on that row.

    Parameters
    ----------
    y, system, propagator, angles, workspace, diffuse
        See `filter_sequences`.
    t : int
        Row index.
    has_transition : bool
        False if the state is already that of row t.
    is_steady_state : bool
        Whether the previous row's covariance update still holds, so that only the means are updated.
    coefficient_count : int
        Number of diffuse coefficients.
    layout : tuple of int
        What `workspace` holds of `system`: the `has_transition` that its matrices were loaded for, or `UNLOADED`, and
        the number of noise rows not yet triangularized. Pass the previous row's result to reuse constant matrices.
    total : tuple of float
        The running log-likelihood as (deviance, determinant), with value -deviance / 2 - log(determinant).
    out : Outputs
        Receives the predicted moments, if it requests them.

    Returns
    -------
    status : int
    used_count : int
        Number of observed cells that had positive variance.
    coefficient_count, layout, total
        The updated arguments.
    """
    joint, _, maps, means, tolerances, root, _ = workspace
    d, n, (loaded_transition, noise_row_count) = y.shape[1], len(root), layout
    size = d + n + n * (len(out.smoother_factors) > 0)
    if propagator is None:
        is_stale = is_time_varying(system) or loaded_transition != has_transition
        _predict_linear_mean(system, t, has_transition, is_stale, workspace, d, size)
        if is_stale:
            loaded_transition, noise_row_count = 1 * has_transition, n * has_transition
    if diffuse is not None and coefficient_count:
        predict_loadings(diffuse.loadings, diffuse.magnitudes, maps, d, coefficient_count)

    # Stage 1 builds the joint factor and triangularizes it. A nonlinear model first needs stage 0, to predict the
    # state. A time-invariant model uses stage 0 to triangularize its noise, once for all rows. The stages share one
    # loop so that `triangularize` is compiled once.
    has_stage_0 = (noise_row_count > 0 and not is_time_varying(system)) if propagator is None else has_transition
    for stage in range(2 if is_steady_state and not len(out.predicted) else 1 - has_stage_0, 2):
        factor = joint
        if propagator is not None:
            dense_count = n + propagator.extra_row_count
            is_first = not (stage and has_transition)
            is_needed = count_observed(y, t) + len(out.predicted) >= stage
            if propagate_moments(propagator, stage, t, system, workspace, d, size, is_first, is_needed):
                return FUNCTION_FAILED, 0, coefficient_count, layout, total
        elif is_steady_state:
            dense_count = 0
        elif stage:
            dense_count = n + noise_row_count
            build_joint_factor(joint, workspace.noise, maps, d, size, noise_row_count)
        else:
            factor, dense_count, noise_row_count = workspace.noise, noise_row_count, n * 0
        dense_count += n * 0  # Typed as a literal 0, it would compile each callee twice.
        if stage and len(out.predicted):
            store_prediction(joint, size + dense_count, means, diffuse, coefficient_count, is_steady_state, d, out, t)
        if not is_steady_state:
            set_pivot_tolerances(
                y, system.observation_root, t, stage > 0, joint, size + dense_count, maps, means, tolerances
            )
            triangularize(factor, size, dense_count, tolerances, d * (propagator is not None and stage == 0))

    used_count, remaining_count, deviance, determinant = update_mean(
        y, t, angles, joint, means, tolerances, diffuse, coefficient_count, total[0], total[1]
    )
    status = IMPOSSIBLE if used_count < 0 else SUCCESS
    return status, used_count, remaining_count, (loaded_transition, noise_row_count), (deviance, determinant)


@inline_step
def _predict_linear_mean(
    system: SystemMatrices, t: int, has_transition: bool, is_stale: bool, workspace: Workspace, d: int, size: int
) -> None:
    """Compute the joint mean, after loading row t's matrices if those in `workspace` are stale."""
    dynamics, observation, dynamics_root, observation_root, dynamics_offsets, observation_offsets = system
    noise, maps, means = workspace.noise, workspace.maps, workspace.means
    if is_stale:
        load_matrices(dynamics, observation, dynamics_root, t, has_transition, maps, noise, d, size)
        insert_noise_root(observation_root, t, noise, t * 0, d)
    if is_stale or len(dynamics_offsets) + len(observation_offsets) > 2:
        load_offsets(dynamics_offsets, observation_offsets, t, has_transition, maps, means)
    predict_mean(maps, means)
