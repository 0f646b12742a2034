"""Division of a dataset into tiles that fit in cache, and execution of jobs on them.

A tile owns a range of rows and also reads a halo on each side. `boundaries` makes the joined results exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import NamedTuple, cast, override

import numpy as np

from latentia.backends.cpu.hmm import banded
from latentia.backends.cpu.hmm.tile_pass import Messages, TileLayout
from latentia.core.arrays import Ints, add_statistics
from latentia.core.threads import parallel_map
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.inference.hmm.boundaries import (
    SEQUENTIAL,
    SPECULATIVE,
    Merge,
    Requests,
    TileResult,
    join_results,
    reconcile_boundaries,
)
from latentia.jit.simd import MAX_WIDTH, WIDTH
from latentia.transitions.base import TransitionModel
from latentia.transitions.markov import Markov

_SEQUENTIAL_HALO = 16  # Tiles that run in order start from exact messages, so they need almost no halo.
_CHUNK_CELL_COUNT = 1 << 16
_WHOLE = -1  # Cache key of the tile with all rows.


@dataclass(frozen=True)
class TileLimits:
    """Limits that determine the tiles. None depends on the thread count, so results do not either."""

    target_cell_count: int = 1 << 17  # Rows × states in a tile, to fit in cache.
    min_row_count: int = 1 << 13  # Keeps lanes long relative to their reruns.
    halo: int = 256  # Rows that a tile reads beyond each end of its own.
    min_parallel_row_count: int = 512  # Fewer rows run as one lane.
    max_cached_cell_count: int = 1 << 24  # Packed tiles of larger data are not cached.
    max_group_tile_count: int = 256  # More tiles run in groups, each of which merges its values.
    max_whole_cell_count: int = 1 << 19  # Rows × states of data that the compiled EM loop takes as one tile.
    max_short_cell_count: int = 1 << 16  # Rows × (states + columns) of a sequence that is processed without tiles.


TILE_LIMITS = TileLimits()


class Span(NamedTuple):
    """The rows that a tile reads, `start` to `stop`, and those that it owns, `owned_start` to `owned_stop`."""

    start: int
    owned_start: int
    owned_stop: int
    stop: int


class Tile:
    """The packed rows of one span.

    Parameters
    ----------
    dataset, span
        Source and range of the rows.
    max_lag : int
        Number of earlier rows that the model reads.
    is_single_lane : bool
        Whether to pack the rows in order regardless of their number.

    Attributes
    ----------
    batch : PackedBatch
        The rows, including the halo.
    owned_start, owned_stop : int
        Range of the owned rows within the batch.
    owned_mask : ndarray of shape (size,)
        Packed mask of the owned rows.
    """

    def __init__(self, dataset: SequenceDataset, span: Span, max_lag: int, is_single_lane: bool) -> None:
        lane_count = 1 if is_single_lane or span.stop - span.start < TILE_LIMITS.min_parallel_row_count else WIDTH
        self.span, self.batch = span, PackedBatch(dataset, span.start, span.stop, lane_count, max_lag)
        self.owned_start, self.owned_stop = span.owned_start - span.start, span.owned_stop - span.start
        self.owned_mask = self.batch.get_range_mask(self.owned_start, self.owned_stop)
        self._layout: TileLayout | None = None

    @property
    def layout(self) -> TileLayout:
        """The arrangement of the rows, as the backend takes it."""
        if self._layout is None:
            batch = self.batch
            if self.owned_stop - self.owned_start < batch.n_rows:
                self._layout = TileLayout(batch.lane_count, batch.start_mask, self.owned_mask, self._find_boundaries())
            elif batch.lane_count == 1 and len(batch.dataset.sequence_offsets) == 2:
                self._layout = _create_sequence_layout(batch.n_rows, batch.size)
            else:
                self._layout = TileLayout(batch.lane_count, batch.start_mask, self.owned_mask, None)
        return self._layout

    def _find_boundaries(self) -> Ints:
        """Return, by direction, the message columns at the upstream and downstream boundaries and the next halo."""
        start, stop, batch = self.owned_start, self.owned_stop, self.batch
        boundaries = (start, stop, 2 * stop - batch.n_rows), (stop, start, 2 * start)
        # On six numbers, Python arithmetic is faster than NumPy.
        return np.array(
            [[batch.get_packed_index(row - 1) + batch.lane_count if row else 0 for row in rows] for rows in boundaries]
        )


@lru_cache(maxsize=512)
def _create_sequence_layout(row_count: int, size: int) -> TileLayout:
    """Return the layout of one complete sequence in one lane. The cache cuts the fixed cost of short calls."""
    owned_mask = np.arange(size) < row_count
    start_mask = ~owned_mask
    start_mask[0] = True
    return TileLayout(1, start_mask, owned_mask, None)


type Job[Value] = Callable[[Tile, Messages, int], TileResult[Value]]  # Takes a tile, incoming messages and a schedule.


class Tiles:
    """A dataset divided into tiles for one model structure. Obtain it from `create_engine`.

    Parameters
    ----------
    dataset : SequenceDataset
        Validated data.
    state_count, max_lag : int
        Number of states, and of earlier rows that the model reads.
    transitions : TransitionModel
        Transitions, whose structure selects the tile size and the schedule.
    is_reused : bool, default False
        Whether many jobs will run, so that caching the packed tiles pays.
    """

    def __init__(
        self,
        dataset: SequenceDataset,
        state_count: int,
        max_lag: int,
        transitions: TransitionModel,
        is_reused: bool = False,
    ) -> None:
        self.dataset, self.state_count, self.max_lag = dataset, state_count, max_lag
        self.schedule, self._is_single_lane = SPECULATIVE, False
        row_count = len(dataset)
        if (
            row_count >= TILE_LIMITS.min_parallel_row_count
            and isinstance(transitions, Markov)
            and transitions.matrix is not None
        ):
            mean_length = row_count / (len(dataset.sequence_offsets) - 1)
            self._is_single_lane = banded.is_banded_faster(transitions.matrix, mean_length)
            if mean_length > 8 * TILE_LIMITS.halo and banded.is_one_way(transitions.matrix):
                self.schedule = SEQUENTIAL
        max_row_count = max(
            TILE_LIMITS.target_cell_count // max(state_count, 2),
            TILE_LIMITS.min_row_count // (4 if self._is_single_lane else 1),
        )
        if transitions.is_time_varying:
            max_row_count = min(
                max_row_count, max(4 * TILE_LIMITS.target_cell_count // state_count**2, TILE_LIMITS.min_row_count // 2)
            )
        halo = min(TILE_LIMITS.halo, _SEQUENTIAL_HALO) if self.schedule == SEQUENTIAL else TILE_LIMITS.halo
        self.spans = split_into_spans(row_count, state_count, max_row_count, halo)
        self._is_cached = (
            is_reused and row_count * len(dataset.columns) * (max_lag + 1) <= TILE_LIMITS.max_cached_cell_count
        )
        self._cache: dict[int, Tile] = {}
        self._outer_messages: Messages = {}

    @override
    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_cache": {}}

    def select_spans(self, spans: list[Span], source: object) -> Tiles:
        """Create local tiles with the same settings.

        Parameters
        ----------
        spans : list of Span
            Consecutive spans to keep.
        source : object
            Provides their rows through `get_window`. None leaves the tiles small enough to send to a worker.

        Returns
        -------
        Tiles
            The selected tiles.
        """
        return self._copy_with(dataset=source, spans=spans, _cache={})

    def with_messages(self, outer_messages: Messages, schedule: int) -> Tiles:
        """Create a view of these tiles as a segment of a longer dataset.

        Parameters
        ----------
        outer_messages : dict
            Log messages that enter the first and the last tile, by direction.
        schedule : int
            Schedule of its jobs.

        Returns
        -------
        Tiles
            A copy that shares the cache.
        """
        return self._copy_with(_outer_messages=outer_messages, schedule=schedule)

    def _copy_with(self, **changes: object) -> Tiles:
        other = object.__new__(Tiles)
        other.__dict__.update(self.__dict__ | changes)
        return other

    def get_tile(self, index: int) -> Tile:
        """Pack a tile, or return it from the cache.

        Parameters
        ----------
        index : int
            Index into `spans`.

        Returns
        -------
        Tile
            The packed rows.
        """
        tile = self._cache.get(index) or Tile(self.dataset, self.spans[index], self.max_lag, self._is_single_lane)
        if self._is_cached:
            self._cache[index] = tile
        return tile

    def get_whole_tile(self) -> Tile | None:
        """Pack all rows as one tile, or return it from the cache.

        Returns
        -------
        Tile or None
            None if there are several tiles, and one would be too large.
        """
        row_count = len(self.dataset)
        if len(self.spans) == 1:
            return self.get_tile(0)
        if not self._is_cached or row_count * self.state_count > TILE_LIMITS.max_whole_cell_count:
            return None
        if _WHOLE not in self._cache:
            self._cache[_WHOLE] = Tile(self.dataset, Span(0, 0, row_count, row_count), self.max_lag, False)
        return self._cache[_WHOLE]

    def sum_over_tiles[Value](self, function: Callable[[Tile], Value]) -> Value:
        """Sum a function that needs no messages over the tiles.

        Parameters
        ----------
        function : callable
            Pure and picklable. Returns a value that `add_statistics` can add.

        Returns
        -------
        object
            The sum.
        """
        job = cast("Job[Value]", partial(_run_without_messages, function))
        return reduce(add_statistics, self.run_job(job, add_statistics))

    def run_job[Value](self, job: Job[Value], merge: Merge[Value] | None = None) -> list[Value]:
        """Run a job on every tile, with exact messages between them.

        Parameters
        ----------
        job : callable
            May run more than once on a tile.
        merge : callable, optional
            Combines adjacent values, to bound memory. The job must then be pure and picklable, since it runs where
            the data is stored.

        Returns
        -------
        list
            The values in row order, of which adjacent ones may have been merged.
        """
        if len(self.spans) == 1:
            return [job(self.get_tile(0), self._outer_messages, self.schedule).value]
        return self.run_segment(job, merge, range(len(self.spans)), self._outer_messages, self.schedule).value

    def run_segment[Value](
        self, job: Job[Value], merge: Merge[Value] | None, indices: range, outer_messages: Messages, schedule: int
    ) -> TileResult[list[Value]]:
        """Run a job on consecutive tiles as one segment.

        Parameters
        ----------
        job, merge
            As in `run_job`.
        indices : range
            Indices of the tiles.
        outer_messages, schedule
            As in `reconcile_boundaries`.

        Returns
        -------
        TileResult
            The values of the tiles, and the messages at the two outer boundaries.
        """
        max_count = max(
            min(TILE_LIMITS.max_group_tile_count, TILE_LIMITS.max_cached_cell_count // self.state_count**2), 4
        )
        if len(indices) <= max_count:

            def run_tiles(requests: Requests, schedule: int) -> dict[int, TileResult[list[Value]]]:
                results = parallel_map(lambda i: job(self.get_tile(indices[i]), requests[i], schedule), list(requests))
                return {
                    i: TileResult([result.value], result.boundary_messages, result.mixes_slowly)
                    for i, result in zip(requests, results, strict=True)
                }

            return join_results(reconcile_boundaries(len(indices), run_tiles, outer_messages, schedule), merge)

        group_size = max(-(-len(indices) // max_count), max_count // 4)
        groups = [indices[i : i + group_size] for i in range(0, len(indices), group_size)]

        def run_groups(requests: Requests, schedule: int) -> dict[int, TileResult[list[Value]]]:
            return {i: self.run_segment(job, merge, groups[i], incoming, schedule) for i, incoming in requests.items()}

        return join_results(reconcile_boundaries(len(groups), run_groups, outer_messages, schedule), merge)


def _run_without_messages[Value](
    function: Callable[[Tile], Value], tile: Tile, incoming: Messages, schedule: int
) -> TileResult[Value]:
    return TileResult(function(tile), {}, False)


def needs_threads(row_count: int, state_count: int) -> bool:
    """Test whether a pass has enough work for two tiles to be faster than one.

    Parameters
    ----------
    row_count, state_count : int
        Size of the problem.

    Returns
    -------
    bool
    """
    work = row_count * state_count * (state_count + 12)
    return row_count >= 16 * TILE_LIMITS.halo and work >= 8 * TILE_LIMITS.target_cell_count


def split_into_spans(row_count: int, state_count: int, max_row_count: int, halo: int) -> list[Span]:
    """Split rows into an even number of equal spans, or into one where threads would not pay.

    Parameters
    ----------
    row_count, state_count : int
        Size of the problem.
    max_row_count, halo : int
        Number of rows that a span may own, and that it reads beyond each end.

    Returns
    -------
    list of Span
        Spans whose owned rows partition the dataset.
    """
    if row_count <= max_row_count and not needs_threads(row_count, state_count):
        return [Span(0, 0, row_count, row_count)]
    span_count = 2 * -(-row_count // (2 * max_row_count))
    total_length = row_count + 2 * halo * (span_count - 1)
    # An odd number of steps maps the arrays of different states to different cache sets.
    length = MAX_WIDTH * (-(-total_length // (span_count * MAX_WIDTH)) | 1)
    spans, start = [], 0
    while start + length < row_count:
        spans.append(Span(start, start + halo if start else 0, start + length - halo, start + length))
        start += length - 2 * halo
    return [*spans, Span(start, start + halo if start else 0, row_count, row_count)]


def split_into_chunks(row_count: int, cells_per_row: int) -> list[slice]:
    """Split rows into chunks that fit in cache, for work that needs no halo.

    Parameters
    ----------
    row_count, cells_per_row : int
        Number of rows, and of array elements that the work needs for each.

    Returns
    -------
    list of slice
        Consecutive row ranges.
    """
    length = 32 * max(_CHUNK_CELL_COUNT // (32 * cells_per_row), 1)
    return [slice(start, min(start + length, row_count)) for start in range(0, row_count, length)]
