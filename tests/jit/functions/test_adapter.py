"""Compiled functions return the same values and raise the same errors as the Python interpreter."""

import functools
import math
import random
import types
import warnings
from dataclasses import dataclass
from math import atan2, cos

import numba
import numpy as np
import pytest
from numpy import tanh
from scipy import integrate, special, stats

import latentia as lt
from latentia.jit.functions.adapter import FunctionAdapter
from latentia.jit.functions.signatures import CallSignature, list_parameters

A = np.array([[0.9, 0.1, 0], [0, 0.8, 0.3], [0.2, 0, 0.7]])
TABLE = np.sin(np.arange(200.0)).reshape(100, 2)
LISTS = TABLE[:12].tolist()
GAIN = 2.0
PARAMS = {"a": 0.7, "b": np.array([1.5, -2.0])}
ROW = np.array([7.0, 0.25, 0.3, -1.2])
POINTS = np.random.default_rng(0).normal(size=(3, 21)) * 2


def create_adapter(function, output_count=1, input_count=3, params=PARAMS, random=False, log_density=False, **options):
    call = CallSignature(
        "dynamics", (("x", "x", 0, input_count),), output_count, 2, random=random, log_density=log_density
    )
    return FunctionAdapter(call, function, params, **options)


def compute_scaled_sine(v, scale=GAIN):
    return scale * math.sin(v)


def fill_array(x):
    out = np.zeros(3)
    out[0], out[1:] = compute_scaled_sine(x[2]), x[:2] ** 2
    out += 1
    out[out < 0] = 0
    return out


def evaluate_branches(x, t):
    if x[0] > 0 and x[1] > 0:
        return math.log(x[0]) + math.sqrt(x[1])
    if t % 2 == 1 or x[2] < -1:
        return max(x[0], x[1], 0.5) - min(x)
    return 0.0


def use_local_imports(x):
    import math as m

    from numpy import exp

    return m.cos(x[0]) * exp(x[1])


def modify_argument(x):
    x[0] *= 2
    x[1:] = np.abs(x[1:])
    return x


def write_through_view(x):
    out = np.zeros(4)
    np.reshape(out, (2, 2))[1] = x[:2]
    return out


@dataclass
class Rotor:
    speed: float

    def compute_cosine(self, angle):
        return math.cos(angle * self.speed)

    def __call__(self, x, dt):
        return self.compute_cosine(x[0]) + dt


@numba.njit
def compute_jitted_gaussian(v):
    return math.exp(-v * v)


TRACEABLE_FUNCTIONS = {
    "matrix": lambda x, u: A @ x + A[:, :2].dot(u) + np.dot(x, A),
    "keywords": lambda t, x, dt, u, params: (x[0] * t + dt, params["a"] * u[1] + params["b"] @ x[1:]),
    "array": fill_array,
    "branches": evaluate_branches,
    "imports": use_local_imports,
    "view": write_through_view,
    "in place": modify_argument,
    "bare names": lambda x: [atan2(x[1], x[0]), cos(x[2]), tanh(x[0]), float(x[1]) ** 3, np.float64(x[0])],
    "ufunc": np.sin,
    "NumPy scalars": lambda x, params: (
        np.sqrt(2) * x + np.float64(3) / x[0] - TABLE[1, 0] ** x + np.int64(2) * params["a"]
    ),
    "axes": lambda x: np.mean(A * x, 0) + np.min(A * x, 1),
    "counts": lambda x: [(x > 0).sum(), sum(x < 1), 1.0 * (x[0] > 0) + (x[1] > 0), float(x[0] > 0) - float(x[1] > 0)],
    "stacks": lambda x: np.concatenate([np.roll(x, 1), np.cross(x, [1, 2, 3]), np.cumsum(x), np.diff(x)]),
    "norms": lambda x: np.array([np.linalg.norm(x), np.hypot(*x[:2]), abs(x[2]), x.mean(), np.max(x), x.prod()], float),
    "selects": lambda x: np.where(x > 0, np.exp(x), np.clip(x, -1, None)) + np.maximum(x, 0.2) * np.sign(x),
    "powers": lambda x: [2 ** x[0], abs(x[1]) ** 1.7, x[2] ** -2, abs(x[0]) ** 2.5, abs(x[0]) ** x[1]],
    "remainders": lambda x: [(x[0] + np.pi) % (2 * np.pi) - np.pi, x[1] // 0.7, x[2] % -0.3, int(x[0]), round(x[1])],
    "library": lambda x: [f(math.tanh(x[0]) / 2) for f in (math.tan, math.asin, math.acos, math.atan, math.sinh)],
    "more": lambda x: [f(1.5 + x[0] ** 2) for f in (np.log1p, np.expm1, np.cbrt, np.arccosh, np.log10, math.erf)],
    "special": lambda x: [special.expit(x[0]), special.ndtr(x[1]), special.logsumexp(x), np.logaddexp(x[0], 1)],
    "solve": lambda x: np.linalg.solve(A + np.outer(x, x), x) + np.linalg.inv(A) @ x,
    "rotation": lambda x: np.array([[np.cos(x[2]), -np.sin(x[2])], [np.sin(x[2]), np.cos(x[2])]]) @ x[:2],
    "tables": lambda x, t: TABLE[t] * x[0] + TABLE[t - 9, 1] + A[int(x[1] > 0), 0],
    "interpolates": lambda x: [np.interp(x[0], [-1, 2], [4, 3]), *np.interp(x, np.linspace(-3, 3, 100), TABLE[:, 0])],
    "lists": lambda x, t: x[0] * LISTS[t][1] + LISTS[2][int(x[1] > 0)],
    "multivariate": lambda x: stats.multivariate_normal.logpdf(x[:2], np.sin(x[1:]), [[2, 0.5], [0.5, 1 + x[2] ** 2]]),
    "object": Rotor(1.5),
    "method": lambda x: Rotor.compute_cosine(Rotor(2.0), 1.0) * x[0],
    "partial": functools.partial(lambda x, k: compute_scaled_sine(x[0], k), k=3.0),
    "numba": lambda x: compute_jitted_gaussian(x[0]),
    "densities": lambda x: [stats.norm.logpdf(x[0], x[1], scale=2), stats.t(4, 1, 2).logpdf(x[2])],
    "ode": lt.discretize(lambda x, params: (x[1], -math.sin(x[0]), x[2] if x[0] > 0 else params["a"]), substeps=2),
}


def evaluate_in_python(function, x):
    available = {"t": 7, "dt": 0.25, "u": ROW[2:], "params": PARAMS}
    names = [p.name for p in list_parameters(function)] if function is not np.sin else []
    keywords = {name: value for name, value in available.items() if name in names}
    return np.ravel(function(x=x.copy(), **keywords) if "x" in names else function(x.copy()))


@pytest.mark.parametrize("name", TRACEABLE_FUNCTIONS)
def test_compiled_values_and_jacobians_match_python(name, monkeypatch):
    function = TRACEABLE_FUNCTIONS[name]
    interpreted = (lambda x: compute_jitted_gaussian.py_func(x[0])) if name == "numba" else function
    expected = np.transpose([evaluate_in_python(interpreted, x) for x in POINTS.T])
    values, jacobian = create_adapter(function, len(expected)), create_adapter(function, len(expected), mode="jacobian")
    assert values.handle[0] and jacobian.handle[0], (values.code, jacobian.code)
    monkeypatch.setattr(FunctionAdapter, "_run_fallback", None)
    np.testing.assert_allclose(values(ROW, POINTS), expected, rtol=1e-11, atol=1e-13)
    for x, value in zip(POINTS.T[:4], expected.T, strict=False):
        steps = [
            (evaluate_in_python(interpreted, x + h) - evaluate_in_python(interpreted, x - h)) / 2e-6
            for h in 1e-6 * np.eye(3)
        ]
        np.testing.assert_allclose(jacobian(ROW, x), np.append(np.transpose(steps), value), rtol=1e-6, atol=1e-7)


def test_mixed_scalar_and_array_outputs_compile():
    mixed = create_adapter(lambda x, u: (x[0] + u[:1], x[1]), 2)
    assert mixed.handle[0]
    np.testing.assert_array_equal(mixed(ROW, POINTS), [POINTS[0] + ROW[2], POINTS[1]])


def test_polynomial_approximations_reach_machine_precision():
    rng = np.random.default_rng(1)
    x = np.array([rng.uniform(-750, 709, 5000), 10 ** rng.uniform(-323, 308, 5000), 10 ** rng.uniform(-9, 12, 5000)])
    actual = create_adapter(lambda x: (np.exp(x[0]), np.log(x[1]), np.sin(x[2]), np.cos(-x[2])), 4)(ROW, x)
    np.testing.assert_allclose(actual[:2], [np.exp(x[0]), np.log(x[1])], rtol=1e-15, atol=1e-323)
    np.testing.assert_allclose(actual[2:], [np.sin(x[2]), np.cos(x[2])], rtol=2e-15)


def test_a_jacobian_wider_than_a_vector_is_exact():
    x = np.arange(1.0, 20)
    actual = create_adapter(lambda x: x * np.roll(x, 1), 19, 19, mode="jacobian")(ROW, x)
    expected = np.diag(np.roll(x, 1)) + np.roll(np.diag(x), -1, axis=1)
    np.testing.assert_array_equal(actual, np.append(expected, x * np.roll(x, 1)))


def test_user_jacobian_is_used():
    actual = create_adapter(lambda x: x[0] ** 2, mode="jacobian", jacobian=lambda x, dt: [[dt, 5, x[2]]])(
        ROW, np.array([3.0, 1, 2])
    )
    assert actual.tolist() == [0.25, 5, 2, 9]


def halve_until_small(x):
    v = abs(x[0])
    while v > 1e-3:
        v /= 2
    return v


def check_argument_type(x):
    return x[0] if type(x) is np.ndarray else 0.0


def catch_domain_error(x):
    try:
        return math.sqrt(x[0])
    except ValueError:
        return 0.0


def add_comparisons(x):
    return (abs(x[0]) < 0.4) + (x[1] < 3)  # NumPy booleans add as a logical OR.


@pytest.mark.parametrize(
    "function",
    [
        halve_until_small,
        catch_domain_error,
        check_argument_type,
        add_comparisons,
        lambda x: special.j0(x[0]),
        lambda x: {True: 1}.get(x[0] > 0, 2),
    ],
)
def test_untraceable_function_is_interpreted_with_one_warning(function):
    with pytest.warns(UserWarning, match="dynamics runs in Python, which is slow.* because it") as records:
        actual = [create_adapter(function)(ROW, POINTS)[0] for _ in range(2)]
    assert len(records) == 1
    np.testing.assert_array_equal(actual[1], [function(x) for x in POINTS.T])


@pytest.mark.filterwarnings("ignore:dynamics runs in Python")
@pytest.mark.parametrize(
    ("function", "mean"),
    [
        (lambda x, t, rng: {"day 7": 3.0}.get(f"day {t}", 0.0), 3),
        (lambda x, rng: rng.integers(0, 1, None, int, True), 0.5),
        (lambda x, rng: np.sum(stats.norm.rvs(1, 0.1, 3, random_state=rng)), 3),
        (lambda x, rng: np.size(stats.poisson.rvs(2, 0, 3, random_state=rng)), 3),
        (lambda x, rng: np.sum(stats.norm(scale=0.1, loc=1).rvs(3, random_state=rng)), 3),
    ],
)
def test_formatted_symbols_and_extra_arguments_are_not_ignored(function, mean):
    assert create_adapter(function, random=True)(ROW, np.zeros((3, 60))).mean() == pytest.approx(mean, abs=0.2)


@pytest.mark.filterwarnings("ignore:dynamics runs in Python")
@pytest.mark.parametrize("scale", [1e-9, 1, 1e7])
@pytest.mark.parametrize("position", [0, 1e-13, 0.8])
def test_finite_differences_are_scale_invariant_and_wrap_angles(scale, position):
    def compute_outputs(x):
        return special.j0(x[0] / scale + 1) * scale, math.atan2(x[0], -x[1]), x[1] + x[0]

    actual = create_adapter(compute_outputs, 3, 2, mode="jacobian", angles=[1])(ROW, np.array([position, 1]) * scale)[
        :6
    ].reshape(3, 2)
    expected = [[-special.j1(position + 1), 0], np.array([-1, position]) / (1 + position**2), [1, 1]]
    np.testing.assert_allclose(actual * [[1], [scale], [1]], expected, atol=1e-6)


GLOBAL_GENERATOR = np.random.default_rng(0)
CALL_COUNT = [0]


def count_calls(x):
    CALL_COUNT[0] += 1
    return CALL_COUNT[0]


@pytest.mark.filterwarnings("ignore:dynamics runs in Python")
@pytest.mark.parametrize(
    "function",
    [lambda x: GLOBAL_GENERATOR.normal(), lambda x: random.random(), lambda x: stats.beta.rvs(2, 3), count_calls],
)
def test_external_state_is_not_compiled_as_a_constant(function):
    assert len(set(create_adapter(function)(ROW, POINTS)[0])) == POINTS.shape[1]


@pytest.mark.parametrize("settings_type", [types.ModuleType, Rotor])
def test_changed_captured_value_invalidates_compiled_code(settings_type, monkeypatch):
    offset, weights, settings, module = 1.0, np.ones(3), Rotor(1.0), settings_type("settings")
    module.bias, table = 0.0, {"k": [1.0]}

    def compute_outputs(x):
        return GAIN * compute_scaled_sine(x[0]) + offset + weights @ x + settings.speed + module.bias + table["k"][0]

    def assert_matches_python():
        compiled = create_adapter(compute_outputs)
        assert compiled.handle[0]
        np.testing.assert_allclose(compiled(ROW, POINTS)[0], [compute_outputs(x) for x in POINTS.T], rtol=1e-12)

    assert_matches_python()
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_matches_python()
    offset = 2.0
    assert_matches_python()
    weights[1] = 4
    assert_matches_python()
    settings.speed = 9.0
    assert_matches_python()
    module.bias = 0.5
    assert_matches_python()
    table["k"][0] = 7.0
    assert_matches_python()
    monkeypatch.setitem(globals(), "compute_scaled_sine", lambda v: v)
    assert_matches_python()


def test_a_discretized_equation_is_traced_once(monkeypatch):
    first = create_adapter(TRACEABLE_FUNCTIONS["ode"], 3)
    monkeypatch.setattr(FunctionAdapter, "_trace_functions", None)
    assert create_adapter(TRACEABLE_FUNCTIONS["ode"], 3).code is first.code


def test_changed_params_reuse_compiled_code(monkeypatch):
    function = TRACEABLE_FUNCTIONS["keywords"]
    first = create_adapter(function, 2)
    monkeypatch.setattr(FunctionAdapter, "_trace_functions", None)
    second = create_adapter(function, 2, params=PARAMS | {"a": 1.7})
    assert first.code is second.code
    np.testing.assert_allclose(second(ROW, POINTS)[1] - first(ROW, POINTS)[1], ROW[3])


def reject_large_values(x):
    if x[0] > 3:
        raise KeyError(f"{x[0]:.1f} is too far")
    return x[0]


@pytest.mark.parametrize(
    ("function", "error", "pattern"),
    [
        (reject_large_values, KeyError, r"\d\.\d is too far"),
        (lambda x: math.sqrt(x[0]), ValueError, "math domain|nonnegative"),
        (lambda x: max(0, math.log(x[0])), ValueError, "math domain|positive"),
        (lambda x: x[5], IndexError, "out of bounds"),
        (lambda x, t: TABLE[t + 100, 0], IndexError, "out of bounds"),
        (lambda x: np.sqrt(x[0]), lt.ModelError, "dynamics returned NaN at row 7, for x = "),
        (lambda x: x[:2], lt.ModelError, "dynamics returned 2 values at row 7, but it must return 1"),
        (lambda x: None, lt.ModelError, "dynamics returned None at row 7"),
        (lambda x, gain: x, lt.ModelError, r"dynamics takes \(x, gain\)"),
        (lambda x, rng: x, lt.ModelError, "must not be random"),
    ],
)
def test_errors_propagate_to_the_caller(function, error, pattern):
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=pattern):
        create_adapter(function)(ROW, POINTS * 2)


def test_rare_random_failure_is_not_retried():
    with pytest.raises(lt.ModelError, match=r"dynamics .*NaN at row 7"):
        create_adapter(lambda x, rng: np.log(rng.random() - 1e-4), random=True)(ROW, np.zeros((3, 100_000)))


SAMPLERS = [
    (lambda rng: rng.normal(1, 2), stats.norm(1, 2)),
    (lambda rng: rng.standard_normal(3).sum(), stats.norm(0, 3**0.5)),
    (lambda rng: rng.multivariate_normal([0, 1], [[2, 1], [1, 3]]).sum(), stats.norm(1, 7**0.5)),
    (lambda rng: rng.uniform(low=-1, high=3), stats.uniform(-1, 4)),
    (lambda rng: rng.exponential(2), stats.expon(0, 2)),
    (lambda rng: rng.laplace(1, 2), stats.laplace(1, 2)),
    (lambda rng: rng.standard_t(3), stats.t(3)),
    (lambda rng: rng.gamma(0.5, 2), stats.gamma(0.5, 0, 2)),
    (lambda rng: stats.gamma.rvs(3, scale=2, random_state=rng), stats.gamma(3, 0, 2)),
    (lambda rng: stats.norm([1, 2], 3).rvs(random_state=rng).sum(), stats.norm(3, 18**0.5)),
    (lambda rng: rng.beta(2, 3), stats.beta(2, 3)),
    (lambda rng: rng.vonmises(0, 2), stats.vonmises(2)),
    (lambda rng: rng.poisson(30), stats.poisson(30)),
    (lambda rng: rng.binomial(200, 0.3), stats.binom(200, 0.3)),
    (lambda rng: rng.negative_binomial(3, 0.4), stats.nbinom(3, 0.4)),
    (lambda rng: rng.integers(2, 9), stats.randint(2, 9)),
    (lambda rng: rng.choice(3, p=[0.25, 0.5, 0.25]), stats.binom(2, 0.5)),
    (lambda rng: rng.normal() if rng.random() < 0.3 else -rng.normal(), stats.norm()),
]


@pytest.mark.parametrize(("draw", "distribution"), SAMPLERS)
def test_samplers_match_their_distributions(draw, distribution):
    compiled, n = create_adapter(lambda x, rng: draw(rng), random=True), 40_000
    assert compiled.handle[0], compiled.code
    values, quantiles = compiled(ROW, np.zeros((3, n)), 5)[0], distribution.ppf([0.002, 0.05, 0.3, 0.5, 0.8, 0.998])
    fraction = distribution.cdf(quantiles)
    assert (
        abs((values[:, None] <= quantiles).mean(axis=0) - fraction) <= 4.5 * np.sqrt(fraction * (1 - fraction) / n)
    ).all()
    ranks = stats.rankdata(values)
    assert abs(np.corrcoef(ranks[1:], ranks[:-1])[0, 1]) < 4.5 / n**0.5


def test_log_densities_match_scipy():
    def compute_outputs(x):
        k = np.floor(abs(x[0]) * 2)
        return [
            *(stats.poisson.logpmf(k, 2.5), stats.binom.logpmf(k, 5, 0.3), stats.nbinom.logpmf(k, 2.5, p=0.4)),
            *(stats.gamma.logpdf(x[1], 2, scale=3), stats.expon.logpdf(x[1]), stats.uniform.logpdf(x[1], -1, 2)),
            *(stats.laplace.logpdf(x[2], 1, 2), stats.cauchy.logpdf(x[2], 1, 2), stats.norm.pdf(x).sum()),
        ]

    compiled = create_adapter(compute_outputs, 9, log_density=True)
    assert compiled.handle[0], compiled.code
    np.testing.assert_allclose(compiled(ROW, POINTS).T, [compute_outputs(x) for x in POINTS.T], rtol=1e-12)


def test_gaussian_density_is_derived_from_the_sampler():
    def compute_outputs(x, rng):
        return np.sin(x) + np.array([[1, 0], [0.5, 2]]) @ rng.normal(size=2) * np.exp(x[0] / 4)

    points = np.random.default_rng(2).normal(size=(4, 9))
    actual = create_adapter(compute_outputs, 2, 2, random=True, mode="density")(ROW, points)[0]
    distributions = [
        stats.multivariate_normal(np.sin(x), np.array([[1, 0.5], [0.5, 4.25]]) * np.exp(x[0] / 2)) for x in points[:2].T
    ]
    np.testing.assert_allclose(
        actual,
        [distribution.logpdf(x) for distribution, x in zip(distributions, points[2:].T, strict=True)],
        rtol=1e-12,
    )
    for other in (lambda x, rng: x + rng.normal(size=2) ** 2, lambda x, rng: x + rng.normal()):
        assert not create_adapter(other, 2, 2, random=True, mode="density").handle[0]


def test_discretized_equation_matches_scipy():
    def compute_forced_rate(t, x):
        return x[1], -np.sin(x[0]) + np.cos(2 * t)

    expected = integrate.solve_ivp(compute_forced_rate, (0.6, 0.9), [1.0, 0.5], rtol=1e-12, atol=1e-12).y[:, -1]
    np.testing.assert_allclose(lt.discretize(compute_forced_rate, 0.3)([1.0, 0.5], t=3), expected, rtol=1e-7)
    with pytest.raises(lt.ModelError, match="fixed dt"):
        lt.discretize(compute_forced_rate)
