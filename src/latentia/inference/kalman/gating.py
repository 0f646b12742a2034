"""The innovations of a Gaussian filter, with or without a gate."""

import numpy as np

from latentia.backends.cpu.kalman.gating import gate_sequences
from latentia.backends.cpu.kalman.layout import SUCCESS, GaussianStates, Outputs
from latentia.backends.cpu.kalman.workspace import EMPTY, NO_RECORD_INDEX, allocate_states, as_readonly
from latentia.core.threads import parallel_map
from latentia.inference.innovations import Innovations, get_gate_thresholds
from latentia.inference.kalman.filter_pass import FilterPass, raise_for_status
from latentia.inference.kalman.states import build_state
from latentia.inference.row_window import RowWindow


def compute_innovations(filter_pass: FilterPass, gate: float | None) -> Innovations:
    """Run a pass for its innovations, treating each row that fails the gate as missing.

    Parameters
    ----------
    filter_pass : FilterPass
    gate : float or None

    Returns
    -------
    Innovations
        In the dataset's row order.
    """
    dataset, n, d = filter_pass.dataset, filter_pass.state_count, filter_pass.column_count
    errors, covariances = np.empty((len(dataset), d)), np.empty((len(dataset), d * d))
    rejected = np.empty(len(dataset), bool)
    thresholds = get_gate_thresholds(gate, d) if gate else np.full(d + 1, np.inf)

    def gate_window(window: RowWindow, initial: GaussianStates, is_continuation: bool) -> GaussianStates:
        rows, y = slice(window.start, window.stop), window.rows.to_floats().copy()
        propagator = filter_pass.create_propagator() if filter_pass.create_propagator else None
        predictions = np.empty((len(y), d + n)), covariances[rows], np.empty((len(y), n * n))
        row_range, state = np.zeros(2, np.int64), allocate_states(initial, 1)
        status, row = gate_sequences(
            y, window.rows.sequence_offsets.copy(), is_continuation,
            filter_pass.build_model_arguments(window, propagator), initial.map_arrays(as_readonly), thresholds,
            Outputs._make([EMPTY, EMPTY, EMPTY, *predictions, EMPTY, NO_RECORD_INDEX, EMPTY]), errors[rows],
            rejected[rows], filter_pass.allocate_workspaces(initial, propagator, False),
            (row_range, state, allocate_states(initial, 1), np.empty((d + 1, d))),
            (as_readonly(y), as_readonly(row_range), state.map_arrays(as_readonly)),
        )  # fmt: skip
        if status != SUCCESS:
            raise_for_status(status, window.get_row_number(row), propagator)
        return state

    def gate_group(sequences: tuple[int, int]) -> None:
        start, stop = (int(dataset.sequence_offsets[index]) for index in sequences)
        if (given := filter_pass.initial_states) is None:
            states = build_state(*filter_pass.model.get_initial_state())
        else:
            states = given.map_arrays(lambda array: array[slice(*sequences)])
        for row in range(start, stop, filter_pass.max_window_rows):
            window = RowWindow(dataset, row, min(row + filter_pass.max_window_rows, stop), filter_pass.origins)
            states = gate_window(window, states, row > start or given is not None)

    parallel_map(gate_group, list(filter_pass.iterate_groups()))
    return Innovations(errors, covariances.reshape(-1, d, d), rejected)
