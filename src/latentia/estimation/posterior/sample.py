"""`lt.sample_posterior`."""

from collections.abc import Mapping, Sequence
from typing import Literal, cast

from latentia.core.arrays import DataSource, Seed
from latentia.core.errors import ModelError
from latentia.core.validation import create_generator, validate_choice, validate_integer
from latentia.estimation.fit import issue_warnings
from latentia.estimation.posterior.density import PosteriorDensity
from latentia.estimation.posterior.priors import FrozenDistribution
from latentia.estimation.posterior.result import Posterior
from latentia.estimation.posterior.selection import select_sampler, tune_target_sampler
from latentia.estimation.posterior.target import Target
from latentia.estimation.progress import ProgressBar
from latentia.estimation.specification import FitSpecification
from latentia.models.base import Model
lazy from latentia.estimation.posterior.particle_target import create_particle_target
lazy from latentia.models.continuous.state_space import StateSpace

_MAX_CHAINS, _MAX_TOTAL_DRAWS = 256, 2_000_000


def sample_posterior[M: Model](
    model: M,
    data: DataSource,
    *,
    draws: int = 1000,
    chains: int = 4,
    priors: Mapping[str, FrozenDistribution] | None = None,
    warmup: int | None = None,
    learn: Sequence[str] | None = None,
    seed: Seed = 0,
    progress: bool | Literal["auto"] = "auto",
) -> Posterior[M]:
    """Draw a model's parameters from their posterior distribution.

    The chains start near the optimum of `lt.fit`. They run a Gibbs sampler where the model has one, and otherwise
    Hamiltonian Monte Carlo or adaptive Metropolis-Hastings with the hidden states integrated out. Those of a
    `StateSpace` start from its `params`, and use a particle filter's estimate of the likelihood.
    Ctrl-C after the warmup returns the draws so far.

    Parameters
    ----------
    model : model
        As in `lt.fit`. Fixed and tied values stay so.
    data : array_like, dataframe or Data
        The observations.
    draws : int, default 1000
        Draws per chain. Slowly mixing chains are thinned automatically.
    chains : int, default 4
        Number of chains.
    priors : mapping of str to frozen SciPy distribution, optional
        Priors by name, as `Fit.parameters` spells it without indices. Any other parameter has its component's `prior`,
        or else a proper, weak prior that is scaled to the data. The summary prints them all.
    warmup : int, optional
        Tuning steps per chain. The default depends on the sampler and on the number of parameters.
    learn : sequence of str, optional
        As in `lt.fit`.
    seed : int, numpy.random.Generator or None, default 0
        The draws depend on it, but not on the number of threads.
    progress : bool or "auto", default "auto"
        Whether to draw a progress bar. With "auto" it appears after a second, in a terminal or a notebook.

    Returns
    -------
    Posterior
        The draws. A `FitWarning` is issued if their R-hat or effective sample size is poor.

    Examples
    --------
    >>> from scipy import stats
    >>> priors = {"emission.rates": stats.gamma(2, scale=10)}
    >>> posterior = lt.sample_posterior(lt.HMM(1, lt.Poisson()), [3, 5, 4, 2, 7], draws=500, priors=priors)
    >>> posterior.draws["emission.rates"].shape
    (4, 500, 1, 1)
    >>> print(f"{posterior.draws['emission.rates'].mean():.1f}")
    4.5
    """
    chains = validate_integer("chains", chains, 1, _MAX_CHAINS)
    draws = validate_integer("draws", draws, 1, _MAX_TOTAL_DRAWS // chains)
    if warmup is not None:
        warmup = validate_integer("warmup", warmup, 100, _MAX_TOTAL_DRAWS // chains)
    validate_choice("progress", progress, (True, False, "auto"))
    if not isinstance(priors, Mapping | None):
        raise ModelError(t"{'priors':parameter} must map parameter names to SciPy distributions; got {priors!r}.")
    rng = create_generator(seed)
    with ProgressBar(progress) as progress_bar:
        options = chains, warmup, rng, progress_bar.advance_phase
        source: Target[M] | PosteriorDensity[M]
        if isinstance(model, StateSpace):
            source = cast("Target[M]", create_particle_target(model, data, learn, priors or {}, rng))
            tuned = tune_target_sampler(source, *options)
        else:
            source = PosteriorDensity(FitSpecification(model, data, learn), priors or {}, rng)
            tuned = select_sampler(source, *options)
        vectors = tuned.run_sampling(draws, can_repeat=not isinstance(model, StateSpace))
    length, (values, order_notes) = vectors.shape[1], tuned.convert_draws(vectors)
    warnings = [f"Sampling was interrupted after {length:,} of {draws:,} draws per chain."] if length < draws else []
    descriptions = {name: block.description for name, block in source.space.blocks.items()}
    notes = [tuned.sampler.describe_method(), *source.notes, *order_notes, *warnings]
    posterior = Posterior(source.space.model, values, descriptions, notes)
    issue_warnings([*warnings, *posterior.warnings])
    return posterior
