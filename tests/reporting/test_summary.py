import numpy as np
from hmm_models import MODELS
from support import simulate_two_levels

import latentia as lt
from latentia.reporting.summary import format_text_summary, tabulate_intervals


def test_summary_has_occupancy_dwell_times_and_no_notes():
    fit = lt.fit(lt.HMM(2, lt.Gaussian()), simulate_two_levels()[0])
    state = next(line.split() for line in str(fit).splitlines() if "%" in line)
    assert abs(float(state[1].rstrip("%")) - 50) < 1 and abs(float(state[2]) - 20) < 1
    assert fit.notes == ()


def test_autocorrelated_residuals_are_noted():
    assert "not white" in str(lt.fit(lt.HMM(1, lt.Gaussian()), simulate_two_levels()[0]))
    assert "try an HMM" in lt.fit(lt.MixtureModel(2, lt.Gaussian()), simulate_two_levels()[0], starts=1).notes[-1]


def test_duplicate_states_are_noted():
    start = lt.HMM(3, lt.Gaussian([0, 5, 5], [1, 1, 1]), np.full((3, 3), 1 / 3), np.ones(3) / 3)
    assert "States 1 and 2 emit almost the same" in str(lt.fit(start, simulate_two_levels()[0], accelerate=False))


def test_names_are_escaped_in_html():
    page = lt.fit(lt.HMM(["<b>", "a&b"], lt.Gaussian()), {"<script>": simulate_two_levels()[0]})._repr_html_()
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;" in page


def get_summary_lines(model):
    return [" ".join(line.split()) for line in format_text_summary(model).splitlines()]


def test_log_odds_are_labeled_by_transition_and_term():
    offsets, slopes = [[0, -1], [-np.inf, 0]], [[[0, 0], [2, 3]], [[4, 5], [0, 0]]]
    for transitions, headings in [
        (lt.Logistic(["a", "b"], offsets=offsets, coefficients=slopes), "offset a b"),
        (lt.Seasonal(offsets=offsets, coefficients=slopes), "offset cos 1 sin 1"),
    ]:
        assert get_summary_lines(lt.HMM(["dry", "wet"], lt.Poisson(), transitions))[-2:] == [
            headings,
            "dry to wet -1 2 3",
        ]


def test_wrapped_parameters_are_named_by_column_and_component():
    mixture = lt.Mixture(2, lt.Gaussian([1, 2, 3, 4], [1, 1, 1, 9]), [[0.5, 0.5], [0.25, 0.75]])
    actual = get_summary_lines(
        lt.HMM(2, lt.Independent({"rain": lt.ZeroInflated(lt.Gamma([1, 6], [2, 3]), [0.7, 0.1]), "t": mixture}))
    )
    assert actual[0] == "HMM with 2 Independent(ZeroInflated(Gamma), Mixture(Gaussian)) states"
    assert {"state rain.zero_probs rain.means rain.shapes", "1 0.1 6 3", "state t.means t.sd", "1 #1 4 3"} <= {*actual}


def test_autoregressive_coefficients_are_labeled_by_column_and_lag():
    actual = get_summary_lines(MODELS["autoregressive"])
    assert {"y0 lag 1 y1 lag 1 y0 lag 2 y1 lag 2", "1: y0 -0.3 0 0.1 0.3"} <= {*actual}


def test_linear_model_matrices_are_labeled_by_state():
    actual = get_summary_lines(
        lt.LinearGaussian(dynamics=[[1, 2], [0, 1]], observation=[[1, 0]], observation_cov=4, names=["x", "v"])
    )
    assert {"observation_cov 4", "x v", "x 1 2", "v 0 1"} <= {*actual}


def test_printed_dwell_times_match_the_model():
    model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), lt.Markov([[0.5, 0.5], [0.2, 0.8]], fixed="matrix"))
    lines = [line.split() for line in str(lt.fit(model, simulate_two_levels()[0])).splitlines() if "%" in line]
    assert [line[2] for line in lines] == ["2", "5"]


def test_structural_summary_has_the_regression_coefficients():
    rng = np.random.default_rng(0)
    price = rng.normal(size=50)
    sold = 3 - 2 * price + rng.normal(size=50)
    model = lt.structural(regressors=["price"], params={"level_variance": 0}, fixed="level_variance")
    row = next(line for line in str(lt.fit(model, {"price": price, "sold": sold})).splitlines() if "price" in line)
    coefficients, covariance = np.polyfit(price, sold, 1, cov=True)
    np.testing.assert_allclose(np.array(row.split()[1:3], float), [coefficients[0], covariance[0, 0] ** 0.5], rtol=1e-3)


def test_intervals_list_tied_and_mirrored_entries_once():
    y = np.column_stack([simulate_two_levels()[0], np.random.default_rng(0).normal(size=200)])
    cells = tabulate_intervals(lt.fit(lt.HMM(["low", "high"], lt.Gaussian(tied=True)), y)).cells
    assert [row[5] for row in cells if "covariances" in row[0]] == ["y0", "y0, y1", "y1"]


def test_results_print_briefly_and_a_forecast_shows_its_means():
    model = lt.HMM(2, lt.Poisson([3, 9]), [[0.5, 0.5], [0.5, 0.5]], [0.5, 0.5])
    text = repr(model.smooth(np.arange(300) % 9, pairs=True))
    assert len(text.splitlines()) < 15 and "shape (300, 2)" in text and "log_likelihood=" in text
    assert "means=[[6.]]" in repr(model.forecast([1, 2]))
