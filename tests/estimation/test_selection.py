import numpy as np
import pytest
from support import read_dataset, simulate_two_levels

import latentia as lt


def test_bic_picks_three_states_for_the_earthquakes():
    ranked = lt.select(
        [lt.HMM(k, lt.Poisson(), initial="stationary") for k in (1, 2, 3, 4)], read_dataset("earthquakes.csv")["count"]
    )
    assert ranked.best.model.n_states == 3 and ranked.best.bic == pytest.approx(700.976, abs=1e-3)
    assert ranked.labels[0] == "3 states" and "700.976" in str(ranked) and "Note" not in str(ranked)


@pytest.mark.parametrize("criterion", ["aic", "icl", "holdout"])
def test_two_regimes_beat_one(criterion):
    ranked = lt.select([lt.HMM(k, lt.Gaussian()) for k in (1, 2)], simulate_two_levels()[0], criterion=criterion)
    assert list(ranked.to_frame()["model"]) == ["2 states", "1 state"] and ranked.best.n_scored == 200


def test_held_out_loss_is_of_the_later_rows():
    y = simulate_two_levels()[0]
    compute_loss = np.mean(np.log(2 * np.pi * y[:160].var()) + (y[160:] - y[:160].mean()) ** 2 / y[:160].var()) / 2
    assert lt.select([lt.HMM(1, lt.Gaussian())], y, criterion="holdout").scores[0] == pytest.approx(
        compute_loss, abs=1e-6
    )


def test_orders_are_compared_on_the_same_rows_so_units_cannot_choose():
    rng = np.random.default_rng(0)
    y = rng.standard_normal(600)
    for t in range(1, 600):
        y[t] += 0.7 * y[t - 1]
    y[rng.choice(600, 15)] = np.nan
    models = [lt.HMM(1, lt.Autoregressive(order)) for order in range(4)]
    small, large = (lt.select(models, y * scale) for scale in (1e-6, 1e6))
    assert len({fit.n_scored for fit in small.fits}) == 1
    assert small.labels == large.labels and small.labels[0] == "order 1"


@pytest.mark.parametrize(
    "labeled_models",
    [
        {"HMM": lt.HMM(2, lt.Gaussian()), "MixtureModel": lt.MixtureModel(2, lt.Gaussian())},
        {"HMM": lt.HMM(2, lt.Autoregressive(1)), "ClusterWeighted": lt.ClusterWeighted(2)},
        {f"harmonics {n}": lt.HMM(2, lt.Gaussian(), lt.Seasonal(40, n)) for n in (1, 2)},
        {"Gaussian": lt.HMM(2, lt.Gaussian()), "tied": lt.HMM(2, lt.Gaussian(tied=True))},
    ],
)
def test_candidates_are_labeled_by_the_choices_that_differ(labeled_models):
    assert {*lt.select(labeled_models.values(), simulate_two_levels()[0], starts=1).labels} == {*labeled_models}


@pytest.mark.parametrize("criterion", ["bic", "holdout"])
def test_diffuse_starts_are_compared_on_the_same_rows_so_units_cannot_choose(criterion):
    y = np.random.default_rng(0).standard_normal((2, 5, 30))
    y = y[0].cumsum(axis=1) + y[1]
    models = [lt.structural(), lt.structural(trend=True), lt.HMM(1, lt.Autoregressive(3))]
    small, large = (lt.select(models, [*(y * scale)], criterion=criterion) for scale in (1e-6, 1e6))
    rows = 1 if criterion == "holdout" else 2 * 5 * 27
    assert small.labels == large.labels
    assert ("only the rows that every candidate" in str(small)) == (criterion == "bic")
    assert np.subtract(large.scores, small.scores) == pytest.approx([rows * np.log(1e12)] * 3, abs=1e-3)


def test_collapsed_fit_ranks_last_whatever_its_score_and_the_table_says_why():
    y = np.random.default_rng(0).exponential(1, 200) + 0.01
    y[::3] = 0.01
    spike = lt.HMM(2, lt.Gamma([0.01, 1], [100, 1]), np.full((2, 2), 0.5), [0.5, 0.5])
    ranked = lt.select([spike, lt.HMM(1, lt.Gamma())], y)
    assert ranked.labels == ("1 state", "2 states") and ranked.scores[1] < ranked.scores[0]
    assert "has not beaten them. State 0 collapsed" in " ".join(str(ranked).split())
