import numpy as np
import pytest
from statsmodels.tsa.arima_process import arma_pacf

import latentia as lt
from latentia.parameters.lag_polynomials import INVERTIBLE_MA, STATIONARY_AR, compute_coefficients, is_stationary


@pytest.mark.parametrize("order", [1, 2, 5])
def test_coefficients_have_the_given_partial_autocorrelations(order):
    partials = np.random.default_rng(order).uniform(-0.9, 0.9, order)
    expected = arma_pacf(np.r_[1, -compute_coefficients(partials)], [1], order + 1)[1:]
    np.testing.assert_allclose(partials, expected, atol=1e-9)


def test_stationarity_agrees_with_the_roots():
    for coefficients in np.random.default_rng(0).normal(0, 0.6, (100, 3)):
        assert is_stationary(coefficients) == (abs(np.roots(np.r_[1, -coefficients])).max() < 1)


@pytest.mark.parametrize("constraint", [STATIONARY_AR, INVERTIBLE_MA])
def test_coordinates_round_trip_and_follow_the_chain_rule(constraint):
    base = np.array([[0.3, 0.2, 0.1], [0.1, 0.0, 0.2]])
    coordinates = constraint.create_reparameterization(base, base == 0)
    vector, gradient = np.array([1.0, -2, 0.5, 0.1, -0.1]), np.arange(6.0).reshape(2, 3)
    value = constraint.validate_value("a", coordinates.from_unconstrained(vector))
    np.testing.assert_allclose(coordinates.to_unconstrained(value), vector)
    expected = [((coordinates.from_unconstrained(vector + 1e-7 * axis) - value) * gradient).sum() for axis in np.eye(5)]
    np.testing.assert_allclose(coordinates.transform_gradient(vector, gradient), np.array(expected) / 1e-7, atol=1e-5)
    with pytest.raises(lt.ModelError, match="unit circle"):
        coordinates.from_unconstrained(10 * vector)
