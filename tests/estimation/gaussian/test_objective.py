import math

import numpy as np
import pytest
from kalman_support import DenseReference, add_missing_values, assert_close, draw_linear_model
from scipy import optimize
from support import read_dataset, run_plain_em

import latentia as lt
from latentia.estimation.factory import create_objective
from latentia.estimation.gaussian import objective

MATRIX_NAMES = ["dynamics", "observation", "dynamics_cov", "observation_cov", "initial_mean", "initial_cov"]
MATRIX_NAMES += ["control", "dynamics_offset", "observation_offset"]


@pytest.mark.parametrize("scale", [1, 1e-7, 1e4])
def test_nile_estimates_do_not_depend_on_units(scale):
    y = read_dataset("nile.csv").volume * scale
    smoothed = lt.LinearGaussian(1, 1, 1469.1 * scale**2, 15099 * scale**2).smooth(y)
    assert_close(smoothed.means[[0, -1], 0] / scale, [1111.668319, 798.370293])
    assert_close(smoothed.covariances[[0, -1], 0, 0] / scale**2, 4032.157942)
    assert_close(smoothed.log_likelihood + 99 * np.log(scale), -633.464564)
    for model in (lt.structural(), lt.LinearGaussian(1, 1), lt.LinearGaussian(1, 1, 1e-12, 1e12)):
        fit = lt.fit(model, y)
        variances = np.r_[fit.model.observation_cov[0], fit.model.dynamics_cov[0]] / scale**2
        assert variances.round(1).tolist() == [15098.5, 1469.2] and fit.converged and fit.n_params == 2


def test_em_update_matches_the_closed_form():
    rng = np.random.default_rng(0)
    model, y = draw_linear_model(rng, 2, 2, dynamics_offset=None, observation_offset=None), rng.normal(size=(15, 2))
    mean, cov = DenseReference(model, y).states(15)
    second = np.einsum("si,tj->stij", mean, mean) + cov.transpose(0, 2, 1, 3)
    t = np.arange(15)
    same_row, lagged = second[t, t], second[t[1:], t[:-1]].sum(axis=0)
    f, h = lagged @ np.linalg.inv(same_row[:-1].sum(axis=0)), y.T @ mean @ np.linalg.inv(same_row.sum(axis=0))
    actual = lt.fit(model, y, learn=MATRIX_NAMES[:5], accelerate=False, tol=0, max_iter=1).model
    assert_close(actual.dynamics, f)
    assert_close(actual.observation, h)
    assert_close(actual.dynamics_cov, (same_row[1:].sum(axis=0) - f @ lagged.T) / 14)
    assert_close(actual.observation_cov, (y.T @ y - h @ mean.T @ y) / 15)
    assert_close(actual.initial_mean, mean[0])


@pytest.mark.parametrize("rows", [None, 120])
def test_em_increases_the_likelihood_and_has_the_maximum_as_fixed_point(rows, monkeypatch):
    """With missing cells, several sequences and fixed entries, and the maximum found by Newton's method."""
    rng = np.random.default_rng(1)
    fixed = {"dynamics": np.array([[False, True], [False, False]]), "dynamics_cov": ~np.eye(2, dtype=bool)}
    learn = ["dynamics", "control", "dynamics_cov", "observation_cov", "observation_offset", "initial_mean"]
    changes = {"observation": rng.normal(size=(rows, 2, 2))} if rows else {"observation": np.eye(2)}
    model = draw_linear_model(rng, 2, 2, inputs=1, fixed=fixed, **changes)
    u = rng.normal(size=480)
    y = model.sample(lt.Data(u[:, None], inputs=u, lengths=[120] * 4), seed=2).observations
    data = lt.Data(add_missing_values(rng, y, 0.15), inputs=u, lengths=[120] * 4)
    history = lt.fit(model, data, learn=learn, accelerate=False, tol=0, max_iter=5).history
    assert (np.diff(history) > 0).all()
    by_gradient = lt.fit(model, data, learn=learn)
    monkeypatch.setattr(objective, "_MAX_NEWTON_COORDINATES", 20)
    fit = lt.fit(by_gradient.model, data, learn=learn)
    assert fit.log_likelihood - by_gradient.log_likelihood < 1e-5
    assert fit.n_params == 3 + 2 + 2 + 3 + 2 + 2 and fit.log_likelihood > history[-1]
    assert fit.model.dynamics[0, 1] == model.dynamics[0, 1] and fit.model.dynamics_cov[0, 1] == model.dynamics_cov[0, 1]
    gaussian_objective = create_objective(fit.model, data, learn)
    update = gaussian_objective.run_m_step(fit.model, gaussian_objective.run_e_step(fit.model)[1])
    for name in learn:
        assert_close(getattr(update, name), getattr(fit.model, name), 1e-5)


def test_dynamics_and_zero_variances_are_not_estimated_by_default():
    model = lt.LinearGaussian([[1, 1], [0, 1]], [1, 0], [0, 0.1], 1)
    fit = lt.fit(model, model.sample(300, seed=1).observations)
    assert np.array_equal(fit.model.dynamics, model.dynamics) and fit.n_params == 2
    assert not fit.model.dynamics_cov[0].any() and 0.05 < fit.model.dynamics_cov[1, 1] < 0.2


def test_noise_of_rank_one_keeps_its_direction():
    shape = np.outer([0.5, 1], [0.5, 1])
    y = lt.LinearGaussian([[1, 1], [0, 1]], [1, 0], 3 * shape, 1).sample(500, seed=1).observations
    start = lt.LinearGaussian([[1, 1], [0, 1]], [1, 0], shape, 1)
    for fit in (lt.fit(start, y), run_plain_em(start, y, 30)):
        assert_close(fit.model.dynamics_cov / fit.model.dynamics_cov[1, 1], shape)
        assert 2 < fit.model.dynamics_cov[1, 1] < 4 and fit.n_params == 2


@pytest.mark.parametrize("constraints", [{"rho": (-1, 1), "q": "positive"}, None])
def test_params_reach_the_maximum_that_scipy_finds(constraints):
    def build_model(rho, q):
        functions = (lambda params: params["rho"], 1, lambda params: params["q"], 0.5, 0)
        start = lambda params: params["q"] / (1 - params["rho"] ** 2)  # noqa: E731
        options = {"params": {"rho": rho, "q": q}, "constraints": constraints, "fixed": "observation_cov"}
        return lt.LinearGaussian(*functions, start, **options)

    y = build_model(0.8, 2.0).sample(300, seed=1).observations
    expected = optimize.minimize(
        lambda v: -lt.LinearGaussian(v[0], 1, v[1], 0.5, 0, v[1] / (1 - v[0] ** 2)).log_likelihood(y),
        [0.8, 2],
        bounds=[(0, 0.99), (0.1, 9)],
    )
    fit = lt.fit(build_model(0.0, 50.0), y)
    assert_close(list(fit.model.params.values()), expected.x, 1e-4)
    assert fit.log_likelihood >= -expected.fun - 1e-8


def test_boundary_maximum_is_reached_reported_and_escaped():
    rng = np.random.default_rng(0)
    noise = np.diff(rng.normal(size=201))  # Anticorrelated, which a random-walk level cannot explain.
    for model in (lt.LinearGaussian(1, 1), lt.structural()):
        fit = lt.fit(model, noise)
        assert fit.model.dynamics_cov[0, 0] == 0 and fit.converged and fit.n_params == 2
        assert_close(fit.model.observation_cov, noise.var(ddof=1), 1e-6)
        assert "boundary" in " ".join(fit.notes) and "boundary" in list(fit.parameters()["note"])
    assert lt.fit(fit.model, noise + rng.normal(size=200).cumsum()).model.dynamics_cov[0, 0] > 0.1


def test_many_parameters_converge_even_to_a_singular_covariance():
    rng = np.random.default_rng(0)
    shape = rng.normal(size=(6, 3))
    source = draw_linear_model(rng, 6, 6, dynamics_cov=shape @ shape.T)
    y = add_missing_values(rng, source.sample(300, seed=1).observations, 0.02)
    fit = lt.fit(lt.LinearGaussian(**source.get_arguments() | {"dynamics_cov": None, "observation_cov": None}), y)
    assert fit.converged and fit.n_params == 42 and fit.log_likelihood > source.log_likelihood(y)
    assert "dynamics_cov is singular" in " ".join(fit.notes)


def test_unlearnable_inputs_raise_or_warn():
    with pytest.raises(lt.DataError, match="two different values"):
        lt.fit(lt.structural(), np.ones(20))
    with pytest.raises(lt.ModelError, match='learn= names "control"'):
        lt.fit(lt.LinearGaussian(1, 1), np.arange(9.0), learn=["control"])
    with pytest.warns(lt.FitWarning, match="exactly"):
        lt.fit(lt.structural(trend=True), 3 + 0.1 * np.arange(30))


@pytest.mark.parametrize("scale", [1, 0.01])
def test_variances_with_no_constraint_reach_the_same_maximum(scale):
    variances = {"observation_variance": 1, "level_variance": 0.6, "trend_variance": 0}
    y = scale * lt.structural(trend=True, params=variances).sample(100, seed=2).observations
    noises = lambda params: params[1:], lambda params: params[0]
    fit = lt.fit(lt.LinearGaussian([[1, 1], [0, 1]], [1, 0], *noises, params=[1, 1, 1]), y)
    expected = lt.fit(lt.structural(trend=True), y)
    assert_close(fit.log_likelihood, expected.log_likelihood, 1e-6)
    assert expected.model.params["trend_variance"] == 0
    assert list(fit.parameters()["note"])[-3:] == ["", "", "boundary"]


def test_standard_deviation_escapes_the_saddle_point_at_zero():
    y = lt.LinearGaussian(1, 1, 1, 9).sample(50, seed=0).observations
    fit = lt.fit(lt.LinearGaussian(1, 1, 1, lambda params: params**2, params=0), y)
    assert_close(fit.log_likelihood, lt.fit(lt.LinearGaussian(1, 1), y).log_likelihood, 1e-7)


def test_standard_errors_of_a_function_that_raises_outside_its_domain():
    y = lt.LinearGaussian(1, 1, 1, 1).sample(100, seed=0).observations
    fit = lt.fit(lt.LinearGaussian(1, 1, lambda params: math.sqrt(params) ** 2, params=1), y)
    expected = lt.fit(lt.LinearGaussian(1, 1), y).parameters()["standard_error"]
    assert_close(list(fit.parameters()["standard_error"])[-1], list(expected)[2], 1e-3)


def test_a_partly_fixed_covariance_that_ends_singular_is_on_a_boundary():
    y = np.random.default_rng(0).normal(size=(30, 2)) * [0.1, 1]
    fixed = {"observation_cov": np.array([[False, True], [True, True]])}
    model = lt.LinearGaussian(0 * np.eye(2), np.eye(2), [1, 1], [[2, 1], [1, 1]], [0, 0], [1, 1], fixed=fixed)
    fit = lt.fit(model, y, learn=["observation_cov"])
    assert any("observation_cov is singular" in note for note in fit.notes)
    assert_close(fit.model.observation_cov, 1, 1e-6)
    assert "boundary" in list(fit.parameters()["note"])
