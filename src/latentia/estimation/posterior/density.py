"""The posterior density of a model with an exact likelihood."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
lazy from scipy import linalg

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.emissions.resolution import detect_resolutions
from latentia.emissions.scales import SAMPLE_ROWS
from latentia.estimation.factors.coordinates import transform_factors
from latentia.estimation.fit import FitOptions, run_fit
from latentia.estimation.gaussian.free_parameters import select_parameters
from latentia.estimation.hmm.labels import LabeledObjective
from latentia.estimation.objective import AnyObjective, Objective
from latentia.estimation.posterior.free_parameter import COVARIANCE_CONSTRAINTS
from latentia.estimation.posterior.ordering import Draws, sort_states
from latentia.estimation.posterior.priors import PRIORS_OPTION, FrozenDistribution
from latentia.estimation.posterior.space import ParameterSpace, create_space, list_free_parameters
from latentia.estimation.posterior.values import replace_parameters
from latentia.estimation.specification import FitSpecification
from latentia.inference.kalman.method import GaussianMethod
from latentia.models.base import Model
from latentia.models.continuous.factors import DynamicFactor
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.generalized import GeneralizedStructural
from latentia.models.continuous.nonlinear import NonlinearGaussian
from latentia.models.continuous.stationary import MAX_STABLE_RADIUS, compute_spectral_radius
from latentia.models.continuous.switching import SwitchingLinear
from latentia.models.hmm import HMM
from latentia.parameters.constraints import Angle, Positive
from latentia.parameters.group import create_vector_reader
from latentia.parameters.intervals import Interval

START_MARGIN = 1e-3
COLLAPSE_RATIO = 1e-20  # A variance at this fraction of its starting value is taken to be zero.


class PosteriorDensity[M: Model]:
    """The log posterior density of a model's free parameters. Creating it fits the model.

    Parameters
    ----------
    specification : FitSpecification
        The model, the data and the parameters to learn.
    priors : mapping of str to frozen SciPy distribution
        The argument of `lt.sample_posterior`.
    rng : numpy.random.Generator
        Source of the fit's seed.

    Attributes
    ----------
    space : ParameterSpace
        The coordinates and their priors. Its `model` is the estimate.
    objective : Objective
        The likelihood.
    start : ndarray of shape (size,)
        The coordinates of the estimate, moved off any boundary.
    notes : list of str
        Sentences for the summary.
    """

    def __init__(
        self, specification: FitSpecification[M], priors: Mapping[str, FrozenDistribution], rng: np.random.Generator
    ) -> None:
        self._specification, self.notes = specification, []
        _reject_noisy_method(specification.model)
        estimate = run_fit(specification, FitOptions(seed=int(rng.integers(2**63)), progress=False)).model
        if isinstance(specification.model, DynamicFactor) and _can_rotate(specification.model, specification.learn):
            estimate = cast(M, self._fix_rotation(cast(DynamicFactor, estimate)))
            learn = select_parameters(specification.model, specification.learn)
            self._specification = replace(specification, model=estimate, learn=learn)
        objective = self.objective = self.create_objective()
        # This makes an automatic initial state explicit, so that no state switches between stationary and diffuse.
        estimate = objective.from_unconstrained(estimate, 0 * objective.to_unconstrained(estimate, estimate))
        self._parameters = list_free_parameters(objective, estimate, specification.model)
        self.space, self._compute_log_penalty = create_space(estimate, self._parameters, priors)
        self._bounded_names: list[str] = []  # The emission's parameters that the bound on rounded data can change.
        if isinstance(estimate, HMM) and _has_rounded_columns(estimate, objective):
            self._bounded_names = [
                parameter.name.removeprefix("emission.")
                for parameter in self._parameters
                if parameter.name.startswith("emission.")
                and type(parameter.constraint) in (*COVARIANCE_CONSTRAINTS, Positive)
            ]
            self.notes.append("The data is rounded, so the priors are truncated to the bound that lt.fit applies.")
        if isinstance(estimate, GeneralizedStructural | NonlinearGaussian | SwitchingLinear):
            self.notes.append("The likelihood is the approximation that lt.fit maximizes.")
        with np.errstate(all="ignore"):
            self.start = self.space.to_vector(estimate, START_MARGIN)
        if not math.isfinite(self.compute_log_density(self.start)):
            raise ModelError(t"The posterior density is zero at the estimate of lt.fit. Check {PRIORS_OPTION}.")

    def create_objective(self) -> AnyObjective:
        """Create the likelihood, with buffers of its own.

        Returns
        -------
        Objective
        """
        objective = self._specification.create_objective()
        if isinstance(objective, LabeledObjective):  # A fit may discount the unlabeled rows, which is no likelihood.
            objective.unlabeled_weight = 1.0
        return objective

    def _fix_rotation(self, model: DynamicFactor) -> DynamicFactor:
        """Rotate the factors so that the loadings of well-separated columns are lower triangular, and fix the zeros."""
        loadings, count = model.params["loadings"], model.factors
        scales = np.sqrt((loadings**2).sum(axis=1) + model.params["observation_variances"])
        rotation, triangle, pivots = linalg.qr(loadings.T / scales, pivoting=True)
        values = transform_factors(dict(model.params), rotation * np.copysign(1, triangle.diagonal()))
        fixed_mask = np.zeros(loadings.shape, bool)
        fixed_mask[pivots[:count]] = ~np.tri(count, dtype=bool)
        values["loadings"] = np.where(fixed_mask, 0, values["loadings"])
        rows = ", ".join(map(str, pivots[:count]))
        self.notes.append(f"Rows {rows} of params.loadings are lower triangular, which fixes the factors' rotation.")
        return model.with_values(values).replace_unchecked(fixed=(model.fixed or {}) | {"loadings": fixed_mask})

    def compute_log_density[S](self, vector: Floats, objective: Objective[M, S] | None = None) -> float:
        """Compute the log density of the coordinates, up to a constant.

        Parameters
        ----------
        vector : ndarray of shape (size,)
            The coordinates.
        objective : Objective, optional
            A result of `create_objective`, for use on another thread.

        Returns
        -------
        float
            -inf outside the model's domain.
        """
        try:
            with np.errstate(all="ignore"):
                values, log_prior = self.space.to_values(vector)
                if not math.isfinite(log_prior):
                    return -math.inf
                model = replace_parameters(self.space.model, values)
                if isinstance(model, DynamicFactor) and not _has_stationary_factors(model):
                    return -math.inf
                if self._bounded_names and not self._satisfies_bound(cast(HMM, model)):
                    return -math.inf
                log_likelihood = (objective or self.objective).compute_log_likelihood(model)
                value = float(log_prior) + self._compute_log_penalty(model) + log_likelihood
        except ValueError, ArithmeticError:  # From the library, or from a user's function outside its domain.
            return -math.inf
        return value if math.isfinite(value) else -math.inf

    def _satisfies_bound(self, model: HMM) -> bool:
        """Test whether the optimizers' projection onto the bound leaves the emission unchanged."""
        base = cast(HMM, self.space.model).emission
        reader = create_vector_reader(base.to_unconstrained(model.emission))
        projected, values = base.from_unconstrained(reader).get_parameters(), model.emission.get_parameters()
        return all(
            (abs(projected[name] - values[name]) <= 1e-6 * abs(values[name])).all() for name in self._bounded_names
        )

    def reject_collapse(self, values: Mapping[str, Floats]) -> None:
        """Raise ModelError if a scale parameter has fallen to zero.

        Parameters
        ----------
        values : mapping of str to ndarray
            The posterior mode or draws, of any of the parameters.
        """
        start = self.space.to_values(self.start)[0]
        for parameter in self._parameters:
            name, is_matrix = parameter.name, isinstance(parameter.constraint, COVARIANCE_CONSTRAINTS)
            if name not in values or not (is_matrix or isinstance(parameter.constraint, Positive | Interval)):
                continue
            has_collapsed = (values[name] >= 0) & (values[name] < COLLAPSE_RATIO * start[name])
            if (has_collapsed.diagonal(axis1=-2, axis2=-1) if is_matrix else has_collapsed).any():
                raise ModelError(
                    t"The posterior is improper, or concentrated at zero: it keeps rising as {name:parameter} falls, "
                    t"because the model predicts some rows exactly. Pass {PRIORS_OPTION} that exclude zero, such "
                    t"as scipy.stats.invgamma."
                )

    def identify_states(self, draws: Draws) -> tuple[Draws, list[str]]:
        """Apply `sort_states`, if the model is an HMM.

        Parameters
        ----------
        draws : dict of str to ndarray
            The draws of each free parameter.

        Returns
        -------
        tuple of (dict, list of str)
            As in `sort_states`.
        """
        template = self._specification.model
        if not isinstance(template, HMM) or any(isinstance(each.constraint, Angle) for each in self._parameters):
            return draws, []
        is_labeled = any(group.distinguishes_states() for group in template.get_parameter_groups().values())
        with np.errstate(all="ignore"):
            return sort_states(cast("ParameterSpace[HMM]", self.space), self.compute_log_density, draws, is_labeled)


def _reject_noisy_method(model: Model) -> None:
    if isinstance(model, GaussianModel) and not isinstance(model.resolve_method(None), GaussianMethod):
        raise ModelError(
            t"The {'method':parameter} of this model gives a noisy estimate of the likelihood. For a posterior, use "
            t"{Option('method', code='method=lt.UKF()')}, or write the model as an lt.StateSpace."
        )


def _can_rotate(model: DynamicFactor, learn: Sequence[str] | None) -> bool:
    keys, fixed = model.params.keys() & {"loadings", "coefficients"}, model.fixed or {}
    is_learned = keys <= set(select_parameters(model, learn))
    return model.factors > 1 and is_learned and not any(np.any(fixed.get(key, False)) for key in keys)


def _has_stationary_factors(model: DynamicFactor) -> bool:
    return compute_spectral_radius(np.asarray(model.dynamics)) <= MAX_STABLE_RADIUS


def _has_rounded_columns[M, S](model: HMM, objective: Objective[M, S]) -> bool:
    return not model.emission.discrete and bool(
        detect_resolutions(objective.dataset.subsample(SAMPLE_ROWS).to_floats()).any()
    )
