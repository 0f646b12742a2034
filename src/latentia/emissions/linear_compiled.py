"""The `CompiledEmission` role of the Gaussian and autoregressive families."""

from typing import Self, override

import numpy as np

from latentia.backends.cpu.emissions.gaussian import get_block_buffer
from latentia.core.arrays import Floats
from latentia.data.batch import PackedBatch
from latentia.emissions.collapse import MAX_COLLAPSED_VARIANCE
from latentia.emissions.compiled import CompiledEmission
from latentia.emissions.linear import MIN_RELATIVE_VARIANCE, GaussianNoiseEmission, RegressionMoments
from latentia.numerics.regression import DiagonalMoments, Moments
lazy from latentia.backends.cpu.fused import gaussian
lazy from latentia.backends.cpu.fused.em import ITERATE_COUNT, EMKernel
lazy from latentia.backends.cpu.fused.sequence import SequenceKernel

type _SequenceArrays = tuple[Floats, Floats, Floats, bool]


class CompiledGaussianEmission(GaussianNoiseEmission, CompiledEmission["gaussian.GaussianIterates", _SequenceArrays]):
    """Gaussian noise with no fixed entry, in which only the covariances may be tied."""

    @override
    def create_iterates(
        self, batch: PackedBatch
    ) -> tuple[EMKernel[gaussian.GaussianIterates], gaussian.GaussianIterates] | None:
        (design, missing), summary = self._get_design(batch), self._summary
        if missing or summary is None or not isinstance(self.tied, bool):
            return None
        affine, is_spherical = self.affine_coefficients, self.structure == "spherical"
        state_count, column_count, width = shape = self._stored_factors.root.shape
        regressor_count = affine.shape[2] - 1
        size = regressor_count + column_count
        scales = np.zeros((5, size))
        scales[gaussian.SAFE_VARIANCES, :column_count] = 2 * MAX_COLLAPSED_VARIANCE * summary.change_scales
        if (floors := summary.variance_floors) is not None:
            scales[gaussian.FLOORS, :column_count] = floors.max() if is_spherical else floors
        if not self.prior:
            scales[gaussian.MIN_VARIANCES, :column_count] = MIN_RELATIVE_VARIANCE * summary.change_scales
        if regressor_count:
            scales[gaussian.REGRESSOR_MEAN :, :regressor_count] = summary.regressor_mean, summary.regressor_std
        return gaussian.run_gaussian_em, gaussian.GaussianIterates(
            design,
            np.empty((ITERATE_COUNT, *affine.shape)),
            np.empty((ITERATE_COUNT, 4, *shape)),
            np.empty((ITERATE_COUNT, state_count)),
            np.empty((ITERATE_COUNT, state_count)),
            np.empty((ITERATE_COUNT + 1, state_count, size)),
            np.empty((ITERATE_COUNT, state_count, size, regressor_count + 2 if self._is_diagonal else size)),
            summary.prior_scatter.reshape(column_count, width).copy(),
            scales,
            np.zeros(state_count, bool),
            get_block_buffer(2 * size + 1),
            summary.prior_weight,
            self._keeps_empty_states,
            self._is_diagonal,
            is_spherical,
            self.tied,
        )

    @override
    def write_iterate(self, iterates: gaussian.GaussianIterates) -> None:
        root, whitening, precision, iterates.log_det[0] = self._stored_factors
        iterates.affine[0] = self.affine_coefficients
        iterates.matrices[0] = self._sigma.reshape(root.shape), root, whitening, precision

    @override
    def read_iterate(self, iterates: gaussian.GaussianIterates, iterate: int) -> tuple[Self, RegressionMoments]:
        sigma = iterates.matrices[iterate, gaussian.SIGMA].reshape(self._sigma.shape).copy()
        emission = self._replace_arrays(iterates.affine[iterate].copy(), sigma)
        weight, mean, scatter = (
            iterates.weight[iterate].copy(),
            iterates.mean[iterate].copy(),
            iterates.scatter[iterate].copy(),
        )
        if not self._is_diagonal:
            return emission, Moments(weight, mean, scatter)
        regressor_count = iterates.affine.shape[3] - 1
        return emission, DiagonalMoments(
            weight, mean, scatter[:, :, :regressor_count], scatter[:, regressor_count:, -1]
        )

    @override
    def get_sequence_kernel(self) -> tuple[SequenceKernel[_SequenceArrays], _SequenceArrays] | None:
        factors = self._stored_factors
        arrays = self.affine_coefficients, factors.whitening, factors.log_det, self._is_diagonal
        return None if self.input_names else (gaussian.run_gaussian_sequence, arrays)
