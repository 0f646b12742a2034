"""The hidden Markov model recursions over one packed batch in device memory."""

from functools import cached_property
from typing import override

import numpy as np

from latentia.backends.cpu.hmm.forward_backward import link_lanes
from latentia.backends.cpu.hmm.viterbi import link_end_states
from latentia.backends.cuda import posterior_kernels, recursion_kernels
from latentia.backends.cuda.layout import DeviceLayout
from latentia.backends.cuda.runtime import IS_SIMULATED, DeviceArray, copy_to_device, copy_to_host, launch_kernel, xp
from latentia.backends.protocols import HMMPass
from latentia.backends.semirings import MAX_PLUS, SCALED, select_semiring
from latentia.core.arrays import Floats

MAX_STATE_COUNT = 128  # A thread holds two messages, and a lane may need a transfer matrix.
# A chain that has not mixed within this many lanes is linked through its transfer matrices.
MAX_RERUN_COUNT = 2 if IS_SIMULATED else 12


class DevicePass(HMMPass[DeviceArray]):
    """A forward pass, and the quantities that follow from it.

    Each lane first runs from a uniform message, then again from its neighbor's last message until the two agree.

    Parameters
    ----------
    layout : DeviceLayout
        Arrangement of the rows.
    initial : ndarray of shape (K,)
        Initial probabilities.
    matrix : ndarray of shape (K, K)
        Transition probabilities.
    log_densities : device array of shape (K, layout.size)
        Emission log densities. The pass overwrites them.
    is_viterbi : bool, default False
        Whether to maximize over paths in place of summing.
    """

    def __init__(
        self,
        layout: DeviceLayout,
        initial: Floats,
        matrix: Floats,
        log_densities: DeviceArray,
        is_viterbi: bool = False,
    ) -> None:
        self._layout, self._initial, self._matrix = layout, initial, matrix
        self._state_count = state_count = len(initial)
        self._semiring = MAX_PLUS if is_viterbi else select_semiring(matrix)
        with np.errstate(divide="ignore"):
            log_initial = copy_to_device(np.log(initial))
            self._semiring_matrix = matrix if self._semiring == SCALED else np.log(matrix)
        self._likelihoods, self._shifts = log_densities, xp.empty(layout.size)
        rescale = recursion_kernels.compile_rescaling(state_count, self._semiring)
        launch_kernel(rescale, layout.size, log_initial, layout.starts, self._likelihoods, self._shifts)
        self._pointers = xp.empty((state_count, layout.size if is_viterbi else 1), np.uint8)
        self._alpha, self._log_norms = self._run_recursion(is_backward=False)
        self.log_likelihood = float(self.row_log_densities.sum())

    @cached_property
    @override
    def row_log_densities(self) -> DeviceArray:
        return xp.where(self._layout.row_mask, self._shifts + self._log_norms, 0.0)

    @cached_property
    @override
    def weights(self) -> DeviceArray:
        layout, beta = self._layout, self._run_recursion(is_backward=True)[0]
        combine = posterior_kernels.compile_combination(self._state_count, self._semiring)
        arguments = layout.starts, layout.row_mask, self._alpha, beta, self._log_norms
        launch_kernel(combine, layout.size, self._likelihoods, *arguments)
        self._beta = beta
        return self._likelihoods

    @override
    def compute_filtered(self) -> tuple[DeviceArray, DeviceArray]:
        layout = self._layout
        alpha = self._alpha if self._semiring == SCALED else xp.exp(self._alpha)
        predicted = copy_to_device(self._matrix.T) @ alpha[:, : layout.size]
        return alpha[:, layout.lane_count :], xp.where(layout.starts, copy_to_device(self._initial)[:, None], predicted)

    @override
    def compute_pair_probabilities(self) -> DeviceArray:
        size = self.weights.shape[1]
        alpha, matrix = self._alpha[:, None, :size], copy_to_device(self._semiring_matrix)[:, :, None]
        factors = self._beta[:, self._layout.lane_count :]
        if self._semiring == SCALED:
            return alpha * matrix * factors
        return xp.exp(alpha + matrix + factors)

    @override
    def compute_counts(self) -> tuple[Floats, Floats]:
        initial_counts = self.weights.take(self._layout.start_indices, axis=1).sum(axis=1)
        kernel, block_count = posterior_kernels.compile_transition_counts(self._state_count, self._semiring)
        sums = xp.empty((self._state_count, self._state_count, self._layout.count_partial_sums(block_count)))
        matrix = copy_to_device(self._semiring_matrix)
        launch_kernel(
            kernel, block_count * sums.shape[2], matrix, self._alpha, self._beta, self._layout.lane_count, sums
        )
        counts = copy_to_host(sums.sum(axis=2))
        return copy_to_host(initial_counts), counts * self._matrix if self._semiring == SCALED else counts

    @override
    def trace_path(self) -> DeviceArray:
        lane_count = self._layout.lane_count
        predecessors = xp.empty((self._state_count, lane_count), np.uint8)
        launch_kernel(posterior_kernels.map_lane_ends, predecessors.size, self._pointers, predecessors)
        end_states = link_end_states(copy_to_host(predecessors), int(self._alpha[:, -1].argmax()))
        path = xp.empty(self._layout.size, np.int64)
        launch_kernel(posterior_kernels.trace_lanes, lane_count, self._pointers, copy_to_device(end_states), path)
        return path

    def _run_recursion(self, is_backward: bool) -> tuple[DeviceArray, DeviceArray]:
        """Return exact messages (K, size + lanes) and their log norms (size,) in one direction."""
        layout, lane_count = self._layout, self._layout.lane_count
        kernel = recursion_kernels.compile_recursion(self._state_count, self._semiring, is_backward)
        matrix = copy_to_device(self._semiring_matrix.T if is_backward else self._semiring_matrix)
        messages, log_norms = xp.empty((self._state_count, layout.size + lane_count)), xp.empty(layout.size)
        # These views list the lanes in the direction of the recursion.
        order = slice(None, None, -1 if is_backward else 1)
        first_messages, last_messages = (messages[:, :lane_count][:, order], messages[:, -lane_count:][:, order])[order]

        def run_lanes(pending: DeviceArray, is_rerun: bool) -> None:
            arguments = self._likelihoods, layout.starts, messages, log_norms, self._pointers, pending, is_rerun
            launch_kernel(kernel, lane_count, matrix, *arguments)

        first_messages[:] = 1.0 if self._semiring == SCALED else 0.0
        pending = xp.ones(lane_count, bool)
        run_lanes(pending, False)
        for _ in range(MAX_RERUN_COUNT):
            # A lane runs again if the last message of its predecessor has changed.
            pending[order][1:], pending[order][0] = pending[order][:-1].copy(), False
            first_messages[:, 1:] = last_messages[:, :-1]
            run_lanes(pending, True)
            if not pending[order][:-1].any():
                return messages, log_norms

        pending[:] = True
        transfers = np.empty((lane_count, self._state_count, self._state_count))
        with np.errstate(divide="ignore"):
            for state, unit in enumerate(np.eye(self._state_count)):
                first_messages[:] = copy_to_device(unit if self._semiring == SCALED else np.log(unit))[:, None]
                run_lanes(pending, False)
                logs = xp.log(last_messages) if self._semiring == SCALED else last_messages
                transfers[:, state] = copy_to_host((logs + log_norms.reshape(-1, lane_count).sum(axis=0)[order]).T)
        linked = np.zeros((lane_count, self._state_count))
        link_lanes(self._semiring == MAX_PLUS, transfers, linked)
        first_messages[:] = copy_to_device(self._normalize_linked(linked).T)
        run_lanes(pending, False)
        return messages, log_norms

    def _normalize_linked(self, log_messages: Floats) -> Floats:
        """Convert log messages (lanes, K) whose maxima are zero to the normalization of the semiring."""
        if self._semiring != MAX_PLUS:
            log_messages = log_messages - np.log(np.exp(log_messages).sum(axis=1, keepdims=True))
        return np.exp(log_messages) if self._semiring == SCALED else log_messages
