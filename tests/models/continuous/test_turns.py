"""The coordinated-turn model and range-bearing observations."""

import numpy as np
import pytest
from kalman_support import assert_close
from scipy.linalg import expm

import latentia as lt

NOISE = {"dynamics_variance": 0.01, "observation_variance": 1.0}


def create_radar_model():
    params = {"dynamics_variance": 0.01, "turn_rate_variance": 1e-6, "range_variance": 1, "bearing_variance": 1e-5}
    start = {"initial_mean": [-200, 30, 0, -5, 0], "initial_cov": [4, 4, 0.1, 0.1, 1e-4]}
    return lt.coordinated_turn(sensor=lt.RangeBearing((10, 0)), params=params, **start)


@pytest.mark.parametrize("rate", [0, 1e-9, 0.005, -0.3, 2])
def test_the_dynamics_solve_the_differential_equation(rate):
    generator = np.array([[0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, -rate], [0, 0, rate, 0]])
    expected, state = expm(1.7 * generator), np.array([1, 2, 3, -4.0])
    np.testing.assert_allclose(lt.coordinated_turn(rate).dynamics([1.7, 0]), [expected, np.eye(4)], atol=1e-14)
    assert_close(create_radar_model().dynamics(np.append(state, rate), 1.7), np.append(expected @ state, rate))


def test_a_turn_of_rate_zero_is_the_kinematic_model(tmp_path):
    rng = np.random.default_rng(0)
    data = lt.Data(rng.normal(size=(20, 2)), time=rng.uniform(0.5, 2, 20).cumsum())
    lt.coordinated_turn(0, params=NOISE).save(tmp_path / "turn.json")
    assert_close(lt.load(tmp_path / "turn.json").smooth(data).means, lt.kinematic(params=NOISE).smooth(data).means)


@pytest.mark.filterwarnings("error")
def test_a_radar_track_across_the_bearing_of_pi_is_consistent(tmp_path):
    create_radar_model().save(tmp_path / "radar.json")
    model = lt.load(tmp_path / "radar.json")
    assert model == create_radar_model()
    sample = model.sample([20] * 100, seed=0)
    assert np.ptp(sample.observations[:20, 1]) > 6
    result = model.filter(list(sample.observations.reshape(100, 20, 2)))
    assert result.compute_nees(sample.states).mean() == pytest.approx(5, abs=0.5)
    assert result.nis.mean() == pytest.approx(2, abs=0.15)


def test_missing_variances_are_named():
    with pytest.raises(lt.ModelError, match="turn_rate_variance"):
        lt.coordinated_turn(params=NOISE, initial_mean=np.zeros(5), initial_cov=np.eye(5))
