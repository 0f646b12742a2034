"""BFGS on the likelihood of an ARIMA model, profiled over the regression coefficients and the variance.

A polynomial's coordinates are the arcsines of its partial autocorrelations. Their Fisher information is near the
identity, and they reach a unit root of the moving average, where maxima often lie, at a finite distance.
"""

import math
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.arima.likelihood import Regression, fill_factor
from latentia.backends.cpu.arima.moments import multiply_polynomials
from latentia.backends.cpu.arima.partials import convert_to_coefficients, convert_to_partials
from latentia.backends.cpu.bfgs import update_inverse_hessian
from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel, subroutine
from latentia.jit.linking import link_kernel

MAX_ESTIMATED_PARTIAL = 1 - 1e-7
_FORWARD_STEP, _CENTRAL_STEP = 1e-7, 1e-5
_MERGE_DISTANCE, _MERGE_GAP = 0.03, 0.3  # In partial autocorrelations, and in nats.
_SUFFICIENT_DECREASE = 1e-4
_MAX_ITERATIONS, _MAX_LINE_SEARCH_TRIALS = 200, 12


class Profile(NamedTuple):
    """The profile likelihood of an ARIMA model.

    Attributes
    ----------
    regression : Regression
        The data.
    scored_row_count : int
        Number of innovations.
    variance : float
        Innovation variance, or NaN if it is estimated.
    period : int
        Seasonal period.
    offsets : ndarray of shape (5,)
        Positions in a coordinate vector of the AR, MA, seasonal AR and seasonal MA polynomials.
    free_indices : ndarray
        The coordinates to vary.
    is_transformed : ndarray of bool, shape (4,)
        False for a polynomial with fixed entries, whose coordinates are its coefficients.
    """

    regression: Regression
    scored_row_count: int
    variance: float
    period: int
    offsets: Ints
    free_indices: Ints
    is_transformed: Bools


class Settings(NamedTuple):
    """The limits of a BFGS run.

    Attributes
    ----------
    min_gain : float
        A run stops after two consecutive steps that each gain fewer nats.
    max_step : float
        Largest change of a coordinate in one step.
    is_central : bool
        Whether gradients are central differences, which cost twice as much as forward ones and tolerate more noise.
    """

    min_gain: float
    max_step: float
    is_central: bool


@kernel
def convert_coordinates(coordinates: Floats, offsets: Ints, is_transformed: Bools) -> Floats:
    """Convert coordinates to the concatenated coefficients of the four polynomials.

    Parameters
    ----------
    coordinates, offsets, is_transformed : ndarray
        See `Profile`.

    Returns
    -------
    ndarray
        The coefficients, with a NaN in any polynomial that has a root inside the unit circle.
    """
    coefficients = coordinates.copy()
    for block in range(4):
        values, sign = coefficients[offsets[block] : offsets[block + 1]], -1.0 if block % 2 else 1.0
        for i in range(len(values)):
            values[i] = MAX_ESTIMATED_PARTIAL * math.sin(values[i]) if is_transformed[block] else sign * values[i]
        if is_transformed[block]:
            convert_to_coefficients(values)
        elif not convert_to_partials(values.copy(), 1.0):
            values[0] = np.nan
        for i in range(len(values)):
            values[i] *= sign
    return coefficients


@kernel
def _compute_loss(profile: Profile, coordinates: Floats) -> float:
    """Return the negative log-likelihood per row up to a constant, or infinity outside the domain."""
    offsets, row_count = profile.offsets, profile.scored_row_count
    values = convert_coordinates(coordinates, offsets, profile.is_transformed)
    ar = multiply_polynomials(values[: offsets[1]], values[offsets[2] : offsets[3]], profile.period, -1.0)
    ma = multiply_polynomials(values[offsets[1] : offsets[2]], values[offsets[3] :], profile.period, 1.0)
    factor = np.zeros((profile.regression.regressor_count + 1, profile.regression.regressor_count + 1))
    log_determinant = fill_factor(profile.regression, ar, ma, factor)
    mean_square = factor[-1, -1] ** 2 / row_count
    misfit = math.log(mean_square) if math.isnan(profile.variance) else mean_square / profile.variance
    loss = (misfit + log_determinant / row_count) / 2
    return loss if math.isfinite(loss) else np.inf


_call_compute_loss, _call_update_inverse_hessian = link_kernel(_compute_loss), link_kernel(update_inverse_hessian)


@subroutine
def _compute_gradient(profile: Profile, point: Floats, loss: float, is_central: bool, gradient: Floats) -> None:
    step = _CENTRAL_STEP if is_central else _FORWARD_STEP
    for index in profile.free_indices:
        center = point[index]
        point[index] = center + step
        above = _call_compute_loss(profile, point)
        point[index] = center - step
        slope = (above - _call_compute_loss(profile, point)) / (2 * step) if is_central else (above - loss) / step
        point[index], gradient[index] = center, slope if math.isfinite(slope) else 0.0


@kernel(refcount=False)
def _run_bfgs(profile: Profile, points: Floats, losses: Floats, index: int, settings: Settings, work: Floats) -> float:
    """Move ``points[index]`` to a local minimum, or to an earlier point that it approaches. Return the loss.

    `work` has the initial inverse Hessian, and then four rows of zeros.
    """
    point, tolerance, is_central = points[index], settings.min_gain / profile.scored_row_count, settings.is_central
    size, loss = len(point), _call_compute_loss(profile, point)
    inverse, step, trial, gradient, change, small_gain_count = work[:size], work[-4], work[-3], work[-2], work[-1], 0
    _compute_gradient(profile, point, loss, is_central, gradient)
    for _ in range(_MAX_ITERATIONS):
        slope, largest = 0.0, 0.0
        for i in range(size):
            step[i] = 0.0
            for j in range(size):
                step[i] -= inverse[i, j] * gradient[j]
            slope, largest = slope + step[i] * gradient[i], max(largest, abs(step[i]))
        if not slope < -1e-3 * tolerance:
            break
        length, trial_loss = min(1.0, settings.max_step / largest), np.inf
        for _ in range(_MAX_LINE_SEARCH_TRIALS):
            for i in range(size):
                trial[i] = point[i] + length * step[i]
            trial_loss = _call_compute_loss(profile, trial)
            if trial_loss <= loss + _SUFFICIENT_DECREASE * length * slope:
                break
            length *= max(0.1, -slope * length / (2 * (trial_loss - loss - slope * length)))
        if not trial_loss < loss:
            break
        small_gain_count = small_gain_count + 1 if loss - trial_loss < tolerance else 0
        loss = trial_loss
        for i in range(size):
            point[i], step[i] = trial[i], trial[i] - point[i]
        for other in range(index):
            distance = 0.0
            for i in range(size):
                distance += (math.sin(point[i]) - math.sin(points[other, i])) ** 2
            if distance < _MERGE_DISTANCE**2 and 0 <= (loss - losses[other]) * profile.scored_row_count < _MERGE_GAP:
                for i in range(size):
                    point[i] = points[other, i]
                return float(losses[other])
        if small_gain_count == 2:
            break
        change, gradient = gradient, change
        _compute_gradient(profile, point, loss, is_central, gradient)
        for i in range(size):
            change[i] = gradient[i] - change[i]
        if not _call_update_inverse_hessian(inverse, step, change, trial, False):
            for i in range(size):  # Lengthen the next step, since the loss is concave here.
                for j in range(size):
                    inverse[i, j] *= 2
    return loss


def minimize_losses(profile: Profile, points: Floats, settings: Settings) -> Floats:
    """Maximize the likelihood from each of several starts.

    Parameters
    ----------
    profile : Profile
        The likelihood.
    points : ndarray of shape (starts, coordinates)
        The starts, which are replaced by the local maxima.
    settings : Settings
        The limits of each run.

    Returns
    -------
    ndarray of shape (starts,)
        Negative log-likelihoods per row, up to a constant.
    """
    losses, initial_work = np.empty(len(points)), np.eye(points.shape[1] + 4, points.shape[1])
    for index in range(len(points)):
        losses[index] = _run_bfgs(profile, points, losses, index, settings, initial_work.copy())
    return losses
