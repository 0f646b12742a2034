"""Reading of a command's input file, and the note that states how it was interpreted."""

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields

from latentia.cli.messages import print_message
from latentia.cli.options import InputOptions
from latentia.core.errors import DataError
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name, format_name, format_names
from latentia.data.tables import Table
from latentia.data.time_columns import split_time_name
from latentia.io.files.options import ReadOptions
from latentia.io.files.reading import read_table
lazy from latentia.cluster import connect

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def connect_cluster(options: InputOptions) -> AbstractContextManager[object]:
    """Connect to the Dask cluster that `--scheduler` names.

    Parameters
    ----------
    options : InputOptions
        Options of the command.

    Returns
    -------
    context manager
        The connection, or a null context if there is no scheduler.
    """
    return nullcontext() if options.scheduler is None else connect(options.scheduler)


def create_read_options(options: InputOptions) -> ReadOptions:
    """Extract the options that describe the file's format.

    Parameters
    ----------
    options : InputOptions
        Options of the command.

    Returns
    -------
    ReadOptions
        Validated options for the file reader.
    """
    arguments = {field.name: getattr(options, field.name) for field in fields(ReadOptions)}
    arguments["separator"] = _SEPARATOR_NAMES.get(arguments["separator"], options.separator)
    arguments["missing"] = options.missing_codes
    return ReadOptions(**arguments)


def read_input(file: str, options: ReadOptions) -> Table:
    """Read a command's input.

    Parameters
    ----------
    file : str
        Path, or "-" for standard input.
    options : ReadOptions
        Format of the file.

    Returns
    -------
    Table
        The file's content.
    """
    if file == "-" and sys.stdin.isatty():
        raise DataError("Name a FILE to read, or pipe one in.")
    return read_table(sys.stdin.buffer if file == "-" else file, options)


def print_interpretation(
    table: Table,
    dataset: SequenceDataset,
    labels: Name | None = None,
    *,
    lists_unused: bool = False,
    shows_row_count: bool = True,
) -> None:
    """Write the reader's notes and the column roles to standard error.

    Parameters
    ----------
    table : Table
        Input as it was read.
    dataset : SequenceDataset
        Input as the model reads it.
    labels : str or int, optional
        Column of known states.
    lists_unused, shows_row_count : bool, optional
        Whether to list the columns that have no role, and to state the number of rows.
    """
    for note in (*table.notes, *table.dropped):
        print_message(note)
    roles, sequence_count = dataset.roles, len(dataset.sequence_offsets) - 1
    size = f"{table.n_rows:,} rows of " if shows_row_count else ""
    clauses = [f"Using {size}{'columns' if len(dataset.columns) > 1 else 'column'} {format_names(dataset.columns)}"]
    if sequence_count > 1:
        clauses.append(f"in {sequence_count:,} sequences" + (f" by {format_names(roles.by)}" if roles.by else ""))
    if roles.time is not None:
        clauses.append(f"with time {format_name(roles.time)}")
    if roles.inputs:
        clauses.append(f"with inputs {format_names(roles.inputs)}")
    if labels is not None:
        clauses.append(f"with labels {format_name(labels)}")
    text = ", ".join(clauses) + "."
    used = {*dataset.columns, *(roles.by or ()), roles.time, *(roles.inputs or ()), labels, *table.unused_columns}
    used.update(split_time_name(table, roles.time))
    if lists_unused and (unused := [name for name in table.names if name not in used]):
        text += f" Not used: {format_names(unused)}. Choose with --columns."
    print_message(text)
