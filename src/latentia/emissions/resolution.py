"""Detection of the grid spacing to which each column's values were rounded."""

import numpy as np

from latentia.core.arrays import Floats, Ints

_MIN_RELATIVE_RESOLUTION = 1e-4  # A grid finer than this fraction of the median change is treated as continuous.
_NOISE_TOLERANCE = 2e-3  # Values closer than this fraction of the median change may differ by floating-point error.
_MAX_NOISE_VARIANTS = 8  # The mean number of floats per grid value that floating-point error can explain.
_EXACT_TOLERANCE = 0.01  # Distance from a grid value, in grid steps.
_CONVERTED_TOLERANCE = 0.2  # The same, for values that were rounded again after a unit conversion.
_GRID_FRACTION = 0.9  # The fraction of values that must lie on a grid.
_PARTIAL_GRID_FRACTION = 0.6  # The same, if the remaining values lie on no grid, as imputed values do.
_MAX_DIVISOR = 10  # Sparse values may have no gap smaller than this many grid steps.
_MAX_STEP_RATIO = 3.0  # The largest ratio between the steps of an uneven grid, over the central 80% of the values.
_MIN_HEAPED_FRACTION = 0.25  # The fraction of values that must have been rounded to a coarser grid for it to count.
_MIN_HEAPING_RATIO = 4  # The least number of fine steps in one coarse step.


def detect_resolutions(values: Floats, *, use_heaping: bool = True) -> Floats:
    """Return the grid spacing of each column, or 0 for a column that is not rounded.

    Parameters
    ----------
    values : ndarray of shape (rows, columns)
        Observations in time order. NaN is missing.
    use_heaping : bool, default True
        Whether to return the coarser spacing if part of a column was rounded more coarsely than the rest.

    Returns
    -------
    ndarray of shape (columns,)
        The spacing of the coarsest grid that contains nearly all values of a column with ties. It scales with the
        unit of the column and does not depend on its offset.
    """
    sorted_values = np.sort(values.T)
    has_ties = (sorted_values[:, 1:] == sorted_values[:, :-1]).any(axis=1)
    resolutions = np.zeros(len(has_ties))
    for index in np.flatnonzero(has_ties):
        column = values[:, index]
        resolutions[index] = _detect_resolution(column[~np.isnan(column)], use_heaping)
    return resolutions


def _detect_resolution(column: Floats, use_heaping: bool) -> float:
    changes = abs(np.diff(column))
    if not changes.any():
        return 0.0
    median_change = _get_lower_median(changes[changes > 0])
    # A run of equal values counts once, so that constant regimes cannot outweigh a continuous regime.
    values, counts = np.unique(column[np.append(True, changes > 0)], return_counts=True)
    group_starts = np.flatnonzero(np.append(True, np.diff(values) > _NOISE_TOLERANCE * median_change))
    resolution = 0.0
    if 1 < len(group_starts) < len(values) <= _MAX_NOISE_VARIANTS * len(group_starts):
        resolution = _find_grid_step(values[group_starts], np.add.reduceat(counts, group_starts))
    resolution = resolution or _find_grid_step(values, counts) or _find_uneven_step(values, counts)
    if resolution <= _MIN_RELATIVE_RESOLUTION * median_change:
        return 0.0
    return resolution * _find_heaping_ratio(values, counts, resolution) if use_heaping else resolution


def _find_uneven_step(values: Floats, counts: Ints) -> float:
    """Return a small step of a smoothly varying grid, such as logarithms of rounded values, or 0 if there is none."""
    if len(values) < 5 or counts[counts > 2].sum() < _GRID_FRACTION * counts.sum():
        return 0.0
    small, large = np.quantile(np.gradient(values), [0.1, 0.9], weights=counts, method="inverted_cdf")
    return float(small) if large <= _MAX_STEP_RATIO * small else 0.0


def _find_heaping_ratio(values: Floats, counts: Ints, step: float) -> int:
    """Return the number of steps between evenly spaced spikes in the counts, or 1 if there are no such spikes."""
    neighbor_counts = np.convolve(counts, [0.5, 0, 0.5])[1:-1]
    spikes = np.flatnonzero((counts >= 5) & (counts > 2.5 * neighbor_counts))
    if len(spikes) < 3:
        return 1
    spikes = spikes[np.argsort(-counts[spikes], kind="stable")[:5]]
    indices = np.rint((values - values[spikes[0]]) / step).astype(np.int64)
    ratio = int(np.gcd.reduce(indices[spikes]))
    if ratio < _MIN_HEAPING_RATIO:
        return 1
    distances = np.minimum(indices % ratio, -indices % ratio)
    heaped_fraction = (counts[distances == 0].sum() / counts.sum() * ratio - 1) / (ratio - 1)
    # Narrow regimes at evenly spaced levels also make spikes, but leave the cells between them empty.
    is_spread = counts[distances > 1].sum() > 0.5 * (ratio - 3) / (ratio - 1) * counts[distances > 0].sum()
    return ratio if heaped_fraction >= _MIN_HEAPED_FRACTION and is_spread else 1


def _find_grid_step(values: Floats, counts: Ints) -> float:
    """Return the step of the coarsest grid that fits the sorted distinct `values`, or 0 if none does."""
    sorted_counts = np.sort(counts)[::-1]
    rank = max(int(sorted_counts.cumsum().searchsorted(_GRID_FRACTION * counts.sum())), 2)
    is_frequent = counts >= max(sorted_counts[min(rank, len(counts) - 1)], 2)
    gaps = np.diff(values)
    frequent_gaps = np.diff(values[is_frequent]) if is_frequent.sum() > 2 else gaps
    typical_step = _average_near(frequent_gaps, _get_lower_median(frequent_gaps))
    if _compute_grid_fraction(values, counts, typical_step, _CONVERTED_TOLERANCE) >= _GRID_FRACTION:
        return typical_step
    smallest_step = _average_near(gaps, gaps.min())
    exact_steps = [_average_near(frequent_gaps, frequent_gaps.min()), *smallest_step / np.arange(1, _MAX_DIVISOR + 1)]
    for step in exact_steps:
        if _compute_grid_fraction(values, counts, step, _EXACT_TOLERANCE) >= _GRID_FRACTION:
            return float(step)
    is_partial_grid = _compute_grid_fraction(values, counts, typical_step, _EXACT_TOLERANCE) >= _PARTIAL_GRID_FRACTION
    return typical_step if is_partial_grid and is_frequent.sum() > 2 else 0.0


def _compute_grid_fraction(values: Floats, counts: Ints, step: float, tolerance: float) -> float:
    """Return the weighted fraction of values other than the mode that lie on the grid through the mode."""
    mode_index = counts.argmax()
    positions = (values - values[mode_index]) / step
    cells = np.rint(positions)
    distances = abs(positions - cells)
    if distances.max() < 0.25 and np.count_nonzero(np.diff(cells) == 0) > 1:
        return 0.0  # Narrow clusters on a finer grid, whose centers are evenly spaced.
    is_near = distances <= tolerance
    # Only the most frequent value of a cell is its grid value.
    cell_starts = np.flatnonzero(np.append(True, np.diff(cells[is_near]) > 0))
    grid_count = np.maximum.reduceat(counts[is_near], cell_starts).sum()
    return float((grid_count - counts[mode_index]) / (counts.sum() - counts[mode_index]))


def _average_near(gaps: Floats, gap: float) -> float:
    """Return the mean of the gaps that are close to `gap`, in which the errors of consecutive values cancel."""
    return float(gaps[abs(gaps - gap) < 0.23 * gap].mean())


def _get_lower_median(values: Floats) -> float:
    index = (len(values) - 1) // 2
    return float(np.partition(values, index)[index])
