"""Gradients of the objectives and options that the emission and transition law suites do not cover."""

import numpy as np
import pytest
from support import assert_gradient_matches_differences, simulate_two_levels

import latentia as lt
from latentia.estimation.factory import create_objective
from latentia.estimation.hmm.labels import LabeledObjective

Y, STATES = simulate_two_levels()
RNG = np.random.default_rng(0)
TABLE = np.where(RNG.random((200, 2)) < 0.1, np.nan, Y[:, None] + RNG.normal(size=(200, 2)))
COUNTS = RNG.poisson(1 + 3 * STATES)
PRIOR = lt.InverseWishart(3, [1, 2])
SIGMA = np.array([[[1, 0.5], [0.5, 2]]] * 2)

CASES = {
    "tied": (lt.Gaussian(tied=True, prior=PRIOR), TABLE),
    "diagonal": (lt.Autoregressive(2, structure="diagonal", prior=PRIOR), TABLE),
    "spherical and tied": (lt.StudentT(structure="spherical", tied=True), TABLE),
    "fixed covariance entries": (lt.Gaussian(covariances=SIGMA, fixed={"covariances": SIGMA == 0.5}), TABLE),
    "fixed offsets": (lt.Autoregressive(1, offsets=[0, 2], fixed="offsets"), Y),
    "categorical prior": (lt.Categorical(prior=lt.Dirichlet(2)), COUNTS),
    "binomial prior": (lt.Binomial(20, prior=lt.Dirichlet([2, 3])), COUNTS),
    "zero-inflated prior": (lt.ZeroInflated(lt.Poisson(), prior=lt.Dirichlet([2, 3])), COUNTS),
    "active variance floor": (lt.Gaussian(), np.column_stack([STATES + (RNG.random(200) < 0.03), Y])),
    "active shape bound": (lt.Gamma(), 5.0 + 4 * STATES + (RNG.random(200) < 0.03)),
}


def fit_briefly(model, data):
    return lt.fit(model, data, starts=1, max_iter=3, tol=0).model


@pytest.mark.parametrize("emission, data", CASES.values(), ids=CASES)
def test_gradient_with_emission_options(emission, data):
    model = lt.HMM(2, emission, initial="stationary")
    assert_gradient_matches_differences(create_objective(model, data, None), fit_briefly(model, data))


def test_gradient_of_a_cluster_weighted_model():
    model = lt.ClusterWeighted(2, 1)
    assert_gradient_matches_differences(create_objective(model, Y, None), fit_briefly(model, Y))


def test_gradient_of_a_stationary_start_with_a_transient_state():
    matrix = [[0.5, 0.25, 0.25], [0, 0.9, 0.1], [0, 0.2, 0.8]]
    model = lt.HMM(3, lt.Gaussian([2, 0, 5], [1, 1, 1]), matrix, "stationary")
    objective = create_objective(model, list(Y.reshape(20, 10)), None)
    assert_gradient_matches_differences(objective, objective.base_model)


@pytest.mark.parametrize("unlabeled_weight", [1.0, 0.3])
@pytest.mark.parametrize(
    "model",
    [
        lt.HMM(2, lt.Gaussian([0, 4], [3, 3]), lt.Markov([[0.8, 0.2], [0.3, 0.7]], prior=lt.Dirichlet(2)), [0.4, 0.6]),
        lt.MixtureModel(2, lt.Gaussian([0, 4], [3, 3]), [0.4, 0.6]),
    ],
    ids=["chain", "mixture"],
)
def test_gradient_of_a_labeled_fit(model, unlabeled_weight):
    data = lt.Data(Y, labels=np.where(np.arange(200) % 7, np.nan, STATES))
    objective = LabeledObjective(model, model.prepare_data(data, with_labels=True), unlabeled_weight=unlabeled_weight)
    for variant in (objective, objective.get_local_objective(objective.base_model)):
        assert_gradient_matches_differences(variant, objective.base_model)
