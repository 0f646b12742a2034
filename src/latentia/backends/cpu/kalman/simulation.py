"""Simulation of a linear state recursion."""

from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel


@kernel
def propagate_states(
    dynamics: Floats, sequence_offsets: Ints, transition_mask: Bools, starts: Floats, states: Floats
) -> None:
    """Apply x_t += F_t x_t-1 along each path, in place.

    Parameters
    ----------
    dynamics : ndarray of shape (1 or rows, n, n)
        The matrices F_t.
    sequence_offsets : ndarray of shape (sequences + 1,)
        First row of each sequence, then the row count.
    transition_mask : ndarray of bool, shape (rows,)
        Rows that have a transition. Any other row receives its sequence's start.
    starts : ndarray of shape (paths, sequences, n)
        The state at or before each sequence's first row.
    states : ndarray of shape (paths, rows, n)
        Noise plus offsets on entry, and the states on return.
    """
    state_count = states.shape[2]
    for path in range(len(states)):
        for sequence in range(len(sequence_offsets) - 1):
            first_row = sequence_offsets[sequence]
            for row in range(first_row, sequence_offsets[sequence + 1]):
                for i in range(state_count):
                    total = states[path, row, i]
                    for k in range(state_count):
                        previous = states[path, row - 1, k] if row > first_row else starts[path, sequence, k]
                        total += dynamics[min(row, len(dynamics) - 1), i, k] * previous
                    states[path, row, i] = total if transition_mask[row] else starts[path, sequence, i]
