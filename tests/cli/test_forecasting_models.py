import io

import numpy as np
import pandas as pd
import pytest

import latentia as lt


def test_factors_are_selected_and_saved(run_cli):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 20)) + 0.3 * rng.normal(size=(80, 20))
    pd.DataFrame(y).add_prefix("s").to_csv("panel.csv", index=False)
    assert "2 factors of order 0" in run_cli("fit panel.csv --factors 1-2 --order 0 --starts 1 --out m.json").stdout
    assert "factor_2_sd" in run_cli("smooth m.json panel.csv").stdout


def test_structural_family_and_backtest(run_cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"n": rng.integers(20, 30, 30)})
    table["wins"] = rng.binomial(table.n, np.linspace(0.2, 0.8, 30))
    table.to_csv("games.csv", index=False)
    run_cli("fit games.csv --columns wins --structural level --emission binomial --trials n --out m.json")
    assert (lt.load("m.json").family, lt.load("m.json").trials) == ("binomial", "n")
    scores = pd.read_csv(io.StringIO(run_cli("backtest m.json games.csv --horizon 2").stdout))
    expected = lt.run_backtest(lt.structural(family="binomial", trials="n"), table, horizon=2)
    assert scores.crps.tolist() == pytest.approx(expected.crps.tolist(), rel=1e-4)
    assert "damped, season=N" in run_cli("fit games.csv --structural wave", 2).stderr
