"""Final weights, the n best paths, per-sequence scores and decoding with labels, against enumeration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from support import (
    assert_gradient_matches_differences,
    compute_gaussian_log_densities,
    create_random_hmm,
    enumerate_paths,
)

import latentia as lt
from latentia.estimation.factory import create_objective

FINAL = np.array([0, 2.0, 0.5])


def create_case(kind, final=None):
    """Return a model, its data, and every path with its log probability."""
    rng = np.random.default_rng(3)
    model, y, x = create_random_hmm(rng, 3, 1, zeros=kind == "zeros"), rng.normal(size=(6, 1)), rng.normal(size=6)
    y[2], transitions, matrices = np.nan, model.transitions, model.transitions.matrix
    if kind == "inputs":
        offsets, coefficients = rng.normal(size=(2, 3, 3)) * (1 - np.eye(3))
        transitions = lt.Logistic(["x"], offsets=offsets, coefficients=coefficients[:, :, None])
        matrices = special.softmax(offsets + coefficients * x[:, None, None], axis=2)
    paths, log_probs = enumerate_paths(model.initial.probs, matrices, compute_gaussian_log_densities(model.emission, y))
    with np.errstate(divide="ignore"):
        log_probs += 0 if final is None else np.log(final)[paths[:, -1]]
    data = {"y": y[:, 0], "x": x} if kind == "inputs" else {"y": y[:, 0]}
    return lt.HMM(3, model.emission, transitions, model.initial, final=final), data, paths, log_probs


@pytest.mark.parametrize("final", [None, FINAL])
@pytest.mark.parametrize("kind", ["dense", "zeros", "inputs"])
def test_n_best_paths_are_the_sorted_possible_paths(kind, final):
    model, data, paths, log_probs = create_case(kind, final)
    order = np.argsort(-log_probs)[: np.count_nonzero(log_probs > -np.inf)]
    for count in (1, 7, 800):
        best = model.decode_n_best(data, count)
        assert_allclose([path.log_prob for path in best], log_probs[order[:count]], rtol=1e-12)
        assert_allclose([path.states for path in best], paths[order[:count]])


def test_n_best_paths_run_through_all_sequences():
    model, data, _, log_probs = create_case("dense")
    best = model.decode_n_best(lt.Data(np.tile(data["y"], 2), lengths=[6, 6]), 30)
    assert_allclose([path.log_prob for path in best], np.sort(np.add.outer(log_probs, log_probs), None)[:-31:-1])
    assert len({path.states.tobytes() for path in best}) == 30


@pytest.mark.parametrize("kind", ["dense", "zeros", "inputs"])
def test_final_weights_multiply_each_path(kind, tmp_path):
    model, data, paths, log_probs = create_case(kind, FINAL)
    total, expected = special.logsumexp(log_probs), np.tensordot(special.softmax(log_probs), np.eye(3)[paths], 1)
    repeated = lt.Data({name: np.tile(values, 2) for name, values in data.items()}, lengths=[6, 6])
    assert_allclose(model.score_sequences(repeated), [total, total])
    assert model.log_likelihood(data) == pytest.approx(total)
    assert model.filter(data).log_likelihood == pytest.approx(total)
    assert_allclose(model.smooth(repeated).probs, np.tile(expected, (2, 1)), atol=1e-13)
    assert_allclose(model.decode(data).states, paths[log_probs.argmax()])
    assert_allclose(np.eye(3)[model.sample_states(data, 10000, seed=0)].mean(axis=0), expected, atol=0.02)
    assert model.reorder([2, 0, 1]).log_likelihood(data) == pytest.approx(total)
    objective = create_objective(model, repeated, None)
    assert_gradient_matches_differences(objective, objective.base_model, rtol=1e-5)
    model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json") == model


def test_forced_alignment_reaches_the_last_state():
    matrix = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]
    model = lt.HMM(3, lt.Gaussian([0, 20, 40], [1, 1, 1]), matrix, [1, 0, 0], final=[0, 0, 1])
    assert model.decode([0, 0, 0, 0]).states.tolist() == [0, 0, 1, 2]
    assert model.score_sequences(lt.Data([0, 20, 0, 20, 40], lengths=[2, 3]))[0] == -np.inf
    with pytest.raises(lt.DataError, match="ends at row 1 is impossible"):
        model.decode([0, 20])
    assert_allclose(model.forecast([0]).probs, [[0.5, 0.5, 0]])


@pytest.mark.parametrize("final", [[1, 1], [0, 0, 0], [1, -1, 1], [1, np.nan, 1]])
def test_invalid_final_weights_are_rejected(final):
    with pytest.raises(lt.ModelError, match="final"):
        lt.HMM(3, lt.Gaussian(), final=final)


def test_an_impossible_sequence_does_not_affect_the_other_scores():
    model = lt.HMM(2, lt.Categorical([[0.5, 0.5, 0], [0.2, 0.8, 0]]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
    sequences = [[0, 1, 1], [1, 2, 0], [1]]
    expected = [model.log_likelihood(sequence) for sequence in sequences]
    assert_allclose(model.score_sequences(lt.Data(np.concatenate(sequences), lengths=[3, 3, 1])), expected)
    assert_allclose(model.score_sequences(lt.Data([0, 1, 1, 1], by=list("bbab"))), expected[::2])


@pytest.mark.parametrize("final", [None, FINAL])
def test_labels_constrain_the_path_only_on_request(final):
    model, data, paths, log_probs = create_case("dense", final)
    unconstrained = paths[log_probs.argmax()]
    labels = np.full(6, np.nan)
    labels[[0, 2]] = (unconstrained[[0, 2]] + 1) % 3
    labeled = lt.Data(data | {"state": labels}, labels="state")
    log_probs[(paths[:, [0, 2]] != labels[[0, 2]]).any(axis=1)] = -np.inf
    decoded = model.decode(labeled, use_labels=True)
    assert_allclose(decoded.states, paths[log_probs.argmax()])
    assert decoded.log_prob == pytest.approx(log_probs.max())
    assert_allclose(model.decode(labeled).states, unconstrained)
    with pytest.raises(lt.DataError, match="needs data with known states"):
        model.decode(data, use_labels=True)
