"""Colors, labels and legends. Nothing here changes Matplotlib's global settings."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.legend import Legend
from matplotlib.patches import Patch

from latentia.core.arrays import Floats
from latentia.models.hmm import HMM


class LineStyle(TypedDict, total=False):
    """The properties of a Matplotlib line that plots set."""

    color: str
    linestyle: str
    linewidth: float
    marker: str
    markersize: float
    markeredgewidth: float
    zorder: float


class _TextOptions(TypedDict):
    parse_math: bool
    usetex: bool


DARK_GRAY, GRAY, LIGHT_GRAY = "#22272e", "#6b7480", "#dde1e6"
BLUE, VERMILION = "#0072b2", "#d55e00"
LITERAL_TEXT = _TextOptions(parse_math=False, usetex=False)  # A "$" in a column name does not start a formula.
MAX_LEGEND_ENTRIES = 24

# Six of Okabe and Ito's colors, then six more that are distant from them and from each other, under normal color
# vision and under each of the three kinds of dichromacy.
_PALETTE = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #332277 #dddd88 #661100 #88e5ee #884455 #aabb88"
_INVERSE_GOLDEN_RATIO = 0.6180339887
_MAX_LABEL_LENGTH = 56


def get_state_colors(state_count: int) -> Floats:
    """Return each state's color, which does not depend on the number of states.

    Parameters
    ----------
    state_count : int
        Number of states.

    Returns
    -------
    ndarray of shape (state_count, 4)
        RGBA values.
    """
    extra_colors = colormaps["viridis"](np.arange(1, state_count + 1) * _INVERSE_GOLDEN_RATIO % 1)
    return np.concatenate([to_rgba_array(_PALETTE.split()), extra_colors])[:state_count]


def blend_with_white(colors: str | Floats, strength: float) -> Floats:
    """Lighten colors. Unlike transparency, this leaves no lines where patches meet.

    Parameters
    ----------
    colors : str or ndarray of shape (colors, 4)
        One color, or RGBA values.
    strength : float
        Weight of the color, from 0 for white to 1.

    Returns
    -------
    ndarray of shape (colors, 4)
        RGBA values.
    """
    return 1 - strength * (1 - to_rgba_array(colors))


def get_text_color(background: Floats) -> str:
    """Return a text color that contrasts with a background.

    Parameters
    ----------
    background : ndarray of shape (4,)
        RGBA value.

    Returns
    -------
    str
        Dark gray or white.
    """
    luma = np.dot(background[:3], (0.3, 0.59, 0.11))
    return DARK_GRAY if luma > 0.55 else "white"


def get_point_style(point_count: int) -> LineStyle:
    """Return the style of rows that are drawn as unconnected points.

    Parameters
    ----------
    point_count : int
        Number of points, which determines their size.

    Returns
    -------
    LineStyle
        Line properties.
    """
    size = 3.2 if point_count < 300 else 1.8
    return LineStyle(color=DARK_GRAY, linestyle="", marker="o", markersize=size, markeredgewidth=0)


def format_label(name: object) -> str:
    """Convert a user's name to one short line of printable text.

    Parameters
    ----------
    name : object
        Name of a column, state or symbol.

    Returns
    -------
    str
        The label, truncated with an ellipsis if it is long.
    """
    text = "".join(character if character.isprintable() else " " for character in str(name))
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"


def format_state_labels(model: HMM) -> list[str]:
    """Create a label for each state.

    Parameters
    ----------
    model : HMM
        Model whose states are named or numbered.

    Returns
    -------
    list of str
        Labels in state order.
    """
    return [format_label(name) if isinstance(name, str) else f"state {name}" for name in model.names]


def get_width_inches(ax: Axes) -> float:
    """Return a panel's approximate width, which limits its number of labels.

    Parameters
    ----------
    ax : Axes
        Panel, before layout.

    Returns
    -------
    float
        Width in inches.
    """
    return ax.bbox.width / ax.figure.dpi


def apply_axes_style(ax: Axes) -> None:
    """Remove the top and right spines, and lighten the other spines and the ticks.

    Parameters
    ----------
    ax : Axes
        Panel to style.
    """
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_color("#b6bcc5")
    ax.tick_params(color="#b6bcc5", labelcolor=GRAY, labelsize=9, length=3)
    for axis in (ax.xaxis, ax.yaxis):
        axis.get_offset_text().set(color=GRAY, fontsize=9)


def set_labels(ax: Axes, x: str | None = None, y: str | None = None, title: str | None = None) -> None:
    """Set a panel's axis labels and title.

    Parameters
    ----------
    ax : Axes
        Panel to label.
    x, y, title : str, optional
        Literal text. None leaves a label unchanged.
    """
    if x is not None:
        ax.set_xlabel(format_label(x), color=DARK_GRAY, fontsize=10, **LITERAL_TEXT)
    if y is not None:
        ax.set_ylabel(textwrap.fill(format_label(y), 22), color=DARK_GRAY, fontsize=10, **LITERAL_TEXT)
    if title is not None:
        ax.set_title(format_label(title), loc="left", color=DARK_GRAY, fontsize=10, **LITERAL_TEXT)


def create_legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str], **layout: Any) -> Legend:
    """Create a legend whose labels are literal text.

    Parameters
    ----------
    ax : Axes
        Panel that owns the legend.
    handles : sequence of Artist
        Artists to explain.
    labels : sequence of str
        One label per handle.
    **layout
        Arguments of `Axes.legend`.

    Returns
    -------
    Legend
        The panel's legend.
    """
    # The labels are set afterward, because Matplotlib drops those that start with an underscore.
    legend = ax.legend(handles, ["key"] * len(labels), fontsize=9, **layout)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, color=DARK_GRAY, **LITERAL_TEXT)
    return legend


def add_legend(ax: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Add a legend above a panel, where it hides no data, unless it exceeds `MAX_LEGEND_ENTRIES`.

    Parameters
    ----------
    ax : Axes
        Panel that owns the legend.
    handles : sequence of Artist
        Artists to explain.
    labels : sequence of str
        One label per handle.
    """
    if len(labels) > MAX_LEGEND_ENTRIES:
        return
    entry_width = 0.35 + 0.07 * np.mean([len(label) for label in labels])
    row_count = math.ceil(len(labels) / max(1, int(get_width_inches(ax) / entry_width)))
    column_count = math.ceil(len(labels) / row_count)
    order = sorted(range(len(labels)), key=lambda i: i % column_count)  # Matplotlib fills a legend column by column.
    create_legend(
        ax,
        [handles[i] for i in order],
        [labels[i] for i in order],
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=column_count,
        frameon=False,
        handlelength=1.1,
        handletextpad=0.5,
        columnspacing=1.3,
        borderaxespad=0.2,
        borderpad=0.1,
    )


def add_state_legend(ax: Axes, model: HMM) -> None:
    """Add the legend of the state colors above a panel.

    Parameters
    ----------
    ax : Axes
        Panel that owns the legend.
    model : HMM
        Model whose states are listed.
    """
    add_legend(ax, [Patch(color=color) for color in get_state_colors(model.n_states)], format_state_labels(model))
