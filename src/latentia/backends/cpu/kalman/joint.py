"""How each kind of model builds a row's joint Gaussian, in the layout that `kalman_step` describes."""

import math
from typing import NamedTuple

from latentia.backends.cpu.kalman.layout import (
    JOINT_MEAN,
    JOINT_OFFSET,
    OBSERVATION_OFFSET,
    STATE_MEAN,
    PropagatorHandle,
    Workspace,
)
from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step
from latentia.jit.row_builder import VECTOR_LENGTH
from latentia.jit.row_vectors import (
    add_product,
    call_address,
    clear_vectors,
    copy_vectors,
    get_entry,
    set_entry,
    write_product,
)

_REDUNDANCY_TOLERANCE = (
    1e-14  # A noiseless observation is redundant if its standard deviation is below this fraction of its size.
)


class SystemMatrices(NamedTuple):
    """A linear model. Each array's first axis has one entry for all rows, or one for each.

    Kernels get the matrices flattened.
    """

    dynamics: Floats  # (·, n, n)
    observation: Floats  # (·, d, n)
    dynamics_root: Floats  # (·, n, n), upper triangular.
    observation_root: Floats  # (·, d, d), upper triangular.
    dynamics_offsets: Floats  # (·, n)
    observation_offsets: Floats  # (·, d)


@inline_step
def get_stack_index(stack: Floats, t: int) -> int:
    """Return the index of the entry of `stack` that serves row t.

    Parameters
    ----------
    stack : ndarray
    t : int
        Row index.

    Returns
    -------
    int
    """
    return t if len(stack) > 1 else 0


@inline_step
def is_time_varying(system: SystemMatrices) -> bool:
    """Return whether any matrix, other than the offsets, has one entry per row.

    Parameters
    ----------
    system : SystemMatrices

    Returns
    -------
    bool
    """
    return len(system.dynamics) + len(system.observation) + len(system.dynamics_root) + len(system.observation_root) > 4


@inline_step
def insert_noise_root(roots: Floats, t: int, factor: Floats, corner: int, size: int) -> None:
    """Write row t's noise root into the triangle, from [corner, corner] on.

    Parameters
    ----------
    roots : ndarray
        Flattened stack of upper triangular roots.
    t : int
        Row index.
    factor : ndarray
    corner : int
    size : int
        Number of variables.
    """
    for i in range(size):
        for k in range(i, size):
            set_entry((factor, corner + i, corner + k), get_entry((roots, get_stack_index(roots, t), i * size + k)))


@inline_step
def load_matrices(
    dynamics: Floats,
    observation: Floats,
    dynamics_root: Floats,
    t: int,
    has_transition: bool,
    maps: Floats,
    noise: Floats,
    d: int,
    size: int,
) -> None:
    """Lay out row t's matrices: `maps`, and the dynamics' noise as dense rows under a zero triangle.

    Parameters
    ----------
    dynamics, observation, dynamics_root : ndarray
        Fields of a flattened `SystemMatrices`.
    t : int
        Row index.
    has_transition : bool
        Whether a transition precedes the row.
    maps, noise : ndarray
        Fields of `Workspace`.
    d : int
        Dimension of the observation (d) or the state (n).
    size : int
        Number of variables.
    """
    n, width, zeros = len(maps) // 2, maps.shape[1], (noise, 0, 0)
    clear_vectors(zeros, (size + n) * width)
    for k in range(n):
        for j in range(d):
            set_entry((maps, n + k, j), get_entry((observation, get_stack_index(observation, t), j * n + k)))
        set_entry((maps, n + k, d + k), 1.0)
    for i in range(n):
        if has_transition:
            add_product(
                (maps, i, 0), zeros, (dynamics, get_stack_index(dynamics, t), i), n, (maps, n, 0), width, n, width
            )
            add_product(
                (noise, size + i, 0),
                zeros,
                (dynamics_root, get_stack_index(dynamics_root, t), i * n),
                1,
                (maps, n, 0),
                width,
                n,
                width,
            )
        else:
            copy_vectors((maps, i, 0), (maps, n + i, 0), width)


@inline_step
def load_offsets(
    dynamics_offsets: Floats, observation_offsets: Floats, t: int, has_transition: bool, maps: Floats, means: Floats
) -> None:
    """Set the part of the joint mean that does not depend on the last state.

    Parameters
    ----------
    dynamics_offsets, observation_offsets : ndarray
        Fields of a flattened `SystemMatrices`.
    t : int
        Row index.
    has_transition : bool
        Whether a transition precedes the row.
    maps, means : ndarray
        Fields of `Workspace`.
    """
    n, width, base = len(maps) // 2, maps.shape[1], (means, OBSERVATION_OFFSET, 0)
    for j in range(observation_offsets.shape[1]):
        set_entry(
            (means, OBSERVATION_OFFSET, j), get_entry((observation_offsets, get_stack_index(observation_offsets, t), j))
        )
    offsets = (dynamics_offsets, get_stack_index(dynamics_offsets, t), 0)
    add_product((means, JOINT_OFFSET, 0), base, offsets, 1, (maps, n, 0), width, n * has_transition, width)


@inline_step
def predict_mean(maps: Floats, means: Floats) -> None:
    """Compute a linear model's joint mean from the last state's mean.

    Parameters
    ----------
    maps, means : ndarray
        Fields of `Workspace`.
    """
    n, width = len(maps) // 2, maps.shape[1]
    add_product(
        (means, JOINT_MEAN, 0), (means, JOINT_OFFSET, 0), (means, STATE_MEAN, 0), 1, (maps, 0, 0), width, n, width
    )


@inline_step
def build_joint_factor(joint: Floats, noise: Floats, maps: Floats, d: int, size: int, noise_row_count: int) -> None:
    """Replace the last state's root by a linear model's joint factor, with n + `noise_row_count` dense rows.

    Parameters
    ----------
    joint, noise, maps : ndarray
        Fields of `Workspace`.
    d : int
        Dimension of the observation (d) or the state (n).
    size : int
        Number of variables.
    noise_row_count : int
        Number of dense rows in `noise`.
    """
    n, width = len(maps) // 2, maps.shape[1]
    mapped_width = -(-(d + n) // VECTOR_LENGTH) * VECTOR_LENGTH  # Past this column, `maps` is zero.
    for i in range(n):
        write_product((joint, size + i, 0), (joint, d + i, d + i), 1, (maps, i, 0), width, n - i, mapped_width)
        if size > d + n:
            clear_vectors((joint, size + i, mapped_width), width - mapped_width)
            set_entry((joint, size + i, d + n + i), 1.0)
    copy_vectors((joint, 0, 0), (noise, 0, 0), size * width)
    copy_vectors((joint, size + n, 0), (noise, size, 0), noise_row_count * width)


@inline_step
def propagate_moments(
    propagator: PropagatorHandle,
    stage: int,
    t: int,
    system: SystemMatrices,
    workspace: Workspace,
    d: int,
    size: int,
    is_first_stage: bool,
    is_needed: bool,
) -> bool:
    """Propagate the state through the dynamics (stage 0) or the observation (stage 1), and add that stage's noise.

    Parameters
    ----------
    propagator : PropagatorHandle
    stage : int
    t : int
        Row index.
    system : SystemMatrices
    workspace : Workspace
    d : int
        Dimension of the observation (d) or the state (n).
    size : int
        Number of variables.
    is_first_stage : bool
        Whether this is the row's first stage. Otherwise the sources z are kept.
    is_needed : bool
        False skips the function, since on a missing row the state may be outside its domain.

    Returns
    -------
    bool
        Whether the function failed.
    """
    joint, _, _, means, _, root, moments = workspace
    address, context, extra_row_count, row_arguments = propagator
    n, width, row = len(root), joint.shape[1], (row_arguments, t, 0)
    m, column = (d, 0) if stage else (n, d)
    for i in range(n):
        for k in range(n):
            set_entry((root, i, k), get_entry((joint, d + i, d + k)) if k >= i else 0.0)
    clear_vectors((moments, 0, 0), (1 + n + extra_row_count) * m)
    if is_needed and call_address(address, context, stage, row, (means, STATE_MEAN, 0), root, moments):
        return True
    clear_vectors((joint, size, 0), (n + extra_row_count) * width)
    if stage:
        copy_vectors((joint, size, 0), (joint, d, 0), n * width)
    clear_vectors((joint, 0, 0), (size if is_first_stage else d + n) * width)
    for i in range(n + extra_row_count):
        for k in range(m):
            set_entry((joint, size + i, column + k), get_entry((moments, 0, (1 + i) * m + k)))
    for i in range(n if is_first_stage and size > d + n else 0):
        for k in range(n):
            set_entry((joint, size + i, d + n + k), 1.0 if k == i else 0.0)
    clear_vectors((means, JOINT_MEAN, 0), width)
    for k in range(m):
        set_entry((means, JOINT_MEAN if stage else STATE_MEAN, k), get_entry((moments, 0, k)))
    for k in range(n):
        set_entry((means, JOINT_MEAN, d + k), get_entry((means, STATE_MEAN, k)))
    insert_noise_root(system.observation_root if stage else system.dynamics_root, t, joint, column, m)
    return False


@inline_step
def set_pivot_tolerances(
    y: Floats,
    observation_root: Floats,
    t: int,
    is_update: bool,
    joint: Floats,
    row_count: int,
    maps: Floats,
    means: Floats,
    tolerances: Floats,
) -> None:
    """Mark row t's missing cells, and set the rounding level below which a noiseless observation is redundant.

    Parameters
    ----------
    y : ndarray of shape (rows, d)
    observation_root : ndarray
        Fields of a flattened `SystemMatrices`.
    t : int
        Row index.
    is_update : bool
        False while only noise is triangularized.
    joint, maps, means, tolerances : ndarray
        Fields of `Workspace`.
    row_count : int
    """
    d = y.shape[1]
    for j in range(d):
        tolerance = math.inf if is_update and math.isnan(get_entry((y, t, j))) else -1.0
        if (
            is_update
            and tolerance < 0
            and get_entry((observation_root, get_stack_index(observation_root, t), j * d + j)) == 0
        ):
            scale = abs(get_entry((y, t, j)))
            for i in range(row_count):
                scale += abs(get_entry((joint, i, j)))
            for k in range(len(maps) // 2):
                scale += abs(get_entry((maps, k, j)) * get_entry((means, STATE_MEAN, k)))
            tolerance = _REDUNDANCY_TOLERANCE * scale
        set_entry((tolerances, 0, j), tolerance)
