"""Newest-first input, and the types of times in results."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import latentia as lt
from latentia.io import large

MODEL = lt.HMM(2, lt.Gaussian([0, 3], [1, 1]), [[0.9, 0.1], [0.3, 0.7]], [0.8, 0.2])
VALUES = MODEL.sample(40, seed=1).observations[:, 0]
FRAME = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=40), "y": VALUES})
DESCENDING = {
    "numbers": lambda path: lt.Data(VALUES[::-1], time=-np.arange(40)),
    "column": lambda path: lt.Data(FRAME[::-1], time="day"),
    "column without a role": lambda path: lt.Data(FRAME[::-1], columns="y"),
    "polars": lambda path: lt.Data(pl.from_pandas(FRAME[::-1]), columns="y"),
    "index": lambda path: FRAME.set_index("day")[::-1],
    "text column": lambda path: lt.Data(FRAME.astype({"day": str})[::-1], columns="y"),
    "polars text": lambda path: lt.Data(pl.from_pandas(FRAME.astype({"day": str})[::-1]), columns="y"),
    "text index": lambda path: FRAME.set_index(FRAME.day.dt.strftime("%m/%d/%Y"))[["y"]][::-1],
    "date objects": lambda path: FRAME.set_index(FRAME.day.dt.date)[["y"]][::-1],
    "tied index": lambda path: pd.Series(VALUES, FRAME.day.dt.floor("2D"))[::-1],
    "periods": lambda path: FRAME.set_index("day").to_period("D")[::-1],
    "csv": lambda path: FRAME[::-1].to_csv(path / "a.csv", index=False) or lt.Data(path / "a.csv", columns="y"),
}


@pytest.mark.parametrize("source", DESCENDING)
def test_newest_row_first(source, tmp_path):
    data = DESCENDING[source](tmp_path)
    assert_allclose(MODEL.filter(data).probs[::-1], MODEL.filter(VALUES).probs)
    assert_allclose(MODEL.forecast(data, 2).means, MODEL.forecast(VALUES, 2).means)
    assert_allclose(MODEL.stream().update(data).probs[::-1], MODEL.filter(VALUES).probs)


def test_results_keep_the_index_and_the_forecast_follows_the_newest_row():
    frame = FRAME.set_index("day")[::-1]
    assert MODEL.decode(frame).to_frame().index.equals(frame.index)
    assert MODEL.forecast(frame).to_frame()["day"].item() == pd.Timestamp("2024-02-10")


def test_forecast_times_continue_after_a_holiday():
    days = pd.bdate_range("2024-01-01", periods=43)
    assert list(MODEL.forecast(pd.Series(VALUES, days[:41].delete(12)), 2).to_frame()["time"]) == list(days[41:])


def test_stream_of_descending_chunks():
    stream = MODEL.stream()
    stream.update(lt.Data(FRAME[:25][::-1], time="day"))
    assert_allclose(stream.update(FRAME[25:][::-1]).probs[::-1], MODEL.filter(VALUES).probs[25:])


@pytest.mark.parametrize("roles", [{"time": "day"}, {"columns": "y"}])
def test_descending_partitions_are_loaded_or_rejected(roles, tmp_path, monkeypatch):
    FRAME[::-1].to_parquet(tmp_path / "a.parquet", index=False)
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=10, partition=20))
    assert_allclose(MODEL.filter(lt.Data(tmp_path / "a.parquet", **roles)).probs[::-1], MODEL.filter(VALUES).probs)
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=10, partition=20, regrouped=10))
    with pytest.raises(lt.DataError, match="oldest row first"):
        MODEL.filter(lt.Data(tmp_path / "a.parquet", **roles))


TIMES = {
    "zoned": pd.date_range("2024-11-01 10:00", periods=43, freq="h", tz="America/Denver", unit="ns"),
    "nanoseconds": pd.date_range("2024-01-01", periods=43, freq="7ns", unit="ns"),
    "milliseconds": pd.date_range("2024-01-01", periods=43, freq="D", unit="ms"),
    "durations": pd.timedelta_range("1D", periods=43, freq="100ms", unit="ms"),
    "nanosecond durations": pd.timedelta_range("1h", periods=43, freq="1min", unit="ns"),
}


@pytest.mark.parametrize("name", TIMES)
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_forecast_times_keep_their_type(name, convert):
    frame = convert(pd.DataFrame({"t": TIMES[name], "y": np.resize(VALUES, 43)}))
    for options in ({"steps": 3}, {"future": frame[40:][["t"]]}):
        actual = MODEL.forecast(lt.Data(frame[:40], time="t"), **options).to_frame()["t"]
        assert actual.dtype == frame["t"].dtype
        assert (actual.to_numpy() == frame["t"][40:].to_numpy()).all()


def test_durations_take_a_step_with_a_unit():
    frame = pd.DataFrame({"t": TIMES["durations"][:40], "y": VALUES}).drop(7)
    expected = MODEL.log_likelihood(np.where(np.arange(40) == 7, np.nan, VALUES))
    assert_allclose(MODEL.log_likelihood(lt.Data(frame, time="t", step="100ms")), expected)


UNSUPPORTED = [
    pl.Series([[1.0], [2.0]]),
    pl.Series([[1.0], [2.0]], dtype=pl.Array(pl.Float64, 1)),
    pl.Series([{"a": 1}, {"a": 2}]),
    pl.Series([b"a", b"b"]),
    pl.Series([1, 2]).cast(pl.Time),
    pl.Series([object(), object()], dtype=pl.Object),
    pd.Series([1j, 2j]),
    pd.Series([[1], [2]]),
    pd.Series(pd.interval_range(0, 2)),
    pd.Series([1j, None], dtype=object),
]


@pytest.mark.parametrize("series", UNSUPPORTED)
@pytest.mark.parametrize("role", ["columns", "time", "inputs"])
def test_unsupported_dtype_names_the_column(series, role):
    frame = (pl.DataFrame if isinstance(series, pl.Series) else pd.DataFrame)({"odd": series, "y": [0.0, 1.0]})
    assert np.isfinite(MODEL.log_likelihood(lt.Data(frame, columns="y")))
    with pytest.raises(lt.DataError, match='"odd"'):
        MODEL.filter(lt.Data(frame, **{"columns": "y", role: "odd"}))


NUMERIC = [pl.Series([0, 3]).cast(dtype) for dtype in (pl.Int128, pl.UInt8, pl.Float32, pl.Decimal(9, 2))]
NUMERIC += [pd.Series([0, 3]).astype(dtype) for dtype in ("Int8", "float16", "Sparse[float]", "category", "longdouble")]


@pytest.mark.parametrize("series", NUMERIC)
def test_numeric_dtypes(series):
    assert_allclose(MODEL.log_likelihood(series), MODEL.log_likelihood([0.0, 3.0]))


@pytest.mark.parametrize("shape", [(3, 5000), (2, 400)])
def test_transposed_array(shape):
    with pytest.raises(lt.DataError, match="transpose"):
        lt.fit(lt.HMM(2, lt.Gaussian()), np.random.default_rng(0).normal(size=shape))
