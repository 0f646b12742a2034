"""device="cuda" against high-precision answers and the CPU. Without a GPU, Numba's simulator runs the kernels."""

import importlib.util
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import create_random_hmm, create_random_matrix, load_precision_cases

import latentia as lt
from latentia.inference.hmm import forward_backward

try:
    from latentia.backends.cuda import dataset as device_dataset
    from latentia.backends.cuda import runtime
except lt.ModelError as error:
    pytest.skip(str(error), allow_module_level=True)

requires_hardware = pytest.mark.skipif(runtime.IS_SIMULATED, reason="requires a GPU and the cuda extra")
ROW_COUNT = 90 if runtime.IS_SIMULATED else 30_000
MATRIX = create_random_matrix(np.random.default_rng(0), 3)
LEFT_TO_RIGHT = [[0.97, 0.03, 0], [0, 0.97, 0.03], [0, 0, 1]]
INITIAL = [0.5, 0.3, 0.2]


def create_gaussian(column_count, **options):
    emission = create_random_hmm(np.random.default_rng(1), 3, column_count).emission
    identity = np.eye(column_count) if options else 1
    return lt.Gaussian(emission.means, emission.covariances * identity, **options)


def create_autoregression():
    rng, base = np.random.default_rng(2), create_gaussian(2)
    slopes = {"coefficients": 0.2 * rng.normal(size=(3, 2, 4)), "input_coefficients": rng.normal(size=(3, 2, 1))}
    return lt.Autoregressive(2, offsets=base.means, covariances=base.covariances, inputs=["u"], **slopes)


MODELS = {
    "gaussian": lt.HMM(3, create_gaussian(3), MATRIX, INITIAL),
    "diagonal": lt.HMM(3, create_gaussian(3, structure="diagonal"), MATRIX, "stationary"),
    "left_to_right": lt.HMM(3, create_gaussian(3), LEFT_TO_RIGHT, [1, 0, 0]),
    "autoregressive": lt.HMM(3, create_autoregression(), MATRIX, INITIAL),
    "poisson": lt.HMM(3, lt.Poisson([[1, 9], [4, 4], [12, 0.5]]), MATRIX, INITIAL),
    "categorical": lt.HMM(3, lt.Categorical(create_random_matrix(np.random.default_rng(3), 3)), MATRIX, INITIAL),
    "eleven_states": create_random_hmm(np.random.default_rng(4), 11, 1),
}


def simulate_sources(model, missing_fraction=0.1):
    """Return equal ragged datasets on the CPU and on the device."""
    rng = np.random.default_rng(5)
    inputs = {"u": rng.normal(size=ROW_COUNT)} if model.emission.input_names else None
    y = model.sample(pd.DataFrame(inputs) if inputs else ROW_COUNT, seed=1).observations.astype(float)
    y[rng.random(y.shape) < missing_fraction] = np.nan
    return [lt.Data(y, lengths=[1, 20, ROW_COUNT - 21], inputs=inputs, device=name) for name in ("cpu", "cuda")]


@pytest.fixture
def disable_cpu_recursions(monkeypatch):
    """Return a function after whose call a fallback to the CPU engine fails the test."""

    def fail_test(*arguments, **options):
        pytest.fail("The CPU recursions ran.")

    return lambda: monkeypatch.setattr(forward_backward, "TilePass", fail_test)


@pytest.mark.parametrize("case", load_precision_cases("hmm.json"))
def test_hard_cases_match_high_precision(case, disable_cpu_recursions):
    emission = lt.Gaussian(case["means"], case["covariances"])
    model = lt.HMM(len(case["matrix"]), emission, case["matrix"], case["initial"])
    data = lt.Data(case["y"], lengths=case.get("lengths"), device="cuda")
    disable_cpu_recursions()
    filtered, rtol, atol = model.filter(data), case.get("log_rtol", 1e-8), case.get("prob_atol", 1e-6)
    assert_allclose(filtered.log_likelihood, case["log_likelihood"], rtol=rtol)
    assert_allclose(model.decode(data).log_prob, case["viterbi_log_prob"], rtol=rtol)
    assert_allclose(filtered.probs[case["rows"]], case["filtered"], rtol=0, atol=atol)
    assert_allclose(model.smooth(data).probs[case["rows"]], case["smoothed"], rtol=0, atol=atol)


@pytest.mark.parametrize("name", MODELS)
def test_inference_equals_the_cpu(name, disable_cpu_recursions):
    def run_operations(data):
        filtered, smoothed, decoded = model.filter(data), model.smooth(data, pairs=True), model.decode(data)
        totals = model.log_likelihood(data), decoded.log_prob
        arrays = filtered.probs, filtered.predicted, filtered.log_densities, smoothed.probs, smoothed.pair_probs
        return *arrays, totals, decoded.states

    model = MODELS[name]
    host_data, device_data = simulate_sources(model, 0 if name == "categorical" else 0.1)
    expected = run_operations(host_data)
    disable_cpu_recursions()
    for actual_array, expected_array in zip(run_operations(device_data), expected, strict=True):
        assert_allclose(actual_array, expected_array, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "eleven_states"])
@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
def test_em_equals_the_cpu_and_repeats_exactly(name, disable_cpu_recursions):
    def run_em(data):
        return lt.fit(MODELS[name], data, max_iter=2, tol=0, accelerate=False).model

    host_data, device_data = simulate_sources(MODELS[name])
    expected = run_em(host_data).get_parameters()
    disable_cpu_recursions()
    actual = run_em(device_data)
    for key, value in actual.get_parameters().items():
        assert_allclose(value, expected[key], rtol=1e-7, atol=1e-10, err_msg=key)
    assert run_em(device_data) == actual


def test_precomputed_log_likelihoods_equal_the_cpu(disable_cpu_recursions):
    table = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
    table[::7, 1], table[5] = -np.inf, np.nan
    model = lt.HMM(3, lt.LogLikelihoods(), MATRIX, INITIAL)
    expected = model.smooth(table).probs
    disable_cpu_recursions()
    assert_allclose(model.smooth(lt.Data(table, device="cuda")).probs, expected, atol=1e-12)


def test_narrow_distant_state_keeps_its_variance():
    y = np.repeat([0.0, 1e5], 30) + 1e-3 * np.random.default_rng(0).normal(size=60)
    model = lt.HMM(2, lt.Gaussian([-50, 1e5 + 50], [100, 100], prior=None), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
    fit = lt.fit(model, lt.Data(y, device="cuda"), max_iter=1, tol=0, accelerate=False)
    assert_allclose(fit.model.emission.covariances.ravel(), y.reshape(2, 30).var(axis=1), rtol=1e-6)


def test_other_models_run_on_the_host():
    y = np.random.default_rng(0).normal(size=50)
    transitions = lt.Logistic(["u"], offsets=[[0, -2], [-1, 0]], coefficients=[[0, 1], [2, 0]])
    for model in (lt.HMM(2, lt.Gaussian([0, 1], [1, 1]), transitions, [0.5, 0.5]), lt.LinearGaussian(1, 1, 1, 1)):
        actual, expected = (model.log_likelihood(lt.Data(y, inputs={"u": y[::-1]}, device=d)) for d in ("cuda", "cpu"))
        assert actual == expected


@pytest.mark.parametrize(
    ("emission", "value"), [(lt.Poisson([1, 2]), -3), (lt.Poisson([0, 0]), 2), (lt.Gaussian([0, 1], [1, 1]), np.inf)]
)
def test_invalid_and_impossible_rows_are_named(emission, value):
    y = np.where(np.arange(40) == 17, value, 0.0)
    with pytest.raises(lt.DataError) as raised:
        lt.HMM(2, emission, [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5]).smooth(lt.Data(y, device="cuda"))
    assert raised.value.row == 17


def test_rows_are_uploaded_once_and_a_pickled_fit_runs_on_the_host(monkeypatch):
    model, uploads, upload = MODELS["poisson"], [], device_dataset.copy_to_device
    monkeypatch.setattr(device_dataset, "copy_to_device", lambda array: uploads.append(array) or upload(array))
    data = simulate_sources(model)[1]
    fit = lt.fit(model, data, max_iter=1, tol=0)
    states = fit.model.decode(data).states
    assert len(uploads) == 1
    restored = pickle.loads(pickle.dumps(fit))
    assert_array_equal(restored.model.decode(restored.data).states, states)


def test_insufficient_memory_is_rejected_with_the_sizes(monkeypatch):
    monkeypatch.setattr(device_dataset, "get_available_memory", lambda: 1000)
    with pytest.raises(lt.DataError, match=r"1,000 rows requires .* GB of device memory, but 1e-06 GB"):
        MODELS["gaussian"].log_likelihood(lt.Data(np.zeros((1000, 3)), device="cuda"))


def test_command_line_fit_equals_the_cpu(tmp_path):
    y = MODELS["poisson"].sample(40, seed=1).observations
    pd.DataFrame(y, columns=["a", "b"]).to_csv(tmp_path / "counts.csv", index=False)
    MODELS["poisson"].save(tmp_path / "start.json")
    arguments = [
        "fit",
        "counts.csv",
        "--model",
        "start.json",
        "--max-iter",
        "2",
        "--tol",
        "0",
        "--device",
        "cuda",
        "--out",
        "fitted.json",
    ]
    subprocess.run([sys.executable, "-m", "latentia.cli", *arguments], cwd=tmp_path, check=False)
    expected = lt.fit(MODELS["poisson"], y, max_iter=2, tol=0).model
    assert_allclose(lt.load(tmp_path / "fitted.json").emission.rates, expected.emission.rates, rtol=1e-8)


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="the cuda extra is installed")
def test_missing_extra_is_named():
    code = "import latentia as lt; lt.Data([1.0], device='cuda')"
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "0"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert 'requires the optional extra "cuda"' in result.stderr


@requires_hardware
@pytest.mark.parametrize("library", ["cupy", "torch", "jax.numpy"])
def test_device_arrays_enter_by_dlpack(library):
    model = MODELS["gaussian"]
    y = model.sample(ROW_COUNT, seed=1).observations.astype(np.float32)
    array = pytest.importorskip(library).from_dlpack(runtime.copy_to_device(y))
    assert_array_equal(model.decode(array).states, model.decode(y).states)
