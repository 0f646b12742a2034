"""The gamma distribution, for positive values."""

from typing import ClassVar, Literal, Self, Unpack, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from latentia.core.arrays import Bools, Floats
from latentia.core.messages import Option
from latentia.data.batch import PackedBatch
from latentia.emissions.collapse import validate_default_prior
from latentia.emissions.density_bounds import compute_max_shape, maximize_on_intervals
from latentia.emissions.exponential import ContinuousExponentialFamily, Terms
from latentia.emissions.family import MISSING_OPTION, FrozenDistribution
from latentia.emissions.options import RegressionOptions
from latentia.numerics.special import digamma_remainder, log_gamma_remainder, trigamma_remainder
from latentia.parameters.group import Fixed

_LARGE_SHAPE = 1e4  # Above this shape, the terms of the log density suffer catastrophic cancellation.


class Gamma(ContinuousExponentialFamily):
    """Positive values, independently gamma distributed in each column.

    Parameters
    ----------
    means, shapes : array_like, shape (K, D), optional
        Means and shape parameters. The variance is mean² / shape.
    prior : "auto" or None, default "auto"
        "auto" prevents collapse and has a negligible effect otherwise. None gives pure maximum likelihood.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    **options
        `inputs` makes the parameters depend on input columns, `exposure` scales the mean,
        and `tied` names those that all states share.

    Examples
    --------
    >>> lt.Gamma(means=[6], shapes=[2]).scales
    array([[3.]])
    """

    saved_type = "Gamma"

    parameters: ClassVar = {"means": "strictly positive", "shapes": "strictly positive"}
    means: Floats
    shapes: Floats
    _support_description = (
        t"numbers above zero. For data with zeros use "
        t"{Option('emission', 'ZeroInflatedGamma', 'lt.ZeroInflated(lt.Gamma())')}, or mark it with {MISSING_OPTION}"
    )

    def __init__(
        self,
        means: ArrayLike | None = None,
        shapes: ArrayLike | None = None,
        *,
        prior: Literal["auto"] | None = "auto",
        fixed: Fixed = None,
        **options: Unpack[RegressionOptions],
    ) -> None:
        self._validate_options(options)
        super().__init__(means, shapes, fixed=fixed)
        self.prior = validate_default_prior(prior)

    @property
    def scales(self) -> Floats:
        """SciPy's `scale`, mean / shape, with shape (K, D)."""
        return self.means / self.shapes

    @override
    def supports(self, y: Floats) -> Bools:
        return y > 0

    @override
    def distribution(self, means: Floats, shapes: Floats) -> FrozenDistribution:
        return stats.gamma(shapes, scale=means / shapes)

    @override
    def _compute_terms(self, y: Floats, batch: PackedBatch) -> Terms:
        logs = np.log(y)
        return [1, y, logs], -logs

    @override
    def _compute_natural_parameters(self) -> list[Floats]:
        shapes = self.shapes
        return [
            np.log(shapes) / 2 - log_gamma_remainder(shapes) + shapes * (1 - np.log(self.means)),
            -shapes / self.means,
            shapes,
        ]

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        super().compute_log_densities(batch, out)
        for k in np.flatnonzero(self.shapes.max(axis=1) > _LARGE_SHAPE):
            shapes, ratio = self.shapes[k, :, None], batch.values / self.means[k, :, None]
            terms = shapes * (np.log(ratio) - (ratio - 1)) + np.log(shapes) / 2 - log_gamma_remainder(shapes)
            out[k] = np.nansum(terms, axis=0) + self._get_term_table(batch)[1]

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        weight, is_empty = statistics[0], statistics[0] < 1e-12
        _, mean, mean_log = statistics / (weight + is_empty)
        means = np.where(self.get_fixed_mask("means") | is_empty, self.means, mean)
        dispersion = self._regularize_dispersion(np.log(means) - mean_log + (mean / means - 1), statistics)
        shapes = (3 - dispersion + np.sqrt((dispersion - 3) ** 2 + 24 * dispersion)) / (12 * dispersion)
        shapes = np.where(dispersion < 1e3, shapes, 1 / dispersion)
        for _ in range(4):  # Newton's method in 1 / shape, for log shape − ψ(shape) = dispersion.
            shapes = 1 / (
                1 / shapes + (dispersion - digamma_remainder(shapes)) / (shapes**2 * trigamma_remainder(shapes))
            )
        shapes = np.where(self.get_fixed_mask("shapes") | is_empty, self.shapes, shapes)
        new = self.replace_unchecked(means=means, shapes=shapes)
        return new._bound_density(statistics)

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        weight, total, log_total = statistics
        excess = total / self.means - weight
        shape_gradient = weight * (digamma_remainder(self.shapes) - np.log(self.means)) + log_total - excess
        return {"means": self.shapes * excess / self.means, "shapes": shape_gradient - self._prior_penalty}

    @override
    def _apply_floors(self, floors: Floats, statistics: Floats | None) -> Self:
        is_active = self.shapes > compute_max_shape(self.means**2 / floors)
        if not is_active.any():
            return self
        means = self.means.copy()
        if (
            statistics is not None
            and (is_free := is_active & ~self.get_fixed_mask("means") & (statistics[0] > 1e-12)).any()
        ):
            sample_means, free_floors = means[is_free], floors[is_free]
            dispersions = digamma_remainder(self.shapes[is_free])  # The unbounded shapes solve this equation.

            def compute_objective(candidates: Floats) -> Floats:
                shapes, ratios = compute_max_shape(candidates**2 / free_floors), sample_means / candidates
                shapes = np.minimum(shapes, self.shapes[is_free])
                return (
                    np.log(shapes) / 2
                    - log_gamma_remainder(shapes)
                    - shapes * (dispersions + (ratios - 1) - np.log(ratios))
                )

            means[is_free] = maximize_on_intervals(compute_objective, sample_means, sample_means + np.sqrt(free_floors))
        return self.replace_unchecked(means=means, shapes=np.minimum(self.shapes, compute_max_shape(means**2 / floors)))

    @override
    def _stabilize_variance(self, y: Floats) -> Floats:
        return np.log(y)

    @override
    def _get_concentration(self) -> Floats:
        return self.shapes
