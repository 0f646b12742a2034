"""Positive values whose logarithms are Gaussian."""

from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special

from latentia.backends.cpu.emissions.missing_values import Design, MissingValues
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.adapters import map_dataset_values
from latentia.emissions.density_bounds import maximize_on_intervals
from latentia.emissions.design import build_design
from latentia.emissions.family import MISSING_OPTION
from latentia.emissions.inputs import LevelsArgument
from latentia.emissions.linear import GaussianNoiseEmission, RegressionMoments
from latentia.emissions.linear_parameters import create_sigma_property
from latentia.emissions.linear_summary import CovariancePrior
from latentia.emissions.options import InputNames
from latentia.emissions.scales import SAMPLE_ROWS
from latentia.numerics.special import safe_log
from latentia.parameters.group import Fixed
from latentia.parameters.tied import Tied


class LogNormal(GaussianNoiseEmission):
    """log y ~ N(log_means, log_covariances) in each state.

    Parameters
    ----------
    log_means, log_covariances : array_like, optional
        Means (K, D) and covariances (K, D, D) of log y.
    inputs, input_coefficients, levels, structure, tied, prior, fixed
        As for `Gaussian`.

    Examples
    --------
    >>> lt.LogNormal(log_means=[0], log_covariances=[2]).means.round(3)
    array([[2.718]])
    """

    saved_type = "LogNormal"

    log_means: Floats
    log_covariances = create_sigma_property()
    _offsets_name, _sigma_name = "log_means", "log_covariances"
    _support_description = (
        t"numbers above zero. For data with zeros use "
        t"{Option('emission', 'ZeroInflatedLogNormal', 'lt.ZeroInflated(lt.LogNormal())')}, "
        t"or mark it with {MISSING_OPTION}"
    )
    _optional = ("inputs", "input_coefficients", "levels")

    def __init__(
        self,
        log_means: ArrayLike | None = None,
        log_covariances: ArrayLike | None = None,
        *,
        inputs: InputNames = None,
        input_coefficients: ArrayLike | None = None,
        levels: LevelsArgument = None,
        structure: str = "full",
        tied: Tied = False,
        prior: CovariancePrior = "auto",
        fixed: Fixed = None,
    ) -> None:
        self._set_linear_parameters(
            log_means,
            log_covariances,
            structure,
            tied,
            prior,
            inputs=inputs,
            input_coefficients=input_coefficients,
            levels=levels,
        )
        self.fixed = self._parse_fixed(fixed)

    @property
    def means(self) -> Floats:
        """Means of y itself where any inputs are 0, shape (K, D)."""
        return np.exp(self.log_means + self._marginal_scales[:, :, 0] ** 2 / 2)

    @override
    def supports(self, y: Floats) -> Bools:
        return y > 0

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        self.validate_support(PackedBatch(dataset.subsample(SAMPLE_ROWS)))
        log_dataset = map_dataset_values(dataset, lambda y: np.log(np.where(y > 0, y, np.nan)))
        return self._initialize_transformed(log_dataset, dataset, state_count)

    @override
    def _get_variance_floors(self, affine: Floats) -> Floats | None:
        floors = super()._get_variance_floors(affine)
        if floors is None or self._summary is None:
            return None
        return _compute_log_variance_floors(floors, affine @ np.append(self._summary.regressor_mean, 1))

    @override
    def _solve_regression(self, moments: RegressionMoments) -> tuple[Floats, Floats]:
        """Also shift each log mean whose variance is on the bound, since the bound depends on the log mean."""
        change, scatter = super()._solve_regression(moments)
        floors = super()._get_variance_floors(self.affine_coefficients)
        if floors is None or self.tied or self.input_names or self.structure == "spherical":
            return change, scatter
        weight, log_means = moments.weight[:, None], self.log_means + change[:, :, 0]
        variances = self._get_diagonal(scatter) / np.maximum(weight, 1e-12)
        log_floors = _compute_log_variance_floors(floors, log_means)
        is_active = (variances < log_floors) & (weight > 1e-12) & ~self.get_fixed_mask("log_means")
        if (fixed_mask := self._fixed_sigma_mask) is not None:
            is_active &= self._get_diagonal(fixed_mask.astype(float)) == 0
        if not is_active.any():
            return change, scatter
        floors, log_means, variances = floors[is_active], log_means[is_active], variances[is_active]

        def compute_objective(shifts: Floats) -> Floats:
            squared_errors = variances + shifts**2
            bounded = np.maximum(squared_errors, _compute_log_variance_floors(floors, log_means + shifts))
            return -np.log(bounded) - squared_errors / bounded

        shifts = np.zeros(is_active.shape)
        shifts[is_active] = maximize_on_intervals(compute_objective, 0 * log_means, 2 * log_floors[is_active])
        added = weight * shifts**2 if self._is_diagonal else (weight * shifts)[:, :, None] * shifts[:, None]
        return change + shifts[:, :, None], scatter + added

    def _transform_batch(self, batch: PackedBatch) -> tuple[tuple[Design, MissingValues | None], Floats]:
        """Return the design of log y, and each row's log Jacobian Σ log y."""
        observed_mask = self.validate_support(batch)
        logs = np.log(batch.values)
        return build_design(batch.with_values(logs), 0, self.input_names, self.levels), np.where(
            observed_mask, logs, 0
        ).sum(axis=0)

    @override
    def _get_design(self, batch: PackedBatch) -> tuple[Design, MissingValues | None]:
        return self._get_cached(batch, self._transform_batch, self.input_names, self.levels)[0]

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        super().compute_log_densities(batch, out)
        out -= self._get_cached(batch, self._transform_batch, self.input_names, self.levels)[1]

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means = self.compute_marginal_moments(batch)[0]
        return means, means[:, :, None] * means[:, None] * np.expm1(self.log_covariances)[..., None]

    @override
    def compute_marginal_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means = np.exp(self._compute_locations(batch) + self._marginal_scales**2 / 2)
        return means, means**2 * np.expm1(self._marginal_scales**2)

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        z = (safe_log(np.maximum(x, 0)) - self._compute_locations(batch)) / self._marginal_scales
        return special.ndtr(-z if upper else z)

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        return np.exp(self._compute_locations(batch) + self._marginal_scales * special.ndtri(level))

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        return np.exp(self._sample_gaussian(batch, states, rng))


def _compute_log_variance_floors(floors: Floats, log_means: Floats) -> Floats:
    """Return the smallest variance s of log y whose peak density is 1 / δ: s exp(−s) = `floors` exp(−2 `log_means`).

    It is at most about 1, where the peak is lowest.
    """
    return -special.lambertw(-np.exp(np.minimum(safe_log(floors) - 2 * log_means, -1.001))).real
