"""A transition model that is defined outside the library supports every operation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import latentia as lt
from latentia.parameters.constraints import SIMPLEX
from latentia.transitions.base import Transitions


class Switched(Transitions):
    """Uses `matrices[:, 1]` in the rows where an input is 1, and `matrices[:, 0]` in the others."""

    def __init__(self, column, matrices=None):
        self.column, self.input_names, self.fixed = column, (column,), None
        self.matrices = None if matrices is None else np.array(matrices, float)

    def get_constraints(self):
        return {"matrices": SIMPLEX}

    def distinguishes_states(self):
        return True

    def get_regimes(self, batch):
        return (batch.get_inputs(self.input_names)[0] == 1).astype(int)

    def compute_matrices(self, batch):
        return np.ascontiguousarray(self.matrices[:, self.get_regimes(batch)].transpose(0, 2, 1))

    def initialize_from_matrix(self, matrix):
        return self if self.matrices is not None else Switched(self.column, np.stack([matrix, matrix], axis=1))

    def compute_statistics(self, batch, pair_probs):
        return (pair_probs @ np.eye(2)[self.get_regimes(batch)]).transpose(0, 2, 1)

    def get_transition_counts(self, statistics):
        return statistics.sum(axis=1)

    def update_parameters(self, statistics):
        return Switched(self.column, statistics / statistics.sum(axis=2, keepdims=True))


MATRICES = np.array([[[0.9, 0.1], [0.6, 0.4]], [[0.2, 0.8], [0.3, 0.7]]])
EMISSION = lt.Gaussian([0, 4], [1, 1])
MODEL = lt.HMM(2, EMISSION, Switched("u", MATRICES), [0.5, 0.5])


@pytest.fixture(scope="module")
def table():
    inputs = {"u": np.random.default_rng(0).integers(2, size=600)}
    return inputs | {"y": MODEL.sample(inputs, seed=1).observations[:, 0]}


def test_fit_matches_logistic_regression_on_a_binary_input(table):
    actual = lt.fit(lt.HMM(2, EMISSION, Switched("u")), table)
    expected = lt.fit(lt.HMM(2, EMISSION, lt.Logistic("u", prior=None)), table)
    assert actual.n_params == expected.n_params
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)
    inputs = {"u": [0, 1]}
    assert_allclose(actual.model.dwell_times(inputs), expected.model.dwell_times(inputs), rtol=1e-3)


def test_model_saves_prints_and_forecasts(table, tmp_path):
    fit = lt.fit(MODEL, table, checkpoint=tmp_path / "checkpoint.json")
    fit.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json", {"Switched": Switched}) == fit.model
    assert "matrices" in str(fit)
    expected = MODEL.filter(table).probs[-1] @ MATRICES[:, 1] @ [0, 4]
    assert MODEL.forecast(table, future={"u": [1]}).means.item() == pytest.approx(expected)
