"""Tiles on Dask workers, in blocks that reconcile their inner boundaries and then act as one segment each."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import cast, override

import numpy as np
lazy import dask
lazy import dask.array

from latentia.backends.cpu.hmm.tile_pass import Messages
from latentia.core.arrays import Array, Bools, Ints
from latentia.data.dataset import SequenceDataset
from latentia.inference.hmm.boundaries import Merge, Requests, TileResult, join_results, reconcile_boundaries
from latentia.inference.hmm.forward_backward import TileForwardBackward, run_on_tiles
from latentia.inference.hmm.outputs import RowOperation, RowResults, compute_owned_rows
from latentia.inference.hmm.parameters import HMMParameters
from latentia.inference.hmm.tiles import Job, Span, Tiles
from latentia.io.large.dask_store import DaskStore
from latentia.io.large.scheduling import WorkerPartitions
from latentia.io.large.stores import MemoryStore


class _Block(MemoryStore):
    """The tiles that start in one partition, and the rows that they read, some of which are in the next partition."""

    def __init__(self, tiles: Tiles, edges: Ints, continues: Bools, *chunks: SequenceDataset) -> None:
        super().__init__(edges, continues, *chunks)
        self.tiles = tiles.select_spans(tiles.spans, self)


class RemoteTiles(Tiles):
    """Tiles of a dataset in a `DaskStore`. Jobs and messages go to the workers, and sums and messages return."""

    @cached_property
    def blocks(self) -> WorkerPartitions:
        """Futures of the blocks, which are created on first use."""
        store = self.dataset.store
        assert isinstance(store, DaskStore)
        spans_by_partition: dict[int, list[Span]] = defaultdict(list)
        for span in self.spans:
            spans_by_partition[int(store.partition_offsets.searchsorted(span.owned_start, "right"))].append(span)
        futures, row_counts = [], []
        for spans in spans_by_partition.values():
            start, stop = max(spans[0].start - self.max_lag - 1, 0), spans[-1].stop
            futures.append(store.submit_window(start, stop, partial(_Block, self.select_spans(spans, None))))
            row_counts.append(spans[-1].owned_stop - spans[0].owned_start)
        return WorkerPartitions(store.client, futures, row_counts)

    @cached_property
    def _last_requests(self) -> dict[int, tuple[Messages, int]]:
        """The incoming messages and the schedule of each block's latest run."""
        return {}

    @override
    def select_spans(self, spans: list[Span], source: object) -> Tiles:
        tiles = super().select_spans(spans, source)
        for name in ("blocks", "_last_requests"):
            vars(tiles).pop(name, None)
        return tiles

    @override
    def run_job[Value](self, job: Job[Value], merge: Merge[Value] | None = None) -> list[Value]:
        if merge is None:  # The job may have side effects, so it runs in this process.
            return super().run_job(job)

        def run_blocks(requests: Requests, schedule: int) -> dict[int, TileResult[list[Value]]]:
            self._last_requests.update({i: (dict(incoming), schedule) for i, incoming in requests.items()})
            return self.blocks.map_partitions(
                {i: partial(_run_block, job, merge, incoming, schedule) for i, incoming in requests.items()}
            )

        return join_results(reconcile_boundaries(len(self.blocks.futures), run_blocks, {}, self.schedule), merge).value

    def collect_rows(self, parameters: HMMParameters, operation: RowOperation) -> RowResults:
        """Reconcile the boundaries now, and return lazy results whose chunks each need one block and two messages.

        Parameters
        ----------
        parameters, operation
            Model and operation.

        Returns
        -------
        log_likelihood : float
            Log-likelihood of the data.
        arrays : list of dask.array.Array
            Results in the dataset's row order.
        """
        compute_messages = partial(_run_and_discard, operation.compute)
        totals = run_on_tiles(parameters, self, compute_messages, operation.is_viterbi, is_additive=True)
        tasks = []
        for i, future in enumerate(self.blocks.futures):
            compute_rows = partial(_compute_block_rows, parameters, operation, *self._last_requests[i])
            tasks.append(dask.delayed(compute_rows, name="latentia-rows", pure=False)(future))
        arrays = []
        for i, shape in enumerate(operation.row_shapes):
            chunks = [
                dask.array.from_delayed(task[i], (row_count, *shape), operation.dtype)
                for task, row_count in zip(tasks, self.blocks.sizes, strict=True)
            ]
            arrays.append(cast(Array, dask.array.concatenate(chunks)))
        return totals.log_likelihood, arrays


def _run_block[Value](
    job: Job[Value], merge: Merge[Value], incoming: Messages, schedule: int, block: _Block
) -> TileResult[list[Value]]:
    return block.tiles.run_segment(job, merge, range(len(block.tiles.spans)), incoming, schedule)


def _run_and_discard(compute: Callable[..., object], forward_backward: TileForwardBackward) -> None:
    compute(forward_backward.recursions)


def _compute_block_rows(
    parameters: HMMParameters, operation: RowOperation, incoming: Messages, schedule: int, block: _Block
) -> list[Array]:
    tiles = block.tiles.with_messages(incoming, schedule)
    tile_arrays = run_on_tiles(parameters, tiles, partial(compute_owned_rows, operation), operation.is_viterbi).values
    return [np.concatenate(arrays) for arrays in zip(*tile_arrays, strict=True)]
