"""Rows of delimited text or JSON Lines, read from a pipe as they arrive."""

import codecs
import io
import json
import re
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, override

from latentia.core.messages import Message, Option
from latentia.data.cell_formats import ESCAPED_FORMULA, JSON_OBJECT, is_number, parse_number
from latentia.data.columns import Column, as_column
from latentia.data.dates import COMPACT
from latentia.data.roles import Name
from latentia.data.tables import Table
from latentia.io.files.layout import COMMENT, Layout, find_layout, split_rows
from latentia.io.files.options import MalformedFileError, MissingCodes, ReadOptions

_BLANK_ROWS_MISSING = Option("blank_rows", "missing")
_MAX_HEAD_LINES = 300  # Lines to wait for a first number.
Row = list[Any]  # Text, or the values of a JSON object.


class PipeTable(Table):
    """A table of rows that were read from a pipe together.

    Parameters
    ----------
    rows : list of list
        The cells.
    layout : Layout
        The structure of the input. Its separator is empty for JSON Lines.
    options : ReadOptions
        The user's options.
    expects_text : bool
        Whether the model observes text, so that a cell such as "-" is not missing.
    """

    def __init__(self, rows: list[Row], layout: Layout, options: ReadOptions, expects_text: bool) -> None:
        self.rows, self.layout, self.options, self.expects_text = rows, layout, options, expects_text
        self.names, self.n_rows, self.has_names = tuple(layout.names), len(rows), isinstance(layout.names[0], str)
        self.unused_columns, self.notes, self.dropped = layout.unused_columns, layout.notes, layout.dropped
        self.date_format = options.date_format
        self.decimal_mark = options.decimal or ("," if layout.decimal_marks == {","} else ".")
        self._missing = options.list_missing_cells(is_numeric=False)

    def with_rows(self, rows: list[Row]) -> PipeTable:
        """Create a table of other rows from the same pipe.

        Parameters
        ----------
        rows : list of list
            The cells.

        Returns
        -------
        Table
            An instance of this class.
        """
        return PipeTable(rows, self.layout, self.options, self.expects_text)

    @override
    def with_missing(self, missing: MissingCodes) -> PipeTable:
        return PipeTable(self.rows, self.layout, replace(self.options, missing=missing), self.expects_text)

    @override
    def get_column(self, name: Name) -> Column:
        missing: set[str | float] = (
            set() if self.expects_text else set(self.options.list_missing_cells(is_numeric=True))
        )
        missing.update(self.options.list_missing_numbers(self.decimal_mark))
        values = map(self.parse_cell, self._get_cells(name))
        return as_column([None if _normalize_code(value) in missing else value for value in values], name)

    @override
    def get_keys(self, name: Name) -> Column:
        return as_column([self._parse_text(cell) for cell in self._get_cells(name)], name)

    @override
    def get_times(self, name: Name) -> Column:
        cells = self._get_cells(name)
        is_date_text = self.date_format or all(isinstance(cell, str) and re.fullmatch(COMPACT, cell) for cell in cells)
        return self.get_keys(name) if is_date_text else self.get_column(name)

    def parse_cell(self, cell: object) -> object:
        """Parse one cell.

        Parameters
        ----------
        cell : object
            Text, or a JSON value. Only text is converted.

        Returns
        -------
        object
            A number, a boolean, text, or None if the cell is missing.
        """
        if not isinstance(cell, str):
            return cell
        if (text := self._parse_text(cell)) is None:
            return None
        # Later rows are not available, so 1,234 is a number only if the decimal mark is already known.
        is_unambiguous = "," not in text or self.options.decimal or self.layout.decimal_marks
        number = parse_number(text, self.decimal_mark) if is_unambiguous else None
        return {"true": True, "false": False}.get(text.lower(), text) if number is None else number

    def _get_cells(self, name: Name) -> list[object]:
        index = self.names.index(name)
        return [row[index] for row in self.rows]

    def _parse_text(self, cell: object) -> str | None:
        text = "" if cell is None else str(cell).strip()
        return None if text in self._missing else re.sub(ESCAPED_FORMULA, r"\1", text) if text[0] == "'" else text


class _LineBuffer:
    """Iterates over a stream's lines. `pending` holds those that have been read but not yet consumed."""

    def __init__(self, stream: io.BufferedIOBase, codec: str) -> None:
        self.stream, self.pending, self._partial_line = stream, deque[str](), ""
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)

    def __iter__(self) -> Iterator[str]:
        while self.pending or self.read_block():
            while self.pending:
                yield self.pending.popleft()

    def read_block(self) -> bool:
        """Block until more text is available. Return False at the end of the stream."""
        block = self.stream.read1(1 << 20)
        *lines, self._partial_line = (self._partial_line + self._decoder.decode(block, final=not block)).split("\n")
        if self._partial_line and not block:
            lines, self._partial_line = [*lines, self._partial_line], ""
        self.pending.extend(f"{line}\n" for line in lines)
        return bool(block or lines)


def read_batches(stream: io.BufferedIOBase, options: ReadOptions, expects_text: bool) -> Iterator[PipeTable]:
    """Read rows from a pipe as they arrive.

    Parameters
    ----------
    stream : binary file
        Delimited text or JSON Lines.
    options : ReadOptions
        The user's options.
    expects_text : bool
        Whether the model observes text.

    Yields
    ------
    Table
        The rows that are available. Those before a malformed line are yielded before the error is raised.
    """
    lines, skip, head = _LineBuffer(stream, options.codec), options.skip or 0, list[str]()
    while not _can_infer_layout(head, expects_text) and lines.read_block():
        head = list(islice(filter(str.strip, islice(lines.pending, skip, None)), _MAX_HEAD_LINES))
    if not head:
        return
    if re.match(JSON_OBJECT, head[0]):
        layout = Layout("", skip, list(_parse_json_object(head[0])), set())
        source = _iterate_json_rows(lines, layout)
    else:
        layout = find_layout(list(islice(lines.pending, skip + _MAX_HEAD_LINES)), options)
        source = _iterate_delimited_rows(lines, layout, options)
    for _ in range(layout.skip):
        lines.pending.popleft()
    rows: list[Row] = []
    try:
        for row in source:
            rows += [row] if row else []
            if rows and not lines.pending:
                yield PipeTable(rows, layout, options, expects_text)
                rows = []
    except MalformedFileError:
        if rows:
            yield PipeTable(rows, layout, options, expects_text)
        raise


def _can_infer_layout(head: list[str], expects_text: bool) -> bool:
    cells = (cell for line in head if not COMMENT.match(line) for cell in re.split(r'[\s,;|:"{}]+', line))
    return any(map(is_number, cells)) or len(head) >= (2 if expects_text else _MAX_HEAD_LINES)


def _iterate_delimited_rows(lines: _LineBuffer, layout: Layout, options: ReadOptions) -> Iterator[Row | None]:
    """Yield each row, or None for one that is skipped."""
    width, has_ambiguous_gap = len(layout.names), False
    for number, cells in split_rows(lines, layout.separator, strict=True, line_offset=layout.skip):
        is_blank = not any(map(str.strip, cells)) and (width > 1 or not cells)
        if is_blank and options.blank_rows != "missing":
            has_ambiguous_gap = width == 1 and options.blank_rows is None  # This is an error only if a value follows.
            if len(cells) > 1 and options.blank_rows is None:
                message = Message(t"Skipping blank rows. If they are steps, pass {_BLANK_ROWS_MISSING}.")
                warnings.warn(message, stacklevel=1)
            yield None
        elif has_ambiguous_gap:
            raise MalformedFileError(
                t"a blank line may be a missing value. Pass {_BLANK_ROWS_MISSING} or {Option('blank_rows', 'skip')}."
            )
        elif is_blank or (len(cells) >= width and not any(cells[width:])):
            yield [""] * width if is_blank else cells[:width]
        else:
            raise MalformedFileError(f"line {number} has {len(cells)} cell(s), but the table has {width} column(s).")


def _iterate_json_rows(lines: _LineBuffer, layout: Layout) -> Iterator[Row | None]:
    """Yield each row, or None for a blank line. The first object determines the columns."""
    for line in lines:
        record = _parse_json_object(line) if line.strip() else None
        if record and record.keys() - layout.names:
            warnings.warn("Ignoring keys that the first line did not have.", stacklevel=1)
        yield None if record is None else [record.get(name) for name in layout.names]


def _parse_json_object(line: str) -> dict[Name, object]:
    try:
        if isinstance(record := json.loads(line), dict):
            return record
    except ValueError:
        pass
    raise MalformedFileError(f"each line must be one JSON object, and this is not: {line.strip()[:60]}")


def _normalize_code(value: object) -> str | float | None:
    if isinstance(value, str):
        return value.lower()
    return value if isinstance(value, int | float) else None
