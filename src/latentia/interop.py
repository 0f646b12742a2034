"""Conversion of other libraries' models. `Any` stands for hmmlearn's classes, which have no type annotations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.emissions.base import Emission
from latentia.emissions.categorical import Categorical
from latentia.emissions.gaussian import Gaussian
from latentia.emissions.mixture import Mixture
from latentia.emissions.multinomial import Multinomial
from latentia.emissions.poisson import Poisson
from latentia.models.hmm import HMM


def from_hmmlearn(model: Any) -> HMM:
    """Convert a fitted hmmlearn model to an `HMM` with the same parameters, state order and likelihood.

    Priors and fitting options are not converted. A variational model contributes its point estimates.

    Parameters
    ----------
    model : hmmlearn model
        A `GaussianHMM`, `GMMHMM`, `CategoricalHMM`, `MultinomialHMM`, `PoissonHMM`, `VariationalGaussianHMM` or
        `VariationalCategoricalHMM` that is fitted or has all of its parameters set.

    Returns
    -------
    HMM
        The equivalent model.

    Examples
    --------
    >>> from hmmlearn.hmm import PoissonHMM
    >>> source = PoissonHMM(2)
    >>> source.startprob_, source.transmat_, source.lambdas_ = [1, 0], [[0.9, 0.1], [0.2, 0.8]], [[3], [9]]
    >>> lt.from_hmmlearn(source).emission.rates.ravel()
    array([3., 9.])
    """
    model_class, class_name = type(model), type(model).__name__
    hmmlearn_bases = (base for base in model_class.__mro__ if base.__module__.startswith("hmmlearn."))
    base = next((base for base in hmmlearn_bases if base.__name__ in _EMISSION_CONVERTERS), None)
    if base is None:
        raise ModelError(f"model must be one of hmmlearn's {', '.join(_EMISSION_CONVERTERS)}; got a {class_name}.")
    if any(getattr(model_class, name) is not getattr(base, name) for name in _DENSITY_METHODS):
        raise ModelError(
            f"{class_name} overrides the density of {base.__name__}. Write it as a subclass of lt.Emission."
        )
    try:
        emission = _EMISSION_CONVERTERS[base.__name__](model)
        return HMM(model.n_components, emission, model.transmat_, model.startprob_)
    except AttributeError as error:
        raise ModelError(f"This {class_name} has no {error.name}. Fit it first, or set its parameters.") from error


def _convert_gaussian(model: Any) -> Emission:
    means, covariance_type = np.asarray(model.means_), model.covariance_type
    # The public covars_ has an incorrect shape for a fitted spherical model.
    covariances = _expand_covariances(model._covars_, covariance_type, *means.shape)
    return Gaussian(means, covariances, structure=_STRUCTURES[covariance_type], tied=covariance_type == "tied")


def _convert_mixture(model: Any) -> Emission:
    means, covariance_type = np.asarray(model.means_), model.covariance_type
    covariances = [_expand_covariances(values, covariance_type, *means.shape[1:]) for values in model.covars_]
    # hmmlearn ties covariances within each state, whereas Gaussian ties them across all states, so they are untied.
    components = Gaussian(np.concatenate(means), np.concatenate(covariances), structure=_STRUCTURES[covariance_type])
    return Mixture(model.n_mix, components, weights=model.weights_)


def _expand_covariances(covariances: ArrayLike, covariance_type: str, state_count: int, column_count: int) -> Floats:
    """Expand hmmlearn's compact covariances to the shape (state_count, column_count, column_count)."""
    if covariance_type in ("full", "tied"):
        return np.broadcast_to(covariances, (state_count, column_count, column_count))
    return np.reshape(covariances, (state_count, -1, 1)) * np.eye(column_count)


_DENSITY_METHODS = ("_compute_likelihood", "_compute_log_likelihood")
_STRUCTURES = {"full": "full", "tied": "full", "diag": "diagonal", "spherical": "spherical"}
_EMISSION_CONVERTERS: dict[str, Callable[[Any], Emission]] = {
    "GaussianHMM": _convert_gaussian,
    "GMMHMM": _convert_mixture,
    "CategoricalHMM": lambda model: Categorical(model.emissionprob_),
    "MultinomialHMM": lambda model: Multinomial(probs=model.emissionprob_),
    "PoissonHMM": lambda model: Poisson(model.lambdas_),
    "VariationalGaussianHMM": _convert_gaussian,
    "VariationalCategoricalHMM": lambda model: Categorical(model.emissionprob_),
}
