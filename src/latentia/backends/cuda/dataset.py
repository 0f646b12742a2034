"""A dataset in device memory, with the packed forms that emissions read."""

from functools import cached_property
from typing import override

import numpy as np

from latentia.backends.cuda.gaussian import DeviceDesign
from latentia.backends.cuda.layout import DeviceLayout
from latentia.backends.cuda.lookup import DeviceCodes
from latentia.backends.cuda.runtime import DeviceArray, copy_to_device, get_available_memory, xp
from latentia.backends.protocols import DeviceCopy
from latentia.core.arrays import Array, Floats, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Option


class DeviceDataset(DeviceCopy):
    """Observations and inputs, uploaded once.

    Parameters
    ----------
    values : ndarray of shape (rows, columns)
        Observations, which nothing may modify afterward.
    inputs : ndarray of shape (rows, inputs), or None
        Inputs.
    sequence_offsets : ndarray of shape (sequences + 1,)
        First row of each sequence, and the row count.
    device_values : device array, optional
        The same observations, if they are on the device already.

    Attributes
    ----------
    host_values, host_inputs, sequence_offsets : ndarray
        The arguments.
    layout : DeviceLayout
        Arrangement of the packed rows.
    """

    def __init__(
        self, values: Array, inputs: Floats | None, sequence_offsets: Ints, device_values: DeviceArray = None
    ) -> None:
        self.host_values, self.host_inputs, self.sequence_offsets = values, inputs, sequence_offsets
        self.require_memory(3 * (values.shape[1] + (0 if inputs is None else inputs.shape[1])))
        device_values = copy_to_device(values) if device_values is None else device_values.reshape(values.shape)
        self._values = device_values.astype(np.float64, copy=False)
        self._inputs = xp.empty((len(values), 0)) if inputs is None else copy_to_device(inputs)
        self.layout = DeviceLayout(sequence_offsets)
        self._designs: dict[tuple[int, tuple[int, ...]], DeviceDesign] = {}

    @override
    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        # Device memory belongs to one process, so a pickled dataset is a host dataset.
        return type(None), ()

    @cached_property
    def codes(self) -> DeviceCodes:
        """The index of each row among the distinct rows."""
        self.require_memory(3 * self._values.shape[1] + 4)
        return DeviceCodes(self.layout, self._values)

    @cached_property
    def log_likelihoods(self) -> DeviceArray:
        """The values as packed log densities (columns, size), with 0 in the padding and in rows that are all NaN."""
        self.require_memory(3 * self._values.shape[1])
        packed = self.layout.pack_rows(self._values)
        return xp.where(xp.isnan(packed).all(axis=0), 0.0, packed)

    def get_design(self, order: int, input_indices: tuple[int, ...]) -> DeviceDesign:
        """Return the packed observations and regressors of a Gaussian emission.

        Parameters
        ----------
        order : int
            Number of lags.
        input_indices : tuple of int
            Columns of the inputs that are regressors.

        Returns
        -------
        DeviceDesign
            The design, which is cached.
        """
        if (order, input_indices) not in self._designs:
            self.require_memory(3 * ((order + 1) * self._values.shape[1] + len(input_indices)))
            inputs = self._inputs[:, list(input_indices)] if input_indices else self._inputs[:, :0]
            self._designs[order, input_indices] = DeviceDesign(self.layout, self._values, inputs, order)
        return self._designs[order, input_indices]

    @override
    def is_copy_of(self, values: Array, inputs: Floats | None, sequence_offsets: Ints) -> bool:
        return values is self.host_values and inputs is self.host_inputs and sequence_offsets is self.sequence_offsets

    def has_equal_rows(self, values: Array, inputs: Floats | None, sequence_offsets: Ints) -> bool:
        """Test whether some arrays equal the uploaded ones.

        Parameters
        ----------
        values, inputs, sequence_offsets
            As in the constructor.

        Returns
        -------
        bool
            True if uploading them would repeat this dataset.
        """
        pairs = (self.host_values, values), (self.host_inputs, inputs), (self.sequence_offsets, sequence_offsets)
        return all(
            uploaded is given if uploaded is None or given is None else np.array_equal(uploaded, given, equal_nan=True)
            for uploaded, given in pairs
        )

    def require_memory(self, floats_per_row: int) -> None:
        """Raise a DataError, before anything is allocated, if the device has too little free memory.

        Parameters
        ----------
        floats_per_row : int
            Number of float64 values that the next operation allocates for each row.
        """
        row_count = len(self.host_values)
        if (required := 8 * floats_per_row * row_count) > (available := get_available_memory()):
            raise DataError(
                t"This operation on {row_count:,} rows requires {required / 1e9:,.3g} GB of device memory, but "
                t"{available / 1e9:,.3g} GB is available. Use fewer rows or states, or {Option('device', 'cpu')}."
            )
