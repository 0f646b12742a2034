import numpy as np
import pytest

import latentia as lt

MODELS = {
    "hmm": lt.HMM(2, lt.Gaussian([0, 9], [1, 1]), [[0, 1], [0, 1]], [1, 0]),
    "seasonal": lt.HMM(
        2, lt.Poisson([1, 9]), lt.Seasonal(7, offsets=np.zeros((2, 2)), coefficients=np.ones((2, 2, 2))), [1, 0]
    ),
    "mixture": lt.MixtureModel(2, lt.Poisson([1, 9]), [0.5, 0.5]),
    "linear": lt.LinearGaussian(1, 1, 1, 1),
    "time_step": lt.LinearGaussian(1, 1, lambda dt: dt, 1),
    "nonlinear": lt.NonlinearGaussian(lambda x: np.sin(x), lambda x: x, 1, 1, 0, 1),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("lengths", [[50, 60], (50, 60)])
def test_list_of_lengths_gives_one_sequence_each(name, lengths):
    sample = MODELS[name].sample(lengths, seed=0)
    assert len(sample.observations) == 110
    assert list(sample.to_frame()["sequence"]) == [0] * 50 + [1] * 60


def test_each_sequence_starts_from_the_initial_distribution():
    assert list(MODELS["hmm"].sample(np.array([2, 3]), seed=0).states) == [0, 1, 0, 1, 1]


def test_nonpositive_length_is_rejected():
    with pytest.raises(lt.ModelError, match="at least 1"):
        MODELS["hmm"].sample([5, 0])


def test_integer_array_is_still_times_for_a_model_that_reads_dt():
    assert len(MODELS["time_step"].sample(np.array([0, 1, 5])).states) == 3
