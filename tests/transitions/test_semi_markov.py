"""Semi-Markov models against enumeration of all paths, a quadratic-time recursion and published fits."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import assert_gradient_matches_differences, read_dataset, run_plain_em

import latentia as lt
from latentia.estimation.factory import create_objective

JUMPS = np.array([[0, 0.7, 0.3], [0.9, 0, 0.1], [0.8, 0.2, 0]])
MEANS, INITIAL, AGES = np.array([0.0, 2, 4]), np.array([0.2, 0.3, 0.5]), np.arange(3000)
GAPPED = np.array([[0.5, 0, 0.5], [0, 0.2, 0.8], [0.3, 0.7, 0]])
# Each family, and its probabilities of AGES.
FAMILIES = {
    "poisson": (lt.Poisson([0.5, 2, 4]), stats.poisson.pmf(AGES, [[0.5], [2], [4]])),
    "negative binomial": (
        lt.NegativeBinomial([1, 3, 2], [0.3, 1, 6]),
        stats.nbinom.pmf(AGES, [[0.3], [1], [6]], [[0.3 / 1.3], [0.25], [0.75]]),
    ),
    "binomial": (lt.Binomial(3, [0.2, 0.5, 0.9]), stats.binom.pmf(AGES, 3, [[0.2], [0.5], [0.9]])),
    "categorical": (lt.Categorical(GAPPED, symbols=[0, 1, 3]), GAPPED @ (np.array([[0], [1], [3]]) == AGES)),
    "zero-inflated": (
        lt.ZeroInflated(lt.Poisson([3, 1, 5]), [0.4, 0.1, 0.2]),
        stats.poisson.pmf(AGES, [[3], [1], [5]]) * [[0.6], [0.9], [0.8]] + (AGES == 0) * [[0.4], [0.1], [0.2]],
    ),
}
each_family = pytest.mark.parametrize("family", FAMILIES)
each_start = pytest.mark.parametrize("is_stationary", [False, True])


def create_model(family, is_stationary, **options):
    transitions = lt.SemiMarkov(FAMILIES[family][0], JUMPS)
    return lt.HMM(3, lt.Gaussian(MEANS, [1, 1, 1]), transitions, "stationary" if is_stationary else INITIAL, **options)


def sum_tails(values):
    return values[:, ::-1].cumsum(axis=1)[:, ::-1]


def enumerate_paths(family, is_stationary, y):
    """Return every path and its joint probability with y, as a product over its runs."""
    masses = FAMILIES[family][1]
    tables = masses, sum_tails(masses)
    first_tables = [INITIAL[:, None] * table for table in tables]
    if is_stationary:
        visit_probs = np.linalg.matrix_power(JUMPS, 2000)[0]
        first_tables = [visit_probs[:, None] * sum_tails(table) / (visit_probs @ tables[1]).sum() for table in tables]
    paths = np.array(list(itertools.product(range(3), repeat=len(y))))
    probs = np.nanprod(stats.norm.pdf(y, MEANS[paths]), axis=1)
    for index, path in enumerate(paths.tolist()):
        runs = [(state, len(list(rows))) for state, rows in itertools.groupby(path)]
        for i, (state, length) in enumerate(runs):
            probs[index] *= (tables if i else first_tables)[i == len(runs) - 1][state, length - 1]
            probs[index] *= JUMPS[runs[i - 1][0], state] if i else 1
    return paths, probs


def get_marginals(paths, probs):
    return np.einsum("p,ptk->tk", probs / probs.sum(), np.eye(3)[paths])


@each_family
@each_start
def test_operations_match_enumeration(family, is_stationary):
    model, y = create_model(family, is_stationary), np.array([0.3, 1.2, np.nan, 3.5, 2.4, -0.5])
    paths, probs = enumerate_paths(family, is_stationary, y)
    assert model.log_likelihood(y) == pytest.approx(np.log(probs.sum()), rel=1e-12)
    smoothed, indicators = model.smooth(y, pairs=True), np.eye(3)[paths]
    assert_allclose(smoothed.probs, get_marginals(paths, probs), atol=1e-13)
    pairs = np.einsum("p,pti,ptj->tij", probs / probs.sum(), indicators[:, :-1], indicators[:, 1:])
    assert_allclose(smoothed.pair_probs, [np.zeros((3, 3)), *pairs], atol=1e-13)
    assert_allclose(model.filter(y).probs[3], get_marginals(*enumerate_paths(family, is_stationary, y[:4]))[3])
    assert_allclose(model.decode(y).states, paths[probs.argmax()])
    best = model.decode_n_best(y, 1000)
    assert_allclose([path.log_prob for path in best], np.log(np.sort(probs[probs > 0])[::-1]), rtol=1e-11)
    for path in best:
        assert path.log_prob == pytest.approx(np.log(probs[path.states @ 3 ** np.arange(5, -1, -1)]), rel=1e-11)
    frequencies = np.bincount(model.sample_states(y, 20000, seed=0) @ 3 ** np.arange(5, -1, -1), minlength=729) / 20000
    assert_allclose(frequencies, probs / probs.sum(), atol=0.012)


@each_family
@each_start
def test_forecasts_and_samples_match_enumeration(family, is_stationary):
    model, y = create_model(family, is_stationary), np.array([3.3, 4.2, np.nan, np.nan, np.nan])
    paths, probs = enumerate_paths(family, is_stationary, y)
    forecast, expected = model.forecast(y[:2], steps=3), get_marginals(paths, probs)[2:]
    assert_allclose(forecast.probs, expected, atol=1e-13)
    assert_allclose(forecast.means[:, 0], expected @ MEANS, atol=1e-12)
    draws = forecast.sample(20000, seed=0)[:, :, 0]
    assert_allclose(draws.mean(axis=0), expected @ MEANS, atol=0.06)
    product = probs @ (MEANS[paths[:, 2]] * MEANS[paths[:, 4]]) / probs.sum()
    assert (draws[:, 0] * draws[:, 2]).mean() == pytest.approx(product, abs=0.2)
    states = model.sample([5] * 10000, seed=0).states.reshape(-1, 5)
    assert_allclose(
        np.eye(3)[states].mean(axis=0), get_marginals(*enumerate_paths(family, is_stationary, y * np.nan)), atol=0.02
    )


def run_quadratic_recursion(distribution, log_densities):
    """Return the log-likelihood of a two-state model with every duration up to the length of the data."""
    row_count = len(log_densities)
    log_masses = distribution.logpmf(np.arange(20 * row_count)[:, None])
    log_survival, entries = np.logaddexp.accumulate(log_masses[::-1])[::-1], np.full((row_count + 1, 2), np.log(0.5))
    for t in range(row_count):
        table = log_survival if t == row_count - 1 else log_masses
        entries[t + 1] = special.logsumexp(entries[t::-1] + log_densities[t::-1].cumsum(0) + table[: t + 1], 0)[::-1]
    return special.logsumexp(entries[-1])


@pytest.mark.parametrize("penalty", [0.02, 8, np.inf])
@pytest.mark.parametrize(
    ("durations", "distribution"),
    [
        (lt.Poisson([3, 900]), stats.poisson([3, 900])),
        (lt.NegativeBinomial([4, 50], [0.5, 2]), stats.nbinom([0.5, 2], [0.5 / 4.5, 2 / 52])),
    ],
)
def test_no_duration_is_truncated(durations, distribution, penalty):
    """The data may force visits that are thousands of nats less probable than typical ones."""
    states = np.repeat([0, 1, 0, 1], [600, 3, 5, 400])
    values = np.where(states[:, None] == [0, 1], 0, -penalty)
    model = lt.HMM(2, lt.LogLikelihoods(), lt.SemiMarkov(durations), [0.5, 0.5])
    assert model.log_likelihood(values) == pytest.approx(run_quadratic_recursion(distribution, values), rel=1e-10)
    assert_allclose(model.smooth(values).probs.sum(axis=1), 1)
    if penalty == np.inf:
        assert_allclose(model.decode(values).states, states)


@each_start
def test_geometric_durations_equal_a_markov_chain(is_stationary):
    stays, initial = np.array([0.5, 0.9, 0.99]), "stationary" if is_stationary else INITIAL
    emission = lt.Autoregressive(1, coefficients=[0.5, -0.3, 0.1], offsets=MEANS, covariances=[1, 1, 1])
    markov = lt.HMM(3, emission, np.diag(stays) + (1 - stays[:, None]) * JUMPS, initial)
    model = lt.HMM(3, emission, lt.SemiMarkov(lt.NegativeBinomial(stays / (1 - stays), [1, 1, 1]), JUMPS), initial)
    y = markov.sample(2500, seed=0).observations
    y[[40, 2499]] = np.nan
    data = lt.Data(y, lengths=[1, 2000, 499])
    assert_allclose(model.score_sequences(data), markov.score_sequences(data), rtol=1e-10, atol=1e-13)
    assert_allclose(model.smooth(data).probs, markov.smooth(data).probs, atol=1e-10)
    assert_allclose(model.residuals(data), markov.residuals(data), atol=1e-8)
    assert_allclose(model.stationary_distribution(), markov.stationary_distribution())
    forecast, expected, stream = model.forecast(y, 3), markov.forecast(y, 3), model.stream()
    assert_allclose(forecast.probs, expected.probs, atol=1e-10)
    assert_allclose(forecast.means, expected.means, atol=0.05)
    stream.update(y)
    assert_allclose(stream.forecast(3).means, forecast.means)


@each_start
def test_a_stream_resumes_and_survives_an_error(is_stationary, tmp_path):
    model = create_model("negative binomial", is_stationary)
    y, stream = model.sample(60, seed=1).observations, model.stream()
    probs = [*stream.update(y[:20]).probs, *(stream.update(value).probs for value in y[20:30, 0])]
    with pytest.raises(lt.DataError):
        stream.update(np.inf)
    stream.save(tmp_path / "stream.json")
    stream = lt.load(tmp_path / "stream.json")
    assert stream.model == model
    assert_allclose([*probs, *stream.update(y[30:]).probs], model.filter(y).probs, atol=1e-14)
    assert_allclose(stream.forecast(5).means, model.forecast(y, 5).means)


@each_family
@each_start
def test_em_ascends_to_a_stationary_point(family, is_stationary):
    model = create_model(family, is_stationary)
    data = lt.Data(model.sample([3] * 60 + [220], seed=2).observations, lengths=[3] * 60 + [220])
    objective = create_objective(model, data, None)
    assert_gradient_matches_differences(objective, objective.base_model, rtol=1e-5)
    assert run_plain_em(model, data, 1).log_likelihood > model.log_likelihood(data)


def test_the_first_state_may_depend_on_inputs():
    base, x = create_model("poisson", False), np.repeat([-1.0, 2.0], 20)
    initial = lt.Initial(INITIAL, inputs=["x"], coefficients=[[0], [1], [-1]])
    model, y = lt.HMM(3, base.emission, base.transitions, initial), base.sample(40, seed=0).observations[:, 0]
    data = lt.Data({"y": y, "x": x}, lengths=[20, 20])
    for score, best, rows in zip(model.score_sequences(data), (0, 1), (slice(20), slice(20, 40)), strict=True):
        constant = lt.HMM(
            3, base.emission, base.transitions, special.softmax(np.log(INITIAL) + x[rows][0] * np.array([0, 1, -1]))
        )
        sequence = {"y": y[rows], "x": x[rows]}
        assert score == pytest.approx(constant.log_likelihood(y[rows]))
        assert model.stream().update(sequence).log_likelihood == pytest.approx(score)
        assert model.decode_n_best(sequence, 2)[best].log_prob == pytest.approx(
            constant.decode_n_best(y[rows], 2)[best].log_prob
        )
    objective = create_objective(model, data, None)
    assert_gradient_matches_differences(objective, objective.base_model, rtol=1e-5)


def test_a_fit_finds_long_visits():
    truth = lt.HMM(2, lt.Gaussian([0, 1.5], [1, 1]), lt.SemiMarkov(lt.Poisson([150, 400])), [1, 0])
    y = truth.sample(2500, seed=0).observations
    fit = lt.fit(lt.HMM(2, lt.Gaussian(), lt.SemiMarkov(lt.Poisson())), y, starts=2)
    assert fit.log_likelihood >= truth.log_likelihood(y)
    assert_allclose(fit.model.transitions.durations.rates[:, 0], [150, 400], rtol=0.1)
    table = fit.parameters().set_index("parameter")
    assert table.loc["transitions.durations.rates[0, 0]", "standard_error"] == pytest.approx(np.sqrt(150 / 5), rel=0.2)
    assert "durations.rates" in repr(fit)


@pytest.mark.parametrize(
    ("durations", "initial", "given", "fitted"),
    [
        (lt.Poisson([2.5, 2.7, 5.5]), lt.Initial([1 / 3] * 3, fixed="probs"), -4660.521504, -4655.414667),
        (lt.Poisson([2.5, 2.7, 5.5]), "stationary", -4660.083081, -4654.849876),
        (lt.NegativeBinomial([2.5, 2.7, 5.5], [4, 2, 1.5]), "stationary", -4680.333213, -4654.763876),
    ],
)
def test_muskox(durations, initial, given, fitted):
    steps, means = read_dataset("muskox.csv")[["step"]], np.array([4.5, 55, 300])
    model = lt.HMM(3, lt.Gamma(means, (means / [3, 50, 330]) ** 2), lt.SemiMarkov(durations, JUMPS), initial)
    assert model.log_likelihood(steps) == pytest.approx(given, abs=1e-6)
    assert lt.fit(model, steps).log_likelihood == pytest.approx(fitted, abs=1e-3)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: lt.SemiMarkov(lt.Gamma()), "must be a count family"),
        (lambda: lt.SemiMarkov(lt.Poisson([[1, 2], [3, 4]])), "one column"),
        (lambda: lt.SemiMarkov(lt.Categorical()), "as their symbols"),
        (lambda: lt.SemiMarkov(lt.Poisson(), [[0.5, 0.5], [1, 0]]), "diagonal"),
        (lambda: lt.HMM(1, lt.Gaussian(), lt.SemiMarkov(lt.Poisson())), "at least 2 states"),
        (lambda: lt.HMM(2, lt.Gaussian(), lt.SemiMarkov(lt.Poisson([1, 1e9]))).dwell_times(), "limit of 2,097,152"),
    ],
)
def test_invalid_models_are_rejected(create, message):
    with pytest.raises(lt.ModelError, match=message):
        create()
