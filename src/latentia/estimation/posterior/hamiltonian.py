"""Hamiltonian Monte Carlo whose integrator is exact for a normal approximation of the target.

In whitened coordinates the flow of the approximation is a rotation of position and momentum, and only the remainder of
the log density exerts a force (split HMC: Shahbaba, Lan, Johnson and Neal, 2014). A quarter turn gives an independent
draw from a normal target, so the length of a trajectory needs no search, and a few gradients per draw suffice.

The acceptance test evaluates the density itself. An inaccurate gradient therefore costs efficiency, but not exactness.
"""

import math
from collections.abc import Callable, Sequence
from typing import override

import numpy as np

from latentia.core.arrays import Floats
from latentia.estimation.posterior.metropolis import MetropolisChain, MetropolisSampler
from latentia.estimation.posterior.sampler import Approximation, LogDensity, ProgressReporter

_MIN_ANGLE, _MAX_ANGLE = 0.35 * math.pi, 0.55 * math.pi  # Of a trajectory. Its variation prevents resonance.
_MAX_STEP_COUNT = 16


class HamiltonianSampler(MetropolisSampler):
    """Chains whose proposals follow the gradient. A `step_size` of 1 covers a trajectory in one step.

    Parameters
    ----------
    log_densities : sequence of callable
        As in `MetropolisSampler`.
    gradients : sequence of callable
        The gradient of the log density, once per chain. It must be finite, and depend only on the vector.
    approximation, rng, uses_threads, report_progress
        As in `MetropolisSampler`.
    """

    _name, _target_efficiency = "Hamiltonian Monte Carlo", 0.1
    _target_acceptance, _max_thinning = 0.7, 2

    def __init__(
        self,
        log_densities: Sequence[LogDensity],
        gradients: Sequence[Callable[[Floats], Floats]],
        approximation: Approximation,
        rng: np.random.Generator,
        uses_threads: bool,
        report_progress: ProgressReporter,
    ) -> None:
        super().__init__(log_densities, approximation, rng, uses_threads, report_progress)
        self._gradients = dict(zip(map(id, self._chains), gradients, strict=True))
        for chain in self._chains:
            chain.step_size = 0.3

    @override
    def _count_warmup_steps(self, size: int) -> int:
        return 200 + size

    @override
    def _run_step(self, chain: MetropolisChain, step_size: float) -> float:
        (mean, root), compute_gradient = self._approximation, self._gradients[id(chain)]
        max_step, angle = step_size * _MAX_ANGLE, chain.rng.uniform(_MIN_ANGLE, _MAX_ANGLE)
        step_count = min(math.ceil(angle / max_step), _MAX_STEP_COUNT)
        step = min(angle / step_count, max_step)
        cosine, sine = math.cos(step), math.sin(step)
        if chain.gradient is None:
            chain.gradient = compute_gradient(chain.position)
        whitened, momentum = self._whitening @ (chain.position - mean), chain.rng.standard_normal(len(mean))
        initial_energy, force = float(momentum @ momentum) / 2, chain.gradient @ root + whitened
        with np.errstate(all="ignore"):
            for _ in range(step_count):
                momentum = momentum + step / 2 * force
                whitened, momentum = cosine * whitened + sine * momentum, cosine * momentum - sine * whitened
                gradient = compute_gradient(position := mean + root @ whitened)
                force = gradient @ root + whitened
                momentum = momentum + step / 2 * force
            return self._test_proposal(chain, position, initial_energy - float(momentum @ momentum) / 2, gradient)
