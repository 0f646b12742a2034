"""Semi-Markov models and the decoding options on the command line."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import latentia as lt


def read_output(result):
    return pd.read_csv(io.StringIO(result.stdout))


def test_durations_fit_a_semi_markov_model(run_cli):
    run_cli("fit rows.csv --columns y --states 2 --durations poisson --out model.json")
    assert_allclose(lt.load("model.json").dwell_times(), 20, rtol=0.06)
    assert len(read_output(run_cli("forecast model.json rows.csv --steps 3"))) == 3
    assert "poisson or negative-binomial" in run_cli("fit rows.csv --states 2 --durations gamma", 2).stderr


def test_decoding_options_equal_the_library(run_cli, frame, model):
    paths = read_output(run_cli("decode model.json rows.csv --n-best 3"))[["state_1", "state_2", "state_3"]]
    assert_allclose(paths.T, [path.states for path in model.decode_n_best(frame, 3)])
    scores = read_output(run_cli("score model.json rows.csv --by id --per-sequence"))["log_likelihood"]
    assert_allclose(scores, model.score_sequences(lt.Data(frame, by="id")))
    frame.assign(known=np.where(frame.index == 3, 1, np.nan)).to_csv("known.csv", index=False)
    assert read_output(run_cli("decode model.json known.csv --labels known"))["state"][2:5].tolist() == [0, 1, 0]


def test_emissions_of_sequence_analysis(run_cli, frame):
    pd.DataFrame({"base": list("ACGT" * 50)}).to_csv("bases.csv", index=False)
    run_cli("fit bases.csv --states 1 --order 0-2 --out model.json")
    assert lt.load("model.json").emission.order == 1
    pd.DataFrame({"low": -(frame.y**2) / 2, "high": -((frame.y - 5) ** 2) / 2}).to_csv("scores.csv", index=False)
    run_cli("fit scores.csv --states 2 --emission log-likelihoods --out model.json")
    assert_allclose(lt.load("model.json").dwell_times(), 22, rtol=0.25)


@pytest.mark.parametrize(("names", "is_sparse"), [(["sil", "a", "b"], False), (range(70), True)])
def test_edges_and_end_states_force_an_alignment(names, is_sparse, run_cli):
    count = len(names)
    edges = [(names[k], names[k + step], 3 - 2 * step) for k in range(count) for step in (0, 1) if k + step < count]
    pd.DataFrame(edges[::-1], columns=["from", "to", "weight"]).to_csv("edges.csv", index=False)
    scores = np.random.default_rng(0).normal(size=(count + 5, count))
    pd.DataFrame(scores, columns=[f"s{name}" if is_sparse else name for name in names]).to_csv(
        "scores.csv", index=False
    )
    ends = f"--initial-states {names[0]} --final-states {names[-1]}"
    run_cli(f"fit scores.csv --emission log-likelihoods --edges edges.csv {ends} --max-iter 0 --tol 0 --out m.json")
    matrix, identity = 0.75 * np.eye(count) + 0.25 * np.eye(count, k=1), np.eye(count)
    matrix[-1, -1] = 1
    expected = lt.HMM(count, lt.LogLikelihoods(), matrix, identity[0], final=identity[-1]).decode(scores).states
    assert list(read_output(run_cli("decode m.json scores.csv"))["state"]) == [names[k] for k in expected]
    assert sparse.issparse(lt.load("m.json").transitions.matrix) == is_sparse


@pytest.mark.parametrize(
    ("edges", "flags", "message"),
    [
        ("a,b\n0,1\n", "", 'needs the columns "from" and "to"'),
        ("from,to\nx,y\n", "", 'State "y" has no transition'),
        ("from,to\nx,x\nx,\n", "", "empty cell"),
        ("from,to,weight\n0,0,-1\n", "", "must be a number ≥ 0"),
        ("from,to\nx,x\n", "--final-states 0", 'has "0", but the states are "x"'),
        ("from,to\nx,x\n", "--states 2", "--edges cannot be combined with --states"),
    ],
)
def test_invalid_edges_are_rejected(edges, flags, message, run_cli):
    Path("edges.csv").write_text(edges)
    assert message in run_cli(f"fit rows.csv --columns y --edges edges.csv {flags}", 2).stderr
