"""Innovations, the normalized statistics of a filter, and the chi-square gate."""

from dataclasses import replace
from functools import lru_cache
from numbers import Real
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
lazy from scipy.special import chdtri

from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
lazy from latentia.backends.cpu.innovations import compute_distances


class Innovations(NamedTuple):
    """Each row's prediction error. `Filtered` exposes and documents the fields."""

    innovation: Floats
    innovation_cov: Floats
    rejected: Bools

    def to_input_order(self, dataset: SequenceDataset) -> Innovations:
        """Reorder the rows to match the input.

        Parameters
        ----------
        dataset : SequenceDataset

        Returns
        -------
        Innovations
        """
        return Innovations._make(map(dataset.to_input_order, self))

    def mask_rejected_rows(self, dataset: SequenceDataset) -> SequenceDataset:
        """Mark the rejected rows as missing.

        Parameters
        ----------
        dataset : SequenceDataset
            In the same row order.

        Returns
        -------
        SequenceDataset
        """
        if not self.rejected.any():
            return dataset
        return replace(dataset, values=np.where(self.rejected[:, None], np.nan, dataset.values))


@runtime_checkable
class GatingMethod[M](Protocol):
    """An `InferenceMethod` that can reject outliers, and smooth in a stream."""

    def compute_innovations(self, model: M, dataset: SequenceDataset, gate: float | None, /) -> Innovations:
        """Run the filter for its innovations, treating each row that fails the gate as missing.

        Parameters
        ----------
        model : M
        dataset : SequenceDataset
        gate : float or None

        Returns
        -------
        Innovations
            In the dataset's row order.
        """

    def stream(self, model: M, /, gate: float | None = None, lag: int | None = None) -> object:
        """Create an incremental filter with a gate and a fixed-lag smoother.

        Parameters
        ----------
        model : M
        gate, lag : optional
            See `SensorStream`.

        Returns
        -------
        SensorStream
        """


def compute_squared_distances(errors: Floats, covariances: Floats) -> Floats:
    """Compute squared Mahalanobis distances over the cells that are not NaN and have a finite, positive variance.

    Parameters
    ----------
    errors : ndarray of shape (..., d)
    covariances : ndarray of shape (..., d, d)

    Returns
    -------
    ndarray of shape (...)
        NaN where no cell counts.
    """
    d, distances = errors.shape[-1], np.empty(errors.shape[:-1])
    # The copies are writable and contiguous, so that one compiled signature serves every array.
    arrays = np.array(errors, order="C").reshape(-1, d), np.array(covariances, order="C").reshape(-1, d * d)
    compute_distances(*arrays, np.empty((d + 1, d)), distances.reshape(-1))
    return distances[()]


def validate_gate(gate: object) -> float | None:
    """Check the `gate` argument of a filter.

    Parameters
    ----------
    gate : float or None

    Returns
    -------
    float or None
    """
    if gate is None:
        return None
    if not isinstance(gate, Real) or not 0 < float(gate) < 1:
        raise ModelError(
            t"{'gate':parameter} must be a probability between 0 and 1, such as 0.999, that a row which follows the "
            t"model is accepted; got {gate!r}."
        )
    return float(gate)


@lru_cache(maxsize=32)
def get_gate_thresholds(gate: float | None, column_count: int) -> Floats:
    """Return the largest NIS that a gate accepts, for each number of observed cells.

    Parameters
    ----------
    gate : float or None
    column_count : int

    Returns
    -------
    ndarray of shape (column_count + 1,)
        Empty without a gate.
    """
    return np.empty(0) if gate is None else np.append(np.inf, chdtri(np.arange(1, column_count + 1), 1 - gate))
