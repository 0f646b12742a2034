"""The log-likelihood of a structural model and its gradient, as functions of `params`.

On a short series, constructing a model and validating its matrices takes several times as long as filtering. Here the
values are written into the matrices of a `RepeatedPass`.
"""

import math
import threading
from collections.abc import Mapping
from typing import NamedTuple, Self, cast, override

import numpy as np

from latentia.backends.cpu.kalman.covariance_smoother import SystemGradients
from latentia.backends.cpu.kalman.joint import SystemMatrices
from latentia.core.arrays import Floats
from latentia.data.dataset import SequenceDataset
from latentia.estimation.gaussian.free_parameters import FreeParameters
from latentia.inference.kalman.chunks import is_worth_splitting
from latentia.inference.kalman.covariance_pass import BufferLayout
from latentia.inference.kalman.repeated_pass import RepeatedPass
from latentia.inference.row_window import RowWindow
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.params import ParamValue
from latentia.models.continuous.stationary import STATIONARY, solve_lyapunov
from latentia.models.continuous.structural import Structural
from latentia.parameters.covariance_roots import compute_covariance_roots
from latentia.parameters.intervals import Interval

type Params = Mapping[str, ParamValue]

_MAX_RECORD_SIZE = 1 << 23  # Entries of the filtered states that the backward pass may read.
_MAX_SCALAR_ROWS = 4000  # From here, Newton's method on the scalar recursion is faster.


class _Buffers(NamedTuple):
    run: RepeatedPass
    system: SystemMatrices


class StructuralLikelihood:
    """Evaluates the models of one fit, which differ only in `params`.

    Parameters
    ----------
    model : Structural
        Its values may be unset.
    dataset : SequenceDataset
        Rows for which `is_supported` is true.
    """

    def __init__(self, model: Structural, dataset: SequenceDataset) -> None:
        self._model, self._dataset, self._thread_state = model, dataset, threading.local()
        groups = model.state_groups or {}
        # The blocks whose dynamics are a damping times a rotation, and whose stationary covariance is thus spherical.
        self._damped_blocks = [("trend", [1])] if model.damped else []
        if model.cycle:
            self._damped_blocks.append(("cycle", [groups["cycle"][0], groups["cycle"][0] + 1]))
        self._ar_block = slice(groups["ar"][0], groups["ar"][0] + model.ar) if model.ar else None

    @override
    def __reduce__(self) -> tuple[type[Self], tuple[Structural, SequenceDataset]]:
        return type(self), (self._model, self._dataset)

    @staticmethod
    def is_supported(model: Structural, dataset: SequenceDataset) -> bool:
        """Test whether a dataset is short enough to gain from this class.

        Parameters
        ----------
        model : Structural
        dataset : SequenceDataset

        Returns
        -------
        bool
        """
        n, row_count = model.n_states, len(dataset)
        if dataset.store or row_count * n * (2 * n + 8) > _MAX_RECORD_SIZE or (n == 1 and row_count > _MAX_SCALAR_ROWS):
            return False
        # With learned dynamics, the threads run different starts.
        return model.has_learned_dynamics or not is_worth_splitting(row_count, BufferLayout(n, 1, n).row_cost)

    def compute_value(self, params: Params) -> float:
        """Compute the log-likelihood.

        Parameters
        ----------
        params : mapping
            A value for every parameter.

        Returns
        -------
        float
            NaN where the covariance form is inaccurate.
        """
        value = self._load_params(params).run.compute_log_likelihood()
        return value if math.isfinite(value) else math.nan

    def compute_gradient(self, params: Params) -> tuple[float, Params] | None:
        """Compute the log-likelihood and its derivative with respect to each parameter.

        Parameters
        ----------
        params : mapping
            A value for every parameter.

        Returns
        -------
        tuple of (float, mapping) or None
            None where the covariance form is inaccurate.
        """
        buffers = self._load_params(params)
        value, sums = buffers.run.compute_gradients()
        if not math.isfinite(value):
            return None
        gradient: dict[str, ParamValue] = dict.fromkeys(params, 0.0)
        gradient["observation_variance"] = sums.observation_cov.item(0) / 2
        for index, key in enumerate(self._model.variance_keys):
            if key:
                gradient[key] += sums.dynamics_cov.item(0, index, index) / 2
        if self._model.has_learned_dynamics:
            self._add_dynamics_gradient(gradient, params, sums, buffers)
        return value, gradient

    def _load_params(self, params: Params) -> _Buffers:
        model, state = self._model, vars(self._thread_state)
        run, system = buffers = cast(
            _Buffers, state.get("buffers") or state.setdefault("buffers", self._allocate_buffers())
        )
        system.observation_root[0, 0, 0] = math.sqrt(params["observation_variance"])
        for index, key in enumerate(model.variance_keys):
            if key:
                system.dynamics_root[0, index, index] = math.sqrt(params[key])
        model.write_dynamics(params, system.dynamics[0])
        for name, indices in self._damped_blocks:
            for index in indices:
                variance = params[f"{name}_variance"] / (1 - params[f"{name}_damping"] ** 2)
                run.initial_root[index, index] = math.sqrt(variance)
        if block := self._ar_block:
            covariance = solve_lyapunov(system.dynamics[0, block, block], system.dynamics_root[0, block, block] ** 2)
            roots = compute_covariance_roots(covariance[None], lambda _: "The stationary covariance")
            run.initial_root[block, block] = roots[0]
        return buffers

    def _allocate_buffers(self) -> _Buffers:
        model, n, window = self._model, self._model.n_states, RowWindow.from_start(self._dataset)
        dynamics, observation = np.array([model.dynamics]), model.evaluate_matrix("observation", window)
        zeros = map(np.zeros, [(1, n, n), (1, 1, 1), (1, n), (1, 1)])
        system = SystemMatrices(dynamics, observation, *zeros)
        entries = model.initial_cov if isinstance(model.initial_cov, tuple) else [math.inf] * n
        diffuse_mask = np.array([entry != STATIONARY for entry in entries])
        return _Buffers(RepeatedPass(self._dataset, system, diffuse_mask, model.has_learned_dynamics), system)

    def _add_dynamics_gradient(
        self, gradient: dict[str, ParamValue], params: Params, sums: SystemGradients, buffers: _Buffers
    ) -> None:
        """Add the terms that pass through the dynamics and through the stationary initial covariance."""
        dynamics_gradient, doubled_initial_gradient = sums.dynamics[0], sums.dynamics_cov[-1]
        for name, indices in self._damped_blocks:
            damping, variance = params[f"{name}_damping"], params[f"{name}_variance"]
            slope = sum(doubled_initial_gradient.item(i, i) for i in indices) / (2 * (1 - damping**2))
            gradient[f"{name}_variance"] += slope
            gradient[f"{name}_damping"] = slope * 2 * damping * variance / (1 - damping**2)
            # The sums that multiply the cosine and the sine of the rotation.
            first, last = indices[0], indices[-1]
            along = sum(dynamics_gradient.item(i, i) for i in indices)
            across = dynamics_gradient.item(first, last) - dynamics_gradient.item(last, first)
            angle = 2 * math.pi / params.get(f"{name}_period", math.inf)
            gradient[f"{name}_damping"] += along * math.cos(angle) + across * math.sin(angle)
            if name == "cycle":
                angle_slope = damping * (across * math.cos(angle) - along * math.sin(angle))
                gradient["cycle_period"] = -angle_slope * angle / params["cycle_period"]
        if block := self._ar_block:
            dynamics, root = buffers.system.dynamics[0, block, block], buffers.run.initial_root[block, block]
            source = doubled_initial_gradient[block, block]
            adjoint = solve_lyapunov(dynamics.T, (source + source.T) / 4)
            gradient["ar_variance"] += adjoint.item(0)
            gradient["ar_coefficients"] = (
                dynamics_gradient[block.start, block] + 2 * adjoint[0] @ dynamics @ root.T @ root
            )


class ScalarCoordinates:
    """The coordinates of `FreeParameters`, evaluated on Python floats wherever a value is inside its interval.

    Parameters
    ----------
    parameters : FreeParameters
        Those of a structural model.
    """

    def __init__(self, parameters: FreeParameters) -> None:
        self._parameters, constraints = parameters, parameters.constraints
        self._bounds = {
            key: (float(parameters.floors.get(key, constraint.low)), constraint.high)
            for key in parameters.slices
            if isinstance(constraint := constraints[f"params.{key}"], Interval)
        }

    def move_params(self, base: GaussianModel, vector: Floats) -> Params:
        """Return the `params` at a vector.

        Parameters
        ----------
        base : GaussianModel
            Model at the zero vector.
        vector : ndarray of shape (coordinates,)

        Returns
        -------
        mapping
        """
        params, steps = dict(base.params), vector.tolist()
        for key, coordinates in self._parameters.slices.items():
            if not any(steps[coordinates]):
                continue
            if bounds := self._get_interior_bounds(base, key):
                distance, low, high = params[key] - bounds[0], *bounds
                fraction = distance / (high - low)
                params[key] = low + distance / (fraction + (1 - fraction) * math.exp(-steps[coordinates.start]))
            else:
                part = self._parameters.get_reparameterization(base).parts[key]
                params[key] = part.from_unconstrained(vector[coordinates])[()]
        return params

    def transform_gradient(self, base: GaussianModel, vector: Floats, params: Params, gradient: Params) -> Floats:
        """Apply the chain rule.

        Parameters
        ----------
        base, vector
            The arguments of `move_params`.
        params, gradient : mapping
            Its result, and the derivative with respect to each entry.

        Returns
        -------
        ndarray of shape (coordinates,)
        """
        result = np.zeros(len(vector))
        for key, coordinates in self._parameters.slices.items():
            if bounds := self._get_interior_bounds(base, key):
                distance = params[key] - bounds[0]
                result[coordinates.start] = gradient[key] * distance * (1 - distance / (bounds[1] - bounds[0]))
            elif key not in self._bounds or vector[coordinates.start]:  # On a bound, the derivative is zero.
                part = self._parameters.get_reparameterization(base).parts[key]
                result[coordinates] = part.transform_gradient(vector[coordinates], np.asarray(gradient[key]))
        return result

    def _get_interior_bounds(self, base: GaussianModel, key: str) -> tuple[float, float] | None:
        bounds = self._bounds.get(key)
        return bounds if bounds and bounds[0] < base.params[key] < bounds[1] else None
