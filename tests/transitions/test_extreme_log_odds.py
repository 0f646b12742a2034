"""Transition probabilities far below the smallest float, against enumeration and recursions in logarithms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import latentia as lt

MEANS = np.array([0.0, 100, 200])
INITIAL = np.array([0.5, 0.3, 0.2])


def build_case(seed, row_count, extreme_fraction):
    rng = np.random.default_rng(seed)
    transitions = lt.Logistic("u", offsets=rng.normal(size=(3, 3)), coefficients=rng.normal(size=(3, 3)))
    inputs = rng.normal(size=row_count) * np.where(rng.random(row_count) < extreme_fraction, 4000, 1)
    frame = pd.DataFrame({"y": rng.uniform(0, 200, row_count), "u": inputs})
    logits = transitions.offsets + transitions.coefficients[:, :, 0] * inputs[:, None, None]
    model = lt.HMM(3, lt.Gaussian(MEANS, [1, 1, 1]), transitions, INITIAL)
    return model, frame, special.log_softmax(logits, axis=2), stats.norm.logpdf(frame[["y"]].to_numpy(), MEANS)


def run_forward(log_matrices, log_densities, reduce=special.logsumexp):
    messages = [np.log(INITIAL) + log_densities[0]]
    for log_matrix, row in zip(log_matrices[1:], log_densities[1:], strict=True):
        messages.append(reduce(messages[-1][:, None] + log_matrix, axis=0) + row)
    return np.array(messages)


@pytest.mark.parametrize("extreme_fraction", [0.01, 0.03, 1])
@pytest.mark.parametrize("seed", range(3))
def test_inference_matches_log_space_recursions(any_tiles, seed, extreme_fraction):
    model, frame, log_matrices, log_densities = build_case(seed, 600, extreme_fraction)
    forward, backward = run_forward(log_matrices, log_densities), np.zeros((600, 3))
    for row in range(598, -1, -1):
        backward[row] = special.logsumexp(log_matrices[row + 1] + log_densities[row + 1] + backward[row + 1], axis=1)
    log_likelihood, smoothed = special.logsumexp(forward[-1]), special.softmax(forward + backward, axis=1)
    assert_allclose(model.log_likelihood(frame), log_likelihood, rtol=1e-12)
    assert_allclose(model.filter(frame).probs, special.softmax(forward, axis=1), atol=1e-7)
    assert_allclose(model.smooth(frame).probs, smoothed, atol=1e-7)
    assert_allclose(
        model.decode(frame).log_prob, run_forward(log_matrices, log_densities, np.max)[-1].max(), rtol=1e-12
    )
    paths = model.sample_states(frame, n=4, seed=0)
    assert smoothed[np.arange(600), paths].min() > 1e-6
    stream = model.stream()
    stream.update(frame[:500])
    for row in frame[500:].to_dict("records"):
        stream.update(row)
    assert_allclose(stream.log_likelihood, log_likelihood, rtol=1e-12)


@pytest.mark.parametrize("log_odds", [-700, -745.5, -1e4, -1e15, -1e305])
@pytest.mark.parametrize("sign", [1, -1])
def test_forced_transition_costs_its_log_odds(log_odds, sign):
    transitions = lt.Logistic("u", offsets=np.zeros((2, 2)), coefficients=[[0, sign], [0, 0]])
    model = lt.HMM(2, lt.Categorical(probs=np.eye(2)), transitions, [1, 0])
    states = [0, 1] if sign == 1 else [0, 0]
    data = {"y": states, "u": [0, log_odds]}
    assert_allclose([model.log_likelihood(data), model.decode(data).log_prob], log_odds, rtol=1e-14)
    assert_allclose(model.stream().update(data).log_likelihood, log_odds, rtol=1e-14)
    smoothed = model.smooth(data, pairs=True)
    assert_allclose(smoothed.probs, np.eye(2)[states])
    assert_allclose(smoothed.pair_probs[1, 0], np.eye(2)[states[1]])
    assert_array_equal(model.sample_states(data, seed=0)[0], states)


def test_seasonal_log_odds_are_exact():
    transitions = lt.Seasonal(2, offsets=np.zeros((2, 2)), coefficients=[[[0, 0], [2000, 0]], [[0, 0], [0, 0]]])
    assert_allclose(lt.HMM(2, lt.Categorical(probs=np.eye(2)), transitions, [1, 0]).log_likelihood([0, 1]), -2000)


def test_stationary_distribution_survives_underflow():
    offsets = np.random.default_rng(0).normal(size=(3, 3)) * (1 - np.eye(3))
    model = lt.HMM(3, lt.Poisson(), lt.Logistic("u", offsets=offsets, coefficients=1 - np.eye(3)))
    # Rare transitions tend to a continuous-time chain, whose stationary distribution ignores their common factor.
    expected = model.stationary_distribution({"u": [-60]})[0]
    assert_allclose(model.stationary_distribution({"u": [-60, -2000]}), [expected, expected], rtol=1e-10)
