"""Log densities and weighted moments of y ~ N(A x + c, Σ) in each state, computed in blocks of rows.

z = y − A x − c is the residual. A kernel whose `imputation` is None compiles without the code for missing values.
"""

from functools import cached_property

import numpy as np

from latentia.backends.cpu.cholesky import CholeskyFactors
from latentia.backends.cpu.emissions.missing_values import (
    LOG_2PI,
    Design,
    GaussianConditionals,
    Imputation,
    MissingValues,
    add_marginal_corrections,
    store_imputed_values,
)
from latentia.core.arrays import Bools, Floats
from latentia.core.scratch import get_scratch
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.dot_products import compute_dot_products
from latentia.jit.linking import link_kernel
from latentia.jit.simd import (
    WIDTH,
    Lanes,
    broadcast_lanes,
    disable_unrolling,
    load_lanes,
    select_where,
    store_lanes,
    sum_lanes,
)
from latentia.numerics.regression import DiagonalMoments, Moments

BLOCK_SIZE = 256  # Number of rows whose residuals are buffered at a time.
BLOCK_STRIDE = BLOCK_SIZE + 8  # With a power-of-two stride, all buffer rows would map to the same cache sets.
_MAX_CANCELLATION = 1e3  # If a squared mean exceeds this multiple of the variance, the sums are recomputed.

type _Sums = tuple[Floats, Floats, Floats]  # Zeroth, first and second moments.


class LinearGaussianStates:
    """The distributions N(A x + c, Σ) of all states.

    Parameters
    ----------
    affine : ndarray, shape (K, D, p + 1)
        A, with c as the last column.
    factors : CholeskyFactors
        Factors of each Σ.
    is_diagonal : bool
        Whether the factors hold only their diagonals, shape (K, D, 1).
    """

    def __init__(self, affine: Floats, factors: CholeskyFactors, is_diagonal: bool) -> None:
        self._affine, self._factors, self._is_diagonal = affine, factors, is_diagonal

    @cached_property
    def _conditionals(self) -> GaussianConditionals:
        return GaussianConditionals(self._affine, self._factors, self._is_diagonal)

    def compute_log_densities(self, design: Design, missing: MissingValues | None, out: Floats) -> None:
        """Compute the marginal log density of the observed values of each row.

        Parameters
        ----------
        design : Design
            Regressors, observations and scored mask.
        missing : MissingValues or None
            Missing values of the observations, if there are any.
        out : ndarray, shape (K, N)
            Receives the log densities, with 0 in rows that are not scored.
        """
        factors, buffer = self._factors, get_block_buffer(len(design[1]))
        imputation = self._conditionals.impute_values(design, missing) if missing else None
        _compute_log_densities(
            design, imputation, self._affine, factors.whitening, factors.log_det, self._is_diagonal, buffer, out
        )

    def compute_moments(
        self, design: Design, missing: MissingValues | None, weights: Floats, covariance_weights: Floats
    ) -> Moments | DiagonalMoments:
        """Compute the expected weighted moments of (x, z).

        Parameters
        ----------
        design : Design
            Regressors, observations and scored mask.
        missing : MissingValues or None
            Missing values of the observations, if there are any.
        weights, covariance_weights : ndarray, shape (K, N)
            Weights of the rows, and of the conditional covariances of their missing values.

        Returns
        -------
        Moments or DiagonalMoments
            The latter if Σ is diagonal.
        """
        x, y, scored_mask = design
        state_count, regressor_count, size = len(self._affine), len(x), len(x) + len(y)
        weight, mean = np.zeros(state_count), np.zeros((state_count, size))
        scatter = np.zeros((state_count, size, regressor_count + 2 if self._is_diagonal else size))
        center, buffer = np.zeros((state_count, size)), get_block_buffer(2 * size + 1)
        if regressor_count and scored_mask[first_row := scored_mask.argmax()]:
            center[:, :regressor_count] = x[:, first_row]
        imputation = self._conditionals.impute_values(design, missing) if missing else None
        is_pending, sums = np.ones(state_count, bool), (weight, mean, scatter)
        arguments = design, imputation, self._affine, self._is_diagonal, weights, center, is_pending, buffer, sums
        if _compute_moments(*arguments):
            center[is_pending] = mean[is_pending]
            for total in sums:
                total[is_pending] = 0
            _compute_moments(*arguments)
        covariances = self._conditionals.sum_covariances(design, missing, covariance_weights) if missing else 0
        if self._is_diagonal:
            squares = scatter[:, regressor_count:, -1] + covariances
            return DiagonalMoments(weight, mean, scatter[:, :, :regressor_count], squares)
        if missing:
            scatter[:, regressor_count:, regressor_count:] += covariances
        return Moments(weight, mean, scatter)


def get_block_buffer(row_count: int) -> Floats:
    """Return the calling thread's buffer for blocks of rows.

    Parameters
    ----------
    row_count : int
        Number of values to buffer for each row of data.

    Returns
    -------
    ndarray of shape (at least row_count, BLOCK_STRIDE)
    """
    # A scratch array with fewer than 16 rows would not be aligned.
    return get_scratch("residuals", max(row_count, 16), BLOCK_STRIDE)


@inline_step
def _load_residual(design: Design, affine: Floats, k: int, d: int, t: int) -> tuple[Lanes, Lanes]:
    """Return the values of column d and their residuals in state k."""
    x, y, _ = design
    value = load_lanes(broadcast_lanes(0), y, (d, t))
    residual = value - load_lanes(0.0, affine, (k, d, len(x)))
    for j in range(len(x)):
        residual -= load_lanes(0.0, affine, (k, d, j)) * load_lanes(value, x, (j, t))
    return value, residual


@inline_step
def _compute_squared_distance(whitening: Floats, k: int, is_diagonal: bool, z: Floats, t: int) -> Lanes:
    """Return |L⁻¹ z|², two entries at a time to saturate the multipliers."""
    zero = total = broadcast_lanes(0)
    column_count = whitening.shape[1]
    unpaired_count = column_count if is_diagonal else column_count % 2
    for d in range(unpaired_count):
        whitened = load_lanes(0.0, whitening, (k, d, 0)) * load_lanes(zero, z, (d, t))
        total += whitened * whitened
    for d in range(unpaired_count, column_count, 2):
        first = second = zero
        for e in range(d + 2):
            residual = load_lanes(zero, z, (e, t))
            first += load_lanes(0.0, whitening, (k, d, e)) * residual
            second += load_lanes(0.0, whitening, (k, d + 1, e)) * residual
        total += first * first + second * second
    return total


@kernel(refcount=False, is_long=True)
def _compute_log_densities(
    design: Design,
    imputation: Imputation | None,
    affine: Floats,
    whitening: Floats,
    log_det: Floats,
    is_diagonal: bool,
    z: Floats,
    out: Floats,
) -> None:
    """Compute out[k] = −½ (|L⁻¹ z|² + log|Σ| + D log 2π). `z` is a block buffer with one row per column."""
    disable_unrolling()
    zero, scored_mask, column_count = broadcast_lanes(0), design[2], len(design[1])
    for start in range(0, len(scored_mask), BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, len(scored_mask))
        for k in range(len(out)):
            for d in range(column_count):
                for t in range(start, stop, WIDTH):
                    store_lanes(z, (d, t - start), _load_residual(design, affine, k, d, t)[1])
            if imputation is not None:
                store_imputed_values(imputation, start // BLOCK_SIZE, start, k, z, 0)
            log_peak = -(log_det[k] + column_count * LOG_2PI) / 2
            for t in range(start, stop, WIDTH):
                distance = _compute_squared_distance(whitening, k, is_diagonal, z, t - start)
                # In a scored row, NaN is inf − inf from a residual whose square overflows.
                log_density = select_where(distance == distance, log_peak - 0.5 * distance, -np.inf)
                store_lanes(out, (k, t), select_where(load_lanes(zero, scored_mask, t), log_density, 0))
            if imputation is not None:
                add_marginal_corrections(imputation, start // BLOCK_SIZE, k, out)


@inline_step
def _add_cross_products(buffer: Floats, a: int, b: int, length: int, scatter: Floats, k: int) -> None:
    """Add Σ w v_i v_j to `scatter` for i in (a, a + 1) and j in (b, b + 1), below the diagonal."""
    size = scatter.shape[1]
    weighted_rows = size + a, size + (a + 1 if a + 1 < size else a), 0
    products = compute_dot_products(buffer, weighted_rows, buffer, (b, b + 1, 0), length)
    scatter[k, a, b] += products[0]
    if b + 1 < a:
        scatter[k, a, b + 1] += products[1]
    if a + 1 < size:
        scatter[k, a + 1, b] += products[2]
        scatter[k, a + 1, b + 1] += products[3]


@kernel(refcount=False, is_long=True)
def _compute_moments(
    design: Design,
    imputation: Imputation | None,
    affine: Floats,
    is_diagonal: bool,
    weights: Floats,
    center: Floats,
    is_pending: Bools,
    buffer: Floats,
    sums: _Sums,
) -> bool:
    """Compute the weight, mean and scatter of the pending states from Σ w, Σ w v and Σ w v vᵀ, v = (x, z) − center.

    The rows of `buffer` hold v, then w v, then w. If `is_diagonal`, the scatter has p + 2 columns: the products with
    x, an unused column, and the squares of z. Returns whether any state is still pending.
    """
    disable_unrolling()
    x, y, scored_mask = design
    weight, total, scatter = sums
    zero, p, size = broadcast_lanes(0), len(x), len(x) + len(y)
    for start in range(0, len(scored_mask), BLOCK_SIZE):
        length = min(BLOCK_SIZE, len(scored_mask) - start)
        for k in range(len(weights)):
            if not is_pending[k]:
                continue
            weight_sum = zero
            for t in range(0, length, WIDTH):
                is_scored = load_lanes(zero, scored_mask, start + t)
                w = select_where(is_scored, load_lanes(zero, weights, (k, start + t)), 0)
                store_lanes(buffer, (2 * size, t), w)
                weight_sum += w
            weight[k] += sum_lanes(weight_sum)
            if imputation is not None:
                store_imputed_values(imputation, start // BLOCK_SIZE, start, k, buffer, p)
            for a in range(size):
                value_sum = square_sum = zero
                for t in range(0, length, WIDTH):
                    if a < p:
                        value = load_lanes(zero, x, (a, start + t))
                    else:
                        observation, value = _load_residual(design, affine, k, a - p, start + t)
                        if imputation is not None:
                            value = select_where(observation == observation, value, load_lanes(zero, buffer, (a, t)))
                    w = load_lanes(zero, buffer, (2 * size, t))
                    value = select_where(w > 0, value - load_lanes(0.0, center, (k, a)), 0)
                    weighted = w * value
                    store_lanes(buffer, (a, t), value)
                    store_lanes(buffer, (size + a, t), weighted)
                    value_sum, square_sum = value_sum + weighted, square_sum + weighted * value
                total[k, a] += sum_lanes(value_sum)
                scatter[k, a, p + 1 if is_diagonal and a >= p else a] += sum_lanes(square_sum)
            for a in range(1, size, 2):
                for b in range(0, min(a, p) if is_diagonal else a, 2):
                    _add_cross_products(buffer, a, b, length, scatter, k)
    return _center_moments(is_diagonal, p, center, is_pending, sums)


@inline_step
def _center_moments(is_diagonal: bool, p: int, center: Floats, is_pending: Bools, sums: _Sums) -> bool:
    """Convert the sums to means and scatters. A state stays pending if its mean is too far from its center."""
    disable_unrolling()
    weight, mean, scatter = sums
    has_pending = False
    for k in range(len(weight)):
        if not is_pending[k]:
            continue
        is_pending[k] = False
        for a in range(mean.shape[1]):
            mean[k, a] = mean[k, a] / weight[k] if weight[k] > 0 else 0
            is_compact = is_diagonal and a >= p
            for b in range(p if is_compact else a):
                scatter[k, a, b] -= weight[k] * mean[k, a] * mean[k, b]
                if not is_compact:
                    scatter[k, b, a] = scatter[k, a, b]
            square_index = p + 1 if is_compact else a
            scatter[k, a, square_index] -= weight[k] * mean[k, a] * mean[k, a]
            is_pending[k] |= weight[k] * mean[k, a] ** 2 > _MAX_CANCELLATION * scatter[k, a, square_index]
        for a in range(mean.shape[1]):
            mean[k, a] += center[k, a]
        has_pending |= is_pending[k]
    return has_pending


# For other kernels.
compute_linear_log_densities = link_kernel(_compute_log_densities)
compute_linear_moments = link_kernel(_compute_moments)
