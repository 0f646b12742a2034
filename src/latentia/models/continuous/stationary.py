"""The stationary initial distribution of x_t = F x_t-1 + c + N(0, Q), on the states that have one."""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse.csgraph import connected_components

from latentia.backends.cpu.kalman.lyapunov import run_doubling
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.parameters.covariance_roots import compute_covariance_roots

STATIONARY = "stationary"
MAX_STABLE_RADIUS = 1 - 1e-12  # A computed eigenvalue of a rotation can be just below 1 in modulus.
_MAX_COMPILED_SIZE = 16
_MAX_UNCHECKED_ITERATIONS = 23  # Enough for a spectral radius of 0.9999. Nearer 1, rounding could hide a unit root.
_ADVICE = t"Pass {Option('initial_cov', STATIONARY)} to make only the stable blocks stationary."

# "stationary" selects the stable blocks. A tuple has "stationary" or inf (diffuse) for each state.
type StationarySpecification = str | tuple[str | float, ...]


class Transition(NamedTuple):
    """The time-invariant F, Q and c of one step."""

    dynamics: Floats
    covariance: Floats
    offset: Floats


def parse_specification(initial_cov: object) -> StationarySpecification | None:
    """Validate an `initial_cov` argument that contains a string.

    Parameters
    ----------
    initial_cov : object
        The argument.

    Returns
    -------
    str, tuple or None
        None if it contains no string.
    """
    if isinstance(initial_cov, str):
        if initial_cov == STATIONARY:
            return STATIONARY
    elif not (isinstance(initial_cov, list | tuple) and any(isinstance(entry, str) for entry in initial_cov)):
        return None
    elif all(np.ndim(entry) == 0 and entry in (STATIONARY, math.inf) for entry in initial_cov):
        return create_specification(np.array([entry == STATIONARY for entry in initial_cov]))
    raise ModelError(
        t'{"initial_cov":parameter} must be a covariance, "stationary", or a list with "stationary" or np.inf for '
        t"each state; got {initial_cov!r}."
    )


def create_specification(stationary_mask: Bools) -> tuple[str | float, ...]:
    """Create the `initial_cov` that makes some states stationary and the others diffuse.

    Parameters
    ----------
    stationary_mask : ndarray of bool, shape (n,)
        The stationary states.

    Returns
    -------
    tuple
        "stationary" or inf for each state.
    """
    return tuple(STATIONARY if is_stationary else math.inf for is_stationary in stationary_mask)


def compute_spectral_radius(matrix: Floats) -> float:
    """Compute the largest modulus of an eigenvalue.

    Parameters
    ----------
    matrix : ndarray of shape (n, n)
        A square matrix.

    Returns
    -------
    float
        The spectral radius, or 0 for an empty matrix.
    """
    return abs(matrix.item()) if matrix.size == 1 else float(abs(np.linalg.eigvals(matrix)).max(initial=0))


def find_blocks(pattern: Bools) -> list[Bools]:
    """Find the strongly connected components of the dynamics.

    Parameters
    ----------
    pattern : ndarray of bool, shape (n, n)
        Entries of F that can be nonzero.

    Returns
    -------
    list of ndarray of bool, shape (n,)
        The states of each component.
    """
    if pattern.all():
        return [np.ones(len(pattern), bool)]
    block_count, labels = connected_components(pattern, connection="strong")
    return [labels == label for label in range(block_count)]


def add_dependents(mask: Bools, pattern: Bools) -> Bools:
    """Extend a set of states to every state that depends on one of them.

    Parameters
    ----------
    mask : ndarray of bool, shape (n,)
        The states.
    pattern : ndarray of bool, shape (n, n)
        Entries of F that can be nonzero.

    Returns
    -------
    ndarray of bool, shape (n,)
        The extended set.
    """
    while ((extended := mask | pattern[:, mask].any(axis=1)) != mask).any():
        mask = extended
    return mask


def find_stable_states(dynamics: Floats, pattern: Bools) -> Bools:
    """Find the states whose block, and every block that it depends on, has spectral radius below 1.

    Parameters
    ----------
    dynamics : ndarray of shape (n, n)
        The matrix F.
    pattern : ndarray of bool, shape (n, n)
        Entries of F that can be nonzero.

    Returns
    -------
    ndarray of bool, shape (n,)
        The states that have a stationary distribution.
    """
    is_unstable = np.zeros(len(dynamics), bool)
    for block in find_blocks(pattern):
        is_unstable[block] = compute_spectral_radius(dynamics[block][:, block]) > MAX_STABLE_RADIUS
    return ~add_dependents(is_unstable, pattern)


def solve_lyapunov(dynamics: Floats, source: Floats) -> Floats:
    """Solve P = F P Fᵀ + Q by Smith's doubling iteration, or raise ModelError if F is unstable.

    Unlike SciPy's solvers, it does not depend on the states' units and keeps zero variances exactly zero.

    Parameters
    ----------
    dynamics, source : ndarray of shape (n, n)
        The matrices F and Q.

    Returns
    -------
    ndarray of shape (n, n)
        The symmetric solution P.
    """
    if len(dynamics) == 1 and abs(coefficient := dynamics.item()) <= MAX_STABLE_RADIUS:
        return source / ((1 - coefficient) * (1 + coefficient))
    if len(dynamics) <= _MAX_COMPILED_SIZE:
        work = np.array([source, dynamics, source, source], float)
        if run_doubling(work, _MAX_UNCHECKED_ITERATIONS):
            return (work[0] + work[0].T) / 2
    radius = compute_spectral_radius(dynamics)
    if not radius <= MAX_STABLE_RADIUS:
        raise ModelError(
            t'The states that {"initial_cov":parameter} marks "stationary" have dynamics with spectral radius '
            t"{radius:.6g}, but it must be below 1. {_ADVICE}"
        )
    iteration_count = math.ceil(math.log2(len(dynamics) + 60 / (1 - radius)))
    solution, power = source, dynamics
    for _ in range(iteration_count):
        solution, power = solution + power @ solution @ power.T, power @ power
    return (solution + solution.T) / 2


def compute_initial_state(transition: Transition, stationary_mask: Bools) -> tuple[Floats, Floats]:
    """Compute the stationary distribution of some states.

    Parameters
    ----------
    transition : Transition
        F, Q and c.
    stationary_mask : ndarray of bool, shape (n,)
        The stationary states. The others get a mean of 0 and a unit row in the root.

    Returns
    -------
    mean : ndarray of shape (n,)
    root : ndarray of shape (n, n)
        Upper triangular square root of the covariance.
    """
    state_count, stationary_count = len(stationary_mask), np.count_nonzero(stationary_mask)
    if stationary_count == state_count:
        return _compute_stationary_moments(*transition)
    if transition.dynamics[stationary_mask][:, ~stationary_mask].any():
        raise ModelError(
            t'A state that {"initial_cov":parameter} marks "stationary" depends on a diffuse state through dynamics. '
            t"{_ADVICE}"
        )
    mean, root = np.zeros(state_count), np.eye(state_count)
    if stationary_count:
        block = np.ix_(stationary_mask, stationary_mask)
        mean[stationary_mask], root[block] = _compute_stationary_moments(
            transition.dynamics[block], transition.covariance[block], transition.offset[stationary_mask]
        )
    return mean, root


def _compute_stationary_moments(dynamics: Floats, covariance: Floats, offset: Floats) -> tuple[Floats, Floats]:
    roots = compute_covariance_roots(solve_lyapunov(dynamics, covariance)[None], lambda _: "The stationary covariance")
    root = np.ascontiguousarray(roots[0])
    if not np.count_nonzero(offset):
        return np.zeros(len(offset)), root
    return np.linalg.solve(np.eye(len(dynamics)) - dynamics, offset).astype(float), root
