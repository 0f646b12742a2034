"""Build, concatenate and read `GaussianStates`, whose diffuse coefficients only the kernels interpret."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.kalman_filter import filter_sequences
from latentia.backends.cpu.kalman.layout import GaussianStates, Outputs
from latentia.backends.cpu.kalman.workspace import (
    EMPTY,
    allocate_diffuse_workspace,
    allocate_smoother_factors,
    allocate_states,
    allocate_workspace,
    as_readonly,
)
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array, validate_integer
from latentia.inference.kalman.smoother import Records, draw_states, require_determined

_NO_COEFFICIENTS = as_readonly(np.zeros(1, np.int64)), as_readonly(np.empty((1, 0, 0)))


def build_state(mean: Floats, root: Floats, diffuse_mask: Bools) -> GaussianStates:
    """Return one state, from a covariance root whose rows in `diffuse_mask` have infinite weight.

    Parameters
    ----------
    mean, root, diffuse_mask : ndarray
        See `GaussianSystem.get_initial_state`.

    Returns
    -------
    GaussianStates
    """
    n, count = len(mean), np.count_nonzero(diffuse_mask)
    if not count:
        return GaussianStates(mean[None], root[None], *_NO_COEFFICIENTS)
    coefficients = np.zeros((1, n, 4 * n + 3))
    coefficients[0, :count, :n] = root[diffuse_mask]
    np.fill_diagonal(coefficients[0, :count, n:], 1)
    return GaussianStates(mean[None], (root * ~diffuse_mask[:, None])[None], np.array([count], np.int64), coefficients)


@lru_cache(maxsize=4)
def get_fully_diffuse_state(n: int) -> GaussianStates:
    """Return the default start for n states. It is cached because building it takes longer than a short filter.

    Parameters
    ----------
    n : int

    Returns
    -------
    GaussianStates
    """
    return build_state(np.zeros(n), np.eye(n), np.ones(n, bool)).map_arrays(as_readonly)


def drop_empty_coefficients(states: GaussianStates) -> GaussianStates:
    """Return the states without the space for diffuse coefficients, if none has any.

    Parameters
    ----------
    states : GaussianStates

    Returns
    -------
    GaussianStates
    """
    if not states.coefficients.size or np.count_nonzero(states.coefficient_counts):
        return states
    return GaussianStates(states.means, states.roots, states.coefficient_counts, np.empty((len(states.means), 0, 0)))


def concatenate_states(parts: Sequence[GaussianStates]) -> GaussianStates:
    """Return the states of several groups of sequences as one.

    Parameters
    ----------
    parts : sequence of GaussianStates

    Returns
    -------
    GaussianStates
    """
    shape = max(part.coefficients.shape[1:] for part in parts)
    parts = [
        part if part.coefficients.size else part._replace(coefficients=np.zeros((len(part.means), *shape)))
        for part in parts
    ]
    return GaussianStates(*map(np.concatenate, zip(*parts, strict=True)))


def compute_moments(states: GaussianStates) -> tuple[Floats, Floats]:
    """Return the states' means and covariances, with ±inf where a diffuse direction is undetermined.

    Parameters
    ----------
    states : GaussianStates

    Returns
    -------
    means, covariances : ndarray
    """
    if not states.coefficient_counts.any():
        return states.means.copy(), states.roots.mT @ states.roots
    out = _filter_missing_row(states)[0]
    return out.means, out.covariances.reshape(states.roots.shape)


def draw_from_states(states: GaussianStates, draw_count: int, rng: np.random.Generator) -> Floats:
    """Draw from each state.

    Parameters
    ----------
    states : GaussianStates
    draw_count : int
    rng : Generator

    Returns
    -------
    ndarray of shape (draw_count, sequences, n)
    """
    draws = rng.standard_normal((draw_count, *states.means.shape))
    if not states.coefficient_counts.any():
        return states.means + np.einsum("psi,sik->psk", draws, states.roots)
    out, records = _filter_missing_row(states)
    require_determined(not np.isinf(out.covariances).any())
    draw_states(out.smoother_factors, records, np.arange(len(out.means) + 1), draws, rng.standard_normal(draws.shape))
    return draws


def _filter_missing_row(states: GaussianStates) -> tuple[Outputs, Records]:
    """Filter one missing row without a transition, which changes no state but gives every output for it."""
    count, n = states.means.shape
    records, factors = Records(count), allocate_smoother_factors(count, n)
    records.reserve_rows(count, n)
    moments = np.empty((count, n)), np.empty((count, n * n))
    out = Outputs(EMPTY, *moments, EMPTY, EMPTY, EMPTY, factors, records.index, records.values)
    system = SystemMatrices._make(as_readonly(np.zeros((1, size))) for size in (n * n, n, n * n, 1, n, 1))
    data = as_readonly(np.full((count, 1), np.nan)), as_readonly(np.arange(count + 1)), False
    arguments = *data, system, None, np.zeros(1 + n, bool), states.map_arrays(as_readonly)
    workspace, diffuse = allocate_workspace(n, 1, 0, True), allocate_diffuse_workspace(states, 1)
    filter_sequences(*arguments, allocate_states(states, count), out, 0, workspace, diffuse)
    return out, records


def create_states(means: Floats, covariances: Floats) -> GaussianStates:
    """Convert finite moments to states, treating negative eigenvalues as zero.

    Parameters
    ----------
    means, covariances : ndarray of shape (count, n) and (count, n, n)

    Returns
    -------
    GaussianStates
    """
    sds = np.sqrt(np.maximum(covariances.diagonal(axis1=1, axis2=2), 0))[:, None]
    scales = np.where(sds > 0, sds, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(covariances / scales / scales.mT)
    roots = np.linalg.qr(np.sqrt(np.maximum(eigenvalues, 0))[:, :, None] * eigenvectors.mT, mode="r") * sds
    count = len(means)
    return GaussianStates(means, np.ascontiguousarray(roots), np.zeros(count, np.int64), np.empty((count, 0, 0)))


def serialize_state(state: GaussianStates) -> list[ArrayLike]:
    """Convert one state to the form in which a stream saves it.

    Parameters
    ----------
    state : GaussianStates

    Returns
    -------
    list
    """
    mean, root, count, coefficients = (array[0] for array in state)
    return [mean, root, np.zeros(len(mean), bool), *([int(count), coefficients] if count else [])]


def parse_state(saved: Sequence[ArrayLike], n: int) -> GaussianStates:
    """Read a mean, a root, a mask of the root's diffuse rows and, if there are any, a count and packed coefficients.

    Parameters
    ----------
    saved : sequence of array_like
        The result of `serialize_state`.
    n : int
        Number of states.

    Returns
    -------
    GaussianStates
    """
    mean, root = to_finite_array("mean", saved[0]), to_finite_array("root", saved[1])
    diffuse_mask = np.array(saved[2], bool)
    if (mean.shape, root.shape, diffuse_mask.shape) != ((n,), (n, n), (n,)):
        raise ModelError(t"A stream's {'state':parameter} must be a mean and a root for {n} states.")
    if len(saved) == 3:
        return build_state(mean, root, diffuse_mask)
    count, coefficients = saved[3:]
    counts = np.array([validate_integer("coefficient count", count, 1, n)])
    packed = to_finite_array("coefficients", coefficients)[None]
    if packed.shape != (1, n, 4 * n + 3):
        raise ModelError(t"A stream's diffuse coefficients must have shape {(n, 4 * n + 3)}; got {packed.shape[1:]}.")
    return GaussianStates(mean[None], root[None], counts, packed)
