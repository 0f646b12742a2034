"""Maps between constrained parameters and unconstrained vectors.

A vector is zero at a base value and is dimensionless, so algorithms that use it do not depend on the data's units.
Fixed entries have no coordinate.

Some domains include their boundary, since a variance of zero is a valid model and often the best one. From the
interior, the boundary lies at an infinite coordinate. From the boundary, a positive coordinate leads into the interior
and a negative one changes nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple, override

import numpy as np

from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Message

type VectorReader = Callable[[int], Floats]  # Returns the next n coordinates of a vector.
type BlockIndex = Bools | tuple[Array, ...]

# Coordinate kinds. A logarithm reaches a boundary at -inf, and log odds at both infinities. The last two kinds have
# no derivative at the base value; an inactive coordinate takes effect only once another has left its boundary.
UNBOUNDED, LOGARITHM, LOG_ODDS, ON_BOUNDARY, INACTIVE = range(5)

BOUNDARY_COORDINATE = 40.0  # The finite magnitude that `to_unconstrained` returns in place of infinity.


class Reparameterization(ABC):
    """Unconstrained coordinates for one parameter, created by `Constraint.create_reparameterization`.

    Attributes
    ----------
    base : ndarray
        Value at the zero vector.
    size : int
        Number of coordinates.
    """

    base: Floats
    size: int

    @abstractmethod
    def to_unconstrained(self, value: Floats) -> Floats:
        """Map a value to its coordinates.

        Parameters
        ----------
        value : ndarray
            A value in the domain, with the shape and the fixed entries of `base`.

        Returns
        -------
        ndarray of shape (size,)
            Its coordinates.
        """

    @abstractmethod
    def from_unconstrained(self, vector: Floats) -> Floats:
        """Map coordinates to a value.

        Parameters
        ----------
        vector : ndarray of shape (size,)
            Coordinates.

        Returns
        -------
        ndarray
            A value with the shape of `base`.
        """

    @abstractmethod
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        """Apply the chain rule to a gradient with respect to the parameter.

        Parameters
        ----------
        vector : ndarray of shape (size,)
            Coordinates at which `gradient` was evaluated.
        gradient : ndarray
            Partial derivative with respect to each entry. It must be symmetric for a covariance.

        Returns
        -------
        ndarray of shape (size,)
            Gradient with respect to the coordinates.
        """

    @abstractmethod
    def move_origin(self, base: Floats) -> Reparameterization:
        """Move the origin. Units and structure are retained, so a value that reached a boundary can leave it.

        Parameters
        ----------
        base : ndarray
            New value at the zero vector.

        Returns
        -------
        Reparameterization
            Coordinates around `base`.
        """

    def classify_coordinates(self) -> Ints:
        """Classify the coordinates at `base`.

        Returns
        -------
        ndarray of shape (size,)
            `UNBOUNDED`, `LOGARITHM`, `LOG_ODDS`, `ON_BOUNDARY` or `INACTIVE`.
        """
        return np.full(self.size, UNBOUNDED)

    def get_pivot_indices(self) -> Ints:
        """Return, for each entry of a Cholesky factor, the coordinate on the diagonal of its column.

        Returns
        -------
        ndarray of shape (size,)
            Coordinate indices. Any other coordinate maps to itself.
        """
        return np.arange(self.size)

    def project_covariance(self, target: Floats) -> Floats:
        """Perform the M-step of a covariance parameter whose current value is `base`.

        Parameters
        ----------
        target : ndarray
            Expected sample covariance of the noise.

        Returns
        -------
        ndarray
            The value in the domain under which that noise is most likely.
        """
        raise NotImplementedError

    def describe_boundaries(self, name: str) -> list[Message]:
        """Describe where `base` lies on the boundary of its domain.

        Parameters
        ----------
        name : str
            Name of the parameter.

        Returns
        -------
        list of Message
            One clause per boundary.
        """
        return []


class Block(NamedTuple):
    """The entries ``value[entries]`` of a parameter, and their coordinates."""

    entries: BlockIndex
    reparameterization: Reparameterization


class BlockReparameterization(Reparameterization):
    """The concatenated coordinates of disjoint blocks of one array. Entries outside the blocks are constant.

    Parameters
    ----------
    base : ndarray
        Value at the zero vector.
    blocks : sequence of Block
        The blocks, each centered on its part of `base`.
    """

    def __init__(self, base: Floats, blocks: Sequence[Block]) -> None:
        self.base, self.blocks = base, blocks
        self.slices, self.size = _partition_vector(part for _, part in blocks)

    @override
    def to_unconstrained(self, value: Floats) -> Floats:
        return _concatenate_vectors(part.to_unconstrained(value[entries]) for entries, part in self.blocks)

    @override
    def from_unconstrained(self, vector: Floats) -> Floats:
        value = self.base.copy()
        for (entries, part), coordinates in zip(self.blocks, self.slices, strict=True):
            if np.count_nonzero(step := vector[coordinates]):  # A zero step must reproduce the block bit for bit.
                value[entries] = part.from_unconstrained(step)
        return value

    @override
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        return _concatenate_vectors(
            part.transform_gradient(vector[coordinates], gradient[entries])
            for (entries, part), coordinates in zip(self.blocks, self.slices, strict=True)
        )

    @override
    def move_origin(self, base: Floats) -> BlockReparameterization:
        blocks = [Block(entries, part.move_origin(base[entries])) for entries, part in self.blocks]
        return BlockReparameterization(base, blocks)

    @override
    def classify_coordinates(self) -> Ints:
        return _concatenate_vectors((part.classify_coordinates() for _, part in self.blocks), int)

    @override
    def get_pivot_indices(self) -> Ints:
        pairs = zip(self.blocks, self.slices, strict=True)
        return _concatenate_vectors(
            (part.get_pivot_indices() + coordinates.start for (_, part), coordinates in pairs), int
        )

    @override
    def project_covariance(self, target: Floats) -> Floats:
        value = self.base.copy()
        for entries, part in self.blocks:
            value[entries] = part.project_covariance(target[entries])
        return value

    @override
    def describe_boundaries(self, name: str) -> list[Message]:
        return [clause for _, part in self.blocks for clause in part.describe_boundaries(name)]


class JointReparameterization:
    """The concatenated coordinates of several named parameters. The methods mirror those of `Reparameterization`.

    Parameters
    ----------
    parts : mapping of str to Reparameterization
        Coordinates of each parameter.

    Attributes
    ----------
    slices : dict of str to slice
        Position of each parameter in the vector.
    size : int
        Number of coordinates.
    """

    def __init__(self, parts: Mapping[str, Reparameterization]) -> None:
        self.parts = parts
        slices, self.size = _partition_vector(parts.values())
        self.slices = dict(zip(parts, slices, strict=True))

    @cached_property
    def kinds(self) -> Ints:
        """Kind of each coordinate at the base values."""
        return _concatenate_vectors((part.classify_coordinates() for part in self.parts.values()), int)

    @property
    def pivot_indices(self) -> Ints:
        """Concatenated results of `Reparameterization.get_pivot_indices`."""
        indices = (part.get_pivot_indices() + self.slices[name].start for name, part in self.parts.items())
        return _concatenate_vectors(indices, int)

    def to_unconstrained(self, values: Mapping[str, Floats]) -> Floats:
        """Map values to their coordinates.

        Parameters
        ----------
        values : mapping of str to ndarray
            Value of each parameter.

        Returns
        -------
        ndarray of shape (size,)
            Their coordinates.
        """
        return _concatenate_vectors(part.to_unconstrained(values[name]) for name, part in self.parts.items())

    def from_unconstrained(self, vector: Floats) -> dict[str, Floats]:
        """Map coordinates to values, or raise ModelError if a value overflows.

        Parameters
        ----------
        vector : ndarray of shape (size,)
            Coordinates.

        Returns
        -------
        dict of str to ndarray
            The parameters that have a nonzero coordinate. The others keep their base values.
        """
        values = {}
        for name, part in self.parts.items():
            if np.count_nonzero(step := vector[self.slices[name]]):
                values[name] = value = part.from_unconstrained(step)
                finite_count = np.count_nonzero(np.isfinite(value))
                # The base value of an initial covariance is infinite for a diffuse state.
                if finite_count < value.size and finite_count < np.count_nonzero(np.isfinite(part.base)):
                    raise ModelError(t"{name:parameter} is no longer finite.")
        return values

    def transform_gradient(self, vector: Floats, gradients: Mapping[str, Floats]) -> Floats:
        """Apply the chain rule to gradients with respect to the parameters.

        Parameters
        ----------
        vector : ndarray of shape (size,)
            Coordinates at which `gradients` were evaluated.
        gradients : mapping of str to ndarray
            Gradient with respect to each parameter.

        Returns
        -------
        ndarray of shape (size,)
            Gradient with respect to the coordinates.
        """
        return _concatenate_vectors(
            part.transform_gradient(vector[self.slices[name]], gradients[name]) for name, part in self.parts.items()
        )

    def move_origin(self, values: Mapping[str, Floats]) -> JointReparameterization:
        """Move the origin.

        Parameters
        ----------
        values : mapping of str to ndarray
            New base value of each parameter.

        Returns
        -------
        JointReparameterization
            Coordinates around `values`.
        """
        return JointReparameterization({name: part.move_origin(values[name]) for name, part in self.parts.items()})


def _partition_vector(parts: Iterable[Reparameterization]) -> tuple[list[slice], int]:
    """Return each part's slice of the concatenated vector, and the total size."""
    offsets = list(accumulate((part.size for part in parts), initial=0))
    return list(starmap(slice, pairwise(offsets))), offsets[-1]


def _concatenate_vectors(vectors: Iterable[Array], dtype: type = float) -> Array:
    return np.concatenate([np.empty(0, dtype), *vectors])
