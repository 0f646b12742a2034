"""Select which states start stationary and which diffuse while a linear model is fitted.

The selection is constant during a run, because the likelihood is discontinuous where a state changes kind.
"""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
lazy from scipy.optimize import minimize

from latentia.core.arrays import Bools, Floats
from latentia.data.dataset import SequenceDataset
from latentia.estimation.gaussian.free_parameters import FreeParameters
from latentia.inference.kalman.method import GaussianMethod
from latentia.inference.row_window import RowWindow
from latentia.jit.functions.signatures import list_accepted_arguments
from latentia.models.continuous import stationary
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.matrices import AXES
from latentia.parameters.reparameterization import UNBOUNDED

_SAMPLE_ROW_COUNT = 200
_MIN_MARGINAL_LENGTH = 30  # On shorter sequences the marginal likelihood is biased towards a unit root.
_TARGET_RADIUS = 0.9
_RADIUS_PENALTY = 1e4
_MIN_TIME_CONSTANT_COUNT = 3.0  # A sequence shorter than this many time constants may not be stationary.
_MAX_MEAN_SQUARED_SCORE = 9.0  # Of the smoothed initial state under the stationary distribution.


class InitialStateSelector:
    """The dependence of `dynamics` and `observation` on the free parameters, and the start that follows from it.

    Parameters
    ----------
    model : LinearGaussian
        Starting model.
    dataset : SequenceDataset
        Observed rows.
    parameters : FreeParameters
        Coordinates of the fit.

    Attributes
    ----------
    pattern : ndarray of bool, shape (states, states)
        Entries of `dynamics` that can be nonzero.
    learned_entries : ndarray of bool, shape (states, states)
        Entries of `dynamics` that depend on a free parameter.
    learned_states : ndarray of bool, shape (states,)
        States whose row of `dynamics` or column of `observation` depends on a free parameter.
    """

    def __init__(self, model: LinearGaussian, dataset: SequenceDataset, parameters: FreeParameters) -> None:
        self.model, self.dataset, self.parameters = model, dataset, parameters
        is_unconstrained = parameters.get_reparameterization(model).kinds == UNBOUNDED
        dynamics, observation = self._evaluate_matrices(model)
        self.pattern: Bools = (dynamics != 0).any(axis=0)
        self.learned_entries = np.zeros_like(self.pattern)
        self.learned_states = np.zeros(model.n_states, bool)
        direction = np.random.default_rng(0).uniform(0.5, 1, self.parameters.size)
        # The long steps reveal parameters whose effect underflows near their starting values.
        steps = list(np.outer([0.1, -0.1, 30, -30], direction))
        if is_unconstrained.any():
            steps.extend(np.outer([-1.0, 1e15], is_unconstrained))
        for step in steps:
            with suppress(ValueError, ArithmeticError), np.errstate(all="ignore"):
                moved_dynamics, moved_observation = self._evaluate_matrices(parameters.apply_step(model, step))
                self.learned_entries |= (moved_dynamics != dynamics).any(axis=0)
                self.learned_states |= (moved_observation != observation).any(axis=(0, 1))
        self.pattern |= self.learned_entries
        self.learned_states |= self.learned_entries.any(axis=1)
        self.is_default = model.initial_cov is None and bool(self.learned_states.any())
        self.is_automatic = self.is_default or isinstance(model.initial_cov, str)

    def select_start(self, model: LinearGaussian) -> LinearGaussian:
        """Mark each state stationary or diffuse, unless the user has done so.

        Parameters
        ----------
        model : LinearGaussian
            Starting model.

        Returns
        -------
        LinearGaussian
            The marked model, with learned dynamics moved into the stable region where possible.
        """
        if not self.is_automatic:
            return model
        if self.is_default and _is_time_varying(model):
            return model
        model = self._stabilize_dynamics(model)
        is_diffuse = ~self._find_stable_states(model)
        # The mean of a driven state depends on earlier inputs, so it starts diffuse where that causes little bias.
        if (
            self.is_default
            and model.control is not None
            and np.diff(self.dataset.sequence_offsets).mean() >= _MIN_MARGINAL_LENGTH
        ):
            is_diffuse |= np.any(np.asarray(model.control) != 0, axis=1) if model.is_constant("control") else True
        return self._mark_diffuse(model, is_diffuse)

    def relax_start(self, model: LinearGaussian, method: GaussianMethod) -> LinearGaussian | None:
        """Give a diffuse start to the blocks whose stationarity is in doubt.

        A stationary fit to explosive data, or to a decay from far outside the stationary distribution, ends with a
        spectral radius near 1 or with an outlying initial state.

        Parameters
        ----------
        model : LinearGaussian
            Fitted model.
        method : GaussianMethod
            The Kalman filter.

        Returns
        -------
        LinearGaussian or None
            None if there is no such block.
        """
        if not (self.is_default and model.has_stationary_start):
            return None
        mean, root, is_diffuse = model.get_initial_state()
        sample = self.dataset.get_window(0, min(len(self.dataset), 1000))
        initial_states = method.create_pass(model, sample).smooth_states(reuses_kernels=True)[1][
            sample.sequence_offsets[:-1]
        ]
        may_be_nonstationary = ((initial_states - mean) ** 2).mean(axis=0) > _MAX_MEAN_SQUARED_SCORE * (root**2).sum(
            axis=0
        )
        dynamics, mean_length = model.evaluate_state_matrix("dynamics"), np.diff(self.dataset.sequence_offsets).mean()
        for block in stationary.find_blocks(self.pattern):
            radius = stationary.compute_spectral_radius(dynamics[block][:, block])
            may_be_nonstationary[block] = (
                may_be_nonstationary[block].any() or (1 - radius) * mean_length < _MIN_TIME_CONSTANT_COUNT
            )
        return (
            self._mark_diffuse(model, is_diffuse | may_be_nonstationary)
            if (may_be_nonstationary & ~is_diffuse).any()
            else None
        )

    def has_learned_diffuse_state(self, model: LinearGaussian) -> bool:
        """Test whether the marginal and diffuse likelihoods differ by more than a constant.

        Parameters
        ----------
        model : LinearGaussian
            A model of this fit.

        Returns
        -------
        bool
            True if one of `learned_states` is diffuse.
        """
        return bool(np.count_nonzero(self.learned_states & model.get_initial_state().diffuse_mask))

    def has_unit_root(self, model: LinearGaussian, row_count: int) -> bool:
        """Test whether learned stationary dynamics are indistinguishable from a unit root.

        Parameters
        ----------
        model : LinearGaussian
            Fitted model.
        row_count : int
            Number of scored rows.

        Returns
        -------
        bool
            True if they decay by less than 0.01% over `row_count` rows.
        """
        if not (model.has_stationary_start and self.learned_entries.any()):
            return False
        is_stationary = ~model.get_initial_state().diffuse_mask
        dynamics = model.evaluate_state_matrix("dynamics")[is_stationary][:, is_stationary]
        return (1 - stationary.compute_spectral_radius(dynamics)) * row_count < 1e-4

    def record_start(self, model: LinearGaussian) -> LinearGaussian:
        """Simplify the `initial_cov` of a fitted model.

        Parameters
        ----------
        model : LinearGaussian
            Fitted model.

        Returns
        -------
        LinearGaussian
            The model with ``initial_cov="stationary"`` if that selects the same states as its list.
        """
        if self.is_automatic and isinstance(model.initial_cov, tuple):
            recorded = model.replace_unchecked(initial_cov=stationary.STATIONARY)
            if np.array_equal(recorded.get_initial_state().diffuse_mask, model.get_initial_state().diffuse_mask):
                return recorded
        return model if model.has_stationary_start else model.replace_unchecked(stationary_dt=self.model.stationary_dt)

    def _evaluate_matrices(self, model: LinearGaussian) -> tuple[Floats, Floats]:
        window = RowWindow.from_start(self.dataset, _SAMPLE_ROW_COUNT)
        return model.evaluate_matrix("dynamics", window), model.evaluate_matrix("observation", window)

    def _find_stable_states(self, model: LinearGaussian) -> Bools:
        return stationary.find_stable_states(model.evaluate_state_matrix("dynamics"), self.pattern)

    def _mark_diffuse(self, model: LinearGaussian, is_diffuse: Bools) -> LinearGaussian:
        is_diffuse = stationary.add_dependents(is_diffuse, self.pattern)
        if self.is_default and is_diffuse.all():
            return model.replace_unchecked(initial_cov=None)
        return model.replace_unchecked(initial_cov=stationary.create_specification(~is_diffuse))

    def _stabilize_dynamics(self, model: LinearGaussian) -> LinearGaussian:
        """Return nearby starting values at which more learned blocks are stable, if there are any.

        A guess such as the identity says nothing about stability, and the marginal likelihood has a spurious
        maximum at the time-reversed, unstable dynamics.
        """
        dynamics = model.evaluate_state_matrix("dynamics")
        blocks = [
            np.ix_(block, block)
            for block in stationary.find_blocks(self.pattern)
            if self.learned_entries[block][:, block].any()
            and stationary.compute_spectral_radius(dynamics[block][:, block]) > stationary.MAX_STABLE_RADIUS
        ]
        if not blocks:
            return model

        def compute_moduli(step: Floats) -> Floats:
            moved = self.parameters.apply_step(model, step).evaluate_state_matrix("dynamics")
            return abs(np.concatenate([np.linalg.eigvals(moved[block]) for block in blocks]))

        def compute_cost(step: Floats) -> float:
            try:
                excess = np.maximum(compute_moduli(step) - _TARGET_RADIUS, 0)
            except ValueError, ArithmeticError:
                return np.inf
            return float(_RADIUS_PENALTY * excess @ excess + step @ step)

        with np.errstate(all="ignore"):
            step = minimize(compute_cost, np.zeros(self.parameters.size), options={"maxiter": 30}).x
        moved = self.parameters.apply_step(model, step)
        return moved if (self._find_stable_states(moved) & ~self._find_stable_states(model)).any() else model


def requires_selection(model: LinearGaussian, keys: Collection[str]) -> bool:
    """Test whether a fit needs an `InitialStateSelector`.

    Parameters
    ----------
    model : LinearGaussian
        Starting model.
    keys : collection of str
        Parameters to estimate.

    Returns
    -------
    bool
        True for a stationary start, or if `dynamics` or `observation` may change while a state is diffuse.
    """
    if model.has_stationary_start:
        return True
    has_free_params = any(key not in AXES for key in keys)
    matrices = {"dynamics": model.dynamics, "observation": model.observation}
    return bool(model.get_initial_state().diffuse_mask.any()) and any(
        name in keys or (has_free_params and callable(value) and list_accepted_arguments(value, ["params"]))
        for name, value in matrices.items()
    )


def _is_time_varying(model: LinearGaussian) -> bool:
    """Return whether the transition varies other than through dt, so that no stationary distribution exists."""
    return any(
        list_accepted_arguments(value, ("t", "u")) if callable(value) else not model.is_constant(name)
        for name in ("dynamics", "dynamics_cov", "dynamics_offset")
        if (value := getattr(model, name)) is not None
    )
