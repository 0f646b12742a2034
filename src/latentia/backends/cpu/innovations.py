"""Squared Mahalanobis distances, which give the NIS and the NEES."""

import math

from latentia.core.arrays import Floats
from latentia.jit.decorators import kernel
from latentia.jit.linking import link_kernel

_RANK_TOLERANCE = 1e-14  # A cell is determined by those before it if this fraction of its variance remains.


@kernel(refcount=False, nogil=False)
def compute_distance(errors: Floats, covariance: Floats, scratch: Floats) -> tuple[float, int]:
    """Compute errorsᵀ covariance⁻¹ errors over the cells that are observed and have a finite, positive variance.

    Parameters
    ----------
    errors : ndarray of shape (d,)
        NaN for a missing cell.
    covariance : ndarray of shape (d²,)
        Flattened.
    scratch : ndarray of shape (d + 1, d)

    Returns
    -------
    distance : float
        NaN if no cell counts.
    cell_count : int
        Its degrees of freedom.
    """
    d, distance, cell_count = len(errors), 0.0, 0
    for i in range(d):
        variance, error = covariance[i * d + i], errors[i]
        for m in range(i):
            variance, error = variance - scratch[m, i] ** 2, error - scratch[m, i] * scratch[d, m]
        is_used = _RANK_TOLERANCE * covariance[i * d + i] < variance < math.inf and not math.isnan(error)
        inverse = 1 / math.sqrt(variance) if is_used else 0.0
        scratch[d, i] = error * inverse if is_used else 0.0
        for j in range(i + 1, d):
            entry = covariance[i * d + j]
            for m in range(i):
                entry -= scratch[m, i] * scratch[m, j]
            scratch[i, j] = entry * inverse if is_used and abs(entry) < math.inf else 0.0
        distance, cell_count = distance + scratch[d, i] ** 2, cell_count + is_used
    return distance if cell_count else math.nan, cell_count


call_compute_distance = link_kernel(compute_distance)  # For other kernels.


@kernel(refcount=False, nogil=False)
def compute_distances(errors: Floats, covariances: Floats, scratch: Floats, distances: Floats) -> None:
    """Apply `compute_distance` to each row.

    Parameters
    ----------
    errors, covariances : ndarray of shape (rows, d) and (rows, d²)
    scratch : ndarray of shape (d + 1, d)
    distances : ndarray of shape (rows,)
        Output.
    """
    for t in range(len(errors)):
        distances[t] = call_compute_distance(errors[t], covariances[t], scratch)[0]
