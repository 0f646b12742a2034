"""Cases in which out-of-core and Dask data must both match the same data in memory."""

import numpy as np
import pandas as pd

import latentia as lt

MATRIX, INITIAL = [[0.9, 0.1], [0.2, 0.8]], [0.4, 0.6]


def create_fleet_table(seed=0):
    """1,200 rows from five machines, with missing cells, skipped steps, and symbols that only some segments hold."""
    rng, n = np.random.default_rng(seed), 1200
    states = np.cumsum(rng.random(n) < 0.05) % 2
    values = rng.normal(size=(n, 2)) + 2 * states[:, None]
    values[rng.random((n, 2)) < 0.05] = np.nan
    values[280:330] = np.nan
    unit = np.repeat(["e", "a", "d", "b", "c"], [300, 1, 500, 199, 200])
    t = np.cumsum(rng.choice([1, 1, 1, 3], n) + 2 * np.isin(np.arange(n), (2, 701)))
    symbol = np.where(np.arange(n) < 900, rng.choice(["G", "T"], n), rng.choice(["A", "T"], n))
    return pd.DataFrame(
        {
            "unit": unit,
            "t": t,
            "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(t, "h"),
            "x": values[:, 0],
            "y": values[:, 1],
            "u": rng.normal(size=n),
            "symbol": pd.Series(symbol).mask(np.isnan(values[:, 0])),
            "label": pd.Series(np.array(["low", "high"])[states]).where(np.arange(n) % 350 == 7),
        }
    )


def create_gaussian_hmm(matrix=MATRIX, states=2):
    return lt.HMM(states, lt.Gaussian([[0, 0.5], [1.5, 2]], [np.eye(2)] * 2), matrix, INITIAL)


def create_autoregressive_hmm():
    emission = lt.Autoregressive(
        2, coefficients=np.full((2, 2, 4), 0.05), offsets=[[0, 0], [1, 1]], covariances=[np.eye(2)] * 2
    )
    return lt.HMM(2, emission, MATRIX, INITIAL)


XY = {"columns": ["x", "y"]}
CASES = {
    "one sequence": lambda: (create_autoregressive_hmm(), create_fleet_table(), XY),
    "many sequences": lambda: (create_autoregressive_hmm(), create_fleet_table(), XY | {"by": "unit", "time": "when"}),
    "skipped steps": lambda: (
        create_gaussian_hmm(),
        create_fleet_table(),
        XY | {"by": "unit", "time": "when", "step": "1h"},
    ),
    "non-mixing chain": lambda: (create_gaussian_hmm([[0.999, 0.001], [0, 1]]), create_fleet_table(), XY),
    "symbols": lambda: (lt.HMM(2, lt.Categorical(), MATRIX, INITIAL), create_fleet_table(), {"columns": "symbol"}),
    "inputs": lambda: (create_gaussian_hmm(lt.Logistic(["u"], lag=1)), create_fleet_table(), XY | {"by": "unit"}),
    "labels": lambda: (create_gaussian_hmm(states=["low", "high"]), create_fleet_table(), XY | {"labels": "label"}),
}


def assert_same_fit(model, data, in_memory):
    expected, actual = (
        lt.fit(model, source, starts=1, accelerate=False, tol=0, max_iter=1) for source in (in_memory, data)
    )
    np.testing.assert_allclose(actual.history, expected.history, rtol=1e-11)
    for name, value in expected.model.get_parameters().items():
        np.testing.assert_allclose(actual.model.get_parameters()[name], value, rtol=1e-9, atol=1e-12, err_msg=name)
    assert (actual.n_scored, actual.model.roles) == (expected.n_scored, expected.model.roles)
    return actual


def assert_same_rows(model, data, in_memory):
    def compute_results(source):
        filtered, smoothed, decoded = model.filter(source), model.smooth(source, pairs=True), model.decode(source)
        totals = [filtered.log_likelihood, smoothed.log_likelihood, decoded.log_prob]
        per_row = filtered.probs, filtered.predicted, filtered.log_densities, smoothed.probs, smoothed.pair_probs
        return totals, *per_row, decoded.states

    for expected, actual in zip(compute_results(in_memory), compute_results(data), strict=True):
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-9, atol=1e-12)


def assert_same_kalman(data, in_memory):
    """The dynamics read the time step, so they show whether it is correct at the partition boundaries."""
    model = lt.LinearGaussian(
        dynamics=lambda dt: 0.5 ** (dt / 7200) * np.eye(2),
        observation=np.eye(2),
        dynamics_cov=np.eye(2),
        observation_cov=np.eye(2),
    )
    model = assert_same_fit(model, data, in_memory).model
    for operation in (model.filter, model.smooth):
        expected, actual = operation(in_memory), operation(data)
        np.testing.assert_allclose(actual.log_likelihood, expected.log_likelihood, rtol=1e-11)
        np.testing.assert_allclose(np.asarray(actual.covariances), expected.covariances, rtol=1e-9)
    return actual, expected
