import json

import numpy as np
import pandas as pd
import pytest
from kalman_support import add_missing_values, assert_close, draw_linear_model
from scipy import linalg

import latentia as lt


@pytest.mark.parametrize(
    "changes", [{}, {"initial_mean": None, "initial_cov": None}, {"dynamics_cov": lambda t: [t, t, 1]}]
)
def test_rows_chunks_and_a_saved_stream_all_equal_the_filter(changes, tmp_path):
    rng = np.random.default_rng(0)
    model, y = draw_linear_model(rng, 3, 2, **changes), add_missing_values(rng, rng.normal(size=(20, 2)))
    expected, stream = model.filter(y), model.stream()
    for t, result in enumerate([stream.update(row) for row in y[:8]]):
        assert_close(result.means, expected.means[t])
        assert_close(result.covariances, expected.covariances[t])
    assert_close(stream.update(y[8:14]).means, expected.means[8:14])
    stream.save(tmp_path / "stream.json")
    resumed = lt.load(tmp_path / "stream.json", functions=changes)
    for candidate in (stream, resumed):
        for row in y[14:]:
            candidate.update(row)
    assert np.array_equal(resumed.means, stream.means) and resumed.n_rows == 20
    assert_close(resumed.covariances, expected.covariances[-1])
    assert_close(resumed.log_likelihood, expected.log_likelihood)
    assert_close(resumed.forecast(3).covariances, model.forecast(y, 3).covariances)


@pytest.mark.parametrize("step", [None, 1])
def test_time_continues_across_updates(step):
    frame = pd.DataFrame({"t": [0, 1, 4, 5, 9, 10], "y": [0.0, 1, 5, 4, 9, 11]})
    variances = {"observation_variance": 1, "level_variance" if step else "dynamics_variance": 0.5}
    model = lt.structural(params=variances) if step else lt.kinematic(1, params=variances)
    data, stream = lt.Data(frame, time="t", step=step), model.stream()
    means = [*stream.update(lt.Data(frame[:2], time="t", step=step)).means, *stream.update(frame[2:4]).means]
    means += [stream.update(row).means for row in frame[4:].to_dict("records")]
    assert_close(means, model.filter(data).means)
    future = pd.DataFrame({"t": [13]})
    assert_close(stream.forecast(future=future).covariances, model.forecast(data, future=future).covariances)


def test_an_invalid_row_leaves_the_stream_unchanged():
    model = lt.LinearGaussian(1, 1, 1, 1)
    stream = model.stream()
    for value in (1.0, None, 2.0):
        stream.update(value)
    with pytest.raises(lt.DataError, match="finite"):
        stream.update(np.inf)
    stream.update(3.0)
    assert_close(stream.means, model.filter([1, np.nan, 2, 3]).means[-1])
    assert stream.n_rows == 4


@pytest.mark.parametrize("method", [lt.EKF(), lt.UKF()])
def test_a_nonlinear_stream_counts_rows_rereads_closures_and_reports_failures(method):
    gain = [1.0]

    def create_model(observation):
        return lt.NonlinearGaussian(
            lambda x, t: 0.9 * x + np.cos(t), observation, 0.1, 0.2, 3, 1, state_angles=[0], method=method
        )

    y, stream = np.random.default_rng(0).normal(size=10), create_model(lambda x: np.sqrt(gain[0]) * np.sin(x)).stream()
    expected = create_model(lambda x, t: np.sin(x) * (1 if t < 5 else 2)).filter(y)
    for t, row in enumerate(y):
        gain[0] = 1.0 if t < 5 else 4.0
        assert_close(stream.update(row).means, expected.means[t])
    gain[0] = -1.0
    with pytest.raises(lt.LatentiaError, match=r"observation.*row 10"):
        stream.update(0.0)
    assert_close(stream.log_likelihood, expected.log_likelihood)

    stream = create_model(lambda x, t: x / np.sqrt(3 - t)).stream()
    for row in y[:3]:
        stream.update(row)
    with pytest.raises(lt.LatentiaError, match=r"observation.*row 3"):
        stream.update(0.0)


@pytest.mark.parametrize("method", [None, lt.Particles(10, seed=0)])
def test_a_saved_stream_with_an_invalid_field_is_rejected(method, tmp_path):
    lt.LinearGaussian(1, 1, 1, 1, 0, 1).stream(method=method).save(path := tmp_path / "stream.json")
    saved = json.loads(path.read_text())
    corruptions = [
        {part: invalid_value} for part in ("model", "method") for invalid_value in (True, "text", {"type": "Poisson"})
    ]
    for change in (*corruptions, {"model": saved["content"]["model"] | {"names": [[2]]}}):
        path.write_text(json.dumps(saved | {"content": saved["content"] | change}))
        with pytest.raises(lt.ModelError, match="Cannot load"):
            lt.load(path)


@pytest.mark.parametrize("form", ["regressors", "t", "dt", "two columns"])
def test_slow_harmonics_in_time_varying_matrices_match_least_squares(form, tmp_path):
    """With no state noise the answer is least squares, which the first rows determine only through rounding."""
    rng, rates, d = np.random.default_rng(0), 2 * np.pi * np.arange(1, 5) / 365.25, 1 + (form == "two columns")
    times = np.arange(400.0) + (form == "dt") * rng.uniform(0, 0.5, 400)
    x = np.array([[1, *np.ravel([np.cos(rates * t), np.sin(rates * t)], "F")] for t in times - times[0]])
    y = 1e3 + x @ rng.normal(size=(9, d)) + rng.normal(size=(400, d))
    y[[0, 3]], observed_mask, functions, columns = np.nan, ~np.isin(np.arange(400), [0, 3]), {}, {"y": y[:, 0]}
    if form == "regressors":
        columns |= dict(zip("abcdefgh", x.T[1:], strict=True))
        model = lt.structural(regressors=list("abcdefgh"), params={"level_variance": 0, "observation_variance": 1})
    elif form == "dt":
        functions["dynamics"] = lambda dt: linalg.block_diag(1, *(linalg.expm([[0, a], [-a, 0]]) for a in rates * dt))
        model, columns = lt.LinearGaussian(functions["dynamics"], x[0], np.zeros(9), 1), columns | {"time": times}
    else:
        functions["observation"], columns = lambda t: np.kron(np.eye(d), x[t]), dict(zip("yz", y.T, strict=False))
        model = lt.LinearGaussian(np.eye(9 * d), functions["observation"], np.zeros(9 * d), np.ones(d))
    frame, stream, time = pd.DataFrame(columns), model.stream(), "time" if form == "dt" else None
    total = stream.update(lt.Data(frame[:1], time=time)).log_likelihood
    for t, row in enumerate(frame[1:45].to_dict("records")):
        total += stream.update(row).log_likelihood
        if t == 5:
            stream.save(tmp_path / "stream.json")
            stream = lt.load(tmp_path / "stream.json", functions=functions)
    total += stream.update(frame[45:]).log_likelihood
    start, squares = np.linalg.lstsq(x[observed_mask], y[observed_mask])[:2]
    expected = (
        -(398 * np.log(2 * np.pi) + squares + np.linalg.slogdet(x[observed_mask].T @ x[observed_mask])[1]).sum() / 2
    )
    assert_close([stream.log_likelihood, total], expected, 1e-7)
    np.testing.assert_allclose(stream.means[::9], start[0], atol=1e-5, rtol=0)


def create_uneven_case(kind):
    """Return a model, a frame and its roles."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(80, 3)), columns=["x", "y", "u"]).assign(t=rng.uniform(0, 2, 80).cumsum())
    frame.loc[[5, 9], "x"] = np.nan
    roles = {"columns": ["x", "y"], "time": "t"}
    model = lt.kinematic(params={"observation_variance": 1, "dynamics_variance": 0.5})
    if kind in ("dates", "dates with a step"):
        frame["t"] = pd.Timestamp("2024-03-31", tz="Europe/Paris") + pd.to_timedelta((frame["t"] * 300).round(3), "s")
        roles |= {} if kind == "dates" else {"step": "5min"}
    elif kind == "singular noise":
        model = lt.LinearGaussian(
            lambda dt: [[1, dt], [0, 1]],
            np.eye(2),
            lambda dt, params: params["q"] * np.outer([dt**2 / 2, dt], [dt**2 / 2, dt]),
            lambda t: [1, 1 + t],
            params={"q": 0.3},
        )
    elif kind == "control":
        model = draw_linear_model(rng, 3, 2, control=lambda dt: [dt, 0, 1], observation_offset=lambda u: [u[0], 0])
        roles["inputs"] = ["u"]
    elif kind == "time axis":
        model, roles = draw_linear_model(rng, 3, 2, observation=rng.normal(size=(80, 2, 3))), {"columns": ["x", "y"]}
    elif kind == "absent dates":
        model = lt.structural(regressors=["u"], params={"observation_variance": 1, "level_variance": 0.5})
        frame["t"], roles["columns"] = pd.date_range("2024-01-01", periods=83).delete([30, 70, 71]), ["x"]
    elif kind == "nonlinear":
        model = lt.NonlinearGaussian(
            lambda x, dt, u: x + dt * np.sin(x) + u[0], np.eye(2), lambda dt: [dt, dt], [1, 1], [0, 0], [1, 1]
        )
        roles["inputs"] = ["u"]
    return model, frame, roles


@pytest.mark.parametrize(
    "kind",
    ["numbers", "dates", "dates with a step", "singular noise", "control", "time axis", "absent dates", "nonlinear"],
)
def test_rows_with_times_or_inputs_equal_the_filter_and_resume_exactly(kind, tmp_path, monkeypatch):
    model, frame, roles = create_uneven_case(kind)
    data, stream, rows = lt.Data(frame, **roles), model.stream(), frame.to_dict("records")
    expected, chunks, update_chunk = model.filter(data), [], type(stream)._update_chunk
    monkeypatch.setattr(type(stream), "_update_chunk", lambda *args: chunks.append(0) or update_chunk(*args))
    stream.update(lt.Data(frame[:3], **roles))
    assert_close([stream.update(row).means for row in rows[3:20]], expected.means[3:20])
    stream.save(tmp_path / "stream.json")
    resumed = lt.load(
        tmp_path / "stream.json",
        functions=None if model.saved_type in ("Kinematic", "Structural") else model.get_functions(),
    )
    for row in rows[20:]:
        assert np.array_equal(stream.update(row).covariances, resumed.update(row).covariances)
    assert len(chunks) <= 7
    assert np.array_equal(stream.means, resumed.means)
    assert_close(stream.means, expected.means[-1])
    assert_close(stream.log_likelihood, expected.log_likelihood)
    if kind == "dates with a step":
        assert_close(stream.forecast(2).covariances, model.forecast(data, 2).covariances)


def test_an_array_row_may_hold_its_time_and_inputs():
    model, frame, _ = create_uneven_case("control")
    table, stream = frame.to_numpy(), model.stream()
    stream.update(lt.Data(table[:2], time=3, inputs=[2]))
    means = [stream.update(row if t % 2 else list(row)).means for t, row in enumerate(table[2:])]
    assert_close(means, model.filter(lt.Data(table, time=3, inputs=[2])).means[2:])


@pytest.mark.parametrize(
    ("covariance", "message"),
    [([[1, 2], [2, 1]], "semidefinite"), ([[1, 0.5], [0, 1]], "symmetric"), ([1, np.nan], "finite"), (1, "shape")],
)
def test_a_matrix_function_is_reevaluated_and_validated_on_every_row(covariance, message):
    noise = [np.eye(2)]
    stream = lt.LinearGaussian(np.eye(2), np.eye(2), lambda: noise[0], [1, 1]).stream()
    for _ in range(3):
        stream.update([0.0, 1.0])
    noise[0] = covariance
    with pytest.raises(lt.ModelError, match=message):
        stream.update([0.0, 1.0])
    noise[0] = 5 * np.eye(2)
    expected = lt.LinearGaussian(np.eye(2), np.eye(2), lambda t: [1 + 4 * (t == 3)] * 2, [1, 1]).filter([[0, 1]] * 4)
    assert_close(stream.update([0.0, 1.0]).covariances, expected.covariances[-1])


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
@pytest.mark.parametrize("unit", ["us", "ns"])
@pytest.mark.parametrize("convert_time", [pd.Timestamp, pd.Timestamp.to_pydatetime])
def test_each_type_of_date_gives_the_time_steps_of_the_filter(convert_time, unit, zone):
    rng, model = (
        np.random.default_rng(0),
        lt.kinematic(1, params={"observation_variance": 1, "dynamics_variance": 1e-9}),
    )
    elapsed = pd.to_timedelta(rng.integers(1, 10**10, 30).cumsum(), "us")  # The clocks change within these hours.
    frame = pd.DataFrame({"t": (pd.Timestamp("2024-03-30", tz=zone) + elapsed).as_unit(unit), "x": rng.normal(size=30)})
    stream = model.stream()
    stream.update(lt.Data(frame[:2], time="t"))
    means = [stream.update({"t": convert_time(t), "x": x}).means for t, x in frame[2:].itertuples(index=False)]
    assert_close(means, model.filter(lt.Data(frame, time="t")).means[2:])
