"""A range of rows, with the arguments that a model's functions and matrices receive on them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints
from latentia.data.dataset import SequenceDataset


@dataclass(eq=False)
class RowWindow:
    """A contiguous range of the rows of a dataset, as evaluated by one model.

    Attributes
    ----------
    dataset : SequenceDataset
        All rows.
    start, stop : int
        Range of row indices.
    origins : ndarray of shape (sequences,), optional
        The time index `t` of each sequence's first row, if the sequences continue earlier ones.
    matrices : dict of str to ndarray
        Cache of the model's time-varying matrices on these rows.
    """

    dataset: SequenceDataset
    start: int
    stop: int
    origins: Ints | None = None
    matrices: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def from_start(cls, dataset: SequenceDataset, max_rows: int | None = None, origins: Ints | None = None) -> Self:
        """Create a window that starts at the first row.

        Parameters
        ----------
        dataset : SequenceDataset
        max_rows : int, optional
            Maximum length. By default the window covers the dataset.
        origins : ndarray of shape (sequences,), optional
            See the class.

        Returns
        -------
        RowWindow
        """
        return cls(dataset, 0, len(dataset) if max_rows is None else min(len(dataset), max_rows), origins)

    def __len__(self) -> int:
        return self.stop - self.start

    @cached_property
    def rows(self) -> SequenceDataset:
        """A dataset of only these rows."""
        return self.dataset.get_window(self.start, self.stop)

    @cached_property
    def t(self) -> Ints:
        """Each row's index in its sequence."""
        offsets, local_offsets = self.dataset.sequence_offsets, self.rows.sequence_offsets
        sequences = np.arange(len(local_offsets) - 1) + offsets.searchsorted(self.start, "right") - 1
        zero_indices = offsets[sequences] - (0 if self.origins is None else self.origins[sequences])
        return np.arange(self.start, self.stop) - np.repeat(zero_indices, np.diff(local_offsets))

    @property
    def transition_mask(self) -> Bools:
        """Whether a state transition precedes each row, which is false only where `t` is 0."""
        return self.t > 0

    @cached_property
    def arguments(self) -> Floats:
        """Each row's [t, dt, *u]. Without times, dt is 1."""
        rows = self.rows
        inputs = () if rows.inputs is None else (rows.inputs,)
        return np.column_stack([self.t, np.ones(len(self)) if rows.dt is None else rows.dt, *inputs])

    def get_row_number(self, index: int | np.integer) -> int:
        """Convert an index in the window to a row number in the user's data.

        Parameters
        ----------
        index : int

        Returns
        -------
        int
        """
        return self.rows.get_row_number(index)
