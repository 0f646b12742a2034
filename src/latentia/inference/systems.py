"""The protocols through which inference methods read a continuous-state model.

An `InferenceMethod` computes the operations of a continuous-state model. It reads the model only through one of
these protocols, so a new method works with every model that satisfies the protocol, and the reverse::

    ContinuousSystem
    ├── GaussianSystem
    │   ├── LinearSystem      lt.LinearGaussian
    │   └── NonlinearSystem   lt.NonlinearGaussian
    └── GeneralSystem         lt.StateSpace

Shapes use n for the number of states and d for the number of observed columns.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self, TypeIs, runtime_checkable

import numpy as np

from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.core.arrays import Bools, DataSource, Floats
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements
from latentia.inference.protocols import InferenceMethod
from latentia.inference.results import NamedModel
from latentia.inference.row_window import RowWindow
lazy from latentia.jit.functions.adapter import FunctionAdapter
lazy from latentia.jit.functions.signatures import Function, Params


@runtime_checkable
class ContinuousSystem(NamedModel, Protocol):
    """A model with a continuous state."""

    @property
    def params(self) -> Params:
        """The value that the model's functions receive as `params`."""

    @property
    def requirements(self) -> DataRequirements:
        """How data is read for this model."""

    @property
    def row_arguments(self) -> frozenset[str]:
        """Which of "t", "dt" and "u" the model's functions take."""

    def get_functions(self) -> Mapping[str, Function]:
        """Return the model's functions.

        Returns
        -------
        mapping of str to callable
            Keyed by constructor argument.
        """

    def resolve_method(self, method: object, /) -> InferenceMethod[Self]:
        """Select the inference method.

        Parameters
        ----------
        method : InferenceMethod or None
            The user's choice, or None for the model's default.

        Returns
        -------
        InferenceMethod
        """

    def prepare_future(self, past: SequenceDataset | None, steps: int | None, future: DataSource, /) -> SequenceDataset:
        """Create the rows of a forecast.

        Parameters
        ----------
        past : SequenceDataset or None
            Observed rows.
        steps : int or None
            Number of rows after each sequence.
        future : data or None
            Times and inputs of the rows.

        Returns
        -------
        SequenceDataset
            Rows whose observations are all missing.
        """

    def uses_index_times(self, dataset: SequenceDataset, /) -> bool:
        """Test whether the rows' times must be read from the dates in their index.

        Parameters
        ----------
        dataset : SequenceDataset

        Returns
        -------
        bool
        """

    def validate_data(self, dataset: SequenceDataset, /) -> None:
        """Raise `DataError` if the model cannot process the rows.

        Parameters
        ----------
        dataset : SequenceDataset
        """


class RowSystem(Protocol):
    """The matrices of one row at a time, in arrays that are overwritten."""

    @property
    def system(self) -> SystemMatrices:
        """The flattened matrices."""

    def load_row(self, t: int, dt: float, inputs: Floats | None, row_number: int, /) -> bool:
        """Write one row's matrices to `system`.

        Parameters
        ----------
        t : int
        dt : float
        inputs : ndarray of shape (1, inputs) or None
        row_number : int

        Returns
        -------
        bool
            False if the row needs `GaussianSystem.evaluate_matrix`.
        """


@runtime_checkable
class GaussianSystem(ContinuousSystem, Protocol):
    """A model with additive Gaussian noise and a Gaussian or diffuse initial state."""

    @property
    def n_states(self) -> int:
        """The dimension n of the state."""

    @property
    def observed_column_count(self) -> int | None:
        """The dimension d of the observation, or None if only the data determines it."""

    @property
    def state_angles(self) -> Sequence[int] | None:
        """Indices of the states that are angles."""

    @property
    def observation_angles(self) -> Sequence[int] | None:
        """Indices of the observed columns that are angles."""

    @property
    def is_time_invariant(self) -> bool:
        """Whether every row has the same matrices."""

    @property
    def has_time_axis(self) -> bool:
        """Whether some matrix is an array with one entry per row."""

    @property
    def is_fully_diffuse(self) -> bool:
        """Whether every state starts diffuse."""

    def require_values(self) -> None:
        """Raise `ModelError` if a parameter is unset."""

    def get_dimensions(self, dataset: SequenceDataset, /) -> tuple[int, int]:
        """Check that the model can run on a dataset, and return its dimensions.

        Parameters
        ----------
        dataset : SequenceDataset

        Returns
        -------
        state_count, column_count : int
        """

    def get_initial_state(self) -> tuple[Floats, Floats, Bools]:
        """Return the distribution of the state at row 0.

        Returns
        -------
        mean : ndarray of shape (n,)
        root : ndarray of shape (n, n)
            Upper triangular, with covariance ``root.T @ root``.
        diffuse_mask : ndarray of bool, shape (n,)
            The rows of `root` that have infinite weight.
        """

    def evaluate_matrix(self, name: str, window: RowWindow, /) -> Floats:
        """Evaluate one matrix on a range of rows.

        Parameters
        ----------
        name : str
            Constructor argument, such as "dynamics_cov" or "observation_cov".
        window : RowWindow

        Returns
        -------
        ndarray of shape (1 or rows, ...)
            For a covariance, its upper triangular square root.
        """

    def create_row_matrices(self, row: SequenceDataset, /) -> RowSystem:
        """Prepare to evaluate the matrices one row at a time.

        Parameters
        ----------
        row : SequenceDataset

        Returns
        -------
        RowSystem
        """

    def list_traced_functions(self) -> list[Function]:
        """Return the functions that are compiled with the values that they capture.

        Returns
        -------
        list of callable
        """

    def simulate_paths(self, window: RowWindow, starts: Floats, rng: np.random.Generator, /) -> tuple[Floats, Floats]:
        """Simulate states and observations.

        Parameters
        ----------
        window : RowWindow
        starts : ndarray of shape (paths, sequences, n)
            The state at each sequence's first row, or before it if that row has a transition.
        rng : Generator

        Returns
        -------
        states : ndarray of shape (paths, rows, n)
        observations : ndarray of shape (paths, rows, d)
        """


@runtime_checkable
class LinearSystem(GaussianSystem, Protocol):
    """A Gaussian model whose dynamics and observation are affine in the state."""

    def evaluate_matrices(self, window: RowWindow, /) -> SystemMatrices:
        """Evaluate all matrices on a range of rows.

        Parameters
        ----------
        window : RowWindow

        Returns
        -------
        SystemMatrices
            The control term is included in `dynamics_offsets`.
        """

    def get_flat_system(self, window: RowWindow, /) -> SystemMatrices:
        """Return ``flatten_system(evaluate_matrices(window))``, which a time-invariant model may cache.

        Parameters
        ----------
        window : RowWindow

        Returns
        -------
        SystemMatrices
        """


@runtime_checkable
class NonlinearSystem(GaussianSystem, Protocol):
    """A Gaussian model whose dynamics and observation are functions of the state."""

    def compile_function(
        self, name: str, dataset: SequenceDataset, has_jacobian: bool = False, /, width: int = 8
    ) -> FunctionAdapter:
        """Compile one of the two functions.

        Parameters
        ----------
        name : {"dynamics", "observation"}
        dataset : SequenceDataset
            Determines the numbers of inputs and of observed columns.
        has_jacobian : bool, default False
            Whether the compiled function also returns its Jacobian.
        width : int, default 8
            Number of points evaluated per SIMD vector.

        Returns
        -------
        FunctionAdapter
        """


class GeneralSystem(ContinuousSystem, Protocol):
    """A model defined by samplers and log densities of one particle. See `lt.StateSpace` for their signatures."""

    @property
    def initial(self) -> Function:
        """Sampler of the state at row 0."""

    @property
    def dynamics(self) -> Function:
        """Sampler of the next state."""

    @property
    def log_density(self) -> Function:
        """log p(y | x)."""

    @property
    def observation(self) -> Function | None:
        """Sampler of the observation."""

    @property
    def dynamics_log_density(self) -> Function | None:
        """log p(new | x)."""

    def validate_names(self, state_count: int, /) -> None:
        """Raise `ModelError` unless `names` is None or has one entry per state.

        Parameters
        ----------
        state_count : int
        """


_CONFORMANCE_CACHE: dict[tuple[type, type], bool] = {}


def _check_conformance(model: object, protocol: type) -> bool:
    """Cache `isinstance` by type: a protocol check inspects every member, which is too slow for a stream's update."""
    if (key := (type(model), protocol)) not in _CONFORMANCE_CACHE:
        _CONFORMANCE_CACHE[key] = isinstance(model, protocol)
    return _CONFORMANCE_CACHE[key]


def is_gaussian_system(model: object) -> TypeIs[GaussianSystem]:
    """Test whether a model satisfies `GaussianSystem`.

    Parameters
    ----------
    model : object

    Returns
    -------
    bool
    """
    return _check_conformance(model, GaussianSystem)


def is_linear_system(model: object) -> TypeIs[LinearSystem]:
    """Test whether a model satisfies `LinearSystem`.

    Parameters
    ----------
    model : object

    Returns
    -------
    bool
    """
    return _check_conformance(model, LinearSystem)
