"""The coordinates in which a model's posterior is sampled, and the prior density on them."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, pairwise, starmap

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.emissions.scales import SAMPLE_ROWS
from latentia.estimation.objective import Objective
from latentia.estimation.posterior.blocks import Block
from latentia.estimation.posterior.free_parameter import COVARIANCE_CONSTRAINTS, FreeParameter, renumber_groups
from latentia.estimation.posterior.laplace import search_axis
from latentia.estimation.posterior.priors import PRIORS_OPTION, FrozenDistribution
from latentia.estimation.posterior.values import find_owner, replace_parameters
from latentia.models.base import Model
from latentia.models.continuous.arima import ARIMA
from latentia.models.continuous.factors import DynamicFactor
from latentia.parameters.constraints import POSITIVE, Constraint, Probability, Simplex
from latentia.parameters.group import ParameterGroup
from latentia.parameters.priors import Dirichlet, InverseWishart

MAX_PARAMETERS = 2000
_UNIT_STEP = 1e-3
_PROBE_SIGNS = (1, 1, -1, -1)  # Only one direction leads away from a boundary.


class ParameterSpace[M: Model]:
    """The concatenated coordinates of several parameters of a model.

    Parameters
    ----------
    model : model
        Supplies the structure and the constant values.
    blocks : mapping of str to Block
        Coordinates and prior of each parameter that has free entries.

    Attributes
    ----------
    slices : dict of str to slice
        Position of each parameter in the vector.
    size : int
        Number of coordinates.
    """

    def __init__(self, model: M, blocks: Mapping[str, Block]) -> None:
        self.model, self.blocks = model, blocks
        offsets = list(accumulate((block.size for block in blocks.values()), initial=0))
        self.slices, self.size = dict(zip(blocks, starmap(slice, pairwise(offsets)), strict=True)), offsets[-1]

    def to_values(self, vector: Floats) -> tuple[dict[str, Floats], Floats]:
        """Map coordinates to parameters.

        Parameters
        ----------
        vector : ndarray of shape (..., size)
            The coordinates. Any leading axes index several points.

        Returns
        -------
        tuple of (dict, ndarray of shape (...))
            The values by name, and the log prior density of the coordinates.
        """
        values, log_prior = {}, np.zeros(())
        for name, block in self.blocks.items():
            values[name], log_density = block.to_value(vector[..., self.slices[name]])
            log_prior = log_prior + log_density
        return values, log_prior

    def to_vector(self, model: M, margin: float = 0.0) -> Floats:
        """Map a model to coordinates.

        Parameters
        ----------
        model : model
            The model.
        margin : float, default 0
            As in `Block.to_vector`.

        Returns
        -------
        ndarray of shape (size,)
        """
        values = model.get_parameters()
        return np.concatenate([block.to_vector(values[name], margin) for name, block in self.blocks.items()])


def list_free_parameters[M: Model, S](objective: Objective[M, S], model: M, template: M) -> list[FreeParameter]:
    """Find the entries that `lt.fit` varies, and those that it ties, by perturbing its own coordinates.

    Parameters
    ----------
    objective, model : Objective, model
        The objective and its maximizer.
    template : model
        The user's model, whose values indicate the scale of a parameter that is estimated at zero.

    Returns
    -------
    list of FreeParameter
    """
    size = len(objective.to_unconstrained(model, model))
    if not 0 < size <= MAX_PARAMETERS:
        raise ModelError(f"lt.sample_posterior supports 1 to {MAX_PARAMETERS:,} free parameters; got {size:,}.")
    probes = list(_generate_probes(objective, model, size))
    probed_values, parameters = [probe.get_parameters() for probe in probes], []
    changes = np.diff(objective.dataset.subsample(SAMPLE_ROWS).to_floats(), axis=0)
    get_units = cache(partial(_compute_units, objective, model, size))
    for name, estimate in model.get_parameters().items():
        estimate, constraint = np.array(estimate, float), _get_constraint(model, name)
        owner, key = find_owner(model, name)
        if isinstance(owner, ParameterGroup) and isinstance(constraint, Simplex | Probability):
            groups = _group_probabilities(owner.get_fixed_mask(key), estimate, constraint)
        else:
            values = np.array([estimate, *(probed[name] for probed in probed_values)])
            groups = _group_entries(values + values.mT if isinstance(constraint, COVARIANCE_CONSTRAINTS) else values)
        if not groups.size or groups.max() < 0:
            continue
        state_axes: tuple[int, ...] = ()
        reference: Floats | float = 0.0
        if isinstance(owner, ParameterGroup):
            state_axes = (0, 1) if name in ("transitions.offsets", "transitions.coefficients") else (0,)
        else:
            reference = _find_reference(template, name, estimate, changes)
        compute_scales = partial(_compute_scales, objective, model, name, groups, get_units)
        parameters.append(FreeParameter(name, estimate, constraint, groups, state_axes, compute_scales, reference))
    _validate_parameters(objective, model, probes[0], parameters, size)
    return parameters


def create_space[M: Model](
    model: M, parameters: list[FreeParameter], priors: Mapping[str, FrozenDistribution]
) -> tuple[ParameterSpace[M], Callable[[M], float]]:
    """Give each parameter the prior that names it, or else its component's `prior`, or else the default.

    Parameters
    ----------
    model : model
        The fitted model.
    parameters : list of FreeParameter
        Its free parameters.
    priors : mapping of str to frozen SciPy distribution
        The argument of `lt.sample_posterior`.

    Returns
    -------
    space : ParameterSpace
        The coordinates.
    compute_log_penalty : callable
        The log density of the components' priors that apply to several parameters jointly, as `Logistic`'s does.
    """
    names = [parameter.name for parameter in parameters]
    for name in priors.keys() - names:
        is_constant = name in model.get_parameters()
        problem = "is constant, because it is fixed or not learned" if is_constant else "is no parameter of this model"
        raise ModelError(t"{PRIORS_OPTION} names {name:parameter}, which {problem}. Use {', '.join(names)}.")
    blocks, penalized_names = {}, {}
    for parameter in parameters:
        name, prior, source = parameter.name, priors.get(parameter.name), ""
        if prior is None:
            own_prior = getattr(find_owner(model, name)[0], "prior", None)
            if isinstance(parameter.constraint, (*COVARIANCE_CONSTRAINTS, Simplex, Probability)):
                prior = own_prior if isinstance(own_prior, Dirichlet | InverseWishart) else None
            elif isinstance(own_prior, Dirichlet | float):
                penalized_names[name.rpartition(".")[0]], source = name, f", times prior={own_prior!r}"
            source = f" (default){source}" if prior is None else ""
        blocks[name] = parameter.create_block(prior)
        blocks[name].description += source
        blocks[name].has_component_prior = prior is not None and name not in priors

    def compute_log_penalty(model: M) -> float:
        return sum(find_owner(model, name)[0].compute_log_prior() for name in penalized_names.values())

    return ParameterSpace(model, blocks), compute_log_penalty


def _generate_probes[M: Model, S](objective: Objective[M, S], model: M, size: int) -> Iterator[M]:
    rng = np.random.default_rng(0)
    for sign in _PROBE_SIGNS:
        for scale in np.logspace(-2, -8, 25):
            with suppress(ValueError):  # The step left a joint constraint.
                yield objective.from_unconstrained(model, sign * scale * rng.uniform(0.1, 1, size))
                break


def _get_constraint(model: Model, name: str) -> Constraint:
    if isinstance(model, DynamicFactor) and name == "params.observation_variances":
        return POSITIVE
    if name == "transitions.matrix.data":
        raise ModelError("lt.sample_posterior does not support sparse matrices. Pass a dense matrix with zeros.")
    owner, key = find_owner(model, name)
    return owner.get_constraints().get(key, Constraint())


def _group_probabilities(fixed_mask: Bools, estimate: Floats, constraint: Constraint) -> Ints:
    """Number the free probabilities. Probes would miss those that are within rounding error of 1."""
    free_mask = ~fixed_mask & (estimate > 0)
    free_mask &= free_mask.sum(axis=-1, keepdims=True) > 1 if isinstance(constraint, Simplex) else estimate < 1
    return renumber_groups(np.where(free_mask, np.arange(estimate.size).reshape(estimate.shape), -1))


def _group_entries(values: Floats) -> Ints:
    """Number the entries that vary along the first axis. Those that are always equal share a number."""
    columns = values.reshape(len(values), -1)
    _, first_indices, labels = np.unique(columns, axis=1, return_index=True, return_inverse=True)
    groups = np.where((columns == columns[0]).all(axis=0), -1, first_indices[labels.ravel()])
    return renumber_groups(groups.reshape(values.shape[1:]))


def _find_reference(template: Model, name: str, estimate: Floats, changes: Floats) -> Floats | float:
    """Return the user's starting value, or else the mean squared change of the data if the parameter is a variance."""
    if (start := template.get_parameters().get(name)) is not None:
        return np.where(start == 0, 1.0, abs(start)) if start.shape == estimate.shape else 1.0
    if not name.endswith(("variance", "variances", "_cov")):
        return 1.0
    variances = np.nansum(changes**2, axis=0) / np.maximum(np.isfinite(changes).sum(axis=0), 1)
    variances = np.where(variances > 0, variances, abs(estimate).max() or 1.0)
    return variances if "observation" in name and estimate.shape[-1:] == variances.shape else float(variances.mean())


def _compute_units[M: Model, S](objective: Objective[M, S], model: M, size: int) -> dict[str, Floats]:
    """Return each entry's change per unit step in the coordinates of a fit, in which regressors are standardized."""
    values = model.get_parameters()
    squares = {name: np.zeros(value.shape) for name, value in values.items()}
    for index in range(size):
        with suppress(ValueError), np.errstate(invalid="ignore"):
            moved = objective.from_unconstrained(model, _UNIT_STEP * (np.arange(size) == index))
            for name, value in moved.get_parameters().items():
                squares[name] += ((value - values[name]) / _UNIT_STEP) ** 2
    if isinstance(model, ARIMA) and model.constant and model.regressors:  # Its coordinates are not centered.
        levels = np.nanmean(np.asarray(objective.dataset.subsample(SAMPLE_ROWS).inputs), axis=0)
        slope_squares = [squares[f"params.{key}"] for key in model.coefficient_keys]
        squares["params.constant"] += levels**2 @ slope_squares
    return {name: np.sqrt(total) for name, total in squares.items()}


def _compute_scales[M: Model, S](
    objective: Objective[M, S], model: M, name: str, groups: Ints, get_units: Callable[[], dict[str, Floats]]
) -> Floats:
    """Return each entry's conditional standard error times the square root of the row count, or its unit if larger.

    The error alone would be far too small for the slope and the intercept of a regressor whose mean is far from zero.
    """

    def compute_log_likelihood(value: Floats) -> float:
        with suppress(ValueError, ArithmeticError), np.errstate(all="ignore"):
            result = objective.compute_log_likelihood(replace_parameters(model, {name: np.asarray(value)}))
            return result if math.isfinite(result) else -math.inf
        return -math.inf

    estimate, scales = model.get_parameters()[name], np.zeros(groups.shape)
    for group in range(groups.max() + 1):
        magnitude = float(abs(estimate[groups == group]).max()) or 1.0
        error = search_axis(compute_log_likelihood, estimate, 1.0 * (groups == group), magnitude / 10, False)[1]
        scale = error * math.sqrt(objective.scored_row_count) if math.isfinite(error) else max(magnitude, 1.0)
        scales[groups == group] = scale
    return np.fmax(scales, get_units()[name])


def _validate_parameters[M: Model, S](
    objective: Objective[M, S], model: M, probe: M, parameters: list[FreeParameter], size: int
) -> None:
    """Raise ModelError unless the free entries describe the same family of models as the objective's coordinates."""
    row_count = sum(int((p.groups >= 0).any(axis=-1).sum()) for p in parameters if isinstance(p.constraint, Simplex))
    if (entry_count := sum(int(parameter.groups.max()) + 1 for parameter in parameters) - row_count) != size:
        raise ModelError(
            f"lt.sample_posterior needs each free entry to vary independently, but this {type(model).__name__} has "
            f"{entry_count} of them and {size} degrees of freedom, as with rotatable factors or a singular covariance. "
            "Identify it with fixed=."
        )
    values = probe.get_parameters()
    rebuilt = replace_parameters(model, {parameter.name: values[parameter.name] for parameter in parameters})
    if not math.isclose(*map(objective.compute_log_likelihood, (probe, rebuilt)), rel_tol=1e-9, abs_tol=1e-7):
        raise ModelError(
            f"lt.sample_posterior cannot set the parameters of this {type(model).__name__}, because a component keeps "
            "values that are derived from them. Compute those in a functools.cached_property."
        )
