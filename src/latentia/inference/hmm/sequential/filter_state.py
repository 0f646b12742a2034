"""The state of the sequential forward recursion between two rows."""

import copy
from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from latentia.backends.cpu.hmm.sequential_forward import COUNT, ENTRY, EXIT, FIRST, PREDICTED, run_sequential_forward
from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import validate_integer
from latentia.inference.hmm.parameters import HMMParameters
from latentia.inference.hmm.tiles import split_into_chunks
from latentia.jit.simd import WIDTH
from latentia.transitions.durations import NO_DURATIONS
from latentia.transitions.edges import Edges, EdgeTransitions

PRUNING_MARGIN = 45.0  # Nats. A hypothesis with these odds against it under any future data is below rounding error.


class FilterState:
    """The hypotheses about the current visit, before the first row until `run_rows` advances them.

    Parameters
    ----------
    parameters : HMMParameters
        The model.
    is_viterbi : bool, default False
        Whether to maximize over paths in place of summing.
    margin : float, optional
        As in `run_sequential_forward`.
    log_initial : ndarray of shape (K,), optional
        Replaces that of `parameters`.

    Attributes
    ----------
    tables : DurationTables
        Tables that cover every age so far. They grow on demand.
    """

    def __init__(
        self,
        parameters: HMMParameters,
        is_viterbi: bool = False,
        margin: float = PRUNING_MARGIN,
        log_initial: Floats | None = None,
    ) -> None:
        self._transitions = parameters.transitions
        self._log_initial = np.array(parameters.log_initial if log_initial is None else log_initial)
        self._is_viterbi, self._margin, state_count = is_viterbi, margin, len(self._log_initial)
        has_tables = isinstance(self._transitions, EdgeTransitions)
        self.tables = self._chain.get_duration_tables() if has_tables else NO_DURATIONS
        self._previous = np.zeros((COUNT + 1 if self.tables.length else ENTRY, state_count))
        self._scores = np.full((state_count, self.tables.length + WIDTH + 1 if self.tables.length else 0), -np.inf)
        self._position = np.zeros(1, np.int64)

    @property
    def _chain(self) -> EdgeTransitions[object]:
        assert isinstance(self._transitions, EdgeTransitions)
        return self._transitions

    def copy_state(self) -> Self:
        """Return a state that advances independently.

        Returns
        -------
        FilterState
        """
        other = copy.copy(self)
        vars(other).update({name: vars(self)[name].copy() for name in ("_previous", "_scores", "_position")})
        return other

    def allocate_record(self, row_count: int) -> Floats:
        """Allocate the record for `run_rows`.

        Parameters
        ----------
        row_count : int
            Number of rows.

        Returns
        -------
        ndarray of shape (rows, planes, K)
            Zeros, which are the log densities of missing rows.
        """
        return np.zeros((row_count, *self._previous.shape))

    def run_rows(self, edges: Edges, first_row: int, start_mask: Bools, record: Floats) -> Floats:
        """Filter consecutive rows.

        Parameters
        ----------
        edges : Edges
            The transitions.
        first_row : int
            Index of the first row in time-varying `edges`.
        start_mask, record : ndarray
            As in `run_sequential_forward`.

        Returns
        -------
        ndarray of shape (rows,)
            log p(row | earlier rows).
        """
        log_norms, row = np.empty(len(record)), 0
        while True:
            model = edges.get_arrays(first_row + row), self.tables.packed, self._log_initial
            state = self._previous, self._scores, self._position
            row += run_sequential_forward(
                *model, start_mask[row:], state, self._is_viterbi, self._margin, record[row:], log_norms[row:]
            )
            if row == len(record):
                return log_norms
            self._extend_tables(self.tables.length + 1)

    def predict_states(self, row_count: int) -> Floats:
        """Compute the state probabilities of the next rows, without advancing.

        Parameters
        ----------
        row_count : int
            Number of rows.

        Returns
        -------
        ndarray of shape (rows, K)
        """
        state, probs = self.copy_state(), np.empty((row_count, len(self._log_initial)))
        for chunk in split_into_chunks(*probs.shape):
            record = self.allocate_record(chunk.stop - chunk.start)
            state.run_rows(self._chain.edges, 0, np.zeros(len(record), bool), record)
            probs[chunk] = np.exp(record[:, PREDICTED])
        return probs

    def sample_states(self, path_count: int, row_count: int, rng: np.random.Generator) -> Ints:
        """Simulate the states of the next rows, without advancing.

        Parameters
        ----------
        path_count, row_count : int
            Numbers of paths and of rows.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        ndarray of shape (paths, rows)
        """
        log_probs, age_count, first_age = self._previous[EXIT, :, None], 0, 0
        if self.tables.length:  # The columns are the ages of ordinary visits, and then the first visit.
            age_count, survival = int(self._previous[COUNT].max()), self.tables.survival
            first_age = min(int(self._position[0]), self.tables.length) - 1
            ordinary = self._scores[:, 1 : age_count + 1] + survival[0, :, :age_count]
            log_probs = np.column_stack([ordinary, self._previous[FIRST] + survival[1, :, first_age]])
        probs = np.exp(log_probs).ravel()
        states, ages = np.divmod(rng.choice(len(probs), path_count, p=probs / probs.sum()), age_count + 1)
        starts = np.column_stack([states, ages == age_count, np.where(ages == age_count, first_age, ages)])
        paths = self._chain.simulate_from(starts, np.arange(path_count + 1) * (row_count + 1), rng)
        return paths.reshape(path_count, -1)[:, 1:]

    def get_fields(self) -> dict[str, object]:
        """Return what `restore_fields` needs.

        Returns
        -------
        dict of str to object
        """
        width = int(self._previous[COUNT].max()) + 1 if self.tables.length else 0
        sizes = {"position": int(self._position[0]), "table_length": self.tables.length}
        return {"previous": self._previous, "scores": self._scores[:, :width], **sizes}

    def restore_fields(self, fields: Mapping[str, ArrayLike]) -> Self:
        """Assign the result of `get_fields` to a new state, or raise ModelError if it does not fit the model.

        Parameters
        ----------
        fields : mapping
            The saved fields.

        Returns
        -------
        FilterState
            This state.
        """
        previous, scores = np.array(fields["previous"], float), np.array(fields["scores"], float)
        position, length = (validate_integer(name, fields[name], 0) for name in ("position", "table_length"))
        is_valid = previous.shape == self._previous.shape and bool(np.append(previous, scores).max() < np.inf)
        if is_valid and self.tables.length:
            self._extend_tables(min(length, position))
            counts, length = previous[COUNT], self.tables.length
            is_valid = counts.min() >= 0 and counts.max() <= length and scores.shape == (len(counts), counts.max() + 1)
        if not is_valid:
            raise ModelError("The stream's saved hypotheses do not fit its model.")
        self._previous, self._position[0], self._scores[:, : scores.shape[1]] = previous, position, scores
        return self

    def _extend_tables(self, min_length: int) -> None:
        old_length, self.tables = self.tables.length, self._chain.get_duration_tables(min_length)
        self._scores = np.pad(self._scores, ((0, 0), (0, self.tables.length - old_length)), constant_values=-np.inf)
