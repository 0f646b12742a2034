"""The command line with operating-system pipes as its standard streams."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import latentia as lt
from latentia.cli import app

COMMAND = [sys.executable, "-m", "latentia.cli"]


@pytest.fixture
def run_piped(monkeypatch, capsys, model):
    """Return a function that runs `filter` in this process, with text buffered in a pipe."""

    def run_filter(text, *options):
        read_end, write_end = os.pipe()
        os.write(write_end, text.encode())
        os.close(write_end)
        with open(read_end) as stream, contextlib.suppress(SystemExit):
            monkeypatch.setattr(sys, "stdin", stream)
            app(["filter", "model.json", *options])
        return capsys.readouterr()

    return run_filter


def test_rows_are_written_as_they_arrive_and_a_broken_pipe_is_silent(model):
    expected, pipe = model.filter([0.5, 4.0, 2.0]).probs, subprocess.PIPE
    with subprocess.Popen([*COMMAND, "filter", "model.json"], stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as child:
        child.stdin.write(b"t,y\n0,0.5\n")
        assert child.stdout.readline() == b"t,y,prob_0,prob_1\n"
        for t, y in enumerate([4.0, 2.0]):
            assert float(child.stdout.readline().split(b",")[-1]) == pytest.approx(expected[t, 1])
            child.stdin.write(f"{t + 1},{y}\n".encode())
        child.stdout.readline()
        child.stdout.close()
        child.stdin.write(b"3,1\n")
        assert (child.wait(), child.stderr.read()) == (141, b'Using column "y".\n')


def test_interleaved_sequences_each_have_a_stream(run_piped, frame, model):
    interleaved = frame.assign(id=["a", "b"] * 100, y=frame["y"].mask(frame.index == 5))
    output = run_piped(
        interleaved.to_csv(index=False, sep=";", decimal=",", na_rep="NA"), "--by", "id", "--time", "day"
    ).out
    assert_allclose(
        pd.read_csv(io.StringIO(output))[["prob_0", "prob_1"]], model.filter(lt.Data(interleaved, by="id")).probs
    )


def test_json_lines_and_bare_numbers(run_piped, model):
    expected = model.filter([1.0, float("nan"), 4.5]).probs[:, 1]
    for text in ('{"y": 1}\n{"y": null}\n{"y": 4.5}\n', "1\nNA\n4.5"):
        assert_allclose(
            [json.loads(line)["prob_1"] for line in run_piped(text, "--format", "jsonl").out.splitlines()], expected
        )


@pytest.mark.parametrize(("invalid_row", "message"), [("3,oops", '"oops" at row 2'), ("3", "line 4 has 1 cell")])
def test_rows_before_an_invalid_row_are_written(run_piped, invalid_row, message):
    result = run_piped(f"t,y\n1,0\n2,5\n{invalid_row}\n4,0\n5,0\n")
    assert len(result.out.splitlines()) == 3
    assert message in result.err


def test_help_imports_no_numerical_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "Examples:" in result.stdout
    assert not {"numpy", "rich", "duckdb"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_redirected_standard_input_is_not_overwritten(monkeypatch, capsys, model):
    with Path("rows.csv").open() as stream, pytest.raises(SystemExit, match="2"):
        monkeypatch.setattr(sys, "stdin", stream)
        app(["decode", "model.json", "--out", "rows.csv"])
    assert "it is an input" in capsys.readouterr().err


def test_kalman_model_streams(run_piped, frame):
    random_walk = lt.structural(params={"observation_variance": 1, "level_variance": 0.5})
    random_walk.save("model.json")
    output = run_piped(frame[["day", "y"]].to_csv(index=False)).out
    assert_allclose(pd.read_csv(io.StringIO(output))["level"], random_walk.filter(frame["y"]).means[:, 0])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("y\n1\n-999.0\n", "--missing -999"),
        ('{"y": 1}\n{"y": -999}\n', "--missing -999"),
        ('note,y\n"two\nlines",1\n\'=1,2\n', ""),
        ("y;note\n1,5;a\n;\n2,5;b\n", ""),
        ("# gauge 12\nday,y\nUTC,cumecs\n-,Avg\n" + "2020-01-05,1.5\n" * 4, ""),
        ("y\nTRUE\nNA\nFALSE\n", ""),
        ("y;n;on\n1,5;1.234;TRUE\n2,5;2;FALSE\n", ""),
        (json.dumps({"y": 1, "tags": {"a": [None]}}) + "\n", ""),
        ("day,y\n20200105,1\n20200108,2\n", "--time day --step 1d"),
        ("day,y\n2020005,1\n2020008,2\n", "--time day --step 1d --date-format %Y%j"),
        (f"id,y\n{10**20},1\n{10**20 + 1},2\n", "--by id"),
    ],
)
def test_pipe_matches_file(run_piped, run_cli, text, options):
    Path("in.csv").write_text(text)
    outputs = run_piped(text, *options.split()).out, run_cli(f"filter model.json in.csv {options}").stdout
    pd.testing.assert_frame_equal(*(pd.read_csv(io.StringIO(output)) for output in outputs))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"y": 1}\n{"y": 2, "z": 3}\n', "keys"),
        ("t,y\n1,2\n,\n3,4\n", "blank rows"),
        ('y,t\n1,a\n2,"b\n3,c\n', "quote"),
    ],
)
def test_discarded_or_malformed_pipe_input_is_reported(run_piped, text, message):
    assert message in run_piped(text).err


RECORD = {"y": 1.5, "zip": "12345", "land": "NA", "note": " a", "tags": {"a": [1]}, "on": True}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps(RECORD) + "\n", RECORD),
        (f"y,on,id\n1.5,TRUE,{-(2**53) - 1}\n", {"on": True}),
    ],
)
def test_cells_keep_their_types_in_json(run_piped, run_cli, text, expected):
    Path("in").write_text(text)
    for output in (run_piped(text, "--format", "jsonl").out, run_cli("filter model.json in --format jsonl").stdout):
        record = json.loads(output)
        assert json.dumps({key: record[key] for key in expected}) == json.dumps(expected)
        assert int(record.get("id", 1)) % 2  # A float would be even.


def test_closed_standard_streams_are_treated_as_empty(model):
    command = ["sh", "-c", '"$@" <&- >&-', "sh", *COMMAND, "filter", "model.json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (2, "Error: Cannot read the input: it is empty.\n")
