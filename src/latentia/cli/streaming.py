"""`latentia filter` on a pipe: rows are filtered and written as soon as they arrive."""

import csv
import io
import json
import re
import sys
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Protocol, cast

from latentia.cli import columns, inputs
from latentia.cli.options import InputOptions
from latentia.cli.outputs import format_json
from latentia.core.arrays import Array
from latentia.core.errors import DataError, LatentiaError
from latentia.core.messages import Field, MessagePart
from latentia.data.roles import Name
from latentia.inference.results import Result
from latentia.io.data import Data
from latentia.io.files.pipes import PipeTable, read_batches
from latentia.io.files.reading import UNSTREAMABLE_PREFIXES, translate_read_errors
from latentia.io.files.writing import SEPARATORS, build_column_names, escape_formula
from latentia.io.large.partition_loader import get_given_roles
from latentia.models.base import Model
lazy from latentia.inference.continuous_results import Filtered

_LINE_FORMATS = ("csv", "tsv", "jsonl")
# Integers that JSON output keeps as text: those with leading zeros, and those beyond 64 bits.
_TEXT_INTEGER = re.compile(r"\s*(0\d+|\d{20,}|-\d{19,})\s*")


class _Stream(Protocol):
    def update(self, data: Data, /) -> Result: ...


def _get_stdin_buffer() -> io.BufferedReader:
    return cast(io.BufferedReader, sys.stdin.buffer)


def can_stream(output_format: str) -> bool:
    """Test whether standard input can be filtered incrementally.

    Parameters
    ----------
    output_format : str
        Format of standard output.

    Returns
    -------
    bool
        True if the input is a pipe, and both it and the output have one row per line.
    """
    stdin = _get_stdin_buffer()
    if output_format not in _LINE_FORMATS or stdin.seekable() or sys.stdin.isatty():
        return False
    return not stdin.peek(8).removeprefix(BOM_UTF8).startswith(UNSTREAMABLE_PREFIXES)


def filter_stdin(model: Model, create_stream: Callable[[], _Stream], options: InputOptions, output_format: str) -> None:
    """Filter standard input to standard output, with one stream per sequence.

    Parameters
    ----------
    model : Model
        Saved model.
    create_stream : callable
        Returns a new stream of the model.
    options : InputOptions
        Column roles and input format.
    output_format : str
        "csv", "tsv" or "jsonl".
    """
    read_options, pipe_filter = inputs.create_read_options(options), None
    if read_options.skip_footer:
        raise DataError("A stream has no known end, so it takes no --skip-footer. Name a file, or add --out.")
    incoming = read_batches(_get_stdin_buffer(), read_options, columns.observes_text(model))
    while True:
        with translate_read_errors("the input", read_options):
            if (batch := next(incoming, None)) is None:
                break
        if pipe_filter is None:
            pipe_filter = _PipeFilter(
                model, create_stream, columns.assign_for_saved_model(batch, options, model), output_format
            )
        pipe_filter.process_batch(batch)
    if pipe_filter is None:
        raise DataError("The input is empty.")


class _PipeFilter:
    """The streams and the output position. Every batch has the column roles of the first."""

    def __init__(
        self, model: Model, create_stream: Callable[[], _Stream], first_data: Data, output_format: str
    ) -> None:
        table = first_data.table
        by = cast(tuple[Name, ...], first_data.by) or [
            table.find_column(name) for name in model.roles.by or () if table.has_column(name)
        ]
        self._model, self._roles, self._is_json = model, get_given_roles(first_data), output_format == "jsonl"
        self._key_indices = [table.names.index(name) for name in by]
        self._csv_writer = csv.writer(sys.stdout, delimiter=SEPARATORS.get(output_format, ","), lineterminator="\n")
        self._streams = defaultdict[tuple[str, ...], _Stream](create_stream)
        self._header: list[str] = []
        self._written_row_count = 0

    def process_batch(self, batch: PipeTable) -> None:
        for key, rows in groupby(batch.rows, lambda row: tuple(str(row[i]).strip() for i in self._key_indices)):
            self._filter_rows(self._streams[key], batch.with_rows(list(rows)))
        sys.stdout.flush()

    def _filter_rows(self, stream: _Stream, batch: PipeTable) -> None:
        data = Data(batch, **self._roles)
        try:
            result = stream.update(data)
            result_columns = cast(dict[str, Array], result.get_columns())
        except LatentiaError as error:
            if batch.n_rows == 1:
                raise DataError(error.message.map_parts(self._renumber_row)) from None
            # A failed update leaves the stream unchanged, so bisection outputs the rows before the invalid one.
            middle = batch.n_rows // 2
            self._filter_rows(stream, batch.with_rows(batch.rows[:middle]))
            self._filter_rows(stream, batch.with_rows(batch.rows[middle:]))
            return
        if getattr(stream, "gate", None):
            result_columns["rejected"] = cast("Filtered", result).rejected
        if not self._header:
            self._header = build_column_names(batch.names, result_columns)
            inputs.print_interpretation(batch, data.resolve_dataset(self._model.requirements), shows_row_count=False)
            if not self._is_json:
                self._csv_writer.writerow(map(escape_formula, self._header))
        for row, *results in zip(batch.rows, *(column.tolist() for column in result_columns.values()), strict=True):
            if self._is_json:
                cells = [_convert_cell_for_json(batch, cell) for cell in row] + results
                print(format_json(dict(zip(self._header, cells, strict=True))))
            else:
                self._csv_writer.writerow([_convert_cell_for_csv(batch, cell) for cell in row] + results)
        self._written_row_count += batch.n_rows

    def _renumber_row(self, part: MessagePart) -> MessagePart:
        """Replace a row index within a one-row batch by its index in the input."""
        return Field("row", self._written_row_count) if isinstance(part, Field) and part.kind == "row" else part


def _convert_cell_for_json(batch: PipeTable, cell: object) -> object:
    if not batch.layout.separator or not isinstance(cell, str):  # The input is JSON.
        return cell
    return cell.strip() if _TEXT_INTEGER.fullmatch(cell) else batch.parse_cell(cell)


def _convert_cell_for_csv(batch: PipeTable, cell: object) -> object:
    if not isinstance(cell, str):
        is_json_literal = isinstance(cell, bool | list | dict)
        return json.dumps(cell, separators=(",", ":"), ensure_ascii=False) if is_json_literal else cell
    number = batch.parse_cell(cell) if batch.decimal_mark == "," and ("," in cell or "." in cell) else None
    return float(number) if isinstance(number, int | float) else escape_formula(cell)
