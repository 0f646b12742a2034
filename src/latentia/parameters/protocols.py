"""The interface between an object that has parameters and the algorithms that vary them."""

from collections.abc import Mapping
from typing import Protocol, Self

from latentia.core.arrays import Bools, Floats
from latentia.parameters.constraints import Constraint
from latentia.parameters.reparameterization import VectorReader


class Parameterized(Protocol):
    """An HMM component or a continuous-state model. Parameters are named as in the table of `Fit.parameters`."""

    def get_parameters(self) -> dict[str, Floats]:
        """Return the parameters that have values.

        Returns
        -------
        dict of str to ndarray
            Values by name.
        """

    def get_constraints(self) -> Mapping[str, Constraint]:
        """Return the domain of each parameter.

        Returns
        -------
        mapping of str to Constraint
            Constraints by name. A nested component reports its own.
        """

    def get_fixed_mask(self, name: str) -> Bools:
        """Return which entries of a parameter estimation must not change.

        Parameters
        ----------
        name : str
            Name of a parameter that has a value.

        Returns
        -------
        ndarray of bool
            A mask with the parameter's shape.
        """

    def list_unset_parameters(self) -> list[str]:
        """List the parameters that have no value until they are estimated.

        Returns
        -------
        list of str
            Their names.
        """

    def to_unconstrained(self, other: Self) -> Floats:
        """Map the free parameters of another instance to a dimensionless vector, which is zero at this instance.

        Parameters
        ----------
        other : Self
            An instance with the same structure and fixed values.

        Returns
        -------
        ndarray of shape (coordinates,)
            One coordinate per degree of freedom.
        """

    def from_unconstrained(self, read: VectorReader, /) -> Self:
        """Invert `to_unconstrained`.

        Parameters
        ----------
        read : callable
            Returns the next coordinates of the vector, so that components can share one. See `create_vector_reader`.

        Returns
        -------
        Self
            The instance at those coordinates.
        """

    def compute_log_prior(self) -> float:
        """Compute the log prior density of the parameters.

        Returns
        -------
        float
            The log density up to a constant, or 0 without a prior.
        """
