"""Exact marginalization of the missing values of a Gaussian.

A missing entry of the residual z = y − A x − c is imputed by its conditional mean given the other entries. The
marginal density is then the joint density divided by the peak of the conditional density.

Each row has its own pattern of missing values, so SIMD vectors run over the states, which are the last axis of every
table. A vector longer than that axis extends into later entries, and those lanes are never used.
"""

import math
import threading
import weakref

import numpy as np

from latentia.backends.cpu.cholesky import CholeskyFactors
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.scratch import get_scratch
from latentia.jit.decorators import inline, kernel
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

LOG_2PI = math.log(2 * math.pi)
_MAX_VARIANCE_RATIO = 1e4  # Above this ratio of marginal to conditional variance, Σ⁻¹ is too imprecise to factor.
_EMPTY = np.empty((0, 0, 0))

# Rows of the workspace, each (D, WIDTH). The basis takes one row per missing value, and so does its whitened image.
_WEIGHT, _RESIDUAL, _GRADIENT, _INVERSE_NORM, _BASIS = 0, 1, 2, 3, 4

# The regressors x (p, N), the observations y (D, N) and the scored mask (N,).
type Design = tuple[Floats, Floats, Bools]
# The offset of each block's first missing value. Then, per missing value: its column, its row, its conditional
# means (K,), and the corrections (K,) that convert the joint log density to the marginal one.
type Imputation = tuple[Ints, Ints, Ints, Floats, Floats]

_scratch_owner = threading.local()  # Identifies the imputation that this thread's scratch memory holds.


class MissingValues:
    """Indices of the missing values in the scored rows, ordered by row.

    Parameters
    ----------
    missing_mask : ndarray of bool, shape (D, N)
        Which values are missing.
    incomplete_rows : ndarray of int
        Packed indices of the scored rows that have missing values.
    block_size : int
        Number of rows that the density kernels process at a time.
    """

    def __init__(self, missing_mask: Bools, incomplete_rows: Ints, block_size: int) -> None:
        column_count, row_count = missing_mask.shape
        positions, self.columns = np.divmod(np.flatnonzero(missing_mask.T[incomplete_rows]), column_count)
        counts = np.bincount(positions)
        self.rows = incomplete_rows[positions]
        self.block_offsets = self.rows.searchsorted(np.arange(0, row_count + block_size, block_size))
        self.row_offsets = np.append(0, counts.cumsum())
        self.max_per_row = int(counts.max())


class GaussianConditionals:
    """Each state's conditional distribution of missing values given the observed ones.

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
        variances = 1 / (factors.precision[:, :, 0] if is_diagonal else factors.precision.diagonal(axis1=1, axis2=2))
        self._state_count, column_count = variances.shape
        self._is_diagonal = is_diagonal
        self._is_collinear = bool((np.vecdot(factors.root, factors.root) > _MAX_VARIANCE_RATIO * variances).any())
        # Where Σ⁻¹ is too imprecise, inner products use the columns of L⁻¹ instead.
        metric = factors.whitening if self._is_collinear else factors.precision
        by_state = affine.mT, factors.precision, metric, variances, (LOG_2PI + np.log(variances)) / 2
        # With few states and many columns, products over the columns are vectorized along the columns.
        is_wide = (
            not is_diagonal
            and self._state_count <= WIDTH
            and self._state_count * (1 + column_count // WIDTH) * 3 <= column_count
        )
        by_column = (affine.transpose(1, 2, 0), factors.precision.T) if is_wide else (_EMPTY, _EMPTY)
        self._tables = tuple(_transpose_with_padding(table) for table in (*by_state, *by_column))

    def impute_values(self, design: Design, missing: MissingValues) -> Imputation:
        """Compute the conditional means. An E-step requests them twice, and the second call reuses the result.

        Parameters
        ----------
        design : Design
            Regressors, observations and scored mask.
        missing : MissingValues
            Missing values of the observations.

        Returns
        -------
        Imputation
            Arrays in this thread's scratch memory.
        """
        means, corrections = get_scratch("imputation", 2, len(missing.rows) + WIDTH, self._state_count)
        key = weakref.ref(self), weakref.ref(missing)
        if getattr(_scratch_owner, "key", None) != key:
            self._run_kernel(design, missing, means, corrections, _EMPTY)
            _scratch_owner.key = key
        return missing.block_offsets, missing.columns, missing.rows, means, corrections

    def sum_covariances(self, design: Design, missing: MissingValues, weights: Floats) -> Floats:
        """Compute the weighted sum of the conditional covariances of the missing values.

        Parameters
        ----------
        design : Design
            Regressors, observations and scored mask.
        missing : MissingValues
            Missing values of the observations.
        weights : ndarray, shape (K, N)
            Weight of each row in each state.

        Returns
        -------
        ndarray, shape (K, D, D)
            Only the diagonals, shape (K, D), if Σ is diagonal.
        """
        column_count = len(design[1])
        sums = _transpose_with_padding(np.zeros((len(weights), 1 if self._is_diagonal else column_count, column_count)))
        self._run_kernel(design, missing, weights, weights, sums)
        lower = sums.transpose(2, 0, 1)
        return lower[:, :, 0] if self._is_diagonal else lower + np.tril(lower, -1).mT

    def _run_kernel(
        self, design: Design, missing: MissingValues, means: Floats, corrections: Floats, covariance_sums: Floats
    ) -> None:
        x, y, _ = design
        row_count = 1 if self._is_diagonal else _BASIS + missing.max_per_row * (1 + self._is_collinear)
        min_aligned_row_count = 128 // len(y) + 1
        workspace = get_scratch("conditionals", max(row_count, min_aligned_row_count), len(y), WIDTH)
        indices = missing.row_offsets, missing.columns, missing.rows
        _compute_conditionals(
            x,
            y,
            indices,
            self._tables,
            self._is_diagonal,
            self._is_collinear,
            workspace,
            means,
            corrections,
            covariance_sums,
        )


def _transpose_with_padding(source: Floats) -> Floats:
    """Return the transpose, followed by enough padding that a vector can be loaded at any entry."""
    table = np.zeros(source.size + WIDTH)[:-WIDTH].reshape(source.shape[::-1])
    table[...] = source.T
    return table


@inline
def _compute_dot(table: Floats, i: int, k: int, workspace: Floats, j: int, length: int) -> Lanes:
    """Return Σ_d table[i, d, k:] · workspace[j, d]."""
    total = broadcast_lanes(0)
    for d in range(length):
        total += load_lanes(total, table, (i, d, k)) * load_lanes(total, workspace, (j, d, 0))
    return total


@inline
def _subtract_row(workspace: Floats, target: int, factor: Lanes, source: int, length: int) -> None:
    """Compute workspace[target] −= factor · workspace[source]."""
    for d in range(length):
        value = load_lanes(factor, workspace, (target, d, 0)) - factor * load_lanes(factor, workspace, (source, d, 0))
        store_lanes(workspace, (target, d, 0), value)


@inline
def _orthogonalize_basis(
    columns: Ints, start: int, count: int, precision: Floats, metric: Floats, is_collinear: bool, k: int, work: Floats
) -> None:
    """Run Gram-Schmidt under Σ⁻¹ on the unit vectors of `count` missing columns, and store 1 / (uᵀ Σ⁻¹ u) for each."""
    zero = broadcast_lanes(0)
    image_length = work.shape[1] if is_collinear else 0
    for a in range(count):
        basis, image, column = _BASIS + a, _BASIS + count + a, columns[start + a]
        for c in range(count):
            store_lanes(work, (basis, c, 0), broadcast_lanes(c == a))
        for d in range(image_length):
            store_lanes(work, (image, d, 0), load_lanes(zero, metric, (column, d, k)))
        squared_norm = load_lanes(zero, precision, (column, column, k))
        for b in range(a):
            product = _compute_dot(work, image, 0, work, _BASIS + count + b, image_length)
            for c in range(0 if is_collinear else b + 1):
                entry = load_lanes(zero, metric, (column, columns[start + c], k))
                product += entry * load_lanes(zero, work, (_BASIS + b, c, 0))
            projection = product * load_lanes(zero, work, (_INVERSE_NORM, b, 0))
            squared_norm -= projection * product
            _subtract_row(work, basis, projection, _BASIS + b, b + 1)
            _subtract_row(work, image, projection, _BASIS + count + b, image_length)
        if is_collinear:
            squared_norm = _compute_dot(work, image, 0, work, image, image_length)
        store_lanes(work, (_INVERSE_NORM, a, 0), 1 / squared_norm)


@inline
def _add_covariance(
    columns: Ints, start: int, count: int, variances: Floats, is_diagonal: bool, k: int, work: Floats, sums: Floats
) -> None:
    """Add one row's conditional covariance, times the weight in `work`, to the lower triangle of `sums`."""
    zero = broadcast_lanes(0)
    is_uncorrelated = is_diagonal or count == 1
    weight = load_lanes(zero, work, (_WEIGHT, 0, 0))
    for a in range(count):
        for b in range(a if is_uncorrelated else 0, a + 1):
            covariance = load_lanes(zero, variances, (columns[start + a], k)) if is_uncorrelated else zero
            for c in range(count if is_uncorrelated else a, count):
                product = load_lanes(zero, work, (_BASIS + c, a, 0)) * load_lanes(zero, work, (_BASIS + c, b, 0))
                covariance += product * load_lanes(zero, work, (_INVERSE_NORM, c, 0))
            index = columns[start + a], 0 if is_diagonal else columns[start + b], k
            store_lanes(sums, index, load_lanes(zero, sums, index) + select_where(weight > 0, weight * covariance, 0))


@inline
def _compute_gradients_by_column(
    x: Floats, y: Floats, t: int, missing_columns: Ints, affine: Floats, precision: Floats, work: Floats
) -> None:
    """Store the entries of Σ⁻¹ z at the missing columns of row t, from tables whose last axis is the columns."""
    zero, column_count = broadcast_lanes(0), len(y)
    for d in range(-(-column_count // WIDTH) * WIDTH):
        store_lanes(work, (_WEIGHT, 0, d), load_lanes(0.0, y, (d, t)) if d < column_count else np.nan)
    for k in range(len(affine)):
        for d in range(0, column_count, WIDTH):
            value = load_lanes(zero, work, (_WEIGHT, 0, d))
            residual = value - load_lanes(zero, affine, (k, len(x), d))
            for j in range(len(x)):
                residual -= load_lanes(zero, affine, (k, j, d)) * load_lanes(0.0, x, (j, t))
            store_lanes(work, (_RESIDUAL, 0, d), select_where(value == value, residual, 0))
        for a in range(len(missing_columns)):
            total = zero
            for d in range(0, column_count, WIDTH):
                entries = load_lanes(zero, precision, (k, missing_columns[a], d))
                total += entries * load_lanes(zero, work, (_RESIDUAL, 0, d))
            store_lanes(work, (_GRADIENT, a, k), sum_lanes(total))


@inline
def _store_residuals(x: Floats, y: Floats, t: int, affine: Floats, k: int, work: Floats) -> None:
    """Store the residuals of row t, with 0 for missing values."""
    zero = broadcast_lanes(0)
    for d in range(len(y)):
        value = load_lanes(0.0, y, (d, t))
        residual = value - load_lanes(zero, affine, (d, len(x), k))
        for j in range(len(x)):
            residual -= load_lanes(zero, affine, (d, j, k)) * load_lanes(0.0, x, (j, t))
        store_lanes(work, (_RESIDUAL, d, 0), select_where(value == value, residual, 0))


@inline
def _store_correlated_means(start: int, count: int, k: int, work: Floats, means: Floats) -> None:
    """Store −C Σ⁻¹ z, from the basis and the gradients in `work`."""
    zero = broadcast_lanes(0)
    for a in range(count):
        store_lanes(work, (_RESIDUAL, a, 0), zero)
        product = _compute_dot(work, _BASIS + a, 0, work, _GRADIENT, a + 1)
        _subtract_row(work, _RESIDUAL, product * load_lanes(zero, work, (_INVERSE_NORM, a, 0)), _BASIS + a, a + 1)
    for a in range(count):
        store_lanes(means, (start + a, k), load_lanes(zero, work, (_RESIDUAL, a, 0)))


@kernel
def _compute_conditionals(
    x: Floats,
    y: Floats,
    indices: tuple[Ints, Ints, Ints],
    tables: tuple[Floats, ...],
    is_diagonal: bool,
    is_collinear: bool,
    work: Floats,
    means: Floats,
    corrections: Floats,
    covariance_sums: Floats,
) -> None:
    """Write `means` and `corrections` or, if `covariance_sums` is not empty, add to it with `means` as the weights.

    The missing values of a row get a triangular basis u that is orthogonal under Σ⁻¹. Their conditional covariance
    is then C = Σ u uᵀ / (uᵀ Σ⁻¹ u), and their conditional mean is −C Σ⁻¹ z, where z is 0 at the missing values.
    """
    disable_unrolling()
    row_offsets, columns, rows = indices
    affine, precision, metric, variances, log_normalizers, affine_by_column, precision_by_column = tables
    zero, state_count = broadcast_lanes(0), variances.shape[1]
    is_wide = len(affine_by_column) > 0
    # The last states go first, because their stores extend over the entries of the other states.
    for group in range(-(-state_count // WIDTH)):
        k = (state_count - 1) // WIDTH * WIDTH - group * WIDTH
        store_lanes(work, (_WEIGHT, 0, 0), zero)
        for i in range(len(row_offsets) - 1):
            start, count = row_offsets[i], row_offsets[i + 1] - row_offsets[i]
            t, is_uncorrelated = rows[start], is_diagonal or count == 1
            if not is_uncorrelated:
                _orthogonalize_basis(columns, start, count, precision, metric, is_collinear, k, work)
            if len(covariance_sums):
                for lane in range(min(WIDTH, state_count - k)):
                    store_lanes(work, (_WEIGHT, 0, lane), load_lanes(0.0, means, (k + lane, t)))
                _add_covariance(columns, start, count, variances, is_diagonal, k, work, covariance_sums)
                continue
            if is_wide:
                missing_columns = columns[start : start + count]
                _compute_gradients_by_column(x, y, t, missing_columns, affine_by_column, precision_by_column, work)
            elif not is_diagonal:
                _store_residuals(x, y, t, affine, k, work)
            for a in range(count):
                column = columns[start + a]
                correction = load_lanes(zero, log_normalizers, (column, k))
                if is_wide:
                    gradient = load_lanes(zero, work, (_GRADIENT, a, 0))
                else:
                    gradient = _compute_dot(precision, column, k, work, _RESIDUAL, 0 if is_diagonal else len(y))
                if is_uncorrelated:
                    store_lanes(means, (start + a, k), zero - gradient * load_lanes(zero, variances, (column, k)))
                else:
                    store_lanes(work, (_GRADIENT, a, 0), gradient)
                    if a:
                        inverse_norm = load_lanes(zero, work, (_INVERSE_NORM, a, 0))
                        correction += 0.5 * math.log(inverse_norm / load_lanes(zero, variances, (column, k)))
                store_lanes(corrections, (start + a, k), correction)
            if not is_uncorrelated:
                _store_correlated_means(start, count, k, work, means)


@inline
def store_imputed_values(imputation: Imputation, block: int, start: int, k: int, out: Floats, offset: int) -> None:
    """Write one state's conditional means into a block of residuals.

    Parameters
    ----------
    imputation : Imputation
        Result of `GaussianConditionals.impute_values`.
    block, start, k : int
        Index of the block, packed index of its first row, and state.
    out : ndarray
        Block buffer, with one row per column.
    offset : int
        Row of `out` that holds column 0.
    """
    block_offsets, columns, rows, means, _ = imputation
    for i in range(np.uint64(block_offsets[block]), np.uint64(block_offsets[block + 1])):
        store_lanes(out, (offset + columns[i], rows[i] - start), load_lanes(0.0, means, (i, k)))


@inline
def add_marginal_corrections(imputation: Imputation, block: int, k: int, out: Floats) -> None:
    """Convert one block of a state's joint log densities to marginal ones.

    Parameters
    ----------
    imputation : Imputation
        Result of `GaussianConditionals.impute_values`.
    block, k : int
        Index of the block, and state.
    out : ndarray, shape (K, N)
        Log densities, updated in place.
    """
    block_offsets, _, rows, _, corrections = imputation
    for i in range(np.uint64(block_offsets[block]), np.uint64(block_offsets[block + 1])):
        store_lanes(out, (k, rows[i]), load_lanes(0.0, out, (k, rows[i])) + load_lanes(0.0, corrections, (i, k)))
