"""Loading delimited text. DuckDB parses it with the detected layout, and every skipped row is reported."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import duckdb
import numpy as np
from duckdb import DuckDBPyConnection

from latentia.core.messages import Message, Option, Text
from latentia.data.cell_formats import MISSING_NUMBERS, is_number
from latentia.data.dates import is_date
from latentia.io.files.header import is_value
from latentia.io.files.layout import COMMENT, NO_SEPARATOR, Layout, find_layout, split_rows
from latentia.io.files.options import MalformedFileError, ReadOptions
from latentia.io.files.sql import open_database, quote_path, quote_string
from latentia.io.files.text_table import TextTable

MAX_FILE_COLUMNS = 10_000
HEAD_LINES = 300
_HEAD_CHARACTERS, _MAX_COMMENT_LINES, _FOOTER_ROWS, _LABEL_COLUMNS = 1 << 18, 10_000, 50, 3
_SUMMARY = re.compile(r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|gesamt|mean|average|avg|median)\b.{0,20}", re.I)
_STATISTIC = re.compile(rf"{_SUMMARY.pattern}|(min|max)(imum)?|count|n|sd|st(d|dev|d\.? ?dev)\.?", re.I)


def read_delimited(path: Path, options: ReadOptions, temporary_directory: Path) -> TextTable:
    """Read a file of delimited text.

    Parameters
    ----------
    path : Path
        A UTF-8 file.
    options : ReadOptions
        The user's options.
    temporary_directory : Path
        Receives a normalized copy, if DuckDB cannot parse the original.

    Returns
    -------
    TextTable
    """
    lines = _read_head(path, options.skip or 0)
    if any("\0" in line for line in lines):
        raise MalformedFileError(
            t"it is neither UTF-8 text nor another supported format. Try {Option('encoding', 'utf-16')}."
        )
    layout = find_layout(lines, options)
    width, data_lines = len(layout.names), [line for line in lines[layout.skip :] if line.strip()]
    if len(data_lines) == 1 and isinstance(layout.names[0], int) and width > 1:
        _, cells = next(split_rows(data_lines, layout.separator))
        table = TextTable(
            load_rows(([cell] for cell in cells), 1, temporary_directory), [0], options, layout.decimal_marks
        )
        table.notes = [*layout.notes, f"Read the {table.n_rows:,} values on one line as one column."]
        return table
    skip = _count_records(lines[: layout.skip], layout.separator)
    is_supported = layout.separator != " " and layout.separator.isascii()
    database = _load_csv(path, layout.separator, skip, width) if is_supported and skip is not None else None
    table = build_table(
        database or load_rows(_normalize_rows(path, layout, options), width, temporary_directory), layout, options
    )
    is_verbatim = (
        database and table.dropped == layout.dropped and len(table.names) == width and "," not in table.decimal_marks
    )
    if is_verbatim and path.parent != temporary_directory and layout.separator in (",", NO_SEPARATOR):
        table.verbatim_source = (path, layout.skip)
    return table


def build_table(database: DuckDBPyConnection, layout: Layout, options: ReadOptions) -> TextTable:
    """Create a table from loaded cells, without their footer, blank rows and empty unnamed columns.

    Parameters
    ----------
    database : DuckDBPyConnection
        Holds the relation `cells`, which is modified.
    layout : Layout
        The file's structure.
    options : ReadOptions
        The user's options.

    Returns
    -------
    TextTable
    """
    width = len(layout.names)
    dropped = _drop_footer(database, width, options) + _drop_blank_rows(database, width, options)
    # Semicolons suggest decimal commas, so there 1.234 is ambiguous unless another number determines the mark.
    table = TextTable(
        database, layout.names, options, layout.decimal_marks or set(".," if layout.separator == ";" else "")
    )
    if options.skip_footer != 0 and width > 1:
        _reject_subtotals(table)
    unnamed = [name for index, name in enumerate(table.names) if name in (index, f"column{index}")]
    empty = [name for name in unnamed if table.get_kind(name) == "empty" and not any(table.sample[name])]
    table.names = tuple(name for name in table.names if name not in empty)
    table.unused_columns, table.notes, table.dropped = layout.unused_columns, layout.notes, layout.dropped + dropped
    table.should_reject_total = options.skip_footer is None
    return table


def load_rows(rows: Iterable[Iterable[object]], width: int, temporary_directory: Path) -> DuckDBPyConnection:
    """Load rows into the text relation `cells` of a new database.

    Parameters
    ----------
    rows : iterable of iterable
        The cells.
    width : int
        Number of columns.
    temporary_directory : Path
        Receives an intermediate CSV file.

    Returns
    -------
    DuckDBPyConnection
    """
    with (path := temporary_directory / "rows").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    if (database := _load_csv(path, ",", 0, width)) is None:
        raise MalformedFileError("a row is too long, or does not fit in memory.")
    return database


def _read_head(path: Path, skip: int) -> list[str]:
    """Return the skipped lines, the leading comments and a sample of the lines below them."""
    with path.open(encoding="utf-8-sig") as file:
        lines, character_count = list(islice(file, skip)), 0
        for line in islice(file, _MAX_COMMENT_LINES):
            lines.append(line)
            if not COMMENT.match(line):
                break
        for index, line in enumerate(islice(file, HEAD_LINES)):
            lines.append(line)
            if (character_count := character_count + len(line)) > _HEAD_CHARACTERS and index > 10:
                break
    return lines


def _count_records(lines: list[str], separator: str) -> int | None:
    """Count lines as DuckDB's `skip` does, ignoring quoted line breaks. Return None if a quote is unbalanced."""
    non_separator = f"[^{re.escape(separator)}\n]"
    text = "".join(lines)
    if text.startswith('"'):  # DuckDB overlooks this quote if a byte-order mark precedes it.
        text = f"\ufeff{text}"
    records = re.sub(f'(?<!{non_separator})"(?:[^"]|"")*+"(?!{non_separator})', "", text).split("\n")
    return None if any(record.count('"') % 2 for record in records) else len(records) - 1 + bool(records[-1])


def _load_csv(path: Path, separator: str, skip: int, width: int) -> DuckDBPyConnection | None:
    """Load a file with DuckDB's detection turned off. Return None if the file does not match the layout."""
    if width > MAX_FILE_COLUMNS:
        raise MalformedFileError(f"it has {width:,} columns, past the limit of {MAX_FILE_COLUMNS:,}.")
    columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(width))
    try:
        return open_database().execute(
            f"CREATE TABLE cells AS FROM read_csv({quote_path(path)}, auto_detect = false, "
            f"header = false, skip = {skip}, delim = {quote_string(separator)}, quote = '\"', escape = '\"', "
            f"compression = 'none', hive_partitioning = false, allow_quoted_nulls = false, columns = {{{columns}}})"
        )
    except duckdb.Error:
        return None


def _reject_subtotals(table: TextTable) -> None:
    """Raise if a leading column labels a row as a total. Among text, a recurring "Total" is a category."""
    for name in table.names[:_LABEL_COLUMNS]:
        cell, is_text = table.sql[name], not any(map(is_value, table.sample[name][:10]))
        pattern = r"sub-?total.*|(.* )?totals?:?" + ("" if is_text else f"|{_SUMMARY.pattern}")
        # A comparison in WHERE lets DuckDB skip every row group whose maximum starts with a digit.
        prefilter = f"contains({cell}, 'otal') OR contains({cell}, 'OTAL')" if is_text else f"{cell} >= 'A'"
        is_label = f"regexp_full_match(trim({cell}), {quote_string(pattern)}, 'i')"
        label = table.fetch_scalar(f"min(CASE WHEN {is_label} THEN {cell} END)", f"cells WHERE {prefilter}")
        if label is None:
            continue
        rows = np.flatnonzero(table.fetch_array(f"coalesce({cell} = {quote_string(label)}, false)"))
        if len(rows) == 1 or not is_text or label.lower().startswith("sub"):
            raise MalformedFileError(
                t'row {rows[0]:row} is labeled "{label}", which looks like a subtotal inside the table. '
                t"Delete such rows from the file, or keep them with {Option('skip_footer', 0)}."
            )


def _normalize_rows(path: Path, layout: Layout, options: ReadOptions) -> Iterator[list[str]]:
    """Yield rows of equal width. A row of another width is an error, unless no full row follows it."""
    width, ragged_rows = len(layout.names), list[tuple[int, list[str]]]()
    with path.open(encoding="utf-8-sig") as file:
        for line_number, cells in split_rows(islice(file, layout.skip, None), layout.separator, True, layout.skip):
            if width > 1 and len(cells) < 2 and not "".join(cells).strip():
                continue
            if layout.separator == " " and cells and cells[0] == "#":  # A comment may have `width` words.
                continue
            if len(cells) >= width and not any(cells[width:]):
                if ragged_rows and any(cells):
                    raise _create_width_error(*ragged_rows[0], width)
                yield cells[:width]
            elif not cells:
                yield cells
            elif not cells[0].startswith("#"):
                ragged_rows.append((line_number, cells))
    for line_number, cells in ragged_rows[: max(len(ragged_rows) - (options.skip_footer or 0), 0)]:
        if is_number(cells[0]) or (layout.separator != " " and any(map(is_number, cells))):
            hint = t" If it is a footer, pass {Option('skip_footer', len(ragged_rows))}."
            raise _create_width_error(line_number, cells, width, hint)
    yield from ([" ".join(cells), *[""] * (width - 1)] for _, cells in ragged_rows)


def _create_width_error(line_number: int, cells: list[str], width: int, hint: Text = "") -> MalformedFileError:
    cause = (
        "Decimal commas and text with the separator in it need quotes." if len(cells) > width else "Correct the line."
    )
    return MalformedFileError(
        t"line {line_number} has {len(cells)} cell(s), but the table has {width} column(s). {cause}{hint}"
    )


def _get_is_blank_sql(width: int) -> str:
    """Return SQL that tests for a blank row. The comparison with "!" avoids trimming almost every cell."""
    if width == 1:  # There, a quoted empty cell is how pandas writes a missing value.
        return "(c0 IS NULL OR (c0 < '!' AND c0 <> '' AND trim(c0) = ''))"
    tests = [f"(c{i} IS NULL OR (c{i} < '!' AND trim(c{i}) = ''))" for i in range(width)]
    return f"({' AND '.join(tests)})"


def _drop_footer(database: DuckDBPyConnection, width: int, options: ReadOptions) -> list[str]:
    """Delete the rows below the table and return a note on them. A row that might be data is kept, or raises."""
    row_count = database.execute("SELECT count(*) FROM cells").fetchall()[0][0]
    is_near_end = f"rowid >= {row_count - (options.skip_footer or 0) - 20 * _FOOTER_ROWS}"
    tail = database.execute(
        f"SELECT rowid, * FROM cells WHERE {is_near_end} AND NOT {_get_is_blank_sql(width)}"
    ).fetchall()
    rows = [[(cell or "").strip() for cell in row[1:]] for row in tail]
    end = max(len(rows) - (options.skip_footer or 0), 0)
    if options.skip_footer is None:
        while width > 1 and end > max(len(rows) - _FOOTER_ROWS, 1) and _is_footnote(rows[end - 1], rows[: end - 1]):
            end -= 1
        first_summary = end
        while first_summary > max(end - 10, 1) and any(map(_STATISTIC.fullmatch, rows[first_summary - 1])):
            first_summary -= 1
        for row in range(first_summary, end):
            words = [(i, cell) for i, cell in enumerate(rows[row]) if _SUMMARY.fullmatch(cell)]
            if any(not _SUMMARY.fullmatch(rows[0][i]) and all(r[i] != word for r in rows[:row]) for i, word in words):
                raise MalformedFileError(
                    t'it ends with a row labeled "{words[0][1]}", which looks like a total and not like data. '
                    t"Exclude it with {Option('skip_footer', len(rows) - row)}, "
                    t"or keep it with {Option('skip_footer', 0)}."
                )
    if rows and (end < len(rows) or options.blank_rows != "missing"):
        database.execute(f"DELETE FROM cells WHERE rowid > {tail[end - 1][0] if end else -1}")
    if end == len(rows) or options.skip_footer:
        return []
    return [f'Skipped {len(rows) - end} line(s) below the table, from "{rows[end][0][:40]}".']


def _is_footnote(cells: list[str], above: list[list[str]]) -> bool:
    """Test whether a row is a single cell of prose, such as "END" or "Source: …", unlike the cells above it."""
    if any(cells[1:]) or not re.search(r"[^\W\d]{3}|^\W{3}", cells[0]) or any(row[0] == cells[0] for row in above):
        return False
    words = [len(row[0].split()) for row in above if any(row[1:]) and row[0][:1].isalpha() and not is_date(row[0])]
    if words:  # The first column is text, so this may be a name whose values are missing.
        return len(cells[0].split()) > max(words) + 1 or ": " in cells[0] or cells[0].upper() == "END"
    return not (is_date(cells[0]) or cells[0][0].isdigit() or cells[0].lower() in MISSING_NUMBERS)


def _drop_blank_rows(database: DuckDBPyConnection, width: int, options: ReadOptions) -> list[str]:
    if options.blank_rows == "missing":
        return []
    count, first, last = database.execute(
        f"SELECT count(*), min(rowid), max(rowid) FROM cells WHERE {_get_is_blank_sql(width)}"
    ).fetchall()[0]
    if not count:
        return []
    if width == 1 and options.blank_rows is None and last >= count:  # They are not all above the first value.
        raise MalformedFileError(
            t"it has one column and {count:,} blank line(s), the first at row {first:row}, which may be missing values "
            t"or only spacing. Pass {Option('blank_rows', 'missing')} or {Option('blank_rows', 'skip')}."
        )
    database.execute(f"DELETE FROM cells WHERE {_get_is_blank_sql(width)}")
    note = Message(
        t"Skipped {count:,} blank row(s). ",
        t"If they are steps with no values, pass {Option('blank_rows', 'missing')}.",
    )
    return [] if options.blank_rows else [note]
