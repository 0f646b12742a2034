"""A least-squares problem in up to n coefficients δ, updated one equation at a time by Givens rotations.

Each row of `information` is an equation R · δ = b + N(0, 1), and the rows form an upper triangle. Columns 0 to n - 1
hold R and column n holds b. The next n hold the squared magnitude of the terms that each entry of R was computed
from, which tells an entry that is small in the data's units from one that is rounding error. No equation is ever
discarded for being weak: rank is judged on a copy, each time that a result is needed.
"""

import math

from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step
from latentia.jit.row_vectors import get_entry, set_entry

RANK_TOLERANCE = 1e-11  # An entry below this fraction of its terms' magnitude determines nothing.
_MIN_PIVOT_RATIO = 1e-3
_MIN_PIVOT = 1e-150  # Below this, a variance overflows.


@inline_step
def compute_rotation(pivot: float, entry: float) -> tuple[float, float]:
    """Return the cosine and sine that rotate a nonzero `entry` into `pivot`, leaving that positive.

    Parameters
    ----------
    pivot, entry : float

    Returns
    -------
    cosine, sine : float
    """
    norm = math.sqrt(pivot * pivot + entry * entry)
    if not 1e-150 < norm < 1e150:
        norm = math.hypot(pivot, entry)
    return pivot / norm, entry / norm


@inline_step
def _rotate_equations(information: Floats, target: int, source: int, column: int, first: int, count: int) -> None:
    """Rotate two equations, both zero before column `first`, so that `source` has a zero in `column`."""
    n = len(information) // 2 - 1
    magnitude = get_entry((information, target, n + 1 + column)) + get_entry((information, source, n + 1 + column))
    if get_entry((information, source, column)) != 0:
        c, s = compute_rotation(get_entry((information, target, column)), get_entry((information, source, column)))
        for index in range(first, count + 1):
            j = index if index < count else n
            u, v = get_entry((information, target, j)), get_entry((information, source, j))
            set_entry((information, target, j), c * u + s * v)
            set_entry((information, source, j), c * v - s * u)
        for j in range(n + 1 + first, n + 1 + count):
            u, v = get_entry((information, target, j)), get_entry((information, source, j))
            set_entry((information, target, j), c * c * u + s * s * v)
            set_entry((information, source, j), c * c * v + s * s * u)
    set_entry((information, target, n + 1 + column), magnitude)
    set_entry((information, source, n + 1 + column), 0.0)
    set_entry((information, source, column), 0.0)


@inline_step
def insert_equation(information: Floats, top: int, source: int, first: int, count: int) -> float:
    """Merge row `source` into the triangle at row `top`, from column `first` on.

    Parameters
    ----------
    information : ndarray
        Fields of `DiffuseWorkspace`.
    top, source, first : int
    count : int
        Number of diffuse coefficients.

    Returns
    -------
    float
        The equation's squared residual.
    """
    n = len(information) // 2 - 1
    for j in range(first, count):
        _rotate_equations(information, top + j, source, j, j, count)
    residual = get_entry((information, source, n))
    set_entry((information, source, n), 0.0)
    return residual * residual


@inline_step
def extract_equation(information: Floats, index: int, count: int) -> None:
    """Rotate all that involves coefficient `index` into row n. The other rows stay triangular, without it.

    Parameters
    ----------
    information : ndarray
        Fields of `DiffuseWorkspace`.
    index : int
        Index of a coefficient.
    count : int
        Number of diffuse coefficients.
    """
    n = len(information) // 2 - 1
    for j in range(2 * n + 1):
        set_entry((information, n, j), get_entry((information, index, j)))
    for i in range(index - 1, -1, -1):
        _rotate_equations(information, n, i, index, i, count)


@inline_step
def delete_coefficient(information: Floats, index: int, count: int) -> None:
    """Remove row and column `index` from the triangle, and that column from row n.

    Parameters
    ----------
    information : ndarray
        Fields of `DiffuseWorkspace`.
    index : int
        Index of a coefficient.
    count : int
        Number of diffuse coefficients.
    """
    n = len(information) // 2 - 1
    for row in range(count):
        target = row if row < count - 1 else n
        source = target + (index <= target < n)
        for j in range(count - 1):
            set_entry((information, target, j), get_entry((information, source, j + (j >= index))))
            set_entry((information, target, n + 1 + j), get_entry((information, source, n + 1 + j + (j >= index))))
        set_entry((information, target, n), get_entry((information, source, n)))


@inline_step
def is_significant(information: Floats, row: int, column: int) -> bool:
    """Return whether an entry of R is more than rounding error.

    Parameters
    ----------
    information : ndarray
        Fields of `DiffuseWorkspace`.
    row, column : int

    Returns
    -------
    bool
    """
    magnitude = get_entry((information, row, len(information) // 2 + column))
    return abs(get_entry((information, row, column))) > RANK_TOLERANCE * math.sqrt(magnitude)


@inline_step
def is_well_conditioned(information: Floats, count: int) -> bool:
    """Return whether every pivot is significant, and not much smaller than the rest of its column.

    Parameters
    ----------
    information : ndarray
        Fields of `DiffuseWorkspace`.
    count : int
        Number of diffuse coefficients.

    Returns
    -------
    bool
    """
    for j in range(count):
        for i in range(j):
            if abs(get_entry((information, j, j))) < _MIN_PIVOT_RATIO * abs(get_entry((information, i, j))):
                return False
        if not is_significant(information, j, j):
            return False
    return True


@inline_step
def reveal_rank(information: Floats, count: int) -> float:
    """Copy the triangle to the rows after n, with a zero row for each coefficient that is undetermined.

    Parameters
    ----------
    information : ndarray
        Fields of `DiffuseWorkspace`.
    count : int
        Number of diffuse coefficients.

    Returns
    -------
    float
        Log of the integral of exp(-|R · δ - b|² / 2) / √2π per coefficient, over those that are determined.
    """
    n = len(information) // 2 - 1
    top, log_integral, determinant = n + 1, 0.0, 1.0
    for i in range(count):
        for j in range(i, count):
            set_entry((information, top + i, j), get_entry((information, i, j)))
            set_entry((information, top + i, top + j), get_entry((information, i, top + j)))
        set_entry((information, top + i, n), get_entry((information, i, n)))
    for i in range(count):
        pivot = abs(get_entry((information, top + i, i)))
        if pivot > _MIN_PIVOT and is_significant(information, top + i, i):
            determinant *= pivot
            if not 1e-100 < determinant < 1e100:
                log_integral, determinant = log_integral - math.log(determinant), 1.0
        else:
            set_entry((information, top + i, i), 0.0)
            log_integral -= insert_equation(information, top, top + i, i + 1, count) / 2
    return log_integral - math.log(determinant)
