"""Laws of every transition model. To test a new one, add it to `TRANSITION_MODELS`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import (
    assert_gradient_matches_differences,
    compute_gaussian_log_densities,
    run_plain_em,
    run_reference_recursions,
)

import latentia as lt
from latentia.estimation.factory import create_objective
from latentia.parameters.group import create_vector_reader

EMISSION = lt.Gaussian([-2, 0, 2], [0.3, 0.3, 0.3])
MATRIX = np.array([[0.7, 0.2, 0.1], [0.15, 0.6, 0.25], [0.3, 0.1, 0.6]])
START = lt.Initial([0.5, 0.3, 0.2], fixed="probs")


def create_hmm(transitions, initial=START):
    return lt.HMM(3, EMISSION, transitions, initial)


def create_parameters(width):
    return {"offsets": np.log(MATRIX), "coefficients": np.random.default_rng(0).normal(size=(3, 3, width)) / 3}


TRANSITION_MODELS = {
    "constant": create_hmm(lt.Markov(MATRIX)),
    "constant with a prior": create_hmm(lt.Markov(MATRIX, prior=lt.Dirichlet(1 + np.diag([3, 0, 1])))),
    "stationary": create_hmm(MATRIX, "stationary"),
    "covariates": create_hmm(lt.Logistic(["a", "b"], **create_parameters(2))),
    "lagged covariate": create_hmm(lt.Logistic("a", lag=1, **create_parameters(1), prior=2.0)),
    "observation-driven": create_hmm(lt.Logistic("y", lag=1, **create_parameters(1))),
    "partly fixed": create_hmm(lt.Logistic("a", **create_parameters(1), fixed={"offsets": [True, False, False]})),
    "weekly": create_hmm(lt.Seasonal("week", 2, **create_parameters(4), prior=lt.Dirichlet(2))),
    "every 10 steps": create_hmm(lt.Seasonal(10, **create_parameters(2))),
    "mixture": lt.MixtureModel(3, EMISSION, [0.5, 0.3, 0.2]),
}


@pytest.fixture(params=TRANSITION_MODELS.values(), ids=TRANSITION_MODELS)
def model(request):
    return request.param


def simulate_table(model, n, seed=1):
    """Return a table, and the hidden states of its column y."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": 1 + rng.normal(size=n), "b": rng.normal(size=n)})
    frame["t"] = pd.date_range("2001-02-03", periods=n, freq="D")
    named = model.replace_unchecked(roles=run_plain_em(model, create_data(frame.assign(y=frame.b)[:50]), 0).model.roles)
    sample = named.sample(frame, seed=rng)
    return frame.assign(y=sample.observations[:, 0]), sample.states


def create_data(frame, **roles):
    return lt.Data(frame, columns="y", time="t", step="1d", **roles)


def compute_row_matrices(model, frame):
    """Return the matrix of the transition into each row."""
    transitions = model.transitions
    if not transitions.is_time_varying:
        return np.broadcast_to(transitions.get_matrix(), (len(frame), 3, 3))
    return np.roll(transitions.evaluate_table(create_data(frame)), transitions.max_lag, axis=0)


def test_operations_follow_the_matrices(model, any_tiles):
    frame, _ = simulate_table(model, 200)
    transition_counts = compute_row_matrices(model, frame)
    expected = run_reference_recursions(
        model.initial.probs, transition_counts, compute_gaussian_log_densities(EMISSION, frame[["y"]].to_numpy())
    )
    assert_allclose(transition_counts.sum(axis=2), 1, rtol=1e-14)
    assert model.log_likelihood(create_data(frame)) == pytest.approx(expected["total"], rel=1e-12)
    assert_allclose(model.smooth(create_data(frame)).probs, expected["smoothed"], atol=1e-10)


def test_simulated_transitions_follow_the_matrices_and_are_recovered(model):
    frame, states = simulate_table(model, 6000)
    transition_counts = compute_row_matrices(model, frame)
    made = np.arange(1, len(frame)), states[:-1]
    chances = transition_counts[made]
    surprises = (np.eye(3)[states[1:]] - chances) / np.sqrt(chances * (1 - chances))
    for signal in (1, frame.a[1:] - 1, np.sign(chances[:, 0] - chances[:, 0].mean())):
        assert abs(np.sum(surprises.T * np.asarray(signal), axis=1)).max() < 4 * len(frame) ** 0.5
    fit = lt.fit(model, create_data(frame))
    assert fit.converged and abs(compute_row_matrices(fit.model, frame)[made] - chances).mean() < 0.025
    # Wilks: twice the gain over the truth is chi-squared.
    assert 0 < 2 * (fit.log_likelihood - model.log_likelihood(create_data(frame))) < 3 * fit.n_params


def test_updates_are_monotone_and_end_at_a_maximum(model):
    frame, _ = simulate_table(model, 400)
    objective = create_objective(model, create_data(frame, lengths=[100, 1, 299]), None)
    size, rng = len(objective.to_unconstrained(objective.base_model, objective.base_model)), np.random.default_rng(2)

    def compute_log_posterior(model):
        return objective.run_e_step(model)[0] + objective.compute_log_prior(model)

    current = objective.from_unconstrained(objective.base_model, rng.normal(size=size) / 3)
    heights = [compute_log_posterior(current)]
    for _ in range(150):
        current = objective.run_m_step(current, objective.run_e_step(current)[1])
        heights.append(compute_log_posterior(current))
    assert np.diff(heights).min() > -1e-9
    for step in rng.normal(size=(4, size)) * 1e-4:
        assert (
            abs(
                compute_log_posterior(objective.from_unconstrained(current, step))
                - compute_log_posterior(objective.from_unconstrained(current, -step))
            )
            < 1e-5
        )


def test_unconstrained_conversion_round_trips(model):
    transitions = create_objective(model, create_data(simulate_table(model, 100)[0]), None).base_model.transitions
    step = np.random.default_rng(3).normal(size=len(transitions.to_unconstrained(transitions))) / 10
    assert_allclose(
        transitions.to_unconstrained(transitions.from_unconstrained(create_vector_reader(step))), step, atol=1e-12
    )


def test_fit_saves_exactly_and_keeps_what_is_fixed(model, tmp_path):
    frame, _ = simulate_table(model, 200)
    fitted = run_plain_em(model, create_data(frame), 3).model
    fitted.save(tmp_path / "model.json")
    loaded = lt.load(tmp_path / "model.json")
    assert loaded == fitted and loaded.log_likelihood(frame) == fitted.log_likelihood(frame)
    for name, mask in (model.transitions.fixed or {}).items():
        before, after = getattr(model.transitions, name), getattr(fitted.transitions, name)
        assert (before == after)[mask].all() and (before != after).any()


def test_permuting_the_states_commutes_with_fitting(model):
    frame, order = simulate_table(model, 200)[0], [2, 0, 1]
    first = run_plain_em(model.reorder(order), create_data(frame), 2).model
    assert_allclose(
        compute_row_matrices(first, frame),
        compute_row_matrices(run_plain_em(model, create_data(frame), 2).model, frame)[:, order][:, :, order],
    )


def test_forecast_is_the_filter_carried_through_the_matrices(model):
    frame, _ = simulate_table(model, 60)
    fitted = run_plain_em(model, create_data(frame), 0).model
    ahead = fitted.forecast(frame[:-1], future=frame[-1:].drop(columns="y"))
    assert_allclose(ahead.probs[0], fitted.filter(frame[:-1]).probs[-1] @ compute_row_matrices(model, frame)[-1])


def test_gradient_matches_finite_differences(model):
    frame, _ = simulate_table(model, 120)
    objective = create_objective(model, create_data(frame, lengths=[50, 30, 40]), None)
    assert_gradient_matches_differences(objective, objective.base_model)
