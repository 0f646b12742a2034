"""The Gibbs sampler against importance sampling from the prior, with a forward recursion written in NumPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import latentia as lt
from latentia.estimation.posterior.convergence import compute_bulk_ess
from latentia.estimation.posterior.gibbs import GibbsSampler

SIZE = 100_000
STICKY = lt.Markov([[0.8, 0.2], [0.3, 0.7]], fixed="matrix")
UNIFORM_START = lt.Initial([0.5, 0.5], fixed="probs")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_likelihoods(densities, matrices=STICKY.matrix, initial=UNIFORM_START.probs):
    """`densities` has shape (rows, samples, states)."""
    alpha = initial * densities[0]
    for row in densities[1:]:
        alpha = (alpha[:, :, None] * matrices).sum(axis=1) * row
    return alpha.sum(axis=1)


def assert_matches_weighted(model, data, priors, samples, weights):
    """Compare each entry's mean and mean absolute deviation, within 4.5 standard errors of the difference."""
    posterior = lt.sample_posterior(model, data, priors=priors, chains=2, draws=2000)
    assert "Gibbs" in posterior.notes[0]
    weights = weights / weights.sum()
    assert 1 / (weights @ weights) > 500
    for name, sample in samples.items():
        draws, sample = posterior.draws[name].reshape(2, 2000, -1), sample.reshape(SIZE, -1)
        for index in np.flatnonzero(np.ptp(sample, axis=0)):
            actual, expected, center = draws[..., index], sample[:, index], weights @ sample[:, index]
            for values, reference in (actual, expected), (abs(actual - center), abs(expected - center)):
                mean = weights @ reference
                variance = values.var() / compute_bulk_ess(values) + weights**2 @ (reference - mean) ** 2
                assert abs(values.mean() - mean) < 4.5 * np.sqrt(variance), (name, index)


def test_poisson_with_stationary_start_and_missing_row(rng):
    sequences, prior = [[1, np.nan, 6], [5, 4], [7], [6]], stats.lognorm(0.6, scale=[2, 6])
    rates, matrices = prior.rvs((SIZE, 2), random_state=rng), rng.dirichlet([1, 1], (SIZE, 2))
    initial = matrices[:, [1, 0], [0, 1]] / matrices[:, [1, 0], [0, 1]].sum(axis=1, keepdims=True)
    weights = np.ones(SIZE)
    for counts in sequences:
        densities = np.nan_to_num(stats.poisson.pmf(np.reshape(counts, (-1, 1, 1)), rates), nan=1)
        weights *= compute_likelihoods(densities, matrices, initial)
    data = lt.Data(np.concatenate(sequences), lengths=[3, 2, 1, 1])
    model, samples = lt.HMM(2, lt.Poisson(), initial="stationary"), {"emission.rates": rates}
    assert_matches_weighted(model, data, {"emission.rates": prior}, samples | {"transitions.matrix": matrices}, weights)


def test_binomial_mixture(rng):
    counts, prior = np.array([0, 1, 4, 5, 5, 3]), stats.beta([1, 4], [3, 2])
    probs, mixture_weights = prior.rvs((SIZE, 2), random_state=rng), rng.dirichlet([2, 2], SIZE)
    weights = (stats.binom.pmf(counts[:, None, None], 5, probs) * mixture_weights).sum(axis=2).prod(axis=0)
    model = lt.MixtureModel(2, lt.Binomial(trials=5), prior=lt.Dirichlet(2))
    samples = {"emission.probs": probs, "transitions.weights": mixture_weights}
    assert_matches_weighted(model, counts, {"emission.probs": prior}, samples, weights)


def test_first_order_symbols_in_left_to_right_chain(rng):
    symbols, probs = np.array([0, 0, 0, 1, 0, 1, 1, 0, 1]), rng.dirichlet([1, 1], (SIZE, 2, 2))
    matrices = np.stack([rng.dirichlet([1, 1], SIZE), np.tile([0, 1], (SIZE, 1))], axis=1)
    densities = probs[:, :, symbols[:-1], symbols[1:]].transpose(2, 0, 1)
    model = lt.HMM(2, lt.Categorical(order=1), [[0.5, 0.5], [0, 1]], [1, 0])
    weights = compute_likelihoods(densities, matrices, matrices[:, 0])  # Row 0 is in state 0, and is not scored.
    assert_matches_weighted(model, symbols, {}, {"emission.probs": probs, "transitions.matrix": matrices}, weights)


@pytest.mark.parametrize("is_tied", [False, True])
def test_regression_with_full_covariances_and_fixed_mean(rng, is_tied):
    x, y = rng.normal(1, 1, 4), rng.normal(size=(4, 2)) @ [[1, 0.8], [0, 1]]
    priors = {
        "emission.means": stats.norm([[0, -1], [1, 1]], 0.7),
        "emission.input_coefficients": stats.norm(0.2, 0.5),
        "emission.covariances": stats.lognorm(0.7),
    }
    means = priors["emission.means"].rvs((SIZE, 2, 2), random_state=rng)
    means[:, 0, 0] = 0.3
    slopes = priors["emission.input_coefficients"].rvs((SIZE, 2, 2), random_state=rng)
    states = [0, 0] if is_tied else [0, 1]
    sds = np.sqrt(priors["emission.covariances"].rvs((SIZE, 2, 2), random_state=rng))[:, states]
    correlations = rng.uniform(-1, 1, (SIZE, 2))[:, states]
    covariances = sds[..., None] * sds[..., None, :] * np.where(np.eye(2), 1, correlations[..., None, None])
    scores = (y[:, None, None] - means - slopes * x[:, None, None, None]) / sds
    squares = ((scores**2).sum(axis=-1) - 2 * correlations * scores.prod(axis=-1)) / (1 - correlations**2)
    weights = compute_likelihoods(np.exp(-squares / 2) / sds.prod(axis=-1) / np.sqrt(1 - correlations**2))
    fixed = {"means": [[True, False], [False, False]]}
    emission = lt.Gaussian([[0.3, 0], [1, 1]], inputs=["x"], tied=is_tied, fixed=fixed)
    samples = {"emission.means": means, "emission.input_coefficients": slopes, "emission.covariances": covariances}
    data = pd.DataFrame({"a": y[:, 0], "b": y[:, 1], "x": x})
    assert_matches_weighted(lt.HMM(2, emission, STICKY, UNIFORM_START), data, priors, samples, weights)


def test_autoregression_with_spherical_covariances(rng):
    y, variances = rng.normal(size=(4, 2)), stats.invgamma(5, scale=4).rvs((SIZE, 2), random_state=rng)
    priors = {"emission.offsets": stats.norm([[-1], [1]], 0.5), "emission.coefficients": stats.norm(0, 0.4)}
    offsets = priors["emission.offsets"].rvs((SIZE, 2, 2), random_state=rng)
    coefficients = priors["emission.coefficients"].rvs((SIZE, 2, 2, 2), random_state=rng)
    residuals = y[1:, None, None] - offsets - np.einsum("skde,te->tskd", coefficients, y[:-1])
    densities = np.exp(-(residuals**2).sum(axis=-1) / variances / 2) / variances
    weights = compute_likelihoods(densities, initial=UNIFORM_START.probs @ STICKY.matrix)
    emission = lt.Autoregressive(1, structure="spherical", prior=lt.InverseWishart(6, 4))
    samples = {"emission.offsets": offsets, "emission.coefficients": coefficients}
    samples["emission.covariances"] = variances[..., None, None] * np.eye(2)
    assert_matches_weighted(lt.HMM(2, emission, STICKY, UNIFORM_START), y, priors, samples, weights)


def test_long_sequences_with_revealed_states_match_dirichlet(rng):
    """These rows are packed into many lanes, whose boundaries must not lose or add a transition."""
    states = (rng.random(3000) < 0.01).cumsum() % 2
    data = lt.Data(100.0 * states + rng.normal(size=3000), lengths=[1000, 1, 1999])
    draws = lt.sample_posterior(lt.HMM(2, lt.Gaussian()), data, chains=2).draws
    counts = np.ones((2, 2))
    np.add.at(counts, tuple(np.delete([states[:-1], states[1:]], [999, 1000], axis=1)), 1)
    for state in range(2):
        expected = stats.beta(counts[state, 0], counts[state, 1])
        assert stats.kstest(draws["transitions.matrix"][..., state, 0].ravel(), expected.cdf).pvalue > 1e-3
    expected = stats.beta(*(1 + np.bincount(states[[0, 1000, 1001]], minlength=2)))
    assert stats.kstest(draws["initial.probs"][..., 0].ravel(), expected.cdf).pvalue > 1e-3


def test_variance_on_rounded_data_matches_truncated_inverse_gamma():
    y, model = np.tile([0] * 18 + [1, -1], 5), lt.HMM(1, lt.Gaussian([0], fixed="means"))
    draws = lt.sample_posterior(model, y, chains=2, priors={"emission.covariances": stats.invgamma(2, scale=0.1)}).draws
    expected = stats.invgamma(52, scale=5.1)
    levels = expected.sf(draws["emission.covariances"].ravel()[::3]) / expected.sf(1 / (2 * np.pi))
    assert stats.kstest(levels, "uniform").pvalue > 1e-3


def test_draws_do_not_depend_on_threads():
    model, counts = lt.HMM(2, lt.Poisson()), [1, 0, 2, 9, 7, 8]
    expected = lt.sample_posterior(model, counts, draws=300)
    lt.set_threads(1)
    try:
        assert lt.sample_posterior(model, counts, draws=300) == expected
    finally:
        lt.set_threads(None)


def test_run_that_mixes_worse_than_warmup_is_repeated(monkeypatch):
    """The states overlap, so sweeps without thinning have an ESS below 100."""
    monkeypatch.setattr(GibbsSampler, "run_warmup", lambda self, *_: setattr(self, "autocorrelation_time", 1))
    y = np.random.default_rng(0).normal(np.tile([0, 3], 200))
    posterior = lt.sample_posterior(lt.MixtureModel(2, lt.Gaussian()), y, chains=2)
    assert "paths, with" in posterior.notes[0]
    assert posterior.parameters()["ess_bulk"].min() > 100
