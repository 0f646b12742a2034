"""Transition matrices in the form that the recursion kernels read."""

import numpy as np

from latentia.backends.cpu.hmm.banded import BandedMatrix, find_diagonal_offsets
from latentia.backends.cpu.hmm.propagation import BACKWARD, FORWARD
from latentia.backends.semirings import SCALED
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel
from latentia.jit.simd import WIDTH


class TransitionOperator:
    """Transition matrices in one semiring, oriented for each direction.

    Do not copy or pickle it: a copy would lack the padding that vector loads read after a constant matrix.

    Parameters
    ----------
    matrices : ndarray of shape (K, K) or (K, K, size)
        Transition probabilities if `semiring` is SCALED, and otherwise their logarithms.
    semiring : int
        Arithmetic of the recursions.

    Attributes
    ----------
    oriented : tuple
        The matrix and its band, by direction.
    banded : tuple of BandedMatrix, or None
        The diagonals by direction, if the banded kernel applies.
    """

    def __init__(self, matrices: Floats, semiring: int) -> None:
        self.semiring = semiring
        state_count, is_constant = len(matrices), matrices.ndim == 2
        bands = np.zeros((2, state_count, 2), np.int64)
        bands[..., 1] = state_count
        offsets = None
        if semiring != SCALED:
            possible_mask = (matrices if is_constant else matrices.max(axis=2)) > -np.inf
            _find_bands(possible_mask, bands)
            offsets = find_diagonal_offsets(possible_mask) if is_constant else None
        forward = backward = matrices
        if is_constant:
            padded = np.zeros((2 * state_count + WIDTH // state_count + 1, state_count))
            forward, backward = padded[:state_count], padded[state_count : 2 * state_count]
            forward[:], backward[:] = matrices.T, matrices
        self.oriented = (forward, bands[FORWARD]), (backward, bands[BACKWARD])
        self.banded = None if offsets is None else (BandedMatrix(forward, -offsets), BandedMatrix(backward, offsets))


@kernel
def _find_bands(possible_mask: Bools, bands: Ints) -> None:
    """Set each state's range of possible sources (forward) and of possible targets (backward)."""
    for k in range(len(possible_mask)):
        for direction in range(2):
            low, high = 0, 0
            for i in range(len(possible_mask)):
                if possible_mask[k, i] if direction == BACKWARD else possible_mask[i, k]:
                    low, high = low if high else i, i + 1
            bands[direction, k, 0], bands[direction, k, 1] = low, high
