"""The latest rows that a stream retains: copying them, and their saved form."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Array
from latentia.data.calendars import get_zone_name
from latentia.data.columns import TimeType
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name, Roles


def copy_rows(dataset: SequenceDataset, rows: Array) -> SequenceDataset:
    """Copy some rows, as one sequence.

    Parameters
    ----------
    dataset : SequenceDataset
        One sequence.
    rows : ndarray
        Row indices.

    Returns
    -------
    SequenceDataset
    """
    return SequenceDataset(
        np.ascontiguousarray(dataset.values[rows], dtype=float),
        dataset.columns,
        dataset.levels,
        np.array([0, len(rows)]),
        dataset.roles,
        None if dataset.inputs is None else dataset.inputs[rows],
        dataset.input_names,
        None if dataset.times is None else dataset.times[rows],
        keys=dataset.keys,
        frame_backend=dataset.frame_backend,
        time_range=dataset.time_range,
        time_type=dataset.time_type,
    )


def copy_last_rows(dataset: SequenceDataset, row_count: int) -> SequenceDataset:
    """Copy the rows that a stream keeps.

    Parameters
    ----------
    dataset : SequenceDataset
        One sequence.
    row_count : int
        Maximum number of rows, taken from the end.

    Returns
    -------
    SequenceDataset
    """
    return copy_rows(dataset, np.arange(max(len(dataset) - row_count, 0), len(dataset)))


def serialize_rows(recent: SequenceDataset) -> dict[str, object]:
    """Convert a stream's latest rows to the form in which they are saved.

    Parameters
    ----------
    recent : SequenceDataset
        The rows.

    Returns
    -------
    dict
        Its keys are part of the file format.
    """
    zone, dtype = recent.time_type
    return {
        **({"zone": zone} if zone else {}),
        **({"time_dtype": str(dtype)} if dtype is not None else {}),
        "values": recent.values,
        "columns": recent.columns,
        "levels": recent.levels,
        "roles": recent.roles,
        "inputs": recent.inputs,
        "input_names": recent.input_names,
        "times": _serialize_times(recent.times),
        "ends": _serialize_times(recent.time_range),
        "keys": recent.keys and dict(zip(recent.keys, get_sequence_key(recent.keys), strict=True)),
    }


def deserialize_rows(saved: Mapping[str, Any]) -> SequenceDataset:
    """Restore a stream's latest rows.

    Parameters
    ----------
    saved : mapping
        The result of `serialize_rows`, possibly read from a file.

    Returns
    -------
    SequenceDataset
    """
    columns, input_names = tuple(saved["columns"]), tuple(saved["input_names"])
    values, inputs = np.array(saved["values"], float).reshape(-1, len(columns)), saved["inputs"]
    if len(saved["levels"]) != len(columns):
        raise ValueError(f"levels has {len(saved['levels'])} entries for {len(columns)} columns")
    time_dtype = np.dtype(saved["time_dtype"]) if "time_dtype" in saved else None
    return SequenceDataset(
        values,
        columns,
        levels=tuple(None if levels is None else tuple(levels) for levels in saved["levels"]),
        sequence_offsets=np.array([0, len(values)]),
        roles=Roles(**saved["roles"].get_arguments()),
        inputs=None if inputs is None else np.array(inputs, float).reshape(len(values), len(input_names)),
        input_names=input_names,
        times=_deserialize_times(saved["times"], len(values)),
        keys=saved["keys"] and {name: np.array([key]) for name, key in saved["keys"].items()},
        time_range=_deserialize_times(saved["ends"], 2),
        time_type=TimeType(get_zone_name(saved.get("zone")), time_dtype),
    )


def get_sequence_key(keys: Mapping[Name, Array]) -> list[Hashable]:
    """Return the `by` values of the first sequence, as types that can be saved.

    Parameters
    ----------
    keys : mapping
        `SequenceDataset.keys`.

    Returns
    -------
    list
    """
    values = [array.tolist()[0] for array in keys.values()]
    return [value if isinstance(value, str | int | float) else str(value) for value in values]


def _serialize_times(times: Array | None) -> Array | None:
    return times.astype(str) if times is not None and times.dtype.kind == "M" else times


def _deserialize_times(saved: ArrayLike | None, size: int) -> Array | None:
    if saved is None:
        return None
    times = np.array(saved).reshape(size)
    return times.astype("datetime64") if times.dtype.kind == "U" else times
