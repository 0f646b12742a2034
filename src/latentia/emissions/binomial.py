"""Binomial and Bernoulli distributions."""

from typing import ClassVar, Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.data.roles import format_name
from latentia.emissions.counts import TrialsFamily, parse_trials
from latentia.emissions.exponential import ExponentialFamily, Terms
from latentia.emissions.large_counts import LARGE_COUNT, compute_log_poisson
from latentia.emissions.options import RegressionOptions
from latentia.emissions.predictive import create_diagonal_covariances
from latentia.parameters.constraints import estimate_probability
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet, compute_success_gradient, validate_beta_prior


class Binomial(TrialsFamily, ExponentialFamily):
    """The number of successes in a known number of trials, independently in each column.

    Parameters
    ----------
    trials : int or str
        Number of trials, or the name of an input that holds one per row.
    probs : array_like, shape (K, D), optional
        Success probabilities. A value of exactly 0 or 1 is not changed by fitting.
    prior : Dirichlet, optional
        One concentration, or two: for failure and for success.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    **options
        `inputs` makes the parameters depend on input columns, and `tied` names those that all states share.

    Examples
    --------
    >>> lt.Binomial(10, probs=[0.1, 0.6]).probs.shape
    (2, 1)
    """

    saved_type = "Binomial"

    parameters: ClassVar = {"probs": "probability"}
    trials: int | str
    _initial_value = 0.5

    def __init__(
        self,
        trials: int | str,
        probs: ArrayLike | None = None,
        *,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
        **options: Unpack[RegressionOptions],
    ) -> None:
        self._validate_options(options)
        super().__init__(probs, fixed=fixed)
        self.trials, self.prior = parse_trials(trials), validate_beta_prior(prior)
        self.input_names, self._term_options = (trials,) if isinstance(trials, str) else (), (self.trials,)

    @override
    def _compute_terms(self, y: Floats, batch: PackedBatch) -> Terms:
        trials = self.get_trials(batch)
        batch.reject_cells(y > trials, f"that is more than its number of trials ({format_name(self.trials)}).")
        if self.trials == 1:
            return [1 - y, y], 0
        return [trials - y, y], -np.log1p(trials) - special.betaln(trials - y + 1, y + 1)

    @override
    def _compute_natural_parameters(self) -> list[Floats]:
        return [np.log1p(-self.probs), np.log(self.probs)]

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        super().compute_log_densities(batch, out)
        trials = self.get_trials(batch)
        if (trials > LARGE_COUNT).any():
            normalizer = compute_log_poisson(trials, trials)
            for state, probs in enumerate(self.probs[:, :, None]):
                successes = compute_log_poisson(batch.values, trials * probs)
                failures = compute_log_poisson(trials - batch.values, trials * (1 - probs))
                out[state] = np.nansum(successes + failures - normalizer, axis=0)

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        failures, successes = statistics + (self.prior.concentration.reshape(-1, 1, 1) - 1 if self.prior else 0)
        return self.replace_unchecked(
            probs=estimate_probability(successes, failures, self.probs, self.get_fixed_mask("probs"))
        )

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        return {"probs": compute_success_gradient(statistics[0], statistics[1], self.prior, self.probs)}

    @override
    def compute_log_prior(self) -> float:
        return self.prior.log_density(np.stack([1 - self.probs, self.probs], axis=-1)) if self.prior else 0.0

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        return batch.values / np.maximum(self.get_trials(batch), 1)

    @override
    def compute_sort_key(self, batch: PackedBatch) -> Floats:
        return self.extract_features(batch)[0]

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means = self.probs[:, :, None] * self.get_trials(batch)
        return means, create_diagonal_covariances(means * (1 - self.probs[:, :, None]))

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        trials = np.nan_to_num(self.get_trials(batch)).astype(np.int64)
        return rng.binomial(trials, self.probs[states].T).astype(float)


class Bernoulli(Binomial):
    """A value of 0 or 1 (False or True), independently in each column.

    Parameters
    ----------
    probs : array_like, shape (K, D), optional
        Probabilities of 1.
    prior : Dirichlet, optional
        One concentration, or two: for failure and for success.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    **options
        `inputs` makes the parameters depend on input columns, and `tied` names those that all states share.

    Examples
    --------
    >>> lt.Bernoulli([0.1, 0.6]).probs.shape
    (2, 1)
    """

    saved_type = "Bernoulli"

    _support_description = (
        t"0 or 1. Use {Option('emission', 'Binomial', 'lt.Binomial(trials)')} for counts, "
        t"or {Option('emission', 'Categorical', 'lt.Categorical()')} for other symbols"
    )

    def __init__(
        self,
        probs: ArrayLike | None = None,
        *,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
        **options: Unpack[RegressionOptions],
    ) -> None:
        self._validate_options(options)
        super().__init__(1, probs, prior=prior, fixed=fixed)

    @override
    def supports(self, y: Floats) -> Bools:
        return (y == 0) | (y == 1)
