import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import latentia as lt
from latentia.backends.cpu.hmm import lanes
from latentia.inference.hmm import tiles


@pytest.mark.parametrize("seed", range(8))
def test_linked_lanes_equal_one_lane(seed, monkeypatch):
    """The chain may skip states, run in either order and restart. With an outlier, transfer matrices take over."""
    rng = np.random.default_rng(seed)
    state_count, lengths = int(rng.integers(2, 9)), [[40_000], [15_000, 9, 25_000]][seed % 2]
    matrix = np.eye(state_count) + np.triu(rng.random((state_count, state_count)) ** 4, 1) * 1e-3
    emission = lt.Gaussian(rng.normal(0, 2, state_count), np.ones(state_count))
    model = lt.HMM(state_count, emission, matrix / matrix.sum(axis=1, keepdims=True), np.eye(state_count)[0])
    model = model.reorder(np.arange(state_count)[::-1]) if seed % 4 > 1 else model
    y = model.sample(lengths, seed=seed).observations.copy()
    y[rng.integers(len(y), size=50)] = np.nan
    y[20_000] = 1e6 * (seed == 7)
    data, outcomes, link_lanes = lt.Data(y, lengths=lengths), [], lanes.link_one_way_lanes
    monkeypatch.setattr(lanes, "link_one_way_lanes", lambda *each: outcomes.append(link_lanes(*each)) or outcomes[-1])
    smoothed, decoded = model.smooth(data), model.decode(data)
    assert any(outcomes)

    monkeypatch.setattr(tiles, "TILE_LIMITS", tiles.TileLimits(target_cell_count=10**9, min_parallel_row_count=10**9))
    expected = model.smooth(data)
    assert smoothed.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-13)
    assert_allclose(smoothed.probs, expected.probs, rtol=1e-9, atol=1e-100 if seed != 7 else 1e-7)
    assert_array_equal(decoded.states, model.decode(data).states)
