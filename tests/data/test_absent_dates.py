"""Dropping dates from a calendar grid must equal keeping them as missing rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import latentia as lt
from latentia.io import large

VARIANCES = {"observation_variance": 0.2, "level_variance": 0.05, "season_4_variance": 0.01}
MODEL = lt.structural(seasons=[4], params=VARIANCES)
ROW_COUNT, HORIZON, ABSENT = 120, 9, [37, 38, 61, 90]
VALUES = np.tile([3.0, 0, -1, -2], ROW_COUNT // 4) + np.random.default_rng(0).normal(size=ROW_COUNT)
WITH_NAN = np.where(np.isin(np.arange(ROW_COUNT), ABSENT), np.nan, VALUES)
IS_PRESENT = ~np.isnan(WITH_NAN)
FREQUENCIES = ["250ms", "15min", "h", "D", "3D", "W", "2W", "28D", "B", "bh", "MS", "ME", "BME", "BMS", "SMS", "SME"]
FREQUENCIES += ["QS", "QE", "BQE", "YS", "YE", "WOM-3FRI", "LWOM-TUE"]
GRIDS = {
    frequency: pd.date_range("2001-03-05", periods=ROW_COUNT + HORIZON, freq=frequency) for frequency in FREQUENCIES
}
for start in ("2024-03-27", "2024-10-22 01:00", "2024-10-25"):
    for frequency in ("h", "D", "24h"):
        GRIDS[f"{frequency} from {start}"] = pd.date_range(start, periods=129, freq=frequency, tz="Europe/Berlin")
for weekmask in ("Sun Mon Tue Wed Thu", "Mon Tue Wed Thu Fri Sat", "Mon Wed Fri"):
    GRIDS[weekmask] = pd.bdate_range("2024-01-01", periods=129, freq="C", weekmask=weekmask)
GRIDS["6h by the wall clock"] = pd.date_range("2024-03-20", periods=129, freq="6h").tz_localize("Europe/Berlin")
GRIDS["nanoseconds"] = pd.date_range("2024-01-01 00:00:00.000000007", periods=129, freq="W", unit="ns")
GRIDS["day 30"] = pd.DatetimeIndex([pd.Timestamp("2001-03-30") + pd.DateOffset(months=n) for n in range(129)])


def make_frame(grid="D"):
    return pd.DataFrame({"date": GRIDS[grid][:ROW_COUNT], "y": VALUES})[IS_PRESENT]


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("source", ["column", "index", "newest first"])
def test_absent_dates_are_missing_rows(grid, source):
    frame = make_frame(grid)[:: -1 if source == "newest first" else 1]
    data = frame.set_index("date") if source == "index" else lt.Data(frame, time="date")
    assert_allclose(MODEL.smooth(data).means, MODEL.smooth(WITH_NAN).means[frame.index], atol=1e-9)
    forecast = MODEL.forecast(data, steps=HORIZON)
    assert_allclose(forecast.means, MODEL.forecast(WITH_NAN, steps=HORIZON).means)
    assert list(forecast.to_frame()["date"]) == list(GRIDS[grid][ROW_COUNT:])


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("model", [MODEL, lt.HMM(1, lt.Gaussian([0], [1]), [[1]], [1])])
def test_forecast_continues_a_complete_index(grid, model):
    for index in (GRIDS[grid][:ROW_COUNT], pd.DatetimeIndex(GRIDS[grid][:ROW_COUNT], freq=None)):
        times = model.forecast(pd.Series(VALUES, index), steps=HORIZON).to_frame()["time"]
        assert list(times) == list(GRIDS[grid][ROW_COUNT:])
        assert times.dtype == index.dtype


@pytest.mark.parametrize("grid", ["D", "B", "ME", "SMS", "h from 2024-10-25", "D from 2024-03-27"])
@pytest.mark.parametrize("chunk_size", [1, 37, 200])
def test_stream_matches_batch(grid, chunk_size, tmp_path):
    frame, stream = make_frame(grid).set_index("date"), MODEL.stream()
    for start in range(0, len(frame), chunk_size):
        stream.update(frame[start : start + chunk_size][::-1])
    stream.save(tmp_path / "stream.json")
    stream = lt.load(tmp_path / "stream.json")
    assert_allclose(stream.log_likelihood, MODEL.log_likelihood(WITH_NAN))
    assert list(stream.forecast(HORIZON).to_frame()["time"]) == list(GRIDS[grid][ROW_COUNT:])
    future = pd.DataFrame(index=GRIDS[grid][[ROW_COUNT + 2, ROW_COUNT + 5]])
    assert_allclose(stream.forecast(future={"time": future.index}).means, MODEL.forecast(WITH_NAN, 6).means[[2, 5]])


@pytest.mark.parametrize("grid", GRIDS)
def test_random_absences(grid):
    rng = np.random.default_rng(2)
    for fraction in (0.02, 0.1, 0.2, 0.3, 0.4):
        series = pd.Series(VALUES, GRIDS[grid][:ROW_COUNT]).mask(rng.random(ROW_COUNT) < fraction)
        expected = series[series.first_valid_index() :].to_numpy()
        assert_allclose(MODEL.log_likelihood(series.dropna()), MODEL.log_likelihood(expected), err_msg=str(fraction))


def test_fitted_model_remembers_the_step(tmp_path):
    fit = lt.fit(lt.structural(seasons=[4]), lt.Data(make_frame("B"), time="date"))
    assert_allclose(fit.log_likelihood, lt.fit(lt.structural(seasons=[4]), WITH_NAN).log_likelihood)
    fit.model.save(tmp_path / "model.json")
    model = lt.load(tmp_path / "model.json")
    sparse = make_frame("B")[:30:3]
    expected = np.where(np.arange(28) % 3, np.nan, VALUES[:28])
    assert_allclose(model.log_likelihood(sparse), model.log_likelihood(expected))


def test_periods_text_polars_and_dates_without_a_role(tmp_path):
    frame = make_frame("MS")
    frame.to_csv(tmp_path / "a.csv", index=False)
    periods = frame.assign(date=frame.date.dt.to_period("M"))
    sources = [
        periods.set_index("date"),
        lt.Data(periods, time="date"),
        lt.Data(frame, columns="y"),
        lt.Data(tmp_path / "a.csv", columns="y"),
        lt.Data(frame.astype({"date": str}), time="date"),
        lt.Data(pl.from_pandas(frame).cast({"date": pl.Date}), time="date"),
        lt.Data(frame.y.to_numpy(), time=frame.date.to_numpy().astype("datetime64[M]")),
    ]
    assert_allclose([MODEL.log_likelihood(source) for source in sources], MODEL.log_likelihood(WITH_NAN))


def test_interleaved_sequences():
    frame = pd.concat([make_frame().assign(site="a"), make_frame()[::-1].assign(site="b")], ignore_index=True)
    frame = frame.iloc[np.argsort(np.arange(len(frame)) % IS_PRESENT.sum(), kind="stable")]
    for data in (lt.Data(frame, by="site", time="date"), lt.Data(frame.set_index(["site", "date"]), by="site")):
        assert_allclose(MODEL.log_likelihood(data), 2 * MODEL.log_likelihood(WITH_NAN))


def test_jittered_timestamps():
    frame = make_frame("h")
    frame["date"] += pd.to_timedelta(np.random.default_rng(1).integers(-20, 20, len(frame)), "s")
    assert_allclose(MODEL.log_likelihood(lt.Data(frame, time="date")), MODEL.log_likelihood(WITH_NAN))


def test_irregular_times_and_row_step_are_consecutive():
    times = np.datetime64("2024-01-01", "s") + np.random.default_rng(1).integers(1, 5000, ROW_COUNT).cumsum()
    assert_allclose(MODEL.log_likelihood(lt.Data(VALUES, time=times)), MODEL.log_likelihood(VALUES))
    shuffled = pd.Series(VALUES, np.random.default_rng(1).permutation(GRIDS["D"][:ROW_COUNT]))
    assert_allclose(MODEL.log_likelihood(shuffled), MODEL.log_likelihood(VALUES))
    model = lt.fit(MODEL, lt.Data(make_frame(), time="date", step="row")).model
    assert_allclose(model.log_likelihood(make_frame()), model.log_likelihood(VALUES[IS_PRESENT]))


def test_regressors_are_not_needed_at_absent_dates():
    model = lt.structural(seasons=[4], regressors=["x"], params=VARIANCES)
    complete = pd.DataFrame({"y": WITH_NAN, "x": np.cos(np.arange(ROW_COUNT))}, GRIDS["D"][:ROW_COUNT])
    future = pd.DataFrame({"x": [1.0, 2, 3]}, GRIDS["D"][ROW_COUNT : ROW_COUNT + 3])
    actual = model.forecast(complete.dropna(), future=future[::2]).means
    assert_allclose(actual, model.forecast(complete, future=future).means[::2])


def test_control_input_at_an_absent_date_is_an_error():
    model = lt.LinearGaussian(1, 1, 1, 1, control=[[1]])
    with pytest.raises(lt.DataError, match=r'input "x" is unknown.*step="row"'):
        model.filter(lt.Data(make_frame().assign(x=1.0), time="date", inputs="x"))


def test_repeated_date_among_absent_ones_is_an_error():
    with pytest.raises(lt.DataError, match="Row 11 comes 0 steps"):
        MODEL.filter(lt.Data(pd.concat([make_frame()[:11], make_frame()[10:]]), time="date"))


def test_huge_gap_needs_confirmation():
    times = np.datetime64("2024-01-01", "s") + np.arange(ROW_COUNT) + 10**7 * (np.arange(ROW_COUNT) >= 60)
    with pytest.raises(lt.DataError, match="before row 60"):
        MODEL.filter(lt.Data(VALUES, time=times))


@pytest.mark.parametrize("roles", [{"time": "date"}, {"columns": "y"}])
def test_partitions_share_one_step(roles, tmp_path, monkeypatch):
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=10, partition=74, regrouped=10))
    make_frame("B").to_parquet(tmp_path / "a.parquet", index=False)
    assert_allclose(MODEL.log_likelihood(lt.Data(tmp_path / "a.parquet", **roles)), MODEL.log_likelihood(WITH_NAN))
