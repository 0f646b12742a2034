import warnings

import numpy as np
import pytest
from statsmodels.tsa.stattools import kpss
from support import read_dataset

import latentia as lt
from latentia.estimation.arima.differencing import choose_differences, compute_kpss_statistic

NOISE = np.random.default_rng(0).normal(size=240)


def test_kpss_statistic_matches_statsmodels():
    with warnings.catch_warnings(action="ignore"):
        assert compute_kpss_statistic(NOISE.cumsum()) == pytest.approx(kpss(NOISE.cumsum(), nlags=3)[0])


def test_differencing_follows_the_trend_and_the_season():
    season = np.tile(3 * NOISE[:12], 20)
    series = NOISE, NOISE.cumsum(), (NOISE + 1).cumsum().cumsum(), NOISE + season
    assert [choose_differences([y], 12, None) for y in series] == [(0, 0), (1, 0), (2, 0), (0, 1)]


def test_the_airline_model_is_selected_for_its_data():
    y = np.log(read_dataset("air_passengers.csv").iloc[:, -1])
    ranking = lt.select_arima(y, season=12)
    assert ranking.labels[0] == "ARIMA(0,1,1)(0,1,1)[12]"
    assert ranking.scores[0] == pytest.approx(-2 * 244.696487 + 6 + 24 / 127)
    assert "aicc" in repr(ranking)


def test_regressors_missing_values_and_limits():
    x = np.random.default_rng(1).normal(size=238).cumsum()
    y = 5 * x + np.convolve(NOISE, [1, 0.9, 0.6], "valid")
    y[[5, 50]] = np.nan
    ranking = lt.select_arima({"y": y, "x": x}, regressors=["x"], max_order=2, constant=False)
    assert ranking.best.model.order == (0, 0, 2)
    assert ranking.best.model.params["x_coefficient"] == pytest.approx(5, abs=0.1)
    assert max(max(fit.model.order) for fit in ranking.fits) == 2


def test_short_series_get_small_models_and_constant_ones_an_error():
    assert lt.select_arima(NOISE[:6], season=12).best.n_params <= 2
    with pytest.raises(lt.DataError, match="constant"):
        lt.select_arima(np.ones(50), season=12)
