"""The recursions for a large chain whose transitions lie on a few diagonals, such as a left-to-right chain.

Such a chain can mix too slowly for parallel lanes, so the data is in one lane and the vectors run along the states.
"""

import math

import numpy as np

from latentia.backends.cpu.hmm.propagation import MIN_LOG_TERM, RecursionInputs
from latentia.backends.semirings import LOG
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.scratch import get_scratch
from latentia.jit.decorators import inline, kernel
from latentia.jit.simd import (
    WIDTH,
    Lanes,
    all_lanes,
    broadcast_lanes,
    disable_unrolling,
    load_lanes,
    max_lanes,
    select_maximum,
    select_where,
    store_lanes,
)

_MIN_STATE_COUNT, _MAX_DIAGONAL_COUNT = 13, 8
# From this many states, or this sequence length in a one-way chain, parallel lanes converge too slowly.
_SLOW_MIXING_STATE_COUNT, _SLOW_MIXING_LENGTH = 64, 400
_BLOCK_ROW_COUNT = 8  # Rows transposed at a time: one cache line per state.


def find_diagonal_offsets(matrix: Floats | Bools) -> Ints | None:
    """Find the diagonals that contain a possible transition.

    Parameters
    ----------
    matrix : ndarray of shape (K, K)
        Nonzero where the transition i → j is possible.

    Returns
    -------
    ndarray or None
        The offsets j − i, or None if there are too few states or too many diagonals for the banded kernel.
    """
    if len(matrix) < _MIN_STATE_COUNT or np.count_nonzero(matrix) > _MAX_DIAGONAL_COUNT * len(matrix):
        return None
    sources, targets = np.nonzero(matrix)
    offsets = np.unique(targets - sources)
    return offsets if len(offsets) <= _MAX_DIAGONAL_COUNT else None


def is_one_way(matrix: Floats) -> bool:
    """Test whether a chain never returns to a state that it has left, and so never mixes.

    Parameters
    ----------
    matrix : ndarray of shape (K, K)
        Transition probabilities.

    Returns
    -------
    bool
        Whether the matrix is triangular.
    """
    return not matrix.all() and not (np.tril(matrix, -1).any() and np.triu(matrix, 1).any())


def is_banded_faster(matrix: Floats, sequence_length: float) -> bool:
    """Test whether the banded kernel on one lane is faster than parallel lanes.

    Parameters
    ----------
    matrix : ndarray of shape (K, K)
        Transition probabilities.
    sequence_length : float
        Mean number of rows per sequence.

    Returns
    -------
    bool
        Whether to pack the data in one lane.
    """
    if find_diagonal_offsets(matrix) is None:
        return False
    return len(matrix) >= _SLOW_MIXING_STATE_COUNT or (sequence_length > _SLOW_MIXING_LENGTH and is_one_way(matrix))


class BandedMatrix:
    """A log transition matrix stored by diagonals.

    Parameters
    ----------
    matrix : ndarray of shape (K, K)
        Log transition probabilities, oriented for one direction.
    offsets : ndarray of int
        Diagonals to store: ``diagonals[d, k]`` is ``matrix[k, k + offsets[d]]``.
    """

    def __init__(self, matrix: Floats, offsets: Ints) -> None:
        state_count = len(matrix)
        self.offsets = offsets
        self.diagonals = np.full((len(offsets), -(-state_count // WIDTH) * WIDTH), -np.inf)
        for diagonal, offset in zip(self.diagonals, offsets, strict=True):
            diagonal[max(-offset, 0) : state_count - max(offset, 0)] = matrix.diagonal(offset)

    def run_recursion(
        self, semiring: int, is_backward: bool, inputs: RecursionInputs, messages: Floats, norms: Floats
    ) -> None:
        """Run the recursion on data in one lane.

        Parameters
        ----------
        semiring, is_backward, inputs
            LOG or MAX_PLUS, the direction and the inputs of that direction.
        messages, norms : ndarray of shapes (K, size + 1) and (size,)
            Outputs. The first message in the direction of the recursion is an input.
        """
        _, _, likelihoods, start_mask = inputs
        scratch = get_scratch("banded", _BLOCK_ROW_COUNT + 4, self.diagonals.shape[1])
        scratch.fill(0)
        _run_banded(
            semiring, is_backward, self.diagonals, self.offsets, likelihoods, start_mask, messages, norms, scratch
        )


@kernel
def _run_banded(
    semiring: int,
    is_backward: bool,
    diagonals: Floats,
    offsets: Ints,
    likelihoods: Floats,
    start_mask: Bools,
    messages: Floats,
    norms: Floats,
    scratch: Floats,
) -> None:
    """Run the recursion by blocks. The leading rows of `scratch` hold a block's likelihoods, then its messages."""
    disable_unrolling()
    zero, (state_count, size), padded_count = broadcast_lanes(0), likelihoods.shape, scratch.shape[1]
    # Rows of `scratch`. Vector loads overrun both ends of `previous`, where every transition is impossible.
    current, previous = _BLOCK_ROW_COUNT, _BLOCK_ROW_COUNT + 2
    for k in range(state_count):
        scratch[current, k] = messages[k, size if is_backward else 0]
    for block in range(0, size, _BLOCK_ROW_COUNT):
        first_row = size - _BLOCK_ROW_COUNT - block if is_backward else block
        for k in range(padded_count):
            for row in range(_BLOCK_ROW_COUNT):
                likelihood = load_lanes(0.0, likelihoods, (k, first_row + row)) if k < state_count else -np.inf
                store_lanes(scratch, (row, k), likelihood)
        for step in range(_BLOCK_ROW_COUNT):
            row, maxima = _BLOCK_ROW_COUNT - 1 - step if is_backward else step, broadcast_lanes(-np.inf)
            for k in range(0, padded_count, WIDTH):
                value = load_lanes(zero, scratch, (current, k))
                value += load_lanes(zero, scratch, (row, k)) if is_backward else zero
                store_lanes(scratch, (previous, k), value)
            for k in range(0, padded_count, WIDTH):
                is_start = start_mask[first_row + row]
                value = zero if is_start else _sum_diagonals(semiring, diagonals, offsets, scratch, previous, k)
                value += zero if is_backward else load_lanes(zero, scratch, (row, k))
                store_lanes(scratch, (current, k), value)
                maxima = select_maximum(value, maxima)
            norm = max_lanes(maxima)
            for k in range(0, padded_count, WIDTH):
                value = load_lanes(zero, scratch, (current, k)) - norm if norm > -np.inf else zero
                store_lanes(scratch, (current, k), value)
                store_lanes(scratch, (row, k), value)
            if not is_backward:
                norms[first_row + row] = norm
        for k in range(state_count):
            for row in range(_BLOCK_ROW_COUNT):
                target = first_row + row + (0 if is_backward else 1)
                store_lanes(messages, (k, target), load_lanes(0.0, scratch, (row, k)))


@inline
def _sum_diagonals(semiring: int, diagonals: Floats, offsets: Ints, scratch: Floats, row: int, k: int) -> Lanes:
    """Return log Σ_d exp(diagonals[d, k] + scratch[row, k + offsets[d]]), or its largest term, for WIDTH states."""
    disable_unrolling()
    zero, maximum, total = broadcast_lanes(0), broadcast_lanes(-np.inf), broadcast_lanes(0)
    for i in range(len(diagonals)):
        term = load_lanes(zero, diagonals, (i, k)) + load_lanes(zero, scratch, (row, k + offsets[i]))
        maximum = select_maximum(term, maximum)
    if semiring != LOG:
        return maximum
    for i in range(len(diagonals)):
        term = load_lanes(zero, diagonals, (i, k)) + load_lanes(zero, scratch, (row, k + offsets[i]))
        log_ratio = select_maximum(term - maximum, -np.inf)
        is_trivial = all_lanes((log_ratio == 0) | (log_ratio < MIN_LOG_TERM))
        total += select_where(log_ratio == 0, 1, 0) if is_trivial else math.exp(log_ratio)
    return maximum if all_lanes(total <= 1) else maximum + math.log(total)
