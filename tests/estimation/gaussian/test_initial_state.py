import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats
from statsmodels.tsa.api import SARIMAX, VARMAX, DynamicFactor, UnobservedComponents

import latentia as lt
from latentia.estimation.gaussian.marginal import MarginalCorrection

pytestmark = pytest.mark.filterwarnings("error::latentia.FitWarning", "ignore:::statsmodels")


def simulate_observations(dynamics, row_count, observation=None, observation_cov=0.0, seed=0, **arguments):
    dynamics = np.atleast_2d(dynamics)
    observation = np.eye(len(dynamics)) if observation is None else observation
    noise = np.eye(len(dynamics)), observation_cov * np.eye(len(observation))
    model = lt.LinearGaussian(dynamics, observation, *noise, **{"initial_cov": "stationary"} | arguments)
    return model.sample(row_count, seed=seed).observations


def maximize_peer(peer, start=None):
    result = peer.fit(start, disp=0, maxiter=2000, pgtol=1e-9, factr=10, cov_type="none")
    return result.params, result.llf


@pytest.mark.parametrize("scale", [1, 1e-8])
def test_stationary_start_solves_the_lyapunov_equation(scale):
    dynamics, offset, y = np.array([[0.5, 0.3], [-0.4, 0.8]]), np.array([1.0, -2]), np.sin(np.arange(20.0))
    mean, covariance = (
        np.linalg.solve(np.eye(2) - dynamics, offset),
        linalg.solve_discrete_lyapunov(dynamics, np.eye(2)),
    )
    expected = lt.LinearGaussian(dynamics, [1, 1], np.eye(2), 1, mean, covariance, dynamics_offset=offset)
    units = np.array([1, scale])
    arguments = dynamics * units[:, None] / units, 1 / units, units**2, 1
    model = lt.LinearGaussian(*arguments, initial_cov="stationary", dynamics_offset=offset * units)
    assert_allclose(model.smooth(y).means / units, expected.smooth(y).means, rtol=1e-9)
    stream = model.stream()
    for value in y:
        stream.update(value)
    assert_allclose(stream.log_likelihood, expected.log_likelihood(y))


def test_only_stable_blocks_start_stationary():
    dynamics = [[1, 1, 0], [0, 0.5, 0], [1, 0, 0.5]]  # State 2 is stable, but is driven by the random walk.
    y = np.random.default_rng(0).normal(size=(20, 3))
    expected = lt.LinearGaussian(dynamics, *[np.eye(3)] * 3, [0, 0, 0], [np.inf, 4 / 3, np.inf]).log_likelihood(y)
    for initial_cov in ("stationary", [np.inf, "stationary", np.inf]):
        model = lt.LinearGaussian(dynamics, *[np.eye(3)] * 3, initial_cov=initial_cov)
        assert_allclose(model.log_likelihood(y), expected)


@pytest.mark.parametrize(
    ("initial_cov", "message"),
    [
        ("steady", "must be a covariance"),
        (["stationary", 1.0], "must be a covariance"),
        (["stationary"], "2 entries"),
        (["stationary", "stationary"], "spectral radius 1"),
        ([np.inf, "stationary"], "depends on a diffuse state"),
    ],
)
def test_invalid_stationary_start_is_rejected(initial_cov, message):
    with pytest.raises(lt.ModelError, match=message):
        lt.LinearGaussian([[1, 0], [1, 0.5]], [1, 1], [1, 1], 1, initial_cov=initial_cov).filter([1.0, 2.0])


def test_nonlinear_model_with_affine_dynamics_starts_stationary():
    y = np.sin(np.arange(20.0))
    model = lt.NonlinearGaussian(lambda x: 1 + 0.5 * x, 1, 1, 1, initial_cov="stationary")
    expected = lt.LinearGaussian(0.5, 1, 1, 1, 2, 4 / 3, dynamics_offset=1)
    assert_allclose(model.log_likelihood(y), expected.log_likelihood(y))
    with pytest.raises(lt.ModelError, match="affine in x"):
        lt.NonlinearGaussian(np.tanh, 1, 1, 1, initial_cov="stationary")


@pytest.mark.parametrize("guess", [[0.3, 0.1], [0, 0], [1, 0], [1.5, 0.4]])
@pytest.mark.parametrize("through_params", [False, True])
def test_autoregression_with_offset_matches_statsmodels(guess, through_params):
    y = 5 + simulate_observations([[0.6, 0.25], [1, 0]], 120)[:, 0]
    y[[0, 1, 50]] = np.nan
    expected, expected_log_likelihood = maximize_peer(SARIMAX(y, order=(2, 0, 0), trend="c"))
    if through_params:
        model = lt.LinearGaussian(
            lambda params: [params["phi"], [1, 0]],
            [1, 0],
            [1, 0],
            0,
            dynamics_offset=lambda params: [params["c"], 0],
            params={"phi": guess, "c": 0},
        )
        fit = lt.fit(model, y)
        actual = [fit.model.params["c"], *fit.model.params["phi"]]
    else:
        fixed = {"dynamics": np.array([[False, False], [True, True]]), "dynamics_offset": np.array([False, True])}
        model = lt.LinearGaussian([guess, [1, 0]], [1, 0], [1, 0], 0, dynamics_offset=[0, 0], fixed=fixed)
        fit = lt.fit(model, y, learn=["dynamics", "dynamics_offset", "dynamics_cov"])
        actual = [fit.model.dynamics_offset[0], *fit.model.dynamics[0]]
    assert_allclose([*actual, fit.model.dynamics_cov[0, 0]], expected, atol=1e-3)
    assert_allclose([fit.log_likelihood, fit.model.log_likelihood(y)], expected_log_likelihood, atol=1e-5)
    assert fit.model.initial_cov == "stationary"


@pytest.mark.parametrize("accelerate", [True, False])
def test_vector_autoregression_matches_statsmodels(accelerate):
    y = 3 + simulate_observations([[0.7, 0.2, 0], [-0.1, 0.5, 0.3], [0, 0.1, 0.8]], 80)
    model = lt.LinearGaussian(np.eye(3), np.eye(3), np.eye(3), np.zeros(3), dynamics_offset=np.zeros(3))
    fit = lt.fit(model, y, learn=["dynamics", "dynamics_offset", "dynamics_cov"], accelerate=accelerate)
    root = np.linalg.cholesky(fit.model.dynamics_cov)[np.tril_indices(3)]
    actual = np.r_[fit.model.dynamics_offset, fit.model.dynamics.ravel(), root]
    peer = VARMAX(y, order=(1, 0), trend="c")
    assert_allclose(peer.loglike(actual), fit.log_likelihood, atol=1e-6)
    assert maximize_peer(peer, actual)[1] < fit.log_likelihood + 1e-5


def test_factor_model_matches_statsmodels():
    y = simulate_observations(0.8, 100, np.array([[1], [0.5], [-1], [2]]), 1.0)
    model = lt.LinearGaussian(0.5, np.ones((4, 1)), 1, np.eye(4), fixed={"observation_cov": ~np.eye(4, dtype=bool)})
    fit = lt.fit(model, y, learn=["dynamics", "observation", "observation_cov"])
    assert_allclose(fit.log_likelihood, maximize_peer(DynamicFactor(y, k_factors=1, factor_order=1))[1], atol=1e-4)


def test_trend_and_cycle_matches_statsmodels_and_is_saved(tmp_path):
    dynamics = linalg.block_diag(1, [[1.3, -0.6], [1, 0]])
    y = (
        lt.LinearGaussian(dynamics, [1, 1, 0], [0.3, 1, 0], 0, initial_cov="stationary")
        .sample(200, seed=1)
        .observations
    )
    fixed = {"dynamics": np.arange(9).reshape(3, 3) // 2 != 2, "dynamics_cov": ~np.eye(3, dtype=bool)}
    model = lt.LinearGaussian(linalg.block_diag(1, [[0.5, 0], [1, 0]]), [1, 1, 0], [1, 1, 0], 0, fixed=fixed)
    fit = lt.fit(model, y + 1000, learn=["dynamics", "dynamics_cov"])
    peer = UnobservedComponents(y + 1000, "random walk", autoregressive=2, use_exact_diffuse=True)
    expected, expected_log_likelihood = maximize_peer(peer, [0.3, 1, 1.3, -0.6])
    assert_allclose(fit.model.dynamics[1, 1:], expected[2:], atol=1e-3)
    assert_allclose([fit.log_likelihood, fit.history[-1]], expected_log_likelihood, atol=1e-5)
    fit.model.save(tmp_path / "model.json")
    loaded = lt.load(tmp_path / "model.json")
    assert loaded == fit.model and loaded.log_likelihood(y + 1000) == fit.model.log_likelihood(y + 1000)
    assert fit.log_likelihood == pytest.approx(loaded.log_likelihood(y + 1000), rel=1e-14)  # The forms round apart.
    assert np.isfinite(fit.parameters().set_index("parameter").standard_error["dynamics[1, 1]"])


def test_irregular_times_match_the_gaussian_process_likelihood():
    rng = np.random.default_rng(0)
    times = 0.01 * rng.exponential(size=60).cumsum()

    def build_distribution(rate, variance):
        return stats.multivariate_normal(cov=variance * np.exp(-rate * abs(times - times[:, None])) + 0.5 * np.eye(60))

    y = build_distribution(20, 4).rvs(random_state=rng)
    model = lt.LinearGaussian(
        lambda dt, params: np.exp(-params[0] * dt),
        1,
        lambda dt, params: params[1] * (1 - np.exp(-2 * params[0] * dt)),
        0.5,
        params=[1, 1],
        constraints="positive",
    )
    fit = lt.fit(model, lt.Data({"t": times, "y": y}, time="t"), learn=["params"])
    expected = optimize.minimize(lambda logs: -build_distribution(*np.exp(logs)).logpdf(y), np.log([20, 4]))
    assert_allclose(fit.model.params, np.exp(expected.x), rtol=1e-3)
    assert_allclose(fit.log_likelihood, -expected.fun)


@pytest.mark.parametrize(
    ("coefficient", "initial_mean", "row_count"), [(1.05, 10, 100), (0.9, 1000, 100), (0.5, 1e3, 3000)]
)
def test_nonstationary_data_gets_a_diffuse_start(coefficient, initial_mean, row_count):
    y = simulate_observations(coefficient, row_count, initial_mean=initial_mean, initial_cov=0)
    fit = lt.fit(lt.LinearGaussian(0.5, 1, 1, 0), y, learn=["dynamics", "dynamics_cov"])
    assert fit.model.initial_cov is None and 0.7 < fit.model.dynamics_cov[0, 0] < 1.3
    assert_allclose(fit.model.dynamics, coefficient, atol=3e-3)
    assert_allclose(fit.log_likelihood, fit.model.log_likelihood(y))


@pytest.mark.parametrize("has_control", [False, True])
def test_many_short_stationary_sequences_stay_stationary(has_control):
    inputs, lengths = np.random.default_rng(0).normal(size=1200), [6] * 200
    control = 0.3 if has_control else None
    source = lt.LinearGaussian(0.7, 1, 1, 0.2, initial_cov="stationary", control=control)
    y = source.sample(lt.Data(inputs[:, None], inputs=inputs, lengths=lengths), seed=1).observations
    fit = lt.fit(
        lt.LinearGaussian(1, 1, control=control), lt.Data(y, inputs=inputs, lengths=lengths), learn=["dynamics"]
    )
    assert fit.model.initial_cov == "stationary"
    assert_allclose(fit.model.dynamics, 0.7, atol=0.1)


def test_marginal_correction_matches_the_dense_design_matrix():
    rng = np.random.default_rng(0)
    y = np.where(rng.random((12, 3)) < 0.3, np.nan, rng.normal(size=(12, 3)))
    y[0] = np.nan

    def compute_expected(entries):
        dynamics, observation = np.split(entries.reshape(5, 2), [2])
        design = np.array([observation @ np.linalg.matrix_power(dynamics, t) for t in range(12)])[~np.isnan(y)]
        return np.linalg.slogdet(design.T @ design)[1] / 2

    entries = np.r_[1.1, 0.2, -0.1, 0.7, rng.normal(size=6)]
    model = lt.LinearGaussian(*np.split(entries.reshape(5, 2), [2]), np.eye(2), np.eye(3))
    correction = MarginalCorrection(model.prepare_data(y))
    assert_allclose(correction.compute_value(model), compute_expected(entries))
    gradients = correction.compute_gradients(model, {"dynamics": np.zeros((2, 2), bool), "observation": None})
    actual = np.r_[gradients["dynamics"].ravel(), gradients["observation"].ravel()]
    assert_allclose(actual, optimize.approx_fprime(entries, compute_expected), atol=1e-4)


def test_diffuse_start_across_missing_rows_has_no_pole():
    y = simulate_observations(0.4, 60)
    model = lt.LinearGaussian(0.5, 1, 1, 0, 0, np.inf)
    padded, plain = (lt.fit(model, data, learn=["dynamics"]) for data in (np.r_[np.full((3, 1), np.nan), y], y))
    assert_allclose(padded.model.dynamics, plain.model.dynamics, atol=1e-4)


@pytest.mark.parametrize("column_count", [2, 6])
def test_common_trend_loadings_do_not_depend_on_the_normalization(column_count):
    y = simulate_observations(1, 80, np.arange(1.0, column_count + 1)[:, None], 1.0)
    fixed = {"observation_cov": ~np.eye(column_count, dtype=bool)}
    model = lt.LinearGaussian(1, np.ones((column_count, 1)), 1, np.eye(column_count), fixed=fixed)
    fits = [lt.fit(model, y, learn=["observation", "observation_cov", *extra]) for extra in ([], ["dynamics_cov"])]
    loadings = [fit.model.observation * np.sqrt(fit.model.dynamics_cov) for fit in fits]
    assert_allclose(*loadings, rtol=1e-3)
