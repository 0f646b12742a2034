"""An emission whose log densities are the data itself."""

from typing import NoReturn, Self, override

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import DataError, ModelError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.parameters.constraints import VectorReader


class LogLikelihoods(Emission[float]):
    """Precomputed log-likelihoods, such as a neural network's: column k of the data is log p(row | state k).

    -inf excludes a state, and a row of NaN is missing. `lt.fit` estimates only the Markov chain. There is no
    distribution of observations, so nothing can be sampled or forecast except the states.

    Examples
    --------
    >>> model = lt.HMM(2, lt.LogLikelihoods(), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
    >>> model.decode([[0, -np.inf], [-1, -1.5], [-9, 0]]).states
    array([0, 0, 1])
    """

    saved_type = "LogLikelihoods"

    discrete = True  # The values are not measurements, so they have no resolution.
    is_columnwise = False
    _state_count: int | None = None

    def __init__(self) -> None:
        self.fixed = None

    @property
    @override
    def n_columns(self) -> int | None:
        return self._state_count

    @override
    def with_state_count(self, state_count: int) -> Self:
        return self.replace_unchecked(_state_count=state_count)

    @override
    def validate_data(self, dataset: SequenceDataset) -> None:
        dataset.require_numbers()
        if len(dataset.columns) != self._state_count:
            raise DataError(
                f"LogLikelihoods needs one column per state, so data of shape (rows, {self._state_count}); got "
                f"{len(dataset.columns)} column(s)."
            )

    @override
    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        return batch.get_cached(_read_log_likelihoods)[1]

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        out[:] = batch.get_cached(_read_log_likelihoods)[0]

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        return self

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> float:
        return 0.0

    @override
    def update_parameters(self, statistics: float) -> Self:
        return self

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        return self

    @override
    def count_second_moments(self, column_count: int, lag_count: int) -> int:
        return 0

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        log_likelihoods = batch.get_cached(_read_log_likelihoods)[0]
        return np.asarray(log_likelihoods == log_likelihoods.max(axis=0), float)

    @override
    def has_state_locations(self) -> bool:
        return True

    @override
    def distinguishes_states(self) -> bool:
        return True

    @override
    def reorder(self, order: Ints) -> Self:
        if (order != np.arange(len(order))).any():
            raise ModelError("The states of LogLikelihoods are the data's columns, so they cannot be reordered.")
        return self

    @override
    def distribution(self) -> NoReturn:
        raise ModelError(
            "LogLikelihoods has no distribution of observations, so it cannot sample, forecast or compute residuals. "
            "Use filter, smooth, decode or sample_states."
        )


def _read_log_likelihoods(batch: PackedBatch) -> tuple[Floats, Bools]:
    """Return the packed values with 0 in missing rows, and the scored mask. `batch.values` would reject -inf."""
    values = batch.pack_array(batch.dataset.values)
    missing_mask = np.all(np.isnan(values), axis=0)
    values[:, missing_mask] = 0
    batch.reject_cells(~(values < np.inf), "a log-likelihood must be finite or -inf. A missing row is NaN throughout.")
    return values, ~missing_mask
