"""Plots of how an HMM's states change: the lengths of visits, and seasonal transition probabilities."""

from functools import partial

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes

from latentia.core.arrays import Array, Ints
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.models.hmm import HMM
from latentia.reporting.plots import style
from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification, select_columns
from latentia.transitions.seasonal import Seasonal
from latentia.transitions.semi_markov import SemiMarkov

_MAX_PATHS, _MAX_PATH_CELLS = 50, 1 << 20
_MAX_BINS = 40
_PHASE_COUNT = 200
# The start, the length in hours and the tick format of one period. 1 January 2001 is a Monday.
_CALENDAR_START = np.datetime64("2001-01-01T00:00:00")
_CALENDAR_PERIODS = {"day": (24, "%H:%M"), "week": (7 * 24, "%a"), "year": (365 * 24, "%b")}


def plot_durations(model: HMM, dataset: SequenceDataset, states: ColumnSelection) -> FigureSpecification:
    """Plot each state's distribution of visit lengths, over those of paths that are drawn given the data.

    Parameters
    ----------
    model : HMM
        With constant or semi-Markov transitions.
    dataset : SequenceDataset
    states : str, int, sequence or None
        The states to draw.

    Returns
    -------
    FigureSpecification
    """
    indices, note = select_columns(model.names, states)
    visited, lengths = _sample_visits(model, dataset)
    labels, colors = style.format_state_labels(model), style.get_state_colors(model.n_states)

    def draw_state(ax: Axes, state: int) -> None:
        observed = lengths[visited == state]
        longest = max(np.quantile(observed, 0.995) if len(observed) else 0, 5)
        width = int(np.ceil(longest / _MAX_BINS))
        limits = np.arange(0, int(longest) + 2 * width, width)  # A bin has the lengths above one limit, up to the next.
        centers, counts = limits[1:] - (width - 1) / 2, np.histogram(observed, limits + 0.5)[0]
        ax.bar(centers, counts / max(len(observed), 1), width, color=style.LIGHT_GRAY, edgecolor="white", linewidth=0.5)
        probs = np.diff(_compute_duration_cdf(model, limits)[state])
        ax.plot(centers, probs, color=colors[state], linewidth=1, marker="o", markersize=3)
        ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        style.set_labels(ax, "rows in a visit", "probability", labels[state])

    panels = [partial(draw_state, state=state) for state in indices]
    return FigureSpecification(panels, panel_size=(4.2, 3.2), note=note)


def plot_season(model: HMM, transitions: Seasonal, states: ColumnSelection) -> FigureSpecification:
    """Plot the transition probabilities over one period, with a panel for each origin state.

    Parameters
    ----------
    model : HMM
    transitions : Seasonal
        The model's transitions.
    states : str, int, sequence or None
        The origin states to draw.

    Returns
    -------
    FigureSpecification
    """
    indices, note = select_columns(model.names, states)
    period, phases = transitions.period, np.linspace(0, 1, _PHASE_COUNT, endpoint=False)
    if isinstance(period, str):
        times: Array = _CALENDAR_START + (3600 * _CALENDAR_PERIODS[period][0] * phases).astype("timedelta64[s]")
    else:
        times = period * phases
    matrices, labels = transitions.at(times), style.format_state_labels(model)

    def draw_state(ax: Axes, state: int) -> None:
        for probs, color in zip(matrices[:, state].T, style.get_state_colors(model.n_states), strict=True):
            ax.plot(times, probs, color=color, linewidth=1.8)
        if isinstance(period, str):
            ax.xaxis.set_major_locator(dates.AutoDateLocator(maxticks=8))  # type: ignore[no-untyped-call]
            ax.xaxis.set_major_formatter(dates.DateFormatter(_CALENDAR_PERIODS[period][1]))  # type: ignore[no-untyped-call]
        ax.set(xlim=times[[0, -1]], ylim=(0, 1))
        x_label = f"time of {period}" if isinstance(period, str) else "time within the period"
        style.set_labels(ax, x_label, "P(next state)", f"from {labels[state]}")
        if state == indices[-1]:
            style.add_state_legend(ax, model)

    return FigureSpecification([partial(draw_state, state=state) for state in indices], note=note)


def _sample_visits(model: HMM, dataset: SequenceDataset) -> tuple[Ints, Ints]:
    """Return the state and the length of each visit in posterior paths, except a sequence's first and last visits."""
    rows = dataset.subsample(_MAX_PATH_CELLS, 4).with_rows()
    paths = np.asarray(model.sample_states(rows, n=int(np.clip(_MAX_PATH_CELLS // len(rows), 1, _MAX_PATHS)), seed=0))
    states, is_first_row = paths.ravel(), np.tile(rows.get_start_mask(), len(paths))
    starts = np.flatnonzero(is_first_row | (states != np.roll(states, 1)))
    is_complete = ~(is_first_row[starts[:-1]] | is_first_row[starts[1:]])
    return states[starts[:-1]][is_complete], np.diff(starts)[is_complete]


def _compute_duration_cdf(model: HMM, lengths: Ints) -> Array:
    """Return each state's P(duration ≤ length), with shape (states, lengths)."""
    if not isinstance(model.transitions, SemiMarkov):
        return 1 - model.transitions.get_matrix().diagonal()[:, None] ** lengths
    batch = PackedBatch(SequenceDataset(lengths[:, None] - 1.0, (0,), (None,), np.array([0, len(lengths)])))
    return model.transitions.durations.compute_cdf(batch, batch.values)[:, 0, : len(lengths)]
