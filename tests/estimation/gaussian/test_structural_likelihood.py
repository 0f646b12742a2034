import pickle

import numpy as np
import pytest
from kalman_support import add_missing_values

import latentia as lt
from latentia.estimation.structural.likelihood import StructuralLikelihood
from latentia.estimation.structural.objective import StructuralObjective

MODELS = {
    "level": lt.structural(),
    "regressors": lt.structural(trend=True, seasons=4, regressors=["u"], params={"trend_variance": 0}),
    "cycle": lt.structural(cycle=True),
    "everything": lt.structural(trend=True, damped=True, seasons={7.5: 1}, cycle=(4, 30), ar=3),
    "fixed": lt.structural(cycle=True, ar=1, params={"cycle_period": 9}, fixed="cycle_period"),
}


def create_data(name):
    rng = np.random.default_rng(0)
    table = {"y": add_missing_values(rng, rng.normal(size=(90, 1)).cumsum(axis=0))[:, 0], "u": rng.normal(size=90)}
    if name == "level":  # Constant runs give the observation variance a floor.
        table["y"] = np.arange(90.0) // 15
    return lt.Data(table, columns=["y"], lengths=[40, 50])


@pytest.mark.parametrize("name", MODELS)
def test_the_value_and_the_gradient_equal_those_of_the_constructed_models(name):
    data, rng = create_data(name), np.random.default_rng(1)
    objective = StructuralObjective(MODELS[name], data, None)
    base = next(objective.generate_starts(rng))
    vector = rng.uniform(0.1, 0.5, len(objective.to_unconstrained(base, base)))

    def score_point(point):
        return objective.from_unconstrained(base, point).log_likelihood(data)

    expected = [(score_point(vector + step) - score_point(vector - step)) / 2e-5 for step in 1e-5 * np.eye(len(vector))]
    for each in objective, pickle.loads(pickle.dumps(objective)):
        value, gradient = each.compute_gradient(base, vector)
        assert value == pytest.approx(score_point(vector), rel=1e-12)
        np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-6)


def test_a_cycle_fit_reaches_the_maximum_of_the_general_path(monkeypatch):
    params = {"observation_variance": 1, "level_variance": 0.1, "cycle_variance": 1}
    model = lt.structural(cycle=True, params=params | {"cycle_period": 11, "cycle_damping": 0.9})
    y = model.sample(150, seed=0).observations
    actual = lt.fit(lt.structural(cycle=True), y)
    monkeypatch.setattr(StructuralLikelihood, "is_supported", lambda *_: False)
    assert actual.log_likelihood == pytest.approx(lt.fit(model, y).log_likelihood, abs=1e-5)
