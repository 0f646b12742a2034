"""Plots of skewed amounts, visit lengths, seasons and irregular tracks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import latentia as lt


def test_skewed_density_has_a_logarithmic_axis():
    y = np.random.default_rng(0).lognormal(1, 2, 2000)
    ax = lt.plot(lt.HMM(1, lt.LogNormal([1], [4]), [[1]], [1]).smooth(y), "densities").axes[0]
    exponents, densities = ax.lines[0].get_data()
    assert_allclose(densities, stats.norm.pdf(exponents, 1 / np.log(10), 2 / np.log(10)), rtol=0.01)
    assert sum(bar.get_width() * bar.get_height() for bar in ax.patches) == pytest.approx(1, abs=0.01)
    assert ax.xaxis.get_major_formatter()(2, 0) == "100"


@pytest.mark.parametrize("is_semi_markov", [False, True])
def test_durations_compare_complete_visits_with_the_model(is_semi_markov):
    states = np.tile([0] * 3 + [1] * 5, 20)
    transitions = lt.SemiMarkov(lt.Poisson()) if is_semi_markov else None
    fit = lt.fit(lt.HMM(2, lt.Poisson(), transitions), lt.Data(1 + 99 * states, lengths=[81, 79]), starts=1)
    ax = lt.plot(fit, "durations").axes[0]
    assert {bar.get_center()[0]: bar.get_height() for bar in ax.patches if bar.get_height()} == {3: 1}
    lengths, probs = ax.lines[0].get_data()
    mean = fit.model.dwell_times()[0]
    assert_allclose(
        probs, stats.poisson.pmf(lengths - 1, mean - 1) if is_semi_markov else stats.geom.pmf(lengths, 1 / mean)
    )
    assert ("Poisson durations" in repr(fit)) == is_semi_markov


@pytest.mark.parametrize("period", [24, "day", "week", "year"])
def test_season_spans_one_period(period):
    transitions = lt.Seasonal(period, offsets=np.zeros((2, 2)), coefficients=[[[0, 0], [2, 0]], [[0, 0], [0, 0]]])
    probs = lt.plot(lt.HMM(2, lt.Poisson([1, 5]), transitions, [1, 0]), "season").axes[0].lines[1].get_ydata()
    assert_allclose(probs, 1 / (1 + np.exp(-2 * np.cos(2 * np.pi * np.arange(len(probs)) / len(probs)))))


@pytest.mark.parametrize("spacings", [[1, 1, 2, 3, 12], [1] * 60 + [*range(6, 30)]])
def test_irregular_track_breaks_only_at_long_pauses(spacings):
    rng = np.random.default_rng(0)
    seconds = np.where(np.arange(100) == 60, 2000, rng.choice(spacings, 100)).cumsum()
    east, north = rng.normal(size=(2, 100)).cumsum(axis=1)
    fit = lt.fit(lt.kinematic(), lt.Data(pd.DataFrame({"t": seconds, "east": east, "north": north}), time="t"))
    assert np.isnan(lt.plot(fit).axes[-1].lines[0].get_ydata()).sum() == 1
    ax = lt.plot(fit, "track").axes[0]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("east", "north")
