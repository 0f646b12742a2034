"""The gradient of a log posterior in the coordinates of a `ParameterSpace`.

An `Objective` differentiates the likelihood exactly, but in the coordinates of a fit. The chain rule needs the Jacobian
of those with respect to the sampler's, which does not involve the data. Most of its columns are constant, as between
two sets of log odds. The others are sparse, so one finite difference serves all that change disjoint rows.
"""

from collections.abc import Mapping

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.estimation.objective import Objective
from latentia.estimation.posterior.space import ParameterSpace
from latentia.estimation.posterior.values import replace_parameters
from latentia.models.base import Model

_RELATIVE_STEP = 1e-4  # In conditional standard deviations.
_MIN_RELATIVE_ENTRY = 1e-5  # Smaller entries of a column of the Jacobian are rounding errors.
_MAX_RELATIVE_CHANGE = 2e-3  # A column that changes less over about a standard deviation is constant.
_PROBE_DISTANCES = (0.7, 0.2, 0.02)  # In conditional standard deviations. The first inside the domain is used.


class PosteriorGradient[M: Model]:
    """The chain rule between an objective and a parameter space. Raises ValueError if `point` is on a boundary.

    Parameters
    ----------
    space : ParameterSpace
        The coordinates and their prior.
    objective : Objective
        The likelihood.
    point, scales : ndarray of shape (size,)
        Coordinates near the mode, and their conditional standard deviations there.
    """

    def __init__[S](self, space: ParameterSpace[M], objective: Objective[M, S], point: Floats, scales: Floats) -> None:
        self._space, self._steps, self._point = space, _RELATIVE_STEP * scales, point
        self._base = replace_parameters(space.model, space.to_values(point)[0])
        direction = scales * np.random.default_rng(0).choice([-1, 1], space.size)
        probes = (point + distance * direction for distance in _PROBE_DISTANCES)
        probe = next((each for each in probes if np.isfinite(space.to_values(each)[1])), point)
        jacobian, other = self._compute_jacobian(objective, point), self._compute_jacobian(objective, probe)
        if not np.isfinite(jacobian + other).all():
            raise ValueError("The Jacobian is not finite.")
        magnitudes = np.maximum(abs(jacobian), abs(other))
        norms = magnitudes.max(axis=1, keepdims=True)
        is_varying = (abs(jacobian - other) > _MAX_RELATIVE_CHANGE * norms).any(axis=1)
        self._constant_jacobian = jacobian * ~is_varying[:, None]
        self._patterns = 1.0 * (magnitudes > _MIN_RELATIVE_ENTRY * norms) * is_varying[:, None]
        self._group_masks = _group_disjoint_rows(self._patterns > 0)
        # For each block: no offset, one for each group, and one for each of its coordinates.
        shared_offsets = np.vstack([np.zeros(space.size), self._group_masks * self._steps])
        self._offsets = {
            name: np.vstack([shared_offsets[:, coordinates], np.diag(self._steps[coordinates])])
            for name, coordinates in space.slices.items()
        }

    def _convert_values[S](self, objective: Objective[M, S], values: Mapping[str, Floats], index: int) -> Floats:
        """Return the objective's coordinates of one of several points."""
        model = replace_parameters(self._space.model, {name: value[index] for name, value in values.items()})
        return objective.to_unconstrained(self._base, model)

    def _compute_jacobian[S](self, objective: Objective[M, S], point: Floats) -> Floats:
        """Return the transposed Jacobian, with a row for each coordinate of the space."""
        values = self._space.to_values(point + np.vstack([np.zeros(len(point)), np.diag(self._steps)]))[0]
        vectors = np.array([self._convert_values(objective, values, index) for index in range(len(point) + 1)])
        return (vectors[1:] - vectors[0]) / self._steps[:, None]

    def compute_gradient[S](self, objective: Objective[M, S], vector: Floats) -> Floats:
        """Compute the gradient of the log posterior density.

        Parameters
        ----------
        objective : Objective
            The likelihood, or a copy of it with buffers of its own.
        vector : ndarray of shape (size,)
            The coordinates.

        Returns
        -------
        ndarray of shape (size,)
            Zero outside the model's domain, and where the objective has no gradient.
        """
        try:
            with np.errstate(all="ignore"):
                gradient = self._apply_chain_rule(objective, vector)
        except ValueError, ArithmeticError:
            gradient = None
        return gradient if gradient is not None and np.isfinite(gradient).all() else np.zeros(len(vector))

    def _apply_chain_rule[S](self, objective: Objective[M, S], vector: Floats) -> Floats | None:
        values, changes, group_count = {}, np.empty(len(vector)), len(self._group_masks)
        for name, block in self._space.blocks.items():
            coordinates = self._space.slices[name]
            values[name], log_densities = block.to_value(vector[coordinates] + self._offsets[name])
            if block.has_component_prior:  # The objective's gradient includes it.
                log_densities = log_densities - block.compute_component_prior(values[name])
            changes[coordinates] = log_densities[group_count + 1 :] - log_densities[0]
        if not np.isfinite(changes).all():
            return None
        if group_count:
            center = self._convert_values(objective, values, 0)
        else:
            center = (vector - self._point) @ self._constant_jacobian
        if (result := objective.compute_gradient(self._base, center)) is None:
            return None
        for index, mask in enumerate(self._group_masks, 1):
            changes += mask * (self._patterns @ (result[1] * (self._convert_values(objective, values, index) - center)))
        return changes / self._steps + self._constant_jacobian @ result[1]


def _group_disjoint_rows(patterns: Bools) -> Bools:
    """Partition the nonzero rows greedily into groups that share no column. Return each group's mask of rows."""
    masks: list[Bools] = []
    for index in np.flatnonzero(patterns.any(axis=1)):
        mask = next((each for each in masks if not patterns[each][:, patterns[index]].any()), None)
        if mask is None:
            masks.append(mask := np.zeros(len(patterns), bool))
        mask[index] = True
    return np.array(masks, bool).reshape(len(masks), len(patterns))
