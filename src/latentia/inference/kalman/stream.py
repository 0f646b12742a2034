"""The stream of the Kalman, extended and unscented filters."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Unpack, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.kalman.layout import GaussianStates
from latentia.core.arrays import DataSource, Floats, Ints
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.data.future_times import HISTORY_ROW_COUNT
from latentia.inference.continuous_results import Filtered, Smoothed
from latentia.inference.continuous_stream import StreamProgress
from latentia.inference.innovations import Innovations
from latentia.inference.kalman.filter_pass import FilterPass
from latentia.inference.kalman.results import GaussianFilter, compute_filtered, compute_forecast, compute_smoothed
from latentia.inference.kalman.row_filter import RowFilter
from latentia.inference.kalman.states import build_state, compute_moments, parse_state, serialize_state
from latentia.inference.results import Prediction
from latentia.inference.row_window import RowWindow
from latentia.inference.sensor_stream import LaggedRows, SensorStream, override_observation_cov
from latentia.inference.systems import GaussianSystem, is_gaussian_system
from latentia.io.row_buffer import RowBuffer
from latentia.jit.tracing.captured_values import CaptureSnapshot
lazy from latentia.inference.kalman.gating import compute_innovations


class GaussianStream(SensorStream[GaussianSystem, Filtered, GaussianStates]):
    """The result of `model.stream()` for a Gaussian filter. It holds the state's mean and covariance square root.

    Parameters
    ----------
    model : GaussianSystem
    method : EKF or UKF, optional
        Defaults to the model's.
    state : sequence, optional
        The saved state.
    opening : array_like, optional
        The first rows as [dt, *u, *y], which version 0.1.0 saved while a diffuse state was undetermined.
    gate, lag, window, **progress
        See `SensorStream`.
    """

    saved_type = "GaussianStream"

    def __init__(
        self,
        model: GaussianSystem,
        method: object = None,
        state: Sequence[ArrayLike] | None = None,
        opening: Sequence[ArrayLike] | None = None,
        gate: float | None = None,
        lag: int | None = None,
        window: Mapping[str, object] | None = None,
        **progress: Unpack[StreamProgress],
    ) -> None:
        super().__init__(model, gate, lag, window, **progress)
        resolved = model.resolve_method(method)
        if not is_gaussian_system(model) or not isinstance(resolved, GaussianFilter):
            raise ModelError("A Gaussian stream requires a Gaussian model and a Gaussian filter as its method.")
        self.method, self._filter = method, resolved
        model.require_values()
        self._state = build_state(*model.get_initial_state())
        if opening:
            self._replay_rows(np.array(opening, float).reshape(self._step_count, -1))
        elif state is not None and self.n_rows:
            self._state = self._deserialize_state(state)
        # Only traced functions can go stale. Those of matrices are called on every row.
        self._functions = model.list_traced_functions()
        self._fast_path: tuple[RowBuffer, RowFilter] | None = None
        self._capture_key: Hashable = None  # The result of `_compute_capture_key` that `_fast_path` is valid for.

    @property
    def means(self) -> Floats:
        """The state's mean given all rows so far, of shape (states,). Before any row, the initial mean."""
        return compute_moments(self._state)[0][0]

    @property
    def covariances(self) -> Floats:
        """The state's covariance, of shape (states, states)."""
        return compute_moments(self._state)[1][0]

    @override
    def get_arguments(self) -> dict[str, object]:
        return super().get_arguments() | {"method": self.method, "state": self._serialize_state(self._state)}

    @override
    def __repr__(self) -> str:
        return f"GaussianStream({self.n_rows:,} rows, means={np.array2string(self.means, precision=4, separator=', ')})"

    @override
    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_fast_path": None, "_capture_key": None}

    @override
    def _update_buffered(self, rows: DataSource) -> Filtered | None:
        if self._fast_path is None or (self._functions and self._compute_capture_key() != self._capture_key):
            return None
        buffer, row_filter = self._fast_path
        if not buffer.stage_row(rows):
            return None
        if (row := row_filter.filter_row(self._step_count, buffer.dt, self.n_rows, self._observation_cov)) is None:
            return None
        state, mean, covariance, log_density, get_innovations = row
        if self._window is not None:
            staged = buffer.data
            self._window = self._extend_window(
                LaggedRows(staged.values, staged.inputs, None, np.array([buffer.dt]), self._observation_cov)
            )
        buffer.commit_row()
        self._state = state
        self.n_rows += 1
        self._step_count += 1
        self.log_likelihood += log_density
        result = Filtered(self.model, buffer.layout, mean, covariance, log_density, log_density)  # type: ignore[arg-type]
        self._get_innovations = get_innovations
        return result

    @override
    def _filter_rows(self, dataset: SequenceDataset, origins: Ints | None) -> Filtered:
        self._fast_path = None  # Its buffers are then never overwritten, so results may refer to the state in them.
        return super()._filter_rows(dataset, origins)

    @override
    def _run_filter(
        self, model: GaussianSystem, dataset: SequenceDataset, state: GaussianStates | None, origins: Ints | None
    ) -> tuple[Filtered, GaussianStates]:
        return compute_filtered(self._filter.create_pass(model, dataset, state, origins))

    @override
    def _run_smoother(
        self, model: GaussianSystem, dataset: SequenceDataset, state: GaussianStates | None, origins: Ints | None
    ) -> Smoothed:
        return compute_smoothed(self._filter.create_pass(model, dataset, state, origins))

    @override
    def _run_gate(
        self, model: GaussianSystem, dataset: SequenceDataset, state: GaussianStates | None, origins: Ints | None
    ) -> Innovations:
        return compute_innovations(self._filter.create_pass(model, dataset, state, origins), self.gate)

    @override
    def _override_noise(self, covariances: Floats, window: RowWindow) -> GaussianSystem:
        return override_observation_cov(self.model, covariances, window)

    @override
    def _serialize_state(self, state: GaussianStates) -> list[object]:
        return [*serialize_state(state)]

    @override
    def _deserialize_state(self, saved: Sequence[ArrayLike]) -> GaussianStates:
        return parse_state(saved, self.model.n_states)

    @override
    def _update_chunk(self, chunk: SequenceDataset, is_single_row: bool) -> Filtered:
        capture_key = self._compute_capture_key()
        result = super()._update_chunk(chunk, is_single_row)
        self._capture_key = capture_key
        assert self._recent is not None
        if is_single_row and capture_key is not None:
            reads_dt, capacity = (
                "dt" in self.model.row_arguments,
                1 if self._recent.times is None else HISTORY_ROW_COUNT,
            )
            buffer = RowBuffer(self._recent, 0, self.model.requirements, capacity, reads_dt)
            filter_pass = self._filter.create_pass(self.model, result.data, None, None)
            self._fast_path = buffer, RowFilter(filter_pass, self._state, buffer.data, self.gate)
        return result

    @override
    def _forecast_rows(self, past: SequenceDataset, future: SequenceDataset, origins: Ints) -> Prediction:
        return compute_forecast(self._filter, self.model, past, future, self._state, origins)

    def _replay_rows(self, table: Floats) -> None:
        """Recompute the state and the log-likelihood from rows of [dt, *u, *y]."""
        layout = self._copy_past()
        dt, inputs, y = np.hsplit(table, [1, 1 + len(layout.input_names)])
        named_inputs = inputs if layout.input_names else None, layout.input_names
        dataset = SequenceDataset(
            y, layout.columns, layout.levels, np.array([0, len(y)]), layout.roles, *named_inputs, dt=dt[:, 0]
        )
        self.log_likelihood, self._state, _ = FilterPass(self.model, dataset).run_filter()

    def _compute_capture_key(self) -> Hashable:
        """Return a key that changes with any global or closure that the model's functions read, or None if unknown."""
        if not self._functions:
            return ()
        snapshot = CaptureSnapshot(*self._functions)
        return snapshot.key if snapshot.is_complete else None
