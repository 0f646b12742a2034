import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import (
    compute_gaussian_log_densities,
    read_dataset,
    run_plain_em,
    run_reference_recursions,
    simulate_two_levels,
)

import latentia as lt
from latentia.estimation.hmm.labels import LabeledObjective
from latentia.estimation.uncertainty import Uncertainty

TRUE = lt.HMM(3, lt.Gaussian([4, 0, 8], [1, 1, 1]), 0.85 * np.eye(3) + 0.05, np.full(3, 1 / 3))


def create_labeled_objective(model, data, unlabeled_weight):
    return LabeledObjective(model, model.prepare_data(data, with_labels=True), unlabeled_weight=unlabeled_weight)


SENSORS = ["Temperature", "Humidity", "Light", "CO2"]


def simulate_partly_labeled(n, fraction, seed=0):
    sample = TRUE.sample(n, seed=seed)
    known = np.random.default_rng(seed + 1).random(n) < fraction
    return sample.observations, np.where(known, sample.states, np.nan)


def test_full_labels_give_the_counts_and_the_means(any_tiles):
    y, states = simulate_two_levels()
    frame = pd.DataFrame({"y": y, "state": np.array(["low", "high"])[states]})
    fit = lt.fit(lt.HMM(["high", "low"], lt.Gaussian()), lt.Data(frame, labels="state"))
    assert_allclose(fit.model.emission.means[:, 0], [y[states == 1].mean(), y[states == 0].mean()])
    assert_allclose(fit.model.transitions.matrix, [[95 / 99, 4 / 99], [0.05, 0.95]])
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(frame))


@pytest.mark.parametrize("weight", [1, 0.2])
def test_update_weighs_the_unlabeled_rows(any_tiles, weight):
    y, labels = simulate_partly_labeled(300, 0.2)
    labels[labels == 0] = np.nan  # The levels that are left are then not the states' numbers.
    known, densities = ~np.isnan(labels), compute_gaussian_log_densities(TRUE.emission, y)
    masked = np.where(abs(labels[:, None] - np.arange(3)) > 0, -np.inf, densities)
    expected = run_reference_recursions(TRUE.initial.probs, TRUE.transitions.matrix, masked)
    objective = create_labeled_objective(TRUE, lt.Data(y, labels=labels), weight)
    value, statistics = objective.run_e_step(objective.base_model)
    model, w = (
        objective.run_m_step(objective.base_model, statistics),
        expected["smoothed"].T * np.where(known, 1, weight),
    )
    assert value == pytest.approx(weight * expected["total"] + (1 - weight) * masked[known].max(axis=1).sum())
    assert_allclose(model.emission.means, w @ y / w.sum(axis=1, keepdims=True), rtol=1e-9)
    transition_counts = expected["pairs"].sum(axis=0)
    assert_allclose(
        model.transitions.matrix, transition_counts / transition_counts.sum(axis=1, keepdims=True), rtol=1e-9
    )


def test_plain_updates_raise_the_weighted_objective():
    y, labels = simulate_partly_labeled(400, 0.1)
    template = lt.HMM(3, lt.Gaussian(prior=lt.InverseWishart(4, 9)), lt.Markov(prior=lt.Dirichlet(9)))
    objective = create_labeled_objective(template, lt.Data(np.exp(y / 2), labels=labels), 0.05)
    model, values = next(objective.generate_starts(np.random.default_rng(0))), []
    for _ in range(25):
        value, statistics = objective.run_e_step(model)
        values.append(value + objective.compute_log_prior(model))
        model = objective.run_m_step(model, statistics)
    assert np.diff(values).min() > -1e-10 < values[-1] - values[0] - 0.01


def test_well_specified_model_learns_from_every_row():
    y, labels = simulate_partly_labeled(3000, 0.02)
    fit = lt.fit(lt.HMM(3, lt.Gaussian()), lt.Data(y, labels=labels))
    assert_allclose(fit.model.emission.means, TRUE.emission.means, atol=0.1)
    assert not fit.notes


@pytest.mark.parametrize("named", [[0, 1, 2], [0, 2]])
def test_one_label_a_state_is_enough_to_name_it_however_long_the_data(named):
    sample, labels = TRUE.sample(40_000, seed=2), np.full(40_000, np.nan)
    for state in named:
        labels[1234 + np.argmax(sample.states[1234:] == state)] = state
    fit = lt.fit(lt.HMM(3, lt.Gaussian()), lt.Data(sample.observations, labels=labels), starts=3)
    assert_allclose(fit.model.emission.means, TRUE.emission.means, atol=0.1)


@pytest.mark.parametrize(
    ("states", "levels"),
    [(2, [False, True]), (2, ["0", "1"]), (["off", "on"], [0, 1]), ([7, 3], [7.0, 3.0]), (["1", "0"], [1, 0])],
)
def test_labels_match_names_or_else_numbers(states, levels):
    y, truth = simulate_two_levels()
    labels = [None if t % 3 else levels[state] for t, state in enumerate(1 - truth)]
    fit = lt.fit(lt.HMM(states, lt.Gaussian()), lt.Data(y, labels=labels))
    assert_allclose(fit.model.emission.means[:, 0], [5, 0], atol=0.3)


def test_unknown_label_is_named_with_its_column_and_row():
    frame = pd.DataFrame({"y": simulate_two_levels()[0], "id": np.arange(200) % 2, "state": "on"})
    frame.loc[17, "state"] = "of"
    with pytest.raises(lt.DataError, match=r'Column "state" has "of" at row 17, but the states are "off", "on"'):
        lt.fit(lt.HMM(["off", "on"], lt.Gaussian()), lt.Data(frame, by="id", labels="state"))


def test_only_fit_reads_labels():
    y, labels = simulate_partly_labeled(100, 0.5)
    data = lt.Data(y, labels=2 - labels)
    fit = run_plain_em(TRUE, data, 0)
    assert fit.log_likelihood == pytest.approx(TRUE.log_likelihood(y))
    for given in (data, fit.data):
        assert_allclose(TRUE.smooth(given).probs, TRUE.smooth(y).probs)


def test_mixture_takes_labels():
    y, labels = simulate_partly_labeled(600, 0.1)
    model = lt.fit(lt.MixtureModel(3, lt.Gaussian()), lt.Data(y, labels=labels)).model
    assert_allclose(model.emission.means, TRUE.emission.means, atol=0.3)
    with pytest.raises(lt.DataError, match="takes no labels"):
        lt.fit(lt.ClusterWeighted(3), lt.Data(y, labels=labels))


def test_occupancy_from_all_labels_and_from_one_in_fifty():
    frame = read_dataset("occupancy.csv")
    train, test = frame[frame.part == "train"], frame[frame.part == "test2"]

    def compute_accuracy(labels):
        fit = lt.fit(lt.HMM(["empty", "occupied"], lt.Gaussian()), lt.Data(train, columns=SENSORS, labels=labels))
        return (fit.model.filter(test).probs.argmax(axis=1) == test.Occupancy).mean()

    assert compute_accuracy("Occupancy") == pytest.approx(0.980, abs=0.001)
    few = [
        compute_accuracy(train.Occupancy.where(np.random.default_rng(s).random(len(train)) < 0.02)) for s in range(5)
    ]
    assert np.median(few) >= 0.95 and min(few) > 0.85


def test_small_weight_widens_the_emissions_errors_but_not_the_chains():
    y, labels = simulate_partly_labeled(1500, 0.1)
    errors = []
    for weight in (1, 0.001):
        objective = create_labeled_objective(TRUE, lt.Data(y, labels=labels), weight)
        model = objective.base_model
        for _ in range(30):
            model = objective.run_m_step(model, objective.run_e_step(model)[1])
        actual = Uncertainty(objective, model).compute_parameter_columns(0.95)
        errors.append(pd.Series(actual["standard_error"], actual["parameter"]))
    ratios = errors[1] / errors[0]
    assert ratios["transitions.matrix[0, 0]"] == pytest.approx(1, abs=0.2)
    assert ratios["emission.means[0, 0]"] == pytest.approx(10**0.5, rel=0.3)


def test_label_that_the_transitions_rule_out_is_named_as_a_cause():
    data = lt.Data([0.1, 5.2, 4.9, -0.3], labels=np.array([0, 1, 1, 0]))
    with pytest.raises(lt.DataError, match=r"Row 3 is impossible.*label"):
        lt.fit(lt.HMM(2, lt.Gaussian(), [[0.9, 0.1], [0, 1]]), data)
