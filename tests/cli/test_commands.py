"""Each command agrees with the library."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import get_data_path, simulate_two_levels

import latentia as lt
from latentia.cli import models
from latentia.cli.model_options import EMISSION_CLASS_NAMES
from latentia.emissions.linear import MAX_REGRESSORS
from latentia.io import large
from latentia.io.files import writing
from latentia.models.hmm_structure import MAX_STATES


def read_stdout(result):
    return pd.read_csv(io.StringIO(result.stdout), dtype={"id": str})


def test_fit_selects_and_reports_columns(run_cli, frame):
    frame.drop(columns="id").assign(n=range(200), note="x").to_csv("wide.csv")
    result = run_cli("fit wide.csv --states 1-2 --json --out out.json")
    metrics, expected = json.loads(result.stdout), lt.fit(lt.HMM(2, lt.Gaussian()), frame["y"])
    assert metrics["log_likelihood"] == pytest.approx(expected.log_likelihood)
    assert [row["model"] for row in metrics["ranking"]] == ["2 states", "1 state"]
    assert 'column "y", with time "day". Not used: "n", "note"' in result.stderr
    assert "2 Gaussian states" in run_cli("show out.json").stdout


@pytest.mark.parametrize(
    ("options", "model", "roles"),
    [
        ("--order 1 --tied --by id", lambda: lt.HMM(2, lt.Autoregressive(1, tied=True)), {"by": "id"}),
        ("--inputs u --lag 1", lambda: lt.HMM(2, lt.Gaussian(), lt.Logistic(["u"], lag=1)), {}),
        ("--season week", lambda: lt.HMM(2, lt.Gaussian(), lt.Seasonal("week")), {"time": "day"}),
        ("--labels truth", lambda: lt.HMM(["high", "low"], lt.Gaussian()), {"labels": "truth"}),
        ("--stationary", lambda: lt.HMM(2, lt.Gaussian(), initial="stationary"), {}),
        ("--mixture", lambda: lt.MixtureModel(2, lt.Gaussian()), {}),
    ],
)
def test_options_match_the_python_model(run_cli, frame, options, model, roles):
    frame = frame.assign(u=np.sin(np.arange(200)), truth=np.array(["low", "high"])[simulate_two_levels()[1]])
    frame.to_csv("all.csv", index=False)
    metrics = json.loads(run_cli(f"fit all.csv --columns Y --states 2 --starts 1 --json {options}").stdout)
    expected = lt.fit(model(), lt.Data(frame, columns="y", **roles), starts=1)
    assert (metrics["log_likelihood"], metrics["n_params"]) == (
        pytest.approx(expected.log_likelihood),
        expected.n_params,
    )


@pytest.mark.parametrize(
    ("options", "emission"),
    [
        *(
            ({"emission": name}, lambda name=name: getattr(lt, name)())
            for name in EMISSION_CLASS_NAMES
            if name != "Binomial"
        ),
        ({"emission": "negative-binomial"}, lambda: lt.NegativeBinomial()),
        ({"emission": "binomial", "trials": "9"}, lambda: lt.Binomial(9)),
        ({"emission": "zero-inflated-gamma", "components": 2}, lambda: lt.ZeroInflated(lt.Mixture(2, lt.Gamma()))),
        ({"emission": "=1=beta,b=von-mises"}, lambda: lt.Independent({"=1": lt.Beta(), "b": lt.VonMises()})),
    ],
)
def test_every_emission_has_a_name(options, emission):
    model_options, inputs = models.ModelOptions(states="2", **options), models.ModelInputs((), (), ())
    assert models.build_candidates(model_options, lt.Data([1]), str, [], [], inputs) == [lt.HMM(2, emission())]


def test_outputs_append_results_to_the_input(run_cli, frame, model):
    decoded = run_cli("decode model.json rows.csv").stdout.splitlines()
    states = ["state", *model.decode(frame).states]
    assert decoded == [f"{line},{s}" for line, s in zip(Path("rows.csv").read_text().splitlines(), states, strict=True)]
    filtered = run_cli("filter model.json --by id", input=Path("rows.csv").read_text())
    assert_allclose(
        read_stdout(filtered)[["prob_0", "prob_1"]], model.filter(lt.Data(frame, by="id")).probs, rtol=1e-12
    )
    assert read_stdout(run_cli("score model.json rows.csv --per-row"))["log_density"].sum() == pytest.approx(
        json.loads(run_cli("score model.json rows.csv --json").stdout)["log_likelihood"]
    )
    segments = read_stdout(run_cli("decode model.json rows.csv --segments"))
    assert_array_equal(segments.astype(str), model.decode(frame).segments().astype(str))


@pytest.mark.parametrize("name", ["out.parquet", "out.json", "out.jsonl", "out.tsv", "out.csv.gz"])
def test_every_output_format_round_trips(run_cli, frame, model, name):
    run_cli(f"smooth model.json rows.csv --out {name}")
    reloaded = read_stdout(run_cli(f"smooth model.json {name}"))
    pd.testing.assert_frame_equal(reloaded[["id", "y"]], frame[["id", "y"]], rtol=1e-12)
    assert_allclose(reloaded[["prob_0", "prob_0_"]].T, [model.smooth(frame).probs[:, 0]] * 2, rtol=1e-12)


@pytest.mark.parametrize("name", ["rows.parquet", "rows.npy"])
def test_out_of_core_data_gives_the_same_output(run_cli, frame, model, monkeypatch, name):
    frame.to_parquet("rows.parquet", row_group_size=30)
    np.save("rows.npy", frame["y"])
    expected = run_cli(f"decode model.json {name}").stdout
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=10, partition=64))
    assert run_cli(f"decode model.json {name}").stdout == expected


def test_forecast_and_sample(run_cli, frame, model):
    forecast = read_stdout(run_cli("forecast model.json rows.csv --time day --steps 3"))
    assert_allclose(forecast["y_mean"], model.forecast(frame, steps=3).means[:, 0])
    assert (forecast["ahead"].tolist(), forecast["day"][0]) == ([1, 2, 3], "2020-07-19")
    Path("next.csv").write_text("Day\n20.07.2020\n")
    dated_forecast = read_stdout(run_cli("forecast model.json rows.csv --time day --step 1d --future next.csv"))
    assert dated_forecast["y_mean"][0] == pytest.approx(forecast["y_mean"][1])
    sampled = read_stdout(run_cli("sample model.json --rows 9 --seed 4"))
    assert_allclose(sampled["y"], model.sample(9, seed=4).observations[:, 0], rtol=1e-12)


def test_structural_model_matches_published_nile_variances(run_cli):
    run_cli(f"fit {get_data_path('nile.csv')} --structural level --out nile.json")
    assert lt.load("nile.json").observation_cov.item() == pytest.approx(15098.5, rel=1e-3)
    assert read_stdout(run_cli(f"smooth nile.json {get_data_path('nile.csv')}"))["level"][0] == pytest.approx(
        1111.67, abs=0.05
    )
    assert "latentia smooth" in run_cli(f"decode nile.json {get_data_path('nile.csv')}", 2).stderr
    Path("years.csv").write_text("year\n1971\n1972\n")
    assert list(read_stdout(run_cli("sample nile.json --future years.csv"))["year"]) == [1971, 1972]


def test_fasta_needs_no_options_and_ambiguous_bases_are_missing(run_cli):
    Path("dna.fa").write_text(">a\nACGTNAAT\n>b\nggc\n")
    metrics = json.loads(run_cli("fit dna.fa --states 1 --json").stdout)
    assert metrics["n_scored"] == 10
    assert metrics["log_likelihood"] == pytest.approx(6 * np.log(0.3) + 4 * np.log(0.2), abs=1e-3)


@pytest.mark.parametrize("appended_from", [1, writing.MIN_APPEND_ROW_COUNT])
@pytest.mark.parametrize(
    "cells",
    [
        ["=1+1", "@SUM(A1)", "+cmd", "-2+3", " =1", "\t=1"],
        ["plain", "-1-1"],
        ["plain", "-E1"],
        ['a"; drop', "<script>", "é, ü", "-1.5e-3", "-", ""],
        ["two\nlines", "x"],
    ],
)
def test_spreadsheet_formulas_are_escaped(run_cli, model, monkeypatch, cells, appended_from):
    monkeypatch.setattr(writing, "MIN_APPEND_ROW_COUNT", appended_from)
    with Path("odd.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["y", "=1+1", 'a"; drop'], *([5, cell, cell] for cell in cells)])
    rows = list(csv.reader(io.StringIO(run_cli("decode model.json odd.csv").stdout)))
    plain_cells = ("plain", 'a"; drop', "<script>", "é, ü", "-1.5e-3", "-", "", "two\nlines", "x")
    escaped_cells = [cell if cell in plain_cells else f"'{cell}" for cell in cells]
    assert rows == [["y", "'=1+1", 'a"; drop', "state"], *(["5", cell, cell, "1"] for cell in escaped_cells)]
    assert [writing.escape_formula(cell) for cell in cells] == escaped_cells


@pytest.mark.parametrize(
    "text", ["t,y\n1,0\n2,-5\n3,5", "t,y\r\n1,0\r\n\r\n3,5\r\n", "y\n0\n5\n\n", "t,y\n1,0\n2,5,\n3,\n"]
)
def test_appending_to_lines_matches_rewriting_cells(run_cli, model, monkeypatch, text):
    Path("in.csv").write_bytes(text.encode())
    expected = [run_cli(f"{operation} model.json in.csv").stdout for operation in ("decode", "smooth")]
    monkeypatch.setattr(writing, "MIN_APPEND_ROW_COUNT", 1)
    assert [run_cli(f"{operation} model.json in.csv").stdout for operation in ("decode", "smooth")] == expected


def test_decimal_commas_become_points(run_cli, model):
    Path("eu.csv").write_text("y;x\n0,5;-1.234,5\n5;NA\n")
    assert run_cli("decode model.json eu.csv").stdout.splitlines() == ["y,x,state", "0.5,-1234.5,0", "5,NA,1"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv --states 2", "no file absent.csv"),
        ("fit rows.csv", "--states 3"),
        ("fit rows.csv --states 6-2", "increasing range"),
        ("fit rows.csv --states 2-1000000", f"past the limit of {MAX_STATES:,}"),
        ("fit rows.csv --states 2 --order 99999999999", f"past the limit of {MAX_REGRESSORS:,}"),
        ("fit rows.csv --states 1-100 --order 0-9", "past the limit of 200"),
        ("fit rows.csv --states 2 --emission poison", "Did you mean poisson?"),
        ("fit rows.csv --states 2 --emission poisson --order 1", "only to --emission gaussian"),
        ("fit rows.csv --states 2 --columns z", 'no column "z": its columns are "day", "id", "y"'),
        ("fit rows.csv --states 2 --columns day", "--time day"),
        ("fit rows.csv --states 2 --model model.json", "omit --states"),
        ("fit rows.csv --states 2 --out ./rows.csv", "it is an input"),
        ("score model.json rows.csv --out a.parquet.gz", "compressed already"),
        ("fit rows.csv --states 2 --out a --report a", "Two outputs"),
        ("fit rows.csv --states 2 --out a.json --report absent/a.html", "does not exist"),
        ("decode model.json rows.csv --out model.json", "it is an input"),
        ("decode model.json rows.csv --out out.xlsx", "--format"),
        ("decode model.json rows.csv --columns day --out out.csv", "holds dates"),
        ("decode rows.csv model.json", "not a latentia file"),
        ("decode absent.json rows.csv", "absent.json"),
        ("decode model.json rows.csv --encoding utf-16", "--encoding"),
        ("forecast model.json rows.csv --steps 99999999999", "past the limit"),
        ("fit rows.csv --states 2 --max-iter -1", "--max-iter must be"),
        ("fit rows.csv --states 2 --starts 0", "--starts must be"),
        ("fit rows.csv --states 2 --skip-footer -1", "--skip-footer must be"),
        ("fit rows.csv --states 2 --components 0", "--components must be"),
        ("fit rows.csv --kinematic 9", "--kinematic is 9"),
        ("sample model.json --rows 0", "at least 1"),
    ],
)
def test_invalid_input_is_reported_and_changes_no_file(run_cli, model, line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = run_cli(line, 2)
    assert message in result.stderr
    assert not result.stdout
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_oversized_saved_model_is_rejected(run_cli, model):
    Path("huge.json").write_text(Path("model.json").read_text().replace('"states": 2', '"states": 1000000'))
    for line in ("show huge.json", "decode huge.json rows.csv", "fit rows.csv --model huge.json"):
        assert f"past the limit of {MAX_STATES:,}" in run_cli(line, 2).stderr


def test_suggested_flag_fixes_the_error(run_cli, model):
    Path("uk.csv").write_text("day,y\n03/04/2020,1\n04/04/2020,2\n")
    assert "--date-format %d/%m/%Y" in run_cli("forecast model.json uk.csv --time day", 2).stderr
    assert (
        read_stdout(run_cli("forecast model.json uk.csv --time day --date-format %d/%m/%Y"))["day"][0] == "2020-04-05"
    )


def test_unconverged_fit_has_its_own_exit_code(run_cli):
    result = run_cli("fit rows.csv --columns y --states 3 --starts 1 --max-iter 1 --out short.json", 3)
    assert "Warning: The fit had not converged" in result.stderr
    assert "FitWarning" not in result.stderr
    assert lt.load("short.json").n_states == 3


def test_interruption_saves_the_best_model(run_cli, model, frame, monkeypatch):
    partial_fit = lt.fit(model, frame)

    def raise_interruption(*_, **__):
        raise lt.FitInterrupted(lambda: partial_fit)

    monkeypatch.setattr(lt, "fit", raise_interruption)
    Path("interrupted.json").write_text("older")
    assert "interrupted-2.json" in run_cli("fit rows.csv --states 2", 130).stderr
    assert lt.load("interrupted-2.json") == partial_fit.model


def test_times_of_day_and_missing_dates_survive_in_a_late_partition(run_cli, model, monkeypatch):
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=1, partition=2))
    times = np.array(["2020-01-01", "NaT", "2020-01-02T05:00"], "M8[s]")
    np.save("rows.npy", np.rec.fromarrays([times, np.zeros(3)], names="when,y"))
    assert_array_equal(pd.to_datetime(read_stdout(run_cli("decode model.json rows.npy"))["when"]), times)


def test_csv_keeps_names_that_differ_only_in_case(run_cli, model):
    Path("in.csv").write_text("y,Y,State\n0,1,a\n")
    assert run_cli("decode model.json in.csv").stdout == "y,Y,State,state_\n0,1,a,0\n"


def test_state_names_and_keys_are_written_as_text(run_cli, frame):
    run_cli("fit rows.csv --states =low,it\\'s --columns y --by id --starts 1 --out named.json")
    model = lt.load("named.json")
    expected = np.array(["'=low", "it's"])[model.decode(lt.Data(frame, by="id")).states]
    assert_array_equal(read_stdout(run_cli("decode named.json rows.csv"))["state"], expected)
    assert read_stdout(run_cli("forecast named.json rows.csv --steps 1"))["id"].tolist() == ["007", "7"]


@pytest.mark.parametrize(("source", "out"), [("~/rows.csv", "rows.csv"), ("partitions", "rows.parquet")])
def test_aliased_input_is_not_overwritten(run_cli, frame, model, monkeypatch, source, out):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    frame.to_parquet("rows.parquet")
    Path("partitions").mkdir()
    Path("partitions/part.parquet").symlink_to("../rows.parquet")
    assert "it is an input" in run_cli(f"decode model.json {source} --out {out}", 2).stderr


def test_output_accepts_long_names_and_rejects_symlink_loops(run_cli, model):
    run_cli(f"decode model.json rows.csv --out {'a' * 250}.csv")
    Path("loop.csv").symlink_to("loop.csv")
    assert "loop.csv" in run_cli("decode model.json rows.csv --out loop.csv", 2).stderr


def test_input_column_names_do_not_collide_with_results(run_cli, model):
    pd.DataFrame({"y": [0], "": [7], "ours 0": [8]}).to_parquet("odd.parquet")
    assert run_cli("decode model.json odd.parquet").stdout == "y,,ours 0,state\n0,7,8,0\n"
    written = json.loads(run_cli("decode model.json odd.parquet --json").stdout)
    assert written == [{"y": 0, "column1": 7, "ours 0": 8, "state": 0}]


def test_future_dates_are_ignored_if_the_model_counts_rows(run_cli):
    run_cli("fit rows.csv --columns y --states 2 --season 40 --starts 1 --out model.json")
    Path("next.csv").write_text("day,note\n2020-07-19,a\n2020-07-20,b\n")
    expected = run_cli("forecast model.json rows.csv --steps 2").stdout
    assert run_cli("forecast model.json rows.csv --future next.csv").stdout == expected


def test_numbers_sampled_beside_text_are_written_as_floats(run_cli):
    emission = lt.Independent({"y": lt.Gaussian([0], [1]), "w": lt.Categorical([[0.5, 0.5]], symbols=["a", "b"])})
    (model := lt.HMM(1, emission, [[1]], [1])).save("mixed.json")
    run_cli("sample mixed.json --rows 9 --out drawn.parquet")
    pd.testing.assert_series_equal(
        pd.read_parquet("drawn.parquet")["y"],
        pd.Series(model.sample(9, seed=0).observations[:, 0], dtype=float, name="y"),
    )


def test_saved_model_and_options_detect_the_same_time_column(run_cli, frame):
    frame[frame.index % 7 < 4].to_csv("uneven.csv", index=False)
    lt.kinematic(1, 1).save("start.json")
    fits = [
        run_cli(f"fit uneven.csv --columns y --json {options}") for options in ("--model start.json", "--kinematic 1")
    ]
    assert fits[0].stdout == fits[1].stdout


@pytest.mark.parametrize("options", ["--season year", "--inputs id"])
def test_sample_that_needs_a_table_suggests_the_flag(run_cli, options):
    run_cli(f"fit rows.csv --columns y --states 2 --starts 1 --out model.json {options}")
    assert "--future" in run_cli("sample model.json", 2).stderr


def test_fit_prints_standard_errors_unless_they_are_expensive(run_cli, frame, monkeypatch):
    frame[["y"]].to_csv("y.csv", index=False)
    expected = lt.fit(lt.HMM(2, lt.Gaussian()), frame["y"]).parameters()["standard_error"]
    assert "standard error" in run_cli("fit y.csv --states 2").stdout
    monkeypatch.setattr("latentia.reporting.summary._MAX_INTERVAL_ROWS", 0)
    result = run_cli("fit y.csv --states 2")
    assert "standard error" not in result.stdout and "--standard-errors" in result.stderr
    records = json.loads(run_cli("fit y.csv --states 2 --json --standard-errors").stdout)["parameters"]
    assert_allclose(np.array([record["standard_error"] for record in records], float), expected, rtol=1e-6)
