"""Probabilities of grid cells, which make continuous and discrete families comparable on rounded data."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import override

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import InputLevels, Name
from latentia.emissions.base import Emission
from latentia.emissions.wrapper import Wrapper
from latentia.numerics.special import safe_log
from latentia.parameters.constraints import Constraint

_NODE_COUNT = 8  # Gauss-Legendre nodes per cell. They resolve a density on its bound to about 1e-10.
_MIN_PROBABILITY = 1e-9  # A smaller difference of two CDF values may have too few correct digits.


def integrate_over_cells(emission: Emission, resolutions: Mapping[Name, float]) -> Emission:
    """Return an emission that scores each rounded value by the probability of its grid cell.

    Parameters
    ----------
    emission : Emission
        An emission with all parameter values.
    resolutions : mapping
        The grid spacing of each observed column, or 0 for a column that keeps its density.

    Returns
    -------
    Emission
        An emission for scoring and decoding only. Discrete families are returned unchanged.
    """
    if isinstance(emission, Wrapper):
        return emission.map_emissions(partial(integrate_over_cells, resolutions=resolutions))
    return emission if emission.is_discrete() else CellProbabilities(emission, resolutions)


class CellProbabilities(Emission[object]):
    """A continuous emission whose density is integrated over each rounded value's grid cell.

    The result is exact for independent columns. For correlated columns, each is integrated with the others held at
    their recorded values, which is exact to second order in the resolutions.

    Parameters
    ----------
    emission, resolutions
        As for `integrate_over_cells`.
    """

    discrete = False

    def __init__(self, emission: Emission, resolutions: Mapping[Name, float]) -> None:
        self.emission, self.resolutions, self.fixed = emission, resolutions, None
        self.state_lag = emission.state_lag
        self.max_lag, self.input_names, self.column_names = (
            emission.max_lag,
            emission.input_names,
            emission.column_names,
        )

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {}

    @override
    def expand_states(self) -> Emission:
        return CellProbabilities(self.emission.expand_states(), self.resolutions)

    @override
    def get_input_levels(self) -> InputLevels:
        return self.emission.get_input_levels()

    @override
    def validate_data(self, dataset: SequenceDataset) -> None:
        self.emission.validate_data(dataset)

    @override
    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        return self.emission.get_scored_mask(batch)

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> object:
        return self.emission.compute_statistics(batch, weights)

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        resolutions = np.array([self.resolutions[name] for name in batch.dataset.columns])
        self.emission.compute_log_densities(batch, out)
        if not resolutions.any():
            return
        is_rounded = (resolutions[:, None] > 0) & ~np.isnan(batch.values) & self.get_scored_mask(batch)
        if self.emission.has_independent_columns():
            with suppress(ModelError):  # A family without a CDF falls through to quadrature.
                out[:] = self._integrate_by_cdf(batch, resolutions, is_rounded, out)
                return
        out[:] = self._integrate_by_quadrature(batch, resolutions, is_rounded, out)

    def _integrate_by_cdf(
        self, batch: PackedBatch, resolutions: Floats, is_rounded: Bools, log_densities: Floats
    ) -> Floats:
        probabilities = self.emission.compute_interval_probabilities(batch, resolutions[:, None] / 2)
        probabilities = np.where(is_rounded, probabilities, 1)
        total = np.empty(log_densities.shape)
        self.emission.compute_log_densities(batch.with_values(np.where(is_rounded, np.nan, batch.values)), total)
        total += safe_log(np.maximum(probabilities, 0)).sum(axis=1)
        is_imprecise = (probabilities < _MIN_PROBABILITY).any(axis=1)
        is_underflow = ~(probabilities > 0).all(axis=1)
        # Where the CDF has lost precision, in a far tail or on a very fine grid, density × resolution is used.
        approximation = log_densities + np.log(resolutions + (resolutions == 0)) @ is_rounded
        return np.where(is_underflow | (is_imprecise & (abs(total - approximation) < 1e-3)), approximation, total)

    def _integrate_by_quadrature(
        self, batch: PackedBatch, resolutions: Floats, is_rounded: Bools, log_densities: Floats
    ) -> Floats:
        nodes, node_weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
        total, node_log_densities = log_densities.copy(), np.empty(log_densities.shape)
        for column in np.flatnonzero(resolutions):
            half_width, log_integral = resolutions[column] / 2, np.full(total.shape, -np.inf)
            for node, node_weight in zip(nodes, node_weights, strict=True):
                values = batch.values.copy()
                values[column] += half_width * node
                is_supported = self.emission.supports(values)[column]
                values[column] = np.where(is_supported, values[column], batch.values[column])
                self.emission.compute_log_densities(batch.with_values(values), node_log_densities)
                log_terms = np.where(is_supported, node_log_densities + np.log(half_width * node_weight), -np.inf)
                log_integral = np.logaddexp(log_integral, log_terms)
            is_integrated = is_rounded[column] & np.isfinite(log_densities)
            total[is_integrated] += log_integral[is_integrated] - log_densities[is_integrated]
        return total
