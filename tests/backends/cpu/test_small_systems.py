import numpy as np
import pytest
from scipy.linalg import solve_discrete_lyapunov

import latentia as lt
from latentia.backends.cpu.arima.lag_regression import regress_on_lags
from latentia.estimation.arima.objective import ARIMAObjective
from latentia.models.continuous.stationary import solve_lyapunov


@pytest.mark.parametrize("size", [1, 2, 5, 17])
@pytest.mark.parametrize("radius", [0, 0.5, 0.999, 0.999999])
def test_the_lyapunov_solution_equals_scipys_in_any_units(size, radius):
    rng = np.random.default_rng(size)
    dynamics, factor = rng.normal(size=(2, size, size))
    dynamics *= radius / abs(np.linalg.eigvals(dynamics)).max()
    units = 10 ** rng.uniform(-30, 30, (size, 1))
    actual = solve_lyapunov(dynamics * units / units.T, factor @ factor.T * units * units.T) / (units * units.T)
    expected = solve_discrete_lyapunov(dynamics, factor @ factor.T)
    np.testing.assert_allclose(actual, expected, atol=1e-13 / (1 - radius) * abs(expected).max())


@pytest.mark.parametrize("dynamics", [[[1.0]], [[2, -1], [1, 0]], [[0.6, 0.8], [-0.8, 0.6]], [[0.5, 0], [0, 1e9]]])
def test_unstable_dynamics_have_no_lyapunov_solution(dynamics):
    with pytest.raises(lt.ModelError, match="spectral radius"):
        solve_lyapunov(np.array(dynamics, float), np.eye(len(dynamics)))


def test_a_regression_on_lags_equals_least_squares():
    series, errors = np.random.default_rng(0).normal(size=(2, 80))
    lagged = np.column_stack([np.pad(x, (lag, 0))[:80] for x, lag in ((series, 3), (series, 6), (errors, 3))])
    expected = np.linalg.lstsq(lagged[6:], series[6:])[0]
    coefficients, residuals = regress_on_lags(series, errors, 2, 1, 3)
    np.testing.assert_allclose(coefficients, expected, atol=1e-13)
    np.testing.assert_allclose(residuals, series - lagged @ expected, atol=1e-13)
    assert regress_on_lags(series, series, 1, 1, 1)[0][1] == 0  # The second regressor repeats the first.


@pytest.mark.parametrize("ma", [[0.5, 0.2], [0.0, -0.6], [2.5, 1.0]], ids=["invertible", "sparse", "not invertible"])
def test_steady_arima_rows_have_the_likelihood_of_the_kalman_filter(ma):
    rng = np.random.default_rng(0)
    params = {"ar": [0.4, 0, -0.3], "ma": ma, "u_coefficient": 2, "variance": 1.5}
    model, table = lt.ARIMA((3, 1, 2), regressors=["u"], params=params), {"y": rng.normal(size=900).cumsum()}
    table["y"][[40, 350, 700]] = np.nan
    data = lt.Data(table | {"u": rng.normal(size=900)}, lengths=[400, 500])
    actual = ARIMAObjective(model, data, None).run_e_step(model)[0]
    assert actual == pytest.approx(model.log_likelihood(data), rel=1e-11)
