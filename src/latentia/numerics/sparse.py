"""A sparse matrix that is an immutable value, for the matrices of a model with too many states to store densely."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import sparse

from latentia.core.arrays import Floats
from latentia.core.validation import to_float_array
from latentia.core.values import ValueObject


class SparseMatrix(ValueObject):
    """A matrix in coordinate format.

    Parameters
    ----------
    shape : pair of int
    rows, columns, values : array_like of shape (entries,)
    """

    saved_type = "SparseMatrix"

    def __init__(self, shape: tuple[int, int], rows: ArrayLike, columns: ArrayLike, values: ArrayLike) -> None:
        self.shape = (int(shape[0]), int(shape[1]))
        self.rows, self.columns = np.array(rows, np.int64), np.array(columns, np.int64)
        self.values = to_float_array("values", values)

    @cached_property
    def compressed(self) -> sparse.csr_array:
        """The matrix as SciPy multiplies it."""
        return sparse.csr_array((self.values, (self.rows, self.columns)), self.shape)

    def diagonal(self) -> Floats:
        """Return the diagonal, as `ndarray.diagonal` does.

        Returns
        -------
        ndarray
        """
        return np.asarray(self.compressed.diagonal())


def compress_matrix(matrix: Floats | sparse.sparray | SparseMatrix) -> SparseMatrix:
    """Keep the nonzero entries of a dense or SciPy matrix.

    Parameters
    ----------
    matrix : ndarray, SciPy sparse array or SparseMatrix

    Returns
    -------
    SparseMatrix
    """
    if isinstance(matrix, SparseMatrix):
        return matrix
    return SparseMatrix(matrix.shape, *sparse.find(matrix))
