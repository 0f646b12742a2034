"""Poisson probabilities that keep their precision for large counts, where the direct formulas cancel."""

import numpy as np
lazy from scipy import special

from latentia.core.arrays import Floats
from latentia.numerics.special import log_gamma_remainder

LARGE_COUNT = 1e6  # Up to this mean, the direct formulas have an absolute error of about 1e-9.


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _compute_half_deviance(counts: Floats, means: Floats) -> Floats:
    """Return counts · log(counts / means) − (counts − means), for positive `counts`."""
    difference = counts - means
    relative = difference / (counts + means)
    series = relative * (difference + 2 * counts * relative**2 * (1 / 3 + relative**2 * (1 / 5 + relative**2 / 7)))
    return np.where(abs(relative) < 0.01, series, counts * np.log(counts / means) - difference)


def compute_log_poisson(counts: Floats, means: Floats) -> Floats:
    """Compute Poisson log probabilities in saddle-point form.

    Binomial, multinomial and negative binomial probabilities are ratios of these.

    Parameters
    ----------
    counts, means : ndarray
        Arrays that broadcast. `counts` need not be integers, and NaN gives NaN.

    Returns
    -------
    ndarray
        log P(counts).
    """
    positive = np.where(counts == 0, 1, counts)
    log_probabilities = -_compute_half_deviance(positive, means) - np.log(positive) / 2 - log_gamma_remainder(positive)
    return np.where(counts == 0, -means, log_probabilities)


@np.errstate(divide="ignore", invalid="ignore")
def compute_poisson_tail(counts: Floats, rates: Floats, upper: bool) -> Floats:
    """Compute a Poisson tail from the leading term of Temme's uniform expansion of the incomplete gamma function.

    Parameters
    ----------
    counts, rates : ndarray
        Arrays that broadcast, with `rates` above `LARGE_COUNT`.
    upper : bool
        Whether to compute the upper tail.

    Returns
    -------
    ndarray
        P(y > counts) if `upper`, otherwise P(y ≤ counts).
    """
    shape = counts + 1
    half_deviance, relative = _compute_half_deviance(shape, rates), (rates - shape) / shape
    score = np.sign(relative) * np.sqrt(2 * half_deviance)
    coefficient = np.where(abs(relative) < 1e-5, relative / 12 - 1 / 3, 1 / relative - np.sqrt(shape) / score)
    correction = np.exp(-half_deviance) / np.sqrt(2 * np.pi * shape) * coefficient
    return np.maximum(special.ndtr(score) - correction if upper else special.ndtr(-score) + correction, 0)


def compute_poisson_quantile(level: float, rates: Floats) -> Floats:
    """Compute Poisson quantiles for large rates.

    Parameters
    ----------
    level : float
        Probability strictly between 0 and 1.
    rates : ndarray
        Means above `LARGE_COUNT`.

    Returns
    -------
    ndarray
        The smallest count whose CDF reaches `level`.
    """
    score, deviation = special.ndtri(level), np.sqrt(rates)
    # The Cornish-Fisher expansion is within one count of the quantile.
    counts = np.ceil(rates + score * deviation + (score**2 - 1) / 6 - score**3 / (72 * deviation) - 0.5) - 1
    for _ in range(2):
        tail = compute_poisson_tail(counts, rates, upper=level > 0.5)
        counts = counts + (tail > 1 - level if level > 0.5 else tail < level)
    return counts
