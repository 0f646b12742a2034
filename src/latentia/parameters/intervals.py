"""Closed intervals, whose bounds an estimate can reach and leave."""

import math
from dataclasses import dataclass
from typing import override

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Message
from latentia.core.validation import describe_first_entry
from latentia.numerics.differences import compute_gradient
from latentia.parameters.constraints import StructuredConstraint
from latentia.parameters.reparameterization import (
    BOUNDARY_COORDINATE,
    LOG_ODDS,
    LOGARITHM,
    ON_BOUNDARY,
    Block,
    BlockReparameterization,
    Reparameterization,
)

_DIFFERENCE_STEP = 1e-6


@dataclass(frozen=True)
class Interval(StructuredConstraint):
    """Independent numbers from `low` to `high` inclusive.

    Attributes
    ----------
    low, high : float
        Bounds, of which at most one is infinite.
    unit : float or ndarray
        Typical distance from the bound, for an entry that starts on it.
    """

    low: float = 0.0
    high: float = math.inf

    @override
    def validate_value(self, name: str, value: Floats) -> Floats:
        if (is_invalid := (value < self.low) | (value > self.high)).any():
            entry = describe_first_entry(name, value, is_invalid)
            raise ModelError(t"{entry}, but its constraint is from {self.low:g} to {self.high:g}.")
        return value

    @override
    def create_reparameterization(self, base: Floats, fixed_mask: Bools) -> BlockReparameterization:
        free_mask = ~fixed_mask
        entries = base[free_mask]
        distances = abs(entries - (self.low if self.low > -math.inf else self.high))
        units = distances
        if np.count_nonzero(distances) < len(distances):
            units = np.where(distances > 0, distances, np.broadcast_to(self.unit, base.shape)[free_mask])
        block = _IntervalReparameterization(entries, len(entries), units, self.low, self.high, free_mask)
        return BlockReparameterization(base, [Block(free_mask, block)])


@dataclass
class _IntervalReparameterization(Reparameterization):
    """The logarithm of the distance from a bound, or with two bounds the log odds. On a bound it is a square root."""

    base: Floats
    size: int
    units: Floats
    low: float
    high: float
    free_mask: Bools  # The positions of the entries within their parameter.

    def __post_init__(self) -> None:
        self._has_two_bounds = math.isfinite(self.high - self.low)
        self._is_positive = self.low == 0 and not self._has_two_bounds and np.count_nonzero(self.base) == self.size

    def _compute_distances(self, value: Floats) -> Floats:
        """Return the distance from the bound in `units`, or with two bounds the odds."""
        if self._has_two_bounds:
            with np.errstate(divide="ignore"):
                return (value - self.low) / (self.high - value)
        return (value - self.low if self.low > -math.inf else self.high - value) / self.units

    @override
    def to_unconstrained(self, value: Floats) -> Floats:
        start, end = self._compute_distances(self.base), self._compute_distances(value)
        with np.errstate(divide="ignore", invalid="ignore"):
            vector = np.select([start == 0, start == np.inf], [end**0.5, end**-0.5], np.log(end / start))
        return np.clip(vector, -BOUNDARY_COORDINATE, BOUNDARY_COORDINATE)

    @override
    def from_unconstrained(self, vector: Floats) -> Floats:
        if self._is_positive:  # A fast path for variances.
            return self.base * np.exp(vector)
        start, inward_distances = self._compute_distances(self.base), np.maximum(vector, 0) ** 2
        with np.errstate(all="ignore"):
            end = np.where(start == 0, inward_distances, start * np.exp(vector))
            if self._has_two_bounds:
                end, width = np.where(start == np.inf, 1 / inward_distances, end), self.high - self.low
                value = np.where(end < 1, self.low + width / (1 + 1 / end), self.high - width / (1 + end))
            else:
                value = self.low + end * self.units if self.low > -math.inf else self.high - end * self.units
        return np.where(vector == 0, self.base, value)

    @override
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        if self._is_positive:
            return gradient * self.base * np.exp(vector)
        # The Jacobian is diagonal, so one difference covers every entry and every branch of the map.
        steps = np.full((1, self.size), _DIFFERENCE_STEP)
        differences = compute_gradient(lambda step: self.from_unconstrained(vector + step), steps)
        return gradient * differences.ravel() / _DIFFERENCE_STEP

    @override
    def move_origin(self, base: Floats) -> Reparameterization:
        return _IntervalReparameterization(base, self.size, self.units, self.low, self.high, self.free_mask)

    @override
    def classify_coordinates(self) -> Ints:
        if self._is_positive:
            return np.full(self.size, LOGARITHM)
        is_on_boundary = (self.base == self.low) | (self.base == self.high)
        return np.where(is_on_boundary, ON_BOUNDARY, LOG_ODDS if self._has_two_bounds else LOGARITHM)

    @override
    def project_covariance(self, target: Floats) -> Floats:
        return np.where((target > 0) & (self.base > 0), target, self.base / 1000)

    @override
    def describe_boundaries(self, name: str) -> list[Message]:
        if self._is_positive:
            return []
        entries = zip(np.argwhere(self.free_mask).tolist(), self.base, self.classify_coordinates(), strict=True)
        return [
            Message(t"{name:parameter}{index or ''} is {value:g}")
            for index, value, kind in entries
            if kind == ON_BOUNDARY
        ]
