"""Newton's method with finite differences, for a family that defines only its log density.

Each state and column is an independent problem in P parameters. Steps are measured in the units of `StepScaling`,
which follow the curvature, so the result does not depend on the units of the data.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.emissions.collapse import create_collapse_error
from latentia.emissions.family import Family, StepScaling
from latentia.emissions.statistics import AdditiveStatistics
from latentia.numerics.differences import compute_gradient, compute_hessian, compute_second_differences
from latentia.numerics.line_search import backtrack_step
from latentia.parameters.constraints import Constraint, Positive, Probability

_GRADIENT_STEP = 1e-5
_CURVATURE_STEP = 0.1  # Wide enough that a kink has finite curvature.
_MAX_STEP = 3.0
_BOUND_MARGIN = 3.0  # Within this many nats of the density bound, a step is at most `_MAX_STEP_NEAR_BOUND`.
_MAX_STEP_NEAR_BOUND = 0.7

type ParameterValues = dict[str, Floats]


@dataclass
class Derivatives(AdditiveStatistics):
    """The total weight (K, D), and the gradient (K, D, P) and Hessian (K, D, P, P) of Σ weights · log density."""

    weight: Floats
    gradient: Floats
    hessian: Floats


def fill_missing_values(family: Family, batch: PackedBatch) -> tuple[Floats, Bools]:
    """Replace each missing value by an observed one from its column, so that `log_density` never receives NaN.

    Parameters
    ----------
    family : Family
        Validates the observed values.
    batch : PackedBatch
        Observations.

    Returns
    -------
    y, missing_mask : ndarray, shape (D, N)
    """
    observed_mask = family.validate_support(batch)
    first_values = np.take_along_axis(batch.values, observed_mask.argmax(axis=1)[:, None], axis=1)
    return np.where(observed_mask, batch.values, np.nan_to_num(first_values, nan=1.0)), ~observed_mask


def evaluate_log_density(family: Family, y: Floats, values: ParameterValues) -> Floats:
    """Call `log_density` and validate the shape of its result.

    Parameters
    ----------
    family : Family
        Defines the log density.
    y : ndarray, shape (D, N)
        Observations without NaN.
    values : dict of ndarray, shape (K, D)
        Parameter values.

    Returns
    -------
    ndarray, shape (K, D, N)
    """
    arguments = {name: value[:, :, None] for name, value in values.items()}
    with np.errstate(all="ignore"):
        log_densities = np.asarray(family.log_density(y, **arguments), float)
    expected_shape = (len(next(iter(values.values()))), *y.shape)
    if log_densities.shape != expected_shape:
        raise ModelError(
            f"log_density of {type(family).__name__} must return one value per state, column and row, shape "
            f"{expected_shape}; got {log_densities.shape}. Let the arguments broadcast, and do not sum."
        )
    return log_densities


def sum_log_densities(family: Family, y: Floats, weights: Floats, values: ParameterValues) -> Floats:
    """Compute Σ weights · log density. A value outside the support costs more than any value inside it.

    Parameters
    ----------
    family : Family
        Defines the log density.
    y, weights : ndarray
        Observations (D, N) and their weights (K, D, N).
    values : dict of ndarray, shape (K, D)
        Parameter values.

    Returns
    -------
    ndarray, shape (K, D)
    """
    log_densities = evaluate_log_density(family, y, values)
    return np.vecdot(np.where(np.isfinite(log_densities), np.maximum(log_densities, -1e200), -1e250), weights)


def compute_column_log_densities(family: Family, batch: PackedBatch) -> Floats:
    """Compute the log density of each value in each state.

    Parameters
    ----------
    family : Family
        Family with all parameters set.
    batch : PackedBatch
        Observations.

    Returns
    -------
    ndarray, shape (K, D, N)
        0 for missing values.
    """
    y, missing_mask = fill_missing_values(family, batch)
    log_densities = np.where(missing_mask, 0, evaluate_log_density(family, y, family.get_parameters()))
    if not log_densities.max() < np.inf:
        reason = f"the log density of {type(family).__name__} is NaN or +inf there. Check the family's support."
        batch.reject_cells(~np.all(log_densities < np.inf, axis=0), reason)
    return log_densities


@np.errstate(invalid="ignore", over="ignore")
def compute_derivatives(family: Family, batch: PackedBatch, weights: Floats) -> Derivatives:
    """Differentiate the weighted log-likelihood by finite differences.

    Parameters
    ----------
    family : Family
        Initialized family.
    batch : PackedBatch
        Observations.
    weights : ndarray, shape (K, N)
        Weight of each row in each state.

    Returns
    -------
    Derivatives
    """
    y, missing_mask = fill_missing_values(family, batch)
    value_weights = weights[:, None] * ~missing_mask
    center = evaluate_log_density(family, y, family.get_parameters())
    axes = _create_axes(family)

    def evaluate_step(step: Floats) -> Floats:
        return evaluate_log_density(family, y, _apply_step(family, step))

    def sum_differences(differences: Floats) -> Floats:
        # A value that the step moves out of the support is omitted.
        return np.vecdot(np.where(np.isfinite(differences), differences, 0), value_weights)

    def compute_curvatures(directions: Floats) -> Floats:
        steps = _CURVATURE_STEP * directions
        return compute_second_differences(evaluate_step, steps, center, sum_differences) / _CURVATURE_STEP**2

    gradient = compute_gradient(evaluate_step, _GRADIENT_STEP * axes, sum_differences) / _GRADIENT_STEP
    hessian = compute_hessian(compute_curvatures, axes)
    return Derivatives(value_weights.sum(axis=2), gradient.transpose(1, 2, 0), hessian.transpose(2, 3, 0, 1))


def get_parameter_gradients(family: Family, derivatives: Derivatives) -> ParameterValues:
    """Convert a gradient with respect to scaled steps into one with respect to the parameters.

    Parameters
    ----------
    family : Family
        An initialized family.
    derivatives : Derivatives
        Derivatives at its parameters.

    Returns
    -------
    dict of str to ndarray
        The gradient with respect to each parameter.
    """
    gradients, units = {}, _get_scaling(family).units
    for index, (name, constraint) in enumerate(family.cached_constraints.items()):
        value, slopes = getattr(family, name), units[index]
        if isinstance(constraint, Positive | Probability):  # Steps apply to the logarithm or to the log odds.
            slopes = slopes * value * (1 - value if isinstance(constraint, Probability) else 1)
        gradients[name] = derivatives.gradient[:, :, index] / (slopes + (slopes == 0))
    return gradients


def propose_step(family: Family, derivatives: Derivatives) -> tuple[Floats, StepScaling]:
    """Compute a trust-limited Newton step in an ascent direction.

    Parameters
    ----------
    family : Family
        Initialized family.
    derivatives : Derivatives
        Derivatives at its parameters.

    Returns
    -------
    step : ndarray, shape (P, K, D)
        Step in the current units.
    scaling : StepScaling
        Units adapted to the curvature.
    """
    scaling, constraints = _get_scaling(family), family.get_constraints()
    has_weight = (derivatives.weight > 1e-12)[..., None]
    weight = np.where(has_weight, derivatives.weight[..., None], 1)
    gradient = np.nan_to_num(derivatives.gradient / weight)
    hessian = np.nan_to_num(derivatives.hessian / weight[..., None])
    is_free = has_weight & ~np.stack([family.get_fixed_mask(name) for name in constraints], axis=-1)
    curvatures, eigenvectors = np.linalg.eigh(-hessian * (is_free[..., None] & is_free[..., None, :]))
    components = ((gradient * is_free)[..., None, :] @ eigenvectors)[..., 0, :]
    components /= np.maximum(abs(curvatures), abs(components) / _MAX_STEP + 1e-9)
    step = (eigenvectors @ components[..., None])[..., 0] * is_free
    # Far from the maximum the curvature may vanish, and then only the gradient gives a scale.
    sensitivity = np.maximum(np.sqrt(abs(hessian.diagonal(axis1=2, axis2=3))), abs(gradient) / 10)
    units = scaling.units / np.where(has_weight, np.clip(sensitivity, 0.1, 1e3), 1).transpose(2, 0, 1)
    if scaling.grid_values is not None:
        is_near_bound = _compute_log_peaks(family, family.get_parameters()) > -_BOUND_MARGIN
        step = np.where(is_near_bound[..., None], np.clip(step, -_MAX_STEP_NEAR_BOUND, _MAX_STEP_NEAR_BOUND), step)
    max_units = np.array([1e300 if type(constraint) is Constraint else 1 for constraint in constraints.values()])
    return step.transpose(2, 0, 1), replace(scaling, units=np.minimum(units, max_units[:, None, None]))


def take_newton_step[F: Family](family: F, derivatives: Derivatives) -> F:
    """Update the parameters by one Newton step, and raise `CollapseError` if a state has collapsed.

    Parameters
    ----------
    family : Family
        Initialized family.
    derivatives : Derivatives
        Derivatives at its parameters.

    Returns
    -------
    Family
    """
    step, scaling = propose_step(family, derivatives)
    if (is_collapsed := (scaling.units < scaling.min_units) & (step != 0).any(axis=0)).any():
        _, state, column = np.argwhere(is_collapsed)[0]
        suggestion = t"fix its scale parameter with {Option('fixed')}"
        raise create_collapse_error(state, derivatives.weight[state, column], scaling.columns[column], suggestion)
    return bound_density(family.replace_unchecked(**_apply_step(family, step), step_scaling=scaling))


def maximize_likelihood[F: Family](family: F, batch: PackedBatch, weights: Floats, max_iterations: int = 12) -> F:
    """Approximately maximize the weighted log-likelihood by Newton steps with backtracking.

    Parameters
    ----------
    family : Family
        Initialized family.
    batch : PackedBatch
        Observations.
    weights : ndarray, shape (K, N)
        Weight of each row in each state.
    max_iterations : int, default 12
        Maximum number of Newton steps.

    Returns
    -------
    Family
    """
    y, missing_mask = fill_missing_values(family, batch)
    value_weights = weights[:, None] * ~missing_mask
    tolerance = 1e-6 * value_weights.sum(axis=2)
    objective = sum_log_densities(family, y, value_weights, family.get_parameters())

    def evaluate_step(step: Floats) -> Floats:
        return sum_log_densities(family, y, value_weights, _apply_step(family, step))

    for _ in range(max_iterations):
        step, scaling = propose_step(family, compute_derivatives(family, batch, weights))
        is_acceptable = partial(np.less_equal, objective - tolerance)
        step, trial_objective, is_accepted = backtrack_step(evaluate_step, is_acceptable, step, divisor=4, max_trials=4)
        has_stable_units = abs(np.log(scaling.units / _get_scaling(family).units)).max() < 1
        family = family.replace_unchecked(**_apply_step(family, step * is_accepted), step_scaling=scaling)
        objective = np.where(is_accepted, trial_objective, objective)
        if (bounded := bound_density(family)) is not family:
            family, objective = bounded, sum_log_densities(bounded, y, value_weights, bounded.get_parameters())
        if has_stable_units and abs(step).max() < 0.05:
            break
    return family


def bound_density[F: Family](family: F) -> F:
    """Lower the density to at most 1 / resolution at each grid value, by Newton steps on the excess.

    Parameters
    ----------
    family : Family
        Family with all parameters set.

    Returns
    -------
    Family
        `family` itself if it satisfies the bound or has none.
    """
    if family.step_scaling is None or family.step_scaling.grid_values is None:
        return family
    constraints = family.get_constraints()
    # Shifting a location would also lower the density at a grid value, but would leave the peak between two of them.
    is_scale = np.array([isinstance(constraint, Positive) for constraint in constraints.values()])
    is_adjustable = is_scale | ~is_scale.any()
    is_free = ~np.array([family.get_fixed_mask(name) for name in constraints]) & is_adjustable[:, None, None]
    steps = _GRADIENT_STEP * _create_axes(family)

    def evaluate_step(step: Floats) -> Floats:
        return _compute_log_peaks(family, _apply_step(family, step))

    with np.errstate(invalid="ignore", divide="ignore"):
        for _ in range(60):
            excess = _compute_log_peaks(family, family.get_parameters())
            if not (is_active := (excess > 1e-10) & is_free.any(axis=0)).any():
                break
            gradient = np.where(is_free & is_active, compute_gradient(evaluate_step, steps) / _GRADIENT_STEP, 0)
            step = np.nan_to_num(-excess * gradient / (gradient**2).sum(axis=0))
            family = family.replace_unchecked(**_apply_step(family, np.clip(step, -1, 1)))
    return family


def _get_scaling(family: Family) -> StepScaling:
    assert family.step_scaling is not None, "initialize_from_data must run before numerical fitting."
    return family.step_scaling


def _create_axes(family: Family) -> Floats:
    """Return a unit step in each parameter, shape (P, P, 1, 1)."""
    return np.eye(len(family.parameters))[:, :, None, None]


def _apply_step(family: Family, step: Floats) -> ParameterValues:
    """Return the parameters after `step`, which is in the family's units and broadcasts to (P, K, D)."""
    pairs = zip(family.get_constraints().items(), step * _get_scaling(family).units, strict=True)
    return {name: constraint.apply_steps(getattr(family, name), change) for (name, constraint), change in pairs}


def _compute_log_peaks(family: Family, values: ParameterValues) -> Floats:
    """Return the largest log(density × resolution) over the grid values, shape (K, D)."""
    scaling = _get_scaling(family)
    assert scaling.grid_values is not None
    log_densities = evaluate_log_density(family, scaling.grid_values, values)
    return np.where(np.isfinite(log_densities), log_densities, -np.inf).max(axis=2) + scaling.log_resolutions
