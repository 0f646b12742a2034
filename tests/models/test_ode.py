"""`lt.discretize` against closed-form solutions and SciPy's solver at a tight tolerance."""

import math
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import latentia as lt

pytestmark = pytest.mark.filterwarnings("ignore:lt.discretize exceeded")


def integrate_compiled(transition, state):
    identity, zeros = np.eye(len(state)), np.zeros(len(state))
    model = lt.NonlinearGaussian(transition, identity, zeros, identity, state, zeros)
    return model.sample(2, seed=0).states[1]


def integrate_interpreted(transition, state):
    return transition(state)


BOTH_PATHS = pytest.mark.parametrize("integrate", [integrate_compiled, integrate_interpreted])


@BOTH_PATHS
@pytest.mark.parametrize("exponent", [-40, -4, 2, 10.5])
def test_small_component_beside_a_large_one(integrate, exponent):
    transition = lt.discretize(lambda x: (-1e-9 * x[0], exponent * x[1]), dt=1)
    assert_allclose(integrate(transition, [1e9, 1e-12]), [1e9 - 1, 1e-12 * math.exp(exponent)], rtol=1e-5)


@BOTH_PATHS
@pytest.mark.parametrize("dt", [math.pi / 2, math.pi, 30])
@pytest.mark.parametrize(("unit", "offset"), [(1e-20, 0), (1e20, 0), (1, 1e7)])
def test_zero_crossings_units_and_offsets(integrate, dt, unit, offset):
    transition = lt.discretize(lambda x: (x[1] * unit, (offset - x[0]) / unit), dt=dt)
    position, velocity = integrate(transition, [offset + unit, 0])
    assert_allclose([(position - offset) / unit, velocity], [math.cos(dt), -math.sin(dt)], atol=3e-6)


@pytest.mark.parametrize("frequency", [1, 20, 20 * math.pi, 200])
def test_error_of_a_time_dependent_rate_is_controlled(frequency):
    transition = lt.discretize(lambda x, t: frequency * math.cos(frequency * t), dt=1)
    assert_allclose(transition([0.0]), math.sin(frequency), atol=1e-5)


def test_random_nonlinear_systems_match_scipy():
    rng = np.random.default_rng(0)
    for _ in range(40):
        matrix, state, units = rng.normal(size=(3, 3)), rng.normal(size=3), 10 ** rng.uniform(-9, 9, 3)
        dt = 10 ** rng.uniform(-1, 0.7)
        expected = solve_ivp(lambda _, x, a=matrix: a @ np.sin(x), (0, dt), state, "DOP853", rtol=1e-12, atol=1e-12).y
        actual = lt.discretize(lambda x, a=matrix, s=units: s * (a @ np.sin(x / s)), dt)(state * units) / units
        assert (abs(actual - expected[:, -1]) < 2e-5 * abs(expected).max(axis=1)).all()


@pytest.mark.parametrize(
    ("derivative", "state", "expected"),
    [
        (lambda x: 1.0 if x[0] < 0.3 else 3.0, [0.0], [2.4]),
        (lambda x: -30 * math.sqrt(x[0]) ** 3, [1.0], [1 / 256]),
        (lambda x: np.r_[1, x[:-1]], np.zeros(12), 1 / np.cumprod(np.arange(1.0, 13))),
        (lambda x: (x[1], 9.81 - 70 * x[0] - 80 * x[1]), [9.81 / 70 + 1e-15, 0], [9.81 / 70, 0]),
        (lambda x: 3000 * (1 - x), [5.0], [1.0]),
    ],
    ids=["discontinuity", "restricted domain", "chain from zero", "rounding noise", "stiff"],
)
def test_difficult_derivatives(derivative, state, expected):
    assert_allclose(lt.discretize(derivative, dt=1)(state), expected, rtol=1e-6, atol=1e-14)


def test_divergent_solution_raises():
    with pytest.raises(lt.ModelError, match="could not integrate a step of dt = 2"):
        lt.discretize(lambda x: x * x, dt=2)([1.0])


@pytest.mark.parametrize("matrix", [[[-30.0, 0], [0, -0.1]], [[0, 1e3], [-0.4, 0]], [[-0.3, 1], [0, -0.5]]])
@pytest.mark.parametrize("equilibrium", [0.0, 2.0])
def test_jacobian_is_accurate_at_an_equilibrium(matrix, equilibrium):
    matrix, arguments = np.array(matrix), (np.eye(2), [0.1, 0.1], [1, 1], [equilibrium] * 2, [1, 1])
    y = np.full((2, 2), np.nan)
    actual = lt.NonlinearGaussian(lt.discretize(lambda x: matrix @ (x - equilibrium), 1), *arguments).filter(y)
    assert_allclose(
        actual.covariances, lt.LinearGaussian(expm(matrix), *arguments).filter(y).covariances, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("method", [lt.EKF(), lt.UKF(), lt.Particles(200, seed=0)], ids=type)
@pytest.mark.parametrize("dt", [0.01, 0.1])
def test_lorenz_system_stays_compiled(method, dt):
    transition = lt.discretize(
        lambda x: (10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]), dt
    )
    model = lt.NonlinearGaussian(transition, np.eye(3), [0.1] * 3, [1] * 3, [1, 1, 25], [1] * 3)
    with warnings.catch_warnings(action="error"):
        sample = model.sample(300, seed=0)
        assert (model.filter(sample.observations, method=method).means - sample.states).std() < 0.8


def test_random_dynamics_may_need_the_adaptive_solver():
    transition = lt.discretize(lambda x: -(x**3), dt=1)
    model = lt.StateSpace(
        lambda rng: rng.uniform(0, 4), lambda x, rng: transition(x) + 1e-3 * rng.normal(), lambda y, x: 0.0
    )
    first, second = model.filter([np.nan] * 2, method=lt.Particles(40, seed=0, history=True)).particles[..., 0]
    assert 5e-4 < np.sqrt(np.mean((second - first / np.sqrt(1 + 2 * first**2)) ** 2)) < 2e-3
