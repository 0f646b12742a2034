"""Phase portraits colored by state."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.inference.hmm.results import Decoded, Sample
from latentia.inference.results import get_column_names
from latentia.reporting.plots import style
from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification, select_columns
from latentia.reporting.plots.series import StateResult

_MAX_POINTS = 40_000
_GRID_SIZE = 300  # Cells along each axis, when points are thinned.
_CHUNK_SIZE = 1 << 16


class _Points(NamedTuple):
    x: Floats
    y: Floats
    states: Ints
    axis_labels: list[str]


def plot_portrait(result: StateResult, columns: ColumnSelection) -> FigureSpecification:
    """Plot one column against another, or a single column against its previous value.

    Parameters
    ----------
    result : Filtered, Smoothed, Decoded or Sample
        States and data.
    columns : str, int, sequence of them or None
        One or two numeric columns. Defaults to the first two.

    Returns
    -------
    FigureSpecification
        One panel.
    """
    x, y, states, axis_labels = _extract_points(result, columns)

    def draw_panel(ax: Axes) -> None:
        colors = style.get_state_colors(result.model.n_states)
        _draw_points(ax, x, y, colors[states], size=float(np.clip(600 / math.sqrt(len(x) + 1), 3, 22)))
        style.set_labels(ax, *axis_labels)
        handles = [Line2D([], [], color=color, marker="o", linestyle="") for color in colors]
        style.add_legend(ax, handles, style.format_state_labels(result.model))

    return FigureSpecification([draw_panel], panel_size=(6.6, 5.8))


def create_state_portraits(decoded: Decoded, columns: ColumnSelection, title: str) -> Figure:
    """Draw a phase portrait beside a grid of small ones that each highlight one state.

    Parameters
    ----------
    decoded : Decoded
        State path and data.
    columns : str, int, sequence of them or None
        One or two numeric columns.
    title : str
        Title of the main portrait.

    Returns
    -------
    Figure
        A figure that pyplot does not track.
    """
    x, y, states, (x_label, y_label) = _extract_points(decoded, columns)
    labels = style.format_state_labels(decoded.model)
    colors, column_count = style.get_state_colors(len(labels)), math.ceil(math.sqrt(len(labels)))
    fractions = np.bincount(decoded.states, minlength=len(labels)) / len(decoded.states)
    figure = Figure(figsize=(13, 6), layout="constrained")
    halves = figure.add_gridspec(1, 2, width_ratios=(6, 7))
    main_ax = figure.add_subplot(halves[0])
    grid = halves[1].subgridspec(math.ceil(len(labels) / column_count), column_count)
    _draw_points(main_ax, x, y, colors[states], size=3.5)
    style.apply_axes_style(main_ax)
    style.set_labels(main_ax, x_label, y_label, title)
    for k, label in enumerate(labels):
        ax, state_mask = figure.add_subplot(grid[k]), states == k
        _draw_points(ax, x, y, "#eef0f3", size=5)
        _draw_points(ax, x[state_mask], y[state_mask], colors[k, None], size=2)
        ax.set_axis_off()
        ax.set_title(f"{label} · {fractions[k]:.0%}", fontsize=10, color=style.DARK_GRAY, pad=1, **style.LITERAL_TEXT)
    return figure


def _draw_points(ax: Axes, x: Floats, y: Floats, colors: Floats | str, size: float) -> None:
    ax.scatter(x, y, s=size, c=colors, linewidths=0, rasterized=len(x) > 1000)


def _extract_points(result: StateResult, columns: ColumnSelection) -> _Points:
    dataset = result.data
    if columns is None:
        indices = [index for index, levels in enumerate(dataset.levels) if not levels][:2]
    else:
        indices, _ = select_columns(dataset.columns, columns)
    if len(indices) not in (1, 2) or any(dataset.levels[index] for index in indices):
        raise ModelError(
            t"{'columns':parameter} must select one or two numeric columns for a portrait; got {columns!r}."
        )
    states = result.states if isinstance(result, Decoded | Sample) else result.probs.argmax(axis=1)
    labels = [get_column_names(dataset)[index] for index in indices]
    x, y = dataset.values[:, indices[0]], dataset.values[:, indices[-1]]
    if len(indices) == 1:
        x = np.where(dataset.get_start_mask(), np.nan, np.roll(y, 1))
        labels.insert(0, f"{labels[0]}, a row before")
    x, y = (np.asarray(dataset.to_input_order(values), float) for values in (x, y))
    if len(x) > _MAX_POINTS:
        rows = _select_last_row_per_cell(x, y)
        x, y, states = x[rows], y[rows], states[rows]
    return _Points(x, y, states, labels)


def _select_last_row_per_cell(x: Floats, y: Floats) -> Ints:
    """Return the row that would be drawn on top in each cell of a fine grid, so that thinning keeps every outlier."""
    x_min, y_min = np.fmin.reduce(x), np.fmin.reduce(y)
    x_scale = (_GRID_SIZE - 1) / ((np.fmax.reduce(x) - x_min) or 1)
    y_scale = (_GRID_SIZE - 1) / ((np.fmax.reduce(y) - y_min) or 1)
    last_rows = np.full(_GRID_SIZE**2 + 1, -1)  # The extra cell receives the rows with a missing value.
    for start in range(0, len(x), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        cells = np.floor((x[chunk] - x_min) * x_scale) * _GRID_SIZE + np.floor((y[chunk] - y_min) * y_scale)
        last_rows[np.fmin(cells, _GRID_SIZE**2).astype(np.intp)] = np.arange(start, start + len(cells))
    return np.sort(last_rows[:-1][last_rows[:-1] >= 0])
