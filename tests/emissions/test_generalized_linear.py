"""Inputs on any parameter and tied parameters, against statsmodels, SciPy and the plain families."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from support import assert_gradient_matches_differences

import latentia as lt
from latentia.estimation.factory import create_objective

ROW_COUNT = 400


def create_inputs():
    rng = np.random.default_rng(0)
    table = {
        "x": rng.normal(size=ROW_COUNT),
        "batch": rng.choice(["a", "b", "c"], ROW_COUNT),
        "depth": rng.integers(5, 20, ROW_COUNT),
    }
    design = np.column_stack([np.ones(ROW_COUNT), table["x"], table["batch"] == "b", table["batch"] == "c"])
    return table, design, design @ [0.2, 0.5, -0.4, 0.3], rng


def fit_one_state(emission, table, y):
    return lt.fit(lt.HMM(1, emission), lt.Data(table | {"y": y}, columns="y"), tol=1e-12)


def get_weights(emission, name):
    return np.append(emission.offsets[name], emission.input_coefficients)


def get_standard_errors(fit, prefix):
    table = fit.parameters()
    return np.asarray(table["standard_error"])[[name.startswith(prefix) for name in table["parameter"]]]


def test_poisson_equals_glm():
    sm = pytest.importorskip("statsmodels.api")
    table, design, predictor, rng = create_inputs()
    y = rng.poisson(table["depth"] * np.exp(predictor))
    fit = fit_one_state(lt.Poisson(inputs=["x", "batch"], exposure="depth"), table, y)
    expected = sm.GLM(y, design, sm.families.Poisson(), exposure=table["depth"]).fit()
    assert fit.log_likelihood == pytest.approx(expected.llf, abs=1e-7)
    assert fit.n_params == 4
    assert fit.model.emission.levels == {"batch": ("a", "b", "c")}
    np.testing.assert_allclose(get_weights(fit.model.emission, "rates"), expected.params, atol=1e-7)
    np.testing.assert_allclose(get_standard_errors(fit, "emission.input"), expected.bse[1:], rtol=1e-4)
    np.testing.assert_allclose(fit.model.predictive(table | {"y": y}).means[:, 0], expected.mu, rtol=1e-6)


def test_binomial_equals_glm_with_an_uncentered_input():
    sm = pytest.importorskip("statsmodels.api")
    table, design, predictor, rng = create_inputs()
    y = rng.binomial(table["depth"], special.expit(predictor))
    fit = fit_one_state(lt.Binomial("depth", inputs=["x", "batch"]), table | {"x": table["x"] - 2000}, y)
    expected = sm.GLM(np.column_stack([y, table["depth"] - y]), design, sm.families.Binomial()).fit()
    assert fit.log_likelihood == pytest.approx(expected.llf, abs=1e-7)
    np.testing.assert_allclose(fit.model.emission.input_coefficients.ravel(), expected.params[1:], atol=1e-7)


def test_negative_binomial_gamma_and_categorical_equal_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    table, design, predictor, rng = create_inputs()
    y = rng.gamma(3, np.exp(predictor))
    emission = fit_one_state(lt.Gamma(inputs=["x", "batch"]), table, y).model.emission
    expected = sm.GLM(y, design, sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-12)
    np.testing.assert_allclose(get_weights(emission, "means"), expected.params, atol=1e-6)
    counts = rng.poisson(y)
    fit = fit_one_state(lt.NegativeBinomial(inputs=["x", "batch"]), table, counts)
    assert fit.log_likelihood == pytest.approx(sm.NegativeBinomial(counts, design).fit(disp=0).llf, abs=1e-5)
    codes = np.minimum(counts // 2, 2)
    fit = fit_one_state(lt.Categorical(inputs=["x", "batch"]), table, np.array(["p", "q", "r"])[codes])
    expected = sm.MNLogit(codes, design).fit(disp=0)
    assert fit.log_likelihood == pytest.approx(expected.llf, abs=1e-7)
    frame = fit.model.predictive(table | {"y": np.array(["p", "q", "r"])[codes]}).to_frame()
    np.testing.assert_allclose(frame["y_prob_q"], expected.predict(design)[:, 1], atol=1e-6)
    np.testing.assert_allclose(fit.model.emission.input_coefficients[0, 1:], expected.params.T[:, 1:], atol=1e-6)


class Gumbel(lt.Emission):
    parameters = {"modes": "real", "widths": "strictly positive"}  # noqa: RUF012

    def distribution(self, modes, widths):
        return stats.gumbel_r(modes, widths)


# Each family, the two parameters that depend on x, and its distribution at their predictors.
TWO_PARAMETER_CASES = [
    (lt.Gamma, "means", "shapes", lambda a, b: stats.gamma(np.exp(b), scale=np.exp(a - b))),
    (lt.Gaussian, "means", "covariances", lambda a, b: stats.norm(a, np.exp(b / 2))),
    (lt.LogNormal, "log_means", "log_covariances", lambda a, b: stats.lognorm(np.exp(b / 2), scale=np.exp(a))),
    (lt.VonMises, "means", "concentrations", lambda a, b: stats.vonmises(np.exp(b), a)),
    (lt.Beta, "alphas", "betas", lambda a, b: stats.beta(np.exp(a), np.exp(b))),
    (lt.Beta, "means", "precisions", lambda a, b: stats.beta(*(special.expit([a, -a]) * np.exp(b)))),
    (Gumbel, "modes", "widths", lambda a, b: stats.gumbel_r(a, np.exp(b))),
]


@pytest.mark.parametrize(("family", "first", "second", "freeze"), TWO_PARAMETER_CASES)
def test_inputs_on_both_parameters_maximize_the_scipy_likelihood(family, first, second, freeze):
    table, design, _, rng = create_inputs()
    y = freeze(*np.array([[0.3, 0.4], [1.0, -0.3]]) @ design[:, :2].T).rvs(random_state=rng)
    fit = fit_one_state(family(inputs={first: "x", second: ["x"]}), table, y)
    result = optimize.minimize(lambda w: -freeze(*w.reshape(2, 2) @ design[:, :2].T).logpdf(y).sum(), [0.3, 0, 1, 0])
    assert fit.log_likelihood == pytest.approx(-result.fun, abs=1e-6)
    assert fit.model.emission.input_coefficients[second].item() == pytest.approx(result.x[3], abs=1e-4)


SLOPES = [0.5, -0.3]
TRUE_EMISSIONS = {
    "poisson": lt.Poisson([1, 4], inputs="x", exposure="depth", input_coefficients=SLOPES),
    "zero-inflated": lt.ZeroInflated(lt.Poisson([4, 20], inputs="x", input_coefficients=SLOPES), [0.2, 0.1]),
    "zero regression": lt.ZeroInflated(lt.Poisson([4, 20]), [0.3, 0.2], inputs="x", input_coefficients=[1, -1]),
    "hurdle": lt.ZeroInflated(lt.Gamma([1, 9], [4, 6]), 0.3, tied="zero_probs"),
    "angles": lt.VonMises([0, 2.5], [4, 6], inputs="x", input_coefficients=SLOPES),
    "tied slopes": lt.Gamma([1, 9], [4, 6], inputs="x", input_coefficients=0.5, tied="input_coefficients"),
    "tied shapes": lt.NegativeBinomial([3, 30], 5, tied="shapes"),
    "tied concentrations": lt.VonMises([0, 2.5], 4, tied="concentrations"),
    "binomial": lt.Binomial("depth", [0.2, 0.7], inputs="x", input_coefficients=SLOPES),
    "multinomial": lt.Multinomial(
        9, [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], inputs="x", input_coefficients=[[[0], [1], [-1]]] * 2
    ),
    "student": lt.StudentT([0, 6], [1, 1], [4, 4], inputs={"scale_matrices": "x"}, input_coefficients=SLOPES),
    "text": lt.Gaussian(
        [0, 6], [1, 1], inputs="batch", levels={"batch": ["c", "a", "b"]}, input_coefficients=[[1, 2]] * 2
    ),
}


@pytest.mark.parametrize("name", TRUE_EMISSIONS)
def test_switching_models_are_consistent(name, tmp_path):
    model = lt.HMM(2, TRUE_EMISSIONS[name], [[0.9, 0.1], [0.1, 0.9]], "stationary")
    inputs = {key: values for key, values in create_inputs()[0].items() if key in model.requirements.inputs}
    y = model.sample(inputs or ROW_COUNT, seed=0).observations.astype(float)
    y[[3, 200]] = np.nan
    columns = {f"y{i}": column for i, column in enumerate(y.T)}
    data = lt.Data(inputs | columns, lengths=[150, 250])
    residuals = np.asarray(model.residuals(data))[:, 0]
    assert stats.kstest(residuals[~np.isnan(residuals)], "norm").pvalue > 0.01

    fit = lt.fit(model, data, starts=3)
    assert 0 < fit.log_likelihood - model.log_likelihood(data) < 15
    objective = create_objective(fit.model, data, None)
    assert_gradient_matches_differences(objective, objective.base_model, rtol=1e-5)
    assert abs(objective.compute_gradient(objective.base_model, np.zeros(fit.n_params))[1]).max() < 0.2
    assert repr(fit)

    fit.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json") == pickle.loads(pickle.dumps(fit.model)) == fit.model
    past = {key: values[:5] for key, values in (inputs | columns).items()}
    stream = fit.model.stream()
    probs = [stream.update({key: values[t] for key, values in past.items()}).probs for t in range(5)]
    np.testing.assert_allclose(probs, fit.model.filter(past).probs, atol=1e-12)
    forecast = stream.forecast(**({"future": {key: values[5:6] for key, values in inputs.items()}} if inputs else {}))
    expected = fit.model.predictive(inputs | columns)
    np.testing.assert_allclose(forecast.means[0], expected.means[5])
    np.testing.assert_allclose(forecast.quantile(0.8)[0], expected.quantile(0.8)[5])


def test_zero_inflated_poisson_equals_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    table, design, predictor, rng = create_inputs()
    y = rng.poisson(5 * np.exp(predictor)) * (rng.random(ROW_COUNT) > special.expit(table["x"] - 1))
    fit = fit_one_state(lt.ZeroInflated(lt.Poisson(inputs=["x", "batch"]), inputs={"zero_probs": "x"}), table, y)
    expected = sm.ZeroInflatedPoisson(y, design, design[:, :2]).fit(disp=0, maxiter=200)
    assert fit.log_likelihood == pytest.approx(expected.llf, abs=1e-5)


def test_an_angle_is_predicted_at_its_inputs():
    emission = lt.Independent({"a": lt.VonMises([3], [5], inputs="x", input_coefficients=[1]), "b": lt.Poisson([2])})
    means = lt.HMM(1, emission, [[1]], [1]).predictive({"a": [0, 0], "b": [1, 1], "x": [-1, 1]}).means
    np.testing.assert_allclose(means, [[2, 2], [4 - 2 * np.pi, 2]])


def test_states_that_differ_only_in_slope_are_found():
    table, _, _, rng = create_inputs()
    states = np.arange(ROW_COUNT) // 40 % 2
    y = rng.poisson(8 * np.exp(np.where(states, 0.6, -0.6) * table["x"]))
    fit = lt.fit(lt.HMM(2, lt.Poisson(inputs="x")), {"x": table["x"], "y": y})
    np.testing.assert_allclose(np.sort(fit.model.emission.input_coefficients.ravel()), [-0.6, 0.6], atol=0.08)


def test_rounded_data_bounds_the_density():
    y = np.r_[np.full(100, 2.0), np.random.default_rng(0).gamma(20, 0.5, 100).round()]
    fit = lt.fit(lt.HMM(2, lt.Gamma(inputs="x")), {"y": y, "x": create_inputs()[0]["x"][:200]})
    assert fit.log_likelihood < 0
    assert fit.model.decode({"y": y, "x": np.zeros(200)}).states[:100].sum() == 0


def test_a_scale_that_shrinks_onto_one_row_is_not_accepted():
    x = np.linspace(0, 1, 12)
    y = np.r_[np.random.default_rng(0).normal(size=11), 0.0]
    emission = lt.Gaussian(
        [0], [1], inputs={"covariances": "x"}, input_coefficients=[-40], fixed="input_coefficients.covariances"
    )
    with pytest.warns(lt.FitWarning, match="collapsed"):
        assert lt.fit(lt.HMM(1, emission), {"x": x, "y": y}).degenerate


def test_levels_apply_to_every_file_and_label_the_parameters(tmp_path):
    table, _, predictor, rng = create_inputs()
    frame = pd.DataFrame({"batch": np.sort(table["batch"]), "y": rng.poisson(np.exp(predictor))})
    for i in range(4):
        frame[100 * i : 100 * (i + 1)].to_parquet(tmp_path / f"{i}.parquet")
    fit = lt.fit(lt.HMM(1, lt.Poisson(inputs="batch")), frame)
    assert fit.model.log_likelihood(tmp_path) == pytest.approx(fit.log_likelihood)
    assert list(fit.parameters()["term"])[-2:] == ["batch=b", "batch=c"]
    assert repr(lt.Binomial(3, inputs="batch")) == "Binomial(trials=3, inputs=('batch',))"


def test_parameters_are_replaced_on_their_own_scale():
    emission = lt.Poisson([1, 2], inputs="x", input_coefficients=[0, 1])
    assert emission.replace_unchecked(rates=np.array([[3.0], [4.0]])) == lt.Poisson(
        [3, 4], inputs="x", input_coefficients=[0, 1]
    )


def test_unset_options_give_the_plain_family():
    assert lt.Poisson(inputs=[], exposure=None, tied=False) == lt.Poisson()
    with pytest.raises(TypeError, match="input"):
        lt.Poisson(input="x")


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: lt.Poisson(inputs={"means": "x"}), "can apply to rates"),
        (lambda: lt.Gamma(tied="rates"), "means, shapes"),
        (lambda: lt.Gamma(shapes=[1, 2], tied="shapes"), "equal in all states"),
        (lambda: lt.Bernoulli(exposure="depth"), "positive mean"),
        (lambda: lt.Bernoulli(inputs="x", prior=lt.Dirichlet(2)), "prior"),
        (lambda: lt.Poisson([0, 1], inputs="x"), "strictly inside"),
        (lambda: lt.Autoregressive(inputs={"covariances": "x"}), "only to offsets"),
        (lambda: lt.Poisson(inputs="x", levels={"x": ["a"]}), "distinct"),
    ],
)
def test_invalid_models_are_rejected(create, message):
    with pytest.raises(lt.ModelError, match=message):
        create()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch": ["a", "d"]}, '"d" at row 1'),
        ({"batch": ["a", None]}, "no value at row 1"),
        ({"depth": [1, 0]}, "not positive at row 1"),
        ({"y": [1, 0.5]}, "0.5 at row 1"),
    ],
)
def test_invalid_data_is_rejected(changes, message):
    emission = lt.Poisson([1], inputs="batch", levels={"batch": ["a", "b"]}, input_coefficients=[1], exposure="depth")
    with pytest.raises(lt.DataError, match=message):
        lt.HMM(1, emission, [[1]], [1]).log_likelihood({"y": [1, 2], "batch": ["a", "b"], "depth": [1, 2]} | changes)
