"""Families that users write."""

# ruff: noqa: RUF012

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import simulate_two_levels

import latentia as lt


class Normal(lt.Emission):
    parameters = {"centers": "real", "sds": "positive"}

    def log_density(self, y, centers, sds):
        return -(((y - centers) / sds) ** 2) / 2 - np.log(sds * np.sqrt(2 * np.pi))


class Laplace(lt.Emission):
    parameters = {"centers": "real", "widths": "positive"}

    def log_density(self, y, centers, widths):
        return -abs(y - centers) / widths - np.log(2 * widths)


class Geometric(lt.Emission):
    parameters = {"p": "probability"}

    def distribution(self, p):
        return stats.geom(p, loc=-1)


class Counts(lt.Emission):
    parameters = {"rates": "positive"}
    discrete = True

    def __init__(self, rates=None, *, exposure=1.0, fixed=None):
        super().__init__(rates, fixed=fixed)
        self.exposure = exposure

    def supports(self, y):
        return y >= 0

    def log_density(self, y, rates):
        return y * np.log(rates * self.exposure) - rates * self.exposure - special.gammaln(y + 1)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e8)])
def test_a_log_density_alone_reaches_the_closed_form_in_any_units(scale, shift):
    y = simulate_two_levels()[0] * scale + shift
    y[::9] = np.nan
    custom, built_in = (lt.fit(lt.HMM(2, emission), y, starts=2) for emission in (Normal(), lt.Gaussian()))
    assert custom.converged and custom.log_likelihood == pytest.approx(built_in.log_likelihood, abs=1e-4)


class Gumbel(Laplace):
    def log_density(self, y, centers, widths):
        return (centers - y) / widths - np.exp((centers - y) / widths) - np.log(widths)


class LogOfNormal(Normal):
    def log_density(self, y, centers, sds):
        return super().log_density(np.log(y), centers, sds) - np.log(y)


@pytest.mark.parametrize("family", [Gumbel, LogOfNormal])
@pytest.mark.parametrize("unit", [1e-30, 1e-12, 1e30])
def test_units_change_neither_the_fit_nor_the_iteration_count(family, unit):
    y = simulate_two_levels()[0] + 5
    unscaled, scaled = (lt.fit(lt.HMM(2, family()), y * u, starts=1) for u in (1, unit))
    assert scaled.log_likelihood + len(y) * np.log(unit) == pytest.approx(unscaled.log_likelihood, abs=1e-5)
    assert scaled.n_iter == unscaled.n_iter


def test_a_density_with_a_kink_finds_the_median():
    y = np.random.default_rng(0).laplace(3, 2, 501)
    fit = lt.fit(lt.HMM(1, Laplace()), y)
    assert fit.log_likelihood == pytest.approx(stats.laplace(*stats.laplace.fit(y)).logpdf(y).sum(), abs=1e-3)


def test_a_scipy_distribution_alone_is_enough():
    y = np.random.default_rng(0).geometric(0.2, 300) - 1
    model = lt.fit(lt.HMM(1, Geometric()), y).model
    assert_allclose(model.emission.p, 1 / (1 + y.mean()), rtol=1e-5)
    assert_allclose(model.forecast(y, steps=1).means, y.mean(), rtol=1e-4)


def test_constructor_options_are_saved_inside_a_wrapper(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.poisson(np.where(simulate_two_levels()[1], 12, 3)) * (rng.random(200) < 0.8)
    custom, built_in = (lt.fit(lt.HMM(2, lt.ZeroInflated(e)), y, starts=2) for e in (Counts(exposure=10), lt.Poisson()))
    assert custom.log_likelihood == pytest.approx(built_in.log_likelihood, abs=1e-4)
    custom.model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json", functions={"Counts": Counts}).emission.emission.exposure == 10
    with pytest.raises(lt.ModelError, match=r'functions=."Counts": Counts'):
        lt.load(tmp_path / "model.json")


def test_a_missing_distribution_method_is_reported():
    model, y = lt.HMM(1, Laplace([0], [1]), [[1]], [1]), simulate_two_levels()[0]
    for operation in (lambda: model.sample(3), lambda: model.residuals(y), lambda: model.predictive(y).means):
        with pytest.raises(lt.ModelError, match=r"Laplace cannot .* distribution\(self, centers, widths\)"):
            operation()


def test_invalid_definitions_and_data_are_reported():
    class Summed(Laplace):
        def log_density(self, y, centers, widths):
            return super().log_density(y, centers, widths).sum()

    with pytest.raises(lt.ModelError, match="do not sum"):
        lt.fit(lt.HMM(2, Summed()), simulate_two_levels()[0])
    for emission in (LogOfNormal(), Counts()):
        with pytest.raises(lt.DataError, match="Column 0 has -1 at row 2"):
            lt.fit(lt.HMM(2, emission), [1, 2, -1, 4])
    with pytest.raises(lt.ModelError, match="Set discrete = True"):
        lt.ZeroInflated(Geometric())
    with pytest.raises(lt.ModelError, match="takes each of centers, widths"):
        Laplace(scale=1)


def test_a_collapse_is_an_error():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(300) < 0.2, 3, rng.normal(size=300))
    with pytest.raises(lt.CollapseError, match="State 1 collapsed"):
        lt.fit(lt.HMM(2, Normal([0, 3], [1, 0.01]), np.full((2, 2), 0.5), [0.5, 0.5]), y, starts=1)


def test_positive_includes_zero_and_strictly_positive_does_not():
    class Events(lt.Emission):
        parameters = {"rates": "positive"}

        def distribution(self, rates):
            return stats.poisson(rates)

    class StrictEvents(Events):
        parameters = {"rates": "strictly positive"}

    y = np.r_[np.zeros(50), np.random.default_rng(0).poisson(9, 50)]
    rates = lt.fit(lt.HMM(2, Events([0, 2])), y).model.emission.rates
    assert_allclose(rates.ravel(), [0, y[50:].mean()], rtol=1e-3)
    with pytest.raises(lt.ModelError, match="above zero"):
        StrictEvents([0, 2])
