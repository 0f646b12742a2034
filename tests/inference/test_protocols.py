"""A third-party inference method, written against the protocols alone."""

import numpy as np
import pytest
from scipy import stats

import latentia as lt
from latentia.inference.continuous_results import Filtered
from latentia.inference.protocols import InferenceMethod
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import LinearSystem, is_gaussian_system, is_linear_system

MODEL = lt.LinearGaussian(0.9, 2, 0.5, 0.3, initial_mean=1, initial_cov=2)


class GridFilter(InferenceMethod[LinearSystem]):
    """A point-mass filter for one state and one column."""

    def filter(self, model, dataset):
        window, grid = RowWindow.from_start(dataset), np.linspace(-12, 12, 601)
        f, h, dynamics_sd, observation_sd, _, _ = (matrix.item() for matrix in model.evaluate_matrices(window))
        initial_mean, initial_root, _ = model.get_initial_state()
        transition = stats.norm.pdf(grid, f * grid[:, None], dynamics_sd)
        weights, estimates = None, []
        for y, has_transition in zip(dataset.to_floats()[:, 0], window.transition_mask, strict=True):
            prior = weights @ transition if has_transition else stats.norm.pdf(grid, initial_mean, initial_root[0])
            joint = prior / prior.sum() * (1 if np.isnan(y) else stats.norm.pdf(y, h * grid, observation_sd))
            weights = joint / joint.sum()
            estimates.append((weights @ grid, weights @ (grid - weights @ grid) ** 2, np.log(joint.sum())))
        means, variances, log_densities = dataset.to_input_order(np.array(estimates)).T
        return Filtered(model, dataset, means[:, None], variances[:, None, None], log_densities.sum(), log_densities)

    def log_likelihood(self, model, dataset):
        return self.filter(model, dataset).log_likelihood


def test_a_new_method_matches_the_kalman_filter():
    data = [np.array([1.0, np.nan, 2.5]), np.array([-1.0, 0.5])]
    actual, expected = MODEL.filter(data, method=GridFilter()), MODEL.filter(data)
    np.testing.assert_allclose(actual.means, expected.means, atol=1e-9)
    np.testing.assert_allclose(actual.covariances, expected.covariances, atol=1e-9)
    assert MODEL.log_likelihood(data, method=GridFilter()) == pytest.approx(expected.log_likelihood, abs=1e-9)


def test_an_unimplemented_operation_is_named():
    with pytest.raises(lt.ModelError, match="GridFilter does not implement smooth"):
        MODEL.smooth([1.0], method=GridFilter())


def test_models_satisfy_their_protocols():
    nonlinear = lt.NonlinearGaussian(np.sin, 1, 1, 1, 0, 1)
    general = lt.StateSpace(lambda rng: rng.normal(), lambda x, rng: x + rng.normal(), lambda y, x: -abs(y - x))
    assert [is_gaussian_system(model) for model in (MODEL, nonlinear, general)] == [True, True, False]
    assert [is_linear_system(model) for model in (MODEL, nonlinear, general)] == [True, False, False]
