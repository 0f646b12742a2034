"""Default fits: their time, how often they find the best optimum, and the coverage of their intervals.

Cases on published data need LATENTIA_DATA to name the directory that holds the files.
"""

import logging
import math
import os
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import latentia as lt
from benchmarks.timing import time_call
from benchmarks.workloads import make_gaussian_hmm, make_hmm

PROBLEM_KINDS = ("overlapping", "rare", "autoregressive", "counts")


def read_published_problems(directory):
    """Yield each problem's name, model, data and best known log-likelihood."""

    def read_table(name):
        return pd.read_csv(directory / f"{name}.csv")

    earthquakes, faithful = read_table("earthquakes")["count"], read_table("faithful")
    optima = {None: (-341.878701, -328.527483, -326.285016), "stationary": (-342.318267, -329.460285, -327.831586)}
    for initial, log_likelihoods in optima.items():
        for state_count, optimum in enumerate(log_likelihoods, 2):
            model = lt.HMM(state_count, lt.Poisson(), initial=initial)
            yield f"Earthquakes, {state_count} states, {initial or 'free'} start", model, earthquakes, optimum
    yield "Geyser", lt.HMM(2, lt.Gaussian()), read_table("geyser")["waiting"], -1092.399468
    model = lt.HMM(2, lt.Autoregressive(1), initial="stationary")
    yield "Weekly returns", model, read_table("sp500_weekly_abs_returns"), -745.797697
    genome = "".join((directory / "lambda_phage.fa").read_text().splitlines()[1:])
    yield "Lambda phage", lt.HMM(2, lt.Categorical()), genome, -66678.071275
    yield "Faithful, waiting", lt.MixtureModel(2, lt.Gaussian()), faithful["waiting"], -1034.001750
    yield "Faithful, both columns", lt.MixtureModel(2, lt.Gaussian()), faithful, -1130.263960

    emission = lt.Independent({"rt": lt.Gaussian(), "correct": lt.Bernoulli()})
    for lag, optimum in ((1, -248.9722), (0, -247.8915)):
        model = lt.HMM(2, emission, lt.Logistic(["Pacc"], lag=lag))
        yield f"Speed, lag {lag}", model, lt.Data(read_table("speed"), by="series"), optimum
    emission = lt.Independent({"step_km": lt.ZeroInflated(lt.Gamma()), "angle": lt.VonMises()})
    elk = lt.Data(read_table("elk"), by="id")
    yield "Elk", lt.HMM(2, emission), elk, -1892.974448
    yield "Elk, with distance to water", lt.HMM(2, emission, lt.Logistic(["dist_water"])), elk, -1884.746641


def measure_success_rate(model, data, is_success, seed_count):
    lt.fit(model, data, starts=2, max_iter=3, tol=0)  # Compile the kernels.
    outcomes, seconds = time_call(lambda: [is_success(lt.fit(model, data, seed=seed)) for seed in range(seed_count)])
    return f"{sum(outcomes)} of {seed_count} seeds, {seconds / seed_count:.2f} s each"


def reaches_optimum(optimum, fit):
    return fit.log_likelihood > optimum - 0.01


def measure_lorenz(directory, seed_count):
    y = pd.read_csv(directory / "lorenz.csv").to_numpy()
    model = lt.HMM(12, lt.Autoregressive(1, prior=lt.InverseWishart(alpha=4, beta=0.1)))
    return measure_success_rate(model, y[:20_000], lambda fit: -lt.log_loss(fit.model, y[20_000:]) >= 0.2, seed_count)


def simulate_problem(seed):
    """Return a true model, the same model with unset parameters, and data. `seed` cycles through `PROBLEM_KINDS`."""
    rng, kind = np.random.default_rng(seed), PROBLEM_KINDS[seed % len(PROBLEM_KINDS)]
    state_count, column_count = int(rng.integers(2, 11)), int(rng.integers(1, 4))
    self_probs = rng.uniform(0.6, 0.97, (state_count, 1))
    is_rare = (np.arange(state_count) < 1 + state_count // 4) & (kind == "rare")
    weights = rng.dirichlet(np.ones(state_count), state_count) * np.where(is_rare, 0.08, 1)
    matrix = self_probs * np.eye(state_count) + (1 - self_probs) * weights / weights.sum(axis=1, keepdims=True)
    factors = rng.normal(size=(state_count, column_count, column_count)) / 2
    means = rng.normal(size=(state_count, column_count)) * state_count ** (1 / column_count) * rng.uniform(0.6, 1.2)
    covariances = factors @ factors.mT + 0.4 * np.eye(column_count)
    if kind == "counts":
        emission, unset_emission = lt.Poisson((4 + abs(means - means.min()) / 2) ** 2), lt.Poisson()
    elif kind == "autoregressive":
        rotations = np.linalg.qr(rng.normal(size=factors.shape))[0]
        coefficients = rotations * rng.uniform(0.2, 0.95, (state_count, 1, column_count))
        emission = lt.Autoregressive(1, coefficients=coefficients, offsets=means / 2, covariances=covariances)
        unset_emission = lt.Autoregressive(1)
    else:
        emission, unset_emission = lt.Gaussian(means, covariances), lt.Gaussian()
    true_model = lt.HMM(state_count, emission, matrix, np.full(state_count, 1 / state_count))
    y = true_model.sample(state_count * int(rng.integers(100, 400)), seed=rng).observations
    return true_model, lt.HMM(state_count, unset_emission), y


def prepare_hmmlearn_search(model, y):
    """Return a call that gives the best log-likelihood of 10 starts, each run until it gains under 1e-6 nats a row."""
    from hmmlearn import hmm

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    if isinstance(model.emission, lt.Poisson):
        make_peer = partial(hmm.PoissonHMM, model.n_states)
    else:
        make_peer = partial(hmm.GaussianHMM, model.n_states, "full" if y.shape[1] > 1 else "diag")

    def run_start(seed):
        peer = make_peer(random_state=seed, n_iter=1000, tol=1e-6 * len(y), implementation="scaling")
        try:
            return peer.fit(y).score(y)
        except ValueError:  # hmmlearn cannot finish this start.
            return -np.inf

    return lambda: max(map(run_start, range(10)))


def measure_search(include_peer, problem_count, first_seed=5000):
    successes, peer_successes, collapse_count, total_seconds = [], [], 0, 0.0
    for seed in range(first_seed, first_seed + problem_count):
        true_model, model, y = simulate_problem(seed)
        reference = lt.fit(true_model, y, accelerate=False, max_iter=10_000)
        threshold = reference.log_likelihood - 0.1
        fit, seconds = time_call(partial(lt.fit, model, y))
        successes.append(fit.log_likelihood >= threshold)
        total_seconds += seconds
        collapse_count += reference.degenerate and not successes[-1]
        if include_peer and not isinstance(model.emission, lt.Autoregressive):
            peer_successes.append(prepare_hmmlearn_search(model, y)() >= threshold)
    text = (
        f"{sum(successes)} of {problem_count} (in {collapse_count} of the misses, EM from the true model collapsed), "
        f"{total_seconds / problem_count:.2f} s each"
    )
    if peer_successes:
        text += f"; hmmlearn's best of 10 starts, {sum(peer_successes)} of the {len(peer_successes)} that it supports"
    return text


def measure_acceleration(problem_count, first_seed=6000):
    step_counts = []
    for seed in range(first_seed, first_seed + problem_count):
        _, model, y = simulate_problem(seed)
        plain_fit = lt.fit(model, y, starts=1, accelerate=False, max_iter=10_000)
        if plain_fit.e_steps > 100:
            step_counts.append((lt.fit(model, y, starts=1).e_steps, plain_fit.e_steps))
    accelerated, plain = np.array(step_counts).T
    return (
        f"{accelerated.sum() / plain.sum():.2f} of plain EM's in total; median {np.median(accelerated / plain):.2f}; "
        f"at most a third in {(3 * accelerated <= plain).sum()} of {len(plain)}"
    )


def measure_coverage(simulation_count):
    model = lt.HMM(2, lt.Gaussian([0, 2.5], [1, 2]), [[0.95, 0.05], [0.1, 0.9]], "stationary")
    expected = np.concatenate([value.ravel() for value in model.get_parameters().values()])
    tables = [
        lt.fit(model, model.sample(1000, seed=seed).observations).parameters() for seed in range(simulation_count)
    ]
    coverage = np.mean([(table["low"] <= expected) & (expected <= table["high"]) for table in tables], axis=0)
    return f"{coverage.min():.1%} to {coverage.max():.1%}, by parameter"


def report_published_problems(runner, seed_count):
    group = "Finding the best optimum"
    if "LATENTIA_DATA" not in os.environ:
        runner.report_measurement(group, "Published data", lambda: "skipped: LATENTIA_DATA is not set")
        return
    directory = Path(os.environ["LATENTIA_DATA"])
    for name, model, data, optimum in read_published_problems(directory):
        measure = partial(measure_success_rate, model, data, partial(reaches_optimum, optimum), seed_count)
        runner.report_measurement(group, name, measure)
    name = "Lorenz, at least 0.20 nats a held-out row"
    runner.report_measurement(group, name, partial(measure_lorenz, directory, seed_count))


def run_suite(runner):
    warnings.simplefilter("ignore", lt.FitWarning)
    for true_model, emission, row_count in (
        (make_gaussian_hmm(2, 1), lt.Gaussian(), 100),
        (make_gaussian_hmm(2, 1), lt.Gaussian(), 200_000),
        (make_gaussian_hmm(3, 2), lt.Gaussian(), 100),
        (make_hmm(3, lt.Poisson([13, 20, 30])), lt.Poisson(), 100),
    ):
        model, y = lt.HMM(true_model.n_states, emission), runner.simulate_rows(true_model, row_count)
        runner.compare_peers(
            "A default fit, against 10 hmmlearn starts",
            f"{type(emission).__name__} K={model.n_states} D={y.shape[1]}, {row_count:,} rows",
            partial(lt.fit, model, y),
            {"hmmlearn": partial(prepare_hmmlearn_search, model, y)},
            unit="ms",
            rtol=None,
        )

    def scale_trials(count):
        return math.ceil(count * runner.scale)

    report_published_problems(runner, scale_trials(20))
    report = partial(runner.report_measurement, "Simulated problems")
    search = partial(measure_search, runner.include_peers, scale_trials(40))
    report("Within 0.1 nats of EM from the true model", search)
    report("E-steps with acceleration, where plain EM takes over 100", partial(measure_acceleration, scale_trials(30)))
    report("Coverage of 95% intervals, 500 simulations", partial(measure_coverage, scale_trials(500)))
