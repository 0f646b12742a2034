"""The negative binomial distribution, for overdispersed counts."""

from typing import ClassVar, Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import special, stats

from latentia.backends.cpu.emissions.categorical import Codes, count_codes, gather_by_code
from latentia.backends.cpu.simplex import MIN_PROBABILITY
from latentia.core.arrays import Floats, Ints
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.emissions.counts import CountFamily
from latentia.emissions.exponential import ExponentialFamily
from latentia.emissions.family import MISSING_OPTION, FrozenDistribution
from latentia.emissions.large_counts import LARGE_COUNT, compute_log_poisson
from latentia.emissions.options import RegressionOptions
from latentia.numerics.special import digamma_remainder, log_gamma_remainder, take_scoring_step, trigamma_remainder
from latentia.parameters.group import Fixed

_MAX_RELATIVE_SHAPE = 1e8  # At this multiple of the mean, the distribution is indistinguishable from Poisson.


class NegativeBinomial(CountFamily, ExponentialFamily):
    """Counts, independently negative binomial in each column.

    Parameters
    ----------
    means, shapes : array_like, shape (K, D), optional
        The variance is mean + mean² / shape. Counts that are not overdispersed are fitted with a very large shape.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    **options
        `inputs` makes the parameters depend on input columns, `exposure` scales the mean,
        and `tied` names those that all states share.

    Examples
    --------
    >>> lt.NegativeBinomial(means=[2, 20], shapes=[1, 5]).shapes.shape
    (2, 1)
    """

    saved_type = "NegativeBinomial"

    parameters: ClassVar = {"means": "strictly positive", "shapes": "strictly positive"}
    means: Floats
    shapes: Floats
    _support_description = (
        t"whole numbers ≥ 0. Use {Option('emission', 'Gamma', 'lt.Gamma()')} or "
        t"{Option('emission', 'Gaussian', 'lt.Gaussian()')}, or mark it with {MISSING_OPTION}"
    )

    def __init__(
        self,
        means: ArrayLike | None = None,
        shapes: ArrayLike | None = None,
        *,
        fixed: Fixed = None,
        **options: Unpack[RegressionOptions],
    ) -> None:
        self._validate_options(options)
        super().__init__(means, shapes, fixed=fixed)

    @override
    def distribution(self, means: Floats, shapes: Floats) -> FrozenDistribution:
        # Near the Poisson limit 1 − p has few digits, so the shape is chosen to keep the mean exact.
        probs = np.minimum(shapes / (shapes + means), 1 - 2.0**-53)
        return stats.nbinom(np.where(probs > 0.999, means * probs / (1 - probs), shapes), probs)

    def _encode_counts(self, batch: PackedBatch) -> list[tuple[Floats, Codes, Floats]]:
        """Return each column's distinct counts, each row's index into them (their number if missing), and log y!."""
        columns = []
        for y, observed_mask in zip(batch.values, self.validate_support(batch), strict=True):
            values = np.unique(y[observed_mask])
            columns.append((values, values.searchsorted(y).astype(np.int32), special.gammaln(values + 1)))
        return columns

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        for d, (y, codes, log_factorials) in enumerate(self._get_cached(batch, self._encode_counts)):
            mean, r = self.means[:, d, None], self.shapes[:, d, None]
            table = np.zeros((len(out), len(y) + 1))
            table[:, :-1] = compute_log_masses(y, log_factorials, mean, r)
            column = np.empty(out.shape) if d else out
            gather_by_code(table, codes, column)
            if d:
                out += column

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> Floats:
        """Return the weight, Σ w y, and the first two derivatives with respect to the shape, as (4, K, D)."""
        sums = np.empty((4, *self.means.shape))
        for d, (y, codes, _) in enumerate(self._get_cached(batch, self._encode_counts)):
            mean, r = self.means[:, d, None], self.shapes[:, d, None]
            counts = np.zeros((len(weights), len(y) + 1))
            count_codes(weights, codes, counts)
            gradient, curvature = differentiate_in_shape(y, mean, r)
            sums[:, :, d] = [(counts[:, :-1] * term).sum(axis=1) for term in (1, y, gradient, curvature)]
        return sums

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        is_empty, mean, r = statistics[0] < 1e-12, self.means, self.shapes
        _, sample_mean, gradient, curvature = statistics / (statistics[0] + is_empty)
        # Newton's method in log shape. Near the Poisson limit the likelihood is flat in it, so use Fisher scoring.
        newton_shapes = r * np.exp(np.clip(gradient / np.maximum(abs(r * curvature + gradient), 1e-300), -1.5, 1.5))
        max_shapes = _MAX_RELATIVE_SHAPE * np.maximum(mean, 1)
        scoring_shapes = take_scoring_step(r, gradient, (mean / (1 + mean / r)) ** 2 / 2, max_shapes)
        shapes = np.clip(np.where(r > 30 * np.maximum(mean, 1), scoring_shapes, newton_shapes), 1e-8, max_shapes)
        return self.replace_unchecked(
            means=np.where(self.get_fixed_mask("means") | is_empty, mean, np.maximum(sample_mean, MIN_PROBABILITY)),
            shapes=np.where(self.get_fixed_mask("shapes") | is_empty, r, shapes),
        )

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        weight, total, shape_gradient, _ = statistics
        return {"means": (total / self.means - weight) / (1 + self.means / self.shapes), "shapes": shape_gradient}

    @override
    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        fitted = self.fix_parameters(["shapes"])
        fitted = fitted.update_parameters(fitted.compute_statistics(batch, weights)).copy_fixed_masks(self)
        for _ in range(4):
            fitted = fitted.update_parameters(fitted.compute_statistics(batch, weights))
        return fitted

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        return rng.poisson(rng.gamma(self.shapes[states], (self.means / self.shapes)[states])).T.astype(float)


def compute_log_masses(y: Floats, log_factorials: Floats, mean: Floats, r: Floats) -> Floats:
    """Compute negative binomial log probabilities elementwise.

    Parameters
    ----------
    y, log_factorials, mean, r : ndarray
        The counts, log y!, the means and the shapes.

    Returns
    -------
    ndarray
    """
    if mean.max() > LARGE_COUNT:
        scale = (r + y) / (r + mean)
        log_masses = compute_log_poisson(y, mean * scale) + compute_log_poisson(r, r * scale)
        return log_masses - (compute_log_poisson(r + y, r + y) + np.log1p(y / r))
    log_masses = (r + y) * _compute_log_ratio(y, mean, r)
    log_masses += y * (np.log(mean) - 1) - np.log1p(y / r) / 2 - log_factorials
    return log_masses + (log_gamma_remainder(r + y) - log_gamma_remainder(r))


def differentiate_in_shape(y: Floats, mean: Floats, r: Floats) -> tuple[Floats, Floats]:
    """Differentiate `compute_log_masses` with respect to the shape.

    Parameters
    ----------
    y, mean, r : ndarray
        The counts, the means and the shapes.

    Returns
    -------
    gradient, curvature : ndarray
        The first and second derivatives.
    """
    relative_error = (y - mean) / (r + mean)
    gradient = _compute_log_ratio(y, mean, r) - relative_error + digamma_remainder(r) - digamma_remainder(r + y)
    return gradient, relative_error**2 / (r + y) + trigamma_remainder(r + y) - trigamma_remainder(r)


def _compute_log_ratio(y: Floats, mean: Floats, r: Floats) -> Floats:
    """Return log((r + y) / (r + mean)), to full relative precision also near zero."""
    return np.sign(y - mean) * np.log1p(abs(y - mean) / (r + np.minimum(y, mean)))
