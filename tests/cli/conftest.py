import shlex

import numpy as np
import pandas as pd
import pytest
from support import simulate_two_levels
from typer.testing import CliRunner

import latentia as lt
from latentia.cli import app


@pytest.fixture
def frame(tmp_path, monkeypatch):
    """Write `rows.csv` to a temporary working directory, and return its table."""
    monkeypatch.chdir(tmp_path)
    y = simulate_two_levels()[0]
    rows = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=200), "id": np.repeat(["007", "7"], 100), "y": y})
    rows.to_csv("rows.csv", index=False)
    return rows


@pytest.fixture
def model(frame):
    """Write `model.json`, and return its model."""
    fitted = lt.fit(
        lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), initial=lt.Initial([0.5, 0.5], fixed="probs")), frame[["y"]]
    ).model
    fitted.save("model.json")
    return fitted


@pytest.fixture
def run_cli(frame):
    """Return a function that runs a command in this process and checks its exit code."""

    def run_command(command_line, exit_code=0, **options):
        result = CliRunner().invoke(app, shlex.split(command_line), catch_exceptions=False, **options)
        assert result.exit_code == exit_code, result.stderr
        return result

    return run_command
