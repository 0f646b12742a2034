"""Clustering of rows, for starting values."""

import numpy as np

from latentia.backends.cpu.kmeans import cluster_points
from latentia.core.arrays import Floats, Ints
from latentia.emissions.scales import compute_mean_and_variance
from latentia.jit.simd import WIDTH


def run_kmeans(points: Floats, cluster_count: int, rng: np.random.Generator, rounds: int = 8) -> Ints:
    """Cluster points by Lloyd's algorithm with k-means++ seeding.

    Parameters
    ----------
    points : ndarray, shape (feature_count, N)
        Points to cluster.
    cluster_count : int
        Number of clusters.
    rng : numpy.random.Generator
        Source of randomness for the seeding.
    rounds : int, default 8
        Number of updates of the centers.

    Returns
    -------
    ndarray of int, shape (N,)
        Cluster of each point.
    """
    feature_count, point_count = points.shape
    padded = np.zeros((feature_count + 2, -(-point_count // WIDTH) * WIDTH))
    padded[2:, :point_count] = points
    seed_index, variates = int(rng.integers(point_count)), rng.random(cluster_count)
    centers = np.zeros((2 * cluster_count, feature_count + 1))
    cluster_points(padded[2:], point_count, seed_index, variates, rounds, centers, padded[:2])
    return padded[0, :point_count].astype(np.int64)


def standardize_features(features: Floats) -> Floats:
    """Scale features to mean 0 and variance 1, and round them so that ties do not depend on the units.

    Parameters
    ----------
    features : ndarray, shape (feature_count, N)
        NaN is missing.

    Returns
    -------
    ndarray, shape (feature_count, N)
        0 where a value is missing.
    """
    mean, variance = compute_mean_and_variance(features.T, 1.0)[:, :, None]
    return np.round(np.where(np.isnan(features), 0, features - mean) / np.sqrt(variance) * 2.0**20) / 2.0**20
