"""Symbolic random draws, and the log density of draws that are Gaussian."""

import math
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from latentia.core.arrays import Array
from latentia.jit.tracing.arrays import Operand, compute_cholesky, contains_symbol, to_traced
from latentia.jit.tracing.operations import (
    compute_degrees,
    compute_tangents,
    exp,
    floor,
    log,
    log1p,
    rebuild_symbol,
    sqrt,
)
from latentia.jit.tracing.symbols import (
    Graph,
    Number,
    Symbol,
    UntraceableError,
    collect_dependencies,
    combine_all,
    evaluate_graph,
    where,
)

_MAX_INVERSION_MEAN = 150  # Inversion of a whole vector takes time proportional to the mean.


def name_arguments(names: tuple[str, ...], arguments: tuple[Operand, ...]) -> dict[str, Operand]:
    """Name a distribution's positional arguments, and reject any that would be ignored.

    Parameters
    ----------
    names : tuple of str
        Parameter names, in order.
    arguments : tuple
        At most one value per name.

    Returns
    -------
    dict
        The arguments by name.
    """
    if len(arguments) > len(names):
        raise UntraceableError(f"passes a distribution more positional arguments than ({', '.join(names)})")
    return dict(zip(names, arguments, strict=False))


def _vectorize_sampler(draw_scalar: Callable[..., Number]) -> Callable[..., Operand]:
    """Add NumPy's broadcasting and `size` argument to a method that draws one scalar."""
    names = draw_scalar.__code__.co_varnames[1 : draw_scalar.__code__.co_argcount]

    def draw_array(
        self: SymbolicGenerator, *arguments: Operand, size: int | tuple[int, ...] | None = None, **keywords: Operand
    ) -> Operand:
        parameters = name_arguments((*names, "size"), arguments) | keywords
        size = parameters.pop("size", size)
        parameters = {k: np.asarray(v, dtype=object) for k, v in parameters.items()}
        out = np.empty(
            np.broadcast_shapes(*(v.shape for v in parameters.values())) if size is None else size, dtype=object
        )
        for index in np.ndindex(out.shape):
            out[index] = draw_scalar(self, **{k: np.broadcast_to(v, out.shape)[index] for k, v in parameters.items()})
        return to_traced(out) if out.ndim else out.item()

    return draw_array


def _nan_unless(is_valid: Number, value: Number) -> Number:
    return where(is_valid, value, math.nan)


def _validate_count(value: Number) -> Number:
    return _nan_unless(value >= 0, _nan_unless(value < 9e18, value))


class SymbolicGenerator:
    """A symbolic `numpy.random.Generator`. An argument that NumPy would reject yields NaN.

    Parameters
    ----------
    graph : Graph
        The graph that records the draws.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __getattr__(self, name: str) -> NoReturn:
        raise UntraceableError(f"calls rng.{name}")

    def _draw_uniform(self) -> Number:
        uniform_count, normal_count = self._graph.draw_counts
        self._graph.draw_counts = uniform_count + 1, normal_count
        return self._graph.intern_symbol("uniform", 2 * uniform_count)  # Odd indices are reserved for normal draws.

    def _draw_normal(self) -> Number:
        uniform_count, normal_count = self._graph.draw_counts
        self._graph.draw_counts = uniform_count, normal_count + 1
        return self._graph.intern_symbol("normal", normal_count)

    def _call_sampler(self, name: str, uniform: Number, is_selected: Number, *parameters: Number) -> Number:
        """Call a sampler of `ir_samplers`. It yields NaN unless `is_selected`, so invalid parameters cannot hang it."""
        arguments = (uniform, is_selected, *parameters)
        return self._graph.intern_symbol(name, *(a if type(a) is Symbol else float(a) for a in arguments))

    def _call_numpy_sampler(self, name: str, is_valid: Number, *parameters: Number) -> Number:
        return self._call_sampler(name, self._draw_uniform(), is_valid, *parameters)

    def _draw_gamma(self, shape: Number) -> Number:
        return self._call_numpy_sampler("random_standard_gamma", combine_all(shape >= 0, shape < math.inf), shape)

    def _draw_count(
        self, name: str, parameters: tuple[Number, ...], mean: Number, recurrence: tuple[Number, ...]
    ) -> Number:
        """Draw by inversion if `mean` is small, and otherwise with NumPy's sampler. A NaN mean yields NaN."""
        uniform, is_small = self._draw_uniform(), mean < _MAX_INVERSION_MEAN
        return where(
            is_small,
            self._call_sampler("random_inversion", uniform, is_small, *recurrence),
            self._call_sampler(name, uniform, mean >= _MAX_INVERSION_MEAN, *parameters),
        )

    def _draw_poisson(self, lam: Number) -> Number:
        return self._draw_count("random_poisson", (lam,), _validate_count(lam), (exp(-lam), lam, 0.0))

    def _draw_binomial(self, n: Number, p: Number) -> Number:
        """Count the rarer outcome, whose probability is at most 1/2."""
        n, rare = floor(_validate_count(n)), where(p > 0.5, 1 - p, p)
        rare = _nan_unless(rare >= 0, rare)
        odds = rare / (1 - rare)
        # The sum keeps an invalid n or p if the other is the constant 0.
        mean = _nan_unless(n + rare >= 0, n * rare)
        count = self._draw_count("random_binomial", (rare, n), mean, (exp(n * log1p(-rare)), n * odds, odds))
        return where(p > 0.5, n - count, count)

    random = _vectorize_sampler(lambda self: self._draw_uniform())
    standard_normal = _vectorize_sampler(lambda self: self._draw_normal())
    standard_exponential = _vectorize_sampler(lambda self: -log(self._draw_uniform()))
    standard_gamma = _vectorize_sampler(lambda self, shape: self._draw_gamma(shape))
    standard_cauchy = _vectorize_sampler(lambda self: self._draw_normal() / self._draw_normal())
    standard_t = _vectorize_sampler(lambda self, df: self._draw_normal() * sqrt(df / 2 / self._draw_gamma(df / 2)))
    uniform = _vectorize_sampler(lambda self, low=0.0, high=1.0: low + (high - low) * self._draw_uniform())
    normal = _vectorize_sampler(
        lambda self, loc=0.0, scale=1.0: loc + _nan_unless(scale >= 0, scale) * self._draw_normal()
    )
    lognormal = _vectorize_sampler(lambda self, mean=0.0, sigma=1.0: np.exp(self.normal(mean, sigma)))
    exponential = _vectorize_sampler(
        lambda self, scale=1.0: _nan_unless(scale >= 0, -scale) * log(self._draw_uniform())
    )
    laplace = _vectorize_sampler(
        lambda self, loc=0.0, scale=1.0: loc + self.exponential(scale) - self.exponential(scale)
    )
    gamma = _vectorize_sampler(lambda self, shape, scale=1.0: _nan_unless(scale >= 0, scale) * self._draw_gamma(shape))
    chisquare = _vectorize_sampler(lambda self, df: 2 * self._draw_gamma(df / 2))
    poisson = _vectorize_sampler(lambda self, lam=1.0: self._draw_poisson(lam))
    negative_binomial = _vectorize_sampler(lambda self, n, p: self._draw_poisson(self._draw_gamma(n) * (1 - p) / p))
    beta = _vectorize_sampler(
        lambda self, a, b: self._call_numpy_sampler("random_beta", (a > 0) & (b > 0) & (a + b < math.inf), a, b)
    )
    binomial = _vectorize_sampler(lambda self, n, p: self._draw_binomial(n, p))
    vonmises = _vectorize_sampler(
        lambda self, mu, kappa: self._call_numpy_sampler("random_vonmises", kappa >= 0, mu, kappa)
    )
    integers = _vectorize_sampler(
        lambda self, low, high=None: floor(self.uniform(*((0, low) if high is None else (low, high))))
    )

    def multivariate_normal(self, mean: Operand, cov: Operand) -> Operand:
        """Draw one multivariate normal vector.

        Parameters
        ----------
        mean : array_like of shape (n,)
            The mean.
        cov : array_like of shape (n, n)
            The covariance, which may be singular if it is constant.

        Returns
        -------
        TracedArray of shape (n,)
            The draw.
        """
        cov = np.asarray(cov, dtype=object)
        if contains_symbol(cov):
            root = compute_cholesky(cov)
        else:
            values, vectors = np.linalg.eigh(cov.astype(float))
            if values[0] < -1e-12 * values[-1]:
                raise UntraceableError("draws from a covariance that is not positive semidefinite")
            root = vectors * np.sqrt(values.clip(0))
        return mean + to_traced(root) @ self.standard_normal(len(cov))

    def choice(self, a: Operand, *, p: Operand = None) -> Operand:
        """Draw one element of an array.

        Parameters
        ----------
        a : array_like or int
            The elements, or their number.
        p : array_like, optional
            Their probabilities. Defaults to uniform.

        Returns
        -------
        Symbol or TracedArray
            The selected element.
        """
        options = to_traced(np.asarray(a, dtype=object) if np.ndim(a) else np.arange(a))
        if p is None:
            return options[self.integers(len(options))]
        u, cumulative = self._draw_uniform(), np.cumsum(to_traced(np.asarray(p, dtype=object)))
        is_valid = (abs(cumulative[-1] - 1) < 1e-7) & (len(cumulative) == len(options))
        return options[_nan_unless(is_valid, sum((u > threshold for threshold in cumulative[:-1]), u - u))]


def derive_gaussian_log_density(draws: list[Number], point: list[Symbol]) -> Number:
    """Derive the log density of draws that are affine in normal noise, or raise `UntraceableError`.

    Parameters
    ----------
    draws : list of Symbol or float
        The outputs of a random function.
    point : list of Symbol
        Where to evaluate the density.

    Returns
    -------
    Symbol
        The log density, which is NaN where the noise covariance is singular.
    """
    symbols = collect_dependencies(draws)
    noise = [symbol for symbol in symbols if symbol.op == "normal"]

    degrees = compute_degrees(draws, {"normal": 1, "uniform": 2})
    if len(noise) < len(draws) or any(degree != 1 for degree in degrees):
        raise UntraceableError("is not an affine function of normal draws in every state component")

    def remove_noise(symbol: Symbol, *operands: Number) -> Number:
        return 0.0 if symbol.op == "normal" else rebuild_symbol(symbol, *operands)

    mean = evaluate_graph(draws, remove_noise, lambda constant: constant)
    matrix = np.array([compute_tangents(draws, {z.index: 1.0}) for z in noise], dtype=object).T
    return compute_normal_log_density(
        [value - center for value, center in zip(point, mean, strict=True)], matrix @ matrix.T
    )


def compute_normal_log_density(residuals: Array | list[Number], covariance: Array) -> Number:
    """Compute a zero-mean multivariate normal log density.

    Parameters
    ----------
    residuals : array_like of shape (n,)
        Where to evaluate the density.
    covariance : ndarray of shape (n, n)
        The covariance.

    Returns
    -------
    Symbol or float
        The log density, or NaN if `covariance` is singular.
    """
    root = compute_cholesky(covariance)
    total: Number = 0.0
    standardized: list[Number] = []
    for i, residual in enumerate(residuals):
        standardized.append((residual - sum(a * b for a, b in zip(root[i], standardized, strict=False))) / root[i, i])
        scale = _nan_unless(root[i, i] > 1e-7 * sqrt(covariance[i, i]), root[i, i])
        total = total - standardized[i] * standardized[i] / 2 - log(scale) - math.log(math.tau) / 2
    return total
