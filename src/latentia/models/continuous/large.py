"""The matrices of a nonlinear model that has too many states or observed columns for dense ones."""

from typing import cast

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.validation import describe_first_entry, to_finite_array
from latentia.models.continuous.gaussian import MAX_STATES
from latentia.numerics.sparse import SparseMatrix, compress_matrix

MAX_ENSEMBLE_STATES = 10_000_000


def is_large_matrix(value: object) -> bool:
    """Test whether a constructor's argument is a constant matrix, or a diagonal, that is too large to store densely.

    Parameters
    ----------
    value : object

    Returns
    -------
    bool
    """
    shape = getattr(value, "shape", (len(value),) if isinstance(value, list | tuple) else ())
    return 1 <= len(shape) <= 2 and max(shape) > MAX_STATES


def densify_matrix[T](value: T) -> T | Floats:
    """Convert a SciPy sparse matrix to an array.

    Parameters
    ----------
    value : object

    Returns
    -------
    object
        Any other value is unchanged.
    """
    return cast(Floats, value.toarray()) if hasattr(value, "toarray") else value


def parse_large_matrix(name: str, value: object) -> SparseMatrix:
    """Validate an argument for which `is_large_matrix` holds. A covariance must be diagonal.

    Parameters
    ----------
    name : str
        Constructor argument.
    value : array_like, SciPy sparse array or SparseMatrix

    Returns
    -------
    SparseMatrix
    """
    if not (isinstance(value, SparseMatrix) or hasattr(value, "toarray")):
        value = to_finite_array(name, value)
        if value.ndim == 1 and name.endswith("_cov"):
            value = SparseMatrix((len(value), len(value)), np.arange(len(value)), np.arange(len(value)), value)
        else:
            value = np.atleast_2d(value)
    matrix = compress_matrix(cast(Floats, value))
    if (size := max(matrix.shape)) > MAX_ENSEMBLE_STATES:
        raise ModelError(t"{name:parameter} has an axis of length {size:,}, past the limit of {MAX_ENSEMBLE_STATES:,}.")
    if not np.isfinite(matrix.values).all():
        raise ModelError(t"{name:parameter} has an entry that is not finite.")
    if name.endswith("_cov") and (matrix.rows != matrix.columns).any():
        raise ModelError(t"{name:parameter} has {size:,} rows, so it must be diagonal. The limit is {MAX_STATES:,}.")
    if name.endswith("_cov") and (is_negative := matrix.diagonal() < 0).any():
        raise ModelError(t"{describe_first_entry(name, matrix.diagonal(), is_negative)}, but it is a variance.")
    return matrix
