"""Detection of the dates of a table without `time=`. They order its rows, and may determine its step."""

from collections.abc import Collection, Sequence

from latentia.core.errors import DataError
from latentia.data.columns import Column, as_column, convert_index
from latentia.data.roles import DataRequirements, Name
from latentia.data.tables import SAMPLE_ROWS, Table, is_date_like
from latentia.data.times import (
    are_dates,
    parse_times,
)


def find_optional_dates(
    table: Table, requirements: DataRequirements, assigned: Collection[Name | None], sequence_count: int
) -> tuple[Column, Name | None] | None:
    """Find the dates in the index, or else in the only date column that has no role.

    Parameters
    ----------
    table : Table
        The table.
    requirements : DataRequirements
        What the model requires.
    assigned : collection of str or int
        The columns that have a role.
    sequence_count : int
        Number of sequences.

    Returns
    -------
    tuple of Column and name, or None
        None if there are no such dates, or if they ascend and the model would use them only for their order.
    """
    index = table.index
    try:
        if index is not None and are_dates(index):
            column = convert_index(index) if requirements.infer_step or not index.is_monotonic_increasing else None
            return None if column is None else (parse_times(column, "index"), None)
        if not requirements.find_dates:
            return None
        needs_order_only = not requirements.infer_step and sequence_count == 1
        if index is not None and index.dtype.kind == "O" and index.nlevels == 1 and is_date_like(index[0]):
            if needs_order_only and _starts_ascending(table, index[:SAMPLE_ROWS].tolist()):
                return None
            return parse_times(as_column(index.to_series(), "index"), "index", table.date_format), None
        unused = [name for name in table.names if name not in assigned]
        names, levels = table.find_date_columns(unused) if unused else [], _find_date_levels(table, assigned)
        if len(names) + len(levels) != 1:
            return None
        name = (names or levels)[0]
        is_label = requirements.keeps_dates and table.frame_backend is None  # A file's dates are parsed quickly.
        if levels and index is not None:
            column = convert_index(index.get_level_values(name))
        elif needs_order_only and not is_label and _starts_ascending(table, table.get_first_cells(name)):
            return None
        else:
            column = table.get_times(name)
        return None if column is None else (parse_times(column, name, table.date_format), name)
    except DataError:  # Dates that are incomplete or ambiguous matter only once they are given a role.
        return None


def _find_date_levels(table: Table, assigned: Collection[Name | None]) -> list[Name]:
    """Return the named levels of a pandas MultiIndex that hold dates and have no role."""
    if table.index is None or table.index.nlevels == 1:
        return []
    names = [name for name, level in zip(table.index.names, table.index.levels, strict=True) if are_dates(level)]
    return [name for name in names if isinstance(name, str) and name not in assigned and name not in table.names]


def _starts_ascending(table: Table, cells: Sequence[object]) -> bool:
    """Return whether the first `cells` of a column show that it does not descend, which saves parsing all of it."""
    if len(cells) < 2:
        return False
    first, last = cells[0], cells[-1]
    if isinstance(first, str) and isinstance(last, str) and first[:4].isdigit() and first[4:7].strip("-/").isdigit():
        return first < last  # With the year first, text order is time order.
    try:
        times = parse_times(as_column(list(cells), "time"), "time", table.date_format).values
    except DataError:
        return False
    return bool(times[0] < times[-1])
