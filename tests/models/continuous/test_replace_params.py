import numpy as np
import pytest

import latentia as lt
from latentia.jit.functions import machine_code

Y = np.cos(np.arange(20))
FUNCTIONS = {
    "initial": lambda rng: rng.normal(),
    "dynamics": lambda x, rng, params: params["phi"] * x + rng.normal(),
    "log_density": lambda y, x: -0.5 * (y - x) ** 2,
}


def create_model(phi):
    return lt.StateSpace(
        **FUNCTIONS, params={"phi": phi}, constraints={"phi": (-1, 1)}, method=lt.Particles(500, seed=1)
    )


def test_new_values_give_the_same_result_as_a_new_model_without_compiling(monkeypatch):
    expected = create_model(0.5).log_likelihood(Y)
    monkeypatch.setattr(machine_code.MachineCode, "__init__", lambda *arguments: pytest.fail("compiled again"))
    assert create_model(0.9).log_likelihood(Y) != expected
    assert create_model(0.9).replace_params(phi=0.5).log_likelihood(Y) == expected


@pytest.mark.parametrize("values", [{"phi": 1.5}, {"phi": [0.1, 0.2]}, {"phi": np.nan}, {"rho": 0.5}])
def test_invalid_values_are_rejected(values):
    with pytest.raises(lt.ModelError, match=next(iter(values))):
        create_model(0.9).replace_params(**values)


def test_constraints_are_saved(tmp_path):
    create_model(0.9).save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json", FUNCTIONS) == create_model(0.9)


def test_predefined_model_rebuilds_its_matrices():
    model = lt.ARIMA((1, 0, 0), constant=False, params={"ar": [0.2], "variance": 1.0})
    expected = lt.ARIMA((1, 0, 0), constant=False, params={"ar": [0.7], "variance": 1.0})
    assert model.replace_params(ar=[0.7]).log_likelihood(Y) == expected.log_likelihood(Y)
