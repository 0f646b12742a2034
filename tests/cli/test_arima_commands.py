import json

import pandas as pd
import pytest

import latentia as lt


def test_arima_options_give_the_library_fit(run_cli, frame):
    result = run_cli("fit rows.csv --columns y --by id --arima 1,0,0 --seasonal-order 0,0,1,7 --no-constant --json")
    expected = lt.fit(lt.ARIMA((1, 0, 0), (0, 0, 1, 7), False), lt.Data(frame, columns="y", by="id"))
    assert json.loads(result.stdout)["log_likelihood"] == pytest.approx(expected.log_likelihood)


def test_fit_many_writes_the_other_series_when_one_fails(run_cli, frame):
    frame.assign(y=frame["y"].where(frame["id"] == "7", 1)).to_csv("rows.csv", index=False)
    run_cli("fit-many rows.csv --by id --columns y --arima auto --out fits.csv --forecast next.csv --models models", 3)
    fits, forecasts = pd.read_csv("fits.csv", dtype={"id": str}), pd.read_csv("next.csv")
    assert list(fits["id"]) == ["007", "7"]
    assert "constant" in fits["error"][0]
    expected = lt.load(fits["file"][1]).forecast(frame[100:], 10).means[:, 0]
    assert list(forecasts["y_mean"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit rows.csv --arima 1,1", "3 integers"),
        ("fit rows.csv --arima 1,1,1 --states 2", "omit --states"),
        ("fit rows.csv --arima auto --seasonal-order 0,1,1,12", "--season"),
        ("fit-many rows.csv --by id --arima 0,1,1 --steps 3", "--forecast"),
        ("fit-many rows.csv --by id --arima 0,1,1 --models .", "empty directory"),
    ],
)
def test_conflicting_options_are_rejected(run_cli, arguments, message):
    assert message in run_cli(arguments, 2).stderr
