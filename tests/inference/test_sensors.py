"""The gate, innovations, noise per update and fixed-lag smoothing, for every filter that has them."""

import pickle

import numpy as np
import pytest
from kalman_support import add_missing_values, assert_close, draw_linear_model
from scipy import stats

import latentia as lt
from latentia.inference.kalman import filter_pass

LINEAR = draw_linear_model(np.random.default_rng(0), 3, 2)
DIFFUSE = lt.kinematic(params={"observation_variance": 1, "dynamics_variance": 0.1})
NONLINEAR = lt.NonlinearGaussian(lambda x: 0.9 * x, lambda x: [x[0], np.sin(x[1])], [1, 0.1], [1, 0.2], [0, 0], [1, 1])
SWITCHING = lt.SwitchingLinear(
    [draw_linear_model(np.random.default_rng(seed), 3, 2) for seed in (1, 2)], [[0.9, 0.1], [0.3, 0.7]], "stationary"
)
TURNING = lt.SwitchingLinear(
    [DIFFUSE, lt.coordinated_turn(0.1, params=DIFFUSE.params)],
    [[0.9, 0.1], [0.3, 0.7]],
    [1, 0],
    initial_mean=np.zeros(4),
    initial_cov=np.eye(4),
)
CASES = {
    "linear": (LINEAR, None),
    "diffuse": (DIFFUSE, None),
    "extended": (NONLINEAR, lt.EKF()),
    "unscented": (NONLINEAR, lt.UKF()),
    "kim": (SWITCHING, lt.Kim()),
    "imm": (SWITCHING, lt.IMM()),
}
OUTLIER_ROWS = [7, 8, 30]
ALL_FILTERS = pytest.mark.parametrize(("model", "method"), CASES.values(), ids=CASES)


def simulate_with_outliers(model, row_count=50):
    """Return observations with outliers, and the same with those rows missing."""
    y = model.sample(row_count, seed=1).observations
    y[10:25] = add_missing_values(np.random.default_rng(1), y[10:25])
    masked = y.copy()
    y[OUTLIER_ROWS] += 1e4
    masked[OUTLIER_ROWS] = np.nan
    return y, masked


@ALL_FILTERS
def test_a_rejected_row_counts_as_missing(model, method, monkeypatch):
    monkeypatch.setattr(filter_pass, "MAX_WINDOW_ROWS", 16)
    y, masked = simulate_with_outliers(model)
    result = model.filter([y[:3], y[:5], y], method=method, gate=0.99999)
    expected = model.filter([y[:3], y[:5], masked], method=method)
    assert (np.flatnonzero(result.rejected) - 8).tolist() == OUTLIER_ROWS and not expected.rejected.any()
    assert_close(result.means, expected.means)
    assert_close(result.log_likelihood, expected.log_likelihood)
    assert_close(model.smooth(y, method=method, gate=0.99999).means, model.smooth(masked, method=method).means)
    prediction = model.predictive(masked, method=method)
    np.testing.assert_allclose(result.innovation[10:], (y - prediction.means)[2:], atol=1e-9)
    assert_close(result.innovation_cov[10:], prediction.covariances[2:])


@ALL_FILTERS
def test_a_gated_stream_matches_the_batch_and_smooths_with_a_lag(model, method, tmp_path):
    (y, masked), stream = simulate_with_outliers(model), model.stream(method=method, gate=0.99999, lag=3)
    expected, updates = model.filter(y, method=method, gate=0.99999), []
    for t, row in enumerate(y):
        if t in (2, 44) and model is not NONLINEAR:
            stream.save(tmp_path / "stream.json")
            stream = pickle.loads(pickle.dumps(lt.load(tmp_path / "stream.json")))
        updates.append(stream.update(row))
        assert stream.rejected == (t in OUTLIER_ROWS) and (t >= 3 or stream.smoothed is None)
    assert len(stream.get_arguments()["window"]["dt"]) < 40
    assert_close(stream.log_likelihood, expected.log_likelihood)
    for name in ("means", "innovation", "innovation_cov", "nis"):
        actual = [getattr(update, name) for update in updates[2:]]
        np.testing.assert_allclose(actual, getattr(expected, name)[2:], rtol=1e-8, atol=1e-9)
    for t in (3, 9, 35, 36, 49):
        smoothed = model.smooth(masked[: t + 1], method=method)
        assert_close(updates[t].smoothed.means, smoothed.means[t - 3])
        assert_close(updates[t].smoothed.covariances, smoothed.covariances[t - 3])


@pytest.mark.parametrize("model", [LINEAR, DIFFUSE, SWITCHING])
def test_noise_per_update_equals_noise_from_a_column(model):
    y, sds = model.sample(45, seed=2).observations, np.random.default_rng(2).uniform(0.5, 3, 45)
    with_column = model.with_observation_cov(lambda u: u[0] ** 2 * np.eye(2))
    data, stream = lt.Data(y, inputs=sds[:, None]), model.stream(lag=2)
    stream.update(y[:3], observation_cov=sds[:3, None, None] ** 2 * np.eye(2))
    for t in range(3, 45):
        stream.update(y[t], observation_cov=[sds[t] ** 2, [sds[t] ** 2] * 2, sds[t] ** 2 * np.eye(2)][t % 3])
    assert_close(stream.log_likelihood, with_column.log_likelihood(data))
    assert_close(stream.smoothed.means, with_column.smooth(data).means[-3])


def test_noise_applies_to_one_update_only():
    y, stream = LINEAR.sample(6, seed=0).observations, LINEAR.stream(lag=4)
    covariances = np.array([9 * np.eye(2) if t in (0, 3) else LINEAR.observation_cov for t in range(6)])
    for t, row in enumerate(y):
        stream.update(row, observation_cov=9 if t in (0, 3) else None)
    assert_close(stream.smoothed.means, LINEAR.with_observation_cov(covariances).smooth(y).means[1])
    assert_close(stream.means, LINEAR.with_observation_cov(covariances).filter(y).means[-1])


@pytest.mark.parametrize("model", [LINEAR, SWITCHING])
@pytest.mark.parametrize("observation_cov", [-1, [1, 2, 3], [[1, 2], [2, 1]], np.nan, np.ones((2, 3)), "1 m"])
def test_an_invalid_update_leaves_the_stream_unchanged(model, observation_cov):
    y, stream = model.sample(4, seed=0).observations, model.stream(gate=0.9999, lag=1)
    for row in y[:3]:
        stream.update(row)
    with pytest.raises(lt.ModelError, match="observation_cov"):
        stream.update(y[3], observation_cov=observation_cov)
    with pytest.raises(lt.DataError, match="finite"):
        stream.update([np.inf, 0])
    assert_close(stream.update(y[3]).smoothed.means, model.smooth(y).means[2])


def test_the_statistics_of_a_correct_model_are_chi_square():
    sample = LINEAR.sample([3] * 2000, seed=0)
    y = sample.observations.copy()
    y[1::3, 0] = np.nan
    result = LINEAR.filter(list(y.reshape(-1, 3, 2)))
    assert stats.kstest(result.nis[1::3], "chi2", (1,)).pvalue > 0.01
    assert stats.kstest(result.nis[2::3], "chi2", (2,)).pvalue > 0.01
    assert stats.kstest(result.compute_nees(sample.states)[2::3], "chi2", (3,)).pvalue > 0.01
    rejected = LINEAR.filter(list(y.reshape(-1, 3, 2)), gate=0.9).rejected
    np.testing.assert_allclose(rejected.reshape(-1, 3).mean(axis=0), 0.1, atol=0.02)


def test_two_sensors_at_different_times_and_a_prediction_between_rows():
    model = lt.LinearGaussian(1, [[1], [1]], lambda dt: dt, [1, 4], 0, 1)
    stream = model.stream()
    stream.update(lt.Data({"time": [0.0], "a": [2.0], "b": [np.nan]}, time="time"))
    stream.update({"time": 1.5, "a": np.nan, "b": 4.0})
    assert_close([stream.innovation[1], stream.innovation_cov[1, 1], stream.nis], [3, 6, 1.5])
    prediction = stream.predict_to(3.5)
    assert_close([prediction.state_means.item(), prediction.state_covariances.item()], [2, 4 / 3 + 2])
    assert stream.n_rows == 2


@pytest.mark.parametrize("model", [DIFFUSE, TURNING])
def test_a_stream_with_uneven_times_matches_the_batch(model):
    times, y = np.random.default_rng(3).uniform(0.5, 1.5, 40).cumsum(), simulate_with_outliers(model, 40)[0]
    table, stream = {"time": times, "x": y[:, 0], "y": y[:, 1]}, model.stream(gate=0.9999, lag=2)
    stream.update(lt.Data({name: column[:1] for name, column in table.items()}, time="time"))
    for t in range(1, 40):
        stream.update({name: column[t] for name, column in table.items()})
    expected = model.smooth(lt.Data(table, time="time"), gate=0.9999)
    assert_close(stream.log_likelihood, expected.log_likelihood)
    assert_close(stream.smoothed.means, expected.means[-3])


def test_the_gate_wraps_angles():
    model = lt.NonlinearGaussian(lambda x: x, lambda x: x, 1e-4, 1e-2, 3.1, 1e-2, state_angles=0, observation_angles=0)
    y, stream = [3.1, -3.1, 1.0], model.stream(gate=0.999)
    assert [stream.update(value).rejected for value in y] == [False, False, True]
    assert model.filter(y, gate=0.999).rejected.tolist() == [False, False, True]


def test_invalid_options_are_named():
    for gate in (0, 1, 9.21, "0.99"):
        with pytest.raises(lt.ModelError, match="gate must be a probability"):
            LINEAR.stream(gate=gate)
    with pytest.raises(lt.ModelError, match="lag"):
        LINEAR.stream(lag=-1)
    with pytest.raises(lt.ModelError, match="Particles"):
        LINEAR.filter([[0, 0]], gate=0.9, method=lt.Particles(10))


@pytest.mark.parametrize("model", [DIFFUSE, SWITCHING])
def test_a_track_has_an_ellipse_for_each_determined_row(model):
    result = model.filter(model.sample(20, seed=0).observations)
    ellipses = lt.plot(result, "track").axes[0].collections[-1]
    assert_close(np.asarray(ellipses.get_offsets()), result.means[:, :2])
    areas = ellipses.get_widths() * ellipses.get_heights() / 4
    assert_close(areas, stats.chi2.ppf(0.95, 2) * np.sqrt(np.linalg.det(result.covariances[:, :2, :2])))
