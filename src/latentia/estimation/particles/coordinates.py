"""The coordinates in which the likelihood of a `StateSpace` is maximized."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.jit.functions.signatures import Params
from latentia.models.continuous.params import ParamValue, convert_params_to_dict
from latentia.models.continuous.state_space import StateSpace
from latentia.parameters.intervals import Interval

MAX_PARAMETER_COUNT = 20
_MAX_UNIT_REDUCTIONS = 20
_PROBE_DECREASE = 4.5  # Nats: three standard errors, and well above the noise.
_MAX_PROBE_RATIO = 100  # Of a displacement to the magnitude of the value.
_BOUND_MARGIN = 1e-8  # In standard errors. A model may be undefined exactly on a bound.


class Coordinate(NamedTuple):
    """One learned entry of `params`, with its range and, if it is unbounded, its unit."""

    low: float
    high: float
    unit: float


def map_to_range(z: float, low: float, high: float, unit: float) -> float:
    """Map an unconstrained coordinate to a parameter value. The tracer compiles this function.

    Parameters
    ----------
    z : float
        A log odds between two bounds, the logarithm of the distance from one bound, or a multiple of `unit`.
    low, high, unit : float
        The fields of a `Coordinate`.

    Returns
    -------
    float
    """
    if low > -math.inf and high < math.inf:
        return low + (high - low) / (1 + np.exp(-z))
    if low > -math.inf:
        return low + np.exp(z)
    return high - np.exp(z) if high < math.inf else unit * z


class SearchCoordinates:
    """A global map from vectors to the learned `params` of a model.

    Unlike a `Reparameterization`, it is elementwise, so each particle can apply it.

    Parameters
    ----------
    model : StateSpace
        Supplies the starting values and their constraints.
    learn : sequence of str or None
        Names of the learned parameters. None selects all.

    Attributes
    ----------
    shapes : dict
        Shape of each learned parameter, in the order of the vector.
    entries : list of Coordinate
        One for each entry of the vector.
    start : ndarray
        The vector of the model's values. A value on a bound is moved inside it.
    ranges : ndarray of shape (2, entries)
        The constraints on the values.
    bounds : ndarray of shape (2, entries)
        The limits of a vector, which are infinite until `adapt_to_likelihood`.
    max_scales : ndarray of shape (entries,)
        The largest useful step in each coordinate.
    """

    def __init__(self, model: StateSpace, learn: Sequence[str] | None) -> None:
        values = convert_params_to_dict(model.params)
        names = list(values) if learn is None else [learn] if isinstance(learn, str) else list(dict.fromkeys(learn))
        if not names or not set(names) <= set(values):
            known_names = ", ".join(values) or "nothing: pass params= to lt.StateSpace"
            raise ModelError(t"{'learn':parameter} must name entries of params, which has {known_names}.")
        self.model, self.shapes = model, {name: np.shape(values[name]) for name in names}
        constraints = {key: model.get_constraints()[name] for name, key in model.get_parameter_keys().items()}
        self.entries: list[Coordinate] = []
        start = []
        for name in names:
            constraint = constraints[name]
            low, high = (constraint.low, constraint.high) if isinstance(constraint, Interval) else (-math.inf, math.inf)
            for value in np.ravel(values[name]).tolist():
                self.entries.append(Coordinate(low, high, abs(value) or 1.0))
                start.append(_map_from_range(value, self.entries[-1]))
        if len(start) > MAX_PARAMETER_COUNT:
            raise ModelError(
                t"A particle fit learns at most {MAX_PARAMETER_COUNT} values; got {len(start)}. "
                t"Select some with {'learn':parameter}."
            )
        self.start, self.ranges = np.array(start), np.transpose([entry[:2] for entry in self.entries])
        self.bounds, self.max_scales = np.repeat([[-np.inf], [np.inf]], len(start), axis=1), np.ones(len(start))

    def infer_ranges(self, is_defined: Callable[[Params], bool]) -> None:
        """Bound each unconstrained entry at the nearest of -1, 0 and 1 beyond which the model is undefined.

        Parameters
        ----------
        is_defined : callable
            Whether the model's functions accept some values.
        """
        values = self.compute_values(self.start)

        def is_edge(index: int, edge: float) -> bool:
            margin = 1e-6 * (values[index] - edge)
            outer, inner = (self._replace_entry(values, index, edge + side) for side in (-margin, margin))
            return not is_defined(outer) and is_defined(inner)

        for index in np.flatnonzero(np.isinf(self.ranges).all(axis=0)).tolist():
            edges = [edge for edge in (-1.0, 0.0, 1.0) if is_edge(index, edge)]
            low = max((edge for edge in edges if edge < values[index]), default=-math.inf)
            high = min((edge for edge in edges if edge > values[index]), default=math.inf)
            entry = self.entries[index] = self.entries[index]._replace(low=low, high=high)
            self.ranges[:, index], self.start[index] = (low, high), _map_from_range(values[index], entry)

    def calibrate_units(self, evaluate_params: Callable[[Params], float], row_count: int) -> None:
        """Shrink each unbounded entry's unit until the log-likelihood's curvature is at most 1 for each row.

        The first unit is the entry's magnitude, which is far too large for a location such as 1000 ± 1.

        Parameters
        ----------
        evaluate_params : callable
            Estimates the log-likelihood.
        row_count : int
        """

        def evaluate_vector(vector: Floats) -> float:
            return evaluate_params(self.create_model(vector).params)

        threshold = evaluate_vector(self.start) - row_count / 2
        for index, step in enumerate(np.eye(len(self.start))):
            for _ in range(_MAX_UNIT_REDUCTIONS):
                entry = self.entries[index]
                if math.isfinite(entry.low) or math.isfinite(entry.high):
                    break
                if (evaluate_vector(self.start + step) + evaluate_vector(self.start - step)) / 2 >= threshold:
                    break
                self.entries[index] = entry._replace(unit=entry.unit / 4)
                self.start[index] *= 4

    def adapt_to_likelihood(
        self, evaluate_params: Callable[[Params], float], vector: Floats, value: float
    ) -> tuple[Self, Floats]:
        """Create coordinates for the neighborhood of a maximum, in which a bound is at a finite distance.

        In a logarithm or a log odds, a maximum on a bound is at the end of an infinite plateau. So each range is
        extended by about three conditional standard errors, and `bounds` keeps the vector within the true range.

        Parameters
        ----------
        evaluate_params : callable
            Estimates the log-likelihood.
        vector : ndarray of shape (entries,)
            A point near the maximum. It becomes the `start` of the result.
        value : float
            The log-likelihood there.

        Returns
        -------
        coordinates : SearchCoordinates
        scales : ndarray of shape (entries,)
            Approximate conditional standard error of each new coordinate.
        """
        result, values, scales = copy(self), self.compute_values(vector), np.full(len(vector), 0.5)
        result.entries, result.start = self.entries.copy(), vector.copy()
        result.bounds, result.max_scales = self.bounds.copy(), self.max_scales.copy()
        for index, (low, high, unit) in enumerate(self.entries):
            if not (error := self._probe_entry(evaluate_params, values, index, value - _PROBE_DECREASE) / 3):
                continue
            entry = result.entries[index] = Coordinate(low - 3 * abs(error), high + 3 * abs(error), unit)
            limits = []
            for edge, margin in ((low, _BOUND_MARGIN * abs(error)), (high, -_BOUND_MARGIN * abs(error))):
                # A limit just outside the range yields the edge exactly, since `compute_values` clips.
                is_attainable = (
                    math.isfinite(edge) and evaluate_params(self._replace_entry(values, index, edge)) > -np.inf
                )
                limits.append(edge - margin if is_attainable else edge + margin)
            bounds = np.sort([_map_from_range(limit, entry) for limit in limits])
            result.start[index] = np.clip(_map_from_range(values[index], entry), *bounds)
            scales[index] = abs(_map_from_range(values[index] + error, entry) - result.start[index])
            result.bounds[:, index] = bounds
            is_bounded = math.isfinite(low) or math.isfinite(high)
            result.max_scales[index] = min(1, np.ptp(bounds) / 3) if is_bounded else _MAX_PROBE_RATIO * scales[index]
        return result, np.minimum(scales, result.max_scales)

    def _probe_entry(
        self, evaluate_params: Callable[[Params], float], values: Floats, index: int, threshold: float
    ) -> float:
        """Return the displacement, away from the nearer bound, that takes the log-likelihood to `threshold`, or 0."""
        (low, high, unit), value = self.entries[index], values[index]
        sign, distance = (-1 if high - value < value - low else 1), min(value - low, high - value)
        if math.isinf(distance):
            distance, limit = unit, _MAX_PROBE_RATIO * max(unit, abs(value))
        elif math.isinf(high - low):
            limit = _MAX_PROBE_RATIO * max(distance, math.exp(self.start[index]))
        else:
            limit = (high - low - distance) * 0.999

        def is_below_threshold(displacement: float) -> bool:
            return evaluate_params(self._replace_entry(values, index, value + sign * displacement)) < threshold

        lower = max(min(distance, limit) / 8, 1e-14 * limit)
        while is_below_threshold(lower) and lower > 1e-14 * limit:
            lower /= 16
        while not is_below_threshold(upper := min(4 * lower, limit)):
            if upper == limit:
                return sign * limit if math.isfinite(high - low) else 0.0
            lower = upper
        middle = math.sqrt(lower * upper)
        return sign * math.sqrt(middle * (lower if is_below_threshold(middle) else upper))

    def compute_values(self, vector: Floats) -> Floats:
        """Map a vector to the flattened values of the learned parameters.

        Parameters
        ----------
        vector : ndarray of shape (entries,)
            The coordinates.

        Returns
        -------
        ndarray of shape (entries,)
        """
        with np.errstate(over="ignore"):
            values = [map_to_range(z, *entry) for z, entry in zip(vector, self.entries, strict=True)]
        return np.clip(values, *self.ranges)

    def create_model(self, vector: Floats) -> StateSpace:
        """Create the model at a vector.

        Parameters
        ----------
        vector : ndarray of shape (entries,)
            The coordinates.

        Returns
        -------
        StateSpace
        """
        return self._replace_values(self.compute_values(vector))

    def _replace_entry(self, flat_values: Floats, index: int, value: float) -> Params:
        return self._replace_values(np.where(np.arange(len(flat_values)) == index, value, flat_values)).params

    def _replace_values(self, flat_values: Floats) -> StateSpace:
        offsets = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        pieces = zip(self.shapes.items(), np.split(flat_values, offsets), strict=False)
        values: dict[str, ParamValue] = {name: piece.reshape(shape) for (name, shape), piece in pieces}
        return self.model.with_values(values)


def _map_from_range(value: float, entry: Coordinate) -> float:
    if math.isinf(entry.low) and math.isinf(entry.high):
        return value / entry.unit
    if math.isinf(entry.low) or math.isinf(entry.high):
        return math.inf if math.isinf(value) else math.log(min(value - entry.low, entry.high - value) or 0.01)
    fraction = (value - entry.low) / (entry.high - entry.low)
    fraction = fraction if 0 < fraction < 1 else abs(fraction - 0.01)
    return math.log(fraction / (1 - fraction))
