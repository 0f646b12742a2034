"""When and how a diffuse coefficient (see `diffuse`) is merged into the state's covariance square root."""

import math

from latentia.backends.cpu.kalman.diffuse import get_column_offsets, retire_coefficient, substitute_coefficient
from latentia.backends.cpu.kalman.information import (
    compute_rotation,
    extract_equation,
    is_significant,
    is_well_conditioned,
)
from latentia.backends.cpu.kalman.joint import get_stack_index
from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step
from latentia.jit.row_vectors import (
    CANCELLATION,
    add_and_flush,
    get_entry,
    set_entry,
)

_MAX_COLLAPSE_RATIO = 100.0  # Of a coefficient's standard deviation to the noise scale, in each state.
_MAX_INFORMATION = 1e100  # Unstable dynamics without noise collapse here, before the loadings overflow.


@inline_step
def update_noise_scales(dynamics: Floats, dynamics_root: Floats, t: int, information: Floats, scratch: Floats) -> None:
    """Set the size of the noise that reaches each state: its own, or else that of the states that feed it.

    Parameters
    ----------
    dynamics, dynamics_root : ndarray
        Fields of a flattened `SystemMatrices`.
    t : int
        Row index.
    information : ndarray
        Fields of `DiffuseWorkspace`.
    scratch : ndarray
        Overwritten.
    """
    n = len(information) // 2 - 1
    dynamics_index, root_index, column = get_stack_index(dynamics, t), get_stack_index(dynamics_root, t), 2 * n + 1
    for i in range(n):
        direct_noise = 0.0
        for k in range(i + 1):
            direct_noise = max(direct_noise, abs(get_entry((dynamics_root, root_index, k * n + i))))
        set_entry((scratch, n, i), direct_noise)
    for i in range(n):
        direct, indirect = get_entry((scratch, n, i)), 0.0
        for k in range(n):
            weight = abs(get_entry((dynamics, dynamics_index, i * n + k)))
            direct = max(direct, weight * get_entry((scratch, n, k)))
            indirect = max(indirect, weight * get_entry((information, k, column)))
        if direct > 0 or get_entry((information, i, column)) == 0:
            set_entry((information, i, column), direct if direct > 0 else indirect)


@inline_step
def _find_collapsible_coefficient(loadings: Floats, information: Floats, d: int, count: int, is_forced: bool) -> int:
    """Return a coefficient that can join the root without loss of precision, or -1."""
    n = len(loadings) // 2
    for index in range(count):
        precision = 0.0
        for i in range(index + 1):
            precision = max(precision, abs(get_entry((information, i, index))))
        limit, i = _MAX_COLLAPSE_RATIO * precision, 0
        while i < n and abs(get_entry((loadings, index, d + i))) <= limit * get_entry((information, i, 2 * n + 1)):
            i += 1
        if i == n or is_forced or precision > _MAX_INFORMATION:
            for i in range(index + 1):
                if abs(get_entry((information, i, index))) == precision and is_significant(information, i, index):
                    return index
    return -1


@inline_step
def _collapse_coefficient(
    loadings: Floats, information: Floats, joint: Floats, means: Floats, d: int, size: int, index: int, count: int
) -> float:
    """Merge coefficient `index`, given the others, into the state's root. Returns the log of its precision's root."""
    n, width, previous_column = len(loadings) // 2, loadings.shape[1], get_column_offsets(loadings)[0]
    extract_equation(information, index, count)
    pivot = get_entry((information, n, index))
    for j in range(width):
        set_entry((loadings, index, j), get_entry((loadings, index, j)) / pivot)
    substitute_coefficient(loadings, means, index, get_entry((information, n, n)))
    for i in range(count):
        rounding_error = CANCELLATION * math.sqrt(get_entry((information, n, n + 1 + i)))
        if i != index and abs(get_entry((information, n, i))) > rounding_error:
            add_and_flush((loadings, i, 0), -get_entry((information, n, i)), (loadings, index, 0), width)
    for i in range(n):
        if get_entry((loadings, index, d + i)) != 0:
            c, s = compute_rotation(get_entry((joint, d + i, d + i)), get_entry((loadings, index, d + i)))
            for j in range(d + i, size):
                u, v = get_entry((joint, d + i, j)), get_entry((loadings, index, j))
                set_entry((joint, d + i, j), c * u + s * v)
                set_entry((loadings, index, j), c * v - s * u)
            for j in range(previous_column, previous_column + n * (size > d + n)):
                u, v = get_entry((loadings, n + i, j)), get_entry((loadings, index, j))
                set_entry((loadings, n + i, j), c * u + s * v)
                set_entry((loadings, index, j), c * v - s * u)
    retire_coefficient(loadings, information, index, count)
    return math.log(abs(pivot))


@inline_step
def collapse_coefficients(
    loadings: Floats,
    information: Floats,
    joint: Floats,
    means: Floats,
    d: int,
    size: int,
    count: int,
    is_repeating: bool,
) -> tuple[int, float]:
    """Collapse every coefficient for which that is safe.

    Parameters
    ----------
    loadings, information : ndarray
        Fields of `DiffuseWorkspace`.
    joint, means : ndarray
        Fields of `Workspace`.
    d : int
        Dimension of the observation (d) or the state (n).
    size : int
        Number of variables.
    count : int
        Number of diffuse coefficients.
    is_repeating : bool
        Whether later rows observe the state as earlier ones did, so that precision cannot jump.

    Returns
    -------
    count : int
        Number of remaining coefficients.
    log_precision : float
        Sum of the logs of the collapsed coefficients' precision roots.
    """
    log_precision, is_forced = 0.0, is_repeating and is_well_conditioned(information, count)
    while True:
        index = _find_collapsible_coefficient(loadings, information, d, count, is_forced)
        if index < 0:
            return count, log_precision
        log_precision += _collapse_coefficient(loadings, information, joint, means, d, size, index, count)
        count -= 1


@inline_step
def has_state_loadings(loadings: Floats, d: int, count: int) -> bool:
    """Return whether the state still depends on any coefficient. Singular dynamics can erase them all.

    Parameters
    ----------
    loadings : ndarray
        Fields of `DiffuseWorkspace`.
    d : int
        Dimension of the observation (d) or the state (n).
    count : int
        Number of diffuse coefficients.

    Returns
    -------
    bool
    """
    for i in range(count):
        for j in range(d, d + len(loadings) // 2):
            if get_entry((loadings, i, j)) != 0:
                return True
    return False


@inline_step
def separate_unobserved_loadings(loadings: Floats, information: Floats, scratch: Floats, d: int, count: int) -> None:
    """Reduce the loadings of coefficients that are in no equation to echelon form, with complete pivoting.

    Across missing rows they would otherwise all turn towards the dominant eigenvector of the dynamics.

    Parameters
    ----------
    loadings, information : ndarray
        Fields of `DiffuseWorkspace`.
    scratch : ndarray
        Overwritten.
    d : int
        Dimension of the observation (d) or the state (n).
    count : int
        Number of diffuse coefficients.
    """
    n, pending_count = len(loadings) // 2, 0
    for index in range(count):
        total = 0.0
        for i in range(index + 1):
            total += abs(get_entry((information, i, index))) + get_entry((information, i, n + 1 + index))
        set_entry((scratch, n, index), 1.0 if total == 0 else 0.0)
        pending_count += total == 0
    for _ in range(pending_count - 1):
        row, column, largest = 0, 0, 0.0
        for i in range(count):
            for j in range(d, d + n if get_entry((scratch, n, i)) else d):
                if abs(get_entry((loadings, i, j))) > largest:
                    row, column, largest = i, j, abs(get_entry((loadings, i, j)))
        set_entry((scratch, n, row), 0.0)
        for i in range(count if largest else 0):
            if get_entry((scratch, n, i)) and get_entry((loadings, i, column)):
                ratio = get_entry((loadings, i, column)) / get_entry((loadings, row, column))
                add_and_flush((loadings, i, 0), -ratio, (loadings, row, 0), loadings.shape[1])
