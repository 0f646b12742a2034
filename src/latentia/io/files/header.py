"""Header detection for delimited text and worksheets.

The header is the block of rows above the data whose cell types differ from their columns' types. The column names
are its first full row.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import compress, pairwise
from typing import Literal

from latentia.core.messages import Option
from latentia.data.cell_formats import ESCAPED_FORMULA, MISSING_NUMBERS, is_number
from latentia.data.dates import is_date
from latentia.io.files.options import MalformedFileError

type CellType = Literal["missing", "number", "date", "text"]

_UNIT = re.compile(
    r"[(\[].*[)\]]|.?[°%µ].{0,4}|\w{1,3}/\w{1,3}|[kcmn]?[mgs]|[kmh]?(Hz|Pa|W|V)|pp[mb]|deg.?|EUR|USD|UTC"
)
_TIME_NAME = re.compile(r"date|time|day|week|month|year", re.IGNORECASE)
_DASHES = re.compile(r"[-–—]+")
_BAD_VALUE = re.compile(r"[<>~≤≥] ?[-\d.].*|#[A-Z].*[!?]")  # A censored measurement or a spreadsheet error.
_YEAR = re.compile(r"(1[89]|20)\d\d")


@lru_cache(1 << 12)
def classify_cell(cell: str) -> CellType:
    """Classify the content of a cell.

    Parameters
    ----------
    cell : str
        Stripped text.

    Returns
    -------
    {"missing", "number", "date", "text"}
    """
    if not cell or cell.lower() in MISSING_NUMBERS or _DASHES.fullmatch(cell):
        return "missing"
    return "number" if is_number(cell) else "date" if is_date(cell) else "text"


def is_value(cell: str) -> bool:
    """Test whether a cell is a number or a date.

    Parameters
    ----------
    cell : str
        Stripped text.

    Returns
    -------
    bool
    """
    return classify_cell(cell) in ("number", "date")


def is_units_row(cells: Sequence[str]) -> bool:
    """Test whether a row has no values, and most of its text is units of measurement.

    Parameters
    ----------
    cells : sequence of str
        Stripped text.

    Returns
    -------
    bool
    """
    texts = [cell for cell in cells if classify_cell(cell) == "text"]
    return not any(map(is_value, cells)) and 2 * sum(bool(_UNIT.fullmatch(text)) for text in texts) > len(texts)


class HeaderDetector:
    """Locate the header in the first non-blank rows of a table.

    Parameters
    ----------
    rows : list of list of str
        Stripped cells of each row.
    width : int
        Number of columns in the table.
    blank_counts : list of int
        Number of blank rows above each row.
    missing_cells : collection of str
        Lower-case spellings of a missing value.
    """

    def __init__(
        self, rows: list[list[str]], width: int, blank_counts: list[int], missing_cells: Collection[str]
    ) -> None:
        self.rows, self.width, self.blank_counts, self.list_missing_cells = rows, width, blank_counts, missing_cells
        self.columns = list(zip(*(cells for cells in rows if len(cells) == width), strict=True))
        self.column_types: dict[int, CellType] = {}  # Only columns of numbers or dates.
        for index, cells in enumerate(self.columns):
            for sample in (cells[len(cells) // 2 :], cells):
                counts = Counter(map(self._get_cell_type, sample))
                if counts["number"] + counts["date"] > counts["text"]:
                    self.column_types[index] = "date" if counts["date"] > counts["number"] else "number"
                    break

    def find_first_value_row(self) -> int | None:
        """Find the first row that has values and matches the column types.

        Returns
        -------
        int or None
            Its index.
        """
        start = self._find_preamble_end()
        for index, cells in enumerate(self.rows[start:], start):
            if len(cells) == self.width and self._has_value(cells) and not self._has_mismatch(cells):
                return index + 1 if self._has_year_names(index) else index
        return None

    def select_names_row(self, stop: int, prose_rows: Collection[int]) -> int | None:
        """Select the row of column names: the first full row that is neither a title nor units.

        Parameters
        ----------
        stop : int
            Number of leading rows to consider.
        prose_rows : collection of int
            Indices of the rows that are punctuated like a title.

        Returns
        -------
        int or None
            Its index.
        """
        has_index_name = stop > 0 and not any(self.rows[stop - 1][1:])  # As pandas writes below multi-level names.
        is_date_column = [self.column_types.get(column) == "date" for column in range(self.width)]

        def rank_row(index: int) -> tuple[int, ...]:
            cells = self.rows[index]
            return (
                len(cells) >= self.width and all(cells[1 : self.width]) and not any(cells[self.width :]),
                not any(map(is_value, cells)),
                not is_units_row(cells),
                self.blank_counts[index],
                has_index_name or len(set(cells)) == len(cells),
                index not in prose_rows and not cells[0].endswith((":", "=")),
                self.width > 1 and any(map(_TIME_NAME.match, compress(cells, is_date_column))),
                -index if self.width > 1 else index,  # In one column, every title is a full row.
            )

        return max(filter(self._can_hold_names, range(stop)), key=rank_row, default=None)

    def find_header_end(self, names_row: int, stop: int) -> int:
        """Find the end of the header, which may continue below the names.

        Parameters
        ----------
        names_row, stop : int
            Index of the names, and the largest permitted result.

        Returns
        -------
        int
            The index after the header's last row.
        """
        end = names_row + 1
        for index in range(end, stop):
            if self._is_header_row(index):
                end = index + 1
            elif len(self.rows[index]) != self.width or not self._has_mismatch(self.rows[index]):
                break
        return end

    def is_first_row_header(self, index: int) -> bool:
        """Test whether the first row of the table holds column names.

        Parameters
        ----------
        index : int
            Index of that row.

        Returns
        -------
        bool
        """
        cells, body = self.rows[index], self.rows[index + 1 :]
        if not self.column_types:
            return "text" in map(self._get_cell_type, cells) and cells not in body
        if len(cells) != self.width:
            return "text" in map(self._get_cell_type, cells)
        if self._has_mismatch(cells) or self._has_year_names(index):
            return True
        filled = [cell for cell in cells if cell]
        is_range = filled == [str(number) for number in range(len(filled))] and bool(body)
        if is_range and not cells[0]:
            return True
        numeric = [column for column, kind in self.column_types.items() if kind == "number"]
        is_increasing = len(numeric) > 1 and all(cells[column].isdecimal() for column in numeric)
        is_increasing = is_increasing and all(int(cells[a]) < int(cells[b]) for a, b in pairwise(numeric))
        is_labeled = (
            is_increasing and "text" in map(self._get_cell_type, cells) and not self._has_recurring_label(index)
        )
        below = [row[column] for row in body if len(row) == self.width for column in numeric if row[column]]
        if (is_range or is_labeled) and below and all("." in cell for cell in below):
            raise MalformedFileError(
                t'its first row, "{",".join(cells)}", may be data or numeric column names. '
                t"Pass {Option('header', True)} or {Option('header', False)}."
            )
        return (
            not self._has_value(cells)
            and "text" in map(self._get_cell_type, cells)
            and not self._has_recurring_label(index)
        )

    def _find_preamble_end(self) -> int:
        """Return the index of the names that follow "key,value" lines and a blank row, or 0 if there are none."""
        if self.width != 2 or 0 in self.column_types:  # Otherwise such lines do not match the column types.
            return 0
        for index in range(1, len(self.rows) // 2):
            is_new = self.blank_counts[index] > self.blank_counts[index - 1] and self.rows.count(self.rows[index]) == 1
            if is_new and self._can_hold_names(index) and not any(map(self._has_recurring_label, range(index))):
                return index
        return 0

    def _is_header_row(self, index: int) -> bool:
        cells = self.rows[index]
        if len(cells) != self.width:
            return not any(map(is_value, cells))
        if all(_DASHES.fullmatch(cell) for cell in cells if cell):  # Dimensionless units, unless dashes mark gaps.
            return "date" in self.column_types.values() or not self._has_recurring_label(index)
        if self._has_value(cells):  # The unit of a ratio is 1.
            return is_units_row([cell for cell in cells if cell != "1"]) and self._has_mismatch(cells)
        return (
            self._has_mismatch(cells)
            and not any(map(_BAD_VALUE.fullmatch, cells))
            and not self._has_recurring_label(index)
        )

    def _get_cell_type(self, cell: str) -> CellType:
        return "missing" if cell.lower() in self.list_missing_cells else classify_cell(cell)

    def _has_value(self, cells: list[str]) -> bool:
        return any(self._get_cell_type(cells[column]) == kind for column, kind in self.column_types.items())

    def _has_mismatch(self, cells: list[str]) -> bool:
        # A number among dates may be a date in another format, such as 20240131.
        return any(
            self._get_cell_type(cells[i]) not in (kind, "number", "missing") for i, kind in self.column_types.items()
        )

    def _has_recurring_label(self, index: int) -> bool:
        """Return whether one of a row's non-numeric cells appears in its column in another, different row."""
        cells = self.rows[index]
        labels = {(column, cell) for column, cell in enumerate(cells) if cell and not is_value(cell)}
        others = (row for row in self.rows[index + 1 :] if row != cells or self.width == 1)
        return any(labels & set(enumerate(row)) for row in others if any(map(is_value, row)) or row == cells)

    def _has_year_names(self, index: int) -> bool:
        """Return whether a row has distinct years above columns that hold nothing of that magnitude."""
        cells, body = self.rows[index], [row for row in self.rows[index + 1 :] if len(row) == self.width]
        years = [cells[column] for column in self.column_types]
        if not (body and len(set(years)) == len(years) > 0 and all(map(_YEAR.fullmatch, years))):
            return False
        below = [row[column] for row in body for column in self.column_types if row[column]]
        if len(years) == 1 and not (self.width > 1 and all("." in cell for cell in below)):
            return False
        is_regular = {abs(int(later) - int(earlier)) for earlier, later in pairwise(years)} in ({1}, {5}, {10})
        similar_count = sum(bool(_YEAR.fullmatch(cell.partition(".")[0])) for cell in below)
        is_top = not any(len(row) == self.width and all(row[1:]) for row in self.rows[:index])
        return is_top and similar_count <= is_regular * len(below) // 4

    def _can_hold_names(self, index: int) -> bool:
        cells = self.rows[index]
        if len(cells) == self.width:
            differs = self._has_mismatch(cells) or self._has_year_names(index)
            return differs and 2 * sum(map(bool, cells)) >= self.width and not self._has_recurring_label(index)
        if abs(len(cells) - self.width) > 1 or any(map(is_value, cells)) or 2 * sum(map(bool, cells)) < self.width:
            return False
        # R omits the name above its row names, and some writers end only the data rows with a separator.
        return len(cells) > 1 or not any(self.columns[-1]) or self.columns[0][:3] == ("1", "2", "3")


def build_names(header: list[list[str]], body: list[list[str]], width: int) -> tuple[list[str], bool, list[str]]:
    """Convert a header block to unique column names.

    Parameters
    ----------
    header : list of list of str
        The row of names, then the other header rows.
    body : list of list of str
        The first data rows.
    width : int
        Number of columns in the table.

    Returns
    -------
    names : list of str
        One name per column.
    has_row_names : bool
        Whether the first column is an unnamed index.
    notes : list of str
        One note per repeated name.
    """
    cells = header[0]
    if len(cells) == width - 1:
        cells = ["", *cells] if any(row[-1] for row in body) else [*cells, ""]
    if len(cells) < width or any(cells[width:]):
        raise MalformedFileError(
            t'its header, "{" ".join(cells)[:40]}", has {len(cells)} name(s), but its rows have {width} cell(s). '
            t"Correct it, or pass {Option('skip')} and {Option('header', False)}, or {Option('separator')}."
        )
    cells = cells[:width]
    if len(header) > 2 and header[-1][0] and not any(header[-1][1:]):  # pandas writes the index name on its own row.
        if len(set(cells)) < width == len(header[1]):
            cells = [f"{outer} {inner}" for outer, inner in zip(cells, header[1], strict=True)]
        cells = [header[-1][0], *cells[1:]]
    names = [re.sub(rf"{ESCAPED_FORMULA}|^# +", r"\1", cell) or f"column{index}" for index, cell in enumerate(cells)]
    counts, repeat_counts = Counter(names), Counter[str]()
    for index, name in enumerate(names):
        if counts[name] > 1:
            repeat_counts[name] += 1
            names[index] = f"{name}.{repeat_counts[name]}"
    if len(set(names)) < width:
        raise MalformedFileError("two of its columns share a name. Rename one.")
    notes = [
        f'{count} columns are named "{name}": they are "{name}.1" and so on.' for name, count in repeat_counts.items()
    ]
    return names, cells[0] in ("", "Unnamed: 0"), notes
