"""The base class of every stream: input parsing, counters, saving and atomic updates."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Protocol

from latentia.core.arrays import DataSource
from latentia.core.atomic_write import PathLike
from latentia.core.errors import DataError, ModelError
from latentia.core.validation import validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements
from latentia.io import recent_rows, serialization, stream_input


class StreamedModel(Protocol):
    """The part of a model that `BaseStream` reads."""

    @property
    def requirements(self) -> DataRequirements:
        """How data is read for this model."""


class BaseStream[M: StreamedModel, R]:
    """A filter for models of type `M` that processes rows incrementally, with results of type `R`.

    A subclass implements `_get_column_count`, `_update_chunk` and `forecast`, and extends `get_arguments` with its
    state. It may extend `_read_chunk` with validation, and override `_update_buffered` as a fast path. Updates are
    atomic because a subclass assigns its state, and calls `_commit`, only after everything that can raise.

    Parameters
    ----------
    model : M
    n_rows : int, default 0
        Number of rows processed so far.
    log_likelihood : float, default 0
        Log-likelihood of those rows.
    recent : mapping, optional
        The last rows, serialized. Required if `n_rows` is positive.
    """

    saved_type: ClassVar[str]

    def __init__(
        self, model: M, n_rows: int = 0, log_likelihood: float = 0.0, recent: Mapping[str, object] | None = None
    ) -> None:
        self.model = model
        self.n_rows = validate_integer("n_rows", n_rows, 0)
        self.log_likelihood = float(log_likelihood)
        self._recent = None if recent is None else recent_rows.deserialize_rows(recent)
        if (recent is None) != (n_rows == 0):
            raise ModelError(
                t"{'recent':parameter} must hold the latest rows if and only if n_rows > 0; got n_rows={n_rows}."
            )

    def update(self, rows: DataSource) -> R:
        """Filter one row or a chunk of rows. If an exception is raised, the stream is unchanged.

        Parameters
        ----------
        rows : data
            A number, an array with one value per column, or a dict of values is one row. A table is a chunk.

        Returns
        -------
        Filtered
            The result of `filter` for these rows. For one row, its arrays have no row axis.
        """
        result = self._update_buffered(rows)
        return self._update_unbuffered(rows) if result is None else result

    def _update_unbuffered(self, rows: DataSource) -> R:
        requirements, column_count = self.model.requirements, self._get_column_count()
        table, is_single_row = stream_input.parse_stream_rows(rows, requirements, column_count, self._recent)
        return self._update_chunk(self._read_chunk(table), is_single_row)

    def save(self, path: PathLike) -> None:
        """Write the stream as JSON, from which `lt.load` resumes it exactly.

        Parameters
        ----------
        path : str or path-like
            Output file.
        """
        serialization.save_value(self, path)

    def get_arguments(self) -> dict[str, object]:
        """Return the constructor arguments that reproduce the stream.

        Returns
        -------
        dict of str to object
        """
        recent = None if self._recent is None else recent_rows.serialize_rows(self._recent)
        return {"model": self.model, "n_rows": self.n_rows, "log_likelihood": self.log_likelihood, "recent": recent}

    def _get_column_count(self) -> int | None:
        """Return the number of observed columns, or None if the model does not determine it."""
        raise NotImplementedError

    def _update_buffered(self, rows: DataSource) -> R | None:
        """Filter one row that needs no conversion. Return None, with the stream unchanged, for any other input."""
        return None

    def _read_chunk(self, table: DataSource) -> SequenceDataset:
        """Convert a table to a dataset whose columns have the same roles as in earlier updates."""
        return stream_input.read_chunk(table, self.model.requirements, self._recent)

    def _update_chunk(self, chunk: SequenceDataset, is_single_row: bool) -> R:
        """Filter `chunk`, assign the new state and call `_commit`. Drop the result's row axis if `is_single_row`."""
        raise NotImplementedError

    def _record_update(self, recent: SequenceDataset, row_count: int, log_likelihood: float) -> None:
        """Record a successful update of `row_count` rows, of which `recent` is the last ones to retain."""
        self._recent = recent
        self.n_rows += row_count
        self.log_likelihood += log_likelihood

    def _copy_past(self) -> SequenceDataset:
        """Return the retained rows for a forecast. They are copied because a `RowBuffer` overwrites them."""
        if (recent := self._recent) is None:
            raise DataError("The stream has seen no row yet, so there is nothing to forecast from. Call update first.")
        inputs, times = (None if array is None else array.copy() for array in (recent.inputs, recent.times))
        return replace(
            recent, values=recent.values.copy(), inputs=inputs, times=times, first_row_number=self.n_rows - len(recent)
        )
