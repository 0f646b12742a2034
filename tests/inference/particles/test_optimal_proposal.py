"""The locally optimal proposal, against the Kalman filter and a bootstrap filter with many particles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import latentia as lt

pytestmark = pytest.mark.filterwarnings("error")
DYNAMICS, OBSERVATION = np.array([[0.9, 0.2], [-0.1, 0.7]]), np.array([[1, 0], [0.5, 1]])
NOISE_COVARIANCES = {
    "precise observations": ([[0.5, 0.1], [0.1, 0.3]], [[1e-6, 5e-7], [5e-7, 1e-6]]),
    "singular state noise": ([[1, 1], [1, 1]], [0.3, 0.3]),
    "singular observation noise": ([0.5, 0.3], [0, 0.1]),
    "exact observations": ([0.5, 0.3], [0, 0]),
}


def simulate_with_missing_cells(model):
    y = model.sample(20, seed=1).observations.copy()
    y[4], y[7, 0], y[8, 1], y[12, 0] = np.nan, np.nan, np.nan, np.nan
    return y


def assert_matches_kalman(actual, expected):
    deviations = np.sqrt(expected.covariances.diagonal(axis1=1, axis2=2)) + 1e-6
    assert abs((actual.means - expected.means) / deviations).max() < 0.15
    scales = deviations[:, None] * deviations[..., None]
    assert abs((actual.covariances - expected.covariances) / scales).max() < 0.15
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.2)


@pytest.mark.parametrize("noise", NOISE_COVARIANCES)
@pytest.mark.parametrize("form", ["linear", "matrix", "function"])
def test_filter_matches_kalman_filter(noise, form):
    arguments = *NOISE_COVARIANCES[noise], [1, -1], [1e6, 1e6]
    linear = lt.LinearGaussian(DYNAMICS, OBSERVATION, *arguments)
    observation = OBSERVATION if form == "matrix" else lambda x: (x[0], x[0] / 2 + x[1])
    model = linear if form == "linear" else lt.NonlinearGaussian(lambda x: DYNAMICS @ x, observation, *arguments)
    y = simulate_with_missing_cells(linear)
    assert_matches_kalman(model.filter([y, y[:6]], method=lt.Particles(20_000, seed=1)), linear.filter([y, y[:6]]))


def test_time_varying_observation_with_a_large_offset():
    arguments = lambda t: 1 + t % 2, 1e-6, 0, 1
    linear = lt.LinearGaussian(0.9, lambda t: 2 + np.cos(t), *arguments, observation_offset=1e8)
    nonlinear = lt.NonlinearGaussian(0.9, lambda x, t: (2 + np.cos(t)) * x + 1e8, *arguments)
    y = linear.sample(15, seed=0).observations
    for model in (linear, nonlinear):
        assert_matches_kalman(model.filter(y, method=lt.Particles(3000, seed=1)), linear.filter(y))
        assert_matches_kalman(model.smooth(y, method=lt.Particles(3000, seed=1)), linear.smooth(y))


@pytest.mark.parametrize(
    "observe", [lambda x: 2 * x + 1, lambda x: x + np.floor(x), abs], ids=["affine", "step", "abs"]
)
def test_nonlinear_dynamics_match_a_bootstrap_filter(observe):
    model = lt.NonlinearGaussian(lambda x: 2 * np.sin(x), observe, 1, 0.25, 0, 1)
    bootstrap = lt.StateSpace(
        lambda rng: rng.normal(),
        lambda x, rng: 2 * np.sin(x) + rng.normal(),
        lambda y, x: stats.norm.logpdf(y[0], observe(x[0]), 0.5),
    )
    y, method = model.sample(10, seed=2).observations, lt.Particles(100_000, seed=1)
    actual, expected = model.filter(y, method=method), bootstrap.filter(y, method=method)
    assert_allclose(actual.means, expected.means, atol=0.1)
    assert_allclose(actual.log_densities, expected.log_densities, atol=0.06)


def test_stream_equals_filter():
    model = lt.LinearGaussian(DYNAMICS, OBSERVATION, [0.5, 0.3], [0.1, 0.1], [1, -1], [1, 1])
    y, method = simulate_with_missing_cells(model), lt.Particles(500, seed=3)
    stream = model.stream(method=method)
    assert_array_equal([stream.update(row).means for row in y], model.filter(y, method=method).means)
