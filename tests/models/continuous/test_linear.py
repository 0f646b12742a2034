import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from kalman_support import DenseReference, add_missing_values, assert_close, draw_covariance, draw_linear_model
from scipy import stats
from support import load_precision_cases

import latentia as lt
from latentia.inference.kalman import chunks, covariance_pass, filter_pass, smoother

MATRICES = ["dynamics", "observation", "dynamics_cov", "observation_cov", "initial_mean", "initial_cov"]


@pytest.fixture(params=["long windows", "short windows"])
def any_window_length(request, monkeypatch):
    if request.param == "short windows":
        monkeypatch.setattr(filter_pass, "MAX_WINDOW_ROWS", 3)


def get_variances(result):
    return result.covariances.diagonal(axis1=1, axis2=2)


@pytest.mark.parametrize("case", load_precision_cases("kalman.json"))
def test_hard_cases(case, any_window_length):
    model, rows = lt.LinearGaussian(*(case[name] for name in MATRICES)), case["rows"]
    for kind, result in (("filtered", model.filter(case["y"])), ("smoothed", model.smooth(case["y"]))):
        means, expected_variances = case[f"{kind}_means"], case[f"{kind}_variances"]
        errors = abs(result.means[rows] - means) / np.maximum(abs(means), np.sqrt(expected_variances))
        assert errors[~np.isnan(means)].max() < case["rtol"]
        errors = abs(get_variances(result)[rows] - expected_variances) / np.where(
            expected_variances == 0, np.nanmax(expected_variances), expected_variances
        )
        assert errors[~np.isnan(expected_variances)].max() < case["rtol"]
        if "log_likelihood" in case:
            assert result.log_likelihood == pytest.approx(case["log_likelihood"], rel=case["rtol"])


@pytest.mark.parametrize("is_time_varying", [False, True])
@pytest.mark.parametrize(("n", "d"), [(1, 1), (1, 3), (3, 1), (4, 4), (7, 2), (9, 8), (30, 3)])
def test_every_operation_agrees_with_the_dense_joint_gaussian(n, d, is_time_varying, any_window_length):
    rng, rows, horizon = np.random.default_rng(n + d), 8, 2
    model = draw_linear_model(rng, n, d, rows + horizon if is_time_varying else None, inputs=2)
    y, u = add_missing_values(rng, rng.normal(size=(rows + horizon, d))), rng.normal(size=(rows + horizon, 2))
    y[3] = y[rows:] = np.nan
    dense, data = DenseReference(model, y, u), lt.Data(y[:rows], inputs=u[:rows])
    filtered, smoothed, predicted = model.filter(data), model.smooth(data), model.predictive(data)
    forecast = model.forecast(data, future=u[rows:])
    totals = model.log_likelihood(data), smoothed.log_likelihood, filtered.log_densities.sum()
    assert_close([*totals, predicted.log_densities.sum()], dense.log_likelihood())

    def assert_matches(means, covariances, row, joint, t):
        assert_close(means[row], joint[0][t])
        assert_close(covariances[row], joint[1][t, :, t])

    for t in range(rows):
        assert_matches(filtered.means, filtered.covariances, t, dense.states(t + 1), t)
        assert_matches(smoothed.means, smoothed.covariances, t, dense.states(rows), t)
        assert_matches(predicted.state_means, predicted.state_covariances, t, dense.states(t), t)
        assert_matches(predicted.means, predicted.covariances, t, dense.observations(t), t)
    for k in range(horizon):
        assert_matches(forecast.means, forecast.covariances, k, dense.observations(rows), rows + k)
    scores = (y[:rows] - predicted.means) / np.sqrt(get_variances(predicted))
    assert_close(model.residuals(data), scores)
    assert_close(predicted.cdf(y[:rows]), stats.norm.cdf(scores))


@pytest.mark.parametrize("n", [1, 3])
def test_draws_have_the_joint_distribution(n):
    rng = np.random.default_rng(n)
    model, y = draw_linear_model(rng, n, 1), np.array([[1.0], [np.nan], [0.5], [np.nan], [np.nan]])
    dense, count = DenseReference(model, y), 40_000

    def assert_matches(draws, mean, cov):
        draws, cov = draws.reshape(count, -1), cov.reshape(mean.size, -1)
        whitened = np.linalg.solve(np.linalg.cholesky(cov), (draws - mean.ravel()).T)
        assert abs(whitened.mean(axis=1)).max() < 0.025 and abs(np.cov(whitened) - np.eye(mean.size)).max() < 0.035

    assert_matches(model.sample_states(y, count, seed=1), *dense.states(5))
    mean, cov = dense.observations(3)
    assert_matches(model.forecast(y[:3], 2).sample(count, seed=1), mean[3:], cov[3:, :, 3:])
    assert_matches(
        model.sample(lt.Data(np.zeros(5 * count), lengths=[5] * count), seed=1).observations, *dense.observations(0)
    )


def test_residuals_of_the_true_model_are_standard_normal():
    model = draw_linear_model(np.random.default_rng(0), 3, 2)
    scores = np.asarray(model.residuals(model.sample(5000, seed=1).observations))
    assert abs(scores.mean()) < 0.04 and abs(scores.std() - 1) < 0.03
    assert abs(np.corrcoef(scores[1:, 0], scores[:-1, 0])[0, 1]) < 0.04


@pytest.mark.parametrize("seed", range(6))
def test_a_diffuse_start_agrees_with_statsmodels(seed):
    smoother = pytest.importorskip("statsmodels.tsa.statespace.kalman_smoother")
    rng = np.random.default_rng(seed)
    n, d = rng.integers(1, 5), rng.integers(1, 4)
    f, h = np.linalg.qr(rng.normal(size=(n, n)))[0], rng.normal(size=(d, n))
    model = lt.LinearGaussian(f, h, draw_covariance(rng, n), rng.exponential(size=d))
    y = add_missing_values(rng, rng.normal(size=(20, d)))
    peer = smoother.KalmanSmoother(d, n, transition=f, design=h, selection=np.eye(n))
    peer["state_cov"], peer["obs_cov"] = model.dynamics_cov, model.observation_cov
    peer.bind(y.copy())
    peer.initialize_diffuse()
    expected, actual = peer.smooth(), model.smooth(y)
    assert_close(actual.log_likelihood, expected.llf, 1e-8)
    assert_close(actual.means, expected.smoothed_state.T, 1e-7)
    assert_close(actual.covariances, expected.smoothed_state_cov.T, 1e-6)


def test_a_partly_diffuse_start_is_the_limit_of_a_large_variance():
    rng = np.random.default_rng(0)
    y, large_variance = add_missing_values(rng, rng.normal(size=(10, 2))), 1e12
    exact, approximate = (
        draw_linear_model(np.random.default_rng(1), 3, 2, initial_cov=[[2, 0, 1], [0, v, 0], [1, 0, 3]]).smooth(y)
        for v in (np.inf, large_variance)
    )
    assert_close(exact.means, approximate.means, 1e-8)
    assert_close(exact.covariances, approximate.covariances, 1e-8)
    assert_close(exact.log_likelihood, approximate.log_likelihood + np.log(large_variance) / 2, 1e-8)


def test_an_unobservable_state_keeps_infinite_variance():
    y = np.random.default_rng(0).normal(size=12)
    model, observable = lt.LinearGaussian(np.eye(2), [1, 0], [1, 1], 1), lt.LinearGaussian(1, 1, 1, 1).smooth(y)
    smoothed = model.smooth(y)
    assert_close(smoothed.means[:, :1], observable.means)
    assert_close(get_variances(smoothed), np.c_[get_variances(observable), np.full(12, np.inf)])
    assert_close(smoothed.log_likelihood, observable.log_likelihood)
    assert np.isnan(model.residuals(y)[0, 0]) and np.isinf(model.predictive(y).covariances[0, 0, 0])
    with pytest.raises(lt.DataError, match="diffuse state unknown"):
        model.sample_states(y, 2)


def test_rounding_error_in_a_rotation_does_not_determine_a_state():
    y, c = np.array([1.0, np.nan, -1.2, 0.4, 0.9, -0.3]), np.cos(np.pi / 2)
    exact, rounded = (lt.LinearGaussian([[v, 1], [-1, v]], [1, 0], [0.1, 0.1], 1).smooth(y) for v in (0, c))
    assert_close(rounded.means, exact.means)
    assert_close(rounded.log_likelihood, exact.log_likelihood)


def test_a_missing_cell_under_correlated_noise():
    result = lt.LinearGaussian(1, [[1], [1]], 1, [[1, 0.5], [0.5, 1]], 0, 1).filter([[2, np.nan]])
    assert_close([result.means[0, 0], result.covariances[0, 0, 0], result.log_likelihood], [1, 0.5, -2.265512123])


def test_the_smoother_reproduces_a_controlled_linear_trend():
    line = 10.0 * np.arange(20)
    model = lt.LinearGaussian(1, 1, 1, 1, 0, 1, control=10)
    assert_close(model.smooth(lt.Data(line, inputs=np.ones(20))).means[:, 0], line)


def test_noiseless_observations_may_repeat_but_not_contradict():
    y = np.random.default_rng(0).normal(size=(30, 1))
    single, duplicated = (lt.LinearGaussian(0.9, h, 1, np.zeros(len(h)), 0, 1) for h in ([[0.3]], [[0.3], [0.3]]))
    assert_close(duplicated.smooth(np.c_[y, y]).means, y / 0.3)
    assert_close(duplicated.log_likelihood(np.c_[y, y]), single.log_likelihood(y))
    contradictory = np.c_[y, y + (np.arange(30) == 20)[:, None]]
    assert duplicated.log_likelihood(contradictory) == -np.inf
    with pytest.raises(lt.DataError, match="Row 20 is impossible"):
        duplicated.filter(contradictory)


def test_the_steady_state_shortcut_preserves_results():
    rng = np.random.default_rng(0)
    model, y = draw_linear_model(rng, 3, 2), rng.normal(size=(400, 2))
    y[200, 0] = y[300] = np.nan
    never_steady = lt.LinearGaussian(**model.get_arguments() | {"dynamics": np.tile(model.dynamics, (400, 1, 1))})
    for operation in ("filter", "smooth", "predictive"):
        actual, expected = getattr(model, operation)(y), getattr(never_steady, operation)(y)
        assert_close(actual.means, expected.means, 1e-12)
        assert_close(actual.covariances, expected.covariances, 1e-12)


@pytest.mark.parametrize(("gap", "is_covariance_form"), [(0, False), (1200, False), (0, True), (30, True)])
def test_parallel_chunks_preserve_results(monkeypatch, gap, is_covariance_form):
    monkeypatch.setattr(filter_pass.FilterPass, "prefers_covariance_form", is_covariance_form)
    rng = np.random.default_rng(0)
    model = lt.LinearGaussian([[1, 1], [0, 1]], [1, 0], [0.5, 0.1], 1)
    y = add_missing_values(rng, model.sample(4000, seed=1).observations)
    y[1000 : 1000 + gap] = np.nan  # The filter cannot converge in the gap, so a chunk that starts there is rerun.
    expected, match_results, advance_in_chunks = model.smooth(y), [], chunks.advance_in_chunks

    def advance_and_record(*arguments):
        *leading, are_close = arguments
        return advance_in_chunks(*leading, lambda *pair: match_results.append(are_close(*pair)) or match_results[-1])

    monkeypatch.setattr(chunks, "MIN_CHUNK_NANOSECONDS", 0)
    for module in (covariance_pass,) if is_covariance_form else (filter_pass, smoother):
        monkeypatch.setattr(module, "advance_in_chunks", advance_and_record)
    actual = model.smooth(y)
    assert sum(match_results) >= (2 if gap else 4)
    assert_close(actual.means, expected.means)
    assert_close(actual.covariances, expected.covariances)
    assert_close(actual.log_likelihood, expected.log_likelihood, 1e-12)
    lt.set_threads(1)
    assert np.array_equal(model.smooth(y).means, actual.means)


def test_sequences_are_independent_and_returned_in_input_order(any_window_length):
    rng = np.random.default_rng(0)
    model = draw_linear_model(rng, 2, 1)
    frame = pd.DataFrame({"id": list("abcab" * 3), "y": rng.normal(size=15)}, index=np.arange(15) * 2)
    data = lt.Data(frame, by="id")
    table, forecast = model.smooth(data).to_frame(), model.forecast(data, 2)
    assert list(table) == ["x0", "x0_sd", "x1", "x1_sd"]
    for k, (_, group) in enumerate(frame.groupby("id")):
        assert_close(table.loc[group.index], model.smooth(group.y).to_frame())
        assert_close(forecast.means[2 * k : 2 * k + 2], model.forecast(group.y, 2).means)


def test_functions_of_the_row_equal_time_axes(any_window_length):
    rng = np.random.default_rng(0)
    times, u, y = np.cumsum(rng.integers(1, 4, 12)), rng.normal(size=12), rng.normal(size=12)
    dt, t = np.diff(times, prepend=0)[:, None, None], np.arange(12)[:, None, None]
    arrays = lt.LinearGaussian(0.9**dt, 1 + u[:, None, None], 2 / dt, 1 + t, 0, 1)
    functions = lt.LinearGaussian(
        lambda dt: 0.9**dt,
        lambda u: 1 + u[0],
        lambda dt, params: params["q"] / dt,
        lambda t: 1 + t,
        0,
        1,
        params={"q": 2},
    )
    assert_close(functions.smooth(lt.Data(y, time=times, inputs=u)).means, arrays.smooth(y).means)


def test_skipped_steps_are_missing_rows():
    model, y = draw_linear_model(np.random.default_rng(0), 2, 1), np.array([1.0, np.nan, np.nan, 2, 3])
    assert_close(
        model.smooth(lt.Data(y[[0, 3, 4]], time=np.array([0, 3, 4]), step=1)).means, model.smooth(y).means[[0, 3, 4]]
    )


def test_a_changed_global_is_read_again():
    noise = [1.0]
    model = lt.LinearGaussian(1, 1, 1, lambda: noise[0], 0, 1)
    model.log_likelihood([1.0, 2.0])
    noise[0] = 5.0
    assert model.log_likelihood([1.0, 2.0]) == lt.LinearGaussian(1, 1, 1, 5, 0, 1).log_likelihood([1.0, 2.0])


def test_the_likelihood_needs_no_memory_per_row():
    model, y = lt.LinearGaussian(lambda dt: dt, 1, 1, 1), np.zeros(4_000_000, np.float32)
    model.log_likelihood(y[:2000])
    tracemalloc.start()
    model.log_likelihood(y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(y)


def test_models_round_trip_through_saving_and_pickling(tmp_path):
    model = draw_linear_model(np.random.default_rng(0), 2, 2, 5, 1, initial_cov=[1, np.inf], names=["a", "b"])
    model.save(tmp_path / "m.json")
    assert lt.load(tmp_path / "m.json") == model == pickle.loads(pickle.dumps(model))

    def compute_noise(params):
        return params["q"]

    options = {"params": {"q": 2.0}, "constraints": {"q": (0, None)}, "fixed": "observation_cov"}
    model = lt.LinearGaussian(1, 1, compute_noise, 1, **options)
    model.save(tmp_path / "m.json")
    assert lt.load(tmp_path / "m.json", functions={"dynamics_cov": compute_noise}) == model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dynamics": np.ones((2, 3))}, r"dynamics has shape \(2, 3\), but it must be square"),
        ({"observation": np.ones((1, 3))}, r"observation has shape \(1, 3\), but dynamics has shape \(2, 2\)"),
        ({"observation_cov": np.eye(2)}, r"observation_cov has shape \(2, 2\), but observation has shape \(1, 2\)"),
        ({"dynamics_cov": [[1, 0.5], [0, 1]]}, "dynamics_cov is not symmetric"),
        ({"dynamics_cov": [[1e-20, 2e-10], [2e-10, 1]]}, "dynamics_cov is not positive semidefinite"),
        ({"observation_cov": [[[1]], [[-1]]]}, r"observation_cov\[1\] has a negative variance"),
        ({"dynamics": [[1, np.nan], [0, 1]]}, r"dynamics\[0, 1\] is nan"),
        ({"initial_cov": None}, "both initial_mean and initial_cov"),
        ({"initial_cov": [[np.inf, 1], [1, 1]]}, "inf marks a diffuse state"),
        ({"dynamics": lambda x: x}, 'takes "x"'),
        ({"dynamics": lambda t: np.eye(2 + (t == 3))}, r"dynamics returned shape \(3, 3\) at row 3"),
        ({"observation_cov": lambda t: np.nan if t == 2 else 1}, "row 2.*observation_cov is nan"),
        ({"observation_cov": lambda t: 1.5 - t}, "observation_cov at row 2 has a negative variance"),
        ({"dynamics": np.ones((3, 2, 2))}, "dynamics has a time axis of 3 entries"),
        ({"dynamics_cov": None}, "no values for dynamics_cov.*lt.fit"),
        ({"control": [1, 1]}, "no inputs"),
        ({"observation": np.eye(2), "observation_cov": np.eye(2)}, "data has 1 observed column"),
        ({"dynamics": 1e200 * np.eye(2)}, "overflows at row 1"),
        ({"fixed": "control"}, 'fixed= names "control"'),
        ({"params": {"q": -1}, "constraints": {"q": "positive"}}, "q is -1"),
        ({"names": ["a"]}, "names must be 2"),
    ],
)
def test_errors_name_the_invalid_argument(change, message):
    valid_arguments = dict(zip(MATRICES, (np.eye(2), [1, 0], np.eye(2), 1, [0, 0], np.eye(2)), strict=True))
    with pytest.raises(lt.LatentiaError, match=message):
        lt.LinearGaussian(**valid_arguments | change).filter(np.arange(5.0))


def test_sample_reads_a_bare_table_as_the_times_or_inputs_that_the_model_needs():
    table = pd.DataFrame({"when": [0, 1, 5.0]})
    timed = lt.LinearGaussian(1, 1, 0, 1, dynamics_offset=lambda dt: dt)
    driven = lt.LinearGaussian(1, 1, 0, 1, control=1)
    for rows in (table, table.when.to_numpy()):
        assert_close(timed.sample(rows).states[:, 0], [0, 1, 5])
        assert_close(driven.sample(rows).states[:, 0], [0, 1, 6])
    with pytest.raises(ValueError, match='which of "when", "load" is the time'):
        timed.sample(table.assign(load=1))


def test_an_exception_in_a_matrix_function_names_the_row():
    with pytest.raises(IndexError, match="dynamics function at row 2"):
        lt.LinearGaussian(lambda t: [0.5, 0.6][t], 1, 1, 1).filter([1, 2, 3.0])


def test_absent_or_misnamed_times_are_rejected():
    table = pd.DataFrame({"t": [0, 2, 4, 6.0], "y": [1, 3, 2, 5.0]})
    model, future = lt.LinearGaussian(1, 1, lambda dt: dt, 1), pd.DataFrame({"when": [7, 50.0]})
    fitted = lt.fit(model, lt.Data(table, time="t"), learn=[]).model
    for operation in (fitted.filter, fitted.stream().update):
        with pytest.raises(ValueError, match='fitted with the times in "t"'):
            operation(table[["y"]])
    with pytest.raises(ValueError, match='"when", but no known time column'):
        fitted.forecast(table, future=future)
    with pytest.raises(ValueError, match="the data has none for them to follow"):
        model.forecast(table.y, future=lt.Data(future, time="when"))
    assert_close(np.diff(fitted.forecast(table, future=lt.Data(future, time="when")).covariances.ravel()), 43)


def test_a_stream_finds_regressors_in_a_row_of_a_frame():
    table = pd.DataFrame({"y": [1, 3, 2, 5.0], "price": [1, 0, 2, 1.0]})
    model = lt.structural(regressors=["price"], params={"observation_variance": 1, "level_variance": 1})
    stream = model.stream()
    for _, row in table.iterrows():
        stream.update(row)
    assert_close(stream.log_likelihood, model.log_likelihood(table))
