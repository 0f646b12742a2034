"""Weighted linear regression from moments: the M-step of linear Gaussian models."""

from dataclasses import dataclass

import numpy as np

from latentia.core.arrays import Bools, Floats


@dataclass
class Moments:
    """Weighted moments of a vector in each of K groups, centered on the group's own mean to avoid cancellation."""

    weight: Floats  # (K,)
    mean: Floats  # (K, m)
    scatter: Floats  # (K, m, m): Σ w (v − mean)(v − mean)ᵀ

    def __add__(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        fraction, difference = other.weight / (weight + (weight == 0)), other.mean - self.mean
        between = (self.weight * fraction)[:, None, None] * (difference[:, :, None] * difference[:, None, :])
        return Moments(weight, self.mean + fraction[:, None] * difference, self.scatter + other.scatter + between)


@dataclass
class DiagonalMoments:
    """The `Moments` of (x, z) without the products between different entries of z."""

    weight: Floats  # (K,)
    mean: Floats  # (K, p + D)
    cross: Floats  # (K, p + D, p): the columns of the scatter that belong to x.
    squares: Floats  # (K, D): the diagonal of the scatter of z.

    def __add__(self, other: DiagonalMoments) -> DiagonalMoments:
        weight, regressor_count = self.weight + other.weight, self.cross.shape[2]
        fraction, difference = (other.weight / (weight + (weight == 0)))[:, None], other.mean - self.mean
        weighted = self.weight[:, None] * fraction * difference
        return DiagonalMoments(
            weight,
            self.mean + fraction * difference,
            self.cross + other.cross + weighted[:, :, None] * difference[:, None, :regressor_count],
            self.squares + other.squares + (weighted * difference)[:, regressor_count:],
        )


def compute_residual_products(moments: Moments | DiagonalMoments, regressor_count: int) -> tuple[Floats, Floats]:
    """Compute the uncentered sums of products on which the gradient of a Gaussian regression depends.

    Parameters
    ----------
    moments : Moments or DiagonalMoments
        Moments of the regressors x and the residuals z.
    regressor_count : int
        Length of x.

    Returns
    -------
    cross_products : ndarray, shape (K, D, regressor_count + 1)
        Σ w z (x, 1)ᵀ.
    squares : ndarray, shape (K, D, D) or (K, D)
        Σ w z zᵀ, or its diagonal for `DiagonalMoments`.
    """
    p = regressor_count
    x, z = moments.mean[:, None, :p], moments.mean[:, p:, None]
    totals = moments.weight[:, None, None] * z
    if isinstance(moments, DiagonalMoments):
        zx, squares = moments.cross[:, p:], moments.squares + (totals * z)[:, :, 0]
    else:
        zx, squares = moments.scatter[:, p:, :p], moments.scatter[:, p:, p:] + totals * z.mT
    return np.concatenate([zx + totals * x, totals], axis=2), squares


def solve_regression(moments: Moments, p: int, fixed_mask: Bools | None, precision: Floats) -> tuple[Floats, Floats]:
    """Regress z on (x, 1). If z is a residual, the result is the change to the current coefficients.

    Parameters
    ----------
    moments : Moments
        Moments of (x, z).
    p : int
        Length of x.
    fixed_mask : ndarray of bool, shape (K, D, p + 1), or None
        Coefficients constrained to zero. The others are then generalized least-squares estimates.
    precision : ndarray, shape (K, D, D)
        Noise precision for the generalized least squares.

    Returns
    -------
    coefficients : ndarray, shape (K, D, p + 1)
        Zero in directions that the data does not determine.
    scatter : ndarray, shape (K, D, D)
        Residual scatter.
    """
    weight, x, z = moments.weight, moments.mean[:, :p], moments.mean[:, p:]
    xx, zx, zz = split_scatter(moments, p)
    if not p and fixed_mask is None:
        return z[:, :, None], zz
    xx, zx, change = _solve_unrestricted(weight, x, z, xx, zx)
    if fixed_mask is not None:
        change[fixed_mask] = 0
        for k in np.flatnonzero(fixed_mask.any(axis=(1, 2)) & ~fixed_mask.all(axis=(1, 2))):
            change[k] = _solve_restricted(weight[k], x[k], z[k], xx[k], zx[k], fixed_mask[k], precision[k])
    return change, _subtract_explained(moments, xx, zx, change)


def solve_diagonal_regression(moments: DiagonalMoments, fixed_mask: Bools | None) -> tuple[Floats, Floats]:
    """Regress each entry of z on (x, 1) separately.

    Parameters
    ----------
    moments : DiagonalMoments
        Moments of (x, z).
    fixed_mask : ndarray of bool, shape (K, D, p + 1), or None
        Coefficients constrained to zero.

    Returns
    -------
    coefficients : ndarray, shape (K, D, p + 1)
    scatter : ndarray, shape (K, D)
        Diagonal of the residual scatter.
    """
    weight, p = moments.weight, moments.cross.shape[2]
    x, z = moments.mean[:, :p], moments.mean[:, p:]
    if not p and fixed_mask is None:
        return z[:, :, None], moments.squares
    xx, zx, change = _solve_unrestricted(weight, x, z, moments.cross[:, :p], moments.cross[:, p:])
    if fixed_mask is not None:
        change[fixed_mask] = 0
        for k, d in np.argwhere(fixed_mask.any(axis=2) & ~fixed_mask.all(axis=2)):
            row = slice(d, d + 1)
            change[k, row] = _solve_restricted(
                weight[k], x[k], z[k, row], xx[k], zx[k, row], fixed_mask[k, row], np.eye(1)
            )
    return change, _subtract_explained(moments, xx, zx, change)


def split_scatter(moments: Moments | DiagonalMoments, p: int) -> tuple[Floats, Floats, Floats]:
    """Split the scatter of (x, z) into its blocks.

    Parameters
    ----------
    moments : Moments or DiagonalMoments
        Moments of (x, z).
    p : int
        Size of x.

    Returns
    -------
    xx, zx, zz : ndarray
        Of shapes (K, p, p), (K, D, p) and (K, D, D). For diagonal moments the last is (K, D).
    """
    if isinstance(moments, DiagonalMoments):
        return moments.cross[:, :p], moments.cross[:, p:], moments.squares
    return moments.scatter[:, :p, :p], moments.scatter[:, p:, :p], moments.scatter[:, p:, p:]


def compute_residual_scatter(moments: Moments | DiagonalMoments, coefficients: Floats) -> Floats:
    """Compute Σ w r rᵀ, or its diagonal, for the residuals r = z − coefficients · (x, 1).

    Parameters
    ----------
    moments : Moments or DiagonalMoments
        Moments of (x, z).
    coefficients : ndarray, shape (K, D, p + 1)
        Any coefficients.

    Returns
    -------
    ndarray, shape (K, D, D) or (K, D)
    """
    xx, zx, _ = split_scatter(moments, coefficients.shape[2] - 1)
    return _subtract_explained(moments, xx, zx, coefficients)


def _subtract_explained(moments: Moments | DiagonalMoments, xx: Floats, zx: Floats, change: Floats) -> Floats:
    """Return the residual scatter. A margin for rounding error keeps that of a perfect fit non-negative."""
    p, weight = xx.shape[1], moments.weight[:, None]
    slopes, zz = change[:, :, :p], split_scatter(moments, p)[2]
    bias = moments.mean[:, p:] - np.matvec(slopes, moments.mean[:, :p]) - change[:, :, p]
    if isinstance(moments, DiagonalMoments):
        return np.asarray(zz - np.vecdot(slopes, 2 * zx - slopes @ xx) + weight * bias**2 + 1e-14 * zz)
    explained = slopes @ (zx - slopes @ xx / 2).mT
    scatter = zz - (explained + explained.mT) + weight[:, None] * (bias[:, :, None] * bias[:, None])
    return np.asarray(scatter + 1e-14 * zz * np.eye(zz.shape[1]))


def _solve_unrestricted(weight: Floats, x: Floats, z: Floats, xx: Floats, zx: Floats) -> tuple[Floats, Floats, Floats]:
    """Return `xx` and `zx` without the constant regressors, and the ordinary least-squares coefficients."""
    # A regressor whose variance is below the rounding error of its mean counts as constant.
    is_varying = xx.diagonal(axis1=1, axis2=2) > 1e-28 * weight[:, None] * x * x
    xx, zx = xx * (is_varying[:, :, None] & is_varying[:, None, :]), zx * is_varying[:, None, :]
    slopes = zx @ invert_semidefinite(xx) if x.shape[1] else zx
    return xx, zx, np.concatenate([slopes, z[:, :, None] - slopes @ x[:, :, None]], axis=2)


def _solve_restricted(
    weight: float, x: Floats, z: Floats, xx: Floats, zx: Floats, fixed_mask: Bools, precision: Floats
) -> Floats:
    """Solve one group's generalized least squares over the free coefficients."""
    rows, columns = np.nonzero(~fixed_mask)
    p = len(x)
    # Where a row's intercept is free, its slopes are solved for on centered x.
    is_centered = ~fixed_mask[:, p]
    regressor_means = np.where(is_centered[rows] & (columns < p), 0, np.append(x, 1)[columns])
    regressor_scatter = np.pad(xx, (0, 1))[np.ix_(columns, columns)]
    normal_matrix = precision[np.ix_(rows, rows)] * (
        regressor_scatter + weight * np.outer(regressor_means, regressor_means)
    )
    target = np.pad(precision @ zx, ((0, 0), (0, 1)))[rows, columns] + weight * (precision @ z)[rows] * regressor_means
    change = np.zeros(fixed_mask.shape)
    if len(rows):
        change[rows, columns] = invert_semidefinite(normal_matrix[None])[0] @ target
    change[:, p] -= is_centered * (change[:, :p] @ x)
    return change


def invert_semidefinite(matrices: Floats) -> Floats:
    """Compute pseudo-inverses, determining the rank after scaling to a unit diagonal.

    Parameters
    ----------
    matrices : ndarray, shape (K, m, m)
        Positive semidefinite matrices.

    Returns
    -------
    ndarray, shape (K, m, m)
    """
    std = np.sqrt(np.maximum(matrices.diagonal(axis1=1, axis2=2), 0))
    scaling = np.divide(1, std, out=np.zeros(std.shape), where=std > 1e-150)[:, :, None]
    eigenvalues, eigenvectors = np.linalg.eigh(matrices * scaling * scaling.mT)
    eigenvectors = eigenvectors * scaling
    return eigenvectors / np.where(eigenvalues > 1e-13, eigenvalues, np.inf)[:, None, :] @ eigenvectors.mT
