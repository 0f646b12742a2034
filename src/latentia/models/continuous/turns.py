"""Predefined pieces for tracking in a plane: `coordinated_turn` and `RangeBearing`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array
from latentia.core.values import ValueObject
from latentia.data.roles import Roles
from latentia.models.continuous.matrix_functions import TurnMatrix
from latentia.models.continuous.nonlinear import NonlinearGaussian
from latentia.models.continuous.predefined import Kinematic
from latentia.parameters.fixed import Fixed

_STATE_NAMES = ("x", "y", "x_velocity", "y_velocity", "turn_rate")
_MAX_SERIES_ANGLE = (
    0.01  # Radians. Below it, the series is exact to rounding error, and its derivative does not cancel.
)


def coordinated_turn(
    turn_rate: float | None = None,
    *,
    sensor: RangeBearing | None = None,
    params: Mapping[str, float] | None = None,
    initial_mean: ArrayLike | None = None,
    initial_cov: ArrayLike | None = None,
    fixed: Fixed = None,
) -> LinearTurn | NonlinearTurn:
    """Create a model of an object that turns at a constant speed in a plane, and is observed at arbitrary times.

    The states are those of ``lt.kinematic(2)``, followed by the turn rate if it is unknown. With a known rate and no
    `sensor` the model is linear and starts diffuse, so it can be a regime of `lt.SwitchingLinear`.

    Parameters
    ----------
    turn_rate : float, optional
        Radians per unit of time, counterclockwise; 0 gives a constant velocity. By default it is a fifth state.
    sensor : RangeBearing, optional
        By default the position is observed.
    params : dict, optional
        `dynamics_variance` and `turn_rate_variance`, which a velocity and an unknown rate gain per unit of time; and
        `observation_variance` or, with a `sensor`, `range_variance` and `bearing_variance`. A nonlinear model needs a
        value for each that applies.
    initial_mean, initial_cov : array_like, optional
        Distribution of the state at row 0, for a nonlinear model.
    fixed : str or list of str, optional
        Variances that `lt.fit` must not change. It estimates all others.

    Returns
    -------
    LinearGaussian or NonlinearGaussian

    Examples
    --------
    A quarter turn to the left, at unit speed:

    >>> model = lt.coordinated_turn(turn_rate=np.pi / 2)
    >>> (model.dynamics(1.0) @ [0, 0, 1, 0]).round(3)
    array([0.637, 0.637, 0.   , 1.   ])
    """
    if turn_rate is None or sensor is not None:
        return NonlinearTurn(turn_rate, sensor, params, initial_mean, initial_cov, fixed)
    if initial_mean is not None or initial_cov is not None:
        raise ModelError(
            t"A turn of known rate starts diffuse, so it takes no initial_mean or {'initial_cov':parameter}. For a "
            t"regime, pass them to lt.SwitchingLinear."
        )
    return LinearTurn(turn_rate, params, fixed)


class RangeBearing(ValueObject):
    """The observation function of a sensor that measures the distance and direction to the first two states.

    The bearing is in radians, counterclockwise from the x axis. `lt.NonlinearGaussian` treats it as an angle.

    Parameters
    ----------
    position : pair of float, default (0, 0)
        The sensor's x and y.

    Examples
    --------
    >>> lt.RangeBearing(position=(1, 1))([4.0, 5.0, 0.0, 0.0]).round(3)
    array([5.   , 0.927])
    """

    saved_type = "RangeBearing"
    output_angles = (1,)

    def __init__(self, position: ArrayLike = (0.0, 0.0)) -> None:
        if (coordinates := to_finite_array("position", position)).shape != (2,):
            raise ModelError(t"{'position':parameter} must be the sensor's x and y; got shape {coordinates.shape}.")
        self.position = tuple(coordinates.tolist())

    def __call__(self, x: Floats) -> Floats:
        east, north = x[0] - self.position[0], x[1] - self.position[1]
        return np.array([np.hypot(east, north), np.arctan2(north, east)])


class LinearTurn(Kinematic):
    """The model that `lt.coordinated_turn` returns for a known rate. Its noise is that of ``lt.kinematic(2)``.

    Parameters
    ----------
    turn_rate, params, fixed
        As for `lt.coordinated_turn`.
    roles : Roles, optional
        Column roles, which `lt.fit` records.
    """

    saved_type = "LinearTurn"

    def __init__(
        self,
        turn_rate: float,
        params: Mapping[str, float] | None = None,
        fixed: Fixed = None,
        roles: Roles | None = None,
    ) -> None:
        super().__init__(2, 1, params, fixed, roles)
        self.turn_rate = _validate_turn_rate(turn_rate)
        self.__setstate__({"dynamics": TurnMatrix(self.turn_rate)})


class NonlinearTurn(NonlinearGaussian):
    """The model that `lt.coordinated_turn` returns for an unknown rate, or for a sensor.

    Parameters
    ----------
    turn_rate, sensor, params, initial_mean, initial_cov, fixed
        As for `lt.coordinated_turn`.
    roles : Roles, optional
        Column roles, which `lt.fit` records.
    """

    saved_type = "NonlinearTurn"

    def __init__(
        self,
        turn_rate: float | None,
        sensor: RangeBearing | None,
        params: Mapping[str, float] | None,
        initial_mean: ArrayLike | None,
        initial_cov: ArrayLike | None,
        fixed: Fixed = None,
        roles: Roles | None = None,
    ) -> None:
        if not isinstance(sensor, RangeBearing | None):
            raise ModelError(t"{'sensor':parameter} must be lt.RangeBearing(position) or None; got {sensor!r}.")
        self.turn_rate, self.sensor = None if turn_rate is None else _validate_turn_rate(turn_rate), sensor
        keys = ["dynamics_variance", *(["turn_rate_variance"] if turn_rate is None else [])]
        keys += ["range_variance", "bearing_variance"] if sensor else ["observation_variance"]
        if not isinstance(params, Mapping) or set(params) != set(keys):
            raise ModelError(t"{'params':parameter} must have a value for each of {', '.join(keys)}; got {params!r}.")
        names = _STATE_NAMES if turn_rate is None else _STATE_NAMES[:4]
        super().__init__(
            _TurnDynamics(self.turn_rate), sensor or np.eye(2, len(names)), _compute_dynamics_cov,
            _compute_observation_cov, initial_mean, initial_cov, params={key: params[key] for key in keys},
            constraints="positive", fixed=fixed, names=names, roles=roles,
        )  # fmt: skip


def _validate_turn_rate(turn_rate: float) -> float:
    if (value := to_finite_array("turn_rate", turn_rate)).ndim:
        raise ModelError(t"{'turn_rate':parameter} must be one number; got {turn_rate!r}.")
    return float(value)


@dataclass(frozen=True)
class _TurnDynamics:
    turn_rate: float | None

    def __call__(self, x: Floats, dt: float) -> list[float]:
        # The velocity rotates by twice `angle`, and the chord of the arc points halfway.
        angle = (x[4] if self.turn_rate is None else self.turn_rate) * dt / 2
        square, cosine, sine = angle * angle, np.cos(angle), np.sin(angle)
        if abs(angle) < _MAX_SERIES_ANGLE:
            length = dt * (1 - square / 6 * (1 - square / 20 * (1 - square / 42)))
        else:
            length = dt * sine / angle
        east, north = cosine * x[2] - sine * x[3], sine * x[2] + cosine * x[3]
        velocity = cosine * east - sine * north, sine * east + cosine * north
        return [x[0] + length * east, x[1] + length * north, *velocity, *x[4:]]


def _compute_dynamics_cov(dt: float, params: Mapping[str, float]) -> Floats:
    covariance, variance = np.zeros((4 + ("turn_rate_variance" in params),) * 2), params["dynamics_variance"]
    for k in range(2):
        covariance[k, k], covariance[k + 2, k + 2] = variance * dt**3 / 3, variance * dt
        covariance[k, k + 2] = covariance[k + 2, k] = variance * dt**2 / 2
    covariance[4:, 4:] = params.get("turn_rate_variance", 0.0) * dt
    return covariance


def _compute_observation_cov(params: Mapping[str, float]) -> Floats:
    keys = ("range_variance", "bearing_variance") if "range_variance" in params else ("observation_variance",) * 2
    return np.diag([params[key] for key in keys])
