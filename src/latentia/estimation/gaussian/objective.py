"""The objective of a model with Gaussian noise, maximized by EM, by Newton's method, by L-BFGS or by a combination."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple, cast, override

import numpy as np
lazy from scipy.special import chdtri

from latentia.core.arrays import Bools, DataSource, Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Message, Option
from latentia.data.dataset import SequenceDataset
from latentia.estimation.gaussian import em
from latentia.estimation.gaussian.bfgs import run_bfgs
from latentia.estimation.gaussian.boundaries import find_boundary_step, generate_boundary_steps
from latentia.estimation.gaussian.degeneracy import detect_exact_prediction, lacks_required_noise
from latentia.estimation.gaussian.free_parameters import FreeParameters, select_parameters
from latentia.estimation.gaussian.gradient import LikelihoodGradient
from latentia.estimation.gaussian.initial_state import InitialStateSelector, requires_selection
from latentia.estimation.gaussian.initialization import compute_median_dt, estimate_starting_values
from latentia.estimation.gaussian.marginal import MarginalCorrection
from latentia.estimation.gaussian.moments import RegressionMoments, compute_moments
from latentia.estimation.gaussian.newton import compute_newton_step, estimate_axis_scale
from latentia.estimation.gaussian.plateaus import find_plateau_exit
from latentia.estimation.gaussian.quasi_newton import run_lbfgs
from latentia.estimation.gaussian.singular import maximize_on_boundary
from latentia.estimation.objective import SearchableObjective
from latentia.inference.kalman.method import KALMAN, SQUARE_ROOT_KALMAN, GaussianMethod
from latentia.jit.functions.signatures import list_accepted_arguments
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.matrices import AXES, NOISE_NAMES
from latentia.models.continuous.params import ParamValue
from latentia.models.continuous.predefined import PredefinedModel
from latentia.models.continuous.stationary import create_specification
from latentia.parameters.reparameterization import LOGARITHM, ON_BOUNDARY, UNBOUNDED

_MAX_NEWTON_COORDINATES = 10  # Newton's cost is quadratic in the coordinates. Above this, L-BFGS uses EM's gradient.
_MAX_DIRECT_COORDINATES = 500  # For a model that EM cannot estimate.
_MAX_SHORT_ROWS = 1000
_MIN_EM_GAIN = 0.01  # Nats per row. While EM gains more, it is not accelerated.
_MIN_RESTART_GAIN = 0.01  # Nats. Restarting L-BFGS on an unidentified ridge gains less, and would never end.
_MAX_BOUNDARY_TRIAL_GAIN = 0.1  # Nats. Boundaries are tried only after a smaller gain, to avoid an early overshoot.
_MAX_STATIONARY_GRADIENT = 2e-6  # Nats per unit of a logarithm, per square root of the row count.
_CALL_NANOSECONDS = 1e5
_BFGS_EVALUATIONS_PER_NEWTON_STEP = 3
_MIN_BFGS_GAIN = 1e-4  # Nats. After a smaller gain, Newton's method looks for saddle points and limits of the domain.
_MIN_VANISHING_STEP = 3.0  # A variance whose logarithm BFGS lowers by more is tried at zero.
_SYMMETRY_BREAKING_STEP = 0.01
_STATIONARITY_TEST_LEVEL = 1e-4
# Nats. On stationary data the marginal likelihood gains up to half of this per diffuse state of each short sequence.
_SPURIOUS_GAIN_PER_STATE = 0.5


class GaussianStatistics(NamedTuple):
    """The result of an E-step.

    Attributes
    ----------
    log_likelihood : float
        Value of the objective.
    moments : tuple of Moments, or None
        None where EM does not apply.
    """

    log_likelihood: float
    moments: RegressionMoments | None


class GaussianObjective(SearchableObjective[GaussianModel, GaussianStatistics]):
    """The log-likelihood of a linear or nonlinear Gaussian model, as a function of the parameters to learn.

    Parameters
    ----------
    model : GaussianModel
        Model to fit. Its values are the starting point.
    data : array_like, dataframe, path or Data
        Observed sequences.
    learn : sequence of str or None
        The `learn` argument of `lt.fit`.
    """

    has_single_start = True  # Even with unset values, since the starting values are chosen by their likelihood.
    _is_acceleration_requested = False
    _selector: InitialStateSelector | None = None

    def __init__(self, model: GaussianModel, data: DataSource, learn: Sequence[str] | None) -> None:
        if not isinstance(method := model.resolve_method(None), GaussianMethod):
            option = Option("method", code="method=lt.UKF()")
            raise ModelError(
                t"The likelihood of {type(method).__name__} is a noisy estimate, which cannot be maximized. Fit with "
                t"{option}, and pass the other method to the fitted model's operations."
            )
        self._method, self.dataset = method, model.prepare_data(data)
        self.scored_row_count = sum(self.dataset.map_windows(_count_scored_rows))
        if not self.scored_row_count:
            raise DataError("Every value is missing, so there is nothing to learn from.")
        self.e_step_cost = len(self.dataset) * (50 + (model.n_states + model.get_column_count(self.dataset)) ** 3 / 10)

        keys = select_parameters(model, learn)
        if method is KALMAN and len(self.dataset) <= _MAX_SHORT_ROWS and set(keys) & AXES.keys() - set(NOISE_NAMES):
            self._method = SQUARE_ROOT_KALMAN  # EM compiles that form, and short data gains little from a second one.
        model = self._fill_unset_parameters(model.replace_unchecked(roles=self.dataset.roles))
        self._parameters = parameters = FreeParameters(model, keys, self.dataset)
        self._start, self._keys = parameters.start, tuple(parameters.fixed_masks)
        self._is_large = parameters.size > _MAX_NEWTON_COORDINATES
        start = self._start
        self._uses_em = (
            isinstance(start, LinearGaussian) and bool(self._keys) and em.supports_parameters(start, self._keys)
        )
        if not self._uses_em and parameters.size > _MAX_DIRECT_COORDINATES:
            raise ModelError(
                t"This fit needs direct maximization, which takes up to {_MAX_DIRECT_COORDINATES} free parameters; got "
                t"{parameters.size:,}. Fix some with {Option('fixed')}, or choose fewer with {Option('learn')}."
            )
        if isinstance(start, LinearGaussian) and requires_selection(start, self._keys):
            self._selector = InitialStateSelector(start, self.dataset, parameters)

    def _fill_unset_parameters(self, model: GaussianModel) -> GaussianModel:
        """Return the most likely of several starting models, which differ in the scale of the state noise."""
        unset_keys = [key for key, value in model.get_learnable_parameters().items() if value is None]
        if not unset_keys:
            return model
        values = estimate_starting_values(model, self.dataset)
        candidates = [
            {key: values[key] * (1 if key.startswith("observation") else scale) for key in unset_keys}
            for scale in (1, 1e-2, 1e-4, 1e-6)
        ]
        return model.with_values(max(candidates, key=partial(self._evaluate_values, model)))

    def _evaluate_values(self, model: GaussianModel, values: Mapping[str, ParamValue]) -> float:
        """Return `_evaluate_trial` of a model with some values replaced."""
        return self._evaluate_trial(model.with_values(values))

    @property  # type: ignore[explicit-override]  # mypy does not see @override on a property with a setter.
    @override
    def accelerate(self) -> bool:
        # Extrapolating Newton steps costs a seventh more evaluations and gains nothing, so only EM is accelerated.
        # The M-step ignores a stationary start and the marginal correction, so plain EM would miss their maximum.
        return self._uses_em and (self._is_acceleration_requested or self._selector is not None)

    @accelerate.setter
    def accelerate(self, is_requested: bool) -> None:
        self._is_acceleration_requested = is_requested
        self.has_complete_updates = self.accelerate and self._is_large

    @property
    def _skips_em(self) -> bool:
        """Whether only a few noise parameters are free, which need no EM updates before direct maximization."""
        is_small = not (self._is_large or self._parameters.is_linear.any())
        return self._is_acceleration_requested and is_small and self._gradient is not None

    # Evaluation

    @override
    def to_unconstrained(self, base: GaussianModel, model: GaussianModel) -> Floats:
        if model is base:  # Every fit counts its parameters this way.
            return np.zeros(self._parameters.size)
        return self._parameters.get_reparameterization(base).to_unconstrained(self._parameters.get_values(model))

    @override
    def from_unconstrained(self, base: GaussianModel, vector: Floats) -> GaussianModel:
        model = self._parameters.apply_step(base, vector)
        if self._selector and isinstance(base.initial_cov, str):  # No state may switch between stationary and diffuse.
            return model.replace_unchecked(initial_cov=create_specification(~base.get_initial_state().diffuse_mask))
        return model

    def _classify_coordinates(self, model: GaussianModel) -> Ints:
        return self._parameters.get_reparameterization(model).kinds

    @override
    def compute_log_likelihood(self, model: GaussianModel) -> float:
        return self._method.compute_log_likelihood(model, self.dataset) + self._compute_correction(model)

    def _evaluate_trial(self, model: GaussianModel, step: Floats | None = None) -> float:
        """Return the log-likelihood after a step, or -inf outside the domain of the model or of its functions."""
        try:
            with np.errstate(all="ignore"):
                trial = model if step is None else self.from_unconstrained(model, step)
                return -np.inf if lacks_required_noise(trial, self.dataset) else self.compute_log_likelihood(trial)
        except ValueError, ArithmeticError:
            return -np.inf

    @cached_property
    def _marginal_correction(self) -> MarginalCorrection:
        return MarginalCorrection(self.dataset, self._method)

    def _compute_correction(self, model: GaussianModel) -> float:
        if self._selector and isinstance(model, LinearGaussian) and self._selector.has_learned_diffuse_state(model):
            return self._marginal_correction.compute_value(model)
        return 0.0

    @cached_property
    def _gradient(self) -> LikelihoodGradient | None:
        if not isinstance(self._start, LinearGaussian):
            return None
        gradient = LikelihoodGradient(self.dataset, self._parameters)
        return gradient if gradient.is_supported else None

    @override
    def compute_gradient(self, base: GaussianModel, vector: Floats) -> tuple[float, Floats] | None:
        if self._gradient is None:
            return None
        move = cast(Callable[[Floats], LinearGaussian], partial(self.from_unconstrained, base))
        model, auxiliary = move(vector), None
        if self._selector and self._selector.has_learned_diffuse_state(model):
            auxiliary = self._marginal_correction.build_auxiliary_model(model)
        result = self._gradient.compute_gradient(base, vector, move, model, auxiliary)
        return result and (result[0] + self._compute_correction(model), result[1])

    @override
    def get_reported_log_likelihood(self, model: GaussianModel, log_likelihood: float) -> float:
        return log_likelihood - self._compute_correction(model)

    @override
    def run_e_step(self, model: GaussianModel) -> tuple[float, GaussianStatistics]:
        if self._uses_em and not self._skips_em and isinstance(model, LinearGaussian):
            log_likelihood, moments = compute_moments(self._method, model, self._keys, self.dataset)
            log_likelihood += self._compute_correction(model)
        else:
            log_likelihood, moments = self.compute_log_likelihood(model), None
        return log_likelihood, GaussianStatistics(log_likelihood, moments)

    # Updates

    @override
    def run_m_step(self, model: GaussianModel, statistics: GaussianStatistics) -> GaussianModel:
        current, moments = statistics
        if moments is not None and isinstance(model, LinearGaussian):
            updated = self._apply_em_update(model, moments)
            if not self.accelerate:
                return updated
            if (value := self._evaluate_trial(updated)) > current + _MIN_EM_GAIN * self.scored_row_count:
                return updated
            if self._is_large:
                optimized = self._optimize_by_gradient(model)
                return optimized if self._evaluate_trial(optimized) > value else updated
            if value > current:
                model, current = updated, value
        if self._prefers_bfgs and (maximum := self._apply_bfgs_update(model, current)):
            return maximum
        return self._apply_newton_update(model, current)

    @cached_property
    def _prefers_bfgs(self) -> bool:
        """Whether BFGS should be cheaper than Newton's method. Costs are in evaluations of the likelihood."""
        # Unconstrained parameters often have several maxima, and the long steps of BFGS reach worse ones more often.
        if self._gradient is None or (self._parameters.is_linear.any() and not self._is_large):
            return False
        size, start = self._parameters.size, self._start
        # Evaluating the matrices costs as much as filtering if a user's function runs on each row.
        reads_rows = start.row_arguments and not isinstance(start, PredefinedModel)
        matrix_cost = 1 if reads_rows else _CALL_NANOSECONDS / (_CALL_NANOSECONDS + self.e_step_cost)
        gradient_cost = 2.5 + 2 * len(self._gradient.differenced_indices) * matrix_cost
        return _BFGS_EVALUATIONS_PER_NEWTON_STEP * gradient_cost < size * (size + 1) + 2

    def _apply_bfgs_update(self, model: GaussianModel, current: float) -> GaussianModel | None:
        """Maximize with the exact gradient. Return None where Newton's method should continue."""

        def evaluate_step(step: Floats) -> tuple[float, Floats] | None:
            try:
                return self.compute_gradient(model, step)
            except ValueError, ArithmeticError:
                return None

        reparameterization, row_count = self._parameters.get_reparameterization(model), self.scored_row_count
        kinds = reparameterization.kinds
        with np.errstate(all="ignore"):
            if (initial := evaluate_step(np.zeros(len(kinds)))) is None:
                return None
            is_unbounded, tolerance = kinds == UNBOUNDED, _MAX_STATIONARY_GRADIENT * np.sqrt(row_count)
            if not is_unbounded.any() and abs(initial[1] * (kinds < ON_BOUNDARY)).max() < tolerance:
                return model
            scales = 2 / np.sqrt(1 + 4 * abs(initial[1]))  # A logarithm's information is about its gradient or more.
            for index in np.flatnonzero(self._find_unscaled_coordinates(model)).tolist():
                scales[index] = estimate_axis_scale(
                    partial(self._evaluate_trial, model), current, kinds, index, row_count
                )
            step, value = run_bfgs(evaluate_step, initial, kinds, reparameterization.pivot_indices, scales)
        if value < current + _MIN_BFGS_GAIN and (is_unbounded.any() or not step.any()):
            return None
        for boundary_step in generate_boundary_steps(kinds, step * (abs(step) > _MIN_VANISHING_STEP)):
            if (boundary_value := self._evaluate_trial(model, step + boundary_step)) >= value - 1e-13 * abs(value):
                step, value = step + boundary_step, boundary_value
        return self.from_unconstrained(model, step)

    def _find_unscaled_coordinates(self, model: GaussianModel) -> Bools:
        """Return the coordinates whose standard errors BFGS must measure, since their gradients do not suggest them."""
        return self._classify_coordinates(model) == UNBOUNDED

    def _apply_em_update(self, model: LinearGaussian, moments: RegressionMoments) -> LinearGaussian:
        estimates = em.solve_regressions(model, moments, self._parameters.fixed_masks)
        for key, part in self._parameters.get_reparameterization(model).parts.items():
            if key in estimates and key.endswith("_cov"):
                estimates[key] = part.project_covariance(estimates[key])
        return model.with_values(estimates)

    def _apply_newton_update(self, model: GaussianModel, current: float) -> GaussianModel:
        kinds = self._classify_coordinates(model)
        step, value = compute_newton_step(partial(self._evaluate_trial, model), current, kinds, self.scored_row_count)
        updated = self.from_unconstrained(model, step)
        if value - current < _MAX_BOUNDARY_TRIAL_GAIN and (self._classify_coordinates(updated) == kinds).all():
            for boundary_step in generate_boundary_steps(kinds, step):
                if self._evaluate_trial(updated, boundary_step) >= value:
                    return self.from_unconstrained(updated, boundary_step)
        return updated

    def _optimize_by_gradient(self, model: GaussianModel) -> GaussianModel:
        """Run L-BFGS with the gradient that each E-step provides."""
        current, moments = self.run_e_step(model)[1]
        if moments is None or not isinstance(model, LinearGaussian):
            return model
        parameters, row_count = self._parameters, self.scored_row_count
        reparameterization = parameters.get_reparameterization(model)
        curvatures = parameters.gather_linear_entries(em.compute_derivatives(model, moments, self._keys)[1])
        curvatures *= parameters.units**2
        scales = np.sqrt(row_count / np.where(curvatures > 0, curvatures, row_count))

        def evaluate_step(step: Floats) -> tuple[float, Floats]:
            try:
                value, trial_moments = self.run_e_step(trial := self.from_unconstrained(model, step))[1]
                if trial_moments is not None and isinstance(trial, LinearGaussian):
                    gradients = self._compute_gradients(trial, trial_moments)
                    return value - current, reparameterization.transform_gradient(step, gradients)
            except ValueError:
                pass
            return -row_count, np.zeros(len(step))  # An invalid model gets a loss that makes the line search backtrack.

        return self.from_unconstrained(model, run_lbfgs(evaluate_step, reparameterization, scales, row_count))

    def _compute_gradients(self, model: LinearGaussian, moments: RegressionMoments) -> dict[str, Floats]:
        """Return the gradient of `compute_log_likelihood` with respect to each estimated matrix."""
        terms = [em.compute_derivatives(model, moments, self._keys)[0]]
        if model.has_stationary_start and not model.get_initial_state().diffuse_mask.all():
            terms.append(em.compute_stationary_gradients(model, moments[2]))
        if self._selector and self._selector.has_learned_diffuse_state(model):
            terms.append(self._marginal_correction.compute_gradients(model, self._parameters.fixed_masks))
        return {key: np.sum([term[key] for term in terms if key in term], axis=0) for key in self._keys}

    @override
    def escape_boundary(self, model: GaussianModel, statistics: GaussianStatistics) -> GaussianModel | None:
        if self._uses_em and not self.accelerate:
            return None
        evaluate, row_count = self._evaluate_trial, self.scored_row_count
        current, reparameterization = statistics.log_likelihood, self._parameters.get_reparameterization(model)
        step = find_boundary_step(partial(evaluate, model), current, self._classify_coordinates(model))
        if step is not None:
            return self.from_unconstrained(model, step)

        # A variance of zero can hide the other parameters of its component, so scan from just inside the boundary.
        inward_step = 0.1 * (reparameterization.kinds == ON_BOUNDARY)
        rescaled = self._leave_plateaus(interior := self.from_unconstrained(model, inward_step))
        if rescaled is not interior and evaluate(rescaled) > current + _MIN_RESTART_GAIN:
            return rescaled

        refined = maximize_on_boundary(
            model, self._start, reparameterization, self.from_unconstrained, lambda trial: evaluate(trial) / row_count
        )
        if refined and evaluate(refined) > current + 1e-7 * row_count:
            return refined

        if self.has_complete_updates:
            # EM's gradient cannot rotate a singular covariance, nor separate states that started identical.
            noise = np.random.default_rng(0).standard_normal(len(inward_step))
            step = inward_step + _SYMMETRY_BREAKING_STEP * noise * self._parameters.is_linear
            restart = self.from_unconstrained(model, step if evaluate(model, step) > -np.inf else inward_step)
            if evaluate(optimized := self._optimize_by_gradient(restart)) > current + _MIN_RESTART_GAIN:
                return optimized
        return None

    def _leave_plateaus(self, model: GaussianModel) -> GaussianModel:
        """Return the model with the flat entries of `params` rescaled, or the same object if that gains nothing."""
        # The params of a predefined model are variances, which `find_boundary_step` scans.
        if not any(list_accepted_arguments(function, ["params"]) for function in model.get_functions().values()):
            return model
        parameters = self._parameters
        is_param = np.zeros(parameters.size, bool)
        for key, coordinates in parameters.slices.items():
            is_param[coordinates] = key not in AXES
        for _ in range(np.count_nonzero(is_param)):
            values = parameters.gather_linear_entries(parameters.get_values(model))
            candidates = is_param & (self._classify_coordinates(model) < ON_BOUNDARY)
            step = find_plateau_exit(partial(self._evaluate_trial, model), candidates, values, parameters.units)
            if step is None:
                break
            model = self.from_unconstrained(model, step)
        return model

    # Search

    @override
    def generate_starts(self, rng: np.random.Generator) -> Iterator[GaussianModel]:
        start = self._start
        may_be_stationary = self._selector is not None or start.has_stationary_start
        if may_be_stationary and "dt" in start.row_arguments and start.stationary_dt is None:
            start = start.replace_unchecked(stationary_dt=compute_median_dt(self.dataset))
        if self._selector and isinstance(start, LinearGaussian):
            start = self._selector.select_start(start)
        start = self._leave_plateaus(start)
        yield start
        step_sizes = np.where(self._classify_coordinates(start) == LOGARITHM, 3, 0.5)
        while True:
            for scale in (1, 0.3, 0.1, 0):
                step = scale * rng.standard_normal(len(step_sizes)) * step_sizes
                if self._evaluate_trial(start, step) > -np.inf:
                    break
            yield self.from_unconstrained(start, step)

    @override
    def propose_alternative(self, model: GaussianModel) -> tuple[GaussianModel, float] | None:
        if not (self._selector and isinstance(model, LinearGaussian)):
            return None
        relaxed = self._selector.relax_start(model, self._method)
        if relaxed is None or not self._evaluate_trial(relaxed) > -np.inf:
            return None
        is_relaxed = relaxed.get_initial_state().diffuse_mask & ~model.get_initial_state().diffuse_mask
        relaxed_count = np.count_nonzero(is_relaxed) * (len(self.dataset.sequence_offsets) - 1)
        critical_gain = chdtri(self._parameters.size, _STATIONARITY_TEST_LEVEL) / 2
        return relaxed, float(critical_gain + _SPURIOUS_GAIN_PER_STATE * relaxed_count)

    # Results

    @override
    def finalize_model(self, model: GaussianModel) -> GaussianModel:
        if self.accelerate and self._is_large:  # L-BFGS ends within rounding error of a boundary, not on it.
            min_value = self._evaluate_trial(model) - 1e-9 * self.scored_row_count
            while True:
                steps = generate_boundary_steps(self._classify_coordinates(model))
                if not (lossless_steps := [step for step in steps if self._evaluate_trial(model, step) > min_value]):
                    break
                model = self.from_unconstrained(model, lossless_steps[-1])
        return self._selector.record_start(model) if self._selector and isinstance(model, LinearGaussian) else model

    @override
    def list_diagnostics(self, model: GaussianModel, statistics: GaussianStatistics) -> list[Diagnostic]:
        parts = self._parameters.get_reparameterization(model).parts
        clauses = [clause for key, part in parts.items() for clause in part.describe_boundaries(key)]
        selector = self._selector
        if selector and isinstance(model, LinearGaussian) and selector.has_unit_root(model, self.scored_row_count):
            clauses.append(Message("the stationary states have a unit root, so the model may lack a trend"))
        diagnostics = []
        if clauses:
            listing = Message(clauses[0], *(t"; {clause}" for clause in clauses[1:]))
            text = t"The maximum is on a boundary: {listing}. Standard errors do not apply there."
            diagnostics.append(Diagnostic(Message(text)))
        if self._parameters.size and (diagnostic := detect_exact_prediction(model, self._start, self.dataset)):
            diagnostics.append(diagnostic)
        return diagnostics


def _count_scored_rows(dataset: SequenceDataset) -> int:
    return int((~np.isnan(dataset.to_floats())).any(axis=1).sum())
