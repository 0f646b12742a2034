"""Behavior that is specific to one family or to a few."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from support import simulate_two_levels

import latentia as lt


def fit_single_state(emission, y):
    return lt.fit(lt.HMM(1, emission), y, tol=1e-12).model.emission


@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
@pytest.mark.parametrize(
    ("emission", "valid_values", "invalid_value", "suggestion"),
    [
        (lt.Gamma(), [1, 2], 0, "ZeroInflated"),
        (lt.LogNormal(), [1, 2], -1, "above zero"),
        (lt.ZeroInflated(lt.Gamma()), [0, 1, 2], -2, "above zero"),
        (lt.Beta(), [0.2, 0.4], 1, "between 0 and 1"),
        (lt.VonMises(), [1, 5], 170, "degrees"),
        (lt.Bernoulli(), [0, 1], 2, "0 or 1"),
        (lt.Binomial(5), [0, 4], 6, "trials"),
        (lt.NegativeBinomial(), [0, 4], 1.5, "whole numbers ≥ 0"),
        (lt.Mixture(2, lt.Poisson()), [0, 4], -3, "whole numbers ≥ 0"),
        (lt.MaxEntropy(range(4), lambda y: y), [0, 3], 9, "support="),
    ],
)
def test_a_value_outside_the_support_is_named(emission, valid_values, invalid_value, suggestion):
    table = {"other": simulate_two_levels()[0], "y": np.resize(np.array(valid_values, float), 200)}
    model = lt.HMM(2, lt.Independent({"other": lt.Gaussian(), "y": emission}))
    fitted_model = lt.fit(model, table, starts=1, max_iter=0, tol=0).model
    table["y"][117] = invalid_value
    for operation in (fitted_model.log_likelihood, lambda data: lt.fit(model, data)):
        with pytest.raises(lt.DataError, match=rf'Column "y" has {invalid_value} at row 117, .*{suggestion}'):
            operation(table)


@pytest.mark.parametrize("shape", [0.02, 1, 300, 1e9])
def test_gamma_finds_the_maximum_at_any_shape_and_in_any_units(shape):
    y = np.random.default_rng(0).gamma(shape, size=500)
    expected = stats.gamma.fit(y, floc=0)[0] if shape < 1e6 else y.mean() ** 2 / y.var()
    for unit in (1e-9, 1, 1e9):
        assert fit_single_state(lt.Gamma(), y * unit).shapes[0, 0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("a", "b"), [(0.1, 0.3), (2, 5), (0.5, 3000), (4e4, 1e4)])
def test_beta_finds_the_maximum(a, b):
    y = np.random.default_rng(0).beta(a, b, size=500)
    emission = fit_single_state(lt.Beta(), y)
    assert_allclose([emission.alphas[0, 0], emission.betas[0, 0]], stats.beta.fit(y, floc=0, fscale=1)[:2], rtol=1e-5)


@pytest.mark.parametrize("kappa", [0.05, 2, 400, 1e6])
def test_von_mises_finds_the_maximum_for_either_angle_range(kappa):
    y = np.random.default_rng(0).vonmises(np.pi, kappa, size=500)
    expected = stats.vonmises.fit(y, fscale=1)
    for angles in (y, y % (2 * np.pi)):
        emission = fit_single_state(lt.VonMises(prior=None), angles)
        assert_allclose([emission.concentrations[0, 0], emission.means[0, 0]], expected[:2], rtol=1e-6)


@pytest.mark.parametrize(
    ("emission", "limit", "y"),
    [
        (lt.NegativeBinomial(), lt.Poisson(), np.random.default_rng(0).binomial(40, 0.3, 300)),
        (lt.StudentT(), lt.Gaussian(), np.random.default_rng(0).random(300)),
    ],
)
def test_light_tails_reach_the_limiting_family_and_a_refit_can_leave_it(emission, limit, y):
    fit = lt.fit(lt.HMM(1, emission), y)
    assert fit.converged and fit.log_likelihood == pytest.approx(lt.fit(lt.HMM(1, limit), y).log_likelihood, abs=1e-4)
    heavy_tailed = y * np.where(np.arange(300) % 25, 1, 4)
    expected = lt.fit(lt.HMM(1, emission), heavy_tailed).log_likelihood
    assert lt.fit(fit.model, heavy_tailed).log_likelihood == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "build_emission",
    [
        lambda tied_value, **prior: lt.Gamma([0.5, tied_value], [4, 1e5], **prior),
        lambda tied_value, **prior: lt.Beta([4, tied_value * 1e5], [4, (1 - tied_value) * 1e5], **prior),
        lambda tied_value, **prior: lt.VonMises([0.5, tied_value], [20, 1e6], **prior),
        lambda tied_value, **prior: lt.LogNormal(np.log([0.5, tied_value]), [0.2, 1e-6], **prior),
        lambda tied_value, **prior: lt.StudentT([0.5, tied_value], [0.04, 1e-7], 5, **prior),
        lambda tied_value, **prior: lt.Mixture(
            2, lt.Gaussian([0.4, 0.6, 0.5, tied_value], [0.04] * 3 + [1e-7], **prior)
        ),
    ],
)
def test_a_collapse_onto_tied_values_is_reported(build_emission):
    rng = np.random.default_rng(0)
    y = np.where(rng.random(300) < 0.2, 0.75, rng.beta(4, 4, 300))
    chain = np.full((2, 2), 0.5), [0.5, 0.5]
    with pytest.warns(lt.FitWarning, match=r"State 1 .*collapsed.*column 0"):
        assert np.isfinite(lt.fit(lt.HMM(2, build_emission(0.75), *chain), y, starts=1).log_likelihood)
    with pytest.raises(lt.CollapseError, match=r"State 1 .*collapsed.*prior"):
        lt.fit(lt.HMM(2, build_emission(0.75, prior=None), *chain), y, starts=1)


@pytest.mark.parametrize("emission", [lt.Gamma(), lt.StudentT(), lt.VonMises()])
def test_a_constant_regime_is_not_a_collapse(emission):
    y, states = simulate_two_levels()
    y = np.where(states, y / 4, 0.25)
    assert (lt.fit(lt.HMM(2, emission), y, starts=2).model.decode(y).states == states).all()


def test_learned_probabilities_stay_positive_and_given_zeros_stay_zero():
    model = lt.fit(lt.HMM(1, lt.Bernoulli()), [[True, False]] * 9).model
    assert np.isfinite(model.log_likelihood([[0, 1]]))
    assert_allclose(lt.fit(model, [[0, 1], [1, 0]]).model.emission.probs, 0.5)
    certain = lt.HMM(1, lt.Bernoulli([[1, 0]]), [[1]], [1])
    assert certain.log_likelihood([[1, 0]]) == 0 and certain.log_likelihood([[1, 1]]) == -np.inf


def test_priors_add_to_the_counts():
    y = np.array([0, 0, 0, 1.0, 2, 3, 4])
    assert_allclose(fit_single_state(lt.Binomial(4, prior=lt.Dirichlet([3, 5])), y).probs, (10 + 4) / (28 + 6))
    assert_allclose(fit_single_state(lt.ZeroInflated(lt.Gamma(), prior=lt.Dirichlet(2)), y).zero_probs, 4 / 9)
    assert_allclose(fit_single_state(lt.Multinomial(prior=lt.Dirichlet(2)), [[1, 3], [0, 2]]).probs, [[2 / 8, 6 / 8]])


def test_multinomial_rows_of_any_sum_are_scored_given_their_observed_sum():
    rng = np.random.default_rng(0)
    y = rng.multinomial(rng.integers(1, 9, 60), [0.2, 0.3, 0.5]).astype(float)
    y[::3, 0] = np.nan

    def compute_loss(logs):
        p = np.exp(logs)
        return -sum(stats.multinomial(r[s].sum(), p[s] / p[s].sum()).logpmf(r[s]) for r in y for s in [r == r])

    fit = lt.fit(lt.HMM(1, lt.Multinomial()), y)
    assert fit.log_likelihood == pytest.approx(-optimize.minimize(compute_loss, np.zeros(3)).fun, abs=1e-5)
    with pytest.raises(lt.ModelError, match="trials="):
        fit.model.sample(3)
    with pytest.raises(lt.DataError, match="row 1, but that row sums to 5"):
        lt.fit(lt.HMM(1, lt.Multinomial(4)), [[1, 3], [3, 2]])


def test_maximum_entropy_matches_the_moments_and_maximizes_entropy():
    y, points = np.random.default_rng(0).binomial(7, 0.3, 200), np.arange(8)
    table = np.c_[points, np.cos(points)]
    emission = fit_single_state(lt.MaxEntropy(points, [lambda v: v, np.cos]), y)
    assert emission == fit_single_state(lt.MaxEntropy(points, table), y)
    assert_allclose(emission.feature_means[0], table[y].mean(axis=0), rtol=1e-7)
    p, null_space = emission.probs[0], np.linalg.svd(np.c_[table, np.ones(8)])[0][:, 3:]
    for direction in np.random.default_rng(1).normal(size=(50, 5)) @ null_space.T:
        assert stats.entropy(p + direction * p.min() / abs(direction).max()) < stats.entropy(p)


def test_maximum_entropy_gives_jaynes_die_and_stays_finite_on_the_boundary():
    die = lt.MaxEntropy(range(1, 7), lambda y: y)
    assert_allclose(
        fit_single_state(die, [4, 5]).probs[0], [0.05435, 0.07877, 0.11416, 0.16545, 0.23977, 0.34749], atol=1e-5
    )
    sixes = fit_single_state(die, [6] * 50)
    assert 1 - 1e-6 < sixes.probs[0, 5] < 1 and sixes.probs.all()
    with pytest.raises(lt.ModelError, match="constant, or a linear function"):
        lt.MaxEntropy(range(4), lambda y: (y, 2 * y + 1))


@pytest.mark.parametrize("outlier", [500, -1e6])
def test_student_t_assigns_no_state_to_an_outlier(outlier):
    y, states = simulate_two_levels()
    y[30] = outlier
    assert (lt.fit(lt.HMM(2, lt.StudentT()), y).model.decode(y).states == states).mean() > 0.98


@pytest.mark.parametrize("emission", [lt.Bernoulli(), lt.Poisson(), lt.NegativeBinomial(), lt.Gamma()])
def test_a_column_with_no_value_is_rejected(emission):
    with pytest.raises(lt.DataError, match="Column 1 is missing in every row"):
        lt.fit(
            lt.HMM(2, lt.Independent([lt.Gaussian(), emission])), np.c_[simulate_two_levels()[0], np.full(200, np.nan)]
        )


@pytest.mark.parametrize("symbols", [3, 7, 12])
def test_symbols_are_counted(symbols):
    y = np.random.default_rng(0).integers(symbols + 1, size=2000)
    counts = np.bincount(y)[:-1]
    assert_allclose(fit_single_state(lt.Categorical(missing=symbols), y).probs[0], counts / counts.sum())


@pytest.mark.parametrize("unit", [1e-15, 1e-40])
def test_tiny_proportions_fit_as_their_gamma_limit(unit):
    y = np.random.default_rng(0).gamma(2 + 6 * (np.arange(200) // 20 % 2)) * unit
    beta, gamma = (lt.fit(lt.HMM(2, family), y, starts=1) for family in (lt.Beta(), lt.Gamma()))
    assert beta.log_likelihood == pytest.approx(gamma.log_likelihood, abs=1e-4) and not beta.notes


@pytest.mark.parametrize("unit", [1e-9, 10**9, 1e30])
def test_the_features_of_a_support_may_be_of_any_size(unit):
    y = np.random.default_rng(0).binomial(5, 0.4, 100)
    unscaled, scaled = (
        lt.fit(lt.HMM(1, lt.MaxEntropy(np.arange(6) * u, lambda v: (v, v**2))), y * u).model.emission for u in (1, unit)
    )
    assert_allclose(scaled.probs, unscaled.probs)


def test_a_huge_poisson_rate_has_quantiles():
    forecast = lt.MixtureModel(1, lt.Poisson([1e12]), [1]).forecast([np.nan])
    for q in (0.01, 0.5, 0.99):
        assert forecast.cdf(forecast.quantile(q) - 1) < q <= forecast.cdf(forecast.quantile(q))
