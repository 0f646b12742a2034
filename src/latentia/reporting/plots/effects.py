"""Stationary probabilities and emission means against the inputs of an HMM, with confidence bands."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from latentia.core.arrays import Array
from latentia.estimation.hmm.effects import list_effect_inputs
from latentia.models.hmm import HMM
from latentia.reporting.plots import style
from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification, Panel, select_columns
from latentia.reporting.protocols import FitResult

_MAX_PANELS_PER_INPUT = 6


def plot_effects(fit: FitResult, model: HMM, columns: ColumnSelection) -> FigureSpecification:
    """Plot one panel for each input and each quantity that depends on it.

    Parameters
    ----------
    fit, model : FitResult, HMM
        A fit and its model, which has inputs.
    columns : str, int, sequence or None
        The inputs to plot.

    Returns
    -------
    FigureSpecification
    """
    names = list_effect_inputs(model)
    indices, note = select_columns(names, columns, default_count=3)
    panels: list[Panel] = []
    for index in indices:
        table = fit.compute_effect_columns(names[index])
        quantities = list(dict.fromkeys(zip(table["quantity"], table["column"], strict=True)))
        if len(quantities) > _MAX_PANELS_PER_INPUT:
            note += f" {_MAX_PANELS_PER_INPUT} of {len(quantities)} panels are shown for one input."
        for quantity, column in quantities[:_MAX_PANELS_PER_INPUT]:
            row_mask = (table["quantity"] == quantity) & (table["column"] == column)
            curves = [table[key][row_mask].reshape(model.n_states, -1) for key in ("value", "estimate", "low", "high")]
            labels = str(names[index]), f"mean of {column}" if column else quantity
            panels.append(partial(_draw_curves, model=model, curves=curves, labels=labels))
    return FigureSpecification(panels, note=f"95% intervals, with other inputs at their medians. {note}".strip())


def _draw_curves(ax: Axes, model: HMM, curves: list[Array], labels: tuple[str, str]) -> None:
    for color, values, estimates, low, high in zip(style.get_state_colors(model.n_states), *curves, strict=True):
        if values.dtype.kind == "U":  # The levels of a categorical input have no order.
            positions = np.arange(len(values))
            ax.vlines(positions, low, high, color=color, alpha=0.4, linewidth=4)
            ax.plot(positions, estimates, "o", color=color)
            ax.set_xticks(positions, [style.format_label(value) for value in values], **style.LITERAL_TEXT)
        else:
            ax.fill_between(values, low, high, color=color, alpha=0.2, linewidth=0)
            ax.plot(values, estimates, color=color, marker="o" if len(values) < 10 else "")
    style.set_labels(ax, *labels)
    style.add_state_legend(ax, model)
