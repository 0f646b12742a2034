"""Quantiles of mixtures, from their distribution functions, and of samples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import ndtri

from latentia.core.arrays import Floats

_MAX_ITERATIONS = 2200  # Bisection reduces any bracket to adjacent floats in fewer.
_ZERO_PROBE_ITERATION = 6  # An unfinished search then tries 0, where many families have an atom.


@np.errstate(all="ignore")
def invert_cdf(cdf: Callable[[Floats], Floats], q: float, low: Floats, high: Floats) -> Floats:
    """Find the smallest x with cdf(x) ≥ q, elementwise.

    This is Chandrupatla's method on normal scores, in which a distribution function is nearly linear. A bracket with
    integer ends is searched over integers, and a search ends at a jump only when the bracket's ends are adjacent
    floats, so atoms are exact.

    Parameters
    ----------
    cdf : callable
        Maps an array of points to their probabilities.
    q : float
        The probability level.
    low, high : ndarray
        A bracket for each element.

    Returns
    -------
    ndarray
        The quantiles. NaN where the bracket is NaN.
    """
    if not (low < high).any():
        return high
    target_score, tolerance = ndtri(q), 1e-12 * min(q, 1 - q) + 1e-15 * q

    def evaluate_point(x: Floats) -> Floats:
        probability = cdf(x)
        return np.stack([x, probability, ndtri(probability) - target_score])

    # The bracket's ends are `latest` and `opposite`.
    latest, opposite = evaluate_point(low), evaluate_point(high)
    opposite = np.where(latest[1] >= q, latest, opposite)
    previous = latest
    for iteration in range(_MAX_ITERATIONS):
        low, high = np.minimum(latest[0], opposite[0]), np.maximum(latest[0], opposite[0])
        min_x = np.nextafter(low, np.inf)
        max_x = np.nextafter(high, -np.inf)
        probability_gap = abs(latest[1] - opposite[1])
        if not (is_active := (min_x < high) & (probability_gap > tolerance)).any():
            break
        margin = np.minimum(0.4 * tolerance / probability_gap, 0.5)
        fraction = np.clip(_estimate_root_fraction(latest, opposite, previous, iteration == 0), margin, 1 - margin)
        x = latest[0] + fraction * (opposite[0] - latest[0])
        is_integer_bracket = (np.floor(low) == low) & (np.floor(high) == high)
        x = np.where(is_integer_bracket, np.clip(np.rint(x), low + 1, high - 1), x)
        x = np.where((is_integer_bracket & (high - low == 1)) | (high == 0), max_x, x)
        if iteration == _ZERO_PROBE_ITERATION:
            x[(low < 0) & (high > 0)] = 0
        x = np.where(is_active, np.clip(x, min_x, max_x), latest[0])
        trial = evaluate_point(x)
        has_crossed = is_active & ((trial[1] >= q) != (latest[0] > opposite[0]))
        previous = np.where(has_crossed, opposite, latest)
        opposite = np.where(has_crossed, latest, opposite)
        latest = trial
    return high


def _estimate_root_fraction(latest: Floats, opposite: Floats, previous: Floats, is_first: bool) -> Floats:
    """Locate the root between `latest` and `opposite` by inverse quadratic interpolation if safe, or else bisection."""
    (a, _, fa), (b, _, fb), (c, _, fc) = latest, opposite, previous
    if is_first:
        fraction = fa / (fa - fb)
        return np.where((fraction > 0) & (fraction < 1), fraction, 0.5)
    xi, phi = (a - b) / (c - b), (fa - fb) / (fc - fb)
    fraction = fa / (fb - fa) * fc / (fb - fc) + (c - a) / (b - a) * fa / (fc - fa) * fb / (fc - fb)
    return np.where((phi * phi < xi) & ((1 - phi) ** 2 < 1 - xi), fraction, 0.5)


@dataclass(frozen=True)
class EmpiricalDistribution:
    """The marginal distributions of samples.

    Attributes
    ----------
    values : ndarray of shape (samples, ...)
    """

    values: Floats

    def cdf(self, x: Floats) -> Floats:
        """Compute the fraction of the samples that are at most `x`.

        Parameters
        ----------
        x : ndarray
            Shaped like one sample.

        Returns
        -------
        ndarray
        """
        return np.where(np.isnan(x), np.nan, (self.values <= x).mean(axis=0))

    def quantile(self, level: float) -> Floats:
        """Find the least sample at which `cdf` reaches a level.

        Parameters
        ----------
        level : float

        Returns
        -------
        ndarray
        """
        return np.quantile(self.values, level, axis=0, method="inverted_cdf")
