"""Emissions on data with few distinct rows: the host evaluates each distinct row once, and the device looks it up."""

import numpy as np

from latentia.backends.cuda.layout import DeviceLayout
from latentia.backends.cuda.runtime import DeviceArray, copy_to_device, copy_to_host, cuda, launch_kernel, xp
from latentia.core.arrays import Floats

_SEGMENT_SIZE = 256  # Rows whose weights one thread adds.


class DeviceCodes:
    """The index of each row among the distinct rows.

    Parameters
    ----------
    layout : DeviceLayout
        Arrangement of the rows.
    values : device array of shape (rows, columns)
        Observations. NaN is missing.

    Attributes
    ----------
    distinct_rows : device array of shape (codes, columns)
        The distinct rows.
    """

    def __init__(self, layout: DeviceLayout, values: DeviceArray) -> None:
        self._layout = layout
        # Bit patterns are compared, so that NaN equals itself.
        bits = xp.ascontiguousarray(layout.pack_rows(values)).view(np.int64)
        order = xp.lexsort(bits)
        self._order = order = order[layout.row_mask[order]]
        is_first = xp.ones(len(order), bool)
        is_first[1:] = (bits[:, order[1:]] != bits[:, order[:-1]]).any(axis=0)
        self.distinct_rows = xp.ascontiguousarray(bits[:, order[is_first]].T).view(np.float64)
        self._codes = xp.full(layout.size, len(self.distinct_rows))
        self._codes[order] = xp.cumsum(is_first) - 1
        is_segment_start = is_first.copy()
        is_segment_start[::_SEGMENT_SIZE] = True
        self._segment_offsets = xp.concatenate([xp.flatnonzero(is_segment_start), xp.array([len(order)])])
        self._first_segments = copy_to_host(xp.flatnonzero(is_first[is_segment_start]))

    def expand_table(self, table: Floats) -> DeviceArray:
        """Look up each row's values.

        Parameters
        ----------
        table : ndarray of shape (K, codes)
            Values for each distinct row.

        Returns
        -------
        device array of shape (K, size)
            Packed values, and 0 in the padding.
        """
        return copy_to_device(np.pad(table, ((0, 0), (0, 1)))).take(self._codes, axis=1)

    def sum_by_code(self, weights: DeviceArray) -> Floats:
        """Add the weights of equal rows, in a fixed order.

        Parameters
        ----------
        weights : device array of shape (K, size)
            Packed weights.

        Returns
        -------
        ndarray of shape (K, codes)
            Total weight of each distinct row.
        """
        sums = xp.empty((len(weights), len(self._segment_offsets) - 1))
        launch_kernel(_sum_segments, sums.size, weights, self._order, self._segment_offsets, sums)
        return np.add.reduceat(copy_to_host(sums), self._first_segments, axis=1)


@cuda.jit
def _sum_segments(weights: DeviceArray, order: DeviceArray, offsets: DeviceArray, sums: DeviceArray) -> None:
    segment_count = sums.shape[1]
    for item in range(cuda.grid(1), sums.shape[0] * segment_count, cuda.gridsize(1)):
        k, segment = item // segment_count, item % segment_count
        total = 0.0
        for i in range(offsets[segment], offsets[segment + 1]):
            total += weights[k, order[i]]
        sums[k, segment] = total
