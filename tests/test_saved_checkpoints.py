"""Version 1 checkpoints resume, and version 1 files of the less common kinds open, with unchanged results."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import latentia as lt

SAVED_DIRECTORY = Path(__file__).parent / "saved" / "1"
TABLE = {name: np.array(column) for name, column in json.loads((SAVED_DIRECTORY / "../table.json").read_text()).items()}
TABLE["t"] = np.cumsum(1.0 + np.arange(len(TABLE["x"])) % 3)


class Laplace(lt.Emission):
    parameters = {"centers": "real", "scales": "positive"}  # noqa: RUF012

    def log_density(self, y, centers, scales):
        return -np.abs(y - centers) / scales - np.log(2 * scales)


def propagate_state(x):
    return 0.8 * x + 0.1 * math.sin(x[0])


def compute_decay(dt, params):
    return np.exp(-params["rate"] * dt)


def propose_state(x, y, rng):
    return rng.normal(0.5 * x + 0.5 * y, 1.0)


# Each checkpoint holds an interrupted call of lt.fit on TABLE["x"], with this model and these options.
FITS = {
    "hmm": (lt.HMM(2, lt.Gaussian([-1, 1], [4, 4]), [[0.5, 0.5], [0.5, 0.5]], [0.5, 0.5]), {}),
    "hmm_search": (lt.HMM(2, lt.Gaussian()), {"starts": 4, "seed": 3}),
    "kalman": (lt.LinearGaussian(0.9, 1, 1, 1, 0, 9), {}),
    "structural": (lt.structural(), {}),
}

# For each saved model and stream: the functions that lt.load needs, the lt.Data arguments, and the rows streamed.
MODELS = {
    "custom_emission": ({"Laplace": Laplace}, {"columns": "x"}, 60),
    "unscented": ({"dynamics": propagate_state}, {"columns": "x"}, 60),
    "proposal": ({"dynamics": propagate_state, "proposal": propose_state}, {"columns": "x"}, 60),
    "partly_diffuse": ({}, {"columns": "x"}, 60),
    "matrix_function": ({"dynamics": compute_decay}, {"columns": "x", "time": "t"}, 60),
    "uneven_times": ({}, {"columns": ["x", "y"], "time": "t"}, 60),
    "unresolved_regression": ({}, {"columns": "x"}, 2),
    "unresolved_seasons": ({}, {"columns": "x"}, 2),
    "empty_stream": ({}, {"columns": "x"}, 0),
}


def read_expected(name):
    return json.loads((SAVED_DIRECTORY / "expected_results.json").read_text())[name]


def select_rows(rows, roles):
    return lt.Data({name: column[rows] for name, column in TABLE.items()}, **roles)


def copy_checkpoint(name, directory):
    """Resuming rewrites the file, so each test works on a copy."""
    return shutil.copy(SAVED_DIRECTORY / f"{name}.checkpoint.json", directory)


@pytest.mark.parametrize("name", FITS)
def test_checkpoint_resumes_to_the_uninterrupted_result(name, tmp_path):
    model, options = FITS[name]
    fit = lt.fit(model, TABLE["x"], checkpoint=copy_checkpoint(name, tmp_path), **options)
    expected = read_expected(name)
    assert fit.converged
    # Both runs stop within tol = 1e-8 nats per row of the maximum, which fixes about three digits of a parameter.
    assert fit.log_likelihood == pytest.approx(expected["log_likelihood"], rel=0, abs=2e-8 * fit.n_scored)
    for parameter, values in expected["parameters"].items():
        np.testing.assert_allclose(fit.model.get_parameters()[parameter], values, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", FITS)
def test_checkpoint_rejects_other_data(name, tmp_path):
    model, options = FITS[name]
    with pytest.raises(lt.ModelError, match="its data"):
        lt.fit(model, TABLE["y"], checkpoint=copy_checkpoint(name, tmp_path), **options)


@pytest.mark.parametrize("name", MODELS)
def test_saved_model_and_stream_give_the_recorded_log_likelihood(name):
    functions, roles, streamed_row_count = MODELS[name]
    model, stream = (lt.load(SAVED_DIRECTORY / f"{name}{suffix}.json", functions) for suffix in ("", ".stream"))
    stream.update(select_rows(slice(streamed_row_count, None), roles))
    # Rounding differs between processors, which can change a particle's ancestor. Version 0.1.0 approximated the
    # diffuse start of a regression to about six digits.
    tolerance = {"proposal": 0.03, "unresolved_regression": 1e-6}.get(name, 1e-9)
    expected = pytest.approx(read_expected(name)["log_likelihood"], rel=tolerance)
    assert model.log_likelihood(select_rows(slice(None), roles)) == expected
    assert stream.log_likelihood == expected


def test_unfitted_model_opens_with_its_options():
    expected = lt.HMM(["low", "high"], lt.Gaussian(tied=True), lt.Logistic("u", lag=1))
    assert lt.load(SAVED_DIRECTORY / "unfitted.json") == expected
