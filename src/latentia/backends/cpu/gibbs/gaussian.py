"""Linear Gaussian emissions, y = A x + c + N(0, Σ), in the Gibbs sampler.

A covariance has shape (D, E), where E is D for the full structure and 1 for the others.
"""

import math
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.cholesky import factorize_stack
from latentia.backends.cpu.emissions.gaussian import compute_linear_log_densities, compute_linear_moments
from latentia.backends.cpu.emissions.missing_values import Design
from latentia.backends.cpu.gibbs.conditionals import POWER, SCALE, draw_scalars, evaluate_terms
from latentia.backends.cpu.gibbs.sweeps import create_sweep_kernel
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel, subroutine
from latentia.jit.linking import link_kernel
from latentia.jit.simd import disable_unrolling

MATRIX, ROOT, WHITENING, PRECISION = range(4)  # The parts of a factorization, along its first axis.

_WISHART_MOVE_COUNT = 4

_draw_scalars = link_kernel(draw_scalars)


class GaussianArrays(NamedTuple):
    """Packed data with no partly missing row, the parameters and their priors."""

    design: Design
    affine: Floats  # (K, D, p + 1): A, with c as the last column.
    sigma: Floats  # (K × D × E,)
    affine_means: Floats  # (K, D, p + 1): of the normal priors.
    affine_precisions: Floats  # (K, D, p + 1), and inf for a constant entry.
    groups: Ints  # (K × D,): each variance's row of `terms`, or -1 if it is constant.
    terms: Floats  # (2, groups, 10): the priors of the variances, and working memory.
    prior_weight: float  # With `prior_scatter`, an inverse Wishart factor in the prior of a full covariance.
    prior_scatter: Floats  # (D, D)
    floors: Floats  # (D,): a full covariance must exceed this diagonal matrix.
    # The rest is working memory. The moments are those of (x, residuals) over each state's rows.
    factors: Floats  # (4, K, D, E)
    log_det: Floats  # (K,)
    counts: Floats  # (K,)
    means: Floats  # (K, p + D)
    scatter: Floats  # (K, p + D, p + D, or p + 2 if E is 1)
    centers: Floats  # (K, p + D)
    is_pending: Bools  # (K,)
    buffer: Floats  # For blocks of rows.
    wishart_factors: Floats  # (3, 4, 1, D, D)
    system_factors: Floats  # (4, 1, n, n), where n = E × (p + 1)
    system_vectors: Floats  # (2, n)


@subroutine
def _factorize_matrices(factors: Floats, log_det: Floats) -> float:
    """Factorize `factors[MATRIX]`, and return its first log determinant, which is NaN unless it is definite."""
    disable_unrolling()
    for k in range(factors.shape[1]):
        for i in range(factors.shape[2]):
            for j in range(factors.shape[3]):
                factors[ROOT, k, i, j] = factors[WHITENING, k, i, j] = factors[PRECISION, k, i, j] = 0
    factorize_stack(factors[MATRIX], factors[ROOT], factors[WHITENING], factors[PRECISION], log_det)
    return log_det[0]


@subroutine
def _factorize_sigma(arrays: GaussianArrays) -> None:
    disable_unrolling()
    factors = arrays.factors
    _, state_count, column_count, width = factors.shape
    for k in range(state_count):
        arrays.log_det[k] = 0
        for d in range(column_count):
            for e in range(width):
                factors[MATRIX, k, d, e] = arrays.sigma[(k * column_count + d) * width + e]
            if width == 1:
                variance = factors[MATRIX, k, d, 0]
                factors[WHITENING, k, d, 0], factors[PRECISION, k, d, 0] = 1 / math.sqrt(variance), 1 / variance
                arrays.log_det[k] += math.log(variance)
    if width > 1:
        _factorize_matrices(factors, arrays.log_det)


@subroutine
def _compute_log_densities(arrays: GaussianArrays, out: Floats) -> None:
    _factorize_sigma(arrays)
    whitening, is_diagonal = arrays.factors[WHITENING], arrays.factors.shape[3] == 1
    compute_linear_log_densities(
        arrays.design, None, arrays.affine, whitening, arrays.log_det, is_diagonal, arrays.buffer, out
    )


@subroutine
def _compute_moments(arrays: GaussianArrays, weights: Floats) -> None:
    """Store each state's count, mean and scatter. The sums are centered on the previous means, which are close."""
    disable_unrolling()
    sums = counts, means, scatter = arrays.counts, arrays.means, arrays.scatter
    centers, is_pending, is_diagonal = arrays.centers, arrays.is_pending, arrays.factors.shape[3] == 1
    for attempt in range(2):
        for k in range(len(counts)):
            is_pending[k] |= attempt == 0
            for a in range(means.shape[1] if is_pending[k] else 0):
                centers[k, a] = means[k, a]
                counts[k] = means[k, a] = 0
                for b in range(scatter.shape[2]):
                    scatter[k, a, b] = 0
        if not compute_linear_moments(
            arrays.design, None, arrays.affine, is_diagonal, weights, centers, is_pending, arrays.buffer, sums
        ):
            break


@subroutine
def _sum_residual_products(arrays: GaussianArrays, k: int, d: int, e: int) -> float:
    """Return Σ z_d z_e over the rows of state k. If E is 1, e must equal d."""
    p = len(arrays.design[0])
    product = arrays.scatter[k, p + d, p + (1 if arrays.factors.shape[3] == 1 else e)]
    return max(product, 0.0 if d == e else -np.inf) + arrays.counts[k] * arrays.means[k, p + d] * arrays.means[k, p + e]


@subroutine
def _draw_variances(arrays: GaussianArrays, rng: np.random.Generator) -> None:
    disable_unrolling()
    terms, column_count = arrays.terms[1], len(arrays.floors)
    for group in range(len(terms)):
        for j in range(terms.shape[1]):
            terms[group, j] = arrays.terms[0, group, j]
    for k in range(len(arrays.counts)):
        for d in range(column_count):
            index = arrays.groups[k * column_count + d]
            if index >= 0:
                terms[index, POWER] -= arrays.counts[k] / 2
                terms[index, SCALE] += _sum_residual_products(arrays, k, d, d) / 2
    _draw_scalars(terms, arrays.groups, arrays.sigma, rng)


@subroutine
def _compute_log_weight(
    arrays: GaussianArrays, k: int, target: Floats, source: Floats, shape: tuple[float, float, float]
) -> float:
    """Return the log density of the matrix `target` minus that of proposing it from `source`.

    `shape` holds the exponent w of the conditional density |Σ|^(−w/2), the proposal's degrees of freedom, and the
    weight of `source` in its scatter. The first factorization holds the conditional's scatter.
    """
    disable_unrolling()
    weight, degrees, source_weight = shape
    scatter, factors, size, total = arrays.wishart_factors[0, MATRIX, 0], arrays.wishart_factors[1], len(target), 0.0
    for part in range(3):  # The floors, the proposal's scatter, and the target.
        for d in range(size):
            for e in range(size):
                value = scatter[d, e] + source_weight * source[d, e] if part == 1 else target[d, e]
                factors[MATRIX, 0, d, e] = value - (arrays.floors[d] if part == 0 and d == e else 0.0)
        log_det = _factorize_matrices(factors, arrays.log_det)
        total += (0.0 if part == 0 else -degrees if part == 1 else degrees + size + 1 - weight) / 2 * log_det
    for d in range(size):
        total += evaluate_terms(arrays.terms[0, arrays.groups[k * size + d]], target[d, d])
        for e in range(size):
            total += source_weight / 2 * source[d, e] * factors[PRECISION, 0, d, e]
    return total


@subroutine
def _propose_covariance(
    arrays: GaussianArrays, current: Floats, degrees: float, current_weight: float, rng: np.random.Generator
) -> None:
    """Store an inverse Wishart draw as the precision of the last factorization, by Bartlett's decomposition."""
    disable_unrolling()
    scatter, factors, size = arrays.wishart_factors[0, MATRIX, 0], arrays.wishart_factors[1], len(current)
    result, column = arrays.wishart_factors[2], arrays.system_vectors[0]
    for d in range(size):
        for e in range(size):
            factors[MATRIX, 0, d, e], result[MATRIX, 0, d, e] = scatter[d, e] + current_weight * current[d, e], 0.0
    _factorize_matrices(factors, arrays.log_det)
    for j in range(size):
        for d in range(size):
            column[d] = 0
        for i in range(j, size):
            variate = math.sqrt(2 * rng.standard_gamma((degrees - j) / 2)) if i == j else rng.standard_normal()
            for d in range(i + 1):
                column[d] += factors[WHITENING, 0, i, d] * variate
        for d in range(size):
            for e in range(size):
                result[MATRIX, 0, d, e] += column[d] * column[e]
    _factorize_matrices(result, arrays.log_det)


@kernel(refcount=False)
def _draw_covariances(arrays: GaussianArrays, rng: np.random.Generator) -> None:
    """Update the full covariances by Metropolis-Hastings, since the priors of their variances need not be conjugate.

    A proposal is the conjugate conditional with further rows whose covariance is the current one. With few of those it
    is a nearly independent draw. With many it is a short step, which serves an empty state or a strong prior.
    """
    disable_unrolling()
    state_count, size, groups = len(arrays.counts), len(arrays.floors), arrays.groups
    scatter, proposed = arrays.wishart_factors[0, MATRIX, 0], arrays.wishart_factors[2, PRECISION, 0]
    for k in range(state_count):
        if groups[k * size] < 0 or (k and groups[k * size] == groups[0]):
            continue
        stop = state_count if groups[k * size] == groups[len(groups) - size] else k + 1  # Tied states are pooled.
        current, weight = arrays.factors[MATRIX, k], arrays.prior_weight
        for d in range(size):
            for e in range(d + 1):
                total = arrays.prior_scatter[d, e]
                for state in range(k, stop):
                    total += _sum_residual_products(arrays, state, d, e)
                scatter[d, e] = scatter[e, d] = total
        for state in range(k, stop):
            weight += arrays.counts[state]
        for move in range(_WISHART_MOVE_COUNT):
            extra_count = (size + 1) * math.exp(move * rng.random() * math.log(weight + 10 * size) / 1.5)
            degrees = (max(weight - size - 1, 0.0) if arrays.prior_weight else weight) + extra_count
            _propose_covariance(arrays, current, degrees, extra_count, rng)
            shape = weight, degrees, extra_count
            log_ratio = _compute_log_weight(arrays, k, proposed, current, shape) + rng.standard_exponential()
            if log_ratio > _compute_log_weight(arrays, k, current, proposed, shape):
                for d in range(size):
                    for e in range(size):
                        current[d, e] = proposed[d, e]
        for state in range(k, stop):
            for d in range(size):
                for e in range(size):
                    arrays.sigma[(state * size + d) * size + e] = current[d, e]


_call_draw_covariances = link_kernel(_draw_covariances)


@subroutine
def _get_center(arrays: GaussianArrays, k: int, d: int, j: int) -> float:
    """Return the regressor's mean if the offset can absorb it. Centering keeps the system well conditioned."""
    p = arrays.affine.shape[2] - 1
    return arrays.means[k, j] if j < p and arrays.affine_precisions[k, d, p] < np.inf else 0.0


@subroutine
def _build_affine_system(arrays: GaussianArrays, k: int, first: int) -> None:
    """Store the precision, and the precision times the mean, of the change to the E columns from `first` on."""
    disable_unrolling()
    matrix, targets, centered = arrays.system_factors[MATRIX, 0], arrays.system_vectors[0], arrays.system_vectors[1]
    count, width, p = arrays.counts[k], arrays.factors.shape[3], arrays.affine.shape[2] - 1
    for a in range(len(targets)):
        d, i = first + a // (p + 1), a % (p + 1)
        centered[a] = arrays.means[k, i] - _get_center(arrays, k, d, i) if i < p else 1.0
    for a in range(len(targets)):
        d, i = first + a // (p + 1), a % (p + 1)
        precision, offset_precision = arrays.affine_precisions[k, d, i], arrays.affine_precisions[k, d, p]
        # The change to the offset is that of the centered offset, minus each slope's times its center.
        loading = -_get_center(arrays, k, d, i) if i < p else 0.0
        offset_error = arrays.affine_means[k, d, p] - arrays.affine[k, d, p]
        targets[a] = precision * (arrays.affine_means[k, d, i] - arrays.affine[k, d, i])
        targets[a] += offset_precision * loading * offset_error if loading else 0.0
        for e in range(width):
            product = count * arrays.means[k, p + first + e] * centered[a]
            product += arrays.scatter[k, p + first + e, i] if i < p else 0.0
            targets[a] += arrays.factors[PRECISION, k, d, e] * product
        for b in range(a + 1):
            e, j = first + b // (p + 1), b % (p + 1)
            product = count * centered[a] * centered[b]
            product += arrays.scatter[k, max(i, j), min(i, j)] if max(i, j) < p else 0.0
            matrix[a, b] = arrays.factors[PRECISION, k, d, e - first] * product + (precision if a == b else 0.0)
            if d == e and j < p and offset_precision < np.inf:
                matrix[a, b] -= offset_precision * (loading if i < p else 1.0) * _get_center(arrays, k, d, j)
            if max(precision, arrays.affine_precisions[k, e, j]) == np.inf:
                matrix[a, b] = a == b
        if precision == np.inf:
            targets[a] = 0


@subroutine
def _draw_affine(arrays: GaussianArrays, k: int, first: int, rng: np.random.Generator) -> None:
    """Draw the coefficients of the E columns from `first` on, jointly, from their normal conditional."""
    disable_unrolling()
    _build_affine_system(arrays, k, first)
    if not abs(_factorize_matrices(arrays.system_factors, arrays.log_det)) < np.inf:
        return
    whitening, targets, whitened = (
        arrays.system_factors[WHITENING, 0],
        arrays.system_vectors[0],
        arrays.system_vectors[1],
    )
    p = arrays.affine.shape[2] - 1
    for a in range(len(targets)):
        whitened[a] = rng.standard_normal()
        for b in range(a + 1):
            whitened[a] += whitening[a, b] * targets[b]
    for a in range(len(targets)):
        d, i, change = first + a // (p + 1), a % (p + 1), 0.0
        for b in range(a, len(targets)):
            change += whitening[b, a] * whitened[b]
        if arrays.affine_precisions[k, d, i] < np.inf:
            arrays.affine[k, d, i] += change
            arrays.affine[k, d, p] -= change * _get_center(arrays, k, d, i)


@subroutine
def _draw_parameters(arrays: GaussianArrays, weights: Floats, rng: np.random.Generator) -> None:
    disable_unrolling()
    _, state_count, column_count, width = arrays.factors.shape
    _compute_moments(arrays, weights)
    if width == 1:
        _draw_variances(arrays, rng)
    else:
        _call_draw_covariances(arrays, rng)
    _factorize_sigma(arrays)
    for k in range(state_count):
        for first in range(0, column_count, width):
            _draw_affine(arrays, k, first, rng)


run_gaussian_sweeps = create_sweep_kernel(_compute_log_densities, _draw_parameters)
