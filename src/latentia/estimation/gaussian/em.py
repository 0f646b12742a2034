"""The M-step of a linear model, and the gradient of its log-likelihood, from the moments of the E-step."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Array, Bools, Floats
from latentia.estimation.gaussian.moments import RegressionMoments
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.stationary import solve_lyapunov
from latentia.numerics.regression import Moments, invert_semidefinite, solve_regression


class _Regression(NamedTuple):
    slopes: tuple[str, ...]
    intercept: str
    covariance: str

    @property
    def coefficients(self) -> tuple[str, ...]:
        return (*self.slopes, self.intercept)

    @property
    def keys(self) -> set[str]:
        return {*self.coefficients, self.covariance}


_REGRESSIONS = (
    _Regression(("dynamics", "control"), "dynamics_offset", "dynamics_cov"),
    _Regression(("observation",), "observation_offset", "observation_cov"),
    _Regression((), "initial_mean", "initial_cov"),
)


def supports_parameters(model: LinearGaussian, keys: Collection[str]) -> bool:
    """Test whether EM can estimate a set of parameters.

    Each regression needs constant noise. EM cannot change its coefficients unless that noise is also nonsingular.

    Parameters
    ----------
    model : LinearGaussian
        Starting model.
    keys : collection of str
        Parameters to estimate.

    Returns
    -------
    bool
        False if any of them requires direct maximization.
    """
    remaining_keys = set(keys)
    for regression in _REGRESSIONS:
        if remaining_keys & regression.keys and not model.is_constant(regression.covariance):
            return False
        if not remaining_keys.isdisjoint(regression.coefficients):
            if regression.covariance != "initial_cov":
                root = model.noise_roots[regression.covariance][0]
            else:
                _, root, diffuse_mask = model.get_initial_state()
                if diffuse_mask.any():
                    return False
            if not root.diagonal().all():
                return False
        remaining_keys -= regression.keys
    return not remaining_keys


def solve_regressions(
    model: LinearGaussian, statistics: RegressionMoments, fixed_masks: Mapping[str, Bools]
) -> dict[str, Floats]:
    """Perform the M-step, without the constraints on the covariances.

    Parameters
    ----------
    model : LinearGaussian
        Current model.
    statistics : tuple of Moments
        Its E-step moments.
    fixed_masks : mapping of str to ndarray of bool
        Fixed entries of each matrix to estimate.

    Returns
    -------
    dict of str to ndarray
        New coefficients, and the sample covariances of the new residuals.
    """
    estimates = {}
    for regression, moments in zip(_REGRESSIONS, statistics, strict=True):
        if not moments.weight[0] or regression.keys.isdisjoint(fixed_masks):
            continue
        covariance = getattr(model, regression.covariance)
        masks = [fixed_masks[key] for key in regression.slopes if key in fixed_masks]
        masks.append(fixed_masks.get(regression.intercept, np.ones(len(covariance), bool))[:, None])
        mask, precision = np.hstack(masks), invert_semidefinite(covariance[None])
        changes, residual_scatter = solve_regression(moments, mask.shape[1] - 1, mask[None], precision)
        keys = [key for key in regression.coefficients if key in fixed_masks]
        column_ends = np.cumsum([each.shape[1] for each in masks])
        for key, change in zip(keys, np.hsplit(changes[0], column_ends), strict=False):
            current = getattr(model, key)
            estimates[key] = np.where(fixed_masks[key], current, current + change.reshape(current.shape))
        if regression.covariance in fixed_masks:
            estimates[regression.covariance] = residual_scatter[0] / moments.weight[0]
    return estimates


def compute_derivatives(
    model: LinearGaussian, statistics: RegressionMoments, keys: Collection[str]
) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Differentiate EM's lower bound, whose gradient equals that of the log-likelihood (Fisher's identity).

    Parameters
    ----------
    model : LinearGaussian
        Current model.
    statistics : tuple of Moments
        Its E-step moments.
    keys : collection of str
        Matrices to estimate.

    Returns
    -------
    gradients : dict of str to ndarray
        Gradient with respect to each of those matrices.
    curvatures : dict of str to ndarray
        Negative second derivative with respect to each entry, except for covariances.
    """
    gradients, curvatures = {}, {}
    for regression, moments in zip(_REGRESSIONS, statistics, strict=True):
        if regression.keys.isdisjoint(keys):
            continue
        count, mean, covariance = moments.weight[0], moments.mean[0], getattr(model, regression.covariance)
        precision, response = invert_semidefinite(covariance[None])[0], slice(-len(covariance), None)
        second_moments, offset = moments.scatter[0] + count * np.outer(mean, mean), 0
        for key in regression.slopes:
            if key in keys:
                regressors = slice(offset, offset + getattr(model, key).shape[1])
                gradients[key] = precision @ second_moments[response, regressors]
                curvatures[key] = np.outer(precision.diagonal(), second_moments.diagonal()[regressors])
                offset = regressors.stop
        gradients[regression.intercept] = count * precision @ mean[response]
        curvatures[regression.intercept] = count * precision.diagonal()
        excess_scatter = second_moments[response, response] - count * covariance
        gradients[regression.covariance] = precision @ excess_scatter @ precision / 2
    return gradients, curvatures


def compute_stationary_gradients(model: LinearGaussian, initial_moments: Moments) -> dict[str, Floats]:
    """Compute the part of the log-likelihood's gradient that passes through a stationary initial distribution.

    Parameters
    ----------
    model : LinearGaussian
        A model with at least one stationary state.
    initial_moments : Moments
        E-step moments of the initial state.

    Returns
    -------
    dict of str to ndarray
        Terms for `dynamics`, `dynamics_cov` and `dynamics_offset`.
    """
    _, root, is_diffuse = model.get_initial_state()
    states, block = _index_stationary_states(is_diffuse)
    count, error, covariance = initial_moments.weight[0], initial_moments.mean[0, states], (root.T @ root)[block]
    precision = invert_semidefinite(covariance[None])[0]
    excess_scatter = initial_moments.scatter[0][block] + count * (np.outer(error, error) - covariance)
    return backpropagate_stationary_start(model, count * precision @ error, precision @ excess_scatter @ precision / 2)


def _index_stationary_states(is_diffuse: Bools) -> tuple[Bools | slice, tuple[Array | slice, ...]]:
    """Return their index in a vector and in a matrix. Slices are much faster, and apply if no state is diffuse."""
    if not np.count_nonzero(is_diffuse):
        return slice(None), (slice(None), slice(None))
    return ~is_diffuse, np.ix_(~is_diffuse, ~is_diffuse)


def backpropagate_stationary_start(
    model: LinearGaussian, mean_gradient: Floats, covariance_gradient: Floats
) -> dict[str, Floats]:
    """Apply the chain rule to gradients with respect to a stationary initial distribution.

    Parameters
    ----------
    model : LinearGaussian
        A model with at least one stationary state.
    mean_gradient, covariance_gradient : ndarray
        Gradients with respect to the mean and the covariance of the stationary states.

    Returns
    -------
    dict of str to ndarray
        Terms for `dynamics`, `dynamics_cov` and `dynamics_offset`.
    """
    mean, root, is_diffuse = model.get_initial_state()
    (states, block), state_count = _index_stationary_states(is_diffuse), len(mean)
    dynamics, covariance = model.evaluate_state_matrix("dynamics")[block], (root.T @ root)[block]
    # The adjoints of P = F P Fᵀ + Q and of m = F m + c.
    covariance_adjoint = solve_lyapunov(dynamics.T, covariance_gradient)
    offset_gradient = np.zeros(state_count)
    if model.initial_mean is None:
        offset_gradient[states] = np.linalg.solve(np.eye(len(dynamics)) - dynamics.T, mean_gradient)
    dynamics_gradient, noise_gradient = np.outer(offset_gradient, mean), np.zeros((state_count, state_count))
    dynamics_gradient[block] += 2 * covariance_adjoint @ dynamics @ covariance
    noise_gradient[block] = covariance_adjoint
    return {"dynamics": dynamics_gradient, "dynamics_cov": noise_gradient, "dynamics_offset": offset_gradient}
