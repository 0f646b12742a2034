"""Trace and density plots of a posterior."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from latentia.core.arrays import Floats
from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification, select_columns
from latentia.reporting.registry import Plots

_MAX_DEFAULT_ENTRIES = 12

type _Drawer = Callable[[str, Floats, Axes], None]


def list_posterior_plots(draws: Mapping[str, Floats]) -> Plots:
    """List the plots of a posterior. Their `columns` argument selects entries.

    Parameters
    ----------
    draws : mapping of str to ndarray of shape (chains, draws)
        The draws of each entry.

    Returns
    -------
    Plots
    """
    return {
        "trace": partial(_plot_entries, draws, [_draw_density, _draw_trace]),
        "density": partial(_plot_entries, draws, [_draw_density]),
    }


def _plot_entries(draws: Mapping[str, Floats], drawers: list[_Drawer], columns: ColumnSelection) -> FigureSpecification:
    names = sorted(draws, key=lambda name: name.startswith(("initial.", "transitions.")))  # These can fill the figure.
    indices, note = select_columns(names, columns, _MAX_DEFAULT_ENTRIES)
    panels = [partial(draw, names[index], draws[names[index]]) for index in indices for draw in drawers]
    return FigureSpecification(panels, panel_size=(4.5, 1.8), column_count=2 if len(drawers) > 1 else None, note=note)


def _draw_density(name: str, draws: Floats, ax: Axes) -> None:
    low, high = np.quantile(draws, [0.001, 0.999])
    edges = np.linspace(low, high, 31)
    for chain in draws:
        ax.stairs(np.histogram(chain, edges)[0] / (len(chain) * np.diff(edges)), edges)
    ax.set(xlabel=name.replace("$", r"\$"), ylabel="density")


def _draw_trace(name: str, draws: Floats, ax: Axes) -> None:
    ax.plot(draws.T, linewidth=0.4, alpha=0.7)
    ax.set(xlabel="draw")
