"""Known states: the rows of the data whose labels constrain the hidden path."""

import copy
import math
from collections.abc import Sequence
from numbers import Real
from typing import override

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.core.scratch import get_scratch
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name, format_name, format_names
from latentia.emissions.base import Emission
from latentia.inference.hmm.parameters import HMMParameters


class LabeledEmission(Emission):
    """An emission that gives zero density to the states that contradict a row's label.

    Parameters
    ----------
    emission : Emission
        The model's emission.
    level_states : tuple of int
        Result of `map_levels_to_states`.
    unlabeled_weight : float, default 1
        Weight of the unlabeled rows in the statistics.
    """

    def __init__(self, emission: Emission, level_states: tuple[int, ...], unlabeled_weight: float = 1) -> None:
        self.emission, self.level_states, self.unlabeled_weight = emission, level_states, unlabeled_weight
        self.state_lag = emission.state_lag

    @override
    def expand_states(self) -> Emission:
        return self.replace_unchecked(emission=self.emission.expand_states())

    def _get_label_mask(self, batch: PackedBatch, history_count: int) -> tuple[Ints, Bools]:
        """Return the packed indices of the labeled rows, and the states or histories that agree with each."""
        indices, states = batch.get_cached(find_labels, self.level_states)
        state_count = round(history_count ** (1 / (self.state_lag + 1)))
        return indices, np.arange(history_count)[:, None] // state_count**self.state_lag == states

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        self.emission.compute_log_densities(batch, out)
        if self.state_lag:
            indices, mask = self._get_label_mask(batch, len(out))
            out[:, indices] = np.where(mask, out[:, indices], -np.inf)
            return
        indices, states = batch.get_cached(find_labels, self.level_states)
        log_densities = out[states, indices]
        out[:, indices] = -np.inf
        out[states, indices] = log_densities

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> tuple[object, float]:
        # The second statistic is Σ log p(observation | label).
        if self.unlabeled_weight == 1:
            return self.emission.compute_statistics(batch, weights), 0.0
        indices, states = batch.get_cached(find_labels, self.level_states)
        scratch = get_scratch("labeled", *weights.shape)
        owned_mask = weights[states, indices] > 0  # Rows in a tile's halo have zero weight.
        self.emission.compute_log_densities(batch, scratch)
        labeled_log_likelihood = scratch[states[owned_mask], indices[owned_mask]].sum()
        np.multiply(weights, self.unlabeled_weight, out=scratch)
        scratch[states, indices] = owned_mask
        return self.emission.compute_statistics(batch, scratch), labeled_log_likelihood


def condition_on_labels(
    parameters: HMMParameters, names: Sequence[Name], dataset: SequenceDataset, column: object
) -> HMMParameters:
    """Exclude the paths that contradict a label.

    Parameters
    ----------
    parameters : HMMParameters
        The model.
    names, dataset, column
        As in `map_levels_to_states`.

    Returns
    -------
    HMMParameters
    """
    if dataset.labels is None:
        option = Option("labels", code="lt.Data(table, labels=...)")
        raise DataError(t"{Option('use_labels', True)} needs data with known states. Pass {option}.")
    if not dataset.label_levels:
        return parameters
    conditioned = copy.copy(parameters)
    conditioned.emission = LabeledEmission(parameters.emission, map_levels_to_states(names, dataset, column))
    return conditioned


def find_labels(batch: PackedBatch, level_states: tuple[int, ...]) -> tuple[Ints, Ints]:
    """Find the labeled rows.

    Parameters
    ----------
    batch, level_states
        The rows, and the result of `map_levels_to_states`.

    Returns
    -------
    indices, states : ndarray of int
        Their packed indices, and their states.
    """
    assert batch.dataset.labels is not None
    codes = batch.pack_array(batch.dataset.labels[:, None])[0]
    indices = np.flatnonzero(~np.isnan(codes))
    return indices, np.array(level_states)[codes[indices].astype(int)]


def map_levels_to_states(names: Sequence[Name], dataset: SequenceDataset, column: object) -> tuple[int, ...]:
    """Match each level of the labels with the state of that name, or else with that index.

    Parameters
    ----------
    names, dataset
        The state names, and data with labels.
    column : object
        The `labels` argument of `lt.Data`, for error messages.

    Returns
    -------
    tuple of int
        The state of each level.
    """
    levels = [
        math.floor(level) if isinstance(level, Real) and float(level).is_integer() else level
        for level in dataset.label_levels
    ]
    states = {str(name): state for state, name in enumerate(names)}
    if all(isinstance(name, str) for name in names) and not any(str(level) in states for level in levels):
        states = {str(state): state for state in range(len(names))}
    unknown_codes = [code for code, level in enumerate(levels) if str(level) not in states]
    for window in dataset.iterate_windows() if unknown_codes else ():
        assert window.labels is not None
        if (unknown_mask := np.isin(window.labels, unknown_codes)).any():
            row = int(unknown_mask.argmax())
            subject = t"Column {column:column} has" if isinstance(column, str | int) else t"The labels have"
            raise DataError(
                t"{subject} {format_name(levels[int(window.labels[row])])} at row {window.get_row_number(row):row}, "
                t"but the states are {format_names(names)}. Name the states after the labels, lt.HMM([...], ...), or "
                t"make the label null."
            )
    return tuple(states.get(str(level), 0) for level in levels)
