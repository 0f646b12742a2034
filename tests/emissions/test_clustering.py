import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from latentia.emissions.clustering import run_kmeans


def run_reference_kmeans(rows, cluster_count, rng, rounds):
    centers = [rows[rng.integers(len(rows))]]
    for _ in range(cluster_count - 1):
        cumulative = cdist(rows, centers, "sqeuclidean").min(axis=1).cumsum()
        centers.append(rows[cumulative.searchsorted(rng.random() * cumulative[-1])])
    for _ in range(rounds):
        labels = cdist(rows, centers).argmin(axis=1)
        centers = [rows[labels == k].mean(axis=0) if k in labels else center for k, center in enumerate(centers)]
    return cdist(rows, centers).argmin(axis=1)


@pytest.mark.parametrize("seed", range(20))
def test_kmeans_agrees_with_a_direct_implementation(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(rng.choice([1, 3, 16, 205]), rng.integers(1, 5)))
    cluster_count, rounds = int(rng.integers(1, 7)), int(rng.choice([0, 2, 50]))
    expected = run_reference_kmeans(rows, cluster_count, np.random.default_rng(seed), rounds)
    assert_array_equal(run_kmeans(rows.T, cluster_count, np.random.default_rng(seed), rounds), expected)
