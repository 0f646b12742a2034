"""Discovery of Parquet files, their metadata, and their division into independently readable ranges."""

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import override
from urllib.parse import unquote

import duckdb
from duckdb import DuckDBPyConnection

from latentia.core.errors import DataError
from latentia.data.roles import Name
from latentia.io.files.sql import open_database, quote_identifier, quote_path, quote_string, summarize_error

SUFFIXES = (".parquet", ".parq", ".pq")
_NULL_PARTITIONS = frozenset({"__HIVE_DEFAULT_PARTITION__", "NULL"})
_PARTITION_TYPES = {
    "BIGINT": r"0|-?[1-9]\d{0,17}",
    "DATE": r"\d{4}-\d\d-\d\d",
    "TIMESTAMP": r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?",
}
_MAX_SIZE_RATIO = 4  # A range within one row group may be this many times the requested size.


class _TemporaryCopy:
    """The path of a temporary copy, which is deleted with this object. It is local, so it unpickles as None."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="latentia-"), "copy")
        weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)

    @override
    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


@dataclass(frozen=True)
class ParquetFile:
    """The metadata of one file."""

    path: str
    version: tuple[int, int]  # Size and modification time.
    row_group_sizes: tuple[int, ...]
    names: frozenset[str]
    partitions: tuple[tuple[str, str], ...] = ()  # Column names and SQL values, from directories named column=value.
    copy: _TemporaryCopy | None = None

    @property
    def source(self) -> str:
        """The path to read from."""
        return str(self.copy.path) if self.copy else self.path


@dataclass(frozen=True)
class ParquetRange:
    """Consecutive complete files or, if `rows` is set, a row range of one file."""

    files: tuple[ParquetFile, ...]
    rows: range | None = None

    def __len__(self) -> int:
        return len(self.rows) if self.rows else sum(sum(file.row_group_sizes) for file in self.files)

    @override
    def __str__(self) -> str:
        first, last = self.files[0].path, self.files[-1].path
        if self.rows:
            return f"rows {self.rows[0]:,} to {self.rows[-1]:,} of {first}"
        return first if first == last else f"the files {first} to {last}"

    def build_sql(self, paths: Sequence[str] = ()) -> str:
        """Build a query for the rows.

        Parameters
        ----------
        paths : sequence of str, optional
            Restricts the query to some of the files.

        Returns
        -------
        str
        """
        paths = paths or [file.source for file in self.files]
        # DuckDB's hive_partitioning would also read the directories above the root, and overwrite columns.
        options = f"hive_partitioning = false, union_by_name = {len(paths) > 1}"
        partitions = {path: dict(file.partitions) for file in self.files for path in (file.path, file.source)}
        names = dict.fromkeys(name for path in paths for name in partitions[path])
        if names:
            options += ", filename = '__latentia_file'"
            index = f"list_position([{', '.join(map(quote_string, paths))}], __latentia_file)"
            values = {name: ", ".join(partitions[path].get(name, "NULL") for path in paths) for name in sorted(names)}
            columns = ", ".join(f"[{items}][{index}] AS {quote_identifier(name)}" for name, items in values.items())
        source = f"SELECT * EXCLUDE (__latentia_file), {columns} " if names else ""
        source += f"FROM read_parquet({_quote_paths(paths)}, {options})"
        if not self.rows:
            return source
        if "file_row_number" in map(str.lower, self.files[0].names):  # The file's own column hides DuckDB's.
            return f"{source} LIMIT {len(self.rows)} OFFSET {self.rows[0]}"
        return f"{source} WHERE file_row_number BETWEEN {self.rows[0]} AND {self.rows[-1]}"

    def run_query[Result](self, query: str, fetch: Callable[[DuckDBPyConnection], Result], use_threads: bool) -> Result:
        """Run a query, after checking that no file has changed.

        Parameters
        ----------
        query : str
            SQL in which this range is the relation `cells`.
        fetch, use_threads
            As for `query_files`.

        Returns
        -------
        object
            The result of `fetch`.
        """
        for file in self.files:
            if _get_version(file.path) != file.version:
                raise DataError(f"{file.path} changed while it was in use. Read the data again.")
        paths = [file.source for file in self.files]
        return query_files(
            lambda paths: f"WITH cells AS NOT MATERIALIZED ({self.build_sql(paths)}) {query}", paths, fetch, use_threads
        )

    def split_by_size(self, size: int) -> Iterator[ParquetRange]:
        """Divide the range. Small files are combined, and large ones are split between row groups.

        Parameters
        ----------
        size : int
            Target number of rows.

        Yields
        ------
        ParquetRange
        """
        for is_small, run in groupby(self.files, lambda file: sum(file.row_group_sizes) <= size):
            files = tuple(run)
            if is_small:
                bounds = pairwise(_find_batch_offsets([sum(file.row_group_sizes) for file in files], size))
                yield from (ParquetRange(files[low:high]) for low, high in bounds)
            else:
                yield from (
                    ParquetRange((file,), rows)
                    for file in files
                    for rows in _split_row_groups(file.row_group_sizes, size)
                )

    def limit_row_groups(self, columns: Mapping[Name, str], size: int) -> ParquetRange:
        """Replace each file that has very large row groups by a temporary copy with small ones.

        DuckDB scans an entire row group to read any part of it.

        Parameters
        ----------
        columns : mapping
            SQL names of the columns to copy.
        size : int
            Number of rows that will be read at a time.

        Returns
        -------
        ParquetRange
        """
        options = f"FORMAT parquet, COMPRESSION uncompressed, ROW_GROUP_SIZE {size // 2}"

        def copy_file(file: ParquetFile) -> ParquetFile:
            stored = ", ".join(sql for name, sql in columns.items() if name not in dict(file.partitions)) or "1"
            copy, rows = _TemporaryCopy(), f"SELECT {stored} FROM ({self.build_sql([file.path])})"
            statement = f"COPY ({rows}) TO {quote_string(copy.path)} ({options})"
            try:
                query_files(lambda _: statement, [file.path], DuckDBPyConnection.fetchall, use_threads=False)
            except DataError:  # Without disk space, reading is only slower. A corrupt file raises when it is read.
                return file
            return replace(file, copy=copy, row_group_sizes=find_files(copy.path)[0].row_group_sizes)

        max_size = 2 * _MAX_SIZE_RATIO * size
        files = (copy_file(file) if max(file.row_group_sizes) > max_size else file for file in self.files)
        return replace(self, files=tuple(files))


def find_files(root: Path) -> tuple[ParquetFile, ...]:
    """Read the metadata of a Parquet file, or of all those under a directory.

    Parameters
    ----------
    root : Path
        The file or directory.

    Returns
    -------
    tuple of ParquetFile
        The files that have rows, in natural order of their paths.
    """
    paths = sorted(iterate_parquet_files(root), key=_get_natural_sort_key) if root.is_dir() else [str(root)]
    if not paths:
        raise DataError(f"The directory {root} holds no Parquet files, whose names end in {' or '.join(SUFFIXES)}.")

    def build_query(paths: Sequence[str]) -> str:
        return f"""SELECT file_name, list(row_group_num_rows ORDER BY row_group_id) FILTER (column_id = 0),
            list(DISTINCT path_in_schema)
            FROM parquet_metadata({_quote_paths(paths)}) WHERE row_group_num_rows > 0 GROUP BY file_name"""

    versions = {path: _get_version(path) for path in paths}
    footers = {Path(path): rest for path, *rest in query_files(build_query, paths, DuckDBPyConnection.fetchall)}
    partitions = _parse_partitions(paths, root)
    files = []
    for path in paths:
        if footer := footers.get(Path(path)):
            row_group_sizes, leaves = footer
            names = {*leaves, *(leaf.partition(", ")[0] for leaf in leaves)}
            added = {name: value for name, value in partitions[path].items() if name not in names}
            files.append(
                ParquetFile(
                    path, versions[path], tuple(row_group_sizes), frozenset({*names, *added}), tuple(added.items())
                )
            )
    return tuple(files)


def _parse_partitions(paths: Sequence[str], root: Path) -> dict[str, dict[str, str]]:
    """Return, for each path, the SQL value of each directory below `root` that is named column=value."""
    texts = {}
    for path in paths:
        pairs = (directory.partition("=") for directory in Path(path).relative_to(root).parts[:-1])
        texts[path] = {unquote(name): unquote(value) for name, equals_sign, value in pairs if equals_sign}
    sql_types = {}
    for name in {name for values in texts.values() for name in values}:
        distinct = {values[name] for values in texts.values() if name in values} - _NULL_PARTITIONS
        matching = (
            kind for kind, pattern in _PARTITION_TYPES.items() if all(re.fullmatch(pattern, v) for v in distinct)
        )
        sql_types[name] = next(matching, "VARCHAR")
    return {
        path: {
            name: f"{'NULL' if text in _NULL_PARTITIONS else quote_string(text)}::{sql_types[name]}"
            for name, text in values.items()
        }
        for path, values in texts.items()
    }


def query_files[Result](
    build_query: Callable[[Sequence[str]], str],
    paths: Sequence[str],
    fetch: Callable[[DuckDBPyConnection], Result],
    use_threads: bool = True,
) -> Result:
    """Run a query over Parquet files. If it fails, the error names the file that causes the failure.

    Parameters
    ----------
    build_query : callable
        Maps `paths`, or any subset, to SQL.
    paths : sequence of str
        The files.
    fetch : callable
        Takes the cursor and returns the result.
    use_threads : bool
        Whether DuckDB may use several threads.

    Returns
    -------
    object
        The result of `fetch`.
    """
    try:
        with _get_shared_database(os.getpid(), use_threads).cursor() as cursor:
            return fetch(cursor.execute("SET enable_progress_bar = false").execute(build_query(paths)))
    except duckdb.Error as error:
        for path in paths if len(paths) > 1 else ():
            query_files(build_query, [path], fetch)
        description = paths[0] if len(paths) == 1 else f"the files {paths[0]} to {paths[-1]} together"
        raise DataError(f"Cannot read {description} as Parquet: {summarize_error(error)}") from None


@cache
def _get_shared_database(_process: int, use_threads: bool) -> DuckDBPyConnection:
    """Return this process's database, which caches no data. Partitions use one thread and cached footers."""
    database = open_database().execute("SET GLOBAL enable_external_file_cache = false")
    return database if use_threads else database.execute("SET GLOBAL parquet_metadata_cache = true; SET threads = 1")


def iterate_parquet_files(directory: Path) -> Iterator[str]:
    """Find the Parquet files under a directory. Names that start with "_" or "." are writers' metadata.

    Parameters
    ----------
    directory : Path
        The root of the search.

    Yields
    ------
    str
        A path.
    """
    for entry in directory.iterdir():
        if entry.name.startswith(("_", ".")):
            continue
        if entry.is_dir():
            yield from iterate_parquet_files(entry)
        elif entry.suffix.lower() in SUFFIXES:
            yield str(entry)


def _get_natural_sort_key(path: str) -> list[int | str]:
    """Return a key that sorts part.2 before part.10."""
    return [int(text) if i % 2 else text for i, text in enumerate(re.split(r"([0-9]+)", path))]


def _get_version(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    return status.st_size, status.st_mtime_ns


def _split_row_groups(row_group_sizes: Sequence[int], size: int) -> Iterator[range]:
    """Yield row ranges of complete row groups. A long group is split coarsely, because each part rescans it."""
    start = 0
    for low, high in pairwise(_find_batch_offsets(row_group_sizes, size)):
        rows = sum(row_group_sizes[low:high])
        count = -(-rows // (_MAX_SIZE_RATIO * size))
        yield from (range(start + rows * i // count, start + rows * (i + 1) // count) for i in range(count))
        start += rows


def _find_batch_offsets(sizes: Sequence[int], max_total: int) -> list[int]:
    """Return the offsets of consecutive batches whose sizes sum to at most `max_total`, or that have one item."""
    offsets, total = [0], 0
    for i, size in enumerate(sizes):
        if total and total + size > max_total:
            offsets.append(i)
            total = 0
        total += size
    return [*offsets, len(sizes)]


def _quote_paths(paths: Sequence[str]) -> str:
    return f"[{', '.join(map(quote_path, paths))}]"
