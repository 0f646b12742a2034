"""ARIMA models, against a dense Gaussian density, statsmodels and published values."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats
from statsmodels.tsa.arima_process import arma_acovf
from statsmodels.tsa.statespace.sarimax import SARIMAX
from support import read_dataset

import latentia as lt
from latentia.estimation.residual_tests import run_residual_tests
from latentia.parameters.lag_polynomials import compute_coefficients, is_stationary

AIRLINE = lt.ARIMA((0, 1, 1), (0, 1, 1, 12))


def create_random_model(rng, **options):
    (p, q), (d, *seasonal) = rng.integers(0, 3, 2), rng.integers(0, 2, 4)
    unset = lt.ARIMA((p, d, q), (*seasonal, 4), **options)
    params = {key: rng.normal() for key in unset.params} | {"variance": rng.uniform(0.5, 2)}
    for key, size in unset.polynomial_orders.items():
        if size:
            params[key] = compute_coefficients(rng.uniform(-0.8, 0.8, size)) * (-1 if key.endswith("ma") else 1)
    return unset, lt.ARIMA(unset.order, unset.seasonal_order, params=params, **options)


def create_sarimax(model, y, **options):
    return SARIMAX(y, order=model.order, seasonal_order=model.seasonal_order or (0, 0, 0, 0), **options)


def fit_sarimax(model, y, **options):
    with warnings.catch_warnings(action="ignore"):
        return create_sarimax(model, y, simple_differencing=True, **options).fit(disp=False, cov_type="approx")


def compute_dense_log_likelihood(model, y):
    """Integrate the missing values out of the joint Gaussian density of the differences."""
    identity, seasonal_order = np.eye(len(y)), model.seasonal_order or (0, 0, 0, 0)
    operator = np.diff(identity, model.order[1], axis=0)
    for _ in range(seasonal_order[1]):
        operator = operator[model.period :] - operator[: -model.period]
    ar, ma = model.expand_polynomials()
    covariance = linalg.toeplitz(arma_acovf(np.r_[1, -ar], np.r_[1, ma], len(operator), model.params["variance"]))
    errors, loadings = operator @ np.nan_to_num(y) - model.params["constant"], operator[:, np.isnan(y)]
    weighted = np.linalg.solve(covariance, loadings).T
    information = weighted @ loadings
    errors -= loadings @ np.linalg.solve(information, weighted @ errors)
    log_volume = np.linalg.slogdet(information / (2 * np.pi)).logabsdet
    return stats.multivariate_normal(cov=covariance).logpdf(errors) - log_volume / 2


def simulate_airline(row_count=120, seed=0):
    model = lt.ARIMA((0, 1, 1), (0, 1, 1, 12), params={"ma": -0.4, "seasonal_ma": -0.6, "variance": 1})
    return model.sample(row_count, seed=seed).observations[:, 0]


def test_airline_model_reproduces_the_published_estimates():
    fit = lt.fit(AIRLINE, np.log(read_dataset("air_passengers.csv").iloc[:, -1]))
    assert (fit.log_likelihood, fit.n_scored, fit.n_params) == (pytest.approx(244.696487, abs=1e-6), 131, 3)
    np.testing.assert_allclose(fit.parameters()["estimate"], [-0.401823, -0.556936, 0.00134810], rtol=2e-6)


@pytest.mark.parametrize("missing_count", [0, 3, 35])
@pytest.mark.parametrize("seed", range(8))
def test_both_filters_match_the_dense_likelihood(seed, missing_count):
    rng = np.random.default_rng(seed)
    model, x = create_random_model(rng, constant=True, regressors=["x"])[1], rng.normal(size=80)
    y = model.sample({"x": x}, seed=seed).observations[:, 0].copy()
    y[rng.choice(80, missing_count, replace=False)] = np.nan
    expected = compute_dense_log_likelihood(model, y - model.params["x_coefficient"] * x)
    assert model.log_likelihood({"y": y, "x": x}) == pytest.approx(expected, rel=1e-9)
    assert lt.fit(model, {"y": y, "x": x}, max_iter=0, tol=0).log_likelihood == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_optimum_and_forecasts_against_statsmodels(seed):
    unset, true_model = create_random_model(np.random.default_rng(seed), constant=False)
    y = true_model.sample(100, seed=seed).observations[:, 0]
    fit = lt.fit(unset, y)
    assert fit.converged
    assert fit.log_likelihood >= fit_sarimax(unset, y).llf - 1e-6
    assert all(
        is_stationary(coefficients * sign)
        for coefficients, sign in zip(fit.model.expand_polynomials(), (0.999, -0.999), strict=True)
    )
    params = np.concatenate([np.ravel(value) for value in true_model.params.values()])
    expected = create_sarimax(unset, y, use_exact_diffuse=True).filter(params).get_forecast(9)
    forecast = true_model.forecast(y, steps=9)
    np.testing.assert_allclose(forecast.means[:, 0], expected.predicted_mean, atol=1e-6)
    np.testing.assert_allclose(forecast.covariances.ravel(), expected.var_pred_mean, rtol=1e-6)


def test_standard_errors_and_residual_tests_match_statsmodels():
    x = np.random.default_rng(1).normal(size=200)
    table = pd.DataFrame({"y": simulate_airline(200) + 2 * x, "x": x})
    fit = lt.fit(lt.ARIMA((0, 1, 1), (0, 1, 1, 12), regressors=["x"]), table)
    expected = fit_sarimax(AIRLINE, table["y"].to_numpy(), exog=x)
    np.testing.assert_allclose(fit.parameters()["standard_error"], expected.bse[[1, 2, 0, 3]], rtol=2e-3)
    tests = run_residual_tests(np.asarray(fit.model.residuals(table))[:, 0], np.array([0, 200]))
    expected_statistics = [
        expected.test_serial_correlation("ljungbox", lags=10)[0, 0, -1],
        expected.test_normality("jarquebera")[0, 0],
        expected.test_heteroskedasticity("breakvar")[0, 0],
    ]
    np.testing.assert_allclose([test.statistic for test in tests], expected_statistics, rtol=5e-3)
    assert all(text in repr(fit) for text in ("ARIMA(0,1,1)(0,1,1)[12]", "standard error", "Ljung-Box, 24 lags"))


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e8)])
def test_units_do_not_change_the_estimates(scale, offset):
    rng = np.random.default_rng(2)
    x, model = rng.normal(size=150), lt.ARIMA((1, 0, 1), regressors=["x"])
    y = np.convolve(rng.normal(size=152), [1, 0.8, 0.3], "valid") + x
    expected, fit = lt.fit(model, {"y": y, "x": x}), lt.fit(model, {"y": y * scale + offset, "x": x / scale + offset})
    assert fit.log_likelihood + 150 * np.log(scale) == pytest.approx(expected.log_likelihood, abs=1e-5)
    errors = fit.parameters()["standard_error"][3] / scale**2
    assert errors == pytest.approx(expected.parameters()["standard_error"][3], rel=1e-2)


def test_sequences_short_ones_and_a_month_that_is_never_observed():
    sequences = [simulate_airline(length, seed).copy() for seed, length in enumerate([90, 60, 5])]
    sequences[1][3::12] = np.nan
    for data in sequences[:1] * 2, sequences:
        fit = lt.fit(AIRLINE, data)
        assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(data), rel=1e-10)
        neighbor = fit.model.with_values({"ma": fit.model.params["ma"] + 1e-3})
        assert neighbor.log_likelihood(data) < fit.log_likelihood


def test_absent_dates_are_missing_rows():
    series = pd.Series(simulate_airline(), pd.date_range("2000-01", periods=120, freq="MS"))
    series.iloc[[30, 31]] = np.nan
    assert lt.fit(AIRLINE, series.dropna()).log_likelihood == pytest.approx(lt.fit(AIRLINE, series).log_likelihood)


def test_fixed_values_are_kept_and_the_others_are_optimal():
    y = np.convolve(np.random.default_rng(0).normal(size=200), [1, 0.7, 0.2, 0.3])
    params = {"ar": [0, 0.1, 0], "constant": 0.5, "variance": 2}
    fit = lt.fit(
        lt.ARIMA((3, 0, 1), params=params, fixed={"ar": [False, True, False], "constant": True, "variance": True}), y
    )
    assert (fit.n_params, fit.model.params["ar"][1], fit.model.params["constant"]) == (3, 0.1, 0.5)
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y))
    for step in (-1e-3, 1e-3):
        neighbor = fit.model.with_values({"ar": fit.model.params["ar"] + [0, 0, step]})
        assert neighbor.log_likelihood(y) < fit.log_likelihood


def test_a_unit_root_of_the_moving_average_is_reported():
    fit = lt.fit(lt.ARIMA((0, 1, 1)), np.random.default_rng(0).normal(size=100))
    assert -1 < fit.model.params["ma"][0] < -0.999
    assert "overdifferenced" in fit.notes[0]


NOISE = np.random.default_rng(3).normal(size=(2, 40))


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (AIRLINE, NOISE[0, :16], "more than 16 observed rows"),
        (lt.ARIMA(), np.full(40, np.nan), "has 0"),
        (lt.ARIMA((1, 0, 0)), np.full(40, 0.1), "is constant"),
        (lt.ARIMA((1, 0, 0), constant=False), np.full(40, 0.1), "is constant"),
        (lt.ARIMA((1, 1, 0)), np.zeros(40), "constant after differencing"),
        (lt.ARIMA((1, 1, 0), constant=True), np.arange(40) / 7, "constant after differencing"),
        (lt.ARIMA(regressors=["x"]), {"y": 3 * NOISE[0], "x": NOISE[0]}, "exact linear function"),
        (lt.ARIMA((0, 1, 0), regressors=["x"]), {"y": NOISE[0], "x": np.ones(40)}, '"x" is constant after'),
        (lt.ARIMA(regressors=["x", "z"]), {"y": NOISE[0], "x": NOISE[1], "z": NOISE[1] / 3}, '"z" is collinear.*"x"'),
        (lt.ARIMA(), NOISE.T, "2 observed column"),
    ],
)
def test_data_that_cannot_be_fitted_is_rejected_with_the_cause(model, data, message):
    with pytest.raises(lt.DataError, match=message):
        lt.fit(model, data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"order": (1, 1)}, "order must be the integers"),
        ({"order": (1, -1, 0)}, "d in order"),
        ({"seasonal_order": (1, 0, 0, 1)}, "period"),
        ({"seasonal_order": (0, 1, 0, 10**12)}, "past the limit"),
        ({"order": (1, 0, 0), "params": {"ar": 1.1}}, "stationary"),
        ({"order": (1, 0, 0), "params": {"ar": [0.1, 0.2]}}, "1 value"),
        ({"params": {"ma": 0.1}}, "any of: constant, variance"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(lt.ModelError, match=message):
        lt.ARIMA(**arguments)


@pytest.mark.parametrize("y", [np.arange(100.0), np.random.default_rng(0).normal(size=500).cumsum().cumsum().cumsum()])
def test_an_undifferenced_trend_gets_an_accurate_likelihood_and_a_note(y):
    fit = lt.fit(lt.ARIMA((3, 0, 1)), y)
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y), abs=1e-6)
    assert any("another difference" in note for note in fit.notes)
