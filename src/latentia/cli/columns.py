"""Assignment of column roles from the options, a saved model and the file's content, in that order of precedence."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentia.cli.column_detection import (
    detect_combined_time,
    detect_observed_columns,
    detect_sequence_columns,
    detect_time_column,
)
from latentia.cli.messages import print_message
from latentia.cli.model_options import parse_column_emissions, parse_emission_name
from latentia.cli.options import InputOptions, ModelOptions
from latentia.core.errors import DataError, LatentiaError
from latentia.core.messages import Field
from latentia.data.roles import DataRequirements, Name, Roles
from latentia.data.tables import Table
from latentia.data.time_columns import SEPARATOR, split_time_name
from latentia.emissions.categorical import Categorical
from latentia.io.data import Data
from latentia.io.device import Device
from latentia.io.movement import are_geographic, list_coordinate_pairs
from latentia.models.base import Model
from latentia.models.hmm import HMM
lazy from latentia.models.continuous.gaussian import GaussianModel


@dataclass
class _Assignment:
    """The column roles decided so far. An empty tuple or None means undecided."""

    columns: tuple[Name, ...]
    by: tuple[Name, ...]
    inputs: tuple[Name, ...]
    time: Name | None
    labels: Name | None
    step: float | str | None
    missing: list[str] | None
    device: Device

    def list_assigned(self) -> list[Name | None]:
        time_parts = str(self.time).split(SEPARATOR) if SEPARATOR in str(self.time) else ()
        return [*self.columns, *self.by, *self.inputs, self.time, *time_parts, self.labels]

    def create_data(self, table: Table) -> Data:
        return Data(
            table,
            columns=self.columns or None,
            by=self.by or None,
            inputs=self.inputs or None,
            time=self.time,
            labels=self.labels,
            step=self.step,
            missing=self.missing,
            device=self.device,
        )


def find_column(table: Table, text: str) -> Name:
    """Resolve a column that an option names.

    Parameters
    ----------
    table : Table
        Input.
    text : str
        The column's name or, if no column has that name, its index from 0.

    Returns
    -------
    str or int
        The column's name in the table.
    """
    match = re.fullmatch(r"(?:column)?(-?\d{1,9})", text.strip())
    return table.find_column(int(match[1]) if match and not table.has_column(text) else text)


def assign_for_saved_model(
    table: Table, options: InputOptions, model: Model, labels: Name | None = None, detects_time: bool = False
) -> Data:
    """Assign roles for a saved model, which may store its own.

    Parameters
    ----------
    table : Table
        Input.
    options : InputOptions
        Roles that the user gave.
    model : Model
        Saved model.
    labels : str or int, optional
        Column of known states.
    detects_time : bool, default False
        Whether to look for a time column if the model stores no roles, as when it is about to be fitted.

    Returns
    -------
    Data
        The table with its roles.
    """
    roles, requirements = _parse_roles(table, options, labels), model.requirements
    stored = requirements.roles or Roles()
    if not (roles.columns or requirements.columns or stored.columns):
        excluded = [*roles.list_assigned(), stored.time, *requirements.inputs, *(stored.inputs or ())]
        excluded += () if roles.by else stored.by or ()
        available = [name for name in table.names if name not in excluded and name not in table.unused_columns]
        if len(available) != (column_count := _get_observed_column_count(model)):
            available = detect_observed_columns(table, excluded, observes_text(model), column_count)
        roles.columns = tuple(available)
    counts_rows = requirements.allows_row_numbers and roles.step is None
    if detects_time and roles.time is None and stored == Roles() and not counts_rows:
        excluded = [*roles.list_assigned(), *requirements.inputs, *(requirements.columns or ())]
        observed = replace(roles, columns=roles.columns or tuple(requirements.columns or ()))
        roles.time = _choose_time_column(table, excluded, observed, bool(roles.step or requirements.requires_time))
    return roles.create_data(table)


def assign_for_new_model(table: Table, options: InputOptions, model_options: ModelOptions, labels: Name | None) -> Data:
    """Assign roles for a model that the options describe.

    Parameters
    ----------
    table : Table
        Input.
    options : InputOptions
        Roles that the user gave.
    model_options : ModelOptions
        Description of the model.
    labels : str, int or None
        Column of known states.

    Returns
    -------
    Data
        The table with its roles.
    """
    roles = _parse_roles(table, options, labels)
    if model_options.trials and not model_options.trials.isdecimal():
        roles.inputs = tuple(dict.fromkeys([*roles.inputs, find_column(table, model_options.trials)]))
    for text in (model_options.regressors, model_options.exposure, model_options.initial_inputs):
        roles.inputs = tuple(dict.fromkeys([*roles.inputs, *parse_column_list(table, text)]))
    if column_emissions := parse_column_emissions(model_options):
        emission_columns = tuple(find_column(table, column) for column in column_emissions)
        if roles.columns and set(roles.columns) != set(emission_columns):
            raise LatentiaError("--emission and --columns name different columns. Omit --columns.")
        roles.columns = emission_columns
    roles.by = roles.by or detect_sequence_columns(table, roles.list_assigned()) or ()
    if not roles.columns and model_options.kinematic is not None:
        roles.columns = _select_coordinates([name for name in table.names if name not in roles.list_assigned()])
    combined_time = detect_combined_time(table, roles.list_assigned()) if roles.time is None else None
    if not roles.columns:
        prefers_text = parse_emission_name(model_options.emission or "gaussian")[0] == "Categorical"
        roles.columns = tuple(
            detect_observed_columns(
                table, [*roles.list_assigned(), *split_time_name(table, combined_time)], prefers_text
            )
            # If only the inputs remain, they are observed too.
            or detect_observed_columns(table, [roles.time, labels, *roles.by], prefers_text)
        )
    season = None if model_options.arima else model_options.season  # An ARIMA season needs no times.
    counts_rows = (season or "")[:1].isdigit() and roles.step is None
    if roles.time is None and not (model_options.mixture or counts_rows):
        is_required = bool(roles.step or season or model_options.kinematic)
        roles.time = _choose_time_column(table, roles.list_assigned(), roles, is_required, combined_time)
    return roles.create_data(table)


def assign_for_track(table: Table, options: InputOptions) -> Data:
    """Assign the sequences and times of a table of coordinates.

    Parameters
    ----------
    table : Table
        Input.
    options : InputOptions
        Roles that the user gave.

    Returns
    -------
    Data
    """
    roles = _parse_roles(table, options, None)
    roles.by = roles.by or detect_sequence_columns(table, roles.list_assigned()) or ()
    roles.time = detect_combined_time(table, roles.list_assigned()) if roles.time is None else roles.time
    return roles.create_data(table)


def assign_for_future(table: Table, past_roles: Roles, requirements: DataRequirements) -> Data:
    """Assign the time column of future rows: that of the past rows, or else the table's only column of dates.

    Parameters
    ----------
    table : Table
        Content of `--future`.
    past_roles : Roles
        Roles of the preceding rows.
    requirements : DataRequirements
        The model's requirements.

    Returns
    -------
    Data
        The table with its time column, if it has one.
    """
    if requirements.allows_row_numbers and past_roles.time is None:  # The model counts rows instead of reading times.
        return Data(table)
    if past_roles.time is not None and (table.has_column(past_roles.time) or split_time_name(table, past_roles.time)):
        return Data(table, time=past_roles.time)
    date_columns = [name for name in table.names if table.get_kind(name) == "date"]
    return Data(table, time=date_columns[0] if len(date_columns) == 1 else None)


def observes_text(model: Model) -> bool:
    """Test whether a model's observations are text.

    Parameters
    ----------
    model : Model
        Saved model.

    Returns
    -------
    bool
        True for a categorical emission with string symbols.
    """
    if not (isinstance(model, HMM) and isinstance(model.emission, Categorical)):
        return False
    return any(isinstance(symbol, str) for symbol in model.emission.symbols or ())


def list_distinct_values(table: Table, name: Name) -> list[Name]:
    """List a column's distinct values.

    Parameters
    ----------
    table : Table
        Input.
    name : str or int
        Column name.

    Returns
    -------
    list
        Sorted values other than missing ones, with integral floats converted to integers.
    """
    distinct = set[Any]()
    for chunk in table.iterate_chunks():
        column = chunk.get_column(name)
        distinct.update(column.levels or np.unique(column.values[column.values == column.values]).tolist())
    return sorted(int(value) if isinstance(value, float) and value.is_integer() else value for value in distinct)


def _select_coordinates(names: list[Name]) -> tuple[Name, ...]:
    """Select the positions of a kinematic model, which must share one unit. Planar coordinates take precedence."""
    pairs = sorted(list_coordinate_pairs(names), key=are_geographic)
    if pairs and are_geographic(pairs[0]):
        print_message("The coordinates are in degrees. For meters, pipe the file through `latentia movement`.")
    heights = [name for name in names if str(name).lower() == "z"] if pairs and str(pairs[0][0]).lower() == "x" else []
    return (*pairs[0], *heights) if pairs else ()


def _get_observed_column_count(model: Model) -> int | None:
    if isinstance(model, HMM):
        return model.emission.n_columns or None
    return model.observed_column_count if isinstance(model, GaussianModel) else None


def _parse_roles(table: Table, options: InputOptions, labels: Name | None) -> _Assignment:
    step: float | str | None = options.step
    if step is not None:
        with suppress(ValueError):
            step = float(step)
    return _Assignment(
        columns=parse_column_list(table, options.columns),
        by=parse_column_list(table, options.by),
        inputs=parse_column_list(table, options.inputs),
        time=None if options.time is None else _parse_time(table, options.time),
        labels=labels,
        step=step,
        missing=options.missing_codes,
        device=options.device,
    )


def _parse_time(table: Table, text: str) -> Name:
    names = split_time_name(table, text) or parse_column_list(table, text) or (find_column(table, text),)
    return names[0] if len(names) == 1 else SEPARATOR.join(map(str, names))


def parse_column_list(table: Table, text: str | None) -> tuple[Name, ...]:
    """Resolve a comma-separated list. A name may contain commas, so the longest match is taken first.

    Parameters
    ----------
    table, text : Table, str or None
        The table, and the value of an option.

    Returns
    -------
    tuple of str or int
    """
    items, names = [] if text is None else text.split(","), []
    while items:
        length = next((count for count in range(len(items), 1, -1) if table.has_column(",".join(items[:count]))), 1)
        names.append(find_column(table, ",".join(items[:length])))
        items = items[length:]
    return tuple(names)


def _choose_time_column(
    table: Table, excluded: list[Name | None], roles: _Assignment, is_required: bool, name: Name | None = None
) -> Name | None:
    """Return `name`, or else detect a time column. An invalid one that is not required is ignored with a warning."""
    chunk = next(table.iterate_chunks())
    try:
        name = detect_time_column(chunk, excluded) if name is None else name
        if name is not None and not is_required:
            trial = replace(roles, time=name, inputs=(), labels=None, step=None)
            trial.create_data(chunk).resolve_dataset(DataRequirements())
    except DataError as error:
        if name is not None and Field("column", name) in error.message.parts:
            print_message(t"Warning: The rows are taken in the file's order, with no times. {error.message}")
        return None
    return name
