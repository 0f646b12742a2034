"""Student's t: a Gaussian whose precision is scaled in each row by a gamma variable u."""

from dataclasses import dataclass
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special, stats

from latentia.backends.cpu.emissions.gaussian import LinearGaussianStates
from latentia.backends.cpu.emissions.missing_values import LOG_2PI
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import ModelError
from latentia.core.scratch import get_scratch
from latentia.core.validation import to_finite_array
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.collapse import DEFAULT_PRIOR_WEIGHT
from latentia.emissions.inputs import LevelsArgument
from latentia.emissions.linear import LinearEmission, RegressionMoments
from latentia.emissions.linear_parameters import create_sigma_property
from latentia.emissions.linear_summary import CovariancePrior
from latentia.emissions.options import InputNames
from latentia.emissions.statistics import AdditiveStatistics
from latentia.numerics.special import digamma_remainder, log_gamma_remainder, take_scoring_step, trigamma_remainder
from latentia.parameters.constraints import POSITIVE, Constraint, VectorReader
from latentia.parameters.group import Fixed
from latentia.parameters.tied import Tied

_DEGREES = "degrees_of_freedom"
_INITIAL_DEGREES, _MIN_DEGREES, _MAX_DEGREES = 8.0, 0.1, 1e8


@dataclass
class StudentTStatistics(AdditiveStatistics):
    """Statistics of `StudentT`, where u is a row's expected precision and w is its weight."""

    moments: RegressionMoments  # Under the weights w u.
    counts: Floats  # (K, D + 1): total weight of the rows with each number of observed values.
    precision_term: Floats  # (K,): Σ w (log u + 1 − u).


class StudentT(LinearEmission[StudentTStatistics]):
    """The multivariate Student's t distribution in each state.

    Parameters
    ----------
    means, scale_matrices : array_like, optional
        Locations (K, D) and scale matrices (K, D, D). The covariance is the scale matrix times ν / (ν − 2).
    degrees_of_freedom : float or array_like of shape (K,), optional
        ν. A state whose tails are no heavier than Gaussian ones is fitted with a very large ν.
    inputs, input_coefficients, levels, structure, tied, prior, fixed
        As for `Gaussian`.

    Examples
    --------
    >>> lt.HMM(2, lt.StudentT(degrees_of_freedom=4, fixed="degrees_of_freedom")).emission.degrees_of_freedom
    array([4., 4.])
    """

    saved_type = "StudentT"

    means: Floats
    scale_matrices = create_sigma_property()
    degrees_of_freedom: Floats
    _offsets_name, _sigma_name = "means", "scale_matrices"
    _extra_names = (_DEGREES,)
    _optional = ("inputs", "input_coefficients", "levels")

    def __init__(
        self,
        means: ArrayLike | None = None,
        scale_matrices: ArrayLike | None = None,
        degrees_of_freedom: ArrayLike | None = None,
        *,
        inputs: InputNames = None,
        input_coefficients: ArrayLike | None = None,
        levels: LevelsArgument = None,
        structure: str = "full",
        tied: Tied = False,
        prior: CovariancePrior = "auto",
        fixed: Fixed = None,
    ) -> None:
        degrees = None
        if degrees_of_freedom is not None:
            degrees = POSITIVE.validate_value(_DEGREES, np.atleast_1d(to_finite_array(_DEGREES, degrees_of_freedom)))
            if degrees.ndim > 1:
                raise ModelError(t"{_DEGREES:parameter} must have one number per state; got shape {degrees.shape}.")
        self._set_parameters(degrees_of_freedom=degrees)
        self._set_linear_parameters(
            means,
            scale_matrices,
            structure,
            tied,
            prior,
            inputs=inputs,
            input_coefficients=input_coefficients,
            levels=levels,
        )
        self.fixed = self._parse_fixed(fixed)

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return super().get_constraints() | {_DEGREES: POSITIVE}

    @override
    def has_independent_columns(self) -> bool:
        # The columns share one precision variable, even with a diagonal scale matrix.
        return self.n_columns == 1

    @override
    def with_state_count(self, state_count: int) -> Self:
        if self.degrees_of_freedom is not None and len(self.degrees_of_freedom) == 1 < state_count:
            return self._repeat_for_states(_DEGREES, state_count).with_state_count(state_count)
        return super().with_state_count(state_count)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        if self.degrees_of_freedom is None:
            with_degrees = self.replace_unchecked(degrees_of_freedom=np.full(state_count, _INITIAL_DEGREES))
            return with_degrees.initialize_from_data(dataset, state_count)
        return super().initialize_from_data(dataset, state_count)

    def _compute_squared_distances(self, batch: PackedBatch, out: Floats) -> Floats:
        """Write the squared Mahalanobis distances to `out`, and return the peak of each Gaussian log density."""
        (x, y, scored_mask), missing = self._get_design(batch)
        self._gaussians.compute_log_densities((x, y, scored_mask), missing, out)
        if missing is None:
            log_peaks = -(self._stored_factors.log_det[:, None] + len(y) * LOG_2PI) / 2 * scored_mask
        else:
            log_peaks = get_scratch("log_peaks", *out.shape)
            centered = LinearGaussianStates(0 * self.affine_coefficients, self._stored_factors, self._is_diagonal)
            centered.compute_log_densities((x, 0 * y, scored_mask), missing, log_peaks)
        np.subtract(log_peaks, out, out=out)
        np.clip(2 * out, 0, 1e300, out=out)
        return log_peaks

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        observed_counts, nu = batch.get_cached(_count_observed_values), self.degrees_of_freedom[:, None]
        log_peaks = self._compute_squared_distances(batch, out)
        d = np.arange(len(batch.values) + 1)
        half = (nu + d) / 2
        # The log ratio of the t and Gaussian normalizers, for each number d of observed values.
        log_ratios = (half - 0.5) * np.log1p(d / nu) - d / 2 + log_gamma_remainder(half) - log_gamma_remainder(nu / 2)
        np.log1p(out / nu, out=out)
        out *= -(nu + observed_counts) / 2
        out += log_peaks
        out += log_ratios.take(observed_counts, axis=1)

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> StudentTStatistics:
        observed_counts, nu = batch.get_cached(_count_observed_values), self.degrees_of_freedom[:, None]
        u = get_scratch("precisions", *weights.shape)
        self._compute_squared_distances(batch, u)
        np.divide(nu + observed_counts, nu + u, out=u)
        counts = np.array([np.bincount(observed_counts, row, len(batch.values) + 1) for row in weights], float)
        counts[:, 0] = 0
        precision_term = np.vecdot(weights, np.log(u) - (u - 1))
        u *= weights
        return StudentTStatistics(
            self._gaussians.compute_moments(*self._get_design(batch), u, weights), counts, precision_term
        )

    @override
    def update_parameters(self, statistics: StudentTStatistics) -> Self:
        counts, nu = statistics.counts, self.degrees_of_freedom[:, None]
        d, weight = np.arange(counts.shape[1]), counts.sum(axis=1)
        gradient = self._compute_degrees_gradient(statistics)
        # The Fisher information about 1 / ν converges as ν grows, while the formula loses precision, so v caps ν.
        v = np.minimum(nu, 1e3)
        per_row = (trigamma_remainder(v / 2) - trigamma_remainder((v + d) / 2)) / 4 - d / (v * (v + d) * (v + d + 2))
        information = self._pool_degrees(np.vecdot(counts, v**4 * per_row))
        degrees = take_scoring_step(nu[:, 0], gradient, information, _MAX_DEGREES)
        is_unchanged = (self._pool_degrees(self.get_fixed_mask(_DEGREES).astype(float)) > 0) | (
            self._pool_degrees(weight) < 1e-12
        )
        degrees = np.where(is_unchanged, nu[:, 0], np.maximum(degrees, _MIN_DEGREES))
        return self._update_from_moments(statistics.moments, weight).replace_unchecked(degrees_of_freedom=degrees)

    @override
    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        moments = self._gaussians.compute_moments(
            *self._get_design(batch.get_cached(_winsorize_batch)), weights, weights
        )
        fitted = self._update_from_moments(moments, moments.weight)
        for _ in range(2):
            fitted = fitted.fix_parameters([_DEGREES]).update_parameters(fitted.compute_statistics(batch, weights))
        return fitted.copy_fixed_masks(self)

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        return batch.get_cached(_winsorize_batch).values

    @override
    def compute_sort_key(self, batch: PackedBatch) -> Floats:
        return self.extract_features(batch)[0]

    @override
    def list_diagnostics(
        self, statistics: StudentTStatistics, self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        # The tails of a collapsed state cover other rows, whose scatter is proportional to the prior's.
        negligible_scatter = 30 * DEFAULT_PRIOR_WEIGHT
        moments, counts = statistics.moments, statistics.counts.sum(axis=1)
        return self._list_collapsed_states(moments, counts, self_transition_probs, state_names, negligible_scatter)

    @override
    def to_unconstrained(self, other: Self) -> Floats:
        fixed_mask = self._excluded_degrees_mask
        degrees = POSITIVE.to_unconstrained(self.degrees_of_freedom, other.degrees_of_freedom, fixed_mask)
        return np.concatenate([super().to_unconstrained(other), degrees])

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        new = super().from_unconstrained(reader)
        degrees = POSITIVE.from_unconstrained(self.degrees_of_freedom, reader, self._excluded_degrees_mask)
        if _DEGREES in self._tied_names:
            degrees = np.full(len(degrees), degrees[0])
        return new.replace_unchecked(degrees_of_freedom=degrees)

    @override
    def compute_gradient(self, other: Self, statistics: StudentTStatistics) -> Floats:
        linear_gradient = self._compute_linear_gradient(other, statistics.moments, statistics.counts.sum(axis=1))
        log_degrees_gradient = other._compute_degrees_gradient(statistics) * other.degrees_of_freedom
        return np.concatenate([linear_gradient, log_degrees_gradient[~self._excluded_degrees_mask]])

    def _compute_degrees_gradient(self, statistics: StudentTStatistics) -> Floats:
        """Return the derivative of the log-likelihood with respect to each state's degrees of freedom."""
        nu, d = self.degrees_of_freedom[:, None], np.arange(statistics.counts.shape[1])
        digamma_terms = digamma_remainder(nu / 2) - digamma_remainder((nu + d) / 2)
        return self._pool_degrees(np.vecdot(statistics.counts, digamma_terms) + statistics.precision_term) / 2

    def _pool_degrees(self, values: Floats) -> Floats:
        """Replace each state's value by the sum over the states, if they share their degrees of freedom."""
        return np.full(len(values), values.sum()) if _DEGREES in self._tied_names else values

    @property
    def _excluded_degrees_mask(self) -> Bools:
        """The degrees of freedom that have no coordinate, because they are fixed or follow those of state 0."""
        fixed_mask = self.get_fixed_mask(_DEGREES)
        return fixed_mask.any() | (np.arange(len(fixed_mask)) > 0) if _DEGREES in self._tied_names else fixed_mask

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        """The mean is the location even where ν ≤ 1. Variances are infinite where ν ≤ 2."""
        nu, sigma = self.degrees_of_freedom[:, None, None], self.dense_covariances
        infinite = np.where(sigma == 0, 0, np.copysign(np.inf, sigma))
        covariances = np.where(nu > 2, sigma * nu / np.where(nu > 2, nu - 2, 1), infinite)
        return self._compute_locations(batch), covariances[..., None]

    @override
    def compute_marginal_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means, squared_scales = super().compute_marginal_moments(batch)
        nu = self.degrees_of_freedom[:, None, None]
        return means, np.where(nu > 2, squared_scales * nu / np.where(nu > 2, nu - 2, 1), np.inf)

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        z = (x - self._compute_locations(batch)) / self._marginal_scales
        return special.stdtr(self.degrees_of_freedom[:, None, None], -z if upper else z)

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        z = stats.t.ppf(level, self.degrees_of_freedom[:, None, None])
        return self._compute_locations(batch) + self._marginal_scales * z

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        nu = self.degrees_of_freedom[states]
        return self._sample_gaussian(batch, states, rng, np.sqrt(nu / np.maximum(rng.chisquare(nu), 1e-300)))


def _winsorize_batch(batch: PackedBatch) -> PackedBatch:
    """Clip extreme values. Otherwise every start would assign a state to the outliers."""
    sorted_values, counts = np.sort(batch.values), np.count_nonzero(~np.isnan(batch.values), axis=1)[:, None]
    tail_count = (counts + 25) // 50
    low, high = (np.take_along_axis(sorted_values, index, axis=1) for index in (tail_count, counts - 1 - tail_count))
    margin = np.where(high > low, (high - low) / 2, np.inf)
    return batch.with_values(np.clip(batch.values, low - margin, high + margin))


def _count_observed_values(batch: PackedBatch) -> Ints:
    return np.count_nonzero(~np.isnan(batch.values), axis=0)
