"""The posterior density and its gradient, the priors' terms, and the order of the states."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import latentia as lt
from latentia.estimation.posterior.density import PosteriorDensity
from latentia.estimation.posterior.priors import PriorTerms, convert_scalar_prior
from latentia.estimation.posterior.target import create_exact_target
from latentia.estimation.specification import FitSpecification


def simulate_columns(count):
    rng = np.random.default_rng(0)
    levels = np.sign(np.sin(np.arange(120)[:, None] / [4, 7])) @ rng.normal(0, 2, (2, count))
    return pd.DataFrame(levels + rng.normal(size=(120, count)), columns=list("abcde")[:count])


@pytest.mark.parametrize(
    ("model", "column_count", "priors", "learn"),
    [
        (lt.HMM(2, lt.Gaussian(prior=lt.InverseWishart(8, 5)), lt.Markov(prior=lt.Dirichlet(9))), 3, {}, None),
        (lt.HMM(2, lt.StudentT(), lt.Logistic(["b"])), 2, {"emission.means": stats.uniform(-9, 18)}, None),
        (lt.LinearGaussian(np.eye(2) / 2, np.eye(2)), 2, {}, ["dynamics"]),
        (lt.DynamicFactor(2), 5, {}, None),
    ],
    ids=["component_priors", "logistic", "linear", "factors"],
)
def test_gradient_matches_differences(hamiltonian_at_any_size, model, column_count, priors, learn):
    rng = np.random.default_rng(0)
    density = PosteriorDensity(FitSpecification(model, simulate_columns(column_count), learn), priors, rng)
    target = create_exact_target(density)
    mean, root = target.approximation
    point, function = mean + 0.3 * root @ rng.standard_normal(len(mean)), density.compute_log_density
    expected = [(function(point + 1e-4 * axis) - function(point - 1e-4 * axis)) / 2e-4 for axis in root.T]
    np.testing.assert_allclose(target.create_gradient()(point) @ root, expected, atol=0.01)


@pytest.mark.parametrize(
    "distribution",
    [
        stats.norm(1, [2, 3]),
        stats.truncnorm(-1, 2, loc=0.5, scale=2),
        stats.halfnorm(scale=2),
        stats.uniform(0, 3),
        stats.expon(0.1, 2),
        stats.gamma(a=3, scale=2),
        stats.invgamma(3, 0, 2),
        stats.lognorm(0.5, scale=2),
        stats.loguniform(0.1, 5),
        stats.beta(2, 5),
    ],
    ids=lambda distribution: distribution.dist.name,
)
def test_terms_match_scipy(distribution):
    terms = convert_scalar_prior("x", distribution, (2,), np.arange(2)).compute_log_densities
    assert isinstance(terms, PriorTerms)
    x = np.tile(np.linspace(0.2, 0.9, 5), (2, 1)).T
    np.testing.assert_allclose(np.diff(terms(x), axis=0), np.diff(distribution.logpdf(x), axis=0), atol=1e-12)


def sample_means(centers):
    """The sample means of the columns equal the centers."""
    noise = np.random.default_rng(0).normal(size=(len(centers), 50, 2))
    y = np.array(centers)[:, None] + noise - noise.mean(axis=1, keepdims=True)
    model = lt.HMM(len(centers), lt.Gaussian(structure="diagonal"))
    return lt.sample_posterior(model, y.reshape(-1, 2), draws=400, chains=2).draws["emission.means"]


def test_states_are_sorted_by_entry_that_separates_them():
    means = sample_means([[0, 0], [0, 9]])
    assert abs(np.diff(means[..., 1])).min() > 7
    assert means[..., 1].std(axis=(0, 1)).max() < 0.2


def test_states_that_no_entry_separates_are_not_truncated_or_mixed():
    centers = [[0, 0], [0, 9], [9, 0]]
    means = sample_means(centers)
    np.testing.assert_allclose(sorted(means.mean(axis=(0, 1)).round(1).tolist()), centers, atol=0.01)
    assert means.std(axis=(0, 1)).max() < 0.2


@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
def test_states_with_equal_mixture_weights_are_sorted_by_components():
    rng = np.random.default_rng(0)
    y = np.repeat([0, 30], 60) + rng.normal(rng.choice([0, 8], 120))
    posterior = lt.sample_posterior(lt.HMM(2, lt.Mixture(2, lt.Gaussian())), y, draws=100, chains=1, warmup=100)
    means = posterior.draws["emission.emission.means"]
    assert means[:, :, :2].max() < 15 < means[:, :, 2:].min()
