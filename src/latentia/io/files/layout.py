"""The layout of delimited text: its separator, leading comments and titles, and column names."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from latentia.core.messages import Option
from latentia.data.cell_formats import infer_decimal_marks
from latentia.data.roles import Name
from latentia.io.files.header import HeaderDetector, build_names, classify_cell, is_units_row, is_value
from latentia.io.files.options import MalformedFileError, ReadOptions

NO_SEPARATOR = "\x1f"  # For a file of one column.
COMMENT = re.compile(r" *#(?![,;|\t\d]|N/?A\b|NV\b|NULL!)")  # Not a column named "#", a rank or a spreadsheet error.
_SEPARATOR_SAMPLE_LINES = 120
_PROSE = {",": re.compile(r"[^\",]+(, [^\",]+)+"), " ": re.compile(r"[A-Z][a-z]+( [a-z]+)+\W*")}
type Row = tuple[int, list[str]]  # The 1-based number of the line on which a row ends, and its cells.


@dataclass
class Layout:
    """The structure of a file, as inferred from its first lines."""

    separator: str
    skip: int  # Lines above the first data row.
    names: list[Name]  # Column indices, if there is no header.
    decimal_marks: set[str]  # Decimal marks that some number in the sample determines.
    unused_columns: tuple[Name, ...] = ()  # Row names, as R and pandas write them.
    notes: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # Notes on skipped lines that might have been data.


def split_rows(lines: Iterable[str], separator: str, strict: bool = False, line_offset: int = 0) -> Iterator[Row]:
    """Parse lines into cells.

    Parameters
    ----------
    lines : iterable of str
        The text.
    separator : str
        One character. A space stands for any run of spaces and tabs.
    strict : bool
        Whether invalid quoting is an error.
    line_offset : int
        Number of lines in the file before `lines`.

    Yields
    ------
    tuple
        A row's line number and cells. An empty line has no cells.
    """
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            yield line_offset + reader.line_num, cells
    except csv.Error as error:
        line_number = line_offset + reader.line_num
        raise MalformedFileError(
            f"it cannot be parsed at line {line_number} ({error}). Look for an unbalanced quote."
        ) from None


def find_layout(lines: list[str], options: ReadOptions) -> Layout:
    """Infer the layout of delimited text.

    Parameters
    ----------
    lines : list of str
        The first lines of the file.
    options : ReadOptions
        The user's options.

    Returns
    -------
    Layout
    """
    skip, separator = options.skip or 0, options.separator
    if hint := re.fullmatch(r"sep=(.)\s*", lines[0] if lines else ""):  # Excel's separator declaration.
        skip, separator = max(skip, 1), separator or hint[1]
    comments = list(takewhile(lambda line: COMMENT.match(line) or not line.strip(), lines[skip:]))
    if skip + len(comments) == len(lines) or (options.header and options.skip is not None):
        comments = []
    separator = separator or _detect_separator(lines[skip + len(comments) :], options)
    while comments and _is_hash_prefixed_row(comments[-1], lines[skip + len(comments)], separator):
        comments.pop()
    line_offset = skip + len(comments)
    rows = list(split_rows(lines[line_offset:], separator, line_offset=line_offset))
    prose = _PROSE.get(separator)
    prose_lines = {number for number, _ in rows if prose and prose.fullmatch(lines[number - 1])}
    return locate_table(rows, separator, options, line_offset, comments, prose_lines)


def locate_table(
    rows: list[Row],
    separator: str,
    options: ReadOptions,
    line_offset: int,
    comments: Sequence[str] = (),
    prose_lines: Collection[int] = (),
) -> Layout:
    """Find the column names and the first data row.

    Parameters
    ----------
    rows : list of tuple
        Line numbers and cells, as from `split_rows`.
    separator : str
        The cell separator.
    options : ReadOptions
        The user's options.
    line_offset : int
        Number of lines in the file before `rows`.
    comments : sequence of str
        The comment lines directly above `rows`.
    prose_lines : collection of int
        Numbers of the lines that are punctuated like a title.

    Returns
    -------
    Layout
    """
    stripped = [[cell.strip() for cell in cells] for _, cells in rows]
    indices = [index for index, cells in enumerate(stripped) if any(cells)]
    if not (cells := [stripped[index] for index in indices]):
        raise MalformedFileError("it is empty.")
    width = _get_width(cells)
    blank_counts = [index - rank for rank, index in enumerate(indices)]
    detector = HeaderDetector(cells, width, blank_counts, options.list_missing_cells(is_numeric=True))
    prose_rows = {rank for rank, index in enumerate(indices) if rows[index][0] in prose_lines}
    first_value_row = detector.find_first_value_row()
    top = 0 if options.skip is not None else detector.select_names_row(first_value_row or 0, prose_rows)
    if top is None:
        wide = [index for index, row in enumerate(cells) if len(row) == width]
        top = next((index for index in wide if all(cells[index][1:]) or index == first_value_row), wide[0])
    comment_names = _find_comment_names(comments, separator, width) if options.header is not False else None
    has_header = detector.is_first_row_header(top) if options.header is None else options.header
    stop = (first_value_row or 0) if detector.column_types else min(top + 2, len(cells))
    if comment_names and (
        not has_header or is_units_row(cells[top]) or (not detector.column_types and comment_names[0].startswith("#"))
    ):
        start = detector.find_header_end(top - 1, stop)
        header = [[re.sub(r"^#+(?=\w)", "", comment_names[0]), *comment_names[1:]], *cells[top:start]]
    elif has_header:
        start = top + 1 if options.header else detector.find_header_end(top, stop)
        header = cells[top:start]
    else:
        header, start = [], top

    line_counts = [line_offset, *(line_number for line_number, _ in rows)]
    skip = line_counts[indices[start - 1] + 1] if start > top else line_counts[indices[top]]
    layout = Layout(
        separator, skip, list(range(width)), infer_decimal_marks([cell for row in cells[start:] for cell in row])
    )
    if titles := [*filter(str.strip, comments), *(" ".join(row) for row in cells[:top])]:
        above = cells[top - 1] if top else []
        is_adjacent = len(above) == width and all(above) and blank_counts[top - 1] == blank_counts[top]
        notes = layout.dropped if is_adjacent or (above and all(map(is_value, above))) else layout.notes
        notes.append(f'Skipped {len(titles)} line(s) above the table, from "{titles[0].strip()[:40]}".')
    if len(header) > 1:  # Without a date column, a first row of bad cells looks like a header row.
        notes = layout.notes if "date" in detector.column_types.values() or is_units_row(header[1]) else layout.dropped
        notes.append(f'Skipped {len(header) - 1} header row(s) below the names, from "{" ".join(header[1])[:40]}".')
    if header:
        names, has_row_names, notes = build_names(header, [row for row in cells[start:] if len(row) == width], width)
        layout.names, layout.unused_columns = list(names), tuple(names[:has_row_names])
        layout.notes += notes
    return layout


def _is_hash_prefixed_row(line: str, next_line: str, separator: str) -> bool:
    """Return whether a line such as "#A1,3" is a data row like the next line, not a comment."""
    rows = _get_filled_rows([line], separator) + _get_filled_rows([next_line], separator)
    if not re.match(r"#\w", line) or len(rows) != 2:
        return False
    return any(map(is_value, rows[0])) and list(map(is_value, rows[0])) == list(map(is_value, rows[1]))


def _find_comment_names(comments: Sequence[str], separator: str, width: int) -> list[str] | None:
    """Return the names in the last comment lines, as `numpy.savetxt` writes them, unless those lines are prose."""
    texts = "".join(comments).strip().splitlines()
    paragraph = list(takewhile(lambda text: text.strip("# \t"), reversed(texts)))
    rows = [_get_filled_rows([re.sub(r"^ *#+\s+", "", text)], separator)[:1] for text in paragraph]
    block = [row[0] for row in takewhile(lambda row: row and len(row[0]) == width, rows)]
    if not block or any(map(is_value, block[-1])):
        return None
    is_delimited = width > 1 and separator != " " and f"{separator} " not in paragraph[0]
    return block[-1] if len(paragraph) == 1 or is_delimited or (width > 1 and block[-1][0][:1] == "#") else None


def _get_filled_rows(lines: list[str], separator: str) -> list[list[str]]:
    return [[cell.strip() for cell in cells] for _, cells in split_rows(lines, separator) if any(cells)]


def _get_width(rows: list[list[str]]) -> int:
    """Return the most common cell count among the rows that hold a value, or among all rows if none does."""
    widths = [len(cells) for cells in rows if any(map(is_value, cells))] or list(map(len, rows))
    return Counter(widths).most_common(1)[0][0]


def _detect_separator(lines: list[str], options: ReadOptions) -> str:
    """Return the separator that gives the largest fraction of numbers and dates, then the most rows of one width."""
    scores, sample = {}, lines[:_SEPARATOR_SAMPLE_LINES]
    for separator in (NO_SEPARATOR, "\t", ";", "|", ",", " "):
        if not (rows := _get_filled_rows(sample, separator)):
            continue
        width = _get_width(rows)
        full = [cells for cells in rows if len(cells) == width]
        cells = [cell for row in full[len(full) // 2 :] for cell in row if classify_cell(cell) != "missing"]
        fraction = round(sum(map(is_value, cells)) / max(len(cells), 1), 1)
        if separator == NO_SEPARATOR or (width > 1 and (fraction or separator != " ")):
            scores[separator] = (fraction, len(full) if width > 1 else 0)
    best = max(scores, key=scores.__getitem__, default=NO_SEPARATOR)
    return _disambiguate_comma(sample, options) if best == "," and scores[NO_SEPARATOR][0] == 1 else best


def _disambiguate_comma(lines: list[str], options: ReadOptions) -> str:
    """Return the separator for lines such as 1,5, which are two columns or one number with a decimal comma."""
    rows = _get_filled_rows(lines, ",")
    headers = [cells for cells in rows if "text" in map(classify_cell, cells)]
    if headers and len(headers[-1]) > 1:
        return ","
    if options.decimal == "," or (options.decimal and options.header is not False and headers):
        return NO_SEPARATOR
    if options.decimal or options.header is False or not headers:
        return ","
    raise MalformedFileError(
        t'lines such as "{",".join(rows[-1])}" under "{headers[-1][0]}" may be one number with a decimal comma or '
        t"two columns. Pass {Option('decimal', ',')} for the first, or {Option('separator', ',')} for the second."
    )
