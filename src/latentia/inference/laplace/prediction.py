"""The distribution of an observation whose signal is normal."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
lazy from scipy.special import ndtr, ndtri

from latentia.core.arrays import Floats
from latentia.inference.laplace.families import Family
from latentia.numerics.quantiles import invert_cdf

_LEGENDRE_NODES, _LEGENDRE_WEIGHTS = (array[:, None] for array in np.polynomial.legendre.leggauss(48))
_MAX_SCORE = 6.5  # The normal tail beyond it has probability 4e-11.
_MIN_SIGNAL_SD = 1e-12


@dataclass(frozen=True, eq=False)
class SignalMixture:
    """A `Distribution` of one column. Where the signal is diffuse, its mean and CDF are NaN.

    Attributes
    ----------
    family : Family
    signal_means, signal_variances : ndarray of shape (rows,)
    """

    family: Family
    signal_means: Floats
    signal_variances: Floats

    @cached_property
    def _sds(self) -> Floats:
        sds = np.maximum(np.sqrt(self.signal_variances), _MIN_SIGNAL_SD)
        return np.where(np.isfinite(sds), sds, np.nan)

    @cached_property
    @np.errstate(over="ignore", invalid="ignore")
    def _moments(self) -> tuple[Floats, Floats]:
        return self.family.compute_moments(self.signal_means, self._sds**2)

    @property
    def means(self) -> Floats:
        """Means, of shape (rows, 1)."""
        return self._moments[0][:, None]

    @property
    def covariances(self) -> Floats:
        """Variances, of shape (rows, 1, 1)."""
        return np.where(np.isnan(self._sds), np.inf, self._moments[1])[:, None, None]

    @np.errstate(all="ignore")
    def cdf(self, x: Floats) -> Floats:
        """Evaluate P(y ≤ x) by quadrature over the signals at which the conditional CDF is neither 0 nor 1.

        Parameters
        ----------
        x : ndarray of shape (rows, 1)

        Returns
        -------
        ndarray of shape (rows, 1)
        """
        y = np.floor(x[:, 0]) if self.family.is_discrete else x[:, 0]
        bounds = (np.array(self.family.find_cdf_range(y)) - self.signal_means) / self._sds
        low, high = bounds.clip(-_MAX_SCORE, _MAX_SCORE)
        scores = (low + high) / 2 + (high - low) / 2 * _LEGENDRE_NODES
        weights = _LEGENDRE_WEIGHTS * np.exp(-(scores**2) / 2)
        conditional = self.family.compute_cdf(y, self.signal_means + self._sds * scores)
        below = np.where(low > -_MAX_SCORE, ndtr(low), 0) + np.where(low == _MAX_SCORE, ndtr(-low), 0)
        probs = below + (ndtr(high) - ndtr(low)) * (weights * conditional).sum(axis=0) / weights.sum(axis=0)
        is_below_support = y < 0 if self.family.is_discrete else y <= 0
        return np.select([is_below_support, y == np.inf], [0.0, 1.0], np.minimum(probs, 1))[:, None]

    @np.errstate(all="ignore")
    def quantile(self, q: float) -> Floats:
        """Compute the least x with P(y ≤ x) ≥ q.

        Parameters
        ----------
        q : float

        Returns
        -------
        ndarray of shape (rows, 1)
            Where the signal is diffuse, 0 below the median and inf from it on.
        """
        # Markov's inequality bounds the observation given a high signal.
        tail = (1 - q) / 2
        high_signal = self.signal_means - ndtri(tail) * self._sds
        high = self.family.compute_moments(high_signal, np.zeros(len(high_signal)))[0] / tail
        high = np.nan_to_num(np.ceil(high) if self.family.is_discrete else high, posinf=1e300)[:, None]
        quantiles = invert_cdf(self.cdf, q, np.zeros(high.shape), high)
        return np.where(np.isnan(self._sds)[:, None], 0 if q < 0.5 else np.inf, quantiles)

    def compute_normal_scores(self, y: Floats) -> Floats:
        """Transform observations to standard normal scores. A count gets a uniform position within its jump.

        Parameters
        ----------
        y : ndarray of shape (rows, 1)

        Returns
        -------
        ndarray of shape (rows, 1)
        """
        levels = self.cdf(y)
        if self.family.is_discrete:  # A child generator is independent of data that was simulated from the same seed.
            levels -= np.random.default_rng(0).spawn(1)[0].random(y.shape) * (levels - self.cdf(y - 1))
        scores = ndtri(levels).clip(-_MAX_SCORE, _MAX_SCORE)
        return np.where(np.isnan(self._sds)[:, None], np.nan, scores)
