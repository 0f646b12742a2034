"""Special functions that stay accurate at extreme arguments."""

import numpy as np
lazy from scipy import special

from latentia.core.arrays import Floats

_SERIES_THRESHOLD = 30.0


@np.errstate(divide="ignore")
def safe_log(x: Floats) -> Floats:
    """Compute log x without a warning at zero.

    Parameters
    ----------
    x : ndarray
        Non-negative arguments.

    Returns
    -------
    ndarray
        -inf where `x` is 0.
    """
    return np.log(x)


def compute_log_product(logs: Floats, powers: Floats, out: Floats | None = None) -> Floats:
    """Compute `logs @ powers` with the convention 0 · log 0 = 0.

    Parameters
    ----------
    logs, powers : ndarray
        Logarithms, shape (K, J), and their exponents, shape (J, N).
    out : ndarray, shape (K, N), optional
        Receives the result.

    Returns
    -------
    ndarray
        -inf where the log of zero has a nonzero exponent.
    """
    is_zero = np.isinf(logs)
    out = np.matmul(np.where(is_zero, 0, logs), powers, out=out)
    if is_zero.any():
        out[is_zero @ (powers != 0)] = -np.inf
    return out


def log_gamma_remainder(x: Floats) -> Floats:
    """Compute log Γ(x) − (x − ½) log x + x.

    Parameters
    ----------
    x : ndarray
        Positive arguments.

    Returns
    -------
    ndarray
        Values that tend to ½ log 2π.
    """
    r = 1 / np.maximum(x, _SERIES_THRESHOLD)
    series = np.log(2 * np.pi) / 2 + r * (1 / 12 - r**2 * (1 / 360 - r**2 * (1 / 1260 - r**2 / 1680)))
    return np.where(x < _SERIES_THRESHOLD, special.gammaln(x) - (x - 0.5) * np.log(x) + x, series)


def digamma_remainder(x: Floats) -> Floats:
    """Compute log x − ψ(x).

    Parameters
    ----------
    x : ndarray
        Positive arguments.

    Returns
    -------
    ndarray
        Values that tend to 1 / 2x.
    """
    r = 1 / np.maximum(x, _SERIES_THRESHOLD)
    series = r / 2 + r**2 * (1 / 12 - r**2 * (1 / 120 - r**2 * (1 / 252 - r**2 / 240)))
    return np.where(x < _SERIES_THRESHOLD, np.log(x) - special.digamma(x), series)


def trigamma_remainder(x: Floats) -> Floats:
    """Compute ψ′(x) − 1 / x.

    Parameters
    ----------
    x : ndarray
        Positive arguments.

    Returns
    -------
    ndarray
        Values that tend to 1 / 2x².
    """
    r = 1 / np.maximum(x, _SERIES_THRESHOLD)
    series = r**2 / 2 + r**3 * (1 / 6 - r**2 * (1 / 30 - r**2 / 42))
    return np.where(x < _SERIES_THRESHOLD, special.zeta(2, x) - 1 / x, series)


def take_scoring_step(size: Floats, gradient: Floats, information: Floats, max_size: Floats | float) -> Floats:
    """Take a Fisher scoring step for a parameter whose limit at infinity is a valid model, such as Student's ν.

    The step is taken in 1 / size, where that limit is a finite point that later steps can leave.

    Parameters
    ----------
    size : ndarray
        Current values.
    gradient, information : ndarray
        Gradient with respect to `size`, and Fisher information with respect to 1 / `size`.
    max_size : float or ndarray
        Upper bound.

    Returns
    -------
    ndarray
        Updated values.
    """
    inverse = 1 / size - gradient * size**2 / np.maximum(information, 1e-300)
    return np.minimum(1 / np.clip(inverse, 0.1 / size, 3 / size + 0.1), max_size)
