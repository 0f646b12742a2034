import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hmm_models import INITIAL, MATRIX, MODELS, SLOPES, create_data, run_forecast, simulate_table
from numpy.testing import assert_allclose, assert_array_equal

import latentia as lt


def create_table_with_missing_cells(name):
    frame = simulate_table(name, 60).copy()
    if name != "driven":
        frame.loc[[20, 29, 30, 59], frame.columns[-1]] = None
    return frame


@pytest.mark.parametrize("name", MODELS)
def test_rows_and_chunks_equal_the_filter_across_a_restart(name, tmp_path):
    model, frame = MODELS[name], create_table_with_missing_cells(name)
    expected, stream = model.filter(create_data(name, frame)), model.stream()
    assert_allclose(stream.update(create_data(name, frame[:10])).probs, expected.probs[:10])
    for t, row in enumerate(frame[10:30].to_dict("records"), 10):
        actual = stream.update(row)
        assert_allclose(
            [actual.probs, actual.predicted, stream.probs],
            [expected.probs[t], expected.predicted[t], expected.probs[t]],
        )
        assert_allclose(actual.log_densities, expected.log_densities[t], atol=1e-12)
    stream.save(tmp_path / "stream.json")
    resumed = lt.load(tmp_path / "stream.json")
    assert_array_equal(run_forecast(name, resumed, 30, 2).means, run_forecast(name, stream, 30, 2).means)
    assert_array_equal(resumed.update(frame[30:]).probs, stream.update(frame[30:]).probs)
    assert resumed.log_likelihood == stream.log_likelihood == pytest.approx(expected.log_likelihood)
    assert resumed.n_rows == 60
    from_stream, from_model = (
        run_forecast(name, resumed, 60, 3),
        run_forecast(name, model, 60, 3, create_data(name, frame)),
    )
    assert_allclose(from_stream.quantile(0.3), from_model.quantile(0.3))
    assert_array_equal(from_stream.times, from_model.times)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "letters", "autoregressive"])
def test_all_row_formats_are_accepted(name):
    model, frame = MODELS[name], simulate_table(name, 60)
    y, expected = frame.to_numpy(), model.filter(frame).probs
    row_formats = [list(y), y.tolist(), [row for _, row in frame.iterrows()], *([y[:, 0].tolist()] * (y.shape[1] == 1))]
    for rows in row_formats:
        stream = model.stream()
        assert_allclose([stream.update(row).probs.ravel() for row in rows], expected)
    assert_allclose(stream.update(None).probs, expected[-1] @ MATRIX)


def test_a_string_of_letters_is_a_chunk():
    stream = MODELS["letters"].stream()
    assert_allclose([stream.update("a").probs, *stream.update("cb").probs], MODELS["letters"].filter("acb").probs)


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("poisson", -3, "-3 at row 9"),
        ("poisson", [1, 2, 0.5], "0.5 at row 11"),
        ("poisson", "many", "text"),
        ("letters", "z", '"z" at row 9'),
        ("gaussian", np.array([1, np.inf]), "inf at row 9"),
        ("autoregressive", np.array([1, 1e200]), "Row 9 is impossible"),
        ("gaussian", [1, 2, 3], "columns"),
        ("gaussian", {"y0": 1}, '"y1"'),
        ("gaussian", [np.ones((2, 2)), np.ones((2, 2))], "one sequence"),
        ("inputs", {"y": 1, "u": np.nan}, '"u" has no value'),
        ("seasonal", {"y": 1, "time": np.datetime64("2019-01-01")}, "backwards at row 9"),
    ],
)
def test_rejected_row_leaves_the_stream_unchanged(name, row, message):
    frame, (stream, reference) = simulate_table(name, 60), (MODELS[name].stream() for _ in range(2))
    for target in (stream, reference):
        target.update(create_data(name, frame[:9]))
    with pytest.raises(lt.DataError, match=message):
        stream.update(row)
    for row in frame[9:12].to_dict("records"):
        assert_array_equal(stream.update(row).probs, reference.update(row).probs)
    assert (stream.n_rows, stream.log_likelihood) == (12, reference.log_likelihood)


def test_steps_that_are_skipped_between_updates_are_missing_rows():
    model, stream = MODELS["poisson"], MODELS["poisson"].stream()
    frame = pd.DataFrame({"day": pd.to_datetime(["2020-01-01", "2020-01-04", "2020-01-09"]), "y": [9, 1, 4]})
    stream.update(lt.Data(frame[:1], time="day", step="1d"))
    expected = model.filter(lt.Data(frame, time="day", step="1d")).probs
    assert_allclose([stream.update(row).probs for row in frame[1:].to_dict("records")], expected[1:])
    stream.update(3)
    assert stream.forecast(1).times[0] == np.datetime64("2020-01-11")


def test_state_recovers_from_underflow_in_constant_memory(tmp_path):
    model, y = lt.HMM(2, lt.Gaussian([0, 10], [1, 1]), np.eye(2), INITIAL), np.repeat([0.0, 10], [40_000, 40_001])
    stream = model.stream()
    stream.update(y[:40_000])
    stream.save(tmp_path / "stream.json")
    assert (tmp_path / "stream.json").stat().st_size < 1500
    assert_allclose(lt.load(tmp_path / "stream.json").update(y[40_000:]).probs[-1], [0, 1], atol=1e-15)


def test_daylight_saving_change_between_updates_skips_no_step(tmp_path):
    model, hours = MODELS["poisson"], pd.date_range("2021-03-28", periods=4, freq="h", tz="Europe/Paris")
    frame, stream = pd.DataFrame({"hour": hours, "y": [9, 1, 4, 3]}), MODELS["poisson"].stream()
    stream.update(lt.Data(frame[:2], time="hour", step="1h"))
    stream.save(tmp_path / "stream.json")
    stream = lt.load(tmp_path / "stream.json")
    assert_allclose(stream.forecast(future=frame[["hour"]][2:]).probs, model.forecast([9, 1], 2).probs)
    assert_allclose([stream.update(row).probs for row in frame[2:].to_dict("records")], model.filter(frame.y).probs[2:])


def test_input_that_equals_the_last_observation_is_not_feedback():
    model = lt.HMM(2, lt.Poisson([0.7, 9]), lt.Logistic([0], lag=1, **SLOPES), INITIAL)
    y, u, stream = np.array([[4], [1]]), np.array([[0], [1]]), model.stream()
    for t in range(2):
        stream.update(lt.Data(y[t:][:1], inputs=u[t:][:1]))
    expected = model.predictive(lt.Data([4, 1, np.nan, np.nan], inputs=np.array([0, 1, -2, 0]))).probs[2:]
    assert_allclose(stream.forecast(future=[-2, 0]).probs, expected)


@pytest.mark.parametrize(
    ("name", "field"), [("gaussian", "means"), ("inputs", "offsets"), ("clusters", "weights"), ("clusters", "means")]
)
def test_saved_stream_with_an_unset_parameter_is_rejected(name, field, tmp_path):
    stream, path = MODELS[name].stream(), tmp_path / "stream.json"
    stream.update(simulate_table(name, 20))
    stream.save(path)
    path.write_text(json.dumps(json.loads(path.read_text(), object_hook=lambda d: d | dict.fromkeys({field} & {*d}))))
    with pytest.raises(lt.ModelError, match=f"no values for .*{field}"):
        lt.load(path)


def test_forecast_defaults_to_one_step():
    stream = MODELS["poisson"].stream()
    assert_allclose(stream.update(3).probs @ MATRIX, stream.forecast().probs[0])
    assert len(stream.forecast().means) == 1


HOURS = pd.date_range("2021-03-27 09:00", periods=40, freq="h", tz="Europe/Paris").delete([25, 26])
NAIVE_HOURS = HOURS.tz_localize(None)


@pytest.mark.parametrize("name", ["poisson", "autoregressive"])
@pytest.mark.parametrize(
    ("times", "step"),
    [
        (list(HOURS), "1h"),
        (list(HOURS.to_pydatetime()), "1h"),
        (list(NAIVE_HOURS.to_numpy().astype("M8[h]")), "1h"),
        (list(NAIVE_HOURS + pd.to_timedelta(np.arange(38) // 20, "ns")), None),
        (list(pd.date_range("2020-01-01", periods=38).date), "1d"),
        (list(pd.date_range("2020-01-01", periods=39, freq="MS").delete(20)), "1month"),
        ([*range(20), *np.arange(22.1, 40).tolist()], 1),
        (list(range(0, 76, 2)), None),
    ],
)
def test_rows_with_times_equal_the_filter_and_are_validated(name, times, step):
    model, frame, stream = MODELS[name], simulate_table(name, 60)[:38].assign(t=times), MODELS[name].stream()
    data, rows = lt.Data(frame, time="t", step=step), frame.to_dict("records")
    stream.update(lt.Data(frame[:1], time="t", step=step))
    actual = [stream.update(row | {"t": t}).probs for row, t in zip(rows[1:14], times[1:14], strict=True)]
    early, stream = stream.forecast(2), pickle.loads(pickle.dumps(stream))
    actual += [stream.update(row | {"t": t}).probs for row, t in zip(rows[14:], times[14:], strict=True)]
    assert_allclose(actual, model.filter(data).probs[1:])
    with pytest.raises(lt.DataError, match="backwards at row 38"):
        stream.update(rows[0] | {"t": times[-2]})
    assert_allclose(stream.forecast(2).means, model.forecast(data, 2).means)
    assert_array_equal(early.past.values[-1], frame.drop(columns="t").iloc[13])
    assert_array_equal(early.times, model.forecast(lt.Data(frame[:14], time="t", step=step), 2).times)
    if step:
        assert_array_equal(stream.forecast(2).times, model.forecast(data, 2).times)
        stream.update(frame.drop(columns="t").to_numpy()[0])
        assert stream.forecast(1).times[0] == model.forecast(data, 2).times[1]


def test_scalar_row_also_supplies_its_feedback_input():
    model, frame = MODELS["driven"], simulate_table("driven", 60)
    stream = model.stream()
    stream.update(create_data("driven", frame[:1]))
    assert_allclose([stream.update(y).probs for y in frame.y[1:]], model.filter(create_data("driven", frame)).probs[1:])


def test_copy_is_independent_of_the_original():
    model, y = MODELS["autoregressive"], simulate_table("autoregressive", 60).to_numpy()
    stream = model.stream()
    stream.update(y[:9])
    duplicate = copy.copy(stream)
    stream.update(y[30])
    assert_allclose(duplicate.update(y[9]).probs, model.filter(y).probs[9])


def test_a_pandas_null_is_a_missing_row():
    model, counts = lt.HMM(2, lt.Poisson([1, 6]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5]), pd.array([2, None, 7])
    stream = model.stream()
    assert_allclose([stream.update(count).probs for count in counts], model.filter([2, np.nan, 7]).probs)
