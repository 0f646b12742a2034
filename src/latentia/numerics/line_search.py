"""Backtracking line search."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Bools, Floats


class LineSearchResult[T](NamedTuple):
    """The outcome of `backtrack_step`.

    Attributes
    ----------
    step : ndarray
        The accepted step. Where none was accepted, the step that would have been tried next.
    value : object
        The last evaluation.
    is_accepted : bool or ndarray of bool
        Whether the last evaluation was acceptable.
    """

    step: Floats
    value: T
    is_accepted: bool | Bools


def backtrack_step[T](
    evaluate: Callable[[Floats], T],
    is_acceptable: Callable[[T], bool | Bools],
    step: Floats,
    *,
    divisor: float,
    max_trials: int,
    min_step: float | None = None,
) -> LineSearchResult[T]:
    """Shrink a step until the evaluation there is acceptable.

    Parameters
    ----------
    evaluate : callable
        Evaluates the objective at a step. It is called at least once.
    is_acceptable : callable
        Tests an evaluation. For a batch of independent problems it returns a mask that broadcasts against `step`,
        and only the rejected entries shrink.
    step : ndarray
        First step to try.
    divisor : float
        Factor by which a rejected step shrinks.
    max_trials : int
        Maximum number of evaluations.
    min_step : float, optional
        Stop once no entry of the shrunken step exceeds this magnitude.

    Returns
    -------
    LineSearchResult
        The final step, the last evaluation and whether it was accepted.
    """
    trial_count = 0
    while True:
        value = evaluate(step)
        is_accepted = is_acceptable(value)
        if is_accepted is True or np.all(is_accepted):
            break
        step = np.where(is_accepted, step, step / divisor)
        trial_count += 1
        if trial_count >= max_trials or (min_step is not None and not abs(step).max() > min_step):
            break
    return LineSearchResult(step, value, is_accepted)
