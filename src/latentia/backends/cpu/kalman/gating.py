"""The chi-square gate of the Gaussian filters: a row is filtered again as missing if its NIS is too large."""

import math

import numpy as np

from latentia.backends.cpu.innovations import call_compute_distance
from latentia.backends.cpu.kalman.joint import SystemMatrices, get_stack_index
from latentia.backends.cpu.kalman.kalman_filter import filter_sequences
from latentia.backends.cpu.kalman.layout import (
    FUNCTION_FAILED,
    IMPOSSIBLE,
    SUCCESS,
    DiffuseWorkspace,
    GaussianStates,
    Outputs,
    PropagatorHandle,
    Workspace,
)
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import inline_step, kernel
from latentia.jit.linking import link_kernel
from latentia.jit.row_vectors import copy_entries

_call_filter = link_kernel(filter_sequences)


@kernel(refcount=False)
def gate_sequences(
    y: Floats,
    sequence_offsets: Ints,
    is_continuation: bool,
    model: tuple[SystemMatrices, PropagatorHandle | None, Bools],
    initial: GaussianStates,
    thresholds: Floats,
    out: Outputs,
    innovations: Floats,
    rejected: Bools,
    workspaces: tuple[Workspace, DiffuseWorkspace | None],
    scratch: tuple[Ints, GaussianStates, GaussianStates, Floats],
    views: tuple[Floats, Ints, GaussianStates],
) -> tuple[int, int]:
    """Filter consecutive sequences one row at a time, and reject the rows that fail the gate.

    Parameters
    ----------
    y : ndarray of shape (rows, d)
        Observations. Rejected rows are overwritten with NaN.
    sequence_offsets, is_continuation, model, initial, workspaces
        The arguments of `filter_sequences`.
    thresholds : ndarray of shape (d + 1,)
        The largest accepted NIS, for each number of observed cells.
    out : Outputs
        It must request the predictions.
    innovations, rejected : ndarray of shape (rows, d) and (rows,)
        Outputs.
    scratch : tuple
        Two offsets; two single states, of which the first receives the last row's; and that of `compute_distance`.
    views : tuple
        Read-only views of `y`, those offsets and the first state, which `filter_sequences` is compiled for.

    Returns
    -------
    status, row : int
        `SUCCESS`, or a failure and the row where it occurred.
    """
    (system, propagator, angles), (row_range, state, next_state, factor) = model, scratch
    for s in range(len(sequence_offsets) - 1):
        _copy_state(state, initial, get_stack_index(initial.means, s))
        for t in range(sequence_offsets[s], sequence_offsets[s + 1]):
            row_range[0], row_range[1], rejected[t] = t, t + 1, False
            while True:
                status = _call_filter(
                    views[0], views[1], is_continuation or t > sequence_offsets[s], system, propagator, angles,
                    views[2], next_state, out, t * 0, workspaces[0], workspaces[1],
                )[1]  # fmt: skip
                if status == FUNCTION_FAILED or rejected[t]:
                    break
                for j in range(y.shape[1]):
                    error = y[t, j] - out.predicted[t, j]
                    innovations[t, j] = error - 2 * math.pi * np.rint(error / (2 * math.pi)) if angles[j] else error
                distance, cell_count = call_compute_distance(innovations[t], out.predicted_observations[t], factor)
                if not (status == IMPOSSIBLE or distance > thresholds[cell_count]):
                    break
                rejected[t] = True
                for j in range(y.shape[1]):
                    y[t, j] = math.nan
            if status != SUCCESS:
                return status, t
            _copy_state(state, next_state, t * 0)
    return SUCCESS, 0


@inline_step
def _copy_state(target: GaussianStates, source: GaussianStates, index: int) -> None:
    copy_entries(target.means, source.means[index], target.means.size)
    copy_entries(target.roots, source.roots[index], target.roots.size)
    copy_entries(target.coefficients, source.coefficients[index], target.coefficients.size)
    target.coefficient_counts[0] = source.coefficient_counts[index]
