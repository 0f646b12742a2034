"""`latentia posterior`, and the commands that read its file."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import latentia as lt


def test_posterior_matches_library(run_cli, model, frame):
    options = '--draws 500 --chains 2 --prior "emission.means=norm(2, scale=5)" --out posterior.json'
    assert "norm(2, scale=5)" in run_cli(f"posterior model.json rows.csv {options}").stdout
    priors = {"emission.means": stats.norm(2, scale=5)}
    expected = lt.sample_posterior(model, frame[["y"]], draws=500, chains=2, priors=priors)
    np.testing.assert_allclose(lt.load("posterior.json").draws["emission.means"], expected.draws["emission.means"])
    table = pd.read_csv(io.StringIO(run_cli("forecast posterior.json rows.csv --steps 2").stdout))
    np.testing.assert_allclose(table["y_mean"], expected.forecast(frame[["y"]], 2).means[:, 0], rtol=1e-5)
    assert "prob_1" in run_cli("smooth posterior.json rows.csv").stdout
    assert "must hold a model" in run_cli("decode posterior.json rows.csv", 2).stderr


@pytest.mark.parametrize("prior", ["emission.means", "emission.means=normal(0, 1)", "emission.means=norm(x)"])
def test_invalid_prior_is_rejected(run_cli, model, prior):
    assert "--prior must be" in run_cli(f'posterior model.json rows.csv --prior "{prior}"', 2).stderr
