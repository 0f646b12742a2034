"""The posterior of a `StateSpace`, with a particle filter's unbiased estimate in place of the likelihood."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import override

import numpy as np

from latentia.core.arrays import DataSource, Floats
from latentia.core.errors import ModelError
from latentia.core.threads import parallel_map
from latentia.data.missing_codes import reject_undeclared_codes
from latentia.estimation.particles.coordinates import SearchCoordinates
from latentia.estimation.particles.iterated_filtering import PASS_COUNT, run_starts
from latentia.estimation.particles.likelihood import FilterSettings, ParticleLikelihood
from latentia.estimation.particles.response_surface import NoisyFunction, Surface
from latentia.estimation.posterior.density import START_MARGIN
from latentia.estimation.posterior.free_parameter import FreeParameter
from latentia.estimation.posterior.laplace import approximate_density
from latentia.estimation.posterior.metropolis import MetropolisChain, MetropolisSampler
from latentia.estimation.posterior.priors import PRIORS_OPTION, FrozenDistribution
from latentia.estimation.posterior.sampler import Approximation, ProgressReporter, spawn_generators
from latentia.estimation.posterior.space import ParameterSpace, create_space
from latentia.estimation.posterior.target import Target
from latentia.estimation.posterior.values import replace_parameters
from latentia.models.continuous.state_space import StateSpace

_SEARCH_SETTINGS = FilterSettings(2000)
_TEMPERATURE = 10.0  # The search divides the log density by this, so that its differences exceed the filter's noise.
# Of the log-likelihood at the mode. About 1 minimizes the cost per effective draw, but a chain sticks where it is more.
_TARGET_VARIANCE = 0.5
_MIN_PARTICLE_COUNT, _MAX_PARTICLE_COUNT = 100, 20_000
_MIN_FILTER_STEPS = 20_000  # Particles × rows. A smaller filter takes less time than the rest of an iteration.


class _PseudoMarginalSampler(MetropolisSampler):
    """Chains that reject most proposals after an overestimate, which shorter steps would not remedy."""

    _name, _target_acceptance = "particle marginal Metropolis-Hastings", 0.1

    @override
    def _run_step(self, chain: MetropolisChain, step_size: float) -> float:
        return super()._run_step(chain, max(step_size, min(0.5, len(chain.position) ** -0.5)))


class _ParticleTarget(Target[StateSpace]):
    @override
    def create_sampler(
        self, chain_count: int, rng: np.random.Generator, report_progress: ProgressReporter
    ) -> MetropolisSampler:
        log_densities = [self.create_log_density() for _ in range(chain_count)]
        return _PseudoMarginalSampler(log_densities, self.approximation, rng, self.uses_threads, report_progress)


def create_particle_target(
    model: StateSpace,
    data: DataSource,
    learn: Sequence[str] | None,
    priors: Mapping[str, FrozenDistribution],
    rng: np.random.Generator,
) -> Target[StateSpace]:
    """Search for the posterior mode from the `params` of the model, and choose the number of particles there.

    Parameters
    ----------
    model, data, learn, priors
        As in `lt.sample_posterior`.
    rng : numpy.random.Generator
        Source of the filters' seeds.

    Returns
    -------
    Target
    """
    dataset = model.prepare_data(data)
    reject_undeclared_codes(dataset)
    model = model.replace_unchecked(roles=dataset.roles)
    space = create_space(model, _list_free_parameters(model, learn), priors)[0]
    likelihood = ParticleLikelihood(model, dataset)
    search_seed = int(rng.integers(2**63))

    def compute_tempered_density(vector: Floats) -> float:
        generator = np.random.default_rng(search_seed)
        return _estimate_log_density(space, likelihood, vector, generator, _SEARCH_SETTINGS) / _TEMPERATURE

    with np.errstate(all="ignore"):
        start = space.to_vector(model, START_MARGIN)
        if not math.isfinite(compute_tempered_density(start)):
            coordinates = SearchCoordinates(model, learn)  # Iterated filtering can leave a region of zero likelihood.
            vector = run_starts(likelihood, coordinates, 1, PASS_COUNT, rng)[0][-1]
            start = space.to_vector(coordinates.create_model(vector), START_MARGIN)
        if not math.isfinite(compute_tempered_density(start)):
            model.log_likelihood(dataset)  # Raises the error, if the model or the data has one.
            raise ModelError(t"The posterior density is zero at the model's params. Check them and {PRIORS_OPTION}.")
        mode, root = approximate_density(compute_tempered_density, start)
    approximation, settings = _refine_approximation(space, likelihood, mode, root / math.sqrt(_TEMPERATURE), rng)
    log_density = partial(_estimate_log_density, space, likelihood, settings=settings)
    notes = [f"The likelihood was estimated with {settings.particle_count:,} particles."]
    return _ParticleTarget(space, lambda: log_density, approximation, True, notes)


def _refine_approximation(
    space: ParameterSpace[StateSpace],
    likelihood: ParticleLikelihood,
    mode: Floats,
    root: Floats,
    rng: np.random.Generator,
) -> tuple[Approximation, FilterSettings]:
    """Fit a normal density by regression, which follows slopes that are too gentle for the tempered search."""
    min_count = max(_MIN_PARTICLE_COUNT, min(_MIN_FILTER_STEPS // len(likelihood.dataset), 1000))

    def choose_settings(vector: Floats) -> FilterSettings:
        params = replace_parameters(space.model, space.to_values(vector)[0]).params
        return likelihood.choose_settings(params, _TARGET_VARIANCE, (min_count, _MAX_PARTICLE_COUNT), rng)

    def evaluate_points(points: Floats) -> Floats:
        tasks = list(zip(points, spawn_generators(rng, len(points)), strict=True))
        return np.array(parallel_map(lambda task: _estimate_log_density(space, likelihood, *task, settings), tasks))

    settings, limits = choose_settings(mode), np.full(len(mode), np.inf)
    function = NoisyFunction(evaluate_points, settings.noise, np.array([-limits, limits]), limits, rng)
    surface = function.approach_maximum(Surface(mode, root))
    if not surface.converged:  # The density may have a discontinuity.
        return Approximation(mode, root), settings
    return Approximation(surface.center, surface.root), choose_settings(surface.center)


def _list_free_parameters(model: StateSpace, learn: Sequence[str] | None) -> list[FreeParameter]:
    keys, constraints, parameters = SearchCoordinates(model, learn).shapes, model.get_constraints(), []
    for name, key in model.get_parameter_keys().items():
        if key in keys:
            value = np.array(model.get_parameters()[name], float)
            groups, reference = np.arange(value.size).reshape(value.shape), np.where(value == 0, 1.0, abs(value))
            compute_scales = partial(np.maximum, 4 * abs(value), 4.0)
            parameters.append(FreeParameter(name, value, constraints[name], groups, (), compute_scales, reference))
    return parameters


def _estimate_log_density(
    space: ParameterSpace[StateSpace],
    likelihood: ParticleLikelihood,
    vector: Floats,
    rng: np.random.Generator,
    settings: FilterSettings,
) -> float:
    with np.errstate(all="ignore"):
        values, log_prior = space.to_values(vector)
        if not math.isfinite(log_prior):
            return -math.inf
        model = replace_parameters(space.model, values)
        value = float(log_prior) + likelihood.estimate_once(model.params, settings, rng)
    return value if math.isfinite(value) else -math.inf
