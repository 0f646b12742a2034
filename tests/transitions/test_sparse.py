"""Sparse transition matrices against the dense engine, and at sizes that it cannot reach."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from support import assert_gradient_matches_differences, create_random_hmm, run_plain_em

import latentia as lt
from latentia.estimation.factory import create_objective


def create_models(initial=None, **options):
    base = create_random_hmm(np.random.default_rng(4), 5, 2, zeros=True)
    matrices = base.transitions.matrix, sparse.coo_array(base.transitions.matrix)
    models = [lt.HMM(5, base.emission, lt.Markov(matrix, **options), initial or base.initial) for matrix in matrices]
    y = models[0].sample(300, seed=0).observations
    y[5], y[9, 0] = np.nan, np.nan
    return *models, lt.Data(y, lengths=[100, 1, 199])


def test_operations_equal_those_of_the_dense_matrix(tmp_path):
    dense, model, data = create_models()
    for get_result in (
        lambda model: model.score_sequences(data),
        lambda model: model.filter(data).predicted,
        lambda model: model.smooth(data, pairs=True).pair_probs,
        lambda model: model.decode(data).states,
        lambda model: model.forecast(data, 4).means,
        lambda model: model.stream().update(np.ones((4, 2))).probs,
        lambda model: model.stationary_distribution(),
        lambda model: model.dwell_times(),
        lambda model: model.reorder([4, 2, 0, 1, 3]).smooth(data).probs,
    ):
        assert_allclose(get_result(model), get_result(dense), atol=1e-11)
    states = model.sample(50000, seed=0).states
    counts = np.bincount(5 * states[:-1] + states[1:], minlength=25).reshape(5, 5)
    assert_allclose(
        counts / counts.sum(), dense.stationary_distribution()[:, None] * dense.transitions.matrix, atol=0.02
    )
    model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json") == model == pickle.loads(pickle.dumps(model))
    assert lt.Markov(model.transitions.matrix) == model.transitions


@pytest.mark.parametrize("initial", [None, "stationary"])
@pytest.mark.parametrize("options", [{}, {"prior": lt.Dirichlet(3), "fixed": {"matrix": [True] + [False] * 4}}])
def test_em_equals_that_of_the_dense_matrix(initial, options):
    dense, model, data = create_models(initial, **options)
    fit, expected = run_plain_em(model, data, 3), run_plain_em(dense, data, 3)
    assert_allclose(fit.model.transitions.matrix.toarray(), expected.model.transitions.matrix, atol=1e-9)
    assert fit.bic == pytest.approx(expected.bic)
    objective = create_objective(model, data, None)
    assert_gradient_matches_differences(objective, objective.base_model, rtol=1e-5)


def test_a_chain_of_100_000_states():
    state_count, states = 100_000, np.arange(100_000)
    cycle = sparse.coo_array(
        (np.repeat([0.25, 0.75], state_count), (np.tile(states, 2), np.append(states, np.roll(states, -1))))
    )
    model = lt.HMM(state_count, lt.Poisson(np.full(state_count, 2.0)), cycle, 1.0 * (states == 0))
    y = np.arange(12)
    assert model.log_likelihood(y) == pytest.approx(stats.poisson.logpmf(y, 2).sum())
    assert_allclose(model.smooth(y).probs[-1, :12], stats.binom.pmf(range(12), 11, 0.75))
    assert_allclose(model.decode(y).states, range(12))
    assert_allclose(model.stationary_distribution(), 1 / state_count)
    with pytest.raises(lt.ModelError, match="1,024"):
        lt.HMM(state_count, lt.Poisson())


@pytest.mark.parametrize("is_local", [False, True])
def test_large_stationary_distributions_balance(is_local):
    rng, states = np.random.default_rng(0), np.arange(3000)
    others = np.maximum(states - 1, 0) if is_local else rng.permutation(states)
    probs = rng.uniform(0.3, 0.7, 3000) if not is_local else np.full(3000, 0.6)
    indices = np.tile(states, 2), np.append(np.minimum(states + 1, 2999), others)
    matrix = sparse.coo_array((np.append(probs, 1 - probs), indices))
    stationary = lt.HMM(3000, lt.Poisson(), matrix).stationary_distribution()
    assert stationary.sum() == pytest.approx(1)
    assert_allclose(stationary @ matrix, stationary, atol=1e-13)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [([[1, 0], [0, 0]], r"sum of transitions\[1\] is 0"), ([[2, -1], [0, 1]], "negative"), ([[1, 0]], "square")],
)
def test_invalid_matrices_are_rejected(matrix, message):
    with pytest.raises(lt.ModelError, match=message):
        lt.Markov(sparse.csr_array(matrix))
