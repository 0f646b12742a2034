"""The exact diffuse start: the augmented Kalman filter of de Jong (1991), collapsed one coefficient at a time.

The state is x = mean + z · root + δ · loadings, where z is standard normal and the coefficients δ have a flat prior.
The ordinary filter runs given δ, each row of `loadings` is updated as one more mean, and each innovation becomes a
least-squares equation in δ (see `information`). A coefficient is collapsed into the root once its uncertainty is
comparable to the dynamics' noise. One that no noise reaches, such as a regression coefficient, is not collapsed
if the matrices vary: a later row may determine it 10²⁰ times better, and only the least-squares form survives that.

The columns of `loadings` are those of the joint Gaussian, then the coefficients as they were before the row (for the
smoother), then the initial coefficients (for the likelihood of a start that stays partly unknown).
The last column of `information` holds each state's noise scale.
"""

from latentia.backends.cpu.kalman.information import (
    RANK_TOLERANCE,
    delete_coefficient,
    extract_equation,
)
from latentia.backends.cpu.kalman.layout import JOINT_MEAN
from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step
from latentia.jit.row_builder import VECTOR_LENGTH
from latentia.jit.row_vectors import (
    add_and_flush,
    add_magnitudes,
    add_product,
    add_scaled,
    clear_vectors,
    copy_entries,
    copy_vectors,
    flush_cancelled,
    get_entry,
    set_entry,
)


@inline_step
def get_column_offsets(loadings: Floats) -> tuple[int, int]:
    """Return the first columns of the previous coefficients and of the initial ones.

    Parameters
    ----------
    loadings : ndarray
        Fields of `DiffuseWorkspace`.

    Returns
    -------
    tuple[int, int]
    """
    padded_count = (len(loadings) // 2 + VECTOR_LENGTH - 1) & -VECTOR_LENGTH
    return loadings.shape[1] - 2 * padded_count, loadings.shape[1] - padded_count


@inline_step
def load_coefficients(packed: Floats, s: int, count: int, loadings: Floats, information: Floats, d: int) -> float:
    """Read sequence s of `GaussianStates.coefficients`, and return their term of the log-likelihood so far.

    Parameters
    ----------
    packed : ndarray
        `GaussianStates.coefficients`.
    s : int
        Index of the state.
    count : int
        Number of diffuse coefficients.
    loadings, information : ndarray
        Fields of `DiffuseWorkspace`.
    d : int
        Dimension of the observation (d) or the state (n).

    Returns
    -------
    float
    """
    n, initial_column = packed.shape[1], get_column_offsets(loadings)[1]
    for i in range(n if count else 0):
        clear_vectors((loadings, i, 0), loadings.shape[1])
        copy_entries((loadings, i, d), (packed, s, i, 0), n)
        copy_entries((loadings, i, initial_column), (packed, s, i, n), n)
        copy_entries((information, i, 0), (packed, s, i, 2 * n), 2 * n + 2)
    reset_previous_coefficients(loadings, count)
    return get_entry((packed, s, 0, 4 * n + 2)) if count else 0.0


@inline_step
def store_coefficients(
    packed: Floats, s: int, count: int, loadings: Floats, information: Floats, d: int, log_likelihood_term: float
) -> None:
    """Write sequence s of `GaussianStates.coefficients`.

    A row is the loadings on the state and on the initial coefficients, a row of `information`, and the given term.

    Parameters
    ----------
    packed : ndarray
        `GaussianStates.coefficients`.
    s : int
        Index of the state.
    count : int
        Number of diffuse coefficients.
    loadings, information : ndarray
        Fields of `DiffuseWorkspace`.
    d : int
        Dimension of the observation (d) or the state (n).
    log_likelihood_term : float
    """
    n, initial_column = packed.shape[1], get_column_offsets(loadings)[1]
    for i in range(n if count else 0):
        copy_entries((packed, s, i, 0), (loadings, i, d), n)
        copy_entries((packed, s, i, n), (loadings, i, initial_column), n)
        copy_entries((packed, s, i, 2 * n), (information, i, 0), 2 * n + 2)
        set_entry((packed, s, i, 4 * n + 2), log_likelihood_term)


@inline_step
def reset_previous_coefficients(loadings: Floats, count: int) -> None:
    """Make the previous coefficients equal to the present ones.

    Parameters
    ----------
    loadings : ndarray
        Fields of `DiffuseWorkspace`.
    count : int
        Number of diffuse coefficients.
    """
    column = get_column_offsets(loadings)[0]
    for i in range(len(loadings) if count else 0):
        clear_vectors((loadings, i, column), count)
        if i < count:
            set_entry((loadings, i, column + i), 1.0)


@inline_step
def predict_loadings(loadings: Floats, magnitudes: Floats, maps: Floats, d: int, count: int) -> None:
    """Carry the loadings from the last state to the joint, and set row i of `magnitudes` to the size of their terms.

    Parameters
    ----------
    loadings, magnitudes : ndarray
        Fields of `DiffuseWorkspace`.
    maps : ndarray
        Fields of `Workspace`.
    d : int
        Dimension of the observation (d) or the state (n).
    count : int
        Number of diffuse coefficients.
    """
    n, width = len(maps) // 2, maps.shape[1]
    state, zeros = (magnitudes, n, 0), (magnitudes, n + 2, 0)
    for i in range(count):
        add_product(state, zeros, (loadings, i, d), 1, (maps, 0, d), width, n, n)
        # Starting from the last loadings covers a diagonal entry such as cos(π/2), which is 6e-17.
        copy_vectors((magnitudes, i, 0), (loadings, i, d), n)
        add_magnitudes((magnitudes, i, 0), (loadings, i, d), (maps, 0, d), width, n, n)
        flush_cancelled(state, (magnitudes, i, 0), n)
        clear_vectors((loadings, i, 0), d + 2 * n)
        add_product((loadings, i, 0), zeros, state, 1, (maps, n, 0), width, n, d + n)
        clear_vectors((magnitudes, i, 0), d)
        add_magnitudes((magnitudes, i, 0), state, (maps, n, 0), width, n, d)
        flush_cancelled((loadings, i, 0), (magnitudes, i, 0), d)


@inline_step
def condition_loadings(
    loadings: Floats, information: Floats, magnitudes: Floats, joint: Floats, j: int, d: int, count: int
) -> None:
    """Update the loadings by observed column j, and write their side of its equation to row n of `information`.

    Parameters
    ----------
    loadings, information, magnitudes : ndarray
        Fields of `DiffuseWorkspace`.
    joint : ndarray
        Fields of `Workspace`.
    j : int
        Index of an observed column.
    d : int
        Dimension of the observation (d) or the state (n).
    count : int
        Number of diffuse coefficients.
    """
    n, width, inverse = len(loadings) // 2, joint.shape[1], 1 / get_entry((joint, j, j))
    for i in range(count):
        weight = get_entry((loadings, i, j)) * inverse
        set_entry((information, n, i), weight)
        set_entry((information, n, n + 1 + i), (get_entry((magnitudes, i, j)) * inverse) ** 2)
        add_magnitudes((magnitudes, i, 0), (information, n, i), (joint, j, 0), width, 1, d)
        add_and_flush((loadings, i, 0), -weight, (joint, j, 0), width)


@inline_step
def substitute_coefficient(loadings: Floats, means: Floats, index: int, value: float) -> None:
    """Move `value` times the loadings of coefficient `index` into the mean.

    Parameters
    ----------
    loadings : ndarray
        Fields of `DiffuseWorkspace`.
    means : ndarray
        Fields of `Workspace`.
    index : int
        Index of a coefficient.
    value : float
    """
    (previous_column, initial_column), mean_row = get_column_offsets(loadings), len(loadings) - 1
    add_scaled((means, JOINT_MEAN, 0), value, (loadings, index, 0), means.shape[1])
    count = initial_column - previous_column
    add_scaled((loadings, mean_row, previous_column), value, (loadings, index, previous_column), count)


@inline_step
def retire_coefficient(loadings: Floats, information: Floats, index: int, count: int) -> None:
    """Move coefficient `index` behind the others. Its row of `loadings` is then a source of noise for the smoother.

    Parameters
    ----------
    loadings, information : ndarray
        Fields of `DiffuseWorkspace`.
    index : int
        Index of a coefficient.
    count : int
        Number of diffuse coefficients.
    """
    delete_coefficient(information, index, count)
    for i in range(index, count - 1):
        for j in range(loadings.shape[1]):
            entry = get_entry((loadings, i, j))
            set_entry((loadings, i, j), get_entry((loadings, i + 1, j)))
            set_entry((loadings, i + 1, j), entry)


@inline_step
def find_constrained_coefficient(loadings: Floats, magnitudes: Floats, j: int, count: int) -> int:
    """Return the coefficient with the largest loading on observed column j, or -1 if all are rounding error.

    Parameters
    ----------
    loadings, magnitudes : ndarray
        Fields of `DiffuseWorkspace`.
    j : int
        Index of an observed column.
    count : int
        Number of diffuse coefficients.

    Returns
    -------
    int
    """
    index, largest = -1, 0.0
    for i in range(count):
        if abs(get_entry((loadings, i, j))) > max(largest, RANK_TOLERANCE * get_entry((magnitudes, i, j))):
            index, largest = i, abs(get_entry((loadings, i, j)))
    return index


@inline_step
def apply_constraint(
    loadings: Floats,
    information: Floats,
    magnitudes: Floats,
    means: Floats,
    j: int,
    innovation: float,
    index: int,
    count: int,
) -> None:
    """Eliminate coefficient `index` by observed column j, which has no variance given the coefficients.

    What was known of that coefficient is left in row n of `information`, as an equation in the others.

    Parameters
    ----------
    loadings, information, magnitudes : ndarray
        Fields of `DiffuseWorkspace`.
    means : ndarray
        Fields of `Workspace`.
    j : int
        Index of an observed column.
    innovation : float
    index : int
        Index of a coefficient.
    count : int
        Number of diffuse coefficients.
    """
    n, width, pivot = len(loadings) // 2, loadings.shape[1], get_entry((loadings, index, j))
    extract_equation(information, index, count)
    weight, magnitude = get_entry((information, n, index)), get_entry((information, n, n + 1 + index))
    substitute_coefficient(loadings, means, index, innovation / pivot)
    set_entry((information, n, n), get_entry((information, n, n)) - weight * innovation / pivot)
    for i in range(count):
        if i != index:
            ratio = get_entry((loadings, i, j)) / pivot
            set_entry((information, n, i), get_entry((information, n, i)) - ratio * weight)
            set_entry((information, n, n + 1 + i), get_entry((information, n, n + 1 + i)) + ratio * ratio * magnitude)
            add_and_flush((loadings, i, 0), -ratio, (loadings, index, 0), width)
    clear_vectors((loadings, index, 0), width)
    copy_vectors((magnitudes, index, 0), (magnitudes, index + 1, 0), (count - 1 - index) * width)
    retire_coefficient(loadings, information, index, count)
