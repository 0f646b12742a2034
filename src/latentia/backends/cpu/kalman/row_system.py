"""The step between a model's matrices for one row of a stream and the arrays that the filter reads."""

import math

from latentia.backends.cpu.cholesky import factorize_semidefinite
from latentia.core.arrays import Floats
from latentia.jit.decorators import kernel
from latentia.jit.linking import link_kernel

_factorize_semidefinite = link_kernel(factorize_semidefinite)


@kernel(refcount=False, nogil=False)
def prepare_row_system(
    entries: Floats,
    dynamics_cov: Floats,
    dynamics_root: Floats,
    observation_cov: Floats,
    observation_root: Floats,
    control: Floats,
    offsets: Floats,
    total_offsets: Floats,
    inputs: Floats,
) -> bool:
    """Validate one row's matrices, factorize its covariances and add its control term.

    Parameters
    ----------
    entries : ndarray of shape (·,)
        All numbers that must be finite.
    dynamics_cov, dynamics_root, observation_cov, observation_root : ndarray of shape (0 or 1, ·, ·)
        Each covariance that is not constant, and the output for its root.
    control : ndarray of shape (0 or n, k)
    offsets, total_offsets : ndarray of shape (1, n)
        The dynamics offset, and the output for its sum with the control term.
    inputs : ndarray of shape (1, k)

    Returns
    -------
    bool
        False if a matrix is invalid or ill-conditioned.
    """
    for entry in entries:
        if not math.isfinite(entry):
            return False
    for i in range(len(control)):
        total = 0.0
        for j in range(inputs.shape[1]):
            total += control[i, j] * inputs[0, j]
        total_offsets[0, i] = offsets[0, i] + total
    failure_count = _factorize_semidefinite(dynamics_cov, dynamics_root)
    return failure_count + _factorize_semidefinite(observation_cov, observation_root) == 0
