"""Files that a release wrote open in every later one. Add a directory for each new format; never rewrite an old one."""

import json
from pathlib import Path

import model_cases
import numpy as np
import pytest
import saved_models

import latentia as lt

SAVED_DIRECTORY = Path(__file__).parent / "saved"
TABLE = {name: np.array(column) for name, column in json.loads((SAVED_DIRECTORY / "table.json").read_text()).items()}
CASES = [
    pytest.param(path.parent, name, value, id=f"{path.parent.name}-{name}")
    for path in sorted(SAVED_DIRECTORY.glob("*/log_likelihoods.json"))
    for name, value in json.loads(path.read_text()).items()
]


@pytest.mark.parametrize(("directory", "name", "log_likelihood"), CASES)
def test_saved_model_and_resumed_stream_reproduce_log_likelihood(directory, name, log_likelihood):
    model, stream = (
        lt.load(directory / f"{name}{kind}.json", saved_models.FUNCTIONS.get(name)) for kind in ("", ".stream")
    )
    stream.update(saved_models.data(name, {key: column[60:] for key, column in TABLE.items()}))
    # Another machine rounds differently, which can change a particle's ancestor.
    expected = pytest.approx(log_likelihood, rel=0.03 if name == "particles" else 1e-9)
    assert model.log_likelihood(saved_models.data(name, TABLE)) == expected and stream.log_likelihood == expected


@pytest.mark.parametrize(
    ("name", "log_likelihood"), json.loads((SAVED_DIRECTORY / "0.2.0/stream_log_likelihoods.json").read_text()).items()
)
def test_streams_of_the_types_that_0_2_0_added_resume(name, log_likelihood):
    """Each file holds its model too."""
    case = model_cases.CASES[name]
    stream = lt.load(SAVED_DIRECTORY / f"0.2.0/{name}.stream.json", case.functions)
    stream.update(case.create_data(dict.fromkeys(case.columns + case.inputs, np.ones(3))))
    assert stream.log_likelihood == pytest.approx(log_likelihood, rel=0.1 if case.is_stochastic else 1e-6)


def test_saved_posterior_forecasts_with_its_draws():
    posterior = lt.load(SAVED_DIRECTORY / "0.2.0/posterior.json")  # Of an ARIMA(1, 1, 0).
    assert posterior.draws["params.ar"].shape == (2, 4, 1)
    assert posterior.forecast([1.0, 2.0], 1).means[0, 0] == pytest.approx(2 + posterior.draws["params.ar"].mean())
