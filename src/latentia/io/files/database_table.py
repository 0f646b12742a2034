"""A file's table, held in DuckDB."""

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast, override

import duckdb
import numpy as np
from duckdb import DuckDBPyConnection
lazy import pyarrow as pa

from latentia.core.arrays import Array
from latentia.core.errors import DataError
from latentia.data.columns import Column, as_column
from latentia.data.roles import Name
from latentia.data.tables import Table
from latentia.io.files.sql import (
    NAT,
    NUMERIC_TYPE,
    is_nested,
    open_database,
    quote_identifier,
    quote_string,
    quote_strings,
    summarize_error,
)

_ZONED_TYPES = ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS")
_SECONDS_TYPES = ("INTERVAL", "TIME", "TIME_NS")

_MAX_LITERAL_LEVELS = 10_000


class DatabaseTable(Table):
    """The relation `cells` of a database. Each column is converted on first use.

    Parameters
    ----------
    database : DuckDBPyConnection
        The database.
    names : sequence, optional
        Column names. Defaults to those of the relation.

    Attributes
    ----------
    sql, types : dict
        Each column's quoted SQL name, and its SQL type.
    """

    verbatim_source: tuple[Path, int] | None = None  # A CSV file, and the line from which its lines are the rows.
    arrow_schema: bytes | None = None  # Serialized, from a Parquet file. It holds time zones and duration units.

    def __init__(self, database: DuckDBPyConnection, names: Sequence[Name] | None = None) -> None:
        self.database = database
        descriptions = database.execute("DESCRIBE cells").fetchall()
        self.names = tuple(row[0] for row in descriptions) if names is None else tuple(names)
        self.sql = {name: quote_identifier(row[0]) for name, row in zip(self.names, descriptions, strict=True)}
        self.types = {name: row[1] for name, row in zip(self.names, descriptions, strict=True)}
        self.has_names = self.names != tuple(range(len(self.names)))
        self.n_rows = self.fetch_scalar("count(*)")
        self._columns: dict[Name, Column] = {}

    @override
    def __getstate__(self) -> dict[str, object]:
        # A connection cannot be pickled, so the table is serialized as Parquet.
        with tempfile.TemporaryDirectory() as directory:
            self.fetch_rows(f"COPY cells TO {quote_string(Path(directory, 'cells.parquet'))}")
            return self.__dict__ | {"database": Path(directory, "cells.parquet").read_bytes()}

    def __setstate__(self, state: dict[str, object]) -> None:
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, "cells.parquet")).write_bytes(cast("bytes", state["database"]))
            self.__dict__ = state | {
                "database": open_database().execute(f"CREATE TABLE cells AS FROM {quote_string(path)}")
            }

    def run_query[Result](self, query: str, fetch: Callable[[DuckDBPyConnection], Result]) -> Result:
        """Run a query, and convert DuckDB's errors to `DataError`.

        Parameters
        ----------
        query : str
            SQL that may refer to `cells`.
        fetch : callable
            Takes the cursor and returns the result.

        Returns
        -------
        object
            The result of `fetch`.
        """
        try:
            return fetch(self.database.cursor().execute(f"SET enable_progress_bar = false; {query}"))
        except duckdb.Error as error:
            raise DataError(f"Cannot read the file: {summarize_error(error)}") from None

    def fetch_rows(self, query: str) -> list[tuple[Any, ...]]:
        """Run a query and return its rows.

        Parameters
        ----------
        query : str
            SQL that may refer to `cells`.

        Returns
        -------
        list of tuple
        """
        return self.run_query(query, DuckDBPyConnection.fetchall)

    def fetch_scalar(self, aggregate: str, relation: str = "cells") -> Any:
        """Evaluate an aggregate.

        Parameters
        ----------
        aggregate, relation : str
            SQL for the aggregate and for its rows.

        Returns
        -------
        object
        """
        return self.fetch_rows(f"SELECT {aggregate} FROM {relation}")[0][0]

    def fetch_array(self, expression: str, relation: str = "cells") -> Array:
        """Evaluate an expression in each row.

        Parameters
        ----------
        expression, relation : str
            SQL for the expression and for the rows.

        Returns
        -------
        ndarray
        """
        query = f"SELECT {expression} AS v FROM {relation}"
        return np.asanyarray(self.run_query(query, DuckDBPyConnection.fetchnumpy)["v"])

    @override
    def get_column(self, name: Name) -> Column:
        if name not in self._columns:
            self._columns[name] = self._convert_column(name)
        return self._columns[name]

    @override
    def get_keys(self, name: Name) -> Column:
        # Integers that may be too long for a float must stay exact.
        if not re.fullmatch(r"U?HUGEINT|DECIMAL\(\d+,0\)", self.types[name]):
            return self.get_column(name)
        column = self.fetch_text_column(f"{self.sql[name]}::VARCHAR")
        return Column(column.values, tuple(int(str(level)) for level in column.levels or ()))

    @override
    def get_kind(self, name: Name) -> str:
        sql_type = self.types[name]
        if is_nested(sql_type):
            return "nested"
        if sql_type.startswith(("DATE", "TIMESTAMP")):
            return "date"
        if NUMERIC_TYPE.fullmatch(sql_type) or sql_type in _SECONDS_TYPES:
            return "number"
        return "empty" if sql_type == '"NULL"' else "text"

    @cached_property
    def arrow_fields(self) -> Mapping[Name, pa.Field]:
        """The file's Arrow field for each column. Empty if the file has no Arrow schema."""
        if self.arrow_schema is None:
            return {}
        try:
            return {field.name: field for field in pa.ipc.read_schema(pa.py_buffer(self.arrow_schema))}
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"Cannot read the Parquet file's Arrow schema: {summarize_error(error)}") from None

    def get_export_sql(self, as_text: bool) -> Mapping[Name, str]:
        """Return SQL for each column as it is copied to an output file.

        Parameters
        ----------
        as_text : bool
            Whether the output is delimited text, and not a format with types.

        Returns
        -------
        mapping
            SQL expressions by column name.
        """
        return self.sql

    def format_temporal(self, name: Name) -> str | None:
        """Return SQL that formats a column for CSV or JSON: durations in seconds, zoned times in ISO 8601.

        Parameters
        ----------
        name : str or int
            The column.

        Returns
        -------
        str or None
            None for a column of any other type.
        """
        if unit := self._get_duration_unit(name):
            return f"{self.sql[name]} / {np.timedelta64(1, 's') / np.timedelta64(1, unit)}"  # type: ignore[call-overload]
        if self.types[name] not in _ZONED_TYPES:
            return None
        utc, offset = self._get_utc_sql(name), self._get_offset_sql(name)
        local = f"make_timestamp_ns({utc} + {offset} * 1000000000)"
        if self.types[name] != "TIMESTAMPTZ_NS":
            local = f"make_timestamp({utc} + {offset} * 1000000)"
        suffix = f"printf('%s%02d:%02d', if({offset} < 0, '-', '+'), abs({offset}) // 3600, abs({offset}) // 60 % 60)"
        return f"{local}::VARCHAR || {suffix}"

    def _convert_column(self, name: Name) -> Column:
        cell, sql_type = self.sql[name], self.types[name]
        if is_nested(sql_type):
            raise DataError(t"Column {name:column} holds {sql_type}, but a cell must be one number, date or text.")
        if unit := self._get_duration_unit(name):
            return as_column(self.fetch_array(f"coalesce({cell}, {NAT})").view(f"timedelta64[{unit}]"), name)
        if NUMERIC_TYPE.fullmatch(sql_type):
            is_exact = (
                "INT" in sql_type and "HUGE" not in sql_type and self.fetch_scalar(f"count({cell})") == self.n_rows
            )
            return Column(self.fetch_array(cell if is_exact else f"coalesce({cell}::DOUBLE, 'nan')"))
        if sql_type.startswith(("DATE", "TIMESTAMP")):
            instants = self.fetch_datetimes(cell, "ns" if sql_type.endswith("_NS") else "us")
            if sql_type not in _ZONED_TYPES:
                return Column(instants)
            offsets = self.fetch_array(f"coalesce({self._get_offset_sql(name)}, 0)").view("timedelta64[s]")
            return Column(instants + offsets, instants=instants, zone=self._get_zone(name))
        if sql_type in _SECONDS_TYPES:
            return Column(self.fetch_array(f"coalesce(epoch({cell}), 'nan')"))
        return self.fetch_text_column(f"{cell}::VARCHAR")

    def _get_duration_unit(self, name: Name) -> str | None:
        """Return the unit of a duration, which Parquet stores as a plain integer."""
        field = self.arrow_fields.get(name) if self.types[name] == "BIGINT" else None
        return field.type.unit if field is not None and pa.types.is_duration(field.type) else None

    def _get_zone(self, name: Name) -> str:
        return getattr(self.arrow_fields[name].type, "tz", None) or "UTC" if name in self.arrow_fields else "UTC"

    def _get_utc_sql(self, name: Name) -> str:
        return f"epoch_{'ns' if self.types[name] == 'TIMESTAMPTZ_NS' else 'us'}({self.sql[name]})"

    def _get_offset_sql(self, name: Name) -> str:
        """Return SQL for a zoned time's offset from UTC, in seconds."""
        zone = self._get_zone(name)
        if match := re.fullmatch(r"UTC|([-+])(\d\d):?(\d\d)", zone):
            return f"({match[1]}{3600 * int(match[2]) + 60 * int(match[3])})::BIGINT" if match[1] else "0::BIGINT"
        microseconds = self._get_utc_sql(name) + (" // 1000" if self.types[name] == "TIMESTAMPTZ_NS" else "")
        local = f"epoch_us(timezone({quote_string(zone)}, make_timestamptz({microseconds})))"
        return f"(({local} - {microseconds}) // 1000000)"

    def fetch_datetimes(self, expression: str, unit: str = "us") -> Array:
        """Evaluate a timestamp expression in each row.

        Parameters
        ----------
        expression : str
            SQL for the timestamps.
        unit : {"us", "ns"}
            Resolution.

        Returns
        -------
        ndarray of datetime64
            With NaT for null.
        """
        return self.fetch_array(f"coalesce(epoch_{unit}({expression}), {NAT})").view(f"datetime64[{unit}]")

    def fetch_text_column(self, expression: str) -> Column:
        """Evaluate a text expression in each row.

        Parameters
        ----------
        expression : str
            SQL for the text.

        Returns
        -------
        Column
            Indices into the sorted distinct values, with NaN for null.
        """
        query = f"FROM (SELECT DISTINCT {expression} AS v FROM cells) WHERE v IS NOT NULL ORDER BY v"
        if not (levels := tuple(self.run_query(query, DuckDBPyConnection.fetchnumpy)["v"])):
            return Column(np.full(self.n_rows, np.nan))
        codes = f"enum_code(({expression})::{self._get_enum_type(query, levels)})"
        return Column(self.fetch_array(f"coalesce({codes}::DOUBLE, 'nan')"), levels)

    def _get_enum_type(self, query: str, levels: tuple[str, ...]) -> str:
        """Return an SQL enum type of `levels`, which are the result of `query`."""
        if len(levels) <= min(_MAX_LITERAL_LEVELS, self.n_rows / 20) and "\0" not in "".join(levels):
            return f"ENUM{quote_strings(levels)}"  # This saves a pass over the rows.
        name = quote_identifier(f"levels{hash(query)}")
        self.fetch_rows(f"CREATE TYPE IF NOT EXISTS {name} AS ENUM ({query})")
        return name
