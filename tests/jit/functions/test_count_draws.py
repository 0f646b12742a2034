"""Compiled binomial and Poisson draws, whose method depends on the mean in each lane."""

import numpy as np
import pytest
from scipy import stats

from latentia.jit.functions.adapter import FunctionAdapter
from latentia.jit.functions.signatures import CallSignature

ROW = np.zeros(2)
DRAW_COUNT = 30_000
PROBABILITIES = [1e-3, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 0.999]


def compile_function(function, output_count=1):
    call = CallSignature("dynamics", (("x", "x", 0, 2),), output_count, 0, random=True)
    adapter = FunctionAdapter(call, function, width=16)
    assert adapter.handle[0], adapter.code
    return adapter


def draw_interleaved(function, cases):
    """Return draws of shape (cases, DRAW_COUNT). Neighboring lanes have different parameters."""
    points = np.tile(np.transpose(cases), DRAW_COUNT)
    return compile_function(function)(ROW, points, 3)[0].reshape(DRAW_COUNT, len(cases)).T


def assert_distribution(draws, distribution):
    quantiles = distribution.ppf(PROBABILITIES)
    expected, actual = distribution.cdf(quantiles), (draws[:, None] <= quantiles).mean(axis=0)
    assert (abs(actual - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / len(draws))).all()
    assert distribution.pmf(draws).min() > 0


def test_binomial_draws_match_the_distribution():
    cases = [(0, 0.3), (1, 0.5), (7, 0), (7, 1), (20, 0.97), (299, 0.5), (301, 0.5), (1e4, 0.8), (1e15, 3e-15)]

    for draws, (n, p) in zip(draw_interleaved(lambda x, rng: rng.binomial(*x), cases), cases, strict=True):
        assert_distribution(draws, stats.binom(int(n), p))


def test_poisson_draws_match_the_distribution():
    cases = [(mean, 0) for mean in (0, 0.01, 1, 12.5, 149.9, 150, 1e6)]

    for draws, (mean, _) in zip(draw_interleaved(lambda x, rng: rng.poisson(x[0]), cases), cases, strict=True):
        assert_distribution(draws, stats.poisson(mean))


def test_repeated_thinning_is_binomial():
    def thin_repeatedly(x, rng):
        count = x[0]
        for _ in range(12):
            count -= rng.binomial(count, -np.expm1(-x[1] / 12))
        return count

    cases = [(500, 0.7), (5000, 4.0)]

    for draws, (n, rate) in zip(draw_interleaved(thin_repeatedly, cases), cases, strict=True):
        assert_distribution(draws, stats.binom(n, np.exp(-rate)))


@pytest.mark.parametrize("point", [(-1, 0.5), (5, -0.1), (5, 1.1), (0, np.nan), (np.inf, 0.0)])
def test_invalid_binomial_parameters_raise_the_error_of_numpy(point):
    with pytest.raises((ValueError, OverflowError)):
        compile_function(lambda x, rng: rng.binomial(*x))(ROW, np.array(point, float)[:, None])


def test_log1p_and_expm1_keep_their_relative_accuracy():
    magnitudes = np.geomspace(1e-300, 0.999, 2000)
    points = np.concatenate([-magnitudes, magnitudes, np.linspace(-0.999, 3, 999), [0, 700]])

    actual = compile_function(lambda x, rng: (np.log1p(x[0]), np.expm1(x[0])), 2)(ROW, np.array([points, points]))

    np.testing.assert_allclose(actual, [np.log1p(points), np.expm1(points)], rtol=2e-15)
