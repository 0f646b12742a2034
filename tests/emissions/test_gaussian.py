"""Gaussian and autoregressive emissions, against closed forms and direct optimization."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from support import compute_gaussian_log_densities, create_random_hmm, run_plain_em

import latentia as lt
from latentia.data.batch import PackedBatch

MEAN, COVARIANCE = np.array([1.0, -2, 0.5]), np.array([[2, 0.8, -0.4], [0.8, 1, 0.3], [-0.4, 0.3, 1.5]])


def sample_observations(missing=0.0):
    rng = np.random.default_rng(0)
    y = rng.multivariate_normal(MEAN, COVARIANCE, 150)
    return np.where(rng.random(y.shape) < missing, np.nan, y)


def build_single_state_model(emission):
    return lt.HMM(1, emission, [[1]], [1])


def test_missing_values_give_the_direct_maximum_of_the_marginal_likelihood():
    y, lower = sample_observations(missing=0.3), np.tril_indices(3)

    def compute_loss(vector):
        root = np.zeros((3, 3))
        root[lower] = vector[3:]
        return -compute_gaussian_log_densities(lt.Gaussian([vector[:3]], [root @ root.T]), y).sum()

    optimum = optimize.minimize(compute_loss, [*MEAN, *np.linalg.cholesky(COVARIANCE)[lower]])
    assert lt.fit(lt.HMM(1, lt.Gaussian(prior=None)), y).log_likelihood == pytest.approx(-optimum.fun, abs=1e-5)


def test_fixed_entries_change_the_maximizer_of_the_free_entries():
    y, start = sample_observations(), np.array([[1, 0.2, 0], [0.2, 1, 0], [0, 0, 3.0]])
    fixed_mask = np.array([[False, True, False], [True, False, False], [False, False, True]])

    def compute_loss(v):
        covariance = [[v[2], 0.2, v[3]], [0.2, v[4], v[5]], [v[3], v[5], 3]]
        return -stats.multivariate_normal([0, v[0], v[1]], covariance).logpdf(y).sum()

    optimum = optimize.minimize(
        compute_loss, [-2, 0.5, 3, 0, 1, 0], method="Nelder-Mead", options={"maxfev": 9999, "fatol": 1e-9}
    )
    fixed = {"means": [[True, False, False]], "covariances": [fixed_mask]}
    fit = lt.fit(build_single_state_model(lt.Gaussian([[0, 0, 0]], [start], fixed=fixed, prior=None)), y)
    assert fit.log_likelihood == pytest.approx(-optimum.fun, abs=1e-5) and fit.n_params == 6
    assert (fit.model.emission.covariances[0][fixed_mask] == start[fixed_mask]).all()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("structure", "count"), [("full", 6), ("diagonal", 3), ("spherical", 1)])
def test_each_structure_gets_its_closed_form(structure, count, tied):
    groups = [sample_observations(), sample_observations()[:90] * 2 + 100]
    model = lt.HMM(2, lt.Gaussian(structure=structure, tied=tied, prior=lt.InverseWishart(3, 2)))
    fit = lt.fit(model, np.concatenate(groups))
    scatter, rows = (
        np.array([np.cov(g.T, bias=True) * len(g) for g in groups]),
        np.array([150, 90])[:, None, None],
    )
    expected = (2 * np.eye(3) + (scatter.sum(axis=0) if tied else scatter)) / (3 + (0 * rows + 240 if tied else rows))
    if structure != "full":
        expected = np.eye(3) * (
            expected if structure == "diagonal" else expected.trace(axis1=1, axis2=2)[:, None, None] / 3
        )
    emission = fit.model.emission
    assert_allclose(emission.covariances, expected, rtol=1e-8)
    assert fit.n_params == 3 + 6 + count * (1 if tied else 2)
    assert (
        lt.Gaussian(emission.means, emission.covariances, structure=structure, tied=tied, prior=emission.prior)
        == emission
    )


def test_an_autoregression_is_least_squares_within_sequences(any_tiles):
    sequences = [sample_observations().cumsum(axis=0), sample_observations()[::-1][:70].copy()]
    sequences[1][30] = np.nan
    rows = np.array([[*y[t], *y[t - 1], *y[t - 2], 1] for y in sequences for t in range(2, len(y))])
    rows = rows[~np.isnan(rows).any(axis=1)]
    expected = np.linalg.lstsq(rows[:, 3:], rows[:, :3])[0].T
    residuals = rows[:, :3] - rows[:, 3:] @ expected.T
    fit = lt.fit(lt.HMM(1, lt.Autoregressive(2, prior=None)), sequences)
    assert fit.n_scored == len(rows)
    assert_allclose(np.c_[fit.model.emission.coefficients[0], fit.model.emission.offsets[0]], expected, atol=1e-9)
    assert fit.log_likelihood == pytest.approx(
        stats.multivariate_normal(cov=np.cov(residuals.T, bias=True)).logpdf(residuals).sum()
    )


def test_an_autoregression_is_recovered_from_its_samples():
    slopes = [[[0.5, 0.2, -0.3, 0], [0, 0.4, 0.1, 0.2]], [[-0.5, 0, 0, 0.1], [0.3, 0.1, 0, -0.4]]]
    emission = lt.Autoregressive(
        2, coefficients=slopes, offsets=[[0, 1], [3, -1]], covariances=[np.eye(2), [[2, 1], [1, 1]]]
    )
    y = lt.HMM(2, emission, [[0.95, 0.05], [0.1, 0.9]], [1, 0]).sample(20_000, seed=0).observations
    estimate = lt.fit(lt.HMM(2, lt.Autoregressive(2)), y).model.emission
    for name, value in emission.get_parameters().items():
        assert_allclose(getattr(estimate, name), value, atol=0.1)


def test_a_narrow_state_far_from_the_others_keeps_its_precision(any_tiles):
    rng = np.random.default_rng(0)
    wide, narrow = rng.standard_normal(300), 1e5 + 1e-3 * rng.standard_normal(300)
    start = lt.HMM(2, lt.Gaussian([1, 99_000], [1e4, 1e4], prior=None), np.full((2, 2), 0.5), [0.5, 0.5])
    actual = run_plain_em(start, np.append(wide, narrow), 1).model.emission.covariances.ravel()
    assert_allclose(actual, [wide.var(), narrow.var()], rtol=1e-8)


@pytest.mark.parametrize("seed", range(6))
def test_the_log_posterior_never_decreases_with_missing_values(seed):
    rng = np.random.default_rng(seed)
    y = create_random_hmm(rng, 3, 4).sample(600, seed=seed).observations.copy()
    y[rng.random(y.shape) < 0.1] = np.nan
    emission = lt.Autoregressive(seed % 2, structure=("full", "diagonal", "spherical")[seed % 3])
    fit = lt.fit(lt.HMM(3, emission), y, starts=1, accelerate=False, tol=0, max_iter=8)
    assert (np.diff(fit.history) > -1e-9).all() and fit.e_steps == 9  # No update needed backtracking.


@pytest.mark.parametrize(("k", "d", "noise"), [(3, 6, 0.3), (40, 3, 0.3), (2, 5, 1e-6), (2, 35, 0.3)])
def test_many_missing_values_per_row_give_exact_densities_and_update(k, d, noise):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(k, d, 2))
    emission = lt.Gaussian(rng.normal(size=(k, d)), roots @ roots.mT + noise * np.eye(d), prior=None)
    model = lt.HMM(k, emission, np.full((k, k), 1 / k), np.full(k, 1 / k))
    y = model.sample(600 if d < 30 else 160, seed=0).observations
    y = np.where(rng.random(y.shape) < 0.4, np.nan, y)
    y = y[~np.isnan(y).all(axis=1)]
    joint = compute_gaussian_log_densities(emission, y) - np.log(k)
    assert model.log_likelihood(y) == pytest.approx(special.logsumexp(joint, axis=1).sum(), rel=1e-8)

    mean, sigma, weights = emission.means[-1], emission.covariances[-1], special.softmax(joint, axis=1)[:, -1]
    imputed, conditional_scatter = y.copy(), np.zeros((d, d))
    for row, weight in zip(imputed, weights, strict=True):
        missing_mask, observed_mask = np.isnan(row), ~np.isnan(row)
        gain = np.linalg.solve(
            sigma[np.ix_(observed_mask, observed_mask)], sigma[np.ix_(observed_mask, missing_mask)]
        ).T
        row[missing_mask] = mean[missing_mask] + gain @ (row - mean)[observed_mask]
        conditional_scatter[np.ix_(missing_mask, missing_mask)] += weight * (
            sigma[np.ix_(missing_mask, missing_mask)] - gain @ sigma[np.ix_(observed_mask, missing_mask)]
        )
    expected = np.cov(imputed.T, aweights=weights, bias=True) + conditional_scatter / weights.sum()
    assert_allclose(run_plain_em(model, y, 1).model.emission.covariances[-1], expected, atol=1e-7)


def test_a_regression_on_inputs_is_least_squares_in_any_units():
    rng = np.random.default_rng(0)
    u = rng.normal(size=(150, 2))
    y = sample_observations() + u @ rng.normal(size=(2, 3))
    expected = np.linalg.lstsq(np.c_[u, np.ones(150)], y)[0].T
    for scale, shift in ((1, 0), (1e-6, 0), (1, 1e6)):
        data = lt.Data(y, inputs=u * scale + shift)
        emission = lt.fit(lt.HMM(1, lt.Gaussian(inputs=[0, 1])), data).model.emission
        assert_allclose(emission.input_coefficients[0] * scale, expected[:, :2], rtol=1e-7)


def test_states_that_differ_only_in_their_slopes_are_found():
    rng = np.random.default_rng(0)
    u, states = rng.normal(size=400), rng.integers(2, size=400)
    data = lt.Data((2 * states - 1) * u + 0.1 * rng.normal(size=400), inputs=u[:, None])
    slopes = lt.fit(lt.HMM(2, lt.Gaussian(inputs=0)), data).model.emission.input_coefficients
    assert_allclose(np.sort(slopes.ravel()), [-1, 1], atol=0.03)


@pytest.mark.parametrize("unit", [1e100, 1e-100])
def test_a_prior_and_a_fixed_entry_work_in_extreme_units(unit):
    y = np.random.default_rng(0).normal(size=(50, 2)) @ [[1, 0.5], [0, 1]]

    def fit_scaled_covariances(unit):
        prior, fixed = lt.InverseWishart(4, unit**2), {"covariances": [[[True, False], [False, False]]]}
        emission = lt.Gaussian([[0, 0]], [unit**2 * np.eye(2)], prior=prior, fixed=fixed)
        return lt.fit(lt.HMM(1, emission), unit * y).model.emission.covariances / unit**2

    assert_allclose(fit_scaled_covariances(unit), fit_scaled_covariances(1), rtol=1e-6)


@pytest.mark.parametrize("structure", ["full", "diagonal", "spherical"])
@pytest.mark.parametrize("order", [0, 2])
def test_statistics_created_from_dense_moments_give_the_same_update(structure, order):
    y = sample_observations()
    model = lt.HMM(2, lt.Autoregressive(order, structure=structure))
    dataset = model.prepare_data(y)
    emission, batch = model.emission.initialize_from_data(dataset, 2), PackedBatch(dataset, max_lag=order)
    weights = np.random.default_rng(1).random((2, batch.size))
    expected = emission.update_parameters(emission.compute_statistics(batch, weights))

    x = np.hstack([np.empty((len(y) - order, 0)), *(y[order - lag : -lag] for lag in range(1, order + 1))])
    vectors = [np.c_[x, y[order:] - np.c_[x, np.ones(len(x))] @ affine.T] for affine in emission.affine_coefficients]
    pairs = list(zip(vectors, weights[:, order : len(y)], strict=True))
    statistics = emission.create_statistics(
        np.array([w.sum() for _, w in pairs]),
        np.array([np.average(v, axis=0, weights=w) for v, w in pairs]),
        np.array([w.sum() * np.cov(v.T, aweights=w, bias=True) for v, w in pairs]),
    )
    actual = emission.update_parameters(statistics)
    assert_allclose(actual.affine_coefficients, expected.affine_coefficients, rtol=1e-9)
    assert_allclose(actual.dense_covariances, expected.dense_covariances, rtol=1e-9)
