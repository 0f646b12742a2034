"""Tied coefficients of the linear families, against least squares and the stationarity of the likelihood."""

import numpy as np
import pytest
from support import assert_gradient_matches_differences

import latentia as lt
from latentia.estimation.factory import create_objective


def simulate_regression(shift=0.0):
    rng = np.random.default_rng(0)
    states, x = np.arange(300) // 30 % 2, rng.normal(size=300)
    y = 20 + 6 * states[:, None] + x[:, None] * [1, -2] + rng.normal(size=(300, 2)) * (1 + states[:, None] / 2)
    return {"a": y[:, 0], "b": y[:, 1], "x": x + shift}, states


@pytest.mark.parametrize("shift", [0, 1e8])
def test_tied_slopes_with_known_states_equal_least_squares(shift):
    table, states = simulate_regression(shift)
    emission = lt.Gaussian(inputs="x", tied=["input_coefficients", "covariances"], prior=None)
    fitted = lt.fit(lt.HMM(2, emission), lt.Data(table, labels=states)).model.emission
    design = np.column_stack([1 - states, states, table["x"] - shift])
    expected = np.linalg.lstsq(design, np.column_stack([table["a"], table["b"]]))[0]
    np.testing.assert_allclose(fitted.input_coefficients[:, :, 0], [expected[2]] * 2, rtol=1e-6)
    np.testing.assert_allclose(fitted.means + shift * fitted.input_coefficients[:, :, 0], expected[:2], rtol=1e-6)


@pytest.mark.parametrize(
    "emission",
    [
        lt.Gaussian(inputs="x", tied="means"),
        lt.Gaussian(inputs="x", tied="input_coefficients", structure="diagonal"),
        lt.Autoregressive(1, inputs="x", tied=["coefficients", "offsets"]),
        lt.Autoregressive(1, form="mean", inputs="x", tied="coefficients", structure="spherical"),
        lt.StudentT(inputs="x", tied=["input_coefficients", "degrees_of_freedom"]),
        lt.LogNormal(inputs="x", tied=["input_coefficients", "log_covariances"]),
    ],
    ids=lambda emission: f"{type(emission).__name__} {emission.tied}",
)
def test_fits_are_tied_stationary_points(emission, tmp_path):
    table = simulate_regression()[0]
    table["a"][[7, 100]] = np.nan
    fit = lt.fit(lt.HMM(2, emission, initial="stationary"), table, starts=2)
    for name in emission.tied:
        np.testing.assert_array_equal(*getattr(fit.model.emission, name))
    objective = create_objective(fit.model, table, None)
    assert_gradient_matches_differences(objective, objective.base_model, rtol=1e-5)
    assert abs(objective.compute_gradient(objective.base_model, np.zeros(fit.n_params))[1]).max() < 0.05
    fit.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json") == fit.model


def test_tied_values_are_given_once_or_equal():
    emission = lt.Autoregressive(
        2, coefficients=[0.5, 0.1], offsets=[0, 1], covariances=1, tied=["coefficients", "covariances"]
    )
    assert lt.HMM(2, emission).emission.coefficients.tolist() == [[[0.5, 0.1]]] * 2
    assert lt.Gaussian(tied=["covariances"]) == lt.Gaussian(tied=True)
    with pytest.raises(lt.ModelError, match="equal in all states"):
        lt.Gaussian([0, 1], tied="means")
    with pytest.raises(lt.ModelError, match="means, covariances"):
        lt.Gaussian(tied="rates")
