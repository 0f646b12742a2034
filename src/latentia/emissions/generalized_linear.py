"""Any family with inputs on its parameters, or with tied parameters, and the Newton M-step that serves them all."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self, override

import numpy as np

from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import InputLevels, Name
from latentia.emissions.base import Emission
from latentia.emissions.collapse import create_collapse_diagnostic, create_collapse_error
from latentia.emissions.inputs import build_terms, read_levels
from latentia.emissions.links import LOG, LOGIT
from latentia.emissions.predictors import LinearPredictors
from latentia.emissions.resolution import detect_resolutions
from latentia.emissions.scales import compute_mean_and_variance
from latentia.emissions.statistics import AdditiveStatistics
from latentia.numerics.angles import wrap_angles
from latentia.parameters.constraints import VectorReader
from latentia.parameters.tied import solve_shared_system, sum_by_index

_MAX_LOG_SPREAD_CHANGE = 36.0  # A state whose scale parameter is this far from the pooled one has collapsed.
# The likelihood is also unbounded if the scale shrinks onto a row at an extreme input. The logarithm of the scale then
# has a standard deviation over the rows that exceeds this.
_MAX_LOG_SPREAD_DEVIATION = 8.0
_MIN_COUNT_PREDICTOR = -30.0
_FEATURE_INPUT_COUNT = 4


@dataclass
class NewtonStatistics(AdditiveStatistics):
    """Weighted sums of the derivatives of the log density in the standardized coefficients."""

    weight: Floats  # (K, D)
    gradient: Floats  # (K, D, Q)
    curvature: Floats  # (K, D, Q, Q), or (K, 1, D·Q, D·Q) where the columns are the outcomes of one distribution.


@dataclass(frozen=True)
class _Scaling:
    """Quantities that are computed once per fit."""

    columns: tuple[Name, ...]
    centers: Floats  # (Q,): the mean of each regressor, and 0 for an offset.
    scales: Floats  # (Q,): its standard deviation, and 1 for an offset.
    log_exposure: float  # The mean of its logarithm.
    pooled: Floats  # (D, parameters): the predictors of all rows together.
    scale_covariance: Floats  # The covariance matrix of the second parameter's regressors.
    is_rounded: bool  # Whether a continuous family has a column on a grid, which bounds its density.


class GeneralizedLinear(LinearPredictors[NewtonStatistics]):
    """The result of giving a family `RegressionOptions`, as in ``lt.Poisson(inputs=["x"])``."""

    saved_type = "GeneralizedLinear"

    _scaling: _Scaling | None = None

    def _get_terms(self, batch: PackedBatch, name: str) -> Floats:
        """Return the regressors of one parameter, which are 0 in the padding."""
        return batch.get_cached(_build_finite_terms, self._inputs[name], self.levels)

    def _compute_predictors(self, batch: PackedBatch) -> list[Floats]:
        predictors = []
        for name, columns in zip(self._inputs, self._slices, strict=True):
            offsets, slopes = self._weights[:, :, columns.start, None], self._weights[:, :, columns][:, :, 1:]
            predictors.append(offsets + slopes @ self._get_terms(batch, name) if slopes.size else offsets)
        if self.exposure is not None:
            predictors[0] = predictors[0] + batch.get_cached(_compute_log_exposures, self.exposure)
        return predictors

    def _read_observations(self, batch: PackedBatch) -> tuple[Floats, Bools]:
        options = (getattr(self.family, name, None) for name in ("trials", "symbols"))
        return self._get_cached(batch, self._response.read_observations, type(self.family), *options)

    @override
    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        return self.family.get_scored_mask(batch)

    @override
    @np.errstate(all="ignore")
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        y, missing_mask = self._read_observations(batch)
        log_densities = self._response.compute_log_densities(y, self._compute_predictors(batch), batch)
        np.where(missing_mask, 0, log_densities).sum(axis=1, out=out)

    # Estimation. A standardized coefficient multiplies a regressor with unit variance, which is also centered if the
    # offset can compensate.

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        batch, response = self._subsample_batch(dataset), self._response
        if observed := [name for name in self._regressors if isinstance(name, str) and name in dataset.columns]:
            raise DataError(t"Column {observed[0]:column} is both an input and observed. Set {Option('columns')}.")
        pooled = self.family.initialize_from_data(dataset, 1)
        if response.is_simplex:
            pooled = pooled.update_parameters(pooled.compute_statistics(batch, np.ones((1, batch.size))) + 0.5)
        pairs = zip(response.links.values(), response.read_values(pooled).values(), strict=True)
        predictors = np.dstack([link.to_predictor(np.asarray(value)) for link, value in pairs])[0]
        if self.discrete and next(iter(response.links.values())) in (LOG, LOGIT):  # A column may hold only zeros.
            predictors[:, 0] = predictors[:, 0].clip(_MIN_COUNT_PREDICTOR, None)
        family = pooled.replace_unchecked(**dict.fromkeys(pooled.cached_constraints))
        new = self.replace_unchecked(family=family, levels=read_levels(dataset, self._regressors, self.levels))
        moments = [
            np.insert(compute_mean_and_variance(new._get_terms(batch, name).T[: batch.n_rows], 1.0), 0, (0, 1), axis=1)
            for name in self._inputs
        ]
        centers, variances = np.concatenate(moments, axis=1)
        log_exposure = 0.0
        if self.exposure is not None:
            log_exposure = float(batch.get_cached(_compute_log_exposures, self.exposure)[: batch.n_rows].mean())
        arrays = dict(self._arrays)
        for i, (name, columns) in enumerate(zip(self._inputs, new._slices, strict=True)):
            slope_name, offsets = self._slope_names.get(name), predictors[:, i] - (0 if i else log_exposure)
            slopes = np.zeros((state_count, len(predictors), columns.stop - columns.start - 1))
            if slope_name:
                arrays[slope_name] = slopes = slopes if (given := arrays[slope_name]) is None else given
            if arrays[name] is None:
                shifts = slopes @ centers[columns][1:]
                arrays[name] = offsets - (shifts.mean(axis=0) + 0 * shifts if name in self.tied else shifts)
        terms = new._get_terms(batch, list(self._inputs)[:2][-1])[:, : batch.n_rows]
        deviations = terms - terms.mean(axis=1, keepdims=True)
        covariance = deviations @ deviations.T / batch.n_rows
        is_rounded = not self.discrete and bool(detect_resolutions(batch.values.T).any())
        scaling = _Scaling(
            dataset.columns, centers, np.sqrt(variances), log_exposure, predictors, covariance, is_rounded
        )
        new = new.replace_unchecked(_arrays=arrays, _scaling=scaling)
        if not self.list_unset_parameters():
            return new
        return (
            new.fix_parameters(self.get_parameter_names())._maximize_likelihood(batch, None, 30).copy_fixed_masks(self)
        )

    @cached_property
    def _standardization(self) -> tuple[Floats, Floats, Floats]:
        """The centers and scales of the regressors, and the units (D, Q) of the standardized coefficients."""
        column_count, width = self._weights.shape[1:]
        if (scaling := self._scaling) is None:
            return np.zeros(width), np.ones(width), np.ones((column_count, width))
        centers, units = scaling.centers.copy(), np.empty((column_count, width))
        predictor_units = self._response.get_units(list(scaling.pooled.T[:, :, None]))
        for columns, unit in zip(self._slices, predictor_units, strict=True):
            is_tied, is_free = (
                self._tied_mask[columns],
                self._indices[:, int(self._response.is_simplex) :, columns.start] >= 0,
            )
            centers[columns] *= is_free.all() & (is_tied | ~is_tied[0])
            units[:, columns] = unit
        return centers, scaling.scales, units

    @override
    @np.errstate(all="ignore")
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> NewtonStatistics:
        y, missing_mask = self._read_observations(batch)
        gradients, curvatures = self._response.compute_derivatives(y, self._compute_predictors(batch), batch)
        cell_weights, (centers, scales, _) = weights[:, None] * ~missing_mask, self._standardization
        designs = [
            batch.get_cached(_build_design, names, self.levels, tuple(centers[columns]), tuple(scales[columns]))
            for names, columns in zip(self._inputs.values(), self._slices, strict=True)
        ]

        def weigh_terms(terms: Floats, weights: Floats) -> Floats:
            products = terms * weights
            return products if np.isfinite(products.sum()) else np.where(np.isfinite(products), products, 0)

        pairs = zip(gradients, designs, strict=True)
        gradient = np.concatenate([weigh_terms(terms, cell_weights) @ design.T for terms, design in pairs], axis=2)
        state_count, column_count, width = gradient.shape
        if self._response.is_simplex:
            products = _sum_products(weigh_terms(curvatures[0, 0], cell_weights[:, None]), designs[0], designs[0])
            curvature = products.swapaxes(2, 3).reshape(state_count, 1, column_count * width, -1)
        else:
            curvature = np.zeros((*gradient.shape, width))
            for (i, j), terms in curvatures.items():
                products = _sum_products(weigh_terms(terms, cell_weights), designs[i], designs[j])
                curvature[:, :, self._slices[i], self._slices[j]] = products
                curvature[:, :, self._slices[j], self._slices[i]] = products.mT
        return NewtonStatistics(cell_weights.sum(axis=2), gradient, curvature)

    def _propose_step(self, statistics: NewtonStatistics) -> Floats:
        """Return a damped Newton step in the standardized coefficients, in their units."""
        units, shape = self._standardization[2], statistics.gradient.shape
        block_units = units.reshape(statistics.curvature.shape[1], -1)
        blocks = statistics.curvature * block_units[:, :, None] * block_units[:, None]
        blocks = blocks.reshape(-1, *blocks.shape[2:])
        if len(self._slices) > 1 or self.family.step_scaling:  # Otherwise the log-likelihood is concave.
            scales = np.sqrt(abs(blocks.diagonal(axis1=1, axis2=2)))[:, None] + 1e-150
            eigenvalues, eigenvectors = np.linalg.eigh(blocks / scales / scales.mT)
            eigenvectors *= scales.mT
            blocks = eigenvectors * abs(eigenvalues)[:, None] @ eigenvectors.mT
        step = solve_shared_system(blocks, (statistics.gradient * units).reshape(blocks.shape[:2]), self._indices)
        step[~(statistics.weight > 1e-12) & ~self._tied_mask.any()] = 0
        # r is the largest root-mean-square change of a predictor. Damping it to log(1 + r) keeps quadratic convergence.
        if self._response.is_simplex:
            blocks = np.einsum("kdadb->kdab", blocks.reshape(*shape, *shape[1:]))
        blocks, mean_squares = blocks.reshape(*shape, -1), np.full(shape[:2], 1e-300)
        for columns in self._slices:
            block, change = blocks[:, :, columns, columns], step[:, :, columns]
            squares = np.vecdot(change, np.matvec(block, change)) / np.maximum(block[:, :, 0, 0], 1e-300)
            mean_squares = np.fmax(mean_squares, squares)
        axes = (0,) * bool(self.tied) + (1,) * self._response.is_simplex
        r = np.sqrt(np.minimum(mean_squares.max(axis=axes, keepdims=True), 1e300))
        return step * (np.log1p(r) / r)[:, :, None]

    def _apply_step(self, step: Floats) -> Self:
        centers, scales, units = self._standardization
        change = step * units / scales
        for columns in self._slices:
            change[:, :, columns.start] -= change[:, :, columns] @ centers[columns]
        weights = self._weights + np.where(self._tied_mask, change[0], change)
        if self._scaling and self._scaling.is_rounded:
            self._bound_density(weights)
        new = self._replace_weights(weights)
        vars(new).update(_indices=self._indices, _tied_mask=self._tied_mask, _standardization=self._standardization)
        return new

    def _compute_central_predictors(self, weights: Floats) -> list[Floats]:
        """Return the predictors at the mean of the inputs, each of shape (K, D)."""
        centers = self._scaling.centers if self._scaling else np.zeros(weights.shape[2])
        predictors = [weights[:, :, each.start] + weights[:, :, each] @ centers[each] for each in self._slices]
        predictors[0] = predictors[0] + (self._scaling.log_exposure if self._scaling else 0)
        return predictors

    def _create_central_family(self, weights: Floats) -> Emission:
        pairs = zip(self._response.links.values(), self._compute_central_predictors(weights), strict=True)
        return self._response.create_family([link.to_parameter(predictor) for link, predictor in pairs])

    @np.errstate(all="ignore")
    def _bound_density(self, weights: Floats) -> None:
        """Shift the offsets in place, so that the family's bound for rounded data holds at the mean of the inputs."""
        response, central = self._response, self._create_central_family(weights)
        bounded = central.from_unconstrained(np.zeros)
        values = zip(response.read_values(central).values(), response.read_values(bounded).values(), strict=True)
        for columns, link, (value, bounded_value) in zip(self._slices, response.links.values(), values, strict=True):
            shifts = link.to_predictor(np.asarray(bounded_value)) - link.to_predictor(np.asarray(value))
            is_active = (abs(shifts) > 1e-10) & np.isfinite(shifts) & (self._indices[:, :, columns.start] >= 0)
            shifts = np.where(is_active & (link is LOG), shifts, 0)
            if self._tied_mask[columns.start]:
                shifts = np.take_along_axis(shifts, abs(shifts).argmax(axis=0)[None], axis=0)
            weights[:, :, columns.start] += shifts

    @override
    def update_parameters(self, statistics: NewtonStatistics) -> Self:
        new = self._apply_step(self._propose_step(statistics))
        if self._scaling and not self.discrete and len(self._slices) > 1:
            is_scale = list(self._response.links.values())[1] is LOG
            change = new._compute_central_predictors(new._weights)[1] - self._scaling.pooled[:, 1]
            change = np.maximum(change, 0) if self._response.has_uniform_limit else change
            change = np.maximum(abs(change), new._compute_scale_deviations())
            is_collapsed = (
                is_scale & (abs(change) > _MAX_LOG_SPREAD_CHANGE) & (self._indices[:, :, self._slices[1].start] >= 0)
            )
            for state, column in np.argwhere(is_collapsed):
                suggestion = t"fewer inputs, or {Option('tied')} for its scale parameter"
                raise create_collapse_error(
                    state, statistics.weight[state, column], self._scaling.columns[column], suggestion
                )
        return new

    def _compute_scale_deviations(self) -> Floats:
        """Return the standard deviation over the rows of the logarithm of a scale parameter, shape (K, D)."""
        assert self._scaling is not None
        slopes, is_scale = self._weights[:, :, self._slices[1]][:, :, 1:], list(self._response.links.values())[1] is LOG
        return np.asarray(np.sqrt(abs(np.vecdot(slopes @ self._scaling.scale_covariance, slopes))) * is_scale)

    @override
    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        return self._maximize_likelihood(batch, weights, 6)

    def _maximize_likelihood(self, batch: PackedBatch, weights: Floats | None, max_iterations: int) -> Self:
        """Take Newton steps with backtracking until they are small. The weights default to 1."""
        log_densities = np.empty((len(self._weights), batch.size))
        row_weights = np.ones(log_densities.shape) if weights is None else weights

        def compute_objective(emission: Self) -> float:
            emission.compute_log_densities(batch, log_densities)
            return float(np.vdot(np.fmax(log_densities, -1e100), row_weights))

        fitted, objective = self, compute_objective(self)
        for _ in range(max_iterations):
            step = fitted._propose_step(fitted.compute_statistics(batch, row_weights))
            trials = (fitted._apply_step(step / 4**i) for i in range(4))
            evaluated = ((trial, value) for trial in trials if (value := compute_objective(trial)) >= objective)
            previous_objective, (fitted, objective) = objective, next(evaluated, (fitted, objective))
            if objective - previous_objective < 1e-3 * row_weights.sum():
                break
        return fitted

    @override
    def to_unconstrained(self, other: Self) -> Floats:
        centers, scales, units = self._standardization
        change, vector = other._weights - self._weights, np.zeros(self._indices.max() + 2)
        for columns in self._slices:
            change[:, :, columns.start] += change[:, :, columns] @ centers[columns]
        vector[self._indices] = change * scales / units
        return vector[:-1]

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        return self._apply_step(np.append(reader(int(self._indices.max()) + 1), 0)[self._indices])

    @override
    def compute_gradient(self, other: Self, statistics: NewtonStatistics) -> Floats:
        return sum_by_index(statistics.gradient * self._standardization[2], self._indices)

    @override
    def list_diagnostics(
        self, statistics: NewtonStatistics, self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        if self.discrete or self._scaling is None or len(self._slices) < 2:
            return []
        # With about as many rows as free coefficients, a state fits them exactly.
        own_mask = (self._indices >= 0) & ~self._tied_mask
        is_collapsed = own_mask[:, :, self._slices[1].start] & (statistics.weight < own_mask.sum(axis=2) + 0.5)
        is_collapsed |= self._compute_scale_deviations() > _MAX_LOG_SPREAD_DEVIATION
        suggestion = t"fewer inputs, or {Option('tied')} for its scale parameter"
        return [
            create_collapse_diagnostic(state_names[k], statistics.weight[k, d], self._scaling.columns[d], suggestion)
            for k, d in np.argwhere(is_collapsed & (statistics.weight > 0.5))
        ]

    @override
    @np.errstate(all="ignore")
    def extract_features(self, batch: PackedBatch) -> Floats:
        features = self._create_central_family(self._weights).extract_features(batch)
        if not self._regressors and self.exposure is None:
            return features
        # States differ in their residuals from the pooled fit, and in the products of those with the inputs.
        y, missing_mask = self._read_observations(batch)
        gradients = self._response.compute_derivatives(y, self._compute_predictors(batch), batch)[0]
        residuals = np.where(missing_mask, np.nan, gradients[0][0])
        terms = self._get_terms(batch, next(iter(self._inputs)))[:_FEATURE_INPUT_COUNT]
        products = (terms - terms[:, : batch.n_rows].mean(axis=1, keepdims=True))[:, None] * residuals[:4]
        return np.concatenate([features, np.cbrt(residuals), np.cbrt(products.reshape(-1, batch.size))])

    @override
    def compute_sort_key(self, batch: PackedBatch) -> Floats:
        keys = self.family.compute_sort_key(batch)
        return keys if self.exposure is None else keys / np.exp(batch.get_cached(_compute_log_exposures, self.exposure))

    # Prediction.

    @override
    def is_discrete(self) -> bool:
        if self.discrete is not None:
            return self.discrete
        return self._create_central_family(self._weights).is_discrete()

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        return self._response.compute_moments(self._compute_predictors(batch), batch)

    @override
    def compute_row_resultants(self, batch: PackedBatch, state_count: int) -> Array:
        resultants = self._response.compute_resultants(self._compute_predictors(batch))
        return super().compute_row_resultants(batch, state_count) if resultants is None else resultants

    @override
    def compute_resultants(self, state_count: int) -> Array:
        return self._create_central_family(self._weights).compute_resultants(state_count)

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        return self._response.compute_cdf(self._compute_predictors(batch), batch, x, upper)

    @override
    def compute_interval_probabilities(self, batch: PackedBatch, half_widths: Floats) -> Floats:
        probs = super().compute_interval_probabilities(batch, half_widths)
        if np.isnan(self.compute_resultants(len(probs))).all():
            return probs
        angles = self.encode_observations(batch)  # An interval may cross ±π.
        lower, upper = (self.compute_cdf(batch, wrap_angles(angles + sign * half_widths)) for sign in (-1, 1))
        return (upper - lower) % 1

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        return self._response.compute_quantile(self._compute_predictors(batch), batch, level)

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        indices = states[None, None]
        predictors = [np.take_along_axis(each, indices, axis=0) for each in self._compute_predictors(batch)]
        return self._response.sample_batch(predictors, batch, rng)

    @override
    def encode_observations(self, batch: PackedBatch) -> Floats:
        return self.family.encode_observations(batch)

    @override
    def decode_observations(self, encoded: Floats) -> Array:
        return self.family.decode_observations(encoded)


def _build_finite_terms(batch: PackedBatch, names: tuple[Name, ...], levels: InputLevels) -> Floats:
    return np.nan_to_num(build_terms(batch, names, levels)) if names else np.empty((0, batch.size))


def _build_design(
    batch: PackedBatch,
    names: tuple[Name, ...],
    levels: InputLevels,
    centers: tuple[float, ...],
    scales: tuple[float, ...],
) -> Floats:
    """Return a row of ones, and then the standardized regressors."""
    design = np.insert(batch.get_cached(_build_finite_terms, names, levels), 0, 1, axis=0)
    return np.asarray((design - np.array(centers)[:, None]) / np.array(scales)[:, None])


def _compute_log_exposures(batch: PackedBatch, name: Name) -> Floats:
    exposures = batch.get_inputs([name])[0]
    if (is_invalid := exposures <= 0).any():
        row = batch.dataset.get_row_number(batch.find_first_row(is_invalid))
        raise DataError(
            t"The exposure {name:column} is not positive at row {row:row}. A row without exposure has no "
            t"information: mark its observation missing and give it any positive exposure."
        )
    return np.log(np.nan_to_num(exposures, nan=1.0))


def _sum_products(weights: Floats, left: Floats, right: Floats) -> Floats:
    """Return Σ_t weights[..., t] · left[:, t] right[:, t]ᵀ."""
    products = [(left * row) @ right.T for row in weights.reshape(-1, weights.shape[-1])]
    return np.reshape(products, (*weights.shape[:-1], len(left), len(right)))
