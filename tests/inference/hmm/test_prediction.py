import pickle

import numpy as np
import pytest
from hmm_models import INITIAL, MATRIX, MODELS, create_data, simulate_table
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import latentia as lt


@pytest.mark.parametrize("name", MODELS)
def test_predictions_are_independent_of_later_rows(name):
    model, frame = MODELS[name], simulate_table(name, 60)
    other = frame.copy()
    other.loc[40:, frame.columns[-1]] = simulate_table(name, 60, seed=1).iloc[40:, -1]
    original, modified = (model.predictive(create_data(name, rows)) for rows in (frame, other))
    for extract in (lambda p: p.probs, lambda p: p.means, lambda p: p.covariances, lambda p: p.quantile(0.5)):
        assert_array_equal(extract(original)[:41], extract(modified)[:41])
        assert not np.array_equal(extract(original)[41:], extract(modified)[41:])
    assert_allclose(original.log_densities.sum(), model.log_likelihood(create_data(name, frame)))


@pytest.mark.parametrize("name", MODELS)
def test_residuals_are_independent_and_standard_normal(name):
    scores = MODELS[name].residuals(create_data(name, simulate_table(name, 3000)))[2:]
    for column in scores.T:
        assert stats.kstest(column, "norm").pvalue > 0.005
        assert abs(np.corrcoef(column[1:], column[:-1])[0, 1]) < 0.06


@pytest.mark.parametrize("name", ["gaussian", "autoregressive", "inputs", "driven"])
def test_predictive_intervals_have_nominal_coverage(name):
    frame = simulate_table(name, 3000)
    prediction, y = MODELS[name].predictive(create_data(name, frame)), frame.filter(like="y").to_numpy()[2:]
    low, high = prediction.quantile([0.05, 0.95])
    assert_allclose(((low[2:] < y) & (y < high[2:])).mean(axis=0), 0.9, atol=0.017)
    assert_allclose(prediction.cdf(low)[2:], 0.05, rtol=1e-10)
    assert_allclose(
        ((y - prediction.means[2:]) ** 2 / np.einsum("tdd->td", prediction.covariances[2:])).mean(), 1, 0.08
    )


@pytest.mark.parametrize("q", [1e-9, 0.05, 0.5, 0.999])
def test_quantiles_of_counts_are_exact(q):
    rates, counts = np.array([0.7, 900]), np.arange(1200)
    model = lt.HMM(2, lt.Poisson(rates), MATRIX, INITIAL)
    prediction = model.predictive(model.sample(50, seed=0).observations)
    cdf = prediction.probs @ stats.poisson.cdf(counts, rates[:, None])
    assert_array_equal(prediction.quantile(q)[:, 0], (cdf >= q).argmax(axis=1))
    assert_allclose(prediction.cdf(880.5)[:, 0], cdf[:, 880])


def test_quantiles_equal_noninteger_atoms():
    model = lt.HMM(2, lt.Categorical([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]], symbols=[-0.3, 0.1, 2.7]), MATRIX, INITIAL)
    assert_array_equal(model.predictive([0.1]).quantile([0.5, 0.55, 0.7]).ravel(), [-0.3, 0.1, 2.7])


@pytest.mark.parametrize("unit", [1e-100, 1, 1e100])
def test_tails_keep_their_precision_at_any_scale(unit):
    model = lt.HMM(2, lt.Gaussian([0, 0], np.array([1, 1]) * unit**2), MATRIX, INITIAL)
    y = np.array([-50, -9, 0.5, 12, 300])
    assert_allclose(model.residuals(y * unit)[:, 0], y)
    prediction = lt.HMM(2, lt.Gaussian([-unit, unit], np.array([1, 9]) * unit**2), MATRIX, INITIAL).predictive(y * unit)
    for q in (1e-12, 0.5, 0.9):
        assert_allclose(prediction.cdf(prediction.quantile(q)), q, rtol=1e-10)


def test_results_are_in_input_order():
    model, frame = MODELS["autoregressive"], simulate_table("autoregressive", 30).copy()
    frame.iloc[10, 0] = np.nan
    data, sequence = lt.Data(frame, by=np.arange(30) % 2), frame[::2]
    x = np.arange(60).reshape(30, 2) / 30
    assert_allclose(model.predictive(data).cdf(x)[::2], model.predictive(sequence).cdf(x[::2]))
    assert_allclose(model.residuals(data)[::2], model.residuals(sequence))
    assert np.isnan(model.residuals(sequence)).sum(axis=1).tolist() == [2, 2, 0, 0, 0, 1, 2, 2] + [0] * 7
    with_gaps = lt.Data([1, 0, 7], time=np.array([0, 1, 4]), step=1)
    filled = MODELS["poisson"].predictive([1, 0, np.nan, np.nan, 7])
    assert_allclose(MODELS["poisson"].predictive(with_gaps).to_frame(), filled.to_frame().iloc[[0, 1, 4]])


def test_frame_has_each_symbols_probability():
    frame = MODELS["letters"].predictive("ac").to_frame()
    assert list(frame) == ["y_prob_a", "y_prob_b", "y_prob_c", "prob_0", "prob_1"]
    assert_allclose(frame["y_prob_c"][1], np.exp(MODELS["letters"].filter("ac").log_densities[1]))


def test_frame_has_symbol_probabilities_beside_numeric_columns():
    emissions = {"n": lt.Poisson([1, 5]), "w": lt.Categorical([[0.9, 0.1], [0.2, 0.8]], symbols=["dry", "wet"])}
    model = lt.HMM(2, lt.Independent(emissions), [[0.5, 0.5], [0.5, 0.5]], [0.5, 0.5])
    frame = model.forecast({"n": [1], "w": ["dry"]}).to_frame()
    assert "w_mean" not in frame
    assert_allclose(frame[["n_mean", "w_prob_dry", "w_prob_wet"]], [[3, 0.55, 0.45]])


@pytest.mark.parametrize("q", [0.05, 0.3, 0.5, 0.95])
def test_quantiles_find_an_atom_at_zero_inside_a_density(q):
    model = lt.HMM(2, lt.ZeroInflated(lt.Gaussian([-2, 3], [1, 1]), [0.1, 0.4]), MATRIX, INITIAL)
    prediction = model.predictive(model.sample(60, seed=0).observations)
    below = prediction.probs @ (stats.norm.cdf(0, [-2, 3]) * [0.9, 0.6])
    at_zero, quantiles = (below < q) & (q <= below + prediction.probs @ [0.1, 0.4]), prediction.quantile(q)
    assert_array_equal(quantiles[:, 0] == 0, at_zero)
    assert_allclose(prediction.cdf(quantiles)[~at_zero], q)


def test_pickled_residuals_keep_their_model_and_data():
    scores = MODELS["gaussian"].residuals(simulate_table("gaussian", 20))
    copy = pickle.loads(pickle.dumps(scores))
    assert copy.model == scores.model and copy.to_frame().equals(scores.to_frame())


@pytest.mark.parametrize(
    ("emission", "frozen", "y"),
    [
        (lt.Gamma([6], [3]), stats.gamma(3, scale=2), 300),
        (lt.Beta([2], [50]), stats.beta(2, 50), 0.9),
        (lt.StudentT([1], [4], 20), stats.t(20, 1, 2), 300),
        (lt.LogNormal([0], [1]), stats.lognorm(1), 1e6),
        (lt.Poisson([3]), stats.poisson(3), 70),
        (lt.NegativeBinomial([2], [2]), stats.nbinom(2, 0.5), 200),
        (lt.Binomial(100, [0.1]), stats.binom(100, 0.1), 80),
        (lt.Categorical([[1 - 1e-18, 1e-18, 1e-19]]), None, 1),
        (lt.Independent([lt.Mixture(1, lt.ZeroInflated(lt.Gaussian([0], [1]), [0]), [[1]])]), stats.norm(), 20),
    ],
)
def test_large_scores_come_from_the_upper_tail(emission, frozen, y):
    low, high = stats.norm.isf(frozen.sf([y - hasattr(frozen, "pmf"), y]) if frozen else [1.1e-18, 1e-19])
    assert 8.5 < low - 1e-9 < lt.HMM(1, emission, [[1]], [1]).residuals([y])[0, 0] < high + 1e-9


def create_angle_model(shift, transitions=MATRIX):
    angles = lt.VonMises(np.array([2.9, 3.3, 3.6, 2.5]) - shift, [9, 4, 6, 20])
    emission = lt.Mixture(2, lt.Independent({"step": lt.Poisson([1, 5, 9, 3]), "turn": angles}), [[0.3, 0.7]] * 2)
    return lt.HMM(2, emission, transitions, INITIAL)


def test_angle_moments_and_residuals_are_rotation_invariant():
    y = create_angle_model(0).sample(2000, seed=1).observations
    y[5, 1] = np.pi
    tables = [{"step": y[:, 0], "turn": np.angle(np.exp(1j * (y[:, 1] - shift)))} for shift in (0, 3)]
    wrapped, unwrapped = create_angle_model(0).predictive(tables[0]), create_angle_model(3).predictive(tables[1])
    assert_allclose(wrapped.means[:, 1] % (2 * np.pi), unwrapped.means[:, 1] + 3)
    assert_allclose(wrapped.covariances, unwrapped.covariances)
    scores = create_angle_model(0).residuals(tables[0])
    assert_allclose(scores, create_angle_model(3).residuals(tables[1]), atol=1e-7)
    assert abs(scores[5, 1]) < 1 and stats.kstest(scores[:, 1], "norm").pvalue > 0.01


@pytest.mark.parametrize(
    "transitions",
    [MATRIX, lt.Logistic(["step"], lag=1, offsets=np.log(MATRIX), coefficients=np.zeros((2, 2, 1)))],
    ids=["exact", "simulated"],
)
def test_angle_forecast_has_the_circular_moments_of_its_paths(transitions):
    forecast = create_angle_model(0, transitions).forecast({"step": [4], "turn": [3.0]}, steps=2)
    steps, angles = forecast.sample(20_000, seed=1).T
    means = stats.circmean(angles, axis=1)
    assert_allclose(forecast.means[:, 1] % (2 * np.pi), means, atol=0.02)
    assert_allclose(forecast.covariances[:, 1, 1] ** 0.5, stats.circstd(angles, axis=1), atol=0.02)
    assert_allclose(forecast.covariances[:, 0, 1], (steps * np.sin(angles - means[:, None])).mean(axis=1), atol=0.06)
