"""The base class of HMM components that own per-state parameters."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array
from latentia.core.values import ValueObject
from latentia.parameters.constraints import Constraint
from latentia.parameters.fixed import Fixed as Fixed
from latentia.parameters.fixed import parse_fixed_masks
from latentia.parameters.fixed import parse_input_names as parse_input_names
from latentia.parameters.reparameterization import VectorReader

type Statistics = Any  # Each subclass declares its own type.


class ParameterGroup(ValueObject):
    """An implementation of `Parameterized` for attributes with the states along their first axis.

    An unset parameter is None. A subclass implements `get_constraints` and `update_parameters`.

    Attributes
    ----------
    fixed : dict of str to ndarray of bool, or None
        Masks of the entries that estimation must not change.
    """

    fixed: dict[str, Bools] | None

    def get_constraints(self) -> dict[str, Constraint]:
        """Return the domain of each of this group's own parameters.

        Returns
        -------
        dict of str to Constraint
            Constraints by attribute name.
        """
        raise NotImplementedError

    def update_parameters(self, statistics: Statistics) -> Self:
        """Perform the M-step.

        Parameters
        ----------
        statistics : object
            Expected sufficient statistics at the current parameters. Their type depends on the subclass.

        Returns
        -------
        Self
            The updated group, with the same fixed entries.
        """
        raise NotImplementedError

    def compute_log_prior(self) -> float:
        """Compute the log prior density of the parameters.

        Returns
        -------
        float
            The log density up to a constant, or 0 without a prior.
        """
        return 0.0

    def get_parameters(self) -> dict[str, Floats]:
        """Return the parameters that have values, including those of nested groups.

        Returns
        -------
        dict of str to ndarray
            Values by attribute path.
        """
        return self._get_own_parameters()

    def list_unset_parameters(self) -> list[str]:
        """List the parameters that have no value.

        Returns
        -------
        list of str
            Their names.
        """
        return [name for name in self.get_constraints() if getattr(self, name) is None]

    def with_state_count(self, state_count: int) -> Self:
        """Adapt the group to a number of states, or raise ModelError if its values have another.

        Parameters
        ----------
        state_count : int
            Number of states of the enclosing model.

        Returns
        -------
        Self
            The group to store in that model.
        """
        for name, value in self._get_own_parameters().items():
            if len(value) != state_count:
                raise ModelError(
                    t"{name:parameter} has shape {value.shape}, for {len(value)} states, but the model has "
                    t"{state_count}. States go along the first axis."
                )
        return self

    def distinguishes_states(self) -> bool:
        """Test whether renumbering the states would change the given values or priors.

        Returns
        -------
        bool
            False if all states are interchangeable.
        """
        return any((value != value[0]).any() for value in self._get_own_parameters().values())

    def reorder(self, order: Ints) -> Self:
        """Renumber the states.

        Parameters
        ----------
        order : ndarray of shape (states,)
            State ``order[k]`` becomes state k.

        Returns
        -------
        Self
            The permuted group.
        """
        values = {name: self._reorder_value(name, value, order) for name, value in self._get_own_parameters().items()}
        fixed = self.fixed and {name: self._reorder_value(name, mask, order) for name, mask in self.fixed.items()}
        return self.replace_unchecked(**values, fixed=fixed)

    def fix_parameters(self, names: Iterable[str]) -> Self:
        """Fix further parameters entirely.

        Parameters
        ----------
        names : iterable of str
            Names of parameters that have values.

        Returns
        -------
        Self
            A copy with the additional masks.
        """
        masks = {name: np.ones(getattr(self, name).shape, bool) for name in names}
        return self.replace_unchecked(fixed=(self.fixed or {}) | masks)

    def copy_fixed_masks(self, other: Self) -> Self:
        """Replace the fixed masks by those of another group, which undoes `fix_parameters`.

        Parameters
        ----------
        other : Self
            Source of the masks.

        Returns
        -------
        Self
            A copy with this group's values.
        """
        return self.replace_unchecked(fixed=other.fixed)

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
        if self.fixed and name in self.fixed:
            return self.fixed[name]
        return np.zeros(getattr(self, name).shape, bool)

    def to_unconstrained(self, other: Self) -> Floats:
        """Map the free parameters of another group to a vector, which is zero at this group.

        Parameters
        ----------
        other : Self
            A group with the same structure and fixed values.

        Returns
        -------
        ndarray of shape (coordinates,)
            One coordinate per degree of freedom.
        """
        vectors = [
            constraint.to_unconstrained(getattr(self, name), getattr(other, name), self.get_fixed_mask(name))
            for name, constraint in self.cached_constraints.items()
        ]
        return np.concatenate([np.empty(0), *vectors])

    def from_unconstrained(self, read: VectorReader, /) -> Self:
        """Invert `to_unconstrained`.

        Parameters
        ----------
        read : callable
            Returns the next coordinates of the vector.

        Returns
        -------
        Self
            The group at those coordinates.
        """
        values = {
            name: constraint.from_unconstrained(getattr(self, name), read, self.get_fixed_mask(name))
            for name, constraint in self.cached_constraints.items()
        }
        return self.replace_unchecked(**values)

    def compute_parameter_gradients(self, statistics: Statistics) -> dict[str, Floats]:
        """Differentiate the expected log posterior, which by Fisher's identity differentiates the log posterior.

        This is optional. Without it, standard errors use finite differences of the likelihood, which is slower.

        Parameters
        ----------
        statistics : object
            Expected sufficient statistics at the current parameters, as for `update_parameters`.

        Returns
        -------
        dict of str to ndarray
            The gradient with respect to each parameter of `get_constraints`, including that of the log prior.
        """
        raise NotImplementedError

    def compute_gradient(self, other: Self, statistics: Statistics) -> Floats:
        """Differentiate the log posterior with respect to `to_unconstrained(other)`, or raise NotImplementedError.

        Parameters
        ----------
        other : Self
            The group at which to evaluate the gradient.
        statistics : object
            Expected sufficient statistics at `other`.

        Returns
        -------
        ndarray of shape (coordinates,)
        """
        gradients = other.compute_parameter_gradients(statistics) if self.cached_constraints else {}
        return self._transform_gradients(other, gradients)

    def _transform_gradients(self, other: Self, gradients: dict[str, Floats]) -> Floats:
        """Apply the chain rule from the parameters of `other` to its coordinates around this group."""
        vectors = [
            constraint.transform_gradient(
                getattr(self, name), getattr(other, name), gradients[name], self.get_fixed_mask(name)
            )
            for name, constraint in self.cached_constraints.items()
        ]
        return np.concatenate([np.empty(0), *vectors])

    def escape_boundary(self, previous: Self, /) -> Self:
        """Apply `Constraint.escape_boundary` to each parameter.

        Parameters
        ----------
        previous : Self
            The group before the M-step that produced this one.

        Returns
        -------
        Self
            The changed group, or this object if no entry qualifies.
        """
        changes = {}
        for name, constraint in self.cached_constraints.items():
            updated = getattr(self, name)
            escaped = constraint.escape_boundary(getattr(previous, name), updated, self.get_fixed_mask(name))
            if escaped is not updated:
                changes[name] = escaped
        return self.replace_unchecked(**changes) if changes else self

    @cached_property
    def cached_constraints(self) -> dict[str, Constraint]:
        """The result of `get_constraints`, computed once."""
        return self.get_constraints()

    def _get_own_parameters(self) -> dict[str, Floats]:
        """Return the parameters that have values, without those of nested groups."""
        return {name: value for name in self.get_constraints() if (value := getattr(self, name)) is not None}

    def _reorder_value[T: np.generic](self, name: str, value: NDArray[T], order: Ints) -> NDArray[T]:
        """Renumber the states in one parameter or mask. Override it for a parameter with several state axes."""
        return value[order]

    def _parse_fixed(self, fixed: Fixed) -> dict[str, Bools] | None:
        """Parse the constructor's `fixed` argument. The parameters must already be set."""
        if fixed is None:
            return None
        values = {name: getattr(self, name) for name in self.get_constraints()}
        return parse_fixed_masks(fixed, values, type(self).__name__, allow_state_masks=True)


def parse_state_parameter(name: str, value: ArrayLike | None, constraint: Constraint) -> Floats | None:
    """Validate a parameter with one value per state and column.

    Parameters
    ----------
    name : str
        Name of the parameter, for error messages.
    value : array_like or None
        Its value. A one-dimensional array has one entry per state, for a single column.
    constraint : Constraint
        Its domain.

    Returns
    -------
    ndarray of shape (states, columns), or None
        None if the parameter is unset.
    """
    if value is None:
        return None
    array = to_finite_array(name, value)
    if array.ndim > 2:
        raise ModelError(t"{name:parameter} has shape {array.shape}, but it must be (states, columns).")
    return constraint.validate_value(name, array if array.ndim == 2 else array.reshape(-1, 1))


def create_vector_reader(vector: Floats) -> VectorReader:
    """Create a function that returns consecutive slices of a vector.

    Parameters
    ----------
    vector : ndarray of shape (coordinates,)
        Concatenated coordinates of several parameters.

    Returns
    -------
    callable
        Takes a count and returns that many further coordinates.
    """
    offset = 0

    def read_coordinates(count: int) -> Floats:
        nonlocal offset
        offset += count
        return vector[offset - count : offset]

    return read_coordinates
