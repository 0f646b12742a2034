"""What every MCMC algorithm shares: several chains, threads, thinning, progress and interruption."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.threads import parallel_map
from latentia.estimation.posterior.convergence import compute_bulk_ess, compute_tail_ess

# Takes a vector, and the chain's generator for a density that is estimated by simulation. -inf rejects the vector.
type LogDensity = Callable[[Floats, np.random.Generator], float]
# Takes the name of a phase, such as "warmup" or "sampling", and a further fraction of it that is complete.
type ProgressReporter = Callable[[str, float], None]
# Maps draws of shape (chains, draws, size) to the quantities that are reported, with the same leading axes.
type Summarizer = Callable[[Floats], Floats]

TARGET_EFFICIENCY = 0.25  # Effective draws per retained draw, in the worst coordinate.
_MAX_CHEAP_THINNING = 8  # Beyond this, half of the target suffices.
_MIN_EFFICIENCY, _SUFFICIENT_ESS = 0.05, 400  # A run that reaches neither is repeated.
_MIN_ASSESSED_DRAWS, _MAX_ASSESSED_COORDINATES = 1000, 200
_DRAWS_PER_BLOCK = 100


class Approximation(NamedTuple):
    """The location and scale of a target distribution.

    Attributes
    ----------
    mean : ndarray of shape (size,)
    root : ndarray of shape (size, size)
        A square root L of the covariance L Lᵀ.
    """

    mean: Floats
    root: Floats


@dataclass
class Chain:
    """The state of one Markov chain.

    Attributes
    ----------
    rng : numpy.random.Generator
        Its own generator, so that its draws do not depend on the number of threads.
    position : ndarray of shape (size,)
        Its current point.
    draws : list of ndarray
        Its retained points.
    """

    rng: np.random.Generator
    position: Floats
    draws: list[Floats] = field(default_factory=list, kw_only=True)


class Sampler[C: Chain = Any](ABC):
    """Several chains with one target. Nothing is tuned after the warmup, so each is then an ordinary Markov chain.

    Parameters
    ----------
    chains : sequence of Chain
        The chains at their starting points.
    uses_threads : bool
        Whether a step spends enough time without the GIL to gain from threads.
    report_progress : callable
        Called after each step, or after each block of short steps.

    Attributes
    ----------
    thinning : int
        Steps per retained draw, which `run_warmup` sets.
    autocorrelation_time : float
        Steps per effective draw in the worst quantity, which `run_warmup` estimates.
    """

    _name: str
    _max_thinning: int
    _target_efficiency = TARGET_EFFICIENCY

    def __init__(self, chains: Sequence[C], uses_threads: bool, report_progress: ProgressReporter) -> None:
        self._chains, self._uses_threads, self._report_progress = chains, uses_threads, report_progress
        self._is_cancelled, self.thinning, self.autocorrelation_time = False, 1, math.inf

    @abstractmethod
    def run_warmup(self, step_count: int | None = None, summarize: Summarizer = np.asarray) -> None:
        """Tune the algorithm and the thinning.

        Parameters
        ----------
        step_count : int, optional
            Steps per chain. The default depends on the algorithm and the size.
        summarize : callable, optional
            Computes the quantities whose autocorrelation sets the thinning. The default is the coordinates.
        """

    @abstractmethod
    def _extend_chain(self, chain: C, draw_count: int, is_warmup: bool, count_draws: Callable[[int], bool]) -> None:
        """Append draws, and pass their number to `count_draws` as they are made. Stop if that returns False."""

    def revise_tuning(self, summarize: Summarizer) -> bool:
        """Tune again if the retained draws mixed much worse than those of the warmup, which can miss a slow region.

        Parameters
        ----------
        summarize : callable
            As in `run_warmup`.

        Returns
        -------
        bool
            Whether the tuning changed, so that sampling again should do better.
        """
        draws, previous = self.get_draws(), self.thinning
        if (draw_count := draws[..., 0].size) < _MIN_ASSESSED_DRAWS:
            return False
        quantities = summarize(draws)
        size = min(compute_effective_sizes(quantities, each).min() for each in (compute_bulk_ess, compute_tail_ess))
        if size > min(_MIN_EFFICIENCY * draw_count, _SUFFICIENT_ESS):
            return False
        self.autocorrelation_time = previous * draw_count / size
        has_changed = self._improve_steps(draws, summarize)
        self._tune_thinning()
        return has_changed or self.thinning >= 2 * previous

    def _improve_steps(self, draws: Floats, summarize: Summarizer) -> bool:
        """Adapt to a run that mixed slowly, and return whether anything changed. The default changes nothing."""
        return False

    def run_sampling(self, draw_count: int, phase: str = "sampling") -> None:
        """Extend each chain. After a KeyboardInterrupt, `get_draws` returns the draws so far.

        Parameters
        ----------
        draw_count : int
            Retained draws per chain.
        phase : str, default "sampling"
            Name for the progress reports.
        """
        self._clear_draws()
        block_size = self._get_block_size()  # The chains advance together, even on one thread.
        for start in range(0, draw_count, block_size):
            self._run_chains(min(block_size, draw_count - start), phase, 1 / draw_count)

    def describe_method(self) -> str:
        """Name the algorithm and the thinning, for the summary.

        Returns
        -------
        str
        """
        thinning = f", with {self.thinning} steps per draw" if self.thinning > 1 else ""
        return f"The sampler is {self._name}{thinning}."

    def get_draws(self) -> Floats:
        """Return the retained draws, truncated to the length of the shortest chain.

        Returns
        -------
        ndarray of shape (chains, draws, size)
        """
        length, size = min(len(chain.draws) for chain in self._chains), len(self._chains[0].position)
        return np.array([chain.draws[:length] for chain in self._chains]).reshape(len(self._chains), length, size)

    def _get_block_size(self) -> int:
        return max(_DRAWS_PER_BLOCK // self.thinning, 1)

    def _clear_draws(self) -> None:
        for chain in self._chains:
            chain.draws = []

    def _run_window(self, draw_count: int, fraction: float) -> Floats:
        """Run a fraction of the warmup, and return its draws."""
        self._clear_draws()
        self._run_chains(draw_count, "warmup", fraction / draw_count)
        return self.get_draws()

    def _estimate_autocorrelation_time(self, quantities: Floats) -> float:
        return float(self.thinning * quantities[..., 0].size / compute_effective_sizes(quantities).min())

    def _tune_thinning(self) -> None:
        thinning = self._target_efficiency * self.autocorrelation_time
        thinning = min(thinning, max(thinning / 2, _MAX_CHEAP_THINNING), self._max_thinning)
        self.thinning = max(math.ceil(thinning), self.thinning)

    def _run_chains(self, draw_count: int, phase: str, draw_fraction: float) -> None:
        def count_draws(count: int) -> bool:
            self._report_progress(phase, count * draw_fraction / len(self._chains))
            return not self._is_cancelled

        advance = partial(self._advance_chain, draw_count, phase == "warmup", count_draws)
        try:
            if self._uses_threads:
                parallel_map(advance, self._chains)
            else:
                for chain in self._chains:
                    advance(chain)
        except KeyboardInterrupt:
            self._is_cancelled = True
            raise

    def _advance_chain(self, draw_count: int, is_warmup: bool, count_draws: Callable[[int], bool], chain: C) -> None:
        try:
            self._extend_chain(chain, draw_count, is_warmup, count_draws)
        except BaseException:
            self._is_cancelled = True  # Stops the other threads.
            raise


def spawn_generators(rng: np.random.Generator, count: int) -> list[np.random.Generator]:
    """Create the generators of several chains.

    Parameters
    ----------
    rng : numpy.random.Generator
        Source of their seeds.
    count : int
        Number of chains.

    Returns
    -------
    list of numpy.random.Generator
    """
    return [np.random.Generator(np.random.SFC64(seed)) for seed in rng.integers(2**63, size=(count, 2))]


def compute_effective_sizes(draws: Floats, compute_ess: Callable[[Floats], float] = compute_bulk_ess) -> Floats:
    """Compute the ESS of the coordinates that vary, or of an evenly spaced selection if there are many.

    Parameters
    ----------
    draws : ndarray of shape (chains, draws, size)
        The draws.
    compute_ess : callable, optional
        The estimator. The default is the bulk ESS.

    Returns
    -------
    ndarray
        At least one value. It is 1 if nothing varies.
    """
    indices = np.flatnonzero(draws.min(axis=(0, 1)) < draws.max(axis=(0, 1)))
    selected = indices[:: len(indices) // _MAX_ASSESSED_COORDINATES + 1]
    return np.array([compute_ess(draws[..., index]) for index in selected] or [1.0])
