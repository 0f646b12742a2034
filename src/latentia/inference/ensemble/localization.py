"""Localization: which observations update each state, and with what weight."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.spatial import KDTree

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array, to_float_array
from latentia.core.values import ValueObject

MAX_NEIGHBOR_ENTRIES = 200_000_000


class Neighborhoods(NamedTuple):
    """The observed columns near each state, padded with weights of zero.

    Attributes
    ----------
    indices, root_weights : ndarray of shape (states, neighbors)
    """

    indices: Ints
    root_weights: Floats


class GaspariCohn(ValueObject):
    """The localization of `lt.EnKF` by Gaspari and Cohn's fifth-order function.

    In each state's analysis, an observation's precision is multiplied by a weight that falls with their distance.

    Parameters
    ----------
    half_width : float
        The weight is 1 at distance 0, about 0.21 at `half_width`, and 0 from twice that.
    period : float or sequence of float, optional
        Length of a periodic domain, or that of each axis, with `inf` for one that is not periodic.
    state_coordinates : array_like of shape (states,) or (states, axes), optional
        Defaults to the states' indices.
    observation_coordinates : array_like of shape (columns,) or (columns, axes), optional
        Defaults to the coordinate of the one state that each column observes.

    Examples
    --------
    >>> lt.GaspariCohn(half_width=2).compute_weights([0, 1, 2, 4]).round(3)
    array([1.   , 0.685, 0.208, 0.   ])
    """

    saved_type = "GaspariCohn"

    def __init__(
        self,
        half_width: float,
        period: ArrayLike | None = None,
        *,
        state_coordinates: ArrayLike | None = None,
        observation_coordinates: ArrayLike | None = None,
    ) -> None:
        if (width := to_finite_array("half_width", half_width)).ndim or width <= 0:
            raise ModelError(t"{'half_width':parameter} must be a number above zero; got {half_width!r}.")
        self.half_width, self.period = float(width), None if period is None else to_float_array("period", period)
        if self.period is not None and (self.period.ndim > 1 or not (self.period > 0).all()):
            raise ModelError(t"{'period':parameter} must be above zero, once or for each axis; got {period!r}.")
        self.state_coordinates = _parse_coordinates("state_coordinates", state_coordinates)
        self.observation_coordinates = _parse_coordinates("observation_coordinates", observation_coordinates)

    def compute_weights(self, distances: ArrayLike) -> Floats:
        """Evaluate the function.

        Parameters
        ----------
        distances : array_like

        Returns
        -------
        ndarray
            Weights between 0 and 1.
        """
        r = np.minimum(abs(np.asarray(distances, float)) / self.half_width, 2)
        inner = 1 + r * r * (-5 / 3 + r * (5 / 8 + r * (1 / 2 - r / 4)))
        # In this factored form the outer piece cannot round to a negative weight.
        return np.where(r <= 1, inner, (2 - r) ** 4 * (2 * r * r + 4 * r - 1) / (24 * np.maximum(r, 1)))

    def find_neighborhoods(self, state_count: int, column_count: int, observed_states: Ints | None) -> Neighborhoods:
        """Find the observed columns within twice `half_width` of each state.

        Parameters
        ----------
        state_count, column_count : int
        observed_states : ndarray of shape (columns,), or None
            The state that each column observes, if each observes exactly one.

        Returns
        -------
        Neighborhoods
        """
        states = np.arange(float(state_count))[:, None] if self.state_coordinates is None else self.state_coordinates
        _validate_shape("state_coordinates", states, (state_count, states.shape[1]))
        if (columns := self.observation_coordinates) is None:
            if observed_states is None:
                raise ModelError(
                    t"Some observed column is not a function of one fixed state, so its location is unknown. Pass "
                    t"{'observation_coordinates':parameter} to lt.GaspariCohn."
                )
            columns = states[observed_states]
        _validate_shape("observation_coordinates", columns, (column_count, states.shape[1]))
        periods = np.full(states.shape[1], np.inf) if self.period is None else self.period
        if periods.size not in (1, states.shape[1]):
            raise ModelError(t"{'period':parameter} has {periods.size} entries for {states.shape[1]} axes.")
        sizes = np.broadcast_to(np.where(np.isinf(periods), 0, periods), states.shape[1])  # For SciPy, 0 is aperiodic.
        divisors = np.where(sizes > 0, sizes, 1)
        # The remainder of a tiny negative number rounds to the divisor, so it is taken twice.
        states, columns = (np.where(sizes > 0, points % divisors % divisors, points) for points in (states, columns))
        tree, radius = KDTree(columns, boxsize=sizes.copy() if sizes.any() else None), 2 * self.half_width * (1 - 1e-12)
        count = max(int(tree.query_ball_point(states, radius, return_length=True).max()), 1)
        if count * state_count > MAX_NEIGHBOR_ENTRIES:
            raise ModelError(
                t"Each of {state_count:,} states has up to {count:,} nearby observations, past the limit of "
                t"{MAX_NEIGHBOR_ENTRIES:,} pairs. Reduce {'half_width':parameter}, or omit the localization."
            )
        distances, indices = tree.query(states, range(1, count + 1), distance_upper_bound=2 * self.half_width)
        return Neighborhoods(
            np.minimum(indices, column_count - 1, dtype=np.int64), np.sqrt(self.compute_weights(distances))
        )


def _parse_coordinates(name: str, value: ArrayLike | None) -> Floats | None:
    if value is None:
        return None
    if (coordinates := to_finite_array(name, value)).ndim not in (1, 2):
        raise ModelError(t"{name:parameter} must have one number or one row per item; got shape {coordinates.shape}.")
    return coordinates.reshape(len(coordinates), -1)


def _validate_shape(name: str, coordinates: Floats, expected: tuple[int, int]) -> None:
    if coordinates.shape != expected:
        raise ModelError(t"{name:parameter} has shape {coordinates.shape}, but this model needs {expected}.")
