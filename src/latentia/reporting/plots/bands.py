"""Plots of continuous states over time, and the uncertainty bands that they share with predictions."""

from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from latentia.core.arrays import Floats
from latentia.inference.continuous_results import Filtered, Sample, Smoothed, get_state_names
from latentia.inference.results import get_column_names
from latentia.models.continuous.linear import LinearGaussian
from latentia.reporting.plots import style
from latentia.reporting.plots.figure import (
    ColumnSelection,
    FigureSpecification,
    Panel,
    get_stacked_heights,
    select_columns,
)
from latentia.reporting.plots.series import draw_observations
from latentia.reporting.plots.time_axis import TimeAxis

_MAX_OBSERVED_PANELS = 3
_WIDTH_SAMPLE_SIZE = 10_000


def plot_states(result: Filtered | Smoothed, columns: ColumnSelection) -> FigureSpecification:
    """Plot the data and each state's mean and band. A column that measures a single state shares its panel.

    Parameters
    ----------
    result : Filtered or Smoothed
        State estimates and data.
    columns : str, int, sequence of them or None
        States to plot.

    Returns
    -------
    FigureSpecification
        Stacked panels.
    """
    axis, groups, table = TimeAxis(result.data), result.get_state_groups(), result.get_columns()
    names = list(groups)
    indices, note = select_columns(names, columns)
    measuring_columns = _find_measuring_columns(result.model, groups)

    def draw_state(ax: Axes, index: int) -> None:
        label = names[index]
        means, deviations = (axis.to_dataset_order(np.asarray(table[key])) for key in (label, f"{label}_sd"))
        handles = {}
        if (column := measuring_columns.get(index)) is not None:
            handles["observed"] = draw_background_observations(ax, axis, column)
            label = ": ".join(dict.fromkeys([get_column_names(axis.dataset)[column], label]))
        known_means = np.where(np.isinf(deviations), np.nan, means)
        handles["mean"] = axis.draw_line(ax, known_means, color=style.BLUE, linewidth=1.4, zorder=3)
        handles["± 2 sd"] = draw_clipped_band(ax, axis, means - 2 * deviations, means + 2 * deviations)
        axis.configure_axes(ax)
        style.set_labels(ax, y=label)
        if index == indices[0]:
            style.add_legend(ax, list(handles.values()), list(handles))

    observed = range(min(len(result.data.columns), _MAX_OBSERVED_PANELS) if columns is None else 0)
    panels: list[Panel] = [
        partial(draw_observations, axis=axis, column=i) for i in observed if i not in measuring_columns.values()
    ]
    panels += [partial(draw_state, index=index) for index in indices]
    return FigureSpecification(panels, get_stacked_heights(len(panels)), note=note)


def plot_sample(sample: Sample, columns: ColumnSelection) -> FigureSpecification:
    """Plot simulated observations and the states that generated them.

    Parameters
    ----------
    sample : Sample
        Simulation, with its observations attached to its dataset.
    columns : str, int, sequence of them or None
        States to plot.

    Returns
    -------
    FigureSpecification
        Stacked panels.
    """
    axis, names = TimeAxis(sample.data), get_state_names(sample.model, sample.states.shape[1])
    indices, note = select_columns(names, columns, default_count=3)

    def draw_state(ax: Axes, index: int) -> None:
        axis.draw_line(ax, axis.to_dataset_order(sample.states[:, index]), color=style.BLUE)
        axis.configure_axes(ax)
        style.set_labels(ax, y=names[index])

    observed = range(min(len(sample.data.columns), _MAX_OBSERVED_PANELS))
    panels: list[Panel] = [partial(draw_observations, axis=axis, column=i) for i in observed]
    panels += [partial(draw_state, index=index) for index in indices]
    return FigureSpecification(panels, get_stacked_heights(len(panels)), note=note)


def draw_background_observations(ax: Axes, axis: TimeAxis, column: int) -> Artist:
    """Draw a column of the data behind an estimate: as points, or as a light line if it is downsampled.

    Parameters
    ----------
    ax : Axes
        Panel to draw in.
    axis : TimeAxis
        Horizontal axis, which holds the data.
    column : int
        Column index.

    Returns
    -------
    Artist
        Legend handle.
    """
    if axis.is_downsampled:
        return draw_observations(ax, axis, column, color="#9aa2ad", zorder=0.9)
    return draw_observations(ax, axis, column, **style.get_point_style(len(axis.dataset)))


def draw_clipped_band(ax: Axes, axis: TimeAxis, lower: Floats, upper: Floats) -> Artist:
    """Draw a band, and limit the vertical range so that its widest rows, as after a diffuse start, are clipped.

    Parameters
    ----------
    ax : Axes
        Panel, in which the lines are already drawn.
    axis : TimeAxis
        Horizontal axis.
    lower, upper : ndarray of shape (rows,)
        Bounds in the dataset's order.

    Returns
    -------
    Artist
        Legend handle.
    """
    bottom, top = ax.dataLim.intervaly
    band = axis.draw_band(ax, lower, upper, style.blend_with_white(style.BLUE, 0.28)[0])
    stride = max(len(lower) // _WIDTH_SAMPLE_SIZE, 1)
    widths = upper[::stride] - lower[::stride]
    if np.isfinite(widths).any() and np.isfinite(top - bottom):
        margin = 2 * np.quantile(widths[np.isfinite(widths)], 0.7)
        bottom = min(bottom, max(ax.dataLim.y0, bottom - margin))
        top = max(top, min(ax.dataLim.y1, top + margin))
        if top > bottom:
            ax.set_ylim(bottom - 0.04 * (top - bottom), top + 0.04 * (top - bottom))
    return band


def _find_measuring_columns(model: object, groups: dict[str, list[int]]) -> dict[int, int]:
    """Map the index of each group of states to a column that measures only that group, or whose level it is."""
    matrix = model.observation if isinstance(model, LinearGaussian) else None
    if not isinstance(matrix, np.ndarray) or matrix.ndim != 2:
        return {}
    return {
        index: column
        for column, row in enumerate(matrix)
        for index, (name, group) in enumerate(groups.items())
        if (row[group] == 1).all() and (name == "level" or np.count_nonzero(row) == len(group))
    }
