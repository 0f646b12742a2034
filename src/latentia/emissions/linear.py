"""Densities and estimation for y = A x + offsets + noise, shared by the elliptical families."""

from functools import cached_property
from typing import Self, override

import numpy as np

from latentia.backends.cpu.emissions.gaussian import LinearGaussianStates
from latentia.backends.cpu.emissions.missing_values import Design, MissingValues
from latentia.backends.cpu.emissions.regression import estimate_covariances
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.messages import Option
from latentia.core.validation import validate_integer
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.collapse import create_collapse_diagnostic, create_collapse_error, detect_collapse
from latentia.emissions.design import build_design
from latentia.emissions.inputs import list_terms, read_levels
from latentia.emissions.linear_parameters import MAX_REGRESSORS, LinearParameters
from latentia.emissions.linear_summary import DataSummary, summarize_data
from latentia.emissions.scales import compute_mean_and_variance
from latentia.numerics.regression import (
    DiagonalMoments,
    Moments,
    compute_residual_products,
    compute_residual_scatter,
    solve_diagonal_regression,
    solve_regression,
    split_scatter,
)
from latentia.parameters.constraints import VectorReader
from latentia.parameters.covariances import FactorizingReparameterization
from latentia.parameters.priors import InverseWishart
from latentia.parameters.tied import solve_shared_system

type RegressionMoments = Moments | DiagonalMoments

MIN_RELATIVE_VARIANCE = 1e-20  # Without a prior, a state with less, relative to the data's changes, is singular.


class LinearEmission[Statistics](LinearParameters[Statistics]):
    """Elliptical noise with scale matrix Σ around a linear function of the lags and inputs."""

    _summary: DataSummary | None = None

    @cached_property
    def _gaussians(self) -> LinearGaussianStates:
        return LinearGaussianStates(self.affine_coefficients, self._stored_factors, self._is_diagonal)

    def _get_design(self, batch: PackedBatch) -> tuple[Design, MissingValues | None]:
        return batch.get_cached(build_design, self.order, self.input_names, self.levels, self.input_lag)

    @override
    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        return self._get_design(batch)[0][2] if self.order else super().get_scored_mask(batch)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        return self._initialize_transformed(dataset, dataset, state_count)

    def _initialize_transformed(
        self, dataset: SequenceDataset, recorded_dataset: SequenceDataset, state_count: int
    ) -> Self:
        """Initialize from `dataset`, which is `recorded_dataset` on the scale where the noise is additive."""
        levels = read_levels(dataset, self.input_names, self.levels) if self.input_names else self.levels
        column_count, input_count = len(dataset.columns), len(list_terms(self.input_names, levels))
        validate_integer("order × columns + inputs", self.order * column_count + input_count, 0, MAX_REGRESSORS)
        summary = summarize_data(
            dataset,
            recorded_dataset,
            order=self.order,
            input_names=self.input_names,
            levels=levels,
            prior=self.prior,
            is_diagonal=self._is_diagonal,
            is_covariance_fixed=self._fixed_sigma_mask is not None and bool(self._fixed_sigma_mask.all()),
        )
        variance = summary.variance
        if self.structure == "spherical":
            variance = np.full(column_count, variance.mean())
        pooled = {
            self._offsets_name: summary.mean,
            "coefficients": np.zeros((column_count, column_count * self.order)),
            "input_coefficients": np.zeros((column_count, input_count)),
            self._sigma_name: variance if self._is_diagonal else np.diag(variance),
        }
        values = {name: np.repeat(pooled[name][None], state_count, axis=0) for name in self.list_unset_parameters()}
        new = self.replace_unchecked(**values, _summary=summary, levels=levels)
        return new._bound_density()

    def _get_variance_floors(self, affine: Floats) -> Floats | None:
        """Return the minimum variance of each state and column, shape (K, D), or None if there is no bound."""
        floors = self._summary.variance_floors if self._summary else None
        return None if floors is None else floors[None].repeat(len(affine), axis=0)

    def _bound_density(self, targets: Floats | None = None) -> Self:
        """Raise Σ to its floors. `targets` is the M-step's Σ before the fixed entries are restored."""
        if (floors := self._get_variance_floors(self.affine_coefficients)) is None:
            return self
        # The trace of diag(floors) Σ⁻¹ is an upper bound on its largest eigenvalue.
        ratios = floors * self._get_diagonal(self._stored_factors.precision)
        if (ratios if self._is_diagonal else ratios.sum(axis=1)).max() <= 1:
            return self
        bounded = self._sigma_constraint.apply_floors(self._sigma if targets is None else targets, floors)
        sigma = self._sigma_constraint.project_onto_structure(bounded, self._sigma, self._fixed_sigma_mask)
        return self._replace_arrays(self.affine_coefficients, sigma)

    def _solve_regression(self, moments: RegressionMoments) -> tuple[Floats, Floats]:
        """Return the change to `affine_coefficients`, and the residual scatter."""
        if self._has_tied_affine:
            change = self._solve_tied_regression(moments)
            return change, compute_residual_scatter(moments, change)
        if isinstance(moments, DiagonalMoments):
            return solve_diagonal_regression(moments, self._fixed_affine_mask)
        regressor_count = self.affine_coefficients.shape[2] - 1
        return solve_regression(moments, regressor_count, self._fixed_affine_mask, self._stored_factors.precision)

    def _solve_tied_regression(self, moments: RegressionMoments) -> Floats:
        """Solve the generalized least squares of all states jointly, given Σ."""
        state_count, _, width = self.affine_coefficients.shape
        xx, zx, _ = split_scatter(moments, width - 1)
        # Row d of a state's coefficients is solved for on the regressors (x − centers[d], 1).
        centers = self._affine_scaling[1] if self._slope_names else np.zeros((*zx.shape[:2], 0))
        means = np.concatenate([moments.mean[:, None, : width - 1] - centers, np.ones((*zx.shape[:2], 1))], axis=2)
        weighted_means, precision = moments.weight[:, None, None] * means, self.dense_factors.precision
        products = weighted_means[:, :, :, None, None] * means[:, None, None]
        products[:, :, :-1, :, :-1] += xx[:, None, :, None]
        targets = (precision @ moments.mean[:, width - 1 :, None]) * weighted_means
        targets[:, :, :-1] += precision @ zx
        targets = targets.reshape(state_count, -1)
        blocks = (precision[:, :, None, :, None] * products).reshape(*targets.shape, -1)
        change = solve_shared_system(blocks, targets, self._affine_indices)
        change[:, :, -1] -= np.vecdot(change[:, :, :-1], centers)
        return change

    @property
    def _keeps_empty_states(self) -> bool:
        """Whether an empty state keeps its Σ, as it does unless the user chose a prior."""
        return not (isinstance(self.prior, InverseWishart) and self.prior.alpha)

    def _update_from_moments(self, moments: RegressionMoments, counts: Floats) -> Self:
        """Run the M-step, in which each state's scatter is divided by its effective row count in `counts`."""
        summary, shape = self._summary, self._stored_factors.root.shape
        assert summary is not None
        change, scatter = self._solve_regression(moments)
        targets, current = scatter.copy(), self._sigma.reshape(shape).copy()
        prior = summary.prior_weight, summary.prior_scatter.reshape(shape[1:]).copy()
        estimate_covariances(
            counts.copy(), *prior, self._is_sigma_tied, self._keeps_empty_states, current, targets.reshape(shape)
        )
        sigma = self._sigma_constraint.project_onto_structure(targets, self._sigma, self._fixed_sigma_mask)
        new = self._replace_arrays(self.affine_coefficients + change, sigma)
        new = new._bound_density(targets)
        new._reject_singular_states(summary, counts)
        return new

    def _reject_singular_states(self, summary: DataSummary, counts: Floats) -> None:
        if self.prior and np.isfinite(self._stored_factors.log_det.sum()):
            return
        is_regular = self._get_diagonal(self._stored_factors.root) ** 2 > (
            0 if self.prior else MIN_RELATIVE_VARIANCE * summary.change_scales
        )
        if not is_regular.all():
            state, column = np.argwhere(~is_regular)[0]
            example = Option("prior", code="prior=lt.InverseWishart(alpha=4, beta=4 * typical_variance)")
            suggestion = t"{'a stronger prior' if self.prior else 'the default prior or one'} such as {example}"
            raise create_collapse_error(state, counts[state], summary.columns[column], suggestion)

    @override
    def compute_log_prior(self) -> float:
        if (summary := self._summary) is None:
            return 0.0
        log_det, precision = self._stored_factors.log_det, self._stored_factors.precision.reshape(self._sigma.shape)
        total = summary.prior_weight * log_det.sum() + (precision * summary.prior_scatter).sum()
        return -float(total) / (2 * len(log_det) if self._is_sigma_tied else 2)

    def _list_collapsed_states(
        self,
        moments: RegressionMoments,
        counts: Floats,
        self_transition_probs: Floats,
        state_names: list[str],
        negligible_scatter: float = 0.0,
    ) -> list[Diagnostic]:
        summary = self._summary
        if summary is None or isinstance(self.prior, InverseWishart) or self._is_sigma_tied:
            return []
        scales, scatter = summary.change_scales, self._solve_regression(moments)[1]
        scatter = self._sigma_constraint.project_onto_structure(scatter, scatter, None)
        # A state on the density bound has a finite likelihood, so its floor counts as its variance.
        if (floors := self._get_variance_floors(self.affine_coefficients)) is not None:
            scatter = self._sigma_constraint.apply_floors(scatter, floors * np.maximum(counts, 1e-12)[:, None])
        if self._is_diagonal:
            min_scatter, columns = (scatter / scales).min(axis=1), (scatter / scales).argmin(axis=1)
        else:
            eigenvalues, eigenvectors = np.linalg.eigh(scatter / np.outer(scales**0.5, scales**0.5))
            min_scatter, columns = eigenvalues[:, 0], abs(eigenvectors[:, :, 0]).argmax(axis=1)
        dimension = moments.mean.shape[1]
        is_collapsed = detect_collapse(counts, min_scatter - negligible_scatter, dimension, self_transition_probs)
        if (fixed_mask := self._fixed_sigma_mask) is not None:
            is_collapsed &= ~fixed_mask.reshape(len(fixed_mask), -1).all(axis=1)
        suggestion = t"a prior such as {Option('prior', code='lt.InverseWishart')}"
        return [
            create_collapse_diagnostic(state_names[k], counts[k], summary.columns[columns[k]], suggestion)
            for k in np.flatnonzero(is_collapsed)
        ]

    @cached_property
    def _affine_scaling(self) -> tuple[Floats, Floats, Bools]:
        """The unit of each affine coefficient, the mean of x, and the free mask. They make steps dimensionless."""
        fixed_mask, shape = self._fixed_affine_mask, self.affine_coefficients.shape
        free_mask = np.ones(shape, bool) if fixed_mask is None else ~fixed_mask
        if self._has_tied_affine:  # The coordinates of a tied entry are those of state 0.
            free_mask = self._affine_indices >= 0
            free_mask[1:] &= ~self._tied_affine_mask
        if not self._slope_names:
            return self._marginal_scales, np.empty(0), free_mask
        if self._summary:
            mean, std = self._summary.regressor_mean, self._summary.regressor_std
        else:
            mean, std = np.zeros(shape[2] - 1), np.ones(shape[2] - 1)
        return self._marginal_scales / np.append(std, 1), np.where(self._get_centered_mask(), mean, 0.0), free_mask

    def _get_centered_mask(self) -> Bools:
        """Return the slopes whose changes the offset can compensate, broadcastable to (K, D, p)."""
        if self._has_tied_affine:
            return (self._affine_indices[:, :, -1:] >= 0) & (self._tied_affine_mask[:-1] | ~self._tied_affine_mask[-1])
        fixed_mask = self._fixed_affine_mask
        return np.ones((*self.affine_coefficients.shape[:2], 1), bool) if fixed_mask is None else ~fixed_mask[:, :, -1:]

    @cached_property
    def _sigma_reparameterization(self) -> FactorizingReparameterization:
        return self._sigma_constraint.create_reparameterization(
            self._sigma, self._fixed_sigma_mask, self._stored_factors
        )

    @override
    def to_unconstrained(self, other: Self) -> Floats:
        units, regressor_mean, free_mask = self._affine_scaling
        change = other.affine_coefficients - self.affine_coefficients
        if self._slope_names:
            change[:, :, -1] += (change[:, :, :-1] * regressor_mean).sum(axis=2)
        sigma_vector = self._sigma_reparameterization.to_unconstrained(other._sigma, other._stored_factors)
        return np.concatenate([(change / units)[free_mask], sigma_vector])

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        units, regressor_mean, free_mask = self._affine_scaling
        change = np.zeros(units.shape)
        change[free_mask] = reader(int(np.count_nonzero(free_mask)))
        change *= units
        if self._has_tied_affine:
            change = np.where(self._tied_affine_mask, change[0], change)
        if self._slope_names:
            change[:, :, -1] -= (change[:, :, :-1] * regressor_mean).sum(axis=2)
        sigma, factors = self._sigma_reparameterization.read_factorized(reader)
        new = self._replace_arrays(self.affine_coefficients + change, sigma, factors)
        return new._bound_density()

    def _differentiate_affine(self, moments: RegressionMoments) -> tuple[Floats, Floats]:
        """Return the gradient of the log-likelihood in `affine_coefficients`, and each state's residual squares."""
        cross_products, squares = compute_residual_products(moments, self.affine_coefficients.shape[2] - 1)
        precision = self._stored_factors.precision
        return precision * cross_products if self._is_diagonal else precision @ cross_products, squares

    def _compute_linear_gradient(self, other: Self, moments: RegressionMoments, counts: Floats) -> Floats:
        """Return the gradient in the coordinates of the affine coefficients and Σ, from the moments at `other`."""
        units, regressor_mean, free_mask = self._affine_scaling
        affine_gradient, squares = other._differentiate_affine(moments)
        if summary := other._summary:
            share = 1 / len(counts) if self._is_sigma_tied else 1
            counts, squares = counts + share * summary.prior_weight, squares + share * summary.prior_scatter
        precision = other._stored_factors.precision
        if self._is_diagonal:
            sigma_gradient = (squares / other._sigma - counts[:, None]) / other._sigma / 2
        else:
            sigma_gradient = (precision @ squares @ precision - counts[:, None, None] * precision) / 2
        if self._slope_names:
            affine_gradient[:, :, :-1] -= affine_gradient[:, :, -1:] * regressor_mean
        if self._has_tied_affine:
            affine_gradient = np.where(self._tied_affine_mask, affine_gradient.sum(axis=0), affine_gradient)
        sigma_vector = self._sigma_reparameterization.to_unconstrained(other._sigma, other._stored_factors)
        sigma_gradient = self._sigma_reparameterization.transform_gradient(sigma_vector, sigma_gradient)
        return np.concatenate([(affine_gradient * units)[free_mask], sigma_gradient])

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        x, y, _ = self._get_design(batch)[0]
        lag_term_count = self.order * len(y)
        recent_lags = x[: min(2 * len(y), lag_term_count)]
        if not self.input_names:
            return np.concatenate([y, recent_lags])
        # States with different slopes differ in the products of centered inputs and observations.
        inputs, observations = (
            values - compute_mean_and_variance(values.T, 1.0)[0][:, None]
            for values in (x[lag_term_count : lag_term_count + 4], y[:4])
        )
        products = (inputs[:, None] * observations).reshape(-1, batch.size)
        return np.concatenate([y, recent_lags, np.cbrt(products)])

    @override
    def compute_marginal_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        return self._compute_locations(batch), self._get_diagonal(self._sigma)[:, :, None]

    def _compute_locations(self, batch: PackedBatch) -> Floats:
        """Return A x + offsets, shape (K, D, N or 1)."""
        slopes, offsets = self.affine_coefficients[:, :, :-1], self.affine_coefficients[:, :, -1:]
        return offsets + slopes @ self._get_design(batch)[0][0] if self._slope_names else offsets

    def _sample_gaussian(
        self, batch: PackedBatch, states: Ints, rng: np.random.Generator, noise_scale: Floats | float = 1.0
    ) -> Floats:
        locations = self._compute_locations(batch)
        y = rng.standard_normal((locations.shape[1], len(states))) * noise_scale
        for k, root in enumerate(self._stored_factors.root):
            rows = np.flatnonzero(states == k)
            noise = root * y[:, rows] if self._is_diagonal else root @ y[:, rows]
            y[:, rows] = noise + (locations[k] if locations.shape[2] == 1 else locations[k][:, rows])
        return y


class GaussianNoiseEmission(LinearEmission[RegressionMoments]):
    """A linear emission with Gaussian noise, whose statistics are the moments of the regressors and residuals."""

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        self._gaussians.compute_log_densities(*self._get_design(batch), out)

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> RegressionMoments:
        return self._gaussians.compute_moments(*self._get_design(batch), weights, weights)

    def create_statistics(self, weight: Floats, mean: Floats, scatter: Floats) -> RegressionMoments:
        """Build statistics from the moments of v = (x, y − A x − offsets) that another backend has computed.

        Parameters
        ----------
        weight : ndarray, shape (K,)
            Σ w.
        mean : ndarray, shape (K, p + D)
            Σ w v / Σ w.
        scatter : ndarray, shape (K, p + D, p + D)
            Σ w (v − mean)(v − mean)ᵀ.

        Returns
        -------
        Moments or DiagonalMoments
            The same as `compute_statistics` returns for this covariance structure.
        """
        if not self._is_diagonal:
            return Moments(weight, mean, scatter)
        regressor_count = self.affine_coefficients.shape[2] - 1
        squares = scatter.diagonal(axis1=1, axis2=2)[:, regressor_count:].copy()
        return DiagonalMoments(weight, mean, scatter[:, :, :regressor_count], squares)

    @override
    def update_parameters(self, statistics: RegressionMoments) -> Self:
        return self._update_from_moments(statistics, statistics.weight)

    @override
    def compute_gradient(self, other: Self, statistics: RegressionMoments) -> Floats:
        return self._compute_linear_gradient(other, statistics, statistics.weight)

    @override
    def list_diagnostics(
        self, statistics: RegressionMoments, self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        return self._list_collapsed_states(statistics, statistics.weight, self_transition_probs, state_names)
