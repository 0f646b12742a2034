"""Speculative parallel processing of one long sequence.

Most filters and smoothers converge to the same state from any start, so a chunk can start from a guessed state some
rows before its first row. Its results are accepted only if the state at that row matches the previous chunk's final
state to rounding error, and are recomputed otherwise. Chunks depend only on the data and the model, so results do not
depend on the thread count.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import cast

import numpy as np

from latentia.backends.cpu.kalman.layout import GaussianStates
from latentia.core.errors import LatentiaError
from latentia.core.threads import parallel_map

MIN_CHUNK_NANOSECONDS = 3e6  # A shorter pass gains nothing from threads.
INITIAL_WARMUP_ROWS = 32  # The shortest warm-up that is tested.
_MAX_CHUNKS = 64
_MIN_PROBE_FRACTION = 0.03  # Of `MIN_CHUNK_NANOSECONDS`. A shorter call would be mostly overhead.
_MAX_PROBED_FRACTION = 0.125  # Of the steps. It bounds the repeated work where the recursion does not converge.

# advance(state, start, stop, store) runs a range of steps and returns their log-likelihood and the final state.
type Advance[S] = Callable[[S, int, int, bool], tuple[float, S]]


def advance_in_chunks[S](
    advance: Advance[S], state: S, step_count: int, step_nanoseconds: float, are_close: Callable[[S, S], bool]
) -> tuple[float, S]:
    """Compute ``advance(state, 0, step_count, True)``, in parallel where the recursion converges.

    Parameters
    ----------
    advance : callable
        Writes per-row results only if its last argument is true.
    state : object
        Initial state.
    step_count : int
    step_nanoseconds : float
        Estimated cost of one step.
    are_close : callable
        Tests whether a state equals the expected one to rounding error.

    Returns
    -------
    log_likelihood : float
    final_state : object
    """
    if not is_worth_splitting(step_count, step_nanoseconds):
        return advance(state, 0, step_count, True)
    completed_count, repeated = INITIAL_WARMUP_ROWS, cast("S | None", state)
    total, state = advance(state, 0, completed_count, True)
    # Measure the warm-up length by repeating the next rows from an incorrect state, until the two states agree.
    min_increment = max(INITIAL_WARMUP_ROWS, int(_MIN_PROBE_FRACTION * MIN_CHUNK_NANOSECONDS / step_nanoseconds))
    while True:
        stop = completed_count + max(min_increment, completed_count // 2)
        if repeated is None or stop > _MAX_PROBED_FRACTION * step_count:
            value, state = advance(state, completed_count, step_count, True)
            return total + value, state
        value, state = advance(state, completed_count, stop, True)
        repeated = _try_advance(advance, repeated, completed_count, stop, False)[1]
        total, completed_count = total + value, stop
        if repeated is not None and are_close(repeated, state):
            break

    warmup, guess = (completed_count - INITIAL_WARMUP_ROWS) * 3 // 2, state
    length = max(16 * warmup, MIN_CHUNK_NANOSECONDS / step_nanoseconds)
    chunk_count = min(2 ** max(math.floor(math.log2((step_count - completed_count) / length)), 1), _MAX_CHUNKS)
    chunks = list(pairwise(np.linspace(completed_count, step_count, chunk_count + 1).astype(int).tolist()))

    def run_speculatively(chunk: tuple[int, int]) -> tuple[S | None, float, S | None]:
        chunk_start = (
            guess
            if chunk[0] == completed_count
            else _try_advance(advance, guess, chunk[0] - warmup, chunk[0], False)[1]
        )
        return (
            (None, 0.0, None)
            if chunk_start is None
            else (chunk_start, *_try_advance(advance, chunk_start, *chunk, True))
        )

    for chunk, (chunk_start, value, chunk_end) in zip(chunks, parallel_map(run_speculatively, chunks), strict=True):
        if chunk_start is None or chunk_end is None or not (chunk_start is state or are_close(chunk_start, state)):
            value, chunk_end = advance(state, *chunk, True)
        total, state = total + value, chunk_end
    return total, state


def is_worth_splitting(step_count: int, step_nanoseconds: float) -> bool:
    """Test whether a pass is long enough to gain from threads.

    Parameters
    ----------
    step_count : int
    step_nanoseconds : float

    Returns
    -------
    bool
    """
    return step_count * step_nanoseconds >= MIN_CHUNK_NANOSECONDS and step_count >= 32 * INITIAL_WARMUP_ROWS


def estimate_row_cost(size: int) -> float:
    """Estimate the time of one filter or smoother step.

    Parameters
    ----------
    size : int
        Number of variables in the joint Gaussian.

    Returns
    -------
    float
        Nanoseconds.
    """
    return 40 + 4 * size**2


def _try_advance[S](advance: Advance[S], state: S, start: int, stop: int, store: bool) -> tuple[float, S | None]:
    """Run `advance`, ignoring errors that the guess may have caused. The run from the true state reports others."""
    try:
        return advance(state, start, stop, store)
    except LatentiaError:
        return 0.0, None


def are_states_close(actual: GaussianStates, expected: GaussianStates) -> bool:
    """Test whether two states agree, each variable on the scale of its conditional standard deviation.

    Parameters
    ----------
    actual, expected : GaussianStates

    Returns
    -------
    bool
    """
    if actual.coefficient_counts.any() or expected.coefficient_counts.any():
        return False
    tolerance = 1e-12 * abs(expected.roots[0].diagonal())
    is_mean_close = abs(actual.means - expected.means) <= tolerance + 4e-15 * abs(expected.means)
    return bool(is_mean_close.all() and (abs(actual.roots - expected.roots) <= tolerance).all())
