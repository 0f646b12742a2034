"""Densities and weighted moments of y ~ N(A x + c, Σ) in each state, with missing cells marginalized."""

import math
from functools import cache

import numpy as np

from latentia.backends.cuda.runtime import DeviceArray, Kernel, cuda

_LOG_2PI = math.log(2 * math.pi)


@cache
def _compile_residual(column_count: int, regressor_count: int) -> Kernel:
    """Compile z = y − A x − c for one row and state. The device function returns whether no cell is missing."""

    @cuda.jit(device=True)
    def compute_residual(x: DeviceArray, y: DeviceArray, affine: DeviceArray, k: int, t: int, z: DeviceArray) -> bool:
        is_complete = True
        for d in range(column_count):
            value = y[d, t]
            if math.isnan(value):
                is_complete = False
            value -= affine[k, d, regressor_count]
            for j in range(regressor_count):
                value -= affine[k, d, j] * x[j, t]
            z[d] = value
        return is_complete

    return compute_residual


@cache
def _compile_conditioning(size: int) -> Kernel:
    """Compile the elimination of the observed cells of a residual `z`, in which NaN is missing.

    The device function returns their log density. It leaves the conditional means of the missing cells in `z`, and
    their conditional covariance in the flattened `work`, whose other entries are zero.
    """

    @cuda.jit(device=True)
    def condition_on_observed(covariances: DeviceArray, k: int, z: DeviceArray, work: DeviceArray) -> float:
        means = cuda.local.array(size, np.float64)
        for i in range(size):
            means[i] = 0.0
            for j in range(size):
                work[i * size + j] = covariances[k, i, j]
        log_density = 0.0
        for d in range(size):
            if math.isnan(z[d]):
                continue
            variance, innovation = work[d * size + d], z[d] - means[d]
            log_density -= 0.5 * (_LOG_2PI + math.log(variance) + innovation * innovation / variance)
            for i in range(size):
                if i != d and work[i * size + d] != 0.0:
                    gain = work[i * size + d] / variance
                    means[i] += gain * innovation
                    for j in range(size):
                        work[i * size + j] -= gain * work[d * size + j]
                    work[i * size + d] = 0.0
            for j in range(size):
                work[d * size + j] = 0.0
        for d in range(size):
            if math.isnan(z[d]):
                z[d] = means[d]
        return log_density

    return condition_on_observed


@cache
def compile_log_densities(column_count: int, regressor_count: int, has_missing: bool) -> Kernel:
    """Compile the kernel that writes each state's log density, and 0 in rows that are not scored.

    Parameters
    ----------
    column_count, regressor_count : int
        Lengths of y and x.
    has_missing : bool
        Whether a scored row may have missing cells.

    Returns
    -------
    CUDA kernel
        One work item is one packed row.
    """
    compute_residual = _compile_residual(column_count, regressor_count)
    condition_on_observed = _compile_conditioning(column_count)
    work_size = column_count * column_count

    @cuda.jit
    def write_log_densities(
        x: DeviceArray,
        y: DeviceArray,
        scored_mask: DeviceArray,
        affine: DeviceArray,
        covariances: DeviceArray,
        whitening: DeviceArray,
        log_determinants: DeviceArray,
        out: DeviceArray,
    ) -> None:
        z, work = cuda.local.array(column_count, np.float64), cuda.local.array(work_size, np.float64)
        for t in range(cuda.grid(1), out.shape[1], cuda.gridsize(1)):
            for k in range(out.shape[0]):
                log_density = 0.0
                if scored_mask[t]:
                    is_complete = compute_residual(x, y, affine, k, t, z)
                    if has_missing and not is_complete:
                        log_density = condition_on_observed(covariances, k, z, work)
                    else:
                        squares = 0.0
                        for d in range(column_count):
                            whitened = 0.0
                            for e in range(column_count):
                                if e <= d:
                                    whitened += whitening[k, d, e] * z[e]
                            squares += whitened * whitened
                        log_density = -0.5 * (squares + log_determinants[k] + column_count * _LOG_2PI)
                # NaN is inf − inf, from a residual that is too large to square.
                out[k, t] = -math.inf if math.isnan(log_density) else log_density

    return write_log_densities


@cache
def compile_moments(column_count: int, regressor_count: int, has_missing: bool) -> Kernel:
    """Compile the kernel that sums w v vᵀ in each state, where v = (x, residual, 1) − center.

    A missing cell contributes its conditional mean and its conditional covariance.

    Parameters
    ----------
    column_count, regressor_count : int
        Lengths of y and x.
    has_missing : bool
        Whether a scored row may have missing cells.

    Returns
    -------
    CUDA kernel
        It writes the lower triangles, row by row, as (states, entries, partial sums). Each state and partial sum is
        one work item.
    """
    compute_residual = _compile_residual(column_count, regressor_count)
    condition_on_observed = _compile_conditioning(column_count)
    size, work_size = regressor_count + column_count + 1, column_count * column_count
    entry_count = size * (size + 1) // 2

    @cuda.jit
    def sum_moments(
        x: DeviceArray,
        y: DeviceArray,
        scored_mask: DeviceArray,
        affine: DeviceArray,
        covariances: DeviceArray,
        centers: DeviceArray,
        weights: DeviceArray,
        sums: DeviceArray,
    ) -> None:
        z, work = cuda.local.array(column_count, np.float64), cuda.local.array(work_size, np.float64)
        v, totals = cuda.local.array(size, np.float64), cuda.local.array(entry_count, np.float64)
        partial_count = sums.shape[2]
        for item in range(cuda.grid(1), sums.shape[0] * partial_count, cuda.gridsize(1)):
            k, index = item // partial_count, item % partial_count
            for i in range(entry_count):
                totals[i] = 0.0
            for t in range(index, weights.shape[1], partial_count):
                weight = weights[k, t]
                if not (weight > 0.0 and scored_mask[t]):
                    continue
                is_complete = compute_residual(x, y, affine, k, t, z)
                if has_missing and not is_complete:
                    condition_on_observed(covariances, k, z, work)
                    for d in range(column_count):
                        first = (regressor_count + d) * (regressor_count + d + 1) // 2 + regressor_count
                        for e in range(column_count):
                            if e <= d:
                                totals[first + e] += weight * work[d * column_count + e]
                for j in range(regressor_count):
                    v[j] = x[j, t] - centers[k, j]
                for d in range(column_count):
                    v[regressor_count + d] = z[d] - centers[k, regressor_count + d]
                v[size - 1] = 1.0
                for i in range(size):
                    weighted = weight * v[i]
                    for j in range(size):
                        if j <= i:
                            totals[i * (i + 1) // 2 + j] += weighted * v[j]
            for i in range(entry_count):
                sums[k, i, index] = totals[i]

    return sum_moments
