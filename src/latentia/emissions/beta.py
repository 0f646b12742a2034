"""The beta distribution, for proportions."""

from typing import ClassVar, Literal, Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special, stats

from latentia.core.arrays import Bools, Floats
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.emissions.collapse import validate_default_prior
from latentia.emissions.density_bounds import compute_max_shape, maximize_on_intervals
from latentia.emissions.exponential import ContinuousExponentialFamily, Terms
from latentia.emissions.family import FrozenDistribution
from latentia.emissions.options import RegressionOptions
from latentia.numerics.special import digamma_remainder, log_gamma_remainder, trigamma_remainder
from latentia.parameters.group import Fixed


class Beta(ContinuousExponentialFamily):
    """Values strictly between 0 and 1, independently beta distributed in each column.

    Parameters
    ----------
    alphas, betas : array_like, shape (K, D), optional
        Shape parameters α and β.
    prior : "auto" or None, default "auto"
        "auto" prevents collapse and has a negligible effect otherwise. None gives pure maximum likelihood.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    **options
        `inputs` makes the parameters depend on input columns, and `tied` names those that all states share.

    Examples
    --------
    >>> lt.Beta(alphas=[1], betas=[3]).means
    array([[0.25]])
    """

    saved_type = "Beta"

    parameters: ClassVar = {"alphas": "strictly positive", "betas": "strictly positive"}
    alphas: Floats
    betas: Floats
    _support_description = (
        t"numbers strictly between 0 and 1. Divide percentages by 100; for data with zeros use "
        t"{Option('emission', 'ZeroInflatedBeta', 'lt.ZeroInflated(lt.Beta())')}"
    )

    def __init__(
        self,
        alphas: ArrayLike | None = None,
        betas: ArrayLike | None = None,
        *,
        prior: Literal["auto"] | None = "auto",
        fixed: Fixed = None,
        **options: Unpack[RegressionOptions],
    ) -> None:
        self._validate_options(options)
        super().__init__(alphas, betas, fixed=fixed)
        self.prior = validate_default_prior(prior)

    @property
    def means(self) -> Floats:
        """Means α / (α + β), shape (K, D)."""
        return self.alphas / (self.alphas + self.betas)

    @override
    def supports(self, y: Floats) -> Bools:
        return (y > 0) & (y < 1)

    @override
    def distribution(self, alphas: Floats, betas: Floats) -> FrozenDistribution:
        return stats.beta(alphas, betas)

    @override
    def _compute_terms(self, y: Floats, batch: PackedBatch) -> Terms:
        logs = [np.log(y), np.log1p(-y)]
        return [1, *logs], -logs[0] - logs[1]

    @override
    def _compute_natural_parameters(self) -> list[Floats]:
        a, b = self.alphas, self.betas
        remainder = log_gamma_remainder(a + b) - log_gamma_remainder(a) - log_gamma_remainder(b)
        return [a * np.log1p(b / a) + b * np.log1p(a / b) + np.log(a * b / (a + b)) / 2 + remainder, a, b]

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        weight, is_empty = statistics[0], statistics[0] < 1e-12
        mean_logs = np.where(is_empty, -1, statistics[1:] / (weight + is_empty))
        # The geometric means of y and 1 − y sum to about 1 − 1 / (2 (α + β)).
        sample_dispersion = -np.logaddexp(*mean_logs)
        mean_logs = (
            mean_logs + sample_dispersion - (dispersion := self._regularize_dispersion(sample_dispersion, statistics))
        )
        is_free = ~np.array([self.get_fixed_mask("alphas"), self.get_fixed_mask("betas")]) & ~is_empty
        estimates = np.where(is_free, 0.5 + np.exp(mean_logs) / (-2 * np.expm1(-dispersion)), [self.alphas, self.betas])
        for _ in range(60):  # Newton's method on a concave function.
            total = estimates.sum(axis=0)
            gradient = is_free * (
                mean_logs
                + np.log1p(estimates[::-1] / estimates)
                + digamma_remainder(estimates)
                - digamma_remainder(total)
            )
            trigamma, total_trigamma = trigamma_remainder(estimates), trigamma_remainder(total)
            # The Hessian ψ′(α + β) − diag(ψ′(α), ψ′(β)) is inverted by Sherman-Morrison. Its denominator,
            # 1 / ψ′(α + β) − Σ 1 / ψ′, is rearranged to avoid cancellation.
            inverse_diagonal = is_free / (trigamma + 1 / estimates)
            denominator = np.where(is_free, estimates * trigamma * inverse_diagonal, estimates).sum(
                axis=0
            ) - total * total_trigamma / (total_trigamma + 1 / total)
            step = inverse_diagonal * (gradient + (inverse_diagonal * gradient).sum(axis=0) / denominator) / estimates
            estimates = estimates * np.clip(1 + step, 0.2, 1e3)
            if abs(step).max() < 1e-7 + 1e-15 * estimates.min(axis=0).max():
                break
        new = self.replace_unchecked(alphas=estimates[0], betas=estimates[1])
        return new._bound_density(mean_logs)

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        values = np.array([self.alphas, self.betas])
        # ψ(α + β) − ψ(α) and ψ(α + β) − ψ(β), without cancellation.
        differences = (
            np.log1p(values[::-1] / values) + digamma_remainder(values) - digamma_remainder(values.sum(axis=0))
        )
        gradients = statistics[1:] + statistics[0] * differences - self._prior_penalty
        return {"alphas": gradients[0], "betas": gradients[1]}

    @override
    def _apply_floors(self, floors: Floats, statistics: Floats | None) -> Self:
        """`statistics` holds the means of log y and log(1 − y). With α or β at most 2, the bound is never active."""
        is_peaked = np.minimum(self.alphas, self.betas) > 2
        sizes = np.where(is_peaked, self.alphas + self.betas - 2, 1)
        modes = np.where(is_peaked, (self.alphas - 1) / sizes, 0.5)
        is_active = is_peaked & (sizes > _compute_max_size(modes, floors))
        if not is_active.any():
            return self
        modes, sizes, floors = modes[is_active], sizes[is_active], floors[is_active]

        def compute_parameters(modes: Floats) -> tuple[Floats, Floats]:
            bounded_sizes = np.minimum(sizes, _compute_max_size(modes, floors))
            return 1 + bounded_sizes * modes, 1 + bounded_sizes * (1 - modes)

        if statistics is not None:
            mean_logs, radius = statistics[:, is_active], np.minimum(np.sqrt(floors), np.minimum(modes, 1 - modes) / 2)

            def compute_objective(candidates: Floats) -> Floats:
                alphas, betas = compute_parameters(candidates)
                return alphas * mean_logs[0] + betas * mean_logs[1] - special.betaln(alphas, betas)

            modes = maximize_on_intervals(compute_objective, modes - radius, modes + radius)
        alphas, betas = self.alphas.copy(), self.betas.copy()
        alphas[is_active], betas[is_active] = compute_parameters(modes)
        return self.replace_unchecked(alphas=alphas, betas=betas)

    @override
    def _stabilize_variance(self, y: Floats) -> Floats:
        return 2 * np.arcsin(np.sqrt(y))

    @override
    def _get_concentration(self) -> Floats:
        return self.alphas + self.betas

    @override
    def _get_min_dispersion(self, statistics: Floats) -> Floats:
        """Near 0 or 1, both the dispersion and its rounding error scale with the distance from the bound."""
        return (
            2
            * super()._get_min_dispersion(statistics)
            * np.exp(statistics[1:].min(axis=0) / np.maximum(statistics[0], 1e-12))
        )

    @override
    def _get_collapsible_mask(self) -> Bools:
        return ~(self.get_fixed_mask("alphas") | self.get_fixed_mask("betas"))


def _compute_max_size(modes: Floats, floors: Floats) -> Floats:
    """Return the largest α + β − 2 at which a beta density with that mode stays below 1 / δ."""
    return np.maximum(compute_max_shape(modes * (1 - modes) / floors) - 1, 1 / np.minimum(modes, 1 - modes))
