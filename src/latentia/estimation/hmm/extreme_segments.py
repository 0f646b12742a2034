"""The segments of a long dataset with the lowest, highest and most uniform likelihood, where a rare state would lie."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints, add_statistics
from latentia.core.errors import CollapseError
from latentia.estimation.hmm.initialization import Initializer, create_sticky_matrix
from latentia.estimation.hmm.merge_costs import compute_merge_costs
from latentia.inference.hmm.engine import Engine
from latentia.inference.hmm.forward_backward import TileForwardBackward, get_counted_mask, run_on_tiles
from latentia.inference.hmm.parameters import HMMParameters
from latentia.inference.hmm.tiles import Tile
from latentia.models.hmm import HMM

_SEGMENT_LENGTH, _LOWEST_COUNT, _HIGHEST_COUNT = 64, 24, 8
EXTREME_ROW_COUNT = _SEGMENT_LENGTH * (_LOWEST_COUNT + _HIGHEST_COUNT)
_BLOCK_LENGTH, _UNIFORM_BLOCK_COUNT = 16, 6
_NARROW_START_COUNT = 2


@dataclass
class _ExtremeSegments:
    """Each segment's mean log density and first row. A sum keeps only the extremes."""

    scores: Floats
    first_rows: Ints

    def __add__(self, other: _ExtremeSegments) -> _ExtremeSegments:
        return _select_extremes(np.append(self.scores, other.scores), np.append(self.first_rows, other.first_rows))


@dataclass
class _UniformBlocks:
    """Each block's range of log densities and first row. A sum keeps only the smallest ranges."""

    ranges: Floats
    first_rows: Ints

    def __add__(self, other: _UniformBlocks) -> _UniformBlocks:
        return _select_most_uniform(np.append(self.ranges, other.ranges), np.append(self.first_rows, other.first_rows))


def find_extreme_rows(parameters: HMMParameters, engine: Engine) -> Ints:
    """Find the rows of the extreme segments in one pass over the data.

    Parameters
    ----------
    parameters, engine : HMMParameters, Engine
        The model that scores the rows, and the data.

    Returns
    -------
    ndarray of int
        Up to about `EXTREME_ROW_COUNT` row indices, in ascending order.
    """
    tile_results = run_on_tiles(parameters, engine.tiles, _score_tile, is_additive=True).values
    segments, blocks = reduce(add_statistics, tile_results)
    first_rows = np.append(segments.first_rows, blocks.first_rows - (_SEGMENT_LENGTH - _BLOCK_LENGTH) // 2)
    return np.unique((first_rows[:, None] + np.arange(_SEGMENT_LENGTH)).clip(0, len(engine.dataset) - 1))


def generate_narrow_state_starts[M: HMM](
    initializer: Initializer[M], model: M, rng: np.random.Generator
) -> Iterator[M]:
    """Generate starts that merge the two most similar states and assign the freed one a block of nearly equal rows.

    Parameters
    ----------
    initializer, model : Initializer, HMM
        The initializer of the extreme segments, and the best model so far.
    rng : numpy.random.Generator
        Source of randomness.

    Returns
    -------
    iterator of HMM
    """
    if initializer.has_given_locations or initializer.row_count < 2 * _SEGMENT_LENGTH:
        return
    state_probs, costs = compute_merge_costs(model, initializer.batch)
    np.fill_diagonal(costs, np.inf)
    freed_state, merged_state = np.unravel_index(costs.argmin(), costs.shape)
    state_probs[merged_state] += state_probs[freed_state]
    squared_differences = (np.diff(initializer.features) ** 2).sum(axis=0)
    block_variations = np.convolve(squared_differences, np.ones(_BLOCK_LENGTH - 1), "valid")
    matrix = create_sticky_matrix(model.n_states, 0.95)
    for _ in range(_NARROW_START_COUNT):
        first_row = int(block_variations.argmin())
        block_variations[max(first_row - _SEGMENT_LENGTH, 0) : first_row + _SEGMENT_LENGTH] = np.inf
        weights, block = state_probs.copy(), slice(first_row, first_row + _BLOCK_LENGTH)
        weights[freed_state] = weights[:, block] = 0
        weights[freed_state, block] = 1
        with suppress(CollapseError):
            yield initializer.fit_weights(weights + 1e-6 / initializer.row_count, matrix, rng)


def _score_tile(passes: TileForwardBackward) -> tuple[_ExtremeSegments, _UniformBlocks]:
    tile, parameters = passes.tile, passes.parameters
    scored_mask = get_counted_mask(parameters.emission, parameters.context_length, tile)
    log_densities = np.where(scored_mask, passes.recursions.row_log_densities, 0)
    return _find_extreme_segments(tile, log_densities, scored_mask), _find_uniform_blocks(
        tile, log_densities, scored_mask
    )


def _find_uniform_blocks(tile: Tile, log_densities: Floats, scored_mask: Bools) -> _UniformBlocks:
    """A narrow state inside a wide one has typical log densities, but they barely vary."""
    batch = tile.batch
    block_count = batch.step_count // _BLOCK_LENGTH
    shape, size = (block_count, _BLOCK_LENGTH, batch.lane_count), block_count * _BLOCK_LENGTH * batch.lane_count
    ranges = np.ptp(log_densities[:size].reshape(shape), axis=1)
    complete_mask = scored_mask[:size].reshape(shape).all(axis=1)
    first_rows = _to_row_indices(tile, _BLOCK_LENGTH * np.arange(block_count))
    return _select_most_uniform(ranges[complete_mask], first_rows[complete_mask])


def _find_extreme_segments(tile: Tile, log_densities: Floats, scored_mask: Bools) -> _ExtremeSegments:
    batch = tile.batch
    first_steps = np.arange(0, batch.step_count, _SEGMENT_LENGTH)
    totals, counts = (
        np.add.reduceat(values.reshape(batch.step_count, -1), first_steps, dtype=float).ravel()
        for values in (log_densities, scored_mask)
    )
    # The mean of a few rows is extreme by chance, so short segments are shrunk toward the mean of the tile.
    tile_mean = totals.sum() / max(counts.sum(), 1)
    scores = tile_mean + (totals - counts * tile_mean) / _SEGMENT_LENGTH
    return _select_extremes(scores[counts > 0], _to_row_indices(tile, first_steps).ravel()[counts > 0])


def _to_row_indices(tile: Tile, steps: Ints) -> Ints:
    """Return the dataset row at each of `steps` in each lane, with shape (steps, lanes)."""
    batch = tile.batch
    return tile.span.start + steps[:, None] + batch.step_count * np.arange(batch.lane_count)


def _select_most_uniform(ranges: Floats, first_rows: Ints) -> _UniformBlocks:
    indices = ranges.argsort(kind="stable")[:_UNIFORM_BLOCK_COUNT]
    return _UniformBlocks(ranges[indices], first_rows[indices])


def _select_extremes(scores: Floats, first_rows: Ints) -> _ExtremeSegments:
    indices = np.delete(scores.argsort(kind="stable"), slice(_LOWEST_COUNT, -_HIGHEST_COUNT))
    return _ExtremeSegments(scores[indices], first_rows[indices])
