"""The Poisson distribution, for counts."""

from functools import cached_property
from typing import ClassVar, Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special, stats

from latentia.backends.cpu.emissions.poisson import (
    add_log_factorials,
    compute_poisson_log_densities,
    compute_weighted_sums,
    estimate_rates,
)
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.compiled import CompiledEmission
from latentia.emissions.counts import CountFamily
from latentia.emissions.family import MISSING_OPTION
from latentia.emissions.large_counts import (
    LARGE_COUNT,
    compute_log_poisson,
    compute_poisson_quantile,
    compute_poisson_tail,
)
from latentia.emissions.options import RegressionOptions
from latentia.emissions.predictive import create_diagonal_covariances
from latentia.numerics.special import safe_log
from latentia.parameters.constraints import NON_NEGATIVE
from latentia.parameters.group import Fixed
lazy from latentia.backends.cpu.fused.em import ITERATE_COUNT, EMKernel
lazy from latentia.backends.cpu.fused.poisson import PoissonIterates, run_poisson_em, run_poisson_sequence
lazy from latentia.backends.cpu.fused.sequence import SequenceKernel


class Poisson(CountFamily, CompiledEmission["PoissonIterates", tuple[Floats, Floats]]):
    """Counts, independently Poisson distributed in each column.

    Parameters
    ----------
    rates : array_like, shape (K, D), optional
        Means. A rate of exactly zero is not changed by fitting.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    **options
        `inputs` makes the parameters depend on input columns, `exposure` scales the mean,
        and `tied` names those that all states share.

    Examples
    --------
    >>> model = lt.HMM(1, lt.Poisson([2]), [[1]], [1])
    >>> round(model.log_likelihood([0, 0]), 6)
    -4.0
    """

    saved_type = "Poisson"
    compiled_arguments = frozenset({"rates", "fixed"})

    parameters: ClassVar = {"rates": NON_NEGATIVE}
    rates: Floats
    _support_description = (
        t"whole numbers ≥ 0. Use {Option('emission', 'Gaussian', 'lt.Gaussian()')}, or mark it with {MISSING_OPTION}"
    )

    def __init__(
        self, rates: ArrayLike | None = None, *, fixed: Fixed = None, **options: Unpack[RegressionOptions]
    ) -> None:
        self._validate_options(options)
        super().__init__(rates, fixed=fixed)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        if self.rates is not None:
            return self
        initialized = self.replace_unchecked(rates=np.ones((state_count, len(dataset.columns))))
        batch = self._subsample_batch(dataset)
        return initialized.update_parameters(initialized.compute_statistics(batch, np.ones((state_count, batch.size))))

    @cached_property
    def _log_rates(self) -> Floats:
        return safe_log(self.rates)

    @cached_property
    def _large_states(self) -> Ints:
        return np.flatnonzero(self.rates.max(axis=1) > LARGE_COUNT)

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        compute_poisson_log_densities(
            batch.values, batch.get_cached(_sum_log_factorials), self.rates, self._log_rates, out
        )
        for state in self._large_states:
            out[state] = np.nansum(compute_log_poisson(batch.values, self.rates[state, :, None]), axis=0)

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> Floats:
        sums = np.zeros((2, *self.rates.shape))
        compute_weighted_sums(batch.values, weights, sums)
        return sums

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        rates = np.empty(self.rates.shape)
        estimate_rates(statistics, self._get_constant_mask(), self.rates.copy(), rates)
        return self.replace_unchecked(rates=rates)

    def _get_constant_mask(self) -> Bools:
        return np.ascontiguousarray(self.get_fixed_mask("rates") | (self.rates == 0))

    @override
    def create_iterates(self, batch: PackedBatch) -> tuple[EMKernel[PoissonIterates], PoissonIterates]:
        shape, log_factorials = self.rates.shape, batch.get_cached(_sum_log_factorials)
        rates, sums = np.empty((ITERATE_COUNT, *shape)), np.empty((ITERATE_COUNT, 2, *shape))
        return run_poisson_em, PoissonIterates(
            batch.values, log_factorials, rates, sums, np.empty(shape), np.empty(shape, bool), float(LARGE_COUNT)
        )

    @override
    def write_iterate(self, iterates: PoissonIterates) -> None:
        iterates.rates[0], iterates.fixed_mask[:] = self.rates, self._get_constant_mask()

    @override
    def read_iterate(self, iterates: PoissonIterates, iterate: int) -> tuple[Self, Floats]:
        return self.replace_unchecked(rates=iterates.rates[iterate].copy()), iterates.sums[iterate].copy()

    @override
    def get_sequence_kernel(self) -> tuple[SequenceKernel[tuple[Floats, Floats]], tuple[Floats, Floats]] | None:
        return None if len(self._large_states) else (run_poisson_sequence, (self.rates.copy(), self._log_rates.copy()))

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        weight, total = statistics
        return {"rates": total / (self.rates + (self.rates == 0)) - weight}

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        return self.rates[:, :, None], create_diagonal_covariances(self.rates[:, :, None])

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        counts, rates = np.clip(np.floor(x), 0, 1e300), self.rates[:, :, None]
        tail = (special.pdtrc if upper else special.pdtr)(counts, np.minimum(rates, LARGE_COUNT))
        if len(self._large_states):
            tail = np.where(rates > LARGE_COUNT, compute_poisson_tail(counts, rates, upper), tail)
        return np.where(x < 0, upper, tail)

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        quantiles = np.maximum(stats.poisson.ppf(level, np.minimum(self.rates, LARGE_COUNT)), 0)
        if len(self._large_states) and 0 < level < 1:
            is_large = self.rates > LARGE_COUNT
            quantiles[is_large] = compute_poisson_quantile(level, self.rates[is_large])
        return np.where(self.rates > 0, quantiles, 0)[:, :, None]

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        return rng.poisson(self.rates[states]).T.astype(float)


def _sum_log_factorials(batch: PackedBatch) -> Floats:
    """Validate the counts, and return log y! summed over the columns."""
    out = np.zeros(batch.size)
    if not add_log_factorials(batch.values, out):
        Poisson().validate_support(batch)
    return out
