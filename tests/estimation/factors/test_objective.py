import numpy as np
import pytest
from scipy import linalg, stats
from support import read_dataset

import latentia as lt
from latentia.estimation.factory import create_objective
from latentia.inference.kalman.method import KALMAN


def simulate_panel(column_count, factors=2, order=1, row_count=120, missing=0.1, seed=0):
    rng = np.random.default_rng(seed)
    params = {
        "loadings": rng.normal(size=(column_count, factors)),
        "observation_variances": rng.uniform(0.5, 2, column_count),
        "means": rng.normal(size=column_count),
    }
    if order:
        lags = [np.diag(np.linspace(0.7, 0.2, factors)), *0.1 * rng.normal(size=(order - 1, factors, factors))]
        params["coefficients"] = lags
    model = lt.DynamicFactor(factors, order, params=params)
    y = model.sample(row_count, seed=seed).observations
    y[rng.random(y.shape) < missing] = np.nan
    y[-2:, column_count // 2 :] = np.nan
    return model, y


@pytest.fixture
def collapse_any_size(monkeypatch):
    monkeypatch.setattr("latentia.inference.kalman.collapse.MIN_WORK", 0)


@pytest.mark.usefixtures("collapse_any_size")
def test_collapsed_likelihood_equals_the_dense_joint_gaussian():
    model, y = simulate_panel(30, order=2, row_count=8)
    y[3], y[5, 1:] = np.nan, np.nan
    stationary = linalg.solve_discrete_lyapunov(model.dynamics, model.dynamics_cov)
    blocks = [model.observation @ np.linalg.matrix_power(model.dynamics, lag) @ stationary for lag in range(8)]
    blocks = [block @ model.observation.T for block in blocks]
    covariance = np.block([[blocks[s - t] if s >= t else blocks[t - s].T for t in range(8)] for s in range(8)])
    covariance += np.kron(np.eye(8), model.observation_cov)
    deviations = (y - model.params["means"]).ravel()
    mask = ~np.isnan(deviations)
    expected = stats.multivariate_normal(cov=covariance[np.ix_(mask, mask)]).logpdf(deviations[mask])
    assert model.resolve_method(None) is not KALMAN
    assert model.log_likelihood(y) == pytest.approx(expected, rel=1e-12)


@pytest.mark.usefixtures("collapse_any_size")
@pytest.mark.parametrize("missing", [0, 0.3])
def test_collapsed_operations_equal_the_ordinary_filter(missing):
    factors, y = simulate_panel(30, order=2, row_count=20, missing=missing)
    matrices = factors.dynamics, factors.observation, factors.dynamics_cov, factors.observation_cov
    model = lt.LinearGaussian(*matrices, initial_cov="stationary", observation_offset=factors.params["means"])
    times = np.sort(np.random.default_rng(0).permutation(24)[:20])
    data = lt.Data(y, time=times, step=1, by=np.arange(20) % 2)
    dataset = model.prepare_data(data)
    for operation, names in {
        "filter": ["means", "covariances", "log_densities", "log_likelihood"],
        "smooth": ["means", "covariances", "log_likelihood"],
        "predictive": ["means", "covariances", "variances", "state_means", "log_densities"],
        "forecast": ["means", "covariances", "variances"],
    }.items():
        actual, expected = getattr(model, operation)(data), getattr(KALMAN, operation)(model, dataset)
        for name in names:
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-9)
    np.testing.assert_allclose(actual.quantile(0.9), expected.quantile(0.9))
    np.testing.assert_allclose(actual.cdf(0.3), expected.cdf(0.3))
    assert actual.sample(3, seed=0).shape == (3, 2, 30)
    paths = model.sample_states(data, 2000, seed=0)
    np.testing.assert_allclose(paths.mean(axis=0), model.smooth(data).means, atol=0.15)
    assert model.stream().update(y).log_likelihood == pytest.approx(model.log_likelihood(y))


@pytest.mark.parametrize("order", [0, 2])
def test_gradient_equals_finite_differences(order):
    model, y = simulate_panel(5, order=order, row_count=30)
    objective = create_objective(model, [y[:20], y[20:]], None)
    size, rng = len(objective.to_unconstrained(model, model)), np.random.default_rng(0)
    assert size == 5 * 2 - 1 + 4 * order + 5 + 5
    point, step = 0.02 * rng.normal(size=size), 1e-6 * rng.normal(size=size)
    high, low = (
        objective.compute_log_likelihood(objective.from_unconstrained(model, point + s)) for s in (step, -step)
    )
    assert objective.compute_gradient(model, point)[1] @ step == pytest.approx((high - low) / 2, rel=1e-6)


def test_lutkepohl_maximum():
    y = np.diff(np.log(read_dataset("lutkepohl.csv")[["inv", "inc", "consump"]].to_numpy()[:76]), axis=0)
    fit = lt.fit(lt.DynamicFactor(1, order=2, constant=False), y)
    assert fit.converged and fit.n_params == 8
    assert fit.log_likelihood == pytest.approx(594.090135, abs=2e-6)
    params = fit.model.params
    np.testing.assert_allclose(params["loadings"].ravel(), [0.0063728, 0.0066018, 0.0063601], rtol=2e-4)
    np.testing.assert_allclose(params["observation_variances"], [0.00203899, 0.00009016, 0.00005348], rtol=2e-4)
    np.testing.assert_allclose(params["coefficients"].ravel(), [0.33102, 0.63928], rtol=2e-4)
    assert (fit.parameters()["standard_error"] > 0).all()


def test_loadings_depend_on_neither_the_order_nor_the_units_of_the_columns(tmp_path):
    truth, y = simulate_panel(50)
    fit = lt.fit(lt.DynamicFactor(2), y)
    order, units = np.random.default_rng(0).permutation(50), 10.0 ** np.linspace(-6, 6, 50)
    other = lt.fit(lt.DynamicFactor(2), (y[:, order] + 1e3) * units, seed=1).model
    assert fit.converged and fit.log_likelihood > truth.log_likelihood(y)
    np.testing.assert_allclose(other.observation / units[:, None], fit.model.observation[order], atol=2e-3)
    standardized = fit.model.observation / np.sqrt(fit.model.predictive(y).variances[0])[:, None]
    (first, cross), (_, second) = standardized.T @ standardized
    assert first > second and abs(cross) < 1e-10
    assert (standardized.max(axis=0) > -standardized.min(axis=0)).all()
    fit.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json") == fit.model
    assert "loadings" in repr(fit)


def test_standard_errors_match_statsmodels():
    peer_module = pytest.importorskip("statsmodels.tsa.statespace.dynamic_factor")
    y = simulate_panel(4, factors=1)[1]
    y -= np.nanmean(y, axis=0)
    fit = lt.fit(lt.DynamicFactor(constant=False), y, starts=1)
    table = fit.parameters().iloc[[0, 1, 2, 3, 5, 6, 7, 8, 4]]
    peer = peer_module.DynamicFactor(y, 1, 1).smooth(table["estimate"].to_numpy(), cov_type="approx")
    assert fit.log_likelihood == pytest.approx(peer.llf)
    np.testing.assert_allclose(table["standard_error"], peer.bse, rtol=0.01)


def test_fixed_loadings_stay_fixed():
    _, y = simulate_panel(6, row_count=200)
    mask = np.zeros((6, 2), bool)
    mask[0, 1] = True
    fit = lt.fit(lt.DynamicFactor(2, params={"loadings": 1.0 * ~mask}, fixed={"loadings": mask}), y, starts=2)
    free = lt.fit(lt.DynamicFactor(2), y, starts=2)
    assert fit.model.observation[0, 1] == 0
    # One zero only selects a rotation.
    assert (fit.log_likelihood, fit.n_params) == (pytest.approx(free.log_likelihood, abs=1e-4), free.n_params)


def test_a_copied_column_is_named():
    _, y = simulate_panel(4, factors=1, missing=0)
    with pytest.warns(lt.FitWarning, match="columns 0, 4 exactly"):
        assert lt.fit(lt.DynamicFactor(1), np.column_stack([y, 2 * y[:, 0]]), starts=1).degenerate


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda y: y[:, :2], "more columns than factors"),
        (lambda y: y[:4], "at least 7 observed rows"),
        (lambda y: np.column_stack([y, np.ones(len(y))]), "Column 5 does not have two different values"),
        (lambda y: np.column_stack([y, np.full(len(y), np.nan)]), "Column 5 has 0 value"),
    ],
)
def test_unusable_data_is_rejected(transform, message):
    with pytest.raises(lt.DataError, match=message):
        lt.fit(lt.DynamicFactor(2), transform(simulate_panel(5, missing=0)[1]))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"coefficients": [1.1]}, "stationary"),
        ({"loadings": [1, 2], "means": [0, 0, 0]}, r"shape \(2,\)"),
        ({"observation_variances": [-1]}, "negative"),
        ({"variances": [1]}, "any of"),
    ],
)
def test_invalid_params_are_rejected(params, message):
    with pytest.raises(lt.ModelError, match=message):
        lt.DynamicFactor(params=params)
