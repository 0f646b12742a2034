"""The IMM and gated streams against filterpy, and the ensemble filter against a vectorized NumPy LETKF."""

from functools import partial

import numpy as np

import latentia as lt

GATE, MEMBER_COUNT, INFLATION, HALF_WIDTH = 0.999, 20, 1.03, 9


def make_manoeuvre_model():
    dynamics, noise = np.kron(np.eye(2), [[1, 1], [0, 1]]), np.kron(np.eye(2), [[1 / 3, 1 / 2], [1 / 2, 1]])
    regimes = [
        lt.LinearGaussian(dynamics, np.eye(4)[::2], q * noise, np.eye(2), np.zeros(4), 10 * np.eye(4))
        for q in (0.01, 1)
    ]
    return lt.SwitchingLinear(regimes, [[0.95, 0.05], [0.1, 0.9]], [0.6, 0.4], method=lt.IMM())


def create_filterpy_filter(model):
    from filterpy.kalman import KalmanFilter

    peer = KalmanFilter(4, 2)
    peer.F, peer.H, peer.Q, peer.R = map(
        np.array, (model.dynamics, model.observation, model.dynamics_cov, model.observation_cov)
    )
    peer.x, peer.P = model.initial_mean.copy(), model.initial_cov.copy()
    return peer


def run_filterpy_imm(model, y):
    from filterpy.kalman import IMMEstimator

    filters = [create_filterpy_filter(regime) for regime in model.regimes]
    peer, means = IMMEstimator(filters, model.initial.probs.copy(), model.transitions.matrix.copy()), []
    for row in y[1:]:
        peer.predict()
        peer.update(row)
        means.append(peer.x.copy())
    return np.array(means)


def run_filterpy_gate(model, y):
    from scipy.stats import chi2

    peer, threshold, means = create_filterpy_filter(model), chi2.ppf(GATE, 2), []
    for row in y[1:]:
        peer.predict()
        error = row - peer.H @ peer.x
        if error @ np.linalg.solve(peer.H @ peer.P @ peer.H.T + peer.R, error) <= threshold:
            peer.update(row)
        means.append(peer.x.copy())
    return np.array(means)


def run_stream(model, y, gate=None):
    stream = model.stream(gate=gate)
    return np.array([stream.update(row).means for row in y])[1:]


def compare_trackers(runner):
    model = make_manoeuvre_model()
    y, single = model.sample(2000, seed=1).observations, model.regimes[1]
    y[0] = np.nan  # filterpy predicts before each update.
    cases = {
        "IMM, 2 regimes": (lambda: model.filter(y).means[1:], partial(run_filterpy_imm, model, y)),
        "IMM stream": (partial(run_stream, model, y), partial(run_filterpy_imm, model, y)),
        "gated Kalman filter": (lambda: single.filter(y, gate=GATE).means[1:], partial(run_filterpy_gate, single, y)),
        "gated Kalman stream": (partial(run_stream, single, y, GATE), partial(run_filterpy_gate, single, y)),
    }
    for name, (call, peer) in cases.items():
        peers = {"filterpy": lambda peer=peer: peer}
        runner.compare_peers("Tracking 4 states, per row", name, call, peers, divisor=len(y), unit="µs", atol=1e-8)


def compute_tendency(x):
    return (np.roll(x, -1, -1) - np.roll(x, 2, -1)) * np.roll(x, 1, -1) - x + 8


def advance_lorenz96(x):
    k1 = compute_tendency(x)
    k2 = compute_tendency(x + 0.025 * k1)
    k3 = compute_tendency(x + 0.025 * k2)
    return x + 0.05 / 6 * (k1 + 2 * k2 + 2 * k3 + compute_tendency(x + 0.05 * k3))


def run_numpy_letkf(ensemble, y):
    """Run all local analyses of a row as one batched eigendecomposition. Row 0 is missing."""
    offsets = np.arange(1 - 2 * HALF_WIDTH, 2 * HALF_WIDTH)
    neighbors = (np.arange(y.shape[1])[:, None] + offsets) % y.shape[1]
    weights, means = lt.GaspariCohn(HALF_WIDTH).compute_weights(offsets), []
    for row in y[1:]:
        ensemble = advance_lorenz96(ensemble)
        mean = ensemble.mean(axis=0)
        anomalies = (ensemble - mean).T
        local = anomalies[neighbors]
        weighted = local.mT * weights
        values, vectors = np.linalg.eigh(weighted @ local + (MEMBER_COUNT - 1) * np.eye(MEMBER_COUNT))
        loadings, scores = (
            np.vecmat(anomalies, vectors),
            np.vecmat(np.matvec(weighted, (row - mean)[neighbors]), vectors),
        )
        means.append(mean + np.vecdot(loadings, scores / values))
        ensemble = means[-1] + INFLATION * np.matvec(vectors, loadings * np.sqrt((MEMBER_COUNT - 1) / values)).T
    return np.array(means)


def compare_ensembles(runner):
    for n, row_count in ((40, 100), (400, 30), (10_000, 4)):
        rng = np.random.default_rng(0)
        states = [rng.normal(2, 3, n)]
        while len(states) < row_count:
            states.append(advance_lorenz96(states[-1]))
        y = states + rng.standard_normal((row_count, n))
        y[0] = np.nan
        model = lt.NonlinearGaussian(advance_lorenz96, lambda x: x, np.zeros(n), np.ones(n), states[0], np.ones(n))
        method = lt.EnKF(MEMBER_COUNT, INFLATION, lt.GaspariCohn(HALF_WIDTH, period=n))
        stream = model.stream(method=method)
        stream.update(y[0])
        runner.compare_peers(
            f"LETKF on Lorenz-96 with {MEMBER_COUNT} members, per state and row",
            f"{n:,} states",
            lambda model=model, y=y, method=method: model.filter(y, method=method).means[1:],
            {"NumPy": lambda stream=stream, y=y: partial(run_numpy_letkf, stream.ensemble, y)},
            divisor=n * (row_count - 1),
            unit="µs",
            atol=1e-8,
        )


def run_suite(runner):
    compare_trackers(runner)
    compare_ensembles(runner)
