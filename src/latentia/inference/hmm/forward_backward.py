"""The forward-backward and Viterbi algorithms as jobs on tiles: the link between the components and the CPU backend."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from latentia.backends.cpu.hmm.lanes import Transfers
from latentia.backends.cpu.hmm.propagation import BACKWARD
from latentia.backends.cpu.hmm.tile_pass import Messages, TilePass
from latentia.core.arrays import Bools, Floats, add_statistics
from latentia.core.errors import DataError, ModelError
from latentia.core.scratch import get_scratch
from latentia.data.batch import PackedBatch
from latentia.emissions.protocols import EmissionModel
from latentia.inference.hmm.boundaries import FORWARD_ONLY, SPECULATIVE, Merge, TileResult
from latentia.inference.hmm.parameters import HMMParameters, HMMStatistics
from latentia.inference.hmm.tiles import Job, Span, Tile, Tiles

_MAX_CACHED_TRANSFERS = 512  # Number of tiles.

type _TileValue[Value] = tuple[float, ValueError | None, Value | None]  # Log-likelihood, error and function value.


@dataclass(eq=False, slots=True)
class TileForwardBackward:
    """A tile whose forward pass has run.

    Attributes
    ----------
    parameters : HMMParameters
        The model.
    tile : Tile
        The rows.
    recursions : TilePass
        The backend's pass, which computes the posterior quantities on demand.
    """

    parameters: HMMParameters
    tile: Tile
    recursions: TilePass


@dataclass
class Totals[Value]:
    """The log-likelihood of a dataset, and the values of a function on its tiles."""

    log_likelihood: float
    values: list[Value]


def run_on_tiles[Value](
    parameters: HMMParameters,
    tiles: Tiles,
    function: Callable[[TileForwardBackward], Value] | None,
    is_viterbi: bool = False,
    is_additive: bool = False,
) -> Totals[Value]:
    """Run the forward pass on every tile, and then a function of it.

    Parameters
    ----------
    parameters, tiles
        Model and data.
    function : callable or None
        May run more than once on a tile. With None, impossible data has log-likelihood -inf and is not an error.
    is_viterbi : bool, default False
        Whether to maximize over paths in place of summing.
    is_additive : bool, default False
        Whether adjacent values may be summed. The function must then be pure and picklable.

    Returns
    -------
    Totals
        The log-likelihood and the values, in row order.
    """
    job: Job[_TileValue[Value]] = partial(_run_tile, parameters, function, is_viterbi, {})
    merge: Merge[_TileValue[Value]] | None = _merge_values if is_additive or function is None else None
    log_likelihoods, values = [], []
    for log_likelihood, error, value in tiles.run_job(job, merge):
        if error is not None and (function is not None or isinstance(error, ModelError)):
            raise error
        log_likelihoods.append(log_likelihood)
        values.append(value)
    return Totals(math.fsum(log_likelihoods), values)  # type: ignore[arg-type]  # None only without a function.


def _run_tile[Value](
    parameters: HMMParameters,
    function: Callable[[TileForwardBackward], Value] | None,
    is_viterbi: bool,
    transfer_cache: dict[Span, Transfers],
    tile: Tile,
    incoming: Messages,
    schedule: int,
) -> TileResult[_TileValue[Value]]:
    batch, initial = tile.batch, parameters.initial
    operator = parameters.create_operator(batch, is_viterbi, incoming.get(BACKWARD))
    log_densities = get_scratch("evidence", len(initial), batch.size)
    compute_row_log_densities(parameters, batch, log_densities)
    transfers = transfer_cache.get(tile.span, {}) if transfer_cache else {}
    mixes_slowly = schedule != SPECULATIVE
    recursions = TilePass(
        tile.layout, initial, parameters.log_initial, operator, log_densities, incoming, mixes_slowly, transfers
    )
    error = value = None
    if not math.isfinite(recursions.log_likelihood):
        error = _find_error(parameters.emission, tile, recursions)
    elif function and (is_viterbi or schedule != FORWARD_ONLY):
        # A Viterbi traceback from the best last state is nearly always final, so it is not deferred.
        value = function(TileForwardBackward(parameters, tile, recursions))
    if transfers and len(transfer_cache) < _MAX_CACHED_TRANSFERS:
        transfer_cache[tile.span] = transfers
    return TileResult((recursions.log_likelihood, error, value), recursions.boundary_messages, recursions.mixes_slowly)


def compute_row_log_densities(parameters: HMMParameters, batch: PackedBatch, out: Floats) -> None:
    """Compute the terms of each row and state that the recursions combine with `parameters.initial`.

    Parameters
    ----------
    parameters, batch
        Model and rows.
    out : ndarray of shape (K, size)
        Receives the log densities of the rows that have their context, plus any term of `parameters.row_initial`.
    """
    parameters.emission.compute_log_densities(batch, out)
    if parameters.context_length:
        out[:, ~batch.get_cached(compute_context_mask, parameters.context_length)] = 0
    if parameters.row_initial:
        indices, log_ratios = parameters.compute_initial_log_ratios(batch)
        out[:, indices] += log_ratios


def _merge_values[Value](left: _TileValue[Value], right: _TileValue[Value]) -> _TileValue[Value]:
    """Combine two adjacent segments. A ModelError takes precedence over a DataError, and then the earlier row."""
    (left_total, left_error, left_value), (right_total, right_error, right_value) = left, right
    error = min(left_error, right_error, key=lambda error: (not isinstance(error, ModelError), error is None))
    value = None if left_value is None or right_value is None else add_statistics(left_value, right_value)
    return left_total + right_total, error, value


def _find_error(emission: EmissionModel, tile: Tile, recursions: TilePass) -> ValueError:
    """Return the error for the first owned row whose log density is NaN or, if there is none, -inf."""
    batch, log_densities = tile.batch, np.where(tile.owned_mask, recursions.row_log_densities, 0)
    nan_mask = np.isnan(log_densities)
    is_impossible = not nan_mask.any()
    row = batch.find_first_row(log_densities == log_densities.min() if is_impossible else nan_mask)
    return create_row_error(
        emission, batch.dataset.get_row_number(row), is_impossible, batch.dataset.labels is not None
    )


def create_row_error(emission: EmissionModel, row: int, is_impossible: bool, has_labels: bool = False) -> ValueError:
    """Create the error for a row whose log density is not finite.

    Parameters
    ----------
    emission : EmissionModel
        Emission that scored the row.
    row : int
        Row number in the user's data.
    is_impossible : bool
        Whether the log density is -inf, as opposed to NaN or +inf.
    has_labels : bool, default False
        Whether labels constrain the states.

    Returns
    -------
    DataError or ModelError
        DataError for an impossible row, and otherwise ModelError.
    """
    if not is_impossible:
        return ModelError(t"The log density of {type(emission).__name__} is NaN or +inf at row {row:row}.")
    alternative = "for a label that they rule out" if has_labels else "mark the row missing"
    return DataError(
        t"Row {row:row} is impossible under this model: every state that the chain could be in there gives it "
        t"probability zero. Look for zeros in the model's probabilities, or {alternative}."
    )


def run_e_step(parameters: HMMParameters, tiles: Tiles) -> tuple[float, HMMStatistics]:
    """Compute the expected sufficient statistics.

    Parameters
    ----------
    parameters, tiles
        Model and data.

    Returns
    -------
    log_likelihood : float
        Log-likelihood of the data.
    statistics : tuple
        Statistics of the initial distribution, the transitions and the emission.
    """
    totals = run_on_tiles(parameters, tiles, _compute_statistics, is_additive=True)
    return totals.log_likelihood, reduce(add_statistics, totals.values)


def _compute_statistics(forward_backward: TileForwardBackward) -> HMMStatistics:
    parameters, batch, recursions = (
        forward_backward.parameters,
        forward_backward.tile.batch,
        forward_backward.recursions,
    )
    if recursions.is_time_varying:
        initial_counts, pair_probs = recursions.compute_initial_counts(), recursions.compute_pair_probabilities()
    else:
        initial_counts, pair_probs = recursions.compute_counts()
    transition_statistics, weights = parameters.transitions.compute_statistics(batch, pair_probs), recursions.weights
    initial = parameters.row_initial.compute_statistics(batch, weights) if parameters.row_initial else initial_counts
    return initial, transition_statistics, compute_emission_statistics(parameters, batch, weights)


def compute_emission_statistics(parameters: HMMParameters, batch: PackedBatch, weights: Floats) -> object:
    """Compute the emission's statistics of the rows that have their context.

    Parameters
    ----------
    parameters, batch
        Model and rows.
    weights : ndarray of shape (K, size)
        Posterior probabilities.

    Returns
    -------
    object
    """
    if parameters.context_length:
        weights = weights * batch.get_cached(compute_context_mask, parameters.context_length)
    return parameters.emission.compute_statistics(batch, weights)


def compute_context_mask(batch: PackedBatch, context_length: int) -> Bools:
    """Find the rows that follow enough complete rows of their own sequence.

    Parameters
    ----------
    batch, context_length : PackedBatch, int
        The rows, and the number of complete rows that must precede each.

    Returns
    -------
    ndarray of shape (size,)
        Packed mask.
    """
    return ~np.any(np.isnan([batch.get_lagged(lag) for lag in range(1, context_length + 1)]), axis=(0, 1))


def get_counted_mask(emission: EmissionModel, context_length: int, tile: Tile) -> Bools:
    """Return the rows of a tile that contribute to the log-likelihood.

    Parameters
    ----------
    emission, context_length
        As in `HMMParameters`.
    tile : Tile
        The rows.

    Returns
    -------
    ndarray of shape (size,)
        Packed mask of the rows that are both owned and scored.
    """
    mask = tile.owned_mask & emission.get_scored_mask(tile.batch)
    return mask & tile.batch.get_cached(compute_context_mask, context_length) if context_length else mask


def count_scored_rows(emission: EmissionModel, context_length: int, tiles: Tiles) -> int:
    """Count the rows that contribute to the log-likelihood.

    Parameters
    ----------
    emission, context_length
        As in `HMMParameters`.
    tiles : Tiles
        The data.

    Returns
    -------
    int
        Number of scored rows.
    """
    return tiles.sum_over_tiles(partial(_count_tile_rows, emission, context_length))


def _count_tile_rows(emission: EmissionModel, context_length: int, tile: Tile) -> int:
    return int(np.count_nonzero(get_counted_mask(emission, context_length, tile)))
