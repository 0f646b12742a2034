"""Indexing of state histories.

A history (s_t, s_t−1, …, s_t−lag) of K states has the index Σ s_t−i K^(lag − i). The current state is the most
significant digit, so an axis of histories reshapes to (K, K^lag).
"""

from functools import lru_cache

import numpy as np

from latentia.core.arrays import Floats, Ints


@lru_cache(maxsize=16)
def list_histories(state_count: int, lag: int) -> Ints:
    """List all histories in the order of their indices.

    Parameters
    ----------
    state_count, lag : int
        K, and the number of earlier states in a history.

    Returns
    -------
    ndarray of shape (K^(lag + 1), lag + 1)
        The states of each history, latest first. The array is cached, and must not be modified.
    """
    return np.arange(state_count ** (lag + 1))[:, None] // state_count ** np.arange(lag, -1, -1) % state_count


def find_constant_histories(state_count: int, lag: int) -> Ints:
    """Find the histories that remain in one state.

    Parameters
    ----------
    state_count, lag : int
        K, and the number of earlier states in a history.

    Returns
    -------
    ndarray of shape (K,)
        The index of (k, k, …, k) for each state k.
    """
    return np.arange(state_count) * sum(state_count**i for i in range(lag + 1))


def sum_histories(probs: Floats, state_count: int, axis: int = -1) -> Floats:
    """Convert probabilities of histories to those of their current states.

    Parameters
    ----------
    probs : ndarray
        Has one entry per history along `axis`.
    state_count : int
        K.
    axis : int, default -1
        The axis of histories.

    Returns
    -------
    ndarray
        Has K entries along `axis`.
    """
    axis %= probs.ndim
    shape = (*probs.shape[:axis], state_count, probs.shape[axis] // state_count, *probs.shape[axis + 1 :])
    return np.asarray(probs.reshape(shape).sum(axis=axis + 1))
