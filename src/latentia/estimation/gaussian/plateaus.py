"""Escape from plateaus: regions where a badly scaled parameter has no measurable effect, so its gradient vanishes.

A rate of 0.2 on time steps of 3,600 seconds is one, since exp(-rate * dt) underflows.
"""

from collections.abc import Iterator

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.estimation.gaussian.newton import StepFunction

_FLAT_CHANGE = 0.5  # Nats. A coordinate is flat if a unit step either way changes the log-likelihood by less.
_MAX_LOSS = 3.0  # Nats below the best value of a scan, at which the scan stops.
_MIN_GAIN = 1e-6
_LOG_FACTORS = np.arange(1.0, 46.0)  # Up to a factor of 3e19.


def find_plateau_exit(log_likelihood: StepFunction, candidates: Bools, values: Floats, units: Floats) -> Floats | None:
    """Scan each flat coordinate over orders of magnitude, alone and jointly, and return the best step that gains.

    Parameters
    ----------
    log_likelihood : callable
        Log-likelihood at a step from the current model, or -inf where the step is invalid.
    candidates : ndarray of bool
        Coordinates to test.
    values, units : ndarray
        Current value and unit step of each unconstrained parameter, and NaN for logarithmic coordinates.

    Returns
    -------
    ndarray or None
        The step, or None if no scan gains.
    """
    current = log_likelihood(np.zeros(len(candidates)))
    axes = np.eye(len(candidates), dtype=bool)[candidates]
    flat_axes = [
        axis
        for axis in axes
        if any(
            abs(log_likelihood(_compute_scaling_step(axis, sign, values, units)) - current) < _FLAT_CHANGE
            for sign in (-1, 1)
        )
    ]
    if len(flat_axes) > 1:  # Several rates share the unit of time.
        flat_axes.append(np.any(flat_axes, axis=0))
    best_value, best_step = current + _MIN_GAIN, None
    for mask in flat_axes:
        for steps in _generate_scans(mask, values, units):
            scan_best = current
            for step in steps:
                if (value := log_likelihood(step)) > best_value:
                    best_value, best_step = value, step
                if not value > (scan_best := max(scan_best, value)) - _MAX_LOSS:
                    break
    return best_step


def _compute_scaling_step(mask: Bools, log_factor: float, values: Floats, units: Floats) -> Floats:
    """Return the step that multiplies the masked parameters by exp(`log_factor`)."""
    return np.where(mask, np.where(np.isnan(values), log_factor, values / units * np.expm1(log_factor)), 0)


def _generate_scans(mask: Bools, values: Floats, units: Floats) -> Iterator[Iterator[Floats]]:
    for log_factors in (-_LOG_FACTORS, _LOG_FACTORS):
        yield (_compute_scaling_step(mask, log_factor, values, units) for log_factor in log_factors)
        if (is_unconstrained := mask & ~np.isnan(values)).any():
            # The parameter may be a logarithm, or the base of a power whose scale is its distance from 1.
            yield (np.where(is_unconstrained, shift / units, 0) for shift in log_factors)
            yield (_compute_scaling_step(is_unconstrained, log_factor, values - 1, units) for log_factor in log_factors)
