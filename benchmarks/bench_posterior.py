"""Effective draws per CPU second of `lt.sample_posterior`, in the parameter that has the fewest.

Ours include the fit and the warmup. NumPyro's include neither its compilation nor its warmup.
"""

import time
from functools import partial

import numpy as np
from scipy import stats

import latentia as lt
from benchmarks.peers import environment
from benchmarks.peers import posterior as peer
from benchmarks.timing import format_number
from latentia.estimation.posterior.convergence import compute_bulk_ess

GROUP = "Posterior, least bulk ESS per CPU second"
UNIFORM_START = lt.Initial([0.5, 0.5], fixed="probs")
PRIORS = {
    "emission.means": stats.norm(0, peer.MEAN_SD),
    "emission.covariances": stats.invgamma(peer.VARIANCE_SHAPE, scale=peer.VARIANCE_SCALE),
}


def measure_efficiency(model, y, priors=None):
    lt.sample_posterior(model, y[:200], draws=500, priors=priors)  # Loads the kernels.
    start = time.process_time()
    posterior = lt.sample_posterior(model, y, priors=priors)
    seconds = time.process_time() - start
    return posterior, np.nanmin(posterior.compute_parameter_columns()["ess_bulk"]) / seconds


def compare_with_numpyro(y, include_peers):
    posterior, efficiency = measure_efficiency(lt.HMM(2, lt.Gaussian(), initial=UNIFORM_START), y, PRIORS)
    if not include_peers:
        return format_number(efficiency)
    try:
        draws, seconds = environment.run_isolated(partial(peer.run_numpyro, y, 150, 1000))
    except ImportError:
        return f"{format_number(efficiency)}; numpyro MISSING"
    means = {name: value.mean(axis=(0, 1)) for name, value in posterior.draws.items()}
    expected = [
        *means["emission.means"].flat,
        *means["emission.covariances"].flat,
        *means["transitions.matrix"].flat[::3],
    ]
    np.testing.assert_array_less(abs(draws.mean(axis=0) - expected), 0.25 * draws.std(axis=0))
    peer_efficiency = min(compute_bulk_ess(values[None]) for values in draws.T) / seconds
    ratio = format_number(efficiency / peer_efficiency)
    return f"{format_number(efficiency)}; numpyro {format_number(peer_efficiency)}; {ratio}×"


def run_suite(runner):
    truth = lt.HMM(2, lt.Gaussian([0, 3], [1, 1.5]), [[0.95, 0.05], [0.1, 0.9]], "stationary")
    measure = partial(compare_with_numpyro, runner.simulate_rows(truth, 5000), runner.include_peers)
    runner.report_measurement(GROUP, "K=2 D=1, 5,000 rows", measure)

    emission = lt.Gaussian(np.arange(4)[:, None] * [3, -2, 1], np.tile(0.3 + 0.7 * np.eye(3), (4, 1, 1)))
    y = runner.simulate_rows(lt.HMM(4, emission, 0.03 + 0.88 * np.eye(4), "stationary"), 2000)
    model = lt.HMM(4, lt.Gaussian())
    runner.report_measurement(GROUP, "K=4 D=3, 2,000 rows", lambda: format_number(measure_efficiency(model, y)[1]))
