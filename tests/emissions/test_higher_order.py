import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import assert_gradient_matches_differences, run_reference_recursions

import latentia as lt
from latentia.estimation.factory import create_objective

PROBS = np.random.default_rng(0).dirichlet(np.ones(3), (2, 3, 3))
MATRIX, SYMBOLS = np.array([[0.98, 0.02], [0.03, 0.97]]), "TAG"  # The symbols are not in sorted order.


def create_model(transitions=MATRIX):
    return lt.HMM(2, lt.Categorical(PROBS, symbols=SYMBOLS, missing="N", order=2), transitions, [0.4, 0.6])


@pytest.mark.parametrize("row_count", [9, 900])
def test_scores_match_the_reference_recursions(row_count, any_tiles):
    codes = np.random.default_rng(1).integers(3, size=row_count)
    log_densities = np.zeros((row_count, 2))
    log_densities[2:] = np.log(PROBS[:, codes[:-2], codes[1:-1], codes[2:]].T)
    codes[4], log_densities[4:7] = 3, 0
    text, model = "".join(np.array([*SYMBOLS, "N"])[codes]), create_model()
    expected = run_reference_recursions([0.4, 0.6], MATRIX, log_densities)
    assert model.log_likelihood(text) == pytest.approx(expected["total"], rel=1e-12)
    assert_allclose(model.smooth(text).probs, expected["smoothed"], atol=1e-12)
    stream = model.stream()
    assert_allclose([stream.update(symbol).probs for symbol in text[:20]], expected["filtered"][:20], atol=1e-12)
    assert_allclose(stream.forecast().means, model.forecast(text[:20]).means)


def test_one_state_is_fitted_by_counting():
    codes = np.random.default_rng(2).integers(3, size=500)
    counts = np.zeros((3, 3, 3))
    np.add.at(counts, (codes[:-2], codes[1:-1], codes[2:]), 1)
    fit = lt.fit(lt.HMM(1, lt.Categorical(order=2)), codes)
    assert_allclose(fit.model.emission.probs[0], counts / counts.sum(axis=2, keepdims=True))
    assert (fit.n_params, fit.n_scored) == (18, 498)


def test_selection_recovers_the_order_and_the_probabilities(tmp_path):
    y = create_model().sample(8000, seed=0).observations
    candidates = [lt.HMM(2, lt.Categorical(symbols=SYMBOLS, order=order)) for order in range(4)]
    fit = lt.select(candidates, y, starts=3).best
    assert min(abs(fit.model.emission.probs - probs).mean() for probs in (PROBS, PROBS[::-1])) < 0.03
    assert "order 2" in repr(fit)
    fit.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json") == fit.model
    objective = create_objective(create_model(), y[:200], None)
    assert_gradient_matches_differences(objective, objective.base_model, rtol=1e-5)


@pytest.mark.parametrize("transitions", [MATRIX, lt.SemiMarkov(lt.Poisson([3, 5]))])
def test_forecasts_are_ratios_of_likelihoods(transitions):
    model, past = create_model(transitions), "GAGGAAG"
    joint = np.exp(
        [[model.log_likelihood(past + a + b) - model.log_likelihood(past) for b in SYMBOLS] for a in SYMBOLS]
    )
    forecast = model.forecast(past, steps=2)
    probs = forecast.to_frame()[[f"y_prob_{symbol}" for symbol in SYMBOLS]].to_numpy()
    assert_allclose(probs[0], joint.sum(axis=1))
    assert_allclose(probs[1], joint.sum(axis=0), atol=0.015)
    paths = forecast.sample(10000, seed=0)[:, :, 0]
    assert_allclose([[(paths == [a, b]).all(axis=1).mean() for b in SYMBOLS] for a in SYMBOLS], joint, atol=0.02)


def test_residuals_are_standard_normal():
    model = create_model()
    scores = model.residuals(model.sample(5000, seed=1).observations)[2:]
    assert_allclose([scores.mean(), scores.std()], [0, 1], atol=0.05)


def test_shapes_and_limits():
    assert lt.Categorical(PROBS.reshape(2, 9, 3), order=2) == lt.Categorical(PROBS, order=2)
    assert lt.Categorical(PROBS[0], order=1).symbols == (0, 1, 2)
    assert lt.Categorical(order=0) == lt.Categorical()
    with pytest.raises(lt.ModelError, match=r"must be \(states, 3, 3, 3\)"):
        lt.Categorical(PROBS[0], order=2)
    with pytest.raises(lt.ModelError, match="past the limit"):
        lt.Categorical(symbols="ACGT", order=20)
    with pytest.raises(lt.ModelError, match="order"):
        lt.Categorical(order=-1)
