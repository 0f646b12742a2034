"""The stopping and step-length rules of accelerated EM, which the Python and the compiled loop share."""

import math

from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import jitable

# Why a compiled loop returned: it reached a limit on the updates, the gain is below the tolerance, the next cycle
# needs the general optimizer, or the gain is below the tolerance and no parameter is growing from zero.
PAUSED, STATIONARY, DECLINED, CONVERGED = 0, 1, 2, 3

MIN_STEP_LENGTH = 1.2  # A SQUAREM step of length 1 equals two EM updates.
_STEP_LENGTH_FACTOR = 4
_MAX_UNSTABILIZED_STEP_LENGTH = 4
_RELATIVE_ROUNDING_ERROR = 1e-13


@jitable
def compute_ascent_threshold(log_posterior: float, row_count: int) -> float:
    """Compute the lowest log posterior that is not a decrease beyond rounding error.

    Parameters
    ----------
    log_posterior, row_count : float, int
        The value before an update, and the number of scored rows.

    Returns
    -------
    float
    """
    return log_posterior - _RELATIVE_ROUNDING_ERROR * (abs(log_posterior) + row_count)


@jitable
def estimate_remaining_gain(gain: float, previous_gain: float, row_count: int) -> float:
    """Sum the future gains, assuming that they shrink geometrically at the current rate (Aitken).

    Parameters
    ----------
    gain, previous_gain : float
        Gains of the last update and of the one before it, in nats.
    row_count : int
        Number of scored rows.

    Returns
    -------
    float
    """
    if gain <= _RELATIVE_ROUNDING_ERROR * row_count:
        return 0.0
    return gain * gain / (previous_gain - gain) if previous_gain > gain else math.inf


@jitable
def needs_stabilization(length: float, has_decreased: bool) -> bool:
    """Test whether an EM update must follow a SQUAREM step, to correct an overshoot.

    Parameters
    ----------
    length, has_decreased : float, bool
        Length of the step, and whether it lowered the log posterior.

    Returns
    -------
    bool
    """
    return has_decreased or length > _MAX_UNSTABILIZED_STEP_LENGTH


@jitable
def update_max_step_length(max_length: float, length: float, is_accepted: bool) -> float:
    """Compute the bound on the next SQUAREM step.

    Parameters
    ----------
    max_length, length : float
        The current bound, and the length of the step that was tried.
    is_accepted : bool
        Whether that step increased the log posterior.

    Returns
    -------
    float
    """
    if not is_accepted:
        return length / _STEP_LENGTH_FACTOR if length > 2 * _STEP_LENGTH_FACTOR else 2.0
    return max_length * _STEP_LENGTH_FACTOR if length == max_length else max_length


@jitable
def is_growing_from_zero(previous: Floats, updated: Floats) -> Bools:
    """Test whether EM is increasing a value that is too near zero for the gain to be measurable.

    Parameters
    ----------
    previous, updated : float or ndarray
        Non-negative values before and after an M-step.

    Returns
    -------
    bool or ndarray of bool
    """
    return (updated < 1e-6) & (updated > 1.01 * previous)
