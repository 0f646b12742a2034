"""The members of `lt.Posterior`, interruption and errors."""

import arviz
import numpy as np
import pytest
from scipy import stats
from support import simulate_two_levels

import latentia as lt
from latentia.estimation.posterior import target
from latentia.estimation.progress import ProgressBar

COUNTS = [3, 5, 4, 2, 7]
UNIFORM_START = lt.Initial([0.5, 0.5], fixed="probs")


@pytest.fixture(scope="module")
def posterior():
    return lt.sample_posterior(lt.HMM(2, lt.Gaussian()), simulate_two_levels()[0], draws=500, chains=2)


def test_table_and_summary(posterior):
    table = posterior.parameters(0.9).set_index("parameter")
    draws = posterior.draws["emission.means"][:, :, 1, 0]
    expected = draws.mean(), draws.std(ddof=1), *np.quantile(draws, [0.05, 0.95])
    assert table.loc["emission.means[1, 0]", ["mean", "sd", "low", "high"]].tolist() == pytest.approx(expected)
    assert list(table.columns[-3:]) == ["r_hat", "ess_bulk", "ess_tail"]
    assert "Prior of emission.means: Normal(" in repr(posterior)


def test_smooth_averages_draws(posterior):
    y = simulate_two_levels()[0]
    expected = np.mean([model.smooth(y).probs for model in posterior.select_models(5)], axis=0)
    np.testing.assert_allclose(posterior.smooth(y, n=5).probs, expected)


def test_saved_file_restores_posterior(posterior, tmp_path):
    posterior.save(tmp_path / "posterior.json")
    loaded = lt.load(tmp_path / "posterior.json")
    assert loaded == posterior
    assert loaded.select_models(2) == posterior.select_models(2)


def test_plot_has_two_panels_per_entry(posterior):
    figure = lt.plot(posterior, columns=["emission.means[0, 0]"])
    assert [ax.get_xlabel() for ax in figure.axes] == ["emission.means[0, 0]", "draw"]


def test_export_to_arviz(posterior):
    np.testing.assert_array_equal(posterior.to_arviz().posterior["emission.means"], posterior.draws["emission.means"])
    expected = arviz.summary(posterior.to_arviz(), round_to="none").loc["emission.means[1, 0]"]
    actual = posterior.parameters().set_index("parameter").loc["emission.means[1, 0]"]
    columns = ["mean", "sd", "r_hat", "ess_bulk"]
    assert actual[columns].tolist() == pytest.approx(expected[columns].tolist())


def test_forecast_matches_student_t():
    """A normal with a known mean and an inverse gamma variance has a Student t predictive distribution."""
    y, model = np.array([0.31, -1.27, 2.113, 0.754]), lt.HMM(1, lt.Gaussian([0], fixed="means"))
    posterior = lt.sample_posterior(model, y, chains=2, priors={"emission.covariances": stats.invgamma(2)})
    forecast, expected = posterior.forecast(y, 1, n=500), stats.t(8, scale=np.sqrt((1 + y @ y / 2) / 4))
    assert forecast.quantile(0.99).item() == pytest.approx(expected.ppf(0.99), rel=0.06)
    assert forecast.variances.item() == pytest.approx(expected.var(), rel=0.12)
    assert stats.kstest(forecast.sample(500, seed=0).ravel(), expected.cdf).pvalue > 0.01


def test_continuous_smoothing_adds_variance_of_means():
    y = np.random.default_rng(0).normal(size=30).cumsum()
    posterior = lt.sample_posterior(lt.structural(), y, draws=400, chains=2)
    results = [model.smooth(y) for model in posterior.select_models(6)]
    means, variances = np.array([(each.means[:, 0], each.covariances[:, 0, 0]) for each in results]).swapaxes(0, 1)
    actual = posterior.smooth(y, n=6).covariances[:, 0, 0]
    np.testing.assert_allclose(actual, variances.mean(axis=0) + means.var(axis=0))


def test_interrupt_keeps_draws(monkeypatch):
    model, block_counter = lt.HMM(1, lt.Poisson()), iter(range(2))
    complete = lt.sample_posterior(model, COUNTS, chains=2).draws["emission.rates"]

    def interrupt_sampling(self, phase, fraction):
        if phase == "sampling" and next(block_counter, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "advance_phase", interrupt_sampling)
    with pytest.warns(lt.FitWarning, match="interrupted after (250|500) of 1,000"):
        partial = lt.sample_posterior(model, COUNTS, chains=2).draws["emission.rates"]
    np.testing.assert_array_equal(partial, complete[:, : partial.shape[1]])


def test_few_draws_warn_and_progress_is_drawn(capsys):
    with pytest.warns(lt.FitWarning, match="ESS"):
        lt.sample_posterior(lt.HMM(1, lt.Poisson()), COUNTS, draws=10, chains=2, progress=True)
    assert "MCMC" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"emission.rate": stats.gamma(2)}, "is no parameter.*emission.rates"),
        ({"initial.probs": lt.Dirichlet(2)}, "is constant"),
        ({"emission.rates": stats.uniform(0, np.inf)}, "improper"),
        ({"emission.rates": stats.poisson(2)}, "continuous SciPy distribution"),
        ({"emission.rates": stats.uniform(-2, 1)}, "no mass"),
        ({"emission.rates": stats.gamma([1, 2, 3])}, "shape"),
        ({"transitions.matrix": stats.beta(2, 2)}, "dirichlet"),
    ],
)
def test_invalid_prior_is_rejected(priors, message):
    with pytest.raises(lt.ModelError, match=message):
        lt.sample_posterior(lt.HMM(2, lt.Poisson(), initial=UNIFORM_START), COUNTS, priors=priors)


def test_improper_posterior_is_rejected():
    y, states = simulate_two_levels()
    with pytest.raises(lt.ModelError, match="posterior is improper"):
        lt.sample_posterior(lt.HMM(2, lt.Gaussian(prior=lt.InverseWishart(1, 1))), y)
    with pytest.raises(lt.ModelError, match="posterior is improper"):
        lt.sample_posterior(lt.HMM(2, lt.Gaussian()), y * states)


def test_too_many_parameters_without_gradient_are_rejected(monkeypatch):
    monkeypatch.setattr(target, "MAX_SIZE_WITHOUT_GRADIENT", 2)
    with pytest.raises(lt.ModelError, match=r"no gradient.*up to 2 free parameters; got 3"):
        lt.sample_posterior(lt.ARIMA((1, 0, 0)), simulate_two_levels()[0])
