"""Diagonal and spherical covariances, stored as variances of shape (K, D) so that their cost is linear in D."""

from dataclasses import dataclass
from typing import override

import numpy as np

from latentia.backends.cpu.cholesky import CholeskyFactors
from latentia.core.arrays import Bools, Floats
from latentia.core.messages import Message, Option
from latentia.parameters.constraints import POSITIVE, StructuredConstraint
from latentia.parameters.covariances import (
    NONPOSITIVE_VARIANCE,
    UNEQUAL_TIED_MATRIX,
    FactorizingReparameterization,
    reject_violations,
)
from latentia.parameters.reparameterization import Reparameterization

_NOT_SPHERICAL = Message(t"is not a multiple of the identity, as {Option('structure', 'spherical')} requires")


def expand_variances(variances: Floats) -> Floats:
    """Convert variances to diagonal matrices.

    Parameters
    ----------
    variances : ndarray of shape (K, D)
        Diagonals.

    Returns
    -------
    ndarray of shape (K, D, D)
        The matrices.
    """
    matrices = np.zeros((*variances.shape, variances.shape[1]))
    np.einsum("kdd->kd", matrices)[:] = variances
    return matrices


def factorize_variances(variances: Floats) -> CholeskyFactors:
    """Factorize diagonal covariances.

    Parameters
    ----------
    variances : ndarray of shape (K, D)
        Diagonals.

    Returns
    -------
    CholeskyFactors
        Each matrix holds only its diagonal, with shape (K, D, 1).
    """
    variances = np.where(variances > 0, variances, np.nan)
    root = np.sqrt(variances)[:, :, None]
    return CholeskyFactors(root, 1 / root, 1 / variances[:, :, None], np.log(variances).sum(axis=1))


@dataclass(frozen=True)
class Variances(StructuredConstraint):
    """Positive variances of shape (K, D). The methods mirror those of `Covariance`.

    Attributes
    ----------
    is_spherical, tied : bool
        Whether the variances are equal across columns, and across states.
    """

    is_spherical: bool = False
    tied: bool = False

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        is_not_spherical = self.is_spherical & (value != value[:, :1])
        violations = {
            NONPOSITIVE_VARIANCE: value <= 0,
            _NOT_SPHERICAL: is_not_spherical,
            UNEQUAL_TIED_MATRIX: self.tied & (value != value[0]),
        }
        reject_violations(name, violations)
        return value

    @override
    def create_reparameterization(
        self, base: Floats, fixed_mask: Bools | None, factors: CholeskyFactors | None = None
    ) -> VarianceReparameterization:
        return VarianceReparameterization(base, self._get_free_mask(base, fixed_mask))

    def project_onto_structure(self, targets: Floats, current: Floats, fixed_mask: Bools | None) -> Floats:
        """Maximize the likelihood of data with given sample variances, subject to the structure.

        Parameters
        ----------
        targets, current : ndarray of shape (K, D)
            Sample variances, already pooled if `tied`, and the current variances.
        fixed_mask : ndarray of bool or None
            Entries that keep their current values.

        Returns
        -------
        ndarray of shape (K, D)
            The maximum-likelihood variances.
        """
        if self.is_spherical:
            targets = targets.mean(axis=1, keepdims=True).repeat(targets.shape[1], axis=1)
        return targets if fixed_mask is None else np.where(self._get_free_mask(current, fixed_mask), targets, current)

    def apply_floors(self, variances: Floats, floors: Floats) -> Floats:
        """Return the most likely variances of this structure that are at least `floors`.

        Parameters
        ----------
        variances, floors : ndarray of shape (K, D)
            Sample variances, and their lower bounds.

        Returns
        -------
        ndarray of shape (K, D)
            The bounded variances.
        """
        if self.is_spherical:
            variances = self.project_onto_structure(variances, variances, None)
            floors = floors.max(axis=1, keepdims=True)
        return np.maximum(variances, floors.max(axis=0) if self.tied else floors)

    @override
    def _get_free_mask(self, base: Floats, fixed_mask: Bools | None) -> Bools:
        """Return which distinct variances are free. A shared axis has length 1."""
        if fixed_mask is None:
            return np.ones((1 if self.tied else base.shape[0], 1 if self.is_spherical else base.shape[1]), bool)
        return ~np.any(fixed_mask, axis=(0,) * self.tied + (1,) * self.is_spherical, keepdims=True)


class VarianceReparameterization(FactorizingReparameterization):
    """The logarithm of each free standard deviation's ratio to its base value.

    Parameters
    ----------
    base : ndarray of shape (K, D)
        Value at the zero vector.
    free_mask : ndarray of bool, shape (K or 1, D or 1)
        Distinct variances that are free.
    """

    def __init__(self, base: Floats, free_mask: Bools) -> None:
        self.base, self.size, self._free_mask = base, int(np.count_nonzero(free_mask)), free_mask

    @override
    def to_unconstrained(self, value: Floats, factors: CholeskyFactors | None = None) -> Floats:
        state_count, column_count = self._free_mask.shape
        return np.log((value / self.base)[:state_count, :column_count][self._free_mask]) / 2

    @override
    def _compute_factorized(self, vector: Floats) -> tuple[Floats, CholeskyFactors]:
        steps = np.zeros(self._free_mask.shape)
        steps[self._free_mask] = vector
        variances = self.base * POSITIVE.apply_steps(1.0, steps) ** 2
        return variances, factorize_variances(variances)

    @override
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        shared_axes = tuple(axis for axis, length in enumerate(self._free_mask.shape) if length == 1)
        entry_gradients = 2 * gradient * self.from_unconstrained(vector)
        return np.sum(entry_gradients, axis=shared_axes, keepdims=True)[self._free_mask]

    @override
    def move_origin(self, base: Floats) -> Reparameterization:
        return VarianceReparameterization(base, self._free_mask)
