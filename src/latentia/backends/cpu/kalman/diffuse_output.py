"""What the diffuse coefficients (see `diffuse`) add to a row's results."""

import math

from latentia.backends.cpu.kalman.diffuse import get_column_offsets, reset_previous_coefficients
from latentia.backends.cpu.kalman.information import reveal_rank
from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step
from latentia.jit.row_vectors import add_product, add_scaled, clear_vectors, copy_entries, get_entry, set_entry

DETERMINED = -1.0  # In place of a rounding scale, for a direction with finite variance.
_LOADING_TOLERANCE = 1e-12


@inline_step
def solve_coefficients(loadings: Floats, information: Floats, solution: Floats, count: int) -> float:
    """Express the coefficients' posterior in every column of `loadings`, and return its term of the log-likelihood.

    Row n of `solution` gets the mean, with undetermined coefficients at zero. Row i < count gets a row of the
    covariance root if solution[n + 1, i] is `DETERMINED`. Otherwise it gets a direction of infinite variance, and
    that entry is the size of the equations' terms along it.

    Parameters
    ----------
    loadings, information, solution : ndarray
        Fields of `DiffuseWorkspace`.
    count : int
        Number of diffuse coefficients.

    Returns
    -------
    float
    """
    n, width = len(loadings) // 2, loadings.shape[1]
    top, log_integral = n + 1, reveal_rank(information, count)
    clear_vectors((solution, n, 0), width)
    for i in range(count):
        row, pivot = (solution, i, 0), get_entry((information, top + i, i))
        add_product(row, (solution, n + 2, 0), (information, top, i), information.shape[1], solution, width, i, width)
        add_scaled(row, -1.0, (loadings, i, 0), width)
        factor, magnitude = -1 / pivot if pivot else -1.0, 0.0
        set_entry((solution, n + 1, n), factor)
        add_product(row, (solution, n + 2, 0), (solution, n + 1, n), 1, row, width, 1, width)
        add_scaled((solution, n, 0), get_entry((information, top + i, n)), row, width)
        for k in range(0 if pivot else i + 1):
            magnitude += get_entry((information, k, top + i))
        set_entry((solution, n + 1, i), DETERMINED if pivot else math.sqrt(magnitude))
    return log_integral - _compute_log_volume(solution, get_column_offsets(loadings)[1], count)


@inline_step
def _compute_log_volume(solution: Floats, column: int, count: int) -> float:
    """Return the log volume that the undetermined directions span in the initial coefficients, by Gram-Schmidt."""
    n, log_volume = len(solution) - 3, 0.0
    for i in range(count):
        squares = 1.0
        for k in range(i, i if get_entry((solution, n + 1, i)) == DETERMINED else count):
            if get_entry((solution, n + 1, k)) != DETERMINED:
                product = 0.0
                for j in range(column, column + n):
                    product += get_entry((solution, i, j)) * get_entry((solution, k, j))
                if k == i:
                    squares = product
                    log_volume += math.log(squares) / 2
                else:
                    add_scaled((solution, k, column), -product / squares, (solution, i, column), n)
    return log_volume


@inline_step
def mark_infinite(array: Floats, row: int, column: int, scale: float, out: Floats, t: int, size: int) -> None:
    """Set the covariances in out[t] to ±inf between the variables that the direction at array[row, column:] moves.

    A loading is rounding error, and is set to zero, if it is negligible beside `scale` standard deviations.

    Parameters
    ----------
    array, out : ndarray
    row, column : int
    scale : float
    t : int
        Row index.
    size : int
        Number of variables.
    """
    for i in range(size):
        variance = get_entry((out, t, i * size + i))
        limit = _LOADING_TOLERANCE * scale * math.sqrt(variance) if variance < math.inf else 0.0
        if abs(get_entry((array, row, column + i))) <= limit:
            set_entry((array, row, column + i), 0.0)
    for i in range(size):
        for k in range(size if get_entry((array, row, column + i)) else 0):
            if get_entry((array, row, column + k)):
                is_positive = (get_entry((array, row, column + i)) > 0) == (get_entry((array, row, column + k)) > 0)
                set_entry((out, t, i * size + k), math.inf if is_positive else -math.inf)


@inline_step
def add_coefficient_moments(
    solution: Floats, count: int, column: int, size: int, means: Floats, mean_column: int, covariances: Floats, t: int
) -> None:
    """Add the result of `solve_coefficients` to the mean and covariance of `size` variables from `column` on.

    Parameters
    ----------
    solution : ndarray
        Fields of `DiffuseWorkspace`.
    count : int
        Number of diffuse coefficients.
    column, mean_column : int
    size : int
        Number of variables.
    means : ndarray
        Output.
    covariances : ndarray
    t : int
        Row index.
    """
    n, width = len(solution) - 3, solution.shape[1]
    for i in range(size):
        set_entry(
            (means, t, mean_column + i), get_entry((means, t, mean_column + i)) + get_entry((solution, n, column + i))
        )
    for i in range(size):
        weights, total = (solution, n + 1, n), (solution, n + 1, 2 * n)
        for k in range(count):
            is_determined = get_entry((solution, n + 1, k)) == DETERMINED
            set_entry((solution, n + 1, n + k), get_entry((solution, k, column + i)) if is_determined else 0.0)
        copy_entries(total, (covariances, t, i * size), size)
        add_product(total, total, weights, 1, (solution, 0, column), width, count, size)
        copy_entries((covariances, t, i * size), total, size)
    for k in range(count):
        if get_entry((solution, n + 1, k)) != DETERMINED:
            mark_infinite(solution, k, column, get_entry((solution, n + 1, k)), covariances, t, size)


@inline_step
def get_record_size(n: int, count: int) -> int:
    """Return the length of the record of a row that begins with `count` coefficients.

    Parameters
    ----------
    n : int
        Dimension of the observation (d) or the state (n).
    count : int
        Number of diffuse coefficients.

    Returns
    -------
    int
    """
    return count * (3 * n + count + 1)


@inline_step
def record_row(loadings: Floats, d: int, count: int, remaining_count: int, records: Floats, offset: int) -> int:
    """Store what the smoother needs of a row that began with `count` coefficients.

    That is `count` rows of loadings on [x, last z, last δ], of which those past the remaining coefficients are
    noise; and then the loadings on the last δ of each z, and of the mean.

    Parameters
    ----------
    loadings : ndarray
        Fields of `DiffuseWorkspace`.
    d : int
        Dimension of the observation (d) or the state (n).
    count : int
        Number of diffuse coefficients.
    remaining_count : int
        Number of diffuse coefficients after the row.
    records : ndarray
        `Outputs.smoother_factors` and its diffuse records.
    offset : int
        First unused index of the records.

    Returns
    -------
    int
        The next offset.
    """
    n, previous_column = len(loadings) // 2, get_column_offsets(loadings)[0]
    for i in range(count):
        copy_entries((records, 0, offset), (loadings, i, d), 2 * n)
        copy_entries((records, 0, offset + 2 * n), (loadings, i, previous_column), count)
        offset += 2 * n + count
    for i in range(n + 1):
        copy_entries((records, 0, offset + i * count), (loadings, n + i, previous_column), count)
    reset_previous_coefficients(loadings, remaining_count)
    return offset + (n + 1) * count


@inline_step
def record_posterior(loadings: Floats, solution: Floats, count: int, records: Floats, offset: int) -> int:
    """Store the last row's `solution` for the coefficients: its rows, mean and scales.

    Parameters
    ----------
    loadings, solution : ndarray
        Fields of `DiffuseWorkspace`.
    count : int
        Number of diffuse coefficients.
    records : ndarray
        `Outputs.smoother_factors` and its diffuse records.
    offset : int
        First unused index of the records.

    Returns
    -------
    int
        The next offset.
    """
    n, previous_column = len(loadings) // 2, get_column_offsets(loadings)[0]
    for i in range(count + 1):
        copy_entries((records, 0, offset + i * count), (solution, i if i < count else n, previous_column), count)
    copy_entries((records, 0, offset + count * (count + 1)), (solution, n + 1, 0), count)
    return offset + count * (count + 2)
