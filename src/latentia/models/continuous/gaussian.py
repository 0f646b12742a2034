"""The construction, the initial state and the simulation that linear and nonlinear Gaussian models share."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self, override

import numpy as np

from latentia.core.arrays import Bools, DataSource, Floats, Seed
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.core.validation import create_generator, to_finite_array
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Roles, format_names
from latentia.inference.continuous_results import Sample
from latentia.inference.row_window import RowWindow
from latentia.jit.functions.signatures import list_accepted_arguments
from latentia.models.continuous.matrices import (
    AXES,
    NOISE_NAMES,
    Matrix,
    MatrixLike,
    find_diffuse_states,
    infer_dimensions,
    parse_matrix,
    probe_function,
)
from latentia.models.continuous.matrix_model import MatrixModel
from latentia.models.continuous.params import ConstraintsLike, ParamsLike, convert_params_to_dict
from latentia.models.continuous.stationary import (
    STATIONARY,
    StationarySpecification,
    Transition,
    compute_initial_state,
    find_stable_states,
)
from latentia.numerics.sparse import SparseMatrix
from latentia.parameters.covariance_roots import compute_covariance_roots
from latentia.parameters.fixed import Fixed, parse_fixed_masks

MAX_STATES = 2000


class InitialState(NamedTuple):
    """The distribution of the state at row 0.

    Attributes
    ----------
    mean : ndarray of shape (n,)
    root : ndarray of shape (n, n)
        Upper triangular, with covariance ``root.T @ root``.
    diffuse_mask : ndarray of bool, shape (n,)
        The rows of `root` that have infinite weight.
    """

    mean: Floats
    root: Floats
    diffuse_mask: Bools


class GaussianModel(MatrixModel):
    """The model x_t = f(x_t-1) + noise, y_t = h(x_t) + noise, with a Gaussian or diffuse initial state.

    A subclass adds any functions that are not among its `MATRIX_NAMES` to `get_functions`.

    Parameters
    ----------
    matrices : sequence
        The user's argument for each of `MATRIX_NAMES`.
    params, constraints, fixed, names, roles, stationary_dt
        As for `lt.LinearGaussian`.
    """

    MATRIX_NAMES: tuple[str, ...] = (*NOISE_NAMES, "initial_mean", "initial_cov")
    initial_mean: Matrix | None
    initial_cov: Matrix | StationarySpecification | None
    state_angles: Sequence[int] | None = None
    observation_angles: Sequence[int] | None = None

    def __init__(
        self,
        matrices: Sequence[MatrixLike | None],
        params: ParamsLike,
        constraints: ConstraintsLike,
        fixed: Fixed,
        names: Sequence[str] | None,
        roles: Roles | None,
        stationary_dt: float | None,
    ) -> None:
        super().__init__(params, constraints, names, roles)
        for name, value in zip(self.MATRIX_NAMES, matrices, strict=True):
            setattr(self, name, self._parse_matrix(name, value))
        self.stationary_dt = _validate_stationary_dt(stationary_dt)
        if (self.initial_mean is None) != (self.initial_cov is None) and not self.has_stationary_start:
            raise ModelError(
                t"Give both initial_mean and {'initial_cov':parameter}, or neither for a diffuse initial state."
            )
        dimensions = self._infer_dimensions()
        self.n_states = dimensions["n"]
        self.observed_column_count = dimensions.get("d")
        if reserved_keys := convert_params_to_dict(self.params).keys() & AXES.keys():
            raise ModelError(
                t"{'params':parameter} cannot have an entry with the name of a matrix; got "
                t"{format_names(sorted(reserved_keys))}. Rename it."
            )
        self.fixed = self._parse_fixed(fixed)
        if isinstance(self.initial_cov, tuple) and len(self.initial_cov) != self.n_states:
            raise ModelError(
                t"{'initial_cov':parameter} must have {self.n_states} entries, one per state; got {self.initial_cov}."
            )

    def _parse_matrix(self, name: str, value: MatrixLike | None) -> object:
        return parse_matrix(name, value)

    def _infer_dimensions(self) -> dict[str, int]:
        arrays = {name: value for name in self.MATRIX_NAMES if hasattr(value := getattr(self, name), "shape")}
        dimensions = infer_dimensions(arrays)
        for name in self.MATRIX_NAMES:
            if not callable(function := getattr(self, name)):
                continue
            if self.params is None and list_accepted_arguments(function, ["params"]):
                raise ModelError(
                    t"The function for {name:parameter} takes params, but the model has none. Pass {Option('params')}."
                )
            if set(AXES[name]) - {"k", *dimensions} and not list_accepted_arguments(function, ["u"]):
                arrays[name] = probe_function(name, function, self.params)
                dimensions = infer_dimensions(arrays)
        if self.names:
            dimensions.setdefault("n", len(self.names))
        if "n" not in dimensions:
            raise ModelError(
                t"The number of states is undetermined. Pass initial_mean and initial_cov, or {Option('names')}."
            )
        if dimensions["n"] > MAX_STATES and not isinstance(self.initial_cov, SparseMatrix):
            raise ModelError(t"The model has {dimensions['n']:,} states, past the limit of {MAX_STATES:,}.")
        self.validate_names(dimensions["n"])
        return dimensions

    def _parse_fixed(self, fixed: Fixed) -> dict[str, Bools] | None:
        if fixed is None:
            return None
        values = self.get_learnable_parameters()
        return parse_fixed_masks(fixed, values, "the set of constant parameters", aliases=self.get_parameter_keys())

    @override
    def get_arguments(self) -> dict[str, Any]:
        # Checkpoints identify a model by its arguments, and those of format version 1 lack stationary_dt.
        return {name: value for name, value in super().get_arguments().items() if name != "stationary_dt" or value}

    @override
    def sample(self, rows: DataSource, *, seed: Seed = None) -> Sample[Self]:
        """Simulate states and observations. A diffuse state starts at 0.

        Parameters
        ----------
        rows : int, list of int or table
            The length of one sequence, the lengths of several, or a table of the rows' times and inputs.
        seed : int or numpy.random.Generator, optional
            Source of randomness.

        Returns
        -------
        Sample
            `states` and `observations`.

        Examples
        --------
        >>> lt.LinearGaussian(np.eye(2), [1, 1], np.eye(2), 1).sample(50, seed=0).states.shape
        (50, 2)
        """
        dataset = self._prepare_simulation(rows)
        return Sample.from_paths(self, dataset, *self.simulate_rows(dataset, create_generator(seed)))

    def simulate_rows(self, dataset: SequenceDataset, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Simulate one path of each sequence from the initial distribution.

        Parameters
        ----------
        dataset : SequenceDataset
            The rows' times and inputs.
        rng : numpy.random.Generator

        Returns
        -------
        states, observations : ndarray of shape (1, rows, ...)
        """
        self.require_values()
        mean, root, diffuse_mask = self.get_initial_state()
        sequence_count = len(dataset.sequence_offsets) - 1
        starts = mean + (rng.standard_normal((1, sequence_count, len(mean))) * ~diffuse_mask) @ root
        return self.simulate_paths(RowWindow.from_start(dataset), starts, rng)

    @abstractmethod
    def simulate_paths(self, window: RowWindow, starts: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Simulate states and observations from given initial states.

        Parameters
        ----------
        window : RowWindow
            The rows.
        starts : ndarray of shape (paths, sequences, n)
            The state at each sequence's first row, or before it if that row has a transition.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        states : ndarray of shape (paths, rows, n)
        observations : ndarray of shape (paths, rows, d)
        """

    # Initial state

    @property
    def is_fully_diffuse(self) -> bool:
        """Whether the initial state is unspecified, and therefore diffuse."""
        return self.initial_cov is None

    @property
    def has_stationary_start(self) -> bool:
        """Whether `initial_cov` requests the stationary distribution for some states."""
        return isinstance(self.initial_cov, (str, tuple))

    def get_initial_state(self) -> InitialState:
        """Return the distribution of the state at row 0.

        Returns
        -------
        InitialState
            Its mean, its covariance root and its diffuse states.
        """
        if self.initial_cov is None:
            return InitialState(np.zeros(self.n_states), np.eye(self.n_states), np.ones(self.n_states, bool))
        if self.has_stationary_start:
            return self._stationary_initial_state
        if callable(self.initial_mean) or callable(self.initial_cov):
            return self._evaluate_initial_state()
        return self._constant_initial_state

    @abstractmethod
    def _evaluate_transition(self) -> Transition:
        """Return the transition into row 1, at a time step of `stationary_dt` and without `control`."""

    @cached_property
    def _stationary_initial_state(self) -> InitialState:
        transition = self._evaluate_transition()
        if isinstance(self.initial_cov, tuple):
            stationary_mask = np.array([entry == STATIONARY for entry in self.initial_cov])
        else:
            stationary_mask = find_stable_states(transition.dynamics, transition.dynamics != 0)
        mean, root = compute_initial_state(transition, stationary_mask)
        if self.initial_mean is not None:
            mean = self.evaluate_state_matrix("initial_mean")
        return InitialState(mean, root, ~stationary_mask)

    @cached_property
    def _constant_initial_state(self) -> InitialState:
        return self._evaluate_initial_state()

    def _evaluate_initial_state(self) -> InitialState:
        mean, covariance = map(self.evaluate_state_matrix, ("initial_mean", "initial_cov"))
        diffuse_mask = find_diffuse_states(covariance)
        root, finite_block = np.diag(diffuse_mask.astype(np.float64)), np.ix_(~diffuse_mask, ~diffuse_mask)
        finite_roots = compute_covariance_roots(covariance[finite_block][None], lambda _: t"{'initial_cov':parameter}")
        root[finite_block] = finite_roots[0]
        return InitialState(mean, root, diffuse_mask)


def _validate_stationary_dt(stationary_dt: float | None) -> float | None:
    if stationary_dt is None:
        return None
    if (value := to_finite_array("stationary_dt", stationary_dt)).ndim or value <= 0:
        raise ModelError(t"{'stationary_dt':parameter} must be a number above zero; got {stationary_dt!r}.")
    return float(value)
