"""Arithmetic on angles in radians."""

import numpy as np

from latentia.core.arrays import Floats

MAX_ANGLE = 2 * np.pi + 0.02  # The largest accepted magnitude in radians, with a margin for rounded data.


def wrap_angles(angles: Floats) -> Floats:
    """Wrap angles to [−π, π].

    Parameters
    ----------
    angles : ndarray
        Angles in radians.

    Returns
    -------
    ndarray
        Equivalent angles.
    """
    return angles - 2 * np.pi * np.rint(angles / (2 * np.pi))
