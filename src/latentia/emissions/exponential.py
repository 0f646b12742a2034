"""Exponential families: log p(y) = Σ_j η_j(parameters) · T_j(y) + h(y), independently in each column.

The sufficient statistics T are computed once per fit. Scoring and the E-step are then one matrix product each.
"""

from collections.abc import Hashable
from functools import cached_property
from typing import Self, override

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.core.diagnostics import Diagnostic
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.emissions.adapters import map_dataset_values
from latentia.emissions.base import Emission
from latentia.emissions.collapse import (
    DEFAULT_PRIOR_WEIGHT,
    create_collapse_diagnostic,
    create_collapse_error,
    detect_collapse,
)
from latentia.emissions.density_bounds import compute_variance_floors
from latentia.emissions.resolution import detect_resolutions
from latentia.emissions.scales import SAMPLE_ROWS, compute_change_scales
from latentia.numerics.special import compute_log_product
from latentia.parameters.constraints import VectorReader

type Terms = tuple[list[Floats | float], Floats | float]  # Each T_j, and h. All broadcast to (D, N).


class ExponentialFamily(Emission[Floats]):
    """A family that defines `_compute_terms`, `_compute_natural_parameters` and `update_parameters`.

    Its statistics are the weighted sums of T, with shape (J, K, D).
    """

    _initial_value = 1.0  # A value that is valid for every parameter.
    _term_options: tuple[Hashable, ...] = ()  # The options that the terms depend on.

    def _compute_terms(self, y: Floats, batch: PackedBatch) -> Terms:
        raise NotImplementedError

    def _compute_natural_parameters(self) -> list[Floats]:
        """Return each η_j, shape (K, D)."""
        raise NotImplementedError

    @cached_property
    def _natural_parameters(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.concatenate(self._compute_natural_parameters(), axis=1)

    def _get_term_table(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        """Return T with shape (J·D, N), and h summed over the columns. Missing values contribute 0."""
        return self._get_cached(batch, self._build_term_table, *self._term_options)

    def _build_term_table(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        observed_mask = self.validate_support(batch)
        terms, log_base = self._compute_terms(batch.values, batch)
        table = np.concatenate([np.where(observed_mask, term, 0.0) for term in terms])
        return table, np.where(observed_mask, log_base, 0.0).sum(axis=0)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        batch, shape = self._subsample_batch(dataset), (state_count, len(dataset.columns))
        values = {name: np.full(shape, self._initial_value) for name in self.list_unset_parameters()}
        initialized = self.replace_unchecked(**values).with_state_count(state_count)
        if not values:
            return initialized
        weights, rng = np.ones((state_count, batch.size)), np.random.default_rng(0)
        return (
            initialized.fix_parameters(self.get_parameters()).fit_weighted(batch, weights, rng).copy_fixed_masks(self)
        )

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        table, log_base = self._get_term_table(batch)
        compute_log_product(self._natural_parameters, table, out)
        out += log_base

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> Floats:
        sums = weights @ self._get_term_table(batch)[0].T
        return sums.reshape(len(weights), -1, len(batch.values)).transpose(1, 0, 2)


class ContinuousExponentialFamily(ExponentialFamily):
    """A continuous family, with the same protection against collapse as a Gaussian.

    After `_stabilize_variance`, the variance is about 1 / concentration, and the default log prior is the Gaussian
    one on that scale: −α Ψ concentration / 2. T_0 is 1, so the first statistic is the total weight. The last
    parameter controls the concentration.
    """

    prior: str | None
    discrete = False
    _scales: Floats | None = None  # Ψ
    _columns: tuple[Name, ...] = ()
    _variance_floors: Floats | None = None  # δ² / 2π per column. None if no column is rounded or there is no prior.

    def _stabilize_variance(self, y: Floats) -> Floats:
        raise NotImplementedError

    def _get_concentration(self) -> Floats:
        raise NotImplementedError

    def _apply_floors(self, floors: Floats, statistics: Floats | None) -> Self:
        """Implement `_bound_density`, given δ² / 2π for each state and column, or 0 where there is no bound."""
        raise NotImplementedError

    def _get_min_dispersion(self, statistics: Floats) -> Floats | float:
        """Return the dispersion that floating-point error gives to equal values."""
        return 1e-13

    def _get_collapsible_mask(self) -> Bools:
        """Return where the concentration is free to grow."""
        return ~self.get_fixed_mask(self._concentration_name)

    @property
    def _concentration_name(self) -> str:
        return list(self.parameters)[-1]

    @property
    def _prior_penalty(self) -> Floats | float:
        """α Ψ / 2."""
        return DEFAULT_PRIOR_WEIGHT * self._scales / 2 if self.prior and self._scales is not None else 0.0

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        sample, name = dataset.subsample(SAMPLE_ROWS), self._concentration_name
        self.validate_support(PackedBatch(sample))
        is_learned = name in self.list_unset_parameters() or not self.get_fixed_mask(name).all()
        with np.errstate(invalid="ignore", divide="ignore"):
            stabilized = map_dataset_values(
                dataset, lambda y: np.where(self.supports(y), self._stabilize_variance(y), np.nan)
            )
            scales = compute_change_scales(stabilized, require_variation=is_learned, require_full_rank=False)
        floors = compute_variance_floors(detect_resolutions(sample.to_floats())) if self.prior else np.zeros(1)
        new = self.replace_unchecked(
            _scales=scales, _columns=dataset.columns, _variance_floors=floors if floors.any() else None
        )
        new = ExponentialFamily.initialize_from_data(new, dataset, state_count)
        return new._bound_density()

    def _bound_density(self, statistics: Floats | None = None) -> Self:
        """Lower the peak density to at most 1 / δ. With `statistics`, choose the most likely such parameters."""
        if self._variance_floors is None:
            return self
        floors = np.where(self._get_collapsible_mask(), self._variance_floors, 0)
        with np.errstate(divide="ignore"):
            return self._apply_floors(floors, statistics)

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        new = super().from_unconstrained(reader)
        return new._bound_density()

    @override
    def compute_log_prior(self) -> float:
        return -float((self._prior_penalty * self._get_concentration()).sum())

    def _regularize_dispersion(self, dispersion: Floats, statistics: Floats) -> Floats:
        """Add the prior's term to the sample dispersion, which is about 1 / (2 · concentration)."""
        weight, minimum = statistics[0], self._get_min_dispersion(statistics)
        is_collapsed = (dispersion < minimum) & self._get_collapsible_mask() & (weight > 1e-12)
        if not self.prior and is_collapsed.any():
            state, column = np.argwhere(is_collapsed)[0]
            raise create_collapse_error(state, weight[state, column], self._columns[column], "the default prior")
        return np.maximum(dispersion + self._prior_penalty / np.maximum(weight, 1e-12), minimum)

    @override
    def list_diagnostics(
        self, statistics: Floats, self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        if self._scales is None:
            return []
        new = self.update_parameters(statistics)
        weight, concentration = statistics[0], new._get_concentration()
        scatter = (weight / concentration - 2 * self._prior_penalty) / self._scales
        scatter = np.where(concentration * self._get_min_dispersion(statistics) < 0.1, scatter, 0)
        is_collapsed = (
            detect_collapse(weight, scatter, 1, self_transition_probs[:, None]) & self._get_collapsible_mask()
        )
        columns = is_collapsed.argmax(axis=1)
        suggestion = t"set the {self._concentration_name} and fix them with {Option('fixed')}"
        return [
            create_collapse_diagnostic(state_names[k], weight[k, columns[k]], self._columns[columns[k]], suggestion)
            for k in np.flatnonzero(is_collapsed.any(axis=1))
        ]

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        self.validate_support(batch)
        return self._stabilize_variance(batch.values)
