"""Cycles, autoregressions and damped trends."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import latentia as lt

CYCLE = {"cycle_variance": 0.5, "cycle_period": 11.0, "cycle_damping": 0.93}


def test_stationary_components_have_their_known_autocovariances():
    params = {"observation_variance": 0.3, "ar_variance": 0.7, "ar_coefficients": 0.6, **CYCLE}
    model, y = lt.structural(False, cycle=True, ar=1, params=params), np.random.default_rng(0).normal(size=25)
    lags = abs(np.subtract.outer(np.arange(25), np.arange(25)))
    covariance = 0.3 * np.eye(25) + 0.7 / (1 - 0.6**2) * 0.6**lags
    covariance += 0.5 / (1 - 0.93**2) * 0.93**lags * np.cos(2 * np.pi * lags / 11)
    assert model.log_likelihood(y) == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(y), rel=1e-12)


def test_damped_trend_differences_are_stationary():
    params = {"observation_variance": 0, "level_variance": 0.4, "trend_variance": 0.2, "trend_damping": 0.8}
    model, y = lt.structural(trend=True, damped=True, params=params), np.random.default_rng(0).normal(size=21).cumsum()
    covariance = 0.4 * np.eye(20) + 0.2 / (1 - 0.8**2) * 0.8 ** abs(np.subtract.outer(np.arange(20), np.arange(20)))
    expected = stats.multivariate_normal(cov=covariance).logpdf(np.diff(y)) - np.log(2 * np.pi) / 2
    assert model.log_likelihood(y) == pytest.approx(expected, rel=1e-12)
    slopes = model.forecast(y, steps=3).components["trend"]
    np.testing.assert_allclose(slopes[1:], 0.8 * slopes[:-1])


def test_fit_finds_the_cycle_and_its_components_sum_to_the_forecast(tmp_path):
    truth = lt.structural(cycle=True, params={"observation_variance": 1, "level_variance": 0.1, **CYCLE})
    y = truth.sample(200, seed=1).observations
    fit = lt.fit(lt.structural(cycle=True), y, starts=3)
    assert fit.converged and fit.n_starts > 1
    assert fit.log_likelihood >= lt.fit(truth, y).log_likelihood - 1e-5
    assert fit.model.params["cycle_period"] == pytest.approx(11, rel=0.1)
    forecast = fit.model.forecast(y, steps=5)
    np.testing.assert_allclose(sum(forecast.components.values()), forecast.means[:, 0])
    extended = fit.model.smooth(np.append(y, [np.nan] * 5))
    expected = extended.compute_component_intervals(0.9)["cycle"][:, -5:]
    np.testing.assert_allclose(forecast.compute_component_intervals(0.9)["cycle"], expected)
    np.testing.assert_allclose(np.diff(expected, axis=0)[0] / 2, 1.6448536 * extended.to_frame()["cycle_sd"][-5:])
    fit.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json").log_likelihood(y) == fit.model.log_likelihood(y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"damped": True}, "slope of a trend"),
        ({"cycle": 12}, "bounds"),
        ({"cycle": (5, 9), "params": {"cycle_period": 20}}, "from 5 to 9"),
        ({"ar": 2, "params": {"ar_coefficients": [0.5]}}, r"shape \(2,\)"),
        ({"ar": 1, "params": {"ar_coefficients": [1.5]}}, "stationary"),
        ({"family": "normal"}, "must be one of"),
        ({"trials": 3}, "applies only"),
        ({"family": "poisson", "params": {"observation_variance": 1}}, "level_variance"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(lt.ModelError, match=message):
        lt.structural(**arguments)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_data_that_cannot_determine_the_model_is_rejected(family):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": rng.poisson(9, 40), "a": rng.normal(size=40)})
    with pytest.raises(lt.DataError, match='"a", "b" are collinear'):
        lt.fit(lt.structural(regressors=["a", "b"], family=family), table.assign(b=2 * table.a + 1))
    with pytest.raises(lt.DataError, match="too few rows"):
        lt.fit(lt.structural(seasons=12, family=family), table.y[:12])
    with pytest.raises(lt.DataError, match="two different values"):
        lt.fit(lt.structural(ar=1, family=family), [3] * 30)


def test_forecast_components_are_plotted():
    from matplotlib import pyplot

    model = lt.structural(cycle=True, params={"observation_variance": 1, "level_variance": 0.1, **CYCLE})
    forecast = model.forecast(np.sin(np.arange(30) / 2), steps=8)
    figure = lt.plot(forecast, "components")
    np.testing.assert_allclose(figure.axes[1].lines[0].get_ydata(), forecast.components["cycle"])
    pyplot.close(figure)
