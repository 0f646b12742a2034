"""The linear Gaussian state-space model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self, override

import numpy as np

from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.backends.cpu.kalman.simulation import propagate_states
from latentia.backends.cpu.kalman.workspace import flatten_system
from latentia.core.arrays import Floats
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Option
from latentia.data.roles import Roles, format_names
from latentia.inference.kalman.collapse import CollapsingMethod, IndependentObservations
from latentia.inference.kalman.method import KALMAN, GaussianMethod
from latentia.inference.protocols import InferenceMethod
from latentia.inference.row_window import RowWindow
from latentia.models.continuous.datasets import INPUTS_OPTION
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.matrices import AXES, Matrix, MatrixLike, multiply_rows
from latentia.models.continuous.params import ConstraintsLike, ParamsLike
from latentia.models.continuous.stationary import Transition
from latentia.parameters.fixed import Fixed

_COLLAPSING_KALMAN = CollapsingMethod()
_MIN_EXCESS_COLUMNS = 24  # Collapsing pays once the columns exceed twice the observed states by this many.


class LinearGaussian(GaussianModel):
    """The linear Gaussian state-space model, which the Kalman filter solves exactly.

    ::

        x_t = dynamics · x_t-1 + control · u_t + dynamics_offset + N(0, dynamics_cov)
        y_t = observation · x_t + observation_offset + N(0, observation_cov)

    Each matrix is an array, an array with a leading time axis, or a function of any of `t`, `dt`, `u` and `params`.
    There are n states, d observed columns and k inputs.

    Parameters
    ----------
    dynamics, observation : array_like or callable
        Shapes (n, n) and (d, n).
    dynamics_cov, observation_cov : array_like or callable, optional
        Noise covariances of shapes (n, n) and (d, d), or their diagonals. They may be singular. `lt.fit` estimates
        those that are omitted.
    initial_mean, initial_cov : array_like or callable, optional
        Distribution of the state at row 0. Without them it is exactly diffuse, and an `inf` on the diagonal of
        `initial_cov` makes one state so. ``initial_cov="stationary"`` starts the stable blocks of `dynamics` in their
        stationary distribution and the rest diffuse. A list with "stationary" or `inf` for each state selects them.
    control : array_like or callable, optional
        Shape (n, k). It multiplies the data's inputs.
    dynamics_offset, observation_offset : array_like or callable, optional
        Shapes (n,) and (d,).
    stationary_dt : float, optional
        The `dt` at which functions are evaluated for a stationary initial state. Defaults to 1; `lt.fit` sets it to
        the data's median time step.
    params : dict or array_like, optional
        Values that the functions read and that `lt.fit` estimates.
    constraints : dict, str or pair, optional
        "positive" or (low, high) for some or all of `params`.
    fixed : str, list of str or dict, optional
        Matrices or `params` that `lt.fit` must not change, or a boolean mask of the entries for each name.
    names : sequence of str, optional
        Names of the states in results.
    roles : Roles, optional
        Column roles, which `lt.fit` records.

    Examples
    --------
    A random walk observed with noise, across a missing value:

    >>> model = lt.LinearGaussian(dynamics=1, observation=1, dynamics_cov=1, observation_cov=1)
    >>> model.smooth([0.0, np.nan, 4.0]).means.ravel().round(3)
    array([1., 2., 3.])
    """

    saved_type = "LinearGaussian"

    MATRIX_NAMES = tuple(AXES)
    control: Matrix | None
    dynamics_offset: Matrix | None
    observation_offset: Matrix | None

    def __init__(
        self,
        dynamics: MatrixLike,
        observation: MatrixLike,
        dynamics_cov: MatrixLike | None = None,
        observation_cov: MatrixLike | None = None,
        initial_mean: MatrixLike | None = None,
        initial_cov: MatrixLike | None = None,
        control: MatrixLike | None = None,
        *,
        dynamics_offset: MatrixLike | None = None,
        observation_offset: MatrixLike | None = None,
        stationary_dt: float | None = None,
        params: ParamsLike = None,
        constraints: ConstraintsLike = None,
        fixed: Fixed = None,
        names: Sequence[str] | None = None,
        roles: Roles | None = None,
    ) -> None:
        if dynamics is None or observation is None:
            raise ModelError(
                t"dynamics and observation are both required; got None. To estimate one, pass a starting value here "
                t"and {Option('learn')} to lt.fit."
            )
        matrices = dynamics, observation, dynamics_cov, observation_cov, initial_mean, initial_cov, control
        super().__init__(
            (*matrices, dynamics_offset, observation_offset), params, constraints, fixed, names, roles, stationary_dt
        )

    @override
    def resolve_method(self, method: object, /) -> InferenceMethod[Self]:
        # On a linear model the extended and unscented filters equal the Kalman filter.
        if not (method is None or isinstance(method, GaussianMethod)):
            return self._validate_method(method)
        excess = (self.observed_column_count or 0) - _MIN_EXCESS_COLUMNS
        if excess > 0 and (equation := self.independent_observations):
            return _COLLAPSING_KALMAN if excess >= 2 * len(equation.find_observed_states()) else KALMAN
        return KALMAN

    @cached_property
    def independent_observations(self) -> IndependentObservations | None:
        """The observation equation, if it is constant with positive diagonal noise and no state is diffuse."""
        names = "observation", "observation_cov", *(() if self.observation_offset is None else ["observation_offset"])
        if self._unset_keys or self.has_time_axis or not all(map(self.is_constant, names)):
            return None
        variances = (covariance := np.asarray(self.observation_cov)).diagonal()
        # Rounding in the collapsed loadings would appear to determine a diffuse state.
        if not variances.all() or np.count_nonzero(covariance) > len(variances) or self.get_initial_state()[2].any():
            return None
        offsets = np.zeros(len(variances)) if self.observation_offset is None else np.asarray(self.observation_offset)
        return IndependentObservations(np.asarray(self.observation), offsets, variances)

    def with_observation_cov(self, observation_cov: MatrixLike) -> LinearGaussian:
        """Copy the model with other observation noise, such as an accuracy that each row reports.

        Parameters
        ----------
        observation_cov : array_like or callable
            A matrix, one matrix per row, or a function of `t`, `dt` or the row's inputs `u`.

        Returns
        -------
        LinearGaussian
            The parameters of a predefined model become constants.

        Examples
        --------
        >>> model = lt.LinearGaussian(1, 1, 0, 1).with_observation_cov(lambda u: u[0] ** 2)
        >>> model.filter(lt.Data({"y": [0, 5], "sd": [1, 2]}, inputs="sd")).means.ravel().round(3)
        array([0., 1.])
        """
        arguments = {name: getattr(self, name) for name in (*self.MATRIX_NAMES, "stationary_dt", "names", "roles")}
        if type(self) is LinearGaussian:
            fixed = {key: mask for key, mask in (self.fixed or {}).items() if key != "observation_cov"}
            arguments |= {"params": self.params, "constraints": self.constraints, "fixed": fixed or None}
        else:
            self.require_values()
        arguments["observation_cov"] = observation_cov
        return LinearGaussian(**arguments)

    def with_pseudo_observations(self, loadings: Floats, /) -> LinearGaussian:
        """Replace the observation equation by y_t = loadings[t] · x_t + N(0, I), without validation.

        Parameters
        ----------
        loadings : ndarray of shape (rows, m, n) or (m, n)

        Returns
        -------
        LinearGaussian
            A model with the same states.
        """
        model, count = object.__new__(LinearGaussian), loadings.shape[-2]
        changes = {"observation": loadings, "observation_cov": np.eye(count), "observation_offset": None}
        model.__setstate__(self.__getstate__() | changes | {"observed_column_count": count})
        if self.has_stationary_start:
            vars(model)["_stationary_initial_state"] = self.get_initial_state()
        return model

    @property
    @override
    def _has_control(self) -> bool:
        return self.control is not None

    @override
    def _evaluate_transition(self) -> Transition:
        return Transition(*map(self.evaluate_state_matrix, ("dynamics", "dynamics_cov", "dynamics_offset")))

    def evaluate_matrices(self, window: RowWindow) -> SystemMatrices:
        """Evaluate all matrices on a range of rows.

        Parameters
        ----------
        window : RowWindow
            The rows.

        Returns
        -------
        SystemMatrices
            The control term is included in the dynamics offsets.
        """
        dynamics, observation = self.evaluate_matrix("dynamics", window), self.evaluate_matrix("observation", window)
        dynamics_root = self.evaluate_matrix("dynamics_cov", window)
        observation_root = self.evaluate_matrix("observation_cov", window)
        dynamics_offsets = self._evaluate_offsets("dynamics_offset", window, dynamics.shape[1])
        observation_offsets = self._evaluate_offsets("observation_offset", window, observation.shape[1])
        if self.control is not None:
            dynamics_offsets = dynamics_offsets + self._evaluate_control_term(window)
        return SystemMatrices(
            dynamics, observation, dynamics_root, observation_root, dynamics_offsets, observation_offsets
        )

    def _evaluate_offsets(self, name: str, window: RowWindow, size: int) -> Floats:
        return np.zeros((1, size)) if getattr(self, name) is None else self.evaluate_matrix(name, window)

    def _evaluate_control_term(self, window: RowWindow) -> Floats:
        if (inputs := window.rows.inputs) is None:
            raise DataError(t"The model has a {'control':parameter}, but the data has no inputs. Pass {INPUTS_OPTION}.")
        control = self.evaluate_matrix("control", window)
        if control.shape[2] != inputs.shape[1]:
            raise DataError(
                t"{'control':parameter} has shape {control.shape[1:]}, for {control.shape[2]} input(s), but the data "
                t"has {inputs.shape[1]}: {format_names(window.dataset.input_names)}."
            )
        return multiply_rows(control, inputs)

    def get_flat_system(self, window: RowWindow) -> SystemMatrices:
        """Return `evaluate_matrices` in the kernels' layout. If it is the same for all data, it is cached.

        Parameters
        ----------
        window : RowWindow
            The rows.

        Returns
        -------
        SystemMatrices
            The flattened matrices.
        """
        if self._flat_system_cache:
            return self._flat_system_cache[0]
        system = flatten_system(self.evaluate_matrices(window))
        if not window.matrices and self.control is None:
            self._flat_system_cache.append(system)
        return system

    @cached_property
    def _flat_system_cache(self) -> list[SystemMatrices]:
        return []

    @override
    def simulate_paths(self, window: RowWindow, starts: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        system = self.evaluate_matrices(window)
        dynamics, observation, dynamics_root, observation_root, dynamics_offsets, observation_offsets = system

        def sample_noise(root: Floats) -> Floats:
            return multiply_rows(root.mT, rng.standard_normal((len(starts), len(window), root.shape[1])))

        states = np.ascontiguousarray(sample_noise(dynamics_root) + dynamics_offsets)
        sequence_offsets = window.rows.sequence_offsets.copy()  # Read-only arrays would be compiled separately.
        propagate_states(
            dynamics.copy(), sequence_offsets, window.transition_mask, np.ascontiguousarray(starts), states
        )
        return states, multiply_rows(observation, states) + observation_offsets + sample_noise(observation_root)
