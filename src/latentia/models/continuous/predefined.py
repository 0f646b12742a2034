"""The base class of linear models whose matrices follow from named parameters, and `kinematic`."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.errors import ModelError
from latentia.core.validation import validate_integer
from latentia.data.roles import Roles
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.matrices import Matrix
from latentia.models.continuous.matrix_functions import MonomialMatrix
from latentia.models.continuous.params import (
    BoundsLike,
    ParamValue,
    convert_params_to_dict,
    freeze_value,
    parse_constraints,
    parse_params,
)
from latentia.parameters.fixed import Fixed


def kinematic(
    dimensions: int = 2, order: int = 1, *, params: Mapping[str, float] | None = None, fixed: Fixed = None
) -> Kinematic:
    """Create a model of a moving object whose position is measured with noise at arbitrary times.

    The states are the positions, then the velocities, and so on. The initial state is exactly diffuse.

    Parameters
    ----------
    dimensions : int, default 2
        Number of spatial dimensions.
    order : int, default 1
        The derivative that follows a continuous-time random walk: 1 for constant velocity, 2 for constant acceleration.
    params : dict, optional
        `observation_variance`, and `dynamics_variance`, which that derivative gains per unit of time.
    fixed : str or list of str, optional
        Variances that `lt.fit` must not change. It estimates all others.

    Returns
    -------
    Kinematic
        A `LinearGaussian` whose covariances follow from `params`.

    Examples
    --------
    >>> lt.kinematic(dimensions=2).names
    ('x', 'y', 'x_velocity', 'y_velocity')
    """
    return Kinematic(dimensions, order, params, fixed)


class PredefinedModel(LinearGaussian):
    """A linear model whose matrices follow from `params`, which are None while they are unset.

    Parameters
    ----------
    dynamics, observation : ndarray or callable
        System matrices.
    state_names : sequence of str
        Names of the states.
    bounds, shapes : mapping
        See `parse_named_params`.
    params, fixed, roles
        The user's arguments.
    """

    def __init__(
        self,
        dynamics: Matrix,
        observation: Matrix,
        state_names: Sequence[str],
        bounds: Mapping[str, BoundsLike],
        params: Mapping[str, ArrayLike | None] | None,
        fixed: Fixed,
        roles: Roles | None,
        shapes: Mapping[str, tuple[int, ...]] | None = None,
    ) -> None:
        values = parse_named_params(params, bounds, shapes or {})
        super().__init__(dynamics, observation, names=state_names, roles=roles)
        self.__setstate__({"params": values, "constraints": dict(bounds)})
        for key in shapes or ():
            if (value := values.get(key)) is not None:
                self._create_constraint(key, value).validate_value(key, np.asarray(value))
        self.__setstate__({"fixed": self._parse_fixed(fixed)})
        self._assign_matrices()

    @abstractmethod
    def _build_covariances(self) -> tuple[Matrix, Floats]:
        """Return `dynamics_cov` and `observation_cov`, given that every variance has a value."""

    def _build_dynamics(self) -> Matrix:
        """Return `dynamics`, given that every parameter has a value."""
        return self.dynamics

    def _assign_matrices(self) -> None:
        if not any(value is None for value in self.params.values()):
            dynamics_cov, observation_cov = self._build_covariances()
            matrices = {"dynamics_cov": dynamics_cov, "observation_cov": observation_cov}
            self.__setstate__(matrices | {"dynamics": self._build_dynamics()})

    @override
    def get_learnable_parameters(self) -> dict[str, ParamValue | None]:
        return dict(self.params or {})

    @override
    def with_values(self, values: Mapping[str, ParamValue]) -> Self:
        model = self.replace_unchecked(params=self.params | {key: freeze_value(value) for key, value in values.items()})
        model._assign_matrices()
        return model


def parse_named_params(
    params: Mapping[str, ArrayLike | None] | None,
    bounds: Mapping[str, BoundsLike],
    shapes: Mapping[str, tuple[int, ...]],
) -> dict[str, ParamValue | None]:
    """Validate the `params` of a predefined model.

    Parameters
    ----------
    params : mapping or None
        The user's argument.
    bounds : mapping
        The constraint of each of the model's parameters.
    shapes : mapping
        The shapes of those that are not single numbers.

    Returns
    -------
    dict
        An entry for each key of `bounds`, which is None if it is unset.
    """
    known_names = ", ".join(bounds)
    if not isinstance(params, Mapping | None):
        raise ModelError(t"{'params':parameter} must be a dict with any of: {known_names}; got {params!r}.")
    given = {name: value for name, value in (params or {}).items() if value is not None}
    values = convert_params_to_dict(parse_params(given))
    for name, value in values.items():
        if name not in bounds or (np.ndim(value) and name not in shapes):
            raise ModelError(t'{"params":parameter} has "{name}", but it takes one number for each of: {known_names}.')
        if name in shapes:
            values[name] = freeze_value(np.atleast_1d(value))
            if (shape := np.shape(values[name])) != shapes[name]:
                raise ModelError(t'{"params":parameter}["{name}"] must have shape {shapes[name]}; got {shape}.')
    parse_constraints({name: bounds[name] for name in values}, values)
    return dict.fromkeys(bounds) | values


class Kinematic(PredefinedModel):
    """The model that `lt.kinematic` returns. Its `dynamics` and `dynamics_cov` are functions of `dt`.

    Parameters
    ----------
    dimensions, order, params, fixed
        As for `lt.kinematic`.
    roles : Roles, optional
        Column roles, which `lt.fit` records.
    """

    saved_type = "Kinematic"

    def __init__(
        self,
        dimensions: int = 2,
        order: int = 1,
        params: Mapping[str, float] | None = None,
        fixed: Fixed = None,
        roles: Roles | None = None,
    ) -> None:
        self.dimensions = validate_integer("dimensions", dimensions, 1, 100)
        self.order = validate_integer("order", order, 0, 3)
        axes = "xyz"[:dimensions] if dimensions <= 3 else [f"x{i}" for i in range(dimensions)]
        suffixes = ("", "_velocity", "_acceleration", "_jerk")[: order + 1]
        state_names = [axis + suffix for suffix in suffixes for axis in axes]

        i, j = np.indices((order + 1, order + 1))
        factorials, identity = np.array([1, 1, 2, 6]), np.eye(dimensions)
        dynamics_powers, noise_powers = abs(j - i), 2 * order + 1 - i - j
        dynamics_coefficients = (j >= i) / factorials[dynamics_powers]
        noise_coefficients = 1 / (factorials[order - i] * factorials[order - j] * noise_powers)
        dynamics = MonomialMatrix(np.kron(dynamics_coefficients, identity), np.kron(dynamics_powers, identity))
        self._unit_noise = MonomialMatrix(np.kron(noise_coefficients, identity), np.kron(noise_powers, identity))
        observation = np.eye(dimensions, len(state_names))
        bounds = {"observation_variance": "positive", "dynamics_variance": "positive"}
        super().__init__(dynamics, observation, state_names, bounds, params, fixed, roles)

    @override
    def _build_covariances(self) -> tuple[Matrix, Floats]:
        coefficients = self._unit_noise.coefficients * self.params["dynamics_variance"]
        dynamics_cov = replace(self._unit_noise, coefficients=coefficients)
        return dynamics_cov, self.params["observation_variance"] * np.eye(self.dimensions)
