"""Priors on scalars and on covariance matrices: frozen SciPy distributions, and the families of the defaults."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import stats

from latentia.backends.cpu.cholesky import factorize_covariances
from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Option

type FrozenDistribution = Any  # From `scipy.stats`, which has no common base class for them.

PRIORS_OPTION = Option("prior", code="priors=")  # The flag is --prior.


@dataclass(frozen=True)
class PriorTerms:
    """The coefficients of a log density in the form that the common families share, and that kernels evaluate.

    The log density of x is ``power * log(x) + complement_power * log(1 - x) - rate * x - scale / x - precision *
    (x - mean)**2 / 2 - log_precision * (log(x) - log_mean)**2 / 2``. Each field is None for zero, a number, or an array
    with one value per entry.
    """

    power: float | Floats | None = None
    complement_power: float | Floats | None = None
    rate: float | Floats | None = None
    scale: float | Floats | None = None
    mean: float | Floats | None = None
    precision: float | Floats | None = None
    log_mean: float | Floats | None = None
    log_precision: float | Floats | None = None

    def __call__(self, x: Floats) -> Floats:
        """Return the log density of each entry, up to a constant."""
        total = np.zeros(x.shape)
        if self.power is not None:
            total += self.power * np.log(x)
        if self.complement_power is not None:
            total += self.complement_power * np.log1p(-x)
        if self.rate is not None:
            total -= self.rate * x
        if self.scale is not None:
            total -= self.scale / x
        if self.precision is not None and self.mean is not None:
            total -= self.precision / 2 * (x - self.mean) ** 2
        if self.log_precision is not None and self.log_mean is not None:
            total -= self.log_precision / 2 * (np.log(x) - self.log_mean) ** 2
        return total


class ScalarPrior(NamedTuple):
    """Independent priors on the free entries of a parameter.

    Attributes
    ----------
    compute_log_densities : callable
        Takes an array with the entries along its last axis, and returns the log density of each, up to a constant.
    description : str
        Text for the summary.
    low, high : float or ndarray
        Support of each entry.
    """

    compute_log_densities: Callable[[Floats], Floats]
    description: str
    low: float | Floats = -math.inf
    high: float | Floats = math.inf


class MatrixPrior(NamedTuple):
    """The log density -(weight * log|Σ| + tr(scatter Σ⁻¹)) / 2 or, for a Wishart prior, the same with Σ for Σ⁻¹.

    Attributes
    ----------
    weight : float
    scatter : ndarray of shape (D, D)
    is_inverse : bool
        Whether this is an inverse Wishart prior.
    indices : list of int
        The matrices of the parameter to which it applies. Tied ones count once.
    """

    weight: float
    scatter: Floats
    is_inverse: bool
    indices: list[int]

    def compute_log_densities(self, matrices: Floats) -> Floats:
        """Evaluate the prior.

        Parameters
        ----------
        matrices : ndarray of shape (..., matrices, D, D)
            All matrices of the parameter.

        Returns
        -------
        ndarray of shape (..., len(indices))
        """
        selected = matrices[..., self.indices, :, :]
        stack = selected.reshape(-1, *self.scatter.shape)
        factors = factorize_covariances(stack)
        traces = ((factors.precision if self.is_inverse else stack) * self.scatter).sum(axis=(1, 2))
        return -(self.weight * factors.log_det + traces).reshape(selected.shape[:-2]) / 2


def format_values(values: object) -> str:
    """Format the argument of a distribution, as one number if all of its entries are equal.

    Parameters
    ----------
    values : array_like
        The argument.

    Returns
    -------
    str
    """
    array = np.ravel(np.asarray(values, float))
    if (array == array[0]).all():
        return f"{array[0]:.4g}"
    return f"[{', '.join(f'{value:.4g}' for value in array[:6])}{', ...' if len(array) > 6 else ''}]"


def create_normal_prior(means: Floats, sds: Floats) -> ScalarPrior:
    """Create normal priors.

    Parameters
    ----------
    means, sds : ndarray of shape (entries,)
        Means and standard deviations.

    Returns
    -------
    ScalarPrior
    """
    description = f"Normal(mean {format_values(means)}, sd {format_values(sds)})"
    return ScalarPrior(PriorTerms(mean=means, precision=sds**-2.0), description)


def create_log_normal_prior(medians: Floats, sds: Floats) -> ScalarPrior:
    """Create log-normal priors.

    Parameters
    ----------
    medians, sds : ndarray of shape (entries,)
        Medians, and standard deviations of the logarithms.

    Returns
    -------
    ScalarPrior
    """
    description = f"LogNormal(median {format_values(medians)}, log sd {format_values(sds)})"
    return ScalarPrior(PriorTerms(power=-1.0, log_mean=np.log(medians), log_precision=sds**-2.0), description, 0.0)


def create_half_cauchy_prior(medians: Floats) -> ScalarPrior:
    """Create priors on variances whose square roots are half-Cauchy.

    Parameters
    ----------
    medians : ndarray of shape (entries,)
        Medians of the variances.

    Returns
    -------
    ScalarPrior
    """
    description = f"HalfCauchy(scale {format_values(np.sqrt(medians))}) on the square root"
    return ScalarPrior(lambda x: -np.log(x) / 2 - np.log1p(x / medians), description, 0.0)


def convert_scalar_prior(
    name: str, distribution: FrozenDistribution, shape: tuple[int, ...], indices: Ints
) -> ScalarPrior:
    """Validate a user's prior and apply it to the free entries of a parameter.

    Parameters
    ----------
    name : str
        Name of the parameter.
    distribution : frozen SciPy distribution
        A continuous distribution of one variable. Its arguments may be arrays that broadcast to `shape`, or that have
        one value per index of the first axis.
    shape : tuple of int
        Shape of the parameter.
    indices : ndarray of int
        Flat indices of the free entries.

    Returns
    -------
    ScalarPrior
    """
    if not isinstance(family := getattr(distribution, "dist", None), stats.rv_continuous):
        raise ModelError(
            t"The prior of {name:parameter} must be a frozen, continuous SciPy distribution of one variable, such as "
            t"scipy.stats.norm(0, 10); got {distribution!r}."
        )

    def select_entries(argument: object) -> Floats:
        array = np.asarray(argument, float)
        if 0 < array.ndim < len(shape) and array.shape == shape[: array.ndim] and array.shape != shape[-array.ndim :]:
            array = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
        try:
            return np.broadcast_to(array, shape).ravel()[indices]
        except ValueError:
            raise ModelError(
                t"The prior of {name:parameter} has an argument of shape {array.shape}, but the parameter has {shape}."
            ) from None

    texts = [*map(format_values, distribution.args), *(f"{k}={format_values(v)}" for k, v in distribution.kwds.items())]
    description = f"{family.name}({', '.join(texts)})"
    arguments = [select_entries(argument) for argument in distribution.args]
    options = {key: select_entries(argument) for key, argument in distribution.kwds.items()}
    with np.errstate(all="ignore"):
        log_densities = family.logpdf(family.ppf(0.4, *arguments, **options), *arguments, **options)
    if not np.isfinite(log_densities).all():
        raise ModelError(
            t"The prior of {name:parameter}, {description}, is improper or has invalid arguments, so the posterior "
            t"may be improper too. Pass a distribution with finite, valid arguments."
        )
    low, high = family.support(*arguments, **options)
    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    terms = _find_terms(family, {"loc": 0.0, "scale": 1.0} | dict(zip(names, arguments, strict=False)) | options)
    return ScalarPrior(terms or (lambda x: family.logpdf(x, *arguments, **options)), description, low, high)


def _find_terms(family: FrozenDistribution, arguments: Mapping[str, float | Floats]) -> PriorTerms | None:
    """Express a SciPy family as terms, which also evaluate twenty times as fast as its `logpdf`."""
    loc, scale = arguments["loc"], arguments["scale"]
    if type(getattr(stats, name := str(family.name), None)) is not type(family):  # A user's subclass.
        return None
    match name, bool(np.any(loc)):
        case "uniform", _:
            return PriorTerms()
        case "norm" | "halfnorm" | "truncnorm", _:
            return PriorTerms(mean=loc, precision=scale**-2.0)
        case "expon", _:
            return PriorTerms(rate=1 / scale)
        case "gamma", False:
            return PriorTerms(power=arguments["a"] - 1, rate=1 / scale)
        case "invgamma", False:
            return PriorTerms(power=-arguments["a"] - 1, scale=scale)
        case "lognorm", False:
            return PriorTerms(power=-1.0, log_mean=np.log(scale), log_precision=arguments["s"] ** -2.0)
        case "beta", False if np.all(scale == 1):
            return PriorTerms(power=arguments["a"] - 1, complement_power=arguments["b"] - 1)
        case "loguniform", False:
            return PriorTerms(power=-1.0)
    return None
