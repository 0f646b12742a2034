"""Plots of each state's emission distribution over a histogram of the data."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.emissions.resolution import detect_resolutions
from latentia.inference.results import get_column_names
from latentia.models.hmm import HMM
from latentia.reporting.plots import style
from latentia.reporting.plots.figure import ColumnSelection, FigureSpecification, select_columns

_MAX_HISTOGRAM_ROWS = 1 << 18  # Longer data is subsampled.
_MAX_CONTEXT_ROWS = 2048  # Rows to average over, if the distributions depend on lags or inputs.
_CURVE_POINT_COUNT = 160
_MAX_BINS = 60
_MAX_SYMBOLS = 30
_MAX_LINEAR_RATIO = 20  # Of the largest values to the median. Beyond it, the axis is logarithmic.


class _Quantiles(NamedTuple):
    """Each state's 0.2%, 50% and 99.8% quantiles, as arrays of shape (states, columns)."""

    lower: Floats
    median: Floats
    upper: Floats


@dataclass
class _WeightedEmission:
    """The states' distributions at the rows of a batch, with a weight for each state and row."""

    emission: Emission
    batch: PackedBatch
    weights: Floats  # (states, packed rows)
    is_time_varying: bool

    def compute_cdf(self, column: int, points: Iterable[float], is_strict: bool = False) -> Floats:
        """Return each state's weighted P(y ≤ point), or P(y < point) if `is_strict`, with shape (states, points)."""
        x = np.full(self.batch.values.shape, np.nan)
        probs = []
        for point in points:
            x[column] = np.nextafter(point, -np.inf) if is_strict else point
            probs.append(np.nansum(self.emission.compute_cdf(self.batch, x)[:, column] * self.weights, axis=1))
        return np.array(probs).T

    def compute_quantile(self, level: float) -> Floats:
        """Return each state's quantile at the row where it has the most weight, with shape (states, columns)."""
        quantiles = self.emission.compute_quantile(self.batch, level)
        return quantiles[np.arange(len(quantiles)), :, self.weights.argmax(axis=1) % quantiles.shape[2]]


def plot_densities(model: HMM, dataset: SequenceDataset | None, columns: ColumnSelection) -> FigureSpecification:
    """Plot each state's marginal distribution.

    Parameters
    ----------
    model : HMM
        Model with all parameters set.
    dataset : SequenceDataset or None
        Data to show as a histogram. Each density is then weighted by its state's fraction of the rows, so that
        the sum of the densities should match the histogram.
    columns : str, int, sequence of them or None
        Columns to plot.

    Returns
    -------
    FigureSpecification
        One panel per column.
    """
    emission = model.emission
    if dataset is not None:
        dataset = replace(dataset.subsample(_MAX_HISTOGRAM_ROWS), input_positions=None)
        values = emission.encode_observations(PackedBatch(dataset))[:, : len(dataset)]
        try:
            weighted = _weight_by_occupancy(model, dataset)
        except ModelError:  # The emission has no distribution function.
            return _plot_stacked_histograms(model, dataset, values, columns)
    elif emission.max_lag or emission.input_names:
        raise ModelError("These densities depend on lags or inputs, so they need data. Use lt.plot(fit, 'densities').")
    else:
        names = model.roles.columns or emission.column_names or tuple(range(emission.n_columns or 1))
        dataset = SequenceDataset(np.full((1, len(names)), np.nan), names, (None,) * len(names), np.array([0, 1]))
        batch, values = PackedBatch(dataset), np.empty((len(names), 0))
        weighted = _WeightedEmission(emission, batch, np.eye(1, batch.size).repeat(model.n_states, 0), False)
    indices, note = select_columns(dataset.columns, columns)
    quantiles = _Quantiles(*map(weighted.compute_quantile, (0.002, 0.5, 0.998)))
    if not np.isfinite(quantiles)[:, :, indices].any(axis=(0, 1)).all():
        raise ModelError("These densities depend on the rows, so they need data. Use lt.plot(fit, 'densities').")

    def draw_column(ax: Axes, column: int) -> None:
        _draw_densities(ax, weighted, column, quantiles, values[column][np.isfinite(values[column])])
        style.set_labels(ax, x=get_column_names(dataset)[column])
        if column == indices[0]:
            style.add_state_legend(ax, model)

    panels = [partial(draw_column, column=column) for column in indices]
    return FigureSpecification(panels, panel_size=(5.6, 3.8) if len(panels) == 1 else (5, 3.6), note=note)


def _plot_stacked_histograms(
    model: HMM, dataset: SequenceDataset, values: Floats, columns: ColumnSelection
) -> FigureSpecification:
    """Plot histograms in which each row is divided among the states by its smoothed probabilities."""
    probs = model.smooth(dataset).probs
    indices, note = select_columns(dataset.columns, columns)

    def draw_column(ax: Axes, column: int) -> None:
        observed_mask = np.isfinite(values[column])
        observed = values[column, observed_mask]
        ax.hist(
            np.repeat(observed[:, None], model.n_states, axis=1),
            _align_to_grid(np.histogram_bin_edges(observed, 30), observed).tolist(),
            weights=probs[observed_mask],
            stacked=True,
            color=[*style.get_state_colors(model.n_states)],
        )
        style.set_labels(ax, get_column_names(dataset)[column], "rows")
        if column == indices[0]:
            style.add_state_legend(ax, model)

    specification = FigureSpecification([partial(draw_column, column=column) for column in indices], note=note)
    return specification.with_note("This emission has no distribution function, so the rows are divided by state.")


def _weight_by_occupancy(model: HMM, dataset: SequenceDataset) -> _WeightedEmission:
    emission, subsample = model.emission, dataset.subsample(_MAX_CONTEXT_ROWS)
    batch = PackedBatch(subsample)
    is_time_varying = emission.compute_quantile(batch, 0.5).shape[2] > 1
    if is_time_varying:
        weights = np.where(emission.get_scored_mask(batch), batch.pack_array(model.smooth(subsample).probs), 0)
    else:
        probs = model.smooth(dataset).probs[emission.get_scored_mask(PackedBatch(dataset))[: len(dataset)]]
        batch = PackedBatch(dataset.get_window(0, 1))
        weights = probs.sum(axis=0)[:, None] * np.eye(1, batch.size)
    return _WeightedEmission(emission, batch, weights / max(weights.sum(), 1e-300), is_time_varying)


def _draw_densities(
    ax: Axes, weighted: _WeightedEmission, column: int, quantiles: _Quantiles, observed: Floats
) -> None:
    """Draw one column's histogram and distributions. `observed` is empty for a model without data."""
    column_quantiles = _Quantiles(*(array[:, column] for array in quantiles))
    highest = np.nanmax(column_quantiles.upper)
    atoms = weighted.compute_cdf(column, [highest, 0]) - weighted.compute_cdf(column, [highest, 0], is_strict=True)
    highest_mass, zero_mass = atoms.sum(axis=0)
    # The threshold excludes the mass that floating-point rounding gives to any point of a density.
    is_discrete = bool(highest_mass > 1e-12 and highest % 1 == 0 and not (observed % 1).any())
    omits_zeros = zero_mass > 0 and not is_discrete  # A density cannot show a point mass.
    row_count, notes = len(observed), []
    if omits_zeros:
        notes.append("zeros not drawn")
        if row_count:
            notes[0] += f": {100 * np.mean(observed == 0):.3g}% of rows, {100 * zero_mass:.3g}% in the model"
        observed = observed[observed != 0]

    # On a logarithmic axis the computation runs on the logarithms, and the density is per power of ten.
    is_logarithmic = not is_discrete and _is_skewed(observed, column_quantiles)
    if is_logarithmic:
        floor = observed.min()
        observed = np.log10(observed)
        column_quantiles = _Quantiles(*(np.log10(np.maximum(each, floor)) for each in column_quantiles))
    edges = _compute_bin_edges(observed, column_quantiles, is_discrete)
    grid = edges if is_discrete or weighted.is_time_varying else _compute_curve_grid(edges, column_quantiles)
    points = 10**grid if is_logarithmic else grid
    centers, masses = (grid[1:] + grid[:-1]) / 2, np.diff(weighted.compute_cdf(column, points), axis=1)
    masses[:, omits_zeros & (points[:-1] < 0) & (points[1:] >= 0)] = np.nan
    counts, widths = np.histogram(observed, edges)[0], np.diff(edges)
    heights = counts / max(row_count, 1) / widths
    if row_count:
        ax.bar(edges[:-1], heights, widths, align="edge", color=style.LIGHT_GRAY, edgecolor="white", linewidth=0.5)
    if counts.sum() < len(observed):
        notes.append(f"{100 * (len(observed) - counts.sum()) / row_count:.2g}% of rows off the axis")

    may_be_symbols = is_discrete and np.ptp(edges) <= _MAX_SYMBOLS
    if may_be_symbols and (symbols := _decode_symbols(weighted.emission, column, centers, quantiles.median[0])):
        _draw_bars(ax, centers, masses / np.maximum(weighted.weights.sum(axis=1, keepdims=True), 1e-300), symbols)
    else:
        _draw_curves(ax, centers, masses / np.diff(grid), is_discrete, shows_sum=row_count > 0)
        ax.xaxis.set_major_locator(
            ticker.MaxNLocator("auto", integer=is_discrete or is_logarithmic, steps=[1, 2, 5, 10])
        )
        ax.set_ylim(0, min(ax.get_ylim()[1], 2.5 * heights.max() or np.inf) * (1 + 0.07 * len(notes)))
    ax.text(1, 0.98, "\n".join(notes), transform=ax.transAxes, ha="right", va="top", fontsize=8, color=style.GRAY)
    style.set_labels(ax, y="probability" if is_discrete else "density per decade" if is_logarithmic else "density")
    if is_logarithmic:
        ax.xaxis.set_major_formatter(lambda exponent, _: f"{10.0**exponent:g}")


def _is_skewed(observed: Floats, quantiles: _Quantiles) -> bool:
    """Return whether data and states are positive, and most of the data would fall in a linear axis' first bins."""
    if not (len(observed) and observed.min() > 0 and np.nanmin(quantiles.lower) >= 0):
        return False
    median, highest = np.quantile(observed, [0.5, 0.995])
    return bool(highest > _MAX_LINEAR_RATIO * median)


def _compute_bin_edges(observed: Floats, quantiles: _Quantiles, is_discrete: bool) -> Floats:
    """Return bins that cover each state's median and the data except far outliers, or else the states' range."""
    left, right, bin_count = np.nanmin(quantiles.lower), np.nanmax(quantiles.upper), _MAX_BINS
    if len(observed) and np.ptp(observed):
        left, first_quartile, third_quartile, right = np.quantile(observed, [0.005, 0.25, 0.75, 0.995])
        left, right = min(left, np.nanmin(quantiles.median)), max(right, np.nanmax(quantiles.median))
        margin = max((right - left) / 4, _MAX_SYMBOLS if is_discrete else 0)
        left, right = max(observed.min(), left - margin), min(observed.max(), right + margin)
        # Three quarters of the Freedman-Diaconis width.
        if width := 1.5 * (third_quartile - first_quartile) / len(observed) ** (1 / 3):
            bin_count = int(np.clip((right - left) / width, 15, _MAX_BINS))
    if is_discrete:
        width = np.ceil((right - left + 1) / _MAX_BINS)
        return np.arange(np.floor(left) - 0.5, right + width, width)
    right = right if right > left else left + (abs(left) or 1)
    return _align_to_grid(np.linspace(left, right, bin_count + 1), observed)


def _compute_curve_grid(edges: Floats, quantiles: _Quantiles) -> Floats:
    """Return evenly spaced points, plus points within each state's range so that a narrow density is resolved."""
    points_per_state = min(3 * _CURVE_POINT_COUNT // len(quantiles.lower), _CURVE_POINT_COUNT // 2)
    state_points = np.linspace(quantiles.lower, quantiles.upper, points_per_state)
    state_points = state_points[(state_points > edges[0]) & (state_points < edges[-1])]
    grid = np.union1d(np.linspace(edges[0], edges[-1], _CURVE_POINT_COUNT), state_points)
    return grid[np.append(True, np.diff(grid) > 1e-9 * np.ptp(edges))]


def _align_to_grid(edges: Floats, values: Floats) -> Floats:
    """Return bins like `edges` that each hold the same number of grid points, if `values` are rounded to a grid."""
    if len(values) < 2 or not (resolution := detect_resolutions(values[:, None])[0]):
        return edges
    distinct, counts = np.unique(values, return_counts=True)
    width = resolution * max(np.rint((edges[1] - edges[0]) / resolution), 1)
    origin = distinct[counts.argmax()] - resolution / 2
    first, last = np.floor((edges[0] - origin) / width), np.ceil((edges[-1] - origin) / width)
    return origin + width * np.arange(first, last + 1)


def _decode_symbols(emission: Emission, column: int, points: Floats, valid_row: Floats) -> list[str]:
    """Return a label for each point if the column is text or has at most three values, and otherwise none."""
    rows = np.tile(np.nan_to_num(valid_row), (len(points), 1))
    rows[:, column] = points
    if len(points) > 3 and not isinstance(emission.decode_observations(rows[:1])[0, column], str):
        return []
    return [style.format_label(symbol) for symbol in emission.decode_observations(rows)[:, column]]


def _draw_curves(ax: Axes, x: Floats, curves: Floats, is_discrete: bool, shows_sum: bool) -> None:
    marker_size = 5 if len(x) < 20 else 3
    for curve, color in zip(curves, style.get_state_colors(len(curves)), strict=True):
        if is_discrete:
            ax.plot(x, curve, color=color, linewidth=1, marker="o", markersize=marker_size)
        else:
            ax.plot(x, curve, color=color, linewidth=1.8, marker="")
            ax.fill_between(x, curve, color=color, alpha=0.13, linewidth=0)
    if shows_sum and len(curves) > 1:
        ax.plot(x, curves.sum(axis=0), color=style.DARK_GRAY, linewidth=1, linestyle=(0, (3, 2)))


def _draw_bars(ax: Axes, x: Floats, probs: Floats, symbols: list[str]) -> None:
    """Draw each state's unweighted probabilities side by side, since symbols have no order for a curve."""
    width = 0.7 / len(probs)
    for k, color in enumerate(style.get_state_colors(len(probs))):
        ax.bar(x - 0.35 + k * width, probs[k], 0.9 * width, align="edge", color=color)
    ax.set_xticks(x, symbols, rotation=90 if sum(map(len, symbols)) > 50 else 0, **style.LITERAL_TEXT)
