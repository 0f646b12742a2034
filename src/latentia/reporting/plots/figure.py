"""`FigureSpecification`: a plot's panels and their layout, independent of any Matplotlib figure."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import override

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
lazy from matplotlib import pyplot

from latentia.core.errors import ModelError
from latentia.data.roles import Name, format_names
from latentia.reporting.plots.style import apply_axes_style

MAX_DEFAULT_PANELS = 6

type Panel = Callable[[Axes], object]
type ColumnSelection = Name | Sequence[Name] | None  # Names or indices. None selects the first few.


class NotebookFigure(Figure):
    """A figure that a notebook displays once, although it is both a cell's value and an open pyplot figure."""

    @override
    def _repr_html_(self) -> str | None:
        if "inline" in matplotlib.get_backend():
            pyplot.close(self)
        return super()._repr_html_()


@dataclass
class FigureSpecification:
    """Panels that are ready to be drawn, and their layout. Lengths are in inches.

    Attributes
    ----------
    panels : sequence of callable
        Functions that each draw in one axes, with the main panel first.
    heights : sequence of float
        Height of each panel, if they are stacked over a shared time axis. If empty, the panels form a grid.
    width : float
        Width of stacked panels.
    panel_size : tuple of float
        Width and height of a panel in a grid.
    column_count : int, optional
        Panels per row of a grid.
    note : str
        Footnote that states what the plot omits.
    """

    panels: Sequence[Panel]
    heights: Sequence[float] = ()
    _: KW_ONLY
    width: float = 10
    panel_size: tuple[float, float] = (5.0, 3.6)
    column_count: int | None = None
    note: str = ""

    def with_note(self, note: str) -> FigureSpecification:
        """Append to the footnote.

        Parameters
        ----------
        note : str
            Sentence to append. It may be empty.

        Returns
        -------
        FigureSpecification
            A copy.
        """
        return replace(self, note=f"{self.note} {note}".strip())

    def create_figure(self, figure_factory: Callable[..., Figure] = Figure) -> Figure:
        """Draw all panels on a new figure.

        Parameters
        ----------
        figure_factory : callable, optional
            Takes the arguments of `Figure`. The default creates a figure that pyplot does not track.

        Returns
        -------
        Figure
            The new figure.
        """
        panel_count, is_stacked = len(self.panels), bool(self.heights)
        column_count = self.column_count or (1 if is_stacked else {1: 1, 2: 2, 4: 2}.get(panel_count, 3))
        row_count = math.ceil(panel_count / column_count)
        if is_stacked:
            size = (self.width, sum(self.heights) + 0.8)
        else:
            size = (self.panel_size[0] * column_count, self.panel_size[1] * row_count)
        figure = figure_factory(figsize=size, layout="constrained")
        axes = figure.subplots(
            row_count, column_count, sharex=is_stacked, height_ratios=self.heights or None, squeeze=False
        ).ravel()
        for ax in axes[panel_count:]:
            ax.remove()
        self.draw_panels(axes[:panel_count])
        if is_stacked:
            for ax in axes[:-1]:
                ax.set_xlabel("")
                ax.xaxis.get_offset_text().set_visible(False)
            figure.align_ylabels()
        if self.note:
            figure.supxlabel(self.note, x=0.995, ha="right", fontsize=8, color="0.45")
        return figure

    def draw_panels(self, axes: Iterable[Axes]) -> None:
        """Draw the leading panels in existing axes.

        Parameters
        ----------
        axes : iterable of Axes
            One axes per panel. Surplus panels are omitted.
        """
        for draw_panel, ax in zip(self.panels, axes, strict=False):
            apply_axes_style(ax)
            draw_panel(ax)


def get_stacked_heights(panel_count: int) -> list[float]:
    """Return the heights of equal panels over a shared time axis.

    Parameters
    ----------
    panel_count : int
        Number of panels.

    Returns
    -------
    list of float
        Heights in inches.
    """
    return [3.0 if panel_count == 1 else 1.9 if panel_count < 4 else 1.5] * panel_count


def select_columns(
    names: Sequence[Name], selection: ColumnSelection, default_count: int = MAX_DEFAULT_PANELS
) -> tuple[list[int], str]:
    """Resolve the `columns` argument of `lt.plot`.

    Parameters
    ----------
    names : sequence of str or int
        Names of the available columns.
    selection : str, int, sequence of them or None
        Requested names or indices.
    default_count : int, optional
        Number of leading columns to select if `selection` is None.

    Returns
    -------
    indices : list of int
        Indices of the selected columns.
    note : str
        Footnote if the default selection omits columns, and otherwise an empty string.
    """
    if selection is None:
        if len(names) <= default_count:
            return list(range(len(names))), ""
        note = f"The first {default_count} of {len(names)} are shown. Choose others with columns=."
        return list(range(default_count)), note
    indices = []
    for name in np.array(selection, object).ravel():
        if name not in names and name not in range(len(names)):
            raise ModelError(t"There is no column {name:column} to plot. The columns are {format_names(names)}.")
        indices.append(names.index(name) if name in names else int(name))
    if not indices:
        raise ModelError(t"{'columns':parameter} must name at least one column, or be omitted; got {selection!r}.")
    return indices, ""
