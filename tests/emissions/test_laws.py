"""The laws that every emission obeys. A new family is tested by adding a line to `CASES`."""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import assert_gradient_matches_differences, run_reference_recursions

import latentia as lt
from latentia.data.batch import PackedBatch
from latentia.estimation.factory import create_objective
from latentia.parameters.group import create_vector_reader

MATRIX, INITIAL = np.array([[0.9, 0.1], [0.15, 0.85]]), np.array([0.4, 0.6])
SIGMA = np.array([[[1, 0.5], [0.5, 2]], [[0.5, -0.2], [-0.2, 0.3]]])


class Gumbel(lt.Emission):
    parameters = {"modes": "real", "widths": "positive"}  # noqa: RUF012

    def log_density(self, y, modes, widths):
        z = (y - modes) / widths
        return -z - np.exp(-z) - np.log(widths)

    def distribution(self, modes, widths):
        return stats.gumbel_r(modes, widths)


@dataclass
class Case:
    """An emission with and without parameter values, and log p(observed values | state k) from SciPy."""

    given: lt.Emission
    unset: lt.Emission
    compute_reference: object
    n_params: int


def create_columnwise_reference(family):
    """Build a reference from a function that maps an emission and a state to a SciPy distribution."""

    def compute_reference(emission, k, y, u):
        frozen = family(emission, k)
        return np.where(np.isnan(y), 0, frozen.logpmf(y) if hasattr(frozen, "pmf") else frozen.logpdf(y)).sum(axis=1)

    return compute_reference


def create_joint_reference(density):
    """Build a reference from the marginal log density of the rows that share an `observed_mask`."""

    def compute_reference(emission, k, y, u):
        out, is_observed = np.zeros(len(y)), ~np.isnan(y)
        for observed_mask in np.unique(is_observed[is_observed.any(axis=1)], axis=0):
            rows = (is_observed == observed_mask).all(axis=1)
            block = np.ix_(observed_mask, observed_mask)
            out[rows] = density(emission, k, y[rows][:, observed_mask], observed_mask, block, u[rows])
        return out

    return compute_reference


@create_joint_reference
def score_gaussian(emission, k, y, observed_mask, block, u):
    means = emission.means[k] + (u[:, :1] * emission.input_coefficients[k].T if emission.inputs else 0)
    return stats.multivariate_normal(cov=emission.covariances[k][block]).logpdf(y - means[..., observed_mask])


@create_joint_reference
def score_student_t(emission, k, y, observed_mask, block, u):
    return stats.multivariate_t(
        emission.means[k, observed_mask], emission.scale_matrices[k][block], emission.degrees_of_freedom[k]
    ).logpdf(y)


@create_joint_reference
def score_log_normal(emission, k, y, observed_mask, block, u):
    logs = stats.multivariate_normal(emission.log_means[k, observed_mask], emission.log_covariances[k][block])
    return logs.logpdf(np.log(y)) - np.log(y).sum(axis=1)


@create_joint_reference
def score_multinomial(emission, k, y, observed_mask, block, u):
    probs = np.append(emission.probs[k, observed_mask], emission.probs[k, ~observed_mask].sum())
    return stats.multinomial(emission.trials, probs).logpmf(np.c_[y, emission.trials - y.sum(axis=1)])


def score_autoregression(emission, k, y, u):
    means = emission.offsets[k, 0] + emission.coefficients[k, 0, 0] * np.append(np.nan, y[:-1, 0])
    means += emission.input_coefficients[k, 0, 0] * u[:, 0] if emission.inputs else 0
    return np.nan_to_num(stats.norm(means, emission.covariances[k, 0, 0] ** 0.5).logpdf(y[:, 0]))


def score_symbol_pairs(emission, k, y, u):
    pairs = np.column_stack([np.append(np.nan, y[:-1, 0]), y[:, 0]])
    return np.log(emission.probs[k, *np.nan_to_num(pairs).astype(int).T]) * ~np.isnan(pairs).any(axis=1)


def create_mixture_reference(inner):
    def compute_reference(emission, k, y, u):
        parts = [inner(emission.emission, k * emission.n_components + c, y, u) for c in range(emission.n_components)]
        return special.logsumexp(parts, b=emission.weights[k][:, None], axis=0)

    return compute_reference


def create_zero_inflated_reference(family):
    def compute_reference(emission, k, y, u):
        frozen, p = family(emission.emission, k), emission.zero_probs[k]
        density = frozen.pmf(y) if hasattr(frozen, "pmf") else np.where(y == 0, 0, frozen.pdf(y))
        return np.nansum(np.log(p * (y == 0) + (1 - p) * density), axis=1)

    return compute_reference


def freeze_gamma(emission, k):
    return stats.gamma(emission.shapes[k], scale=emission.scales[k])


def freeze_poisson(emission, k):
    return stats.poisson(emission.rates[k])


def freeze_von_mises(emission, k):
    return stats.vonmises(emission.concentrations[k], emission.means[k])


def score_varying_trials(emission, k, y, u):
    return np.nan_to_num(stats.binom(u[:, 1], emission.probs[k]).logpmf(y[:, 0]))


def freeze_maximum_entropy(emission, k):
    points = np.arange(6)
    return stats.rv_discrete(values=(points, special.softmax(np.c_[points, points**2] @ emission.coefficients[k])))


def score_independent(emission, k, y, u):
    return create_zero_inflated_reference(freeze_gamma)(emission["a"], k, y[:, :1], u) + create_columnwise_reference(
        freeze_von_mises
    )(emission["b"], k, y[:, 1:], u)


def score_poisson_regression(emission, k, y, u):
    rates = emission.rates[k] * np.exp(u[:, :1] * emission.input_coefficients[k].T)
    return np.nansum(stats.poisson(rates).logpmf(y), axis=1)


def score_zero_regression(emission, k, y, u):
    p = special.expit(special.logit(emission.zero_probs[k]) + u[:, :1] * emission.input_coefficients[k].T)
    return np.nansum(np.log(p * (y == 0) + (1 - p) * stats.poisson(emission.emission.rates[k]).pmf(y)), axis=1)


def compute_powers(y):
    return y, y**2


CASES = {
    "Gaussian": Case(lt.Gaussian([[0, 1], [3, -1]], SIGMA), lt.Gaussian(), score_gaussian, 10),
    "regression": Case(
        lt.Gaussian([[0, 1], [3, -1]], SIGMA, inputs="u", input_coefficients=[[[1], [2]], [[-1], [0.5]]]),
        lt.Gaussian(inputs="u"),
        score_gaussian,
        14,
    ),
    "Autoregressive": Case(
        lt.Autoregressive(
            coefficients=[0.5, -0.4], offsets=[0, 5], covariances=[1, 2], inputs="u", input_coefficients=[1, -2]
        ),
        lt.Autoregressive(inputs="u"),
        score_autoregression,
        8,
    ),
    "StudentT": Case(lt.StudentT([[0, 1], [5, -1]], SIGMA, [3.5, 5]), lt.StudentT(), score_student_t, 12),
    "LogNormal": Case(lt.LogNormal([[0, 1], [1, -1]], SIGMA / 4), lt.LogNormal(), score_log_normal, 10),
    "Gamma": Case(
        lt.Gamma([[1, 5], [6, 2]], [[0.7, 3], [8, 40]]), lt.Gamma(), create_columnwise_reference(freeze_gamma), 8
    ),
    "Beta": Case(
        lt.Beta([0.8, 12], [5, 4]),
        lt.Beta(),
        create_columnwise_reference(lambda emission, k: stats.beta(emission.alphas[k], emission.betas[k])),
        4,
    ),
    "VonMises": Case(lt.VonMises([-0.4, 2.7], [2, 9]), lt.VonMises(), create_columnwise_reference(freeze_von_mises), 4),
    "Poisson": Case(lt.Poisson([[1, 8], [6, 2]]), lt.Poisson(), create_columnwise_reference(freeze_poisson), 4),
    "Poisson regression": Case(
        lt.Poisson([[1, 8], [9, 2]], inputs="u", input_coefficients=[[[0.3], [0.1]], [[0.1], [-0.2]]]),
        lt.Poisson(inputs="u"),
        score_poisson_regression,
        8,
    ),
    "zero regression": Case(
        lt.ZeroInflated(lt.Poisson([5, 20]), [0.2, 0.5], inputs="u", input_coefficients=[0.3, -0.4]),
        lt.ZeroInflated(lt.Poisson(), inputs="u"),
        score_zero_regression,
        6,
    ),
    "tied Gamma": Case(
        lt.Gamma([1, 6], [4, 4], tied="shapes"), lt.Gamma(tied="shapes"), create_columnwise_reference(freeze_gamma), 3
    ),
    "NegativeBinomial": Case(
        lt.NegativeBinomial([[2, 30], [20, 4]], [[0.8, 5], [4, 2]]),
        lt.NegativeBinomial(),
        create_columnwise_reference(
            lambda emission, k: stats.nbinom(
                emission.shapes[k], emission.shapes[k] / (emission.shapes[k] + emission.means[k])
            )
        ),
        8,
    ),
    "Bernoulli": Case(
        lt.Bernoulli([[0.1, 0.8], [0.9, 0.3]]),
        lt.Bernoulli(),
        create_columnwise_reference(lambda emission, k: stats.bernoulli(emission.probs[k])),
        4,
    ),
    "Binomial": Case(lt.Binomial("n", [0.2, 0.7]), lt.Binomial("n"), score_varying_trials, 2),
    "Multinomial": Case(lt.Multinomial(6, [[0.1, 0.3, 0.6], [0.6, 0.3, 0.1]]), lt.Multinomial(), score_multinomial, 4),
    "Categorical of order 1": Case(
        lt.Categorical(
            [
                [[0.85, 0.1, 0.05], [0.65, 0.25, 0.1], [0.75, 0.1, 0.15]],
                [[0.1, 0.55, 0.35], [0.05, 0.3, 0.65], [0.1, 0.45, 0.45]],
            ],
            order=1,
        ),
        lt.Categorical(order=1),
        score_symbol_pairs,
        12,
    ),
    "Categorical": Case(
        lt.Categorical([[0.8, 0.15, 0.05], [0.05, 0.2, 0.75]], symbols=[1, 2, 7]),
        lt.Categorical(),
        create_columnwise_reference(
            lambda emission, k: stats.rv_discrete(values=(emission.symbols, emission.probs[k]))
        ),
        4,
    ),
    "MaxEntropy": Case(
        lt.MaxEntropy(range(6), compute_powers, [[0.5, -0.5], [2.4, -0.3]]),
        lt.MaxEntropy(range(6), compute_powers),
        create_columnwise_reference(freeze_maximum_entropy),
        4,
    ),
    "zero-inflated Gamma": Case(
        lt.ZeroInflated(lt.Gamma([1, 9], [2, 5]), [0.6, 0.1]),
        lt.ZeroInflated(lt.Gamma()),
        create_zero_inflated_reference(freeze_gamma),
        6,
    ),
    "zero-inflated Poisson": Case(
        lt.ZeroInflated(lt.Poisson([[2, 9], [10, 3]]), [[0.5, 0.2], [0.1, 0.3]]),
        lt.ZeroInflated(lt.Poisson()),
        create_zero_inflated_reference(freeze_poisson),
        8,
    ),
    "Mixture": Case(
        lt.Mixture(2, lt.Gaussian([-2, 2, 7, 11], [1, 0.5, 0.5, 1]), [[0.3, 0.7], [0.6, 0.4]]),
        lt.Mixture(2, lt.Gaussian()),
        create_mixture_reference(score_gaussian),
        10,
    ),
    "Independent": Case(
        lt.Independent(
            {"a": lt.ZeroInflated(lt.Gamma([1, 9], [2, 5]), [0.3, 0.1]), "b": lt.VonMises([2.5, 0], [1, 4])}
        ),
        lt.Independent({"a": lt.ZeroInflated(lt.Gamma()), "b": lt.VonMises()}),
        score_independent,
        10,
    ),
    "custom": Case(
        Gumbel([[0, 500], [6, 200]], [[1, 30], [0.5, 80]]),
        Gumbel(),
        create_columnwise_reference(lambda emission, k: stats.gumbel_r(emission.modes[k], emission.widths[k])),
        8,
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def build_hmm(emission):
    return lt.HMM(2, emission, MATRIX, INITIAL)


def simulate_data(emission, n, missing=0.0):
    """Data of two sequences, with its observations and inputs as arrays."""
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame({"u": rng.normal(3, 1, n), "n": rng.integers(0, 12, n)})
    y = build_hmm(emission).sample(inputs if emission.input_names else n, seed=1).observations
    y = np.where(rng.random(y.shape) < missing, np.nan, y)
    table = pd.DataFrame(y, columns=list("abc")[: y.shape[1]]).join(inputs[list(emission.input_names)])
    return lt.Data(table, lengths=[n // 3, n - n // 3]), y, inputs.to_numpy()


@pytest.mark.parametrize("missing", [0, 0.2])
def test_the_likelihood_agrees_with_scipy(case, missing, any_tiles):
    data, y, u = simulate_data(case.given, 150, missing)
    expected = 0
    for part in (slice(50), slice(50, None)):
        densities = np.transpose([case.compute_reference(case.given, k, y[part], u[part]) for k in range(2)])
        expected += run_reference_recursions(INITIAL, MATRIX, densities)["total"]
    assert build_hmm(case.given).log_likelihood(data) == pytest.approx(expected, rel=1e-11)


def test_moments_probabilities_and_quantiles_match_samples(case):
    emission, n, rng = case.given, 4096, np.random.default_rng(2)
    batch = PackedBatch(build_hmm(emission).prepare_data(simulate_data(emission, n)[0]), max_lag=emission.max_lag)
    (means, covariances), scored_mask = emission.compute_moments(batch), emission.get_scored_mask(batch)
    for k in range(2):
        y = emission.sample_batch(batch, np.full(n, k), rng)
        z, resultants = (y - means[k])[:, scored_mask], emission.compute_resultants(2)[k]
        is_linear = np.isnan(resultants)
        assert_allclose(np.exp(1j * y[~is_linear]).mean(axis=1), resultants[~is_linear], atol=4 / n**0.5)
        assert (abs(z.mean(axis=1)) < 4.5 * z.std(axis=1) / n**0.5)[is_linear].all()
        excess = z[:, None] * z - np.broadcast_to(covariances[k], (len(z), len(z), n))[..., scored_mask]
        assert (abs(excess.mean(axis=2)) < 4.5 * excess.std(axis=2) / n**0.5)[is_linear][:, is_linear].all()
        for level in (0.2, 0.7):
            x = np.broadcast_to(emission.compute_quantile(batch, level)[k], y.shape)
            points = x if emission.input_names or emission.max_lag else x[:, :1]
            below, at_most = (
                emission.compute_cdf(batch, np.nextafter(points, -np.inf))[k],
                emission.compute_cdf(batch, points)[k],
            )
            assert_allclose(emission.compute_cdf(batch, points, upper=True)[k], 1 - at_most)
            assert np.nanmax(below) < level + 1e-9 and np.nanmin(at_most) > level - 1e-9
            assert_allclose((y < x)[:, scored_mask].mean(axis=1), np.nanmean(below, axis=1), atol=0.035)
            assert_allclose((y <= x)[:, scored_mask].mean(axis=1), np.nanmean(at_most, axis=1), atol=0.035)


def test_simulated_parameters_are_recovered_at_a_true_maximum(case):
    data = simulate_data(case.given, 3000, missing=0.05)[0]
    fit = lt.fit(lt.HMM(2, case.unset), data, starts=2)
    assert fit.converged and fit.n_params == case.n_params + 3
    from_truth = lt.fit(build_hmm(case.given), data)
    assert fit.log_likelihood == pytest.approx(from_truth.log_likelihood, abs=1e-3)
    # Wilks: the gain over the truth is half a χ² with a degree of freedom for each parameter.
    assert (
        0 < 2 * (fit.log_likelihood - build_hmm(case.given).log_likelihood(data)) < stats.chi2(fit.n_params).isf(1e-4)
    )
    estimate = from_truth.model.emission
    for name, value in case.given.get_parameters().items():
        assert_allclose(estimate.get_parameters()[name], value, rtol=0.3, atol=0.3, err_msg=name)
    for step in 0.01 * np.r_[np.eye(case.n_params), -np.eye(case.n_params)]:
        nearby = from_truth.model.replace_unchecked(emission=estimate.from_unconstrained(create_vector_reader(step)))
        assert nearby.log_likelihood(data) < from_truth.log_likelihood


def test_em_updates_increase_the_objective_without_backtracking(case, any_tiles):
    data = simulate_data(case.given, 300, missing=0.1)[0]
    fit = lt.fit(lt.HMM(2, case.unset), data, starts=1, accelerate=False, tol=0, max_iter=5)
    assert (np.diff(fit.history) > 0).all() and len(fit.history) == 6
    # Only a numerical Newton step may need backtracking.
    assert fit.e_steps == 6 or isinstance(case.given, Gumbel)


def test_fixed_parameters_are_unchanged_and_not_counted(case):
    data = simulate_data(case.given, 200)[0]
    total = 0
    for name, value in case.given.get_parameters().items():
        fit = lt.fit(build_hmm(case.given.fix_parameters([name])), data, max_iter=4, tol=0)
        assert (fit.model.emission.get_parameters()[name] == value).all() and fit.history[-1] > fit.history[0]
        total += case.n_params + 3 - fit.n_params
    assert total == case.n_params


def test_saving_rebuilding_reordering_and_reparameterization_round_trip(case, tmp_path):
    data = simulate_data(case.given, 200)[0]
    start, model = (lt.fit(build_hmm(case.given), data, max_iter=n, tol=0).model for n in (0, 2))
    emission, score = model.emission, model.log_likelihood(data)
    model.save(tmp_path / "model.json")
    loaded = lt.load(tmp_path / "model.json", functions={"Gumbel": Gumbel})
    assert loaded == model != start and loaded.log_likelihood(data) == pytest.approx(score, rel=1e-14)
    assert type(emission)(**emission.get_arguments()) == emission == pickle.loads(pickle.dumps(emission))
    swapped = model.reorder([1, 0])
    assert swapped.log_likelihood(data) == pytest.approx(score) and swapped.reorder([1, 0]) == model != swapped
    reconstructed = start.emission.from_unconstrained(create_vector_reader(start.emission.to_unconstrained(emission)))
    for name, value in emission.get_parameters().items():
        assert_allclose(reconstructed.get_parameters()[name], value, rtol=1e-9)


def test_residuals_of_simulated_data_are_standard_normal(case):
    data = simulate_data(case.given, 1000)[0]
    scores = np.asarray(build_hmm(case.given).residuals(data))
    for column in scores.reshape(1000, -1).T:
        assert stats.kstest(column[~np.isnan(column)], "norm").pvalue > 1e-3


@pytest.mark.parametrize("missing", [0, 0.2])
def test_gradient_matches_finite_differences(case, missing):
    model = build_hmm(case.given)
    objective = create_objective(model, simulate_data(case.given, 90, missing)[0], None)
    assert_gradient_matches_differences(objective, objective.base_model)
