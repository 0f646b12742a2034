"""Validation of one partition of a large table, with its slice of the role arguments."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentia.core.arrays import Array, DataSource, Ints
from latentia.core.errors import DataError
from latentia.core.messages import Field, Message, MessagePart
from latentia.data.assignment import assign_roles
from latentia.data.dataset import SequenceDataset
from latentia.data.memory_tables import as_table
from latentia.data.role_arguments import RoleArguments, is_name
from latentia.data.roles import DataRequirements, Name, Roles
from latentia.data.tables import Table
from latentia.io.large.joining import PartitionMetadata
from latentia.io.large.memory_maps import read_rows

_PER_ROW_ROLES = ("by", "time", "inputs", "labels")


@dataclass(frozen=True)
class Partition:
    """One partition of a large table.

    Attributes
    ----------
    name : str
        Its name in error messages.
    read : callable or dask.delayed.Delayed
        A picklable call or a Dask task that returns its rows, as anything that `as_table` takes.
    row_count : int or None
        None in a Dask dataframe whose partitions have not been computed.
    """

    name: str
    read: Any
    row_count: int | None


@dataclass(frozen=True)
class PartitionLoader:
    """A picklable function that converts the rows of one partition to a `SequenceDataset`, or None if there are none.

    Attributes
    ----------
    requirements : DataRequirements
        What the model requires.
    arguments : dict
        Keyword arguments of `RoleArguments`, with per-row values sliced to this partition.
    date_format : str or None
        The `strptime` format of dates that are text.
    name : str
        The partition's name in error messages.
    first_row_number : int or None
        Its first row number in the input, if that is known.
    known_sequences : tuple or None
        The `keys` and `roles` that an earlier read found.
    """

    requirements: DataRequirements
    arguments: dict[str, object]
    date_format: str | None
    name: str
    first_row_number: int | None
    known_sequences: tuple[Mapping[Name, Array], Roles] | None = None

    def with_metadata(self, metadata: PartitionMetadata) -> PartitionLoader:
        """Return a loader for later reads, which skips the `by` columns if the sequences are contiguous.

        Parameters
        ----------
        metadata : PartitionMetadata
            The result of the first read.

        Returns
        -------
        PartitionLoader
        """
        if not metadata.keys or metadata.is_reordered:
            return self
        changes = {"by": None, "lengths": np.diff(metadata.sequence_offsets), "columns": metadata.head.columns}
        return replace(self, arguments=self.arguments | changes, known_sequences=(metadata.keys, metadata.head.roles))

    def __call__(self, source: DataSource) -> SequenceDataset | None:
        table = as_table(source)
        if not table.n_rows:
            return None
        table.date_format = self.date_format
        arguments = {
            role: read_rows(argument, 0, len(argument)) if isinstance(argument, np.ndarray) else argument
            for role, argument in self.arguments.items()
        }
        try:
            dataset = assign_roles(table, RoleArguments(table, **arguments), self.requirements)
        except DataError as error:
            if error.row is None:
                raise
            is_relative = self.first_row_number is None
            location = f" Rows are counted from the start of {self.name}." if is_relative else f" See {self.name}."
            raise type(error)(Message(error.message.map_parts(self._renumber_row), location)) from None
        if self.known_sequences:
            dataset.keys, dataset.roles = self.known_sequences
        return dataset

    def _renumber_row(self, part: MessagePart) -> MessagePart:
        if isinstance(part, Field) and part.kind == "row" and isinstance(part.value, int):
            return Field("row", part.value + (self.first_row_number or 0))
        return part


def create_loaders(
    arguments: RoleArguments,
    requirements: DataRequirements,
    partitions: list[Partition],
    starts: Ints | None = None,
    row_count: int | None = None,
) -> Iterator[PartitionLoader]:
    """Create a loader for each partition.

    Parameters
    ----------
    arguments : RoleArguments
        The roles of the full table.
    requirements : DataRequirements
        What the model requires.
    partitions : list of Partition
        Consecutive partitions from the start of the table.
    starts : ndarray, optional
        The first row of each sequence, if their lengths were given.
    row_count : int, optional
        Number of rows in the full table, which per-row values are validated against.

    Returns
    -------
    iterator of PartitionLoader
    """
    shared = get_given_roles(arguments)
    del shared["date_format"]
    values = {role: _make_sliceable(role, shared[role], row_count) for role in _list_per_row_roles(arguments)}
    requirements, stop = replace(requirements, is_partition=True), 0
    for index, partition in enumerate(partitions):
        if index == 1:
            requirements = replace(requirements, find_dates=False)
        if partition.row_count is None:
            assert starts is None and not values
            yield PartitionLoader(requirements, shared, arguments.date_format, partition.name, None)
            continue
        start, stop = stop, stop + partition.row_count
        sliced = {role: _slice_rows(role_values, start, stop) for role, role_values in values.items()}
        if starts is not None:
            inner_starts = starts[slice(*starts.searchsorted((start + 1, stop)))]
            sliced["lengths"] = np.diff([start, *inner_starts.tolist(), stop])
        yield PartitionLoader(requirements, shared | sliced, arguments.date_format, partition.name, start)


def get_given_roles(arguments: RoleArguments) -> dict[str, Any]:
    """Return the keyword arguments of `lt.Data` that give another table the same roles.

    Parameters
    ----------
    arguments : RoleArguments
        The roles, usually an `lt.Data`.

    Returns
    -------
    dict
        All arguments except `lengths`.
    """
    return {name: getattr(arguments, name) for name in ("columns", *_PER_ROW_ROLES, "step", "date_format", "missing")}


def has_per_row_values(arguments: RoleArguments) -> bool:
    """Test whether any role was given as values or lengths, rather than as column names.

    Parameters
    ----------
    arguments : RoleArguments
        The roles.

    Returns
    -------
    bool
    """
    return arguments.lengths is not None or bool(_list_per_row_roles(arguments))


def is_dask_collection(value: object) -> bool:
    """Test for a Dask array, dataframe or series, without importing Dask.

    Parameters
    ----------
    value : object
        The candidate.

    Returns
    -------
    bool
    """
    return type(value).__module__.startswith("dask") and hasattr(value, "ndim")


def _list_per_row_roles(arguments: RoleArguments) -> list[str]:
    given = {role: getattr(arguments, role) for role in _PER_ROW_ROLES}
    return [role for role, value in given.items() if not (value is None or isinstance(value, tuple) or is_name(value))]


def _make_sliceable(role: str, values: Any, row_count: int | None) -> object:
    """Convert the per-row values of a role to a form that `_slice_rows` takes."""
    if isinstance(values, Table):
        raise DataError(t"{role:parameter} must be column names or an array if the data is read in partitions.")
    if isinstance(values, Mapping):
        return {name: _make_sliceable(role, column, row_count) for name, column in values.items()}
    if is_dask_collection(values) and hasattr(values, "to_dask_array"):
        values = {name: values[name] for name in values} if values.ndim == 2 else values.to_dask_array(lengths=True)
        return _make_sliceable(role, values, row_count)
    values = np.array(values, object) if isinstance(values, list | tuple) else values
    if row_count is not None and len(values) != row_count:
        raise DataError(t"{role:parameter} has {len(values)} values, but the data has {row_count} rows.")
    return values


def _slice_rows(values: Any, start: int, stop: int) -> object:
    if isinstance(values, Mapping):
        return {name: _slice_rows(column, start, stop) for name, column in values.items()}
    return getattr(values, "iloc", values)[start:stop]
