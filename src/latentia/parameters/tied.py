"""Parameters that all states share: parsing of `tied=`, and linear systems in the distinct free entries."""

from collections.abc import Collection, Iterable

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.numerics.regression import invert_semidefinite
from latentia.parameters.fixed import parse_names

type Tied = bool | str | Iterable[str] | None

MAX_JOINT_COEFFICIENTS = 4000  # Unknowns in one linear system.


def parse_tied_names(tied: Tied, names: Collection[str], owner: str, default: str | None = None) -> tuple[str, ...]:
    """Convert a `tied` argument to parameter names.

    Parameters
    ----------
    tied : bool, str, iterable of str or None
        The argument.
    names : collection of str
        The parameters that can be tied.
    owner : str
        Name of the family, for error messages.
    default : str, optional
        The parameter that True stands for.

    Returns
    -------
    tuple of str
        The tied parameters, in the order of `names`.
    """
    if isinstance(tied, bool | np.bool_) and (default or not tied):
        return (default,) if default and tied else ()
    given = parse_names("tied", tied)
    if not set(given) <= set(names):
        raise ModelError(
            t"{'tied':parameter} must be {'True, False or ' if default else ''}names of parameters of {owner} "
            t"({', '.join(names)}); got {tied!r}."
        )
    return tuple(name for name in names if name in given)


def validate_tied_value(name: str, value: Floats | None) -> None:
    """Raise ModelError if a tied parameter differs between states.

    Parameters
    ----------
    name : str
        Name of the parameter.
    value : ndarray or None
        Its value, with the states on the first axis.
    """
    if value is not None and (value != value[0]).any():
        raise ModelError(
            t"{name:parameter} is in {Option('tied')}, so it must be equal in all states. Give one state's value."
        )


def index_free_entries(fixed_mask: Bools, tied_mask: Bools) -> Ints:
    """Number the distinct free entries of an array with the states on its first axis.

    Parameters
    ----------
    fixed_mask : ndarray of bool
        The fixed entries. A tied entry that is fixed in one state is fixed in all.
    tied_mask : ndarray of bool
        The tied entries. It broadcasts to the shape of one state's entries.

    Returns
    -------
    ndarray of int
        Indices from 0 in the order of first occurrence, and -1 for a fixed entry.
    """
    free_mask = ~np.where(tied_mask, fixed_mask.any(axis=0), fixed_mask)
    free_mask[1:] &= ~tied_mask
    indices = np.where(free_mask, free_mask.cumsum().reshape(free_mask.shape) - 1, -1)
    if (count := indices.max(initial=-1) + 1) > MAX_JOINT_COEFFICIENTS:
        raise ModelError(
            f"The emission has {count:,} coefficients to estimate jointly, which is past the limit of "
            f"{MAX_JOINT_COEFFICIENTS:,}. Use fewer states, columns, lags or inputs."
        )
    return np.where(tied_mask, indices[0], indices)


def sum_by_index(values: Floats, indices: Ints) -> Floats:
    """Sum the entries that belong to each free coefficient.

    Parameters
    ----------
    values, indices : ndarray
        Of equal size. `indices` is the result of `index_free_entries`.

    Returns
    -------
    ndarray of shape (coefficients,)
    """
    return np.asarray(np.bincount(indices.ravel() + 1, values.ravel())[1:], float)


def solve_shared_system(blocks: Floats, targets: Floats, indices: Ints) -> Floats:
    """Maximize the sum over groups of targets · x − x · blocks x / 2, where groups may share entries of x.

    Parameters
    ----------
    blocks, targets : ndarray of shapes (groups, n, n) and (groups, n)
        Positive semidefinite matrices, and vectors.
    indices : ndarray of groups × n entries
        The result of `index_free_entries`.

    Returns
    -------
    ndarray with the shape of `indices`
        x, which is 0 in fixed entries and in directions that the blocks do not determine.
    """
    shifted, size = indices.reshape(targets.shape) + 1, indices.max() + 2
    pairs = (shifted[:, :, None] * size + shifted[:, None, :]).ravel()
    matrix = np.bincount(pairs, blocks.ravel(), size * size).reshape(1, size, size)[:, 1:, 1:]
    solution = invert_semidefinite(np.asarray(matrix, float))[0] @ sum_by_index(targets, indices)
    return np.append(solution, 0.0)[indices]
