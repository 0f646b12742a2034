"""Run the covariance-form kernels on a group of sequences. Each result is None where that form is not accurate."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.kalman.covariance_filter import (
    FILTER_MATRIX_COUNT,
    STATUS,
    filter_covariances,
)
from latentia.backends.cpu.kalman.covariance_form import FilterRecords
from latentia.backends.cpu.kalman.covariance_smoother import (
    SMOOTHER_MATRIX_COUNT,
    SmoothedMoments,
    SystemGradients,
    smooth_covariances,
)
from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.workspace import EMPTY, allocate_padded, as_readonly
from latentia.core.arrays import Floats
from latentia.core.errors import LatentiaError
from latentia.core.scratch import get_scratch
from latentia.data.dataset import SequenceDataset
from latentia.inference.kalman.chunks import INITIAL_WARMUP_ROWS, advance_in_chunks, is_worth_splitting
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import LinearSystem
from latentia.jit.row_builder import VECTOR_LENGTH, pad_size
from latentia.jit.small_matrices import BLOCK_SIZE

_EQUATION_BUFFER_ROWS = 32
_MAX_REUSED_SIZE = 1 << 21  # Entries. A thread retains records up to this size, which avoids page faults.
_MIN_STEADY_ROWS = 64
_NO_COUNTS = np.empty(0, np.int64)
_NO_MOMENTS = SmoothedMoments(EMPTY, EMPTY)


class _InaccurateError(LatentiaError):
    """The covariance form would lose too many digits."""


class _FilterState(NamedTuple):
    state: Floats
    equations: Floats


class BufferLayout:
    """Allocates the arrays of the covariance-form kernels.

    Parameters
    ----------
    n, d, k : int
        Numbers of states, of observed columns and of diffuse states.

    Attributes
    ----------
    matrix_shape, equation_shape : tuple of int
        Shapes of one matrix of `work`, and of `equations`.
    row_cost : float
        Approximate nanoseconds per row of the filter.
    """

    def __init__(self, n: int, d: int, k: int) -> None:
        self._n, self._d, self._k = n, d, k
        # An odd number of cache lines per row avoids conflict misses.
        self.matrix_shape = max(n + 3, d) + BLOCK_SIZE, (2 * pad_size(d) + pad_size(n + k + 1)) | VECTOR_LENGTH
        self.equation_shape = k + 3 + d + _EQUATION_BUFFER_ROWS * bool(k), pad_size(k + 1)
        self.row_cost = 40 + 1.5 * (n + d) ** 2

    def allocate_work(self, matrix_count: int) -> Floats:
        """Allocate zeroed scratch.

        Parameters
        ----------
        matrix_count : int

        Returns
        -------
        ndarray of shape (matrix_count, *matrix_shape)
        """
        height, width = self.matrix_shape
        return allocate_padded(matrix_count * height, width).reshape(matrix_count, height, width)

    def allocate_records(self, rows: SequenceDataset | None, has_states: bool = False) -> FilterRecords:
        """Allocate the filter's outputs. Those of one thread may share memory.

        Parameters
        ----------
        rows : SequenceDataset or None
            None if there is no backward pass.
        has_states : bool, default False
            Whether to record the filtered states.

        Returns
        -------
        FilterRecords
        """
        n, d, k, width = self._n, self._d, self._k, pad_size(self._n + self._k + 1)
        if rows is None:
            return FilterRecords(EMPTY, EMPTY, _NO_COUNTS, np.empty((0, k + 1, 0)))
        return FilterRecords(
            _allocate_rows("kalman gains", len(rows) * d, pad_size(d) + width),
            _allocate_rows("kalman states", len(rows) * n, width) if has_states else EMPTY,
            np.empty(len(rows), np.int64),
            np.empty((len(rows.sequence_offsets) - 1, k + 1, pad_size(k + 1))),
        )

    def allocate_gradients(
        self, system: SystemMatrices, needs_dynamics: bool, needs_observation: bool
    ) -> SystemGradients:
        """Allocate the backward pass's zeroed sums.

        Parameters
        ----------
        system : SystemMatrices
        needs_dynamics, needs_observation : bool
            Whether to request the gradients of those two matrices.

        Returns
        -------
        SystemGradients
        """
        n, d, counts = self._n, self._d, list(map(len, system))
        return SystemGradients(
            np.zeros((counts[0] * needs_dynamics, n, pad_size(n))),
            np.zeros((counts[1] * needs_observation, d, pad_size(n))),
            np.zeros((counts[2] + 1, n, pad_size(n))),
            np.zeros((counts[3], d, pad_size(d))),
            np.zeros((counts[4] + 1, n)),
            np.zeros((counts[5], d)),
        )


class CovariancePass:
    """One run of the covariance form over complete sequences.

    Parameters
    ----------
    model : LinearSystem
    group : RowWindow
        The sequences' rows.
    n, d : int
        Numbers of states and of observed columns.
    max_window_rows : int
        The most rows whose matrices the log-likelihood evaluates at once.
    """

    def __init__(self, model: LinearSystem, group: RowWindow, n: int, d: int, max_window_rows: int) -> None:
        self._model, self.group, self._n, self._d, self._max_window_rows = model, group, n, d, max_window_rows
        mean, root, diffuse_mask = model.get_initial_state()
        self._initial = initial = np.empty((n + 1, n + 1))
        initial[:n, :n], initial[:n, n], initial[n, :n] = root, diffuse_mask, mean
        self._layout = BufferLayout(n, d, int(np.count_nonzero(diffuse_mask)))
        self._is_one_sequence = len(group.dataset.sequence_offsets) == 2

    def compute_log_likelihood(self) -> float | None:
        """Compute the log-likelihood, in memory that does not grow with the rows.

        Returns
        -------
        float or None
        """
        with suppress(_InaccurateError):
            return self._run_filter(self._layout.allocate_records(None))
        return None

    def is_smoothing_faster(self) -> bool:
        """Predict whether `smooth_states` succeeds in less time than the square-root form.

        Returns
        -------
        bool
        """
        n, d, model = self._n, self._d, self._model
        if d > n + 1:
            return False
        if not model.is_time_invariant:
            return True
        system, rows = self._get_system(self.group), self.group.rows
        if np.count_nonzero(system.observation_root[0].diagonal()) < d:  # Smoothed variances then cancel to zero.
            return False
        if 3 * np.count_nonzero(system.dynamics) <= n * n or len(rows) < _MIN_STEADY_ROWS * (
            len(rows.sequence_offsets) - 1
        ):
            return True
        # On long runs of complete rows, the square-root form reaches a steady state and skips most of its forward pass.
        sample = rows.get_window(0, min(len(rows), 4096)).to_floats()
        return int(np.count_nonzero(np.isnan(sample))) * _MIN_STEADY_ROWS > len(sample)

    def smooth_states(self, means: Floats, covariances: Floats) -> float | None:
        """Compute the smoothed states.

        Parameters
        ----------
        means, covariances : ndarray
            Outputs of shape (rows, n) and (rows, n²).

        Returns
        -------
        float or None
            The log-likelihood.
        """
        records, row_count = self._layout.allocate_records(self.group.rows, True), len(self.group)
        moments = SmoothedMoments(means, covariances)

        def advance(adjoint: Floats, start: int, stop: int, store: bool) -> tuple[float, Floats]:
            stored = (records, moments) if store else (records._replace(states=EMPTY), _NO_MOMENTS)
            return 0.0, self._run_smoother(row_count - stop, row_count - start, adjoint, *stored, None)

        with suppress(_InaccurateError):
            log_likelihood, adjoint = self._run_filter(records), np.zeros(self._layout.matrix_shape)
            # The rows after the diffuse loadings have decayed can be split among threads.
            tail_count = int(np.count_nonzero(records.mean_counts == 1)) if self._is_one_sequence else 0
            if tail_count:
                adjoint = advance_in_chunks(advance, adjoint, tail_count, self._layout.row_cost, self._are_close)[1]
            if tail_count < row_count:
                advance(adjoint, tail_count, row_count, True)
            return log_likelihood
        return None

    def compute_gradients(self, needs_dynamics: bool, needs_observation: bool) -> tuple[float, SystemGradients] | None:
        """Differentiate the log-likelihood with respect to the group's matrices and the initial state.

        Parameters
        ----------
        needs_dynamics, needs_observation : bool
            Whether to differentiate with respect to those two matrices, which needs the smoothed states.

        Returns
        -------
        tuple of (float, SystemGradients) or None
            The log-likelihood and its gradients, without padding. Those of covariances are symmetric.
        """
        records, n, d = (
            self._layout.allocate_records(self.group.rows, needs_dynamics or needs_observation),
            self._n,
            self._d,
        )
        try:
            log_likelihood = self._run_filter(records)
        except _InaccurateError:
            return None
        sums = self._layout.allocate_gradients(
            self._model.get_flat_system(self.group), needs_dynamics, needs_observation
        )
        self._run_smoother(0, len(self.group), 0.0, records, None, sums)
        noise_sums = sums.dynamics_cov[:, :, :n], sums.observation_cov[:, :, :d]
        noise_gradients = ((total + total.mT) / 4 for total in noise_sums)
        return log_likelihood, SystemGradients._make(
            [sums[0][:, :, :n], sums[1][:, :, :n], *noise_gradients, *sums[4:]]
        )

    def _get_system(self, window: RowWindow) -> SystemMatrices:
        flat, n, d = self._model.get_flat_system(window), self._n, self._d
        stacks = flat[0].reshape(-1, n, n), flat[1].reshape(-1, d, n), flat[2].reshape(-1, n, n)
        return SystemMatrices(*stacks, flat[3].reshape(-1, d, d), flat[4], flat[5])

    def _run_filter(self, records: FilterRecords) -> float:
        group, row_count, n, d = self.group, len(self.group), self._n, self._d
        group_system = self._get_system(group) if len(records.gains) else None  # The backward pass needs all rows.

        def advance(previous: _FilterState | None, first: int, last: int, store: bool) -> tuple[float, _FilterState]:
            work = self._layout.allocate_work(FILTER_MATRIX_COUNT + 1)
            current, total = _FilterState(work[-1], np.empty(self._layout.equation_shape)), 0.0
            patterns = np.empty((2, max(n, d), n + 1), np.int64)
            if first and previous:
                current.state[:], current.equations[:] = previous
            for start in range(first, last, self._max_window_rows):
                stop = min(start + self._max_window_rows, last)
                window, outputs, system = group, records, group_system
                if stop - start < row_count:
                    window = RowWindow(group.dataset, group.start + start, group.start + stop)
                    gains, states = records.gains[start * d if store else len(records.gains) :], records.states
                    outputs = FilterRecords(gains, states[start * n :], records.mean_counts[start:], records.triangles)
                    if system:
                        system = SystemMatrices._make(
                            stack[start:stop] if len(stack) > 1 else stack for stack in system
                        )
                rows = window.rows
                data = as_readonly(rows.to_floats()), as_readonly(rows.sequence_offsets), start > 0, stop == row_count
                total += filter_covariances(
                    *data, system or self._get_system(window), self._initial, *current, work, patterns, outputs
                )
                if not math.isfinite(total):
                    raise _InaccurateError("The covariance form is inaccurate.")
            return total, current._replace(state=current.state.copy())  # A view would keep `work` alive.

        def are_close(actual: _FilterState, expected: _FilterState) -> bool:
            are_complete = actual.state[STATUS, 0] == expected.state[STATUS, 0] == 1
            return bool(are_complete) and self._are_close(actual.state, expected.state)

        if not self._is_one_sequence or not is_worth_splitting(row_count, self._layout.row_cost):
            return advance(None, 0, row_count, True)[0]
        # Speculation needs a state without diffuse loadings, which may take long to decay.
        done_count, (total, state) = INITIAL_WARMUP_ROWS, advance(None, 0, INITIAL_WARMUP_ROWS, True)
        while state.state[STATUS, 0] > 1 and is_worth_splitting(row_count - done_count, self._layout.row_cost):
            value, state = advance(state, done_count, min(4 * done_count, row_count), True)
            total, done_count = total + value, min(4 * done_count, row_count)

        def advance_rest(state: _FilterState, start: int, stop: int, store: bool) -> tuple[float, _FilterState]:
            return advance(state, done_count + start, done_count + stop, store)

        return (
            total + advance_in_chunks(advance_rest, state, row_count - done_count, self._layout.row_cost, are_close)[0]
        )

    def _run_smoother(
        self,
        start: int,
        stop: int,
        adjoint: Floats | float,
        records: FilterRecords,
        moments: SmoothedMoments | None,
        gradients: SystemGradients | None,
    ) -> Floats:
        work, pattern = (
            self._layout.allocate_work(SMOOTHER_MATRIX_COUNT + 1),
            np.empty((self._n, self._n + 1), np.int64),
        )
        work[-1], offsets = adjoint, as_readonly(self.group.rows.sequence_offsets)
        arguments = offsets, start, stop, *self._get_system(self.group)[:2], records, work[-1], work, pattern
        if not smooth_covariances(*arguments, moments, gradients):
            raise _InaccurateError("The covariance form is inaccurate.")
        return work[-1].copy()

    def _are_close(self, actual: Floats, expected: Floats) -> bool:
        """Test whether two symmetric matrices, and the column that follows each, agree to rounding error."""
        n = self._n
        scales, expected = np.sqrt(abs(expected.diagonal()[:n])), expected[:n, : n + 1]
        tolerances = 1e-12 * np.outer(scales, np.append(scales, 1)) + 4e-15 * abs(expected)
        return bool((abs(actual[:n, : n + 1] - expected) <= tolerances).all())


def _allocate_rows(name: str, row_count: int, width: int) -> Floats:
    """Allocate records, with one more block of rows for the transposes that read past the last."""
    shape = row_count + BLOCK_SIZE, width
    return get_scratch(name, *shape) if math.prod(shape) <= _MAX_REUSED_SIZE else allocate_padded(*shape, np.empty)
