"""The gradient of an HMM's log posterior, which by Fisher's identity is that of the expected log posterior of EM."""

import numpy as np

from latentia.core.arrays import Floats
from latentia.estimation.objective import Objective
from latentia.inference.hmm.parameters import HMMStatistics
from latentia.models.hmm import HMM
from latentia.transitions.initial import Stationary

_PROJECTION_STEP = 1e-6  # In dimensionless coordinates. A smaller displacement is attributed to rounding.


def compute_chain_gradient(base: HMM, model: HMM, statistics: HMMStatistics) -> Floats:
    """Differentiate the log posterior with respect to the coordinates of the initial distribution and transitions.

    Parameters
    ----------
    base, model : HMM
        The model that maps to the zero vector, and the model at which to evaluate the gradient.
    statistics : tuple
        The E-step statistics of `model`.

    Returns
    -------
    ndarray of shape (coordinates,)
    """
    initial_counts, transition_statistics, _ = statistics
    if isinstance(base.initial, Stationary):
        return base.initial.compute_transitions_gradient(
            base.transitions, model.transitions, transition_statistics, initial_counts
        )
    transitions_gradient = base.transitions.compute_gradient(model.transitions, transition_statistics)
    return np.concatenate([base.initial.compute_gradient(model.initial, initial_counts), transitions_gradient])


def apply_projection_jacobian[M, S](
    objective: Objective[M, S], base: M, model: M, vector: Floats, gradient: Floats
) -> Floats:
    """Apply the chain rule through the bounds that `from_unconstrained` enforces, such as a variance floor.

    The Jacobian is the identity unless a bound is active. It is then computed by finite differences, without the data.

    Parameters
    ----------
    objective : Objective
        Defines the coordinates.
    base, model : model
        The model that maps to the zero vector, and ``objective.from_unconstrained(base, vector)``.
    vector : ndarray of shape (coordinates,)
        The coordinates before the bounds are enforced.
    gradient : ndarray of shape (coordinates,)
        The gradient with respect to ``objective.to_unconstrained(base, model)``.

    Returns
    -------
    ndarray of shape (coordinates,)
        The gradient with respect to `vector`.
    """
    bounded_mask = abs(objective.to_unconstrained(base, model) - vector) > _PROJECTION_STEP
    if not bounded_mask.any():
        return gradient

    def differentiate_projection(direction: Floats) -> Floats:
        """Return the derivative of the bounded coordinates along `direction`."""
        step = _PROJECTION_STEP * direction
        forward, backward = (objective.from_unconstrained(base, point) for point in (vector + step, vector - step))
        difference = objective.to_unconstrained(base, forward) - objective.to_unconstrained(base, backward)
        return difference[bounded_mask] / (2 * _PROJECTION_STEP)

    # Most bounds do not depend on the other coordinates, which one generic direction shows.
    indices, result = np.arange(len(vector)), np.where(bounded_mask, 0, gradient)
    is_coupled = abs(differentiate_projection(np.cos(indices) * ~bounded_mask)).max() > _PROJECTION_STEP
    for index in indices[bounded_mask | is_coupled]:
        result[index] += differentiate_projection(np.asarray(indices == index, float)) @ gradient[bounded_mask]
    return result
