"""Starting values and step units for a family that defines only its log density."""

from dataclasses import replace

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.data.batch import PackedBatch
from latentia.emissions.family import Family, StepScaling
from latentia.emissions.numerical import (
    ParameterValues,
    bound_density,
    compute_derivatives,
    evaluate_log_density,
    fill_missing_values,
    maximize_likelihood,
    propose_step,
    sum_log_densities,
)
from latentia.emissions.resolution import detect_resolutions
from latentia.numerics.special import safe_log
from latentia.parameters.constraints import Angle, Constraint, Positive, Probability

_MAX_GRID_VALUES = 256  # The density bound is enforced at this many of a column's most frequent values.


def initialize_family[F: Family](family: F, batch: PackedBatch, state_count: int) -> F:
    """Fit the unset parameters to the pooled rows, and choose the step units.

    Parameters
    ----------
    family : Family
        Family to initialize.
    batch : PackedBatch
        Sample of the training data.
    state_count : int
        Number of states.

    Returns
    -------
    Family
        A copy with all parameters and `step_scaling` set.
    """
    y, missing_mask = fill_missing_values(family, batch)
    values = _search_candidates(family, y, missing_mask, state_count)
    log_densities = evaluate_log_density(family, y, values)
    reason = f"{type(family).__name__} gives it no finite log density in any state. Check the family's support."
    batch.reject_cells(~missing_mask & ~np.isfinite(log_densities).any(axis=0), reason)

    # The units of given values are measured on the rows that those values explain best.
    scores = np.nan_to_num(np.where(missing_mask, 0, log_densities).sum(axis=1), nan=-1e300, neginf=-1e300)
    weights = np.exp(scores - scores.max(axis=0))
    initialized = family.replace_unchecked(**values)
    units = _estimate_units(initialized, y, (weights[:, None] + 1e-12) * ~missing_mask)
    scaling = StepScaling(units, np.zeros(units.shape), batch.dataset.columns, *_detect_grid(initialized, batch, y))
    initialized = initialized.replace_unchecked(step_scaling=scaling)
    for _ in range(40):
        previous_units = scaling.units
        _, scaling = propose_step(initialized, compute_derivatives(initialized, batch, weights))
        initialized = initialized.replace_unchecked(step_scaling=scaling)
        if abs(np.log(scaling.units / previous_units)).max() < 0.5:
            break
    if family.list_unset_parameters():
        constrained = initialized.fix_parameters(family.get_parameters())
        initialized = maximize_likelihood(constrained, batch, weights, max_iterations=40).copy_fixed_masks(family)
        scaling = initialized.step_scaling or scaling
    # A parameter with no effect here has a huge unit. If that shrinks later, it does not indicate a collapse.
    min_units = 1e-8 * np.minimum(scaling.units, 1 + np.ptp(y, axis=1))
    return bound_density(initialized.replace_unchecked(step_scaling=replace(scaling, min_units=min_units)))


def _detect_grid(family: Family, batch: PackedBatch, y: Floats) -> tuple[Floats | None, Floats | float]:
    """Return the `grid_values` and `log_resolutions` of `StepScaling`."""
    resolutions = detect_resolutions(batch.values.T)
    if not resolutions.any() or family.is_discrete():
        return None, 0.0
    frequent_values = []
    for column in y:
        values, counts = np.unique(column, return_counts=True)
        frequent_values.append(values[np.argsort(-counts, kind="stable")[:_MAX_GRID_VALUES]])
    width = max(map(len, frequent_values))
    return np.array([np.resize(values, width) for values in frequent_values]), safe_log(resolutions)


def _list_candidates(constraint: Constraint, y: Floats, missing_mask: Bools) -> Floats:
    """Return plausible values of a parameter with this constraint, shape (candidate_count, D)."""
    observed = np.where(missing_mask & ~missing_mask.all(axis=1, keepdims=True), np.nan, y)
    minimum, median, maximum = np.nanquantile(observed, (0, 0.5, 1), axis=1)
    ones, magnitude, std = np.ones(len(y)), np.nanmean(abs(observed), axis=1), np.nanstd(observed, axis=1)
    magnitude = magnitude + (magnitude == 0)
    std = np.where(std > 0, std, magnitude)
    if isinstance(constraint, Probability):
        return np.outer([0.5, 0.1, 0.9], ones)
    if isinstance(constraint, Angle):
        return np.outer([0, 1.5, -1.5, 3], ones)
    if isinstance(constraint, Positive):
        bounds = [np.where(bound > 0, bound, magnitude) for bound in (minimum / 2, 2 * maximum)]
        return np.array([std, ones, magnitude, std**2, 1 / magnitude, 1 / std, 1 / std**2, 5 * ones, *bounds])
    return np.array([median, 0 * ones, np.log(magnitude), -np.log(magnitude), minimum - std, maximum + std])


def _search_candidates(family: Family, y: Floats, missing_mask: Bools, state_count: int) -> ParameterValues:
    """Return all parameters, choosing the unset ones by coordinate ascent over their candidates."""
    unset_names, constraints = family.list_unset_parameters(), family.get_constraints()
    weights = (~missing_mask[None]).astype(float)
    candidates = {
        name: [np.tile(value, (state_count, 1)) for value in _list_candidates(constraints[name], y, missing_mask)]
        for name in unset_names
    }

    def select_best(trials: list[ParameterValues]) -> ParameterValues:
        best_indices = np.argmax([sum_log_densities(family, y, weights, trial) for trial in trials], axis=0)
        return {name: np.choose(best_indices, [trial[name] for trial in trials]) for name in trials[0]}

    def search_from(index: int) -> ParameterValues:
        values = {name: candidates[name][index] for name in unset_names} | family.get_parameters()
        for name in unset_names * 2:
            values = select_best([values | {name: candidate} for candidate in candidates[name]])
        return values

    # Candidates 0 are in the units of the data and candidates 1 are dimensionless. Either may be a local optimum.
    return select_best([search_from(0), search_from(1)])


@np.errstate(invalid="ignore", over="ignore")
def _estimate_units(family: Family, y: Floats, weights: Floats) -> Floats:
    """Return 0.1 for constrained parameters, whose steps are dimensionless. Bisect on the exponent for real ones."""
    values = family.get_parameters()
    center = evaluate_log_density(family, y, values)
    units = np.full((len(values), *weights.shape[:2]), 0.1)
    weights = weights * np.isfinite(center)
    for index, (name, constraint) in enumerate(family.get_constraints().items()):
        if type(constraint) is Constraint:
            exponent = np.zeros(units.shape[1:])
            for iteration in range(1, 25):
                change = abs(evaluate_log_density(family, y, values | {name: values[name] + 2**exponent}) - center)
                is_too_small = np.vecdot(np.fmin(change, 1), weights) < 0.1 * weights.sum(axis=2)
                exponent += np.where(is_too_small, 900, -900) / 2**iteration
            units[index] = 2**exponent
    return units
