import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import create_random_matrix, run_reference_recursions

import latentia as lt


def create_case(row_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(row_count, 3)) * 3
    values[rng.random(row_count) < 0.2, 1] = -np.inf
    return lt.HMM(3, lt.LogLikelihoods(), create_random_matrix(rng, 3), [0.2, 0.3, 0.5]), values


@pytest.mark.parametrize("row_count", [7, 700])
def test_operations_match_the_reference_recursions(row_count, any_tiles):
    model, values = create_case(row_count)
    values[3] = 0
    expected = run_reference_recursions(model.initial.probs, model.transitions.matrix, values)
    values[3] = np.nan
    assert model.log_likelihood(values) == pytest.approx(expected["total"], rel=1e-12)
    assert model.decode(values).log_prob == pytest.approx(expected["best"], rel=1e-12)
    np.testing.assert_allclose(model.smooth(values).probs, expected["smoothed"], atol=1e-12)
    stream = model.stream()
    np.testing.assert_allclose([stream.update(row).probs for row in values], expected["filtered"], atol=1e-12)


def test_a_fit_equals_that_with_the_emission_fixed(tmp_path):
    emission = lt.Gaussian([0, 3], [1, 1], fixed=["means", "covariances"])
    y = lt.HMM(2, emission, [[0.9, 0.1], [0.2, 0.8]], "stationary").sample(300, seed=0).observations
    values = -((y - [0, 3]) ** 2 + np.log(2 * np.pi)) / 2
    expected, fit = lt.fit(lt.HMM(2, emission), y), lt.fit(lt.HMM(2, lt.LogLikelihoods()), values)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)
    np.testing.assert_allclose(fit.parameters()["standard_error"], expected.parameters()["standard_error"][:6], 0.01)
    assert "LogLikelihoods" in repr(fit)
    fit.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json").log_likelihood(values) == fit.model.log_likelihood(values)


def test_a_file_may_hold_minus_infinity(tmp_path):
    model, values = create_case(50)
    pd.DataFrame(values, columns=["a", "b", "c"]).to_csv(tmp_path / "scores.csv", index=False)
    assert model.log_likelihood(tmp_path / "scores.csv") == pytest.approx(model.log_likelihood(values))
    assert lt.fit(model, tmp_path / "scores.csv").log_likelihood > model.log_likelihood(values)


def test_floors_are_not_missing_codes_and_columns_may_be_many():
    model, values = create_case(50)
    assert lt.fit(model, values.clip(-1e30)).log_likelihood == pytest.approx(lt.fit(model, values).log_likelihood)
    wide_model = lt.HMM(2500, lt.LogLikelihoods(), sparse.eye_array(2500), np.full(2500, 1 / 2500))
    assert wide_model.log_likelihood(np.full((3, 2500), -2.0)) == pytest.approx(-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_invalid_cells_are_named(value):
    model, values = create_case(9)
    values[4, 2] = value
    with pytest.raises(lt.DataError, match="at row 4, but a log-likelihood must be finite or -inf"):
        model.log_likelihood(values)


def test_unsupported_uses_give_their_reason():
    model, values = create_case(9)
    with pytest.raises(lt.DataError, match="one column per state"):
        model.filter(values[:, :2])
    for operation in (lambda: model.sample(3), lambda: model.forecast(values).means):
        with pytest.raises(lt.ModelError, match="no distribution of observations"):
            operation()
