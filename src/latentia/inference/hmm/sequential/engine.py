"""The engine that runs each sequence row by row, and groups of sequences on threads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import override

import numpy as np

from latentia.backends.cpu.hmm.sequential_backward import compute_sequential_posteriors, trace_sequential_paths
from latentia.backends.cpu.hmm.sequential_forward import DENSITY, PREDICTED
from latentia.core.arrays import Array, Floats, Ints, add_statistics
from latentia.core.errors import DataError
from latentia.core.threads import parallel_map
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.inference.hmm.engine import Engine
from latentia.inference.hmm.forward_backward import (
    compute_emission_statistics,
    compute_row_log_densities,
    create_row_error,
)
from latentia.inference.hmm.outputs import RowResults
from latentia.inference.hmm.parameters import HMMParameters, HMMStatistics, stack_matrices
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.inference.hmm.sequential.filter_state import PRUNING_MARGIN, FilterState
from latentia.inference.hmm.tiles import TILE_LIMITS, Tiles, split_into_chunks
from latentia.numerics.special import safe_log
from latentia.transitions.durations import DurationTables
from latentia.transitions.edges import Edges, EdgeTransitions
from latentia.transitions.markov import Markov

MAX_RECORD_CELLS = 1 << 30
_GROUP_CELL_COUNT = 1 << 16  # Rows × states in a group of sequences, which is the work of one thread.
_GROUPS_PER_ROUND = 64  # Bounds the results that await summation.
_MAX_CHOICE_CELLS = 1 << 22


@dataclass(eq=False)
class ForwardPass:
    """The completed forward recursion over consecutive sequences.

    Attributes
    ----------
    rows : range
        Their rows in the dataset.
    sequence_offsets : ndarray of shape (sequences + 1,)
        Their boundaries, counted from the first of `rows`.
    edges, tables : Edges, DurationTables
        The chain.
    record, log_norms : ndarray
        As in `run_sequential_forward`.
    is_viterbi : bool
        Whether the pass maximized over paths.
    """

    rows: range
    sequence_offsets: Ints
    edges: Edges
    tables: DurationTables
    record: Floats
    log_norms: Floats
    is_viterbi: bool

    def compute_posteriors(self, is_per_row: bool) -> tuple[Floats, Floats, Floats]:
        """Run the backward pass.

        Parameters
        ----------
        is_per_row : bool
            Whether to keep each row's flows in place of their sum.

        Returns
        -------
        weights, flows, duration_counts : ndarray
            As in `compute_sequential_posteriors`.
        """
        row_count, _, state_count = self.record.shape
        weights = np.zeros((row_count, state_count))
        flows = np.zeros((row_count if is_per_row else 1, len(self.edges.sources)))
        counts = np.zeros((5, state_count, self.tables.length))
        chain = self.edges.get_arrays(), self.tables.packed
        compute_sequential_posteriors(*chain, self.sequence_offsets, self.record, weights, flows, counts)
        return weights, flows, counts

    def trace_paths(self, choices: Floats) -> Ints:
        """Trace paths backward.

        Parameters
        ----------
        choices : ndarray of shape (paths, rows, 2)
            As in `trace_sequential_paths`, which overwrites it.

        Returns
        -------
        ndarray of shape (paths, rows)
        """
        paths, chain = np.empty(choices.shape[:2], np.int64), (self.edges.get_arrays(), self.tables.packed)
        trace_sequential_paths(*chain, self.sequence_offsets, self.record, self.is_viterbi, choices, paths)
        return paths


class SequentialEngine(Engine):
    """The engine for any chain, at a cost per row that is proportional to its edges and its plausible visit ages.

    Parameters
    ----------
    tiles : Tiles
        The data.
    final : ndarray of shape (K,), optional
        Weights of each sequence's last state.
    is_reused : bool, default False
        Whether many operations will run, so that caching the packed rows pays.
    """

    def __init__(self, tiles: Tiles, final: Floats | None = None, is_reused: bool = False) -> None:
        self.dataset, self.tiles = tiles.dataset, tiles
        self._log_final = None if final is None else safe_log(final)
        cell_count = len(self.dataset) * len(self.dataset.columns) * (tiles.max_lag + 1)
        self._is_cached = is_reused and cell_count <= TILE_LIMITS.max_cached_cell_count
        self._batches: dict[tuple[int, int], PackedBatch] = {}
        offsets, group_length = self.dataset.sequence_offsets, max(_GROUP_CELL_COUNT // tiles.state_count, 1)
        boundaries = offsets[offsets.searchsorted(np.arange(0, len(self.dataset), group_length))]
        self._groups = [range(*bounds) for bounds in pairwise(np.union1d(boundaries, offsets[-1:]).tolist())]

    @override
    def compute_log_likelihood(self, parameters: HMMParameters) -> float:
        return math.fsum(self.score_sequences(parameters).tolist())

    def score_sequences(self, parameters: HMMParameters) -> Floats:
        """Run the forward algorithm without keeping its record.

        Parameters
        ----------
        parameters : HMMParameters
            The model.

        Returns
        -------
        ndarray of shape (sequences,)
            The log-likelihoods, which are -inf for impossible sequences.
        """

        def score_group(rows: range) -> Floats:
            log_norms = self.advance_state(parameters, FilterState(parameters), rows)
            self.validate_rows(parameters, rows, log_norms, allows_impossible=True)
            return np.add.reduceat(log_norms, self._get_offsets(rows)[:-1])

        return np.concatenate(parallel_map(score_group, self._groups))

    @override
    def filter(self, parameters: HMMParameters) -> RowResults:
        def compute_filtered(forward: ForwardPass) -> list[Array]:
            log_predicted = forward.record[:, PREDICTED]
            return [np.exp(log_predicted + forward.record[:, DENSITY]), np.exp(log_predicted), forward.log_norms]

        return self._collect_rows(parameters, compute_filtered)

    @override
    def smooth(self, parameters: HMMParameters, with_pairs: bool = False) -> RowResults:
        def compute_smoothed(forward: ForwardPass) -> list[Array]:
            weights, flows, _ = forward.compute_posteriors(with_pairs)
            if not with_pairs:
                return [weights]
            pair_probs, states = forward.edges.to_matrices(flows), np.arange(weights.shape[1])
            if forward.tables.length:  # The edges are only the jumps.
                pair_probs[:, states, states] = (weights - pair_probs.sum(axis=1)).clip(0)
                pair_probs[forward.sequence_offsets[:-1]] = 0
            return [weights, pair_probs]

        if with_pairs:
            _validate_size("rows × states²", len(self.dataset) * self.tiles.state_count**2)
        return self._collect_rows(parameters, compute_smoothed)

    @override
    def decode(self, parameters: HMMParameters) -> RowResults:
        return self._collect_rows(
            parameters, lambda forward: [forward.trace_paths(np.zeros((1, len(forward.rows), 2)))[0]], is_viterbi=True
        )

    def sample_paths(self, parameters: HMMParameters, path_count: int, rng: np.random.Generator) -> Ints:
        """Sample from P(states | data).

        Parameters
        ----------
        parameters : HMMParameters
            The model.
        path_count : int
            Number of paths.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        ndarray of shape (path_count, rows)
            State indices, in the dataset's row order.
        """
        paths = np.empty((path_count, len(self.dataset)), np.int64)
        for rows in self._groups:
            forward, block_size = self.run_forward(parameters, rows), max(_MAX_CHOICE_CELLS // len(rows), 1)
            for start in range(0, path_count, block_size):
                block = paths[start : start + block_size, rows.start : rows.stop]
                block[:] = forward.trace_paths(rng.random((*block.shape, 2)))
        return paths

    @override
    def run_e_step(self, parameters: HMMParameters) -> tuple[float, HMMStatistics]:
        def run_group(rows: range) -> tuple[float, HMMStatistics]:
            return self._compute_statistics(parameters, self.run_forward(parameters, rows))

        rounds = (self._groups[i : i + _GROUPS_PER_ROUND] for i in range(0, len(self._groups), _GROUPS_PER_ROUND))
        return reduce(add_statistics, (result for groups in rounds for result in parallel_map(run_group, groups)))

    def run_forward(
        self, parameters: HMMParameters, rows: range, is_viterbi: bool = False, margin: float = PRUNING_MARGIN
    ) -> ForwardPass:
        """Run the forward recursion and keep its record. An invalid row raises its error.

        Parameters
        ----------
        parameters : HMMParameters
            The model.
        rows : range
            Rows of complete sequences.
        is_viterbi, margin
            As in `FilterState`.

        Returns
        -------
        ForwardPass
        """
        state, state_count = FilterState(parameters, is_viterbi, margin), self.tiles.state_count
        _validate_size("rows × states", len(rows) * state_count)
        record, edges = state.allocate_record(len(rows)), self._create_edges(parameters, rows)
        log_norms = self.advance_state(parameters, state, rows, record, edges)
        self.validate_rows(parameters, rows, log_norms)
        return ForwardPass(rows, self._get_offsets(rows), edges, state.tables, record, log_norms, is_viterbi)

    def advance_state(
        self,
        parameters: HMMParameters,
        state: FilterState,
        rows: range,
        record: Floats | None = None,
        edges: Edges | None = None,
    ) -> Floats:
        """Filter rows chunk by chunk.

        Parameters
        ----------
        parameters, state : HMMParameters, FilterState
            The model, and its state before `rows`.
        rows : range
            Rows of the dataset.
        record : ndarray, optional
            Receives the record of `rows`.
        edges : Edges, optional
            The transitions into `rows`.

        Returns
        -------
        ndarray of shape (rows,)
            log p(row | earlier rows), which is not finite for an invalid row.
        """
        log_norms, offsets = np.empty(len(rows)), self.dataset.sequence_offsets
        for chunk, batch in self._iterate_batches(parameters, rows):
            log_densities = np.empty((self.tiles.state_count, batch.size))
            compute_row_log_densities(parameters, batch, log_densities)
            block, chunk_rows = state.allocate_record(batch.n_rows) if record is None else record[chunk], rows[chunk]
            block[:, DENSITY] = log_densities[:, : batch.n_rows].T
            if self._log_final is not None:
                low, high = offsets.searchsorted((chunk_rows.start, chunk_rows.stop), "right")
                block[offsets[low:high] - 1 - chunk_rows.start, DENSITY] += self._log_final
            chunk_edges, first_row = (edges, chunk.start) if edges else (self._create_edges(parameters, chunk_rows), 0)
            log_norms[chunk] = state.run_rows(chunk_edges, first_row, batch.start_mask, block)
        return log_norms

    def _iterate_batches(self, parameters: HMMParameters, rows: range) -> Iterator[tuple[slice, PackedBatch]]:
        """Yield each chunk of `rows`, counted from their start, and its packed rows."""
        for chunk in split_into_chunks(
            len(rows), self.tiles.state_count ** (1 + parameters.transitions.is_time_varying)
        ):
            yield chunk, self._get_batch(rows[chunk])

    def _get_batch(self, rows: range) -> PackedBatch:
        key = rows.start, rows.stop
        batch = self._batches.get(key) or PackedBatch(self.dataset, *key, 1, self.tiles.max_lag)
        return self._batches.setdefault(key, batch) if self._is_cached else batch

    def _get_offsets(self, rows: range) -> Ints:
        offsets = self.dataset.sequence_offsets
        return offsets[offsets.searchsorted(rows.start) : offsets.searchsorted(rows.stop) + 1] - rows.start

    def _create_edges(self, parameters: HMMParameters, rows: range) -> Edges:
        transitions = parameters.transitions
        if isinstance(transitions, EdgeTransitions):
            return transitions.edges
        if not transitions.is_time_varying:
            return Edges.from_log_matrices(safe_log(stack_matrices(transitions.get_matrix())))
        _validate_size("rows × states²", len(rows) * self.tiles.state_count**2)
        batches = (batch for _, batch in self._iterate_batches(parameters, rows))
        blocks = [transitions.compute_log_matrices(batch)[:, :, : batch.n_rows].copy() for batch in batches]
        return Edges.from_log_matrices(np.concatenate(blocks, axis=2))

    def validate_rows(
        self, parameters: HMMParameters, rows: range, log_norms: Floats, allows_impossible: bool = False
    ) -> None:
        """Raise the error for the first invalid row, if there is one.

        Parameters
        ----------
        parameters, rows, log_norms
            The arguments and the result of `advance_state`.
        allows_impossible : bool, default False
            Whether only NaN is invalid.
        """
        if np.isfinite(log_norms).all():
            return
        is_impossible = not np.isnan(log_norms).any()
        row = rows[int(log_norms.argmin())]  # The first NaN, or else the first -inf.
        if is_impossible and allows_impossible:
            return
        row_number = self.dataset.get_row_number(row)
        if is_impossible and self._log_final is not None and row + 1 in self.dataset.sequence_offsets:
            raise DataError(
                t"The sequence that ends at row {row_number:row} is impossible under this model: it cannot end in a "
                t"state that {'final':parameter} allows. It may be too short to reach one."
            )
        raise create_row_error(parameters.emission, row_number, is_impossible, self.dataset.labels is not None)

    def _collect_rows(
        self, parameters: HMMParameters, compute: Callable[[ForwardPass], list[Array]], is_viterbi: bool = False
    ) -> RowResults:
        def run_group(rows: range) -> RowResults:
            forward = self.run_forward(parameters, rows, is_viterbi)
            return float(forward.log_norms.sum()), compute(forward)

        totals, results = zip(*parallel_map(run_group, self._groups), strict=True)
        arrays = results[0] if len(results) == 1 else [np.concatenate(blocks) for blocks in zip(*results, strict=True)]
        return math.fsum(totals), arrays

    def _compute_statistics(self, parameters: HMMParameters, forward: ForwardPass) -> tuple[float, HMMStatistics]:
        transitions = parameters.transitions
        weights, flows, duration_counts = forward.compute_posteriors(transitions.is_time_varying)
        initial_statistics, transition_statistics, emission_statistics = [], [], []
        for chunk, batch in self._iterate_batches(parameters, forward.rows):
            packed = _pack_rows(weights[chunk], batch)
            if parameters.row_initial:
                initial_statistics.append(parameters.row_initial.compute_statistics(batch, packed))
            emission_statistics.append(compute_emission_statistics(parameters, batch, packed))
            emission_statistics[:] = [reduce(add_statistics, emission_statistics)]
            if transitions.is_time_varying:
                pair_probs = _pack_rows(forward.edges.to_matrices(flows[chunk]), batch)
                transition_statistics.append(transitions.compute_statistics(batch, pair_probs))
        if isinstance(transitions, EdgeTransitions):
            transition_statistics.append(transitions.compute_edge_statistics(flows[0], duration_counts, forward.tables))
        elif not transitions.is_time_varying:
            transition_statistics.append(transitions.compute_statistics(batch, forward.edges.to_matrices(flows)[0]))
        initial_counts = weights[forward.sequence_offsets[:-1]].sum(axis=0)
        initial = reduce(add_statistics, initial_statistics) if initial_statistics else initial_counts
        statistics = initial, reduce(add_statistics, transition_statistics), emission_statistics[0]
        return float(forward.log_norms.sum()), statistics


def create_sequential_engine(
    model: DiscreteStateModel, dataset: SequenceDataset, max_lag: int = 0, is_reused: bool = False
) -> SequentialEngine:
    """Prepare a dataset for the sequential engine, even if the model could use another.

    Parameters
    ----------
    model, dataset, max_lag, is_reused
        As in `create_engine`.

    Returns
    -------
    SequentialEngine
    """
    tiles = Tiles(dataset, model.n_states, max(model.max_lag, max_lag), Markov(), is_reused)
    return SequentialEngine(tiles, model.final, is_reused)


def _pack_rows(values: Floats, batch: PackedBatch) -> Floats:
    """Move the rows to the last axis, and pad them with zeros."""
    packed = np.zeros((*values.shape[1:], batch.size))
    packed[..., : batch.n_rows] = np.moveaxis(values, 0, -1)
    return packed


def _validate_size(description: str, cell_count: int) -> None:
    if cell_count > MAX_RECORD_CELLS:
        raise DataError(
            f"This operation stores {description} = {cell_count:,} values at once, past the limit of "
            f"{MAX_RECORD_CELLS:,}. Use shorter sequences or fewer states."
        )
