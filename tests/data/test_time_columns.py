"""Dates that no argument names, and times that are spread over several columns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import latentia as lt

HOURS = pd.date_range("2024-02-27 15:00", periods=120, freq="h", unit="us")
VALUES = np.random.default_rng(0).normal(np.arange(120) // 20 % 2 * 6)
MODEL = lt.HMM(2, lt.Gaussian([0, 6], [1, 1]), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
TABLE = pd.DataFrame({"when": HOURS, "y": VALUES})


@pytest.mark.parametrize("model", [lt.HMM(2, lt.Gaussian()), lt.ARIMA((1, 0, 0))])
@pytest.mark.parametrize("form", ["pandas", "polars", "text", "file"])
def test_only_date_column_is_the_time(model, form, tmp_path):
    TABLE.to_csv(path := tmp_path / "table.csv", index=False)
    source = {"pandas": TABLE, "polars": pl.from_pandas(TABLE), "text": TABLE.astype({"when": str}), "file": path}[form]
    fit = lt.fit(model, source)
    assert fit.model == lt.fit(model, lt.Data(source, time="when")).model
    assert fit.model.forecast(source).times[0] == HOURS[-1] + pd.Timedelta(hours=1)


def test_results_have_dates_beside_named_columns(tmp_path):
    TABLE.to_csv(path := tmp_path / "table.csv", index=False)
    for data in (lt.Data(path, columns="y"), lt.Data(TABLE, columns="y")):
        model = lt.fit(MODEL, data).model
        assert model.decode(data).segments()["start_time"].tolist() == HOURS[::20].tolist()
        assert model.forecast(data).to_frame()["when"][0] == HOURS[-1] + pd.Timedelta(hours=1)
    shuffled = lt.Data(TABLE.assign(when=np.random.default_rng(0).permutation(HOURS)), columns="y")
    assert "start_time" not in model.decode(shuffled).segments()
    stream = model.stream()
    for rows in (TABLE[60:], TABLE[:60], 1.0):  # Dates without a role do not constrain a stream.
        stream.update(rows)
    assert stream.n_rows == 121


def test_checkpoint_does_not_depend_on_dates_that_only_label(tmp_path):
    first = lt.fit(MODEL, TABLE[["y"]], checkpoint=tmp_path / "checkpoint")
    second = lt.fit(MODEL, lt.Data(TABLE, columns="y"), checkpoint=tmp_path / "checkpoint")
    assert second.model == first.model


def test_velocity_uses_dates_without_a_role():
    seconds = np.array([0, 1, 11, 12, 40, 41])
    track = pd.DataFrame({"when": HOURS[0] + pd.to_timedelta(seconds, "s"), "x": 3.0 * seconds})
    model = lt.kinematic(1, params={"observation_variance": 1, "dynamics_variance": 1})
    np.testing.assert_allclose(model.smooth(lt.Data(track, columns="x")).means[:, 1], 3)
    np.testing.assert_allclose(model.smooth(lt.Data(track, step="row")).means, model.smooth(track["x"]).means)


def test_numeric_period_counts_rows_beside_dates():
    model = lt.HMM(2, lt.Gaussian(), lt.Seasonal(40))
    assert lt.fit(model, TABLE, starts=1).log_likelihood == lt.fit(model, VALUES, starts=1).log_likelihood


@pytest.mark.parametrize(
    "columns",
    [
        {"date": HOURS.strftime("%Y-%m-%d"), "hour": HOURS.hour},
        {"Date": HOURS.strftime("%d.%m.%Y"), "Time": HOURS.strftime("%I:%M %p")},
        {"YY": HOURS.year, "MM": HOURS.month, "DD": HOURS.day, "hh": HOURS.hour, "mm": HOURS.minute},
    ],
)
def test_columns_combine_into_one_time(columns, tmp_path):
    table = pd.DataFrame({**columns, "y": VALUES})
    model = lt.HMM(2, lt.Gaussian(), lt.Seasonal("day"))
    expected = lt.fit(model, TABLE, starts=1)
    lt.fit(model, lt.Data(table, time=list(columns)), starts=1).model.save(tmp_path / "model.json")
    fitted = lt.load(tmp_path / "model.json")
    assert fitted.log_likelihood(table) == expected.log_likelihood
    assert fitted.forecast(table[:-2], future=table[-2:]).times.tolist() == HOURS[-2:].tolist()
    stream = fitted.stream()
    for row in table[:5].to_dict("records"):
        stream.update(row)
    assert stream.log_likelihood == pytest.approx(fitted.log_likelihood(table[:5]))
    if len(columns) == 2:
        assert lt.fit(model, table, starts=1).log_likelihood == expected.log_likelihood


@pytest.mark.parametrize(
    ("cells", "message"),
    [((2023, 2, 29), "past the end of 2023-02"), ((23, 2, 1), "4 digits"), ((2023, 13, 1), "from 1 to 12, but row 0")],
)
def test_invalid_calendar_fields_are_rejected(cells, message):
    table = {"year": [cells[0]], "month": [cells[1]], "day": [cells[2]], "y": [0.0]}
    with pytest.raises(lt.DataError, match=message):
        MODEL.filter(lt.Data(table, time=["year", "month", "day"]))


def test_season_needs_times_that_vary_within_its_period():
    with pytest.raises(lt.DataError, match="same phase"):
        lt.fit(lt.HMM(2, lt.Gaussian(), lt.Seasonal("day")), TABLE.assign(when=HOURS.normalize()))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "text_format", ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%dT%H:%M+01:00", "%d.%m.%Y %H:%M"]
)
def test_long_text_column_reads_like_a_mapping(convert, text_format):
    table = {"when": HOURS.strftime(text_format).tolist(), "y": VALUES}
    actual, expected = (MODEL.prepare_data(lt.Data(source, time="when")) for source in (convert(table), table))
    assert actual.time_type == expected.time_type and actual.times.tolist() == HOURS.tolist()
    np.testing.assert_array_equal(actual.instants, expected.instants)
    with pytest.raises(lt.DataError, match="no time at row 119"):
        MODEL.filter(lt.Data(convert(table | {"when": [*table["when"][:-1], None]}), time="when"))


def test_stream_takes_text_times_and_dataframe_rows():
    model = lt.kinematic(1, params={"observation_variance": 1, "dynamics_variance": 1e-9})
    table = TABLE.iloc[[0, 1, 2, 5, 6, 9]]
    for rows in (table.astype({"when": str}).to_dict("records"), [row for _, row in table.iterrows()]):
        stream = model.stream()
        stream.update(table[:1])
        means = [stream.update(row).means for row in rows[1:]]
        np.testing.assert_allclose(means, model.filter(table).means[1:])
