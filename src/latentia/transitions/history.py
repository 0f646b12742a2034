"""The Markov chain of state histories, which an emission that depends on earlier states needs."""

from typing import override

import numpy as np

from latentia.core.arrays import Floats
from latentia.data.batch import PackedBatch
from latentia.numerics.histories import sum_histories
from latentia.parameters.constraints import Constraint
from latentia.transitions.base import Transitions


class HistoryTransitions(Transitions[object]):
    """The transitions between histories that a transition model between states implies.

    Parameters
    ----------
    transitions : Transitions
        The model of the states, which receives the statistics.
    state_count, lag : int
        K, and the number of earlier states in a history.
    """

    def __init__(self, transitions: Transitions, state_count: int, lag: int) -> None:
        self.transitions, self.state_count, self.lag, self.fixed = transitions, state_count, lag, None
        self.input_names, self.max_lag = transitions.input_names, transitions.max_lag
        self.requires_time, self.allows_row_numbers = transitions.requires_time, transitions.allows_row_numbers
        self.is_time_varying, self.reads_observations = transitions.is_time_varying, transitions.reads_observations

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {}

    @override
    def get_matrix(self) -> Floats:
        return self._expand_matrices(self.transitions.get_matrix(), 0.0)

    @override
    def compute_matrices(self, batch: PackedBatch) -> Floats:
        return self._expand_matrices(self.transitions.compute_matrices(batch), 0.0)

    @override
    def compute_log_matrices(self, batch: PackedBatch) -> Floats:
        return self._expand_matrices(self.transitions.compute_log_matrices(batch), -np.inf)

    @override
    def compute_statistics(self, batch: PackedBatch, pair_probs: Floats) -> object:
        state_pair_probs = sum_histories(sum_histories(pair_probs, self.state_count, 0), self.state_count, 1)
        return self.transitions.compute_statistics(batch, state_pair_probs)

    def _expand_matrices(self, matrices: Floats, impossible_value: float) -> Floats:
        state_count, suffix_count = self.state_count, self.state_count**self.lag
        histories = np.arange(state_count * suffix_count)[:, None]
        successors = np.arange(state_count) * suffix_count + histories // state_count
        expanded = np.full((len(histories), len(histories), *matrices.shape[2:]), impossible_value)
        expanded[histories, successors] = matrices.repeat(suffix_count, axis=0)
        return expanded
