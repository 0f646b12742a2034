"""Detection of the observed, time and sequence columns of a file, where the options name none."""

import re
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from latentia.core.arrays import Array
from latentia.core.errors import DataError
from latentia.data.roles import Name
from latentia.data.tables import Table
from latentia.data.time_columns import combine_times, detect_calendar_name, detect_date_name, split_time_name
from latentia.data.times import parse_times

_TIME_NAME = re.compile(r"t|time(stamp)?|date|year|epoch|index|seconds?|(time|t)[_ (\[].*", re.IGNORECASE)
_IDENTIFIER_NAME = re.compile(r"(?<![A-Za-z])(?i:id|identifier|serial|record)$|[a-z]I[dD]$")
_SEQUENCE_NAME = re.compile(
    r"individual-local-identifier"  # Movebank.
    r"|((animal|individual|subject|patient|participant|user|track|device|sensor|station|series|sequence)[_ .-]?)?id",
    re.IGNORECASE,
)
_MIN_SEQUENCE_LENGTH = 5  # Mean rows per value. An identifier with fewer numbers the rows.
_MIN_PRESENT_FRACTION = 0.02  # Of the fullest column's values. A sparser column records events.


def detect_observed_columns(
    table: Table, excluded: Collection[Name | None], prefers_text: bool = False, expected_count: int | None = None
) -> list[Name]:
    """Select the numeric columns that vary and are neither counters nor identifiers, or else the text columns.

    Parameters
    ----------
    table : Table
        Input, of which the first chunk is examined.
    excluded : collection
        Columns that have another role.
    prefers_text : bool, default False
        Whether text columns take precedence.
    expected_count : int, optional
        Number of columns that a saved model observes. If the numeric columns other than counters match it, all
        are selected.

    Returns
    -------
    list
        Column names, possibly none.
    """
    chunk = next(table.iterate_chunks())
    kinds = _get_column_kinds(chunk, excluded)
    numeric, text, formatted = (
        [name for name in kinds if kinds[name] == kind] for kind in ("number", "text", "formatted")
    )
    if prefers_text and text:
        return _select_informative(chunk, text) or text
    candidates = numeric if len(kinds) == 1 else [name for name in numeric if not _is_counter(chunk, name)]
    if len(candidates) == expected_count or (len(candidates) == 1 and not (text or formatted)):
        return candidates
    informative = _select_informative(chunk, candidates) or formatted or _select_informative(chunk, text)
    return informative or candidates or text or numeric


def detect_time_column(chunk: Table, excluded: Collection[Name | None]) -> Name | None:
    """Find the only column of dates or, if there are no dates, the only counter.

    Parameters
    ----------
    chunk : Table
        First chunk of the input.
    excluded : collection
        Columns that have another role.

    Returns
    -------
    str, int or None
        Column name, or None if there are no candidates or several.
    """
    kinds = _get_column_kinds(chunk, excluded)
    candidates = [name for name in kinds if kinds[name] == "date"]
    candidates = candidates or [name for name in kinds if kinds[name] == "number" and _is_counter(chunk, name)]
    return candidates[0] if len(candidates) == 1 else None


def detect_sequence_columns(table: Table, excluded: Collection[Name | None]) -> tuple[Name, ...] | None:
    """Find the only column that is named like an identifier of sequences, such as "id" or "animal_id".

    Parameters
    ----------
    table : Table
        Input, of which the first chunk is examined.
    excluded : collection
        Columns that have another role.

    Returns
    -------
    tuple or None
        The column's name, or None unless it exists and has several values that repeat.
    """
    names = [name for name in table.names if _SEQUENCE_NAME.fullmatch(str(name)) and name not in excluded]
    if table.lengths is not None or len(names) != 1:
        return None
    chunk = next(table.iterate_chunks())
    keys = chunk.get_keys(names[0]).values
    if not ((keys == keys).all() and 1 < len(np.unique(keys)) <= len(keys) / _MIN_SEQUENCE_LENGTH):
        return None
    return (names[0],) if str(names[0]).lower() != "id" or not _has_increasing_dates(chunk) else None


def _has_increasing_dates(table: Table) -> bool:
    """Return whether a column of dates shows that the rows are one series, of which an "id" may only label parts."""
    with suppress(DataError):
        for name in table.find_date_columns(table.names):
            times = parse_times(table.get_times(name), name, table.date_format).get_instants()
            return bool((times[1:] > times[:-1]).all())
    return False


def detect_combined_time(table: Table, excluded: Collection[Name | None]) -> Name | None:
    """Find a time that is spread over several columns, such as a date and an hour.

    Parameters
    ----------
    table : Table
        Input, of which the first chunk is examined.
    excluded : collection
        Columns that have another role.

    Returns
    -------
    str or None
        The joined names, such as "date+hour", or None unless they hold valid times.
    """
    chunk, names = next(table.iterate_chunks()), [name for name in table.names if name not in excluded]
    with suppress(DataError):
        name = detect_date_name(chunk, names) or detect_calendar_name(names)
        if parts := split_time_name(chunk, name):
            combine_times(chunk, parts)
            return name
    return None


def _get_column_kinds(table: Table, excluded: Collection[Name | None]) -> dict[Name, str]:
    skipped = {*excluded, *table.unused_columns}
    return {name: table.get_kind(name) for name in table.names if name not in skipped}


def _select_informative(table: Table, names: list[Name]) -> list[Name]:
    """Drop the columns that are empty, nearly empty, constant, identifiers or copies of an earlier one."""
    selected: dict[Name, Array] = {}
    for name in names:
        values = table.get_column(name).values
        present = values[values == values]
        is_identifier = _IDENTIFIER_NAME.search(str(name)) and (present == np.rint(present)).all()
        is_copy = any(
            (values[:100] == other[:100]).any() and np.array_equal(values, other, equal_nan=True)
            for other in selected.values()
        )
        if len(present) and present.min() < present.max() and not is_identifier and not is_copy:
            selected[name] = values
    counts = {name: int(np.count_nonzero(values == values)) for name, values in selected.items()}
    minimum_count = _MIN_PRESENT_FRACTION * max(counts.values(), default=0)
    return [name for name, count in counts.items() if count >= minimum_count]


def _is_counter(table: Table, name: Name) -> bool:
    """Return whether a numeric column is evenly spaced, or is named like a time and is mostly monotonic."""
    with np.errstate(invalid="ignore"):
        differences = np.diff(table.get_first_numbers(name))
    if len(differences) < 2:
        return False
    differences *= np.sign(np.nansum(np.sign(differences)))  # A file may have its newest row first.
    is_evenly_spaced = differences[0] > 0 and np.allclose(differences, differences[0], rtol=1e-3, atol=0)
    return bool(is_evenly_spaced or (_TIME_NAME.fullmatch(str(name)) and (differences > 0).mean() > 0.75))
