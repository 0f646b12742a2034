"""One state and one column, the most common model, where the QR update has a closed form with no subtraction in it."""

import math

from latentia.backends.cpu.kalman.joint import SystemMatrices, get_stack_index
from latentia.backends.cpu.kalman.layout import STATE_MEAN, Outputs
from latentia.core.arrays import Floats
from latentia.jit.decorators import inline_step
from latentia.jit.row_vectors import get_entry, set_entry


@inline_step
def filter_scalar_rows(
    y: Floats, start: int, stop: int, system: SystemMatrices, joint: Floats, means: Floats, out: Outputs
) -> tuple[float, int]:
    """Filter rows of a time-invariant model x' = f x + N(0, q), y = h x + N(0, r), with r > 0.

    The state is N(m, p), with standard deviation s.

    Parameters
    ----------
    y : ndarray of shape (rows, d)
    start, stop : int
    system : SystemMatrices
    joint, means : ndarray
        Fields of `Workspace`.
    out : Outputs

    Returns
    -------
    log_likelihood : float
    stopped_at : int
        `stop`, or the row that overflowed.
    """
    log_densities, filtered_means, variances, _, _, _, factors, _, _ = out
    dynamics, observation, dynamics_root, observation_root, dynamics_offsets, observation_offsets = system
    m, s = get_entry((means, STATE_MEAN, 0)), get_entry((joint, 1, 1))
    f, h, g = get_entry((dynamics, 0, 0)), get_entry((observation, 0, 0)), get_entry((dynamics_root, 0, 0))
    q, r, p = g * g, get_entry((observation_root, 0, 0)) ** 2, s * s
    deviance, determinant = 0.0, 1.0
    for t in range(start, stop):
        prior_mean = f * m + get_entry((dynamics_offsets, get_stack_index(dynamics_offsets, t), 0))
        prior_variance = f * f * p + q
        offset = get_entry((observation_offsets, get_stack_index(observation_offsets, t), 0))
        innovation, variance = get_entry((y, t, 0)) - h * prior_mean - offset, h * h * prior_variance + r
        is_observed = not math.isnan(get_entry((y, t, 0)))
        scaled_innovation, shrinkage = (innovation / variance, r / variance) if is_observed else (0.0, 1.0)
        row_deviance = math.log(2 * math.pi) + innovation * scaled_innovation if is_observed else 0.0
        if not row_deviance + abs(prior_mean) + variance < math.inf:
            stop = t
            break
        m, p = prior_mean + prior_variance * h * scaled_innovation, prior_variance * shrinkage
        if is_observed:
            deviance, determinant = deviance + row_deviance, determinant * math.sqrt(variance)
            if not 1e-100 < determinant < 1e100:
                deviance, determinant = deviance + 2 * math.log(determinant), 1.0
        if len(log_densities):
            set_entry((log_densities, t, 0), -(row_deviance + math.log(variance)) / 2 if is_observed else 0.0)
        if len(filtered_means):
            set_entry((filtered_means, t, 0), m)
            set_entry((variances, t, 0), p)
        if len(factors):
            propagated_sd, s = f * s, math.sqrt(p)
            set_entry((factors, t, 0), m)
            set_entry((factors, t, 1), s)
            set_entry((factors, t, 2), propagated_sd * h * scaled_innovation)
            set_entry((factors, t, 3), propagated_sd * shrinkage / s if s else 0.0)
            set_entry((factors, t, 4), math.sqrt(q / prior_variance) if prior_variance else 1.0)
    set_entry((means, STATE_MEAN, 0), m)
    set_entry((joint, 1, 1), math.sqrt(p))
    return -deviance / 2 - math.log(determinant), stop


@inline_step
def smooth_scalar_row(
    factors: Floats, t: int, source_mean: float, source_sd: float, means: Floats, variances: Floats
) -> tuple[float, float]:
    """Write row t's smoothed state from the mean and sd of its source z, and return those of the previous row's.

    Parameters
    ----------
    factors : ndarray
        `Outputs.smoother_factors` and its diffuse records.
    t : int
        Row index.
    source_mean, source_sd : float
    means : ndarray
        Output.
    variances : ndarray

    Returns
    -------
    source_mean, source_sd : float
    """
    set_entry((means, t, 0), get_entry((factors, t, 0)) + source_mean * get_entry((factors, t, 1)))
    set_entry((variances, t, 0), (source_sd * get_entry((factors, t, 1))) ** 2)
    slope, noise = get_entry((factors, t, 3)), get_entry((factors, t, 4))
    return get_entry((factors, t, 2)) + source_mean * slope, math.sqrt((source_sd * slope) ** 2 + noise * noise)
