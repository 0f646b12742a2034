"""Rank-normalized R-hat and effective sample sizes (Vehtari, Gelman, Simpson, Carpenter and Bürkner, 2021).

Each function takes the draws of one scalar, with shape (chains, draws).
"""

import math

import numpy as np
lazy from scipy import special

from latentia.core.arrays import Floats

MIN_DRAWS = 4


def compute_r_hat(draws: Floats) -> float:
    """Compute the larger of the split R-hats of the ranks of the draws and of their distances from the median.

    Parameters
    ----------
    draws : ndarray of shape (chains, draws)
        Draws of one scalar.

    Returns
    -------
    float
        Near 1 if the chains agree. NaN for a constant, or for fewer than four draws per chain.
    """
    if _is_degenerate(draws):
        return math.nan
    halves = _split_chains(draws)
    ratios = []
    for values in (halves, abs(halves - np.median(halves))):
        scores = _normalize_ranks(values)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios.append(scores.mean(axis=1).var(ddof=1) / scores.var(axis=1, ddof=1).mean())
    return math.sqrt(np.fmax.reduce(ratios) + 1 - 1 / halves.shape[1])


def compute_bulk_ess(draws: Floats) -> float:
    """Compute the effective sample size of the normalized ranks.

    Parameters
    ----------
    draws : ndarray of shape (chains, draws)
        Draws of one scalar.

    Returns
    -------
    float
        NaN where `compute_r_hat` is.
    """
    return math.nan if _is_degenerate(draws) else _compute_ess(_normalize_ranks(_split_chains(draws)))


def compute_tail_ess(draws: Floats) -> float:
    """Compute the smaller of the effective sample sizes of the 5% and 95% quantiles.

    Parameters
    ----------
    draws : ndarray of shape (chains, draws)
        Draws of one scalar.

    Returns
    -------
    float
        NaN where `compute_r_hat` is.
    """
    if _is_degenerate(draws):
        return math.nan
    return min(_compute_ess(_split_chains(1.0 * (draws <= limit))) for limit in np.quantile(draws, [0.05, 0.95]))


def _is_degenerate(draws: Floats) -> bool:
    return draws.shape[1] < MIN_DRAWS or bool(draws.min() == draws.max())


def _split_chains(draws: Floats) -> Floats:
    half = draws.shape[1] // 2
    return np.vstack([draws[:, :half], draws[:, -half:]])


def _normalize_ranks(draws: Floats) -> Floats:
    """Replace each draw by the normal quantile of its rank, which is averaged over ties."""
    _, indices, counts = np.unique(draws, return_inverse=True, return_counts=True)
    ranks = counts.cumsum() - (counts - 1) / 2
    return special.ndtri((ranks - 0.375) / (draws.size + 0.25))[indices].reshape(draws.shape)


def _compute_ess(draws: Floats) -> float:
    """Estimate the effective sample size with Geyer's initial monotone sequence."""
    if draws.min() == draws.max():
        return float(draws.size)
    length, means = draws.shape[1], draws.mean(axis=1, keepdims=True)
    power = abs(np.fft.rfft(draws - means, 2 * length)) ** 2
    autocovariances = np.fft.irfft(power.mean(axis=0))[:length] / length
    within_variance, total_variance = autocovariances[0] * length / (length - 1), autocovariances[0] + means.var(ddof=1)
    correlations = 1 - (within_variance - autocovariances) / total_variance
    correlations[0] = 1
    pair_sums = correlations[: max((length - 1) // 2, 1) * 2].reshape(-1, 2).sum(axis=1)
    end = int(np.append(pair_sums[:-1] <= 0, True).argmax())
    last_term = correlations[2 * end] if pair_sums[end] >= 0 else max(correlations[2 * end], 0)
    time = 2 * np.minimum.accumulate(pair_sums[:end]).sum() - 1 + last_term
    return float(draws.size / max(time, 1 / math.log10(draws.size)))
