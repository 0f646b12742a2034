import numpy as np
import pytest
from numpy.testing import assert_allclose

import latentia as lt

SAMPLE = lt.LinearGaussian(1, 1, 0.01, 1e-4).sample(1000, seed=1)


@pytest.mark.parametrize("resolution", [1, 0.1])
@pytest.mark.parametrize("model", [lt.structural(), lt.LinearGaussian(1, 1)])
def test_constant_runs_of_a_rounded_column_are_not_an_exact_sensor(model, resolution):
    y = resolution * SAMPLE.observations.round()
    fit = lt.fit(model, y)
    assert_allclose(fit.model.observation_cov, resolution**2 / (2 * np.pi))
    assert fit.converged and "rounded column" in " ".join(fit.notes)
    assert "boundary" in list(fit.parameters()["note"])
    errors = fit.model.smooth(y).means / resolution - SAMPLE.states
    assert errors.std() < 0.8 * (y / resolution - SAMPLE.states).std()


def test_floor_applies_to_one_column_of_a_full_covariance():
    other = lt.LinearGaussian(1, 1, 0.01, 0.01).sample(1000, seed=2).observations
    fit = lt.fit(lt.LinearGaussian(np.eye(2), np.eye(2)), np.c_[SAMPLE.observations.round(), other])
    assert fit.converged
    assert_allclose(fit.model.observation_cov.diagonal(), [1 / (2 * np.pi), 0.01], rtol=0.2)


def test_finely_rounded_column_has_no_floor():
    y = (10 * np.sin(np.arange(200) / 2)).round()
    assert lt.fit(lt.structural(), y).model.params["observation_variance"] == 0
