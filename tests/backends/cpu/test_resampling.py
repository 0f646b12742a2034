import numpy as np
import pytest

from latentia.backends.cpu.particles.resampling import SCHEMES, resample

FOR_EACH_SCHEME = pytest.mark.parametrize("scheme", range(4), ids=SCHEMES)


def count_offspring(scheme, weights, uniforms):
    weights, ancestors = np.array(weights, float), np.empty(len(uniforms), np.int64)
    resample(scheme, weights, weights.sum(), uniforms, ancestors)
    assert ancestors[:-1].max() < len(weights)
    return np.bincount(ancestors[:-1], minlength=len(weights))


@FOR_EACH_SCHEME
def test_mean_counts_follow_the_weights(scheme):
    counts = [count_offspring(scheme, [0.4, 0.3, 0.2, 0.1], u) for u in np.random.default_rng(0).random((10_000, 5))]
    np.testing.assert_allclose(np.mean(counts, axis=0), [1.6, 1.2, 0.8, 0.4], atol=0.04)
    if SCHEMES[scheme] == "multinomial":
        np.testing.assert_allclose(np.var(counts, axis=0), [0.96, 0.84, 0.64, 0.36], atol=0.05)
    else:
        assert np.min(counts, axis=0).tolist() == [1, SCHEMES[scheme] != "stratified", 0, 0]


@FOR_EACH_SCHEME
@pytest.mark.parametrize("draw", [0, 1 - 2**-53])
def test_an_extreme_draw_never_picks_a_particle_that_is_absent_or_has_no_weight(scheme, draw):
    assert count_offspring(scheme, [0.1] * 10, np.full(11, draw, float)).sum() == 10
    assert count_offspring(scheme, [0, 0.1, 0, 0.7, 0.1, 0, 0], np.full(8, draw, float))[[0, 2, 5, 6]].sum() == 0
