"""The layout and the shared steps of the Kalman filter and smoother in covariance form.

This form needs less arithmetic than the square-root form, skips the zeros of sparse matrices, and has a simple
adjoint. It is less accurate where variances cancel, so each kernel bounds its own cancellation and reports failure
beyond that bound. The caller then uses the square-root form.

A state is one matrix [P | mean | loadings] of n rows, so one product predicts or updates all of it. The k columns of
loadings are those of the diffuse coefficients (de Jong 1991), and are dropped once they have decayed. The `mean_count`
is 1 + k until then, and 1 afterwards.
"""

from typing import NamedTuple

from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import inline_step
from latentia.jit.row_builder import VECTOR_LENGTH
from latentia.jit.row_vectors import get_entry, set_entry
from latentia.jit.small_matrices import DENSE, add_symmetric, transpose_matrix, write_sparse_product

# The matrices of `work` that both passes use. Each pass numbers its own from `SHARED_MATRIX_COUNT`.
PRODUCT, TRANSPOSED, NOISE, MAGNITUDES, SHARED_MATRIX_COUNT = range(5)
_MIN_DENSE_SIZE, _MIN_DENSE_FRACTION = 5, 0.4  # From here, a product is faster in tiles than over the nonzero entries.


class FilterRecords(NamedTuple):
    """What the backward pass reads, for d columns, innovation covariance S and gain K. Unused arrays have no rows."""

    gains: Floats  # d rows for each row of data: -[S⁻¹ | Kᵀ | S⁻¹ · (predicted - observed)], each part padded.
    states: Floats  # n rows for each row of data: the filtered state.
    mean_counts: Ints  # (rows,)
    triangles: Floats  # (sequences, k + 1, ·): the least-squares problem in the diffuse coefficients.


@inline_step
def pad_width(size: int) -> int:
    """Round a size up to a multiple of `VECTOR_LENGTH`.

    Parameters
    ----------
    size : int

    Returns
    -------
    int
    """
    return (size + VECTOR_LENGTH - 1) & -VECTOR_LENGTH


@inline_step
def find_pattern(stack: Floats, is_transposed: bool, work: Floats, matrix_index: int, pattern: Ints) -> None:
    """Find the entries that are nonzero in any matrix of a stack.

    Parameters
    ----------
    stack : ndarray of shape (·, rows, n)
    is_transposed : bool
        Whether to describe the transposes, which must be square.
    work : ndarray
    matrix_index : int
        The matrix of `work` that receives each entry's largest magnitude.
    pattern : ndarray of shape (rows, n + 1)
        Output for `write_sparse_product`.
    """
    total = 0
    for i in range(stack.shape[1]):
        count = 0
        for k in range(stack.shape[2]):
            row, column, magnitude = k if is_transposed else i, i if is_transposed else k, 0.0
            for t in range(len(stack)):
                entry = abs(get_entry((stack, t, row, column)))
                magnitude = magnitude if magnitude > entry else entry
            set_entry((work, matrix_index, i, k), magnitude)
            if magnitude != 0:
                count += 1
                pattern[i, count] = k
        pattern[i, 0], total = count, total + count
    if stack.shape[2] >= _MIN_DENSE_SIZE and total > _MIN_DENSE_FRACTION * stack.shape[1] * stack.shape[2]:
        pattern[0, 0] = DENSE


@inline_step
def propagate_state(
    target: Floats, state: Floats, dynamics: Floats, index: int, is_transposed: bool, pattern: Ints,
    work: Floats, mean_count: int,
) -> None:  # fmt: skip
    """Compute `target = [F P Fᵀ | F · means] + work[NOISE]`, leaving (F P)ᵀ in `work[TRANSPOSED]`.

    Parameters
    ----------
    target, state : ndarray
    dynamics : ndarray of shape (·, n, n)
    index : int
        The entry of `dynamics` to use.
    is_transposed : bool
        Whether F is its transpose.
    pattern : ndarray
        The sparsity pattern of F.
    work : ndarray
    mean_count : int
    """
    n, weights = dynamics.shape[1], (dynamics, index, 0, 0)
    product, transposed = (work, PRODUCT, 0, 0), (work, TRANSPOSED, 0, 0)
    write_sparse_product(product, weights, is_transposed, state, n, pattern, n + mean_count, False)
    transpose_matrix(transposed, product, n, n)
    write_sparse_product(target, weights, is_transposed, transposed, n, pattern, n, True)
    add_symmetric(target, (work, NOISE, 0, 0), target, product, n, n + mean_count)
