"""The arrangement of rows in device memory."""

import numpy as np

from latentia.backends.cuda.runtime import IS_SIMULATED, DeviceArray, copy_to_device, xp
from latentia.core.arrays import Ints

MIN_STEP_COUNT = 4 if IS_SIMULATED else 64  # Shorter lanes would spend most of their time in reruns.
MAX_LANE_COUNT = 8 if IS_SIMULATED else 1 << 16
_REDUCTION_THREAD_COUNT = 4 if IS_SIMULATED else 1 << 17
_WARP_SIZE = 1 if IS_SIMULATED else 32


class DeviceLayout:
    """Concatenated sequences, split into lanes of equal length and interleaved.

    The layout depends only on the sizes, so a computation repeats exactly.

    Parameters
    ----------
    sequence_offsets : ndarray of shape (sequences + 1,)
        First row of each sequence, and the row count.

    Attributes
    ----------
    size : int
        Number of packed rows. Those past the last row are padding.
    row_mask, starts : device array of shape (size,)
        Which packed rows are data, and which start a sequence. Each row of padding starts one.
    start_indices : device array of shape (sequences,)
        Packed index of the first row of each sequence.
    """

    def __init__(self, sequence_offsets: Ints) -> None:
        self.row_count = int(sequence_offsets[-1])
        lane_count = min(self.row_count // MIN_STEP_COUNT, MAX_LANE_COUNT)
        self.lane_count = max(lane_count // _WARP_SIZE, 1) * _WARP_SIZE
        self.step_count = -(-self.row_count // self.lane_count)
        self.size = self.lane_count * self.step_count
        first_rows = sequence_offsets[:-1]
        self.start_indices = copy_to_device(
            first_rows % self.step_count * self.lane_count + first_rows // self.step_count
        )
        self.row_mask = self.pack_rows(xp.ones((self.row_count, 1), bool), False)[0]
        self.starts = ~self.row_mask
        self.starts[self.start_indices] = True

    def pack_rows(self, values: DeviceArray, padding: float = np.nan) -> DeviceArray:
        """Interleave an array with one row for each row of the data.

        Parameters
        ----------
        values : device array of shape (rows, columns)
            Values in the order of the data.
        padding : scalar, default NaN
            Value of the packed rows past the last row.

        Returns
        -------
        device array of shape (columns, size)
            The packed values.
        """
        padded = xp.empty((self.size, values.shape[1]), values.dtype)
        padded[: self.row_count], padded[self.row_count :] = values, padding
        lanes = padded.reshape(self.lane_count, self.step_count, values.shape[1])
        return xp.ascontiguousarray(lanes.T).reshape(values.shape[1], self.size)

    def unpack_rows(self, packed: DeviceArray) -> DeviceArray:
        """Invert `pack_rows`.

        Parameters
        ----------
        packed : device array of shape (..., size)
            Packed values.

        Returns
        -------
        device array of shape (rows, ...)
            Values in the order of the data.
        """
        lanes = xp.ascontiguousarray(packed.reshape(-1, self.step_count, self.lane_count).T)
        return lanes.reshape(self.size, *packed.shape[:-1])[: self.row_count]

    def count_partial_sums(self, group_count: int) -> int:
        """Choose how many threads share each of several reductions over the rows.

        Parameters
        ----------
        group_count : int
            Number of reductions that run at once.

        Returns
        -------
        int
            A multiple of the warp size.
        """
        return max(min(_REDUCTION_THREAD_COUNT // group_count, self.size // 16) // _WARP_SIZE, 1) * _WARP_SIZE
