"""Results of switching linear models."""

from dataclasses import dataclass
from functools import cached_property
from typing import override

import numpy as np
lazy from scipy.special import log_ndtr, logsumexp, ndtr, ndtri, ndtri_exp

from latentia.core.arrays import Floats, Ints
from latentia.inference.continuous_results import Filtered, Sample, Smoothed
from latentia.inference.results import Prediction
from latentia.inference.switching.protocols import SwitchingSystem
from latentia.numerics.quantiles import invert_cdf


def get_regime_labels(model: SwitchingSystem) -> list[str]:
    """Return the name of each regime, or else its index.

    Parameters
    ----------
    model : SwitchingSystem

    Returns
    -------
    list of str
    """
    return [str(name) for name in model.regime_names or range(len(model.regimes))]


def _create_probability_columns(model: SwitchingSystem, probs: Floats) -> dict[str, object]:
    return {f"prob_{label}": probs[..., k] for k, label in enumerate(get_regime_labels(model))}


@dataclass(frozen=True, eq=False)
class SwitchingFiltered(Filtered[SwitchingSystem]):
    """The regime's `probs`, and the state's moments over all regimes, given the rows up to each row.

    Attributes
    ----------
    probs : ndarray of shape (rows, regimes)
    """

    probs: Floats

    @override
    def get_columns(self) -> dict[str, object]:
        return super().get_columns() | _create_probability_columns(self.model, self.probs)


@dataclass(frozen=True, eq=False)
class SwitchingSmoothed(Smoothed[SwitchingSystem]):
    """The regime's `probs`, and the state's moments over all regimes, given all rows.

    Attributes
    ----------
    probs : ndarray of shape (rows, regimes)
    """

    probs: Floats

    @override
    def get_columns(self) -> dict[str, object]:
        return super().get_columns() | _create_probability_columns(self.model, self.probs)


@dataclass(frozen=True, eq=False)
class SwitchingSample(Sample[SwitchingSystem]):
    """A simulated path.

    Attributes
    ----------
    regimes : ndarray of int, shape (rows,)
    """

    regimes: Ints

    @override
    def get_columns(self) -> dict[str, object]:
        return super().get_columns() | {"regime": np.array(get_regime_labels(self.model))[self.regimes]}


@dataclass(frozen=True, eq=False)
class SwitchingPrediction(Prediction[SwitchingSystem]):
    """A `Prediction` whose `probs` are those of the regimes."""

    @override
    def _get_discrete_state_names(self) -> list[str]:
        return get_regime_labels(self.model)


@dataclass(frozen=True, eq=False)
class NormalMixture:
    """A `Distribution` that is a mixture of multivariate normals on each row.

    Attributes
    ----------
    weights : ndarray of shape (components, rows)
    component_means : ndarray of shape (components, rows, columns)
    component_covariances : ndarray of shape (components, rows, columns, columns)
    """

    weights: Floats
    component_means: Floats
    component_covariances: Floats

    @cached_property
    def means(self) -> Floats:
        """Means, of shape (rows, columns)."""
        return np.asarray(np.einsum("bt,btk->tk", self.weights, self.component_means))

    @cached_property
    def covariances(self) -> Floats:
        """Covariances, of shape (rows, columns, columns)."""
        deviations = self.component_means - self.means
        moments = self.component_covariances + deviations[..., None] * deviations[..., None, :]
        return np.asarray(np.einsum("bt,btik->tik", self.weights, moments))

    @cached_property
    def _component_sds(self) -> Floats:
        return np.sqrt(self.component_covariances.diagonal(axis1=2, axis2=3))

    @np.errstate(divide="ignore", invalid="ignore")
    def _compute_scores(self, x: Floats) -> Floats:
        deviations = x - self.component_means
        return np.where((deviations == 0) & (self._component_sds == 0), np.inf, deviations / self._component_sds)

    def cdf(self, x: Floats) -> Floats:
        """Evaluate each column's marginal P(y ≤ x).

        Parameters
        ----------
        x : ndarray of shape (rows, columns)

        Returns
        -------
        ndarray of shape (rows, columns)
        """
        return np.minimum(np.einsum("bt,btk->tk", self.weights, ndtr(self._compute_scores(x))), 1.0)

    def quantile(self, q: float) -> Floats:
        """Compute each column's marginal quantile.

        Parameters
        ----------
        q : float

        Returns
        -------
        ndarray of shape (rows, columns)
        """
        quantiles, is_used = self.component_means + ndtri(q) * self._component_sds, self.weights[..., None] > 0
        low, high = quantiles.min(0, where=is_used, initial=np.inf), quantiles.max(0, where=is_used, initial=-np.inf)
        return invert_cdf(self.cdf, q, low, high)

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_normal_scores(self, x: Floats) -> Floats:
        """Compute the standard normal quantile of `cdf(x)`, accurately in both tails.

        Parameters
        ----------
        x : ndarray of shape (rows, columns)

        Returns
        -------
        ndarray of shape (rows, columns)
            NaN where `x` is missing or has no variance.
        """
        scores, log_weights = self._compute_scores(x), np.log(self.weights)[..., None]
        lower, upper = (logsumexp(log_weights + log_ndtr(sign * scores), axis=0) for sign in (1, -1))
        result = np.where(lower < upper, ndtri_exp(lower), -ndtri_exp(upper))
        return np.where(np.isfinite(result), result, np.nan)
