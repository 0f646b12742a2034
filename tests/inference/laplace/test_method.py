import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import read_dataset

import latentia as lt
from latentia.inference.laplace.prediction import SignalMixture

FAMILIES = {
    "poisson": ({}, {}, lambda signal: stats.poisson(np.exp(signal))),
    "negative_binomial": ({}, {"dispersion": 0.25}, lambda signal: stats.nbinom(4, 4 / (4 + np.exp(signal)))),
    "binomial": ({"trials": 9}, {}, lambda signal: stats.binom(9, special.expit(signal))),
    "gamma": ({}, {"dispersion": 0.25}, lambda signal: stats.gamma(4, scale=np.exp(signal) / 4)),
}


def create_model(family, level_variance=0.1):
    arguments, params, _ = FAMILIES[family]
    return lt.structural(family=family, params={"level_variance": level_variance, **params}, **arguments)


def run_grid_smoother(family, y, grid):
    """Return the exact log-likelihood, and the filtered and smoothed probabilities of a random-walk signal."""
    distribution, spacing = FAMILIES[family][2](grid), grid[1] - grid[0]
    density = distribution.pdf if family == "gamma" else distribution.pmf
    likelihoods = [np.ones(len(grid)) if np.isnan(value) else density(value) for value in y]
    transition = stats.norm(grid, 0.1**0.5).pdf(grid[:, None]) * spacing
    forward, backward = [likelihoods[0] * spacing / np.sqrt(2 * np.pi)], [np.ones(len(grid))]
    for t in range(1, len(y)):
        forward.append(transition @ forward[-1] * likelihoods[t])
        backward.insert(0, transition @ (backward[0] * likelihoods[-t]))
    filtered, smoothed = np.array(forward), np.array(forward) * backward
    return np.log(forward[-1].sum()), *(each / each.sum(axis=1, keepdims=True) for each in (filtered, smoothed))


@pytest.mark.parametrize("family", FAMILIES)
def test_posterior_matches_a_grid(family):
    model, grid = create_model(family), np.linspace(-5, 6, 300)
    y = np.array([4, 2, 5, 1, np.nan, 3, 1, 1, 6, 2, 8, 5])
    log_likelihood, filtered, smoothed = run_grid_smoother(family, y, grid)
    result, means = model.smooth(y), smoothed @ grid
    assert result.ess.item() > 1000
    assert model.log_likelihood(y) == pytest.approx(log_likelihood, abs=0.05)
    np.testing.assert_allclose(result.means[:, 0], means, atol=0.004)
    assert abs(result.modes[:, 0] - means).max() > 0.008
    np.testing.assert_allclose(result.covariances.ravel(), smoothed @ grid**2 - means**2, rtol=0.04)
    np.testing.assert_allclose(model.filter(y).means[5:, 0], filtered[5:] @ grid, atol=0.03)
    np.testing.assert_allclose(model.sample_states(y, 2000, seed=0).mean(axis=0)[:, 0], means, atol=0.03)

    forecast, predicted = model.forecast(y), run_grid_smoother(family, np.append(y, np.nan), grid)[1][-1]
    conditional = FAMILIES[family][2](grid)
    assert forecast.means.item() == pytest.approx(predicted @ conditional.mean(), rel=0.01)
    assert forecast.cdf(4).item() == pytest.approx(predicted @ conditional.cdf(4), abs=0.005)
    draws = forecast.sample(20_000, seed=0)
    assert (draws.mean(), draws.var()) == pytest.approx((forecast.means.item(), forecast.variances.item()), rel=0.08)


@pytest.mark.parametrize("family", FAMILIES)
def test_predictive_distribution_matches_direct_integration(family):
    means, sds, scores = np.array([-2.0, 1, 9, 2]), np.array([1.0, 1e-3, 0.3, 2]), np.linspace(-8, 8, 8001)[:, None]
    distribution = SignalMixture(create_model(family).create_family(None), means, sds**2)
    conditional, weights = FAMILIES[family][2](means + sds * scores), special.softmax(-(scores[:, 0] ** 2) / 2)
    for level in (0.05, 0.9):
        quantiles = distribution.quantile(level)
        expected = weights @ conditional.cdf(quantiles[:, 0])
        np.testing.assert_allclose(distribution.cdf(quantiles)[:, 0], expected, atol=1e-5)
        assert (expected > level - 1e-5).all() and (
            weights @ conditional.cdf(quantiles[:, 0] * 0.999 - 1e-9) < level
        ).all()


def test_van_killed():
    table = read_dataset("van_killed.csv")[["van_killed", "law"]]
    fixed_season = {"params": {"season_12_variance": 0}, "fixed": "season_12_variance"}
    fit = lt.fit(lt.structural(seasons=12, regressors=["law"], family="poisson", **fixed_season), table)
    assert fit.log_likelihood == pytest.approx(-500.816872, abs=1e-6)
    assert fit.model.params["level_variance"] == pytest.approx(0.00059523, rel=1e-3)
    smoothed = fit.model.smooth(table)
    assert smoothed.modes[-1, -1] == pytest.approx(-0.27639, abs=2e-5)
    assert smoothed.components["law"][-1] == pytest.approx(-0.279, abs=1e-3)
    assert smoothed.component_sds["law"][-1] == pytest.approx(0.148, abs=2e-3)
    assert "level_variance" in repr(fit) and fit.parameters()["standard_error"][0] > 0


def test_filter_is_causal_and_a_saved_stream_continues_it(tmp_path):
    params = {"level_variance": 0.02, "season_3_variance": 0.001, "ar_variance": 0.1, "ar_coefficients": [0.5]}
    model = lt.structural(seasons=3, regressors=["x"], ar=1, family="binomial", trials="n", params=params)
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame({"n": rng.integers(0, 9, 40), "x": rng.normal(size=40)})
    table = inputs.assign(y=model.sample(inputs, seed=0).observations[:, 0])
    assert (table.y <= table.n).all()
    filtered, stream = model.filter(table), model.stream()
    np.testing.assert_allclose(stream.update(table[:20]).means[10:], filtered.means[10:20], atol=1e-6)
    stream.save(tmp_path / "stream.json")
    stream = lt.load(tmp_path / "stream.json")
    forecast = stream.forecast(future=inputs[20:21])
    np.testing.assert_allclose(forecast.means[0], model.predictive(table).means[20], atol=1e-6)
    np.testing.assert_allclose(stream.update(table[20:]).means, filtered.means[20:], atol=1e-6)
    assert stream.log_likelihood == pytest.approx(filtered.log_likelihood)


def test_long_sparse_counts_are_calibrated():
    model = lt.structural(False, ar=1, family="poisson", params={"ar_variance": 0.4, "ar_coefficients": [0.8]})
    sample = model.sample(1500, seed=0)
    smoothed, residuals = model.smooth(sample.observations), model.residuals(sample.observations)
    assert smoothed.ess.item() == 0
    errors = (smoothed.means - sample.states)[:, 0] / smoothed.component_sds["ar"]
    for scores in (errors, residuals):
        assert abs(scores.mean()) < 0.1 and abs(scores.std() - 1) < 0.06


@pytest.mark.parametrize(
    ("family", "y", "message"),
    [
        ("poisson", [1, 2.5], "2.5 at row 1"),
        ("binomial", [1, 10], "from 0 to trials"),
        ("gamma", [1, 0], "positive numbers"),
        ("poisson", [0, 0, 0], "no finite estimate"),
    ],
)
def test_invalid_observations_are_rejected(family, y, message):
    with pytest.raises(lt.DataError, match=message):
        create_model(family).log_likelihood(y)
