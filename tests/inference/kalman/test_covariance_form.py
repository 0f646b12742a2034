import numpy as np
import pytest
from kalman_support import add_missing_values, assert_close, draw_linear_model

import latentia as lt
from latentia.inference.kalman.covariance_pass import CovariancePass
from latentia.inference.kalman.filter_pass import FilterPass


def run_both_forms(model, data, monkeypatch):
    """Return the covariance form's log-likelihood, or None if it declines, after comparing the public results."""
    dataset = model.prepare_data(data)
    monkeypatch.setattr(CovariancePass, "is_smoothing_faster", lambda _: True)
    actual, log_likelihood = model.smooth(data), model.log_likelihood(data)
    with monkeypatch.context() as patch:
        patch.setattr(FilterPass, "prefers_covariance_form", False)
        expected = model.smooth(data)
    assert_close([actual.log_likelihood, log_likelihood], expected.log_likelihood, 1e-10)
    assert_close(actual.means, expected.means)
    assert_close(actual.covariances, expected.covariances)
    sequence_count = len(dataset.sequence_offsets) - 1
    return FilterPass(model, dataset).create_covariance_pass(0, sequence_count).compute_log_likelihood()


@pytest.mark.parametrize(("n", "d"), [(1, 1), (3, 5), (6, 7), (7, 2), (8, 9), (17, 3), (35, 4)])
@pytest.mark.parametrize("form", ["constant", "diffuse", "time-varying", "several sequences"])
def test_the_covariance_form_equals_the_square_root_form(n, d, form, monkeypatch):
    rng = np.random.default_rng(n)
    dynamics = 0.9 * np.linalg.qr(rng.normal(size=(n, n))).Q
    changes = {"dynamics": dynamics, "observation_offset": rng.normal(size=(300, d))}
    if form in ("diffuse", "several sequences"):
        changes |= {"initial_mean": None, "initial_cov": None}
    if form == "time-varying":
        changes["dynamics"] = dynamics * (rng.random((300, n, n)) < 0.9)
        changes |= {"observation": rng.normal(size=(300, d, n)), "dynamics_cov": lambda t: np.full(n, 1 + t % 3)}
    y = rng.normal(size=(300, d))
    y[:20], y[-20:] = add_missing_values(rng, y[:20]), add_missing_values(rng, y[-20:])  # A steady state lies between.
    data = lt.Data(y, lengths=[130, 170]) if form == "several sequences" else y
    assert run_both_forms(draw_linear_model(rng, n, d, **changes), data, monkeypatch) is not None


@pytest.mark.parametrize("observation_variance", [0, 1])
def test_a_structural_model_with_regressors_and_a_large_level_uses_it(observation_variance, monkeypatch):
    rng = np.random.default_rng(0)
    variances = {"observation_variance": observation_variance, "level_variance": 0.1, "trend_variance": 0}
    model = lt.structural(trend=True, seasons=4, regressors=["u"], params=variances | {"season_4_variance": 0.01})
    data = {"y": 1e4 + rng.normal(size=200), "u": 100 * rng.normal(size=200)}
    assert run_both_forms(model, data, monkeypatch) is not None


@pytest.mark.parametrize(
    "model",
    [
        lt.LinearGaussian([[1, 1], [0, 1]], [1, 0], [0.1, 0.01], 1e-3, [0, 0], [1e13, 1e13]),
        lt.LinearGaussian(np.eye(2), [1, 1], [1, 1], 1),
        lt.LinearGaussian([[1, 0, 0], [0, 1, 0], [1, -1, 0]], [0, 0, 1], [1, 1, 1], 1, [0] * 3, np.eye(3) + 1e11),
    ],
    ids=["a large initial variance", "an undetermined direction", "a difference of states with large variances"],
)
def test_it_declines_where_variances_cancel(model, monkeypatch):
    assert run_both_forms(model, np.random.default_rng(0).normal(size=50), monkeypatch) is None


def test_lags_that_noise_has_not_yet_reached_do_not_make_it_decline():
    model = lt.structural(seasons=52, params={"observation_variance": 1, "level_variance": 1, "season_52_variance": 1})
    filter_pass = FilterPass(model, model.prepare_data(np.random.default_rng(0).normal(size=1100)))
    assert_close(filter_pass.create_covariance_pass(0, 1).compute_log_likelihood(), filter_pass.run_filter()[0], 1e-11)
