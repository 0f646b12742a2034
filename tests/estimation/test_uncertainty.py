import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special
from support import read_dataset, simulate_two_levels

import latentia as lt
from latentia.estimation.hmm.objective import HMMObjective


def get_parameter_table(fit):
    return fit.parameters().set_index("parameter")


@pytest.mark.parametrize("unit", [1, 1e100, 1e-100])
def test_one_state_gets_the_textbook_errors_in_any_units(unit):
    y = unit * (1e8 + 1e3 * np.random.default_rng(0).standard_normal(400))
    actual = get_parameter_table(lt.fit(lt.HMM(1, lt.Gaussian()), y))
    expected = [y.std() / 20, y.var() * np.sqrt(2 / 400)]
    assert_allclose(
        actual["standard_error"][["emission.means[0, 0]", "emission.covariances[0, 0, 0]"]], expected, rtol=1e-3
    )
    assert actual["note"]["transitions.matrix[0, 0]"] == "fixed"


def test_weekly_returns_match_statsmodels():
    fit = lt.fit(lt.HMM(2, lt.Autoregressive(1), initial="stationary"), read_dataset("sp500_weekly_abs_returns.csv"))
    errors = get_parameter_table(fit)["standard_error"].filter(regex="offsets|coefficients")
    assert_allclose(errors, [0.0783, 0.2784, 0.0302, 0.0858], rtol=0.02)


def test_boundary_is_flagged_alone():
    actual = get_parameter_table(lt.fit(lt.HMM(2, lt.Gaussian()), simulate_two_levels()[0]))
    initial = actual.index.str.startswith("initial")
    assert (actual["note"][initial] == "boundary").all() and actual["standard_error"][initial].isna().all()
    rest = actual[~initial]
    assert (rest["note"] == "").all() and ((rest["low"] < rest["estimate"]) & (rest["estimate"] < rest["high"])).all()
    transition_rows = actual.filter(like="matrix", axis=0)
    assert transition_rows["low"].min() > 0 and transition_rows["high"].max() < 1


def test_empty_states_parameters_are_not_identified():
    actual = get_parameter_table(lt.fit(lt.HMM(3, lt.Gaussian(means=[0, 5, 1000])), simulate_two_levels()[0]))
    assert list(actual["note"].filter(like="means")) == ["", "", "not identified"]


def test_interval_of_a_function_is_the_function_of_the_interval():
    fit = lt.fit(lt.HMM(2, lt.Gaussian()), simulate_two_levels()[0])
    stay = get_parameter_table(fit).loc["transitions.matrix[0, 0]", ["low", "high"]].to_numpy(float)
    assert_allclose(fit.interval(lambda model: 1 / (1 - model.transitions.matrix[0, 0])), 1 / (1 - stay), rtol=1e-3)
    assert fit.interval(lambda model: model.emission.means)[0].shape == (2, 1)
    with pytest.raises(lt.ModelError, match="level"):
        fit.parameters(level=95)


def test_intervals_cover_the_truth():
    truth = lt.HMM(2, lt.Poisson([2, 7]), [[0.9, 0.1], [0.2, 0.8]], "stationary")
    expected = np.concatenate([value.ravel() for value in truth.get_parameters().values()])
    tables = [lt.fit(truth, truth.sample(500, seed=seed).observations).parameters(0.8) for seed in range(60)]
    assert 0.72 < np.mean([(t["low"] < expected) & (expected < t["high"]) for t in tables]) < 0.88


def test_probability_that_fell_to_zero_among_several_is_on_a_boundary():
    actual = get_parameter_table(lt.fit(lt.HMM(1, lt.Categorical(symbols="ABCD")), "AABC" * 50)).filter(
        like="emission", axis=0
    )
    assert list(actual["note"]) == ["", "", "", "boundary"]
    p = np.array([0.5, 0.25, 0.25])
    assert_allclose(actual["standard_error"][:3], np.sqrt(p * (1 - p) / 200), rtol=1e-3)


def test_angles_error_does_not_depend_on_where_the_circle_is_cut():
    half = np.random.default_rng(0).vonmises(0, 3, 100)
    samples = np.append(half, -half), np.append(np.pi + half, -np.pi - half) % (2 * np.pi)
    errors = [
        get_parameter_table(lt.fit(lt.HMM(1, lt.VonMises()), y))["standard_error"]["emission.means[0, 0]"]
        for y in samples
    ]
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)


@pytest.mark.filterwarnings("error")
def test_forbidden_transition_is_fixed():
    x, noise = np.random.default_rng(0).standard_normal((2, 200))
    model = lt.HMM(2, lt.Gaussian(), lt.Logistic("x", offsets=[[0, -2], [-np.inf, 0]]))
    actual = get_parameter_table(lt.fit(model, pd.DataFrame({"y": np.repeat([0, 5], 100) + noise, "x": x})))
    assert list(actual["note"].filter(like="offsets")) == ["fixed", "", "fixed", "fixed"]


def test_nile_matches_statsmodels_and_a_zero_variance_is_flagged_alone():
    y = read_dataset("nile.csv")["volume"]
    assert_allclose(get_parameter_table(lt.fit(lt.structural(), y))["standard_error"], [3145.56, 1280.40], rtol=1e-3)
    assert list(get_parameter_table(lt.fit(lt.structural(trend=True), y))["note"]) == ["", "", "boundary"]
    notes = get_parameter_table(lt.fit(lt.LinearGaussian(dynamics=[[1, 1], [0, 1]], observation=[[1, 0]]), y))["note"]
    assert list(notes[["dynamics_cov[0, 0]", "dynamics_cov[1, 1]", "observation_cov[0, 0]"]]) == ["", "boundary", ""]


def test_fit_with_nothing_free_has_a_table():
    model = lt.HMM(1, lt.Gaussian([0], [1], fixed=["means", "covariances"]))
    assert set(get_parameter_table(lt.fit(model, simulate_two_levels()[0]))["note"]) == {"fixed"}


class Laplace(lt.Emission):
    parameters = {"centers": "real", "widths": "positive"}  # noqa: RUF012

    def log_density(self, y, centers, widths):
        return -abs(y - centers) / widths - np.log(2 * widths)


def test_likelihood_with_kinks_gets_its_asymptotic_errors():
    samples = [np.random.default_rng(n).laplace(size=n) for n in range(400, 420)]
    errors = np.array(
        [lt.fit(lt.HMM(1, Laplace()), y).parameters()["standard_error"][2] * len(y) ** 0.5 for y in samples]
    )
    assert abs(errors.mean() - 1) < 0.1 and (abs(errors - 1) < 0.4).all()


def simulate_switches(log_odds, seed=1):
    """Return observations that reveal the state of a chain that switches with these log odds, and the states."""
    rng = np.random.default_rng(seed)
    states = np.cumsum(rng.random(len(log_odds)) < special.expit(log_odds)) % 2
    return 30 * states + rng.normal(size=len(states)), states


@pytest.mark.parametrize("first_year, year_count", [(2000, 4), (1950, 60), (0, 4)])
def test_polynomial_inputs_match_logistic_regression(first_year, year_count):
    year = first_year + np.arange(3000.0) * year_count // 3000
    y, states = simulate_switches(-1.5 + (year - year.mean()) / year_count)
    frame = pd.DataFrame({"y": y, "year": year, "year_squared": year**2})
    actual = get_parameter_table(
        lt.fit(lt.HMM(2, lt.Gaussian(), lt.Logistic(["year", "year_squared"]), [0.5, 0.5]), frame)
    )
    actual = actual.loc[[f"transitions.{name}" for name in ("coefficients[0, 1, 1]", "coefficients[1, 0, 1]")]]
    for state in (0, 1):
        selected = np.flatnonzero(states[:-1] == state) + 1
        design = np.vander(year[selected] - year.mean(), 3)  # Centering leaves the quadratic coefficient unchanged.
        expected = sm.Logit(states[selected] != state, design).fit(disp=0)
        assert_allclose(actual["standard_error"].iloc[state], expected.bse[0], rtol=2e-3)
        assert_allclose(actual["estimate"].iloc[state], expected.params[0], atol=0.01 * expected.bse[0])


def test_only_exactly_collinear_inputs_are_not_identified():
    year, x = 2000.0 + np.arange(2000) // 500, np.random.default_rng(0).normal(size=2000)
    frame = pd.DataFrame({"y": simulate_switches(x - 1)[0], "a": year, "b": year**2, "x": x, "z": 3 * x + 1})
    actual, expected = (
        get_parameter_table(lt.fit(lt.HMM(2, lt.Gaussian(), lt.Logistic(list(names))), frame[["y", *names]])).filter(
            like="coefficients[0, 1", axis=0
        )
        for names in ("abxz", "abx")
    )
    assert list(actual["note"]) == ["", "", "not identified", "not identified"]
    assert_allclose(actual["standard_error"][:2], expected["standard_error"][:2], rtol=5e-3)


def test_input_that_is_constant_within_a_state_is_not_identified_there():
    y, states = simulate_switches(np.full(1000, -1.5))
    x = np.where(np.roll(states, 1), np.random.default_rng(0).normal(size=1000), 2.0)
    notes = get_parameter_table(lt.fit(lt.HMM(2, lt.Gaussian(), lt.Logistic("x")), {"y": y, "x": x}))["note"]
    assert list(notes.filter(like="coefficients")) == ["fixed", "not identified", "", "fixed"]


@pytest.mark.parametrize("seed", range(4))
def test_curved_ridge_is_not_identified_but_its_invariant_is(seed):
    y = np.random.default_rng(seed).random(500) < 0.3
    fit = lt.fit(lt.MixtureModel(2, lt.Bernoulli([0.2, 0.5]), [0.5, 0.5]), y)
    assert set(get_parameter_table(fit)["note"]) == {"not identified"}
    low, high = fit.interval(lambda model: model.weights @ model.emission.probs[:, 0])
    assert_allclose(high - low, 2 * 1.96 * y.std() / np.sqrt(500), rtol=0.02)


def test_scale_of_a_latent_state_is_not_identified_but_its_dynamics_are():
    model = lt.LinearGaussian(0.8, 1, 1, 0.5, 0, 0)
    y = model.sample(600, seed=0).observations
    names = ["dynamics", "dynamics_cov", "observation_cov"]
    actual, expected = (
        get_parameter_table(lt.fit(model, y, learn=learn)) for learn in ([*names, "observation"], names)
    )
    assert list(actual.index[actual["note"] == "not identified"]) == ["observation[0, 0]", "dynamics_cov[0, 0]"]
    identified = ["dynamics[0, 0]", "observation_cov[0, 0]"]
    assert_allclose(actual["standard_error"][identified], expected["standard_error"][identified], rtol=0.01)


def test_nearly_separated_transition_does_not_hide_other_errors():
    emission = lt.Independent({"step_km": lt.ZeroInflated(lt.Gamma()), "angle": lt.VonMises()})
    fit = lt.fit(lt.HMM(3, emission, lt.Logistic("dist_water")), lt.Data(read_dataset("elk.csv"), by="id"))
    assert (get_parameter_table(fit)["standard_error"].filter(like="emission.means") > 0).all()


def test_large_fit_takes_under_two_e_steps_per_parameter_and_matches_likelihood_differences(monkeypatch):
    truth = lt.HMM(2, lt.Gaussian([[0, 0], [2, 1]], [np.eye(2), 1 + np.eye(2)]), [[0.9, 0.1], [0.2, 0.8]], "stationary")
    y, calls = truth.sample(12_000, seed=0).observations, []
    fit, reference_fit = lt.fit(truth, y), lt.fit(truth, y)
    with monkeypatch.context() as patch:
        patch.setattr(HMMObjective, "compute_gradient", lambda *arguments: None)
        expected = reference_fit.parameters()["standard_error"]
    for name in ("run_e_step", "compute_log_likelihood"):
        method = getattr(HMMObjective, name)
        monkeypatch.setattr(HMMObjective, name, lambda *values, method=method: calls.append(1) or method(*values))
    assert_allclose(fit.parameters()["standard_error"], expected, rtol=1e-3)
    assert fit.n_params <= len(calls) < 2 * fit.n_params


def test_incorrect_gradient_does_not_change_the_errors():
    class TemperedPoisson(lt.Poisson):
        def compute_parameter_gradients(self, statistics):
            return {"rates": super().compute_parameter_gradients(statistics)["rates"] / 2}

    y = np.random.default_rng(0).poisson(2 + 2 * simulate_two_levels()[1])
    actual, expected = (lt.fit(lt.HMM(2, family()), y).parameters() for family in (TemperedPoisson, lt.Poisson))
    assert_allclose(actual["standard_error"], expected["standard_error"], rtol=2e-3)


@pytest.mark.parametrize("row_count", [500, 12_000])
def test_active_variance_floor_does_not_hide_other_errors(row_count):
    rng = np.random.default_rng(0)
    y = np.column_stack([rng.random(row_count) < 0.03, rng.normal(size=row_count)])
    actual = get_parameter_table(lt.fit(lt.HMM(1, lt.Gaussian()), y))["standard_error"]
    assert actual["emission.means[0, 1]"] == pytest.approx(y[:, 1].std() / row_count**0.5, rel=0.01)
    assert not actual["emission.covariances[0, 0, 0]"] > 1e-3
