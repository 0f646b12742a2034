"""Bijections from unconstrained coordinates to the interior of each parameter's domain, with the prior's density.

The optimizers' coordinates include boundaries and projections, so they have no Jacobian that a sampler could use.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import override

import numpy as np

from latentia.backends.cpu.cholesky import factorize_covariances
from latentia.core.arrays import Bools, Floats, Ints
from latentia.estimation.posterior.priors import MatrixPrior, ScalarPrior
from latentia.parameters.lag_polynomials import MAX_PARTIAL, compute_coefficients, compute_partials


class Block(ABC):
    """The free entries of one parameter.

    Attributes
    ----------
    size : int
        Number of coordinates.
    description : str
        The prior, for the summary.
    has_component_prior : bool
        Whether the prior is the `prior` of the component, which the objective of a fit includes too.
    """

    size: int
    description: str
    has_component_prior = False

    @abstractmethod
    def to_value(self, vector: Floats) -> tuple[Floats, Floats]:
        """Map coordinates to a value of the parameter.

        Parameters
        ----------
        vector : ndarray of shape (..., size)
            The coordinates. Any leading axes index several points.

        Returns
        -------
        tuple of (ndarray, ndarray of shape (...))
            The value, and the log prior density of the coordinates, which includes the Jacobian.
        """

    def compute_component_prior(self, value: Floats) -> Floats:
        """Compute the part of the log density of `to_value` that the `prior` of a component can supply.

        Parameters
        ----------
        value : ndarray
            A result of `to_value`.

        Returns
        -------
        ndarray of shape (...)
        """
        raise NotImplementedError

    @abstractmethod
    def to_vector(self, value: Floats, margin: float = 0.0) -> Floats:
        """Invert `to_value`.

        Parameters
        ----------
        value : ndarray
            A value of the parameter.
        margin : float, default 0
            Least relative distance from a boundary. Entries that are closer, or outside, are moved inward.

        Returns
        -------
        ndarray of shape (size,)
        """


class ScalarBlock(Block):
    """Entries that each lie in an interval. A coordinate is the entry, its log distance from a bound or its log odds.

    Parameters
    ----------
    base : ndarray
        Supplies the constant entries.
    groups : ndarray of int
        For each entry, the index of its coordinate, or -1 if it is constant. Tied entries have the same index.
    prior : ScalarPrior
        Prior of the distinct entries. Its support is their interval.
    units : ndarray of shape (size,)
        Typical distance of each entry from a single bound.
    is_valid : callable, optional
        A joint constraint on the value, to which the prior is truncated.
    """

    def __init__(
        self,
        base: Floats,
        groups: Ints,
        prior: ScalarPrior,
        units: Floats,
        is_valid: Callable[[Floats], bool] | None = None,
    ) -> None:
        self._base, self.groups, self.prior, self._units, self._is_valid = base, groups, prior, units, is_valid
        self._indices, self._constant_mask = find_representatives(groups), groups < 0
        self.size, self.description = len(self._indices), prior.description
        low, high = (np.broadcast_to(bound, self.size) for bound in (prior.low, prior.high))
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        self._one_sided, self._two_sided = np.flatnonzero(has_low ^ has_high), np.flatnonzero(has_low & has_high)
        self._bounds, self._signs = np.where(has_low, low, high)[self._one_sided], 2.0 * has_low[self._one_sided] - 1
        self._lows, self._widths = low[self._two_sided], high[self._two_sided] - low[self._two_sided]

    @override
    def to_value(self, vector: Floats) -> tuple[Floats, Floats]:
        entries, log_jacobians = vector.copy(), np.zeros(vector.shape)
        if len(indices := self._one_sided):
            logs = log_jacobians[..., indices] = vector[..., indices]
            entries[..., indices] = self._bounds + self._signs * np.exp(logs)
        if len(indices := self._two_sided):
            log_fractions = -np.logaddexp(0, -vector[..., indices])
            entries[..., indices] = self._lows + self._widths * np.exp(log_fractions)
            log_jacobians[..., indices] = 2 * log_fractions - vector[..., indices]
        value = np.where(self._constant_mask, self._base, entries[..., self.groups])
        log_density = (self.prior.compute_log_densities(entries) + log_jacobians).sum(axis=-1)
        if self._is_valid:
            valid_mask = [self._is_valid(each) for each in value.reshape(-1, *self._base.shape)]
            log_density = np.where(np.reshape(valid_mask, log_density.shape), log_density, -math.inf)
        return value, log_density

    @override
    def compute_component_prior(self, value: Floats) -> Floats:
        entries = value.reshape(*value.shape[: value.ndim - self._base.ndim], -1)[..., self._indices]
        return self.prior.compute_log_densities(entries).sum(axis=-1)

    @override
    def to_vector(self, value: Floats, margin: float = 0.0) -> Floats:
        vector = value.ravel()[self._indices]
        distances = self._signs * (vector[self._one_sided] - self._bounds)
        fractions = np.clip((vector[self._two_sided] - self._lows) / self._widths, margin, 1 - margin)
        vector[self._one_sided] = np.log(np.maximum(distances, margin * self._units[self._one_sided]))
        vector[self._two_sided] = np.log(fractions / (1 - fractions))
        return vector


class SimplexBlock(Block):
    """Probabilities that sum to one along the last axis. Coordinates are log odds against a row's largest free entry.

    Parameters
    ----------
    base : ndarray
        Supplies the constant entries.
    free_mask : ndarray of bool
        The entries that vary. A row has none, or at least two.
    concentrations : ndarray
        Dirichlet prior, which is conditioned on the constant entries.
    description : str
        The prior, for the summary.
    """

    def __init__(self, base: Floats, free_mask: Bools, concentrations: Floats, description: str) -> None:
        self._base, self.free_mask, self.description = base, free_mask, description
        self._pivots = np.where(free_mask, base, -1).argmax(axis=-1, keepdims=True)
        is_pivot = np.arange(base.shape[-1]) == self._pivots
        self._coordinate_mask, self._origin = free_mask & ~is_pivot, 1.0 * is_pivot
        self._totals = (base * free_mask).sum(axis=-1, keepdims=True)
        self.concentrations = np.broadcast_to(concentrations, base.shape)
        self._exponents = self.concentrations[free_mask]  # The Jacobian adds 1 to those of the prior.
        self.size = int(self._coordinate_mask.sum())

    @override
    def to_value(self, vector: Floats) -> tuple[Floats, Floats]:
        weights = np.zeros(vector.shape[:-1] + self._base.shape)
        weights[..., self._coordinate_mask] = np.exp(vector)
        weights += self._origin
        value = np.where(self.free_mask, weights * (self._totals / weights.sum(axis=-1, keepdims=True)), self._base)
        return value, np.log(value[..., self.free_mask]) @ self._exponents

    @override
    def compute_component_prior(self, value: Floats) -> Floats:
        return np.log(value[..., self.free_mask]) @ (self._exponents - 1)

    @override
    def to_vector(self, value: Floats, margin: float = 0.0) -> Floats:
        logs = np.log(np.where(self.free_mask, np.maximum(value, margin), 1))
        return (logs - np.take_along_axis(logs, self._pivots, axis=-1))[self._coordinate_mask]


class CovarianceBlock(Block):
    """Positive definite matrices on the last two axes, as variances and Fisher-transformed correlations.

    If all correlations are free, the coordinates are partial correlations given the earlier columns, which need no
    joint constraint (Lewandowski, Kurowicka and Joe, 2009). Otherwise the density is zero at an indefinite matrix.

    Parameters
    ----------
    base : ndarray
        Supplies the constant entries.
    variances : ScalarBlock or None
        The diagonals, unless they are constant.
    groups : ndarray of int
        As in `ScalarBlock`, for the entries off the diagonal.
    matrix_prior : MatrixPrior or None
        A prior density of the matrices' free entries, in addition to that of `variances`. With None, the correlations
        are uniform over the positive definite matrices.
    description : str
        The prior, for the summary.
    """

    def __init__(
        self,
        base: Floats,
        variances: ScalarBlock | None,
        groups: Ints,
        matrix_prior: MatrixPrior | None,
        description: str,
    ) -> None:
        self._base, self.variances, self.groups, self.description = base, variances, groups, description
        self._indices, self.matrix_prior = find_representatives(groups), matrix_prior
        self._variance_count = variances.size if variances else 0
        self.size, self._diagonal = self._variance_count + len(self._indices), np.arange(base.shape[-1])
        self._has_covariances = bool(len(self._indices) or np.triu(base, 1).any())
        size = base.shape[-1]
        self._is_partial = size > 2 and bool((groups[..., ~np.eye(size, dtype=bool)] >= 0).all())
        # The Jacobian is a product of powers of 1 − r², one for each coordinate's correlation r.
        self._exponents = (size - self._indices // size % size) / 2 if self._is_partial else np.ones(len(self._indices))

    @override
    def to_value(self, vector: Floats) -> tuple[Floats, Floats]:
        shape, identity = vector.shape[:-1], np.eye(len(self._diagonal))
        value, log_density = self._base + np.zeros(shape + self._base.shape), np.zeros(shape)
        if self.variances:
            variances, log_density = self.variances.to_value(vector[..., : self._variance_count])
            value[..., self._diagonal, self._diagonal] = variances
        if self._has_covariances:
            scales, correlations = self._compute_scales(value), np.tanh(vector[..., self._variance_count :])
            if len(self._indices):
                matrices = correlations[..., self.groups]
                matrices = _convert_from_partials(matrices) if self._is_partial else matrices
                value = np.where(self.groups < 0, value, scales * matrices)
            log_density = log_density + np.log1p(-(correlations**2)) @ self._exponents
            if self.matrix_prior:
                log_density += np.log(scales.reshape(*shape, -1)[..., self._indices]).sum(axis=-1)
            is_regular = (scales > 0) & np.isfinite(scales)  # A variance of zero or infinity is constant.
            matrices = np.where(is_regular, value / scales, identity).reshape(-1, *identity.shape)
            is_definite = np.isfinite(factorize_covariances(matrices).log_det).reshape(*shape, -1).all(axis=-1)
            log_density = np.where(is_definite, log_density, -math.inf)
        return value, log_density + self.compute_component_prior(value) if self.matrix_prior else log_density

    @override
    def compute_component_prior(self, value: Floats) -> Floats:
        assert self.matrix_prior
        matrices = value.reshape(*value.shape[: value.ndim - self._base.ndim], -1, *value.shape[-2:])
        return self.matrix_prior.compute_log_densities(matrices).sum(axis=-1)

    @override
    def to_vector(self, value: Floats, margin: float = 0.0) -> Floats:
        scales = self._compute_scales(value)
        matrices = np.where(np.eye(len(self._diagonal)), 1, (1 - margin) * value / np.where(scales > 0, scales, 1))
        correlations = (_convert_to_partials(matrices) if self._is_partial else matrices).ravel()[self._indices]
        variances = value.diagonal(axis1=-2, axis2=-1)
        return np.append(
            self.variances.to_vector(variances, margin) if self.variances else [], np.arctanh(correlations)
        )

    def _compute_scales(self, value: Floats) -> Floats:
        sds = np.sqrt(value.diagonal(axis1=-2, axis2=-1))
        return sds[..., :, None] * sds[..., None, :]


class PolynomialBlock(Block):
    """The coefficients of a stationary lag polynomial, as Fisher-transformed partial autocorrelations.

    These are uniform, except that the first of an autoregression has the arcsine distribution. That is Jeffreys' prior
    for order 1. A uniform one underweights persistence, so forecast intervals from short series would be too narrow.

    Parameters
    ----------
    size : int
        Number of coefficients, all of which are free.
    sign : int
        As in `LagPolynomial`.
    """

    def __init__(self, size: int, sign: int) -> None:
        self.size, self._sign = size, sign
        self._exponents = np.where((np.arange(size) == 0) & (sign > 0), 0.5, 1.0)
        self.description = "Uniform partial autocorrelations"
        if sign > 0:
            self.description = "Arcsine partial autocorrelation at lag 1" + ", uniform at the others" * (size > 1)

    @override
    def to_value(self, vector: Floats) -> tuple[Floats, Floats]:
        partials = np.tanh(vector) * MAX_PARTIAL
        coefficients = np.array([compute_coefficients(row) for row in partials.reshape(-1, self.size)])
        return self._sign * coefficients.reshape(vector.shape), -2 * np.logaddexp(vector, -vector) @ self._exponents

    @override
    def to_vector(self, value: Floats, margin: float = 0.0) -> Floats:
        return np.arctanh(np.clip(compute_partials(self._sign * value), margin - 1, 1 - margin))


def _convert_from_partials(partials: Floats) -> Floats:
    """Compute correlation matrices from the partial correlations below the diagonal."""
    lower = np.tril(partials, -1)
    root = lower + np.eye(lower.shape[-1])
    root[..., 1:] *= np.sqrt(np.cumprod(1 - lower[..., :-1] ** 2, axis=-1))
    matrices = root @ root.mT
    return (matrices + matrices.mT) / 2


def _convert_to_partials(matrices: Floats) -> Floats:
    """Invert `_convert_from_partials`. The result is transposed, and NaN for a matrix that is not definite."""
    root = factorize_covariances(matrices.reshape(-1, *matrices.shape[-2:])).root.reshape(matrices.shape)
    remainders = np.cumsum(root[..., ::-1] ** 2, axis=-1)[..., ::-1]
    return (root / np.sqrt(np.where(root == 0, 1, remainders))).mT


def find_representatives(groups: Ints) -> Ints:
    """Find the first entry of each group of tied entries.

    Parameters
    ----------
    groups : ndarray of int
        For each entry, the index of its group, or -1.

    Returns
    -------
    ndarray of int
        Flat indices, in the order of the groups.
    """
    labels, indices = np.unique(groups, return_index=True)
    return indices[labels >= 0]
