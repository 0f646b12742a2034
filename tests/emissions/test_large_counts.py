"""Count distributions at large means, against 60-digit arithmetic and against sums of probabilities."""

from decimal import Decimal, localcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import latentia as lt


def build_model(emission):
    return lt.HMM(1, emission, [[1]], [1])


def compute_log_factorial(count):
    """Stirling's series, which is exact to 1e-20 for the counts used here."""
    return (count + Decimal("0.5")) * count.ln() - count + Decimal(np.log(2 * np.pi) / 2) + 1 / (12 * count)


@pytest.mark.parametrize("mean", [1e7, 1e12, 1e15])
def test_log_probabilities_keep_their_precision(mean):
    count = mean + round(1.5 * mean**0.5)
    with localcontext(prec=60):
        y, m, n = Decimal(count), Decimal(mean), Decimal(4 * mean)
        poisson = y * m.ln() - m - compute_log_factorial(y)
        binomial = compute_log_factorial(n) - compute_log_factorial(y) - compute_log_factorial(n - y)
        binomial += y * Decimal("0.25").ln() + (n - y) * Decimal("0.75").ln()
        negative_binomial = compute_log_factorial(y + n - 1) - compute_log_factorial(n - 1) - compute_log_factorial(y)
        negative_binomial += n * Decimal("0.8").ln() + y * Decimal("0.2").ln()
    trials = int(4 * mean)
    cases = [
        (lt.Poisson([mean]), [count], poisson),
        (lt.Binomial(trials, [0.25]), [count], binomial),
        (lt.NegativeBinomial([mean], [4 * mean]), [count], negative_binomial),
        (lt.Multinomial(trials, [[0.25, 0.75]]), [count, trials - count], binomial),
        (lt.Multinomial(trials, [[0.25, 0.5, 0.25]]), [count, np.nan, np.nan], binomial),
        (lt.Multinomial(None, [[0.125, 0.375, 0.5]]), [count, trials - count, np.nan], binomial),
    ]
    for emission, row, expected in cases:
        assert build_model(emission).log_likelihood(np.array([row] * 4)) / 4 == pytest.approx(float(expected), abs=1e-7)


def test_negative_binomial_cdf_at_the_poisson_limit():
    prediction = build_model(lt.NegativeBinomial([1e12], [1e20])).predictive([1e12])
    assert_allclose(prediction.cdf(1e12 + 1e6), special.ndtr(1), atol=1e-6)


def test_poisson_cdf_matches_summed_probabilities_in_the_tails():
    rate = 1e8
    counts = np.arange(rate - 12e4, rate + 1)
    model = build_model(lt.Poisson([rate]))
    expected = np.exp(model.filter(counts).log_densities).cumsum()[40_000::10_000]
    counts = counts[40_000::10_000]
    assert_allclose(model.predictive(counts).cdf(counts)[:, 0], expected, rtol=1e-8)
    assert_allclose(model.residuals([rate + 7e4]), 7, atol=1e-3)


@pytest.mark.parametrize("rate", [2e6, 1e10, 1e13, 1e15])
@pytest.mark.parametrize("level", [1e-9, 0.05, 0.5, 0.999])
def test_poisson_quantile_is_the_least_count_that_reaches_the_level(rate, level):
    prediction = build_model(lt.Poisson([rate])).predictive([rate])
    quantile, score = prediction.quantile(level), special.ndtri(level)
    assert prediction.cdf(quantile - 1) < level <= prediction.cdf(quantile)
    assert abs(quantile - (rate + score * rate**0.5 + (score**2 - 1) / 6)) <= 1
