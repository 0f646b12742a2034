"""Positive definite covariance matrices of K states: their coordinates and their constrained M-step."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import override

import numpy as np

from latentia.backends.cpu.cholesky import CholeskyFactors, factorize_covariances
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Message, Option
from latentia.numerics.line_search import backtrack_step
from latentia.numerics.regression import invert_semidefinite
from latentia.parameters.constraints import POSITIVE, StructuredConstraint
from latentia.parameters.reparameterization import Reparameterization, VectorReader

STRUCTURES = ("full", "diagonal", "spherical")
NONPOSITIVE_VARIANCE = "has a variance that is not above zero"
UNEQUAL_TIED_MATRIX = Message(t"differs from the first, but {Option('tied', True)} requires equal covariances")
_MIN_SCORING_STEP = 1e-10  # In units of the standard deviations.


@dataclass(frozen=True)
class Covariance(StructuredConstraint):
    """Positive definite matrices of shape (K, D, D). `Variances` covers the diagonal structures.

    Attributes
    ----------
    tied : bool
        Whether all K matrices are equal.
    """

    tied: bool = False

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        variances = value.diagonal(axis1=1, axis2=2)
        sd = np.sqrt(abs(variances))
        violations = {
            NONPOSITIVE_VARIANCE: variances <= 0,
            "is not symmetric": abs(value - value.mT) > 1e-8 * sd[:, :, None] * sd[:, None, :],
            "is not positive definite": np.isnan(factorize_covariances(value).log_det),
            UNEQUAL_TIED_MATRIX: self.tied & (value != value[0]),
        }
        reject_violations(name, violations)
        return np.tril(value) + np.tril(value, -1).mT

    @override
    def create_reparameterization(
        self, base: Floats, fixed_mask: Bools | None, factors: CholeskyFactors | None = None
    ) -> CovarianceReparameterization:
        if fixed_mask is None:
            free_mask = _get_default_free_mask(self.tied, base.shape)
        else:
            free_mask = _compute_free_mask(self.tied, fixed_mask)
        return CovarianceReparameterization(base, free_mask, factors or factorize_covariances(base))

    def project_onto_structure(self, targets: Floats, current: Floats, fixed_mask: Bools | None) -> Floats:
        """Maximize the likelihood of data with given sample covariances, subject to the fixed entries.

        Parameters
        ----------
        targets, current : ndarray of shape (K, D, D)
            Sample covariances, already pooled if `tied`, and the current matrices.
        fixed_mask : ndarray of bool or None
            Entries that keep their current values.

        Returns
        -------
        ndarray of shape (K, D, D)
            The maximum-likelihood matrices.
        """
        if fixed_mask is None:
            return targets
        free_masks = _compute_free_mask(self.tied, fixed_mask)
        matrices = np.array([_run_fisher_scoring(targets[k], current[k], mask) for k, mask in enumerate(free_masks)])
        return np.repeat(matrices, len(current), axis=0) if self.tied else matrices

    def apply_floors(self, covariances: Floats, floors: Floats) -> Floats:
        """Return the most likely matrices Σ for which Σ − diag(floors) is positive semidefinite.

        The bound restricts only the conditional covariance of the columns with a floor, given the other columns.
        In units of the floors, the maximum-likelihood solution raises that matrix's eigenvalues to at least 1.

        Parameters
        ----------
        covariances : ndarray of shape (K, D, D)
            Sample covariances.
        floors : ndarray of shape (K, D)
            Minimum variances, and 0 for a column without one.

        Returns
        -------
        ndarray of shape (K, D, D)
            The bounded matrices.
        """
        if self.tied:
            floors = floors.max(axis=0, keepdims=True)
        if covariances.shape[1] == 1:
            return np.maximum(covariances, floors[:, :, None])
        has_floor = floors.all(axis=0)
        bounded, unbounded = np.flatnonzero(has_floor), np.flatnonzero(~has_floor)
        conditional = covariances[:, bounded[:, None], bounded]
        if len(unbounded):
            cross = covariances[:, bounded[:, None], unbounded]
            precision = invert_semidefinite(covariances[:, unbounded[:, None], unbounded])
            conditional = conditional - cross @ precision @ cross.mT
        units = np.sqrt(floors[:, bounded, None])
        eigenvalues, eigenvectors = np.linalg.eigh(conditional / units / units.mT)
        increment_root = units * eigenvectors * np.sqrt(np.maximum(1 - eigenvalues, 0))[:, None]
        increment, result = increment_root @ increment_root.mT, covariances.copy()
        result[:, bounded[:, None], bounded] += (increment + increment.mT) / 2
        return result


def reject_violations(name: str, violations: Mapping[str, Bools]) -> None:
    """Raise ModelError for the first state whose covariance violates a condition.

    Parameters
    ----------
    name : str
        Name of the parameter.
    violations : mapping of str to ndarray of bool
        For the description of each violation, a mask with the states along its first axis.
    """
    for description, is_violated in violations.items():
        if is_violated.any():
            raise ModelError(t"{name:parameter}[{np.argwhere(is_violated)[0, 0]:state}] {description}.")


def _compute_free_mask(tied: bool, fixed_mask: Bools) -> Bools:
    """Return the free entries of the lower triangles of the distinct matrices, of which there is one if `tied`."""
    fixed_mask = fixed_mask | fixed_mask.mT
    if tied:
        fixed_mask = np.any(fixed_mask, axis=0)[None]
    return ~fixed_mask & np.tri(fixed_mask.shape[1], dtype=bool)


@lru_cache(maxsize=16)
def _get_default_free_mask(tied: bool, shape: tuple[int, ...]) -> Bools:
    return _compute_free_mask(tied, np.zeros(shape, bool))


class FactorizingReparameterization(Reparameterization):
    """Coordinates for covariances, whose caller also needs their Cholesky factors."""

    def read_factorized(self, read: VectorReader) -> tuple[Floats, CholeskyFactors]:
        """Map the next coordinates of a vector to covariances, or raise ModelError if one is not positive definite.

        Parameters
        ----------
        read : callable
            Returns the next coordinates.

        Returns
        -------
        covariances : ndarray
            A value with the shape of `base`.
        factors : CholeskyFactors
            Its factors.
        """
        covariances, factors = self._compute_factorized(read(self.size))
        if not math.isfinite(factors.log_det.sum()):
            raise ModelError("A covariance is no longer positive definite.")
        return covariances, factors

    @override
    def to_unconstrained(self, value: Floats, factors: CholeskyFactors | None = None) -> Floats:
        raise NotImplementedError

    @override
    def from_unconstrained(self, vector: Floats) -> Floats:
        return self.read_factorized(lambda _: vector)[0]

    def _compute_factorized(self, vector: Floats) -> tuple[Floats, CholeskyFactors]:
        raise NotImplementedError


class CovarianceReparameterization(FactorizingReparameterization):
    """The free entries of the relative change in the Cholesky factors, with logarithms on the diagonal.

    A factor cannot keep single entries of its matrix constant. If a matrix is partly fixed, the coordinates are
    therefore log standard deviations and standardized changes in the covariances.

    Parameters
    ----------
    base : ndarray of shape (K, D, D)
        Value at the zero vector.
    free_mask : ndarray of bool, shape (K or 1, D, D)
        Free entries of the lower triangles. It has one matrix if they are tied.
    factors : CholeskyFactors
        Factors of `base`.
    """

    def __init__(self, base: Floats, free_mask: Bools, factors: CholeskyFactors) -> None:
        self.base, self.size = base, int(np.count_nonzero(free_mask))
        self._free_mask, self._factors, self._distinct = free_mask, factors, slice(len(free_mask))
        triangle_size = base.shape[1] * (base.shape[1] + 1) // 2
        self._is_all_free = self.size == len(free_mask) * triangle_size
        is_partly_fixed = not self._is_all_free and (free_mask.sum(axis=(1, 2)) % triangle_size).any()
        self._uses_factors = triangle_size > 1 and not is_partly_fixed

    @override
    def to_unconstrained(self, value: Floats, factors: CholeskyFactors | None = None) -> Floats:
        if self._uses_factors:
            roots = (factors or factorize_covariances(value)).root
            change = self._factors.whitening[self._distinct] @ roots[self._distinct]
            np.log(_view_diagonals(change), out=_view_diagonals(change))
            return change[self._free_mask]
        base, value = self.base[self._distinct], value[self._distinct]
        variances = base.diagonal(axis1=1, axis2=2)
        log_sd_ratios = np.log(value.diagonal(axis1=1, axis2=2) / variances) / 2
        if base.shape[1] == 1:
            return log_sd_ratios[self._free_mask.diagonal(axis1=1, axis2=2)]
        change = np.ascontiguousarray((value - base) / _compute_scales(variances))
        _view_diagonals(change)[:] = log_sd_ratios
        return change[self._free_mask]

    def _build_change(self, vector: Floats) -> Floats:
        """Return the coordinates as lower triangular matrices with exponentiated diagonals."""
        change = np.zeros(self._free_mask.shape)
        change[self._free_mask] = vector
        diagonals = _view_diagonals(change)
        diagonals[:] = POSITIVE.apply_steps(1.0, diagonals)
        return change

    @override
    def _compute_factorized(self, vector: Floats) -> tuple[Floats, CholeskyFactors]:
        base, change = self.base[self._distinct], self._build_change(vector)
        if self._uses_factors:
            root = self._factors.root[self._distinct] @ change
            value = root @ root.mT
            value = (value + value.mT) / 2
            if not self._is_all_free:
                value = np.where(self._free_mask.any(axis=(1, 2), keepdims=True), value, base)
        else:
            variances = base.diagonal(axis1=1, axis2=2)
            value = np.ascontiguousarray(base + (change + change.mT) * _compute_scales(variances))
            _view_diagonals(value)[:] = variances * _view_diagonals(change) ** 2
        if len(value) < len(self.base):
            value = np.repeat(value, len(self.base), axis=0)
        return value, factorize_covariances(value)

    @override
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        if len(self._free_mask) < len(self.base):
            gradient = gradient.sum(axis=0, keepdims=True)
        change = self._build_change(vector)
        if self._uses_factors:
            root = self._factors.root[self._distinct]
            change_gradient = np.ascontiguousarray(2 * root.mT @ gradient @ root @ change)
            _view_diagonals(change_gradient)[:] *= _view_diagonals(change)
        else:
            scales = _compute_scales(self.base[self._distinct].diagonal(axis1=1, axis2=2))
            change_gradient = np.ascontiguousarray(2 * gradient * scales)
            _view_diagonals(change_gradient)[:] *= _view_diagonals(change) ** 2
        return change_gradient[self._free_mask]

    @override
    def move_origin(self, base: Floats) -> Reparameterization:
        return CovarianceReparameterization(base, self._free_mask, factorize_covariances(base))


def _compute_scales(variances: Floats) -> Floats:
    """Return the outer product of each state's standard deviations."""
    sd = np.sqrt(variances)[:, :, None]
    return sd * sd.mT


def _view_diagonals(matrices: Floats) -> Floats:
    """Return a writable view of the diagonals of C-ordered matrices."""
    return matrices.reshape(len(matrices), -1)[:, :: matrices.shape[1] + 1]


def _run_fisher_scoring(target: Floats, current: Floats, free_mask: Bools) -> Floats:
    """Maximize −log|Σ| − tr(Σ⁻¹ target) over the free entries of the lower triangle of Σ."""
    i, j = np.nonzero(free_mask)
    if not len(i):
        return current
    if len(i) == len(free_mask) * (len(free_mask) + 1) // 2:
        return target
    units = np.outer(current.diagonal() ** 0.5, current.diagonal() ** 0.5)
    target, matrix = target / units, current / units

    def compute_objective(step: Floats | float) -> float:
        factors = factorize_covariances((matrix + step)[None])
        return float(-factors.log_det[0] - (factors.precision[0] * target).sum())

    for _ in range(100):
        precision = factorize_covariances(matrix[None]).precision[0]
        information = precision[np.ix_(i, i)] * precision[np.ix_(j, j)]
        information += precision[np.ix_(i, j)] * precision[np.ix_(j, i)]
        score = (precision @ target @ precision - precision)[i, j]
        step = np.zeros(matrix.shape)
        step[i, j] = np.linalg.lstsq(information, score, rcond=None)[0]
        step += step.T
        if not abs(step).max() > _MIN_SCORING_STEP:
            break
        is_no_worse = partial(operator.le, compute_objective(0.0))
        step, _, is_accepted = backtrack_step(
            compute_objective, is_no_worse, step, divisor=2, max_trials=1100, min_step=_MIN_SCORING_STEP
        )
        if not is_accepted:
            break
        matrix = matrix + step
    return np.where(free_mask | free_mask.T, matrix * units, current)
