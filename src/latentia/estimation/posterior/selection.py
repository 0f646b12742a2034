"""The choice of a sampler for a model with an exact likelihood."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, cast

import numpy as np

from latentia.core.arrays import Floats
from latentia.estimation.posterior.density import PosteriorDensity
from latentia.estimation.posterior.ordering import Draws
from latentia.estimation.posterior.sampler import TARGET_EFFICIENCY, ProgressReporter, Sampler
from latentia.estimation.posterior.target import MAX_SIZE_WITHOUT_GRADIENT, Target, create_exact_target
from latentia.models.base import Model
from latentia.models.hmm import HMM
lazy from latentia.estimation.posterior.conjugate import NotConjugateError
lazy from latentia.estimation.posterior.gibbs import GibbsSampler

# In nanoseconds. A step costs this much in Python, and a Gibbs sampler that is slower per retained draw is compared.
_EVALUATION_COST, _MAX_UNCONTESTED_COST = 1e5, 1e6
_GRADIENT_COST_RATIO = 8  # Of a Hamiltonian step to a Metropolis step.


class TunedSampler(NamedTuple):
    """A sampler after its warmup.

    Attributes
    ----------
    sampler : Sampler
    convert_draws : callable
        Maps its draws to the values of the free parameters, and to sentences for the summary.
    """

    sampler: Sampler
    convert_draws: Callable[[Floats], tuple[Draws, list[str]]]

    def run_warmup(self, step_count: int | None) -> None:
        """Tune the sampler to the converted draws, in which no state switches its label.

        Parameters
        ----------
        step_count : int or None
            As in `Sampler.run_warmup`.
        """
        self.sampler.run_warmup(step_count, self._summarize_draws)

    def run_sampling(self, draw_count: int, can_repeat: bool) -> Floats:
        """Sample. Ctrl-C returns the draws so far, if there are any.

        Parameters
        ----------
        draw_count : int
            Draws per chain.
        can_repeat : bool
            Whether a run that mixed poorly may serve as further warmup for a second.

        Returns
        -------
        ndarray of shape (chains, at most draw_count, size)
        """
        draws = None
        try:
            self.sampler.run_sampling(draw_count)
            draws = self.sampler.get_draws()
            if can_repeat and self.sampler.revise_tuning(self._summarize_draws):
                self.sampler.run_sampling(draw_count, "sampling again")
                draws = self.sampler.get_draws()
        except KeyboardInterrupt:
            if draws is None and not (draws := self.sampler.get_draws()).size:
                raise
        return draws

    def _summarize_draws(self, draws: Floats) -> Floats:
        values = self.convert_draws(draws)[0].values()
        return np.concatenate([value.reshape(*draws.shape[:2], -1) for value in values], axis=2)


def tune_target_sampler[M: Model](
    target: Target[M],
    chain_count: int,
    step_count: int | None,
    rng: np.random.Generator,
    report_progress: ProgressReporter,
    identify_states: Callable[[Draws], tuple[Draws, list[str]]] | None = None,
) -> TunedSampler:
    """Create the sampler of a target, and run its warmup.

    Parameters
    ----------
    target : Target
        The posterior.
    chain_count, rng, report_progress
        As in `Target.create_sampler`.
    step_count : int or None
        As in `Sampler.run_warmup`.
    identify_states : callable, optional
        As in `PosteriorDensity`.

    Returns
    -------
    TunedSampler
    """
    sampler = target.create_sampler(chain_count, rng, report_progress)

    def convert_draws(draws: Floats) -> tuple[Draws, list[str]]:
        values = target.space.to_values(draws)[0]
        return identify_states(values) if identify_states else (values, [])

    tuned = TunedSampler(sampler, convert_draws)
    tuned.run_warmup(step_count)
    return tuned


def select_sampler[M: Model](
    density: PosteriorDensity[M],
    chain_count: int,
    step_count: int | None,
    rng: np.random.Generator,
    report_progress: ProgressReporter,
) -> TunedSampler:
    """Tune a Gibbs sampler if the model has one, and otherwise a sampler with the states integrated out.

    Where states overlap on long data, the path and the parameters constrain each other so that Gibbs sampling is slow.
    Both are then tuned, and the one with the lower cost per effective draw is kept. Costs come from sizes, not from
    timing, so the choice is reproducible.

    Parameters
    ----------
    density : PosteriorDensity
        The posterior.
    chain_count, step_count, rng, report_progress
        As in `tune_target_sampler`.

    Returns
    -------
    TunedSampler
    """
    gibbs = None
    if isinstance(density.space.model, HMM):
        with suppress(NotConjugateError):
            gibbs = GibbsSampler(cast("PosteriorDensity[HMM]", density), chain_count, rng, report_progress)
    if gibbs:
        tuned_gibbs = TunedSampler(gibbs, lambda draws: density.identify_states(gibbs.to_values(draws)))
        tuned_gibbs.run_warmup(step_count)
        gibbs_cost = gibbs.step_cost * gibbs.autocorrelation_time
        is_cheap = TARGET_EFFICIENCY * gibbs_cost < max(_MAX_UNCONTESTED_COST, 2 * gibbs.step_cost)
        if is_cheap or density.space.size > MAX_SIZE_WITHOUT_GRADIENT:
            return tuned_gibbs

    def report_phase(phase: str, fraction: float) -> None:
        report_progress("second warmup" if gibbs and phase == "warmup" else phase, fraction)

    target = create_exact_target(density)
    tuned = tune_target_sampler(target, chain_count, step_count, rng, report_phase, density.identify_states)
    step_cost = (_EVALUATION_COST + density.objective.e_step_cost / 2) * (
        _GRADIENT_COST_RATIO if target.create_gradient else 1
    )
    return tuned_gibbs if gibbs and gibbs_cost < step_cost * tuned.sampler.autocorrelation_time else tuned
