"""The covariance-form kernels with their arguments built once, for a fit that runs them many times on short data."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from latentia.backends.cpu.kalman.covariance_filter import FILTER_MATRIX_COUNT, filter_covariances
from latentia.backends.cpu.kalman.covariance_form import FilterRecords
from latentia.backends.cpu.kalman.covariance_smoother import SMOOTHER_MATRIX_COUNT, SystemGradients, smooth_covariances
from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.workspace import as_readonly
from latentia.core.arrays import Bools, Floats, Ints
from latentia.data.dataset import SequenceDataset
from latentia.inference.kalman.covariance_pass import BufferLayout
from latentia.jit.numba_internals import specialize_kernel

# The machine code of each kernel. Dispatch would take as long as a short series.
_KERNELS: dict[object, Callable[..., float]] = {}


class RepeatedPass:
    """Evaluates a linear model whose matrices the caller overwrites between calls. It serves one thread.

    Parameters
    ----------
    rows : SequenceDataset
        Complete sequences in memory.
    system : SystemMatrices
        Not flattened, and in C order. They are not copied.
    diffuse_mask : ndarray of bool, shape (n,)
    needs_dynamics : bool
        Whether to differentiate with respect to the dynamics.

    Attributes
    ----------
    initial_root : ndarray of shape (n, n)
        The root of the initial covariance, as in `InitialState`. It starts as the identity, and the mean is zero.
    """

    def __init__(
        self, rows: SequenceDataset, system: SystemMatrices, diffuse_mask: Bools, needs_dynamics: bool
    ) -> None:
        d, n = system.observation.shape[1:]
        self._rows, self._needs_dynamics = rows, needs_dynamics
        self._layout = layout = BufferLayout(n, d, int(np.count_nonzero(diffuse_mask)))
        initial, self._system = np.eye(n + 1), SystemMatrices._make(map(as_readonly, system))
        initial[:n, n], self.initial_root = diffuse_mask, initial[:n, :n]
        self._offsets, self._work = as_readonly(rows.sequence_offsets), layout.allocate_work(FILTER_MATRIX_COUNT + 1)
        scratch = self._work[-1], np.empty(layout.equation_shape), self._work, np.empty((2, max(n, d), n + 1), np.int64)
        self._arguments = as_readonly(rows.to_floats()), self._offsets, False, True, self._system, initial, *scratch
        self._no_records = layout.allocate_records(None)

    def compute_log_likelihood(self) -> float:
        """Run the filter.

        Returns
        -------
        float
            NaN where the covariance form is inaccurate.
        """
        self._work.fill(0)
        return _run_kernel(filter_covariances, *self._arguments, self._no_records)

    def compute_gradients(self) -> tuple[float, SystemGradients]:
        """Run the filter and the backward pass.

        Returns
        -------
        log_likelihood : float
            NaN where the covariance form is inaccurate.
        sums : SystemGradients
            As the kernel defines them. The next call overwrites them.
        """
        (records, work, pattern, sums), system = self._backward_buffers, self._system
        for array in self._work, work, *sums:
            array.fill(0)
        if math.isfinite(value := _run_kernel(filter_covariances, *self._arguments, records)):
            arguments = self._offsets, 0, len(self._rows), *system[:2], records, work[-1], work, pattern
            _run_kernel(smooth_covariances, *arguments, None, sums)
        return value, sums

    @cached_property
    def _backward_buffers(self) -> tuple[FilterRecords, Floats, Ints, SystemGradients]:
        n, layout = len(self.initial_root), self._layout
        sums = layout.allocate_gradients(self._system, self._needs_dynamics, False)
        records = layout.allocate_records(self._rows, self._needs_dynamics)
        return records, layout.allocate_work(SMOOTHER_MATRIX_COUNT + 1), np.empty((n, n + 1), np.int64), sums


def _run_kernel(kernel: Callable[..., float], *arguments: object) -> float:
    if kernel not in _KERNELS:
        _KERNELS[kernel] = specialize_kernel(kernel, arguments)
    return _KERNELS[kernel](*arguments)
