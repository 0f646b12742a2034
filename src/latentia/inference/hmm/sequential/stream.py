"""Incremental filtering under a chain that has no dense matrix."""

from collections.abc import Mapping
from typing import override

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.hmm.online_filter import SUCCESS
from latentia.backends.cpu.hmm.sequential_forward import DENSITY, PREDICTED
from latentia.core.arrays import DataSource, Floats, Seed
from latentia.core.errors import ModelError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.inference.hmm.forecast import find_gap_length
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.inference.hmm.results import Filtered
from latentia.inference.hmm.sequential.filter_state import FilterState
from latentia.inference.hmm.sequential.forecast import SequentialForecaster
from latentia.inference.hmm.stream import HMMStream
from latentia.inference.results import Prediction
from latentia.transitions.edges import EdgeTransitions

type _Fields = Mapping[str, ArrayLike]


class SequentialStream(HMMStream):
    """The result of `HMM.stream` for semi-Markov and sparse transitions. It also retains the ages of the visits.

    Parameters
    ----------
    model, n_rows, log_likelihood, log_probs, recent
        As in `HMMStream`.
    state, origin_state : mapping, optional
        `FilterState.get_fields` at the last row, and at the last complete context.
    """

    saved_type = "SequentialStream"

    def __init__(
        self,
        model: DiscreteStateModel,
        n_rows: int = 0,
        log_likelihood: float = 0.0,
        log_probs: ArrayLike | None = None,
        recent: Mapping[str, object] | None = None,
        state: _Fields | None = None,
        origin_state: _Fields | None = None,
    ) -> None:
        super().__init__(model, n_rows, log_likelihood, log_probs, None, recent)
        if not isinstance(model.transitions, EdgeTransitions) or (n_rows and state is None):
            raise ModelError("This stream needs semi-Markov or sparse transitions, and its saved state.")
        self._edges, parameters = model.transitions.edges, model.hmm_parameters
        self._state = FilterState(parameters) if state is None else FilterState(parameters).restore_fields(state)
        self._origin_state = None if origin_state is None else FilterState(parameters).restore_fields(origin_state)
        # An update advances these, and assigns them only if it succeeds.
        self._pending_state, self._pending_origin_state = self._state, self._origin_state
        self._origin_row = -1

    @override
    def forecast(self, steps: int | None = None, *, future: DataSource = None, seed: Seed = 0) -> Prediction:
        forecaster = SequentialForecaster(self.model, self._copy_past(), {}, steps, future)
        return forecaster.predict_from_states([self._origin_state or self._state], seed)

    @override
    def get_arguments(self) -> dict[str, object]:
        arguments = {name: value for name, value in super().get_arguments().items() if name not in ("origin", "fed")}
        origin_fields = self._origin_state.get_fields() if self._origin_state else None
        return arguments | {"state": self._state.get_fields(), "origin_state": origin_fields}

    @override
    def _update_buffered(self, rows: DataSource) -> Filtered | None:
        self._pending_state, self._origin_row = self._state.copy_state(), -1
        if (result := super()._update_buffered(rows)) is not None:
            self._state = self._pending_state
        return result

    @override
    def _update_chunk(self, chunk: SequenceDataset, is_single_row: bool) -> Filtered:
        result = super()._update_chunk(chunk, is_single_row)
        self._state, self._origin_state = self._pending_state, self._pending_origin_state
        return result

    @override
    def _filter_rows(self, dataset: SequenceDataset, first_row: int) -> Floats:
        gap_length = find_gap_length(self.model.emission, dataset.values)
        self._pending_state, self._pending_origin_state = (
            self._state.copy_state(),
            self._origin_state if gap_length else None,
        )
        self._origin_row = len(dataset) - gap_length - first_row if gap_length else -1
        return super()._filter_rows(dataset, first_row)

    @override
    def _filter_batch(
        self, batch: PackedBatch, log_densities: Floats, log_probs: Floats, is_first: bool, out: Floats
    ) -> int:
        if is_first:
            self._pending_state = FilterState(self.model.hmm_parameters, log_initial=log_probs)
        state, state_count = self._pending_state, len(log_probs)
        self.model.emission.compute_log_densities(batch, log_densities)
        record, start_mask, row = state.allocate_record(len(out)), np.zeros(len(out), bool), 0
        record[:, DENSITY], start_mask[0] = log_densities[:, : len(out)].T, is_first
        if 0 <= self._origin_row < len(out):  # The number of rows before the gap that a forecast must simulate.
            row = self._origin_row
            out[:row, -1] = state.run_rows(self._edges, 0, start_mask, record[:row])
            self._pending_origin_state = state.copy_state()
        self._origin_row -= len(out)
        out[row:, -1] = state.run_rows(self._edges, 0, start_mask[row:], record[row:])
        log_filtered = np.add(record[:, PREDICTED], record[:, DENSITY], out=out[:, 2 * state_count : -1])
        out[:, :state_count], out[:, state_count : 2 * state_count] = np.exp(log_filtered), np.exp(record[:, PREDICTED])
        is_valid = np.isfinite(out[:, -1])
        return SUCCESS if is_valid.all() else int(is_valid.argmin())
