"""The rows whose log densities are comparable between continuous-state models."""

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.data.dataset import SequenceDataset


def compute_proper_row_mask(dataset: SequenceDataset, predictive_covariances: Floats) -> Bools:
    """Find the observed rows whose predictive distribution is proper.

    The other rows' terms of a diffuse likelihood are not densities, and do not scale with the units of the data.

    Parameters
    ----------
    dataset : SequenceDataset
        The observations.
    predictive_covariances : ndarray of shape (rows, columns, columns)
        One-step-ahead covariances in input order, infinite where they depend on a diffuse state.

    Returns
    -------
    ndarray of bool, shape (rows,)
        In input order: whether the row has an observed value, and a finite variance for each.
    """
    observed_mask = dataset.to_input_order(
        np.concatenate([~np.isnan(window.to_floats()) for window in dataset.iterate_windows()])
    )
    diffuse_mask = np.isinf(predictive_covariances.diagonal(axis1=1, axis2=2))
    return np.asarray(observed_mask.any(axis=1) & ~(observed_mask & diffuse_mask).any(axis=1))
