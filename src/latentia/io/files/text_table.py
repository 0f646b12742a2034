"""A table of text cells, and their conversion to numbers and dates."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched
from typing import override

import numpy as np
from duckdb import DuckDBPyConnection

from latentia.core.arrays import Array, Floats
from latentia.core.errors import DataError
from latentia.core.messages import Message, Option
from latentia.data.cell_formats import ESCAPED_FORMULA, GROUP_SEPARATORS, NUMBER_PATTERNS, is_number
from latentia.data.columns import Column
from latentia.data.dates import COMPACT, is_date, list_numeric_formats
from latentia.data.roles import Name
from latentia.data.tables import SAMPLE_ROWS, create_date_column_error
from latentia.io.files.database_table import DatabaseTable
from latentia.io.files.options import MissingCodes, ReadOptions
from latentia.io.files.sql import NUMERIC_TYPE, quote_string, quote_strings

_IDENTIFIER_DIGITS = r"^ *(0\d|[-+]?\d{16,} *$)"  # Leading zeros, or more digits than a float holds.
_BATCH_CELLS = 1 << 20
_ISO_TIME = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_EXACT_TYPE_PATTERNS = {"BIGINT": r"[-+]?\d{1,15}", "BOOLEAN": "(?i)true|false"}


class TextTable(DatabaseTable):
    """A table in which a column is numeric if all its non-missing cells are numbers in one format.

    Parameters
    ----------
    database, names
        As for `DatabaseTable`.
    options : ReadOptions
        The user's options.
    decimal_marks : set of str
        The decimal marks that the file is known or likely to use.
    """

    source_types: Mapping[Name, str] = {}  # SQL types that a workbook or a JSON file declares.
    mixed_names: Collection[Name] = ()  # Columns of such a file that hold both numbers and text.
    has_literal_strings = False  # Whether the format has its own null, so that "NA" is text.
    should_reject_total = False  # Whether to reject a last row that is the sum of its column.
    _fetched_numbers: Mapping[str, Floats] = {}  # The values of the SQL expressions that `get_matrix` has fetched.

    def __init__(
        self, database: DuckDBPyConnection, names: Sequence[Name] | None, options: ReadOptions, decimal_marks: set[str]
    ) -> None:
        super().__init__(database, names)
        self.options, self.date_format = options, options.date_format
        self.decimal_marks = {options.decimal} if options.decimal else decimal_marks
        self._number_sql: dict[Name, str] = {}  # For each column that has been parsed as numbers.
        self._kinds: dict[Name, str] = {}

    def set_source_types(self, source_types: Mapping[Name, str], mixed_names: Collection[Name]) -> None:
        """Apply the types that the file declares, so that its numbers and dates are never parsed as text.

        Parameters
        ----------
        source_types : mapping
            SQL types by column name.
        mixed_names : collection
            Columns that hold both numbers and text.
        """
        self.source_types, self.mixed_names = source_types, mixed_names
        casts = {name: kind for name, kind in source_types.items() if kind not in ("VARCHAR", "JSON")}
        if casts:
            cells = ", ".join(
                f"TRY_CAST({self.sql[name]} AS {kind}) AS {self.sql[name]}" for name, kind in casts.items()
            )
            self.fetch_rows(f"CREATE OR REPLACE TABLE cells AS SELECT * REPLACE ({cells}) FROM cells")
            self.types |= casts

    @override
    def with_missing(self, missing: MissingCodes) -> TextTable:
        options = replace(self.options, missing=missing)
        if options.list_missing_cells(is_numeric=False) == self.options.list_missing_cells(is_numeric=False):
            return self
        table = object.__new__(TextTable)  # copy.copy would serialize the database through __getstate__.
        vars(table).update(vars(self), options=options, _columns={}, _number_sql={}, _kinds={})
        return table

    @override
    def get_kind(self, name: Name) -> str:
        if name not in self._kinds:
            self._kinds[name] = self._infer_kind(name) if self.types[name] == "VARCHAR" else super().get_kind(name)
        return self._kinds[name]

    def _infer_kind(self, name: Name) -> str:
        """Return the kind of most cells. Numbers with a percent or currency sign are "formatted"."""
        missing_cells = self.options.list_missing_cells(is_numeric=True)
        if not (cells := [cell for cell in self.sample[name] if cell.lower() not in missing_cells]):
            present = f"(FROM cells WHERE NOT {self._get_is_missing_sql(name)} LIMIT {SAMPLE_ROWS})"
            if not (cells := self.fetch_array(f"trim({self.sql[name]})", present).tolist()):
                return "empty"
        if self.source_types.get(name) == "VARCHAR" and any(re.fullmatch(r"0\d+", cell) for cell in cells):
            return "text"  # A string such as "007" is a code.
        if 2 * sum(map(is_number, cells)) >= len(cells):
            return "number"
        if 2 * sum(is_number(cell.strip("%$€£¥ ")) for cell in cells) >= len(cells):
            return "formatted"
        return "date" if 2 * sum(map(is_date, cells)) >= len(cells) else "text"

    @override
    def get_matrix(self, names: Sequence[Name]) -> tuple[Array, tuple[tuple[object, ...] | None, ...]]:
        if date_names := self.find_date_columns(names):
            raise create_date_column_error(date_names[0])
        # A query costs about a millisecond, so many columns are parsed together.
        pending = [name for name in names if name not in self._columns and self.types[name] == "VARCHAR"]
        for batch in batched(pending, _BATCH_CELLS // (self.n_rows + 1) + 1, strict=False) if len(pending) > 1 else ():
            expressions = [_get_plain_number_sql(self.sql[name]) for name in batch]
            query = ", ".join(f"coalesce({number}, 'nan') AS v{i}" for i, number in enumerate(expressions))
            arrays = self.run_query(f"SELECT {query} FROM cells", DuckDBPyConnection.fetchnumpy).values()
            self._fetched_numbers = dict(zip(expressions, map(np.asarray, arrays), strict=True))
            for name in batch:
                self.get_column(name)
        self._fetched_numbers = {}
        return super().get_matrix(names)

    @override
    def find_date_columns(self, names: Sequence[Name]) -> list[Name]:
        return super().find_date_columns([name for name in names if not self._starts_with_numbers(name)])

    def _starts_with_numbers(self, name: Name) -> bool:
        return self.types[name] == "VARCHAR" and all(map(is_number, self.sample[name][:10]))

    @override
    def get_keys(self, name: Name) -> Column:
        # Keys are not parsed as floats, which would merge 007 with 7, and 1.1 with 1.10.
        if self.types[name] != "VARCHAR":
            return super().get_keys(name)
        cell = f"trim({self.sql[name]})"
        is_integer = f"bool_and(coalesce(TRY_CAST({cell} AS BIGINT)::VARCHAR = {cell}, false))"
        if all(self.fetch_scalar(is_integer, rows) for rows in ("(FROM cells LIMIT 10)", "cells")):
            return Column(self.fetch_array(f"{cell}::BIGINT"))
        return self.fetch_text_column(self._get_text_sql(name))

    @override
    def get_times(self, name: Name) -> Column:
        if self.types[name] != "VARCHAR":
            return self.get_column(name)
        cell = f"trim({self.sql[name]})"
        if self.date_format or self._all_cells_match(name, COMPACT):
            return self.fetch_text_column(self._get_text_sql(name))
        if (timestamps := self._parse_timestamps(name)) is not None:
            return timestamps
        if self._all_cells_match(name, r"[1-8]\d{15,18}"):  # Nanoseconds since 1970 have more digits than a float.
            return Column(self.fetch_array(f"{cell}::BIGINT"))
        column = self.get_column(name)
        is_integral = (
            not column.levels and abs(column.values).max() < 2**53 and (column.values == np.rint(column.values)).all()
        )
        return Column(column.values.astype(np.int64)) if is_integral else column

    def _parse_timestamps(self, name: Name) -> Column | None:
        """Parse a column that has one common format throughout. `data.dates` is general, but far slower."""
        cell, first = self.sql[name], self.sample[name][0]
        if self._all_cells_match(name, rf"\d{{4}}-\d\d-\d\d({_ISO_TIME}Z?)?"):
            candidates = [f"TRY_CAST({cell} AS TIMESTAMP)"]
        elif self._all_cells_match(name, rf"\d{{4}}-\d\d-\d\d{_ISO_TIME}[-+]\d\d:\d\d"):
            wall_clock = self.fetch_datetimes(f"TRY_CAST(rtrim({cell})[:-7] AS TIMESTAMP)")
            instants = self.fetch_datetimes(f"TRY_CAST({cell} AS TIMESTAMPTZ)")
            return None if np.isnat(instants).any() else Column(wall_clock, instants=instants)
        elif (formats := list_numeric_formats(first)) and self._all_cells_match(name, formats[0]):
            candidates = [f"try_strptime({cell}, {quote_string(date_format)})" for date_format in formats[1]]
        else:
            return None
        parsed = [times for times in map(self.fetch_datetimes, candidates) if not np.isnat(times).any()]
        return Column(parsed[0]) if parsed and np.array_equal(parsed[0], parsed[-1]) else None

    @override
    def get_first_cells(self, name: Name) -> Sequence[str]:
        return self.sample[name] if self.types[name] == "VARCHAR" else ()

    @override
    def get_first_numbers(self, name: Name) -> Floats:
        if self.types[name] != "VARCHAR":
            return super().get_first_numbers(name)
        number = f"coalesce(TRY_CAST(replace({self.sql[name]}, ',', '.') AS DOUBLE), 'nan')"
        return self.fetch_array(number, f"(FROM cells LIMIT {SAMPLE_ROWS})")

    @override
    def get_export_sql(self, as_text: bool) -> Mapping[Name, str]:
        if as_text and "," not in self.decimal_marks:
            return self.sql
        return {name: self._get_column_export_sql(name, as_text) for name in self.names}

    def _get_column_export_sql(self, name: Name, as_text: bool) -> str:
        cell = self.sql[name]
        if self.types[name] != "VARCHAR":
            return cell
        if name in self.source_types and not as_text:
            return f"{cell}::{self.source_types[name]}"
        if self.get_kind(name) == "number" and not self.fetch_scalar(
            f"bool_or(regexp_matches({cell}, '{_IDENTIFIER_DIGITS}'))"
        ):
            with contextlib.suppress(DataError):  # An ambiguous column is exported as its original text.
                self.get_column(name)
        if (number := self._number_sql.get(name)) is None:
            return cell if as_text else self._get_text_sql(name)
        if as_text:
            return f"coalesce(CASE WHEN regexp_matches({cell}, '[.,]') THEN ({number})::VARCHAR END, {cell})"
        kinds = (
            kind
            for kind, pattern in _EXACT_TYPE_PATTERNS.items()
            if self._all_cells_match(name, pattern, alternative_sql=self._get_is_missing_sql(name))
        )
        return f"({number})::{next(kinds, 'DOUBLE')}"

    @cached_property
    def sample(self) -> dict[Name, list[str]]:
        """The first `SAMPLE_ROWS` cells of each column, stripped."""
        cells = ", ".join(f"{cell}::VARCHAR" for cell in self.sql.values())
        rows = self.fetch_rows(f"SELECT {cells} FROM cells LIMIT {SAMPLE_ROWS}")
        return {name: [(row[i] or "").strip() for row in rows] for i, name in enumerate(self.sql)}

    def _all_cells_match(self, name: Name, pattern: str, alternative_sql: str = "false") -> bool:
        """Test whether every cell matches `pattern` or `alternative_sql`. The first ten rule out most columns."""
        match = f"regexp_full_match({self.sql[name]}, {quote_string(f' *(?:{pattern}) *')}) OR {alternative_sql}"
        return all(
            self.fetch_scalar(f"bool_and(coalesce({match}, false))", rows)
            for rows in ("(FROM cells LIMIT 10)", "cells")
        )

    def _get_is_missing_sql(self, name: Name) -> str:
        codes = self.options.list_missing_cells(is_numeric=True)
        return f"(lower(trim(coalesce({self.sql[name]}, ''))) IN {quote_strings(codes)})"

    def _get_text_sql(self, name: Name) -> str:
        if self.has_literal_strings and self.source_types.get(name) == "VARCHAR" and self.get_kind(name) == "text":
            codes = self.options.list_missing_cells(is_numeric=False) if self.options.missing is not None else ("",)
            return f"CASE WHEN {self.sql[name]} NOT IN {quote_strings(codes)} THEN {self.sql[name]} END"
        cell = f"trim({self.sql[name]})"
        unquoted = f"regexp_replace({cell}, {quote_string(ESCAPED_FORMULA)}, '\\1')"
        unquoted = f"CASE WHEN contains({self.sql[name]}, '''') THEN {unquoted} ELSE {cell} END"  # The test is faster.
        codes = self.options.list_missing_cells(is_numeric=False)
        return f"CASE WHEN {cell} NOT IN {quote_strings(codes)} THEN {unquoted} END"

    @override
    def _convert_column(self, name: Name) -> Column:
        if self.types[name] != "VARCHAR":
            column = super()._convert_column(name)
            if not NUMERIC_TYPE.fullmatch(self.types[name]):
                return column
            values = column.values
        elif (parsed := self._parse_numbers(name)) is not None:
            self._number_sql[name], values = parsed
        else:  # In a mostly numeric column, the error must point at a bad cell, not at a missing one.
            is_numeric = self.get_kind(name) in ("number", "formatted")
            return self.fetch_text_column(
                f"CASE WHEN NOT ({is_numeric} AND {self._get_is_missing_sql(name)}) THEN {self._get_text_sql(name)} END"
            )
        values = self._replace_missing_codes(values)
        if self.should_reject_total:
            _reject_total_row(name, values)
        return Column(values)

    def _replace_missing_codes(self, values: Array) -> Array:
        codes = self.options.list_missing_numbers("," if self.decimal_marks == {","} else ".")
        return np.where(np.isin(values, codes), np.nan, values) if codes else values

    def _parse_numbers(self, name: Name) -> tuple[str, Floats] | None:
        """Return SQL that parses a column, and its values. Return None if the column is not numeric."""
        cell = self.sql[name]
        plain_sql = _get_plain_number_sql(cell)
        if name in self.mixed_names:  # Its numbers were typed, so they have a decimal point.
            if (parsed := self._try_parse(name, plain_sql)) is None:
                self._reject_mixed_marks(name, plain_sql)
            return parsed
        if self.source_types.get(name) == "VARCHAR" and self.get_kind(name) == "text":
            return None
        if "," not in self.decimal_marks and (parsed := self._try_parse(name, plain_sql)):
            return parsed
        if self.get_kind(name) in ("text", "date", "formatted"):
            return None
        parsed_by_mark = {
            mark: parsed
            for mark in NUMBER_PATTERNS
            if (parsed := self._try_parse(name, _get_localized_number_sql(cell, mark)))
        }
        if self.options.decimal == "." or (len(parsed_by_mark) == 2 and len(self.decimal_marks) == 1):
            return parsed_by_mark.get(min(self.decimal_marks))
        if len(parsed_by_mark) == 2:
            point, comma = parsed_by_mark["."][1], parsed_by_mark[","][1]
            if (differs := (point != comma) & ~np.isnan(point)).any():
                row = int(differs.argmax())
                raise DataError(
                    t'Column {name:column} has "{self.fetch_array(cell)[row]}" at row {row:row}, '
                    t"which is {point[row]:g} with {Option('decimal', '.')} "
                    t"and {comma[row]:g} with {Option('decimal', ',')}. Specify one of them."
                )
        if list(parsed_by_mark) == [","] and not self.options.decimal:
            self.notes = [*self.notes, Message(t"Read column {name:column} with decimal commas.")]
        boolean_sql = f"CASE lower(trim({cell})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END::DOUBLE"
        return (
            next(iter(parsed_by_mark.values()), None)
            or self._try_parse(name, plain_sql)
            or self._try_parse(name, boolean_sql)
        )

    def _reject_mixed_marks(self, name: Name, number: str) -> None:
        """Raise if the first cell that `number` cannot parse is a number in another format."""
        row = int(self.fetch_array(f"({number}) IS NULL AND NOT {self._get_is_missing_sql(name)}").argmax())
        if is_number(cell := self.fetch_array(self.sql[name])[row]):
            raise DataError(
                t'Column {name:column} has the text "{cell}" at row {row:row} among numbers. Store it as a number.'
            )

    def _try_parse(self, name: Name, number: str) -> tuple[str, Floats] | None:
        """Return the SQL expression `number` and its values, if it parses every cell that is not missing."""
        if (values := self._fetched_numbers.get(number)) is None:
            values = self.fetch_array(f"coalesce({number}, 'nan')")
        has_invalid_cell = f"bool_or(CASE WHEN ({number}) IS NULL THEN NOT {self._get_is_missing_sql(name)} END)"
        return None if np.isnan(values).any() and self.fetch_scalar(has_invalid_cell) else (number, values)


def _get_plain_number_sql(cell: str) -> str:
    return f"CASE WHEN NOT contains({cell}, '_') THEN TRY_CAST({cell} AS DOUBLE) END"  # DuckDB reads 1_2 as 12.


def _get_localized_number_sql(cell: str, mark: str) -> str:
    digits = f"translate(trim({cell}), {quote_string('−' + mark + GROUP_SEPARATORS[mark])}, '-.')"
    is_valid = f"regexp_full_match(trim({cell}), {quote_string(NUMBER_PATTERNS[mark])})"
    return f"CASE WHEN {is_valid} THEN TRY_CAST({digits} AS DOUBLE) END"


def _reject_total_row(name: Name, values: Floats) -> None:
    """Raise if the last value is the sum of at least 8 positive values above it, even without a label."""
    above, last = values[:-1], values[-1]
    if not np.isfinite(last) or (above[-1000:] > last / 2).any() or (above < 0).any():
        return
    if np.count_nonzero(above > 0) >= 8 and abs(np.nansum(above) - last) <= 1e-4 * last:
        raise DataError(
            t"The last row of column {name:column}, {last:g}, is the total of the rows above it. "
            t"Exclude it with {Option('skip_footer', 1)}, or keep it with {Option('skip_footer', 0)}."
        )
