"""`lt.fit_many`: one model per series of a long table."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from typing import Any, override

import numpy as np

from latentia.core.arrays import Array, DataSource
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Message, Option
from latentia.core.threads import distributed_map
from latentia.core.validation import create_generator, validate_integer
from latentia.data.columns import Column
from latentia.data.roles import Name
from latentia.data.tables import to_frame
from latentia.estimation.fit import FitOptions, issue_warnings, run_fit
from latentia.estimation.result import Fit
from latentia.estimation.selection import Selection, parse_fit_options
from latentia.estimation.specification import FitSpecification
from latentia.io.data import Data
from latentia.io.future import MAX_FORECAST_ROWS, MAX_FORECAST_STEPS
from latentia.io.series import split_table
from latentia.models.base import Model

_MAX_TASK_COUNT = 256  # Consecutive series share a task, since a cluster's overhead per task can exceed a fit.
_MAX_LISTED_SERIES = 5
_METRIC_NAMES = ("log_likelihood", "aic", "bic", "n_params", "n_scored")

type Fitter[M: Model] = Callable[[Data], Fit[M] | Selection[M]]


@dataclass(frozen=True, eq=False, repr=False)
class FitCollection[M: Model](Mapping[Hashable, Fit[M]]):
    """The result of `lt.fit_many`: a mapping from the key of each series that was fitted to its `Fit`.

    Attributes
    ----------
    errors : dict
        The exception of each series that failed, by key.
    series_keys : list
        The keys of all series, in order of first appearance. With several `by` columns they are tuples.
    """

    errors: dict[Hashable, Exception]
    series_keys: list[Hashable]
    _fits: dict[Hashable, Fit[M]]
    _key_columns: dict[Name, Array]
    _frame_backend: str | None

    @override
    def __getitem__(self, key: Hashable) -> Fit[M]:
        if key in self.errors:
            raise KeyError(f"Series {key!r} was not fitted: {self.errors[key]}")
        return self._fits[key]

    @override
    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits)

    @override
    def __len__(self) -> int:
        return len(self._fits)

    @override
    def __repr__(self) -> str:
        return "\n".join([f"Fitted {len(self):,} of {len(self.series_keys):,} series.", *self.warnings])

    @property
    def warnings(self) -> list[str]:
        """Messages about the series that failed, and those whose fits have warnings."""
        fit_warnings = {key: fit.warnings[0] for key, fit in self._fits.items() if fit.warnings}
        return [*_describe_series(self.errors, "failed"), *_describe_series(fit_warnings, "had warnings")]

    def get_columns(self) -> dict[str, object]:
        """Return the table of `to_frame` without requiring a dataframe library.

        Returns
        -------
        dict
            A list or array for each column.
        """
        fits = [self._fits.get(key) for key in self.series_keys]
        return {
            **{str(name): values for name, values in self._key_columns.items()},
            "model": [getattr(fit.model, "label", type(fit.model).__name__) if fit else "" for fit in fits],
            **{name: np.array([getattr(fit, name, np.nan) for fit in fits], float) for name in _METRIC_NAMES},
            "converged": [bool(fit and fit.converged) for fit in fits],
            "error": [str(self.errors.get(key, "")) for key in self.series_keys],
        }

    def to_frame(self) -> Any:
        """Tabulate all series, including those that failed.

        Returns
        -------
        dataframe
            The keys, `model`, `log_likelihood`, `aic`, `bic`, `n_params`, `n_scored`, `converged` and `error`.
        """
        return to_frame(self.get_columns(), self._frame_backend)

    def compute_forecast_columns(self, steps: int | None = None, future: DataSource = None) -> dict[str, object]:
        """Compute the table of `forecast` without requiring a dataframe library.

        Parameters
        ----------
        steps, future
            As for `forecast`.

        Returns
        -------
        dict
            An array or a `Column` for each column.
        """
        futures: Mapping[Hashable, DataSource] = dict.fromkeys(self)
        if future is None:
            validate_integer("steps", steps, 1, min(MAX_FORECAST_STEPS, MAX_FORECAST_ROWS // len(self)))
        else:
            futures = split_table(future if isinstance(future, Data) else Data(future, by=[*self._key_columns])).series
        no_rows = DataError(t"{'future':parameter} has no rows for it.")
        tasks = [(fit.model, fit.data, futures.get(key, no_rows)) for key, fit in self._fits.items()]
        tables, errors = _map_series(partial(_forecast_series, steps), dict(zip(self, tasks, strict=True)))
        issue_warnings(_describe_series(errors, "could not be forecast"))
        return self._stack_tables(tables)

    def _stack_tables(self, tables: Mapping[Hashable, dict[str, Column]]) -> dict[str, object]:
        """Concatenate the series' tables, and put their keys first."""
        lengths = [_count_rows(tables[key]) if key in tables else 0 for key in self.series_keys]
        keys = {str(name): np.repeat(values, lengths) for name, values in self._key_columns.items()}
        names = dict.fromkeys(name for table in tables.values() for name in table if name not in keys)
        return keys | {name: _concatenate_columns(list(tables.values()), name) for name in names}

    def forecast(self, steps: int | None = None, *, future: DataSource = None) -> Any:
        """Forecast every fitted series with its own model. A series that fails is omitted, with a warning.

        Parameters
        ----------
        steps : int, optional
            Number of rows after each series.
        future : table or Data, optional
            A long table with the keys, times and inputs of the rows to forecast.

        Returns
        -------
        dataframe
            The keys, followed by the columns of each forecast's `to_frame`.
        """
        return to_frame(self.compute_forecast_columns(steps, future), self._frame_backend)

    def compute_parameter_columns(self, level: float = 0.95) -> dict[str, object]:
        """Compute the table of `parameters` without requiring a dataframe library.

        Parameters
        ----------
        level : float, default 0.95
            Coverage probability of the intervals.

        Returns
        -------
        dict
            An array or a `Column` for each column.
        """
        tables, errors = _map_series(partial(_tabulate_parameters, level), self._fits)
        issue_warnings(_describe_series(errors, "have no standard errors"))
        return self._stack_tables(tables)

    def parameters(self, level: float = 0.95) -> Any:
        """Tabulate every series' estimates and standard errors. A series that fails is omitted, with a warning.

        Parameters
        ----------
        level : float, default 0.95
            Coverage probability of the intervals.

        Returns
        -------
        dataframe
            The keys, followed by the columns of each fit's `parameters`.
        """
        return to_frame(self.compute_parameter_columns(level), self._frame_backend)


def fit_many[M: Model](
    model: M | Fitter[M], data: DataSource, *, by: DataSource = None, time: DataSource = None, **options: Any
) -> FitCollection[M]:
    """Fit a separate model to each series of a long table, on all threads or on a connected cluster.

    A series that fails is reported in a `FitWarning` and in the result's `errors`. If all fail, the first error is
    raised. Each fit equals that of `lt.fit` on its series alone.

    Parameters
    ----------
    model : model or callable
        The model to fit, or a function such as `lt.select_arima` that takes one series and returns a fit or a
        selection.
    data : table, path, list of arrays or Data
        The series. They must fit in memory.
    by, time : str or array_like, optional
        The keys that identify the series, and the rows' times, as in `lt.Data`. For other roles, pass an `lt.Data`.
    **options
        Keyword arguments of `lt.fit`, except `checkpoint`, or else those of the function.

    Returns
    -------
    FitCollection
        A mapping from keys to fits, with `errors`, `to_frame` and `forecast`.

    Examples
    --------
    >>> table = {"shop": ["a", "a", "a", "b", "b", "b"], "sales": [1, 2, 6, 10, 20, 60]}
    >>> fits = lt.fit_many(lt.ARIMA(), table, by="shop")
    >>> {shop: round(fit.model.params["constant"]) for shop, fit in fits.items()}
    {'a': 3, 'b': 30}
    """
    if options.get("checkpoint") is not None:
        raise ModelError(t"lt.fit_many takes no {Option('checkpoint')}. Fit and save the series in batches instead.")
    if "seed" in options and not isinstance(options["seed"], int):  # Threads must not share a generator.
        options["seed"] = int(create_generator(options["seed"]).integers(2**63))
    fit_series: Callable[[Data], Fit[M]]
    if isinstance(model, Model):
        learn = options.pop("learn", None)
        fit_options = parse_fit_options("lt.fit_many", "by, time", {"progress": False} | options)
        fit_series = partial(_fit_model, model, learn, fit_options)
    elif callable(model) and not isinstance(model, type):
        fit_series = partial(_call_fitter, partial(model, **options))
    else:
        raise ModelError(
            t"{'model':parameter} must be a model such as lt.ARIMA((0, 1, 1)), or a function such as lt.select_arima; "
            t"got a value of type {type(model).__name__}."
        )
    if isinstance(data, Data) and (by is not None or time is not None):
        raise DataError(
            t"The data is an lt.Data, so pass {Option('time' if by is None else 'by')} to it, not to lt.fit_many."
        )
    data = data if isinstance(data, Data) else Data(data, by=by, time=time)
    split = split_table(data)
    fits, errors = _map_series(fit_series, split.series)
    collection = FitCollection(errors, list(split.series), fits, split.key_columns, data.table.frame_backend)
    issue_warnings(collection.warnings)
    return collection


def _fit_model[M: Model](model: M, learn: Sequence[str] | None, options: FitOptions, series: Data) -> Fit[M]:
    return run_fit(FitSpecification(model, series, learn), options)


def _call_fitter[M: Model](fitter: Fitter[M], series: Data) -> Fit[M]:
    if not isinstance(result := fitter(series), Fit | Selection):
        raise ModelError(f"The function must return a fit or a selection; got a value of type {type(result).__name__}.")
    return result if isinstance(result, Fit) else result.best


def _forecast_series(steps: int | None, task: tuple[Model, DataSource, DataSource]) -> dict[str, Column]:
    model, past, future = task
    if isinstance(future, DataError):
        raise future
    forecast = model.forecast(past, steps, future=future)
    columns, rows = forecast.get_columns(), forecast.data
    if rows.times is not None:
        columns[rows.get_time_name()] = rows.get_output_times()
    return {name: each if isinstance(each, Column) else Column(np.asarray(each)) for name, each in columns.items()}


def _tabulate_parameters[M: Model](level: float, fit: Fit[M]) -> dict[str, Column]:
    return {name: Column(np.asarray(values)) for name, values in fit.compute_parameter_columns(level).items()}


def _count_rows(table: dict[str, Column]) -> int:
    return len(next(iter(table.values())).values)


def _concatenate_columns(tables: Sequence[dict[str, Column]], name: str) -> Column:
    """Stack one column of several tables, with missing values for a table that lacks it."""
    first = next(table[name] for table in tables if name in table)
    missing = np.array("NaT", first.values.dtype) if first.values.dtype.kind in "mM" else np.array(np.nan)
    parts = [table.get(name) or Column(np.full(_count_rows(table), missing)) for table in tables]
    instants = None if first.instants is None else np.concatenate([part.get_instants() for part in parts])
    return replace(first, values=np.concatenate([part.values for part in parts]), instants=instants)


def _map_series[T, R](
    function: Callable[[T], R], tasks: Mapping[Hashable, T]
) -> tuple[dict[Hashable, R], dict[Hashable, Exception]]:
    """Apply a function to each series, and separate results from exceptions. If all fail, raise the first."""
    batches = list(batched(tasks.values(), -(-len(tasks) // _MAX_TASK_COUNT), strict=False))
    outcomes = dict(zip(tasks, chain(*distributed_map(partial(_run_batch, function), batches)), strict=True))
    errors = {key: outcome for key, outcome in outcomes.items() if isinstance(outcome, Exception)}
    if len(errors) == len(tasks):
        key, error = next(iter(errors.items()))
        error.add_note(f"All {len(tasks):,} series failed. This is the error of {key!r}.")
        raise error
    return {key: outcome for key, outcome in outcomes.items() if not isinstance(outcome, Exception)}, errors


def _run_batch[T, R](function: Callable[[T], R], batch: Sequence[T]) -> list[R | Exception]:
    outcomes: list[R | Exception] = []
    for item in batch:
        try:
            outcomes.append(function(item))
        except Exception as error:  # A user's function may raise anything.
            outcomes.append(error)
    return outcomes


def _describe_series(reasons: Mapping[Hashable, object], predicate: str) -> list[str]:
    if not reasons:
        return []
    listed = list(reasons.items())[:_MAX_LISTED_SERIES]
    heading = f"{len(reasons):,} series {predicate}{', including' if len(listed) < len(reasons) else ''}:"
    return [heading, *(Message(t"{key!r}: {getattr(reason, 'message', reason)}") for key, reason in listed)]
