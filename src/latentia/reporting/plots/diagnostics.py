"""Diagnostic plots of a fit: residuals, convergence and the ranking of candidates."""

from functools import partial

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
lazy from scipy import special

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import DataError
from latentia.estimation.diagnostics import compute_autocorrelations
from latentia.estimation.uncertainty import get_critical_value
from latentia.inference.results import Residuals, get_column_names
from latentia.reporting.plots import style
from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification, Panel, select_columns
from latentia.reporting.plots.time_axis import TimeAxis
from latentia.reporting.protocols import FitResult, SelectionResult

_MAX_LAG = 30
_MAX_QUANTILE_POINTS = 400
_CRITICAL_VALUE = get_critical_value(0.95)
_BAND_COLOR = style.blend_with_white(style.BLUE, 0.13)[0]


def plot_residuals(residuals: Residuals, columns: ColumnSelection) -> FigureSpecification:
    """Plot residuals over time, against normal quantiles, and as autocorrelations.

    Parameters
    ----------
    residuals : Residuals
        Result of `model.residuals`.
    columns : str, int, sequence of them or None
        Columns to plot.

    Returns
    -------
    FigureSpecification
        Three panels per column.
    """
    if (dataset := residuals.data_source) is None:
        raise DataError("A view or copy of residuals has no data. Plot the result of model.residuals.")
    axis = TimeAxis(dataset)
    indices, note = select_columns(dataset.columns, columns, default_count=3)
    if np.isnan(residuals).all():
        raise DataError("No row has a residual to plot: each is missing or only initializes the model.")
    panels: list[Panel] = []
    for column in indices:
        scores = axis.to_dataset_order(residuals[:, column])
        panels += [
            partial(_draw_residual_series, scores=scores, axis=axis, name=get_column_names(dataset)[column]),
            partial(_draw_normal_quantiles, scores=scores),
            partial(_draw_autocorrelations, scores=scores, sequence_offsets=dataset.sequence_offsets),
        ]
    return FigureSpecification(panels, panel_size=(4.2, 3.1), note=note)


def _draw_residual_series(ax: Axes, scores: Floats, axis: TimeAxis, name: str) -> None:
    ax.axhspan(-_CRITICAL_VALUE, _CRITICAL_VALUE, color=_BAND_COLOR, linewidth=0, zorder=0)
    if axis.is_downsampled:
        axis.draw_line(ax, scores, color=style.GRAY)
        for level in (-_CRITICAL_VALUE, _CRITICAL_VALUE):  # The dense line hides the band.
            ax.axhline(level, color=style.blend_with_white(style.BLUE, 0.4)[0], linewidth=1)
    else:
        axis.draw_line(ax, scores, **style.get_point_style(len(scores)))
    axis.configure_axes(ax)
    style.set_labels(ax, y="normal score", title=f"{style.format_label(name)[:30]}: residuals")


def _draw_normal_quantiles(ax: Axes, scores: Floats) -> None:
    scores = np.sort(scores[np.isfinite(scores)])
    count = len(scores)
    ranks = np.arange(count)
    if count > _MAX_QUANTILE_POINTS:  # Even spacing along the axis keeps every point in the tails.
        lowest = special.ndtri(0.5 / count)
        levels = special.ndtr(np.linspace(lowest, -lowest, _MAX_QUANTILE_POINTS))
        ranks = np.unique(np.rint(levels * count - 0.5).astype(int))
    expected = special.ndtri((ranks + 0.5) / max(count, 1))
    # The order statistics of a uniform sample have beta distributions.
    lower, upper = (special.ndtri(special.betaincinv(ranks + 1, count - ranks, level)) for level in (0.025, 0.975))
    ax.fill_between(expected, lower, upper, color=_BAND_COLOR, linewidth=0)
    ax.plot(expected, expected, color=style.BLUE, linewidth=1)
    ax.plot(expected, scores[ranks], "o", color=style.DARK_GRAY, markersize=2.2)
    style.set_labels(ax, "normal quantile", "residual", "Are they normal?")


def _draw_autocorrelations(ax: Axes, scores: Floats, sequence_offsets: Ints) -> None:
    lags = np.arange(1, max(min(_MAX_LAG, len(scores) // 4), 1) + 1)
    correlations, pair_counts = compute_autocorrelations(scores, sequence_offsets, lags)
    limits = _CRITICAL_VALUE / np.sqrt(np.maximum(pair_counts, 1))
    ax.stairs(limits, np.append(lags - 0.5, lags[-1] + 0.5), baseline=-limits, fill=True, color=_BAND_COLOR, zorder=0)
    colors = [style.VERMILION if is_significant else style.DARK_GRAY for is_significant in abs(correlations) > limits]
    ax.bar(lags, correlations, 0.45, color=colors)
    ax.axhline(0, color=style.GRAY, linewidth=0.6)
    ax.use_sticky_edges = False
    ax.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    style.set_labels(ax, "lag", "autocorrelation", "Are they independent?")


def plot_convergence(fit: FitResult) -> FigureSpecification:
    """Plot the log posterior at each iteration, and its distance from the final value.

    Parameters
    ----------
    fit : FitResult
        Fit to plot.

    Returns
    -------
    FigureSpecification
        Two panels, or only the first if there were few iterations.
    """
    history = fit.history
    remaining_gains = history[-1] - history
    iterations = np.flatnonzero(remaining_gains > 0)
    line_style = style.LineStyle(color=style.BLUE, marker="o" if len(history) < 60 else "", markersize=3.5)

    def draw_history(ax: Axes) -> None:
        ax.plot(history, **line_style)
        ax.ticklabel_format(axis="y", useOffset=False)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, min_n_ticks=1))
        style.set_labels(ax, "update", "log posterior", "Converged" if fit.converged else "Not converged")

    def draw_remaining_gains(ax: Axes) -> None:
        ax.semilogy(iterations, remaining_gains[iterations], **line_style)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, min_n_ticks=1))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.minorticks_off()
        style.set_labels(ax, "update", "nats", "Left to gain")

    panels = [draw_history, draw_remaining_gains] if len(iterations) > 2 else [draw_history]
    return FigureSpecification(panels, panel_size=(5, 3.2))


def plot_selection(selection: SelectionResult) -> FigureSpecification:
    """Plot each candidate's score relative to the best.

    Parameters
    ----------
    selection : SelectionResult
        Result of `lt.select`.

    Returns
    -------
    FigureSpecification
        One panel.
    """
    scores = np.asarray(selection.scores, float)
    differences, ranks = scores - scores[0], np.arange(len(scores))
    is_holdout = selection.criterion == "holdout"

    def draw_panel(ax: Axes) -> None:
        ax.hlines(ranks, 0, differences, color=style.LIGHT_GRAY, linewidth=3, zorder=1)
        ax.scatter(differences, ranks, s=55, c=[style.BLUE] + [style.GRAY] * (len(ranks) - 1), zorder=2)
        for rank, (score, flaw) in enumerate(zip(scores, selection.flaws, strict=True)):
            text = f"{score:,.{4 if is_holdout else 1}f}   {flaw or ('best' if rank == 0 else '')}"
            ax.annotate(text, (differences[rank], rank), (9, 0), textcoords="offset points", va="center", fontsize=9)
        labels = [style.format_label(label) for label in selection.labels]
        ax.set_yticks(ranks, labels, color=style.DARK_GRAY, **style.LITERAL_TEXT)
        finite = differences[np.isfinite(differences)]
        left, right = finite.min(initial=0), finite.max(initial=0)
        extent = right - left or 1
        ax.set(ylim=(len(ranks) - 0.4, -0.6), xlim=(left - 0.04 * extent, right + 0.25 * extent))
        ax.spines["left"].set_visible(False)
        ax.tick_params(axis="y", length=0)
        criterion = "held-out log loss" if is_holdout else selection.criterion.upper()
        style.set_labels(ax, x=f"{criterion}, behind the best")

    return FigureSpecification([draw_panel], panel_size=(7, 1 + 0.36 * len(ranks)))
