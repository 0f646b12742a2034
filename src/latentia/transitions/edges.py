"""Transition matrices as lists of edges, and the base class of the transition models that have no dense form."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self, override

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.data.dataset import SequenceDataset
from latentia.transitions.base import Transitions
lazy from latentia.backends.cpu.hmm.sequential_backward import simulate_visits
lazy from latentia.backends.cpu.hmm.sequential_forward import EdgeArrays
lazy from latentia.transitions.durations import NO_DURATIONS, DurationTables


@dataclass(frozen=True, eq=False)
class Edges:
    """The possible transitions, sorted by destination.

    Attributes
    ----------
    state_count : int
        K.
    sources, destinations : ndarray of shape (edges,)
        The states that each edge joins.
    probs, log_probs : ndarray of shape (rows or 1, edges)
        Probability of each edge into each row, and its logarithm.
    """

    state_count: int
    sources: Ints
    destinations: Ints
    probs: Floats
    log_probs: Floats

    @classmethod
    def from_log_matrices(cls, log_matrices: Floats) -> Self:
        """List the transitions that are possible in any row.

        Parameters
        ----------
        log_matrices : ndarray of shape (K, K, rows or 1)
            Log transition matrices.

        Returns
        -------
        Edges
        """
        destinations, sources = np.array(np.nonzero((log_matrices > -np.inf).any(axis=2).T))
        log_probs = log_matrices[sources, destinations].T.copy()
        return cls(len(log_matrices), sources, destinations, np.exp(log_probs), log_probs)

    @cached_property
    def _offsets(self) -> Ints:
        return self.destinations.searchsorted(np.arange(self.state_count + 1))

    @cached_property
    def outgoing(self) -> tuple[Ints, Ints, Floats]:
        """The first row's edges sorted by source, as `simulate_visits` takes them."""
        order = self.sources.argsort(kind="stable")
        offsets = self.sources[order].searchsorted(np.arange(self.state_count + 1))
        return offsets, self.destinations[order], self.probs[0, order]

    def get_arrays(self, first_row: int = 0) -> EdgeArrays:
        """Return the edges as the kernels take them.

        Parameters
        ----------
        first_row : int, default 0
            Row that becomes row 0.

        Returns
        -------
        tuple of ndarray
        """
        row = min(first_row, len(self.probs) - 1)
        return self._offsets, self.sources, self.probs[row:], self.log_probs[row:]

    def to_matrices(self, values: Floats) -> Floats:
        """Arrange one value per edge in dense matrices.

        Parameters
        ----------
        values : ndarray of shape (rows, edges)
            The values.

        Returns
        -------
        ndarray of shape (rows, K, K)
            Zero where there is no edge.
        """
        matrices = np.zeros((len(values), self.state_count, self.state_count))
        matrices[:, self.sources, self.destinations] = values
        return matrices


class EdgeTransitions[S](Transitions[S]):
    """A constant chain that the sequential engine runs from its `edges` and its duration tables."""

    is_time_varying = False

    @property
    def edges(self) -> Edges:
        """The transitions between visits."""
        raise NotImplementedError

    def get_duration_tables(self, min_length: int = 1) -> DurationTables:
        """Return the distribution of the length of a visit, which by default is one row.

        Parameters
        ----------
        min_length : int, default 1
            Number of ages that the tables must cover.

        Returns
        -------
        DurationTables
        """
        return NO_DURATIONS

    def compute_edge_statistics(self, edge_counts: Floats, duration_counts: Floats, tables: DurationTables) -> S:
        """Compute the statistics that `update_parameters` receives.

        Parameters
        ----------
        edge_counts : ndarray of shape (edges,)
            Expected number of transitions along each edge.
        duration_counts : ndarray
            As `compute_sequential_posteriors` returns them.
        tables : DurationTables
            The tables that they refer to.

        Returns
        -------
        S
        """
        raise NotImplementedError

    def compute_dwell_times(self) -> Floats:
        """Compute the expected number of consecutive rows in each state.

        Returns
        -------
        ndarray of shape (K,)
        """
        raise NotImplementedError

    def compute_stationary_probs(self) -> Floats:
        """Compute the long-run fraction of rows in each state, or raise ModelError if it is not unique.

        Returns
        -------
        ndarray of shape (K,)
        """
        raise NotImplementedError

    def with_start(self, is_stationary: bool) -> Self:
        """Adapt the chain to the start of the enclosing model.

        Parameters
        ----------
        is_stationary : bool
            Whether sequences start in the stationary distribution.

        Returns
        -------
        Self
        """
        return self

    def simulate_from(self, starts: Ints, sequence_offsets: Ints, rng: np.random.Generator) -> Ints:
        """Simulate sequences from given first rows.

        Parameters
        ----------
        starts, sequence_offsets : ndarray
            As in `simulate_visits`.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        ndarray of shape (rows,)
            The state of each row.
        """
        survival = self.get_duration_tables(int(starts[:, 2].max()) + 1).survival
        states = np.empty(sequence_offsets[-1], np.int64)
        uniforms = rng.random((len(states), 2))
        simulate_visits(self.edges.outgoing, survival, starts, np.array(sequence_offsets), uniforms, states)
        return states

    @override
    def sample_path(self, initial: Floats, dataset: SequenceDataset, rng: np.random.Generator) -> Ints:
        starts = np.zeros((len(dataset.sequence_offsets) - 1, 3), np.int64)
        starts[:, 0], starts[:, 1] = rng.choice(len(initial), len(starts), p=initial), 1
        return self.simulate_from(starts, dataset.sequence_offsets, rng)
