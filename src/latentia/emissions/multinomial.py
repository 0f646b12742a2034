"""The multinomial distribution, with one column per outcome."""

from typing import NamedTuple, Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.counts import TrialsFamily, parse_trials
from latentia.emissions.large_counts import LARGE_COUNT, compute_log_poisson
from latentia.emissions.options import RegressionOptions
from latentia.emissions.predictive import create_diagonal_covariances
from latentia.emissions.simplex import SimplexEmission
from latentia.numerics.special import compute_log_product, safe_log
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet, compute_probability_gradient, validate_dirichlet_prior


class _RowCounts(NamedTuple):
    """The quantities of a batch that do not depend on `probs`.

    With known trials, the missing outcomes of a row are pooled into one that took the remaining trials. Otherwise the
    observed outcomes are conditioned on their sum, which divides by their pooled probability: a negative exponent.
    """

    counts: Floats  # (D, N), with 0 for missing values.
    log_coefficients: Floats  # (N,): log multinomial coefficients.
    incomplete_rows: Ints
    missing: Floats  # (D, incomplete rows): 0/1 indicators.
    exponents: Floats  # Exponent of the pooled probability in each incomplete row.


class Multinomial(TrialsFamily, SimplexEmission[Floats]):
    """A row of counts, with one column per outcome.

    Parameters
    ----------
    trials : int or str, optional
        The sum of each row, or the name of an input that holds it. Fitting infers it if all rows have the same sum.
        Without it, each row is scored given its own sum and the emission cannot be sampled.
    probs : array_like, shape (K, D), optional
        Probability of each outcome.
    prior : Dirichlet, optional
        Prior on `probs`.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    **options
        `inputs` makes the parameters depend on input columns, and `tied` names those that all states share.

    Examples
    --------
    >>> lt.Multinomial(10, probs=[[0.2, 0.3, 0.5]]).n_columns
    3
    """

    saved_type = "Multinomial"

    def __init__(
        self,
        trials: int | str | None = None,
        probs: ArrayLike | None = None,
        *,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
        **options: Unpack[RegressionOptions],
    ) -> None:
        self._validate_options(options)
        self._set_probabilities(probs, "columns", None)
        self.prior = validate_dirichlet_prior(prior)
        self.trials = None if trials is None else parse_trials(trials)
        self.input_names = (trials,) if isinstance(trials, str) else ()
        self.fixed = self._parse_fixed(fixed)

    @override
    def with_state_count(self, state_count: int) -> Self:
        if self.prior and self.probs is not None:
            self.prior.validate_shape(self.probs.shape)
        return super().with_state_count(state_count)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        if (column_count := len(dataset.columns)) < 2:
            raise DataError(
                t"Multinomial needs a column of counts for each outcome, but the data has one column. "
                t"Use {Option('emission', 'Categorical', 'lt.Categorical()')} for symbols, "
                t"or {Option('emission', 'Binomial', 'lt.Binomial(trials)')} for successes."
            )
        probs = np.full((state_count, column_count), 1 / column_count) if self.probs is None else self.probs
        return self.replace_unchecked(probs=probs, trials=self.trials or _find_common_sum(dataset)).with_state_count(
            state_count
        )

    def _get_counts(self, batch: PackedBatch) -> _RowCounts:
        return self._get_cached(batch, self._compute_counts, self.trials)

    def _compute_counts(self, batch: PackedBatch) -> _RowCounts:
        observed_mask = self.validate_support(batch)
        counts, scored_mask, is_complete = (
            np.where(observed_mask, batch.values, 0),
            observed_mask.any(axis=0),
            observed_mask.all(axis=0),
        )
        total = counts.sum(axis=0)
        trials = total if self.trials is None else np.where(scored_mask, self.get_trials(batch)[0], 0)
        if self.trials is not None and (is_invalid := (total > trials) | (is_complete & (total < trials))).any():
            row_sum = total[batch.get_packed_index(batch.find_first_row(is_invalid) - batch.max_lag)]
            batch.reject_cells(
                observed_mask & is_invalid,
                t"that row sums to {row_sum:.15g}, which does not fit {Option('trials', self.trials)}. "
                t"For rows of any sum, build lt.Multinomial(probs=...) without trials.",
            )
        log_coefficients = (
            special.gammaln(trials + 1) - special.gammaln(trials - total + 1) - special.gammaln(counts + 1).sum(axis=0)
        )
        incomplete_rows = np.flatnonzero(scored_mask & ~is_complete)
        exponents = (-total if self.trials is None else trials - total)[incomplete_rows]
        return _RowCounts(
            counts, log_coefficients, incomplete_rows, (~observed_mask[:, incomplete_rows]).astype(float), exponents
        )

    def _compute_pooled_probs(self, missing: Floats) -> Floats:
        """Return the total probability of the pooled outcomes, shape (K, incomplete rows)."""
        return self.probs @ (missing if self.trials else 1 - missing)

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        counts, log_coefficients, incomplete_rows, missing, exponents = self._get_counts(batch)
        compute_log_product(safe_log(self.probs), counts, out)
        out += log_coefficients
        if len(incomplete_rows):
            mass = self._compute_pooled_probs(missing)
            out[:, incomplete_rows] += np.where(
                (mass == 0) & (exponents != 0), -np.inf, exponents * np.log(mass + (mass == 0))
            )
        if counts.max() > LARGE_COUNT:
            self._score_large_counts(batch, out)

    def _score_large_counts(self, batch: PackedBatch, out: Floats) -> None:
        """Replace each finite value of `out` by a ratio of Poisson probabilities, whose terms do not cancel."""
        is_missing, observed_total = np.isnan(batch.values), np.nansum(batch.values, axis=0)
        trials = (
            observed_total
            if self.trials is None
            else np.where(self.get_scored_mask(batch), self.get_trials(batch)[0], 0)
        )
        for state, probs in enumerate(self.probs):
            if self.trials is None:  # The observed outcomes are scored given their own sum.
                scale, pooled = trials / np.maximum(probs @ ~is_missing, 1e-280), np.zeros(1)
            else:
                scale, pooled = trials, compute_log_poisson(trials - observed_total, trials * (probs @ is_missing))
            observed = np.nansum(compute_log_poisson(batch.values, probs[:, None] * scale), axis=0)
            np.copyto(out[state], observed + pooled - compute_log_poisson(trials, trials), where=out[state] > -np.inf)

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> Floats:
        counts, _, incomplete_rows, missing, exponents = self._get_counts(batch)
        mass = self._compute_pooled_probs(missing)
        return weights @ counts.T + self.probs * (
            (weights[:, incomplete_rows] * abs(exponents) / (mass + (mass == 0))) @ missing.T
        )

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        return self.replace_unchecked(probs=self._estimate_probabilities(statistics))

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        return {"probs": compute_probability_gradient(statistics, self.prior, self.probs)}

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        return np.sqrt(batch.values / np.maximum(self._get_counts(batch).counts.sum(axis=0), 1))

    @override
    def compute_sort_key(self, batch: PackedBatch) -> Floats:
        return self.extract_features(batch)[0] ** 2

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means = self.probs[:, :, None] * self.get_trials(batch)
        return means, create_diagonal_covariances(means) - means[:, None] * self.probs[:, :, None, None]

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        trials = np.nan_to_num(self.get_trials(batch)[0]).astype(np.int64)
        return rng.multinomial(trials, self.probs[states]).T.astype(float)


def _find_row_sum_range(window: SequenceDataset) -> tuple[float, float]:
    """Return the smallest sum of a complete row, and the largest sum of any row."""
    values = window.to_floats()
    return np.fmin.reduce(values.sum(axis=1), initial=np.inf), np.nansum(values, axis=1).max()


def _find_common_sum(dataset: SequenceDataset) -> int | None:
    """Return the sum of every complete row, if they share one that no other row exceeds."""
    minima, maxima = zip(*dataset.map_windows(_find_row_sum_range), strict=True)
    minimum, maximum = min(minima), max(maxima)
    return int(maximum) if minimum == maximum and maximum >= 1 and maximum % 1 == 0 else None
