"""The coefficients of stationary autoregressions and of invertible moving averages."""

from dataclasses import dataclass, replace
from typing import override

import numpy as np

from latentia.backends.cpu.arima.partials import convert_to_coefficients, convert_to_partials
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.numerics.differences import compute_gradient
from latentia.parameters.constraints import StructuredConstraint
from latentia.parameters.reparameterization import Block, BlockReparameterization, Reparameterization

MAX_PARTIAL = 1 - 1e-10
_DIFFERENCE_STEP = 1e-6


def compute_coefficients(partials: Floats) -> Floats:
    """Compute the coefficients a of x_t = a₁ x_t-1 + … + noise from its partial autocorrelations.

    Parameters
    ----------
    partials : ndarray of shape (order,)
        Numbers between -1 and 1.

    Returns
    -------
    ndarray of shape (order,)
        Coefficients of a stationary autoregression.
    """
    values = np.array(partials, float)
    convert_to_coefficients(values)
    return values


def compute_partials(coefficients: Floats, limit: float = MAX_PARTIAL) -> Floats:
    """Invert `compute_coefficients`.

    Parameters
    ----------
    coefficients : ndarray of shape (order,)
        Autoregressive coefficients.
    limit : float, optional
        Largest magnitude of the result, below 1.

    Returns
    -------
    ndarray of shape (order,)
        Partial autocorrelations, clipped to `limit`, so that they always describe a stationary autoregression.
    """
    values = np.array(coefficients, float)
    convert_to_partials(values, limit)
    return values


def is_stationary(coefficients: Floats) -> bool:
    """Test whether all roots of 1 − a₁ z − … lie outside the unit circle.

    Parameters
    ----------
    coefficients : ndarray of shape (order,)
        The coefficients a.

    Returns
    -------
    bool
    """
    return convert_to_partials(np.array(coefficients, float), np.nextafter(1, 0))


@dataclass(frozen=True)
class LagPolynomial(StructuredConstraint):
    """Coefficients a, along the last axis, for which all roots of 1 − sign · (a₁ z + …) lie outside the unit circle.

    Coordinates are inverse hyperbolic tangents of the partial autocorrelations. If only some entries of a polynomial
    are fixed, they are the other entries themselves, and a step out of the domain raises ModelError.

    Attributes
    ----------
    sign : int
        1 for an autoregression, and -1 for a moving average.
    """

    sign: int = 1

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        if not all(is_stationary(self.sign * value[index]) for index in np.ndindex(value.shape[:-1])):
            condition = "a stationary autoregression" if self.sign > 0 else "an invertible moving average"
            raise ModelError(
                t"{name:parameter} must describe {condition}, with all roots outside the unit circle; "
                t"got {value.tolist()}."
            )
        return value

    @override
    def create_reparameterization(self, base: Floats, fixed_mask: Bools) -> BlockReparameterization:
        blocks = []
        for index in np.ndindex(base.shape[:-1]):
            entries = np.zeros(base.shape, bool)
            entries[index] = True
            free_mask = ~fixed_mask[index]
            blocks.append(Block(entries, _PolynomialReparameterization(base[index], free_mask, self)))
        return BlockReparameterization(base, blocks)


@dataclass
class _PolynomialReparameterization(Reparameterization):
    base: Floats
    free_mask: Bools
    constraint: LagPolynomial

    def __post_init__(self) -> None:
        self.size = int(np.count_nonzero(self.free_mask))
        self._origin = self._transform_value(self.base)

    def _transform_value(self, value: Floats) -> Floats:
        if self.size < len(value):
            return value[self.free_mask]
        return np.arctanh(compute_partials(self.constraint.sign * value))

    @override
    def to_unconstrained(self, value: Floats) -> Floats:
        return self._transform_value(value) - self._origin

    @override
    def from_unconstrained(self, vector: Floats) -> Floats:
        if self.size < len(self.base):
            value = self.base.copy()
            value[self.free_mask] += vector
            return self.constraint.validate_value("coefficients", value)
        partials = np.clip(np.tanh(self._origin + vector), -MAX_PARTIAL, MAX_PARTIAL)
        return self.constraint.sign * compute_coefficients(partials)

    @override
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        if self.size < len(self.base):
            return gradient[self.free_mask]
        steps = _DIFFERENCE_STEP * np.eye(self.size)
        differences = compute_gradient(lambda step: self.from_unconstrained(vector + step) @ gradient, steps)
        return differences.ravel() / _DIFFERENCE_STEP

    @override
    def move_origin(self, base: Floats) -> Reparameterization:
        return replace(self, base=base)


STATIONARY_AR, INVERTIBLE_MA = LagPolynomial(), LagPolynomial(sign=-1)
