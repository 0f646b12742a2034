"""`PackedBatch`: a row range laid out for vector instructions. Emissions and transitions read data only through it."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import cached_property, lru_cache
from typing import Self, overload

import numpy as np

from latentia.backends.cpu.packing import mark_sequence_starts, pack_rows, unpack_rows
from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.messages import Text
from latentia.core.scratch import allocate_aligned
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.jit.simd import MAX_WIDTH


class PackedBatch:
    """Rows `start` to `stop` of a dataset, as arrays whose last axis has one entry for each row.

    The rows are split into `lane_count` contiguous segments and interleaved, so adjacent packed indices hold the same
    step of different segments. With one lane they are in row order. A component treats each packed index
    independently, and so never depends on the layout. The padding after the last row consists of missing rows.

    Parameters
    ----------
    dataset : SequenceDataset
        The source of the rows.
    start, stop : int, optional
        The row range. Defaults to all rows.
    lane_count : int, default 1
        Number of lanes.
    max_lag : int, default 0
        Number of rows before `start` that lagged values may be read from.

    Attributes
    ----------
    dataset : SequenceDataset
        The rows, preceded by `max_lag` earlier ones.
    max_lag : int
        Index in `dataset` of the batch's first row.
    n_rows, size : int
        Number of rows, without and with padding.
    lane_count, step_count : int
        Numbers of lanes and of steps in each lane.
    """

    def __init__(
        self, dataset: SequenceDataset, start: int = 0, stop: int | None = None, lane_count: int = 1, max_lag: int = 0
    ) -> None:
        stop = len(dataset) if stop is None else stop
        self.max_lag = min(max_lag + 1, start)  # The extra row shows whether row `start` begins a sequence.
        self.dataset = dataset.get_window(start - self.max_lag, stop)
        self.n_rows = stop - start
        self.lane_count = lane_count
        self.size = -(-self.n_rows // MAX_WIDTH) * MAX_WIDTH
        self.step_count = self.size // lane_count
        self._cache: dict[Hashable, object] = {}

    @property
    def values(self) -> Floats:
        """The observations, of shape (columns, size). NaN is missing."""
        return self._observed[0]

    @property
    def is_complete(self) -> bool:
        """Whether no cell is missing, apart from the padding."""
        return self._observed[1]

    @cached_property
    def _observed(self) -> tuple[Floats, bool]:
        values, is_finite = self._pack_rows(self.dataset.values, 0)
        if not is_finite:
            self.dataset.to_floats()  # Raises an error that names the cell, if one is infinite.
        return values, is_finite

    @cached_property
    def start_mask(self) -> Bools:
        """Mask of the rows that start a sequence, of shape (size,). Every padding row starts one."""
        mask = np.zeros(self.size, bool)
        start_rows = self.dataset.sequence_offsets[:-1]
        mark_sequence_starts(
            start_rows - self.max_lag if self.max_lag else start_rows, self.n_rows, self.lane_count, mask
        )
        return mask

    def with_values(self, values: Floats) -> Self:
        """Return a view of the same rows with other observations.

        Parameters
        ----------
        values : ndarray of shape (m, size)
            Packed observations, with NaN in the padding.

        Returns
        -------
        PackedBatch
            Lagged values and error messages still come from `dataset`.
        """
        view = copy(self)
        is_complete = np.count_nonzero(np.isnan(values)) == (self.size - self.n_rows) * len(values)
        vars(view).update(_observed=(values, is_complete), _cache={})
        return view

    def get_lagged(self, lag: int) -> Floats:
        """Return the observations from `lag` rows earlier.

        Parameters
        ----------
        lag : int
            Number of rows, at most the constructor's `max_lag`.

        Returns
        -------
        ndarray of shape (columns, size)
            NaN where the lagged row precedes the start of the sequence.
        """
        return self.pack_array(self.dataset.values, lag)

    def get_inputs(self, names: Sequence[Name], lag: int = 0) -> Floats:
        """Return some of the inputs.

        Parameters
        ----------
        names : sequence of str or int
            Names of the inputs.
        lag : int, default 0
            Number of rows earlier to read them from.

        Returns
        -------
        ndarray of shape (len(names), size)
            NaN where the lagged row precedes the start of the sequence.
        """
        assert self.dataset.inputs is not None
        return self.pack_array(self.dataset.inputs[:, [self.dataset.input_names.index(name) for name in names]], lag)

    def pack_array(self, array: Array, lag: int = 0) -> Floats:
        """Convert a per-row array to packed order.

        Parameters
        ----------
        array : ndarray of shape (len(dataset), m)
            One row for each row of `dataset`.
        lag : int, default 0
            Number of rows earlier to read from.

        Returns
        -------
        ndarray of shape (m, size)
            NaN in the padding, and where the lagged row precedes the start of the sequence.
        """
        packed = self._pack_rows(array, lag)[0]
        if lag:
            rows = (self.dataset.sequence_offsets[:-1, None] + np.arange(lag)).ravel() - self.max_lag
            packed[:, self.get_packed_index(rows[(rows >= 0) & (rows < self.n_rows)])] = np.nan
        return packed

    def _pack_rows(self, array: Array, lag: int) -> tuple[Floats, bool]:
        packed = allocate_aligned(array.shape[1], self.size)
        if array.dtype != np.float64 or not array.flags.c_contiguous:
            array = np.ascontiguousarray(array, dtype=float)
        source = array.view()
        source.setflags(write=False)  # One compiled specialization then serves every array.
        return packed, pack_rows(source, self.max_lag - lag, self.n_rows, self.lane_count, packed)

    def unpack_array(self, packed: Floats, out: Array, first: int = 0, shift: int = 0) -> None:
        """Convert a packed array to row order.

        Parameters
        ----------
        packed : ndarray of shape (m, size)
            Values in packed order.
        out : ndarray of shape (rows, m)
            Receives the rows from `first` onward.
        first : int, default 0
            The row of the batch that becomes ``out[0]``.
        shift : int, default 0
            Offset added to each packed index.
        """
        unpack_rows(packed, first, shift, self.lane_count, self.step_count, out)

    @overload
    def get_packed_index(self, rows: int) -> int: ...
    @overload
    def get_packed_index(self, rows: Ints) -> Ints: ...
    def get_packed_index(self, rows: int | Ints) -> int | Ints:
        """Convert row indices to packed indices.

        Parameters
        ----------
        rows : int or ndarray
            Rows, counted from the start of the batch.

        Returns
        -------
        int or ndarray
            The packed index of each row.
        """
        return rows % self.step_count * self.lane_count + rows // self.step_count

    def get_range_mask(self, start: int, stop: int) -> Bools:
        """Return the packed mask of a row range.

        Parameters
        ----------
        start, stop : int
            The range, counted from the start of the batch.

        Returns
        -------
        ndarray of shape (size,)
            A cached array, which must not be modified.
        """
        return _compute_range_mask(self.step_count, self.lane_count, start, stop)

    def find_first_row(self, mask: Bools) -> int:
        """Find the earliest row that a packed mask selects.

        Parameters
        ----------
        mask : ndarray of shape (size,)
            At least one entry must be True.

        Returns
        -------
        int
            Index of the row in `dataset`.
        """
        indices = np.flatnonzero(mask)
        return int((indices % self.lane_count * self.step_count + indices // self.lane_count).min()) + self.max_lag

    def reject_cells(self, invalid_mask: Bools, reason: Text) -> None:
        """Raise a DataError about the earliest invalid cell, if there is one.

        Parameters
        ----------
        invalid_mask : ndarray of shape (columns, size)
            Packed mask of the invalid cells.
        reason : str or Template
            Completes the message, as in `SequenceDataset.reject_cell`.
        """
        if invalid_mask.any():
            row = self.find_first_row(np.any(invalid_mask, axis=0))
            column = int(invalid_mask[:, self.get_packed_index(row - self.max_lag)].argmax())
            self.dataset.reject_cell(row, column, reason)

    def get_cached[T](self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Compute a quantity once for the lifetime of the batch, which spans all the iterations of a fit.

        Parameters
        ----------
        function : callable
            Takes the batch and `arguments`. It must not depend on the model's parameters.
        *arguments : hashable
            Further arguments, which are part of the cache key.

        Returns
        -------
        object
            ``function(self, *arguments)``.
        """
        key = (function, *arguments)
        if key not in self._cache:
            self._cache[key] = function(self, *arguments)
        value: T = self._cache[key]  # type: ignore[assignment]  # The key determines the type.
        return value


@lru_cache(maxsize=32)
def _compute_range_mask(step_count: int, lane_count: int, start: int, stop: int) -> Bools:
    rows = np.arange(step_count * lane_count).reshape(lane_count, step_count).T.ravel()
    return (rows >= start) & (rows < stop)
