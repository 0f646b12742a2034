import itertools

import numpy as np
import pandas as pd
import pytest
from hmm_models import AR1, INITIAL, MATRIX, MODELS, VAR2, create_data, run_forecast, simulate_table
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import latentia as lt
from latentia.inference.hmm import feedback_forecast


@pytest.mark.parametrize("name", MODELS)
def test_first_step_equals_the_next_rows_prediction(name):
    model, frame = MODELS[name], simulate_table(name, 60)
    prediction, in_sample = (
        run_forecast(name, model, 59, 3, create_data(name, frame[:59])),
        model.predictive(create_data(name, frame)),
    )
    for extract in (lambda p: p.probs, lambda p: p.means, lambda p: p.covariances, lambda p: p.quantile(0.1)):
        assert_allclose(extract(prediction)[0], extract(in_sample)[-1], atol=1e-10)
    assert_allclose(prediction.cdf(0.5)[0], in_sample.cdf(0.5)[-1])


@pytest.mark.parametrize("name", ["gaussian", "poisson", "lagged inputs", "seasonal", "cyclic"])
def test_forecast_equals_the_prediction_of_missing_rows(name):
    model, frame = MODELS[name], simulate_table(name, 60).copy()
    frame.loc[50:, [column for column in frame if column.startswith("y")]] = np.nan
    prediction, in_sample = (
        run_forecast(name, model, 50, 10, create_data(name, frame[:50])),
        model.predictive(create_data(name, frame)),
    )
    assert_allclose(prediction.probs, in_sample.probs[50:])
    assert_allclose(prediction.quantile(0.7), in_sample.quantile(0.7)[50:])


@pytest.mark.parametrize("name", [name for name in MODELS if name != "letters"])
def test_joint_paths_match_the_forecast_marginals(name):
    prediction = run_forecast(name, MODELS[name], 60, 15, create_data(name, simulate_table(name, 60)))
    paths, standard_deviations = prediction.sample(6000, seed=1), np.sqrt(np.einsum("tdd->td", prediction.covariances))
    assert_allclose((paths.mean(axis=0) - prediction.means) / standard_deviations, 0, atol=0.05)
    assert_allclose(paths.std(axis=0), standard_deviations, rtol=0.05)
    high = prediction.quantile(0.9)
    assert_allclose((paths <= high).mean(axis=0), prediction.cdf(high), atol=0.017)


def test_joint_paths_preserve_state_persistence():
    model = lt.HMM(2, lt.Categorical(np.eye(2), symbols=["dry", "wet"]), MATRIX, INITIAL)
    wet = model.forecast(["dry", "wet"], 2).sample(400_000, seed=0)[:, :, 0] == "wet"
    assert_allclose(wet.all(axis=1).mean(), 0.65**2, atol=0.003)


def enumerate_forecast_paths(y, steps, context_end):
    """Forecast VAR2 with one joint Gaussian per state path. Row `context_end` ends the last complete context."""
    model, n = MODELS["autoregressive"], len(y) - context_end - 1 + steps
    cells = np.append(y[context_end + 1 :], np.full((steps, 2), np.nan))
    observed_mask, results = ~np.isnan(cells), []
    for path in itertools.product(range(2), repeat=n):
        system, shift, noise = (
            np.eye(2 * n + 4),
            np.append(y[context_end - 1 : context_end + 1], np.zeros(2 * n)),
            np.zeros((2 * n + 4,) * 2),
        )
        for t, k in enumerate(path):
            block = slice(2 * t + 4, 2 * t + 6)
            system[block, 2 * t : 2 * t + 4] = -VAR2.coefficients[k][:, [2, 3, 0, 1]]
            shift[block], noise[block, block] = VAR2.offsets[k], VAR2.covariances[k]
        inverse = np.linalg.inv(system)[4:]
        mean, covariance = inverse @ shift, inverse @ noise @ inverse.T
        weight = (model.filter(y[: context_end + 1]).probs[-1] @ MATRIX)[path[0]] * MATRIX[path[:-1], path[1:]].prod()
        if observed_mask.any():
            weight *= stats.multivariate_normal(mean[observed_mask], covariance[observed_mask][:, observed_mask]).pdf(
                cells[observed_mask]
            )
            gain = np.linalg.solve(covariance[observed_mask][:, observed_mask], covariance[observed_mask]).T
            mean, covariance = (
                mean + gain @ (cells - mean)[observed_mask],
                covariance - gain @ covariance[observed_mask],
            )
        results.append((weight, mean[-2:], covariance[-2:, -2:]))
    weights, means, covariances = map(np.array, zip(*results, strict=True))
    return weights / weights.sum(), means, covariances


@pytest.mark.parametrize("missing_cells", [[], [(-1, 0), (-1, 1)], [(-1, 1)], [(-3, 0), (-2, 0), (-2, 1)]])
def test_switching_autoregression_is_exact_after_missing_cells(missing_cells):
    y = simulate_table("autoregressive", 30).to_numpy().copy()
    for cell in missing_cells:
        y[cell] = np.nan
    prediction = MODELS["autoregressive"].forecast(y, 3)
    weights, means, covariances = enumerate_forecast_paths(y, 3, 29 + (missing_cells[0][0] if missing_cells else 0))
    offsets = means - weights @ means
    assert_allclose(prediction.means[-1], weights @ means)
    assert_allclose(prediction.covariances[-1], np.tensordot(weights, covariances, 1) + offsets.T * weights @ offsets)
    assert_allclose(
        weights @ stats.norm.cdf(prediction.quantile(0.05)[-1], means, np.einsum("pdd->pd", covariances) ** 0.5), 0.05
    )
    assert_allclose(np.cov(prediction.sample(20_000, seed=0)[:, 0].T), prediction.covariances[0], atol=0.08)


@pytest.mark.parametrize("name", ["gaussian", "autoregressive", "driven"])
def test_forecast_intervals_have_nominal_coverage(name, monkeypatch):
    """Forecast two steps after each of many segments of one long sample."""
    monkeypatch.setattr(feedback_forecast, "MAX_PATH_COUNT", 2000)
    frame = simulate_table(name, 3000)
    y, count = frame.to_numpy(), 500 if name == "gaussian" else 150
    ends = np.arange(1, count + 1) * (3000 // count)
    segments = pd.concat([frame[end - 6 : end - 2] for end in ends])
    prediction = MODELS[name].forecast(create_data(name, segments, lengths=[4] * count), 2)
    levels = prediction.cdf(np.repeat(y[ends - 1], 2, axis=0))[1::2]
    assert_allclose(((levels > 0.05) & (levels < 0.95)).mean(), 0.9, atol=2.6 * 0.3 / count**0.5)


@pytest.mark.parametrize("emission", [lt.Gaussian([-1, 2], [1, 1]), AR1])
def test_each_sequence_is_forecast_under_its_own_key_and_dates(emission):
    model, days = lt.HMM(2, emission, MATRIX, INITIAL), pd.date_range("2021-02-25", periods=9)
    frame = pd.DataFrame({"who": list("ababa"), "day": days[[0, 0, 1, 1, 2]], "y": [1.0, -2, 3, -1, 2]})
    data = lt.Data(frame, by="who", time="day", step="1d")
    results = model.forecast(data, 4).to_frame()
    assert results["who"].tolist() == list("aaaabbbb")
    assert_array_equal(results["day"], days[[3, 4, 5, 6, 2, 3, 4, 5]])
    assert_allclose(results["y_q05"][4:], model.forecast([-2, -1], 4).quantile(0.05)[:, 0])
    subset = model.forecast(data, future=results.iloc[[5, 3, 7], :2])
    pd.testing.assert_frame_equal(subset.to_frame(), results.iloc[[5, 3, 7]])
    assert subset.sample(2).shape == (2, 3, 1)


def test_forecast_errors_name_their_cause():
    with pytest.raises(lt.DataError, match='input "u" has no value at row 0'):
        MODELS["inputs"].forecast(simulate_table("inputs", 60), 3)
    with pytest.raises(lt.DataError, match=r"2 complete row.*ends at row 0"):
        MODELS["autoregressive"].forecast([[1.0, 2]], 3)
    explosive = lt.HMM(1, lt.Autoregressive(coefficients=[9], offsets=[0], covariances=[1]), [[1]], [1])
    with pytest.raises(lt.ModelError, match="unstable"):
        explosive.forecast([1.0], 400)


def test_simulated_forecasts_advance_a_context_of_several_rows():
    emission = lt.Mixture(1, lt.Autoregressive(2, coefficients=[[[0.5, 0.3]]], offsets=[0], covariances=[0.01]), [[1]])
    means = lt.HMM(1, emission, [[1]], [1]).forecast([10, 10, 10], 3).means
    np.testing.assert_allclose(means[:, 0], [8, 7, 5.9], atol=0.01)
