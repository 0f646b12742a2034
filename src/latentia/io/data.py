"""`Data`: a data source and the roles of its columns. All paths are opened here."""

import os
import warnings
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import DataSource
from latentia.core.errors import DataError
from latentia.core.messages import Message
from latentia.data.assignment import assign_roles, convert_plain_array
from latentia.data.dataset import SequenceDataset
from latentia.data.masking import MissingCodes, validate_missing_codes
from latentia.data.memory_tables import as_table
from latentia.data.role_arguments import RoleArguments
from latentia.data.roles import DataRequirements, Name, format_names
from latentia.data.tables import Table, is_file
from latentia.io.device import Device, create_uploader, is_device_array
from latentia.io.large.partition_loader import is_dask_collection
from latentia.io.large.tables import LargeTable, as_mapped_table
lazy from latentia.io.files.options import ReadOptions
lazy from latentia.io.files.reading import read_table
lazy from latentia.io.large.dask_tables import create_dask_table


class Data(RoleArguments):
    """A table with roles for its columns.

    `by`, `time`, `inputs` and `labels` each take column names, column indices, or one value for each row.

    Parameters
    ----------
    source : array_like, mapping, dataframe or path
        The table. A file may be delimited text, gzip, Parquet, JSON Lines, a workbook, npy or FASTA.
    columns : str, int or list, optional
        The observed columns. Defaults to all that have no other role.
    by : str, int, list or array_like, optional
        The keys that identify sequences.
    time : str, int, list or array_like, optional
        Numbers, datetimes or durations. Within a sequence they must not decrease, unless they strictly descend. Several
        columns, such as ``["date", "hour"]``, are combined. Defaults to the only column of dates.
    step : float, str or timedelta, optional
        Time from one row to the next, such as 0.5, "15min" or "1month". "row" counts each row as one step.
    inputs : str, int, list or array_like, optional
        Known values that drive the model. None may be missing.
    labels : str, int or array_like, optional
        The true state where it is known, and null elsewhere. Only `lt.fit` reads them.
    lengths : array_like of int, optional
        The length of each sequence, in order, as an alternative to `by`.
    missing : float, str or list, optional
        Missing-value codes, such as -999. An empty list declares that the data has none.
    device : {"cpu", "cuda"}, optional
        Where hidden Markov models process the data. Defaults to "cuda" for an array on a GPU, and otherwise "cpu".
    **read_options
        For a file: separator, decimal, encoding, header, skip, skip_footer, blank_rows, date_format and sheet. If a
        file is ambiguous, the error names the option to pass. `date_format` applies to any source.

    Examples
    --------
    >>> table = {"unit": ["a", "a", "b", "b"], "hour": [0, 1, 0, 1], "load": [0.1, -999, 3.9, 4.2]}
    >>> data = lt.Data(table, columns="load", by="unit", time="hour", missing=-999)
    >>> data
    Data(4 rows of "load")
    >>> model = lt.HMM(2, lt.Gaussian([0, 4], [1, 1]), [[0.9, 0.1], [0.1, 0.9]], [0.5, 0.5])
    >>> model.decode(data).states.tolist()
    [0, 0, 1, 1]
    """

    def __init__(
        self,
        source: DataSource,
        *,
        columns: Name | Iterable[Name] | None = None,
        by: DataSource = None,
        time: DataSource = None,
        step: float | str | timedelta | np.timedelta64 | None = None,
        inputs: DataSource = None,
        labels: DataSource = None,
        lengths: ArrayLike | None = None,
        missing: Iterable[str | float] | str | float | None = None,
        device: Device | None = None,
        **read_options: Any,
    ) -> None:
        self._uploader = create_uploader(source, device)
        source = self._uploader.host_source if self._uploader else source
        missing = validate_missing_codes(missing)
        self.table = table = _open_source(source, read_options, missing)
        if not isinstance(table, LargeTable) and not (table.n_rows and table.names):
            raise DataError(f"The data is empty: it has {table.n_rows} rows and {len(table.names)} columns.")
        if inputs is not None and isinstance(inputs, os.PathLike):
            inputs = _open_source(inputs, {}, None)
        super().__init__(
            table,
            columns=columns,
            by=by,
            time=time,
            step=step,
            inputs=inputs,
            labels=labels,
            lengths=lengths,
            missing=missing,
        )
        self._cache: tuple[DataRequirements, SequenceDataset] | None = None

    def __len__(self) -> int:
        return self.table.n_rows

    @override
    def __repr__(self) -> str:
        return f"Data({len(self):,} rows of {format_names(self.columns or self.table.names)})"

    @property
    def notes(self) -> tuple[str, ...]:
        """What was skipped or interpreted in reading the file."""
        return (*self.table.notes, *self.table.dropped)

    def resolve_dataset(self, requirements: DataRequirements) -> SequenceDataset:
        """Validate and convert the data for a model. The latest result is cached.

        Parameters
        ----------
        requirements : DataRequirements
            What the model requires. The roles given here take precedence over those that it stores.

        Returns
        -------
        SequenceDataset
        """
        if self._cache is None or self._cache[0] != requirements:
            if isinstance(self.table, LargeTable):
                dataset = self.table.resolve_dataset(self, requirements)
            else:
                dataset = assign_roles(self.table, self, requirements)
            self._cache = requirements, self._uploader.upload_dataset(dataset) if self._uploader else dataset
        return self._cache[1]


def resolve_dataset(source: DataSource, requirements: DataRequirements) -> SequenceDataset:
    """Validate and convert any data source for a model.

    Parameters
    ----------
    source : array_like, mapping, dataframe, path, Data or SequenceDataset
        The data. A `SequenceDataset` is returned unchanged.
    requirements : DataRequirements
        What the model requires.

    Returns
    -------
    SequenceDataset
    """
    if type(source) is np.ndarray and (dataset := convert_plain_array(source, requirements)) is not None:
        return dataset
    if isinstance(source, SequenceDataset):
        return source
    if not isinstance(source, Data):
        source = Data(
            source
            if is_file(source) or is_device_array(source)
            else _create_table(source, requirements.reads_characters)
        )
    return source.resolve_dataset(requirements)


def _create_table(source: DataSource, reads_characters: bool = False) -> Table:
    if isinstance(source, Table):
        return source
    if is_dask_collection(source[0] if isinstance(source, list | tuple) and source else source):
        return create_dask_table(source)
    return as_mapped_table(source) or as_table(source, reads_characters)


def _open_source(source: DataSource, read_options: dict[str, Any], missing: MissingCodes | None) -> Table:
    if isinstance(source, Data):
        raise DataError("This is already an lt.Data. Give all the roles at once, with the table or file itself.")
    if not (isinstance(source, (str, os.PathLike)) and (is_file(source) or os.path.exists(source))):
        if unknown := read_options.keys() - {"date_format"}:
            raise DataError(t"lt.Data takes no {min(unknown):parameter}= here. Read options apply only to a file.")
        table = _create_table(source)
        table.date_format = read_options.get("date_format", table.date_format)
        return table
    if unknown := read_options.keys() - ReadOptions.__annotations__:
        known = ", ".join(ReadOptions.__annotations__)
        raise DataError(t"lt.Data has no option {min(unknown):parameter}=. For files it has {known}.")
    table = read_table(source, ReadOptions(**read_options, missing=missing))
    for note in table.dropped:
        warnings.warn(Message(t"{source}: {note}"), stacklevel=3)
    return table
