"""Fits and results must not follow later edits to the caller's data."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import latentia as lt
from latentia.io import large

MODEL = lt.HMM(2, lt.Gaussian([0, 4], [1, 1]), [[0.95, 0.05], [0.05, 0.95]], "stationary")


def simulate_values(row_count=300):
    return MODEL.sample(row_count, seed=1).observations[:, 0].copy()


@pytest.mark.parametrize("model", [MODEL, lt.structural()], ids=["hmm", "kalman"])
@pytest.mark.parametrize("wrap", [np.asarray, lt.Data, lambda y: {"y": y}, lambda y: pd.Series(y, copy=False)])
def test_fit_ignores_later_edits(model, wrap):
    values = simulate_values()
    expected, fit = lt.fit(model, wrap(values.copy())), lt.fit(model, wrap(values))
    values[:] = np.arange(len(values))
    assert fit.notes == expected.notes
    assert_allclose(fit.model.log_likelihood(fit.data), fit.log_likelihood)
    assert_array_equal(fit.parameters().standard_error, expected.parameters().standard_error)


def test_fit_copies_inputs_times_and_labels():
    values, inputs, times = simulate_values(), np.cos(np.arange(300.0)), np.arange(300.0)
    labels = (values > 2).astype(float)
    fit = lt.fit(lt.HMM(2, lt.Gaussian(), lt.Logistic(0)), lt.Data(values, inputs=inputs, time=times, labels=labels))
    expected = pickle.loads(pickle.dumps(fit.data))
    for array in (values, inputs, times, labels):
        array[:] = 0
    for name in ("values", "inputs", "times", "labels"):
        assert_array_equal(getattr(fit.data, name), getattr(expected, name))


def test_selection_ignores_later_edits():
    values = simulate_values()
    selection = lt.select([lt.HMM(1, lt.Gaussian()), MODEL], values)
    values[:] = 0
    for fit in selection.fits:
        assert_allclose(fit.model.log_likelihood(fit.data), fit.log_likelihood)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_fit_of_large_data_detects_one_changed_cell(is_mapped, monkeypatch, tmp_path):
    monkeypatch.setattr(large, "LIMITS", large.Limits(loaded=100, partition=256))
    values = np.memmap(tmp_path / "y", float, "w+", shape=1000) if is_mapped else np.empty(1000)
    values[:] = simulate_values(1000)
    fit = lt.fit(MODEL, values)
    assert len(fit.data) == 1000
    values[501] += 1
    for action in (lambda: fit.data, fit.parameters, lambda: lt.plot(fit)):
        with pytest.raises(lt.DataError, match="has changed"):
            action()
    assert "Converged" in str(fit)


@pytest.mark.parametrize("row_count", [300, 40_000])
def test_lazy_predictions_ignore_later_edits(row_count):
    values = simulate_values(row_count)
    model = lt.fit(lt.HMM(1, lt.Autoregressive(1)), values[:300]).model
    expected, prediction = model.predictive(values).means, model.predictive(values)
    values[:] = 0
    assert_array_equal(prediction.means, expected)


@pytest.mark.parametrize("model", [MODEL, lt.LinearGaussian(1, 1, 1, 1)], ids=["hmm", "kalman"])
@pytest.mark.parametrize("method", ["filter", "smooth"])
def test_results_keep_short_data_and_reject_plots_of_changed_long_data(model, method):
    short, long = simulate_values(), simulate_values(40_000)
    short_result, long_result = (getattr(model, method)(values) for values in (short, long))
    short[:], long[:] = 0, 0
    assert_array_equal(short_result.data.values[:, 0], simulate_values())
    with pytest.raises(lt.DataError, match="has changed"):
        lt.plot(long_result)


def test_stream_ignores_a_reused_buffer():
    values = simulate_values()
    model = lt.fit(lt.HMM(1, lt.Autoregressive(2)), values).model
    stream, buffer = model.stream(), np.empty(100)
    for chunk in values.reshape(3, 100):
        buffer[:] = chunk
        result = stream.update(buffer)
    buffer[:] = 0
    assert_array_equal(result.data.values[:, 0], values[200:])
    assert_allclose(stream.forecast(2).means, model.forecast(values, 2).means)


def test_sample_ignores_later_edits_to_its_inputs():
    inputs = np.arange(5.0)
    model = lt.HMM(2, MODEL.emission, lt.Logistic("u", offsets=np.zeros((2, 2)), coefficients=np.eye(2)), [1, 0])
    sample = model.sample({"u": inputs}, seed=0)
    inputs[:] = 0
    assert_array_equal(sample.to_frame()["u"], np.arange(5.0))
