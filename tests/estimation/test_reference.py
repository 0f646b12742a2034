"""Published results, and failure cases reported for other libraries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import CASES, get_data_path, read_dataset, run_plain_em, simulate_two_levels

import latentia as lt

_, BOOK_STATES, BOOK = np.loadtxt(CASES / "fraser_scalar_gaussian.csv", delimiter=",", skiprows=1).T


def create_book_model(means, sds, stay=(0.5, 0.5), initial=(0.5, 0.5), **options):
    matrix = [[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]]
    return lt.HMM(2, lt.Gaussian(means, np.square(sds), **options), matrix, initial)


def get_means_and_deviations(model):
    return [*model.emission.means.ravel(), *np.sqrt(model.emission.covariances.ravel())]


def test_books_true_model():
    model = create_book_model([-1, 1], [1, 1], (0.93, 0.87), (0.65, 0.35))
    decoded = model.decode(BOOK)
    assert_allclose([model.log_likelihood(BOOK), decoded.log_prob], [-167.425628, -173.996895], rtol=0, atol=1e-5)
    assert (decoded.states != BOOK_STATES).sum() == 6


def test_books_fifty_updates():
    fit = run_plain_em(create_book_model([-2, 2], [2, 2]), BOOK, 50)
    actual = [*fit.model.transitions.matrix.diagonal(), *get_means_and_deviations(fit.model), fit.log_likelihood]
    assert_allclose(
        actual, [0.923871, 0.877126, -0.742292, 1.170867, 1.045061, 1.126899, -164.838653], rtol=0, atol=1e-5
    )
    assert fit.n_iter == 50 and not fit.converged


@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
def test_prior_prevents_the_books_collapse():
    start = create_book_model([0, 3.6], [4, 0.126], prior=None)
    assert_allclose(
        get_means_and_deviations(run_plain_em(start, BOOK, 5).model),
        [-0.083076, 3.602308, 1.381844, 0.084306],
        atol=1e-5,
    )
    with pytest.raises(lt.CollapseError, match=r"State 1 collapsed.*prior"):
        lt.fit(start, BOOK)
    cured = lt.fit(create_book_model([0, 3.6], [4, 0.126], prior=lt.InverseWishart(alpha=4, beta=4)), BOOK)
    assert ((cured.model.emission.covariances > 0.5) & (cured.model.emission.covariances < 2)).all()
    with pytest.warns(lt.FitWarning, match="State 1 collapsed.*column 0"):
        lt.fit(create_book_model([0, 3.6], [4, 0.126]), BOOK)


@pytest.mark.parametrize(
    ("file", "column", "model", "expected"),
    [
        ("earthquakes.csv", "count", lt.HMM(2, lt.Poisson()), -341.878701),
        ("earthquakes.csv", "count", lt.HMM(3, lt.Poisson()), -328.527483),
        ("earthquakes.csv", "count", lt.HMM(2, lt.Poisson(), initial="stationary"), -342.318267),
        ("earthquakes.csv", "count", lt.HMM(3, lt.Poisson(), initial="stationary"), -329.460285),
        ("earthquakes.csv", "count", lt.HMM(4, lt.Poisson(), initial="stationary"), -327.831586),
        ("geyser.csv", "waiting", lt.HMM(2, lt.Gaussian()), -1092.399468),
        (
            "sp500_weekly_abs_returns.csv",
            "areturns",
            lt.HMM(2, lt.Autoregressive(1), initial="stationary"),
            -745.797697,
        ),
    ],
)
def test_default_fits_reach_published_optima(file, column, model, expected):
    fit = lt.fit(model, read_dataset(file)[column])
    assert fit.converged and fit.log_likelihood == pytest.approx(expected, abs=0.01)


def test_lambda_phage_segments():
    genome = "".join(get_data_path("lambda_phage.fa").read_text().splitlines()[1:])
    fit = lt.fit(lt.HMM(2, lt.Categorical(symbols="ACGT")), genome)
    assert fit.log_likelihood == pytest.approx(-66678.071275, abs=0.01)
    assert_array_equal(
        np.flatnonzero(np.diff(fit.model.decode(genome).states)) + 1, [176, 22499, 31224, 33186, 38365, 46493]
    )


@pytest.mark.parametrize("change", [lambda y: y * 0.001, lambda y: y + 1e8, lambda y: (y * 10 + 300).astype(np.int16)])
def test_units_and_dtypes_change_no_state(change):
    y, states = simulate_two_levels()
    plain, changed = (lt.fit(lt.HMM(2, lt.Gaussian()), data).model.decode(data).states for data in (y, change(y)))
    assert_array_equal(changed, plain)
    assert (plain == states).mean() > 0.99


def test_single_final_outlier_leaves_a_valid_model():
    y = np.append(simulate_two_levels()[0], 500)
    with pytest.warns(lt.FitWarning, match="collapsed"):
        model = lt.fit(lt.HMM(3, lt.Gaussian([0, 5, 500], [1, 1, 1]), np.full((3, 3), 1 / 3), [1, 0, 0]), y).model
    assert_allclose(model.transitions.matrix.sum(axis=1), 1)
    assert (model.decode(y).states == [*simulate_two_levels()[1], 2]).mean() > 0.99


@pytest.mark.filterwarnings("ignore::latentia.FitWarning")
def test_single_final_outlier_decodes_after_a_default_fit():
    y = np.append(simulate_two_levels()[0], 500)
    model = lt.fit(lt.HMM(3, lt.Gaussian()), y).model
    assert_allclose(model.transitions.matrix.sum(axis=1), 1)
    states = model.decode(y).states
    assert len({*states[:20]} & {*states[20:40]}) == 0


def test_empty_state_is_reported():
    fit = lt.fit(lt.HMM(3, lt.Gaussian(means=[0, 5, 1000])), simulate_two_levels()[0])
    assert all(np.isfinite(value).all() for value in fit.model.get_parameters().values())
    assert "State 2 is empty" in str(fit)


def test_constant_regime_is_found_without_warnings():
    y, states = simulate_two_levels()
    model = lt.fit(lt.HMM(2, lt.Gaussian()), y * states).model
    assert_array_equal(model.decode(y * states).states, states)
    assert model.emission.covariances[1, 0, 0] == pytest.approx(y[states == 1].var(), rel=1e-5)


@pytest.mark.parametrize(
    ("other", "message"), [(lambda y: 0 * y + 3, '"b" is constant'), (lambda y: y, '"a", "b" are copies')]
)
def test_uninformative_columns_are_named(other, message):
    y = simulate_two_levels()[0]
    with pytest.raises(lt.DataError, match=message):
        lt.fit(lt.HMM(2, lt.Gaussian()), {"a": y, "b": other(y)})


@pytest.mark.parametrize("symbol", [2, 4])
def test_unseen_symbols_get_one_outcome(symbol):
    model = lt.fit(lt.HMM(2, lt.Categorical()), [0, 1, 3, 3, 1, 0, 0, 0, 3, 3]).model
    with pytest.raises(lt.DataError, match=f"has {symbol} at row 1, but the model's symbols are 0, 1, 3"):
        model.log_likelihood([0, symbol])
