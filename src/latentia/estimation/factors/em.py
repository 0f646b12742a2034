"""The E-step, the gradient and the M-step of the dynamic factor model, in time that is linear in the columns."""

from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.estimation.factors.coordinates import VARIANCES, Values, transform_factors
from latentia.estimation.gaussian.em import compute_stationary_gradients
from latentia.inference.kalman.collapse import collapse_observations
from latentia.inference.kalman.method import KALMAN
from latentia.inference.kalman.smoother import Records, run_smoother
from latentia.inference.row_window import RowWindow
from latentia.models.continuous.factors import DynamicFactor
from latentia.models.continuous.stationary import MAX_STABLE_RADIUS, compute_spectral_radius
from latentia.numerics.regression import Moments

_MAX_HALVINGS = 30


class Panel:
    """The observed rows in the forms that every E-step needs.

    Parameters
    ----------
    dataset : SequenceDataset
        Rows in memory.
    """

    def __init__(self, dataset: SequenceDataset) -> None:
        values = dataset.to_floats()
        self.dataset, self.observed = dataset, (~np.isnan(values)).astype(float)
        self.values, self.counts = np.where(np.isnan(values), 0, values), self.observed.sum(axis=0)
        self.first_rows, self.later_rows = dataset.sequence_offsets[:-1], np.flatnonzero(~dataset.get_start_mask())
        # A product with these sums over the first rows, the later rows, and the rows that precede those.
        self.selectors = np.zeros((3, len(values)))
        self.selectors[0, self.first_rows] = self.selectors[1, self.later_rows] = 1
        self.selectors[2, self.later_rows - 1] = 1


class FactorStatistics(NamedTuple):
    """Smoothed sums over the rows. z is (f, 1), e a column's noise, η the innovation and x the previous state."""

    log_likelihood: float
    column_grams: Floats  # (columns, k + 1, k + 1): z zᵀ where the column is observed.
    column_products: Floats  # (columns, k + 1): e z.
    column_squares: Floats  # (columns,): e².
    signal_variances: Floats  # (columns,): the part of e² that is due to uncertainty about the factors.
    factor_covariance: Floats  # (k, k): the mean of the factors' smoothed covariances.
    state_gram: Floats  # (n, n): x xᵀ.
    gradients: Values  # Of the log-likelihood, by `dynamics`, `dynamics_cov` and `dynamics_offset`, for the factors.


def compute_statistics(model: DynamicFactor, panel: Panel) -> FactorStatistics:
    """Run the E-step.

    Parameters
    ----------
    model : DynamicFactor
    panel : Panel

    Returns
    -------
    FactorStatistics
    """
    if (equation := model.independent_observations) is None:
        raise ModelError(t'To fit a factor model, {"params":parameter}["{VARIANCES}"] must be above zero.')
    k, n, row_count = model.factors, model.n_states, len(panel.values)
    system, scores, remainders = collapse_observations(model, equation, panel.dataset)
    covariances: Floats
    lagged: Floats
    means, covariances, lagged = np.empty((row_count, n)), np.empty((row_count, n * n)), np.zeros((row_count, n * n))

    def smooth_group(window: RowWindow, factors: Floats, records: Records) -> None:
        rows = slice(window.start, window.stop)
        run_smoother(window, factors, records, means[rows], covariances[rows], lagged[rows])

    log_likelihood = KALMAN.create_pass(system, scores).run_filter(backward_pass=smooth_group)[0] + remainders.sum()
    covariances, lagged = covariances.reshape(-1, n, n), lagged.reshape(-1, n, n)

    # Residuals come before any sum of squares, so that a small variance suffers no cancellation.
    regressors, loadings = np.column_stack([means[:, :k], np.ones(row_count)]), equation.loadings[:, :k]
    residuals = regressors @ np.column_stack([loadings, equation.offsets]).T
    np.subtract(panel.values, residuals, out=residuals)
    residuals *= panel.observed
    grams = panel.observed.T @ (regressors[:, :, None] * regressors[:, None]).reshape(row_count, -1)
    factor_covariances = covariances[:, :k, :k].reshape(row_count, -1)
    uncertainties = (panel.observed.T @ factor_covariances).reshape(-1, k, k)
    factor_covariance = factor_covariances.sum(axis=0).reshape(k, k) / row_count
    grams, products = grams.reshape(-1, k + 1, k + 1), residuals.T @ regressors
    cross = np.matvec(uncertainties, loadings)
    grams[:, :k, :k] += uncertainties
    products[:, :k] -= cross
    signal_variances = np.vecdot(cross, loadings)
    squares = np.einsum("ti,ti->i", residuals, residuals) + signal_variances
    state_terms = _compute_state_terms(model, panel, means, covariances, lagged)
    column_terms = grams, products, squares, signal_variances
    return FactorStatistics(float(log_likelihood), *column_terms, factor_covariance, *state_terms)


def _compute_state_terms(
    model: DynamicFactor, panel: Panel, means: Floats, covariances: Floats, lagged: Floats
) -> tuple[Floats, Values]:
    k, rows, first_rows = model.factors, panel.later_rows, panel.first_rows
    slopes, previous, n = np.asarray(model.dynamics)[:k], means.take(rows - 1, axis=0), model.n_states
    innovations = means.take(rows, axis=0)[:, :k] - previous @ slopes.T
    first_sum, later_sum, previous_sum = (panel.selectors @ covariances.reshape(-1, n * n)).reshape(3, n, n)
    lagged_sum = (panel.selectors[1] @ lagged.reshape(-1, n * n)).reshape(n, n)[:k]
    cross = lagged_sum - slopes @ previous_sum
    scatter = innovations.T @ innovations + later_sum[:k, :k] - cross @ slopes.T
    scatter -= slopes @ lagged_sum.T
    start_mean = panel.selectors[0] @ means / len(first_rows)
    deviations = means[first_rows] - start_mean
    start_scatter = deviations.T @ deviations + first_sum
    start_moments = Moments(np.array([float(len(first_rows))]), start_mean[None], start_scatter[None])
    start_terms = compute_stationary_gradients(model, start_moments)
    return previous.T @ previous + previous_sum, {
        "dynamics": innovations.T @ previous + cross + start_terms["dynamics"][:k],
        "dynamics_cov": (scatter - len(rows) * np.eye(k)) / 2 + start_terms["dynamics_cov"][:k, :k],
        "dynamics_offset": innovations.sum(axis=0) + start_terms["dynamics_offset"][:k],
    }


def compute_derivatives(model: DynamicFactor, panel: Panel, statistics: FactorStatistics) -> Values:
    """Compute the exact gradient of the log-likelihood, by Fisher's identity.

    Parameters
    ----------
    model : DynamicFactor
    panel : Panel
    statistics : FactorStatistics

    Returns
    -------
    dict of str to ndarray
        The derivative with respect to each entry of `params`.
    """
    variances = model.params[VARIANCES]
    slopes = statistics.column_products / variances[:, None]
    return {
        "loadings": slopes[:, :-1],
        "means": slopes[:, -1],
        VARIANCES: (statistics.column_squares / variances - panel.counts) / (2 * variances),
        "coefficients": split_lags(statistics.gradients["dynamics"]),
    }


def split_lags(matrix: Floats) -> Floats:
    """Split the factors' rows of a companion matrix by lag.

    Parameters
    ----------
    matrix : ndarray of shape (k, k · order)

    Returns
    -------
    ndarray of shape (order, k, k)
    """
    return matrix.reshape(len(matrix), -1, len(matrix)).swapaxes(0, 1)


def apply_em_update(model: DynamicFactor, panel: Panel, statistics: FactorStatistics, floors: Floats) -> DynamicFactor:
    """Update all parameters by parameter-expanded EM.

    The factors are also given a mean and an innovation covariance, which are then absorbed by the columns. With many
    columns plain EM would need thousands of updates to move those. Their steps follow the exact gradient, which
    includes the stationary start, so a fixed point is a stationary point of the likelihood.

    Parameters
    ----------
    model : DynamicFactor
    panel : Panel
    statistics : FactorStatistics
    floors : ndarray of shape (columns,)
        Least variances.

    Returns
    -------
    DynamicFactor
    """
    k, values, gradients = model.factors, dict(model.params), statistics.gradients
    size, transition_count = k + model.constant, len(panel.later_rows)
    products = statistics.column_products[:, :size]
    changes = np.linalg.solve(statistics.column_grams[:, :size, :size], products[:, :, None])[:, :, 0]
    values["loadings"] = values["loadings"] + changes[:, :k]
    values[VARIANCES] = np.maximum((statistics.column_squares - np.vecdot(changes, products)) / panel.counts, floors)
    if model.constant:
        gain = np.eye(k) - split_lags(np.asarray(model.dynamics)[:k]).sum(axis=0)
        start_loadings = np.linalg.solve(model.get_initial_state().root.T, np.tile(np.eye(k), (model.n_states // k, 1)))
        information = transition_count * gain.T @ gain + len(panel.first_rows) * start_loadings.T @ start_loadings
        factor_means = np.linalg.solve(information, gain.T @ gradients["dynamics_offset"])
        values["means"] = values["means"] + changes[:, k] + values["loadings"] @ factor_means
    if model.order:
        step, dynamics = np.linalg.solve(statistics.state_gram, gradients["dynamics"].T).T, np.array(model.dynamics)
        max_radius = min((3 + compute_spectral_radius(dynamics)) / 4, MAX_STABLE_RADIUS)
        for halving_count in range(_MAX_HALVINGS):
            dynamics[:k] = np.asarray(model.dynamics)[:k] + step / 2**halving_count
            if compute_spectral_radius(dynamics) < max_radius:
                values["coefficients"] = split_lags(dynamics[:k])
                break
    weight = transition_count + len(panel.first_rows) * max(model.order, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(k) + 2 * gradients["dynamics_cov"] / weight)
    root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.01)) @ eigenvectors.T
    return model.with_values(transform_factors(values, root))
