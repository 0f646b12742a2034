"""Base classes of the count families."""

from typing import override

import numpy as np
lazy from scipy import stats

from latentia.core.arrays import Array, Bools, Floats
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option, Text
from latentia.core.validation import validate_integer
from latentia.data.batch import PackedBatch
from latentia.emissions.base import Emission
from latentia.emissions.family import MISSING_OPTION


class CountFamily(Emission[Floats]):
    """A family on the non-negative integers."""

    discrete = True

    @override
    def supports(self, y: Floats) -> Bools:
        return (y >= 0) & (y == np.floor(y))

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        self.validate_support(batch)
        return np.sqrt(batch.values)

    @override
    def decode_observations(self, encoded: Floats) -> Array:
        return encoded.astype(np.int64)


class TrialsFamily(CountFamily):
    """A family with binomial marginals. `trials` is an integer, or the name of an input that holds one per row."""

    trials: int | str | None
    probs: Floats
    _support_description: Text = t"whole numbers ≥ 0. Pass counts instead of proportions, or use {MISSING_OPTION}"

    def get_trials(self, batch: PackedBatch) -> Floats:
        """Return the number of trials in each row.

        Parameters
        ----------
        batch : PackedBatch
            The rows.

        Returns
        -------
        ndarray, shape (1, N or 1)
        """
        if self.trials is None:
            raise ModelError(
                t"This {type(self).__name__} does not know the sum of a new row. Pass {Option('trials')}: an integer, "
                t"or the name of an input that holds each row's sum."
            )
        if not isinstance(self.trials, str):
            return np.full((1, 1), float(self.trials))
        trials = batch.get_inputs([self.trials])
        if (is_invalid := (trials[0] < 0) | (np.floor(trials[0]) < trials[0])).any():
            row = batch.find_first_row(is_invalid)
            value = trials[0, batch.get_packed_index(row - batch.max_lag)]
            raise DataError(
                t"The input {self.trials:column} has {value:.15g} at row {batch.dataset.get_row_number(row):row}, but "
                t"numbers of trials must be non-negative integers."
            )
        return trials

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        return (stats.binom.sf if upper else stats.binom.cdf)(x, self.get_trials(batch), self.probs[:, :, None])

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        trials, probs = self.get_trials(batch), self.probs[:, :, None]
        return np.where(
            (probs == 0) | (probs == 1), trials * probs, np.maximum(stats.binom.ppf(level, trials, probs), 0)
        )


def parse_trials(trials: object) -> int | str:
    """Validate a `trials` argument.

    Parameters
    ----------
    trials : object
        Value received.

    Returns
    -------
    int or str
        A positive integer, or the name of an input.
    """
    if isinstance(trials, str):
        return trials
    if trials is None or np.asarray(trials).ndim:
        raise ModelError(t"{'trials':parameter} must be one integer or the name of an input column; got {trials!r}.")
    return validate_integer("trials", trials, 1, 2**53)
