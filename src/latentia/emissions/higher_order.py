"""Symbols whose distribution depends on the symbols before them."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import ndimage

from latentia.backends.cpu.emissions.categorical import Codes, count_codes, gather_by_code
from latentia.backends.cpu.emissions.higher_order import sample_symbols
from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array, validate_integer
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.categorical import Categorical, Symbol, encode_batch
from latentia.parameters.constraints import SIMPLEX
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet

MAX_ORDER, MAX_WORDS, MAX_PROBS = 24, 1 << 24, 1 << 26
_FEATURE_WINDOW = 9
_MAX_FEATURES = 64  # Starts are clustered on indicators of this many of the most frequent words.


class HigherOrderCategorical(Categorical):
    """The result of `lt.Categorical` for a positive `order`. A word is a context followed by a symbol.

    As in an autoregression, a row is scored only if the `order` rows before it are observed.

    Parameters
    ----------
    probs : array_like, shape (K, symbols, ..., symbols), optional
        One axis for each earlier symbol, oldest first, and then the symbol. The earlier axes may be flattened to one.
    symbols, missing, prior, fixed, order
        As in `Categorical`.
    """

    saved_type = "HigherOrderCategorical"

    def __init__(
        self,
        probs: ArrayLike | None = None,
        *,
        symbols: Iterable[Symbol] | None = None,
        missing: Symbol | Iterable[Symbol] | None = None,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
        order: int = 1,
    ) -> None:
        self.order = self.max_lag = validate_integer("order", order, 1, MAX_ORDER)
        super().__init__(probs, symbols=symbols, missing=missing, prior=prior, fixed=fixed, order=order)
        if self.prior and self.prior.concentration.ndim > 1:
            raise ModelError(
                t"With a positive order, {'prior':parameter} takes one concentration, or one per symbol; got {prior!r}."
            )
        if self.symbols:
            self._get_word_shape(len(self.symbols))

    @override
    def _set_probabilities(self, value: ArrayLike | None, outcome_label: str, outcome_count: int | None) -> None:
        probs = None
        if value is not None:
            probs = to_finite_array("probs", value)
            count = outcome_count or (*probs.shape[-1:], 1)[0]
            if probs.shape[1:] not in (shape := self._get_word_shape(count), (count**self.order, count)):
                raise ModelError(
                    t"{'probs':parameter} has shape {probs.shape}, but with order {self.order} and {count} symbols it "
                    t"must be (states, {', '.join(map(str, shape))})."
                )
            probs = SIMPLEX.validate_value("probs", probs.reshape(-1, *shape))
        self._set_parameters(probs=probs)

    def _get_word_shape(self, symbol_count: int) -> tuple[int, ...]:
        if (word_count := symbol_count ** (self.order + 1)) > MAX_WORDS:
            raise ModelError(
                t"With {symbol_count:,} symbols, {'order':parameter} {self.order} gives each state {word_count:,} "
                t"probabilities, past the limit of {MAX_WORDS:,}. Use a lower order."
            )
        return (symbol_count,) * (self.order + 1)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        initialized = super().initialize_from_data(dataset, state_count)
        if self.probs is not None:
            return initialized
        count = len(initialized.symbols)
        shape = state_count, *self._get_word_shape(count)
        validate_integer(
            "The number of probabilities in all states", state_count * count ** len(shape[1:]), 1, MAX_PROBS
        )
        return initialized.replace_unchecked(probs=np.full(shape, 1 / count))

    @override
    def count_second_moments(self, column_count: int, lag_count: int) -> int:
        return int(len(self.symbols or ()) ** (self.order + 1))

    @cached_property
    def _context_probs(self) -> Floats:
        """`probs` with shape (K, contexts, symbols)."""
        return self.probs.reshape(len(self.probs), -1, len(self.symbols))

    @cached_property
    @override
    def _log_densities_by_code(self) -> Floats:
        return np.pad(self._log_probs.reshape(len(self.probs), -1), ((0, 0), (0, 1)))

    def _get_contexts(self, batch: PackedBatch) -> Ints:
        """Return each row's context, or -1 if it is incomplete."""
        return batch.get_cached(_encode_contexts, self.order, self.symbols, self.missing, self._suggestion)

    def get_words(self, batch: PackedBatch) -> Codes:
        """Return each row's word, or the number of words if it is not scored.

        Parameters
        ----------
        batch : PackedBatch
            The rows.

        Returns
        -------
        ndarray of shape (size,)
        """
        return self._get_cached(batch, self._encode_words, self.order, self.symbols, self.missing)

    def _encode_words(self, batch: PackedBatch) -> Codes:
        codes, contexts, count = self._get_codes(batch), self._get_contexts(batch), len(self.symbols)
        words = np.where((contexts >= 0) & (codes < count), contexts * count + codes, count ** (self.order + 1))
        return words.astype(np.int32)

    @override
    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        return np.asarray(self.get_words(batch) < len(self.symbols) ** (self.order + 1))

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        gather_by_code(self._log_densities_by_code, self.get_words(batch), out)

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> Floats:
        counts = np.zeros((len(weights), self.probs[0].size + 1))
        count_codes(weights, self.get_words(batch), counts)
        return counts[:, :-1].reshape(self.probs.shape)

    @override
    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        # A sample lacks many words, and EM recovers slowly from probabilities near zero.
        return self.update_parameters(self.compute_statistics(batch, weights) + 1 / len(self.symbols))

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        # States may differ only in which symbol follows which, so the features are the last two symbols.
        scored_mask, pairs = self.get_scored_mask(batch), self.get_words(batch) % len(self.symbols) ** 2
        frequent_pairs = np.argsort(-np.bincount(pairs[scored_mask], minlength=1), kind="stable")[:_MAX_FEATURES]
        # Clusters of single rows would each lack most contexts, so the indicators are averaged over nearby rows.
        indicators = 1.0 * ((pairs == frequent_pairs[:, None]) & scored_mask)
        return np.where(scored_mask, ndimage.uniform_filter1d(indicators, _FEATURE_WINDOW, axis=1), np.nan)

    def _take_contexts(self, table: Floats, batch: PackedBatch, *indices: Ints) -> Floats:
        """Read a table of shape (K, contexts, ...) at each row's context. The result has shape (K, 1, size)."""
        contexts = self._get_contexts(batch)
        return np.where(contexts < 0, np.nan, np.moveaxis(table, 0, -1)[contexts, *indices].T)[:, None]

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means = self._context_probs @ self.symbol_values
        variances = (self._context_probs * (self.symbol_values - means[:, :, None]) ** 2).sum(axis=2)
        return self._take_contexts(means, batch), self._take_contexts(variances, batch)[:, None]

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        order, step = self.symbol_values.argsort(), -1 if upper else 1
        sums = np.cumulative_sum(self._context_probs[:, :, order[::step]], axis=2, include_initial=True)
        indices = self.symbol_values[order].searchsorted(x[0], "right")
        return np.where(
            np.isnan(x), np.nan, self._take_contexts((sums / sums[:, :, -1:])[:, :, ::step], batch, indices)
        )

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        order = self.symbol_values.argsort()
        sums = self._context_probs[:, :, order].cumsum(axis=2)
        indices = ((sums / sums[:, :, -1:] < level) | (sums == 0)).sum(axis=2)
        return self._take_contexts(self.symbol_values[order][indices], batch)

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        return self._sample_values(states, self._get_contexts(batch), np.ones(len(states), bool), rng)[None]

    @override
    def sample_sequences(self, states: Ints, dataset: SequenceDataset, rng: np.random.Generator) -> Array:
        values = self._sample_values(states, np.full(len(states), -1), dataset.get_start_mask(), rng)
        return self.decode_observations(values[:, None])

    def _sample_values(self, states: Ints, contexts: Ints, start_mask: Bools, rng: np.random.Generator) -> Floats:
        """Sample encoded observations. An incomplete context is drawn uniformly."""
        codes, context_count = np.empty(len(states), np.int64), self._context_probs.shape[1]
        contexts = np.where(contexts < 0, rng.integers(context_count, size=len(states)), contexts)
        sample_symbols(self._context_probs.cumsum(axis=2), states, contexts, start_mask, rng.random(len(codes)), codes)
        return self.symbol_values[codes]


def _encode_contexts(batch: PackedBatch, order: int, symbols: tuple[Symbol, ...], *arguments: Hashable) -> Ints:
    if batch.dataset.levels[0] is None and any(isinstance(symbol, str) for symbol in symbols):
        symbols = tuple(range(len(symbols)))  # Simulated rows hold encoded observations.
    contexts, incomplete_mask = np.zeros(batch.size, np.int64), np.zeros(batch.size, bool)
    for lag in range(order, 0, -1):
        codes = batch.with_values(batch.get_lagged(lag)).get_cached(encode_batch, symbols, *arguments)
        contexts, incomplete_mask = contexts * len(symbols) + codes, incomplete_mask | (codes == len(symbols))
    return np.where(incomplete_mask, -1, contexts)
