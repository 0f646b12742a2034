"""Standard errors and intervals, from the curvature of the log posterior at its maximum."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.threads import parallel_map
from latentia.core.validation import validate_level
from latentia.estimation.curvature import MAX_ONE_SIDED_SCALE, LogPosterior
from latentia.estimation.gradient_probes import GradientProbes
from latentia.estimation.objective import MIN_PARALLEL_E_STEP_COST, Objective
from latentia.models.base import Model
lazy from latentia.estimation.parameter_labels import list_parameter_names

MAX_PARAMETERS = 1000
MAX_COVARIANCE_ROWS = 5000  # Fixed and tied entries have rows too.
_LARGE_STEP = 20.0  # Takes a positive parameter to almost zero, or a mean far from the data.
_SMALL_STEP = 1e-9  # Leaves the log posterior unchanged, but raises a probability from its minimum.
_MAX_BOUNDARY_SLOPE = 1e-9  # Nats per row. It affects only the order of the evaluations.
_MAX_FLAT_DECREASE = 2e-3  # Nats. A coordinate whose large step costs less is on a boundary or not identified.


class IntervalEstimate(NamedTuple):
    """The uncertainty of each output of a function of the model.

    Attributes
    ----------
    estimates, standard_errors : ndarray of shape (outputs,)
    bounds : ndarray of shape (2, outputs)
        Lower and upper limits.
    notes : ndarray of str, shape (outputs,)
        "boundary", "not identified", "fixed" or empty.
    loadings : ndarray of shape (outputs, rank)
        A square root of the outputs' covariance. A row is meaningful only if its output has no note.
    """

    estimates: Floats
    standard_errors: Floats
    bounds: Floats
    notes: NDArray[np.str_]
    loadings: Floats


def get_critical_value(level: object) -> float:
    """Return the half-width of a two-sided normal interval, in standard errors.

    Parameters
    ----------
    level : float
        Coverage probability.

    Returns
    -------
    float
    """
    return -NormalDist().inv_cdf((1 - validate_level(level)) / 2)


class Uncertainty[M: Model, S]:
    """A normal approximation in an objective's unconstrained coordinates, with those on a boundary fixed there.

    Parameters
    ----------
    objective, model : Objective, model
        The objective and its maximizer.
    """

    def __init__(self, objective: Objective[M, S], model: M) -> None:
        self._objective, self._model = objective.get_local_objective(model), model
        size, row_count = len(objective.to_unconstrained(model, model)), objective.scored_row_count
        if size > MAX_PARAMETERS:
            raise ModelError(f"Standard errors support up to {MAX_PARAMETERS:,} parameters; this fit has {size:,}.")
        self._maximum = self._compute_log_posterior(np.zeros(size))
        self._axes = np.eye(size)
        rounding_error, initial_steps = 1e-15 * (abs(self._maximum) + row_count), self._axes / np.sqrt(row_count)
        central = self._compute_gradient(np.zeros(size))
        has_gradient = abs(central[0]) < 1000 * rounding_error
        probes = GradientProbes(self._compute_gradients, central[1:], rounding_error) if has_gradient else None
        if probes:
            initial_steps = self._axes * min(row_count**-0.5, MAX_ONE_SIDED_SCALE)
        posterior = LogPosterior(self._compute_decreases, self._compute_prior_decreases, rounding_error, probes)
        self._flat_mask = np.zeros((2, size), bool)  # In the negative and positive directions.
        # The gradient vanishes along an axis that has reached its boundary, so test those for flatness before probing.
        candidate_mask = abs(central[1:]) < _MAX_BOUNDARY_SLOPE * row_count
        self._mark_flat_directions(candidate_mask)
        irregular_mask = ~self._flat_mask.any(axis=0)
        irregular_mask[irregular_mask.copy()] = ~posterior.find_regular_axes(initial_steps[irregular_mask])
        self._mark_flat_directions(irregular_mask & ~candidate_mask)
        self._normal = posterior.compute_normal_approximation(initial_steps[~self._flat_mask.any(axis=0)])

    def _mark_flat_directions(self, axis_mask: Bools) -> None:
        large_steps = _LARGE_STEP * self._axes[axis_mask]
        decreases = self._compute_feasible_decreases(np.vstack([-large_steps, large_steps]))
        self._flat_mask[:, axis_mask] = decreases.reshape(2, -1) < _MAX_FLAT_DECREASE

    def _compute_prior_decreases(self, steps: Sequence[Floats]) -> Floats:
        objective = self._objective
        log_priors = [objective.compute_log_prior(objective.from_unconstrained(self._model, step)) for step in steps]
        return objective.compute_log_prior(self._model) - np.array(log_priors)

    def _compute_log_posterior(self, step: Floats) -> float:
        try:
            with np.errstate(all="ignore"):
                model = self._objective.from_unconstrained(self._model, step)
                value = self._objective.compute_log_likelihood(model) + self._objective.compute_log_prior(model)
        except ValueError, ArithmeticError:  # From the library, or from a user's function outside its domain.
            return -np.inf
        return -np.inf if np.isnan(value) else value

    def _compute_gradient(self, step: Floats) -> Floats:
        """Return the decrease of the log posterior, followed by its gradient. The decrease is infinite on failure."""
        with suppress(ValueError, ArithmeticError), np.errstate(all="ignore"):
            result = self._objective.compute_gradient(self._model, step)
            if result is not None and np.isfinite(result[0]):
                return np.append(self._maximum - result[0], np.where(np.isfinite(result[1]), -result[1], 0))
        return np.append(np.inf, np.zeros(len(step)))

    def _map_steps[T](self, function: Callable[[Floats], T], steps: Sequence[Floats]) -> Floats:
        is_parallel = self._objective.e_step_cost > MIN_PARALLEL_E_STEP_COST
        return np.array(list(parallel_map(function, steps) if is_parallel else map(function, steps)), float)

    def _compute_gradients(self, steps: Sequence[Floats]) -> Floats:
        return self._map_steps(self._compute_gradient, steps)

    def _compute_decreases(self, steps: Sequence[Floats]) -> Floats:
        return self._maximum - self._map_steps(self._compute_log_posterior, steps)

    def _compute_feasible_decreases(self, steps: Floats) -> Floats:
        """Return the decrease at each step, shortened where necessary until the model is valid."""
        decreases = np.full(len(steps), np.inf)
        for fraction in 3.0 ** -np.arange(100):
            if (invalid_mask := decreases == np.inf).any():
                decreases[invalid_mask] = self._compute_decreases(list(fraction * steps[invalid_mask]))
        return decreases

    def _evaluate_function(self, function: Callable[[M], ArrayLike], step: Floats) -> Floats:
        try:
            with np.errstate(all="ignore"):
                model = self._objective.from_unconstrained(self._model, step)
        except ModelError:
            return np.full(np.size(function(self._model)), np.nan)
        return np.asarray(function(model), float).ravel()

    def propagate_uncertainty(self, function: Callable[[M], ArrayLike], critical_value: float) -> IntervalEstimate:
        """Apply the delta method to a function of the model.

        An interval's limits are the function's values at two models, so they respect its range.

        Parameters
        ----------
        function : callable
            Takes a model and returns a number or an array.
        critical_value : float
            Half-width of the intervals, in standard errors.

        Returns
        -------
        IntervalEstimate
            For the flattened outputs.
        """
        estimates = np.asarray(function(self._model), float).ravel()
        magnitudes: Floats = np.abs(estimates)
        normal = self._normal

        def compute_change(step: Floats) -> Floats:
            values = self._evaluate_function(function, step)
            # An infinite output, such as the offset of a forbidden transition, can be constant.
            return np.subtract(values, estimates, out=np.zeros(len(values)), where=values != estimates)

        slopes, boundary_mask = _compute_slopes(compute_change, normal.axis_steps, magnitudes)
        scaled_slopes = slopes / normal.axis_scales
        unidentified_mask = _compute_norms(scaled_slopes @ normal.flat_directions) > 0.01 * _compute_norms(
            scaled_slopes
        )
        is_flat_on_both_sides = self._flat_mask.all(axis=0)
        for axis in self._axes[is_flat_on_both_sides]:
            unidentified_mask |= (abs(compute_change(axis)) > 1e-9 * magnitudes) & (slopes == 0).all(axis=1)
        # A block of coordinates that an output does not depend on can stay at zero in the steps to its bounds.
        support_mask = np.ones((len(estimates), len(self._axes)), bool)
        for block in self._objective.coordinate_blocks:
            support_mask[:, block] = slopes[:, normal.axis_steps[:, block].any(axis=1)].any(axis=1, keepdims=True)
        if normal.steps is not normal.axis_steps:
            slopes = _compute_slopes(compute_change, normal.steps, magnitudes)[0]
        loadings = slopes @ normal.root
        errors = np.where(unidentified_mask, np.nan, _compute_norms(loadings))

        # An output is on a boundary if a cost-free step changes it by half, or if only leaving the boundary changes it.
        for flat_mask, sign in zip(self._flat_mask & ~is_flat_on_both_sides, (-1, 1), strict=True):
            for outward in sign * self._axes[flat_mask]:
                free_changes = np.fmax(
                    abs(compute_change(_LARGE_STEP * outward)), abs(compute_change(-_SMALL_STEP * outward))
                )
                changes_inward = abs(compute_change(-_LARGE_STEP * outward)) > 1e-9 * magnitudes
                boundary_mask |= (free_changes > magnitudes / 2) | (changes_inward & ~(errors > 1e-12 * magnitudes))
        errors[boundary_mask] = np.nan

        bounds = np.array([estimates - critical_value * errors, estimates + critical_value * errors])
        for i in np.flatnonzero(errors > 0):
            step = critical_value * normal.root @ loadings[i] / errors[i] @ normal.steps * support_mask[i]
            low, high = self._evaluate_function(function, -step)[i], self._evaluate_function(function, step)[i]
            if low < estimates[i] < high:
                bounds[:, i] = low, high
        notes = np.select([boundary_mask, unidentified_mask, errors == 0], ["boundary", "not identified", "fixed"], "")
        return IntervalEstimate(estimates, errors, bounds, notes, loadings)

    def compute_parameter_columns(self, critical_value: float) -> dict[str, Floats | list[str]]:
        """Compute the columns of `Fit.parameters`.

        Parameters
        ----------
        critical_value : float
            Half-width of the intervals, in standard errors.

        Returns
        -------
        dict
        """
        result = self.propagate_uncertainty(_flatten_parameters, critical_value)
        errors, low, high = np.where(result.notes == "", [result.standard_errors, *result.bounds], np.nan)
        return {
            "parameter": list_parameter_names(self._model),
            "estimate": result.estimates,
            "standard_error": errors,
            "low": low,
            "high": high,
            "note": result.notes.tolist(),
        }

    def compute_parameter_covariance(self) -> Floats:
        """Compute the covariance of the flattened parameters.

        Returns
        -------
        ndarray of shape (entries, entries)
            NaN in the rows and columns of the entries that have no standard error.
        """
        if (size := len(_flatten_parameters(self._model))) > MAX_COVARIANCE_ROWS:
            raise ModelError(f"A covariance supports up to {MAX_COVARIANCE_ROWS:,} entries; this model has {size:,}.")
        result = self.propagate_uncertainty(_flatten_parameters, 0.0)
        loadings, estimated_mask = result.loadings, result.notes == ""
        return np.where(np.outer(estimated_mask, estimated_mask), loadings @ loadings.T, np.nan)


def _compute_slopes(
    compute_change: Callable[[Floats], Floats], steps: Floats, magnitudes: Floats
) -> tuple[Floats, Bools]:
    """Return each output's change per step, and whether the output is at a limit of its range."""
    slopes, limit_mask = np.zeros((len(magnitudes), len(steps))), np.zeros(len(magnitudes), bool)
    for j, step in enumerate(steps):
        forward, backward = compute_change(step), compute_change(-step)
        # Changes of one sign mean an extremum or a jump, like an angle's at π. The smallest difference applies there.
        extremum_mask = np.sign(forward) == np.sign(backward)
        differences = np.array([(forward - backward) / 2, forward, -backward])
        slopes[:, j] = np.choose(abs(differences).argmin(axis=0) * extremum_mask, differences)
        # An extremum at zero, like the null variance of a singular covariance, is a limit of the range.
        limit_mask |= extremum_mask & (np.minimum(abs(forward), abs(backward)) > magnitudes)
    slopes[abs(slopes) < 1e-14 * magnitudes[:, None]] = 0  # Rounding alone changes a constant output.
    return slopes, limit_mask


def _compute_norms(rows: Floats) -> Floats:
    """Return each row's norm without squaring, which would overflow or underflow in extreme units."""
    return np.asarray(np.hypot.reduce(rows, axis=1, initial=0))


def _flatten_parameters(model: Model) -> Floats:
    return np.concatenate([np.ravel(value) for value in model.get_parameters().values()])
