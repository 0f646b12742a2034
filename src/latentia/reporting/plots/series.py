"""Plots of observations and discrete states over time."""

from functools import partial
from typing import Unpack

import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from latentia.core.arrays import Floats
from latentia.data.dataset import SequenceDataset
from latentia.inference.hmm.results import Decoded, Filtered, Sample, Smoothed
from latentia.inference.results import Prediction, get_column_names
from latentia.reporting.plots import style
from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification, get_stacked_heights, select_columns
from latentia.reporting.plots.time_axis import TimeAxis

_SHADING_STRENGTH = 0.3
_MAX_SYMBOL_TICKS = 24
_MAX_SYMBOL_POINTS = 500
_MAX_SYMBOL_BINS = 120
# Color, line style and width of the most frequent symbols.
_SYMBOL_STYLES = (
    (style.DARK_GRAY, "-", 1.5),
    ("#59626e", "-", 0.8),
    (style.DARK_GRAY, ":", 1.3),
    ("#59626e", "--", 0.9),
)

type StateResult = Filtered | Smoothed | Decoded | Sample


def plot_series(result: StateResult, columns: ColumnSelection) -> FigureSpecification:
    """Plot each column shaded by state, above the state probabilities or the state path.

    Parameters
    ----------
    result : Filtered, Smoothed, Decoded or Sample
        States and data.
    columns : str, int, sequence of them or None
        Columns to plot.

    Returns
    -------
    FigureSpecification
        One panel per column, and one for the states.
    """
    axis, model = TimeAxis(result.data), result.model
    indices, note = select_columns(result.data.columns, columns)
    fractions, label = _compute_state_fractions(axis, result)
    shading, is_angle = fractions, ~np.isnan(model.emission.compute_resultants(model.n_states)[0])
    if not axis.is_downsampled:
        most_probable = np.where(fractions.any(axis=1), fractions.argmax(axis=1), -1)
        shading = axis.compute_state_fractions(most_probable, model.n_states)

    def draw_column(ax: Axes, column: int) -> None:
        colors = style.blend_with_white(style.get_state_colors(model.n_states), _SHADING_STRENGTH)
        axis.draw_stacked_areas(ax, shading, colors, zorder=0.5)
        if is_angle[column] and not axis.is_downsampled:  # A line would cross the panel wherever an angle wraps.
            draw_observations(ax, axis, column, **style.get_point_style(len(axis.dataset)))
        else:
            draw_observations(ax, axis, column)
        if column == indices[0]:
            style.add_state_legend(ax, model)

    panels = [partial(draw_column, column=column) for column in indices]
    panels.append(partial(_draw_state_fractions, axis=axis, fractions=fractions, label=label))
    return FigureSpecification(panels, [*get_stacked_heights(len(indices)), 0.8 if label else 0.22], note=note)


def plot_probabilities(result: StateResult | Prediction) -> FigureSpecification:
    """Plot the state probabilities as stacked areas.

    Parameters
    ----------
    result : Filtered, Smoothed, Decoded, Sample or Prediction
        State probabilities, or a state path.

    Returns
    -------
    FigureSpecification
        One panel.
    """
    axis = TimeAxis(result.data)
    fractions, label = _compute_state_fractions(axis, result)

    def draw_panel(ax: Axes) -> None:
        _draw_state_fractions(ax, axis, fractions, label)
        style.add_state_legend(ax, result.model)

    return FigureSpecification([draw_panel], [2.2])


def draw_observations(ax: Axes, axis: TimeAxis, column: int, **line_style: Unpack[style.LineStyle]) -> Artist:
    """Draw one numeric or categorical column of the data, and configure the panel's axes.

    Parameters
    ----------
    ax : Axes
        Panel to draw in.
    axis : TimeAxis
        Horizontal axis, which holds the data.
    column : int
        Column index.
    **line_style
        Line properties.

    Returns
    -------
    Artist
        Legend handle.
    """
    dataset = axis.dataset
    color = line_style.setdefault("color", style.DARK_GRAY)
    values, levels = dataset.values[:, column], dataset.levels[column]
    axis.configure_axes(ax)
    style.set_labels(ax, y=get_column_names(dataset)[column])
    if not levels:
        return axis.draw_line(ax, values, **line_style)
    if len(dataset) > _MAX_SYMBOL_POINTS:
        return _draw_symbol_frequencies(ax, dataset, column)
    if len(levels) <= _MAX_SYMBOL_TICKS:
        ax.set_yticks(range(len(levels)), [style.format_label(level) for level in levels], **style.LITERAL_TEXT)
    ax.set_ylim(-0.6, len(levels) - 0.4)
    return ax.plot(axis.centers, values, "o", markersize=3 if len(dataset) < 200 else 2, color=color)[0]


def _draw_symbol_frequencies(ax: Axes, dataset: SequenceDataset, column: int) -> Artist:
    """Draw the local frequencies of the most frequent symbols, for data too long to show each symbol."""
    axis, levels = TimeAxis(dataset, bin_count=min(_MAX_SYMBOL_BINS, len(dataset) // 25)), dataset.levels[column] or ()
    frequencies = axis.compute_state_fractions(np.nan_to_num(dataset.values[:, column], nan=-1), len(levels))
    most_frequent = np.sort(np.argsort(-frequencies.sum(axis=0))[: len(_SYMBOL_STYLES)])
    frequencies[~frequencies.any(axis=1)] = np.nan  # The lines break where every row of a bin is missing.
    x, y = (np.insert(values, axis.line_breaks, np.nan, axis=0) for values in (axis.centers, frequencies))
    lines = [
        ax.plot(x, y[:, k], color=color, linestyle=line_style, linewidth=width)[0]
        for k, (color, line_style, width) in zip(most_frequent, _SYMBOL_STYLES, strict=False)
    ]
    labels = [style.format_label(levels[k]) for k in most_frequent]
    ax.add_artist(style.create_legend(ax, lines, labels, loc="upper left", ncols=4, edgecolor="none"))
    ax.margins(y=0.15)
    ax.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    style.set_labels(ax, y=f"share of {get_column_names(dataset)[column]}")
    return lines[0]


def _compute_state_fractions(axis: TimeAxis, result: StateResult | Prediction) -> tuple[Floats, str]:
    """Return each state's fraction of each bin, and the axis label, which is empty for a single path."""
    if isinstance(result, Decoded | Sample):
        return axis.compute_state_fractions(axis.to_dataset_order(result.states, -1), result.model.n_states), ""
    return axis.average_probabilities(axis.to_dataset_order(np.asarray(result.probs), 0.0)), "P(state)"


def _draw_state_fractions(ax: Axes, axis: TimeAxis, fractions: Floats, label: str) -> None:
    axis.draw_stacked_areas(ax, fractions, style.get_state_colors(fractions.shape[1]))
    axis.configure_axes(ax)
    ax.set(ylim=(0, 1), yticks=[0, 1] if label else [])
    ax.spines["left"].set_visible(bool(label))
    style.set_labels(ax, y=label)
