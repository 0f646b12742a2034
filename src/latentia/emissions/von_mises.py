"""The von Mises distribution, for angles."""

from typing import ClassVar, Literal, Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special, stats

from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.data.batch import PackedBatch
from latentia.emissions.collapse import validate_default_prior
from latentia.emissions.exponential import ContinuousExponentialFamily, Terms
from latentia.emissions.options import RegressionOptions
from latentia.emissions.predictive import UNIT_ROUNDOFF, create_diagonal_covariances
from latentia.numerics.angles import MAX_ANGLE, wrap_angles
from latentia.parameters.group import Fixed


class VonMises(ContinuousExponentialFamily):
    """Angles in radians, independently von Mises distributed in each column.

    Data may lie in [−π, π] or [0, 2π]. Predictive moments and residuals are circular. Samples, `cdf` and `quantile`
    use [−π, π].

    Parameters
    ----------
    means, concentrations : array_like, shape (K, D), optional
        Mean directions and concentrations κ.
    prior : "auto" or None, default "auto"
        "auto" prevents collapse and has a negligible effect otherwise. None gives pure maximum likelihood.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    **options
        `inputs` makes the parameters depend on input columns, and `tied` names those that all states share.

    Examples
    --------
    >>> lt.VonMises(means=[0, 3], concentrations=[5, 0.5]).means.shape
    (2, 1)
    """

    saved_type = "VonMises"

    parameters: ClassVar = {"means": "angle", "concentrations": "strictly positive"}
    means: Floats
    concentrations: Floats
    _support_description = "angles in radians, between −2π and 2π. If these are degrees, convert them with np.radians"

    def __init__(
        self,
        means: ArrayLike | None = None,
        concentrations: ArrayLike | None = None,
        *,
        prior: Literal["auto"] | None = "auto",
        fixed: Fixed = None,
        **options: Unpack[RegressionOptions],
    ) -> None:
        self._validate_options(options)
        super().__init__(means, concentrations, fixed=fixed)
        self.prior = validate_default_prior(prior)

    @override
    def supports(self, y: Floats) -> Bools:
        return abs(y) <= MAX_ANGLE

    @override
    def _compute_terms(self, y: Floats, batch: PackedBatch) -> Terms:
        return [1, np.cos(y), np.sin(y)], -np.log(2 * np.pi)

    @override
    def _compute_natural_parameters(self) -> list[Floats]:
        kappa = self.concentrations
        return [-np.log(special.i0e(kappa)) - kappa, kappa * np.cos(self.means), kappa * np.sin(self.means)]

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        weight, is_empty = statistics[0], statistics[0] < 1e-12
        _, cos, sin = statistics / (weight + is_empty)
        means = np.where(self.get_fixed_mask("means") | is_empty, self.means, np.arctan2(sin, cos))
        dispersion = np.minimum(
            self._regularize_dispersion(1 - cos * np.cos(means) - sin * np.sin(means), statistics), 1 - 1e-9
        )
        resultant = 1 - dispersion
        kappa = np.minimum(resultant * (2 - resultant**2) / (dispersion * (1 + resultant)), 1e4)
        for _ in range(5):  # Newton's method for I₁(κ) / I₀(κ) = resultant.
            ratio = special.i1e(kappa) / special.i0e(kappa)
            kappa = np.clip(kappa + (resultant - ratio) / (1 - ratio**2 - ratio / kappa), kappa / 2, 1e4)
        kappa = np.where(dispersion < 1e-4, 1 / (2 * dispersion) + 1 / 4 + 3 * dispersion / 8, kappa)
        is_unchanged = self.get_fixed_mask("concentrations") | is_empty
        new = self.replace_unchecked(means=means, concentrations=np.where(is_unchanged, self.concentrations, kappa))
        return new._bound_density()

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        weight, cos_total, sin_total = statistics
        kappa, resultant = self.concentrations, (cos_total + 1j * sin_total) * np.exp(-1j * self.means)
        expected_length = weight * special.i1e(kappa) / special.i0e(kappa)
        return {
            "means": kappa * resultant.imag,
            "concentrations": resultant.real - expected_length - self._prior_penalty,
        }

    @override
    def _apply_floors(self, floors: Floats, statistics: Floats | None) -> Self:
        """The peak density is below that of a Gaussian with variance 1 / concentration."""
        return self.replace_unchecked(concentrations=np.minimum(self.concentrations, 1 / floors))

    @override
    def _stabilize_variance(self, y: Floats) -> Floats:
        return wrap_angles(y)

    @override
    def _get_concentration(self) -> Floats:
        return self.concentrations

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        return np.concatenate([np.cos(batch.values), np.sin(batch.values)])

    @override
    def encode_observations(self, batch: PackedBatch) -> Floats:
        self.validate_support(batch)
        return wrap_angles(batch.values)

    @override
    def compute_sort_key(self, batch: PackedBatch) -> Floats:
        return self.encode_observations(batch)[0]

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        return self.means[:, :, None], create_diagonal_covariances(np.zeros((*self.means.shape, 1)))

    @override
    def compute_resultants(self, state_count: int) -> Array:
        return special.i1e(self.concentrations) / special.i0e(self.concentrations) * np.exp(1j * self.means)

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        mean, kappa = self.means[:, :, None], self.concentrations[:, :, None]
        below = stats.vonmises.cdf(np.clip(x, -np.pi, np.pi) - mean, kappa) - stats.vonmises.cdf(-np.pi - mean, kappa)
        return np.clip(1 - below if upper else below, UNIT_ROUNDOFF * (abs(x) < np.pi), 1)

    @override
    def compute_interval_probabilities(self, batch: PackedBatch, half_widths: Floats) -> Floats:
        """An interval may cross ±π, so it is measured from the mean, on the side where the CDF is small."""
        offsets, kappa = -abs(wrap_angles(batch.values - self.means[:, :, None])), self.concentrations[:, :, None]
        return stats.vonmises.cdf(offsets + half_widths, kappa) - stats.vonmises.cdf(offsets - half_widths, kappa)

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        x = np.zeros((*self.means.shape, 1))
        for iteration in range(1, 48):
            x += np.where(self.compute_cdf(batch, x) < level, np.pi, -np.pi) / 2**iteration
        return x

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        return rng.vonmises(self.means[states].T, self.concentrations[states].T)
