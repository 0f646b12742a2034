"""The labels, covariance and effects that a fit tabulates."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy import special

import latentia as lt

RNG = np.random.default_rng(0)
WIND, RAIN = RNG.normal(size=(2, 600))
STATES = np.cumsum(RNG.random(600) < special.expit(WIND - 1.5)) % 2
TABLE = pd.DataFrame({"speed": 30 * STATES + WIND + RNG.normal(size=600), "wind": WIND, "rain": RAIN + WIND})


@pytest.fixture(scope="module")
def fit():
    model = lt.HMM(["rest", "travel"], lt.Gaussian(inputs=["wind", "rain"]), lt.Logistic("wind"))
    return lt.fit(model, TABLE, starts=2)


def get_labels(fit, name):
    return tuple(fit.parameters().set_index("parameter").loc[name, ["state", "column", "term"]])


def test_parameters_name_their_states_columns_and_terms(fit):
    assert get_labels(fit, "emission.input_coefficients[1, 0, 1]") == ("travel", "speed", "rain")
    assert get_labels(fit, "transitions.coefficients[0, 1, 0]") == ("rest", "", "to travel, wind")
    assert get_labels(fit, "initial.probs[1]") == ("travel", "", "")


def test_parameters_of_nested_emissions_are_labeled():
    table = TABLE.assign(sky=np.where(RAIN > 0, "wet", "dry"))[["speed", "sky", "rain"]]
    emissions = {"speed": lt.Mixture(2, lt.Gaussian()), "sky": lt.Categorical(), "rain": lt.Autoregressive(2)}
    fit = lt.fit(lt.HMM(["only"], lt.Independent(emissions)), table, starts=1)
    assert get_labels(fit, "emission.speed.emission.means[1, 0]") == ("only #1", "speed", "")
    assert get_labels(fit, "emission.sky.probs[0, 1]") == ("only", "", "wet")
    assert get_labels(fit, "emission.rain.coefficients[0, 0, 1]") == ("only", "rain", "rain lag 2")


def test_parameters_of_a_kalman_model_are_labeled():
    model = lt.LinearGaussian(dynamics=0.9, observation=1, names=["level"])
    fit = lt.fit(model, TABLE[["speed"]][:100])
    assert get_labels(fit, "observation[0, 0]") == ("level", "speed", "")
    assert get_labels(fit, "dynamics_cov[0, 0]") == ("level", "", "level")


def test_covariance_and_mean_intervals_match_least_squares(fit):
    rows = TABLE[STATES == 1]
    reference = sm.OLS(rows["speed"], sm.add_constant(rows[["wind", "rain"]])).fit()
    scale = reference.df_resid / reference.nobs  # The maximum-likelihood variance has no correction.
    names = ["emission.means[1, 0]", "emission.input_coefficients[1, 0, 0]", "emission.input_coefficients[1, 0, 1]"]
    assert_allclose(fit.parameter_covariance().loc[names, names], scale * reference.cov_params(), rtol=1e-3)
    actual = fit.effects("rain", [-2, 3]).query("state == 'travel'")
    expected = reference.get_prediction([[1, np.sort(WIND)[299], rain] for rain in (-2, 3)])
    assert_allclose(actual["estimate"], expected.predicted_mean, rtol=1e-6)
    assert_allclose(actual["high"] - actual["low"], 2 * 1.96 * scale**0.5 * expected.se_mean, rtol=1e-3)


def test_covariance_is_labeled_like_the_parameters(fit):
    covariance, table = fit.parameter_covariance(), fit.parameters()
    assert list(covariance.index) == list(covariance.columns) == list(table["parameter"])
    assert_allclose(np.diag(covariance), table["standard_error"] ** 2, rtol=1e-12)
    polars_fit = lt.fit(lt.HMM(1, lt.Poisson()), pl.DataFrame({"count": [3, 5] * 50}))
    assert polars_fit.parameter_covariance()["emission.rates[0, 0]"][-1] == pytest.approx(0.04, rel=1e-3)


@pytest.mark.parametrize("lag", [0, 1])
def test_stationary_probabilities_follow_the_two_state_formula(lag):
    fit = lt.fit(lt.HMM(2, lt.Gaussian(), lt.Logistic("wind", lag=lag)), TABLE[["speed", "wind"]], starts=2)
    actual = fit.effects("wind").query("state == '1'")
    assert_allclose(actual["value"].iloc[[0, -1]], [WIND.min(), WIND.max()])

    def compute_probs(model):
        transitions, values = model.transitions, actual["value"].to_numpy()
        entry, departure = (
            special.expit(transitions.offsets[i, 1 - i] + transitions.coefficients[i, 1 - i] * values) for i in (0, 1)
        )
        return entry / (entry + departure)

    assert_allclose(actual["estimate"], compute_probs(fit.model), rtol=1e-10)
    assert_allclose(actual[["low", "high"]].T, fit.interval(compute_probs), rtol=1e-6)


def test_effects_plot_draws_the_table(fit):
    figure = lt.plot(fit, "effects")
    assert [ax.get_xlabel() for ax in figure.axes] == ["wind", "wind", "rain"]
    expected = fit.effects("wind").query("quantity == 'mean' and state == 'travel'")
    assert_allclose(figure.axes[1].lines[1].get_xydata(), expected[["value", "estimate"]])
    pyplot.close(figure)


def test_effects_reject_invalid_arguments(fit):
    with pytest.raises(lt.ModelError, match="wind"):
        fit.effects("speed")
    with pytest.raises(lt.ModelError, match="values"):
        fit.effects("wind", [])
    with pytest.raises(lt.ModelError, match="have inputs"):
        lt.fit(lt.HMM(1, lt.Poisson()), [3, 5] * 5).effects("wind")


def test_effects_of_a_categorical_input_are_the_group_means():
    table = pd.DataFrame({"y": WIND + np.arange(600) % 3, "site": ["east", "north", "west"] * 200})
    fit = lt.fit(lt.HMM(1, lt.Gaussian(inputs="site")), table)
    actual = fit.effects("site").set_index("value")["estimate"]
    assert actual.to_dict() == pytest.approx(table.groupby("site")["y"].mean().to_dict())
    assert list(fit.effects("site", ["west"])["estimate"]) == pytest.approx([actual["west"]])
    assert get_labels(fit, "emission.input_coefficients[0, 0, 1]") == ("0", "y", "site=west")
    figure = lt.plot(fit, "effects")
    assert_allclose(figure.axes[0].lines[0].get_ydata(), actual)
    pyplot.close(figure)
    with pytest.raises(lt.ModelError, match="levels"):
        fit.effects("site", ["south"])
