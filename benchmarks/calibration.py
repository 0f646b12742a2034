"""Check `lt.sample_posterior` on simulated data: ``python -m benchmarks.calibration [REPLICATES [PATTERN]]``.

It reports simulation-based calibration of an HMM, and the coverage of 90% forecast intervals from 40 rows. PATTERN
selects the checks whose names contain it.
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy import stats

import latentia as lt

ROW_COUNT, STEP_COUNT = 40, 5
UNIFORM_START = lt.Initial([0.5, 0.5], fixed="probs")


def compute_ranks(prior, rng):
    """Draw an HMM from the prior, and return the rank of each true value among the posterior draws."""
    rates, stay_probs = np.sort(prior.rvs(2, random_state=rng)), rng.random(2)
    matrix = [[stay_probs[0], 1 - stay_probs[0]], [1 - stay_probs[1], stay_probs[1]]]
    counts = lt.HMM(2, lt.Poisson(rates), matrix, UNIFORM_START).sample(ROW_COUNT, seed=rng).observations
    model, priors = lt.HMM(2, lt.Poisson(), initial=UNIFORM_START), {"emission.rates": prior}
    draws = lt.sample_posterior(model, counts, draws=100, chains=2, priors=priors, seed=rng).draws
    values = np.dstack([draws["emission.rates"][..., 0], draws["transitions.matrix"].diagonal(0, 2, 3)])
    return (values < [*rates, *stay_probs]).mean(axis=(0, 1))


def compute_coverage(coefficient, rng):
    """Return the true probability of each step's 90% interval for an AR(1), from the posterior and from the fit.

    Without a coefficient, one is drawn from the default prior.
    """
    coefficient = np.cos(np.pi * rng.random()) if coefficient is None else coefficient
    y = rng.standard_normal(ROW_COUNT)
    y[0] /= np.sqrt(1 - coefficient**2)
    for row in range(1, ROW_COUNT):
        y[row] += coefficient * y[row - 1]
    powers = coefficient ** np.arange(1, STEP_COUNT + 1)
    truth = stats.norm(powers * y[-1], np.sqrt((1 - powers**2) / (1 - coefficient**2)))
    posterior = lt.sample_posterior(lt.ARIMA((1, 0, 0)), y, draws=200, chains=1, seed=rng)
    forecasts = posterior.forecast(y, STEP_COUNT, n=100), posterior.model.forecast(y, STEP_COUNT)
    return [np.diff(truth.cdf(forecast.quantile([0.05, 0.95])[..., 0]), axis=0)[0] for forecast in forecasts]


def describe_ranks(ranks):
    return (
        f"Kolmogorov-Smirnov p of the two rates and self-transitions {stats.kstest(ranks, 'uniform').pvalue.round(3)}"
    )


def describe_coverages(coverages):
    pairs = zip(("posterior", "plug-in"), coverages.swapaxes(0, 1), strict=True)
    return "; ".join(f"{name} {values.mean(axis=0).round(3)} ± {stats.sem(values).round(3)}" for name, values in pairs)


CHECKS = {
    "Ranks, Gibbs": (partial(compute_ranks, stats.gamma(2, scale=5)), describe_ranks),
    # The same prior, as a family that the Gibbs sampler does not take.
    "Ranks, Metropolis": (partial(compute_ranks, stats.gengamma(2, 1, scale=5)), describe_ranks),
    "Coverage by step, coefficient from the prior": (partial(compute_coverage, None), describe_coverages),
    "Coverage by step, coefficient 0.8": (partial(compute_coverage, 0.8), describe_coverages),
}


def main():
    replicate_count, pattern = int(sys.argv[1]) if len(sys.argv) > 1 else 100, "".join(sys.argv[2:3])
    warnings.simplefilter("ignore", lt.FitWarning)  # The chains are short.
    for name, (run_replicate, describe_results) in CHECKS.items():
        if pattern in name:
            results = np.array([run_replicate(np.random.default_rng(seed)) for seed in range(replicate_count)])
            print(f"{name}: {describe_results(results)}", flush=True)


if __name__ == "__main__":
    main()
