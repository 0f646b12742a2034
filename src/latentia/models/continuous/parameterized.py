"""The `Parameterized` interface of a model with a continuous state."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array
from latentia.models.base import Model
from latentia.models.continuous.params import (
    ConstraintsLike,
    FrozenParams,
    ParamsLike,
    ParamValue,
    convert_params_to_dict,
    create_constraint,
    freeze_value,
    parse_constraints,
    parse_params,
)
from latentia.parameters.constraints import Constraint
from latentia.parameters.reparameterization import JointReparameterization, VectorReader


class ParameterizedModel(Model):
    """A model whose parameters are the entries of `params`. A subclass may add matrices.

    An entry "rho" has the key "rho" in `fixed` and `with_values`, and the name "params.rho" in `get_parameters`.

    Parameters
    ----------
    params : mapping, array_like or None
        Values that the model's functions read.
    constraints : mapping, str, pair or None
        Bounds on `params`.

    Attributes
    ----------
    fixed : dict of str to ndarray of bool, or None
        Masks of the entries that `lt.fit` must not change.
    """

    params: Any  # Its structure is the user's.
    fixed: dict[str, Bools] | None = None

    def __init__(self, params: ParamsLike, constraints: ConstraintsLike) -> None:
        self.params = parse_params(params)
        self.constraints = parse_constraints(constraints, self.params)

    @override
    def __setstate__(self, state: Mapping[str, object]) -> None:
        params = state.get("params")
        super().__setstate__({**state, "params": FrozenParams(params)} if isinstance(params, dict) else state)

    def get_learnable_parameters(self) -> dict[str, ParamValue | None]:
        """Return everything that `lt.fit` can estimate.

        Returns
        -------
        dict
            Values by key, and None for an unset parameter.
        """
        return {**convert_params_to_dict(self.params)}

    def get_parameter_keys(self) -> dict[str, str]:
        """Map the name of each learnable parameter to its key.

        Returns
        -------
        dict of str to str
            Keys of `get_learnable_parameters`, by the names of `get_parameters`.
        """
        prefixed_keys = self.params if isinstance(self.params, dict) else ()
        return {f"params.{key}" if key in prefixed_keys else key: key for key in self.get_learnable_parameters()}

    def replace_params(self, **values: ArrayLike) -> Self:
        """Create a model with other values for some of `params`. Its functions are not compiled again.

        Parameters
        ----------
        **values : float or array_like
            New values by name, with the shapes of the current ones.

        Returns
        -------
        Self
            The new model, validated as its constructor does.

        Examples
        --------
        >>> model = lt.structural(params={"observation_variance": 1, "level_variance": 0.1})
        >>> model.replace_params(level_variance=0.5).params["level_variance"]
        0.5
        """
        params = convert_params_to_dict(self.params)
        for name, value in values.items():
            if name not in params:
                raise ModelError(t"params has no entry {name:parameter}; it has: {', '.join(params) or 'nothing'}.")
            shape = to_finite_array(name, value).shape
            if params[name] is not None and shape != np.shape(params[name]):
                raise ModelError(t"{name:parameter} must have shape {np.shape(params[name])}; got {shape}.")
        merged = {name: value for name, value in (params | values).items() if value is not None}
        arguments = self.get_arguments()
        arguments["params"] = merged if isinstance(self.params, dict) else merged.get("params")
        return type(self)(**arguments)

    def with_values(self, values: Mapping[str, ParamValue]) -> Self:
        """Replace the values of learnable parameters, without validation.

        Parameters
        ----------
        values : mapping
            New values by key.

        Returns
        -------
        Self
            A copy with those values.
        """
        return self.replace_unchecked(**self._convert_to_attributes(values))

    def _convert_to_attributes(self, values: Mapping[str, ParamValue]) -> dict[str, object]:
        params = convert_params_to_dict(self.params)
        for key in params.keys() & values.keys():
            params[key] = freeze_value(values[key])
        return {"params": params if isinstance(self.params, dict) else params.get("params")}

    @override
    def get_parameters(self) -> dict[str, Floats]:
        values = self.get_learnable_parameters()
        keys = self.get_parameter_keys()
        return {name: np.asarray(values[key]) for name, key in keys.items() if values[key] is not None}

    def get_constraints(self) -> dict[str, Constraint]:
        """Return the domain of each learnable parameter.

        Returns
        -------
        dict of str to Constraint
            Constraints by name.
        """
        values = self.get_learnable_parameters()
        return {name: self._create_constraint(key, values[key]) for name, key in self.get_parameter_keys().items()}

    def _create_constraint(self, key: str, value: ParamValue | None) -> Constraint:
        unit = 1.0 if value is None else np.where(value == 0, 1, np.abs(value))
        return create_constraint((self.constraints or {}).get(key, "real"), unit)

    def get_fixed_mask(self, name: str) -> Bools:
        """Return which entries of a parameter are fixed.

        Parameters
        ----------
        name : str
            Name of a parameter that has a value.

        Returns
        -------
        ndarray of bool
            A mask with the parameter's shape.
        """
        key = self.get_parameter_keys()[name]
        if self.fixed and key in self.fixed:
            return self.fixed[key]
        return np.zeros(np.shape(np.asarray(self.get_learnable_parameters()[key])), bool)

    def list_unset_parameters(self) -> list[str]:
        """List the parameters that have no value.

        Returns
        -------
        list of str
            Their names.
        """
        values = self.get_learnable_parameters()
        return [name for name, key in self.get_parameter_keys().items() if values[key] is None]

    def compute_log_prior(self) -> float:
        """Compute the log prior density of the parameters.

        Returns
        -------
        float
            0, since these models take no priors.
        """
        return 0.0

    def to_unconstrained(self, other: Self) -> Floats:
        """Map the free parameters of another model to a vector, which is zero at this model.

        Parameters
        ----------
        other : Self
            A model with the same structure and fixed values.

        Returns
        -------
        ndarray of shape (coordinates,)
            One coordinate per degree of freedom.
        """
        return self.reparameterization.to_unconstrained(other.get_parameters())

    def from_unconstrained(self, read: VectorReader, /) -> Self:
        """Invert `to_unconstrained`.

        Parameters
        ----------
        read : callable
            Returns the next coordinates of the vector.

        Returns
        -------
        Self
            The model at those coordinates.
        """
        values = self.reparameterization.from_unconstrained(read(self.reparameterization.size))
        keys = self.get_parameter_keys()
        return self.with_values({keys[name]: value for name, value in values.items()})

    @cached_property
    def reparameterization(self) -> JointReparameterization:
        """Coordinates of all parameters that have values, by name, around those values."""
        constraints = self.get_constraints()
        parts = {
            name: constraints[name].create_reparameterization(value, self.get_fixed_mask(name))
            for name, value in self.get_parameters().items()
        }
        return JointReparameterization(parts)
