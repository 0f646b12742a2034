"""The samplers of a log density on known distributions, and the convergence diagnostics against ArviZ."""

import numpy as np
import pytest
from scipy import special

import latentia as lt
from latentia.estimation.posterior.convergence import compute_bulk_ess, compute_r_hat, compute_tail_ess
from latentia.estimation.posterior.hamiltonian import HamiltonianSampler
from latentia.estimation.posterior.metropolis import MetropolisSampler
from latentia.estimation.posterior.sampler import Approximation


def run_sampler(log_density, draw_count, uses_threads=False, gradient=None):
    options = Approximation(np.zeros(2), np.eye(2)), np.random.default_rng(0), uses_threads, lambda *_: None
    if gradient:
        sampler = HamiltonianSampler([log_density] * 2, [gradient] * 2, *options)
    else:
        sampler = MetropolisSampler([log_density] * 2, *options)
    sampler.run_warmup(500)
    sampler.run_sampling(draw_count)
    return sampler.get_draws()


def compute_skewed_density(x, rng=None):
    """exp(x0) is Gamma(2), and x1 is N(3 x0, 1)."""
    return 2 * x[0] - np.exp(x[0]) - (x[1] - 3 * x[0]) ** 2 / 2


def estimate_skewed_density(x, rng):
    noise_sd = 0.5 + 0.4 * np.tanh(x[0])
    return compute_skewed_density(x) + rng.normal(-(noise_sd**2) / 2, noise_sd)


def differentiate_skewed_density(x):
    return np.array([2 - np.exp(x[0]) + 3 * (x[1] - 3 * x[0]), 3 * x[0] - x[1]])


@pytest.mark.parametrize(
    ("log_density", "gradient"),
    [
        (compute_skewed_density, None),
        (estimate_skewed_density, None),
        (compute_skewed_density, differentiate_skewed_density),
        (compute_skewed_density, lambda x: 0.9 * differentiate_skewed_density(x + 0.02)),
    ],
    ids=["metropolis", "pseudo_marginal", "hamiltonian", "inaccurate_gradient"],
)
def test_moments_match_closed_form(log_density, gradient):
    draws = run_sampler(log_density, 4000, gradient=gradient)
    x, residuals = draws[..., 0], draws[..., 1] - 3 * draws[..., 0]
    expectations = [(x, special.digamma(2)), (np.exp(x), 2), (np.exp(2 * x), 6), (residuals, 0), (residuals**2, 1)]
    for values, expected in expectations:
        assert abs(values.mean() - expected) < 4 * values.std() / np.sqrt(compute_bulk_ess(values))


def test_mixture_proposal_matches_crossed_ridges():
    """The target is an equal mixture of two normals, each with standard deviations 1 and 0.1 on different axes."""
    options = Approximation(np.zeros(2), np.eye(2)), np.random.default_rng(0), False, lambda *_: None
    precisions = np.array([[1, 100], [100, 1]])
    sampler = MetropolisSampler([lambda x, _: np.logaddexp(*(-precisions @ x**2 / 2))] * 2, *options, can_refine=True)
    sampler.run_warmup(1000)
    sampler.run_sampling(1500)
    x, y = np.moveaxis(sampler.get_draws(), 2, 0)
    assert sampler._mixture
    for values, expected in (x, 0), (abs(x), 0.55 * np.sqrt(2 / np.pi)), (1.0 * (abs(x) > abs(y)), 0.5):
        assert abs(values.mean() - expected) < 4 * values.std() / np.sqrt(compute_bulk_ess(values))


def test_draws_do_not_depend_on_threads():
    expected = run_sampler(estimate_skewed_density, 50)
    np.testing.assert_array_equal(run_sampler(estimate_skewed_density, 50, uses_threads=True), expected)


def test_zero_density_is_rejected():
    with pytest.raises(lt.ModelError, match="density is zero"):
        run_sampler(lambda *_: -np.inf, 1)


@pytest.mark.parametrize(
    ("seed", "shape", "correlation", "shift", "expected"),
    [  # ArviZ 1.4.0: rhat, ess(method="bulk") and ess(method="tail", prob=(0.05, 0.95)).
        (0, (4, 500), 0.8, 0, (1.0162486420511103, 198.76879846494214, 345.51669339124146)),
        (1, (3, 101), -0.5, 0, (1.000704497685217, 743.1363764158988, 283.3173654887079)),
        (2, (2, 60), 0.3, 1, (1.1092676447851904, 18.353926637333146, 97.91209507463012)),
    ],
)
def test_diagnostics_match_arviz(seed, shape, correlation, shift, expected):
    noise = np.random.default_rng(seed).standard_normal(shape)
    for index in range(1, shape[1]):
        noise[:, index] += correlation * noise[:, index - 1]
    draws = np.exp(noise + shift * np.arange(shape[0])[:, None])
    actual = compute_r_hat(draws), compute_bulk_ess(draws), compute_tail_ess(draws)
    assert actual == pytest.approx(expected, rel=1e-10)
