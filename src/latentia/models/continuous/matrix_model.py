"""`MatrixModel`: a model's matrices as learnable parameters, and their evaluation on rows."""

from collections.abc import Mapping
from functools import cached_property
from typing import override

import numpy as np

from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.core.arrays import Floats
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import format_names
from latentia.inference.row_window import RowWindow
from latentia.jit.functions.signatures import Function, list_accepted_arguments
from latentia.models.continuous.base import ContinuousModel
from latentia.models.continuous.matrices import (
    AXES,
    NOISE_NAMES,
    Matrix,
    evaluate_stack,
    probe_function,
)
from latentia.models.continuous.params import ParamValue
from latentia.models.continuous.row_matrices import SYSTEM_NAMES, RowMatrices
from latentia.parameters.constraints import Constraint
from latentia.parameters.covariance_roots import compute_covariance_roots
from latentia.parameters.semidefinite import SemidefiniteCovariance

COLUMNS_OPTION = Option("columns", code="lt.Data(table, columns=...)")


class MatrixModel(ContinuousModel):
    """A model whose matrices are each a constant, an array with a time axis or a function of the row.

    Attributes
    ----------
    MATRIX_NAMES : tuple of str
        The attributes that hold matrices, as `parse_matrix` returns them.
    n_states : int
        The dimension n of the state.
    observed_column_count : int or None
        The dimension d of the observation, or None if only the data determines it.
    stationary_dt : float or None
        The time step at which a matrix is evaluated without data.
    """

    MATRIX_NAMES: tuple[str, ...]
    dynamics: Matrix
    observation: Matrix
    dynamics_cov: Matrix | None
    observation_cov: Matrix | None
    n_states: int
    observed_column_count: int | None
    stationary_dt: float | None

    # Parameters

    @override
    def get_learnable_parameters(self) -> dict[str, ParamValue | None]:
        matrices = {
            name: getattr(self, name)
            for name in self.MATRIX_NAMES
            if self.is_constant(name) or (name in NOISE_NAMES and getattr(self, name) is None)
        }
        return matrices | super().get_learnable_parameters()

    @override
    def _convert_to_attributes(self, values: Mapping[str, ParamValue]) -> dict[str, object]:
        attributes = super()._convert_to_attributes(values)
        attributes.update((key, value) for key, value in values.items() if key in AXES)
        if "observation_cov" in values:
            attributes["observed_column_count"] = np.shape(values["observation_cov"])[0]
        return attributes

    @override
    def _create_constraint(self, key: str, value: ParamValue | None) -> Constraint:
        if key in AXES and key.endswith("_cov"):
            return SemidefiniteCovariance(name=key)
        return super()._create_constraint(key, value)

    @cached_property
    def _unset_keys(self) -> list[str]:
        # Only the noise, or the variances in `params` that define it, can be unset.
        if self.dynamics_cov is not None and self.observation_cov is not None:
            return []
        return [key for key, value in self.get_learnable_parameters().items() if value is None]

    def require_values(self) -> None:
        """Raise ModelError if a parameter is unset."""
        if self._unset_keys:
            option = Option("model", code="lt.fit(model, data)")
            raise ModelError(t"This model has no values for {', '.join(self._unset_keys)}. Pass them, or use {option}.")

    # Matrices

    @override
    def get_functions(self) -> dict[str, Function]:
        return {name: value for name in self.MATRIX_NAMES if callable(value := getattr(self, name))}

    def is_constant(self, name: str) -> bool:
        """Test whether a matrix is an array without a time axis.

        Parameters
        ----------
        name : str
            One of `MATRIX_NAMES`.

        Returns
        -------
        bool
            False for an unset matrix.
        """
        value = getattr(self, name)
        return isinstance(value, np.ndarray) and value.ndim == len(AXES[name])

    def _varies_by_index(self, name: str) -> bool:
        value = getattr(self, name)
        return isinstance(value, np.ndarray) and value.ndim > len(AXES[name])

    @cached_property
    def has_time_axis(self) -> bool:
        """Whether some matrix is an array with a time axis."""
        return any(map(self._varies_by_index, self.MATRIX_NAMES))

    @property
    @override
    def _has_transition_time_axis(self) -> bool:
        return self._varies_by_index("dynamics") or self._varies_by_index("dynamics_cov")

    @cached_property
    def is_time_invariant(self) -> bool:
        """Whether every row has the same matrices."""
        names = (name for name in self.MATRIX_NAMES if not name.startswith("initial"))
        return not self._has_control and all(getattr(self, name) is None or self.is_constant(name) for name in names)

    def get_dimensions(self, dataset: SequenceDataset) -> tuple[int, int]:
        """Check that the model can run on a dataset, and return its dimensions.

        Parameters
        ----------
        dataset : SequenceDataset
            Observed rows.

        Returns
        -------
        state_count, column_count : int
        """
        self.require_values()
        return self.n_states, self.get_column_count(dataset)

    def get_column_count(self, dataset: SequenceDataset) -> int:
        """Return the dimension of the observation, or raise DataError if the model and the data disagree.

        Parameters
        ----------
        dataset : SequenceDataset
            Observed rows, or the rows of a simulation, which have no columns.

        Returns
        -------
        int
            Number of observed columns.
        """
        column_count = len(dataset.columns) or self.observed_column_count
        if not column_count:
            raise ModelError(
                t"The number of observed columns is undetermined. Pass {'observation_cov':parameter} as an array."
            )
        if self.observed_column_count not in (None, column_count):
            raise DataError(
                t"The data has {column_count} observed column(s), {format_names(dataset.columns)}, but the model's "
                t"observation and observation_cov are for {self.observed_column_count}. "
                t"Choose columns with {COLUMNS_OPTION}."
            )
        return column_count

    @cached_property
    def noise_roots(self) -> dict[str, Floats]:
        """Upper triangular roots of the constant noise covariances, each with a leading axis of length 1."""

        def compute_root(name: str) -> Floats:
            return compute_covariance_roots(getattr(self, name)[None], lambda _: t"{name:parameter}")

        return {name: compute_root(name) for name in NOISE_NAMES if self.is_constant(name)}

    def evaluate_matrix(self, name: str, window: RowWindow) -> Floats:
        """Evaluate one matrix on a range of rows.

        Parameters
        ----------
        name : str
            One of `MATRIX_NAMES`, other than those of the initial state.
        window : RowWindow
            The rows. It caches the result.

        Returns
        -------
        ndarray of shape (1 or rows, ...)
            For a covariance, its upper triangular square root.
        """
        value = getattr(self, name)
        if self.is_constant(name):
            return self.noise_roots[name] if name in NOISE_NAMES else np.asarray(value)[None]
        if name not in window.matrices:
            dataset = window.dataset
            dimensions = {"n": self.n_states, "d": self.get_column_count(dataset), "k": len(dataset.input_names)}
            shape = tuple(dimensions[axis] for axis in AXES[name])
            window.matrices[name] = evaluate_stack(name, value, window, self.params, shape)
        return window.matrices[name]

    def create_row_matrices(self, row: SequenceDataset) -> RowMatrices:
        """Prepare to evaluate the matrices one row at a time.

        Parameters
        ----------
        row : SequenceDataset
            One row with the columns and inputs of those to come.

        Returns
        -------
        RowMatrices
            Matrices that the model lacks, such as the dynamics of a nonlinear one, are zero.
        """
        dimensions, window = dict(zip("nd", self.get_dimensions(row), strict=True)), RowWindow(row, 0, 1)
        matrices = {name: getattr(self, name) for name in self.MATRIX_NAMES if not name.startswith("initial")}
        constants = {
            name: self.evaluate_matrix(name, window)
            for name in SYSTEM_NAMES
            if name in matrices and self.is_constant(name)
        }
        system = SystemMatrices._make(
            constants.get(name, np.zeros((1, *(dimensions[axis] for axis in AXES[name])))) for name in SYSTEM_NAMES
        )
        varying = {name: value for name, value in matrices.items() if value is not None and name not in constants}
        return RowMatrices(varying, self.params, system, len(row.input_names))

    def list_traced_functions(self) -> list[Function]:
        """Return the functions that are compiled with the values that they capture.

        Returns
        -------
        list of callable
            All but the functions for matrices, which are called in Python.
        """
        return [function for name, function in self.get_functions().items() if name not in self.MATRIX_NAMES]

    def evaluate_state_matrix(self, name: str) -> Floats:
        """Evaluate a matrix whose axes are all states without data, at t = 1 and dt = `stationary_dt`.

        Parameters
        ----------
        name : str
            One of `MATRIX_NAMES`.

        Returns
        -------
        ndarray of shape (n,) or (n, n)
            The matrix itself, even for a covariance. Zeros if it is unset.
        """
        value: Matrix | None = getattr(self, name)
        shape = (self.n_states,) * len(AXES[name])
        if value is None:
            return np.zeros(shape)
        if not callable(value):
            return value if value.ndim == len(shape) else value[min(1, len(value) - 1)]
        row_arguments = list_accepted_arguments(value, ("t", "dt", "u"))
        if row_arguments and name.startswith("initial"):
            raise ModelError(t"The function for {name:parameter} may take only params; got {', '.join(row_arguments)}.")
        if "u" in row_arguments:
            raise ModelError(
                t'initial_cov="stationary" is undefined because the function for {name:parameter} takes u. '
                t"Pass initial_mean and initial_cov as arrays."
            )
        matrix = probe_function(name, value, self.params, self.stationary_dt or 1.0)
        if matrix.shape != shape:
            raise ModelError(t"{name:parameter} has shape {matrix.shape}, but the model has {self.n_states} states.")
        return matrix
