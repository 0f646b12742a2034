"""The analysis step of the square-root ensemble filter, with the symmetric transform (Hunt et al. 2007).

The observations arrive whitened, with anomalies S and innovations δ, and all anomalies are divided by √(members - 1).
"""

from functools import cache

import numpy as np
lazy from scipy.fft import dct

from latentia.backends.cpu.ensemble import LEVELS_PER_OCTAVE, MIN_BOUND, analyze_locally
from latentia.backends.cpu.kalman.workspace import allocate_padded
from latentia.core.arrays import Floats, Ints
from latentia.core.threads import parallel_map
from latentia.inference.ensemble.localization import Neighborhoods
from latentia.jit.row_builder import pad_size

_LEVEL_COUNT = 16 * LEVELS_PER_OCTAVE + 1  # Above an eigenvalue of 4,096, a series is slower than an SVD.
_NODE_COUNT = 2048
_MIN_COEFFICIENT = 1e-15
_BLOCK_STATES = 256  # States per task of a thread.


def analyze_globally(anomalies: Floats, observations: Floats, innovations: Floats) -> tuple[Floats, Floats, Floats]:
    """Update states that share their observations. All arguments may have leading batch axes.

    Parameters
    ----------
    anomalies : ndarray of shape (states, members)
    observations, innovations : ndarray of shape (cells, members) and (cells,)

    Returns
    -------
    increments : ndarray of shape (states,)
        The change of the mean.
    anomalies : ndarray of shape (states, members)
    deviance : ndarray of shape ()
        δᵀ (I + SSᵀ)⁻¹ δ + log det(I + SSᵀ).
    """
    left, singular_values, right = np.linalg.svd(observations, full_matrices=False)
    precisions, loadings, scores = 1 + singular_values**2, anomalies @ right.mT, np.vecmat(innovations, left)
    increments = np.matvec(loadings, scores * singular_values / precisions)
    transformed = anomalies + (loadings * (precisions**-0.5 - 1)[..., None, :]) @ right
    remainder = innovations - np.matvec(left, scores)
    deviance = (remainder**2).sum(axis=-1) + (scores**2 / precisions + np.log(precisions)).sum(axis=-1)
    return increments, transformed, deviance


def analyze_neighborhoods(
    anomalies: Floats, observations: Floats, innovations: Floats, neighborhoods: Neighborhoods
) -> Floats:
    """Update each state from the observations near it.

    Parameters
    ----------
    anomalies : ndarray of shape (states, members)
        Updated in place.
    observations, innovations : ndarray of shape (columns, members) and (columns,)
        Zero for a missing cell.
    neighborhoods : Neighborhoods

    Returns
    -------
    ndarray of shape (states,)
        The change of the mean.
    """
    (state_count, member_count), (indices, weights) = anomalies.shape, neighborhoods
    packed = allocate_padded(len(observations), pad_size(member_count + 1))
    packed[:, :member_count], packed[:, member_count] = observations, innovations
    increments, is_skipped = np.empty(state_count), np.empty(state_count, bool)
    series, term_counts = _get_chebyshev_series()

    def analyze_block(start: int) -> None:
        block = slice(start, start + _BLOCK_STATES)
        scratch = allocate_padded(indices.shape[1] + member_count + 6, packed.shape[1])
        analyze_locally(
            packed, indices[block], weights[block], series, term_counts, anomalies[block], increments[block],
            is_skipped[block], scratch,
        )  # fmt: skip
        if len(states := start + is_skipped[block].nonzero()[0]):
            local = packed[indices[states]] * weights[states, :, None]
            changes, transformed, _ = analyze_globally(
                anomalies[states, None], local[..., :member_count], local[..., member_count]
            )
            increments[states], anomalies[states] = changes[:, 0], transformed[:, 0]

    parallel_map(analyze_block, range(0, state_count, _BLOCK_STATES))
    return increments


@cache
def _get_chebyshev_series() -> tuple[Floats, Ints]:
    """Return the `series` and `term_counts` of `analyze_locally`."""
    bounds = MIN_BOUND * 2 ** (np.arange(_LEVEL_COUNT) / LEVELS_PER_OCTAVE)
    nodes = np.cos(np.pi / 2 * (np.arange(_NODE_COUNT) + 0.5) / _NODE_COUNT) ** 2
    series = dct((1 + np.outer(bounds, nodes))[..., None] ** [-0.5, -1], axis=1) / _NODE_COUNT
    series[:, 0] /= 2
    return np.ascontiguousarray(series), (abs(series[..., 0]) < _MIN_COEFFICIENT).argmax(axis=1)
