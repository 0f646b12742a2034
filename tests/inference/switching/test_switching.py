"""The switching filters against enumeration, published values and the Kalman filter."""

import itertools
import pickle

import numpy as np
import pytest
from kalman_support import add_missing_values, assert_close, draw_linear_model
from model_cases import create_table
from scipy import special, stats
from support import create_random_matrix, read_dataset

import latentia as lt
from latentia.inference.switching import filter_pass

METHODS = pytest.mark.parametrize("method", [lt.Kim(), lt.IMM()], ids=repr)
MATRIX_NAMES = ("dynamics", "observation", "dynamics_cov", "observation_cov", "dynamics_offset", "observation_offset")


def draw_switching_model(rng, regime_count=2, n=2, d=2, **changes):
    regimes = [draw_linear_model(rng, n, d, **changes) for _ in range(regime_count)]
    return lt.SwitchingLinear(regimes, create_random_matrix(rng, regime_count), rng.dirichlet(np.ones(regime_count)))


def enumerate_mixture(model, y):
    """Return the exact log-likelihood, and smoothed regime probabilities, means and covariances."""
    paths, log_weights, results = list(itertools.product(range(len(model.regimes)), repeat=len(y))), [], []
    for path in paths:
        matrices = {name: [getattr(model.regimes[k], name) for k in path] for name in MATRIX_NAMES}
        first = model.regimes[path[0]]
        results.append(
            lt.LinearGaussian(**matrices, initial_mean=first.initial_mean, initial_cov=first.initial_cov).smooth(y)
        )
        prior = model.initial.probs[path[0]] * model.transitions.matrix[path[:-1], path[1:]].prod()
        log_weights.append(np.log(prior) + results[-1].log_likelihood)
    weights, means = special.softmax(log_weights), np.array([result.means for result in results])
    deviations = means - np.tensordot(weights, means, 1)
    moments = np.array([result.covariances for result in results]) + deviations[..., None] * deviations[..., None, :]
    indicators = np.eye(len(model.regimes))[np.array(paths)]
    return special.logsumexp(log_weights), *(np.tensordot(weights, x, 1) for x in (indicators, means, moments))


def create_manoeuvre_model(**options):
    dynamics, noise = np.kron(np.eye(2), [[1, 1], [0, 1]]), np.kron(np.eye(2), [[1 / 3, 1 / 2], [1 / 2, 1]])
    regimes = [
        lt.LinearGaussian(dynamics, np.eye(4)[::2], q * noise, np.eye(2), np.zeros(4), 10 * np.eye(4))
        for q in (0.01, 1)
    ]
    return lt.SwitchingLinear(regimes, [[0.95, 0.05], [0.1, 0.9]], [0.6, 0.4], **options)


def test_imm_reproduces_filterpy():
    table = read_dataset("imm_sim.csv")
    result = create_manoeuvre_model().filter(np.vstack([[np.nan] * 2, table[["obs_x", "obs_y"]]]), method=lt.IMM())
    assert result.log_likelihood == pytest.approx(-1791.660329, abs=1e-6)
    np.testing.assert_allclose(result.probs[1:, 1], table["p_manoeuvre"], atol=1e-8)
    np.testing.assert_allclose(result.means[1:], table[["x", "vx", "y", "vy"]], atol=1e-8)


def test_kim_reproduces_the_published_likelihood():
    y = 100 * np.diff(np.log(read_dataset("kim_gnp.csv")["gnp"]))
    arguments = [[1.260842, -0.353435], [1, 0]], [1, -1], [0.801414**2, 0], 0
    regimes = [
        lt.LinearGaussian(*arguments, initial_cov="stationary", observation_offset=mean)
        for mean in (-1.291663, 0.945767)
    ]
    model = lt.SwitchingLinear(regimes, [[0.442799, 0.557201], [0.049738, 0.950262]], "stationary")
    result = model.filter(y)
    assert [result.log_densities[22:].sum(), result.log_likelihood] == pytest.approx(
        [-178.915776, -219.349153], abs=1e-5
    )
    assert result.means[[22, 150], 0] == pytest.approx([4.3115, -0.1185], abs=1e-4)
    assert result.probs[[0, 150], 1] == pytest.approx([0.991728, 0.993551], abs=1e-6)
    # With no observation noise, each difference of the state is the row minus its regime's offset.
    smoothed = model.smooth(y)
    assert abs(smoothed.means @ [1, -1] + smoothed.probs @ [-1.291663, 0.945767] - y).max() < 0.5


@pytest.mark.parametrize("seed", range(3))
def test_kim_is_exact_on_two_rows(seed):
    rng = np.random.default_rng(seed)
    model, y = draw_switching_model(rng, 3), add_missing_values(rng, rng.normal(size=(2, 2)))
    (log_likelihood, *expected), result = enumerate_mixture(model, y), model.filter(y)
    assert_close(result.log_likelihood, log_likelihood)
    for actual, exact in zip((result.probs, result.means, result.covariances), expected, strict=True):
        assert_close(actual[-1], exact[-1])


@METHODS
def test_inference_is_exact_when_the_state_has_no_memory(method):
    rng = np.random.default_rng(1)
    model, y = draw_switching_model(rng, dynamics=np.zeros((2, 2))), add_missing_values(rng, rng.normal(size=(5, 2)))
    result = model.smooth(y, method=method)
    actual = result.log_likelihood, result.probs, result.means, result.covariances
    for value, expected in zip(actual, enumerate_mixture(model, y), strict=True):
        assert_close(value, expected)


@METHODS
def test_a_short_track_is_close_to_the_exact_mixture(method):
    rng = np.random.default_rng(2)
    regimes = [draw_linear_model(np.random.default_rng(0), 2, 2, dynamics_cov=q * np.eye(2)) for q in (0.1, 2)]
    model = lt.SwitchingLinear(regimes, create_random_matrix(rng, 2), [0.5, 0.5])
    y = model.sample(6, seed=rng).observations
    (log_likelihood, probs, means, _), result = enumerate_mixture(model, y), model.smooth(y, method=method)
    assert result.log_likelihood == pytest.approx(log_likelihood, abs=0.05)
    assert abs(result.probs - probs).max() < 0.1 and abs(result.means - means).max() < 0.15


@METHODS
@pytest.mark.parametrize("is_reachable", [True, False])
def test_equal_or_unreachable_regimes_give_the_kalman_filter(method, is_reachable, monkeypatch):
    monkeypatch.setattr(filter_pass, "_MAX_WINDOW_ROWS", 7)
    rng = np.random.default_rng(3)
    linear = draw_linear_model(rng, 3, 2, rows=20, dynamics_cov=np.diag([1.0, 0, 0]))
    if is_reachable:
        model = lt.SwitchingLinear([linear, linear], create_random_matrix(rng, 2), [0.3, 0.7])
    else:
        model = lt.SwitchingLinear([draw_linear_model(rng, 3, 2), linear], np.eye(2), [0, 1])
    data = [add_missing_values(rng, rng.normal(size=(length, 2))) for length in (3, 2, 17, 1)]
    for operation in ("filter", "smooth", "predictive", "forecast"):
        actual, expected = getattr(model, operation)(data, method=method), getattr(linear, operation)(data)
        np.testing.assert_allclose(actual.means, expected.means, atol=1e-8)
        np.testing.assert_allclose(actual.covariances, expected.covariances, atol=1e-8)
    assert_close(actual.quantile(0.1), expected.quantile(0.1))
    np.testing.assert_allclose(model.residuals(data, method=method), linear.residuals(data), atol=1e-9)


@METHODS
def test_an_extreme_outlier_gives_no_nan(method):
    model = create_manoeuvre_model()
    y = model.sample(60, seed=0).observations
    y[20] += 1e6
    for result in (model.filter(y, method=method), model.smooth(y, method=method)):
        assert np.isfinite(result.means).all() and np.isfinite(result.covariances).all()
        assert_close(result.probs.sum(axis=1), np.ones(60))
    assert np.isfinite(model.residuals(y, method=method)).all()


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_units_do_not_change_the_regimes(scale):
    def create_model(unit):
        regimes = [lt.LinearGaussian(1, [[1], [1]], q * unit**2, [unit**2] * 2, 0, unit**2) for q in (0.01, 4)]
        return lt.SwitchingLinear(regimes, [[0.9, 0.1], [0.2, 0.8]], "stationary")

    y = create_model(1).sample(40, seed=0).observations
    y[9] += 30
    assert_close(create_model(scale).smooth(y * scale, gate=0.99).probs, create_model(1).smooth(y, gate=0.99).probs)


def test_sampled_paths_have_the_moments_of_the_smoother_and_the_forecast():
    rng = np.random.default_rng(4)
    model, y = draw_switching_model(rng), rng.normal(size=(5, 2))
    forecast = model.forecast(y, 4)
    for paths, result in (
        (model.sample_states(y, 20_000, seed=0), model.smooth(y)),
        (forecast.sample(20_000, seed=0), forecast),
    ):
        variances = result.covariances.diagonal(axis1=1, axis2=2)
        assert (abs(paths.mean(axis=0) - result.means) < 4 * np.sqrt(variances / 20_000)).all()
        np.testing.assert_allclose(paths.var(axis=0), variances, rtol=0.06)
    np.testing.assert_allclose((paths < forecast.quantile(0.2))[:, 0].mean(axis=0), 0.2, atol=0.012)


def test_residuals_of_a_simulation_are_standard_normal():
    model = create_manoeuvre_model()
    sample = model.sample(3000, seed=1)
    assert stats.kstest(model.residuals(sample.observations)[:, 0], "norm").pvalue > 0.01
    assert (model.smooth(sample.observations).probs.argmax(axis=1) == sample.regimes).mean() > 0.8


@pytest.mark.parametrize("lag", [0, 1])
def test_transitions_with_inputs_match_an_hmm(lag):
    import pandas as pd

    rng = np.random.default_rng(5)
    table = pd.DataFrame({"y": rng.normal(size=30) * 2, "z": rng.normal(size=30)})
    transitions = lt.Logistic(["z"], lag=lag, offsets=[[0, -1], [-1, 0]], coefficients=[[[0], [2]], [[-1], [0]]])
    regimes = [lt.LinearGaussian(0, 1, 0.5, 0.5, 0, 0.5, observation_offset=mean) for mean in (-1, 1)]
    model, hmm = (
        lt.SwitchingLinear(regimes, transitions, [0.3, 0.7]),
        lt.HMM(2, lt.Gaussian([-1, 1], [1, 1]), transitions, [0.3, 0.7]),
    )
    assert_close(model.smooth(table).probs, hmm.smooth(table).probs)
    future, stream = table[["z"]][:3], model.stream()
    assert_close(model.forecast(table, future=future).probs, hmm.forecast(table, future=future).probs)
    assert_close([stream.update(row).probs for row in table.to_dict("records")], hmm.filter(table).probs)
    assert list(model.filter(table).to_frame()) == ["x0", "x0_sd", "prob_0", "prob_1"]


@METHODS
def test_a_stream_matches_the_batch_and_resumes(method, tmp_path):
    model = create_manoeuvre_model(regime_names=["quiet", "manoeuvre"])
    y = model.sample(12, seed=0).observations
    stream, expected = model.stream(method=method), model.filter(y, method=method)
    stream.update(y[:5])
    stream.save(tmp_path / "stream.json")
    stream = pickle.loads(pickle.dumps(lt.load(tmp_path / "stream.json")))
    assert stream.model == model
    assert_close([stream.update(row).means for row in y[5:]], expected.means[5:])
    assert_close(stream.covariances, expected.covariances[-1])
    assert_close(stream.log_likelihood, expected.log_likelihood)
    assert_close(stream.forecast(3).means, model.forecast(y, 3, method=method).means)
    assert "prob_manoeuvre" in stream.forecast(3).get_columns()


def test_a_fit_without_state_memory_reaches_the_maximum_of_an_hmm():
    y = (
        lt.HMM(2, lt.Gaussian([-1, 2], [0.5, 1.5]), [[0.9, 0.1], [0.2, 0.8]], "stationary")
        .sample(200, seed=0)
        .observations
    )
    regimes = [lt.LinearGaussian(0, 1, 0, 1, 0, 0, observation_offset=mean) for mean in (-0.5, 1)]
    fit = lt.fit(lt.SwitchingLinear(regimes, initial="stationary"), y, learn=["observation_offset", "observation_cov"])
    expected = lt.fit(lt.HMM(2, lt.Gaussian(prior=None), initial="stationary"), y)
    assert fit.converged and fit.n_params == expected.n_params
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)
    errors = fit.parameters().set_index("parameter")["standard_error"]
    assert errors["transitions.matrix[0, 0]"] == pytest.approx(
        expected.parameters().set_index("parameter")["standard_error"]["transitions.matrix[0, 0]"], rel=0.01
    )


def test_a_fit_learns_tied_and_separate_params_from_no_values():
    def create_model(regimes, transitions=None):
        start = {"initial_mean": [0, 0], "initial_cov": [10, 10]}
        return lt.SwitchingLinear(regimes, transitions, "stationary", tied="observation_variance", **start)

    regimes = [lt.kinematic(1, params={"observation_variance": 1, "dynamics_variance": q}) for q in (0.01, 2)]
    truth = create_model(regimes, [[0.97, 0.03], [0.1, 0.9]])
    y = truth.sample(600, seed=0).observations
    fit = lt.fit(create_model([lt.kinematic(1)] * 2), y)
    assert fit.n_params == 5 and 0 < fit.log_likelihood - truth.log_likelihood(y) < 10
    assert len({regime.params["observation_variance"] for regime in fit.model.regimes}) == 1
    assert "regime  dwell  dynamics_variance\n" in repr(fit) and repr(fit).count("observation_variance") == 1
    assert len(lt.plot(fit).axes) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"regimes": []}, "number of regimes"),
        ({"regimes": [lt.HMM(2, lt.Gaussian())]}, "list of lt.LinearGaussian"),
        ({"regimes": [lt.LinearGaussian(1, 1, 1, 1), lt.kinematic(1)]}, "same number of states"),
        ({"transitions": np.eye(3)}, "has 2 states"),
        ({"tied": "dynamics_cov"}, "same value in every regime"),
        ({"tied": "rho"}, 'names "rho"'),
        ({"method": lt.UKF()}, "lt.Kim"),
        ({"regime_names": ["one"]}, "2 distinct strings"),
    ],
)
def test_invalid_arguments_are_named(changes, message):
    with pytest.raises(lt.ModelError, match=message):
        lt.SwitchingLinear(**{"regimes": create_manoeuvre_model().regimes} | changes)


def test_interchangeable_regimes_keep_the_order_of_their_starts():
    def create_model(variances, matrix):
        regimes = [lt.LinearGaussian(0, 1, variance, 0, initial_mean=0, initial_cov=1) for variance in variances]
        return lt.SwitchingLinear(regimes, matrix, "stationary")

    y = create_model([1, 100], [[0.97, 0.03], [0.3, 0.7]]).sample(200, seed=0).observations
    fit = lt.fit(create_model([30, 31], [[0.7, 0.3], [0.03, 0.97]]), y)  # The chain suggests the opposite order.
    assert fit.model.regimes[0].dynamics_cov < 2 and fit.model.regimes[1].dynamics_cov > 30
    assert fit.model.transitions.matrix[0, 0] > 0.9
    assert fit.model.log_likelihood(y) == pytest.approx(fit.history[-1], abs=1e-3)


@pytest.mark.parametrize("method", [lt.Kim(), lt.IMM()])
def test_a_model_without_regimes_rejects_a_switching_filter(method):
    with pytest.raises(lt.ModelError, match="needs the regimes"):
        lt.LinearGaussian(1, 1, 1, 1).filter([1.0], method=method)


def test_a_diffuse_start_is_rejected_until_a_fit_replaces_it():
    regime = lt.kinematic(1, params={"dynamics_variance": 0.1, "observation_variance": 1})
    model, y = (
        lt.SwitchingLinear([regime] * 2, np.full((2, 2), 0.5), "stationary"),
        regime.sample(30, seed=0).observations,
    )
    with pytest.raises(lt.ModelError, match="no values for initial_mean, initial_cov"):
        model.filter(y)
    actual, expected = lt.fit(model, y, max_iter=0, tol=0).model.smooth(y), regime.smooth(y)
    np.testing.assert_allclose(actual.means, expected.means, atol=1e-4)
    np.testing.assert_allclose(actual.covariances, expected.covariances, atol=1e-4)


@pytest.mark.parametrize(
    ("regime", "columns"),
    [(lt.structural(ar=1), "x"), (lt.ARIMA((1, 1, 0)), "x"), (lt.DynamicFactor(constant=False), ["x", "y"])],
)
def test_any_predefined_model_can_be_a_regime_with_unset_parameters(regime, columns):
    data = lt.Data(create_table(), columns=columns)
    fit = lt.fit(lt.SwitchingLinear([regime] * 2), data, max_iter=1, tol=0)
    assert fit.history[1] > fit.history[0]
    assert fit.model.log_likelihood(data) == pytest.approx(fit.log_likelihood)
