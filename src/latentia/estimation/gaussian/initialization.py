"""Starting values for unset noise parameters, in the data's units."""

from collections.abc import Iterator
from functools import singledispatch

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import DataError
from latentia.data.dataset import SequenceDataset
from latentia.emissions.scales import validate_largest_change
from latentia.inference.row_window import RowWindow
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.matrix_model import COLUMNS_OPTION
from latentia.models.continuous.params import ParamValue
from latentia.models.continuous.predefined import Kinematic
from latentia.models.continuous.structural import Structural

SAMPLE_ROW_COUNT = 100_000
_STRUCTURAL_FRACTIONS = {"observation_variance": 0.3, "level_variance": 0.3, "trend_variance": 0.003}
_SEASON_FRACTION = 0.03


@singledispatch
def estimate_starting_values(model: GaussianModel, dataset: SequenceDataset) -> dict[str, ParamValue]:
    """Estimate the scale of the noise from the data's successive differences.

    Parameters
    ----------
    model : GaussianModel
        Model with unset parameters. A subclass with other parameters registers its own implementation.
    dataset : SequenceDataset
        Observed rows.

    Returns
    -------
    dict
        A value for every parameter that can be unset, by its key.
    """
    mean_squares = compute_mean_squared_differences(dataset)
    if isinstance(model, LinearGaussian):
        state_variances = _estimate_state_variances(model, dataset, mean_squares)
    else:
        initial_variances = (model.get_initial_state().root ** 2).sum(axis=0)
        state_variances = np.where(initial_variances > 0, initial_variances, 1)
    return {"dynamics_cov": np.diag(state_variances) / 3, "observation_cov": np.diag(mean_squares) / 3}


@estimate_starting_values.register
def _estimate_structural_variances(model: Structural, dataset: SequenceDataset) -> dict[str, ParamValue]:
    mean_square = compute_mean_squared_differences(dataset)[0]
    return {key: mean_square * _STRUCTURAL_FRACTIONS.get(key, _SEASON_FRACTION) for key in model.params}


@estimate_starting_values.register
def _estimate_kinematic_variances(model: Kinematic, dataset: SequenceDataset) -> dict[str, ParamValue]:
    mean_square, dt = compute_mean_squared_differences(dataset).mean(), np.float64(compute_median_dt(dataset) or 1)
    return {"observation_variance": mean_square / 10, "dynamics_variance": mean_square / dt ** (2 * model.order + 1)}


def compute_median_dt(dataset: SequenceDataset) -> float | None:
    """Compute the median positive time step.

    Parameters
    ----------
    dataset : SequenceDataset
        Observed rows.

    Returns
    -------
    float or None
        None if the data has no positive time step.
    """
    dt = dataset.subsample(SAMPLE_ROW_COUNT).dt
    return float(np.median(dt[dt > 0])) if dt is not None and dt.any() else None


def compute_mean_squared_differences(dataset: SequenceDataset) -> Floats:
    """Return each column's mean squared successive difference, within sequences if any of those is nonzero.

    Parameters
    ----------
    dataset : SequenceDataset
        Observed rows. A constant column raises DataError.

    Returns
    -------
    ndarray of shape (columns,)
    """
    sample = dataset.subsample(SAMPLE_ROW_COUNT)
    mean_squares = []
    for name, (_, differences, within_sequences) in zip(dataset.columns, iterate_differences(sample), strict=True):
        if not differences.any():
            raise DataError(
                t"Column {name:column} does not have two different values, so its noise cannot be estimated. "
                t"Exclude it with {COLUMNS_OPTION}."
            )
        validate_largest_change(name, abs(differences).max())
        changes = within_sequences if np.count_nonzero(within_sequences) else differences
        mean_squares.append((changes * changes).sum() / len(changes))
    return np.array(mean_squares)


def iterate_differences(rows: SequenceDataset) -> Iterator[tuple[Floats, Floats, Floats]]:
    """Difference the observed values of each column.

    Parameters
    ----------
    rows : SequenceDataset
        Rows in memory.

    Yields
    ------
    column, differences, within_sequences : ndarray
        The column, its successive differences, and those of them that do not span two sequences.
    """
    sequence_indices = np.cumsum(rows.get_start_mask()) if len(rows.sequence_offsets) > 2 else None
    for column in rows.to_floats().T:
        values = column[is_observed := ~np.isnan(column)]
        differences = values[1:] - values[:-1]
        is_within = slice(None) if sequence_indices is None else np.diff(sequence_indices[is_observed]) == 0
        yield column, differences, differences[is_within]


def _estimate_state_variances(model: LinearGaussian, dataset: SequenceDataset, mean_squares: Floats) -> Floats:
    """Return, for each state, the variance of a change that would alter the data by about `mean_squares`."""
    window = RowWindow.from_start(dataset, 200)
    dynamics, observation = (
        np.sqrt(np.mean(model.evaluate_matrix(name, window) ** 2, axis=0)) for name in ("dynamics", "observation")
    )
    precisions = (observation * observation / mean_squares[:, None]).sum(axis=0)
    for _ in range(len(dynamics)):  # An unobserved state affects the data through the states that it drives.
        if precisions.all():
            break
        precisions = np.where(precisions > 0, precisions, precisions @ (dynamics * dynamics))
    return 1 / np.where(precisions > 0, precisions, 1)
