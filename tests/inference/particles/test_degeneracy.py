"""Every operation warns once when the effective sample size falls to about 1."""

import warnings

import numpy as np
import pytest

import latentia as lt

MODELS = {
    "linear": lt.LinearGaussian(1, 1, 0.1, 0.1, 0, 1),
    "nonlinear": lt.NonlinearGaussian(1, lambda x: x + np.tanh(x), 0.1, 0.1, 0, 1),
    "general": lt.StateSpace(
        lambda rng: rng.normal(),
        lambda x, rng: x + 0.3 * rng.normal(),
        lambda y, x: -5 * (y[0] - x[0]) ** 2,
        lambda x, rng: x + 0.3 * rng.normal(),
    ),
}
OPERATIONS = ("log_likelihood", "filter", "smooth", "sample_states", "predictive", "residuals", "forecast")
METHOD, MESSAGE = lt.Particles(500, seed=1), r"effective sample size fell to 1\.\d of 500 particles at row 5"
Y = np.r_[np.zeros(5), 400, np.zeros(3)]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation_warns_only_for_degenerate_weights(name, operation):
    run, options = getattr(MODELS[name], operation), {"steps": 2} if operation == "forecast" else {}
    with warnings.catch_warnings(action="error"):
        run(Y[:5], method=METHOD, **options)
    with warnings.catch_warnings(record=True, action="always") as records:
        run(Y, method=METHOD, **options)
    (record,) = (record for record in records if "effective sample size" in str(record.message))
    assert "at row 5" in str(record.message)
    assert record.filename == __file__


@pytest.mark.filterwarnings("ignore:The smoothed paths")
def test_results_report_the_effective_sample_size():
    with pytest.warns(UserWarning, match=MESSAGE):
        filtered, smoothed = (run(Y, method=METHOD) for run in (MODELS["linear"].filter, MODELS["linear"].smooth))
    np.testing.assert_array_equal(smoothed.ess, filtered.ess)
    assert filtered.ess[5] < 2 < filtered.ess[:5].min()


def test_stream_warns_with_its_own_row_number():
    stream = MODELS["linear"].stream(method=METHOD)
    stream.update(Y[:5])
    with pytest.warns(UserWarning, match=MESSAGE):
        stream.update(Y[5])
    with pytest.warns(UserWarning, match=MESSAGE):
        stream.forecast(2)
