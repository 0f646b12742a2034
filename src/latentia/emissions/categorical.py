"""The categorical distribution, for symbols from a finite set."""

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.emissions.categorical import (
    Codes,
    count_codes,
    count_codes_by_comparison,
    encode_symbols,
    gather_by_code,
)
from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Message, Option
from latentia.data.batch import PackedBatch
from latentia.data.columns import Levels
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import format_names
from latentia.emissions.base import Emission
from latentia.emissions.compiled import CompiledEmission
from latentia.emissions.options import RegressionOptions
from latentia.emissions.simplex import SimplexEmission
from latentia.numerics.special import safe_log
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet, compute_probability_gradient, validate_dirichlet_prior
lazy from latentia.backends.cpu.fused.categorical import (
    CategoricalIterates,
    run_categorical_em,
    run_categorical_sequence,
)
lazy from latentia.backends.cpu.fused.em import ITERATE_COUNT, EMKernel
lazy from latentia.backends.cpu.fused.sequence import SequenceKernel
lazy from latentia.backends.cpu.fused.simplex import create_simplex_iterates
lazy from latentia.emissions.higher_order import HigherOrderCategorical

type Symbol = str | int | float
type _SequenceArrays = tuple[Floats, Floats, Codes]

MAX_SYMBOLS = 1_000_000
_MAX_COMPARED_SYMBOLS = 8  # Up to this many symbols, vectorized comparisons beat scattered additions.
_MAX_FEATURES = 24  # Starts are clustered on indicators of this many of the most frequent symbols.


class Categorical(SimplexEmission[Floats], CompiledEmission["CategoricalIterates", _SequenceArrays]):
    """One column of symbols from a finite set.

    Parameters
    ----------
    probs : array_like, shape (K, symbols), optional
        Probability of each symbol.
    symbols : iterable of str or numbers, optional
        The symbols. A string is split into characters. Defaults to 0, 1, … if `probs` is given, and otherwise to the
        sorted symbols of the training data.
    missing : symbol or iterable of symbols, optional
        Symbols that mark a missing row.
    prior : Dirichlet, optional
        Prior on `probs`.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    order : int, default 0
        Number of earlier symbols that the probabilities depend on. `probs` gains an axis for each, oldest first.
    **options
        `inputs` makes the parameters depend on input columns, and `tied` names those that all states share.

    Examples
    --------
    >>> lt.Categorical(symbols="ACGT", missing="N").symbols
    ('A', 'C', 'G', 'T')
    """

    saved_type = "Categorical"
    compiled_arguments = frozenset({"probs", "symbols", "missing", "prior", "fixed", "order"})

    probs: Floats
    symbols: tuple[Symbol, ...]
    order = 0
    discrete = True
    _suggestion = Message(
        t"List it in {Option('symbols')} before fitting, or in {Option('missing')} to skip such rows."
    )

    def __init__(
        self,
        probs: ArrayLike | None = None,
        *,
        symbols: Iterable[Symbol] | None = None,
        missing: Symbol | Iterable[Symbol] | None = None,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
        order: int = 0,
        **options: Unpack[RegressionOptions],
    ) -> None:
        self._validate_options(options)
        if order != self.order:  # A subclass does not become the variant that implements it.
            raise ModelError(t"{type(self).__name__} takes no {'order':parameter}; got {order!r}.")
        declared = None if symbols is None else _normalize_symbols(symbols)
        self._set_probabilities(probs, "symbols", None if declared is None else len(declared))
        if declared is None and probs is not None:
            declared = tuple(range(self.probs.shape[1]))
        self.symbols = declared  # type: ignore[assignment]  # None until fitted, like a parameter.
        # `missing` is split into characters only if `symbols` is a string too. Otherwise "NA" is one symbol.
        is_alphabet = isinstance(missing, str) and isinstance(symbols, str)
        is_single_symbol = not is_alphabet and (isinstance(missing, str) or not isinstance(missing, Iterable))
        self.missing = () if missing is None else _normalize_symbols([missing] if is_single_symbol else missing)
        all_symbols = (*(declared or ()), *self.missing)
        if declared == () or len(set(all_symbols)) < len(all_symbols):
            raise ModelError(
                t"{'symbols':parameter} must hold at least one symbol, each once, and none that is also in "
                t"{Option('missing')}; got {format_names(map(str, all_symbols))}."
            )
        self.prior = validate_dirichlet_prior(prior)
        self.fixed = self._parse_fixed(fixed)

    @classmethod
    @override
    def _create_variant(cls, values: tuple[object, ...], options: dict[str, object]) -> Emission | None:
        if cls is not Categorical or options.get("order", 0) == 0:
            return super()._create_variant(values, options)
        if names := sorted(options.keys() & RegressionOptions.__optional_keys__):
            raise ModelError(t"A Categorical with a positive {'order':parameter} takes no {Option(names[0])}.")
        return object.__new__(HigherOrderCategorical)

    @override
    def get_arguments(self) -> dict[str, object]:
        # Omitting the default order preserves the digests of earlier checkpoints.
        return {name: value for name, value in super().get_arguments().items() if name != "order" or value}

    @property
    @override
    def n_columns(self) -> int:
        return 1

    @property
    @override
    def reads_characters(self) -> bool:
        return bool(self.symbols) and all(isinstance(symbol, str) and len(symbol) == 1 for symbol in self.symbols)

    @override
    def with_state_count(self, state_count: int) -> Self:
        if self.prior and self.symbols:
            self.prior.validate_shape((state_count, len(self.symbols)))
        return super().with_state_count(state_count)

    @override
    def validate_data(self, dataset: SequenceDataset) -> None:
        self._validate_data_width(dataset)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        symbols = self.symbols or tuple(symbol for symbol in _collect_symbols(dataset) if symbol not in self.missing)
        if not symbols:
            raise DataError(t"Column {dataset.columns[0]:column} is missing in every row.")
        probs = np.full((state_count, len(symbols)), 1 / len(symbols)) if self.probs is None else self.probs
        return self.replace_unchecked(symbols=symbols, probs=probs).with_state_count(state_count)

    def _get_codes(self, batch: PackedBatch) -> Codes:
        """Return each row's index in `symbols`, or `len(symbols)` if it is missing."""
        return batch.get_cached(encode_batch, self.symbols, self.missing, self._suggestion)

    @override
    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        return self._get_codes(batch) < len(self.symbols)

    @cached_property
    def _log_probs(self) -> Floats:
        return safe_log(self.probs)

    @cached_property
    def _log_densities_by_code(self) -> Floats:
        """The log density of each code, which is 0 for a missing row."""
        return np.concatenate([self._log_probs, np.zeros((len(self._log_probs), 1))], axis=1)

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        gather_by_code(self._log_densities_by_code, self._get_codes(batch), out)

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> Floats:
        counts = np.zeros((len(weights), len(self.symbols) + 1))
        if len(float_codes := self._get_float_codes(batch)):
            count_codes_by_comparison(weights, float_codes, counts)
        else:
            count_codes(weights, self._get_codes(batch), counts)
        return counts[:, :-1]

    def _get_float_codes(self, batch: PackedBatch) -> Floats:
        """Return the codes as floats if counting by comparison is faster, and otherwise an empty array."""
        if len(self.symbols) > _MAX_COMPARED_SYMBOLS or batch.lane_count == 1:
            return np.empty(0)
        return batch.get_cached(_encode_batch_as_floats, self.symbols, self.missing, self._suggestion)

    @override
    def create_iterates(self, batch: PackedBatch) -> tuple[EMKernel[CategoricalIterates], CategoricalIterates]:
        state_count, symbol_count = self.probs.shape
        simplex = create_simplex_iterates((ITERATE_COUNT, state_count, symbol_count), extra_count=1)
        simplex.fixed_mask[:] = self.get_fixed_mask("probs")
        if self.prior:
            simplex.pseudo_counts[:] = self.prior.concentration - 1
        codes, log_probs = self._get_codes(batch), np.zeros((state_count, symbol_count + 1))
        return run_categorical_em, CategoricalIterates(codes, self._get_float_codes(batch), simplex, log_probs)

    @override
    def write_iterate(self, iterates: CategoricalIterates) -> None:
        iterates.simplex.probs[0] = self.probs

    @override
    def read_iterate(self, iterates: CategoricalIterates, iterate: int) -> tuple[Self, Floats]:
        probs, counts = iterates.simplex.probs[iterate], iterates.simplex.counts[iterate]
        return self.replace_unchecked(probs=probs.copy()), counts[:, :-1].copy()

    @override
    def get_sequence_kernel(self) -> tuple[SequenceKernel[_SequenceArrays], _SequenceArrays]:
        keys, key_codes = _list_keys(self.symbols, self.missing, None)
        return run_categorical_sequence, (self._log_densities_by_code.copy(), keys, key_codes)

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        return self.replace_unchecked(probs=self._estimate_probabilities(statistics))

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        return {"probs": compute_probability_gradient(statistics, self.prior, self.probs)}

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        codes = self._get_codes(batch)
        frequent_codes = np.argsort(-np.bincount(codes, minlength=len(self.symbols) + 1)[:-1], kind="stable")[
            :_MAX_FEATURES
        ]
        return np.where(self.get_scored_mask(batch), codes == frequent_codes[:, None], np.nan)

    @override
    def compute_sort_key(self, batch: PackedBatch) -> Floats:
        return np.where(self.get_scored_mask(batch), self._get_codes(batch), np.nan)

    @cached_property
    def symbol_values(self) -> Floats:
        """The symbols if all are numbers, otherwise their indices."""
        has_text = any(isinstance(symbol, str) for symbol in self.symbols)
        return np.array(range(len(self.symbols)) if has_text else self.symbols, float)

    @override
    def encode_observations(self, batch: PackedBatch) -> Floats:
        return np.append(self.symbol_values, np.nan)[None, self._get_codes(batch)]

    @override
    def decode_observations(self, encoded: Floats) -> Array:
        order = self.symbol_values.argsort()
        has_mixed_types = len({isinstance(symbol, str) for symbol in self.symbols}) > 1
        return np.array(self.symbols, object if has_mixed_types else None)[order][
            self.symbol_values[order].searchsorted(encoded)
        ]

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means = self.probs @ self.symbol_values
        variances = (self.probs * (self.symbol_values - means[:, None]) ** 2).sum(axis=1)
        return means[:, None, None], variances[:, None, None, None]

    @cached_property
    def _cumulative_table(self) -> tuple[Floats, Floats]:
        """The sorted symbol values, and P(y < each) with shape (K, symbols + 1)."""
        order = self.symbol_values.argsort()
        return self.symbol_values[order], _compute_cumulative_probs(self.probs[:, order])

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        values, below = self._cumulative_table
        tails = (
            _compute_cumulative_probs(self.probs[:, self.symbol_values.argsort()[::-1]])[:, ::-1] if upper else below
        )
        return np.where(np.isnan(x), np.nan, tails[:, values.searchsorted(x, "right")])

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        values, below = self._cumulative_table
        return values[((below[:, 1:] < level) | (below[:, 1:] == 0)).sum(axis=1), None, None]

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        codes = np.empty(len(states), np.int64)
        for k, probs in enumerate(self.probs):
            is_in_state = states == k
            codes[is_in_state] = rng.choice(len(probs), np.count_nonzero(is_in_state), p=probs)
        return self.symbol_values[None, codes]


def _compute_cumulative_probs(probs: Floats) -> Floats:
    """Return each row's cumulative sum, from 0 to exactly 1."""
    sums = np.pad(probs.cumsum(axis=1), ((0, 0), (1, 0)))
    return sums / sums[:, -1:]


def _normalize_symbols(symbols: object) -> tuple[Symbol, ...]:
    if not isinstance(symbols, Iterable):
        raise ModelError(f"The symbols must be a list, or a string of letters; got {symbols!r}.")
    normalized = tuple(symbol.item() if isinstance(symbol, np.generic) else symbol for symbol in symbols)
    if not all(isinstance(symbol, str | int | float) and symbol == symbol for symbol in normalized):
        raise ModelError("Every symbol must be text or a number.")
    return tuple(
        int(symbol) if isinstance(symbol, float) and symbol.is_integer() and abs(symbol) < 2**53 else symbol
        for symbol in normalized
    )


def _find_unique_values(window: SequenceDataset) -> Floats:
    return np.unique(window.to_floats())[: MAX_SYMBOLS + 1]


def _collect_symbols(dataset: SequenceDataset) -> tuple[Symbol, ...]:
    """Return the sorted distinct symbols in the data."""
    values: Array = np.empty(0)
    for window_values in dataset.map_windows(_find_unique_values):
        values = np.union1d(values, window_values)
        if len(values) > MAX_SYMBOLS:
            raise DataError(t"Column {dataset.columns[0]:column} has more symbols than the limit of {MAX_SYMBOLS:,}.")
    values, levels = values[~np.isnan(values)], dataset.levels[0]
    return _normalize_symbols(values if levels is None else [levels[int(code)] for code in values])


def _list_keys(symbols: tuple[Symbol, ...], missing: tuple[Symbol, ...], levels: Levels | None) -> tuple[Floats, Codes]:
    """Return the keys and their codes for `encode_symbols`. The values of a text column are indices into `levels`."""
    code_by_key = dict(zip(symbols, range(len(symbols)), strict=True)) | dict.fromkeys(missing, len(symbols))
    if levels is not None:
        code_by_key = {i: code_by_key[level] for i, level in enumerate(levels) if level in code_by_key}
    keys = sorted(key for key in code_by_key if not isinstance(key, str))
    return np.array([*keys, np.inf], float), np.array([*(code_by_key[key] for key in keys), -1], np.int32)


def encode_batch(
    batch: PackedBatch, symbols: tuple[Symbol, ...], missing: tuple[Symbol, ...], suggestion: Message
) -> Codes:
    """Convert a batch's one column to codes, or raise DataError at an unknown symbol.

    Parameters
    ----------
    batch, symbols, missing, suggestion
        The rows, the arguments of `Categorical`, and the fix that the error suggests.

    Returns
    -------
    ndarray of shape (size,)
        Each row's index in `symbols`, or `len(symbols)` if it is missing.
    """
    keys, key_codes = _list_keys(symbols, missing, batch.dataset.levels[0])
    codes = np.empty(batch.size, np.int32)
    encode_symbols(batch.values[0], keys, key_codes, len(symbols), codes)
    if codes.min() < 0:
        batch.reject_cells(codes[None] < 0, t"the model's symbols are {format_names(symbols)}. {suggestion}")
    return codes


def _encode_batch_as_floats(batch: PackedBatch, *arguments: Hashable) -> Floats:
    return batch.get_cached(encode_batch, *arguments).astype(float)
