"""Writing results, after the columns of the input table, as CSV, Parquet or JSON."""

import csv
import io
import re
import secrets
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from duckdb import DuckDBPyConnection
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from latentia.core.arrays import Array
from latentia.data.columns import Column
from latentia.data.roles import Name
from latentia.data.tables import Table
from latentia.io.files.database_table import DatabaseTable
from latentia.io.files.sql import NAT, NUMERIC_TYPE, open_database, quote_identifier, quote_string, summarize_error
lazy import latentia.backends.cpu.csv_append as csv_append

MIN_APPEND_ROW_COUNT = 200_000  # Rows. For fewer, loading the kernel costs more than it saves.
_ROW_GROUP_SIZE = 122_880  # DuckDB's default.
FORMATS = {
    "csv": "FORMAT csv",
    "tsv": "FORMAT csv, DELIMITER '\t'",
    "json": "FORMAT json, ARRAY true",
    "jsonl": "FORMAT json",
    "parquet": "FORMAT parquet",
}
SEPARATORS = {"csv": ",", "tsv": "\t"}
# A spreadsheet evaluates a cell with this prefix as a formula, unless it is a number.
_FORMULA = r"\s*[-+=@].|[\t\r]"
_SIGNED_NUMBER = r"\s*[-+][\d.,]+(?:[eE][-+]?\d+)?\s*"
Chunk = Mapping[Any, Column | Array]  # Consecutive rows, by column name. Mapping is invariant in its key type.


def escape_formula(cell: str) -> str:
    """Escape a CSV cell that a spreadsheet would evaluate as a formula.

    Parameters
    ----------
    cell : str
        The text.

    Returns
    -------
    str
        The text, preceded by an apostrophe if necessary.
    """
    return f"'{cell}" if re.match(_FORMULA, cell, re.DOTALL) and not re.fullmatch(_SIGNED_NUMBER, cell) else cell


def build_column_names(
    input_columns: Iterable[Name], result_columns: Iterable[Name], is_case_insensitive: bool = False
) -> list[str]:
    """Name the output columns. A result whose name is already used gets trailing underscores.

    Parameters
    ----------
    input_columns, result_columns : iterable of str or int
        Names or indices.
    is_case_insensitive : bool
        Whether the format ignores case, so that input names that differ only in case also collide.

    Returns
    -------
    list of str
        The input's names, then the results'.
    """
    names = [name if isinstance(name, str) else f"column{name}" for name in input_columns]
    if is_case_insensitive:  # The input's names may then collide with each other, and must not be empty.
        candidates = [*(name or index for index, name in enumerate(names)), *result_columns]
        names = []
    else:
        candidates = list(result_columns)
    used_names = {name.casefold() for name in names}
    for candidate in candidates:
        name = candidate if isinstance(candidate, str) else f"column{candidate}"
        while name.casefold() in used_names:
            name += "_"
        names.append(name)
        used_names.add(name.casefold())
    return names


def write_results(
    path: Path, file_format: str, chunks: Iterable[Chunk], table: Table | None = None, compress: bool = False
) -> None:
    """Write results to a file.

    Parameters
    ----------
    path : Path
        The output file.
    file_format : str
        A key of `FORMATS`.
    chunks : iterable of mapping
        Consecutive rows of the results, as columns by name.
    table : Table, optional
        The input, whose columns precede the results.
    compress : bool
        Whether to gzip a text format.
    """
    is_delimited = file_format in SEPARATORS
    try:
        database, input_columns = (open_database(), {}) if table is None else _load_input_table(table, file_format)
        first = next(remaining := iter(chunks))
        zones = {
            len(input_columns) + index: getattr(column, "zone", None) for index, column in enumerate(first.values())
        }
        first = {name: _encode_zoned_times(column, file_format) for name, column in first.items()}
        result_columns = _create_relation(database, "results", chain([first], remaining))
        source = "cells POSITIONAL JOIN results" if input_columns else "results"
        cells = [*input_columns.values(), *result_columns.values()]
        sql_types = [row[1] for row in database.execute(f"DESCRIBE SELECT {', '.join(cells)} FROM {source}").fetchall()]
        cells = [_sanitize_cell(cell, sql_type, file_format) for cell, sql_type in zip(cells, sql_types, strict=True)]
        names = build_column_names(input_columns, result_columns, is_case_insensitive=not is_delimited)
        options = FORMATS[file_format]
        if file_format != "parquet":
            options += f", COMPRESSION {'gzip' if compress else 'none'}"
        if is_delimited:
            header = io.StringIO()
            csv.writer(header, delimiter=SEPARATORS[file_format], lineterminator="\n").writerow(
                map(escape_formula, names)
            )
            is_plain_csv = file_format == "csv" and not compress
            if is_plain_csv and _try_append_lines(table, first, cells[len(input_columns) :], header.getvalue(), path):
                return
            options += f", HEADER false, PREFIX {quote_string(header.getvalue())}, SUFFIX '\n'"
        else:
            cells = [f"{cell} AS {quote_identifier(name)}" for cell, name in zip(cells, names, strict=True)]
        selected = f"SELECT {', '.join(cells)} FROM {source}"
        if file_format == "parquet" and (fields := _get_arrow_only_fields(table, zones)):
            _write_with_arrow(path, database.sql(selected).to_arrow_reader(_ROW_GROUP_SIZE), fields)
        else:
            database.execute(f"COPY ({selected}) TO {quote_string(path)} ({options}, USE_TMP_FILE false)")
    except duckdb.Error as error:
        raise OSError(f"Cannot write the results: {summarize_error(error)}") from None


def _encode_zoned_times(column: Column | Array, file_format: str) -> Column | Array:
    """Convert zoned times to UTC for Parquet, or to ISO 8601 text with an offset. Return other columns unchanged."""
    if not isinstance(column, Column) or column.zone is None or column.instants is None:
        return column
    if file_format == "parquet":
        return column.instants
    minutes = ((column.values - column.instants) // np.timedelta64(1, "m")).tolist()
    offsets = [f"{'-' if offset < 0 else '+'}{abs(offset) // 60:02}:{abs(offset) % 60:02}" for offset in minutes]
    has_fraction = (column.values != column.values.astype("datetime64[s]")).any()
    return np.strings.add(np.datetime_as_string(column.values, None if has_fraction else "s"), offsets)


def _get_arrow_only_fields(table: Table | None, zones: Mapping[int, str | None]) -> dict[int, pa.Field]:
    """Return, by column index, the Arrow fields of the columns whose types DuckDB's Parquet writer would change."""
    if not (isinstance(table, DatabaseTable) and (fields := table.arrow_fields)):
        return {index: pa.field("", pa.timestamp("us", zone)) for index, zone in zones.items() if zone}
    tests = (pa.types.is_timestamp, pa.types.is_duration, pa.types.is_time, pa.types.is_dictionary, pa.types.is_float16)
    indexed = {index: fields[name] for index, name in enumerate(table.names) if name in fields}
    return {index: field for index, field in indexed.items() if any(test(field.type) for test in tests)}


def _write_with_arrow(path: Path, batches: pa.RecordBatchReader, fields: Mapping[int, pa.Field]) -> None:
    """Write a Parquet file, casting some columns to the types of `fields`."""
    schema = batches.schema
    for index, field in fields.items():
        if pa.types.is_dictionary(field.type):  # Several files may together have more categories than the first.
            field = field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))
        schema = schema.set(index, field.with_name(schema.names[index]).with_nullable(True))
    try:
        with pq.ParquetWriter(path, schema) as writer:
            for batch in batches:
                writer.write_batch(batch.cast(schema))
    except pa.ArrowException as error:
        raise OSError(f"Cannot write the results: {summarize_error(error)}") from None


def _try_append_lines(table: Table | None, first: Chunk, cells: list[str], header: str, path: Path) -> bool:
    """Append results to the lines of a large CSV input, which is several times faster. Return whether it succeeded."""
    if not (isinstance(table, DatabaseTable) and table.verbatim_source and table.n_rows >= MIN_APPEND_ROW_COUNT):
        return False
    if path.exists() and not path.is_file():  # Output to a pipe cannot be discarded if appending fails.
        return False
    source_path, skip = table.verbatim_source
    suffixes = _format_lines(table.database, cells, first)
    with source_path.open("rb") as file:
        file.seek(len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0)
        for _ in range(skip):
            file.readline(csv_append.MAX_LINE_LENGTH)
        offsets = np.array([file.tell(), 0])
    source, buffer = np.asarray(np.memmap(source_path, np.uint8, "r")), np.empty(csv_append.BUFFER_SIZE, np.uint8)
    with path.open("wb") as file:
        file.write(header.encode())
        while offsets[0] < len(source) and offsets[1] < len(suffixes):
            size = csv_append.join_lines(source, suffixes, len(table.names), offsets, buffer)
            if size == csv_append.UNSUPPORTED:
                return False
            file.write(buffer[:size].data)
    return bool(offsets[1] == len(suffixes)) and not source[offsets[0] :].tobytes().strip()


def _format_lines(database: DuckDBPyConnection, cells: list[str], chunk: Chunk) -> Array:
    """Return the results as the bytes of a CSV file without a header."""
    column = np.asarray(next(iter(chunk.values())))
    if len(cells) == 1 and column.dtype.kind == "i" and column.min() >= 0 and column.max() <= 9:
        # Each line is one digit, as in most decoded state paths.
        return (column.astype(np.uint16) + (ord("0") | ord("\n") << 8)).astype("<u2").view(np.uint8)
    with tempfile.TemporaryDirectory(prefix="latentia-") as directory:
        path = Path(directory, "results.csv")
        database.execute(f"COPY (SELECT {', '.join(cells)} FROM results) TO {quote_string(path)} (HEADER false)")
        return np.fromfile(path, np.uint8)


def _sanitize_cell(cell: str, sql_type: str, file_format: str) -> str:
    if file_format in ("json", "jsonl"):  # JSON has no infinity.
        return f"CASE WHEN isfinite({cell}) THEN {cell} END" if sql_type in ("DOUBLE", "FLOAT") else cell
    if file_format == "parquet" or NUMERIC_TYPE.fullmatch(sql_type) or sql_type.startswith(("DATE", "TIME")):
        return cell
    text = f"({cell})::VARCHAR"
    is_formula = f"regexp_matches({text}, '(?s)^({_FORMULA})') AND NOT regexp_full_match({text}, '{_SIGNED_NUMBER}')"
    # A fast path for cells that start with a digit or a letter, and for negative numbers.
    is_obviously_safe = f"({text} >= '0' AND {text} < '=') OR {text} >= 'A'"
    is_obviously_safe += f" OR ({text} >= '-0' AND {text} < '-:' AND TRY_CAST({text} AS DOUBLE) IS NOT NULL)"
    return (
        f"CASE WHEN {is_obviously_safe} THEN {text} WHEN {is_formula} THEN '''' || {text} ELSE nullif({text}, '') END"
    )


def _load_input_table(table: Table, file_format: str) -> tuple[DuckDBPyConnection, Mapping[Name, str]]:
    """Return a database with the table as the relation `cells`, and SQL for each of its columns."""
    if isinstance(table, DatabaseTable):
        columns = table.get_export_sql(file_format in SEPARATORS)
        formatted = {} if file_format == "parquet" else {name: table.format_temporal(name) for name in table.names}
        return table.database, {name: formatted.get(name) or columns[name] for name in table.names}
    database = open_database()
    chunks = ({name: chunk.get_column(name) for name in chunk.names} for chunk in table.iterate_chunks())
    return database, _create_relation(database, "cells", chunks)


def _create_relation(database: DuckDBPyConnection, relation: str, chunks: Iterator[Chunk]) -> dict[Name, str]:
    """Combine chunks into a relation, and return SQL for each column. A single chunk is not copied."""
    prefix = f"c{secrets.token_hex(8)}_"  # Avoids collisions with the names of input columns.

    def register_chunk(chunk: Chunk) -> str:
        arrays, cells = {}, []
        for i, values in enumerate(chunk.values()):
            arrays[f"v{i}"], cell = _to_scannable_array(values, f"v{i}")
            cells.append(f"{cell} AS {prefix}{i}")
        database.register(f"{relation}_arrays", arrays)
        return f"SELECT {', '.join(cells)} FROM {relation}_arrays"

    first, second = next(chunks), next(chunks, None)
    database.execute(f"CREATE OR REPLACE TEMP {'TABLE' if second else 'VIEW'} {relation} AS {register_chunk(first)}")
    while second is not None:
        database.execute(f"INSERT INTO {relation} {register_chunk(second)}")
        second = next(chunks, None)
    cells = {name: f"{prefix}{i}" for i, name in enumerate(first)}
    descriptions = database.execute(f"DESCRIBE {relation}").fetchall()
    for (name, cell), (_, sql_type, *_) in zip(cells.items(), descriptions, strict=True):
        midnight_query = f"SELECT bool_and({cell} = {cell}::DATE) FROM {relation}"
        if sql_type == "TIMESTAMP" and database.execute(midnight_query).fetchall() == [(True,)]:
            cells[name] = f"{cell}::DATE"
    return cells


def _to_scannable_array(column: Column | Array, name: str) -> tuple[Array, str]:
    """Return a numeric array that DuckDB can scan, and SQL that reconstructs the column from it."""
    values, levels = (column.values, column.levels) if isinstance(column, Column) else (np.asarray(column), None)
    if values.dtype.kind == "O" and all(isinstance(cell, float) for cell in values):
        values = values.astype(float)
    if values.dtype.kind in "UO":
        cells = values.tolist()
        levels = tuple(cell for cell in dict.fromkeys(cells) if cell is not None and cell == cell)
        codes = {level: i for i, level in enumerate(levels)}
        values = np.array([codes.get(cell, np.nan) for cell in cells], float)
    if levels is not None:
        is_text = any(isinstance(level, str) for level in levels) or not levels
        level_list = ", ".join(quote_string(level) if is_text else str(level) for level in levels)
        return np.ascontiguousarray(values, float), f"[{level_list}][{name}::BIGINT + 1]{'::VARCHAR' * is_text}"
    if values.dtype.kind == "M" and (values != values.astype("datetime64[us]"))[~np.isnat(values)].any():
        return values.astype("datetime64[ns]").view(np.int64), f"make_timestamp_ns(nullif({name}, {NAT}))"
    if values.dtype.kind == "M":
        return values.astype("datetime64[us]").view(np.int64), f"make_timestamp(nullif({name}, {NAT}))"
    if values.dtype.kind == "f" and values.itemsize > 8:  # DuckDB has no extended precision.
        values = values.astype(float)
    dtype = np.float32 if values.dtype == np.float16 else values.dtype.newbyteorder("=")
    return np.ascontiguousarray(values, dtype), name
