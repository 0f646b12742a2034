"""Plots of one-step predictions and forecasts."""

from dataclasses import replace
from functools import partial
from itertools import islice, product

import numpy as np
from matplotlib.axes import Axes

from latentia.core.arrays import Floats
from latentia.core.errors import DataError
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import format_names
from latentia.inference.results import Prediction
from latentia.inference.switching.results import SwitchingPrediction
from latentia.io.future import match_past_sequences
from latentia.models.base import Model
from latentia.reporting.plots import style
from latentia.reporting.plots.bands import draw_background_observations, draw_clipped_band
from latentia.reporting.plots.diagnostics import plot_residuals
from latentia.reporting.plots.figure import (
    MAX_DEFAULT_PANELS,
    ColumnSelection,
    FigureSpecification,
    get_stacked_heights,
    select_columns,
)
from latentia.reporting.plots.series import draw_observations, plot_probabilities
from latentia.reporting.plots.time_axis import TimeAxis, get_axis_times
from latentia.reporting.plots.tracks import plot_regime_probabilities
from latentia.reporting.registry import DatasetLoader, Plots

_INTERVAL_STRENGTHS = {0.95: 0.2, 0.8: 0.36, 0.5: 0.55}  # Color strength of each central interval, widest first.
_FORECAST_LEVELS = [0.5, *(0.5 + sign * coverage / 2 for coverage in _INTERVAL_STRENGTHS for sign in (-1, 1))]
_MAX_QUANTILE_ROWS = 50_000


def list_predictive_plots(model: Model, load_dataset: DatasetLoader) -> Plots:
    """List the plots of a fit that depend only on the model's predictive distributions.

    Parameters
    ----------
    model : Model
        Fitted model.
    load_dataset : callable
        Returns the training data.

    Returns
    -------
    dict
        Plot factories by kind.
    """
    return {
        "predictions": lambda columns: _plot_predictions(model.predictive(load_dataset()), columns),
        "forecast": lambda columns: _plot_forecast(_compute_default_forecast(model, load_dataset()), columns),
        "residuals": lambda columns: plot_residuals(model.residuals(load_dataset()), columns),
    }


def list_prediction_plots(prediction: Prediction) -> Plots:
    """List the plots of the result of `predictive` or `forecast`.

    Parameters
    ----------
    prediction : Prediction
        Result to plot.

    Returns
    -------
    dict
        Plot factories by kind, with the default first.
    """
    kind, factory = ("predictions", _plot_predictions) if prediction.past is None else ("forecast", _plot_forecast)
    plots: Plots = {kind: partial(factory, prediction)}
    if prediction.past is not None and prediction.state_means is not None:
        plots["components"] = partial(_plot_components, prediction)
    if isinstance(prediction, SwitchingPrediction):
        plots["probabilities"] = lambda _: plot_regime_probabilities(prediction)
    elif prediction.probs is not None:
        plots["probabilities"] = lambda _: plot_probabilities(prediction)
    return plots


def _compute_default_forecast(model: Model, dataset: SequenceDataset) -> Prediction:
    """Forecast about an eighth of the mean sequence length."""
    if inputs := [name for name in dataset.input_names if name not in dataset.columns]:
        raise DataError(
            t"A forecast needs future values of the input {format_names(inputs)}. "
            t"Pass them as in lt.plot(fit.model.forecast(data, future=table))."
        )
    mean_length = len(dataset) // (len(dataset.sequence_offsets) - 1)
    return model.forecast(dataset, steps=int(np.clip(mean_length // 8, 5, 50)))


def _plot_predictions(prediction: Prediction, columns: ColumnSelection) -> FigureSpecification:
    """Plot each row against its one-step prediction interval."""
    axis = TimeAxis(prediction.data)
    indices, note = _select_numeric_columns(prediction.data, columns)
    if not indices:
        return plot_probabilities(prediction)
    if len(prediction.data) <= _MAX_QUANTILE_ROWS:
        (lower, upper), band_label = prediction.quantile([0.025, 0.975]), "95% interval"
    else:  # A search for each row's quantiles would be slow, and the difference is invisible at this scale.
        deviations = np.sqrt(prediction.covariances.diagonal(axis1=1, axis2=2))
        lower, upper, band_label = prediction.means - 2 * deviations, prediction.means + 2 * deviations, "± 2 sd"

    def draw_column(ax: Axes, column: int) -> None:
        observations = draw_background_observations(ax, axis, column)
        means = np.where(np.isinf(upper[:, column]), np.nan, prediction.means[:, column])
        line = axis.draw_line(ax, axis.to_dataset_order(means), color=style.BLUE, zorder=3)
        band = draw_clipped_band(ax, axis, *(axis.to_dataset_order(bound[:, column]) for bound in (lower, upper)))
        if column == indices[0]:
            style.add_legend(ax, [observations, line, band], ["observed", "predicted", band_label])

    panels = [partial(draw_column, column=column) for column in indices]
    return FigureSpecification(panels, get_stacked_heights(len(panels)), note=note)


def _plot_forecast(forecast: Prediction, columns: ColumnSelection) -> FigureSpecification:
    """Plot the end of the data and the forecast's median and intervals, with separate panels for each sequence."""
    past, future = forecast.past, forecast.data
    indices, note = _select_numeric_columns(future, columns)
    if past is None or not indices:
        return plot_probabilities(forecast)
    quantiles = np.empty((len(future), len(future.columns), len(_FORECAST_LEVELS)))
    quantiles[future.to_input_order(np.arange(len(future)))] = np.moveaxis(forecast.quantile(_FORECAST_LEVELS), 0, -1)
    past_sequences = match_past_sequences(past, future)
    sequence_count = len(past_sequences)

    def draw_panel(ax: Axes, sequence: int, column: int, has_legend: bool) -> None:
        start, stop = future.sequence_offsets[sequence : sequence + 2]
        past_sequence = past_sequences[sequence]
        past_axis, future_axis = _create_forecast_axes(past, past_sequence, future.get_window(start, stop))
        _draw_fan_chart(ax, past_axis, future_axis, column, quantiles[start:stop, column].T, has_legend)
        if sequence_count > 1:
            keys = [str(values[past_sequence]) for values in (past.keys or {}).values()]
            title = style.format_label(", ".join(keys) if keys else f"sequence {past_sequence}")
            ax.text(0.02, 0.98, title, transform=ax.transAxes, va="top", weight="bold", **style.LITERAL_TEXT)

    pairs = list(islice(product(range(sequence_count), indices), max(MAX_DEFAULT_PANELS, len(indices))))
    if (shown_count := pairs[-1][0] + 1) < sequence_count:
        note = f"The first {shown_count} of {sequence_count:,} sequences are shown. {note}"
    panels = [
        partial(draw_panel, sequence=sequence, column=column, has_legend=i == 0)
        for i, (sequence, column) in enumerate(pairs)
    ]
    if sequence_count == 1:
        return FigureSpecification(panels, get_stacked_heights(len(panels)), note=note)
    column_count = len(indices) if len(indices) in (2, 3) else None
    return FigureSpecification(panels, panel_size=(5, 3), column_count=column_count, note=note)


def _plot_components(forecast: Prediction, columns: ColumnSelection) -> FigureSpecification:
    """Plot the forecast of each component, with its interval."""
    axis, means, intervals = TimeAxis(forecast.data), forecast.components, forecast.compute_component_intervals()
    names = list(means)
    indices, note = select_columns(names, columns)

    def draw_component(ax: Axes, name: str) -> None:
        line = axis.draw_line(ax, axis.to_dataset_order(means[name]), color=style.BLUE, linewidth=1.4, zorder=3)
        lower, upper = map(axis.to_dataset_order, intervals[name])
        band = axis.draw_band(ax, lower, upper, style.blend_with_white(style.BLUE, 0.28)[0])
        axis.configure_axes(ax)
        style.set_labels(ax, y=name)
        if name == names[indices[0]]:
            style.add_legend(ax, [line, band], ["mean", "95% interval"])

    panels = [partial(draw_component, name=names[index]) for index in indices]
    return FigureSpecification(panels, get_stacked_heights(len(panels)), note=note)


def _create_forecast_axes(past: SequenceDataset, sequence: int, future: SequenceDataset) -> tuple[TimeAxis, TimeAxis]:
    """Return adjacent axes for the last rows of a sequence of `past` and for the rows that follow them."""
    sequence_start, stop = past.sequence_offsets[sequence : sequence + 2]
    start = max(sequence_start, stop - max(4 * len(future), 60))
    tail = past.get_window(start, stop)
    if tail.times is None and past.index is not None:
        index = past.index[[past.get_row_number(row) for row in range(start, stop)]]
        tail = replace(tail, index=index, source_rows=None)
    times, _ = get_axis_times(tail)
    uses_times = times is not None and get_axis_times(future)[0] is not None
    # If only the past has times, rows are counted from its last one.
    origin = stop - 1 if times is not None else sequence_start or -past.first_row_number
    past_axis = TimeAxis(tail, first_row=start - origin, uses_times=uses_times)
    spacing = np.diff(past_axis.edges)[-1]
    future_axis = TimeAxis(
        future, first_row=stop - origin, uses_times=uses_times, default_spacing=spacing, shows_gaps=False
    )
    if times is not None and not uses_times:
        last_time = np.datetime_as_string(times[-1], "auto") if times.dtype.kind == "M" else f"{times[-1]:.10g}"
        past_axis.label = f"rows after {last_time}"
    return past_axis, future_axis


def _draw_fan_chart(
    ax: Axes, past_axis: TimeAxis, future_axis: TimeAxis, column: int, quantiles: Floats, has_legend: bool
) -> None:
    """Draw one column's past and forecast. `quantiles` has one row for each of `_FORECAST_LEVELS`."""
    observations = draw_observations(ax, past_axis, column)
    median = future_axis.draw_line(ax, quantiles[0], color="#003f66", linewidth=1.5, zorder=3)
    bands = [
        future_axis.draw_band(ax, lower, upper, style.blend_with_white(style.BLUE, strength)[0])
        for lower, upper, strength in zip(quantiles[1::2], quantiles[2::2], _INTERVAL_STRENGTHS.values(), strict=True)
    ]
    past_axis.configure_axes(ax)
    ax.set_xlim(past_axis.edges[0], future_axis.edges[-1])
    if has_legend:
        band_labels = [f"{coverage:.0%}" for coverage in _INTERVAL_STRENGTHS]
        style.add_legend(ax, [observations, median, *bands[::-1]], ["observed", "median", *band_labels[::-1]])


def _select_numeric_columns(dataset: SequenceDataset, columns: ColumnSelection) -> tuple[list[int], str]:
    """Select columns, excluding categorical ones, which have no intervals."""
    indices, note = select_columns(dataset.columns, columns)
    return [index for index in indices if not dataset.levels[index]], note
