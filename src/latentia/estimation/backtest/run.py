"""`lt.run_backtest`."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from latentia.core.arrays import Array, DataSource, Floats, Ints, Seed
from latentia.core.errors import DataError, LatentiaError, ModelError
from latentia.core.messages import Option
from latentia.core.validation import create_generator, validate_integer
from latentia.data.dataset import SequenceDataset, get_indices_in_sequence
from latentia.data.tables import to_frame
from latentia.estimation.backtest.forecasts import Windows, score_windows
from latentia.estimation.backtest.scores import Scores
from latentia.estimation.fit import fit
from latentia.estimation.result import Fit
from latentia.estimation.uncertainty import get_critical_value
from latentia.inference.results import create_sequence_columns, get_column_names
from latentia.models.base import FitOrigin, Model
from latentia.models.hmm import HMM

MAX_ROW_COUNT = 1 << 40
MAX_FORECAST_CELLS = 50_000_000


class BacktestOptions(NamedTuple):
    """The options of `lt.run_backtest`, which documents them."""

    horizon: int = 1
    refit_every: int | None = None
    start: int | None = None
    stride: int = 1
    season: int = 1
    level: float = 0.95
    details: bool = False
    seed: Seed = 0
    refit: bool | None = None


def run_backtest(
    model: Model | Fit[Model],
    data: DataSource,
    horizon: int = 1,
    refit_every: int | None = None,
    *,
    refit: bool | None = None,
    start: int | None = None,
    stride: int = 1,
    season: int = 1,
    level: float = 0.95,
    details: bool = False,
    seed: Seed = 0,
) -> Any:
    """Forecast from rolling origins, each from only the rows before it, and score the forecasts.

    Parameters
    ----------
    model : model or Fit
        It is fitted to the rows before the first origin, unless all its parameters were given to its constructor.
    data : array_like, dataframe, path or Data
        Observed sequences. Inputs count as known in advance.
    horizon : int, default 1
        Number of rows to forecast from each origin.
    refit_every : int, optional
        Fit `model` to all earlier rows at the first origin, and again after every this many rows.
    refit : bool, optional
        False uses the parameters as they are, which suits a model that was fitted to other data. True fits the model
        even if all its parameters were given.
    start : int, optional
        Number of rows before the first origin. Defaults to half. Sequences with times are split at a common time, and
        this counts distinct times.
    stride : int, default 1
        Number of rows between origins.
    season : int, default 1
        Lag of the naive forecast whose mean absolute error, over the rows before each origin, scales the MASE.
    level : float, default 0.95
        Probability of the central intervals.
    details : bool, default False
        Whether to return one row per forecast, in place of the averages.
    seed : int or numpy.random.Generator, default 0
        For the fits, and for forecasts that are scored by simulation.

    Returns
    -------
    dataframe
        For each `column` and `horizon`: `count`, `mae` of the forecast's mean, `mase`, `crps` and `coverage`.

    Examples
    --------
    >>> random_walk = lt.LinearGaussian(1, 1, 1, 0)
    >>> table = lt.run_backtest(random_walk, np.arange(20.0), horizon=2)
    >>> table[["horizon", "count", "mae", "mase"]]
       horizon  count  mae  mase
    0        1     10  1.0   1.0
    1        2      9  2.0   2.0
    """
    options = BacktestOptions(horizon, refit_every, start, stride, season, level, details, seed, refit)
    return to_frame(*compute_backtest_columns(model.model if isinstance(model, Fit) else model, data, options))


def compute_backtest_columns(
    model: Model, data: DataSource, options: BacktestOptions
) -> tuple[dict[str, object], str | None]:
    """Run `lt.run_backtest` without creating a dataframe.

    Parameters
    ----------
    model, data, options
        Its arguments.

    Returns
    -------
    columns : dict of str to array
    frame_backend : str or None
        The data's dataframe library.
    """
    if not isinstance(model, Model):
        raise ModelError(t"{'model':parameter} must be a model, such as fit.model; got a {type(model).__name__}.")
    for name in ("horizon", "stride", "season", "refit_every", "start"):
        if (value := getattr(options, name)) is not None or name not in ("refit_every", "start"):
            validate_integer(name, value, 1, MAX_ROW_COUNT)
    if options.refit is False and options.refit_every is not None:
        raise ModelError(t"Pass either {Option('refit', False)} or {Option('refit_every')}, not both.")
    get_critical_value(options.level)
    rng, source = create_generator(options.seed), model.prepare_data(data)
    dataset = source.load_rows().with_rows()
    clock, indices = _compute_clock(dataset), get_indices_in_sequence(dataset.sequence_offsets)
    start = options.start or _get_default_start(dataset, clock)
    origins = np.flatnonzero((clock >= start) & ((clock - start) % options.stride == 0) & (indices > 0))
    if not len(origins):
        raise DataError(
            t"No row is left to forecast: the first origin follows {start} rows, and the data has {clock.max() + 1}. "
            t"Pass a smaller {Option('start')}."
        )
    if (size := len(origins) * min(options.horizon, int(indices.max())) * len(dataset.columns)) > MAX_FORECAST_CELLS:
        raise DataError(
            t"The backtest has {size:,} forecast cells, past the limit of {MAX_FORECAST_CELLS:,}. Pass a larger "
            t"{Option('stride')} or {Option('start')}."
        )

    period = options.refit_every or len(dataset)
    cutoffs, parts = start + (clock[origins] - start) // period * period, []
    is_given = model.fit_origin is None and not getattr(model, "list_unset_parameters", list)()
    needs_fit = options.refit_every is not None or (not is_given if options.refit is None else options.refit)
    for cutoff in np.unique(cutoffs).tolist():
        fitted = _fit_before(model, dataset, clock, cutoff, options.seed) if needs_fit else model
        columns, windows = (
            _find_scalar_columns(fitted, dataset),
            Windows(dataset, origins[cutoffs == cutoff], options.horizon),
        )
        scores = score_windows(fitted, windows, options.level, rng)
        parts.append((np.repeat(windows.origins, np.diff(windows.offsets)), windows.rows, *scores))
    first_rows, rows, *arrays = map(np.concatenate, zip(*parts, strict=True))
    forecasts = _tabulate_forecasts(dataset, first_rows, rows, Scores(*arrays), columns, options.season)
    table = _label_forecasts(source, dataset, forecasts) if options.details else _average_scores(dataset, forecasts)
    return table, source.frame_backend


def _compute_clock(dataset: SequenceDataset) -> Ints:
    """Return each row's position in time: among all sequences if they have times, and otherwise in its own."""
    if dataset.times is None or len(dataset.sequence_offsets) == 2:
        return get_indices_in_sequence(dataset.sequence_offsets)
    return np.unique(dataset.times, return_inverse=True)[1]


def _get_default_start(dataset: SequenceDataset, clock: Ints) -> int:
    length = np.median(np.diff(dataset.sequence_offsets)) if dataset.times is None else clock.max() + 1
    return max(int(length) // 2, 1)


def _fit_before(model: Model, dataset: SequenceDataset, clock: Ints, cutoff: int, seed: Seed) -> Model:
    # Even as starting values, estimates from the later rows could select the optimum.
    start, learn = model.fit_origin or FitOrigin()
    rows = dataset.take_rows(np.flatnonzero(clock < cutoff))
    try:
        return fit(start or model, rows, learn=learn, seed=seed, progress=False).model
    except LatentiaError as error:
        raise type(error)(t"In the fit to the first {cutoff} rows ({Option('start')}): {error.message}") from None


def _find_scalar_columns(model: Model, dataset: SequenceDataset) -> list[int]:
    """List the columns that are neither text nor angles, for which an absolute error is defined."""
    angles = getattr(model, "observation_angles", None) or ()
    if isinstance(model, HMM):
        angles = np.flatnonzero(~np.isnan(model.emission.compute_resultants(model.n_states)[0])).tolist()
    if not (columns := [index for index, levels in enumerate(dataset.levels) if not levels and index not in angles]):
        raise DataError(
            t"A backtest scores numbers, but every column holds text or angles. "
            t"Score held-out rows with {Option('data', code='lt.log_loss(model, data)')}."
        )
    return columns


def _tabulate_forecasts(
    dataset: SequenceDataset, first_rows: Ints, rows: Ints, scores: Scores, columns: list[int], season: int
) -> dict[str, Array]:
    """Return one entry per observed cell whose forecast is proper, in order of origin."""
    values, order = dataset.to_floats(), np.argsort(first_rows, kind="stable")
    indices, positions = np.nonzero((np.isfinite(scores.crps) & np.isfinite(scores.means))[order][:, columns])
    cells = order[indices], np.array(columns)[positions]
    first_rows, rows = first_rows[cells[0]], rows[cells[0]]
    table = {"row": rows, "column": cells[1], "horizon": rows - first_rows + 1, "observed": values[rows, cells[1]]}
    table |= {name: array[cells] for name, array in zip(("mean", "low", "high", "crps"), scores, strict=True)}
    return table | {"scale": _compute_naive_errors(dataset, season)[first_rows - 1, cells[1]]}


def _compute_naive_errors(dataset: SequenceDataset, lag: int) -> Floats:
    """Return the mean absolute change over `lag` rows, up to each row of its sequence, or NaN if it is 0."""
    values = dataset.to_floats()
    errors = np.full(values.shape, np.nan)
    for start, stop in pairwise(dataset.sequence_offsets):
        changes = abs(values[start:stop][lag:] - values[start:stop][:-lag])
        sums = np.nancumsum(changes, axis=0)
        np.divide(sums, np.isfinite(changes).cumsum(axis=0), out=errors[start:stop][lag:], where=sums > 0)
    return errors


def _label_forecasts(source: SequenceDataset, dataset: SequenceDataset, table: dict[str, Array]) -> dict[str, object]:
    rows = table["row"]
    labels = create_sequence_columns(source, dataset.sequence_offsets.searchsorted(rows, "right") - 1)
    if dataset.times is not None:
        labels[dataset.get_time_name()] = dataset.times[rows]
    names = np.array(get_column_names(dataset))[table["column"]]
    return {**labels, **table, "row": dataset.get_source_rows()[rows], "column": names}


def _average_scores(dataset: SequenceDataset, table: dict[str, Array]) -> dict[str, object]:
    if not len(table["row"]):
        raise DataError(
            t"No forecast can be scored: the later rows are missing, or the earlier ones leave the model's state "
            t"undetermined. Pass another {Option('start')}."
        )
    keys = table["column"] * (base := table["horizon"].max() + 1) + table["horizon"]
    distinct_keys, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)

    @np.errstate(invalid="ignore")
    def average_by_group(values: Array) -> Floats:
        is_known = ~np.isnan(values)
        return np.bincount(groups, np.where(is_known, values, 0)) / np.bincount(groups, is_known)

    errors = abs(table["observed"] - table["mean"])
    return {
        "column": np.array(get_column_names(dataset))[distinct_keys // base],
        "horizon": distinct_keys % base,
        "count": counts,
        "mae": average_by_group(errors),
        "mase": average_by_group(errors / table["scale"]),
        "crps": average_by_group(table["crps"]),
        "coverage": average_by_group((table["low"] <= table["observed"]) & (table["observed"] <= table["high"])),
    }
