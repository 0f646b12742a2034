"""Finite differences of scalar or array-valued functions along given step vectors.

A function takes a displacement from the point of interest. Results are per step, not per unit length, and the steps
run along the leading axes. `scipy.differentiate` is not used because it chooses its own axis-aligned steps and needs
about ten times as many evaluations, each of which is a pass over the data here.
"""

from collections.abc import Callable, Iterable

import numpy as np

from latentia.core.arrays import Floats

type DisplacementFunction = Callable[[Floats], Floats | float]
type Reduction = Callable[[Floats], Floats]


def compute_gradient(function: DisplacementFunction, steps: Iterable[Floats], reduce: Reduction = np.asarray) -> Floats:
    """Compute the central difference (f(s) - f(-s)) / 2 along each step s.

    Parameters
    ----------
    function : callable
        Maps a displacement to a scalar or an array.
    steps : iterable of ndarray
        Displacements.
    reduce : callable, optional
        Linear map applied to each difference, such as a weighted sum over rows. Subtracting first loses fewer digits.

    Returns
    -------
    ndarray of shape (steps, ...)
        Directional derivative times step length.
    """
    return np.array([reduce(np.subtract(function(step), function(-step))) for step in steps]) / 2


def compute_second_differences(
    function: DisplacementFunction, steps: Iterable[Floats], center: Floats | float, reduce: Reduction = np.asarray
) -> Floats:
    """Compute f(s) + f(-s) - 2 f(0) along each step s.

    Parameters
    ----------
    function : callable
        Maps a displacement to a scalar or an array.
    steps : iterable of ndarray
        Displacements.
    center : float or ndarray
        Value of `function` at zero.
    reduce : callable, optional
        Linear map applied to each difference.

    Returns
    -------
    ndarray of shape (steps, ...)
        Second directional derivative times squared step length.
    """
    return np.array([reduce(np.add(function(step), function(-step)) - 2 * center) for step in steps])


def compute_hessian(
    second_differences: Callable[[Floats], Floats], steps: Floats, diagonal: Floats | None = None
) -> Floats:
    """Compute the Hessian in the basis `steps`, from second differences along each step and each sum of two.

    Parameters
    ----------
    second_differences : callable
        Maps a stack of displacements to the second difference along each, as `compute_second_differences` does.
        It may evaluate the stack in parallel.
    steps : ndarray of shape (steps, ...)
        Displacements.
    diagonal : ndarray of shape (steps, ...), optional
        Second differences along `steps`, if they are already known.

    Returns
    -------
    ndarray of shape (steps, steps, ...)
        Entry (i, j) approximates ``steps[i] @ H @ steps[j]``.
    """
    if diagonal is None:
        diagonal = second_differences(steps)
    hessian = np.empty((len(steps), *diagonal.shape))
    for i in range(len(steps)):
        hessian[i, i] = diagonal[i]
        if i:
            hessian[i, :i] = hessian[:i, i] = (
                second_differences(steps[i] + steps[:i]) - diagonal[i] - diagonal[:i]
            ) / 2
    return hessian
