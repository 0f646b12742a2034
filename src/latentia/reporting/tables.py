"""Construction of summary tables from numeric arrays."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.reporting.layout import LINE_WIDTH, Summary, SummaryTable

MAX_TABLE_SIZE = 16  # Rows and columns, excluding the headings.


def format_number(value: float) -> str:
    """Format a number with four significant digits, or with one decimal from 1,000 upward.

    Parameters
    ----------
    value : float
        Number to format.

    Returns
    -------
    str
        The table cell.
    """
    return f"{value:.1f}" if 1e3 <= abs(value) < 1e12 else f"{value:z.4g}"


def tabulate_matrix(
    title: str, matrix: Floats, row_headings: Sequence[str] = (), column_headings: Sequence[str] = ()
) -> SummaryTable:
    """Lay out a matrix, truncated to `MAX_TABLE_SIZE`.

    Parameters
    ----------
    title : str
        Title of the table.
    matrix : ndarray of shape (rows, columns)
        Values.
    row_headings, column_headings : sequence of str, optional
        Headings. They default to blanks.

    Returns
    -------
    SummaryTable
        The formatted matrix.
    """
    limit = MAX_TABLE_SIZE + 1  # The extra row and column become ellipses.
    matrix = matrix[:limit, :limit]
    header = ["", *(column_headings or [""] * matrix.shape[1])[:limit]]
    rows = zip(row_headings or [""] * len(matrix), matrix, strict=False)
    return SummaryTable(
        title, _truncate_cells([header, *([heading, *map(format_number, row)] for heading, row in rows)])
    )


def tabulate_arrays(arrays: Mapping[str, ArrayLike], headings: Mapping[str, Sequence[Sequence[str]]]) -> Summary:
    """Lay out named arrays: the scalars in one table, followed by a table for each larger array.

    Parameters
    ----------
    arrays : mapping of str to array_like
        Values by name.
    headings : mapping of str to pair
        Row headings and column headings of the arrays that have them.

    Returns
    -------
    Summary
        The tables.
    """
    values = {name: np.asarray(array) for name, array in arrays.items()}
    scalars = [[name, format_number(value.item())] for name, value in values.items() if value.size == 1]
    tables: Summary = [SummaryTable("", _truncate_cells([["", ""], *scalars]))] if scalars else []
    for name, value in values.items():
        if value.size > 1:
            matrix = value.reshape(len(value) if value.ndim > 1 else 1, -1)
            tables.append(tabulate_matrix(name, matrix, *headings.get(name, ())))
    return tables


def tabulate_state_columns(
    states: Sequence[str], columns: Mapping[str, list[str]], heading: str = "state"
) -> Iterator[SummaryTable]:
    """Lay out columns with one cell per state side by side, in as many tables as the line width requires.

    Parameters
    ----------
    states : sequence of str
        Row headings.
    columns : mapping of str to list of str
        Formatted cells by column heading.
    heading : str, default "state"
        Heading of the first column.

    Yields
    ------
    SummaryTable
        The next columns that fit in one line.
    """
    remaining = list(columns)
    while remaining:
        total_widths = np.cumsum([max(len(name), 9) + 2 for name in remaining[:MAX_TABLE_SIZE]])
        column_count = total_widths.searchsorted(LINE_WIDTH - 10) or 1
        names, remaining = remaining[:column_count], remaining[column_count:]
        rows = [[state, *(columns[name][i] for name in names)] for i, state in enumerate(states)]
        yield SummaryTable("", _truncate_cells([[heading, *names], *rows]))


def _truncate_cells(cells: list[list[str]]) -> list[list[str]]:
    """Replace the rows and columns beyond the size limit by ellipses."""
    limit = MAX_TABLE_SIZE + 1
    rows = [[*row[:limit], "…"] if len(row) > limit else row for row in cells[:limit]]
    return [*rows, ["…"] * len(rows[0])] if len(cells) > limit else rows
