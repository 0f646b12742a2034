"""The steps of a filter's row that follow the QR update, and those that move a state in and out of the workspace."""

import math

import numpy as np

from latentia.backends.cpu.kalman.diffuse import apply_constraint, condition_loadings, find_constrained_coefficient
from latentia.backends.cpu.kalman.information import insert_equation
from latentia.backends.cpu.kalman.layout import JOINT_MEAN, STATE_MEAN, DiffuseWorkspace
from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import inline_step
from latentia.jit.row_vectors import add_scaled, copy_entries, get_entry, set_entry

_LOG_2PI = math.log(2 * math.pi)
_IMPOSSIBLE_RATIO = 1e5  # Of a noiseless cell's innovation to its pivot tolerance.
_STEADY_TOLERANCE = 4e-15  # A root is at its steady state when no entry moves by this fraction of its diagonal.
_STEADY_CHECK_INTERVAL = 8  # Rows.


@inline_step
def count_observed(y: Floats, t: int) -> int:
    """Return the number of cells of row t that are not missing.

    Parameters
    ----------
    y : ndarray of shape (rows, d)
    t : int
        Row index.

    Returns
    -------
    int
    """
    count = 0
    for j in range(y.shape[1]):
        count += not math.isnan(get_entry((y, t, j)))
    return count


@inline_step
def update_mean(
    y: Floats,
    t: int,
    angles: Bools,
    joint: Floats,
    means: Floats,
    tolerances: Floats,
    diffuse: DiffuseWorkspace | None,
    coefficient_count: int,
    deviance: float,
    determinant: float,
) -> tuple[int, int, float, float]:
    """Condition the joint mean and the diffuse coefficients on row t, one cell at a time.

    Parameters
    ----------
    y : ndarray of shape (rows, d)
    t : int
        Row index.
    angles : ndarray of bool, shape (d + n,)
    joint, means, tolerances : ndarray
        Fields of `Workspace`.
    diffuse : DiffuseWorkspace or None
    coefficient_count : int
        Number of diffuse coefficients.
    deviance, determinant : float
        The running log-likelihood, -deviance / 2 - log(determinant). Most rows need no logarithm.

    Returns
    -------
    used_count : int
        Number of cells that had positive variance, or -1 if the row is impossible.
    coefficient_count, deviance, determinant
        The updated arguments.
    """
    d, n, used_count = y.shape[1], len(angles) - y.shape[1], 0
    if diffuse is not None:
        loadings, information, magnitudes, _ = diffuse
    for j in range(d):
        innovation = get_entry((y, t, j)) - get_entry((means, JOINT_MEAN, j))
        pivot, residual = get_entry((joint, j, j)), 0.0
        if angles[j]:
            innovation = _wrap_angle(innovation)
        has_equation = coefficient_count > 0
        if pivot != 0:
            residual, used_count = innovation * (1 / pivot), used_count + 1
            add_scaled((means, JOINT_MEAN, 0), residual, (joint, j, 0), joint.shape[1])
            if diffuse is not None and has_equation:
                condition_loadings(loadings, information, magnitudes, joint, j, d, coefficient_count)
                set_entry((information, n, n), residual)
        elif math.isnan(get_entry((y, t, j))):
            continue
        else:
            # The cell has no variance: it determines a diffuse coefficient, or it is redundant or impossible.
            index = n * 0 - 1
            if diffuse is not None:
                index = find_constrained_coefficient(loadings, magnitudes, j, coefficient_count)
            if index < 0:
                if abs(innovation) > _IMPOSSIBLE_RATIO * get_entry((tolerances, 0, j)):
                    return -1, coefficient_count, deviance, determinant
                continue
            if diffuse is not None:
                pivot = get_entry((loadings, index, j))
                apply_constraint(loadings, information, magnitudes, means, j, innovation, index, coefficient_count)
                coefficient_count -= 1
        squared_residual = residual * residual
        if diffuse is not None and has_equation:
            squared_residual = insert_equation(information, n * 0, n, n * 0, coefficient_count)
        deviance, determinant = deviance + (_LOG_2PI + squared_residual), determinant * abs(pivot)
        if not 1e-100 < determinant < 1e100:
            deviance, determinant = deviance + 2 * math.log(determinant), 1.0
    return used_count, coefficient_count, deviance, determinant


@inline_step
def extract_state_mean(means: Floats, angles: Bools, d: int, n: int) -> None:
    """Copy the state's part of the joint mean, with angles brought within ±π.

    Parameters
    ----------
    means : ndarray
        Fields of `Workspace`.
    angles : ndarray of bool, shape (d + n,)
    d, n : int
        Dimension of the observation (d) or the state (n).
    """
    for k in range(n):
        mean = get_entry((means, JOINT_MEAN, d + k))
        set_entry((means, STATE_MEAN, k), _wrap_angle(mean) if angles[d + k] else mean)


@inline_step
def _wrap_angle(angle: float) -> float:
    return angle - 2 * math.pi * np.rint(angle / (2 * math.pi))


@inline_step
def load_state(state_means: Floats, roots: Floats, s: int, joint: Floats, means: Floats, d: int) -> None:
    """Read state s into the workspace.

    Parameters
    ----------
    state_means, roots : ndarray
        Fields of `GaussianStates`.
    s : int
        Index of the state.
    joint, means : ndarray
        Fields of `Workspace`.
    d : int
        Dimension of the observation (d) or the state (n).
    """
    n = state_means.shape[1]
    copy_entries((means, STATE_MEAN, 0), (state_means, s, 0), n)
    for i in range(n):
        copy_entries((joint, d + i, d), (roots, s, i, 0), n)


@inline_step
def store_state(state_means: Floats, roots: Floats, s: int, joint: Floats, means: Floats, d: int) -> None:
    """Write the workspace's state to index s.

    Parameters
    ----------
    state_means, roots : ndarray
        Fields of `GaussianStates`.
    s : int
        Index of the state.
    joint, means : ndarray
        Fields of `Workspace`.
    d : int
        Dimension of the observation (d) or the state (n).
    """
    n = state_means.shape[1]
    copy_entries((state_means, s, 0), (means, STATE_MEAN, 0), n)
    for i in range(n):
        copy_entries((roots, s, i, 0), (joint, d + i, d), n)


@inline_step
def check_steady_state(joint: Floats, last_root: Floats, d: int, complete_run_length: int) -> bool:
    """Return whether the state's root has stopped changing, from the last two of every few complete rows.

    Parameters
    ----------
    joint : ndarray
        Fields of `Workspace`.
    last_root : ndarray of shape (n, n)
        The root at the previous check. Overwritten.
    d : int
        Dimension of the observation (d) or the state (n).
    complete_run_length : int
        Number of consecutive complete rows.

    Returns
    -------
    bool
    """
    phase = complete_run_length & (_STEADY_CHECK_INTERVAL - 1)
    if phase < _STEADY_CHECK_INTERVAL - 2:
        return False
    is_unchanged = phase == _STEADY_CHECK_INTERVAL - 1
    for i in range(len(last_root)):
        for k in range(i, len(last_root)):
            entry = get_entry((joint, d + i, d + k))
            tolerance = _STEADY_TOLERANCE * get_entry((joint, d + k, d + k))
            is_unchanged &= abs(entry - get_entry((last_root, i, k))) <= tolerance
            set_entry((last_root, i, k), entry)
    return is_unchanged
