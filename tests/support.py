"""Datasets and slow reference implementations that the tests share."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import latentia as lt

CASES = Path(__file__).parent / "cases"
DATA = Path(os.environ.get("LATENTIA_DATA", Path(__file__).parents[2] / "shared" / "data"))


def get_data_path(name):
    """Return the path of a third-party dataset, or skip the test if it is absent."""
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not distributed with latentia; set LATENTIA_DATA to a directory that contains it")
    return DATA / name


def read_dataset(name):
    import pandas as pd

    return pd.read_csv(get_data_path(name))


def load_precision_cases(name):
    """Load problems whose results were computed with at least 80 significant digits."""

    def convert_field(key, value):
        return np.array(value, int if key in ("rows", "lengths") else float) if isinstance(value, list) else value

    cases = [{key: convert_field(key, v) for key, v in case.items()} for case in json.loads((CASES / name).read_text())]
    return [pytest.param(case, id=case["name"]) for case in cases]


def simulate_two_levels(seed=1):
    """Return 200 unit-variance values whose mean alternates between 0 and 5 every 20 rows, and their states."""
    states = np.arange(200) // 20 % 2
    return 5.0 * states + np.random.default_rng(seed).standard_normal(200), states


def create_random_matrix(rng, state_count, zeros=False):
    matrix = rng.dirichlet(np.ones(state_count), state_count) + np.eye(state_count) * rng.exponential(2)
    if zeros:
        matrix *= (rng.random((state_count, state_count)) < 0.6) | np.eye(state_count, dtype=bool)
    return matrix / matrix.sum(axis=1, keepdims=True)


def create_random_hmm(rng, state_count, column_count, zeros=False):
    factors = rng.normal(size=(state_count, column_count, column_count))
    emission = lt.Gaussian(
        rng.normal(size=(state_count, column_count)) * 2, factors @ factors.mT + 0.3 * np.eye(column_count)
    )
    return lt.HMM(
        state_count, emission, create_random_matrix(rng, state_count, zeros), rng.dirichlet(np.ones(state_count))
    )


def compute_gaussian_log_densities(emission, y):
    """Compute log densities (rows, K) of the observed cells with SciPy."""
    out = np.zeros((len(y), len(emission.means)))
    observed_mask = ~np.isnan(y)
    for mask in np.unique(observed_mask[observed_mask.any(axis=1)], axis=0):
        rows = (observed_mask == mask).all(axis=1)
        for state, (mean, covariance) in enumerate(zip(emission.means, emission.covariances, strict=True)):
            out[rows, state] = stats.multivariate_normal(mean[mask], covariance[np.ix_(mask, mask)]).logpdf(
                y[rows][:, mask]
            )
    return out


@np.errstate(divide="ignore")
def enumerate_paths(initial, matrices, log_densities):
    """Return every path (paths, rows) and its log joint probability. `matrices` is one matrix, or one per row."""
    n, state_count = log_densities.shape
    paths, t = np.array(list(itertools.product(range(state_count), repeat=n))), np.arange(n)
    log_transitions = np.log(np.broadcast_to(matrices, (n, state_count, state_count)))[
        t[1:], paths[:, :-1], paths[:, 1:]
    ]
    return paths, np.log(initial)[paths[:, 0]] + log_transitions.sum(axis=1) + log_densities[t, paths].sum(axis=1)


@np.errstate(divide="ignore")
def run_reference_recursions(initial, matrices, log_densities):
    """Run the forward-backward and Viterbi recursions row by row in logarithms."""
    (n, state_count), log_sum = log_densities.shape, np.logaddexp.reduce
    log_transitions, alpha, beta = (
        np.log(np.broadcast_to(matrices, (n, state_count, state_count))),
        np.zeros((n, state_count)),
        np.zeros((n, state_count)),
    )
    alpha[0] = viterbi_scores = np.log(initial) + log_densities[0]
    for t in range(1, n):
        alpha[t] = log_sum(alpha[t - 1, :, None] + log_transitions[t]) + log_densities[t]
        beta[-t - 1] = log_sum(log_transitions[-t] + log_densities[-t] + beta[-t], axis=1)
        viterbi_scores = (viterbi_scores[:, None] + log_transitions[t]).max(axis=0) + log_densities[t]
    pairs = np.zeros((n, state_count, state_count))
    pairs[1:] = np.exp(
        alpha[:-1, :, None] + log_transitions[1:] + (log_densities + beta)[1:, None, :] - log_sum(alpha[-1])
    )
    filtered, smoothed = special.softmax(alpha, axis=1), special.softmax(alpha + beta, axis=1)
    return {
        "total": log_sum(alpha[-1]),
        "best": viterbi_scores.max(),
        "filtered": filtered,
        "smoothed": smoothed,
        "pairs": pairs,
    }


def run_plain_em(model, data, updates):
    return lt.fit(model, data, accelerate=False, tol=0, max_iter=updates)


def assert_gradient_matches_differences(objective, base, scale=0.1, rtol=1e-6):
    """Compare `objective.compute_gradient` with central differences, at a random displacement from `base`."""
    size, step = len(objective.to_unconstrained(base, base)), 1e-5
    vector = scale * np.random.default_rng(0).standard_normal(size)

    def compute_log_posterior(point):
        model = objective.from_unconstrained(base, point)
        return objective.compute_log_likelihood(model) + objective.compute_log_prior(model)

    value, actual = objective.compute_gradient(base, vector)
    differences = [compute_log_posterior(vector + d) - compute_log_posterior(vector - d) for d in step * np.eye(size)]
    expected = np.array(differences) / (2 * step)
    np.testing.assert_allclose(value, compute_log_posterior(vector), rtol=1e-10)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol * abs(expected).max())
