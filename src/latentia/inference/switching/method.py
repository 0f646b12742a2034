"""The IMM and Kim filters, and their stream."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import ClassVar, Unpack, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.switching.mixtures import Mixtures
from latentia.core.arrays import DataSource, Floats, Ints, Seed
from latentia.core.errors import ModelError
from latentia.core.validation import create_generator, to_float_array
from latentia.core.values import ValueObject
from latentia.data.dataset import SequenceDataset
from latentia.data.future_times import HISTORY_ROW_COUNT
from latentia.inference.continuous_stream import StreamProgress
from latentia.inference.innovations import Innovations
from latentia.inference.kalman.filter_pass import ImpossibleError
from latentia.inference.protocols import InferenceMethod
from latentia.inference.results import Prediction, Residuals
from latentia.inference.row_window import RowWindow
from latentia.inference.sensor_stream import LaggedRows, SensorStream, override_observation_cov
from latentia.inference.switching import operations
from latentia.inference.switching.filter_pass import Continuation, SwitchingPass
from latentia.inference.switching.protocols import SwitchingSystem
from latentia.inference.switching.results import NormalMixture, SwitchingFiltered, SwitchingSmoothed
from latentia.inference.switching.row_filter import SwitchingRowFilter
from latentia.io.row_buffer import RowBuffer


class SwitchingMethod(ValueObject, InferenceMethod[SwitchingSystem]):
    """The operations of a filter that keeps one Gaussian per regime."""

    is_imm: ClassVar[bool]
    requires_regimes = True

    def __init__(self) -> None:
        pass

    @override
    def log_likelihood(self, model: SwitchingSystem, dataset: SequenceDataset) -> float:
        try:
            return float(SwitchingPass(model, dataset, self.is_imm).run_filter()[0].log_densities.sum())
        except ImpossibleError:
            return -np.inf

    @override
    def filter(self, model: SwitchingSystem, dataset: SequenceDataset) -> SwitchingFiltered:
        return operations.compute_filtered(SwitchingPass(model, dataset, self.is_imm))[0]

    @override
    def smooth(self, model: SwitchingSystem, dataset: SequenceDataset) -> SwitchingSmoothed:
        return operations.compute_smoothed(SwitchingPass(model, dataset, self.is_imm))

    @override
    def predictive(self, model: SwitchingSystem, dataset: SequenceDataset) -> Prediction:
        return operations.compute_prediction(SwitchingPass(model, dataset, self.is_imm))

    @override
    def forecast(
        self, model: SwitchingSystem, past: SequenceDataset, steps: int | None = None, future: DataSource = None
    ) -> Prediction:
        future_rows = model.prepare_future(past, steps, future)
        final = SwitchingPass(model, past, self.is_imm).run_filter()[1]
        return operations.compute_forecast(model, past, future_rows, final)

    @override
    def sample_states(self, model: SwitchingSystem, dataset: SequenceDataset, n: int = 1, seed: Seed = None) -> Floats:
        filter_pass, rng = SwitchingPass(model, dataset, self.is_imm), create_generator(seed)
        draws = rng.standard_normal((n, len(dataset), filter_pass.state_count))
        paths = filter_pass.run_smoother(draws, rng.random((n, len(dataset))))[1]
        return dataset.reorder_paths(paths)

    @override
    def residuals(self, model: SwitchingSystem, dataset: SequenceDataset) -> Residuals:
        distribution = cast(NormalMixture, self.predictive(model, dataset).distribution)
        return Residuals(
            distribution.compute_normal_scores(dataset.to_input_order(dataset.to_floats())), model, dataset
        )

    @override
    def stream(self, model: SwitchingSystem, gate: float | None = None, lag: int | None = None) -> SwitchingStream:
        return SwitchingStream(model, self, gate=gate, lag=lag)

    def compute_innovations(self, model: SwitchingSystem, dataset: SequenceDataset, gate: float | None) -> Innovations:
        """Implement `GatingMethod`. A row is rejected only if it fails the gate under every regime.

        Parameters
        ----------
        model : SwitchingSystem
        dataset : SequenceDataset
        gate : float or None

        Returns
        -------
        Innovations
        """
        return operations.compute_innovations(SwitchingPass(model, dataset, self.is_imm, gate=gate))


class Kim(SwitchingMethod):
    """Kim's filter and smoother for an `lt.SwitchingLinear`, also known as GPB2. It is that model's default.

    Each row takes a Kalman step for each of the K² pairs of the previous and the current regime.

    Examples
    --------
    >>> regimes = [lt.LinearGaussian(1, 1, variance, 1, 0, 1) for variance in (0.01, 25)]
    >>> model = lt.SwitchingLinear(regimes, [[0.9, 0.1], [0.5, 0.5]], [1, 0])
    >>> model.filter([0.0, 0.0, 9.0], method=lt.Kim()).probs.argmax(axis=1)
    array([0, 0, 1])
    """

    saved_type = "Kim"
    is_imm = False


class IMM(SwitchingMethod):
    """The interacting multiple model filter for an `lt.SwitchingLinear`, followed by Kim's smoother.

    Each row mixes the K regimes' estimates and then takes K Kalman steps, so it is faster than `lt.Kim` and slightly
    less accurate.

    Examples
    --------
    >>> regimes = [lt.LinearGaussian(1, 1, variance, 1, 0, 1) for variance in (0.01, 25)]
    >>> model = lt.SwitchingLinear(regimes, [[0.9, 0.1], [0.5, 0.5]], [1, 0])
    >>> model.filter([0.0, 0.0, 9.0], method=lt.IMM()).probs.argmax(axis=1)
    array([0, 0, 1])
    """

    saved_type = "IMM"
    is_imm = True


class SwitchingStream(SensorStream[SwitchingSystem, SwitchingFiltered, Continuation]):
    """The result of `model.stream()` for a switching model. It holds one Gaussian per regime.

    Parameters
    ----------
    model : SwitchingSystem
    method : IMM or Kim
    state : sequence, optional
        The saved state.
    gate, lag, window, **progress
        See `SensorStream`.
    """

    saved_type = "SwitchingStream"

    def __init__(
        self,
        model: SwitchingSystem,
        method: SwitchingMethod,
        state: Sequence[ArrayLike] | None = None,
        gate: float | None = None,
        lag: int | None = None,
        window: Mapping[str, object] | None = None,
        **progress: Unpack[StreamProgress],
    ) -> None:
        super().__init__(model, gate, lag, window, **progress)
        if not isinstance(method, SwitchingMethod):
            raise ModelError(t"A switching stream's {'method':parameter} must be lt.IMM() or lt.Kim(); got {method!r}.")
        self.method, self._state = method, Continuation(model.get_initial_mixture(), np.zeros(1, np.int64), None)
        if self.n_rows:
            self._state = self._deserialize_state(state or ())
        self._fast_path: tuple[RowBuffer, SwitchingRowFilter] | None = None

    @property
    def probs(self) -> Floats:
        """The regime's probabilities given all rows so far, of shape (regimes,)."""
        return np.exp(self._state.states.log_probs[0])

    @property
    def means(self) -> Floats:
        """The state's mean over all regimes, of shape (states,)."""
        return np.asarray(self._create_state_mixture().means[0])

    @property
    def covariances(self) -> Floats:
        """The state's covariance over all regimes, of shape (states, states)."""
        return np.asarray(self._create_state_mixture().covariances[0])

    @override
    def get_arguments(self) -> dict[str, object]:
        return super().get_arguments() | {"method": self.method, "state": self._serialize_state(self._state)}

    @override
    def __repr__(self) -> str:
        probs, means = map(partial(np.array2string, precision=4, separator=", "), (self.probs, self.means))
        return f"SwitchingStream({self.n_rows:,} rows, probs={probs}, means={means})"

    @override
    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_fast_path": None}

    @override
    def _update_buffered(self, rows: DataSource) -> SwitchingFiltered | None:
        if self._fast_path is None or not self._fast_path[0].stage_row(rows):
            return None
        buffer, row_filter = self._fast_path
        if (row := row_filter.filter_row(self._state, buffer.dt, self.n_rows, self._observation_cov)) is None:
            return None
        (out, state), y = row, buffer.data.values.copy()
        if self._window is not None:
            accepted = np.where(out.rejected, np.nan, y)
            self._window = self._extend_window(
                LaggedRows(accepted, buffer.data.inputs, None, np.array([buffer.dt]), self._observation_cov)
            )
        buffer.commit_row()
        self._state, self._get_innovations = state, partial(operations.create_innovations, y, out)
        log_density = out.log_densities[0]
        self.n_rows += 1
        self._step_count += 1
        self.log_likelihood += float(log_density)
        moments = out.means[0], out.covariances[0]
        return SwitchingFiltered(self.model, buffer.layout, *moments, log_density, log_density, out.probs[0])

    @override
    def _update_chunk(self, chunk: SequenceDataset, is_single_row: bool) -> SwitchingFiltered:
        result, self._fast_path = super()._update_chunk(chunk, is_single_row), None
        if is_single_row and self._recent is not None and not self.model.transitions.is_time_varying:
            capacity = 1 if self._recent.times is None else HISTORY_ROW_COUNT
            buffer = RowBuffer(self._recent, 0, self.model.requirements, capacity, "dt" in self.model.row_arguments)
            self._fast_path = buffer, SwitchingRowFilter(self._create_pass(self.model, buffer.data, None, self.gate))
        return result

    def _create_state_mixture(self) -> NormalMixture:
        _, means, roots = (array.swapaxes(0, 1) for array in self._state.states)
        return NormalMixture(self.probs[:, None], means, roots.mT @ roots)

    def _create_pass(
        self, model: SwitchingSystem, dataset: SequenceDataset, state: Continuation | None, gate: float | None = None
    ) -> SwitchingPass:
        return SwitchingPass(model, dataset, self.method.is_imm, state, gate)

    @override
    def _get_column_count(self) -> int | None:
        return self.model.observed_column_count

    @override
    def _run_filter(
        self, model: SwitchingSystem, dataset: SequenceDataset, state: Continuation | None, origins: Ints | None
    ) -> tuple[SwitchingFiltered, Continuation]:
        return operations.compute_filtered(self._create_pass(model, dataset, state))

    @override
    def _run_smoother(
        self, model: SwitchingSystem, dataset: SequenceDataset, state: Continuation | None, origins: Ints | None
    ) -> SwitchingSmoothed:
        return operations.compute_smoothed(self._create_pass(model, dataset, state))

    @override
    def _run_gate(
        self, model: SwitchingSystem, dataset: SequenceDataset, state: Continuation | None, origins: Ints | None
    ) -> Innovations:
        return operations.compute_innovations(self._create_pass(model, dataset, state, self.gate))

    @override
    def _forecast_rows(self, past: SequenceDataset, future: SequenceDataset, origins: Ints) -> Prediction:
        return operations.compute_forecast(self.model, past, future, self._state)

    @override
    def _override_noise(self, covariances: Floats, window: RowWindow) -> SwitchingSystem:
        regimes = tuple(override_observation_cov(regime, covariances, window) for regime in self.model.regimes)
        return cast(SwitchingSystem, cast(ValueObject, self.model).replace_unchecked(regimes=regimes))

    @override
    def _serialize_state(self, state: Continuation) -> list[object]:
        return [*state.states, state.origins, state.last_inputs]

    @override
    def _deserialize_state(self, saved: Sequence[ArrayLike | None]) -> Continuation:
        states = Mixtures._make(to_float_array("state", array) for array in saved[:3])
        shapes = [array.shape for array in self.model.get_initial_mixture()]
        if [array.shape for array in states] != shapes or any(np.isnan(array).any() for array in states):
            raise ModelError(t"A stream's {'state':parameter} must begin with arrays of numbers of shapes {shapes}.")
        last_inputs = None if saved[4] is None else to_float_array("state", saved[4])
        return Continuation(states, np.array(saved[3], np.int64).reshape(1), last_inputs)
