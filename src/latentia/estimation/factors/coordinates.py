"""Rotations of the factors, which leave the likelihood unchanged, and coordinates that exclude them."""

from collections.abc import Mapping

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.models.continuous.factors import DynamicFactor

type Values = dict[str, Floats]  # Arrays by the keys of `DynamicFactor.params`.
VARIANCES = "observation_variances"


def transform_factors(values: Values, matrix: Floats) -> Values:
    """Express the parameters in terms of new factors g, where f = matrix · g.

    Parameters
    ----------
    values : dict of str to ndarray
    matrix : ndarray of shape (k, k)
        Nonsingular. Unless it is orthogonal, it changes the covariance of the innovations.

    Returns
    -------
    dict of str to ndarray
    """
    changes = {"loadings": values["loadings"] @ matrix}
    if "coefficients" in values:
        changes["coefficients"] = np.linalg.inv(matrix) @ values["coefficients"] @ matrix
    return values | changes


def rotate_to_principal_axes(model: DynamicFactor) -> DynamicFactor:
    """Apply the rotation that `lt.DynamicFactor` documents.

    Parameters
    ----------
    model : DynamicFactor

    Returns
    -------
    DynamicFactor
        An equivalent model, which depends on neither the order nor the units of the columns.
    """
    values, root = dict(model.params), model.get_initial_state().root[:, : model.factors]
    variances = ((values["loadings"] @ root.T) ** 2).sum(axis=1) + values[VARIANCES]
    left, _, right = np.linalg.svd(values["loadings"] / np.sqrt(variances)[:, None], full_matrices=False)
    signs = np.sign(left[abs(left).argmax(axis=0), np.arange(model.factors)])
    return model.with_values(transform_factors(values, right.T * signs))


class FactorCoordinates:
    """One unitless coordinate per free parameter, around a model.

    Where rotations are free, the loadings of k well-separated columns are kept lower triangular. A variance is its
    floor plus the square of a coordinate, so that the floor is an ordinary point.

    Parameters
    ----------
    base : DynamicFactor
        The model at the zero vector.
    free_masks : mapping of str to ndarray of bool
        Entries to estimate.
    scales, floors : ndarray of shape (columns,)
        Each column's standard deviation, and the least variance of its noise.
    can_rotate : bool
        Whether all loadings and coefficients are free.

    Attributes
    ----------
    origin : dict of str to ndarray
        The parameters of `base` after the rotation, with each variance replaced by its square root above the floor.
    """

    def __init__(
        self, base: DynamicFactor, free_masks: Mapping[str, Bools], scales: Floats, floors: Floats, can_rotate: bool
    ) -> None:
        self._base, self._masks, self._floors, self._pivots = base, dict(free_masks), floors, []
        self._units = {"loadings": scales[:, None], "coefficients": np.ones(1), VARIANCES: scales, "means": scales}
        if can_rotate and base.factors > 1:
            self._pivots = _select_pivot_rows(base.params["loadings"] / scales[:, None])
            self._masks["loadings"] = mask = free_masks["loadings"].copy()
            mask[self._pivots] = np.tri(base.factors, dtype=bool)
        self.origin = self._convert_model(base)

    def _convert_model(self, model: DynamicFactor) -> Values:
        values = dict(model.params)
        if self._pivots:
            rotation, triangle = np.linalg.qr(values["loadings"][self._pivots].T)
            values = transform_factors(values, rotation * np.copysign(1, triangle.diagonal()))
        return values | {VARIANCES: np.sqrt(np.maximum(values[VARIANCES] - self._floors, 0))}

    def flatten_changes(self, changes: Mapping[str, Floats], power: int = -1) -> Floats:
        """Arrange the free entries of some arrays as a vector.

        Parameters
        ----------
        changes : mapping of str to ndarray
            An array for each parameter.
        power : int, default -1
            Power of each parameter's unit to multiply by: -1 for a change and 1 for a derivative.

        Returns
        -------
        ndarray of shape (coordinates,)
        """
        return np.concatenate([(changes[key] * self._units[key] ** power)[mask] for key, mask in self._masks.items()])

    def to_unconstrained(self, model: DynamicFactor) -> Floats:
        """Compute the coordinates of a model.

        Parameters
        ----------
        model : DynamicFactor

        Returns
        -------
        ndarray of shape (coordinates,)
        """
        values = self._convert_model(model)
        return self.flatten_changes({key: values[key] - self.origin[key] for key in self._masks})

    def from_unconstrained(self, vector: Floats) -> tuple[DynamicFactor, Floats]:
        """Build the model at some coordinates.

        Parameters
        ----------
        vector : ndarray of shape (coordinates,)

        Returns
        -------
        model : DynamicFactor
        variance_slopes : ndarray of shape (columns,)
            The derivative of each variance with respect to its signed square root.
        """
        values, offset = {}, 0
        for key, mask in self._masks.items():
            change, count = np.zeros(mask.shape), int(mask.sum())
            change[mask], offset = vector[offset : offset + count], offset + count
            values[key] = self.origin[key] + change * self._units[key]
        roots = values[VARIANCES]
        values[VARIANCES] = np.where(self._masks[VARIANCES], self._floors + roots**2, self._base.params[VARIANCES])
        return self._base.with_values(values), 2 * roots


def _select_pivot_rows(matrix: Floats) -> list[int]:
    """Select as many rows as there are columns, each the farthest from the span of those before it."""
    pivots: list[int] = []
    for _ in range(matrix.shape[1]):
        squared_norms = (matrix**2).sum(axis=1)
        squared_norms[pivots] = -1
        pivots.append(index := int(squared_norms.argmax()))
        matrix = matrix - np.outer(matrix @ matrix[index], matrix[index] / (squared_norms[index] or 1))
    return pivots
