"""ARIMA fits, order selection and many series, against statsmodels and statsforecast."""

from functools import partial

import numpy as np

import latentia as lt
from benchmarks.peers import environment
from benchmarks.peers.arima import create_long_table, prepare_statsforecast, prepare_statsmodels
from benchmarks.timing import time_call
from latentia.parameters.lag_polynomials import compute_coefficients

AIRLINE = (0, 1, 1), (0, 1, 1, 12)
HOLDOUT_ROWS = 12


def simulate_series(order, seasonal_order, row_count, seed):
    rng, params = np.random.default_rng(seed), {"variance": 1}
    for key, size in lt.ARIMA(order, seasonal_order).polynomial_orders.items():
        if size:
            params[key] = compute_coefficients(rng.uniform(-0.3, 0.8, size)) * (-1 if key.endswith("ma") else 1)
    return lt.ARIMA(order, seasonal_order, False, params=params).sample(row_count, seed=rng).observations[:, 0]


def draw_orders(seed):
    rng = np.random.default_rng(seed)
    seasonal_order = rng.integers(0, 2, 3) * rng.integers(2)
    return tuple(rng.integers([1, 0, 0], [4, 2, 4]).tolist()), (*seasonal_order.tolist(), 12)


def fit_log_likelihood(y, order, seasonal_order):
    return lt.fit(lt.ARIMA(order, seasonal_order, False), y).log_likelihood


def forecast_series(model, table, **options):
    fits = lt.fit_many(model, table, by="unique_id", time="ds", **options)
    return fits.compute_forecast_columns(HOLDOUT_ROWS)["y_mean"].values.reshape(-1, HOLDOUT_ROWS)


def compare_fits(runner):
    cases = [(*AIRLINE, 144), ((2, 0, 1), (0, 0, 0, 0), 500), ((1, 1, 1), (1, 1, 1, 12), 240)]
    for order, seasonal_order, row_count in [*cases, ((0, 1, 1), (0, 1, 1, 52), 416)]:
        arguments = simulate_series(order, seasonal_order, row_count, 0), order, seasonal_order
        runner.compare_peers(
            "A whole ARIMA fit",
            f"{lt.ARIMA(order, seasonal_order, False).label}, {row_count} rows",
            partial(fit_log_likelihood, *arguments),
            {"statsmodels": partial(prepare_statsmodels, *arguments)},
            unit="ms",
            atol=1e-2,
            inexact=("statsmodels",),  # It may stop at a lower maximum.
        )
    hourly = (1, 1, 1), (0, 1, 1, 168)
    call = partial(fit_log_likelihood, simulate_series(*hourly, 1680, 0), *hourly)
    runner.report_time("A long season", "ARIMA(1,1,1)(0,1,1)[168], 1,680 rows", call, "ms")


def compare_optima(count):
    cases = [(simulate_series(*draw_orders(seed), 120, seed), *draw_orders(seed)) for seed in range(count)]
    gains = np.array([fit_log_likelihood(*case) - prepare_statsmodels(*case)() for case in cases])
    return f"higher in {np.count_nonzero(gains > 0.01)}, lower in {np.count_nonzero(gains < -0.01)}"


def compare_selection(series, include_peers):
    """Select orders on one thread, and report the time per series and the mean absolute scaled error of a holdout."""
    training, holdout = series[:, :-HOLDOUT_ROWS], series[:, -HOLDOUT_ROWS:]
    forecast_series(lt.ARIMA(*AIRLINE), create_long_table(training))  # Loads the kernels.
    lt.set_threads(1)
    results = {"latentia": time_call(partial(forecast_series, lt.select_arima, create_long_table(training), season=12))}
    lt.set_threads(None)
    if include_peers:
        try:
            prepare = partial(prepare_statsforecast, training, HOLDOUT_ROWS, process_count=1)
            results["statsforecast"] = environment.time_peer("statsforecast", prepare)
        except ImportError:
            return "statsforecast MISSING"
    scales = abs(training[:, 12:] - training[:, :-12]).mean(axis=1, keepdims=True)
    return "; ".join(
        f"{name} {1000 * seconds / len(series):,.0f} ms, MASE {(abs(means - holdout) / scales).mean():.3f}"
        for name, (means, seconds) in results.items()
    )


def run_suite(runner):
    compare_fits(runner)
    many = np.array([simulate_series(*AIRLINE, 120, seed) for seed in range(max(int(1000 * runner.scale), 2))])
    runner.compare_peers(
        "Fit and forecast monthly series of 120 rows, per series",
        f"airline model, {len(many):,} series",
        partial(forecast_series, lt.ARIMA(*AIRLINE), create_long_table(many)),
        {"statsforecast": partial(prepare_statsforecast, many, HOLDOUT_ROWS, AIRLINE)},
        divisor=len(many),
        unit="ms",
        rtol=None,  # statsforecast approximates the diffuse start, and stops at a looser tolerance.
    )
    series = np.array([simulate_series(*draw_orders(seed), 120, seed) for seed in range(6)])
    measure = partial(compare_selection, series, runner.include_peers)
    runner.report_measurement("ARIMA searches", "Automatic orders, 6 monthly series, one thread", measure)
    if runner.include_peers:
        runner.report_measurement(
            "ARIMA searches", "Maximum against statsmodels, 20 orders", partial(compare_optima, 20)
        )
