"""Memoryless transitions, where the next state is independent of the current one."""

from functools import cached_property
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats, Ints
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.numerics.special import safe_log
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet
from latentia.transitions.base import Transitions
from latentia.transitions.probabilities import Probabilities
from latentia.transitions.stationary import compute_stationary_distribution


class WeightedTransitions[S = object](Probabilities, Transitions[S]):
    """Base class of the transition models that are parameterized by mixture weights.

    Parameters
    ----------
    weights : array_like of shape (states,), optional
        Marginal probability of each state.
    prior, fixed
        As in `Probabilities`.
    """

    weights: Floats
    _parameter_name = _argument_name = "weights"

    def __init__(
        self, weights: ArrayLike | None = None, *, prior: Dirichlet | None = None, fixed: Fixed = None
    ) -> None:
        super().__init__(weights, prior, fixed)

    @cached_property
    def log_weights(self) -> Floats:
        """Logarithm of `weights`."""
        return safe_log(self.weights)

    @override
    def update_stationary(self, statistics: S, initial_counts: Floats) -> Self:
        # The first row of a sequence has the same distribution as every other.
        return self.update_parameters(initial_counts + self.get_transition_counts(statistics).sum(axis=0))

    @override
    def compute_stationary_gradient(self, other: Self, statistics: S, initial_counts: Floats) -> Floats:
        return self.compute_gradient(other, initial_counts + self.get_transition_counts(statistics).sum(axis=0))

    @override
    def initialize_from_matrix(self, matrix: Floats) -> Self:
        if self.weights is not None:
            return self
        return self.replace_unchecked(weights=compute_stationary_distribution(matrix))


class ConstantWeights(WeightedTransitions[Floats]):
    """A constant transition matrix in which every row equals `weights`."""

    is_time_varying = False

    @cached_property
    def matrix(self) -> Floats | None:
        """A read-only view of the transition matrix, or None if `weights` is unset."""
        return None if self.weights is None else np.broadcast_to(self.weights, (len(self.weights),) * 2)

    @override
    def get_matrix(self) -> Floats:
        return np.array(self.matrix, order="C")

    @override
    def compute_statistics(self, batch: PackedBatch, pair_probs: Floats) -> Floats:
        return pair_probs

    @override
    def get_transition_counts(self, statistics: Floats) -> Floats:
        return statistics

    @override
    def sample_path(self, initial: Floats, dataset: SequenceDataset, rng: np.random.Generator) -> Ints:
        return rng.choice(len(initial), len(dataset), p=self.weights)
