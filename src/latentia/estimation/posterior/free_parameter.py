"""The free entries of one parameter, and the choice of their prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.estimation.posterior.blocks import (
    Block,
    CovarianceBlock,
    PolynomialBlock,
    ScalarBlock,
    SimplexBlock,
    find_representatives,
)
from latentia.estimation.posterior.priors import (
    FrozenDistribution,
    MatrixPrior,
    PriorTerms,
    ScalarPrior,
    convert_scalar_prior,
    create_half_cauchy_prior,
    create_log_normal_prior,
    create_normal_prior,
    format_values,
)
from latentia.parameters.constraints import Angle, Constraint, Positive, Probability, Simplex
from latentia.parameters.covariances import Covariance
from latentia.parameters.intervals import Interval
from latentia.parameters.lag_polynomials import LagPolynomial
from latentia.parameters.priors import Dirichlet, InverseWishart
from latentia.parameters.semidefinite import SemidefiniteCovariance
from latentia.parameters.variances import Variances

COVARIANCE_CONSTRAINTS = (Covariance, Variances, SemidefiniteCovariance)

_WIDTH = 2.5  # Of a default prior, in units of its parameter's scale.
_MAX_MEDIAN_SHAPE = 100.0  # The estimate of a shape can be arbitrarily large.
_LOCATION_NAMES = ("means", "log_means", "constant", "emission.offsets")
_SHAPE_NAMES = ("shapes", "concentrations")


@dataclass(frozen=True)
class FreeParameter:
    """A parameter with at least one free entry.

    Attributes
    ----------
    name : str
        Name in `Model.get_parameters`.
    estimate : ndarray
        Value from `lt.fit`.
    constraint : Constraint
        Domain.
    groups : ndarray of int
        For each entry, the index of its group of tied entries, or -1 if it is constant.
    state_axes : tuple of int
        Axes along which the default prior is constant, so that it does not distinguish discrete states.
    compute_scales : callable
        Returns the uncertainty that one row of data leaves in each entry.
    reference : ndarray or float
        For a continuous-state model, a lower bound on the median of the default prior of a positive parameter.
    """

    name: str
    estimate: Floats
    constraint: Constraint
    groups: Ints
    state_axes: tuple[int, ...]
    compute_scales: Callable[[], Floats]
    reference: Floats | float

    def create_block(self, prior: FrozenDistribution) -> Block:
        """Create the coordinates and their prior.

        Parameters
        ----------
        prior : frozen SciPy distribution, Dirichlet, InverseWishart or None
            None selects the default.

        Returns
        -------
        Block
        """
        if isinstance(self.constraint, Simplex):
            return self._create_simplex_block(prior)
        if isinstance(self.constraint, COVARIANCE_CONSTRAINTS):
            return self._create_covariance_block(prior)
        is_vector = self.estimate.ndim == 1 and self.groups.min() >= 0
        if isinstance(self.constraint, LagPolynomial) and is_vector and prior is None:
            return PolynomialBlock(len(self.estimate), self.constraint.sign)
        return self._create_scalar_block(prior)

    def _create_simplex_block(self, prior: FrozenDistribution) -> SimplexBlock:
        if isinstance(prior, Dirichlet):
            concentrations = prior.concentration
        else:
            concentrations = np.asarray(1.0 if prior is None else getattr(prior, "alpha", []), float)
        if concentrations.shape not in ((), self.estimate.shape, self.estimate.shape[-1:]):
            raise ModelError(
                t"{self.name:parameter} holds probabilities that sum to 1, so its prior must be scipy.stats.dirichlet "
                t"or lt.Dirichlet, with {self.estimate.shape[-1]} concentrations."
            )
        description = f"Dirichlet({format_values(concentrations)})"
        return SimplexBlock(self.estimate, self.groups >= 0, concentrations, description)

    def _create_covariance_block(self, prior: FrozenDistribution) -> CovarianceBlock:
        size = self.estimate.shape[-1]
        is_joint = isinstance(prior, InverseWishart) or type(prior).__name__.endswith("wishart_frozen")
        diagonals = replace(
            self,
            estimate=self.estimate.diagonal(axis1=-2, axis2=-1),
            constraint=Positive(),
            groups=renumber_groups(self.groups.diagonal(axis1=-2, axis2=-1)),
            reference=np.diagonal(self.reference, axis1=-2, axis2=-1)
            if np.ndim(self.reference) > 1
            else self.reference,
        )
        variances = None
        if diagonals.groups.max() >= 0:
            variances = diagonals._create_scalar_block(ScalarPrior(PriorTerms(), "") if is_joint else prior)
        groups = renumber_groups(np.where(np.eye(size), -1, self.groups))
        if is_joint:
            return CovarianceBlock(self.estimate, variances, groups, *self._convert_matrix_prior(prior))
        parts = [f"variances {variances.description}"] if variances else []
        description = ", ".join(parts + ["correlations uniform"] * bool(groups.max() >= 0))
        return CovarianceBlock(self.estimate, variances, groups, None, description)

    def _convert_matrix_prior(self, prior: FrozenDistribution) -> tuple[MatrixPrior, str]:
        size = self.estimate.shape[-1]
        groups = self.groups.reshape(-1, size * size)
        indices = [index for index in np.unique(groups, axis=0, return_index=True)[1] if groups[index].max() >= 0]
        if not isinstance(prior, InverseWishart):
            if prior.dim != size:
                raise ModelError(
                    t"The prior of {self.name:parameter} has dimension {prior.dim}, but it must be {size}."
                )
            description = f"{type(prior).__name__.removesuffix('_frozen')}({prior.df:g}, {format_values(prior.scale)})"
            scale = np.atleast_2d(prior.scale)
            if description.startswith("invwishart"):
                return MatrixPrior(prior.df + size + 1, scale, True, indices), description
            return MatrixPrior(size + 1 - prior.df, np.linalg.inv(scale), False, indices), description
        min_alpha = 2.0 * size
        if isinstance(self.constraint, Variances):
            min_alpha = 2 / size if self.constraint.is_spherical else 2.0
        if prior.alpha <= min_alpha and len(indices) > 1:
            raise ModelError(
                t"The InverseWishart prior of {self.name:parameter} is improper and a state can be empty, so the "
                t"posterior is improper. Its alpha must exceed {min_alpha:g}; got {prior.alpha:g}."
            )
        description = f"InverseWishart({prior.alpha:g}, {format_values(prior.beta)})"
        return MatrixPrior(prior.alpha, prior.get_matrix(size), True, indices), description

    def _create_scalar_block(self, prior: FrozenDistribution) -> ScalarBlock:
        indices, (low, high) = find_representatives(self.groups), self._get_bounds()
        if prior is None:
            prior = self._create_default_prior(low, high)
        elif isinstance(prior, Dirichlet) and isinstance(self.constraint, Probability):
            failures, successes = np.broadcast_to(prior.concentration, 2)
            terms = PriorTerms(power=successes - 1, complement_power=failures - 1)
            prior = ScalarPrior(terms, f"Beta({successes:g}, {failures:g})")
        elif not isinstance(prior, ScalarPrior):
            prior = convert_scalar_prior(self.name, prior, self.estimate.shape, indices)
        prior = prior._replace(low=np.maximum(prior.low, low), high=np.minimum(prior.high, high))
        if np.any(prior.low >= prior.high):
            raise ModelError(
                t"The prior of {self.name:parameter}, {prior.description}, has no mass in the parameter's domain, "
                t"from {format_values(low)} to {format_values(high)}."
            )
        units = 1e-3 * self._select_entries(np.maximum(abs(self.estimate), self.reference))
        is_valid = self._is_stationary if isinstance(self.constraint, LagPolynomial) else None
        return ScalarBlock(self.estimate, self.groups, prior, np.where(units > 0, units, 1.0), is_valid)

    def _is_stationary(self, value: Floats) -> bool:
        try:
            self.constraint.validate_value(self.name, value)
        except ModelError:
            return False
        return True

    def _get_bounds(self) -> tuple[float | Floats, float | Floats]:
        match self.constraint:
            case Interval(low=low, high=high):
                return low, high
            case Probability():
                return 0.0, 1.0
            case Positive():
                return 0.0, math.inf
            case Angle():  # The circle is cut opposite the estimate.
                return self._select_entries(self.estimate) - math.pi, self._select_entries(self.estimate) + math.pi
        return -math.inf, math.inf

    def _select_entries(self, array: Floats) -> Floats:
        return np.broadcast_to(array, self.groups.shape).ravel()[find_representatives(self.groups)]

    def _get_extremes(self, array: Floats) -> tuple[Floats, Floats]:
        """Return each free entry's least and greatest value over the states."""
        axes, mask = self.state_axes, self.groups >= 0
        least = np.min(array, axes, keepdims=True, where=mask, initial=np.inf)
        greatest = np.max(array, axes, keepdims=True, where=mask, initial=-np.inf)
        return self._select_entries(least), self._select_entries(greatest)

    def _create_default_prior(self, low: float | Floats, high: float | Floats) -> ScalarPrior:
        if isinstance(self.constraint, LagPolynomial):
            return ScalarPrior(PriorTerms(), "Uniform, with all roots outside the unit circle")
        if np.isfinite(high - low).all():
            return ScalarPrior(PriorTerms(), f"Uniform({format_values(low)}, {format_values(high)})")
        if self.name.endswith("degrees_of_freedom"):
            return ScalarPrior(PriorTerms(power=1.0, rate=0.1), "Gamma(shape 2, scale 10)")
        least, greatest = self._get_extremes(self.estimate)
        if low != 0:
            means = (least + greatest) / 2 if self.name.endswith(_LOCATION_NAMES) else np.zeros(len(least))
            scales = np.max([greatest - means, means - least, self._get_extremes(self.compute_scales())[1]], axis=0)
            return create_normal_prior(means, np.asarray(_WIDTH * scales, float))
        if not self.state_axes:
            return create_half_cauchy_prior(self._select_entries(np.maximum(self.estimate, self.reference)))
        if self.name.endswith(_SHAPE_NAMES):
            least, greatest = np.minimum([least, greatest], _MAX_MEDIAN_SHAPE)
        greatest = np.where(greatest > 1e-15 * (not self.name.endswith(("covariances", "matrices"))), greatest, 1.0)
        least = np.maximum(least, 1e-4 * greatest)
        return create_log_normal_prior(np.sqrt(least * greatest), np.maximum(np.log(greatest / least) / 2, 2.0))


def renumber_groups(groups: Ints) -> Ints:
    """Make the indices of groups consecutive.

    Parameters
    ----------
    groups : ndarray of int
        For each entry, the index of its group, or -1.

    Returns
    -------
    ndarray of int
    """
    return np.where(groups < 0, -1, np.unique(groups[groups >= 0]).searchsorted(groups))
