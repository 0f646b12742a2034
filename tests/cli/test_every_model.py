"""Every command gives the library's result for every model, or rejects it with the library's reason."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from model_cases import CASES, create_table
from numpy.testing import assert_allclose

import latentia as lt

SIMILAR = ("autoregressive", "gaussian", "imm", "kinematic", "mixture")  # The commands treat these like other cases.

pytestmark = [
    pytest.mark.filterwarnings("ignore::latentia.FitWarning"),
    pytest.mark.parametrize(
        "name", [name for name, case in CASES.items() if not case.functions and name not in SIMILAR]
    ),
]


@pytest.fixture
def case(name, frame):
    """Write the case's model, its data with a missing row and two sequences, and future inputs."""
    case = CASES[name]
    case.model.save("model.json")
    table = pd.DataFrame(case.select_columns(create_table()) | {"id": np.repeat(["a", "b"], 24)})
    table.loc[7, list(case.columns)] = np.nan
    table.to_csv("rows.csv", index=False)
    pd.DataFrame({"id": ["a", "b"]} | dict.fromkeys(case.inputs, 1.0)).to_csv("future.csv", index=False)
    return case


def get_role_flags(case):
    return f"--columns {','.join(case.columns)} --by id" + (f" --inputs {','.join(case.inputs)}" if case.inputs else "")


def read_data(case):
    return case.create_data(pd.read_csv("rows.csv"), by="id")


def assert_output_matches(output, expected):
    actual, expected = pd.read_csv(io.StringIO(output)), pd.DataFrame(expected).select_dtypes("number")
    names = [f"{name}_" if f"{name}_" in actual else name for name in expected]  # An input has the plain name.
    assert_allclose(actual[names], expected, rtol=1e-9)


@pytest.mark.parametrize("command", ["filter", "smooth", "decode", "forecast", "backtest", "score"])
def test_command_equals_operation(case, command, run_cli):
    model, data = case.model, read_data(case)
    future = {"future": pd.read_csv("future.csv")} if case.inputs else {"steps": 1}
    flags, compute_columns = {
        "forecast": (
            "--future future.csv" if case.inputs else "--steps 1",
            lambda: model.forecast(data, **future).get_columns(),
        ),
        "backtest": ("--no-refit --start 22", lambda: lt.run_backtest(model, data, refit=False, start=22)),
        "score": ("--per-sequence", lambda: {"log_likelihood": model.score_sequences(data)}),
    }.get(command, ("", lambda: getattr(model, command)(data).get_columns()))
    command_line = f"{command} model.json rows.csv {get_role_flags(case)} {flags}"
    if command in case.rejections:
        assert re.search(case.rejections[command], run_cli(command_line, 2).stderr)
    else:
        assert_output_matches(run_cli(command_line).stdout, compute_columns())


def test_fit_writes_the_model_and_its_standard_errors(case, run_cli):
    flags = f"{get_role_flags(case)} --starts 1 --tol 0 --max-iter 5"
    result = run_cli(f"fit rows.csv --model model.json {flags} --out fitted.json --parameters table.csv --json")
    fit = lt.fit(case.model, read_data(case), starts=1, tol=0, max_iter=5)
    assert lt.load("fitted.json") == fit.model
    errors = [row["standard_error"] for row in json.loads(result.stdout)["parameters"]]
    assert_allclose(np.array(errors, float), fit.parameters()["standard_error"])
    assert_output_matches(Path("table.csv").read_text(), fit.parameters().iloc[:, :5])
    assert run_cli("show fitted.json").stdout.strip()
    if not (case.inputs or "sample" in case.rejections):
        assert_output_matches(run_cli("sample fitted.json -n 5").stdout, fit.model.sample(5, seed=0).get_columns())
