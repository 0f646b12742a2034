"""The same work through arrays, dataframes, files, streams and the command line."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

import latentia as lt
from benchmarks.timing import format_number, time_call, time_subprocess

MATRIX, EMISSION = [[0.95, 0.05], [0.1, 0.9]], lt.Gaussian([0, 3], [1, 1])
HMM = lt.HMM(2, EMISSION, MATRIX, "stationary")
ARIMA = lt.ARIMA((1, 1, 1), params={"ar": [0.5], "ma": [-0.2], "variance": 1})
SEMI_MARKOV = lt.HMM(2, EMISSION, lt.SemiMarkov(lt.Poisson([9, 19])), [0.5, 0.5])
SWITCHING_MEAN = lt.HMM(
    2,
    lt.Autoregressive(2, form="mean", means=[0, 3], coefficients=[[0.4, -0.2]] * 2, covariances=[0.5, 0.5]),
    MATRIX,
    "stationary",
)
SWITCHING = lt.SwitchingLinear(
    [lt.kinematic(1, params={"observation_variance": 1, "dynamics_variance": variance}) for variance in (0.1, 2)],
    MATRIX,
    "stationary",
    initial_mean=[0, 0],
    initial_cov=[10, 10],
)
# Each operation, and the numbers of rows and sequences that it runs on.
CASES = {
    "HMM likelihood": (HMM.log_likelihood, [(200, 1), (200_000, 1), (100_000, 1000)]),
    "ARIMA forecast": (lambda data: ARIMA.forecast(data, 12).to_frame(), [(200, 1), (200_000, 1), (100_000, 1000)]),
    "ARIMA backtest": (lambda data: lt.run_backtest(ARIMA, data, 3), [(20_000, 1)]),
    "ARIMA fit_many": (lambda data: lt.fit_many(lt.ARIMA((0, 1, 1)), data), [(2000, 20)]),
    "Semi-Markov segments": (lambda data: SEMI_MARKOV.decode(data).segments(), [(20_000, 1)]),
    "Switching mean forecast": (lambda data: SWITCHING_MEAN.forecast(data, 3).to_frame(), [(2000, 20)]),
    "Switching smoother": (lambda data: SWITCHING.smooth(data).to_frame(), [(10_000, 1)]),
}
STREAM_ROW_COUNT = 200
MIN_DURATION = 0.05  # Seconds over which a call is repeated.


def measure_briefly(call):
    """Return the minimum duration of at least two calls. The first may compile."""
    durations = []
    while len(durations) < 2 or sum(durations) < MIN_DURATION:
        durations.append(time_call(call)[1])
    return min(durations)


def simulate_table(row_count, sequence_count):
    length = row_count // sequence_count
    table = pd.DataFrame({"time": np.tile(pd.date_range("2000-01-01", periods=length, freq="s"), sequence_count)})
    table["y"] = HMM.sample(len(table), seed=0).observations[:, 0]
    return table.assign(id=[f"s{row // length}" for row in range(len(table))]) if sequence_count > 1 else table


def list_sources(table, directory):
    """Return a function for each interface that creates the data, since an `lt.Data` caches its conversion."""
    polars_table, path = pl.from_pandas(table), directory / "table.csv"
    polars_table.write_csv(path)
    roles = {"time": "time", "by": "id" if "id" in table else None}
    sources = {"pandas": table, "Polars": polars_table, "text dates": table.astype({"time": str}), "CSV": path}
    creators = {name: partial(lt.Data, source, **roles) for name, source in sources.items()}
    y = table["y"].to_numpy()
    if "id" not in table:
        return {"array": lambda: y, **creators}
    frames = [frame[["time", "y"]] for _, frame in table.groupby("id", sort=False)]
    array = partial(lt.Data, y, lengths=[len(frame) for frame in frames])
    return {"array": array, **creators, "list of dataframes": partial(lt.Data, frames, time="time")}


def measure_sources(operation, row_count, sequence_count, directory):
    sources = list_sources(simulate_table(row_count, sequence_count), directory)
    seconds = {name: measure_briefly(lambda create=create: operation(create())) for name, create in sources.items()}
    return ", ".join(f"{name} {format_number(1e3 * duration)}" for name, duration in seconds.items())


def measure_stream(model):
    table = simulate_table(STREAM_ROW_COUNT + 1, 1)
    forms = {
        "number": [table["y"].to_numpy()[:1], *table["y"][1:]],
        "dict": [table[:1], *table[1:].to_dict("records")],
        "dict with a text date": [table[:1], *table[1:].astype({"time": str}).to_dict("records")],
        "dataframe row": [table[:1], *(row for _, row in table[1:].iterrows())],
    }
    seconds = {
        name: measure_briefly(lambda rows=rows: [*map(model.stream().update, rows)]) for name, rows in forms.items()
    }
    return ", ".join(f"{name} {format_number(1e6 * total / STREAM_ROW_COUNT)}" for name, total in seconds.items())


def measure_command(model, command, row_count, directory):
    model_path, input_path, output_path = (str(directory / name) for name in ("model.json", "rows.csv", "out.csv"))
    model.save(model_path)
    pl.from_pandas(simulate_table(row_count, 1)).write_csv(input_path)
    arguments = [command, model_path, input_path, "--time", "time", "--out", output_path]
    code = f"import sys, latentia.cli; sys.argv[1:], sys.stderr = {arguments}, sys.stdout; latentia.cli.main()"
    return f"{format_number(time_subprocess(code)[1])} s"


def run_suite(runner):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for label, (operation, sizes) in CASES.items():
            for row_count, sequence_count in sizes:
                size = f"{row_count:,} rows" + (f" in {sequence_count:,} sequences" if sequence_count > 1 else "")
                measure = partial(measure_sources, operation, runner.scale_rows(row_count), sequence_count, directory)
                runner.report_measurement("Each kind of input, ms", f"{label}, {size}", measure)
        for label, model in {"Semi-Markov": SEMI_MARKOV, "ARIMA": ARIMA, "Switching": SWITCHING}.items():
            runner.report_measurement("Each kind of stream update, µs", label, partial(measure_stream, model))
        for label, model, command in [("ARIMA", ARIMA, "forecast"), ("Switching", SWITCHING, "smooth")]:
            for row_count in (200, 200_000):
                measure = partial(measure_command, model, command, runner.scale_rows(row_count), directory)
                runner.report_measurement(
                    "The command line on continuous-state models, from start to exit",
                    f"{label} {command}, {row_count:,} rows",
                    measure,
                )
