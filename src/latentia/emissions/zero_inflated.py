"""A point mass at zero, mixed with another emission."""

from dataclasses import dataclass
from functools import reduce
from typing import Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Array, Bools, Floats, Ints, add_statistics
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.adapters import map_dataset_values
from latentia.emissions.base import Emission
from latentia.emissions.options import RegressionOptions
from latentia.emissions.predictive import create_diagonal_covariances
from latentia.emissions.scales import SAMPLE_ROWS
from latentia.emissions.statistics import AdditiveStatistics
from latentia.emissions.wrapper import Wrapper, validate_emission
from latentia.numerics.special import compute_log_product
from latentia.parameters.constraints import PROBABILITY, Constraint, estimate_probability
from latentia.parameters.group import Fixed, parse_state_parameter
from latentia.parameters.priors import Dirichlet, compute_success_gradient, validate_beta_prior
lazy from latentia.emissions.zero_regression import ZeroInflatedRegression


@dataclass
class ZeroInflatedStatistics(AdditiveStatistics):
    """The expected counts, shape (K, D), of structural zeros and of other values, and the inner statistics."""

    zero_counts: Floats
    other_counts: Floats
    inner: object


class ZeroInflated(Wrapper[ZeroInflatedStatistics]):
    """Each value is a structural zero with probability `zero_probs`, and otherwise comes from `emission`.

    Parameters
    ----------
    emission : Emission
        Distribution of the other values. A count family produces further zeros of its own.
    zero_probs : array_like, shape (K, D), optional
        Probabilities of a structural zero.
    prior : Dirichlet, optional
        One concentration, or two: for a value from `emission`, and for a structural zero.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    **options
        `inputs` makes `zero_probs` depend on input columns, and `tied` makes all states share it.

    Examples
    --------
    >>> lt.ZeroInflated(lt.Gamma(), zero_probs=[0.2, 0.01]).zero_probs.shape
    (2, 1)
    """

    saved_type = "ZeroInflated"

    zero_probs: Floats

    def __init__(
        self,
        emission: Emission,
        zero_probs: ArrayLike | None = None,
        *,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
        **options: Unpack[RegressionOptions],
    ) -> None:
        self._validate_options(options)
        self.emission, self.prior = validate_emission(emission, "ZeroInflated"), validate_beta_prior(prior)
        self._set_parameters(zero_probs=parse_state_parameter("zero_probs", zero_probs, PROBABILITY))
        self.column_names, self.is_columnwise = emission.column_names, emission.is_columnwise
        if zero_probs is not None and emission.n_columns not in (None, self.zero_probs.shape[1]):
            raise ModelError(
                t"{'zero_probs':parameter} has shape {self.zero_probs.shape}, but its emission has "
                t"{emission.n_columns} column(s)."
            )
        nested = _list_nested_emissions(emission)
        for inner in nested:
            if inner.discrete is None:
                raise ModelError(
                    f"ZeroInflated must know whether {type(inner).__name__} can produce an exact zero. "
                    "Set discrete = True in that class if it is a family of counts, and otherwise discrete = False."
                )
        if not emission.discrete and any(inner.discrete or isinstance(inner, ZeroInflated) for inner in nested):
            raise ModelError("ZeroInflated must go directly around each family, inside Independent or Mixture.")
        self._inherit_requirements()
        self.fixed = self._parse_fixed(fixed)

    @classmethod
    @override
    def _create_regression(cls, values: tuple[object, ...], options: dict[str, object]) -> Emission:
        if cls is not ZeroInflated:
            raise ModelError(t"{cls.__name__} takes no {'inputs':parameter} or tied. Use lt.ZeroInflated itself.")
        return object.__new__(ZeroInflatedRegression)

    @property
    @override
    def n_columns(self) -> int | None:
        return self.emission.n_columns if self.zero_probs is None else self.zero_probs.shape[1]

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {"zero_probs": PROBABILITY}

    @override
    def validate_data(self, dataset: SequenceDataset) -> None:
        super().validate_data(dataset)
        self.emission.validate_data(dataset)
        if self.discrete and not self.is_columnwise and len(dataset.columns) > 1:
            raise ModelError(
                f"Zero inflation of {len(dataset.columns)} columns requires independent counts, and those of "
                f"{type(self.emission).__name__} are not. Put ZeroInflated directly around Poisson, Binomial or "
                "NegativeBinomial, or around each column inside lt.Independent."
            )

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        values = dataset.subsample(SAMPLE_ROWS).to_floats()
        zero_counts, nonzero_counts = (values == 0).sum(axis=0), (abs(values) > 0).sum(axis=0)
        if not (self.discrete or nonzero_counts.all()):
            totals = sum((abs(window.to_floats()) > 0).sum(axis=0) for window in dataset.iterate_windows())
            if not np.all(totals):
                column = dataset.columns[np.argmin(totals)]
                raise DataError(t"Column {column:column} has no value but 0. Exclude it with {Option('columns')}.")
        pooled = (zero_counts + 0.5) / (zero_counts + nonzero_counts + 1) / (2 if self.discrete else 1)
        inner_dataset = dataset if self.discrete else map_dataset_values(dataset, _mask_zeros)
        return self.replace_unchecked(
            zero_probs=np.tile(pooled, (state_count, 1)) if self.zero_probs is None else self.zero_probs,
            emission=self.emission.initialize_from_data(inner_dataset, state_count),
        )

    @override
    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        return self.emission.get_scored_mask(batch)

    def _get_indicators(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        """Return 0/1 indicators, shape (D, N), of the zero and of the nonzero values in scored rows."""
        return self._get_cached(batch, self._compute_indicators, type(self.emission), self.max_lag)

    def _compute_indicators(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        scored_mask = self.get_scored_mask(batch)
        is_zero, is_nonzero = (batch.values == 0) & scored_mask, (abs(batch.values) > 0) & scored_mask
        return is_zero.astype(float), is_nonzero.astype(float)

    def _get_zero_probs(self, batch: PackedBatch) -> Floats:
        """Return the probabilities of a structural zero, shape (K, D, N or 1)."""
        return self.zero_probs[:, :, None]

    def _compute_log_probs(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        zero_probs = self._get_zero_probs(batch)
        with np.errstate(divide="ignore"):
            return np.log(zero_probs), np.log1p(-zero_probs)

    def _score_count_column(self, batch: PackedBatch, column: int, is_zero: Floats) -> tuple[Floats, Floats]:
        """Return one column's log densities, and the posterior probabilities of a structural zero, each (K, N)."""
        log_zero, log_other = (logs[:, column] for logs in self._compute_log_probs(batch))
        view = batch.get_cached(isolate_column, column)
        log_densities = np.empty((len(log_zero), batch.size))
        self.emission.compute_log_densities(view, log_densities)
        log_densities += np.where(self.emission.get_scored_mask(view), log_other, 0)
        rows, structural_probs = np.flatnonzero(is_zero[column]), np.zeros(log_densities.shape)
        log_zero = log_zero if log_zero.shape[1] == 1 else log_zero[:, rows]
        log_densities[:, rows] = log_totals = np.logaddexp(log_densities[:, rows], log_zero)
        structural_probs[:, rows] = np.exp(log_zero - np.maximum(log_totals, -1e308))
        return log_densities, structural_probs

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        is_zero, is_nonzero = self._get_indicators(batch)
        if self.discrete:
            out[:] = sum(self._score_count_column(batch, column, is_zero)[0] for column in range(len(is_zero)))
            return
        self.emission.compute_log_densities(batch.get_cached(mask_batch_zeros), out)
        log_zero, log_other = (logs[:, :, 0] for logs in self._compute_log_probs(batch))
        out += compute_log_product(log_zero, is_zero)
        out += compute_log_product(log_other, is_nonzero)

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> ZeroInflatedStatistics:
        is_zero, is_nonzero = self._get_indicators(batch)
        if not self.discrete:
            inner = self.emission.compute_statistics(batch.get_cached(mask_batch_zeros), weights)
            return ZeroInflatedStatistics(weights @ is_zero.T, weights @ is_nonzero.T, inner)
        zero_counts, other_counts = np.empty((2, *self.zero_probs.shape))
        by_column = []
        for column in range(len(is_zero)):
            zero_weights = self._score_count_column(batch, column, is_zero)[1] * weights
            other_weights = np.maximum(weights - zero_weights, 0)
            zero_counts[:, column] = zero_weights.sum(axis=1)
            other_counts[:, column] = other_weights @ (is_zero[column] + is_nonzero[column])
            by_column.append(self.emission.compute_statistics(batch.get_cached(isolate_column, column), other_weights))
        return ZeroInflatedStatistics(zero_counts, other_counts, reduce(add_statistics, by_column))

    @override
    def _get_inner_statistics(self, statistics: ZeroInflatedStatistics) -> list[object]:
        return [statistics.inner]

    def _estimate_zero_probs(self, zero_counts: Floats, other_counts: Floats) -> Floats:
        prior_others, prior_zeros = np.broadcast_to(self.prior.concentration - 1 if self.prior else 0, 2)
        fixed_mask = self.get_fixed_mask("zero_probs")
        return estimate_probability(zero_counts + prior_zeros, other_counts + prior_others, self.zero_probs, fixed_mask)

    @override
    def update_parameters(self, statistics: ZeroInflatedStatistics) -> Self:
        zero_probs = self._estimate_zero_probs(statistics.zero_counts, statistics.other_counts)
        return self.replace_unchecked(zero_probs=zero_probs, emission=self.emission.update_parameters(statistics.inner))

    @override
    def compute_parameter_gradients(self, statistics: ZeroInflatedStatistics) -> dict[str, Floats]:
        counts = statistics.other_counts, statistics.zero_counts
        return {"zero_probs": compute_success_gradient(*counts, self.prior, self.zero_probs)}

    @override
    def compute_log_prior(self) -> float:
        probs = np.stack([1 - self.zero_probs, self.zero_probs], axis=-1)
        return super().compute_log_prior() + (self.prior.log_density(probs) if self.prior else 0.0)

    @override
    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        zero_counts, nonzero_counts = (weights @ indicator.T for indicator in self._get_indicators(batch))
        emission = self.emission.fit_weighted(
            batch if self.discrete else batch.get_cached(mask_batch_zeros), weights, rng
        )
        # Pseudocounts of ½ keep the probabilities inside (0, 1). For counts, half of the zeros start as structural.
        zero_probs = self._estimate_zero_probs(zero_counts / (2 if self.discrete else 1) + 0.5, nonzero_counts + 0.5)
        fitted = self.replace_unchecked(zero_probs=zero_probs, emission=emission)
        for _ in range(2 if self.discrete else 0):
            fitted = fitted.update_parameters(fitted.compute_statistics(batch, weights))
        return fitted

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        if self.discrete:
            return self.emission.extract_features(batch)
        features, is_zero = self.emission.extract_features(batch.get_cached(mask_batch_zeros)), batch.values == 0
        # An indicator of rare zeros would make them a cluster, so those are represented only by the minimum value.
        minimum = np.fmin.reduce(features, axis=1, keepdims=True)
        features = np.where(np.isnan(features) & is_zero.any(axis=0), minimum, features)
        has_frequent_zeros = is_zero.sum(axis=1) > 0.05 * batch.n_rows
        return np.concatenate([features, np.where(np.isnan(batch.values), np.nan, is_zero)[has_frequent_zeros]])

    @override
    def list_diagnostics(
        self, statistics: ZeroInflatedStatistics, self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        inner_probs = self_transition_probs * (1 - self.zero_probs.min(axis=1))
        return self.emission.list_diagnostics(statistics.inner, inner_probs, state_names)

    @override
    def encode_observations(self, batch: PackedBatch) -> Floats:
        return np.where(batch.values == 0, 0, self.emission.encode_observations(batch.get_cached(mask_batch_zeros)))

    @override
    def decode_observations(self, encoded: Floats) -> Array:
        return self.emission.decode_observations(encoded)

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means, covariances = self.emission.compute_moments(batch)
        probs = 1 - self._get_zero_probs(batch)
        second_moments = np.einsum("kddt->kdt", covariances) + means**2
        inflation = create_diagonal_covariances(probs * (1 - probs) * second_moments)
        return probs * means, probs[:, :, None] * probs[:, None] * covariances + inflation

    @override
    def compute_marginal_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means, variances = self.emission.compute_marginal_moments(batch)
        probs = 1 - self._get_zero_probs(batch)
        return probs * means, probs * (variances + (1 - probs) * means**2)

    @override
    def compute_row_resultants(self, batch: PackedBatch, state_count: int) -> Array:
        zero_probs = self._get_zero_probs(batch)
        return zero_probs + (1 - zero_probs) * self.emission.compute_row_resultants(batch, state_count)

    @override
    def compute_resultants(self, state_count: int) -> Array:
        return self.zero_probs + (1 - self.zero_probs) * self.emission.compute_resultants(state_count)

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        zero_probs = self._get_zero_probs(batch)
        return zero_probs * (x < 0 if upper else x >= 0) + (1 - zero_probs) * self.emission.compute_cdf(batch, x, upper)

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        quantiles = self.emission.compute_quantile(batch, level) + 0 * self._get_zero_probs(batch)  # Broadcasts.
        return self._search_quantile(batch, level, np.stack([quantiles, np.zeros(quantiles.shape)], axis=1))

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        samples = self.emission.sample_batch(batch, states, rng)
        zero_probs = np.take_along_axis(self._get_zero_probs(batch), states[None, None], axis=0)[0]
        return np.where(rng.random(samples.shape) < zero_probs, 0, samples)


def _list_nested_emissions(emission: Emission) -> list[Emission]:
    """Return `emission` and every emission inside it."""
    children = emission.get_wrapped_emissions().values() if isinstance(emission, Wrapper) else ()
    return [emission, *(nested for child in children for nested in _list_nested_emissions(child))]


def _mask_zeros(values: Floats) -> Floats:
    return np.where(values == 0, np.nan, values)


def mask_batch_zeros(batch: PackedBatch) -> PackedBatch:
    """Create a view in which the zeros are missing.

    Parameters
    ----------
    batch : PackedBatch
        Observations.

    Returns
    -------
    PackedBatch
    """
    return batch.with_values(_mask_zeros(batch.values))


def isolate_column(batch: PackedBatch, column: int) -> PackedBatch:
    """Create a view in which all other columns are missing.

    Parameters
    ----------
    batch, column : PackedBatch, int
        Observations, and the index of the column to keep.

    Returns
    -------
    PackedBatch
    """
    if len(batch.values) == 1:
        return batch
    return batch.with_values(np.where(np.arange(len(batch.values))[:, None] == column, batch.values, np.nan))
