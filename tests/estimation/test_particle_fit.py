"""Iterated filtering, against the exact likelihood of a linear model."""

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy import stats
from scipy.optimize import minimize

import latentia as lt
from latentia.estimation.particles.likelihood import average_estimates
from latentia.estimation.particles.response_surface import NoisyFunction, Surface

START = {"coefficient": 0.3, "scale": 2.0, "level": 995.0}
CONSTRAINTS = {"coefficient": (-1, 1), "scale": "positive"}
OBSERVATIONS = 1000 + lt.LinearGaussian(0.8, 1, 1, 1, 0, 1.44).sample(80, seed=1).observations


def create_particle_model():
    return lt.StateSpace(
        lambda rng: rng.normal(0, 1.2),
        lambda x, rng, params: params["coefficient"] * x + params["scale"] * rng.normal(),
        lambda y, x, params: -0.5 * (y - x - params["level"]) ** 2 - 0.5 * np.log(2 * np.pi),
        params=START,
        constraints=CONSTRAINTS,
    )


def create_exact_model(values):
    return lt.LinearGaussian(
        values["coefficient"], 1, values["scale"] ** 2, 1, 0, 1.44, observation_offset=values["level"]
    )


def maximize_exact_likelihood(**fixed_values):
    names = [name for name in START if name not in fixed_values]
    initial_values = {"coefficient": 0.5, "scale": 1.0, "level": 1000.0}

    def compute_loss(vector):
        return -create_exact_model(dict(zip(names, vector, strict=True)) | fixed_values).log_likelihood(OBSERVATIONS)

    return -minimize(compute_loss, [initial_values[name] for name in names], method="Powell").fun


def test_fit_reaches_the_exact_maximum_and_reports_its_likelihood():
    fit = lt.fit(create_particle_model(), OBSERVATIONS, starts=2)

    exact_value = create_exact_model(fit.model.params).log_likelihood(OBSERVATIONS)
    assert fit.converged
    assert fit.n_params == 3
    assert exact_value > maximize_exact_likelihood() - 0.1
    assert 0 < fit.log_likelihood_error < 0.3
    assert fit.log_likelihood == pytest.approx(exact_value, abs=4 * fit.log_likelihood_error)


def test_profile_bounds_lie_at_the_likelihood_ratio_threshold():
    model = create_particle_model().with_values({"level": 1000.0})
    fit = lt.fit(model, OBSERVATIONS, learn=["coefficient", "scale"], starts=1)

    table = fit.parameters()
    maximum = maximize_exact_likelihood(level=1000.0)
    assert fit.model.params["level"] == 1000
    assert list(table["note"]) == ["profile", "profile", "fixed"]
    for bound in ("low", "high"):
        profile = maximize_exact_likelihood(level=1000.0, scale=list(table[bound])[1])
        assert maximum - profile == pytest.approx(1.92, abs=0.4)


def test_fit_does_not_depend_on_the_thread_count():
    def run_fit(thread_count):
        lt.set_threads(thread_count)
        return lt.fit(create_particle_model(), OBSERVATIONS[:20], learn=["level"], starts=2, max_iter=3, seed=5)

    first, second = run_fit(1), run_fit(None)

    assert first.model.params == second.model.params
    assert first.log_likelihood == second.log_likelihood


def test_unknown_learned_name_is_rejected():
    with pytest.raises(lt.ModelError, match="coefficient, scale, level"):
        lt.fit(create_particle_model(), OBSERVATIONS, learn=["rate"])


def test_other_params_compile_nothing(monkeypatch):
    model, options = create_particle_model(), {"learn": ["scale"], "starts": 1, "max_iter": 2}
    lt.fit(model, OBSERVATIONS[:20], **options)
    compiled = []
    create_engine = llvm.create_mcjit_compiler
    monkeypatch.setattr(llvm, "create_mcjit_compiler", lambda *args: compiled.append(args) or create_engine(*args))

    other = model.replace_params(coefficient=0.6, scale=1.1, level=1001.0)
    other.log_likelihood(OBSERVATIONS)
    lt.fit(other, OBSERVATIONS[:20], **options).parameters()

    assert not compiled
    model.replace_unchecked(initial=lambda rng: rng.normal(0, 1.234)).log_likelihood(OBSERVATIONS)
    assert len(compiled) == 1


@pytest.mark.parametrize("constraints", ["positive", None])
def test_fit_reaches_a_maximum_on_a_bound(constraints):
    """White noise has its maximum where a random walk's step is zero. `rng.normal` rejects a negative one."""
    y = np.random.default_rng(3).normal(5, 1, 60)
    model = lt.StateSpace(
        lambda rng: rng.normal(5, 1),
        lambda x, rng, params: x + rng.normal(0, params["step"]),
        lambda y, x, params: stats.norm.logpdf(y[0], x[0], params["noise"]),
        params={"step": 1.0, "noise": 3.0},
        constraints=constraints,
    )

    def compute_exact(step, noise):
        return lt.LinearGaussian(1, 1, step**2, noise**2, 5, 1).log_likelihood(y)

    fit = lt.fit(model, y, starts=1)

    assert compute_exact(**fit.model.params) > -minimize(lambda v: -compute_exact(*v), [0.1, 1]).fun - 0.15
    if constraints:
        assert min(fit.parameters()["low"]) == 0


def test_fit_of_counts_starts_where_the_likelihood_is_zero():
    """An immigration-death process with binomial detection. The first values cannot produce the largest counts."""
    model = lt.StateSpace(
        lambda rng, params: rng.poisson(4 * params["immigration"]),
        lambda x, rng, params: rng.binomial(x[0], params["survival"]) + rng.poisson(params["immigration"]),
        lambda y, x: stats.binom.logpmf(y[0], x[0], 0.7),
        lambda x, rng: rng.binomial(x[0], 0.7),
        params={"survival": 0.2, "immigration": 0.5},
        constraints={"survival": (0, 1), "immigration": "positive"},
    )
    y, counts = model.replace_params(survival=0.75, immigration=5).sample(40, seed=2).observations, np.arange(70)

    def compute_exact(survival, immigration):
        matrix = stats.binom.pmf(counts, counts[:, None], survival) @ stats.poisson.pmf(
            counts - counts[:, None], immigration
        )
        forward = stats.poisson.pmf(counts, 4 * immigration)
        for densities in stats.binom.pmf(y, counts, 0.7):
            forward = (forward * densities) @ matrix
        return np.log(forward.sum())

    with pytest.raises(lt.DataError, match="weights are zero"):
        model.log_likelihood(y)
    fit = lt.fit(model, y, starts=1)

    maximum = -minimize(lambda v: -compute_exact(*v), [0.75, 5], bounds=[(0.01, 0.99), (1, 15)]).fun
    assert compute_exact(**fit.model.params) > maximum - 0.1
    assert fit.log_likelihood == pytest.approx(compute_exact(**fit.model.params), abs=4 * fit.log_likelihood_error)


@pytest.mark.parametrize("noise", [0.2, 1.0, 2.0])
def test_monte_carlo_error_covers_the_true_value(noise):
    values = np.random.default_rng(0).normal(-(noise**2) / 2, noise, (1000, 16))

    estimates, errors = np.transpose([average_estimates(row) for row in values])

    assert 0.88 < np.mean(abs(estimates) < 2 * errors) < 0.995


def maximize_noisy_function(compute_values, bounds, rng):
    def evaluate_points(points):
        return compute_values(points) + 0.3 * rng.standard_normal(len(points))

    function = NoisyFunction(evaluate_points, 0.3, np.array(bounds, float), np.full(3, np.inf), rng)
    return function.refine_maximum(function.approach_maximum(Surface(np.zeros(3), np.eye(3) / 5)), 42, 2)


@pytest.mark.parametrize("seed", range(5))
def test_regression_finds_the_mode_of_a_skewed_and_badly_scaled_likelihood(seed):
    rng = np.random.default_rng(seed)
    scales = np.array([0.05, 1.0, 3.0])
    maximum = scales * rng.uniform(-4, 4, 3)

    def compute_values(points):
        z = (points - maximum) / scales / 2
        return 4 * (1 + z - np.exp(z)).sum(axis=-1)

    surface = maximize_noisy_function(compute_values, [[-np.inf] * 3, [np.inf] * 3], rng)

    assert surface.converged
    assert compute_values(surface.center) > -0.08


@pytest.mark.parametrize("seed", range(5))
def test_regression_finds_a_maximum_on_a_bound(seed):
    def compute_values(points):
        x, y, z = points.T
        return 3 * (x - 1) - (y - x) ** 2 / 2 - (z + 2) ** 2

    surface = maximize_noisy_function(compute_values, [[-9] * 3, [1, 9, 9]], np.random.default_rng(seed))

    assert surface.converged
    assert surface.center[0] == pytest.approx(1)
    assert compute_values(surface.center) > -0.08


def test_select_ranks_simulators_by_their_criterion():
    dependent = create_particle_model().replace_params(coefficient=0.8, level=1000.0)
    independent = dependent.replace_params(coefficient=0.0)

    ranking = lt.select([independent, dependent], OBSERVATIONS, learn=["scale"], criterion="aic", starts=1, max_iter=3)

    assert ranking.best.model.params["coefficient"] == 0.8
    assert ranking.scores[0] == pytest.approx(2 - 2 * maximize_exact_likelihood(coefficient=0.8, level=1000.0), abs=0.6)
    with pytest.raises(lt.ModelError, match="others of its type"):
        lt.select([dependent, lt.structural()], OBSERVATIONS)


def test_table_with_a_column_that_the_density_ignores_is_rejected():
    model = lt.StateSpace(lambda rng: 0.0, lambda x: x, lambda y, x: -((y[0] - x[0]) ** 2))
    table = {"day": [1.0, 2.0], "cases": [3.0, 5.0]}

    with pytest.raises(lt.DataError, match="reads only day"):
        model.log_likelihood(table)
    assert model.log_likelihood(lt.Data(table, columns="cases")) == pytest.approx(-34)


@pytest.mark.parametrize("seed", range(5))
def test_regression_converges_between_a_plateau_and_a_steep_side(seed):
    def compute_values(points):
        x, y, z = points.T + np.array([[7.0], [0], [0]])
        return -x - 0.5 * (12 / (1 + np.exp(x))) ** 2 - y**2 - z**2

    surface = maximize_noisy_function(compute_values, [[-np.inf] * 3, [np.inf] * 3], np.random.default_rng(seed))

    assert surface.converged
    assert compute_values(surface.center[None]) > -minimize(lambda v: -compute_values(v[None])[0], [-4, 0, 0]).fun - 0.1
