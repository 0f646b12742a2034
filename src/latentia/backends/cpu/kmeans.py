"""Lloyd's algorithm with k-means++ seeding."""

import numpy as np

from latentia.core.arrays import Floats
from latentia.jit.decorators import kernel
from latentia.jit.simd import WIDTH, broadcast_lanes, disable_unrolling, load_lanes, select_where, store_lanes


@kernel(refcount=False, is_long=True)
def cluster_points(
    points: Floats, point_count: int, seed_index: int, variates: Floats, rounds: int, centers: Floats, out: Floats
) -> None:
    """Assign each point to its nearest center, and update the centers until they stop moving.

    Parameters
    ----------
    points, point_count : ndarray of shape (F, size), int
        The points, padded to a multiple of WIDTH, and their number.
    seed_index : int
        The point that is the first center.
    variates : ndarray of shape (K,)
        Uniform variates that select the later centers.
    rounds : int
        Maximum number of updates of the centers.
    centers : ndarray of shape (2 K, F + 1)
        Zeros. Working memory for the centers, and for each cluster's sums and size.
    out : ndarray of shape (2, size)
        Receives each point's cluster and its squared distance from the center.
    """
    disable_unrolling()
    zero, cluster_count, feature_count = broadcast_lanes(0), len(variates), len(points)
    for round_index in range(rounds + 1):
        has_moved = round_index == 0
        for t in range(0 if has_moved else point_count):
            k = cluster_count + int(load_lanes(0.0, out, (0, t)))
            for f in range(feature_count + 1):
                value = load_lanes(0.0, points, (f, t)) if f < feature_count else 1.0
                store_lanes(centers, (k, f), load_lanes(0.0, centers, (k, f)) + value)
        for k in range(cluster_count):
            size = load_lanes(0.0, centers, (cluster_count + k, feature_count))
            for f in range(feature_count + 1):
                if size:
                    mean = load_lanes(0.0, centers, (cluster_count + k, f)) / size
                    has_moved |= f < feature_count and mean != load_lanes(0.0, centers, (k, f))
                    store_lanes(centers, (k, f), mean)
                store_lanes(centers, (cluster_count + k, f), 0.0)
        if not has_moved:
            break

        for k in range(cluster_count):
            for f in range(0 if round_index else feature_count):
                store_lanes(centers, (k, f), load_lanes(0.0, points, (f, seed_index)))
            for t in range(0, point_count, WIDTH):
                distance = zero
                for f in range(feature_count):
                    difference = load_lanes(zero, points, (f, t)) - load_lanes(0.0, centers, (k, f))
                    distance += difference * difference
                nearest = load_lanes(zero, out, (1, t)) if k else zero + np.inf
                store_lanes(out, (0, t), select_where(distance < nearest, k, load_lanes(zero, out, (0, t))))
                store_lanes(out, (1, t), select_where(distance < nearest, distance, nearest))
            if round_index == 0:  # Select the next center with probability proportional to the squared distance.
                remainder = 0.0
                for t in range(point_count):
                    remainder += load_lanes(0.0, out, (1, t))
                seed_index, remainder = 0, remainder * load_lanes(0.0, variates, k) - load_lanes(0.0, out, (1, 0))
                while remainder > 0 and seed_index + 1 < point_count:
                    seed_index += 1
                    remainder -= load_lanes(0.0, out, (1, seed_index))
