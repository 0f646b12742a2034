import numpy as np
import pytest
from hmm_models import MODELS

import latentia as lt

HMM, COUNTS = MODELS["poisson"], [1, 0, 7, 9]
RANDOM_WALK = lt.LinearGaussian(
    dynamics=1, observation=1, dynamics_cov=1, observation_cov=1, initial_mean=0, initial_cov=1
)


@pytest.mark.parametrize("seed", ["a", 1.5, -1])
@pytest.mark.parametrize(
    "call",
    [
        lambda seed: HMM.sample(3, seed=seed),
        lambda seed: HMM.sample_states(COUNTS, seed=seed),
        lambda seed: HMM.residuals(COUNTS, seed=seed),
        lambda seed: HMM.forecast(COUNTS).sample(2, seed=seed),
        lambda seed: lt.fit(HMM, COUNTS, seed=seed),
        lambda seed: lt.entropy(HMM, seed=seed),
        lambda seed: RANDOM_WALK.sample(3, seed=seed),
        lambda seed: RANDOM_WALK.sample_states(COUNTS, seed=seed),
    ],
)
def test_error_names_invalid_seed(call, seed):
    with pytest.raises(lt.ModelError, match="seed must be a non-negative integer"):
        call(seed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lt.Poisson([1, 2], fixed=np.array([1.0, 2])), "fixed must be"),
        (lambda: lt.Poisson([1, 2], fixed=True), "fixed= names"),
        (lambda: lt.Gaussian(inputs=1.5), "inputs must be"),
        (lambda: lt.Categorical(symbols=4), "symbols must be"),
        (lambda: lt.MaxEntropy(None, [0, 1]), "at least one symbol"),
        (lambda: HMM.forecast(COUNTS).cdf("a"), "x must be"),
        (lambda: HMM.forecast(COUNTS).quantile({}), "q must be"),
    ],
)
def test_error_names_option_of_invalid_type(call, message):
    with pytest.raises(lt.ModelError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: lt.fit(fit, COUNTS), "fit.model.*of type Fit"),
        (lambda fit: lt.fit(HMM, COUNTS, checkpoint=True), "checkpoint must be"),
        (lambda fit: lt.fit(HMM, COUNTS, accelerate="no"), "accelerate must be"),
        (lambda fit: lt.fit(HMM, COUNTS, progress="yes"), "progress must be"),
        (lambda fit: lt.fit(HMM, COUNTS, starts=np.ones(2)), "starts"),
        (lambda fit: lt.fit(RANDOM_WALK, COUNTS, learn=True), "learn must be"),
        (lambda fit: lt.select(HMM, COUNTS), "For one model"),
        (lambda fit: lt.select([HMM, 3], COUNTS), "item 1 is of type int"),
        (lambda fit: lt.select([HMM], COUNTS, n_iter=3), "no option n_iter"),
        (lambda fit: lt.select([HMM], COUNTS, criterion=np.ones(2)), "criterion must be"),
        (lambda fit: fit.interval(0.9), "a function of the model"),
        (lambda fit: fit.interval(lambda model: None), "returned None"),
        (lambda fit: fit.interval(lambda model: model.emission), "function returns must be"),
        (lambda fit: fit.parameters("95%"), "level must"),
    ],
)
def test_error_names_invalid_estimation_argument(call, message):
    with pytest.raises(lt.ModelError, match=message):
        call(lt.fit(HMM, COUNTS, max_iter=0, tol=0))
