"""Transition probabilities that are periodic in time."""

from numbers import Real
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Array, DataSource, Floats
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.core.validation import validate_integer
from latentia.data.batch import PackedBatch
from latentia.data.calendars import FIRST_MONDAY
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Name
from latentia.data.tables import Table
from latentia.data.times import Step, compute_elapsed
from latentia.io.data import Data, resolve_dataset
from latentia.parameters.group import Fixed
from latentia.transitions.logistic import Logistic, Prior

MAX_HARMONICS = 200
_PHASE_SAMPLE_ROWS = 1 << 16
_PERIOD_DURATIONS = {"day": np.timedelta64(1, "D"), "week": np.timedelta64(7, "D")}


class Seasonal(Logistic):
    """`Logistic` transitions on cos φ, sin φ, cos 2φ, sin 2φ, …, where φ is the phase of the destination row.

    Parameters
    ----------
    period : {"year", "week", "day"} or float, default "year"
        With a name, φ is 0 on 1 January, on Monday or at midnight in local time. A number is in the units of the
        times, or in steps if the times are dates.
    harmonics : int, default 1
        Number of cosine and sine pairs.
    offsets, coefficients, prior, fixed
        As in `Logistic`, with ``2 * harmonics`` inputs.
    time : str or int, optional
        The column in which `at` finds a table's times. `lt.fit` sets it.

    Examples
    --------
    >>> transitions = lt.Seasonal(4, offsets=[[0, 0], [0, 0]], coefficients=[[[0, 0], [2, 0]], [[0, 0], [0, 0]]])
    >>> transitions.at([0, 1, 2])[:, 0, 1].round(2)
    array([0.88, 0.5 , 0.12])
    """

    saved_type = "Seasonal"

    requires_time = True

    def __init__(
        self,
        period: str | float = "year",
        harmonics: int = 1,
        *,
        offsets: ArrayLike | None = None,
        coefficients: ArrayLike | None = None,
        prior: Prior = "auto",
        fixed: Fixed = None,
        time: Name | None = None,
    ) -> None:
        if isinstance(period, Real) and not isinstance(period, bool) and 0 < float(period) < np.inf:
            period = float(period)
        elif not (isinstance(period, str) and period in ("year", *_PERIOD_DURATIONS)):
            raise ModelError(
                t'{"period":parameter} must be "year", "week", "day" or a positive number; got {period!r}.'
            )
        self.period, self.time = period, time
        self.harmonics = validate_integer("harmonics", harmonics, 1, MAX_HARMONICS)
        self.allows_row_numbers = isinstance(period, float)
        self._set_parameters(2 * self.harmonics, offsets, coefficients, prior, fixed)

    @override
    def _read_table(self, table: DataSource) -> SequenceDataset:
        data = table if isinstance(table, Data) else Data(table)
        times = _find_times(data.table, self.time, data.time)
        # With one sequence per row, the times may be in any order.
        rows = Data(np.zeros(len(data)), time=times, step=data.step, lengths=np.ones(len(data), int))
        return resolve_dataset(rows, DataRequirements(requires_time=True))

    @override
    def get_term_names(self) -> list[str]:
        return [f"{function} {n}" for n in range(1, self.harmonics + 1) for function in ("cos", "sin")]

    @override
    def _get_design_matrix(self, batch: PackedBatch) -> Floats:
        return batch.get_cached(_compute_harmonics, self.period, self.harmonics)

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        times = dataset.subsample(_PHASE_SAMPLE_ROWS).times
        if times is not None and len(times) > 2 and self.coefficients is None:
            phases = _compute_phases(times, self.period, dataset.roles.step)
            if phases.min() == phases.max():
                raise DataError(
                    t"Every row has the same phase of {Option('period', self.period)}, so no season can be estimated. "
                    t"Choose a longer period, or give finer times, such as {Option('time', ['date', 'hour'])}."
                )
        return self.replace_unchecked(time=dataset.roles.time)


def _find_times(table: Table, fitted_name: Name | None, argument: object) -> object:
    """Return the times that `argument` holds or names, or else the table's only date column, or its only column."""
    if not isinstance(argument, str | int | None):
        return argument
    index, name = table.index, fitted_name if argument is None else argument
    if name is not None and name in table.names:
        return table.get_column(name)
    if index is not None and (index.dtype.kind == "M" or (name is not None and index.name == name)):
        return index.to_series()
    if argument is not None:
        return table.get_column(table.find_column(argument))
    candidates = [name for name in table.names if table.get_column(name).values.dtype.kind == "M"] or table.names
    return table.get_column(candidates[0]) if len(candidates) == 1 else None


def _compute_harmonics(batch: PackedBatch, period: str | float, harmonic_count: int) -> Floats:
    dataset = batch.dataset
    if dataset.times is None:
        option = Option("time", code="lt.Data(table, time=...)")
        raise DataError(t"Seasonal transitions need the rows' times. Pass {option}.")
    phases = batch.pack_array(_compute_phases(dataset.times, period, dataset.roles.step)[:, None])
    phases[np.isnan(phases)] = 0
    powers = np.exp(2j * np.pi * phases).repeat(harmonic_count, axis=0).cumprod(axis=0)
    return np.concatenate([powers.real, powers.imag], axis=1).reshape(2 * harmonic_count, batch.size)


def _compute_phases(times: Array, period: str | float, step: Step | None) -> Floats:
    """Return the phase of each time as a fraction of the period."""
    has_dates = times.dtype.kind == "M"
    if isinstance(period, str) and not has_dates:
        raise DataError(
            t"{Option('period', period)} needs dates, but the times are numbers. Give the period as a number."
        )
    if period == "year":
        # A binary search among the first days of the years is faster than converting each time to a calendar date.
        first_year, last_year = np.array([times.min(), times.max()]).astype("datetime64[Y]").astype(np.int64)
        year_starts = np.arange(first_year, last_year + 2).astype("datetime64[Y]").astype("datetime64[D]")
        years = year_starts.searchsorted(times.astype("datetime64[D]"), "right") - 1
        return np.asarray((times - year_starts[years]) / np.diff(year_starts)[years])
    if isinstance(period, str):
        return np.asarray((times - FIRST_MONDAY) % _PERIOD_DURATIONS[period] / _PERIOD_DURATIONS[period])
    if has_dates and step is None:
        raise DataError(
            t'{Option("period", period, f"period={period:g}")} has no unit, because the times are dates. Use "year", '
            t'"week" or "day", or count it in steps with {Option("step", code="lt.Data(table, time=..., step=...)")}.'
        )
    if has_dates:  # Steps since the epoch.
        times = compute_elapsed(np.column_stack([np.zeros_like(times), times]).ravel(), step)[::2]
    return times.astype(float) % period / period
