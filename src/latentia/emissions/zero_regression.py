"""Zero inflation whose probability depends on inputs or is tied: a Bernoulli regression for the structural zeros."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats, add_statistics
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import ModelError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.adapters import map_dataset_values
from latentia.emissions.base import Emission
from latentia.emissions.binomial import Bernoulli
from latentia.emissions.generalized_linear import GeneralizedLinear
from latentia.emissions.wrapper import Wrapper
from latentia.emissions.zero_inflated import ZeroInflated, ZeroInflatedStatistics, isolate_column, mask_batch_zeros
from latentia.parameters.constraints import Constraint


class ZeroInflatedRegression(ZeroInflated):
    """The result of ``lt.ZeroInflated(emission, inputs=...)``.

    Parameters
    ----------
    emission, zero_probs, **options
        As for `ZeroInflated`.
    zeros : Emission, optional
        The Bernoulli model of a structural zero, in place of `zero_probs` and the options.
    """

    saved_type = "ZeroInflatedRegression"

    zeros: GeneralizedLinear

    def __init__(
        self, emission: Emission, zero_probs: ArrayLike | None = None, *, zeros: Emission | None = None, **options: Any
    ) -> None:
        zeros = zeros or Bernoulli(
            zero_probs, **{name: _rename_parameter(value, name) for name, value in options.items()}
        )
        if not (isinstance(zeros, GeneralizedLinear) and isinstance(zeros.family, Bernoulli)):
            raise ModelError(t"{'zeros':parameter} must be lt.Bernoulli with inputs or tied; got {zeros!r}.")
        self.zeros = zeros
        super().__init__(emission)

    @classmethod
    @override
    def _create_variant(cls, values: tuple[object, ...], options: dict[str, object]) -> None:
        return None

    @property
    @override
    def zero_probs(self) -> Floats:  # type: ignore[override]
        """The probabilities where the inputs are 0, shape (K, D)."""
        probs: Floats = self.zeros.probs
        return probs

    @property
    def input_coefficients(self) -> object:
        """The slopes of the log odds of a structural zero."""
        return self.zeros.input_coefficients

    @override
    def get_arguments(self) -> dict[str, object]:
        return {"emission": self.emission, "zeros": self.zeros}

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {}

    @override
    def get_wrapped_emissions(self) -> dict[str, Emission]:
        return {"zeros": self.zeros, "emission": self.emission}

    @override
    def _replace_inner(self, emissions: Sequence[Emission]) -> Self:
        return self.replace_unchecked(zeros=emissions[0], emission=emissions[1])

    @override
    def _inherit_requirements(self) -> None:
        super()._inherit_requirements()
        self.__setstate__({"discrete": self.emission.discrete})

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        plain = ZeroInflated(self.emission).initialize_from_data(dataset, state_count)
        zeros = self.zeros.initialize_from_data(map_dataset_values(dataset, _indicate_zeros), state_count)
        return self.replace_unchecked(zeros=zeros, emission=plain.emission)

    @override
    def _get_zero_probs(self, batch: PackedBatch) -> Floats:
        return self.zeros.compute_moments(batch)[0]

    def _get_indicator_batch(self, batch: PackedBatch) -> PackedBatch:
        return self._get_cached(batch, self._create_indicator_batch, type(self.emission), self.max_lag)

    def _create_indicator_batch(self, batch: PackedBatch) -> PackedBatch:
        return batch.with_values(np.where(self.get_scored_mask(batch), _indicate_zeros(batch.values), np.nan))

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        if self.discrete:
            super().compute_log_densities(batch, out)
            return
        self.emission.compute_log_densities(batch.get_cached(mask_batch_zeros), out)
        scratch = self._get_scratch(*out.shape)
        self.zeros.compute_log_densities(self._get_indicator_batch(batch), scratch)
        out += scratch

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> ZeroInflatedStatistics:
        indicators, no_counts = self._get_indicator_batch(batch), np.zeros(0)
        if not self.discrete:
            inner = self.emission.compute_statistics(batch.get_cached(mask_batch_zeros), weights)
            return ZeroInflatedStatistics(
                no_counts, no_counts, (self.zeros.compute_statistics(indicators, weights), inner)
            )
        is_zero, by_column = self._get_indicators(batch)[0], []
        for column in range(len(is_zero)):
            zero_weights = self._score_count_column(batch, column, is_zero)[1] * weights
            other_weights, view = np.maximum(weights - zero_weights, 0), indicators.get_cached(isolate_column, column)
            zeros = self.zeros.compute_statistics(view, zero_weights)
            zeros += self.zeros.compute_statistics(view.get_cached(_replace_with_failures), other_weights)
            inner = self.emission.compute_statistics(batch.get_cached(isolate_column, column), other_weights)
            by_column.append((zeros, inner))
        return ZeroInflatedStatistics(no_counts, no_counts, reduce(add_statistics, by_column))

    @override
    def update_parameters(self, statistics: ZeroInflatedStatistics) -> Self:
        pairs = zip(self.get_wrapped_emissions().values(), _split_statistics(statistics), strict=True)
        return self._replace_inner([inner.update_parameters(each) for inner, each in pairs])

    @override
    def compute_gradient(self, other: Self, statistics: ZeroInflatedStatistics) -> Floats:
        pairs = zip(self._pair_inner(other), _split_statistics(statistics), strict=True)
        return np.concatenate([inner.compute_gradient(target, each) for (inner, target), each in pairs])

    @override
    def compute_log_prior(self) -> float:
        return Wrapper.compute_log_prior(self)

    @override
    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        emission = self.emission.fit_weighted(
            batch if self.discrete else batch.get_cached(mask_batch_zeros), weights, rng
        )
        fitted = self.replace_unchecked(emission=emission)
        for _ in range(3):
            fitted = fitted.update_parameters(fitted.compute_statistics(batch, weights))
        return fitted

    @override
    def list_diagnostics(
        self, statistics: ZeroInflatedStatistics, self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        return self.emission.list_diagnostics(_split_statistics(statistics)[1], self_transition_probs, state_names)


def _split_statistics(statistics: ZeroInflatedStatistics) -> tuple[object, ...]:
    assert isinstance(statistics.inner, tuple)
    return statistics.inner


def _indicate_zeros(values: Floats) -> Floats:
    return np.where(np.isnan(values), np.nan, values == 0)


def _replace_with_failures(indicators: PackedBatch) -> PackedBatch:
    return indicators.with_values(0 * indicators.values)


def _rename_parameter(value: object, option: str) -> Any:
    """Translate the parameter name "zero_probs" in an option to Bernoulli's "probs"."""
    if isinstance(value, Mapping) and option != "levels":
        return {_rename_parameter(name, "tied"): item for name, item in value.items()}
    if option not in ("tied", "fixed"):
        return value
    if isinstance(value, list | tuple):
        return [_rename_parameter(name, option) for name in value]
    return value.replace("zero_probs", "probs") if isinstance(value, str) else value
