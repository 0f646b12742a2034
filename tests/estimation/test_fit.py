import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special
from support import create_random_hmm, run_plain_em, simulate_two_levels

import latentia as lt

STICKY = [[0.9, 0.1], [0.2, 0.8]]


def test_updates_equal_hmmlearns(any_tiles):
    hmm = pytest.importorskip("hmmlearn.hmm")
    rng = np.random.default_rng(0)
    start = create_random_hmm(rng, 3, 2)
    y = start.sample(700, seed=0).observations + rng.normal(size=(700, 2))
    peer = hmm.GaussianHMM(3, "full", n_iter=4, tol=-np.inf, init_params="", covars_prior=0)
    peer.startprob_, peer.transmat_ = start.initial.probs, start.transitions.matrix
    peer.means_, peer.covars_ = start.emission.means, start.emission.covariances
    peer.fit(y, [300, 400])
    emission = lt.Gaussian(start.emission.means, start.emission.covariances, prior=None)
    model = run_plain_em(lt.HMM(3, emission, start.transitions, start.initial), [y[:300], y[300:]], 4).model
    actual = model.initial.probs, model.transitions.matrix, model.emission.means, model.emission.covariances
    for ours, theirs in zip(actual, (peer.startprob_, peer.transmat_, peer.means_, peer.covars_), strict=True):
        assert_allclose(ours, theirs, atol=1e-9)


def test_dirichlet_priors_add_to_the_counts():
    emission = lt.Categorical([[0.5, 0.5, 0], [0, 0, 1]], prior=lt.Dirichlet(2))
    start = lt.HMM(
        2,
        emission,
        lt.Markov(STICKY, prior=lt.Dirichlet(3)),
        lt.Initial([0.5, 0.5], prior=lt.Dirichlet([2, 4])),
    )
    model = lt.fit(start, [0, 0, 1, 0, 2, 2, 0]).model
    assert_allclose(model.initial.probs, [2 / 5, 3 / 5])
    assert_allclose(model.transitions.matrix, [[5 / 8, 3 / 8], [3 / 6, 3 / 6]])
    assert_allclose(model.emission.probs, [[5 / 7, 2 / 7, 0], [0, 0, 1]])


def test_stationary_fit_is_the_direct_maximum():
    truth = lt.HMM(2, lt.Poisson([2, 7], fixed="rates"), STICKY, "stationary")
    sequences = [truth.sample(4, seed=seed).observations for seed in range(60)]

    def compute_loss(logits):
        a, b = special.expit(logits)
        return -lt.HMM(2, truth.emission, [[a, 1 - a], [1 - b, b]], "stationary").log_likelihood(sequences)

    assert lt.fit(truth, sequences).log_likelihood == pytest.approx(
        -optimize.minimize(compute_loss, [1, 1]).fun, abs=1e-5
    )


def test_fixed_values_and_zeros_stay_and_are_not_counted():
    matrix = [[0.8, 0.1, 0.1], [0.2, 0.8, 0], [0.3, 0.3, 0.4]]
    mask = np.zeros((3, 3), bool)
    mask[0, 0] = True
    emission = lt.Gaussian([0, 5, 2], [1, 1, 1], fixed={"means": [True, False, False], "covariances": True})
    fit = lt.fit(lt.HMM(3, emission, lt.Markov(matrix, fixed={"matrix": mask}), [1, 0, 0]), simulate_two_levels()[0])
    actual = fit.model.transitions.matrix
    assert (actual[0, 0], actual[1, 2], fit.model.emission.means[0, 0]) == (0.8, 0, 0)
    assert_allclose(actual.sum(axis=1), 1)
    assert fit.n_params == 2 + (1 + 1 + 2) and fit.aic == pytest.approx(12 - 2 * fit.log_likelihood)


def test_reaching_max_iter_is_not_convergence():
    with pytest.warns(lt.FitWarning, match="not converged"):
        fit = lt.fit(lt.HMM(2, lt.Gaussian([2, 3], [9, 9]), STICKY, [0.5, 0.5]), simulate_two_levels()[0], max_iter=2)
    assert not fit.converged and fit.n_iter == 2
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(simulate_two_levels()[0]), abs=1e-10)


def test_probability_that_became_tiny_does_not_lock_a_refit():
    y = simulate_two_levels()[0]
    first = lt.fit(lt.HMM(2, lt.Gaussian()), y).model
    assert first.initial.probs[1] < 1e-9
    assert lt.fit(first, y[::-1]).model.initial.probs[1] > 0.99


@pytest.mark.parametrize("emission", [lt.Gaussian(), lt.Autoregressive(1)])
def test_units_change_no_state_and_no_stopping_point(emission):
    y = create_random_hmm(np.random.default_rng(3), 2, 2).sample(400, seed=0).observations
    other = y * [1e-6, 1e5] + [1e-3, -4e7]
    a, b = (lt.fit(lt.HMM(2, emission), data) for data in (y, other))
    assert a.n_iter == b.n_iter
    assert_array_equal(a.model.decode(y).states, b.model.decode(other).states)


def test_more_states_than_rows_is_rejected():
    with pytest.raises(lt.DataError, match=r"5 states.*only 3 rows"):
        lt.fit(lt.HMM(5, lt.Gaussian()), [1.0, 2.5, np.nan, 4.0])


def test_progress_goes_to_standard_error(capsys):
    lt.fit(lt.HMM(2, lt.Gaussian()), simulate_two_levels()[0], progress=True)
    out, err = capsys.readouterr()
    assert not out and "Fitting" in err
