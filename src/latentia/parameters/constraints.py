"""Parameter domains, each with unconstrained coordinates around any of its points.

Every constraint creates a `Reparameterization`. The simple ones here need no precomputation, so they also implement
its maps directly, as methods that take the base value. `fixed_mask` marks the entries that have no coordinate.
"""

from dataclasses import dataclass
from typing import override

import numpy as np

from latentia.backends.cpu.simplex import (
    MAX_LOG_STEP,
    MIN_PROBABILITY,
    apply_log_odds,
    compute_log_odds,
    normalize_weights,
)
from latentia.backends.em_rules import is_growing_from_zero
from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.validation import describe_first_entry
from latentia.numerics.angles import MAX_ANGLE, wrap_angles
from latentia.parameters.reparameterization import Reparameterization
from latentia.parameters.reparameterization import VectorReader as VectorReader

_ESCAPE_VALUE = 1e-4  # Large enough for further growth to show in the likelihood.


@dataclass(frozen=True)
class Constraint:
    """The real numbers, and the base class of all other domains.

    Attributes
    ----------
    unit : float or ndarray
        Change in the parameter per unit of its coordinate.
    """

    unit: float | Floats = 1.0

    def validate_value(self, name: str, value: Floats) -> Floats:
        """Raise ModelError unless a value lies in the domain.

        Parameters
        ----------
        name : str
            Name of the parameter, for the error message.
        value : ndarray
            Value to check.

        Returns
        -------
        ndarray
            The value in canonical form.
        """
        return value

    def create_reparameterization(self, base: Floats, fixed_mask: Bools) -> Reparameterization:
        """Create unconstrained coordinates around a value.

        Parameters
        ----------
        base : ndarray
            Value at the zero vector.
        fixed_mask : ndarray of bool
            Entries that are constant.

        Returns
        -------
        Reparameterization
            The maps between values and coordinates.
        """
        return _DirectReparameterization(self, base, fixed_mask)

    def to_unconstrained(self, base: Floats, value: Floats, fixed_mask: Bools) -> Floats:
        """Map a value to its coordinates around `base`.

        Parameters
        ----------
        base, value : ndarray
            Value at the zero vector, and the value to map.
        fixed_mask : ndarray of bool
            Entries that are constant.

        Returns
        -------
        ndarray of shape (coordinates,)
            One coordinate per degree of freedom.
        """
        return np.asarray((value - base) / self.unit)[~fixed_mask]

    def from_unconstrained(self, base: Floats, read: VectorReader, fixed_mask: Bools) -> Floats:
        """Invert `to_unconstrained`.

        Parameters
        ----------
        base : ndarray
            Value at the zero vector.
        read : callable
            Returns the next coordinates of the vector.
        fixed_mask : ndarray of bool
            Entries that are constant.

        Returns
        -------
        ndarray
            The value at those coordinates.
        """
        return self.apply_steps(base, _scatter_steps(read, self._get_free_mask(base, fixed_mask)) * self.unit)

    def apply_steps(self, base: Floats, steps: Floats) -> Floats:
        """Move each entry by its own step, on the unconstrained scale.

        Parameters
        ----------
        base, steps : ndarray
            Values, and steps that broadcast against them.

        Returns
        -------
        ndarray
            The moved values.
        """
        return base + steps

    def escape_boundary(self, previous: Floats, updated: Floats, fixed_mask: Bools) -> Floats:
        """Move entries inward that EM is moving away from a boundary too slowly for the gain to be measurable.

        Parameters
        ----------
        previous, updated : ndarray
            Values before and after an M-step.
        fixed_mask : ndarray of bool
            Entries that are constant.

        Returns
        -------
        ndarray
            The moved value, or the object `updated` if no entry qualifies.
        """
        return updated

    def _get_free_mask(self, base: Floats, fixed_mask: Bools) -> Bools:
        return ~fixed_mask

    def transform_gradient(self, base: Floats, value: Floats, gradient: Floats, fixed_mask: Bools) -> Floats:
        """Apply the chain rule to a gradient with respect to the parameter.

        Parameters
        ----------
        base, value : ndarray
            Value at the zero vector, and the value at which `gradient` was evaluated.
        gradient : ndarray
            Partial derivative with respect to each entry.
        fixed_mask : ndarray of bool
            Entries that are constant.

        Returns
        -------
        ndarray of shape (coordinates,)
            Gradient with respect to the coordinates.
        """
        return np.asarray(gradient * self.unit)[~fixed_mask]


class _DirectReparameterization(Reparameterization):
    """A constraint's own maps, bound to a base value."""

    def __init__(self, constraint: Constraint, base: Floats, fixed_mask: Bools, size: int | None = None) -> None:
        self.constraint, self.base, self.fixed_mask = constraint, base, fixed_mask
        self.size = len(self.to_unconstrained(base)) if size is None else size

    @override
    def to_unconstrained(self, value: Floats) -> Floats:
        return self.constraint.to_unconstrained(self.base, value, self.fixed_mask)

    @override
    def from_unconstrained(self, vector: Floats) -> Floats:
        return self.constraint.from_unconstrained(self.base, lambda _: vector, self.fixed_mask)

    @override
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        return self.constraint.transform_gradient(self.base, self.from_unconstrained(vector), gradient, self.fixed_mask)

    @override
    def move_origin(self, base: Floats) -> Reparameterization:
        # In the other domains, an entry that reaches zero loses its coordinate.
        size = self.size if type(self.constraint) is Constraint else None
        return _DirectReparameterization(self.constraint, base, self.fixed_mask, size)


class StructuredConstraint(Constraint):
    """A domain whose maps need precomputation. A subclass overrides only `create_reparameterization`."""

    @override
    def create_reparameterization(self, base: Floats, fixed_mask: Bools) -> Reparameterization:
        raise NotImplementedError

    @override
    def to_unconstrained(self, base: Floats, value: Floats, fixed_mask: Bools) -> Floats:
        return self.create_reparameterization(base, fixed_mask).to_unconstrained(value)

    @override
    def from_unconstrained(self, base: Floats, read: VectorReader, fixed_mask: Bools) -> Floats:
        reparameterization = self.create_reparameterization(base, fixed_mask)
        return reparameterization.from_unconstrained(read(reparameterization.size))

    @override
    def transform_gradient(self, base: Floats, value: Floats, gradient: Floats, fixed_mask: Bools) -> Floats:
        reparameterization = self.create_reparameterization(base, fixed_mask)
        return reparameterization.transform_gradient(reparameterization.to_unconstrained(value), gradient)


class Angle(Constraint):
    """Radians between −π and π."""

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        if (is_invalid := abs(value) > MAX_ANGLE).any():
            entry = describe_first_entry(name, value, is_invalid)
            raise ModelError(t"{entry}, but it must be in radians. Convert with np.radians.")
        return wrap_angles(value)

    @override
    def to_unconstrained(self, base: Floats, value: Floats, fixed_mask: Bools) -> Floats:
        return (wrap_angles(value - base) / self.unit)[~fixed_mask]

    @override
    def apply_steps(self, base: Floats, steps: Floats) -> Floats:
        return wrap_angles(base + steps)


class Positive(Constraint):
    """Numbers above zero. Coordinates are logarithms of ratios to the base value."""

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        if (value <= 0).any():
            raise ModelError(t"{describe_first_entry(name, value, value <= 0)}, but it must be above zero.")
        return value

    @override
    def to_unconstrained(self, base: Floats, value: Floats, fixed_mask: Bools) -> Floats:
        free_mask = self._get_free_mask(base, fixed_mask)
        return np.log(value[free_mask] / base[free_mask])

    @override
    def apply_steps(self, base: Floats | float, steps: Floats) -> Floats:
        return base * _exponentiate_steps(steps)

    @override
    def transform_gradient(self, base: Floats, value: Floats, gradient: Floats, fixed_mask: Bools) -> Floats:
        return (gradient * value)[self._get_free_mask(base, fixed_mask)]


class NonNegative(Positive):
    """Numbers of at least zero. An entry that is zero has no coordinate."""

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        if (value < 0).any():
            raise ModelError(t"{describe_first_entry(name, value, value < 0)}, but it cannot be negative.")
        return value

    @override
    def escape_boundary(self, previous: Floats, updated: Floats, fixed_mask: Bools) -> Floats:
        is_escaping = is_growing_from_zero(previous, updated)
        return np.where(is_escaping, _ESCAPE_VALUE, updated) if is_escaping.any() else updated

    @override
    def _get_free_mask(self, base: Floats, fixed_mask: Bools) -> Bools:
        return ~(fixed_mask | (base == 0))


class Probability(Constraint):
    """Independent numbers from 0 to 1. Coordinates are log odds times √(p(1 − p)), and a 0 or a 1 has none."""

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        if (is_invalid := (value < 0) | (value > 1)).any():
            raise ModelError(t"{describe_first_entry(name, value, is_invalid)}, but it must be between 0 and 1.")
        return value

    @override
    def to_unconstrained(self, base: Floats, value: Floats, fixed_mask: Bools) -> Floats:
        free_mask = self._get_free_mask(base, fixed_mask)
        base, value = base[free_mask], value[free_mask]
        return np.log(value * (1 - base) / (base * (1 - value))) * np.sqrt(base * (1 - base))

    @override
    def from_unconstrained(self, base: Floats, read: VectorReader, fixed_mask: Bools) -> Floats:
        free_mask = self._get_free_mask(base, fixed_mask)
        return self.apply_steps(base, _scatter_steps(read, free_mask) / np.sqrt(base * (1 - base) + ~free_mask))

    @override
    def apply_steps(self, base: Floats, steps: Floats) -> Floats:
        return estimate_probability(base * _exponentiate_steps(steps), 1 - base, base, steps == 0)

    @override
    def escape_boundary(self, previous: Floats, updated: Floats, fixed_mask: Bools) -> Floats:
        is_leaving_zero = is_growing_from_zero(previous, updated)
        is_leaving_one = is_growing_from_zero(1 - previous, 1 - updated)
        if not (is_leaving_zero | is_leaving_one).any():
            return updated
        return np.where(is_leaving_zero, _ESCAPE_VALUE, np.where(is_leaving_one, 1 - _ESCAPE_VALUE, updated))

    @override
    def _get_free_mask(self, base: Floats, fixed_mask: Bools) -> Bools:
        return ~fixed_mask & (base > 0) & (base < 1)

    @override
    def transform_gradient(self, base: Floats, value: Floats, gradient: Floats, fixed_mask: Bools) -> Floats:
        free_mask = self._get_free_mask(base, fixed_mask)
        return (gradient * value * (1 - value))[free_mask] / np.sqrt((base * (1 - base))[free_mask])


class Simplex(NonNegative):
    """Probabilities that sum to one along the last axis. An entry that is zero has no coordinate.

    Coordinates are log odds against each row's largest free entry, times √p. An entry that tends to zero then has as
    little weight in the vector as it has in the likelihood.
    """

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        totals = super().validate_value(name, value).sum(axis=-1, keepdims=True)
        if (is_invalid := abs(totals[..., 0] - 1) > 1e-6).any():
            entry = describe_first_entry(name, totals[..., 0], is_invalid)
            raise ModelError(t"The sum of {entry}, but probabilities must sum to 1.")
        # Rows that are normalized to rounding error keep their bits.
        return np.where(abs(totals - 1) > 1e-13, value / totals, value)

    @override
    def to_unconstrained(self, base: Floats, value: Floats, fixed_mask: Bools) -> Floats:
        return compute_log_odds(base, value, fixed_mask)

    @override
    def from_unconstrained(self, base: Floats, read: VectorReader, fixed_mask: Bools) -> Floats:
        coordinate_count = len(compute_log_odds(base, base, fixed_mask))
        return apply_log_odds(base, read(coordinate_count), fixed_mask)

    @override
    def escape_boundary(self, previous: Floats, updated: Floats, fixed_mask: Bools) -> Floats:
        weights = super().escape_boundary(previous, updated, fixed_mask)
        return updated if weights is updated else normalize_weights(weights, updated, fixed_mask)

    @override
    def transform_gradient(self, base: Floats, value: Floats, gradient: Floats, fixed_mask: Bools) -> Floats:
        free_mask = self._get_free_mask(base, fixed_mask)
        weights, gradient = value * free_mask, np.where(free_mask, gradient, 0)
        totals = weights.sum(axis=-1, keepdims=True)
        mean_gradient = (weights * gradient).sum(axis=-1, keepdims=True) / np.where(totals > 0, totals, 1)
        is_pivot = np.arange(base.shape[-1]) == (base * free_mask).argmax(axis=-1, keepdims=True)
        has_coordinate = free_mask & ~is_pivot
        return (weights * (gradient - mean_gradient))[has_coordinate] / np.sqrt(base[has_coordinate])


def estimate_probability(successes: Floats, failures: Floats, current: Floats, fixed_mask: Bools) -> Floats:
    """Maximize successes · log p + failures · log(1 − p), entry by entry.

    Parameters
    ----------
    successes, failures : ndarray
        Expected counts.
    current : ndarray
        Current probabilities. One that is 0 or 1, or whose counts are both zero, is kept.
    fixed_mask : ndarray of bool
        Further entries to keep.

    Returns
    -------
    ndarray
        The probabilities p. Estimated ones lie strictly between 0 and 1.
    """
    is_kept = fixed_mask | (current == 0) | (current == 1) | (successes + failures == 0)
    estimates = successes / (successes + failures + is_kept)
    return np.where(is_kept, current, np.minimum(np.maximum(estimates, MIN_PROBABILITY), 1 - 1e-15))


def _scatter_steps(read: VectorReader, free_mask: Bools) -> Floats:
    steps = np.zeros(free_mask.shape)
    steps[free_mask] = read(int(np.count_nonzero(free_mask)))
    return steps


def _exponentiate_steps(steps: Floats) -> Floats:
    return np.exp(np.minimum(np.maximum(steps, -MAX_LOG_STEP), MAX_LOG_STEP))


REAL, POSITIVE, NON_NEGATIVE, SIMPLEX = Constraint(), Positive(), NonNegative(), Simplex()
PROBABILITY, ANGLE = Probability(), Angle()
