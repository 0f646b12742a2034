"""Collection of per-row results from tiles, in memory or in temporary files."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.hmm.tile_pass import TilePass
from latentia.core.arrays import Array, Floats
from latentia.inference.hmm.forward_backward import TileForwardBackward, run_on_tiles
from latentia.inference.hmm.parameters import HMMParameters
from latentia.inference.hmm.tiles import Tiles
from latentia.io.large.memory_maps import SpillFile

type RowResults = tuple[float, list[Array]]  # A log-likelihood, and arrays whose first axis is the dataset's rows.


class RowOperation(NamedTuple):
    """An operation whose results have one entry per row.

    Attributes
    ----------
    compute : callable
        Picklable function from a pass to its packed results.
    row_shapes : sequence of tuple
        Shape of one row of each result.
    dtype : type
        Element type of the results.
    is_viterbi : bool
        Whether the pass maximizes over paths in place of summing.
    """

    compute: Callable[[TilePass], Sequence[Floats]]
    row_shapes: Sequence[tuple[int, ...]]
    dtype: type[np.generic] = np.float64
    is_viterbi: bool = False


def collect_rows(parameters: HMMParameters, tiles: Tiles, operation: RowOperation) -> RowResults:
    """Run an operation on all tiles in this process.

    Parameters
    ----------
    parameters, tiles, operation
        Model, data and operation.

    Returns
    -------
    log_likelihood : float
        Log-likelihood of the data.
    arrays : list of ndarray
        Results in the dataset's row order. They are memory maps if the dataset is not in memory.
    """
    row_count, (compute, row_shapes, dtype, is_viterbi) = len(tiles.dataset), operation
    if not tiles.dataset.store:
        arrays: list[Array] = [np.empty((row_count, *shape), dtype) for shape in row_shapes]
        write_rows = partial(_write_rows, compute, arrays, 0)
        return run_on_tiles(parameters, tiles, write_rows, is_viterbi).log_likelihood, arrays

    files = [SpillFile((row_count, *shape), dtype) for shape in row_shapes]

    def write_files(forward_backward: TileForwardBackward) -> None:
        for file, array in zip(files, compute_owned_rows(operation, forward_backward), strict=True):
            file.write_rows(forward_backward.tile.span.owned_start, array)

    return run_on_tiles(parameters, tiles, write_files, is_viterbi).log_likelihood, [file.map_array() for file in files]


def compute_owned_rows(operation: RowOperation, forward_backward: TileForwardBackward) -> list[Array]:
    """Run an operation on one tile.

    Parameters
    ----------
    operation, forward_backward
        The operation, and the tile after its forward pass.

    Returns
    -------
    list of ndarray
        New arrays with the results for the rows that the tile owns.
    """
    span = forward_backward.tile.span
    row_count = span.owned_stop - span.owned_start
    arrays: list[Array] = [np.empty((row_count, *shape), operation.dtype) for shape in operation.row_shapes]
    _write_rows(operation.compute, arrays, span.owned_start, forward_backward)
    return arrays


def _write_rows(
    compute: Callable[[TilePass], Sequence[Floats]],
    arrays: list[Array],
    first_row: int,
    forward_backward: TileForwardBackward,
) -> None:
    """Unpack a tile's results into `arrays`, whose row 0 is row `first_row` of the dataset."""
    tile = forward_backward.tile
    batch, start, stop = tile.batch, tile.span.owned_start - first_row, tile.span.owned_stop - first_row
    for i, packed in enumerate(compute(forward_backward.recursions)):
        packed_size, out = packed.shape[-1], arrays[i][start:stop]
        if packed.ndim == 1:
            packed, out = packed[None], out[:, None]
        elif packed.ndim > 2:
            packed, out = packed.reshape(-1, packed_size), out.reshape(stop - start, -1)
        batch.unpack_array(packed, out, tile.owned_start, packed_size - batch.size)
