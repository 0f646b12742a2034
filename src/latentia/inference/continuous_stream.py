"""The base class of the Gaussian and particle streams, which track the time index and the time step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypedDict, override

import numpy as np

from latentia.core.arrays import DataSource, Ints
from latentia.core.errors import DataError, ModelError
from latentia.core.validation import validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.data.future_times import HISTORY_ROW_COUNT
from latentia.inference.continuous_results import Filtered
from latentia.inference.results import Prediction
from latentia.inference.stream import BaseStream
from latentia.inference.systems import ContinuousSystem, is_gaussian_system
from latentia.io import recent_rows, stream_input


def copy_rows(dataset: SequenceDataset) -> SequenceDataset:
    """Copy an update's values and inputs, so that a result can read them after the caller has reused its arrays.

    Parameters
    ----------
    dataset : SequenceDataset

    Returns
    -------
    SequenceDataset
    """
    inputs = None if dataset.inputs is None else dataset.inputs.copy()
    return replace(dataset, values=dataset.values.copy(), inputs=inputs)


class StreamProgress(TypedDict, total=False):
    """The arguments of `ContinuousStream` that a subclass passes through."""

    n_rows: int
    log_likelihood: float
    steps: int
    recent: Mapping[str, object] | None


class ContinuousStream[M: ContinuousSystem, R: Filtered](BaseStream[M, R]):
    """A stream of a continuous-state model. A subclass implements `_filter_rows` and `_forecast_rows`.

    Parameters
    ----------
    model, n_rows, log_likelihood, recent
        See `BaseStream`.
    steps : int, default 0
        The time index `t` of the next row. Unlike `n_rows`, it counts skipped time steps.
    """

    def __init__(
        self,
        model: M,
        n_rows: int = 0,
        log_likelihood: float = 0.0,
        steps: int = 0,
        recent: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(model, ContinuousSystem):
            raise ModelError(t"{'model':parameter} must have a continuous state; got {type(model).__name__}.")
        super().__init__(model, n_rows, log_likelihood, recent)
        self._step_count = validate_integer("steps", steps, self.n_rows)

    def forecast(self, steps: int | None = None, *, future: DataSource = None) -> Prediction:
        """Predict the rows that follow those processed so far.

        Parameters
        ----------
        steps : int, optional
            Number of rows to predict.
        future : data, optional
            Times and inputs of the rows to predict.

        Returns
        -------
        Prediction
            The result of `model.forecast` on all rows so far.
        """
        past = self._copy_past()
        return self._forecast_rows(past, self.model.prepare_future(past, steps, future), np.array([self._step_count]))

    @override
    def get_arguments(self) -> dict[str, object]:
        arguments = super().get_arguments()
        recent = arguments.pop("recent")
        return arguments | {"steps": self._step_count, "recent": recent}

    def _filter_rows(self, dataset: SequenceDataset, origins: Ints | None) -> R:
        """Filter new rows and assign the new state. `origins` holds their first `t`, or is None on the first update."""
        raise NotImplementedError

    def _forecast_rows(self, past: SequenceDataset, future: SequenceDataset, origins: Ints) -> Prediction:
        """Predict the rows `future`, whose first `t` is in `origins`."""
        raise NotImplementedError

    @override
    def _get_column_count(self) -> int | None:
        return self.model.observed_column_count if is_gaussian_system(self.model) else None

    @override
    def _read_chunk(self, table: DataSource) -> SequenceDataset:
        chunk = super()._read_chunk(table)
        if self.model.uses_index_times(chunk):
            chunk = stream_input.read_chunk(table, replace(self.model.requirements, requires_time=True), self._recent)
        self.model.validate_data(chunk)
        return chunk

    @override
    def _update_chunk(self, chunk: SequenceDataset, is_single_row: bool) -> R:
        requirements = self.model.requirements
        joined = stream_input.join_chunk(
            self._recent, chunk, self.n_rows, requirements.fills_skipped_steps, requirements.infer_step
        )
        recent = recent_rows.copy_last_rows(joined, 1 if joined.times is None else HISTORY_ROW_COUNT)
        if self._recent is None:
            dataset, origins = joined, None
        else:
            dataset, origins = self._select_new_rows(joined, self._recent, chunk), np.array([self._step_count])
        result = self._filter_rows(dataset, origins)
        self._step_count += len(dataset)
        row_count = dataset.input_row_count
        self._record_update(recent, row_count, result.log_likelihood)
        return result.select_row(0) if is_single_row else result

    def _select_new_rows(
        self, joined: SequenceDataset, recent: SequenceDataset, chunk: SequenceDataset
    ) -> SequenceDataset:
        """Return the rows of `joined` after `recent`: those of `chunk`, and a missing row for each skipped step."""
        has_times = recent.times is not None or chunk.times is not None
        if "dt" in self.model.row_arguments and joined.dt is None and has_times:
            raise DataError("This model reads dt, so either every row of a stream needs its time, or none has one.")
        start = len(recent)
        return replace(
            joined.get_window(start, len(joined)),
            input_positions=None if joined.input_positions is None else joined.input_positions[start:] - start,
            keys=joined.keys,
            index=chunk.index,
            instants=chunk.instants,
        )
