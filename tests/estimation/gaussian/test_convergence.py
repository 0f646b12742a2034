import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import latentia as lt

pytestmark = pytest.mark.filterwarnings("error::latentia.FitWarning")

SYSTEM_MATRICES = ["dynamics", "observation", "dynamics_cov", "observation_cov"]


@pytest.mark.parametrize(
    ("compute_rate", "guess", "constraint", "time_unit"),
    [
        (float, 0.2, "positive", 3600),
        (float, 0.2, "real", 3.6e9),
        (np.reciprocal, 5.0, "positive", 3600),
        (np.reciprocal, 5.0, "real", 3.6e9),
        (np.exp, 0.0, "real", 3600),
        (np.exp, 0.0, "real", 1e-6),
        (lambda base: -np.log(base), 0.8, (0, 1), 3600),
        (lambda base: -np.log(base), 0.8, "real", 3600),
    ],
)
def test_flat_start_reaches_the_same_maximum_in_any_time_unit(compute_rate, guess, constraint, time_unit):
    rng = np.random.default_rng(1)
    times = rng.integers(1, 6, 100).cumsum()
    y = rng.multivariate_normal(np.zeros(100), 25 * np.exp(-0.1 * abs(times - times[:, None])) + np.eye(100))
    model = lt.LinearGaussian(
        lambda dt, params: np.exp(-compute_rate(params["decay"]) * dt),
        1,
        lambda dt, params: params["variance"] * (1 - np.exp(-2 * compute_rate(params["decay"]) * dt)),
        params={"decay": guess, "variance": 10.0},
        constraints={"decay": constraint, "variance": "positive"},
    )
    actual, expected = (lt.fit(model, lt.Data({"t": times * unit, "y": y}, time="t")) for unit in (time_unit, 1))
    assert_allclose(actual.log_likelihood, expected.log_likelihood, atol=1e-3)


def test_nonlinear_model_leaves_a_flat_start():
    y = lt.LinearGaussian(0.9, 1, 1, 1, 0, 1).sample(100, seed=0).observations
    arguments = lambda x, params: np.exp(-params) * x, 1, 1, 1, 0, 1
    actual, expected = (lt.fit(lt.NonlinearGaussian(*arguments, params=guess), y) for guess in (500.0, 0.1))
    assert_allclose(actual.log_likelihood, expected.log_likelihood, atol=1e-3)


def test_unidentified_factor_model_converges_from_any_start():
    rng = np.random.default_rng(0)
    loadings, fixed = rng.normal(size=(15, 2)), {"observation_cov": ~np.eye(15, dtype=bool)}
    source = lt.LinearGaussian([[0.9, 0.1], [-0.1, 0.8]], loadings, np.eye(2), np.eye(15), initial_cov="stationary")
    y = source.sample(150, seed=0).observations
    fits = [
        lt.fit(lt.LinearGaussian(0.5 * np.eye(2), guess, np.eye(2), np.eye(15), fixed=fixed), y, learn=SYSTEM_MATRICES)
        for guess in (loadings, np.ones((15, 2)))  # Identical states are a saddle point.
    ]
    assert_allclose(fits[0].log_likelihood, fits[1].log_likelihood, atol=1e-3)


def test_fit_terminates_on_a_weakly_identified_ridge():
    # The scale of the states is identified only through initial_cov, ever more weakly as it grows.
    rng = np.random.default_rng(4)
    arguments = np.eye(2), np.eye(15), [0, 0], np.eye(2)
    y = (
        lt.LinearGaussian([[0.9, 0.1], [-0.1, 0.8]], rng.normal(size=(15, 2)), *arguments)
        .sample(200, seed=0)
        .observations
    )
    fit = lt.fit(lt.LinearGaussian(0.5 * np.eye(2), rng.normal(size=(15, 2)), *arguments), y, learn=SYSTEM_MATRICES)
    assert fit.converged and fit.n_iter < 50


def test_partly_fixed_covariance_reaches_a_singular_maximum():
    def build_model(correlations):
        arguments = 0.8 * np.eye(3), np.eye(3), correlations, np.eye(3), np.zeros(3), np.eye(3)
        return lt.LinearGaussian(*arguments, fixed={"dynamics_cov": np.eye(3, dtype=bool)})

    def compute_cost(entries):
        root = entries.reshape(3, 3) / np.linalg.norm(entries.reshape(3, 3), axis=1, keepdims=True)
        return -build_model(root @ root.T).log_likelihood(y)

    y = build_model(np.ones((3, 3))).sample(100, seed=0).observations
    fit = lt.fit(build_model(np.eye(3)), y, learn=["dynamics_cov"])
    assert_allclose(fit.log_likelihood, -optimize.minimize(compute_cost, np.eye(3).ravel() + 0.01).fun, atol=1e-4)
    assert (fit.model.dynamics_cov.diagonal() == 1).all() and "singular" in " ".join(fit.notes)


def test_redundant_column_is_degenerate():
    celsius = np.random.default_rng(0).normal(size=100).cumsum()
    with pytest.warns(lt.FitWarning, match="linear combination"):
        assert lt.fit(lt.LinearGaussian(np.eye(2), np.eye(2)), np.c_[celsius, 2 * celsius]).degenerate
