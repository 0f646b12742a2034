"""Starting values of the dynamic factor model, from principal components."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats
from latentia.estimation.factors.coordinates import VARIANCES, Values, transform_factors
from latentia.estimation.factors.em import Panel, split_lags
from latentia.models.continuous.factors import DynamicFactor

_EXTRA_COMPONENT_COUNT = 3
_POWER_ITERATION_COUNT = 4
_RIDGE = 1e-3  # Relative to the unit variance of standardized data.
_MIN_NOISE_FRACTION = 0.05


class PrincipalComponents(NamedTuple):
    """Standardized data with zeros in its gaps, and the orthonormal paths and variances of its leading components."""

    scores: Floats
    paths: Floats
    variances: Floats


def compute_principal_components(panel: Panel, centers: Floats, scales: Floats, count: int) -> PrincipalComponents:
    """Find the leading components by subspace iteration, which is linear in the rows and in the columns.

    Parameters
    ----------
    panel : Panel
    centers, scales : ndarray of shape (columns,)
        They standardize the columns.
    count : int
        Number of factors. A few more components are returned.

    Returns
    -------
    PrincipalComponents
    """
    scores, count = (panel.values - centers) / scales * panel.observed, count + _EXTRA_COMPONENT_COUNT
    basis = np.random.default_rng(0).standard_normal((len(scores), min(2 * count, *scores.shape)))
    for _ in range(_POWER_ITERATION_COUNT):
        basis = np.linalg.qr(scores @ (scores.T @ basis))[0]
    vectors, singular_values, _ = np.linalg.svd(basis.T @ scores, full_matrices=False)
    return PrincipalComponents(scores, basis @ vectors[:, :count], singular_values[:count] ** 2 / len(scores))


def generate_starting_values(
    model: DynamicFactor,
    panel: Panel,
    centers: Floats,
    scales: Floats,
    principal_components: PrincipalComponents,
    rng: np.random.Generator,
) -> Iterator[Values]:
    """Generate values for all parameters, each from one guess at the factors' paths.

    The first guess is the leading principal components. The likelihood has further maxima where a factor follows
    another component or a single column, so later guesses try those in turn.

    Parameters
    ----------
    model : DynamicFactor
    panel, centers, scales, principal_components
        The arguments and the result of `compute_principal_components`.
    rng : numpy.random.Generator

    Yields
    ------
    dict of str to ndarray
    """
    k, (scores, components, _) = model.factors, principal_components

    def regress_on_paths(paths: Floats) -> Values:
        paths = np.linalg.qr(paths)[0] * np.sqrt(len(paths))
        loadings = scores.T @ paths / panel.counts[:, None]
        variances = (((scores - paths @ loadings.T) * panel.observed) ** 2).sum(axis=0) / panel.counts
        values = {"loadings": loadings * scales[:, None], "means": centers}
        values[VARIANCES] = np.maximum(variances, _MIN_NOISE_FRACTION) * scales**2
        if model.order:
            slopes, covariance = _solve_yule_walker(paths, model.order)
            values = transform_factors(values | {"coefficients": split_lags(slopes)}, np.linalg.cholesky(covariance))
        return {key: values[key] for key in model.params}

    yield regress_on_paths(components[:, :k])
    # The combinations that persist longest may have little variance.
    autocovariance = components[1:].T @ components[:-1]
    yield regress_on_paths(components @ np.linalg.eigh(autocovariance + autocovariance.T)[1][:, -k:])
    yield regress_on_paths(np.delete(components[:, : k + 1], k - 1, axis=1))
    while True:
        for column in rng.permutation(len(scales)):
            yield regress_on_paths(np.column_stack([components[:, : k - 1], scores[:, column]]))
            yield regress_on_paths(components @ rng.standard_normal((components.shape[1], k)))


def _solve_yule_walker(paths: Floats, order: int) -> tuple[Floats, Floats]:
    """Return the slopes and innovation covariance of an autoregression, which the zero padding makes stationary."""
    k = paths.shape[1]
    lags = np.hstack([np.pad(paths, ((lag, order - lag), (0, 0))) for lag in range(order + 1)])
    moments = lags.T @ lags / len(paths) + _RIDGE * np.eye(lags.shape[1])
    slopes = np.linalg.solve(moments[k:, k:], moments[k:, :k]).T
    return slopes, moments[:k, :k] - slopes @ moments[k:, :k]
