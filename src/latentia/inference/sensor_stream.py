"""The base class of the Kalman and switching streams: a gate, noise per update, innovations and fixed-lag smoothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Unpack, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Array, Bools, DataSource, Floats, Ints
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.core.validation import to_finite_array, validate_integer
from latentia.core.values import ValueObject
from latentia.data.dataset import SequenceDataset
from latentia.inference.continuous_results import Filtered, Smoothed
from latentia.inference.continuous_stream import ContinuousStream, StreamProgress, copy_rows
from latentia.inference.innovations import Innovations, validate_gate
from latentia.inference.results import Prediction
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import ContinuousSystem, GaussianSystem
from latentia.io import recent_rows
from latentia.io.data import Data
from latentia.parameters.covariance_roots import compute_covariance_roots

MAX_LAG = 10_000
_MIN_EXCESS_ROWS = 32  # Old rows leave the window in blocks, since each removal is a call of the filter.


class LaggedRows(NamedTuple):
    """Consecutive rows that the fixed-lag smoother can filter again.

    Attributes
    ----------
    values, inputs, times, dt : ndarray or None
        As in `SequenceDataset`. Rejected rows are missing.
    observation_cov : ndarray of shape (rows, d, d), or None
        The noise given with each row, or NaN.
    """

    values: Floats
    inputs: Floats | None
    times: Array | None
    dt: Floats
    observation_cov: Floats | None

    def select_rows(self, rows: slice) -> LaggedRows:
        """Copy a range of rows.

        Parameters
        ----------
        rows : slice

        Returns
        -------
        LaggedRows
        """
        return LaggedRows._make(None if array is None else array[rows].copy() for array in self)


class _Window[S](NamedTuple):
    """The latest rows, and the state before them, which is None if they start at row 0."""

    state: S | None
    origin: int
    row_count: int
    chunks: tuple[LaggedRows, ...]

    def concatenate_chunks(self) -> LaggedRows:
        values, inputs, times, dt, covariances = zip(*self.chunks, strict=True)
        if any(stack is not None for stack in covariances):
            covariances = tuple(
                np.full((*y.shape, y.shape[1]), np.nan) if stack is None else stack
                for y, stack in zip(values, covariances, strict=True)
            )
        columns = values, inputs, times, dt, covariances
        return LaggedRows._make(None if any(a is None for a in parts) else np.concatenate(parts) for parts in columns)


class SensorStream[M: ContinuousSystem, R: Filtered, S](ContinuousStream[M, R]):
    """A stream whose state of type `S` a subclass can filter and smooth from.

    Parameters
    ----------
    model : M
    gate : float, optional
        Probability that a row which follows the model is accepted. A rejected row counts as missing.
    lag : int, optional
        Number of rows between the latest one and `smoothed`.
    window : mapping, optional
        The saved rows of the fixed-lag smoother.
    **progress
        See `ContinuousStream`.
    """

    _state: S

    def __init__(
        self,
        model: M,
        gate: float | None = None,
        lag: int | None = None,
        window: Mapping[str, object] | None = None,
        **progress: Unpack[StreamProgress],
    ) -> None:
        super().__init__(model, **progress)
        self.gate, self.lag = validate_gate(gate), None if lag is None else validate_integer("lag", lag, 0, MAX_LAG)
        self._window: _Window[S] | None = None if lag is None else self._deserialize_window(window)
        self._observation_cov: Floats | None = None  # That of the update in progress.
        self._get_innovations: Callable[[], Innovations] | None = None
        self._latest: R | None = None

    @override
    def update(self, rows: DataSource, *, observation_cov: ArrayLike | None = None) -> R:
        """Filter one row or a chunk of rows. If an exception is raised, the stream is unchanged.

        Parameters
        ----------
        rows : data
            A number, an array with one value per column, or a dict of values is one row. A table is a chunk.
        observation_cov : array_like, optional
            Replaces the model's for these rows: one variance, one per column, a matrix, or a matrix for each row.

        Returns
        -------
        Filtered
            The result of `filter` for these rows. For one row, its arrays have no row axis.
        """
        self._observation_cov = None if observation_cov is None else self._parse_observation_cov(observation_cov)
        result = self._latest = self._update_buffered(rows) or self._update_unbuffered(rows)
        get_smoothed = None if self._window is None else partial(self._smooth_window, self._window)
        result.attach_diagnostics(self._get_innovations, get_smoothed)
        return result

    def predict_to(self, time: object) -> Prediction:
        """Predict the state and the observation at a later time. The stream is unchanged.

        Parameters
        ----------
        time : number or datetime, or a sequence of them
            Of the same kind as the rows' times.

        Returns
        -------
        Prediction
            One row per time, with `state_means` and `state_covariances`.
        """
        if (past := self._copy_past()).times is None:
            raise DataError(t"The stream's rows have no times. Use {Option('steps', code='stream.forecast(steps)')}.")
        name, times = (
            past.get_time_name(),
            list(cast("Sequence[object]", time)) if np.ndim(cast("float", time)) else [time],
        )
        return self.forecast(future=Data({name: times}, time=name))

    @property
    def innovation(self) -> Floats | None:
        """The `innovation` of the latest update's result, or None before any."""
        return None if self._latest is None else self._latest.innovation

    @property
    def innovation_cov(self) -> Floats | None:
        """The `innovation_cov` of the latest update's result, or None before any."""
        return None if self._latest is None else self._latest.innovation_cov

    @property
    def nis(self) -> Floats | None:
        """The `nis` of the latest update's result, or None before any."""
        return None if self._latest is None else self._latest.nis

    @property
    def rejected(self) -> Bools | bool:
        """The `rejected` of the latest update's result, or False before any."""
        return self._latest is not None and self._latest.rejected

    @property
    def smoothed(self) -> Smoothed | None:
        """The state `lag` rows before the latest, given all rows so far. None until there is such a row."""
        if self._window is None:
            raise ModelError(
                t"This stream does not smooth. Create it with {Option('lag', code='model.stream(lag=5)')}."
            )
        return self._smooth_window(self._window)

    @override
    def get_arguments(self) -> dict[str, object]:
        arguments = super().get_arguments() | ({"gate": self.gate} if self.gate else {})
        if (window := self._window) is None:
            return arguments
        saved = None
        if window.chunks:
            rows = window.concatenate_chunks()
            saved = {
                "state": None if window.state is None else self._serialize_state(window.state),
                "rows": recent_rows.serialize_rows(self._prepare_replay(rows, window.origin)[1]),
                "dt": rows.dt,
                "observation_cov": rows.observation_cov,
            }
        return arguments | {"lag": self.lag, "window": saved}

    def _run_filter(self, model: M, dataset: SequenceDataset, state: S | None, origins: Ints | None) -> tuple[R, S]:
        """Filter rows that follow `state`, or that start at row 0 if it is None. Return the last state too."""
        raise NotImplementedError

    def _run_smoother(self, model: M, dataset: SequenceDataset, state: S | None, origins: Ints | None) -> Smoothed:
        raise NotImplementedError

    def _run_gate(self, model: M, dataset: SequenceDataset, state: S | None, origins: Ints | None) -> Innovations:
        raise NotImplementedError

    def _override_noise(self, covariances: Floats, window: RowWindow) -> M:
        """Apply `override_observation_cov` to the model."""
        raise NotImplementedError

    def _serialize_state(self, state: S) -> list[object]:
        raise NotImplementedError

    def _deserialize_state(self, saved: Sequence[ArrayLike]) -> S:
        raise NotImplementedError

    @override
    def _filter_rows(self, dataset: SequenceDataset, origins: Ints | None) -> R:
        dataset = copy_rows(dataset) if origins is None else dataset  # Later chunks are copies already.
        model, state, accepted = self.model, None if origins is None else self._state, dataset
        if (covariances := self._observation_cov) is not None:
            covariances = _expand_to_rows(covariances, dataset)
            model = self._override_noise(covariances, RowWindow.from_start(dataset, origins=origins))
        get_innovations = partial(self._compute_ordered_innovations, model, dataset, state, origins)
        if self.gate:
            innovations = self._run_gate(model, dataset, state, origins)
            accepted = innovations.mask_rejected_rows(dataset)
            get_innovations = partial(innovations.to_input_order, dataset)
        result, state = self._run_filter(model, accepted, state, origins)
        if self._window is not None:
            dt = np.ones(len(dataset)) if dataset.dt is None else dataset.dt
            rows = LaggedRows(accepted.to_floats(), dataset.inputs, dataset.times, dt, covariances)
            self._window = self._extend_window(rows, dataset)
        self._state, self._get_innovations = state, get_innovations
        return (
            result if accepted is dataset and model is self.model else replace(result, model=self.model, data=dataset)
        )

    def _compute_ordered_innovations(
        self, model: M, dataset: SequenceDataset, state: S | None, origins: Ints | None
    ) -> Innovations:
        return self._run_gate(model, dataset, state, origins).to_input_order(dataset)

    def _parse_observation_cov(self, value: ArrayLike) -> Floats:
        """Return a stack of matrices, or of one variance if the number of columns is not known yet."""
        array = to_finite_array("observation_cov", value)
        if array.ndim < 2:
            column_count = len(self._recent.columns) if self._recent and array.size == 1 else array.size
            array = array * np.eye(column_count)
        return array[None] if array.ndim == 2 else array

    def _extend_window(self, rows: LaggedRows, layout: SequenceDataset | None = None) -> _Window[S]:
        """Return the window with a copy of `rows` appended, and without the oldest rows if it has grown too long."""
        assert self._window is not None and self.lag is not None
        state, origin, row_count, chunks = self._window
        window = _Window(state, origin, row_count + len(rows.dt), (*chunks, rows.select_rows(slice(None))))
        if (excess := window.row_count - self.lag - 1) < max(self.lag, _MIN_EXCESS_ROWS):
            return window
        rows = window.concatenate_chunks()
        model, dataset, origins = self._prepare_replay(rows.select_rows(slice(excess)), origin, layout)
        state = self._run_filter(model, dataset, state, origins)[1]
        return _Window(state, origin + excess, self.lag + 1, (rows.select_rows(slice(excess, None)),))

    def _smooth_window(self, window: _Window[S]) -> Smoothed | None:
        assert self.lag is not None
        if window.row_count <= self.lag:
            return None
        model, dataset, origins = self._prepare_replay(window.concatenate_chunks(), window.origin)
        smoothed = self._run_smoother(model, dataset, window.state, origins)
        return replace(smoothed.select_row(-1 - self.lag), model=self.model)

    def _prepare_replay(
        self, rows: LaggedRows, origin: int, layout: SequenceDataset | None = None
    ) -> tuple[M, SequenceDataset, Ints | None]:
        """Return the model, the dataset and the `origins` with which to filter rows of the window again."""
        layout, origins = layout or self._recent, np.array([origin]) if origin else None
        assert layout is not None
        dataset = SequenceDataset(
            rows.values, layout.columns, layout.levels, np.array([0, len(rows.dt)]), layout.roles, rows.inputs,
            layout.input_names, rows.times, rows.dt, time_type=layout.time_type,
        )  # fmt: skip
        if rows.observation_cov is None:
            return self.model, dataset, origins
        return (
            self._override_noise(rows.observation_cov, RowWindow.from_start(dataset, None, origins)),
            dataset,
            origins,
        )

    def _deserialize_window(self, saved: Mapping[str, object] | None) -> _Window[S]:
        if saved is None:
            if self.n_rows:
                raise ModelError(t"A stream with a lag needs its {'window':parameter} once it has seen rows.")
            return _Window(None, 0, 0, ())
        dataset = recent_rows.deserialize_rows(cast("Mapping[str, object]", saved["rows"]))
        (row_count, d), covariances = dataset.values.shape, saved["observation_cov"]
        stack = None if covariances is None else np.array(covariances, float).reshape(row_count, d, d)
        dt = np.array(saved["dt"], float).reshape(row_count)
        state = None if saved["state"] is None else self._deserialize_state(cast("list[ArrayLike]", saved["state"]))
        rows = LaggedRows(dataset.values, dataset.inputs, dataset.times, dt, stack)
        return _Window(state, self._step_count - row_count, row_count, (rows,))


def _expand_to_rows(covariances: Floats, dataset: SequenceDataset) -> Floats:
    """Validate an update's `observation_cov`, and return a matrix for each row, or NaN for a skipped step."""
    d, row_count = len(dataset.columns), dataset.input_row_count
    if covariances.shape[1:] == (1, 1):
        covariances = covariances * np.eye(d)
    if covariances.shape not in ((1, d, d), (row_count, d, d)):
        raise ModelError(
            t"{'observation_cov':parameter} must be a variance, {d} variances, or of shape {(d, d)} or "
            t"{(row_count, d, d)}; got matrices of shape {covariances.shape}."
        )
    compute_covariance_roots(covariances, lambda _: t"{'observation_cov':parameter}")
    expanded = np.full((len(dataset), d, d), np.nan)
    expanded[dataset.to_input_order(np.arange(len(dataset)))] = covariances
    return expanded


def override_observation_cov[G: GaussianSystem](model: G, covariances: Floats, window: RowWindow) -> G:
    """Copy a model with other observation noise on some rows of one sequence.

    Parameters
    ----------
    model : GaussianSystem
    covariances : ndarray of shape (rows, d, d)
        NaN keeps the model's own.
    window : RowWindow
        Those rows. The copy is valid only on them.

    Returns
    -------
    GaussianSystem
    """
    if (is_kept := np.isnan(covariances)).any():
        roots = model.evaluate_matrix("observation_cov", replace(window, matrices={}))
        covariances = np.where(is_kept, roots.mT @ roots, covariances)
    function = _RowCovariances(covariances, int(window.t[0]))
    return cast(G, cast(ValueObject, model).replace_unchecked(observation_cov=function))


@dataclass(frozen=True, eq=False)
class _RowCovariances:
    covariances: Floats
    origin: int

    def __call__(self, t: int) -> Floats:
        return np.asarray(self.covariances[t - self.origin])
