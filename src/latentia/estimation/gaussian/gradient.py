"""The gradient of a linear model's log-likelihood in the coordinates of a fit.

The smoother gives the exact gradient with respect to every matrix. A user's function is opaque, so its derivative with
respect to `params` comes from central differences of its result, which need no filtering.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np

from latentia.backends.cpu.kalman.covariance_smoother import SystemGradients
from latentia.core.arrays import Floats
from latentia.data.dataset import SequenceDataset
from latentia.estimation.gaussian.em import backpropagate_stationary_start
from latentia.estimation.gaussian.free_parameters import FreeParameters
from latentia.inference.kalman.filter_pass import FilterPass
from latentia.inference.row_window import RowWindow
from latentia.jit.functions.signatures import list_accepted_arguments
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.matrices import AXES, NOISE_NAMES
from latentia.models.continuous.predefined import PredefinedModel

_MAX_RECORD_SIZE = 1 << 25  # Entries that the backward pass may store for one sequence.
_DIFFERENCE_STEPS = (1e-6, 1e-8, 1e-10)  # Each is tried if the matrices are not linear over the one before.
_MAX_NONLINEARITY = 1e-3  # Of a second difference to the first. The relative error is about its square.
_ROUNDING_ERROR = 1e-12


class LikelihoodGradient:
    """Differentiates the log-likelihood of the models of one fit.

    Parameters
    ----------
    dataset : SequenceDataset
        Observed rows.
    parameters : FreeParameters
        Coordinates of the fit, whose starting model is linear.

    Attributes
    ----------
    is_supported : bool
        Whether the data is in memory, and of a size that the covariance form takes.
    differenced_indices : list of int
        The coordinates of `params` whose effect on the matrices is found by differences.
    """

    def __init__(self, dataset: SequenceDataset, parameters: FreeParameters) -> None:
        self._dataset, self._parameters, start = dataset, parameters, cast(LinearGaussian, parameters.start)
        self._matrix_keys = [key for key in parameters.slices if key in AXES]
        params_keys = [key for key in parameters.slices if key not in AXES]
        is_predefined = isinstance(start, PredefinedModel)
        # The covariances of a predefined model are affine in its variances.
        is_affine = is_predefined and start.is_fully_diffuse and all(key.endswith("_variance") for key in params_keys)
        self._variance_keys = params_keys if is_affine else []
        self._variance_bases: dict[int, list[Floats]] = {}  # By the first row of a group.
        indices = range(parameters.size)
        self.differenced_indices = (
            [] if is_affine else [i for key in params_keys for i in indices[parameters.slices[key]]]
        )

        def is_learned(name: str) -> bool:
            value = getattr(start, name)
            reads_params = is_predefined or (callable(value) and bool(list_accepted_arguments(value, ["params"])))
            return name in self._matrix_keys or (bool(self.differenced_indices) and reads_params)

        self._learned_matrices = is_learned("dynamics"), is_learned("observation")
        filter_pass, longest = FilterPass(start, dataset), np.diff(dataset.sequence_offsets).max()
        size = filter_pass.state_count + filter_pass.column_count
        entry_count = longest * (
            size if any(self._learned_matrices) or start.row_arguments else filter_pass.column_count
        )
        self.is_supported = (
            not dataset.store
            and filter_pass.prefers_covariance_form
            and entry_count * (2 * size + 16) < _MAX_RECORD_SIZE
        )

    def compute_gradient(
        self,
        base: GaussianModel,
        vector: Floats,
        move: Callable[[Floats], LinearGaussian],
        model: LinearGaussian,
        auxiliary: LinearGaussian | None,
    ) -> tuple[float, Floats] | None:
        """Compute the log-likelihood and its gradient.

        Parameters
        ----------
        base : GaussianModel
            Model at the zero vector.
        vector : ndarray of shape (coordinates,)
        move : callable
            Returns the model at a vector.
        model : LinearGaussian
            The model at `vector`.
        auxiliary : LinearGaussian or None
            A model with the same `dynamics` and `observation`, whose log-likelihood's gradient is subtracted.

        Returns
        -------
        tuple of (float, ndarray of shape (coordinates,)) or None
            None where the covariance form is inaccurate, or the matrices are not smooth.
        """
        filter_pass, parameters = FilterPass(model, self._dataset), self._parameters
        reparameterization = parameters.get_reparameterization(base)

        def differentiate_group(first: int, last: int) -> tuple[float, Floats] | None:
            run = filter_pass.create_covariance_pass(first, last)
            if (result := run.compute_gradients(*self._learned_matrices)) is None:
                return None
            log_likelihood, sums = result
            if auxiliary is not None:
                auxiliary_run = FilterPass(auxiliary, self._dataset).create_covariance_pass(first, last)
                if (result := auxiliary_run.compute_gradients(*self._learned_matrices)) is None:
                    return None
                sums = sums._replace(dynamics=sums[0] - result[1][0], observation=sums[1] - result[1][1])
            gradient = np.zeros(parameters.size)
            for key, entries in self._collect_gradients(model, run.group, sums).items():
                coordinates = parameters.slices[key]
                gradient[coordinates] = reparameterization.parts[key].transform_gradient(vector[coordinates], entries)
            if self.differenced_indices:
                weights = _flatten_gradients(sums)
                evaluate = partial(_flatten_matrices, window=run.group, is_included=self._learned_matrices)
                center = evaluate(model)
                for index in self.differenced_indices:
                    axis = np.arange(parameters.size) == index
                    gradient[index] = _compute_derivative(
                        lambda step: evaluate(move(vector + step)), axis, center, weights
                    )
            return log_likelihood, gradient

        results = filter_pass.map_groups(differentiate_group)
        valid = [result for result in results if result is not None and np.isfinite(result[1]).all()]
        if len(valid) < len(results):
            return None
        return sum(value for value, _ in valid), sum((gradient for _, gradient in valid[1:]), valid[0][1])

    def _collect_gradients(self, model: LinearGaussian, window: RowWindow, sums: SystemGradients) -> dict[str, Floats]:
        """Return the gradient with respect to each learned matrix and each variance of a predefined model."""
        if self._variance_keys:
            dynamics_basis, observation_basis = self._get_variance_bases(model, window)
            entries = dynamics_basis @ sums.dynamics_cov[:-1].ravel() + observation_basis @ sums.observation_cov.ravel()
            return {key: entries[i, ...] for i, key in enumerate(self._variance_keys)}
        if not self._matrix_keys:
            return {}
        offset_gradients, mean_gradient = sums.dynamics_offsets[:-1], sums.dynamics_offsets[-1]
        gradients = {
            "dynamics": sums.dynamics.sum(axis=0),
            "observation": sums.observation.sum(axis=0),
            "dynamics_cov": sums.dynamics_cov[0],
            "observation_cov": sums.observation_cov[0],
            "dynamics_offset": offset_gradients.sum(axis=0),
            "observation_offset": sums.observation_offsets[0],
            "initial_mean": mean_gradient,
            "initial_cov": sums.dynamics_cov[-1],
        }
        if "control" in self._matrix_keys and window.rows.inputs is not None:
            gradients["control"] = offset_gradients.T @ window.rows.inputs
        if model.has_stationary_start and (is_stationary := ~model.get_initial_state().diffuse_mask).any():
            block = sums.dynamics_cov[-1][is_stationary][:, is_stationary]
            for key, term in backpropagate_stationary_start(model, mean_gradient[is_stationary], block).items():
                gradients[key] = gradients[key] + term
        return {key: gradients[key] for key in self._matrix_keys}

    def _get_variance_bases(self, model: LinearGaussian, window: RowWindow) -> list[Floats]:
        """Return the derivatives of the two flattened noise stacks, with a row for each variance."""
        if (bases := self._variance_bases.get(window.start)) is None:
            keys, stacks = self._variance_keys, []
            for values in np.eye(len(keys) + 1, len(keys)).tolist():
                trial, rows = model.with_values(dict(zip(keys, values, strict=True))), _clear_matrices(window)
                stacks.append([_square_roots(trial.evaluate_matrix(name, rows)).ravel() for name in NOISE_NAMES])
            bases = [np.array(stack[:-1]) - stack[-1] for stack in zip(*stacks, strict=True)]
            if sum(basis.size for basis in bases) * len(self._dataset) < _MAX_RECORD_SIZE * len(window):
                self._variance_bases[window.start] = bases
        return bases


def _square_roots(roots: Floats) -> Floats:
    return roots.mT @ roots


def _clear_matrices(window: RowWindow) -> RowWindow:
    """Return a window for another model, which shares the cached row arguments."""
    window = copy.copy(window)
    window.matrices = {}
    return window


def _flatten_gradients(sums: SystemGradients) -> Floats:
    return np.concatenate([stack.ravel() for stack in sums])


def _flatten_matrices(model: LinearGaussian, window: RowWindow, is_included: Sequence[bool]) -> Floats:
    """Return the entries that `SystemGradients` describes, in its order."""
    system, (mean, root, _) = model.evaluate_matrices(_clear_matrices(window)), model.get_initial_state()
    stacks = [stack for stack, is_needed in zip(system[:2], is_included, strict=True) if is_needed]
    stacks += _square_roots(system.dynamics_root), _square_roots(root), _square_roots(system.observation_root)
    stacks += system.dynamics_offsets, mean, system.observation_offsets
    return np.concatenate([stack.ravel() for stack in stacks])


def _compute_derivative(evaluate: Callable[[Floats], Floats], axis: Floats, center: Floats, weights: Floats) -> float:
    """Differentiate `weights @ evaluate(step)` along an axis, or return NaN if it is not smooth there."""
    for length in _DIFFERENCE_STEPS:
        try:
            above, below = evaluate(length * axis), evaluate(-length * axis)
        except ValueError, ArithmeticError:
            continue
        change = above - below
        if (
            abs(weights)
            @ (
                abs(above + below - 2 * center)
                - _MAX_NONLINEARITY * abs(change)
                - _ROUNDING_ERROR * abs(center) * (change != 0)
            )
            <= 0
        ):
            return float(weights @ change) / (2 * length)
    return np.nan
