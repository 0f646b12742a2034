"""Rows of probabilities with a Dirichlet prior, in the iterates of the compiled EM loop."""

import math
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.simplex import normalize_rows, scale_weights, store_log_odds
from latentia.backends.em_rules import is_growing_from_zero
from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import subroutine
from latentia.jit.simd import disable_unrolling


class SimplexIterates(NamedTuple):
    """Several values of R rows of C probabilities, each with its expected counts."""

    probs: Floats  # (iterates, R, C)
    counts: Floats  # (iterates, R, at least C)
    pseudo_counts: Floats  # (R, C)
    fixed_mask: Bools  # (R, C)
    weights: Floats  # (R, C): working memory.


def create_simplex_iterates(shape: tuple[int, int, int], extra_count: int = 0) -> SimplexIterates:
    """Allocate iterates with no prior and no fixed entry.

    Parameters
    ----------
    shape : tuple of int
        Numbers of iterates, rows and outcomes.
    extra_count : int, default 0
        Number of further columns of `counts`, which the M-step ignores.

    Returns
    -------
    SimplexIterates
        `probs` and `counts` are uninitialized.
    """
    counts, shape_2d = np.empty((*shape[:2], shape[2] + extra_count)), shape[1:]
    return SimplexIterates(np.empty(shape), counts, np.zeros(shape_2d), np.zeros(shape_2d, bool), np.empty(shape_2d))


@subroutine
def update_simplex(iterates: SimplexIterates, source: int, target: int) -> None:
    """Run the M-step.

    Parameters
    ----------
    iterates, source, target
        The iterates, the index of the current probabilities and counts, and the index that receives the update.
    """
    disable_unrolling()
    probs, counts, pseudo_counts, weights = iterates.probs, iterates.counts, iterates.pseudo_counts, iterates.weights
    for i in range(len(weights)):
        for j in range(weights.shape[1]):
            probs[target, i, j], weights[i, j] = probs[source, i, j], counts[source, i, j] + pseudo_counts[i, j]
    normalize_rows(weights, iterates.fixed_mask, probs[target])


@subroutine
def store_log_probs(iterates: SimplexIterates, iterate: int, out: Floats) -> float:
    """Compute the log probabilities and their log prior density.

    Parameters
    ----------
    iterates, iterate
        The iterates, and the index of the probabilities.
    out : ndarray of shape (R, at least C)
        Receives the logarithms.

    Returns
    -------
    float
        The log prior density, up to a constant.
    """
    disable_unrolling()
    log_prior = 0.0
    for i in range(len(out)):
        for j in range(iterates.probs.shape[2]):
            out[i, j] = math.log(iterates.probs[iterate, i, j])
            if out[i, j] > -np.inf:
                log_prior += iterates.pseudo_counts[i, j] * out[i, j]
    return log_prior


@subroutine
def store_simplex_coordinates(iterates: SimplexIterates, base: int, iterate: int, out: Floats) -> int:
    """Compute the unconstrained coordinates of `Simplex`.

    Parameters
    ----------
    iterates, base, iterate
        The iterates, the index of the value at the zero vector, and the index of the value to map.
    out : ndarray of shape (at least R × C,)
        Receives the coordinates.

    Returns
    -------
    int
        The number of coordinates.
    """
    return store_log_odds(iterates.probs[base], iterates.probs[iterate], iterates.fixed_mask, out)


@subroutine
def apply_simplex_coordinates(iterates: SimplexIterates, base: int, vector: Floats, target: int) -> None:
    """Invert `store_simplex_coordinates`.

    Parameters
    ----------
    iterates, base, vector, target
        The iterates, the index of the value at the zero vector, the coordinates, and the index that receives the value.
    """
    disable_unrolling()
    probs, fixed_mask, weights = iterates.probs, iterates.fixed_mask, iterates.weights
    for i in range(len(weights)):
        for j in range(weights.shape[1]):
            probs[target, i, j] = weights[i, j] = probs[base, i, j]
    scale_weights(weights, fixed_mask, vector)
    normalize_rows(weights, fixed_mask, probs[target])


@subroutine
def has_growing_entry(values: Floats, source: int, target: int) -> bool:
    """Test whether `is_growing_from_zero` holds for any entry.

    Parameters
    ----------
    values : ndarray of shape (iterates, R, C)
        Non-negative parameters.
    source, target : int
        The iterates before and after an M-step.

    Returns
    -------
    bool
    """
    disable_unrolling()
    is_growing = False
    for i in range(values.shape[1]):
        for j in range(values.shape[2]):
            is_growing |= bool(is_growing_from_zero(values[source, i, j], values[target, i, j]))
    return is_growing
