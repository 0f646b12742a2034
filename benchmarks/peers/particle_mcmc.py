"""Particle marginal Metropolis-Hastings in particles."""

import numpy as np

from benchmarks.peers.nonlinear import VOLATILITY_MEAN, VOLATILITY_NOISE, VOLATILITY_PERSISTENCE


def prepare_particles(y, particle_count, iteration_count):
    from particles import distributions, mcmc, state_space_models

    class ScalarPrior(distributions.StructDist):
        def logpdf(self, theta):
            # PMMH assigns this to an array element, which NumPy 2.5 allows only for a scalar.
            return super().logpdf(theta).item()

    laws = {"mu": distributions.Normal(0, 2), "rho": distributions.Uniform(-1, 1), "sigma": distributions.Gamma(1, 1)}
    prior = ScalarPrior(laws)

    def run_chain():
        start = np.array([(VOLATILITY_MEAN, VOLATILITY_PERSISTENCE, VOLATILITY_NOISE)], prior.dtype)
        # The steps are short, so that each stays within the prior's support and runs a filter.
        options = {"Nx": particle_count, "niter": iteration_count, "adaptive": False, "rw_cov": 1e-6 * np.eye(3)}
        mcmc.PMMH(ssm_cls=state_space_models.StochVol, prior=prior, data=y, theta0=start, **options).run()

    return run_chain
