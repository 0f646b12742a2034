"""The gate of a cluster-weighted model, which selects the next state from the preceding observations."""

from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.transitions.responsibilities import normalize_responsibilities
from latentia.core.arrays import Floats, Ints
from latentia.core.scratch import allocate_aligned
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import SAMPLE_ROWS
from latentia.emissions.gaussian import Gaussian
from latentia.emissions.linear import RegressionMoments
from latentia.parameters.constraints import VectorReader
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet
from latentia.transitions.weights import WeightedTransitions

type GateStatistics = tuple[Floats, RegressionMoments]  # The transition counts, and the statistics of the context.

_MIN_LOG_DENSITY = -1e300  # A row whose squared distances overflow must still select a state.


class Gate(WeightedTransitions[GateStatistics]):
    """P(state k | x) ∝ weights[k] · N(x; context k), where x is the preceding rows, or `weights` if x is incomplete.

    Parameters
    ----------
    order : int
        Number of rows in x, which starts with lag 1.
    context : Gaussian
        Distribution of x in each state.
    weights, prior, fixed
        As in `WeightedTransitions`.
    """

    reads_observations = True

    def __init__(
        self,
        order: int,
        context: Gaussian,
        weights: ArrayLike | None,
        *,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
    ) -> None:
        self.order = self.max_lag = order
        self.context = context
        super().__init__(weights, prior=prior, fixed=fixed)

    def get_lag_batch(self, batch: PackedBatch) -> PackedBatch:
        """Return the batch that `context` observes.

        Parameters
        ----------
        batch : PackedBatch
            The observations.

        Returns
        -------
        PackedBatch
            The x of each row, at the same packed index.
        """
        return batch.get_cached(_create_lag_batch, self.order)

    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        """Compute log N(x; context k) for each state and row.

        Parameters
        ----------
        batch : PackedBatch
            The observations.
        out : ndarray of shape (K, batch.size)
            Receives the log densities.
        """
        self.context.compute_log_densities(self.get_lag_batch(batch), out)

    def _allocate_matrices(self, batch: PackedBatch) -> Floats:
        """Return an array for the matrices whose first row holds the log densities of x."""
        matrices = allocate_aligned(len(self.weights), len(self.weights), batch.size)
        self.compute_log_densities(batch, matrices[0])
        np.maximum(matrices[0], _MIN_LOG_DENSITY, out=matrices[0])
        return matrices

    @override
    def compute_matrices(self, batch: PackedBatch) -> Floats:
        matrices = self._allocate_matrices(batch)
        normalize_responsibilities(self.log_weights, matrices[0], np.ones(batch.size, bool))
        matrices[1:] = matrices[0]
        return matrices

    @override
    def compute_log_matrices(self, batch: PackedBatch) -> Floats:
        log_matrices = self._allocate_matrices(batch)
        logits = log_matrices[0]
        logits += self.log_weights[:, None]
        logits -= logits.max(axis=0)
        logits -= np.log(np.exp(logits).sum(axis=0))
        log_matrices[1:] = logits
        return log_matrices

    @override
    def get_transition_counts(self, statistics: GateStatistics) -> Floats:
        return statistics[0]

    @override
    def update_stationary(self, statistics: GateStatistics, initial_counts: Floats) -> Self:
        gate = super().update_stationary(statistics, initial_counts)
        return gate.replace_unchecked(context=self.context.update_parameters(statistics[1]))

    @override
    def compute_stationary_gradient(self, other: Self, statistics: GateStatistics, initial_counts: Floats) -> Floats:
        weights_gradient = super().compute_stationary_gradient(other, statistics, initial_counts)
        return np.concatenate([weights_gradient, self.context.compute_gradient(other.context, statistics[1])])

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        batch = self.get_lag_batch(PackedBatch(dataset.subsample(SAMPLE_ROWS, 8)))
        return self.replace_unchecked(context=self.context.initialize_from_data(batch.dataset, state_count))

    @override
    def with_state_count(self, state_count: int) -> Self:
        gate = super().with_state_count(state_count)
        return gate.replace_unchecked(context=self.context.with_state_count(state_count))

    @override
    def distinguishes_states(self) -> bool:
        return super().distinguishes_states() or self.context.distinguishes_states()

    @override
    def get_parameters(self) -> dict[str, Floats]:
        context_parameters = {f"context.{name}": value for name, value in self.context.get_parameters().items()}
        return super().get_parameters() | context_parameters

    @override
    def list_unset_parameters(self) -> list[str]:
        return super().list_unset_parameters() + [f"context.{name}" for name in self.context.list_unset_parameters()]

    @override
    def reorder(self, order: Ints) -> Self:
        return super().reorder(order).replace_unchecked(context=self.context.reorder(order))

    @override
    def compute_log_prior(self) -> float:
        return super().compute_log_prior() + self.context.compute_log_prior()

    @override
    def to_unconstrained(self, other: Self) -> Floats:
        return np.concatenate([super().to_unconstrained(other), self.context.to_unconstrained(other.context)])

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        return super().from_unconstrained(reader).replace_unchecked(context=self.context.from_unconstrained(reader))


def _create_lag_batch(batch: PackedBatch, order: int) -> PackedBatch:
    lags = range(1, order + 1)
    values = np.concatenate([batch.get_lagged(lag) for lag in lags])
    values[:, np.isnan(values).any(axis=0)] = np.nan
    names = tuple(f"{name}, lag {lag}" for lag in lags for name in batch.dataset.columns)
    return PackedBatch(SequenceDataset(values.T, names, (None,) * len(values), np.array([0, batch.size])))
