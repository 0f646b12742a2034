"""The exact diffuse start, against a 800-digit filter whose initial variance is 1e240, and against least squares."""

import decimal
import math
from decimal import Decimal

import numpy as np
import pytest
from kalman_support import add_missing_values, assert_close, draw_covariance
from scipy import linalg

import latentia as lt
from latentia.inference.kalman import filter_pass, smoother

DIFFUSE_VARIANCE = Decimal(10) ** 240
to_decimal = np.vectorize(Decimal, otypes=[object])


def run_reference(model, y):
    """The textbook filter and smoother, one cell at a time. observation_cov must be diagonal."""
    row_count, n = len(y), model.n_states
    f, h, q, r = (
        to_decimal(np.broadcast_to(value, (row_count, *value.shape[-2:])))
        for value in (model.dynamics, model.observation, model.dynamics_cov, model.observation_cov)
    )
    initial_cov = np.diag(np.full(n, np.inf)) if model.initial_cov is None else model.initial_cov
    mean = to_decimal(np.zeros(n) if model.initial_mean is None else model.initial_mean)
    cov, identity = np.where(np.isinf(initial_cov), DIFFUSE_VARIANCE, to_decimal(initial_cov)), np.eye(n, dtype=int)
    moments, updates, deviance = {"predicted": [], "filtered": [], "smoothed": [], "lagged": []}, [], 0.0
    with decimal.localcontext(prec=800):
        for t in range(row_count):
            if t:
                mean, cov = f[t] @ mean, f[t] @ cov @ f[t].T + q[t]
            moments["predicted"].append((mean, cov))
            updates.append([])
            for j in np.flatnonzero(~np.isnan(y[t])):
                variance, innovation = h[t, j] @ cov @ h[t, j] + r[t, j, j], Decimal(y[t, j]) - h[t, j] @ mean
                if variance > Decimal("1e-200"):
                    gain = cov @ h[t, j] / variance
                    mean, cov = mean + gain * innovation, cov - np.outer(gain, gain) * variance
                    updates[t].append((h[t, j], gain, variance, innovation))
                    scale = variance / DIFFUSE_VARIANCE if variance > 1e120 else variance
                    deviance += math.log(2 * math.pi * float(scale)) + float(innovation**2 / variance)
            moments["filtered"].append((mean, cov))
        score, curvature = to_decimal(np.zeros(n)), to_decimal(np.zeros((n, n)))
        for t in reversed(range(row_count)):
            for row, gain, variance, innovation in reversed(updates[t]):
                step = identity - np.outer(gain, row)
                score = row * innovation / variance + step.T @ score
                curvature = np.outer(row, row) / variance + step.T @ curvature @ step
            mean, cov = moments["predicted"][t]
            moments["smoothed"].insert(0, (mean + cov @ score, cov - cov @ curvature @ cov))
            if t:
                moments["lagged"].insert(0, (mean, (identity - cov @ curvature) @ f[t] @ moments["filtered"][t - 1][1]))
            score, curvature = f[t].T @ score, f[t].T @ curvature @ f[t]
    return -deviance / 2, {
        key: [np.array(part, float) for part in zip(*rows, strict=True)] for key, rows in moments.items()
    }


def assert_moments_match(means, covariances, expected, tolerance):
    expected_means, expected_covariances = expected
    variances = expected_covariances.diagonal(axis1=1, axis2=2)
    is_finite = variances < 1e120
    np.testing.assert_array_equal(np.isfinite(covariances.diagonal(axis1=1, axis2=2)), is_finite)
    sds = np.sqrt(abs(variances)) + 1e-6 * abs(expected_means) + 1e-6 * (variances < 1e-100)
    assert (abs(means - expected_means) / sds)[is_finite].max(initial=0) < tolerance
    errors = abs(covariances - expected_covariances) / (sds[:, None] * sds[..., None])
    assert errors[is_finite[:, None] & is_finite[..., None]].max(initial=0) < tolerance


def build_regression(*regressors, level_variance=0.01, coefficient_variance=0.0, noise_variance=1.0):
    design = np.column_stack([np.ones(len(regressors[0])), *regressors])
    variances = [level_variance, *[coefficient_variance] * len(regressors)]
    return lt.LinearGaussian(np.eye(len(variances)), design[:, None], variances, noise_variance)


def build_cases():
    rng, t = np.random.default_rng(0), np.arange(60.0)
    bump, (u, v) = np.exp(-0.5 * ((t - 30) / 3) ** 2), rng.integers(-9, 9, (2, 60)) / 4
    trend, autoregression = [[1, 1], [0, 1]], [[1.7, -0.87, 0.135], [1, 0, 0], [0, 1, 0]]
    seasons = [np.eye(size, k=-1) - (np.arange(size) == 0)[:, None] for size in (1, 3)]
    units = np.array([1e-12, 1, 1e12])
    rotation, loadings = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.normal(size=(2, 3))
    none = slice(0)
    return {
        "bump": (build_regression(bump), none),
        "bump with a drifting coefficient": (build_regression(bump, coefficient_variance=0.1), none),
        "bump without observation noise": (build_regression(bump, noise_variance=0), none),
        "jump from 1e-22": (build_regression(np.where(t < 20, 1e-22 * u, u), v), slice(3, 9)),
        "ramp": (build_regression((t / 60) ** 12), none),
        "late launch": (build_regression(u, 1.0 * (t > 50)), none),
        "regressors in extreme units": (build_regression(1e-20 * u, 1e20 * v), none),
        "collinear regressors": (build_regression(u, v, u - 2 * v, bump), slice(1, 3)),
        "constant regressor": (build_regression(np.full(60, 3.0), u), none),
        "zero regressor": (build_regression(0 * u, v), none),
        "nearly noiseless observations": (build_regression(u, v, noise_variance=1e-30), none),
        "nearly constant level": (build_regression(u, level_variance=1e-30), none),
        "fixed slope": (lt.LinearGaussian(trend, [1, 0], [0.1, 0], 1), slice(1, 20)),
        "noiseless smooth trend": (lt.LinearGaussian(trend, [1, 0], [0, 1], 0), none),
        "leading gap": (lt.LinearGaussian(autoregression, [1, 0, 0], [1, 0, 0], 1), slice(0, 40)),
        "gap after one row": (lt.LinearGaussian(autoregression, [1, 0, 0], [1, 0, 0], 1), slice(1, 40)),
        "noninvertible moving average": (lt.LinearGaussian([[0.5, 0], [1, 0]], [1, 3], [1, 0], 0), none),
        "state that is erased unobserved": (lt.LinearGaussian([[0.5, 0], [1, 0]], [1, 0], [1, 0], 1), none),
        "difference that is erased": (lt.LinearGaussian(np.full((2, 2), 0.5), [1, 1], [1, 2], 1), none),
        "seasons that overlap": (
            lt.LinearGaussian(linalg.block_diag(1, *seasons), [1, 1, 1, 0, 0], [0.1, 0.2, 0.3, 0, 0], 1),
            slice(2, 4),
        ),
        "states in extreme units": (
            lt.LinearGaussian(units[:, None] * rotation / units, loadings / units, units**2, [1, 2]),
            slice(0, 3),
        ),
        "one noiseless column": (lt.LinearGaussian(rotation, loadings, draw_covariance(rng, 3), [1, 0]), slice(1, 2)),
        "partly diffuse": (
            lt.LinearGaussian(rotation, loadings, [1, 0, 0], [0, 1], [1, 2, 3], [[2, 0, 1], [0, np.inf, 0], [1, 0, 3]]),
            none,
        ),
        "unstable without noise": (lt.LinearGaussian([[1.2, 0.3], [0.1, 0.6]], [1, 0], [0, 0], 1), none),
    }


CASES = build_cases()


def check_against_reference(model, y, tolerance=1e-7):
    log_likelihood, expected = run_reference(model, y)
    filtered, smoothed, predicted = model.filter(y), model.smooth(y), model.predictive(y)
    totals = model.log_likelihood(y), smoothed.log_likelihood, filtered.log_densities.sum()
    assert_close([*totals, predicted.log_densities.sum()], log_likelihood)
    assert_moments_match(smoothed.means, smoothed.covariances, expected["smoothed"], tolerance)
    assert_moments_match(filtered.means, filtered.covariances, expected["filtered"], tolerance)
    assert_moments_match(predicted.state_means, predicted.state_covariances, expected["predicted"], tolerance)
    return expected


def simulate_case(name):
    model, gap = CASES[name]
    y = model.sample(60, seed=1).observations + 5
    y[gap] = np.nan
    return model, y


@pytest.mark.parametrize("window_rows", [1000, 7])
@pytest.mark.parametrize("name", CASES)
def test_results_match_high_precision(name, window_rows, monkeypatch):
    monkeypatch.setattr(filter_pass, "MAX_WINDOW_ROWS", window_rows)
    check_against_reference(*simulate_case(name))


@pytest.mark.parametrize("seed", range(20))
def test_random_sparse_models_match_high_precision(seed):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(1, 5), rng.integers(1, 3)
    dynamics = rng.choice([0, 0, 0, 0.5, -0.25, 0.25], (n, n)) + np.diag(rng.choice([0, 0.5], n))
    observation = rng.choice([0, 0, 1, -1, 0.5], (d, n))
    model = lt.LinearGaussian(dynamics, observation, rng.choice([0, 1, 0.01], n), rng.choice([1, 0.25], d))
    check_against_reference(model, add_missing_values(rng, model.sample(15, seed=seed).observations + 1))


@pytest.mark.parametrize("name", ["bump", "bump with a drifting coefficient", "one noiseless column", "fixed slope"])
def test_draws_and_lagged_covariances_match_high_precision(name):
    model, y = simulate_case(name)
    expected, n = run_reference(model, y)[1], model.n_states
    (means, covariances), lagged = expected["smoothed"], expected["lagged"][1]
    out = np.empty((60, n)), np.empty((60, n * n)), np.empty((60, n * n))
    filter_pass.FilterPass(model, model.prepare_data(y)).run_filter(
        backward_pass=lambda *stored: smoother.run_smoother(*stored, *out)
    )
    assert_close(out[2][1:].reshape(lagged.shape), lagged)

    sds = np.sqrt(covariances.diagonal(axis1=1, axis2=2))
    draws = (model.sample_states(y, 10_000, seed=0) - means) / sds
    assert abs(draws.mean(axis=0)).max() < 0.05 and abs(draws.std(axis=0) - 1).max() < 0.04
    correlations = np.einsum("pti,ptk->tik", draws[:, 1:], draws[:, :-1]) / len(draws)
    assert abs(correlations - lagged / (sds[1:, :, None] * sds[:-1, None])).max() < 0.06


@pytest.mark.parametrize("name", ["jump from 1e-22", "collinear regressors", "gap after one row", "fixed slope"])
def test_a_stream_saved_after_every_row_equals_the_filter(name, tmp_path):
    model, y = simulate_case(name)
    expected, stream = model.filter(y), model.stream()
    for t, row in enumerate(y):
        assert_close(stream.update(row).covariances, expected.covariances[t])
        stream.save(tmp_path / "stream.json")
        stream = lt.load(tmp_path / "stream.json")
        assert_close(stream.covariances.diagonal(), expected.covariances[t].diagonal())
    assert_close(stream.means, expected.means[-1])
    assert_close(stream.log_likelihood, expected.log_likelihood)


def test_forecasts_include_the_uncertainty_of_constant_coefficients(monkeypatch):
    monkeypatch.setattr(filter_pass, "MAX_WINDOW_ROWS", 30)
    model, y = CASES["fixed slope"][0], np.random.default_rng(0).normal(size=(40, 1))
    forecast = model.forecast(lt.Data(y, lengths=[4, 6, 30]), 3)
    means, covariances = run_reference(model, np.r_[y[4:10], np.full((3, 1), np.nan)])[1]["predicted"]
    assert_close(forecast.state_means[3:6], means[6:])
    assert_close(forecast.state_covariances[3:6], covariances[6:])
    draws = (forecast.sample(20_000, seed=0) - forecast.means) / np.sqrt(forecast.covariances[:, 0])
    assert abs(draws.mean(axis=0)).max() < 0.03 and abs(draws.std(axis=0) - 1).max() < 0.03


def test_forecasts_can_be_drawn_once_an_undetermined_state_is_erased():
    model = lt.LinearGaussian([[0.5, 0, 0], [1, 0, 0], [0, 0, 1]], [1, 0, 1], [1, 0, 0], 1)
    y = np.array([1.0, 3, 2, 4])
    forecast = model.forecast(y, 1)
    assert forecast.sample(20_000, seed=0).var() == pytest.approx(forecast.covariances.item(), rel=0.05)
    with pytest.raises(lt.DataError, match="diffuse state unknown"):
        model.forecast(y[:1], 1).sample(1)


def test_sequences_are_smoothed_independently():
    y = simulate_case("seasons that overlap")[1]
    for model in (CASES["seasons that overlap"][0], CASES["fixed slope"][0]):
        together = model.smooth(lt.Data(y, lengths=[1, 39, 20]))
        alone = [model.smooth(part) for part in np.split(y, [1, 40])]
        assert_close(together.means, np.concatenate([result.means for result in alone]))
        assert_close(together.covariances, np.concatenate([result.covariances for result in alone]))


def test_unstable_modes_without_noise_stay_distinct():
    dynamics = np.array([[1.0, 1], [1, -1]]) @ np.diag([1.25, 1]) @ np.array([[0.5, 0.5], [0.5, -0.5]])
    model, y = lt.LinearGaussian(dynamics, [1, 0], [0, 0], 1), np.random.default_rng(0).normal(size=(300, 1))
    assert_close(model.log_likelihood(y), run_reference(model, y)[0])


def test_a_launch_after_100_000_rows_is_least_squares():
    rng, t = np.random.default_rng(0), np.arange(100_500)
    design = np.column_stack([t**0, rng.normal(size=len(t)), 1e-9 * np.maximum(t - 100_000, 0) ** 3.0])
    y = design @ [1e3, 2, 50] + rng.normal(size=len(t))
    smoothed = build_regression(*design.T[1:], level_variance=0).smooth(y)
    coefficients, squares = np.linalg.lstsq(design, y)[:2]
    assert_close(smoothed.means[[0, -1]], [coefficients] * 2)
    assert_close(smoothed.covariances[0], np.linalg.inv(design.T @ design))
    log_determinant = np.linalg.slogdet(design.T @ design)[1]
    assert_close(smoothed.log_likelihood, -(len(t) * np.log(2 * np.pi) + squares[0] + log_determinant) / 2)


@pytest.mark.parametrize("season_variance", [0, 0.01])
def test_duplicate_harmonics_stay_undetermined_on_long_data(season_variance):
    y = np.random.default_rng(0).normal(size=50_000)
    params = {"observation_variance": 1, "level_variance": 0.1}
    once = lt.structural(seasons={7: 1}, params=params | {"season_7_variance": 2 * season_variance})
    rotation = once.dynamics[1:, 1:]
    model = lt.LinearGaussian(
        linalg.block_diag(1, rotation, rotation), [1, 1, 0, 1, 0], [0.1, *[season_variance] * 4], 1
    )
    smoothed, expected = model.smooth(y), once.smooth(y)
    assert_close(smoothed.log_likelihood, expected.log_likelihood - np.log(2), 1e-11)
    assert_close(smoothed.means[:, 0], expected.means[:, 0])
    assert_close(smoothed.covariances[:, 0, 0], expected.covariances[:, 0, 0])
    assert np.isinf(smoothed.covariances[:, 1, 1]).all()
