"""The CPU implementation of `HMMPass`, on a tile that fits in cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np

from latentia.backends.cpu.hmm.forward_backward import (
    normalize_log_messages,
    read_log_messages,
    rescale_densities,
    sum_log_densities,
)
from latentia.backends.cpu.hmm.lanes import Transfers, can_link_lanes, compute_messages
from latentia.backends.cpu.hmm.passes import Chain, get_pass_buffers, run_tile_backward, run_tile_forward
from latentia.backends.cpu.hmm.posteriors import accumulate_pairs, combine_messages, predict_states
from latentia.backends.cpu.hmm.propagation import BACKWARD, FORWARD
from latentia.backends.cpu.hmm.transition_operator import TransitionOperator
from latentia.backends.cpu.hmm.viterbi import trace_back
from latentia.backends.protocols import HMMPass
from latentia.backends.semirings import LOG, SCALED
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.scratch import get_scratch
from latentia.jit.simd import WIDTH

MIN_BLAS_STATE_COUNT = 32  # From this many states, BLAS sums the transition counts faster than the kernel.
_NO_BOUNDARIES, _EMPTY = np.empty((2, 0), np.int64), np.empty((0, 0))

type Messages = dict[int, Floats]  # Log messages by direction.


@dataclass(eq=False)
class TileLayout:
    """The arrangement of a tile's packed rows.

    Attributes
    ----------
    lane_count : int
        1 or WIDTH.
    start_mask, owned_mask : ndarray of shape (size,)
        Rows that start a sequence, and rows that are neither halo nor padding.
    boundary_indices : ndarray of shape (2, n), or None
        By direction, the columns of the messages that neighboring tiles need. None if there is no neighbor.
    """

    lane_count: int
    start_mask: Bools
    owned_mask: Bools
    boundary_indices: Ints | None

    @cached_property
    def start_indices(self) -> Ints:
        """Packed indices of the owned rows that start a sequence."""
        return np.flatnonzero(self.start_mask & self.owned_mask)


class TilePass(HMMPass[Floats]):
    """A forward pass over one tile. Its packed arrays are scratch memory, valid until the thread's next pass.

    Parameters
    ----------
    layout : TileLayout
        Arrangement of the rows.
    initial, log_initial : ndarray of shape (K,)
        Initial probabilities and their logarithms.
    operator : TransitionOperator
        Transition matrices, which determine the semiring.
    log_densities : ndarray of shape (K, size)
        Emission log densities. The pass overwrites them.
    incoming : dict
        Log messages that enter the tile, by direction. A missing one is uniform.
    mixes_slowly, transfers
        As in `compute_messages`.

    Attributes
    ----------
    boundary_messages : dict
        For each direction that has run, the log messages at `layout.boundary_indices`.
    mixes_slowly : bool
        Whether the chain mixed slowly within the tile.
    """

    def __init__(
        self,
        layout: TileLayout,
        initial: Floats,
        log_initial: Floats,
        operator: TransitionOperator,
        log_densities: Floats,
        incoming: Messages,
        mixes_slowly: bool,
        transfers: Transfers,
    ) -> None:
        self._layout, self._initial, self._operator = layout, initial, operator
        self._incoming, self._transfers, self.mixes_slowly = incoming, transfers, mixes_slowly
        self.boundary_messages: Messages = {}
        self._semiring = semiring = operator.semiring
        self._likelihoods, start_mask = log_densities, layout.start_mask
        forward, backward = operator.oriented
        self._inputs = (*forward, log_densities, start_mask), (*backward, log_densities, start_mask)
        self._buffers = buffers = get_pass_buffers(start_mask, layout.owned_mask, log_densities, layout.lane_count)
        self._alpha, self._shifts, self._norms = buffers.alpha, buffers.shifts, buffers.norms
        self._pair_factors: Floats | None = None

        # Each direction is one kernel, and so releases the GIL once, unless it needs the steps of `compute_messages`.
        self._chain = None
        if not (mixes_slowly or incoming or operator.banded or self.is_time_varying):
            self._chain = chain = Chain(semiring, log_initial, *forward, *backward)
            self._can_stop = can_link_lanes(len(initial), layout.lane_count, len(start_mask))
            has_converged, self.log_likelihood = run_tile_forward(
                chain, buffers, self._can_stop, *self._prepare_boundaries(FORWARD)
            )
            self.mixes_slowly = not has_converged
            if has_converged or not self._can_stop:
                return
        else:
            rescale_densities(semiring, log_initial, start_mask, log_densities, self._shifts)
        self._run_recursion(FORWARD, self._alpha)
        if semiring == LOG:
            normalize_log_messages(start_mask, self._alpha, self._norms, buffers.beta[0])
        self.log_likelihood = sum_log_densities(semiring, self._shifts, self._norms, layout.owned_mask)

    @property
    def is_time_varying(self) -> bool:
        """Whether the pass has one transition matrix per row."""
        return self._inputs[FORWARD][0].ndim == 3

    @property
    @override
    def row_log_densities(self) -> Floats:
        out = get_scratch("log densities", len(self._norms))
        log_norms = np.log(self._norms, out=out) if self._semiring == SCALED else self._norms
        return np.add(self._shifts, log_norms, out=out)

    @property
    @override
    def weights(self) -> Floats:
        self._run_backward()
        return self._likelihoods

    @override
    def compute_filtered(self) -> tuple[Floats, Floats]:
        alpha, predicted = self._alpha, self._likelihoods
        scratch = get_scratch("work", 2, len(alpha), WIDTH)
        predict_states(self._semiring, self._inputs[FORWARD], self._initial, alpha, scratch, predicted)
        return alpha if self._semiring == SCALED else np.exp(alpha, out=alpha), predicted

    def compute_log_filtered(self) -> Floats:
        """Compute log P(s_t | rows up to t), which keeps probabilities that underflow.

        Returns
        -------
        packed array of shape (K, size)
            The log probabilities.
        """
        with np.errstate(divide="ignore"):
            return np.log(self._alpha, out=self._alpha) if self._semiring == SCALED else self._alpha

    def get_filtered_rows(self, packed_indices: Ints) -> Floats:
        """Return P(s_t | rows up to t) for some rows.

        Parameters
        ----------
        packed_indices : ndarray of shape (n,)
            Rows to read.

        Returns
        -------
        ndarray of shape (n, K)
            A copy of the probabilities.
        """
        messages = self._alpha.T[packed_indices + self._layout.lane_count]
        return messages if self._semiring == SCALED else np.exp(messages)

    @override
    def compute_pair_probabilities(self) -> Floats:
        out = get_scratch("pairs", len(self._alpha), *self._likelihoods.shape)
        if self._semiring != SCALED:  # The kernel skips the transitions outside the band.
            out.fill(0)
        return self._accumulate_pairs(out)

    def compute_initial_counts(self) -> Floats:
        """Sum the posterior probabilities of the initial states.

        Returns
        -------
        ndarray of shape (K,)
            Expected number of sequences that start in each state.
        """
        return self.weights.take(self._layout.start_indices, axis=1).sum(axis=1)

    @override
    def compute_counts(self) -> tuple[Floats, Floats]:
        (state_count, size), matrix = self._likelihoods.shape, self._inputs[BACKWARD][0]
        if self._semiring == SCALED and state_count >= MIN_BLAS_STATE_COUNT and not self.is_time_varying:
            transition_counts = self._alpha[:, :size] @ self._run_backward()[:, -size:].T * matrix
        elif self._pair_factors is None and self._run_backward_kernel(
            counts := np.empty((state_count + 1, state_count))
        ):
            return counts[-1], counts[:-1]
        else:
            transition_counts = self._accumulate_pairs(np.zeros((state_count, state_count)))
        return self.compute_initial_counts(), transition_counts

    @override
    def trace_path(self) -> Floats:
        # Between tiles, a state travels backward as a message that excludes every other state.
        incoming, boundary_indices = self._incoming.get(BACKWARD), self._layout.boundary_indices
        path = get_scratch("path", self._alpha.shape[1])
        trace_back(self._inputs[FORWARD], self._alpha, -1 if incoming is None else int(incoming.argmax()), path)
        if boundary_indices is not None:
            states = path[boundary_indices[BACKWARD], None]
            self.boundary_messages[BACKWARD] = np.where(states == np.arange(len(self._alpha)), 0, -np.inf)
        return path

    def _prepare_boundaries(self, direction: int) -> tuple[Ints, Floats]:
        """Return the boundary indices of both directions, and a new array for one direction's messages there."""
        if (indices := self._layout.boundary_indices) is None:
            return _NO_BOUNDARIES, _EMPTY
        out = self.boundary_messages[direction] = np.empty((indices.shape[1], len(self._initial)))
        return indices, out

    def _run_recursion(self, direction: int, messages: Floats) -> None:
        """Compute the messages of one direction, and record those at the boundaries."""
        is_backward, norms, incoming = direction == BACKWARD, self._norms, self._incoming.get(direction)
        self.mixes_slowly = compute_messages(
            self._operator, is_backward, self._inputs, incoming, self.mixes_slowly, self._transfers, messages, norms
        )
        if self._layout.boundary_indices is not None:
            indices, out = self._prepare_boundaries(direction)
            read_log_messages(self._semiring, messages, indices[direction], out)

    def _run_backward_kernel(self, counts: Floats) -> bool:
        """Run the backward pass and sum the counts in one call, if possible. Return whether they have completed."""
        if self._chain is None or self.mixes_slowly:
            return False
        start_indices = self._layout.start_indices if len(counts) else _NO_BOUNDARIES[0]
        self.mixes_slowly = not run_tile_backward(
            self._chain, self._buffers, self._can_stop, *self._prepare_boundaries(BACKWARD), start_indices, counts
        )
        if not (self.mixes_slowly and self._can_stop):
            self._pair_factors = self._buffers.beta
        return self._pair_factors is not None

    def _run_backward(self) -> Floats:
        """Replace the likelihoods with the weights on the first call. Return the factors of `combine_messages`."""
        _, owned_mask, _, alpha, beta, _, norms, scratch, _ = self._buffers
        if self._pair_factors is None and not self._run_backward_kernel(_EMPTY):
            self._run_recursion(BACKWARD, beta)
            combine_messages(self._semiring, self._inputs[BACKWARD], alpha, beta, norms, owned_mask, scratch)
            self._pair_factors = beta
        return beta

    def _accumulate_pairs(self, out: Floats) -> Floats:
        matrix, band, _, _ = self._inputs[BACKWARD]
        accumulate_pairs(self._semiring, matrix, band, self._alpha, self._run_backward(), self._layout.lane_count, out)
        return out
