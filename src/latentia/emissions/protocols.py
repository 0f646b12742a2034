"""The roles that an emission plays for inference, estimation and prediction.

Shapes use K for the number of states, D for the number of columns and N for the size of a `PackedBatch`.
`Emission` implements every role. An algorithm declares only the role that it needs.
"""

from typing import Protocol, Self

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset


class EmissionModel(Protocol):
    """The observation density p(y | state), which is all that the forward-backward algorithm needs."""

    @property
    def max_lag(self) -> int:
        """Number of preceding rows that the density depends on."""

    def validate_data(self, dataset: SequenceDataset, /) -> None:
        """Raise `DataError` if the type or number of columns is wrong. Values are validated when they are read.

        Parameters
        ----------
        dataset : SequenceDataset
            Data to validate.
        """

    def get_scored_mask(self, batch: PackedBatch, /) -> Bools:
        """Return which rows contribute to the likelihood.

        Parameters
        ----------
        batch : PackedBatch
            Observations.

        Returns
        -------
        ndarray of bool, shape (N,)
            False for padding and for rows with no usable observation.
        """

    def compute_log_densities(self, batch: PackedBatch, out: Floats, /) -> None:
        """Compute log p(observed values | state) for each state and row.

        Parameters
        ----------
        batch : PackedBatch
            Observations.
        out : ndarray, shape (K, N)
            Receives the log densities, with 0 in rows that are not scored.
        """


class Trainable[S](Protocol):
    """An emission or transition model that EM can fit from additive statistics of type `S`."""

    def initialize_from_data(self, dataset: SequenceDataset, state_count: int, /) -> Self:
        """Set the unset parameters to values that suit the full dataset.

        Parameters
        ----------
        dataset : SequenceDataset
            Training data.
        state_count : int
            Number of states.

        Returns
        -------
        Self
            A copy that is ready for the other two methods.
        """

    def compute_statistics(self, batch: PackedBatch, weights: Floats, /) -> S:
        """Compute the weighted statistics of one batch (the E-step).

        Parameters
        ----------
        batch : PackedBatch
            Observations.
        weights : ndarray
            Posterior probabilities, shape (K, N) for an emission. The caller reuses this buffer, so it must be
            neither modified nor retained.

        Returns
        -------
        S
            Statistics that can be summed over batches.
        """

    def update_parameters(self, statistics: S, /) -> Self:
        """Maximize, or at least increase, the expected log posterior (the M-step).

        Parameters
        ----------
        statistics : S
            Sum of `compute_statistics` over all batches.

        Returns
        -------
        Self
            A copy with updated parameters.
        """


class Initializable(Protocol):
    """An emission that can propose starting values from a clustering of the rows."""

    def extract_features(self, batch: PackedBatch, /) -> Floats:
        """Return features that discriminate between states, for clustering.

        Parameters
        ----------
        batch : PackedBatch
            Observations.

        Returns
        -------
        ndarray, shape (feature_count, N)
            NaN marks a missing value.
        """

    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator, /) -> Self:
        """Fit an initialized emission to weighted rows, accurately enough for starting values.

        Parameters
        ----------
        batch : PackedBatch
            Observations.
        weights : ndarray, shape (K, N)
            Weight of each row in each state.
        rng : numpy.random.Generator
            Source of randomness for emissions with components.

        Returns
        -------
        Self
            A copy with fitted parameters.
        """

    def compute_sort_key(self, batch: PackedBatch, /) -> Floats:
        """Return the quantity whose posterior mean orders the fitted states, ascending.

        Parameters
        ----------
        batch : PackedBatch
            Observations.

        Returns
        -------
        ndarray, shape (N,)
            One key per row.
        """


class Predictive(Protocol):
    """An emission that provides each state's predictive distribution, for forecasts, residuals and sampling."""

    def compute_moments(self, batch: PackedBatch, /) -> tuple[Floats, Floats]:
        """Compute each state's mean and covariance.

        Parameters
        ----------
        batch : PackedBatch
            Rows that supply the lags and inputs. The moments are NaN where one of those is missing.

        Returns
        -------
        means : ndarray, shape (K, D, N or 1)
        covariances : ndarray, shape (K, D, D, N or 1)
        """

    def compute_cdf(self, batch: PackedBatch, x: Floats, /, upper: bool = False) -> Floats:
        """Compute each column's marginal distribution function.

        Parameters
        ----------
        batch : PackedBatch
            Rows that supply the lags and inputs.
        x : ndarray, shape (D, N)
            Evaluation points. NaN gives NaN.
        upper : bool, default False
            Whether to compute P(y > x) instead of P(y ≤ x).

        Returns
        -------
        ndarray, shape (K, D, N)
            Probabilities.
        """

    def compute_quantile(self, batch: PackedBatch, level: float, /) -> Floats:
        """Compute each column's marginal quantile.

        Parameters
        ----------
        batch : PackedBatch
            Rows that supply the lags and inputs.
        level : float
            Probability in [0, 1].

        Returns
        -------
        ndarray, shape (K, D, N or 1)
            The smallest x with P(y ≤ x) ≥ `level`.
        """

    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator, /) -> Floats:
        """Sample one observation per row.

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
            Samples, on the scale of `Emission.encode_observations`.
        """
