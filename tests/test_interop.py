import pickle

import numpy as np
import pytest
from hmmlearn import hmm, vhmm
from support import simulate_two_levels

import latentia as lt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:hmmlearn")

RNG = np.random.default_rng(0)
STATES = simulate_two_levels()[1]
MEASUREMENTS = RNG.normal(size=(200, 2)) @ [[1, 0.5], [0, 2]] + 3 * STATES[:, None]
SYMBOLS = (RNG.integers(3, size=200) + STATES)[:, None]
COVARIANCE_TYPES = ["full", "diag", "spherical", "tied"]
CASES = {
    **{f"gaussian {name}": (hmm.GaussianHMM(2, name), MEASUREMENTS) for name in COVARIANCE_TYPES},
    **{f"one column {name}": (hmm.GaussianHMM(3, name), MEASUREMENTS[:, :1]) for name in COVARIANCE_TYPES},
    **{f"mixture {name}": (hmm.GMMHMM(2, n_mix=3, covariance_type=name), MEASUREMENTS) for name in COVARIANCE_TYPES},
    **{f"variational {name}": (vhmm.VariationalGaussianHMM(3, name), MEASUREMENTS) for name in COVARIANCE_TYPES},
    "rounded": (hmm.GaussianHMM(2), MEASUREMENTS.round()),
    "categorical": (hmm.CategoricalHMM(2), SYMBOLS),
    "variational categorical": (vhmm.VariationalCategoricalHMM(2), SYMBOLS),
    "multinomial": (hmm.MultinomialHMM(2), RNG.multinomial(5 + SYMBOLS[:, 0], np.eye(3)[STATES] * 0.4 + 0.2)),
    "poisson": (hmm.PoissonHMM(2), RNG.poisson([2, 5] * (1 + STATES[:, None]))),
}


@pytest.mark.parametrize(("source", "x"), CASES.values(), ids=CASES)
def test_converted_model_matches_hmmlearn(source, x):
    lengths = [120, 80]
    source.set_params(n_iter=3, random_state=0).fit(x, lengths)
    converted, data = pickle.loads(pickle.dumps(lt.from_hmmlearn(source))), lt.Data(x, lengths=lengths)
    assert converted.log_likelihood(data) == pytest.approx(source.score(x, lengths), rel=0, abs=1e-9)
    assert converted.smooth(data).probs == pytest.approx(source.predict_proba(x, lengths), abs=1e-9)
    # With discrete observations several paths can tie, so compare the best path's probability.
    assert converted.decode(data).log_prob == pytest.approx(source.decode(x, lengths)[0], rel=0, abs=1e-9)


def test_assigned_parameters_are_converted():
    source = hmm.GaussianHMM(2, "spherical")
    source.startprob_, source.transmat_ = [1.0, 0.0], [[0.9, 0.1], [0.0, 1.0]]
    source.means_, source.covars_ = [[0, 0], [3, 3]], [1.0, 2.0]
    assert lt.from_hmmlearn(source).log_likelihood(MEASUREMENTS) == pytest.approx(
        source.score(MEASUREMENTS), rel=0, abs=1e-9
    )


def test_unsupported_models_are_rejected():
    class Tempered(hmm.GaussianHMM):
        def _compute_log_likelihood(self, X):
            return super()._compute_log_likelihood(X) / 2

    unsupported = {"Fit it first": hmm.GaussianHMM(2), "overrides the density": Tempered(2), "got a dict": {}}
    for message, model in unsupported.items():
        with pytest.raises(lt.ModelError, match=message):
            lt.from_hmmlearn(model)
