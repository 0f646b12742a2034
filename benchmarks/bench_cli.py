"""The command line, with a new process for each run."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import duckdb
import numpy as np

import latentia as lt
from benchmarks.timing import format_number, time_call, time_subprocess

MATRIX = [[0.98, 0.01, 0.01], [0.02, 0.96, 0.02], [0.01, 0.04, 0.95]]
MODEL = lt.HMM(3, lt.Gaussian([-2, 0, 3], [1, 0.5, 2]), MATRIX, [0.5, 0.3, 0.2])
PEER_SCRIPT = """
import numpy as np, pandas as pd
from hmmlearn.hmm import GaussianHMM
model = GaussianHMM(3, "diag", implementation="scaling")
model.startprob_, model.transmat_ = np.array([0.5, 0.3, 0.2]), np.array({matrix})
model.means_, model.covars_ = np.array([[-2.0], [0], [3]]), np.array([[1], [0.5], [2]])
frame = pd.read_csv({input_path!r})
frame["state"] = model.predict(frame[["y"]].to_numpy())
frame.to_csv({output_path!r}, index=False)
"""


def time_command(*arguments, repeat_count=3):
    code = f"import sys, latentia.cli; sys.argv[1:] = {list(map(str, arguments))}; latentia.cli.main()"
    return min(time_subprocess(code)[1] for _ in range(repeat_count))


def read_states(path):
    return duckdb.read_csv(path).select("state").fetchnumpy()["state"]


def format_comparison(seconds, peer, peer_seconds):
    ratio = format_number(peer_seconds / seconds)
    return f"{format_number(seconds)} s; {peer} {format_number(peer_seconds)} s: {ratio}×"


def measure_decoding(runner, has_time_column):
    y = runner.simulate_rows(MODEL, 5_000_000, seed=0)[:, 0]
    columns = {"t": np.arange(len(y)), "y": y} if has_time_column else {"y": y.round(6)}
    with tempfile.TemporaryDirectory() as directory:
        model_path, input_path, output_path, peer_path = (
            str(Path(directory) / name) for name in ("model.json", "rows.csv", "latentia.csv", "peer.csv")
        )
        duckdb.connect().register("rows", columns).table("rows").write_csv(input_path)
        MODEL.save(model_path)
        seconds = time_command("decode", model_path, input_path, "--out", output_path)
        if not runner.include_peers:
            return f"{format_number(seconds)} s"
        time_subprocess("import pandas, hmmlearn.hmm")  # Load the peer's files into the page cache.
        _, peer_seconds = time_subprocess(
            PEER_SCRIPT.format(matrix=MATRIX, input_path=input_path, output_path=peer_path)
        )
        np.testing.assert_array_equal(read_states(output_path), read_states(peer_path))
    return format_comparison(seconds, "pandas and hmmlearn", peer_seconds)


def measure_help():
    import_seconds = min(time_subprocess("import pandas")[1] for _ in range(5))
    return format_comparison(time_command("--help", repeat_count=5), "`import pandas`", import_seconds)


def measure_rejection():
    def run_command():
        command = [sys.executable, "-m", "latentia.cli", "fit", __file__, "--states", "1000000"]
        assert b"limit" in subprocess.run(command, capture_output=True, check=False).stderr

    return f"{format_number(min(time_call(run_command)[1] for _ in range(3)))} s"


def run_suite(runner):
    report = partial(runner.report_measurement, "The command line, from start to exit")
    report("decode 5 million rows of a counter and a 17-digit value", partial(measure_decoding, runner, True))
    report("decode 5 million rows of one 6-decimal value", partial(measure_decoding, runner, False))
    report("--help", measure_help)
    report("reject --states 1000000", measure_rejection)

    group, y = "Input validation and likelihood of 100 rows", np.zeros(100)
    runner.report_time(group, "an array", lambda: MODEL.log_likelihood(y), "µs")
    runner.report_time(group, "lt.Data of an array", lambda: MODEL.log_likelihood(lt.Data(y)), "µs")
