"""Distributions of an observation y given a signal θ, which is the logarithm of its mean or its log odds.

Every log density is concave in θ. Arguments have the rows on their last axis, and broadcast.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, override

import numpy as np
lazy from scipy import special

from latentia.core.arrays import Bools, Floats

TAIL_PROBABILITY = 1e-10
HERMITE_NODES, _UNNORMALIZED_WEIGHTS = (array[:, None] for array in np.polynomial.hermite_e.hermegauss(24))
HERMITE_WEIGHTS = _UNNORMALIZED_WEIGHTS / _UNNORMALIZED_WEIGHTS.sum()


class Family(ABC):
    """The distribution of an observation given its signal. The defaults are those of counts with a log link."""

    is_discrete: ClassVar[bool] = True
    support: ClassVar[str] = "non-negative integers"

    def find_invalid(self, y: Floats) -> Bools:
        """Find the observations outside the support.

        Parameters
        ----------
        y : ndarray
            Observations. NaN is valid.

        Returns
        -------
        ndarray of bool
        """
        return (y < 0) | (y > np.floor(y))

    def estimate_signal(self, y: Floats) -> Floats:
        """Estimate each signal from its observation alone. Half a count is added, so that the result is finite.

        Parameters
        ----------
        y : ndarray

        Returns
        -------
        ndarray
        """
        return np.log(y + 0.5)

    @abstractmethod
    def compute_log_density(self, y: Floats, signal: Floats) -> Floats:
        """Compute log p(y | θ).

        Parameters
        ----------
        y, signal : ndarray

        Returns
        -------
        ndarray
        """

    @abstractmethod
    def compute_derivatives(self, y: Floats, signal: Floats) -> tuple[Floats, Floats]:
        """Differentiate the log density with respect to θ.

        Parameters
        ----------
        y, signal : ndarray

        Returns
        -------
        score, curvature : ndarray
            The first derivative, and the negative of the second.
        """

    @abstractmethod
    def compute_cdf(self, y: Floats, signal: Floats) -> Floats:
        """Compute P(Y ≤ y | θ), which decreases with θ.

        Parameters
        ----------
        y : ndarray
            Values in the support.
        signal : ndarray

        Returns
        -------
        ndarray
        """

    @abstractmethod
    def find_cdf_range(self, y: Floats) -> tuple[Floats, Floats]:
        """Find the signals outside which `compute_cdf` is within `TAIL_PROBABILITY` of 1 or of 0.

        Parameters
        ----------
        y : ndarray

        Returns
        -------
        low, high : ndarray
        """

    @abstractmethod
    def compute_moments(self, means: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """Compute the moments of y when θ is normal.

        Parameters
        ----------
        means, variances : ndarray of shape (rows,)
            Moments of θ.

        Returns
        -------
        means, variances : ndarray of shape (rows,)
        """

    @abstractmethod
    def draw_observations(self, signal: Floats, rng: np.random.Generator) -> Floats:
        """Draw one observation for each signal.

        Parameters
        ----------
        signal : ndarray
        rng : numpy.random.Generator

        Returns
        -------
        ndarray
        """


@dataclass(frozen=True)
class Poisson(Family):
    """Counts with mean exp θ."""

    @override
    def compute_log_density(self, y: Floats, signal: Floats) -> Floats:
        return np.asarray(y * signal - np.exp(signal) - special.gammaln(y + 1))

    @override
    def compute_derivatives(self, y: Floats, signal: Floats) -> tuple[Floats, Floats]:
        return y - (means := np.exp(signal)), means

    @override
    def compute_cdf(self, y: Floats, signal: Floats) -> Floats:
        return np.asarray(special.gammaincc(y + 1, np.exp(signal)))

    @override
    def find_cdf_range(self, y: Floats) -> tuple[Floats, Floats]:
        return _find_log_gamma_range(y + 1)

    @override
    def compute_moments(self, means: Floats, variances: Floats) -> tuple[Floats, Floats]:
        rates, rate_variances = _compute_log_normal_moments(means, variances, 0)
        return rates, rates + rate_variances

    @override
    def draw_observations(self, signal: Floats, rng: np.random.Generator) -> Floats:
        return _draw_poisson(np.exp(signal), rng)


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """Counts with mean m = exp θ and variance m + dispersion · m²."""

    dispersion: float

    @override
    def compute_log_density(self, y: Floats, signal: Floats) -> Floats:
        size, log_odds = 1 / self.dispersion, signal + np.log(self.dispersion)
        constants = special.betaln(y + 1, size) + np.log(y + size)
        return np.asarray(y * log_odds - (y + size) * np.logaddexp(0, log_odds) - constants)

    @override
    def compute_derivatives(self, y: Floats, signal: Floats) -> tuple[Floats, Floats]:
        return _differentiate_logistic(y, y + 1 / self.dispersion, signal + np.log(self.dispersion))

    @override
    def compute_cdf(self, y: Floats, signal: Floats) -> Floats:
        return _compute_logit_beta_tail(y + 1, np.array(1 / self.dispersion), signal + np.log(self.dispersion))

    @override
    def find_cdf_range(self, y: Floats) -> tuple[Floats, Floats]:
        low, high = _find_logit_beta_range(y + 1, np.array(1 / self.dispersion))
        return low - np.log(self.dispersion), high - np.log(self.dispersion)

    @override
    def compute_moments(self, means: Floats, variances: Floats) -> tuple[Floats, Floats]:
        rates, rate_variances = _compute_log_normal_moments(means, variances, self.dispersion)
        return rates, rates + rate_variances

    @override
    def draw_observations(self, signal: Floats, rng: np.random.Generator) -> Floats:
        return _draw_poisson(Gamma(self.dispersion).draw_observations(signal, rng), rng)


@dataclass(frozen=True, eq=False)
class Binomial(Family):
    """Successes among each row's `trials`, with log odds θ."""

    trials: Floats
    support = "integers from 0 to trials"

    @override
    def find_invalid(self, y: Floats) -> Bools:
        return super().find_invalid(y) | (y > self.trials)

    @override
    def estimate_signal(self, y: Floats) -> Floats:
        return np.log((y + 0.5) / (self.trials - y + 0.5))

    @override
    def compute_log_density(self, y: Floats, signal: Floats) -> Floats:
        constants = special.betaln(y + 1, self.trials - y + 1) + np.log1p(self.trials)
        return np.asarray(y * signal - self.trials * np.logaddexp(0, signal) - constants)

    @override
    def compute_derivatives(self, y: Floats, signal: Floats) -> tuple[Floats, Floats]:
        return _differentiate_logistic(y, self.trials, signal)

    @override
    def compute_cdf(self, y: Floats, signal: Floats) -> Floats:
        return np.where(y >= self.trials, 1, _compute_logit_beta_tail(y + 1, np.maximum(self.trials - y, 1), signal))

    @override
    def find_cdf_range(self, y: Floats) -> tuple[Floats, Floats]:
        low, high = _find_logit_beta_range(y + 1, np.maximum(self.trials - y, 1))
        return np.where(y >= self.trials, np.inf, low), np.where(y >= self.trials, np.inf, high)

    @override
    def compute_moments(self, means: Floats, variances: Floats) -> tuple[Floats, Floats]:
        probs = special.expit(means + np.sqrt(variances) * HERMITE_NODES)
        mean_probs = (HERMITE_WEIGHTS * probs).sum(axis=0)
        terms = self.trials * probs * (1 - probs) + (self.trials * (probs - mean_probs)) ** 2
        return self.trials * mean_probs, (HERMITE_WEIGHTS * terms).sum(axis=0)

    @override
    def draw_observations(self, signal: Floats, rng: np.random.Generator) -> Floats:
        return np.asarray(rng.binomial(self.trials.astype(np.int64), special.expit(signal)), float)


@dataclass(frozen=True)
class Gamma(Family):
    """Positive amounts with mean m = exp θ and variance dispersion · m²."""

    dispersion: float
    is_discrete = False
    support = "positive numbers"

    @override
    def find_invalid(self, y: Floats) -> Bools:
        return y <= 0

    @override
    def estimate_signal(self, y: Floats) -> Floats:
        return np.log(y)

    @override
    def compute_log_density(self, y: Floats, signal: Floats) -> Floats:
        shape, log_ratios = 1 / self.dispersion, np.log(y) - signal
        constant = shape * np.log(shape) - shape - special.gammaln(shape)
        return np.asarray(shape * (log_ratios - np.expm1(log_ratios)) - np.log(y) + constant)

    @override
    def compute_derivatives(self, y: Floats, signal: Floats) -> tuple[Floats, Floats]:
        excess = np.expm1(log_ratios := np.log(y) - signal)
        return excess / self.dispersion, np.exp(log_ratios) / self.dispersion

    @override
    def compute_cdf(self, y: Floats, signal: Floats) -> Floats:
        return np.asarray(special.gammainc(1 / self.dispersion, y * np.exp(-signal) / self.dispersion))

    @override
    def find_cdf_range(self, y: Floats) -> tuple[Floats, Floats]:
        low, high = _find_log_gamma_range(np.array(1 / self.dispersion))
        return np.log(y / self.dispersion) - high, np.log(y / self.dispersion) - low

    @override
    def compute_moments(self, means: Floats, variances: Floats) -> tuple[Floats, Floats]:
        return _compute_log_normal_moments(means, variances, self.dispersion)

    @override
    def draw_observations(self, signal: Floats, rng: np.random.Generator) -> Floats:
        return rng.gamma(1 / self.dispersion, self.dispersion, signal.shape) * np.exp(signal)


def _compute_log_normal_moments(means: Floats, variances: Floats, dispersion: float) -> tuple[Floats, Floats]:
    """Return the moments of exp θ times an independent factor of mean 1 and variance `dispersion`."""
    rates = np.exp(means + variances / 2)
    return rates, rates**2 * (np.expm1(variances) * (1 + dispersion) + dispersion)


def _differentiate_logistic(y: Floats, trials: Floats, log_odds: Floats) -> tuple[Floats, Floats]:
    probs, complements = special.expit(log_odds), special.expit(-log_odds)
    return y * complements - (trials - y) * probs, trials * probs * complements


def _compute_logit_beta_tail(a: Floats, b: Floats, log_odds: Floats) -> Floats:
    """Return the probability that the log odds of a Beta(a, b) variable exceed `log_odds`."""
    is_low = log_odds < 0  # The smaller of the probability and its complement is the precise one.
    tails = special.betainc(np.where(is_low, a, b), np.where(is_low, b, a), special.expit(-abs(log_odds)))
    return np.where(is_low, 1 - tails, tails)


def _find_log_gamma_range(shapes: Floats) -> tuple[Floats, Floats]:
    return np.log(special.gammaincinv(shapes, TAIL_PROBABILITY)), np.log(special.gammainccinv(shapes, TAIL_PROBABILITY))


def _find_logit_beta_range(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    low, high = special.betaincinv(a, b, TAIL_PROBABILITY), special.betaincinv(b, a, TAIL_PROBABILITY)
    return special.logit(low), -special.logit(high)


def _draw_poisson(rates: Floats, rng: np.random.Generator) -> Floats:
    is_huge = rates > 1e18  # NumPy rejects these, and their relative noise is below 1e-9.
    return np.where(is_huge, rates, rng.poisson(np.where(is_huge, 0, rates)))
