"""Incremental filtering of one sequence under an HMM."""

import math
from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.hmm.online_filter import NEEDS_LOG_MATRICES, SUCCESS, run_online_filter
from latentia.core.arrays import Array, DataSource, Floats, Seed
from latentia.core.errors import ModelError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.inference.hmm.forecast import MAX_GAP_LENGTH, Forecaster, find_gap_length
from latentia.inference.hmm.forward_backward import create_row_error
from latentia.inference.hmm.parameters import stack_matrices
from latentia.inference.hmm.prediction import report_states
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.inference.hmm.results import Filtered
from latentia.inference.hmm.simulation_rows import find_feedback_inputs
from latentia.inference.hmm.tiles import split_into_chunks
from latentia.inference.results import Prediction
from latentia.inference.stream import BaseStream
from latentia.io import recent_rows, stream_input
from latentia.io.row_buffer import RowBuffer
from latentia.io.snapshots import snapshot_for_display
from latentia.jit.simd import MAX_WIDTH
from latentia.numerics.histories import sum_histories
from latentia.numerics.special import safe_log

_NO_LOG_MATRICES = np.empty((0, 0, 0))
_RETAINED_TIME_COUNT = 8  # A forecast infers the sampling interval from this many times.


class HMMStream(BaseStream[DiscreteStateModel, Filtered]):
    """The result of `HMM.stream`. It retains the state distribution and the few rows that the model reads back.

    Parameters
    ----------
    model : DiscreteStateModel
        The model. The other arguments restore a saved stream.
    n_rows, log_likelihood, recent
        As in `BaseStream`.
    log_probs : array_like of shape (K,), optional
        Log filtered probabilities of the last row.
    origin : array_like of shape (K,), optional
        The same at the last complete context, if rows with missing cells follow it.
    fed : mapping, optional
        Feedback inputs: column index by input index.
    """

    saved_type = "HMMStream"

    def __init__(
        self,
        model: DiscreteStateModel,
        n_rows: int = 0,
        log_likelihood: float = 0.0,
        log_probs: ArrayLike | None = None,
        origin: ArrayLike | None = None,
        recent: Mapping[str, object] | None = None,
        fed: Mapping[int, int] | None = None,
    ) -> None:
        self._chain = chain = model.history_model
        log_initial, state_count = chain.hmm_parameters.log_initial, chain.n_states
        super().__init__(model, n_rows, log_likelihood, recent)
        # Logarithms let a state recover after its probability has underflowed.
        self._log_probs = log_initial.copy() if log_probs is None else _validate_log_probs(log_probs, state_count)
        self._origin_log_probs = None if origin is None else _validate_log_probs(origin, state_count)
        self._feedback_inputs = dict(fed or {})
        self._row_buffer: RowBuffer | None = None
        self._row_log_densities = np.empty((state_count, MAX_WIDTH))
        self._constant_matrices: Floats | None = None
        self._constant_log_matrices = _NO_LOG_MATRICES
        if self._recent is not None:
            model.emission.validate_data(self._recent)
            self._row_buffer = self._create_row_buffer(self._recent)

    @property
    def probs(self) -> Floats:
        """P(state | all rows so far), of shape (K,). Before any row, it is the initial distribution."""
        return sum_histories(np.exp(self._log_probs), self.model.n_states)

    def forecast(self, steps: int | None = None, *, future: DataSource = None, seed: Seed = 0) -> Prediction:
        """Forecast from all rows so far.

        Parameters
        ----------
        steps, future, seed
            As in `HMM.forecast`.

        Returns
        -------
        Prediction
            Distribution of the future rows.
        """
        forecaster = Forecaster(self._chain, self._copy_past(), self._feedback_inputs, steps, future)
        log_probs = self._log_probs if self._origin_log_probs is None else self._origin_log_probs
        return report_states(self.model, forecaster.create_prediction(np.exp(log_probs)[None], seed))

    @override
    def get_arguments(self) -> dict[str, object]:
        arguments = super().get_arguments()
        state = {"log_probs": self._log_probs, "origin": self._origin_log_probs, "recent": arguments.pop("recent")}
        return arguments | state | {"fed": self._feedback_inputs}

    @override
    def __repr__(self) -> str:
        return f"HMMStream({self.n_rows:,} rows, probs={np.array2string(self.probs, precision=4, separator=', ')})"

    @override
    def __getstate__(self) -> dict[str, object]:
        """Share neither the row buffer nor the retained rows that it overwrites with a copy of the stream."""
        return self.__dict__ | {"_row_buffer": None, "_recent": deepcopy(self._recent)}

    @override
    def _get_column_count(self) -> int | None:
        return self.model.emission.n_columns

    @override
    def _read_chunk(self, table: DataSource) -> SequenceDataset:
        chunk = super()._read_chunk(table)
        self.model.emission.validate_data(chunk)
        return chunk

    @override
    def _update_buffered(self, rows: DataSource) -> Filtered | None:
        if (row_buffer := self._row_buffer) is None or not row_buffer.stage_row(rows):
            return None
        dataset, max_lag, state_count = row_buffer.data, row_buffer.max_lag, len(self._log_probs)
        dataset.first_row_number = self.n_rows - max_lag
        batch, out = _LastRowBatch(dataset, max_lag, max_lag + 1, 1, max_lag), np.empty((1, 3 * state_count + 1))
        if self._filter_batch(batch, self._row_log_densities, self._log_probs, False, out) != SUCCESS:
            return None  # `_update_chunk` raises the error.
        row = out[0]
        log_density = row.item(-1)
        self._log_probs = row[2 * state_count : -1]
        self.n_rows += 1
        self.log_likelihood += log_density
        row_buffer.commit_row()
        probs, predicted = row[:state_count], row[state_count : 2 * state_count]
        if self._chain is not self.model:
            probs, predicted = (sum_histories(values, self.model.n_states) for values in (probs, predicted))
        return Filtered(self.model, row_buffer.layout, probs, predicted, log_density, log_density)

    @override
    def _update_chunk(self, chunk: SequenceDataset, is_single_row: bool) -> Filtered:
        model, state_count = self.model, self._chain.n_states
        earlier = self._recent
        if earlier is not None and model.max_lag and earlier.levels != chunk.levels:
            earlier, chunk = _unify_levels(earlier, chunk)
        dataset = stream_input.join_chunk(earlier, chunk, self.n_rows)
        retained_count = 0 if self._recent is None else len(self._recent)
        out = self._filter_rows(dataset, retained_count)
        log_probs, log_likelihood = out[:, 2 * state_count : -1], math.fsum(out[:, -1].tolist())
        gap_length = find_gap_length(model.emission, dataset.values) or 0
        feedback_inputs = find_feedback_inputs(model, chunk)
        if retained_count:  # An input is feedback only if it has equaled its column in every update.
            feedback_inputs = dict(feedback_inputs.items() & self._feedback_inputs.items())
        needed_count = max(model.max_lag + gap_length, 1 if dataset.times is None else _RETAINED_TIME_COUNT)
        recent = recent_rows.copy_last_rows(dataset, min(needed_count, MAX_GAP_LENGTH + model.max_lag))

        if not gap_length:
            self._origin_log_probs = None
        elif gap_length <= len(out):
            self._origin_log_probs = self._log_probs if gap_length == len(out) else log_probs[-1 - gap_length].copy()
        self._log_probs, self._feedback_inputs = log_probs[-1].copy(), feedback_inputs
        self._record_update(recent, len(chunk), log_likelihood)
        self._row_buffer = self._create_row_buffer(recent)

        if dataset.input_positions is not None:
            out = out[dataset.input_positions[retained_count:] - retained_count]
        if is_single_row:
            out = out[0]
        probs, predicted = (sum_histories(out[..., i : i + state_count], model.n_states) for i in (0, state_count))
        return Filtered(model, snapshot_for_display(chunk), probs, predicted, out[..., -1].copy()[()], log_likelihood)

    def _filter_rows(self, dataset: SequenceDataset, first_row: int) -> Floats:
        """Return the output of `run_online_filter` for the rows from `first_row` on, or raise for an invalid row."""
        model, state_count, log_probs = self._chain, self._chain.n_states, self._log_probs
        if not self.n_rows and model.hmm_parameters.row_initial:
            log_probs = safe_log(model.hmm_parameters.compute_initial_probs(dataset)[0])
        out = np.empty((len(dataset) - first_row, 3 * state_count + 1))
        for chunk in split_into_chunks(len(out), state_count**2 if model.transitions.is_time_varying else state_count):
            start = first_row + chunk.start
            batch = PackedBatch(dataset, start, first_row + chunk.stop, 1, model.max_lag)
            status = self._filter_batch(batch, np.empty((state_count, batch.size)), log_probs, start == 0, out[chunk])
            if status != SUCCESS:
                is_impossible = out[chunk.start + status, -1] == -np.inf
                raise create_row_error(model.emission, dataset.get_row_number(start + status), is_impossible)
            log_probs = out[chunk.stop - 1, 2 * state_count : -1].copy()
        return out

    def _filter_batch(
        self, batch: PackedBatch, log_densities: Floats, log_probs: Floats, is_first: bool, out: Floats
    ) -> int:
        """Call `run_online_filter`, computing log matrices only if it needs them. `log_densities` is scratch."""
        self._chain.emission.compute_log_densities(batch, log_densities)
        if (matrices := self._constant_matrices) is None:
            unstacked = self._chain.transitions.compute_matrices(batch)
            matrices = stack_matrices(unstacked)
            self._constant_matrices = matrices if unstacked.ndim == 2 else None
        status = run_online_filter(log_probs, is_first, matrices, self._constant_log_matrices, log_densities, out)
        if status != NEEDS_LOG_MATRICES:
            return status
        log_matrices = stack_matrices(self._chain.transitions.compute_log_matrices(batch))
        if self._constant_matrices is not None:
            self._constant_log_matrices = log_matrices
        return run_online_filter(log_probs, is_first, matrices, log_matrices, log_densities, out)

    def _create_row_buffer(self, recent: SequenceDataset) -> RowBuffer | None:
        """Return a buffer for the fast path, or None unless the retained rows are a full, complete context."""
        max_lag, requirements = self.model.max_lag, self.model.requirements
        if len(recent) != max(max_lag, 1 if recent.times is None else _RETAINED_TIME_COUNT):
            return None
        if requirements.input_levels or (max_lag and np.isnan(recent.values).any()):
            return None
        return RowBuffer(recent, max_lag, requirements)


class _LastRowBatch(PackedBatch):
    """The last row of a dataset that holds all of its lags, which makes packing trivial."""

    @override
    def get_inputs(self, names: Sequence[Name], lag: int = 0) -> Floats:
        assert self.dataset.inputs is not None
        all_names, packed = self.dataset.input_names, self.pack_array(self.dataset.inputs, lag)
        return packed if tuple(names) == all_names else packed.take([all_names.index(name) for name in names], axis=0)

    @override
    def pack_array(self, array: Array, lag: int = 0) -> Floats:
        packed = np.empty((array.shape[1], MAX_WIDTH))
        packed.fill(np.nan)
        packed[:, 0] = array[-1 - lag]
        return packed


def _unify_levels(*datasets: SequenceDataset) -> list[SequenceDataset]:
    """Give each text column the same codes in all datasets, so that a lag can read across them."""
    values, levels = [dataset.values.astype(float) for dataset in datasets], list(datasets[0].levels)
    for column in range(len(levels)):
        if all(dataset.levels[column] is None for dataset in datasets):
            continue
        codes: dict[Hashable, int] = {}
        for dataset, array in zip(datasets, values, strict=True):
            observed_mask, names = ~np.isnan(array[:, column]), dataset.levels[column]
            distinct, inverse = np.unique(array[observed_mask, column], return_inverse=True)
            symbols = [value if names is None else names[int(value)] for value in distinct.tolist()]
            array[observed_mask, column] = np.array([codes.setdefault(each, len(codes)) for each in symbols])[inverse]
        levels[column] = tuple(codes)
    return [replace(each, values=array, levels=tuple(levels)) for each, array in zip(datasets, values, strict=True)]


def _validate_log_probs(values: ArrayLike, state_count: int) -> Floats:
    log_probs = np.array(values, float)
    if log_probs.shape != (state_count,) or np.isnan(log_probs).any() or not abs(np.logaddexp.reduce(log_probs)) < 1e-6:
        raise ModelError(
            t"A stream's state must be the logs of {state_count} probabilities that sum to one; got {values!r}."
        )
    return log_probs
