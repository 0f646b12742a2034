"""The scales, covariance prior and variance floors that a linear emission derives from its training data."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import DataError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import InputLevels, Name, format_names
from latentia.emissions.collapse import DEFAULT_PRIOR_WEIGHT
from latentia.emissions.density_bounds import compute_variance_floors
from latentia.emissions.inputs import build_terms
from latentia.emissions.resolution import detect_resolutions
from latentia.emissions.scales import SAMPLE_ROWS, compute_change_scales, compute_mean_and_variance
from latentia.parameters.priors import InverseWishart

type CovariancePrior = InverseWishart | Literal["auto"] | None


@dataclass(frozen=True)
class DataSummary:
    """Quantities that are computed once per fit."""

    columns: tuple[Name, ...]
    change_scales: Floats  # Ψ, shape (D,).
    mean: Floats  # Of the observations, shape (D,).
    variance: Floats
    regressor_mean: Floats  # Shape (p,).
    regressor_std: Floats
    prior_weight: float  # The inverse Wishart prior's α.
    prior_scatter: Floats  # Its β: shape (D, D) for the full structure, otherwise (D,).
    variance_floors: Floats | None  # δ² / 2π per column. None if no column is rounded or there is no prior.


def summarize_data(
    dataset: SequenceDataset,
    recorded_dataset: SequenceDataset,
    *,
    order: int,
    input_names: tuple[Name, ...],
    levels: InputLevels,
    prior: CovariancePrior,
    is_diagonal: bool,
    is_covariance_fixed: bool,
) -> DataSummary:
    """Summarize training data, and reject columns whose covariance cannot be estimated.

    Parameters
    ----------
    dataset, recorded_dataset : SequenceDataset
        The observations on the scale where the noise is additive, and as they were recorded.
    order, input_names, levels, prior
        Options of the emission.
    is_diagonal, is_covariance_fixed : bool
        Whether the covariances store only variances, and whether all their entries are fixed.

    Returns
    -------
    DataSummary
    """
    column_count = len(dataset.columns)
    can_be_singular = not isinstance(prior, InverseWishart) and not is_covariance_fixed
    scales = compute_change_scales(
        dataset, require_variation=can_be_singular, require_full_rank=can_be_singular and not is_diagonal
    )
    sample = dataset.subsample(SAMPLE_ROWS)
    mean, variance = compute_mean_and_variance(sample.to_floats(), scales)
    regressor_moments = np.tile([mean, variance], order)
    if input_names:
        if duplicates := [name for name in input_names if name in dataset.columns and isinstance(name, str)]:
            raise DataError(
                t"{format_names(duplicates)} is both an input and observed. Remove it from {Option('columns')}."
            )
        inputs = build_terms(PackedBatch(sample), input_names, levels).T[: len(sample)]
        regressor_moments = np.concatenate([regressor_moments, compute_mean_and_variance(inputs, 1.0)], axis=1)
    if isinstance(prior, InverseWishart):
        prior_weight = prior.alpha
        prior_scatter = prior.get_diagonal(column_count) if is_diagonal else prior.get_matrix(column_count)
    else:
        prior_weight = DEFAULT_PRIOR_WEIGHT if prior else 0.0
        prior_scatter = prior_weight * (scales if is_diagonal else np.diag(scales))
    recorded_sample = sample if recorded_dataset is dataset else recorded_dataset.subsample(SAMPLE_ROWS)
    floors = compute_variance_floors(detect_resolutions(recorded_sample.to_floats())) if prior else np.zeros(1)
    return DataSummary(
        columns=dataset.columns,
        change_scales=scales,
        mean=mean,
        variance=variance,
        regressor_mean=regressor_moments[0],
        regressor_std=np.sqrt(regressor_moments[1]),
        prior_weight=prior_weight,
        prior_scatter=prior_scatter,
        variance_floors=floors if floors.any() else None,
    )
