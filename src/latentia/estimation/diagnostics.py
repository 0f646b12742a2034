"""Checks of a fitted model for duplicate states and autocorrelated residuals."""

import math
from dataclasses import replace

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import LatentiaError
from latentia.core.messages import Message
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.estimation.hmm.merge_costs import compute_merge_costs
from latentia.models.base import Model
from latentia.models.hmm import HMM
from latentia.transitions.weights import ConstantWeights

_SAMPLE_ROWS = 20_000
_MAX_NOTES = 5  # Of each kind.
_MAX_DUPLICATE_DIVERGENCE = 0.01  # Nats per row.
_LAG_COUNT = 10
_SIGNIFICANCE_LEVEL = 0.001
_MIN_CORRELATION = 0.05


def list_model_notes(model: Model, dataset: SequenceDataset) -> list[Message]:
    """Check a fitted model on a sample of its data.

    Parameters
    ----------
    model, dataset : model, SequenceDataset
        The fitted model and its training data.

    Returns
    -------
    list of Message
        Notes on duplicate states and on residuals that are not white noise.
    """
    sample = replace(dataset.subsample(_SAMPLE_ROWS, 8), input_positions=None, labels=None)
    duplicate_notes = _list_duplicate_state_notes(model, sample) if isinstance(model, HMM) else []
    return duplicate_notes + _list_residual_notes(model, sample)


def _list_duplicate_state_notes(model: HMM, dataset: SequenceDataset) -> list[Message]:
    batch, names = PackedBatch(dataset), model.names
    state_probs, costs = compute_merge_costs(model, batch)
    row_counts = state_probs @ model.emission.get_scored_mask(batch)
    divergences = costs / np.maximum(row_counts, 1)[:, None]
    is_occupied = np.minimum.outer(row_counts, row_counts) >= 0.5
    is_duplicate = is_occupied & (divergences + divergences.T < _MAX_DUPLICATE_DIVERGENCE)
    return [
        Message(
            t"States {names[i]:state} and {names[j]:state} emit almost the same distribution. "
            t"Fewer states may fit equally well."
        )
        for i, j in np.argwhere(np.triu(is_duplicate, 1))[:_MAX_NOTES]
    ]


def _list_residual_notes(model: Model, dataset: SequenceDataset) -> list[Message]:
    try:
        residuals = np.asarray(model.residuals(dataset))
    except LatentiaError:  # An emission without a distribution function has no residuals.
        return []
    suggestion = "richer dynamics"
    if isinstance(model, HMM):
        suggestion = "an HMM" if isinstance(model.transitions, ConstantWeights) else "more states or lags"
    notes = []
    for name, column in zip(dataset.columns, residuals.T, strict=True):
        p_value, lag, correlation = _run_ljung_box_test(column, dataset.sequence_offsets)
        if p_value < _SIGNIFICANCE_LEVEL / len(dataset.columns) and abs(correlation) > _MIN_CORRELATION:
            notes.append(
                Message(
                    t"The residuals of column {name:column} are not white: their correlation at lag {lag} is "
                    t"{correlation:.2f}. The model misses some serial dependence, so try {suggestion}."
                )
            )
    return notes[:_MAX_NOTES]


def _run_ljung_box_test(residuals: Floats, sequence_offsets: Ints) -> tuple[float, int, float]:
    """Return the p-value under white noise, and the lag and value of the most significant autocorrelation."""
    finite_residuals = residuals[np.isfinite(residuals)]
    if len(finite_residuals) < 3 * _LAG_COUNT or not np.ptp(finite_residuals):
        return 1.0, 0, 0.0
    correlations, pair_counts = compute_autocorrelations(residuals, sequence_offsets, np.arange(1, _LAG_COUNT + 1))
    half_statistic, index = float(pair_counts @ correlations**2) / 2, int((pair_counts * correlations**2).argmax())
    # The tail of χ² with an even number of degrees of freedom is a finite sum.
    p_value = math.exp(-half_statistic) * sum(half_statistic**i / math.factorial(i) for i in range(_LAG_COUNT // 2))
    return p_value, index + 1, float(correlations[index])


def compute_autocorrelations(values: Floats, sequence_offsets: Ints, lags: Ints) -> tuple[Floats, Floats]:
    """Compute autocorrelations over the pairs of finite values that lie in one sequence.

    Parameters
    ----------
    values : ndarray of shape (rows,)
        The concatenated sequences.
    sequence_offsets : ndarray of shape (sequences + 1,)
        First row of each sequence, followed by the row count.
    lags : ndarray of shape (lags,)
        Positive lags, in ascending order.

    Returns
    -------
    correlations, pair_counts : ndarray of shape (lags,)
    """
    finite_mask = np.isfinite(values)
    finite_count = max(finite_mask.sum(), 1)
    centered = np.where(finite_mask, values - np.sum(values, where=finite_mask) / finite_count, 0)
    variance = centered @ centered / finite_count
    if len(sequence_offsets) > 2:  # Insert empty rows between the sequences, so that no pair spans two.
        gap_indices = np.repeat(sequence_offsets[1:-1], lags[-1])
        centered, finite_mask = np.insert(centered, gap_indices, 0), np.insert(finite_mask, gap_indices, False)
    sums = np.array([centered[lag:] @ centered[:-lag] for lag in lags])
    pair_counts = np.array([np.count_nonzero(finite_mask[lag:] & finite_mask[:-lag]) for lag in lags], float)
    return sums / np.maximum(pair_counts, 1) / (variance or 1), pair_counts
