import numpy as np
import pandas as pd
import pytest
from hmm_models import GAUSSIAN, INITIAL, MATRIX, MODELS, SLOPES, VAR2
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support import compute_gaussian_log_densities, create_random_hmm, enumerate_paths

import latentia as lt
from latentia.data.roles import Roles


@pytest.mark.parametrize("kind", ["dense", "zeros", "varying"])
def test_posterior_paths_match_enumeration(kind):
    rng, n = np.random.default_rng(3), 40_000
    model = create_random_hmm(rng, 3, 1, zeros=kind == "zeros")
    data = y = model.sample(5, seed=1).observations
    y[2], matrices = np.nan, model.transitions.matrix
    if kind == "varying":
        transitions = lt.Logistic(["u"], offsets=np.zeros((3, 3)), coefficients=rng.normal(size=(3, 3)))
        model, data = lt.HMM(3, model.emission, transitions, model.initial), {"y": y[:, 0], "u": rng.normal(size=5) * 2}
        matrices = transitions.at(data)
    expected = special.softmax(
        enumerate_paths(model.initial.probs, matrices, compute_gaussian_log_densities(model.emission, y))[1]
    )
    counts = np.bincount(model.sample_states(data, n, seed=0) @ 3 ** np.arange(5)[::-1], minlength=243)
    assert not counts[expected == 0].any()
    assert stats.binom.cdf(counts, n, expected).min() > 1e-5 and stats.binom.sf(counts - 1, n, expected).min() > 1e-5


def test_posterior_paths_visit_a_state_whose_probability_underflowed():
    model = lt.HMM(2, lt.Gaussian([0, 10], [1, 1]), [[0.9, 0.1], [0, 1]], [1, 0])
    assert not model.sample_states(np.repeat([0.0, 10, 0], [1, 30, 60]), 20, seed=0).any()


def test_paths_average_to_the_smoother_over_many_ragged_sequences():
    model, rng = MODELS["lagged inputs"], np.random.default_rng(0)
    data = lt.Data({"y": rng.poisson(3, 4000), "u": rng.normal(size=4000)}, by=rng.integers(900, size=4000))
    paths, expected = model.sample_states(data, 400, seed=1), model.smooth(data).probs[:, 1]
    assert paths.shape == (400, 4000)
    assert_allclose(paths.mean(axis=0), expected, atol=0.11)


def test_lagged_observations_drive_transitions():
    model = lt.HMM(2, lt.Gaussian([-0.5, 0.5], [1, 1]), lt.Logistic(["y"], lag=1, **SLOPES), INITIAL)
    sample = model.sample(3000, seed=0)
    probs = model.transitions.at({"y": sample.observations[:-1, 0]})[np.arange(2999), sample.states[:-1], 1]
    for rows in (probs < 0.3, probs > 0.7):
        assert_allclose(sample.states[1:][rows].mean(), probs[rows].mean(), atol=0.04)


def create_observation_driven_model(kind):
    rng = np.random.default_rng(0)
    if kind == "clusters":
        context = lt.Gaussian(rng.normal(size=(2, 4)), [np.eye(4) + 0.6, 3 * np.eye(4) - 0.5])
        return lt.ClusterWeighted(2, weights=[0.3, 0.7], context=context, emission=VAR2)
    emission = {
        "autoregressive": VAR2,
        "regression": lt.Gaussian(
            GAUSSIAN.means, GAUSSIAN.covariances, inputs="u", input_coefficients=[[[3], [0]]] * 2
        ),
        "counts": lt.Poisson([[1, 2], [3, 0.5]]),
        "wrapped": MODELS["wrapped"].emission,
    }[kind]
    transitions = lt.Logistic(
        ["u", "y1"], lag=1, offsets=[[0, -1], [0, 0]], coefficients=[[[0, 0], [2, 1]], [[-1, 1], [0, 0]]]
    )
    return lt.HMM(2, emission, transitions, INITIAL, roles=Roles(columns=["y0", "y1"]))


@pytest.mark.parametrize("kind", ["autoregressive", "regression", "counts", "wrapped", "clusters"])
def test_observation_driven_sample_matches_its_model(kind, monkeypatch):
    monkeypatch.setattr("latentia.inference.hmm.tiles._CHUNK_CELL_COUNT", 256)
    model, n = create_observation_driven_model(kind), 1500 if kind == "wrapped" else 8000
    inputs = {"u": np.random.default_rng(1).normal(size=n)}
    sample = model.sample(lt.Data(inputs, lengths=[n // 2] * 2) if kind != "clusters" else n, seed=2)
    data = lt.Data(inputs | dict(zip(["y0", "y1"], sample.observations.T, strict=True)), columns=["y0", "y1"])
    for column in model.residuals(data)[2:].T:
        assert stats.kstest(column, "norm").pvalue > 0.002
    probs, states = model.filter(data).probs[2:, 1], sample.states[2:]
    for rows in np.array_split(probs.argsort(), 4):
        assert abs((states - probs)[rows].sum()) < 4 * (probs * (1 - probs))[rows].sum() ** 0.5 + 2


def test_observation_driven_sample_respects_zeros_and_reports_overflow():
    transitions = lt.Logistic(["y"], lag=1, offsets=[[0, -3], [-np.inf, 0]], coefficients=[[0, 1], [5, 0]])
    states = lt.HMM(2, lt.Gaussian([0, 1], [1, 1]), transitions, [1, 0]).sample(500, seed=0).states
    assert states[0] == 0 and states[-1] == 1 and (np.diff(states) >= 0).all()
    unstable = lt.Autoregressive(1, coefficients=[9, 9], offsets=[0, 0], covariances=[1, 1])
    with pytest.raises(lt.ModelError, match="unstable"):
        lt.HMM(2, unstable, transitions, [1, 0]).sample(500, seed=0)


def test_sample_frame_keeps_the_input_rows():
    frame = pd.DataFrame({"who": list("abab"), "u": [0.0, 1, 2, 3]}, index=list("wxyz"))
    sample = MODELS["inputs"].sample(lt.Data(frame, by="who"), seed=0).to_frame()
    pd.testing.assert_frame_equal(sample[["who", "u"]], frame)
    assert list(sample) == ["who", "u", "y", "state"]
    with pytest.raises(lt.DataError, match='input "u"'):
        MODELS["inputs"].sample(5)


def test_segments_are_runs_within_sequences():
    model = lt.HMM(["low", "high"], lt.Gaussian([0, 9], [1, 1]), MATRIX, INITIAL)
    assert model.decode([0, 0, 9, 9, 9, 0]).segments().to_dict("list") == {
        "state": ["low", "high", "low"],
        "start": [0, 2, 5],
        "stop": [2, 5, 6],
        "length": [2, 3, 1],
    }
    frame = pd.DataFrame({"who": list("abaab"), "t": [0, 0, 1, 4, 1], "y": [0, 9, 9, 9, 9]})
    segments = model.decode(lt.Data(frame, by="who", time="t", step=1)).segments()
    assert segments.to_numpy().tolist() == [
        ["a", "low", 0, 1, 1, 0, 0],
        ["a", "high", 2, 4, 2, 1, 4],
        ["b", "high", 1, 5, 2, 0, 1],
    ]


def test_stationary_distribution_and_dwell_times():
    assert_allclose(MODELS["poisson"].stationary_distribution(), [7 / 11, 4 / 11])
    assert_array_equal(lt.HMM(2, lt.Poisson(), [[1, 1e-30], [0, 1]]).dwell_times(), [1 / 1e-30, np.inf])
    exit_probs = special.expit([[-1, -0.5], [0.5, -1.5]])
    assert_allclose(MODELS["inputs"].dwell_times({"u": [0, 1]}), 1 / exit_probs)
    assert_allclose(
        MODELS["inputs"].stationary_distribution({"u": [0, 1]}), exit_probs[:, ::-1] / exit_probs.sum(axis=1)[:, None]
    )
    with pytest.raises(lt.ModelError, match="vary"):
        MODELS["inputs"].dwell_times()


def test_sample_reads_inputs_from_a_file(tmp_path):
    (path := tmp_path / "inputs.csv").write_text("u\n0.5\n2\n-1\n")
    actual, expected = (MODELS["inputs"].sample(rows, seed=0).observations for rows in (str(path), {"u": [0.5, 2, -1]}))
    assert_array_equal(actual, expected)
