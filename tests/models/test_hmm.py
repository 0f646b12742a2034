import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import create_random_hmm

import latentia as lt


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: lt.HMM(2, lt.Gaussian(), [[0.5, 0.4], [0.5, 0.5]]), r"sum of transitions\[0\] is 0.9"),
        (lambda: lt.HMM(2, lt.Gaussian(), [[1.5, -0.5], [0.5, 0.5]]), "negative"),
        (lambda: lt.HMM(3, lt.Gaussian(), np.eye(2)), r"\(2, 2\).*has 3"),
        (lambda: lt.HMM(2, lt.Gaussian(), initial=[1, 0, 0]), r"initial has shape \(3,\), but the model has 2"),
        (lambda: lt.HMM(2, lt.Gaussian(), np.eye(2), "stationary"), "no unique stationary"),
        (lambda: lt.HMM(10**6, lt.Gaussian()), "limit of 1,024"),
        (lambda: lt.HMM(2, lt.Gaussian), "must be one such as"),
        (lambda: lt.Gaussian([0, 1], np.tile(np.eye(3), (2, 1, 1))), r"\(2, 1\).*\(2, 3, 3\)"),
        (lambda: lt.Gaussian(np.zeros((2, 2)), np.eye(2)), "ambiguous"),
        (lambda: lt.Gaussian([0, 1], [1, 0]), r"covariances\[1\] has a variance"),
        (lambda: lt.Gaussian([[0, 0]], [[[1, 2], [2, 1]]]), "not positive definite"),
        (lambda: lt.Gaussian([0, np.nan]), r"means\[1\] is nan"),
        (lambda: lt.Gaussian(fixed="means"), "no value to hold"),
        (lambda: lt.Gaussian([0, 1], fixed="mean"), "has only: means, covariances"),
        (lambda: lt.Dirichlet(0.5), "below 1"),
        (lambda: lt.HMM(2, lt.Poisson()).decode([1, 2]), r"emission.rates.*lt\.fit"),
    ],
)
def test_invalid_model_is_rejected_with_its_cause(create_model, message):
    with pytest.raises(lt.ModelError, match=message):
        create_model()


def test_models_are_immutable_values():
    means = np.array([0.0, 1.0])
    model = lt.HMM(2, lt.Gaussian(means, [1, 1]), np.eye(2), [1, 0])
    means[0] = 9
    model.log_likelihood([0.5])
    copy = pickle.loads(pickle.dumps(model))
    assert copy == model and model.emission.means[0, 0] == 0
    with pytest.raises(ValueError, match="read-only"):
        copy.emission.means[0] = 1
    with pytest.raises(AttributeError, match="immutable"):
        model.emission = lt.Poisson()


def test_reordering_permutes_the_posterior():
    model = create_random_hmm(np.random.default_rng(0), 3, 2)
    y = model.sample(50, seed=0).observations
    assert_allclose(model.reorder([2, 0, 1]).smooth(y).probs, model.smooth(y).probs[:, [2, 0, 1]], atol=1e-12)


def test_samples_follow_the_matrix_and_the_seed():
    model = create_random_hmm(np.random.default_rng(1), 3, 2, zeros=False)
    sample = model.sample(200_000, seed=3)
    counts = np.bincount(sample.states[:-1] * 3 + sample.states[1:]).reshape(3, 3)
    assert_allclose(counts / counts.sum(axis=1)[:, None], model.transitions.matrix, atol=0.01)
    assert (model.sample(200_000, seed=3).observations == sample.observations).all()


def test_stationary_initial_distribution_excludes_transient_states():
    model = lt.HMM(3, lt.Poisson(), [[0.5, 0.5, 0], [0, 0.9, 0.1], [0, 0.3, 0.7]], "stationary")
    assert_allclose(model.initial.probs, [0, 0.75, 0.25])
