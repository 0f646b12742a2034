import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import compute_gaussian_log_densities, create_random_hmm, read_dataset, run_plain_em

import latentia as lt


def create_mixture(seed=0, k=3, d=2):
    rng = np.random.default_rng(seed)
    return lt.MixtureModel(k, create_random_hmm(rng, k, d).emission, rng.dirichlet(np.full(k, 5)))


def run_reference_em_update(y, weights, means, covariances):
    """Run one EM update of a Gaussian mixture."""
    log_joint = np.log(weights) + compute_gaussian_log_densities(lt.Gaussian(means, covariances), y)
    responsibilities = special.softmax(log_joint, axis=1).T
    new_covariances = [np.cov(y.T, aweights=w, bias=True) for w in responsibilities]
    return (
        responsibilities.mean(axis=1),
        responsibilities @ y / responsibilities.sum(axis=1)[:, None],
        np.array(new_covariances),
    )


def test_mixture_scores_rows_independently(any_tiles):
    model = create_mixture()
    y = model.sample(300, seed=1).observations.copy()
    y[np.random.default_rng(2).random(y.shape) < 0.2] = np.nan
    log_joint = np.log(model.weights) + compute_gaussian_log_densities(model.emission, y)
    assert model.log_likelihood(y) == pytest.approx(special.logsumexp(log_joint, axis=1).sum(), rel=1e-12)
    assert model.filter(y).log_likelihood == pytest.approx(model.log_likelihood(y), rel=1e-12)
    assert_allclose(model.smooth(y).probs, special.softmax(log_joint, axis=1), atol=1e-12)
    assert (model.decode(y).states == log_joint.argmax(axis=1)).all()


def test_mixture_em_update_matches_reference(any_tiles):
    model, y = create_mixture(), create_mixture(1).sample(300, seed=1).observations
    fit = run_plain_em(model, lt.Data(y, lengths=[1, 99, 200]), 1)
    expected = run_reference_em_update(y, model.weights, model.emission.means, model.emission.covariances)
    actual = fit.model.weights, fit.model.emission.means, fit.model.emission.covariances
    for a, b in zip(actual, expected, strict=True):
        assert_allclose(a, b, rtol=1e-4)
    assert fit.n_params == 2 + 6 + 9
    assert_allclose(fit.model.transitions.matrix, [fit.model.initial.probs] * 3)


@pytest.mark.parametrize(
    ("columns", "expected"), [(["waiting"], -1034.001750), (["eruptions", "waiting"], -1130.263960)]
)
def test_old_faithful_log_likelihood_matches_reference(columns, expected):
    fit = lt.fit(lt.MixtureModel(2, lt.Gaussian()), read_dataset("faithful.csv")[columns])
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-4)
    assert fit.model.weights[0] == pytest.approx(0.36, abs=0.01)


def test_weights_accept_a_prior_and_a_fixed_mask():
    y, emission = np.repeat([0.0, 100, 200], [10, 30, 60]), lt.Gaussian([0, 100, 200], [1] * 3, fixed="covariances")
    assert_allclose(
        lt.fit(lt.MixtureModel(3, emission, prior=lt.Dirichlet(11)), y).model.weights, np.array([2, 4, 7]) / 13
    )
    fixed_model = lt.MixtureModel(3, emission, [0.4, 0.3, 0.3], fixed={"weights": [True, False, False]})
    assert_allclose(lt.fit(fixed_model, y).model.weights, [0.4, 0.2, 0.4])


def test_impossible_row_is_named():
    model = lt.MixtureModel(2, lt.Categorical(probs=[[0.5, 0.5, 0], [0.1, 0.9, 0]]), [0.5, 0.5])
    assert model.log_likelihood([0, 1, 2, 1]) == -np.inf
    with pytest.raises(lt.DataError, match="Row 2 is impossible"):
        lt.fit(model, [0, 1, 2, 1])


def create_cluster_weighted(joint, d):
    """Create the cluster-weighted model of a mixture on (y, x), where y has d columns."""
    means, covariances = joint.emission.means, joint.emission.covariances
    slopes = covariances[:, :d, d:] @ np.linalg.inv(covariances[:, d:, d:])
    emission = lt.Autoregressive(
        means.shape[1] // d - 1,
        coefficients=slopes,
        offsets=means[:, :d] - (slopes @ means[:, d:, None])[..., 0],
        covariances=covariances[:, :d, :d] - slopes @ covariances[:, d:, :d],
    )
    context = lt.Gaussian(means[:, d:], covariances[:, d:, d:])
    return lt.ClusterWeighted(joint.n_states, weights=joint.weights, context=context, emission=emission)


def stack_lagged_rows(y):
    return np.hstack([y[2:], y[1:-1], y[:-2]])


def test_cluster_weighted_likelihood_is_joint_over_context_density(any_tiles):
    joint, y = create_mixture(3, d=6), np.random.default_rng(4).normal(size=(300, 2))
    y[[50, 120], 0] = y[200] = np.nan
    model, rows = create_cluster_weighted(joint, 2), stack_lagged_rows(y)
    rows = rows[~np.isnan(rows[:, 2:]).any(axis=1)]
    joint_total, context = (
        special.logsumexp(np.log(joint.weights) + compute_gaussian_log_densities(joint.emission, z), axis=1).sum()
        for z in (rows, rows * [np.nan, np.nan, 1, 1, 1, 1])
    )
    assert model.log_likelihood(y) == pytest.approx(joint_total - context, rel=1e-10)
    assert model.filter(y).log_likelihood == pytest.approx(joint_total - context, rel=1e-10)


def test_cluster_weighted_em_equals_mixture_em_on_lagged_rows(any_tiles):
    joint, y = create_mixture(5, k=2, d=3), np.random.default_rng(6).normal(size=(300, 1)) * 2
    fit = run_plain_em(create_cluster_weighted(joint, 1), y, 1)
    weights, means, covariances = run_reference_em_update(
        stack_lagged_rows(y), joint.weights, joint.emission.means, joint.emission.covariances
    )
    expected = create_cluster_weighted(lt.MixtureModel(2, lt.Gaussian(means, covariances), weights), 1)
    for name, value in expected.get_parameters().items():
        assert_allclose(fit.model.get_parameters()[name], value, rtol=1e-4, err_msg=name)
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(y))
    assert (fit.n_params, fit.n_scored) == (1 + 2 * (3 + 6), 298)


def simulate_logistic_map(n, seed):
    y, noise = np.full(n, 0.3), np.random.default_rng(seed).normal(size=n) * 0.01
    for t in range(1, n):
        y[t] = 3.7 * y[t - 1] * (1 - y[t - 1]) + noise[t]
    return y


def test_cluster_weighted_fits_and_simulates_the_logistic_map():
    model = lt.fit(lt.ClusterWeighted(6), simulate_logistic_map(1500, 0), starts=2).model
    noise_entropy = stats.norm(0, 0.01).entropy()
    assert -model.log_likelihood(simulate_logistic_map(1500, 1)) / 1499 == pytest.approx(noise_entropy, abs=0.15)
    y = model.sample(300, seed=2).observations[10:, 0]
    assert np.std(y[1:] - 3.7 * y[:-1] * (1 - y[:-1])) < 0.015
    assert model.forecast([0.5, 0.4], steps=1).means[0, 0] == pytest.approx(3.7 * 0.4 * 0.6, abs=0.015)


@pytest.mark.parametrize(
    "model", [create_mixture(), create_cluster_weighted(create_mixture(d=4), 2)], ids=["mixture", "cluster-weighted"]
)
def test_saving_and_reordering_preserve_the_model(model, tmp_path):
    y = 3 * np.random.default_rng(7).normal(size=(400, 2))
    model = run_plain_em(model, y, 1).model
    model.save(tmp_path / "model.json")
    loaded, reordered = lt.load(tmp_path / "model.json"), model.reorder([2, 0, 1])
    assert loaded == model and loaded.log_likelihood(y) == model.log_likelihood(y)
    assert_allclose(reordered.filter(y).probs, model.filter(y).probs[:, [2, 0, 1]], atol=1e-12)
    stream = model.stream()
    assert_allclose([stream.update(row).probs for row in y[:5]], model.filter(y).probs[:5], atol=1e-12)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: lt.MixtureModel(3, lt.Gaussian(), [0.5, 0.5]), "the model has 3"),
        (lambda: lt.MixtureModel(2, lt.Gaussian([0, 1], [1, 1])).log_likelihood([1]), "no values for weights"),
        (lambda: lt.ClusterWeighted(2, order=0), "order must be"),
        (lambda: lt.ClusterWeighted(2, 2, emission=lt.Autoregressive(1)), "order is 2"),
        (lambda: lt.fit(lt.ClusterWeighted(2, 2, context=lt.Gaussian([0, 1])), np.arange(9)), "needs 2"),
    ],
)
def test_invalid_arguments_are_named(create_model, message):
    with pytest.raises(lt.ModelError, match=message):
        create_model()


def test_cluster_weighted_dwell_times_do_not_ask_for_a_table():
    model = lt.fit(lt.ClusterWeighted(1, order=1), np.random.default_rng(0).normal(size=30)).model
    with pytest.raises(lt.ModelError, match="Simulate it"):
        model.dwell_times()


def test_total_component_count_is_limited():
    with pytest.raises(lt.ModelError, match="states × components is 1,024,000, past the limit"):
        lt.HMM(1024, lt.Mixture(1000, lt.Gaussian()))
