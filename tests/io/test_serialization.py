import json
import os

import numpy as np
import pytest
from support import simulate_two_levels

import latentia as lt


@pytest.fixture(scope="module")
def model():
    emission = lt.Autoregressive(
        2, covariances=[1, 1], prior=lt.InverseWishart(4, 0.1), fixed={"covariances": [True, False]}
    )
    start = lt.HMM(["low", "high"], emission, lt.Markov(prior=lt.Dirichlet(2)), "stationary")
    return lt.fit(start, {"y": simulate_two_levels()[0]}).model


def test_round_trip_is_exact(model, tmp_path):
    model.save(tmp_path / "m.json")
    loaded, y = lt.load(tmp_path / "m.json"), np.arange(9.0)
    assert loaded == model and loaded.log_likelihood(y) == model.log_likelihood(y)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:200], "truncated"),
        (lambda text: '{"weights": [1]}', "not a latentia file"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99"),
        (lambda text: text.replace("Markov", "fit"), "not part of latentia"),
        (lambda text: text.replace('"order"', '"odor"'), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"content": 3}), "holds no model"),
    ],
)
def test_corrupt_file_is_rejected(model, tmp_path, corrupt_text, message):
    path = tmp_path / "m.json"
    model.save(path)
    path.write_text(corrupt_text(path.read_text()))
    with pytest.raises(lt.ModelError, match=message):
        lt.load(path)


def test_interrupted_save_preserves_existing_file(model, tmp_path, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "m.json").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save(tmp_path / "m.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_different_functions_of_one_argument_get_different_names(tmp_path):
    slow, fast = (lambda dt: dt), (lambda dt: 9 * dt)
    model = lt.SwitchingLinear([lt.LinearGaussian(1, 1, noise, 1, 0, 1) for noise in (slow, fast, slow)])
    model.save(path := tmp_path / "m.json")
    with pytest.raises(lt.ModelError, match="dynamics_cov_2"):
        lt.load(path, {"dynamics_cov": slow})
    assert lt.load(path, {"dynamics_cov": slow, "dynamics_cov_2": fast}) == model


@pytest.mark.parametrize(
    "predefined",
    [
        lt.kinematic(params={"dynamics_variance": 1, "observation_variance": 1}),
        lt.coordinated_turn(0.1, params={"dynamics_variance": 1, "observation_variance": 1}),
        lt.structural(regressors="u", params={"level_variance": 1, "observation_variance": 1}),
        lt.ARIMA(regressors="u", constant=False, params={"u_coefficient": 2, "variance": 1}),
    ],
)
def test_built_in_matrix_functions_are_saved(predefined, tmp_path):
    column_count = predefined.observed_column_count
    model = predefined.with_observation_cov(np.full(column_count, 3.0))
    model.save(tmp_path / "m.json")
    loaded, data = lt.load(tmp_path / "m.json"), lt.Data(np.eye(5, column_count), inputs=np.arange(5.0))
    assert loaded == model and loaded.log_likelihood(data) == model.log_likelihood(data)
