"""The state-space model with nonlinear functions and Gaussian noise."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Self, cast, override

import numpy as np

from latentia.core.arrays import DataSource, Floats, Seed
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.core.validation import create_generator, to_finite_array, validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import DataRequirements, Roles
from latentia.inference.continuous_results import Sample
from latentia.inference.kalman.nonlinear import EKF
from latentia.inference.protocols import InferenceMethod
from latentia.inference.row_window import RowWindow
from latentia.jit.functions.adapter import FunctionAdapter
from latentia.jit.functions.signatures import CallSignature, Function, bind_parameters, list_accepted_arguments
from latentia.models.continuous.gaussian import MAX_STATES, GaussianModel, InitialState
from latentia.models.continuous.large import densify_matrix, is_large_matrix, parse_large_matrix
from latentia.models.continuous.matrices import Matrix, MatrixLike
from latentia.models.continuous.params import ConstraintsLike, ParamsLike
from latentia.models.continuous.stationary import Transition, parse_specification
from latentia.numerics.sparse import SparseMatrix
from latentia.parameters.fixed import Fixed
lazy from latentia.inference.ensemble.filter_pass import simulate_ensemble
lazy from latentia.inference.ensemble.system import EnsembleSystem
lazy from latentia.inference.particles.gaussian import GaussianPipeline

_EKF = EKF()
_MAX_COMPILED_SAMPLE_STATES = 64  # Compiling a larger function takes longer than a simulation in NumPy.
_FUNCTION_NAMES = ("dynamics", "observation", "dynamics_jacobian", "observation_jacobian")


class NonlinearGaussian(GaussianModel):
    """The state-space model of the extended and unscented Kalman filters.

    ::

        x_t = dynamics(x_t-1) + N(0, dynamics_cov)
        y_t = observation(x_t) + N(0, observation_cov)

    Parameters
    ----------
    dynamics, observation : callable or array_like
        Python functions of `x`, and of any of `t`, `dt`, `u` and `params` by name. They are compiled and
        differentiated automatically. A linear one may be given as a matrix, dense or SciPy sparse.
    dynamics_cov, observation_cov : array_like or callable, optional
        As for `lt.LinearGaussian`. Past 2,000 states or columns, all covariances must be constant and diagonal, and
        only `lt.EnKF` applies.
    initial_mean, initial_cov : array_like or callable
        Distribution of the state at row 0, which cannot be diffuse. ``initial_cov="stationary"`` requires `dynamics`
        that are affine in `x` and stable.
    dynamics_jacobian, observation_jacobian : callable, optional
        Jacobians for the EKF to use in place of the automatic ones.
    state_angles, observation_angles : sequence of int, optional
        Indices of the entries that are angles, in radians.
    method : InferenceMethod, optional
        Default for every operation and for `lt.fit`. Defaults to `lt.EKF()`.
    stationary_dt, params, constraints, fixed, names, roles : optional
        As for `lt.LinearGaussian`.

    Examples
    --------
    >>> model = lt.NonlinearGaussian(lambda x: np.sin(x), lambda x: 2 * x, 1, 4, initial_mean=0, initial_cov=1)
    >>> model.filter([2.0]).means.round(3)
    array([[0.5]])
    """

    saved_type = "NonlinearGaussian"

    def __init__(
        self,
        dynamics: MatrixLike,
        observation: MatrixLike,
        dynamics_cov: MatrixLike | None = None,
        observation_cov: MatrixLike | None = None,
        initial_mean: MatrixLike | None = None,
        initial_cov: MatrixLike | None = None,
        *,
        dynamics_jacobian: Function | None = None,
        observation_jacobian: Function | None = None,
        state_angles: Sequence[int] | None = None,
        observation_angles: Sequence[int] | None = None,
        method: InferenceMethod[NonlinearGaussian] | None = None,
        stationary_dt: float | None = None,
        params: ParamsLike = None,
        constraints: ConstraintsLike = None,
        fixed: Fixed = None,
        names: Sequence[str] | None = None,
        roles: Roles | None = None,
    ) -> None:
        if (initial_mean is None or initial_cov is None) and not parse_specification(initial_cov):
            raise ModelError(
                t"A nonlinear model needs initial_mean and {'initial_cov':parameter}, the distribution of the state "
                t"at row 0."
            )
        self.dynamics = _parse_function("dynamics", dynamics)
        self.observation = _parse_function("observation", observation)
        self.dynamics_jacobian, self.observation_jacobian = dynamics_jacobian, observation_jacobian
        self.state_angles = _parse_indices("state_angles", state_angles)
        if observation_angles is None:  # A predefined function, such as lt.RangeBearing, declares its own.
            observation_angles = getattr(observation, "output_angles", None)
        self.observation_angles = _parse_indices("observation_angles", observation_angles)
        self.method = method
        for name in _FUNCTION_NAMES:
            if not isinstance(function := getattr(self, name), np.ndarray | SparseMatrix | None):
                bind_parameters(name, function, ("x",))
        matrices = dynamics_cov, observation_cov, initial_mean, initial_cov
        super().__init__(matrices, params, constraints, fixed, names, roles, stationary_dt)
        self._is_large = any(
            isinstance(getattr(self, name), SparseMatrix) for name in ("observation", *self.MATRIX_NAMES)
        )
        self.resolve_method(None)
        self._validate_output_size("dynamics", self.n_states)
        if self.observed_column_count:
            self._validate_output_size("observation", self.observed_column_count)
        if self._is_large:
            self._validate_large_model()
        elif not callable(initial_mean) and not callable(initial_cov):
            self.get_initial_state()

    @override
    def _parse_matrix(self, name: str, value: MatrixLike | None) -> object:
        if name.endswith("_cov") and is_large_matrix(value):
            return parse_large_matrix(name, value)
        return super()._parse_matrix(name, densify_matrix(value))

    def _validate_large_model(self) -> None:
        for name in self.MATRIX_NAMES:
            if (value := getattr(self, name)) is None or callable(value):
                raise ModelError(t"Past {MAX_STATES:,} states or columns, {name:parameter} must be given as an array.")

    @cached_property
    @override
    def requirements(self) -> DataRequirements:
        return replace(super().requirements, column_count=self.observed_column_count if self._is_large else None)

    @override
    def get_dimensions(self, dataset: SequenceDataset) -> tuple[int, int]:
        if self._is_large:
            option = Option("method", code="method=lt.EnKF(...)")
            raise ModelError(t"This model has more states or columns than the limit of {MAX_STATES:,}. Use {option}.")
        return super().get_dimensions(dataset)

    @override
    def sample(self, rows: DataSource, *, seed: Seed = None) -> Sample[Self]:
        if not self._is_large and self.n_states <= _MAX_COMPILED_SAMPLE_STATES:
            return super().sample(rows, seed=seed)
        dataset, rng = self._prepare_simulation(rows), create_generator(seed)
        system = EnsembleSystem(self, dataset)
        mean, noise = system.get_initial_distribution()
        starts = mean + noise.draw_samples(len(dataset.sequence_offsets) - 1, rng).T
        return Sample.from_paths(self, dataset, *simulate_ensemble(system, dataset, None, starts[..., None], rng))

    @override
    def resolve_method(self, method: object, /) -> InferenceMethod[Self]:
        if method is None:
            method = _EKF if self.method is None else self.method
        return self._validate_method(method)

    @override
    def get_functions(self) -> dict[str, Function]:
        functions = {name: value for name in _FUNCTION_NAMES if callable(value := getattr(self, name))}
        return super().get_functions() | functions

    @override
    def get_initial_state(self) -> InitialState:
        state = super().get_initial_state()
        if state.diffuse_mask.any():
            raise ModelError(
                t"A nonlinear model cannot start diffuse. Give {'initial_cov':parameter} a finite variance in place "
                t'of inf, or of "stationary" if the dynamics are not stable.'
            )
        return state

    @override
    def _evaluate_transition(self) -> Transition:
        covariance, state_count = self.evaluate_state_matrix("dynamics_cov"), self.n_states
        if not callable(self.dynamics):
            return Transition(self.dynamics, covariance, np.zeros(state_count))
        if not list_accepted_arguments(self.dynamics, ["u"]):
            context = {"t": 1, "dt": self.stationary_dt or 1.0, "params": self.params}
            arguments = {name: context[name] for name in list_accepted_arguments(self.dynamics, tuple(context))}
            # The origin and the unit vectors determine an affine map. Two more points verify it.
            test_points = np.outer([0.7, -31.0], np.sqrt(np.arange(2, state_count + 2)))
            points = np.vstack([np.zeros(state_count), np.eye(state_count), test_points])
            images = np.array([np.ravel(self.dynamics(point.copy(), **arguments)) for point in points], float)
            offset, dynamics = images[0], (images[1:-2] - images[0]).T
            errors = abs(images[-2:] - test_points @ dynamics.T - offset)
            if len(offset) == state_count and (errors <= 1e-9 * abs(images).max(axis=0)).all():
                return Transition(dynamics, covariance, offset)
        raise ModelError(
            t'{"initial_cov":parameter}="stationary" requires dynamics that return {state_count} value(s), are '
            t"affine in x and do not take u. Pass initial_mean and initial_cov as arrays."
        )

    def _validate_output_size(self, name: str, size: int) -> None:
        option, label = ("state_angles", "states") if name == "dynamics" else ("observation_angles", "observed columns")
        if (max_index := max(getattr(self, option) or [0])) >= size:
            raise ModelError(t"{option:parameter} has {max_index}, but there are {size} {label}, counted from 0.")
        if not callable(matrix := getattr(self, name)) and matrix.shape != (size, self.n_states):
            raise ModelError(t"{name:parameter} has shape {matrix.shape}, but it must be ({size}, {self.n_states}).")

    def compile_function(
        self, name: str, dataset: SequenceDataset, has_jacobian: bool = False, width: int = 8
    ) -> FunctionAdapter:
        """Compile the dynamics or the observation function.

        Parameters
        ----------
        name : {"dynamics", "observation"}
            Which function.
        dataset : SequenceDataset
            Determines the numbers of inputs and of observed columns.
        has_jacobian : bool, default False
            Whether the compiled function also returns its Jacobian.
        width : int, default 8
            Number of points per SIMD vector.

        Returns
        -------
        FunctionAdapter
            The function with `params` bound.
        """
        function = getattr(self, name)
        if name == "dynamics":
            output_size, angles = self.n_states, self.state_angles
        else:
            output_size, angles = self.get_column_count(dataset), self.observation_angles
        self._validate_output_size(name, output_size)
        state_argument = ("x", "x", 0, self.n_states)
        return FunctionAdapter(
            CallSignature(name, (state_argument,), output_size, len(dataset.input_names), dataset.dt is not None),
            function if callable(function) else partial(_multiply_state, matrix=function),
            self.params,
            mode="jacobian" if has_jacobian else "values",
            jacobian=getattr(self, f"{name}_jacobian") if has_jacobian else None,
            angles=angles or (),
            width=width,
        )

    @override
    def simulate_paths(self, window: RowWindow, starts: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        return GaussianPipeline(self, window.dataset).simulate_paths(window, starts, rng)


def _multiply_state(x: Floats, matrix: Floats) -> Floats:
    return matrix @ x


def _parse_function(name: str, value: MatrixLike | None) -> Matrix:
    if value is None:
        raise ModelError(t"{name:parameter} must be a function of the state, or a matrix; got None.")
    if is_large_matrix(value):
        return cast(Matrix, parse_large_matrix(name, value))
    return value if callable(value) else np.atleast_2d(to_finite_array(name, densify_matrix(value)))


def _parse_indices(name: str, indices: Sequence[int] | None) -> tuple[int, ...] | None:
    if indices is None:
        return None
    items = indices if np.ndim(indices) else [indices]
    return tuple(validate_integer(name, index, 0) for index in items) or None
