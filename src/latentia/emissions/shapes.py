"""Conversion of coefficients and covariances from any unambiguous shape to the canonical one."""

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.core.validation import to_finite_array
from latentia.parameters.covariances import Covariance
from latentia.parameters.variances import Variances


def parse_coefficients(
    name: str, value: ArrayLike | None, *, order: int = 0, input_count: int = 0, is_tied: bool = False
) -> Floats | None:
    """Validate the coefficients of the lags or of the inputs.

    Parameters
    ----------
    name : str
        "coefficients" or "input_coefficients".
    value : array_like or None
        Value received. The column axis may be omitted if D is 1.
    order, input_count : int
        Numbers of lags and of inputs.
    is_tied : bool, default False
        Whether a flat list may hold the coefficients that all states share, for one column.

    Returns
    -------
    ndarray of shape (K, D, order·D + input_count), or None
    """
    if value is None:
        return None
    given = array = to_finite_array(name, value)
    if is_tied and array.ndim < 2 and array.size == order + input_count:
        array = array.reshape(1, -1)
    if array.ndim == 1 or (array.ndim == 2 and array.shape[1] == order + input_count):
        array = array.reshape(len(array), 1, -1)
    if array.ndim != 3 or array.shape[2] != order * array.shape[1] + input_count:
        constraint = (
            f"for order {order} it must be (states, D, {order}·D)"
            if name == "coefficients"
            else f"for {input_count} input(s) it must be (states, D, {input_count})"
        )
        raise ModelError(t"{name:parameter} has shape {given.shape}, but {constraint}.")
    return array


def parse_covariances(
    name: str, value: ArrayLike | None, structure: str, constraint: Covariance | Variances, others: dict[str, Floats]
) -> Floats | None:
    """Validate covariances.

    Parameters
    ----------
    name, structure : str
        Parameter name, and "full", "diagonal" or "spherical".
    value : array_like or None
        Value received.
    constraint : Covariance or Variances
        Constraint that implements `structure`.
    others : dict of ndarray
        The other parameters that have values, which determine K and D.

    Returns
    -------
    ndarray or None
        Shape (K, D, D) if `structure` is "full", otherwise (K, D). K is 1 if tied and not yet known.
    """
    if value is None:
        return None
    array = to_finite_array(name, value)
    shape, reference = array.shape, next(iter(others.values()), None)
    column_count = 1 if reference is None else reference.shape[1]
    tied_shape = {"spherical": (), "diagonal": (column_count,), "full": (column_count, column_count)}[structure]
    is_single = array.size == 1 or shape == tied_shape or (reference is None and array.ndim == len(tied_shape))
    if constraint.tied and is_single:
        array = array.reshape(1, *(shape if array.size > 1 else ()))
    elif array.ndim == 0:
        array = array[None]
    if array.ndim == 1 and (column_count == 1 or structure == "spherical"):
        array = array[:, None].repeat(column_count, axis=1)
        is_variances = True
    else:
        is_variances = array.ndim == 2 and (structure == "diagonal" or array.shape[1] == 1)
    if not is_variances and (array.ndim != 3 or array.shape[1] != array.shape[2]):
        context = "" if reference is None else f" with {next(iter(others))} of shape {reference.shape}"
        raise ModelError(
            t"{name:parameter} has shape {shape}, which is ambiguous or wrong for {Option('structure', structure)}"
            t"{context}. Pass shape (states, columns, columns)."
        )
    if structure == "full" and is_variances:
        array = array[:, :, None]
    elif structure != "full" and not is_variances:
        matrices, array = array, array.diagonal(axis1=1, axis2=2).copy()
        if (is_dense := np.count_nonzero(matrices, axis=(1, 2)) > np.count_nonzero(array, axis=1)).any():
            expected = "a multiple of the identity" if structure == "spherical" else "diagonal"
            raise ModelError(
                t"{name:parameter}[{is_dense.argmax()}] must be {expected} for {Option('structure', structure)}."
            )
    if constraint.tied and reference is not None and len(array) == 1:
        array = np.repeat(array, len(reference), axis=0)
    return constraint.validate_value(name, array)
