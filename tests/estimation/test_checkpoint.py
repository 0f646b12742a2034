"""A checkpoint restores the saved progress of every kind of model, and never changes the result."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import latentia as lt
from latentia.estimation.em import EMOptimizer

rng = np.random.default_rng(0)
LEVELS = np.tile(np.repeat([0.0, 3.0], 20), 4)
TABLE = {"x": LEVELS + rng.normal(size=160), "n": rng.poisson(1 + 2 * LEVELS), "u": rng.normal(size=160)}
MODELS = {
    "gaussian": (lt.HMM(2, lt.Gaussian()), "x"),
    "diagonal": (lt.HMM(2, lt.Gaussian(structure="diagonal")), ["x", "u"]),
    "stationary": (lt.HMM(2, lt.Gaussian(), initial="stationary"), "x"),
    "logistic": (lt.HMM(2, lt.Gaussian(), lt.Logistic("u")), "x"),
    "nested": (lt.HMM(2, lt.Independent({"x": lt.Mixture(2, lt.Gaussian()), "n": lt.Poisson()})), ["x", "n"]),
    "mixture": (lt.MixtureModel(2, lt.Gaussian()), "x"),
    "cluster_weighted": (lt.ClusterWeighted(2), "x"),
    "kalman": (lt.LinearGaussian(0.9, 1, 1, 1), "x"),
    "structural": (lt.structural(), "x"),
    "poisson_structural": (lt.structural(family="poisson", params={"level_variance": 50}), "n"),
    "switching": (
        lt.SwitchingLinear([lt.LinearGaussian(1, 1, v, 1, 0, 9) for v in (0.1, 9)], initial="stationary"),
        "x",
    ),
}


OPTIONS = {"starts": 1, "accelerate": False, "max_iter": 3, "tol": 0}


@pytest.fixture
def updates(monkeypatch):
    """Count the EM updates in `.count`, and interrupt the one that would exceed `.limit`."""
    accept, updates = EMOptimizer._accept_update, SimpleNamespace(count=0, limit=None)

    def count_update(optimizer, result):
        if updates.count == updates.limit:
            raise KeyboardInterrupt
        updates.count += 1
        accept(optimizer, result)

    monkeypatch.setattr(EMOptimizer, "_accept_update", count_update)
    monkeypatch.setattr(EMOptimizer, "_run_compiled_loop", lambda *_: None)  # It makes many updates at a time.
    return updates


@pytest.mark.parametrize("name", MODELS)
def test_resumed_fit_repeats_no_update(name, tmp_path, updates):
    model, columns = MODELS[name]
    data, path = lt.Data(TABLE, columns=columns), tmp_path / "checkpoint.json"
    expected = lt.fit(model, data, **OPTIONS)
    updates.count, updates.limit = 0, 2
    with pytest.raises(lt.FitInterrupted):
        lt.fit(model, data, checkpoint=path, **OPTIONS)
    updates.limit = None
    actual = lt.fit(model, data, checkpoint=path, **OPTIONS)
    assert updates.count == 3
    assert actual.model == expected.model
    assert_array_equal(actual.history, expected.history)


@pytest.mark.parametrize("criterion", ["bic", "holdout"])
def test_resumed_selection_repeats_no_update(criterion, tmp_path, updates):
    lt.set_threads(1)
    # The last two candidates have the same starting values.
    candidates = [lt.HMM(3, lt.Gaussian()), *(lt.HMM(2, lt.Gaussian([0, 2], fixed=each)) for each in (None, "means"))]
    options = OPTIONS | {"criterion": criterion, "checkpoint": tmp_path / "checkpoint.json"}
    expected = lt.select(candidates, TABLE["x"], criterion=criterion, **OPTIONS)
    total, updates.count, updates.limit = updates.count, 0, 4
    with pytest.raises(KeyboardInterrupt):
        lt.select(candidates[:2], TABLE["x"], **options)
    updates.limit = None
    actual = lt.select(candidates, TABLE["x"], **options)
    assert updates.count == total
    assert actual.scores == expected.scores
    assert [fit.model for fit in actual.fits] == [fit.model for fit in expected.fits]
    with pytest.raises(lt.ModelError, match="differs in its data"):
        lt.select(candidates, TABLE["u"], **options)


def test_parameters_are_saved_under_their_public_paths(tmp_path):
    path = tmp_path / "checkpoint.json"
    lt.fit(lt.HMM(2, lt.Gaussian()), TABLE["x"], starts=1, checkpoint=path)
    (record,) = json.loads(path.read_text())["legs"].values()
    assert list(record["parameters"]) == [
        "emission.covariances",
        "emission.means",
        "initial.probs",
        "transitions.matrix",
    ]


def test_progress_under_an_edited_function_is_discarded(tmp_path):
    def fit_with_decay(decay, **options):
        model = lt.LinearGaussian(lambda dt: decay**dt, 1, 1, 1, 0, 9)
        return lt.fit(model, TABLE["x"], **options)

    fit_with_decay(0.9, checkpoint=tmp_path / "checkpoint.json")
    assert (
        fit_with_decay(0.5, checkpoint=tmp_path / "checkpoint.json").log_likelihood
        == fit_with_decay(0.5).log_likelihood
    )


@pytest.mark.parametrize("structure", ["diagonal", "spherical"])
def test_version_1_checkpoint_of_wide_given_covariances_is_accepted(structure, tmp_path):
    """The files were written by version 0.1.0, which hashed these covariances as dense matrices."""
    path = shutil.copy(Path(__file__).parent / "checkpoints" / f"wide_{structure}.json", tmp_path)
    values = (np.arange(20 * 257).reshape(20, 257) ** 2 % 1009) / 512

    def fit_from_variance(variance, **options):
        emission = lt.Gaussian(np.ones((1, 257)), variance * np.eye(257)[None], structure=structure)
        return lt.fit(lt.HMM(1, emission), values, **options)

    with pytest.raises(lt.ModelError, match="differs in its model"):
        fit_from_variance(3.0, checkpoint=path)
    assert fit_from_variance(2.0, checkpoint=path).model == fit_from_variance(2.0).model
