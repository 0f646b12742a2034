"""The ensemble filter against the Kalman filter, a textbook LETKF and published Lorenz-96 errors."""

import pickle
import tracemalloc

import numpy as np
import pytest
from kalman_support import add_missing_values, assert_close, draw_linear_model
from scipy import sparse

import latentia as lt


def compute_tendency(x, axis):
    return (np.roll(x, -1, axis) - np.roll(x, 2, axis)) * np.roll(x, 1, axis) - x + 8


def advance_lorenz96(x, axis=-1):
    k1 = compute_tendency(x, axis)
    k2 = compute_tendency(x + 0.025 * k1, axis)
    k3 = compute_tendency(x + 0.025 * k2, axis)
    return x + 0.05 / 6 * (k1 + 2 * k2 + 2 * k3 + compute_tendency(x + 0.05 * k3, axis))


def create_lorenz96(n, dynamics=lambda x: advance_lorenz96(x), observation=lambda x: x, noise=0.0):
    return lt.NonlinearGaussian(
        dynamics, observation, np.full(n, noise), np.ones(n), np.eye(1, n)[0], np.full(n, 0.001)
    )


def test_a_large_ensemble_converges_to_the_kalman_filter():
    rng = np.random.default_rng(0)
    model, method = draw_linear_model(rng, 3, 2, rows=12), lt.EnKF(20_000)
    data = [add_missing_values(rng, model.sample(length, seed=rng).observations) for length in (8, 3)]
    for operation in ("filter", "smooth", "predictive", "forecast"):
        actual, expected = getattr(model, operation)(data, method=method), getattr(model, operation)(data)
        np.testing.assert_allclose(actual.means, expected.means, atol=0.04)
        np.testing.assert_allclose(actual.covariances, expected.covariances, atol=0.04, rtol=0.04)
        assert_close(actual.variances, actual.covariances.diagonal(axis1=1, axis2=2))
    np.testing.assert_allclose(actual.state_covariances, expected.state_covariances, atol=0.04, rtol=0.04)
    np.testing.assert_allclose(actual.sample(20_000, seed=0).var(axis=0), expected.variances, rtol=0.06)
    np.testing.assert_allclose(model.residuals(data, method=method), model.residuals(data), atol=0.04)
    assert model.log_likelihood(data, method=method) == pytest.approx(model.log_likelihood(data), abs=0.1)


def test_without_process_noise_the_filter_is_exact_for_its_initial_ensemble():
    rng = np.random.default_rng(1)
    model, method = draw_linear_model(rng, 4, 3, dynamics_cov=np.zeros((4, 4))), lt.EnKF(3)
    y = add_missing_values(rng, rng.normal(size=(6, 3)))
    covariance = model.predictive(y, method=method).state_covariances[0]
    exact = lt.LinearGaussian(**model.get_arguments() | {"initial_cov": covariance})
    for operation, score in [("filter", "log_densities"), ("smooth", "log_likelihood")]:
        result, expected = getattr(model, operation)(y, method=method), getattr(exact, operation)(y)
        for name in ("means", "covariances", score):
            np.testing.assert_allclose(getattr(result, name), getattr(expected, name), atol=1e-9)


def test_sampled_paths_have_the_joint_moments_of_the_kalman_smoother():
    rng = np.random.default_rng(0)
    model, y = draw_linear_model(rng, 2, 1), add_missing_values(rng, rng.normal(size=(5, 1)))
    actual, expected = (
        model.sample_states(y, 20_000, seed=0, method=method).reshape(-1, 10) for method in (lt.EnKF(20_000), None)
    )
    assert (abs(actual.mean(axis=0) - expected.mean(axis=0)) < 0.05 * expected.std(axis=0)).all()
    np.testing.assert_allclose(np.corrcoef(actual.T), np.corrcoef(expected.T), atol=0.04)
    np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), rtol=0.04)


def test_smoothing_a_chaotic_model_reduces_the_error_and_keeps_a_matching_spread():
    model = create_lorenz96(40)
    truth = model.sample(500, seed=0)
    filtered, smoothed = (run(truth.observations, method=lt.EnKF(28, 1.02)) for run in (model.filter, model.smooth))
    filter_error, error = (np.sqrt(np.mean((each.means - truth.states)[200:] ** 2)) for each in (filtered, smoothed))
    assert error < 0.7 * filter_error
    assert 0.7 < np.sqrt(smoothed.variances[200:].mean()) / error < 1.6
    with pytest.raises(lt.ModelError, match="cannot smooth with localization"):
        model.smooth(truth.observations, method=lt.EnKF(10, localization=lt.GaspariCohn(4)))


@pytest.mark.parametrize("variance", [100, 1, 3e-3, 1e-8])
def test_the_local_analysis_matches_eigendecompositions(variance):
    rng, n, members = np.random.default_rng(2), 30, 8
    points, observed = rng.uniform(-3, 7, (n, 2)), rng.permutation(n)[:20]
    localization = lt.GaspariCohn(2, period=[10, np.inf], state_coordinates=points)
    model = lt.LinearGaussian(
        np.eye(n), np.eye(n)[observed], np.zeros(n), np.full(20, variance), np.zeros(n), np.ones(n)
    )
    stream, y = model.stream(method=lt.EnKF(members, 1.1, localization)), add_missing_values(rng, rng.normal(size=20))
    stream.update(np.full(20, np.nan))
    prior = stream.ensemble
    stream.update(y)
    anomalies, offsets = prior - prior.mean(axis=0), abs(points[:, None] - points[observed])
    r = np.hypot(np.minimum(offsets[..., 0], 10 - offsets[..., 0]), offsets[..., 1]) / 2
    inner, outer = (
        np.polyval([-1 / 4, 1 / 2, 5 / 8, -5 / 3, 0, 1], r),
        np.polyval([1 / 12, -1 / 2, 5 / 8, 5 / 3, -5, 4], r),
    )
    weights = np.select([r <= 1, r < 2], [inner, outer - 2 / (3 * r + (r == 0))]) * ~np.isnan(y)
    for i in range(n):
        weighted = anomalies[:, observed] * weights[i] / variance
        values, vectors = np.linalg.eigh((members - 1) * np.eye(members) + weighted @ anomalies[:, observed].T)
        mean_weights = vectors / values @ vectors.T @ weighted @ np.nan_to_num(y - prior.mean(axis=0)[observed])
        transform = 1.1 * vectors * np.sqrt((members - 1) / values) @ vectors.T + mean_weights
        expected = prior[:, i].mean() + transform @ anomalies[:, i]
        np.testing.assert_allclose(stream.ensemble[:, i], expected, atol=1e-10 + 1e-13 / variance)


@pytest.mark.parametrize(
    ("method", "published"), [(lt.EnKF(24, 1.013), 0.18), (lt.EnKF(7, 1.04, lt.GaspariCohn(7.28, period=40)), 0.22)]
)
def test_the_published_lorenz96_errors(method, published):
    rng = np.random.default_rng(0)
    states = [np.eye(1, 40)[0] + rng.normal(0, 0.001**0.5, 40)]
    while len(states) < 2000:
        states.append(advance_lorenz96(states[-1]))
    errors = create_lorenz96(40).filter(states + rng.standard_normal((2000, 40)), method=method).means - states
    assert np.sqrt((errors**2).mean(axis=1))[400:].mean() == pytest.approx(published, abs=0.015)


@pytest.mark.parametrize(
    "dynamics",
    [lambda x: advance_lorenz96(x, None), lambda x: advance_lorenz96(x, 0), lambda x: advance_lorenz96(x, 1)],
    ids=["mixes members", "states first", "needs a matrix"],
)
@pytest.mark.parametrize("members", [5, 70])
def test_every_style_of_function_gives_the_same_result(dynamics, members):
    y, method = np.random.default_rng(3).normal(size=(6, 70)), lt.EnKF(members, localization=lt.GaspariCohn(3))
    expected = create_lorenz96(70).filter(y, method=method).means
    assert_close(create_lorenz96(70, dynamics, sparse.eye_array(70)).filter(y, method=method).means, expected)


def test_ten_thousand_states_need_no_dense_matrix(tmp_path):
    n, shapes = 10_000, []

    def record_shape(x):
        shapes.append(x.shape)
        return advance_lorenz96(x)

    method = lt.EnKF(6, localization=lt.GaspariCohn(3, period=n))
    create_lorenz96(70).filter(np.zeros((2, 70)), method=method)  # Compilation allocates too.
    tracemalloc.start()
    model = create_lorenz96(n, record_shape, sparse.eye_array(n))
    result = model.filter(np.zeros((3, n)), method=method)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2000 * n and shapes == [(n,), (6, n)] * 2
    assert result.variances.shape == model.sample(3, seed=0).states.shape == (3, n)
    assert len(result.get_columns()) == 2 * n and "variances" in repr(result)
    model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json", {"dynamics": record_shape}) == model
    with pytest.raises(lt.ModelError, match="EnKF"):
        model.filter(np.zeros((3, n)))


def test_a_stream_matches_the_batch_and_resumes(tmp_path):
    model = draw_linear_model(np.random.default_rng(4), 3, 2, observation_cov=[1, 2])
    method = lt.EnKF(10, 1.02, lt.GaspariCohn(1, observation_coordinates=[0, 2]), seed=5)
    y, stream = model.sample(8, seed=0).observations, model.stream(method=method)
    expected = model.filter(y, method=method)
    stream.update(y[:3])
    stream.save(tmp_path / "stream.json")
    stream = pickle.loads(pickle.dumps(lt.load(tmp_path / "stream.json")))
    updates = [stream.update(row) for row in y[3:]]
    assert_close([update.covariances for update in updates], expected.covariances[3:])
    assert_close(stream.means, expected.means[-1])
    assert_close(stream.variances, expected.variances[-1])
    assert_close(stream.forecast(2).means, model.forecast(y, 2, method=method).means)


def test_angles_are_averaged_on_the_circle():
    prior, variance = np.radians(179), np.radians(5) ** 2
    model = lt.NonlinearGaussian(1, 1, 0, variance, prior, variance, state_angles=0, observation_angles=0)
    assert np.degrees(model.filter([np.radians(-177)], method=lt.EnKF(5000)).means) == pytest.approx(-179, abs=0.1)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"members": 1}, "members"),
        ({}, {"inflation": 0.03}, "inflation"),
        ({}, {"localization": 4}, "GaspariCohn"),
        ({}, {"localization": lt.GaspariCohn(1)}, "observation_coordinates"),
        ({}, {"localization": lt.GaspariCohn(1, observation_coordinates=[0, 1])}, "diagonal"),
        ({}, {"localization": lt.GaspariCohn(1, observation_coordinates=[0])}, r"needs \(2, 1\)"),
        ({"observation_cov": [1, 0]}, {}, "singular"),
        ({"initial_mean": None, "initial_cov": None}, {}, "diffuse"),
    ],
)
def test_invalid_arguments_are_named(changes, arguments, message):
    with pytest.raises(lt.ModelError, match=message):
        draw_linear_model(np.random.default_rng(0), 3, 2, **changes).filter(
            np.zeros((2, 2)), method=lt.EnKF(**arguments)
        )
