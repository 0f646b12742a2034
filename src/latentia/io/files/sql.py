"""DuckDB connections, and quoting of text for queries."""

import glob
import re
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

import duckdb

from latentia.core.threads import get_thread_count

NAT = -(2**63)  # NumPy's missing datetime, as an integer.
NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")


def open_database() -> duckdb.DuckDBPyConnection:
    """Open an in-memory database that downloads nothing, prints nothing and spills to the temporary directory.

    Returns
    -------
    DuckDBPyConnection
    """
    database = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": get_thread_count()})
    spill_directory = Path(tempfile.gettempdir(), f"latentia-{secrets.token_hex(8)}")
    database.execute("SET GLOBAL disable_parquet_prefetching = true")  # It would load entire row groups of any size.
    # This optimizer rewrites a long IN list as a hash join, whose threads do not preserve row order.
    database.execute("SET GLOBAL disabled_optimizers = 'in_clause'")
    return database.execute(f"SET enable_progress_bar = false; SET temp_directory = {quote_string(spill_directory)}")


def quote_string(text: object) -> str:
    """Quote a value as an SQL string.

    Parameters
    ----------
    text : object
        Converted with `str`.

    Returns
    -------
    str
    """
    return "'" + str(text).replace("'", "''") + "'"


def quote_path(path: object) -> str:
    """Quote a path as an SQL string, with glob characters escaped.

    Parameters
    ----------
    path : path-like
        A file to read.

    Returns
    -------
    str
    """
    return quote_string(glob.escape(str(path)))


def quote_strings(texts: Iterable[object]) -> str:
    """Quote values as a parenthesized list of SQL strings.

    Parameters
    ----------
    texts : iterable
        Converted with `str`.

    Returns
    -------
    str
    """
    return f"({', '.join(map(quote_string, texts))})"


def quote_identifier(name: object) -> str:
    """Quote a name as an SQL identifier.

    Parameters
    ----------
    name : object
        Converted with `str`.

    Returns
    -------
    str
    """
    return '"' + str(name).replace('"', '""') + '"'


def is_nested(sql_type: str) -> bool:
    """Test whether an SQL type is a list, a struct or a map.

    Parameters
    ----------
    sql_type : str
        As `DESCRIBE` reports it.

    Returns
    -------
    bool
    """
    return sql_type.endswith("]") or sql_type.startswith(("STRUCT", "MAP"))


def remove_alias_suffix(alias: str) -> str:
    """Recover a column's name from its alias. DuckDB ignores case, so it renames "T" to "T_1" after a "t".

    Parameters
    ----------
    alias : str
        DuckDB's name for the column.

    Returns
    -------
    str
    """
    return re.sub(r"[_:]\d+$", "", alias)


def summarize_error(error: Exception) -> str:
    """Return the first line of a library's error message, without the exception name.

    Parameters
    ----------
    error : Exception
        The error.

    Returns
    -------
    str
        At most 300 characters.
    """
    return re.sub(r"^[\w ]+ Error: ", "", str(error).strip().partition("\n")[0])[:300]
