"""Switching-mean autoregressions and generalized linear emissions, beside statsmodels."""

from functools import partial

import numpy as np

import latentia as lt

TIED = ["coefficients", "covariances"]
COEFFICIENTS = [0.1, -0.05, -0.25, -0.2]


def create_peer(y):
    from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression

    return MarkovAutoregression(y, 2, len(COEFFICIENTS), switching_ar=False)


def prepare_peer_fit(y):
    return lambda: create_peer(y).fit().llf


def prepare_peer_smoother(y):
    peer, params = create_peer(y), np.array([0.75, 0.1, -1, 2, 0.6, *COEFFICIENTS])
    return lambda: peer.smooth(params, cov_type="none").smoothed_marginal_probabilities


def prepare_peer_glm(data, inputs):
    import statsmodels.api as sm

    design = sm.add_constant(inputs)
    return lambda: sm.GLM(data, design, sm.families.Poisson()).fit().llf


def run_suite(runner):
    emission = lt.Autoregressive(4, form="mean", means=[-1, 2], coefficients=COEFFICIENTS, covariances=0.6, tied=TIED)
    truth = lt.HMM(2, emission, [[0.75, 0.25], [0.1, 0.9]], "stationary")
    unfitted = lt.HMM(2, lt.Autoregressive(4, form="mean", tied=TIED), initial="stationary")
    compare = partial(runner.compare_peers, "Switching mean, K=2, order 4", unit="ms")
    y = truth.sample(135, seed=1).observations[:, 0]
    for name, starts in (
        ("Fit from one start, as the peer does", {"starts": 1}),
        ("Default fit, with many starts", {}),
    ):
        compare(
            f"{name}, 135 rows",
            lambda starts=starts: lt.fit(unfitted, y, **starts).log_likelihood,
            {"statsmodels": partial(prepare_peer_fit, y)},
            rtol=1e-6,
            inexact=("statsmodels",),
        )
    rows = truth.sample(runner.scale_rows(20_000), seed=1).observations[:, 0]
    peers = {"statsmodels": partial(prepare_peer_smoother, rows)}
    compare(f"Smoothing, {len(rows):,} rows", lambda: truth.smooth(rows).probs[4:], peers, atol=1e-9)

    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(runner.scale_rows(100_000), 5))
    counts = rng.poisson(np.exp(1 + inputs @ np.linspace(-0.3, 0.3, 5)))
    model, data = lt.HMM(1, lt.Poisson(inputs=range(5))), lt.Data(counts, inputs=inputs)
    runner.compare_peers(
        "Generalized linear emission",
        f"Poisson fit, one state, 5 inputs, {len(counts):,} rows",
        lambda: lt.fit(model, data).log_likelihood,
        {"statsmodels": partial(prepare_peer_glm, counts, inputs)},
        unit="ms",
    )
