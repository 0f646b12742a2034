"""Switching models, noise per row and files of standard errors on the command line."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import latentia as lt
from latentia.reporting import summary


def test_regimes_find_the_level_shifts_even_in_distant_data(run_cli, frame):
    run_cli("fit rows.csv --columns y --by id --structural level --regimes 2 --imm --out model.json")
    assert lt.load("model.json").method == lt.IMM()
    frame.assign(y=frame["y"] + 1000).to_csv("shifted.csv", index=False)
    near, far = (
        pd.read_csv(io.StringIO(run_cli(f"smooth model.json {name}.csv").stdout)) for name in ("rows", "shifted")
    )
    shift_rows = [20, 40, 60, 80, 120, 140, 160, 180]
    assert near["prob_1"][shift_rows].mean() > 0.7 and near["prob_1"].drop(shift_rows).mean() < 0.1
    assert_allclose(far[["level", "prob_1"]] - [1000, 0], near[["level", "prob_1"]], atol=1e-3)


def test_sensor_sd_sets_each_row_s_noise(run_cli, frame):
    frame["accuracy"] = np.random.default_rng(0).uniform(1, 5, len(frame))
    frame[["y", "accuracy"]].to_csv("fixes.csv", index=False)
    lt.LinearGaussian(1, 1, 1, 1).save("model.json")
    expected = lt.LinearGaussian(1, 1, 1, (frame["accuracy"].to_numpy() ** 2)[:, None, None])
    for command in ("filter", "smooth"):
        output = pd.read_csv(io.StringIO(run_cli(f"{command} model.json fixes.csv --sensor-sd accuracy").stdout))
        assert_allclose(output["x0"], getattr(expected, command)(frame["y"]).means[:, 0])
    lt.LinearGaussian(1, 1, 1, 1, control=1).save("model.json")
    assert "without inputs" in run_cli("smooth model.json fixes.csv --sensor-sd accuracy", 2).stderr


def test_fit_many_writes_each_series_standard_errors(run_cli, frame):
    run_cli("fit-many rows.csv --by id --columns y --arima 0,0,0 --parameters table.csv")
    table = pd.read_csv("table.csv", dtype={"id": str}).query("parameter == 'params.constant'").set_index("id")
    assert_allclose(table["standard_error"], frame.groupby("id")["y"].std(ddof=0)[table.index] / 10, rtol=1e-3)


@pytest.mark.parametrize("flag", ["", "--standard-errors"])
def test_the_report_of_a_large_fit_has_the_requested_standard_errors(flag, run_cli, monkeypatch):
    monkeypatch.setattr(summary, "_MAX_INTERVAL_ROWS", 0)
    monkeypatch.setattr("latentia.reporting.report._render_images", lambda _: [])
    run_cli(f"fit rows.csv --columns y --states 1 --report report.html {flag}")
    assert ("emission.means[0, 0]" in Path("report.html").read_text()) == bool(flag)
