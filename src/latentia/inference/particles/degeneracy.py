"""Detection of weight degeneracy: rows on which a few particles carry all the weight."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.messages import Message

_MIN_EFFECTIVE_SIZE = 5.0
_PACKAGE_DIRECTORY = f"{Path(__file__).parents[2]}{os.sep}"


def warn_if_degenerate(ess: Floats, particle_count: int, get_row_number: Callable[[int], int]) -> None:
    """Emit one `UserWarning` if the effective sample size is close to 1 on any row.

    Parameters
    ----------
    ess : ndarray of shape (rows,)
        Effective sample size on each row, before resampling.
    particle_count : int
        Number of particles. Below 80, the threshold of 5 is reduced to 1 + particle_count / 20.
    get_row_number : callable
        Maps an index of `ess` to the row number in the user's data.
    """
    threshold = min(_MIN_EFFECTIVE_SIZE, 1 + particle_count / 20)
    if not len(rows := np.flatnonzero(ess < threshold)):
        return
    others = f", and below {threshold:g} on {len(rows) - 1:,} more row(s)" if len(rows) > 1 else ""
    warn_at_caller(
        Message(
            t"The particle filter's effective sample size fell to {ess[rows[0]]:.1f} of {particle_count:,} particles "
            t"at row {get_row_number(int(rows[0])):row}{others}. State estimates from that row on, and the "
            t"log-likelihood, are unreliable. Check the row for an outlier, or use more particles, larger noise "
            t"variances or a proposal."
        )
    )


def warn_at_caller(message: Message) -> None:
    """Emit a `UserWarning` that is attributed to the first stack frame outside this package.

    Parameters
    ----------
    message : Message
    """
    warnings.warn(message, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
