"""`assign_roles`: the conversion of a table to a `SequenceDataset`. Every source and partition goes through it."""

from collections.abc import Callable, Collection

import numpy as np

from latentia.core.arrays import Array, DataSource, Floats
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.columns import Column, Levels, as_column, convert_index
from latentia.data.dataset import SequenceDataset, get_indices_in_sequence
from latentia.data.groups import compute_sequence_offsets, group_rows
from latentia.data.input_levels import encode_categorical_inputs
from latentia.data.masking import MissingCodes, mask_column, mask_matrix
from latentia.data.memory_tables import as_table
from latentia.data.optional_dates import find_optional_dates
from latentia.data.role_arguments import RoleArguments, find_column_or_level, find_columns, is_index_level, is_name
from latentia.data.roles import NO_LEVELS, DataRequirements, InputLevels, Name, Roles, format_names
from latentia.data.skipped_steps import fill_skipped_steps
from latentia.data.tables import Table
from latentia.data.time_axis import set_regular_times, set_times
from latentia.data.time_columns import combine_times, detect_date_name, split_time_name
from latentia.data.times import ROW_STEP, are_dates, parse_times

MAX_COLUMNS = 2000
_MAX_FAST_PATH_CELLS = 1 << 20
_NO_ROLES = Roles()
_TRANSPOSE_HINT = " Time must run down the rows: if it runs along the columns, transpose the data (array.T)."

type _Names = tuple[Name, ...]


def assign_roles(table: Table, arguments: RoleArguments, requirements: DataRequirements) -> SequenceDataset:
    """Validate a table and convert it to the dataset that a model reads.

    Parameters
    ----------
    table : Table
        The data, which must fit in memory.
    arguments : RoleArguments
        The roles that the caller gave. They take precedence over those that the model stores.
    requirements : DataRequirements
        What the model requires.

    Returns
    -------
    SequenceDataset
    """
    stored = requirements.roles or _NO_ROLES
    missing = stored.missing if arguments.missing is None else arguments.missing
    if missing is not None:
        table = table.with_missing(missing)

    by_names = by if isinstance(by := _select_by(table, arguments, stored), tuple) else None
    inputs, input_names, input_columns, input_levels = _read_inputs(table, arguments, requirements, stored, missing)
    assigned = {name for name in (*(by_names or ()), arguments.labels, *input_columns) if is_name(name)}
    is_consecutive = stored.consecutive if arguments.step is None else arguments.step == ROW_STEP
    time, unobserved = _select_time(table, arguments, stored), set(assigned)
    if time is None and (date_name := _detect_dates(table, arguments, requirements, assigned)) is not None:
        counts_rows = requirements.allows_row_numbers and arguments.step in (None, ROW_STEP)
        time = None if counts_rows or (requirements.reads_dt and is_consecutive) else date_name
        unobserved.update(split_time_name(table, date_name) or (date_name,))
    if (time_name := time if is_name(time) else None) is not None:
        unobserved.update(split_time_name(table, time_name) or (time_name,))
    if requirements.reads_observations:
        observed, columns = _select_observed(table, arguments, requirements, stored, unobserved, input_columns)
        if not (requirements.reads_log_likelihoods or len(observed) == requirements.column_count):
            _validate_orientation(
                table.n_rows, len(observed), is_fitting=requirements.reads_labels and not table.has_names
            )
        values, levels = mask_matrix(*table.get_matrix(observed), missing)
    else:
        observed, columns, values, levels = (), (), np.empty((table.n_rows, 0)), ()

    step = None if is_consecutive else stored.step if arguments.step is None else arguments.step
    stored_columns = columns if table.has_names or columns != table.names else None
    roles = Roles(stored_columns, by_names, time_name, step, input_names or None, missing, is_consecutive)
    offsets = compute_sequence_offsets(arguments.lengths, table.n_rows)
    dataset = SequenceDataset(values, columns, levels, offsets, roles, inputs, input_names)
    dataset.index, dataset.frame_backend = table.index, table.frame_backend
    dataset.fill_inputs, dataset.input_levels = requirements.fill_inputs, input_levels
    if table.record_names is not None:
        dataset.record_names, dataset.keys = table.record_names, {"record": table.record_names}
    if requirements.reads_labels and arguments.labels is not None:
        labels = _read_column(table, arguments.labels, "labels", table.get_column)
        dataset.labels, dataset.label_levels = _encode_labels(mask_column(labels, missing) if missing else labels)

    if time is None and by is None and set_regular_times(dataset, requirements):
        return dataset
    allows_row_numbers = requirements.allows_row_numbers and stored.time is None
    if time is None and (step is not None or requirements.requires_time) and are_dates(table.index):
        time = convert_index(table.index)
    if time is None and (
        (requirements.requires_time and not allows_row_numbers) or (arguments.step is not None and not is_consecutive)
    ):
        raise DataError(t"The rows need times here. Pass {Option('time', code='lt.Data(table, time=...)')}.")
    times = None if time is None else _read_times(table, time)
    if by_names:
        group_rows(dataset, {name: _read_column(table, name, "by", table.get_keys) for name in by_names})
    elif by is not None:
        group_rows(dataset, {"by": _read_column(table, by, "by", table.get_keys)})
    if times is not None:
        set_times(dataset, times, time_name, requirements)
    elif dates := find_optional_dates(table, requirements, {*observed, *assigned}, len(dataset.sequence_offsets) - 1):
        set_times(dataset, *dates, requirements, is_optional=True)
    if dataset.times is None and allows_row_numbers:
        dataset.times = get_indices_in_sequence(dataset.sequence_offsets)
    return fill_skipped_steps(dataset) if requirements.fills_skipped_steps else dataset


def convert_plain_array(array: Array, requirements: DataRequirements) -> SequenceDataset | None:
    """Convert a small numeric array with no roles to find, for which `assign_roles` would cost more than inference.

    Parameters
    ----------
    array : ndarray
        The observations.
    requirements : DataRequirements
        What the model requires.

    Returns
    -------
    SequenceDataset or None
        None if this fast path does not apply.
    """
    roles = requirements.roles or _NO_ROLES
    if requirements.columns or requirements.inputs or requirements.requires_time or requirements.allows_row_numbers:
        return None
    if roles.by or roles.inputs or roles.time is not None or roles.missing:
        return None
    if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 2 or not 0 < array.size <= _MAX_FAST_PATH_CELLS:
        return None
    values = array if array.ndim == 2 else array[:, None]
    (row_count, column_count), names = values.shape, roles.columns
    if not (requirements.reads_log_likelihoods or column_count == requirements.column_count):
        _validate_orientation(row_count, column_count, requirements.reads_labels)
    if names and (len(names) != column_count or not isinstance(names[0], str)):
        return None
    offsets = np.array((0, row_count))
    return SequenceDataset(values, names or tuple(range(column_count)), (None,) * column_count, offsets, roles)


def _read_times(table: Table, time: DataSource) -> Column:
    if parts := split_time_name(table, time):
        return combine_times(table, parts)
    column = _read_column(table, time, "time", table.get_times)
    return parse_times(column, time if is_name(time) else "time", table.date_format)


def _read_column(table: Table, argument: DataSource, role: str, get_column: Callable[[Name], Column]) -> Column:
    """Return the column of a role that is given by name or as values."""
    if is_name(argument):
        if table.index is not None and is_index_level(table, argument):
            return as_column(table.index.get_level_values(argument).to_series(), argument)
        return get_column(argument)
    column = as_column(argument, role)
    if len(column.values) != table.n_rows:
        raise DataError(t"{role:parameter} has {len(column.values)} values, but the data has {table.n_rows} rows.")
    return column


def _has_columns(table: Table, names: _Names) -> bool:
    return bool(names) and all(map(table.has_column, names))


def _has_stored_role(table: Table, stored: Roles, names: _Names) -> bool:
    """Return whether a stored role's columns are present. Indices apply only if the observed ones are present too."""
    if isinstance(names[0], str):
        return all(table.has_column(name) or is_index_level(table, name) for name in names)
    return _has_columns(table, (*names, *(stored.columns or ())))


def _select_by(table: Table, arguments: RoleArguments, stored: Roles) -> DataSource:
    if arguments.by is None and arguments.lengths is None and stored.by and _has_stored_role(table, stored, stored.by):
        return tuple(find_column_or_level(table, name) for name in stored.by)
    return arguments.by


def _select_time(table: Table, arguments: RoleArguments, stored: Roles) -> DataSource:
    if arguments.time is not None or stored.time is None:
        return arguments.time
    if _has_stored_role(table, stored, (stored.time,)):
        return find_column_or_level(table, stored.time)
    return stored.time if split_time_name(table, stored.time) else None


def _detect_dates(
    table: Table, arguments: RoleArguments, requirements: DataRequirements, assigned: Collection[Name]
) -> Name | None:
    """Return the name of the table's only dates, if they would otherwise be observed or the model depends on times."""
    stored = requirements.roles or _NO_ROLES
    observed = arguments.columns or requirements.columns or stored.columns or ()
    would_be_observed = requirements.reads_observations and not observed and len(table.names) > 1
    needs_times = (
        (requirements.requires_time and not requirements.allows_row_numbers)
        or arguments.step not in (None, ROW_STEP)
        # A model that was fitted without times has its parameters in units of rows.
        or (requirements.reads_dt and (stored.columns is None or stored.time is not None))
    )
    if not (would_be_observed or needs_times) or are_dates(table.index):
        return None
    return detect_date_name(table, [name for name in table.names if name not in assigned and name not in observed])


def _select_observed(
    table: Table,
    arguments: RoleArguments,
    requirements: DataRequirements,
    stored: Roles,
    assigned: Collection[Name],
    input_columns: _Names,
) -> tuple[_Names, _Names]:
    """Return the table's names for the observed columns, and the model's. `assigned` columns have other roles."""
    expected, columns = requirements.columns or stored.columns, arguments.columns
    if columns is None:
        columns = tuple([name for name in table.names if name not in assigned and name not in table.unused_columns])
        columns = columns or tuple(dict.fromkeys(input_columns))  # The inputs are then the lagged observations.
    if expected and set(expected) <= set(columns):
        columns = expected
    elif (
        expected
        and table.has_names
        and arguments.columns is None
        and (requirements.columns or isinstance(expected[0], str))
    ):
        columns = find_columns(table, expected)
    elif expected and len(expected) != len(columns):
        hint = _TRANSPOSE_HINT if table.n_rows == len(expected) else ""
        raise DataError(
            f"The model reads columns {format_names(expected)}, but the data gives {format_names(columns)}.{hint}"
        )
    if not columns:
        raise DataError(t"The data has no column left to observe. Name some with {Option('columns')}.")
    return columns, expected if expected and (requirements.columns or not table.has_names) else columns


def _read_inputs(
    table: Table, arguments: RoleArguments, requirements: DataRequirements, stored: Roles, missing: MissingCodes | None
) -> tuple[Floats | None, _Names, _Names, InputLevels]:
    """Return the inputs, the model's names for them, the columns of `table` that they consume, and their levels."""
    expected, argument = requirements.inputs or stored.inputs or (), arguments.inputs
    if argument is None and not expected:
        return None, (), (), NO_LEVELS
    are_lagged_observations = argument is None and not table.has_names and not _has_columns(table, requirements.inputs)
    if are_lagged_observations:
        observed, available = stored.columns or (), arguments.columns or table.names
        if len(available) != len(observed) or not set(expected) <= set(observed):
            option = Option("inputs", code="lt.Data(values, inputs=...)")
            raise DataError(t"The model needs the inputs {format_names(expected)}. Pass {option}.")
        argument = tuple(available[observed.index(name)] for name in expected)

    if argument is None or isinstance(argument, tuple):
        source, given = table, argument or ()
    else:
        source = as_table(argument)
        given = source.names
    if source.n_rows != table.n_rows:
        raise DataError(t"{'inputs':parameter} has {source.n_rows} rows, but the data has {table.n_rows}.")
    matches_by_position = 0 < len(expected) == len(given) and not (source.has_names and isinstance(expected[0], str))
    columns = tuple(map(source.find_column, expected)) if expected and not matches_by_position else given
    values, levels = mask_matrix(*source.get_matrix(columns), missing)
    input_levels = NO_LEVELS
    if requirements.input_levels:
        values, input_levels = encode_categorical_inputs(values, levels, expected, requirements)
        levels = tuple(None if name in input_levels else each for name, each in zip(expected, levels, strict=True))
    _validate_inputs(values, levels, expected or given)
    consumed = (*columns, *given) if source is table and not are_lagged_observations else ()
    return np.ascontiguousarray(values, dtype=float), expected or given, consumed, input_levels


def _validate_inputs(values: Array, levels: tuple[Levels | None, ...], names: _Names) -> None:
    is_invalid = ~np.isfinite(values) | np.array([column_levels is not None for column_levels in levels])
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        cell = "text" if levels[column] else "no value" if np.isnan(values[row, column]) else "an infinity"
        raise DataError(
            t"The input {names[column]:column} has {cell} at row {row:row}, but an input must be a number in every "
            t"row. Fill it in or drop the row."
        )


def _validate_orientation(row_count: int, column_count: int, is_fitting: bool) -> None:
    """Reject more than `MAX_COLUMNS` columns, and a fit to a few rows of very many columns."""
    if column_count > MAX_COLUMNS:
        raise DataError(
            f"The data has {row_count:,} rows and {column_count:,} columns, past the limit of {MAX_COLUMNS:,} columns."
            + _TRANSPOSE_HINT
        )
    if is_fitting and row_count <= 10 and column_count >= max(100, 50 * row_count):
        raise DataError(f"The data has {column_count:,} columns but only {row_count} rows to fit." + _TRANSPOSE_HINT)


def _encode_labels(column: Column) -> tuple[Floats, Levels]:
    """Return indices into the distinct values of a column, with NaN for a null, and those values."""
    if column.levels is not None:
        return column.values.astype(float), column.levels
    is_known = column.values == column.values
    levels, inverse = np.unique(column.values[is_known], return_inverse=True)
    codes = np.full(len(is_known), np.nan)
    codes[is_known] = inverse
    return codes, tuple(levels.tolist())
