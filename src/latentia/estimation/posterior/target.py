"""A posterior as a log density with the hidden states integrated out, and the samplers that explore it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.estimation.objective import MIN_PARALLEL_E_STEP_COST
from latentia.estimation.posterior.density import PosteriorDensity
from latentia.estimation.posterior.gradient import PosteriorGradient
from latentia.estimation.posterior.hamiltonian import HamiltonianSampler
from latentia.estimation.posterior.laplace import approximate_density, search_axes
from latentia.estimation.posterior.metropolis import MetropolisSampler
from latentia.estimation.posterior.sampler import Approximation, LogDensity, ProgressReporter
from latentia.estimation.posterior.space import ParameterSpace
from latentia.models.base import Model

# Up to the first size, Metropolis-Hastings needs fewer evaluations than a gradient costs.
MAX_SMALL_SIZE, MAX_SIZE_WITHOUT_GRADIENT, MAX_SIZE_WITH_GRADIENT = 20, 100, 500


class Target[M: Model](NamedTuple):
    """Everything that `lt.sample_posterior` requires of a model type.

    Attributes
    ----------
    space : ParameterSpace
        The coordinates and their priors.
    create_log_density : callable
        Returns the log posterior density of the coordinates, with buffers of its own for one chain.
    approximation : Approximation
        A first guess at the posterior.
    uses_threads : bool
        Whether chains gain from running on threads.
    notes : list of str
        Sentences for the summary.
    create_gradient : callable, optional
        Returns the gradient of that density, for one chain.
    is_exact : bool, default False
        Whether the density is computed, as opposed to estimated by simulation.
    """

    space: ParameterSpace[M]
    create_log_density: Callable[[], LogDensity]
    approximation: Approximation
    uses_threads: bool
    notes: list[str]
    create_gradient: Callable[[], Callable[[Floats], Floats]] | None = None
    is_exact: bool = False

    def create_sampler(
        self, chain_count: int, rng: np.random.Generator, report_progress: ProgressReporter
    ) -> MetropolisSampler:
        """Create Hamiltonian chains if there is a gradient, and otherwise Metropolis-Hastings chains.

        Parameters
        ----------
        chain_count : int
            Number of chains.
        rng, report_progress
            As in `MetropolisSampler`.

        Returns
        -------
        MetropolisSampler
        """
        log_densities = [self.create_log_density() for _ in range(chain_count)]
        options = self.approximation, rng, self.uses_threads, report_progress
        if self.create_gradient is None:
            return MetropolisSampler(log_densities, *options, can_refine=self.is_exact)
        return HamiltonianSampler(log_densities, [self.create_gradient() for _ in range(chain_count)], *options)


def create_exact_target[M: Model](density: PosteriorDensity[M]) -> Target[M]:
    """Approximate a posterior at the mode next to the estimate, and prepare its gradient if that is worthwhile.

    Parameters
    ----------
    density : PosteriorDensity
        The posterior.

    Returns
    -------
    Target
    """
    space, objective = density.space, density.objective
    _validate_size(space.size, MAX_SIZE_WITH_GRADIENT, "Gibbs sampler")
    with np.errstate(all="ignore"):
        start, gradient = density.start, None
        if space.size > MAX_SMALL_SIZE:
            start, axes = search_axes(density.compute_log_density, start, 0.1 * np.eye(space.size))
            gradient = _create_gradient(density, start, axes.diagonal())
        if gradient is None:
            _validate_size(space.size, MAX_SIZE_WITHOUT_GRADIENT, "gradient")
        compute_gradient = partial(gradient.compute_gradient, objective) if gradient else None
        approximation = approximate_density(density.compute_log_density, start, compute_gradient)
        density.reject_collapse(space.to_values(approximation.mean)[0])
    uses_threads = objective.e_step_cost > MIN_PARALLEL_E_STEP_COST
    get_objective = density.create_objective if uses_threads else lambda: objective

    def create_log_density() -> LogDensity:
        chain_objective = get_objective()
        return lambda vector, _: density.compute_log_density(vector, chain_objective)

    create_gradient = (lambda: partial(gradient.compute_gradient, get_objective())) if gradient else None
    return Target(space, create_log_density, approximation, uses_threads, density.notes, create_gradient, is_exact=True)


def _create_gradient[M: Model](
    density: PosteriorDensity[M], point: Floats, scales: Floats
) -> PosteriorGradient[M] | None:
    try:
        gradient = PosteriorGradient(density.space, density.objective, point, scales)
    except ValueError, ArithmeticError:
        return None
    return gradient if gradient.compute_gradient(density.objective, point).any() else None


def _validate_size(size: int, limit: int, missing_feature: str) -> None:
    if size > limit:
        raise ModelError(
            t"This model and its priors have no {missing_feature}, so the posterior can have up to {limit} free "
            t"parameters; got {size:,}. Keep some constant with {Option('fixed')}, or use a smaller model."
        )
