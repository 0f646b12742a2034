"""Particle MCMC, against quadrature of the Kalman filter's likelihood and by simulation-based calibration."""

import numpy as np
import pytest
from scipy import stats

import latentia as lt
from latentia.estimation.posterior.result import Posterior

PRIORS = {"params.coefficient": stats.beta(4, 2, loc=-1, scale=2), "params.scale": stats.gamma(3, scale=0.4)}
MODEL = lt.StateSpace(
    lambda rng: rng.normal(),
    lambda x, rng, params: params["coefficient"] * x + params["scale"] * rng.normal(),
    lambda y, x: stats.norm.logpdf(y[0], x[0]),
    lambda x, rng: x + rng.normal(),
    params={"coefficient": 0.5, "scale": 1.0},
    constraints={"coefficient": (-1, 1), "scale": "positive"},
)


def compute_exact_moments(y):
    """Return each parameter's posterior mean and sd, from a scalar Kalman filter on a grid."""
    grid = np.meshgrid(np.linspace(-0.995, 0.995, 200), np.linspace(0.01, 5, 250))
    coefficient, scale = grid
    log_density = sum(prior.logpdf(values) for prior, values in zip(PRIORS.values(), grid, strict=True))
    mean, variance = 0.0, 1.0
    for value in y:
        log_density += stats.norm.logpdf(value, mean, np.sqrt(variance + 1))
        gain = variance / (variance + 1)
        mean, variance = coefficient * (mean + gain * (value - mean)), coefficient**2 * gain + scale**2
    weights = np.exp(log_density - log_density.max()).ravel()
    means = np.average(np.reshape(grid, (2, -1)), axis=1, weights=weights)
    return zip(means, np.sqrt(np.cov(np.reshape(grid, (2, -1)), aweights=weights).diagonal()), strict=True)


def test_draws_match_the_exact_posterior_of_a_linear_model():
    y = MODEL.replace_params(coefficient=0.8).sample(40, seed=3).observations[:, 0]

    posterior = lt.sample_posterior(MODEL, y, draws=700, priors=PRIORS)

    sizes = posterior.compute_parameter_columns()["ess_bulk"]
    for name, (mean, sd), size in zip(PRIORS, compute_exact_moments(y), sizes, strict=True):
        assert size > 200
        assert posterior.draws[name].mean() == pytest.approx(mean, abs=3.5 * sd / np.sqrt(size))
        assert posterior.draws[name].std() == pytest.approx(sd, rel=3.5 / np.sqrt(size))


@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
def test_ranks_of_values_drawn_from_the_prior_are_uniform():
    rng, ranks = np.random.default_rng(0), []
    for _ in range(25):
        values = {name.removeprefix("params."): prior.rvs(random_state=rng) for name, prior in PRIORS.items()}
        y = MODEL.replace_params(**values).sample(8, seed=rng).observations
        draws = lt.sample_posterior(MODEL, y, draws=30, chains=1, warmup=100, priors=PRIORS, seed=rng).draws
        ranks += [(draws[f"params.{name}"] < value).mean() for name, value in values.items()]

    assert stats.kstest(ranks, "uniform").pvalue > 0.01


@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
def test_sampler_starts_where_the_likelihood_is_zero():
    """Uniform observations of unknown width have a Pareto posterior."""
    model = lt.StateSpace(
        lambda rng: 0.0,
        lambda x: x,
        lambda y, x, params: stats.uniform.logpdf(y[0], 0, params["width"]),
        params={"width": 1.0},
        constraints={"width": "positive"},
    )
    y = np.linspace(0.1, 3, 10)

    posterior = lt.sample_posterior(model, y, draws=200, chains=2, priors={"params.width": stats.pareto(2, scale=0.5)})

    assert np.median(posterior.draws["params.width"]) == pytest.approx(stats.pareto(12, scale=3).median(), abs=0.08)


def test_forecast_and_smoothed_quantiles_pool_all_draws():
    y, scales = np.array([0.5, -1.0, 3.0]), np.repeat([0.2, 3.0], 10)[None]
    posterior = Posterior(MODEL, {"params.scale": scales}, {"params.scale": "Two equally likely values"})
    exact_models = [lt.LinearGaussian(0.5, 1, scale**2, 1, 0, 1) for scale in (0.2, 3.0)]

    forecast_quantiles = posterior.forecast(y, steps=2).quantile(0.9)
    state_quantiles = posterior.smooth(y).quantile(0.8)

    forecast_levels = np.mean([model.forecast(y, steps=2).cdf(forecast_quantiles) for model in exact_models], axis=0)
    smoothed = [model.smooth(y) for model in exact_models]
    state_levels = [stats.norm.cdf(state_quantiles, each.means, np.sqrt(each.covariances[..., 0])) for each in smoothed]
    np.testing.assert_allclose(forecast_levels, 0.9, atol=0.01)
    np.testing.assert_allclose(np.mean(state_levels, axis=0), 0.8, atol=0.025)
