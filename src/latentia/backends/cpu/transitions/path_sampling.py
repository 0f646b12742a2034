"""Simulation of a Markov chain by inversion sampling."""

from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel


@kernel
def sample_markov_chain(
    matrices: Floats, initial: Floats, start_mask: Bools, uniforms: Floats, state: int, out: Ints
) -> None:
    """Sample the state of each row.

    Parameters
    ----------
    matrices, initial : ndarray of shapes (K, K, rows) and (K,)
        Matrix of the transition into each row, and distribution of the first state of a sequence.
    start_mask, uniforms : ndarray of shape (rows,)
        Whether each row starts a sequence, and its uniform variate.
    state : int
        State of the row before the first.
    out : ndarray of shape (rows,)
        Receives the states.
    """
    for t in range(len(out)):
        previous_state, remainder = state, uniforms[t]
        for j in range(len(initial)):
            probability = initial[j] if start_mask[t] else matrices[previous_state, j, t]
            if probability > 0 and remainder >= 0:
                state, remainder = j, remainder - probability
        out[t] = state
