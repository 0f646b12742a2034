"""Plots of a track with its uncertainty ellipses, and of the regimes of a switching model."""

import math
from dataclasses import replace

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection, LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.inference.continuous_results import Filtered, Smoothed, get_state_names
from latentia.inference.switching.results import (
    SwitchingFiltered,
    SwitchingPrediction,
    SwitchingSmoothed,
    get_regime_labels,
)
from latentia.models.continuous.base import ContinuousModel
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.switching import SwitchingLinear
from latentia.reporting.plots import style
from latentia.reporting.plots.bands import plot_states
from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification, select_columns
from latentia.reporting.plots.time_axis import TimeAxis

_ELLIPSE_RADIUS = math.sqrt(-2 * math.log(0.05))  # Standard deviations that enclose 95% in two dimensions.
_MAX_ELLIPSES = 60
_MAX_POINTS = 20_000
_REGIME_PANEL_HEIGHT = 1.1

type RegimeResult = SwitchingFiltered | SwitchingSmoothed | SwitchingPrediction


def plot_track(result: Filtered | Smoothed, columns: ColumnSelection) -> FigureSpecification:
    """Plot one state against another, with 95% ellipses, the observations of the two, and any regimes as colors.

    Parameters
    ----------
    result : Filtered or Smoothed
    columns : sequence of str or int, or None
        Two states. By default, those that the first two columns measure, or else the first two.

    Returns
    -------
    FigureSpecification
    """
    names, measured = get_state_names(result.model, result.means.shape[1]), _find_measured_states(result.model)
    if columns is None:
        indices = list(measured)[:2] if len(measured) > 1 else list(range(len(names)))[:2]
    else:
        indices = select_columns(names, columns)[0]
    if len(indices) != 2:
        raise ModelError(t"{'columns':parameter} must select two states for a track; got {len(indices)}.")
    dataset, stride = result.data, math.ceil(len(result.means) / _MAX_POINTS)
    positions = dataset.to_input_order(np.arange(len(dataset)))
    rows = positions.argsort()[::stride]  # In time order.
    covariances = result.covariances[np.ix_(rows, indices, indices)]
    is_known = np.isfinite(covariances).all(axis=(1, 2))
    rows, covariances = rows[is_known], covariances[is_known]
    means, sequences = (
        result.means[np.ix_(rows, indices)],
        dataset.sequence_offsets.searchsorted(positions[rows], "right"),
    )
    labels, regimes = ["mean"], np.zeros(len(rows), int)
    if isinstance(result, SwitchingFiltered | SwitchingSmoothed):
        labels, regimes = _format_regime_labels(result), result.probs[rows].argmax(axis=1)
    palette = style.get_state_colors(len(labels))
    axis_names = {index: name for index, j in measured.items() if isinstance(name := dataset.columns[j], str)}

    def draw_track(ax: Axes) -> None:
        handles: list[Artist] = [Line2D([], [], color=color) for color in palette]
        handles.append(Patch(color=style.GRAY, alpha=0.25))
        if all(index in measured for index in indices):
            x, y = (dataset.values[::stride, measured[index]] for index in indices)
            handles += ax.plot(x, y, **style.get_point_style(len(x)) | style.LineStyle(color=style.GRAY, zorder=1))
        is_joined, segments = np.diff(sequences) == 0, np.stack([means[:-1], means[1:]], axis=1)
        ax.add_collection(LineCollection(list(segments[is_joined]), colors=palette[regimes[1:][is_joined]], zorder=3))
        shown = slice(None, None, max(math.ceil(len(rows) / _MAX_ELLIPSES), 1))
        _draw_ellipses(ax, means[shown], covariances[shown], palette[regimes[shown]])
        ax.autoscale_view()
        ax.set_aspect("equal", adjustable="datalim")
        style.set_labels(ax, *(str(axis_names.get(index, names[index])) for index in indices))
        style.add_legend(ax, handles, [*labels, "95% region", "observed"][: len(handles)])

    note = f"One row in {stride} is shown." if stride > 1 else ""
    return FigureSpecification([draw_track], panel_size=(7.5, 6.0), note=note)


def plot_regimes(result: SwitchingFiltered | SwitchingSmoothed, columns: ColumnSelection) -> FigureSpecification:
    """Plot the states over time, above the probabilities of the regimes.

    Parameters
    ----------
    result : SwitchingFiltered or SwitchingSmoothed
    columns : sequence of str or int, or None
        The states to show.

    Returns
    -------
    FigureSpecification
    """
    states, panels = plot_states(result, columns), plot_regime_probabilities(result).panels
    return replace(states, panels=[*states.panels, *panels], heights=[*states.heights, _REGIME_PANEL_HEIGHT])


def plot_regime_probabilities(result: RegimeResult) -> FigureSpecification:
    """Plot the probabilities of the regimes as stacked areas.

    Parameters
    ----------
    result : SwitchingFiltered, SwitchingSmoothed or SwitchingPrediction

    Returns
    -------
    FigureSpecification
    """
    axis, colors = TimeAxis(result.data), style.get_state_colors(len(result.model.regimes))

    def draw_probabilities(ax: Axes) -> None:
        axis.draw_stacked_areas(ax, axis.to_dataset_order(np.asarray(result.probs)), colors)
        axis.configure_axes(ax)
        ax.set_ylim(0, 1)
        style.set_labels(ax, y="probability")
        style.add_legend(ax, [Patch(color=color) for color in colors], _format_regime_labels(result))

    return FigureSpecification([draw_probabilities], [2.2])


def has_planar_position(model: ContinuousModel) -> bool:
    """Test whether a model's first two states are the coordinates x and y, as in `lt.kinematic`.

    Parameters
    ----------
    model : ContinuousModel

    Returns
    -------
    bool
    """
    return tuple(model.names or ())[:2] == ("x", "y")


def _format_regime_labels(result: RegimeResult) -> list[str]:
    prefix = "" if result.model.regime_names else "regime "
    return [style.format_label(prefix + label) for label in get_regime_labels(result.model)]


def _draw_ellipses(ax: Axes, means: Floats, covariances: Floats, colors: Floats) -> None:
    variances, directions = np.linalg.eigh(covariances)
    widths, heights = 2 * _ELLIPSE_RADIUS * np.sqrt(np.maximum(variances, 0)).T
    angles = np.degrees(np.arctan2(directions[:, 1, 0], directions[:, 0, 0]))
    ellipses = EllipseCollection(
        widths, heights, angles, units="xy", offsets=means, offset_transform=ax.transData, color=colors, alpha=0.25,
        linewidths=0.6, zorder=2,
    )  # fmt: skip
    ax.add_collection(ellipses)


def _find_measured_states(model: object) -> dict[int, int]:
    """Map each state that an observed column measures directly to that column."""
    model = model.regimes[0] if isinstance(model, SwitchingLinear) else model
    matrix = model.observation if isinstance(model, GaussianModel) else None
    if not isinstance(matrix, np.ndarray) or matrix.ndim != 2:
        return {}
    return {int(row.argmax()): j for j, row in enumerate(matrix) if np.count_nonzero(row) == 1 == row.max()}
