"""Linear Gaussian emissions in the compiled EM loop and in the kernel for short sequences.

A covariance and each of its factors has shape (D, E), where E is D for the full structure and 1 for the others.
"""

import math
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.cholesky import factorize_stack
from latentia.backends.cpu.emissions import regression
from latentia.backends.cpu.emissions.gaussian import BLOCK_STRIDE, compute_linear_log_densities, compute_linear_moments
from latentia.backends.cpu.emissions.missing_values import Design
from latentia.backends.cpu.fused.em import create_em_kernel
from latentia.backends.cpu.fused.sequence import create_sequence_kernel, pack_rows
from latentia.backends.cpu.simplex import exponentiate_step
from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import kernel, subroutine
from latentia.jit.linking import link_kernel
from latentia.jit.simd import disable_unrolling

SIGMA, ROOT, WHITENING, PRECISION = range(4)
FLOORS, MIN_VARIANCES, SAFE_VARIANCES, REGRESSOR_MEAN, REGRESSOR_STD = range(5)

_solve_regular_regression = link_kernel(regression.solve_regular_regression)
_estimate_covariances = link_kernel(regression.estimate_covariances)


class GaussianIterates(NamedTuple):
    """Packed data with no partly missing row, and several values of the parameters with their moments."""

    design: Design
    affine: Floats  # (iterates, K, D, p + 1)
    matrices: Floats  # (iterates, 4, K, D, E): SIGMA and its factors.
    log_det: Floats  # (iterates, K)
    weight: Floats  # (iterates, K)
    mean: Floats  # (iterates + 1, K, p + D). The last is working memory.
    scatter: Floats  # (iterates, K, p + D, p + D, or p + 2 if diagonal)
    prior_scatter: Floats  # (D, E)
    # (5, at least D and p): each column's variance floor, its singularity threshold and the variance above which no
    # state counts as collapsed, and the moments of the regressors.
    scales: Floats
    is_pending: Bools  # (K,): working memory.
    buffer: Floats  # Working memory for blocks of rows.
    prior_weight: float
    keeps_empty: bool
    is_diagonal: bool
    is_spherical: bool
    is_tied: bool


@subroutine
def _factorize_covariances(iterates: GaussianIterates, iterate: int) -> bool:
    """Factorize the covariances. Return False if one is singular, or if a full one may be below its floors."""
    disable_unrolling()
    matrices, scales, log_det = iterates.matrices[iterate], iterates.scales, iterates.log_det[iterate]
    _, state_count, column_count, width = matrices.shape
    for k in range(state_count):
        for d in range(column_count):
            if width == 1 and matrices[SIGMA, k, d, 0] < scales[FLOORS, d]:
                matrices[SIGMA, k, d, 0] = scales[FLOORS, d]
            for e in range(width):
                matrices[ROOT, k, d, e] = matrices[WHITENING, k, d, e] = matrices[PRECISION, k, d, e] = 0
    if width > 1:
        factorize_stack(matrices[SIGMA], matrices[ROOT], matrices[WHITENING], matrices[PRECISION], log_det)
    is_regular = True
    for k in range(state_count):
        floor_ratio = total = 0.0
        for d in range(column_count):
            e = d if width > 1 else 0
            if width == 1:
                root = matrices[ROOT, k, d, 0] = math.sqrt(matrices[SIGMA, k, d, 0])
                matrices[WHITENING, k, d, 0], matrices[PRECISION, k, d, 0] = 1 / root, 1 / matrices[SIGMA, k, d, 0]
                total = log_det[k] = total + math.log(matrices[SIGMA, k, d, 0])
            else:  # The trace of diag(floors) Σ⁻¹ is an upper bound on its largest eigenvalue.
                floor_ratio += scales[FLOORS, d] * matrices[PRECISION, k, d, d]
            is_regular &= matrices[ROOT, k, d, e] * matrices[ROOT, k, d, e] > scales[MIN_VARIANCES, d]
        is_regular &= floor_ratio <= 1
    return is_regular


@subroutine
def _compute_log_densities(iterates: GaussianIterates, iterate: int, out: Floats) -> float:
    disable_unrolling()
    matrices, log_det, total = iterates.matrices[iterate], iterates.log_det[iterate], 0.0
    compute_linear_log_densities(
        iterates.design,
        None,
        iterates.affine[iterate],
        matrices[WHITENING],
        log_det,
        iterates.is_diagonal,
        iterates.buffer,
        out,
    )
    for k in range(1 if iterates.is_tied else len(log_det)):
        total += iterates.prior_weight * log_det[k]
        for d in range(matrices.shape[2]):
            for e in range(matrices.shape[3]):
                total += matrices[PRECISION, k, d, e] * iterates.prior_scatter[d, e]
    return -total / 2


@subroutine
def _compute_statistics(iterates: GaussianIterates, iterate: int, weights: Floats) -> None:
    disable_unrolling()
    design, center, is_pending = iterates.design, iterates.mean[len(iterates.weight)], iterates.is_pending
    sums = weight, mean, scatter = iterates.weight[iterate], iterates.mean[iterate], iterates.scatter[iterate]
    first_row = 0
    while first_row + 1 < len(design[2]) and not design[2][first_row]:
        first_row += 1
    for attempt in range(2):  # As in `LinearGaussianStates.compute_moments`, the second is centered on the means.
        for k in range(len(weight)):
            is_pending[k] |= attempt == 0
            for a in range(mean.shape[1] if is_pending[k] else 0):
                center[k, a] = mean[k, a] if attempt else design[0][a, first_row] if a < len(design[0]) else 0.0
                weight[k] = mean[k, a] = 0
                for b in range(scatter.shape[2]):
                    scatter[k, a, b] = 0
        if not compute_linear_moments(
            design,
            None,
            iterates.affine[iterate],
            iterates.is_diagonal,
            weights,
            center,
            is_pending,
            iterates.buffer,
            sums,
        ):
            break


@subroutine
def _update_parameters(iterates: GaussianIterates, source: int, target: int) -> bool:
    disable_unrolling()
    sigma, affine, scatter = iterates.matrices[target, SIGMA], iterates.affine[target], iterates.scatter[source]
    state_count, column_count, width = sigma.shape
    p, weight, current = affine.shape[2] - 1, iterates.weight[source], iterates.matrices[source, SIGMA]
    for k in range(state_count):
        for d in range(column_count):
            affine[k, d, p] = iterates.mean[source, k, p + d]
            for e in range(width):
                sigma[k, d, e] = scatter[k, p + d, p + e + iterates.is_diagonal]
    if p and not _solve_regular_regression(weight, iterates.mean[source], scatter, affine, sigma):
        return False
    _estimate_covariances(
        weight, iterates.prior_weight, iterates.prior_scatter, iterates.is_tied, iterates.keeps_empty, current, sigma
    )
    for k in range(state_count):
        total = 0.0
        for d in range(column_count):
            total += sigma[k, d, 0]
            for j in range(p + 1):
                affine[k, d, j] += iterates.affine[source, k, d, j]
        for d in range(column_count if iterates.is_spherical else 0):
            sigma[k, d, 0] = total / column_count
    return _factorize_covariances(iterates, target)


@subroutine
def _get_sigma_unit(iterates: GaussianIterates) -> float:
    """Return the factor that makes the copies of a shared variance count as one coordinate in a norm."""
    _, state_count, column_count, _ = iterates.affine.shape
    return math.sqrt((state_count if iterates.is_tied else 1) * (column_count if iterates.is_spherical else 1))


@subroutine
def _store_coordinates(iterates: GaussianIterates, base: int, iterate: int, out: Floats) -> int:
    """Compute the coordinates of `LinearEmission.to_unconstrained`, in another order."""
    disable_unrolling()
    matrices, roots, scales = iterates.matrices[base], iterates.matrices[iterate, ROOT], iterates.scales
    state_count, column_count, width = roots.shape
    p, count, sigma_unit = iterates.affine.shape[3] - 1, 0, _get_sigma_unit(iterates)
    for k in range(state_count):
        for d in range(column_count):
            last = d if width > 1 else 0
            scale, shift = math.sqrt(matrices[SIGMA, k, d, last]), 0.0
            for j in range(p + 1):
                change = iterates.affine[iterate, k, d, j] - iterates.affine[base, k, d, j]
                out[count] = (change * scales[REGRESSOR_STD, j] if j < p else change + shift) / scale
                count, shift = count + 1, shift + change * scales[REGRESSOR_MEAN, j]
            for e in range(last + 1):
                change = 0.0
                for m in range(e, last + 1):
                    change += matrices[WHITENING, k, d, m] * roots[k, m if width > 1 else d, e]
                out[count] = (math.log(change) if e == last else change) / sigma_unit
                count += 1
    return count


@subroutine
def _apply_coordinates(iterates: GaussianIterates, base: int, vector: Floats, target: int) -> bool:
    disable_unrolling()
    matrices, new, scales = iterates.matrices[base], iterates.matrices[target], iterates.scales
    _, state_count, column_count, width = new.shape
    p, count, sigma_unit = iterates.affine.shape[3] - 1, 0, _get_sigma_unit(iterates)
    for k in range(state_count):
        for d in range(column_count):
            last = d if width > 1 else 0
            scale, shift = math.sqrt(matrices[SIGMA, k, d, last]), 0.0
            for j in range(p + 1):
                change = vector[count] * scale / scales[REGRESSOR_STD, j] if j < p else vector[count] * scale - shift
                iterates.affine[target, k, d, j] = iterates.affine[base, k, d, j] + change
                count, shift = count + 1, shift + change * scales[REGRESSOR_MEAN, j]
            for e in range(last + 1):  # WHITENING holds the relative change in the root until `_factorize_covariances`.
                step = vector[count] * sigma_unit
                count, root, new[WHITENING, k, d, e] = count + 1, 0.0, exponentiate_step(step) if e == last else step
                for m in range(e, last + 1):
                    root += matrices[ROOT, k, d, m] * new[WHITENING, k, m if width > 1 else d, e]
                new[ROOT, k, d, e] = root
            for e in range(last + 1):
                other, total = e if width > 1 else d, 0.0
                for m in range(e + 1):
                    total += new[ROOT, k, d, m] * new[ROOT, k, other, m]
                new[SIGMA, k, d, e] = new[SIGMA, k, other, last] = total
    return _factorize_covariances(iterates, target)


@subroutine
def _is_regular_update(iterates: GaussianIterates, _: int, target: int) -> bool:
    """Test whether every covariance is at least diag(SAFE_VARIANCES)."""
    disable_unrolling()
    precision, is_regular = iterates.matrices[target, PRECISION], True
    for k in range(len(precision)):
        ratio = 0.0
        for d in range(precision.shape[1]):
            ratio += iterates.scales[SAFE_VARIANCES, d] * precision[k, d, d if precision.shape[2] > 1 else 0]
        is_regular &= ratio <= 1
    return is_regular


@kernel
def _score_rows(
    arrays: tuple[Floats, Floats, Floats, bool], values: Floats, lane_count: int, row_mask: Bools, out: Floats
) -> bool:
    """Compute the log densities from the arguments of `compute_linear_log_densities`. All regressors are lags."""
    disable_unrolling()
    affine, whitening, log_det, is_diagonal = arrays
    column_count, p, size = values.shape[1], affine.shape[2] - 1, len(row_mask)
    rows, scored_mask, is_finite = np.empty((column_count + p, size)), np.empty(size, np.bool_), True
    for lag in range(p // column_count + 1):
        block = rows[lag * column_count : (lag + 1) * column_count]
        is_finite &= pack_rows(values, -lag, len(values), lane_count, block)
    for t in range(size):  # With missing values only in the rows that are not scored, the last lag identifies those.
        scored_mask[t] = rows[len(rows) - 1, t] == rows[len(rows) - 1, t]
    design, buffer = (rows[column_count:], rows[:column_count], scored_mask), np.empty((column_count, BLOCK_STRIDE))
    compute_linear_log_densities(design, None, affine, whitening, log_det, is_diagonal, buffer, out)
    return is_finite or len(rows) == 1


run_gaussian_em = create_em_kernel(
    _compute_log_densities,
    _compute_statistics,
    _update_parameters,
    _store_coordinates,
    _apply_coordinates,
    _is_regular_update,
)
run_gaussian_sequence = create_sequence_kernel(_score_rows)
