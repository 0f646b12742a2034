"""`RoleArguments`: the role arguments of `lt.Data`, with column names looked up in the table."""

from collections.abc import Iterable, Sequence
from typing import TypeIs

import numpy as np

from latentia.core.arrays import Array, DataSource
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.masking import validate_missing_codes
from latentia.data.roles import Name, format_names
from latentia.data.tables import Table
from latentia.data.time_columns import SEPARATOR, split_time_name
from latentia.data.times import validate_step

_MAX_TIME_COLUMNS = 6


class RoleArguments:
    """The roles that the caller gave to the columns of a table.

    Each role is stored as None, as the table's own names, or as one value for each row. `by` and `inputs` store names
    as a tuple, and values are never stored as one.

    Parameters
    ----------
    table : Table
        The table that names refer to.
    columns, by, time, step, inputs, labels, lengths, missing : object, optional
        As for `lt.Data`.
    """

    def __init__(
        self,
        table: Table,
        *,
        columns: object = None,
        by: DataSource = None,
        time: DataSource = None,
        step: object = None,
        inputs: DataSource = None,
        labels: DataSource = None,
        lengths: object = None,
        missing: object = None,
    ) -> None:
        self.missing = validate_missing_codes(missing)
        self.date_format = table.date_format
        self.columns = None if columns is None else find_columns(table, columns)
        self.by = None if by is None else _parse_multi_column_role(table, by)
        self.inputs = None if inputs is None else _parse_multi_column_role(table, inputs)
        self.time = None if time is None else _parse_time(table, time)
        self.labels = None if labels is None else _parse_single_column_role(table, labels)
        self.step = None if step is None else validate_step(step)
        if table.lengths is not None and (by is not None or lengths is not None):
            raise DataError(
                t"Mark sequences in one way: the data is already a list of sequences, so it takes no "
                t"{Option('lengths' if by is None else 'by')}."
            )
        if by is not None and lengths is not None:
            raise DataError(t"Mark sequences in one way: with {Option('by')} or with {Option('lengths')}, not both.")
        self.lengths: Array | None = table.lengths if lengths is None else np.asarray(lengths)


def is_name(value: object) -> TypeIs[Name]:
    """Test whether a role argument names a column.

    Parameters
    ----------
    value : object
        The argument.

    Returns
    -------
    bool
        True for a string or an integer.
    """
    return isinstance(value, (str, int, np.integer))


def is_index_level(table: Table, name: Name) -> bool:
    """Test whether a name refers to a level of a table's pandas index, and not to a column.

    Parameters
    ----------
    table : Table
        The table.
    name : str or int
        The name.

    Returns
    -------
    bool
    """
    return name not in table.names and name in getattr(table.index, "names", ())


def find_column_or_level(table: Table, name: Name) -> Name:
    """Look up a column or a level of the index, and raise a DataError if there is none.

    Parameters
    ----------
    table : Table
        The table.
    name : str or int
        The name or the column index.

    Returns
    -------
    str or int
        The table's own name.
    """
    return name if is_index_level(table, name) else table.find_column(name)


def find_columns(table: Table, names: object) -> tuple[Name, ...]:
    """Look up distinct columns.

    Parameters
    ----------
    table : Table
        The table.
    names : str, int or iterable
        Column names or indices.

    Returns
    -------
    tuple of str or int
        The table's own names.
    """
    requested = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    columns = tuple(table.find_column(name) for name in requested)
    if len(set(columns)) < len(columns):
        raise DataError(f"A column is named twice in {format_names(columns)}.")
    return columns


def _parse_time(table: Table, argument: DataSource) -> DataSource:
    """Parse `time`. The names of several columns are stored as one, such as "date+hour"."""
    items = argument if isinstance(argument, list | tuple) and len(argument) <= _MAX_TIME_COLUMNS else ()
    if items and all(isinstance(item, str) for item in items) and _are_column_names(table, items):
        argument = SEPARATOR.join(map(str, find_columns(table, argument)))
    if parts := split_time_name(table, argument):
        return SEPARATOR.join(map(str, parts))
    return _parse_single_column_role(table, argument)


def _parse_single_column_role(table: Table, argument: DataSource) -> DataSource:
    if is_name(argument):
        return find_column_or_level(table, argument)
    return list(argument) if isinstance(argument, tuple) else argument


def _parse_multi_column_role(table: Table, argument: DataSource) -> DataSource:
    if is_name(argument):
        return (find_column_or_level(table, argument),)
    if isinstance(argument, list | tuple) and _are_column_names(table, argument):
        return tuple(dict.fromkeys(find_column_or_level(table, name) for name in argument)) or None
    return _parse_single_column_role(table, argument)


def _are_column_names(table: Table, items: Sequence[object]) -> bool:
    """Return whether a list names columns. One that is as long as the table may instead hold a value for each row."""
    if not all(map(is_name, items)):
        return False
    if len(items) != table.n_rows:
        return True
    are_known = all(isinstance(item, str) and table.has_column(item) for item in items)
    return len(set(items)) == len(items) and (are_known or set(items) < set(table.names))
