"""Transfer of datasets to a CUDA device, and of device arrays to the host."""

from dataclasses import replace
from typing import Literal

import numpy as np

from latentia.core.arrays import Array, DataSource
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.core.validation import validate_choice
from latentia.data.dataset import PER_ROW_FIELDS, SequenceDataset
lazy from latentia.backends.cuda import runtime
lazy from latentia.backends.cuda.dataset import DeviceDataset

type Device = Literal["cpu", "cuda"]

_DLPACK_CUDA = 2  # DLDeviceType.kDLCUDA


def is_device_array(source: DataSource) -> bool:
    """Test whether a source is an array in CUDA memory, from any library that implements DLPack.

    Parameters
    ----------
    source : data source
        Anything that `lt.Data` accepts.

    Returns
    -------
    bool
    """
    get_device = getattr(type(source), "__dlpack_device__", None)
    return get_device is not None and not isinstance(source, np.ndarray) and get_device(source)[0] == _DLPACK_CUDA


def create_uploader(source: DataSource, device: Device | None) -> DeviceUploader | None:
    """Validate the `device` argument of `lt.Data`.

    Parameters
    ----------
    source : data source
        The source that was given to `lt.Data`.
    device : {"cpu", "cuda"} or None
        None selects the device that holds `source`.

    Returns
    -------
    DeviceUploader or None
        None for data that stays on the CPU.
    """
    if device is not None:
        validate_choice("device", device, ("cpu", "cuda"))
    if not is_device_array(source):
        return DeviceUploader(source) if device == "cuda" else None
    if device == "cpu":
        raise DataError(t"The source is on a GPU, but {Option('device', 'cpu')} requires a host array. Copy it first.")
    return DeviceUploader(source)


class DeviceUploader:
    """Uploads the datasets of one `lt.Data`, and reuses the last upload where the rows are equal.

    Parameters
    ----------
    source : data source
        The source that was given to `lt.Data`.

    Attributes
    ----------
    host_source : data source
        `source`, or the host copy of a device array, on which validation and the choice of starting values run.
    """

    def __init__(self, source: DataSource) -> None:
        arrays = runtime.xp  # Importing the runtime raises an error if the extra or the GPU is missing.
        self._device_source = arrays.from_dlpack(source) if is_device_array(source) else None
        self.host_source = source if self._device_source is None else runtime.copy_to_host(self._device_source)
        self._uploaded: DeviceDataset | None = None

    def upload_dataset(self, dataset: SequenceDataset) -> SequenceDataset:
        """Attach device arrays to a dataset.

        Parameters
        ----------
        dataset : SequenceDataset
            Validated rows in host memory.

        Returns
        -------
        SequenceDataset
            A copy that shares no memory with the caller's arrays, and whose `device` is set.
        """
        if dataset.store:
            raise DataError(
                t"The data has {len(dataset):,} rows and is read in partitions, but a device requires all rows in "
                t"memory. Load it into an array or a dataframe, or use {Option('device', 'cpu')}."
            )
        copies = {name: np.array(array) for name in PER_ROW_FIELDS if (array := getattr(dataset, name)) is not None}
        values, inputs = copies["values"], copies.get("inputs")
        if not (self._uploaded and self._uploaded.has_equal_rows(values, inputs, dataset.sequence_offsets)):
            self._uploaded = DeviceDataset(values, inputs, dataset.sequence_offsets, self._find_device_values(values))
        device = self._uploaded
        uploaded = {"values": device.host_values, "inputs": device.host_inputs, "device": device}
        return replace(dataset, **(copies | uploaded), sequence_offsets=device.sequence_offsets)  # type: ignore[arg-type]

    def _find_device_values(self, values: Array) -> runtime.DeviceArray:
        """Return the caller's device array if no column was dropped, row moved or cell masked. Otherwise None."""
        host = self.host_source
        if self._device_source is None or not isinstance(host, np.ndarray) or host.size != values.size:
            return None
        return self._device_source if np.array_equal(host.reshape(values.shape), values, equal_nan=True) else None
