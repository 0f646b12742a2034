"""Likelihoods and E-steps without recursions, for models whose next state does not depend on the current state."""

import math
from functools import partial
from typing import cast

from latentia.backends.cpu.transitions.responsibilities import normalize_responsibilities
from latentia.core.arrays import Bools, Floats
from latentia.core.scratch import get_scratch
from latentia.inference.hmm.forward_backward import get_counted_mask
from latentia.inference.hmm.parameters import HMMParameters
from latentia.inference.hmm.tiles import Tile, Tiles
lazy from latentia.transitions.gate import Gate


def compute_mixture_log_likelihood(parameters: HMMParameters, tiles: Tiles) -> float:
    """Compute the log-likelihood of a mixture whose weights are `parameters.initial`.

    Parameters
    ----------
    parameters, tiles
        Model and data.

    Returns
    -------
    float
        The sum over the scored rows. Invalid rows make it non-finite without raising an error.
    """
    return tiles.sum_over_tiles(partial(_score_mixture, parameters))


def run_mixture_e_step(parameters: HMMParameters, tiles: Tiles) -> tuple[float, Floats, object]:
    """Compute the expected sufficient statistics of a mixture.

    Parameters
    ----------
    parameters, tiles
        Model and data.

    Returns
    -------
    tuple
        The log-likelihood, the expected row count of each state, and the statistics of the emission.
    """
    return tiles.sum_over_tiles(partial(_compute_mixture_statistics, parameters))


def compute_conditional_log_likelihood(parameters: HMMParameters, tiles: Tiles) -> float:
    """Compute Σ log p(y | x) of a cluster-weighted model, where x is the rows before y.

    Parameters
    ----------
    parameters, tiles
        Model, whose transitions are a `Gate`, and data.

    Returns
    -------
    float
        The sum over the scored rows. Invalid rows make it non-finite without raising an error.
    """
    return tiles.sum_over_tiles(partial(_score_conditional, parameters))


def run_joint_e_step(parameters: HMMParameters, tiles: Tiles) -> tuple[float, Floats, object, object]:
    """Compute the expected sufficient statistics of a cluster-weighted model's joint density p(y, x).

    Parameters
    ----------
    parameters, tiles
        Model, whose transitions are a `Gate`, and data.

    Returns
    -------
    tuple
        Σ log p(y, x), the expected row count of each state, and the statistics of the context and of the emission.
    """
    return tiles.sum_over_tiles(partial(_compute_joint_statistics, parameters))


def _compute_responsibilities(parameters: HMMParameters, tile: Tile) -> tuple[float, Floats]:
    """Return a tile's log-likelihood, and packed P(state | row) for its counted rows."""
    weights = get_scratch("weights", len(parameters.initial), tile.batch.size)
    parameters.emission.compute_log_densities(tile.batch, weights)
    counted_mask = get_counted_mask(parameters.emission, parameters.context_length, tile)
    return normalize_responsibilities(parameters.log_initial, weights, counted_mask), weights


def _score_mixture(parameters: HMMParameters, tile: Tile) -> float:
    return _compute_responsibilities(parameters, tile)[0]


def _compute_mixture_statistics(parameters: HMMParameters, tile: Tile) -> tuple[float, Floats, object]:
    log_likelihood, weights = _compute_responsibilities(parameters, tile)
    if not math.isfinite(log_likelihood):
        weights.fill(0)
    return log_likelihood, weights.sum(axis=1), parameters.emission.compute_statistics(tile.batch, weights)


def _compute_joint_densities(parameters: HMMParameters, tile: Tile) -> tuple[Floats, Floats, Bools]:
    """Return packed log p(x | state) and log p(y, x | state), and the mask of the counted rows."""
    log_context, log_joint = get_scratch("weights", 2, len(parameters.initial), tile.batch.size)
    cast("Gate", parameters.transitions).compute_log_densities(tile.batch, log_context)
    parameters.emission.compute_log_densities(tile.batch, log_joint)
    log_joint += log_context
    return log_context, log_joint, get_counted_mask(parameters.emission, parameters.context_length, tile)


def _score_conditional(parameters: HMMParameters, tile: Tile) -> float:
    log_context, log_joint, counted_mask = _compute_joint_densities(parameters, tile)
    joint_total = normalize_responsibilities(parameters.log_initial, log_joint, counted_mask)
    return joint_total - normalize_responsibilities(parameters.log_initial, log_context, counted_mask)


def _compute_joint_statistics(parameters: HMMParameters, tile: Tile) -> tuple[float, Floats, object, object]:
    gate, batch = cast("Gate", parameters.transitions), tile.batch
    _, weights, counted_mask = _compute_joint_densities(parameters, tile)
    total = normalize_responsibilities(parameters.log_initial, weights, counted_mask)
    context_statistics = gate.context.compute_statistics(gate.get_lag_batch(batch), weights)
    return total, weights.sum(axis=1), context_statistics, parameters.emission.compute_statistics(batch, weights)
