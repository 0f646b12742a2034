"""Gaussians as covariance square roots, and the QR update on them.

A Gaussian is a `factor` with a column for each variable and a row for each independent source of noise, so that its
covariance is factorᵀ factor. The first `size` rows are upper triangular, dense rows follow, and the last row is
scratch. Merging the dense rows into the triangle by orthogonal steps changes no covariance, and leaves row j holding
the innovation of variable j given those before it. With the observations first, that is the Kalman update.
"""

import math

from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step
from latentia.jit.row_vectors import (
    apply_reflection,
    clear_vectors,
    copy_entries,
    copy_vectors,
    get_entry,
    write_product,
)

# Below this, a sum of squares has lost digits to underflow, and a reflection made from it is not orthogonal.
_UNDERFLOW = 1e-300


@inline_step
def triangularize(factor: Floats, size: int, dense_count: int, tolerances: Floats, first: int = 0) -> None:
    """Merge the dense rows into the triangle by Householder reflections, keeping its diagonal ≥ 0.

    Variable j is skipped, with a zero on the diagonal, if its standard deviation is at most `tolerances[0, j]`.
    That is infinite for a missing cell, and negative to never skip. Each skipped variable needs a spare dense row.

    Parameters
    ----------
    factor : ndarray
    size : int
        Number of variables.
    dense_count : int
        Number of dense rows.
    tolerances : ndarray of shape (1, size)
    first : int, default 0
        Number of leading variables that no dense row affects.
    """
    products, width, is_stale = (factor, len(factor) - 1, 0), factor.shape[1], True
    for j in range(first, size):
        tolerance, pivot = get_entry((tolerances, 0, j)), get_entry((factor, j, j))
        if is_stale and tolerance < math.inf:
            write_product(products, (factor, size, j), width, (factor, size, 0), width, dense_count, width)
        squares, is_stale = get_entry((factor, len(factor) - 1, j)), True
        norm = math.sqrt(pivot * pivot + squares)
        if tolerance == math.inf or norm <= tolerance:
            copy_vectors((factor, size + dense_count, 0), (factor, j, 0), width)
            clear_vectors((factor, j, 0), width)
            dense_count += 1
        elif not squares < _UNDERFLOW:
            inverse, is_stale = 1 / norm, False
            row_count, cosine = dense_count if j < size - 1 else 0, pivot * inverse
            apply_reflection(
                (factor, j, 0), (factor, size, 0), products, width, row_count, j, cosine, inverse, 1 / (norm + pivot)
            )


@inline_step
def write_covariance(
    factor: Floats, first_row: int, row_count: int, first_column: int, n: int, out: Floats, t: int, is_upper: bool
) -> None:
    """Set out[t] to the flattened covariance that some rows give the n variables from `first_column` on.

    Rows that are known to be upper triangular take half the work.

    Parameters
    ----------
    factor, out : ndarray
    first_row, row_count, first_column, n : int
    t : int
        Row index.
    is_upper : bool
    """
    scratch, width = len(factor) - 1, factor.shape[1]
    for i in range(n):
        weights, rows = (factor, first_row, first_column + i), (factor, first_row, first_column)
        write_product((factor, scratch, 0), weights, width, rows, width, i + 1 if is_upper else row_count, n)
        copy_entries((out, t, i * n), (factor, scratch, 0), n)
