"""The command line builds the same regressions and switching means as the library."""

import numpy as np
import pandas as pd
import pytest

import latentia as lt


def test_regressors_exposure_and_initial_inputs(run_cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"batch": rng.choice(["a", "b"], 200), "depth": rng.uniform(1, 3, 200)})
    table["age"] = rng.normal(size=200)
    table["reads"] = rng.poisson(table["depth"] * np.repeat([2, 20], 100) * np.where(table["batch"] == "b", 2, 1))
    table.to_csv("reads.csv", index=False)
    options = "--regressors batch --exposure depth --tie input_coefficients --initial-inputs age"
    run_cli(f"fit reads.csv --states 2 --emission poisson {options} --out model.json")
    model = lt.load("model.json")
    assert model.initial.inputs == ("age",) and not model.transitions.is_time_varying
    np.testing.assert_allclose(model.emission.input_coefficients, np.log(2), atol=0.1)
    run_cli("decode model.json reads.csv")


def test_switching_mean(run_cli, frame):
    run_cli("fit rows.csv --states 2 --order 1 --form mean --tie coefficients --starts 2 --out model.json")
    np.testing.assert_allclose(lt.load("model.json").emission.means[:, 0], [0, 5], atol=0.3)


@pytest.mark.parametrize("options", ["--form mean", "--exposure y", "--tied --tie means", "--tie rates"])
def test_conflicting_options_are_rejected(run_cli, options):
    assert options.split()[0].removeprefix("--") in run_cli(f"fit rows.csv --states 2 {options}", 2).stderr
