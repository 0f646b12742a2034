"""A lookahead leaves the likelihood unbiased, and lowers its variance where the data is surprising."""

import numpy as np
import pytest
from scipy import stats

import latentia as lt
from latentia.estimation.particles.likelihood import FilterSettings, ParticleLikelihood, average_estimates
from latentia.inference.particles.lookahead import create_lookahead

# The third component is constant, and the fourth repeats the first, so the particles' covariance is singular.
MODEL = lt.StateSpace(
    lambda rng: (level := rng.normal(), rng.normal(0, 0.3), 7.0, 2 * level),
    lambda x, rng: (level := x[0] + x[1] + rng.normal(0, 0.3), x[1] + rng.normal(0, 0.1), 7.0, 2 * level),
    lambda y, x: stats.norm.logpdf(y[0], x[0]),
)
EXACT_MODEL = lt.LinearGaussian([[1, 1], [0, 1]], [[1, 0]], np.diag([0.09, 0.01]), 1, [0, 0], np.diag([1, 0.09]))
DATA = lt.Data([0, 0, 0, 0, 0, 0, np.nan, 4, 6, 9, 11, -1, 0.5, np.nan, 2, np.nan], lengths=[11, 5])


def estimate_repeatedly(likelihood, settings):
    values = likelihood.estimate_many([None] * 200, settings, np.random.default_rng(0))
    estimate, error = average_estimates(values)
    assert estimate == pytest.approx(EXACT_MODEL.log_likelihood(DATA), abs=4 * error)
    return values.var()


def test_learned_lookahead_is_unbiased_and_lowers_the_variance():
    likelihood = ParticleLikelihood(MODEL, MODEL.prepare_data(DATA))

    settings = likelihood.choose_settings(None, 1.0, (1000, 1000), np.random.default_rng(1))

    plain_variance = estimate_repeatedly(likelihood, FilterSettings(settings.particle_count))
    assert estimate_repeatedly(likelihood, settings) < plain_variance / 4


def test_arbitrary_lookahead_is_unbiased():
    table = np.random.default_rng(2).uniform(0, 0.2, create_lookahead(16, 4).shape)
    table[[10, 15]] = 0

    estimate_repeatedly(ParticleLikelihood(MODEL, MODEL.prepare_data(DATA)), FilterSettings(3000, lookahead=table))
