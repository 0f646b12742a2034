"""The results of HMM operations. Each has one row per row of the data, in input order."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np

from latentia.core.arrays import Array, Floats, Ints
from latentia.data.tables import to_frame
from latentia.inference.hmm.protocols import DiscreteStateModel
from latentia.inference.results import Result, create_row_key_columns, create_sequence_columns, get_column_names
from latentia.io.snapshots import require_unchanged


@dataclass(frozen=True, eq=False)
class Filtered(Result):
    """The result of `HMM.filter`.

    Attributes
    ----------
    probs, predicted : ndarray of shape (rows, K)
        P(state | rows up to t) and P(state | rows before t).
    log_densities : ndarray of shape (rows,)
        log p(row | earlier rows), and 0 for a row that is not scored.
    log_likelihood : float
        Their sum.
    """

    probs: Floats
    predicted: Floats
    log_densities: Floats
    log_likelihood: float

    @override
    def get_columns(self) -> dict[str, object]:
        return _create_probability_columns(self.model, self.probs)


@dataclass(frozen=True, eq=False)
class Smoothed(Result):
    """The result of `HMM.smooth`.

    Attributes
    ----------
    probs : ndarray of shape (rows, K)
        P(state | all rows).
    pair_probs : ndarray of shape (rows, K, K) or None
        Entry [t, i, j] is P(state i at the step before row t, and j at row t | all rows). It is zero where a sequence
        starts, so the sum over the rows is the expected count of each transition.
    log_likelihood : float
        Log-likelihood of the data.
    """

    probs: Floats
    pair_probs: Floats | None
    log_likelihood: float

    @override
    def get_columns(self) -> dict[str, object]:
        return _create_probability_columns(self.model, self.probs)


@dataclass(frozen=True, eq=False)
class Decoded(Result):
    """The result of `HMM.decode`.

    Attributes
    ----------
    states : ndarray of shape (rows,)
        State indices of the most probable path.
    log_prob : float
        Joint log probability of that path and the data.
    """

    states: Ints
    log_prob: float

    @override
    def get_columns(self) -> dict[str, object]:
        return {"state": _get_state_names(self.model, self.states)}

    def segments(self) -> Any:
        """Tabulate the runs of one state, by sequence and then in time order.

        Returns
        -------
        dataframe
            `start` is the number of the run's first row, `stop` is one past its last, and `length` counts its rows.
            Data with times adds `start_time` and `end_time`, and several sequences add their keys. A FASTA file adds
            `record`, and the 1-based, inclusive `start_position` and `end_position` within it.
        """
        return to_frame(self.get_segment_columns(keep_time_type=True), self.data.frame_backend)

    def get_segment_columns(self, keep_time_type: bool = False) -> dict[str, object]:
        """Return the columns of `segments`.

        Parameters
        ----------
        keep_time_type : bool, default False
            Whether times keep their zone and dtype, as `to_frame` takes them, in place of plain arrays.

        Returns
        -------
        dict of str to array
            The columns.
        """
        dataset, states = self.data, np.asarray(self.states)
        order, sequence_starts = None, dataset.sequence_offsets[:-1]
        if dataset.input_positions is not None:
            order = np.argsort(dataset.input_positions)
            states, sequence_starts = states[order], dataset.input_positions[order].searchsorted(sequence_starts)
        run_starts = np.union1d(np.flatnonzero(states[1:] != states[:-1]) + 1, sequence_starts)
        lengths = np.diff(run_starts, append=len(states))
        sequence_indices = sequence_starts.searchsorted(run_starts, "right") - 1
        end_rows = np.stack([run_starts, run_starts + lengths - 1])  # The first and the last row of each run.
        if order is not None:
            end_rows = order[end_rows]
        columns: dict[str, object] = {
            "state": _get_state_names(self.model, states[run_starts]),
            "start": end_rows.min(axis=0),
            "stop": end_rows.max(axis=0) + 1,
            "length": lengths,
        }
        if dataset.times is not None:
            require_unchanged(dataset)
            if keep_time_type:
                columns["start_time"], columns["end_time"] = map(dataset.get_output_times, end_rows)
            else:
                columns["start_time"], columns["end_time"] = dataset.to_input_order(dataset.times)[end_rows]
        if dataset.record_names is not None:
            offsets = run_starts - sequence_starts[sequence_indices]
            columns["start_position"], columns["end_position"] = offsets + 1, offsets + lengths
        return _append_columns(create_sequence_columns(dataset, sequence_indices), columns)


@dataclass(frozen=True, eq=False)
class Sample(Result):
    """The result of `HMM.sample`.

    Attributes
    ----------
    states : ndarray of shape (rows,)
        Simulated state indices.
    observations : ndarray of shape (rows, columns)
        Simulated observations.
    """

    states: Ints
    observations: Array

    @override
    def get_columns(self) -> dict[str, object]:
        dataset, columns = self.data, create_row_key_columns(self.data)
        observations = dict(zip(get_column_names(dataset), self.observations.T, strict=True))
        if dataset.inputs is not None:
            inputs = zip(dataset.input_names, dataset.to_input_order(dataset.inputs).T, strict=False)
            columns |= {name: values for name, values in inputs if isinstance(name, str) and name not in observations}
        return _append_columns(columns | observations, {"state": _get_state_names(self.model, self.states)})


def _create_probability_columns(model: DiscreteStateModel, probs: Floats) -> dict[str, object]:
    columns = (probs if probs.ndim > 1 else probs[None]).T  # One row of a stream has no row axis.
    return {f"prob_{name}": column for name, column in zip(model.names, columns, strict=True)}


def _get_state_names(model: DiscreteStateModel, states: Ints) -> Array:
    return states if isinstance(model.states, int) else np.take(np.array(model.names), states)


def _append_columns(user_columns: dict[str, object], columns: dict[str, object]) -> dict[str, object]:
    """Append `columns` to the user's, with a trailing underscore on any name that is already in use."""
    return user_columns | {f"{name}_" if name in user_columns else name: values for name, values in columns.items()}
