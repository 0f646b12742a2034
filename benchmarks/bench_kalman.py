"""The Kalman filter, smoother and structural fits, against statsmodels and simdkalman."""

import tempfile
import warnings
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np

import latentia as lt
from benchmarks.timing import PEAK_MEMORY_SOURCE, time_subprocess
from benchmarks.workloads import make_dense_linear_model, mask_cells, simulate_structural

# State count, column count and row count.
SHAPES = ((1, 1, 200_000), (4, 2, 50_000), (12, 4, 20_000), (14, 5, 2_000), (30, 8, 2_000), (40, 10, 4_000))


def prepare_statsmodels(model, y, operation):
    from statsmodels.tsa.statespace import kalman_smoother

    peer = kalman_smoother.KalmanSmoother(y.shape[1], model.n_states)
    peer.bind(y.copy())
    peer["transition"], peer["design"], peer["selection"] = model.dynamics, model.observation, np.eye(model.n_states)
    peer["state_cov"], peer["obs_cov"] = model.dynamics_cov, model.observation_cov
    peer.initialize_known(model.initial_mean, model.initial_cov)
    if operation == "likelihood":
        return peer.loglike
    return lambda: peer.smooth(kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV).smoothed_state.T


def compare_shape(runner, shape, operation, missing_fraction):
    state_count, column_count, row_count = shape
    missing_label = f"{missing_fraction:.0%} of cells missing" if missing_fraction else "nothing missing"
    group = f"Kalman {operation}, {missing_label}, per row"
    states, columns = (
        f"{state_count} state{'s' * (state_count > 1)}",
        f"{column_count} column{'s' * (column_count > 1)}",
    )
    name = f"{states}, {columns}, {row_count:,} rows"
    if runner.is_selected(group, name):
        model = make_dense_linear_model(state_count, column_count)
        y = mask_cells(runner.simulate_rows(model, row_count), missing_fraction)
        call = (lambda: model.log_likelihood(y)) if operation == "likelihood" else (lambda: model.smooth(y).means)
        peers = {"statsmodels": partial(prepare_statsmodels, model, y, operation)}
        # statsmodels freezes the covariance once it is near its steady state, which changes the sixth digit.
        runner.compare_peers(group, name, call, peers, divisor=len(y), rtol=1e-7, atol=1e-5)


def compare_seasonal_model(runner, period, operation):
    group, name = f"Kalman {operation}, sparse dynamics, per row", f"Trend and {period} seasons, 2,000 rows"
    if runner.is_selected(group, name):
        options = {"trend": True, "seasons": [period]}
        seasonal = lt.structural(**options, params=dict.fromkeys(lt.structural(**options).params, 0.1))
        matrices = seasonal.dynamics, seasonal.observation, seasonal.dynamics_cov, seasonal.observation_cov
        model = lt.LinearGaussian(*matrices, np.zeros(period + 1), np.eye(period + 1))
        y = mask_cells(runner.simulate_rows(model, 2000))
        call = (lambda: model.log_likelihood(y)) if operation == "likelihood" else (lambda: model.smooth(y).means)
        peers = {"statsmodels": partial(prepare_statsmodels, model, y, operation)}
        runner.compare_peers(group, name, call, peers, divisor=len(y), rtol=1e-7, atol=1e-5)


def compare_many_series(runner, missing_fraction):
    group, name = "Smoothing 10,000 series of 200 rows, per row", f"{missing_fraction:.0%} missing, level and trend"
    if not runner.is_selected(group, name):
        return
    model = lt.LinearGaussian([[1, 1], [0, 1]], [1, 0], [0.1, 0.01], 1, np.zeros(2), np.eye(2))
    rng = np.random.default_rng(0)
    y = rng.normal(size=(runner.scale_rows(2_000_000) // 200, 200)).cumsum(axis=1)
    y[rng.random(y.shape) < missing_fraction] = np.nan

    def prepare_simdkalman():
        import simdkalman

        peer = simdkalman.KalmanFilter(model.dynamics, model.dynamics_cov, model.observation, model.observation_cov)
        return lambda: peer.smooth(y, np.zeros(2), np.eye(2), observations=False).states.mean.reshape(-1, 2)

    def smooth_series():
        return model.smooth(lt.Data(y.ravel(), lengths=np.full(len(y), 200))).means

    peers = {"simdkalman": prepare_simdkalman}
    runner.compare_peers(group, name, smooth_series, peers, divisor=y.size, rtol=1e-7, atol=1e-8)


def compare_structural_fit(runner, name, row_count, options, peer_options):
    group = "Maximum likelihood fit of a structural model"
    if not runner.is_selected(group, name):
        return
    model, y = lt.structural(**options), simulate_structural(row_count, **options)

    def prepare_peer():
        from statsmodels.tsa.statespace.structural import UnobservedComponents

        def fit_peer():
            with warnings.catch_warnings(action="ignore"):
                return UnobservedComponents(y, use_exact_diffuse=True, **peer_options).fit(disp=0, cov_type="none").llf

        return fit_peer

    peers = {"statsmodels": prepare_peer}
    runner.compare_peers(group, name, lambda: lt.fit(model, y).log_likelihood, peers, unit="ms", rtol=1e-4)


def compute_transition(dt):
    return np.array([[1, 0, dt, 0], [0, 1, 0, dt], [0, 0, 1, 0], [0, 0, 0, 1.0]])


def compute_transition_noise(dt):
    a, b = dt**3 / 3, dt**2 / 2
    return np.array([[a, 0, b, 0], [0, a, 0, b], [b, 0, dt, 0], [0, b, 0, dt]])


def compare_uneven_stream(runner, name, model, as_dict, has_dates=False):
    rng = np.random.default_rng(0)
    table = np.column_stack([rng.uniform(0.5, 1.5, 2000).round(3).cumsum(), rng.normal(size=(2000, 2))])
    rows = [dict(zip("txy", row, strict=True)) for row in table.tolist()] if as_dict else list(table)
    if has_dates:
        rows = [row | {"t": datetime(2020, 1, 1, tzinfo=UTC) + timedelta(seconds=row["t"])} for row in rows]
    first = (
        lt.Data({key: [value] for key, value in rows[0].items()}, time="t") if as_dict else lt.Data(table[:1], time=0)
    )

    def run_stream():
        stream = model.stream()
        stream.update(first)
        for row in rows[1:]:
            stream.update(row)
        return stream.means

    def prepare_filterpy():
        from filterpy.kalman import KalmanFilter

        def run_peer():
            peer = KalmanFilter(4, 2)
            peer.H = np.eye(2, 4)
            for dt, y in zip(np.diff(table[:, 0]).tolist(), table[1:, 1:], strict=True):
                peer.predict(F=compute_transition(dt), Q=compute_transition_noise(dt))
                peer.update(y)
            return peer.x.ravel()

        return run_peer

    peers = {"filterpy": prepare_filterpy}
    runner.compare_peers("One update with uneven times", name, run_stream, peers, divisor=len(rows), unit="µs")


def measure_memory(row_count):
    code = f"""
import numpy as np, latentia as lt
model = lt.LinearGaussian([[1, 1], [0, 1]], [1, 0], [0.1, 0.01], 1)
y = np.random.default_rng(0).standard_normal({row_count})
model.log_likelihood(y[:100])
baseline = get_peak_memory()
model.log_likelihood(y)
print(f"{{get_peak_memory() - baseline:.0f}} MB")
"""
    return time_subprocess(PEAK_MEMORY_SOURCE + code)[0].strip()


def measure_startup():
    code = "import numpy as np, latentia as lt; lt.fit(lt.structural(), np.random.default_rng(0).normal(size=100))"
    with tempfile.TemporaryDirectory() as cache_directory:
        return ", ".join(f"{time_subprocess(code, NUMBA_CACHE_DIR=cache_directory)[1]:.1f} s" for _ in range(2))


def run_suite(runner):
    for missing_fraction in (0.05, 0):
        for operation in ("likelihood", "smoother"):
            for shape in SHAPES:
                compare_shape(runner, shape, operation, missing_fraction)
    for operation in ("likelihood", "smoother"):
        for period in (12, 24):
            compare_seasonal_model(runner, period, operation)
    for missing_fraction in (0.05, 0):
        compare_many_series(runner, missing_fraction)
    compare_structural_fit(runner, "Local level, 100 rows", 100, {}, {"level": "llevel"})
    options, peer_options = {"trend": True, "seasons": [12]}, {"level": "lltrend", "seasonal": 12}
    compare_structural_fit(runner, "Trend and 12 seasons, 1,000 rows", 1000, options, peer_options)

    kinematic = lt.kinematic(params={"observation_variance": 1, "dynamics_variance": 1})
    custom = lt.LinearGaussian(compute_transition, np.eye(2, 4), compute_transition_noise, np.eye(2))
    for name, model in {"lt.kinematic": kinematic, "Functions of dt": custom}.items():
        compare_uneven_stream(runner, f"{name}, a dict", model, True)
        compare_uneven_stream(runner, f"{name}, an array", model, False)
    compare_uneven_stream(runner, "Functions of dt, a dict with a date", custom, True, has_dates=True)

    report = partial(runner.report_measurement, "Kalman start-up and memory")
    row_count = runner.scale_rows(10_000_000)
    report("Likelihood of 10 million rows, memory beyond the data", partial(measure_memory, row_count))
    report("A small fit in a new process: empty compile cache, then warm", measure_startup)
