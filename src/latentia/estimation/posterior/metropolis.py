"""Adaptive Metropolis-Hastings for any log density of an unconstrained vector.

The proposal is a Crank-Nicolson step that is reversible with respect to a multivariate t approximation of the target.
Its step size ranges from 0, the limit of a random walk, to 1, an independent draw. Warmup tunes the approximation, the
step size and the thinning. If the chains still mix slowly, most proposals come from a mixture instead.

A chain never evaluates its current point again. The density may therefore be an unbiased estimate, such as a particle
filter's (pseudo-marginal MCMC).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.estimation.posterior.proposal import MixtureProposal
from latentia.estimation.posterior.sampler import (
    Approximation,
    Chain,
    LogDensity,
    ProgressReporter,
    Sampler,
    Summarizer,
    compute_effective_sizes,
    spawn_generators,
)

_DEGREES_OF_FREEDOM = 8.0
_MIN_STEP_SIZE = 0.02
_MAX_START_ATTEMPTS = 200
_WINDOW_FRACTIONS = (0.1, 0.15, 0.3, 0.45)  # Of the warmup. The approximation is refitted after each window.
# Shorter steps release a chain from a region where the target is far above the approximation.
_SHORT_STEP_PROBABILITY, _SHORT_STEP_RATIO = 0.15, 0.3
# Beyond these autocorrelation times, the warmup continues with a mixture, and then refits it.
_MAX_REGULAR_TIME, _MAX_REFINED_TIME = 6.0, 12.0
_REFINEMENT_COUNT, _MAX_REFINEMENT_STEPS = 3, 1000
_MAX_COMPONENT_COUNT, _MIXTURE_PROBABILITY = 10, 0.75


@dataclass
class MetropolisChain(Chain):
    """A chain with its own copy of the target.

    Attributes
    ----------
    log_density : callable
        The target.
    value : float
        Its value at `position`.
    step_size : float
        From 0 to 1.
    gradient : ndarray of shape (size,) or None
        The gradient at `position`, for an algorithm that uses it.
    """

    log_density: LogDensity
    value: float
    step_size: float = 1.0
    gradient: Floats | None = None


class MetropolisSampler(Sampler[MetropolisChain]):
    """Chains whose proposals are tuned to the moments of the target.

    Parameters
    ----------
    log_densities : sequence of callable
        The target, once per chain. Each is called by one thread at a time.
    approximation : Approximation
        A first guess at the target. The chains start from overdispersed draws of it.
    rng : numpy.random.Generator
        Source of each chain's generator.
    uses_threads, report_progress
        As in `Sampler`.
    can_refine : bool, default False
        Whether slow mixing justifies a longer warmup and a mixture proposal. It does not if noise is its cause.
    """

    _name, _target_acceptance, _max_thinning = "adaptive Metropolis-Hastings", 0.25, 50

    def __init__(
        self,
        log_densities: Sequence[LogDensity],
        approximation: Approximation,
        rng: np.random.Generator,
        uses_threads: bool,
        report_progress: ProgressReporter,
        can_refine: bool = False,
    ) -> None:
        self._can_refine = can_refine
        self._mixture: MixtureProposal | None = None
        self._set_approximation(approximation)
        generators = spawn_generators(rng, len(log_densities))
        chains = list(map(self._start_chain, log_densities, generators, strict=True))
        super().__init__(chains, uses_threads, report_progress)

    def _set_approximation(self, approximation: Approximation) -> None:
        self._approximation, self._whitening = approximation, np.linalg.inv(approximation.root)

    def _start_chain(self, log_density: LogDensity, rng: np.random.Generator) -> MetropolisChain:
        mean, root = self._approximation
        for attempt in range(_MAX_START_ATTEMPTS):
            position = mean + 1.5 * 0.95**attempt * root @ rng.standard_normal(len(mean))
            if math.isfinite(value := log_density(position, rng)):
                return MetropolisChain(rng, position, log_density, value)
        raise ModelError(f"The posterior density is zero at all {_MAX_START_ATTEMPTS} starting points of a chain.")

    def _count_warmup_steps(self, size: int) -> int:
        return 300 + 60 * size + 2 * size**2

    @override
    def run_warmup(self, step_count: int | None = None, summarize: Summarizer = np.asarray) -> None:
        step_count = step_count or self._count_warmup_steps(len(self._approximation.mean))
        for fraction in _WINDOW_FRACTIONS:
            draws = self._run_window(max(int(fraction * step_count), 8), fraction)
            effective_size = float(np.median(compute_effective_sizes(draws)))
            self._refit_approximation(draws.reshape(-1, draws.shape[2]), effective_size)
        self.autocorrelation_time = self._estimate_autocorrelation_time(summarize(draws))
        if self._can_refine and self.autocorrelation_time > _MAX_REGULAR_TIME:
            self._refine_proposal(draws, min(step_count, _MAX_REFINEMENT_STEPS), summarize)
        self._tune_thinning()

    @override
    def _improve_steps(self, draws: Floats, summarize: Summarizer) -> bool:
        if self._can_refine:
            slow_time, thinning, self.thinning = self.autocorrelation_time, self.thinning, 1
            self._refine_proposal(draws, _MAX_REFINEMENT_STEPS, summarize)
            self.autocorrelation_time, self.thinning = max(self.autocorrelation_time, slow_time / 8), thinning
        return self._can_refine

    def _refine_proposal(self, draws: Floats, step_count: int, summarize: Summarizer) -> None:
        """Extend the warmup, and fit a mixture to all draws so far before each further window."""
        for _ in range(_REFINEMENT_COUNT):
            size, points = draws.shape[2], draws.reshape(-1, draws.shape[2])
            effective_size = float(np.median(compute_effective_sizes(draws)))
            self._refit_approximation(points, effective_size)
            count = min(math.ceil(effective_size / (4 * size)) + 1, _MAX_COMPONENT_COUNT)
            self._mixture = MixtureProposal(points, effective_size, self._approximation, count, self._chains[0].rng)
            window = self._run_window(step_count, 0.0)
            draws = np.concatenate([draws, window], axis=1)
            self.autocorrelation_time = self._estimate_autocorrelation_time(summarize(window))
            if self.autocorrelation_time <= _MAX_REFINED_TIME:
                break

    def _refit_approximation(self, draws: Floats, effective_size: float) -> None:
        """Shrink the moments of the draws toward the current approximation, according to their sampling error."""
        mean, root = self._approximation
        size, offset = len(mean), draws.mean(axis=0) - mean
        weight = effective_size / (effective_size + 10)
        # Scales need fewer draws than correlations do.
        ratios = np.sqrt(1 - weight + weight * draws.var(axis=0) / (root**2).sum(axis=1))
        full_weight = effective_size / (effective_size + 5 * size)
        deviations = math.sqrt(full_weight / len(draws)) * (draws - mean - offset)
        triangle = np.linalg.qr(np.vstack([deviations, math.sqrt(1 - full_weight) * root.T * ratios]), mode="r")
        self._set_approximation(Approximation(mean + weight * offset, triangle.T))

    @override
    def _extend_chain(
        self, chain: MetropolisChain, draw_count: int, is_warmup: bool, count_draws: Callable[[int], bool]
    ) -> None:
        for index in range(draw_count):
            for _ in range(self.thinning):
                if self._mixture and chain.rng.random() < _MIXTURE_PROBABILITY:
                    self._test_proposal(chain, *self._mixture.propose_point(chain.position, chain.rng))
                    continue
                is_short = chain.rng.random() < _SHORT_STEP_PROBABILITY
                acceptance = self._run_step(chain, chain.step_size * (_SHORT_STEP_RATIO if is_short else 1.0))
                if is_warmup and not is_short:
                    factor = math.exp((acceptance - self._target_acceptance) / (index + 10) ** 0.6)
                    chain.step_size = min(max(chain.step_size * factor, _MIN_STEP_SIZE), 1.0)
            chain.draws.append(chain.position)
            if not count_draws(1):
                return

    def _run_step(self, chain: MetropolisChain, step_size: float) -> float:
        """Make one proposal, accept or reject it, and return its acceptance probability."""
        (mean, root), rng = self._approximation, chain.rng
        shape, whitened = (len(mean) + _DEGREES_OF_FREEDOM) / 2, self._whitening @ (chain.position - mean)
        radius = _DEGREES_OF_FREEDOM + float(whitened @ whitened)  # The t density is proportional to radius ** -shape.
        noise = math.sqrt(radius / (2 * rng.standard_gamma(shape))) * rng.standard_normal(len(mean))
        proposed = math.sqrt(1 - step_size**2) * whitened + step_size * noise
        correction = shape * math.log((_DEGREES_OF_FREEDOM + float(proposed @ proposed)) / radius)
        return self._test_proposal(chain, mean + root @ proposed, correction)

    def _test_proposal(
        self, chain: MetropolisChain, position: Floats, correction: float, gradient: Floats | None = None
    ) -> float:
        """Accept or reject a point. `correction` is the log ratio of the reverse to the forward proposal density."""
        value = chain.log_density(position, chain.rng)
        log_ratio = value - chain.value + correction
        acceptance = math.exp(min(log_ratio, 0.0)) if math.isfinite(log_ratio) else 0.0
        if chain.rng.random() < acceptance:
            chain.position, chain.value, chain.gradient = position, value, gradient
        return acceptance
