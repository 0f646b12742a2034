"""The extended and unscented filters, against the Kalman filter, the textbook's formulas and published figures."""

import math
import pickle
import warnings

import numpy as np
import pytest
from scipy import optimize, special
from scipy.integrate import odeint
from support import read_dataset

import latentia as lt

FOR_EACH_METHOD = pytest.mark.parametrize("method", [lt.EKF(), lt.UKF(0.7, 2, 1)], ids=["EKF", "UKF"])
DT = 0.01


def advance_pendulum(x):
    return x[0] + DT * x[1], x[1] - 9.81 * DT * math.sin(x[0])


def observe_pendulum(x):
    return math.sin(x[0])


def create_pendulum(**changes):
    noise = 0.01 * np.array([[DT**3 / 3, DT**2 / 2], [DT**2 / 2, DT]])
    arguments = {
        "dynamics": advance_pendulum,
        "observation": observe_pendulum,
        "dynamics_cov": noise,
        "observation_cov": 0.1,
    }
    return lt.NonlinearGaussian(**arguments | {"initial_mean": [0, 0], "initial_cov": np.eye(2)} | changes)


@pytest.mark.parametrize(
    ("method", "filtered", "smoothed"),
    [(lt.EKF(), 0.168308591, 0.057446202), (lt.UKF(1, 0, 1), 0.095243921, 0.036617555)],
)
def test_the_published_pendulum(method, filtered, smoothed):
    data = read_dataset("pendulum.csv")
    y = np.append(np.nan, data["y"])
    for operation, expected in ((create_pendulum().filter, filtered), (create_pendulum().smooth, smoothed)):
        errors = operation(y, method=method).means[1:, 0] - data["angle"].to_numpy()
        assert np.sqrt(np.mean(errors**2)) == pytest.approx(expected, abs=1e-9)


@FOR_EACH_METHOD
@pytest.mark.parametrize(("n", "d"), [(1, 2), (5, 3)])
def test_on_a_linear_model_every_operation_equals_the_kalman_filter(method, n, d):
    rng = np.random.default_rng(n)
    f, h, b, g, r = (rng.normal(size=shape) / n**0.5 for shape in ((n, n), (d, n), (n, 2), (n, n - 1), (d, d)))
    noise = {"dynamics_cov": g @ g.T, "observation_cov": r @ r.T, "initial_mean": np.ones(n), "initial_cov": np.eye(n)}
    linear = lt.LinearGaussian(0.7 * f, h, control=b, **noise)
    model = lt.NonlinearGaussian(lambda x, u: 0.7 * f @ x + b @ u, h, method=method, **noise)
    y = np.where(rng.random((30, d)) < 0.2, np.nan, rng.normal(size=(30, d)))
    data = lt.Data(y, inputs=rng.normal(size=(30, 2)), lengths=[18, 12])
    future = lt.Data(np.zeros(4), inputs=rng.normal(size=(4, 2)), lengths=[3, 1])
    assert model.log_likelihood(data) == pytest.approx(linear.log_likelihood(data), rel=1e-10)
    np.testing.assert_allclose(model.residuals(data), linear.residuals(data), atol=1e-9)
    for operation, options in (("filter", {}), ("smooth", {}), ("predictive", {}), ("forecast", {"future": future})):
        actual, expected = (getattr(m, operation)(data, **options) for m in (model, linear))
        np.testing.assert_allclose(actual.means, expected.means, atol=1e-9)
        np.testing.assert_allclose(actual.covariances, expected.covariances, atol=1e-9)
    paths, sds = actual.sample(4000, seed=1), np.sqrt(expected.covariances.diagonal(axis1=1, axis2=2))
    assert (abs(paths.mean(axis=0) - expected.means) < 4.5 * sds / 4000**0.5).all()
    np.testing.assert_allclose(paths.std(axis=0), sds, rtol=0.06)


def apply_unscented_transform(f, mean, covariance, alpha, beta, kappa):
    n = len(mean)
    squared_scale = alpha**2 * (n + kappa)
    offsets = np.linalg.cholesky(squared_scale * covariance).T
    offsets = np.vstack([np.zeros(n), offsets, -offsets])
    weights = np.append(1 - n / squared_scale, np.full(2 * n, 0.5 / squared_scale))
    images = np.array([np.atleast_1d(f(mean + offset)) for offset in offsets])
    errors = images - weights @ images
    weighted = errors * (weights + np.eye(2 * n + 1)[0] * (1 - alpha**2 + beta))[:, None]
    return weights @ images, errors.T @ weighted, offsets.T @ weighted


@pytest.mark.parametrize("settings", [(1, 2, 0), (0.1, 2, -1), (1.3, 0, 0.5)])
def test_the_unscented_filter_follows_the_textbook(settings):
    start = {"initial_mean": [1, 0.5], "initial_cov": [[1, 0.3], [0.3, 1]]}
    model = create_pendulum(**start, dynamics=lambda x: (x[0] + 0.3 * x[1], x[1] - np.sin(x[0])))
    y = model.sample(15, seed=0).observations
    actual, mean, covariance = model.filter(y, method=lt.UKF(*settings)), model.initial_mean, model.initial_cov
    for t, observation in enumerate(y):
        if t:
            mean, covariance, _ = apply_unscented_transform(model.dynamics, mean, covariance, *settings)
            covariance = covariance + model.dynamics_cov
        predicted, variance, cross = apply_unscented_transform(observe_pendulum, mean, covariance, *settings)
        gain = cross / (variance + 0.1)
        mean, covariance = mean + gain @ (observation - predicted), covariance - gain @ cross.T
        np.testing.assert_allclose(actual.means[t], mean, rtol=1e-8)
        np.testing.assert_allclose(actual.covariances[t], covariance, rtol=1e-8)


@FOR_EACH_METHOD
@pytest.mark.parametrize("observation", [lambda x: x, lambda x: math.atan2(math.sin(x[0]), math.cos(x[0]))])
def test_an_angle_innovation_wraps_at_pi(method, observation):
    variance, angles = math.radians(5) ** 2, {"state_angles": [0], "observation_angles": [0]}
    model = lt.NonlinearGaussian(lambda x: x, observation, 0, variance, math.radians(179), variance, **angles)
    for operation in (model.filter, model.smooth):
        result = operation(np.radians([-177, np.nan]), method=method)
        np.testing.assert_allclose(np.degrees(result.means), -179)
        np.testing.assert_allclose(np.degrees(np.degrees(result.covariances)), 12.5)


def test_an_uncertain_heading_keeps_its_variance():
    model = lt.NonlinearGaussian(lambda x: (x + 1 + np.pi) % math.tau - np.pi, np.cos, 0, 1, 3, 16, state_angles=[0])
    result = model.filter([np.nan, np.nan], method=lt.UKF())
    np.testing.assert_allclose([result.means[1, 0], result.covariances[1, 0, 0]], [4 - math.tau, 16])


@FOR_EACH_METHOD
def test_a_function_that_cannot_be_compiled_gives_the_same_answer(method):
    y = create_pendulum().sample(30, seed=1).observations
    interpreted = create_pendulum(observation=lambda x: special.sindg(math.degrees(x[0])))
    with pytest.warns(UserWarning, match="observation runs in Python.*sindg") as records:
        actual = [interpreted.smooth(y, method=method) for _ in range(2)][1]
    assert len(records) == 1
    np.testing.assert_allclose(actual.means, create_pendulum().smooth(y, method=method).means, atol=1e-8)


def test_the_extended_filter_uses_the_given_jacobian():
    model = create_pendulum(observation_jacobian=lambda x: [2.0, 0.0])
    assert model.filter([0.0]).covariances[0, 0, 0] == pytest.approx(1 - 4 / 4.1)


def raise_at_row_17(x, t):
    if t == 17:
        raise KeyError("no sensor")
    return x[0]


@pytest.mark.filterwarnings("ignore:dynamics runs in Python")
@pytest.mark.parametrize("method", [lt.EKF(), lt.UKF(), lt.Particles(50, seed=0)], ids=type)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"observation": raise_at_row_17}, KeyError, "no sensor"),
        ({"observation": lambda x, t: np.sqrt(16.5 - t)}, lt.ModelError, "observation returned NaN at row 22"),
        ({"dynamics": lambda x, t: x if t < 17 else x[:1]}, lt.ModelError, "dynamics returned 1 values at row 22"),
        ({"dynamics": lambda x, u: x}, lt.ModelError, "dynamics takes u, but the data has no inputs"),
    ],
)
def test_a_failure_names_the_function_and_the_row(method, changes, error, message):
    with pytest.raises(error, match=message):
        create_pendulum(**changes).filter([np.zeros(5), np.zeros(20)], method=method)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: create_pendulum(initial_cov=None), "needs initial_mean and initial_cov"),
        (lambda: create_pendulum(initial_cov=[np.inf, 1]), "cannot start diffuse"),
        (lambda: create_pendulum(state_angles=[2]), "state_angles has 2, but there are 2 states"),
        (lambda: create_pendulum(dynamics=np.eye(3)), r"dynamics has shape \(3, 3\)"),
        (lambda: create_pendulum(method="ukf"), "method must be"),
        (lambda: create_pendulum().filter([0.0], method=lt.UKF(1, 0, -1)), "can make a variance negative"),
        (lambda: lt.UKF(alpha=0), "alpha must be above zero"),
    ],
)
def test_an_invalid_model_is_rejected(create, message):
    with pytest.raises(lt.ModelError, match=message):
        create()


def test_dt_comes_from_the_times_or_else_from_the_functions_default():
    model = lt.NonlinearGaussian(lambda x, dt=0.5: x + dt, lambda x: x, 0, 1, 0, 0)
    assert model.filter(np.zeros(3)).means[:, 0].tolist() == [0, 0.5, 1]
    assert model.filter(lt.Data(np.zeros(3), time=[0.0, 2.0, 5.0])).means[:, 0].tolist() == [0, 2, 5]


def test_a_model_is_saved_without_its_functions_and_pickled_with_them(tmp_path):
    model = create_pendulum(method=lt.UKF(0.5), state_angles=[0], params={"g": 9.81})
    model.save(tmp_path / "model.json")
    assert (
        lt.load(tmp_path / "model.json", functions={"dynamics": advance_pendulum, "observation": observe_pendulum})
        == model
    )
    assert pickle.loads(pickle.dumps(model)) == model


@FOR_EACH_METHOD
def test_a_fit_finds_the_maximum_over_params_and_noise(method):
    def advance_with_gravity(x, params):
        return x[0] + 0.05 * x[1], x[1] - params["g"] * 0.05 * math.sin(x[0] + 0.05 * x[1])

    def model(g, noise, **options):
        arguments = {"params": {"g": g}, "observation_cov": noise, "initial_mean": [1, 0], "initial_cov": [0.1, 0.1]}
        return create_pendulum(
            dynamics=advance_with_gravity, dynamics_cov=[1e-6, 1e-3], method=method, **arguments, **options
        )

    y = model(9.81, 0.05).sample(300, seed=1).observations
    fit = lt.fit(model(8.0, None, fixed="dynamics_cov", constraints={"g": "positive"}), y)
    estimates = fit.model.params["g"], fit.model.observation_cov[0, 0]
    best = optimize.minimize(lambda v: -model(*np.exp(v)).log_likelihood(y), np.log([9.81, 0.05]), method="BFGS")
    np.testing.assert_allclose(estimates, np.exp(best.x), rtol=1e-3)
    np.testing.assert_allclose(estimates, [9.81, 0.05], rtol=0.2)
    assert fit.converged and fit.n_params == 2 and fit.log_likelihood >= -best.fun - 1e-5


@pytest.mark.parametrize("method", [lt.EKF(), lt.UKF(), lt.Particles(3, seed=0)], ids=type)
def test_a_differential_equation_is_solved_across_a_long_gap(method):
    model = lt.NonlinearGaussian(lt.discretize(lambda x: 1 - x), lambda x: x, 0, 1, 5, 0, method=method)
    times = np.array([0, 0.5, 2, 200])
    with warnings.catch_warnings(action="error"):
        model.filter(lt.Data(np.zeros(3), time=times[:3]))
    with pytest.warns(UserWarning, match="adaptively in Python"):
        result = model.filter(lt.Data(np.zeros(4), time=times))
    np.testing.assert_allclose(result.means[:, 0], 1 + 4 * np.exp(-times), rtol=1e-5)


@pytest.mark.filterwarnings("ignore:dynamics runs in Python")
@pytest.mark.parametrize("start", [[0, 0], [1e-9, 0], [1, 1e-12]])
def test_a_solver_inside_the_dynamics_is_differentiated_near_a_state_of_zero(start):
    def solve_rotation(x):
        return odeint(lambda z, _: [z[1], -z[0]], x, [0, 1])[-1]

    other_arguments, y = ([1, 0], np.eye(2), 1, start, np.eye(2)), [np.nan, 2, 1.5, np.nan, 2]
    expected = lt.LinearGaussian([[np.cos(1), np.sin(1)], [-np.sin(1), np.cos(1)]], *other_arguments).filter(y)
    np.testing.assert_allclose(
        lt.NonlinearGaussian(solve_rotation, *other_arguments).filter(y).means, expected.means, atol=0.01
    )


def test_a_finite_difference_stays_inside_the_functions_domain():
    interpreted, exact = (
        lt.NonlinearGaussian(1, h, 1, 1, 1e-9, 1) for h in (lambda x: math.log(x.tolist()[0].real), np.log)
    )
    with pytest.warns(UserWarning, match="runs in Python"):
        assert interpreted.log_likelihood([-20]) == pytest.approx(exact.log_likelihood([-20]), rel=1e-8)


@pytest.mark.filterwarnings("ignore:dynamics runs in Python")
@pytest.mark.parametrize(
    ("add_error", "tolerance"),
    [
        (np.float32, 0.002),
        (lambda v: round(v, 4), 0.05),  # A step of a thousandth spans only some ten such values.
        (lambda v: v + 1e-5 * (hash(v) % 1001 / 500 - 1), 0.02),
    ],
    ids=["single precision", "rounded", "a solver's error"],
)
def test_a_low_precision_function_is_still_differentiated(add_error, tolerance):
    def compute_noisy_dynamics(x):
        return add_error(3 + 0.9 * math.sin(x.tolist()[0].real))

    exact, interpreted = (
        lt.NonlinearGaussian(f, 1, 0.01, 0.1, 2, 0.1) for f in (lambda x: 3 + 0.9 * np.sin(x), compute_noisy_dynamics)
    )
    y = exact.sample(100, seed=0).observations
    np.testing.assert_allclose(interpreted.filter(y).covariances, exact.filter(y).covariances, rtol=tolerance)


@pytest.mark.filterwarnings("ignore:observation runs in Python")
def test_a_finite_difference_does_not_depend_on_the_origin():
    def create_range_model(origin, distance):
        return lt.NonlinearGaussian(np.eye(2), distance, [0.1, 0.1], 0.01, [origin + 10, origin + 5], [1, 1])

    near, far = create_range_model(0, np.linalg.norm), create_range_model(5e6, lambda x: np.linalg.svd([x - 5e6])[1])
    y = near.sample(50, seed=1).observations
    np.testing.assert_allclose(far.filter(y).means - 5e6, near.filter(y).means, atol=1e-4)


@FOR_EACH_METHOD
def test_a_missing_row_is_not_observed(method):
    def model(start):
        return lt.NonlinearGaussian(lambda x: x + 5, lambda x: math.log(x[0]), 0.1, 1, start, 0.1 + 0.1 * (start > 0))

    actual, expected = model(-1).smooth([np.nan, 1, 2], method=method), model(4).smooth([1, 2], method=method)
    np.testing.assert_allclose(actual.means[1:], expected.means)
    np.testing.assert_allclose(actual.log_likelihood, expected.log_likelihood)
