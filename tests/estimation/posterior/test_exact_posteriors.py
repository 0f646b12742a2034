"""Posteriors against closed forms and quadrature. Each tolerance is four Monte Carlo standard errors."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import read_dataset

import latentia as lt
from latentia.estimation.posterior.convergence import compute_bulk_ess

UNIFORM_START = lt.Initial([0.5, 0.5], fixed="probs")


def assert_moments(draws, mean, sd):
    for values, expected in ((draws, mean), ((draws - mean) ** 2, sd**2)):
        assert abs(values.mean() - expected) < 4 * values.std() / np.sqrt(compute_bulk_ess(values))


def sample_draws(model, data, priors=None, sampler=""):
    posterior = lt.sample_posterior(
        model, data, draws=400 if sampler == "Hamiltonian" else 1000, chains=2, priors=priors
    )
    assert sampler in posterior.notes[0]
    return posterior.draws


def test_earthquakes_match_quadrature():
    counts = read_dataset("earthquakes.csv").iloc[:, -1]
    model = lt.HMM(2, lt.Poisson(), initial=UNIFORM_START)
    draws = sample_draws(model, counts, {"emission.rates": stats.gamma(2, scale=10)})
    assert_moments(draws["emission.rates"][..., 0, 0], 15.1454, 0.8853)
    assert_moments(draws["emission.rates"][..., 1, 0], 25.6956, 1.5013)
    assert_moments(draws["transitions.matrix"][..., 0, 0], 0.9028, 0.0467)
    assert_moments(draws["transitions.matrix"][..., 1, 1], 0.8580, 0.0688)


def test_posteriordb_example_matches_quadrature():
    y = read_dataset("posteriordb_hmm_example.csv").iloc[:, -1]
    model = lt.HMM(2, lt.Gaussian(covariances=[1, 1], fixed="covariances"), initial=UNIFORM_START)
    draws = sample_draws(model, y, {"emission.means": stats.norm([3, 10], 1)})
    assert_moments(draws["emission.means"][..., 0, 0], 3.0238, 0.2237)
    assert_moments(draws["emission.means"][..., 1, 0], 8.8261, 0.1104)
    assert_moments(draws["transitions.matrix"][..., 0, 0], 0.6666, 0.1005)
    assert (draws["emission.covariances"] == 1).all()


def test_nile_matches_quadrature():
    priors = {
        "params.observation_variance": stats.invgamma(2, scale=1e4),
        "params.level_variance": stats.invgamma(2, scale=1e3),
    }
    draws = sample_draws(lt.structural(), read_dataset("nile.csv").iloc[:, -1], priors)
    assert_moments(draws["params.observation_variance"], 15659.2, 2811.9)
    assert_moments(draws["params.level_variance"], 1165.7, 853.2)


def test_transitions_match_dirichlet_with_fixed_entry_and_zero():
    """The emission reveals the states."""
    states = [0, 0, 1, 2, 2, 0, 0, 0, 1, 1, 2, 1, 2, 0]
    matrix, fixed_mask = [[0.5, 0.5, 0], [0.2, 0.4, 0.4], [0.3, 0.3, 0.4]], np.arange(9).reshape(3, 3) == 3
    transitions = lt.Markov(matrix, prior=lt.Dirichlet(2), fixed={"matrix": fixed_mask})
    draws = sample_draws(lt.HMM(3, lt.Categorical(np.eye(3)), transitions, [1, 0, 0]), states)["transitions.matrix"]
    assert (draws[..., 0, 2] == 0).all()
    assert (draws[..., 1, 0] == 0.2).all()
    cases = {(0, 0): stats.beta(5, 4), (1, 1): stats.beta(3, 5, scale=0.8), (2, 0): stats.beta(4, 6)}
    for (source, destination), expected in cases.items():
        assert_moments(draws[..., source, destination], expected.mean(), expected.std())


def test_tied_covariance_matches_inverse_wishart():
    """The means are fixed and far apart, so the residuals are known."""
    rng, states = np.random.default_rng(0), np.arange(12) // 6
    residuals, means = rng.normal(size=(12, 2)) @ [[1, 0.8], [0, 3]], np.array([[0, 0], [500, 500]])
    emission = lt.Gaussian(means, tied=True, fixed="means", prior=lt.InverseWishart(9, 2.0))
    model = lt.HMM(2, emission, lt.Markov(np.full((2, 2), 0.5), fixed="matrix"), UNIFORM_START)
    draws = sample_draws(model, means[states] + residuals)["emission.covariances"]
    np.testing.assert_array_equal(draws[:, :, 0], draws[:, :, 1])
    expected = stats.invwishart(9 - 3 + 12, 2 * np.eye(2) + residuals.T @ residuals)
    for index in (0, 0), (0, 1), (1, 1):
        assert_moments(draws[:, :, 0, *index], expected.mean()[index], np.sqrt(expected.var()[index]))


def test_probability_at_boundary_matches_beta():
    draws = sample_draws(lt.HMM(1, lt.Bernoulli()), [1, 1, 1, 1])["emission.probs"]
    assert_moments(draws[..., 0, 0], stats.beta(5, 1).mean(), stats.beta(5, 1).std())


def test_rate_estimated_at_zero_matches_gamma():
    draws = sample_draws(lt.HMM(1, lt.Poisson()), [0, 0, 0], {"emission.rates": stats.gamma(2)})["emission.rates"]
    assert_moments(draws[..., 0, 0], 2 / 4, np.sqrt(2) / 4)


def test_exchangeable_states_match_sorted_quadrature():
    model = lt.HMM(2, lt.Poisson(), lt.Markov(np.full((2, 2), 0.5), fixed="matrix"), UNIFORM_START)
    draws = sample_draws(model, [2, 7], {"emission.rates": stats.gamma(4)})["emission.rates"][..., 0]
    assert (draws[..., 0] <= draws[..., 1]).all()
    grid = np.linspace(0.02, 25, 600)
    likelihoods = [stats.poisson.pmf(count, grid) for count in (2, 7)]
    weights = np.prod([np.add.outer(each, each) for each in likelihoods], axis=0)
    weights *= np.outer(*[stats.gamma(4).pdf(grid)] * 2)
    for state, values in enumerate([np.minimum.outer(grid, grid), np.maximum.outer(grid, grid)]):
        mean = np.average(values, weights=weights)
        assert_moments(draws[..., state], mean, np.sqrt(np.average((values - mean) ** 2, weights=weights)))


def test_autoregression_matches_quadrature():
    y, grid = np.random.default_rng(1).normal(size=10).cumsum() / 2, np.linspace(-1, 1, 4001)[1::2]
    model = lt.ARIMA((1, 0, 0), constant=False, params={"variance": 1.0}, fixed="variance")
    squares = (1 - grid**2) * y[0] ** 2 + ((y[1:, None] - grid * y[:-1, None]) ** 2).sum(axis=0)
    weights = np.exp(-squares / 2)  # The arcsine prior cancels the first row's normalizing constant.
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert_moments(sample_draws(model, y)["params.ar"][..., 0], mean, sd)


def test_hamiltonian_chain_matches_dirichlet(hamiltonian_at_any_size):
    counts = np.random.default_rng(0).multinomial(9, np.arange(1, 6) / 15, size=3)
    draws = sample_draws(lt.HMM(1, lt.Multinomial(prior=lt.Dirichlet(3))), counts, sampler="Hamiltonian")
    expected = stats.dirichlet(3 + counts.sum(axis=0))
    for index in range(5):
        assert_moments(draws["emission.probs"][..., 0, index], expected.mean()[index], np.sqrt(expected.var()[index]))


def test_hamiltonian_chain_matches_inverse_wishart(hamiltonian_at_any_size):
    residuals = np.random.default_rng(0).normal(size=(25, 3)) @ np.triu(np.ones((3, 3)))
    model = lt.HMM(1, lt.LogNormal(np.zeros((1, 3)), fixed="log_means"))
    priors = {"emission.log_covariances": stats.invwishart(6, np.eye(3))}
    draws = sample_draws(model, np.exp(residuals), priors, "Hamiltonian")["emission.log_covariances"]
    expected = stats.invwishart(6 + 25, np.eye(3) + residuals.T @ residuals)
    for index in (0, 0), (0, 2), (2, 1), (2, 2):
        assert_moments(draws[:, :, 0, *index], expected.mean()[index], np.sqrt(expected.var()[index]))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (lt.HMM(1, lt.Gaussian(inputs=["x"])), "emission.input_coefficients"),
        (lt.ARIMA((0, 0, 0), regressors=["x"]), "params.x_coefficient"),
    ],
)
def test_default_priors_are_weak_for_regressor_far_from_zero(model, name):
    x, y = np.random.default_rng(0).normal(size=(2, 100))
    line = stats.linregress(x, y)
    draws = sample_draws(model, pd.DataFrame({"y": y, "x": x + 1e6}))[name].reshape(2, -1)
    assert_moments(draws, line.slope, line.stderr)


def test_particle_chain_matches_closed_form():
    """The observations are independent N(mean, 2), so the mean has a normal posterior."""
    model = lt.StateSpace(
        initial=lambda rng, params: rng.normal(params["mean"], 1),
        dynamics=lambda x, rng, params: rng.normal(params["mean"], 1),
        log_density=lambda y, x: -((y[0] - x[0]) ** 2) / 2,
        params={"mean": 3.0},
    )
    y = np.random.default_rng(0).normal(1, np.sqrt(2), 8)
    posterior = lt.sample_posterior(model, y, draws=500, chains=2, priors={"params.mean": stats.norm(0, 1)})
    assert_moments(posterior.draws["params.mean"], y.sum() / 10, np.sqrt(1 / 5))
