"""Posterior state paths by forward filtering and backward sampling."""

import numpy as np

from latentia.backends.cpu.hmm.sampling import sample_backward
from latentia.backends.cpu.hmm.tile_pass import TilePass
from latentia.core.arrays import Floats, Ints
from latentia.data.batch import PackedBatch
from latentia.inference.hmm.engine import run_row_operation
from latentia.inference.hmm.outputs import RowOperation
from latentia.inference.hmm.parameters import HMMParameters, stack_matrices
from latentia.inference.hmm.tiles import Tiles, split_into_chunks
from latentia.transitions.base import MIN_LINEAR_PROBABILITY


def sample_posterior_paths(parameters: HMMParameters, tiles: Tiles, path_count: int, rng: np.random.Generator) -> Ints:
    """Sample from P(states | data).

    Parameters
    ----------
    parameters, tiles
        Model and data.
    path_count : int
        Number of paths.
    rng : numpy.random.Generator
        Source of randomness.

    Returns
    -------
    ndarray of shape (path_count, rows)
        State indices, in the dataset's row order.
    """
    dataset, transitions, state_count = tiles.dataset, parameters.transitions, len(parameters.initial)
    _, (log_filtered,) = run_row_operation(parameters, tiles, RowOperation(_compute_log_filtered, [(state_count,)]))
    row_count = len(dataset)
    paths, states = np.empty((path_count, row_count), np.int64), np.zeros(path_count, np.int64)
    cells_per_row = max(state_count**2 if transitions.is_time_varying else state_count, path_count // 8)
    for chunk in reversed(split_into_chunks(row_count, cells_per_row)):
        # The transition out of a row is the transition into the next, so the batch is shifted by one row.
        start, stop = min(chunk.start + 1, row_count - 1), min(chunk.stop + 1, row_count)
        batch = PackedBatch(dataset, start, stop, 1, tiles.max_lag)
        end_mask = np.append(batch.start_mask[: batch.n_rows], True)[: chunk.stop - chunk.start]
        end_mask[-1] |= chunk.stop == row_count
        matrices = log_matrices = stack_matrices(transitions.compute_matrices(batch))
        # The kernel reads the logarithms only where a sum is below MIN_LINEAR_SUM, which needs a far smaller entry.
        if matrices.min() < MIN_LINEAR_PROBABILITY:
            log_matrices = stack_matrices(transitions.compute_log_matrices(batch))
        uniforms = rng.random((len(end_mask), path_count))
        sampled = np.empty(uniforms.shape, np.int64)
        sample_backward(np.array(log_filtered[chunk]), matrices, log_matrices, end_mask, uniforms, states, sampled)
        paths[:, chunk] = sampled.T
    return paths


def _compute_log_filtered(recursions: TilePass) -> tuple[Floats]:
    return (recursions.compute_log_filtered(),)
