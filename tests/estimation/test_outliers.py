"""`lt.fit` with a gate."""

import numpy as np
import pytest

import latentia as lt


def test_gate_gives_the_fit_without_the_outliers():
    y = lt.kinematic(params={"observation_variance": 1, "dynamics_variance": 0.1}).sample(200, seed=0).observations
    offsets = np.zeros((200, 1))
    offsets[[50, 120, 121], 0] = 3000, 40, -60  # The first hides the others from the first round.
    gated = lt.fit(lt.kinematic(), y + offsets, gate=0.9999)
    assert gated.model == lt.fit(lt.kinematic(), np.where(offsets, np.nan, y)).model
    assert gated.notes[0] == "The gate rejected 3 of 200 rows: 50, 120, 121."
    assert lt.fit(lt.kinematic(), y, gate=0.9999).model == lt.fit(lt.kinematic(), y).model


def test_hmm_takes_no_gate():
    with pytest.raises(lt.ModelError, match="StudentT"):
        lt.fit(lt.HMM(1, lt.Gaussian()), [1.0, 2.0, 4.0], gate=0.99)


def test_no_regime_learns_the_outliers():
    def create_model(variances):
        regimes = [lt.kinematic(1, params={"observation_variance": 1, "dynamics_variance": q}) for q in variances]
        start = {"initial_mean": [0, 0], "initial_cov": [9, 9], "tied": "observation_variance"}
        return lt.SwitchingLinear(regimes, [[0.95, 0.05], [0.1, 0.9]], "stationary", **start)

    y = create_model([0.01, 1]).sample(150, seed=0).observations
    y[[40, 100]] += 500
    fit = lt.fit(create_model([0.1, 2]), y, gate=0.99999)
    assert fit.notes[0] == "The gate rejected 2 of 150 rows: 40, 100."
