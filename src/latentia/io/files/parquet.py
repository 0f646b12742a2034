"""Parquet files as a table, which is loaded if it is small and otherwise read in partitions."""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, override

from duckdb import DuckDBPyConnection

from latentia.core.errors import DataError
from latentia.data.columns import Column
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Name
from latentia.data.tables import Table
from latentia.io import large
from latentia.io.files.database_table import DatabaseTable
from latentia.io.files.parquet_files import ParquetRange, find_files, query_files
from latentia.io.files.sql import open_database, quote_identifier, quote_path, quote_strings, remove_alias_suffix
from latentia.io.large.partition_loader import Partition, create_loaders
from latentia.io.large.tables import LargeTable

_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")  # An unnamed index, as pandas and Dask save it.


@dataclass(frozen=True)
class _Schema:
    """Each column's SQL name and SQL type, and the serialized Arrow schema, if the files have one."""

    sql: dict[Name, str]
    types: dict[Name, str]
    arrow_schema: bytes | None


class ParquetTable(DatabaseTable):
    """A table that reads a range of Parquet rows on demand.

    Parameters
    ----------
    parquet_range : ParquetRange
        The rows.
    schema : _Schema
        The columns of all the files.
    use_threads : bool
        Whether DuckDB may use several threads. False for one of several partitions.
    """

    def __init__(self, parquet_range: ParquetRange, schema: _Schema, use_threads: bool = False) -> None:
        self.parquet_range = parquet_range
        self.schema = schema
        self.use_threads = use_threads
        self.n_rows = len(parquet_range)
        self.names, self.sql, self.types = tuple(schema.sql), schema.sql, schema.types
        self.arrow_schema = schema.arrow_schema
        self.unused_columns = tuple(name for name in self.names if _INDEX.fullmatch(str(name)))
        self.used_names: dict[Name, None] = {}  # The columns that have been read.
        self._columns = {}

    @override
    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "database"} | {"_columns": {}}

    @override
    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__ = state

    @cached_property
    @override
    def database(self) -> DuckDBPyConnection:  # type: ignore[override]
        """A private database in which the range is the relation `cells`."""
        return open_database().execute(f"CREATE VIEW cells AS {self.parquet_range.build_sql()}")

    def load_into_memory(self) -> DatabaseTable:
        """Copy the rows to a table that remains valid after the files are deleted.

        Returns
        -------
        DatabaseTable
        """
        columns = ", ".join(self.sql.values())
        query = f"SELECT {columns} FROM ({self.parquet_range.build_sql()})"
        database = open_database().execute(f"CREATE TABLE cells AS {query}")
        table = DatabaseTable(database, self.names)
        table.unused_columns, table.arrow_schema = self.unused_columns, self.arrow_schema
        return table

    @override
    def get_column(self, name: Name) -> Column:
        return super().get_column(self._record_use(name))

    @override
    def get_keys(self, name: Name) -> Column:
        return super().get_keys(self._record_use(name))

    def _record_use(self, name: Name) -> Name:
        for file in self.parquet_range.files:
            if name not in file.names:
                raise DataError(t"{file.path} has no column {name:column}, but other files in its directory do.")
        self.used_names[name] = None
        return name

    @override
    def run_query[Result](self, query: str, fetch: Callable[[DuckDBPyConnection], Result]) -> Result:
        return self.parquet_range.run_query(query, fetch, self.use_threads)

    @override
    def _get_enum_type(self, query: str, levels: tuple[str, ...]) -> str:
        return f"ENUM{quote_strings(levels)}"


class _LargeParquetTable(ParquetTable, LargeTable):
    """Files that together are too large to load."""

    @cached_property
    @override
    def database(self) -> DuckDBPyConnection:  # type: ignore[override]
        """The private database, with a memory limit beyond which intermediate results spill to disk."""
        return super().database.execute(f"SET memory_limit = '{384 + 16 * len(self.names)}MB'")

    @override
    def list_partitions(self, used_names: tuple[Name, ...]) -> list[Partition]:
        ranges = self.parquet_range.split_by_size(_get_partition_row_count(used_names))
        return [Partition(str(item), partial(ParquetTable, item, self.schema), len(item)) for item in ranges]

    @override
    def load_table(self) -> Table:
        originals = tuple(replace(file, copy=None) for file in self.parquet_range.files)
        return ParquetTable(replace(self.parquet_range, files=originals), self.schema, use_threads=True)

    @override
    def resolve_dataset(self, data: Any, requirements: DataRequirements) -> SequenceDataset:
        table, used_names, client = self, self._find_used_columns(data, requirements), large.scheduler.get()
        if client is None and self.n_rows * len(used_names) > large.LIMITS.loaded:
            columns = {name: self.sql[name] for name in used_names}
            parquet_range = self.parquet_range.limit_row_groups(columns, _get_partition_row_count(used_names))
            table = _LargeParquetTable(parquet_range, self.schema)
        are_all_numeric = all(self.get_kind(name) == "number" for name in used_names)
        return table.load_or_join(data, requirements, used_names, are_all_numeric, client)

    def _find_used_columns(self, data: Any, requirements: DataRequirements) -> tuple[Name, ...]:
        """Return the columns that have a role, by loading the first row."""
        first = ParquetRange(self.parquet_range.files[:1], range(1))
        loader = next(create_loaders(data, requirements, [Partition(first.files[0].path, None, 1)]))
        loader(row := ParquetTable(first, self.schema))
        return tuple(row.used_names)


def read_parquet(root: Path) -> ParquetTable:
    """Open Parquet data as a table.

    Parameters
    ----------
    root : Path
        Absolute path of a file or a directory.

    Returns
    -------
    ParquetTable
    """
    if not (files := find_files(root)):
        raise DataError(f"The data is empty: {root} has no rows.")
    all_rows = ParquetRange(files)
    schema = _read_schema(all_rows)
    table_type = _LargeParquetTable if len(all_rows) * len(schema.sql) > large.LIMITS.loaded else ParquetTable
    return table_type(all_rows, schema, use_threads=True)


def _get_partition_row_count(used_names: tuple[Name, ...]) -> int:
    return max(large.LIMITS.partition // max(len(used_names), 2), 1)


def _read_schema(all_rows: ParquetRange) -> _Schema:
    stored_names = frozenset().union(*(file.names for file in all_rows.files))
    paths = [file.path for file in all_rows.files]
    # Parquet itself has no time zones or durations. Arrow-based writers record them in this metadata entry.
    query = f"SELECT value FROM parquet_kv_metadata({quote_path(paths[0])}) WHERE key = 'ARROW:schema'"
    entries = query_files(lambda _: query, paths[:1], DuckDBPyConnection.fetchall)
    schema = _Schema({}, {}, base64.b64decode(entries[0][0]) if entries else None)
    descriptions = query_files(
        lambda paths: f"DESCRIBE {all_rows.build_sql(paths)}", paths, DuckDBPyConnection.fetchall
    )
    for alias, sql_type, *_ in descriptions:
        # DuckDB calls a column with no name C0, C1 and so on.
        name = next(
            (name for name in (alias, remove_alias_suffix(alias)) if name in stored_names), re.sub(r"^C\d+$", "", alias)
        )
        if name in schema.sql:
            raise DataError(t"{paths[0]} has two columns named {name:column}. Rename one.")
        schema.sql[name], schema.types[name] = quote_identifier(alias), sql_type
    return schema
