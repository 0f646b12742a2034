"""The roles of a table's columns, and what a model requires of its data."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import override

from latentia.core.errors import ModelError
from latentia.core.values import ValueObject

Name = str | int  # A column's name, or its index in an array.

type InputLevels = frozendict[Name, tuple[Hashable, ...]]  # The values of each categorical input, in order of code.

NO_LEVELS: InputLevels = frozendict()
_MAX_LISTED_NAMES = 12


class Roles(ValueObject):
    """The column roles that a fitted model stores, so that it finds its columns in new data by name.

    Parameters
    ----------
    columns, by, inputs : iterable of str or int, optional
        The observed columns, the columns that identify sequences, and the input columns.
    time : str or int, optional
        The time column.
    step : float or str, optional
        Time from one row to the next, such as 0.5 or "15min".
    missing : iterable of str or float, optional
        Missing-value codes. None means that they were not declared, and empty that there are none.
    consecutive : bool, default False
        Whether each row counts as one step (``step="row"``), so that no step is inferred from dates.
    """

    saved_type = "Roles"

    def __init__(
        self,
        columns: Iterable[Name] | None = None,
        by: Iterable[Name] | None = None,
        time: Name | None = None,
        step: float | str | None = None,
        inputs: Iterable[Name] | None = None,
        missing: Iterable[str | float] | None = None,
        consecutive: bool = False,
    ) -> None:
        self.columns: tuple[Name, ...] | None
        self.by: tuple[Name, ...] | None
        self.time: Name | None
        self.step: float | str | None
        self.inputs: tuple[Name, ...] | None
        self.missing: tuple[str | float, ...] | None
        self.consecutive: bool
        # One update, since every operation on a dataframe creates a Roles and ValueObject.__setattr__ is slow.
        vars(self).update(
            columns=None if columns is None else tuple(columns),
            by=None if by is None else tuple(by),
            time=time,
            step=step,
            inputs=None if inputs is None else tuple(inputs),
            missing=None if missing is None else tuple(missing),
            consecutive=bool(consecutive),
        )
        try:  # A damaged file may hold any value here.
            hash((self.columns, self.by, time, step, self.inputs, self.missing))
        except TypeError:
            raise ModelError(t"{'roles':parameter} must hold column names and a step; got {self!r}.") from None

    @override
    def get_arguments(self) -> dict[str, object]:
        # Omitting these when unset preserves the digests of checkpoints that were written without them.
        is_unset = {"missing": self.missing is None, "consecutive": not self.consecutive}
        return {name: value for name, value in super().get_arguments().items() if not is_unset.get(name)}


@dataclass(frozen=True)
class DataRequirements:
    """What a model requires of its data.

    Attributes
    ----------
    roles : Roles or None
        Roles stored by the fit.
    columns : tuple of str or int, or None
        Observed columns that the model's components name.
    inputs : tuple of str or int
        Inputs that the model's components name.
    requires_time : bool
        Whether every row must have a time.
    reads_characters : bool
        Whether a string in a list is a sequence of one-character symbols, rather than one symbol.
    fills_skipped_steps : bool
        Whether skipped steps become missing rows.
    reads_labels : bool
        Whether to read state labels, as a fit does.
    allows_row_numbers : bool
        Whether row numbers within each sequence may replace absent times.
    infer_step : bool
        Whether dates on a calendar grid determine the step, if none is given.
    fill_inputs : bool
        Whether inputs affect only observations, so that a missing row needs none.
    is_partition : bool
        Whether the table is one partition of a larger one, and so cannot be reordered.
    find_dates : bool
        Whether to look for a column of dates that has no role. Only a first partition does.
    reads_observations : bool
        Whether the table has observed columns. A table of future times and inputs has none.
    reads_log_likelihoods : bool
        Whether the columns are the states' log-likelihoods, which may be many and contain no missing-value codes.
    input_levels : frozendict
        The inputs that may be categorical, with their levels. With no levels, an input is categorical if it is text.
    column_count : int or None
        A number of observed columns that the model is built for, which is accepted past the usual limit.
    reads_dt : bool
        Whether the model depends on the time between rows, which is 1 if there are no times.
    keeps_dates : bool
        Whether an ascending column of dates that has no role labels the results.
    """

    roles: Roles | None = None
    columns: tuple[Name, ...] | None = None
    inputs: tuple[Name, ...] = ()
    requires_time: bool = False
    reads_characters: bool = False
    fills_skipped_steps: bool = False
    reads_labels: bool = False
    allows_row_numbers: bool = False
    infer_step: bool = False
    fill_inputs: bool = False
    is_partition: bool = False
    find_dates: bool = True
    reads_observations: bool = True
    reads_log_likelihoods: bool = False
    input_levels: InputLevels = NO_LEVELS
    column_count: int | None = None
    reads_dt: bool = False
    keeps_dates: bool = False


def format_name(name: object) -> str:
    """Format a column name or a symbol for a message.

    Parameters
    ----------
    name : object
        The name.

    Returns
    -------
    str
        The name, in quotes if it is a string.
    """
    return f'"{name}"' if isinstance(name, str) else str(name)


def validate_roles(roles: object) -> Roles:
    """Validate a model's `roles` argument.

    Parameters
    ----------
    roles : Roles or None

    Returns
    -------
    Roles
        Empty roles in place of None.
    """
    if not isinstance(roles, Roles | None):
        raise ModelError(t"{'roles':parameter} is set by lt.fit; got {roles!r}. Assign column roles with lt.Data.")
    return roles or Roles()


def format_names(names: Iterable[object]) -> str:
    """Format a list of column names or symbols for a message.

    Parameters
    ----------
    names : iterable
        The names.

    Returns
    -------
    str
        The first 12 names, separated by commas, and an ellipsis if there are more.
    """
    formatted = [format_name(name) for name in names]
    return ", ".join(formatted[:_MAX_LISTED_NAMES]) + (", …" if len(formatted) > _MAX_LISTED_NAMES else "")
