"""Covariance matrices that may be singular, as the noise of a state-space model may be."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, override

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Message
from latentia.parameters.constraints import StructuredConstraint
from latentia.parameters.covariance_roots import compute_covariance_roots
from latentia.parameters.covariances import Covariance, CovarianceReparameterization
from latentia.parameters.intervals import Interval
from latentia.parameters.reparameterization import (
    BOUNDARY_COORDINATE,
    INACTIVE,
    LOGARITHM,
    ON_BOUNDARY,
    UNBOUNDED,
    Block,
    BlockReparameterization,
    Reparameterization,
)

_COVARIANCE = Covariance()


@dataclass(frozen=True)
class SemidefiniteCovariance(StructuredConstraint):
    """One positive semidefinite matrix. Each independent block has its own coordinates.

    A variance that is zero or infinite (diffuse) when the coordinates are created is constant, with its row and column.

    Attributes
    ----------
    name : str
        Name of the parameter, for error messages.
    """

    name: str = "covariance"

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        compute_covariance_roots(np.where(np.isinf(value), 0, value)[None], lambda _: t"{name:parameter}")
        return value

    @override
    def create_reparameterization(self, base: Floats, fixed_mask: Bools) -> BlockReparameterization:
        finite_base = np.where(np.isinf(base), 0, base)
        is_zero = finite_base.diagonal() == 0
        fixed_mask = fixed_mask | fixed_mask.T | is_zero | is_zero[:, None]
        is_connected = ~fixed_mask | (finite_base != 0) | np.eye(len(base), dtype=bool)
        for _ in range(len(base).bit_length()):  # Transitive closure by repeated squaring.
            is_connected = is_connected.astype(float) @ is_connected > 0
        block_sizes = is_connected.sum(axis=1)

        blocks: list[Block] = []
        if (is_independent_variance := np.diag(block_sizes == 1) & ~fixed_mask).any():
            blocks += Interval().create_reparameterization(finite_base, ~is_independent_variance).blocks
        for members in np.unique(is_connected[block_sizes > 1], axis=0):
            entries = np.ix_(members, members)
            block, block_mask = finite_base[entries], fixed_mask[entries]
            if not block_mask.any():
                blocks.append(Block(entries, _CholeskyReparameterization(block, _compute_column_space(block))))
            elif not block_mask.all():
                self._require_definite(block)
                blocks.append(Block(entries, PartlyFixedReparameterization(block, block_mask)))
        return BlockReparameterization(base, blocks)

    def _require_definite(self, block: Floats) -> None:
        try:
            _COVARIANCE.validate_value(self.name, block[None])
        except ModelError:
            raise ModelError(
                t"{self.name:parameter} is singular in a block that is only partly fixed. "
                t"Start from a positive definite matrix, or fix the entire block."
            ) from None


class _ColumnSpace(NamedTuple):
    """A basis of a covariance's range in its own units, with the indices of a lower triangle of that dimension."""

    basis: Floats
    pseudoinverse: Floats
    rows: Ints
    columns: Ints


def _compute_column_space(covariance: Floats) -> _ColumnSpace:
    sd = np.sqrt(covariance.diagonal())
    factor, rank = _factorize_pivoted(covariance / np.outer(sd, sd))
    basis = np.eye(len(sd)) if rank == len(sd) else factor[:, :rank]
    return _ColumnSpace(sd[:, None] * basis, np.linalg.pinv(basis) / sd, *np.tril_indices(rank))


def _factorize_pivoted(covariance: Floats) -> tuple[Floats, int]:
    """Return a pivoted Cholesky factor, completed to a basis by unit vectors, and the rank."""
    remainder, tolerances, columns = covariance.copy(), 1e-13 * covariance.diagonal(), []
    is_unused = np.ones(len(remainder), bool)
    while (is_candidate := is_unused & (remainder.diagonal() > tolerances) & (tolerances > 0)).any():
        pivot = (remainder.diagonal() * is_candidate).argmax()
        columns.append(remainder[pivot] * is_unused / np.sqrt(remainder[pivot, pivot]))
        remainder = remainder - np.outer(columns[-1], columns[-1])
        is_unused[pivot] = False
    return np.column_stack([*columns, *np.eye(len(remainder))[is_unused]]), len(columns)


class _CholeskyReparameterization(Reparameterization):
    """A block without fixed entries, within the range of its starting value.

    Coordinates are the Cholesky factor of the block whitened by `base`, with log variances on the diagonal. In the
    null space of `base` the diagonal is a standard deviation, and a column counts only if that is positive.
    """

    def __init__(self, base: Floats, space: _ColumnSpace) -> None:
        self.base, self.size, self._space = base, len(space.rows), space
        self._max_rank = space.basis.shape[1]
        self._base_factor, self._rank = _factorize_pivoted(space.pseudoinverse @ base @ space.pseudoinverse.T)
        self._base_root = space.basis @ self._base_factor

    def _whiten_covariance(self, value: Floats) -> Floats:
        whitening = np.linalg.solve(self._base_factor, self._space.pseudoinverse)
        return whitening @ value @ whitening.T

    def _build_factor(self, vector: Floats) -> Floats:
        factor = np.zeros(self._base_factor.shape)
        factor[self._space.rows, self._space.columns] = vector
        for j in range(self._max_rank):
            if j < self._rank:
                factor[j, j] = np.exp(factor[j, j] / 2)
            else:
                factor[j:, j] *= factor[j, j] > 0
        return factor

    @override
    def to_unconstrained(self, value: Floats) -> Floats:
        remainder, factor = self._whiten_covariance(value), np.zeros(self._base_factor.shape)
        for j in range(self._max_rank):
            if remainder[j, j] > 1e-14:
                factor[j:, j] = remainder[j:, j] / np.sqrt(remainder[j, j])
                remainder = remainder - np.outer(factor[:, j], factor[:, j])
            if j < self._rank:
                factor[j, j] = 2 * np.log(factor[j, j]) if factor[j, j] else -BOUNDARY_COORDINATE
        return factor[self._space.rows, self._space.columns]

    @override
    def from_unconstrained(self, vector: Floats) -> Floats:
        root = self._base_root @ self._build_factor(vector)
        return root @ root.T

    @override
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        factor = self._build_factor(vector)
        factor_gradient = 2 * self._base_root.T @ gradient @ self._base_root @ factor
        logarithmic = np.diag_indices(self._rank)
        factor_gradient[logarithmic] *= factor[logarithmic] / 2
        return factor_gradient[self._space.rows, self._space.columns]

    @override
    def move_origin(self, base: Floats) -> Reparameterization:
        return _CholeskyReparameterization(base, self._space)

    @override
    def classify_coordinates(self) -> Ints:
        is_in_range, is_diagonal = self._space.columns < self._rank, self._space.rows == self._space.columns
        conditions = [is_in_range & is_diagonal, is_in_range, is_diagonal]
        return np.select(conditions, [LOGARITHM, UNBOUNDED, ON_BOUNDARY], INACTIVE)

    @override
    def get_pivot_indices(self) -> Ints:
        return np.flatnonzero(self._space.rows == self._space.columns)[self._space.columns]

    @override
    def project_covariance(self, target: Floats) -> Floats:
        eigenvalues, eigenvectors = np.linalg.eigh(self._whiten_covariance(target)[: self._rank, : self._rank])
        scales = np.sqrt(np.where(eigenvalues > 0, eigenvalues, 1e-3))
        root = self._space.basis @ self._base_factor[:, : self._rank] @ eigenvectors * scales
        return root @ root.T

    @override
    def describe_boundaries(self, name: str) -> list[Message]:
        if self._rank == self._max_rank:
            return []
        return [Message(t"{name:parameter} is singular (its rank fell by {self._max_rank - self._rank})")]


class PartlyFixedReparameterization(Reparameterization):
    """A positive definite block with both fixed and free entries.

    Parameters
    ----------
    base : ndarray of shape (D, D)
        Value at the zero vector.
    fixed_mask : ndarray of bool, shape (D, D)
        Symmetric mask of the constant entries.
    """

    def __init__(self, base: Floats, fixed_mask: Bools) -> None:
        self.base, self.fixed_mask, self.size = base, fixed_mask, int(np.tril(~fixed_mask).sum())

    @cached_property
    def _stacked(self) -> CovarianceReparameterization:
        return _COVARIANCE.create_reparameterization(self.base[None], self.fixed_mask[None])

    @cached_property
    def min_correlation_eigenvalue(self) -> float:
        """Smallest eigenvalue of the correlation matrix of `base`, which is 0 on the boundary."""
        sd = np.sqrt(self.base.diagonal())
        return float(np.linalg.eigvalsh(self.base / np.outer(sd, sd))[0])

    @override
    def to_unconstrained(self, value: Floats) -> Floats:
        return self._stacked.to_unconstrained(value[None])

    @override
    def from_unconstrained(self, vector: Floats) -> Floats:
        return self._stacked.read_factorized(lambda _: vector)[0].reshape(self.base.shape)

    @override
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        return self._stacked.transform_gradient(vector, gradient[None])

    @override
    def move_origin(self, base: Floats) -> Reparameterization:
        return PartlyFixedReparameterization(base, self.fixed_mask)

    @override
    def project_covariance(self, target: Floats) -> Floats:
        stacked = _COVARIANCE.project_onto_structure(target[None], self.base[None], self.fixed_mask[None])
        return stacked.reshape(self.base.shape)

    @override
    def describe_boundaries(self, name: str) -> list[Message]:
        return [Message(t"{name:parameter} is singular")] if self.min_correlation_eigenvalue < 1e-6 else []
