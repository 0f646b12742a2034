"""Without --columns, `fit` observes the measurements in an instrument's or a publisher's export."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import latentia as lt

ROW_COUNT = 1200
RNG = np.random.default_rng(0)
FIRST, SECOND = (RNG.normal(50, 3, ROW_COUNT).round(2) for _ in range(2))
TIMES = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h")
LAST_ROW = np.arange(ROW_COUNT) == ROW_COUNT - 1


def format_rows(columns, **options):
    return pd.DataFrame(columns).to_csv(index=False, **options)


EXPORTS = {
    "HOBO": (
        '"Plot Title: 2051"\n'
        + format_rows(
            {
                "#": range(1, ROW_COUNT + 1),
                "Date Time, GMT-07:00": TIMES.strftime("%m/%d/%y %I:%M:%S %p"),
                "Temp, °F": np.where(LAST_ROW, np.nan, FIRST),
                "Batt, V": np.where(np.arange(ROW_COUNT) % 500, np.nan, SECOND),
                "Coupler Detached": "",
                "End Of File": np.where(LAST_ROW, "Logged", ""),
            }
        ),
        ["Temp, °F"],
        'with time "Date Time, GMT-07:00"',
    ),
    "Movebank": (
        format_rows(
            {
                "event-id": RNG.integers(1, 99, ROW_COUNT).cumsum(),
                "visible": "true",
                "timestamp": np.tile(TIMES[: ROW_COUNT // 2], 2),
                "location-long": FIRST,
                "location-lat": SECOND,
                "comments": "",
                "sensor-type": "gps",
                "tag-local-identifier": np.repeat([4711, 4712], ROW_COUNT // 2),
                "individual-local-identifier": np.repeat(["Ada", "Bo"], ROW_COUNT // 2),
            }
        ),
        ["location-long", "location-lat"],
        'in 2 sequences by "individual-local-identifier", with time "timestamp"',
    ),
    "yfinance": (
        "Price,Adj Close,Close,Open,Dividends\nTicker,X,X,X,X\nDate,,,,\n"
        + format_rows(dict(enumerate([TIMES, FIRST, FIRST, SECOND, 0.0])), header=False),
        ["Adj Close", "Open"],
        'with time "Date". Not used: "Close", "Dividends"',
    ),
    "percentages": (
        format_rows({"Date": TIMES, "Price": FIRST, "Vol.": "1.2M", "Change %": [f"{x}%" for x in SECOND]}),
        ["Price"],
        'Not used: "Vol.", "Change %"',
    ),
    "TOA5": (
        '"TOA5","site","CR6","1","os","program","2","Hourly"\nTIMESTAMP,RECORD,Rain,Flow\nTS,RN,mm,m3/s\n,,Tot,Avg\n'
        + format_rows(
            dict(enumerate([TIMES, range(ROW_COUNT), np.where(TIMES[1100] < TIMES, SECOND, 0), FIRST])), header=False
        ),
        ["Rain", "Flow"],
        'with time "TIMESTAMP". Not used: "RECORD"',
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_fit_selects_the_measurements(run_cli, name):
    text, expected_columns, expected_note = EXPORTS[name]
    Path("export.csv").write_text(text, encoding="utf-8")
    result = run_cli("fit export.csv --states 1 --json")
    assert json.loads(result.stdout)["columns"] == expected_columns
    assert expected_note in result.stderr


def test_counter_in_descending_order_is_the_time(run_cli):
    pd.DataFrame({"year": range(2020, 1920, -1), "flow": FIRST[:100]}).to_csv("export.csv", index=False)
    assert 'column "flow", with time "year"' in run_cli("fit export.csv --states 1").stderr


def test_saved_model_keeps_a_constant_column_that_it_needs(run_cli):
    identity = np.eye(2)
    lt.LinearGaussian(dynamics=identity, dynamics_cov=identity, observation=identity, observation_cov=identity).save(
        "model.json"
    )
    pd.DataFrame({"n": range(9), "x": FIRST[:9], "y": 1.0}).to_csv("export.csv", index=False)
    assert 'columns "x", "y"' in run_cli("score model.json export.csv").stderr


def test_calendar_columns_are_the_time(run_cli):
    rows = "".join(f"{time:%Y %m %d %H} 50 {value}\n" for time, value in zip(TIMES, FIRST, strict=True))
    Path("buoy.txt").write_text("#YY MM DD hh mm WSPD\n#yr mo dy hr mn m/s\n" + rows)
    assert 'column "WSPD", with time "YY+MM+DD+hh+mm".\n' in run_cli("fit buoy.txt --states 1 --out m.json").stderr
    assert "2024-02-20" in run_cli("forecast m.json buoy.txt --steps 1").stdout
    assert 'with time "YY+MM+DD+hh"' in run_cli("score m.json buoy.txt --time YY,MM,DD,hh").stderr


def test_hour_is_combined_with_the_date(run_cli):
    pd.DataFrame({"date": TIMES.date, "hour": TIMES.hour, "step": FIRST}).to_csv("export.csv", index=False)
    assert 'column "step", with time "date+hour".\n' in run_cli("fit export.csv --states 1").stderr


@pytest.mark.parametrize(
    ("name", "length", "is_split"), [("id", 300, True), ("id", 1, False), ("label_id", 300, False)]
)
def test_repeated_identifier_splits_the_sequences(run_cli, name, length, is_split):
    pd.DataFrame({name: np.arange(ROW_COUNT) // length, "step": FIRST}).to_csv("export.csv", index=False)
    assert ("in 4 sequences" in run_cli("fit export.csv --states 1").stderr) == is_split


def test_binary_values_are_bernoulli(run_cli):
    pd.DataFrame({"rain": FIRST > 51}).to_csv("export.csv", index=False)
    run_cli("fit export.csv --states 1 --out model.json")
    assert lt.load("model.json").emission.probs == pytest.approx((FIRST > 51).mean())
