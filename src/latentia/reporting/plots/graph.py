"""Plots of transition probabilities, as a directed graph or a heat map."""

from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.patches import Circle, FancyArrowPatch

from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.models.hmm import HMM
from latentia.reporting.plots import style
from latentia.reporting.plots.figure import FigureSpecification
from latentia.transitions.semi_markov import SemiMarkov

_MAX_NODES = 12
_MAX_LABELED_NODES = 8
_MAX_ARROWS = 36
_MAX_LABELED_ARROWS = 12
_MAX_PAIR_PROBABILITIES = 1 << 22


def plot_transitions(model: HMM, dataset: SequenceDataset | None) -> FigureSpecification:
    """Plot the transition matrix, or its mean over the data if it varies with time.

    Parameters
    ----------
    model : HMM
        Model with all parameters set.
    dataset : SequenceDataset or None
        Data, which time-varying transitions require.

    Returns
    -------
    FigureSpecification
        One panel.
    """
    title: str | None
    if isinstance(model.transitions, SemiMarkov):  # The Markov chain with the same jumps and mean durations.
        exit_probs, title = 1 / model.dwell_times()[:, None], "mean per row"
        matrix = exit_probs * model.transitions.matrix + (1 - exit_probs) * np.eye(model.n_states)
    elif not model.transitions.is_time_varying:
        matrix, title = model.transitions.get_matrix(), None
    elif dataset is None:
        raise ModelError("These transitions vary with time, so they need data. Use lt.plot(fit, 'transitions').")
    else:
        row_count = max(_MAX_PAIR_PROBABILITIES // model.n_states**2, 64)
        subsample = replace(dataset.subsample(row_count), input_positions=None)
        expected_counts = np.asarray(model.smooth(subsample, pairs=True).pair_probs).sum(axis=0)
        matrix, title = _normalize_rows(expected_counts), "mean over the data"
    draw_panel, note = _draw_heat_map, ""
    if model.n_states <= _MAX_NODES:
        draw_panel = _draw_graph
        largest_omitted = matrix[~_get_arrow_mask(matrix) & ~np.eye(len(matrix), dtype=bool)].max(initial=0)
        if largest_omitted > 1e-4:
            note = f"Transitions with no arrow have probabilities up to {largest_omitted:.2g}."
    size = (5.0, 3.6) if model.n_states <= 3 else (5.4, 5.0)
    return FigureSpecification(
        [partial(draw_panel, matrix=matrix, model=model, title=title)], panel_size=size, note=note
    )


def _draw_graph(ax: Axes, matrix: Floats, model: HMM, title: str | None) -> None:
    """Draw the states on a circle, with their self-transition probabilities and an arrow for each transition."""
    state_count, colors = len(matrix), style.get_state_colors(len(matrix))
    first_angle = {2: np.pi, 4: np.pi / 2 + np.pi / 4}.get(state_count, np.pi / 2)
    angles = first_angle - 2 * np.pi * np.arange(state_count) / state_count
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    centers = directions if state_count > 1 else np.zeros((1, 2))
    radius = min(0.3 if state_count > 2 else 0.36, 0.62 * np.sin(np.pi / max(state_count, 2)))
    nodes = [Circle(tuple(centers[k]), radius, color=colors[k], linewidth=0, zorder=3) for k in range(state_count)]
    for k, label in enumerate(style.format_state_labels(model)):
        ax.add_patch(nodes[k])
        text, font_size = _format_probability(matrix[k, k]), 8
        if state_count <= _MAX_LABELED_NODES:
            text, font_size = f"stay\n{text}", 9
        ax.annotate(
            text, centers[k], color=style.get_text_color(colors[k]), fontsize=font_size, ha="center", va="center"
        )
        direction = directions[k] if state_count > 4 else np.array([0, 1 if directions[k, 1] > -0.1 else -1])
        ax.annotate(
            label,
            centers[k] + direction * (radius + 0.06),
            color=style.DARK_GRAY,
            fontsize=10,
            ha="left" if direction[0] > 0.3 else "right" if direction[0] < -0.3 else "center",
            va="bottom" if direction[1] > 0.3 else "top" if direction[1] < -0.3 else "center",
            **style.LITERAL_TEXT,
        )
    _draw_arrows(ax, matrix, nodes, centers, colors)
    (left, bottom), (right, top) = centers.min(axis=0) - radius - 0.22, centers.max(axis=0) + radius + 0.22
    ax.set(xlim=(min(left, -1), max(right, 1)), ylim=(min(bottom, -0.8), max(top, 0.8)), aspect="equal")
    ax.set_axis_off()
    style.set_labels(ax, title=title)


def _draw_arrows(ax: Axes, matrix: Floats, nodes: list[Circle], centers: Floats, colors: Floats) -> None:
    state_count = len(matrix)
    off_diagonal = matrix * (1 - np.eye(state_count))
    pairs = np.argwhere(_get_arrow_mask(matrix))
    curvature = 0.3 if state_count == 2 else 0.16
    label_fraction = 0.5 if state_count <= 3 else 0.36  # Of the distance along an arrow.
    for i, j in pairs:
        weight = np.sqrt(off_diagonal[i, j] / off_diagonal.max())
        arrow = FancyArrowPatch(
            centers[i],
            centers[j],
            patchA=nodes[i],
            patchB=nodes[j],
            shrinkA=3,
            shrinkB=4,
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={-curvature}",
            mutation_scale=8 + 8 * weight,
            linewidth=0.4 + 2.8 * weight,
            color=colors[i],
            zorder=1 + weight,
        )
        ax.add_patch(arrow)
        if len(pairs) <= _MAX_LABELED_ARROWS and state_count <= _MAX_LABELED_NODES:
            chord = centers[j] - centers[i]
            # The arrow is a quadratic Bézier curve.
            displacement = 2 * label_fraction * (1 - label_fraction) * curvature * np.array([-chord[1], chord[0]])
            ax.annotate(
                _format_probability(off_diagonal[i, j]),
                centers[i] + label_fraction * chord + displacement,
                color=style.DARK_GRAY,
                fontsize=9,
                ha="center",
                va="center",
                bbox={"boxstyle": "round,pad=0.18", "facecolor": "white", "edgecolor": "none"},
            )


def _draw_heat_map(ax: Axes, matrix: Floats, model: HMM, title: str | None) -> None:
    image = ax.imshow(matrix, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    colorbar = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.035, 1)), label="probability")
    colorbar.ax.spines["outline"].set_visible(False)
    if len(matrix) <= style.MAX_LEGEND_ENTRIES:
        labels = [style.format_label(name) for name in model.names]
        rotation = 90 if max(map(len, labels)) > 2 else 0
        ax.set_xticks(range(len(labels)), labels, rotation=rotation, **style.LITERAL_TEXT)
        ax.set_yticks(range(len(labels)), labels, **style.LITERAL_TEXT)
    style.set_labels(ax, "to state", "from state", title)


def _get_arrow_mask(matrix: Floats) -> Bools:
    """Select up to `_MAX_ARROWS` transitions that each have at least 0.1% of their state's exit probability."""
    exit_fractions = _normalize_rows(matrix * (1 - np.eye(len(matrix))))
    return exit_fractions >= max(1e-3, float(np.sort(exit_fractions, axis=None)[-_MAX_ARROWS:][0]))


def _normalize_rows(matrix: Floats) -> Floats:
    return matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1e-300)


def _format_probability(probability: float) -> str:
    """Format a probability with enough digits to distinguish it from 0 and 1."""
    if probability < 0.1:
        return f"{probability:.2g}" if probability > 1e-12 else "0"
    if probability >= 1 - 1e-6:
        return "1"
    return f"{probability:.{max(2, int(-np.log10(1 - probability)) + 1)}f}"
