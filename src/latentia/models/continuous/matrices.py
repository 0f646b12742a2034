"""Parsing and evaluation of a model's matrices, each a constant, an array with a time axis or a function of the row."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import DataError, LatentiaError, ModelError
from latentia.core.validation import to_finite_array
from latentia.inference.row_window import RowWindow
from latentia.jit.functions.signatures import Function, list_accepted_arguments, list_parameters
from latentia.models.continuous.datasets import INPUTS_OPTION
from latentia.models.continuous.matrix_functions import VectorizedFunction
from latentia.models.continuous.params import Params
from latentia.models.continuous.stationary import StationarySpecification, parse_specification
from latentia.parameters.covariance_roots import compute_covariance_roots

type Matrix = Floats | Function
type MatrixLike = ArrayLike | Function

# The axes of each matrix: n states, d observed columns and k inputs.
AXES = {
    "dynamics": "nn",
    "observation": "dn",
    "dynamics_cov": "nn",
    "observation_cov": "dd",
    "initial_mean": "n",
    "initial_cov": "nn",
    "control": "nk",
    "dynamics_offset": "n",
    "observation_offset": "d",
}
NOISE_NAMES = ("dynamics_cov", "observation_cov")
_AXIS_LABELS = {"n": "states", "d": "columns", "k": "inputs"}
_ARGUMENTS = ("t", "dt", "u", "params")
_TRANSITION_NAMES = ("dynamics", "dynamics_cov", "control", "dynamics_offset")


def parse_matrix(name: str, value: MatrixLike | None) -> Matrix | StationarySpecification | None:
    """Validate a constructor's matrix argument.

    Parameters
    ----------
    name : str
        A key of `AXES`.
    value : array_like, callable or None
        The argument.

    Returns
    -------
    ndarray, callable, str, tuple or None
        An array has the matrix's rank, or one more for time. Only `initial_cov` can be a string or a tuple.
    """
    if value is None:
        return None
    if name == "initial_cov" and (specification := parse_specification(value)):
        return specification
    if callable(value):
        for parameter in list_parameters(value):
            if parameter.name not in _ARGUMENTS and parameter.default is parameter.empty:
                raise ModelError(
                    t'The function for {name:parameter} takes "{parameter.name}", but a matrix may depend only on t, '
                    t"dt, u and params. For a function of the state, use lt.NonlinearGaussian."
                )
        return value
    array = _convert_to_matrix(name, value)
    if array.ndim > (max_rank := len(AXES[name]) + (not name.startswith("initial"))):
        raise ModelError(t"{name:parameter} has shape {array.shape}, but it must have at most {max_rank} axes.")
    if name.endswith("_cov") and array.shape[-1] == array.shape[-2]:
        if name == "initial_cov":
            find_diffuse_states(array)
        stack = np.where(np.isinf(array), 0, array).reshape(-1, *array.shape[-2:])
        compute_covariance_roots(stack, lambda i: t"{name:parameter}[{i}]" if array.ndim == 3 else t"{name:parameter}")
    return array


def find_diffuse_states(covariance: Floats) -> Bools:
    """Find the states with infinite initial variance, and check that they are uncorrelated.

    Parameters
    ----------
    covariance : ndarray of shape (n, n)
        Initial covariance.

    Returns
    -------
    ndarray of bool, shape (n,)
        The diffuse states.
    """
    diffuse_mask, off_diagonal = np.isinf(covariance.diagonal()), covariance.copy()
    np.fill_diagonal(off_diagonal, 0)
    if np.isinf(off_diagonal).any() or off_diagonal[diffuse_mask].any():
        raise ModelError(
            t"In {'initial_cov':parameter}, inf marks a diffuse state. It must be on the diagonal, with zeros in the "
            t"rest of its row and column."
        )
    return diffuse_mask


def _convert_to_matrix(name: str, value: ArrayLike) -> Floats:
    if name == "initial_cov" and (entries := np.asarray(value, object)).ndim <= 2:
        is_infinite = np.asarray(entries == np.inf, bool)
        array = np.where(is_infinite, np.inf, to_finite_array(name, np.where(is_infinite, 0, entries).tolist()))
    else:
        array = to_finite_array(name, value)
    return expand_matrix(name, array)


def expand_matrix(name: str, array: Floats) -> Floats:
    """Expand a scalar to 1 × 1, and a vector to a covariance's diagonal, a column of `control` or otherwise a row.

    Parameters
    ----------
    name : str
        A key of `AXES`.
    array : ndarray

    Returns
    -------
    ndarray
    """
    if array.ndim >= len(AXES[name]):
        return array
    vector = array.ravel()
    if len(AXES[name]) == 1:
        return vector
    if name.endswith("_cov") and len(vector) > 1:
        return np.diag(vector)
    return vector[:, None] if name == "control" else vector[None]


def infer_dimensions(arrays: Mapping[str, Floats]) -> dict[str, int]:
    """Read the model's dimensions from its matrices, or raise ModelError if two disagree.

    Parameters
    ----------
    arrays : mapping of str to ndarray
        Matrices by name.

    Returns
    -------
    dict of str to int
        The lengths of those of the axes "n", "d" and "k" that occur.
    """
    dimensions: dict[str, tuple[int, str]] = {}
    for name, array in arrays.items():
        for axis, size in zip(AXES[name], array.shape[-len(AXES[name]) :], strict=True):
            expected_size, source = dimensions.setdefault(axis, (size, name))
            if size == expected_size:
                continue
            if source == name:
                raise ModelError(t"{name:parameter} has shape {array.shape}, but it must be square.")
            label = ("state" if axis == "n" else "observed column") + "s" * (expected_size > 1)
            raise ModelError(
                t"{name:parameter} has shape {array.shape}, but {source} has shape {arrays[source].shape}, which "
                t"implies {expected_size} {label}. {name} must be {_describe_axes(name)}, after any time axis."
            )
    return {axis: size for axis, (size, _) in dimensions.items()}


def _describe_axes(name: str) -> str:
    return f"({', '.join(_AXIS_LABELS[axis] for axis in AXES[name])})"


def probe_function(name: str, function: Function, params: Params, dt: float = 1.0) -> Floats:
    """Evaluate a matrix function without data, on the first row that uses it.

    Parameters
    ----------
    name : str
        A key of `AXES`.
    function : callable
        A function that does not take `u`.
    params : dict, float, ndarray or None
        The model's `params`.
    dt : float, default 1
        Time step.

    Returns
    -------
    ndarray
        The matrix.
    """
    arguments = {"t": int(name in _TRANSITION_NAMES), "dt": dt, "params": copy_params(params)}
    value = function(**{key: arguments[key] for key in list_accepted_arguments(function, _ARGUMENTS)})
    if isinstance(value, float) and math.isfinite(value):  # A stationary start calls this for every trial model.
        return np.array(value, ndmin=len(AXES[name]))
    return _convert_to_matrix(name, value)


def copy_params(params: Params) -> Params:
    """Return `params` in a form that a user's function cannot modify for later calls.

    Parameters
    ----------
    params : dict, float, ndarray or None

    Returns
    -------
    dict, float, ndarray or None
    """
    return dict(params) if isinstance(params, dict) else params


class _DistinctRows(NamedTuple):
    """One row for each distinct value of a matrix, and for every row its index among those (None for the identity)."""

    rows: Ints
    inverse: Ints | None


_FIRST_ROW = _DistinctRows(np.zeros(1, int), None)


def evaluate_stack(name: str, value: Matrix, window: RowWindow, params: Params, shape: tuple[int, ...]) -> Floats:
    """Evaluate a matrix that is not constant on a range of rows.

    Parameters
    ----------
    name : str
        A key of `AXES`.
    value : ndarray or callable
        An array with a time axis, or a function.
    window : RowWindow
        The rows.
    params : dict, float, ndarray or None
        The model's `params`.
    shape : tuple of int
        Required shape of the matrix.

    Returns
    -------
    ndarray of shape (1 or rows, *shape)
        For a covariance, its upper triangular square root.
    """
    if callable(value):
        stack, (rows, inverse) = _evaluate_function(name, value, window, params, shape)
    else:
        stack, rows, inverse = value[_index_time_axis(name, len(value), window)], np.arange(len(window)), None
    if name.endswith("_cov"):
        stack = compute_covariance_roots(
            stack, lambda i: t"{name:parameter} at row {window.get_row_number(rows[i]):row}"
        )
    return stack if inverse is None or len(stack) == 1 else stack.take(inverse, axis=0)


def _index_time_axis(name: str, length: int, window: RowWindow) -> slice | Ints:
    """Index a time axis that has an entry for each input row, or else is shared by the sequences and indexed by t."""
    dataset, origins = window.dataset, window.origins
    row_count = dataset.input_row_count
    if length == row_count and origins is None:
        source_rows = window.rows.source_rows
        return slice(window.start, window.stop) if source_rows is None else source_rows
    if origins is not None and len(origins) > 1 and length == origins.sum():
        raise ModelError(
            t"{name:parameter} has an entry for each row of the data, and none for later rows. Make it a function."
        )
    if window.t.max() >= length:
        row = window.get_row_number((window.t >= length).argmax())
        raise ModelError(
            t"{name:parameter} has a time axis of {length} entries, but row {row:row} of {row_count}"
            t"{' new rows' if origins is not None else ''} needs one more. Lengthen it, or make it a function."
        )
    return window.t


def _evaluate_function(
    name: str, function: Function, window: RowWindow, params: Params, shape: tuple[int, ...]
) -> tuple[Floats, _DistinctRows]:
    """Evaluate a function once for each distinct value of its arguments."""
    is_vectorized = isinstance(function, VectorizedFunction)
    # Signatures are cached by function, and each trial model has a new instance of a vectorized one.
    argument_names = list_accepted_arguments(type(function).__call__ if is_vectorized else function, _ARGUMENTS)
    if "u" in argument_names and window.rows.inputs is None:
        raise DataError(t"The function for {name:parameter} takes u, but the data has no inputs. Pass {INPUTS_OPTION}.")

    distinct = _FIRST_ROW
    columns: dict[str, Floats | Ints] = {}
    if set(argument_names) - {"params"}:
        used_rows = np.flatnonzero(window.transition_mask) if name in _TRANSITION_NAMES else np.arange(len(window))
        if not len(used_rows):
            return np.zeros((1, *shape)), distinct
        distinct = _find_distinct_rows(window, used_rows, argument_names, deduplicate=not is_vectorized)
        table = window.arguments.take(distinct.rows, axis=0)
        columns = {"t": table[:, 0].astype(int), "dt": table[:, 1], "u": table[:, 2:]}
    if is_vectorized:
        return cast(Floats, function(**{key: columns[key] for key in argument_names})), distinct

    rows = distinct.rows
    arguments = {key: column if key == "u" else column.tolist() for key, column in columns.items()}
    arguments["params"] = [copy_params(params)] * len(rows)
    stack = np.empty((len(rows), *shape))
    for i in range(len(rows)):
        try:
            value = function(**{key: arguments[key][i] for key in argument_names})
        except Exception as error:
            error.add_note(f"This was raised by the {name} function at row {window.get_row_number(rows[i])}.")
            raise
        # The common results are stored directly. Arrays are checked for finiteness together below.
        if isinstance(value, float):
            is_well_formed = stack.size == len(rows) and math.isfinite(value)
        else:
            is_well_formed = isinstance(value, np.ndarray) and value.shape == shape and value.dtype == float
        stack[i] = value if is_well_formed else _validate_result(name, value, shape, window.get_row_number(rows[i]))
    if np.count_nonzero(np.isfinite(stack)) < stack.size:
        invalid = np.flatnonzero(~np.isfinite(stack).reshape(len(rows), -1).all(axis=1))
        first = invalid[rows[invalid].argmin()]
        _validate_result(name, stack[first], shape, window.get_row_number(rows[first]))
    return stack, distinct


def _find_distinct_rows(
    window: RowWindow, used_rows: Ints, argument_names: Sequence[str], deduplicate: bool
) -> _DistinctRows:
    """Group rows by their arguments. Without `deduplicate`, which costs a sort, only if all are equal."""
    input_count = window.arguments.shape[1] - 2
    is_read = ["t" in argument_names, "dt" in argument_names] + ["u" in argument_names] * input_count
    keys, inverse = window.arguments.compress(is_read, axis=1).take(used_rows, axis=0), np.zeros(len(window), int)
    if (keys == keys[0]).all():
        return _DistinctRows(used_rows[:1], inverse)
    if not deduplicate:
        inverse[used_rows] = np.arange(len(used_rows))
        return _DistinctRows(used_rows, inverse if len(used_rows) < len(window) else None)
    keys = keys[:, 0] if keys.shape[1] == 1 else keys.view(f"V{8 * keys.shape[1]}")[:, 0]
    _, first_indices, inverse[used_rows] = np.unique(keys, return_index=True, return_inverse=True)
    return _DistinctRows(used_rows[first_indices], inverse)


def _validate_result(name: str, value: ArrayLike, shape: tuple[int, ...], row: int) -> Floats:
    try:
        array = _convert_to_matrix(name, value)
    except LatentiaError as error:
        raise ModelError(t"At row {row:row}, the function's {error.message}") from None
    if array.shape != shape:
        raise ModelError(
            t"The function for {name:parameter} returned shape {np.shape(value)} at row {row:row}, but it must be "
            t"{_describe_axes(name)}, which is {shape}."
        )
    return array


def multiply_rows(stack: Floats, vectors: Floats) -> Floats:
    """Multiply each row's vectors by that row's matrix.

    Parameters
    ----------
    stack : ndarray of shape (1 or rows, i, k)
        Matrices.
    vectors : ndarray of shape (..., rows, k)
        Vectors.

    Returns
    -------
    ndarray of shape (..., rows, i)
        The products.
    """
    return vectors @ stack[0].T if len(stack) == 1 else np.einsum("tik,...tk->...ti", stack, vectors)
