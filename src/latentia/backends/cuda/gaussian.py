"""Gaussian and autoregressive emissions on data in device memory."""

import numpy as np

from latentia.backends.cpu.cholesky import factorize_covariances
from latentia.backends.cuda import gaussian_kernels
from latentia.backends.cuda.layout import DeviceLayout
from latentia.backends.cuda.runtime import DeviceArray, copy_to_device, copy_to_host, launch_kernel, xp
from latentia.core.arrays import Floats

MAX_DESIGN_WIDTH = 32  # Columns plus regressors. Each thread holds a matrix of this size.
_MAX_SQUARED_OFFSET = 1e3  # In variances. Moments about a more distant center lose digits, and are summed again.


class DeviceDesign:
    """Packed observations y and regressors x: lagged observations, lag 1 first, and then inputs.

    Parameters
    ----------
    layout : DeviceLayout
        Arrangement of the rows.
    values : device array of shape (rows, columns)
        Observations. NaN is missing.
    inputs : device array of shape (rows, inputs)
        Finite inputs.
    order : int
        Number of lags.
    """

    def __init__(self, layout: DeviceLayout, values: DeviceArray, inputs: DeviceArray, order: int) -> None:
        self._layout, self._y = layout, layout.pack_rows(values)
        regressors = xp.concatenate([*(xp.roll(values, lag, axis=0) for lag in range(1, order + 1)), inputs], axis=1)
        self._regressor_count = regressors.shape[1]
        self._x = layout.pack_rows(regressors) if self._regressor_count else self._y
        missing_mask = xp.isnan(self._y)
        self.scored_mask = ~missing_mask.all(axis=0)
        if order:  # A row is scored if its lags are complete and none is before the start of its sequence.
            starts = layout.unpack_rows(layout.starts)[:, None]
            crosses_start = xp.concatenate([xp.roll(starts, lag, axis=0) for lag in range(order)], axis=1)
            self.scored_mask &= ~(layout.pack_rows(crosses_start, True).any(axis=0) | xp.isnan(self._x).any(axis=0))
        self._shape = len(self._y), self._regressor_count, bool((missing_mask & self.scored_mask).any())
        self._first_regressors = copy_to_host(self._x[: self._regressor_count, int(self.scored_mask.argmax())])

    def compute_log_densities(self, affine: Floats, covariances: Floats) -> DeviceArray:
        """Compute each state's log density of the observed cells.

        Parameters
        ----------
        affine : ndarray of shape (K, D, regressors + 1)
            Regression coefficients, with the offsets as the last column.
        covariances : ndarray of shape (K, D, D)
            Noise covariances.

        Returns
        -------
        device array of shape (K, size)
            Log densities, and 0 in rows that are not scored.
        """
        factors, out = factorize_covariances(covariances), xp.empty((len(affine), self._layout.size))
        parameters = map(copy_to_device, (affine, covariances, factors.whitening, factors.log_det))
        kernel = gaussian_kernels.compile_log_densities(*self._shape)
        launch_kernel(kernel, self._layout.size, self._x, self._y, self.scored_mask, *parameters, out)
        return out

    def compute_moments(
        self, affine: Floats, covariances: Floats, weights: DeviceArray
    ) -> tuple[Floats, Floats, Floats]:
        """Compute each state's weighted moments of (x, residual).

        Parameters
        ----------
        affine, covariances : ndarray
            As in `compute_log_densities`.
        weights : device array of shape (K, size)
            Posterior state probabilities.

        Returns
        -------
        weight, mean, scatter : ndarray of shapes (K,), (K, m) and (K, m, m)
            The scatter is about the mean.
        """
        centers = np.zeros((len(affine), self._regressor_count + len(self._y)))
        centers[:, : self._regressor_count] = np.nan_to_num(self._first_regressors)
        weight, offsets, scatter = self._sum_moments(affine, covariances, centers, weights)
        if (weight[:, None] * offsets**2 > _MAX_SQUARED_OFFSET * scatter.diagonal(axis1=1, axis2=2)).any():
            centers = centers + offsets
            weight, offsets, scatter = self._sum_moments(affine, covariances, centers, weights)
        return weight, centers + offsets, scatter

    def _sum_moments(
        self, affine: Floats, covariances: Floats, centers: Floats, weights: DeviceArray
    ) -> tuple[Floats, Floats, Floats]:
        state_count, size = len(centers), centers.shape[1] + 1
        rows, columns = np.tril_indices(size)
        sums = xp.empty((state_count, len(rows), self._layout.count_partial_sums(state_count)))
        arguments = self._x, self._y, self.scored_mask, *map(copy_to_device, (affine, covariances, centers))
        kernel = gaussian_kernels.compile_moments(*self._shape)
        launch_kernel(kernel, state_count * sums.shape[2], *arguments, weights, sums)
        products = np.empty((state_count, size, size))
        products[:, rows, columns] = products[:, columns, rows] = copy_to_host(sums.sum(axis=2))
        weight = products[:, -1, -1]
        offsets = products[:, -1, :-1] / (weight + (weight == 0))[:, None]
        return weight, offsets, products[:, :-1, :-1] - weight[:, None, None] * (offsets[:, :, None] * offsets[:, None])
