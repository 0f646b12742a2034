"""Maximization along the singular boundary of a partly fixed covariance.

The coordinates of `PartlyFixedReparameterization` cannot follow that curved boundary. In terms of a square root it is
an ordinary point, and the fixed entries become equality constraints.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import minimize

from latentia.core.arrays import Bools, Floats
from latentia.models.continuous.gaussian import GaussianModel
from latentia.parameters.reparameterization import (
    ON_BOUNDARY,
    BlockIndex,
    BlockReparameterization,
    JointReparameterization,
)
from latentia.parameters.semidefinite import PartlyFixedReparameterization

_MAX_SINGULAR_EIGENVALUE = 1e-3
_INTERIOR_WEIGHTS = np.logspace(-10, 0, 11)
_INVALID_COST = 1e10


class _SingularBlock(NamedTuple):
    key: str
    entries: BlockIndex
    value: Floats
    fixed_mask: Bools
    scales: Floats  # The outer product of the standard deviations.


def maximize_on_boundary(
    model: GaussianModel,
    interior: GaussianModel,
    reparameterization: JointReparameterization,
    apply_step: Callable[[GaussianModel, Floats], GaussianModel],
    mean_log_likelihood: Callable[[GaussianModel], float],
) -> GaussianModel | None:
    """Maximize by SLSQP over the roots of the nearly singular, partly fixed blocks and over all other coordinates.

    Parameters
    ----------
    model : GaussianModel
        Current model.
    interior : GaussianModel
        A model in which those blocks are positive definite. The result is mixed with the smallest fraction of it
        that keeps them so.
    reparameterization : JointReparameterization
        Coordinates around `model`.
    apply_step : callable
        Moves a model by a vector.
    mean_log_likelihood : callable
        Log-likelihood per row, or -inf for an invalid model.

    Returns
    -------
    GaussianModel or None
        None if no partly fixed block is nearly singular, or if the optimizer ends at an invalid model.
    """
    blocks, other_coordinates = _find_singular_blocks(reparameterization)
    if not blocks:
        return None
    initial_roots = []
    for block in blocks:
        eigenvalues, eigenvectors = np.linalg.eigh(block.value / block.scales)
        initial_roots.append((eigenvectors * np.sqrt(np.maximum(eigenvalues, 1e-4))).ravel())
    root_ends = np.cumsum([root.size for root in initial_roots])

    def compute_covariances(point: Floats) -> list[Floats]:
        pairs = zip(np.split(point, root_ends), blocks, strict=False)
        return [block.scales * ((root := entries.reshape(block.value.shape)) @ root.T) for entries, block in pairs]

    def build_model(point: Floats, covariances: Sequence[Floats]) -> GaussianModel:
        step = np.zeros(len(other_coordinates))
        step[other_coordinates] = point[root_ends[-1] :]
        moved = apply_step(model, step)
        values = {block.key: getattr(moved, block.key).copy() for block in blocks}
        for block, covariance in zip(blocks, covariances, strict=True):
            values[block.key][block.entries] = covariance
        return moved.with_values(values)

    def compute_cost(point: Floats) -> float:
        try:
            return min(-mean_log_likelihood(build_model(point, compute_covariances(point))), _INVALID_COST)
        except ValueError:
            return _INVALID_COST

    def compute_violations(point: Floats) -> Floats:
        pairs = zip(compute_covariances(point), blocks, strict=True)
        return np.concatenate([((new - old.value) / old.scales)[np.tril(old.fixed_mask)] for new, old in pairs])

    with np.errstate(all="ignore"):
        point = minimize(
            compute_cost,
            np.concatenate([*initial_roots, np.zeros(other_coordinates.sum())]),
            method="SLSQP",
            constraints={"type": "eq", "fun": compute_violations},
            options={"ftol": 1e-12, "maxiter": 200},
        ).x
    if not compute_cost(point) < _INVALID_COST:
        return None
    pairs = zip(compute_covariances(point), blocks, strict=True)
    return build_model(point, [_mix_with_interior(covariance, block, interior) for covariance, block in pairs])


def _find_singular_blocks(reparameterization: JointReparameterization) -> tuple[list[_SingularBlock], Bools]:
    """Return the nearly singular, partly fixed blocks, and the mask of the active coordinates outside them."""
    blocks, other_coordinates = [], reparameterization.kinds < ON_BOUNDARY
    for key, parameter in reparameterization.parts.items():
        if not isinstance(parameter, BlockReparameterization):
            continue
        for (entries, part), coordinates in zip(parameter.blocks, parameter.slices, strict=True):
            if (
                isinstance(part, PartlyFixedReparameterization)
                and part.min_correlation_eigenvalue < _MAX_SINGULAR_EIGENVALUE
            ):
                sd = np.sqrt(part.base.diagonal())
                blocks.append(_SingularBlock(key, entries, part.base, part.fixed_mask, np.outer(sd, sd)))
                other_coordinates[reparameterization.slices[key]][coordinates] = False
    return blocks, other_coordinates


def _mix_with_interior(covariance: Floats, block: _SingularBlock, interior: GaussianModel) -> Floats:
    anchor: Floats = getattr(interior, block.key)[block.entries]
    for weight in _INTERIOR_WEIGHTS:
        mixture = np.where(block.fixed_mask, anchor, covariance + weight * (anchor - covariance))
        if np.linalg.eigvalsh(mixture / block.scales)[0] > 1e-12:
            return mixture
    return anchor
