"""Independent, Mixture and ZeroInflated."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import read_dataset, simulate_two_levels

import latentia as lt

CHAIN = [[0.95, 0.05], [0.1, 0.9]], [0.5, 0.5]


def test_elk_reach_the_maximum_found_directly():
    emission = lt.Independent({"step_km": lt.ZeroInflated(lt.Gamma()), "angle": lt.VonMises()})
    fit = lt.fit(lt.HMM(2, emission), lt.Data(read_dataset("elk.csv"), by="id"))
    assert fit.converged and fit.log_likelihood > -1892.974448 - 0.01


def test_one_state_of_two_components_is_the_published_mixture():
    fit = lt.fit(lt.HMM(1, lt.Mixture(2, lt.Gaussian())), read_dataset("faithful.csv")["waiting"])
    assert fit.log_likelihood == pytest.approx(-1034.001750, abs=1e-4)


def test_components_that_interleave_between_states_are_found():
    truth = lt.HMM(2, lt.Mixture(2, lt.Gaussian([0, 12, 6, 18], [1] * 4), [[0.5, 0.5]] * 2), *CHAIN)
    y = truth.sample(600, seed=0).observations
    assert lt.fit(lt.HMM(2, lt.Mixture(2, lt.Gaussian())), y).log_likelihood > truth.log_likelihood(y)


def test_independent_combines_text_with_a_block_of_columns(tmp_path):
    y, states = simulate_two_levels()
    noise = np.random.default_rng(0).normal(size=200)
    frame = pd.DataFrame({"unused": "x", "b": y + noise, "word": np.where(states, "up", "down"), "a": y})
    model = lt.fit(lt.HMM(2, lt.Independent({"word": lt.Categorical(), ("a", "b"): lt.Gaussian()})), frame).model
    assert (model.decode(frame).states == states).all() and model.emission["a", "b"].covariances[0, 0, 1] > 0.5
    model.save(tmp_path / "model.json")
    assert lt.load(tmp_path / "model.json") == model
    sample = model.sample(50, seed=0)
    assert (model.decode(sample.to_frame()).states == sample.states).all()
    with pytest.raises(lt.DataError, match='Column "word" has "down" at row 0'):
        lt.fit(lt.HMM(2, lt.Independent({"a": lt.Gaussian(), "word": lt.Gamma()})), frame)


def test_a_list_takes_the_columns_in_order():
    y, states = simulate_two_levels()
    model = lt.HMM(2, lt.Independent([lt.Gaussian(), lt.Bernoulli()]))
    assert_allclose(lt.fit(model, np.c_[y, states]).model.emission[1].probs.ravel(), [0, 1], atol=1e-6)
    with pytest.raises(lt.DataError, match=r"describes 2 column.*has 3"):
        lt.fit(model, np.c_[y, states, y])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner, given: lt.ZeroInflated(inner([0, 1]), [0.3, 0.1] if given else None),
        lambda inner, given: lt.Mixture(2, inner([0, 1, 2, 3]), [[0.5, 0.5]] * 2 if given else None),
        lambda inner, given: lt.Independent([inner([0, 1]), lt.Mixture(1, inner([2, 3]), [[1]] * 2)]),
    ],
)
def test_a_wrapped_autoregression_uses_untransformed_lags(wrap):
    slopes, offsets = np.array([0.5, -0.3, 0.2, 0.6]), np.array([2.0, 9, -6, 14])
    given = wrap(lambda k: lt.Autoregressive(coefficients=slopes[k], offsets=offsets[k], covariances=[1] * len(k)), 1)
    truth = lt.HMM(2, given, *CHAIN)
    y = truth.sample(600, seed=0).observations
    fit = lt.fit(truth, y)
    assert fit.n_scored == 599 and 0 < fit.log_likelihood - truth.log_likelihood(y) < 20


def test_given_values_inside_a_wrapper_keep_their_states():
    y, states = simulate_two_levels()
    counts = np.random.default_rng(0).poisson(np.where(states, 2, 9))
    emission = lt.Independent([lt.Gaussian([5, 0], fixed="means"), lt.ZeroInflated(lt.Poisson())])
    fit = lt.fit(lt.HMM(2, emission), np.c_[y, counts])
    assert (fit.model.decode(np.c_[y, counts]).states == 1 - states).all()
    assert fit.model.emission[0].means.ravel().tolist() == [5, 0] and fit.n_params == 3 + 2 + 4


def test_the_shape_of_a_mixtures_parameters_is_explained():
    with pytest.raises(lt.ModelError, match="2 × 3 components"):
        lt.HMM(2, lt.Mixture(3, lt.Poisson([1, 2])))


def test_a_collapse_inside_nested_mixtures_names_the_state_and_each_component():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(300) < 0.2, 0.75, rng.beta(4, 4, 300))
    means, variances = np.linspace(0.3, 0.7, 8), np.full(8, 0.04)
    means[6], variances[6] = 0.75, 1e-7
    emission = lt.Mixture(2, lt.Mixture(2, lt.Gaussian(means, variances, prior=None)))
    with pytest.raises(lt.CollapseError, match=r"State 1 \(component 1\) \(component 0\) collapsed") as raised:
        lt.fit(lt.HMM(2, emission, *CHAIN), y, starts=1)
    assert (raised.value.state, raised.value.column) == (1, 0)
