"""Hamilton's autoregression around a switching mean, which is an ordinary autoregression in each history of states."""

from functools import cached_property, lru_cache
from typing import Self, override

import numpy as np

from latentia.backends.cpu.cholesky import CholeskyFactors
from latentia.backends.cpu.emissions.gaussian import LinearGaussianStates
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.emissions.gaussian import Autoregressive
from latentia.emissions.linear import RegressionMoments
from latentia.numerics.histories import list_histories, sum_histories
from latentia.numerics.regression import compute_residual_products, compute_residual_scatter, split_scatter
from latentia.parameters.tied import solve_shared_system

MAX_HISTORIES = 1024
_MAX_JACOBIAN_ENTRIES = 20_000_000
_MEAN_FORM, _INTERCEPT_FORM = Option("form", "mean"), Option("form", "intercept")


class SwitchingMean(Autoregressive):
    """The result of ``lt.Autoregressive(form="mean")``, which documents the model.

    Its statistics have one entry per history, and inference uses `expand_states`. Its own densities and moments, which
    starts and plots use, are those of a state that has lasted for `order` rows.
    """

    saved_type = "Autoregressive"

    _offsets_name = "means"

    @property
    @override
    def offsets(self) -> Floats:  # type: ignore[override]
        """The intercept of a state that has lasted for `order` rows, shape (K, D). It is None until fitted."""
        return None if self.list_unset_parameters() else self._persistent_affine[:, :, -1]  # type: ignore[return-value]

    @override
    def get_arguments(self) -> dict[str, object]:
        return super().get_arguments() | {"offsets": None, "form": "mean", "means": self.means}

    @override
    def with_state_count(self, state_count: int) -> Self:
        if state_count ** (self.order + 1) > MAX_HISTORIES:
            raise ModelError(
                t"With {_MEAN_FORM}, states^(order + 1) must be at most {MAX_HISTORIES:,}; got {state_count} states "
                t"and order {self.order}. Use fewer, or {_INTERCEPT_FORM}."
            )
        return super().with_state_count(state_count)

    @override
    def expand_states(self) -> Autoregressive:
        return self._expanded

    @cached_property
    def _histories(self) -> Ints:
        return list_histories(len(self.means), self.order)

    @cached_property
    def _expanded(self) -> Autoregressive:
        states, factors = self._histories[:, 0], self._stored_factors
        expanded = object.__new__(Autoregressive)
        expanded.__setstate__(self.__getstate__() | {"form": "intercept", "state_lag": 0, "fixed": None, "means": None})
        affine = self._expand_affine(self.affine_coefficients, self._histories)
        return expanded._replace_arrays(affine, self._sigma[states], CholeskyFactors(*(a[states] for a in factors)))

    def _get_lag_operators(self, affine: Floats) -> Floats:
        """Return (I, −φ₁, …, −φ_order) of each state, with shape (K, order + 1, D, D)."""
        state_count, column_count, _ = affine.shape
        operators = np.empty((state_count, self.order + 1, column_count, column_count))
        lags = affine[:, :, : self.order * column_count].reshape(state_count, column_count, self.order, column_count)
        operators[:, 0], operators[:, 1:] = np.eye(column_count), -lags.swapaxes(1, 2)
        return operators

    def _expand_affine(self, affine: Floats, histories: Ints) -> Floats:
        """Return each history's coefficients of the lags, the inputs at lags 0 to `order`, and 1."""
        lag_term_count, states = self.order * affine.shape[1], histories[:, 0]
        terms = self._get_lag_operators(affine)[states] @ affine[histories, :, lag_term_count:]
        slopes = terms[..., :-1].swapaxes(1, 2).reshape(len(states), affine.shape[1], terms[0, :, 0, :-1].size)
        return np.concatenate([affine[states, :, :lag_term_count], slopes, terms[..., -1:].sum(axis=1)], axis=2)

    @cached_property
    def _persistent_affine(self) -> Floats:
        histories = np.arange(len(self.means))[:, None].repeat(self.order + 1, axis=1)
        return self._expand_affine(self.affine_coefficients, histories)

    @cached_property
    @override
    def _gaussians(self) -> LinearGaussianStates:
        return LinearGaussianStates(self._persistent_affine, self._stored_factors, self._is_diagonal)

    @override
    def _compute_locations(self, batch: PackedBatch) -> Floats:
        affine = self._persistent_affine
        return affine[:, :, -1:] + affine[:, :, :-1] @ self._get_design(batch)[0][0]

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> RegressionMoments:
        """Treat the states of successive rows as independent. The batch must be in row order, as a start's is."""
        history_weights = weights
        for lag in range(1, self.order + 1):
            history_weights = (history_weights[:, None] * np.roll(weights, lag, axis=1)).reshape(-1, batch.size)
        return self._expanded.compute_statistics(batch, history_weights)

    @override
    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        # The means come first, since the coefficients apply to the deviations from them.
        located = self.fix_parameters(["coefficients"] if self.order else [])
        located = located.update_parameters(located.compute_statistics(batch, weights)).copy_fixed_masks(self)
        return located.update_parameters(located.compute_statistics(batch, weights))

    @override
    def update_parameters(self, statistics: RegressionMoments) -> Self:
        return self._update_from_moments(statistics, self._sum_by_state(statistics.weight))

    @override
    def compute_gradient(self, other: Self, statistics: RegressionMoments) -> Floats:
        return self._compute_linear_gradient(other, statistics, self._sum_by_state(statistics.weight))

    @override
    def list_diagnostics(
        self, statistics: RegressionMoments, self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        counts = self._sum_by_state(statistics.weight)
        return self._list_collapsed_states(statistics, counts, self_transition_probs, state_names)

    def _sum_by_state(self, values: Floats) -> Floats:
        return sum_histories(values, len(self.means), 0)

    def _linearize_predictions(self, moments: RegressionMoments) -> tuple[Floats, Floats]:
        """Return the gradient of the log-likelihood in `affine_coefficients`, and its Gauss-Newton curvature.

        A prediction is linear in w = (lagged deviations from the means, then (inputs, 1) at each lag). The Jacobian
        maps a change of the parameters to that of each history's coefficients of w.
        """
        affine, histories, order = self.affine_coefficients, self._histories, self.order
        (state_count, column_count, width), history_count = affine.shape, len(histories)
        lag_term_count = order * column_count
        mean_term_count, states = width - lag_term_count, histories[:, 0]
        size, regressor_count = lag_term_count + (order + 1) * mean_term_count, moments.mean.shape[1] - column_count
        if history_count * column_count * size * affine.size > _MAX_JACOBIAN_ENTRIES:
            raise ModelError(
                t"With {_MEAN_FORM}, {state_count} states, order {order} and {column_count} columns need more than "
                t"{_MAX_JACOBIAN_ENTRIES:,} derivatives. Use fewer, or {_INTERCEPT_FORM}."
            )
        # w = transform · (x, 1).
        selection = _select_mean_terms(order, column_count, mean_term_count)
        lagged_means = affine[histories[:, 1:], :, lag_term_count:] @ selection[1:]
        transform = np.empty((history_count, size, regressor_count + 1))
        transform[:, :lag_term_count] = np.eye(lag_term_count, regressor_count + 1)
        transform[:, :lag_term_count] -= lagged_means.reshape(history_count, lag_term_count, regressor_count + 1)
        transform[:, lag_term_count:] = selection.reshape(-1, regressor_count + 1)
        xx, zx, _ = split_scatter(moments, regressor_count)
        slopes = transform[:, :, :-1]
        mean = slopes @ moments.mean[:, :regressor_count, None] + transform[:, :, -1:]
        weighted_mean = moments.weight[:, None, None] * mean.mT
        ww = slopes @ xx @ slopes.mT + mean * weighted_mean
        zw = zx @ slopes.mT + moments.mean[:, regressor_count:, None] * weighted_mean

        jacobian = np.zeros((history_count, column_count, size, *affine.shape))
        e, columns, lags = np.arange(history_count), np.arange(column_count)[:, None], np.arange(lag_term_count)
        jacobian[e[:, None, None], columns, lags, states[:, None, None], columns, lags] = 1
        terms = np.arange(mean_term_count)
        w_indices = lag_term_count + mean_term_count * np.arange(order + 1)[:, None] + terms
        operators = self._get_lag_operators(affine)[states, :, None]
        jacobian[e[:, None, None], :, w_indices, histories[:, :, None], :, lag_term_count + terms] = operators
        jacobian = jacobian.reshape(history_count, column_count, size, -1)
        weighted = self.dense_factors.precision[states] @ jacobian.reshape(history_count, column_count, -1)
        weighted = weighted.reshape(-1, affine.size)
        return zw.ravel() @ weighted, weighted.T @ (ww[:, None] @ jacobian).reshape(-1, affine.size)

    @override
    def _solve_regression(self, moments: RegressionMoments) -> tuple[Floats, Floats]:
        """Take one Gauss-Newton step, since the prediction is bilinear in the means and the coefficients."""
        gradient, curvature = self._linearize_predictions(moments)
        change = solve_shared_system(curvature[None], gradient[None], self._affine_indices)
        updated = self._expand_affine(self.affine_coefficients + change, self._histories)
        scatter = compute_residual_scatter(moments, updated - self._expanded.affine_coefficients)
        return change, self._sum_by_state(scatter)

    @override
    def _differentiate_affine(self, moments: RegressionMoments) -> tuple[Floats, Floats]:
        squares = compute_residual_products(moments, moments.mean.shape[1] - self.means.shape[1])[1]
        gradient = self._linearize_predictions(moments)[0]
        return gradient.reshape(self.affine_coefficients.shape), self._sum_by_state(squares)

    @override
    def _get_centered_mask(self) -> Bools:
        """A mean does not change with the coefficients of the lags, as an intercept must."""
        is_lag = np.arange(self.affine_coefficients.shape[2] - 1) < self.order * self.means.shape[1]
        return super()._get_centered_mask() & ~is_lag


@lru_cache(maxsize=16)
def _select_mean_terms(order: int, column_count: int, mean_term_count: int) -> Floats:
    """Return the matrices, of shape (order + 1, inputs + 1, p + 1), that map (x, 1) to (inputs, 1) at each lag."""
    input_count, lag_term_count = mean_term_count - 1, order * column_count
    identity = np.eye(lag_term_count + (order + 1) * input_count + 1)
    indices = lag_term_count + input_count * np.arange(order + 1)[:, None] + np.arange(mean_term_count)
    indices[:, -1] = -1
    return identity[indices]
