"""Worksheets. Titles, headers and totals are located as in delimited text, and cells keep their types."""

import warnings
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from pathlib import Path

import python_calamine as calamine

from latentia.core.messages import Option
from latentia.data.cell_formats import infer_decimal_marks
from latentia.io.files.delimited import HEAD_LINES, build_table, load_rows
from latentia.io.files.layout import locate_table
from latentia.io.files.options import MalformedFileError, ReadOptions
from latentia.io.files.text_table import TextTable

type Cell = bool | int | float | str | date | time | timedelta

_SQL_TYPES: dict[frozenset[type], str] = {
    frozenset({bool}): "BOOLEAN",
    frozenset({int}): "BIGINT",
    frozenset({float}): "DOUBLE",
    frozenset({int, float}): "DOUBLE",
    frozenset({date}): "DATE",
    frozenset({datetime}): "TIMESTAMP",
    frozenset({date, datetime}): "TIMESTAMP",
    frozenset({time}): "TIME",
    frozenset({str}): "VARCHAR",
}


def read_workbook(path: Path, options: ReadOptions, temporary_directory: Path) -> TextTable:
    """Read the sheet that `options` names, or else the only non-empty one.

    Parameters
    ----------
    path : Path
        An Excel or OpenDocument file.
    options : ReadOptions
        The user's options.
    temporary_directory : Path
        Receives an intermediate CSV file.

    Returns
    -------
    TextTable
    """
    rows = [list(map(_normalize_cell, row)) for row in _read_sheet(path, options)]
    skip = options.skip or 0
    head = [(skip + 1 + index, list(map(str, row))) for index, row in enumerate(rows[skip : skip + HEAD_LINES])]
    layout = locate_table(head, ",", options, skip)
    body, missing_cells = rows[layout.skip :], set(options.list_missing_cells(is_numeric=True))
    if len(body) == 1 and layout.names == list(range(len(body[0]))):  # One row of values is one column.
        body, layout = [[cell] for cell in body[0]], replace(layout, names=[0])
    layout.decimal_marks = infer_decimal_marks(
        [cell for row in body[:HEAD_LINES] for cell in row if isinstance(cell, str)]
    )
    table = build_table(load_rows(body, len(layout.names), temporary_directory), layout, options)
    source_types, mixed_names = {}, []
    for name, cells in zip(layout.names, zip(*body, strict=True), strict=False):
        cell_types = frozenset(
            type(cell) for cell in cells if not (isinstance(cell, str) and cell.lower() in missing_cells)
        )
        if cell_types in _SQL_TYPES:
            source_types[name] = _SQL_TYPES[cell_types]
        elif float in cell_types:
            mixed_names.append(name)
    table.set_source_types(source_types, mixed_names)
    return table


def _read_sheet(path: Path, options: ReadOptions) -> list[list[Cell]]:
    try:
        with path.open("rb") as file:
            workbook = calamine.load_workbook(file)
        if options.sheet is not None and options.sheet not in workbook.sheet_names:
            raise MalformedFileError(
                f'it has no sheet "{options.sheet}". Its sheets are {", ".join(workbook.sheet_names)}.'
            )
        names = workbook.sheet_names if options.sheet is None else [options.sheet]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About merged cells.
            sheets = {name: sheet for name in names if (sheet := workbook.get_sheet_by_name(name)).height}
    except calamine.CalamineError as error:
        raise MalformedFileError(
            f"it is a damaged workbook, or an archive that must be unpacked first ({error})."
        ) from None
    if len(sheets) > 1:
        raise MalformedFileError(
            t"it has the sheets {', '.join(sheets)}. Choose one, as in {Option('sheet', next(iter(sheets)))}."
        )
    return [row for sheet in sheets.values() for row in sheet.to_python(skip_empty_area=options.skip is None)]


def _normalize_cell(cell: Cell) -> Cell:
    """Convert a duration to seconds, and an integral float to an int, since workbooks store no integer type."""
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell
