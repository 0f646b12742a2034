"""Initial distributions that depend on inputs, against a direct maximization of the likelihood."""

import numpy as np
import pytest
from scipy import optimize, special
from support import assert_gradient_matches_differences

import latentia as lt
from latentia.estimation.factory import create_objective

EMISSION = lt.Gaussian([0, 3], [1, 1], fixed=["means", "covariances"])
SEQUENCE_COUNT, LENGTH = 150, 4


def simulate_panel(model):
    x = np.random.default_rng(0).normal(size=SEQUENCE_COUNT * LENGTH)
    rows = {"x": x, "id": np.arange(SEQUENCE_COUNT).repeat(LENGTH)}
    sample = model.sample(lt.Data(rows, by="id"), seed=1)
    return lt.Data(rows | {"y": sample.observations[:, 0]}, by="id"), x[::LENGTH], sample.states[::LENGTH]


def create_logistic(weights):
    offsets, coefficients = ([[0, a], [b, 0]] for a, b in np.reshape(weights, (2, 2)))
    return lt.Logistic("x", offsets=offsets, coefficients=coefficients, prior=None)


def test_stationary_start_maximizes_the_likelihood(any_tiles):
    data = simulate_panel(lt.HMM(2, EMISSION, create_logistic([-2, -1, 1, -1]), "stationary"))[0]
    fit = lt.fit(lt.HMM(2, EMISSION, lt.Logistic("x", prior=None), "stationary"), data)
    result = optimize.minimize(
        lambda weights: -lt.HMM(2, EMISSION, create_logistic(weights), "stationary").log_likelihood(data), np.zeros(4)
    )
    assert fit.log_likelihood == pytest.approx(-result.fun, abs=1e-4)


def test_inputs_of_the_initial_distribution_are_recovered(tmp_path):
    initial = lt.Initial([0.5, 0.5], inputs=["x"], coefficients=[0, 2])
    data, x, first_states = simulate_panel(lt.HMM(2, EMISSION, [[0.9, 0.1], [0.1, 0.9]], initial))
    assert np.corrcoef(x, first_states)[0, 1] > 0.4
    fit = lt.fit(lt.HMM(2, EMISSION, initial=lt.Initial(inputs=["x"])), data)
    fitted, table = fit.model.initial, fit.parameters()
    error = np.asarray(table["standard_error"])[list(table["parameter"]).index("initial.coefficients[1, 0]")]
    assert abs(fitted.coefficients[1, 0] - 2) < 3 * error < 2
    expected = special.expit(fitted.offsets[1] + fitted.coefficients[1, 0] * x)
    np.testing.assert_allclose(fitted.at({"x": x})[:, 1], expected)
    np.testing.assert_allclose(fit.model.filter(data).predicted[::LENGTH, 1], expected)
    assert fit.model.reorder([1, 0]).log_likelihood(data) == pytest.approx(fit.log_likelihood)
    assert fit.model.score_sequences(data).sum() == pytest.approx(fit.log_likelihood)
    assert "initial log odds" in repr(fit)
    assert_gradient_matches_differences(create_objective(fit.model, data, None), fit.model)
    fit.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json") == fit.model


def test_stationary_start_rejects_an_observed_input():
    transitions = lt.Logistic("y", lag=1, offsets=np.zeros((2, 2)), coefficients=np.zeros((2, 2)))
    with pytest.raises(lt.ModelError, match="is observed"):
        lt.HMM(2, EMISSION, transitions, "stationary").log_likelihood({"y": [0.0, 1.0]})
