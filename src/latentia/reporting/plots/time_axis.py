"""`TimeAxis`: the horizontal axis of a series, and the downsampling of any number of rows to pixel resolution."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Unpack

import numpy as np
from matplotlib import dates, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from latentia.core.arrays import Array, Floats, Ints
from latentia.data.dataset import SequenceDataset
from latentia.data.times import get_index_times
from latentia.reporting.plots.style import LineStyle, get_width_inches, set_labels

_DEFAULT_BIN_COUNT = 1500  # About the width of a printed panel, in pixels.
_MAX_MARKED_SEQUENCES = 200
_MAX_REGULAR_LENGTHS = 12
_MIN_REGULAR_FRACTION = 0.6  # Of spacings within 10% of their median.
_SPACING_SAMPLE_SIZE = 10_000


class TimeAxis:
    """The horizontal positions of a dataset's rows: their times if these never decrease, and otherwise their indices.

    Long data is divided into bins narrower than a pixel. A line keeps each bin's first, minimum, maximum and last
    value, so it covers the same pixels as the full line.

    Parameters
    ----------
    dataset : SequenceDataset
        Rows in memory.
    first_row : int, optional
        Position of the first row on an axis of indices. Defaults to its index in the input.
    uses_times : bool, default True
        Whether to use the dataset's times, if it has suitable ones.
    bin_count : int, optional
        Number of bins for data with more than twice as many rows.
    default_spacing : float, default 1
        Width of a row if there is only one.
    shows_gaps : bool, default True
        Whether unusually long intervals between rows stay blank.

    Attributes
    ----------
    centers, edges : ndarray of shapes (bins,) and (bins + 1,)
        Positions of the bins, which are single rows unless `is_downsampled`.
    line_breaks : ndarray of int
        Indices of the bins that start a sequence or follow a gap.
    """

    def __init__(
        self,
        dataset: SequenceDataset,
        *,
        first_row: int | None = None,
        uses_times: bool = True,
        bin_count: int = _DEFAULT_BIN_COUNT,
        default_spacing: float = 1,
        shows_gaps: bool = True,
    ) -> None:
        row_count, offsets = len(dataset), dataset.sequence_offsets
        self.dataset = dataset
        self.is_downsampled = row_count > 2 * bin_count
        self._first_row = dataset.first_row_number if first_row is None else first_row
        self._times, self.label = get_axis_times(dataset) if uses_times else (None, "")
        if self._times is None:
            self.label = "row" if len(offsets) == 2 else "row, sequence by sequence"

        marked_starts = offsets[1:-1] if len(offsets) <= _MAX_MARKED_SEQUENCES else offsets[:0]
        if self.is_downsampled:
            self._bin_starts = np.union1d(_compute_bin_starts(row_count, self._times, bin_count), marked_starts)
        else:
            self._bin_starts = np.arange(row_count)
        self._bin_last_rows = np.append(self._bin_starts[1:], row_count) - 1
        self._sequence_start_bins = self._bin_starts.searchsorted(marked_starts)

        left, right = self._get_positions(self._bin_starts), self._get_positions(self._bin_last_rows)
        spacings = left[1:] - right[:-1]
        half_spacing = (np.median(spacings[spacings > 0]) if (spacings > 0).any() else default_spacing) / 2
        self.centers = (left + right) / 2
        self.edges = np.concatenate([left[:1] - half_spacing, right[:-1] + spacings / 2, right[-1:] + half_spacing])

        is_gap = np.zeros(len(spacings), bool)
        if shows_gaps and self._times is not None and row_count > 1:
            bin_width = (right[-1] - left[0]) / bin_count if self.is_downsampled else 0
            is_gap = spacings > max(_compute_gap_threshold(row_count, self._get_positions), bin_width)
        # Each gap has the index of the bin after it, and the extent that stays blank.
        self._gap_bins = np.flatnonzero(is_gap) + 1
        self._gap_starts, self._gap_ends = right[:-1][is_gap] + half_spacing, left[1:][is_gap] - half_spacing
        sequence_starts = self._sequence_start_bins if self.is_downsampled else offsets[1:-1]
        self.line_breaks = np.union1d(sequence_starts, self._gap_bins)

    def to_dataset_order(self, values: Array, fill_value: float = np.nan) -> Array:
        """Reorder a per-row result from the input's order to the dataset's.

        Parameters
        ----------
        values : ndarray of shape (input rows, ...)
            Result.
        fill_value : float, optional
            Value at the time steps that the input skips.

        Returns
        -------
        ndarray of shape (rows, ...)
            The values along the axis.
        """
        if self.dataset.input_positions is None:
            return values
        reordered = np.full((len(self.dataset), *values.shape[1:]), fill_value)
        reordered[self.dataset.input_positions] = values
        return reordered

    def configure_axes(self, ax: Axes) -> None:
        """Set a panel's horizontal ticks, limits and label, and mark the sequence boundaries.

        Parameters
        ----------
        ax : Axes
            Panel to configure.
        """
        tick_count = int(np.clip(1.3 * get_width_inches(ax), 3, 10))
        if self._times is None:
            if self.edges[-1] >= 1e5:  # Long numbers need more space.
                tick_count = 2 * tick_count // 3
            ax.xaxis.set_major_locator(ticker.MaxNLocator(tick_count, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
            ax.xaxis.set_major_formatter("{x:,.0f}")
        elif self._times.dtype.kind == "M":
            ax.xaxis_date()
            locator = dates.AutoDateLocator(minticks=3, maxticks=max(tick_count + 2, 7))  # type: ignore[no-untyped-call]
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        if len(self._sequence_start_bins):
            boundaries = self.edges[self._sequence_start_bins]
            ax.vlines(boundaries, 0, 1, transform=ax.get_xaxis_transform(), color="white", linewidth=1.5, zorder=1.6)
            ax.vlines(boundaries, 0, 1, transform=ax.get_xaxis_transform(), color="0.5", linewidth=0.5, zorder=1.7)
        ax.set_xlim(self.edges[0], self.edges[-1])
        set_labels(ax, x=self.label)

    def draw_line(self, ax: Axes, values: Array, **line_style: Unpack[LineStyle]) -> Artist:
        """Draw a line that breaks at missing values, gaps and sequence boundaries. An isolated row becomes a point.

        Parameters
        ----------
        ax : Axes
            Panel to draw in.
        values : ndarray of shape (rows,)
            Values in the dataset's order.
        **line_style
            Line properties, which must include `color`.

        Returns
        -------
        Artist
            The line.
        """
        x, y, points_per_bin = self.centers, values, 1
        if self.is_downsampled:
            minima, maxima = np.fmin.reduceat(values, self._bin_starts), np.fmax.reduceat(values, self._bin_starts)
            points_per_bin = 4
            x = np.repeat(x, points_per_bin)
            y = np.column_stack([values[self._bin_starts], minima, maxima, values[self._bin_last_rows]]).ravel()
        x, y = (np.insert(np.asarray(array, float), self.line_breaks * points_per_bin, np.nan) for array in (x, y))
        line_style.setdefault("linewidth", 0.5 if len(x) > 1500 else 0.8 if len(x) > 300 else 1.2)
        segment_indices = np.cumsum(np.isnan(y))
        is_visible_step = np.hypot(np.diff(x, prepend=np.nan), np.diff(y, prepend=np.nan)) > 0
        is_isolated = np.isfinite(y) & (np.bincount(segment_indices, is_visible_step)[segment_indices] == 0)
        if is_isolated.any():
            ax.plot(x[is_isolated], y[is_isolated], ".", markersize=2.5, color=line_style["color"])
        return ax.plot(x, y, **line_style)[0]

    def draw_band(self, ax: Axes, lower: Array, upper: Array, color: Floats) -> Artist:
        """Fill the area between two series, using the extremes of each bin.

        Parameters
        ----------
        ax : Axes
            Panel to draw in.
        lower, upper : ndarray of shape (rows,)
            Bounds in the dataset's order.
        color : ndarray of shape (4,)
            RGBA value.

        Returns
        -------
        Artist
            The filled area.
        """
        x = self.centers
        lower, upper = np.fmin.reduceat(lower, self._bin_starts), np.fmax.reduceat(upper, self._bin_starts)
        if len(x) == 1:
            x, lower, upper = self.edges, lower.repeat(2), upper.repeat(2)
        # Beside a gap the band extends by half a row's width, so that an isolated row's band is visible.
        gaps, blanks = self._gap_bins, np.full(len(self.line_breaks), np.nan)
        indices = np.concatenate([gaps, self.line_breaks, gaps])
        x = np.insert(x, indices, np.concatenate([self._gap_starts, blanks, self._gap_ends]))
        lower, upper = (
            np.insert(bound, indices, np.concatenate([bound[gaps - 1], blanks, bound[gaps]]))
            for bound in (lower, upper)
        )
        return ax.fill_between(x, lower, upper, linewidth=0, color=color)

    def draw_stacked_areas(self, ax: Axes, fractions: Floats, colors: Floats, zorder: float = 1) -> None:
        """Divide a panel's height among the states in each bin, with state 0 at the bottom.

        Parameters
        ----------
        ax : Axes
            Panel to draw in.
        fractions : ndarray of shape (bins, states)
            Fraction of the height for each state.
        colors : ndarray of shape (states, 4)
            RGBA values.
        zorder : float, default 1
            Drawing order.
        """
        edges = self.edges.copy()
        edges[self._gap_bins] = self._gap_ends
        edges = np.insert(edges, self._gap_bins, self._gap_starts)
        fractions = np.insert(fractions, self._gap_bins, 0, axis=0)
        tops = np.pad(fractions.cumsum(axis=1), ((0, 1), (0, 0)))
        for k in np.flatnonzero(fractions.any(axis=0))[::-1]:
            # Each area extends down behind those of the lower states, so that no background shows between them.
            changes = np.flatnonzero(np.append(np.diff(tops[:-1, k], prepend=-1), 1))
            area = ax.fill_between(
                edges[changes],
                tops[changes, k],
                step="post",
                color=colors[k],
                linewidth=0,
                transform=ax.get_xaxis_transform(),
                zorder=zorder,
            )
            area.set_in_layout(False)

    def average_probabilities(self, probs: Floats) -> Floats:
        """Average state probabilities over each bin.

        Parameters
        ----------
        probs : ndarray of shape (rows, states)
            Probabilities in the dataset's order, which are zero at skipped time steps.

        Returns
        -------
        ndarray of shape (bins, states)
            Mean probabilities, which are zero in an empty bin.
        """
        if not self.is_downsampled:
            return probs
        return _normalize_rows(np.array([np.ones(len(rows)) @ rows for rows in self._split_bins(probs)]))

    def compute_state_fractions(self, states: Array, state_count: int) -> Floats:
        """Compute the fraction of each bin's rows in each state.

        Parameters
        ----------
        states : ndarray of shape (rows,)
            State indices in the dataset's order, or -1 for no state.
        state_count : int
            Number of states.

        Returns
        -------
        ndarray of shape (bins, state_count)
            Fractions, which are zero in an empty bin.
        """
        if not self.is_downsampled:
            return (states[:, None] == np.arange(state_count)).astype(float)
        counts = [np.bincount(rows.astype(np.intp) + 1, minlength=state_count + 1) for rows in self._split_bins(states)]
        return _normalize_rows(np.array(counts)[:, 1:])

    def _split_bins(self, values: Array) -> Iterator[Array]:
        return (values[start:stop] for start, stop in pairwise([*self._bin_starts.tolist(), len(self.dataset)]))

    def _get_positions(self, rows: Ints) -> Array:
        if self._times is None:
            return rows + float(self._first_row)
        times = self._times[rows]
        return dates.date2num(times) if times.dtype.kind == "M" else times.astype(float)  # type: ignore[no-untyped-call]


def get_axis_times(dataset: SequenceDataset) -> tuple[Array | None, str]:
    """Return the times for a horizontal axis, from the time column or else from a pandas index.

    Parameters
    ----------
    dataset : SequenceDataset
        Rows in memory.

    Returns
    -------
    times : ndarray of shape (rows,) or None
        Nondecreasing numbers or dates, or None if the dataset has none.
    label : str
        Axis label.
    """
    name: object = dataset.label_time_name or dataset.roles.time
    times, name = (dataset.times, name) if dataset.times is not None else _get_times_from_index(dataset)
    if times is None or times.dtype.kind not in "Mfiu" or (len(times) > 1 and times[0] == times[-1]):
        return None, ""
    if len(decreases := np.flatnonzero(times[1:] < times[:-1])):
        if np.isin(decreases + 1, dataset.sequence_offsets).any():
            return None, ""
        # Within a sequence, only the end of daylight saving time sets the clock back.
        times = np.maximum.accumulate(times)
    if isinstance(name, str):
        return times, name
    return times, "" if times.dtype.kind == "M" else "time"


def _get_times_from_index(dataset: SequenceDataset) -> tuple[Array | None, object]:
    """Return the values and name of a pandas index, unless it is the default row numbering."""
    index = dataset.index
    if index is None or (type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)):
        return None, None
    index = index if dataset.source_rows is None else index[dataset.source_rows]
    if not index.is_monotonic_increasing or (times := get_index_times(index)) is None:
        return None, None
    return times, index.name or (None if times.dtype.kind == "M" else "index")


def _compute_gap_threshold(row_count: int, get_positions: Callable[[Ints], Array]) -> float:
    """Return the spacing above which rows are separated by a gap.

    One absent row of an evenly spaced series exceeds it. A weekend between business days does not, and neither do
    the usual spacings of an irregular series.
    """
    if row_count > _SPACING_SAMPLE_SIZE:
        rows = np.random.default_rng(0).integers(row_count - 1, size=_SPACING_SAMPLE_SIZE)
    else:
        rows = np.arange(row_count - 1)
    spacings = get_positions(rows + 1) - get_positions(rows)
    if not len(spacings := spacings[spacings > 0]):
        return np.inf
    median, upper_decile = np.quantile(spacings, [0.5, 0.9], method="lower")
    # Nights and weekends have few distinct lengths.
    has_varied_pauses = upper_decile > 5 * median and len(np.unique(np.rint(spacings / median))) > _MAX_REGULAR_LENGTHS
    is_irregular = has_varied_pauses or np.mean(abs(spacings - median) <= 0.1 * median) < _MIN_REGULAR_FRACTION
    return float(5 * upper_decile if is_irregular else min(5 * median, 1.5 * upper_decile))


def _compute_bin_starts(row_count: int, times: Array | None, bin_count: int) -> Ints:
    """Return the first row of each of `bin_count` equal intervals of the axis."""
    if times is None:
        return np.arange(bin_count) * row_count // bin_count
    elapsed = (times[-1] - times[0]) * (np.arange(bin_count) / bin_count)
    return times.searchsorted((times[0] + elapsed).astype(times.dtype))


def _normalize_rows(sums: Array) -> Floats:
    totals = sums.sum(axis=1, keepdims=True)
    return sums / np.where(totals > 0, totals, 1)
