"""Reading a table from a file or a pipe. The format is detected from the first bytes, not from the name."""

import codecs
import gzip
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, override

import duckdb
import numpy as np

from latentia.core.arrays import Array, Ints
from latentia.core.atomic_write import PathLike
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.cell_formats import JSON_OBJECT
from latentia.data.columns import Column, as_column
from latentia.data.memory_tables import as_table
from latentia.data.roles import Name
from latentia.data.tables import Table
from latentia.io.files.delimited import read_delimited
from latentia.io.files.options import MalformedFileError, ReadOptions
from latentia.io.files.sql import (
    NUMERIC_TYPE,
    is_nested,
    open_database,
    quote_path,
    quote_string,
    remove_alias_suffix,
    summarize_error,
)
from latentia.io.files.text_table import TextTable
from latentia.io.large.tables import as_mapped_table
lazy from latentia.io.files.parquet import read_parquet
lazy from latentia.io.files.workbook import read_workbook

_DEFAULT_OPTIONS = ReadOptions()
_GZIP, _PARQUET, _NPY, _WORKBOOKS = b"\x1f\x8b", b"PAR1", b"\x93NUMPY", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
UNSTREAMABLE_PREFIXES = (_GZIP, _PARQUET, _NPY, *_WORKBOOKS, b">", b"[")  # Formats that cannot be streamed by row.


def read_table(source: PathLike | BinaryIO, options: ReadOptions = _DEFAULT_OPTIONS) -> Table:
    """Read a table from delimited text, JSON, a workbook, Parquet, NPY or FASTA, optionally gzipped.

    Parameters
    ----------
    source : path-like or binary file
        A file, a directory of Parquet files, or an open stream.
    options : ReadOptions, optional
        Overrides of what is otherwise inferred.

    Returns
    -------
    Table
        With at least one row.
    """
    name = source if isinstance(source, str | os.PathLike) else "the input"
    with translate_read_errors(name, options), tempfile.TemporaryDirectory(prefix="latentia-") as directory:
        table = _read_by_format(_to_regular_file(source, Path(directory)), options, Path(directory))
    if not table.n_rows:
        raise DataError(f"Cannot read {name}: it has no rows of data, so it is empty.")
    table.date_format = options.date_format
    return table


@contextmanager
def translate_read_errors(name: object, options: ReadOptions) -> Iterator[None]:
    """Convert the errors of reading, within a `with` block, to a `DataError` that names the file and the cause.

    Parameters
    ----------
    name : object
        The file, as it appears in messages.
    options : ReadOptions
        The user's options.

    Yields
    ------
    None
    """
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"There is no file {name}.") from None
    except UnicodeError as error:
        suggestion = "utf-16" if getattr(error, "object", b"")[:2] in (b"\xff\xfe", b"\xfe\xff") else "cp1252"
        raise DataError(
            t"Cannot read {name}: it is not {options.encoding} text. "
            t"Pass its encoding, such as {Option('encoding', suggestion)}."
        ) from None
    except MalformedFileError as error:
        raise DataError(t"Cannot read {name}: {error.reason}") from None
    except (OSError, EOFError, zlib.error, duckdb.Error) as error:
        raise DataError(f"Cannot read {name}: {summarize_error(error)}") from None


def _to_regular_file(source: PathLike | BinaryIO, temporary_directory: Path) -> Path:
    """Return the source as an uncompressed file that can be read more than once."""
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser().absolute()
        if source.exists() and not source.is_file() and not source.is_dir():
            with source.open("rb") as pipe:
                return _to_regular_file(pipe, temporary_directory)
    path = source if isinstance(source, Path) else _copy_stream(source, temporary_directory / "input")
    if not _read_prefix(path).startswith(_GZIP):
        return path
    with gzip.open(path) as decompressed:
        return _copy_stream(decompressed, temporary_directory / "decompressed")


def _copy_stream(stream: BinaryIO | gzip.GzipFile, path: Path) -> Path:
    with path.open("wb") as file:
        shutil.copyfileobj(stream, file, 1 << 20)
    return path


def _convert_to_utf8(path: Path, encoding: str, temporary_directory: Path) -> Path:
    """Copy a text file into `scratch` as UTF-8 without a byte-order mark."""
    target = temporary_directory / f"{path.name[:50]}.utf8"
    with path.open(encoding=encoding, newline="") as source, target.open("w", encoding="utf-8", newline="") as file:
        shutil.copyfileobj(source, file, 1 << 20)
    return target


def _read_prefix(path: Path) -> bytes:
    if path.is_dir():
        return _PARQUET
    with path.open("rb") as file:
        return file.read(256).removeprefix(b"\xef\xbb\xbf")


def _read_by_format(path: Path, options: ReadOptions, temporary_directory: Path) -> Table:
    prefix, is_persistent = _read_prefix(path), path.parent != temporary_directory
    if prefix.startswith(_WORKBOOKS):
        return read_workbook(path, options, temporary_directory)
    if options.sheet is not None:
        raise MalformedFileError(t"it is not a workbook, so it takes no {Option('sheet')}.")
    if prefix.startswith((_PARQUET, _NPY)):
        if replace(options, date_format=None, missing=None) != _DEFAULT_OPTIONS:
            raise MalformedFileError("its columns are typed, so the options for reading text do not apply.")
        if prefix.startswith(_NPY):
            return _read_npy(path, is_persistent)
        return read_parquet(path) if is_persistent else read_parquet(path).load_into_memory()
    if options.codec != "utf-8-sig":
        prefix = _read_prefix(path := _convert_to_utf8(path, options.codec, temporary_directory))
    if prefix.lstrip().startswith(b">") and not re.match(rb"\s*>.*\n[^>\n]*\d", prefix):  # Not a header such as ">5mm".
        return _FastaTable(path)
    if re.match(JSON_OBJECT, prefix.lstrip(b"[ \t\r\n").decode("latin-1")):
        with path.open("rb") as file:
            has_bom = file.read(3) == codecs.BOM_UTF8  # DuckDB's JSON reader rejects it.
        return _read_json(_convert_to_utf8(path, "utf-8-sig", temporary_directory) if has_bom else path, options)
    return read_delimited(path, options, temporary_directory)


def _read_npy(path: Path, is_persistent: bool) -> Table:
    try:
        array = np.load(path, mmap_mode="r" if is_persistent else None, allow_pickle=False)
    except ValueError as error:
        raise MalformedFileError(f"it is not a complete array of numbers or text. {error}") from None
    return as_mapped_table(array) or as_table(np.array(array))


def _read_json(path: Path, options: ReadOptions) -> Table:
    """Read JSON Lines or an array of objects. Values other than numbers keep their original text."""
    database, file = open_database(), f"{quote_path(path)}, compression = 'uncompressed', hive_partitioning = false"
    source = f"read_json({file}, records = true, sample_size = -1, map_inference_threshold = -1)"
    descriptions = database.execute(f"DESCRIBE FROM {source}").fetchall()
    if all(is_nested(sql_type) for _, sql_type, *_ in descriptions):
        raise MalformedFileError('it must have one JSON object for each row, as pandas writes with orient="records".')
    types = {name: sql_type if NUMERIC_TYPE.fullmatch(sql_type) else "VARCHAR" for name, sql_type, *_ in descriptions}
    if {name.lower() for name in types} & {
        stem.lower() for stem in map(remove_alias_suffix, types) if stem not in types
    }:
        table = _read_json_by_key(database, file, types, options)
    else:
        columns = ", ".join(f"{quote_string(name)}: {quote_string(sql_type)}" for name, sql_type in types.items())
        database.execute(f"CREATE TABLE cells AS FROM read_json({file}, records = true, columns = {{{columns}}})")
        table = TextTable(database, None, options, set())
    table.has_literal_strings = True
    source_types = dict(zip(table.names, (sql_type for _, sql_type, *_ in descriptions), strict=True))
    table.set_source_types(
        {
            name: "JSON" if is_nested(sql_type) else "VARCHAR"
            for name, sql_type in source_types.items()
            if sql_type != "JSON"
        },
        mixed_names=[
            name for name, sql_type in source_types.items() if sql_type == "JSON"
        ],  # DuckDB's type for a mixture.
    )
    return table


def _read_json_by_key(
    database: duckdb.DuckDBPyConnection, file: str, types: dict[str, str], options: ReadOptions
) -> TextTable:
    """Extract each key separately, which is slower but distinguishes keys that differ only in case."""
    objects = f"read_json_objects({file}, format = 'auto')"
    keys = {key for (key,) in database.execute(f"SELECT DISTINCT unnest(json_keys(json)) FROM {objects}").fetchall()}
    names = [alias if alias in keys else remove_alias_suffix(alias) for alias in types]
    pointers = (quote_string("/" + name.replace("~", "~0").replace("/", "~1")) for name in names)
    cells = (
        f"(json->>{pointer})::{sql_type} AS c{i}"
        for i, (pointer, sql_type) in enumerate(zip(pointers, types.values(), strict=True))
    )
    database.execute(f"CREATE TABLE cells AS SELECT {', '.join(cells)} FROM {objects}")
    return TextTable(database, names, options, set())


class _FastaTable(Table):
    """A FASTA file with one sequence per record. Lower case, which marks repeats, is read as upper case."""

    names, unused_columns = ("record", "position", "symbol"), ("record", "position")
    lengths: Ints
    record_names: Array

    def __init__(self, path: Path) -> None:
        names, sequences = [], []
        for record in ("\n" + path.read_text(encoding="utf-8-sig").lstrip()).split("\n>")[1:]:
            description, _, body = record.partition("\n")
            names.append(next(iter(description.split()), ""))
            sequences.append("".join(body.split()).upper())
            if not sequences[-1]:
                raise MalformedFileError(f'the record "{names[-1]}" has no letters.')
        self.record_names, self.lengths = np.array(names, object), np.array(list(map(len, sequences)))
        self.symbols = as_column(np.frombuffer("".join(sequences).encode("utf-32-le"), "<U1"), "symbol")
        self.n_rows = len(self.symbols.values)

    @override
    def get_column(self, name: Name) -> Column:
        if name == "record":
            levels, codes = np.unique(self.record_names, return_inverse=True)
            return Column(np.repeat(codes.astype(np.min_scalar_type(len(levels))), self.lengths), tuple(levels))
        if name == "position":  # 1-based, as in genome browsers.
            return Column(np.concatenate([np.arange(1, length + 1) for length in self.lengths]))
        return self.symbols

    @override
    def get_kind(self, name: Name) -> str:
        return "number" if name == "position" else "text"
