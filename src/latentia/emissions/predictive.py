"""The `Predictive` role, implemented from a family's `distribution`."""

import numpy as np

from latentia.core.arrays import Array, Floats, Ints
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.adapters import create_sequence
from latentia.emissions.family import Family

UNIT_ROUNDOFF = 2.0**-53  # An upper tail computed as 1 − CDF may be this large when it rounds to zero.


class PredictiveFamily(Family):
    """Moments, distribution functions and sampling. The first four methods are those of `Predictive`."""

    max_lag = 0  # Number of preceding rows that the density depends on.

    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        """Compute each state's mean and covariance.

        Parameters
        ----------
        batch : PackedBatch
            Rows that supply the lags and inputs.

        Returns
        -------
        means, covariances : ndarray
            Shapes (K, D, N or 1) and (K, D, D, N or 1).
        """
        frozen = self._freeze_distribution("compute means and covariances", None, ("mean", "var"))
        return frozen.mean(), create_diagonal_covariances(frozen.var())

    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        """Compute each column's P(y ≤ x).

        Parameters
        ----------
        batch : PackedBatch
            Rows that supply the lags and inputs.
        x : ndarray, shape (D, N)
            Evaluation points. NaN gives NaN.
        upper : bool, default False
            Whether to compute P(y > x) instead.

        Returns
        -------
        ndarray, shape (K, D, N)
        """
        frozen = self._freeze_distribution("compute probabilities or residuals", None, ("cdf",))
        x = np.floor(x) if self.discrete or hasattr(frozen, "pmf") else x
        if not upper:
            return frozen.cdf(x)
        return frozen.sf(x) if hasattr(frozen, "sf") else np.maximum(1 - frozen.cdf(x), UNIT_ROUNDOFF)

    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        """Compute each column's smallest x with P(y ≤ x) ≥ `level`.

        Parameters
        ----------
        batch : PackedBatch
            Rows that supply the lags and inputs.
        level : float
            Probability in [0, 1].

        Returns
        -------
        ndarray, shape (K, D, N or 1)
        """
        return self._freeze_distribution("compute quantiles", None, ("ppf",)).ppf(level)

    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        """Sample one encoded observation per row.

        Parameters
        ----------
        batch : PackedBatch
            Rows that supply the lags and inputs.
        states : ndarray of int, shape (N,)
            State of each row.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        ndarray, shape (D, N)
        """
        values = {name: value[states].T for name, value in self.get_parameters().items()}
        frozen = self._freeze_distribution("be sampled", values, ("rvs",))
        return np.asarray(frozen.rvs(size=(self.n_columns, len(states)), random_state=rng), float)

    def sample_sequences(self, states: Ints, dataset: SequenceDataset, rng: np.random.Generator) -> Array:
        """Sample full sequences, in which each row supplies the lags of the next. Lags before a sequence are 0.

        Parameters
        ----------
        states : ndarray of int, shape (rows,)
            State of each row.
        dataset : SequenceDataset
            Supplies the sequence offsets and inputs.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        ndarray, shape (rows, D)
            Decoded observations.
        """
        if not self.max_lag:
            batch = PackedBatch(dataset)
            samples = self.sample_batch(batch, np.pad(states, (0, batch.size - len(states))), rng)
            return self.decode_observations(np.ascontiguousarray(samples.T[: len(states)]))
        y, offsets = np.zeros((len(states), self.n_columns or 0)), dataset.sequence_offsets
        for t, state in enumerate(states):
            start = max(t - self.max_lag, offsets[offsets.searchsorted(t, "right") - 1])
            history = np.pad(y[start : t + 1], ((self.max_lag - t + start, 0), (0, 0)))
            sequence = create_sequence(dataset.get_window(t, t + 1), history)
            batch = PackedBatch(sequence, self.max_lag, max_lag=self.max_lag)
            y[t] = self.sample_batch(batch, np.full(batch.size, state), rng)[:, 0]
        return self.decode_observations(y)

    def compute_marginal_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        """Compute each state's means and variances. An override can avoid building the covariances.

        Parameters
        ----------
        batch : PackedBatch
            Rows that supply the lags and inputs.

        Returns
        -------
        means, variances : ndarray, shape (K, D, N or 1)
        """
        means, covariances = self.compute_moments(batch)
        return means, np.einsum("kddt->kdt", covariances)

    def compute_resultants(self, state_count: int) -> Array:
        """Compute E[exp(iy)] for angular columns, where it supersedes `compute_moments`.

        Parameters
        ----------
        state_count : int
            Number of states.

        Returns
        -------
        ndarray of complex, shape (K, D)
            NaN for columns that are not angles.
        """
        return np.full((state_count, self.n_columns or 1), np.nan)

    def compute_row_resultants(self, batch: PackedBatch, state_count: int) -> Array:
        """Compute `compute_resultants` at each row's inputs.

        Parameters
        ----------
        batch, state_count : PackedBatch, int
            Rows that supply the inputs, and the number of states.

        Returns
        -------
        ndarray of complex, shape (K, D, N or 1)
        """
        return self.compute_resultants(state_count)[:, :, None]

    def compute_interval_probabilities(self, batch: PackedBatch, half_widths: Floats) -> Floats:
        """Compute the probability of an interval around each observation.

        Parameters
        ----------
        batch : PackedBatch
            Observations.
        half_widths : ndarray, shape (D, 1)
            Half-width of each column's intervals.

        Returns
        -------
        ndarray, shape (K, D, N)
        """
        lower, upper = batch.values - half_widths, batch.values + half_widths
        below = self.compute_cdf(batch, lower)
        from_upper_tail = self.compute_cdf(batch, lower, upper=True) - self.compute_cdf(batch, upper, upper=True)
        return np.where(below < 0.5, self.compute_cdf(batch, upper) - below, from_upper_tail)

    def encode_observations(self, batch: PackedBatch) -> Floats:
        """Convert observations to the numeric scale of the moments, distribution functions and `sample_batch`.

        Parameters
        ----------
        batch : PackedBatch
            Observations.

        Returns
        -------
        ndarray, shape (D, N)
        """
        return batch.values

    def decode_observations(self, encoded: Floats) -> Array:
        """Convert encoded observations to the values that a user would pass.

        Parameters
        ----------
        encoded : ndarray, shape (rows, D)
            Values on the scale of `encode_observations`.

        Returns
        -------
        ndarray, shape (rows, D)
        """
        return encoded


def create_diagonal_covariances(variances: Floats) -> Floats:
    """Expand variances to diagonal covariance matrices.

    Parameters
    ----------
    variances : ndarray, shape (K, D, N)
        Diagonal entries.

    Returns
    -------
    ndarray, shape (K, D, D, N)
    """
    return np.where(np.eye(variances.shape[1], dtype=bool)[:, :, None], variances[:, :, None], 0)
