import numpy as np
import pandas as pd
import pytest

import latentia as lt

MATRIX = [[0.9, 0.1], [0.3, 0.7]]
SLOPES = {"offsets": [[0, -1], [-1, 0]], "coefficients": [[[0], [1]], [[-1], [0]]]}
VARIANCES = {"observation_variance": 1, "level_variance": 0.3}


def create_table(row_count=24):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": rng.poisson(6, row_count).astype(float), "x": rng.normal(size=row_count)})
    table.loc[15, "y"] = np.nan
    return table.assign(t=rng.uniform(0.5, 2, row_count).cumsum(), late=np.arange(row_count) // 20)


# Each model, its data's roles, and the tolerance of its CRPS.
CASES = {
    "structural": (lt.structural(regressors=["x"], params=VARIANCES), {"inputs": ["x"]}, 1e-3),
    "undetermined": (lt.structural(regressors=["late"], params=VARIANCES), {"inputs": ["late"]}, 1e-3),
    "kinematic": (lt.kinematic(1, params={"observation_variance": 1, "dynamics_variance": 0.1}), {"time": "t"}, 1e-3),
    "function_of_t": (lt.LinearGaussian(lambda t: 1 - 1 / (t + 9), 1, 1, 1), {}, 1e-3),
    "gaussian_hmm": (lt.HMM(2, lt.Gaussian([4, 9], [1, 3]), MATRIX, "stationary"), {}, 5e-3),
    "poisson_hmm": (lt.HMM(2, lt.Poisson([4, 9]), MATRIX, "stationary"), {}, 1e-3),
    "logistic": (lt.HMM(2, lt.Poisson([4, 9]), lt.Logistic(["x"], **SLOPES), [0.5, 0.5]), {"inputs": ["x"]}, 1e-3),
    "seasonal": (
        lt.HMM(
            2,
            lt.Poisson([4, 9]),
            lt.Seasonal(7, coefficients=np.tile(SLOPES["coefficients"], 2), offsets=SLOPES["offsets"]),
            [1, 0],
        ),
        {"time": "t"},
        1e-3,
    ),
    "autoregression": (
        lt.HMM(
            2, lt.Autoregressive(1, coefficients=[0.2, 0.1], offsets=[3, 7], covariances=[2, 4]), MATRIX, "stationary"
        ),
        {},
        0.12,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_forecast_equals_that_from_the_truncated_data(name):
    (model, roles, tolerance), table = CASES[name], create_table()
    details = lt.run_backtest(
        model, lt.Data(table, columns="y", **roles), 3, start=14, stride=4, level=0.8, details=True
    )
    assert len(details) == 7 - (name == "undetermined")
    grid = np.arange(-8, 22, 0.1) + 0.05
    for origin, scored in details.groupby(details.row - details.horizon + 1):
        past, rows = lt.Data(table[:origin], columns="y", **roles), table[origin : origin + 3]
        future = rows[roles.get("inputs", ["t"])]
        forecast = model.forecast(past, future=future) if roles else model.forecast(past, len(rows))
        steps = scored.horizon.to_numpy() - 1
        np.testing.assert_allclose(scored["mean"], forecast.means[steps, 0], rtol=1e-9)
        np.testing.assert_allclose(scored.high, forecast.quantile(0.9)[steps, 0], rtol=tolerance)
        np.testing.assert_allclose(scored.scale, table.y[:origin].diff().abs().mean())
        if origin == 18:
            squares = [(forecast.cdf(x)[steps, 0] - (x >= scored.observed.to_numpy())) ** 2 for x in grid]
            np.testing.assert_allclose(scored.crps, 0.1 * np.sum(squares, axis=0), rtol=tolerance)


@pytest.mark.parametrize(
    ("model", "refit_every"), [(lt.structural(), None), (lt.structural(), 8), (lt.structural(family="poisson"), None)]
)
def test_later_rows_change_no_forecast(model, refit_every):
    y = np.random.default_rng(0).poisson(np.linspace(5, 30, 40))
    first, second = (
        lt.run_backtest(model, values, 2, refit_every, details=True).query("row - horizon < 30")
        for values in (y, np.where(np.arange(40) < 30, y, 500))
    )
    pd.testing.assert_frame_equal(*(each[["mean", "low", "high", "scale"]] for each in (first, second)), rtol=1e-7)


def test_refits_use_the_rows_before_a_common_time():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat(["a", "b"], 30), "t": [*range(30), *range(10, 40)]})
    table["y"] = rng.normal(size=60).cumsum() + rng.normal(size=60)
    details = lt.run_backtest(lt.structural(), lt.Data(table, by="id", time="t"), refit_every=5, details=True)
    fitted = lt.fit(lt.structural(), lt.Data(table[table.t < 25], by="id", time="t")).model
    expected = fitted.forecast(table.query("id == 'b' and t < 27")).means.item()
    assert details.query("id == 'b' and t == 27")["mean"].item() == pytest.approx(expected)
    assert details.t.min() == 20


def test_the_true_model_is_calibrated():
    params = {"loadings": np.linspace(-1, 2, 30), "coefficients": [0.8], "observation_variances": np.ones(30)}
    model = lt.DynamicFactor(constant=False, params=params)
    table = lt.run_backtest(model, model.sample(600, seed=0).observations, 2, level=0.8)
    assert list(table) == ["column", "horizon", "count", "mae", "mase", "crps", "coverage"]
    assert table["count"].tolist() == [300, 299] * 30
    assert table.coverage.mean() == pytest.approx(0.8, abs=0.02)
    assert (table.crps / table.mae).mean() == pytest.approx(0.5**0.5, abs=0.01)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (lt.structural(), np.arange(9.0), {"start": 9}, "No row is left"),
        (lt.structural(), np.arange(9.0), {"horizon": 0}, "horizon"),
        (lt.structural(), np.arange(9.0), {"level": 95}, "level"),
        (lt.structural(seasons=12), np.arange(20.0), {}, "first 10 rows.*too few rows"),
        (lt.HMM(1, lt.Categorical([[0.5, 0.5]], symbols="ab"), [[1]], [1]), list("abab" * 5), {}, "text or angles"),
    ],
)
def test_invalid_arguments_are_rejected(model, data, options, message):
    with pytest.raises(lt.LatentiaError, match=message):
        lt.run_backtest(model, data, **options)


@pytest.mark.parametrize("model", [lt.structural(), lt.HMM(2, lt.Gaussian())])
def test_fitted_model_is_refitted_without_the_later_rows(model, tmp_path):
    y = np.random.default_rng(0).normal(size=80).cumsum() * np.repeat([1, 30], 40)
    fit = lt.fit(model, y)
    fit.model.save(tmp_path / "model.json")
    expected = lt.run_backtest(model, y)
    for subject in (fit, fit.model, lt.fit(fit.model, y).model):
        pd.testing.assert_frame_equal(lt.run_backtest(subject, y), expected)
    leaked = lt.run_backtest(fit.model, y, refit=False)["coverage"][0]
    assert leaked > lt.run_backtest(lt.load(tmp_path / "model.json"), y)["coverage"][0] + 0.3
    with pytest.raises(lt.ModelError, match="not both"):
        lt.run_backtest(fit, y, refit_every=5, refit=False)


def test_refit_estimates_the_parameters_of_the_original_fit():
    y = lt.LinearGaussian(0.7, 1, 1, 0.1, initial_cov="stationary").sample(80, seed=0).observations
    guess = lt.LinearGaussian(0.2, 1, 1, 0.1, initial_cov="stationary")
    early, full = (lt.fit(guess, rows, learn=["dynamics"]).model for rows in (y[:40], y))
    pd.testing.assert_frame_equal(lt.run_backtest(full, y), lt.run_backtest(early, y, refit=False))


def test_counts_with_an_intervention_after_the_first_origin():
    table = {"count": np.random.default_rng(0).poisson(9, 40), "law": np.arange(40) >= 30}
    model = lt.structural(regressors=["law"], family="poisson")
    details = lt.run_backtest(model, table, details=True)
    assert details["row"].tolist() == [row for row in range(20, 40) if row != 30]  # Row 30 has no known effect.
    assert details["mean"].between(3, 20).all()
