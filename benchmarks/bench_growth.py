"""CPU time and peak memory at ten times a usual size. Linear growth is a factor of at most about 10."""

import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
from scipy import sparse

import latentia as lt
from benchmarks.timing import format_number

GROUP = "Growth from a usual size to ten times that"
MATRIX = [[0.95, 0.05], [0.1, 0.9]]
GAUSSIAN = lt.Gaussian([0, 3], [1, 1])
MARKOV = lt.HMM(2, GAUSSIAN, MATRIX, "stationary")
AIRLINE = lt.ARIMA((0, 1, 1), (0, 1, 1, 12), params={"ma": [-0.4], "seasonal_ma": [-0.6], "variance": 1})
SWITCHING = lt.SwitchingLinear([lt.LinearGaussian(1, 1, noise, 1, 0, 9) for noise in (0.01, 4)], MATRIX, "stationary")
FIXED_WORK = {"starts": 1, "max_iter": 2, "tol": 0}


def simulate_rows(model, row_count):
    """Return observations of which 2% are missing."""
    y = model.sample(row_count, seed=0).observations.astype(float)
    y[np.random.default_rng(0).random(y.shape) < 0.02] = np.nan
    return y


def prepare_fit(model, row_count):
    return partial(lt.fit, model, simulate_rows(model, row_count), **FIXED_WORK)


def prepare_regression(row_count):
    rng = np.random.default_rng(0)
    table = {"count": rng.poisson(5, row_count), "site": rng.choice(list("abcde"), row_count)}
    return partial(lt.fit, lt.HMM(2, lt.Poisson([3, 7], inputs="site")), table, **FIXED_WORK)


def prepare_sparse_cycle(count):
    matrix = sparse.diags_array([0.5, 0.5, 0.5], offsets=[0, 1, 1 - count], shape=(count, count))
    model = lt.HMM(count, lt.Gaussian(np.arange(count), np.ones(count)), matrix, np.full(count, 1 / count))
    return partial(model.smooth, np.arange(100.0))


def prepare_factors(column_count):
    params = {
        "loadings": np.ones((column_count, 1)),
        "coefficients": [[0.8]],
        "observation_variances": [1] * column_count,
    }
    return prepare_fit(lt.DynamicFactor(1, constant=False, params=params), 200)


def prepare_ensemble(state_count, operation="filter", members=20, is_localized=True):
    ones = np.ones(state_count)
    model = lt.NonlinearGaussian(lambda x: 0.9 * np.roll(x, 1, -1), lambda x: x, ones, ones, 0 * ones, ones)
    method = lt.EnKF(members, localization=lt.GaspariCohn(4) if is_localized else None)
    return partial(getattr(model, operation), simulate_rows(model, 10), method=method)


def prepare_lagged_stream(row_count):
    def update_stream(rows):
        stream = SWITCHING.stream(gate=0.999, lag=5)
        for row in rows:
            stream.update(row)

    return partial(update_stream, simulate_rows(SWITCHING, row_count))


def prepare_posterior(draw_count):
    return partial(lt.sample_posterior, lt.ARIMA((1, 0, 0)), simulate_rows(MARKOV, 100), draws=draw_count, chains=1)


# What grows, its usual size, and a function of the size that returns the call.
CASES = [
    ("Poisson regression fit", "rows", 5000, prepare_regression),
    (
        "Switching mean fit",
        "rows",
        5000,
        partial(
            prepare_fit,
            lt.HMM(
                2,
                lt.Autoregressive(1, form="mean", means=[0, 3], coefficients=[0.3, 0.3], covariances=[1, 1]),
                MATRIX,
                "stationary",
            ),
        ),
    ),
    (
        "Semi-Markov fit",
        "rows",
        2000,
        partial(prepare_fit, lt.HMM(2, GAUSSIAN, lt.SemiMarkov(lt.Poisson([9, 29])), [1, 0])),
    ),
    ("Sparse smoother", "states", 1000, prepare_sparse_cycle),
    ("Best paths", "paths", 20, lambda size: partial(MARKOV.decode_n_best, simulate_rows(MARKOV, 1000), size)),
    ("ARIMA fit", "rows", 1000, partial(prepare_fit, AIRLINE)),
    ("ARIMA forecast", "steps", 1000, lambda size: partial(AIRLINE.forecast, simulate_rows(AIRLINE, 100), size)),
    ("ARIMA backtest", "rows", 500, lambda size: partial(lt.run_backtest, AIRLINE, simulate_rows(AIRLINE, size), 12)),
    (
        "fit_many",
        "series",
        10,
        lambda size: partial(
            lt.fit_many, lt.ARIMA((1, 0, 0)), list(simulate_rows(MARKOV, 60 * size).reshape(size, 60))
        ),
    ),
    ("Factor fit", "columns", 100, prepare_factors),
    (
        "Poisson structural fit",
        "rows",
        300,
        partial(prepare_fit, lt.structural(family="poisson", params={"level_variance": 1e-4})),
    ),
    ("Switching smoother", "rows", 10_000, lambda size: partial(SWITCHING.smooth, simulate_rows(SWITCHING, size))),
    ("Switching stream with a gate and a lag", "rows", 200, prepare_lagged_stream),
    ("Localized ensemble filter", "states", 300, prepare_ensemble),
    ("Ensemble smoother", "states", 300, partial(prepare_ensemble, operation="smooth", is_localized=False)),
    ("Ensemble smoother", "members", 1000, lambda size: prepare_ensemble(4, "smooth", size, is_localized=False)),
    ("Posterior", "draws", 200, prepare_posterior),
]


def measure_call(call):
    """Return the CPU seconds of a call, and the peak bytes that Python and NumPy allocate in it."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    start = time.process_time()
    call()
    return time.process_time() - start, peak


def describe_growth(prepare_call, size):
    lt.set_threads(1)
    with warnings.catch_warnings(action="ignore"):
        (call := prepare_call(size))()
        (seconds, peak), (large_seconds, large_peak) = measure_call(call), measure_call(prepare_call(10 * size))
    lt.set_threads(None)
    return (
        f"time ×{large_seconds / seconds:.1f} (to {format_number(large_seconds * 1e3)} ms), "
        f"memory ×{large_peak / peak:.1f} (to {format_number(large_peak / 1e6)} MB)"
    )


def run_suite(runner):
    for name, axis, size, prepare_call in CASES:
        runner.report_measurement(GROUP, f"{name}, from {size:,} {axis}", partial(describe_growth, prepare_call, size))
