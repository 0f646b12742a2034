import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import create_random_hmm

import latentia as lt

STICKY_MATRIX, FAST_MIXING_MATRIX = [[0.9, 0.1], [0.3, 0.7]], [[0.6, 0.4], [0.5, 0.5]]


def test_probability_vectors_agree_with_scipy():
    p, q = np.random.default_rng(0).dirichlet(np.ones(4), (2, 3))
    assert_allclose(lt.entropy(p), stats.entropy(p, axis=1))
    assert_allclose(lt.kl_divergence(p, q[0]), stats.entropy(p, q[0], axis=1))
    assert lt.cross_entropy(p[0], q[0]) == pytest.approx(-p[0] @ np.log(q[0]))
    assert lt.entropy([1, 0]) == lt.kl_divergence([1, 0], [1, 0]) == 0
    assert lt.kl_divergence([0.5, 0.5], [1, 0]) == np.inf


def test_gaussian_states_agree_with_quadrature():
    p, q = (create_random_hmm(np.random.default_rng(seed), 2, 3).emission for seed in (1, 2))
    for state in range(2):
        p_normal, q_normal = (
            stats.multivariate_normal(emission.means[state], emission.covariances[state]) for emission in (p, q)
        )
        # The mean over ±√D of each principal axis is exact for a quadratic.
        axes = np.sqrt(3) * np.linalg.cholesky(p_normal.cov).T
        assert lt.entropy(p)[state] == pytest.approx(p_normal.entropy())
        assert lt.cross_entropy(p, q)[state] == pytest.approx(
            -q_normal.logpdf(p_normal.mean + np.vstack([axes, -axes])).mean()
        )
    assert_allclose(lt.kl_divergence(p, p), 0, atol=1e-14)


@pytest.mark.parametrize("rate", [0.01, 3, 999, 1001, 50_000])
def test_poisson_states_agree_with_a_sum(rate):
    p, q = (stats.poisson(r).logpmf(np.arange(60_000)) for r in (rate, 1.1 * rate))
    assert lt.entropy(lt.Poisson([rate]))[0] == pytest.approx(-np.exp(p) @ p, rel=1e-9)
    assert lt.cross_entropy(lt.Poisson([rate]), lt.Poisson([1.1 * rate]))[0] == pytest.approx(-np.exp(p) @ q, rel=1e-9)


def test_categorical_states_match_symbols_by_name():
    p = lt.Categorical([[0.2, 0.8]], symbols="ab")
    assert_allclose(lt.kl_divergence(p, lt.Categorical([[0.4, 0.5, 0.1]], symbols="bca")), np.log(2))
    assert lt.kl_divergence(p, lt.Categorical([[0.5, 0.5]], symbols="ac")) == np.inf


def test_markov_rates_match_simulation():
    assert lt.entropy(lt.Markov(STICKY_MATRIX)) == pytest.approx([0.75, 0.25] @ stats.entropy(STICKY_MATRIX, axis=1))
    p, q = (
        lt.HMM(2, lt.Categorical(np.eye(2), symbols="ab"), m, [0.75, 0.25]) for m in (STICKY_MATRIX, FAST_MIXING_MATRIX)
    )
    for measure, models in ((lt.entropy, [p]), (lt.cross_entropy, [p, q]), (lt.kl_divergence, [p, q])):
        estimate, exact = measure(*models, rows=1000), measure(*(model.transitions for model in models))
        assert abs(estimate - exact) < 3 * estimate.standard_error < 0.02
    assert lt.kl_divergence(p, lt.HMM(2, p.emission, np.eye(2), [0.5, 0.5])) == np.inf


def test_models_of_different_orders_are_compared_on_the_same_rows():
    p = lt.HMM(1, lt.Autoregressive(1, coefficients=[0], offsets=[0], covariances=[1]), [[1]], [1])
    assert lt.kl_divergence(p, lt.MixtureModel(1, lt.Gaussian([0], [1]), [1]), rows=5) == pytest.approx(0, abs=1e-14)


def test_models_with_inputs_are_simulated_on_a_table():
    frame, emission = pd.DataFrame({"x": np.tile([-2.0, 1], 200)}), lt.Categorical(np.eye(2))
    transitions = lt.Logistic("x", offsets=np.zeros((2, 2)), coefficients=1 - np.eye(2))
    estimate = lt.entropy(lt.HMM(2, emission, transitions, [0.5, 0.5]), rows=frame)
    assert abs(estimate - lt.entropy(transitions.at(frame)).mean()) < 3 * estimate.standard_error < 0.02


def test_linear_model_entropy_equals_innovation_entropy():
    model = lt.LinearGaussian(
        dynamics=[[0]],
        observation=[[1]],
        dynamics_cov=[[3]],
        observation_cov=[[1]],
        initial_mean=[0],
        initial_cov=[[3]],
    )
    estimate = lt.entropy(model, rows=500)
    assert abs(estimate - stats.norm(0, 2).entropy()) < 3 * estimate.standard_error < 0.03
    assert lt.log_loss(model, [1, np.nan, 2]) == pytest.approx(-stats.norm(0, 2).logpdf([1, 2]).mean())


def test_log_loss_counts_only_the_scored_rows():
    model = lt.HMM(1, lt.Autoregressive(1, coefficients=[1], offsets=[0], covariances=[1]), [[1]], [1])
    assert lt.log_loss(model, [0, 1, np.nan, 5, 7]) == pytest.approx(-stats.norm.logpdf([1, 2]).mean())
    with pytest.raises(lt.DataError, match="no row"):
        lt.log_loss(model, [3])


@pytest.mark.parametrize(
    ("p", "q", "message"),
    [
        ([0.5, 0.6], [0.5, 0.5], "must sum to 1"),
        ([0.5, 0.5], [1], "equal shapes"),
        (lt.Poisson([1]), lt.Gaussian([0], [1]), "same kind"),
        (lt.Poisson([1]), lt.Poisson(), "has no rates"),
        (lt.HMM(2, lt.Poisson()), [1], "q must be a model"),
    ],
)
def test_invalid_arguments_are_rejected(p, q, message):
    with pytest.raises(lt.ModelError, match=message):
        lt.kl_divergence(p, q)


@pytest.mark.parametrize("name", ["y", 0])
def test_entropy_with_observation_driven_transitions(name):
    transitions = lt.Logistic([name], lag=1, offsets=np.zeros((2, 2)), coefficients=[[0, 1], [-1, 0]])
    estimate = lt.entropy(lt.HMM(2, lt.Gaussian([0, 0], [4, 4]), transitions, [0.5, 0.5]), rows=200)
    assert abs(estimate - stats.norm(0, 2).entropy()) < 4 * estimate.standard_error


def test_divergence_reads_the_inputs_that_only_q_needs():
    frame, emission = pd.DataFrame({"x": np.tile([-2.0, 1], 200)}), lt.Categorical(np.eye(2))
    transitions = lt.Logistic("x", offsets=np.zeros((2, 2)), coefficients=1 - np.eye(2))
    p, q = (lt.HMM(2, emission, candidate, [0.5, 0.5]) for candidate in (np.full((2, 2), 0.5), transitions))
    estimate = lt.kl_divergence(p, q, rows=frame)
    assert (
        abs(estimate - lt.kl_divergence([0.5, 0.5], transitions.at(frame)[1:, 0]).mean()) < 3 * estimate.standard_error
    )


def test_divergence_is_infinite_where_p_leaves_the_support_of_q():
    def make_model(emission):
        return lt.MixtureModel(1, emission, [1])

    assert lt.kl_divergence(make_model(lt.Gaussian([1], [1])), make_model(lt.Gamma([1], [1]))) == np.inf
    assert (
        lt.cross_entropy(make_model(lt.Categorical([[0.2, 0.4, 0.4]])), make_model(lt.Categorical([[0.5, 0.5]])))
        == np.inf
    )
    with pytest.raises(lt.DataError, match="2 column"):
        lt.kl_divergence(make_model(lt.Poisson([1])), make_model(lt.Poisson([[1, 1]])))


def make_seasonal_model(scale):
    names = lt.structural(seasons=[12]).params
    return lt.structural(seasons=[12], params=dict(zip(names, scale**2 * np.array([1, 0.1, 0.01]), strict=True)))


def test_diffuse_rows_are_not_scored():
    model = make_seasonal_model(1)
    y = model.sample(36, seed=1).observations
    y[20] = np.nan
    # The first 12 rows determine the 12 diffuse states, and 23 of the others are observed.
    assert lt.log_loss(model, y) == pytest.approx((model.log_likelihood(y[:12]) - model.log_likelihood(y)) / 23)
    with pytest.raises(lt.DataError, match="no row"):
        lt.log_loss(model, y[:12])
    with pytest.raises(lt.ModelError, match="Increase rows"):
        lt.entropy(model, rows=12)


def test_changing_units_shifts_a_diffuse_model_by_the_log_of_the_scale():
    model, scaled_model = make_seasonal_model(1), make_seasonal_model(1000)
    y = model.sample(36, seed=1).observations
    assert lt.log_loss(scaled_model, 1000 * y) == pytest.approx(lt.log_loss(model, y) + np.log(1000))
    assert lt.entropy(scaled_model, rows=36) == pytest.approx(lt.entropy(model, rows=36) + np.log(1000))


def test_interleaved_sequences_each_have_their_own_diffuse_rows():
    model, y = make_seasonal_model(1), np.random.default_rng(0).normal(size=60)
    y[41] = np.nan
    assert lt.log_loss(model, lt.Data(y, by=np.arange(60) % 2)) == pytest.approx(
        (18 * lt.log_loss(model, y[::2]) + 17 * lt.log_loss(model, y[1::2])) / 35
    )


@pytest.mark.parametrize("q", [lt.MixtureModel(1, lt.Gaussian([0], [0.1]), [1]), lt.LinearGaussian(0, 1, 1, 1, 0, 1)])
def test_probabilities_are_not_compared_with_densities(q):
    with pytest.raises(lt.ModelError, match="not comparable"):
        lt.kl_divergence(lt.MixtureModel(1, lt.Poisson([0.1]), [1]), q)
