import numpy as np
import pandas as pd
import pytest
from kalman_support import assert_close
from scipy import linalg
from support import read_dataset

import latentia as lt

VARIANCES = {"observation_variance": 1.0, "level_variance": 0.3, "trend_variance": 0.01}


@pytest.mark.parametrize(
    ("seasons", "peer_options"),
    [([4], {"seasonal": 4}), ({7.5: 2}, {"freq_seasonal": [{"period": 7.5, "harmonics": 2}]})],
)
def test_structural_agrees_with_statsmodels(seasons, peer_options):
    structural = pytest.importorskip("statsmodels.tsa.statespace.structural")
    rng, name = np.random.default_rng(0), f"season_{next(iter(seasons))}"
    frame = pd.DataFrame({"sales": rng.normal(size=60).cumsum(), "price": rng.normal(size=60)})
    frame.loc[[2, 30], "sales"] = np.nan
    model = lt.structural(
        trend=True, seasons=seasons, regressors=["price"], params=VARIANCES | {f"{name}_variance": 0.2}
    )
    options = {"exog": frame.price, "mle_regression": False, "use_exact_diffuse": True}
    expected = structural.UnobservedComponents(frame.sales, "lltrend", **peer_options, **options).smooth(
        [1, 0.3, 0.01, 0.2]
    )
    actual = model.smooth(frame)
    season = expected.seasonal or expected.freq_seasonal[0]
    assert_close(actual.log_likelihood, expected.llf, 1e-7)
    assert list(actual.components) == ["level", "trend", name, "price"]
    assert_close(
        actual.to_frame()[["level", "trend", name]].T,
        [expected.level.smoothed, expected.trend.smoothed, season.smoothed],
        1e-6,
    )


def test_pure_regression_matches_least_squares():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=40) * 1e-6, "b": np.arange(40) >= 25, "year": 2000.0 + np.arange(40)})
    x = np.c_[np.ones(40), frame.to_numpy(float)]
    frame["y"] = x @ [3, 2e6, 1, 0.5] + rng.normal(size=40)
    fit = lt.fit(
        lt.structural(regressors=["a", "b", "year"], params={"level_variance": 0}, fixed="level_variance"), frame
    )
    coefficients, squares = np.linalg.lstsq(x, frame.y, rcond=1e-15)[:2]
    assert_close(fit.model.smooth(frame).means[[0, -1]], [coefficients] * 2, 1e-7)
    assert_close(fit.model.params["observation_variance"], squares / 36, 1e-5)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_kinematic_matrices_match_van_loan_discretization(order):
    model, dt = lt.kinematic(2, order, params={"dynamics_variance": 3, "observation_variance": 1}), 0.7
    drift, noise = np.kron(np.eye(order + 1, k=1), np.eye(2)), np.diag([0] * 2 * order + [3, 3])
    n = len(drift)
    blocks = linalg.expm(np.block([[-drift, noise], [0 * drift, drift.T]]) * dt)
    assert_close(model.dynamics(dt), blocks[n:, n:].T)
    assert_close(model.dynamics_cov(dt), blocks[n:, n:].T @ blocks[:n, n:])


def test_kinematic_reads_uneven_and_repeated_times_from_the_index():
    seconds = np.array([0, 1, 1, 4, 9, 10.5])
    frame = pd.DataFrame({"x": 3 * seconds}, index=pd.Timestamp("2020-01-01") + pd.to_timedelta(seconds, "s"))
    model = lt.kinematic(1, params={"dynamics_variance": 1, "observation_variance": 1})
    assert_close(model.smooth(frame).components["x_velocity"], 3)
    assert_close(
        model.forecast(frame, future=pd.DataFrame(index=frame.index[-1:] + pd.Timedelta("2s"), data={"z": 0})).means,
        37.5,
    )


def test_the_car_is_tracked_with_its_true_time_steps():
    frame = read_dataset("gps_car.csv")
    frame["east"] = (frame.lon - frame.lon[0]) * 111_195 * np.cos(np.radians(frame.lat[0]))
    frame["north"] = (frame.lat - frame.lat[0]) * 111_195
    fit = lt.fit(lt.kinematic(), lt.Data(frame, columns=["east", "north"], time="time"))
    assert fit.model.params["observation_variance"] == 0 and "boundary" in " ".join(fit.notes)
    assert 25 < np.hypot(*fit.model.smooth(frame).means[:, 2:].T).max() < 27


@pytest.mark.parametrize("model", [lt.structural(False, True, {6: 3}, ["u"]), lt.kinematic(1)])
def test_predefined_models_save_and_load_without_functions(model, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(size=30).cumsum(), "u": rng.normal(size=30)})
    fitted = lt.fit(model, lt.Data(frame, columns="y")).model
    for each in (model, fitted):
        each.save(tmp_path / "model.json")
        assert (loaded := lt.load(tmp_path / "model.json")) == each
    assert loaded.log_likelihood(frame) == fitted.log_likelihood(frame)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seasons": [365.25]}, "needs a number of harmonics"),
        ({"seasons": [1]}, "2 or more"),
        ({"level": False}, "from 1 to"),
        ({"params": {"trend_variance": 1}}, "observation_variance, level_variance"),
        ({"params": {"level_variance": -1}}, "level_variance is -1"),
        ({}, "no values for observation_variance, level_variance"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(lt.ModelError, match=message):
        lt.structural(**options).filter([1.0, 2.0])


def test_params_are_immutable():
    with pytest.raises(TypeError, match="immutable"):
        lt.structural(trend=True, params=VARIANCES).params["level_variance"] = 2


@pytest.mark.parametrize("seasons", [{365.25: 4}, {7: 3, 365.25: 10}, {52.18: 18}, {52.18: 25}])
def test_slow_harmonics_are_identified_from_a_diffuse_start(seasons):
    """The first rows barely distinguish them from a trend. With no state noise, the answer is least squares."""
    blank, t = lt.structural(trend=True, seasons=seasons), np.arange(700)
    model = lt.structural(
        trend=True, seasons=seasons, params=dict.fromkeys(blank.params, 0) | {"observation_variance": 1}
    )
    waves = [
        wave(2 * np.pi * k * t / p)
        for p, most in seasons.items()
        for k in range(1, most + 1)
        for wave in (np.cos, np.sin)
    ]
    x, rng = np.column_stack([t**0, t, *waves]), np.random.default_rng(0)
    y = 1e4 + x @ rng.normal(size=x.shape[1]) + rng.normal(size=700)
    start, squares = np.linalg.lstsq(x, y)[:2]
    smoothed = model.smooth(y)
    np.testing.assert_allclose(smoothed.means[0], start, atol=1e-5, rtol=0)
    assert_close(smoothed.covariances[0], np.linalg.inv(x.T @ x), 1e-6)
    assert_close(
        smoothed.log_likelihood, -(700 * np.log(2 * np.pi) + squares[0] + np.linalg.slogdet(x.T @ x)[1]) / 2, 1e-7
    )
    assert_close(model.filter(y).log_densities.sum(), smoothed.log_likelihood)


@pytest.mark.parametrize("seasons", [[52], [7, 30], {30: 14}])
@pytest.mark.parametrize("missing", [0, 0.3])
def test_long_diffuse_phase_with_missing_values_matches_least_squares(seasons, missing):
    blank, rng = lt.structural(trend=True, seasons=seasons), np.random.default_rng(0)
    model = lt.structural(
        trend=True, seasons=seasons, params=dict.fromkeys(blank.params, 0) | {"observation_variance": 1}
    )
    x = [model.observation[0]]
    for _ in range(499):
        x.append(x[-1] @ model.dynamics)
    x, y, seen = np.array(x), 10 + rng.normal(size=500), rng.random(500) >= missing
    smoothed = model.smooth(np.where(seen, y, np.nan))
    assert_close(smoothed.means[0], np.linalg.lstsq(x[seen], y[seen])[0])
    assert_close(smoothed.covariances[0], np.linalg.inv(x[seen].T @ x[seen]))


@pytest.mark.parametrize("harmonics", [1, 2, 4, 8])
@pytest.mark.parametrize("form", ["regressors", "time axis"])
def test_slow_harmonics_are_identified_in_time_varying_matrices(harmonics, form):
    t, rng = np.arange(700), np.random.default_rng(0)
    waves = {
        f"{f.__name__}{k}": f(2 * np.pi * k * t / 365.25) for k in range(1, harmonics + 1) for f in (np.cos, np.sin)
    }
    x = np.column_stack([t**0, *waves.values(), t > 300])
    y, n = 1e3 + x @ rng.normal(size=x.shape[1]) + rng.normal(size=700), x.shape[1]
    y[[0, 3]], seen = np.nan, (t != 0) & (t != 3)
    if form == "regressors":
        model = lt.structural(regressors=[*waves, "step"], params={"level_variance": 0, "observation_variance": 1})
        smoothed = model.smooth(waves | {"step": t > 300, "y": y})
    else:
        smoothed = lt.LinearGaussian(np.eye(n), x[:, None, :], np.zeros((n, n)), 1).smooth(y)
    x, (start, squares) = x[seen], np.linalg.lstsq(x[seen], y[seen])[:2]
    np.testing.assert_allclose(smoothed.means[[0, -1]], [start] * 2, atol=1e-5, rtol=0)
    assert_close(smoothed.covariances[0], np.linalg.inv(x.T @ x), 1e-6)
    assert_close(
        smoothed.log_likelihood, -(698 * np.log(2 * np.pi) + squares[0] + np.linalg.slogdet(x.T @ x)[1]) / 2, 1e-7
    )


@pytest.mark.parametrize("gap", [slice(0, 50), slice(2, 60)])
def test_weakly_observable_states_are_identified_across_sequences_and_missing_rows(gap):
    t, rng = np.arange(500), np.random.default_rng(0)
    slow = np.column_stack([t**0, *(f(2 * np.pi * k * t / 365.25) for k in range(1, 5) for f in (np.cos, np.sin))])
    designs, expected = [slow[:3], rng.normal(size=(20, 9)), slow], 0
    ys = [x @ rng.normal(size=9) + rng.normal(size=len(x)) for x in designs]
    ys[2][gap] = np.nan
    for x, y in zip(designs, ys, strict=True):
        x, y = x[~np.isnan(y)], y[~np.isnan(y)]
        start, squares = np.linalg.lstsq(x, y)[:2]
        expected -= (len(y) * np.log(2 * np.pi) + squares.sum()) / 2 + np.log(linalg.svdvals(x)).sum()
    model = lt.LinearGaussian(np.eye(9), lambda u: u, np.zeros(9), 1)
    filtered = model.filter(lt.Data(np.concatenate(ys), inputs=np.vstack(designs), lengths=[3, 20, 500]))
    assert_close([filtered.log_likelihood, filtered.log_densities.sum()], expected, 1e-8)
    np.testing.assert_allclose(filtered.means[-1], start, atol=1e-6, rtol=0)
    assert np.isinf(filtered.covariances[2]).any()
