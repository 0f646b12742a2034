"""The switching-mean autoregression, against path enumeration and Hamilton's published estimates."""

import itertools
import pickle

import numpy as np
import pytest
from scipy import special, stats
from support import assert_gradient_matches_differences, read_dataset, run_plain_em

import latentia as lt
from latentia.emissions.cells import integrate_over_cells
from latentia.estimation.factory import create_objective
from latentia.inference.hmm import expanded

ROW_COUNT, ORDER = 7, 2
MEANS, SLOPES = np.array([[-1.0, 0.5], [1.5, 0.0]]), np.array([[[0.4], [0.0]], [[-0.3], [0.8]]])
COEFFICIENTS = np.random.default_rng(0).normal(0, 0.3, (2, 2, 2 * ORDER))
COVARIANCES = np.array([[[1.0, 0.3], [0.3, 0.8]], [[0.5, -0.1], [-0.1, 1.2]]])
LOGISTIC = lt.Logistic("x", offsets=[[0, -1], [-0.5, 0]], coefficients=[[0, 0.8], [-0.6, 0]])
CHAINS = {
    "constant": ([[0.8, 0.2], [0.3, 0.7]], [0.4, 0.6]),
    "stationary logistic": (LOGISTIC, "stationary"),
    "initial inputs": ([[0.8, 0.2], [0.3, 0.7]], lt.Initial(inputs="x", offsets=[0, 0.3], coefficients=[0, 1.5])),
}


def create_model(chain):
    emission = lt.Autoregressive(
        ORDER,
        form="mean",
        means=MEANS,
        coefficients=COEFFICIENTS,
        covariances=COVARIANCES,
        inputs="x",
        input_coefficients=SLOPES,
    )
    return lt.HMM(2, emission, *CHAINS[chain])


def create_table(row_count, seed=1):
    return dict(zip(("a", "b", "x"), np.random.default_rng(seed).normal(size=(3, row_count)), strict=True))


def enumerate_paths(model, table):
    y, x = np.column_stack([table["a"], table["b"]]), table["x"]
    if model.transitions.is_time_varying:
        matrices = model.transitions.at({"x": x})
        initial = np.linalg.matrix_power(matrices[0], 500)[0]
    else:
        matrices = [model.transitions.matrix] * len(y)
        initial = special.softmax([0, 0.3 + 1.5 * x[0]]) if model.initial.input_names else model.initial.probs
    paths = np.array(list(itertools.product(range(2), repeat=len(y))))
    deviations = y - MEANS[paths] - SLOPES[paths, :, 0] * x[:, None]
    log_probs = np.log(initial[paths[:, 0]])
    for t in range(1, len(y)):
        log_probs += np.log(matrices[t][paths[:, t - 1], paths[:, t]])
        if t >= ORDER:
            lags = np.concatenate([deviations[:, t - 1], deviations[:, t - 2]], axis=1)
            errors = deviations[:, t] - np.matvec(COEFFICIENTS[paths[:, t]], lags)
            log_probs += np.choose(paths[:, t], [stats.multivariate_normal(cov=c).logpdf(errors) for c in COVARIANCES])
    return paths, log_probs, initial


@pytest.mark.parametrize("max_cells", [0, 1 << 24])
@pytest.mark.parametrize("chain", CHAINS)
def test_inference_matches_enumeration(chain, max_cells, monkeypatch):
    monkeypatch.setattr(expanded, "_MAX_DIRECT_CELLS", max_cells)
    model, table = create_model(chain), create_table(ROW_COUNT)
    paths, log_probs, initial = enumerate_paths(model, table)
    posterior, indicators = special.softmax(log_probs), np.eye(2)[paths]
    assert model.log_likelihood(table) == pytest.approx(special.logsumexp(log_probs), abs=1e-10)
    smoothed, filtered, decoded = model.smooth(table, pairs=True), model.filter(table), model.decode(table)
    np.testing.assert_allclose(smoothed.probs, np.tensordot(posterior, indicators, 1), atol=1e-12)
    pair_probs = np.einsum("p,pti,ptj->tij", posterior, indicators[:, :-1], indicators[:, 1:])
    np.testing.assert_allclose(smoothed.pair_probs[1:], pair_probs, atol=1e-12)
    np.testing.assert_allclose(filtered.probs[-1], smoothed.probs[-1], atol=1e-12)
    np.testing.assert_allclose(filtered.predicted[0], initial, atol=1e-12)
    assert decoded.states.tolist() == paths[log_probs.argmax()].tolist()
    assert decoded.log_prob == pytest.approx(log_probs.max())
    if chain == "constant":
        best = [decoding.states.tolist() for decoding in model.decode_n_best(table, 3)]
        assert best == paths[np.argsort(-log_probs)[:3]].tolist()
    np.testing.assert_allclose(model.sample_states(table, 4000, seed=0).mean(axis=0), smoothed.probs[:, 1], atol=0.04)


@pytest.mark.parametrize("chain", CHAINS)
def test_forecasts_streams_and_saved_files_agree_with_the_filter(chain, tmp_path):
    model, table = create_model(chain), create_table(12)
    past, future = {name: values[:-1] for name, values in table.items()}, {"x": table["x"][-1:]}
    stream = model.stream()
    probs = [stream.update({name: values[t] for name, values in past.items()}).probs for t in range(11)]
    np.testing.assert_allclose(probs, model.filter(past).probs, atol=1e-12)
    stream.save(tmp_path / "stream.json")
    predictive = model.predictive(table)
    for forecast in model.forecast(past, future=future), lt.load(tmp_path / "stream.json").forecast(future=future):
        np.testing.assert_allclose(forecast.means[0], predictive.means[-1], atol=1e-12)
        np.testing.assert_allclose(forecast.covariances[0], predictive.covariances[-1], atol=1e-12)
        np.testing.assert_allclose(forecast.probs[0], predictive.probs[-1], atol=1e-12)
    assert lt.load(tmp_path / "stream.json").model == pickle.loads(pickle.dumps(model)) == model


def test_samples_have_standard_normal_residuals():
    model, inputs = create_model("stationary logistic"), create_table(4000)["x"]
    sample = model.sample({"x": inputs}, seed=0)
    residuals = np.asarray(model.residuals(lt.Data(sample.observations, inputs={"x": inputs})))[ORDER:]
    assert set(sample.states) == {0, 1}
    assert stats.kstest(residuals[:, 0], "norm").pvalue > 0.01


@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
@pytest.mark.parametrize("chain", CHAINS)
def test_gradient_and_m_step_with_missing_cells_and_many_sequences(chain, any_tiles, monkeypatch):
    table = create_table(120)
    table["a"][[5, 70]] = table["b"][[70, 90]] = np.nan
    data, model = lt.Data(table, lengths=[20] * 6), create_model(chain)
    objective = create_objective(model, data, None)
    assert_gradient_matches_differences(objective, objective.base_model)
    direct = run_plain_em(model, data, 3).log_likelihood
    monkeypatch.setattr(expanded, "_MAX_DIRECT_CELLS", 0)
    assert run_plain_em(model, data, 3).log_likelihood == pytest.approx(direct, abs=1e-7)
    assert direct > model.log_likelihood(data)


def test_histories_whose_probabilities_underflow_are_exact():
    emission = lt.Autoregressive(1, form="mean", means=[0, 40], coefficients=[0, 0], covariances=[1, 1])
    model = lt.HMM(2, emission, [[0.5, 0.5], [0, 1]], [1, 0])
    expected = lt.HMM(2, lt.Gaussian([0, 40], [1, 1]), [[0.5, 0.5], [0, 1]], [1, 0])
    assert model.log_likelihood([0, 40, 0, 0]) == pytest.approx(expected.log_likelihood([np.nan, 40, 0, 0]))


def test_selection_on_rounded_data_scores_the_histories():
    emission = lt.Autoregressive(1, form="mean", means=[0, 40], coefficients=[0.7, 0.7], covariances=[25, 25])
    model = lt.HMM(2, emission, [[0.9, 0.1], [0.1, 0.9]], "stationary")
    y = model.sample(200, seed=0).observations.round()
    cell_model = model.replace_unchecked(emission=integrate_over_cells(emission, {0: 1.0}))
    assert cell_model.log_likelihood(y) == pytest.approx(model.log_likelihood(y), abs=0.2)


def test_labels_identify_the_states():
    emission = lt.Autoregressive(1, form="mean", means=[3, 0], coefficients=[0.6, 0.6], covariances=[1, 1])
    sample = lt.HMM(2, emission, [[0.9, 0.1], [0.1, 0.9]], [1, 0]).sample(600, seed=0)
    labels = np.where(np.arange(600) % 3, np.nan, sample.states)
    fit = lt.fit(lt.HMM(2, lt.Autoregressive(1, form="mean")), lt.Data(sample.observations, labels=labels))
    np.testing.assert_allclose(fit.model.emission.means[:, 0], [3, 0], atol=0.4)


def test_hamilton_estimates_and_probabilities():
    table = read_dataset("hamilton_gnp.csv")
    emission = lt.Autoregressive(4, form="mean", tied=["coefficients", "covariances"])
    fit = lt.fit(lt.HMM(2, emission, initial="stationary"), table["growth"])
    emission = fit.model.emission
    assert fit.log_likelihood == pytest.approx(-181.26339, abs=1e-5)
    assert fit.n_params == 9
    np.testing.assert_allclose(emission.means[:, 0], [-0.358811, 1.163516], atol=1e-4)
    np.testing.assert_allclose(emission.coefficients[1, 0], [0.013486, -0.057521, -0.246983, -0.212923], atol=1e-4)
    np.testing.assert_allclose(emission.covariances.ravel(), 0.591368, atol=1e-4)
    np.testing.assert_allclose(fit.model.transitions.matrix.diagonal(), [0.754673, 0.904085], atol=1e-4)
    smoothed = fit.model.smooth(table["growth"]).probs[4:, 1]
    np.testing.assert_allclose(smoothed, table["eviews_smoothed_high"][4:], atol=2e-4)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: lt.Autoregressive(form="level"), "form"),
        (lambda: lt.Autoregressive(means=[0, 1]), "takes means"),
        (lambda: lt.Autoregressive(form="mean", offsets=[0, 1]), "takes means"),
        (lambda: lt.HMM(3, lt.Autoregressive(12, form="mean")), "at most 1,024"),
        (lambda: lt.Mixture(2, lt.Autoregressive(form="mean")), "earlier states"),
        (lambda: lt.MixtureModel(2, lt.Autoregressive(form="mean")), "independent states"),
    ],
)
def test_invalid_models_are_rejected(create, message):
    with pytest.raises(lt.ModelError, match=message):
        create()
