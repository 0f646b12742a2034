"""Scores of forecasts, from their distributions or from simulated paths."""

from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
lazy from scipy.special import erf

from latentia.core.arrays import Floats
from latentia.inference.continuous_results import Normal
from latentia.inference.kalman.collapse import ProjectedNormal
from latentia.inference.results import Prediction

_KNOT_LEVELS = (1e-4, 0.2, 0.5, 0.8, 1 - 1e-4)
_CELLS_PER_PIECE = 16


class Scores(NamedTuple):
    """For each forecast cell, its mean, the limits of its interval and its continuous ranked probability score."""

    means: Floats
    lows: Floats
    highs: Floats
    crps: Floats


@np.errstate(all="ignore")
def score_prediction(prediction: Prediction, y: Floats, level: float) -> Scores:
    """Score a forecast by its marginal distributions.

    Parameters
    ----------
    prediction : Prediction
    y : ndarray of shape (rows, columns)
        What was observed.
    level : float
        Probability of the central interval.

    Returns
    -------
    Scores
    """
    means = prediction.means
    if isinstance(prediction.distribution, Normal | ProjectedNormal):
        sds, errors = np.sqrt(prediction.variances), abs(y - means)
        scaled = errors / (sds * 2**0.5)
        crps = errors * erf(scaled) + sds * (2**0.5 * np.exp(-(scaled**2)) - 1) / np.pi**0.5
        half_widths = NormalDist().inv_cdf((1 + level) / 2) * sds
        return Scores(means, means - half_widths, means + half_widths, np.where(sds == 0, errors, crps))
    quantiles = prediction.quantile([(1 - level) / 2, (1 + level) / 2, *_KNOT_LEVELS])
    return Scores(means, quantiles[0], quantiles[1], _integrate_crps(prediction, y, quantiles))


def _integrate_crps(prediction: Prediction, y: Floats, quantiles: Floats) -> Floats:
    """Integrate (F(x) − [x ≥ y])² by the midpoint rule between the quantiles and y. Counts get whole cells."""
    is_scored = np.isfinite(y) & np.isfinite(quantiles).all(axis=0)
    knots = np.sort(np.where(is_scored, [*quantiles, y], 0), axis=0)
    is_integer, totals = (knots == np.rint(knots)).all(axis=0), np.zeros(y.shape)
    for low, high in pairwise(knots):
        count = int(np.where(is_integer, high - low, _CELLS_PER_PIECE).max().clip(1, _CELLS_PER_PIECE))
        edges = np.linspace(low, high, count + 1)
        for left, right in pairwise(np.where(is_integer, np.rint(edges), edges)):
            middles = (left + right) / 2
            probs = prediction.distribution.cdf(np.where(is_integer, np.floor(middles), middles))
            # With an even width, the middle of a cell of counts lies between two of them.
            if (is_even := is_integer & (right > left) & ((right - left) % 2 == 0)).any():
                probs = np.where(is_even, (probs + prediction.distribution.cdf(np.floor(middles) - 1)) / 2, probs)
            totals += (right - left) * (probs - (middles >= y)) ** 2
    return np.where(is_scored, totals, np.nan)


def score_paths(means: Floats, paths: Floats, y: Floats, level: float) -> Scores:
    """Score a forecast by simulation. The estimate of the CRPS is unbiased.

    Parameters
    ----------
    means, y : ndarray of shape (rows, columns)
        The forecast's means, and what was observed.
    paths : ndarray of shape (count, rows, columns)
    level : float
        Probability of the central interval.

    Returns
    -------
    Scores
    """
    errors, count = np.sort(paths, axis=0) - y, len(paths)
    half_spread = np.tensordot(2 * np.arange(count) - count + 1, errors, 1) / (count * (count - 1))
    lows, highs = np.quantile(paths, [(1 - level) / 2, (1 + level) / 2], axis=0, method="inverted_cdf")
    return Scores(means, lows, highs, abs(errors).mean(axis=0) - half_spread)
