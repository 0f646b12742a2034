"""Tracing proxies for common `scipy.stats` distributions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from latentia.jit.tracing.arrays import Operand, to_traced
from latentia.jit.tracing.operations import floor, lgamma, log, log1p, xlogy
from latentia.jit.tracing.symbolic_random import SymbolicGenerator, compute_normal_log_density, name_arguments
from latentia.jit.tracing.symbols import Number, UntraceableError, combine_any, where


def _add_location_scale(standard_log_density: Callable[..., Number]) -> Callable[..., Number]:
    def compute_log_density(x: Number, *arguments: Number, **keywords: Number) -> Number:
        names = standard_log_density.__code__.co_varnames[1 : standard_log_density.__code__.co_argcount]
        parameters = name_arguments((*names, "loc", "scale"), arguments) | keywords
        loc, scale = parameters.pop("loc", 0.0), parameters.pop("scale", 1.0)
        return standard_log_density((x - loc) / scale, **parameters) - log(scale)

    return compute_log_density


def _restrict_to_integers(k: Number, upper_bound: Number, value: Number) -> Number:
    return where(combine_any(k < 0, k > upper_bound, floor(k) < k), -math.inf, value)


def _log_binomial_coefficient(n: Number, k: Number) -> Number:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


# Keyed by distribution name in scipy.stats, with the same parameters.
LOG_DENSITIES: dict[str, Callable[..., Number]] = {
    "norm": _add_location_scale(lambda z: -z * z / 2 - math.log(math.tau) / 2),
    "laplace": _add_location_scale(lambda z: -abs(z) - math.log(2)),
    "cauchy": _add_location_scale(lambda z: -log1p(z * z) - math.log(math.pi)),
    "expon": _add_location_scale(lambda z: where(z < 0, -math.inf, -z)),
    "uniform": _add_location_scale(lambda z: where((z < 0) | (z > 1), -math.inf, z - z)),
    "gamma": _add_location_scale(
        lambda z, a: where(z < 0, -math.inf, xlogy(a - 1, z) - z - lgamma(where(a > 0, a, math.nan)))
    ),
    "t": _add_location_scale(
        lambda z, df: lgamma((df + 1) / 2) - lgamma(df / 2) - (log(df * math.pi) + (df + 1) * log1p(z * z / df)) / 2
    ),
    "poisson": lambda k, mu: _restrict_to_integers(
        k, math.inf, xlogy(k, where(mu >= 0, mu, math.nan)) - mu - lgamma(k + 1)
    ),
    "binom": lambda k, n, p: _restrict_to_integers(
        k, n, _log_binomial_coefficient(n, k) + xlogy(k, p) + xlogy(n - k, 1 - p)
    ),
    "nbinom": lambda k, n, p: _restrict_to_integers(
        k, math.inf, _log_binomial_coefficient(k + n - 1, k) + n * log(p) + xlogy(k, 1 - p)
    ),
}
# Each distribution's `SymbolicGenerator` method and shape parameters.
_SAMPLERS = {
    "norm": ("standard_normal", ()),
    "laplace": ("laplace", ()),
    "cauchy": ("standard_cauchy", ()),
    "expon": ("standard_exponential", ()),
    "uniform": ("random", ()),
    "gamma": ("standard_gamma", ("a",)),
    "t": ("standard_t", ("df",)),
    "poisson": ("poisson", ("mu",)),
    "binom": ("binomial", ("n", "p")),
    "nbinom": ("negative_binomial", ("n", "p")),
}
_DISCRETE_SAMPLERS = ("poisson", "binomial", "negative_binomial")


class DistributionProxy:
    """A symbolic univariate `scipy.stats` distribution.

    Parameters
    ----------
    name : str
        A key of `LOG_DENSITIES`.
    is_frozen : bool
        Whether the parameters are bound.
    *arguments, **keywords
        The bound parameters.
    """

    def __init__(self, name: str, is_frozen: bool, *arguments: Operand, **keywords: Operand) -> None:
        self.name, self.is_frozen, self.arguments, self.keywords = name, is_frozen, arguments, keywords

    def __call__(self, *arguments: Operand, **keywords: Operand) -> DistributionProxy:
        return DistributionProxy(self.name, True, *arguments, **keywords)

    def logpdf(self, x: Operand, *arguments: Operand, **keywords: Operand) -> Operand:
        """Compute the log density, or the log probability of a discrete distribution.

        Parameters
        ----------
        x : array_like
            Where to evaluate it.
        *arguments, **keywords
            The distribution's parameters, as in SciPy.

        Returns
        -------
        TracedArray, Symbol or float
            One value per broadcast element.
        """
        arguments, keywords = (x, *self.arguments, *arguments), self.keywords | keywords
        count, compute_log_density = len(arguments), LOG_DENSITIES[self.name]
        elementwise = np.frompyfunc(
            lambda *v: compute_log_density(*v[:count], **dict(zip(keywords, v[count:], strict=True))),
            count + len(keywords),
            1,
        )
        return to_traced(elementwise(*(np.asarray(value, dtype=object) for value in (*arguments, *keywords.values()))))

    def pdf(self, *arguments: Operand, **keywords: Operand) -> Operand:
        """Compute the density, or the probability of a discrete distribution.

        Parameters
        ----------
        *arguments, **keywords
            As for `logpdf`.

        Returns
        -------
        TracedArray, Symbol or float
            One value per broadcast element.
        """
        return np.exp(self.logpdf(*arguments, **keywords))

    logpmf, pmf = logpdf, pdf

    def rvs(
        self,
        *arguments: Operand,
        size: int | tuple[int, ...] | None = None,
        random_state: object = None,
        **keywords: Operand,
    ) -> Operand:
        """Draw from the distribution.

        Parameters
        ----------
        *arguments, **keywords
            The distribution's parameters, as in SciPy.
        size : int or tuple of int, optional
            Output shape. Defaults to the parameters' broadcast shape.
        random_state : SymbolicGenerator
            The traced function's `rng` argument.

        Returns
        -------
        TracedArray or Symbol
            The draws.
        """
        if not isinstance(random_state, SymbolicGenerator):
            raise UntraceableError("calls rvs without random_state=rng")
        method, shapes = _SAMPLERS[self.name]
        # SciPy accepts a positional size: first if frozen, and after `loc` for a discrete distribution.
        if arguments and (self.is_frozen or (method in _DISCRETE_SAMPLERS and len(arguments) > len(shapes) + 1)):
            raise UntraceableError("passes size to rvs as a positional argument")
        parameters = name_arguments((*shapes, "loc", "scale"), (*self.arguments, *arguments)) | self.keywords | keywords
        loc, scale = (
            to_traced(np.asarray(parameters.pop(key, default), dtype=object))
            for key, default in (("loc", 0), ("scale", 1))
        )
        if size is None:
            size = np.broadcast_shapes(loc.shape, scale.shape, *map(np.shape, parameters.values()))
        return loc + scale * getattr(random_state, method)(*(parameters[shape] for shape in shapes), size=size)


class MultivariateNormalProxy:
    """A symbolic `scipy.stats.multivariate_normal`.

    Parameters
    ----------
    mean, cov : array_like, optional
        The bound mean and full covariance matrix.
    """

    def __init__(self, mean: Operand = 0.0, cov: Operand = None) -> None:
        self.mean, self.cov = mean, cov

    def __call__(self, mean: Operand = 0.0, cov: Operand = None) -> MultivariateNormalProxy:
        return MultivariateNormalProxy(mean, cov)

    def logpdf(self, x: Operand, mean: Operand = None, cov: Operand = None) -> Number:
        """Compute the log density at one point.

        Parameters
        ----------
        x : array_like of shape (n,)
            The point.
        mean, cov : array_like, optional
            Default to the bound values.

        Returns
        -------
        Symbol or float
            The log density.
        """
        residuals = np.asarray(x, dtype=object) - np.asarray(self.mean if mean is None else mean, dtype=object)
        covariance = np.asarray(self.cov if cov is None else cov, dtype=object)
        if residuals.ndim != 1 or covariance.shape != residuals.shape * 2:
            raise UntraceableError("calls multivariate_normal without a single point and a full covariance matrix")
        return compute_normal_log_density(residuals, covariance)


def create_distribution_proxy(value: Any) -> DistributionProxy | MultivariateNormalProxy | None:
    """Create the proxy for a `scipy.stats` object.

    Parameters
    ----------
    value : object
        A distribution, frozen or not.

    Returns
    -------
    DistributionProxy, MultivariateNormalProxy or None
        None if the distribution is not supported.
    """
    match type(value).__name__:
        case "multivariate_normal_gen":
            return MultivariateNormalProxy()
        case "multivariate_normal_frozen":
            return MultivariateNormalProxy(value.mean, value.cov)
    if getattr(family := getattr(value, "dist", value), "name", "") not in LOG_DENSITIES:
        return None
    return (
        DistributionProxy(value.name, False)
        if family is value
        else DistributionProxy(family.name, True, *value.args, **value.kwds)
    )
