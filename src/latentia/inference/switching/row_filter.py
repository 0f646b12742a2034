"""The fast path of a switching stream: one row per call, with the kernel's memory allocated once."""

import numpy as np

from latentia.backends.cpu.cholesky import factorize_semidefinite
from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.kalman_step import UNLOADED
from latentia.backends.cpu.kalman.layout import SUCCESS
from latentia.backends.cpu.switching.forward import RowOutputs, filter_regimes
from latentia.backends.cpu.switching.mixtures import Mixtures
from latentia.core.arrays import Floats
from latentia.inference.innovations import get_gate_thresholds
from latentia.inference.switching.filter_pass import Continuation, SwitchingPass, allocate_mixtures


class SwitchingRowFilter:
    """Filters the row that a `RowBuffer` has staged, for a model with a constant transition matrix.

    Parameters
    ----------
    filter_pass : SwitchingPass
        A pass over one row, whose values and inputs the caller overwrites before each call.
    """

    def __init__(self, filter_pass: SwitchingPass) -> None:
        model, row, d = filter_pass.model, filter_pass.dataset, filter_pass.column_count
        self._pass, self._scratch, self._offsets = filter_pass, filter_pass.allocate_scratch(), np.arange(2)
        self._matrices = [regime.create_row_matrices(row) for regime in model.regimes]
        self._varying_regimes = [k for k, regime in enumerate(model.regimes) if not regime.is_time_invariant]
        self._systems = SystemMatrices._make(map(np.array, zip(*(m.system for m in self._matrices), strict=True)))
        with np.errstate(divide="ignore"):
            self._log_matrices = np.log(model.transitions.get_matrix(), order="C")[None]
        self._thresholds = get_gate_thresholds(filter_pass.gate, d)
        self._no_history = allocate_mixtures(0, filter_pass.regime_count, filter_pass.state_count)

    def filter_row(
        self, state: Continuation, dt: float, row_number: int, observation_cov: Floats | None
    ) -> tuple[RowOutputs, Continuation] | None:
        """Compute the state after the staged row.

        Parameters
        ----------
        state : Continuation
            It is not modified.
        dt, row_number, observation_cov
            See `RowFilter.filter_row`.

        Returns
        -------
        tuple or None
            The row's outputs and the new state, or None if the row needs the general path.
        """
        row, systems, d = self._pass.dataset, self._systems, self._pass.column_count
        for k in self._varying_regimes:
            if not self._matrices[k].load_row(int(state.origins[0]), dt, row.inputs, row_number):
                return None
            for stack, matrix in zip(systems, self._matrices[k].system, strict=True):
                stack[k] = matrix
        if observation_cov is not None:
            root = np.zeros((1, d, d))
            if observation_cov.shape != root.shape or factorize_semidefinite(observation_cov, root):
                return None
            systems = systems._replace(observation_root=root.reshape(1, 1, -1).repeat(len(self._matrices), axis=0))
        self._scratch.layouts[:, 0] = UNLOADED
        states, out = Mixtures._make([a.copy() for a in state.states]), self._pass.allocate_outputs(1, True, True)
        status, _ = filter_regimes(
            row.values.copy(), self._offsets, True, self._pass.is_imm, systems, self._log_matrices, self._thresholds,
            states, self._no_history, out, self._scratch,
        )  # fmt: skip
        return (out, Continuation(states, state.origins + 1, None)) if status == SUCCESS else None
