"""Resolution detection, density bounds and cell probabilities."""

from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from support import read_dataset

import latentia as lt
from latentia.emissions.resolution import detect_resolutions

MATRIX = [[0.95, 0.05], [0.05, 0.95]]


class Laplace(lt.Emission):
    parameters: ClassVar = {"centers": "real", "widths": "positive"}

    def log_density(self, y, centers, widths):
        return -abs(y - centers) / widths - np.log(2 * widths)


class Normal(lt.Emission):
    parameters: ClassVar = {"means": "real", "deviations": "positive"}

    def log_density(self, y, means, deviations):
        return -(((y - means) / deviations) ** 2) / 2 - np.log(deviations * np.sqrt(2 * np.pi))


def sample_regimes(means=(20, 20), deviations=(0.3, 2), row_count=1500):
    sample = lt.HMM(2, lt.Gaussian(means, np.square(deviations)), MATRIX, "stationary").sample(row_count, seed=1)
    return sample.observations[:, 0], sample.states


def replace_fraction(values, replacements, fraction):
    return np.where(np.random.default_rng(0).random(len(values)) < fraction, replacements, values)


def compute_accuracy(model, y, states):
    accuracy = (model.decode(y).states == states).mean()
    return max(accuracy, 1 - accuracy)


def compute_peak_density(model, values):
    models = [lt.HMM(2, model.emission, np.eye(2), initial) for initial in np.eye(2)]
    return max(np.exp(each.filter(values).log_densities).max() for each in models)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (np.round, 1),
        (lambda y: y.round(1), 0.1),
        (lambda y: (y * 3).round() / 3 + 0.123, 1 / 3),
        (lambda y: (y * 4).round() / 4 + 1e8, 0.25),
        (lambda y: y.round() * 1e-9, 1e-9),
        (lambda y: (y.round() - 32) / 1.8, 1 / 1.8),
        (lambda y: ((y.round() - 32) / 1.8).round(1), 1 / 1.8),
        (lambda y: (y.round(1) + 1000).astype(np.float32), 0.1),
        (lambda y: np.diff((y - 20).cumsum().round(1).astype(np.float32)), 0.1),
        (lambda y: replace_fraction(y.round(), np.nan, 0.3), 1),
        (lambda y: replace_fraction(y.round(), 20.1, 0.02), 1),
        (lambda y: replace_fraction(y.round(), y.round() + 0.5, 0.02), 1),
        (lambda y: replace_fraction(y.round(), y, 0.15), 1),
        (lambda y: 10 * (np.arange(len(y)) % 3) + np.clip(y - 20, -1.4, 1.4).round() * (abs(y - 20) > 3), 1),
        (lambda y: replace_fraction(y.round(1), y.round(), 0.5), 1),
        (lambda y: replace_fraction(y.round(1), y.round(), 0.1), 0.1),
        (lambda y: 10 * (np.arange(len(y)) % 5) + np.random.default_rng(0).normal(0, 0.4, len(y)).round(), 1),
        (lambda y: np.log(y.round()), np.log(23 / 21) / 2),
        (lambda y: y, 0),
        (lambda y: y.astype(np.float32), 0),
        (lambda y: np.clip(y, 19, 22), 0),
        (lambda y: np.r_[y[:100], np.repeat([0, 50, 100], 1000)], 0),
        (lambda y: np.repeat(y[:300], 5), 0),
        (lambda y: 0 * y, 0),
    ],
)
def test_resolution_is_detected(transform, expected):
    values = transform(sample_regimes()[0]).astype(float)
    assert detect_resolutions(values[:, None])[0] == pytest.approx(expected, rel=0.02, abs=0)


@pytest.mark.parametrize(
    "emission",
    [
        lt.Gaussian(),
        lt.Gaussian(structure="diagonal"),
        lt.Gaussian(prior=lt.InverseWishart(1e-3, 1e-9)),
        lt.StudentT(),
        lt.LogNormal(),
        lt.Gamma(),
        lt.Beta(),
        lt.VonMises(),
        lt.Mixture(2, lt.Gaussian()),
        lt.Independent([lt.ZeroInflated(lt.Gamma())]),
        Laplace(),
        Normal(),
    ],
    ids=lambda emission: type(emission).__name__,
)
def test_no_family_collapses_onto_a_grid_value(emission):
    y, states = sample_regimes()
    y = y.round() / 50
    fit = lt.fit(lt.HMM(2, emission), y, starts=4)
    assert fit.converged and not fit.degenerate
    assert 0.9 < compute_peak_density(fit.model, np.unique(y)) / 50 < 1 + 1e-8
    assert compute_accuracy(fit.model, y, states) > 0.9
    assert np.diff(fit.history).min() > -1e-8


@pytest.mark.parametrize(
    "model", [lt.HMM(2, lt.Autoregressive(1)), lt.MixtureModel(2, lt.Gaussian()), lt.ClusterWeighted(2)]
)
def test_other_gaussian_models_respect_the_floor(model):
    fitted = lt.fit(model, sample_regimes()[0].round(), starts=4).model
    for part in (fitted.emission, getattr(fitted, "context", fitted.emission)):
        assert part.covariances.min() >= (1 - 1e-12) / (2 * np.pi)


@pytest.mark.parametrize("value", [1, 3, 40])
@pytest.mark.parametrize("emission", [lt.Gamma(), lt.LogNormal(), lt.Beta()])
def test_skewed_families_reach_the_bound_near_zero(emission, value):
    y = np.r_[np.full(100, value), np.random.default_rng(0).integers(60, 90, 100)] / 100
    fit = lt.fit(lt.HMM(2, emission), y, starts=2)
    assert fit.converged and 0.85 < compute_peak_density(fit.model, np.arange(1, 100) / 100) / 100 < 1 + 1e-8


def test_full_covariance_is_the_constrained_maximum():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(400, 3)) @ [[0.3, 0.02, 1], [0, 0.03, 0.5], [0, 0, 0.4]]
    y = np.c_[latent[:, 0].round(), latent[:, 1].round(1), latent[:, 2]]
    floor, target = np.diag([1, 0.01, 0]) / (2 * np.pi), np.cov(y.T, bias=True)

    def compute_loss(root):
        covariance = floor + root.reshape(3, 3) @ root.reshape(3, 3).T
        return np.linalg.slogdet(covariance)[1] + np.trace(np.linalg.solve(covariance, target))

    root = optimize.minimize(compute_loss, np.linalg.cholesky(target).ravel(), tol=1e-10).x.reshape(3, 3)
    actual = lt.fit(lt.HMM(1, lt.Gaussian()), y).model.emission.covariances[0]
    assert_allclose(actual, floor + root @ root.T, atol=1e-5)


@pytest.mark.parametrize("structure", ["full", "diagonal", "spherical"])
@pytest.mark.parametrize("tied", [False, True])
def test_every_structure_is_bounded_with_missing_cells(structure, tied):
    y = sample_regimes((20, 21), (0.2, 0.2))[0]
    y = np.c_[replace_fraction(y.round(), np.nan, 0.1), (y + np.random.default_rng(1).normal(0, 0.1, len(y))).round()]
    fit = lt.fit(lt.HMM(2, lt.Gaussian(structure=structure, tied=tied)), y, starts=2)
    assert_allclose(np.linalg.eigvalsh(fit.model.emission.covariances).min(), 1 / (2 * np.pi))


def test_fixed_variances_and_pure_maximum_likelihood_are_not_bounded():
    y = sample_regimes((20, 20), (0.3, 0.3))[0].round()
    assert_allclose(lt.fit(lt.HMM(1, lt.Gaussian(prior=None)), y).model.emission.covariances, y.var())
    partly_fixed = lt.Gaussian([20, 20], [0.01, 0.01], fixed={"covariances": [True, False]})
    assert_allclose(lt.fit(lt.HMM(2, partly_fixed), y).model.emission.covariances.ravel()[0], 0.01)


def test_two_resolutions_in_one_column_do_not_cause_a_collapse():
    y, states = sample_regimes()
    y = np.r_[y[:750].round(), y[750:].round(1)]
    assert compute_accuracy(lt.fit(lt.HMM(2, lt.Gaussian()), y).model, y, states) > 0.9


def test_more_states_do_not_fit_the_geyser_durations_worse():
    y = read_dataset("geyser.csv")["duration"]
    assert (np.diff([lt.fit(lt.HMM(count, lt.Gaussian()), y).log_likelihood for count in (2, 3, 5)]) > 0).all()


def test_units_do_not_change_the_fit():
    y = sample_regimes()[0].round()
    fahrenheit, celsius = (lt.fit(lt.HMM(2, lt.Gaussian()), v, starts=2).model for v in (y, (y - 32) / 1.8))
    assert_allclose(
        np.sort(fahrenheit.emission.covariances.ravel()),
        np.sort(celsius.emission.covariances.ravel()) * 1.8**2,
        rtol=1e-4,
    )


@pytest.mark.parametrize("criterion", ["bic", "icl", "holdout"])
def test_selection_prefers_the_count_family_on_counts(criterion):
    y = lt.HMM(2, lt.Poisson([0.05, 4]), MATRIX, "stationary").sample(1500, seed=1).observations
    emissions = [lt.Gaussian(), lt.StudentT(), lt.ZeroInflated(lt.Gamma()), lt.Poisson()]
    ranked = lt.select([lt.HMM(2, emission) for emission in emissions], y, criterion=criterion, starts=2)
    assert isinstance(ranked.best.model.emission, lt.Poisson) and "grid cell" in " ".join(str(ranked).split())


@pytest.mark.parametrize(
    ("emission", "build_distribution"),
    [
        (lt.Gaussian(), lambda e: stats.norm(e.means.item(), e.covariances.item() ** 0.5)),
        (lt.Gamma(), lambda e: stats.gamma(e.shapes.item(), scale=e.scales.item())),
        (lt.VonMises(), lambda e: stats.vonmises(e.concentrations.item(), e.means.item())),
        (Normal(), lambda e: stats.norm(e.means.item(), e.deviations.item())),
    ],
)
def test_selection_scores_are_cell_probabilities(emission, build_distribution):
    y = np.random.default_rng(0).normal(5, 0.7, 300).round() / 4
    ranked = lt.select([lt.HMM(1, emission)], y, criterion="aic")
    distribution = build_distribution(ranked.best.model.emission)
    expected = np.log(distribution.cdf(y + 0.125) - distribution.cdf(y - 0.125)).sum()
    assert ranked.scores[0] == pytest.approx(4 - 2 * expected, abs=1e-6)


def test_correlated_cell_probabilities_are_close_to_the_integral():
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[2, 1], [1, 2]], 100).round()
    ranked = lt.select([lt.HMM(1, lt.Gaussian())], y, criterion="aic")
    emission = ranked.best.model.emission
    distribution = stats.multivariate_normal(emission.means[0], emission.covariances[0])
    expected = np.log(distribution.cdf(y + 0.5, lower_limit=y - 0.5)).sum()
    assert ranked.scores[0] == pytest.approx(10 - 2 * expected, abs=0.1)


def test_selection_between_hidden_markov_and_continuous_models_is_free_of_units():
    y = sample_regimes(row_count=300)[0].round()
    models = [lt.HMM(2, lt.Gaussian()), lt.ClusterWeighted(2), lt.structural()]
    assert_allclose(lt.select(models, y, starts=2).scores, lt.select(models, y / 100, starts=2).scores, atol=0.05)
