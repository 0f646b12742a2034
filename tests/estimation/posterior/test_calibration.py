"""Calibration on data simulated from the prior. Each check also runs on a deliberately wrong sampler, and must fail.

`benchmarks/calibration.py` runs more replicates.
"""

import numpy as np
import pytest
from scipy import stats

import latentia as lt
from latentia.estimation.posterior import priors
from latentia.estimation.posterior.hamiltonian import HamiltonianSampler
from latentia.estimation.posterior.metropolis import MetropolisSampler
from latentia.estimation.posterior.proposal import MixtureProposal
from latentia.estimation.posterior.sampler import Approximation

SIGNIFICANCE = 0.003
UNIFORM_START = lt.Initial([0.5, 0.5], fixed="probs")


@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
@pytest.mark.parametrize("is_correct", [True, False])
def test_ranks_among_gibbs_draws_are_uniform(monkeypatch, is_correct):
    """Simulation-based calibration (Talts et al. 2018). The wrong sampler applies the Jacobian of the rates twice."""
    if not is_correct:
        monkeypatch.setattr(priors, "_find_terms", lambda *_: priors.PriorTerms(power=1.0, rate=1.0))
    rng, prior, ranks = np.random.default_rng(0), stats.expon(), []
    for _ in range(60):
        rates, stay_probs = np.sort(prior.rvs(2, random_state=rng)), rng.random(2)
        matrix = [[stay_probs[0], 1 - stay_probs[0]], [1 - stay_probs[1], stay_probs[1]]]
        counts = lt.HMM(2, lt.Poisson(rates), matrix, UNIFORM_START).sample(4, seed=rng).observations
        model = lt.HMM(2, lt.Poisson([0.5, 2]), np.full((2, 2), 0.5), UNIFORM_START)
        options = {"draws": 100, "chains": 1, "warmup": 100, "priors": {"emission.rates": prior}, "seed": rng}
        draws = lt.sample_posterior(model, counts, **options).draws
        order = draws["emission.rates"][0, 0, :, 0].argsort()
        values = [draws["emission.rates"][0, :, :, 0], draws["transitions.matrix"][0].diagonal(axis1=1, axis2=2)]
        ranks.append((np.hstack([each[:, order] for each in values]) < [*rates, *stay_probs]).mean(axis=0))
    assert (stats.kstest(ranks, "uniform").pvalue.min() > SIGNIFICANCE) == is_correct


@pytest.mark.parametrize("is_correct", [True, False])
@pytest.mark.parametrize("method", ["metropolis", "mixture", "hamiltonian"])
def test_steps_preserve_joint_distribution(monkeypatch, method, is_correct):
    """Geweke's (2004) test, restarted from the prior so that replicates are independent. x is a log Poisson rate.

    The wrong sampler omits the ratio of the proposal densities, or the change in kinetic energy.
    """
    if not is_correct:
        test_proposal = MetropolisSampler._test_proposal

        def omit_correction(self, chain, position, correction, gradient=None):
            return test_proposal(self, chain, position, 0.0, gradient)

        monkeypatch.setattr(MetropolisSampler, "_test_proposal", omit_correction)
    rng, counts, rates = np.random.default_rng(0), np.zeros(2), []

    def compute_log_density(x, _):
        return (2 + counts) @ x - 2 * np.exp(x).sum()

    options = Approximation(np.full(2, 0.4), 0.6 * np.eye(2)), rng, False, lambda *_: None
    sampler = MetropolisSampler([compute_log_density], *options)
    if method == "mixture":
        sampler._mixture = MixtureProposal(rng.normal(0.4, 0.6, (200, 2)), 200, options[0], 2, rng)
    if method == "hamiltonian":
        sampler = HamiltonianSampler([compute_log_density], [lambda x: 2 + counts - 2 * np.exp(x)], *options)
    chain = sampler._chains[0]
    for _ in range(300):
        chain.position = np.log(rng.gamma(2, size=2))
        for _ in range(5):
            counts[:] = rng.poisson(np.exp(chain.position))
            chain.value, chain.gradient = compute_log_density(chain.position, rng), None
            sampler.run_sampling(2)
        rates.extend(np.exp(chain.position))
    assert (stats.kstest(rates, stats.gamma(2).cdf).pvalue > SIGNIFICANCE) == is_correct
