"""The typical squared change Ψ of each column, which is the scale of the default prior."""

from collections.abc import Iterable
from itertools import compress

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name, format_names

SAMPLE_ROWS = 1 << 13  # Enough rows to estimate a column's location and scale.


def validate_largest_change(column: Name, change: float) -> None:
    """Reject a column whose variance would overflow or underflow.

    Parameters
    ----------
    column : str or int
    change : float
        The magnitude of its largest difference between successive values.
    """
    if not 1e-140 < change < 1e140:
        raise DataError(t"Column {column:column} changes by {change:.3g}, too extreme to square. Rescale it.")


def compute_change_scales(dataset: SequenceDataset, *, require_variation: bool, require_full_rank: bool) -> Floats:
    """Compute the geometric mean of the squared nonzero differences between successive values.

    A sample is used. If it fails a requirement, the full dataset decides whether to raise `DataError`.

    Parameters
    ----------
    dataset : SequenceDataset
        Observations.
    require_variation, require_full_rank : bool
        Whether to reject constant columns, and linearly dependent columns.

    Returns
    -------
    ndarray, shape (D,)
    """
    sample = dataset.subsample(SAMPLE_ROWS)
    try:
        return _scan_windows(dataset.columns, [sample], require_variation, require_full_rank)
    except DataError:
        if len(dataset) <= SAMPLE_ROWS:
            raise
    return _scan_windows(dataset.columns, dataset.iterate_windows(), require_variation, require_full_rank)


def compute_mean_and_variance(values: Floats, fallback_variance: Floats | float) -> Floats:
    """Compute each column's mean and variance over its observed values.

    Parameters
    ----------
    values : ndarray, shape (rows, D)
        NaN is missing.
    fallback_variance : float or ndarray
        Replaces a variance of zero.

    Returns
    -------
    ndarray, shape (2, D)
    """
    columns = np.array(values.T, float, order="C")  # Sums along the rows of a narrow array are slow.
    missing_mask = np.isnan(columns)
    counts = np.maximum(len(values) - missing_mask.sum(axis=1), 1)
    columns[missing_mask] = 0
    mean = columns.sum(axis=1) / counts
    columns -= mean[:, None]
    columns[missing_mask] = 0
    variance = np.square(columns, out=columns).sum(axis=1) / counts
    return np.array([mean, np.where(variance > 0, variance, fallback_variance)])


def _scan_windows(
    columns: tuple[Name, ...], windows: Iterable[SequenceDataset], require_variation: bool, require_full_rank: bool
) -> Floats:
    column_count = len(columns)
    log_sums, change_counts, last_values = np.zeros(column_count), np.zeros(column_count), np.full(column_count, np.nan)
    products = np.zeros((column_count, column_count) if require_full_rank else (0, 0))
    complete_count = 0
    for window in windows:
        values = window.to_floats()
        for d, column in enumerate(values.T):
            observed = np.concatenate([last_values[d : d + 1], column])
            observed = observed[observed == observed]
            changes = abs(observed[1:] - observed[:-1])
            changes = changes[changes > 0]
            if len(changes):
                validate_largest_change(columns[d], changes.max())
            log_sums[d] += np.log(changes).sum()
            change_counts[d] += len(changes)
            last_values[d] = observed[-1] if len(observed) else np.nan
        if require_full_rank and column_count > 1:
            missing_mask = np.isnan(values)
            differences = np.diff(values[~missing_mask.any(axis=1)] if missing_mask.any() else values, axis=0)
            products += differences.T @ differences
            complete_count += len(differences)
    if names := list(compress(columns, np.isnan(last_values))):
        raise _create_column_error(names, "is missing in every row")
    if require_variation and (names := list(compress(columns, change_counts == 0))):
        raise _create_column_error(names, "is constant, so it has no variance to fit")
    if complete_count >= column_count > 1:
        _validate_rank(columns, products)
    return np.exp(2 * log_sums / np.maximum(change_counts, 1))


def _create_column_error(names: list[Name], problem: str) -> DataError:
    other_names = f", {format_names(names[1:])}" if len(names) > 1 else ""
    return DataError(t"Column {names[0]:column}{other_names} {problem}. Exclude it with {Option('columns')}.")


def _validate_rank(columns: tuple[Name, ...], products: Floats) -> None:
    norms = np.sqrt(products.diagonal())
    if not norms.all():
        return
    eigenvalues, eigenvectors = np.linalg.eigh(products / np.outer(norms, norms))
    null_space = eigenvectors[:, eigenvalues < 1e-14 * len(columns)]
    if names := list(compress(columns, np.any(abs(null_space) > 1e-4, axis=1))):
        raise DataError(
            t"Columns {format_names(names)} are copies or linear functions of one another, so their covariance is "
            t"singular. Exclude one with {Option('columns')}."
        )
