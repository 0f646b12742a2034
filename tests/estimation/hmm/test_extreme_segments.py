import numpy as np
import pytest

import latentia as lt


@pytest.mark.parametrize("seed, mean", [(2, 0.5), (3, 5)])
def test_narrow_state_of_thirty_rows_is_found_in_long_data(seed, mean):
    model = lt.HMM(2, lt.Gaussian([0, 6], [1, 1]), [[0.98, 0.02], [0.02, 0.98]], "stationary")
    values, rng = model.sample(60_000, seed=seed).observations[:, 0].copy(), np.random.default_rng(seed)
    start = rng.integers(len(values) - 30)
    values[start : start + 30] = rng.normal(mean, 0.1, 30)
    states = lt.fit(lt.HMM(3, lt.Gaussian()), values, max_iter=100).model.decode(values).states
    rare_rows = np.flatnonzero(states == states[start + 15])
    assert abs(rare_rows[[0, -1]] - [start, start + 29]).max() <= 3
