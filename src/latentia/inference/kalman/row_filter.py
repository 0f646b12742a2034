"""The fast path of a Gaussian stream: one row per call, with the kernel's arguments built once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from latentia.backends.cpu.cholesky import factorize_semidefinite
from latentia.backends.cpu.kalman.kalman_filter import filter_sequences
from latentia.backends.cpu.kalman.layout import FUNCTION_FAILED, SUCCESS, GaussianStates, Outputs
from latentia.backends.cpu.kalman.workspace import EMPTY, NO_RECORD_INDEX, as_readonly, flatten_system
from latentia.core.arrays import Floats
from latentia.data.dataset import SequenceDataset
from latentia.inference.innovations import Innovations, get_gate_thresholds
from latentia.inference.kalman.filter_pass import FilterPass, raise_for_status
from latentia.jit.numba_internals import specialize_kernel
from latentia.numerics.angles import wrap_angles
lazy from latentia.backends.cpu.innovations import compute_distance

# The machine code of `filter_sequences` for linear (True) and nonlinear models. Dispatch would take longer than a row.
_KERNELS: dict[bool, Callable[..., tuple[float, int, int, int]]] = {}


class RowFilter:
    """Filters the row that a `RowBuffer` has staged.

    Parameters
    ----------
    filter_pass : FilterPass
        A completed pass over the preceding rows.
    state : GaussianStates
        Its final state.
    row : SequenceDataset
        One row, whose values and inputs the caller overwrites before each call. A rejected row becomes missing.
    gate : float or None

    Attributes
    ----------
    outputs : Outputs
        The kernel's outputs for the latest row.
    """

    def __init__(
        self, filter_pass: FilterPass, state: GaussianStates, row: SequenceDataset, gate: float | None
    ) -> None:
        n, d, model = filter_pass.state_count, filter_pass.column_count, filter_pass.model
        self._propagator = filter_pass.create_propagator() if filter_pass.create_propagator else None
        self._matrices = model.create_row_matrices(row)
        self._is_time_invariant, self._inputs = model.is_time_invariant, row.inputs
        self._row_arguments = np.zeros(2 + len(row.input_names))
        handle = None
        if self._propagator is not None:
            handle = self._propagator.create_handle(self._row_arguments[None])
        self._mean, self._covariance = np.empty(n), np.empty((n, n))
        moments = self._mean[None], self._covariance.reshape(1, -1)
        self._y, self._prediction = row.values[0], np.empty(d * d + d + n)
        self._angles = list(model.observation_angles or ())
        predictions = self._prediction[None, d * d :], self._prediction[None, : d * d], np.empty((1, n * n))
        self.outputs = Outputs._make([EMPTY, *moments, *predictions, EMPTY, NO_RECORD_INDEX, EMPTY])
        self._thresholds, self._factor = get_gate_thresholds(gate, d).tolist(), np.empty((d + 1, d))
        self._noise_root = np.zeros((1, d, d))
        self._system_with_noise = flatten_system(self._matrices.system._replace(observation_root=self._noise_root))
        data = as_readonly(row.values), as_readonly(np.arange(2)), True
        leading = *data, flatten_system(self._matrices.system), handle, filter_pass.angle_mask
        trailing = self.outputs, 0, *filter_pass.allocate_workspaces(state, self._propagator, False)
        # Two state buffers alternate, so a row that fails leaves the current state intact.
        front, back = state.map_arrays(np.copy), state.map_arrays(np.copy)
        self._calls = [
            ((*leading, initial.map_arrays(as_readonly), final, *trailing), final)
            for initial, final in ((front, back), (back, front))
        ]
        if (handle is None) not in _KERNELS:
            _KERNELS[handle is None] = specialize_kernel(filter_sequences, self._calls[0][0])
        self._kernel = _KERNELS[handle is None]

    def filter_row(
        self, t: int, dt: float, row_number: int, observation_cov: Floats | None
    ) -> tuple[GaussianStates, Floats, Floats, float, Callable[[], Innovations]] | None:
        """Advance the state by the staged row.

        Parameters
        ----------
        t : int
            Time index.
        dt : float
            Time since the previous row.
        row_number : int
            The row's number in the user's data, for an error message.
        observation_cov : ndarray of shape (1, d, d), or None
            Replaces the model's.

        Returns
        -------
        tuple or None
            The new state, its mean and covariance, the log density, and a function that returns the innovations.
            None, with the state unchanged, if the row needs the general path.
        """
        if not (self._is_time_invariant or self._matrices.load_row(t, dt, self._inputs, row_number)):
            return None
        if self._propagator is not None:
            self._row_arguments[0], self._row_arguments[1] = t, dt
            if self._inputs is not None:
                self._row_arguments[2:] = self._inputs[0]
        arguments, state = self._calls[0]
        if observation_cov is not None:
            if observation_cov.shape != self._noise_root.shape or factorize_semidefinite(
                observation_cov, self._noise_root
            ):
                return None
            arguments = (*arguments[:3], self._system_with_noise, *arguments[4:])
        log_density, status, _, _ = self._kernel(*arguments)
        observed, is_rejected = self._y.tobytes(), False  # Bytes are the cheapest copy.
        if self._thresholds and status == SUCCESS and (is_rejected := self._is_outside_gate()):
            self._y.fill(np.nan)
            log_density, status, _, _ = self._kernel(*arguments)
        if status == FUNCTION_FAILED:
            raise_for_status(status, row_number, self._propagator)
        if status != SUCCESS:
            return None
        self._calls.reverse()
        get_innovations = partial(_unpack_innovations, observed, self._prediction.tobytes(), self._angles, is_rejected)
        return state, self._mean.copy(), self._covariance.copy(), log_density, get_innovations

    def _is_outside_gate(self) -> bool:
        errors = _subtract_prediction(self._y, self._prediction, self._angles)
        distance, cell_count = compute_distance(errors, self._prediction[: len(errors) ** 2], self._factor)
        return bool(distance > self._thresholds[cell_count])


def _subtract_prediction(y: Floats, prediction: Floats, angles: list[int]) -> Floats:
    """Return the innovation, from a prediction that holds the observation's covariance and then its mean."""
    errors = y - prediction[len(y) ** 2 : len(y) ** 2 + len(y)]
    for j in angles:
        errors[j] = wrap_angles(errors[j])
    return errors


def _unpack_innovations(observed: bytes, predicted: bytes, angles: list[int], is_rejected: bool) -> Innovations:
    y, prediction = np.frombuffer(observed), np.frombuffer(predicted)
    covariance = prediction[: len(y) ** 2].reshape(1, len(y), len(y)).copy()
    return Innovations(_subtract_prediction(y, prediction, angles)[None], covariance, np.array([is_rejected]))
