"""The particle filter, against the Kalman filter, grid filters and its own invariances."""

import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import read_dataset

import latentia as lt
from latentia.backends.cpu.particles.resampling import SCHEMES

LINEAR = lt.LinearGaussian(
    [[0.9, 0.2], [-0.1, 0.7]],
    [[1, 0], [0.5, 1]],
    [[0.5, 0.1], [0.1, 0.3]],
    [[1, 0.5], [0.5, 1]],
    [1, -1],
    np.eye(2),
    dynamics_offset=[0.3, 0],
)
Y = LINEAR.sample(25, seed=3).observations.copy()
Y[4], Y[7, 0], Y[8, 1] = np.nan, np.nan, np.nan
AUTOREGRESSION = lt.LinearGaussian(0.9, 1, 1, 0.25, 0, 1)
SERIES = AUTOREGRESSION.sample(20, seed=2).observations


def create_general_model(**changes):
    arguments = {
        "initial": lambda rng: rng.normal(),
        "dynamics": lambda x, rng: 0.9 * x + rng.normal(),
        "log_density": lambda y, x: stats.norm.logpdf(y[0], x[0], 0.5),
        "observation": lambda x, rng: rng.normal(x, 0.5),
    }
    return lt.StateSpace(**arguments | changes)


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual.means, expected.means, atol=tolerance)
    np.testing.assert_allclose(actual.covariances, expected.covariances, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("resampling", SCHEMES)
def test_on_a_linear_model_it_converges_to_the_kalman_filter(resampling):
    data = [Y[:15], Y[15:]]
    actual, expected = (
        LINEAR.filter(data, method=lt.Particles(100_000, seed=1, resampling=resampling)),
        LINEAR.filter(data),
    )
    assert_close(actual, expected, 0.04)
    np.testing.assert_allclose(actual.log_densities, expected.log_densities, atol=0.05)
    assert actual.log_densities[4] == 0


@pytest.mark.parametrize(
    ("model", "exact", "y"),
    [(LINEAR, LINEAR, Y), (create_general_model(), AUTOREGRESSION, SERIES)],
    ids=["Gaussian", "general"],
)
def test_the_other_operations_converge(model, exact, y):
    method, y = lt.Particles(20_000, seed=1), y[:12]
    smoothed, expected = model.smooth(y, method=method), exact.smooth(y)
    assert_close(smoothed, expected, 0.07)
    upper = expected.means + np.sqrt(expected.covariances.diagonal(axis1=1, axis2=2))
    np.testing.assert_allclose(smoothed.quantile(special.ndtr(1)), upper, atol=0.1)
    np.testing.assert_allclose(
        model.sample_states(y, 2000, seed=1, method=method).mean(axis=0), expected.means, atol=0.1
    )
    np.testing.assert_allclose(model.residuals(y, method=method), exact.residuals(y), atol=0.1)
    for operation, options in (("predictive", {}), ("forecast", {"steps": 3})):
        actual, expected = (
            getattr(model, operation)(y, method=method, **options),
            getattr(exact, operation)(y, **options),
        )
        assert_close(actual, expected, 0.07)
        np.testing.assert_allclose(actual.state_means, expected.state_means, atol=0.07)
        np.testing.assert_allclose(actual.cdf(0.5), expected.cdf(0.5), atol=0.02)
        np.testing.assert_allclose(actual.cdf(actual.quantile(0.9)), 0.9, atol=0.002)
    paths = actual.sample(20_000, seed=1)[..., 0], expected.sample(20_000, seed=1)[..., 0]
    np.testing.assert_allclose(np.cov(paths[0].T), np.cov(paths[1].T), atol=0.15)


def test_quantiles_are_those_of_the_history_and_of_the_kalman_filter():
    actual, expected = (
        AUTOREGRESSION.filter(SERIES, method=lt.Particles(20_000, seed=1, history=True)),
        AUTOREGRESSION.filter(SERIES),
    )
    np.testing.assert_allclose(np.einsum("tp,tpn->tn", actual.weights, actual.particles), actual.means)
    np.testing.assert_allclose(1 / (actual.weights**2).sum(axis=1), actual.ess)
    low, high = actual.quantile([0.1, 0.9])
    from_history = np.quantile(actual.particles[..., 0], 0.1, axis=1, weights=actual.weights, method="inverted_cdf")
    np.testing.assert_array_equal(low[:, 0], from_history)
    np.testing.assert_allclose(
        high, expected.means + special.ndtri(0.9) * np.sqrt(expected.covariances[:, 0]), atol=0.08
    )


def draw_optimal_proposal(x, y, rng):
    return rng.normal(0.2 * 0.9 * x[0] + 0.8 * y[0], 0.2**0.5)


GUIDED = {"proposal": draw_optimal_proposal}
EXPLICIT_DENSITY = {
    "proposal": lambda x, y, rng: y + rng.laplace(),
    "proposal_log_density": lambda new, x, y: -abs(new - y) - math.log(2),
}


@pytest.mark.filterwarnings("ignore:The particle filter.s effective sample size")
@pytest.mark.parametrize("model", [AUTOREGRESSION, create_general_model()], ids=["Gaussian", "general"])
@pytest.mark.parametrize(
    "options", [*({"resampling": name} for name in SCHEMES), {"threshold": 0}, GUIDED, EXPLICIT_DENSITY]
)
def test_the_likelihood_is_unbiased_even_with_few_particles(model, options):
    y, runs = np.array([0.3, 1.0, np.nan, 0.5]), 1000
    result = model.filter(lt.Data(np.tile(y, runs), lengths=[4] * runs), method=lt.Particles(6, seed=1, **options))
    ratios = np.exp(result.log_densities.reshape(runs, 4).sum(axis=1) - AUTOREGRESSION.log_likelihood(y))
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / runs**0.5 < 0.25


def test_a_good_proposal_increases_the_effective_sample_size():
    bootstrap, guided = (
        create_general_model().filter(SERIES, method=lt.Particles(2000, seed=1, **options)) for options in ({}, GUIDED)
    )
    assert guided.ess[1:].mean() > 1.5 * bootstrap.ess[1:].mean()
    assert_close(guided, AUTOREGRESSION.filter(SERIES), 0.08)


def test_stochastic_volatility_agrees_with_a_grid_filter():
    model = lt.StateSpace(
        initial=lambda rng: rng.normal(-0.4, 0.15 / math.sqrt(1 - 0.98**2)),
        dynamics=lambda x, rng: -0.4 + 0.98 * (x + 0.4) + 0.15 * rng.standard_normal(),
        log_density=lambda y, x: -0.5 * (math.log(2 * math.pi) + x[0] + y[0] ** 2 * math.exp(-x[0])),
    )
    y = read_dataset("sp500_daily_returns.csv")[:500]
    assert model.log_likelihood(y, method=lt.Particles(50_000, seed=1)) == pytest.approx(-672.930733, abs=0.2)


@pytest.mark.filterwarnings("ignore:The particle filter.s effective sample size")
def test_the_growth_model_reaches_the_optimal_error():
    model = lt.NonlinearGaussian(
        lambda x, t: x / 2 + 25 * x / (1 + x**2) + 8 * math.cos(1.2 * t), lambda x: x**2 / 20, 10, 1, 0, 4
    )
    runs = model.sample(lt.Data(np.zeros(30_300), lengths=[101] * 300), seed=1)
    y = runs.observations.reshape(300, 101).copy()
    y[:, 0] = np.nan
    errors = (model.filter(list(y), method=lt.Particles(1000, seed=1)).means - runs.states).reshape(300, 101)[:, 1:]
    assert np.sqrt((errors**2).mean(axis=1)).mean() == pytest.approx(4.61, abs=0.17)  # Three sds of the difference.


def test_an_angle_is_averaged_across_pi():
    variance, angles = math.radians(5) ** 2, {"state_angles": [0], "observation_angles": [0]}
    model = lt.NonlinearGaussian(lambda x: x, lambda x: x, 1e-8, variance, math.radians(179), variance, **angles)
    y, method = np.radians([-177, np.nan]), lt.Particles(20_000, seed=1)
    for result in (model.filter(y, method=method), model.smooth(y, method=method)):
        np.testing.assert_allclose(np.degrees([result.means, result.quantile(0.5)]), -179, atol=0.15)
        np.testing.assert_allclose(np.degrees(np.degrees(result.covariances)), 12.5, rtol=0.05)
    np.testing.assert_allclose(model.residuals(y, method=method), model.residuals(y), atol=0.03)


@pytest.mark.filterwarnings("ignore:The smoothed paths", "ignore:The particle filter.s effective sample size")
def test_backward_sampling_separates_paths_or_warns():
    y, method = AUTOREGRESSION.sample(190, seed=1).observations, lt.Particles(200, seed=1)
    laplace_dynamics = {"dynamics": lambda x, rng: 0.9 * x + rng.laplace()}
    explicit = create_general_model(**laplace_dynamics, dynamics_log_density=lambda new, x: -abs(new - 0.9 * x))
    for model in (create_general_model(), explicit):
        assert len(set(model.smooth(y, method=method).paths[:, 0, 0])) > 30
    with pytest.warns(UserWarning, match="only . distinct particle.* at row .*dynamics_log_density") as records:
        create_general_model(**laplace_dynamics).smooth(y, method=method)
    assert {record.filename for record in records} == {__file__}


def test_singular_noise_is_smoothed_by_ancestry():
    model = lt.LinearGaussian([[1, 1], [0, 1]], [1, 0], [0, 0.1], 1, [0, 0], [1, 0.2])
    y = model.sample(6, seed=1).observations
    assert_close(model.smooth(y, method=lt.Particles(30_000, seed=1)), model.smooth(y), 0.05)


def test_the_result_depends_only_on_the_seed():
    data, results = list(Y.reshape(5, 5, 2)), []
    for threads, seed in ((1, 7), (2, 7), (2, 8)):
        lt.set_threads(threads)
        results.append(LINEAR.filter(data, method=lt.Particles(700, seed=seed)))
    np.testing.assert_array_equal(results[0].means, results[1].means)
    assert LINEAR.log_likelihood(data, method=lt.Particles(700, seed=7)) == results[0].log_likelihood
    assert results[0].log_likelihood != results[2].log_likelihood


def test_memory_does_not_grow_with_rows_times_particles():
    y, method = np.zeros(1000), lt.Particles(5000, seed=1)
    AUTOREGRESSION.filter(y[:2], method=method)
    tracemalloc.start()
    AUTOREGRESSION.filter(y, method=method)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6


def test_results_keep_the_order_and_index_of_a_frame():
    frame = pd.DataFrame({"id": [1, 2] * 10, "y": SERIES[:, 0]}, index=range(100, 120))
    data, method = lt.Data(frame, by="id"), lt.Particles(20_000, seed=1)
    result = create_general_model(names=["level"]).filter(data, method=method)
    assert result.to_frame().index.equals(frame.index)
    np.testing.assert_allclose(result.to_frame()["level"], AUTOREGRESSION.filter(data).means[:, 0], atol=0.1)
    np.testing.assert_allclose(result.quantile(0.5), result.means, atol=0.1)


def test_a_sample_has_the_models_moments():
    sample = create_general_model().sample(30_000, seed=1)
    assert sample.states.var() == pytest.approx(1 / 0.19, rel=0.1)
    assert (sample.observations - sample.states).std() == pytest.approx(0.5, rel=0.02)


def test_functions_that_cannot_be_compiled_still_run():
    model = create_general_model(dynamics=lambda x, rng: 0.9 * x + special.ndtri(rng.random()))
    with pytest.warns(UserWarning, match="dynamics runs in Python"):
        assert_close(
            model.filter(SERIES[:4], method=lt.Particles(3000, seed=1)), AUTOREGRESSION.filter(SERIES[:4]), 0.1
        )


def compute_uniform_log_density(y, x):
    return 0.0 if abs(y[0] - x[0]) < 1 else -math.inf


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (
            lambda: create_general_model(log_density=compute_uniform_log_density).filter([0, 0.5, 99]),
            "All particle weights are zero at row 2",
        ),
        (
            lambda: create_general_model(log_density=lambda y, x: np.log(y)).filter([1, 1, -1]),
            "log_density returned NaN at row 2",
        ),
        (
            lambda: create_general_model(log_density=lambda y, x: [y, x]).filter([1]),
            "log_density returned 2 values at row 0",
        ),
        (lambda: create_general_model(initial=lambda rng: "a").filter([1]), "initial returned 'a'"),
        (lambda: create_general_model(observation=None).sample(3), r"an observation\(x, rng\)"),
        (lambda: create_general_model(observation=None).predictive([1]).means, r"an observation\(x, rng\)"),
        (lambda: create_general_model().filter([1], method=lt.EKF()), "must be lt.Particles"),
        (lambda: lt.fit(create_general_model(), [1, 2]), "pass params="),
        (
            lambda: create_general_model().filter([1], method=lt.Particles(proposal=EXPLICIT_DENSITY["proposal"])),
            "proposal_log_density",
        ),
        (lambda: lt.LinearGaussian(1, 1, 1, 1).filter([1], method=lt.Particles()), "diffuse start"),
        (lambda: lt.LinearGaussian(1, 1, 0, 0, 0, 1).filter([1, 1], method=lt.Particles()), "singular at row 1"),
        (lambda: AUTOREGRESSION.smooth(np.zeros(10**4), method=lt.Particles(10**6)), "past the limit"),
        (lambda: lt.Particles(0), "number of particles"),
        (lambda: lt.Particles(resampling="best"), "systematic"),
    ],
)
def test_errors_name_the_cause(run, message):
    with pytest.raises(lt.LatentiaError, match=message):
        run()


def test_a_result_round_trips_through_pickling():
    result = AUTOREGRESSION.filter(SERIES, method=lt.Particles(100))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).quantile(0.3), result.quantile(0.3))
    forecast = AUTOREGRESSION.forecast(SERIES, 3, method=lt.Particles(100))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(forecast)).sample(2, seed=0), forecast.sample(2, seed=0))


def test_a_result_is_isolated_from_later_changes_to_its_inputs():
    y, noise = SERIES.copy(), 1.0
    result = lt.LinearGaussian(0.9, 1, lambda t: noise, 0.25, 0, 1).filter(y, method=lt.Particles(100))
    before = result.quantile(0.3)
    y[:] = 0
    np.testing.assert_array_equal(result.quantile(0.3), before)
    noise = 2.0
    with pytest.raises(lt.ModelError, match="now gives other values"):
        result.quantile(0.3)
