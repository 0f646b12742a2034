"""The similarity of a model's states on a sample of the data."""

from dataclasses import replace

import numpy as np

from latentia.core.arrays import Floats
from latentia.data.batch import PackedBatch
from latentia.models.hmm import HMM

_MAX_ROW_COST = 30  # Nats. One outlier must not decide a cost.


def compute_state_probs(model: HMM, batch: PackedBatch) -> Floats:
    """Compute the smoothed state probabilities in the layout of a batch.

    Parameters
    ----------
    model, batch : HMM, PackedBatch
        A fully specified model, and a single-lane batch of a full dataset.

    Returns
    -------
    ndarray of shape (states, batch.size)
        Zero in the padding.
    """
    state_probs = np.zeros((model.n_states, batch.size))
    state_probs[:, : batch.n_rows] = model.smooth(replace(batch.dataset, input_positions=None)).probs.T
    return state_probs


def compute_merge_costs(model: HMM, batch: PackedBatch) -> tuple[Floats, Floats]:
    """Compute the loss of log-likelihood from replacing each state's emission with another's.

    Parameters
    ----------
    model, batch : HMM, PackedBatch
        As in `compute_state_probs`.

    Returns
    -------
    state_probs : ndarray of shape (states, batch.size)
        The smoothed state probabilities.
    costs : ndarray of shape (states, states)
        Entry (i, j) is the nats lost if state j emits the rows of state i.
    """
    state_probs = compute_state_probs(model, batch)
    log_densities = np.zeros_like(state_probs)
    model.emission.compute_log_densities(batch, log_densities)
    scores = state_probs @ np.maximum(log_densities - log_densities.max(axis=0), -_MAX_ROW_COST).T
    return state_probs, scores.diagonal()[:, None] - scores
